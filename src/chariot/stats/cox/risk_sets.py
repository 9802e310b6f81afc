"""Risk sets of a Cox model, stored so that sums over them are cumulative sums.

Each patient is at risk for a contiguous range of their stratum's event times. A range that begins
at the stratum's first event time is stored as a weight at its last one. A reverse cumulative sum of
those weights then gives the total of each risk set.

With late entry, the usual method adds patients at exit and subtracts them at entry. That suffers
catastrophic cancellation when late hazards are much larger than early ones. Instead, each range is
split at the index within it that is divisible by the highest power of 2. Its weight is stored at
both endpoints, and summed towards the split. Ranges that split at the same power form one
`AtRiskBlock`. There are at most log2(event times) such blocks, and their totals are only added.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.follow_up import FollowUp
from chariot.stats.jit import jit_compile
from chariot.stats.sorting import argsort_stable, find_unique, searchsorted_right

MIN_EVENT_TIMES_FOR_SORTING = 30_000


@dataclass(frozen=True)
class AtRiskBlock:
    """Some patients' ranges of event times at risk, stored as weights at the ranges' endpoints."""

    rows: IntArray | slice  # the patients in this block
    endpoint_weights: csr_array  # shape (patients in this block, event times)
    direction: IntArray  # of summation between adjacent times: 1 forwards, -1 backwards, 0 none

    @cached_property
    def transposed_endpoint_weights(self) -> csc_array:
        """The transpose of `endpoint_weights`, with shape (event times, patients)."""
        return self.endpoint_weights.T

    def accumulate_to_endpoints(self, values_by_time: FloatArray) -> FloatArray:
        """Return the cumulative sums of `values_by_time` from which sums over ranges are formed.

        - Without late entry, element t is the sum from the stratum's first event time to t.
        - With late entry, each range is split in two. Element t is the sum between endpoint t and
          the split point.
        """
        # `direction` leads away from the endpoints, so reverse it.
        return accumulate_in_place(values_by_time.copy(), -self.direction)


class RiskSets:
    """The risk set and events at each event time of each stratum, reusable across fits.

    Event times are sorted by stratum, then time. Stratum s has the time indices
    `stratum_indptr[s]:stratum_indptr[s + 1]`.
    """

    def __init__(self, follow_up: FollowUp) -> None:
        """Index the distinct event times, and find the range of them at which each row is at risk.

        `times` has the event times of all strata, concatenated. Those of stratum s are
        `times[stratum_indptr[s]:stratum_indptr[s + 1]]`.
        """
        self.follow_up = follow_up
        self.event_rows = np.flatnonzero(follow_up.event)
        self.time_index = EventTimeIndex.from_follow_up(follow_up)
        strata = None if follow_up.strata is None else follow_up.strata[self.event_rows]
        self.times = self.time_index.times
        self.stratum_indptr = self.time_index.stratum_indptr
        self.event_time_indices = (
            self.time_index.count_event_times_up_to(follow_up.time[self.event_rows], strata) - 1
        )
        self.event_offsets = follow_up.last_offset[self.event_rows]
        self.event_multipliers = np.exp(self.event_offsets)
        self._index_in_stratum = np.arange(len(self.times)) - np.repeat(
            self.stratum_indptr[:-1], np.diff(self.stratum_indptr)
        )
        # Element i is 1 if event times i and i + 1 are in the same stratum.
        self._is_same_stratum = (self._index_in_stratum[1:] > 0).astype(np.int8)
        self.at_risk_blocks = list(self._iter_at_risk_blocks())

    def sum_over_risk_sets(
        self, sum_at_endpoints: Callable[[AtRiskBlock], FloatArray]
    ) -> FloatArray:
        """Return the sum of a per-patient quantity over the risk set at each event time.

        A block stores some patients' ranges of time at risk, as weights at the ranges' endpoints.
        `sum_at_endpoints(block)` must return `block.endpoint_weights.T @ quantity[block.rows]`. A
        cumulative sum over time then carries each patient's quantity across their whole range.
        """
        totals = (
            accumulate_in_place(sum_at_endpoints(block), block.direction)
            for block in self.at_risk_blocks
        )
        result = next(totals)
        for block_totals in totals:
            result += block_totals
        return result

    def sum_over_time_at_risk(self, values_by_time: FloatArray) -> FloatArray:
        """Sum exp(offset) × `values_by_time` over the event times when each patient is at risk.

        Each result is a weighted sum of cumulative sums, taken at the endpoints of the patient's
        ranges of time at risk.
        """
        # The first block has a row for every patient.
        first_block, *late_entry_blocks = self.at_risk_blocks
        result = first_block.endpoint_weights @ first_block.accumulate_to_endpoints(values_by_time)
        for block in late_entry_blocks:
            cumulative_sums = block.accumulate_to_endpoints(values_by_time)
            result[block.rows] += block.endpoint_weights @ cumulative_sums
        return result

    def accumulate_by_stratum(self, values_by_time: FloatArray) -> FloatArray:
        """Return the cumulative sum of `values_by_time` within each stratum."""
        return accumulate_in_place(values_by_time.copy(), self._is_same_stratum)

    def _iter_at_risk_blocks(self) -> Iterator[AtRiskBlock]:
        """Yield the ranges of event times at risk, in blocks that can share one cumulative sum.

        Each follow-up interval gives one range, from the patient's entry to the interval's stop.

        - The first block has the ranges that begin at their stratum's first event time.
        - The other ranges (late entry) are grouped by the highest bit in which their first and last
          indices differ. They can then be summed without subtraction, which would lose precision.
        """
        follow_up = self.follow_up
        strata = self.follow_up.strata
        interval_counts = np.diff(follow_up.indptr)
        # A patient's ranges overlap. Weighting each by the drop in exp(offset) at its end makes
        # their weights add up to exp(offset) at every time.
        weights = follow_up.multiplier_drops
        interval_strata = None if strata is None else np.repeat(strata, interval_counts)
        last_index = self.time_index.count_event_times_up_to(follow_up.stop, interval_strata) - 1
        stratum_start = 0 if interval_strata is None else self.stratum_indptr[interval_strata]
        if follow_up.entry is None:
            yield self._build_first_block(last_index >= stratum_start, last_index, weights)
            return
        first_index = np.repeat(
            self.time_index.count_event_times_up_to(follow_up.entry, strata), interval_counts
        )
        is_nonempty = last_index >= first_index
        yield self._build_first_block(
            is_nonempty & (first_index == stratum_start), last_index, weights
        )
        late_intervals = np.flatnonzero(is_nonempty & (first_index > stratum_start))
        patient = np.repeat(np.arange(len(interval_counts)), interval_counts)
        differing_bits = (
            self._index_in_stratum[first_index[late_intervals]]
            ^ self._index_in_stratum[last_index[late_intervals]]
        )
        _, bit_lengths = np.frexp(differing_bits | 1)  # `| 1` assigns equal indices to bit 0
        highest_bits = bit_lengths - 1
        for bit in np.flatnonzero(np.bincount(highest_bits)):
            intervals = late_intervals[highest_bits == bit]
            yield self._build_late_entry_block(
                int(bit),
                patient[intervals],
                first_index[intervals],
                last_index[intervals],
                weights[intervals],
            )

    def _build_first_block(
        self, mask: BoolArray, last_index: IntArray, weights: FloatArray
    ) -> AtRiskBlock:
        """Store the ranges of time at risk that begin at their stratum's first event time.

        `mask` selects the follow-up intervals with such a range. Each weight is stored at the
        range's last event time, `last_index`. A reverse cumulative sum then gives risk-set totals.
        """
        # The intervals of patient i are the entries `indptr[i]:indptr[i + 1]` of the matrix.
        indptr = np.append(0, np.cumsum(mask))[self.follow_up.indptr]
        shape = (len(indptr) - 1, len(self.times))
        return AtRiskBlock(
            rows=slice(None),
            endpoint_weights=csr_array((weights[mask], last_index[mask], indptr), shape),
            direction=-self._is_same_stratum,  # -1 (backwards) within a stratum, 0 between strata
        )

    def _build_late_entry_block(
        self,
        bit: int,
        patient: IntArray,
        first_index: IntArray,
        last_index: IntArray,
        weights: FloatArray,
    ) -> AtRiskBlock:
        """Store late-entry ranges of event times at risk, each from `first_index` to `last_index`.

        Divide each stratum's event times into segments of length 2**`bit`. Every range given here
        starts in an even segment and ends in the next, unless it is a single event time.

        The range's weight is stored at both endpoints. Cumulative sums from each endpoint to the
        boundary between the two segments then cover the range exactly once.
        """
        patient_starts = np.flatnonzero(np.diff(patient, prepend=-1))
        endpoints = np.column_stack([first_index, last_index]).ravel()
        last_weights = weights * (last_index > first_index)  # count a single event time only once
        weight_pairs = np.column_stack([weights, last_weights]).ravel()
        indptr = 2 * np.append(patient_starts, len(patient))
        endpoint_weights = csr_array(
            (weight_pairs, endpoints, indptr), (len(patient_starts), len(self.times))
        )
        # Sum forwards (1) in even segments, backwards (-1) in odd ones, and not (0) between them.
        segment = self._index_in_stratum >> bit
        is_same_segment = self._is_same_stratum * (segment[1:] == segment[:-1])
        direction = is_same_segment * (1 - 2 * (segment[1:] & 1))
        return AtRiskBlock(patient[patient_starts], endpoint_weights, direction.astype(np.int8))


class EventTimeIndex(NamedTuple):
    """The distinct event times of each stratum, concatenated, with keys for searching them."""

    times: np.ndarray
    stratum_indptr: IntArray
    unique_times: np.ndarray  # the event times of all strata together
    keys: IntArray  # sorted; encodes each event time's stratum and rank in `unique_times`

    @classmethod
    def from_follow_up(cls, follow_up: FollowUp) -> EventTimeIndex:
        """Index the distinct event times of `follow_up` by stratum.

        Each (stratum, time) pair gets a sortable integer key: stratum × `key_stride` + rank. The
        rank is the time's position in `unique_times`, counted from 1.
        """
        unique_times = follow_up.event_times
        key_stride = len(follow_up.event_times) + 1
        if follow_up.strata is None:
            return cls(
                times=unique_times,
                stratum_indptr=np.array([0, len(unique_times)]),
                unique_times=unique_times,
                keys=np.arange(1, key_stride),
            )
        ranks = searchsorted_right(unique_times, follow_up.time[follow_up.event])
        keys = find_unique(follow_up.strata[follow_up.event].astype(np.int64) * key_stride + ranks)
        stratum_count = int(follow_up.strata.max()) + 1
        stratum_indptr = np.searchsorted(keys, np.arange(stratum_count + 1) * key_stride)
        times = unique_times[keys % key_stride - 1]
        return cls(times, stratum_indptr, unique_times, keys)

    def count_event_times_up_to(self, times: np.ndarray, strata: IntArray | None) -> IntArray:
        """Return each row's position in the event times of all strata, concatenated by stratum.

        This is the number of event times up to the row's time in its own stratum, plus the number
        in all earlier strata.
        """
        ranks = searchsorted_right(self.unique_times, times)
        if strata is None:
            return ranks
        row_keys = strata.astype(np.int64) * (len(self.unique_times) + 1) + ranks
        return searchsorted_right(self.keys, row_keys)


def compute_cache_friendly_order(follow_up: FollowUp) -> IntArray | None:
    """Return the row order by stratum and time, which speeds up sums by event time in a large fit.

    Return None if there are so few event times that those sums fit in the CPU cache anyway.
    """
    time = follow_up.time
    strata = follow_up.strata
    stratum_count = 1 if strata is None else int(strata.max()) + 1
    max_event_time_count = min(
        len(follow_up.event_times) * stratum_count, int(follow_up.event.sum())
    )
    if max_event_time_count < MIN_EVENT_TIMES_FOR_SORTING:
        return None
    # Time is scaled to below 1, so that it orders the rows only within a stratum.
    return argsort_stable(time if strata is None else strata + time / (time.max() + 1))


def accumulate_in_place(values: FloatArray, direction: IntArray) -> FloatArray:
    """Cumulatively sum the rows of `values` in place, and return `values`.

    `direction[i]` is 1 to add row i to row i + 1, -1 to add row i + 1 to row i, or 0 for neither.
    """
    _accumulate_rows(values if values.ndim == 2 else values[:, None], direction)
    return values


@jit_compile
def _accumulate_rows(values: FloatArray, direction: IntArray) -> None:
    """Add row i to row i + 1 where `direction[i]` is positive, and the reverse where negative."""
    for i in range(len(direction)):
        if direction[i] > 0:
            for j in range(values.shape[1]):
                values[i + 1, j] += values[i, j]
    for i in range(len(direction) - 1, -1, -1):
        if direction[i] < 0:
            for j in range(values.shape[1]):
                values[i, j] += values[i + 1, j]
