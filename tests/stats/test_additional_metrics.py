"""Discrimination, Brier scores, explained variation, IPCW and Cox diagnostics.

Constants in tests that compare with R are from survival 3.8.12, on the cohort in survival/.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import chariot
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, tabulate_metrics
from chariot.metrics.performance import PERFORMANCE_TABLE, MetricsEstimator
from chariot.stats import explained_variation
from chariot.stats.censoring import CensoringWeights
from chariot.stats.concordance import estimate_harrell_c
from chariot.stats.cox.influence import CoxInfluence
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.proportional_hazards import GLOBAL_TEST_LABEL, run_proportional_hazards_test
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_newton, refit_warm_start
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.outcomes import SurvivalOutcomes, WeightPeriod
from chariot.stats.risk_predictions import RiskPredictions

LINEAR_FORMULA = "age + sbp + hypertension"


def build_likelihood(fit, patients, intervals=None, weights=None):
    """Return the partial likelihood of `patients` under the model specification of `fit`."""
    risk_sets = RiskSets(FollowUp.from_frames(patients, intervals))
    return PartialLikelihood(DesignMatrix(fit.terms, patients), risk_sets, weights)


def simulate_untied_outcomes(row_count, seed):
    """Return continuous (time, event, true linear predictor) from an exponential model."""
    rng = np.random.default_rng(seed)
    linear_predictor = rng.normal(size=row_count)
    event_time = rng.exponential(np.exp(-linear_predictor))
    censoring_time = rng.uniform(0, 3, row_count)
    return np.minimum(event_time, censoring_time), event_time < censoring_time, linear_predictor


def simulate_ipcw_outcomes(row_count, seed):
    """Return (outcomes, linear predictor), with random inverse probability of censoring weights.

    Each patient still at risk gets a new weight at times 0, 1 and 2.
    """
    time, event, linear_predictor = simulate_untied_outcomes(row_count, seed)
    rng = np.random.default_rng(seed)
    periods = [
        WeightPeriod(day, rng.uniform(1, 4, np.sum(time > day)))
        for day in range(3)
        if time.max() > day
    ]
    return SurvivalOutcomes(time, event.view(np.int8), periods=tuple(periods)), linear_predictor


def compute_metrics(time, event, risks, horizon, *keys):
    """Return the metrics `keys` at `horizon`, indexed by key, with marginal censoring weights."""
    data = EvaluationData.from_single_model(
        SurvivalOutcomes.from_events(np.asarray(time), np.asarray(event) == 1), risks
    )
    (table,) = tabulate_metrics(
        [data],
        {1: horizon},  # the key is the horizon's label in years, which is arbitrary here
        {PERFORMANCE_TABLE: MetricsEstimator(*keys)},
        EvaluationOptions(min_event_count=1, censoring="marginal"),
    ).values()
    return table.set_index("measure")


def test_ten_year_metrics_match_r(survival_reference):
    """Validate 10-year (3,652-day) risks against survival times adjusted for treatment changes."""
    r_predictions = survival_reference.r_predictions
    expected = survival_reference.expected["validation_at_3652_days"]
    r_name_by_metric = {
        "uno_c": "uno_c",
        "auc": "auc",
        "brier": "brier",
        "null_brier": "brier_null",
    }
    outcomes = (r_predictions.counterfactual_time, r_predictions.counterfactual_event)
    risks = RiskPredictions.from_risk(r_predictions.risk_3652.to_numpy())
    estimates = compute_metrics(
        *outcomes, risks, 3652, *r_name_by_metric, "royston_d_all_follow_up"
    ).estimate
    assert estimates[list(r_name_by_metric)].tolist() == pytest.approx(
        [expected[name] for name in r_name_by_metric.values()], abs=2e-3
    )
    assert estimates["royston_d_all_follow_up"] == pytest.approx(expected["royston_d"], abs=1e-2)


def test_metrics_match_scikit_survival_without_ties():
    """Compare Uno's C, the AUC and the integrated Brier score at a horizon of 2."""
    from sksurv import metrics
    from sksurv.util import Surv

    time, event, linear_predictor = simulate_untied_outcomes(400, 1)
    y = Surv.from_arrays(event, time)
    horizon = 2
    times = np.arange(1, 21) / 10
    # The true cumulative baseline hazard at time t is t.
    risks = RiskPredictions(linear_predictor, log_baseline=np.log)
    estimates = compute_metrics(
        time, event, risks, horizon, "uno_c", "auc", "integrated_brier"
    ).estimate
    expected_c, *_ = metrics.concordance_index_ipcw(y, y, linear_predictor, horizon)
    assert estimates["uno_c"] == pytest.approx(expected_c)
    expected_aucs, _ = metrics.cumulative_dynamic_auc(y, y, linear_predictor, [horizon])
    assert estimates["auc"] == pytest.approx(expected_aucs[0])
    survival_probabilities = np.exp(-np.outer(np.exp(linear_predictor), times))
    _, brier_scores = metrics.brier_score(y, y, survival_probabilities, times)
    assert estimates["integrated_brier"] == pytest.approx(
        np.trapezoid([0, *brier_scores], [0, *times]) / horizon
    )


