"""The web calculator's HTML form and JSON API, tested in process without a browser."""

import html
import json
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from models.equations import import_equation_text
from models.published_example import EXAMPLE_PERSON
from models.small_model import FIRST_VISIT_VALUES, PERSON, build_small_model, compute_expected_risk
from small_cohorts import develop_model, simulate_cohort

import chariot
from chariot.app.server import MAX_REQUEST_BYTES, create_app
from chariot.disclosure.model import restrict_model
from chariot.disclosure.rare_levels import RareLevels
from chariot.models.equation import ModelWarning

FORM_DATA = PERSON | {"horizon-years": "10"}
FILL_MISSING_DATA = {"fill-missing": "1", "horizon-years": "10"}


def create_client(model):
    return TestClient(create_app(model), base_url="http://localhost")


@pytest.fixture(scope="module")
def client(model):
    return create_client(model)


def parse_risks(page):
    """Return the displayed percentages, as strings, in page order."""
    return re.findall(r'class="risk">([\d.]+)%', page.text)


def test_json_response_matches_predict(client, model):
    person = PERSON | FIRST_VISIT_VALUES | {"sbp": 141.5, "af": True}
    payload = {"person": person, "scenarios": ["statin"], "years": 5}
    response = client.post("/api/predict", json=payload).json()
    expected = chariot.predict(model, person, ["statin"], years=5).iloc[0]
    assert response["risk"] == expected.risk
    assert response["risk_without_change"] == expected.risk_without_change
    assert response["scenarios"]["statin"]["risk"] == expected.statin
    assert response["synthetic"]
    assert "not a medical device" in response["notice"]


def test_json_response_lists_filled_values(client):
    """Missing inputs take the model's typical values for a woman over 50, which are returned."""
    payload = {"person": PERSON | {"sbp": None, "smoking": ""}, "fill_missing": True}
    assert client.post("/api/predict", json=payload).json()["filled"] == {
        "sbp": 135,
        "smoking": "ex",
    }


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"person": PERSON | {"age": 120}}, "column age"),
        ({"person": PERSON | {"nonhdl": True}}, "column nonhdl"),
        ({"person": PERSON | {"age": [60]}}, "person.age"),
        ({"person": {}}, "sex, age"),
        ({"person": PERSON, "scenario": ["statin"]}, "scenario: unknown key"),
        ({"person": PERSON, "scenarios": ["aspirin"]}, "cannot read 'aspirin'"),
        ({"person": PERSON, "years": 20}, "10 years, not 20"),
        ({"person": PERSON, "to_age": 90}, "`chariot run lifetime`"),
        ({"person": PERSON, "interval": True}, "covariances"),
        ("not an object", "object"),
    ],
)
def test_invalid_json_request_returns_422_with_message(client, payload, message):
    """The model covers 10 years, and supports neither lifetime risks nor confidence intervals."""
    response = client.post("/api/predict", json=payload)
    assert response.status_code == 422
    assert message in response.json()["detail"]


@pytest.mark.parametrize("path", ["/", "/api/predict"])
def test_oversized_request_returns_413(client, path):
    assert client.post(path, content=b"x" * (MAX_REQUEST_BYTES + 1)).status_code == 413


def test_page_is_not_cached_and_foreign_host_header_is_rejected(client):
    assert client.get("/").headers["cache-control"] == "no-store"
    assert client.get("/", headers={"host": "other.invalid"}).status_code == 400


def test_blank_page_has_no_risk_and_lists_required_fields(client):
    page = client.get("/")
    assert not parse_risks(page)
    linked_fields = re.findall(r'href="#field-(\w+)"', page.text)
    assert (
        linked_fields
        == parse_missing_fields(page)
        == ["sex", "age", "sbp", "smoking", "nonhdl", "bmi"]
    )


def test_page_shows_notice_only_for_synthetic_model(client):
    assert "fitted to synthetic data" in client.get("/").text
    # "ynthetic" matches both "Synthetic" and "synthetic".
    assert "ynthetic" not in create_client(build_small_model(synthetic=False)).get("/").text


