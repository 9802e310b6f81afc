"""Schemas of the published scores result tables."""

from dataclasses import replace

from chariot.analyses.schemas import (
    CHARACTERISTICS,
    COEFFICIENT_SUPPRESSION_RULES,
    create_measure_schema,
    create_risk_group_schema,
)
from chariot.metrics.calibration import merge_groups
from chariot.tables import (
    INTERVAL_COLUMNS,
    BinStructure,
    DetailStructure,
    LevelFilter,
    SubsetStructure,
    TableSchema,
)

PUBLISHED = "Published"
REFITTED = "Refitted"
STUDY_MODEL = "This study"
ALL_ELIGIBLE = "Everyone eligible"
CONCORDANCE_MEASURES = ("harrell_c", "wolbers_c")  # each score has one of them

SCORE_LIST = TableSchema(
    "score_list", ("group", "score", "population", "meant_for", "outcome", "other_deaths", "status")
)
# Drop rows with small counts entirely: their presence would disclose the longest follow-up.
FOLLOW_UP = TableSchema(
    "follow_up", ("group", "ending", "year"), ("patients",), suppression_rules={"patients": "row"}
)
_MEASURES = create_measure_schema("score_performance", "score", "outcome", "model", "population")
PERFORMANCE = replace(
    _MEASURES,
    internal=(*_MEASURES.internal, "level_filter"),
    structure=(
        SubsetStructure(("population",), ("patients", "events")),
        LevelFilter(CHARACTERISTICS, "population", "level_filter"),
        *_MEASURES.structure,
    ),
)
DIFFERENCES = create_measure_schema(
    "score_differences", "score", "outcome", "model", "population"
).add_structure(DetailStructure(PERFORMANCE, ("group", "score", "population")))


def _create_band_schema(name: str, start_label: str, end_label: str) -> TableSchema:
    """Return the schema of a table of observed and predicted risk by band of risk or of age.

    `start_label` and `end_label` name the columns that contain a band's limits. Disclosure control
    merges adjacent bands that have few events. It suppresses the risks if few validation patients
    are ineligible for the score (`excluded_count`).
    """
    key_columns = ("score", "outcome", "model", start_label, end_label)
    merge_rule = BinStructure(merge_groups, start_labels=(start_label,), end_labels=(end_label,))
    return replace(
        create_risk_group_schema(name, *key_columns),
        structure=(merge_rule,),
        suppression_rules={"excluded_count": "estimates"},
    )


RISK_BANDS = _create_band_schema("score_bands", "above", "up_to")
AGE_BANDS = _create_band_schema("score_ages", "from_age", "to_age")
COEFFICIENTS = TableSchema(
    "score_coefficients",
    labels=("group", "score", "stratum", "term", "published", "note"),
    counts=("events",),
    estimates=(*INTERVAL_COLUMNS, "p"),
    suppression_rules=COEFFICIENT_SUPPRESSION_RULES,
)
