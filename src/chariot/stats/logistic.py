"""The likelihood of logistic regression, on an implicit design matrix.

The intercept is profiled out, as the baseline hazard is in a Cox model, so both share one solver.
The coefficients and their covariance equal those of a joint fit with the intercept.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit, logit

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.likelihood import LikelihoodDerivatives, RegressionFit

MIN_INFORMATION = 1e-300  # avoids dividing by 0 if every fitted risk is 0 or 1


@dataclass(frozen=True, repr=False)
class LogisticFit(RegressionFit):
    """A fitted logistic model. The log odds are x·`beta` − `centre`.

    Their variance is `variance_at_means` + (x − `means`)' `covariance` (x − `means`).
    """

    means: FloatArray  # of the design columns, weighted by risk × (1 − risk)
    variance_at_means: float


def fit_intercept(offset: FloatArray, event: BoolArray, weights: FloatArray) -> float:
    """Return the maximum likelihood intercept of the model logit(risk) = intercept + `offset`.

    At that intercept, the mean risk equals the proportion of patients with the event. The
    intercept is infinite if all patients have the same outcome.
    """
    if not (has_weight := weights > 0).all():
        offset, event, weights = offset[has_weight], event[has_weight], weights[has_weight]
    if event.all() or not event.any():
        return np.inf if event.any() else -np.inf
    observed_log_odds = logit(np.average(event, weights=weights))

    def compute_log_odds_error(intercept: float) -> float:
        """Return the log odds of the mean risk, minus those of the proportion with the event."""
        return logit(np.average(expit(offset + intercept), weights=weights)) - observed_log_odds

    # At the lower bound every risk is below that proportion, and at the upper bound above it.
    lower, upper = observed_log_odds - offset.max() - 1, observed_log_odds - offset.min() + 1
    return brentq(compute_log_odds_error, lower, upper, maxiter=500)


class LogisticLikelihood:
    """The likelihood of a binary `event`, with the optional penalty sum(`ridge` × β²) / 2."""

    def __init__(
        self,
        design: DesignMatrix,
        event: BoolArray,
        weights: FloatArray | None = None,
        ridge: FloatArray | None = None,
    ) -> None:
        self.design = design
        self.event = event
        self.weights = np.ones(design.row_count) if weights is None else weights
        self.ridge = np.zeros(len(design.column_centres)) if ridge is None else ridge

    @property
    def outcome_rows(self) -> tuple[IntArray, ...]:
        """The rows of positive weight that have the event, and those that do not."""
        has_weight = self.weights > 0
        return np.flatnonzero(has_weight & self.event), np.flatnonzero(has_weight & ~self.event)

    def with_weights(self, weights: FloatArray) -> Self:
        """Return the same likelihood with other frequency `weights`."""
        return type(self)(self.design, self.event, weights, self.ridge)

    def evaluate(self, coefficients: FloatArray) -> LogisticState:
        """Return the log-likelihood at `coefficients`, in an object that also gives derivatives."""
        return LogisticState(self, coefficients)


class LogisticState:
    """The logistic likelihood at `coefficients`, with the intercept that maximises it."""

    def __init__(self, likelihood: LogisticLikelihood, coefficients: FloatArray) -> None:
        """Fit the intercept, and compute the log odds and the penalised log-likelihood."""
        self.likelihood = likelihood
        self.coefficients = coefficients
        centred_predictor = likelihood.design.compute_linear_predictor(coefficients)
        intercept = fit_intercept(centred_predictor, likelihood.event, likelihood.weights)
        self.linear_predictor = centred_predictor + intercept
        # With uncentred predictors x, the log odds are x @ coefficients - centre.
        self.centre = float(likelihood.design.column_centres @ coefficients - intercept)
        self.risk = expit(self.linear_predictor)
        # Each patient's log probability of the outcome that they had.
        log_probabilities = log_expit(np.where(likelihood.event, 1, -1) * self.linear_predictor)
        # Mask patients of weight 0, whose log probability may be -inf: 0 * -inf is NaN.
        self.log_likelihood = float(
            np.sum(likelihood.weights * np.where(likelihood.weights > 0, log_probabilities, 0))
            - likelihood.ridge @ coefficients**2 / 2
        )

    @property
    def residuals(self) -> FloatArray:
        """Each patient's outcome minus their fitted risk, times their weight."""
        return self.likelihood.weights * (self.likelihood.event - self.risk)

    @cached_property
    def variances(self) -> FloatArray:
        """Each patient's risk × (1 − risk), times their weight."""
        return self.likelihood.weights * self.risk * expit(-self.linear_predictor)

    @cached_property
    def gradient(self) -> FloatArray:
        """The gradient of the penalised log-likelihood: observed minus expected column sums."""
        likelihood = self.likelihood
        score = likelihood.design.compute_weighted_sums(self.residuals)
        return score - likelihood.ridge * self.coefficients

    def compute_derivatives(self) -> LikelihoodDerivatives:
        """Return the gradient and information matrix of the penalised profile log-likelihood."""
        # `products` is Z'VZ, where Z is a column of ones followed by the design matrix X, and
        # V = diag(variances). Profiling out the intercept centres X at its V-weighted means.
        products = self.likelihood.design.compute_cross_products(self.variances)
        total, sums, second_moments = products[0, 0], products[0, 1:], products[1:, 1:]
        information = second_moments - np.outer(sums, sums / max(total, MIN_INFORMATION))
        # The third field, the diagonal of X'VX, gives the solver the scale of rounding error.
        return LikelihoodDerivatives(
            self.gradient, information + np.diag(self.likelihood.ridge), np.diag(second_moments)
        )

    def build_fit(self, covariance: FloatArray, iterations: int) -> LogisticFit:
        """Return a `LogisticFit` at these coefficients, with no column marked aliased or infinite.

        `means` are the column means, weighted by each patient's binomial variance.
        `variance_at_means` is the variance of the fitted log odds at those means.
        """
        design = self.likelihood.design
        total = max(float(self.variances.sum()), MIN_INFORMATION)
        return LogisticFit(
            terms=design.spec,
            beta=self.coefficients,
            covariance=covariance,
            log_likelihood=self.log_likelihood,
            iterations=iterations,
            aliased=(),
            infinite=(),
            centre=self.centre,
            means=design.column_centres + design.compute_weighted_sums(self.variances) / total,
            variance_at_means=1 / total,
        )
