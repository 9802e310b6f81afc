"""Each optional analysis estimates the risk that it states, in a cohort where many die first."""

import numpy as np
import pandas as pd
import pytest

import chariot

YEARS = 10
FORMULA = "age + marker"
SETTINGS = {"data": {"time_unit": "years"}, "validation": {"years": [YEARS]}}
RIDGE_VARIATION = {"name": "ridge", "label": "Ridge", "settings": {"model": {"penalty": "ridge"}}}
TOLERANCE = 0.1  # relative; the mean net risk is nearly twice the mean cumulative incidence


def simulate_patients(death_log_ratio_per_year=0.08):
    """Simulate exponential times to the outcome and to death, with each patient's true risks."""
    rng = np.random.default_rng(1)
    row_count = 8000
    age, marker = rng.uniform(60, 90, row_count), rng.normal(size=row_count)
    outcome_hazard = 0.025 * np.exp(0.03 * (age - 75) + 0.6 * marker)
    death_hazard = 0.13 * np.exp(death_log_ratio_per_year * (age - 75))
    total_hazard = outcome_hazard + death_hazard
    # The rows are in the order of the event codes: censoring, the outcome and competing death.
    times = np.array(
        [rng.uniform(5, 25, row_count), *rng.exponential([1 / outcome_hazard, 1 / death_hazard])]
    )
    return pd.DataFrame({"age": age, "marker": marker}).assign(
        time=times.min(axis=0),
        event=times.argmin(axis=0),
        net_risk=-np.expm1(-YEARS * outcome_hazard),
        incidence=outcome_hazard / total_hazard * -np.expm1(-YEARS * total_hazard),
    )


@pytest.fixture(scope="module")
def patients():
    return simulate_patients()


def compute_mean_risks(risk_groups, key):
    """Return the mean predicted and observed risks for each value of the column `key`.

    `risk_groups` has a row per risk group, such as a decile. Rows are weighted by patient count.
    """
    totals = risk_groups[["predicted", "observed"]].mul(risk_groups.patients.astype(float), axis=0)
    sizes = risk_groups.patients.astype(float).groupby(risk_groups[key]).sum()
    return totals.groupby(risk_groups[key]).sum().div(sizes, axis=0)


def test_scores_compares_the_study_model_on_each_estimand(patients):
    """The true net risk and the true cumulative incidence are supplied as two published scores.

    The study's own model is compared with each score, and must predict the same type of risk.
    Every mean predicted or observed risk should therefore equal the mean of that score.
    """
    supplied = [
        {"column": "net_risk", "label": "net_risk"},
        {"column": "incidence", "label": "incidence", "competing": True},
    ]
    scores = {"equations": [], "supplied": supplied, "subpopulations": []}
    results = chariot.run_target("scores", patients, FORMULA, scores=scores, **SETTINGS)
    performance = results.tables["score_performance"]
    rows = performance[performance.measure.isin(["mean_risk", "observed"])]
    assert set(rows.model) == {"Published", "This study"}
    expected = [patients[score].mean() for score in rows.score]
    np.testing.assert_allclose(rows.estimate, expected, rtol=TOLERANCE)


@pytest.mark.parametrize(("setting", "truth"), [("model", "incidence"), ("censor", "net_risk")])
def test_learners_follow_the_competing_events_setting(patients, setting, truth):
    """Modelling competing deaths gives cumulative incidence; censoring them gives net risk."""
    slow_learners = ("neural_network", "boosting", "random_forest", "support_vector_machine")
    # A hyperparameter grid of None omits that learner.
    learners = {"years": YEARS, "folds": 2, "grids": dict.fromkeys(slow_learners)}
    model = {"competing_events": setting}
    results = chariot.run_target(
        "learners", patients, FORMULA, learners=learners, model=model, **SETTINGS
    )
    mean_risks = compute_mean_risks(results.tables["deciles"], "learner")
    assert len(mean_risks) == 3  # stepwise logistic, lasso logistic and Cox regression
    np.testing.assert_allclose(mean_risks, patients[truth].mean(), rtol=TOLERANCE)


def test_uncertainty_shows_and_states_net_risk(patients, tmp_path):
    """The "uncertainty" analysis compares a sequence of models, each adding terms to the last.

    Their mean risks must equal the true net risk, and the summary must name that type of risk.
    """
    models = [
        {"name": "A", "label": "A", "adds": "age"},
        {"name": "B", "label": "B", "adds": "marker"},
    ]
    uncertainty = {"years": YEARS, "ages": [0, 100], "excludes": [], "models": models}
    results = chariot.run_target(
        "uncertainty", patients, FORMULA, uncertainty=uncertainty, **SETTINGS
    )
    mean_risks = compute_mean_risks(results.tables["model_calibration"], "model")
    np.testing.assert_allclose(mean_risks, patients.net_risk.mean(), rtol=TOLERANCE)
    results.release(tmp_path)
    assert "Each risk is the net risk" in (tmp_path / "findings.txt").read_text()


