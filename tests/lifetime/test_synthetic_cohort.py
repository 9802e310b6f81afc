"""Lifetime models against true risks, in simulations where treatment starts after baseline."""

import numpy as np
import pandas as pd
import pytest
from lifetime.cohorts import fit_groups, prepare_groups

import chariot
from chariot.models.cause_specific_prediction import LifetimePrediction
from chariot.models.prediction import override_interventions
from chariot.models.prediction_input import build_cohort_input
from chariot.models.scenario_parsing import parse_scenario
from chariot.study.base import merge_config
from chariot.study.loading import load_study
from chariot.synthetic.lifetimes import true_lifetimes
from chariot.synthetic.tables import simulate_tables
from chariot.targets.lifetime.analysis import compute_counterfactual_outcomes

STRONG_DROP_IN = {"drop_in": "strong", "missingness": 0, "write": "tables"}


def compute_cumulative_incidence(time, status):
    """Return the 10-year Aalen-Johansen estimates for the outcome and for competing events.

    `time` is in days. `status` is 0 for censoring, 1 for the outcome and 2 for a competing event.
    """
    counts = pd.crosstab(time, status)
    at_risk = counts.sum(axis=1)[::-1].cumsum()
    ten_years_in_days = 3652
    hazards = counts[[1, 2]].div(at_risk, axis=0).loc[:ten_years_in_days]
    survival_just_before = (1 - hazards.sum(axis=1)).cumprod().shift(fill_value=1)
    return hazards.mul(survival_just_before, axis=0).sum().to_numpy()


@pytest.mark.parametrize("ratio", [0.5, 1.6])
def test_counterfactual_times_preserve_competing_event_incidence(ratio):
    """Counterfactual times recover the untreated incidence of the outcome and of competing death.

    Many patients start a statin with hazard ratio `ratio` during follow-up. Counterfactual times
    rescale their follow-up to remove its effect. The expected incidence comes from the simulator's
    outcomes for the same patients had treatment not changed (`time_unchanged`).
    """

    def average_incidence(time, status, deciles):
        """Return the mean cumulative incidence over `deciles`, which are arrays of row indices."""
        time, status = np.asarray(time), np.asarray(status)
        incidences = [compute_cumulative_incidence(time[rows], status[rows]) for rows in deciles]
        return np.mean(incidences, axis=0)

    synthetic = STRONG_DROP_IN | {
        "people": 120_000,
        "hazard_multiplier": 3,
        "other_deaths": 4,
        "effects": {"statin": ratio},
    }
    model = {"formula": "age + sex + smoking", "effects": {"statin": {"ratio": ratio}}}
    study = load_study({"synthetic": synthetic, "by": [], "model": model})
    simulated = simulate_tables(study.synthetic)
    (group,) = prepare_groups(study, simulated.patients, simulated.changes)
    (cause_models,) = fit_groups([group]).equations.values()
    cohort = group.read_cohort(["patid"])
    counterfactual = compute_counterfactual_outcomes(cause_models, cohort, study, "all")
    truth = simulated.truth.set_index("patid").loc[cohort.patients.patid]
    # Rescaling follow-up makes censoring depend on treatment, and so on risk. Estimate within
    # deciles of true 10-year risk (`risk_3652`) to limit the bias.
    for ages in [(45, 60), (60, 75)]:
        rows = np.flatnonzero(cohort.patients.age.between(*ages))
        risk_deciles = np.array_split(rows[truth.risk_3652.to_numpy()[rows].argsort()], 10)
        expected = average_incidence(truth.time_unchanged, truth.event_unchanged, risk_deciles)
        actual = average_incidence(counterfactual.time, counterfactual.status, risk_deciles)
        unadjusted = average_incidence(cohort.time, cohort.status, risk_deciles)
        assert actual == pytest.approx(expected, rel=0.03)
        assert unadjusted != pytest.approx(expected, rel=0.05)


