"""Disclosure control of a lifetime model before it is published ("released")."""

import numpy as np
import pytest
from lifetime.cohorts import SETTINGS, fit_lifetime_model, simulate_gompertz_cohort

import chariot
from chariot.disclosure.model import restrict_model
from chariot.disclosure.rare_levels import RareLevels
from chariot.study.loading import load_study
from chariot.workflow.checks import check_run
from chariot.workflow.runs import RunConfigs


@pytest.fixture(scope="module")
def patients():
    """A cohort in which many frail patients have the outcome, but only 3 a competing event."""
    patients = simulate_gompertz_cohort(size=3000, seed=1)
    frail_deaths = patients.index[(patients.frail == 1) & (patients.event == 2)]
    patients.loc[frail_deaths[3:], "event"] = 0
    return patients


def test_hazard_steps_below_disclosure_threshold_are_not_released(patients):
    """A baseline hazard with 10 events per step (the default) fails a disclosure threshold of 25.

    Disclosure control (`restrict_model`) and the check of the settings (`check_run`) both report an
    error that names the setting to raise, `events_per_step`.
    """
    study = load_study(SETTINGS | {"disclosure": {"threshold": 25}})
    with pytest.raises(chariot.InputError, match=r"lifetime\.events_per_step"):
        restrict_model(fit_lifetime_model(patients), study, RareLevels(by_predictor={}))
    assert "events_per_step" in check_run(RunConfigs(study), "lifetime", with_data=False).errors[0]


@pytest.mark.parametrize("threshold", [10, 25])
def test_risk_is_missing_where_disclosure_control_removes_a_coefficient(patients, threshold):
    """Only 3 frail patients have a competing event, so disclosure control removes that term.

    The published model then gives no risk for frail people, and unchanged risks for the others.
    Each step of its two baseline hazards must pool at least `threshold` events.
    """
    full_model = fit_lifetime_model(patients, lifetime={"events_per_step": threshold})
    study = load_study(SETTINGS | {"disclosure": {"threshold": threshold}})
    published_model = restrict_model(full_model, study, RareLevels(by_predictor={}))
    competing_death_model = published_model.equations["all"].competing  # one model for all patients
    assert competing_death_model.terms.column_names == ["x"]  # "frail" has been removed
    people = patients[patients.age < 70][:50]
    expected, actual = (
        chariot.predict(model, people, ["drug"], to_age=85, interval=True, notes=True)
        for model in (full_model, published_model)
    )
    is_frail = people.frail == 1
    # The columns are the risk, the risk under the intervention "drug", and event-free years.
    for column in ("risk", "drug", "years_free"):
        assert actual[column].to_numpy() == pytest.approx(
            expected[column].mask(is_frail), rel=1e-9, nan_ok=True
        )
    assert (actual.risk_lower.isna() == is_frail).all()
    assert (actual.notes.str.contains("where frail is yes") == is_frail).all()
    for equation in published_model.regressions:
        event_code = 1 if equation is published_model.equations["all"] else 2
        # Ages at the event, in days. `equation.days` holds the boundaries of the hazard steps.
        ages = (np.rint(365.25 * patients.age) + patients.time)[patients.event == event_code]
        # Adding half a day counts an event on a boundary in the step that ends there.
        events_per_step, _ = np.histogram(ages, bins=np.add(equation.days, 0.5))
        assert events_per_step.min() >= threshold
