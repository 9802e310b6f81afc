"""Simulated cohort tables, with the true risks and counterfactual follow-up."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.cohort import SimulatedCohort, map_in_threads, simulate_cohort, split_range
from chariot.synthetic.conditions import CONDITIONS
from chariot.synthetic.days import (
    ANNIVERSARIES,
    DAYS_PER_YEAR,
    LOOKBACK_DAYS,
    NEVER,
    VISIT_COUNT,
    compute_birth_caltime,
)
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.outcomes import build_follow_up_columns
from chariot.synthetic.output import (
    require_synthetic_directory,
    write_parquet,
    write_synthetic_marker,
)
from chariot.synthetic.population import (
    ETHNICITIES,
    FACTORS,
    SMOKING_AMOUNTS,
    SMOKING_LEVELS,
    factorize_regions,
)
from chariot.synthetic.presets import simulate_preset_tables
from chariot.synthetic.treatment import DRUGS, EXPOSURES

if TYPE_CHECKING:
    import pandas as pd

BATCH_SIZE = 12_500  # larger batches overflow the CPU cache; smaller ones contend for the GIL
ROW_GROUP_SIZE = 100_000

EXTRA_FLAGS = ("hiv", "alcohol_abuse", "anxiety", "lvh")
FLAGS = [name for name in CONDITIONS if name not in ("type1", "type2", *EXTRA_FLAGS)]
STATUSES = ("off", "on", *SMOKING_LEVELS)

Columns = dict[str, Array | pa.Array]


@dataclass(frozen=True)
class SimulatedTables:
    """Cohort tables of a simulated cohort, and its true values.

    Attributes
    ----------
    patients : DataFrame
        One row per patient, with follow-up and the predictors recorded at entry.
    changes : DataFrame
        One row per change of treatment or smoking status.
    visits : DataFrame
        One row per follow-up visit, with the predictors recorded by then.
    truth : DataFrame
        One row per row of ``patients``. ``risk_1826`` and ``risk_3652`` are the net risks at those
        days given the true values at entry, with no treatment change. ``time_unchanged`` and
        ``event_unchanged`` are the counterfactual follow-up with no treatment change. The other
        columns are the true values of predictors that may be missing.
    """

    patients: pd.DataFrame
    changes: pd.DataFrame
    visits: pd.DataFrame
    truth: pd.DataFrame


def simulate_tables(settings: SyntheticConfig) -> SimulatedTables:
    """Simulate cohort tables in memory.

    Parameters
    ----------
    settings : SyntheticConfig
        The ``synthetic`` section of a study.

    Returns
    -------
    SimulatedTables
        The DataFrames ``patients``, ``changes``, ``visits`` and ``truth``. Categorical columns
        have their reference level first.
    """
    tables = _simulate_batch(settings, range(settings.people))
    return SimulatedTables(**{name: table.to_pandas() for name, table in tables.items()})


def write_tables(settings: SyntheticConfig, folder: str | Path, threads: int = 1) -> None:
    """Simulate cohort tables in batches, and write them as Parquet files.

    The tables are ``patients``, ``changes``, ``visits`` and ``truth``. Memory use is independent of
    the cohort's size.

    Parameters
    ----------
    settings : SyntheticConfig
        The ``synthetic`` section of a study.
    folder : str or Path
        Output directory, which is created if necessary.
    threads : int, default 1
        Number of batches to simulate concurrently. It does not affect the output.

    Raises
    ------
    InputError
        If ``folder`` is neither empty nor marked as synthetic.
    """
    require_synthetic_directory(Path(folder))
    write_synthetic_marker(settings, Path(folder))
    batches = split_range(range(settings.people), ROW_GROUP_SIZE)
    write_parquet(
        map_in_threads(partial(_simulate_batch, settings), batches, threads), Path(folder)
    )


def _simulate_batch(config: SyntheticConfig, serial_numbers: range) -> dict[str, pa.Table]:
    """Simulate the people with these `serial_numbers`, and return their tables by name."""
    if config.population != "primary_care":
        return simulate_preset_tables(config, serial_numbers)
    builders = {
        "patients": _build_patients,
        "changes": _build_changes,
        "visits": _build_visits,
        "truth": _build_truth,
    }
    parts: dict[str, list[pa.Table]] = {name: [] for name in builders}
    for batch in split_range(serial_numbers, BATCH_SIZE):
        cohort = simulate_cohort(config, np.arange(batch.start, batch.stop))
        for name, build in builders.items():
            parts[name].append(build(cohort))
    return {name: pa.concat_tables(tables).combine_chunks() for name, tables in parts.items()}


def _to_dictionary_array(
    codes: Array, levels: Iterable[str], is_recorded: Array | bool = True
) -> pa.Array:
    """Return a categorical Arrow array, null where `codes` is negative or not `is_recorded`."""
    codes = pa.array(codes.astype(np.int8), mask=~(is_recorded & (codes >= 0)))
    return pa.DictionaryArray.from_arrays(codes, pa.array(list(levels)))


def _build_table(
    cohort: SimulatedCohort, person_indices: Array | None, columns: Columns
) -> pa.Table:
    """Build an Arrow table of the patient id (`patid`) and `columns`, with booleans as 0 or 1.

    `person_indices` gives the person in each row. If it is None, there is one row per person.
    """
    # A patient id includes the id of the patient's practice (`pracid`).
    patid = pa.array(cohort.people.build_patid(cohort.people.pracid)).cast(pa.string())
    arrays = {"patid": patid if person_indices is None else patid.take(person_indices)}
    for name, values in columns.items():
        if isinstance(values, np.ndarray):
            values = values.view(np.int8) if values.dtype == bool else values
            values = pa.array(values, from_pandas=True)
        arrays[name] = values
    return pa.table(arrays)


def _build_predictor_columns(
    cohort: SimulatedCohort, person_indices: Array, visit: Array
) -> Columns:
    """Return the time-varying predictors as recorded at each person's annual `visit` (0 is entry).

    `person_indices` and `visit` have one element per output row. `day` is days since cohort entry,
    and `caltime` is days since 2005-01-01.

    - A continuous risk factor (`FACTORS`) is missing unless measured in the last `LOOKBACK_DAYS`.
    - A diagnosis (`FLAGS`) is true from its day of onset.
    - Drug use requires two recent prescriptions ("issues").
    """
    people = cohort.people
    treatment = cohort.treatment
    onset = cohort.histories.onset
    day = ANNIVERSARIES[visit]
    caltime = people.caltime[person_indices] + day
    columns: Columns = {
        "age": (caltime - compute_birth_caltime(people.birth_year)[person_indices]) / DAYS_PER_YEAR,
        "caltime": caltime.astype(np.int32),
    }
    for name in FACTORS:
        # Find the day of the latest measurement, by visit and person. A year with no measurement
        # gets `-NEVER`, a day in the distant past.
        follow_up_measurement_days = np.where(
            treatment.is_measured[name][:VISIT_COUNT], treatment.review_day[:VISIT_COUNT], -NEVER
        )
        measurement_day = np.maximum.accumulate(
            np.vstack([cohort.baseline.measurement_day[name], follow_up_measurement_days])
        )
        is_current = measurement_day[visit, person_indices] >= day - LOOKBACK_DAYS
        columns[name] = np.where(
            is_current, treatment.latest_values[name][visit, person_indices], np.nan
        )
    has_smoking_record = treatment.first_smoking_record[person_indices] <= day
    columns["smoking"] = _to_dictionary_array(
        treatment.status["smoking"][visit, person_indices], SMOKING_LEVELS, has_smoking_record
    )
    diabetes = np.where(
        onset["type1"][person_indices] <= day, 1, 2 * (onset["type2"][person_indices] <= day)
    )
    columns["diabetes"] = _to_dictionary_array(diabetes, ("none", "type1", "type2"))
    for name in FLAGS:
        columns[name] = onset[name][person_indices] <= day
    for drug in DRUGS:
        days = ANNIVERSARIES[: visit.max(initial=0) + 1]
        flags = np.array(
            [cohort.courses[drug].has_two_recent_issues(day, len(cohort)) for day in days]
        )
        columns[f"{drug}s"] = flags[visit, person_indices]
    return columns


def _build_patients(cohort: SimulatedCohort) -> pa.Table:
    """Build the `patients` table: follow-up, and the predictors recorded at entry.

    `imd` is the deprivation quantile, and `smoking5` is smoking in five levels. Each outcome
    definition has its own time and event columns, named with a suffix.
    """
    people = cohort.people
    is_recorded = cohort.baseline.is_recorded
    follow_up = cohort.outcomes.compute_follow_up()
    extra_columns = cohort.baseline.extra_columns
    region_levels, level_by_region = factorize_regions(cohort.config)
    entry_visit = np.zeros(len(cohort), int)
    columns = {
        "sex": _to_dictionary_array(people.is_male, ("female", "male")),
        "time": follow_up["time"],
        "event": follow_up["event"],
        **_build_predictor_columns(cohort, np.arange(len(cohort)), entry_visit),
        "ethnicity": _to_dictionary_array(people.ethnicity, ETHNICITIES, is_recorded["ethnicity"]),
        "imd": np.where(is_recorded["imd"], people.imd, np.nan),
        "region": _to_dictionary_array(level_by_region[people.region], region_levels),
        **follow_up,
        **extra_columns,
        "smoking5": _to_dictionary_array(extra_columns["smoking5"], SMOKING_AMOUNTS),
        **{name: cohort.histories.has_condition(name) for name in EXTRA_FLAGS},
        "prescription_items": cohort.prescription_items,
    }
    return _build_table(cohort, person_indices=None, columns=columns)


def _build_visits(cohort: SimulatedCohort) -> pa.Table:
    """Build the `visits` table: predictors at each annual visit at which a person is at risk."""
    time = np.minimum(cohort.outcomes.first_event, cohort.outcomes.exit)
    visit_days = ANNIVERSARIES[1 : VISIT_COUNT + 1]  # in days since cohort entry
    person_indices, visit_index = np.nonzero(time[:, None] > visit_days)
    visit_number = visit_index + 1  # visit 0 is cohort entry
    day = ANNIVERSARIES[visit_number].astype(np.int32)
    return _build_table(
        cohort,
        person_indices,
        {"day": day, **_build_predictor_columns(cohort, person_indices, visit_number)},
    )


def _build_changes(cohort: SimulatedCohort) -> pa.Table:
    """Build the `changes` table: drug and smoking changes during follow-up, by person and day.

    `status` is the new level, as an index into `STATUSES`: off, on, never, ex or current.
    """
    parts = []
    for exposure_index, exposure in enumerate(EXPOSURES):
        person_indices, day, status = cohort.treatment.list_recorded_changes(exposure)
        if exposure == "smoking":  # its levels are numbered from 0, but follow off and on
            status = status + STATUSES.index("never")
        changes = np.array([person_indices, day, np.full(len(day), exposure_index), status])
        parts.append(changes[:, day < cohort.outcomes.exit[person_indices]])
    person_indices, day, exposure_indices, status = np.hstack(parts)
    # Sort by person, then day, then exposure. `lexsort` takes its keys in reverse order.
    order = np.lexsort((exposure_indices, day, person_indices))
    columns = {
        "day": day[order].astype(np.int32),
        "exposure": _to_dictionary_array(exposure_indices[order], EXPOSURES),
        "status": _to_dictionary_array(status[order], STATUSES),
    }
    return _build_table(cohort, person_indices[order], columns)


def _build_truth(cohort: SimulatedCohort) -> pa.Table:
    """Build the `truth` table: true risks, counterfactual follow-up and complete predictors.

    The counterfactual follow-up (`time_unchanged`, `event_unchanged`) assumes no treatment change.
    `people.factors` are the continuous risk factors, and `imd` is the deprivation quantile.
    """
    people = cohort.people
    outcomes = cohort.outcomes
    follow_up = build_follow_up_columns(
        {"_unchanged": outcomes.counterfactual_event},
        outcomes.counterfactual_exit,
        outcomes.competing_death,
    )
    columns = {
        **{f"risk_{days}": risk for days, risk in cohort.risks.items()},
        **follow_up,
        **people.factors,
        "smoking": _to_dictionary_array(people.smoking, SMOKING_LEVELS),
        "ethnicity": _to_dictionary_array(people.ethnicity, ETHNICITIES),
        "imd": people.imd.astype(float),
    }
    return _build_table(cohort, person_indices=None, columns=columns)