@given(st.integers(0, 1000))
def test_pseudo_value_equals_derivative_with_respect_to_case_weight(seed):
    """Check the pseudo-values of a total: the sum of censoring weight × linear predictor.

    The pseudo-values should sum to that total. Each should also equal the total's derivative with
    respect to that patient's log case weight. Follow-up is censored at a horizon of 1.2.
    """
    ipcw_outcomes, linear_predictor = simulate_ipcw_outcomes(40, seed)
    outcomes = ipcw_outcomes.censor_at(1.2)
    strata = np.arange(40) % 2
    case_weighted = SurvivalOutcomes(outcomes.time, outcomes.status, np.exp(linear_predictor / 2))
    for variant in (outcomes, case_weighted):
        censoring = CensoringWeights(variant, 1.2, strata)
        pseudo_values = censoring.compute_pseudo_values(censoring.weights * linear_predictor)
        assert pseudo_values.sum() == pytest.approx(censoring.weights @ linear_predictor)
    # Finite difference: increase one patient's case weight by a factor of 1 + 1e-6.
    perturbed = replace(
        case_weighted,
        case_weights=case_weighted.case_weights * np.where(np.arange(40) == seed % 40, 1 + 1e-6, 1),
    )
    derivative = (
        (CensoringWeights(perturbed, 1.2, strata).weights - censoring.weights)
        @ linear_predictor
        / 1e-6
    )
    assert pseudo_values[seed % 40] == pytest.approx(derivative, abs=1e-4)


def test_proportional_hazards_test_matches_r(survival_reference):
    """Compare with R's `cox.zph`, for a model with time-varying offsets and for one without."""
    partial_likelihood = build_likelihood(
        survival_reference.fit, survival_reference.patients, survival_reference.intervals
    )
    global_chi_squared = (
        run_proportional_hazards_test(partial_likelihood, survival_reference.fit)
        .set_index("term")
        .chi_squared[GLOBAL_TEST_LABEL]
    )
    assert global_chi_squared == pytest.approx(
        survival_reference.expected["efron"]["ph_test_global_chisq"], abs=1e-4
    )
    fit = chariot.fit_cox(survival_reference.patients, LINEAR_FORMULA)
    tests = run_proportional_hazards_test(build_likelihood(fit, survival_reference.patients), fit)
    # R's results for each of the three terms, and then for the global test.
    assert_allclose(
        tests.chi_squared, [1.197564887, 0.0603505257, 1.5567285819, 3.252362906], rtol=1e-5
    )
    assert_allclose(tests.p, [0.273808923, 0.805942776, 0.212144862, 0.354328063], rtol=1e-5)


