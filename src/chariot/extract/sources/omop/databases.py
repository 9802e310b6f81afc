"""Read-only access to OMOP tables in a DuckDB file or on a PostgreSQL server."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import duckdb
import pyarrow as pa
from pydantic import SecretStr

from chariot.errors import InputError
from chariot.extract.database import to_sql_literal
from chariot.extract.sources.omop.export import OmopExport
from chariot.extract.sources.omop.layout import FIELDS_BY_TABLE, VOCABULARY_TABLES
from chariot.study.database_url import escape_password

BATCH_ROWS = 2**18
DUCKDB_SETTINGS: dict[str, Any] = {"enable_external_access": False, "memory_limit": "500MB"}
# Matches the lower-case name of a required table, with an optional prefix or part number.
TABLE_PATTERN = rf"^(?:cdm_|omop_)?({'|'.join(FIELDS_BY_TABLE)})(?:_?(?:part_?)?[0-9]+)?$"

NATIVE_TYPES = ("int2", "int4", "int8", "float8")
DATE_TYPES = ("date", "timestamp", "timestamptz")

# Query pg_class, because information_schema omits materialised views and inaccessible tables.
CATALOG_QUERY = f"""
    SELECT nspname::TEXT, relname::TEXT, attname::TEXT,
        coalesce(base.typname, declared.typname)::TEXT AS type_name,
        has_schema_privilege(relnamespace, 'USAGE')
            AND has_column_privilege(attrelid, attnum, 'SELECT') AS is_granted,
        relispopulated
    FROM pg_class
    JOIN pg_namespace ON pg_namespace.oid = relnamespace
    JOIN pg_attribute ON attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped
    JOIN pg_type AS declared ON declared.oid = atttypid
    LEFT JOIN pg_type AS base ON base.oid = declared.typbasetype
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence != 't'
        AND lower(relname) ~ {to_sql_literal(TABLE_PATTERN)}"""


def quote_identifier(name: str) -> str:
    """Return `name` as a double-quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


@dataclass
class Relation:
    """A table or a view. `columns` maps each lower-case name to the SQL that selects it."""

    schema: str
    name: str
    columns: dict[str, str] = field(default_factory=dict)
    access_error: str | None = None

    @property
    def identifier(self) -> str:
        """The quoted, schema-qualified name, for use in SQL."""
        return f"{quote_identifier(self.schema)}.{quote_identifier(self.name)}"


