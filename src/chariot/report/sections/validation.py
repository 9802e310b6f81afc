"""Report section on calibration, discrimination and net benefit, overall and by subgroup."""

import pandas as pd

from chariot.analyses import schemas
from chariot.metrics.evaluator import EvaluationOptions
from chariot.metrics.plots import plot_calibration_with_histogram
from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX, CURVE_EVENT_MULTIPLIER
from chariot.report.figures.calibration import (
    plot_calibration_panels,
    plot_decision_curves,
    plot_imputation_pair_curves,
)
from chariot.report.figures.comparison import CONCORDANCE_MEASURE, plot_concordance_by_subgroup
from chariot.report.formatting import (
    CONCORDANCE,
    create_measure_columns_view,
    create_measure_rows_view,
    format_intervals,
    format_list,
    format_percentage,
)
from chariot.report.sections.design import describe_design_caveat
from chariot.report.specs import FigureSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.summary import format_range
from chariot.study.horizons import format_horizon
from chariot.tables import INTERVAL_COLUMNS, TableSchema

PRIMARY_MEASURES = (CONCORDANCE, "slope", "observed_over_expected", "ici")


def build_calibration_specs(groups: TableSchema, curve: TableSchema) -> tuple[TableSpec, TableSpec]:
    """Return the table specifications for grouped calibration and smooth calibration curves."""
    return (
        TableSpec(
            groups,
            "Grouped calibration",
            "Observed against mean predicted risk, in groups that hold enough events.",
        ),
        TableSpec(
            curve,
            "Smooth calibration",
            "Observed risk on a grid of predicted risks, pooled over imputations.",
        ),
    )


def _describe_validation(released: TableMapping) -> str:
    """Return the validation section's introduction: the estimand, then any caveats."""
    describers = (_describe_rescaling, describe_design_caveat, _describe_missing_calibration_groups)
    return " ".join(filter(None, (describe(released) for describe in describers)))


def _describe_missing_calibration_groups(released: TableMapping) -> str:
    """Return a note on the horizons at which calibration by risk quantile is missing, or ""."""

    def list_group_horizon_pairs(table: TableSchema) -> set[tuple]:
        rows = released.get(table, pd.DataFrame())
        return set(rows.reindex(columns=["group", "years"]).dropna().itertuples(index=False))

    validated_pairs = list_group_horizon_pairs(schemas.PERFORMANCE)
    calibrated_pairs = list_group_horizon_pairs(schemas.CALIBRATION_GROUPS)
    if not (horizons := sorted({years for _, years in validated_pairs - calibrated_pairs})):
        return ""
    return (
        f"Grouped calibration is withheld or not estimable at {format_horizon(*horizons)}, so only "
        "the smooth curve is drawn there, if one is available."
    )


def _describe_rescaling(released: TableMapping) -> str:
    """Describe whether follow-up was rescaled to counterfactual times under unchanged treatment.

    Rescaling converts each event time to that expected had the patient's treatment never changed.
    The `RESCALING` result table records, for each patient group, whether this was done.
    """
    if schemas.RESCALING not in released:
        return "Predicted risks are set beside the outcomes that followed."
    is_rescaled = released[schemas.RESCALING].set_index("group")["rescaled"]
    if not is_rescaled.any():
        return (
            "Follow-up is taken as it was observed: no change in treatment was recorded, or the "
            "model has no effect for one. If patients did start treatment, a model of risk under "
            "unchanged care will seem to predict too much."
        )
    text = (
        "Each patient's follow-up is first rescaled to what it would have been had their treatment "
        "never changed. This takes the effects of such changes as known, and cannot "
        "test them."
    )
    unscaled_groups = is_rescaled.index[~is_rescaled]
    return (
        f"{text} No change was recorded in: {', '.join(unscaled_groups)}."
        if len(unscaled_groups)
        else text
    )


def _format_horizon_performance(table: pd.DataFrame) -> pd.DataFrame:
    """Format the performance measures at fixed horizons, with one column per patient group."""
    pivot_by_group = create_measure_rows_view(column_key="group")
    return pivot_by_group(table[~table["measure"].str.endswith(ALL_FOLLOW_UP_SUFFIX)])


