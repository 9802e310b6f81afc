"""Internal validation of small cohorts, against the truth. The manual tabulates these results.

Run with `pytest -s` to print each measurement and its Monte Carlo standard error.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

import chariot
from chariot.analyses import schemas

pytestmark = pytest.mark.slow

HORIZON_YEARS = 5
HOLDOUT_DESIGNS = ("random", "temporal")
DESIGN_OPTIONS = {
    "random": {},
    "temporal": {"by": "year", "cut": 2006},
    "cross_validation": {},
    "bootstrap": {},
    "clusters": {"by": "site"},
}


def simulate_cohort(row_count, coefficients, yearly_hazard, rng, censoring_years=(5, 8)):
    """Simulate independent standard normal predictors x0, x1, ... and exponential event times."""
    predictors = pd.DataFrame(rng.normal(size=(row_count, len(coefficients)))).add_prefix("x")
    event_years = rng.exponential(1 / (yearly_hazard * np.exp(predictors @ coefficients)))
    censoring = rng.uniform(*censoring_years, row_count)
    return predictors.assign(
        time=np.minimum(event_years, censoring),
        event=event_years < censoring,
        site=rng.integers(5, size=row_count),
        year=rng.integers(2000, 2010, size=row_count),
    )


def develop_model(patients, predictor_count, design):
    """Develop a Cox model of the first `predictor_count` predictors, with the given `design`."""
    return chariot.develop(
        patients,
        " + ".join(f"x{index}" for index in range(predictor_count)),
        data={"time_unit": "years"},
        validation={"years": [HORIZON_YEARS]},
        split={"design": design, **DESIGN_OPTIONS[design]},
        bootstrap={"samples": 20},
    )


def get_measures(results):
    return results.measures.query("years == @HORIZON_YEARS").set_index("measure")


def report_mean(label, values):
    """Print the mean of `values` over cohorts, with its Monte Carlo standard error; return it."""
    mean, standard_error = np.mean(values), np.std(values, ddof=1) / np.sqrt(len(values))
    print(f"\n{label}: {mean:.3f} (SE {standard_error:.3f}, {len(values)} cohorts)")
    return mean


def compute_true_performance(model, coefficients, yearly_hazard, rng):
    """Return the model's C, calibration slope and observed/expected in 30,000 new patients.

    They use each patient's true hazard in place of an outcome, and none of chariot's metrics.
    """
    patients = pd.DataFrame(rng.normal(size=(30_000, len(coefficients)))).add_prefix("x")
    hazard = yearly_hazard * np.exp(patients.to_numpy() @ coefficients)
    risk = model.equations["all"].predict_risk(patients, horizon_days=1826)
    score = np.log(-np.log1p(-risk))
    # In random pairs: the probability that the first patient has the earlier event, by the horizon.
    first, second = rng.integers(len(hazard), size=(2, 400_000))
    pair_hazard = hazard[first] + hazard[second]
    first_fails = hazard[first] / pair_hazard * -np.expm1(-HORIZON_YEARS * pair_hazard)
    concordance = np.average(score[first] > score[second], weights=first_fails)
    # The slope is the root of the expected Cox score, integrated over a grid of times.
    at_risk = np.exp(-np.outer(np.linspace(0.25, 4.75, 10), hazard))

    def compute_expected_score(slope):
        weights = at_risk * np.exp(slope * score)
        risk_set_means = weights @ score / weights.sum(axis=1)
        return np.sum(at_risk * hazard * (score - risk_set_means[:, None]))

    return {
        "harrell_c": concordance,
        "slope": brentq(compute_expected_score, -2, 4, xtol=1e-3),
        "observed_over_expected": -np.expm1(-HORIZON_YEARS * hazard).mean() / risk.mean(),
    }


@pytest.mark.parametrize("design", DESIGN_OPTIONS)
def test_missing_values_give_noise_no_skill(design):
    """With 10 noise predictors in 400 patients, 40% missing values must not raise C."""
    differences = []
    for seed in range(80 if design in HOLDOUT_DESIGNS else 20):
        rng = np.random.default_rng([1, seed])
        complete = simulate_cohort(400, np.zeros(10), yearly_hazard=0.05, rng=rng)
        predictors = complete.filter(like="x")
        incomplete = complete.assign(**predictors.mask(rng.random(predictors.shape) < 0.4))
        incomplete_c, complete_c = (
            get_measures(develop_model(patients, 10, design)).estimate["harrell_c"]
            for patients in (incomplete, complete)
        )
        differences.append(incomplete_c - complete_c)
    assert abs(report_mean(f"{design}: C with missing values minus complete", differences)) < 0.02


def test_cross_validation_gives_noise_no_skill_or_net_benefit():
    """30 noise predictors and about 100 events. The bootstrap design has the same net benefit."""
    concordances, covers_chance, has_benefit = [], [], []
    for seed in range(60):
        rng = np.random.default_rng([2, seed])
        patients = simulate_cohort(1000, np.zeros(30), 0.02, rng, censoring_years=(5, 5.5))
        results = develop_model(patients, 30, "cross_validation")
        concordance = get_measures(results).loc["harrell_c"]
        concordances.append(concordance.estimate)
        covers_chance.append(concordance.lower < 0.5 < concordance.upper)
        curve = results._get_validation_table(schemas.DECISION_CURVE)
        has_benefit.append(curve.set_index("threshold").lower[0.1] > 0)
    assert report_mean("C", concordances) == pytest.approx(0.5, abs=0.02)
    assert report_mean("Coverage of C", covers_chance) >= 0.9
    assert report_mean("Net benefit's interval above 0", has_benefit) <= 0.1


@pytest.mark.parametrize("design", DESIGN_OPTIONS)
def test_intervals_cover_the_true_performance(design):
    """About 10 events for each of 12 parameters, of which 4 have an effect.

    A hold-out design has as many development events, plus its validation patients. A slope needs
    50 events, so its coverage is among the cohorts in which it is estimated.
    """
    coefficients = np.append([0.5, 0.4, 0.3, 0.2], np.zeros(8))
    row_count = 900 if design in HOLDOUT_DESIGNS else 600
    is_covered = []
    for seed in range(100):
        rng = np.random.default_rng([3, seed])
        results = develop_model(simulate_cohort(row_count, coefficients, 0.03, rng), 12, design)
        truth = pd.Series(compute_true_performance(results.model, coefficients, 0.03, rng))
        measures = get_measures(results).loc[truth.index]
        is_covered.append(truth.between(measures.lower, measures.upper).mask(measures.lower.isna()))
    coverages = [
        report_mean(f"{design}: coverage of {measure}", values.dropna().astype(float))
        for measure, values in pd.DataFrame(is_covered).items()
    ]
    assert min(coverages) >= 0.9


def test_comparison_finds_a_strong_predictor_but_not_noise():
    """The base model has x0 and x1. x2 is noise, and x3 has a hazard ratio of 2 per SD."""
    gains = []
    for seed in range(60):
        rng = np.random.default_rng([4, seed])
        patients = simulate_cohort(500, np.array([0.5, 0.3, 0, 0.7]), 0.04, rng)
        with_strong = patients.assign(x2=patients.x3)
        differences = chariot.compare_models(
            {
                "base": develop_model(patients, 2, "cross_validation"),
                "noise": develop_model(patients, 3, "cross_validation"),
                "strong": develop_model(with_strong, 3, "cross_validation"),
            }
        )
        gains.append(differences.query("measure == 'harrell_c'").set_index("model").lower > 0)
    gains = pd.DataFrame(gains).astype(float)
    assert report_mean("Gain in C from noise", gains.noise) <= 0.07
    assert report_mean("Gain in C from a strong predictor", gains.strong) > 0.5
