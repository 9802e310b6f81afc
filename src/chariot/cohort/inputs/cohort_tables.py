"""Readers for the patients, changes and visits tables, with row-level validation."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chariot.cohort.baseline_status import find_baseline_columns
from chariot.cohort.inputs.cell_errors import CellErrorCollector
from chariot.cohort.inputs.times import MAX_FOLLOW_UP_DAYS, convert_to_days, convert_to_unit
from chariot.cohort.inputs.value_labels import check_event_labels
from chariot.cohort.inputs.values import (
    EMPTY_CELL_MESSAGE,
    IS_SUMMARY,
    count_codes,
    find_summary_labels,
    mask_user_missing,
    read_ids,
    read_numbers,
    read_values,
)
from chariot.errors import InputError
from chariot.io.formats import TableOrPath, open_source
from chariot.io.source import RowNumbers
from chariot.names import find_duplicates, find_similar_name, normalize_header
from chariot.progress import LOG_INTERVAL_SECONDS
from chariot.study.base import DAYS_PER_UNIT
from chariot.study.cohort import EventCodes, Predictor
from chariot.study.exposures import OFF, ON, Exposure
from chariot.study.step_configs import CohortConfig, PreparationConfig

# Row numbers for messages. Headers are stripped, so the leading space prevents a name collision.
ROW_NUMBER_COLUMN = " line"
DAY_COLUMN = Predictor(name="day", type="number", valid_codes=("0",))
DEFAULT_EVENT_CODES = EventCodes(censored=("0",), outcome=("1",), other_death=("2",))
BINARY_EVENT_CODES = EventCodes(censored=("0",), outcome=("1",))
COLUMN_MAPPING_HINT = "; if the file uses another name, map it in data.columns"


def list_exposure_names(study: CohortConfig) -> tuple[str, ...]:
    """Return the sorted names of the study's exposures (time-varying treatments and risk factors).

    If there are none, return ("none",), because a categorical column needs at least one level.
    """
    return tuple(sorted(study.model.all_exposures)) or ("none",)


def list_status_levels(study: CohortConfig) -> tuple[str, ...]:
    """Return every level of any time-varying exposure, starting with a drug's `off` and `on`."""
    levels = (level for exposure in study.model.all_exposures.values() for level in exposure.levels)
    return tuple(dict.fromkeys([OFF, ON, *levels]))


