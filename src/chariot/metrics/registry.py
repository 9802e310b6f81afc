"""Registry of metrics: the key, display label and estimator of each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import pandas as pd

from chariot.errors import InputError
from chariot.metrics import estimators
from chariot.metrics.evaluator import TOO_FEW_EVENTS, TOO_FEW_NON_EVENTS, HorizonPredictions
from chariot.stats import concordance, explained_variation
from chariot.stats.arrays import BoolArray
from chariot.stats.calibration import estimate_calibration_intercept
from chariot.stats.estimate import Estimate
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.pooling import IDENTITY_SCALE, LOG_SCALE, LOGIT_SCALE, PoolingScale

CURVE_EVENT_MULTIPLIER = 5  # multiplies `min_event_count` for metrics of the smooth curve


@dataclass(frozen=True)
class Metric:
    """A performance metric, with its estimator, pooling scale and minimum event count."""

    key: str
    label: str
    estimator: Callable[[HorizonPredictions], Estimate] | None
    scale: PoolingScale = IDENTITY_SCALE  # for pooling and confidence intervals
    min_event_multiplier: int = 1
    uses_horizon: bool = True
    # Replaces `estimator` for a metric that is computed from the grouped calibration table.
    grouped_estimator: Callable[[pd.DataFrame], float] | None = None
    # Returns the smallest patient count that the estimate depends on, for disclosure control.
    count_smallest_cell: Callable[[HorizonPredictions], int] | None = None

    def compute(self, predictions: HorizonPredictions) -> Estimate | str:
        """Return the cached estimate, or a string that says why the metric is not estimable."""
        if self.key not in predictions.estimate_cache:
            predictions.estimate_cache[self.key] = self._compute_uncached(predictions)
        return predictions.estimate_cache[self.key]

    def count_events(self, predictions: HorizonPredictions) -> int:
        """Count the events by the horizon, or in all follow-up for an all-follow-up metric."""
        uses_full_follow_up = self.key.endswith(ALL_FOLLOW_UP_SUFFIX)
        return (
            predictions.full_follow_up if uses_full_follow_up else predictions
        ).horizon.event_count

    def _compute_uncached(self, predictions: HorizonPredictions) -> Estimate | str:
        """Run the estimator if there are enough events; otherwise return the reason as a string."""
        assert self.estimator
        if predictions.not_estimable_reason:
            return predictions.not_estimable_reason
        required_event_count = self.min_event_multiplier * predictions.options.min_event_count
        if self.count_events(predictions) < required_event_count:
            return TOO_FEW_EVENTS
        non_event_count = len(predictions.outcomes) - predictions.horizon.event_count
        if predictions.options.is_binary and non_event_count < required_event_count:
            return TOO_FEW_NON_EVENTS
        try:
            return self.estimator(predictions)
        except InputError as error:
            return str(error)


ALL_FOLLOW_UP_SUFFIX = "_all_follow_up"


def _build_metric_variants(
    metric: Metric, full_follow_up_estimator: Callable[[HorizonPredictions], Estimate] | None = None
) -> list[Metric]:
    """Return `metric` and a variant of it that uses all follow-up, not censored at the horizon.

    By default the variant does not depend on the horizon, as for Harrell's C, and reuses
    `metric.estimator`. A variant that still compares risks at each horizon, such as the mean
    calibration error, needs its own `full_follow_up_estimator`.
    """
    full_follow_up_metric = replace(
        metric,
        key=metric.key + ALL_FOLLOW_UP_SUFFIX,
        label=f"{metric.label}, all follow-up",
        estimator=full_follow_up_estimator or metric.estimator,
        uses_horizon=full_follow_up_estimator is not None,
    )
    return [metric, full_follow_up_metric]


def _build_calibration_error_metrics(key: str) -> list[Metric]:
    """Build the ICI, E50 or E90, from curves fitted up to the horizon and to all follow-up."""
    metric = Metric(
        key,
        key.upper(),
        lambda predictions: getattr(predictions.calibration_errors, key),
        min_event_multiplier=CURVE_EVENT_MULTIPLIER,
    )
    return _build_metric_variants(
        metric, lambda predictions: getattr(predictions.full_follow_up_errors, key)
    )


def _build_full_follow_up_metric(
    key: str, label: str, estimator: Callable[[HorizonPredictions], Estimate]
) -> Metric:
    """Build a metric that uses all follow-up, and is pooled over imputations on the logit scale."""
    return Metric(key, label, estimator, LOGIT_SCALE, uses_horizon=False)


def _build_classification_metric(
    key: str, label: str, estimator: Callable[[HorizonPredictions], Estimate]
) -> Metric:
    """Build a metric of the 2×2 classification table, such as sensitivity.

    It is pooled on the logit scale, and disclosure control checks the table's smallest count.
    """
    return Metric(
        key, label, estimator, LOGIT_SCALE, count_smallest_cell=estimators.count_smallest_cell
    )


def _estimate_brier(predictions: HorizonPredictions) -> Estimate:
    """Estimate the Brier score with inverse probability of censoring weights."""
    return predictions.horizon.censoring.estimate_mean(
        (predictions.horizon.is_case - predictions.risk) ** 2
    )


def _is_true_positive(predictions: HorizonPredictions) -> BoolArray:
    """Return a mask of the cases whose predicted risk is at or above the treatment threshold."""
    return predictions.is_treated & predictions.horizon.is_case


def _is_true_negative(predictions: HorizonPredictions) -> BoolArray:
    """Return a mask of the non-cases whose predicted risk is below the treatment threshold."""
    return ~predictions.is_treated & ~predictions.horizon.is_case


METRICS = {
    metric.key: metric
    for metric in (
        # Calibration
        Metric(
            "mean_risk",
            "Mean predicted risk",
            lambda predictions: predictions.mean_risk,
            LOGIT_SCALE,
        ),
        Metric(
            "observed",
            "Observed risk",
            lambda predictions: predictions.horizon.observed_risk,
            LOGIT_SCALE,
        ),
        Metric(
            "observed_over_expected",
            "Observed/expected",
            lambda predictions: predictions.horizon.observed_risk / predictions.mean_risk,
            LOG_SCALE,
        ),
        Metric(
            "observed_over_expected" + ALL_FOLLOW_UP_SUFFIX,
            "Smoothed observed/expected, all follow-up",
            lambda predictions: (
                predictions.full_follow_up.survival_calibration_model.estimate_mean_observed_risk(
                    predictions.horizon.time, predictions.options.with_intervals
                )
                / predictions.mean_risk
            ),
            LOG_SCALE,
            CURVE_EVENT_MULTIPLIER,
        ),
        *_build_metric_variants(
            Metric(
                "slope",
                "Calibration slope",
                lambda predictions: predictions.calibration_model.slope,
                min_event_multiplier=CURVE_EVENT_MULTIPLIER,
            )
        ),
        Metric(
            "intercept",
            "Calibration intercept",
            lambda predictions: estimate_calibration_intercept(
                predictions.horizon.is_case, predictions.risk, predictions.outcomes.case_weights
            ),
        ),
        *_build_calibration_error_metrics("ici"),
        *_build_calibration_error_metrics("e50"),
        *_build_calibration_error_metrics("e90"),
        Metric(
            "slope_of_change",
            "Slope of the change",
            estimators.estimate_update_slope,
            min_event_multiplier=CURVE_EVENT_MULTIPLIER,
        ),
        Metric(
            "calibration_error",
            "Calibration error",
            None,
            grouped_estimator=estimators.compute_calibration_error,
        ),
        Metric(
            "calibration_statistic",
            "Calibration statistic",
            None,
            grouped_estimator=estimators.compute_calibration_statistic,
        ),
        Metric(
            "calibration_p",
            "p of the statistic",
            None,
            grouped_estimator=estimators.compute_calibration_p_value,
        ),
        # Discrimination
        *_build_metric_variants(
            Metric(
                "harrell_c",
                "Harrell's C",
                lambda predictions: concordance.estimate_harrell_c(
                    predictions.outcomes, predictions.linear_predictor, predictions.sort_order
                ),
                LOGIT_SCALE,
            )
        ),
        Metric(
            "uno_c",
            "Uno's C",
            lambda predictions: concordance.estimate_uno_c(
                predictions.outcomes,
                predictions.horizon.censoring_by_time,
                predictions.linear_predictor,
                predictions.sort_order,
            ),
            LOGIT_SCALE,
        ),
        Metric(
            "wolbers_c",
            "Wolbers's C",
            lambda predictions: concordance.estimate_wolbers_c(
                predictions.outcomes, predictions.linear_predictor, predictions.sort_order
            ),
            LOGIT_SCALE,
        ),
        Metric(
            "auc",
            "AUC",
            lambda predictions: concordance.estimate_auc(
                predictions.horizon.is_case,
                predictions.horizon.censoring,
                predictions.linear_predictor,
                predictions.sort_order,
            ),
            LOGIT_SCALE,
        ),
        *_build_metric_variants(Metric("royston_d", "Royston's D", estimators.estimate_royston_d)),
        _build_full_follow_up_metric(
            "gonen_heller_c",
            "Gönen and Heller's C",
            lambda predictions: explained_variation.estimate_gonen_heller_c(
                predictions.linear_predictor
            ),
        ),
        # Overall accuracy
        Metric("brier", "Brier score", _estimate_brier, LOGIT_SCALE),
        Metric(
            "null_brier",
            "Brier score with no predictors",
            lambda predictions: estimators.estimate_null_brier(predictions.horizon.observed_risk),
            LOGIT_SCALE,
        ),
        Metric(
            "scaled_brier",
            "Scaled Brier score",
            lambda predictions: estimators.compute_complement(
                _estimate_brier(predictions)
                / estimators.estimate_null_brier(predictions.horizon.observed_risk)
            ),
        ),
        Metric(
            "integrated_brier",
            "Integrated Brier score",
            estimators.estimate_integrated_brier,
            LOGIT_SCALE,
        ),
        Metric(
            "r2_brier",
            "R² from the Brier score",
            lambda predictions: estimators.compute_complement(
                estimators.estimate_integrated_brier(predictions)
                / estimators.estimate_integrated_brier(predictions, False)
            ),
        ),
        _build_full_follow_up_metric(
            "r2_d",
            "R² from D",
            lambda predictions: explained_variation.estimate_r2_d(
                estimators.estimate_royston_d(predictions)
            ),
        ),
        _build_full_follow_up_metric(
            "r2_pm",
            "R²PM (Kent and O'Quigley)",
            lambda predictions: explained_variation.estimate_r2_pm(predictions.linear_predictor),
        ),
        _build_full_follow_up_metric(
            "rho2_wa",
            "ρ²w,a (Kent and O'Quigley)",
            lambda predictions: explained_variation.estimate_rho2_wa(predictions.linear_predictor),
        ),
        _build_full_follow_up_metric(
            "rho2_k",
            "ρ²k (O'Quigley)",
            lambda predictions: explained_variation.estimate_rho2_k(
                predictions.outcomes, predictions.linear_predictor
            ),
        ),
        _build_full_follow_up_metric(
            "r2_royston",
            "R² (Royston)",
            lambda predictions: explained_variation.estimate_royston_r2(
                predictions.outcomes, predictions.linear_predictor
            ),
        ),
        # At the threshold
        Metric(
            "share_treated",
            "Share at or above the threshold",
            estimators.estimate_proportion_treated,
            LOGIT_SCALE,
            count_smallest_cell=estimators.count_smallest_side,
        ),
        Metric(
            "net_benefit",
            "Net benefit",
            estimators.estimate_net_benefit,
            count_smallest_cell=estimators.count_smallest_cell,
        ),
        _build_classification_metric(
            "sensitivity",
            "Sensitivity",
            lambda predictions: estimators.estimate_classification_rate(
                predictions, _is_true_positive(predictions), predictions.horizon.is_case
            ),
        ),
        _build_classification_metric(
            "specificity",
            "Specificity",
            lambda predictions: estimators.estimate_classification_rate(
                predictions, _is_true_negative(predictions), ~predictions.horizon.is_case
            ),
        ),
        _build_classification_metric(
            "ppv",
            "Positive predictive value",
            lambda predictions: estimators.estimate_classification_rate(
                predictions, _is_true_positive(predictions), predictions.is_treated
            ),
        ),
        _build_classification_metric(
            "npv",
            "Negative predictive value",
            lambda predictions: estimators.estimate_classification_rate(
                predictions, _is_true_negative(predictions), ~predictions.is_treated
            ),
        ),
        _build_classification_metric(
            "f1",
            "F1",
            lambda predictions: estimators.estimate_classification_rate(
                predictions,
                2.0 * _is_true_positive(predictions),
                1.0 * predictions.is_treated + predictions.horizon.is_case,
            ),
        ),
    )
}
METRIC_LABELS = {key: metric.label for key, metric in METRICS.items()}
# The metrics that replace a survival metric if the outcome is binary. Others are unchanged.
BINARY_REPLACEMENTS = {
    "harrell_c": ("auc",),
    "slope": ("slope", "intercept"),
    **dict.fromkeys(("uno_c", "wolbers_c", "royston_d"), ()),
}


def select_metric_keys(keys: Iterable[str], is_binary: bool) -> list[str]:
    """Return the survival metrics `keys` or, if `is_binary`, their equivalents for that outcome."""
    if not is_binary:
        return list(keys)
    base_keys = (key.removesuffix(ALL_FOLLOW_UP_SUFFIX) for key in keys)
    replacements = (BINARY_REPLACEMENTS.get(key, (key,)) for key in base_keys)
    return list(dict.fromkeys(key for group in replacements for key in group))


def add_wolbers_c(keys: Iterable[str], outcomes: SurvivalOutcomes) -> list[str]:
    """Return the metrics `keys`, and also Wolbers's C if `outcomes` have competing events."""
    return [*keys, *(["wolbers_c"] if outcomes.has_competing_events else [])]
