"""The model and data that external validation starts from, and the model's development patients."""

import json
from pathlib import Path

import pandas as pd

from chariot.cohort.prepared import PreparedCohort
from chariot.models.equation import Equation
from chariot.models.families import parse_equation
from chariot.models.loading import load_external_model
from chariot.models.study_model import StudyModel
from chariot.pipeline.groups import load_group
from chariot.pipeline.step import StepInputs
from chariot.study.external import ExternalConfig
from chariot.study.step_configs import ExternalValidationConfig
from chariot.validation.external import ExternalValidation, get_group_equation
from chariot.validation.overlap import SourcePatients


def load_validated_model(config: ExternalValidationConfig, inputs: StepInputs) -> StudyModel:
    """Return the model to validate.

    This is the one passed to `chariot.validate`, or else the one that the setting `external.model`
    names.
    """
    return inputs.sources.get("model") or load_external_model(config)


def load_validation(config: ExternalValidationConfig, inputs: StepInputs) -> ExternalValidation:
    """Return the validation data of one patient group, such as women, with the model to validate.

    The patients that the model was developed on are also loaded, so that they can be excluded.
    """
    model = load_validated_model(config, inputs)
    development_patients = load_development_patients(model, config, inputs.group)
    return ExternalValidation(load_group(config, inputs), model, development_patients)


def find_fit_directory(config: ExternalConfig, model: Equation) -> Path | None:
    """Return the directory in which `model` was originally fitted, or None if there is none.

    Model development writes one subdirectory per patient group, such as women, with the fitted
    model in equation.json. Models are compared by a hash of their content.
    """
    if not config.development_fit_directory:
        return None
    for path in config.development_fit_directory.glob("*/equation.json"):
        candidate = parse_equation(json.loads(path.read_bytes()))
        if candidate.compute_digest() == model.compute_digest():
            return path.parent
    return None


def load_development_patients(
    model: StudyModel, study: ExternalValidationConfig, group: str
) -> SourcePatients | None:
    """Load the patients of the study that developed `model`, to exclude them from validation.

    Returns their ids, whether each was in the development set, and their predictor values if those
    are still on disk. Returns None if that study's output has no fit that matches the model for
    `group` (such as women).
    """
    equation = get_group_equation(model, study, group)
    if not (fit_directory := find_fit_directory(study.external, equation)):
        return None
    split = pd.read_parquet(fit_directory / "split.parquet", dtype_backend="pyarrow")
    # The cohort's data are in <output>/prepared/<group>, beside the directory of all the fits.
    prepared_directory = fit_directory.parents[1] / "prepared" / fit_directory.name
    predictors = (
        PreparedCohort.from_directory(prepared_directory).read_columns(equation.variables)
        if prepared_directory.is_dir()
        else None
    )
    return SourcePatients(split["patid"], split["development"].to_numpy(bool), predictors)
