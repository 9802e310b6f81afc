"""Parsing of cells as numbers, binary values or category levels, recording invalid cells."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chariot.cohort.inputs.cell_errors import CellErrorCollector
from chariot.cohort.inputs.spellings import (
    EMPTY_CODE,
    FLAG_LEVELS,
    INVALID_CODE,
    MISSING_TOKENS,
    build_level_lookup,
    casefold_text,
    normalize_spelling,
)
from chariot.cohort.inputs.value_labels import (
    ObservedCode,
    apply_labels_to_numbers,
    choose_level_indices,
)
from chariot.errors import InputError
from chariot.io.column_attributes import ColumnAttributes, describe_unsupported_type, normalize_code
from chariot.io.source import RowNumbers
from chariot.names import WITHHELD_LEVEL
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.study.cohort import Predictor

NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
EMPTY_CELL_MESSAGE = "is empty"
SUMMARY_LABEL = r"^((grand|sub)[ -]?)?(totals?|sum|mean|average|median) ?:?$"
IS_SUMMARY = "marks a summary row, such as a total; delete the row"


def read_values(
    column: Predictor,
    cells: pa.Array,
    rows: RowNumbers,
    cell_errors: CellErrorCollector,
    missing_codes: Collection[str] = (),
    hint: str = "",
    show_levels: bool = True,
    prefer_codes: bool = False,
) -> tuple[NDArray, BoolArray]:
    """Parse `cells` as the type of `column`, and return the values and a mask of missing cells.

    Continuous values are floats, NaN if missing or invalid. Binary and categorical values are level
    indices, -1 if missing or invalid. Invalid cells are recorded in `cell_errors`.

    - `missing_codes` are extra spellings of a missing value.
    - `hint` is appended to error messages.
    - `show_levels` lists the allowed levels in error messages.
    - `prefer_codes` matches a labelled code, such as 1 = "Dead", by number rather than by label.
    """
    name = column.name
    attributes = cell_errors.source.get_attributes(column.name)
    if unsupported_type := attributes.unsupported_type or describe_unsupported_type(cells.type):
        cell_errors.add_column_error(name, f"column {name} holds {unsupported_type}")
        fill_value = np.nan if column.type == "number" else np.int8(EMPTY_CODE)
        return np.full(len(cells), fill_value), np.zeros(len(cells), bool)
    if attributes.external_format:
        cell_errors.warnings.append(
            f"column {name} is read by its codes; the labels of its SAS format "
            f"{attributes.external_format} are not in the file, so check what the codes mean"
        )
    cells = mask_user_missing(cells, attributes)
    if column.type == "number":
        numbers, is_empty, is_ambiguous = read_numbers(
            cells, cell_errors.source.decimal_marks, missing_codes
        )
        message = "could hold thousands or decimals; write it without a thousands separator"
        cell_errors.add(name, message, is_ambiguous, rows, cells)
        is_invalid = np.isnan(numbers) & ~is_empty & ~is_ambiguous
        cell_errors.add(name, f"is not a number{hint}", is_invalid, rows, cells)
        if labels := attributes.value_labels:
            was_known = ~np.isnan(numbers)
            numbers = apply_labels_to_numbers(column, numbers, labels, missing_codes, cell_errors)
            is_empty = is_empty | (was_known & np.isnan(numbers))
        return numbers, is_empty
    codes = _read_codes(cells, column, missing_codes, cell_errors, prefer_codes)
    if not column.levels:
        allowed_text = "1 or 0 (yes or no)"
    elif show_levels:
        allowed_text = f"one of {', '.join(column.levels)}"
    else:
        allowed_text = f"one of the {len(column.levels)} levels of that predictor"
    cell_errors.add(name, f"is not {allowed_text}{hint}", codes == INVALID_CODE, rows, cells)
    return np.maximum(codes, EMPTY_CODE), codes == EMPTY_CODE


def mask_user_missing(cells: pa.Array, attributes: ColumnAttributes) -> pa.Array:
    """Return the cells with null for each value that the file itself defines as missing.

    SPSS, for example, can declare particular codes or a range of codes as missing.
    """
    if not (attributes.missing_codes or attributes.missing_range):
        return cells
    low, high = attributes.missing_range or (np.inf, -np.inf)
    text, indices = factorize_text(cells)
    is_missing = [
        code in attributes.missing_codes or (isinstance(code, float) and low <= code <= high)
        for code in map(normalize_code, text.to_pylist())
    ]
    return pc.if_else(np.array(is_missing)[indices], None, cells)


def count_codes(
    cells: pa.Array, attributes: ColumnAttributes
) -> tuple[list[ObservedCode], NDArray]:
    """Tabulate a column that has value labels, such as 1 = "Dead", where 1 is the code.

    Return the distinct codes, each with its label and count. Also return each cell's index in that
    list, or -1 for an empty cell.
    """
    text, indices = factorize_text(cells)
    counts = np.bincount(indices, minlength=len(text))
    is_observed = (counts > 0) & ~np.asarray(
        pc.is_in(pc.utf8_trim_whitespace(text), pa.array(["", "nan"]))
    )
    codes = []
    for value, count in zip(text.filter(is_observed).to_pylist(), counts[is_observed], strict=True):
        code = normalize_code(value)
        # Keep the file's spelling, such as "01". A float has no spelling of its own.
        source_text = "" if pa.types.is_floating(cells.type) else value.strip()
        codes.append(
            ObservedCode(code, attributes.value_labels.get(code, ""), int(count), source_text)
        )
    code_index_by_value = np.where(is_observed, np.cumsum(is_observed) - 1, -1)
    return codes, code_index_by_value[indices]


def read_numbers(
    cells: pa.Array, decimal_marks: str, missing_codes: Collection[str] = ()
) -> tuple[FloatArray, BoolArray, BoolArray]:
    """Parse `cells` as floats, and return them with masks of missing and of ambiguous cells.

    The comma in 1,234 could be a decimal mark or a thousands separator, as could the point in
    1.234. Such a cell is ambiguous unless its mark is one of the file's known `decimal_marks`.
    Missing, ambiguous and invalid cells are NaN.
    """
    is_ambiguous = np.zeros(len(cells), bool)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        numbers = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        is_empty = np.isnan(numbers)
    else:
        text, indices = factorize_text(cells)
        text = pc.utf8_trim_whitespace(text)
        missing_tokens = [*MISSING_TOKENS, *(code.strip().lower() for code in missing_codes)]
        is_empty = np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(missing_tokens)))[indices]
        text = _remove_grouping_spaces(text)
        if ambiguous_marks := "".join(mark for mark in ".," if mark not in decimal_marks):
            thousands_pattern = rf"^[+-]?[1-9]\d{{0,2}}[{ambiguous_marks}]\d{{3}}$"
            is_ambiguous = np.asarray(pc.match_substring_regex(text, thousands_pattern))[indices]
        text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
        text = pc.if_else(pc.match_substring_regex(text, NUMBER_PATTERN), text, None)
        numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)[indices]
    if codes := [float(code) for code in missing_codes if re.match(NUMBER_PATTERN, code)]:
        # Also match each code in single precision, in which 99.9 is stored as 99.90000153.
        is_empty |= np.isin(numbers, [*codes, *np.array(codes, np.float32)])
    return (
        np.where(np.isinf(numbers) | is_ambiguous | is_empty, np.nan, numbers),
        is_empty,
        is_ambiguous & ~is_empty,
    )


def _remove_grouping_spaces(text: pa.Array) -> pa.Array:
    """Remove spaces used as thousands separators, as in `6 438`."""
    # \pZ matches any Unicode space.
    has_grouping = pc.match_substring_regex(text, r"^[+-]?\d{1,3}(\pZ\d{3})+([.,]\d+)?$")
    if not has_grouping.true_count:
        return text
    return pc.if_else(has_grouping, pc.replace_substring_regex(text, r"\pZ", ""), text)


def read_ids(cells: pa.Array, attributes: ColumnAttributes) -> pa.Array:
    """Return patient ids as trimmed text. A missing id is the empty string."""
    if attributes.unsupported_type:
        raise InputError(f"column patid holds {attributes.unsupported_type}")
    # Stata's `encode` turns text ids into integer codes, and keeps the text as value labels. The
    # codes differ between tables, so only the labels identify a patient.
    if attributes.value_labels:
        codes, indices = count_codes(cells, attributes)
        ids = pa.array([*(code.label or code.text for code in codes), ""])
        # An empty cell has index -1, which the modulus maps to the final "".
        return ids.take(indices % len(ids))
    if pa.types.is_floating(cells.type):  # whole numbers, which must not become 1e+15
        try:
            cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
        except pa.ArrowInvalid:
            raise InputError("column patid holds decimals; store ids as text") from None
    return pc.utf8_trim_whitespace(_cast_to_text(cells))


def find_summary_labels(ids: pa.Array) -> BoolArray:
    """Return which `ids` label a spreadsheet's summary row instead of a person."""
    return np.asarray(pc.match_substring_regex(ids, SUMMARY_LABEL, ignore_case=True))


