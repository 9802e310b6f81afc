"""Worked examples of extracting a cohort from CPRD Aurum files. Days count from cohort entry."""

from math import nan

import pytest
from extract.aurum_builder import UNLISTED_CODE, AurumPerson, extract_aurum_people

SBP_RECORDS = [("edh_sbp", -1826, 150), ("edh_sbp", -10, 210), ("edh_sbp", 1, 120)]
BMI_RECORDS = [("edh_bmi", -100, 30), ("weight", -5, 12, 6265)]  # 12 stone is 76.2 kg
LIPID_RECORDS = [
    ("muzambi_cholesterol", -400, 5.5),
    ("muzambi_hdl", -20, 0),
    ("muzambi_ldl", -10, 3.0),
]
NEVER_SMOKER_RECORD = ("edh_smoking_non", -10)
DEPRESSION_SCORE = "uom_postnatal_depression_score"
HISTORY_RECORDS = [
    ("edh_t1dia", -900),
    ("edh_t2dia", -5),
    (DEPRESSION_SCORE, -50, 14),
    (DEPRESSION_SCORE, 30, 20),
]
ETHNICITY_RECORDS = [("edh_indian", -500), ("edh_white_asian", 200)]
STATIN_ISSUES = [("uom_statins", day) for day in (-100, 80, 261)]


def build_person(*observations, **fields):
    """Return a test patient with `observations`, each (codelist, day[, value[, unit id]])."""
    return AurumPerson(observations, **fields)


def build_records(codelist, *days):
    """Return one (codelist, day) record for each of `days`."""
    return [(codelist, day) for day in days]


