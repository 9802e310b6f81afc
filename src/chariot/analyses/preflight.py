"""Checks of a study's configuration and data that run before any long job."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from chariot.analyses.development import validate_and_build_spec
from chariot.analyses.families.registry import select_estimator
from chariot.cohort.imputed import ImputedCohort, build_imputation_formula, select_analysis_rows
from chariot.cohort.inputs.histories import validate_effect_names
from chariot.cohort.patients import Cohort, build_group_formula, list_outcome_columns
from chariot.cohort.split import split_patients
from chariot.errors import InputError
from chariot.io.formats import open_source
from chariot.names import find_similar_name
from chariot.stats.formula.formula import Formula, list_formula_variables, parse_formula
from chariot.stats.imputation.mice import list_incomplete_variables
from chariot.study import StudyConfig
from chariot.study.base import to_horizon_days
from chariot.study.cohort import OutcomeConfig
from chariot.study.extraction import RECORD_SOURCES

# Raises `InputError` for whatever would stop a target's jobs on one group's patients.
DataCheck = Callable[[Cohort, StudyConfig, str], None]


def validate_model_config(study: StudyConfig) -> list[str]:
    """Return the errors in the study's formulas, treatment effect names and cluster variable.

    - If the cohort is extracted from health records, a treatment effect's name must not be a
      misspelling of an extracted treatment.
    - With leave-one-cluster-out validation, the cluster variable (`split.by`) must not be in the
      formula.
    """
    formulas = {
        "model.formula": study.model.formula,
        "imputation.auxiliary": study.imputation.auxiliary,
        "weighting.formula": study.weighting.formula or "",
    }
    errors = [
        error
        for config_key, formula in formulas.items()
        for error in validate_formula(config_key, formula, study)
    ]
    select_estimator(study)  # raises for an unknown `model.family`
    if not study.model.formula.strip():
        errors.append(
            "model.formula: give at least one predictor, or set `extends: chariot` to inherit "
            "the CHARIOT formula"
        )
    if study.is_extracted:
        errors += validate_effect_names(study, study.extraction.exposure_names)
    if study.split.design == "clusters" and study.split.by in list_formula_variables(
        study.model.formula
    ):
        errors.append(
            f"split.by: {study.split.by} cannot be in the formula, "
            "as the held-out cluster's level would have no coefficient"
        )
    return errors


def check_imputation_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if the predictors cannot be imputed, or transformed as in the formula.

    `cohort` has the patients of one separately modelled `group`, such as one sex.
    """
    formula = build_imputation_formula(study, group)
    if study.imputation.method != "complete_cases":
        # Called only for its checks that each incomplete variable can be imputed.
        list_incomplete_variables(cohort.patients, formula, study.imputation.donors)
    require_valid_values(formula, cohort.patients)


def check_development_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` now if imputing, splitting or specifying the model would fail later."""
    check_imputation_data(cohort, study, group)
    is_development = split_patients(cohort.patients, study).is_development & select_analysis_rows(
        cohort, study, group
    )
    development = ImputedCohort.from_observed(cohort.subset(is_development))
    if years := study.model.follow_up_years:
        development = development.censor_at(to_horizon_days(years))
    validate_and_build_spec(build_group_formula(study, group), development, study, group)


def list_misspelling_errors(config_key: str, names: Iterable[str], study: StudyConfig) -> list[str]:
    """Return an error for each of `names` that is not a predictor but closely resembles one.

    Unknown names are otherwise ignored, so a misspelling would go unnoticed.
    """
    return [
        f"{config_key}: {name} is not a predictor; is it {close_match}?"
        for name in names
        if name not in study.columns and (close_match := find_similar_name(name, study.columns))
    ]


def require_valid_values(formula: Formula, patients: pd.DataFrame) -> None:
    """Raise `InputError` for a value outside a term's domain, such as 0 under a logarithm."""
    for basis in formula.build_model_spec(patients).bases:
        basis.evaluate(basis.extract_values(patients[list(basis.inputs)].dropna()))


def validate_formula(config_key: str, text: str, study: StudyConfig) -> list[str]:
    """Return the errors from parsing formula `text` and building it on dummy data.

    The 100 dummy rows alternate between two values of each categorical or binary ("flag")
    predictor, and count from 0 to 99 for a continuous one. Errors are prefixed with `config_key`.
    """
    dummy_columns = {
        name: pd.Categorical(np.resize(column.levels[:2], 100), column.levels)
        if column.levels
        else np.arange(100) % (2 if column.type == "flag" else 100)
        for name, column in study.columns.items()
    }
    try:
        formula = parse_formula(text)
        if unknown_variables := [name for name in formula.variables if name not in study.columns]:
            return [f"{config_key}: not among the predictors: {', '.join(unknown_variables)}"]
        formula.build_model_spec(pd.DataFrame(dummy_columns))
    except InputError as error:
        return [f"{config_key}: {error}"]
    return []


def list_missing_outcome_errors(outcomes: Iterable[OutcomeConfig], study: StudyConfig) -> list[str]:
    """Return an error for each of `outcomes` that the study's data cannot supply.

    The cohort is either extracted from health records, or supplied as a table of patients. Such a
    table needs the patient id (`patid`), and each outcome's time and event columns.
    """
    if study.is_extracted:
        available_names = {
            None,  # the main outcome
            *RECORD_SOURCES,  # the main outcome according to one source, such as hospital records
            *(outcome.name for outcome in study.extraction.further_outcomes),
        }
        missing_names = [
            outcome.name for outcome in outcomes if outcome.name not in available_names
        ]
        return [
            f"the outcome {name} is not among extraction.further_outcomes" for name in missing_names
        ]
    if not (study.data.patients and study.data.patients.exists()):
        return []  # generated or in-memory tables are checked when an outcome is selected
    required_columns = [
        "patid",
        *(name for outcome in outcomes for name in list_outcome_columns(outcome.name)),
    ]
    source = open_source(
        study.data.patients, required_columns, name="", column_mapping=study.data.columns
    )
    return source.list_missing_column_errors(required_columns)
