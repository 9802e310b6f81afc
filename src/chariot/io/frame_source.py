"""Tables that are held in memory: a user's data frame, or a file that is read whole."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from chariot.io.column_attributes import ColumnAttributes
from chariot.io.source import Batch, ColumnMatcher, TableSource


class StoredColumn(NamedTuple):
    name: str
    cells: pa.Array
    attributes: ColumnAttributes


class ColumnSource(TableSource):
    """A table whose columns have already been read from a file."""

    def __init__(self, name: str, columns: Sequence[StoredColumn], matcher: ColumnMatcher) -> None:
        super().__init__(name, [column.name for column in columns], matcher)
        self._stored_columns = columns

    def _read_attributes(self, position: int) -> ColumnAttributes:
        return self._stored_columns[position].attributes

    def _read_batches(self, positions: dict[str, int]) -> Iterator[Batch]:
        """Yield a single batch: row numbers from 1, and the columns at `positions`."""
        row_count = len(self._stored_columns[0].cells) if self._stored_columns else 0
        cells = {name: self._stored_columns[position].cells for name, position in positions.items()}
        yield np.arange(1, row_count + 1), cells


class FrameSource(TableSource):
    """A pandas DataFrame, read as a single batch."""

    frame: pd.DataFrame

    def __init__(self, name: str, frame: pd.DataFrame, matcher: ColumnMatcher) -> None:
        super().__init__(name, list(frame.columns), matcher)
        self.frame = frame

    def _read_attributes(self, position: int) -> ColumnAttributes:
        """Return the column's metadata: whether it is categorical (a factor), and its levels."""
        column = self.frame.iloc[:, position]
        if isinstance(column.dtype, pd.CategoricalDtype):
            levels = tuple(column.cat.categories.astype(str))
            return ColumnAttributes(is_factor=True, levels=levels, keeps_unused_levels=True)
        # An Arrow-backed column is categorical if it is dictionary-encoded.
        arrow_type = getattr(column.dtype, "pyarrow_dtype", pa.null())
        return ColumnAttributes(is_factor=pa.types.is_dictionary(arrow_type))

    def _read_batches(self, positions: dict[str, int]) -> Iterator[Batch]:
        """Yield a single batch: row numbers from 1, and the columns at `positions`."""
        cells = {
            name: convert_series(self.frame.iloc[:, position])
            for name, position in positions.items()
        }
        yield np.arange(1, len(self.frame) + 1), cells


def convert_series(column: pd.Series) -> pa.Array:
    """Convert `column` to Arrow. Intervals (from `pd.cut`), periods and mixed types become text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if isinstance(categories := column.cat.categories, pd.IntervalIndex | pd.PeriodIndex):
            column = column.cat.rename_categories(categories.astype(str))
        elif isinstance(categories, pd.TimedeltaIndex):
            column = column.astype(categories.dtype)
    elif isinstance(column.dtype, pd.IntervalDtype | pd.PeriodDtype):
        column = column.astype("string")
    elif isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    try:
        cells = pa.array(column)
    except pa.ArrowException, OverflowError:  # numbers and text in one column
        cells = pa.array(column.astype("string"))
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
