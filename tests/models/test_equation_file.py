"""Importing a published equation from YAML: risks, validation errors, CLI and calculator."""

import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from models.equations import (
    BY_SEX_YAML,
    FRAMINGHAM_YAML,
    PATIENT,
    RELAPSE_YAML,
    RELATIVE_LOG_HAZARD,
    import_equation_text,
)
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import chariot
from chariot.app.server import create_app
from chariot.errors import InputError

CHARIOT_TERMS_PATTERN = re.compile(
    r"cardiovascular|heart|stroke|statin|\bplan\b(?!>)|scenario", re.IGNORECASE
)


def predict_risk(model, person, years=5):
    return chariot.predict(model, person, years=years).risk.item()


def request_page(model, form_data=None):
    """Return the calculator's HTML: the blank form, or the response to `form_data`."""
    client = TestClient(create_app(model), base_url="http://localhost")
    return (client.post("/", data=form_data) if form_data else client.get("/")).text


@pytest.mark.parametrize(("years", "baseline_survival"), [(2, 0.91), (5, 0.78)])
def test_documented_equation_matches_manual_calculation(tmp_path, years, baseline_survival):
    """`RELATIVE_LOG_HAZARD` is `PATIENT`'s centred linear predictor in the manual's example."""
    model = import_equation_text(RELAPSE_YAML, tmp_path)
    expected = 1 - baseline_survival ** math.exp(RELATIVE_LOG_HAZARD)
    assert predict_risk(model, PATIENT, years) == pytest.approx(expected, abs=1e-14)


def test_documented_sex_specific_equation_matches_manual_calculation(tmp_path):
    """The men's equation has baseline survival 0.88, and 2.6 × log(age) centred at 4.01."""
    expected = 1 - 0.88 ** math.exp(2.6 * (math.log(70) - 4.01))
    assert predict_risk(
        import_equation_text(BY_SEX_YAML, tmp_path), {"sex": "M", "age": 70}
    ) == pytest.approx(expected)


def test_imported_framingham_matches_built_in_score(tmp_path):
    rng = np.random.default_rng(0)
    ranges = {"age": (30, 74), "tc_mgdl": (130, 320), "hdl_mgdl": (25, 100), "sbp": (90, 200)}
    people = pd.DataFrame(
        {name: rng.uniform(*bounds, 200) for name, bounds in ranges.items()}
        | {name: rng.choice(["no", "yes"], 200) for name in ("bp_treated", "smoker", "diabetes")}
        | {"sex": rng.choice(["female", "male"], 200)}
    )
    actual = chariot.predict(import_equation_text(FRAMINGHAM_YAML, tmp_path), people).risk
    assert np.abs(actual - chariot.score("framingham2008_lipid", people).risk_10y).max() < 1e-12


def test_imported_rotterdam_model_matches_r(reference_directory, tmp_path):
    """R fitted the model "basic" to the Rotterdam data, and predicted risks for the GBSG data."""
    directory = reference_directory / "validation"
    r_results = json.loads((directory / "rotterdam_gbsg.json").read_text())
    medium_beta, large_beta, *spline, grade = r_results["basic"]["coefficients"].values()
    gbsg = pd.read_csv(directory / "gbsg.csv").merge(pd.read_csv(directory / "gbsg_risks.csv"))
    # The R results omit the baseline survival, so centre the equation on a patient with one node
    # and all other terms 0, and use that patient's survival. The other patients are the test.
    reference_risk = gbsg.query("size == '<=20' and nodes == 1 and grade3 == 0").basic.iloc[0]
    # With knots at 0, 1 and 9, the spline's nonlinear term at one node is 1³ / 9² = 1 / 81.
    text = f"""
        title: Rotterdam
        outcome: a recurrence, or die,
        predictors:
          - {{name: size, type: category, levels: ["<=20", 20-50, ">50"]}}
          - {{name: nodes, type: number}}
          - {{name: grade3, type: flag}}
        coefficients:
          size: {{20-50: {medium_beta}, ">50": {large_beta}}}
          rcs(nodes, c(0, 1, 9)): {spline}
          grade3: {grade}
        centre: {spline[0] + spline[1] / 81}
        baseline_survival: {{5: {1 - reference_risk}}}
    """
    actual = chariot.predict(import_equation_text(text, tmp_path), gbsg, years=5).risk
    assert np.abs(actual - gbsg.basic).max() < 1e-10


