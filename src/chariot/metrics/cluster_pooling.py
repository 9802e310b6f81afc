"""The meta-analysis of each performance measure, over clusters with any number of events."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from chariot.errors import InputError
from chariot.metrics.evaluator import HorizonPredictions
from chariot.metrics.registry import METRICS
from chariot.stats.arrays import FloatArray
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.links import to_finite_logit
from chariot.stats.logistic import LogisticLikelihood, LogisticState
from chariot.stats.meta_analysis import (
    MetaAnalysisResult,
    build_log_odds_model,
    build_risk_ratio_model,
    compute_effective_sizes,
    fit_one_step_random_effects,
)
from chariot.stats.pooling import apply_rubins_rules

MIN_POOLED_CLUSTER_COUNT = 3
RISK_GROUP_COUNT = 20  # quantile groups that represent a cluster's predicted risks
ROUNDING_FRACTION = 1e-12  # less information than this, relative to its scale, counts as none

# One cluster's predictions at one horizon, in each of its imputations.
type Cluster = Sequence[HorizonPredictions]


class ObservedCounts(NamedTuple):
    """Each cluster's observed risk, as the binomial counts that would be equally precise.

    The effective `sizes` allow for censoring, competing events and imputation.
    """

    events: FloatArray
    sizes: FloatArray
    expected_risks: FloatArray

    @classmethod
    def from_clusters(cls, clusters: Sequence[Cluster]) -> ObservedCounts:
        """Convert the Kaplan-Meier or Aalen-Johansen risks of `clusters` to counts."""
        ratios, variances = np.transpose(
            [_pool_imputations("observed_over_expected", cluster) for cluster in clusters]
        )
        expected_risks = np.array(
            [np.mean([imputation.risk for imputation in cluster]) for cluster in clusters]
        )
        risks = (ratios * expected_risks).clip(0, 1)
        sizes = compute_effective_sizes(
            risks,
            variances * expected_risks**2,
            sizes=np.array([len(cluster[0].outcomes) for cluster in clusters], dtype=float),
            variance_df=np.array([count_informative_events(cluster) for cluster in clusters]),
        )
        return cls(risks * sizes, sizes, expected_risks)

    def estimate_ratios(self) -> FloatArray:
        """Return observed/expected and its Clopper-Pearson 95% limits: shape (clusters, 3)."""
        non_events = self.sizes - self.events
        # `betaincinv` is the quantile function of the beta distribution.
        lower = np.where(self.events > 0, betaincinv(self.events, non_events + 1, 0.025), 0)
        upper = np.where(non_events > 0, betaincinv(self.events + 1, non_events, 0.975), 1)
        risks = np.column_stack([self.events / self.sizes, lower, upper])
        return risks / self.expected_risks[:, None]


def count_informative_events(cluster: Cluster) -> int:
    """Count the events by the horizon or, for a binary outcome, the rarer of the two outcomes."""
    event_count = min(imputation.horizon.event_count for imputation in cluster)
    if cluster[0].options.is_binary:
        return min(event_count, len(cluster[0].outcomes) - event_count)
    return event_count


def is_eligible(key: str, cluster: Cluster) -> bool:
    """Return whether `cluster` enters the meta-analysis of the measure `key`.

    The number of events is irrelevant. The model must cover the horizon. For observed/expected,
    follow-up must not end by censoring before the horizon, which leaves the observed risk unknown.
    """
    if any(np.isnan(imputation.log_baseline) for imputation in cluster):
        return False
    return key != "observed_over_expected" or all(
        imputation.horizon.reaches_horizon.any() or imputation.outcomes.status.all()
        for imputation in cluster
    )


def pool_clusters(key: str, clusters: Sequence[Cluster]) -> MetaAnalysisResult | None:
    """Pool the measure `key` on its own scale, such as logit; None if it is not estimable.

    The minimum number of events applies to the total over `clusters`, never to one of them.
    """
    if len(clusters) < MIN_POOLED_CLUSTER_COUNT:
        return None
    min_event_count = METRICS[key].min_event_multiplier * clusters[0][0].options.min_event_count
    if sum(map(count_informative_events, clusters)) >= min_event_count:
        with suppress(InputError):
            return POOLING_METHODS[key](clusters)
    return None


def _pool_imputations(key: str, cluster: Cluster) -> tuple[float, float]:
    """Return a cluster's measure `key` and its variance, by Rubin's rules, untransformed."""
    estimator = METRICS[key].estimator
    assert estimator
    results = [estimator(imputation) for imputation in cluster]
    pooled = apply_rubins_rules(
        [result.estimate for result in results], [result.standard_error for result in results]
    )
    return float(pooled.estimate), float(pooled.standard_error**2)


def _require_clusters(cluster_count: int) -> None:
    """Raise if too few clusters have information to estimate the variation between them."""
    if cluster_count < MIN_POOLED_CLUSTER_COUNT:
        raise InputError(f"under {MIN_POOLED_CLUSTER_COUNT} clusters have information")


def _pool_observed_over_expected(clusters: Sequence[Cluster]) -> MetaAnalysisResult:
    """Pool log(observed/expected) by a binomial-normal model."""
    return build_risk_ratio_model(*ObservedCounts.from_clusters(clusters)).fit()


def _pool_concordance(key: str, clusters: Sequence[Cluster]) -> MetaAnalysisResult:
    """Pool logit(C) by a binomial-normal model, in which precision grows with the event count."""
    rows = []
    for cluster in clusters:
        with suppress(InputError):  # a cluster with no comparable pair has no information
            rows.append((*_pool_imputations(key, cluster), count_informative_events(cluster)))
    _require_clusters(len(rows))
    estimates, variances, event_counts = np.transpose(rows)
    # The variance is mostly that of a mean over the events, so it needs Bessel's correction.
    variance_df = event_counts - 1
    unbiased_variances = variances * event_counts / variance_df.clip(1)
    sizes = compute_effective_sizes(estimates, unbiased_variances, event_counts, variance_df)
    return build_log_odds_model(estimates * sizes, sizes).fit()


def _pool_intercept(clusters: Sequence[Cluster]) -> MetaAnalysisResult:
    """Pool a binary outcome's calibration intercept, by a random-intercept logistic model."""
    events = np.array([cluster[0].horizon.event_count for cluster in clusters], dtype=float)
    sizes = np.array([len(cluster[0].outcomes) for cluster in clusters], dtype=float)
    group_risks = np.array([_compute_group_risks(cluster) for cluster in clusters])
    return build_log_odds_model(events, sizes, to_finite_logit(group_risks)).fit()


