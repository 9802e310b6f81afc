"""Checks of the whole patients table, and its sorting by separately modelled group and id."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chariot.cohort.baseline_status import BaselineColumn, read_baseline_columns
from chariot.cohort.inputs.cohort_tables import (
    ROW_NUMBER_COLUMN,
    CohortTableReader,
    concat_undeclared_column,
)
from chariot.cohort.inputs.out_of_range import OutOfRangeDetector
from chariot.cohort.inputs.times import convert_to_days
from chariot.io.source import BATCH_ROWS
from chariot.stats.coercion import DATES_AS_TIMES_MESSAGE, is_date_like
from chariot.stats.formula.formula import list_formula_variables
from chariot.study.base import BINARY_OUTCOME_DAY, DAYS_PER_YEAR
from chariot.study.cohort import AGE, SEX
from chariot.study.step_configs import CohortConfig

MAX_AGE_YEARS = 125


@dataclass(frozen=True)
class PatientIndex:
    """The patient data needed to validate the changes and visits, sorted by group and id."""

    ids: pa.Array
    time: NDArray
    sex: NDArray[np.int8]  # level indices, -1 where missing
    group_offsets: NDArray[np.int64]  # where each group begins, and where the last one ends
    is_complete: bool  # if not, an id that is absent here may still be a patient's
    baseline_columns: dict[str, BaselineColumn]  # by exposure

    @cached_property
    def max_time(self) -> float:
        """The longest follow-up in days, or infinity if no follow-up times were read."""
        return self.time.max() if self.time.any() else np.inf


def read_patients(
    table: CohortTableReader, study: CohortConfig
) -> tuple[PatientIndex, Iterator[tuple[int, pa.Table]]]:
    """Validate the patients table, and return a `PatientIndex` and (group index, batch) pairs.

    A group is a separately modelled subpopulation, defined by the columns `study.by`, such as sex.
    Both results are sorted by group and id. The `PatientIndex` is for validating other tables
    against the patients.

    The batches are valid only if `table.errors` is empty.
    """
    columns = _read_all_columns(table, study)
    row_numbers = columns.pop(ROW_NUMBER_COLUMN).to_numpy()
    id_order = pc.sort_indices(columns["patid"]).to_numpy()
    sorted_ids = columns["patid"].take(id_order)
    # An empty id is not counted as a duplicate.
    equals_previous = pc.and_(
        pc.equal(sorted_ids[1:], sorted_ids[:-1]), pc.not_equal(sorted_ids[1:], "")
    )
    is_duplicate = np.zeros(len(row_numbers), bool)
    is_duplicate[id_order[1:][equals_previous.to_numpy(zero_copy_only=False)]] = True
    table.cell_errors.add(
        "patid", "is repeated from a row above; ids must be unique", is_duplicate, row_numbers
    )

    # Number the combinations of the grouping columns' levels, with the last column varying fastest.
    group_indices = np.zeros(len(row_numbers), np.int32)
    for name in study.by:
        level_codes = np.maximum(_get_level_codes(columns, name), 0)  # missing (-1) becomes 0
        group_indices = group_indices * len(study.columns[name].levels) + level_codes
    order = id_order[np.argsort(group_indices[id_order], kind="stable")]
    group_offsets = np.searchsorted(group_indices[order], np.arange(len(study.groups) + 1))
    sex = _get_level_codes(columns, "sex")
    for name in sorted(table.time_columns & columns.keys()):
        columns[name] = pa.array(_convert_follow_up_days(table, columns, name))
    if study.model.is_binary:
        columns["time"] = pa.array(np.full(len(row_numbers), BINARY_OUTCOME_DAY, np.int32))
    if table.has_required_columns:
        columns |= zero_sex_specific_columns(columns, sex, study)
        if table.is_fully_read and not any(
            table.cell_errors.has_errors(name) for name in (*study.by, "event")
        ):
            _check_events(table, columns)
            _check_groups(table, columns, group_indices, study)
    time = columns["time"].to_numpy() if "time" in columns else np.zeros(len(row_numbers), np.int32)
    ids = columns["patid"].take(order)
    is_complete = table.is_fully_read and len(ids) > 0
    baseline_columns = dict(read_baseline_columns(columns, order, study))
    patient_index = PatientIndex(
        ids, time[order], sex[order], group_offsets, is_complete, baseline_columns
    )
    return patient_index, _iter_group_batches(pa.table(columns), order, group_offsets)


def zero_sex_specific_columns(
    columns: dict[str, pa.Array], sex: NDArray, study: CohortConfig
) -> dict[str, pa.Array]:
    """Return the sex-specific columns, set to 0 (or the first level) for the other sex.

    `predictor.only` names the sex to which a predictor applies. `sex` has each row's index in
    `SEX.levels`.
    """
    zeroed_columns = {}
    for predictor in study.predictors:
        if predictor.only and (column := columns.get(predictor.name)) is not None:
            values = column.indices if predictor.levels else column
            is_other_sex = sex != SEX.levels.index(predictor.only)
            values = pc.if_else(is_other_sex, pa.scalar(0, values.type), values)
            if predictor.levels:
                values = pa.DictionaryArray.from_arrays(values, column.dictionary)
            zeroed_columns[predictor.name] = values
    return zeroed_columns


def create_range_detector(table: CohortTableReader, study: CohortConfig) -> OutOfRangeDetector:
    """Return a detector of missing-value codes and wrong units in the table's predictors.

    The predictor for calendar time (the date of cohort entry) is not checked.
    """
    predictor_names = table.columns.keys() & study.columns.keys()
    checked_names = predictor_names - {study.model.calendar_time}
    return OutOfRangeDetector(
        {name: column for name, column in table.columns.items() if name in checked_names}
    )


def _convert_follow_up_days(
    table: CohortTableReader, columns: dict[str, pa.Array], name: str
) -> NDArray:
    """Convert the follow-up times in column `name` to days.

    Records an error in `table` if they look like dates, or imply impossible ages (a wrong unit).
    """
    times = columns[name].to_numpy()
    unit = table.coding.time_unit
    days = convert_to_days(times.clip(0), unit)
    if table.is_fully_read and not table.cell_errors.has_errors(name):
        # The event column for `time_x` is `event_x`. If it is absent, assume no events.
        events = columns.get(name.replace("time", "event", 1), pa.array([0]))
        if is_date_like(times, np.sum(events.to_numpy() > 0)):
            table.add_error(f"column {name}: {DATES_AS_TIMES_MESSAGE}")
        elif (age := table.columns.get(AGE)) and age.type == "number":
            ages = columns[AGE].to_numpy(zero_copy_only=False)
            exceeds_max_age = ages + days / DAYS_PER_YEAR > MAX_AGE_YEARS
            tolerated_count = max(len(ages) / 100, 2)
            # If an age at entry already reaches the maximum, the age column is wrong, not the time.
            if exceeds_max_age.sum() > tolerated_count and np.nanmax(ages) < MAX_AGE_YEARS:
                table.add_error(
                    f"column {name} implies follow-up past the age of {MAX_AGE_YEARS} for many "
                    f"patients; check that it is in {unit} (data.time_unit) since the index date"
                )
    return days


def _check_events(table: CohortTableReader, columns: dict[str, pa.Array]) -> None:
    """Record an error if no event coding is configured and no patient has code 0 (censored)."""
    for name in sorted(table.event_columns) if table.coding.events is None else ():
        if len(columns[name]) and pc.min(columns[name]).as_py() > 0:
            table.add_error(
                f"no patient's {name} is 0 (censored). Declare the coding in data.events: "
                "{censored: 1, outcome: 2} is R's coding, and {outcome: 1, other_death: 2} means "
                "that nobody was censored"
            )


def _read_all_columns(table: CohortTableReader, study: CohortConfig) -> dict[str, pa.Array]:
    """Read the whole table into one array per column, recording out-of-range errors."""
    range_detector = create_range_detector(table, study)
    batches = []
    for batch in table.iter_batches():
        range_detector.add(batch)
        # Copy to Arrow's memory pool, which can be released incrementally; NumPy's cannot.
        batches.append({name: pa.concat_arrays([chunk]) for name, chunk in batch.items()})
    for error in range_detector.iter_errors():
        table.add_error(error)
    batches = batches or [table.create_empty_batch()]
    columns = {}
    for name in list(batches[0]):  # a column at a time, so that the table is never held twice
        chunks = [batch.pop(name) for batch in batches]
        if name in table.passthrough_columns.values():
            columns[name] = concat_undeclared_column(chunks, table.source.decimal_marks)
        else:
            columns[name] = pa.concat_arrays(chunks)
        if len(chunks) > 1:
            pa.default_memory_pool().release_unused()
    return columns


def _get_level_codes(columns: dict[str, pa.Array], name: str) -> NDArray:
    """Return the level indices of column `name`, -1 where it is missing or absent."""
    if name not in columns:
        return np.full(len(columns["patid"]), -1, np.int8)
    return columns[name].indices.fill_null(-1).to_numpy()


def _check_groups(
    table: CohortTableReader,
    columns: dict[str, pa.Array],
    group_indices: NDArray,
    study: CohortConfig,
) -> None:
    """Record an error for each group with no patients, no events or a wholly missing predictor.

    A group is a separately modelled subpopulation, such as women. `group_indices` has each
    patient's index in `study.groups`.
    """
    if not len(group_indices):
        table.add_error("there are no rows below the header")
        return

    def count_by_group(mask: pa.Array) -> NDArray:
        """Count the patients selected by `mask` in each separately modelled group."""
        selected_groups = group_indices[mask.to_numpy(zero_copy_only=False)]
        return np.bincount(selected_groups, minlength=len(study.groups))

    patient_counts = count_by_group(columns["patid"].is_valid())
    event_counts = count_by_group(pc.equal(columns["event"], 1))
    non_null_counts = {
        name: count_by_group(columns[name].is_valid())
        for name in table.columns.keys() & study.columns.keys() - set(study.unrecorded_predictors)
        if columns[name].null_count and name in list_formula_variables(study.model.formula)
    }
    for index, levels in enumerate(study.groups.values()):
        condition = " and ".join(f"{name} is {level}" for name, level in levels.items())
        condition = f" where {condition}" if condition else ""
        if not patient_counts[index]:
            table.add_error(
                f"there are no patients{condition}; `by: []` fits one model to everyone"
            )
            continue
        if not event_counts[index]:
            table.add_error(
                f"there are no events{condition}: column event never has the outcome's code"
            )
        for name in sorted(non_null_counts):
            if not non_null_counts[name][index] and not table.cell_errors.has_errors(name):
                table.add_error(
                    f"column {name} is always empty{condition}, so it cannot be imputed; if the "
                    "data lack it, list it in data.not_recorded"
                )


def _iter_group_batches(
    patients: pa.Table, order: NDArray, group_offsets: NDArray
) -> Iterator[tuple[int, pa.Table]]:
    """Yield (group index, batch) for the rows of `patients`, taken in `order`.

    A group is a separately modelled subpopulation, such as women. `group_offsets` gives the index
    in `order` at which each group starts, and then the total.
    """
    for group, row_indices in enumerate(np.split(order, group_offsets[1:-1])):
        for start in range(0, len(row_indices), BATCH_ROWS):
            yield group, patients.take(row_indices[start : start + BATCH_ROWS])
