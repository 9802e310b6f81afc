"""Each patient's time at risk, split into intervals with a constant log hazard offset."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.coercion import (
    get_column,
    merge_near_ties,
    parse_late_entry_data,
    parse_survival_data,
    require_columns,
    to_data_frame,
    to_finite_array,
    to_time_array,
)
from chariot.stats.sorting import find_unique, searchsorted_right

MAX_ABS_OFFSET = 30


@dataclass(frozen=True)
class FollowUp:
    """Survival data with piecewise-constant offsets, in compressed sparse row layout.

    Patient i has the intervals `indptr[i]:indptr[i + 1]` of `stop` and `offset`, which partition
    (entry, time]. If `entry` is None, everyone enters at 0. `strata` are codes from 0. A patient
    with time-varying covariates is represented by several consecutive rows.
    """

    time: np.ndarray
    event: BoolArray
    indptr: IntArray
    stop: np.ndarray
    offset: FloatArray
    entry: np.ndarray | None = None
    strata: IntArray | None = None

    @classmethod
    def from_times(
        cls, time: np.ndarray, event: BoolArray, entry: np.ndarray | None = None
    ) -> FollowUp:
        """Build follow-up with one interval per patient and no offset."""
        indptr = np.arange(len(time) + 1)
        return cls(time, event, indptr, stop=time, offset=np.zeros(len(time)), entry=entry)

    @classmethod
    def from_frames(
        cls,
        patients: pd.DataFrame,
        intervals: pd.DataFrame | None = None,
        time: str = "time",
        event: str = "event",
        start: str | None = None,
    ) -> FollowUp:
        """Validate a user's tables, and convert them to follow-up.

        `time`, `event` and `start` (the entry time) name columns of `patients`. `intervals`, if
        given, has each patient's time-varying log hazard offsets.
        """
        names = {"time": time, "event": event} | ({} if start is None else {"start": start})
        if invalid_arguments := [role for role, name in names.items() if not isinstance(name, str)]:
            raise InputError(f"{', '.join(invalid_arguments)} must be the name of a column")
        require_columns(
            patients, [*names.values(), *([] if intervals is None else ["patid"])], "patients"
        )
        columns = {role: get_column(patients, name, role) for role, name in names.items()}
        if start is None:
            entry = None
            (times, status) = parse_survival_data(columns["time"], columns["event"])
        else:
            entry, times, status = parse_late_entry_data(**columns)
        # Status 1 is the outcome; 0 and 2 (a competing event) count as censoring.
        follow_up = cls.from_times(times, status == 1, entry)
        return (
            follow_up
            if intervals is None
            else follow_up._split_into_intervals(intervals, patients["patid"])
        )

    def _split_into_intervals(self, intervals: pd.DataFrame, patid: pd.Series) -> FollowUp:
        """Return the follow-up split into the user's `intervals`, each with a log hazard offset.

        `patid` has the patients' ids in row order. Raise unless the intervals cover each patient's
        follow-up exactly, with no gaps or overlaps.
        """
        intervals = to_data_frame(intervals, "intervals")
        require_columns(intervals, ["patid", "start", "stop", "offset"], "intervals")
        patids = pd.Index(patid)
        if not patids.is_unique:
            raise InputError("patients: a patid is repeated; each patient must have one row")
        patient_index = patids.get_indexer(intervals["patid"])
        if (patient_index < 0).any():
            raise InputError(
                f"intervals: {np.sum(patient_index < 0)} rows have a patid not among the patients"
            )
        interval_counts = np.bincount(patient_index, minlength=len(patids))
        if not interval_counts.all():
            raise InputError(
                f"intervals: {np.sum(interval_counts == 0)} patients have none; "
                "each patient needs at least one interval"
            )
        # Merge near-equal start, stop, exit and entry times, so that they can be compared exactly.
        boundaries = [to_time_array(intervals[name], name) for name in ("start", "stop")]
        boundaries += [self.time] if self.entry is None else [self.time, self.entry]
        start, stop, time, entry = np.split(
            merge_near_ties(np.concatenate(boundaries)),
            np.cumsum([len(patient_index), len(patient_index), len(patids)]),
        )
        offset = to_finite_array(intervals["offset"], "offset")
        if np.abs(offset).max() > MAX_ABS_OFFSET:
            raise InputError(
                f"offset must be a log hazard ratio, between -{MAX_ABS_OFFSET} and {MAX_ABS_OFFSET}"
            )
        # Sort the intervals by patient and start time, unless they are already in that order.
        if not np.all(
            (patient_index[1:] > patient_index[:-1])
            | ((patient_index[1:] == patient_index[:-1]) & (start[1:] > start[:-1]))
        ):
            order = np.lexsort((start, patient_index))
            start = start[order]
            stop = stop[order]
            offset = offset[order]
        # Patient i has the intervals `indptr[i]:indptr[i + 1]`.
        indptr = np.append(0, np.cumsum(interval_counts))
        # Each must start where the previous one stops, or at entry if it is the patient's first.
        expected_start = np.roll(stop, 1)
        expected_start[indptr[:-1]] = 0 if self.entry is None else entry
        if (
            (start != expected_start).any()
            or (stop <= start).any()
            or (stop[indptr[1:] - 1] != time).any()
        ):
            raise InputError(
                f"intervals must run from {0 if self.entry is None else 'start'} to each "
                "patient's time, with no gap, overlap or repeat"
            )
        return FollowUp(
            time, self.event, indptr, stop, offset, None if self.entry is None else entry
        )

    def shift_time_scale(self, entry: np.ndarray) -> FollowUp:
        """Convert to a time scale, such as age, on which each patient's day 0 is at `entry`."""
        stop = self.stop + np.repeat(entry, np.diff(self.indptr))
        return replace(self, time=self.time + entry, stop=stop, entry=entry)

    def censor_at(self, limits: np.ndarray) -> FollowUp:
        """Censor each patient at their time in `limits`, which must not precede `entry`."""
        time = np.minimum(self.time, limits)
        exit_by_interval = np.repeat(time, np.diff(self.indptr))
        is_retained = self.start < exit_by_interval
        is_retained[self.indptr[:-1]] = True  # always keep each patient's first interval
        return replace(
            self,
            time=time,
            event=self.event & (self.time <= limits),
            indptr=np.append(0, np.cumsum(is_retained))[self.indptr],
            stop=np.minimum(self.stop, exit_by_interval)[is_retained],
            offset=self.offset[is_retained],
        )

    @property
    def start(self) -> np.ndarray:
        """The start of each interval: the patient's entry time, or their previous stop time."""
        start = np.roll(self.stop, 1)
        start[self.indptr[:-1]] = 0 if self.entry is None else self.entry
        return start

    def reorder_rows(self, order: IntArray) -> FollowUp:
        """Permute the patients by `order`. Requires one interval per patient and no offsets."""
        entry = None if self.entry is None else self.entry[order]
        strata = None if self.strata is None else self.strata[order]
        return replace(self.from_times(self.time[order], self.event[order], entry), strata=strata)

    @cached_property
    def event_times(self) -> np.ndarray:
        """The distinct times at which the outcome occurs, in increasing order."""
        return find_unique(self.time[self.event])

    def build_step_matrix(self, times: np.ndarray) -> csr_array:
        """Return a sparse matrix B that maps a baseline hazard to each patient's accrued hazard.

        If H is a cumulative hazard that jumps at `times`, B @ [0, *H] is the integral of
        exp(offset) dH over each patient's follow-up.
        """
        shape = (len(self.time), len(times) + 1)
        # Summation by parts: the integral from time 0 is the sum, over intervals, of H at the
        # interval's end times the drop in exp(offset) there.
        stop_matrix = csr_array(
            (self.multiplier_drops, searchsorted_right(times, self.stop), self.indptr), shape
        )
        if self.entry is None:
            return stop_matrix
        # Subtract the integral from time 0 to entry, which has the first interval's offset.
        entry_indices = (np.arange(len(self.time)), searchsorted_right(times, self.entry))
        return stop_matrix - csr_array(
            (np.exp(self.offset[self.indptr[:-1]]), entry_indices), shape
        )

    @property
    def multiplier_drops(self) -> FloatArray:
        """The drop in the hazard multiplier, exp(offset), at the end of each follow-up interval.

        After a patient's last interval the multiplier is 0. The multiplier at any time is therefore
        the sum of the drops of the patient's intervals that end at or after that time.
        """
        multiplier = np.exp(self.offset)
        next_multiplier = np.roll(multiplier, -1)
        next_multiplier[self.indptr[1:] - 1] = 0
        return multiplier - next_multiplier

    @property
    def last_offset(self) -> FloatArray:
        """Each patient's log hazard offset in their last interval of follow-up."""
        return self.offset[self.indptr[1:] - 1]