def _read_codes(
    cells: pa.Array,
    column: Predictor,
    missing_codes: Collection[str],
    cell_errors: CellErrorCollector,
    prefer_codes: bool,
) -> NDArray:
    """Return each cell's level index, `EMPTY_CODE` if missing or `INVALID_CODE` if unmatched.

    `missing_codes` are extra spellings of a missing value. With `prefer_codes`, a labelled value
    such as 1 = "Dead" is matched by its number rather than by its label.
    """
    levels = column.levels or FLAG_LEVELS
    index_by_spelling = build_level_lookup(levels)
    missing_keys = {normalize_spelling(code) for code in missing_codes}
    missing_keys -= {normalize_spelling(level) for level in levels}
    # For confidentiality, a saved model may pool its rare levels into one, WITHHELD_LEVEL. If the
    # column has that level, every otherwise unmatched value is assigned to it.
    fallback_index = index_by_spelling.get(WITHHELD_LEVEL, INVALID_CODE)

    def find_level(value: str) -> int:
        """Return the level index for the text `value`, or `EMPTY_CODE` or `INVALID_CODE`."""
        value = casefold_text(value)
        if normalize_spelling(value) in missing_keys:
            return EMPTY_CODE
        if value in index_by_spelling:
            return index_by_spelling[value]
        if value in MISSING_TOKENS:
            return EMPTY_CODE
        return index_by_spelling.get(normalize_spelling(value), fallback_index)

    if (attributes := cell_errors.source.get_attributes(column.name)).value_labels:
        observed_codes, indices = count_codes(cells, attributes)
        codes = [
            *choose_level_indices(column, observed_codes, find_level, cell_errors, prefer_codes),
            EMPTY_CODE,  # for empty cells, whose index is -1
        ]
    else:
        text, indices = factorize_text(cells)
        codes = list(map(find_level, text.to_pylist()))
    # Use the smallest signed integer type that fits the level indices.
    return np.array(codes, np.min_scalar_type(-len(levels) - 1))[indices]


def factorize_text(cells: pa.Array) -> tuple[pa.Array, NDArray]:
    """Return the distinct values as text, and each cell's index among them. Nulls map to ""."""
    if pa.types.is_nested(cells.type):
        cells = _cast_to_text(cells)
    dictionary_array = cells.dictionary_encode()
    text = pa.concat_arrays([_cast_to_text(dictionary_array.dictionary), pa.array([""])])
    indices = dictionary_array.indices.cast(pa.int32()).fill_null(len(text) - 1)
    return text, indices.to_numpy()


def _cast_to_text(cells: pa.Array) -> pa.Array:
    """Cast `cells` to strings, with "" for null, or raise `InputError` if the type prevents it."""
    try:
        return cells.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        raise InputError(f"a column holds {cells.type}, where numbers or text are needed") from None
