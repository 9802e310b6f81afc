"""`predict` and the calculator with each kind of model, and with each way to give a horizon."""

import io
import math
import re
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from models.small_model import (
    FIRST_VISIT_VALUES,
    PERSON,
    SBP_OR,
    apply_odds_ratio,
    build_small_model,
    compute_expected_risk,
)
from small_cohorts import develop_model, simulate_cohort

import chariot
from chariot.app.form import list_horizon_options
from chariot.app.server import create_app
from chariot.errors import InputError
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.equation import Equation
from chariot.models.logistic import LogisticModel
from chariot.models.prediction import override_interventions
from chariot.study.analysis import ValidationConfig
from chariot.study.base import parse_horizon, to_horizon_days
from chariot.study.horizons import format_horizon

COMPETING_YEARLY_HAZARD = 0.05
TEN_YEAR_DAYS = 3652


class ProportionalRiskEquation(Equation):
    """A family with no coefficients: 10-year risk is age / 400, and grows linearly with time."""

    family: ClassVar[str] = "proportional_risk"
    risk_type: ClassVar[str] = "cumulative_incidence"
    variables: ClassVar[list[str]] = ["age"]
    last_day: ClassVar[int] = TEN_YEAR_DAYS

    def predict_risk(self, data, horizon_days):
        return data["age"].to_numpy() / 400 * horizon_days / self.last_day


def convert_equations(convert):
    """Return the small Cox model, with `convert` applied to each of its equations."""
    model = build_small_model()
    equations = {group: convert(equation) for group, equation in model.equations.items()}
    return model.replace_fields(equations=equations)


def add_competing_hazard(cox):
    """Return `cox` with a competing event, whose hazard is constant and the same for everyone."""
    changes = {
        "coefficients": (0.0,) * len(cox.coefficients),
        "centre": 0.0,
        # The cumulative baseline hazard at 0 and 10 years.
        "hazard": (0.0, 10 * COMPETING_YEARLY_HAZARD),
    }
    competing = cox.replace_fields(fits=(cox.fits[0].replace_fields(**changes),))
    return CauseSpecificModel.from_causes(cox, competing)


def convert_to_logistic(cox):
    """Return a logistic model with the coefficients of `cox`."""
    fit = cox.fits[0].model_dump(exclude={"hazard"})
    return LogisticModel(group=cox.group, terms=cox.terms, fits=[fit])


def compute_expected_incidence(net_risk):
    """Return 10-year cumulative incidence for constant hazards, given the outcome's net risk."""
    outcome_hazard = -math.log1p(-net_risk)
    total_hazard = outcome_hazard + 10 * COMPETING_YEARLY_HAZARD
    return outcome_hazard / total_hazard * -math.expm1(-total_hazard)


def create_client(model):
    return TestClient(create_app(model), base_url="http://localhost")


def request_page(model, **form_data):
    """Return the calculator's HTML for `PERSON` with a statin, with whitespace collapsed."""
    page = create_client(model).post("/", data=PERSON | {"do-statin": "1"} | form_data)
    assert page.status_code == 200
    return " ".join(page.text.split())


NET_RISK_MODEL = build_small_model()
INCIDENCE_MODEL = convert_equations(add_competing_hazard)
LOGISTIC_MODEL = convert_equations(convert_to_logistic)
NO_COEFFICIENT_MODEL = convert_equations(lambda cox: ProportionalRiskEquation(group=cox.group))


