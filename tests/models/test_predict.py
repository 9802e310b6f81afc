"""`chariot.predict` and the `predict` command: input parsing, validation and output."""

import io

import numpy as np
import pandas as pd
import pytest
from models.published_example import EXAMPLE_PERSON
from models.small_model import (
    FIRST_VISIT_VALUES,
    LAST_DAY,
    PERSON,
    SBP_OR,
    apply_odds_ratio,
    build_small_model,
    compute_expected_risk,
)

import chariot
from chariot.errors import InputError

MAN = PERSON | {"sex": "male", "age": 45.5, "nonhdl": 3.25, "smoking": "ex", "af": 1}
CLEAN_CSV = """patid,sex,age,sbp,bmi,nonhdl,smoking,af,sle
007,female,60,150,30,5,current,0,0
12345678901234567890,male,45.5,150,30,3.25,ex,1,0
"""
SPREADSHEET_CSV = """\ufeffClinic list;;;;;;;;;\r
PatID; Sex ;AGE;SBP;BMI;Non-HDL;Smoking;AF;SLE;Comment\r
007;F; 60 ;150;30,0;5;Current smoker;No;Absent;call back\r
;;;;;;;;;\r
\r
12345678901234567890;Male;45,5;150;30;3,25;Ex-smoker;Present;no;\r
"""


@pytest.fixture
def write_csv(tmp_path):
    """A function that writes text to people.csv, preserving line endings, and returns its path."""

    def write_text(text):
        path = tmp_path / "people.csv"
        path.write_bytes(text.encode())
        return path

    return write_text


def parse_csv_output(process):
    """Assert that `process` succeeded, and parse its standard output as CSV."""
    assert process.returncode == 0, process.stderr
    return pd.read_csv(io.StringIO(process.stdout), dtype={"patid": str})


def test_command_output_preserves_ids_and_scenario_names(run_chariot, model_file, write_csv):
    scenarios = ["--scenario", "SBP=-10", "--scenario", "smoking=ex,bmi=-1"]
    process = run_chariot(
        "predict", "--model", model_file, write_csv(CLEAN_CSV), "--years", 5, *scenarios
    )
    table = parse_csv_output(process)
    assert list(table) == ["patid", "risk", "SBP=-10", "smoking=ex,bmi=-1"]
    assert list(table.patid) == ["007", "12345678901234567890"]
    expected = np.array([compute_expected_risk(PERSON, 5), compute_expected_risk(MAN, 5)])
    np.testing.assert_allclose(table.risk, expected, rtol=1e-13)
    np.testing.assert_allclose(
        table["SBP=-10"], apply_odds_ratio(expected, SBP_OR**-10), rtol=1e-13
    )
    assert "synthetic" in process.stderr


def test_spreadsheet_export_gives_same_result_as_clean_csv(model, write_csv):
    clean = chariot.predict(model, write_csv(CLEAN_CSV), ["statin"])
    pd.testing.assert_frame_equal(
        chariot.predict(model, write_csv(SPREADSHEET_CSV), ["statin"]), clean
    )


def test_spreadsheet_formula_in_id_is_escaped(run_chariot, model_file, write_csv):
    """A leading apostrophe stops a spreadsheet from running the id as a formula."""
    process = run_chariot(
        "predict", "--model", model_file, write_csv(CLEAN_CSV.replace("007", "=1+1"))
    )
    assert parse_csv_output(process).patid[0] == "'=1+1"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nonhdl", "nonhld", "column nonhdl .*missing.*'nonhld'"),
        ("bmi", "bim", "column bmi .*missing"),
        ("45.5,150", "45.5,", "row 3, column sbp: .*empty"),
        ("150,30,5", "150,,5", "row 2, column bmi: .*empty"),
        ("ex,1", "ex,", "row 3, column af: .*empty"),
        ("3.25", "125", "row 3, column nonhdl: .* mg/dL"),
        ("female,60", "female,91", "row 2, column age: '91' .*outside"),
        ("current", "sometimes", "row 2, column smoking"),
    ],
)
def test_invalid_value_error_names_row_and_column(model, write_csv, old, new, message):
    """Replacing the text `old` with `new` corrupts one header or value of a valid CSV file."""
    with pytest.raises(InputError, match=message):
        chariot.predict(model, write_csv(CLEAN_CSV.replace(old, new)))


