"""The generator's true risks and effects agree with the outcomes that it simulates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

from chariot.synthetic.cohort import simulate_cohort
from chariot.synthetic.conditions import simulate_histories
from chariot.synthetic.days import ANNIVERSARIES, NEVER
from chariot.synthetic.hazard import simulate_untreated_trajectory
from chariot.synthetic.population import simulate_people
from chariot.synthetic.tables import simulate_tables
from chariot.synthetic.treatment import compute_layer_hazard_ratios, simulate_treatment

# Hazard ratios of treatment and smoking changes.
EFFECTS = {"statin": 0.5, "antihypertensive": 0.7, "starts_smoking": 2, "stops_smoking": 0.6}
NO_EFFECTS = dict.fromkeys(EFFECTS, 1)


def compute_untreated_trajectory(config, cohort):
    """Return the risk factors and hazards of `cohort` over time, without treatment changes."""
    return simulate_untreated_trajectory(
        config, cohort.people, cohort.histories, len(cohort.treatment.review_day)
    )


@pytest.mark.parametrize("frailty_sd", [0, 0.8])
def test_true_risk_matches_untreated_event_frequency(make_config, frailty_sd):
    """The true risk at each horizon predicts the events simulated without treatment."""
    # `drift` scales the yearly random changes in risk factors.
    config = make_config(hazard_multiplier=8, unmeasured=frailty_sd, drift=2)
    cohort = simulate_cohort(config, np.arange(40_000))
    for horizon_days, risk in cohort.risks.items():
        # In each quartile of risk, observed minus expected events is within 3.5 binomial SDs.
        for quartile in np.array_split(np.argsort(risk), 4):
            error = ((cohort.outcomes.counterfactual_event <= horizon_days) - risk)[quartile].sum()
            assert abs(error) < 3.5 * np.sqrt((risk * (1 - risk))[quartile].sum())


def test_true_risk_is_mean_over_simulated_trajectories(make_config):
    """A person's true 10-year (3652-day) risk is their mean risk over random future trajectories.

    Three people of different ages are checked, to within 3.5 Monte Carlo standard errors.
    """
    config = make_config(drift=2, hazard_multiplier=2)  # `drift` scales random risk factor changes
    replicate_count = 20_000
    indices_by_age = np.argsort(simulate_people(config, np.arange(50)).age)
    for person_index in indices_by_age[[10, 35, 48]]:
        # Copy one person, and give each copy the random stream of a different person.
        copies = simulate_people(config, np.full(replicate_count, person_index))
        replicates = replace(copies, rng=simulate_people(config, np.arange(replicate_count)).rng)
        histories = simulate_histories(replicates)
        # Keep the replicates with no disease at entry (day 0), so that all have the same true risk.
        is_disease_free = np.all([onset > 0 for onset in histories.onset.values()], axis=0)
        trajectory = simulate_untreated_trajectory(config, replicates, histories, years=10)
        true_risks = trajectory.risks[3652][is_disease_free]
        assert np.ptp(true_risks) < 1e-6

        days_per_year = np.diff(ANNIVERSARIES[:11])
        simulated_risks = -np.expm1(-days_per_year @ trajectory.daily_hazard[:, is_disease_free])
        standard_error = simulated_risks.std() / is_disease_free.sum() ** 0.5
        assert true_risks[0] == pytest.approx(simulated_risks.mean(), abs=3.5 * standard_error)


def test_event_days_match_daily_cumulative_hazard(make_config):
    """Simulated event days match a direct day-by-day calculation with the hazard ratios `EFFECTS`.

    High hazards and frequent treatment starts (`drop_in`) make treatment alter many event times.
    """
    config = make_config(
        people=400, hazard_multiplier=30, drop_in=8, missingness=0, effects=EFFECTS
    )
    tables = simulate_tables(config)
    cohort = simulate_cohort(config, np.arange(400))
    # Recompute each event day: the first on which the cumulative hazard, with treatment effects
    # applied day by day, reaches the patient's exponential draw.
    daily_hazard = compute_untreated_trajectory(config, cohort).daily_hazard
    thresholds = cohort.people.rng.exponential("outcome")
    # Hazard ratios relative to never smoking: 2 for starting, times 0.6 for stopping.
    smoking_ratios = {"never": 1, "current": 2, "ex": 2 * 0.6}
    for row, patient in tables.patients.iterrows():
        # The untreated hazard is constant within each year. Expand it to one value per day.
        days_per_year = np.diff(ANNIVERSARIES)[: len(daily_hazard)]
        hazard = np.repeat(daily_hazard[:, row], days_per_year)
        current_ratios = {
            "statin": 1,
            "antihypertensive": 1,
            "smoking": smoking_ratios[patient.smoking],
        }
        for change in tables.changes[tables.changes.patid == patient.patid].itertuples():
            # The new status is a smoking category, or "on" or "off" for a drug.
            ratio_by_status = smoking_ratios | {"on": EFFECTS.get(change.exposure), "off": 1}
            new_ratio = ratio_by_status[change.status]
            if change.day > 0:  # an earlier row only sets the status at entry
                hazard[change.day :] *= new_ratio / current_ratios[change.exposure]
            current_ratios[change.exposure] = new_ratio
        day = 1 + np.searchsorted(hazard.cumsum(), thresholds[row])
        if patient.event == 1:
            assert day == patient.time
        else:
            assert day > patient.time
    # `time_unchanged` is the follow-up time had treatment and smoking stayed as at entry.
    assert (tables.patients.time != tables.truth.time_unchanged).sum() > 50


def test_null_treatment_effects_leave_outcomes_unchanged(make_config):
    """The `*_unchanged` columns hold the outcomes with no change in treatment or smoking."""
    tables = simulate_tables(make_config(people=5000, hazard_multiplier=5, effects=NO_EFFECTS))
    np.testing.assert_array_equal(tables.patients.time, tables.truth.time_unchanged)
    np.testing.assert_array_equal(tables.patients.event, tables.truth.event_unchanged)


def test_strong_drop_in_prevents_over_a_tenth_of_events(make_config):
    """Drop-in is starting treatment after entry; `event_unchanged` is the outcome without it."""
    tables = simulate_tables(make_config(people=60_000, drop_in="strong"))
    assert (tables.patients.event == 1).sum() < 0.9 * (tables.truth.event_unchanged == 1).sum()


@pytest.mark.parametrize("frailty_sd", [0, 1])
def test_treatment_depends_on_unmeasured_values_only_with_frailty(make_config, frailty_sd):
    """Statin use depends on unobserved risk only if there is a frailty (`frailty_sd` > 0).

    Treatment is simulated again with true risk factors 30% higher, and with the frailties reordered
    among people. Prescribing uses only the risk factors measured in the first five years. For
    people with no such measurement, only the frailty can therefore alter statin use.
    """
    # Make treatment starts (`drop_in`) frequent, and measurements rare.
    config = make_config(unmeasured=frailty_sd, drop_in="strong", missingness=10)
    cohort = simulate_cohort(config, np.arange(2000))
    trajectory = compute_untreated_trajectory(config, cohort)
    perturbed_trajectory = replace(
        trajectory,
        factors={name: 1.3 * path for name, path in trajectory.factors.items()},
        frailty=trajectory.frailty[::-1],
    )
    treatment = simulate_treatment(
        config, cohort.people, cohort.histories, cohort.baseline, perturbed_trajectory
    )
    is_unmeasured = ~np.any(
        [measured_mask[:5] for measured_mask in treatment.is_measured.values()], axis=(0, 1)
    )
    # The day on which each of those people starts or stops a statin, by year.
    original_days = cohort.treatment.change_day["statin"][:, is_unmeasured]
    perturbed_days = treatment.change_day["statin"][:, is_unmeasured]
    assert (perturbed_days < NEVER).sum() > 100  # enough changes for a meaningful comparison
    assert (perturbed_days == original_days).all() == (frailty_sd == 0)


def test_poisson_regression_recovers_trend_and_region_effect(make_config):
    """The simulated hazard ratios, 0.95 per calendar year and 1.5 for London, are recovered.

    The outcome is an event within 5 years (1826 days) had treatment never changed (`*_unchanged`).
    `drift` of 0 turns off random changes in risk factors.
    """
    null_config = {"people": 40_000, "hazard_multiplier": 10, "drift": 0, "secular_trend": 1}
    null_config["region_effects"] = dict.fromkeys(make_config().region_effects, 1)
    effect_config = null_config | {
        "secular_trend": 0.95,
        "region_effects": null_config["region_effects"] | {"London": 1.5},
    }
    tables = simulate_tables(make_config(**effect_config))
    patients = tables.patients
    truth = tables.truth
    # The Poisson exposure is follow-up time multiplied by each person's hazard with no trend or
    # region effect. The coefficients then estimate only those two effects.
    null_risk = simulate_tables(make_config(**null_config)).truth.risk_1826
    annual_hazard = -np.log1p(-null_risk) / 5
    # `caltime` is the date of entry, in days.
    predictors = pd.DataFrame(
        {"year": patients.caltime / 365.25, "london": patients.region == "London"}
    )
    fit = sm.GLM(
        (truth.event_unchanged == 1) & (truth.time_unchanged <= 1826),
        sm.add_constant(predictors.astype(float)),
        sm.families.Poisson(),
        exposure=annual_hazard * truth.time_unchanged.clip(upper=1826),
    ).fit()
    assert abs(fit.params["year"] - np.log(0.95)) < 3 * fit.bse["year"]
    assert abs(fit.params["london"] - np.log(1.5)) < 3 * fit.bse["london"]


def test_risk_factor_changes_apply_published_odds_ratios(make_config):
    """Risk factor changes multiply the odds of an event by the published model's odds ratios.

    `compute_layer_hazard_ratios` returns, for each year, the hazard ratio that has the same effect
    on the six-year risk. One person's risk factors change between entry and the next year.
    """
    treatment = simulate_cohort(make_config(), np.arange(1)).treatment
    # One person's values at entry, at year 1, and at year 2 (unused).
    latest = {"sbp": [170, 110, 0], "bmi": [30, 28, 0], "nonhdl": [2.0, 3.6, 0]}
    # Smoking status 2 is current, and 1 is ex-smoker.
    treatment = replace(
        treatment,
        status={"smoking": np.c_[[2, 1, 1]]},
        latest_values={name: np.c_[values] for name, values in latest.items()},
    )
    risk = 0.2
    daily_hazard = np.full((2, 1), -np.log1p(-risk) / (6 * 365.25))  # two years, one person
    hazard_ratios = compute_layer_hazard_ratios(treatment, daily_hazard)[:, 0]
    # Each published odds ratio is per unit, so it is raised to the change in its risk factor.
    odds_ratio = (
        1.02655660885**-40  # systolic blood pressure (sbp): the fall is capped at 40
        * 1.02368898199**-2  # BMI falls by 2
        * 1.23088891104  # non-HDL cholesterol rises by 1, as values below 2.6 count as 2.6
        * 0.8511499  # stopping smoking
    )
    expected = [risk, expit(logit(risk) + np.log(odds_ratio))]  # before and after the changes
    assert 1 - (1 - risk) ** hazard_ratios == pytest.approx(expected)


def test_missingness_does_not_change_true_values(make_config):
    """Filling the missing values from `truth` gives the cohort simulated with none missing."""
    complete, incomplete = (
        simulate_tables(make_config(people=3000, missingness=scale)) for scale in (0, 1)
    )
    assert complete.patients.notna().all(axis=None) and complete.visits.notna().all(axis=None)
    for name in ("sbp", "bmi", "nonhdl", "smoking", "ethnicity", "imd"):
        pd.testing.assert_series_equal(
            incomplete.patients[name].fillna(incomplete.truth[name]), complete.patients[name]
        )
    pd.testing.assert_frame_equal(incomplete.truth, complete.truth)