def _compute_group_risks(cluster: Cluster) -> FloatArray:
    """Return the mean predicted risk in each of `RISK_GROUP_COUNT` equal quantile groups."""
    risks = np.sort(np.concatenate([imputation.risk for imputation in cluster]))
    edges = np.linspace(0, len(risks), RISK_GROUP_COUNT + 1)
    cumulative_risks = np.interp(edges, np.arange(len(risks) + 1), np.append(0, risks.cumsum()))
    return np.diff(cumulative_risks) / np.diff(edges)


def _pool_slope(clusters: Sequence[Cluster]) -> MetaAnalysisResult:
    """Pool the calibration slope. Each cluster has its own baseline hazard or intercept."""
    estimators = []
    for cluster in filter(count_informative_events, clusters):
        likelihoods = [_build_slope_likelihood(imputation) for imputation in cluster]
        # There is no information if the patients at risk of each event have equal predictions.
        if np.isfinite(_estimate_one_step_slope(likelihoods, start=0)).all():
            estimators.append(partial(_estimate_one_step_slope, likelihoods))
    _require_clusters(len(estimators))
    return fit_one_step_random_effects(estimators)


def _build_slope_likelihood(
    predictions: HorizonPredictions,
) -> PartialLikelihood | LogisticLikelihood:
    """Build the likelihood of the calibration slope: logistic, Cox or Fine-Gray."""
    if predictions.options.is_binary:
        design = DesignMatrix.from_columns(score=to_finite_logit(predictions.risk))
        return LogisticLikelihood(design, predictions.horizon.is_case)
    follow_up, weights = predictions.horizon.build_calibration_inputs()
    design = DesignMatrix.from_columns(score=predictions.linear_predictor)
    return PartialLikelihood(design, RiskSets(follow_up), weights, are_frequency_weights=False)


def _estimate_one_step_slope(
    likelihoods: Sequence[PartialLikelihood | LogisticLikelihood], start: float
) -> tuple[float, float]:
    """Return the slope after one Newton step from `start`, and its standard error.

    `likelihoods` has one entry per imputation. Both results are NaN if there is no information.
    """
    estimates, standard_errors = [], []
    for likelihood in likelihoods:
        state = likelihood.evaluate(np.array([start], dtype=float))
        score, information, second_moment = (part.item() for part in state.compute_derivatives())
        if not information > ROUNDING_FRACTION * max(second_moment, 1):
            return np.nan, np.nan
        if isinstance(state, LogisticState):
            score += _compute_score_correction(state)
        estimates.append(start + score / information)
        standard_errors.append(information**-0.5)
    pooled = apply_rubins_rules(estimates, standard_errors)
    return float(pooled.estimate), float(pooled.standard_error)


def _compute_score_correction(state: LogisticState) -> float:
    """Return the term that the modified profile likelihood adds to a logistic slope's score.

    Without it, estimating an intercept in each of many small clusters biases the slope upwards.
    """
    x = state.likelihood.design.compute_linear_predictor(np.ones(1))
    centred_x = x - np.average(x, weights=state.variances)
    return float(np.average((0.5 - state.risk) * centred_x, weights=state.variances))


POOLING_METHODS: dict[str, Callable[[Sequence[Cluster]], MetaAnalysisResult]] = {
    **{key: partial(_pool_concordance, key) for key in ("harrell_c", "wolbers_c", "auc")},
    "slope": _pool_slope,
    "intercept": _pool_intercept,
    "observed_over_expected": _pool_observed_over_expected,
}
