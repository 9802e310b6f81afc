"""Counts of missing values are protected across analyses, and are described truthfully."""

import numpy as np
import pandas as pd
import pytest
from small_cohorts import develop_model, read_released_table, simulate_cohort

from chariot.targets.sensitivity.comparison import count_smallest_missing


def test_methods_report_missing_values_of_a_variable_with_two_rare_levels(tmp_path):
    """The methods text must still say that `job` has missing values when their count is withheld.

    Pilots and divers number only 3 each. The missing count, 40, is withheld so that subtraction
    from the total does not reveal them.
    """
    jobs = np.repeat(["clerk", "nurse", "pilot", "diver", None], [300, 254, 3, 3, 40])
    patients = simulate_cohort().assign(job=np.random.default_rng(0).permutation(jobs))
    develop_model(patients, "age + job", imputation={"chains": 2}).release(tmp_path)
    methods = " ".join(read_released_table(tmp_path, "methods").to_numpy(str).ravel())
    assert "Values were missing for job (percentage withheld)" in methods


@pytest.mark.parametrize(
    ("missing_bmi_rows", "missing_sbp_rows", "expected"),
    [
        pytest.param([], [], np.nan, id="complete"),
        pytest.param(range(88, 104), [], 4, id="16 in all, but 4 in validation"),
        pytest.param(range(20), range(23), 3, id="3 lack only sbp"),
        pytest.param(range(20), range(18, 40), 2, id="2 lack both"),
        pytest.param(range(80, 120), range(150, 180), 20, id="no small count"),
    ],
)
def test_smallest_count_that_complete_cases_reveal(missing_bmi_rows, missing_sbp_rows, expected):
    """Rows 0 to 99 are the development set, and rows 100 to 199 are the validation set."""
    predictors = pd.DataFrame({"bmi": 25.0, "sbp": 120.0}, index=range(200))
    predictors.loc[missing_bmi_rows, "bmi"] = predictors.loc[missing_sbp_rows, "sbp"] = np.nan
    actual = count_smallest_missing(predictors, is_development=np.arange(200) < 100)
    np.testing.assert_equal(actual, expected)
