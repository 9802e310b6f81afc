"""The registry of estimators, and model development with the one that a study selects."""

from dataclasses import replace

from chariot.analyses.families.cause_specific import CauseSpecificEstimator
from chariot.analyses.families.cox import CoxEstimator
from chariot.analyses.families.logistic import LogisticEstimator
from chariot.analyses.families.protocols import Estimator, FitResult
from chariot.analyses.predictor_summaries import compute_observed_ranges, compute_typical_values
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import build_group_formula
from chariot.errors import InputError
from chariot.study.step_configs import FitConfig

# The keys are those of `Equation.family`.
ESTIMATORS: dict[str, Estimator] = {
    "cox": CoxEstimator(),
    "logistic": LogisticEstimator(),
    "cause_specific": CauseSpecificEstimator(),
}


def select_estimator(study: FitConfig) -> Estimator:
    """Return the estimator for the settings `model.family` and `model.competing_events`."""
    family = study.model.family
    if family not in ESTIMATORS:
        raise InputError(f"model.family: {family} is not one of {', '.join(ESTIMATORS)}")
    # The value "model" means that competing events are modelled, instead of being censored.
    if family == "cox" and study.model.competing_events == "model":
        return ESTIMATORS["cause_specific"]
    return ESTIMATORS[family]


def develop_equation(imputed: ImputedCohort, study: FitConfig, group: str) -> FitResult:
    """Fit the study's model to the development data of one patient `group`, such as women.

    The equation also stores the means and modes that replace missing inputs at prediction time
    (`typical`), and the predictors' observed ranges (`spans`).
    """
    result = select_estimator(study).fit(imputed, study, group)
    patients = imputed.observed.patients
    formula_variables = build_group_formula(study, group).variables
    equation = result.equation.replace_fields(
        group=study.groups[group],
        typical=compute_typical_values(patients, formula_variables, study),
        spans=compute_observed_ranges(patients, result.equation.variables, study),
    )
    return replace(result, equation=equation)
