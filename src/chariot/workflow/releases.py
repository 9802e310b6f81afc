"""Marking releases (directories of shareable results) that a new workflow run makes out of date."""

import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from chariot.errors import InputError
from chariot.files import INCOMPLETE_MARKER, hash_file
from chariot.pipeline.step import MAIN
from chariot.report.ownership import (
    PROVENANCE_FILE,
    check_overwrite,
    is_release,
    mark_incomplete,
    read_manifest,
    read_provenance,
    remove_files,
)
from chariot.targets import TARGETS, get_report_spec
from chariot.workflow.runs import RunConfigs, get_reported_run, get_target

RELEASE_DIRECTORY = Path("results/release")
WITHDRAWN_DIRECTORY = RELEASE_DIRECTORY.with_name("withdrawn")
STUDY_SECTIONS = (
    *("title", "data", "synthetic", "extraction", "predictors", "by", "imputation", "split"),
    *("model", "validation", "disclosure"),
)
TARGET_SECTIONS = {"lifetime": ("interventions",), "simulation": ("weighting",)}  # besides those


def get_release_directory(target: str) -> Path:
    """Return the directory for the shareable results of the analysis `target`.

    It is `results/release` for the main study, and a subdirectory of that for any other analysis.
    """
    return RELEASE_DIRECTORY if target == "main" else RELEASE_DIRECTORY / target


def list_missing_files(target: str) -> list[str]:
    """Return the result files of the analysis `target` that are in its manifest but not on disk."""
    directory = get_release_directory(target)
    return [name for name in read_manifest(directory) if not (directory / name).exists()]


def list_release_files(target: str, directory: Path | None = None) -> set[str]:
    """Return the files that chariot, not the user, wrote among the analysis `target`'s results.

    `directory` defaults to that analysis's release directory.
    """
    from chariot.report.manifest import list_owned_files

    return list_owned_files(get_report_spec(target), directory or get_release_directory(target))


def invalidate_releases(
    rebuilt_targets: Collection[str],
    is_study_rerun: bool,
    is_cohort_rebuilt: bool,
    runs: RunConfigs,
) -> None:
    """Flag the saved results that the pending workflow jobs will make out of date.

    A release is one analysis's directory of results. Each out-of-date release is marked incomplete.
    It is also moved to `WITHDRAWN_DIRECTORY`, with two exceptions:

    - the analysis is in `rebuilt_targets`, so its release is about to be rewritten;
    - it is the main study, whose model file the other analyses read.

    `is_study_rerun` means that a pending job uses the study's own data, rather than external data.
    `runs` has each analysis's current settings.
    """
    for target in (MAIN, *TARGETS):
        directory = get_release_directory(target)
        if target in rebuilt_targets and is_release(directory):
            reason = "A run has begun to replace it, and has not finished."
            mark_incomplete(directory, reason, list_release_files(target))
        elif (provenance := read_provenance(directory)) and (
            reason := _find_stale_reason(
                target,
                provenance,
                is_model_rebuilt=MAIN in rebuilt_targets,
                is_study_rerun=is_study_rerun,
                is_cohort_rebuilt=is_cohort_rebuilt,
                runs=runs,
            )
        ):
            marker_reason = f"It is out of date: {reason}."
            mark_incomplete(directory, marker_reason, list_release_files(target))
            if target != MAIN:
                directory = _withdraw_release(target, marker_reason)
            remedy = "Run its target again with `chariot run`."
            print(f"{directory} is out of date: {reason}. {remedy}", file=sys.stderr)


def _withdraw_release(target: str, reason: str) -> Path:
    """Move the analysis `target`'s out-of-date results to `WITHDRAWN_DIRECTORY`; return the path.

    Only files that chariot wrote are moved. They replace any results of `target` that were moved
    there earlier, and a marker file gives the `reason` why they should not be used.
    """
    source = get_release_directory(target)
    destination = WITHDRAWN_DIRECTORY / target
    names = list_release_files(target)
    previous_names = list_release_files(target, destination)
    check_overwrite(destination, names, previous_names)
    mark_incomplete(destination, reason, names | previous_names)
    remove_files(destination, previous_names)
    for name in names:
        (destination / name).parent.mkdir(exist_ok=True)
        (source / name).copy(destination / name)
    # `PROVENANCE_FILE` records the settings that show a release to be out of date. Remove it last,
    # so that an interrupted move is repeated next time.
    remove_files(source, names - {PROVENANCE_FILE})
    remove_files(source, [PROVENANCE_FILE, INCOMPLETE_MARKER])
    with suppress(OSError):  # not empty: it contains the user's files
        source.rmdir()
    return destination


def _find_stale_reason(
    target: str,
    provenance: dict[str, Any],
    is_model_rebuilt: bool,
    is_study_rerun: bool,
    is_cohort_rebuilt: bool,
    runs: RunConfigs,
) -> str:
    """Return why the saved results of the analysis `target` are out of date, or "" if they are not.

    `provenance` records the settings and input file hashes that produced those results, and `runs`
    has each analysis's current settings. `is_study_rerun` means that a pending workflow job uses
    the study's own data, rather than external data.
    """
    disclosure = runs["main"].disclosure
    released_config = provenance["configuration"]
    if (
        released_config["disclosure"]["threshold"] < disclosure.threshold
        or released_config["disclosure"]["rounding"] < disclosure.rounding
    ):
        return "disclosure control has since been made stricter"
    model_path = RELEASE_DIRECTORY / "model.json"
    if (
        is_model_rebuilt
        and model_path.exists()
        and hash_file(model_path) in provenance["input_sha256"].values()
    ):
        return "the model that it validated is being replaced"
    if not is_study_rerun or (target in TARGETS and get_target(target).uses_external_data):
        return ""
    if is_cohort_rebuilt:
        return "the cohort is being prepared again"
    try:
        study = runs[get_reported_run(target, runs)]
    except InputError:
        return "its settings no longer suit the study"
    from chariot.disclosure.rare_levels import RareLevels

    # Disclosure control removed rare category levels from the recorded settings. Remove them from
    # the current settings too, so that they do not count as a change.
    current_config = RareLevels.from_provenance(released_config, study).redact_config(
        study.effective_config
    )
    changed_sections = [
        key
        for key in (*STUDY_SECTIONS, *TARGET_SECTIONS.get(target, ()))
        if key in current_config and released_config.get(key) != current_config[key]
    ]
    return f"the settings of {', '.join(changed_sections)} have changed" if changed_sections else ""
