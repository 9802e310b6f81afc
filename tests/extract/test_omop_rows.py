"""Tests of interpreting OMOP records, which are coded by numeric concept ids. Entry is on day 0."""

import json

import pytest
from extract.omop_builder import (
    DIAGNOSIS,
    OUTCOME,
    TEST,
    OmopPerson,
    build_person_ids,
    extract_omop_people,
    format_date,
)

from chariot.errors import InputError

LOCAL_ID = 2_000_000_000  # the first site-specific concept id, defined only by an export
HISTORY = 1340204
FAMILY_HISTORY = 4167217
SMOKING_STATUS = 43054909
ORAL = 4132161
OCULAR = 40549429
INTRAVENOUS = 4171047
FLAG = {"name": "flag", "kind": "flag", "codelist": "diagnosis"}


def build_concept_rows(names, domain="Observation", vocabulary="Local"):
    """Return rows for OMOP's vocabulary table `concept`, from `names`, a dict of id to name."""
    return [
        {
            "code": code,
            "term": name,
            "domain": domain,
            "vocabulary": vocabulary,
            "concept_code": name,
        }
        for code, name in names.items()
    ]


def extract_rows(directory, table, rows_by_person, extra_tables=None, **extraction):
    """Extract a cohort with one person per item of `rows_by_person`.

    Each item is a row, or a list of rows, of the OMOP table `table`. A row's `date` is in days
    since cohort entry (default -1). `extraction` has the extraction settings.
    """
    people = dict.fromkeys(range(len(rows_by_person)), OmopPerson())
    rows = [
        {"patid": patid, **row, "date": format_date(row.get("date", -1))}
        for patid, person_rows in zip(
            build_person_ids(people).values(), rows_by_person, strict=True
        )
        for row in (person_rows if isinstance(person_rows, list) else [person_rows])
    ]
    return extract_omop_people(
        directory, people, {table: rows, **(extra_tables or {})}, **extraction
    )


def get_column(result, name):
    """Return a column of the patients table as a list, with "missing" for null values."""
    return result.tables["patients"][name].astype(object).fillna("missing").tolist()


def count_quality_rows(result, reason_substring):
    """Sum the data quality counts whose reason contains `reason_substring`."""
    return sum(
        count for (_, reason), count in result.quality_counts.items() if reason_substring in reason
    )


def test_overlapping_or_adjacent_periods_are_merged(tmp_path):
    """Follow-up reaches the outcome on day 800 unless a gap separates the observation periods."""
    # Each period is (first day, last day).
    periods = {
        "adjoining": [(-400, 10), (11, 20), (21, 900)],
        "overlapping": [(-400, 50), (10, 900)],
        "nested": [(-400, 500), (5, 10), (-400, 20), (501, 900)],
        "one-day gap": [(-400, 10), (12, 900)],
    }
    people = {
        name: OmopPerson([(OUTCOME, 800)], periods=intervals) for name, intervals in periods.items()
    }
    result = extract_omop_people(tmp_path, people)
    assert get_column(result, "time") == [800, 800, 800, 10]
    # For the first three people, 2 + 1 + 3 periods are merged into an earlier period.
    assert count_quality_rows(result, "Overlaps or adjoins") == 6


def test_visits_are_inpatient_by_id_ancestor_or_name(tmp_path):
    """An outcome is a hospital event if its visit is inpatient, else a primary care event.

    Each of 11 people has one outcome. The first six have inpatient visits, and the next four have
    other visits. The last person's visit is absent from the visits table.
    """
    # Four standard inpatient ids, then two site-specific ids: one descends from 9201 (inpatient
    # visit), and one has "Inpatient" in its name.
    inpatient_concepts = [9201, 581379, 581383, 8920, LOCAL_ID, LOCAL_ID + 1]
    # Outpatient, emergency room and two unrecognised concepts.
    visit_concepts = [*inpatient_concepts, 9202, 9203, LOCAL_ID + 2, 0]
    patids = list(build_person_ids(visit_concepts).values())
    visits = [
        {"patid": patids[index], "visit": index + 1, "kind": visit_concept}
        for index, visit_concept in enumerate(visit_concepts)
    ]
    extra_tables = {
        "visit_occurrence": visits,
        "concept": build_concept_rows({LOCAL_ID + 1: "Inpatient Hospice"}),
        "concept_ancestor": [{"ancestor": 9201, "descendant": LOCAL_ID}],
    }
    cases = [{"code": OUTCOME, "date": 5, "visit": number} for number in range(1, 12)]
    result = extract_rows(tmp_path, "condition_occurrence", cases, extra_tables)
    assert get_column(result, "event_hospital") == [1] * 6 + [0] * 5
    assert get_column(result, "event_primary_care") == [0] * 6 + [1] * 5
    assert count_quality_rows(result, "Kind of visit is not recognised") == 2
    assert count_quality_rows(result, "Its visit is absent") == 1


