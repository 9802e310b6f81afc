"""Methods text on the patients, outcome, predictors and missing data."""

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import STATUS_LABELS, get_missing_label
from chariot.analyses.full_equation import BASELINE, INCIDENCE, UNSUPPORTED_HORIZON_NOTE
from chariot.cohort.patients import build_group_formula
from chariot.report.formatting import format_list, format_number
from chariot.report.sections import cohort
from chariot.report.specs import TableMapping
from chariot.report.templates.methods.phrases import (
    format_author_prompt,
    format_by_group,
    format_patient_and_event_counts,
    join_group_sentences,
    join_sentences,
)
from chariot.report.terminology import get_terminology
from chariot.study import StudyConfig
from chariot.study.analysis import MAX_RESAMPLE_ITERATIONS, MIN_SELF_SUFFICIENT_COUNT
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.cohort import Predictor
from chariot.study.horizons import format_horizon
from chariot.study.interventions import InterventionsConfig
from chariot.tables import concat_frames


def describe_data_source(study: StudyConfig, _: TableMapping) -> str:
    """Name the data source, prompting the author for it if the data have no description."""
    text = f"We used {study.data.title}."
    if study.data.is_synthetic:
        return f"{text} Every patient was simulated."
    return (
        text
        if study.data.description
        else join_sentences(text, format_author_prompt("name the source of the data"))
    )


def describe_eligibility(study: StudyConfig, released: TableMapping) -> str:
    """Describe the eligibility criteria, or return a placeholder for the author to complete.

    The criteria are known only if the cohort was extracted from health records, in which case the
    result tables (`released`) include a cohort flow table.
    """
    if schemas.COHORT_FLOW in released:
        return cohort.describe_population(study.extraction)
    return format_author_prompt(
        f"say who was eligible, between which dates, and {get_terminology(released).time_origin}"
    )


def describe_cohort(study: StudyConfig, released: TableMapping) -> str:
    """Describe the numbers of patients and events, and the median follow-up, by patient group."""
    overall_rows = released[schemas.INCIDENCE].query(f"by == '{schemas.OVERALL}'")
    # These rows summarise follow-up time, with one row for each patient group (such as women).
    medians = cohort.select_total_rows(released[schemas.CHARACTERISTICS]).dropna(
        subset="centile_50"
    )
    sentence_start = "The complete cases were" if _uses_complete_cases(study) else "The cohort had"
    terminology = get_terminology(released)
    counts_text = format_patient_and_event_counts(overall_rows)
    text = f"{sentence_start} {counts_text}{terminology.over_follow_up}."
    # Omit the medians if disclosure control has suppressed any of them.
    if not terminology.has_follow_up or len(medians) < len(overall_rows):
        return text
    median_text = format_by_group(
        {row.group: _format_duration(row.centile_50) for row in medians.itertuples()}
    )
    return f"{text} The median time to an event or censoring was {median_text}."


def _format_duration(years: float) -> str:
    """Format an estimated duration in years, or in days if it is under a year."""
    if years < 1:
        return f"{format_number(round(years * DAYS_PER_YEAR))} days"
    return f"{format_number(years)} years"


def describe_outcome(study: StudyConfig, released: TableMapping) -> str:
    """Describe the outcome, prompting the author for whatever the configuration does not define."""
    # Only a cohort extracted from health records has a flow table and an outcome definition.
    if schemas.COHORT_FLOW in released:
        return cohort.describe_outcome(study.extraction)
    # The user has changed the outcome's name from its default.
    if study.interventions.outcome != InterventionsConfig().outcome:
        return join_sentences(
            f"The outcome was {study.interventions.outcome}.",
            format_author_prompt("say how it was established"),
        )
    return format_author_prompt(
        "name the outcome (interventions.outcome sets it), and say how it was established"
    )


