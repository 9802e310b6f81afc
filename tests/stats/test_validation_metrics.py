"""Counterfactual survival times, concordance, calibration and related estimators."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import chariot
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, iter_horizon_predictions
from chariot.metrics.registry import METRICS
from chariot.stats.censoring import CensoringWeights
from chariot.stats.concordance import sum_pair_weights
from chariot.stats.counterfactual import estimate_baseline_hazard
from chariot.stats.follow_up import FollowUp
from chariot.stats.kaplan_meier import assign_quantile_groups, compute_nelson_aalen
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.pooling import apply_rubins_rules
from chariot.stats.risk_predictions import RiskPredictions


@pytest.fixture(scope="module")
def validation_case(survival_reference):
    """Return (time, event, ten-year risk) for a simulated cohort, and R's validation results.

    The times and events are counterfactual: those expected if treatment had never changed.
    """
    r_predictions = survival_reference.r_predictions
    risk = survival_reference.fit.risk(survival_reference.patients, 3652)
    outcomes = (r_predictions.counterfactual_time, r_predictions.counterfactual_event, risk)
    return outcomes, survival_reference.expected["validation_at_3652_days"]


def test_counterfactual_times_match_r(survival_reference):
    """Survival times under unchanged treatment match R's, whatever the order of the input rows."""
    patients = survival_reference.patients.sample(frac=1, random_state=1)
    times = chariot.counterfactual_times(
        patients, survival_reference.intervals[::-1], survival_reference.fit.baseline_hazard
    )
    expected = survival_reference.r_predictions.loc[patients.index]
    assert_array_equal(times.patid, patients.patid)
    assert_array_equal(times.time, expected.counterfactual_time)
    assert_array_equal(times.event, expected.counterfactual_event)


def test_counterfactual_times_match_manual_calculation():
    """A counterfactual time is when the baseline alone would reach the patient's accrued hazard.

    `hazard` is the baseline cumulative hazard by day. Offsets are treatment log hazard ratios.
    """
    hazard = pd.Series([1.0, 2, 3, 4], index=[10, 20, 30, 40])
    patients = pd.DataFrame({"patid": [1, 2, 3], "time": [45, 40, 35], "event": [0, 1, 1]})
    intervals = pd.DataFrame(
        [
            (1, 0, 45, 0),
            (2, 0, 20, 0),
            (2, 20, 40, np.log(0.5)),
            (3, 0, 10, 0),
            (3, 10, 35, np.log(2)),
        ],
        columns=["patid", "start", "stop", "offset"],
    )
    times = chariot.counterfactual_times(patients, intervals, hazard)
    # Patient 1 has no offset, so is unchanged. Patient 2 accumulates a hazard of 2 + 0.5×2 = 3,
    # which the baseline reaches on day 30. Patient 3 accumulates 1 + 2×2 = 5, which the baseline
    # never reaches, so is censored at the end of the longest follow-up.
    assert times[["time", "event"]].to_numpy().tolist() == [[45, 0], [30, 1], [45, 0]]


def test_estimated_hazard_is_proportional_to_fitted_baseline(survival_reference):
    """Re-estimate the baseline hazard, with the fitted linear predictor as a fixed offset.

    The two baselines centre the linear predictor differently, so they differ by a constant factor.
    """
    linear_predictor = survival_reference.fit.terms.compute_linear_predictor(
        survival_reference.patients, survival_reference.fit.beta
    )
    cumulative_hazard = estimate_baseline_hazard(
        FollowUp.from_frames(survival_reference.patients, survival_reference.intervals),
        linear_predictor,
    )
    ratio = cumulative_hazard / survival_reference.fit.baseline_hazard
    assert_allclose(ratio, ratio.iloc[0], rtol=1e-9)


def test_concordance_matches_r_and_scikit_survival(validation_case):
    from sksurv.metrics import concordance_index_censored

    (time, event, risk), expected = validation_case
    actual = chariot.concordance(time, event, risk)
    assert actual.estimate == pytest.approx(expected["harrell_c"], abs=1e-9)
    assert actual.standard_error == pytest.approx(expected["harrell_se"], abs=1e-9)
    tied_risk = risk.round(2)
    tied_estimate = chariot.concordance(time, event, tied_risk).estimate
    assert tied_estimate == pytest.approx(
        concordance_index_censored(event == 1, time, tied_risk)[0], abs=1e-12
    )


