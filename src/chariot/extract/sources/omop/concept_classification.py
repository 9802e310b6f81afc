"""Classify the OMOP concepts that qualify a record, such as its status, route or visit type.

A concept is classified by its id, then by its ancestors, then by its name in the export's
vocabulary. The built-in ids support exports whose vocabulary is absent or partial.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

from chariot.extract.codelists.definitions import LOCAL_ROUTE_PATTERN, ORAL_PATTERN
from chariot.extract.database import build_in_clause, to_sql_literal
from chariot.extract.sources.omop.cell_parsing import ANSWER_PATTERNS, classify_answer
from chariot.extract.sources.omop.vocabulary import OmopVocabulary


@dataclass(frozen=True)
class ConceptRule:
    """Assigns `meaning` to concepts by id or by name pattern."""

    meaning: str
    concept_ids: Collection[int] = ()
    name_pattern: str | None = None  # searched for in the lower-case name


@dataclass(frozen=True, eq=False)
class ConceptAttribute:
    """The rules that classify the concepts in a set of columns."""

    columns: tuple[str, ...]  # each as table.column
    rules: tuple[ConceptRule, ...]  # the first that applies wins
    uses_ancestors: bool = False
    classify_name: Callable[[str], str] | None = None  # replaces the rules' patterns


FAMILY_PATTERN = r"\b(family|relative|mother|father|maternal|paternal|parent|sibling|household)\b"
UNCONFIRMED_PATTERN = (
    r"preliminary|provisional|suspected|possible|probable|differential|rule[d -]*out|refuted"
    r"|to be diagnosed|unconfirmed|entered.in.error"
)
NEGATIVE_PATTERN = (
    r"^(no|none|never|negative|absent|known absent|false|denied|not (present|detected))$"
)
HISTORY_IDS = (1340204, 4214956, 4188893)
FAMILY_HISTORY_IDS = (4167217, 4210989, 4051104)
# The first two of each series are "primary" and "1st position".
INPATIENT_DETAIL_IDS = range(38000183, 38000199)
INPATIENT_HEADER_IDS = range(38000199, 38000215)
SECONDARY_POSITION_PATTERN = r"secondary|\b([2-9]|[1-9]\d)(st|nd|rd|th) position"
INPATIENT_PATTERN = r"\b(admi(ssion|tting)|discharge|inpatient)"
INPATIENT_SECONDARY_PATTERN = rf"^(?=.*({SECONDARY_POSITION_PATTERN})).*{INPATIENT_PATTERN}"

GENDER = ConceptAttribute(
    ("person.gender",),
    (ConceptRule("male", [8507], "^male$"), ConceptRule("female", [8532], "^female$")),
)
VISIT = ConceptAttribute(
    ("visit_occurrence.kind",),
    (
        ConceptRule(
            "hospital",
            [9201, 262, 8717, 8892, 8920, 8971, 32037, 581379, 581382, 581383, 581384, 38004279],
            r"^(?!non).*\binpatient\b|^intensive care|acute care hospital",
        ),
        ConceptRule(
            "primary_care",
            [
                *(9202, 9203, 8756, 8863, 8870, 8940, 32036, 42898160),
                *(581380, 581381, 581458, 581476, 581477, 581478),
            ],
            r"outpatient|emergency room|ambulatory|office|home visit|telehealth|pharmacy",
        ),
    ),
    uses_ancestors=True,
)
STATUS = ConceptAttribute(
    ("condition_occurrence.status",),
    (
        ConceptRule("unconfirmed", [32892, 32899], UNCONFIRMED_PATTERN),
        ConceptRule("negated", (), f"{FAMILY_PATTERN}|{NEGATIVE_PATTERN}"),
        ConceptRule("history", HISTORY_IDS, r"history of"),
        ConceptRule("contributory", [32894], r"contributory cause"),
        ConceptRule("death", [32891, 32895, 32897, 32911], r"cause of death"),
        ConceptRule("inpatient_secondary", [32907, 32909], INPATIENT_SECONDARY_PATTERN),
        ConceptRule("secondary", [32908, 32910], SECONDARY_POSITION_PATTERN),
        ConceptRule("inpatient", [32890, 32896, 32901, 32903], INPATIENT_PATTERN),
        ConceptRule(
            "diagnosis",
            [32893, 32898, 32900, 32902, 32904, 32905, 32906],
            r"primary|principal|final|confirmed|active|resolved",
        ),
    ),
)
CONDITION_TYPE = ConceptAttribute(
    ("condition_occurrence.type",),
    (
        ConceptRule(
            "inpatient_secondary",
            [*INPATIENT_DETAIL_IDS[2:], *INPATIENT_HEADER_IDS[2:], *range(44818709, 44818714)],
            INPATIENT_SECONDARY_PATTERN,
        ),
        ConceptRule(
            "inpatient", [*INPATIENT_DETAIL_IDS[:2], *INPATIENT_HEADER_IDS[:2]], INPATIENT_PATTERN
        ),
        ConceptRule("secondary", [44786629, 38000231], SECONDARY_POSITION_PATTERN),
    ),
)
OPERATOR = ConceptAttribute(
    ("measurement.comparator",),
    (
        ConceptRule("=", [4172703], r"^(=|equals?( to)?)$"),
        ConceptRule("<", [4171756], r"^(<|less than)$"),
        ConceptRule("<=", [4171754], r"^(<=|less than or equal( to)?)$"),
        ConceptRule(">", [4172704], r"^(>|greater than)$"),
        ConceptRule(">=", [4171755], r"^(>=|greater than or equal( to)?)$"),
    ),
)
ROUTE = ConceptAttribute(
    ("drug_exposure.stated_route",),
    (
        ConceptRule(
            "local",
            [
                *(40549429, 4157760, 4163770, 4302785, 4303409),  # the eye
                *(4023156, 4262914, 4263689, 4290759, 4057765),
            ],
            rf"\b({LOCAL_ROUTE_PATTERN})\b|intraocular|conjunctival|intravitreal|intracameral",
        ),
        ConceptRule(
            "oral",
            [4132161, 4132254, 4132711, 4133177, 4167540, 4303795, 4305834],
            r"\b(oral|enteral)\b|gastric|gastrostomy|jejun",
        ),
        ConceptRule(
            "other",
            [
                *(4171047, 4170113, 4302612, 4142048, 4156706, 4006860, 4157758),  # injected
                *(4217202, 4225555, 4262099, 40486069, 4292110, 4181897, 4186839),
            ],
            r"^intra|subcutaneous|epidural|transdermal|inhal|respiratory|sublingual|buccal|mucosal",
        ),
    ),
)
PRODUCT = ConceptAttribute(
    ("drug_exposure.code", "drug_exposure.source_code"),
    (ConceptRule("local", (), rf"^(?!.*\b({ORAL_PATTERN})\b).*\b({LOCAL_ROUTE_PATTERN})\b"),),
)
QUESTION = ConceptAttribute(
    ("observation.code", "measurement.code"),
    (
        ConceptRule(
            "other_subject",
            FAMILY_HISTORY_IDS,
            rf"{FAMILY_PATTERN}|\bf/?h\b|passive|second.?hand|smokeless|electronic cig",
        ),
        ConceptRule(
            "history",
            HISTORY_IDS,
            r"^(personal |past )?(medical )?history( of (event|clinical finding( in subject)?"
            r"|disorder|procedure|drug therapy|past illness))?$",
        ),
        ConceptRule("smoking", [43054909, 903652], r"smoker|smoking status|tobacco (use|smoking)"),
    ),
)
SOURCE_QUESTION = ConceptAttribute(("observation.source_code",), QUESTION.rules)
ANSWER_IDS = {
    "negated": [45878245, 4188540, 4132135, 9189, 45878583],
    "unknown": [45877986, 4129922],
    "affirmed": [45877994, 4188539],
}
ANSWER = ConceptAttribute(
    ("observation.answer", "measurement.answer"),
    tuple(ConceptRule(meaning, ANSWER_IDS.get(meaning, ())) for meaning in ANSWER_PATTERNS),
    classify_name=classify_answer,
)
# The smoking status stated by the row's concept itself, such as "Never smoked".
STATEMENT = ConceptAttribute(
    ("observation.code", "measurement.code"),
    (ConceptRule("never"), ConceptRule("former")),
    classify_name=classify_answer,
)
QUALIFIER = ConceptAttribute(
    ("observation.qualifier", "procedure_occurrence.qualifier"),
    (
        ConceptRule("unconfirmed", (), UNCONFIRMED_PATTERN),
        ConceptRule(
            "negated",
            [*FAMILY_HISTORY_IDS, 45878245, 4188540, 4132135],
            rf"{FAMILY_PATTERN}|{NEGATIVE_PATTERN}|^no history"
            r"|\b(target|goal|planned|discontinued|cancell?ed)\b",
        ),
        ConceptRule("history", HISTORY_IDS, r"history of"),
    ),
)
AMOUNT_UNIT = ConceptAttribute(
    ("observation.unit", "measurement.unit"),
    (ConceptRule("per_day", [44777556], r"^(cigarettes? )?per (day|24 hours)$"),),
)
ATTRIBUTES = (
    *(GENDER, VISIT, STATUS, CONDITION_TYPE, OPERATOR, ROUTE),
    *(PRODUCT, QUESTION, SOURCE_QUESTION, ANSWER, STATEMENT, QUALIFIER, AMOUNT_UNIT),
)


def classify_by_name(rules: Iterable[ConceptRule], name: str | None) -> str | None:
    """Return the meaning, such as "oral", of the first rule matching a concept's name, or None."""
    text = (name or "").lower()
    return next(
        (
            rule.meaning
            for rule in rules
            if rule.name_pattern and re.search(rule.name_pattern, text)
        ),
        None,
    )


