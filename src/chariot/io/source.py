"""The base class of table readers, and the matching of headers to expected columns."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from chariot.errors import InputError
from chariot.io.column_attributes import ColumnAttributes
from chariot.names import normalize_header

MAX_COLUMN_COUNT = 5_000
MAX_HEADER_SEARCH_LINES = 50
BATCH_ROWS = 1 << 18

RowNumbers = NDArray[np.int64]
# Row numbers as the user sees them, and the cells of each column asked for.
Batch = tuple[RowNumbers, dict[str, pa.Array]]


class ColumnMatcher:
    """Finds the expected columns in a header. `column_mapping` maps them to a file's own names."""

    def __init__(
        self, names: Iterable[str], column_mapping: Mapping[str, str] | None = None
    ) -> None:
        """Store the expected column `names`, and the entries of `column_mapping` that concern them.

        `column_mapping` maps an expected name to the name that the user's file has for that column.
        """
        self.names = set(names)
        self.column_mapping = {
            name: raw_name
            for name, raw_name in (column_mapping or {}).items()
            if name in self.names
        }

    def count_matches(self, header: Iterable[object]) -> int:
        """Count the expected columns that appear in `header`, after normalising names."""
        keys = {normalize_header(name) for name in (*self.names, *self.column_mapping.values())}
        return len(keys.intersection(map(normalize_header, header)))

    def find_column_indices(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return each expected column's indices in `header`: several if it is duplicated.

        Names are compared after normalisation. A column is sought under its name in
        `column_mapping` if `header` has that name, and otherwise under its expected name.
        """
        keys = [normalize_header(cell) for cell in header]
        # The header name to look for, by expected name.
        raw_names = {name: name for name in self.names} | {
            name: raw_name
            for name, raw_name in self.column_mapping.items()
            if normalize_header(raw_name) in keys
        }
        mapped_keys = {
            normalize_header(raw_name) for name, raw_name in raw_names.items() if name != raw_name
        }
        indices_by_name: dict[str, list[int]] = {name: [] for name in raw_names}
        for name, raw_name in raw_names.items():
            for index, (cell, key) in enumerate(zip(header, keys, strict=True)):
                if key != normalize_header(raw_name):
                    continue
                is_mapped_to_other_column = name == raw_name and key in mapped_keys
                is_exact_name_of_other_column = cell != raw_name and cell in raw_names.values()
                if not (is_mapped_to_other_column or is_exact_name_of_other_column):
                    indices_by_name[name].append(index)
        return indices_by_name


class TableSource:
    """A table whose header has been read, and whose rows are read on demand.

    `columns` maps names to positions. Expected columns have their canonical names, and the others
    their names in the header.
    """

    decimal_marks = "."  # marks known not to be thousands separators
    frame: pd.DataFrame | None = None  # if the user gave one

    def __init__(self, name: str, header: Sequence[object], matcher: ColumnMatcher) -> None:
        """Map each column's name to its position in `header`.

        A column that `matcher` expects gets its expected name, and any other keeps its name in the
        header. `name` identifies the table in error messages.
        """
        if len(header) > MAX_COLUMN_COUNT:
            raise InputError(f"{name}: a table has at most {MAX_COLUMN_COUNT:,} columns")
        self.name = name
        self.expected_columns = matcher.names
        self.header = [str(cell).strip() for cell in header]
        self.warnings: list[str] = []  # about settings in the file that are ignored
        self._attributes: dict[int, ColumnAttributes] = {}
        self.passthrough_columns: set[str] = set()  # copied unparsed, so any encoding is valid
        self.columns: dict[str, int] = {}
        for column, indices in sorted(matcher.find_column_indices(self.header).items()):
            if len(indices) > 1:
                raise InputError(f"{name}: more than one column is named {column}; keep one")
            if indices:
                self.columns[column] = indices[0]
        matched_indices = set(self.columns.values())
        for position, raw_name in enumerate(self.header):
            is_index = raw_name.startswith("__index_level_")  # an unnamed index saved by pandas
            if (
                raw_name
                and not is_index
                and position not in matched_indices
                and raw_name not in self.expected_columns
            ):
                self.columns.setdefault(raw_name, position)
        self.columns = dict(sorted(self.columns.items(), key=lambda column: column[1]))

    @property
    def undeclared_columns(self) -> list[str]:
        """The table's columns that match none of the expected columns."""
        return [column for column in self.columns if column not in self.expected_columns]

    def list_missing_column_errors(self, names: Collection[str], hint: str = "") -> list[str]:
        """Return an error for each of `names` that is absent, suggesting any similar column."""
        missing_columns = [name for name in names if name not in self.columns]
        if len(missing_columns) == len(names) > 1:
            required_text = ", ".join(names)
            return [f"{self.name}: found no header; the columns needed are {required_text}{hint}"]
        errors = []
        undeclared_by_key = {normalize_header(column): column for column in self.undeclared_columns}
        for name in missing_columns:
            # Suggest the single most similar name, if about two thirds of its characters match.
            close_matches = difflib.get_close_matches(
                normalize_header(name), undeclared_by_key, 1, cutoff=0.66
            )
            suggestion = (
                f" (is it {undeclared_by_key[close_matches[0]]!r}?)" if close_matches else ""
            )
            errors.append(f"{self.name}: column {name} is missing{suggestion}{hint}")
        return errors

    def iter_batches(self, names: Collection[str]) -> Iterator[Batch]:
        """Yield (row numbers, cells by column) for `names` in batches, skipping empty batches."""
        for rows, cells in self._read_batches({name: self.columns[name] for name in names}):
            if len(rows):
                yield rows, cells

    def get_attributes(self, column: str) -> ColumnAttributes:
        """Return a column's metadata, cached, or the defaults if the column is absent."""
        if column not in self.columns:
            return ColumnAttributes()
        if (position := self.columns[column]) not in self._attributes:
            self._attributes[position] = self._read_attributes(position)
        return self._attributes[position]

    def _read_attributes(self, position: int) -> ColumnAttributes:
        """Read the metadata of the column at `position`. Formats with metadata override this."""
        return ColumnAttributes()

    def _read_batches(self, positions: dict[str, int]) -> Iterator[Batch]:
        """Yield (row numbers, cells by name) in batches; `positions` maps names to columns."""
        raise NotImplementedError


def select_matching_table(path: Path, column_counts: Mapping[str, int], kind: str) -> str:
    """Return the name of the table in the file at `path` that has the most expected columns.

    `column_counts` gives that count for each table. `kind`, such as "sheet", is used in errors.
    """
    max_count = max(column_counts.values(), default=0)
    best_names = [name for name, count in column_counts.items() if count == max_count]
    if not best_names:
        raise InputError(f"{path}: the file has no {kind} with any rows")
    if len(best_names) > 1 and max_count:
        raise InputError(
            f"{path}: the table could be {' or '.join(best_names)}; keep one such {kind}"
        )
    return best_names[0]


def copy_to_arrow_buffer(content: bytes) -> pa.Buffer:
    """Copy `content` into memory that Arrow owns.

    Arrow's threads may free their input late, and freeing Python bytes during interpreter shutdown
    aborts the process.
    """
    buffer = pa.allocate_buffer(len(content))
    memoryview(buffer).cast("B")[:] = content
    return buffer
