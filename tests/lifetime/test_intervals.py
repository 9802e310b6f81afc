"""Confidence intervals for individual risks: agreement with R, and coverage in simulations."""

import numpy as np
import pandas as pd
import pytest
from lifetime.cohorts import (
    SETTINGS,
    compute_true_lifetime,
    fit_lifetime_model,
    simulate_gompertz_cohort,
)

import chariot
from chariot.models.equation_file import import_equation
from chariot.models.prediction import override_interventions
from chariot.stats.links import to_cloglog

PEOPLE = pd.DataFrame({"age": [40, 55.5, 70, 80], "x": [0, 1.5, -1, 0.5], "frail": [0, 1, 0, 1]})


def compute_standard_errors(predictions, name="risk"):
    """Recover complementary log-log standard errors from the 95% limits of column `name`."""
    width = to_cloglog(predictions[f"{name}_upper"]) - to_cloglog(predictions[f"{name}_lower"])
    return width / (2 * 1.959964)


def test_standard_errors_match_survfit(reference_directory):
    """Standard errors of 5-year risks match R's `survfit`, on public breast cancer data.

    The model is fitted to the Rotterdam cohort, and predicts for the German (GBSG) cohort.
    """
    rotterdam, gbsg, expected = (
        pd.read_csv(reference_directory / f"validation/{name}.csv")
        for name in ("rotterdam", "gbsg", "gbsg_risks")
    )
    model = chariot.develop(
        rotterdam,
        "size + rcs(nodes, [0, 1, 9]) + grade3",
        data={"time_unit": "years"},
        model={"follow_up_years": 5},
        split={"design": "bootstrap"},  # so that no patients are held out of the fit
        validation={"years": [5]},
    ).model
    predictions = chariot.predict(model, gbsg, years=5, interval=True)
    # The delta method converts from the complementary log-log scale to the risk scale.
    risk_standard_errors = (
        compute_standard_errors(predictions) * (predictions.risk - 1) * np.log1p(-predictions.risk)
    )
    assert risk_standard_errors.tolist() == pytest.approx(expected.basic_standard_error, rel=1e-3)


def fit_fixed_horizon_model(seed, missing_fraction):
    """Fit a Cox model to 1,000 simulated patients, with `x` missing completely at random.

    The true daily hazard is exp(0.03 (age − 60) + 0.5 x) / 9000.
    """
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame({"age": rng.uniform(35, 85, 1000), "x": rng.normal(size=1000)})
    days = rng.exponential(9000 * np.exp(-0.03 * (patients.age - 60) - 0.5 * patients.x))
    censoring_days = rng.uniform(1000, 6000, 1000)
    patients = patients.assign(
        time=np.ceil(np.minimum(days, censoring_days)),
        event=1 * (days < censoring_days),
        x=patients.x.mask(rng.random(1000) < missing_fraction),
    )
    return chariot.develop(
        patients,
        "age + x",
        split={"design": "bootstrap"},  # so that no patients are held out of the fit
        imputation={"iterations": 1},
        interventions=SETTINGS["interventions"],
    ).model


def is_covered(predictions, true_risks):
    return (predictions.risk_lower < true_risks) & (true_risks < predictions.risk_upper)


@pytest.mark.parametrize(
    ("replicate_count", "missing_fraction"),
    [
        (100, 0),
        pytest.param(500, 0, marks=pytest.mark.slow),
        pytest.param(500, 0.4, marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_fixed_horizon_intervals_have_nominal_coverage(replicate_count, missing_fraction):
    """95% intervals for four people's 3- and 10-year risks cover the truth 92–98% of the time."""
    # The true daily hazard in the simulated cohorts.
    rate = np.exp(0.03 * (PEOPLE.age - 60) + 0.5 * PEOPLE.x) / 9000
    coverage = []
    for seed in range(replicate_count):
        model = fit_fixed_horizon_model(seed, missing_fraction)
        for years in (3, 10):
            predictions = chariot.predict(model, PEOPLE, years=years, interval=True)
            true_risks = -np.expm1(-rate * years * 365.25)
            coverage.append(is_covered(predictions, true_risks))
    assert 0.92 <= np.mean(coverage) <= 0.98


@pytest.mark.parametrize(
    ("replicate_count", "missing_fraction"),
    [
        (80, 0),
        pytest.param(500, 0, marks=pytest.mark.slow),
        pytest.param(300, 0.3, marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_lifetime_intervals_have_nominal_coverage(replicate_count, missing_fraction):
    """95% intervals for the risks by age 90 and at 10 years cover the truth 92–98% of the time."""
    true_risk_by_90, _ = compute_true_lifetime(PEOPLE, to_age=90)
    true_ten_year_risk, _ = compute_true_lifetime(PEOPLE, to_age=PEOPLE.age.to_numpy() + 10)
    coverage = []
    for seed in range(replicate_count):
        patients = simulate_gompertz_cohort(3000, seed)
        patients["x"] = patients.x.mask(
            np.random.default_rng([seed, 1]).random(3000) < missing_fraction
        )
        model = fit_lifetime_model(patients, imputation={"iterations": 1})
        by_90 = chariot.predict(model, PEOPLE, interval=True, to_age=90)
        at_ten_years = chariot.predict(model, PEOPLE, interval=True)  # the default horizon
        coverage.append(
            [is_covered(by_90, true_risk_by_90), is_covered(at_ten_years, true_ten_year_risk)]
        )
    assert 0.92 <= np.mean(coverage) <= 0.98


@pytest.mark.parametrize("model_type", ["fixed_horizon", "lifetime"])
def test_effect_interval_widens_scenario_interval(model_type):
    """A confidence interval on a drug's effect widens the interval of the treated risk only.

    The variances of the risk and the effect add on the complementary log-log scale.
    """
    model = (
        fit_fixed_horizon_model(seed=1, missing_fraction=0)
        if model_type == "fixed_horizon"
        else fit_lifetime_model(simulate_gompertz_cohort(3000, seed=1))
    )

    def predict_with_effect(ratio, **effect_options):
        """Predict with a drug that lowers `x` by 1, where `ratio` is the odds ratio per unit."""
        interventions = {"factors": {"x": {"effect": {"ratio": ratio, **effect_options}}}}
        return chariot.predict(
            override_interventions(model, interventions), PEOPLE, ["drug"], interval=True
        )

    with_known_effect = predict_with_effect(1.5)
    with_uncertain_effect = predict_with_effect(1.5, interval=[1.2, 1.875])
    # The column "drug" is the treated risk. Its values at the effect's 95% limits give the standard
    # error that is due to the effect alone.
    effect_standard_error = (
        to_cloglog(predict_with_effect(1.2).drug) - to_cloglog(predict_with_effect(1.875).drug)
    ) / (2 * 1.959964)
    assert compute_standard_errors(with_uncertain_effect).equals(
        compute_standard_errors(with_known_effect)
    )
    assert compute_standard_errors(with_uncertain_effect, "drug").tolist() == pytest.approx(
        np.hypot(compute_standard_errors(with_known_effect, "drug"), effect_standard_error),
        rel=0.02,
    )


def test_interval_without_covariances_raises_input_error(tmp_path):
    """An imported equation has coefficients but no covariances, so it can give no intervals."""
    (file := tmp_path / "equation.yaml").write_text(
        "title: Age\noutcome: death\npredictors: [{name: age, type: number}]\n"
        "coefficients: {age: 0.01}\ncentre: 0\nbaseline_survival: {10: 0.9}\n"
    )
    with pytest.raises(chariot.InputError, match=r"intervals .*covariances"):
        chariot.predict(import_equation(file), PEOPLE, interval=True)