def test_nested_terms_and_means_agree_with_scikit_survival(tmp_path):
    """Fractional polynomials (`fp`), an interaction and centring means match a reference fit.

    The baseline hazard at the 100th event time (index 99) is entered as the 5-year value.
    """
    rng = np.random.default_rng(1)
    people = pd.DataFrame({"x": rng.uniform(5, 40, 300), "arm": rng.choice(["01", "02"], 300)})
    x = people.x / 10
    is_second_arm = people.arm == "02"
    # The columns of the two `fp` terms. A repeated power adds a factor log(x); power 0 is log(x).
    columns = {
        "power_minus_2": x**-2,
        "power_minus_2_repeated": x**-2 * np.log(x),
        "power_0_in_second_arm": is_second_arm * np.log(x),
        "power_1_in_second_arm": is_second_arm * x,
    }
    columns = pd.DataFrame(columns)
    centred = columns - columns.mean()
    events = Surv.from_arrays([True] * 300, rng.exponential(9, 300))
    fit = CoxPHSurvivalAnalysis().fit(centred, events)
    # The four placeholders take one number per column: its coefficient, or its mean.
    terms_yaml = "\n  fp(x/10, [-2, -2]): [{}, {}]\n  fp(x/10, [0, 1]):arm: {{02: [{}, {}]}}"
    text = (
        "title: t\noutcome: o\n"
        "predictors: [{name: x, type: number}, {name: arm, type: category, levels: [01, 02]}]\n"
        f"coefficients: {terms_yaml.format(*fit.coef_)}\n"
        f"means: {terms_yaml.format(*columns.mean())}\n"
        f"baseline_cumulative_hazard: {{5: {fit.cum_baseline_hazard_.y[99]}}}"
    )
    expected = 1 - fit.predict_survival_function(centred, return_array=True)[:, 99]
    actual = chariot.predict(import_equation_text(text, tmp_path), people, years=5).risk
    assert np.abs(actual - expected).max() < 1e-12


def test_groups_can_share_coefficients(tmp_path):
    """Top-level coefficients apply to both sexes, whose baseline survivals are 0.93 and 0.88."""
    text = re.sub(r"    (coefficients|means).*\n", "", BY_SEX_YAML)
    model = import_equation_text(text + "coefficients: {age: 1e-2}\ncentre: 0.5", tmp_path)
    actual = [predict_risk(model, {"sex": sex, "age": 50}) for sex in ("female", "male")]
    # At age 50 the linear predictor equals the centre, so each risk is 1 − baseline survival.
    assert actual == pytest.approx([0.07, 0.12])


