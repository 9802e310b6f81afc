"""Tests of choosing each person's index date (start of follow-up). Day 0 is 1 January 2005."""

import numpy as np
import pytest
from extract import aurum_builder
from extract.omop_builder import (
    DIAGNOSIS,
    OTHER,
    OUTCOME,
    TEST,
    OmopPerson,
    build_person_ids,
    extract_omop_people,
    format_date,
)
from scipy import stats

from chariot.errors import InputError
from chariot.study.loading import load_study

EXIT_DAY = 3652  # 1 January 2015
WITH_CALTIME = {"more_variables": ["caltime"]}


def assert_follow_up(directory, cases, **settings):
    """Extract a cohort, check each person's follow-up, and return the cohort.

    `cases` maps a description to (person, (index day, days of follow-up, event)), or to
    (person, None) if the person is excluded. The index day is the variable `caltime`.
    """
    cohort = extract_omop_people(
        directory, {name: case[0] for name, case in cases.items()}, **WITH_CALTIME, **settings
    )
    rows = {name: cohort.get_patient(name) for name in cases}
    assert {
        name: row and (row["caltime"], row["time"], row["event"]) for name, row in rows.items()
    } == {name: case[1] for name, case in cases.items()}
    return cohort


def test_entry_is_start_of_first_eligible_window(tmp_path):
    """Entry is on the first day with 365 days of prior observation and an age from 18 to 85."""
    # Each value is (person, (index day, days of follow-up, event)); None means excluded.
    # `periods` are (first day, last day) of observation. The default period ends on EXIT_DAY.
    cases = {
        "eligible at study start": (OmopPerson(), (0, EXIT_DAY, 0)),
        "enters after 365 days observed": (OmopPerson(periods=[(10, 900)]), (375, 525, 0)),
        "one day of follow-up": (OmopPerson(periods=[(10, 376)]), (375, 1, 0)),
        "no follow-up": (OmopPerson(periods=[(10, 375)]), None),
        "first period too short": (OmopPerson(periods=[(0, 300), (400, 900)]), (765, 135, 0)),
        "second period is ignored": (
            OmopPerson([(OUTCOME, 1500)], periods=[(600, 2000), (0, 500)]),
            (365, 135, 0),
        ),
        "no period": (OmopPerson(periods=[]), None),
        "period ends before it starts": (OmopPerson(periods=[(900, 10)]), None),
        "turns 18": (OmopPerson(birth_date=(1990, 3, 15)), (1168, EXIT_DAY - 1168, 0)),
        "birthday defaults to 1 July": (
            OmopPerson(birth_date=(1990, None, None)),
            (1276, EXIT_DAY - 1276, 0),
        ),
        "no birth year": (OmopPerson(birth_date=(None, 1, 1)), None),
        "turns 86 on day 1": (OmopPerson(birth_date=(1919, 1, 2)), (0, EXIT_DAY, 0)),
        "turns 86 on day 0": (OmopPerson(birth_date=(1919, 1, 1)), None),
        "unknown sex": (OmopPerson(gender=0), None),
    }
    assert_follow_up(tmp_path, cases)


def test_outcome_counts_after_index_date_through_exit(tmp_path):
    """An outcome counts if it is after the index date and no later than `EXIT_DAY` or death."""
    # Each value is (person, (index day, days of follow-up, event)); None means excluded.
    # Event is 0 (censored), 1 (outcome) or 2 (competing death).
    # A diagnosis is (code, day), and `death` is (day, cause). A code or cause of 0 is unmapped.
    cases = {
        "outcome on index date": (OmopPerson([(OUTCOME, 0)]), (0, EXIT_DAY, 0)),
        "outcome on day 1": (OmopPerson([(OUTCOME, 0), (OUTCOME, 1)]), (0, 1, 1)),
        "outcome at exit": (OmopPerson([(OUTCOME, EXIT_DAY)]), (0, EXIT_DAY, 1)),
        "outcome after exit": (OmopPerson([(OUTCOME, EXIT_DAY + 1)]), (0, EXIT_DAY, 0)),
        "fatal outcome": (OmopPerson(death=(50, OUTCOME)), (0, 50, 1)),
        "competing death": (OmopPerson([(OUTCOME, 51)], death=(50, OTHER)), (0, 50, 2)),
        "competing death at exit": (OmopPerson(death=(EXIT_DAY, 0)), (0, EXIT_DAY, 2)),
        "fatal outcome after exit": (OmopPerson(death=(EXIT_DAY + 1, OUTCOME)), (0, EXIT_DAY, 0)),
        "death on index date": (OmopPerson(death=(0, OUTCOME)), None),
        "outcome as source concept": (OmopPerson([(0, 9, {"source_code": OUTCOME})]), (0, 9, 1)),
    }
    assert_follow_up(tmp_path, cases)


