"""Checks of the result tables that generate the warnings at the top of a report.

docs/reference/outputs.md documents their thresholds.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from chariot.analyses import full_equation, schemas
from chariot.cohort.patients import SINGLE_GROUP_LABEL
from chariot.report.formatting import (
    format_estimate,
    format_horizon_clause,
    format_percentage,
    select_last_horizon,
    select_measures,
)
from chariot.report.sections.model import format_size_ratio
from chariot.report.summary import (
    GROUP_KEYS,
    ReportContext,
    ReportWarning,
    format_range,
    format_truncated_list,
    has_added_net_benefit,
    index_by_label,
    select_horizon,
    select_threshold_rows,
)
from chariot.report.terminology import get_terminology
from chariot.study.horizons import format_horizon
from chariot.tables import TableSchema

HIGH_MISSING_PERCENT = 20
MIN_PRECISE_EVENT_COUNT = 100
# In a very large cohort, the interval excludes 1 even for a negligible deviation.
CALIBRATION_TOLERANCE = 0.05
MISCALIBRATION_TEXT = (
    f"is {CALIBRATION_TOLERANCE:.0%} or more from 1, with an interval that excludes 1"
)
HIGH_CROSSING_PROBABILITY = 0.05
HIGH_OVERESTIMATION_PERCENT = 10
CALIBRATION_MEASURES = ("observed_over_expected", "slope")

ReportWarnings = Iterator[ReportWarning]

NET_SUFFIX = "_net"  # marks a column that was estimated with competing events censored


def format_row_details(table: pd.DataFrame, details: Sequence[str]) -> str:
    """Join one phrase per row of `table` into a shortened list, such as `Women 12%; Men 9%`.

    Each phrase in `details` is prefixed with its row's index label, such as `Women`. The label is
    omitted if it is `SINGLE_GROUP_LABEL`, which stands for all patients.
    """
    pairs = zip(table.index, details, strict=True)
    return format_truncated_list(
        detail if name == SINGLE_GROUP_LABEL else f"{name} {detail}".strip()
        for name, detail in pairs
    )


def _format_group_suffix(names: Iterable[str]) -> str:
    """Format patient groups as a suffix such as `: Women; Men`, or "" if the study has only one."""
    names_text = format_truncated_list(names)
    return "" if names_text == SINGLE_GROUP_LABEL else f": {names_text}"


def list_sample_size_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if a patient group is too small for its fitted model, or the model was simplified.

    A simplified model has fewer parameters than the formula that the user specified.
    """
    sizes = index_by_label(context[schemas.SAMPLE_SIZE])
    if len(undersized := sizes[sizes["patients"] < sizes["patients_needed_as_fitted"]]):
        size_details = [
            f"{row.patients:,.0f} of {row.patients_needed_as_fitted:,.0f} "
            f"({format_size_ratio(row.patients / row.patients_needed_as_fitted)})"
            for row in undersized.itertuples()
        ]
        yield ReportWarning(
            "Fewer development patients than the fitted model needs: "
            f"{format_row_details(undersized, size_details)}.",
            schemas.SAMPLE_SIZE,
        )
    if len(simplified := sizes[sizes["parameters_fitted"] < sizes["parameters_in_formula"]]):
        parameter_details = [
            f"from {row.parameters_in_formula} to {row.parameters_fitted} parameters"
            for row in simplified.itertuples()
        ]
        yield ReportWarning(
            "The model was cut down from its formula: "
            f"{format_row_details(simplified, parameter_details)}.",
            schemas.SIMPLIFICATIONS
            if len(context[schemas.SIMPLIFICATIONS])
            else schemas.SAMPLE_SIZE,
        )


def list_absent_result_warnings(
    context: ReportContext,
    heading: str,
    requested_table: TableSchema,
    result_table: TableSchema,
    keys: Sequence[str],
) -> ReportWarnings:
    """Warn, after `heading`, about the `keys` in `requested_table` that `result_table` lacks."""
    requested = index_by_label(context[requested_table], keys).index
    completed = index_by_label(context[result_table], keys).index
    if len(absent := requested[~requested.isin(completed)]):
        yield ReportWarning(f"{heading}: {format_truncated_list(absent)}.", requested_table)


