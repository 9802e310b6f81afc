"""Random-effects meta-analysis over clusters, including those with few or no events.

In such a cluster an estimate is far from normal, or infinite, and its standard error is correlated
with it. The functions for these clusters therefore use a likelihood or a score instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, logit, roots_hermitenorm, stdtrit

from chariot.stats.arrays import FloatArray
from chariot.stats.cox.solver import ConvergenceError
from chariot.stats.pooling import BOUNDARY_EPSILON

ROUNDING_ERROR = 1e-10  # of the deviance, which is flat at a tau of 0
QUADRATURE_NODES, QUADRATURE_WEIGHTS = roots_hermitenorm(41)
CONTINUITY_CORRECTION = 0.5  # only positions the quadrature nodes and the starting values
DISPERSION_PRIOR_DF = 20  # the weight of the common dispersion in each cluster's own
MAX_ITERATIONS = 100
UNDAMPED_ITERATIONS = 5  # later steps are halved, because full steps can oscillate
STEP_TOLERANCE = 1e-3  # in standard errors

# Maps values of shape (clusters, nodes) to each cluster's log-likelihood at those values.
type ClusterLogLikelihood = Callable[[FloatArray], FloatArray]
# Maps a parameter's value to one cluster's one-step estimate from there, and its standard error.
type OneStepEstimator = Callable[[float], tuple[float, float]]


class MetaAnalysisResult(NamedTuple):
    """A pooled estimate with 95% confidence and prediction intervals."""

    estimate: float
    lower: float
    upper: float
    prediction_lower: float  # for the true value in a new cluster
    prediction_upper: float
    tau: float  # the SD of the clusters' true values


def fit_random_effects(estimates: FloatArray, standard_errors: FloatArray) -> MetaAnalysisResult:
    """Fit a random-effects meta-analysis by restricted maximum likelihood (REML).

    - Confidence interval: Hartung and Knapp's, with its variance floored at 1 / sum(weights).
    - Prediction interval: that of Higgins et al. (2009), which needs at least three clusters.
    """

    def compute_deviance(tau: float) -> float:
        """Return −2 times the restricted log-likelihood at between-cluster SD `tau`."""
        weights = 1 / (standard_errors**2 + tau**2)
        residuals = estimates - np.average(estimates, weights=weights)
        return weights @ residuals**2 - np.log(weights).sum() + np.log(weights.sum())

    tau = _estimate_tau(compute_deviance, estimates, standard_errors)
    weights = 1 / (standard_errors**2 + tau**2)
    mean = np.average(estimates, weights=weights)
    cluster_count = len(estimates)
    variance = (
        np.maximum(weights @ (estimates - mean) ** 2 / (cluster_count - 1), 1) / weights.sum()
    )
    return _build_result(mean, float(variance), tau, cluster_count)


def _estimate_tau(
    compute_deviance: Callable[[float], float], estimates: FloatArray, standard_errors: FloatArray
) -> float:
    """Return the between-cluster SD with the least deviance. The other arguments bound it."""
    max_tau = 2 * np.ptp(estimates) + standard_errors.min()
    optimum = minimize_scalar(
        compute_deviance, bounds=(0, max_tau), options={"xatol": 1e-6 * max_tau}
    )
    return float(optimum.x) if optimum.fun < compute_deviance(0) - ROUNDING_ERROR else 0.0


def _build_result(
    mean: float, variance: float, tau: float, cluster_count: int
) -> MetaAnalysisResult:
    """Add t intervals to a pooled `mean` with the sampling variance `variance`."""
    # `stdtrit` is the quantile function of Student's t.
    margin = stdtrit(cluster_count - 1, 0.975) * np.sqrt(variance)
    prediction_margin = stdtrit(cluster_count - 2, 0.975) * np.sqrt(variance + tau**2)
    return MetaAnalysisResult(
        mean, mean - margin, mean + margin, mean - prediction_margin, mean + prediction_margin, tau
    )


def fit_one_step_random_effects(estimators: Sequence[OneStepEstimator]) -> MetaAnalysisResult:
    """Pool a regression coefficient by penalised quasi-likelihood (Breslow and Clayton 1993).

    Each cluster's estimate is one Newton step from its predicted true value, so it is finite even
    with one event. These estimates are pooled, which updates the predictions, until convergence.
    """
    predicted = np.zeros(len(estimators))
    for iteration in range(MAX_ITERATIONS):
        estimates, standard_errors = np.transpose(
            [estimate(value) for estimate, value in zip(estimators, predicted, strict=True)]
        )
        if not np.isfinite(standard_errors).all():
            break
        result = fit_random_effects(estimates, standard_errors)
        reliability = result.tau**2 / (result.tau**2 + standard_errors**2)
        steps = result.estimate + reliability * (estimates - result.estimate) - predicted
        if np.all(np.abs(steps) < STEP_TOLERANCE * standard_errors):
            return result
        predicted += steps if iteration < UNDAMPED_ITERATIONS else steps / 2
    raise ConvergenceError("the meta-analysis did not converge")


class MixedModel(NamedTuple):
    """A likelihood for each cluster's true value, and a normal distribution of the true values.

    `rough_estimates` and `rough_errors` are a finite normal approximation to each likelihood. They
    guide the numerical integration and optimisation, and do not otherwise affect the result.
    """

    compute_log_likelihoods: ClusterLogLikelihood
    rough_estimates: FloatArray
    rough_errors: FloatArray

    def compute_deviance(self, mean: float, tau: float) -> float:
        """Return −2 times the marginal log-likelihood, by adaptive Gauss-Hermite quadrature."""
        # The nodes cover each cluster's approximate posterior, in units of `tau` from `mean`.
        total_variances = self.rough_errors**2 + tau**2
        centres = tau * (self.rough_estimates - mean) / total_variances
        scales = self.rough_errors / np.sqrt(total_variances)
        nodes = centres[:, None] + scales[:, None] * QUADRATURE_NODES
        log_integrands = (
            self.compute_log_likelihoods(mean + tau * nodes) + (QUADRATURE_NODES**2 - nodes**2) / 2
        )
        weights = scales[:, None] * QUADRATURE_WEIGHTS / QUADRATURE_WEIGHTS.sum()
        return -2 * np.logaddexp.reduce(log_integrands + np.log(weights), axis=1).sum()

    def estimate_mean(self, tau: float) -> tuple[float, float]:
        """Return the maximum likelihood estimate of the mean given `tau`, and its variance."""
        weights = 1 / (self.rough_errors**2 + tau**2)
        start = np.average(self.rough_estimates, weights=weights)
        step = weights.sum() ** -0.5 / 2  # about half a standard error
        compute_deviance = partial(self.compute_deviance, tau=tau)
        optimum = minimize_scalar(compute_deviance, bracket=(start - step, start), tol=1e-5)
        mean = float(optimum.x)
        # The information is half of the deviance's second derivative.
        rise = compute_deviance(mean - step) + compute_deviance(mean + step) - 2 * optimum.fun
        return mean, 2 * step**2 / max(rise, ROUNDING_ERROR)

    def fit(self) -> MetaAnalysisResult:
        """Fit the model. As in REML, the mean is integrated out to estimate `tau`."""

        def compute_restricted_deviance(tau: float) -> float:
            """Integrate over the mean by Laplace's approximation."""
            mean, variance = self.estimate_mean(tau)
            return self.compute_deviance(mean, tau) - np.log(variance)

        tau = _estimate_tau(compute_restricted_deviance, self.rough_estimates, self.rough_errors)
        return _build_result(*self.estimate_mean(tau), tau, len(self.rough_estimates))