def test_explained_variation_matches_r(survival_reference):
    """Compare Royston's D, two R² measures and Gönen and Heller's C with R's `royston`."""
    patients = survival_reference.patients
    fit = chariot.fit_cox(patients, LINEAR_FORMULA)
    linear_predictor = fit.terms.compute_linear_predictor(patients, fit.beta)
    expected = {
        "royston_d_all_follow_up": 2.396221396,
        "r2_d": 0.578196497,
        "r2_pm": 0.50058685,
        "gonen_heller_c": 0.757616553,
    }
    # These measures use all follow-up, so the baseline hazard and the horizon (1) are arbitrary.
    risks = RiskPredictions(linear_predictor, log_baseline=np.log)
    actual = compute_metrics(patients.time, patients.event, risks, 1, *expected)
    assert actual.estimate.to_dict() == pytest.approx(expected, abs=1e-4)
    # The first row is Royston's D.
    assert actual.standard_error.iloc[0] == pytest.approx(0.069299441, abs=1e-4)
    assert actual.estimate["gonen_heller_c"] == pytest.approx(expected["gonen_heller_c"], abs=1e-6)


def test_explained_randomness_matches_manual_calculation():
    # Kent and O'Quigley's ρ²w,a = v / (1 + v), where v = 1 is the linear predictor's variance.
    assert explained_variation.estimate_rho2_wa(np.array([-1.0, 0, 1])).estimate == 0.5
    # The patient with the only event has a hazard ratio of 3, so the partial likelihood is 3/4,
    # against 1/2 under the null. The likelihood ratio is therefore 3/2, and O'Quigley's
    # ρ²k = 1 - ratio^(-2 / events) = 5/9.
    outcomes = SurvivalOutcomes(np.array([1, 2]), np.array([1, 0]))
    linear_predictor = np.log([3.0, 1])
    assert explained_variation.estimate_rho2_k(
        outcomes, linear_predictor
    ).estimate == pytest.approx(5 / 9)
    # Royston's R² = ρ²k / (ρ²k + (1 - ρ²k) π²/6).
    assert explained_variation.estimate_royston_r2(
        outcomes, linear_predictor
    ).estimate == pytest.approx(5 / (5 + 4 * np.pi**2 / 6))


@pytest.mark.parametrize(
    "estimate_metric",
    [explained_variation.estimate_gonen_heller_c, explained_variation.estimate_r2_pm],
)
def test_standard_errors_from_linear_predictor_match_empirical_sd(estimate_metric):
    """Over 60 samples of 300 patients, the mean standard error matches the estimates' SD."""
    results = [
        estimate_metric(linear_predictor)
        for linear_predictor in np.random.default_rng(1).normal(size=(60, 300))
    ]
    empirical_sd = np.std([result.estimate for result in results])
    assert np.mean([result.standard_error for result in results]) == pytest.approx(
        empirical_sd, rel=0.25
    )


def test_warm_started_refit_matches_r_on_bootstrap_sample(survival_reference):
    """A refit that starts from the original coefficients (warm) equals one from zero (cold).

    The column `weight` is the number of times that each patient is in the bootstrap sample.
    """
    counts = survival_reference.patients.weight.to_numpy(dtype=float)
    partial_likelihood = build_likelihood(
        survival_reference.fit, survival_reference.patients, survival_reference.intervals, counts
    )
    warm_fit = refit_warm_start(partial_likelihood, survival_reference.fit)
    cold_fit = fit_newton(partial_likelihood)
    assert warm_fit.log_likelihood == pytest.approx(
        survival_reference.expected["bootstrap"]["log_likelihood"], abs=1e-6
    )
    assert_allclose(warm_fit.coefficients, cold_fit.coefficients, atol=1e-5)
    assert_allclose(warm_fit.standard_errors, cold_fit.standard_errors, rtol=1e-3)


