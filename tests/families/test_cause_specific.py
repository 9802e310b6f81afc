"""Cumulative incidence by default, compared with R and with known truth."""

import json

import numpy as np
import pandas as pd
import pytest
from small_cohorts import develop_model

import chariot

TEN_YEARS = {"validation": {"years": [10]}}
DRUG = {"effects": {"drug": {"ratio": 0.4, "scale": "hazard"}}}
PEOPLE = pd.DataFrame({"age": [65, 75, 85], "marker": [1, 0, -0.5]})
# R's hazards jump at event times, whereas ours are continuous between them.
CONTINUOUS_HAZARD_TOLERANCE = 6e-3


def compute_hazards(people):
    """Return the true yearly hazards of the outcome and of competing death, which is commoner."""
    centred_age = people.age - 75
    return (
        0.04 * np.exp(0.03 * centred_age + 0.6 * people.marker),
        0.1 * np.exp(0.08 * centred_age),
    )


def compute_true_risk(people, hazard_ratio=1):
    """Return the 10-year cumulative incidence, with `hazard_ratio` applied to the outcome only."""
    outcome_hazard, death_hazard = compute_hazards(people)
    total_hazard = hazard_ratio * outcome_hazard + death_hazard
    return hazard_ratio * outcome_hazard / total_hazard * -np.expm1(-10 * total_hazard)


def simulate_cohort(row_count, seed=0, drug_start_years=np.inf):
    """Simulate a cohort. From `drug_start_years` on, the outcome's hazard is multiplied by 0.4."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(
        {"age": rng.uniform(60, 90, row_count), "marker": rng.normal(size=row_count)}
    )
    outcome_years, death_years = (rng.exponential(1 / hazard) for hazard in compute_hazards(people))
    untreated_years = np.minimum(outcome_years, drug_start_years)
    outcome_years = untreated_years + (outcome_years - untreated_years) / 0.4
    # The row index of the earliest time is the event code: censored, outcome or competing death.
    years = np.array([rng.uniform(9, 22, row_count), outcome_years, death_years])
    return people.assign(
        patid=np.arange(row_count),
        time=np.ceil(365.25 * years.min(axis=0)),
        event=years.argmin(axis=0),
    )


def get_estimates(results):
    """Return the 10-year performance estimates, indexed by measure."""
    return results.measures.query("years == 10").set_index("measure").estimate


@pytest.fixture(scope="module")
def results():
    return develop_model(simulate_cohort(6000), "age + marker", **TEN_YEARS)


@pytest.fixture(scope="module")
def mgus2(reference_directory):
    """The MGUS cohort, R's results for it, and R's predicted risks by horizon in days."""
    directory = reference_directory / "families"
    return (
        pd.read_csv(directory / "mgus2.csv"),
        json.loads((directory / "mgus2.json").read_text()),
        pd.read_csv(directory / "mgus2_risks.csv"),
    )


def assert_risks_match_r(model, mgus2):
    """Check the 5- and 10-year risks of `model` against R's, at days 1826 and 3652."""
    patients, _, r_risks = mgus2
    for years, column in ((5, "risk_1826"), (10, "risk_3652")):
        risks = chariot.predict(model, patients.drop(columns=["time", "event"]), years=years).risk
        assert risks.to_numpy() == pytest.approx(r_risks[column], abs=CONTINUOUS_HAZARD_TOLERANCE)


def test_coefficients_risks_and_observed_risks_match_r(mgus2):
    patients, expected, _ = mgus2
    results = develop_model(
        patients, expected["formula"], validation={"years": [5, 10], "censoring": "marginal"}
    )
    for cause, table in (
        ("outcome", results.coefficients),
        ("competing", results.competing_coefficients),
    ):
        assert dict(table.set_index("term").estimate) == pytest.approx(expected[cause], abs=1e-6)
    assert_risks_match_r(results.model, mgus2)
    observed_risks = results.measures.query("measure == 'observed'").estimate
    assert observed_risks.tolist() == pytest.approx(expected["aalen_johansen"], abs=1e-6)


