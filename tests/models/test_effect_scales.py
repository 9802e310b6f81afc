"""Each intervention effect is applied on its declared scale: hazard, odds or risk ratio."""

import numpy as np
import pandas as pd
import pytest
from counterfactual.cohorts import build_drug_config, develop_model, simulate_cohort
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from lifetime.cohorts import fit_lifetime_model, simulate_gompertz_cohort
from models.small_model import (
    FIRST_VISIT_VALUES,
    PERSON,
    apply_odds_ratio,
    build_small_model,
    compute_expected_risk,
)

import chariot
from chariot.app.form import CalculatorForm
from chariot.app.server import create_app
from chariot.models.interventions import apply_log_ratios
from chariot.models.prediction import override_interventions, predict_scenarios
from chariot.report.sections.interventions import _build_effects_table as build_effects_table

# Reference implementations of applying a ratio to a risk on each scale.
SCALE_FUNCTIONS = {
    "hazard": lambda risk, ratio: 1 - (1 - risk) ** ratio,
    "odds": apply_odds_ratio,
    "risk": lambda risk, ratio: np.minimum(risk * ratio, 1),
}
HIGH_RISK_PERSON = PERSON | {"age": 75, "af": 1}
parametrize_scales = pytest.mark.parametrize("scale", SCALE_FUNCTIONS)


def declare_effect(ratio, scale, **settings):
    """Return a risk factor's effect: a hazard, odds or risk ratio, according to `scale`."""
    return {"effect": {"ratio": ratio, "scale": scale, **settings}}


def build_model(**factors):
    """Return the closed-form test model, with the effects of the given risk `factors` replaced."""
    return override_interventions(build_small_model(), {"factors": factors})


def declare_smoking(starts, stops):
    """Return the smoking factor's configuration, given the effects of starting and stopping."""
    return {
        "steps": [
            {"label": "Starts", "before": "never", "after": "current", **starts},
            {"label": "Stops", "before": "current", "after": "ex", **stops},
        ]
    }


MIXED_SCALE_MODEL = build_model(
    sbp=declare_effect(0.8, "risk", per=-10),
    nonhdl=declare_effect(1.3, "hazard"),
    smoking=declare_smoking(declare_effect(1.5, "risk"), declare_effect(0.6, "hazard")),
)


def predict_risk(model, person, scenario, **options):
    return chariot.predict(model, person, [scenario], **options)[scenario].iloc[0]


@parametrize_scales
@pytest.mark.parametrize(
    ("scenario", "ratio"), [("sbp=-20", 0.64), ("antihypertensive=10", 0.8), ("smoking=ex", 0.5)]
)
def test_an_effect_is_applied_on_its_scale(scale, scenario, ratio):
    """The ratio is 0.8 per 10 mmHg fall in sbp, so 0.64 for 20, and 0.5 for stopping smoking."""
    model = build_model(
        sbp=declare_effect(0.8, scale, per=-10),
        smoking=declare_smoking(declare_effect(2, scale), declare_effect(0.5, scale)),
    )
    expected = SCALE_FUNCTIONS[scale](compute_expected_risk(HIGH_RISK_PERSON), ratio)
    assert predict_risk(model, HIGH_RISK_PERSON, scenario) == pytest.approx(expected)


def test_mixed_scales_apply_as_hazard_then_odds_then_risk():
    """Hazard ratios are applied to the risk first, then odds ratios, then risk ratios."""
    person = HIGH_RISK_PERSON | {"smoking": "never"}
    scenario = "sbp=-10,bmi=-3,nonhdl=-1,smoking=ex"
    # The model's effects for those changes. Going from never to ex-smoker is two steps.
    stop_smoking_hazard_ratio = 0.6
    nonhdl_hazard_ratio = 1.3  # per mmol/L of non-HDL cholesterol
    bmi_odds_ratio = 1.02368898199  # per kg/m²
    start_smoking_risk_ratio = 1.5
    sbp_risk_ratio = 0.8  # per 10 mmHg fall in systolic blood pressure

    hazard_ratio = stop_smoking_hazard_ratio / nonhdl_hazard_ratio
    after_hazard = SCALE_FUNCTIONS["hazard"](compute_expected_risk(person), hazard_ratio)
    after_odds = apply_odds_ratio(after_hazard, bmi_odds_ratio**-3)
    expected = after_odds * start_smoking_risk_ratio * sbp_risk_ratio
    assert predict_risk(MIXED_SCALE_MODEL, person, scenario) == pytest.approx(expected)


def test_follow_up_visit_applies_change_since_first_visit_on_declared_scales():
    """The risk at a follow-up visit is the first visit's risk, adjusted for the changes since.

    Systolic blood pressure (sbp) fell from 150 to 140, which has a risk ratio of 0.8. The person
    also stopped smoking, which has a hazard ratio of 0.6.
    """
    row = chariot.predict(
        MIXED_SCALE_MODEL, HIGH_RISK_PERSON | FIRST_VISIT_VALUES | {"smoking": "ex", "sbp": 140}
    ).iloc[0]
    assert row.risk == pytest.approx(
        0.8 * SCALE_FUNCTIONS["hazard"](compute_expected_risk(HIGH_RISK_PERSON), 0.6)
    )


