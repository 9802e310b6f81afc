"""The meta-analysis over clusters with few or no events, against R and against known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from small_cohorts import add_outcome, read_released_table

import chariot
from chariot.metrics.cluster_pooling import ObservedCounts, pool_clusters
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, iter_horizon_predictions
from chariot.stats.meta_analysis import build_log_odds_model, build_risk_ratio_model
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import RiskPredictions

RATIO = "observed_over_expected"
EVENTS = np.array([0, 0, 1, 2, 3, 5, 8, 9, 14, 25.0])
SIZES = np.array([60, 120, 90, 120, 80, 150, 120, 200, 110, 160.0])
EXPECTED_RISKS = np.array([0.05, 0.04, 0.08, 0.06, 0.07, 0.05, 0.08, 0.06, 0.07, 0.08])
HORIZON_YEARS = 5


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        # glmer(family = poisson, nAGQ = 25), which is the limit as the risks tend to 0
        (build_risk_ratio_model(EVENTS, SIZES * 1e6, EXPECTED_RISKS / 1e6), [-0.609885, 0.823674]),
        # dbinom() integrated over a fine grid, as glmer is inexact for a binomial with a log link
        (build_risk_ratio_model(EVENTS, SIZES, EXPECTED_RISKS), [-0.616015, 0.830084]),
        # glmer(family = binomial, nAGQ = 25)
        (build_log_odds_model(EVENTS, SIZES), [-3.399780, 1.086423]),
    ],
)
def test_marginal_likelihood_matches_r(model, expected):
    """`expected` has the maximum likelihood estimates of the mean and the between-cluster SD."""
    optimum = minimize(
        lambda values: model.compute_deviance(*values), x0=[-1, 1], method="Nelder-Mead", tol=1e-6
    )
    assert optimum.x == pytest.approx(expected, abs=1e-4)


def test_large_clusters_match_metafor():
    """With thousands of events, the fit equals `rma(measure = "PLO", method = "REML")`."""
    pooled = build_log_odds_model(1000 * EVENTS[3:], 1000 * SIZES[3:]).fit()
    standard_error = (pooled.upper - pooled.estimate) / 2.446912  # t quantile with 6 df
    assert [pooled.estimate, standard_error, pooled.tau] == pytest.approx(
        [-2.8563993, 0.3171869, 0.8390750], abs=1e-3
    )


def simulate_cluster(rng, row_count, hazard_ratio, competing_hazard=1e-9):
    """Return one cluster's predictions, and its true observed/expected.

    The predictions are correct except that they omit the cluster's `hazard_ratio`.
    """

    def compute_incidence(hazard):
        total_hazard = hazard + competing_hazard
        return hazard / total_hazard * -np.expm1(-HORIZON_YEARS * total_hazard)

    hazard = 0.016 * np.exp(0.6 * rng.normal(size=row_count))
    # The row index is the status: censoring, the outcome, or the competing event.
    times = np.array(
        [
            rng.uniform(2, 9, row_count),
            rng.exponential(1 / (hazard_ratio * hazard)),
            rng.exponential(1 / competing_hazard, row_count),
        ]
    )
    outcomes = SurvivalOutcomes(times.min(axis=0), times.argmin(axis=0).astype(np.int8))
    risk = compute_incidence(hazard)
    data = EvaluationData.from_single_model(outcomes, RiskPredictions.from_risk(risk))
    _, predictions = iter_horizon_predictions(data, [HORIZON_YEARS], EvaluationOptions())
    return [predictions["model"]], compute_incidence(hazard_ratio * hazard).mean() / risk.mean()


@pytest.mark.slow
@pytest.mark.parametrize("competing_hazard", [1e-9, 0.08])
def test_small_clusters_recover_the_true_performance(competing_hazard):
    """In 100 cohorts of 20 clusters of 120, whose log hazards have an SD of 0.6."""
    rng = np.random.default_rng(0)

    def simulate_clusters(cluster_count):
        hazard_ratios = np.exp(rng.normal(0, 0.6, cluster_count))
        pairs = [simulate_cluster(rng, 120, ratio, competing_hazard) for ratio in hazard_ratios]
        return zip(*pairs, strict=True)

    true_log_ratios = np.log(list(simulate_clusters(2000))[1])
    results = [pool_clusters(RATIO, next(simulate_clusters(20))) for _ in range(100)]
    mean_error = np.mean([result.estimate for result in results]) - true_log_ratios.mean()
    assert np.exp(mean_error) == pytest.approx(1, abs=0.1)
    is_covered = [
        (result.prediction_lower < true_log_ratios) & (true_log_ratios < result.prediction_upper)
        for result in results
    ]
    assert np.mean(is_covered) >= 0.88


def test_clusters_of_a_few_events_give_the_c_statistic_and_slope_of_a_large_cohort():
    """The 200 clusters average under 4 events. The tolerances are about 3 standard errors."""
    rng = np.random.default_rng(0)
    clusters = [simulate_cluster(rng, 45, hazard_ratio=1)[0] for _ in range(200)]
    large_clusters = [simulate_cluster(rng, 30_000, hazard_ratio=1)[0] for _ in range(3)]
    for key in ("harrell_c", "slope", RATIO):
        expected = pool_clusters(key, large_clusters).estimate
        tolerance = 0.2 if key == "slope" else 0.13
        assert pool_clusters(key, clusters).estimate == pytest.approx(expected, abs=tolerance)


def test_effective_size_reproduces_the_variance_under_censoring_and_competing_events():
    rng = np.random.default_rng(0)
    clusters = [simulate_cluster(rng, 500, 1, competing_hazard=0.08)[0] for _ in range(400)]
    counts = ObservedCounts.from_clusters(clusters)
    risks = counts.events / counts.sizes
    binomial_variance = np.mean(risks * (1 - risks) / counts.sizes)
    assert binomial_variance == pytest.approx(np.var(risks - counts.expected_risks), rel=0.2)


def simulate_sites(hazard_ratios):
    """Simulate 300 patients at each site, numbered from 0, with that site's hazard ratio."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(len(hazard_ratios)), 300)
    predictors = pd.DataFrame({"site": site, "x": rng.normal(size=len(site))})
    hazard = 0.05 * np.exp(0.6 * predictors.x) * np.array(hazard_ratios)[site]
    return add_outcome(predictors, hazard, rng, censoring_years=(4, 9))


