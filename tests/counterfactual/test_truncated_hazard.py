"""Survival times under unchanged treatment, when follow-up outlasts the fitted baseline hazard."""

import numpy as np
import pandas as pd
import pytest
from counterfactual.cohorts import (
    DAILY_BASELINE_HAZARD,
    add_day_zero_rows,
    build_drug_config,
    compute_true_risk,
    develop_model,
    get_metric_estimates,
    simulate_cohort,
)
from hypothesis import given
from hypothesis import strategies as st

import chariot
from chariot.stats.competing_risks import CauseSpecificBaselines
from chariot.stats.counterfactual import (
    draw_counterfactual_competing_outcomes,
    extend_baseline_hazard,
)
from chariot.stats.follow_up import FollowUp

HAZARD_RATIO = 0.5
TRUNCATED_MODEL_CONFIG = build_drug_config(HAZARD_RATIO) | {"follow_up_years": 5}


@pytest.fixture(scope="module")
def cohort():
    """Return patients in three centres, with up to 15 years' follow-up, and their drug changes."""
    patients, changes = simulate_cohort(20_000, HAZARD_RATIO)
    patients = patients.assign(centre=(patients.patid % 3).map({0: "a", 1: "b", 2: "c"}))
    return patients, add_day_zero_rows(patients, changes)


def assert_calibrated(results, patients):
    """Assert that the observed 5-year risk matches both the true and the predicted risk."""
    measures = get_metric_estimates(results)
    expected = compute_true_risk(patients, HAZARD_RATIO).mean()
    assert measures["observed"] == pytest.approx(expected, rel=0.07)
    assert measures["observed_over_expected"] == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"split": {"design": "clusters", "by": "centre"}},
        {"split": {"design": "temporal", "by": "entry", "cut": 50}},
        {"split": {"design": "bootstrap"}, "bootstrap": {"samples": 3}},
    ],
    ids=["random", "clusters", "temporal", "bootstrap"],
)
def test_a_correct_model_is_calibrated_with_follow_up_years(cohort, sections):
    """The model is fitted to only the first 5 of 15 years of follow-up (`follow_up_years`).

    Its 5-year risks should be calibrated under each way of splitting the data for validation.
    """
    patients, changes = cohort
    # An arbitrary entry time from 0 to 99, which the temporal split cuts in half.
    patients = patients.assign(entry=patients.patid % 100)
    assert_calibrated(
        develop_model(patients, "x + drug", changes, TRUNCATED_MODEL_CONFIG, **sections), patients
    )


def test_visit_and_sensitivity_analyses_are_calibrated_with_follow_up_years(cohort):
    """The model is fitted to only the first 5 of 15 years of follow-up (`follow_up_years`).

    O/E should be 1 for risks predicted at a 1-year visit, and in the sensitivity analysis when the
    assumed treatment effect is unscaled (`multiple` is 1).
    """
    patients, changes = cohort
    visits = patients[["patid", "x"]].assign(day=365)
    validation = {"years": [5], "visit_days": [365]}
    tables = develop_model(
        patients, "x + drug", changes, TRUNCATED_MODEL_CONFIG, visits=visits, validation=validation
    ).tables
    for table in (tables["visit_performance"], tables["effect_sizes"].query("multiple == 1")):
        (ratio,) = table.query("measure == 'observed_over_expected'").estimate
        assert ratio == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("last_day", [1826, 5500])
def test_external_validation_and_recalibration_are_calibrated(cohort, last_day):
    """A model fitted to 5 years of follow-up is validated in a new cohort from the same population.

    That cohort is followed for 5 or 15 years. O/E should be 1 for the original model and both
    recalibrated versions.
    """
    development_patients, development_changes = cohort
    model = develop_model(
        development_patients, "x + drug", development_changes, TRUNCATED_MODEL_CONFIG
    ).model
    patients, changes = simulate_cohort(20_000, HAZARD_RATIO, seed=2, last_day=last_day)
    # Give the validation patients ids that differ from those of the development patients.
    patients, changes = (frame.assign(patid=frame.patid + 10**6) for frame in (patients, changes))
    results = chariot.validate(model, patients, changes, years=5)
    assert_calibrated(results, patients)
    ratios = results.tables["recalibration_performance"].query(
        "measure == 'observed_over_expected'"
    )
    assert ratios.estimate.tolist() == pytest.approx([1] * 3, abs=0.07)


def test_small_cohorts_are_calibrated_on_average():
    """Over 20 cohorts of 600, the observed 5-year risk matches the true untreated risk.

    Nobody uses the drug at baseline, and the observed risk is adjusted for later starts.
    """
    observed, expected = [], []
    for seed in range(20):
        patients, changes = simulate_cohort(600, HAZARD_RATIO, seed, user_proportion=0)
        results = develop_model(patients, "x", changes, TRUNCATED_MODEL_CONFIG)
        observed.append(get_metric_estimates(results)["observed"])
        expected.append(compute_true_risk(patients, HAZARD_RATIO).mean())
    assert np.mean(observed) == pytest.approx(np.mean(expected), rel=0.08)


def build_tables(rows):
    """Return a table of patients, and one of follow-up intervals with log hazard ratio offsets.

    Each of `rows` is a patient's (time, event, day, ratio). Their treatment changes on `day`, which
    multiplies their hazard by `ratio`.
    """
    patients = pd.DataFrame(rows, columns=["time", "event", "day", "ratio"])
    patients["patid"] = patients.index
    rows_before = patients.assign(start=0, stop=np.minimum(patients.day, patients.time), offset=0.0)
    rows_after = patients.assign(
        start=patients.day, stop=patients.time, offset=np.log(patients.ratio)
    )
    return patients, pd.concat([rows_before, rows_after[rows_after.start < rows_after.stop]])


