"""Read raw CPRD Aurum files through the common interface for sources of patient records."""

from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from chariot.errors import InputError, raise_if_errors
from chariot.extract.archives import SourceFile
from chariot.extract.database import Database, RowCounts, build_in_clause, fetch_scalar
from chariot.extract.scans import open_scan_writer
from chariot.extract.sources.aurum import check
from chariot.extract.sources.aurum.completeness import FILE_PATIDS_FILE, list_completeness_errors
from chariot.extract.sources.aurum.delivery import AurumDelivery
from chariot.extract.sources.aurum.layouts import COLUMNS, PATIENT_LEVEL_TABLES
from chariot.extract.sources.aurum.lookups import AurumVocabulary, store_practices
from chariot.extract.sources.aurum.persons import load_persons
from chariot.extract.sources.aurum.reader import build_schema, read_blocks
from chariot.extract.sources.base import (
    OPERATOR_TYPE,
    SETTING_TYPE,
    VALID_DATE_RANGE,
    FlowSteps,
    RecordSource,
    RecordTable,
)
from chariot.extract.units import AURUM_UNIT_NAMES, UnitConversion, build_aurum_conversion
from chariot.extract.value_counts import QualityIssue, ValueCounts
from chariot.progress import track_progress
from chariot.study.extraction import ExtractionConfig
from chariot.study.step_configs import CohortConfig
from chariot.study.variables import EthnicGroup, EthnicityVariable, MeasurementSpec

FILE_PATIDS_SCHEMA = pa.schema({"file": pa.string(), "patid": pa.uint64()})

# With at least this many admissions, a half-year gap indicates the end of linkage coverage.
MIN_ADMISSIONS_TO_CHECK = 1000
MAX_COVERAGE_GAP_DAYS = 183


