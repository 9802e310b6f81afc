"""Build the person and observation period tables from OMOP data, and group its race concepts."""

from collections.abc import Collection

from chariot.errors import InputError
from chariot.extract.database import Database, RowCounts, fetch_scalar
from chariot.extract.sources.base import VALID_DATE_RANGE
from chariot.extract.sources.omop.concept_classification import (
    GENDER,
    ConceptClassifier,
    ConceptRule,
    classify_by_name,
)
from chariot.extract.sources.omop.vocabulary import OmopVocabulary

NOT_HISPANIC = 38003564

QUALITY_QUERIES = {
    ("person", "Repeats another row: dropped"): "FROM person EXCEPT ALL FROM unique_person",
    ("observation_period", "Ends before it starts: dropped"): (
        "FROM observation_period WHERE stop < start"
    ),
    ("person", "Month and day of birth are not a date: the month or the year is used"): """
        FROM unique_person WHERE year BETWEEN 1 AND 9000 AND month IS NOT NULL
            AND TRY(make_date(year, month, coalesce(day, 1))) IS NULL""",
    ("observation_period", "Overlaps or adjoins an earlier one: joined"): (
        "FROM recorded_periods WHERE NOT follows_gap"
    ),
    ("death", "After the last period of observation: follow-up is censored earlier"): """
        SELECT person FROM persons JOIN periods USING (person)
        GROUP BY person HAVING min(death) > max(stop)""",
    ("death", "No date: dropped"): f"FROM death WHERE (date {VALID_DATE_RANGE}) IS NOT TRUE",
    (
        "death",
        "Later than another record of the death: dropped",
    ): "FROM deaths WHERE NOT is_earliest",
}

ASIAN = 8515
BLACK = 8516
OTHER = 8522
WHITE = 8527
PACIFIC = 8557
NATIVE_AMERICAN = 8657
INDIAN = 38003574
BANGLADESHI = 38003575
CHINESE = 38003579
PAKISTANI = 38003589
AFRICAN, WEST_INDIAN = 38003600, 38003609
CARIBBEAN_IDS = range(38003601, 38003609)

PARENT_CONCEPTS = {
    **dict.fromkeys([38003572, 38003573], NATIVE_AMERICAN),
    **dict.fromkeys([*range(INDIAN, 38003597), 1546078], ASIAN),
    **dict.fromkeys([38003598, 38003599, AFRICAN, WEST_INDIAN], BLACK),
    **dict.fromkeys(CARIBBEAN_IDS, WEST_INDIAN),
    **dict.fromkeys(range(38003610, 38003614), PACIFIC),
    **dict.fromkeys([38003614, 1547372, 1547457], WHITE),
    1546077: INDIAN,
    1546272: CHINESE,
    1546968: PAKISTANI,
}
ROOT_CONCEPTS = {*PARENT_CONCEPTS.values()} - PARENT_CONCEPTS.keys()

# The 2025 vocabulary has over a thousand race concepts. A bare nationality maps to no group.
NAME_RULES = tuple(
    ConceptRule(str(concept), name_pattern=pattern)
    for concept, pattern in [
        (OTHER, r"mixed|multi|more than one|\bwhite\b.*\b(black|asian)|\b(black|asian).*\bwhite\b"),
        (NATIVE_AMERICAN, r"american indian|alaska native"),
        (BANGLADESHI, r"bangladeshi"),
        (PAKISTANI, r"pakistani"),
        (CHINESE, r"^(?!.*\bother\b).*chinese"),
        (INDIAN, r"^indian$|(asian|british)\b.*\bindian"),
        (ASIAN, r"\basian\b"),
        (BLACK, r"\bother\b.*\bblack|\bblack.*\bother\b|african american"),
        (WEST_INDIAN, r"\b(black|afro).*caribbean\W*$|west indian"),
        (AFRICAN, r"\bblack.*african\W*$"),
        (BLACK, r"^black\b"),
        (WHITE, r"^white\b(?! (mountain|earth))|white background|^caucasian$"),
        (OTHER, r"^(any )?other (race|ethnic)"),
    ]
)


