"""The OMOP tables and columns that the extraction reads."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OmopField:
    """An OMOP column, which may be required to exist ("column") or be non-null ("values")."""

    name: str  # in the OMOP common data model
    # "checksum" and "answer" reduce free text to a hash or a class, so the text is not stored.
    type: Literal["integer", "number", "date", "text", "checksum", "answer"] = "integer"
    requirement: Literal["nothing", "column", "values"] = "nothing"


def _build_record_fields(
    table: str, prefix: str, date_column: str, **extra_fields: OmopField
) -> dict[str, OmopField]:
    """Return the fields common to all clinical tables, keyed by internal column name.

    `prefix` is the first word of the table's concept columns, such as "drug" in drug_concept_id.
    `requirement="column"` means that the column must exist, although it may have missing values.
    """
    return {
        "patid": OmopField("person_id", requirement="column"),
        "id": OmopField(f"{table}_id"),
        "date": OmopField(date_column, type="date", requirement="column"),
        "code": OmopField(f"{prefix}_concept_id", requirement="column"),
        "source_code": OmopField(f"{prefix}_source_concept_id"),
        **extra_fields,
    }


_VISIT_FIELD = OmopField("visit_occurrence_id")


def _build_result_fields(table: str, **extra_fields: OmopField) -> dict[str, OmopField]:
    """Return the fields of a table of results, such as `measurement`, by internal column name.

    A result is either a number with a unit, or a coded answer.
    """
    common_fields = _build_record_fields(
        table, prefix=table, date_column=f"{table}_date", visit=_VISIT_FIELD
    )
    return common_fields | {
        "value": OmopField("value_as_number", type="number"),
        "unit": OmopField("unit_concept_id"),
        "answer": OmopField("value_as_concept_id"),
        **extra_fields,
    }


PERSON_LEVEL_TABLES: dict[str, dict[str, OmopField]] = {
    "person": {
        "patid": OmopField("person_id", requirement="values"),
        "gender": OmopField("gender_concept_id", requirement="column"),
        "year": OmopField("year_of_birth", requirement="column"),
        "month": OmopField("month_of_birth"),
        "day": OmopField("day_of_birth"),
        "race": OmopField("race_concept_id"),
        "ethnicity": OmopField("ethnicity_concept_id"),
        "location": OmopField("location_id"),
    },
    "observation_period": {
        "patid": OmopField("person_id", requirement="values"),
        "start": OmopField("observation_period_start_date", "date", "values"),
        "stop": OmopField("observation_period_end_date", "date", "values"),
    },
    "death": {
        "patid": OmopField("person_id", requirement="column"),
        "date": OmopField("death_date", "date", "column"),
        "code": OmopField("cause_concept_id"),
        "source_code": OmopField("cause_source_concept_id"),
    },
    "visit_occurrence": {
        "patid": OmopField("person_id", requirement="column"),
        "visit": OmopField("visit_occurrence_id", requirement="column"),
        "kind": OmopField("visit_concept_id", requirement="column"),
    },
    "condition_occurrence": _build_record_fields(
        "condition_occurrence",
        "condition",
        "condition_start_date",
        visit=_VISIT_FIELD,
        status=OmopField("condition_status_concept_id"),
        type=OmopField("condition_type_concept_id"),
    ),
    "drug_exposure": _build_record_fields(
        "drug_exposure",
        "drug",
        "drug_exposure_start_date",
        stop=OmopField("drug_exposure_end_date", "date"),
        days_supply=OmopField("days_supply", "number"),
        refills=OmopField("refills", "number"),
        type=OmopField("drug_type_concept_id"),
        stated_route=OmopField("route_concept_id"),
        source_value=OmopField("drug_source_value", "checksum"),
    ),
    "measurement": _build_result_fields("measurement", comparator=OmopField("operator_concept_id")),
    "observation": _build_result_fields(
        "observation",
        qualifier=OmopField("qualifier_concept_id"),
        text_meaning=OmopField("value_as_string", "answer"),
    ),
    "procedure_occurrence": _build_record_fields(
        "procedure_occurrence",
        "procedure",
        "procedure_date",
        visit=_VISIT_FIELD,
        qualifier=OmopField("modifier_concept_id"),
    ),
}
VOCABULARY_TABLES: dict[str, dict[str, OmopField]] = {
    "concept": {
        "code": OmopField("concept_id", requirement="values"),
        "term": OmopField("concept_name", "text", "column"),
        "domain": OmopField("domain_id", "text", "column"),
        "vocabulary": OmopField("vocabulary_id", "text", "column"),
        "concept_code": OmopField("concept_code", "text", "column"),
    },
    "concept_relationship": {
        "source": OmopField("concept_id_1", requirement="values"),
        "target": OmopField("concept_id_2", requirement="values"),
        "relation": OmopField("relationship_id", "text", "column"),
        "invalid": OmopField("invalid_reason", "text"),
    },
    "concept_ancestor": {
        "ancestor": OmopField("ancestor_concept_id", requirement="values"),
        "descendant": OmopField("descendant_concept_id", requirement="values"),
    },
}
LOOKUP_TABLES = VOCABULARY_TABLES | {
    "location": {
        "location": OmopField("location_id", requirement="values"),
        **{column: OmopField(column, "text") for column in ("state", "county", "city")},
    }
}
FIELDS_BY_TABLE = PERSON_LEVEL_TABLES | LOOKUP_TABLES
REQUIRED_TABLES = ("person", "observation_period")

# Unused OMOP tables whose names contain the name of a required table.
IGNORED_TABLES = (
    "concept_class",
    "concept_synonym",
    "concept_recommended",
    "source_to_concept_map",
)
