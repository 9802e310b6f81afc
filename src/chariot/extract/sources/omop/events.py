"""Decide which rows of OMOP clinical tables count as events, from columns such as the answer."""

from chariot.extract.database import Database, RowCounts, build_in_clause
from chariot.extract.rejected_values import iter_measurement_usages
from chariot.extract.sources.base import OPERATOR_TYPE, SETTING_TYPE, CodeColumn, RecordTable
from chariot.extract.sources.omop import concept_classification as attributes
from chariot.extract.sources.omop.cell_parsing import SMOKING_STATUSES, UNRECOGNISED
from chariot.extract.sources.omop.concept_classification import ConceptClassifier
from chariot.extract.sources.omop.layout import PERSON_LEVEL_TABLES
from chariot.study.extraction import ExtractionConfig
from chariot.study.variables import SmokingVariable

CLINICAL_TABLES = ("condition_occurrence", "measurement", "observation", "procedure_occurrence")
ACTIVITY_BY_TABLE = {
    **dict.fromkeys(CLINICAL_TABLES, "observation_days"),
    "drug_exposure": "issues",
}

DROP_REASONS = {
    "secondary": "A secondary diagnosis in hospital: dropped",
    "contributory": "A contributory cause of death: dropped",
    "unconfirmed": "Preliminary or suspected: dropped",
    "negated": "Absent, not done or a relative's: dropped",
    "denied": "Answered no: not a record of its own concept",
    "unanswered": "Answered unknown: not a record of its own concept",
}
# Synthetic codes for smoking status answers, lower than any code in `concept_pairs`.
STATUS_CODES = {status: index - 2**62 for index, status in enumerate(SMOKING_STATUSES)}

# The derived columns of every table, with the SQL default used if a table lacks their inputs.
DERIVED_COLUMN_DEFAULTS = {
    "setting": "'primary_care'",
    "drop_reason": "NULL::TEXT",
    "is_history": "false",
    "question": "NULL::TEXT",
    "operator": "NULL",
    "route": "NULL::TEXT",
    "provenance": "0",
    "pair": "NULL::BIGINT",
    "status_code": "NULL::BIGINT",
    "is_zero": "false",
}
OPTIONAL_COLUMNS = {
    "value": "DOUBLE",
    **dict.fromkeys(["unit", "answer", "source_value"], "BIGINT"),
}
ATTRIBUTE_COLUMNS = (
    *("source_code", "source_value", "answer", "pair", "question"),
    *("drop_reason", "is_history", "route", "provenance", "status_code", "is_zero"),
)

# A source record has one row per standard concept that it maps to, such as each ingredient of a
# combination tablet. A prescription and its same-day dispensing also count as one issue.
SOURCE_RECORD_COLUMNS = """patid, date, setting, value,
    CASE WHEN source_code != 0 THEN hash(source_code)
    WHEN source_value IS NOT NULL THEN hash(0, source_value) ELSE hash(0, 0, code) END"""
RECORD_KEY_SQL = f"""hash({SOURCE_RECORD_COLUMNS},
    dense_rank() OVER (
        PARTITION BY {SOURCE_RECORD_COLUMNS}, code, answer, provenance ORDER BY id
    ))"""

ROUTE_MATCH_SQL = """CASE route_rule WHEN 'systemic' THEN route IS DISTINCT FROM 'local'
    WHEN 'oral' THEN coalesce(route = 'oral', true)
    WHEN 'stated_oral' THEN coalesce(route = 'oral', false) ELSE true END"""


