"""Checks that run before the workflow's first job.

They are not a rule: as an input it would rerun every dependent rule, and marking it `ancient` would
stop Snakemake from detecting changes to those rules' settings.
"""

import fcntl
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from chariot.directories import check_replaceable
from chariot.errors import InputError, raise_if_errors
from chariot.pipeline.step import MAIN
from chariot.report.ownership import check_overwrite
from chariot.targets import TARGETS, get_report_spec
from chariot.workflow.data_sources import record_data_sources
from chariot.workflow.releases import (
    RELEASE_DIRECTORY,
    get_release_directory,
    invalidate_releases,
    list_release_files,
)
from chariot.workflow.runs import RunConfigs

DATA_READING_RULES = {"scan_delivery", "derive_cohort", "prepare_cohort"}


GENERATED_DATA = Path("data/synthetic")
COHORT_TABLES = r"(patients|changes|visits)\.parquet"
# The paths that jobs write in their output directories, by KIND in results/patient_level/RUN/KIND.
OUTPUT_PATTERNS = {
    "scans": r"[a-z_]+\.\d+\.parquet|seen\.parquet|counts\.json|\.unpacked\w+/.+",
    "shares": rf"{COHORT_TABLES}|tallies\.pickle|\.spill/.+",
    "prepared": rf"[^/]+/{COHORT_TABLES}",
    "imputed": r"chain\d+/(cells_\w+|trace)\.parquet",
    "fitted": r"equation\.json|(hazards|split)\.parquet",
    "model": r"model\.json|models/level(_and_slope)?\.json",
    "recalibrated": r"level(_and_slope)?\.json",
    "causes": r"(equation|outcome|death)\.json",
    "lifetime_model": r"model\.json",
    "equation": r"\w+\.json",
    "outcome_models": r"model\.json|models/\w+\.json",
    "qrisk3": r"inputs\.csv|skipped\.txt",
}


def lock_directory(directory: Path) -> None:
    """Lock `directory` until this process exits; exit if another `chariot run` has the lock.

    Unlike Snakemake's own lock, this one is released if the process is killed.
    """
    descriptor = os.open(directory / "chariot.lock", os.O_CREAT | os.O_WRONLY)  # held until exit
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("Error: another run is using this study directory; wait for it to finish")
    except OSError:  # many cluster file systems do not support flock
        print(
            "This file system has no locks; do not start another run in this directory.",
            file=sys.stderr,
        )


def run_preflight_checks(pending_jobs: Iterable[Any], runs: RunConfigs) -> None:
    """Validate the settings, data and outputs of `pending_jobs`; exit with a message on failure.

    Then mark any existing results that the jobs will make out of date.

    - A run is the main analysis or a variant of it. `runs` has their configurations.
    - A target is an analysis that the user can request, such as "external" (external validation).
    - A release is the directory of one target's final results.
    - The target "all" builds the main analysis's release, which includes the model file.
    """
    jobs = list(pending_jobs)
    rules_by_run: dict[str, set[str]] = {}
    for job in jobs:
        # A rule with no `run` wildcard can name its run in the parameter `of_run`.
        if name := job.wildcards.get("run") or job.params.get("of_run"):
            rules_by_run.setdefault(name, set()).add(job.rule.name)
    release_targets = {job.params.target for job in jobs if job.rule.name.startswith("release")}
    runs_on_study_data = [name for name in rules_by_run if not runs.uses_external_data(name)]
    is_cohort_rebuilt = any(
        job.rule.name == "prepare_cohort"
        and job.wildcards.run in runs_on_study_data
        and Path(job.output[0]).exists()
        for job in jobs
    )
    try:
        _check_runs(rules_by_run, runs)
        model_path = runs["main"].external.model
        if (
            "main" in release_targets
            and "external" in rules_by_run
            and model_path
            and model_path.resolve().parent == RELEASE_DIRECTORY.resolve()
        ):
            raise InputError(
                "this run would replace the model that it validates (external.model); "
                "run `chariot run` first, and then `chariot run external`"
            )
        check_outputs(jobs)
        record_data_sources(rules_by_run, runs)
        invalidate_releases(
            release_targets,
            is_study_rerun=bool(runs_on_study_data),
            is_cohort_rebuilt=is_cohort_rebuilt,
            runs=runs,
        )
    except InputError as error:
        sys.exit(f"Error: {error}")


def _check_runs(rules_by_run: dict[str, set[str]], runs: RunConfigs) -> None:
    """Validate the settings of each pending run (analysis), and its data if a rule will read them.

    `rules_by_run` maps each run's name to its pending Snakemake rules. Errors are raised together.
    """
    from chariot.workflow.checks import check_run

    errors = []
    for name, rules in sorted(rules_by_run.items()):
        result = check_run(runs, name, with_data=bool(rules & DATA_READING_RULES), sample=True)
        errors += result.errors
        for note in result.notes:
            print(note, file=sys.stderr)
    raise_if_errors(list(dict.fromkeys(errors)))


def check_outputs(jobs: Iterable[Any]) -> None:
    """Raise one `InputError` if Snakemake would delete a user's file in the outputs of `jobs`."""
    errors = []
    for job in jobs:
        try:
            _check_job_outputs(job)
        except InputError as error:
            errors.append(str(error))
    raise_if_errors(errors)


def _check_job_outputs(job: Any) -> None:
    """Raise `InputError` if running `job` would delete a file that chariot did not write.

    Snakemake deletes a job's output files and directories before it runs the job.
    """
    paths = [Path(output) for output in job.output]
    if job.rule.name.startswith("release"):  # writes the final report and tables of one analysis
        analysis_name = job.params.target
        check_overwrite(
            get_release_directory(analysis_name),
            names=[path.name for path in paths],
            owned_files=list_release_files(analysis_name),
        )
    for path in filter(Path.exists, paths):
        if path.is_relative_to(GENERATED_DATA):  # must not replace real data with synthetic data
            from chariot.synthetic.output import require_synthetic_directory

            require_synthetic_directory(path if path.is_dir() else path.parent)
        if path.is_dir():
            check_replaceable(path, generated_pattern=build_output_pattern(path))


def build_output_pattern(directory: Path) -> str:
    """Return a regular expression for the relative paths that a job writes in `directory`.

    For a directory that the workflow does not write, the pattern is empty and matches no file.
    """
    if directory.is_relative_to(GENERATED_DATA):  # synthetic raw CPRD files (a "delivery")
        from chariot.synthetic.output import DELIVERY_PATTERN

        return DELIVERY_PATTERN
    match directory.parts:
        case ("results", "patient_level", _analysis, "summaries", *_):
            # Any result table of the main analysis or of a companion analysis (`TARGETS`).
            table_names = (
                table.name for name in (MAIN, *TARGETS) for table in get_report_spec(name).tables
            )
            return rf"({'|'.join(table_names)})\.parquet"
        case ("results", "patient_level", _analysis, stage, *_):
            # A stage with one directory per outcome is numbered, as in equation_0.
            return OUTPUT_PATTERNS.get(re.sub(r"_\d+$", "", stage), "")
    return ""
