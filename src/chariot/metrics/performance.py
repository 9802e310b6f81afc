"""Tables of performance metrics and of paired differences between models."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.metrics.calibration import GroupedCalibration, merge_groups
from chariot.metrics.evaluator import EvaluationOptions, HorizonPredictions
from chariot.metrics.registry import (
    METRIC_LABELS,
    METRICS,
    Metric,
    select_metric_keys,
)
from chariot.stats.estimate import Estimate
from chariot.stats.pooling import IDENTITY_SCALE, PoolingScale
from chariot.tables import TableSchema

NOT_ESTIMABLE_PREFIX = "not estimable: "
ESTIMATE_COLUMNS = ("estimate", "standard_error", "lower", "upper")


PERFORMANCE_TABLE = TableSchema(
    "performance",
    labels=("years", "measure", "note"),
    counts=("patients", "events"),
    estimates=ESTIMATE_COLUMNS,
    measures=METRIC_LABELS,
    suppression_rules={"min_disclosable_count": "estimates"},
)


class MetricResult(NamedTuple):
    """One metric in one imputation, without the per-patient influence values."""

    estimate: float
    standard_error: float
    degrees_of_freedom: float
    null_rms: float
    patient_count: int
    event_count: int
    min_disclosable_count: int  # the smallest other count that the estimate could disclose
    note: str

    @classmethod
    def from_estimate(
        cls, result: Estimate | str, metric: Metric, predictions: HorizonPredictions
    ) -> MetricResult:
        """Combine a metric's `result` with the patient counts that disclosure control checks.

        `result` is an estimate, or a string that says why there is none.
        """
        patient_count = len(predictions.outcomes)
        # `min_disclosable_count` is the smallest other count of patients that the estimate could
        # reveal. By default, this is the number without an event by the horizon. A metric that uses
        # a risk threshold instead supplies its own, such as the smallest cell of its 2×2 table.
        min_disclosable_count = (
            patient_count - predictions.horizon.event_count
            if metric.uses_horizon
            else patient_count
        )
        if metric.count_smallest_cell and not predictions.not_estimable_reason:
            min_disclosable_count = metric.count_smallest_cell(predictions)
        note = ""
        if isinstance(result, str):
            note, result = NOT_ESTIMABLE_PREFIX + result, Estimate(np.nan)
        # In weighted data, a few large weights can dominate a standard error, so use
        # Satterthwaite's degrees of freedom instead of the normal approximation.
        degrees_of_freedom = (
            result.degrees_of_freedom if predictions.outcomes.is_weighted else np.inf
        )
        return cls(
            result.estimate,
            result.standard_error,
            degrees_of_freedom,
            result.null_rms,
            patient_count,
            metric.count_events(predictions),
            min_disclosable_count,
            note,
        )


class MetricsEstimator:
    """Estimator of the metrics named by `keys`. Grouped calibration metrics require `groups`."""

    def __init__(self, *keys: str, groups: GroupedCalibration | None = None) -> None:
        """Store the metrics' `keys`. For a binary outcome, `select_metric_keys` replaces some."""
        self._keys = [METRICS[key].key for key in keys]  # raises for an unknown key
        self._groups = groups

    def estimate(
        self, predictions: HorizonPredictions
    ) -> tuple[dict[str, MetricResult], object] | None:
        """Return one imputation's (metrics by key, calibration sums by risk group).

        If `predictions` are for a horizon, such as 10 years, compute only the metrics that need a
        horizon. Otherwise compute only those that use all follow-up. Return None if there are none.
        """
        keys = select_metric_keys(self._keys, predictions.options.is_binary)
        results = {
            metric.key: MetricResult.from_estimate(
                self._compute_metric(metric, predictions), metric, predictions
            )
            for metric in map(METRICS.__getitem__, keys)
            if metric.uses_horizon == predictions.has_horizon
        }
        return (results, self._groups and self._groups.estimate(predictions)) if results else None

    def pool(
        self, results: list[tuple[dict[str, MetricResult], object]], options: EvaluationOptions
    ) -> pd.DataFrame:
        """Pool each metric over the imputations by Rubin's rules, giving one row per metric.

        Each of `results` is one imputation's (metrics by key, calibration sums by risk group).
        """
        rows = []
        first_metrics, _ = results[0]
        for key in first_metrics:
            # Transpose the `MetricResult` tuples, to get each field's values across imputations.
            # `statistics` collects the estimates, standard errors and other inputs to the pooling.
            *statistics, patients, events, min_disclosable_counts, notes = zip(
                *(metrics[key] for metrics, _ in results), strict=True
            )
            # A note says why the metric is not estimable. `max` picks a non-empty note, if any.
            note = max(notes)
            pooled = self._get_scale(key).pool_estimates(*np.array(statistics))
            grouped_estimator = METRICS[key].grouped_estimator
            # A grouped calibration metric is computed once, from the pooled risk groups, after
            # merging those with few events. It has no standard error or confidence limits.
            if grouped_estimator and self._groups and not note:
                groups = self._groups.pool([sums for _, sums in results], options)
                groups = merge_groups(groups, options.min_event_count)
                pooled = (grouped_estimator(groups), np.nan, np.nan, np.nan)
            rows.append(
                (key, *pooled, min(patients), min(events), min(min_disclosable_counts), note)
            )
        count_columns = ("patients", "events", "min_disclosable_count")
        return pd.DataFrame(rows, columns=["measure", *ESTIMATE_COLUMNS, *count_columns, "note"])

    def _compute_metric(self, metric: Metric, predictions: HorizonPredictions) -> Estimate | str:
        """Return the metric's estimate in one imputation, or the reason that it is not estimable.

        A grouped calibration metric gets a NaN placeholder, because `pool` computes it later.
        """
        if metric.grouped_estimator:
            return predictions.not_estimable_reason or Estimate(np.nan)
        return metric.compute(predictions)

    def _get_scale(self, key: str) -> PoolingScale:
        """Return the scale, such as log or logit, on which the metric `key` is pooled."""
        return METRICS[key].scale