def _format_full_follow_up_performance(table: pd.DataFrame) -> pd.DataFrame:
    """Format the performance measures that use all follow-up, with one column per patient group.

    The model from each imputation may also have been validated in every imputed dataset. If so,
    further columns give the median and central 95% range over all these (model, dataset) pairs.
    """
    table = table[table["measure"].str.endswith(ALL_FOLLOW_UP_SUFFIX)]
    if table.empty:  # a binary outcome has no follow-up
        return table
    pivot_by_group = create_measure_rows_view(column_key="group")
    pooled = pivot_by_group(table)
    if table["pairs_median"].isna().all():
        return pooled
    # Rename the median and range to the estimate and confidence limits, to format them alike.
    pair_quantiles = table.drop(columns=list(INTERVAL_COLUMNS)).rename(
        columns=dict(zip(schemas.PAIR_COLUMNS, INTERVAL_COLUMNS, strict=True))
    )
    return pooled.merge(
        pivot_by_group(pair_quantiles.assign(group=pair_quantiles["group"] + ", all pairs"))
    )


def _describe_imputation_pairs(released: TableMapping) -> str:
    """Return a note on the columns that summarise all pairs of imputed datasets, or "" if none."""
    if released[schemas.PERFORMANCE]["pairs_median"].isna().all():
        return ""
    return (
        "All pairs are each imputation's model on each imputation of the patients. Their median "
        "and central 95% show the spread between imputations, and are not a confidence interval."
    )


def _describe_imputed_subgroups(released: TableMapping) -> str:
    """Return a note that lists the subgroup variables with imputed values, or "" if none has any.

    `released` has the result tables. `IMPUTATION_TRACE` names the imputed variables, and
    `CHARACTERISTICS` (the baseline table) gives the percentage missing. The note says "few" if
    disclosure control suppressed that percentage.
    """
    required_tables = {
        schemas.SUBGROUP_PERFORMANCE,
        schemas.CHARACTERISTICS,
        schemas.IMPUTATION_TRACE,
    }
    if not required_tables <= set(released):
        return ""
    characteristics = released[schemas.CHARACTERISTICS]
    descriptions = []
    is_imputed = characteristics["variable"].isin(released[schemas.IMPUTATION_TRACE]["variable"])
    missing_rows = characteristics[is_imputed & (characteristics["level"] == schemas.MISSING)]
    # The baseline table may add a unit to a subgroup variable's title, as in "Age (years)".
    headings = missing_rows["variable"]
    for title in released[schemas.SUBGROUP_PERFORMANCE]["subgroup"].unique():
        has_exact_match = characteristics["variable"].eq(title).any()
        subgroup_rows = missing_rows[
            headings.eq(title) if has_exact_match else headings.str.startswith(f"{title} (")
        ]
        if len(subgroup_rows):
            percents = subgroup_rows["percent"]
            amount = format_range(percents, "{:.1f}%") if percents.notna().any() else "few"
            descriptions.append(f"{title} ({amount} missing)")
    if not descriptions:
        return ""
    return (
        f"Imputed where it was not recorded: {format_list(descriptions)}. So such a patient's "
        "subgroup can differ between imputations, and a subgroup's size is its smallest in any of "
        "them."
    )


