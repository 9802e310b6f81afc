"""Rewriting a release (the exported report, tables and model) preserves the user's own files."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.files import list_files
from chariot.pipeline.step import MAIN
from chariot.report import publishing
from chariot.report.ownership import FOREIGN_FILE_DESCRIPTION
from chariot.targets import get_report_spec

USER_FILES = (
    *("figures/mine.svg", "figures/calibration_mine.png", "tables/mine.csv", "models/mine.json"),
    "tables/cohort_flow.csv",  # the name of a table that this study does not release
    "notes.docx",
)


@pytest.fixture(scope="module")
def patients():
    """Exponential survival data with one predictor, censored at day 400."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=2000)
    days = np.ceil(rng.exponential(900 * np.exp(-0.6 * x)))
    return pd.DataFrame({"x": x, "time": days.clip(max=400), "event": 1 * (days <= 400)})


def develop_at_horizon(patients, years):
    return chariot.develop(patients, "x", validation={"years": [years]}, bootstrap={"samples": 0})


@pytest.fixture(scope="module")
def results(patients):
    return develop_at_horizon(patients[:1000], years=1)


@pytest.fixture(scope="module")
def expected_files(results, tmp_path_factory):
    """The relative paths of the files that `results.release` writes to an empty directory."""
    report_path = results.release(tmp_path_factory.mktemp("expected"))
    return list_files(report_path.parent)


@pytest.fixture(scope="module")
def previous_release(patients, tmp_path_factory):
    """The directory of an earlier release, which the tests overwrite with `results`.

    Its prediction horizon differs from that of `results`, so its figures have other file names.
    """
    report_path = develop_at_horizon(patients, years=0.5).release(
        tmp_path_factory.mktemp("earlier")
    )
    return report_path.parent


@pytest.fixture
def directory(previous_release, tmp_path):
    """A writable copy of `previous_release`."""
    return shutil.copytree(previous_release, tmp_path / "release")


def write_user_files(directory, names=USER_FILES):
    for path in (directory / name for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("user content")


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_files(directory)}


def redraw_figures(directory):
    """Regenerate the figures, report and manifest (file list) from the tables in `directory`."""
    publishing.rerender_release(
        directory, lambda _: get_report_spec(MAIN), analysis_names=(), processes=1
    )


def test_validation_release_does_not_replace_development_release(results, patients, directory):
    """`directory` holds a developed model, which validation results must not overwrite."""
    with pytest.raises(chariot.InputError, match="developed model"):
        chariot.validate(results.model, patients[1000:], years=1).release(directory)
    assert (directory / "model.json").exists()


def test_user_files_survive_when_the_manifest_lists_them(results, expected_files, directory):
    """The manifest (the release's file list) marks the user's files as not written by chariot.

    A new release therefore keeps them, and deletes only the obsolete files of the previous one.
    """
    assert list_files(directory) - expected_files  # some files will become obsolete
    write_user_files(directory)
    redraw_figures(directory)  # also rewrites the manifest
    manifest = pd.read_csv(directory / "manifest.csv")
    assert set(manifest.file[manifest.description == FOREIGN_FILE_DESCRIPTION]) == set(USER_FILES)
    results.release(directory)
    assert list_files(directory) == expected_files | set(USER_FILES)
    assert {(directory / name).read_text() for name in USER_FILES} == {"user content"}


@pytest.mark.parametrize("names", [["manifest.csv", "provenance.json"], ["INCOMPLETE.txt"]])
def test_user_files_with_chariot_file_names_are_not_overwritten(results, tmp_path, names):
    """A user's file that is named like one of chariot's does not make the directory a release.

    Chariot's manifest.csv lists its files, and its INCOMPLETE.txt marks an interrupted write.
    """
    write_user_files(tmp_path, [*USER_FILES, *names])
    contents = read_files(tmp_path)
    with pytest.raises(chariot.InputError, match="other files"):
        results.release(tmp_path)
    assert read_files(tmp_path) == contents


def test_file_name_collision_raises_and_leaves_directory_unchanged(
    results, expected_files, directory
):
    """The user has two files with names that the new release needs, so nothing is written."""
    # One name is that of any new output file. The other, INCOMPLETE.txt, marks a write in progress.
    name = min(expected_files - list_files(directory))
    write_user_files(directory, [name, "INCOMPLETE.txt"])
    contents = read_files(directory)
    with pytest.raises(chariot.InputError, match=f"INCOMPLETE.txt, .*{name}"):
        results.release(directory)
    assert read_files(directory) == contents


def test_an_interrupted_release_leaves_no_stale_file(
    results, expected_files, previous_release, directory, monkeypatch
):
    """A write is interrupted before it deletes obsolete files and lists the new ones.

    The next write must still delete the obsolete files, and keep the user's.
    """

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    write_user_files(directory)
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "remove_files", lambda *_: None)
        patch.setattr(publishing, "write_manifest", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            results.release(directory)
    assert not (directory / "manifest.csv").exists()
    # The old file list (manifest.csv) is gone, but every other old file is still present.
    assert list_files(previous_release) - {"manifest.csv"} < list_files(directory)
    results.release(directory)
    assert list_files(directory) == expected_files | set(USER_FILES)


def test_a_release_whose_marker_lists_no_files_is_replaced(results, expected_files, directory):
    """Chariot recognises and replaces its own files even if it has no list of them.

    The list is normally in manifest.csv or, after an interrupted write, in INCOMPLETE.txt.
    """
    (directory / "manifest.csv").unlink()
    (directory / "INCOMPLETE.txt").write_text("Do not release this folder. It was being written.\n")
    (directory / "tables/.partial.performance.csv").touch()  # left by the interrupted write
    # Without a list, files are recognised by name. A user's cohort_flow.csv would be mistaken for
    # chariot's table of that name, so this test does not create it.
    user_files = set(USER_FILES) - {"tables/cohort_flow.csv"}
    write_user_files(directory, user_files)
    results.release(directory)
    assert list_files(directory) == expected_files | user_files


def test_manifest_entry_does_not_cause_deletion_of_user_model(results, directory):
    """A user's file in models/ is kept even if manifest.csv lists it as chariot's output."""
    write_user_files(directory, ["models/mine.json"])
    with (directory / "manifest.csv").open("a") as manifest:
        # The fields are path, description, smallest count and number of suppressed counts.
        manifest.write("models/mine.json,A risk model,10,0\n")
    results.release(directory)
    assert (directory / "models/mine.json").exists()


def test_a_manifest_cannot_name_a_file_outside_its_directory(directory):
    """Files listed in manifest.csv may be deleted, so paths outside the release are ignored."""
    write_user_files(directory.parent, ["outside.txt"])
    with (directory / "manifest.csv").open("a") as manifest:
        # List the file by a relative and by an absolute path. The other fields are placeholders.
        manifest.write(f"figures/../../outside.txt,A,,0\n{directory.parent}/outside.txt,B,,0\n")
    redraw_figures(directory)
    assert (directory.parent / "outside.txt").exists()
    assert "outside.txt" not in (directory / "manifest.csv").read_text()


def test_checksum_of_small_input_table_is_not_published(previous_release):
    """A very small table could be recovered from its checksum by trying all possible contents.

    The tables of treatment changes and visits are empty here, so their checksums are withheld.
    """
    digests = json.loads((previous_release / "provenance.json").read_bytes())["input_sha256"]
    # The keys name the input tables. A SHA-256 checksum has 64 hexadecimal digits.
    assert len(digests["prepared/1/patients"]) == 64
    assert digests["prepared/1/changes"] == digests["prepared/1/visits"] == "(withheld)"