def test_a_risk_ratio_is_capped_with_a_note():
    """Raising systolic blood pressure by 40 mmHg multiplies the risk by 2.4, to more than 1."""
    row = chariot.predict(MIXED_SCALE_MODEL, HIGH_RISK_PERSON, ["sbp=+40"], notes=True).iloc[0]
    assert row["sbp=+40"] == 1
    assert "where it is capped" in row.notes


def test_the_calculator_applies_the_same_scales():
    """The web calculator applies non-HDL cholesterol's hazard ratio of 1.3 per mmol/L.

    It also identifies the interventions that raise risk, whatever the scale of their effects.
    """
    client = TestClient(create_app(MIXED_SCALE_MODEL), base_url="http://localhost")
    response = client.post(
        "/api/predict", json={"person": HIGH_RISK_PERSON, "scenarios": ["nonhdl=-2"]}
    )
    expected = SCALE_FUNCTIONS["hazard"](compute_expected_risk(HIGH_RISK_PERSON), 1.3**-2)
    assert response.json()["scenarios"]["nonhdl=-2"]["risk"] == pytest.approx(expected)
    form = CalculatorForm(MIXED_SCALE_MODEL)
    harmful = [
        name
        for name, intervention in form.interventions.named.items()
        if form.is_harmful(intervention)
    ]
    assert harmful == ["weight_gain", "smoking_initiation"]


PEOPLE = st.fixed_dictionaries(
    {"age": st.floats(18, 86), "sbp": st.floats(100, 170), "nonhdl": st.floats(2.5, 12)}
).map(PERSON.__or__)
PLAN_COMPONENTS = ["statin", "smoking_cessation", "diet=0.4", "sbp=+30", "bmi@27"]


@given(PEOPLE, st.lists(st.sampled_from(PLAN_COMPONENTS), min_size=1, unique=True))
def test_contributions_sum_to_the_change_with_mixed_scales(person, plan):
    """The change in risk under a `plan` (a list of interventions) is split among risk factors."""
    [result] = predict_scenarios(MIXED_SCALE_MODEL, pd.DataFrame([person]), [",".join(plan)])
    (scenario,) = result.scenarios
    change = result.predict_risk(scenario) - result.predict_risk(result.current_scenario)
    assert sum(result.compute_contributions(scenario).values()) == pytest.approx(change, abs=1e-11)


@given(PEOPLE)
def test_a_statin_never_raises_risk_with_mixed_scales(person):
    row = chariot.predict(MIXED_SCALE_MODEL, person, ["statin"]).iloc[0]
    assert row.statin <= row.risk


@given(
    st.lists(st.floats(0, 1), min_size=2),
    st.dictionaries(st.sampled_from(list(SCALE_FUNCTIONS)), st.floats(-900, 900)),
)
def test_any_ratios_keep_risks_ordered_and_within_bounds(risks, log_ratios):
    """`log_ratios` maps a scale to a log ratio. At ±900, exp() overflows or underflows."""
    adjusted_risks = apply_log_ratios(sorted(risks), log_ratios)
    # The sequence 0, adjusted risks, 1 never decreases, apart from rounding error.
    assert np.all(np.diff(adjusted_risks, prepend=0, append=1) >= -1e-15)


@pytest.fixture(scope="module")
def cox_model():
    """A Cox model with the single predictor `x`, fitted without treatment effects."""
    patients, _ = simulate_cohort(row_count=3000, hazard_ratio=1)
    return develop_model(patients, formula="x", changes=None, model={}).model


def predict_confidence_limits(model, scale, **settings):
    """Return the 95% limits of a high risk, before and after a ratio of 0.5 on `scale`.

    The effect is a ratio of 2 per unit of `x`, and the scenario lowers `x` by 1.
    """
    model = override_interventions(model, {"factors": {"x": declare_effect(2, scale, **settings)}})
    table = chariot.predict(model, {"x": 2.0}, ["x=-1"], years=5, interval=True)
    return (table[[f"{name}_lower", f"{name}_upper"]].to_numpy()[0] for name in ("risk", "x=-1"))


@pytest.mark.parametrize("scale", ["hazard", "risk"])
def test_effect_without_uncertainty_transforms_confidence_limits(cox_model, scale):
    """A ratio of 0.5 with no uncertainty is applied directly to both confidence limits."""
    before, after = predict_confidence_limits(cox_model, scale)
    assert after == pytest.approx(SCALE_FUNCTIONS[scale](before, 0.5))


