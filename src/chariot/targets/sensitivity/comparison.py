"""Performance of each sensitivity analysis, and its paired differences from the main study."""

from collections.abc import Iterator, Sequence

import pandas as pd

from chariot.analyses.group import GroupData
from chariot.analyses.subset_counts import (
    count_by_split_part,
    find_smallest_positive,
    limit_proportions,
)
from chariot.cohort.patients import build_group_formula
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.performance import MetricDifferenceEstimator, MetricsEstimator
from chariot.stats.arrays import BoolArray, IntArray
from chariot.study.step_configs import EvaluationConfig, MetricConfig
from chariot.tables import ResultTables, add_key_columns, create_empty_tables
from chariot.targets.sensitivity import tables
from chariot.validation.designs import DESIGNS, Refits
from chariot.validation.predictions import compute_metric_tables
from chariot.validation.sensitivity import COMPARISON_MEASURES

PAIRED_MEASURES = ("mean_risk", "harrell_c", "auc", "brier")


def summarise_variation(
    group: GroupData[EvaluationConfig], label: str, main_group: GroupData[EvaluationConfig] | None
) -> ResultTables:
    """Compute a sensitivity analysis's performance, and its paired differences from the main study.

    `group` is one set of patients (such as women) in the sensitivity analysis named `label`.
    `main_group` is the same set in the main study; if it is None, no differences are computed.
    """
    study = group.study
    (samples, patids) = _predict_validation_samples(group)
    thresholded_samples = (
        EvaluationData.from_single_model(
            sample.outcomes, sample.risks.with_threshold(study.validation.threshold)
        )
        for sample in samples
    )
    # `share_treated` is the proportion of patients at or above the treatment threshold.
    results = compute_metric_tables(
        thresholded_samples,
        {tables.COMPARISON: MetricsEstimator(*COMPARISON_MEASURES, "share_treated")},
        study,
    )
    if study.imputation.method == "complete_cases":
        # The number of complete cases could disclose a small count of missing values.
        variables = build_group_formula(study, group.name).variables
        missing_count = count_smallest_missing(
            group.read_cohort().patients[variables], group.get_split().is_development
        )
        results[tables.COMPARISON] = limit_proportions(
            results[tables.COMPARISON], missing_count, samples[0].outcomes
        )
    results |= create_empty_tables(tables.DIFFERENCES)
    if main_group:
        reference_samples, reference_patids = _predict_validation_samples(main_group)
        pairs = _iter_paired_samples(
            reference_samples, samples, patids.get_indexer(reference_patids)
        )
        results |= compute_metric_tables(
            pairs,
            {tables.DIFFERENCES: MetricDifferenceEstimator(*PAIRED_MEASURES)},
            main_group.study,
        )
    return add_key_columns(results, variation=label)


def count_smallest_missing(predictors: pd.DataFrame, is_development: BoolArray) -> float:
    """Return the smallest count that the number of complete cases could reveal, or NaN.

    The main study releases each variable's missing count in the development and validation sets.
    In either set, subtraction from the number of incomplete patients can then give those who lack:

    - one variable, if its count is suppressed;
    - only variables other than a given one;
    - several variables.
    """
    is_missing = predictors.isna().to_numpy()
    is_incomplete = is_missing.any(axis=1)
    masks = [*is_missing.T, *(is_incomplete & ~is_missing.T), is_missing.sum(axis=1) > 1]
    return find_smallest_positive(
        count for mask in masks for count in count_by_split_part(mask, is_development)
    )


def _predict_validation_samples(
    group: GroupData[MetricConfig],
) -> tuple[list[EvaluationData], pd.Index]:
    """Return the validation outcomes and predictions for each imputation, and the patient ids."""
    patids = group.read_imputed("validation", extra_columns=["patid"]).observed.patients["patid"]
    samples = DESIGNS[group.study.split.design].predict(group, Refits())
    return samples, pd.Index(patids)


def _iter_paired_samples(
    reference_samples: Sequence[EvaluationData],
    variation_samples: Sequence[EvaluationData],
    row_indices: IntArray,
) -> Iterator[EvaluationData]:
    """Yield, per imputation, the main study's outcomes with two models' predictions.

    `reference_samples` are from the main study, and `variation_samples` from a sensitivity
    analysis. For each patient in the main study, `row_indices` gives their row in the sensitivity
    analysis. It is -1 for a patient who is absent there, and such patients are dropped.
    """
    # The numbers of imputations may differ: a complete-case analysis has only one dataset.
    for reference, variation in zip(reference_samples, variation_samples, strict=False):
        common_sample = reference.select_rows(row_indices >= 0)
        risks = variation.risks.select_rows(row_indices[row_indices >= 0])
        yield EvaluationData(
            common_sample.outcomes, {"study": common_sample.risks, "variation": risks}
        )