@pytest.mark.parametrize("hospital_diagnoses", ["primary", "any"])
def test_status_and_position_decide_whether_a_diagnosis_is_an_outcome(tmp_path, hospital_diagnoses):
    """A diagnosis is an outcome unless it is unconfirmed or historical.

    A secondary hospital diagnosis is an outcome only if `hospital_diagnoses` is "any".
    """
    secondary = int(hospital_diagnoses == "any")  # expected event for a secondary diagnosis
    # Each item is (columns of the condition row, expected event). A diagnosis's position is its
    # rank in a hospital record, where first is primary. Site-specific ids (LOCAL_ID) are
    # interpreted by their `names`, below.
    cases = [
        ({"status": 32893}, 1),  # confirmed
        ({"status": 32899}, 0),  # unconfirmed
        ({"status": 32892}, 0),  # unconfirmed
        ({"status": LOCAL_ID}, 0),
        ({"status": HISTORY}, 0),
        ({"status": LOCAL_ID + 9}, 1),  # unrecognised
        ({"status": 32908}, 1),  # secondary, but not in hospital
        ({"status": 32907}, secondary),  # inpatient, secondary
        ({"status": 32909}, secondary),  # inpatient, secondary
        ({"status": LOCAL_ID + 2}, secondary),
        ({"status": 32908, "type": LOCAL_ID + 3}, secondary),
        ({"status": 32903}, 1),  # inpatient, primary
        ({"type": 38000199}, 1),  # inpatient, primary
        ({"type": 38000200, "status": 32910}, secondary),  # first position, but secondary status
        ({"type": 38000201}, secondary),  # inpatient, second position
        ({"type": 44818713}, secondary),  # inpatient, later position
        ({"type": LOCAL_ID + 1}, secondary),
        ({"status": 32894}, secondary),  # contributory cause of death
    ]
    names = {LOCAL_ID: "Ruled out", LOCAL_ID + 1: "Inpatient header - 2nd position - Claim Origin"}
    names |= {LOCAL_ID + 2: "Discharge diagnosis, secondary", LOCAL_ID + 3: "EHR discharge record"}
    result = extract_rows(
        tmp_path,
        "condition_occurrence",
        [{"code": OUTCOME, "date": 5, **columns} for columns, _ in cases],
        {"concept": build_concept_rows(names)},
        hospital_diagnoses=hospital_diagnoses,
    )
    assert get_column(result, "event") == [expected for _, expected in cases]
    assert count_quality_rows(result, "Preliminary or suspected") == 3
    assert count_quality_rows(result, "Status is not recognised") == 1
    # The secondary diagnosis outside hospital is reported only if primary diagnoses are required.
    assert count_quality_rows(result, "with no known setting") == 1 - secondary


def test_discharge_diagnosis_counts_as_hospital_event(tmp_path):
    """A diagnosis with no visit is a hospital event if its status implies an admission.

    The first two people have such a status (32903 and 32896). The third has a secondary inpatient
    diagnosis (32909) at an emergency room visit (9203). By default, a secondary one is no outcome.
    """
    cases = [{"status": 32903}, {"status": 32896}, {"status": 32909, "visit": 1}]
    rows = [{"code": OUTCOME, "date": 5, **columns} for columns in cases]
    emergency_visit = {"patid": build_person_ids(range(3))[2], "visit": 1, "kind": 9203}
    extra_tables = {"visit_occurrence": [emergency_visit]}
    result = extract_rows(tmp_path, "condition_occurrence", rows, extra_tables)
    assert get_column(result, "event") == get_column(result, "event_hospital") == [1, 1, 0]


def test_history_record_triggers_exclusion_but_not_outcome(tmp_path):
    """A "history of the outcome" record before entry excludes the person. It is never an event.

    Each case is one person's record. `code` is a question, and its answer is the outcome.
    """
    cases = [
        # Personal history, under three different codes, before entry.
        {"code": HISTORY, "answer": OUTCOME},
        {"code": 4214956, "answer": OUTCOME},
        {"code": LOCAL_ID, "answer": OUTCOME},
        # Personal history, after entry.
        {"code": HISTORY, "answer": OUTCOME, "date": 5},
        {"code": HISTORY, "answer": OUTCOME, "source_code": OUTCOME, "date": 5},
        # Family history, and an unknown question.
        {"code": FAMILY_HISTORY, "answer": OUTCOME},
        {"code": LOCAL_ID + 1, "answer": OUTCOME},
    ]
    extra_tables = {"concept": build_concept_rows({LOCAL_ID: "History of procedure"})}
    result = extract_rows(
        tmp_path, "observation", cases, extra_tables, exclusion={"any": ["outcome"]}
    )
    assert [result.get_patient(index) is None for index in range(7)] == [True] * 3 + [False] * 4
    assert get_column(result, "event") == [0] * 4
    assert count_quality_rows(result, "the question is not the person's history") == 2