@pytest.mark.parametrize(
    ("text", "original", "replacement", "message"),
    [
        (RELAPSE_YAML, "smoker: 0.25", "smokes: 0.25", r"smokes .*predictors.*smoker\?"),
        (RELAPSE_YAML, "{II: 0.34", "{IV: 0.34", "stage .*no level IV"),
        (RELAPSE_YAML, "II: 0.34, ", "", r"stage: .*number for II\b"),
        (RELAPSE_YAML, "{II: 0.34, III: 0.57}", "0.34", "stage: .*each level"),
        (RELAPSE_YAML, "smoker: 0.25", "stageII: 0.25", r"stageII: .*stage: \{LEVEL"),
        (RELAPSE_YAML, "smoker: 0.25", "smoker: 0,25", "smoker: .*one number.*0,25"),
        (RELAPSE_YAML, "smoker: 0.25", "smoker:", "smoker: .*one number"),
        (RELAPSE_YAML, "smoker: 0.25", "smoker: nan", "smoker: .*one number"),
        (RELAPSE_YAML, "smoker: 0.25", "smoker*age: 0.25", r"smoker\*age: .*a:b"),
        (RELAPSE_YAML, "smoker: 0.25", "age^2: 0.25", r"I\(age\^2\)"),
        (RELAPSE_YAML, "smoker: 0.25", 'I(stage == "IV"): 1', "stage .*no level IV"),
        (RELAPSE_YAML, "smoker: 0.25", "nodes: 0.25", "both .*column nodes"),
        (RELAPSE_YAML, "smoker: 0.25", "stage:smoker: {II: 1, III: 1}", "both .*smoker:stageII"),
        (RELAPSE_YAML, "smoker: 0.25", "rcs(nodes, [0, 2, 9]):age: [1, 1]", "splines of nodes"),
        (RELAPSE_YAML, "smoker: 0.25", "smoker: 0.25\n  smoker: 0.5", "line 14: duplicate.*smoker"),
        (RELAPSE_YAML, "[0, 1, 9]", "3", r"rcs\(nodes, 3\): .*knot"),
        (RELAPSE_YAML, "[0.30, -0.81]", "[0.3]", "2 numbers.*nodes"),
        (RELAPSE_YAML, "  I((age - 60)/5): 0.11\n", "", "predictors: no term .*age"),
        (RELAPSE_YAML, "centre: 0.65", "", "`centre: 0`"),
        (RELAPSE_YAML, "centre: 0.65", "center: 0.65", "center: unknown key"),
        (RELAPSE_YAML, "0.78", "78", r"78 .*percentage.*0\.78"),
        (RELAPSE_YAML, "0.78", "78%", "baseline_survival: .*one number.*78%"),
        (RELAPSE_YAML, "0.78", "0.95", "baseline_survival: .*increases"),
        (RELAPSE_YAML, "2: 0.91, 5: 0.78", "5: 0.22", r"0\.22 .*risk.*0\.78"),
        (RELAPSE_YAML, "5: 0.78", "1826: 0.78", "1826: .*horizon.*years"),
        (RELAPSE_YAML, "5: 0.78", "2.0: 0.78", r"2\.0: .*duplicate horizon"),
        (RELAPSE_YAML, "baseline_survival", "baseline_cumulative_hazard", "hazard: .*decrease"),
        (BY_SEX_YAML, "{sex: male}", "{sex: men}", r"\bmale .*no equation"),
        (BY_SEX_YAML, "{sex: male}", "{sex: female}", "female .*two equations"),
        (BY_SEX_YAML, "{log(age): 4.01}", "{age: 55}", r"male: means: log\(age\) .*no mean"),
        (BY_SEX_YAML, "{5: 0.88}", "{10: 0.88}", "equations: .*same horizons"),
        (BY_SEX_YAML, "equations:", "means: {log(age): 4}\nequations:", "means .*top level"),
    ],
    ids=lambda value: {RELAPSE_YAML: "relapse", BY_SEX_YAML: "by_sex"}.get(value, value[:20]),
)
def test_invalid_equation_file_raises_specific_error(
    tmp_path, text, original, replacement, message
):
    assert text.count(original) == 1
    with pytest.raises(InputError, match=message):
        import_equation_text(text.replace(original, replacement), tmp_path)


def test_all_equation_file_errors_are_listed_together(tmp_path):
    """Four errors: a repeated key, an unknown variable, a percentage, and `age` left unused."""
    text = RELAPSE_YAML.replace("0.78", "78").replace("(age -", "(aeg -") + "centre: 1\n"
    with pytest.raises(
        InputError, match=r"(?s)4 problems.*duplicate key centre.*aeg.*78.*uses age"
    ):
        import_equation_text(text, tmp_path)


@pytest.mark.parametrize("years", [1, 3, 10])
def test_only_published_horizons_are_supported(tmp_path, years):
    model = import_equation_text(RELAPSE_YAML, tmp_path)
    with pytest.raises(InputError, match=f"2 and 5 years only, not {years}"):
        predict_risk(model, PATIENT, years)
    with pytest.raises(InputError, match="2 and 5 years only"):
        model.predict_risk(pd.DataFrame([PATIENT]), int(365.25 * years))


