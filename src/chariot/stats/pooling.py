"""Pooling of estimates across imputations by Rubin's rules."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from chariot.stats.arrays import FloatArray

BOUNDARY_EPSILON = 1e-12  # keeps estimates inside the open domain of a log or logit


@dataclass(frozen=True)
class PooledEstimate:
    """Pooled estimates, with standard errors and the degrees of freedom of their t intervals."""

    estimate: FloatArray
    standard_error: FloatArray
    degrees_of_freedom: FloatArray

    @property
    def interval(self) -> tuple[FloatArray, FloatArray]:
        """The 95% confidence interval."""
        # `stdtrit` is the quantile function of Student's t.
        from scipy.special import stdtrit

        half_width = stdtrit(self.degrees_of_freedom, 0.975) * self.standard_error
        return self.estimate - half_width, self.estimate + half_width


def apply_rubins_rules(
    estimates: ArrayLike, standard_errors: ArrayLike, complete_df: ArrayLike = np.inf
) -> PooledEstimate:
    """Pool estimates by Rubin's rules. Axis 0 indexes the imputations.

    `complete_df` is the complete-data degrees of freedom.
    """
    estimates = np.asarray(estimates, dtype=float)
    imputation_count = len(estimates)
    within = np.mean(np.square(standard_errors), axis=0)
    ddof = min(imputation_count - 1, 1)  # a single imputation has variance 0, not NaN
    between = (1 + 1 / imputation_count) * estimates.var(axis=0, ddof=ddof)
    with np.errstate(divide="ignore", invalid="ignore"):
        missing_fraction = np.where(between > 0, between / (within + between), 0)
        # The Satterthwaite approximation for the sum of the two variance components.
        pooled_df = 1 / (
            missing_fraction**2 / max(imputation_count - 1, 1)
            + (1 - missing_fraction) ** 2 / np.asarray(complete_df)
        )
    return PooledEstimate(estimates.mean(axis=0), np.sqrt(within + between), pooled_df)


def compute_d1_p_value(estimates: FloatArray, covariances: FloatArray) -> float:
    """Return the p-value of the pooled Wald test that all parameters are 0.

    This is Li, Raghunathan and Rubin's (1991) D1. Axis 0 indexes the imputations.
    """
    from scipy.special import chdtrc as chi_squared_upper_tail
    from scipy.special import fdtrc as f_upper_tail

    (imputation_count, parameter_count) = estimates.shape
    mean = estimates.mean(axis=0)
    within = covariances.mean(axis=0)
    wald = mean @ np.linalg.solve(within, mean)
    deviations = estimates - mean
    if not deviations.any():
        return float(chi_squared_upper_tail(parameter_count, wald))
    between_df = parameter_count * (imputation_count - 1)
    variance_increase = (
        (1 + 1 / imputation_count)
        * np.sum(deviations.T * np.linalg.solve(within, deviations.T))
        / between_df
    )
    if between_df > 4:
        denominator_df = 4 + (between_df - 4) * (1 + (1 - 2 / between_df) / variance_increase) ** 2
    else:
        denominator_df = (
            between_df * (1 + 1 / parameter_count) * (1 + 1 / variance_increase) ** 2 / 2
        )
    f_statistic = wald / parameter_count / (1 + variance_increase)
    finite_df = min(denominator_df, 1e9)
    return float(f_upper_tail(parameter_count, finite_df, f_statistic))


def compute_logit_interval(proportion: PooledEstimate) -> tuple[FloatArray, FloatArray]:
    """Return the 95% confidence limits of a proportion, computed on the logit scale."""
    clipped = proportion.estimate.clip(BOUNDARY_EPSILON, 1 - BOUNDARY_EPSILON)
    logit_estimate = PooledEstimate(
        _logit(clipped),
        proportion.standard_error / (clipped * (1 - clipped)),
        proportion.degrees_of_freedom,
    )
    lower, upper = map(_expit, logit_estimate.interval)
    # An estimate of 0 or 1 was clipped, so widen the interval to include it.
    return np.minimum(lower, proportion.estimate), np.maximum(upper, proportion.estimate)


def _logit(proportion: FloatArray) -> FloatArray:
    return np.log(proportion / (1 - proportion))


def _expit(logit: FloatArray) -> FloatArray:
    """Return the inverse logit, clipping very negative values so that exp() cannot overflow."""
    return 1 / (1 + np.exp(-logit.clip(-700)))


@dataclass(frozen=True)
class PoolingScale:
    """A transformation under which an estimate is approximately normal, for pooling.

    `derivative` is that of `transform`, and `limits` bounds its domain.
    """

    transform: Callable[[FloatArray], FloatArray] = np.asarray
    inverse: Callable[[FloatArray], FloatArray] = np.asarray
    derivative: Callable[[FloatArray], FloatArray] = np.ones_like
    limits: tuple[float, float] = (-np.inf, np.inf)

    def pool_estimates(
        self,
        estimates: FloatArray,
        standard_errors: FloatArray,
        complete_df: FloatArray,
        null_rms: FloatArray,
    ) -> tuple[float, float, float, float]:
        """Pool by Rubin's rules on this scale; return the estimate, standard error and 95% limits.

        Each argument has one value per imputation. Inputs and results are untransformed.

        - `complete_df`: the complete-data degrees of freedom.
        - `null_rms`: for a measure of error such as the integrated calibration index, the root mean
          square that sampling noise alone would give. It is 0 for other measures.
        """
        clipped = estimates.clip(
            self.limits[0] + BOUNDARY_EPSILON, self.limits[1] - BOUNDARY_EPSILON
        )
        pooled = apply_rubins_rules(
            self.transform(clipped), standard_errors * self.derivative(clipped), complete_df.min()
        )
        pooled_mean, lower, upper = self.inverse(np.array([pooled.estimate, *pooled.interval]))
        # Sampling noise inflates the squared error, so subtract it from the squared lower limit.
        if null_rms.any():
            lower = np.sqrt(max(max(lower, 0) ** 2 - null_rms.mean() ** 2, 0))
        # If all imputations agree, return their value, unaffected by clipping and rounding error.
        estimate = estimates[0] if np.ptp(estimates) == 0 else pooled_mean
        standard_error = pooled.standard_error / self.derivative(pooled_mean)
        return (
            estimate,
            float(standard_error),
            np.minimum(lower, estimate),
            np.maximum(upper, estimate),
        )


IDENTITY_SCALE = PoolingScale()
LOG_SCALE = PoolingScale(np.log, np.exp, np.reciprocal, (0, np.inf))
LOGIT_SCALE = PoolingScale(
    _logit, _expit, lambda proportion: 1 / (proportion * (1 - proportion)), (0, 1)
)