@pytest.mark.parametrize(
    ("model", "term", "form_data"),
    [
        (NET_RISK_MODEL, "net risk", {"horizon-years": "10"}),
        (INCIDENCE_MODEL, "cumulative incidence", {"horizon-years": "10"}),
        (NO_COEFFICIENT_MODEL, "cumulative incidence", {"horizon-years": "10"}),
        (LOGISTIC_MODEL, "probability", {}),
    ],
    ids=["cox", "cause_specific", "no_coefficients", "logistic"],
)
def test_every_output_states_the_estimand_and_same_risks(model, term, form_data, caplog):
    table = chariot.predict(model, PERSON, ["statin"])
    assert list(table) == ["risk", "statin"]
    assert table.attrs["estimand"].startswith(term)
    assert table.attrs["estimand"] in caplog.text
    payload = {"person": PERSON, "scenarios": ["statin"]}
    response = create_client(model).post("/api/predict", json=payload).json()
    assert response["estimand"]["description"] == table.attrs["estimand"]
    assert response["scenarios"]["statin"]["risk"] == table.statin[0]
    page = request_page(model, **form_data)
    assert term in re.search(r'<p id="estimand">.*?</p>', page)[0]
    # The page shows the same two risks as `table`, as percentages.
    assert re.findall(r'class="risk">([\d.]+)%', page) == [f"{100 * x:.2f}" for x in table.iloc[0]]
    # Notes that apply only to lifetime models must not appear.
    assert not re.search(r"for life|lifetime|The gain", page + caplog.text)


def test_family_without_coefficients_has_scenarios_but_no_intervals():
    """This model, of the family "proportional_risk", predicts a 10-year risk of age / 400.

    The scenario lowers systolic blood pressure by 10 mmHg. `SBP_OR` is the odds ratio per mmHg.
    """
    table = chariot.predict(NO_COEFFICIENT_MODEL, PERSON, ["sbp=-10"])
    expected_risk = PERSON["age"] / 400
    assert table.iloc[0].tolist() == pytest.approx(
        [expected_risk, apply_odds_ratio(expected_risk, SBP_OR**-10)]
    )
    with pytest.raises(InputError, match=r"intervals are unavailable .* proportional_risk"):
        chariot.predict(NO_COEFFICIENT_MODEL, PERSON, interval=True)
    page = request_page(NO_COEFFICIENT_MODEL, **{"horizon-years": "10"})
    assert "cannot say how precise" in page


@pytest.mark.parametrize(
    ("scale", "apply_ratio"),
    [
        ("hazard", lambda risk, ratio: 1 - (1 - risk) ** ratio),
        ("odds", apply_odds_ratio),
        ("risk", lambda risk, ratio: risk * ratio),
    ],
)
def test_cumulative_incidence_at_follow_up_matches_closed_form(scale, apply_ratio):
    """Systolic blood pressure has fallen from 150 at the first visit to 140 mmHg.

    The scenario lowers it by another 10 mmHg. Each fall of 10 mmHg applies a ratio of 0.8 on the
    given `scale`. A factor's contribution is the change in risk that it causes.
    """
    effect = {"ratio": 0.8, "scale": scale, "per": -10}
    model = override_interventions(INCIDENCE_MODEL, {"factors": {"sbp": {"effect": effect}}})
    payload = {"person": PERSON | FIRST_VISIT_VALUES | {"sbp": 140}, "scenarios": ["sbp=-10"]}
    response = create_client(model).post("/api/predict", json=payload).json()
    scenario = response["scenarios"]["sbp=-10"]
    unchanged, current, planned = (
        compute_expected_incidence(apply_ratio(compute_expected_risk(PERSON), ratio))
        for ratio in (1, 0.8, 0.8**2)
    )
    assert response["risk_without_change"] == pytest.approx(unchanged)
    assert response["risk"] == pytest.approx(current)
    assert scenario["risk"] == pytest.approx(planned)
    assert response["contributions"]["sbp"] == pytest.approx(current - unchanged)
    assert scenario["contributions"]["sbp"] == pytest.approx(planned - current)
    assert "years_free" not in response  # only a lifetime model predicts event-free years


def test_model_without_horizon_rejects_one():
    with pytest.raises(InputError, match=r"has no horizon; omit years"):
        chariot.predict(LOGISTIC_MODEL, PERSON, years=10)
    client = create_client(LOGISTIC_MODEL)
    assert client.post("/api/predict", json={"person": PERSON, "years": 1}).status_code == 422
    assert "years" not in client.post("/api/predict", json={"person": PERSON}).json()
    # The page has no horizon field (labelled "Look ahead") and no phrase like "within None years".
    assert not re.search(r"horizon-years|Look ahead|within|None", request_page(LOGISTIC_MODEL))


