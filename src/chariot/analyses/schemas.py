"""Schemas of the result tables from model development and validation."""

from dataclasses import replace

import pandas as pd

from chariot.metrics import calibration, net_benefit, performance
from chariot.metrics.registry import METRIC_LABELS
from chariot.tables import (
    INTERVAL_COLUMNS,
    DependentColumns,
    DetailStructure,
    PartitionStructure,
    TableSchema,
)

CENTILES = (5, 25, 50, 75, 95)
QUARTILES = (25, 50, 75)
REFIT_CENTILES = {"lowest": 2.5, "low": 25, "median": 50, "high": 75, "highest": 97.5}
# For disclosure control, a centile is supported by the count of patients beyond it.
TAIL_SUPPRESSION_RULES: dict[str, DependentColumns] = {
    f"beyond_{c}": (f"centile_{c}",) for c in CENTILES
}
COEFFICIENT_SUPPRESSION_RULES: dict[str, DependentColumns] = {"cell_events": "estimates"}
# An interval's width discloses a level's event count, and a sparse level's by subtraction.
INTERVAL_SUPPRESSION_RULES = COEFFICIENT_SUPPRESSION_RULES | {"variance_events": ("lower", "upper")}
PAIR_COLUMNS = ("pairs_median", "pairs_low", "pairs_high")


def create_measure_schema(name: str, *labels: str, optional: bool = False) -> TableSchema:
    """Return the schema of a table of performance measures.

    Its key columns are "group" (the separately modelled patients, such as one sex) and `labels`.
    """
    return performance.PERFORMANCE_TABLE.derive_schema(name, "group", *labels, is_optional=optional)


def create_partitioned_measure_schema(
    name: str, *labels: str, totals: tuple[str, ...] = (), min_withheld_count: int = 0
) -> TableSchema:
    """Return the schema of a table of performance measures by subgroup, such as by cluster.

    `labels` are the key columns, and the last of them names the subgroup. `totals` lists any values
    of that column that mark a total row.

    The subgroups' counts add up to a published total, so a suppressed count could be found by
    subtraction. The schema declares this partition, so that disclosure control can prevent it.
    """
    # `min_disclosable_count` is the smallest other count that a row's estimate could reveal.
    partition = PartitionStructure(
        labels=labels[-1:],
        counts=("patients", "events", "min_disclosable_count"),
        totals=totals,
        min_withheld_count=min_withheld_count,
    )
    return create_measure_schema(name, *labels).add_structure(partition)


def create_risk_group_schema(name: str, *labels: str) -> TableSchema:
    """Return the schema of a table of observed and predicted risk by quantile of predicted risk.

    Its key columns are "group" (the separately modelled patients, such as one sex) and `labels`.
    """
    return calibration.CALIBRATION_GROUPS_TABLE.derive_schema(name, "group", *labels)


def create_curve_schema(name: str, *labels: str) -> TableSchema:
    """Return the schema of a table of smoothed calibration curves.

    Its key columns are "group" (the separately modelled patients, such as one sex) and `labels`.
    """
    return calibration.CALIBRATION_CURVE_TABLE.derive_schema(name, "group", *labels)


# Cell values that code reading the stored tables depends on
RECORDED = "recorded"
MISSING = "missing"
YES = "yes"
NO = "no"
MISSING_DISAMBIGUATED = "missing, with no level given"  # if a category has a level "missing"
OVERALL = "All"
BY_SOURCE = "Source"
BY_AGE = "Age"
BY_YEAR = "Year"
SOURCES = {"primary_care": "Primary care", "hospital": "Hospital", "death_record": "Death record"}
OUTCOME, EVENT = "Outcome", "event"
TOTAL = "All patients"
ALL_AGES = "All ages"
WARNING, NOT_IN_THE_DATA = "Warning", "Not in these data"
DEVELOPMENT, VALIDATION = "development", "validation"