def build_risk_ratio_model(
    events: FloatArray, sizes: FloatArray, expected_risks: FloatArray
) -> MixedModel:
    """Model `events` as binomial, with risk `expected_risks` × exp(the cluster's true value).

    With low risks this is the Poisson-normal model of observed/expected.
    """

    def compute_log_likelihoods(log_ratios: FloatArray) -> FloatArray:
        log_risks = np.minimum(np.log(expected_risks)[:, None] + log_ratios, -BOUNDARY_EPSILON)
        log_complements = np.log(-np.expm1(log_risks))
        return events[:, None] * log_risks + (sizes - events)[:, None] * log_complements

    risks, logit_errors = _approximate_proportions(events, sizes)
    log_errors = logit_errors * (1 - risks)
    return MixedModel(compute_log_likelihoods, np.log(risks / expected_risks), log_errors)


def build_log_odds_model(
    events: FloatArray, sizes: FloatArray, offsets: FloatArray | None = None
) -> MixedModel:
    """Model `events` by logistic regression with a random intercept for each cluster.

    `offsets` has shape (clusters, groups): the log odds that are added to the intercept in equally
    large groups of each cluster's patients. By default there is no offset.
    """
    offsets = np.zeros((len(events), 1)) if offsets is None else offsets

    def compute_log_likelihoods(intercepts: FloatArray) -> FloatArray:
        """Return the log-likelihood, up to a constant."""
        log_complements = log_expit(-intercepts[:, :, None] - offsets[:, None, :]).mean(axis=2)
        return events[:, None] * intercepts + sizes[:, None] * log_complements

    risks, logit_errors = _approximate_proportions(events, sizes)
    expected_risks = expit(offsets).mean(axis=1)
    return MixedModel(compute_log_likelihoods, logit(risks) - logit(expected_risks), logit_errors)


def _approximate_proportions(
    events: FloatArray, sizes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return proportions strictly between 0 and 1, and the standard errors of their logits."""
    if not 0 < events.sum() < sizes.sum():
        raise ConvergenceError("the pooled proportion is 0 or 1")
    corrected_sizes = sizes + 2 * CONTINUITY_CORRECTION
    proportions = (events + CONTINUITY_CORRECTION) / corrected_sizes
    return proportions, (corrected_sizes * proportions * (1 - proportions)) ** -0.5


def compute_effective_sizes(
    proportions: FloatArray, variances: FloatArray, sizes: FloatArray, variance_df: FloatArray
) -> FloatArray:
    """Return the sample sizes at which binomial proportions would be as precise as `proportions`.

    Each of `sizes` is divided by a dispersion: the ratio of the estimated variance, which has
    `variance_df` degrees of freedom, to the binomial variance. A cluster with few events cannot
    estimate its dispersion, so each is shrunk towards the dispersion of all clusters.
    """
    unit_variances = sizes * variances
    binomial_variances = proportions * (1 - proportions)
    variance_df = np.where(binomial_variances > BOUNDARY_EPSILON, variance_df, 0)
    if not variance_df @ unit_variances > 0:
        return sizes
    common = (variance_df @ unit_variances) / (variance_df @ binomial_variances)
    own = unit_variances / binomial_variances.clip(BOUNDARY_EPSILON)
    dispersions = (variance_df * own + DISPERSION_PRIOR_DF * common) / (
        variance_df + DISPERSION_PRIOR_DF
    )
    return sizes / dispersions
