"""Writing a release: the directory of results that have passed disclosure control.

A release is built in a staging directory. Its file names are therefore known before the destination
changes, and no user file can be overwritten or mistaken for a released table.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from chariot.analyses import schemas
from chariot.cohort.prepared import PreparedCohort
from chariot.disclosure.control import apply_disclosure_control
from chariot.disclosure.rare_levels import RareLevels
from chariot.errors import InputError
from chariot.files import FINDINGS_FILENAME, INCOMPLETE_MARKER, list_files, write_json
from chariot.models.estimand import define_estimand
from chariot.models.saving import DEVELOPED_MODEL_FILENAME
from chariot.models.study_model import StudyModel
from chariot.report.figure_files import write_figures
from chariot.report.html_report import write_report
from chariot.report.manifest import list_owned_files, write_manifest
from chariot.report.ownership import (
    PROVENANCE_FILE,
    check_overwrite,
    mark_incomplete,
    read_marker,
    remove_files,
)
from chariot.report.release import write_release_tables
from chariot.report.specs import ReportSpec
from chariot.study import StudyConfig
from chariot.tables import ResultTables

INTERRUPTED_WRITE_REASON = "It was being written when the run stopped."
INTERRUPTED_RENDER_REASON = "It was being redrawn when the run stopped."
RENDERED_PREFIXES = ("figures/", "report.html", FINDINGS_FILENAME)


def write_release(
    report_spec: ReportSpec,
    results: ResultTables,
    models: Mapping[str, StudyModel],
    study: StudyConfig,
    groups: Sequence[PreparedCohort],
    provenance: dict[str, Any],
    release_directory: Path,
    processes: int = 1,
    other_releases: Collection[str] = (),
    main_study: StudyConfig | None = None,
) -> None:
    """Apply disclosure control, and write the models, tables, figures and report for publication.

    - `models` is keyed by file name.
    - `groups` are the cohorts analysed, such as women and men.
    - `provenance` records the settings and software versions.
    - `other_releases` names the subdirectories that contain other analyses' results.
    - `main_study` has the main study's settings, if this is an optional analysis.

    Files from an earlier call are replaced, and all other files are left untouched.
    """
    if schemas.ESTIMAND in report_spec.tables:
        results = results | {schemas.ESTIMAND: _tabulate_estimand(results, models, study, groups)}
    models = {
        name: model
        for name, model in models.items()
        if report_spec.is_model_releasable(model, study)
    }
    rare_levels = RareLevels.from_groups(groups, study)
    results, models = apply_disclosure_control(
        results, models, groups, study, rare_levels, main_study
    )
    provenance = rare_levels.redact_config(provenance)
    with TemporaryDirectory() as temporary_name:
        staging_directory = Path(temporary_name)
        write_release_tables(report_spec, results, study, staging_directory / "tables")
        for model_name, model in models.items():
            model.save(staging_directory / model_name)
        write_json(provenance, staging_directory / PROVENANCE_FILE)
        _render_outputs(report_spec, staging_directory, processes)
        _install_release(
            report_spec,
            staging_directory,
            release_directory,
            reason=INTERRUPTED_WRITE_REASON,
            retained_files=set(),
            other_releases=other_releases,
        )


def _tabulate_estimand(
    results: ResultTables,
    models: Mapping[str, StudyModel],
    study: StudyConfig,
    groups: Sequence[PreparedCohort],
) -> pd.DataFrame:
    """Return one row with the estimand of the model that `results` describe.

    That is the model that was validated externally, the one that was developed, or else the one
    that the settings of `study` define.
    """
    if schemas.ESTIMAND in results:  # it has one identical row per patient group
        return results[schemas.ESTIMAND][:1]
    model = models.get(DEVELOPED_MODEL_FILENAME)
    return pd.DataFrame([(model.estimand if model else define_estimand(study, groups)).to_record()])


def rerender_release(
    release_directory: Path,
    get_report_spec: Callable[[str], ReportSpec],
    analysis_names: Collection[str],
    processes: int,
) -> None:
    """Regenerate the figures and reports from the saved CSV tables, without patient data.

    Each optional analysis in `analysis_names` has a subdirectory of `release_directory`. The main
    study has the name "", because its files are in `release_directory` itself.
    """
    # For each analysis, the files to draw from. These are all but the figures and reports.
    source_files = {}
    for analysis_name in ("", *analysis_names):
        if (release_directory / analysis_name / "tables").is_dir():
            # The files that this package wrote. If its list of them is missing, `adopt_tables`
            # recognises the CSV tables by their names.
            written_files = list_owned_files(
                get_report_spec(analysis_name), release_directory / analysis_name, adopt_tables=True
            )
            if any(name.startswith("tables/") for name in written_files):
                source_files[analysis_name] = {
                    name for name in written_files if not name.startswith(RENDERED_PREFIXES)
                }
    if not source_files:
        raise InputError(
            f"cannot redraw the report: {release_directory / 'tables'} has no released tables; "
            "run the study first"
        )
    for directory in (release_directory / analysis_name for analysis_name in source_files):
        # A marker file flags an interrupted write. The tables may then be incomplete, unless it was
        # this function that was interrupted.
        if (marker := read_marker(directory)) and INTERRUPTED_RENDER_REASON not in marker:
            raise InputError(
                f"the release is marked as incomplete by {directory / INCOMPLETE_MARKER}; "
                "rerun the analysis that writes that directory"
            )
    for analysis_name, file_names in source_files.items():
        report_spec = get_report_spec(analysis_name)
        directory = release_directory / analysis_name
        with TemporaryDirectory() as temporary_name:
            staging_directory = Path(temporary_name)
            _copy_files(file_names, directory, staging_directory)
            _render_outputs(report_spec, staging_directory, processes)
            _install_release(
                report_spec,
                staging_directory,
                directory,
                reason=INTERRUPTED_RENDER_REASON,
                retained_files=file_names,
                other_releases=analysis_names,
            )


def _render_outputs(report_spec: ReportSpec, directory: Path, processes: int) -> None:
    """Write the figures and, if provenance.json exists, the report."""
    write_figures(report_spec, directory, processes)
    if (directory / PROVENANCE_FILE).exists():
        write_report(report_spec, directory)


def _install_release(
    report_spec: ReportSpec,
    staging_directory: Path,
    directory: Path,
    reason: str,
    retained_files: set[str],
    other_releases: Collection[str],
) -> None:
    """Replace the files that this package wrote in `directory` with those in `staging_directory`.

    `retained_files` are left in place. Until the replacement is complete, a marker file flags
    `directory` as incomplete and states `reason`. `other_releases` names the subdirectories that
    contain other analyses' results.
    """
    old_files = list_owned_files(report_spec, directory) | retained_files
    new_files = list_files(staging_directory)
    check_overwrite(directory, new_files, old_files)
    mark_incomplete(directory, reason, old_files | new_files)
    remove_files(directory, old_files - retained_files)
    _copy_files(new_files - retained_files, staging_directory, directory)
    write_manifest(report_spec, staging_directory, directory, other_releases)
    (directory / INCOMPLETE_MARKER).unlink()


def _copy_files(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, destination / name)