class MetricDifferenceEstimator(MetricsEstimator):
    """Estimator of paired differences: each later model's metric minus the first model's."""

    def estimate(
        self, predictions: HorizonPredictions
    ) -> tuple[dict[str, MetricResult], object] | None:
        """Return the differences from the reference model, or None for the reference itself."""
        return super().estimate(predictions) if predictions.reference else None

    def _compute_metric(self, metric: Metric, predictions: HorizonPredictions) -> Estimate | str:
        """Return this model's metric minus the reference model's, or why either is missing."""
        assert predictions.reference
        estimate = metric.compute(predictions)
        reference = metric.compute(predictions.reference)
        if isinstance(estimate, str):
            return estimate
        return reference if isinstance(reference, str) else estimate - reference

    def _get_scale(self, key: str) -> PoolingScale:
        """Return the untransformed scale for pooling, because a difference can be negative."""
        return IDENTITY_SCALE


class MetricQuantileEstimator(MetricsEstimator):
    """Estimator of each metric's median and 2.5th and 97.5th percentiles across samples.

    The percentiles describe variation between samples and are not a confidence interval.
    """

    def pool(
        self, results: list[tuple[dict[str, MetricResult], object]], options: EvaluationOptions
    ) -> pd.DataFrame:
        """Return each metric's median and 2.5th and 97.5th percentiles over repeated samples.

        A sample is a pair of one development imputation and one validation imputation. Each of
        `results` is a tuple whose first element has one sample's metrics by name.
        """
        estimates = [[result.estimate for result in metrics.values()] for metrics, _ in results]
        median, low, high = np.quantile(estimates, [0.5, 0.025, 0.975], axis=0)
        quantiles = {"pairs_median": median, "pairs_low": low, "pairs_high": high}
        return pd.DataFrame({"measure": list(results[0][0]), **quantiles})
