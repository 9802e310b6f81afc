"""Cohorts with custom column names, time units, codes and file formats."""

import re

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
from hypothesis import given
from hypothesis import strategies as st

from chariot.cohort.inputs.preparation import validate_cohort
from chariot.cohort.inputs.times import convert_to_days
from chariot.study.base import merge_config, to_horizon_days
from chariot.study.loading import load_study

BASE_CONFIG = {
    "extends": "chariot",
    "data": {"patients": "unused.csv"},
    "by": [],
    "predictors": [
        {"name": "age", "type": "number", "range": [17, 90]},
        {"name": "sbp", "type": "number", "range": [70, 210]},
        {"name": "nodes", "type": "number"},
        {"name": "smoking", "type": "category", "levels": ["never", "ex", "current"]},
        {"name": "grade", "type": "category", "levels": [2, 3]},
    ],
    "model": {"formula": "age + sbp + smoking", "calendar_time": None},
    "validation": {"subgroups": []},
}


@pytest.fixture(scope="module")
def standard_cohort():
    """Return a random cohort in the default coding, with 15% of sbp missing."""
    rng = np.random.default_rng(0)
    row_count = 2000
    return pd.DataFrame(
        {
            "patid": [f"P{index}" for index in range(row_count)],
            "time": rng.integers(1, 6000, row_count),
            "event": rng.integers(0, 2, row_count),
            "age": rng.integers(35, 80, row_count),
            "sbp": np.where(
                rng.random(row_count) < 0.15, np.nan, rng.normal(135, 17, row_count).round()
            ),
            "nodes": rng.geometric(0.25, row_count) - 1,
            "smoking": rng.choice(["never", "ex", "current"], row_count),
            "grade": rng.integers(2, 4, row_count),
        }
    )


def check_tables(patients, changes=None, visits=None, **overrides):
    """Validate the tables of patients, treatment changes and follow-up visits.

    Return (error messages, {"all": validated cohort}). `overrides` are merged into the study
    configuration, `BASE_CONFIG`.
    """
    study = load_study(merge_config(BASE_CONFIG, overrides))
    return validate_cohort((patients, changes, visits), study, sample_only=True)


def read_patients(patients, **data):
    """Return the validated patients table under the `data` settings, asserting no errors."""
    errors, groups = check_tables(patients, data=data)
    assert errors == []
    return groups["all"].patients


def assert_matches_standard_cohort(actual, standard_cohort):
    """Assert that the validated table `actual` equals `standard_cohort` after validation."""
    pd.testing.assert_frame_equal(actual[list(standard_cohort)], read_patients(standard_cohort))


# Each case is a function that recodes the standard cohort, and the `data` settings that undo it.
DECLARED_CODINGS = {
    "missing code": (lambda frame: frame.fillna(999), {"missing": [-9, 999]}),
    "missing code for one column": (
        lambda frame: frame.fillna(-9.0).astype(str),
        {"missing": {"sbp": [-9]}},
    ),
    "missing label": (
        lambda frame: frame.astype(object).fillna("Not done"),
        {"missing": ["not done"]},
    ),
    "events coded 1 and 2": (
        lambda frame: frame.assign(event=frame.event + 1),
        {"events": {"censored": 1, "outcome": 2}},
    ),
    "events as text": (
        lambda frame: frame.assign(
            event=np.where(frame.event, "Dead", np.where(frame.age > 50, "Alive", "Lost"))
        ),
        {"events": {"censored": ["alive", "lost"], "outcome": "dead"}},
    ),
    "rounded years": (
        lambda frame: frame.assign(time=(frame.time / 365.25).round(7)),
        {"time_unit": "years"},
    ),
    "months": (lambda frame: frame.assign(time=frame.time / 30.4375), {"time_unit": "months"}),
    "days with floating-point error": (
        lambda frame: frame.assign(time=frame.time / 365.25 * 365.25),
        {},
    ),
    "timedeltas ignore time_unit": (
        lambda frame: frame.assign(time=pd.to_timedelta(frame.time, unit="D")),
        {"time_unit": "years"},
    ),
    "renamed columns and an unrelated time column": (
        lambda frame: frame.rename(
            columns={"patid": "PID", "time": "rfs.time", "sbp": "bp"}
        ).assign(time=1),
        {"columns": {"patid": "pid", "time": "rfs.time", "sbp": "bp"}},
    ),
}


@pytest.mark.parametrize(
    ("recode", "data_settings"), DECLARED_CODINGS.values(), ids=DECLARED_CODINGS
)
def test_declared_coding_gives_standard_cohort(standard_cohort, recode, data_settings):
    """`recode` changes the cohort's coding, and `data_settings` declare the new coding."""
    assert_matches_standard_cohort(
        read_patients(recode(standard_cohort), **data_settings), standard_cohort
    )


def create_value_setter(column, value, row_count):
    """Return a function that sets `column` to `value` in a frame's first `row_count` rows."""
    return lambda frame: frame.assign(
        **{column: frame[column].mask(frame.index < row_count, value)}
    )


