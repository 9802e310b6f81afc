"""Interpretation of value labels by their wording. Callers reject a coding that is unconfirmed."""

import re
from collections.abc import Sequence

from chariot.cohort.inputs.spellings import MISSING_TOKENS, normalize_spelling

_MISSING = (
    r"missing|unknown|refus(ed|al)|declined|(do not|don.?t) know|dk|prefer not"
    r"|un(answered|available|measured|recorded)"
    r"|no (answer|data|information|measurement|reading|record|response|result|sample|value)"
    r"|not (yet )?(answered|ascertained|asked|assessed|available|collected|determined|documented"
    r"|done|evaluable|evaluated|examined|known|measured|obtained|performed|recorded|reported"
    r"|specified|stated|taken|tested)"
)
_LOWEST_GRADE = r"no response|declined|no record of"  # as 0, each may start a scale or a count
_ZERO = r"none|zero|nil|never|(non|never)[\s-]?(smok|drink|drank)\w*"
_BOUND = r"[<>≤≥+]|\b(or|and|over|under|above|below|than|least)\b"
_NO = r"no|n|not|non|never|none|absent|negative|false|off|nein|nee|nej|não"
_YES = r"yes\b.*|y|true|present|positive|on|start|started|ja|oui|sí|sim"
_NEGATION = rf"\b({_NO}|without|free|stop|stopped|discontinued)\b|n['’]t\b|\bnon"
_REFERENCE_GROUP = r"controls?|placebo|healthy|normal"
_FUNCTION_WORDS = r"an?|did|from|ha[ds]|have|is|of|on|started|with"
_SURVIVAL = r"alive|living|surviv|censor"
_CENSORED = rf"\b({_SURVIVAL}|lost to|lost$|withdr|end of (follow|study))"
_EVENT = (
    r"\b(dead|die[ds]?|deaths?|deceased|events?|fail(ed|ure)|relapsed?|recurrence"
    r"|progress(ion|ed)|case)\b"
)
_COMPETING = r"competing|other (cause|death)"
MIN_STEM_LENGTH, MAX_SUFFIX_LENGTH = 4, 3


def normalize_label(label: str) -> str:
    """Lower-case a value label, and drop any leading code, as in Stata's "9. Refused"."""
    # An integer and punctuation, such as "9. ", "(9) " or "-1 = ", if a letter follows.
    leading_code_pattern = r"^[(\[]?-?\d+\s*[.:=)\]-]\s*(?=[^\W\d])"
    return re.sub(leading_code_pattern, "", label).replace("_", " ").casefold()


def is_missing_label(label: str, code: object = None) -> bool:
    """Whether a value label means missing, as "Not measured" does but "None missing" does not.

    `code` is the value that has this label. For 0, a label such as "No response" may be the lowest
    grade of a scale, so it does not count as missing.
    """
    text = normalize_label(label)
    if code == 0 and re.match(_LOWEST_GRADE, text):
        return False
    # A phrase for missing, either at the start or after one other word, as in "BMI unknown".
    # That word must not start with "no" or "0", which excludes "None missing" and "0 missing".
    pattern = rf"({_MISSING})\b|(?!no|0)\w+ ({_MISSING})$"
    return text in MISSING_TOKENS or bool(re.match(pattern, text))


def is_possible_missing_label(label: str) -> bool:
    """Whether a value label may mean missing, as "Blood test not done" or "Not applicable" may."""
    return bool(re.search(rf"\s({_MISSING})\b|applicable", normalize_label(label)))


def is_quantity_label(label: str, code: float, subject: str = "") -> bool:
    """Whether a value `label` shows that its numeric `code` is a real quantity.

    Examples are "90 or older" for 90, "None" for 0, and "No pain" for 0 if `subject` (the
    variable's name or title) mentions pain.
    """
    text = normalize_label(label)
    numbers_in_label = map(float, re.findall(r"(?<!\w)-?\d+(?:\.\d+)?", text))
    if code in numbers_in_label:
        is_bound = bool(re.search(_BOUND, text))  # as in "90 or older"
        has_letters = bool(re.search(r"[^\W\d]", text))
        return is_bound or not has_letters
    is_absence = text.startswith("no ") and _is_word_subset(text, subject)
    return code == 0 and (is_absence or bool(re.fullmatch(_ZERO, text)))


def is_standard_flag_coding(zero_label: str, one_label: str, subjects: Sequence[str]) -> bool:
    """Whether a binary variable's value labels for 0 and 1 confirm that 1 means yes.

    `subjects` are the variable's name and title. For `diabetes`, the labels "No" and "Yes" confirm
    the coding, as do "Not diabetic" and "Diabetic". One clear label is enough, unless the other
    contradicts it.
    """
    zero_text = normalize_label(zero_label)
    one_text = normalize_label(one_label)
    subjects = [normalize_label(subject) for subject in subjects]
    if one_text in subjects:
        return True
    # Each result is True for yes, False for no, or None if the label is unclear.
    zero_means_yes = _parse_flag_label(zero_text, subjects)
    one_means_yes = _parse_flag_label(one_text, subjects)
    if zero_means_yes is True or one_means_yes is False:
        return False
    # A pair such as "No stroke" and "Stroke" also counts, unless the variable's name is negative.
    is_negated_pair = _is_negation_of(zero_text, one_text) and not any(map(_is_negated, subjects))
    return zero_means_yes is False or one_means_yes is True or is_negated_pair