def describe_competing_events(_: StudyConfig, released: TableMapping) -> str:
    """State whether the data have competing events, and how any were handled.

    The first variable in the table of baseline characteristics is the event status. It has all the
    `STATUS_LABELS` (censored, event, other death) only if the data record competing events.
    """
    terminology = get_terminology(released)
    table = released[schemas.CHARACTERISTICS]
    status_levels = table.loc[table["variable"] == table["variable"].iloc[0], "level"]
    if terminology.has_follow_up and status_levels.nunique() < len(STATUS_LABELS):
        return "The data marked no competing event."
    return terminology.competing_event_method


def list_candidate_predictors(study: StudyConfig) -> list[Predictor]:
    """Return the predictors in the model formula of any patient group (such as women or men)."""
    formula_variables = {
        name for group in study.groups for name in build_group_formula(study, group).variables
    }
    return [predictor for name, predictor in study.columns.items() if name in formula_variables]


def describe_predictors(study: StudyConfig, _: TableMapping) -> str:
    """List the candidate predictors, and any that were omitted because the data lack them."""
    # `only` is the sex to which a predictor is restricted, if any.
    labels = [
        predictor.title_with_unit + (f" ({predictor.only} patients only)" if predictor.only else "")
        for predictor in list_candidate_predictors(study)
    ]
    text = (
        f"The candidate {'predictors were' if labels[1:] else 'predictor was'} "
        f"{format_list(labels)}."
    )
    if unrecorded_titles := [study.columns[name].title for name in study.unrecorded_predictors]:
        text += (
            f" The data did not hold, and so the model left out: {'; '.join(unrecorded_titles)}."
        )
    return text


def describe_missing_values(study: StudyConfig, released: TableMapping) -> str:
    """Describe the extent of missing predictor values and how they were handled."""
    if _uses_complete_cases(study):
        return join_sentences(
            "Any patient with a missing predictor was left out.",
            format_author_prompt("say how many that was"),
        )
    rows = _select_missing_value_rows(study, released)
    # The imputation trace is a table of convergence diagnostics, so it shows that imputation ran.
    if rows.empty and schemas.IMPUTATION_TRACE not in released:
        return "No predictor was missing."
    return join_sentences(
        _describe_missing_percentages(rows, released), _describe_imputation(study, released)
    )


def is_imputed(study: StudyConfig, released: TableMapping) -> bool:
    """Return whether any predictor was imputed.

    The imputation diagnostics omit rarely observed variables, so the counts of missing values in
    the result tables (`released`) are checked too.
    """
    return (
        schemas.IMPUTATION_TRACE in released
        or not _select_missing_value_rows(study, released).empty
    )


def _uses_complete_cases(study: StudyConfig) -> bool:
    return study.imputation.method == "complete_cases"


def _select_missing_value_rows(study: StudyConfig, released: TableMapping) -> pd.DataFrame:
    """Return the rows of the characteristics table that count missing predictor values."""
    table = released[schemas.CHARACTERISTICS]
    frames = []
    for predictor in list_candidate_predictors(study):
        rows = table[table["variable"] == predictor.title_with_unit]
        is_missing_row = rows["level"] == get_missing_label(predictor)
        frames.append(rows[is_missing_row].assign(title=predictor.title))
    return pd.concat(frames)


def _describe_missing_percentages(rows: pd.DataFrame, released: TableMapping) -> str:
    """Describe the percentage of missing values for each predictor, by patient group.

    `rows` has one row per group and incomplete predictor. Its `percent` is NaN if disclosure
    control suppressed the count.
    """

    def format_missing_percent(percent: float) -> str:
        return "percentage withheld" if pd.isna(percent) else f"{percent:.1f}%"

    texts = dict.fromkeys(released[schemas.CHARACTERISTICS]["group"], "No predictor was missing.")
    for group, group_rows in rows.groupby("group"):
        percent_text = format_list(
            f"{row.title} ({format_missing_percent(row.percent)})"
            for row in group_rows.itertuples()
        )
        texts[str(group)] = f"Values were missing for {percent_text}."
    return join_group_sentences(texts)


