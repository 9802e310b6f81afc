"""Files stored by version 0.1.0 remain usable. Never regenerate the stored files."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import chariot
from chariot.study.loading import list_config_files, load_study
from chariot.targets.external.comparison import PREVIOUS_RUN, read_previous_run

RELEASED_DIRECTORY = Path(__file__).with_name("released")
MODEL_PATH = Path(__file__).with_name("model_v1.json")
PERSON = {"sex": "male", "age": 60, "sbp": 150, "bmi": 28, "nonhdl": 4.5, "smoking": "current"}


def test_version_1_model_round_trips_and_reproduces_risks():
    """An old model file loads intact, and gives its recorded risks without and with a statin."""
    model = chariot.load_model(MODEL_PATH)
    assert model.model_dump(mode="json") == json.loads(MODEL_PATH.read_text(encoding="utf-8"))
    risks = chariot.predict(model, PERSON, ["statin"]).iloc[0].tolist()
    assert risks == pytest.approx([0.523174326, 0.4393487797], abs=1e-9)


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A study directory and its exported results, as written by version 0.1.0."""
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(RELEASED_DIRECTORY / "study.tar.gz", directory, filter="data")
    return directory


def test_stored_study_passes_check(study_directory, run_chariot):
    result = run_chariot("check", "--configfile", "mine.yaml", cwd=study_directory)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "section",
    [
        "predictors",
        "by",
        "imputation",
        "split",
        "model",
        "validation",
        "synthetic",
        "interventions",
    ],
)
def test_stored_study_loads_config_recorded_in_provenance(study_directory, section):
    """Loading the old configuration files gives the settings that version 0.1.0 recorded."""
    study = load_study(
        files=[*list_config_files(study_directory), study_directory / "mine.yaml"]
    ).model_dump(mode="json")
    provenance = json.loads((study_directory / "results/release/provenance.json").read_text())
    assert is_config_subset(study[section], provenance["configuration"][section])


def is_config_subset(current, stored):
    """Return whether `current` equals `stored` recursively, ignoring keys that `stored` lacks."""
    if isinstance(stored, dict):
        return all(is_config_subset(current[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(current) == len(stored) and all(
            map(is_config_subset, current, stored, strict=False)
        )
    return current == stored


@pytest.mark.long
def test_stored_release_supports_replotting_and_comparison(study_directory, run_chariot):
    """Old exported tables can be replotted, and summarised for comparison with a new study."""
    release = study_directory / "results/release"
    tables = {path: path.read_bytes() for path in release.glob("tables/*.csv")}
    manifest_files = set(pd.read_csv(release / "manifest.csv").file)
    result = run_chariot("run", "figures", cwd=study_directory)
    assert result.returncode == 0, result.stderr
    assert all((release / name).exists() for name in manifest_files)
    assert tables == {path: path.read_bytes() for path in tables}  # replotting changed no table
    # The summary has one row per measure, and `aspect` is the kind of measure.
    earlier_results = read_previous_run(release)[PREVIOUS_RUN]
    assert set(earlier_results.aspect) == {"Mean", "Case mix (%)", "Missing (%)", "Performance"}
    assert {"Harrell's C, all follow-up", "ICI, all follow-up, 10 years"} <= set(
        earlier_results.measure
    )
    assert (
        "Smooth curve, all follow-up" in (release / "figures/calibration_10_years.svg").read_text()
    )


def test_stored_model_reproduces_stored_risks(study_directory, run_chariot):
    model = study_directory / "results/release/model.json"
    people = RELEASED_DIRECTORY / "people.csv"
    result = run_chariot("predict", "--model", model, people, "--scenario", "statin")
    expected = pd.read_csv(RELEASED_DIRECTORY / "risks.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(result.stdout)), expected, rtol=1e-12)
