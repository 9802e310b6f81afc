"""Extract one partition (shard) of the patients to Parquet, in batches of consecutive ids."""

import logging
import math
import pickle
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from chariot.errors import raise_if_errors
from chariot.extract.codelists.resolver import Codelist, resolve_codelists, store_codes
from chariot.extract.cohort import count_unknown_ethnicities, select_cohort
from chariot.extract.database import (
    ROWS_READ,
    Database,
    RowCounts,
    build_in_clause,
    connect_database,
    create_thread_schema,
    fetch_scalar,
)
from chariot.extract.derived import list_derivation_errors
from chariot.extract.follow_up import build_cohort_queries
from chariot.extract.rejected_values import RejectedValueCounter, ValueGroup
from chariot.extract.scans import create_scan_views, read_scan_counts
from chariot.extract.sources.base import RecordSource
from chariot.extract.value_counts import QualityIssue, ValueCounts
from chariot.progress import track_progress

COHORT_TABLES = ("patients", "changes", "visits")
SHARD_COUNTS_FILE = "tallies.pickle"

MIN_PATIENTS_PER_THREAD = 10_000  # for fewer patients, query planning outweighs the gain

# Memory estimates, used to size the patient ranges for the memory limit.
BYTES_PER_ROW = 300
BYTES_PER_CELL = 120  # per variable, patient and time point

logger = logging.getLogger("chariot")

ROW_GROUP_SIZE = 2**17


@dataclass
class ExtractionCounts:
    """The counts for the cohort flow, data quality and codelist tables, additive over patients."""

    codelists: dict[str, Codelist]
    codelist_ids: dict[str, int]
    row_counts: RowCounts = field(default_factory=RowCounts)
    flow_counts: Counter[tuple[int, str]] = field(default_factory=Counter)
    matched_patient_counts: Counter[tuple[int, int | None]] = field(default_factory=Counter)
    value_status_counts: ValueCounts[ValueGroup] = field(default_factory=ValueCounts)
    issue_counts: ValueCounts[QualityIssue] = field(default_factory=ValueCounts)

    @classmethod
    def from_shards(cls, shard_directories: list[Path]) -> ExtractionCounts:
        """Load and sum the counts that the parallel extraction jobs saved in their directories."""
        total, *other_counts = [
            pickle.loads((directory / SHARD_COUNTS_FILE).read_bytes())
            for directory in shard_directories
        ]
        for counts in other_counts:
            total.update(counts)
        return total

    def get_patient_count(self, codelist_name: str, entry_index: int | None = None) -> int:
        """Return the number of patients with one code of a codelist, or by default with any."""
        return self.matched_patient_counts[self.codelist_ids[codelist_name], entry_index]

    def update(self, other: ExtractionCounts) -> None:
        """Add the counts of `other` in place."""
        for name in (
            "row_counts",
            "flow_counts",
            "matched_patient_counts",
            "value_status_counts",
            "issue_counts",  # data quality problems
        ):
            getattr(self, name).update(getattr(other, name))