def test_first_record_index_requires_earliest_record_in_window(tmp_path):
    """The index date is the first diagnosis ever, and the person must be eligible on that day.

    The eligible window starts on day 0, and needs 365 days of prior observation and age under 86.
    """

    def build_diagnosed_person(*days, **fields):
        return OmopPerson([(DIAGNOSIS, day) for day in days], **fields)

    # Each value is (person, (index day, days of follow-up, event)); None means excluded.
    # `periods` are (first day, last day) of observation.
    cases = {
        "at window start": (build_diagnosed_person(0), (0, EXIT_DAY, 0)),
        "first record before window": (build_diagnosed_person(-1, 40), None),
        "day before exit": (build_diagnosed_person(EXIT_DAY - 1), (EXIT_DAY - 1, 1, 0)),
        "at exit": (build_diagnosed_person(EXIT_DAY), None),
        "no record": (build_diagnosed_person(), None),
        "in second period": (
            build_diagnosed_person(1000, periods=[(-999, 99), (500, 1200)]),
            (1000, 200, 0),
        ),
        "364 days into second period": (
            build_diagnosed_person(864, periods=[(-999, 99), (500, 1200)]),
            None,
        ),
        "in overlapping periods": (
            build_diagnosed_person(5, periods=[(-999, 99), (-500, 200)]),
            (5, 195, 0),
        ),
        "prior observation spans adjacent periods": (
            build_diagnosed_person(105, periods=[(-999, 99), (100, 200)]),
            (105, 95, 0),
        ),
        "at age 86": (build_diagnosed_person(1, birth_date=(1919, 1, 2)), None),
        "undated record is ignored": (build_diagnosed_person(None, 7), (7, EXIT_DAY - 7, 0)),
    }
    cohort = assert_follow_up(tmp_path, cases, index={"first": "diagnosis"})
    # The number of people left after each step of the cohort flow diagram. One has no diagnosis,
    # three are outside the eligible window on the day of diagnosis, and one is too old.
    assert cohort.tables["cohort_flow"].remaining.tolist() == [11, 11, 11, 11, 10, 7, 6, 6]


def test_age_index_rounds_to_whole_days(tmp_path):
    """The index date is the day of reaching age 67. It must be day 0 or later, and before exit.

    Each case is (person, (index day, days of follow-up, event)), with None if excluded.
    """
    # 67 years are 24,471.75 days, which rounds to 24,472.
    cases = {
        "at window start": (OmopPerson(birth_date=(1938, 1, 1)), (0, EXIT_DAY, 0)),
        "day before window": (OmopPerson(birth_date=(1937, 12, 31)), None),
        "day before exit": (OmopPerson(birth_date=(1947, 12, 31)), (EXIT_DAY - 1, 1, 0)),
        "at exit": (OmopPerson(birth_date=(1948, 1, 1)), None),
    }
    assert_follow_up(tmp_path, cases, index={"age": 67})


def test_fixed_date_index_includes_people_eligible_on_that_date(tmp_path):
    """A person needs 365 days of observation before the index date (day 1000), and 1 after it."""
    # Each value is (person, (index day, days of follow-up, event)); None means excluded.
    # `periods` are (first day, last day) of observation.
    cases = {
        "365 days observed": (OmopPerson(periods=[(635, 1001)]), (1000, 1, 0)),
        "364 days observed": (OmopPerson(periods=[(636, 2000)]), None),
        "exits on index date": (OmopPerson(periods=[(0, 1000)]), None),
        "prevalent outcome": (OmopPerson([(OUTCOME, 1000), (OUTCOME, 1200)]), (1000, 200, 1)),
    }
    assert_follow_up(tmp_path, cases, index={"date": format_date(1000)})


