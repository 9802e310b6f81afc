"""The web calculator's display of lifetime risks and confidence intervals."""

import re

import pytest
from fastapi.testclient import TestClient
from lifetime.cohorts import SETTINGS, fit_lifetime_model, simulate_gompertz_cohort

import chariot
from chariot.app.results import RiskBar
from chariot.app.server import create_app

PERSON = {"age": 50, "x": 1, "frail": 0}


@pytest.fixture(scope="module")
def model():
    return fit_lifetime_model(simulate_gompertz_cohort(6000, seed=1))


def post_form(model, form_data):
    """Submit `PERSON` with a horizon of age 80, overridden by `form_data`; return the HTML."""
    client = TestClient(create_app(model), base_url="http://localhost")
    return client.post("/", data=PERSON | {"horizon-years": "to-80"} | form_data).text


def extract_element_text(page, element_id):
    """Return the text of the element with `element_id`, without tags or repeated whitespace."""
    inner_html = re.search(rf'<(\w+)[^>]* id="{element_id}".*?>(.*?)</\1>', page, re.DOTALL)[2]
    return " ".join(re.sub("<.*?>", " ", inner_html).split())


def test_page_risks_intervals_and_gain_match_predict(model):
    """With a drug selected, the page shows the same numbers as `chariot.predict`.

    The gain is the extra event-free years (`years_free`) with the drug.
    """
    page = post_form(model, {"do-drug": "1"})
    expected = chariot.predict(model, PERSON, ["drug"], to_age=80, interval=True).iloc[0]
    assert "would have the outcome by the age of 80?" in page
    assert re.findall(r'class="risk">(.*?)<', page) == [
        f"{expected[name]:.2%}" for name in ("risk", "drug")
    ]
    assert re.findall(r"[\d.]+% to [\d.]+%", extract_element_text(page, "interval")) == [
        f"{expected[f'{name}_lower']:.1%} to {expected[f'{name}_upper']:.1%}"
        for name in ("risk", "drug")
    ]
    assert "leaves out any doubt about how well a change works" in extract_element_text(
        page, "interval"
    )
    gain = expected["drug years_free"] - expected.years_free
    assert f"{gain:.1f} years more of life without the outcome" in extract_element_text(
        page, "gain"
    )
    assert "last for life" in extract_element_text(page, "assumptions")
    assert "other causes of death" in extract_element_text(page, "assumptions")


def test_plan_without_effect_reports_no_gain(model):
    """The goal for risk factor `x` is 2, but it is already lower, at 1, so nothing changes."""
    assert "make no difference" in extract_element_text(post_form(model, {"target-x": "2"}), "gain")


def test_chart_and_table_show_risk_by_age(model):
    """With a drug selected (the "plan"), the table and SVG chart match `chariot.predict`."""
    page = post_form(model, {"do-drug": "1"})
    ages = [55, 60, 65, 70, 75, 80]
    rows = [chariot.predict(model, PERSON, ["drug"], to_age=age).iloc[0] for age in ages]
    current_risks, plan_risks = (
        " ".join(f"{row[name]:.0%}" for row in rows) for name in ("risk", "drug")
    )
    assert extract_element_text(page, "by-age") == (
        f"By age 55 60 65 70 75 80 If nothing changes {current_risks} With the plan {plan_risks}"
    )
    # The last right-aligned label is the top tick of the y axis.
    axis_maximum_percent = int(re.findall(r'text-anchor="end">(\d+)%', page)[-1])
    points = re.search(r'<polyline class="plan" points="(.*?)"', page)[1].split()
    # The line has a point per year from age 50 to 80, so age 65 is the midpoint of the x axis.
    x, y = map(float, points[65 - 50].split(","))
    # SVG coordinates run from 0 to 100, with y downward.
    plotted_risk = (100 - y) / 100 * axis_maximum_percent / 100
    assert (x, plotted_risk) == pytest.approx((50, rows[ages.index(65)].drug), abs=1e-4)


def test_horizon_defaults_to_age_90_and_accepts_ten_years(model):
    client = TestClient(create_app(model), base_url="http://localhost")
    assert 'value="to-90" selected' in client.get("/").text
    # "drug,after=5" starts the drug after 5 years.
    page = post_form(model, {"horizon-years": "10", "other-scenarios": "drug,after=5"})
    expected = chariot.predict(model, PERSON, ["drug,after=5"], years=10).iloc[0]
    assert re.findall(r'class="risk">(.*?)<', page) == [f"{risk:.2%}" for risk in expected]


def test_json_response_matches_predict(model):
    client = TestClient(create_app(model), base_url="http://localhost")
    payload = {"person": PERSON, "scenarios": ["drug"], "to_age": 80, "interval": True}
    response = client.post("/api/predict", json=payload).json()["scenarios"]["drug"]
    expected = chariot.predict(model, PERSON, ["drug"], to_age=80, interval=True).iloc[0]
    actual = [response[name] for name in ("risk", "lower", "upper", "years_free")]
    # The columns with "drug" in their name are the same four quantities, in the same order.
    assert actual == expected.filter(like="drug").tolist()


def test_age_above_horizon_shows_error_and_no_risk(model):
    """The person is 82, but the form asks for the risk by age 80."""
    page = post_form(model, {"age": 82})
    assert 'class="risk"' not in page
    assert "not below the age" in extract_element_text(page, "error-age")


def test_fixed_horizon_model_shows_interval_and_no_chart():
    """The chart of risk by age needs a lifetime model; this is an ordinary Cox model."""
    settings = {name: SETTINGS[name] for name in ("predictors", "interventions")}
    model = chariot.develop(
        simulate_gompertz_cohort(1500, seed=2), "age + x + frail", **settings
    ).model
    page = post_form(model, {"horizon-years": "5"})
    expected = chariot.predict(model, PERSON, years=5, interval=True).iloc[0]
    assert f"{expected.risk_lower:.1%} to {expected.risk_upper:.1%}" in extract_element_text(
        page, "interval"
    )
    assert 'id="chart"' not in page


@pytest.mark.parametrize(
    ("years", "expected"),
    [
        (0, "no more time"),
        (0.01, "under a month more"),
        (0.08, "1 month more"),
        (-0.5, "6 months less"),
        (0.99, "1.0 years more"),
    ],
)
def test_years_gained_are_formatted_as_text(years, expected):
    # Only `years_gained` affects the text; the bar's label, risk and style are placeholders.
    assert RiskBar("", 0.1, "plan", years_gained=years).gain_text == expected
