"""A record of how results were produced: software versions, settings, seeds and input hashes."""

import hashlib
import json
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from chariot.files import PACKAGE_DIRECTORY, hash_file, write_json
from chariot.study import StudyConfig
from chariot.study.base import FrozenModel, redact_paths
from chariot.study.external import ExternalConfig

MIN_RELEASED_DIGEST_BYTES = 10**6
DIGEST_WITHHELD = "(withheld)"


def save_digests(
    inputs: Mapping[str, str | Path],
    path: Path,
    compute_digests: Callable[[Iterable[Path]], list[str]],
) -> None:
    """Write each input file's path, size and SHA-256 digest to the JSON file `path`.

    Entries are keyed by input name, such as `patients`. The files of an input directory are keyed
    `name/1`, `name/2` and so on, because keys are published and file names may be confidential.
    """
    files = {
        input_name: Path(input_path)
        for input_name, input_path in inputs.items()
        if Path(input_path).is_file()
    }
    for input_name, input_path in inputs.items():
        directory_files = [
            f for f in sorted(Path(input_path).rglob("*")) if f.is_file() and f.name[0] != "."
        ]
        files |= {
            f"{input_name}/{number}": file for number, file in enumerate(directory_files, start=1)
        }
    entries = {
        input_name: {"file": str(file), "bytes": file.stat().st_size, "sha256": digest}
        for (input_name, file), digest in zip(
            files.items(), compute_digests(files.values()), strict=True
        )
    }
    write_json(entries, path)


def redact_digest(digest: str, table: str, byte_count: int) -> str:
    """Return `digest`, or a placeholder if the input is small enough to recover by brute force.

    An attacker could hash guesses at a small file's contents to learn its patient ids. This is
    infeasible for the `patients` table, which has the whole cohort.
    """
    is_guessable = table != "patients" and byte_count < MIN_RELEASED_DIGEST_BYTES
    return DIGEST_WITHHELD if is_guessable else digest


def load_digests(
    paths: Iterable[str | Path], analysis_config: FrozenModel | None
) -> dict[str, str]:
    """Return the SHA-256 digest of each input file, from the JSON files written by `save_digests`.

    A small file's digest is redacted, because its contents could be recovered by brute force. For
    an external validation, the digest of the model file is added.
    """
    digests = {
        input_name: redact_digest(entry["sha256"], input_name, entry["bytes"])
        for path in paths
        for input_name, entry in json.loads(Path(path).read_bytes()).items()
    }
    model = analysis_config.model_file if isinstance(analysis_config, ExternalConfig) else None
    return digests | ({"model": hash_file(model)} if model else {})


def build_provenance(
    study: StudyConfig,
    input_digests: dict[str, str],
    target_configs: Mapping[str, FrozenModel] | None = None,
) -> dict[str, Any]:
    """Build the contents of provenance.json: versions, seeds, input digests and configuration.

    `target_configs` maps the name of each companion analysis, such as external validation, to its
    settings. These are added to the study's configuration, with file paths redacted.
    """
    companion_settings = {
        name: config.model_dump() for name, config in (target_configs or {}).items()
    }
    configuration = study.effective_config | redact_paths(companion_settings)
    source_files = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    # Take the package name from each requirement, such as "numpy" from "numpy>=2". Skip optional
    # dependencies, whose requirements have an "extra" marker.
    dependencies = [
        re.split(r"[^\w-]", requirement)[0]
        for requirement in metadata.requires("chariot") or []
        if "extra" not in requirement
    ]
    return {
        "data": study.data.title,
        "synthetic": study.data.is_synthetic,
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ["chariot", *dependencies]},
        },
        "source_sha256": hashlib.sha256(
            b"".join(file.read_bytes() for file in source_files)
        ).hexdigest(),
        "seeds": dict(_iter_seeds(configuration)),
        "input_sha256": input_digests,
        "configuration": configuration,
    }


def _iter_seeds(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield the dotted path and value of every `seed` key in a nested configuration."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _iter_seeds(value, f"{prefix}{key}.")
        elif key == "seed":
            yield prefix + key, value
