"""Methods text on the validation. Only measures that were estimated are reported as assessed."""

from collections import defaultdict

import pandas as pd

from chariot.analyses import schemas
from chariot.metrics.performance import NOT_ESTIMABLE_PREFIX
from chariot.report.formatting import format_horizon_clause, format_list
from chariot.report.sections.design import describe_folds, get_split_column_label
from chariot.report.specs import TableMapping
from chariot.report.summary import select_horizon
from chariot.report.templates.methods.data import is_imputed
from chariot.report.templates.methods.phrases import (
    format_by_group,
    format_count,
    join_group_sentences,
    join_sentences,
)
from chariot.report.terminology import get_terminology
from chariot.study import StudyConfig
from chariot.study.horizons import format_horizon

MEASURES_BY_CATEGORY = {
    "calibration": {
        "observed_over_expected": "observed/expected",
        "intercept": "the intercept",
        "slope": "the slope",
        "ici": "the ICI",
    },
    "discrimination": {
        "wolbers_c": "Wolbers's C",
        "harrell_c": "Harrell's C",
        "uno_c": "Uno's C",
        "auc": "the AUC",
    },
    "overall accuracy": {"scaled_brier": "the scaled Brier score"},
}
MEASURE_NAMES = {
    key: name for measures in MEASURES_BY_CATEGORY.values() for key, name in measures.items()
}
OVERFITTING_TEXT = (
    "Confidence intervals for overall measures and net benefit were widened by the square root of "
    "1 plus the relative overfitting rate, because the folds' models are not independent."
)


def describe_design(study: StudyConfig, released: TableMapping) -> str:
    """Describe the validation design: a split, cross-validation, the bootstrap or clusters."""
    if study.split.design == "cross_validation":
        return (
            f"We validated the model by {describe_folds(study)}, repeating in each fold "
            f"{_list_repeated_steps(study, released)}. {OVERFITTING_TEXT}"
        )
    if study.split.design == "bootstrap":
        return _describe_bootstrap(study, released)
    if study.split.design != "clusters":
        qualifier = "remaining" if study.split.design == "random" else "later"
        return f"The model was validated in the {qualifier} patients."
    return (
        f"For validation we left out each level of {get_split_column_label(study)} in turn, "
        "developed the model again on the rest, and put together the risks of those left out "
        f"(internal-external cross-validation). {OVERFITTING_TEXT}"
    )


def _describe_bootstrap(study: StudyConfig, released: TableMapping) -> str:
    """Describe the bootstrap optimism correction: the number of samples and the steps repeated."""
    # `released` has the result tables. `CORRECTION` is the table of optimism-corrected measures.
    if schemas.CORRECTION not in released:
        return "No measure could be corrected for optimism by the bootstrap."
    min_sample_count, max_sample_count = released[schemas.CORRECTION]["samples"].agg(["min", "max"])
    sample_count_text = (
        f"{min_sample_count:,} to {max_sample_count:,}"
        if min_sample_count < max_sample_count
        else f"{max_sample_count:,}"
    )
    is_imputed_once = is_imputed(study, released) and study.imputation.timing == "before_split"
    imputation_clause = " of the first imputation" if is_imputed_once else ""
    return (
        f"For validation we corrected the overall measures for optimism with {sample_count_text} "
        f"bootstrap samples{imputation_clause}, repeating in each "
        f"{_list_repeated_steps(study, released)}. Calibration plots, net benefit and any "
        f"subgroups came from {describe_folds(study)}. {OVERFITTING_TEXT} Each corrected "
        "measure's interval was extended to contain its cross-validated interval."
    )


def _list_repeated_steps(study: StudyConfig, released: TableMapping) -> str:
    """Name the steps of model development that each fold or bootstrap sample repeats."""
    imputes_again = is_imputed(study, released) and study.imputation.timing == "within_validation"
    steps = [
        *(["the imputation"] if imputes_again else []),
        "the choice of any knots that the formula does not fix",
        *(["the rule that removes terms"] if study.model.simplify else []),
        *(["the choice of the penalty"] if study.model.penalty else []),
        "the fit",
    ]
    return format_list(steps)


def describe_heterogeneity(_: StudyConfig, released: TableMapping) -> str:
    """Describe the random-effects pooling over clusters, or return "" if there are no clusters."""
    if schemas.POOLED_CLUSTERS in released:
        pooled = released[schemas.POOLED_CLUSTERS].dropna(subset="estimate")
        names = format_list(MEASURE_NAMES[key] for key in pooled["measure"].unique())
        method = ",".join(filter(None, ["by random effects", _format_table_horizons(pooled)]))
        if len(pooled):
            return (
                f"We pooled the clusters' estimates of {names} {method}. No cluster was excluded "
                "for having few events: we used binomial-normal likelihoods or, for a calibration "
                "slope, penalised quasi-likelihood."
            )
        return "The estimates pooled over clusters are withheld, as they could reveal small counts."
    return "Too few clusters had estimates to pool them." if schemas.CLUSTERS in released else ""


def describe_validation_set(_: StudyConfig, released: TableMapping) -> str:
    """Describe the numbers of validation patients and of events by each horizon.

    The counts are taken after any rescaling of event times to those expected had treatment never
    changed, so they can differ from the observed counts.
    """
    # The rows for observed risk have the counts, for each patient group and horizon.
    rows = released[schemas.PERFORMANCE].query("measure == 'observed'")
    phrases = {}
    for group, group_rows in rows.groupby("group", sort=False):
        estimated_rows = group_rows.dropna(subset="estimate")
        events = format_list(
            f"{format_count(row.events)} events{format_horizon_clause('by', row.years)}"
            for row in estimated_rows.itertuples()
        )
        phrases[str(group)] = f"{format_count(group_rows['patients'].iloc[0])} patients" + (
            f" with {events}" if len(estimated_rows) > 0 else ""
        )
    rescaling_clause = ", after event times were rescaled," if _is_rescaled(released) else ""
    return f"The validation{rescaling_clause} had {format_by_group(phrases)}."


