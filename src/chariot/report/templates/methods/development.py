"""Methods text on model fitting and the required sample size."""

from collections import defaultdict

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.functional_forms import FittedForm
from chariot.analyses.hazard_ratios import WEAK_PRIOR
from chariot.disclosure.primary import SPARSE_NOTE
from chariot.report.formatting import format_list, format_number
from chariot.report.sections.design import describe_development_patients
from chariot.report.sections.interventions import EFFECTS_TABLE, OFFSET_LAYER_LABEL
from chariot.report.sections.model import REQUIRED_SIZE_ROUNDING
from chariot.report.specs import TableMapping
from chariot.report.templates.methods.phrases import (
    format_by_group,
    format_patient_and_event_counts,
    join_group_sentences,
    join_sentences,
)
from chariot.report.terminology import get_terminology
from chariot.stats.cox.penalties import PRIOR_SD
from chariot.stats.sample_size import DEFAULT_R2_FRACTION
from chariot.study import StudyConfig
from chariot.study.horizons import format_horizon

FORM_TEMPLATES = {
    FittedForm.SPLINE: "Restricted cubic splines were used for {}.",
    FittedForm.POWERS: "Fractional polynomials were used for {}.",
    FittedForm.LOGARITHM: "Logarithms were used for {}.",
    FittedForm.LINEAR: "Linear terms were used for {}.",
    FittedForm.CATEGORY: "Categories were used for {}.",
    FittedForm.FLAG: "Yes-or-no terms were used for {}.",
    FittedForm.IN_INTERACTIONS: "The model had no main effect of {}.",
    FittedForm.LEFT_OUT: "The model left out {}.",
}

PENALTY_NAMES = {
    "ridge": "a ridge penalty",
    "lasso": "a LASSO penalty",
    "uniform": "a uniform factor",
}


def describe_development_set(study: StudyConfig, released: TableMapping) -> str:
    """Describe the development patients, with their patient and event counts."""
    years = study.model.follow_up_years
    censoring_clause = f", with follow-up censored at {format_horizon(years)}" if years else ""
    return (
        f"{describe_development_patients(study)}{censoring_clause}: "
        f"{format_patient_and_event_counts(released[schemas.SAMPLE_SIZE])}."
    )


def describe_fitting(study: StudyConfig, released: TableMapping) -> str:
    """Describe the model, and its number of parameters before and after removing terms.

    `released` has the published result tables. A separate model is fitted for each level (`group`)
    of the columns in `study.by`, such as sex.
    """
    sizes = released[schemas.SAMPLE_SIZE]
    grouping_text = format_list(study.columns[name].title for name in study.by)
    grouping_clause = f" for each level of {grouping_text}" if study.by else ""
    terminology = get_terminology(released)
    text = f"We fitted {terminology.model}{grouping_clause}, {terminology.fitting_method}."

    def format_parameter_counts(column: str) -> str:
        return format_by_group({row["group"]: str(row[column]) for _, row in sizes.iterrows()})

    formula_count_text = format_parameter_counts("parameters_in_formula")
    fitted_count_text = format_parameter_counts("parameters_fitted")
    if formula_count_text == fitted_count_text:
        return f"{text} The number of parameters was {fitted_count_text}, and no term was removed."
    return (
        f"{text} The formula had {formula_count_text} parameters. A rule that was fixed in "
        "advance removed the "
        f"terms that the data could not support, which left {fitted_count_text}."
    )


def describe_competing_model(_: StudyConfig, released: TableMapping) -> str:
    """State the size of the competing event's model, or return "" if none was fitted."""
    if schemas.COMPETING_COEFFICIENTS not in released:
        return ""
    counts = released[schemas.COMPETING_COEFFICIENTS]["group"].value_counts()
    count_text = format_by_group(
        {group: str(counts.get(group, 0)) for group in released[schemas.SAMPLE_SIZE]["group"]}
    )
    return (
        f"That is the outcome's model; the number of parameters for the competing event was "
        f"{count_text}. The two hazards were combined to give cumulative incidence."
    )


def describe_shrinkage(study: StudyConfig, released: TableMapping) -> str:
    """Describe any shrinkage, and any weak prior on coefficients with no finite estimate."""
    text = "Coefficients were not shrunk."
    if study.model.penalty:
        text = (
            f"Coefficients were shrunk by {PENALTY_NAMES[study.model.penalty]}, chosen by tenfold "
            "cross-validation, and the "
            f"{'intercept' if study.model.is_binary else 'baseline hazard'} was estimated at the "
            "shrunken values. Shrinkage biases coefficients and predicted risks, so we give no "
            "confidence intervals for them."
        )
    # A category with zero events needs the prior, so mentioning the prior could disclose that
    # count. It is therefore also mentioned if any coefficient is suppressed for few events.
    if released[schemas.COEFFICIENTS]["note"].isin([WEAK_PRIOR, SPARSE_NOTE]).any():
        text += (
            " Any coefficient with no finite estimate had a normal prior, with mean 0 and standard "
            f"deviation {PRIOR_SD:g}."
        )
    return text


