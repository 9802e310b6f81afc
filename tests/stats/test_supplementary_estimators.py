"""Competing risks, random intercepts, fractional polynomials and alternative imputers.

Constants in tests that compare with R are from survival 3.8.12, on the cohort in survival/.
"""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import chariot
from chariot.analyses.development import refit_first_imputation
from chariot.cohort.patients import Cohort
from chariot.stats.censoring import CensoringWeights
from chariot.stats.competing_risks import CauseSpecificBaselines
from chariot.stats.cox.penalties import fit_random_intercept
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import parse_formula
from chariot.stats.fractional_polynomials import select_powers
from chariot.stats.imputation.mice import MiceImputer
from chariot.stats.imputation.random_forest import RandomForestImputer
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.study.loading import load_study
from chariot.targets.competing_risks.model import fit_monthly_model


def estimate_aalen_johansen(time, status, horizon):
    """Return the cumulative incidence of status 1 at `horizon`. Status 2 is a competing event."""
    outcomes = SurvivalOutcomes(np.asarray(time), np.asarray(status)).censor_at(horizon)
    # The Aalen-Johansen estimate equals the censoring-weighted mean of the outcome indicator.
    weights = CensoringWeights(outcomes, horizon, strata=np.zeros(len(time), dtype=int))
    return weights.estimate_mean(outcomes.event)


@pytest.mark.parametrize(
    ("hypertension", "expected_estimate", "expected_standard_error"),
    [(0, 0.223067275, 0.00925532369), (1, 0.263813732, 0.01639816732)],
)
def test_aalen_johansen_matches_r(
    survival_reference, hypertension, expected_estimate, expected_standard_error
):
    """Compare the 10-year cumulative incidence, with and without hypertension, with R's."""
    patients = survival_reference.patients
    # In every third row, recode censoring (0) as a competing event (2).
    row_numbers = np.arange(1, len(patients) + 1)
    status = np.where((patients.event == 0) & (row_numbers % 3 == 0), 2, patients.event)
    in_group = patients.hypertension == hypertension
    actual = estimate_aalen_johansen(patients.time[in_group], status[in_group], horizon=3652)
    assert_allclose(actual.estimate, expected_estimate, atol=1e-8)
    assert_allclose(actual.standard_error, expected_standard_error, rtol=1e-7)


def test_aalen_johansen_matches_manual_calculation():
    """A status is 0 for censoring, 1 for the outcome and 2 for a competing event."""
    result = estimate_aalen_johansen(time=[1, 2, 3, 4, 5], status=[2, 1, 0, 1, 0], horizon=4)
    # Event-free survival × cause-specific hazard, summed over the events at times 2 and 4.
    assert result.estimate == pytest.approx(4 / 5 * 1 / 4 + 3 / 5 * 1 / 2)


@given(st.floats(1e-6, 1e-2), st.floats(0, 1e-2), st.integers(1, 400))
def test_constant_competing_hazards_match_closed_form(outcome_hazard, competing_hazard, days):
    """With constant hazards a (outcome) and b, the risk by t is a / (a + b) × (1 − e^−(a + b)t)."""
    grid_days = np.arange(0, 421, 30)
    cumulative_baselines = CauseSpecificBaselines(
        grid_days, outcome_hazard * grid_days, competing_hazard * grid_days
    )
    risk = cumulative_baselines.predict_risk(
        days, outcome_hazard_ratio=np.array([2.0]), death_hazard_ratio=3.0
    )
    total_hazard = 2 * outcome_hazard + 3 * competing_hazard
    assert risk[0] == pytest.approx(
        2 * outcome_hazard / total_hazard * -np.expm1(-total_hazard * days)
    )


def test_competing_risks_match_r_on_framingham(reference_directory):
    """Compare cause-specific Cox risks and the Aalen-Johansen estimate at 10 years (3,652 days)."""
    directory = reference_directory / "framingham"
    expected = json.loads((directory / "expected.json").read_text())["competing"]
    patients = pd.read_csv(directory / "patients.csv").dropna(subset=["bmi", "cholesterol"])
    spec = parse_formula(expected["formula"]).build_model_spec(patients)
    cohort = Cohort(patients, changes=pd.DataFrame({"row": np.array([], dtype=int)}))
    study = load_study(
        {"predictors": [{"name": "age", "type": "number"}], "model": {"formula": "age"}}
    )
    model = fit_monthly_model(spec, cohort, study)
    _, fit = refit_first_imputation(model, cohort, study)
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], abs=1e-6)
    expected_risks = pd.read_csv(directory / "expected_patients.csv").competing_risk_3652
    assert_allclose(model.predict_risk(patients, 3652), expected_risks, atol=1e-3)
    assert estimate_aalen_johansen(patients.time, patients.event, 3652).estimate == pytest.approx(
        expected["aalen_johansen_3652"], abs=1e-9
    )