def test_random_index_is_uniform_and_determined_by_seed_and_id(tmp_path):
    """The index day (`caltime`) is drawn uniformly from each person's eligible days.

    A day is eligible after 365 days of observation in one of `periods`, and before age 86.
    """
    # `periods` are (first day, last day) of observation, and the index day must precede the last.
    # These give 10 eligible days (0 to 2 and 1000 to 1006), so two seeds agree for about 10%.
    periods = [(-365, 3), (-365, 2), (635, 1007)]
    people = {index: OmopPerson(periods=periods) for index in range(2000)}
    people |= {
        "one eligible day": OmopPerson(birth_date=(1919, 1, 2)),
        "no eligible day": OmopPerson(periods=[(0, 365)]),
    }

    def extract_with_seed(seed, **options):
        return extract_omop_people(
            tmp_path, people, index={"random": seed}, **WITH_CALTIME, **options
        )

    cohort = extract_with_seed(0)
    index_days = cohort.tables["patients"].caltime[:2000]
    assert set(index_days) == {0, 1, 2, *range(1000, 1007)}
    assert stats.chisquare(index_days.value_counts()).pvalue > 0.001
    assert cohort.get_patient("one eligible day")["caltime"] == 0
    assert cohort.get_patient("no eligible day") is None
    # The draws depend on the seed, but not on the memory limit.
    assert index_days.equals(
        extract_with_seed(0, memory_limit="1GB").tables["patients"].caltime[:2000]
    )
    assert np.mean(index_days == extract_with_seed(1).tables["patients"].caltime[:2000]) < 0.15


def test_dates_after_2200_are_supported(tmp_path):
    """Entry follows 365 days of observation, at age 51, and the outcome is 10 days later."""
    person = OmopPerson(
        [(OUTCOME, "2301-01-11")], periods=[("2300-01-01", "2310-01-01")], birth_date=(2250, 1, 1)
    )
    patient = extract_omop_people(tmp_path, {"a": person}, study_end="2400-01-01").get_patient("a")
    assert (round(patient["age"]), patient["time"], patient["event"]) == (51, 10, 1)


def test_criteria_apply_on_index_date_and_add_flow_steps(tmp_path):
    """Inclusion needs a test result above 48 in the 30 days up to the index date.

    A person with two diagnoses by the index date is excluded.
    """

    def build_tested_person(day, value, *conditions):
        unit = None
        return OmopPerson(conditions, measurements=[(TEST, day, value, unit)])

    # Each value is (person, (index day, days of follow-up, event)); None means excluded.
    cases = {
        "test at start of lookback": (build_tested_person(-30, 50), (0, EXIT_DAY, 0)),
        "test before lookback": (build_tested_person(-31, 50), None),
        "test after index date": (build_tested_person(1, 50), None),
        "value on exclusive limit": (build_tested_person(0, 48), None),
        "one diagnosis by index date": (
            build_tested_person(0, 50, (DIAGNOSIS, 0), (DIAGNOSIS, 1)),
            (0, EXIT_DAY, 0),
        ),
        "two diagnoses": (build_tested_person(0, 50, (DIAGNOSIS, -9), (DIAGNOSIS, 0)), None),
    }
    inclusion = {
        "label": "A 'high' test",
        "codelist": "test",
        "lookback_days": 30,
        "valid_range": [48, 999],
    }
    exclusion = {"label": "Two diagnoses", "codelist": "diagnosis", "at_least": 2}
    cohort = assert_follow_up(tmp_path, cases, include=[inclusion], exclude=[exclusion])
    # The last two steps of the cohort flow diagram, with the number of people left.
    flow = cohort.tables["cohort_flow"]
    assert flow[["description", "remaining"]].tail(2).to_numpy().tolist() == [
        ["Meeting the criterion: A 'high' test", 3],
        ["After excluding: Two diagnoses", 2],
    ]


def test_aurum_supports_same_index_and_criteria_as_omop(tmp_path):
    """With CPRD Aurum data, follow-up starts at the first type 2 diabetes record (edh_t2dia)."""
    # A record is (code, day[, value]). edh_sbp is systolic blood pressure; I50 is heart failure.
    people = {
        "incident diabetes": aurum_builder.AurumPerson(
            [("edh_t2dia", 100), ("edh_sbp", 90, 150), ("edh_sbp", 101, 120)],
            admissions=[("I50", 130)],
        ),
        "prevalent diabetes": aurum_builder.AurumPerson([("edh_t2dia", -100), ("edh_t2dia", 100)]),
        "prevalent heart failure": aurum_builder.AurumPerson(
            [("edh_t2dia", 100), ("heart_failure", 100)]
        ),
    }
    cohort = aurum_builder.extract_aurum_people(
        tmp_path,
        people,
        index={"first": "edh_t2dia"},
        outcome={"any": ["heart_failure", "heart_failure_icd"]},
        exclude=[{"label": "Heart failure", "codelist": "heart_failure"}],
    )
    # Only the incident patient is included, with index day (`caltime`) 100. Blood pressure is the
    # last value up to that day, and heart failure follows 30 days later.
    assert cohort.tables["patients"][["caltime", "sbp", "time", "event"]].to_numpy().tolist() == [
        [100, 150, 30, 1]
    ]


