"""Schemas of the uncertainty result tables."""

from dataclasses import replace

from chariot.analyses.schemas import (
    INTERVAL_SUPPRESSION_RULES,
    create_measure_schema,
    create_risk_group_schema,
)
from chariot.tables import INTERVAL_COLUMNS, PartitionStructure, TableSchema

MISSING_COLUMNS_PREFIX = "The cohort lacks"  # starts a model's notes if terms were omitted
MODELS = TableSchema("models", ("group", "model", "label", "notes"))
HAZARD_RATIOS = TableSchema(
    "model_ratios",
    ("group", "term"),
    ("events",),
    INTERVAL_COLUMNS,
    term_columns=("term",),
    suppression_rules=INTERVAL_SUPPRESSION_RULES,
)
MEASURES = create_measure_schema("measures", "model")
# Proportions give the size of the test set, and the main release gives it before exclusions.
CALIBRATION = replace(
    create_risk_group_schema("model_calibration", "model"),
    suppression_rules={"excluded_count": "estimates"},
)
RISK_RANGES = TableSchema("ranges", ("group", "band", "model"), ("patients",), ("lower", "upper"))
MEAN_INTERVALS = TableSchema("mean_intervals", ("group", "band"), ("patients",), ("lower", "upper"))
BORDERLINE_RISKS = TableSchema(
    "spread", ("group", "model", "threshold", "band"), ("patients", "out_of")
)
ALL_BELOW, ALL_ABOVE = "All below", "All above"  # values of the `origin` column
RECLASSIFICATION = TableSchema(
    "reclassification",
    labels=("group", "origin", "model"),
    counts=("patients", "crossing"),
    suppression_rules={"staying": "estimates", "excluded_count": "estimates"},
    internal=("is_above",),
    structure=(
        PartitionStructure(("origin",), ("crossing",), (ALL_BELOW, ALL_ABOVE), ("is_above",)),
    ),
)
POPULATION_RECLASSIFICATION = RECLASSIFICATION.derive_schema("population_reclassification")
# The crude trend's score equation reveals sum(year × events), and so any suppressed year's count.
TREND = TableSchema(
    "trend",
    ("group", "cohort", "adjusted_for"),
    ("events",),
    INTERVAL_COLUMNS,
    suppression_rules={"year_events": "estimates"},
)
YEARLY_RATES = TableSchema(
    "yearly_rates",
    labels=("group", "cohort", "year"),
    counts=("events",),
    estimates=("person_years",),
    structure=(PartitionStructure(("year",), ("events",)),),
)
