"""Compare extracted variables with those of rcprd, the CHARIOT authors' R package."""

import json
from datetime import timedelta

import pandas as pd
import pytest
from extract.aurum_builder import (
    HEADERS,
    PATIENT_FILE,
    PRACTICE_FILE,
    run_aurum_extraction,
    write_rows,
)

from chariot.study.loading import load_study

SMOKING_CODELISTS = [f"smoking_{level}" for level in ("non", "ex", "light", "mod", "heavy")]
RCPRD_LEVELS = {
    "Non-smoker": "never",
    "Ex-smoker": "ex",
    "Absent": "none",
    **{label: label.lower() for label in ("Light", "Moderate", "Heavy", "Type1", "Type2")},
}


def build_variable_declarations(parameters):
    """Declare variables with the codelists, lookback windows and valid ranges given to rcprd.

    `parameters` maps each variable's name to the arguments that rcprd was called with.
    """

    def get_limits(name):
        """Return a variable's lookback in days (None if unlimited) and its valid range."""
        days = parameters[name]["time_prev"]
        return {"lookback_days": days and int(days), "valid_range": parameters[name]["bounds"]}

    default_variables = {
        variable.name: variable for variable in load_study().extraction.all_variables
    }
    ratio_components = {"numerator": {"codelist": "chol"}, "denominator": {"codelist": "hdl"}}
    levels = [{"level": name, "codelists": [name]} for name in ("type1", "type2")]
    # At least two prescriptions in 183 days, counting the index date.
    two_prescription_rule = {"lookback_days": 182, "at_least": 2}
    return [
        {"name": "history", "kind": "flag", "codelist": "condition"},
        {"name": "drug_ever", "kind": "flag", "codelist": "drug"},
        {"name": "drug_2_in_183", "kind": "flag", "codelist": "drug", **two_prescription_rule},
        {"name": "sbp", "kind": "latest_value", "codelist": "sbp", **get_limits("sbp")},
        {"name": "sbp_sd", "kind": "standard_deviation", "codelist": "sbp", **get_limits("sbp_sd")},
        {**default_variables["bmi"].model_dump(), "codelist": "bmi", **get_limits("bmi")},
        {"name": "cholhdl_ratio", "kind": "ratio", "codelist": "ratio", **ratio_components}
        | get_limits("cholhdl_ratio"),
        {"name": "diabetes", "kind": "category", "levels": levels, "otherwise": "none"},
        # `by_amount` keeps light, moderate and heavy smokers as separate levels.
        {"name": "smoking", "kind": "smoking", "codelists": SMOKING_CODELISTS, "by_amount": True},
    ]


def extract_all_patients(source_directory, delivery, get_end_date, **settings):
    """Extract rcprd's test data with all eligibility rules off, and return the output tables.

    Raw CPRD files are written to the new directory `delivery`. Each patient's follow-up runs from
    their index date in rcprd to `get_end_date(patient)`.
    """
    delivery.mkdir()
    for table in ("observation", "drugissue"):
        for number, path in enumerate(sorted(source_directory.glob(f"aurum/*_{table}_*")), start=1):
            (delivery / f"s_extract_{table}_{number:03d}.txt").symlink_to(path)
    index_dates = pd.read_csv(
        source_directory / "index_dates.csv", dtype={"patid": str}, parse_dates=[1, 2]
    )
    patients = pd.concat(
        pd.read_csv(path, sep="\t", dtype=str)
        for path in source_directory.glob("aurum/*_patient_*")
    )
    index_dates = index_dates.merge(patients)
    # Columns: patient id, practice id, sex, birth year, the practice's date of death, registration
    # start, registration end, acceptable quality flag, and CPRD's date of death.
    rows = [
        [row.patid, 1, 1, row.yob, None, row.index_date.date(), get_end_date(row), 1, None]
        for row in index_dates.itertuples()
    ]
    write_rows(delivery / PATIENT_FILE, [HEADERS[PATIENT_FILE].split(), *rows])
    practice_row = [1, None, None, None]  # practice 1, with no dates or region
    write_rows(delivery / PRACTICE_FILE, [HEADERS[PRACTICE_FILE].split(), practice_row])
    open_eligibility = {"study_start": "1900-01-01", "study_end": "2100-01-01", "ages": [0, 150]}
    disabled_features = {"linkage": False, "further_outcomes": [], "treatments": []}
    codelist_settings = {"codelists": {"folder": source_directory / "codelists"}}
    all_settings = open_eligibility | disabled_features | codelist_settings | settings
    return run_aurum_extraction(delivery, registration_days=0, exclusion={}, **all_settings).tables