def list_missing_coefficient_warnings(context: ReportContext, table: TableSchema) -> ReportWarnings:
    """Warn if any coefficient in `table` is not estimable, or is withheld by disclosure control."""
    if missing_count := context[table]["estimate"].isna().sum():
        yield ReportWarning(
            f"{missing_count} of the {len(context[table])} coefficients are withheld or not "
            "estimable.",
            table,
        )


def list_competing_hazard_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if a model of cumulative incidence has a reduced or withheld competing event's model."""
    if "cumulative_incidence" not in set(context[schemas.ESTIMAND]["risk_type"]):
        return
    competing_counts = context[schemas.COMPETING_COEFFICIENTS]["group"].value_counts()
    sizes = context[schemas.SAMPLE_SIZE].set_index("group")["parameters_fitted"]
    hazard_groups = context[full_equation.HAZARDS]["group"]
    is_released = sizes.index.isin(hazard_groups)
    is_reduced = competing_counts.reindex(sizes.index, fill_value=0) < sizes
    if len(groups := sizes.index[is_released & is_reduced]):
        yield ReportWarning(
            "There were too few competing events for the whole formula, so their model has fewer "
            f"terms{_format_group_suffix(groups)}.",
            schemas.SIMPLIFICATIONS,
        )
    if len(groups := sizes.index[~is_released]):
        yield ReportWarning(
            "There were too few competing events to release their hazard, so model.json and the "
            f"equation give net risk{_format_group_suffix(groups)}.",
            full_equation.BASELINE,
        )


def list_data_quality_warnings(context: ReportContext) -> ReportWarnings:
    """Warn about variables with much missing data, and about values outside a declared range."""
    characteristics = context[schemas.CHARACTERISTICS]
    missing_rows = characteristics[characteristics["level"] == schemas.MISSING]
    percents_by_variable = missing_rows.groupby("variable")["percent"] if len(missing_rows) else ()
    ranked_variables = sorted(percents_by_variable, key=lambda pair: -pair[1].fillna(0).max())
    if descriptions := [
        f"{name} {format_range(percents, '{:.0f}%')}"
        for name, percents in ranked_variables
        if percents.max() >= HIGH_MISSING_PERCENT
    ]:
        yield ReportWarning(
            f"Often missing: {format_truncated_list(descriptions)}.", schemas.CHARACTERISTICS
        )
    if len(out_of_range := context[schemas.OUTSIDE_RANGE]):
        yield ReportWarning(
            "Values outside their declared range were kept: "
            f"{format_truncated_list(out_of_range['variable'])}.",
            schemas.OUTSIDE_RANGE,
        )


def _format_horizon_phrase(context: ReportContext, years: float) -> str:
    """Return a phrase such as `at 10 years`. With no horizon, it refers to any follow-up."""
    terminology = get_terminology(context.numeric_tables)
    return (format_horizon_clause("at", years) or terminology.over_follow_up).strip()


