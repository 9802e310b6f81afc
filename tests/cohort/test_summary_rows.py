"""A spreadsheet's summary row, such as a total, is rejected instead of read as a patient."""

import pandas as pd
import pytest
import yaml

from chariot.cohort.inputs.config_template import generate_study_config
from chariot.cohort.inputs.table import read_table
from chariot.errors import InputError
from chariot.study.cohort import Predictor

SUMMARY_ERROR = "row 62, column patid: .*summary row"  # after the header and 60 patients
SBP = Predictor(name="sbp", type="number")


def write_with_row(directory, patients, row):
    """Write `patients` followed by `row` to a CSV file, and return its path."""
    path = directory / "patients.csv"
    pd.concat([patients, pd.DataFrame([row])]).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("label", ["Total", "TOTALS:", "Grand total", "Sub-total", "mean"])
def test_summary_row_is_rejected_in_prediction_input(expected_cohort, tmp_path, label):
    path = write_with_row(tmp_path, expected_cohort, {"patid": label, "sbp": 135})
    with pytest.raises(InputError, match=SUMMARY_ERROR):
        read_table(path, [SBP])


def test_an_id_that_contains_a_summary_label_is_read(expected_cohort, tmp_path):
    path = write_with_row(tmp_path, expected_cohort, {"patid": "SUM-01", "sbp": 135})
    assert read_table(path, [SBP]).ids.iloc[-1] == "SUM-01"


def test_a_summary_row_of_valid_values_is_rejected_in_a_cohort(
    expected_cohort, tmp_path, read_cohort
):
    """A row of medians has plausible values, so only its id, "Median", reveals it."""
    path = write_with_row(
        tmp_path, expected_cohort, expected_cohort.median().to_dict() | {"patid": "Median"}
    )
    with pytest.raises(InputError, match=SUMMARY_ERROR):
        read_cohort(path)


@pytest.mark.parametrize(
    ("patid", "pattern"),
    [
        pytest.param("Total", SUMMARY_ERROR, id="labelled"),
        pytest.param("", "row 62, column patid: .*empty", id="no id"),
        pytest.param("1830", "row 62, column time: .*sum", id="sum of ids 1 to 60"),
    ],
)
def test_config_template_rejects_totals_row(expected_cohort, tmp_path, patid, pattern):
    """Inferring a configuration from a file fails if its last row has the column sums.

    That is row 62, after the header and 60 patients. Without it, the file is accepted.
    """
    patients = expected_cohort.assign(time=expected_cohort.time / 365.25)
    path = write_with_row(tmp_path, patients, patients.sum().round(1).to_dict() | {"patid": patid})
    with pytest.raises(InputError, match=pattern):
        generate_study_config(path, path.name, column_mapping={})

    patients.to_csv(path, index=False)
    config_text, _ = generate_study_config(path, path.name, column_mapping={})
    settings = yaml.safe_load(config_text)
    assert settings["data"]["time_unit"] == "years"
    assert {"name": "diabetes", "type": "flag"} in settings["predictors"]
