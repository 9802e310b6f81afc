"""Column metadata from files and data frames: value labels, missing codes, levels and units."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

SECONDS_PER_DAY = 86_400
DATE_TYPE_MESSAGE = "dates; convert it to a number, such as years since the index date"
DURATION_TYPE_MESSAGE = "durations; convert it to a plain number in a known unit, such as years"
NESTED_TYPE_MESSAGE = "a list or a matrix; store each of its parts as a column"

type Code = float | str


@dataclass(frozen=True)
class ColumnAttributes:
    """A column's metadata, in a form common to all file formats."""

    value_labels: Mapping[Code, str] = field(default_factory=dict)
    missing_codes: tuple[Code, ...] = ()  # user-defined missing values that are still in the cells
    missing_range: tuple[float, float] | None = None  # likewise, with both ends included
    is_factor: bool = False  # a category, even if its levels are numbers
    levels: tuple[str, ...] = ()  # a factor's, if their order is stored
    keeps_unused_levels: bool = False
    is_nominal: bool = False  # marked as codes; programs also set this mark by default
    external_format: str | None = None  # a SAS format whose value labels are in another file
    variable_label: str = ""
    unit: str = ""
    unsupported_type: str | None = None  # completes "column x holds", if it cannot be analysed

    @property
    def time_unit(self) -> str | None:
        """The time unit, such as "months", named in `unit` or else in `variable_label`, or None."""
        # A label can have the form "Time (months)", "Time [months]", "Time in months" or
        # "Time, months".
        unit_pattern = "(hour|day|week|month|year)"
        match = re.fullmatch(rf"{unit_pattern}s?", self.unit, re.IGNORECASE) or re.search(
            rf"(?:[(\[]|\bin |, ){unit_pattern}s\b", self.variable_label, re.IGNORECASE
        )
        return f"{match[1].lower()}s" if match else None


def normalize_code(value: object) -> Code:
    """Return a code as a float if numeric, else as trimmed text, so that 1, 1.0 and "1" match."""
    text = str(value).strip()
    try:
        return float(text)
    except ValueError:
        return text


def build_value_labels(pairs: Iterable[tuple[object, str | None]]) -> dict[Code, str]:
    """Return a mapping from normalised code to label, omitting blank labels."""
    return {normalize_code(code): label.strip() for code, label in pairs if label and label.strip()}


def convert_seconds(seconds: ArrayLike, target_type: pa.DataType) -> pa.Array:
    """Convert `seconds` to durations, dates or timestamps, according to `target_type`.

    Dates and timestamps count from 1970. A value that is NaN or too large becomes null.
    """
    microseconds = np.rint(np.asarray(seconds, float) * 1e6)
    is_valid = np.abs(microseconds) < 2.0**62  # safely within the range of int64
    whole_microseconds = pa.array(
        np.where(is_valid, microseconds, 0).astype(np.int64), mask=~is_valid
    )
    if pa.types.is_duration(target_type):
        return whole_microseconds.cast(pa.duration("us"))
    return whole_microseconds.cast(pa.timestamp("us")).cast(target_type, safe=False)


def describe_unsupported_type(cell_type: pa.DataType) -> str | None:
    """Return text that completes "column x holds ..." if `cell_type` is unsupported, else None."""
    if pa.types.is_dictionary(cell_type):
        return describe_unsupported_type(cell_type.value_type)
    if pa.types.is_duration(cell_type) or pa.types.is_interval(cell_type):
        return DURATION_TYPE_MESSAGE
    if pa.types.is_nested(cell_type):
        return NESTED_TYPE_MESSAGE
    if isinstance(cell_type, pa.BaseExtensionType):
        return f"the type {cell_type}; convert it to text or a number"
    return None
