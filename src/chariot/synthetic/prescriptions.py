"""Repeat prescription courses that reproduce each person's simulated drug exposure."""

from dataclasses import dataclass

import numpy as np

from chariot.synthetic.conditions import ConditionHistories
from chariot.synthetic.days import NEVER, RECENT_ISSUE_DAYS, SUPPLY_DAYS
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import TrueCovariates
from chariot.synthetic.treatment import DRUGS, TreatmentHistory

ISSUE_INTERVAL_DAYS = (56, 84, 84, 90, 112, SUPPLY_DAYS)  # days between a person's issues of a drug


@dataclass(frozen=True)
class PrescriptionCourses:
    """Repeat prescriptions ("issues") on `first_day`, every `interval_days`, and on `last_day`."""

    person_indices: Array
    first_day: Array
    last_day: Array
    interval_days: Array

    def count_issues_until(self, day: int | Array) -> Array:
        """Return the number of prescriptions in each course up to and including `day`."""
        # Count the regular prescriptions before `last_day`, then add the final one on `last_day`.
        elapsed_days = np.minimum(day, self.last_day - 1) - self.first_day
        regular_count = (elapsed_days // self.interval_days + 1).clip(min=0)
        return regular_count + (self.last_day <= day)

    def count_issues(self, start_day: int, end_day: int, person_count: int) -> Array:
        """Return each person's number of prescriptions from `start_day` to `end_day`, inclusive."""
        issues = self.count_issues_until(end_day) - self.count_issues_until(start_day - 1)
        totals = np.bincount(self.person_indices, weights=issues, minlength=person_count)
        return totals.astype(np.int64)

    def has_two_recent_issues(self, day: int, person_count: int) -> Array:
        """Return a mask of people with two or more prescriptions in the six months up to `day`."""
        return self.count_issues(day - RECENT_ISSUE_DAYS, day, person_count) >= 2


def simulate_courses(
    people: TrueCovariates, histories: ConditionHistories, treatment: TreatmentHistory
) -> dict[str, PrescriptionCourses]:
    """Simulate repeat prescriptions, keyed by drug or condition name.

    The courses cover statins and antihypertensives (`DRUGS`), and three conditions that are
    identified from prescriptions. The first argument of each random draw names its random stream.
    """
    courses = {name: _build_drug_courses(people, treatment, name) for name in DRUGS}
    # `probability` is the proportion of affected people who get prescriptions.
    for name, interval_days, probability in (
        ("corticosteroids", 84, 1),
        ("antipsychotics", 84, 1),
        ("impotence", 28, 0.03),
    ):
        onset = histories.onset[name]
        person_indices = np.flatnonzero(
            (onset < NEVER) & people.rng.bernoulli(f"{name} by issues", probability)
        )
        # For a condition present at entry (onset 0), the course starts up to 300 days earlier.
        offset_days = (onset[person_indices] == 0) * people.rng[person_indices].integer(
            f"{name} since", 0, 300
        )
        # A condition is identified only at its second prescription, so the course starts at least
        # one interval before `onset`.
        first_day = onset[person_indices] - interval_days - offset_days
        courses[name] = PrescriptionCourses(
            person_indices,
            first_day,
            last_day=np.full(len(person_indices), NEVER),
            interval_days=np.full(len(person_indices), interval_days),
        )
    return courses


def _build_drug_courses(
    people: TrueCovariates, treatment: TreatmentHistory, drug: str
) -> PrescriptionCourses:
    """Convert each episode of exposure to `drug` into a course of repeat prescriptions.

    An episode starts with a prescription, and ends `SUPPLY_DAYS` after the last one. For a person
    already treated at cohort entry (day 0), the course starts up to 700 days earlier.
    """
    # The arrays have one row per year since entry, and one column per person. Add an untreated row
    # at both ends, so that every episode has a start and a stop. The added starts are on day 0, and
    # the added stops are on day `NEVER`.
    is_treated = np.pad(treatment.status[drug], ((1, 1), (0, 0)))
    days = np.pad(
        treatment.change_day[drug], ((1, 1), (0, 0)), constant_values=((0, NEVER), (0, 0))
    )
    person_indices, change_index = np.nonzero(np.diff(is_treated, axis=0).T)
    start_and_stop_days = days[change_index, person_indices].astype(np.int64)
    # Each person's changes alternate between starts (even indices) and stops (odd indices).
    person_indices = person_indices[::2]
    first_day = start_and_stop_days[::2]
    last_day = start_and_stop_days[1::2] - SUPPLY_DAYS
    rng = people.rng[person_indices]  # the first argument of each draw names its random stream
    day_before_entry = np.minimum(last_day, -rng.integer(f"{drug} since", low=0, high=700))
    return PrescriptionCourses(
        person_indices,
        first_day=np.where(first_day == 0, day_before_entry, first_day),
        last_day=last_day,
        interval_days=rng.choose_from(drug, ISSUE_INTERVAL_DAYS),
    )