def extract_reserved_levels(characteristics: pd.DataFrame) -> pd.Series:
    """Return the `level` column of a baseline characteristics table, with category names as NaN.

    This leaves the levels that have a special meaning: "recorded" for a continuous variable's
    summary row, "yes" and "no" for a binary variable, and "missing" for any variable. It stops a
    category that happens to be named "no" from being mistaken for a binary level.
    """
    level = characteristics["level"]
    variable = characteristics["variable"]
    is_continuous = level.isin([RECORDED, MISSING]).groupby(variable).transform("all")
    is_binary = level.isin([YES, NO, MISSING]).groupby(variable).transform("all")
    return level.where(is_continuous | is_binary | (level == MISSING))


# Extraction, if the cohort came from health records
COHORT_FLOW = TableSchema(
    "cohort_flow", ("step", "description"), ("remaining", "excluded"), is_optional=True
)
DATA_QUALITY = TableSchema("data_quality", ("table", "reason"), ("rows",), is_optional=True)
CODELISTS = TableSchema(
    "codelists", ("list", "source", "code", "term"), ("patients",), is_optional=True
)

# The cohort
CHARACTERISTICS = TableSchema(
    "characteristics",
    labels=("group", "variable", "level"),
    counts=("patients",),
    estimates=("mean", "sd", *(f"centile_{centile}" for centile in CENTILES)),
    # `excluded_count` is how many fewer patients the table has than one in another release.
    suppression_rules={
        "dominant_count": ("mean", "sd"),
        "excluded_count": "row",
        **TAIL_SUPPRESSION_RULES,
    },
)
SPLIT_CHARACTERISTICS = TableSchema(
    "split_characteristics",
    labels=("group", "part", "variable", "level"),
    counts=("patients",),
    estimates=tuple(f"centile_{centile}" for centile in QUARTILES),
    suppression_rules={f"beyond_{c}": TAIL_SUPPRESSION_RULES[f"beyond_{c}"] for c in QUARTILES},
    is_optional=True,
)
OUTSIDE_RANGE = TableSchema("outside_range", ("group", "variable", "range"), ("patients",))
INCIDENCE = TableSchema(
    "incidence",
    labels=("group", "by", "level"),
    counts=("events", "patients"),
    estimates=("person_years",),
    # The mere presence of a sparse band would show the oldest patient's age.
    suppression_rules={"patients": "row", "without_event": "estimates"},
    structure=(PartitionStructure(("level",), ("events",), totals=(OVERALL, *SOURCES.values())),),
)
IMPUTATION_METHOD = TableSchema("imputation_method", ("group", "method"), is_optional=True)
IMPUTATION_TRACE = TableSchema(
    "imputation_trace",
    labels=("group", "variable", "chain", "sweep"),
    counts=("patients",),
    estimates=("mean", "sd"),
    # Imputed values are copies of observed ones, and a mean discloses each level's count.
    suppression_rules={"dominant_count": "row", "level_count": "row"},
)
IMPUTED_VALUES = TableSchema(
    "imputed_values",
    labels=("group", "variable", "chain", "level", "value"),
    counts=("patients", "out_of"),
    suppression_rules={"dominant_count": "row", "tail_count": "row"},
    structure=(PartitionStructure(("level", "value"), ("patients",)),),
)

# The model
ESTIMAND = TableSchema(
    "estimand", ("risk_type", "outcome", "treatment", "description"), is_optional=True
)
SAMPLE_SIZE = TableSchema(
    "sample_size",
    labels=("group", "parameters_in_formula", "parameters_fitted"),
    counts=("patients", "events"),
    estimates=("patients_needed", "patients_needed_as_fitted"),
)
SIMPLIFICATIONS = TableSchema("simplifications", ("group", "change"))
FITTED_FORMS = TableSchema(
    "fitted_forms", ("group", "kind", "predictor", "detail"), is_optional=True
)
COEFFICIENTS = TableSchema(
    "coefficients",
    labels=("group", "term", "note"),
    counts=("events",),
    estimates=("estimate", "standard_error", "lower", "upper"),
    high_precision=("estimate",),
    term_columns=("term",),
    suppression_rules={
        **COEFFICIENT_SUPPRESSION_RULES,
        "variance_events": ("standard_error", "lower", "upper"),
    },
)