def test_missing_id_column_gives_one_error_and_no_output(run_chariot, model_file, write_csv):
    process = run_chariot(
        "predict", "--model", model_file, write_csv(CLEAN_CSV.replace("patid", "name"))
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.endswith("column patid is missing\n")
    assert process.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"sbp_visit0": 160}, "column bmi_visit0 .*missing"),
        (FIRST_VISIT_VALUES | {"sbp_visit0": None}, "column sbp_visit0: .*empty"),
        (FIRST_VISIT_VALUES | {"smoking": "never"}, "column smoking: .*never.*first visit"),
        ({"caltme": 100}, r"caltme.*caltime\?"),
        ({"statin": 1}, r"statin.*statins\?"),
        ({"caltime": -5}, "caltime: .*day 0"),
        ({"height_cm": 1.65}, "height_cm: .*metres"),
        ({"bmi": None, "height_cm": 150, "weight_kg": 180}, r"weight_kg: .*BMI of 80\.0"),
    ],
)
def test_optional_columns_are_validated(model, extra, message):
    """`extra` adds an invalid or misspelt input. `_visit0` marks a value at the first visit.

    First-visit values must be given for all the risk factors or for none. `caltime` is calendar
    time in days.
    """
    with pytest.raises(InputError, match=message):
        chariot.predict(model, PERSON | extra, ["statin"])


@pytest.mark.parametrize("years", [11, 0, -1, float("nan"), float("inf")])
def test_unsupported_horizon_raises_input_error(model, years):
    with pytest.raises(InputError, match="years"):
        chariot.predict(model, PERSON, years=years)


def test_bmi_is_derived_from_height_and_weight(model):
    """At 2 m tall, 100 kg is a BMI of 25, and 120 kg at the first visit (`_visit0`) is 30."""
    person = (
        PERSON | FIRST_VISIT_VALUES | {"height_cm": 200, "weight_kg": 100, "weight_kg_visit0": 120}
    )
    del person["bmi"], person["bmi_visit0"]
    expected = chariot.predict(model, PERSON | FIRST_VISIT_VALUES | {"bmi": 25})
    pd.testing.assert_frame_equal(chariot.predict(model, person), expected)


def test_calendar_time_is_capped_at_last_day(model):
    """Calendar time (`caltime`) is capped at the model's `LAST_DAY`, 5000, with a note.

    `PERSON` has no calendar time, so its expected risk is also that at `LAST_DAY`.
    """
    people = pd.DataFrame([PERSON | {"caltime": day} for day in (100, LAST_DAY, 9000)])
    predictions = chariot.predict(model, people, notes=True)
    expected = [
        compute_expected_risk(PERSON | {"caltime": 100}),
        *[compute_expected_risk(PERSON)] * 2,
    ]
    np.testing.assert_allclose(predictions.risk, expected, rtol=1e-13)
    assert list(predictions.notes.str.contains("held at 5000")) == [False, False, True]


def test_fill_missing_uses_age_sex_mean_and_marks_row(model):
    """Missing values take the model's typical value for that sex and age, listed in `filled`.

    Typical sbp is 140 for men over 50 and 120 for younger men. Age itself is never filled.
    """
    incomplete_rows = [
        PERSON,
        PERSON | {"sbp": None, "sex": "male"},
        MAN | {"sbp": None, "smoking": None},
    ]
    filled_rows = [
        PERSON,
        PERSON | {"sbp": 140, "sex": "male"},
        MAN | {"sbp": 120, "smoking": "never"},
    ]
    predictions = chariot.predict(
        model, pd.DataFrame(incomplete_rows, index=[7, 7, 2]), fill_missing=True
    )
    np.testing.assert_allclose(
        predictions.risk, [compute_expected_risk(person) for person in filled_rows], rtol=1e-13
    )
    assert list(predictions.filled) == ["", "sbp", "sbp smoking"]
    assert list(predictions.index) == [7, 7, 2]
    with pytest.raises(InputError, match=r"column age: .*empty"):
        chariot.predict(model, PERSON | {"age": None}, fill_missing=True)


def test_fill_missing_at_follow_up_implies_no_change(model):
    """Values missing at follow-up take their first-visit values, so the risk does not change."""
    person = PERSON | FIRST_VISIT_VALUES | {"sbp": None, "smoking": None}
    predictions = chariot.predict(model, person, fill_missing=True).iloc[0]
    assert predictions.risk == predictions.risk_without_change
    assert predictions.filled == "sbp smoking"


def test_batching_preserves_row_order(model, monkeypatch):
    monkeypatch.setattr("chariot.models.scenario_prediction.BATCH_ROWS", 2)
    people = [(MAN if age % 3 else PERSON) | {"age": age} for age in range(40, 45)]
    predictions = chariot.predict(model, pd.DataFrame(people))
    np.testing.assert_allclose(
        predictions.risk, [compute_expected_risk(person) for person in people], rtol=1e-13
    )


