"""Memory-limited DuckDB connections, and helpers that build SQL safely."""

import glob
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from chariot.errors import InputError

Database = duckdb.DuckDBPyConnection
RowCounts = Counter[tuple[str, str]]  # row counts by (table, reason)
ROWS_READ = "Rows read"  # the `reason` under which a table's total row count is stored

BYTES_PER_THREAD = 400 * 10**6
# DuckDB's fraction of a job's memory. The rest is for Python and output buffers.
DATABASE_MEMORY_FRACTION = 0.55


@contextmanager
def connect_database(
    memory_bytes: int, threads: int, spill_directory: Path | None = None
) -> Iterator[Database]:
    """Yield an in-memory DuckDB connection, for a job limited to `memory_bytes`.

    Data that exceed the limit are written to `spill_directory`, which is removed on exit. DuckDB
    data errors are re-raised without their message, which may quote a patient's record.
    """
    pa.set_cpu_count(threads)
    duckdb_config: dict[str, Any] = {
        "memory_limit": f"{int(memory_bytes * DATABASE_MEMORY_FRACTION)}B",
        "threads": max(1, min(threads, memory_bytes // BYTES_PER_THREAD)),
        "temp_directory": str(spill_directory or ""),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with duckdb.connect(config=duckdb_config) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.OutOfMemoryException:
        raise InputError(
            "The extraction ran out of memory or disk space; increase extraction.memory_limit, "
            "or free disk space"
        ) from None
    except duckdb.IOException as error:
        raise OSError(str(error)) from None
    except (duckdb.DataError, duckdb.InvalidInputException) as error:
        raise RuntimeError(
            f"DuckDB raised {type(error).__name__}. Its message is withheld, since it may quote a "
            "patient's record. Look for an impossible date or number in the data"
        ) from None
    finally:
        if spill_directory:
            shutil.rmtree(spill_directory, ignore_errors=True)


@contextmanager
def create_thread_schema(database: Database, schema_name: str) -> Iterator[Database]:
    """Yield a cursor that creates its tables in a new schema, which is dropped afterwards.

    Threads can thus use the same table names, and still read the shared tables in schema `main`.
    """
    with database.cursor() as cursor:
        cursor.execute(f"CREATE SCHEMA {schema_name}; SET search_path = '{schema_name},main'")
        cursor.execute("SET enable_progress_bar = false")
        yield cursor
        cursor.execute(f"DROP SCHEMA {schema_name} CASCADE")


def to_sql_literal(value: object) -> str:
    """Return `value` as a SQL literal. Anything other than None or a number is a quoted string."""
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value!r}::DOUBLE"
    if isinstance(value, int):
        return str(value)
    return "'" + str(value).replace("'", "''") + "'"


def build_in_clause(column: str, values: Iterable[object]) -> str:
    """Return the SQL test `column IN (values)`, or `false` if `values` is empty."""
    literals = ", ".join(map(to_sql_literal, values))
    return f"{column} IN ({literals})" if literals else "false"


def build_parquet_scan(paths: Iterable[Path]) -> str:
    """Return a SQL `read_parquet` call for `paths`, escaping glob characters in their names."""
    path_literals = ", ".join(to_sql_literal(glob.escape(str(path.absolute()))) for path in paths)
    return f"read_parquet([{path_literals}], hive_partitioning = false)"


def store_table(database: Database, name: str, table: pa.Table) -> None:
    """Copy an Arrow table into the database as `name`, replacing any existing table."""
    database.register("arrow_input", table)
    database.execute(f"CREATE OR REPLACE TABLE {name} AS FROM arrow_input")
    database.unregister("arrow_input")


def fetch_scalar(database: Database, query: str) -> Any:
    """Run `query` and return the first value of its first row."""
    return database.execute(query).fetchall()[0][0]