class ClinicalEvents:
    """Build the SQL that interprets OMOP clinical tables.

    Requires the tables `concept_codes`, `concept_pairs` and `concept_relationship`.
    """

    def __init__(
        self, config: ExtractionConfig, classifier: ConceptClassifier, codelist_ids: dict[str, int]
    ) -> None:
        """Build the SQL conditions that the matching of records and the quality checks share."""
        self.config = config
        self.classifier = classifier

        def build_codelist_test(*variable_kinds: str) -> str:
            """Return SQL for whether a row's codelist is used by a variable of one of the kinds."""
            variables = [v for v in config.all_variables if v.kind in variable_kinds]
            names = [name for v in variables for group in v.codelist_groups for name in group]
            return build_in_clause("codelist_id", [codelist_ids[name] for name in names])

        self.is_smoking = build_codelist_test("smoking")
        self.is_smoking_or_ethnicity = build_codelist_test("smoking", "ethnicity")
        # Whether the study uses the numeric values of a row's codelist.
        measured_names = {usage.measurement.codelist for usage in iter_measurement_usages(config)}
        self.is_numeric_codelist = build_in_clause(
            "codelist_id", [codelist_ids[name] for name in codelist_ids if name in measured_names]
        )
        # Whether a value is exact, with a unit of cigarettes per day or none.
        unit = classifier.build_case(attributes.AMOUNT_UNIT, "unit")
        self.is_cigarette_amount = (
            f"operator IS NULL AND (coalesce(unit, 0) = 0 OR {unit} IS NOT NULL)"
        )
        self._status_sql = classifier.build_case(attributes.STATUS, "status")
        self._type_sql = classifier.build_case(attributes.CONDITION_TYPE, "type")
        self.is_secondary_diagnosis = (
            f"({self._status_sql} LIKE '%secondary' OR {self._type_sql} LIKE '%secondary')"
        )

    def create_record_views(self, database: Database, counts: RowCounts) -> None:
        """Create a view `interpreted_<table>` of each clinical table, and count its dropped rows.

        A view adds derived columns, such as the care setting (from `visit_settings`, also created
        here) and the reason, if any, why a row does not count as an event.
        """
        database.execute(f"""CREATE OR REPLACE TABLE visit_settings AS
            SELECT patid, visit, min(kind) AS visit_kind,
                min({self.classifier.build_case(attributes.VISIT, "kind")}) AS visit_setting
            FROM visit_occurrence GROUP BY patid, visit""")
        for table in (*ACTIVITY_BY_TABLE, "death"):
            database.execute(
                f"CREATE OR REPLACE VIEW interpreted_{table} AS {self._build_rows_query(table)}"
            )
            query = f"""SELECT drop_reason, count(*) FROM interpreted_{table}
                WHERE drop_reason IS NOT NULL GROUP BY ALL"""
            for reason, row_count in database.execute(query).fetchall():
                counts[table, DROP_REASONS[reason]] += row_count

    def _build_rows_query(self, table: str) -> str:
        """Return SQL for the rows of an OMOP `table`, plus derived columns common to all tables.

        These include the care setting, the reason to drop a row, and whether it is a past event.
        A column that cannot be derived from `table` gets a default value.
        """
        fields = PERSON_LEVEL_TABLES[table]
        from_clause = self._build_answered_rows_query(table) if "answer" in fields else table
        derived_columns = DERIVED_COLUMN_DEFAULTS | {
            name: f"NULL::{sql_type}"
            for name, sql_type in OPTIONAL_COLUMNS.items()
            if name not in fields
        }
        if "visit" in fields:
            from_clause += " LEFT JOIN visit_settings USING (patid, visit)"
            derived_columns["setting"] = "coalesce(visit_setting, 'primary_care')"
        if "answer" in fields:
            # OMOP splits some concepts into a question and an answer, such as "family history" and
            # "stroke". `concept_pairs` identifies them in rows that lack the original concept.
            from_clause += """ LEFT JOIN concept_pairs
                ON (code, answer) = (pair_question, pair_answer)
                AND coalesce(source_code, 0) = 0"""
        if table == "death":  # a patient may have several death dates, so use the earliest
            from_clause = "(SELECT *, 0 AS id FROM deaths WHERE is_earliest)"
        derived_columns |= self._build_derived_columns(table)
        derived_columns["setting"] = f"({derived_columns['setting']})::{SETTING_TYPE}"
        derived_columns["operator"] = f"({derived_columns['operator']})::{OPERATOR_TYPE}"
        columns = ", ".join(f"{sql} AS {name}" for name, sql in derived_columns.items())
        return f"SELECT *, {columns} FROM {from_clause}"

    def _build_answered_rows_query(self, table: str) -> str:
        """Return SQL that interprets the answers in the observation or measurement table.

        A row's `code` is its standard concept, and `source_code` is the concept first recorded.
        The query adds two columns:

        - `answer_meaning`: a class such as "affirmed" or "negated". It comes from the coded
          `answer` or else from `text_meaning`, the class of the free-text answer.
        - `relative_code`: the disease in a family history row. It is moved out of `source_code`,
          so that it is not counted as the patient's own.
        """
        build_case = self.classifier.build_case  # SQL that maps concept ids to their meanings
        text_meaning = "NULL"
        is_family_history = "false"
        if table == "observation":
            # Ignore the text "0" beside a numeric value, and "0" or "unknown" beside a coded
            # answer: it is only a copy of the value or a placeholder.
            text_meaning = """if(text_meaning = 'zero' AND value IS NOT NULL
                OR text_meaning IN ('zero', 'unknown') AND answer != 0, NULL, text_meaning)"""
            # 'other_subject' marks a concept about someone else, such as "family history". Keep a
            # `source_code` that is itself such a concept, or maps to one: a codelist may list it.
            is_family_history = f"""{build_case(attributes.QUESTION, "code")} = 'other_subject'
                AND source_code IN (SELECT code FROM concept_codes)
                AND {build_case(attributes.SOURCE_QUESTION, "source_code")}
                    IS DISTINCT FROM 'other_subject'
                AND NOT EXISTS (FROM concept_relationship
                    WHERE source = source_code AND target = code AND relation = 'Maps to')"""
        # The row's concept may itself state a smoking status, such as "Never smoked". The answer
        # "Never" then affirms it. The answer "Current" conflicts with it, so is unrecognised.
        stated_meaning = build_case(attributes.STATEMENT, "code")
        meaning = f"coalesce({build_case(attributes.ANSWER, 'answer')}, {text_meaning})"
        return f"""(SELECT * REPLACE (if(relative_code IS NULL, source_code, NULL) AS source_code)
            FROM (SELECT *, if({is_family_history}, source_code, NULL) AS relative_code,
                CASE WHEN {meaning} = {stated_meaning} THEN 'affirmed'
                    WHEN {meaning} = 'current' AND {stated_meaning} IS NOT NULL
                        THEN '{UNRECOGNISED}'
                    ELSE {meaning} END AS answer_meaning
                FROM {table}))"""

    def _build_derived_columns(self, table: str) -> dict[str, str]:
        """Return SQL expressions, by column name, that interpret the rows of the OMOP `table`.

        - `drop_reason`: why the row is not an event, such as the answer "no".
        - `is_history`: whether it records a past event of unknown date.
        - `is_zero`: whether its value is 0, with no unit or answer.
        - `status_code`: a code for the smoking status that its answer states.
        - `pair`: a code for its question and answer together.
        - `provenance`: a drug record's type, such as prescribed or dispensed.
        - `question`: what an answered row asks about, such as smoking or personal history.
        - `operator`: the ">" in a test result such as ">60".
        - `route`: a drug's route of administration.
        - `setting`: primary care, hospital or death record.

        `answer_meaning` is an input column that classifies the answer, as "negated" for "No".
        """
        build_case = self.classifier.build_case  # SQL that maps concept ids to their meanings
        columns = dict[str, str]()
        if "answer" in PERSON_LEVEL_TABLES[table]:
            cases = (f"WHEN '{status}' THEN {code}" for status, code in STATUS_CODES.items())
            columns |= {
                "question": build_case(attributes.QUESTION, "code"),
                "pair": "pair_code",
                "status_code": f"CASE answer_meaning {' '.join(cases)} END",
            }
        if "qualifier" in PERSON_LEVEL_TABLES[table]:
            # A qualifier that means "history" marks a past event. Any other meaning drops the row.
            qualifier = build_case(attributes.QUALIFIER, "qualifier")
            columns["drop_reason"] = f"nullif({qualifier}, 'history')"
            columns["is_history"] = f"({qualifier} = 'history') IS TRUE"
        match table:
            case "condition_occurrence":
                columns |= self._build_diagnosis_columns()
            case "observation":
                reason = """CASE WHEN answer_meaning IN ('negated', 'zero', 'never') THEN 'denied'
                    WHEN answer_meaning = 'unknown' THEN 'unanswered' END"""
                columns["drop_reason"] = f"coalesce({columns['drop_reason']}, {reason})"
                columns["is_history"] += " OR (answer_meaning = 'former' AND value IS NULL) IS TRUE"
                columns["is_zero"] = """(value = 0 AND coalesce(unit, 0) = 0
                    AND coalesce(answer, 0) = 0 AND coalesce(answer_meaning, '') != 'affirmed'
                    ) IS TRUE"""
            case "measurement":
                columns["operator"] = build_operator_sql(self.classifier)
            case "drug_exposure":
                # A route implied by the product, such as eye drops, overrides the stated route.
                product_routes = (
                    build_case(attributes.PRODUCT, column) for column in ("code", "source_code")
                )
                stated_route = build_case(attributes.ROUTE, "stated_route")
                columns["route"] = f"coalesce({', '.join(product_routes)}, {stated_route})"
                columns["provenance"] = "type"
            case "death":
                columns["setting"] = "'death_record'"
        return columns

    def _build_diagnosis_columns(self) -> dict[str, str]:
        """Return SQL expressions, by column name, that interpret a diagnosis record.

        - `setting`: primary care, hospital or death record.
        - `drop_reason`: set for an unconfirmed or negated diagnosis. If the study uses only primary
          diagnoses, also set for a secondary hospital diagnosis or a contributory cause of death.
        - `is_history`: whether it is a past event of unknown date.
        """
        status_sql = self._status_sql
        is_inpatient = f"({status_sql} LIKE 'inpatient%' OR {self._type_sql} LIKE 'inpatient%')"
        setting = f"""CASE WHEN {status_sql} IN ('death', 'contributory') THEN 'death_record'
            WHEN visit_setting IS NOT NULL THEN visit_setting
            WHEN {is_inpatient} THEN 'hospital' ELSE 'primary_care' END"""
        reason = f"CASE WHEN {status_sql} IN ('unconfirmed', 'negated') THEN {status_sql}"
        if self.config.hospital_diagnoses == "primary":
            reason += f""" WHEN {status_sql} = 'contributory' THEN 'contributory'
                WHEN {status_sql} IN ('history', 'death') THEN NULL
                WHEN (visit_setting = 'hospital' OR {is_inpatient})
                    AND {self.is_secondary_diagnosis} THEN 'secondary'"""
        return {
            "setting": setting,
            "drop_reason": f"{reason} END",
            "is_history": f"({status_sql} = 'history') IS TRUE",
        }

    def list_record_tables(self) -> list[RecordTable]:
        """Return the SQL that reads each clinical table and the death table.

        Only rows from the care settings in `record_sources`, such as primary care, are read.
        """
        setting_filter = build_in_clause("setting", self.config.record_sources)
        return [
            RecordTable(
                name=table,
                rows_query=f"FROM interpreted_{table} WHERE {setting_filter}",
                codes_query="FROM concept_codes",
                activity_view=ACTIVITY_BY_TABLE.get(table),  # the view that counts health care use
                code_columns=self._list_code_columns(table),
                extra_columns=ATTRIBUTE_COLUMNS,
                record_key_sql=RECORD_KEY_SQL,
            )
            for table in (*ACTIVITY_BY_TABLE, "death")
        ]

    def _list_code_columns(self, table: str) -> tuple[CodeColumn, ...]:
        """Return the columns of `table` to match against codelists, in order of preference.

        Every table has:

        - `code`: the standard concept.
        - `source_code`: the concept as originally recorded.

        In some tables that concept can be a question. Those tables also have:

        - `pair`: the question and answer together.
        - `answer`: the answer alone.
        - `status_code`: the smoking status that the answer states.

        Each `CodeColumn` has SQL for whether a match counts (`condition`), whether it is a past
        event of unknown date (`is_history`), and its numeric `value`.
        """
        # `ROUTE_MATCH_SQL` tests that a drug's route of administration suits the codelist.
        is_valid = f"drop_reason IS NULL AND {ROUTE_MATCH_SQL}"
        if "answer" not in PERSON_LEVEL_TABLES[table]:
            return tuple(
                CodeColumn(name, condition=is_valid, is_history="is_history")
                for name in ("code", "source_code")
            )
        is_history = "(is_history OR question = 'history') IS TRUE"
        smoking_codes = f"(SELECT code FROM concept_codes WHERE {self.is_smoking})"
        is_answer_in_smoking_codes = f"coalesce(answer, 0) IN {smoking_codes}"
        # For a smoking question, the answer takes precedence over the question's own code if the
        # answer is in a smoking codelist, or means never or former smoker.
        is_overridden = (
            f"{is_answer_in_smoking_codes} OR (status_code != {STATUS_CODES['current']}) IS TRUE"
        )
        # A value of 0 means "no", except in a measurement codelist, where it is a real result.
        code_condition = f"""CASE WHEN {self.is_smoking} THEN {is_valid} AND NOT ({is_overridden})
            WHEN {self.is_numeric_codelist}
                THEN {is_valid} OR drop_reason = 'denied' AND value = 0
            ELSE {is_valid} AND NOT is_zero END"""
        # An answer such as "Never" is usable even if it negates its question. An answer about
        # someone else ('other_subject'), such as a relative, is not usable.
        is_usable_answer = """coalesce(drop_reason, 'denied') IN ('denied', 'unanswered')
            AND question IS DISTINCT FROM 'other_subject'"""
        # An answer such as "stroke" is matched only if the question is the patient's own history.
        # Smoking and ethnicity codelists match any usable answer.
        answer_condition = f"""{ROUTE_MATCH_SQL} AND (drop_reason IS NULL AND question = 'history'
            OR {is_usable_answer} AND {self.is_smoking_or_ethnicity})"""
        # `status_code` is the fallback for a smoking question whose answer is in no codelist.
        status_condition = f"""{is_usable_answer} AND NOT {is_answer_in_smoking_codes}
            AND (question = 'smoking'
            OR valid_rows.code IN {smoking_codes} OR source_code IN {smoking_codes})"""
        # In a smoking record, keep the value only if it is a number of cigarettes per day.
        value_sql = f"if({self.is_smoking} AND NOT ({self.is_cigarette_amount}), NULL, value)"
        return (
            CodeColumn("code", code_condition, is_history="is_history", value=value_sql),
            CodeColumn("source_code", code_condition, is_history=is_history, value=value_sql),
            CodeColumn("pair", is_valid, is_history=is_history, value="NULL"),
            CodeColumn("answer", answer_condition, is_history=is_history, value="NULL"),
            CodeColumn("status_code", status_condition, is_history="false", value="NULL"),
        )