# Each case is a recoding function, the `data` settings, and a pattern for the only error.
UNDECLARED_CODINGS = {
    "missing code": (lambda frame: frame.fillna(999), {}, r"sbp has 999 in \d+ rows.*data.missing"),
    "missing code in most rows": (create_value_setter("sbp", 999, 1500), {}, "sbp has 999"),
    "rare code is redacted": (create_value_setter("sbp", 999, 3), {}, "sbp has one value in 3"),
    "code below the range": (create_value_setter("sbp", 0, 20), {}, "sbp has 0"),
    "code just above the range": (create_value_setter("age", 99, 40), {}, "age has 99"),
    "outlying code with no declared range": (
        create_value_setter("nodes", 999, 12),
        {},
        "nodes has 999 in 12 rows, far",
    ),
    "negative count": (create_value_setter("nodes", -1, 40), {}, "nodes has -1"),
    "two missing codes": (
        lambda frame: create_value_setter("sbp", 998, 50)(frame.fillna(999)),
        {},
        "998 or 999",
    ),
    "events coded 1 and 2": (
        lambda frame: frame.assign(event=frame.event + 1),
        {},
        r"event is 0 \(censored\).*data.events",
    ),
    "unknown event code": (
        lambda frame: frame.assign(event=frame.event * 3),
        {},
        "column event.*0, 1, 2.*data.events",
    ),
    "Excel dates": (lambda frame: frame.assign(time=frame.time + 37622), {}, "time.*like dates"),
    "Unix dates": (lambda frame: frame.assign(time=frame.time + 12053), {}, "time.*like dates"),
    "calendar years": (
        lambda frame: frame.assign(time=2003 + frame.time // 365),
        {},
        "time.*like dates",
    ),
    "days declared as years": (lambda frame: frame, {"time_unit": "years"}, "120 years.*time_unit"),
    "implausible final age": (
        lambda frame: frame.assign(time=frame.time / 60),
        {"time_unit": "years"},
        "age of 125.*time_unit",
    ),
    "misspelled mapping": (lambda frame: frame, {"columns": {"event": "staus"}}, "no column staus"),
}


@pytest.mark.parametrize(
    ("recode", "data_settings", "pattern"), UNDECLARED_CODINGS.values(), ids=UNDECLARED_CODINGS
)
def test_undeclared_coding_reports_how_to_declare_it(
    standard_cohort, recode, data_settings, pattern
):
    """`recode` introduces a coding that `data_settings` do not declare, which gives one error."""
    (message,), _ = check_tables(recode(standard_cohort), data=data_settings)
    assert re.search(pattern, message), message


def test_genuine_values_outside_range_are_accepted(standard_cohort):
    """A frequent out-of-range value could be a code for missing, but these two cases are not.

    The declared range of systolic blood pressure (sbp) is 70 to 210.
    """
    large_cohort = standard_cohort.sample(200_000, replace=True, random_state=1).assign(
        patid=range(200_000)
    )
    sbp = np.random.default_rng(1).normal(150, 28, len(large_cohort)).clip(min=71)
    # Case 1: 220 is frequent only because half the readings are rounded to the nearest 10.
    rounded_sbp = np.where(large_cohort.age % 2, sbp.round(), (sbp / 10).round() * 10)
    assert (read_patients(large_cohort.assign(sbp=rounded_sbp)).sbp == 220).sum() > 100
    # Case 2: 999 occurs only once.
    add_outlier = create_value_setter("sbp", value=999, row_count=1)
    assert read_patients(add_outlier(standard_cohort)).sbp.max() == 999


@given(st.lists(st.integers(1, 5000), min_size=2, unique=True), st.integers(1, 20))
def test_conversion_to_days_preserves_order_and_horizon_comparisons(hundredths, horizon):
    """Converting years to days changes neither the order of times nor which exceed the horizon.

    The times are `hundredths` of a year, plus one time exactly at `horizon` years.
    """
    years = np.array([*hundredths, 100 * horizon]) / 100
    days = convert_to_days(years, "years")
    assert (np.sign(np.diff(days)) == np.sign(np.diff(years))).all()
    assert ((days <= to_horizon_days(horizon)) == (years <= horizon)).all()
    assert ((days >= to_horizon_days(horizon)) == (years >= horizon)).all()


def test_misspelled_names_in_changes_and_visits_get_suggestions(standard_cohort):
    """An unmatched name gives an error that mentions the similar name.

    The settings have `statins` where the treatment changes have `statin`. The visits have the
    column `sbp_mmhg` where the predictor is `sbp`.
    """
    changes = standard_cohort[["patid"]].assign(day=400, exposure="statin", status="on")
    effects = {"effects": {"statins": {"ratio": 0.5, "scale": "hazard"}}}
    visits = standard_cohort[["patid"]].assign(day=365, age=50, sbp_mmhg=120)
    errors, _ = check_tables(standard_cohort, changes, visits, model=effects)
    assert re.search("model.effects has statins.* as statin$", errors[0])
    assert re.search(r"'sbp_mmhg'.*\bsbp\b", errors[1])
    # With times in months, `day` is read in months too. 400 months is long after all follow-up, so
    # the error points to the time unit.
    days_per_month = 30.4375
    in_months = standard_cohort.assign(time=standard_cohort.time / days_per_month)
    errors, _ = check_tables(in_months, changes, data={"time_unit": "months"})
    assert re.search("column day.* months .*data.time_unit", errors[0])


def create_labelled_writer(writer):
    """Wrap a pyreadstat `writer` to store smoking, event and grade as codes with value labels."""

    def write_labelled_file(frame, path):
        coded = frame.assign(smoking=frame.smoking.map({"never": 1, "ex": 2, "current": 3}))
        labels = {
            "smoking": {1: "Never", 2: "Ex-smoker", 3: "Current"},
            "event": {0: "Alive", 1: "Dead"},
            "grade": {2: "Moderate", 3: "Poor"},
        }
        writer(coded, path, variable_value_labels=labels)

    return write_labelled_file


def write_workbook(frame, path):
    """Write `frame` to a workbook's second sheet, below two empty rows."""
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Exported on Monday"]}).to_excel(writer, sheet_name="Notes")
        frame.to_excel(writer, sheet_name="Cohort", index=False, startrow=2)


def convert_dtypes_for_rdata(frame, **dtypes):
    """Convert pandas `str` columns to object, which rdata can write, and apply `dtypes`."""
    return frame.astype(dict.fromkeys(frame.select_dtypes("str"), object) | dtypes)


WRITERS = {
    "dta": create_labelled_writer(pyreadstat.write_dta),
    "sav": create_labelled_writer(pyreadstat.write_sav),
    "xpt": pyreadstat.write_xport,
    "rds": lambda frame, path: rdata.write_rds(
        path, convert_dtypes_for_rdata(frame, smoking="category")
    ),
    "RData": lambda frame, path: rdata.write_rda(
        path, {"n": 1, "cohort": convert_dtypes_for_rdata(frame)}
    ),
    "xlsx": write_workbook,
    "csv": lambda frame, path: frame.assign(café="Zoë").to_csv(path, encoding="cp1252"),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_file_format_gives_standard_cohort(standard_cohort, tmp_path, suffix):
    WRITERS[suffix](standard_cohort, tmp_path / f"cohort.{suffix}")
    assert_matches_standard_cohort(read_patients(tmp_path / f"cohort.{suffix}"), standard_cohort)


@pytest.mark.parametrize("suffix", ["dta", "sav", "sas7bdat", "rds", "xlsx"])
def test_file_with_wrong_extension_is_rejected(standard_cohort, tmp_path, suffix):
    """A CSV file is saved under the extension of another format."""
    standard_cohort.to_csv(tmp_path / f"cohort.{suffix}")
    (message,), _ = check_tables(tmp_path / f"cohort.{suffix}")
    assert f"not a .{suffix} file" in message


def test_yaml_levels_are_preserved_as_strings(tmp_path):
    """YAML would otherwise read no and off as false, and 010 and 1.10 as numbers."""
    (tmp_path / "mine.yaml").write_text(
        "predictors: [{name: flc.grp, type: category, levels: [no, off, 010, 1.10, 2]}]"
    )
    study = load_study(
        {k: v for k, v in BASE_CONFIG.items() if k != "predictors"}, [tmp_path / "mine.yaml"]
    )
    assert study.predictors[0].levels == ("no", "off", "010", "1.10", "2")


def test_sex_column_is_required_when_used_only_by_weighting(standard_cohort):
    """Sex is not a predictor, but the formula for the censoring weights uses it."""
    errors, _ = check_tables(standard_cohort, weighting={"formula": "sex + age"})
    assert "column sex is missing" in errors[0]


def test_yaml_event_codes_accept_yes_and_no(standard_cohort, tmp_path):
    (tmp_path / "mine.yaml").write_text("data: {events: {censored: [No, Lost], outcome: Yes}}")
    study = load_study(BASE_CONFIG, [tmp_path / "mine.yaml"])
    text_coded = standard_cohort.assign(event=np.where(standard_cohort.event, "Yes", "No"))
    errors, groups = validate_cohort((text_coded, None, None), study, sample_only=True)
    assert errors == []
    assert_matches_standard_cohort(groups["all"].patients, standard_cohort)


def test_reversed_event_labels_require_declared_codes(standard_cohort, tmp_path):
    """Labels 0 = Yes and 1 = No contradict the default that 1 is the outcome.

    The file is rejected until the user declares the coding, by number or by label.
    """
    file = tmp_path / "cohort.dta"
    labels = {"event": {0: "Yes", 1: "No"}}
    pyreadstat.write_dta(standard_cohort, file, variable_value_labels=labels)
    (message,), _ = check_tables(file)
    assert "labels of column event" in message
    assert_matches_standard_cohort(
        read_patients(file, events={"censored": 0, "outcome": 1}), standard_cohort
    )
    assert_matches_standard_cohort(
        read_patients(file, events={"censored": "Yes", "outcome": "No"}), standard_cohort
    )
