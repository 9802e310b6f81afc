"""Digests of input files, so that Snakemake reruns a rule when their contents change.

A delivery can be hundreds of gigabytes, so each digest is cached under the file's size, inode,
modification time and status-change time. No program can set the last, so an edit that restores the
others still misses the cache. A copied file misses it too, but has the same digest and reruns
nothing.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from chariot.files import hash_file

CACHE_DIRECTORY = Path(".snakemake/chariot/fingerprints")
MIN_CACHED_BYTES = 10**6
MIN_ANNOUNCED_BYTES = 10**7
# A second write within the file system's timestamp resolution would leave the cache key unchanged.
TIMESTAMP_RESOLUTION_SECONDS = 2
DIGEST_LENGTH = 64
MAX_THREADS = 4


def fingerprint_files(paths: Iterable[Path]) -> list[str]:
    """Return each file's SHA-256, reading only those that are small or not in the cache."""
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        return list(pool.map(_fingerprint_file, paths))


def _fingerprint_file(path: Path) -> str:
    """Return the SHA-256 of `path`, from the cache if the file is large and unchanged.

    The cache key is the file's size, inode and timestamps. A file that has only just changed is not
    cached, because a second write within the clock's resolution would leave that key unchanged.
    """
    file_stat = path.stat()
    if file_stat.st_size < MIN_CACHED_BYTES:
        return hash_file(path)
    # The device number is omitted, since it differs between a cluster's nodes.
    key = f"{file_stat.st_size} {file_stat.st_ino} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
    cache_path = CACHE_DIRECTORY / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    cached_key, _, digest = (
        cache_path.read_text("ascii") if cache_path.exists() else ""
    ).partition("\n")
    if cached_key == key and len(digest) == DIGEST_LENGTH:  # another job may be writing the entry
        return digest
    if file_stat.st_size >= MIN_ANNOUNCED_BYTES:
        _announce_once()
    is_cacheable = time.time() - file_stat.st_ctime > TIMESTAMP_RESOLUTION_SECONDS
    digest = hash_file(path)
    if is_cacheable:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(f"{key}\n{digest}", "ascii")
    return digest


@cache
def _announce_once() -> None:
    """Tell the user that files are being hashed; `@cache` makes later calls do nothing."""
    print("Computing the digests of new or changed input files.", file=sys.stderr, flush=True)
