"""Fixtures shared by the tests of the statistical estimators."""

import json
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import chariot


@pytest.fixture(scope="session")
def survival_reference():
    """Load the simulated cohort in survival/ with R's results, and fit the same Cox model.

    `expected` has R's model-level results, and `r_predictions` has one row per patient.
    """
    directory = Path(__file__).parent / "survival"
    expected = json.loads((directory / "expected.json").read_text())
    patients, intervals = (
        pd.read_csv(directory / f"{name}.csv") for name in ("patients", "intervals")
    )
    return SimpleNamespace(
        patients=patients,
        intervals=intervals,
        expected=expected,
        r_predictions=pd.read_csv(directory / "expected_patients.csv"),
        formula=expected["formula"],
        fit=chariot.fit_cox(patients, expected["formula"], intervals),
    )
