"""Risk under intervention: manual calculations, validation errors and invariants."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models.small_model import (
    BMI_OR,
    FIRST_VISIT_VALUES,
    NONHDL_OR,
    PERSON,
    PERSON_AT_FLOORS,
    SBP_OR,
    START_SMOKING_OR,
    STOP_SMOKING_OR,
    STUDY,
    apply_odds_ratio,
    build_small_model,
    compute_expected_risk,
)

import chariot
from chariot.errors import InputError
from chariot.models.interventions import apply_log_ratios, compute_log_ratios
from chariot.models.prediction import override_interventions, predict_scenarios
from chariot.study.loading import load_study

MODEL = build_small_model()
FACTORS = STUDY.interventions.factors
# An intervention's odds ratio is the product of each risk factor's odds ratio, raised to the
# published change in that factor. TOTAL_BMI_OR is per unit of BMI, including mediated effects.
STATIN_OR = BMI_OR**0.33 * NONHDL_OR**-1.3268 * SBP_OR**-2.62
CESSATION_OR = STOP_SMOKING_OR * BMI_OR**0.66 * NONHDL_OR**0.06887467 * SBP_OR**-3.5
TOTAL_BMI_OR = BMI_OR * NONHDL_OR**0.1043556 * SBP_OR**0.7


def predict_row(person, *scenarios, model=MODEL):
    """Return one person's risk, risk under each scenario, and notes, as a Series."""
    return chariot.predict(model, person, scenarios, notes=True).iloc[0]


@pytest.mark.parametrize(
    ("person_overrides", "scenario", "expected_odds_ratio"),
    [
        ({}, "statin", STATIN_OR),
        ({}, "smoking_cessation", CESSATION_OR),
        ({}, "statin,smoking_cessation", STATIN_OR * CESSATION_OR),
        # At a height of 2 m, 4 kg is one unit of BMI.
        ({"height_cm": 200}, "weight_loss=8", TOTAL_BMI_OR**-2),
        ({"height_cm": 200}, "weight_gain=4", TOTAL_BMI_OR),
        # Diet lowers non-HDL cholesterol, and SBP with it by 0.2749577 mmHg per mmol/L.
        ({}, "diet=2", (NONHDL_OR * SBP_OR**0.2749577) ** -2),
        ({}, "antihypertensive=10", SBP_OR**-10),
        ({}, "bmi=-2", BMI_OR**-2),
        ({}, " Smoking Cessation , SBP = −5 ", CESSATION_OR * SBP_OR**-5),
        ({}, "smoking=ex,bmi=-3.7,nonhdl=-1", STOP_SMOKING_OR * BMI_OR**-3.7 / NONHDL_OR),
        ({"smoking": "ex"}, "smoking=current", 1 / STOP_SMOKING_OR),
        ({"smoking": "never"}, "smoking=ex", START_SMOKING_OR * STOP_SMOKING_OR),
        (
            {"smoking": "never"},
            "smoking_initiation",
            START_SMOKING_OR * BMI_OR**-0.61 * NONHDL_OR**-0.06365689 * SBP_OR**-0.427,
        ),
        # Changes below a floor have no effect: SBP 120, BMI 24 and non-HDL cholesterol 2.6.
        # A change in SBP is also capped at 40 mmHg.
        ({}, "sbp=-35,bmi=-10,nonhdl=-3", SBP_OR**-30 * BMI_OR**-6 * NONHDL_OR**-2.4),
        ({"sbp": 110}, "sbp=+15", SBP_OR**5),
        ({"sbp": 200}, "sbp=-60", SBP_OR**-40),
        ({}, "sbp=+50", SBP_OR**40),
        ({"bmi": 24}, "statin,bmi=-0.33", STATIN_OR / BMI_OR**0.33),
        ({}, "sbp@130", SBP_OR**-20),
        ({}, "sbp@160", 1),
        ({}, "statin,nonhdl@3", BMI_OR**0.33 * NONHDL_OR**-2 * SBP_OR**-2.62),
        (PERSON_AT_FLOORS, "statin", 1),
        (PERSON_AT_FLOORS, "statin,smoking_cessation", STOP_SMOKING_OR * BMI_OR**0.66),
    ],
)
def test_scenario_risk_matches_manual_calculation(person_overrides, scenario, expected_odds_ratio):
    """Check each scenario's odds ratio against a product of the risk factors' odds ratios.

    Each exponent is the change in that factor; the non-round ones are published estimates.
    `PERSON` smokes, and has SBP 150, BMI 30 and non-HDL cholesterol 5. In a scenario, `sbp=-5` is a
    change of −5, and `sbp@130` is a reduction to 130.
    """
    person = PERSON | person_overrides
    expected = apply_odds_ratio(compute_expected_risk(person), expected_odds_ratio)
    assert predict_row(person, scenario)[scenario] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("person_overrides", "scenario"),
    [
        ({"smoking": "ex"}, "smoking_cessation"),
        ({"smoking": "never"}, "smoking_cessation"),
        ({"smoking": "ex"}, "smoking_initiation"),
        ({"statins": "Yes"}, "statin"),
    ],
)
def test_inapplicable_intervention_leaves_risk_unchanged_with_note(person_overrides, scenario):
    prediction = predict_row(PERSON | person_overrides, scenario)
    assert prediction[scenario] == prediction.risk
    assert "changes nothing" in prediction.notes


