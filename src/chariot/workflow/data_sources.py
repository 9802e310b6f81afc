"""Protection of results against being overwritten by a run on a different data source."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from chariot.errors import InputError
from chariot.files import REPLACE_RESULTS_ENV_VAR, write_json
from chariot.report.ownership import read_provenance
from chariot.study.base import REDACTED_PATH
from chariot.study.cohort import DataConfig
from chariot.workflow.releases import RELEASE_DIRECTORY, get_release_directory
from chariot.workflow.runs import RunConfigs

# Outside the release directory, because the file contains local paths.
SOURCES_PATH = RELEASE_DIRECTORY.with_name("sources.json")
GENERATOR_SOURCE = "the generator"


def record_data_sources(run_names: Collection[str], runs: RunConfigs) -> None:
    """Check that each named analysis (run) still uses the same data source, and record that source.

    The sources are saved in `SOURCES_PATH`, for the same check next time.
    """
    require_same_sources(run_names, runs)
    write_json(
        _read_recorded_sources()
        | {name: _format_data_source(runs[name].data) for name in run_names},
        SOURCES_PATH,
    )


def require_same_sources(run_names: Collection[str], runs: RunConfigs) -> None:
    """Raise `InputError` if an analysis (run) would overwrite results from a different data source.

    Results from the synthetic data generator are not protected, since their settings reproduce
    them. `chariot run --replace` sets `REPLACE_RESULTS_ENV_VAR`, which turns the check off.
    """
    recorded = _read_recorded_sources()
    for name in sorted(run_names):
        source = _format_data_source(runs[name].data)
        previous_source = recorded.get(name) or _read_released_source(name)
        patient_level_directory = RELEASE_DIRECTORY.parent / "patient_level" / name
        has_results = patient_level_directory.exists() or _read_released_source(name)
        if (
            has_results
            and previous_source not in (None, GENERATOR_SOURCE, source)
            and not os.environ.get(REPLACE_RESULTS_ENV_VAR)
        ):
            raise InputError(
                f"this directory has results from {previous_source}, which this run would replace "
                f"with results from {source}. Pass the original --configfile, use another "
                "directory, or overwrite them with `chariot run --replace`"
            )


def _read_recorded_sources() -> dict[str, str]:
    """Return the data source that each run (analysis) last used, as saved in `SOURCES_PATH`."""
    return json.loads(SOURCES_PATH.read_bytes()) if SOURCES_PATH.exists() else {}


def _format_data_source(data: DataConfig) -> str:
    """Return a label for the data source: a file or directory path, or a database name.

    Synthetic data have neither, and get `GENERATOR_SOURCE`. A path inside the working directory is
    made relative to it.
    """
    if not isinstance(path := data.patients or data.records_location, Path):
        return data.records_name or GENERATOR_SOURCE
    path = path.resolve()
    working_directory = Path.cwd().resolve()
    return str(
        path.relative_to(working_directory) if path.is_relative_to(working_directory) else path
    )


def _read_released_source(name: str) -> str | None:
    """Return the data source recorded with the shareable results of the analysis `name`, or None.

    The caller needs this if the results were copied here without the file `SOURCES_PATH`. In
    shareable results, a local path may be replaced by `REDACTED_PATH`. That is returned as "other
    data".
    """
    provenance = read_provenance(get_release_directory(name))
    return provenance and _format_data_source(
        DataConfig(**provenance["configuration"]["data"])
    ).replace(REDACTED_PATH, "other data")
