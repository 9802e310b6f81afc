"""Counterfactual survival times under no change in treatment after baseline."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.coercion import to_data_frame, to_finite_array
from chariot.stats.competing_risks import CauseSpecificBaselines
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.sorting import searchsorted_right

MAX_SMOOTHING_HALF_WIDTH_DAYS = 1826


def counterfactual_times(
    patients: pd.DataFrame, intervals: pd.DataFrame | None, baseline_hazard: pd.Series
) -> pd.DataFrame:
    """Transform follow-up to counterfactual survival times under no change in treatment.

    A patient's counterfactual time is the first at which their cumulative hazard without offsets
    reaches the cumulative hazard that they accrued with offsets. If there is no such time, the
    patient is censored at the longest follow-up.

    If an event occurs after the last time in `baseline_hazard`, the hazard is unknown from then on.
    Before the transformation, a patient with an offset is therefore censored at the later of that
    last time and their first treatment change.

    Parameters
    ----------
    patients
        One row per patient, followed from time 0, with columns `patid`, `time` and `event`.
    intervals
        Treatment intervals with columns `patid`, `start`, `stop` and `offset`, as for `fit_cox`.
        None means that treatment never changes.
    baseline_hazard
        Cumulative baseline hazard of an unstratified fit, indexed by event time. Multiplying it by
        a constant has no effect.

    Returns
    -------
    DataFrame
        `patid` and the counterfactual `time` and `event`, with the index of `patients`.

    Raises
    ------
    InputError
        If a table is invalid, or `baseline_hazard` is stratified or not cumulative.

    Examples
    --------
    A treatment that halves the hazard from day 2 makes the next four days count as two.

    >>> import numpy as np
    >>> import pandas as pd
    >>> import chariot
    >>> patients = pd.DataFrame({"patid": [1], "time": [6], "event": [1]})
    >>> intervals = pd.DataFrame(
    ...     {"patid": 1, "start": [0, 2], "stop": [2, 6], "offset": np.log([1, 0.5])}
    ... )
    >>> hazard = pd.Series([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], index=[1, 2, 3, 4, 5, 6])
    >>> chariot.counterfactual_times(patients, intervals, hazard)
       patid  time  event
    0      1     4      1
    """
    if not isinstance(baseline_hazard, pd.Series):
        raise InputError("baseline_hazard must be a Series of cumulative hazard, indexed by time")
    if baseline_hazard.index.nlevels > 1:
        raise InputError("baseline_hazard has strata; call once per stratum, with its patients")
    times = to_finite_array(baseline_hazard.index, "the index of baseline_hazard")
    hazard = to_finite_array(baseline_hazard, "baseline_hazard")
    if not hazard.any() or (np.diff(times) <= 0).any() or (np.diff(hazard, prepend=0) < 0).any():
        raise InputError(
            "baseline_hazard must be cumulative (non-decreasing, not all 0), with increasing times"
        )
    patients = to_data_frame(patients, "patients")
    follow_up = FollowUp.from_frames(patients, intervals)
    time, is_uncensored = compute_equivalent_times(follow_up, baseline_hazard)
    event = np.where(is_uncensored, patients["event"].to_numpy(dtype=np.int64), 0)
    return patients.filter(["patid"]).assign(time=time, event=event)


def rescale_competing_outcomes(
    follow_up: FollowUp, is_competing: BoolArray, baseline_hazard: pd.Series
) -> SurvivalOutcomes:
    """Return the times and statuses expected with no treatment change, keeping competing events.

    `baseline_hazard` is the outcome's cumulative hazard, indexed by days since baseline. The random
    draws have a fixed seed, so they add no variation between imputations.
    """
    days = np.append(0, baseline_hazard.index)
    competing_follow_up = FollowUp.from_times(follow_up.time, is_competing)
    competing_hazard = estimate_baseline_hazard(competing_follow_up, np.zeros(len(is_competing)))
    hazards = CauseSpecificBaselines(
        days,
        outcome_hazard=np.append(0, baseline_hazard),
        death_hazard=np.interp(days, [0, *competing_hazard.index], [0, *competing_hazard]),
    )
    return draw_counterfactual_competing_outcomes(
        replace(follow_up, entry=np.zeros_like(follow_up.time)),
        is_competing,
        hazards,
        np.random.default_rng(0),
    )


def draw_counterfactual_competing_outcomes(
    follow_up: FollowUp,
    is_death: BoolArray,
    hazards: CauseSpecificBaselines,
    rng: np.random.Generator,
) -> SurvivalOutcomes:
    """Draw counterfactual outcomes under unchanged treatment, with death as a competing event.

    The offsets of `follow_up` are the log hazard ratios of treatment changes. Returned times are
    days since entry.

    - Negative offset: time is shortened, so that the same cumulative outcome hazard accrues without
      the offset. That inflates the death rate, so some deaths are randomly recoded as censored.
    - Positive offset: time is unchanged. An outcome event is kept with probability exp(−offset),
      and is otherwise recoded as censored.
    """
    days = hazards.days
    hazard = hazards.outcome_hazard
    # The baseline hazard is unknown after `days[-1]`, so later time cannot be shortened.
    limits = _compute_censoring_limits(follow_up, follow_up.offset < 0, days[-1])
    is_death = is_death & (follow_up.time <= limits)
    follow_up = follow_up.censor_at(limits)
    assert follow_up.entry is not None
    # A patient may enter before `days[0]`, so extrapolate the cumulative `hazard` linearly
    # backwards, by a further `days[-1]` days.
    first_rate = (hazard[1] - hazard[0]) / (days[1] - days[0])
    grid = np.append(days[0] - days[-1], days)
    grid_hazard = np.append(hazard[0] - days[-1] * first_rate, hazard)
    # Only negative offsets rescale time. `indptr` has the index of each patient's first interval.
    rescaled = replace(follow_up, offset=np.minimum(follow_up.offset, 0))
    first_interval = rescaled.indptr[:-1]
    entry_hazard = np.interp(follow_up.entry, grid, grid_hazard)
    # Each patient's integral of exp(offset) over the baseline hazard, by summation by parts:
    # `multiplier_drops` is the drop in exp(offset) at the end of each interval.
    accrued_hazard = np.add.reduceat(
        rescaled.multiplier_drops * np.interp(rescaled.stop, grid, grid_hazard), first_interval
    )
    # That integral applies the first offset to the time before entry too, so remove its effect.
    accrued_hazard = accrued_hazard - np.expm1(rescaled.offset[first_interval]) * entry_hazard
    # Invert the cumulative baseline hazard to find when it reaches `accrued_hazard`.
    rescaled_time = np.interp(accrued_hazard, grid_hazard, grid)
    has_negative_offset = np.minimum.reduceat(rescaled.offset, first_interval) < 0
    time = np.where(has_negative_offset, rescaled_time, follow_up.time)
    uniform = rng.random(len(time))
    offset = follow_up.last_offset
    # Shortening moves a death to an earlier time, when the ratio of the death hazard to the outcome
    # hazard may differ. Scale the probability of keeping the death by the change in that ratio.
    ratio_correction = _compute_death_to_outcome_ratio(
        hazards, time
    ) / _compute_death_to_outcome_ratio(hazards, follow_up.time)
    is_event = follow_up.event & (uniform < np.exp(-offset))
    is_death = is_death & (uniform < np.exp(np.minimum(offset, 0)) * ratio_correction)
    # 0 is censored, 1 the outcome and 2 a competing death.
    status = is_event + 2 * is_death
    # Remove floating-point error before rounding up to whole days.
    days_since_entry = np.ceil((time - follow_up.entry).round(6)).clip(min=1)
    return SurvivalOutcomes(days_since_entry, status.astype(np.int8))


def _compute_death_to_outcome_ratio(
    hazards: CauseSpecificBaselines, times: np.ndarray
) -> FloatArray:
    """Return the baseline death hazard divided by the outcome hazard, around each of `times`.

    Each hazard is summed over a window of 10 years, or a quarter of the time range if that is less.
    """
    first_day, last_day = hazards.days[[0, -1]]
    half_width = min(MAX_SMOOTHING_HALF_WIDTH_DAYS, (last_day - first_day) / 8)
    window = times.clip(first_day, last_day) + np.array([[-half_width], [half_width]])
    death_increment = np.diff(np.interp(window, hazards.days, hazards.death_hazard), axis=0)[0]
    outcome_increment = np.diff(np.interp(window, hazards.days, hazards.outcome_hazard), axis=0)[0]
    # The floor keeps the quotient of two such ratios finite in windows with no deaths.
    return death_increment.clip(min=1e-12) / outcome_increment


def estimate_baseline_hazard(follow_up: FollowUp, linear_predictor: FloatArray) -> pd.Series:
    """Estimate the cumulative baseline hazard, with the centred `linear_predictor` as an offset."""
    # A design matrix with no columns, so there are no coefficients to estimate.
    null_design = DesignMatrix.from_matrix(np.empty((len(linear_predictor), 0)))
    no_coefficients = np.zeros(0)
    # Each patient's follow-up consists of intervals, which already have their own offsets.
    intervals_per_patient = np.diff(follow_up.indptr)
    offset = follow_up.offset + np.repeat(
        linear_predictor - linear_predictor.mean(), intervals_per_patient
    )
    risk_sets = RiskSets(replace(follow_up, offset=offset))
    state = PartialLikelihood(null_design, risk_sets).evaluate(no_coefficients)
    return pd.Series(np.cumsum(state.hazard_increments), index=risk_sets.times)


def extend_baseline_hazard(
    baseline_hazard: pd.Series, follow_up: FollowUp, linear_predictor: FloatArray
) -> pd.Series:
    """Extend the cumulative `baseline_hazard` to cover any events after its last time.

    The extension is estimated from `follow_up`, with `linear_predictor` as an offset, and is scaled
    to join `baseline_hazard` continuously.
    """
    if not _has_later_event(follow_up, last_time := baseline_hazard.index[-1]):
        return baseline_hazard
    new_hazard = estimate_baseline_hazard(follow_up, linear_predictor)
    overlap = new_hazard[new_hazard.index <= last_time]
    tail = new_hazard[new_hazard.index > last_time]
    if overlap.empty:
        return new_hazard
    return pd.concat([baseline_hazard, tail * (baseline_hazard.iloc[-1] / overlap.iloc[-1])])


def _has_later_event(follow_up: FollowUp, time: float) -> bool:
    """Return whether any patient has the outcome after `time`."""
    return bool(np.any(follow_up.event & (follow_up.time > time)))


def _compute_censoring_limits(
    follow_up: FollowUp, is_rescaled: BoolArray, end: float
) -> np.ndarray:
    """Return each patient's censoring time when the baseline hazard is known only up to `end`.

    `is_rescaled` marks the intervals after a treatment change. They cannot be converted to
    counterfactual time without the baseline hazard, so a patient is censored at the later of `end`
    and the start of their first such interval.
    """
    # Unmarked intervals get the longest follow-up time, so they cause no censoring.
    starts = np.where(is_rescaled, follow_up.start, follow_up.time.max())
    # `indptr` has the index of each patient's first interval.
    earliest_start_by_patient = np.minimum.reduceat(starts, follow_up.indptr[:-1])
    return np.maximum(earliest_start_by_patient, end)


def compute_equivalent_times(
    follow_up: FollowUp, baseline_hazard: pd.Series
) -> tuple[np.ndarray, BoolArray]:
    """Return counterfactual times: when the same hazard would accrue with no treatment change.

    The offsets of `follow_up` are the log hazard ratios of treatment changes. Also return the mask
    `is_uncensored`, which is False for a patient who must be censored because either:

    - their accrued hazard exceeds the maximum of the cumulative `baseline_hazard`; or
    - they have an offset and are followed beyond the times for which that hazard is known.
    """
    event_times = baseline_hazard.index.to_numpy()
    hazard = baseline_hazard.to_numpy(dtype=float)
    is_uncensored = np.ones(len(follow_up.time), dtype=bool)
    end = follow_up.time.max()
    # After its last time, the cumulative hazard is taken to be constant. If an event occurs later,
    # it cannot be constant, and is treated as unknown instead.
    if _has_later_event(follow_up, event_times[-1]):
        end = event_times[-1]
        limits = _compute_censoring_limits(follow_up, follow_up.offset != 0, end)
        is_uncensored = follow_up.time <= limits
        follow_up = follow_up.censor_at(limits)
    cumulative = np.append(0, hazard)
    # Each patient's integral of exp(offset) over the baseline hazard, during their follow-up.
    accrued_hazard = follow_up.build_step_matrix(event_times) @ cumulative
    tolerance = 1e-12 * hazard[-1]
    unadjusted_hazard = cumulative[searchsorted_right(event_times, follow_up.time)]
    changed_rows = np.flatnonzero(np.abs(accrued_hazard - unadjusted_hazard) > tolerance)
    # Find the first event time at which the baseline hazard reaches the accrued hazard. If it never
    # does, the index selects `end`, and the patient is censored there.
    time_index = searchsorted_right(hazard, accrued_hazard[changed_rows] - tolerance)
    candidate_times = np.append(event_times, end)
    time = follow_up.time.astype(np.result_type(follow_up.time, candidate_times))
    time[changed_rows] = candidate_times[time_index]
    is_uncensored[changed_rows] &= time_index < len(hazard)
    return time, is_uncensored
