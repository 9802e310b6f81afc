"""List and stream the files under a directory, including those in nested zip archives."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO
from zipfile import BadZipFile, ZipFile, ZipInfo

from chariot.errors import InputError

MAX_NESTING_DEPTH = 4
MAX_ARCHIVE_FILES = 100_000
MAX_COMPRESSION_RATIO = 200  # CPRD text files compress about tenfold
RATIO_CHECK_MIN_BYTES = 10**7  # smaller files are exempt from the compression ratio check

# zipfile raises RuntimeError for encryption and for unsupported compression methods.
ARCHIVE_ERRORS = (BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError)


@dataclass(frozen=True, order=True)
class SourceFile:
    """A file on disk, or a member of a zip archive that may itself be nested."""

    path: Path  # on disk
    members: tuple[str, ...] = ()  # member names, from the outermost archive inwards
    size: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return " > ".join([str(self.path), *self.members])

    @property
    def name(self) -> str:
        """The base name, in lower case."""
        return _normalize_basename(self.members[-1] if self.members else self.path.name)

    def get_relative_path(self, directory: Path) -> Path:
        """Return the path relative to `directory`, treating each zip archive as a directory."""
        members = (member.replace("\\", "/").lstrip("/") for member in self.members)
        return self.path.relative_to(directory).joinpath(*members)

    def read_text_size(self) -> int:
        """Return the uncompressed size in bytes. For a zip, this is the size of its text file."""
        with _translate_archive_errors(self), ExitStack() as stack:
            return self._open_stream(stack)[1]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield a binary stream of the text. A zip must contain exactly one .txt file."""
        with _translate_archive_errors(self), ExitStack() as stack:
            yield self._open_stream(stack)[0]

    def _open_stream(self, stack: ExitStack) -> tuple[IO[bytes], int]:
        """Open the file through any enclosing zips, and return (stream, uncompressed bytes).

        If the file is itself a zip, its single .txt member is opened. `stack` closes all handles.
        """
        stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
        for member in self.members:
            archive = stack.enter_context(ZipFile(stream))
            stream = stack.enter_context(archive.open(member))
        if not self.name.endswith(".zip"):
            return stream, self.size
        archive = stack.enter_context(ZipFile(stream))
        text_members = [
            m
            for m in _list_members(self, archive)
            if _normalize_basename(m.filename).endswith(".txt")
        ]
        if len(text_members) != 1:
            raise InputError(f"{self} must contain exactly one text file (.txt); unpack it")
        _check_compression_ratio(self, text_members[0].file_size)
        return stack.enter_context(archive.open(text_members[0])), text_members[0].file_size


def list_files(
    directory: Path, should_skip_unpacking: Callable[[str], bool]
) -> tuple[list[SourceFile], list[str]]:
    """Return the files under `directory`, including zip members, and any error messages.

    Opening a nested zip requires a full pass over it, so a nested zip is listed as a single file if
    `should_skip_unpacking` is true for its name.
    """
    files: list[SourceFile] = []
    errors: list[str] = []
    member_count = uncompressed_bytes = 0

    def collect_members(file: SourceFile, stream: IO[bytes]) -> None:
        """Add the members of the zip `file` to `files`, recursing into nested zips.

        Raise InputError if the nesting depth, file count or compression ratio exceeds its limit.
        """
        nonlocal member_count, uncompressed_bytes
        if len(file.members) >= MAX_NESTING_DEPTH:
            raise InputError(f"{file}: zips are nested over {MAX_NESTING_DEPTH} deep; unpack it")
        with _translate_archive_errors(file), ZipFile(stream) as archive:
            for member in _list_members(file, archive):
                member_count += 1
                if member_count > MAX_ARCHIVE_FILES:
                    raise InputError(
                        f"{directory}: its zip archives contain more than {MAX_ARCHIVE_FILES:,} "
                        "files; unpack them"
                    )
                uncompressed_bytes += member.file_size
                _check_compression_ratio(file, uncompressed_bytes)
                member_file = SourceFile(
                    file.path, (*file.members, member.filename), member.file_size
                )
                if member_file.name.endswith(".zip") and not should_skip_unpacking(
                    member_file.name
                ):
                    with archive.open(member) as member_stream:
                        collect_members(member_file, member_stream)
                else:
                    files.append(member_file)

    for path in _walk_files(directory, errors):
        try:
            file = SourceFile(path, size=path.stat().st_size)
            if file.name.endswith(".zip"):
                uncompressed_bytes = 0
                with path.open("rb") as stream:
                    collect_members(file, stream)
            else:
                files.append(file)
        except (InputError, OSError) as error:
            errors.append(str(error))
    return sorted(files), errors


def _walk_files(directory: Path, errors: list[str]) -> Iterator[Path]:
    """Yield non-hidden files recursively, following symlinks but visiting each directory once.

    The message of any error from listing a directory is appended to `errors`.
    """
    if directory.is_file():
        yield directory
        return
    visited_paths = set()
    for parent, subdirectories, file_names in os.walk(
        directory, onerror=lambda error: errors.append(str(error)), followlinks=True
    ):
        resolved_path = Path(parent).resolve()
        # Assigning to `subdirectories` in place controls which of them `os.walk` enters.
        subdirectories[:] = (
            []
            if resolved_path in visited_paths
            else sorted(f for f in subdirectories if not f.startswith("."))
        )
        if resolved_path not in visited_paths:
            visited_paths.add(resolved_path)
            yield from (
                Path(parent, name) for name in sorted(file_names) if not name.startswith(".")
            )


def _list_members(file: SourceFile, archive: ZipFile) -> list[ZipInfo]:
    """Return the archive's non-hidden files. Raise InputError if two have the same name."""
    members = [
        m
        for m in archive.infolist()
        if not (m.is_dir() or _normalize_basename(m.filename)[:1] == ".")
    ]
    if len({member.filename for member in members}) < len(members):
        raise InputError(f"{file} contains two files with the same name; unpack it")
    return members


def _check_compression_ratio(file: SourceFile, uncompressed_bytes: int) -> None:
    """Raise InputError if `uncompressed_bytes` is large enough to suggest a zip bomb.

    The size is compared with that of the outermost archive on disk, so that nested zips cannot
    multiply the permitted compression ratio.
    """
    if (
        uncompressed_bytes > RATIO_CHECK_MIN_BYTES
        and uncompressed_bytes > MAX_COMPRESSION_RATIO * file.path.stat().st_size
    ):
        raise InputError(
            f"{file} expands over {MAX_COMPRESSION_RATIO} times, far above the usual compression "
            "ratio; if you trust it, unpack it"
        )


def _normalize_basename(name: str) -> str:
    """Return the lower-case last component of a POSIX or Windows path."""
    return PurePosixPath(name.replace("\\", "/")).name.lower()


@contextmanager
def _translate_archive_errors(file: SourceFile) -> Iterator[None]:
    """Convert zip decompression errors to an InputError that names `file`."""
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise InputError(
            f"{file}: the archive is damaged, encrypted or compressed with an unsupported method "
            f"({error}). Unpack it with another program, or download it again"
        ) from None