@pytest.mark.long
def test_workflow_release_matches_r(mgus2, reference_directory, create_study_directory):
    """Run the whole pipeline on the MGUS cohort, and compare its published model with R's."""
    _, expected, _ = mgus2
    study = create_study_directory(
        data={"patients": str(reference_directory / "families/mgus2.csv")},
        predictors=[
            {"name": name, "type": "flag" if name == "male" else "number"}
            for name in expected["outcome"]
        ],
        model={"formula": expected["formula"]},
        split={"design": "bootstrap"},
        bootstrap={"samples": 2},
    )
    study.run()
    for cause, table in (("outcome", "coefficients"), ("competing", "competing_coefficients")):
        estimates = dict(study.read_table(table).set_index("term").estimate)
        assert estimates == pytest.approx(expected[cause], abs=1e-6)
    assert_risks_match_r(study.release / "model.json", mgus2)


def test_default_risk_is_the_true_cumulative_incidence(results):
    assert results.model.estimand.risk_type == "cumulative_incidence"
    risks = chariot.predict(results.model, PEOPLE, years=10).risk
    assert risks.tolist() == pytest.approx(compute_true_risk(PEOPLE).tolist(), rel=0.1)


@pytest.mark.parametrize("days", [30, 200, 1000, 3652])
def test_coarse_time_grid_gives_the_risks_of_a_daily_grid(results, days):
    """`predict_risk` integrates over a coarse time grid. The reference integrates day by day.

    Cumulative incidence is the sum of event-free survival times the increment in the outcome's
    cumulative hazard. `pooled_hazard` is a cumulative baseline hazard, pooled over imputations.
    """
    equation = results.model.equations["all"]
    daily_grid = np.arange(days + 1)
    outcome_hazard, death_hazard = (
        np.outer(
            cause.compute_hazard_ratio(PEOPLE),
            np.interp(daily_grid, cause.days, cause.pooled_hazard),
        )
        for cause in equation.regressions
    )
    survival = np.exp(-outcome_hazard - death_hazard)
    mean_daily_survival = (survival[:, :-1] + survival[:, 1:]) / 2
    expected = (mean_daily_survival * np.diff(outcome_hazard)).sum(axis=1)
    assert equation.predict_risk(PEOPLE, days) == pytest.approx(expected, rel=2e-3)


def test_external_validation_observes_cumulative_incidence(results):
    patients = simulate_cohort(8000, seed=1)
    estimates = get_estimates(chariot.validate(results.model, patients, years=10))
    assert estimates["observed"] == pytest.approx(compute_true_risk(patients).mean(), rel=0.06)
    assert estimates["slope"] == pytest.approx(1, abs=0.15)
    assert estimates["wolbers_c"] > 0.6


def test_net_risk_model_is_also_validated_against_cumulative_incidence():
    """Observed/expected is 1 if competing deaths are censored, as they were in the fit.

    Against cumulative incidence, it is the true mean risk over the mean predicted net risk.
    """
    patients = simulate_cohort(6000)
    model = develop_model(
        patients, "age + marker", model={"competing_events": "censor"}, **TEN_YEARS
    ).model
    assert model.estimand.risk_type == "net_risk"
    external = chariot.validate(model, patients, years=10)
    assert get_estimates(external)["observed_over_expected"] == pytest.approx(1, abs=0.05)
    true_ratio = compute_true_risk(patients).mean() / model.predict_risk(patients, 3652).mean()
    estimates = external.tables["cumulative_incidence_performance"].set_index("measure").estimate
    assert estimates["observed_over_expected"] == pytest.approx(true_ratio, rel=0.06)