def test_source_concept_under_history_or_family_history_is_not_an_outcome(tmp_path):
    """A record originally coded as the outcome is no event if its standard code means history.

    The first three rows are family history, and the fourth is personal history. Only the last, with
    the arbitrary standard code 7, is an event.
    """
    cases = [
        {"code": FAMILY_HISTORY, "answer": OUTCOME},
        {"code": FAMILY_HISTORY},
        {"code": LOCAL_ID, "answer": 7},
        {"code": HISTORY},
        {"code": 7},
    ]
    rows = [{"source_code": OUTCOME, "date": 5, **columns} for columns in cases]
    extra_tables = {"concept": build_concept_rows({LOCAL_ID: "Family history of stroke"})}
    result = extract_rows(tmp_path, "observation", rows, extra_tables)
    assert get_column(result, "event") == [0, 0, 0, 0, 1]
    assert count_quality_rows(result, "The source concept is a relative's") == 3


@pytest.mark.parametrize(
    "extra_tables",
    [
        {"concept": build_concept_rows({DIAGNOSIS: "FH: Ischaemic heart disease"})},
        {
            "concept_relationship": [
                {"source": DIAGNOSIS, "target": FAMILY_HISTORY, "relation": "Maps to"}
            ]
        },
    ],
    ids=["recognised by name", "recognised by mapping"],
)
def test_family_history_source_concept_matches_codelist(tmp_path, extra_tables):
    """A codelist may ask for family history: its code then matches a family history record.

    `extra_tables` marks the listed code, `DIAGNOSIS`, as family history. The answer 7 is arbitrary.
    """
    cases = [{"code": FAMILY_HISTORY, "answer": 7, "source_code": DIAGNOSIS}]
    result = extract_rows(tmp_path, "observation", cases, extra_tables, variables=[FLAG])
    assert get_column(result, "flag") == [1]


def test_history_record_date_is_not_used_as_onset_date(tmp_path):
    """A "history of" record shows that a disease began earlier, but not when.

    Both people are diagnosed on day 10. Person 0 has a "history of" record on day -1, and person 1
    has one on day 20.

    - At entry, person 0 has had the disease (`flag`), but not within the last 30 days (`recent`).
    - If entry is instead at first diagnosis, person 0 is excluded, because that date is unknown.
    """
    history = {"code": HISTORY, "answer": DIAGNOSIS}
    record = {"code": DIAGNOSIS, "date": 10}
    cases = [[history, record], [record, history | {"date": 20}]]
    variables = [FLAG, FLAG | {"name": "recent", "lookback_days": 30}]
    result = extract_rows(tmp_path, "observation", cases, variables=variables)
    assert (get_column(result, "flag"), get_column(result, "recent")) == ([1, 0], [0, 0])
    result = extract_rows(tmp_path, "observation", cases, index={"first": "diagnosis"})
    assert [result.get_patient(index) is None for index in range(2)] == [True, False]


def test_codelist_concept_matches_mapped_code_and_answer_pair(tmp_path):
    """OMOP can store one concept as a question (`code`) plus an answer.

    The codelist has only `DIAGNOSIS`, which maps to the question `FAMILY_HISTORY` with answer 7.
    Of three people, only the first has both, so only their diagnosis flag is 1.
    """
    mappings = [
        {"source": DIAGNOSIS, "target": FAMILY_HISTORY, "relation": "Maps to"},
        {"source": DIAGNOSIS, "target": 7, "relation": "Maps to value"},
    ]
    cases = [{"code": FAMILY_HISTORY, "answer": answer} for answer in (7, 8, None)]
    extra_tables = {"concept_relationship": mappings}
    result = extract_rows(tmp_path, "observation", cases, extra_tables, variables=[FLAG])
    assert get_column(result, "flag") == [1, 0, 0]


@pytest.mark.parametrize(
    ("table", "columns", "expected", "reason"),
    [
        ("observation", {"answer": 45878245}, 0, "Answered no"),  # the concept "No"
        ("observation", {"text_meaning": " No"}, 0, "Answered no"),
        *[
            ("observation", {"text_meaning": text}, 0, "Answered no")
            for text in ("0", "0.0", "Neg", "-ve", "None", "NEVER", "Ruled-out", "No history of it")
        ],
        *[
            ("observation", {"text_meaning": text}, 0, "Answered unknown")
            for text in ("Unknown", "N/A", "Don't know", "not_asked", "Suspected")
        ],
        ("observation", {"text_meaning": "Unknown", "value": 9}, 0, "Answered unknown"),
        ("observation", {"answer": 45877986}, 0, "Answered unknown"),  # the concept "Unknown"
        ("observation", {"value": 0}, 0, "Its value is 0"),
        ("observation", {"text_meaning": "No complications"}, 1, "its answer is not a yes"),
        ("observation", {"text_meaning": "Previous"}, 1, "A past event"),
        ("observation", {"answer": LOCAL_ID + 9}, 1, "its answer is not a yes"),
        ("observation", {"qualifier": LOCAL_ID}, 0, "a relative's"),
        ("observation", {"qualifier": LOCAL_ID + 9}, 1, "Qualifier is not recognised"),
        # 9189 is "Negative". In the measurement table, that is a test result and not a denial.
        ("measurement", {"answer": 9189}, 1, "its answer is not a yes"),
        ("procedure_occurrence", {"qualifier": LOCAL_ID + 1}, 0, "not done"),
        ("drug_exposure", {"stop": format_date(400)}, 1, "Supply is longer"),
        ("drug_exposure", {"days_supply": 90, "refills": 3}, 1, "Supply is longer"),
    ],
)
def test_qualified_row_sets_flag_and_quality_count(tmp_path, table, columns, expected, reason):
    """A diagnosis row with the extra `columns` counts as a diagnosis only if `expected` is 1.

    The data quality table reports it under a message that contains `reason`. As a control, a second
    person has a row with no extra columns.

    `text_meaning` is a free-text answer. `LOCAL_ID + 9` is an unrecognised concept.
    """
    names = {LOCAL_ID: "Family history of", LOCAL_ID + 1: "Discontinued Procedure"}
    cases = [{"code": DIAGNOSIS, **columns}, {"code": DIAGNOSIS}]
    extra_tables = {"concept": build_concept_rows(names)}
    result = extract_rows(tmp_path, table, cases, extra_tables, variables=[FLAG])
    assert get_column(result, "flag") == [expected, 1]
    assert count_quality_rows(result, reason) == 1


