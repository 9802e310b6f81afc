"""Read OMOP tables as typed Arrow blocks. Error messages never quote a row or value."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from chariot.errors import InputError, raise_if_errors
from chariot.extract.archives import SourceFile
from chariot.extract.sources.omop.cell_parsing import (
    ARROW_TYPES,
    FREE_TEXT_TYPES,
    TYPE_DESCRIPTIONS,
    CellFormat,
    parse_cells,
)
from chariot.extract.sources.omop.databases import (
    open_database,
)
from chariot.extract.sources.omop.export import OmopExport
from chariot.extract.sources.omop.layout import FIELDS_BY_TABLE, REQUIRED_TABLES, VOCABULARY_TABLES
from chariot.io.csv_source import CsvSource
from chariot.io.formats import open_source
from chariot.io.source import RowNumbers, TableSource

SAMPLE_ROWS = 50_000
SAMPLE_BYTES = 2**23  # of a zipped text file; larger than the CSV reader's first block


def build_schema(table: str) -> pa.Schema:
    """Return the Arrow schema of the parsed OMOP `table`."""
    return pa.schema(
        (name, ARROW_TYPES[field.type]) for name, field in FIELDS_BY_TABLE[table].items()
    )


class OmopTableReader:
    """Read OMOP tables from files, DuckDB or PostgreSQL."""

    def __init__(self, export: OmopExport) -> None:
        """Prepare to read `export`, which is either a set of files or a database."""
        self.export = export
        self.temporary_directory = Path()  # for unpacking zip archives; the caller may change it
        self._database = open_database(export) if export.files is None else None

    @cached_property
    def available_tables(self) -> set[str]:
        """The names of the tables present. Raises InputError if a database lacks a required one."""
        tables = set(self._database.tables if self._database else self.export.files or ())
        if self._database:
            raise_if_errors(
                [
                    f"{self.export} has no table {name}"
                    for name in REQUIRED_TABLES
                    if name not in tables
                ]
            )
        return tables

    def iter_blocks(self, table: str, sample_only: bool = False) -> Iterator[pa.Table]:
        """Yield typed blocks of `table`, or nothing if it is absent.

        If `sample_only` is true, read only the first rows of each file or database table.
        """
        if table not in self.available_tables:
            return
        if self._database:
            location = f"{self.export}, table {table}"
            header = self._database.get_columns(table)
            raise_if_errors(
                [
                    f"{location}: column {column} is missing"
                    for column in _list_required_columns(table)
                    if column not in header
                ]
            )
            cell_format = CellFormat()
            for batch in self._database.read_table(table, SAMPLE_ROWS if sample_only else None):
                yield _parse_block(
                    table, dict(zip(header, batch.columns, strict=True)), location, cell_format
                )
        for file in (self.export.files or {}).get(table, ()):
            with self._open_file(table, file, sample_only) as source:
                raise_if_errors(source.list_missing_column_errors(_list_required_columns(table)))
                columns = [name for name in source.columns if name in source.expected_columns]
                cell_format = CellFormat(source.decimal_marks)
                for row_numbers, cells in source.iter_batches(columns):
                    yield _parse_block(table, cells, source.name, cell_format, row_numbers)
                    if sample_only:
                        break

    def estimate_row_count(self, table: str) -> int:
        """Return the approximate row count of `table`, or 0 if it is absent."""
        if table not in self.available_tables:
            return 0
        if self._database:
            return self._database.estimate_row_count(table)
        return sum(map(_estimate_file_rows, (self.export.files or {})[table]))

    @contextmanager
    def _open_file(self, table: str, file: SourceFile, sample_only: bool) -> Iterator[TableSource]:
        """Yield a table reader for `file`.

        A file inside a zip archive is unpacked first, because the readers open their file twice.
        With `sample_only`, only the first lines of a plain text file are unpacked.
        """
        column_names = [field.name for field in FIELDS_BY_TABLE[table].values()]
        if not file.members:  # not inside a zip archive
            yield _configure_source(open_source(file.path, column_names, table), table)
            return
        with TemporaryDirectory(prefix=".unpacked", dir=self.temporary_directory) as directory:
            path = Path(directory, file.name)
            with file.open() as input_stream, path.open("wb") as output_stream:
                if sample_only and not file.name.endswith((".parquet", ".gz")):
                    output_stream.write(input_stream.read(SAMPLE_BYTES) + input_stream.readline())
                else:
                    shutil.copyfileobj(input_stream, output_stream)
            try:
                yield _configure_source(open_source(path, column_names, table), table)
            except InputError as error:
                # Name the original file in the message, not the temporary copy.
                raise InputError(str(error).replace(str(path), str(file))) from None


def _list_required_columns(table: str) -> list[str]:
    """Return the names of the columns that the OMOP `table` must have."""
    # A `requirement` is "nothing" (optional), "column" (must exist) or "values" (no nulls either).
    return [
        field.name for field in FIELDS_BY_TABLE[table].values() if field.requirement != "nothing"
    ]


def _configure_source(source: TableSource, table: str) -> TableSource:
    """Set the options for reading one file of the OMOP `table`, and return its reader, `source`.

    Vocabulary CSV files may contain unescaped quotation marks. Free-text columns are left as bytes,
    because they may be in any encoding.
    """
    if isinstance(source, CsvSource) and table in VOCABULARY_TABLES:
        source.allow_literal_quotes()
    source.passthrough_columns = {
        f.name for f in FIELDS_BY_TABLE[table].values() if f.type in FREE_TEXT_TYPES
    }
    return source


def _estimate_file_rows(file: SourceFile) -> int:
    """Estimate a row count from Parquet metadata, or from the first 64 KiB of a text file.

    Return 0 (unknown) for a Parquet file inside a zip archive.
    """
    with file.open() as stream:
        if file.name.endswith(".parquet"):
            is_in_zip = bool(file.members)
            return 0 if is_in_zip else pq.ParquetFile(file.path).metadata.num_rows
        head = stream.read(64 * 1024)
    head_row_count = max(head.count(b"\n") - 1, 0)  # excluding the header line
    return head_row_count * file.size // max(len(head), 1)


def _parse_block(
    table: str,
    cells: dict[str, pa.Array],
    location: str,
    cell_format: CellFormat,
    row_numbers: RowNumbers | None = None,
) -> pa.Table:
    """Convert raw columns to the schema of `table`. Raise InputError at the first invalid cell.

    `cells` has the raw columns by name. `location` and `row_numbers` are for error messages.
    """
    row_count = len(next(iter(cells.values())))
    arrays = []
    for field in FIELDS_BY_TABLE[table].values():
        if field.name not in cells:
            arrays.append(pa.nulls(row_count, ARROW_TYPES[field.type]))
            continue
        values, invalid_mask = parse_cells(cells[field.name], field.type, cell_format)
        checks = [(invalid_mask, f"is not {TYPE_DESCRIPTIONS.get(field.type)}")]
        if field.requirement == "values":  # the column must have a value in every row
            checks.append((values.is_null(), "is empty"))
        for error_mask, message in checks:
            if error_mask is not None and error_mask.true_count:
                row_suffix = (
                    ""
                    if row_numbers is None
                    else f", row {row_numbers[pc.index(error_mask, True).as_py()]}"
                )
                raise InputError(f"{location}{row_suffix}: {field.name} {message}")
        arrays.append(values)
    return pa.table(arrays, schema=build_schema(table))
