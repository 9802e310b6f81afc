"""Reading Parquet files in batches, with the column metadata that pandas and R store in them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

# Until pandas has registered its types, Arrow reads a period as a count since 1970.
import pandas.core.arrays.arrow.extension_types  # noqa: F401
import pyarrow as pa
import pyarrow.parquet as pq

from chariot.errors import InputError
from chariot.io import source
from chariot.io.column_attributes import ColumnAttributes
from chariot.io.frame_source import convert_series
from chariot.io.source import Batch, ColumnMatcher, TableSource


class ParquetSource(TableSource):
    """A Parquet file, read in batches."""

    def __init__(self, name: str, content: Path | pa.Buffer, matcher: ColumnMatcher) -> None:
        self._file = pq.ParquetFile(content, pre_buffer=False)
        self._schema = self._file.schema_arrow
        super().__init__(name, self._schema.names, matcher)

    def _read_batches(self, positions: dict[str, int]) -> Iterator[Batch]:
        """Yield batches of (row numbers from 1, arrays by column name).

        `positions` maps the name of each column to read to its index in the file.
        """
        stored_names = {name: self._schema.names[index] for name, index in positions.items()}
        # R's value labels map codes to text, such as 1 to "male". Interpreting them needs the whole
        # column, so a file with a labelled column is read as one batch.
        is_labelled = any(name in self._labelled_columns for name in stored_names.values())
        batch_size = max(self._file.metadata.num_rows, 1) if is_labelled else source.BATCH_ROWS
        row_count = 0
        try:
            for batch in self._file.iter_batches(batch_size, columns=list(stored_names.values())):
                rows = np.arange(row_count + 1, row_count + 1 + len(batch))
                yield (
                    rows,
                    {
                        name: _convert_extension_array(batch[stored_name])
                        for name, stored_name in stored_names.items()
                    },
                )
                row_count += len(batch)
        except OSError, pa.ArrowException:
            raise InputError(f"{self.name}: the file is damaged after row {row_count:,}") from None

    def _read_attributes(self, position: int) -> ColumnAttributes:
        """Return a column's R attributes, whether it is categorical, and any level order."""
        field = self._schema.field(position)
        attributes = self._r_attributes.get(field.name, ColumnAttributes())
        if not pa.types.is_dictionary(field.type):
            # Parquet restores a dictionary only if its values are text.
            return replace(attributes, is_factor=field.name in self._pandas_categoricals)
        # Trust the level order only if the type is ordered, or pandas or R wrote the file. Other
        # programs list levels in order of first appearance.
        has_order = field.type.ordered or {b"pandas", b"r"} & (self._schema.metadata or {}).keys()
        first_batch = next(self._file.iter_batches(1, columns=[field.name]), None)
        levels = first_batch[0].dictionary.to_pylist() if has_order and first_batch else ()
        return replace(attributes, is_factor=True, levels=tuple(map(str, levels)))

    @cached_property
    def _pandas_categoricals(self) -> set[str]:
        """The names of the columns that pandas saved as categoricals."""
        columns = (self._schema.pandas_metadata or {}).get("columns", ())
        return {column["name"] for column in columns if column["pandas_type"] == "categorical"}

    @cached_property
    def _labelled_columns(self) -> set[str]:
        """The names of the columns that have value labels from R."""
        return {name for name, attributes in self._r_attributes.items() if attributes.value_labels}

    @cached_property
    def _r_attributes(self) -> dict[str, ColumnAttributes]:
        """Column attributes stored by R's arrow package; empty if absent or unreadable."""
        if b"r" not in (self._schema.metadata or {}):
            return {}
        from chariot.io.r_source import read_r_metadata

        try:
            return read_r_metadata(self._schema)
        except Exception:  # rdata has no error class of its own
            self.warnings.append("its R attributes cannot be read, so no value label is applied")
            return {}


def _convert_extension_array(cells: pa.Array) -> pa.Array:
    """Convert pandas and UUID extension arrays to text, and bool8 arrays to integers."""
    extension_name = getattr(cells.type, "extension_name", "")
    if extension_name.startswith("pandas.") or extension_name == "arrow.uuid":
        return convert_series(cells.to_pandas().astype("string"))
    return cells.storage if extension_name == "arrow.bool8" else cells