def test_horizon_in_days_is_exact():
    """Horizons are stored in years, and converting them back to days must not lose a day."""
    day_counts = range(1, 20_000)
    assert [to_horizon_days(parse_horizon(f"{n} days")) for n in day_counts] == list(day_counts)
    risk = chariot.predict(NET_RISK_MODEL, PERSON, years="30 days").risk[0]
    # The model's 10 years are `TEN_YEAR_DAYS` whole days, so express 30 days on that scale.
    assert risk == pytest.approx(compute_expected_risk(PERSON, years=10 * 30 / TEN_YEAR_DAYS))


def test_horizon_settings_keep_their_units():
    horizons = ValidationConfig(years=["1 day", "2 Weeks", "30days", "6 months", 1, "2.5"]).years
    assert format_horizon(*horizons) == "1 day, 2 weeks, 30 days, 6 months, 1 year and 2.5 years"


@pytest.mark.parametrize("years", ["30 dais", "days", "0 days", "1,5", True, [], [5, None], [[5]]])
def test_invalid_horizon_raises_input_error(years):
    with pytest.raises(InputError, match=r"^years"):
        chariot.predict(NET_RISK_MODEL, PERSON, years=years)


def test_horizon_list_gives_one_row_per_person_and_horizon():
    people = pd.DataFrame([PERSON, PERSON | {"age": 70}], index=["b", "a"])
    table = chariot.predict(INCIDENCE_MODEL, people, ["statin"], years=[1, 5, "6 months"])
    assert list(table.index) == ["b", "b", "b", "a", "a", "a"]
    assert list(table.years) == [1, 5, 0.5] * 2
    for years, rows in table.groupby("years"):
        expected = chariot.predict(INCIDENCE_MODEL, people, ["statin"], years=years)
        pd.testing.assert_frame_equal(rows.drop(columns="years"), expected)
    assert "years" in chariot.predict(INCIDENCE_MODEL, people, years=np.array([5]))


def test_command_and_json_accept_several_horizons(run_chariot, model_file, tmp_path):
    pd.DataFrame([PERSON | {"patid": 1}]).to_csv(tmp_path / "people.csv", index=False)
    options = ["--years", "1,6 months", "--years", "5"]
    process = run_chariot("predict", "--model", model_file, tmp_path / "people.csv", *options)
    table = pd.read_csv(io.StringIO(process.stdout))
    assert list(table) == ["patid", "years", "risk"]
    assert "net risk" in process.stderr
    payload = {"person": PERSON, "years": [1, "6 months", 5]}
    horizons = create_client(NET_RISK_MODEL).post("/api/predict", json=payload).json()["horizons"]
    assert [horizon["years"] for horizon in horizons] == list(table.years)
    assert [horizon["risk"] for horizon in horizons] == pytest.approx(list(table.risk))


def test_calculator_offers_days_for_short_follow_up():
    """The options are the standard horizons within the 120-day follow-up, then its last day."""
    model = convert_equations(lambda cox: cox.replace_fields(days=(0, 120)))
    labels = [option.label for option in list_horizon_options(model)]
    assert labels == ["7 days", "30 days", "90 days", "120 days"]


def test_unknown_scenario_in_model_without_modifiable_predictors():
    """The model omits all four modifiable risk factors, and "aspirin" is not an intervention."""
    model = build_small_model(excluded=("sbp", "bmi", "nonhdl", "smoking"))
    with pytest.raises(InputError, match="no factor that an intervention could change"):
        chariot.predict(model, PERSON, ["aspirin"])


def test_validation_accepts_and_displays_horizons_with_units():
    model = develop_model(simulate_cohort(), "age").model
    results = chariot.validate(model, simulate_cohort(seed=1), years=[5, "90 days"])
    assert list(results.measures.years.dropna().unique()) == [90 / 365.25, 5]
    assert "90 days" in repr(results)