def list_estimability_warnings(
    context: ReportContext,
    table: TableSchema,
    measures: Sequence[str],
    keys: Sequence[str] = GROUP_KEYS,
    rows: pd.DataFrame | None = None,
) -> ReportWarnings:
    """Warn if a performance measure is not estimable, is withheld, or is based on few events.

    `rows` restricts the check to a subset of `table`. The `keys` columns label the rows.
    """
    rows = index_by_label(select_measures(context[table] if rows is None else rows, measures), keys)
    missing_rows = rows[rows["estimate"].isna()]
    # Disclosure control withholds estimates that rest on very few patients. Such a row has either a
    # note that starts with "withheld", or no note and no event count. `note` is an optional column.
    notes = missing_rows.reindex(columns=["note"])["note"].fillna("").astype(str)
    is_withheld = notes.str.startswith("withheld") | (notes.eq("") & missing_rows["events"].isna())
    for reason_text, mask in (("were not estimable", ~is_withheld), ("are withheld", is_withheld)):
        if len(reason_rows := missing_rows[mask]):
            details = format_row_details(
                reason_rows,
                [_format_horizon_phrase(context, years) for years in reason_rows["years"]],
            )
            message = ": ".join(filter(None, [f"Some measures {reason_text}", details]))
            yield ReportWarning(f"{message}.", table)
    last_horizon_rows = select_last_horizon(rows).dropna(subset="estimate")
    imprecise_rows = last_horizon_rows[last_horizon_rows["events"] < MIN_PRECISE_EVENT_COUNT]
    if len(imprecise_rows):
        yield ReportWarning(
            f"Performance rests on under {MIN_PRECISE_EVENT_COUNT} events, so is "
            f"imprecise{_format_group_suffix(imprecise_rows.index)}.",
            table,
        )


def _select_miscalibrated(table: pd.DataFrame) -> pd.DataFrame:
    """Return the O/E ratios and calibration slopes that differ from 1, largest deviation first.

    The interval must exclude 1, and the deviation must be at least `CALIBRATION_TOLERANCE`.
    """
    rows = select_measures(table, CALIBRATION_MEASURES).dropna(subset="estimate")
    rows = rows.assign(gap=(rows["estimate"] - 1).abs())
    rows = rows[
        ((rows["lower"] > 1) | (rows["upper"] < 1)) & (rows["gap"] >= CALIBRATION_TOLERANCE)
    ]
    return rows.sort_values("gap", ascending=False, kind="stable")


def list_calibration_warnings(
    context: ReportContext,
    table: TableSchema,
    keys: Sequence[str] = GROUP_KEYS,
    rows: pd.DataFrame | None = None,
) -> ReportWarnings:
    """Warn if an O/E ratio or calibration slope differs significantly and materially from 1.

    There is one warning per measure, which the column `label` names. The `keys` columns identify
    each row in the message. `rows` restricts the check to a subset of `table`.
    """
    miscalibrated = index_by_label(
        _select_miscalibrated(context[table] if rows is None else rows), keys
    )
    for label, measure_rows in miscalibrated.groupby("label", sort=False):
        details = [
            f"{phrase} ({format_estimate(row.estimate)})"
            if (phrase := _format_horizon_phrase(context, row.years))
            else format_estimate(row.estimate)
            for row in measure_rows.itertuples()
        ]
        yield ReportWarning(
            f"{label} {MISCALIBRATION_TEXT}: {format_row_details(measure_rows, details)}.", table
        )


def list_subgroup_warnings(
    context: ReportContext, table: TableSchema, keys: Sequence[str], subgroup_noun: str
) -> ReportWarnings:
    """Warn with the number of subgroups whose O/E ratio differs from 1 or has no estimate.

    The `keys` columns identify a subgroup. `subgroup_noun` is the message's plural word for them.
    """
    rows = index_by_label(select_last_horizon(context[table]), keys)
    # The first calibration measure is the observed/expected (O/E) ratio.
    ratios = select_measures(rows, CALIBRATION_MEASURES[:1])
    estimated_count = ratios["estimate"].notna().sum()
    # These rows are sorted with the largest deviation from 1 first.
    if len(miscalibrated := _select_miscalibrated(ratios)):
        yield ReportWarning(
            f"In {len(miscalibrated)} of the {estimated_count} {subgroup_noun} with an estimate, "
            f"observed/expected {MISCALIBRATION_TEXT}. "
            f"Chance alone does that in up to 5%. The furthest is {miscalibrated.index[0]} "
            f"({format_estimate(miscalibrated['estimate'].iloc[0])}).",
            table,
        )
    if estimated_count < len(ratios):
        yield ReportWarning(
            f"In {len(ratios) - estimated_count} of {len(ratios)} {subgroup_noun}, calibration is "
            "not estimable or is withheld.",
            table,
        )


