"""Conversion of recorded treatment changes into follow-up intervals with log hazard offsets."""

import numpy as np

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.jit import jit_compile

UNKNOWN_STATUS = -1  # until the exposure's first record


@jit_compile
def split_follow_up(
    time: IntArray,
    row: IntArray,
    day: IntArray,
    exposure: IntArray,
    recorded_status: IntArray,
    initial_status: IntArray,
    effects: FloatArray,
    is_known_at_baseline: BoolArray,
    return_status: IntArray,
    start_day: int,
) -> tuple[IntArray, IntArray, FloatArray, IntArray]:
    """Split follow-up at treatment changes, giving each interval a log hazard offset.

    An exposure is a treatment or risk factor, and its status is its current level. The offset is
    the total effect of the current statuses minus that of the statuses on `start_day`.

    Parameters
    ----------
    time : shape (patients,)
        Last day of follow-up.
    row, day, exposure, recorded_status : shape (records,)
        Treatment records, sorted by patient row and day. A negative `exposure` is ignored.
    initial_status : shape (patients, exposures)
        Status at baseline; updated in place to the status on `start_day`.
    effects : shape (exposures, statuses)
        Log hazard ratios.
    is_known_at_baseline : shape (exposures,)
        If True, `initial_status` takes precedence over a record on day 0, unless it is unknown.
    return_status : shape (exposures,)
        The status that replaces a recorded return to status 0. For example, a smoker who is later
        recorded as a non-smoker becomes an ex-smoker.

    Returns
    -------
    indptr, stop, offset
        Patient i has the intervals `indptr[i]:indptr[i + 1]`. `stop` is each interval's end, in
        days since `start_day`.
    first_change_day : shape (patients, exposures)
        Days from `start_day` to the first change, or 0 if there is none.
    """
    indptr = np.zeros(len(time) + 1, np.int64)
    stop = np.empty(len(time) + len(row), time.dtype)
    offset = np.empty(len(time) + len(row))
    current_status = np.empty(initial_status.shape[1], np.int8)
    first_change_day = np.zeros(initial_status.shape, np.int32)
    record_index = 0
    interval_count = 0
    for patient in range(len(time)):
        current_status[:] = initial_status[patient]
        start = start_day
        current_offset = 0.0
        while record_index < len(row) and row[record_index] == patient:
            exposure_index = exposure[record_index]
            status = recorded_status[record_index]
            record_day = day[record_index]
            record_index += 1
            if exposure_index < 0 or record_day >= time[patient]:
                continue
            is_unknown = current_status[exposure_index] == UNKNOWN_STATUS
            if is_known_at_baseline[exposure_index] and not is_unknown and record_day == 0:
                continue
            if status == 0 and current_status[exposure_index] > 0:
                status = return_status[exposure_index]
            has_changed = status != current_status[exposure_index]
            current_status[exposure_index] = status
            # The first record of an unknown status is assumed to have held since `start_day`.
            if record_day <= start_day or is_unknown:
                initial_status[patient, exposure_index] = status
            elif has_changed:
                if not first_change_day[patient, exposure_index]:
                    first_change_day[patient, exposure_index] = record_day - start_day
                if record_day > start:  # close the current interval, unless it is empty
                    stop[interval_count] = record_day - start_day
                    offset[interval_count] = current_offset
                    start = record_day
                    interval_count = interval_count + 1
                current_offset = 0.0
                for e in range(len(current_status)):
                    current_offset += (
                        effects[e, current_status[e]] - effects[e, initial_status[patient, e]]
                    )
        stop[interval_count] = time[patient] - start_day
        offset[interval_count] = current_offset
        interval_count += 1
        indptr[patient + 1] = interval_count
    return indptr, stop[:interval_count].copy(), offset[:interval_count].copy(), first_change_day