def test_follow_up_uses_first_visit_factors_and_current_other_predictors():
    """A follow-up risk is computed in two steps.

    1. The Cox model uses current age and atrial fibrillation (`af`), but first-visit values of the
       modifiable risk factors.
    2. Changes in those factors (sbp from 150 to 140, stopping smoking) are applied as odds ratios.
    """
    current_values = {"age": 62, "af": 1, "sbp": 140, "smoking": "ex"}
    prediction = predict_row(
        PERSON | current_values | FIRST_VISIT_VALUES, "sbp=-5", "smoking_cessation"
    )
    unchanged_risk = compute_expected_risk(PERSON | {"age": 62, "af": 1})
    assert prediction.risk_without_change == pytest.approx(unchanged_risk, rel=1e-12)
    assert prediction.risk == pytest.approx(
        apply_odds_ratio(unchanged_risk, STOP_SMOKING_OR * SBP_OR**-10), rel=1e-12
    )
    assert prediction["sbp=-5"] == pytest.approx(
        apply_odds_ratio(unchanged_risk, STOP_SMOKING_OR * SBP_OR**-15), rel=1e-12
    )
    assert prediction.smoking_cessation == prediction.risk  # the person has already stopped


def test_change_cap_is_measured_from_first_visit():
    """sbp has fallen by 30 mmHg and will fall by 30 more, but the total is capped at 40 mmHg."""
    prediction = predict_row(
        PERSON | FIRST_VISIT_VALUES | {"sbp_visit0": 200, "sbp": 170}, "sbp=-30"
    )
    assert prediction["sbp=-30"] == pytest.approx(
        apply_odds_ratio(prediction.risk_without_change, SBP_OR**-40)
    )
    assert "40 mmHg at most" in prediction.notes


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("statn", r"'statn'.*statin\?"),
        ("", "cannot read ''"),
        ("statin,statin", "statin .*twice"),
        ("statin=2", "statin .*no amount"),
        ("weight_loss", "amount.*weight_loss=5"),
        ("weight_loss=-5", "weight_loss .*0 to 100 kg"),
        ("weight_loss=5kg", "no unit.*5kg"),
        ("weight_loss=5", "height_cm .*missing"),
        ("bmi=-3,7", "commas .*decimals"),
        ("sbp=nan", "sbp .*number.*nan"),
        ("sbp=130", "sbp=130 .*sbp@130"),
        ("sbp@13", "sbp .*70 and 210"),
        ("nonhdl=-40", "nonhdl .*change.*unit"),
        ("smoking=never", "smoking .*returns to never"),
        ("smoking_cessation,smoking=current", "both .*smoking"),
        pytest.param("statin," * 200, "1,000 characters", id="too_long"),
    ],
)
def test_invalid_scenario_raises_input_error(scenario, message):
    """In a scenario, `sbp=-5` is a change of −5, and `sbp@130` is a reduction to 130.

    `PERSON` is a smoker with no recorded height, which is needed to convert weight loss to BMI.
    """
    with pytest.raises(InputError, match=message):
        predict_row(PERSON, scenario)


