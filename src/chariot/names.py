"""Helpers for names: safe file stems, fuzzy matching, quoting and normalisation."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_STEM_LENGTH = 80
WITHHELD_LEVEL = "(withheld)"  # in a release, replaces the levels that are too rare to name


def build_file_stems(labels: Sequence[str]) -> list[str]:
    """Return a unique, safe file stem for each label.

    If any stem is empty or two are equal, as for `<65` and `>65`, every stem gets a numeric suffix.
    """
    stems = [re.sub(r"\W+", "_", label.lower()).strip("_")[:MAX_STEM_LENGTH] for label in labels]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{stem}_{number}".lstrip("_") for number, stem in enumerate(stems, start=1)]


def find_similar_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that a user probably meant by `name`, or None.

    1. Prefer a near-identical spelling: a similarity of at least 0.8 out of 1.
    2. Otherwise take the first candidate whose words are a subset or superset of those in `name`.
    """
    candidates = [candidate for candidate in candidates if candidate != name]
    candidates_by_key = {"".join(_split_words(candidate)): candidate for candidate in candidates}
    name_key = "".join(_split_words(name))
    if close_keys := get_close_matches(name_key, candidates_by_key, n=1, cutoff=0.8):
        return candidates_by_key[close_keys[0]]
    words = set(_split_words(name))
    for candidate in candidates:
        candidate_words = set(_split_words(candidate))
        if candidate_words and (words < candidate_words or words > candidate_words):
            return candidate
    return None


def find_duplicates[Item](items: Iterable[Item]) -> list[Item]:
    return [item for item, count in Counter(items).items() if count > 1]


def _split_words(name: str) -> list[str]:
    """Split `name` into lower-case words at underscores and other non-alphanumeric characters."""
    return re.findall(r"[^\W_]+", name.casefold())


def build_additive_formula(names: Iterable[str]) -> str:
    """Return a model formula with a main effect for each column in `names`."""
    return " + ".join(map(quote_identifier, names))


def quote_identifier(name: str) -> str:
    """Enclose `name` in backticks unless it is a valid identifier."""
    return name if name.isidentifier() else f"`{name}`"


def normalize_header(name: object) -> str:
    """Remove case and separators, so that `non_hdl`, `Non-HDL` and `NonHDL ` compare equal."""
    # U+FEFF is the byte order mark that can precede a file's first column name.
    return re.sub(r"[\s_.\-\ufeff]", "", str(name)).casefold()
