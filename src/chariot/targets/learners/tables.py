"""Schemas of the learners result tables."""

from dataclasses import replace

from chariot.analyses.schemas import (
    COEFFICIENT_SUPPRESSION_RULES,
    create_measure_schema,
    create_risk_group_schema,
)
from chariot.tables import POSITIVE_COUNT_COLUMNS, PartitionStructure, TableSchema

STRATUM_KEYS = ("group", "outcome")
LEARNER_KEYS = (*STRATUM_KEYS, "learner")
THRESHOLD_MEASURES = ("sensitivity", "specificity", "ppv", "npv", "f1")

STRATA = TableSchema(
    "strata", (*STRATUM_KEYS, "note"), ("patients", "left_out", "events", "censored")
)
TUNING = TableSchema("tuning", (*LEARNER_KEYS, "chosen"), ("events",), ("threshold",))
CLASSIFICATION = create_measure_schema("classification", "outcome", "learner")
DIFFERENCES = create_measure_schema("differences", "outcome", "learner")
_RISK_GROUPS = create_risk_group_schema("deciles", "outcome", "learner")
DECILES = replace(
    _RISK_GROUPS,
    internal=(*_RISK_GROUPS.internal, *POSITIVE_COUNT_COLUMNS),
    suppression_rules={"excluded_count": "estimates"},
)
IMPORTANCE = TableSchema(
    "importance",
    (*LEARNER_KEYS, "feature"),
    ("events",),
    ("importance",),
    suppression_rules=COEFFICIENT_SUPPRESSION_RULES,
)
PROFILES = TableSchema(
    "profiles",
    (*STRATUM_KEYS, "patients_who", "feature"),
    ("smallest_count",),
    ("mean",),
    # With the level sizes in `characteristics`, any of a variable's means can give a small count.
    # The means also give the numbers of cases and controls, and so the patients who are neither.
    suppression_rules={
        "dominant_count": "estimates",
        "level_count": "row",
        "unlabelled_count": "row",
    },
    internal=("years",),
    structure=(PartitionStructure(("patients_who",), ("smallest_count",)),),
)
FIT_TABLES = (TUNING, CLASSIFICATION, DIFFERENCES, DECILES, IMPORTANCE, PROFILES)
