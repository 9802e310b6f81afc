"""Checks of the settings and data, made before a sequence of risk models is compared."""

from chariot.analyses.preflight import check_development_data, list_misspelling_errors
from chariot.cohort.patients import Cohort
from chariot.cohort.split import split_patients
from chariot.stats.formula.formula import parse_formula
from chariot.study import StudyConfig
from chariot.targets.uncertainty.comparison import compute_eligibility_mask, require_estimable
from chariot.targets.uncertainty.settings import UncertaintyConfig


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each invalid exclusion criterion or model in `uncertainty`.

    The models form a sequence, in which each `step` changes the previous model:

    - `adds` is a formula of new terms;
    - `drops` lists variables to remove;
    - `polynomials` lists variables to fit as fractional polynomials.
    """
    config = UncertaintyConfig.from_study(study)
    all_added_variables = set[str]()
    current_variables = set[str]()
    errors = list_misspelling_errors("uncertainty.excludes", config.excludes, study)
    for step in config.models:
        added_variables = set(parse_formula(step.adds).variables)
        all_added_variables |= added_variables
        current_variables = (current_variables - set(step.drops)) | added_variables
        errors += [
            f"uncertainty.models: model {step.name} lists {name} in `drops` or `polynomials`, but "
            "neither it nor an earlier model has that variable in `adds`"
            for name in (*step.drops, *step.polynomials)
            if name not in all_added_variables
        ]
        column = study.columns.get(step.random_intercept or "")
        if column and (not column.levels or column.name in current_variables):
            errors.append(
                f"uncertainty.models: random_intercept {column.name} must be a categorical "
                "predictor that is not also a fixed effect in the model"
            )
    return errors


def validate_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` unless risks are estimable in the eligible development and test sets."""
    check_development_data(cohort, study, group)
    is_eligible = compute_eligibility_mask(cohort.patients, study)
    development_mask = split_patients(cohort.patients, study).is_development
    for split_mask in (development_mask, ~development_mask):
        require_estimable(cohort.subset(is_eligible & split_mask), study, group)
