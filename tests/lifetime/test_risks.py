"""Lifetime risks: agreement with true values and R, invariants, and input validation."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifetime.cohorts import (
    SETTINGS,
    compute_true_lifetime,
    fit_lifetime_model,
    simulate_gompertz_cohort,
)

import chariot
from chariot.models.prediction import override_interventions, predict_scenarios
from chariot.stats.competing_risks import CauseSpecificBaselines, PiecewiseHazards

PEOPLE = pd.DataFrame(
    {"patid": [1, 2, 3], "age": [40, 55.5, 70], "x": [0, 1, -1], "frail": [0, 1, 0]}
)


@pytest.fixture(scope="module")
def model():
    """A lifetime model fitted to enough patients for sampling error to be small."""
    return fit_lifetime_model(simulate_gompertz_cohort(150_000, seed=1))


def test_constant_hazards_match_manual_calculation():
    """Yearly hazards are 2 × 0.1 for the outcome and 0.05 for death, over 10 years.

    The total is 0.25, of which 80% is the outcome; event-free time is P(any event) / 0.25.
    """
    # The arrays are times, and the cumulative baseline hazards of the outcome and of death.
    hazards = CauseSpecificBaselines(
        np.array([0, 4, 30]), np.array([0, 0.4, 3]), np.array([0, 0.2, 1.5])
    )
    # From time 2 to time 12, with an outcome hazard ratio of 2.
    piecewise = hazards.build_piecewise_hazards(2, 12, np.array([2.0]))
    event_probability = 1 - np.exp(-2.5)
    actual = (
        piecewise.risk,
        piecewise.death_risk,
        piecewise.event_free_survival,
        piecewise.event_free_time,
    )
    assert np.ravel(actual) == pytest.approx(
        [
            0.8 * event_probability,
            0.2 * event_probability,
            1 - event_probability,
            4 * event_probability,
        ]
    )


def test_risk_gradients_match_finite_differences():
    """The gradients are with respect to the log hazard of each cause in each interval."""
    # Hazards for 3 people in 5 intervals of unit length; the third interval has zero hazard.
    outcome, death = np.random.default_rng(1).uniform(0, 0.5, (2, 3, 5)) * [1, 1, 0, 1, 1]
    piecewise = PiecewiseHazards(np.ones((3, 5)), outcome, death)
    perturbations = np.exp(1e-7 * np.eye(5))
    for cause, gradient in zip(
        ("outcome_hazard", "death_hazard"), piecewise.compute_risk_gradients(), strict=True
    ):
        perturbed_risks = [
            replace(piecewise, **{cause: getattr(piecewise, cause) * factor}).risk
            for factor in perturbations
        ]
        np.testing.assert_allclose(gradient.T, (perturbed_risks - piecewise.risk) / 1e-7, atol=1e-6)


def test_absolute_risks_match_r_riskregression(reference_directory):
    """5-year cumulative incidence from two cause-specific Cox models matches R's riskRegression."""
    development, people, expected = (
        pd.read_csv(reference_directory / f"validation/recurrence_{name}.csv")
        for name in ("development", "validation", "risks")
    )
    formula = "age + size + nodes_positive + receptor_negative"
    fits = [
        chariot.fit_cox(development.assign(event=development.event == event_code), formula)
        for event_code in (1, 2)
    ]
    times = np.union1d([0, 5], development.time[development.time < 5])
    # Adding 1e-9 includes each step of the cumulative hazard that occurs exactly at one of `times`.
    hazards = CauseSpecificBaselines(
        times, *(fit.compute_cumulative_hazard(times + 1e-9) for fit in fits)
    )
    # Each person's hazard ratio for each cause, relative to the centred baseline hazard.
    ratios = [
        np.exp(fit.terms.compute_linear_predictor(people, fit.beta) - fit.centre) for fit in fits
    ]
    assert hazards.predict_risk(5, *ratios) == pytest.approx(expected.risk.to_numpy(), abs=1e-3)
    # The small difference arises because survival over a hazard increment h is 1 − h in R, but
    # exp(−h) here. Replacing h with −log(1 − h) should therefore reproduce R almost exactly.
    steps = hazards.build_piecewise_hazards(0, 5, *ratios)
    jumps = (steps.outcome_hazard + steps.death_hazard).clip(min=1e-300)  # avoids 0 / 0
    jump_correction = -np.log1p(-jumps) / jumps
    r_equivalent = PiecewiseHazards(
        steps.durations,
        steps.outcome_hazard * jump_correction,
        steps.death_hazard * jump_correction,
    )
    assert r_equivalent.risk == pytest.approx(expected.risk.to_numpy(), abs=1e-6)