def _describe_imputation(study: StudyConfig, released: TableMapping) -> str:
    """Describe the multiple imputation: method, iterations, outcome use and delta adjustments."""
    config = study.imputation
    shifts = [
        f"{study.columns[name].title_with_unit} by {shift:+g}"
        for name, shift in config.shift.items()
    ]
    return (
        f"{_describe_imputation_methods(study, released)} {_describe_imputation_timing(study)}"
        + (f" Imputed values were then shifted: {format_list(shifts)}." if shifts else "")
    )


def _describe_imputation_timing(study: StudyConfig) -> str:
    """State whether validation patients were imputed together with the development patients."""
    design = study.split.design
    if study.imputation.timing == "before_split":
        timing_clause = {
            "cross_validation": "once, and not again in each fold",
            "bootstrap": "once, and not again in each bootstrap sample",
            "clusters": "before any cluster was left out",
        }.get(design, "before the data were split")
        return f"This was done {timing_clause}."
    uses_smcfcs = study.imputation.method == "auto" and study.imputation.use_outcome
    return join_sentences(
        "This was done separately in the development and validation sets."
        if study.split.has_holdout
        else "For validation, the patients who were left out and the others were imputed again, "
        f"separately, with at most {MAX_RESAMPLE_ITERATIONS} iterations.",
        f"A validation set with under {MIN_SELF_SUFFICIENT_COUNT} recorded values of an incomplete "
        "variable borrowed other patients' predictors, but not their outcomes"
        + (", and was imputed by SMC-FCS." if uses_smcfcs else "."),
    )


def _describe_imputation_methods(study: StudyConfig, released: TableMapping) -> str:
    """Name the method that imputed each patient group, such as women."""
    table = released.get(schemas.IMPUTATION_METHOD)
    if table is None:
        return _describe_imputation_method(study.imputation.method, study, released)
    return join_group_sentences(
        {
            group: _describe_imputation_method(method, study, released)
            for group, method in zip(table["group"], table["method"], strict=True)
        }
    )


def _describe_imputation_method(method: str, study: StudyConfig, released: TableMapping) -> str:
    """Describe one imputation `method`, with its iterations and its use of the outcome."""
    config = study.imputation
    chain_text = f"{config.chains} chain{'s' if config.chains != 1 else ''}"
    iteration_text = f"{config.iterations} iteration{'s' if config.iterations != 1 else ''}"
    if method == "smcfcs":
        return (
            "We imputed by substantive-model-compatible fully conditional specification (SMC-FCS; "
            f"Bartlett et al. 2015), with {chain_text} of {iteration_text}. Each candidate value "
            "was weighted by the likelihood of the patient's outcome, under a model that had the "
            "risk model's predictors, non-linear terms and interactions."
        )
    matching_text = "predictive mean matching or, for categories, multinomial regression"
    method_text = "random forests" if method == "miceforest" else matching_text
    outcome_clause = f"using {get_terminology(released).imputation_outcome}"
    outcome_clause = outcome_clause if config.use_outcome else "without the outcome"
    return join_sentences(
        f"We imputed by chained equations with {method_text} ({chain_text} of {iteration_text}), "
        f"{outcome_clause}.",
        "SMC-FCS was not used, because it needs the outcome." if config.method == "smcfcs" else "",
    )


def describe_model_output(study: StudyConfig, released: TableMapping) -> str:
    """Return a sentence that states the horizons, in years, at which the model predicts risk.

    A horizon is listed only if the result tables (`released`) show that the model covers it in
    every separately modelled group of patients, such as women and men.
    """
    if not get_terminology(released).has_follow_up:
        return "The model gives the probability of the outcome."
    rows = concat_frames([released[table] for table in (BASELINE, INCIDENCE) if table in released])
    group_counts = rows.loc[rows["note"] != UNSUPPORTED_HORIZON_NOTE, "years"].value_counts()
    years = sorted(group_counts.index[group_counts == len(study.groups)])
    horizon_text = format_horizon(*years) if years else "a stated time"
    return f"The model gives the risk of the outcome within {horizon_text}."