def test_smoking_is_read_from_concepts_and_answers(tmp_path):
    """Each item of `cases` is (observation row, expected five-level smoking status).

    `value` is cigarettes per day. A smoker with no usable amount is "light".
    """
    smoker, never, named_smoker, ambiguous_answer, status_heading = range(LOCAL_ID, LOCAL_ID + 5)
    # The LOINC codes mean smoker and never smoker. SNOMED 77176002 means smoker, but here it is a
    # question (`code`) whose `answer` takes precedence.
    concepts = [
        *build_concept_rows({smoker: "LA20356-4", never: "LA18978-9"}, vocabulary="LOINC"),
        *build_concept_rows({named_smoker: "Cigarette smoker", ambiguous_answer: "Sometimes"}),
        *build_concept_rows({status_heading: "77176002"}, vocabulary="SNOMED"),
    ]
    cases = [
        ({"code": smoker}, "light"),
        ({"code": smoker, "value": 30}, "heavy"),
        ({"code": smoker, "value": 30, "unit": 9448}, "light"),  # the unit is years
        ({"code": SMOKING_STATUS, "answer": named_smoker, "value": 0}, "light"),
        ({"code": status_heading, "answer": never}, "never"),
        ({"code": HISTORY, "answer": named_smoker}, "ex"),
        ({"code": FAMILY_HISTORY, "answer": smoker}, "missing"),
        ({"code": SMOKING_STATUS, "answer": ambiguous_answer}, "missing"),
    ]
    rows = [row for row, _ in cases]
    result = extract_rows(
        tmp_path, "observation", rows, {"concept": concepts}, variables=["smoking5"]
    )
    assert get_column(result, "smoking5") == [expected for _, expected in cases]
    assert count_quality_rows(result, "Smoking status is in no codelist") == 1  # "Sometimes"
    assert count_quality_rows(result, "Amount smoked is not") == 1  # the value in years


def test_smoking_is_read_from_free_text(tmp_path):
    """A free-text answer (`text_meaning`) to a question about the patient's smoking sets its level.

    Each case is (observation row, expected level). `code` is the question, and `value` is
    cigarettes per day. A smoker with no amount is "light". `smoking5` has five levels.
    """
    smoker, ex_smoker, former, mother = range(LOCAL_ID, LOCAL_ID + 4)
    names = {smoker: "Smoker", ex_smoker: "Ex-smoker", former: "Former", mother: "Mother smokes"}
    cases = [
        ({"code": smoker, "text_meaning": "Never smoker"}, "never"),
        ({"code": smoker, "text_meaning": "Non-smoker"}, "never"),
        ({"code": smoker, "text_meaning": "Former"}, "ex"),
        ({"code": smoker, "text_meaning": "EX-SMOKER", "value": 20}, "ex"),
        ({"code": smoker, "answer": former}, "ex"),
        ({"code": smoker, "text_meaning": "Current", "value": 30}, "heavy"),
        ({"code": smoker, "text_meaning": "Yes"}, "light"),
        ({"code": smoker, "text_meaning": "Unknown"}, "missing"),
        ({"code": ex_smoker, "text_meaning": "Ex smoker"}, "ex"),
        ({"code": ex_smoker, "text_meaning": "Current"}, "ex"),  # a conflicting answer is ignored
        ({"code": ex_smoker, "text_meaning": "No", "value": 0}, "missing"),
        ({"code": SMOKING_STATUS, "text_meaning": "Never smoked tobacco"}, "never"),
        ({"code": SMOKING_STATUS, "text_meaning": "Current every day smoker"}, "light"),
        ({"code": mother, "text_meaning": "Current"}, "missing"),
        ({"code": DIAGNOSIS, "text_meaning": "Former"}, "missing"),
    ]
    rows = [row for row, _ in cases]
    extra_tables = {"concept": build_concept_rows(names)}
    result = extract_rows(tmp_path, "observation", rows, extra_tables, variables=["smoking5"])
    assert get_column(result, "smoking5") == [expected for _, expected in cases]
    assert count_quality_rows(result, "Smoking status is in no codelist") == 0