def store_status_codes(
    database: Database, config: ExtractionConfig, codelist_ids: dict[str, int]
) -> None:
    """Add artificial codes for never, former and current smoker to the smoking codelists.

    An answer such as "Ex-smoker" is given one of these `STATUS_CODES`. It then matches a smoking
    codelist even if its own concept is not listed there.
    """
    codes = {
        (code, codelist_ids[name])
        for variable in config.all_variables
        if isinstance(variable, SmokingVariable)
        # The codelists are never, ex-, light, moderate and heavy smoker. `zip` uses the first
        # three, so a current smoker is classed as light.
        for code, name in zip(STATUS_CODES.values(), variable.codelists, strict=False)
    }
    for row in sorted(codes):
        # The columns are code, codelist id, index in the codelist (-1: unlisted) and drug route.
        database.execute("INSERT INTO concept_codes VALUES (?, ?, -1, NULL)", row)


def build_operator_sql(classifier: ConceptClassifier) -> str:
    """Return SQL for a test result's comparison operator, such as the ">" in ">60".

    It is NULL if the value is exact, and '?' if the operator's concept is unrecognised.
    """
    operator = classifier.build_case(attributes.OPERATOR, "comparator")
    return f"CASE WHEN comparator != 0 THEN nullif(coalesce({operator}, '?'), '=') END"