def test_time_varying_weights_fit_matches_explicit_likelihood():
    from scipy.optimize import minimize_scalar

    outcomes, linear_predictor = simulate_ipcw_outcomes(300, 2)
    # Split follow-up into (start, stop] rows with constant weights. Each period has length 1.
    periods = []
    for period, (rows, _, weights) in enumerate(outcomes.iter_periods()):
        stop = np.minimum(outcomes.time[rows], period + 1)
        event = outcomes.event[rows] & (stop == outcomes.time[rows])
        columns = {"start": period, "stop": stop, "event": event, "x": linear_predictor[rows]}
        periods.append(pd.DataFrame(columns).assign(weight=weights / weights.mean()))
    start, stop, event, x, weight = pd.concat(periods).to_numpy(float).T
    is_event = event == 1
    event_times = stop[is_event, None]
    at_risk = (start < event_times) & (stop >= event_times)  # one row per event

    def compute_negative_log_likelihood(beta):
        """Return minus the weighted Breslow log partial likelihood."""
        risk_set_sums = at_risk @ (weight * np.exp(beta * x))
        return weight[is_event] @ (np.log(risk_set_sums) - beta * x[is_event])

    optimum = minimize_scalar(compute_negative_log_likelihood)
    follow_up, weights = outcomes.to_cox_inputs()
    partial_likelihood = PartialLikelihood(
        DesignMatrix.from_columns(x=linear_predictor), RiskSets(follow_up), weights, "breslow"
    )
    assert fit_newton(partial_likelihood).beta[0] == pytest.approx(optimum.x, abs=1e-5)


def test_coefficient_influence_matches_statsmodels_robust_error():
    """A coefficient's robust standard error is the root sum of squares of its dfbeta values.

    statsmodels has no weights, so rows are repeated and clustered by patient.
    """
    from statsmodels.duration.hazard_regression import PHReg

    time, event, linear_predictor = simulate_untied_outcomes(300, 3)
    table = pd.DataFrame({"time": time, "event": event, "x": linear_predictor})
    table["weight"] = np.ceil(1 + linear_predictor**2)
    duplicated_rows = table.loc[table.index.repeat(table.weight)]
    expected_fit = PHReg(duplicated_rows.time, duplicated_rows[["x"]], duplicated_rows.event).fit(
        groups=duplicated_rows.index.to_numpy()
    )
    risk_sets = RiskSets(FollowUp.from_times(time, event))
    partial_likelihood = PartialLikelihood(
        DesignMatrix.from_columns(x=linear_predictor), risk_sets, table.weight.to_numpy(), "breslow"
    )
    influence = CoxInfluence(partial_likelihood, fit_newton(partial_likelihood))
    dfbeta = influence.compute_for_contrast(np.ones(1))  # the contrast selects the only coefficient
    standard_error = np.linalg.norm(dfbeta)
    assert standard_error == pytest.approx(expected_fit.bse[0], rel=1e-3)


@given(st.integers(0, 1000))
def test_weighted_concordance_matches_brute_force(seed):
    """Harrell's C weights each pair by both patients' censoring weights at the earlier event time.

    With weights of 1, the standard error equals the unweighted one.
    """
    outcomes, linear_predictor = simulate_ipcw_outcomes(40, seed)
    time = outcomes.time
    concordant = 0
    comparable = 0
    for i in np.flatnonzero(outcomes.event):
        # Period k covers the times in (k, k + 1], and has a weight for each patient then at risk.
        period = int(np.ceil(time[i])) - 1
        weight = pd.Series(outcomes.periods[period].weights, np.flatnonzero(time > period))
        later_indices = np.flatnonzero(time > time[i])
        comparable += weight[i] * weight[later_indices].sum()
        concordant += (
            weight[i]
            * weight[later_indices][linear_predictor[later_indices] < linear_predictor[i]].sum()
        )
    assert estimate_harrell_c(outcomes, linear_predictor).estimate == pytest.approx(
        concordant / comparable
    )
    unit_periods = tuple(
        WeightPeriod(start, np.ones(len(weights))) for start, weights in outcomes.periods
    )
    unit_weighted, unweighted = (
        estimate_harrell_c(replace(outcomes, periods=periods), linear_predictor)
        for periods in (unit_periods, ())
    )
    assert unit_weighted.standard_error == pytest.approx(unweighted.standard_error)