class OmopDatabase(ABC):
    """Base class that locates and reads OMOP tables in a SQL database."""

    def __init__(self, export: OmopExport) -> None:
        self.export = export

    @abstractmethod
    def list_relations(self) -> list[Relation]:
        """Return every table or view that is named like an OMOP table, readable or not."""

    @abstractmethod
    def estimate_row_count(self, table: str) -> int:
        """Return the approximate number of rows in the OMOP `table`."""

    @abstractmethod
    def run_query(self, query: str) -> Iterator[pa.RecordBatch]:
        """Run `query` and yield its result in batches."""

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        """Run `query` and return all its rows as tuples."""
        return [tuple(row.values()) for batch in self.run_query(query) for row in batch.to_pylist()]

    @cached_property
    def tables(self) -> dict[str, Relation]:
        """The database table or view to read for each OMOP table, by its standard name.

        If a table's rows seem to be in another schema or under a variant name, its entry has an
        `access_error`, so that reading it fails instead of silently finding no rows.
        """
        relations = self.list_relations()
        relations_by_table = {
            table: [relation for relation in relations if relation.name.lower() == table]
            for table in FIELDS_BY_TABLE
        }
        schema = self._select_schema(relations_by_table["person"])
        tables = {}
        for table, same_name_relations in relations_by_table.items():
            candidates = [relation for relation in same_name_relations if relation.schema == schema]
            # The concept* (vocabulary) tables have no patient data and are often in another schema.
            if not candidates and table.startswith("concept"):
                candidates = _select_readable_or_all(same_name_relations)
            if len(candidates) > 1:
                names = " and ".join(sorted(f"{r.schema}.{r.name}" for r in candidates))
                raise InputError(
                    f"{self.export}: {table} could be {names}; create a view of the correct one "
                    f"in {schema}"
                )
            if candidates:
                tables[table] = candidates[0]
        # A schema with its own `person` table is a separate dataset with unrelated ids.
        other_schemas = {relation.schema for relation in relations_by_table["person"]} - {schema}
        unused_relations = [
            r for r in relations if r.schema not in other_schemas and r not in tables.values()
        ]
        patient_data_tables = FIELDS_BY_TABLE.keys() - VOCABULARY_TABLES.keys()
        for table in patient_data_tables:
            if misplaced_relation := self._find_misplaced_relation(
                table, tables.get(table), unused_relations
            ):
                tables[table] = replace(
                    misplaced_relation,
                    access_error=f"it is absent or empty in the schema {schema}, and "
                    f"{misplaced_relation.schema}.{misplaced_relation.name} would not be "
                    f"read; create {schema}.{table} as a view of its rows, or rename it if it "
                    "is unrelated",
                )
        return tables

    def _find_misplaced_relation(
        self, table: str, current_relation: Relation | None, unused_relations: list[Relation]
    ) -> Relation | None:
        """Find a table or view that may contain the rows of `table` under another schema or name.

        A match is one of `unused_relations` with a name such as cdm_<table> or <table>_1, and with
        the key column of `table`. Return the first match that is not known to be empty.

        Return None if `current_relation`, which would be read for `table`, may itself have rows.
        """
        key_column = next(iter(FIELDS_BY_TABLE[table].values())).name
        candidates = [
            relation
            for relation in sorted(unused_relations, key=lambda relation: relation.identifier)
            if re.findall(TABLE_PATTERN, relation.name.lower()) == [table]
            and key_column in relation.columns
        ]
        if not candidates or (current_relation and self._may_have_rows(current_relation)):
            return None
        return next(filter(self._may_have_rows, candidates), None)

    def _may_have_rows(self, relation: Relation) -> bool:
        """Return whether a table or view has rows, or cannot be read and so might have some."""
        query = f"SELECT 1 FROM {relation.identifier} LIMIT 1"
        return bool(relation.access_error or self.fetch_rows(query))

    def _select_schema(self, person_tables: list[Relation]) -> str:
        """Return the schema that has the table `person`. Raise InputError unless exactly one does.

        If the user set data.omop_schema, only that schema is considered.
        """
        requested_schema = self.export.schema
        matches = _select_readable_or_all(
            [
                table
                for table in person_tables
                if not requested_schema or table.schema.lower() == requested_schema.lower()
            ]
        )
        if len(matches) != 1:
            schemas = ", ".join(sorted(relation.schema for relation in person_tables))
            advice = f"; set data.omop_schema to one of {schemas}" if schemas else ""
            cause = "several tables named person" if matches else "no table person that can be read"
            location = f" in {requested_schema}" if requested_schema else ""
            raise InputError(f"{self.export} has {cause}{location}{advice}")
        return matches[0].schema

    def get_columns(self, table: str) -> dict[str, str]:
        """Map each column that the extraction uses, and `table` has, to the SQL that selects it."""
        sql_by_column = self.tables[table].columns
        used_names = (column.name for column in FIELDS_BY_TABLE[table].values())
        return {name: sql_by_column[name] for name in used_names if name in sql_by_column}

    def read_table(self, table: str, max_rows: int | None) -> Iterator[pa.RecordBatch]:
        """Return batches of the required columns of `table`, limited to `max_rows` if given."""
        relation = self.tables[table]
        if relation.access_error:
            raise InputError(f"{self.export}, table {table}: {relation.access_error}")
        columns = ", ".join(f"{sql} AS {name}" for name, sql in self.get_columns(table).items())
        limit = f"LIMIT {max_rows}" if max_rows else ""
        return self.run_query(f"SELECT {columns} FROM {relation.identifier} {limit}")


