"""Write and read Parquet copies of the raw tables, sorted by patient id, which are called scans.

A scan depends on no codelist, date or variable, so all variations of a study share it. Sorting lets
the extraction read one range of patients at a time and skip the rest.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from chariot.extract.database import ROWS_READ, Database, RowCounts, build_parquet_scan, store_table

COUNTS_FILE = "counts.json"  # written last, so a scan without it is incomplete
BYTES_PER_SORTED_ROW = 1000
MAX_SCAN_MEMORY_BYTES = 2 * 10**9


class ScanWriter:
    """Write source tables as sorted Parquet batches that fit in `memory_bytes`."""

    def __init__(self, directory: Path, memory_bytes: int) -> None:
        self.counts = RowCounts()
        self._directory = directory
        self._rows_per_batch = memory_bytes // BYTES_PER_SORTED_ROW

    def write_table(self, table: str, blocks: Iterable[pa.Table]) -> None:
        """Regroup `blocks` of rows into batches, and write each to `<table>.<index>.parquet`.

        Each batch is sorted by patient id and written in a background thread while the next is
        read.
        """
        with ThreadPoolExecutor(1) as executor:
            # Start with a no-op, so that there is always a previous write to wait for.
            pending_write = executor.submit(lambda: None)
            for batch_index, batch in enumerate(
                _iter_batches(self._drop_rows_without_patid(table, blocks), self._rows_per_batch)
            ):
                pending_write.result()
                pending_write = executor.submit(
                    _write_sorted_batch, batch, self._directory / f"{table}.{batch_index}.parquet"
                )
            pending_write.result()

    def _drop_rows_without_patid(
        self, table: str, blocks: Iterable[pa.Table]
    ) -> Iterator[pa.Table]:
        """Yield `blocks` without rows that lack a patient id, and count rows read and dropped."""
        for block in blocks:
            self.counts[table, ROWS_READ] += len(block)
            if null_count := block["patid"].null_count:
                self.counts[table, "No patid: dropped"] += null_count
            yield block.filter(block["patid"].is_valid()) if null_count else block


@contextmanager
def open_scan_writer(directory: Path, memory_limit: int, threads: int) -> Iterator[ScanWriter]:
    """Empty `directory`, and yield a writer that stores source tables there as sorted Parquet.

    If no exception is raised, the writer's row counts are then saved in `COUNTS_FILE`.
    """
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    pa.set_cpu_count(threads)
    writer = ScanWriter(directory, min(memory_limit, MAX_SCAN_MEMORY_BYTES))
    yield writer
    (directory / COUNTS_FILE).write_text(json.dumps(sorted(writer.counts.items())))


def _write_sorted_batch(batch: pa.Table, path: Path) -> None:
    """Write `batch` sorted by patid, with statistics that let readers skip row groups."""
    sorted_batch = batch.take(np.argsort(batch["patid"].to_numpy(), kind="stable"))
    write_options = {"use_dictionary": False, "compression": "lz4", "write_statistics": ["patid"]}
    pq.write_table(sorted_batch, path, row_group_size=32768, **write_options)


def _iter_batches(blocks: Iterator[pa.Table], min_row_count: int) -> Iterator[pa.Table]:
    """Concatenate `blocks` into batches of at least `min_row_count` rows, except the last."""
    batch = []
    for block in blocks:
        batch.append(block)
        if sum(map(len, batch)) >= min_row_count:
            yield pa.concat_tables(batch)
            batch = []
    if batch:
        yield pa.concat_tables(batch)


def read_scan_counts(scan_directories: list[Path]) -> RowCounts:
    """Return the row counts by (table, reason), summed over the directories of Parquet copies."""
    counts = RowCounts()
    for directory in scan_directories:
        counts.update(
            {tuple(key): n for key, n in json.loads((directory / COUNTS_FILE).read_text())}
        )
    return counts


def create_scan_views(
    database: Database, scan_directories: list[Path], schemas: Mapping[str, pa.Schema]
) -> None:
    """Create a view `all_<table>` over the Parquet copies of each source table in `schemas`.

    A table with no Parquet file gets an empty table of that name instead.
    """
    for table, schema in schemas.items():
        if paths := [
            path
            for directory in scan_directories
            for path in sorted(directory.glob(f"{table}.*.parquet"))
        ]:
            database.execute(f"CREATE VIEW all_{table} AS FROM {build_parquet_scan(paths)}")
        else:
            store_table(database, f"all_{table}", schema.empty_table())
