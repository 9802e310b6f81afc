"""Tracking of the result files that this package (chariot) wrote, and so may replace or delete.

A complete release lists these owned files in its manifest. An incomplete release lists them in a
marker file, which is written before any file changes, so the list survives an interruption.
"""

import csv
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from chariot.errors import InputError
from chariot.files import INCOMPLETE_MARKER, MANIFEST_FILENAME, get_temporary_path, write_atomically

PROVENANCE_FILE = "provenance.json"
MANIFEST_COLUMNS = ["file", "description", "smallest_count", "suppressed_cells"]
FOREIGN_FILE_DESCRIPTION = "Not written by chariot, and not under its disclosure control."
MARKER_PREFIX = "Do not release this folder. "
MARKER_LIST_HEADING = "\nFiles that chariot will replace:\n"


def read_manifest(directory: Path) -> dict[str, str]:
    """Map each file in the manifest to its description; empty if there is no chariot manifest."""
    lines = _read_text(directory / MANIFEST_FILENAME).splitlines()
    if not lines or not lines[0].replace('"', "").startswith(",".join(MANIFEST_COLUMNS)):
        return {}
    return {row["file"]: row["description"] for row in csv.DictReader(lines)}


def read_marker(directory: Path) -> str:
    """Return the text of the marker file that flags the results in `directory` as incomplete.

    Returns "" if there is no such file, or if chariot did not write it.
    """
    text = _read_text(directory / INCOMPLETE_MARKER)
    return text if text.startswith(MARKER_PREFIX) else ""


def read_provenance(directory: Path) -> Any:
    """Return the parsed provenance.json in `directory`, or None if chariot did not write one."""
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads(_read_text(directory / PROVENANCE_FILE))
        if record["versions"]["chariot"] and record["configuration"]:
            return record
    return None


def has_manifest_or_marker(directory: Path) -> bool:
    """Return whether `directory` has chariot's list of its output files.

    The list is in the manifest or, while the results are incomplete, in a marker file.
    """
    return bool(read_manifest(directory) or read_marker(directory))


def is_release(directory: Path) -> bool:
    """Return whether `directory` contains results that chariot wrote for publication (a release).

    They are recognised by a list of files, or by provenance.json, the record of the settings used.
    """
    return has_manifest_or_marker(directory) or bool(read_provenance(directory))


def read_owned_files(directory: Path) -> set[str] | None:
    """Return the relative paths of the files that chariot wrote, or None if none are listed.

    They are listed in the manifest or, after an interrupted write, in the marker file that flags
    the results as incomplete. Paths that lead outside `directory` are ignored.
    """
    manifest = read_manifest(directory)
    _, heading, marker_list = read_marker(directory).partition(MARKER_LIST_HEADING)
    if not (manifest or heading):
        return None
    # The manifest also lists the user's own files, marked by `FOREIGN_FILE_DESCRIPTION`.
    manifest_files = [
        name for name, description in manifest.items() if description != FOREIGN_FILE_DESCRIPTION
    ]
    return {
        path.as_posix()
        for path in map(PurePosixPath, [*manifest_files, *marker_list.splitlines()])
        if path.parts and not path.is_absolute() and ".." not in path.parts
    } - {MANIFEST_FILENAME, INCOMPLETE_MARKER}


def check_overwrite(directory: Path, names: Iterable[str], owned_files: Collection[str]) -> None:
    """Raise `InputError` if writing results to `directory` would overwrite a user's file.

    The files to write are `names`, the manifest (a list of the files) and a marker that flags
    incomplete results. `owned_files` are those that chariot wrote earlier, and so may replace.
    """
    # Each reader returns an empty value if the file is absent or chariot did not write it.
    is_written_by_chariot = {
        MANIFEST_FILENAME: bool(read_manifest(directory)),
        INCOMPLETE_MARKER: bool(read_marker(directory)),
    }
    paths = {
        directory / name
        for name in (*names, MANIFEST_FILENAME, INCOMPLETE_MARKER)
        if not is_written_by_chariot.get(name)
    }
    owned_paths = {directory / name for name in owned_files}
    conflicts = {path for path in paths - owned_paths if path.exists()}
    # A file also conflicts if a directory must be created with the same name.
    conflicts |= {path.parent for path in paths if path.parent.is_file()}
    if conflicts:
        raise InputError(
            "the results would overwrite files that chariot has no record of writing; "
            "move or rename " + ", ".join(map(str, sorted(conflicts)))
        )


def mark_incomplete(directory: Path, reason: str, owned_files: Iterable[str]) -> None:
    """Flag the results in `directory` as incomplete, and so not to be published.

    The manifest (the list of result files) is replaced by a marker file. The marker states `reason`
    and lists `owned_files`, the files that chariot wrote or is about to write.
    """
    # Check only that the marker and the manifest are not the user's own files.
    check_overwrite(directory, names=(), owned_files=())
    file_list = "".join(f"{name}\n" for name in sorted(owned_files))
    with write_atomically(directory / INCOMPLETE_MARKER) as temporary_path:
        temporary_path.write_text(
            f"{MARKER_PREFIX}{reason}\n{MARKER_LIST_HEADING}{file_list}", encoding="utf-8"
        )
    (directory / MANIFEST_FILENAME).unlink(missing_ok=True)


def remove_files(directory: Path, names: Collection[str]) -> None:
    """Delete the files in `names`, their temporary copies and any subdirectories left empty."""
    for path in (directory / name for name in names):
        for file in filter(Path.is_file, (path, get_temporary_path(path))):
            file.unlink()
    for parent in {(directory / name).parent for name in names} - {directory}:
        with suppress(OSError):  # `parent` is not empty
            parent.rmdir()


def _read_text(path: Path) -> str:
    """Return the text of a file, or "" if it does not exist. Invalid bytes are replaced."""
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
