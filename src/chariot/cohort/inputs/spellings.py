"""Accepted spellings of category levels, binary values and missing values."""

import re
import unicodedata
from collections import Counter
from functools import cache

EMPTY_CODE, INVALID_CODE = -1, -2  # used instead of a level index
MISSING_TOKENS = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "."}

YES_TOKENS = ("1", "yes", "y", "true", "t", "present")
NO_TOKENS = ("0", "no", "n", "false", "f", "absent")
SYNONYMS = {
    "female": ("f", "woman", "women"),
    "male": ("m", "man", "men"),
    "never": ("never smoker", "never smoked", "non-smoker"),
    "ex": ("ex-smoker", "former", "former smoker", "past", "past smoker"),
    "current": ("current smoker", "smoker"),
    "none": ("no", "n", "0", "false", "absent", "no diabetes"),
    "type1": ("t1", "t1d", "t1dm", "type 1 diabetes"),
    "type2": ("t2", "t2d", "t2dm", "type 2 diabetes"),
    "black": ("african american",),
    "on": YES_TOKENS,
    "off": NO_TOKENS,
    "yes": YES_TOKENS,
    "no": NO_TOKENS,
    "1": YES_TOKENS,
    "0": NO_TOKENS,
    "statin": ("statins",),
    "antihypertensive": ("antihypertensives",),
}
FLAG_LEVELS = ("no", "yes")


def casefold_text(text: str) -> str:
    """Normalise `text` for comparison: trimmed, case-folded and in Unicode form NFC."""
    return unicodedata.normalize("NFC", text.strip().casefold())


def normalize_spelling(text: str) -> str:
    """Return a comparison key that ignores case, separators between words and a final `.0`.

    For example, "Ex-Smoker" becomes "exsmoker", and "1.0" becomes "1".
    """
    # Remove ".0" or ".00" from a whole number. The decimal mark may be a comma.
    text = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", casefold_text(text))
    # Remove spaces, underscores and hyphens, except between two digits, as in "1-2".
    return re.sub(r"(?<=[a-z])[\s_-]+(?=\w)|(?<=\d)[\s_-]+(?=[a-z])", "", text)


@cache
def build_level_lookup(levels: tuple[str, ...]) -> dict[str, int]:
    """Map each unambiguous spelling or synonym of a level to its index in `levels`."""
    synonyms = {
        (normalize_spelling(spelling), code)
        for code, level in enumerate(levels)
        for spelling in SYNONYMS.get(normalize_spelling(level), ())
    }
    canonical_spellings = {(normalize_spelling(level), code) for code, level in enumerate(levels)}
    codes: dict[str, int] = {}
    # A level's own spelling overrides a synonym. A spelling shared by two levels is omitted.
    for spellings in (synonyms, canonical_spellings):
        spelling_counts = Counter(spelling for spelling, _ in spellings)
        codes |= {spelling: code for spelling, code in spellings if spelling_counts[spelling] == 1}
    # A level's exact name, ignoring case, always selects that level.
    return codes | {casefold_text(level): code for code, level in enumerate(levels)}