@given(st.integers(0, 10**6))
def test_weighted_pair_totals_match_brute_force(seed):
    """Compare each patient's total weight of comparable and of concordant pairs.

    A pair's weight is the case weight of the patient with the earlier event, times the other
    patient's control weight. Tied risks count as half concordant.
    """
    rng = np.random.default_rng(seed)
    time = rng.integers(1, 6, 40)
    event = rng.random(40) < 0.5
    risk = rng.integers(0, 9, 40) / 9
    case_weights = rng.random(40)
    control_weights = rng.random(40)
    survives_longer = (time[:, None] < time) | ((time[:, None] == time) & ~event)
    pair_weights = event[:, None] * survives_longer * np.outer(case_weights, control_weights)
    concordant_weights = pair_weights * (1 + np.sign(risk[:, None] - risk)) / 2
    concordant, comparable = sum_pair_weights(time, event, risk, case_weights, control_weights)
    assert_allclose(concordant, concordant_weights.sum(0) + concordant_weights.sum(1), atol=1e-10)
    assert_allclose(comparable, pair_weights.sum(0) + pair_weights.sum(1), atol=1e-10)


@pytest.fixture(scope="module")
def calibration_result(validation_case):
    """Return the ten-year calibration of the reference fit, estimated from all follow-up."""
    outcomes, _ = validation_case
    return chariot.calibration(*outcomes, days=3652, whole_follow_up=True)


@pytest.mark.parametrize(
    ("attribute", "r_name"),
    [
        ("ici", "ici"),
        ("e50", "e50"),
        ("e90", "e90"),
        ("observed_over_expected", "observed_over_expected"),
        ("slope", "slope"),
        ("slope_standard_error", "slope_se"),
    ],
)
def test_calibration_statistic_matches_r(validation_case, calibration_result, attribute, r_name):
    _, expected = validation_case
    assert getattr(calibration_result, attribute) == pytest.approx(expected[r_name], abs=1e-6)


def test_smoothed_observed_risks_match_r(survival_reference, calibration_result):
    """Compare each patient's 10-year (3,652-day) observed risk on the smooth calibration curve."""
    assert_allclose(
        calibration_result.observed,
        survival_reference.r_predictions.smoothed_observed_3652,
        atol=1e-6,
    )


def test_calibration_accepts_risks_rounded_to_one(survival_reference, validation_case):
    """R's 10-year (3,652-day) risks include exactly 1, whose complementary log-log is infinite."""
    (time, event, _), expected = validation_case
    assert survival_reference.r_predictions.risk_3652.max() == 1
    actual = chariot.calibration(
        time, event, survival_reference.r_predictions.risk_3652, 3652, whole_follow_up=True
    )
    assert actual.observed_over_expected == pytest.approx(
        expected["observed_over_expected"], abs=1e-3
    )


def test_observed_over_expected_standard_error_matches_empirical_sd():
    """Simulate 300 validations of a correct model at time 100, and compare on the log scale."""
    rng = np.random.default_rng(1)
    log_ratios = []
    standard_errors = []
    for _ in range(300):
        linear_predictor = rng.normal(-2, 1, 1000)
        event_time = rng.exponential(100 * np.exp(-linear_predictor))
        censoring_time = rng.uniform(0, 250, 1000)
        outcomes = SurvivalOutcomes.from_events(
            np.ceil(np.minimum(event_time, censoring_time)), event_time < censoring_time
        )
        # The true baseline cumulative hazard at time 100 is 1, so its logarithm is 0.
        risks = RiskPredictions(linear_predictor, log_baseline=lambda horizon: 0)
        data = EvaluationData.from_single_model(outcomes, risks)
        # The last item has the predictions at the horizon, by model name.
        *_, models = iter_horizon_predictions(data, horizons=[100], options=EvaluationOptions())
        # This O/E ratio takes its observed risk from a Cox model fitted to all follow-up.
        result = METRICS["observed_over_expected_all_follow_up"].compute(models["model"])
        log_ratios.append(np.log(result.estimate))
        standard_errors.append(result.standard_error / result.estimate)
    # The tolerance is three Monte Carlo standard errors of an SD from 300 replicates.
    assert np.mean(standard_errors) == pytest.approx(np.std(log_ratios), rel=0.12)


