"""Links from risk to log cumulative hazard (complementary log-log) and to log odds (logit)."""

import numpy as np
from scipy.special import logit

from chariot.stats.arrays import FloatArray


def to_cloglog(risk: FloatArray) -> FloatArray:
    """Return log(−log(1 − risk)). A risk of 1 is clipped to the largest float below 1."""
    return np.log(-np.log1p(-np.minimum(risk, np.nextafter(1, 0))))


def from_cloglog(log_cumulative_hazard: FloatArray) -> FloatArray:
    """Return the risk, 1 − exp(−exp(x)): the inverse of the complementary log-log link."""
    return -np.expm1(-np.exp(log_cumulative_hazard))


def to_finite_logit(risk: FloatArray) -> FloatArray:
    """Return the log odds. A risk of 0 or 1 first moves half way to the nearest other risk."""
    is_interior = (risk > 0) & (risk < 1)
    lowest = np.min(risk, where=is_interior, initial=0.5) / 2
    highest = (1 + np.max(risk, where=is_interior, initial=0.5)) / 2
    return logit(risk.clip(lowest, min(highest, np.nextafter(1, 0))))