def test_random_intercept_matches_r_gaussian_frailty(survival_reference):
    """The expected values are R's: the variance, then age's coefficient and eight intercepts."""
    patients = survival_reference.patients
    # Age is a fixed effect, and 15 mmHg bands of blood pressure are the clusters.
    x = np.column_stack([patients.age, pd.get_dummies(patients.sbp // 15)]).astype(float)
    is_random_effect = np.arange(x.shape[1]) > 0
    mixed_model = fit_random_intercept(
        DesignMatrix.from_matrix(x), RiskSets(FollowUp.from_frames(patients)), is_random_effect
    )
    assert mixed_model.variance == pytest.approx(0.04737346, rel=1e-3)
    expected_beta = [
        0.068602,
        -0.105635,
        -0.283758,
        -0.132663,
        0.100557,
        0.120187,
        0.181562,
        0.080809,
        0.038942,
    ]
    assert_allclose(mixed_model.fit.beta, expected_beta, atol=1e-4)


@pytest.mark.parametrize(
    ("true_log_hazard", "powers"),
    [
        (lambda x: x / 2, (1,)),
        (lambda x: 2 * np.log(x), (0,)),
        (lambda x: 2 / x + x**2 / 6, (-1, 2)),
    ],
    ids=["linear", "logarithmic", "second degree"],
)
def test_fractional_polynomial_selection_recovers_true_powers(true_log_hazard, powers):
    """Power 0 means log(x)."""
    rng = np.random.default_rng(1)
    x = rng.uniform(0.3, 5, 6000)
    patients = pd.DataFrame(
        {"x": x, "time": rng.exponential(np.exp(-true_log_hazard(x))), "event": 1}
    )

    def compute_log_likelihood(candidate_powers):
        return chariot.fit_cox(patients, f"fp(x, {list(candidate_powers['x'])})").log_likelihood

    assert select_powers(["x"], compute_log_likelihood) == {"x": powers}


def simulate_incomplete_data(row_count=3000):
    """Return complete data with y ≈ x², and a copy in which `y` and `kind` are partly missing.

    `y` is missing more often at large `x`, which biases its complete-case mean. `kind` is the sign
    of `x`. It uses the same mask in reverse order, so it is missing completely at random.
    """
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    full_data = pd.DataFrame(
        {"x": x, "y": x**2 + rng.normal(0, 0.3, row_count), "time": 1, "event": 0}
    )
    full_data["kind"] = pd.Categorical(np.where(x > 0, "high", "low"), ["low", "high", "unused"])
    is_missing = rng.random(row_count) < np.where(x > 0.5, 0.7, 0.1)
    return full_data, full_data.assign(
        y=full_data.y.mask(is_missing), kind=full_data.kind.mask(is_missing[::-1])
    )


def test_forest_imputation_uses_competing_events():
    """`x` is 3 higher in patients with a competing event, and nothing else predicts it."""
    rng = np.random.default_rng(0)
    event = rng.integers(0, 3, 900)  # 0 is censored, 1 the outcome and 2 a competing event
    x = rng.normal(size=900) + 3 * (event == 2)
    is_missing = rng.random(900) < 0.3
    patients = pd.DataFrame(
        {"time": rng.integers(1, 1000, 900), "event": event, "x": np.where(is_missing, np.nan, x)}
    )
    imputation = RandomForestImputer(patients, parse_formula("x")).run(iterations=2, rng=rng)
    imputed_means = imputation.fill_missing(patients)[is_missing].groupby("event")["x"].mean()
    assert imputed_means.tolist() == pytest.approx([0, 0, 3], abs=0.5)


def test_forest_imputation_removes_complete_case_bias_and_is_reproducible():
    """`y` is missing more often at large `x`, which biases its complete-case mean.

    The category `kind` is the sign of `x`, so it should be imputed almost without error.
    """
    full_data, patients = simulate_incomplete_data()
    imputer = RandomForestImputer(patients, parse_formula("x + y + kind"), use_outcome=False)
    first_run, second_run = (
        imputer.run(iterations=2, rng=np.random.default_rng(1)).fill_missing(patients)
        for _ in range(2)
    )
    assert abs(patients.y.mean() - full_data.y.mean()) > 0.1
    assert first_run.y.mean() == pytest.approx(full_data.y.mean(), abs=0.03)
    assert (first_run.kind == full_data.kind).mean() > 0.98
    pd.testing.assert_frame_equal(first_run, second_run)


def test_held_out_rows_do_not_affect_imputation():
    """Only the first 2,000 rows train the imputation model or donate values.

    Adding 100 to `y` in the other rows must therefore leave every imputed value unchanged.
    """
    _, patients = simulate_incomplete_data()
    is_training = np.arange(len(patients)) < 2000
    formula = parse_formula("rcs(x, 4) + y")
    perturbed = patients.assign(y=patients.y.mask(~is_training, patients.y + 100))
    original_values, perturbed_values = (
        MiceImputer(frame, formula, use_outcome=False, training_mask=is_training)
        .run(iterations=2, rng=np.random.default_rng(1))
        .values_by_variable["y"]
        for frame in (patients, perturbed)
    )
    assert original_values.max() < 50  # so a donated value that had 100 added would differ
    assert_allclose(original_values, perturbed_values)