def list_net_benefit_warnings(context: ReportContext, years: float) -> ReportWarnings:
    """Warn if net benefit at the threshold is unavailable, or no higher than treat-all or -none."""
    rows = select_threshold_rows(context, years)
    threshold_text = (
        f"the threshold of {format_percentage(context.config['validation']['threshold'])}"
    )
    groups = select_horizon(context[schemas.PERFORMANCE], years)["group"]
    if missing_groups := [name for name in groups if name not in rows.index]:
        yield ReportWarning(
            f"No net benefit is given at {threshold_text}, as too few patients or events lie on "
            "one "
            f"side of it{_format_group_suffix(missing_groups)}. Check that validation.threshold "
            "suits this outcome.",
            schemas.DECISION_CURVE,
        )
    if len(no_benefit_rows := rows[~has_added_net_benefit(rows)]):
        yield ReportWarning(
            f"At {threshold_text}, the model does no better than treating all or none"
            f"{_format_group_suffix(no_benefit_rows.index)}.",
            schemas.DECISION_CURVE,
        )


def list_proportional_hazards_warnings(
    context: ReportContext, table: TableSchema, keys: Sequence[str] = GROUP_KEYS
) -> ReportWarnings:
    """Warn if the global test of proportional hazards has p < 0.05.

    The global test is identified as the row with the most degrees of freedom.
    """
    tests = context[table].sort_values("degrees_of_freedom", kind="stable")
    global_tests = index_by_label(tests.drop_duplicates(list(keys), keep="last").sort_index(), keys)
    if len(significant_tests := global_tests[global_tests["p"] < 0.05]):
        yield ReportWarning(
            "Hazards may not be proportional (overall p < "
            f"0.05){_format_group_suffix(significant_tests.index)}.",
            table,
        )


def list_instability_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if bootstrap refits often move predicted risks across the treatment threshold."""
    rows = index_by_label(context[schemas.INSTABILITY])
    # `crossing` is the proportion of refits that move a patient's risk across the threshold,
    # averaged over patients.
    if len(rows := rows[rows["crossing"] >= HIGH_CROSSING_PROBABILITY]):
        percentages = [f"{probability:.0%}" for probability in rows["crossing"]]
        yield ReportWarning(
            "Refitting often moves a patient across the threshold: "
            f"{format_row_details(rows, percentages)}.",
            schemas.INSTABILITY,
        )


def list_competing_event_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if net risk, which censors competing events, materially exceeds cumulative incidence."""
    rows = context[schemas.OTHER_DEATHS]
    if len(rows := rows[rows["overstated_percent"] >= HIGH_OVERESTIMATION_PERCENT]):
        age_labels = rows["age"].where(rows["age"] == schemas.ALL_AGES, "ages " + rows["age"])
        # Index each row by its patient group and age band, such as "Women, ages 70-79".
        labelled_rows = index_by_label(rows.assign(age=age_labels), ("group", "age"))
        max_bias_row = labelled_rows.sort_values("overstated_percent").iloc[-1]
        yield ReportWarning(
            "Ignoring other deaths overstates risk by up to "
            f"{max_bias_row['overstated_percent']:.0f}% "
            f"in relative terms ({max_bias_row.name}).",
            schemas.OTHER_DEATHS,
        )


