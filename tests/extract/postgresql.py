"""Run a temporary PostgreSQL server, and create OMOP common data model (CDM) tables in it."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import pandas as pd
import pyarrow as pa
from adbc_driver_postgresql import dbapi

PASSWORD = "hush@now/4711"
# Specification types mapped to PostgreSQL types, as in OHDSI's DDL.
POSTGRESQL_TYPES = {"float": "numeric", "datetime": "timestamp", "varchar(max)": "text"}


def find_pg_ctl():
    """Return the path of PostgreSQL's `pg_ctl` program, or None if it is not installed."""
    candidates = Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")
    return shutil.which("pg_ctl") or max(candidates, default=None)


@contextmanager
def run_server(pg_ctl):
    """Start a server on a free loopback port, and yield its URL."""
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    with TemporaryDirectory() as directory, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_pg_ctl(*arguments):
            command = [pg_ctl, "-s", "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True)

        # Create the superuser "reader", then listen on TCP only (-k '') and without fsync (-F).
        run_pg_ctl("init", "-o", "-U reader --pwfile password -A scram-sha-256 --no-sync")
        run_pg_ctl("start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql://reader:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_pg_ctl("stop", "-m", "immediate")


@contextmanager
def open_cursor(url):
    """Yield an autocommit cursor for `url`, after percent-encoding the password in it."""
    escaped_url = url.replace(PASSWORD, quote(PASSWORD, safe=""))
    with dbapi.connect(escaped_url, autocommit=True) as connection, connection.cursor() as cursor:
        yield cursor


def run_sql(url, schema, script):
    """Run the semicolon-separated statements of `script` in `schema`."""
    with open_cursor(url) as cursor:
        for statement in [f"SET search_path = {schema}", *script.split(";")]:
            cursor.execute(statement)


def read_specification(reference_directory, version="5.4"):
    """Return the CDM specification as {table: {column: type}}."""
    path = reference_directory / f"omop/OMOP_CDMv{version}_Field_Level.csv"
    # Convert table names, column names and types to lower case. `isRequired` is not used.
    fields = pd.read_csv(path, usecols=range(4), encoding="latin-1").apply(
        lambda column: column.str.lower() if column.name != "isRequired" else column
    )
    return {
        table: dict(zip(rows.cdmFieldName, rows.cdmDatatype, strict=True))
        for table, rows in fields.groupby("cdmTableName")
    }


def create_cdm(url, schema, reference_directory, tables=None, version="5.4"):
    """Create `schema` with every CDM table, and insert the rows of `tables` (Arrow tables by name).

    Rows pass through a staging table, so that PostgreSQL casts them to the CDM's column types.
    """
    with open_cursor(url) as cursor:
        cursor.execute(f"CREATE SCHEMA {schema}")
        for table, columns in read_specification(reference_directory, version).items():
            types = {
                name: POSTGRESQL_TYPES.get(sql_type, sql_type) for name, sql_type in columns.items()
            }
            definitions = ", ".join(f"{name} {sql_type}" for name, sql_type in types.items())
            cursor.execute(f"CREATE TABLE {schema}.{table} ({definitions})")
            if rows := (tables or {}).get(table):
                names = [f.name for f in rows.schema if f.type != pa.null() and f.name in types]
                cursor.adbc_ingest("staging", rows.select(names), "replace", db_schema_name=schema)
                casts = ", ".join(f"{name}::{types[name]}" for name in names)
                cursor.execute(f"""INSERT INTO {schema}.{table} ({", ".join(names)})
                    SELECT {casts} FROM {schema}.staging""")