def test_free_text_is_counted_but_omitted_from_quality_report(tmp_path):
    """Free text (`text_meaning`) may identify someone, so data quality counts never quote it."""
    cases = [{"code": DIAGNOSIS, "text_meaning": "seen by Dr Quill"}] * 12
    result = extract_rows(tmp_path, "observation", cases, variables=[FLAG])
    reason = "Has no value, and its answer is not a yes: counted as a record"
    assert result.quality_counts["observation", reason] == 12
    assert "quill" not in str(result.quality_counts).lower()


def test_measured_zero_is_not_missing(tmp_path):
    """A test result of 0 is kept, even if its free text (`text_meaning`) could be read as "no"."""
    cases = [{"code": TEST, "value": 0, "text_meaning": text} for text in ("", "0", "None")]
    level = {"name": "level", "kind": "latest_value", "codelist": "test"}
    result = extract_rows(tmp_path, "observation", cases, variables=[level])
    assert get_column(result, "level") == [0, 0, 0]


def test_none_text_is_null_if_file_uses_it_for_empty_cells(tmp_path):
    """ "None" in the numeric column shows that it marks empty cells in this file.

    The free-text answer "None" therefore does not negate the diagnosis.
    """
    cases = [{"code": DIAGNOSIS, "value": "None", "text_meaning": "None"}]
    result = extract_rows(tmp_path, "observation", cases, variables=[FLAG])
    assert get_column(result, "flag") == [1]


def extract_races(directory, races, extra_tables=None):
    """Extract ethnicity for one man (gender 8507) per OMOP race id in `races`."""
    people = dict.fromkeys(range(len(races)), OmopPerson())
    persons = [
        {"patid": patid, "gender": 8507, "year": 1960, "race": race}
        for patid, race in zip(build_person_ids(people).values(), races, strict=True)
    ]
    extra_tables = {
        "person": persons,
        "concept": build_concept_rows({1: "Unused"}),  # a placeholder vocabulary
        **(extra_tables or {}),
    }
    return extract_omop_people(directory, people, extra_tables, variables=["ethnicity"])


def test_race_maps_to_most_specific_ethnicity_level(tmp_path):
    """Race is mapped to an ethnicity level by its OMOP id, its name or its nearest ancestor.

    "Mirpuri" descends from both Asian (8515) and the more specific Pakistani (38003589).
    """
    by_id = {1547457: "white", 1546077: "indian", 38003584: "other asian"}
    by_id |= {38003606: "black caribbean", 38003613: "other ethnic"}
    by_name = {
        "Bangladeshi British": "bangladeshi",
        "Asian or Asian British - Indian": "indian",
        "Asian or Asian British - Any other Asian background": "other asian",
        "Black, Black British, Black Welsh, Caribbean or African: African": "black african",
        "Black or Black British - Caribbean": "black caribbean",
        "Black or Black British - Any other Black background": "other ethnic",
        "White and Black Caribbean": "other ethnic",
        "White Scottish": "white",
        "American Indian tribe": "other ethnic",
        "South African": "missing",
        "Mirpuri": "pakistani",
    }
    names = dict(enumerate(by_name, LOCAL_ID))
    ancestors = [{"ancestor": concept, "descendant": max(names)} for concept in (8515, 38003589)]
    extra_tables = {"concept": build_concept_rows(names), "concept_ancestor": ancestors}
    result = extract_races(tmp_path, [*by_id, *names], extra_tables)
    assert get_column(result, "ethnicity") == [*by_id.values(), *by_name.values()]


def test_unrecognised_value_is_named_only_if_ten_patients_have_it(tmp_path):
    """The data quality table quotes an unknown code only if 10 or more patients have it.

    - Race 777 has 10 patients, so it is quoted.
    - Races 888 and 999 have 9 and 1, so they are pooled and not quoted.
    - Diagnosis status 777 has 29 rows but only one patient, so it is not quoted.
    """
    reason = "Stated ethnicity has no level of ethnicity: read as unknown"
    quality = extract_races(tmp_path, [777] * 10 + [888] * 9 + [999]).quality_counts
    assert {message: count for (_, message), count in quality.items() if reason in message} == {
        f"{reason} (value 777)": 10,
        reason: 9 + 1,
    }
    one_patient = [[{"code": OUTCOME, "date": day, "status": 777} for day in range(1, 30)]]
    result = extract_rows(tmp_path, "condition_occurrence", one_patient)
    reason = "Status is not recognised: read as a diagnosis"
    assert result.quality_counts["condition_occurrence", reason] == 29