def test_risks_and_event_free_years_match_truth(model):
    """Predictions to age 90, and at the default 10 years, match the simulation's true values."""
    predictions = chariot.predict(model, PEOPLE, to_age=90)
    risk, years = compute_true_lifetime(PEOPLE, 90)
    assert predictions.risk.tolist() == pytest.approx(risk, rel=0.025)
    assert predictions.years_free.tolist() == pytest.approx(years, rel=0.01)
    ten_years = compute_true_lifetime(PEOPLE, PEOPLE.age.to_numpy() + 10)[0]
    assert chariot.predict(model, PEOPLE).risk.tolist() == pytest.approx(ten_years, rel=0.06)
    # An age half a day below 35, the youngest in the cohort, is still accepted.
    assert chariot.predict(model, PEOPLE.assign(age=34.9986)).risk.notna().all()
    assert model.predict_risk(PEOPLE) == pytest.approx(chariot.predict(model, PEOPLE).risk)


@pytest.mark.parametrize("delay", [0, 7.5])
def test_scenario_multiplies_outcome_hazard_from_start_time(model, delay):
    """A drug started after `delay` years gives the true reduction in risk and gain in years.

    `years_free` is the expected number of event-free years up to age 90.
    """
    (cause_models,) = model.equations.values()
    start_age_days = PEOPLE.age.to_numpy() * 365.25
    # The 10-year net risk: the competing event's hazard ratio is set to 0.
    net_risk = cause_models.hazards.predict_risk(
        start=start_age_days,
        stop=start_age_days + 3652.5,
        outcome_hazard_ratio=cause_models.compute_hazard_ratio(PEOPLE),
        death_hazard_ratio=0,
    )
    # The drug divides the odds of that risk by 1.5. `ratio` is the equivalent hazard ratio.
    treated_net_risk = net_risk / (net_risk + 1.5 * (1 - net_risk))
    ratio = np.log1p(-treated_net_risk) / np.log1p(-net_risk)
    predictions = chariot.predict(model, PEOPLE, [scenario := f"drug,after={delay}"], to_age=90)
    (risk, years) = compute_true_lifetime(PEOPLE, 90)
    (treated_risk, treated_years) = compute_true_lifetime(PEOPLE, 90, ratio, delay)
    assert (predictions.risk - predictions[scenario]).tolist() == pytest.approx(
        risk - treated_risk, rel=0.03
    )
    assert (
        predictions[f"{scenario} years_free"] - predictions.years_free
    ).tolist() == pytest.approx(treated_years - years, rel=0.04)


def test_competing_hazard_changes_only_when_configured(model):
    """A drug that also halves other-cause mortality adds event-free years, but raises risk.

    People live longer, so more have the outcome. By default, a note says that other causes of death
    are assumed to be unaffected.
    """
    competing_effect_model = override_interventions(
        model, {"named": {"drug": {"other_deaths": {"ratio": 0.5, "scale": "hazard"}}}}
    )
    without_effect, with_effect = (
        chariot.predict(variant, PEOPLE, ["drug"], to_age=90, notes=True)
        for variant in (model, competing_effect_model)
    )
    # With the drug, "drug years_free" is the expected event-free years, and "drug" is the risk.
    assert (with_effect["drug years_free"] > without_effect["drug years_free"] + 0.5).all()
    assert (with_effect.drug > without_effect.drug).all()
    assert "other causes of death" in without_effect.notes[0]
    assert "other causes of death" not in with_effect.notes[0]


