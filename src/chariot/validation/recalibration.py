"""Recalibration of a saved model on part of a new cohort, with evaluation on the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.families.protocols import RecalibratingEstimator, RecalibrationData
from chariot.analyses.families.registry import ESTIMATORS
from chariot.analyses.group import GroupData
from chariot.cohort.patients import Cohort
from chariot.cohort.split import compute_cut_off, hash_patient_ids
from chariot.cohort.split_cut_off import round_cut_off, round_stored_cut_off
from chariot.metrics.calibration import CalibrationCurveEstimator
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.performance import MetricsEstimator
from chariot.models.equation import Equation
from chariot.models.study_model import ModelProvenance, StudyModel
from chariot.progress import track_progress
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.study.step_configs import DescriptionConfig, ExternalValidationConfig
from chariot.tables import ResultTables, TableSchema, create_empty_tables
from chariot.validation.external import ExternalValidation
from chariot.validation.predictions import compute_metric_tables
from chariot.validation.sensitivity import COMPARISON_MEASURES

MIN_EVENT_COUNT = 50
ORIGINAL_MODEL_LABEL = "As saved"
METHODS = {"level": "Level", "level_and_slope": "Level and slope"}


def recalibrate_model(validation: ExternalValidation) -> tuple[ResultTables, dict[str, Equation]]:
    """Recalibrate a saved model in part of a new cohort, and evaluate it in the rest.

    - The method "level" re-estimates the baseline hazard or intercept.
    - The method "level and slope" also multiplies the coefficients by the calibration slope.

    Returns the tables and each method's equation. Both are empty if there are too few events, or if
    the model's family cannot be recalibrated.
    """
    study = validation.study
    saved_equation = validation.equation
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.RECALIBRATION_PERFORMANCE: MetricsEstimator(*COMPARISON_MEASURES),
        schemas.RECALIBRATION_CURVES: CalibrationCurveEstimator(),
    }
    # As in development, the training set is the patients whose hashed id is at most a cut-off.
    id_hashes = hash_patient_ids(
        validation.imputed.observed.patients["patid"], _get_split_seed(validation.model, study)
    )
    exact_cut_off = compute_cut_off(id_hashes, study.external.recalibration_share)
    training_set = validation.imputed.subset(id_hashes <= exact_cut_off)
    test_set = validation.imputed.subset(id_hashes > exact_cut_off)
    event_count = int(training_set.observed.event.sum())
    estimator = ESTIMATORS.get(saved_equation.family)
    if event_count < MIN_EVENT_COUNT or not isinstance(estimator, RecalibratingEstimator):
        return create_empty_tables(schemas.RECALIBRATION_SLOPE, *estimators), {}
    data = RecalibrationData(training_set, validation.prepare_inputs, validation.model.offsets)
    *updated_equations, slope = estimator.recalibrate(saved_equation, data, study)
    # The larger cut-off is stored, so that a later validation can exclude the patients used in
    # either fit. It is rounded, because an exact hash could identify a patient.
    cut_off = max(
        round_cut_off(exact_cut_off, len(id_hashes)),
        round_stored_cut_off(saved_equation.split_cut_off or 0),
    )
    equations = {
        method: equation.replace_fields(split_cut_off=cut_off)
        for method, equation in zip(METHODS, updated_equations, strict=True)
    }

    def predict_with_every_equation(cohort: Cohort) -> EvaluationData:
        """Pair the cohort's outcomes with the risks from the saved and recalibrated equations."""
        sample = validation.build_evaluation_data(cohort)
        inputs = ModelInputs(validation.prepare_inputs(cohort.patients))
        updated_risks = {
            METHODS[method]: equation.build_predictions(inputs)
            for method, equation in equations.items()
        }
        return replace(sample, models={ORIGINAL_MODEL_LABEL: sample.risks, **updated_risks})

    samples = map(predict_with_every_equation, track_progress(test_set, "imputations evaluated"))
    lower, upper = slope.interval
    row = {"estimate": slope.estimate, "lower": lower, "upper": upper, "events": event_count}
    results = {schemas.RECALIBRATION_SLOPE: pd.DataFrame([row]).astype(float)}
    return compute_metric_tables(samples, estimators, study) | results, equations


def _get_split_seed(model: StudyModel, study: DescriptionConfig) -> int:
    """Return the seed of the model's development split, or the study's seed if it has none."""
    return study.split.seed if model.source.split_seed is None else model.source.split_seed


def assemble_recalibrated_models(
    model: StudyModel,
    groups: Sequence[GroupData[ExternalValidationConfig]],
    equations: Sequence[Mapping[str, Equation]],
) -> dict[str, StudyModel]:
    """Return the recalibrated risk models, keyed by output path.

    `equations` has, for each of `groups` (such as women and men), its recalibrated equation by
    method. A method is used only if it succeeded in every group. If the new data record no
    treatment changes, the model's fixed offsets for such changes are set to zero.
    """
    study = groups[0].study
    models = {}
    has_changes = any(group.prepared.has_changes for group in groups)
    description_suffix = (
        ", with no record of changes in treatment"
        if any(model.offsets.values()) and not has_changes
        else ""
    )
    for method, label in METHODS.items():
        if all(method in group_equations for group_equations in equations):
            provenance = ModelProvenance(
                description=f"{model.source.description}; {label.lower()} recalibrated to "
                f"{study.data.title}{description_suffix}",
                synthetic=model.source.synthetic or study.data.is_synthetic,
                split_seed=_get_split_seed(model, study),
                extends_chariot=model.source.extends_chariot,
            )
            by_group = {
                group.name: group_equations[method]
                for group, group_equations in zip(groups, equations, strict=True)
            }
            recalibrated = model.model_copy(update={"source": provenance, "equations": by_group})
            models[f"models/{method}.json"] = (
                recalibrated if has_changes else recalibrated.remove_offsets()
            )
    return models
