"""Detect codelist columns that include, exclude or expand rows."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from chariot.errors import InputError

# The normalised headers of each concept set option in ATLAS, Capr and omopgenerics.
CONCEPT_SET_OPTIONS = {
    "is_excluded": ("exclude", "excluded", "isexcluded"),
    "with_descendants": ("descendants", "includedescendants"),
    "with_mapped": ("mapped", "includemapped"),
}
OPTION_KEYS = [key for keys in CONCEPT_SET_OPTIONS.values() for key in keys]
BOOLEAN_STRINGS = {
    **dict.fromkeys(["", "false", "f", "no", "n", "0", "0.0"], False),
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
}
# Header patterns of row-selecting columns, each with the value that leaves the list unchanged.
NEUTRAL_VALUES = {
    r"excl|desc[ae]nd|children|mapped|^(is|to)?(drop|remove|omit|reject)(d|[pt]?ed)?$": False,
    r"^(is|to|final)?(includ|(keep|retain|use|decision|selected|accept(ed)?|approved)$)": True,
}
CHECK_MARKS = dict.fromkeys(["x", "✓", "✔"], True)
# Values of an include/exclude decision column, mapped to whether they exclude the row.
DECISION_KEYWORDS = {
    **dict.fromkeys(["include", "included", "inclusion", "incl", "keep", "retain"], False),
    **dict.fromkeys(["accept", "accepted"], False),
    **dict.fromkeys(["exclude", "excluded", "exclusion", "excl", "drop", "dropped"], True),
    **dict.fromkeys(["remove", "removed", "reject", "rejected", "omit", "omitted"], True),
}
ANNOTATED_EXCLUSION = re.compile(r"excluded? *[-:;,(]|(do not|don't|not) include")
MAX_OTHER_DECISIONS = 3  # a column with more distinct values is treated as free text
# Description columns are never decision columns, because a code's term may be "Excluded".
TERM_KEY_PATTERN = re.compile(r"term|name|rubric|desc(r|$)")


def find_decision_keys(rows: Sequence[Mapping[str, str]], keys: Iterable[str]) -> list[str]:
    """Return the columns in `keys` that mark each row with a word such as "include" or "drop".

    A column qualifies only if it excludes some row. Columns of code descriptions never qualify.
    """

    def has_decisions(key: str) -> bool:
        """Return whether the column `key` excludes some rows and clearly includes the rest."""
        values = {row.get(key, "").lower() for row in rows}
        # `DECISION_KEYWORDS` maps a word to True if it excludes a row, and False if it includes it.
        decisions = {DECISION_KEYWORDS.get(value) for value in values}
        non_blank_decisions = {DECISION_KEYWORDS.get(value) for value in values - {"", "na"}}
        # Either every non-blank cell excludes, so that a blank means inclusion, or every cell is an
        # explicit inclusion or exclusion.
        return non_blank_decisions == {True} or decisions == {True, False}

    return [key for key in keys if not TERM_KEY_PATTERN.search(key) and has_decisions(key)]


def reject_unhandled_selection_columns(
    rows: Sequence[Mapping[str, str]], keys: Iterable[str], source_name: str, advice: str
) -> None:
    """Raise InputError if an unread codelist column seems to exclude codes or add descendants.

    `keys` are the headers of the unread columns. Ignoring such a column would give different codes
    from those the codelist's author meant.
    """
    for key in keys:
        counts = _count_values(rows, key)
        if (
            _has_selecting_booleans(key, counts)
            or _has_exclusion_words(key, counts)
            or _has_partial_inclusion(key, counts)
        ):
            raise InputError(
                f"{source_name}: the column {key} selects or expands codes, but would be ignored. "
                f"{advice}"
            )


def _count_values(rows: Sequence[Mapping[str, str]], key: str) -> Counter[str]:
    """Count the lower-case values of the column `key`, ignoring "na"."""
    counts = Counter(row.get(key, "").lower() for row in rows)
    del counts["na"]
    return counts


def _has_selecting_booleans(key: str, counts: Counter[str]) -> bool:
    """Return whether a boolean column such as `exclude` or `keep` would change the codelist.

    `key` is the column's header, and `counts` its value frequencies. The neutral value is the one
    that changes nothing: false for `exclude`, and true for `keep`.
    """
    neutral_value = next(
        (value for pattern, value in NEUTRAL_VALUES.items() if re.search(pattern, key)), None
    )
    # A column such as `descendant_count` has numbers, even if they are all 0 or 1.
    if neutral_value is None or key.endswith("count"):
        return False
    booleans = BOOLEAN_STRINGS | CHECK_MARKS  # maps text such as "no" or "✓" to a boolean
    boolean_count = sum(counts[value] for value in booleans if value != "")
    non_blank_count = counts.total() - counts[""]
    # Up to half of the non-blank values may be something else, such as "?".
    is_boolean = boolean_count > 0 and 2 * boolean_count >= non_blank_count
    return is_boolean and any(booleans.get(value) != neutral_value for value in counts)


def _has_exclusion_words(key: str, counts: Counter[str]) -> bool:
    """Return whether a column has a value such as "drop" or "exclude: too vague".

    `key` is the column's header, and `counts` its value frequencies.
    """
    if TERM_KEY_PATTERN.search(key):  # a column of code descriptions, which may read "Excluded"
        return False
    # `DECISION_KEYWORDS` maps the words for exclusion to True.
    return any(DECISION_KEYWORDS.get(value) or ANNOTATED_EXCLUSION.match(value) for value in counts)


def _has_partial_inclusion(key: str, counts: Counter[str]) -> bool:
    """Return whether only some rows are marked "include", which implies excluding the others.

    `key` is the column's header, and `counts` its value frequencies. The result is False for free
    text: a column of code descriptions, or one with many distinct values besides "include".
    """
    # `DECISION_KEYWORDS` maps the words for inclusion to False.
    other_values = [value for value in counts if DECISION_KEYWORDS.get(value) is not False]
    has_inclusions = len(other_values) < len(counts)
    is_description = bool(TERM_KEY_PATTERN.search(key))
    return has_inclusions and not is_description and 0 < len(other_values) <= MAX_OTHER_DECISIONS
