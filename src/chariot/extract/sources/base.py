"""The interface that makes the extraction independent of the record format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from chariot.extract.codelists.resolver import Vocabulary
from chariot.extract.database import Database, RowCounts
from chariot.extract.units import UnitConversion
from chariot.extract.value_counts import QualityIssue, ValueCounts
from chariot.study.extraction import ExtractionConfig
from chariot.study.step_configs import CohortConfig
from chariot.study.variables import EthnicGroup, EthnicityVariable, MeasurementSpec

VALID_DATE_RANGE = "BETWEEN DATE '1900-01-02' AND DATE '9998-12-31'"
SETTING_TYPE = "ENUM ('primary_care', 'hospital', 'death_record')"
OPERATOR_TYPE = "ENUM ('<', '<=', '>', '>=', '?')"  # qualifies a censored value, such as >60

# Eligibility steps: each description, with the SQL condition that a patient must meet.
FlowSteps = dict[str, str]


@dataclass(frozen=True)
class CodeColumn:
    """A column matched against codelists. Fields other than `name` are SQL on a matched row."""

    name: str
    condition: str = "true"
    is_history: str = "false"  # true if the row records a past event, whose date is unknown
    value: str = "value"


@dataclass(frozen=True)
class RecordTable:
    """The SQL that reads one table of coded records and matches it to codelists."""

    name: str
    # Selects patid, id, date, value, operator, unit, setting, code and `extra_columns`.
    rows_query: str
    # Selects code, codelist_id and entry_index for the codes that can occur in this table.
    codes_query: str
    activity_view: str | None = None  # the activity view that counts all of this table's rows
    code_columns: tuple[CodeColumn, ...] = (CodeColumn("code"),)  # in order of preference
    # Additional columns that `code_columns` and `record_key_sql` may use.
    extra_columns: tuple[str, ...] = ()
    # A SQL expression that is equal for all rows of one record, if a record can have several.
    record_key_sql: str | None = None


class RecordSource(ABC):
    """A source of raw patient records, copied to Parquet and then read by range of patient ids."""

    schemas: Mapping[str, pa.Schema]  # of the scanned tables, each with a patid
    person_table: str  # the table with one row per person
    unit_names: Mapping[int, str]  # by unit id; ids with the same name are the same unit
    # Whether different unit ids always mean different units. CPRD has an id for each spelling.
    has_distinct_unit_ids = False

    def __init__(self, config: ExtractionConfig, errors: list[str], parts: Collection[str]) -> None:
        """Store the settings, the `errors` from listing the source, and the names of its `parts`.

        A part is a file or table that can be copied to Parquet independently of the others.
        """
        self.config = config
        self.errors = errors
        self.parts = list(parts)

    @abstractmethod
    def validate_sample(
        self, study: CohortConfig, database: Database, codelist_ids: dict[str, int]
    ) -> tuple[list[str], list[str]]:
        """Check a sample of the records, and return (errors, notes).

        `database` must contain the table `codes`, which lists the codes of each codelist.
        """

    @abstractmethod
    def scan_parts(self, parts: Collection[str], directory: Path, threads: int = 1) -> None:
        """Copy the files or tables named in `parts` to Parquet files sorted by patient id."""

    @abstractmethod
    def open_vocabulary(self, database: Database) -> Vocabulary:
        """Return the source's code dictionaries, which are loaded into `database` on demand."""

    @abstractmethod
    def load_lookups(
        self, database: Database, codelist_ids: dict[str, int], counts: RowCounts
    ) -> None:
        """Load the tables that are not per patient, such as practices or concepts, once per job."""

    def check_scans(self, database: Database, scan_directories: list[Path]) -> None:  # noqa: B027
        """Run the data checks that need all patients at once. By default there are none.

        `scan_directories` contain the Parquet copies of the raw tables, and `database` has a view
        `all_<table>` of each. An override raises InputError if the data are unusable.
        """

    @abstractmethod
    def load_patient_range(self, database: Database, counts: RowCounts) -> None:
        """Create the person-level tables for the batch of patients that is being extracted.

        The input is a view of each raw table, restricted to those patients. The outputs are:

        - `persons`: person (a 0-based index in patid order), patid, sex, birth, earliest_record,
          death, region, imd (deprivation), and any columns that eligibility criteria use;
        - `periods` of registration: person, start, stop (NULL if ongoing);
        - `stated_ethnicity`, from demographic data: patid, ethnicity.

        Row counts for the data quality report are added to `counts`.
        """

    @abstractmethod
    def count_quality_issues(
        self, database: Database, issue_counts: ValueCounts[QualityIssue]
    ) -> None:
        """Add to `issue_counts` the rows with unrecognised or ignored values.

        Only the current batch of patients is counted, so call `load_patient_range` first.
        """

    @abstractmethod
    def list_record_tables(self) -> list[RecordTable]:
        """Return the SQL specification of each table of coded records."""

    @abstractmethod
    def build_flow_steps(self) -> tuple[FlowSteps, FlowSteps]:
        """Return this source's own eligibility criteria, as two {description: SQL condition} dicts.

        The cohort flow diagram lists the first dict's criteria, then the criterion on age and
        registration that all sources share, and then the second dict's criteria.
        """

    @abstractmethod
    def build_unit_conversion(self, measurement: MeasurementSpec) -> UnitConversion:
        """Return the conversion from the source's unit ids to the unit of `measurement`."""

    @abstractmethod
    def list_ethnicity_values(self, variable: EthnicityVariable, group: EthnicGroup) -> list[str]:
        """Return the ethnicity values in the source's demographic data that belong to `group`."""