def test_form_accepts_decimal_commas_and_other_horizon(client, model):
    """The page shows today's risk, then each of two changes, then both together.

    The changes are a diet that lowers cholesterol by 0.5, and a BMI goal of 27.5 (`bmi@27.5`).
    """
    plan = {"do-diet": "1", "amount-diet": "0,5", "target-bmi": "27,5", "horizon-years": "5"}
    page = client.post("/", data=FORM_DATA | {"nonhdl": "4,5"} | plan)
    scenarios = ["diet=0.5", "bmi@27.5", "diet=0.5,bmi@27.5"]
    expected = chariot.predict(model, PERSON | {"nonhdl": 4.5}, scenarios, years=5).iloc[0]
    assert parse_risks(page) == [f"{100 * risk:.2f}" for risk in expected]


@pytest.mark.parametrize(
    ("form_data", "field", "message"),
    [
        ({"nonhdl": "190"}, "nonhdl", "mg/dL"),
        ({"age": "<b>60</b>"}, "age", "'<b>60</b>' is not a number"),
        ({"weight_kg": "80", "height_cm": "170"}, "bmi", "either weight or BMI"),
        ({"age": "15"}, "age", "Enter 18 to 86 years"),
        ({"unit-nonhdl": "mg/dL"}, "nonhdl", "Enter 15.5 to 800 mg/dL, or choose mmol/L"),
        ({"height_cm": "1.7"}, "height_cm", "or choose m"),
        ({"height_cm": "5.10", "unit-height_cm": "ft, in"}, "height_cm", "Enter whole ft"),
        ({"weight_kg": "80", "unit-weight_kg": "st, lb"}, "weight_kg", "3 st 3 lb to 47 st 3 lb"),
        ({"total-nonhdl": "5.8"}, "nonhdl", "either total and HDL or this"),
        ({"nonhdl": "", "total-nonhdl": "1.2", "hdl-nonhdl": "5.8"}, "total-nonhdl", "less HDL"),
        (
            FIRST_VISIT_VALUES | {"follow-up": "1", "smoking": "never"},
            "smoking",
            "not at the first visit",
        ),
        ({"do-diet": "1", "amount-diet": ""}, "amount-diet", "Enter 0 to 10"),
        ({"target-sbp": "-10"}, "target-sbp", "Enter 70 to 210"),
        ({"other-scenarios": "</textarea><b>"}, "other-scenarios", "cannot read"),
    ],
)
def test_invalid_field_shows_inline_error_and_no_risk(client, form_data, field, message):
    """`form_data` makes a valid form invalid, so `message` should appear next to `field`."""
    page = client.post("/", data=FORM_DATA | form_data)
    assert not parse_risks(page)
    inline_error = re.search(rf'id="error-{field}" data-live>(.*)<', page.text)[1]
    assert message in html.unescape(inline_error)
    # HTML typed into a field must be escaped. The page itself has one textarea.
    assert "<b>60" not in page.text
    assert page.text.count("</textarea>") == 1


def parse_risks_by_label(page):
    """Map the label of each row of the results table to its displayed percentage."""
    rows = re.findall(r'<th scope="row">\s*([^<]*?)\s*<svg.*?"risk">(.*?)%', page.text, re.DOTALL)
    return dict(rows)


def parse_missing_fields(page):
    """Return the names of the fields that the page marks as still required."""
    return re.findall(r'id="status-([\w-]+)" data-live><span class="wanted">', page.text)


