"""Assign the files of an OMOP export to tables by file name."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from chariot.extract.archives import SourceFile, list_files
from chariot.extract.sources.omop.layout import (
    FIELDS_BY_TABLE,
    IGNORED_TABLES,
    LOOKUP_TABLES,
    PERSON_LEVEL_TABLES,
    REQUIRED_TABLES,
)
from chariot.study.database_url import DataLocation, format_redacted_location

DATA_FILE_PATTERN = re.compile(
    r"(?P<stem>.*?)(\.snappy|\.zstd)?(?P<format>\.parquet|\.(csv|tsv|txt)(\.gz)?)"
)
# As in cdm.person, person_0001 or person.part-3.
TABLE_NAME_PATTERN = re.compile(
    r"(\w+\.|cdm_|omop_)?(?P<table>[a-z_]*?[a-z])(?P<part>[._-]?(part[._-]?)?\d+)?"
)
DUCKDB_SIGNATURE = b"DUCK"
DUCKDB_SIGNATURE_OFFSET = 8


@dataclass(frozen=True)
class OmopExport:
    """The location of OMOP data, its files if any, and the errors found while listing them."""

    location: DataLocation
    schema: str | None = None
    files: dict[str, list[SourceFile]] | None = None  # by table; None for a database
    errors: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return format_redacted_location(self.location)

    def group_into_batches(self, batch_size: int) -> dict[str, list[str]]:
        """Return the tables that each Parquet conversion job reads, by job name: one table each.

        `batch_size` is unused. It is accepted because the CPRD Aurum equivalent requires it.
        """
        present_tables = (
            PERSON_LEVEL_TABLES
            if self.files is None
            else PERSON_LEVEL_TABLES.keys() & self.files.keys()
        )
        return {table: [table] for table in sorted({*present_tables, *REQUIRED_TABLES})}

    def list_part_paths(self, part_names: Collection[str]) -> list[Path]:
        """Return the paths that store the tables named in `part_names`.

        These are the tables' own files, or one DuckDB file. A database server has no paths.
        """
        if self.files is not None:
            return sorted({file.path for table in part_names for file in self.files.get(table, ())})
        if not isinstance(self.location, Path):
            return []
        write_ahead_log = Path(f"{self.location}.wal")  # contains DuckDB's latest commits
        return [self.location, write_ahead_log] if write_ahead_log.exists() else [self.location]

    @property
    def lookup_files(self) -> list[Path]:
        """The paths that store the vocabulary and location tables, which have no patient rows."""
        return self.list_part_paths(LOOKUP_TABLES)


def find_export(location: DataLocation, schema: str | None = None) -> OmopExport:
    """List and classify the files of an OMOP export. Errors are collected in the result."""
    if not isinstance(location, Path) or _is_duckdb(location):
        return OmopExport(location, schema)
    if not (location.is_dir() or (location.is_file() and location.suffix.lower() == ".zip")):
        expected = "a directory, a zip, a DuckDB file or a postgresql:// URL"
        return OmopExport(location, schema, {}, [f"data.omop: {location} is not {expected}"])
    files, errors = list_files(location, should_skip_unpacking=lambda name: False)
    files_by_table = defaultdict(list)
    unrecognised_files = []
    # A table may be stored twice, such as in CSV and in Parquet. The files of one copy share a
    # `file_key`, so keep one file per key to detect that.
    copies: dict[str, dict[object, SourceFile]] = defaultdict(dict)
    for file in files:
        relative_path = Path(file.get_relative_path(location).as_posix().lower())
        if file_key := _classify_file(relative_path):
            table_name = file_key[0]
            files_by_table[table_name].append(file)
            copies[table_name].setdefault(file_key, file)
        else:
            unrecognised_files.append(file)
    errors += [
        f"The table {table} is in both {' and '.join(map(str, list(table_copies.values())[:2]))}; "
        "keep one"
        for table, table_copies in copies.items()
        if len(table_copies) > 1
    ]
    errors += [
        f"{file} appears to contain the table {table}, but would not be read; save it as "
        f"{table}.csv or {table}.parquet, or as a numbered part, or move it out of the export"
        for file in unrecognised_files
        # Vocabulary downloads include extra files, such as CONCEPT_CPT4.csv.
        if (table := _infer_table(file.name))
        and (table in PERSON_LEVEL_TABLES or table not in files_by_table)
    ]
    errors += [
        f"{location} has no table {table}, as {table}.csv or {table}.parquet"
        for table in REQUIRED_TABLES
        if table not in files_by_table
    ]
    return OmopExport(location, schema, dict(files_by_table), errors)


def _is_duckdb(path: Path) -> bool:
    """Return whether `path` is a file with the DuckDB signature."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        stream.seek(DUCKDB_SIGNATURE_OFFSET)
        return stream.read(len(DUCKDB_SIGNATURE)) == DUCKDB_SIGNATURE


def _classify_file(relative_path: Path) -> tuple[str, Path, str, bool] | None:
    """Return (table, directory, format, is_part) for a data file, or None if unrecognised.

    The table's name comes from the file name (person.csv), or else from an enclosing directory
    (person/0001.csv). `is_part` is true if the table may be split over several files.
    """
    file_match = DATA_FILE_PATTERN.fullmatch(relative_path.name)
    is_metadata_file = relative_path.name.startswith("_")
    if not file_match or is_metadata_file:
        return None
    name_match = TABLE_NAME_PATTERN.fullmatch(file_match["stem"])
    if name_match and name_match["table"] in FIELDS_BY_TABLE:
        return (
            name_match["table"],
            relative_path.parent,
            file_match["format"],
            bool(name_match["part"]),
        )
    for directory in relative_path.parents:
        table = directory.name.removesuffix(".parquet").removesuffix(".csv")
        if table in FIELDS_BY_TABLE:
            return table, directory, file_match["format"], True
    return None


def _infer_table(file_name: str) -> str | None:
    """Return the OMOP table that a non-standard file name appears to refer to, or None."""
    normalized = re.sub(r"[\s-]", "_", file_name)
    candidates = [
        candidate
        for candidate in (*FIELDS_BY_TABLE, *IGNORED_TABLES)
        if re.search(rf"(?<![a-z]){candidate}(?![a-z])", normalized)
    ]
    # Take the longest match, so that concept_class is not mistaken for concept.
    table = max(candidates, key=len, default=None)
    is_auxiliary_file = file_name.endswith((".md", ".sql", ".json", ".pdf", ".html", ".crc"))
    return table if table in FIELDS_BY_TABLE and not is_auxiliary_file else None