def extract_shard(
    source: RecordSource,
    scan_directories: list[Path],
    output_directory: Path,
    threads: int = 1,
    shard_index: int = 0,
    shard_count: int = 1,
) -> None:
    """Extract one of `shard_count` disjoint groups of patients (shards) to `output_directory`.

    `scan_directories` contain sorted Parquet copies ("scans") of the source tables. The output is a
    Parquet file for each of `COHORT_TABLES`, and a file of summary counts. Checks and counts that
    cover all patients are made only in shard 0, so that they are not repeated.
    """
    config = source.config
    scan_row_counts = read_scan_counts(scan_directories)
    raise_if_errors(source.errors + list_derivation_errors(config))
    output_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        database = stack.enter_context(
            connect_database(
                config.memory_limit, threads, spill_directory=output_directory / ".spill"
            )
        )
        resolution = resolve_codelists(config, source.open_vocabulary(database))
        raise_if_errors(resolution.errors)
        codelist_ids = store_codes(database, resolution.codelists)
        create_scan_views(database, scan_directories, source.schemas)
        source.load_lookups(database, codelist_ids, scan_row_counts)
        counts = ExtractionCounts(resolution.codelists, codelist_ids)
        if shard_index == 0:
            for note in resolution.notes:
                logger.info(note)
            source.check_scans(database, scan_directories)
            counts.row_counts.update(scan_row_counts)

        writers = {
            name: stack.enter_context(FixedRowGroupWriter(output_directory / f"{name}.parquet"))
            for name in COHORT_TABLES
        }
        # Each of `range_filters` is a SQL condition that selects one range of patient ids.
        worker_count, range_filters = _compute_patient_ranges(
            database, source, scan_row_counts, shard_index, shard_count
        )
        pool = stack.enter_context(ThreadPoolExecutor(worker_count))
        stack.callback(pool.shutdown, cancel_futures=True)
        extract_range = partial(_extract_patient_range, database, source, codelist_ids)
        range_results = pool.map(
            extract_range, range(len(range_filters)), range_filters, buffersize=worker_count
        )
        for _ in track_progress(range_filters, "Extracting ranges of patients"):
            range_counts, tables = next(range_results)
            counts.update(range_counts)
            for name, rows in tables.items():
                writers[name].write_rows(rows)
    (output_directory / SHARD_COUNTS_FILE).write_bytes(pickle.dumps(counts))


def _extract_patient_range(
    shared_database: Database,
    source: RecordSource,
    codelist_ids: dict[str, int],
    range_index: int,
    patid_filter: str,
) -> tuple[ExtractionCounts, dict[str, pa.Table]]:
    """Return the counts and cohort tables of the patients who match the SQL `patid_filter`.

    This runs in a worker thread, so its intermediate tables go in a separate database schema.
    """
    counts = ExtractionCounts(codelists={}, codelist_ids=codelist_ids)
    with create_thread_schema(shared_database, f"range_{range_index}") as database:
        # `source.schemas` is keyed by source table. The view all_<table> has every patient's rows.
        for table in source.schemas:
            database.execute(f"CREATE VIEW {table} AS FROM all_{table} WHERE {patid_filter}")
        steps = enumerate(select_cohort(database, source, codelist_ids, counts.row_counts))
        counts.flow_counts.update(
            {(step, description): remaining for step, (description, remaining) in steps}
        )
        counts.matched_patient_counts.update(_count_matched_patients(database))
        # Collect the counts for the data quality report.
        value_counter = RejectedValueCounter(source, codelist_ids, counts.value_status_counts)
        value_counter.count_values(database)
        count_unknown_ethnicities(database, source, counts.issue_counts)
        source.count_quality_issues(database, counts.issue_counts)
        queries = build_cohort_queries(database, source, codelist_ids).items()
        return counts, {name: database.sql(query).to_arrow_table() for name, query in queries}