def _select_readable_or_all(relations: list[Relation]) -> list[Relation]:
    """Return the tables that the user may read or, if there are none, all of them.

    Keeping the unreadable tables lets the caller report an access error instead of a missing table.
    """
    return [relation for relation in relations if not relation.access_error] or relations


class DuckDbDatabase(OmopDatabase):
    """OMOP tables in a DuckDB file."""

    def list_relations(self) -> list[Relation]:
        """Return every table or view that is named like an OMOP table, with its columns."""
        query = f"""SELECT table_schema, table_name, list(column_name)
            FROM information_schema.columns
            WHERE regexp_matches(lower(table_name), {to_sql_literal(TABLE_PATTERN)}) GROUP BY ALL"""
        return [
            Relation(schema, name, {column.lower(): quote_identifier(column) for column in columns})
            for schema, name, columns in self.fetch_rows(query)
        ]

    def estimate_row_count(self, table: str) -> int:
        return self.fetch_rows(f"SELECT count(*) FROM {self.tables[table].identifier}")[0][0]

    def run_query(self, query: str) -> Iterator[pa.RecordBatch]:
        """Run `query` on a read-only connection and yield its result in batches."""
        path = str(self.export.location)
        try:
            with duckdb.connect(path, read_only=True, config=DUCKDB_SETTINGS) as database:
                database.execute("SET enable_progress_bar = false")
                yield from database.sql(query).to_arrow_reader(BATCH_ROWS)
        except (duckdb.IOException, duckdb.ConnectionException) as error:
            raise InputError(f"{path} cannot be opened: {error}") from None


class PostgresDatabase(OmopDatabase):
    """OMOP tables on a PostgreSQL server, read through ADBC."""

    def __init__(self, export: OmopExport, url: SecretStr) -> None:
        super().__init__(export)
        self._url = url

    def list_relations(self) -> list[Relation]:
        """Return the OMOP tables and views on the server. Unreadable ones have `access_error`."""
        relations: dict[tuple[str, str], Relation] = {}
        for row in self.fetch_rows(CATALOG_QUERY):
            schema, name, column, type_name, is_granted, is_populated = row
            relation = relations.setdefault((schema, name), Relation(schema, name))
            relation.columns[column.lower()] = _build_column_sql(column, type_name)
            if not is_populated:
                relation.access_error = "the materialised view is not populated; REFRESH it"
            elif not is_granted and column.lower() in _list_used_columns(name.lower()):
                relation.access_error = (
                    f"this user may not read it; grant USAGE on the schema {schema}, "
                    "and SELECT on the table"
                )
        return list(relations.values())

    def read_table(self, table: str, max_rows: int | None) -> Iterator[pa.RecordBatch]:
        """Return batches of up to `max_rows` rows of `table`, after checking row-level security."""
        batches = super().read_table(table, max_rows)
        self._check_row_security(table)
        return batches

    def _check_row_security(self, table: str) -> None:
        """Raise InputError if row-level security may silently hide records of `table`.

        Row-level security on `table` is accepted only if it also applies to the table `person`, and
        some rows of `table` are visible. It then probably hides whole patients, which is harmless,
        and not just some of a patient's records.
        """
        name = self.tables[table].identifier
        person = self.tables["person"].identifier
        person_sql = to_sql_literal(person)
        query = f"""SELECT CASE WHEN row_security_active({to_sql_literal(name)})
            THEN NOT (row_security_active({person_sql}) AND EXISTS (SELECT FROM {name})) END"""
        may_hide_records = self.fetch_rows(query)[0][0]
        if may_hide_records:
            raise InputError(
                f"{self.export}, table {table}: row-level security hides its rows from this user; "
                "connect as a user who can read all the rows of each person"
            )

    def estimate_row_count(self, table: str) -> int:
        """Return the query planner's row estimate, which avoids a full table scan."""
        relation = self.tables[table]
        schema_sql = to_sql_literal(relation.schema)
        query = f"""SELECT greatest(reltuples, 0)::BIGINT
            FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
            WHERE nspname = {schema_sql} AND relname = {to_sql_literal(relation.name)}"""
        return self.fetch_rows(query)[0][0]

    def compute_fingerprint(self, tables: Iterable[str]) -> str:
        """Return a hash of the required columns of `tables`, independent of row order.

        The workflow uses it to detect changed data. Every row is hashed, because PostgreSQL's
        statistics miss changes to the tables behind a view. If reading fails, a random value is
        returned, so that cached results are not reused.
        """
        try:
            checksums = [self._compute_table_checksum(table) for table in tables]
        except InputError:
            return uuid4().hex
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    def _compute_table_checksum(self, table: str) -> object:
        """Return a value that changes with the table's content: columns, row count and hash sum.

        Return None if the table is absent, and the error message if it is unreadable.
        """
        relation = self.tables.get(table)
        if relation is None or relation.access_error:
            return relation and relation.access_error
        columns = self.get_columns(table)
        query = f"""SELECT count(*),
            sum(hashtextextended(ROW({", ".join(columns.values())})::TEXT, 0))::TEXT
            FROM {relation.identifier}"""
        return list(columns), self.fetch_rows(query)

    def run_query(self, query: str) -> Iterator[pa.RecordBatch]:
        """Run `query` in a read-only session, and yield its result in batches.

        Driver error messages are replaced, because they may quote the password or a patient's row.
        """
        try:
            from adbc_driver_postgresql import dbapi
        except ImportError:
            raise InputError(
                "To read PostgreSQL, install chariot with its extra `postgres`"
            ) from None
        try:
            with (
                dbapi.connect(escape_password(self._url), autocommit=True) as connection,
                connection.cursor() as cursor,
            ):
                cursor.execute("SET default_transaction_read_only = on")
                cursor.execute("SET extra_float_digits = 1")  # lower values round floats as text
                cursor.execute(query)
                yield from cursor.fetch_record_batch()
        except (dbapi.Error, OSError, pa.ArrowException) as error:
            raise InputError(f"{self.export}: {_describe_error(str(error))}") from None