class AurumSource(RecordSource):
    """The raw primary care records from CPRD Aurum, with linked hospital and death data."""

    person_table = "patient"
    unit_names = AURUM_UNIT_NAMES

    def __init__(self, config: ExtractionConfig, delivery: AurumDelivery) -> None:
        """Index the patient-level files of `delivery`, the set of raw CPRD files, by name.

        A table may be split over several files. Each (table name, file) pair is called a part.
        """
        self._delivery = delivery
        self.schemas = {table: build_schema(table) for table in PATIENT_LEVEL_TABLES}
        self._parts = {
            delivery.get_part_name(file): (table, file) for table, file in delivery.parts
        }
        super().__init__(config, delivery.errors, self._parts)

    def validate_sample(
        self, study: CohortConfig, database: Database, codelist_ids: dict[str, int]
    ) -> tuple[list[str], list[str]]:
        """Check the first rows of the raw data files, and return (errors, notes)."""
        return check.validate_delivery(
            self.config, study.columns.get("region"), self._delivery, database
        )

    def scan_parts(self, parts: Collection[str], directory: Path, threads: int = 1) -> None:
        """Copy the raw files named in `parts` to `directory`, as Parquet sorted by patient id.

        The patient ids in each file are also saved, so that missing files can be detected later.
        """
        raise_if_errors(self.errors)
        with (
            open_scan_writer(directory, self.config.memory_limit, threads) as scan_writer,
            pq.ParquetWriter(directory / FILE_PATIDS_FILE, FILE_PATIDS_SCHEMA) as patid_writer,
        ):

            def iter_blocks(table: str, file: SourceFile) -> Iterator[pa.Table]:
                """Yield blocks of parsed rows from `file`, and save each block's patient ids."""
                for block in read_blocks(table, file, scan_writer.counts):
                    patids = block["patid"].unique().drop_null()
                    file_names = pa.repeat(self._delivery.get_part_name(file), len(patids))
                    patid_writer.write_table(
                        pa.table([file_names, patids], schema=FILE_PATIDS_SCHEMA)
                    )
                    yield block

            # Each part is a (table name, file) pair. One table may be split over several files.
            selected_parts = [part for name, part in self._parts.items() if name in parts]
            tracked_parts = track_progress(selected_parts, "Reading delivery files")
            for table, table_parts in groupby(tracked_parts, key=lambda part: part[0]):
                scan_writer.write_table(
                    table, (block for part in table_parts for block in iter_blocks(*part))
                )

    def open_vocabulary(self, database: Database) -> AurumVocabulary:
        """Return the code dictionaries, and keep them for `count_quality_issues`."""
        self._vocabulary = AurumVocabulary(database, self._delivery)
        return self._vocabulary

    def load_lookups(
        self, database: Database, codelist_ids: dict[str, int], counts: RowCounts
    ) -> None:
        """Create the table `practices`, which gives each practice's region and last data date."""
        store_practices(database, self.config, self._delivery, counts)

    def check_scans(self, database: Database, scan_directories: list[Path]) -> None:
        """Raise InputError if the hospital records end early or a raw file appears to be missing.

        `scan_directories` contain the Parquet copies of the raw files. The user can skip the check
        for missing files by setting `known_complete`.
        """
        _check_linkage_coverage(database, self.config)
        if not self.config.known_complete:
            raise_if_errors(
                list_completeness_errors(database, self.config, self._delivery, scan_directories)
            )

    def load_patient_range(self, database: Database, counts: RowCounts) -> None:
        """Create the demographic, registration and death tables for one batch of patients.

        Patients are processed in batches by range of id. `database` has the current batch's rows.
        """
        load_persons(database, self._delivery, counts)

    def count_quality_issues(
        self, database: Database, issue_counts: ValueCounts[QualityIssue]
    ) -> None:
        """Count the records whose code is in neither the dictionary nor a codelist.

        Such codes may be newer than the dictionary. Rule-based codelists are resolved through
        the dictionary, so they would miss these records.
        """
        reason = "Code is in neither the dictionary nor a codelist: matches nothing"
        for table, dictionary in self._vocabulary.loaded_tables.items():
            issue_counts.add_query(
                database,
                QualityIssue(table, reason, COLUMNS[table]["code"].headers),
                f"""SELECT patid, code AS value FROM {table} ANTI JOIN {dictionary} USING (code)
                WHERE code::VARCHAR NOT IN (SELECT code FROM codes WHERE kind = '{table}')
                    AND code IS NOT NULL""",
            )

    def list_record_tables(self) -> list[RecordTable]:
        """Return the SQL that reads the observation, prescription, hospital and death records.

        Aurum calls a prescription a drug "issue". An `activity_view` is a SQL view that measures
        health care use by counting a table's rows.
        """

        def build_rows_query(table: str, setting: str) -> str:
            """Return SQL for the rows of `table`, with the columns that all record tables share.

            `setting` is the care setting. Only observations have a numeric value and a unit.
            """
            null_value_columns = (
                ", NULL::DOUBLE AS value, NULL::BIGINT AS unit" if table != "observation" else ""
            )
            return f"""SELECT *, '{setting}'::{SETTING_TYPE} AS setting,
                NULL::{OPERATOR_TYPE} AS operator {null_value_columns} FROM {table}"""

        def build_codes_query(kind: str) -> str:
            """Return SQL for the codelists' codes of type `kind`, cast to the records' SQL type."""
            sql_type = "VARCHAR" if kind == "icd10" else "UBIGINT"
            return f"""SELECT code::{sql_type} AS code, codelist_id, entry_index
                FROM codes WHERE kind = '{kind}'"""

        deaths_query = "(SELECT DISTINCT patid, 0 AS id, date, code FROM deaths WHERE is_earliest)"
        return [
            RecordTable(
                name="observation",
                rows_query=build_rows_query("observation", setting="primary_care"),
                codes_query=build_codes_query("observation"),
                activity_view="observation_days",
            ),
            RecordTable(
                name="drugissue",
                rows_query=build_rows_query("drugissue", setting="primary_care"),
                codes_query=build_codes_query("drugissue"),
                activity_view="issues",
            ),
            RecordTable(
                name="hospital",
                rows_query=build_rows_query("hospital", setting="hospital"),
                codes_query=build_codes_query("icd10"),
            ),
            RecordTable(
                name="death_record",
                rows_query=build_rows_query(deaths_query, setting="death_record"),
                codes_query=build_codes_query("icd10"),
            ),
        ]

    def build_flow_steps(self) -> tuple[FlowSteps, FlowSteps]:
        """Return the CPRD Aurum eligibility criteria, as SQL conditions by description.

        The caller adds a criterion on age and registration, between the two returned mappings.
        "The delivery" is the set of raw files from CPRD.
        """
        is_excluded_practice = build_in_clause("pracid", self.config.excluded_practices)
        linkage_steps = {"Eligible for hospital, death and deprivation linkage": "is_linked"}
        initial_steps = {
            "Patients in the delivery": "true",
            "With a known practice, year of birth and registration date": "has_required_fields",
            "Not in an excluded (merged) practice": f"NOT {is_excluded_practice}",
            "With records of acceptable quality": "acceptable = 1",
        }
        return initial_steps, (linkage_steps if self.config.linkage else {})

    def build_unit_conversion(self, measurement: MeasurementSpec) -> UnitConversion:
        """Return the conversion from Aurum's unit ids to the unit that `measurement` requires."""
        return build_aurum_conversion(measurement)

    def list_ethnicity_values(self, variable: EthnicityVariable, group: EthnicGroup) -> list[str]:
        """Return the hospital data's labels for the ethnic `group`, in lower case.

        `variable` is unused here, but is part of the interface that all sources share.
        """
        return [value.lower() for value in group.hospital]


def _check_linkage_coverage(database: Database, config: ExtractionConfig) -> None:
    """Raise InputError if hospital records end long before the study does.

    Linked files do not state their coverage period, and follow-up beyond it would miss events.
    """
    query = f"SELECT count(*), max(date) FROM all_hospital WHERE date {VALID_DATE_RANGE}"
    admission_count, last_admission_date = database.execute(query).fetchall()[0]
    # `lcd` is the last date on which CPRD collected data from a practice.
    last_collection_date = (
        fetch_scalar(database, "SELECT max(lcd) FROM practices") or config.study_end
    )
    if (
        admission_count >= MIN_ADMISSIONS_TO_CHECK
        and (min(config.study_end, last_collection_date) - last_admission_date).days
        > MAX_COVERAGE_GAP_DAYS
    ):
        raise InputError(
            f"The hospital records end in {last_admission_date:%B %Y}, long before "
            f"extraction.study_end ({config.study_end}). Set extraction.study_end to the "
            "end of the period that the linked hospital data cover"
        )