@pytest.mark.parametrize(
    ("form_data", "converted_values"),
    [
        ({"nonhdl": "", "total-nonhdl": "5.8", "hdl-nonhdl": "1,2"}, {"nonhdl": 4.6}),
        ({"nonhdl": "193.35", "unit-nonhdl": "mg/dL"}, {"nonhdl": 5}),
        (
            {"bmi": "", "height_cm": "5", "minor-height_cm": "6", "unit-height_cm": "ft, in"}
            | {"weight_kg": "13", "minor-weight_kg": "4", "unit-weight_kg": "st, lb"},
            {"bmi": 84.3682 / 1.6764**2},
        ),
        (
            {"bmi": "", "height_cm": "1.7", "unit-height_cm": "m"}
            | {"weight_kg": "200", "minor-weight_kg": "9", "unit-weight_kg": "lb"},
            {"bmi": 90.7185 / 1.7**2},
        ),
    ],
)
def test_other_units_give_the_same_risk(client, form_data, converted_values):
    """`form_data` uses other units, and `converted_values` are the same in the model's units.

    A `minor-` field holds the inches of "ft, in" or the pounds of "st, lb", and is otherwise
    ignored. 5 ft 6 in is 1.6764 m, 13 st 4 lb is 84.3682 kg, and 200 lb is 90.7185 kg.
    """
    page = client.post("/", data=FORM_DATA | form_data)
    assert parse_risks(page) == [f"{100 * compute_expected_risk(PERSON | converted_values):.2f}"]


def test_version_1_model_accepts_alternative_units():
    """A model file saved in the first format version still offers cholesterol in mg/dL.

    Total 232.02 mg/dL is 6 mmol/L; minus HDL of 1, that is the example person's non-HDL of 5.
    """
    model = chariot.load_model(Path(__file__).parents[1] / "stored" / "model_v1.json")
    form_data = FORM_DATA | {"nonhdl": "", "total-nonhdl": "232.02", "unit-total-nonhdl": "mg/dL"}
    page = create_client(model).post("/", data=form_data | {"hdl-nonhdl": "1"})
    assert parse_risks(page) == [f"{100 * chariot.predict(model, PERSON).risk.item():.2f}"]


def test_unit_options_follow_predictor_declaration(tmp_path):
    """The form offers other units only where the declared unit and range allow them.

    - `fat` is declared as non-HDL cholesterol, so accepts total and HDL in mg/dL or mmol/L.
    - Glucose has no alternative unit.
    - A tumour of up to 20 cm can be entered in inches, but not in feet.
    """
    text = """
    title: t
    outcome: o
    predictors:
      - {name: fat, type: number, unit: mg/dL, cholesterol: non_hdl}
      - {name: glucose, type: number, unit: mmol/L}
      - {name: tumour, type: number, unit: cm, range: [0, 20]}
    coefficients: {fat: 0.01, glucose: 0.1, tumour: 1}
    centre: 5.2868
    baseline_survival: {10: 0.8}
    """
    form_data = {"total-fat": 5, "unit-total-fat": "mmol/L", "hdl-fat": 38.67, "glucose": 12}
    form_data |= {"tumour": 1, "unit-tumour": "in", "horizon-years": 10}
    # Total cholesterol is 193.35 mg/dL, so `fat` is 154.68. The linear predictor is then
    # 1.5468 + 1.2 + 2.54, which equals `centre`, so the risk is 1 − 0.8.
    page = create_client(import_equation_text(text, tmp_path)).post("/", data=form_data)
    assert parse_risks(page) == ["20.00"]
    assert '<select id="field-unit-glucose"' not in page.text
    assert "ft, in" not in page.text


def test_each_change_has_separate_bar_in_entered_unit(client, model):
    """The chart has one risk bar per change, labelled in the unit that the user entered.

    `do-` fields select interventions, and `target-` fields are goals for risk factors. Scenarios
    use the model's units (kg and mmol/L), and `sbp@130` lowers sbp to 130.
    """
    plan = {"do-weight_loss": "1", "amount-weight_loss": "10", "unit-amount-weight_loss": "lb"}
    plan |= {"target-sbp": "130", "target-nonhdl": "116.01", "unit-target-nonhdl": "mg/dL"}
    page = client.post("/", data=FORM_DATA | plan | {"height_cm": 170, "target-smoking": "ex"})
    scenarios_by_label = {
        "Lose weight (10 lb)": "weight_loss=4.5359237",
        "Systolic blood pressure down to 130 mmHg": "sbp@130",
        "Non-HDL cholesterol down to 116.01 mg/dL": "nonhdl@3",
        "Smoking becomes ex": "smoking=ex",
    }
    scenarios_by_label["All of these together"] = ",".join(scenarios_by_label.values())
    risks = chariot.predict(model, PERSON | {"height_cm": 170}, scenarios_by_label.values()).iloc[0]
    expected = zip(
        ["Today", *scenarios_by_label], (f"{100 * risk:.2f}" for risk in risks), strict=True
    )
    assert parse_risks_by_label(page) == dict(expected)
    # A note explains how the "Stop smoking" intervention differs from changing smoking alone.
    assert '"Stop smoking" also counts what usually changes with it' in html.unescape(page.text)