def test_grouped_kaplan_meier_matches_r(validation_case):
    """Compare the observed 10-year (3,652-day) risk and its standard error in each risk decile."""
    (time, event, risk), expected = validation_case
    outcomes = SurvivalOutcomes(time.to_numpy(), event.to_numpy()).censor_at(3652)
    decile = assign_quantile_groups(risk, 10)
    # Within a decile, the inverse-probability-of-censoring weighted mean of the event indicator
    # equals the Kaplan-Meier risk.
    censoring = CensoringWeights(outcomes, horizon=3652, strata=decile)
    estimates = [
        censoring.estimate_mean(outcomes.event & (decile == index), denominator=decile == index)
        for index in range(10)
    ]
    actual = np.transpose([(estimate.estimate, estimate.standard_error) for estimate in estimates])
    deciles = pd.DataFrame(expected["deciles"])
    assert_allclose(actual, [deciles.observed, deciles.greenwood_se], atol=1e-9)


def test_nelson_aalen_matches_scikit_survival(survival_reference):
    from sksurv.nonparametric import nelson_aalen_estimator

    time = survival_reference.patients.time.to_numpy()
    event = survival_reference.patients.event.to_numpy() == 1
    times, hazard = nelson_aalen_estimator(event, time)
    assert_allclose(compute_nelson_aalen(time, event), hazard[np.searchsorted(times, time)])


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        pytest.param(
            lambda time, event, risk: (time, event, 100 * risk, 3652),
            "risk.*percentages",
            id="percentages",
        ),
        pytest.param(
            lambda time, event, risk: (time, event, risk[:10], 3652),
            "risk.*each patient",
            id="too few risks",
        ),
        pytest.param(
            lambda time, event, risk: (time, event, risk, 9999),
            "9999.*within follow-up",
            id="horizon after follow-up",
        ),
        pytest.param(
            lambda time, event, risk: (time, event, 0 * risk + 0.1, 3652),
            "risks.*differ",
            id="constant risk",
        ),
        pytest.param(
            lambda time, event, risk: (time, 0 * event, risk, 3652), "no events", id="no events"
        ),
    ],
)
def test_calibration_rejects_invalid_input(validation_case, corrupt_input, message):
    with pytest.raises(chariot.InputError, match=message):
        chariot.calibration(*corrupt_input(*validation_case[0]))


def test_rubins_rules_match_manual_calculation():
    # The within and between variances are both 1, so the total is 1 + (1 + 1/3) × 1 = 7/3.
    pooled = apply_rubins_rules(estimates=[1, 2, 3], standard_errors=[1, 1, 1])
    assert (pooled.estimate, pooled.standard_error**2) == pytest.approx((2, 7 / 3))
    # With m = 3 imputations, this is (m − 1) × (1 + within / ((1 + 1/m) × between))².
    assert pooled.degrees_of_freedom == pytest.approx(2 * (1 + 3 / 4) ** 2)
    # A single imputation gives the usual normal 95% interval.
    single_imputation = apply_rubins_rules(estimates=[5], standard_errors=[1])
    assert single_imputation.interval == pytest.approx((5 - 1.959964, 5 + 1.959964))


@pytest.mark.parametrize(
    ("parameter_count", "rate", "years", "expected"),
    [(162, 0.00491, 6.196, 437_350), (158, 0.00654, 6.355, 347_541)],
    ids=["female", "male"],
)
def test_sample_sizes_match_published_values(parameter_count, rate, years, expected):
    """Inputs are the CHARIOT paper's: `rate` is per person-year, and `years` is mean follow-up."""
    assert chariot.sample_size(parameter_count, rate, years, shrinkage=0.99) == expected


def test_sample_size_rejects_rate_per_thousand():
    """`rate` must be per person-year. A user passes 4.91 per 1,000 instead of 0.00491."""
    with pytest.raises(chariot.InputError, match=r"rate.*per person"):
        chariot.sample_size(parameters=162, rate=4.91, mean_follow_up=6.196, shrinkage=0.99)
