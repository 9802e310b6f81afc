"""Tests that the optional analyses correct their cause-specific hazards for tied event times."""

import numpy as np
import pandas as pd
import pytest
from lifetime.cohorts import fit_lifetime_model

import chariot
from chariot.stats.competing_risks import compute_tie_factors

OUTCOME_RATE, DEATH_RATE = 0.1, 0.2  # per year, at every age
FOLLOW_UP_YEARS = 12
HORIZON_DAYS = 1826  # 5 years
TRUE_RISK = OUTCOME_RATE / (OUTCOME_RATE + DEATH_RATE) * -np.expm1(-5 * (OUTCOME_RATE + DEATH_RATE))
TOLERANCE = 0.02  # relative; without the correction, the risks are about 6% too low


@pytest.fixture(scope="module")
def patients():
    """Patients who enter on a birthday, and whose events are recorded on the next birthday."""
    rng = np.random.default_rng(0)
    count = 30_000
    event_years = rng.exponential(1 / np.array([[OUTCOME_RATE], [DEATH_RATE]]), size=(2, count))
    age = rng.integers(60, 70, count)
    exit_age = age + np.ceil(event_years.min(axis=0)).clip(max=FOLLOW_UP_YEARS)
    return pd.DataFrame(
        {
            "patid": range(count),
            "age": age,
            "x": rng.normal(size=count),
            "frail": rng.integers(0, 2, count),
            "time": np.rint(365.25 * exit_age) - np.rint(365.25 * age),
            "event": (1 + event_years.argmin(axis=0)) * (event_years.min(axis=0) < FOLLOW_UP_YEARS),
        }
    )


def test_lifetime_risk_is_unbiased_with_ages_in_whole_years(patients):
    model = fit_lifetime_model(patients)
    assert model.predict_risk(patients, HORIZON_DAYS).mean() == pytest.approx(
        TRUE_RISK, rel=TOLERANCE
    )


@pytest.fixture(scope="module")
def yearly_patients(patients):
    """The same patients, with every follow-up time a multiple of 365 days."""
    return patients.assign(time=365 * np.rint(patients.time / 365.25))


def test_competing_risks_model_is_unbiased_with_times_in_whole_years(yearly_patients):
    settings = {"samples": 2, "folds": 2, "interactions": False, "years": [5]}
    results = chariot.run_target("competing_risks", yearly_patients, "x", competing_risks=settings)
    assert results.model.predict_risk(yearly_patients, HORIZON_DAYS).mean() == pytest.approx(
        TRUE_RISK, rel=TOLERANCE
    )


def test_cox_comparator_of_learners_is_unbiased_with_times_in_whole_years(yearly_patients):
    other_learners = [
        *("neural_network", "boosting", "random_forest", "stepwise_logistic", "lasso_logistic"),
        "support_vector_machine",
    ]
    settings = {"years": 5, "grids": dict.fromkeys(other_learners)}  # None disables a learner
    results = chariot.run_target("learners", yearly_patients, "x", learners=settings)
    deciles = results.tables["deciles"]
    assert np.average(deciles.predicted, weights=deciles.patients) == pytest.approx(
        TRUE_RISK, rel=TOLERANCE
    )


def test_tie_factors_ignore_patients_who_have_not_entered():
    """Two patients have different events on day 10. The fourth patient enters only on that day."""
    time, status = np.array([10, 10, 20, 20]), np.array([1, 2, 0, 0])
    factors = compute_tie_factors(time, status, cause=1, days=[10], entry=[0, 0, 0, 10])
    # Of 3 at risk, 2 leave: a hazard of log(3) shared by two events, instead of log(3 / 2).
    assert factors == pytest.approx([np.log(3) / 2 / np.log(3 / 2)])