def test_overrides_add_intervention_and_change_effect_scale():
    """The overrides add the intervention `less_salt` (−4 mmHg), and remove `diet`.

    They also replace sbp's odds ratio by a risk ratio of 0.8 per 10 mmHg fall, so `less_salt`
    multiplies the risk by 0.8^0.4.
    """
    overrides = {
        "factors": {"sbp": {"effect": {"ratio": 0.8, "scale": "risk", "per": -10}}},
        "named": {"less_salt": {"label": "Eat less salt", "changes": {"sbp": -4}}, "diet": None},
    }
    model = override_interventions(MODEL, overrides)
    assert model.interventions == load_study({"interventions": overrides}).interventions
    expected = compute_expected_risk(PERSON) * 0.8**0.4
    assert predict_row(PERSON, "less_salt", model=model).less_salt == pytest.approx(
        expected, rel=1e-6
    )
    with pytest.raises(InputError, match="cannot read 'diet'"):
        predict_row(PERSON, "diet=1", model=model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"named": {"x": {"label": "X", "changes": {"ldl": -1}}}}, r"named\.x: ldl .*factor"),
        ({"named": {"x": {"label": "X", "changes": {"smoking": 1}}}}, "smoking .*categorical"),
        ({"named": {"x": {"label": "X", "moves": {"smoking": ["ex", "never"]}}}}, "ex to never"),
        ({"named": {"risk": {"label": "X", "changes": {"sbp": 1}}}}, "risk: .*output column"),
        ({"factors": {"smoking": {"floor": 1}}}, "`floor` .*continuous"),
        ({"factors": {"sbp": {"flor": 1}}}, "flor: unknown key"),
    ],
)
def test_invalid_intervention_config_raises_input_error(overrides, message):
    """The setting "named" defines interventions, and "factors" defines the risk factors.

    An intervention's "changes" shift continuous factors, and its "moves" are (from, to) levels of
    categorical ones. A "floor" is a lower limit for a continuous factor.
    """
    with pytest.raises(InputError, match=message):
        override_interventions(MODEL, overrides)


def test_model_without_one_factor_supports_other_interventions():
    """Without non-HDL cholesterol, an antihypertensive still works, but a statin is an error."""
    model = build_small_model(excluded=("nonhdl",))
    prediction = predict_row(PERSON, "antihypertensive=10", model=model)
    assert prediction["antihypertensive=10"] == pytest.approx(
        apply_odds_ratio(prediction.risk, SBP_OR**-10)
    )
    with pytest.raises(InputError, match=r"statin .*nonhdl .*predictors"):
        predict_row(PERSON, "statin", model=model)


def test_intervention_is_unavailable_when_predictor_unit_differs():
    """A statin's effect on non-HDL cholesterol is in mmol/L, so it cannot apply to mg/dL."""
    columns = STUDY.columns
    columns["nonhdl"] = columns["nonhdl"].model_copy(update={"unit": "mg/dL"})
    assert "mg/dL" in STUDY.interventions.find_unavailable(columns)["statin"]


@pytest.mark.parametrize(
    ("factor", "before", "after", "message"),
    [
        ("sbp", [np.nan], [130], "before and after .*missing"),
        ("smoking", pd.Series([None], dtype="category"), ["ex"], "missing .*levels"),
    ],
    ids=["continuous", "categorical"],
)
def test_compute_log_ratios_rejects_missing_values(factor, before, after, message):
    with pytest.raises(InputError, match=message):
        compute_log_ratios(FACTORS[factor], before, after)


def test_apply_log_ratios_accepts_only_risks_from_0_to_1():
    """A percentage (23.15) is rejected. Risks of 0 and 1 are valid; no odds ratio changes them."""
    with pytest.raises(InputError, match=r"risk .*0 and 1"):
        apply_log_ratios([23.15], {"odds": [0.1]})
    assert apply_log_ratios([0, 1], {"odds": [2, -2]}).tolist() == [0, 1]


