"""Interpretation of labelled codes as numbers, levels or events, consistently with their labels."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np

from chariot.cohort.inputs.cell_errors import MIN_ROWS_TO_SHOW, CellErrorCollector
from chariot.cohort.inputs.label_patterns import (
    is_missing_label,
    is_possible_missing_label,
    is_quantity_label,
    is_standard_event_coding,
    is_standard_flag_coding,
)
from chariot.cohort.inputs.spellings import EMPTY_CODE, INVALID_CODE, normalize_spelling
from chariot.io.column_attributes import Code, build_value_labels, normalize_code
from chariot.stats.arrays import FloatArray
from chariot.study.cohort import EventCodes, Predictor

MAX_REPORTED_LABELS = 6
RATING_SCALE_MAXIMA = (2, 3, 4, 5, 6, 7, 10)  # 8 and 9 are common codes for a missing value
# Matches each definition in a variable label such as "(0=alive, 1=dead)".
CODE_DEFINITION_PATTERN = r"\b(\d)\s*=\s*(.+?)\s*(?=[,;)\]]|\b\d\s*=|$)"


class ObservedCode(NamedTuple):
    """A distinct value of a labelled column, with its label and frequency."""

    code: Code
    label: str  # empty if it has none
    row_count: int
    source_text: str = ""  # of a code stored as text, in which 01 is not 1

    @property
    def text(self) -> str:
        """The code as the file spells it, or else formatted without a trailing ".0"."""
        return self.source_text or (
            self.code if isinstance(self.code, str) else f"{self.code:.15g}"
        )


def describe_codes(codes: Sequence[ObservedCode], cell_errors: CellErrorCollector) -> str:
    """Format `codes` and their value labels for a message, as in "1 = 'Yes', 2 codes not shown".

    If `cell_errors` redacts values, codes rare enough to identify a patient are not shown.
    """
    descriptions = [
        f"{code.text} = {code.label!r}" if code.label else code.text
        for code in codes
        if code.row_count >= MIN_ROWS_TO_SHOW or not cell_errors.redact_values
    ][:MAX_REPORTED_LABELS]
    if hidden_count := len(codes) - len(descriptions):
        descriptions.append(f"{hidden_count} {'code' if hidden_count == 1 else 'codes'} not shown")
    return ", ".join(descriptions)


def _add_label_warning(
    name: str, codes: Sequence[ObservedCode], interpretation: str, cell_errors: CellErrorCollector
) -> None:
    """Warn that the labelled `codes` of column `name`, if any, are read as `interpretation`."""
    if codes:
        row_count = sum(code.row_count for code in codes)
        cell_errors.warnings.append(
            f"column {name}: {row_count:,} labelled values are read as {interpretation} "
            f"({describe_codes(codes, cell_errors)})"
        )


def apply_labels_to_numbers(
    column: Predictor,
    numbers: FloatArray,
    labels: Mapping[Code, str],
    missing_tokens: Collection[str],
    cell_errors: CellErrorCollector,
) -> FloatArray:
    """Apply value labels to a continuous column: a code labelled as missing becomes NaN.

    `labels` maps codes to text, as in a Stata or SPSS file. If the other labels are all numbers,
    those numbers replace the codes. Otherwise the codes are kept, and an error is recorded unless
    each is evidently a real quantity, as 90 is when its label is "90 or older".
    """
    unique_values, indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    has_label = np.isin(unique_values, [code for code in labels if isinstance(code, float)])
    declared_missing = set(map(normalize_spelling, missing_tokens))
    missing_codes: list[ObservedCode] = []
    value_codes: list[ObservedCode] = []
    for index in np.flatnonzero(has_label):
        code = ObservedCode(
            float(unique_values[index]), labels[unique_values[index]], int(counts[index])
        )
        is_missing = (
            is_missing_label(code.label, code.code)
            or normalize_spelling(code.label) in declared_missing
        )
        (missing_codes if is_missing else value_codes).append(code)
        if is_missing:
            unique_values[index] = np.nan
    _add_label_warning(column.name, missing_codes, "missing", cell_errors)

    label_values = [normalize_code(code.label) for code in value_codes]
    is_number = [isinstance(value, float) and isfinite(value) for value in label_values]
    if any(
        is_numeric and value != code.code
        for code, value, is_numeric in zip(value_codes, label_values, is_number, strict=True)
    ):  # Stata's `encode` turns numeric text into labels of arbitrary codes
        if all(is_number):
            unique_values[has_label & np.isfinite(unique_values)] = label_values
        else:
            cell_errors.add_column_error(
                column.name,
                f"column {column.name} holds codes whose labels are partly other numbers and "
                "partly text; store the numbers themselves, or declare it as a category",
            )
        return unique_values[indices]

    # Codes are also accepted as quantities if the labels, apart from those that mean missing, form
    # a rating scale, such as 1 = "poor" to 5 = "excellent".
    scale_labels = {
        code: label
        for code, label in labels.items()
        if isinstance(code, float)
        and not (
            is_missing_label(label, code)
            or {normalize_spelling(label), f"{code:.15g}"} & declared_missing
        )
    }
    is_scale = _is_rating_scale(scale_labels, unique_values[np.isfinite(unique_values)])
    if unconfirmed_codes := [
        code for code in value_codes if not _is_quantity(code, column, is_scale)
    ]:
        cell_errors.add_column_error(
            column.name,
            f"column {column.name} has labelled codes that may not be quantities "
            f"({describe_codes(unconfirmed_codes, cell_errors)}). List any that means missing in "
            "data.missing; if one is a real value, list it in the predictor's valid_codes, or "
            "remove its label",
        )
    _add_label_warning(column.name, value_codes, "numbers", cell_errors)
    return unique_values[indices]


def _is_rating_scale(labels: Mapping[float, str], values: FloatArray) -> bool:
    """Whether the value `labels` describe a rating scale that contains all `values`.

    The labelled codes must be either:

    - consecutive integers; or
    - evenly spaced from 0 or 1 to a usual maximum such as 10, with a last label that is not a
      quantity such as "10 or more".
    """
    codes = sorted(labels)
    steps = set(np.diff(codes))
    if len(steps) != 1 or np.any((values < codes[0]) | (values > codes[-1])):
        return False
    is_top_coded = is_quantity_label(labels[codes[-1]], codes[-1])
    return steps == {1} or (
        codes[0] in (0, 1) and codes[-1] in RATING_SCALE_MAXIMA and not is_top_coded
    )


def _is_quantity(observed: ObservedCode, column: Predictor, is_scale: bool) -> bool:
    """Whether a labelled code in a continuous column is a real value, not a missing-value code.

    The evidence is `column.valid_codes`, a rating scale (`is_scale`) or the label's wording. Lying
    in `column.range` is not evidence, since 0 is in the range of most laboratory values.
    """
    if {normalize_spelling(observed.text), normalize_spelling(observed.label)} & set(
        map(normalize_spelling, column.valid_codes)
    ):
        return True
    return not is_possible_missing_label(observed.label) and (
        is_scale
        or is_quantity_label(observed.label, float(observed.code), f"{column.name} {column.title}")
    )


class _LevelMatch(NamedTuple):
    """The level that a code has by its label, and the one that it has by its number."""

    observed: ObservedCode
    label_index: int
    number_index: int
    is_declared: bool  # the number itself is a level, and not only a synonym as 1 is of "yes"


def choose_level_indices(
    column: Predictor,
    codes: Sequence[ObservedCode],
    find_level: Callable[[str], int],
    cell_errors: CellErrorCollector,
    prefer_codes: bool = False,
) -> list[int]:
    """Return the index in `column.levels` of each labelled code, such as 1 = "Ex-smoker".

    `find_level` maps text to a level index, `EMPTY_CODE` (missing) or `INVALID_CODE` (no match).

    - Codes are matched by label if every label matches a level, and otherwise by number.
    - With `prefer_codes`, they are matched by number if every number is a level and no label is.
    - An error is recorded if the labels and the numbers contradict each other.
    """
    declared_codes = set(map(normalize_code, column.levels))
    if prefer_codes and all(
        code.code in declared_codes and normalize_code(code.label) not in declared_codes
        for code in codes
    ):
        return [find_level(code.text) for code in codes]
    labels = cell_errors.source.get_attributes(column.name).value_labels
    # A binary variable may have 0 = "Not measured" and 1 = "Measured", where 0 is not missing. So
    # a value of 0 or 1 is kept if no label means "no" or "yes" in its place.
    unnamed_levels = set() if column.levels else {0, 1} - set(map(find_level, labels.values()))
    matches = [
        _match_code(code, code.code in declared_codes, unnamed_levels, find_level) for code in codes
    ]
    labelled_matches = [match for match in matches if match.observed.label]
    missing_codes = [
        match.observed for match in labelled_matches if match.label_index == EMPTY_CODE
    ]
    _add_label_warning(column.name, missing_codes, "missing", cell_errors)
    label_indices = [match.label_index for match in matches]
    number_indices = [match.number_index for match in matches]

    if INVALID_CODE not in label_indices:  # every code is matched by its label
        # A label that disagrees with its number is a contradiction if an unlabelled code already
        # has the label's level, or if matching by number would be equally valid.
        unlabelled_levels = {match.number_index for match in matches if not match.observed.label}
        if any(
            match.label_index in unlabelled_levels
            or (match.is_declared and INVALID_CODE not in number_indices)
            for match in labelled_matches
            if match.label_index != match.number_index
        ):
            _add_contradiction_error(column.name, codes, cell_errors)
        return label_indices
    if INVALID_CODE not in number_indices:  # every code is matched by its number
        # These numbers are not configured levels; 1 was assumed to mean "yes" and 0 "no".
        assumed_codes = [
            match.observed
            for match in labelled_matches
            if not match.is_declared and match.number_index != EMPTY_CODE
        ]
        _check_flag_labels(column, assumed_codes, labels, cell_errors)
        return number_indices
    return [  # the levels name some codes by label and others by number
        match.number_index
        if match.label_index == INVALID_CODE and match.is_declared
        else match.label_index
        for match in matches
    ]


def _match_code(
    code: ObservedCode,
    is_declared: bool,
    unnamed_levels: set[int],
    find_level: Callable[[str], int],
) -> _LevelMatch:
    """Look up the level index of a labelled `code` twice: by its label and by its number.

    `find_level` maps text to a level index, `EMPTY_CODE` (missing) or `INVALID_CODE` (no match).

    A label such as "Not measured" normally makes the code missing. The exceptions are:

    - The label is itself a level.
    - The code's number is itself one of the configured levels (`is_declared`).
    - The number is in `unnamed_levels`. These are a binary variable's values, 0 or 1, for which no
      label in the column means "no" or "yes".
    """
    number_index = find_level(code.text)
    label_index = (
        find_level(code.label) if code.label and number_index != EMPTY_CODE else number_index
    )
    is_missing = code.label and is_missing_label(code.label, code.code)
    label_matches_level = label_index >= 0
    if is_missing and not label_matches_level and number_index not in (EMPTY_CODE, *unnamed_levels):
        label_index = number_index if is_declared else EMPTY_CODE
    if label_index == EMPTY_CODE:
        number_index = EMPTY_CODE
    return _LevelMatch(code, label_index, number_index, is_declared)


def _check_flag_labels(
    column: Predictor,
    codes: Sequence[ObservedCode],
    labels: Mapping[Code, str],
    cell_errors: CellErrorCollector,
) -> None:
    """Record an error unless a binary column's value `labels` confirm that 1 is yes and 0 no."""
    zero_label = labels.get(0.0, "")
    one_label = labels.get(1.0, "")
    if any(code.code in (0, 1) for code in codes) and not is_standard_flag_coding(
        zero_label, one_label, [column.name, column.title]
    ):
        cell_errors.add_column_error(
            column.name,
            f"the labels of column {column.name} ({describe_codes(codes, cell_errors)}) do not "
            "confirm that 1 is yes and 0 is no. If 1 is yes, set the predictor's `label` to the "
            "label of 1; otherwise declare a category with the labels as its `levels`, or recode "
            "the column",
        )
    _add_label_warning(column.name, codes, "their codes, with 1 for yes and 0 for no", cell_errors)