# (patient, expected values in the baseline row). None instead of values means excluded.
CASES = {
    "enters at 18": (
        AurumPerson(yob=1990),
        {"age": 17.9986, "caltime": 1276},
    ),
    "leaves on the day of entry": (
        AurumPerson(yob=1970, registration_start="01/03/2011", registration_end="29/02/2012"),
        None,
    ),
    "leaves the day after": (
        AurumPerson(yob=1970, registration_start="01/03/2011", registration_end="01/03/2012"),
        {"time": 1, "event": 0},
    ),
    "just under 86": (AurumPerson(yob=1925, registration_start="01/07/2010"), {"caltime": 2372}),
    "just 86": (AurumPerson(yob=1925, registration_start="02/07/2010"), None),
    "haemorrhage at entry": (AurumPerson(admissions=[("I61.9", 0)]), None),
    "haemorrhage after entry": (
        AurumPerson(admissions=[("I61.9", 1)]),
        {"time": 5538, "event": 0, "time_hard_cvd": 1, "event_hard_cvd": 1},
    ),
    "subdural haemorrhage": (AurumPerson(admissions=[("I62.0", -10)]), {"event": 0}),
    "bare I62": (AurumPerson(admissions=[("I62X", -10)]), None),
    "dies 30 days after leaving": (
        AurumPerson(registration_end=1000, deaths=[("I21.9", 1030)]),
        {"time": 1000, "event": 1, "event_death_record": 1, "event_hospital": 0},
    ),
    "dies 31 days after leaving": (
        AurumPerson(registration_end=1000, deaths=[("I21.9", 1031)]),
        {"time": 1000, "event": 0},
    ),
    "event on leaving": (
        build_person(("edh_cvd", 1000), registration_end=1000),
        {"time": 1000, "event": 1},
    ),
    "event after leaving": (
        build_person(("edh_cvd", 1001), registration_end=1000),
        {"time": 1000, "event": 0},
    ),
    "reading at start of lookback": (build_person(*SBP_RECORDS), {"sbp": 150, "sbp_sd": nan}),
    "two readings in a day": (
        build_person(*SBP_RECORDS, ("edh_sbp", 0, 130), ("edh_sbp", 0, 141)),
        {"sbp": 135.5, "sbp_sd": 10.0167},
    ),
    "reading too old": (build_person(("edh_sbp", -1827, 150), *SBP_RECORDS[1:]), {"sbp": nan}),
    "recorded BMI is preferred on a tie": (
        build_person(*BMI_RECORDS, ("height", -100, 175, 122)),
        {"bmi": 30},
    ),
    "computed BMI is newer": (
        build_person(*BMI_RECORDS, ("height", -99, 175, 122)),
        {"bmi": 24.8828},
    ),
    "height in metres": (build_person(*BMI_RECORDS, ("height", -99, 1.75, 173)), {"bmi": 24.8828}),
    "zero HDL does not mask older value": (
        build_person(*LIPID_RECORDS, ("muzambi_hdl", -400, 1.3)),
        {"nonhdl": 4.2, "cholhdl_ratio": 4.2308, "hdl": 1.3, "ldl": 3, "cholesterol": 5.5},
    ),
    "non-HDL from LDL": (build_person(*LIPID_RECORDS), {"nonhdl": 3.72, "cholhdl_ratio": nan}),
    "non-HDL on its exclusive limit": (
        build_person(("muzambi_cholesterol", 0, 1.6), ("muzambi_hdl", 0, 1.2)),
        {"nonhdl": nan},
    ),
    "never-smoker record after smoking": (
        build_person(("edh_smoking_light", -3000, 20), NEVER_SMOKER_RECORD),
        {"smoking": "ex"},
    ),
    "zero cigarettes a day": (
        build_person(("edh_smoking_light", -3000, 0), NEVER_SMOKER_RECORD),
        {"smoking": "never"},
    ),
    "implausible cigarette count": (
        build_person(("edh_smoking_light", -3000, 101), NEVER_SMOKER_RECORD),
        {"smoking": "never"},
    ),
    "twenty a day": (
        build_person(("edh_smoking_light", -3000, 20)),
        {"smoking": "current", "smoking5": "heavy"},
    ),
    "an ex-smoker's past amount": (build_person(("edh_smoking_ex", -30, 20)), {"smoking5": "ex"}),
    "multiple prior diagnoses": (
        build_person(*HISTORY_RECORDS, issues=build_records("uom_oral_corticosteroids", -182, 0)),
        {"corticosteroids": 1, "diabetes": "type1", "postnatal_depression": 0},
    ),
    "issue too old": (
        AurumPerson(issues=build_records("uom_oral_corticosteroids", -183, 0)),
        {"corticosteroids": 0, "diabetes": "none", "smoking": None, "ethnicity": None},
    ),
    "two issues in a day": (
        AurumPerson(issues=build_records("uom_antipsychotics", -9, -9)),
        {"antipsychotics": 1},
    ),
    "impotence": (
        build_person(
            *ETHNICITY_RECORDS,
            gender=1,
            issues=build_records("uom_impotence", -100, -28),
            ethnicity="Unknown",
        ),
        {"sex": "male", "impotence": 1, "ethnicity": "other asian"},
    ),
    "impotence lapsed": (
        build_person(
            *ETHNICITY_RECORDS,
            gender=1,
            issues=build_records("uom_impotence", -100, -29),
            ethnicity="Mixed",
        ),
        {"impotence": 0, "ethnicity": "other ethnic"},
    ),
    "male-only flag in a woman": (build_person(("edh_impotence", -5)), {"impotence": 0}),
    "two ethnicities in a day": (
        build_person(("edh_irish", -5), ("edh_chinese", -5), ("edh_bangladeshi", -6)),
        {"ethnicity": "chinese"},
    ),
    "statin on the event day": (
        build_person(("edh_cvd", 400), issues=build_records("uom_statins", -180, 400)),
        {"time": 400, "event": 1},
    ),
    "statin with a gap": (
        build_person(("edh_cvd", 600), issues=STATIN_ISSUES),
        {"statins": 0, "time": 600},
    ),
    "smoking first recorded later": (
        build_person(("edh_smoking_non", 200), ("edh_smoking_mod", 500), registration_end=800),
        {"smoking": None, "time": 800},
    ),
    "followed to a visit": (
        build_person(
            ("edh_cvd", 600),
            ("edh_sbp", -1500, 140),
            issues=[*STATIN_ISSUES, ("uom_antihypertensives", 365)],
        ),
        {"sbp": 140},
    ),
    "event on the day of a visit": (build_person(("edh_cvd", 365)), {"time": 365}),
    "outcome in all three sources": (
        build_person(
            ("edh_cvd", 50), admissions=[("i219", 40)], deaths=[("I64X", 90)], death_day=95
        ),
        {"time": 40, "time_primary_care": 50, "time_hospital": 40, "time_death_record": 90},
    ),
    "dies of another cause": (
        AurumPerson(deaths=[("C34.9", 700)], death_day=702),
        {"time": 700, "event": 2, "event_hard_cvd": 2},
    ),
    "death dated by its registration": (
        AurumPerson(deaths=[("I21.9", None, 300)]),
        {"time": 300, "event": 1},
    ),
    "two death records": (
        AurumPerson(deaths=[("C34", 300), ("I21", 310)]),
        {"time": 300, "event": 2},
    ),
    "heart failure": (
        build_person(("heart_failure", 70), ("edh_cvd", 90)),
        {"time": 90, "time_broad_cvd": 70, "event_broad_cvd": 1, "event_hard_cvd": 0},
    ),
    "activity counts": (
        build_person(
            *build_records(UNLISTED_CODE, -365, -364, 0, 0, 1),
            issues=build_records(UNLISTED_CODE, -365, -3, -3, 0),
        ),
        {"record_days": 2, "prescription_items": 3},
    ),
    "records with invalid dates are ignored": (
        build_person(*build_records("edh_cvd", None, "01/01/1900", "31/12/1959", "31/02/2001")),
        {"event": 0},
    ),
    "no deprivation row": (AurumPerson(imd=None), {"imd": nan, "region": "London"}),
    "unknown practice": (AurumPerson(practice=10002), None),
    "no registration date": (AurumPerson(registration_start=None), None),
    "merged practice": (AurumPerson(practice=20024), None),
    "unacceptable record quality": (AurumPerson(acceptable=0), None),
    "not in the eligibility file": (AurumPerson(linkage_flags=None), None),
    "not linked to an area": (AurumPerson(linkage_flags=(1, 1, 0)), None),
    "earlier CVD": (build_person(("edh_cvd", "01/01/1960")), None),
    "dead before entry, in ICD-9": (AurumPerson(deaths=[("4109", "01/06/2000")]), None),
    "indeterminate sex": (AurumPerson(gender=3), None),
}
PEOPLE = {name: person for name, (person, _) in CASES.items()}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The cohort extracted with default settings from the example patients in `CASES`."""
    return extract_aurum_people(tmp_path_factory.mktemp("cases"), PEOPLE)


@pytest.mark.parametrize("name", CASES)
def test_baseline_row_matches_worked_example(cohort, name):
    """`CASES[name]` is (patient, expected baseline values), with None if they are excluded."""
    row = cohort.get_patient(name)
    expected = CASES[name][1]
    if expected is None:
        assert row is None
    else:
        expected = {
            key: float("nan") if value is None else value for key, value in expected.items()
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=5e-5, nan_ok=True)


def test_flow_counts_each_exclusion_at_its_step(cohort):
    """The cohort flow table starts with every example patient and ends with the cohort."""
    remaining = cohort.tables["cohort_flow"].remaining
    assert remaining[0] == len(CASES)
    expected_exclusions = {
        "unknown practice or registration date": 2,
        "merged practice": 1,
        "unacceptable record quality": 1,
        "no follow-up after entry": 1,
        "not eligible for linkage": 2,
        "prior diagnosis in primary care": 1,
        "prior diagnosis in hospital": 2,
        "dead before entry": 1,
        "too old": 1,
        "indeterminate sex": 1,
    }
    assert list(-remaining.diff()[1:]) == list(expected_exclusions.values())
    assert remaining.iloc[-1] == len(cohort.tables["patients"])


def test_treatment_episodes_continue_after_event_until_exit(cohort):
    """Treatment ends 180 days after the last prescription, and is tracked beyond the outcome.

    The first patient has prescriptions on days -180 and 400, and the outcome on day 400. The second
    has them on days -100, 80 and 261.
    """
    assert cohort.get_changes("statin on the event day") == [
        (400, "statin", "on"),
        (580, "statin", "off"),
    ]
    assert cohort.get_changes("statin with a gap") == [
        (0, "statin", "on"),
        (260, "statin", "off"),
        (261, "statin", "on"),
        (441, "statin", "off"),
    ]


def test_smoking_changes_follow_recorded_status(cohort):
    """The first patient is recorded as a non-smoker on day 200, and as a smoker on day 500.

    The second has records only before entry, so nothing changes during follow-up.
    """
    assert cohort.get_changes("smoking first recorded later") == [
        (200, "smoking", "never"),
        (500, "smoking", "current"),
    ]
    assert cohort.get_changes("never-smoker record after smoking") == []


def test_variables_are_recomputed_at_each_visit(cohort):
    """Predictors are derived again on each scheduled day ("visit") that precedes the outcome."""
    # This patient has the outcome on day 600, so the only visit is on day 365.
    visits = cohort.get_visits("followed to a visit")
    assert list(visits.index) == [365]
    assert visits.sbp.isna().all()  # the only reading is now outside the lookback window
    assert visits.age[365] == pytest.approx(
        cohort.get_patient("followed to a visit")["age"] + 365 / 365.25
    )
    assert visits.caltime[365] == 365  # days since the study start
    # Skip the three treatment changes that precede the visit. Each treatment ends 180 days after
    # its last prescription: day 261 for the statin, and day 365 for the antihypertensive.
    assert cohort.get_changes("followed to a visit")[3:] == [
        (365, "antihypertensive", "on"),
        (441, "statin", "off"),
        (545, "antihypertensive", "off"),
    ]
    assert cohort.get_visits("event on the day of a visit").empty
    # Another patient has a high depression score on day 30, so is flagged at all five visits.
    assert list(cohort.get_visits("multiple prior diagnoses").postnatal_depression) == [1] * 5
    # Fixed characteristics are not repeated at visits.
    assert not {"ethnicity", "imd", "region"} & set(visits.columns)  # imd is deprivation


def test_dropped_and_changed_rows_are_counted(cohort):
    """The data quality table counts each faulty record planted among the example patients.

    Keys are (input table, reason). "drugissue" is CPRD's prescription table.
    """
    unknown_code = "Code is in neither the dictionary nor a codelist: matches nothing"
    # Ignore the total row counts, and the counts that describe a derived variable, not a table.
    fault_counts = {
        (table, reason): row_count
        for (table, reason), row_count in cohort.quality_counts.items()
        if reason != "Rows read" and not table.startswith("variable")
    }
    assert fault_counts == {
        ("codelists", "Code is not in the dictionary: kept"): 1,
        ("death_record", "Later than another record of the death: dropped"): 1,
        ("death_record", "No date of death: dated at its registration"): 1,
        ("death_record", "cause is not an ICD-10 code: read as empty"): 1,
        ("drugissue", unknown_code): 4,
        ("observation", unknown_code): 5,
        ("observation", "Dated before the year of birth: dropped"): 1,
        ("observation", "No date: dropped"): 2,
        ("observation", "Placeholder date: dropped"): 1,
        ("observation", "obsdate is not a date: read as empty"): 1,
        ("patient", "Has no observation at all: kept"): sum(
            not person.observations for person in PEOPLE.values()
        ),
    }


def test_codelist_summary_has_terms_and_patient_counts(cohort):
    """The codelist summary has patient counts per codelist and per code, and each list's source."""
    table = cohort.tables["codelists"].set_index("list")
    # "edh_sbp" is the codelist for systolic blood pressure, which four patients have. In the test
    # data it has one code, whose description (`term`) is also "edh_sbp".
    assert table.loc["edh_sbp", ["term", "patients"]].to_numpy().tolist() == [
        ["Any code of the list", 4],
        ["edh_sbp", 4],
    ]
    # The codelist of excluding diagnoses has brain haemorrhage (I61), which two patients have.
    assert table.loc["uom_exclusion_icd"].set_index("code").patients["I61"] == 2
    # Every codelist's source carries a warning that no clinician has reviewed it.
    assert table.source.str.contains("no clinical review").all()
