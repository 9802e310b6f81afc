"""Detection of a user's files in a generated directory, before the directory is replaced."""

import re
from pathlib import Path

from chariot.errors import InputError
from chariot.files import list_files

INVENTORY_FILENAME = ".chariot_files"
METADATA_FILES = {INVENTORY_FILENAME, ".snakemake_timestamp", ".DS_Store"}
MAX_LISTED_FILES = 5
TEMPORARY_PREFIX = re.compile(r"(?<![^/])\.partial\.")  # from `get_temporary_path`


def write_inventory(directory: Path) -> None:
    """Write the inventory: a hidden file that lists the files chariot generated in `directory`.

    `check_replaceable` uses it later to detect files that a user has added.
    """
    names = sorted(list_files(directory) - METADATA_FILES)
    (directory / INVENTORY_FILENAME).write_text(
        "".join(f"{name}\n" for name in names), encoding="utf-8"
    )


def check_replaceable(directory: Path, generated_pattern: str) -> None:
    """Raise if `directory` has files that chariot did not write, which replacing it would delete.

    - If there is an inventory file, it lists the files that chariot wrote.
    - Otherwise, as after an interrupted job, chariot's files are those whose relative path matches
      `generated_pattern`, ignoring the prefix of a temporary file.
    """
    names = {name for name in list_files(directory) if Path(name).name not in METADATA_FILES}
    if (directory / INVENTORY_FILENAME).exists():
        user_files = names - set(
            (directory / INVENTORY_FILENAME).read_text(encoding="utf-8").splitlines()
        )
    else:
        user_files = {
            name
            for name in names
            if not re.fullmatch(generated_pattern, TEMPORARY_PREFIX.sub("", name))
        }
    if user_files:
        raise InputError(
            f"{directory} would be replaced, but has files that chariot did not write; move "
            + ", ".join(sorted(user_files)[:MAX_LISTED_FILES])
            + (
                f" and {len(user_files) - MAX_LISTED_FILES} more"
                if len(user_files) > MAX_LISTED_FILES
                else ""
            )
        )