def _compute_patient_ranges(
    database: Database, source: RecordSource, counts: RowCounts, shard_index: int, shard_count: int
) -> tuple[int, list[str]]:
    """Split the patients of one parallel job (shard) into id ranges that fit in memory.

    Return the number of worker threads, and a SQL condition on patient id for each range. There is
    at least one range per worker, because DuckDB does not parallelise queries on small tables.
    """
    config = source.config
    patient_count = fetch_scalar(database, f"SELECT count(*) FROM all_{source.person_table}")
    thread_count = fetch_scalar(database, "SELECT current_setting('threads')")
    worker_count = max(
        min(thread_count, patient_count // shard_count // MIN_PATIENTS_PER_THREAD), 1
    )
    # Memory is needed for the source rows, and for one cell per patient, time point and variable.
    time_point_count = 1 + len(config.visit_days)  # baseline and each follow-up visit
    cell_count = patient_count * time_point_count * (1 + len(config.all_variables))
    row_count = sum(counts[table, ROWS_READ] for table in source.schemas)
    required_bytes = row_count * BYTES_PER_ROW + cell_count * BYTES_PER_CELL
    range_count = worker_count * math.ceil(
        max(required_bytes, 1) / config.memory_limit / shard_count
    )
    # The range boundaries are evenly spaced ranks among all patient ids, in sorted order.
    boundary_ranks = [
        patient_count * (shard_index * range_count + range_index) // (shard_count * range_count)
        for range_index in range(range_count + 1)
    ]
    query = f"""SELECT rank, patid, typeof(patid) FROM (
        SELECT patid, row_number() OVER (ORDER BY patid) - 1 AS rank FROM all_{source.person_table}
        ) WHERE rank > 0 AND {build_in_clause("rank", boundary_ranks)}"""
    boundaries = {
        rank: f"'{patid}'::{sql_type}"
        for rank, patid, sql_type in database.execute(query).fetchall()
    }
    # The first and last ranks have no boundary id, so the outermost ranges are open-ended.
    range_filters = []
    for low, high in pairwise(boundary_ranks):
        # Skip empty ranges, unless there are no patients and so every range is empty.
        if low < high or not patient_count:
            lower_condition = f"patid >= {boundaries[low]}" if low in boundaries else "true"
            upper_condition = f"patid < {boundaries[high]}" if high in boundaries else "true"
            range_filters.append(f"{lower_condition} AND {upper_condition}")
    return worker_count, range_filters


def _count_matched_patients(database: Database) -> dict[tuple[int, int | None], int]:
    """Count the patients, eligible or not, with a record of each code of each codelist.

    The keys are (codelist id, index of the code in that list). An index of None gives the count of
    patients with any code in the list.
    """
    rows = database.execute("""
        SELECT codelist_id, entry_index, count(DISTINCT person)
        FROM (SELECT DISTINCT codelist_id, entry_index, person FROM records_with_history)
        GROUP BY GROUPING SETS ((codelist_id, entry_index), (codelist_id))""").fetchall()
    return {
        (codelist_id, entry_index): patient_count
        for codelist_id, entry_index, patient_count in rows
    }


class FixedRowGroupWriter:
    """A Parquet writer with fixed-size row groups, so its output does not depend on batching."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: pq.ParquetWriter | None = None
        self.buffered_rows: list[pa.Table] = []

    def __enter__(self) -> FixedRowGroupWriter:
        return self

    def write_rows(self, rows: pa.Table) -> None:
        """Append `rows`, writing complete row groups and buffering the remainder."""
        self.writer = self.writer or pq.ParquetWriter(self.path, rows.schema)
        rows = pa.concat_tables([*self.buffered_rows, rows])
        while len(rows) >= ROW_GROUP_SIZE:
            self.writer.write_table(rows[:ROW_GROUP_SIZE].combine_chunks())
            rows = rows[ROW_GROUP_SIZE:]
        self.buffered_rows = [rows]

    def __exit__(self, error: object, *_: object) -> None:
        """Flush the buffered rows unless an exception occurred, and close the file."""
        if self.writer:
            with self.writer:
                if not error:
                    self.writer.write_table(self.buffered_rows[0].combine_chunks())


def concat_parquet_files(paths: list[Path], output_path: Path) -> None:
    """Concatenate the Parquet files in `paths` into `output_path`.

    Missing paths are skipped, because an extraction job with no patients writes no file.
    """
    paths = [path for path in paths if path.exists()]
    if len(paths) == 1:
        shutil.copyfile(paths[0], output_path)
        return
    with FixedRowGroupWriter(output_path) as writer:
        for file in map(pq.ParquetFile, paths):
            # Writing an empty table creates the output file even if there are no row groups.
            writer.write_rows(file.schema_arrow.empty_table())
            for group_index in range(file.num_row_groups):
                writer.write_rows(file.read_row_group(group_index))
