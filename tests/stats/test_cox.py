"""Cox regression with time-varying offsets, against R, statsmodels and scikit-survival."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import chariot
from chariot.cohort.patients import Cohort
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_newton, refit_warm_start
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.study.loading import load_study

# The published log hazard ratios of treatment and smoking changes.
OFFSETS = {
    "statin": -0.3102413,
    "antihypertensive": -0.3245535,
    "starts_smoking": 0.3410332,
    "stops_smoking": -0.2080456,
}


def test_default_offsets_match_published_values():
    """The default log hazard ratios for treatment and smoking changes are the CHARIOT paper's."""
    assert load_study().model.log_hazard_ratios == pytest.approx(OFFSETS, abs=1e-7)


def simulate_cohort(seed, row_count=120):
    """Simulate tied integer times, with log hazard ratios of 0.5 for `x` and `flag`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    flag = rng.integers(0, 2, row_count)
    time = np.ceil(rng.exponential(12 * np.exp(-0.5 * x - 0.5 * flag))).astype(int) + 1
    event = (rng.random(row_count) < 0.7).astype(int)
    return pd.DataFrame(
        {"patid": np.arange(row_count), "time": time, "event": event, "x": x, "flag": flag}
    )


def test_cox_fit_matches_r(survival_reference):
    fit = survival_reference.fit
    expected = survival_reference.expected["efron"]
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], abs=1e-6)
    assert fit.coefficients.to_dict() == pytest.approx(expected["coefficients"], rel=1e-6)
    assert fit.standard_errors.to_dict() == pytest.approx(expected["standard_errors"], rel=1e-6)


@pytest.mark.parametrize("days", [1826, 3652])
def test_predicted_risks_match_r(survival_reference, days):
    actual = survival_reference.fit.risk(survival_reference.patients, days)
    assert_allclose(actual, survival_reference.r_predictions[f"risk_{days}"], atol=1e-6)


def test_breslow_ties_and_frequency_weights_match_r(survival_reference):
    """R's weighted fit is named "bootstrap", because the weights are a bootstrap's row counts."""
    patients = survival_reference.patients
    arguments = (survival_reference.formula, survival_reference.intervals)
    breslow_fit = chariot.fit_cox(patients, *arguments, ties="breslow")
    assert breslow_fit.log_likelihood == pytest.approx(
        survival_reference.expected["breslow"]["log_likelihood"], abs=1e-6
    )
    weighted_fit = chariot.fit_cox(patients, *arguments, weights=patients.weight)
    assert weighted_fit.log_likelihood == pytest.approx(
        survival_reference.expected["bootstrap"]["log_likelihood"], abs=1e-6
    )
    assert_allclose(
        weighted_fit.risk(patients, 3652),  # 10 years, in days
        survival_reference.r_predictions.bootstrap_risk_3652,
        atol=1e-6,
    )


def test_cox_fit_with_treatment_offsets_matches_r_on_framingham(reference_directory):
    """Treatment changes during follow-up enter as offsets, with fixed log hazard ratios.

    Compare the log-likelihood and the 10-year (3,652-day) risks.
    """
    directory = reference_directory / "framingham"
    expected = json.loads((directory / "expected.json").read_text())
    patients = pd.read_csv(directory / "patients.csv").dropna(subset=["bmi", "cholesterol"])
    changes = pd.read_csv(directory / "changes.csv")
    # `row` is the patient's position in `patients`, or -1 if they were dropped above.
    changes["row"] = pd.Index(patients.patid).get_indexer(changes.patid)
    sorted_changes = changes[changes.row >= 0].sort_values(["row", "day"])
    follow_up = Cohort(patients, sorted_changes).build_treatment_follow_up(OFFSETS).follow_up
    # Each patient's follow-up is split into intervals of constant treatment, stored in CSR format.
    interval_counts = np.diff(follow_up.indptr)
    intervals = pd.DataFrame({"patid": patients.patid.repeat(interval_counts)})
    intervals = intervals.assign(stop=follow_up.stop, offset=follow_up.offset)
    intervals["start"] = intervals.groupby("patid").stop.shift(fill_value=0).to_numpy()
    fit = chariot.fit_cox(patients, expected["with_offsets"]["formula"], intervals)
    assert len(intervals) == expected["intervals"]
    assert fit.log_likelihood == pytest.approx(expected["with_offsets"]["log_likelihood"], abs=1e-6)
    expected_risks = pd.read_csv(directory / "expected_patients.csv").risk_3652
    assert_allclose(fit.risk(patients, 3652), expected_risks, atol=1e-6)


def test_cox_fit_with_offsets_matches_statsmodels(survival_reference):
    from statsmodels.duration.hazard_regression import PHReg

    patients = survival_reference.patients.head(600)
    rows = survival_reference.intervals.merge(patients.drop(columns="smoking"), on="patid")
    expected = PHReg(
        rows.stop,
        rows[["age", "sbp", "hypertension"]],
        status=(rows.event == 1) & (rows.stop == rows.time),
        entry=rows.start + 0.5,  # statsmodels counts a row as at risk at its entry time
        offset=rows.offset,
        ties="efron",
    ).fit()
    actual = chariot.fit_cox(patients, "age + sbp + hypertension", rows)
    assert_allclose(actual.coefficients, expected.params, rtol=1e-6)
    assert_allclose(actual.standard_errors, expected.bse, rtol=1e-6)


def test_cox_fit_without_offsets_matches_statsmodels_and_scikit_survival():
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv
    from statsmodels.duration.hazard_regression import PHReg

    patients = simulate_cohort(seed=1, row_count=400)
    efron_fit = PHReg(patients.time, patients[["x", "flag"]], patients.event, ties="efron").fit()
    assert_allclose(chariot.fit_cox(patients, "x + flag").coefficients, efron_fit.params, rtol=1e-5)
    columns = patients[["x", "flag"]]
    breslow_fit = CoxPHSurvivalAnalysis(tol=1e-14).fit(
        columns, Surv.from_dataframe("event", "time", patients)
    )
    expected_survival = [curve(10) for curve in breslow_fit.predict_survival_function(columns)]
    actual = chariot.fit_cox(patients, "x + flag", ties="breslow")
    assert_allclose(1 - actual.risk(patients, 10), expected_survival, atol=1e-7)


def test_cox_fit_matches_manual_calculation():
    # With hazard ratio r, the partial likelihood is r/(2r + 1) × 1/(r + 1), maximised at r = 1/√2.
    patients = pd.DataFrame({"time": [1, 2, 3], "event": [1, 1, 0], "x": [1, 0, 1]})
    fit = chariot.fit_cox(patients, "x")
    r = 2**-0.5
    assert fit.coefficients["x"] == pytest.approx(np.log(r))
    assert_allclose(fit.baseline_hazard, np.cumsum([1 / (2 * r + 1), 1 / (r + 1)]))


@given(st.integers(0, 10**6))
def test_fit_is_invariant_to_splitting_and_shuffling_intervals(seed):
    patients = simulate_cohort(seed)
    split_time = np.random.default_rng(seed).integers(1, patients.time)
    subintervals = [
        patients.assign(start=0, stop=split_time),
        patients.assign(start=split_time, stop=patients.time),
    ]
    intervals = pd.concat(subintervals).assign(offset=0.0).sample(frac=1, random_state=seed)
    split_fit = chariot.fit_cox(patients, "x * flag", intervals)
    unsplit_fit = chariot.fit_cox(patients, "x * flag")
    assert_allclose(split_fit.coefficients, unsplit_fit.coefficients, atol=1e-9)
    assert_allclose(split_fit.baseline_hazard, unsplit_fit.baseline_hazard, rtol=1e-8)


@given(st.integers(0, 10**6))
def test_frequency_weights_equal_duplicated_rows(seed):
    patients = simulate_cohort(seed)
    counts = np.random.default_rng(seed).poisson(1.5, len(patients))
    weighted_fit = chariot.fit_cox(patients, "rcs(x, 3) + flag", weights=counts)
    duplicated_fit = chariot.fit_cox(
        patients.loc[patients.index.repeat(counts)], "rcs(x, 3) + flag"
    )
    assert weighted_fit.log_likelihood == pytest.approx(duplicated_fit.log_likelihood, abs=1e-8)
    assert_allclose(weighted_fit.standard_errors, duplicated_fit.standard_errors, rtol=1e-5)
    pd.testing.assert_series_equal(
        weighted_fit.baseline_hazard, duplicated_fit.baseline_hazard, rtol=1e-6
    )


def test_proportional_offset_shifts_coefficient():
    """An offset of 0.3 × `flag` lowers the coefficient of `flag` by exactly 0.3."""
    patients = simulate_cohort(seed=2)
    intervals = patients.assign(start=0, stop=patients.time, offset=0.3 * patients.flag)
    shifted_coefficients = chariot.fit_cox(patients, "x + flag", intervals).coefficients
    assert_allclose(
        shifted_coefficients + np.array([0, 0.3]),
        chariot.fit_cox(patients, "x + flag").coefficients,
    )


def test_risk_is_invariant_to_time_and_predictor_units():
    """Converting days to years, and shifting and scaling `x`, leaves the 10-day risk unchanged."""
    patients = simulate_cohort(seed=3)
    rescaled = patients.assign(time=patients.time / 365.25, x=2000 + patients.x / 100)
    # Events fall on whole days. The extra half day stops rounding error from excluding day 10.
    risk = chariot.fit_cox(rescaled, "rcs(x, 3) + flag").risk(rescaled, 10.5 / 365.25)
    assert_allclose(
        risk, chariot.fit_cox(patients, "rcs(x, 3) + flag").risk(patients, 10), rtol=1e-6
    )


def test_aliased_columns_are_named_in_warning():
    """`twice` is collinear with `x`, and `constant` and `never` do not vary."""
    patients = simulate_cohort(seed=4).assign(
        twice=lambda frame: 2 * frame.x + 1, constant=5.0, never=0
    )
    with pytest.warns(UserWarning, match=r"aliased.*twice, constant, never"):
        fit = chariot.fit_cox(patients, "x + twice + constant + never")
    assert fit.coefficients.isna().tolist() == [False, True, True, True]
    assert_allclose(fit.risk(patients, 5), chariot.fit_cox(patients, "x").risk(patients, 5))


def test_warning_names_infinite_but_not_large_coefficients():
    patients = simulate_cohort(seed=5, row_count=500)
    # Nobody marked `event_free` has an event, so its coefficient is infinite. Dividing `x` by -26
    # changes its true coefficient from 0.5 to -13, which is large but finite.
    patients = patients.assign(
        event_free=(patients.event == 0) & (patients.index < 40), x=-patients.x / 26
    )
    with pytest.warns(UserWarning, match="infinity: event_free$"):
        fit = chariot.fit_cox(patients, "x + flag + event_free")
    assert fit.coefficients["x"] < -10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        pytest.param({"time": 0}, "time.*above 0", id="zero time"),
        pytest.param({"event": 0}, "no events", id="no events"),
        pytest.param({"event": 3}, "event must", id="unknown event code"),
        pytest.param({"x": np.nan}, r"\bx\b.*missing", id="missing predictor"),
        pytest.param({"x": np.inf}, r"\bx\b.*infinite", id="infinite predictor"),
    ],
)
def test_invalid_patients_raise_input_error(overrides, message):
    with pytest.raises(chariot.InputError, match=message):
        chariot.fit_cox(simulate_cohort(seed=6).assign(**overrides), "x + flag")


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        pytest.param(lambda rows: rows.iloc[1:], "intervals: 1 patients", id="patient omitted"),
        pytest.param(
            lambda rows: pd.concat([rows, rows.head(1)]),
            "intervals.*overlap",
            id="duplicate interval",
        ),
        pytest.param(
            lambda rows: rows.assign(stop=rows.stop + 1),
            "intervals.*patient's time",
            id="stop after follow-up",
        ),
        pytest.param(
            lambda rows: rows.assign(patid=rows.patid.astype(str)),
            "intervals.*patid not",
            id="unknown patid",
        ),
        pytest.param(lambda rows: rows.drop(columns="offset"), "column offset", id="no offset"),
    ],
)
def test_invalid_intervals_raise_input_error(corrupt_input, message):
    patients = simulate_cohort(seed=7)
    with pytest.raises(chariot.InputError, match=message):
        chariot.fit_cox(
            patients, "x", corrupt_input(patients.assign(start=0, stop=patients.time, offset=0.0))
        )


def test_risk_rejects_horizon_after_follow_up(survival_reference):
    with pytest.raises(chariot.InputError, match=r"20000.*within follow-up"):
        survival_reference.fit.risk(survival_reference.patients, 20_000)


def test_risk_rejects_unknown_level(survival_reference):
    patients = survival_reference.patients.assign(smoking="sometimes")
    with pytest.raises(chariot.InputError, match=r"smoking.*not among"):
        survival_reference.fit.risk(patients, 3652)  # 10 years, in days


def test_refit_without_covariance_matches_full_fit_coefficients():
    """A bootstrap refit that starts from the original fit may skip the covariance, for speed."""
    patients = simulate_cohort(seed=1, row_count=400)
    design = DesignMatrix.from_matrix(patients[["x", "flag"]].to_numpy(float))
    risk_sets = RiskSets(FollowUp.from_frames(patients))
    bootstrap_weights = np.random.default_rng(1).poisson(size=len(patients)).astype(float)
    bootstrap_likelihood = PartialLikelihood(design, risk_sets, bootstrap_weights)
    original_fit = fit_newton(PartialLikelihood(design, risk_sets))
    fast_fit = refit_warm_start(bootstrap_likelihood, original_fit, with_covariance=False)
    full_fit = fit_newton(bootstrap_likelihood)
    assert (np.abs(fast_fit.beta - full_fit.beta) < 1e-3 * full_fit.standard_errors).all()
    assert np.isnan(fast_fit.covariance).all()