@pytest.mark.parametrize(
    ("form_data", "expected_missing"),
    [
        ({"bmi": "", "weight_kg": "140"}, ["height_cm"]),
        ({"nonhdl": "", "total-nonhdl": "9"}, ["hdl-nonhdl"]),
        ({"age": "", "sbp": ""}, ["age"]),
    ],
)
def test_fill_missing_does_not_override_partial_input(
    published_model_file, form_data, expected_missing
):
    """With typical values allowed, the page still asks for age, or the rest of a partial input.

    Weight needs height to give BMI, and total cholesterol needs HDL to give non-HDL.
    """
    client = create_client(chariot.load_model(published_model_file))
    page = client.post("/", data=EXAMPLE_PERSON | {"height_cm": ""} | FILL_MISSING_DATA | form_data)
    assert not parse_risks(page)
    assert parse_missing_fields(page) == expected_missing


def test_unmeasured_value_is_not_required_at_follow_up(client):
    """If sbp was unknown at the first visit, it is assumed unchanged at follow-up.

    The page shows two risks, with and without the changes since that visit, so they are equal.
    """
    # sbp is unknown at both visits, so the default of 135 is used.
    page = client.post(
        "/", data=FORM_DATA | FILL_MISSING_DATA | {"sbp": "", "page-action": "follow-up"}
    )
    assert parse_risks(page) == [f"{100 * compute_expected_risk(PERSON | {'sbp': 135}):.2f}"] * 2
    assert "Not known; taken as 135 mmHg" in page.text
    # sbp is unknown only at the first visit (`_visit0`), so today's value is used.
    follow_up_data = (
        FORM_DATA | FILL_MISSING_DATA | FIRST_VISIT_VALUES | {"sbp_visit0": "", "follow-up": "1"}
    )
    page = client.post("/", data=follow_up_data)
    assert parse_risks(page) == [f"{100 * compute_expected_risk(PERSON):.2f}"] * 2
    assert "so no change in it is counted" in page.text


def test_visit_saved_for_other_model_drops_values_in_unknown_units(client):
    """A saved form (visit) gives sbp in kPa, a unit that this model does not accept.

    Loading it asks for sbp again, and shows no validation errors.
    """
    fields = {name: str(value) for name, value in FORM_DATA.items() if value}
    fields |= {"model-id": "another", "unit-sbp": "kPa", "horizon-years": "to-90"}
    visit = {"format": "chariot-visit", "version": 1, "saved": "2020-03-01", "fields": fields}
    page = client.post("/", data={"page-action": "load", "visit-file": json.dumps(visit)})
    assert "entered for another model" in page.text
    assert parse_missing_fields(page) == ["sbp"]
    # Ignore the hidden <template> element, which always contains an error box ("problems").
    assert 'class="problems"' not in page.text.partition("<template")[0]


def test_loaded_checkbox_state_matches_value_used_for_risk(client):
    """A loaded file has `af` = "0" and `sle` = "1", so only the `sle` checkbox is ticked."""
    fields = {name: str(value) for name, value in FORM_DATA.items()} | {"sle": "1"}
    visit = {"format": "chariot-visit", "version": 1, "saved": "2020-03-01", "fields": fields}
    page = client.post("/", data={"page-action": "load", "visit-file": json.dumps(visit)})
    assert parse_risks(page) == [f"{100 * compute_expected_risk(PERSON):.2f}"]
    assert re.findall(r'name="(\w+)" value="1" checked', page.text) == ["sle"]


