"""Importing the published CHARIOT model from RDS files reproduces the authors' risks."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from models.published_example import EXAMPLE_PERSON, FIRST_VISIT_RISKS, FOLLOW_UP_RISKS

import chariot
from chariot.analyses.worked_example import build_example_table
from chariot.errors import InputError
from chariot.models.rds_import import import_published_model


@pytest.fixture(scope="module")
def published_model(published_model_file):
    return chariot.load_model(published_model_file)


def format_percentages(risks):
    return [f"{100 * risk:.2f}" for risk in risks]


def test_risks_match_authors_r_function(run_chariot, published_model_file, reference_directory):
    directory = reference_directory / "chariot-2025"
    process = run_chariot("predict", "--model", published_model_file, directory / "patients.csv")
    actual = pd.read_csv(io.StringIO(process.stdout))
    expected = pd.read_csv(directory / "expected.csv")
    assert len(actual) == 300
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-8)


def test_predict_command_reproduces_published_example(
    run_chariot, published_model, published_model_file, tmp_path
):
    """The command gives the risks of the paper's worked example, at both visits."""

    def run_predict(person, scenarios):
        """Return `chariot predict` output for `person`; binary predictors default to no."""
        flags = {
            column.name: "no" for column in published_model.predictors if column.type == "flag"
        }
        pd.DataFrame([{"patid": 1} | flags | person]).to_csv(tmp_path / "woman.csv", index=False)
        options = [argument for scenario in scenarios for argument in ("--scenario", scenario)]
        process = run_chariot(
            "predict", "--model", published_model_file, tmp_path / "woman.csv", *options
        )
        return pd.read_csv(io.StringIO(process.stdout)).iloc[0]

    sbp_scenarios = ["sbp=-5", "sbp=-10", "sbp=-15"]
    scenarios = ["statin", *sbp_scenarios, "smoking_cessation", "weight_loss=5", "weight_loss=10"]
    scenarios.append("smoking=ex,bmi=-3.7,nonhdl=-3,sbp=-20")
    assert (
        format_percentages(run_predict(EXAMPLE_PERSON, scenarios)[["risk", *scenarios]])
        == FIRST_VISIT_RISKS
    )

    first_visit_values = {
        f"{name}_visit0": EXAMPLE_PERSON[name] for name in ("sbp", "bmi", "nonhdl", "smoking")
    }
    # A year later, she has stopped smoking, lost 5 kg (at 1.65 m) and lowered her cholesterol.
    current_values = {"age": 71, "smoking": "ex", "bmi": 30 - 5 / 1.65**2, "nonhdl": 8}
    follow_up = run_predict(
        EXAMPLE_PERSON | first_visit_values | current_values, [*sbp_scenarios, "sbp=-20"]
    )
    assert (
        format_percentages(follow_up[["risk_without_change", "risk", *sbp_scenarios, "sbp=-20"]])
        == FOLLOW_UP_RISKS
    )


def test_configured_example_matches_published_risks(published_model):
    """The example patient and scenarios stored in the model give the paper's 15 risks."""
    assert (
        format_percentages(build_example_table(published_model).risk)
        == FIRST_VISIT_RISKS + FOLLOW_UP_RISKS
    )


@pytest.mark.parametrize("row_count", [1, 7, 299])
def test_risk_does_not_depend_on_the_other_rows(published_model, reference_directory, row_count):
    people = pd.read_csv(reference_directory / "chariot-2025" / "patients.csv")
    all_predictions = chariot.predict(published_model, people, ["statin"])
    subset = people.sample(row_count, random_state=row_count)
    actual = chariot.predict(published_model, subset, ["statin"])
    np.testing.assert_array_equal(actual, all_predictions.loc[subset.index])


def test_only_the_published_horizon_is_covered(published_model, reference_directory):
    with pytest.raises(InputError, match="10 years only"):
        chariot.predict(
            published_model, reference_directory / "chariot-2025" / "patients.csv", years=5
        )


def test_missing_files_raise_input_error(tmp_path):
    # The authors' baseline hazard files are named bhaz.*.rds.
    with pytest.raises(InputError, match=r"0 files .*bhaz\.\*\.male\.rds"):
        import_published_model(tmp_path)


def test_html_saved_as_rds_raises_input_error(tmp_path):
    """Downloading a GitHub file's web page, instead of the raw file, gives HTML."""
    for name in ("fit", "bhaz", "means"):
        for sex in ("female", "male"):
            (tmp_path / f"{name}.prototype3.{sex}.rds").write_text("<!doctype html>")
    with pytest.raises(InputError, match=r"\.rds .*R data file.*raw file"):
        import_published_model(tmp_path)


def test_wrong_rds_contents_raise_input_error(reference_directory, tmp_path):
    """Each Cox fit file (`fit.*.rds`) is replaced by a baseline hazard file (`bhaz.*.rds`)."""
    for path in (reference_directory / "chariot-2025" / "model").iterdir():
        shutil.copyfile(path.with_name(path.name.replace("fit.", "bhaz.")), tmp_path / path.name)
    with pytest.raises(InputError, match=r"fit\..*\.rds.* published model"):
        import_published_model(tmp_path)
