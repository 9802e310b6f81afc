"""Count the OMOP rows that are ambiguous or unrecognised and receive a default interpretation."""

from collections.abc import Iterator

from chariot.extract.database import Database
from chariot.extract.sources.omop import concept_classification as attributes
from chariot.extract.sources.omop.events import ACTIVITY_BY_TABLE, ClinicalEvents
from chariot.extract.sources.omop.layout import PERSON_LEVEL_TABLES
from chariot.extract.value_counts import QualityIssue, ValueCounts

# A reason, the SQL condition for its rows, and the column whose most frequent values are reported.
QualityCheck = tuple[str, str, str | None]
VISIT_FIELDS = {"visit_kind": PERSON_LEVEL_TABLES["visit_occurrence"]["kind"]}


def count_quality_issues(
    database: Database, events: ClinicalEvents, issue_counts: ValueCounts[QualityIssue]
) -> None:
    """Add to `issue_counts` the rows with an ambiguous sex, diagnosis status, route or answer.

    Clinical rows are counted only if relevant to a codelist, since no others affect the cohort.
    Each `QualityIssue` is (table, report text, column whose commonest values are reported).
    """
    # SQL that maps a gender concept id to a sex, or to NULL if the id is not recognised.
    sex_sql = events.classifier.build_case(attributes.GENDER, "gender")
    issue_counts.add_query(
        database,
        QualityIssue("person", "Sex is not recognised: not in the cohort", "gender_concept_id"),
        f"SELECT patid, gender AS value FROM unique_person WHERE gender != 0 AND {sex_sql} IS NULL",
    )
    # `relative_code` is the disease in a family history row.
    issue_counts.add_query(
        database,
        QualityIssue("observation", "The source concept is a relative's: not counted", ""),
        "SELECT patid, NULL AS value FROM interpreted_observation WHERE relative_code IS NOT NULL",
    )
    for table in ACTIVITY_BY_TABLE:  # the names of the clinical tables
        # The condition "true" matches a code from any codelist. `concept_codes` has all such codes.
        database.execute(f"""CREATE OR REPLACE TABLE relevant_rows AS
            SELECT *, {_build_codelist_predicate("true")} AS is_in_codelist
            FROM interpreted_{table}
            WHERE drop_reason IS NULL AND (is_in_codelist OR question = 'smoking'
                OR answer IN (SELECT code FROM concept_codes))""")
        for reason, condition, column in _iter_checks(table, events):
            # The report shows the column under its original OMOP field name.
            field = (PERSON_LEVEL_TABLES[table] | VISIT_FIELDS).get(column or "")
            issue_counts.add_query(
                database,
                QualityIssue(table, reason, field.name if field else ""),
                f"SELECT patid, {column or 'NULL'} AS value FROM relevant_rows WHERE {condition}",
            )


def _build_codelist_predicate(condition: str, columns: str = "code source_code pair") -> str:
    """Return SQL for whether any of the space-separated `columns` has a code from a codelist.

    `condition` is SQL that selects the codelists. The default columns are a record's standard
    concept, its source concept, and `pair`. That is one code for a record that has both a question,
    such as smoking status, and an answer, such as ex-smoker.
    """
    codes = f"(SELECT code FROM concept_codes WHERE {condition})"
    return f"({' OR '.join(f'{column} IN {codes}' for column in columns.split())}) IS TRUE"


def _iter_checks(table: str, events: ClinicalEvents) -> Iterator[QualityCheck]:
    """Yield the data quality checks that apply to the columns of the OMOP `table`.

    Each check has the report text, an SQL condition for the affected rows, and optionally a column
    whose commonest values are reported. In OMOP, concept id 0 means that no concept was recorded.
    """
    fields = PERSON_LEVEL_TABLES[table]
    for column, label, attribute, action in [
        ("status", "Status", attributes.STATUS, "read as a diagnosis"),
        ("qualifier", "Qualifier", attributes.QUALIFIER, "ignored"),
        ("comparator", "Operator", attributes.OPERATOR, "the value is not used"),
        ("stated_route", "Route", attributes.ROUTE, "the product's name decides"),
    ]:
        if column in fields:
            # SQL that maps a concept id to its meaning, or to NULL if the id is not recognised.
            meaning = events.classifier.build_case(attribute, column)
            condition = f"is_in_codelist AND {column} != 0 AND {meaning} IS NULL"
            yield f"{label} is not recognised: {action}", condition, column
    if "visit" in fields:
        # The care setting comes from the row's visit, and defaults to primary care if unknown.
        is_default = "is_in_codelist AND visit_setting IS NULL AND setting = 'primary_care'"
        yield (
            "Kind of visit is not recognised: read as primary care",
            f"{is_default} AND visit_kind IS NOT NULL",
            "visit_kind",
        )
        yield (
            "Its visit is absent or has no kind: read as primary care",
            f"{is_default} AND visit != 0 AND visit_kind IS NULL",
            None,
        )
    if "status" in fields and events.config.hospital_diagnoses == "primary":
        yield (
            "A secondary diagnosis with no known setting: read as primary care",
            f"""is_in_codelist AND visit_setting IS NULL AND setting = 'primary_care'
            AND {events.is_secondary_diagnosis}""",
            None,
        )
    yield (
        "A past event: counted as history, and never as an outcome",
        "is_history OR question = 'history'",
        None,
    )
    if "answer" in fields:
        yield from _iter_answer_checks(events)
    if table == "drug_exposure":
        yield from _iter_drug_checks(events.config.episode_days)