def test_model_warning_appears_only_for_affected_rows(caplog):
    """The men's model has a warning about lupus (`sle`), shown only for the man with lupus."""
    people = pd.DataFrame([MAN, MAN | {"sle": 1}, PERSON | {"sle": 1}])
    predictions = chariot.predict(build_small_model(synthetic=False), people, notes=True)
    assert list(predictions.notes) == ["", "Lupus had too few events", ""]
    _estimand_note, *row_notes = caplog.messages
    assert row_notes == ["Note: Lupus had too few events (row 2)."]


def test_template_header_produces_valid_input_file(run_chariot, model, model_file, write_csv):
    """`--template` prints a CSV header; a row filled in under it is valid prediction input."""
    process = run_chariot(
        "predict", "--model", model_file, "--template", "--scenario", "weight_loss=5"
    )
    assert "70 to 210 mmHg" in process.stderr
    person = PERSON | {"patid": "a", "height_cm": 170}
    row = ",".join(str(person[name]) for name in process.stdout.strip().split(","))
    predictions = chariot.predict(model, write_csv(f"{process.stdout}{row}\n"), ["weight_loss=5"])
    assert predictions.risk[0] == pytest.approx(compute_expected_risk(PERSON))


def test_configuration_adds_an_intervention_to_a_saved_model(
    run_chariot, model_file, write_csv, tmp_path
):
    """The new intervention lowers sbp by 4 mmHg, and SBP_OR is the odds ratio per mmHg."""
    config_file = tmp_path / "mine.yaml"
    config_file.write_text("interventions: {named: {salt: {label: Less salt, changes: {sbp: -4}}}}")
    options = ["--configfile", config_file, "--scenario", "salt"]
    table = parse_csv_output(
        run_chariot("predict", "--model", model_file, write_csv(CLEAN_CSV), *options)
    )
    np.testing.assert_allclose(table.salt, apply_odds_ratio(table.risk, SBP_OR**-4), rtol=1e-13)


def test_unused_weight_is_noted_when_bmi_is_filled(published_model_file):
    """BMI cannot be computed without height, so a typical BMI is used, with a note."""
    model = chariot.load_model(published_model_file)
    flags = {predictor.name: 0 for predictor in model.predictors if predictor.type == "flag"}
    person = EXAMPLE_PERSON | flags | {"bmi": None, "height_cm": None, "weight_kg": 140}
    predictions = chariot.predict(model, person, fill_missing=True, notes=True).iloc[0]
    assert predictions.filled == "bmi"
    assert "The weight is not used" in predictions.notes


@pytest.mark.parametrize("column", ["sbp", "sbp_visit0"])
def test_predictor_without_declared_range_is_checked_at_both_visits(model, column):
    """With no declared range, sbp is compared with its range in the development data (`spans`).

    A value slightly outside gets a note, and one far outside is an error. `sbp_visit0` is the value
    at the first visit.
    """
    predictors = tuple(
        predictor.model_copy(update={"range": None}) if predictor.name == "sbp" else predictor
        for predictor in model.predictors
    )
    range_update = {"spans": {"sbp": (100, 180)}}
    equations = {
        name: equation.model_copy(update=range_update) for name, equation in model.equations.items()
    }
    model = model.model_copy(update={"predictors": predictors, "equations": equations})
    person = PERSON | FIRST_VISIT_VALUES
    assert "extrapolation" not in chariot.predict(model, person, notes=True).notes.item()
    notes = chariot.predict(model, person | {column: 190}, notes=True).notes.item()
    assert notes.count("extrapolation") == 1
    assert ("first visit is outside" in notes) == (column == "sbp_visit0")
    with pytest.raises(InputError, match=f"column {column}: .*outside 100 to 180"):
        chariot.predict(model, person | {column: 1500})


def test_horizon_in_days_raises_input_error(model):
    """3652 is 10 years in days, which exceeds the limit of 120 on `years`."""
    with pytest.raises(InputError, match=r"years: .*120.*3652"):
        chariot.predict(model, PERSON, years=3652)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "chariot-model", "version": 2, "added": 0}', "newer format"),
        ('{"name": "a package", "version": "1.2.0"}', "not a chariot model"),
        ('{"format": "chariot-visit", "version": 2}', "not a chariot model"),
        ("patid,age", "not a chariot model"),
    ],
)
def test_load_model_distinguishes_newer_format_from_non_model(write_csv, text, message):
    with pytest.raises(InputError, match=message):
        chariot.load_model(write_csv(text))