VALIDATION_SECTION = SectionSpec(
    "Validation",
    _describe_validation,
    (
        TableSpec(
            schemas.RESCALING, "Rescaling", "Whether follow-up had changes in treatment to undo."
        ),
        TableSpec(
            schemas.PERFORMANCE,
            "$performance_title",
            "$performance_note Observed/expected and the slope should be near 1. ICI, E50 and E90 "
            "are the mean, median and 90th centile of the gap between observed and predicted risk. "
            "The scaled Brier score is 0 for a model with no predictors, and 1 for a perfect one.",
            view=_format_horizon_performance,
        ),
        *build_calibration_specs(schemas.CALIBRATION_GROUPS, schemas.CALIBRATION_CURVE),
        TableSpec(
            schemas.PAIR_CURVES,
            "Smooth calibration of every pair$over_follow_up",
            "One curve for each imputation's model on each imputation of the validation patients.",
        ),
        TableSpec(
            schemas.RISK_DISTRIBUTION,
            "Distribution of predicted risk",
            "Patients in each band of risk, without the highest risks.",
        ),
        FigureSpec(
            "calibration",
            "Calibration",
            "Risks are well calibrated where the curve and the points follow the dashed line. The "
            "histogram shows where most patients lie.",
            (
                schemas.CALIBRATION_GROUPS,
                schemas.CALIBRATION_CURVE,
                schemas.RISK_DISTRIBUTION,
                schemas.PERFORMANCE,
            ),
            plot_calibration_with_histogram,
            split_by=("years",),
            primary_table_count=2,
        ),
        TableSpec(
            schemas.DECISION_CURVE,
            "Net benefit",
            "Of treating those at or above each threshold, who are counted beside it.",
        ),
        FigureSpec(
            "decision_curve",
            "Decision curve",
            "Net benefit is the true positives, less the false ones weighted by the odds of the "
            "threshold. The model is useful at thresholds where it lies above both treating all "
            "and treating none.",
            (schemas.DECISION_CURVE,),
            plot_decision_curves,
            split_by=("years",),
        ),
        TableSpec(
            schemas.PERFORMANCE,
            "Performance over all follow-up",
            "These use events after the horizon too, so they cannot see an effect that wanes.",
            view=_format_full_follow_up_performance,
            build_note=_describe_imputation_pairs,
        ),
        FigureSpec(
            "pair_curves",
            "Calibration curves$over_follow_up",
            "One for each imputation's model on each imputation of the validation patients.",
            (schemas.PAIR_CURVES,),
            plot_imputation_pair_curves,
            split_by=("years",),
        ),
        FigureSpec(
            "discrimination",
            "Discrimination$over_follow_up",
            "$concordance_definition Expect it to be lower within bands of a strong predictor, "
            "which no longer helps there. The dashed line is that of all patients, and a dash "
            "marks an estimate that has too few events or patients, or is withheld to protect "
            "another.",
            (schemas.PERFORMANCE, schemas.SUBGROUP_PERFORMANCE),
            plot_concordance_by_subgroup,
            build_note=_describe_imputed_subgroups,
        ),
        TableSpec(
            schemas.SUBGROUP_PERFORMANCE,
            "Performance in subgroups",
            f"A subgroup needs {EvaluationOptions.min_event_count} events$by_horizon, "
            f"and {CURVE_EVENT_MULTIPLIER * EvaluationOptions.min_event_count} for a slope or a "
            "smooth curve. A dash marks a suppressed estimate. $last_horizon_note",
            build_note=_describe_imputed_subgroups,
            view=create_measure_columns_view(
                ("group", "subgroup", "level", "patients"),
                (*PRIMARY_MEASURES[:3], CONCORDANCE_MEASURE),
            ),
            is_collapsed=True,
        ),
        *build_calibration_specs(schemas.SUBGROUP_GROUPS, schemas.SUBGROUP_CURVE),
        FigureSpec(
            "subgroup_calibration",
            "Calibration in subgroups",
            "Each panel has its own scale, and gives the patients and observed/expected (O/E) of "
            "the table of subgroups. Where the slope is not estimable there is no curve, and the "
            "points rest on few events.",
            (schemas.SUBGROUP_PERFORMANCE, schemas.SUBGROUP_GROUPS, schemas.SUBGROUP_CURVE),
            lambda measures, groups, curve: plot_calibration_panels(
                groups, curve, measures=measures
            ),
            split_by=("group", "subgroup", "years"),
            build_note=_describe_imputed_subgroups,
        ),
    ),
)


def _format_net_benefit(table: pd.DataFrame) -> pd.DataFrame:
    """Format net benefit per 100 patients, for the model and for treating everyone."""
    benefits = 100 * table.rename(columns={"net_benefit": "estimate"})[list(INTERVAL_COLUMNS)]
    return table[["group", "years"]].assign(
        threshold=table["threshold"].map(format_percentage),
        net_benefit_per_100=format_intervals(benefits),
        treating_all=100 * table["treat_all"],
    )


def _describe_incidence_comparison(released: TableMapping) -> str:
    """Return the section's introduction.

    If the `released` tables include an optimism correction, add that this section has none.
    """
    return (
        "The model predicts net risk, so the validation above censors competing events. Here the "
        "same predictions are compared with cumulative incidence: the share of patients who have "
        "the outcome, given that a competing event can prevent it."
        + (
            " These figures are not corrected for optimism."
            if schemas.CORRECTION in released
            else ""
        )
    )


CUMULATIVE_INCIDENCE_SECTION = SectionSpec(
    "Validation against cumulative incidence",
    _describe_incidence_comparison,
    (
        TableSpec(
            schemas.INCIDENCE_PERFORMANCE,
            "Calibration against cumulative incidence",
            "Observed risk is the Aalen-Johansen estimate. Observed/expected is below 1 if the "
            "predictions overstate how often the outcome occurs.",
            view=create_measure_rows_view("group"),
        ),
        TableSpec(
            schemas.INCIDENCE_NET_BENEFIT,
            "Net benefit against cumulative incidence",
            "At the treatment threshold. A treated patient who has a competing event is a false "
            "positive. Treating none has a net benefit of 0.",
            view=_format_net_benefit,
        ),
    ),
)
