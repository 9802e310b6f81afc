"""Tests of extracting user-declared variables from raw CPRD files, and of general invariants."""

import pandas as pd
import pytest
from extract.aurum_builder import (
    OBSERVATION_FILE,
    AurumPerson,
    extract_aurum_people,
    run_aurum_extraction,
    write_delivery,
)
from extract.test_worked_examples import PEOPLE
from hypothesis import given, settings
from hypothesis import strategies as st

from chariot.errors import InputError
from chariot.extract import shards
from chariot.extract.check import validate_records
from chariot.study.loading import load_study

SMOKING_CODELISTS = ["edh_smoking_non", "edh_smoking_ex", "edh_smoking_light"]


def test_more_variables_adds_or_replaces_and_keeps_defaults(delivery, people):
    """`more_variables` adds three variables, redefines `statins` and leaves the default `sbp`.

    The SQL keyword "select" as a name, and SQL injection in a level, must be harmless.
    """
    sql_injection = "it's \"x\"'); DROP TABLE cohort; --"
    levels = [{"level": sql_injection, "codelists": ["edh_af"]}]
    extra_variables = [
        {"name": "select", "kind": "category", "levels": levels},
        {"name": "person", "kind": "count", "codelist": "uom_statins", "lookback_days": 30},
        {"name": "admitted", "kind": "flag", "codelist": "myocardial_infarction_icd"},
        {"name": "statins", "kind": "flag", "codelist": "uom_statins"},
    ]
    outcome = {"primary_care": ["edh_cvd"]}
    cohort = run_aurum_extraction(delivery, people, more_variables=extra_variables, outcome=outcome)
    # This patient has atrial fibrillation (codelist edh_af), one statin prescription (codelist
    # uom_statins) and an sbp of 140. `select` is therefore its only level, and the count is 1.
    row = cohort.get_patient("treated")
    assert [row[name] for name in ("select", "person", "statins", "sbp")] == [
        sql_injection,
        1,
        1,
        140,
    ]
    # This patient has a myocardial infarction on day 400, between the first two of 5 yearly visits.
    assert list(cohort.get_visits("untreated").admitted) == [0, 1, 1, 1, 1]


def test_non_hdl_prefer_newest_uses_latest_measurements(tmp_path):
    """With prefer="newest", non-HDL cholesterol is derived from whichever lipid test is latest."""
    default_variable = next(v for v in load_study().extraction.all_variables if v.name == "nonhdl")
    newest_variable = default_variable.model_dump() | {"prefer": "newest"}
    cohort = extract_aurum_people(tmp_path, PEOPLE, more_variables=[newest_variable])
    # This patient's latest test is an LDL of 3.0, and non-HDL is estimated as 1.24 * LDL.
    patient = cohort.get_patient("zero HDL does not mask older value")
    assert patient["nonhdl"] == pytest.approx(3.72)


@pytest.mark.parametrize(
    ("extraction", "message"),
    [
        ({"more_variables": [{"name": "time", "kind": "age"}]}, "time .*reserved"),
        ({"more_variables": [{"name": "x", "kind": "flag"}]}, "codelist: .*required"),
        ({"more_variables": [{"name": "x", "kind": "newest"}]}, "latest_value"),
        ({"study_end": "2001-01-01"}, "study_start.*study_end"),
        ({"memory_limit": 4}, "memory_limit.*1GB"),
    ],
)
def test_invalid_extraction_config_raises_input_error(extraction, message):
    with pytest.raises(InputError, match=message):
        load_study({"extraction": extraction})


def test_check_reports_predictor_that_is_not_extracted():
    """With no variables to extract, the check before a run reports the predictor sbp as absent."""
    errors = validate_records(load_study({"extraction": {"variables": []}})).errors
    assert "predictors: sbp is not extracted" in " ".join(errors)
    assert validate_records(load_study()).errors == []


def test_files_do_not_depend_on_row_order_threads_or_memory(tmp_path, monkeypatch):
    """The six output files are identical after reversing the input rows and splitting the work."""

    def extract_file_contents(threads):
        """Extract the cohort, and return the bytes of each output file, by name."""
        run_aurum_extraction(delivery, threads=threads)
        return {path.name: path.read_bytes() for path in tmp_path.glob("* cohort/*")}

    # `delivery` is the directory of raw CPRD files. The output goes to "delivery cohort" beside it.
    delivery = write_delivery(tmp_path / "delivery", PEOPLE)
    expected = extract_file_contents(threads=1)
    header, *rows = (delivery / OBSERVATION_FILE).read_bytes().splitlines(keepends=True)
    (delivery / OBSERVATION_FILE).write_bytes(b"".join([header, *reversed(rows)]))
    # Overstate the memory per row, so that patients are processed in about three batches.
    monkeypatch.setattr(shards, "BYTES_PER_ROW", 30_000_000)
    monkeypatch.setattr(shards, "MIN_PATIENTS_PER_THREAD", 1)
    assert extract_file_contents(threads=2) == expected
    assert len(expected) == 6


days = st.integers(-12, 25)
# One patient's (days of statin issues, [(smoking level, day), ...]).
histories = st.tuples(st.lists(days, max_size=6), st.lists(st.tuples(st.integers(0, 2), days)))


@settings(max_examples=3)
@given(st.lists(histories, min_size=40, max_size=40))
def test_exposure_changes_match_day_by_day_reference(tmp_path_factory, exposure_histories):
    """Replaying the extracted changes must give the statin and smoking status of each day.

    - A history is (days of statin prescriptions, [(smoking level, day), ...]).
    - A statin is "on" for 5 days from each prescription.
    - Smoking status is the latest level: 0 (never), 1 (ex) or 2 (current).
    - "never" after any record of smoking becomes "ex".
    """
    people = {
        person_index: AurumPerson(
            [(SMOKING_CODELISTS[level], day) for level, day in smoking],
            [("uom_statins", day) for day in prescription_days],
            registration_end=20,
        )
        for person_index, (prescription_days, smoking) in enumerate(exposure_histories)
    }
    cohort = extract_aurum_people(tmp_path_factory.mktemp("any"), people, episode_days=5)
    for person_index, (prescription_days, smoking) in enumerate(exposure_histories):
        status = {"statin": "off", "smoking": cohort.get_patient(person_index)["smoking"]}
        changes = cohort.get_changes(person_index)
        for current_day in range(20):
            for change_day, exposure, new_status in changes:
                if change_day == current_day:
                    assert new_status != status[exposure]
                    status[exposure] = new_status
            is_on_statin = any(current_day - 5 < day <= current_day for day in prescription_days)
            past_records = sorted((day, level) for level, day in smoking if day <= current_day)
            expected_smoking = None
            if past_records:
                _, latest_level = past_records[-1]
                expected_smoking = ["never", "ex", "current"][latest_level]
                if expected_smoking == "never" and any(level > 0 for _, level in past_records):
                    expected_smoking = "ex"
            assert {key: None if pd.isna(value) else value for key, value in status.items()} == {
                "statin": "on" if is_on_statin else "off",
                "smoking": expected_smoking,
            }
