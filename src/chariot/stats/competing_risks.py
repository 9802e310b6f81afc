"""Cumulative incidence of an outcome with death from other causes as a competing event."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.censoring import CensoringWeights
from chariot.stats.follow_up import FollowUp
from chariot.stats.outcomes import SurvivalOutcomes

WEIGHT_PERIOD_COUNT = 24
MAX_BATCH_ELEMENTS = 2**16  # a batch fits in the CPU cache

ArrayOrScalar = FloatArray | float


def build_fine_gray_follow_up(outcomes: SurvivalOutcomes, censoring: CensoringWeights) -> FollowUp:
    """Return Fine-Gray follow-up, in which patients with a competing event remain at risk.

    After a competing event at time s, the patient's weight at time t is G(t) / G(s), where G is the
    probability of remaining uncensored. The log weight is stored as an offset.

    To limit the number of intervals, time is divided into `WEIGHT_PERIOD_COUNT` periods with equal
    numbers of outcome events. G(t) is treated as constant within each period.
    """
    time = outcomes.time
    # Status 2 is a competing event.
    competing_rows = np.flatnonzero(outcomes.status == 2)
    event_times = np.sort(time[outcomes.event])
    period_ends = np.unique(
        event_times[np.linspace(0, len(event_times) - 1, WEIGHT_PERIOD_COUNT + 1)[1:].astype(int)]
    )
    # 1 / G, by event time and by the strata within which G was estimated.
    weights_by_time = censoring.weights_by_time
    period = np.searchsorted(period_ends, event_times)
    event_time_weights = weights_by_time[:, np.searchsorted(censoring.times, event_times)]
    censoring_survival = np.divide(
        1, event_time_weights, out=np.zeros(event_time_weights.shape), where=event_time_weights > 0
    )
    # G by stratum and period, averaged over the period's outcome event times.
    period_survival = np.array(
        [np.bincount(period, survival) for survival in censoring_survival]
    ) / np.bincount(period)

    # A patient with a competing event gets one added interval for each period that ends later.
    strata = censoring.strata[competing_rows]
    is_later_period = period_ends > time[competing_rows, None]
    # 1 / G(s), at each patient's competing event.
    exit_weights = weights_by_time[strata, np.searchsorted(censoring.times, time[competing_rows])]
    interval_counts = np.ones(len(time), dtype=int)
    interval_counts[competing_rows] += is_later_period.sum(axis=1)
    # Patient i has the intervals `indptr[i]:indptr[i + 1]`; the first is the observed follow-up.
    indptr = np.append(0, np.cumsum(interval_counts))
    is_added = np.ones(indptr[-1], dtype=bool)
    is_added[indptr[:-1]] = False
    stop = np.repeat(time, interval_counts)
    offset = np.zeros(indptr[-1])
    stop[is_added] = np.broadcast_to(period_ends, is_later_period.shape)[is_later_period]
    offset[is_added] = np.log(
        (exit_weights[:, None] * period_survival[strata])[is_later_period].clip(1e-12, 1)
    )
    last_stop = stop[indptr[1:] - 1]
    return FollowUp(last_stop, outcomes.event, indptr, stop, offset)


def compute_tie_factors(
    time: np.ndarray, status: IntArray, cause: int, days: ArrayLike, entry: ArrayLike = ()
) -> FloatArray:
    """Return the factor by which to multiply one `cause`'s hazard increment on each of `days`.

    A Cox fit keeps the patients who have another event on the same day at risk for that whole day.
    If times are coarse, such as whole years, it therefore underestimates the hazard. The factor
    instead lets them leave gradually, and is 1 on a day with no such patients.

    `status` has the event codes, and `cause` is one of them. `entry` has any delayed entry times,
    such as on the age scale. A patient is at risk only after entry.
    """

    def count_on_each_day(mask: BoolArray) -> IntArray:
        sorted_times = np.sort(time[mask])
        return np.searchsorted(sorted_times, days, "right") - np.searchsorted(sorted_times, days)

    not_entered_counts = np.size(entry) - np.searchsorted(np.sort(entry), days)
    at_risk_counts = len(time) - np.searchsorted(np.sort(time), days) - not_entered_counts

    def compute_hazard_per_event(event_counts: IntArray) -> FloatArray:
        """Return −log(1 − events / at risk) / events. Half a survivor keeps it finite."""
        event_counts = event_counts.clip(min=1)
        survivor_counts = np.maximum(at_risk_counts - event_counts, 0.5)
        return np.log1p(event_counts / survivor_counts) / event_counts

    return compute_hazard_per_event(count_on_each_day(status > 0)) / compute_hazard_per_event(
        count_on_each_day(status == cause)
    )


def scale_increments(cumulative_hazard: ArrayLike, factors: FloatArray) -> FloatArray:
    """Return `cumulative_hazard` with each increment multiplied by its element of `factors`."""
    return np.cumsum(np.diff(cumulative_hazard, prepend=0) * factors)


@dataclass(frozen=True)
class PiecewiseHazards:
    """Piecewise-constant cause-specific hazards. Arrays have shape (people, intervals)."""

    durations: FloatArray
    outcome_hazard: FloatArray  # cumulative hazard within the interval
    death_hazard: FloatArray

    def append_intervals(self, other: PiecewiseHazards) -> PiecewiseHazards:
        """Return these time intervals followed by those of `other`, for the same people."""
        return PiecewiseHazards(
            np.hstack([self.durations, other.durations]),
            np.hstack([self.outcome_hazard, other.outcome_hazard]),
            np.hstack([self.death_hazard, other.death_hazard]),
        )

    @cached_property
    def _total_hazard(self) -> FloatArray:
        """The cumulative hazard of either event within each interval, kept above 0 for division."""
        return np.maximum(self.outcome_hazard + self.death_hazard, 1e-300)

    @cached_property
    def _survival_at_start(self) -> FloatArray:
        """Each person's probability of being alive and event-free at the start of each interval."""
        return np.exp(self._total_hazard - self._total_hazard.cumsum(axis=1))

    @cached_property
    def _mean_survival(self) -> FloatArray:
        """The mean of the event-free survival curve over each interval.

        Survival decays exponentially within an interval. If it starts at S and the interval's
        cumulative hazard is H, the mean is S (1 − exp(−H)) / H.
        """
        return self._survival_at_start * -np.expm1(-self._total_hazard) / self._total_hazard

    @property
    def risk(self) -> FloatArray:
        """Each person's cumulative incidence of the outcome at the end of the last interval."""
        return np.einsum("ij,ij->i", self._mean_survival, self.outcome_hazard).clip(max=1)

    @property
    def death_risk(self) -> FloatArray:
        """Each person's cumulative incidence of competing death at the end of the last interval."""
        return np.einsum("ij,ij->i", self._mean_survival, self.death_hazard).clip(max=1)

    @property
    def event_free_survival(self) -> FloatArray:
        """Each person's probability of neither the outcome nor death by the last interval's end."""
        return np.exp(-self._total_hazard.sum(axis=1))

    @property
    def event_free_time(self) -> FloatArray:
        """Each person's restricted mean event-free time, in the unit of `durations`."""
        return np.einsum("ij,ij->i", self._mean_survival, self.durations)

    def compute_risk_gradients(self) -> tuple[FloatArray, FloatArray]:
        """Return the derivatives of `risk` with respect to log outcome and log death hazards.

        Both have shape (people, intervals). `outcome_hazard` and `death_hazard` are cumulative
        hazards within each interval.
        """
        interval_risk = self._mean_survival * self.outcome_hazard
        # The part of `risk` that accrues after each interval.
        subsequent_risk = interval_risk.sum(axis=1, keepdims=True) - interval_risk.cumsum(axis=1)
        survival_at_end = self._survival_at_start * np.exp(-self._total_hazard)
        # `risk_decrement` is −d(risk) / d(total hazard), through survival alone. A higher hazard
        # leaves fewer people at risk in later intervals (first term) and in this one (second term).
        risk_decrement = (
            subsequent_risk
            + self.outcome_hazard * (self._mean_survival - survival_at_end) / self._total_hazard
        )
        # Chain rule: d/d(log h) = h d/dh. The outcome hazard also raises `interval_risk` directly.
        return (
            interval_risk - self.outcome_hazard * risk_decrement,
            -self.death_hazard * risk_decrement,
        )


