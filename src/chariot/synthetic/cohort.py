"""The simulated cohort from which both the cohort tables and the raw records are built."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from chariot.progress import track_progress
from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.baseline import MAX_RECENT_DAYS, BaselineRecords, simulate_baseline
from chariot.synthetic.conditions import ConditionHistories, simulate_histories
from chariot.synthetic.days import ANNIVERSARIES, date_to_caltime
from chariot.synthetic.hazard import simulate_untreated_trajectory
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.outcomes import EventTimes, simulate_outcomes
from chariot.synthetic.population import TrueCovariates, simulate_people
from chariot.synthetic.prescriptions import PrescriptionCourses, simulate_courses
from chariot.synthetic.treatment import TreatmentHistory, simulate_treatment


@dataclass(frozen=True)
class SimulatedCohort:
    """Covariates, diagnoses, treatment, event times and true risks of a batch of people."""

    config: SyntheticConfig
    people: TrueCovariates
    histories: ConditionHistories
    baseline: BaselineRecords
    treatment: TreatmentHistory
    courses: dict[str, PrescriptionCourses]
    other_item_count: Array  # prescriptions of non-study drugs in the year before entry
    outcomes: EventTimes
    risks: dict[int, Array]

    def __len__(self) -> int:
        return len(self.people.serial_number)

    @property
    def prescription_items(self) -> Array:
        """Each person's number of prescriptions ("issues") in the year before entry."""
        counts = (
            course.count_issues(-MAX_RECENT_DAYS, 0, len(self)) for course in self.courses.values()
        )
        return sum(counts, self.other_item_count)


def simulate_cohort(config: SyntheticConfig, serial_numbers: Array) -> SimulatedCohort:
    """Simulate the people with these `serial_numbers` from entry to `config.study_end`."""
    # The longest possible follow-up: the years from 2005-01-01 to the study's end, rounded up.
    years = int(np.searchsorted(ANNIVERSARIES, date_to_caltime(config.study_end)))
    people = simulate_people(config, serial_numbers)
    histories = simulate_histories(people)
    baseline = simulate_baseline(config, people, histories)
    trajectory = simulate_untreated_trajectory(config, people, histories, years)
    treatment = simulate_treatment(config, people, histories, baseline, trajectory)
    return SimulatedCohort(
        config,
        people,
        histories,
        baseline,
        treatment,
        simulate_courses(people, histories, treatment),
        # The number of prescriptions of non-study drugs in the year before entry.
        other_item_count=people.rng.geometric(
            name="other items", mean=0.3 + people.age / 60 + 2 * baseline.is_ill
        ),
        outcomes=simulate_outcomes(config, people, histories, trajectory, treatment),
        risks=trajectory.risks,
    )


def split_range(indices: range, size: int) -> list[range]:
    """Split `indices` into consecutive ranges of at most `size` elements."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def map_in_threads[Result](
    function: Callable[[range], Result], batches: list[range], threads: int
) -> Iterator[Result]:
    """Yield `function(batch)` in order, computing at most `threads` batches ahead."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(
            function, track_progress(batches, "Simulating people"), buffersize=threads
        )
