"""Paths of packaged resources, and helpers for writing and hashing files."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parent

# The Snakefile, workflow/, config/ and codelists/: inside a wheel, or at the root of a checkout.
RESOURCE_DIRECTORY = (
    PACKAGE_DIRECTORY / "shipped"
    if (PACKAGE_DIRECTORY / "shipped").is_dir()
    else PACKAGE_DIRECTORY.parents[1]
)

# Written beside all synthetic data, so that results from those data are labelled as synthetic.
SYNTHETIC_MARKER = "SYNTHETIC.md"
# A release directory contains either its file list or a marker that says why it is incomplete.
MANIFEST_FILENAME, INCOMPLETE_MARKER = "manifest.csv", "INCOMPLETE.txt"
FINDINGS_FILENAME = "findings.txt"  # the report's summary, as plain text
REPLACE_RESULTS_ENV_VAR = "CHARIOT_REPLACE"  # set by `chariot run --replace`


def get_temporary_path(path: Path) -> Path:
    """Return the hidden sibling path at which a file is written before it is renamed to `path`."""
    return path.with_name(f".partial.{path.name}")


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success, and deleted on failure."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(record: Any, path: Path) -> None:
    """Write `record` to `path` as indented UTF-8 JSON, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", "utf-8")


def hash_file(path: Path) -> str:
    """Return the file's SHA-256 digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_files(directory: Path) -> set[str]:
    """Return the relative path of every file under `directory`."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix() for path in paths}