@dataclass(frozen=True)
class CauseSpecificBaselines:
    """Cumulative baseline hazards of the outcome and of death, linear between the `days`."""

    days: IntArray
    outcome_hazard: FloatArray
    death_hazard: FloatArray

    def build_piecewise_hazards(
        self,
        start: ArrayOrScalar,
        stop: ArrayOrScalar,
        outcome_hazard_ratio: FloatArray,
        death_hazard_ratio: ArrayOrScalar = 1.0,
    ) -> PiecewiseHazards:
        """Return each person's hazards of the outcome and of death, from day `start` to `stop`.

        Consecutive `self.days` define the intervals. The cumulative hazard within an interval is
        the person's time in it × the baseline rate × the person's hazard ratio.
        """
        # Make each argument a column vector, with one row per person.
        start, stop, outcome_hazard_ratio, death_hazard_ratio = (
            values[:, None]
            for values in np.broadcast_arrays(start, stop, outcome_hazard_ratio, death_hazard_ratio)
        )
        durations = (np.minimum(stop, self.days[1:]) - np.maximum(start, self.days[:-1])).clip(0)
        outcome_rate = np.diff(self.outcome_hazard) / np.diff(self.days)
        death_rate = np.diff(self.death_hazard) / np.diff(self.days)
        return PiecewiseHazards(
            durations,
            durations * outcome_rate * outcome_hazard_ratio,
            durations * death_rate * death_hazard_ratio,
        )

    def predict_risk(
        self,
        stop: ArrayOrScalar | IntArray,
        outcome_hazard_ratio: FloatArray,
        death_hazard_ratio: ArrayOrScalar = 1.0,
        start: ArrayOrScalar = 0,
    ) -> FloatArray:
        """Return each person's cumulative incidence of the outcome from day `start` to `stop`.

        Death is a competing event. The hazard ratios multiply the two baseline hazards.
        """
        arguments = np.broadcast_arrays(start, stop, outcome_hazard_ratio, death_hazard_ratio)
        risk = np.empty(len(outcome_hazard_ratio))
        for rows in self.list_batches(len(risk)):
            risk[rows] = self.build_piecewise_hazards(*(values[rows] for values in arguments)).risk
        return risk

    def predict_net_risks(
        self,
        start: ArrayOrScalar,
        stop: ArrayOrScalar,
        outcome_hazard_ratio: FloatArray,
        death_hazard_ratio: FloatArray,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the risks of the outcome and of death from `start` to `stop`, each on its own.

        A net risk is 1 − exp(−cumulative hazard). The hazards are 0 after the last of `days`.
        """

        def predict_net_risk(baseline: FloatArray, hazard_ratio: FloatArray) -> FloatArray:
            accrued = np.interp(stop, self.days, baseline) - np.interp(start, self.days, baseline)
            return -np.expm1(-accrued * hazard_ratio)

        return (
            predict_net_risk(self.outcome_hazard, outcome_hazard_ratio),
            predict_net_risk(self.death_hazard, death_hazard_ratio),
        )

    def list_batches(self, person_count: int) -> list[slice]:
        """Split people into row slices whose (people, intervals) arrays fit in the CPU cache."""
        batch_size = max(MAX_BATCH_ELEMENTS // len(self.days), 1)
        return [slice(start, start + batch_size) for start in range(0, person_count, batch_size)]
