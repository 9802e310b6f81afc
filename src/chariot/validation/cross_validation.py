"""Out-of-fold predictions: each patient's risk from a model that was developed without them.

A fold is a random part of the cohort, or one cluster, such as a hospital. Imputation, knots, tuning
and the fit are all repeated without each fold.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import NamedTuple
from zlib import crc32

import numpy as np

from chariot.analyses.families.protocols import FitResult
from chariot.analyses.families.registry import select_estimator
from chariot.analyses.group import GroupData
from chariot.cohort.imputed import ImputedCohort, run_imputations
from chariot.cohort.patients import Cohort
from chariot.cohort.resampling import iter_task_results, limit_iterations
from chariot.cohort.split import assign_clusters, list_split_columns
from chariot.cohort.split_imputation import combine_imputations, impute_held_out
from chariot.errors import InputError
from chariot.metrics.evaluator import EvaluationData
from chariot.stats.arrays import BoolArray, IntArray
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.stats.imputation.mice import ImputedValues
from chariot.stats.risk_predictions import concat_predictions
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import FitConfig
from chariot.validation.predictions import CohortPredictor

TRAINING_IMPUTATION_COUNT = 2  # in each fold
HELD_OUT_IMPUTATION_COUNT = 6  # of each patient, summed over the repeats


class Fold(NamedTuple):
    """The patients who are held out together, in one repeat of the cross-validation."""

    repeat: int
    number: int
    label: str  # the name of the cluster, if folds are clusters
    rows: IntArray


class FoldFit(NamedTuple):
    """The model that was developed without a fold, and imputations of that fold's patients."""

    fold: Fold
    fit_result: FitResult
    imputations: list[ImputedValues]


class OutOfFoldPredictions(NamedTuple):
    """Outcomes and out-of-fold risks, with one sample for each repeat and imputation."""

    samples: list[EvaluationData]
    imputed: ImputedCohort  # the completed predictors of each sample


def assign_stratified_folds(cohort: Cohort, fold_count: int, rng: np.random.Generator) -> IntArray:
    """Return each patient's fold, so that all folds have similar outcomes and follow-up times.

    Patients are sorted by event status and time. Each consecutive block of `fold_count` patients is
    then spread over the folds at random.
    """
    order = np.lexsort((rng.random(len(cohort)), cohort.time, cohort.status))
    blocks = np.tile(np.arange(fold_count), (ceil(len(cohort) / fold_count), 1))
    fold_numbers = np.empty(len(cohort), dtype=int)
    fold_numbers[order] = rng.permuted(blocks, axis=1).ravel()[: len(cohort)]
    return fold_numbers


def list_folds(cohort: Cohort, study: FitConfig, group: str) -> list[Fold]:
    """Return the clusters if `split.design` is clusters, or else repeated stratified folds."""
    split = study.split
    if split.design == "clusters":
        labels = assign_clusters(cohort.patients, study)
        return [
            Fold(0, number, label, np.flatnonzero(labels.codes == number))
            for number, label in enumerate(labels.categories)
        ]
    folds = []
    for repeat in range(split.repeats):
        rng = np.random.default_rng([split.seed, crc32(group.encode()), repeat])
        fold_numbers = assign_stratified_folds(cohort, split.folds, rng)
        folds += [
            Fold(repeat, number, "", np.flatnonzero(fold_numbers == number))
            for number in np.unique(fold_numbers).tolist()
        ]
    return folds


def fit_folds(group: GroupData[FitConfig], batch: slice = slice(None)) -> list[FoldFit]:
    """Develop the model without each fold of one patient `group`, or each fold in a `batch`."""
    study = group.study
    imputed = group.read_imputed(extra_columns=list_split_columns(study))
    folds = list_folds(imputed.observed, study, group.name)
    tasks = [partial(_fit_fold, fold, imputed, study, group.name) for fold in folds[batch]]
    return list(iter_task_results(tasks, len(imputed.observed), study, "folds fitted"))


