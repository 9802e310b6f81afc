"""Tests of rerunning a study and of its release: the directory of results cleared for export."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from chariot.files import list_files
from chariot.stats import jit
from chariot.workflow.preflight import lock_directory

BREAST_CANCER_CONFIG = {
    "title": "Recurrence or death after surgery",
    "by": [],
    "predictors": [
        {"name": "size", "type": "category", "levels": ["<=20", "20-50", ">50"]},
        {"name": "nodes", "type": "number"},
        {"name": "grade3", "type": "flag"},
    ],
    "imputation": {"auxiliary": "", "chains": 1},
    "model": {"formula": "size + rcs(nodes, 5) + grade3", "calendar_time": None},
    "validation": {"years": [5], "subgroups": []},
    "bootstrap": {"samples": 0},
}
NO_JOBS_MESSAGE = "Nothing to be done"  # from Snakemake


def simulate_cohort(seed, size=1500):
    """Simulate the columns of `BREAST_CANCER_CONFIG`, with follow-up censored at 8 years."""
    rng = np.random.default_rng(seed)
    nodes = rng.geometric(0.3, size) - 1
    years = rng.exponential(9 / np.exp(0.1 * nodes))
    return pd.DataFrame(
        {
            "patid": range(size),
            "time": years.clip(max=8),
            "event": 1 * (years < 8),
            "size": rng.choice(["<=20", "20-50", ">50"], size),
            "nodes": nodes,
            "grade3": rng.integers(0, 2, size),
        }
    )


@pytest.fixture(scope="module")
def completed_study(create_study_directory, tmp_path_factory):
    """A developed model and its external validation, on two cohorts that reuse the same ids.

    The attribute `external_data` has the data settings for the second cohort.
    """
    # Another test checks that this distinctive directory name appears nowhere in the results.
    data = tmp_path_factory.mktemp("protocol_22_002333")
    for seed, name in enumerate(["first.csv", "second.csv"]):
        simulate_cohort(seed).to_csv(data / name, index=False)
    directory = create_study_directory(
        **BREAST_CANCER_CONFIG, data={"patients": str(data / "first.csv"), "time_unit": "years"}
    )
    directory.run()
    directory.external_data = {"patients": str(data / "second.csv")}
    directory.run(
        "external", data=directory.external_data, external={"model": "results/release/model.json"}
    )
    return directory


@pytest.fixture
def study_copy(completed_study, create_study_directory):
    """A copy of `completed_study` that a test may modify."""
    directory = create_study_directory(**completed_study.settings)
    shutil.copytree(completed_study.path, directory.path)
    return directory


def find_manifest_mismatches(release):
    """Return the files that are in `release` or in its manifest.csv, but not in both.

    The subdirectory external/ is ignored, because it has its own manifest.
    """
    files = {p.relative_to(release).as_posix() for p in release.rglob("*") if p.is_file()}
    main_files = {name for name in files if not name.startswith("external/")}
    return main_files ^ set(pd.read_csv(release / "manifest.csv").file)


@pytest.mark.long
def test_equal_ids_in_different_cohorts_are_not_overlap(completed_study):
    """The validation cohort reuses the development ids, but all its 1,500 patients count as new."""
    assert completed_study.read_table("overlap", "external").patients.tolist() == [1500]
    # The external validation did not invalidate the main study's outputs.
    assert NO_JOBS_MESSAGE in completed_study.run().stderr


@pytest.mark.long
def test_overlapping_patients_are_identified_by_predictor_values(study_copy):
    """An external validation on the study's own 1,500 patients recognises them all as not new."""
    external = {"model": "results/release/model.json"}
    # The directory has external results from other data, so the run requires --replace.
    assert study_copy.try_run("external", external=external).returncode
    study_copy.run("external", "--replace", external=external)
    # The rows count the 70% development set, the 30% validation set, and new patients. There are
    # no new patients, and disclosure control shows 0 as "<10".
    assert study_copy.read_table("overlap", "external").patients.tolist() == ["1050", "450", "<10"]


