"""Causal effects of risk factor changes on predicted risk (Pate et al., 2025, section 2.5.3).

Nothing is fitted. Each modifiable factor's causal effect is applied on its declared scale.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray
from chariot.study.effects import EffectScale
from chariot.study.interventions import ModifiableFactor

# Each person's log hazard, odds or risk ratio, keyed by effect scale.
type LogRatios = dict[EffectScale, FloatArray]

# The order of application. Risk ratios are last, because only they can reach the cap of 1.
SCALE_ORDER: tuple[EffectScale, ...] = ("hazard", "odds", "risk")
MIN_RISK, MAX_RISK = 1e-12, 1 - 1e-12  # range in which logarithms and derivatives are accurate
SLOPE_STEP = 1e-6  # minimum finite-difference step in a log ratio


def compute_log_ratios(factor: ModifiableFactor, before: ArrayLike, after: ArrayLike) -> LogRatios:
    """Return the log effect ratios for a risk factor changing from `before` to `after`.

    A continuous factor has a per-unit `effect`. A categorical factor's values are level names.
    """
    if factor.effect is None:
        return compute_step_log_ratios(
            factor, encode_levels(factor, before), encode_levels(factor, after)
        )
    change = compute_change(factor, before, after)
    return {factor.effect.scale: change * factor.effect.log_ratio_per_unit}


def compute_change(factor: ModifiableFactor, before: ArrayLike, after: ArrayLike) -> FloatArray:
    """Return `after` minus `before` for a continuous risk factor, within its effect's limits.

    Values below `factor.floor` are clamped to it, and the difference is clamped to ±`factor.cap`.
    """
    floor = -np.inf if factor.floor is None else factor.floor
    cap = np.inf if factor.cap is None else factor.cap
    start = np.maximum(np.asarray(before, float), floor)
    end = np.maximum(np.asarray(after, float), floor)
    change = np.clip(end - start, -cap, cap)
    if np.isnan(change).any():
        raise InputError("the risk factor's values before and after the change must not be missing")
    return change


def encode_levels(factor: ModifiableFactor, levels: Any) -> NDArray[np.int8]:
    """Return the index of each value of `levels` in the factor's ordered levels."""
    levels = levels if hasattr(levels, "dtype") else np.asarray(levels)
    codes = np.full(levels.shape, -1, np.int8)
    for index, level in enumerate(factor.levels):
        codes[np.asarray(levels == level)] = index
    if (codes < 0).any():
        raise InputError(f"a value is missing or not among the levels {', '.join(factor.levels)}")
    return codes


def compute_step_log_ratios(factor: ModifiableFactor, before: NDArray, after: NDArray) -> LogRatios:
    """Return the log effect ratios of a categorical risk factor going from `before` to `after`.

    `before` and `after` are indices of ordered levels, such as never, current and ex-smoker.
    `factor.steps` has the effect of moving from each level to the next, as a hazard, odds or risk
    ratio (its scale). The log ratios of the steps taken are summed separately for each scale.
    """
    if np.any((after == 0) & (before > 0)):
        raise InputError(f"a transition back to the level {factor.levels[0]} is not allowed")
    effects = [step.effect for step in factor.steps]
    log_ratios = {}
    for scale in dict.fromkeys(effect.scale for effect in effects):
        step_log_ratios = (
            effect.log_ratio_per_unit if effect.scale == scale else 0.0 for effect in effects
        )
        cumulative_log_ratios = np.array([0, *accumulate(step_log_ratios)])
        log_ratios[scale] = cumulative_log_ratios[after] - cumulative_log_ratios[before]
    return log_ratios


def sum_log_ratios(parts: Iterable[LogRatios]) -> LogRatios:
    """Combine effects by summing their log ratios within each scale (hazard, odds or risk)."""
    total: LogRatios = {}
    for part in parts:
        for scale, log_ratio in part.items():
            total[scale] = total.get(scale, 0) + log_ratio
    return total


def apply_log_ratios(risk: ArrayLike, log_ratios: Mapping[EffectScale, ArrayLike]) -> FloatArray:
    """Return `risk` after hazard ratios, then odds ratios, then risk ratios.

    A log ratio of 0 returns `risk` exactly. A NaN risk stays NaN.

    >>> [apply_log_ratios(0.75, {scale: np.log(0.5)}).round(4).item() for scale in SCALE_ORDER]
    [0.5, 0.6, 0.375]
    """
    risk = np.array(risk, float)
    if np.any((risk < 0) | (risk > 1)):
        raise InputError("a risk must lie between 0 and 1; divide percentages by 100")
    for scale in (scale for scale in SCALE_ORDER if scale in log_ratios):
        log_ratio = np.asarray(log_ratios[scale], float)
        risk = np.where(log_ratio == 0, risk, _apply_log_ratio(risk, log_ratio, scale))
    return risk


def _apply_log_ratio(risk: FloatArray, log_ratio: FloatArray, scale: EffectScale) -> FloatArray:
    """Return `risk` after one log ratio on the hazard, odds or risk scale."""
    log_ratio = log_ratio.clip(-700, 700)  # `exp` would overflow, and give NaN at risks of 0 and 1
    if scale == "odds":
        return risk / (risk + (1 - risk) * np.exp(-log_ratio))
    if scale == "risk":
        return np.minimum(risk * np.exp(log_ratio), 1)
    with np.errstate(divide="ignore"):
        return -np.expm1(np.log1p(-risk) * np.exp(log_ratio))


def compute_hazard_ratio(risk: FloatArray, log_ratios: LogRatios) -> FloatArray:
    """Return the constant hazard ratio that changes `risk` as much as all of `log_ratios` do.

    `log_ratios` may have hazard, odds and risk ratios. The hazard ratio is used as it is. The other
    two are converted by comparing the cumulative hazard, −log(1 − risk), before and after they are
    applied. Competing events are ignored.
    """
    log_hazard_ratio = log_ratios.get("hazard", 0.0)
    before = apply_log_ratios(risk, {"hazard": log_hazard_ratio}).clip(MIN_RISK, MAX_RISK)
    other_log_ratios: LogRatios = {
        scale: values for scale, values in log_ratios.items() if scale != "hazard"
    }
    after = apply_log_ratios(before, other_log_ratios).clip(max=1 - 1e-16)
    return np.exp(log_hazard_ratio) * (np.log1p(-after) / np.log1p(-before))


def attribute_change(
    risk: FloatArray, start: Mapping[str, LogRatios], end: Mapping[str, LogRatios]
) -> dict[str, FloatArray]:
    """Split a change in risk into one additive contribution per risk factor.

    `risk` is the risk with no effects applied. `start` and `end` have each factor's log hazard,
    odds or risk ratios before and after the change. These three scales are updated one at a time.
    Each update's change in risk is divided among the factors, in proportion to their changes in log
    ratio on that scale.
    """
    current = sum_log_ratios(start.values())
    final = sum_log_ratios(end.values())
    contributions = {name: np.zeros(len(risk)) for name in end}
    for scale in (scale for scale in SCALE_ORDER if scale in final):
        step = final[scale] - current[scale]
        # The factors' changes can sum to 0; a minimum `step` avoids division by 0.
        step = np.where(abs(step) > SLOPE_STEP, step, SLOPE_STEP)
        shifted_risk = apply_log_ratios(risk, current | {scale: current[scale] + step})
        slope = (shifted_risk - apply_log_ratios(risk, current)) / step
        for name in (name for name in end if scale in end[name]):
            contributions[name] += slope * (end[name][scale] - start[name][scale])
        current[scale] = final[scale]
    return contributions