def test_sensitivity_pairs_the_cumulative_incidences_of_complete_cases(patients):
    """The sensitivity analysis compares complete-case analysis with multiple imputation.

    A fifth of the markers are missing completely at random, so both estimate the true mean
    cumulative incidence. Their paired differences in mean risk and AUC are therefore near 0.
    """
    patients = patients.assign(marker=patients.marker.mask(patients.index % 5 == 0))
    settings = {"imputation": {"method": "complete_cases"}}
    variations = [{"name": "complete", "label": "Complete", "settings": settings}]
    results = chariot.run_target(
        "sensitivity",
        patients,
        FORMULA,
        sensitivity={"variations": variations},
        imputation={"chains": 2, "iterations": 2},
        **SETTINGS,
    )
    mean_risks = results.tables["comparison"].query("measure == 'mean_risk'").estimate
    np.testing.assert_allclose(mean_risks, [patients.incidence.mean()] * 2, rtol=TOLERANCE)
    differences = results.tables["differences"].query("measure in ['mean_risk', 'auc']").estimate
    np.testing.assert_allclose(differences, [0, 0], atol=0.01)


def test_sensitivity_analyses_a_binary_outcome(patients, tmp_path):
    """The main logistic model and its ridge variation each predict the event rate on average."""
    patients = patients[["age", "marker"]].assign(event=(patients.event == 1).astype(int))
    results = chariot.run_target(
        "sensitivity",
        patients,
        FORMULA,
        model={"family": "logistic"},
        sensitivity={"variations": [RIDGE_VARIATION]},
    )
    mean_risks = results.tables["comparison"].query("measure == 'mean_risk'").estimate
    np.testing.assert_allclose(mean_risks, [patients.event.mean()] * 2, rtol=TOLERANCE)
    results.release(tmp_path)
    assert "Each risk is the probability" in (tmp_path / "findings.txt").read_text()


@pytest.mark.parametrize(
    "name", ["scores", "learners", "uncertainty", "competing_risks", "lifetime"]
)
def test_analysis_that_needs_times_rejects_a_binary_outcome(patients, name):
    patients = patients[["age", "marker"]].assign(event=(patients.event == 1).astype(int))
    with pytest.raises(chariot.InputError, match=f"{name} needs event times"):
        chariot.run_target(name, patients, FORMULA, model={"family": "logistic"})


def develop_competing_risks_equations(patients, **settings):
    """Run the competing risks analysis with few bootstrap samples and folds."""
    # `main_model: False` skips the comparison with the study's main Cox model.
    competing_risks = {"years": [YEARS], "samples": 3, "folds": 2, "interactions": False}
    return chariot.run_target(
        "competing_risks",
        patients,
        settings.pop("formula", FORMULA),
        competing_risks=competing_risks | {"main_model": False} | settings,
        **SETTINGS,
    )


def test_competing_risks_releases_a_model_of_each_outcome(tmp_path):
    """Two identical outcomes are modelled: the default one, `{}`, and a duplicate named "copy".

    The analysis assumes that the hazard of death does not depend on age, so the simulation does
    too. Each released model must predict nearly the same risks as the exact, unreleased model.
    """
    patients = simulate_patients(death_log_ratio_per_year=0)
    patients = patients.assign(time_copy=patients.time, event_copy=patients.event)
    results = develop_competing_risks_equations(patients, outcomes=[{}, {"name": "copy"}])
    people = patients[["age", "marker"]][:200]
    exact_risk = chariot.predict(results.model, people, years=YEARS).risk
    np.testing.assert_allclose(exact_risk, patients.incidence[:200], rtol=0.2)
    results.release(tmp_path)
    for filename in ("model.json", "models/copy.json"):
        model = chariot.load_model(tmp_path / filename)
        assert model.estimand.risk_type == "cumulative_incidence"
        # `support` holds exact event counts, which must not be released.
        assert not any(regression.support for regression in model.regressions)
        released_risk = chariot.predict(model, people, years=YEARS).risk
        np.testing.assert_allclose(released_risk, exact_risk, rtol=0.002)

    # Disclosure control merges months with few events. The released model and table must have the
    # same cumulative baseline hazards, or their difference could reveal a small count.
    (equation,) = model.equations.values()
    table = pd.read_csv(tmp_path / "tables/baseline_hazards.csv").query("outcome == 'copy'")
    for column, cause in zip(("outcome_hazard", "death_hazard"), equation.regressions, strict=True):
        month_days = (table.month * 365.25 / 12).astype(int)
        hazard = table[column][month_days.isin(cause.days)]
        (fit,) = cause.fits
        # Compare only the days in both, as the model of death can extend beyond the table.
        # The factor exp(-centre) undoes the centring of the model's linear predictor.
        expected = np.compress(np.isin(cause.days, month_days), fit.hazard) * np.exp(-fit.centre)
        np.testing.assert_allclose(hazard, expected, rtol=1e-6)


def test_competing_risks_model_with_a_sparse_coefficient_is_not_released(patients, tmp_path):
    """Only 4 of the 400 treated patients have the outcome. The model could disclose that count."""
    is_event = patients.event == 1
    treated_rows = [*patients.index[is_event][:4], *patients.index[~is_event][:396]]
    patients = patients.assign(treated=patients.index.isin(treated_rows).astype(int))
    results = develop_competing_risks_equations(
        patients, formula=f"{FORMULA} + treated", treatment="treated"
    )
    results.release(tmp_path)
    assert results.model is not None
    assert not (tmp_path / "model.json").exists()