def test_offsets_give_cumulative_incidence_without_treatment():
    """Half of the patients start a drug at 2 years (day 730), which lowers their hazard.

    `DRUG` gives the model the drug's true hazard ratio as an offset. The predicted and observed
    risks should then both estimate the risk without the drug.
    """
    is_treated = np.arange(20_000) % 2 == 0
    patients = simulate_cohort(len(is_treated), drug_start_years=np.where(is_treated, 2, np.inf))
    starters = patients[is_treated & (patients.time > 730)]
    changes = pd.DataFrame(
        {"patid": starters.patid, "exposure": "drug", "day": 730, "status": "on"}
    )
    results = develop_model(patients, "age + marker", changes=changes, model=DRUG, **TEN_YEARS)
    true_mean_risk = compute_true_risk(patients).mean()
    estimates = get_estimates(results)
    assert estimates["mean_risk"] == pytest.approx(true_mean_risk, rel=0.04)
    assert estimates["observed"] == pytest.approx(true_mean_risk, rel=0.04)
    # This table has a row for each method (route) of removing the drug's effect: rescaling event
    # times, and censoring at the start of treatment with inverse probability weights.
    ratios = results.tables["route_performance"].query("measure == 'observed_over_expected'")
    assert ratios.estimate.tolist() == pytest.approx([1, 1], abs=0.05)


def test_intervention_multiplies_only_the_hazard_of_the_outcome():
    """The scenario "marker=-1" lowers `marker` by 1, which is declared to halve the hazard."""
    interventions = {
        "factors": {"marker": {"effect": {"ratio": 0.5, "per": -1, "scale": "hazard"}}},
    }
    model = develop_model(
        simulate_cohort(6000), "age + marker", interventions=interventions, **TEN_YEARS
    ).model
    risks = chariot.predict(model, PEOPLE, ["marker=-1"], years=10)
    true_ratios = compute_true_risk(PEOPLE, hazard_ratio=0.5) / compute_true_risk(PEOPLE)
    assert (risks["marker=-1"] / risks.risk).tolist() == pytest.approx(
        true_ratios.tolist(), rel=0.02
    )


@pytest.mark.long
def test_intervals_cover_the_true_risk_in_small_cohorts():
    true_risks = compute_true_risk(PEOPLE)
    is_covered = []
    for seed in range(200):
        model = develop_model(simulate_cohort(400, seed), "age + marker", **TEN_YEARS).model
        risks = chariot.predict(model, PEOPLE, years=10, interval=True)
        is_covered.append(true_risks.between(risks.risk_lower, risks.risk_upper))
    assert np.mean(is_covered, axis=0) == pytest.approx(0.95, abs=0.04)


def keep_competing_events(patients, event_count):
    """Recode all but the first `event_count` competing events as censored."""
    is_competing = patients.event == 2
    return patients.assign(
        event=patients.event.mask(is_competing & (is_competing.cumsum() > event_count), 0)
    )


@pytest.mark.parametrize(
    ("event_count", "expected_terms"),
    [
        (40, ["age", "age'", "marker"]),
        (25, ["age", "marker"]),
        (15, ["age"]),
        (3, []),
    ],
)
def test_few_competing_events_reduce_only_the_competing_model(event_count, expected_terms):
    """The competing event's model has at most one parameter for every 10 competing events.

    The full formula has 3 parameters, so it needs 30. `age'` is the spline's nonlinear term.
    """
    patients = keep_competing_events(simulate_cohort(500), event_count)
    results = develop_model(patients, "rcs(age, 3) + marker")
    assert results.coefficients.term.tolist() == ["age", "age'", "marker"]
    assert results.competing_coefficients.term.tolist() == expected_terms
    assert ("too few events for the whole formula" in repr(results)) == (event_count < 30)
    assert chariot.predict(results.model, PEOPLE, years=5, interval=True).notna().all(axis=None)