def test_units_are_read_by_id_or_by_their_ucum_code(tmp_path):
    """Units are recognised by OMOP id or, for site-specific ids, by their standard (UCUM) text.

    9028 is mg/dL, 8713 is g/dL and 8753 is mmol/L. At 180 g/mol, the first five values equal 10
    mmol/L. The last unit, mg per day, is not a concentration.
    """
    units = {LOCAL_ID: "mg/dl{fasting}", LOCAL_ID + 1: "ug/mL", LOCAL_ID + 2: "mg/d"}
    values = {9028: 180, LOCAL_ID: 180, LOCAL_ID + 1: 1800, 8713: 0.18, 8753: 10, LOCAL_ID + 2: 180}
    cases = [{"code": TEST, "value": value, "unit": unit} for unit, value in values.items()]
    level = {"name": "level", "kind": "latest_value", "codelist": "test"}
    extra_tables = {"concept": build_concept_rows(units, "Unit", "UCUM")}
    converted = level | {"unit": "mmol/L", "molar_mass": 180}
    result = extract_rows(tmp_path, "measurement", cases, extra_tables, variables=[converted])
    assert get_column(result, "level") == [10] * 5 + ["missing"]
    # Two spellings of mg/dL are one unit, so they need no conversion.
    result = extract_rows(tmp_path, "measurement", cases[:2], extra_tables, variables=[level])
    assert get_column(result, "level") == [180, 180]


@pytest.mark.parametrize(
    ("valid_range", "expected", "undecided_count"),
    [
        ([0, 60], [0, 1, 0, 0, 0, 0], 2),
        ([60, 200], [0, 0, 0, 1, 0, 0], 2),
        ([59, 200], [1, 0, 0, 1, 1, 0], 3),
        ([60, 90], [0, 0, 0, 0, 0, 0], 3),
        ([0, 90], [1, 1, 1, 0, 0, 0], 3),
    ],
)
def test_result_given_as_bound_matches_only_range_that_contains_it(
    tmp_path, valid_range, expected, undecided_count
):
    """A censored test result sets a flag only if all its plausible values are in `valid_range`.

    Six people have the results =60, <60, <=60, >60, >=60 and 60 with an unrecognised operator.
    "<60" is taken to mean 30 to 60, and ">60" to mean at most 120. The range excludes its limits.
    `undecided_count` is the number of results that could be either inside or outside the range.
    """
    # OMOP's ids for the six operators, in that order.
    operators = [4172703, 4171756, 4171754, 4172704, 4171755, LOCAL_ID]
    cases = [{"code": TEST, "value": 60, "comparator": operator} for operator in operators]
    variables = [
        FLAG | {"codelist": "test", "valid_range": valid_range},
        {"name": "level", "kind": "latest_value", "codelist": "test"},
    ]
    result = extract_rows(tmp_path, "measurement", cases, variables=variables)
    assert get_column(result, "flag") == expected
    assert get_column(result, "level") == [60] + ["missing"] * 5  # only "=60" is an exact value
    reason = "Value of test given only as a bound, such as >60: dropped"
    assert result.quality_counts["variable flag", reason] == undecided_count
    assert result.quality_counts["variable level", reason] == 5


@pytest.mark.parametrize(
    ("value", "unit", "criterion", "expected"),
    [
        (14, 8554, {"valid_range": [47.5, 200], "unit": "mmol/mol"}, 1),  # HbA1c in %
        (90, None, {"valid_range": [59.5, 150]}, 1),
        (90, None, {"valid_range": [89.5, 150]}, 1),
        (60, None, {"valid_range": [59.5, 89.5]}, 0),
        (60, None, {"valid_range": [15, 60.5]}, 0),
        (60, None, {"valid_range": [89.5, 150]}, 0),
    ],
)
def test_lower_bound_value_satisfies_lower_threshold(tmp_path, value, unit, criterion, expected):
    """A test result reported as ">`value`" sets the flag (`expected` 1) if it is in `valid_range`.

    In a wide range, such as 59.5 to 150, the upper limit only rejects implausible values. So ">90"
    counts as inside it. In a narrow range, such as 59.5 to 89.5, the upper limit is a clinical
    threshold. The result ">60" may exceed that threshold, so it does not count.
    """
    row = {"code": TEST, "value": value, "unit": unit}
    cases = [row | {"comparator": operator} for operator in (4172704, 4171755)]  # >, >=
    variables = [FLAG | {"codelist": "test", **criterion}]
    flags = get_column(extract_rows(tmp_path, "measurement", cases, variables=variables), "flag")
    assert flags == [expected] * 2


DRUGS = build_concept_rows(
    {
        1: "amlodipine",
        2: "valsartan",
        3: "timolol",
        4: "prednisolone",
        5: "Prednisolone 5 MG Oral Tablet",
        6: "Timolol 0.5% eye drops",
        7: "Prednisolone 25 MG/ML Injectable Solution",
    },
    "Drug",
)