@pytest.mark.parametrize(("field", "is_fillable"), [("sbp", True), ("age", False)])
def test_fill_missing_is_suggested_only_for_fillable_fields(client, field, is_fillable):
    """A blank sbp can be replaced by an average, but a blank age cannot."""
    page = client.post("/", data=FORM_DATA | {field: ""})
    assert ("use averages</a>" in page.text) == is_fillable


def test_page_shows_plain_language_model_warning(model):
    """A warning has a technical `text` and a `plain` version. The page shows only the latter."""
    plain_text = "Lupus was uncommon"
    warning_update = {
        "caveats": (ModelWarning(text="Lupus has no interactions", plain=plain_text),)
    }
    equations = {
        name: equation.model_copy(update=warning_update)
        for name, equation in model.equations.items()
    }
    page = create_client(model.model_copy(update={"equations": equations})).post(
        "/", data=FORM_DATA
    )
    assert plain_text in page.text
    assert "interactions" not in page.text


def test_first_visit_fields_apply_only_at_follow_up(client):
    """First-visit values (sbp 150) are ignored unless the follow-up checkbox is ticked.

    When it is ticked, the first risk shown is that with no change since the first visit. This is
    the risk of `PERSON`, whose sbp is 150 rather than today's 130.
    """
    form_data = FORM_DATA | FIRST_VISIT_VALUES | {"sbp": 130}
    assert parse_risks(client.post("/", data=form_data)) == [
        f"{100 * compute_expected_risk(form_data):.2f}"
    ]
    follow_up_risks = parse_risks(client.post("/", data=form_data | {"follow-up": "1"}))
    assert follow_up_risks[0] == f"{100 * compute_expected_risk(PERSON):.2f}"


def test_risk_removed_by_disclosure_control_returns_error_with_reason():
    """Stage I has so few events that disclosure control (`restrict_model`) removes its risk."""
    results = develop_model(simulate_cohort(), "age + stage")
    model = restrict_model(results.model, results.study, RareLevels(by_predictor={}))
    client = TestClient(create_app(model), base_url="http://localhost")
    responses = {
        stage: client.post("/api/predict", json={"person": {"age": 60, "stage": stage}, "years": 5})
        for stage in ("I", "II")
    }
    assert [response.status_code for response in responses.values()] == [422, 200]
    assert "where stage is I" in responses["I"].json()["detail"]
    page = client.post("/", data={"age": "60", "stage": "I", "horizon-years": "5"})
    assert page.status_code == 200
    assert "No risk is given where stage is I" in page.text


def test_page_shows_warning_for_affected_predictor(client):
    """The men's model has a warning about lupus (`sle`), which a man with lupus should see."""
    assert (
        "Lupus had too few" in client.post("/", data=FORM_DATA | {"sex": "male", "sle": "1"}).text
    )


def test_model_without_modifiable_risk_factors_still_gives_a_risk():
    """With no modifiable risk factors, the page gives a risk and says why it offers no statin.

    `do-statin` is the checkbox for starting a statin.
    """
    client = create_client(build_small_model(excluded=("sbp", "bmi", "nonhdl", "smoking")))
    page = client.post("/", data=FORM_DATA)
    assert len(parse_risks(page)) == 1
    assert "statin acts through bmi" in page.text
    assert "do-statin" not in page.text


def test_out_of_range_change_error_uses_page_labels(client):
    """A diet that lowers non-HDL cholesterol by 8 mmol/L, from 5, takes it below 0."""
    page = client.post("/", data=FORM_DATA | {"do-diet": "1", "amount-diet": "8"})
    assert not parse_risks(page)
    assert 'by diet (8 mmol/L)" takes Non-HDL cholesterol outside' in html.unescape(page.text)
