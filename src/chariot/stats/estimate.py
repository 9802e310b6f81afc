"""Point estimates with standard errors and influence values."""

from dataclasses import dataclass, field

import numpy as np

from chariot.stats.arrays import FloatArray


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its standard error.

    Estimates from the same patients can be subtracted or divided; their influence values give the
    standard error of the result.

    Attributes
    ----------
    estimate : float
        The point estimate.
    standard_error : float
        Its standard error, or NaN if none was computed.
    influence : ndarray of shape (n,) or None
        Each patient's influence on the estimate. The squares sum to the variance.
    null_rms : float
        For a distance such as the ICI, its root mean square when the true value is 0.
    """

    estimate: float
    standard_error: float = np.nan
    influence: FloatArray | None = field(default=None, repr=False)
    null_rms: float = field(default=0, repr=False)

    @classmethod
    def from_influence(cls, estimate: float, influence: FloatArray) -> Estimate:
        """Build an estimate whose variance is the sum of the squared `influence` values."""
        return cls(float(estimate), float(np.sqrt(np.sum(influence * influence))), influence)

    def __sub__(self, other: Estimate) -> Estimate:
        """Return the paired difference between two estimates from the same patients."""
        assert self.influence is not None and other.influence is not None
        return Estimate.from_influence(
            self.estimate - other.estimate, self.influence - other.influence
        )

    def __truediv__(self, other: Estimate) -> Estimate:
        """Return the ratio, with a delta-method standard error if both have influence values."""
        ratio = self.estimate / other.estimate
        if self.influence is None or other.influence is None:
            return Estimate(ratio)
        return Estimate.from_influence(
            ratio, (self.influence - ratio * other.influence) / other.estimate
        )

    def apply_delta_method(self, value: float, derivative: float) -> Estimate:
        """Return f(estimate), given the `value` and `derivative` of f at the estimate."""
        influence = None if self.influence is None else derivative * self.influence
        return Estimate(float(value), abs(derivative) * self.standard_error, influence)

    @property
    def degrees_of_freedom(self) -> float:
        """Satterthwaite's degrees of freedom, low when a few patients dominate the variance."""
        if self.influence is None or not self.standard_error:
            return np.inf
        return float(1 / np.sum((self.influence / self.standard_error) ** 4))


def estimate_weighted_mean(values: np.ndarray, weights: FloatArray) -> Estimate:
    """Estimate the weighted mean of `values`, with a robust (influence-based) standard error."""
    total = weights.sum()
    mean = np.sum(weights * values) / total
    return Estimate.from_influence(mean, weights * (values - mean) / total)
