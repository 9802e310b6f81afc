"""Causal effects as risk, odds or hazard ratios, and conversions between these scales.

Only offsets, which must be hazard ratios, are converted; interventions keep their scale.
Conversions go through the risk ratio, using the minimax approximations of VanderWeele (2020) for
outcome probabilities between `MIN_OUTCOME_RISK` and `MAX_OUTCOME_RISK`.
"""

import math
from typing import Literal, Self

from pydantic import PositiveFloat, field_validator, model_validator

from chariot.study.base import FrozenModel, create_omittable_field

EffectScale = Literal["risk", "odds", "hazard"]

MIN_OUTCOME_RISK, MAX_OUTCOME_RISK = 0.00001, 0.3
MAX_RATIO = 100
NORMAL_QUANTILE = 1.959964  # of a 95% interval


class Effect(FrozenModel):
    """A risk, odds or hazard ratio for a change of `per` units."""

    ratio: PositiveFloat
    scale: EffectScale
    per: float = 1

    @field_validator("ratio")
    @classmethod
    def _validate_ratio(cls, ratio: float) -> float:
        """Reject an implausible ratio: one more extreme than `MAX_RATIO` or its reciprocal."""
        if not 1 / MAX_RATIO <= ratio <= MAX_RATIO:
            raise ValueError(f"must lie between {1 / MAX_RATIO} and {MAX_RATIO}")
        return ratio

    @field_validator("per")
    @classmethod
    def _require_nonzero(cls, per: float) -> float:
        if per == 0:
            raise ValueError("must not be 0")
        return per

    @property
    def log_ratio_per_unit(self) -> float:
        """The log risk, odds or hazard ratio, as declared, for a change of one unit."""
        return math.log(self.ratio) / self.per

    def compute_log_hazard_ratio(self) -> float:
        """Return the log hazard ratio for a one-unit change.

        A risk or odds ratio becomes the hazard ratio that has the same approximate risk ratio.
        """
        declared_log_ratio = self.log_ratio_per_unit
        if self.scale == "hazard" or declared_log_ratio == 0:
            return declared_log_ratio
        from scipy.optimize import brentq

        log_risk_ratio = _to_log_risk_ratio(declared_log_ratio, self.scale)
        return brentq(
            lambda candidate: _to_log_risk_ratio(candidate, "hazard") - log_risk_ratio,
            -30,  # search interval for the log ratio
            30,
            xtol=1e-14,
        )


class EstimatedEffect(Effect):
    """An effect with an optional 95% confidence `interval`, propagated to risk intervals."""

    interval: tuple[PositiveFloat, PositiveFloat] | None = create_omittable_field(None)

    @model_validator(mode="after")
    def _validate_interval(self) -> Self:
        """Require the confidence interval, if given, to contain the ratio."""
        if self.interval and not self.interval[0] <= self.ratio <= self.interval[1]:
            raise ValueError("interval must be [lower, upper], where lower <= ratio <= upper")
        return self

    def add_standard_error(self) -> Self:
        """Return a copy with the log ratio increased by one standard error.

        The standard error is derived from the 95% confidence `interval`, and is 0 without one.
        """
        lower, upper = self.interval or (1, 1)
        multiplier = (upper / lower) ** (1 / (2 * NORMAL_QUANTILE))
        return self.model_copy(update={"ratio": self.ratio * multiplier})


def _to_log_risk_ratio(log_ratio: float, scale: EffectScale) -> float:
    """Convert a log odds or hazard ratio to an approximate log risk ratio (VanderWeele, 2020).

    The paper assumes that outcome probabilities lie between the bounds `w` and `u`, which are
    swapped for a ratio below 1. Its approximation is the geometric mean of two risk ratios: one
    where the unexposed have risk `w`, and one where the exposed have risk `u`.
    """
    if scale == "risk":
        return log_ratio
    ratio = math.exp(log_ratio)
    w, u = (
        (MIN_OUTCOME_RISK, MAX_OUTCOME_RISK) if ratio > 1 else (MAX_OUTCOME_RISK, MIN_OUTCOME_RISK)
    )
    if scale == "odds":
        return math.log(ratio * (u + ratio - ratio * u) / (1 - w + ratio * w)) / 2
    exposed_risk = -math.expm1(ratio * math.log1p(-w))  # if the unexposed have risk w
    unexposed_risk = -math.expm1(math.log1p(-u) / ratio)  # if the exposed have risk u
    return math.log(exposed_risk / unexposed_risk * u / w) / 2