@parametrize_scales
def test_confidence_limits_match_monte_carlo_quantiles(cox_model, scale):
    """The limits of a treated risk combine uncertainty in the risk and in the effect.

    The effect is a ratio of 2 (95% CI 1.6 to 2.5) per unit of `x`. Treatment lowers `x` by 1, so it
    has a ratio of 0.5.
    """
    untreated_limits, treated_limits = predict_confidence_limits(
        cox_model, scale, interval=[1.6, 2.5]
    )
    # Scale two independent normal samples so that the central 95% of each has a width of 1.
    draws = np.random.default_rng(1).normal(size=(2, 200_000)) / (2 * 1.96)
    # The untreated risk is normal on the complementary log-log scale, and the ratio is log-normal.
    lower, upper = np.log(-np.log1p(-untreated_limits))
    risks = -np.expm1(-np.exp((lower + upper) / 2 + (upper - lower) * draws[0]))
    ratios = 0.5 * (2.5 / 1.6) ** draws[1]
    simulated = SCALE_FUNCTIONS[scale](risks, ratios)
    assert treated_limits == pytest.approx(np.quantile(simulated, [0.025, 0.975]), rel=0.01)


@parametrize_scales
def test_visit_validation_and_the_report_use_the_declared_scale(scale):
    """Validation at a follow-up visit applies a risk factor's effect on its declared `scale`.

    The risk factor `x` has a ratio of 2 per unit. By the visit on day 365, everyone's `x` has
    fallen by 1, so a ratio of 0.5 applies to the 5-year (1,826-day) risk of those still followed.
    """
    # The simulated cohort also starts and stops a drug, which here has no effect.
    patients, changes = simulate_cohort(row_count=3000, hazard_ratio=1)
    results = develop_model(
        patients,
        formula="x",
        changes=changes,
        model=build_drug_config(hazard_ratio=1),
        visits=patients[["patid"]].assign(day=365, x=patients.x - 1),
        validation={"years": [5], "visit_days": [365]},
        split={"design": "bootstrap"},
        bootstrap={"samples": 1},
        interventions={"factors": {"x": declare_effect(2, scale)}},
    )
    risks = results.model.predict_risk(patients[patients.time > 365], 1826)
    row = results.tables["visit_performance"].query("measure == 'mean_risk'").iloc[-1]
    assert row.estimate == pytest.approx(SCALE_FUNCTIONS[scale](risks, 0.5).mean())
    # The last row of the report's table of effects describes `x`.
    effect = build_effects_table(results.study, {}).iloc[-1]
    assert (effect.scale, effect.ratio) == (f"{scale} ratio", pytest.approx(2))


@pytest.fixture(scope="module")
def lifetime_model():
    """A competing-risks model on the age scale, fitted to a simulated cohort."""
    return fit_lifetime_model(simulate_gompertz_cohort(size=4000, seed=1))


@parametrize_scales
def test_a_lifetime_model_scales_both_hazards(lifetime_model, scale):
    """A drug's effects on the outcome and on competing death both apply on the declared `scale`.

    The drug lowers `x` by 1, and `x` has a ratio of 2 per unit, so the outcome's ratio is 0.5. The
    ratio for competing death is 0.6. The risk is predicted to age 88.
    """
    named_interventions = {"drug": {"other_deaths": {"ratio": 0.6, "scale": scale}}}
    interventions = {"factors": {"x": declare_effect(2, scale)}, "named": named_interventions}
    people = pd.DataFrame({"age": [50.0, 75], "x": 2.0, "frail": 1})  # the model's three inputs
    (cause_models,) = lifetime_model.equations.values()
    hazards = cause_models.hazards
    start_age_days = 365.25 * people.age.to_numpy()
    treated_hazard_ratios = []
    for baseline_hazard, hazard_ratio, drug_ratio in zip(
        (hazards.outcome_hazard, hazards.death_hazard),
        cause_models.compute_hazard_ratios(people),
        (0.5, 0.6),
        strict=True,
    ):
        # Apply the drug's ratio to this cause's 10-year risk, ignoring the competing cause.
        age_limits = [start_age_days, start_age_days + 10 * 365.25]
        start, end = np.interp(age_limits, hazards.days, baseline_hazard) * hazard_ratio
        untreated_hazard = end - start
        treated_risk = SCALE_FUNCTIONS[scale](-np.expm1(-untreated_hazard), drug_ratio)
        # Then scale the hazard at all ages by the resulting change in the cumulative hazard.
        treated_hazard = -np.log1p(-treated_risk)
        treated_hazard_ratios.append(hazard_ratio * treated_hazard / untreated_hazard)
    end_age_days = np.full(2, 365.25 * 88)
    expected = hazards.predict_risk(end_age_days, *treated_hazard_ratios, start=start_age_days)
    table = chariot.predict(
        override_interventions(lifetime_model, interventions), people, ["drug"], to_age=88
    )
    assert table.drug.tolist() == pytest.approx(expected.tolist(), rel=1e-4)
