"""Minimum sample size for validating a survival model with a target precision.

Riley et al. (2022) simulate cohorts of each size. This module instead computes asymptotic variances
by numerical integration over the same population, so there is no Monte Carlo error.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from chariot.errors import InputError, raise_if_errors
from chariot.stats.arrays import FloatArray

Z_975 = float(ndtri(0.975))
MIN_C, MAX_C = 0.51, 0.95
MAX_PREDICTOR_SD = 5  # the grids are too coarse for a larger SD of the linear predictor
PREDICTOR_GRID = np.linspace(-7, 7, 281)  # the linear predictor, in standard deviations
# Fractions of the horizon; denser near 0, where high-risk patients have their events.
TIME_GRID = np.union1d(np.linspace(0, 1, 201), np.geomspace(1e-12, 0.1, 200))


@dataclass(frozen=True)
class ValidationSize:
    """Result of `chariot.validation_sample_size`.

    Attributes
    ----------
    patients : int
        Required sample size: the largest of the three metric-specific sizes.
    events : int
        Expected number of observed events by the horizon in a sample of that size.
    for_observed_over_expected : int
        Sample size for the target precision of the observed/expected ratio.
    for_slope : int
        Sample size for the target precision of the calibration slope.
    for_c : int
        Sample size for the target precision of Harrell's C.
    """

    patients: int
    events: int
    for_observed_over_expected: int
    for_slope: int
    for_c: int


def validation_sample_size(
    risk: float,
    c: float,
    censored: float = 0,
    *,
    observed_over_expected_width: float = 0.2,
    slope_width: float = 0.2,
    c_width: float = 0.1,
) -> ValidationSize:
    """Return the minimum sample size for validating predicted risks at one horizon.

    The calculation assumes a well-calibrated model with a normally distributed linear predictor,
    and constant hazards of the event and of censoring.

    Parameters
    ----------
    risk
        Overall risk by the horizon: 1 minus the Kaplan-Meier survival.
    c
        Anticipated Harrell's C, with follow-up censored at the horizon.
    censored
        Probability of censoring before the horizon in the absence of events: 1 minus the reverse
        Kaplan-Meier estimate. Censoring at the horizon does not count.
    observed_over_expected_width, slope_width, c_width
        Target width (upper minus lower limit) of each metric's 95% confidence interval, as
        computed by `chariot.evaluate`.

    Returns
    -------
    ValidationSize
        The required number of patients, overall and for each metric, and the expected events.

    Raises
    ------
    InputError
        If an argument is out of range, or `c` is not attainable at this `risk`.

    Examples
    --------
    >>> size = validation_sample_size(risk=0.2, c=0.7, censored=0.3)
    >>> size.patients, size.events
    (4208, 716)
    """
    widths = (observed_over_expected_width, slope_width, c_width)
    checks = {
        "risk must lie between 0.0001 and 0.99; divide a percentage by 100": 1e-4 <= risk <= 0.99,
        f"c must lie between {MIN_C} and {MAX_C}": MIN_C <= c <= MAX_C,
        "censored must lie between 0 and 0.99; divide a percentage by 100": 0 <= censored <= 0.99,
        "observed_over_expected_width, slope_width and c_width must lie between 0 and 1": all(
            0 < width <= 1 for width in widths
        ),
    }
    raise_if_errors([message for message, is_valid in checks.items() if not is_valid])

    def compute_c(predictor_sd: float) -> float:
        """Return Harrell's C in a population whose linear predictor has SD `predictor_sd`."""
        # `compute_concordance` returns C and its variance.
        return _ValidationPopulation(risk, predictor_sd, censored).compute_concordance()[0]

    if c > (max_c := compute_c(MAX_PREDICTOR_SD)):
        raise InputError(
            f"at this outcome risk, the C statistic c must be under {math.floor(100 * max_c) / 100}"
        )
    # Solve for the SD of the linear predictor that gives this `c`.
    predictor_sd = brentq(lambda predictor_sd: compute_c(predictor_sd) - c, 0.005, MAX_PREDICTOR_SD)
    population = _ValidationPopulation(risk, predictor_sd, censored)
    # The observed/expected interval is symmetric on the log scale, where a width of w around 1
    # needs a half-width of asinh(w / 2).
    variances_and_half_widths = (
        (population.compute_log_ratio_variance(), math.asinh(observed_over_expected_width / 2)),
        (population.compute_slope_variance(), slope_width / 2),
        (population.compute_concordance()[1], c_width / 2),
    )
    sizes = [
        math.ceil(variance * (Z_975 / half_width) ** 2)
        for variance, half_width in variances_and_half_widths
    ]
    return ValidationSize(max(sizes), round(max(sizes) * population.events.sum()), *sizes)