@pytest.mark.parametrize(("position", "time"), [("primary", 70), ("any", 20)])
def test_aurum_diagnosis_position_determines_event_time(tmp_path, position, time):
    """The outcome is a secondary diagnosis on day 20, and a primary diagnosis on day 70."""
    people = {"a": aurum_builder.AurumPerson(admissions=[("I21", 70)])}
    delivery = aurum_builder.write_delivery(tmp_path / "delivery", people)
    patid = aurum_builder.build_patids(people)["a"]
    # Add the hospital file of all diagnoses, with myocardial infarction (I21.9) on day 20.
    rows = [
        ["patid", "spno", "admidate", "discharged", "ICD", "ICDx"],
        [patid, 1, "21/01/2005", "", "I21.9", ""],
    ]
    aurum_builder.write_rows(delivery / "hes_diagnosis_hosp_22.txt", rows)
    cohort = aurum_builder.run_aurum_extraction(delivery, people, hospital_diagnoses=position)
    assert cohort.get_patient("a")["time"] == time


@pytest.mark.parametrize(("position", "time"), [("primary", 70), ("any", 20)])
def test_omop_diagnosis_position_determines_event_time(tmp_path, position, time):
    """The outcome is a secondary hospital diagnosis on day 20, and a primary one on day 70.

    An outpatient diagnosis on day 10 never counts.
    """
    inpatient_concept, outpatient_concept, secondary_concept = 9201, 9202, 32908
    conditions = [
        (OUTCOME, 10, {"visit": 2}),
        (OUTCOME, 20, {"visit": 1, "status": secondary_concept}),
        (OUTCOME, 70, {"visit": 1}),
    ]
    people = {"a": OmopPerson(conditions)}
    patid = int(build_person_ids(people)["a"])
    visits = [
        {"patid": patid, "visit": 1, "kind": inpatient_concept},
        {"patid": patid, "visit": 2, "kind": outpatient_concept},
    ]
    cohort = extract_omop_people(
        tmp_path,
        people,
        {"visit_occurrence": visits},
        hospital_diagnoses=position,
        outcome={"hospital": ["outcome"]},
        index={"date": format_date(0)},
    )
    assert cohort.get_patient("a")["time"] == time


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("diagnosis", "index: .*expected entry"),
        ({"age": 65, "random": 1}, "index: .*exactly one"),
        ({"age": 86}, r"index\.age.*ages"),
        ({"date": "2020-03-01"}, r"index\.date.*study_end"),
    ],
)
def test_invalid_index_config_raises_input_error(index, message):
    with pytest.raises(InputError, match=message):
        load_study({"extraction": {"index": index}})


@pytest.mark.parametrize(
    ("extraction", "has_exclusion", "variable_count"),
    [
        pytest.param({"outcome": {"any": ["heart_failure"]}}, False, 3, id="custom outcome"),
        pytest.param({"index": {"age": 65}}, True, 3, id="custom index with default outcome"),
        pytest.param(
            {"outcome": {"primary_care": ["heart_failure"]}},
            True,
            47,
            id="partial outcome override",
        ),
    ],
)
def test_custom_cohort_drops_unused_defaults(extraction, has_exclusion, variable_count):
    """A custom index date or outcome drops the default variables that the model does not use.

    - Of the 47 default variables, 3 remain: the predictor eGFR and two inputs to its equation.
    - Replacing the whole outcome (`any`) also drops the default exclusion and secondary outcomes.
    - Overriding only the outcome's primary care codes drops nothing.
    """
    predictors = [{"name": "egfr", "type": "number"}]
    settings = load_study({"predictors": predictors, "extraction": extraction}).extraction
    assert bool(settings.exclusion.any) == bool(settings.further_outcomes) == has_exclusion
    assert len(settings.all_variables) == variable_count