def list_rescaling_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if the model adjusts for treatment changes, but a patient group has no recorded change.

    The adjustment rescales event times to those expected had treatment not changed. The column
    `rescaled` is true if this affected any patient in the group.
    """
    rows = context[schemas.RESCALING]
    if len(groups := rows.loc[~rows["rescaled"].astype(bool), "group"]):
        yield ReportWarning(
            "The model has effects for changes in treatment, but no change was recorded"
            f"{_format_group_suffix(groups)}.",
            schemas.RESCALING,
        )


def _join_net_results(incidence: pd.DataFrame, net: pd.DataFrame, key: str) -> pd.DataFrame:
    """Join the validation results for cumulative incidence with those for net risk.

    Rows are matched on patient group, horizon (`years`) and the column `key`. The columns of `net`
    get `NET_SUFFIX`. The result has the longest horizon first, and is indexed by group label.
    """
    if incidence.empty or net.empty:
        return pd.DataFrame()
    rows = incidence.merge(net, on=["group", "years", key], suffixes=("", NET_SUFFIX))
    return index_by_label(rows.sort_values("years", ascending=False, kind="stable"))


def list_unmarked_competing_event_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if predictions of cumulative incidence were validated in data with no competing event.

    Wolbers's C is estimated only if the data have competing events.
    """
    is_incidence = context[schemas.ESTIMAND]["risk_type"].eq("cumulative_incidence").any()
    if is_incidence and context[schemas.PERFORMANCE]["measure"].ne("wolbers_c").all():
        yield ReportWarning(
            "The model allows for competing events, but the validation data mark none (event 2). "
            "If any were coded as censoring, the observed risks are net risks, and are too high.",
            schemas.PERFORMANCE,
        )


def list_calibration_difference_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if allowing for competing events materially lowers the observed/expected ratio.

    Columns ending in `_net` treat competing events as censoring. The expected risk is the same
    either way, so only observed risks are compared. Each group's longest such horizon is reported.
    """
    performance = context[schemas.INCIDENCE_PERFORMANCE]
    rows = _join_net_results(performance, context[schemas.PERFORMANCE], "measure")
    if rows.empty:
        return
    observed = select_measures(rows, ["observed"])
    is_lower = observed["estimate"] <= (1 - CALIBRATION_TOLERANCE) * observed["estimate_net"]
    ratios = select_measures(rows, ["observed_over_expected"])[is_lower.to_numpy()]
    ratios = ratios.dropna(subset=["estimate", "estimate_net"]).drop_duplicates("group")
    if len(ratios):
        details = [
            f"{format_estimate(row.estimate)}, not {format_estimate(row.estimate_net)}, at "
            f"{format_horizon(row.years)}"
            for row in ratios.itertuples()
        ]
        yield ReportWarning(
            "Competing events matter here, and net risk ignores them. Against cumulative "
            f"incidence, observed/expected is: {format_row_details(ratios, details)}.",
            schemas.INCIDENCE_PERFORMANCE,
        )


def list_net_benefit_difference_warnings(context: ReportContext) -> ReportWarnings:
    """Warn if allowing for competing events changes a conclusion from the decision curve.

    Either net benefit changes sign, or the model no longer beats both treating all and treating
    none. Columns ending in `_net` are for net risk, which treats competing events as censoring.
    """
    benefits = context[schemas.INCIDENCE_NET_BENEFIT]
    rows = _join_net_results(benefits, context[schemas.DECISION_CURVE], "threshold")
    if rows.empty:
        return
    rows = rows.dropna(subset=["net_benefit", "net_benefit_net"])
    net_rows = rows.assign(net_benefit=rows["net_benefit_net"], treat_all=rows["treat_all_net"])
    has_other_sign = np.sign(rows["net_benefit"]) != np.sign(net_rows["net_benefit"])
    is_no_longer_best = has_added_net_benefit(net_rows) & ~has_added_net_benefit(rows)
    if len(rows := rows[has_other_sign | is_no_longer_best].drop_duplicates("group")):
        details = [
            f"{format_estimate(100 * row.net_benefit)}, not "
            f"{format_estimate(100 * row.net_benefit_net)}, at {format_horizon(row.years)} "
            f"(treating all: {format_estimate(100 * row.treat_all)})"
            for row in rows.itertuples()
        ]
        yield ReportWarning(
            "Allowing for competing events changes the conclusion at the threshold of "
            f"{format_percentage(rows['threshold'].iloc[0])}. Net benefit per 100 is: "
            f"{format_row_details(rows, details)}.",
            schemas.INCIDENCE_NET_BENEFIT,
        )
