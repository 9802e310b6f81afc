"""Validation of the changes and visits tables, which are linked to the patients and sorted."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from chariot.cohort.baseline_status import BaselineReconciler
from chariot.cohort.exposures import find_level_indices
from chariot.cohort.inputs.cohort_tables import (
    ROW_NUMBER_COLUMN,
    CohortTableReader,
    build_code_array,
    list_exposure_names,
    list_status_levels,
)
from chariot.cohort.inputs.patient_index import (
    PatientIndex,
    create_range_detector,
    zero_sex_specific_columns,
)
from chariot.errors import InputError
from chariot.io.source import BATCH_ROWS
from chariot.names import find_similar_name
from chariot.stats.baseline_status import StatusRecords
from chariot.stats.treatment import UNKNOWN_STATUS
from chariot.study.step_configs import CohortConfig

CHANGES_PER_BATCH = 4 * BATCH_ROWS
DAYS_PER_BUCKET = 32
BUCKETS_PER_GROUP = 1 << 16  # exceeds the number of buckets in the longest follow-up

# Each exposure change is packed into an int64 key, for a fast sort in little memory. These are the
# key's fields from its lowest byte, so keys sort by patient row, day, exposure and status.
CHANGE_FIELDS = np.dtype([("status", "u1"), ("exposure", "u1"), ("day", "u2"), ("row", "i4")])
STATUS_BITS = 8


def _pack_changes(
    row: ArrayLike, day: ArrayLike, exposure: ArrayLike, status: ArrayLike
) -> NDArray:
    """Return one int64 key per exposure change. `keys.view(CHANGE_FIELDS)` unpacks them."""
    fields = np.broadcast_arrays(status, exposure, day, row)
    return np.asarray(np.rec.fromarrays(fields, CHANGE_FIELDS)).view(np.int64)


def _report_conflicts(
    table: CohortTableReader,
    file_batches: list[tuple[NDArray, NDArray]],
    conflicting_keys: NDArray,
    message: str,
) -> None:
    """Record `message` for each row with the patient, day and exposure of a `conflicting_keys` key.

    `file_batches` has the (keys, row numbers) of each batch of `table`; see `CHANGE_FIELDS`.
    """
    for keys, row_numbers in file_batches if len(conflicting_keys) else ():
        is_conflict = np.isin(keys >> STATUS_BITS, conflicting_keys >> STATUS_BITS)
        table.cell_errors.add("status", message, is_conflict, row_numbers)


def read_changes(
    table: CohortTableReader, patient_index: PatientIndex, study: CohortConfig
) -> Iterator[tuple[int, pa.Table]]:
    """Validate the exposure changes, and yield (group index, batch), deduplicated and sorted.

    A change says that a patient's exposure (a treatment or risk factor) has a new status from a
    given day. Each group, such as women, has its own model. Within a group, changes are sorted by
    patient row, day and exposure.

    Errors are recorded in `table`.
    """
    names = list_exposure_names(study)
    levels = list_status_levels(study)
    exposure_configs = study.model.all_exposures
    # Whether each status (column) is a level of each exposure (row).
    is_valid_status = np.array(
        [
            np.isin(levels, exposure_configs[name].levels if exposure_configs else ())
            for name in names
        ]
    )
    allowed_levels = "; ".join(
        f"{name} is {', '.join(config.levels)}"
        for name, config in exposure_configs.items()
        if not config.is_drug
    )
    file_batches = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]  # (keys, row numbers)
    recorded_exposures = set[str]()
    for patient_rows, batch in _iter_linked_batches(table, patient_index):
        day, exposure, status, row_numbers = (
            batch[name].to_numpy() for name in ("day", "exposure", "status", ROW_NUMBER_COLUMN)
        )
        # A negative code is a missing or unrecognised exposure or status.
        is_known = (exposure >= 0) & (status >= 0) & bool(exposure_configs)
        recorded_exposures |= {
            names[code] for code in np.flatnonzero(np.bincount(exposure[is_known]))
        }
        message = (
            f"is invalid for the exposure: a drug is on or off; {allowed_levels}".removesuffix("; ")
        )
        table.cell_errors.add(
            "status", message, is_known & ~is_valid_status[exposure, status], row_numbers
        )
        is_usable = is_known & (patient_rows >= 0) & (day >= 0)
        keys = _pack_changes(patient_rows, day, exposure, status)
        file_batches.append((keys[is_usable], row_numbers[is_usable]))

    if table.is_fully_read:
        for error in validate_effect_names(study, recorded_exposures):
            table.add_error(error)
    keys = np.concatenate([batch_keys for batch_keys, _ in file_batches])
    keys.sort()
    keys = keys[np.diff(keys, prepend=-1) != 0]  # drop duplicates
    differs_only_in_status = (keys[1:] ^ keys[:-1]) < (1 << STATUS_BITS)
    message = "contradicts another row for the same patient, day and exposure"
    _report_conflicts(table, file_batches, keys[1:][differs_only_in_status], message)
    keys = _reconcile_baseline(table, patient_index, study, keys, file_batches)

    first_rows = patient_index.group_offsets[:-1]  # each group's first patient row
    group_starts = np.searchsorted(keys, _pack_changes(first_rows[1:], day=0, exposure=0, status=0))
    for group, group_changes in enumerate(np.split(keys.view(CHANGE_FIELDS), group_starts)):
        # An empty group still yields one batch.
        for start in range(0, len(group_changes) or 1, CHANGES_PER_BATCH):
            chunk = group_changes[start : start + CHANGES_PER_BATCH]
            columns = {
                "row": (chunk["row"] - first_rows[group]).astype(np.int32),
                "day": chunk["day"].astype(np.int32),
                "exposure": build_code_array(chunk["exposure"].astype(np.int16), names),
                "status": build_code_array(chunk["status"].astype(np.int16), levels),
            }
            yield group, pa.table(columns)


def _reconcile_baseline(
    table: CohortTableReader,
    patient_index: PatientIndex,
    study: CohortConfig,
    keys: NDArray,
    file_batches: list[tuple[NDArray, NDArray]],
) -> NDArray:
    """Check day-0 exposure changes against the patients' baseline columns, and add implied ones.

    A change says that a patient's exposure (a treatment or risk factor) has a new status from a
    given day. A baseline column of the patients table also gives the status on day 0.

    `keys` and the result are sorted, with one key per change; see `CHANGE_FIELDS`. `file_batches`
    has the same keys in file order, with their row numbers for error messages.
    """
    levels = list_status_levels(study)
    # With no patients file configured, this program extracted or simulated the tables.
    is_derived = not study.data.patients
    changes = keys.view(CHANGE_FIELDS)
    added_keys = []
    for name, exposure in study.model.all_exposures.items():
        exposure_code = list_exposure_names(study).index(name)
        column = patient_index.baseline_columns.get(name)
        exposure_changes = keys[changes["exposure"] == exposure_code].view(CHANGE_FIELDS)
        if not len(exposure_changes):
            continue
        level_index_by_status = np.array(find_level_indices(exposure.levels, levels))
        records = StatusRecords(
            exposure_changes["row"].astype(np.int64),
            exposure_changes["day"].astype(np.int64),
            level_index_by_status[exposure_changes["status"]],
        )
        reconciler = BaselineReconciler(name, exposure, column, records, patient_index.time)
        if column and not is_derived:
            rows = np.flatnonzero(reconciler.find_contradictions())
            message = (
                f"on day 0 contradicts the patient's column {column.name}; correct one of them, or "
                "date a change just after baseline as day 1"
            )
            conflicting_keys = _pack_changes(rows, day=0, exposure=exposure_code, status=0)
            _report_conflicts(table, file_batches, conflicting_keys, message)
        try:
            if table.is_fully_read and patient_index.is_complete:
                level_indices = reconciler.infer_day_zero_status(is_derived)
                rows = np.flatnonzero(level_indices != UNKNOWN_STATUS)
                status = pd.Index(levels).get_indexer(exposure.levels)[level_indices[rows]]
                added_keys.append(_pack_changes(rows, day=0, exposure=exposure_code, status=status))
        except InputError as error:
            table.add_error(str(error))
    return np.sort(np.concatenate([keys, *added_keys])) if any(map(len, added_keys)) else keys


def validate_effect_names(
    study: CohortConfig, recorded_exposures: Collection[str]
) -> Iterator[str]:
    """Yield an error for each drug in `model.effects` that looks like a misspelling.

    `model.effects` gives treatment hazard ratios by name. A drug is suspect if it never appears in
    the data (`recorded_exposures`), but its name resembles that of an effect that is used. Its
    hazard ratio would be silently ignored.
    """
    exposure_configs = study.model.all_exposures
    used_effects = [
        effect
        for name in recorded_exposures
        if name in exposure_configs
        for effect in exposure_configs[name].effects
    ]
    for name, exposure in exposure_configs.items():
        if (
            exposure.is_drug
            and name not in recorded_exposures
            and (close_match := find_similar_name(name, used_effects))
        ):
            yield (
                f"model.effects has {name}, which no patient's changes use, and also the similar "
                f"{close_match}, which they do use; if {name} is a misspelling, give that effect "
                f"as {close_match}"
            )


def read_visits(
    table: CohortTableReader,
    patient_index: PatientIndex,
    study: CohortConfig,
    spill_file: BinaryIO,
) -> Iterator[tuple[int, pa.Table]]:
    """Validate the visits, and yield (group index, batch), sorted by day and patient row.

    A group is a separately modelled subpopulation, such as women. Errors are recorded in `table`.

    The visits may not fit in memory, so this is an external bucket sort through `spill_file`. A
    bucket has one group's visits in one period of `DAYS_PER_BUCKET` days.
    """
    empty_batch = _replace_ids_with_rows(table.create_empty_batch(), np.zeros(0, np.int32))
    # Indices of the batches in `spill_file`, for each bucket (group and period).
    batches_by_bucket: dict[int, list[int]] = defaultdict(list)
    out_of_range_detector = create_range_detector(table, study)
    has_late_visits = False
    with pa.ipc.new_file(spill_file, empty_batch.schema) as writer:
        for patient_rows, batch in _iter_linked_batches(table, patient_index):
            batch |= zero_sex_specific_columns(batch, patient_index.sex[patient_rows], study)
            out_of_range_detector.add(batch)
            day = batch["day"].to_numpy()
            is_usable = (patient_rows >= 0) & (day >= 0)
            # Keep the visits before the end of the patient's follow-up.
            included_indices = np.flatnonzero(is_usable & (day < patient_index.time[patient_rows]))
            has_late_visits |= len(included_indices) < is_usable.sum()
            # `group_offsets` gives each group's first patient row.
            groups = (
                np.searchsorted(
                    patient_index.group_offsets, patient_rows[included_indices], side="right"
                )
                - 1
            )
            visits = _replace_ids_with_rows(batch, patient_rows)
            visit_buckets = groups * BUCKETS_PER_GROUP + day[included_indices] // DAYS_PER_BUCKET
            indices_by_bucket = pd.Series(visit_buckets).groupby(visit_buckets).indices
            for bucket, bucket_indices in indices_by_bucket.items():
                batches_by_bucket[bucket].append(writer.stats.num_record_batches)
                writer.write_batch(visits.take(included_indices[bucket_indices]))
    for error in out_of_range_detector.iter_errors():
        table.add_error(error)
    if has_late_visits and table.max_batch_count is None:
        logging.getLogger("chariot").info("Visits on or after the last day of follow-up are unused")

    reader = pa.ipc.open_file(spill_file)
    for group, first_row in enumerate(patient_index.group_offsets[:-1]):
        buckets = sorted(
            bucket for bucket in batches_by_bucket if bucket // BUCKETS_PER_GROUP == group
        )
        if not buckets:
            yield group, pa.table(empty_batch).drop_columns(ROW_NUMBER_COLUMN)
        for bucket in buckets:
            visits = pa.concat_batches(
                [reader.get_batch(batch_index) for batch_index in batches_by_bucket[bucket]]
            )
            for sorted_batch in _sort_visits(table, visits):
                # Number the patient rows from the start of the group.
                rows = pc.subtract(sorted_batch["row"], pa.scalar(first_row, pa.int32()))
                yield (
                    group,
                    pa.table(sorted_batch)
                    .set_column(0, "row", rows)
                    .drop_columns(ROW_NUMBER_COLUMN),
                )


def _sort_visits(table: CohortTableReader, visits: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield `visits` in batches, sorted by day and patient row, and record duplicates as errors."""
    # One integer sort key: the day in the high 32 bits, and the patient row in the low 32.
    keys = visits["day"].to_numpy().astype(np.int64) << 32 | visits["row"].to_numpy()
    order = np.argsort(keys, kind="stable")
    is_duplicate = np.diff(keys[order], prepend=-1) == 0
    message = "is repeated for the same patient; give each visit one row"
    table.cell_errors.add("day", message, is_duplicate, visits[ROW_NUMBER_COLUMN].to_numpy()[order])
    for start in range(0, len(order), BATCH_ROWS):
        yield visits.take(order[start : start + BATCH_ROWS])


