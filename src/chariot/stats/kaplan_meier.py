"""Kaplan-Meier and Nelson-Aalen estimators for large cohorts."""

import numpy as np

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.sorting import searchsorted_left, searchsorted_right


def estimate_discrete_hazard(time: np.ndarray, event: BoolArray) -> tuple[np.ndarray, FloatArray]:
    """Return the distinct event times, and the proportion of those at risk who have each event."""
    event_times = np.unique(time[event])
    # The last event time at which each patient is at risk, numbered from 1, or 0 if none.
    last_time_index = searchsorted_right(event_times, time)
    exit_counts = np.bincount(last_time_index)[1:]
    event_counts = np.bincount(last_time_index[event])[1:]
    at_risk_counts = np.cumsum(exit_counts[::-1])[::-1]  # those who exit at this time or later
    return event_times, event_counts / at_risk_counts


def compute_nelson_aalen(time: np.ndarray, event: BoolArray) -> FloatArray:
    """Return the Nelson-Aalen cumulative hazard at each patient's follow-up time."""
    event_times, hazard = estimate_discrete_hazard(time, event)
    return np.append(0, np.cumsum(hazard))[searchsorted_right(event_times, time)]


def assign_quantile_groups(risk: FloatArray, group_count: int) -> IntArray:
    """Return each patient's quantile group of `risk`, from 0. Tied risks share a group."""
    sorted_risk = np.sort(risk)
    # The first k groups end with the patient of rank ceil(k × n / group_count), counting from 1.
    last_indices = (np.arange(1, group_count) * len(risk) - 1) // group_count
    upper_limits = sorted_risk[last_indices]
    return searchsorted_left(upper_limits, risk).astype(np.int32)