class _ValidationPopulation:
    """A population discretised by linear predictor (rows) and time interval (columns).

    Arrays contain proportions of patients. Variances are for a sample size of 1.
    """

    def __init__(self, risk: float, predictor_sd: float, censored: float) -> None:
        """Tabulate the expected events, censorings and numbers at risk, as proportions.

        Rows are values of a normal linear predictor with SD `predictor_sd`, and columns are
        intervals of time, with the horizon at 1. Hazards are constant, and are set to give the
        overall `risk` and the probability `censored` of censoring by the horizon.
        """
        self.linear_predictor = predictor_sd * PREDICTOR_GRID[:, None]
        self.density = np.exp(-(PREDICTOR_GRID[:, None] ** 2) / 2)
        self.density /= self.density.sum()
        # Solve for the log baseline hazard that gives the overall `risk`, searching from −120 to
        # 120.
        intercept = brentq(
            lambda intercept: (
                np.sum(self.density * -np.expm1(-np.exp(intercept + self.linear_predictor))) - risk
            ),
            -120,
            120,
        )
        self.hazard = np.exp(intercept + self.linear_predictor)
        self.censoring_rate = -math.log1p(-censored)
        exit_rate = self.hazard + self.censoring_rate
        under_follow_up = self.density * np.exp(-exit_rate * TIME_GRID)
        exits = under_follow_up[:, :-1] * -np.expm1(-exit_rate * np.diff(TIME_GRID))
        self.risk = risk
        self.events = exits * self.hazard / exit_rate
        self.censored = exits - self.events
        self.reaching_horizon = under_follow_up[:, -1]
        self.at_risk = under_follow_up[:, 1:] + exits / 2

    def compute_log_ratio_variance(self) -> float:
        """Return the variance of log(observed/expected risk), for a sample size of 1.

        Greenwood's formula is applied at each value of the linear predictor, and then averaged.
        """
        exit_rate = self.hazard + self.censoring_rate
        # Greenwood's variance at the horizon (time 1) is S(1)² ∫ hazard / P(at risk at t) dt.
        # This is its closed form for S(1) = exp(−hazard) and P(at risk at t) = exp(−exit_rate × t).
        greenwood = (
            self.hazard
            / exit_rate
            * np.exp(self.censoring_rate - self.hazard)
            * -np.expm1(-exit_rate)
        )
        return float(np.sum(self.density * greenwood)) / self.risk**2

    def compute_slope_variance(self) -> float:
        """Return the calibration slope's variance: the inverse of its Cox information."""
        # `events` is the proportion of patients with an event, by linear predictor (axis 0) and
        # time (axis 1). The information is the variance of the linear predictor among the events at
        # each time, weighted by those events and summed.
        events_by_time = self.events.sum(axis=0).clip(min=1e-300)  # avoid division by 0
        mean_by_time = (self.events * self.linear_predictor).sum(axis=0) / events_by_time
        information = np.sum(self.events * (self.linear_predictor - mean_by_time) ** 2)
        return 1 / float(information)

    def compute_concordance(self) -> tuple[float, float]:
        """Return Harrell's C and its influence-function variance, for a sample size of 1.

        The arrays are proportions of patients by linear predictor (axis 0) and time (axis 1).
        A patient's influence is their concordant pairs minus C times their comparable pairs.
        """
        # `_compute_mid_cumsum` is a cumulative sum in which ties count as half.
        earlier_events = _compute_mid_cumsum(self.events, axis=1)
        comparable_pairs = np.sum(self.events * self.at_risk.sum(axis=0))
        at_risk_with_lower_predictor = _compute_mid_cumsum(self.at_risk, axis=0)
        c = float(np.sum(self.events * at_risk_with_lower_predictor) / comparable_pairs)

        def compute_survivor_term(events: FloatArray) -> FloatArray:
            """Return a patient's influence on C from the pairs in which they survive longer.

            `events` is the proportion of patients with an earlier event, by linear predictor (axis
            0). All these pairs are comparable; those with a lower linear predictor are discordant.
            """
            comparable = events.sum(axis=0)
            discordant = _compute_mid_cumsum(events, axis=0)
            return (1 - c) * comparable - discordant

        # The influence from the pairs in which the patient has the earlier event.
        event_term = at_risk_with_lower_predictor - c * self.at_risk.sum(axis=0)
        # Sum over patients who have an event, are censored, or reach the horizon.
        sum_of_squares = (
            np.sum(self.events * (compute_survivor_term(earlier_events) + event_term) ** 2)
            + np.sum(self.censored * compute_survivor_term(earlier_events) ** 2)
            + np.sum(self.reaching_horizon * compute_survivor_term(self.events.sum(axis=1)) ** 2)
        )
        return c, float(sum_of_squares / comparable_pairs**2)


def _compute_mid_cumsum(proportions: FloatArray, axis: int) -> FloatArray:
    """Return the cumulative sum along `axis`, counting only half of the current element."""
    return proportions.cumsum(axis=axis) - proportions / 2
