"""Detect missing files in a CPRD extract that is split into groups of patients, called sets.

A set is either named in its files (`study_set2_Extract_...`), or is a directory or zip whose files
have the same names as those of another.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations, zip_longest
from pathlib import Path

from chariot.errors import InputError
from chariot.extract.archives import SourceFile
from chariot.extract.sources.aurum.layouts import (
    LINKED_TABLES,
    PART_NAME_PATTERN,
    PRIMARY_CARE_TABLES,
)

FILE_SET_PATTERN = re.compile(r"(?:^|_)(set|c)_?(\d+)$")
DIRECTORY_SET_PATTERN = re.compile(r"(?<![a-z])(?:aurum|set)[ _-]?(\d{1,3})(?![_-]?\d)")
DIRECTORY_TABLE_PATTERN = re.compile(r"(patient|practice|observation|drug[ _-]?issue)s?|\.zip$")
REQUIRED_SET_TABLES = ("patient", "observation", "drugissue")
COMPARISON_ROW_COUNT = 100
COMPARISON_BYTE_COUNT = 2**17

# Identifies a directory among its siblings: its set number, or else its name.
DirectoryKey = int | str
FilesByTable = dict[str, list[SourceFile]]


@dataclass(frozen=True)
class SetDirectory:
    """The directory of a set. Directories with equal `directory_keys` belong to the same set."""

    directory_keys: tuple[DirectoryKey, ...]
    path: Path


def find_set_directories(
    root_directory: Path, files_by_table: FilesByTable
) -> dict[SourceFile, SetDirectory]:
    """Map each file that is inside the directory of a set to that directory.

    CPRD splits a large extract into sets of patients, whose files may have identical names and
    differ only in directory. Each directory is identified by a key: its set number, or its name.
    """
    parents_by_file = {
        file: _index_parent_directories(root_directory, file)
        for table in (*PRIMARY_CARE_TABLES, *LINKED_TABLES)
        for file in files_by_table[table]
    }
    set_keys = _find_set_keys(
        files_by_table, {file: tuple(parents) for file, parents in parents_by_file.items()}
    )
    set_directories = {}
    for file, parents in parents_by_file.items():
        if keys := tuple(key for key in parents if key in set_keys):
            set_directories[file] = SetDirectory(keys, parents[keys[-1]])
    return set_directories


def _index_parent_directories(root_directory: Path, file: SourceFile) -> dict[DirectoryKey, Path]:
    """Return the directories and zips that enclose `file`, outermost first, by identifying key.

    The key is the number in a name such as "set2", or else the lower-case name. Directories named
    only after a table or a data file are skipped, since they do not identify a set of patients.
    """
    parents: dict[DirectoryKey, Path] = {}
    for parent in reversed(file.get_relative_path(root_directory).parents):
        name = DIRECTORY_TABLE_PATTERN.sub("", parent.name.lower()).strip(" _-")
        if name and not PART_NAME_PATTERN.match(parent.name.lower()):
            set_match = DIRECTORY_SET_PATTERN.search(name)
            parents.setdefault(int(set_match[1]) if set_match else name, root_directory / parent)
    return parents


def _find_set_keys(
    files_by_table: FilesByTable, key_paths: dict[SourceFile, tuple[DirectoryKey, ...]]
) -> set[DirectoryKey]:
    """Return the keys of the directories that each contain one set of patients.

    `key_paths` gives the keys of each file's enclosing directories. A key is the number in a name
    such as "set2", or else the name.

    Two files with the same name are either in different sets, or are copies of one file. Find the
    two directories at which their paths diverge. These directories are sets if both are numbered,
    or if the files' first rows differ. An unnumbered directory with a copy is never a set.
    """
    files_by_name: dict[str, dict[tuple[DirectoryKey, ...], SourceFile]] = defaultdict(dict)
    for table in (*REQUIRED_SET_TABLES, *LINKED_TABLES):
        for file in files_by_table[table]:
            part_match = PART_NAME_PATTERN.match(file.name)
            # A table may be split into files named <series>_extract_<table>_<number>.
            name = f"{part_match['series']} {table} {part_match['number']}" if part_match else table
            files_by_name[name][key_paths[file]] = file
    set_keys: set[DirectoryKey] = set()
    copy_keys: set[DirectoryKey] = set()
    compared_pairs = set()
    for name, file_by_key_path in files_by_name.items():
        for left, right in combinations(file_by_key_path, 2):
            first_difference = next(pair for pair in zip_longest(left, right) if pair[0] != pair[1])
            keys = {key for key in first_difference if key is not None}
            if all(isinstance(key, int) for key in first_difference):
                set_keys |= keys
            elif (left, right) not in compared_pairs:
                compared_pairs.add((left, right))
                if _read_first_rows(file_by_key_path[left]) != _read_first_rows(
                    file_by_key_path[right]
                ):
                    set_keys |= keys
                # Linked data, such as hospital records, may be identical in different sets.
                elif name not in LINKED_TABLES:
                    copy_keys |= keys - (set(left) & set(right))
    return {key for key in set_keys if isinstance(key, int) or key not in copy_keys}


def _read_first_rows(file: SourceFile) -> list[bytes]:
    """Return the first data lines of `file` for comparison, or [] if it is unreadable."""
    try:
        with file.open() as stream:
            lines = stream.read(COMPARISON_BYTE_COUNT).splitlines()
            return lines[1 : 1 + COMPARISON_ROW_COUNT]  # skip the header
    except InputError, OSError:
        return []  # the error is reported when the file is parsed


def list_missing_part_errors(
    files_by_table: FilesByTable, set_directories: dict[SourceFile, SetDirectory]
) -> list[str]:
    """Return an error for each table whose numbered files (parts) have a gap in their numbers.

    Numbering restarts at 1 in each set of patients, which is identified by its directory and by the
    prefix of its file names (`series`).
    """
    part_numbers = defaultdict(set)
    directories = {}
    for table in PRIMARY_CARE_TABLES:
        for file in files_by_table[table]:
            if part_match := PART_NAME_PATTERN.match(file.name):
                set_directory = set_directories.get(file)
                set_id = set_directory.directory_keys if set_directory else None
                file_stem = f"{part_match['series']}_extract_{table}"
                part_numbers[set_id, file_stem].add(int(part_match["number"]))
                directories[set_id, file_stem] = (
                    set_directory.path if set_directory else file.path.parent
                )
    return [
        f"{directories[set_id, file_stem]}: {file_stem}: part {missing_number:03d} of "
        f"{max(present_numbers):03d} is missing"
        for (set_id, file_stem), present_numbers in part_numbers.items()
        if (missing_number := _find_first_gap(present_numbers))
    ]


def list_named_set_errors(files_by_table: FilesByTable) -> list[str]:
    """Return errors for the sets of patients that are named in files, as in `study_set2_...`.

    It is an error if a set lacks a required table that others have, or a set number is skipped.
    """
    tables_by_set = defaultdict(set)
    for table in REQUIRED_SET_TABLES:
        for part_match in filter(
            None, (PART_NAME_PATTERN.match(file.name) for file in files_by_table[table])
        ):
            # `series` is the start of the file name, such as "study_set2" or "study_c2".
            if set_match := FILE_SET_PATTERN.search(part_match["series"]):
                prefix, number_text = set_match.groups()  # such as ("set", "2") or ("c", "2")
                tables_by_set[prefix, int(number_text)].add(table)
    errors = [
        f"{prefix}{number} has no {table} file"
        for (prefix, number), present_tables in sorted(tables_by_set.items())
        for table in REQUIRED_SET_TABLES
        if files_by_table[table] and table not in present_tables
    ]
    # One set alone may be a complete extract, whatever its number. Numbers with the prefix "c" are
    # not checked for gaps, because a name such as C19 need not denote a set.
    set_numbers = {number for prefix, number in tables_by_set if prefix == "set"}
    if len(set_numbers) > 1 and (missing_number := _find_first_gap(set_numbers)):
        errors.append(f"set{missing_number} is missing, though there is a set{max(set_numbers)}")
    return errors


def list_set_directory_errors(
    files_by_table: FilesByTable, set_directories: dict[SourceFile, SetDirectory]
) -> list[str]:
    """Return errors for missing files when each set of patients has its own directory.

    Two sets that have any table in common should have all the same tables. A table is exempt if it
    has a file outside the set directories, since that file may cover every set. A skipped set
    number is also an error.
    """
    table_paths_by_set: dict[tuple[DirectoryKey, ...], dict[str, Path]] = defaultdict(dict)
    for table in (*PRIMARY_CARE_TABLES, *LINKED_TABLES):
        for set_directory in filter(None, map(set_directories.get, files_by_table[table])):
            table_paths_by_set[set_directory.directory_keys][table] = set_directory.path
    per_set_tables = [
        table
        for table, files in files_by_table.items()
        if all(file in set_directories for file in files)
    ]
    linked_directories = {
        set_directories[file].path if file in set_directories else None
        for table in LINKED_TABLES
        for file in files_by_table[table]
    }
    if len(linked_directories) == 1 and linked_directories <= {
        table_paths.get("patient") for table_paths in table_paths_by_set.values()
    }:
        # If all the linked data (hospital, death, deprivation) are in the directory of one set,
        # they may cover every set, so the other sets need none.
        per_set_tables = [table for table in per_set_tables if table not in LINKED_TABLES]
    errors = []
    for table_paths in table_paths_by_set.values():
        similar_sets = [
            other for other in table_paths_by_set.values() if other.keys() & table_paths.keys()
        ]
        for table in per_set_tables:
            if table not in table_paths and (
                other_paths := [other[table] for other in similar_sets if table in other]
            ):
                # Report the set's directory for the same kind of data (linked or primary care).
                related_paths = [
                    path
                    for name, path in table_paths.items()
                    if (name in LINKED_TABLES) == (table in LINKED_TABLES)
                ]
                reported_path = [*related_paths, *table_paths.values()][0]
                errors.append(
                    f"{reported_path} has no "
                    f"{table.replace('_', ' ')} file, though {other_paths[0]} has one. Put a file "
                    "that covers all sets outside the set directories"
                )
    path_by_set_number = {
        key: set_directory.path
        for set_directory in set_directories.values()
        for key in set_directory.directory_keys
        if isinstance(key, int)
    }
    if len(path_by_set_number) > 1 and (missing_number := _find_first_gap(set(path_by_set_number))):
        last_number = max(path_by_set_number)
        # Derive the missing directory's name from the last one's, as "Set_02" from "Set_03".
        name = re.sub(
            rf"(?i)((?:aurum|set)[ _-]?0*){last_number}",
            rf"\g<1>{missing_number}",
            path_by_set_number[last_number].name,
        )
        errors.append(f"{name} is missing, though there is {path_by_set_number[last_number]}")
    return errors


def _find_first_gap(numbers: set[int]) -> int | None:
    """Return the smallest missing positive integer below `max(numbers)`, or None."""
    gap = min(set(range(1, len(numbers) + 2)) - numbers)
    return gap if gap < max(numbers) else None
