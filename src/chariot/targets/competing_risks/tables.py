"""Schemas of the competing risks result tables."""

from dataclasses import replace

from chariot.analyses.schemas import (
    INTERVAL_SUPPRESSION_RULES,
    create_measure_schema,
    create_risk_group_schema,
)
from chariot.metrics.calibration import add_roc_points, merge_groups
from chariot.tables import (
    INTERVAL_COLUMNS,
    STEP_COLUMNS,
    BinStructure,
    CumulativeStructure,
    DetailStructure,
    InterpolatedStructure,
    PartitionStructure,
    TableSchema,
)

STUDY_MODEL = "This equation"
FRAMINGHAM = "Framingham recurrent CHD"
ALL_PATIENTS = "Everyone"
OUTCOME_KEYS = ("group", "outcome")

OUTCOMES = TableSchema("outcomes", (*OUTCOME_KEYS, "note"), ("patients", "events", "other_deaths"))
SELECTION = TableSchema(
    "selection",
    (*OUTCOME_KEYS, "term", "kept", "forced"),
    ("events",),
    ("share",),
    term_columns=("term",),
)
COEFFICIENTS = TableSchema(
    "coefficients",
    labels=(*OUTCOME_KEYS, "term", "knots"),
    counts=("events",),
    estimates=("coefficient", *INTERVAL_COLUMNS, "example_value"),
    high_precision=("coefficient", "example_value"),
    term_columns=("term",),
    suppression_rules={**INTERVAL_SUPPRESSION_RULES, "example_count": ("example_value",)},
)
_HAZARD_COLUMNS = ("outcome_hazard", "death_hazard", "example_risk")
BASELINE_HAZARDS = TableSchema(
    "baseline_hazards",
    labels=(*OUTCOME_KEYS, "month"),
    counts=("events",),
    estimates=_HAZARD_COLUMNS,
    high_precision=_HAZARD_COLUMNS,
    # The hazard reveals the events in all other cells, and so a sparse cell's by subtraction.
    suppression_rules={
        "cell_events": ("outcome_hazard", "example_risk"),
        "example_count": ("example_risk",),
    },
    internal=(*STEP_COLUMNS, "running_deaths", "example_ratio"),
    structure=(
        InterpolatedStructure("month", "outcome_hazard", "running_counts", truncate=True),
        InterpolatedStructure("month", "death_hazard", "running_deaths", truncate=False),
    ),
)
SCHOENFELD = TableSchema(
    "schoenfeld", (*OUTCOME_KEYS, "degrees_of_freedom"), ("events",), ("chi_squared", "p")
)
DISCRIMINATION = create_measure_schema("discrimination", "outcome", "model", "arm").add_structure(
    PartitionStructure(
        ("arm",),
        ("patients", "events", "min_disclosable_count"),
        (ALL_PATIENTS,),
        shared_by=("model",),
    )
)
_ARM_DETAIL = DetailStructure(DISCRIMINATION, (*OUTCOME_KEYS, "arm", "years"))
RISK_GROUPS = replace(
    create_risk_group_schema("risk_groups", "outcome", "arm", "model").add_structure(_ARM_DETAIL),
    # With no continuous term, a group's predicted risk is that of a whole arm or cell.
    suppression_rules={"min_disclosable_count": "estimates"},
)
ROC = TableSchema(
    "roc",
    labels=RISK_GROUPS.labels,
    counts=("events",),
    estimates=("sensitivity", "false_positive_rate"),
    internal=RISK_GROUPS.internal,
    structure=(
        _ARM_DETAIL,
        BinStructure(lambda groups, count: add_roc_points(merge_groups(groups, count))),
    ),
)
INCIDENCE_CURVES = TableSchema(
    "incidence_curves",
    labels=(*OUTCOME_KEYS, "first", "last", "year"),
    counts=("patients", "events"),
    estimates=("predicted", "observed"),
    # A risk group may coincide with an arm. `predicted` reveals the exact hazards of both causes.
    suppression_rules={
        "arm_count": "row",
        "cell_events": ("predicted",),
        "death_count": ("predicted",),
    },
    internal=STEP_COLUMNS,
    structure=(CumulativeStructure("year"),),
)
FIT_TABLES = (
    SELECTION,
    COEFFICIENTS,
    BASELINE_HAZARDS,
    SCHOENFELD,
    DISCRIMINATION,
    RISK_GROUPS,
    ROC,
    INCIDENCE_CURVES,
)
