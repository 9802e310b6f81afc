"""Likelihood of a patient's missing baseline status, given their first later record.

A status lasts until a record changes it, so the first record either confirms the baseline status,
or is a change from it. If changes from b to s are recorded at the rate q(b, s), which sums to q(b),
and confirmations at the rate c(t), a record of s on day t has a likelihood proportional to

    exp(−q(b) t) × (c(t) if s = b, else q(b, s))

and no record by day t has exp(−q(b) t).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.parallel import limit_blas_threads

NO_STATUS = -1
MAX_PERIODS = 5  # each has its own confirmation rate, which is highest soon after registration
RECORDS_PER_PERIOD = 200
EM_ITERATIONS = 200


@dataclass(frozen=True)
class StatusRecords:
    """Records of one status variable, sorted by patient row and day. Codes start at 0."""

    row: IntArray
    day: IntArray
    status: IntArray

    def find_first_records(
        self, mask: BoolArray, patient_count: int
    ) -> tuple[FloatArray, IntArray]:
        """Return the day and status of each patient's first record among those in `mask`.

        A status is a category such as smoking, and `row` identifies a record's patient. A patient
        with no such record gets a day of infinity and `NO_STATUS`.
        """
        rows, first_indices = np.unique(self.row[mask], return_index=True)
        day = np.full(patient_count, np.inf)
        status = np.full(patient_count, NO_STATUS)
        day[rows] = self.day[mask][first_indices]
        status[rows] = self.status[mask][first_indices]
        return day, status


@limit_blas_threads()
def compute_baseline_status_likelihood(
    baseline: IntArray, time: FloatArray, records: StatusRecords, status_count: int
) -> FloatArray:
    """Return the likelihood of each patient's first record under each possible baseline status.

    A status is a category such as never, former or current smoker. `baseline` has each patient's
    status code (`NO_STATUS` if missing), and `time` their days of follow-up.

    The result has shape (patients with a missing baseline, statuses).
    """
    has_baseline = baseline != NO_STATUS
    rates = _estimate_transition_rates(baseline, time, records, status_count)
    day, status = records.find_first_records(~has_baseline[records.row], len(baseline))
    day = day[~has_baseline]
    status = status[~has_baseline]
    time = time[~has_baseline]
    waiting_days = np.minimum(day, time)
    first_status = np.where(day < time, status, NO_STATUS)
    prevalence = np.bincount(baseline[has_baseline], minlength=status_count) / has_baseline.sum()
    confirmation_rate = _estimate_confirmation_rates(waiting_days, first_status, rates, prevalence)

    likelihood = _compute_record_likelihood(waiting_days, first_status, rates, confirmation_rate)
    is_late = (status != NO_STATUS) & (first_status == NO_STATUS)  # first record after follow-up
    likelihood[is_late] *= _compute_late_record_likelihood(
        status[is_late], rates, confirmation_rate[is_late]
    )
    # A record on day 0 determines the baseline status.
    likelihood[day == 0] = np.eye(status_count)[status[day == 0]]
    return likelihood


def _estimate_transition_rates(
    baseline: IntArray, time: FloatArray, records: StatusRecords, status_count: int
) -> FloatArray:
    """Return the daily rate of first transition from each baseline status (rows) to each other.

    A status is a category such as ex-smoker. `baseline` is each patient's status on day 0, and
    `time` is their days of follow-up. Each rate is a count of first changes divided by the
    person-days at risk, among the patients whose baseline status is known.
    """
    # `records.row` is the index of each record's patient.
    is_change = (records.status != baseline[records.row]) & (records.day > 0)
    day, status = records.find_first_records(is_change, len(baseline))
    has_baseline = baseline != NO_STATUS
    has_changed = has_baseline & (day < time)
    counts = np.zeros((status_count, status_count))
    np.add.at(counts, (baseline[has_changed], status[has_changed]), 1)
    person_days = np.bincount(
        baseline[has_baseline], weights=np.minimum(day, time)[has_baseline], minlength=status_count
    )
    return counts / np.where(person_days > 0, person_days, np.inf)[:, None]


def _compute_record_likelihood(
    waiting_days: FloatArray,
    first_status: IntArray,
    rates: FloatArray,
    confirmation_rate: FloatArray,
) -> FloatArray:
    """Return the likelihood of each patient's first record under each possible baseline status.

    - `first_status`: the category (such as ex-smoker) in that record, or `NO_STATUS` if none.
    - `waiting_days`: the time to that record, or to censoring if there is none.
    - `rates[b, s]`: the daily rate of transition from status b to status s.
    - `confirmation_rate`: each patient's daily rate of records that repeat the baseline status.
    """
    is_confirmation = first_status[:, None] == np.arange(len(rates))
    record_rate = np.where(is_confirmation, confirmation_rate[:, None], rates.T[first_status])
    no_transition_probability = np.exp(-np.outer(waiting_days, rates.sum(axis=1)))
    # The probability of no earlier confirmation is omitted: it is equal for every baseline status.
    return no_transition_probability * np.where(first_status[:, None] == NO_STATUS, 1, record_rate)


def _estimate_confirmation_rates(
    waiting_days: FloatArray, first_status: IntArray, rates: FloatArray, prevalence: FloatArray
) -> FloatArray:
    """Estimate the daily rate of records that repeat a patient's unobserved baseline status.

    A status is a category such as ex-smoker. A record that repeats it is a confirmation. Each
    patient's first record is on day `waiting_days` and shows `first_status`. A patient with no
    record has `NO_STATUS`, and is censored on that day.

    The rate is piecewise constant over follow-up. The EM algorithm estimates it jointly with the
    `prevalence` of each baseline status, holding the daily transition `rates` fixed. The result is
    the rate on each patient's day `waiting_days`.
    """
    days = waiting_days[(first_status != NO_STATUS) & (waiting_days > 0)]
    period_count = int(np.clip(len(days) // RECORDS_PER_PERIOD, 1, MAX_PERIODS))
    cut_points = (
        np.unique(np.quantile(days, np.arange(1, period_count) / period_count))
        if period_count > 1
        else days[:0]  # no cut points
    )
    period_edges = np.array([0, *cut_points, np.inf])
    # Patients with the same day and status of first record contribute equally, so count them.
    first_records = pd.DataFrame({"day": np.ceil(waiting_days), "status": first_status})
    pattern_counts = first_records[waiting_days > 0].value_counts(sort=False)
    day = pattern_counts.index.get_level_values("day").to_numpy()
    status = pattern_counts.index.get_level_values("status").to_numpy()
    count = pattern_counts.to_numpy()
    period = np.searchsorted(cut_points, day)
    days_in_each_period = np.diff(np.minimum(day[:, None], period_edges))
    person_days = np.maximum(count @ days_in_each_period, 1)

    def update_rate(expected_confirmations: FloatArray) -> FloatArray:
        """Return each period's expected confirmations per person-day: the EM algorithm's M-step."""
        # The pseudocount of 0.5 keeps every rate positive.
        return (
            np.bincount(period, count * expected_confirmations, len(person_days)) + 0.5
        ) / person_days

    is_confirmation = status[:, None] == np.arange(len(rates))
    rate = update_rate(is_confirmation.sum(axis=1))
    for _ in range(EM_ITERATIONS):
        posterior = prevalence * _compute_record_likelihood(day, status, rates, rate[period])
        posterior /= np.maximum(posterior.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        rate = update_rate(np.sum(posterior * is_confirmation, axis=1))
        prevalence = count @ posterior / max(count.sum(), 1)
    return rate[np.searchsorted(cut_points, waiting_days)]


def _compute_late_record_likelihood(
    status: IntArray, rates: FloatArray, confirmation_rate: FloatArray
) -> FloatArray:
    """Return the likelihood, by baseline status, of a first record after the end of follow-up.

    The outcome may itself change a status, as when a smoker quits after a heart attack. So the
    statuses that a patient can change to (current and former smoker) are treated as equivalent.
    Any other status (never smoker) is equivalent only to itself.

    - `status`: the status in each patient's first record.
    - `rates[b, s]`: the daily rate of transition from status b to s.
    - `confirmation_rate`: each patient's daily rate of records that repeat the baseline status.
    """
    is_reachable = rates.any(axis=0)
    equivalence_matrix = np.outer(is_reachable, is_reachable) | np.eye(len(rates), dtype=bool)
    is_equivalent = equivalence_matrix[status]  # shape (patients, statuses)
    confirmation_rate = confirmation_rate[:, None]
    equivalent_record_rate = confirmation_rate * is_equivalent + is_equivalent @ rates.T
    any_record_rate = confirmation_rate + rates.sum(axis=1)
    return equivalent_record_rate / any_record_rate
