"""Checks of the settings and data, made before the competing risks analysis starts."""

from chariot.analyses.predictor_summaries import compute_typical_values
from chariot.analyses.preflight import (
    check_imputation_data,
    list_missing_outcome_errors,
    require_valid_values,
    validate_formula,
)
from chariot.cohort.patients import Cohort, build_group_formula, require_plausible_horizons
from chariot.study import StudyConfig
from chariot.targets.competing_risks.development import MIN_EVENT_COUNT
from chariot.targets.competing_risks.selection import StabilitySelector, build_candidate_formulas
from chariot.targets.competing_risks.settings import CompetingRisksConfig


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each invalid formula, treatment or outcome in the settings."""
    config = CompetingRisksConfig.from_study(study)
    formulas = {"candidates": config.candidates or ""}
    # `always` and `never` are formulas of the terms to force into, or keep out of, the model.
    for outcome in config.resolved_outcomes:
        formulas |= {f"{outcome.title}.{key}": getattr(outcome, key) for key in ("always", "never")}
    errors = [
        message
        for key, text in formulas.items()
        for message in validate_formula(f"competing_risks.{key}", text, study)
    ]
    if not errors:
        first_group = next(iter(study.groups))  # of separately modelled patients, such as women
        for outcome in config.resolved_outcomes:
            # Raises `InputError` if a term is both forced into the model and excluded from it.
            build_candidate_formulas(study, first_group, outcome)
    binary_predictors = {
        predictor.name for predictor in study.predictors if predictor.type == "flag"
    }
    if config.treatment not in {None, *binary_predictors}:
        errors.append(
            f"competing_risks.treatment: {config.treatment} must be a predictor of type 'flag' "
            "(a binary variable)"
        )
    return errors + list_missing_outcome_errors(config.resolved_outcomes, study)


def validate_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if `cohort` cannot support imputation or variable selection.

    `group` is the name of the separately modelled population, such as `female`. For this check,
    missing values are filled with means and modes instead of being imputed.
    """
    check_imputation_data(cohort, study, group)
    imputer = compute_typical_values(
        cohort.patients, build_group_formula(study, group).variables, study
    )
    for outcome in CompetingRisksConfig.from_study(study).resolved_outcomes:
        filled_cohort = cohort.with_patients(imputer.fill_missing(cohort.patients))
        outcome_cohort = filled_cohort.with_outcome(outcome.name)
        require_plausible_horizons(outcome_cohort, study, group)
        candidate_formula, _ = build_candidate_formulas(study, group, outcome)
        require_valid_values(candidate_formula, cohort.patients)
        if outcome_cohort.event.sum() >= MIN_EVENT_COUNT:
            # Raises `InputError` if there are no candidate columns, or too many.
            StabilitySelector.from_cohort(outcome_cohort, study, group, outcome)
