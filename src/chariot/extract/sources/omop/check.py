"""Preflight checks of the tables, columns and first rows of an OMOP export."""

from itertools import islice

import pyarrow as pa

from chariot.errors import InputError
from chariot.extract.database import store_table
from chariot.extract.rejected_values import RejectedValueCounter
from chariot.extract.resource_estimates import describe_resource_usage, format_approximate_count
from chariot.extract.sources.base import OPERATOR_TYPE, RecordSource
from chariot.extract.sources.omop.concept_classification import OPERATOR, ConceptClassifier
from chariot.extract.sources.omop.events import build_operator_sql
from chariot.extract.sources.omop.layout import (
    PERSON_LEVEL_TABLES,
    REQUIRED_TABLES,
    VOCABULARY_TABLES,
)
from chariot.extract.sources.omop.reader import OmopTableReader, build_schema
from chariot.extract.sources.omop.vocabulary import OmopVocabulary

MAX_FILES_SAMPLED = 20  # per table
# Lenient, because the first rows may not represent the cohort. The full run is stricter.
MAX_SAMPLE_REJECTED_PROPORTION = 0.9
MISSING_TABLE_CONSEQUENCES = {
    "death": "nobody is known to have died",
    "visit_occurrence": "no record is known to be from a hospital",
}


def validate_export(
    unrecorded_predictors: list[str],
    source: RecordSource,
    reader: OmopTableReader,
    vocabulary: OmopVocabulary,
    codelist_ids: dict[str, int],
) -> tuple[list[str], list[str]]:
    """Check the first rows of each OMOP table, and return (errors, notes).

    The rows are stored as `sample_<table>`. The notes name any absent tables and predictors, and
    estimate the data's size and the resources needed.
    """
    try:
        missing_tables = [
            table for table in PERSON_LEVEL_TABLES if table not in reader.available_tables
        ]
    except InputError as error:
        return [str(error)], []
    errors = []
    row_counts = {}
    for table in (
        *PERSON_LEVEL_TABLES,
        *VOCABULARY_TABLES,
        *(["location"] if source.config.region_field else []),
    ):
        blocks = [build_schema(table).empty_table()]
        try:
            blocks += islice(reader.iter_blocks(table, sample_only=True), MAX_FILES_SAMPLED)
            row_counts[table] = max(reader.estimate_row_count(table), sum(map(len, blocks)))
        except (InputError, OSError) as error:
            errors.append(str(error))
        store_table(vocabulary.database, f"sample_{table}", pa.concat_tables(blocks))
    errors += [
        f"{reader.export}: the table {name} is empty"
        for name in REQUIRED_TABLES
        if row_counts.get(name) == 0
    ]
    try:
        errors += _list_rejected_value_errors(source, vocabulary, codelist_ids)
    except InputError as error:
        errors.append(str(error))
    notes = [
        f"There is no table {table}, so "
        f"{MISSING_TABLE_CONSEQUENCES.get(table, 'it gives no records')}."
        for table in missing_tables
    ]
    if "death" not in missing_tables and row_counts.get("death") == 0:
        notes.append(f"The table death is empty, so {MISSING_TABLE_CONSEQUENCES['death']}.")
    if unrecorded_predictors:
        notes.append(
            f"These data do not contain {', '.join(unrecorded_predictors)}. Model development "
            "omits these predictors, and validation imputes the model's typical values."
        )
    person_count = row_counts.get("person", 0)
    record_count = sum(row_counts.get(table, 0) for table in PERSON_LEVEL_TABLES)
    notes.append(
        f"The database has about {format_approximate_count(person_count)} people, and "
        f"{format_approximate_count(record_count)} rows in use."
    )
    return errors, notes + describe_resource_usage(source.config, person_count, record_count)


def _list_rejected_value_errors(
    source: RecordSource, vocabulary: OmopVocabulary, codelist_ids: dict[str, int]
) -> list[str]:
    """Return errors for measurements whose sampled values are mostly rejected or in mixed units.

    A value is rejected if its unit is unknown, it is out of range, or it is a bound such as ">60".
    The first rows of each OMOP table must already be stored as `sample_<table>`.
    """
    source.unit_names = vocabulary.fetch_unit_names()
    # A bound has an operator, such as ">", which OMOP stores as a concept id.
    classifier = ConceptClassifier(vocabulary, table_prefix="sample_", attributes=[OPERATOR])
    operator_sql = build_operator_sql(classifier)
    # Give the sample the columns that `RejectedValueCounter` reads. `day` is only a placeholder.
    vocabulary.database.execute(f"""
        CREATE TABLE sample_values AS
        SELECT patid AS person, codelist_id, 0 AS day, value, unit,
            ({operator_sql})::{OPERATOR_TYPE} AS operator
        FROM (FROM sample_measurement UNION ALL BY NAME FROM sample_observation) AS sample_rows
        JOIN codes ON codes.code = sample_rows.code::VARCHAR""")
    counter = RejectedValueCounter(source, codelist_ids)
    counter.count_values(vocabulary.database, "sample_values")
    return counter.list_errors(MAX_SAMPLE_REJECTED_PROPORTION)
