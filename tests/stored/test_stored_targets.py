"""Results and models saved by an earlier version (commit 3aa39fd) must remain usable."""

import io
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from chariot.app.server import create_app
from chariot.models.rds_import import import_published_model
from chariot.report.release import ReleasedTables
from chariot.targets import get_report_spec

STORED_DIRECTORY = Path(__file__).with_name("released-3aa39fd")
COMMANDS = json.loads((STORED_DIRECTORY / "commands.json").read_bytes())


@pytest.fixture
def study_directory(tmp_path):
    """A fresh copy of the stored study, with four models and three analyses' exported results.

    Never regenerate the stored files, because they stand for what existing users have.
    """
    shutil.unpack_archive(STORED_DIRECTORY / "study.tar.gz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", COMMANDS)
def test_each_model_gives_its_stored_predictions(study_directory, run_chariot, name):
    """`COMMANDS[name]` has a model's path and the options that produced the stored `name`.csv."""
    model, *options = COMMANDS[name]
    result = run_chariot(
        "predict", "--model", study_directory / model, STORED_DIRECTORY / "people.csv", *options
    )
    assert result.returncode == 0, result.stderr
    actual = pd.read_csv(io.StringIO(result.stdout))
    expected = pd.read_csv(STORED_DIRECTORY / f"{name}.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-12, atol=0)


def test_stored_configuration_passes_check(study_directory, run_chariot):
    shutil.rmtree(study_directory / "results")
    result = run_chariot("check", "--configfile", "study.yaml", cwd=study_directory)
    assert result.returncode == 0, result.stderr
    assert "No problems found." in result.stdout


@pytest.mark.long
def test_replotting_releases_leaves_tables_and_models_unchanged(study_directory, run_chariot):
    """Redrawing the figures deletes no exported file, and changes no table or model.

    The stored study has three analyses. Each lists its exported files in a manifest.csv.
    """
    release = study_directory / "results/release"
    manifests = {path: set(pd.read_csv(path).file) for path in release.rglob("manifest.csv")}
    tables_and_models = [*release.rglob("tables/*.csv"), *release.rglob("*.json")]
    original_contents = {path: path.read_bytes() for path in tables_and_models}
    result = run_chariot("run", "figures", "--cores", "1", cwd=study_directory)
    assert result.returncode == 0, result.stderr
    assert len(manifests) == 3
    for path, names in manifests.items():
        assert names <= set(pd.read_csv(path).file)
        assert all((path.parent / name).is_file() for name in names)
    assert original_contents == {path: path.read_bytes() for path in tables_and_models}


def test_the_calculator_loads_a_visit_saved_with_the_published_model(reference_directory):
    """A saved consultation (visit) loads in the web calculator, with its risk of 19.85%."""
    model = import_published_model(reference_directory / "chariot-2025" / "model")
    client = TestClient(create_app(model), base_url="http://localhost")
    visit = (STORED_DIRECTORY / "visit.json").read_text(encoding="utf-8")
    page = client.post("/", data={"page-action": "load", "visit-file": visit}).text
    assert re.findall(r'class="risk">([\d.]+)%', page)[0] == "19.85"
    assert "entered for another model" not in page


def test_selection_table_without_forced_column_loads_with_default(tmp_path):
    """Old variable selection tables lack `forced` (term always kept), so it defaults to False.

    `share` is the proportion of resamples that selected the term.
    """
    columns = {"group": "All", "outcome": "Stroke", "term": "age", "share": 0.9, "kept": True}
    pd.DataFrame([columns | {"events": 120}]).to_csv(tmp_path / "selection.csv", index=False)
    (selection,) = ReleasedTables.from_directory(
        get_report_spec("competing_risks"), tmp_path
    ).numeric_tables.values()
    assert selection[["share", "forced"]].to_numpy().tolist() == [[0.9, False]]
