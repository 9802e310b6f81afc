"""Simulations with known risks: calibration, detection of miscalibration and interval coverage."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chariot
from chariot.metrics.calibration import (
    CALIBRATION_CURVE_TABLE,
    CALIBRATION_GROUPS_TABLE,
    CalibrationCurveEstimator,
    GroupedCalibration,
)
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, tabulate_metrics
from chariot.metrics.net_benefit import DECISION_CURVE_TABLE, NetBenefitEstimator
from chariot.metrics.performance import (
    PERFORMANCE_TABLE,
    MetricDifferenceEstimator,
    MetricsEstimator,
)
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.loading import load_study
from chariot.synthetic.tables import simulate_tables


@pytest.fixture(scope="module")
def true_outcomes():
    """Return the true risks and untreated outcomes of 400,000 synthetic patients."""
    return simulate_tables(
        load_study({"synthetic": {"people": 400_000, "seed": 7}}).synthetic
    ).truth


def evaluate_at_ten_years(truth, estimators):
    """Return one table per estimator, evaluating simulated patients' true 10-year risks.

    The outcomes are those that would occur if treatment never changed. Ten years is 3,652 days.
    """
    outcomes = SurvivalOutcomes.from_events(
        truth.time_unchanged.to_numpy(), truth.event_unchanged.to_numpy() == 1
    )
    data = EvaluationData.from_single_model(
        outcomes, RiskPredictions.from_risk(truth.risk_3652.to_numpy())
    )
    return tabulate_metrics([data], {10: 3652}, estimators, EvaluationOptions()).values()


def test_true_risks_are_calibrated_in_small_subgroups_with_merged_groups(true_outcomes):
    """Draw 400 samples of 1,000 patients from ethnic minorities, who have few events.

    Deciles of risk are merged until each group has 10 events, which leaves at most three groups.
    Their size-weighted mean observed and predicted risks should equal the overall values. The
    predictions are the true risks, so observed/predicted should be near 1.
    """
    minorities = true_outcomes[true_outcomes.ethnicity != "white"]
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(400):
        groups, measures = evaluate_at_ten_years(
            minorities.iloc[rng.choice(len(minorities), 1000)],
            {
                CALIBRATION_GROUPS_TABLE: GroupedCalibration(group_count=10, min_count=10),
                PERFORMANCE_TABLE: MetricsEstimator("observed", "mean_risk"),
            },
        )
        if len(groups):
            assert len(groups) < 4
            weighted_means = groups.patients @ groups[["observed", "predicted"]] / 1000
            rows.append([*weighted_means, *measures.estimate])
    grouped_means, overall_means = np.mean(rows, axis=0).reshape(2, 2)
    assert grouped_means == pytest.approx(overall_means)
    observed, predicted = grouped_means
    assert observed / predicted == pytest.approx(1, abs=0.05)


def test_true_risks_are_calibrated_in_every_risk_band(true_outcomes):
    """In each of five risk bands O/E is near 1, and the calibration test does not reject."""
    bands = GroupedCalibration(cut_points=[0.05, 0.1, 0.15, 0.2])
    groups, measures = evaluate_at_ten_years(
        true_outcomes,
        {
            CALIBRATION_GROUPS_TABLE: bands,
            PERFORMANCE_TABLE: MetricsEstimator("calibration_p", groups=bands),
        },
    )
    assert (groups.observed / groups.predicted).tolist() == pytest.approx([1] * 5, abs=0.05)
    assert measures.estimate[0] > 0.05


def test_true_risks_attain_theoretical_metrics_and_net_benefit(true_outcomes):
    """Each confidence interval covers the value implied by the true 10-year (3,652-day) risks."""
    risk = true_outcomes.risk_3652
    random_risk = np.random.default_rng(1).uniform(0, 1, len(true_outcomes))
    # The "unchanged" outcomes are those that would occur if treatment never changed.
    result = chariot.evaluate(
        true_outcomes.time_unchanged,
        true_outcomes.event_unchanged,
        {"noise": random_risk, "true": risk},
        horizon=3652,
    )
    sorted_risk = np.sort(risk)
    # For each patient, the expected number of non-cases with a lower risk, counting ties as half.
    lower_non_cases = np.cumsum(1 - sorted_risk) - (1 - sorted_risk) / 2
    # The expectations of the metrics when each patient's outcome is Bernoulli(risk).
    expected = {
        "observed": risk.mean(),
        "brier": np.mean(risk * (1 - risk)),
        "auc": sorted_risk @ lower_non_cases / risk.sum() / (1 - risk).sum(),
        "ici": 0,  # integrated calibration index
    }
    measures = result.measures.query("model == 'true'").set_index("measure")
    for key, value in expected.items():
        assert measures.lower[key] <= value <= measures.upper[key], key
    net_benefit = result.net_benefit.set_index(["model", "threshold"]).loc["true", 0.1]
    # At a threshold of 0.1, a false positive has weight 0.1 / 0.9 = 1/9.
    assert net_benefit.lower < np.mean((risk >= 0.1) * (risk - (1 - risk) / 9)) < net_benefit.upper


def simulate_waning_effect(row_count, rng):
    """Return patients and their true five-year risks under non-proportional hazards.

    The log hazard ratio of `x` falls from 1 to 0.5 at five years (1,826 days). Hazards are per day.
    """
    x = rng.normal(size=row_count)
    early_hazard = 2e-5 * np.exp(x)
    late_hazard = 4e-5 * np.exp(x / 2)
    # The event occurs when the cumulative hazard reaches a standard exponential draw.
    exponential_draw = rng.exponential(size=row_count)
    event_time = np.where(
        exponential_draw < early_hazard * 1826,
        exponential_draw / early_hazard,
        1826 + (exponential_draw - early_hazard * 1826) / late_hazard,
    )
    censoring_time = np.minimum(rng.exponential(7000, row_count), 5500)
    patients = {
        "time": np.ceil(np.minimum(event_time, censoring_time)),
        "event": event_time <= censoring_time,
        "x": x,
    }
    return pd.DataFrame(patients), -np.expm1(-early_hazard * 1826)


def test_calibration_detects_non_proportional_hazards():
    """The true log hazard ratio halves at 5 years (1,826 days). The fitted one is constant."""
    rng = np.random.default_rng(1)
    fit = chariot.fit_cox(simulate_waning_effect(100_000, rng)[0], "x")
    validation_data, true_risk = simulate_waning_effect(100_000, rng)
    result = chariot.evaluate(
        validation_data.time,
        validation_data.event,
        {"fitted": fit.risk(validation_data, 1826), "true": true_risk},
        horizon=1826,
    )
    measures = result.measures.set_index(["model", "measure"])
    # The Cox model averages the early and late effects, so its five-year calibration slope is well
    # above 1. `ici` is the integrated calibration index. The "fitted" values are approximate
    # large-sample results, and the "true" values are those of perfect calibration.
    for key, value in {
        ("fitted", "slope"): 1.46,
        ("fitted", "ici"): 0.013,
        ("true", "slope"): 1,
        ("true", "ici"): 0,
    }.items():
        assert measures.lower[key] <= value <= measures.upper[key], key
    assert measures.lower["fitted", "slope"] > 1.4
    assert measures.lower["fitted", "ici"] > 0.01


def simulate_risk_dependent_censoring(row_count, rng, competing=False, weighted=False):
    """Simulate evaluation data in which low-risk patients are censored earlier.

    The model "true" has the true risks at time 1000. The model "other" is too extreme and noisy.
    `competing` adds competing events, and `weighted` adds random sampling weights.
    """
    linear_predictor = rng.normal(-1.5, 1, row_count)
    risk = -np.expm1(-np.exp(linear_predictor))
    is_case = rng.random(row_count) < risk
    # The horizon is time 1 until times are multiplied by 1000 below. A case's event time is
    # exponential, truncated at the horizon. Everyone else's is set to 2, beyond the horizon.
    event_time = np.where(
        is_case, -np.log1p(-risk * rng.random(row_count)) / np.exp(linear_predictor), 2
    )
    competing_time = np.where(~is_case & competing, rng.exponential(2, row_count), np.inf)
    mean_censoring_time = 3 * expit(2 * linear_predictor + 3) + 0.5  # rises with risk
    # The row with the earliest time gives the status: 0 censored, 1 outcome, 2 competing event.
    times = np.array([rng.exponential(mean_censoring_time), event_time, competing_time])
    weights = rng.integers(1, 5, row_count) * 1.0 if weighted else None
    outcomes = SurvivalOutcomes(
        np.ceil(1000 * times.min(axis=0)).astype(int), times.argmin(axis=0), weights
    )
    miscalibrated_risk = -np.expm1(
        -np.exp(1.3 * linear_predictor + 0.7 + rng.normal(0, 0.5, row_count))
    )
    return EvaluationData(
        outcomes,
        {
            "true": RiskPredictions.from_risk(risk),
            "other": RiskPredictions.from_risk(miscalibrated_risk),
        },
    )


@pytest.mark.parametrize(
    "scenario",
    [{}, {"competing": True}, {"weighted": True}],
    ids=["default", "competing events", "case weights"],
)
@pytest.mark.long
def test_confidence_intervals_cover_large_sample_estimates(scenario):
    """The 95% intervals from 150 samples of 1,500 should cover estimates from one of 400,000."""
    concordance_keys = ("wolbers_c",) if "competing" in scenario else ("harrell_c", "uno_c")
    estimators = {
        PERFORMANCE_TABLE: MetricsEstimator(
            "observed_over_expected",
            "slope",
            "ici",
            "auc",
            "brier",
            "null_brier",
            "scaled_brier",
            *concordance_keys,
        ),
        PERFORMANCE_TABLE.derive_schema("differences"): MetricDifferenceEstimator(
            "auc", "brier", *concordance_keys
        ),
        DECISION_CURVE_TABLE: NetBenefitEstimator([0.2]),
        CALIBRATION_GROUPS_TABLE: GroupedCalibration(cut_points=[0.2]),
    }

    def simulate_estimates(row_count, rng):
        """Return the estimates and confidence limits of all `estimators` for one new sample."""
        tables = tabulate_metrics(
            [simulate_risk_dependent_censoring(row_count, rng, **scenario)],
            horizons={1: 1000},  # one horizon, labelled 1, at time 1000
            estimators=estimators,
            options=EvaluationOptions(knot_count=3),  # of the calibration curve's spline
        )
        # Give every table's point estimate the same column name.
        renamed_tables = [
            table.rename(columns={"net_benefit": "estimate", "observed": "estimate"})
            for table in tables.values()
        ]
        return pd.concat(renamed_tables, ignore_index=True)

    rng = np.random.default_rng(1)
    large_sample = simulate_estimates(400_000, rng)
    replicates = [simulate_estimates(1500, rng) for _ in range(150)]
    coverage = np.mean(
        [
            (replicate.lower <= large_sample.estimate) & (large_sample.estimate <= replicate.upper)
            for replicate in replicates
        ],
        axis=0,
    )
    assert 0.935 < coverage.mean() < 0.975
    # 0.895 is three Monte Carlo standard errors below 0.95, with 150 replicates.
    assert coverage.min() > 0.895, large_sample.assign(coverage=coverage)


def test_calibration_confidence_band_covers_true_curve():
    """For the true risks, the pointwise 95% band should cover the diagonal 95% of the time."""
    rng = np.random.default_rng(2)
    curves = pd.concat(
        tabulate_metrics(
            [simulate_risk_dependent_censoring(row_count=1500, rng=rng)],
            horizons={1: 1000},  # one horizon, labelled 1, at time 1000
            estimators={CALIBRATION_CURVE_TABLE: CalibrationCurveEstimator()},
            options=EvaluationOptions(),
        )[CALIBRATION_CURVE_TABLE]
        for _ in range(100)
    ).query("model == 'true'")
    covers_diagonal = (curves.lower < curves.predicted) & (curves.predicted < curves.upper)
    assert 0.92 < covers_diagonal.mean() < 0.98


def test_marginal_censoring_weights_are_biased_by_risk_dependent_censoring():
    """Low-risk patients are censored earlier, and the true risks are evaluated at time 1000.

    The observed/expected ratio is 1 if censoring is estimated within risk strata. If it is
    estimated overall ("marginal"), high-risk patients get too much weight, so the ratio exceeds 1.
    """
    data = simulate_risk_dependent_censoring(100_000, np.random.default_rng(1))
    true_risk = data.risks.explicit_risk
    by_risk, marginal = (
        chariot.evaluate(
            data.outcomes.time, data.outcomes.status, true_risk, horizon=1000, censoring=method
        )
        .measures.set_index("measure")
        .loc["observed_over_expected"]
        for method in ("by_risk", "marginal")
    )
    assert by_risk.lower < 1 < by_risk.upper < marginal.lower