def test_true_lifetime_risk_over_ten_years_matches_generator_risk():
    """For people aged about 60, the true risk to age 70 equals the true 10-year risk.

    The 10-year risk (`risk_3652`) ignores competing deaths, and the lifetime risk ignores the
    calendar trend. The two agree because the simulation has neither. `secular_trend` is the hazard
    ratio per calendar year, so 1 means no trend.
    """
    settings = load_study(
        {"synthetic": {"people": 40_000, "secular_trend": 1, "other_deaths": 0}}
    ).synthetic
    simulated = simulate_tables(settings)
    rows = np.flatnonzero(simulated.patients.age.between(59, 61))
    assert true_lifetimes(settings, rows, to_age=70).risk.mean() == pytest.approx(
        simulated.truth.risk_3652[rows].mean(), rel=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_million_patient_fit_recovers_true_risk_and_gain_with_strong_drop_in(seed):
    """Risk to age 90 and event-free years gained from a statin match the simulated truth.

    Many patients start treatment during follow-up (drop-in). Ignoring that must understate risk,
    and ignoring competing deaths (net risk) must overstate it.
    """
    settings = {"synthetic": STRONG_DROP_IN | {"people": 1_000_000, "seed": seed}}
    generator = load_study(settings).synthetic
    simulated = simulate_tables(generator)

    def fit_model(overrides):
        study = load_study(merge_config(settings, overrides))
        return fit_groups(prepare_groups(study, simulated.patients, simulated.changes))

    model = fit_model({})
    ignoring_drop_in = fit_model({"model": {"effect_multiplier": 0}})
    without_ageing = fit_model({"lifetime": {"ageing": []}})  # printed for comparison only
    # The simulated statin has the same effect on everyone. The model's statin acts by lowering risk
    # factors, down to a floor. To match the simulation, make it lower only non-HDL cholesterol, by
    # one unit and with no floor, and give that unit the whole effect.
    effect = {"ratio": 1 / generator.effects.statin, "scale": "odds"}
    true_interventions = {
        "factors": {"nonhdl": {"effect": effect, "floor": None}},
        "named": {"statin": {"changes": {"nonhdl": -1, "bmi": 0, "sbp": 0}}},
    }
    rows = []
    for age in (40, 55, 70):
        people = simulated.patients[(simulated.patients.age - age).abs() < 1].drop(
            columns="caltime"
        )
        truth = true_lifetimes(generator, people.index.to_numpy())
        untreated = people.statins.to_numpy() == 0

        def predict_states(model, scenario=None, people=people):
            """Return the risks and event-free years to age 90, under an optional intervention."""
            prediction = LifetimePrediction(
                model, build_cohort_input(model, people), scenarios=[], years=0, to_age=90
            )
            return prediction.predict_states(scenario and parse_scenario(scenario, model))

        def compute_mean_gain(model, untreated=untreated, predict_states=predict_states):
            """Return the mean event-free years gained from a statin, among baseline non-users."""
            return (predict_states(model, "statin").years_free - predict_states(model).years_free)[
                untreated
            ].mean()

        net_risks = [
            causes.hazards.predict_risk(
                90 * 365.25,
                causes.compute_hazard_ratio(group_rows),
                0,
                group_rows.age.to_numpy() * 365.25,
            )
            for causes, mask in model.iter_groups(people)
            for group_rows in [model.clip_calendar_time(people[mask])]
        ]
        risks = [
            predict_states(variant).risk for variant in (model, ignoring_drop_in, without_ageing)
        ]
        true_gain = (truth["statin years_free"] - truth.years_free)[untreated].mean()
        rows.append(
            [
                truth.risk.mean(),
                *(risk.mean() for risk in (*risks, np.concatenate(net_risks))),
                true_gain,
                compute_mean_gain(override_interventions(model, true_interventions)),
                compute_mean_gain(model),
            ]
        )
    columns = ["true", "risk", "ignoring_drop_in", "without_ageing", "net_risk"]
    summary = pd.DataFrame(
        rows, [40, 55, 70], [*columns, "true_gain", "gain", "gain_with_default_effects"]
    )
    print(summary.round(3).to_string())
    assert summary.risk.tolist() == pytest.approx(summary.true, rel=0.03)
    assert summary.gain.tolist() == pytest.approx(summary.true_gain, rel=0.1)
    assert (summary.ignoring_drop_in < 0.95 * summary.true).all()
    assert (summary.net_risk > 1.2 * summary.true).all()
    assert chariot.predict(model, people[:5], to_age=90).risk.tolist() == pytest.approx(
        risks[0][:5]
    )
