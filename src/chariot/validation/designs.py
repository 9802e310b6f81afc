"""Internal validation designs: a hold-out set, cross-validation, the bootstrap, and clusters."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import describe_split
from chariot.analyses.families.protocols import FitResult
from chariot.analyses.group import GroupData
from chariot.cohort.imputed import ImputedCohort
from chariot.metrics.calibration import UnpooledCurveEstimator
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.performance import MetricQuantileEstimator
from chariot.progress import track_progress
from chariot.study.step_configs import EvaluationConfig, MetricConfig
from chariot.tables import ResultTables, TableSchema
from chariot.validation.bootstrap import correct_for_optimism, stack_optimism
from chariot.validation.cluster_performance import tabulate_cluster_performance
from chariot.validation.cross_validation import (
    FoldFit,
    OutOfFoldPredictions,
    fit_folds,
    predict_out_of_fold,
)
from chariot.validation.overfitting import estimate_overfitting_rate, widen_intervals
from chariot.validation.performance import (
    FULL_FOLLOW_UP_MEASURES,
    validate_predictions,
    validate_samples,
)
from chariot.validation.predictions import (
    CohortPredictor,
    compute_metric_tables,
    predict_imputations,
)


class Refits(NamedTuple):
    """The models that earlier steps fitted to parts of the data, if the design needs them."""

    folds: Sequence[FoldFit] = ()  # if empty, a design that needs them fits them itself
    replicates: pd.DataFrame | None = None  # from `fit_bootstrap_replicates`


class ValidationDesign(Protocol):
    """A method of estimating how a fitted model will perform in new patients."""

    def predict(self, group: GroupData[MetricConfig], refits: Refits) -> list[EvaluationData]:
        """Return the validation patients' outcomes and out-of-sample risks, for each imputation."""

    def validate(self, group: GroupData[EvaluationConfig], refits: Refits) -> ResultTables:
        """Tabulate performance."""


class HoldoutDesign:
    """Validation in patients who were set aside, at random or by date of entry."""

    def predict(self, group: GroupData[MetricConfig], refits: Refits) -> list[EvaluationData]:
        return predict_imputations(group.fit_result, group.read_imputed("validation"), group.study)

    def validate(self, group: GroupData[EvaluationConfig], refits: Refits) -> ResultTables:
        """Tabulate performance in the hold-out set, and its variation between imputations.

        Each imputation's model is evaluated on every imputed data set. The main estimates use only
        the matched pairs, whose imputation indices are equal. The quantiles use all pairs.
        """
        imputed = group.read_imputed("validation")
        samples, pair_results = evaluate_imputation_pairs(group.fit_result, imputed, group.study)
        results = validate_predictions(samples, imputed, group.study)
        # `PAIR_COLUMNS` are empty placeholders for the quantiles.
        performance = results[schemas.PERFORMANCE].drop(columns=list(schemas.PAIR_COLUMNS))
        results[schemas.PERFORMANCE] = performance.merge(
            pair_results[schemas.PERFORMANCE], how="left"
        )
        results[schemas.PAIR_CURVES] = pair_results[schemas.PAIR_CURVES]
        return results | describe_split(group)


class CrossValidationDesign:
    """Repeated, stratified cross-validation. All results come from out-of-fold predictions."""

    def predict(self, group: GroupData[MetricConfig], refits: Refits) -> list[EvaluationData]:
        return predict_out_of_fold(group, refits.folds or fit_folds(group)).samples

    def validate(self, group: GroupData[EvaluationConfig], refits: Refits) -> ResultTables:
        """Tabulate the out-of-fold performance, with intervals that allow for overfitting."""
        predictions = predict_out_of_fold(group, refits.folds or fit_folds(group))
        return _validate_out_of_fold(predictions, _predict_apparent(group), group.study)


class BootstrapDesign(CrossValidationDesign):
    """Overall measures corrected for optimism by the bootstrap, and cross-validation otherwise.

    Calibration curves, net benefit and subgroups come from out-of-fold predictions.
    """

    def validate(self, group: GroupData[EvaluationConfig], refits: Refits) -> ResultTables:
        """Tabulate apparent performance minus the mean optimism of the bootstrap replicates."""
        assert refits.replicates is not None
        study = group.study
        samples = _predict_apparent(group)
        predictions = predict_out_of_fold(group, refits.folds or fit_folds(group))
        cross_validated = _validate_out_of_fold(predictions, samples, study)
        optimism = stack_optimism(refits.replicates)
        return cross_validated | correct_for_optimism(
            validate_samples(samples, study), optimism, cross_validated, study
        )