@pytest.mark.parametrize(
    ("event_count", "expected_risk_type"), [(3, "net_risk"), (150, "cumulative_incidence")]
)
def test_release_withholds_a_competing_hazard_that_rests_on_few_events(
    tmp_path, event_count, expected_risk_type
):
    """With only 3 competing events, the published model omits their hazard and predicts net risk.

    So small a hazard barely affects the 5-year (1826-day) risks.
    """
    patients = keep_competing_events(simulate_cohort(500), event_count)
    results = develop_model(patients, "age + marker")
    results.release(tmp_path)
    released_model = chariot.load_model(tmp_path / "model.json")
    assert released_model.estimand.risk_type == expected_risk_type
    # `support` holds exact event counts, which must never be published.
    assert not any(regression.support for regression in released_model.regressions)
    exact_risks = results.model.predict_risk(PEOPLE, 1826)
    assert released_model.predict_risk(PEOPLE, 1826) == pytest.approx(exact_risks, rel=0.02)


def test_group_without_competing_events_gets_its_net_risk():
    """Men have their own model, and their competing events (code 2) are recoded as censored.

    Their risks are then the same whether competing events are modelled or censored.
    """
    patients = simulate_cohort(1000).assign(sex=["female", "male"] * 500)
    patients.loc[(patients.sex == "male") & (patients.event == 2), "event"] = 0
    men = PEOPLE.assign(sex="male")
    risks = {
        handling: chariot.predict(
            develop_model(patients, "age", by=["sex"], model={"competing_events": handling}).model,
            men,
            years=5,
            interval=True,
        )
        for handling in ("model", "censor")
    }
    pd.testing.assert_frame_equal(risks["model"], risks["censor"], rtol=1e-6)


@pytest.mark.parametrize(
    "split",
    [
        {"design": "random"},
        {"design": "bootstrap"},
        {"design": "clusters", "by": "site"},
        {"design": "temporal", "by": "patid_order", "cut": 1000},
    ],
    ids=lambda split: split["design"],
)
def test_every_design_is_calibrated_with_missing_values(split):
    """With 20% of `marker` missing, each design's interval for observed/expected includes 1."""
    patients = simulate_cohort(2000)
    patients = patients.assign(
        marker=patients.marker.mask(patients.patid % 5 == 0),
        site=list("ABCD") * 500,
        patid_order=patients.patid,
    )
    results = develop_model(patients, "age + marker", split=split, imputation={"chains": 2})
    ratio = results.measures.set_index("measure").loc["observed_over_expected"]
    assert ratio.lower < 1 < ratio.upper
    # `difference` is the mean absolute change in predicted risk when refitting to a bootstrap
    # sample.
    assert results.tables["instability"].difference.item() < 0.03


def test_imputation_preserves_an_effect_on_the_competing_event():
    """Imputing age without the competing event would halve its true log hazard ratio of 0.08."""
    patients = simulate_cohort(3000)
    patients = patients.assign(age=patients.age.mask(patients.patid % 2 == 0))
    results = develop_model(patients, "age + marker", imputation={"chains": 3, "iterations": 2})
    estimates = results.competing_coefficients.set_index("term").estimate
    assert estimates["age"] == pytest.approx(0.08, rel=0.15)


def test_times_in_whole_years_give_the_same_risks_as_exact_times():
    """Rounding up to whole years creates ties between outcomes and competing deaths.

    Without a correction for those ties, both hazards would be too low. Day 1826 is 5 years.
    """
    patients = simulate_cohort(3000)
    yearly_patients = patients.assign(time=np.ceil(patients.time / 365.25) * 365)
    exact_risk, yearly_risk = (
        develop_model(frame, "age + marker").model.predict_risk(patients, 1826).mean()
        for frame in (patients, yearly_patients)
    )
    assert yearly_risk == pytest.approx(exact_risk, rel=0.01)


def test_competing_events_only_in_the_validation_set_are_reported():
    """Competing events (code 2) are recoded as censored (0) in the development set only.

    The model then has no competing hazard, so the results must warn that its risks are too high.
    """
    patients = simulate_cohort(1000).assign(entry=lambda frame: frame.patid)
    patients.loc[(patients.entry <= 500) & (patients.event == 2), "event"] = 0
    split = {"design": "temporal", "by": "entry", "cut": 500}
    results = develop_model(patients, "age + marker", split=split)
    assert results.model.estimand.risk_type == "cumulative_incidence"
    assert "overestimates cumulative incidence" in repr(results)