def _replace_ids_with_rows(batch: dict[str, pa.Array], patient_rows: NDArray) -> pa.RecordBatch:
    """Return `batch` with `patid` replaced by `row`, each patient's row in the patients table."""
    return pa.record_batch({"row": patient_rows} | {n: c for n, c in batch.items() if n != "patid"})


def _iter_linked_batches(
    table: CohortTableReader, patient_index: PatientIndex
) -> Iterator[tuple[NDArray[np.int32], dict[str, pa.Array]]]:
    """Yield (patient rows, batch) for a table of changes or visits, linked to the patients by id.

    A patient row is an index into `patient_index`, or -1 for an unknown id, which is an error. It
    is also an error if most positive days exceed twice the longest follow-up, which suggests that
    the column `day` has the wrong unit.
    """
    # Look up all ids in one call, since every call rebuilds a hash table of the patients' ids.
    remaining_rows = _find_patient_indices(table.read_all_ids(), patient_index)
    pa.default_memory_pool().release_unused()
    positive_day_count = late_day_count = 0
    for batch in table.iter_batches():
        patient_rows, remaining_rows = np.split(remaining_rows, [len(batch["patid"])])
        # An id can be called unknown only if the whole patients table was read.
        if patient_index.is_complete:
            is_unknown = (patient_rows < 0) & (pc.binary_length(batch["patid"]).to_numpy() > 0)
            message = "is not among the patients (ids are text: 007 is not 7)"
            table.cell_errors.add("patid", message, is_unknown, batch[ROW_NUMBER_COLUMN].to_numpy())
        if table.has_required_columns and len(patient_index.ids):
            positive_day_count += np.sum(batch["day"].to_numpy() > 0)
            late_day_count += np.sum(batch["day"].to_numpy() > 2 * patient_index.max_time)
            yield patient_rows, batch
    if (
        patient_index.is_complete
        and table.is_fully_read
        and late_day_count > positive_day_count / 2
    ):
        table.add_error(
            "most of column day is long after all follow-up has ended; it must be in "
            f"{table.coding.time_unit} since the index date, to match data.time_unit"
        )


def _find_patient_indices(ids: pa.ChunkedArray, patient_index: PatientIndex) -> NDArray[np.int32]:
    """Return each id's index in `patient_index.ids`, or -1 if it is absent."""
    # With no ids to look up, avoid building a hash table of every patient.
    known_ids = patient_index.ids if len(ids) else patient_index.ids[:0]
    return pc.index_in(ids, value_set=known_ids).fill_null(-1).to_numpy()