COMPETING_COEFFICIENTS = COEFFICIENTS.derive_schema("competing_coefficients", is_optional=True)
HAZARD_RATIOS = TableSchema(
    "hazard_ratios",
    labels=("group", "contrast", "age", "note"),
    counts=("events",),
    estimates=INTERVAL_COLUMNS,
    suppression_rules={**INTERVAL_SUPPRESSION_RULES, "tail_count": "row"},
    is_optional=True,
)
ODDS_RATIOS = HAZARD_RATIOS.derive_schema("odds_ratios", is_optional=True)
EXAMPLE = TableSchema("example", ("visit", "scenario", "label", "risk", "years"))

# Validation
RESCALING = TableSchema("rescaling", ("group", "rescaled"))
PERFORMANCE = replace(
    create_measure_schema("performance"), estimates=(*performance.ESTIMATE_COLUMNS, *PAIR_COLUMNS)
)
CALIBRATION_GROUPS = create_risk_group_schema("calibration_groups")
CALIBRATION_CURVE = create_curve_schema("calibration_curve")
PAIR_CURVES = create_curve_schema("pair_curves", "model", "imputation")
RISK_DISTRIBUTION = calibration.RISK_DISTRIBUTION_TABLE.derive_schema("risk_distribution", "group")
DECISION_CURVE = net_benefit.DECISION_CURVE_TABLE.derive_schema("decision_curve", "group")
SUBGROUP_PERFORMANCE = create_partitioned_measure_schema(
    "subgroup_performance", "subgroup", "level"
)
_SUBGROUP_DETAIL = DetailStructure(SUBGROUP_PERFORMANCE, ("group", "subgroup", "level", "years"))
SUBGROUP_GROUPS = create_risk_group_schema(
    "subgroup_calibration_groups", "subgroup", "level"
).add_structure(_SUBGROUP_DETAIL)
SUBGROUP_CURVE = create_curve_schema(
    "subgroup_calibration_curve", "subgroup", "level"
).add_structure(_SUBGROUP_DETAIL)
FURTHER_PERFORMANCE = create_measure_schema("further_performance")
DEPLOYED_PERFORMANCE = create_measure_schema("deployed_performance", "inputs")

# Predictions of net risk, validated against cumulative incidence
INCIDENCE_PERFORMANCE = replace(
    create_measure_schema("cumulative_incidence_performance", optional=True),
    suppression_rules={"min_disclosable_count": "estimates", "competing_count": "estimates"},
)
INCIDENCE_NET_BENEFIT = replace(
    DECISION_CURVE.derive_schema("cumulative_incidence_net_benefit", is_optional=True),
    suppression_rules={**DECISION_CURVE.suppression_rules, "competing_count": "row"},
)
VISIT_PERFORMANCE = create_measure_schema("visit_performance", "visit", "day", "prediction")
VISIT_GROUPS = create_risk_group_schema("visit_calibration_groups", "visit", "day", "prediction")
VISIT_CURVE = create_curve_schema("visit_calibration_curve", "visit", "day", "prediction")

DESIGN = TableSchema("design", ("design", "description"))