# The lower bounds keep every plan's result within the model's predictor ranges.
factor_values = {"sbp": st.floats(95, 210), "bmi": st.floats(21, 46), "nonhdl": st.floats(2.5, 20)}
baseline_people = st.fixed_dictionaries(
    factor_values
    | {"age": st.floats(18, 86), "smoking": st.sampled_from(["never", "ex", "current"])}
).map(lambda values: PERSON | {"height_cm": 170} | values)
first_visit_values = st.fixed_dictionaries(
    {f"{name}_visit0": values for name, values in factor_values.items()}
    | {"smoking_visit0": st.just("never")}
)
people = baseline_people | st.builds(dict.__or__, baseline_people, first_visit_values)
PLAN_COMPONENTS = ["statin", "smoking_cessation", "weight_loss=7", "diet=0.4", "sbp=-9", "bmi@27"]
plans = st.lists(st.sampled_from(PLAN_COMPONENTS), min_size=1, unique=True)


@given(people)
def test_zero_change_leaves_risk_unchanged(person):
    prediction = predict_row(person, "sbp=0,bmi=0,nonhdl=0", "weight_loss=0")
    assert prediction["sbp=0,bmi=0,nonhdl=0"] == prediction["weight_loss=0"] == prediction.risk


@given(people, st.sampled_from(list(factor_values)), st.floats(0.01, 0.49), st.floats(0.01, 0.49))
def test_lowering_a_factor_never_raises_risk(person, factor, reduction, extra_reduction):
    """Each reduction is a fraction of the distance to the lowest value that the model accepts."""
    max_reduction = person[factor] - {"sbp": 70, "bmi": 18, "nonhdl": 0.4}[factor]
    reduction = reduction * max_reduction
    extra_reduction = extra_reduction * max_reduction
    smaller_scenario = f"{factor}=-{reduction:f}"
    larger_scenario = f"{factor}=-{reduction + extra_reduction:f}"
    prediction = predict_row(person, smaller_scenario, larger_scenario)
    assert prediction[larger_scenario] <= prediction[smaller_scenario] <= prediction.risk


@given(people, plans)
def test_adding_to_a_plan_never_raises_risk(person, plan):
    """A plan is a list of beneficial interventions, which are added here one at a time."""
    steps = [",".join(plan[:count]) for count in range(1, len(plan) + 1)]
    risks = predict_row(person, *steps)[["risk", *steps]].astype(float)
    assert (np.diff(risks) <= 1e-15).all()


@given(people, plans, st.randoms())
def test_risk_is_independent_of_plan_order(person, plan, random):
    """A plan is a list of interventions applied together."""
    ordered = ",".join(plan)
    shuffled = ",".join(random.sample(plan, len(plan)))
    prediction = predict_row(person, ordered, shuffled)
    assert prediction[ordered] == prediction[shuffled]


@given(people, plans)
def test_contributions_add_up_to_the_change_in_risk(person, plan):
    """A change in risk is attributed to the risk factors, and their contributions sum to it."""
    [result] = predict_scenarios(MODEL, pd.DataFrame([person]), [",".join(plan)])
    current = result.current_scenario
    planned = result.scenarios[0]
    for scenario, start_risk in [
        # The change from the first visit's risk factors to today's.
        (current, result.risk_without_change),
        # The change from today's risk factors to those after the interventions in `plan`.
        (planned, result.predict_risk(current)),
    ]:
        total = sum(result.compute_contributions(scenario).values())
        assert total == pytest.approx(result.predict_risk(scenario) - start_risk, abs=1e-12)


@pytest.mark.parametrize(
    "plan", ["weight_loss=60", "diet=8", "sbp=-90", "statin,diet=3.5", "bmi=+20"]
)
def test_plan_outside_model_range_raises_input_error(plan):
    """Each `plan` of interventions takes a risk factor outside the range the model accepts."""
    with pytest.raises(InputError, match=r"scenario .*outside"):
        predict_row(PERSON | {"height_cm": 170}, plan)


def test_only_rows_moved_out_of_range_have_missing_scenario_risk():
    """Losing 10 kg takes a BMI of 19 below the model's minimum, but not a BMI of 30."""
    table = pd.DataFrame([PERSON, PERSON | {"bmi": 19}]).assign(height_cm=170)
    prediction = chariot.predict(MODEL, table, ["weight_loss=10"], notes=True)
    assert prediction["weight_loss=10"].isna().tolist() == [False, True]
    assert "No risk is given" in prediction.notes[1]