@pytest.mark.parametrize("dataset", ["synthetic", "example"])
def test_variables_match_rcprd(reference_directory, tmp_path, dataset):
    """Variables at the index date and at later days (`offset_days`) equal rcprd's saved results.

    The outcome is a code that never occurs, so that no patient's follow-up ends early.
    """
    source_directory = reference_directory / "rcprd" / dataset
    parameters = json.loads((source_directory / "parameters.json").read_text())
    (unmatched_codelist := tmp_path / "never.csv").write_text("medcodeid\n1\n")
    tables = extract_all_patients(
        source_directory,
        tmp_path / "delivery",
        get_end_date=lambda patient: None,
        variables=build_variable_declarations(parameters["variables"]),
        visit_days=parameters["offset_days"][1:],  # omit day 0, the index date
        outcome={"primary_care": ["never"]},
        codelists={
            "folder": source_directory / "codelists",
            "files": {"never": unmatched_codelist},
        },
    )
    actual = pd.concat([tables["patients"].assign(day=0), tables["visits"]])
    expected = pd.read_csv(source_directory / "expected/variables.csv", dtype={"patid": str})
    expected = expected.set_index(["patid", "offset_days"])
    for name in ("diabetes", "smoking"):
        expected[name] = expected[name].map(RCPRD_LEVELS)
    # Where this package deliberately differs from rcprd, overrides.csv has the expected value.
    overrides = pd.read_csv(source_directory / "expected/overrides.csv", dtype={"patid": str})
    for row in overrides.itertuples():
        expected.loc[(row.patid, row.offset_days), row.variable] = row.spec_value
    actual = actual.set_index(["patid", "day"]).reindex(expected.index)[expected.columns]
    for frame in (actual, expected):
        frame[["diabetes", "smoking"]] = frame[["diabetes", "smoking"]].fillna("")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dataset", ["synthetic", "example"])
@pytest.mark.parametrize("lag_days", [0, 30])
def test_time_to_first_record_matches_rcprd(reference_directory, tmp_path, dataset, lag_days):
    """Times and events equal rcprd's, which counts records up to `lag_days` after censoring.

    To imitate rcprd, follow-up is extended by `lag_days` and times are capped at censoring.
    """
    source_directory = reference_directory / "rcprd" / dataset
    actual = extract_all_patients(
        source_directory,
        tmp_path / "delivery",
        lambda patient: patient.censor_date.date() + timedelta(lag_days),
        variables=[{"name": "entry", "kind": "calendar_time"}],
        outcome={"primary_care": ["condition"]},
    )["patients"].set_index("patid")
    index_dates = pd.read_csv(
        source_directory / "index_dates.csv", dtype={"patid": str}, parse_dates=[1, 2]
    )
    index_dates = index_dates.set_index("patid")
    expected = pd.read_csv(
        source_directory / "expected/time_until.csv", dtype={"patid": str}, index_col=0
    )
    # `entry` is days since 1 January 2005. Two patients in the example data enter at birth, after
    # rcprd's index date, so measure the time from that index date instead of from entry.
    end_date = pd.Timestamp("2005-01-01") + pd.to_timedelta(actual.entry + actual.time, unit="D")
    time = (end_date.clip(upper=index_dates.censor_date) - index_dates.index_date).dt.days
    assert time.to_dict() == expected[f"time_lag{lag_days}"].to_dict()
    assert actual.event.to_dict() == expected[f"event_lag{lag_days}"].to_dict()