def test_change_since_first_visit_applies_while_drug_is_delayed(model):
    """The risk factor `x` has fallen by 1 from its value at the first visit, `x_visit0`.

    - `risk_without_change` ignores that fall, so it equals the risk at the first visit.
    - The drug also lowers `x` by 1, so today's risk equals the first visit's risk with the drug.
    - Starting the drug 60 years from now is after age 90, so it leaves today's risk unchanged.
    """
    visit = PEOPLE.assign(x_visit0=PEOPLE.x + 1)
    predictions = chariot.predict(model, visit, ["drug,after=60"], to_age=90)
    first_visit = chariot.predict(model, PEOPLE.assign(x=visit.x_visit0), ["drug"], to_age=90)
    assert predictions.risk_without_change.tolist() == pytest.approx(first_visit.risk)
    assert (
        predictions.risk.tolist()
        == predictions["drug,after=60"].tolist()
        == pytest.approx(first_visit.drug)
    )


@given(
    age=st.floats(36, 88), x=st.floats(-3, 3), delay=st.floats(0, 30), change=st.floats(-1.1, 1.1)
)
def test_risk_is_monotonic_and_state_probabilities_sum_to_one(model, age, x, delay, change):
    """Risks and expected event-free years never fall as the horizon grows.

    The scenario adds `change` to the risk factor `x` after `delay` years. At every horizon, the
    probabilities of the outcome, the competing event and neither must sum to 1.
    """
    # Repeat one person 40 times, to predict to 40 horizons between `age` and 90.
    people = pd.DataFrame({"age": [age] * 40, "x": x, "frail": 1})
    [result] = predict_scenarios(model, people, [f"x={change:+.3f},after={delay:.3f}"], to_age=90)
    states = replace(result, to_age=np.linspace(age, 90, 40)).predict_states(result.scenarios[0])
    assert (np.diff([states.risk, states.competing_risk, states.years_free]) >= 0).all()
    assert states.risk + states.competing_risk + states.event_free == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"to_age": 105}, "ages 35 to 9.*105"),
        ({}, {"to_age": 60}, "row 3.* age.*not below"),
        ({}, {"years": 40}, "age.*outside.* 35 to 9"),
        ({"age": 30}, {"to_age": 90}, "age.*outside.* 35 to 9"),
        ({}, {"to_age": 90, "years": 5}, "years .*to_age .*both"),
        ({}, {"to_age": np.nan}, "ages 35 to 9.*nan"),
        ({}, {"scenarios": ["after=5"]}, "NAME,after=5"),
        ({}, {"scenarios": ["drug,after=-1"]}, "after .*0 to 100"),
    ],
)
def test_unsupported_age_horizon_or_scenario_raises_input_error(model, overrides, options, message):
    """The model covers ages from 35 to between 90 and 99, which the pattern "35 to 9" matches.

    The three `PEOPLE` are aged 40, 55.5 and 70, unless `overrides` replaces their ages. A scenario
    is written "NAME,after=YEARS", for an intervention that starts after a delay.
    """
    with pytest.raises(chariot.InputError, match=message):
        chariot.predict(model, PEOPLE.assign(**overrides), **options)


@pytest.fixture(scope="module")
def fixed_horizon_model():
    patients = simulate_gompertz_cohort(2000, seed=1)
    return chariot.develop(patients, "age + x", interventions=SETTINGS["interventions"]).model


@pytest.mark.parametrize(
    "options", [{"to_age": 90}, {"scenarios": ["drug,after=1"]}], ids=["to_age", "delayed_start"]
)
def test_fixed_horizon_model_rejects_lifetime_options(fixed_horizon_model, options):
    with pytest.raises(chariot.InputError, match="chariot run lifetime"):
        chariot.predict(fixed_horizon_model, PEOPLE, **options)