# Validation designs without a hold-out set
CORRECTION = TableSchema(
    "optimism_correction",
    labels=("group", "years", "measure", "samples"),
    counts=("events",),
    estimates=("apparent", "optimism", "corrected", "cross_validated"),
    measures=METRIC_LABELS,
    is_optional=True,
)
CLUSTER_MEASURES = ("harrell_c", "slope", "observed_over_expected")
# The pooled estimate, tau and total events are three equations in the withheld clusters' counts.
MIN_WITHHELD_CLUSTER_COUNT = 4
CLUSTERS = replace(
    create_partitioned_measure_schema(
        "cluster_performance", "cluster", min_withheld_count=MIN_WITHHELD_CLUSTER_COUNT
    ),
    # Suppress a small cluster's whole row, which would otherwise name it.
    suppression_rules={**performance.PERFORMANCE_TABLE.suppression_rules, "patients": "row"},
    is_optional=True,
)
POOLED_CLUSTERS = TableSchema(
    "pooled_clusters",
    labels=("group", "years", "measure", "clusters"),
    counts=("events",),
    estimates=(*INTERVAL_COLUMNS, "prediction_lower", "prediction_upper", "tau"),
    measures=METRIC_LABELS,
    is_optional=True,
    suppression_rules={"min_disclosable_count": "estimates"},
)

# Checks of the model's assumptions
ESTIMATED_EFFECTS = TableSchema(
    "estimated_effects", ("group", "effect", "assumed"), ("events",), INTERVAL_COLUMNS
)
EFFECT_SIZES = create_measure_schema("effect_sizes", "multiple")
# The weights disclose the number of patients whose treatment changed.
_CHANGES: dict[str, DependentColumns] = {"changed_count": "row"}
ROUTE_PERFORMANCE = replace(
    create_measure_schema("route_performance", "route"),
    suppression_rules={**performance.PERFORMANCE_TABLE.suppression_rules, **_CHANGES},
)
ROUTE_CURVES = replace(
    create_curve_schema("route_curves", "route"),
    suppression_rules={**calibration.CALIBRATION_CURVE_TABLE.suppression_rules, **_CHANGES},
    is_optional=True,  # the curves cannot allow for competing events
)
WEIGHTS = TableSchema(
    "weights",
    labels=("group", "from_year"),
    counts=("followed", "unchanged"),
    estimates=("mean_weight", "median_weight", "centile_99", "effective_share"),
    suppression_rules={"tail_count": ("centile_99",), **_CHANGES},
)
PROPORTIONAL_HAZARDS = TableSchema(
    "proportional_hazards",
    ("group", "term", "degrees_of_freedom"),
    ("events",),
    ("chi_squared", "p"),
    suppression_rules=COEFFICIENT_SUPPRESSION_RULES,
    term_columns=("term",),
)
OTHER_DEATHS = TableSchema(
    "other_deaths",
    labels=("group", "age", "years"),
    counts=("patients",),
    estimates=("ignoring", "allowing", "overstated_percent"),
    suppression_rules={"patients": "row", "deaths": "row"},
    is_optional=True,
)

# The bootstrap, if it has any samples
OPTIMISM = TableSchema(
    "optimism",
    labels=("group", "measure", "samples"),
    counts=("events",),
    estimates=("apparent", "optimism", "corrected"),
    measures=METRIC_LABELS,
    is_optional=True,
)
REIMPUTATION = TableSchema("imputed_samples", ("group", "samples"), is_optional=True)
INSTABILITY = TableSchema(
    "instability",
    ("group", "years", "threshold"),
    ("patients",),
    ("difference", "crossing"),
    is_optional=True,
)
INSTABILITY_BANDS = replace(
    INSTABILITY,
    name="instability_bands",
    estimates=("original", *REFIT_CENTILES, *INSTABILITY.estimates),
)

# External validation
MODEL_FACTS = TableSchema("model", ("about", "answer"))
LEFT_OUT_PREFIX = "Of those, left out: "  # followed by the reason
WITHOUT_RISK = f"{LEFT_OUT_PREFIX}the released model gives them no risk"
OVERLAP = TableSchema("overlap", ("group", "who"), ("patients",))
RECALIBRATION_SLOPE = TableSchema("recalibration_slope", ("group",), ("events",), INTERVAL_COLUMNS)
RECALIBRATION_PERFORMANCE = create_measure_schema("recalibration_performance", "model")
RECALIBRATION_CURVES = create_curve_schema("recalibration_curves", "model")
