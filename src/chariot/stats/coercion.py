"""Conversion and validation of user-supplied tables, columns, survival times and event codes."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_numeric_dtype

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray, IntArray

NUMERIC_DTYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
DATE_DTYPES = {"date", "datetime", "datetime64", "period", "time"}
DURATION_DTYPES = {"timedelta", "timedelta64"}
DATE_PATTERN = r"\s*\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}\b|\d\d[A-Za-z]{3}\d{4}"
MAX_NUMERIC_LEVELS = 12  # such as stages "1" to "4"; more suggest a continuous variable
MIN_LEVEL_LIMIT = 20

MAX_INTEGER_TIME = 1_000_000
TIE_TOLERANCE = np.sqrt(np.finfo(float).eps)  # as in R's survival
MIN_EVENTS_FOR_DATE_CHECK = 30
MIN_DATE_VALUE = 1800  # as a year, or in days from the origin of Excel, Stata, SAS or R
DATES_AS_TIMES_MESSAGE = (
    "the shortest follow-up is over half the longest, so the values look like dates; "
    "give the time since each patient's index date"
)


def to_data_frame(table: Any, name: str) -> pd.DataFrame:
    """Convert a pandas or Arrow-compatible table, a mapping or a one-row Series to a DataFrame.

    `name` identifies the table in error messages.
    """
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series):
        return table.to_frame().T.infer_objects()
    if isinstance(table, Mapping):
        is_single_row = not any(pd.api.types.is_list_like(value) for value in table.values())
        try:
            return pd.DataFrame([table] if is_single_row else table)
        except ValueError:
            raise InputError(f"{name}: each column needs one value for each row") from None
    if hasattr(table, "__arrow_c_stream__"):
        return pa.table(table).to_pandas()
    raise InputError(f"{name} must be a data frame, not {type(table).__name__}")


def require_columns(frame: pd.DataFrame, names: Iterable[str], subject: str) -> None:
    """Raise `InputError`, saying that `subject` needs them, if `frame` lacks any of `names`."""
    if missing_names := [name for name in names if name not in frame]:
        raise InputError(f"{subject} needs the column {', '.join(missing_names)}")


def get_column(frame: pd.DataFrame, name: str, argument_name: str) -> pd.Series:
    """Return the column `name`, which must occur exactly once. Errors cite `argument_name`."""
    if not isinstance(name, str):
        raise InputError(f"{argument_name} must be the name of a column")
    require_columns(frame, [name], argument_name)
    if not isinstance(values := frame[name], pd.Series):
        raise InputError(f"more than one column is named {name}; keep one")
    return values


def to_finite_array(values: Any, name: str, length: int | None = None) -> FloatArray:
    """Convert `values` to a 1-D array of finite floats, or raise `InputError` citing `name`."""
    if _infer_object_dtype(values) in DATE_DTYPES | DURATION_DTYPES:
        raise InputError(f"{name} must hold numbers, not dates or durations")
    try:
        numbers = np.asarray(values, dtype=float)
    except TypeError, ValueError:
        raise InputError(f"{name} must hold numbers, with none missing") from None
    if numbers.ndim != 1 or length not in (None, len(numbers)):
        raise InputError(f"{name} needs one value for each patient")
    if (np.ma.isMaskedArray(values) and np.ma.is_masked(values)) or not np.isfinite(numbers).all():
        raise InputError(f"{name} has missing or infinite values")
    return numbers


def require_same_order(columns: Mapping[str, Any]) -> None:
    """Raise if two pandas Series in `columns` have the same index labels in different orders.

    Rows are matched by position, not by label, so such Series would be silently misaligned.
    """
    indexes = {
        name: values.index for name, values in columns.items() if isinstance(values, pd.Series)
    }
    for (left_name, left), (right_name, right) in pairwise(indexes.items()):
        if not left.equals(right) and len(left) == len(right) and left.isin(right).all():
            raise InputError(
                f"{left_name} and {right_name} have the same index in different orders; align "
                "them, or pass arrays to match them by position"
            )


def to_time_array(values: Any, name: str) -> FloatArray:
    """Convert times to finite floats. Timedeltas become days, and dates are rejected."""
    if (inferred_dtype := _infer_object_dtype(values)) in DATE_DTYPES:
        raise InputError(f"{name} holds dates; give the time since each patient's index date")
    if inferred_dtype in DURATION_DTYPES:
        values = pd.to_timedelta(np.asarray(values)) / pd.Timedelta(days=1)
    return to_finite_array(values, name)


def is_timedelta(values: Any) -> bool:
    return _infer_object_dtype(values) in DURATION_DTYPES


def to_time_scalar(value: Any, name: str) -> float:
    """Convert one time to a float. A timedelta becomes days. Errors cite `name`."""
    if isinstance(value, timedelta | np.timedelta64):
        return pd.Timedelta(value) / pd.Timedelta(days=1)
    if np.ndim(value):
        raise InputError(f"{name} must be one number")
    return float(to_finite_array([value], name)[0])


def coerce_predictor(values: pd.Series, name: str) -> pd.Series:
    """Return a predictor as a numeric or categorical column.

    Raise `InputError` if it appears to contain dates, numbers stored as text, or identifiers.
    """
    if not isinstance(values, pd.Series):
        raise InputError(f"more than one column is named {name}; keep one")
    if is_numeric_dtype(values):
        return values
    if isinstance(values.dtype, pd.ArrowDtype) and pa.types.is_dictionary(
        values.dtype.pyarrow_dtype
    ):
        values = pa.array(values).to_pandas().set_axis(values.index)
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    unique_values = pd.Series(values.cat.categories if is_categorical else values.dropna().unique())
    inferred_dtype = infer_dtype(unique_values)
    labels = unique_values.astype(str)
    if inferred_dtype in DATE_DTYPES | DURATION_DTYPES or (
        len(labels) and labels.str.match(DATE_PATTERN).mean() > 0.5
    ):
        raise InputError(f"{name} holds dates or durations; convert it to a number, such as years")
    if inferred_dtype in NUMERIC_DTYPES and not is_categorical:
        return pd.Series(to_float_array(values), values.index)
    # Reject text that parses as numbers, with a decimal point or comma. The exception is a few
    # distinct whole numbers, which may be category codes.
    numbers = pd.to_numeric(labels.str.replace(",", "."), errors="coerce").dropna()
    if not is_categorical and (len(numbers) > MAX_NUMERIC_LEVELS or (numbers % 1).any()):
        raise InputError(
            f"{name} holds numbers as text; convert it with pd.to_numeric, or with "
            'astype("category") if they are the names of levels'
        )
    # An identifier has few rows per level. `min_rows` is the lowest average that is accepted.
    min_rows = 2 if is_categorical else 4
    max_levels = max(MIN_LEVEL_LIMIT, values.count() / min_rows)
    # A subset of a categorical retains unused levels, so count only the observed ones.
    if len(unique_values) > max_levels and (level_count := values.nunique()) > max_levels:
        raise InputError(
            f"{name} has {level_count:,} levels in {values.count():,} rows, as an identifier "
            f"would; a category needs an average of {min_rows} rows per level"
        )
    return values


def to_float_array(values: pd.Series) -> FloatArray:
    """Convert `values` to a float array, with NaN for missing values."""
    # The kinds are float, signed integer, unsigned integer and boolean.
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiub":
        return np.asarray(values, dtype=float)  # avoids a scan for missing values
    return values.to_numpy(dtype=float, na_value=np.nan)


def _infer_object_dtype(values: Any) -> str:
    """Return the type that pandas infers for the elements of `values`, such as "date".

    Return "" unless the NumPy dtype kind is object ("O"), timedelta ("m") or datetime ("M").
    """
    array = np.asarray(values)
    return infer_dtype(array.ravel()) if array.dtype.kind in "OmM" else ""


def parse_survival_data(
    time: Any, event: Any, competing: bool = False
) -> tuple[np.ndarray, IntArray]:
    """Return validated times since baseline, and status: 0 censored, 1 outcome, 2 competing.

    `competing` says that competing events are modelled, which allows data with no censoring. Times
    that differ only by rounding error are made equal.
    """
    times, status = parse_times_and_status(time, event, competing)
    if is_date_like(times, int(np.count_nonzero(status))):
        raise InputError(f"time: {DATES_AS_TIMES_MESSAGE}")
    return merge_near_ties(times), status


def parse_times_and_status(
    time: Any, event: Any, competing: bool = False
) -> tuple[FloatArray, IntArray]:
    """Return validated times and status codes: 0 censored, 1 outcome, 2 competing event.

    The times may be on any scale, including age.

    Data with status 2 but no status 0 are rejected, because they probably use R's coding: 1 for
    censoring and 2 for the outcome. Pass `competing=True` to accept such data.
    """
    times = to_time_array(time, "time")
    status = to_finite_array(event, "event")
    if len(times) != len(status):
        raise InputError(f"time and event differ in length: {len(times):,} and {len(status):,}")
    if not len(times):
        raise InputError("there are no patients: time and event are empty")
    if (times <= 0).any():
        raise InputError("time must be above 0")
    if ((status != 0) & (status != 1) & (status != 2)).any():
        raise InputError("event must be 0 (censored), 1 (the outcome) or 2 (a competing event)")
    if status.min() > 0 and status.max() == 2 and not competing:
        raise InputError(
            "no patient has event 0 (censored). If 1 is censored and 2 the outcome, as in R, pass "
            "`event == 2`; if 1 is the outcome, pass `event == 1`. In a study file, set data.events"
        )
    return times, status.astype(np.int8)


def parse_late_entry_data(
    start: Any, time: Any, event: Any
) -> tuple[np.ndarray, np.ndarray, IntArray]:
    """Return validated entry times, exit times and status codes for left-truncated data."""
    (times, status) = parse_times_and_status(time, event)
    entry = to_time_array(start, "start")
    # If every entry time is 0, its unit does not matter, so the two types may differ.
    if is_timedelta(start) != is_timedelta(time) and entry.any():
        raise InputError("start and time must both be numbers or both be durations")
    if (entry < 0).any():
        raise InputError("start must be 0 or more")
    # An entry time and an exit time that differ only by rounding error are made equal.
    entry, times = np.split(merge_near_ties(np.append(entry, times)), 2)
    if invalid_count := np.count_nonzero(entry >= times):
        raise InputError(f"start must be before time, and in {invalid_count} rows it is not")
    return entry, times, status


def is_date_like(times: np.ndarray, event_count: int) -> bool:
    """Return whether `times` are all so large that they are probably dates, not durations.

    Durations usually include some early events, so their minimum is far below their maximum. A
    cohort with few events may have no early ones by chance, so it always gives False.
    """
    if event_count < MIN_EVENTS_FOR_DATE_CHECK:
        return False
    return times.min() > max(times.max() / 2, MIN_DATE_VALUE)


def add_tie_tolerance(times: FloatArray | float) -> FloatArray:
    """Increase `times` slightly, so that comparisons treat rounding differences as ties."""
    return times + TIE_TOLERANCE * np.maximum(np.abs(times), 1)


def merge_near_ties(times: FloatArray) -> np.ndarray:
    """Make times equal if they differ only by rounding error.

    If all times are whole numbers, return integers, which allow fast table lookups.
    """
    rounded = np.rint(times.clip(-MAX_INTEGER_TIME, MAX_INTEGER_TIME))
    if (np.abs(times - rounded) <= TIE_TOLERANCE).all():
        return rounded.astype(np.int32)
    unique_times, inverse_indices = np.unique(times, return_inverse=True)
    tolerance = TIE_TOLERANCE * max(np.abs(unique_times).mean(), 1)
    # Group consecutive times that are within `tolerance`, and replace each by its group's earliest.
    is_group_start = np.diff(unique_times, prepend=-np.inf) > tolerance
    group_indices = np.cumsum(is_group_start) - 1
    merged_times = unique_times[is_group_start][group_indices]
    return merged_times[inverse_indices]
