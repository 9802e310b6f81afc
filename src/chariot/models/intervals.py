"""Confidence intervals for individual risks, by the delta method and Rubin's rules.

The variance includes the coefficients, the baseline hazard and the between-imputation variation.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from chariot.stats.arrays import FloatArray
from chariot.stats.links import from_cloglog, to_cloglog
from chariot.stats.pooling import apply_rubins_rules
from chariot.study.effects import NORMAL_QUANTILE


@dataclass(frozen=True)
class VarianceComponents:
    """Within- and between-imputation variation of a per-person estimate, for Rubin's rules."""

    within: FloatArray  # within-imputation variance, shape (people,)
    deviations: FloatArray  # each imputation's estimate minus the mean, shape (imputations, people)

    def __add__(self, other: VarianceComponents) -> VarianceComponents:
        """Return the components of the sum of two estimates, independent within imputations."""
        return VarianceComponents(self.within + other.within, self.deviations + other.deviations)

    def scale(self, factor: FloatArray) -> VarianceComponents:
        """Return the variance components of the estimate after multiplying it by `factor`."""
        return VarianceComponents(self.within * factor**2, self.deviations * factor)

    def add_variance(self, variance: FloatArray | float) -> VarianceComponents:
        """Return a copy with an independent `variance` added to the within-imputation variance."""
        return VarianceComponents(self.within + variance, self.deviations)

    def compute_interval(self, risk: FloatArray) -> FloatArray:
        """Return 95% limits of `risk`, shape (2, people), from components on the cloglog scale."""
        with np.errstate(divide="ignore", over="ignore"):
            return from_cloglog(to_cloglog(risk) + self._compute_margins())

    def compute_logit_interval(self, risk: FloatArray) -> FloatArray:
        """Return 95% limits of `risk`, shape (2, people), from components on the logit scale."""
        return expit(logit(risk) + self._compute_margins())

    def _compute_margins(self) -> FloatArray:
        """Return minus and plus the half-width of each person's 95% interval."""
        pooled = apply_rubins_rules(self.deviations, standard_errors=np.sqrt(self.within)[None])
        # The deviations have mean 0, so the upper limit of their interval is its half-width.
        _, half_width = pooled.interval
        return np.outer([-1, 1], half_width)


def apply_risk_ratio(
    risk: FloatArray, limits: FloatArray, log_ratio: FloatArray, variance: FloatArray
) -> FloatArray:
    """Return the 95% limits of `risk` times the risk ratio exp(`log_ratio`).

    `limits` are the lower and upper limits of `risk`, and `variance` is that of `log_ratio`.

    The half-widths for the risk and the ratio are added in quadrature on the log scale. The
    complementary log-log scale is avoided because its variance diverges as risk approaches 1.
    """
    log_risk = np.log(risk.clip(1e-300))
    log_limits = np.log(limits.clip(1e-300))
    half_widths = np.hypot(log_limits - log_risk, NORMAL_QUANTILE * np.sqrt(variance))
    signs = [[-1], [1]]  # for the lower and the upper limit
    new_limits = np.exp(np.minimum(log_risk + log_ratio + signs * half_widths, 0))  # at most 1
    has_no_effect = (log_ratio == 0) & (variance == 0)
    return np.where(has_no_effect, limits, new_limits * (risk > 0))


def compute_cloglog_slope(risk: FloatArray) -> FloatArray:
    """Return the derivative of log(−log(1 − risk)) with respect to logit(risk)."""
    clipped_risk = risk.clip(1e-300, 1 - 1e-16)
    return clipped_risk / -np.log1p(-clipped_risk)
