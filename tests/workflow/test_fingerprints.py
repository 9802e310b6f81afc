"""An input file's fingerprint depends on its contents, and is cached for a large unchanged file."""

import hashlib
import os
import shutil
import time
from unittest.mock import Mock

import pytest

from chariot.workflow import fingerprints
from chariot.workflow.fingerprints import fingerprint_files

CONTENT = b"0" * fingerprints.MIN_CACHED_BYTES


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A file large enough to be cached. `hash_file` is wrapped in a mock that counts its calls."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fingerprints, "hash_file", Mock(wraps=fingerprints.hash_file))
    (tmp_path / "input").write_bytes(CONTENT)
    return tmp_path / "input"


@pytest.fixture
def cached_path(path, monkeypatch):
    """The same file, with its digest in the cache."""
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_SECONDS", 0.02)
    time.sleep(0.05)  # a file is cached only if it is older than the timestamp resolution
    fingerprint_files([path])
    return path


def test_an_unchanged_file_is_read_once(cached_path):
    """The fixture has already hashed the file once, so this call must use the cache."""
    assert fingerprint_files([cached_path]) == [hashlib.sha256(CONTENT).hexdigest()]
    assert fingerprints.hash_file.call_count == 1


def test_in_place_edit_is_detected_despite_equal_size_and_modification_time(cached_path):
    original = cached_path.stat()
    edited = CONTENT[:500_000] + b"1" + CONTENT[500_001:]
    cached_path.write_bytes(edited)
    os.utime(cached_path, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert fingerprint_files([cached_path]) == [hashlib.sha256(edited).hexdigest()]


def test_a_copy_has_the_same_fingerprint(cached_path):
    copy = shutil.copyfile(cached_path, cached_path.with_name("copy"))
    assert fingerprint_files([copy]) == fingerprint_files([cached_path])


def test_a_truncated_cache_entry_is_ignored(cached_path):
    (entry,) = fingerprints.CACHE_DIRECTORY.iterdir()
    entry.write_text(entry.read_text()[:-1])
    assert fingerprint_files([cached_path]) == [hashlib.sha256(CONTENT).hexdigest()]


def test_a_file_written_within_the_timestamp_resolution_is_not_cached(path):
    """A second write so soon might leave the timestamps unchanged, making a cached digest stale."""
    fingerprint_files([path])
    assert not fingerprints.CACHE_DIRECTORY.exists()