def _fit_fold(fold: Fold, imputed: ImputedCohort, study: FitConfig, group: str) -> FoldFit:
    """Develop the model without the patients of `fold`, and impute those patients."""
    is_held_out = _build_fold_mask(fold, len(imputed.observed))
    try:
        if study.imputation.timing == "within_validation":
            training, held_out = _impute_fold(fold, imputed.observed, study, group)
        else:
            training, held_out = imputed.subset(~is_held_out), imputed.subset(is_held_out)
        if years := study.model.follow_up_years:
            training = training.censor_at(to_horizon_days(years))
        fit_result = select_estimator(study).fit(training, study, group)
    except InputError as error:
        name = f"the cluster {fold.label}" if fold.label else "one fold of the cross-validation"
        raise InputError(f"without {name}: {error}") from None
    imputations = [held_out.get_imputation(index) for index in range(len(held_out))]
    return FoldFit(fold, fit_result, imputations)


def _impute_fold(
    fold: Fold, cohort: Cohort, study: FitConfig, group: str
) -> tuple[ImputedCohort, ImputedCohort]:
    """Impute the patients outside `fold`, and separately those in it; return both in that order."""
    study = limit_iterations(study)
    is_held_out = _build_fold_mask(fold, len(cohort))
    training = cohort.subset(~is_held_out)
    chain_count = study.imputation.imputation_count
    repeat_count = 1 if study.split.design == "clusters" else study.split.repeats
    training_indices = range(min(chain_count, TRAINING_IMPUTATION_COUNT))
    held_out_indices = range(min(chain_count, ceil(HELD_OUT_IMPUTATION_COUNT / repeat_count)))
    seed = (fold.repeat + 1, fold.number + 1)
    training_values = run_imputations(training, study, group, training_indices, seed)
    held_out_values = impute_held_out(cohort, is_held_out, study, group, held_out_indices, seed)
    return (
        ImputedCohort.from_imputations(training, list(training_values), study),
        ImputedCohort.from_imputations(cohort.subset(is_held_out), list(held_out_values), study),
    )


def predict_out_of_fold(
    group: GroupData[FitConfig], fold_fits: Sequence[FoldFit]
) -> OutOfFoldPredictions:
    """Predict each patient's risk with the model that was developed without their fold.

    Follow-up is rescaled for treatment changes in all patients together, because a fold may have
    too few events of either kind. That uses only the shape of the final model's baseline hazard.
    """
    cohort = group.read_imputed().observed
    final_fit = group.fit_result.select_imputation(0)
    fits_by_repeat = defaultdict(list)
    for fit in sorted(fold_fits, key=lambda fit: (fit.fold.repeat, fit.fold.number)):
        fits_by_repeat[fit.fold.repeat].append(fit)
    samples, imputations = [], []
    for fits in fits_by_repeat.values():
        masks = [_build_fold_mask(fit.fold, len(cohort)) for fit in fits]
        # Concatenating the folds sorts the patients by fold. These indices undo that sort.
        original_order = np.argsort(np.concatenate([fit.fold.rows for fit in fits]))
        for index in range(max(len(fit.imputations) for fit in fits)):
            # A fold with no missing values has only one imputation, which is reused.
            fold_values = [fit.imputations[index % len(fit.imputations)] for fit in fits]
            imputations.append(combine_imputations(fold_values, masks))
            completed = cohort.with_patients(imputations[-1].fill_missing(cohort.patients))
            fold_risks = [
                fit.fit_result.equation.build_predictions(ModelInputs(completed.patients[mask]))
                for fit, mask in zip(fits, masks, strict=True)
            ]
            risks = concat_predictions(fold_risks).select_rows(original_order)
            apparent = CohortPredictor(completed, group.study).build_evaluation_data(final_fit)
            samples.append(EvaluationData.from_single_model(apparent.outcomes, risks))
    return OutOfFoldPredictions(
        samples, ImputedCohort(cohort, len(imputations), imputations.__getitem__)
    )


def _build_fold_mask(fold: Fold, patient_count: int) -> BoolArray:
    mask = np.zeros(patient_count, dtype=bool)
    mask[fold.rows] = True
    return mask