def extract_prescription_counts(directory, codelist, rows_by_person):
    """Extract each person's count of prescriptions in `codelist`, and of all prescriptions.

    Each item of `rows_by_person` is one person's row or rows of OMOP's drug table.
    """
    variables = [
        {"name": "codelist_count", "kind": "count", "codelist": codelist},
        # "Issues" are prescriptions. The lookback covers the rows' default date, day -1.
        {"name": "total_count", "kind": "activity", "of": "issues", "lookback_days": 9},
    ]
    return extract_rows(
        directory, "drug_exposure", rows_by_person, {"concept": DRUGS}, variables=variables
    )


def test_rows_of_one_prescription_are_counted_once(tmp_path):
    """A prescription is counted once, even if it has one row per ingredient or record type.

    `code` is a drug's ingredient, and `source_code` is its product (0 if unknown).
    """

    def list_rows(codes, **columns):
        return [{"id": number, "code": code, **columns} for number, code in enumerate(codes)]

    # One item per person. Codes 1 and 2 are antihypertensive ingredients.
    cases = [
        list_rows([1, 2], source_code=99),  # one product with two ingredients
        list_rows([1, 2], source_value="Exforge"),  # one product, identified by name
        # One drug, both prescribed (32838) and dispensed (32825).
        [{"id": 1, "code": 1, "type": 32838}, {"id": 2, "code": 1, "type": 32825}],
        list_rows([1, 2, 1, 2], source_code=99),  # a two-ingredient product, twice
        list_rows([1, 2], source_code=0),  # two drugs, with no product to link them
        list_rows([1, 1], source_code=99),  # one drug, twice
    ]
    result = extract_prescription_counts(tmp_path, "uom_antihypertensives", cases)
    assert get_column(result, "codelist_count") == [1, 1, 1, 2, 2, 2]
    assert get_column(result, "total_count") == [1, 1, 1, 2, 2, 2]


def test_systemic_codelist_excludes_local_routes(tmp_path):
    """Timolol (code 3) is an antihypertensive unless it is given in the eye.

    Each person has one prescription. Route 77 is unrecognised, and product 6 is eye drops.
    """
    cases = [{"code": 3, "stated_route": route} for route in (ORAL, INTRAVENOUS, None, 77, OCULAR)]
    result = extract_prescription_counts(
        tmp_path, "uom_antihypertensives", [*cases, {"code": 3, "source_code": 6}]
    )
    assert get_column(result, "codelist_count") == [1, 1, 1, 1, 0, 0]
    assert count_quality_rows(result, "Route is not recognised") == 1
    assert count_quality_rows(result, "Its route is not one") == 2


def test_oral_codelist_matches_ingredient_by_route(tmp_path):
    """Code 4 is prednisolone in no stated form, 5 is its tablet, and 7 is its injection.

    Each person has one prescription, which is counted if it is an oral corticosteroid.
    """
    # (code, route). Only the first three are known to be oral prednisolone.
    rows = [(4, ORAL), (5, None), (5, ORAL), (4, None), (4, INTRAVENOUS), (5, OCULAR), (7, ORAL)]
    cases = [{"code": code, "stated_route": route} for code, route in rows]
    result = extract_prescription_counts(tmp_path, "uom_oral_corticosteroids", cases)
    assert get_column(result, "codelist_count") == [1, 1, 1, 0, 0, 0, 0]
    assert count_quality_rows(result, "Has no route") == 1


def match_concept_set(directory, text):
    """Return 1 or 0 for whether a codelist matches concept 1 and its descendants 2 and 3.

    `text` is the content of the codelist ("concept set") file, as JSON or CSV.
    """
    (path := directory / ("set.json" if text[0] == "{" else "set.csv")).write_text(text)
    extra_tables = {
        "concept_ancestor": [{"ancestor": 1, "descendant": concept} for concept in (2, 3)]
    }
    cases = [{"code": concept} for concept in (1, 2, 3)]
    settings = {"variables": [FLAG], "files": {"diagnosis": path}}
    return get_column(
        extract_rows(directory, "observation", cases, extra_tables, **settings), "flag"
    )


def format_concept_set(*items):
    """Return a codelist in the ATLAS tool's JSON format, from (concept id, options) pairs."""
    return json.dumps(
        {"items": [{"concept": {"conceptId": concept}, **flags} for concept, flags in items]}
    )