def describe_functional_forms(_: StudyConfig, released: TableMapping) -> str:
    """Describe the predictors' functional forms in the model of each patient group (such as women).

    Forms that all groups share come first, followed by those specific to a group.
    """
    table = released[schemas.FITTED_FORMS]
    # Keep `detail` only for interactions, where it names the other variable.
    table = table.assign(detail=table["detail"].where(table["kind"] == FittedForm.INTERACTION, ""))
    groups = table["group"].unique()
    group_counts = table.groupby(["kind", "predictor", "detail"])["group"].transform("nunique")
    is_shared = group_counts == len(groups)
    group_sentences = [
        f"For {group} alone: {_format_form_sentences(rows)}"
        for group, rows in table[~is_shared].groupby("group", sort=False)
    ]
    return join_sentences(
        _format_form_sentences(table[is_shared & (table["group"] == groups[0])]), *group_sentences
    )


def _format_form_sentences(rows: pd.DataFrame) -> str:
    """Return one sentence for each functional form and for each interacting variable in `rows`."""
    predictors_by_form = defaultdict(list)
    for row in rows.itertuples():
        predictors_by_form[row.kind, row.detail].append(row.predictor)
    main_effects = [
        template.format(format_list(predictors_by_form[kind, ""]))
        for kind, template in FORM_TEMPLATES.items()
        if (kind, "") in predictors_by_form
    ]
    interactions = [
        f"There were interactions of {interacting_variable} with {format_list(predictors)}."
        for (kind, interacting_variable), predictors in predictors_by_form.items()
        if kind == FittedForm.INTERACTION
    ]
    return join_sentences(*main_effects, *interactions)


def describe_treatment_offsets(study: StudyConfig, released: TableMapping) -> str:
    """Describe the fixed offsets for treatment changes during follow-up, or state their absence."""
    # The results have this table only if the model has offsets for treatment changes.
    if schemas.EFFECT_SIZES not in released:
        return (
            f"No change in treatment{get_terminology(released).during_follow_up} was allowed for, "
            "so the model predicts risk under the care that these patients went on to have."
        )
    effects = released[EFFECTS_TABLE]
    # The column `layer` says where each treatment effect is applied.
    ratios = effects[effects["layer"] == OFFSET_LAYER_LABEL]
    offsets = format_list(
        f"{row.change.lower()} {format_number(row.ratio)}" for row in ratios.itertuples()
    )
    text = (
        "Changes in treatment during follow-up entered as time-varying offsets with fixed "
        f"hazard ratios ({offsets}), so the model predicts risk if treatment does not change."
    )
    # Only a cohort extracted from health records has a flow table and prescription records.
    if schemas.COHORT_FLOW in released and study.extraction.treatments:
        text += f" A prescription counted as treatment for {study.extraction.episode_days} days."
    return text


def describe_sample_size(study: StudyConfig, released: TableMapping) -> str:
    """Describe the required sample size (Riley et al. 2019), and whether it was reached.

    `released` has the published result tables. Each separately modelled group, such as women, gets
    one sentence. It gets a second if terms were removed from its formula before fitting.
    """
    model = study.model
    sizes = released[schemas.SAMPLE_SIZE]
    if model.expected_r2:
        assumption_text = f"a Cox-Snell R² of {model.expected_r2:g}"
    elif model.expected_c:
        assumption_text = f"a C of {model.expected_c:g}"
    else:
        assumption_text = f"a Cox-Snell R² of {DEFAULT_R2_FRACTION:.0%} of the largest possible"
    texts = {}
    for row in sizes.itertuples():
        texts[row.group] = _describe_size_requirement(
            row.patients, row.patients_needed, "the whole formula", study
        )
        if row.parameters_fitted != row.parameters_in_formula:
            terms_text = "the terms that were fitted"
            texts[row.group] += " " + _describe_size_requirement(
                row.patients, row.patients_needed_as_fitted, terms_text, study
            )
    return (
        "We worked out the size needed for development by the "
        f"{get_terminology(released).sample_size_criteria} of Riley et al. (2019), from a "
        f"shrinkage of {model.shrinkage:g}, the observed share of patients with an event and "
        f"{assumption_text}. {join_group_sentences(texts)}"
    )


def _describe_size_requirement(
    patient_count: float, required_count: float, terms_text: str, study: StudyConfig
) -> str:
    """Return a sentence on whether the sample size reached that required for `terms_text`.

    `terms_text` names a set of model terms, such as "the whole formula". Both counts are rounded,
    so a difference within rounding error is reported as about equal.
    """
    max_rounding_error = (study.disclosure.rounding + REQUIRED_SIZE_ROUNDING) / 2
    if abs(patient_count - required_count) < max_rounding_error:
        verdict = "about equalled"
    else:
        verdict = "met" if patient_count > required_count else "not met"
    return (
        f"For {terms_text}, the size needed was {required_count:,.0f} patients, which was "
        f"{verdict} with "
        f"{patient_count:,.0f}."
    )
