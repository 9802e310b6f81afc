"""Opening a table from a data frame or a CSV, Parquet, Stata, SPSS, SAS, R or spreadsheet file."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from chariot.errors import InputError
from chariot.io.csv_source import CsvSource
from chariot.io.frame_source import FrameSource
from chariot.io.source import ColumnMatcher, TableSource, copy_to_arrow_buffer
from chariot.stats.coercion import to_data_frame

type TableOrPath = str | Path | pd.DataFrame | Mapping[str, Any]

READSTAT_SUFFIXES = (".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt")
R_SUFFIXES = (".rds", ".rda", ".rdata")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_IN_MEMORY_FILE_BYTES = 8_000_000_000
MAX_WORKBOOK_BYTES = 500_000_000


def open_source(
    table: TableOrPath,
    column_names: Iterable[str],
    name: str,
    column_mapping: Mapping[str, str] | None = None,
) -> TableSource:
    """Open `table` with the reader for its format, and locate `column_names` in its header.

    Error messages identify a file by its path, and a data frame by `name`.
    Each format's reader is imported on demand, so that a command given a CSV file starts sooner.
    """
    matcher = ColumnMatcher(column_names, column_mapping)
    if not isinstance(table, str | os.PathLike):
        return FrameSource(name, to_data_frame(table, name), matcher)
    path = Path(table)
    try:
        if (suffix := path.suffix.lower()) in (*READSTAT_SUFFIXES, *R_SUFFIXES, *WORKBOOK_SUFFIXES):
            return _load_into_memory(path, suffix, matcher)
        # A pipe can be read only once, so it is held in memory.
        content = path if path.is_file() else copy_to_arrow_buffer(path.read_bytes())
        # A Parquet file starts with "PAR1". Anything else is read as CSV.
        with pa.input_stream(content) as stream:
            if stream.read(4) != b"PAR1":
                return CsvSource(str(path), content, matcher)
        from chariot.io.parquet_source import ParquetSource

        return ParquetSource(str(path), content, matcher)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _load_into_memory(path: Path, suffix: str, matcher: ColumnMatcher) -> TableSource:
    """Read a whole spreadsheet, R, Stata, SPSS or SAS file, after checking its size."""
    max_bytes = MAX_WORKBOOK_BYTES if suffix in WORKBOOK_SUFFIXES else MAX_IN_MEMORY_FILE_BYTES
    if path.stat().st_size > max_bytes:
        raise InputError(
            f"{path}: a {suffix} file can be at most {max_bytes:,} bytes; save as CSV or Parquet"
        )
    if suffix in WORKBOOK_SUFFIXES:
        from chariot.io.workbook_source import open_workbook as open_file
    elif suffix in R_SUFFIXES:
        from chariot.io.r_source import open_r_file as open_file
    else:
        from chariot.io.readstat_source import open_readstat_file as open_file
    try:
        with warnings.catch_warnings(action="ignore"):  # the readers warn of unused features
            return open_file(path, matcher)
    except InputError, MemoryError:
        raise
    # Each library raises its own exception types, and their messages may quote patient data.
    except Exception:
        raise InputError(f"{path}: the file is damaged, locked, or not a {suffix} file") from None