def load_persons(
    database: Database, export_name: str, classifier: ConceptClassifier, counts: RowCounts
) -> None:
    """Create the tables `persons`, `periods` (of observation), `stated_ethnicity` and `deaths`.

    - Overlapping or adjacent observation periods are merged.
    - A missing day of birth is set to the 1st, and a missing month to 1 July.
    - Ethnicity comes from the `race` column, or else from the `ethnicity` column. Concept 0 means
      unknown.
    - `earliest_record` is the first plausible date of a record: 1 January of the year of birth.
    - `imd`, the Index of Multiple Deprivation, is not available in OMOP data.

    Data quality counts are added to `counts`. Requires the table `regions`.
    """
    database.execute("CREATE OR REPLACE TABLE unique_person AS SELECT DISTINCT * FROM person")
    if fetch_scalar(database, "SELECT count(*) - count(DISTINCT patid) FROM unique_person"):
        raise InputError(
            f"{export_name}: two conflicting rows of the table person have the same person_id. It "
            "may contain two different extracts; keep one"
        )
    database.execute(f"""
        CREATE OR REPLACE TABLE deaths AS
        SELECT *, date = min(date) OVER (PARTITION BY patid) AS is_earliest
        FROM death WHERE date {VALID_DATE_RANGE};

        CREATE OR REPLACE TABLE persons AS
        SELECT (row_number() OVER (ORDER BY patid) - 1)::INTEGER AS person,
            patid, region, death_date AS death,
            {classifier.build_case(GENDER, "gender")} AS sex,
            CASE WHEN year BETWEEN 1 AND 9000 THEN make_date(year, 1, 1) END AS earliest_record,
            CASE WHEN earliest_record IS NOT NULL THEN coalesce(
                TRY(make_date(year, month, day)), TRY(make_date(year, month, 1)),
                make_date(year, 7, 1)
            ) END AS birth,
            NULL::DOUBLE AS imd
        FROM unique_person
        LEFT JOIN regions USING (location)
        LEFT JOIN (SELECT patid, min(date) AS death_date FROM deaths GROUP BY patid) USING (patid);

        CREATE OR REPLACE TABLE recorded_periods AS
        SELECT person, start, stop, coalesce(start > 1 + max(stop) OVER (
            PARTITION BY person ORDER BY start, stop ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
        ), true) AS follows_gap
        FROM observation_period JOIN persons USING (patid) WHERE stop >= start;

        CREATE OR REPLACE TABLE periods AS
        SELECT person, min(start) AS start, max(stop) AS stop FROM (
            SELECT *, count_if(follows_gap) OVER (PARTITION BY person ORDER BY start) AS period
            FROM recorded_periods
        ) GROUP BY person, period;

        CREATE OR REPLACE VIEW stated_ethnicity AS
        SELECT patid, concept::VARCHAR AS ethnicity FROM (
            SELECT patid, coalesce(nullif(race, 0), nullif(ethnicity, {NOT_HISPANIC})) AS concept
            FROM unique_person
        ) WHERE concept != 0""")
    for key, query in QUALITY_QUERIES.items():
        counts[key] += fetch_scalar(database, f"SELECT count(*) FROM ({query})")


class RaceResolver:
    """Map race and ethnicity concepts to broader ones, by hierarchy and by name."""

    def __init__(self, vocabulary: OmopVocabulary) -> None:
        """Look up the names and ancestors of the patients' race and ethnicity concepts."""
        self._names = vocabulary.find_used_concepts(["all_person.race", "all_person.ethnicity"])
        # The vocabulary is searched only for concepts that are not in the built-in hierarchy.
        self._ancestors = vocabulary.find_ancestors(
            self._names.keys() - PARENT_CONCEPTS.keys() - ROOT_CONCEPTS
        )

    def resolve_concepts(self, listed_concepts: Collection[int]) -> dict[int, int | None]:
        """Map each concept in the data to its nearest ancestor in `listed_concepts`, or None."""
        return {
            concept: self._find_nearest_ancestor(concept, listed_concepts)
            for concept in sorted(self._names)
        }

    def _find_nearest_ancestor(self, concept: int, listed_concepts: Collection[int]) -> int | None:
        """Return the most specific of `listed_concepts` that the race `concept` belongs to.

        Ancestors come from the built-in hierarchy, or else from the vocabulary and the concept's
        name. Return None if no listed concept applies, or if several unrelated ones do.
        """
        if concept in listed_concepts or concept in PARENT_CONCEPTS:
            return _find_listed_ancestor(concept, listed_concepts)
        name_match = classify_by_name(NAME_RULES, self._names[concept])
        # A mixed group, such as "White and Asian", belongs to neither of the groups that it names.
        if name_match == str(OTHER):
            return _find_listed_ancestor(OTHER, listed_concepts)
        ancestors = {*self._ancestors[concept], *([int(name_match)] if name_match else ())}
        candidates = {
            _find_listed_ancestor(ancestor, listed_concepts) for ancestor in ancestors
        } - {None}
        # Discard any candidate that is an ancestor of another.
        candidates -= {parent for child in candidates for parent in _list_lineage(child)[1:]}
        return candidates.pop() if len(candidates) == 1 else None


def _list_lineage(concept: int | None) -> list[int]:
    """Return `concept` followed by its ancestors in `PARENT_CONCEPTS`, nearest first."""
    return [] if concept is None else [concept, *_list_lineage(PARENT_CONCEPTS.get(concept))]


def _find_listed_ancestor(concept: int, listed_concepts: Collection[int]) -> int | None:
    """Return `concept` or its nearest built-in ancestor that is in `listed_concepts`, or None."""
    return next(
        (ancestor for ancestor in _list_lineage(concept) if ancestor in listed_concepts), None
    )