def test_manifest_lists_every_file_and_release_contains_no_input_path(completed_study):
    """The results identify the input, protocol_22_002333/first.csv, only by its SHA-256 digest."""
    for release in (completed_study.release, completed_study.release / "external"):
        assert not find_manifest_mismatches(release)
        assert json.loads((release / "provenance.json").read_text())["input_sha256"]["patients"]
    for path in completed_study.release.rglob("*.*"):
        content = path.read_bytes()
        assert b"22_002333" not in content, path
        assert b"first.csv" not in content, path


@pytest.mark.long
def test_changed_data_source_requires_replace_option(completed_study, study_copy, run_chariot):
    """Results from one data source are not overwritten by another's without `--replace`."""
    report = (study_copy.release / "report.html").read_bytes()
    processes = [
        run_chariot("run", "-d", study_copy.path),  # with no data settings, so on synthetic data
        study_copy.try_run(data=completed_study.external_data),
    ]
    # Delete the intermediate files. The final results alone must still identify their data source.
    shutil.rmtree(study_copy.path / "results/patient_level")
    (study_copy.path / "results/sources.json").unlink()
    processes += [
        run_chariot("run", "-d", study_copy.path),
        run_chariot("check", "-d", study_copy.path),
    ]
    for process in processes:
        assert process.returncode
        assert "chariot run --replace" in process.stderr
    assert (study_copy.release / "report.html").read_bytes() == report
    assert not find_manifest_mismatches(study_copy.release)


@pytest.mark.long
def test_stricter_disclosure_threshold_withdraws_earlier_results(study_copy):
    """Raising the smallest publishable count from 10 to 20 withdraws the external validation.

    Its results used the old threshold, so they move to results/withdrawn/ with an explanation.
    """
    study_copy.run(disclosure={"threshold": 20})
    assert not (study_copy.release / "external").exists()
    assert "stricter" in (study_copy.path / "results/withdrawn/external/INCOMPLETE.txt").read_text()
    assert not find_manifest_mismatches(study_copy.release)


def test_failed_run_marks_previous_release_incomplete(study_copy):
    """A rerun with a new formula fails midway. The old model stays, marked as not for release."""
    # Make validation, which follows the fit, fail by replacing its log directory with a file.
    shutil.rmtree(study_copy.path / "logs/validate_model")
    (study_copy.path / "logs/validate_model").touch()
    model = (study_copy.release / "model.json").read_bytes()
    assert study_copy.try_run(model={"formula": "nodes"}).returncode
    assert "Do not release" in (study_copy.release / "INCOMPLETE.txt").read_text()
    assert not (study_copy.release / "manifest.csv").exists()
    assert (study_copy.release / "model.json").read_bytes() == model


@pytest.mark.long
def test_redrawing_removes_the_figures_of_a_deleted_table(study_copy):
    """`chariot run figures` redraws the figures from the result tables that still exist.

    It also updates the manifest (the list of result files), including a file that the user added.
    """
    assert list(study_copy.release.glob("figures/calibration_*"))
    for name in ("calibration_groups", "calibration_curve"):  # either table suffices for a figure
        (study_copy.release / f"tables/{name}.csv").unlink()
    (study_copy.release / "notes.txt").write_text("user content")
    study_copy.run("figures")
    assert not list(study_copy.release.glob("figures/calibration_*"))
    assert not find_manifest_mismatches(study_copy.release)