def test_saved_hazard_steps_meet_minimum_event_count():
    """The saved baseline hazards pool events, so that no patient's event age is disclosed.

    - `days` are the ages, in days, that bound the hazard's steps. Each step has at least 10 events.
    - `bands` bound wider age bands, which have a stored variance. Each has at least 100 events.
    - At least 30 patients are at risk at the last age.
    """
    patients = simulate_gompertz_cohort(1500, seed=2)
    (cause_models,) = fit_lifetime_model(patients).equations.values()
    exit_age_days = np.rint(patients.age * 365.25) + patients.time
    for event_code, equation in enumerate((cause_models, cause_models.competing), start=1):
        for age_boundaries, min_event_count in ((equation.days, 10), (equation.bands, 100)):
            event_ages = exit_age_days[patients.event == event_code]
            event_counts = pd.cut(event_ages, age_boundaries).value_counts()
            assert event_counts.min() >= min_event_count
    assert np.sum(exit_age_days >= cause_models.days[-1]) >= 30


def test_age_dependent_predictors_are_projected_with_age():
    """The mean of `x` rises by 0.03 a year, so holding it constant understates later hazards.

    The `ageing` setting lists the predictors that are projected to change with age.
    """
    patients = simulate_gompertz_cohort(150_000, seed=3)
    patients["x"] += 0.03 * (patients.age - 60)
    person = pd.DataFrame({"age": [40], "x": 0.0, "frail": 0})
    # The simulated hazard depends on `x` before the age trend was added, whose mean is 0.
    (true_risk,), _ = compute_true_lifetime(person, to_age=90)
    static_risk, projected_risk = (
        chariot.predict(
            fit_lifetime_model(patients, lifetime={"ageing": ageing}),
            # The mean of `x` at age 40: 0.03 × (40 − 60).
            person.assign(x=-0.6),
            to_age=90,
        ).risk[0]
        for ageing in ([], ["x"])
    )
    assert projected_risk == pytest.approx(true_risk, rel=0.03)
    assert static_risk < 0.9 * true_risk


@pytest.mark.long
def test_lifetime_analysis_runs_on_user_cohort(create_study_directory, run_chariot, tmp_path):
    """`chariot run lifetime` gives a calibrated model from a CSV file with missing values.

    `chariot predict` can use the saved model. A cohort without competing events is rejected.
    """
    patients = simulate_gompertz_cohort(6000, seed=4)
    patients.assign(x=patients.x.mask(patients.patid % 7 == 0)).to_csv(
        tmp_path / "cohort.csv", index=False
    )
    settings = {
        "data": {"patients": str(tmp_path / "cohort.csv")},
        "imputation": {"chains": 2, "iterations": 2},
    }
    directory = create_study_directory(
        **SETTINGS | settings | {"model": {}, "lifetime": {"formula": "x + frail"}}
    )
    directory.run("lifetime")
    by_age = (
        directory.read_table("age_performance", "lifetime")
        .query("key == 'observed_over_expected'")
        .dropna(subset="estimate")
    )
    # Most of the confidence intervals of O/E by age cover 1.
    assert ((by_age.lower < 1) & (by_age.upper > 1)).mean() > 0.8
    # Event-free years gained by a 40-year-old, which shrink as the drug is started later.
    gains = directory.read_table("gains", "lifetime").query("from_age == 40").years_gained
    assert gains.is_monotonic_decreasing
    assert gains.min() > 0
    # The report must not mention the built-in study's interventions, such as statins.
    assert "statin" not in (directory.release / "lifetime/report.html").read_text()

    PEOPLE.to_csv(tmp_path / "people.csv", index=False)
    options = "--to-age", 90, "--scenario", "drug", "--interval"
    process = run_chariot(
        "predict",
        "--model",
        directory.release / "lifetime/model.json",
        tmp_path / "people.csv",
        *options,
    )
    predictions = pd.read_csv(io.StringIO(process.stdout))
    assert (
        ",".join(predictions)
        == "patid,risk,risk_lower,risk_upper,years_free,drug,drug_lower,drug_upper,drug years_free"
    )
    assert predictions.risk.tolist() == pytest.approx(
        compute_true_lifetime(PEOPLE, 90)[0], rel=0.15
    )

    # Recode competing events (2) as censoring (0). A lifetime model needs at least 10 of them.
    patients.replace({"event": {2: 0}}).to_csv(tmp_path / "cohort.csv", index=False)
    process = directory.try_run("lifetime", subcommand="check")
    assert "10 competing events" in process.stderr
