"""Read OMOP data through the common interface for sources of patient records."""

from collections.abc import Collection
from pathlib import Path

from chariot.errors import raise_if_errors
from chariot.extract.database import ROWS_READ, Database, RowCounts
from chariot.extract.scans import open_scan_writer
from chariot.extract.sources.base import FlowSteps, RecordSource, RecordTable
from chariot.extract.sources.omop.check import validate_export
from chariot.extract.sources.omop.concept_classification import ConceptClassifier
from chariot.extract.sources.omop.data_quality import count_quality_issues
from chariot.extract.sources.omop.events import ClinicalEvents, store_status_codes
from chariot.extract.sources.omop.export import OmopExport
from chariot.extract.sources.omop.layout import PERSON_LEVEL_TABLES
from chariot.extract.sources.omop.persons import RaceResolver, load_persons
from chariot.extract.sources.omop.reader import OmopTableReader, build_schema
from chariot.extract.sources.omop.vocabulary import OmopVocabulary, load_lookup_table
from chariot.extract.units import UnitConversion, build_omop_conversion
from chariot.extract.value_counts import QualityIssue, ValueCounts
from chariot.progress import track_row_progress
from chariot.study.extraction import ExtractionConfig
from chariot.study.step_configs import CohortConfig
from chariot.study.variables import EthnicGroup, EthnicityVariable, MeasurementSpec

EMPTY_TABLE_REASONS = {
    "death": "No death is recorded for anyone: every exit is a censoring",
    "condition_occurrence": "No condition is recorded for anyone: no diagnosis is an outcome",
}


class OmopSource(RecordSource):
    """The records of an OMOP export or database."""

    person_table = "person"
    has_distinct_unit_ids = True

    def __init__(self, config: ExtractionConfig, export: OmopExport) -> None:
        """Prepare to read the OMOP data that `export` locates.

        `export.files` is None for a database. It is {} if no data file was found, which leaves
        no tables to read.
        """
        super().__init__(config, export.errors, () if export.files == {} else PERSON_LEVEL_TABLES)
        self._reader = OmopTableReader(export)
        self.schemas = {table: build_schema(table) for table in PERSON_LEVEL_TABLES}

    def validate_sample(
        self, study: CohortConfig, database: Database, codelist_ids: dict[str, int]
    ) -> tuple[list[str], list[str]]:
        """Check the first rows of each OMOP table, and return (errors, notes)."""
        return validate_export(
            study.unrecorded_predictors, self, self._reader, self._vocabulary, codelist_ids
        )

    def scan_parts(self, parts: Collection[str], directory: Path, threads: int = 1) -> None:
        """Write the tables named in `parts` to `directory` as Parquet sorted by patient."""
        raise_if_errors(self.errors)
        with open_scan_writer(directory, self.config.memory_limit, threads) as scan_writer:
            self._reader.temporary_directory = directory
            for table in parts:
                blocks = track_row_progress(
                    self._reader.iter_blocks(table), self._reader.estimate_row_count(table), table
                )
                scan_writer.write_table(table, blocks)

    def open_vocabulary(self, database: Database) -> OmopVocabulary:
        """Return the OMOP vocabulary, and keep it for the methods that look up concepts."""
        self._vocabulary = OmopVocabulary(database, self._reader)
        return self._vocabulary

    def load_lookups(
        self, database: Database, codelist_ids: dict[str, int], counts: RowCounts
    ) -> None:
        """Load the data that are not per patient: regions, codelist concepts and unit names.

        Also build the objects that interpret concept ids, such as those for visit type and race.
        `counts` has row counts by (table, reason), and receives data quality counts.
        """
        # `regions` is empty unless the study names the location field that has the region.
        regions_query = "SELECT 0 AS location, NULL::TEXT AS region WHERE false"
        if region_field := self.config.region_field:
            load_lookup_table(database, self._reader, "location")
            regions_query = (
                f"SELECT location.location, min({region_field}) AS region FROM location GROUP BY "
                "ALL"
            )
        database.execute(f"CREATE TABLE regions AS {regions_query}")
        self._vocabulary.store_concept_codes()
        # Add codes for the answers never, former and current smoker to the smoking codelists.
        store_status_codes(database, self.config, codelist_ids)
        self.unit_names = self._vocabulary.fetch_unit_names()
        # The tables with the prefix "all_" contain every patient, not only the current batch.
        classifier = ConceptClassifier(self._vocabulary, table_prefix="all_")
        self._events = ClinicalEvents(self.config, classifier, codelist_ids)
        self._race_resolver = RaceResolver(self._vocabulary)
        # An empty table of deaths or conditions is a data quality issue that affects every person.
        for table, reason in EMPTY_TABLE_REASONS.items():
            if not counts[table, ROWS_READ]:
                counts["person", reason] += counts["person", ROWS_READ]

    def load_patient_range(self, database: Database, counts: RowCounts) -> None:
        """Create the person-level tables and clinical record views for the current patients."""
        load_persons(database, str(self._reader.export), self._events.classifier, counts)
        self._events.create_record_views(database, counts)

    def count_quality_issues(
        self, database: Database, issue_counts: ValueCounts[QualityIssue]
    ) -> None:
        """Add to `issue_counts` the OMOP rows that are ambiguous or unrecognised."""
        count_quality_issues(database, self._events, issue_counts)

    def list_record_tables(self) -> list[RecordTable]:
        """Return the SQL that reads each clinical table and matches its rows to codelists."""
        return self._events.list_record_tables()

    def build_flow_steps(self) -> tuple[FlowSteps, FlowSteps]:
        """Return the OMOP eligibility criteria, as SQL conditions by description.

        Return two mappings. In the cohort flow diagram, the first comes before the criterion on age
        and registration. The second would come after it, and is empty for OMOP.
        """
        return {
            "People in the database": "true",
            "With a year of birth": "birth IS NOT NULL",
            "With a period of observation": "window_start IS NOT NULL",
        }, {}

    def build_unit_conversion(self, measurement: MeasurementSpec) -> UnitConversion:
        """Return the conversion from OMOP unit concepts to the unit that `measurement` requires."""
        return build_omop_conversion(measurement, self.unit_names)

    def list_ethnicity_values(self, variable: EthnicityVariable, group: EthnicGroup) -> list[str]:
        """Return the race concept ids in the data, as strings, that belong to the ethnic `group`.

        `variable.levels` has all the ethnic groups, each of which lists some broad race concepts.
        A concept in the data belongs to the group that lists its nearest ancestor in the OMOP
        concept hierarchy.
        """
        listed_concepts = {concept for level in variable.levels for concept in level.race_concepts}
        nearest_ancestors = self._race_resolver.resolve_concepts(listed_concepts)
        return [
            str(concept)
            for concept, ancestor in nearest_ancestors.items()
            if ancestor in group.race_concepts
        ]