def write_user_files(directory, *names):
    """Create files under `directory` as a user might, and return their paths."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user content")
    return [directory / name for name in names]


def test_replacing_and_withdrawing_releases_keeps_user_files(study_copy):
    """Files that the user added survive a rerun that replaces or withdraws the results around them.

    Raising the smallest publishable count to 20 replaces the main results, and moves the external
    validation's generated files to results/withdrawn/.
    """
    # The user's own copy of generated results must be kept too.
    shutil.copytree(study_copy.release / "external", study_copy.release / "submitted")
    user_files = write_user_files(
        study_copy.path / "results",
        *("release/figures/mine.svg", "release/tables/mine.csv", "release/models/mine.json"),
        *("release/external/figures/mine.svg", "withdrawn/external/tables/mine.csv"),
        "withdrawn/submitted/notes.txt",
    )
    user_files += [path for path in (study_copy.release / "submitted").rglob("*") if path.is_file()]
    contents = {path: path.read_bytes() for path in user_files}
    external_files = set(pd.read_csv(study_copy.release / "external/manifest.csv").file)
    study_copy.run(disclosure={"threshold": 20})
    assert contents == {path: path.read_bytes() for path in user_files}
    assert list_files(study_copy.release / "external") == {"figures/mine.svg"}
    # Withdrawal replaces the manifest (the list of result files) with INCOMPLETE.txt.
    assert list_files(study_copy.path / "results/withdrawn/external") == (
        external_files - {"manifest.csv"} | {"INCOMPLETE.txt", "tables/mine.csv"}
    )
    assert set(pd.read_csv(study_copy.release / "manifest.csv").file) == list_files(
        study_copy.release
    )


@pytest.mark.parametrize(
    "name",
    [
        "results/release/report.html",
        "results/release/manifest.csv",
        "results/release/model.json",
        "results/release/INCOMPLETE.txt",
        "data/synthetic/main/delivery/patients.txt",
    ],
)
def test_a_first_run_does_not_delete_a_user_file_at_an_output_path(create_study_directory, name):
    study = create_study_directory(synthetic={"people": 2000})
    (path,) = write_user_files(study.path, name)
    result = study.try_run()
    assert result.returncode
    assert str(path.parent.relative_to(study.path)) in result.stderr
    assert path.read_text() == "user content"


def test_a_rerun_does_not_delete_a_user_file_in_an_output_directory(study_copy):
    """A new formula would replace the fitted model's directory, so a user's file blocks the run."""
    (path,) = write_user_files(study_copy.path, "results/patient_level/main/fitted/all/my_fit.rds")
    os.utime(path, (0, 0))  # the file must be detected even if it is older than the results
    result = study_copy.try_run(model={"formula": "nodes"})
    assert result.returncode
    assert "move my_fit.rds" in result.stderr
    assert path.exists()
    assert (study_copy.release / "manifest.csv").exists()


def test_a_copy_of_a_study_directory_is_current_only_with_its_metadata(study_copy):
    """A copied study is up to date, but must be rerun if Snakemake's own records are deleted."""
    assert NO_JOBS_MESSAGE in study_copy.run().stderr
    shutil.rmtree(study_copy.path / ".snakemake")
    result = study_copy.run("--dry-run")
    assert "rule prepare_cohort" in result.stdout + result.stderr


