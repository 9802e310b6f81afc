"""Checks of the settings and data, made before the lifetime risk analysis starts."""

from dataclasses import replace

from chariot.analyses.preflight import (
    check_imputation_data,
    list_misspelling_errors,
    require_valid_values,
    validate_formula,
)
from chariot.cohort.imputed import select_analysis_rows
from chariot.cohort.patients import Cohort
from chariot.cohort.split import split_patients
from chariot.errors import InputError
from chariot.models.scenario_parsing import parse_scenario
from chariot.names import find_duplicates
from chariot.study import StudyConfig
from chariot.study.cohort import AGE
from chariot.targets.lifetime.analysis import create_empty_lifetime_model
from chariot.targets.lifetime.development import build_lifetime_formula, find_supported_ages
from chariot.targets.lifetime.settings import LifetimeConfig


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each problem with the age predictor or `lifetime` settings."""
    if not study.has_age:
        return [
            f"predictors: the lifetime model requires a continuous predictor named {AGE}, in years"
        ]
    errors = validate_formula(
        "lifetime.formula", LifetimeConfig.from_study(study).formula or "", study
    )
    # `ageing` lists the predictors that are assumed to change with age.
    errors += list_misspelling_errors(
        "lifetime.ageing", LifetimeConfig.from_study(study).ageing, study
    )
    return errors or _validate_scenarios(study)


def _validate_scenarios(study: StudyConfig) -> list[str]:
    """Return an error message for each invalid or repeated entry in `lifetime.scenarios`.

    A scenario is text that describes an intervention. Two scenarios that differ only in their start
    delay are duplicates.
    """
    model = create_empty_lifetime_model(study)
    errors = []
    labels = []
    for text in LifetimeConfig.from_study(study).scenarios or ():
        try:
            labels.append(replace(parse_scenario(text, model), delay_years=0).label)
        except InputError as error:
            errors.append(f"lifetime.scenarios: {error}")
    return errors + [
        f"lifetime.scenarios: {label} is repeated; list it once, because delayed starts are "
        "reported automatically"
        for label in find_duplicates(labels)
    ]


def validate_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if `cohort` cannot support imputation or a Cox model on the age scale.

    `group` names the subpopulation in `cohort`, such as women.
    """
    check_imputation_data(cohort, study, group)
    require_valid_values(build_lifetime_formula(study, group), cohort.patients)
    is_development = split_patients(cohort.patients, study).is_development
    is_analysed = select_analysis_rows(cohort, study, group)
    # Called only for its checks: it raises if too few patients are at risk or have events.
    find_supported_ages(cohort.subset(is_development & is_analysed), study, group)