def _parse_flag_label(text: str, subjects: Sequence[str]) -> bool | None:
    """Return whether the value label `text` means yes or no, or None if that is unclear.

    `subjects` are the binary variable's name and title: "Not diabetic" is no for `diabetes`.
    """
    # A label that repeats the variable's words is yes if both are negated, or neither is.
    for subject in subjects:
        if _is_word_subset(text, subject):
            return _is_negated(text) == _is_negated(subject)
    # For a negated variable, such as `never_smoked`, a label such as "Never" may well mean yes.
    if any(map(_is_negated, subjects)):
        return None
    # A reference group ("control", "placebo") means no, as does a negation with no other words.
    if re.fullmatch(_REFERENCE_GROUP, text) or (_is_negated(text) and not _split_words(text)):
        return False
    return True if re.fullmatch(_YES, text) else None


def is_standard_event_coding(labels: Sequence[str], descriptions: Sequence[str]) -> bool:
    """Whether an event column's labels confirm 0 = censored, 1 = outcome, 2 = competing death.

    `labels` are the value labels of 0, 1 and 2, each empty if absent. `descriptions` are the
    column's name and variable label, which are consulted when 0 is unlabelled or labelled "No".
    """
    zero_text, one_text, two_text = map(normalize_label, labels)
    is_zero_censored = _is_no_event_label(zero_text)
    if any(
        is_missing_label(label) or is_possible_missing_label(label) for label in labels if label
    ):
        return False
    # The label of 0 must not indicate an event, as "Dead", "Not alive" and "Yes" do.
    mentions_outcome = re.search(rf"{_SURVIVAL}|{_EVENT}", zero_text)
    if (mentions_outcome and not is_zero_censored) or re.fullmatch(_YES, zero_text):
        return False
    # The label of 1 must not indicate no event, censoring or a competing event.
    if re.search(rf"^({_NO}|did not|without)(\s|$)|\bfree\b|{_CENSORED}|{_COMPETING}", one_text):
        return False
    if re.search(_CENSORED, two_text):
        return False
    # Nothing contradicts the coding, so look for a label that confirms it.
    if is_zero_censored or _is_negation_of(zero_text, one_text):
        return True
    if re.search(_EVENT, one_text) and not _is_negated(one_text):
        return True
    is_zero_unlabelled_or_no = not zero_text or bool(re.fullmatch(_NO, zero_text))
    return is_zero_unlabelled_or_no and not any(
        _is_no_event_description(normalize_label(text), has_labels=bool(zero_text or one_text))
        for text in (one_text, *descriptions)
    )


def _is_no_event_label(text: str) -> bool:
    """Whether `text` means that no event occurred, as "Alive" and "Relapse-free" do.

    The patterns must match at the start of `text`, so "not alive" does not count.
    """
    return bool(
        # "alive", "still living", "right-censored"
        re.match(rf"((still|patient|right|discharged)[\s-])?({_SURVIVAL})", text)
        # "no event", "no cardiac death", "did not die"
        or re.match(rf"(no \w+|no|not|non|never|did not|without)[\s-]{_EVENT}", text)
        # "relapse-free", "free of disease"
        or re.match(r"(?!no[nt]?\b)\w+[\s-]free\b|free (of|from)\b", text)
    )


def _is_no_event_description(text: str, has_labels: bool) -> bool:
    """Whether the column name or label `text` suggests that 1 means no event, as "Alive" does."""
    # By convention, an "Overall survival" column is 1 for a death. If it has value labels
    # (`has_labels`), such as 1 = "Yes", then 1 may instead mean that the patient survived.
    if has_labels and re.search(rf"survival(?!.*{_EVENT})", text):
        return True
    # Only the text before an event word is searched for survival or censoring, so that a name such
    # as "dead or alive" still means that 1 is an event.
    before_event_word = re.split(_EVENT, text)[0]
    return bool(
        # "no relapse" or "disease free", but not "disease free survival"
        re.search(r"^(no|not|never|without|censor\w*)\b|\bfree\b(?! survival)", text)
        # "alive", "survived" or "lost to follow-up"
        or re.search(
            r"\b(alive|living|surviv(?!al)|still\b|lost to|in remission)", before_event_word
        )
        # "patient censored?", "censoring flag" or CNSR, the CDISC name for a censoring indicator
        or re.search(r"cnsr|\bcensor\w*\s*($|\(|\?|flag|indicator)", before_event_word)
    )


def _is_negated(text: str) -> bool:
    """Whether `text` contains a negation, such as "no", "never" or "without"."""
    return bool(re.search(_NEGATION, text))


def _is_negation_of(text: str, other: str) -> bool:
    """Whether `text` negates `other`, as with "no stroke" and "stroke", or by the prefix "un"."""
    if normalize_spelling(text) == f"un{normalize_spelling(other)}":
        return True
    return _is_negated(text) and not _is_negated(other) and _is_word_subset(text, other)


def _split_words(text: str) -> list[str]:
    """Return the words of `text`, without negations and minor words such as "of" and "is"."""
    words = re.findall(r"[^\W_]+", re.sub(_NEGATION, " ", text))
    return [word for word in words if not re.fullmatch(_FUNCTION_WORDS, word)]


def _is_word_subset(text: str, other: str) -> bool:
    """Whether every word of `text` shares a stem with a word of `other`, ignoring negations.

    False if `text` has only negations and minor words such as "of".
    """
    words = _split_words(text)
    other_words = _split_words(normalize_label(other))
    return bool(words) and all(
        any(_has_same_stem(word, other_word) for other_word in other_words) for word in words
    )


def _has_same_stem(word: str, other_word: str) -> bool:
    """Whether two words are the same apart from a short suffix.

    "diabetic" matches "diabetes", but "painless" does not match "pain".
    """
    stem_length = max(MIN_STEM_LENGTH, max(len(word), len(other_word)) - MAX_SUFFIX_LENGTH)
    return word[:stem_length] == other_word[:stem_length]