@pytest.mark.parametrize(
    "text",
    [
        "concept_id,excluded,descendants,mapped\n1,FALSE,TRUE,FALSE\n2,TRUE,FALSE,FALSE",
        "conceptId,includeDescendants,isExcluded\n1,TRUE,FALSE\n2,FALSE,TRUE",
        "concept_id,is_excluded,include_descendants\n1,f,t\n2,t,f",
        # Concept 3 is excluded from set "a", but included by set "b".
        "codelist_name,concept_id,excluded,descendants\na,1,0,1\na,2,1,0\na,3,1,0\nb,3,0,0",
        # "MI" and "mi." are spellings of one set's name.
        "codelist_name,concept_id,excluded,descendants\nMI,1,0,1\nmi.,2,1,0\nmi.,3,0,0",
        format_concept_set((1, {"includeDescendants": True}), (2, {"isExcluded": True})),
        "concept_id,descendants,decision\n1,TRUE,include\n2,FALSE,exclude",
        "concept_id,descendants,reviewer\n1,TRUE,\n2,FALSE,Remove",
        format_concept_set((1, {"descendants": True, "action": "keep"}), (2, {"action": "drop"})),
        format_concept_set((1, {"descendants": True}), (2, {"excluded": True})),
    ],
)
def test_concept_set_exclusions_are_applied(tmp_path, text):
    """Each codelist `text` selects concept 1 and its descendant 3, but excludes descendant 2."""
    assert match_concept_set(tmp_path, text) == [1, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concept_id,to_exclude\n1,no\n2,yes", "toexclude selects"),
        ("concept_id,decision\n1,include\n2,exclude\n3,maybe", "decision selects"),
        ("concept_id,decision\n1,include\n2,exclude\n3,", "decision selects"),
        ("concept_id,decision\n1,yes\n2,no\n3,?", "decision selects"),
        ("concept_id,review\n1,include\n2,no", "review selects"),
        ("concept_id,review\n1,Keep\n2,", "review selects"),
        ("snomed_id,status\n49436004,accepted\n22298006,pending", "status selects"),
        ("concept_id,drop\n1,\n2,x", "drop selects"),
        ("concept_id,note\n1,\n2,Exclude: too vague", "note selects"),
        ("snomed_id,action\n49436004,keep\n22298006,drop", "action selects"),
        ("concept_id,exclude,decision\n1,0,exclude", "exclude disagree"),
        ("concept_id,include\n1,1\n2,0", "include selects"),
        ("snomed_id,descendants\n49436004,true", "descendants selects"),
        (format_concept_set((1, {"withChildren": True})), "withchildren selects"),
        ("concept_id,exclude,isExcluded\n1,0,1", "exclude disagree"),
        ("concept_id,exclude\n1,maybe", "'maybe'.*true.*false"),
        ("name,concept_name,concept_id,exclude\na,a,1,0\nb,b,2,1", "only excluded"),
    ],
)
def test_unsupported_selection_column_raises_input_error(tmp_path, text, message):
    """A codelist column that seems to include, exclude or add codes must not be silently ignored.

    Each `text` is a codelist file whose selection of codes is unsupported or contradictory. The
    error names the column, as in "the column decision selects or expands codes".
    """
    with pytest.raises(InputError, match=message):
        match_concept_set(tmp_path, text)


HBA1C_IN_MIXED_UNITS = [
    {"code": TEST, "value": 53, "unit": 44777620},  # mmol/mol
    {"code": TEST, "value": 7, "unit": 8632},  # %, equal to 53 mmol/mol
    {"code": TEST, "value": 40, "unit": 9579},  # mmol/mol
]
HIGH_HBA1C = {"label": "High", "codelist": "test", "valid_range": [47.5, 200]}


def test_criterion_with_unit_converts_mixed_units(tmp_path):
    """HbA1c of 53 mmol/mol and of 7% both exceed 47.5 mmol/mol; the third person's 40 does not."""
    criterion = HIGH_HBA1C | {"unit": "mmol/mol"}
    result = extract_rows(tmp_path, "measurement", HBA1C_IN_MIXED_UNITS, include=[criterion])
    assert len(result.tables["patients"]) == 2


@pytest.mark.parametrize("config_key", ["include", "exclude"])
def test_criterion_without_unit_rejects_mixed_units(tmp_path, config_key):
    """A threshold with no unit cannot be applied to HbA1c recorded in both % and mmol/mol."""
    with pytest.raises(InputError, match=r'criterion "High" mixes .*test'):
        extract_rows(tmp_path, "measurement", HBA1C_IN_MIXED_UNITS, **{config_key: [HIGH_HBA1C]})


@pytest.mark.parametrize(("conditions", "expected"), [([], 1), ([(OUTCOME, 5)], 0)])
def test_export_without_conditions_is_flagged_in_quality_report(tmp_path, conditions, expected):
    """The data quality table has a warning only if the data contain no diagnosis at all."""
    result = extract_omop_people(tmp_path, {"a": OmopPerson(conditions)})
    assert count_quality_rows(result, "No condition is recorded") == expected


def test_export_without_deaths_is_flagged_in_quality_report(tmp_path):
    result = extract_omop_people(tmp_path, {"a": OmopPerson()})
    assert count_quality_rows(result, "No death is recorded") == 1


def test_death_after_last_observation_period_is_counted(tmp_path):
    """Observation ends in 2015, so a death in 2016 is reported in the data quality table."""
    unknown_cause = 0
    result = extract_omop_people(tmp_path, {"a": OmopPerson(death=("2016-01-01", unknown_cause))})
    assert count_quality_rows(result, "No death is recorded") == 0
    assert count_quality_rows(result, "After the last period") == 1