class CohortTableReader:
    """Reads a cohort table in batches, and accumulates its validation errors.

    A batch has the columns `patid` and `ROW_NUMBER_COLUMN`, then the declared columns, with nulls
    for missing values.
    """

    def __init__(
        self,
        table: TableOrPath,
        name: str,
        columns: Sequence[Predictor],
        required_columns: Sequence[str],
        study: PreparationConfig,
    ) -> None:
        """Open `table`, and record an error for each of `required_columns` that it lacks.

        `name` identifies the table in messages, and `columns` declares the columns to parse. The
        caller then fills in the sets below, which mark the columns that need special handling.
        """
        self._study = study
        self.coding = study.data.table_format  # column names, event codes and time unit
        expected_columns = ["patid", *(column.name for column in columns)]
        self.source = open_source(table, expected_columns, name, self.coding.columns)
        self.columns = {c.name: c for c in columns if c.name in self.source.columns}
        self.cell_errors = CellErrorCollector(self.source, redact_values=True)
        self.table_errors = self.source.list_missing_column_errors(
            ["patid", *required_columns], COLUMN_MAPPING_HINT
        )
        self.has_required_columns = not self.table_errors
        self.max_batch_count: int | None = None  # set to read only a sample of the rows
        self.is_fully_read = False
        self.show_levels = True  # whether error messages list a column's allowed levels
        self.non_nullable_columns: set[str] = set()
        self.time_columns: set[str] = set()  # follow-up times, not yet converted to days
        self.event_columns: set[str] = set()
        self.code_columns: set[str] = set()  # categories stored as level indices
        # Columns that are copied without parsing: name in the file -> name in the output.
        self.passthrough_columns: dict[str, str] = {}
        # Output column -> the treatment or risk factor whose baseline level it contains.
        self.baseline_exposures: dict[str, Exposure] = {}

    @property
    def errors(self) -> list[str]:
        """All error messages so far: those about the whole table, then those about its cells."""
        return [*self.table_errors, *self.cell_errors.format_errors()]

    def add_error(self, message: str) -> None:
        """Record an error about the whole table, prefixed with the table's name."""
        self.table_errors.append(f"{self.source.name}: {message}")

    def read_all_ids(self) -> pa.ChunkedArray:
        """Return the patient id of every row that `iter_batches` yields, in order."""
        ids = []
        if "patid" in self.source.columns:
            with suppress(InputError):  # `iter_batches` hits the same error, and records it
                for _, cells in islice(self.source.iter_batches(["patid"]), self.max_batch_count):
                    ids.append(self._read_ids(cells["patid"]))
        return pa.chunked_array(ids, pa.string())

    def iter_batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yield typed batches, at most `max_batch_count` of them. Errors go to `errors`."""
        if "patid" not in self.source.columns:
            return
        batches = self.source.iter_batches(["patid", *self.columns, *self.passthrough_columns])
        last_log_time = time.monotonic()
        has_rows = False
        try:
            for rows, cells in islice(batches, self.max_batch_count):
                has_rows = True
                yield self._convert_batch(rows, cells)
                if time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
                    last_log_time = time.monotonic()
                    logging.getLogger("chariot").info("%s: %d rows", self.source.name, rows[-1])
            self.is_fully_read = next(batches, None) is None
            # The changes and visits tables have a `day` column. Warn if such a file, supplied by
            # the user rather than generated by this program, is empty.
            is_user_history_table = self._study.data.patients and DAY_COLUMN.name in self.columns
            if not has_rows and is_user_history_table and self.source.frame is None:
                self.cell_errors.warnings.append("there are no rows below the header")
            if not self.errors:
                self.cell_errors.log_warnings()
        except InputError as error:
            self.table_errors.append(str(error))

    def create_empty_batch(self) -> dict[str, pa.Array]:
        """Return a batch with no rows, and the same columns and types as any other batch."""
        empty_cells = dict.fromkeys(
            ["patid", *self.columns, *self.passthrough_columns], pa.array([], pa.string())
        )
        return self._convert_batch(np.zeros(0, np.int64), empty_cells)

    def _read_ids(self, cells: pa.Array) -> pa.Array:
        """Return ids as text, without the ".0" that storage as floats appends."""
        ids = read_ids(cells, self.source.get_attributes("patid"))
        if pc.ends_with(ids, ".0").true_count:
            return pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1")
        return ids

    def _convert_batch(self, rows: RowNumbers, cells: dict[str, pa.Array]) -> dict[str, pa.Array]:
        """Convert a batch of raw cells to the declared types, recording invalid cells.

        `rows` are the row numbers, for error messages. In the result:

        - `event_columns` are 0 (censored), 1 (outcome) or 2 (competing death);
        - `code_columns` are level indices;
        - `passthrough_columns`, which the study does not declare, are left unparsed, unless they
          give the baseline level of a treatment or risk factor (exposure).
        """
        ids = self._read_ids(cells["patid"])
        self.cell_errors.add(
            "patid", EMPTY_CELL_MESSAGE, pc.binary_length(ids).to_numpy() == 0, rows
        )
        # Reject spreadsheet summary rows, such as "Total". In the other tables, such a row is
        # rejected later, because its id is not in the patients table.
        is_patients_table = DAY_COLUMN.name not in self.columns
        if is_patients_table:
            self.cell_errors.add("patid", IS_SUMMARY, find_summary_labels(ids), rows)
        batch = {"patid": ids, ROW_NUMBER_COLUMN: pa.array(rows)}
        for name, column in self.columns.items():
            if name in self.time_columns or column is DAY_COLUMN:
                batch[name] = pa.array(self._read_times(column, cells[name], rows))
                continue
            hint = "; data.events declares other codes" if name in self.event_columns else ""
            missing_codes = self._study.missing_codes.get(name, ())
            cell_errors = self.cell_errors
            if name in self.code_columns:
                hint = "; model.effects and model.exposures declare others"
                # Tables generated by this program may record exposures that the study does not use,
                # so their errors go to a collector that is discarded.
                is_supplied_by_user = bool(self._study.data.patients)
                if not is_supplied_by_user:
                    cell_errors = CellErrorCollector(self.source, redact_values=True)
            show_levels = self.show_levels or name in self.code_columns
            # If the user configured the event codes, match by code rather than by value label.
            prefer_codes = name in self.event_columns and self.coding.events is not None
            values, is_empty = read_values(
                column,
                cells[name],
                rows,
                cell_errors,
                missing_codes,
                hint,
                show_levels,
                prefer_codes,
            )
            if name in self.non_nullable_columns:
                self.cell_errors.add(name, EMPTY_CELL_MESSAGE, is_empty, rows)
            if name in self.event_columns:
                self._check_event_coding(name, cells[name])
                batch[name] = pa.array(
                    _build_status_lookup(self.coding.events or DEFAULT_EVENT_CODES)[values]
                )
            elif name in self.code_columns:
                batch[name] = pa.array(values)
            elif column.type == "number":
                batch[name] = pa.array(values, from_pandas=True)
            else:
                batch[name] = build_code_array(values, column.levels)
        for raw_name, stored_name in self.passthrough_columns.items():
            batch[stored_name] = mask_user_missing(
                cells[raw_name], self.source.get_attributes(raw_name)
            )
            if exposure := self.baseline_exposures.get(stored_name):
                batch[stored_name] = self._decode_baseline(
                    raw_name, batch[stored_name], rows, exposure
                )
        return batch

    def _decode_baseline(
        self, name: str, cells: pa.Array, rows: RowNumbers, exposure: Exposure
    ) -> pa.Array:
        """Convert the codes of a column with value labels to the level names of an `exposure`.

        An exposure is a treatment or risk factor, and the column `name` has its baseline level. For
        example, 1 = "Ex-smoker" becomes "ex". An unmatched code, such as 7, becomes "code 7".
        """
        attributes = self.source.get_attributes(name)
        if not attributes.value_labels:
            return cells
        # Discard errors here. Unmatched codes are rejected later, if the baseline level is needed.
        cell_errors = CellErrorCollector(self.source, redact_values=True)
        # Describe the column as a predictor, which is what `read_values` parses.
        column = Predictor.model_construct(
            name=name,
            type="flag" if exposure.is_drug else "category",
            levels=() if exposure.is_drug else exposure.levels,
        )
        indices, is_empty = read_values(
            column, cells, rows, cell_errors, self._study.missing_codes.get(name, ())
        )
        codes, code_indices = count_codes(cells, attributes)
        level_and_code_names = [*exposure.levels, *(f"code {code.text}" for code in codes)]
        is_unmatched = (indices < 0) | cell_errors.has_column_error(name)
        indices = np.where(is_unmatched, len(exposure.levels) + code_indices, indices)
        return pa.array(level_and_code_names).take(pa.array(indices, mask=is_empty))

    def _check_event_coding(self, name: str, cells: pa.Array) -> None:
        """Record an error if an event column's labels, such as 0 = "Dead", contradict its coding.

        The coding says which values mean censored, outcome and competing death.
        """
        if len(cells) and not self.cell_errors.has_errors(name):
            attributes = self.source.get_attributes(name)
            observed_codes = count_codes(cells, attributes)[0] if attributes.value_labels else []
            check_event_labels(name, observed_codes, self.coding.events, self.cell_errors)

    def _read_times(self, column: Predictor, cells: pa.Array, rows: RowNumbers) -> NDArray:
        """Parse and range-check a time column. Invalid values become -1.

        - A follow-up time stays in the configured unit (`data.time_unit`).
        - `day`, the time of a visit or treatment change, is converted to whole days.
        """
        name = column.name
        unit = self.coding.time_unit
        cells = convert_to_unit(name, cells, unit, self.cell_errors)
        hint = f"; give the {unit} since the index date"
        values, is_empty = read_values(column, cells, rows, self.cell_errors, hint=hint)
        lower_bound_checks = (
            {"is negative": values < 0} if column is DAY_COLUMN else {"is 0 or less": values <= 0}
        )
        upper_bound_message = f"is over 120 years from the index date, as data.time_unit is {unit}"
        is_invalid = np.isnan(values)
        for message, mask in {
            EMPTY_CELL_MESSAGE: is_empty,
            **lower_bound_checks,
            upper_bound_message: values * DAYS_PER_UNIT[unit] > MAX_FOLLOW_UP_DAYS,
        }.items():
            self.cell_errors.add(name, message, mask, rows)
            is_invalid |= mask
        if column is DAY_COLUMN:
            days = np.rint(convert_to_days(np.where(is_invalid, 0, values), unit))
            # Day 0 means baseline, so a small positive time must round to day 1 instead.
            min_day = np.where(values > 0, 1, 0)
            values = np.maximum(days, min_day).astype(np.int32)
        return np.where(is_invalid, -1, values)


def _build_status_lookup(events: EventCodes) -> NDArray[np.int8]:
    """Return an array that maps an index in `events.all_codes` to an event status.

    The status is 0 (censored), 1 (outcome) or 2 (competing death). Index -1 (invalid) maps to -1.
    """
    # `all_codes` lists the codes in this order. The final element serves index -1.
    code_counts = [len(events.censored), len(events.outcome), len(events.other_death), 1]
    return np.repeat(np.array([0, 1, 2, -1], np.int8), code_counts)


def build_code_array(codes: NDArray, levels: Sequence[str]) -> pa.Array:
    """Convert level indices to a categorical array, with null where the index is negative.

    A binary column has no `levels`, and stays as the integers 0 and 1.
    """
    is_missing = codes < 0
    array = pa.array(codes, mask=is_missing if is_missing.any() else None)
    return pa.DictionaryArray.from_arrays(array, pa.array(levels)) if levels else array


def open_patients_table(table: TableOrPath, study: PreparationConfig) -> CohortTableReader:
    """Open the patients table, and classify its outcome, predictor and undeclared columns.

    A column is *declared* if the study configuration describes it. `coding.columns` maps declared
    names to the file's own column names.
    """
    required_columns = [
        *([] if study.model.is_binary else ["time"]),
        "event",
        *(name for name in study.columns if name != "sex" or study.uses_sex),
    ]
    coding = study.data.table_format
    # Each outcome has columns `time<suffix>` and `event<suffix>`. The main outcome's suffix is "".
    mapped_suffixes = [
        name.removeprefix("time") for name in coding.columns if name.startswith("time_")
    ]
    outcome_columns = [
        column
        for suffix in ("", *mapped_suffixes)
        for column in _declare_outcome_columns(suffix, study)
        if not (study.model.is_binary and column.name == "time")
    ]
    patients = CohortTableReader(
        table, "patients", [*outcome_columns, *study.columns.values()], required_columns, study
    )
    normalized_header = set(map(normalize_header, patients.source.header))
    if study.model.is_binary and ("time" in normalized_header or "time" in coding.columns):
        patients.cell_errors.warnings.append(
            "column time is ignored because the outcome is binary, so a censored patient counts "
            "as not having the outcome; use a Cox model if follow-up varies"
        )
    for name, raw_name in coding.columns.items():
        if (
            name in patients.source.expected_columns
            and normalize_header(raw_name) not in normalized_header
        ):
            patients.add_error(
                f"there is no column {raw_name}, which data.columns gives for {name}"
            )
    # Undeclared columns are kept under normalised names, unless two of those names would collide.
    normalized_names = {
        raw_name: normalize_column_name(raw_name) for raw_name in patients.source.undeclared_columns
    }
    collisions = find_duplicates(normalized_names.values())
    patients.passthrough_columns = {
        raw_name: raw_name if name in collisions else name
        for raw_name, name in sorted(normalized_names.items())
    }
    # An undeclared pair `time_<name>` and `event_<name>` is read as an additional outcome.
    raw_names = {name: raw_name for raw_name, name in patients.passthrough_columns.items()}
    suffixes = [name.removeprefix("time") for name in raw_names if re.fullmatch(r"time_\w+", name)]
    suffixes = [suffix for suffix in suffixes if f"event{suffix}" in raw_names]
    for suffix in suffixes:
        for column in _declare_outcome_columns(suffix, study):
            raw_name = raw_names[column.name]
            del patients.passthrough_columns[raw_name]
            patients.source.columns[column.name] = patients.source.columns[raw_name]
            patients.columns[column.name] = column
    # Find the column with the baseline level of each treatment or risk factor (exposure).
    baseline_names = find_baseline_columns(
        [*patients.columns, *patients.passthrough_columns.values()], study
    )
    patients.baseline_exposures = {
        column: study.model.all_exposures[name] for name, column in baseline_names.items()
    }
    patients.source.passthrough_columns = set(patients.passthrough_columns)
    patients.time_columns = {f"time{suffix}" for suffix in ("", *mapped_suffixes, *suffixes)}
    patients.event_columns = {f"event{suffix}" for suffix in ("", *mapped_suffixes, *suffixes)}
    # `study.by` names the columns that define the separately modelled groups, such as sex.
    patients.non_nullable_columns = {*patients.event_columns, *study.by}
    # `only` marks a predictor that applies to one sex, so every patient's sex must be known.
    if any(predictor.only for predictor in study.predictors):
        patients.non_nullable_columns.add("sex")
    return patients


def normalize_column_name(raw_name: str) -> str:
    """Return the stored name of an undeclared column: lower case, with underscores."""
    return re.sub(r"[\s-]+", "_", raw_name).casefold()


def _declare_outcome_columns(suffix: str, study: PreparationConfig) -> tuple[Predictor, Predictor]:
    """Describe an outcome's time and event columns as `Predictor`s, the type that readers parse.

    `suffix` is "" for the main outcome, or "_stroke" for `time_stroke` and `event_stroke`.
    """
    default_codes = BINARY_EVENT_CODES if study.model.is_binary else DEFAULT_EVENT_CODES
    codes = (study.data.table_format.events or default_codes).all_codes
    return (
        Predictor(name=f"time{suffix}", type="number"),
        Predictor(name=f"event{suffix}", type="category", levels=codes),
    )


def open_changes_table(table: TableOrPath, study: PreparationConfig) -> CohortTableReader:
    """Open the table of exposure changes, with the columns patid, day, exposure and status.

    An exposure is a treatment or risk factor, and `status` is its level from that day on. For
    example, exposure "statin" with status "on" means that the patient started a statin.
    """
    columns = [
        DAY_COLUMN,
        Predictor(name="exposure", type="category", levels=list_exposure_names(study)),
        Predictor(name="status", type="category", levels=list_status_levels(study)),
    ]
    changes = CohortTableReader(
        table, "changes", columns, required_columns=["day", "exposure", "status"], study=study
    )
    if study.data.changes and not study.model.all_exposures:
        changes.add_error(
            "the study has no effect for any change. Set model.effects, inherit them with "
            "`extends: chariot`, or omit data.changes"
        )
    # These two columns are required in every row, and are stored as level indices.
    changes.code_columns = changes.non_nullable_columns = {"exposure", "status"}
    return changes


def open_visits_table(
    table: TableOrPath, study: PreparationConfig, patients: CohortTableReader
) -> CohortTableReader:
    """Open the visits table, rejecting column names that look like misspelt predictors.

    A misspelt predictor would silently keep its baseline value at every visit.
    """
    visits = CohortTableReader(table, "visits", [DAY_COLUMN, *study.predictors], ["day"], study)
    visits.show_levels = False  # levels may be inferred from the data, and identify a patient
    # A column that the patients table also has is assumed not to be a misspelling.
    baseline_keys = set(map(normalize_header, patients.source.undeclared_columns))
    undeclared_columns = [
        name
        for name in visits.source.undeclared_columns
        if normalize_header(name) not in baseline_keys
    ]
    for predictor in study.predictors:
        if predictor.name not in visits.columns and (
            close_match := find_similar_name(predictor.name, undeclared_columns)
        ):
            visits.add_error(
                f"is column {close_match!r} meant to be {predictor.name}? If so, rename it to "
                "match; if not, give it a less similar name"
            )
    # The only declared column found is `day`.
    if undeclared_columns and not visits.errors and len(visits.columns) == 1:
        visits.add_error("no column is one of the predictors")
    return visits


def concat_undeclared_column(chunks: list[pa.Array], decimal_marks: str) -> pa.Array:
    """Concatenate an undeclared column's chunks, converting text to numbers if all are numeric.

    An undeclared column is one that the study configuration does not describe. Text with leading
    zeros, such as the code 007, stays as text.
    """
    if pa.types.is_dictionary(chunks[0].type):  # the level order may depend on the row order
        chunks = [chunk.dictionary_decode() for chunk in chunks]
    if pa.types.is_binary(chunks[0].type):
        with suppress(pa.ArrowInvalid):  # text that is not UTF-8 stays as bytes
            chunks = [chunk.cast(pa.string()) for chunk in chunks]
    if not (pa.types.is_string(chunks[0].type) or pa.types.is_large_string(chunks[0].type)):
        return pa.concat_arrays(chunks)
    numbers = []
    for chunk in chunks:
        values, is_empty, _ = read_numbers(chunk, decimal_marks)
        is_zero_padded = pc.any(pc.match_substring_regex(chunk.unique(), r"^\s*0\d")).as_py()
        if is_zero_padded or (np.isnan(values) & ~is_empty).any():
            text = pc.utf8_trim_whitespace(pa.concat_arrays(chunks))
            return pc.if_else(pc.equal(text, ""), None, text)
        numbers.append(values)
    return pa.array(np.concatenate(numbers), from_pandas=True)
