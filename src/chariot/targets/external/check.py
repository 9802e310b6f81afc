"""Preflight checks of the configuration and data for external validation."""

from chariot.analyses.preflight import check_imputation_data
from chariot.cohort.patients import Cohort
from chariot.errors import InputError
from chariot.models.loading import load_external_model
from chariot.study import StudyConfig
from chariot.targets.external.inputs import find_fit_directory, load_development_patients
from chariot.validation.external import check_overlap, validate_model_compatibility


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each problem with the `external` settings or the saved model."""
    config = study.external
    if config.model is None:
        return [
            "external.model: required; set it to the path of a model.json, or to a score's name"
        ]
    try:
        model = load_external_model(study)
    except InputError as error:
        return [f"external.model: {error}"]
    errors = validate_model_compatibility(model, study)
    # `is_extracted` means that the cohort is built from raw health records.
    if study.is_extracted and not (config.study_start and config.study_end):
        errors.append(
            "external.study_start and external.study_end: set both; the development study's dates "
            "would exclude the later follow-up in a newer data extract"
        )
    if config.development_patients and not all(
        find_fit_directory(config, equation) for equation in model.equations.values()
    ):
        errors.append(
            f"external.development_patients: {config.development_fit_directory} contains no fit "
            "of external.model; set it to the output of the run that developed the model"
        )
    if config.compare_with and not (config.compare_with / "tables").is_dir():
        errors.append(
            f"external.compare_with: {config.compare_with} has no `tables` subdirectory; "
            "set it to the release directory of an earlier run"
        )
    return errors


def can_check_data(study: StudyConfig) -> bool:
    """Return whether the saved model loads. It determines which columns the data must have."""
    if study.external.model is None:
        return False
    try:
        load_external_model(study)
    except InputError:
        return False
    return True


def validate_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if `cohort` cannot be imputed, or has too few events for validation.

    `group` names the patients in `cohort`, such as women.
    """
    check_imputation_data(cohort, study, group)
    model = load_external_model(study)
    development_patients = load_development_patients(model, study, group)
    # This raises if too few events remain after excluding the model's development patients.
    check_overlap(cohort, model, study, group, development_patients)