class ConceptClassifier:
    """Give meanings, such as "hospital" or "oral", to the OMOP concept ids in the data."""

    def __init__(
        self,
        vocabulary: OmopVocabulary,
        table_prefix: str,
        attributes: Iterable[ConceptAttribute] = ATTRIBUTES,
    ) -> None:
        """Classify the concept ids found in the tables whose names start with `table_prefix`.

        Each of `attributes`, such as visit type or drug route, has its own columns and rules.
        """
        self._meanings_by_attribute = {
            attribute: _classify_concepts(attribute, vocabulary, table_prefix)
            for attribute in attributes
        }

    def build_case(self, attribute: ConceptAttribute, column: str) -> str:
        """Return a SQL CASE that maps the concept ids in `column` to their meanings, or to NULL.

        `attribute` is what the column describes; for a drug route, a meaning is "oral" for example.
        """
        meanings = self._meanings_by_attribute[attribute]
        cases = (
            f"WHEN {build_in_clause(column, (c for c in meanings if meanings[c] == rule.meaning))} "
            f"THEN {to_sql_literal(rule.meaning)}"
            for rule in attribute.rules
        )
        return f"CASE {' '.join(cases)} END"


def _classify_concepts(
    attribute: ConceptAttribute, vocabulary: OmopVocabulary, table_prefix: str
) -> dict[int, str | None]:
    """Map each concept id found in the columns of `attribute` to its meaning, or to None.

    For example, if `attribute` is the visit type, a meaning is "hospital" or "primary_care".
    """
    names = vocabulary.find_used_concepts(f"{table_prefix}{column}" for column in attribute.columns)
    meaning_by_id = {
        concept: rule.meaning for rule in attribute.rules for concept in rule.concept_ids
    }
    unlisted_ids = names.keys() - meaning_by_id.keys()
    ancestors = vocabulary.find_ancestors(unlisted_ids if attribute.uses_ancestors else ())
    classify_name = attribute.classify_name or partial(classify_by_name, attribute.rules)

    def classify_concept(concept: int) -> str | None:
        """Return a concept's meaning, such as "hospital", or None if no rule applies.

        Try the rules' concept ids on the concept, then on its ancestors, and then use its name.
        """
        inherited_meanings = (
            rule.meaning for rule in attribute.rules if ancestors[concept] & {*rule.concept_ids}
        )
        return (
            meaning_by_id.get(concept)
            or next(inherited_meanings, None)
            or classify_name(names[concept] or "")
        )

    return {concept: classify_concept(concept) for concept in sorted(names)}