def _list_used_columns(relation_name: str) -> list[str]:
    """Return the columns that the extraction reads from the OMOP table `relation_name`.

    The name may have a prefix or a part number: `cdm_person_2` is the table `person`.
    """
    (table,) = re.findall(TABLE_PATTERN, relation_name)
    return [field.name for field in FIELDS_BY_TABLE[table].values()]


def _build_column_sql(column: str, type_name: str) -> str:
    """Return SQL that casts a PostgreSQL column to an integer, float, date or string."""
    name = quote_identifier(column)
    if type_name in DATE_TYPES:  # a timestamptz takes its date in the server's time zone
        return f"""CASE {name} WHEN 'infinity' THEN DATE '9999-12-31'
            WHEN '-infinity' THEN DATE '0001-01-01' ELSE {name}::DATE END"""
    return f"{name}::{type_name if type_name in NATIVE_TYPES else 'TEXT'}"


def _describe_error(message: str) -> str:
    """Map a driver error message, which may quote the URL or a row, to a safe description."""
    causes = {
        "authentication failed": "the user name or the password was refused",
        "no password supplied": "the server needs a password; give it in the URL or in PGPASSWORD",
        "pg_hba.conf": "the server does not admit this user from this host (see pg_hba.conf)",
        "permission denied": "this user may not read its tables",
        "does not exist": "the server has no such database or user",
        "translate host name": "there is no such host",
        "Connection refused": "connection refused; check the host and port",
        "timeout": "the connection timed out",
        "invalid": "the URL is not in the form postgresql://USER@HOST:PORT/NAME",
    }
    matching_causes = (cause for fragment, cause in causes.items() if fragment in message)
    return next(
        matching_causes, "the database could not be reached or read; try the same URL with psql"
    )


def open_database(export: OmopExport) -> OmopDatabase:
    """Return a reader for a DuckDB file if the location is a path, and else for PostgreSQL."""
    if isinstance(export.location, Path):
        return DuckDbDatabase(export)
    return PostgresDatabase(export, export.location)