def test_import_model_and_predict_commands_accept_equation_file(run_chariot, tmp_path):
    """The imported equation covers 2 and 5 years, so the default 10-year horizon is an error.

    Its baseline survival at 5 years is 0.78. The outcome is relapse, so messages must not use the
    wording of the built-in cardiovascular model (`CHARIOT_TERMS_PATTERN`).
    """
    import_equation_text(RELAPSE_YAML, tmp_path)
    pd.DataFrame([{"patid": 1} | PATIENT]).to_csv(tmp_path / "people.csv", index=False)
    assert run_chariot("import-model", "equation.yaml", "m.json", cwd=tmp_path).returncode == 0
    template, default_horizon, five_years = (
        run_chariot("predict", "--model", "m.json", *arguments.split(), cwd=tmp_path)
        for arguments in ("--template", "people.csv", "people.csv --years 5")
    )
    assert template.stdout == "patid,age,nodes,stage,smoker\n"
    assert "2 and 5 years only" in template.stderr
    assert not CHARIOT_TERMS_PATTERN.search(template.stderr)
    assert default_horizon.stdout == ""
    assert re.search("not 10 years.*--years", default_horizon.stderr)
    expected = 1 - 0.78 ** math.exp(RELATIVE_LOG_HAZARD)
    assert float(five_years.stdout.split(",")[-1]) == pytest.approx(expected)


def test_scenario_without_interventions_raises_input_error(tmp_path):
    """An imported equation defines no interventions, so a statin scenario is an error.

    The message suggests defining `interventions`, or inheriting the defaults with `extends`.
    """
    with pytest.raises(InputError, match=r"`interventions`.*`extends: chariot`"):
        chariot.predict(import_equation_text(RELAPSE_YAML, tmp_path), PATIENT, ["statin"], years=5)


def test_calculator_offers_published_horizons_and_no_interventions(tmp_path):
    """The page offers only the equation's horizons, 0.5 and 5 years, and no interventions.

    Baseline survival at 0.5 years is 0.91. HTML in the outcome's name is escaped.
    """
    text = RELAPSE_YAML.replace("{2:", "{0.5:").replace("a relapse", "a <b>relapse</b>")
    model = import_equation_text(text, tmp_path)
    assert re.findall(r'value="([\d.]+)" (\w*)>(\d+ \w+)<', request_page(model)) == [
        ("0.5", "", "6 months"),
        ("5", "selected", "5 years"),
    ]
    page = request_page(model, PATIENT | {"horizon-years": "0.5"})
    assert "would have a &lt;b&gt;relapse&lt;/b&gt; within 6 months" in page
    assert f"{1 - 0.91 ** math.exp(RELATIVE_LOG_HAZARD):.2%}" in page
    # The pattern matches words about interventions or cardiovascular disease.
    assert not CHARIOT_TERMS_PATTERN.search(page)


@pytest.mark.parametrize(
    ("predictors", "terms", "person"),
    [
        ("{name: bmi, type: category, levels: [low, high]}", "bmi: {high: 1}", {"bmi": "high"}),
        (
            "{name: bmi, type: number}, {name: weight_kg, type: number}",
            "bmi: 0.02, weight_kg: 0.01",
            {"bmi": 20, "weight_kg": 60},
        ),
        ("{name: ph.ecog, type: number}", "ph.ecog: 0.5", {"ph.ecog": 2}),
    ],
)
def test_calculator_infers_nothing_from_predictor_names(tmp_path, predictors, terms, person):
    """The form asks only for the declared predictors: `bmi`, for example, adds no height field.

    Each `person` has a linear predictor of 1. Subtracting `centre` gives 0, so the risk is 1 minus
    the baseline survival of 0.8.
    """
    text = f"title: t\noutcome: o\npredictors: [{predictors}]\ncoefficients: {{{terms}}}\n"
    model = import_equation_text(text + "centre: 1\nbaseline_survival: {5: 0.8}", tmp_path)
    # The blank form links to each required field.
    assert re.findall(r'href="#field-([^"]+)"', request_page(model)) == list(person)
    assert "20.00%" in request_page(model, person | {"horizon-years": "5"})
    assert "height" not in request_page(model)
