"""Collection of a table's validation errors, so that they are reported together."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from chariot.errors import InputError, format_errors
from chariot.io.source import RowNumbers, TableSource
from chariot.stats.arrays import BoolArray

MAX_REPORTED_VALUE_LENGTH = 40
MAX_REPORTED_ROWS = 5
MIN_ROWS_TO_SHOW = 10  # a rarer value of a cohort could identify a patient


@dataclass(frozen=True)
class InvalidCell:
    """The first invalid cell with a given error in a column."""

    column: str
    message: str  # follows the value, as in "is not a number"
    value: str | None  # in quotes, if it may be shown


class CellError(InputError):
    """An input error that lists the invalid cells, so that a form can mark their fields."""

    def __init__(self, message: str, cells: Sequence[InvalidCell] = ()) -> None:
        super().__init__(message)
        self.cells = cells


@dataclass
class CellErrorCollector:
    """Collects a table's invalid cells, with one message per column and kind of error."""

    source: TableSource
    redact_values: bool  # omit cell values from messages
    _cell_errors: dict[tuple[str, str], tuple[int, list[int], str | None]] = field(
        default_factory=dict
    )
    _column_errors: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # how values were interpreted; not fatal

    def add(
        self,
        column: str,
        message: str,
        is_invalid: BoolArray,
        rows: RowNumbers,
        cells: pa.Array | None = None,
    ) -> None:
        """Record `message` for the `rows` where `is_invalid`, with an example from `cells`.

        `rows` are row numbers in the user's file. Errors with the same column and message are
        merged into a total count, the first few row numbers and one example value. There is no
        example if `redact_values` is set.
        """
        if not is_invalid.any():
            return
        new_example = None
        if cells is not None and not self.redact_values:
            first_invalid_value = cells[int(is_invalid.argmax())].as_py()
            new_example = repr(str(first_invalid_value).strip()[:MAX_REPORTED_VALUE_LENGTH])
        count, earlier_rows, example = self._cell_errors.get(
            (column, message), (0, [], new_example)
        )
        new_rows = rows[is_invalid][:MAX_REPORTED_ROWS].tolist()
        first_rows = (earlier_rows + new_rows)[:MAX_REPORTED_ROWS]
        self._cell_errors[column, message] = (count + int(is_invalid.sum()), first_rows, example)

    def add_column_error(self, column: str, message: str) -> None:
        """Record an error about `column` as a whole. Only a column's first such error is kept."""
        self._column_errors.setdefault(column, message)

    def log_warnings(self) -> None:
        """Log each distinct warning about the table once."""
        for warning in dict.fromkeys([*self.source.warnings, *self.warnings]):
            logging.getLogger("chariot").warning("%s: %s", self.source.name, warning)

    def has_column_error(self, column: str) -> bool:
        """Whether `column` has an error as a whole, as opposed to errors in individual cells."""
        return column in self._column_errors

    def has_errors(self, column: str) -> bool:
        """Whether `column` has any error, as a whole or in individual cells."""
        return self.has_column_error(column) or any(name == column for name, _ in self._cell_errors)

    def format_errors(self) -> list[str]:
        """Return a line for each error, with its column, first row numbers and row count."""
        lines = [f"{self.source.name}: {message}" for message in self._column_errors.values()]
        for (column, reason), (count, (row, *other_rows), value) in self._cell_errors.items():
            value_text = value or "the value"
            line = f"{self.source.name}: row {row}, column {column}: {value_text} {reason}"
            if other_rows:
                row_list = ", ".join(map(str, other_rows)) + (
                    ", ..." if count > MAX_REPORTED_ROWS else ""
                )
                line += f" ({count:,} rows in all; also {row_list})"
            lines.append(line)
        return lines

    def raise_for_errors(self, extra_errors: Sequence[str] = ()) -> None:
        """Raise one `CellError` listing the collected errors and `extra_errors`, if any."""
        if errors := [*self.format_errors(), *extra_errors]:
            cells = [
                InvalidCell(column, message, example)
                for (column, message), (_count, _rows, example) in self._cell_errors.items()
            ]
            raise CellError(format_errors(errors), cells)