def describe_measures(study: StudyConfig, released: TableMapping) -> str:
    """Describe the performance measures estimated at each horizon, and any not estimable."""
    rows = pd.concat([released[schemas.PERFORMANCE], released[schemas.FURTHER_PERFORMANCE]])
    rows = rows[rows["measure"].isin(list(MEASURE_NAMES))]
    estimated_rows = rows.dropna(subset="estimate")
    categories_by_horizon = defaultdict(list)
    for category, names in MEASURES_BY_CATEGORY.items():
        if len(category_rows := estimated_rows[estimated_rows["measure"].isin(list(names))]):
            names_text = format_list(
                name for key, name in names.items() if key in set(category_rows["measure"])
            )
            categories_by_horizon[_format_table_horizons(category_rows)].append(
                f"{category} ({names_text})"
            )
    if schemas.DECISION_CURVE in released:
        categories_by_horizon[_format_table_horizons(released[schemas.DECISION_CURVE])].append(
            "net benefit"
        )
    statements = [
        f"We assessed {format_list(categories)}{horizon_clause}."
        for horizon_clause, categories in categories_by_horizon.items()
    ]
    if schemas.CALIBRATION_CURVE in released:
        statements.append(
            "We drew smooth calibration curves"
            f"{_format_table_horizons(released[schemas.CALIBRATION_CURVE])}."
        )
    missing_estimate_notes = {
        str(group): _describe_missing_estimates(group_rows)
        for group, group_rows in rows.groupby("group", sort=False)
    }
    return join_sentences(
        *statements,
        describe_estimation(study, released) if categories_by_horizon else "",
        join_group_sentences(missing_estimate_notes),
    )


def _format_table_horizons(rows: pd.DataFrame) -> str:
    """Format the distinct prediction horizons in `rows`, such as ` at 5 and 10 years`."""
    return format_horizon_clause("at", *rows["years"])


def describe_estimation(study: StudyConfig, released: TableMapping) -> str:
    """Describe how the performance measures handled censoring and multiple imputation."""
    is_stratified = study.validation.censoring == "by_risk"
    is_pooled = is_imputed(study, released) and study.imputation.imputation_count > 1
    terminology = get_terminology(released)
    censoring_text = (
        "Follow-up was censored at each horizon, and censoring was estimated "
        f"{'within groups by predicted risk' if is_stratified else 'in all patients together'}."
    )
    return join_sentences(
        censoring_text if terminology.has_follow_up else "",
        terminology.observed_risk_method,
        "Results were pooled over imputations by Rubin's rules." if is_pooled else "",
    )


def _describe_missing_estimates(rows: pd.DataFrame) -> str:
    """List the performance measures in `rows` that have no estimate, by horizon and reason."""
    missing_rows = rows[rows["estimate"].isna()].fillna({"note": ""})
    statements = []
    for (years, note), note_rows in missing_rows.groupby(["years", "note"], dropna=False):
        is_all_missing = len(note_rows) == len(select_horizon(rows, years))
        names_text = (
            "any measure"
            if is_all_missing
            else format_list(MEASURE_NAMES[key] for key in note_rows["measure"])
        )
        reason = note.removeprefix(NOT_ESTIMABLE_PREFIX)
        subject = f"At {format_horizon(years)} we" if pd.notna(years) else "We"
        statements.append(
            f"{subject} could not estimate {names_text}{(f' ({reason})' if reason else '')}."
        )
    return join_sentences(*statements)


def _is_rescaled(released: TableMapping) -> bool:
    """Return whether any group's event times were rescaled to those under unchanged treatment."""
    return schemas.RESCALING in released and bool(released[schemas.RESCALING]["rescaled"].any())


def describe_rescaling(_: StudyConfig, released: TableMapping) -> str:
    """State that event times were converted to those expected had treatment never changed.

    Returns "" if they were not. A second sentence is added if the validation was repeated with
    inverse probability of censoring weights instead of rescaling.
    """
    if not _is_rescaled(released):
        return ""
    text = "Event times were first rescaled to those expected had treatment not changed."
    has_weighted_validation = schemas.ROUTE_PERFORMANCE in released
    if has_weighted_validation:
        text += " As a check, we instead censored at the first change and weighted for that."
    return text


def describe_stability(_: StudyConfig, released: TableMapping) -> str:
    """Describe the bootstrap assessment of optimism and instability, or return "" if not run."""
    if schemas.OPTIMISM not in released:
        return ""
    sample_count = released[schemas.OPTIMISM]["samples"].min()
    estimand_text = "optimism" + (
        " and the instability of individual risks" if schemas.INSTABILITY in released else ""
    )
    method = (
        "each imputed again" if schemas.REIMPUTATION in released else "with the terms held fixed"
    )
    return f"We estimated {estimand_text} from {sample_count:,} bootstrap samples, {method}."


def describe_subgroups(_: StudyConfig, released: TableMapping) -> str:
    """Name the variables used for subgroup validation, or return "" if there are none."""
    if schemas.SUBGROUP_PERFORMANCE not in released:
        return ""
    rows = released[schemas.SUBGROUP_PERFORMANCE].dropna(subset="estimate")
    if rows.empty:
        return "No subgroup had enough events to assess."
    subgroup_text = format_list(rows["subgroup"].unique())
    return (
        f"We also assessed performance by {subgroup_text}, in the subgroups that had enough events."
    )
