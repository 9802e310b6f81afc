"""One batch of patients in the raw data: cohort members, and those whom the extraction excludes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chariot.study.synthetic import DeliveryAnomalies, SyntheticConfig
from chariot.synthetic.baseline import draw_past_day
from chariot.synthetic.cohort import SimulatedCohort, simulate_cohort
from chariot.synthetic.keyed_random import Array, KeyedRandom

# Exclusion reason: step of the cohort flow table at which it applies.
EXCLUSION_STEPS = {
    "unknown practice": 1,
    "merged practice": 1,
    "no registration date": 1,
    "unacceptable": 2,
    "left before entry": 3,
    "not linked": 4,
    "earlier diagnosis": 5,
    "earlier admission": 6,
    "died before entry": 7,
    "too old": 8,
    "other gender": 9,
}
EXCLUSION_INTERVAL = 23
FIRST_EXCLUDED_NUMBER = 10**9  # above the serial number of any cohort member
UNKNOWN_PRACID, MERGED_PRACID = 29999, 20024


@dataclass(frozen=True)
class PatientRegister:
    """A simulated cohort plus excluded patients, with helpers that draw their record days."""

    cohort: SimulatedCohort
    exclusion_index: Array  # index into EXCLUSION_STEPS, or -1 for a cohort member

    @classmethod
    def from_config(cls, config: SyntheticConfig, serial_numbers: range) -> PatientRegister:
        """Simulate the cohort members with these `serial_numbers`, plus some ineligible patients.

        There is one ineligible patient per `EXCLUSION_INTERVAL` members. `exclusion_index` is -1
        for a member, and otherwise cycles through the exclusion reasons in `EXCLUSION_STEPS`.
        """
        included = np.arange(serial_numbers.start, serial_numbers.stop)
        # Number the ineligible patients 0, 1, 2, ... across all batches.
        excluded = included[included % EXCLUSION_INTERVAL == 0] // EXCLUSION_INTERVAL
        exclusion_index = np.concatenate(
            [np.full(len(included), -1), excluded % len(EXCLUSION_STEPS)]
        )
        all_numbers = np.concatenate([included, FIRST_EXCLUDED_NUMBER + excluded])
        return cls(simulate_cohort(config, all_numbers), exclusion_index)

    @property
    def config(self) -> SyntheticConfig:
        return self.cohort.config

    @property
    def traps(self) -> DeliveryAnomalies:
        """The settings that enable deliberate anomalies in the raw data files."""
        return self.config.delivery.traps

    @property
    def rng(self) -> KeyedRandom:
        return self.cohort.people.rng

    @property
    def entry_caltime(self) -> Array:
        """Each patient's cohort entry date, in days since 2005-01-01."""
        return self.cohort.people.caltime

    @cached_property
    def pracid(self) -> Array:
        """Each patient's practice ID as written in the data files.

        - Patients excluded because of their practice get an ID that is not in the practice table.
        - With the deliberate anomaly `traps.merged_practices`, those excluded for a merged practice
          get `MERGED_PRACID` instead.
        """
        pracid = self.cohort.people.pracid.copy()
        pracid[self.has_exclusion("unknown practice") | self.has_exclusion("merged practice")] = (
            UNKNOWN_PRACID
        )
        pracid[self.has_exclusion("merged practice") & self.traps.merged_practices] = MERGED_PRACID
        return pracid

    @cached_property
    def patid(self) -> Array:
        """Each patient's CPRD patient ID, whose last five digits are the practice ID."""
        return self.cohort.people.build_patid(self.pracid)

    @cached_property
    def birth_year(self) -> Array:
        """Recorded year of birth; 1915 for the patients excluded as too old."""
        return np.where(self.has_exclusion("too old"), 1915, self.cohort.people.birth_year)

    def has_exclusion(self, reason: str) -> Array:
        """Return a mask of the patients excluded for `reason`, a key of `EXCLUSION_STEPS`."""
        return self.exclusion_index == list(EXCLUSION_STEPS).index(reason)

    def sample_rows(self, name: str, probability: float, mask: Array | bool = True) -> Array:
        """Select each patient in `mask` with `probability`, and return the selected indices.

        `name` identifies the random stream, so the same name gives the same selection.
        """
        return np.flatnonzero(self.rng.bernoulli(name, probability) & mask)

    def draw_day_before_entry(
        self, name: str, person_indices: Array, max_days: int = 1800
    ) -> Array:
        """Draw the day of a clinical record for each person, up to `max_days` before cohort entry.

        Within the year before entry, only days on which the person already has a consultation are
        drawn. The predictor `record_days`, which counts those days, is therefore unchanged. `name`
        identifies the random stream.
        """
        return draw_past_day(
            self.rng[person_indices],
            name,
            self.cohort.baseline.extra_columns["record_days"][person_indices],
            max_days,
        )

    def draw_day_in_follow_up(self, name: str, person_indices: Array) -> Array:
        """Draw a day uniformly from day 1 after entry to each person's last day of follow-up.

        `name` identifies the random stream.
        """
        return self.rng[person_indices].integer(
            f"{name} day", 1, self.cohort.outcomes.exit[person_indices]
        )

    def draw_day_after_exit(self, name: str, person_indices: Array) -> Array:
        """Draw a day after each person's last day of follow-up (`exit`), 4 days later on average.

        `name` identifies the random stream.
        """
        return (
            self.cohort.outcomes.exit[person_indices]
            + 1
            + self.rng[person_indices].geometric(f"{name} day", mean=3)
        )


def expand_counts(counts: Array) -> tuple[Array, Array]:
    """Repeat each index `i` `counts[i]` times; also return each repeat's number, from 0.

    For example, counts [2, 0, 1] give indices [0, 0, 2] and repeat numbers [0, 1, 0].
    """
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