def develop_by_site(patients, **model):
    """Develop a model of `x`, and validate it by leaving out each site."""
    horizon = {"validation": {"years": [HORIZON_YEARS]}} if "time" in patients else {}
    split = {"design": "clusters", "by": "site"}
    return chariot.develop(
        patients, "x", model=model, split=split, bootstrap={"samples": 0}, **horizon
    )


@pytest.mark.long
@pytest.mark.parametrize("family", ["cox", "cause_specific", "logistic"])
def test_a_cluster_with_no_events_is_pooled_but_not_released(family, tmp_path):
    patients = simulate_sites([1e-9, 1, 1, 1, 1, 1])
    patients["x"] = patients.x.mask(patients.index % 10 == 0)
    if family == "logistic":
        results = develop_by_site(patients.drop(columns="time"), family="logistic")
    else:
        if family == "cause_specific":
            patients.loc[patients.event.eq(0) & (patients.index % 7 == 0), "event"] = 2
        results = develop_by_site(patients)
    pooled = results.tables["pooled_clusters"].set_index("measure")
    by_cluster = results.tables["cluster_performance"]
    assert set(pooled.index) == set(by_cluster.measure)
    assert pooled.clusters.eq(6).all() and pooled.events.nunique() == 1
    assert pooled.tau[RATIO] > 1  # it would be near 0 without the first site
    assert pooled.lower["slope"] < 1 < pooled.upper["slope"]
    empty_site = by_cluster[by_cluster.measure == RATIO].iloc[0]
    assert empty_site.estimate == empty_site.lower == 0 < empty_site.upper < 0.1

    assert "No cluster was excluded" in results.release(tmp_path / "release").read_text()
    released = read_released_table(tmp_path / "release", "cluster_performance")
    assert released.estimate.isna().groupby(released.measure).sum().eq(4).all()
    assert read_released_table(tmp_path / "release", "pooled_clusters").estimate.notna().all()


def test_pooled_estimates_of_three_clusters_are_withheld_if_one_is_small(tmp_path):
    results = develop_by_site(simulate_sites([0.05, 1, 1]))
    assert results.tables["pooled_clusters"].estimate.notna().all()
    assert "could reveal small counts" in results.release(tmp_path / "release").read_text()
    released = read_released_table(tmp_path / "release", "pooled_clusters")
    assert released[["estimate", "prediction_lower", "tau"]].isna().all(axis=None)


def test_a_cluster_followed_for_less_than_the_horizon_has_no_observed_risk():
    patients = simulate_sites([1, 1, 1, 1, 1])
    patients.loc[patients.site.eq(0) & (patients.time > 365), ["time", "event"]] = [365, 0]
    pooled = develop_by_site(patients).tables["pooled_clusters"].set_index("measure")
    assert pooled.clusters.to_dict() == {"harrell_c": 5, "slope": 5, RATIO: 4}
    assert pooled.estimate[RATIO] == pytest.approx(1, abs=0.1)
