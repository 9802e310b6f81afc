"""Schemas of the lifetime result tables."""

from chariot.analyses.schemas import INTERVAL_SUPPRESSION_RULES, create_partitioned_measure_schema
from chariot.tables import INTERVAL_COLUMNS, TableSchema

CAUSE_LABELS = ("The outcome", "Other deaths")

ASSUMPTIONS = TableSchema("assumptions", ("assumption",))
SAMPLE_SIZES = TableSchema(
    "sizes", ("group", "youngest", "oldest"), ("patients", "events", "other_deaths")
)
HAZARD_RATIOS = TableSchema(
    "coefficients",
    labels=("group", "cause", "term", "note"),
    counts=("events",),
    estimates=INTERVAL_COLUMNS,
    term_columns=("term",),
    suppression_rules=INTERVAL_SUPPRESSION_RULES,
)
FIXED_PREDICTORS = TableSchema(
    "held_predictors", ("group", "age"), ("patients",), ("hazard_ratio",)
)
AGE_BAND_PERFORMANCE = create_partitioned_measure_schema("age_performance", "age")
RISK_BY_AGE = TableSchema(
    "risk_by_age",
    labels=("group", "from_age", "to_age"),
    counts=("patients",),
    estimates=("risk", "other_death", "years_free", "risk_if_nobody_died"),
)
YEARS_GAINED = TableSchema(
    "gains",
    labels=("group", "scenario", "from_age", "starts_at", "to_age"),
    counts=("patients",),
    estimates=("risk_without", "risk_with", "years_gained"),
    suppression_rules={"difference_count": "estimates"},
)
