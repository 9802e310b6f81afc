"""Predictor values updated from follow-up visits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from chariot.stats.arrays import BoolArray
from chariot.study.step_configs import DescriptionConfig

# Returns the visits in (after_day, until_day]: `row`, `day` and predictors, sorted by day.
VisitReader = Callable[[int, int], pd.DataFrame]


def create_visit_reader(frame: pd.DataFrame) -> VisitReader:
    """Return a function that selects the visits in `frame` with after_day < day <= until_day."""
    return lambda after_day, until_day: frame[
        frame["day"].between(after_day, until_day, inclusive="right")
    ]


@dataclass(frozen=True)
class VisitSnapshot:
    """The patients' predictor values on a given day of follow-up."""

    day: int
    patients: pd.DataFrame  # all patients in baseline order, whether or not still followed
    has_visit: BoolArray  # since the previous snapshot


def iter_visit_snapshots(
    baseline: pd.DataFrame, read_visits: VisitReader, days: Iterable[int], study: DescriptionConfig
) -> Iterator[VisitSnapshot]:
    """Yield the predictors on each of the increasing `days`, from each patient's latest visit.

    A value missing at that visit takes the baseline value. Age and calendar time are instead
    computed from the day, using `daily_increments`.

    `read_visits(a, b)` returns the visits with a < day <= b, sorted by day. Their column `row` is
    the patient's label in the index of `baseline`.
    """
    daily_increments = {
        name: 1 / days_per_unit
        for name, days_per_unit in study.time_dependent_predictors.items()
        if name in baseline
    }
    patients, previous_day = baseline, 0
    for day in days:
        latest_visits = read_visits(previous_day, day).drop_duplicates("row", keep="last")
        patient_indices = baseline.index.get_indexer(latest_visits["row"])
        is_in_baseline = patient_indices >= 0
        latest_visits = latest_visits[is_in_baseline]
        patient_indices = patient_indices[is_in_baseline]
        patients = patients.copy(deep=False)
        shared_columns = latest_visits.columns.intersection(baseline.columns)
        for name in shared_columns.difference(list(daily_increments)):
            values = patients[name].array.copy()
            is_recorded = latest_visits[name].notna().to_numpy()
            # Reset the patients with a new visit to baseline, then apply the recorded values.
            values[patient_indices] = baseline[name].array[patient_indices]
            values[patient_indices[is_recorded]] = (
                latest_visits[name][is_recorded].astype(baseline[name].dtype).array
            )
            patients[name] = values
        for name, increment in daily_increments.items():
            patients[name] = baseline[name] + increment * day
        has_visit = np.zeros(len(baseline), dtype=bool)
        has_visit[patient_indices] = True
        yield VisitSnapshot(day, patients, has_visit)
        previous_day = day
