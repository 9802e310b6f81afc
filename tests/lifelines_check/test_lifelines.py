"""Cross-checks against lifelines, which `make test-lifelines` installs in its own environment.

The expected values are computed there, under pandas 2. The adapter needs lifelines and chariot in
one process, so its tests also import lifelines from there, with this environment's pandas.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from adapters.simulation import FIVE_YEARS, get_measure
from families.contract import AdapterContract
from lifetime.cohorts import simulate_gompertz_cohort
from numpy.testing import assert_allclose
from small_cohorts import STAGES

import chariot
from chariot.errors import InputError

ENVIRONMENT = os.environ.get("CHARIOT_LIFELINES_ENVIRONMENT", "")
FORMULA = "age + x + stage"
MODEL_NAMES = ["formula", "strata", "indicators", "weibull", "log-normal"]

pytestmark = pytest.mark.skipif(not ENVIRONMENT, reason="run by `make test-lifelines`")


def simulate_patients(seed):
    """Simulate 1200 patients with competing risks, and with tied event times.

    Stage I is made the most frequent level, so that it is the reference level.
    """
    stage = np.random.default_rng(seed).choice(STAGES, 1200, p=[0.5, 0.3, 0.2])
    return simulate_gompertz_cohort(1200, seed + 100).assign(stage=stage)


TRAINING = simulate_patients(seed=1)
PATIENTS = simulate_patients(seed=2)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """lifelines' estimates and predictions, from running `reference.py` in its own virtualenv."""
    paths = [tmp_path_factory.mktemp("lifelines") / "patients.csv" for _ in range(2)]
    for patients, path in zip((TRAINING, PATIENTS), paths, strict=True):
        patients.to_csv(path, index=False)
    command = [Path(ENVIRONMENT, "bin/python"), Path(__file__).with_name("reference.py"), *paths]
    return json.loads(subprocess.check_output(command))


@pytest.fixture(scope="module")
def fitters():
    """lifelines models fitted to `TRAINING`, by name.

    lifelines is installed only in the virtualenv `ENVIRONMENT`, so that is added to `sys.path`.
    """
    (site_packages,) = Path(ENVIRONMENT).absolute().glob("lib/*/site-packages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.path", [*sys.path, str(site_packages)])
        yield import_module("lifelines_check.reference").fit_models(TRAINING)


def test_cox_fit_matches_lifelines(expected):
    fit = chariot.fit_cox(TRAINING, FORMULA)
    # Index 0 is the model of the outcome, and index 1 that of the competing event.
    assert_allclose(fit.coefficients, expected["coefficients"][0], atol=1e-7)
    assert_allclose(fit.standard_errors, expected["standard_errors"][0], rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], rel=1e-10)
    # With tied events, lifelines uses Breslow's baseline hazard, and chariot uses Efron's.
    assert_allclose(fit.risk(PATIENTS, FIVE_YEARS), expected["step_risk"], rtol=2e-3)


def test_cause_specific_model_matches_lifelines(expected):
    """The bootstrap design holds out no patients, so both libraries fit all of `TRAINING`."""
    results = chariot.develop(TRAINING, FORMULA, split={"design": "bootstrap"})
    # The positional tolerances of `assert_allclose` are `rtol`, then `atol`.
    for cause_index, table in enumerate([results.coefficients, results.competing_coefficients]):
        assert_allclose(
            table.estimate.astype(float), expected["coefficients"][cause_index], 0, 1e-5
        )
        assert_allclose(
            table.standard_error.astype(float), expected["standard_errors"][cause_index], 1e-4
        )
    # chariot interpolates the baseline hazards, whereas lifelines' are step functions.
    risk = chariot.predict(results.model, PATIENTS, years=5).risk
    assert_allclose(risk, expected["incidence"], rtol=0.01)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_lifelines_model_is_validated_with_its_own_risks(name, fitters, expected):
    results = chariot.validate(fitters[name], PATIENTS, years=5)
    assert_allclose(results.model.predict_risk(PATIENTS, FIVE_YEARS), expected["risks"][name], 1e-5)
    mean_risk = get_measure(results, "mean_risk").estimate
    assert mean_risk == pytest.approx(np.mean(expected["risks"][name]), rel=1e-5)
    concordance = get_measure(results, "harrell_c_all_follow_up", years=None).estimate
    assert concordance == pytest.approx(expected["concordance"][name], abs=1e-5)


def test_unseen_level_is_reported_and_results_are_released(fitters, tmp_path):
    """Stage IV is not in the training data. `release` still writes a report, which warns of it."""
    patients = PATIENTS.assign(stage=PATIENTS.stage.replace("III", "IV"))
    results = chariot.validate(fitters["formula"], patients, years=5)
    assert "stage has levels that were not in" in results.release(tmp_path).read_text()


def test_other_time_unit_is_rejected(fitters):
    """The model was fitted to times in days but the data are in years, so its unit is required."""
    patients = PATIENTS.assign(time=PATIENTS.time / 365.25)
    with pytest.raises(InputError, match="model_time_unit: required"):
        chariot.validate(fitters["weibull"], patients, years=5, data={"time_unit": "years"})


class TestContract(AdapterContract):
    """Run the tests that every adapter of another library's model must pass on lifelines models."""

    @pytest.fixture(scope="class", params=["formula", "strata", "weibull"])
    @staticmethod
    def model(request, fitters):
        """The chariot model that `validate` builds around each named lifelines fitter."""
        return chariot.validate(fitters[request.param], PATIENTS, years=5).model

    @pytest.fixture
    def people(self):
        return PATIENTS.head(100)