@pytest.mark.long
def test_an_edit_that_keeps_size_and_modification_time_is_read(create_study_directory, tmp_path):
    """Recoding events in the input triggers a rerun, though its size and timestamp are the same."""
    # The padding makes the file large enough for its digest to be cached.
    path = tmp_path / "patients.csv"
    patients = simulate_cohort(0).assign(padding="x" * 1000)
    patients.to_csv(path, index=False)
    study = create_study_directory(
        **BREAST_CANCER_CONFIG, data={"patients": str(path), "time_unit": "years"}
    )
    study.run()
    assert NO_JOBS_MESSAGE in study.run().stderr
    original = path.stat()
    patients.loc[:499, "event"] = 0
    patients.to_csv(path, index=False)
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert path.stat().st_size == original.st_size
    # Delete the intermediate files. The final results must still be detected as out of date.
    shutil.rmtree(study.path / "results/patient_level")
    study.run()
    prepared = pd.read_parquet(
        study.path / "results/patient_level/main/prepared/all/patients.parquet"
    )
    assert prepared.event.sum() == patients.event.sum()
    digests = json.loads((study.release / "provenance.json").read_bytes())["input_sha256"]
    assert digests["patients"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_an_external_validation_is_repeated_when_the_earlier_split_changes(
    completed_study, study_copy
):
    """External validation uses the development study's patient split to detect shared patients.

    Deleting that study's patient-level files must therefore schedule the validation again.
    """
    settings = {
        "data": completed_study.external_data,
        "external": {"model": "results/release/model.json"},
    }
    assert NO_JOBS_MESSAGE in study_copy.run("external", **settings).stderr
    shutil.rmtree(study_copy.path / "results/patient_level/main")
    result = study_copy.run("external", "--dry-run", **settings)
    assert "rule validate_externally" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("target", "settings", "pattern"),
    [
        ("all", {"model": {"formula": "log(nodes)"}}, "nodes.*above 0"),  # nodes can be 0
        ("all", {"disclosure": {"threshold": 900}}, r"900 events.*disclosure\.threshold"),
        ("all", {"validation": {"years": [30]}}, r"30 years.*validation\.years"),
        ("all", {"data": {"changes": "absent.csv"}}, r"absent\.csv"),
        ("learners", {"learners": {"grids": {"random_forest": {"leaves": [3]}}}}, "leaves"),
        ("simulation", {"simulation": {"formula": "nodes"}}, "formula.*nodes"),
        # The default models of this analysis use predictors that the cohort lacks.
        ("uncertainty", {}, r"uncertainty\.models.*predictors"),
        (
            "sensitivity",
            {
                "sensitivity": {
                    "variations": [{"name": "a", "label": "A", "formula_edits": {"size": "sz"}}]
                }
            },
            r"sensitivity_a: model\.formula.*sz",
        ),
    ],
)
def test_check_reports_errors_that_would_fail_run(study_copy, target, settings, pattern):
    """`chariot check` reports invalid `settings` with an error that matches `pattern`.

    `target` names the analysis to check. "all" is the main analysis.
    """
    process = study_copy.try_run(target, subcommand="check", **settings)
    assert process.returncode
    assert re.search(pattern, process.stderr), process.stderr


@pytest.mark.long
def test_rotterdam_is_developed_and_validated_on_all_of_gbsg(
    reference_directory, create_study_directory
):
    """Develop on the Rotterdam breast cancer cohort, and validate on the German (GBSG) cohort.

    Counts are rounded to multiples of 1, so that the exact cohort size can be checked.
    """
    files = {
        name: str(reference_directory / f"validation/{name}.csv") for name in ("rotterdam", "gbsg")
    }
    directory = create_study_directory(
        **BREAST_CANCER_CONFIG, data={"patients": files["rotterdam"], "time_unit": "years"}
    )
    directory.run(disclosure={"rounding": 1})
    directory.run(
        "external",
        data={"patients": files["gbsg"]},
        external={"model": "results/release/model.json"},
        disclosure={"rounding": 1},
    )
    performance = directory.read_table("performance", "external")
    assert set(performance.patients) == {686}  # the whole GBSG cohort
    harrell_c = performance.estimate[performance.measure.str.contains("Harrell")]
    assert harrell_c.between(0.64, 0.68).all()  # a plausible range, not an exact reference


def test_file_system_without_locks_warns_and_continues(tmp_path, monkeypatch, capsys):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    lock_directory(tmp_path)
    assert "no locks" in capsys.readouterr().err


def test_function_compiles_without_cache_location():
    """Just-in-time compilation still works when the compiled code cannot be cached on disk."""
    namespace = {}
    # numba cannot cache a function that has no source file.
    exec("def double(x):\n    return 2 * x", namespace)
    assert jit.jit_compile(namespace["double"])(4) == 8
