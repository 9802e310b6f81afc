"""Assign the raw files of a CPRD Aurum extract (a delivery) to tables by file name."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from chariot.extract.archives import SourceFile, list_files
from chariot.extract.sources.aurum import sets
from chariot.extract.sources.aurum.layouts import (
    ALL_DIAGNOSES_PATTERN,
    LINKED_TABLES,
    LOOKUP_TABLES,
    PART_NAME_PATTERN,
    PATIENT_LEVEL_TABLES,
    PRIMARY_CARE_TABLES,
)
from chariot.study.extraction import ExtractionConfig

UNSUPPORTED_ARCHIVE_EXTENSIONS = (".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
GOLD_TABLES = {"clinical", "therapy", "additional"}
COMPOSITE_IMD_YEAR = "2019"  # the composite IMD file name has no year

FileNamePatterns = dict[str, tuple[str, str]]


@dataclass(frozen=True)
class AurumDelivery:
    """The files of a CPRD Aurum delivery (the raw data extract), and errors from listing them."""

    directory: Path
    files: dict[str, list[SourceFile]]  # by table
    errors: list[str]
    # Has entries only for files inside the directory of a set.
    set_directories: dict[SourceFile, sets.SetDirectory] = field(default_factory=dict)

    @property
    def parts(self) -> list[tuple[str, SourceFile]]:
        """The (table name, file) pair of each file that has patient-level rows."""
        return [(table, file) for table in PATIENT_LEVEL_TABLES for file in self.files[table]]

    def get_part_name(self, file: SourceFile) -> str:
        """Return the path of `file` within the data directory, as a unique name for the file."""
        # Escape non-ASCII characters, because a file name need not be valid UTF-8.
        return ascii(str(file.get_relative_path(self.directory)))

    def list_part_paths(self, part_names: Collection[str]) -> list[Path]:
        """Return the path of each data file named in `part_names`, or of the zip containing it."""
        return sorted(
            {file.path for _, file in self.parts if self.get_part_name(file) in part_names}
        )

    @property
    def lookup_files(self) -> list[Path]:
        """The paths of the files without patient rows: practices, regions and code dictionaries."""
        return sorted(
            {file.path for table in ("practice", *LOOKUP_TABLES) for file in self.files[table]}
        )

    def group_into_batches(self, batch_size: int) -> dict[str, list[str]]:
        """Group the data files into batches of up to `batch_size`, one per Parquet conversion job.

        Return the file names by batch name. A file's batch depends only on its own name and
        directory, so adding or removing a file does not make the workflow redo other batches.
        """
        batches = defaultdict(list)
        for table, file in self.parts:
            # Primary care files are named <series>_extract_<table>_<number>. The others are linked
            # data, such as hospital records.
            if part_match := PART_NAME_PATTERN.match(file.name):
                kind = table
                series = part_match["series"]
                part_index = max(int(part_match["number"]) - 1, 0)
            else:
                kind = "linked"
                series = ""
                part_index = list(LINKED_TABLES).index(table)
            directory_names = [
                name
                for name in file.get_relative_path(self.directory).parts[:-1]
                if not PART_NAME_PATTERN.match(name.lower())
            ]
            # The digest separates files with different directories or name prefixes (`series`).
            digest = hashlib.sha256(ascii([*directory_names, series]).encode()).hexdigest()[:8]
            batches[f"{kind}_{digest}_{part_index // batch_size}"].append(self.get_part_name(file))
        return dict(batches)


def find_delivery(directory: Path, config: ExtractionConfig) -> AurumDelivery:
    """List the raw CPRD Aurum files in `directory` by table, and check that none is missing.

    Errors are collected in the result, not raised. `LINKED_TABLES` are the hospital, death and
    deprivation data.
    """
    files_by_table: dict[str, list[SourceFile]] = defaultdict(list)
    if not directory.is_dir():
        return AurumDelivery(
            directory, files_by_table, [f"data.delivery: {directory} is not a directory"]
        )
    # Primary care tables come in numbered files (parts). A nested zip of a part need not be opened.
    files, errors = list_files(
        directory, should_skip_unpacking=lambda name: bool(PART_NAME_PATTERN.match(name))
    )
    linked_patterns = LINKED_TABLES | (
        {"hospital": ALL_DIAGNOSES_PATTERN} if config.hospital_diagnoses == "any" else {}
    )
    for file in files:
        table = _detect_table(file.name, linked_patterns)
        if table and file.name.endswith((".txt", ".zip")):
            files_by_table[table].append(file)
    readable_stems = {
        _normalize_stem(file.name)
        for table_files in files_by_table.values()
        for file in table_files
    }
    # None stands for an unrecognised file name, which could contain any table.
    relevant_tables = {None, *PRIMARY_CARE_TABLES, *LINKED_TABLES, *LOOKUP_TABLES}
    # An unsupported archive is an error only if it may be needed and has no readable copy.
    errors += [
        f"{file}: only text and zip files can be read; replace it with its unpacked contents"
        for file in files
        if file.name.endswith(UNSUPPORTED_ARCHIVE_EXTENSIONS)
        and _detect_table(file.name, linked_patterns) in relevant_tables
        and _normalize_stem(file.name) not in readable_stems
    ]
    if not config.linkage:
        files_by_table.update({table: [] for table in LINKED_TABLES})
    files_by_table["deprivation"] = _select_latest_imd_files(files_by_table["deprivation"])
    # CPRD splits a large extract into "sets" of patients, each of which needs every table.
    set_directories = (
        {} if config.known_complete else sets.find_set_directories(directory, files_by_table)
    )
    errors += _list_missing_file_errors(directory, files_by_table, config, linked_patterns)
    errors += sets.list_missing_part_errors(files_by_table, set_directories)
    errors += sets.list_named_set_errors(files_by_table)
    errors += sets.list_set_directory_errors(files_by_table, set_directories)
    return AurumDelivery(directory, files_by_table, errors, set_directories)


def _normalize_stem(name: str) -> str:
    """Strip a numeric prefix and all extensions: `435910.name.txt.zip` becomes `name`."""
    return re.sub(r"^\d+\.|(\.[a-z0-9]{2,3})+$", "", name)


def _detect_table(name: str, linked_patterns: FileNamePatterns) -> str | None:
    """Return the table that a lower-case file name belongs to, or None if it is unrecognised.

    `linked_patterns` gives (name pattern, example name) for each table of linked data, such as
    hospital records. Linked files for CPRD GOLD, a different database, are ignored.
    """
    if part_match := PART_NAME_PATTERN.match(name):
        return part_match["table"]
    stem = _normalize_stem(name)
    if "gold" in stem.split("_") and "aurum" not in stem:
        return None
    if "_extract_" in stem:  # a primary care file, so neither linked data nor a lookup table
        return None
    for table, (pattern, _) in (linked_patterns | LOOKUP_TABLES).items():
        if re.search(rf"(^|_){pattern}(?![a-z])", stem):  # match whole words only
            return table
    return None


def _select_latest_imd_files(files: list[SourceFile]) -> list[SourceFile]:
    """Return the Index of Multiple Deprivation (IMD) files of the latest year.

    The year is read from the file name. If the name has none, it is `COMPOSITE_IMD_YEAR`.
    """
    year_matches = (re.search(r"patient_(?:imd_?)?(20\d\d)", file.name) for file in files)
    years = [year[1] if year else COMPOSITE_IMD_YEAR for year in year_matches]
    return [file for file, year in zip(files, years, strict=True) if year == max(years)]


def _list_missing_file_errors(
    directory: Path,
    files_by_table: dict[str, list[SourceFile]],
    config: ExtractionConfig,
    linked_patterns: FileNamePatterns,
) -> list[str]:
    """Return an error for each table that `config` requires but that has no file.

    `linked_patterns` gives (name pattern, example name) for each table of linked data, such as
    hospital records.
    """
    if not files_by_table["observation"] and (
        gold_files := [file for table in GOLD_TABLES for file in files_by_table[table]]
    ):
        return [f"{min(gold_files)} is from CPRD GOLD; only CPRD Aurum can be read"]
    variable_kinds = {variable.kind for variable in config.all_variables}
    example_by_required_table = {
        table: f"*_Extract_{table.title()}_001.txt" for table in PRIMARY_CARE_TABLES
    }
    if config.linkage:
        example_by_required_table |= {
            table: example for table, (_, example) in linked_patterns.items()
        }
        # These two linked tables are needed only if a variable of the given kind is extracted.
        for table, kind in [("deprivation", "deprivation"), ("hospital_patient", "ethnicity")]:
            if kind not in variable_kinds:
                del example_by_required_table[table]
    errors = [
        f"{directory} has no {table.replace('_', ' ')} file, named like {example}"
        for table, example in example_by_required_table.items()
        if not files_by_table[table]
    ]
    if "region" in variable_kinds and not files_by_table["region"] and not config.regions:
        errors.append(
            f"{directory} has no Region.txt, and region numbers differ between releases: add the "
            "file, or set extraction.regions to older (9 is London) or newer (7 is London)"
        )
    return errors