def _add_contradiction_error(
    name: str, codes: Sequence[ObservedCode], cell_errors: CellErrorCollector
) -> None:
    """Record that column `name` gives different levels when read by label and when by number."""
    cell_errors.add_column_error(
        name,
        f"the labels of column {name} contradict its numbers "
        f"({describe_codes(codes, cell_errors)}); give the labels as the levels of a category, or "
        "in data.events, or recode the column",
    )


def check_event_labels(
    name: str,
    codes: Sequence[ObservedCode],
    events: EventCodes | None,
    cell_errors: CellErrorCollector,
) -> None:
    """Record an error unless the column's name and labels confirm the default event coding.

    The default is 0 for censored, 1 for the outcome and 2 for a competing death. If a coding is
    configured in `events`, only warn of how it interprets each label.
    """
    if events:
        codes_by_meaning = {
            "censored": events.censored,
            "the outcome": events.outcome,
            "a competing death": events.other_death,
        }
        for meaning, declared_codes in codes_by_meaning.items():
            normalized_codes = set(map(normalize_code, declared_codes))
            _add_label_warning(
                name,
                [c for c in codes if c.label and c.code in normalized_codes],
                meaning,
                cell_errors,
            )
        return
    source = cell_errors.source
    variable_label = source.get_attributes(name).variable_label
    # The variable's description may itself define the codes, as in "Status (0=alive, 1=dead)".
    labels = build_value_labels(re.findall(CODE_DEFINITION_PATTERN, variable_label))
    labels |= {code.code: code.label for code in codes if code.label}
    descriptions = [
        source.header[source.columns[name]],
        re.sub(CODE_DEFINITION_PATTERN, "", variable_label),
    ]
    labelled_codes = [code for code in codes if code.label]
    if is_standard_event_coding([labels.get(code, "") for code in (0.0, 1.0, 2.0)], descriptions):
        _add_label_warning(
            name, labelled_codes, "0 censored, 1 the outcome and 2 a competing death", cell_errors
        )
        return
    evidence = [descriptions[0], variable_label, describe_codes(labelled_codes, cell_errors)]
    cell_errors.add_column_error(
        name,
        f"the name and labels of column {name} ({'; '.join(filter(None, evidence))}) do not "
        "confirm that 0 is censored, 1 the outcome and 2 a competing death; state the coding in "
        "data.events, as in {censored: 0, outcome: 1} or {censored: Alive, outcome: Dead}",
    )