class ClusterDesign(CrossValidationDesign):
    """Leave-one-cluster-out cross-validation, with a meta-analysis over the clusters."""

    def validate(self, group: GroupData[EvaluationConfig], refits: Refits) -> ResultTables:
        """Tabulate performance, overall and by cluster.

        Each cluster's risks are predicted by a model that was fitted to the other clusters.
        """
        fits = sorted(refits.folds or fit_folds(group), key=lambda fit: fit.fold.number)
        predictions = predict_out_of_fold(group, fits)
        samples_by_cluster = {
            fit.fold.label: [sample.select_rows(fit.fold.rows) for sample in predictions.samples]
            for fit in fits
        }
        results = _validate_out_of_fold(predictions, _predict_apparent(group), group.study)
        return results | tabulate_cluster_performance(samples_by_cluster, group.study)


# The keys are the values of the setting `split.design`.
DESIGNS: dict[str, ValidationDesign] = {
    "random": HoldoutDesign(),
    "temporal": HoldoutDesign(),
    "cross_validation": CrossValidationDesign(),
    "bootstrap": BootstrapDesign(),
    "clusters": ClusterDesign(),
}


def validate_group(group: GroupData[EvaluationConfig], refits: Refits) -> ResultTables:
    """Summarise one patient group's fitted model, and validate it by the study's design."""
    return group.summarise_model() | DESIGNS[group.study.split.design].validate(group, refits)


def _predict_apparent(group: GroupData[EvaluationConfig]) -> list[EvaluationData]:
    """Return the final model's risks for the patients it was fitted to, in each imputation."""
    return predict_imputations(group.fit_result, group.read_imputed(), group.study)


def _validate_out_of_fold(
    predictions: OutOfFoldPredictions,
    apparent_samples: Sequence[EvaluationData],
    study: EvaluationConfig,
) -> ResultTables:
    """Tabulate out-of-fold performance, with intervals that are widened for overfitting."""
    samples, imputed = predictions
    overfitting_rate = estimate_overfitting_rate(apparent_samples, samples, study)
    return widen_intervals(validate_predictions(samples, imputed, study), overfitting_rate)


def evaluate_imputation_pairs(
    fit_result: FitResult, imputed: ImputedCohort, study: MetricConfig
) -> tuple[list[EvaluationData], ResultTables]:
    """Evaluate every imputation's model on every imputation of the validation set.

    Returns the outcomes and risks of the pairs whose imputation indices are equal. Also returns
    tables of each measure's quantiles over all pairs, and of each pair's calibration curve.
    """
    fits = [fit_result.select_imputation(index) for index in range(len(imputed))]
    matched_samples = []

    def iter_pair_samples() -> Iterator[EvaluationData]:
        """Yield the outcomes and predictions of each (imputed data set, model) pair in turn.

        Pairs with the same imputation index are also appended to `matched_samples`.
        """
        for data_index, cohort in enumerate(track_progress(imputed, "imputations validated")):
            predictor = CohortPredictor(cohort, study)
            for model_index, fit in enumerate(fits):
                sample = predictor.build_evaluation_data(fit)
                if model_index == data_index:
                    matched_samples.append(sample)
                yield sample

    # Compute each metric's quantiles over the pairs, and one calibration curve per pair. "Full" and
    # "all" follow-up both mean that times are not censored at the prediction horizon.
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.PERFORMANCE: MetricQuantileEstimator(*FULL_FOLLOW_UP_MEASURES),
        schemas.PAIR_CURVES: UnpooledCurveEstimator(all_follow_up=not study.model.is_binary),
    }
    tables = compute_metric_tables(iter_pair_samples(), estimators, study, intervals=False)
    if len(curves := tables[schemas.PAIR_CURVES]):
        # `sample` numbers the pairs from 0. The data sets and models are numbered from 1.
        data_indices, model_indices = divmod(curves["sample"], len(fits))
        tables[schemas.PAIR_CURVES] = curves.assign(
            imputation=data_indices + 1, model=model_indices + 1
        )
    return matched_samples, tables