def _iter_answer_checks(events: ClinicalEvents) -> Iterator[QualityCheck]:
    """Yield the data quality checks for rows that record a question and its answer.

    Each check has the report text, an SQL condition for the affected rows, and optionally a column
    whose commonest values are reported. The SQL uses these columns:

    - `code` and `answer`: the concept ids of the question and the answer. 0 means no concept.
    - `question`: the topic, which is 'smoking', the patient's own 'history', or 'other_subject'
      (such as family history).
    - `answer_meaning`: the class of the answer, such as 'affirmed' for "Yes".
    - `pair`: not NULL if the question and answer together are in a codelist.
    - `status_code`: not NULL if the answer is a smoking status.
    """
    # Each of these is an SQL condition. Only smoking and ethnicity codes are matched as answers.
    is_smoking = events.is_smoking
    is_answer_matched = _build_codelist_predicate(events.is_smoking_or_ethnicity, "answer")
    is_smoking_or_numeric = f"({is_smoking} OR {events.is_numeric_codelist})"
    # Report concept ids only. Free text may identify a patient, so it is never stored.
    yield (
        "Has no value, and its answer is not a yes: counted as a record",
        f"""is_in_codelist AND value IS NULL AND (answer != 0 OR answer_meaning IS NOT NULL)
        AND pair IS NULL AND NOT {is_answer_matched} AND NOT is_history
        AND NOT (status_code IS NOT NULL AND {_build_codelist_predicate(is_smoking)})
        AND question IS DISTINCT FROM 'history' AND answer_meaning IS DISTINCT FROM 'affirmed'""",
        "answer",
    )
    yield (
        "Its value is 0, with no unit: read as no",
        f"is_zero AND {_build_codelist_predicate(f'NOT {is_smoking_or_numeric}')}",
        None,
    )
    yield (
        "The answer is in a codelist, but the question is not the person's history: not counted",
        f"""NOT is_in_codelist
        AND (question = 'other_subject' OR question IS NULL AND NOT {is_answer_matched})""",
        "code",
    )
    # `is_smoking` is the SQL literal "false" if the study has no smoking variable.
    if is_smoking != "false":
        is_unmatched = f"""question = 'smoking' AND NOT is_in_codelist AND NOT {is_answer_matched}
            AND status_code IS NULL"""
        reason = "Smoking status is in no codelist: not counted"
        # Report the answer's concept id if there is one, and otherwise the question's.
        yield reason, f"{is_unmatched} AND answer != 0", "answer"
        yield reason, f"{is_unmatched} AND coalesce(answer, 0) = 0", "code"
        yield (
            "Amount smoked is not an exact number a day: read as unknown",
            f"""value IS NOT NULL AND {_build_codelist_predicate(is_smoking)}
            AND NOT ({events.is_cigarette_amount})""",
            "unit",
        )


def _iter_drug_checks(episode_days: int) -> Iterator[QualityCheck]:
    """Yield the data quality checks for drug routes and supply durations.

    Each check has the report text, an SQL condition for the affected rows, and optionally a column
    whose commonest values are reported. One prescription is assumed to cover `episode_days` days.
    """

    def build_rule_test(rule: str) -> str:
        """Return SQL for whether the drug is in a codelist that restricts its route by `rule`."""
        return _build_codelist_predicate(f"route_rule = '{rule}'")

    # A codelist can have one of three rules for the route of administration:
    # - "systemic" rejects local routes, such as eye drops;
    # - "oral" rejects every non-oral route, but accepts a missing route;
    # - "stated_oral" rejects every non-oral route, and a missing route.
    yield (
        "Its route is not one that the codelist takes: not counted",
        f"""route = 'local' AND {build_rule_test("systemic")}
        OR route != 'oral' AND ({build_rule_test("oral")} OR {build_rule_test("stated_oral")})""",
        "stated_route",
    )
    yield (
        "Has no route, and the codelist takes oral products: not counted",
        f"route IS NULL AND {build_rule_test('stated_oral')} AND NOT {build_rule_test('oral')}",
        "code",
    )
    yield (
        "Supply is longer than episode_days: only its start is used",
        f"greatest(stop - date, days_supply * (1 + coalesce(refills, 0))) > {episode_days}",
        None,
    )
