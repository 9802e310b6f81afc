"""Survival outcomes with optional sampling or time-varying weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.follow_up import FollowUp


class WeightPeriod(NamedTuple):
    """The weights, from `start` until the next period, of the patients with time > `start`."""

    start: float
    weights: FloatArray


@dataclass(frozen=True)
class SurvivalOutcomes:
    """Follow-up times and `status`: 0 for censoring, 1 for the outcome, 2 for a competing event.

    Weights are either constant `case_weights` or time-varying `periods`, the first of which starts
    at 0. Period weights compensate for censoring, so they do not change the size of the cohort.
    """

    time: np.ndarray
    status: IntArray
    case_weights: FloatArray | None = None
    periods: tuple[WeightPeriod, ...] = ()

    @classmethod
    def from_events(cls, time: np.ndarray, event: BoolArray) -> SurvivalOutcomes:
        """Build unweighted outcomes with no competing events, from a boolean event indicator."""
        return cls(time, event.view(np.int8))

    def __len__(self) -> int:
        return len(self.time)

    @property
    def event(self) -> BoolArray:
        """Whether each patient had the outcome of interest, as opposed to any other exit."""
        return self.status == 1

    @property
    def has_competing_events(self) -> bool:
        return bool((self.status == 2).any())

    @property
    def is_weighted(self) -> bool:
        """Whether there are sampling weights, or weights that vary between periods of follow-up."""
        return self.case_weights is not None or bool(self.periods)

    @property
    def sample_weight(self) -> FloatArray:
        """Each patient's sampling weight at baseline, or 1 if there are no case weights."""
        return np.ones(len(self)) if self.case_weights is None else self.case_weights

    def select_rows(self, rows: BoolArray | IntArray) -> SurvivalOutcomes:
        """Return the outcomes and weights of the patients selected by `rows`.

        With time-varying weights (`periods`), `rows` must be a boolean mask, because each period
        has weights only for the patients still at risk at its start.
        """
        return SurvivalOutcomes(
            self.time[rows],
            self.status[rows],
            None if self.case_weights is None else self.case_weights[rows],
            tuple(
                WeightPeriod(start, weights[rows[self.time > start]])
                for start, weights in self.periods
            ),
        )

    def censor_at(self, horizon: float) -> SurvivalOutcomes:
        """Return the outcomes with administrative censoring at `horizon`."""
        if horizon >= self.time.max(initial=0):
            return self
        return replace(
            self,
            # A whole-number horizon is passed as an int, so that integer times stay integers.
            time=np.minimum(self.time, int(horizon) if horizon % 1 == 0 else horizon),
            status=self.status * (self.time <= horizon),  # later events get status 0 (censored)
            # Each period of follow-up has its own weights. Drop those after the horizon.
            periods=tuple(period for period in self.periods if period.start < horizon),
        )

    def iter_periods(self) -> Iterator[tuple[IntArray, float, FloatArray]]:
        """Yield (rows at risk at its start, end time, their weights) for each weighting period."""
        period_ends = [*(period.start for period in self.periods[1:]), np.inf]
        for (start, weights), end in zip(self.periods, period_ends, strict=True):
            yield np.flatnonzero(self.time > start), end, weights

    @cached_property
    def weighted_follow_up(self) -> FollowUp:
        """The follow-up with log weights as its offsets, in one interval per weighting period."""
        if not self.periods:
            follow_up = FollowUp.from_times(self.time, self.event)
            return (
                replace(follow_up, offset=np.log(self.sample_weight))
                if self.is_weighted
                else follow_up
            )
        # Each patient has one interval for each period that they enter: `indptr[i]:indptr[i + 1]`.
        period_counts = np.searchsorted([period.start for period in self.periods], self.time)
        indptr = np.append(0, np.cumsum(period_counts))
        stop = np.empty(indptr[-1], self.time.dtype)
        log_weight = np.empty(indptr[-1])
        for index, (rows, end, weights) in enumerate(self.iter_periods()):
            stop[indptr[rows] + index] = np.minimum(self.time[rows], end)
            log_weight[indptr[rows] + index] = np.log(weights)
        return FollowUp(self.time, self.event, indptr, stop, log_weight)

    def to_cox_inputs(self) -> tuple[FollowUp, FloatArray | None]:
        """Return the follow-up and case weights that give a Cox model these outcomes' weights.

        A time-varying weight is split into a case weight (the patient's last weight) and an offset
        (the log of the current weight divided by the last weight).
        """
        if not self.periods:
            return FollowUp.from_times(self.time, self.event), self.case_weights
        # A Cox model compares patients within risk sets, so each period's weights can be scaled to
        # a mean of 1. This stops the few heavily weighted patients in late periods from dominating.
        scaled_periods = tuple(
            WeightPeriod(start, weights / weights.mean())
            for start, weights in self.periods
            if len(weights)
        )
        follow_up = replace(self, periods=scaled_periods).weighted_follow_up
        # `follow_up` has one interval per patient and period, with the log weight as its offset.
        log_last_weights = follow_up.last_offset
        intervals_per_patient = np.diff(follow_up.indptr)
        offset = follow_up.offset - np.repeat(log_last_weights, intervals_per_patient)
        return replace(follow_up, offset=offset), np.exp(log_last_weights)