def test_events_after_the_end_of_the_hazard_are_not_moved_before_it():
    """An event after the last day of the baseline hazard cannot be given an untreated time."""
    hazard = pd.Series([1.0, 2, 3, 4], index=[10, 20, 30, 40])
    # Each tuple is (time, event, day of the treatment change, hazard ratio after it).
    patients, intervals = build_tables(
        [(90, 1, 20, 0.5), (40, 1, 20, 0.5), (90, 1, 99, 1), (90, 1, 60, 0.5), (90, 1, 10, 2)]
    )
    times = chariot.counterfactual_times(patients, intervals, hazard)
    # The baseline cumulative hazard rises by 0.1 a day and ends on day 40. If the hazard is halved
    # from day 20, then day 40 maps to untreated day 20 + 20 / 2 = 30.
    # - Patient 1 has that change and an event after day 40, so is censored on day 30.
    # - Patient 2 has that change and an event on day 40, so has the event on day 30.
    # - Patient 3 never changes treatment, so keeps the observed outcome.
    # - Patient 4 changes treatment after day 40, so is censored at the change.
    # - Patient 5 has double the hazard, so the event maps beyond day 40 and is censored on day 40.
    expected = [[30, 0], [30, 1], [90, 1], [60, 0], [40, 0]]
    assert times[["time", "event"]].to_numpy().tolist() == expected


ROW_STRATEGY = st.lists(
    st.tuples(
        st.integers(1, 40), st.integers(0, 1), st.integers(1, 40), st.sampled_from([0.5, 1.0, 2.0])
    ),
    min_size=1,
    max_size=8,
)


@given(ROW_STRATEGY, st.integers(1, 40))
def test_truncated_hazard_censors_events_without_changing_their_times(rows, last_day):
    """Ending the baseline hazard at `last_day` may censor events, but must not shift the rest.

    Each of `rows` is a patient's (time, event, day of treatment change, hazard ratio after it).
    """
    tables = build_tables(rows)
    hazard = pd.Series(np.arange(1.0, 101), np.arange(1, 101))
    full_times, truncated_times = (
        chariot.counterfactual_times(*tables, baseline_hazard)
        for baseline_hazard in (hazard, hazard.loc[:last_day])
    )
    has_event = truncated_times.event == 1
    assert truncated_times[has_event].equals(full_times[has_event])


@given(ROW_STRATEGY, st.integers(1, 40))
def test_censoring_preserves_earlier_daily_offsets(rows, censor_day):
    """Censoring at `censor_day` keeps the events and offsets (log hazard ratios) up to that day.

    Each of `rows` is a patient's (time, event, day of treatment change, hazard ratio after it).
    """

    def list_daily_offsets(follow_up):
        """Return each patient's offset on each day of follow-up."""
        daily_offsets = np.repeat(follow_up.offset, (follow_up.stop - follow_up.start).astype(int))
        return [
            patient_offsets.tolist()
            for patient_offsets in np.split(
                daily_offsets, np.cumsum(follow_up.time[:-1]).astype(int)
            )
        ]

    follow_up = FollowUp.from_frames(*build_tables(rows))
    censored = follow_up.censor_at(np.full(len(rows), censor_day))
    assert list_daily_offsets(censored) == [
        offsets[:censor_day] for offsets in list_daily_offsets(follow_up)
    ]
    assert censored.event.tolist() == [
        bool(event) and time <= censor_day for time, event, *_ in rows
    ]


def test_extended_hazard_keeps_scale_of_input_hazard():
    """A baseline hazard known for 1,000 days is extended using the cohort's later events.

    The input is 7 times the true hazard, so the extension should be too.
    """
    patients, _ = simulate_cohort(20_000, hazard_ratio=1)
    true_linear_predictor = 0.5 * patients.x.to_numpy()
    days = np.arange(1, 1001)
    extended = extend_baseline_hazard(
        pd.Series(7 * DAILY_BASELINE_HAZARD * days, days),
        FollowUp.from_frames(patients),
        true_linear_predictor,
    )
    assert extended.asof(4000) == pytest.approx(7 * DAILY_BASELINE_HAZARD * 4000, rel=0.05)


def test_lifetime_follow_up_is_censored_at_the_last_age_of_the_hazard():
    """Age is the time scale. Patients enter aged 1,000 days, and the hazards end at age 1,500.

    The hazards therefore cover only the first 500 days of follow-up.
    """
    # Each tuple is (time, event, day of the treatment change, hazard ratio after it).
    patients, intervals = build_tables([(900, 1, 100, 0.25), (500, 1, 100, 0.25), (900, 1, 999, 1)])
    follow_up = FollowUp.from_frames(patients, intervals).shift_time_scale(np.full(3, 1000))
    hazards = CauseSpecificBaselines(
        days=np.array([1000.0, 1500]),
        outcome_hazard=np.array([0, 0.1]),
        death_hazard=np.array([0, 0.1]),
    )
    outcomes = draw_counterfactual_competing_outcomes(
        follow_up, is_death=np.zeros(3, bool), hazards=hazards, rng=np.random.default_rng(1)
    )
    # At a hazard ratio of 0.25 from day 100, day 500 maps to 100 + 400 * 0.25 = 200 untreated days.
    # The first patient is censored then, and the second has the event then. The third never changes
    # treatment, so keeps the observed outcome.
    assert (outcomes.time.tolist(), outcomes.status.tolist()) == ([200, 200, 900], [0, 1, 1])
