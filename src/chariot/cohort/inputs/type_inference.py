"""Inference of undeclared predictors' types and levels from a table's values."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from chariot.cohort.inputs.cell_errors import CellErrorCollector
from chariot.cohort.inputs.label_patterns import is_missing_label, is_quantity_label
from chariot.cohort.inputs.spellings import MISSING_TOKENS, casefold_text, normalize_spelling
from chariot.cohort.inputs.value_labels import ObservedCode
from chariot.cohort.inputs.values import (
    factorize_text,
    mask_user_missing,
    read_numbers,
    read_values,
)
from chariot.errors import InputError
from chariot.io.column_attributes import (
    DATE_TYPE_MESSAGE,
    describe_unsupported_type,
    normalize_code,
)
from chariot.io.source import TableSource
from chariot.stats.coercion import DATE_PATTERN, MAX_NUMERIC_LEVELS
from chariot.stats.formula.parser import MAX_COLUMNS
from chariot.study.cohort import SEX, DataConfig, Predictor

# With fewer rows for each level on average, a column is more like an identifier or free text.
MIN_ROWS_PER_LEVEL = 4
HIGH_CARDINALITY_THRESHOLD = 50
MIN_ROWS_PER_LEVEL_HIGH_CARDINALITY = 10
DECLARE_TYPE_HINT = "declare its type under `predictors`"


def infer_predictors(
    source: TableSource, names: Iterable[str], data: DataConfig, max_levels: int = MAX_COLUMNS
) -> tuple[list[dict[str, Any]], list[str]]:
    """Infer each column's predictor type, and return the declarations and the rejection messages.

    A declaration is a dict with the column's `name`, `type` and any `levels`. A rejection message
    says why a column cannot be a predictor.

    The reference level is the first in the file's metadata (factor levels or value labels). Without
    metadata, it is the most frequent level.
    """
    columns = {
        name: _ColumnProfiler(name, source, data, max_levels) for name in names if name != SEX.name
    }
    for rows, cells in source.iter_batches(columns) if columns else ():
        for name, column in columns.items():
            column.add(cells[name], rows)
    declarations, rejections = [], []
    for name, column in columns.items():
        try:
            declarations.append({"name": name} | column.infer_type())
        except InputError as error:
            rejections.append(f"{name} {error}")
    return declarations, rejections


class _ColumnProfiler:
    """Accumulates one column's value counts, from which its predictor type is inferred."""

    def __init__(self, name: str, source: TableSource, data: DataConfig, max_levels: int) -> None:
        """Start with empty counts for the column `name` of `source`.

        `data` is the study's data configuration, which lists the codes for missing values.
        `_flag_errors` collects the cells that cannot be read as yes or no.
        """
        self._name = name
        self._source = source
        self._max_levels = max_levels
        self._missing_codes = data.get_missing_codes(name)
        self._missing_keys = set(map(normalize_spelling, self._missing_codes))
        self._attributes = source.get_attributes(name)
        self._unsupported_type = self._attributes.unsupported_type
        self._flag_errors = CellErrorCollector(source, redact_values=True)
        self._value_counts = Counter[str]()
        self._row_count = 0
        self._number_count = 0

    @property
    def _is_within_level_limit(self) -> bool:
        """Whether the column has few enough distinct values so far to be categorical.

        Each level would need a design matrix column, and a model can have at most `MAX_COLUMNS`.
        """
        return len(self._value_counts) <= MAX_COLUMNS

    def add(self, cells: pa.Array, rows: np.ndarray) -> None:
        """Update the counts of non-empty, numeric and distinct values with a batch of `cells`.

        `rows` has the cells' row numbers, for error messages.
        """
        self._unsupported_type = self._unsupported_type or describe_unsupported_type(cells.type)
        if self._unsupported_type:
            return
        # Blank the values that the file's metadata declare as missing, as SPSS files can.
        cells = mask_user_missing(cells, self._attributes)
        # An ambiguous cell is a number such as 1,234, whose comma could be a decimal mark.
        numbers, is_empty, is_ambiguous = read_numbers(
            cells, self._source.decimal_marks, self._missing_codes
        )
        self._row_count += int(np.sum(~is_empty))
        self._number_count += int(np.sum(np.isfinite(numbers) | is_ambiguous))
        if not self._is_within_level_limit:
            return
        text, indices = factorize_text(cells)
        counts = np.bincount(indices[~is_empty], minlength=len(text))
        for index in np.flatnonzero(counts):
            value = text[index].as_py().strip()
            if not self._is_missing(self._get_label(value) or value):
                self._value_counts[value] += int(counts[index])
            if not self._is_within_level_limit:
                return
        if len(self._value_counts) <= HIGH_CARDINALITY_THRESHOLD:
            # Try reading the column as binary. It is binary if no batch records an error.
            binary_predictor = Predictor(name=self._name, type="flag")
            read_values(binary_predictor, cells, rows, self._flag_errors, self._missing_codes)

    def infer_type(self) -> dict[str, Any]:
        """Return the column's `type` (flag, number or category) and any `levels`.

        A flag is a binary variable. Raises `InputError`, with a message to follow the column's
        name, if no type fits.
        """
        if self._unsupported_type:
            raise InputError(f"holds {self._unsupported_type}")
        if not self._value_counts:
            raise InputError("is empty")
        # "Few" is relative to the number of rows, but two distinct values always count as few.
        has_few_values = len(self._value_counts) <= min(
            HIGH_CARDINALITY_THRESHOLD, max(self._row_count / MIN_ROWS_PER_LEVEL, 2)
        )
        has_metadata_levels = self._attributes.is_factor or all(
            map(self._get_label, self._value_counts)
        )
        # `_flag_errors` has the cells that could not be read as yes or no.
        if not has_metadata_levels and has_few_values and not self._flag_errors.format_errors():
            return {"type": "flag"}
        if has_metadata_levels or self._has_labelled_levels():
            return self._declare_category(self._list_metadata_levels(), has_few_values)
        # `is_nominal` is the file's own mark, as in SPSS, that the numbers are category codes.
        is_nominal = self._attributes.is_nominal and len(self._value_counts) <= MAX_NUMERIC_LEVELS
        # The column is numeric if over half of its cells are numbers, or over 90% if it has few
        # distinct values. The other cells are data errors, which are reported when the column is
        # read.
        is_numeric = self._number_count > self._row_count * (0.9 if has_few_values else 0.5)
        if is_numeric and not (is_nominal and has_few_values):
            return {"type": "number"}
        return self._declare_category(self._list_levels_by_frequency(), has_few_values)

    def _get_label(self, value: str) -> str:
        """Return the file's value label for the code `value`, or "" if it has none."""
        labels = self._attributes.value_labels
        return labels.get(normalize_code(value), "") if labels else ""

    def _is_missing(self, value: str) -> bool:
        """Whether `value` is a standard missing token, such as NA, or a configured missing code."""
        return (
            value.strip().casefold() in MISSING_TOKENS
            or normalize_spelling(value) in self._missing_keys
        )

    def _has_labelled_levels(self) -> bool:
        """Whether the column is categorical because at least half its codes have value labels.

        A measurement can also have a few labelled codes. Raises `InputError` if the column could be
        either categorical or a measurement.
        """
        if not self._attributes.value_labels:
            return False
        codes = [
            ObservedCode(normalize_code(value), self._get_label(value), count)
            for value, count in self._value_counts.items()
        ]
        codes = [code for code in codes if not (code.label and is_missing_label(code.label))]
        labelled_codes = [code for code in codes if code.label]
        if labelled_codes and 2 * len(labelled_codes) >= len(codes):
            return True
        # A label such as "90 or older" for 90 describes a quantity. Any other label on a numeric
        # code suggests a category, if there are few codes.
        if len(codes) <= MAX_NUMERIC_LEVELS and any(
            isinstance(code.code, float) and not is_quantity_label(code.label, code.code)
            for code in labelled_codes
        ):
            raise InputError(
                f"has value labels for {len(labelled_codes)} of its {len(codes)} codes, so it "
                f"could be a category or a number; {DECLARE_TYPE_HINT}"
            )
        return False

    def _list_levels_by_frequency(self) -> list[str]:
        """Return the distinct values, as their labels if they have any, most frequent first."""
        values = sorted(self._value_counts, key=lambda value: (-self._value_counts[value], value))
        return [self._get_label(value) or value for value in values]

    def _list_metadata_levels(self) -> list[str]:
        """Return the levels in the order of the file's metadata, followed by any others observed.

        Unobserved levels are included only for a pandas categorical (`keeps_unused_levels`).
        """
        attributes = self._attributes
        observed_levels = self._list_levels_by_frequency()
        if attributes.keeps_unused_levels:
            return [
                level
                for level in attributes.levels
                if level.strip() and normalize_spelling(level) not in self._missing_keys
            ]
        metadata_levels = map(str.strip, attributes.value_labels.values() or attributes.levels)
        observed_set = set(observed_levels)
        observed_metadata_levels = [level for level in metadata_levels if level in observed_set]
        return list(dict.fromkeys([*observed_metadata_levels, *observed_levels]))

    def _declare_category(self, values: list[str], has_few_values: bool) -> dict[str, Any]:
        """Return a categorical predictor's declaration, with `values` as its levels.

        A column with many distinct values is first checked, as it may really contain dates,
        measurements or free text. Values that differ only in letter case are merged, except in a
        pandas categorical (`keeps_unused_levels`).
        """
        if not has_few_values:
            self._check_level_count(values)
        if not self._attributes.keeps_unused_levels:
            spellings: dict[str, str] = {}
            for value in values:
                spellings.setdefault(casefold_text(value), value)
            values = list(spellings.values())
        return {"type": "category", "levels": values}

    def _check_level_count(self, levels: list[str]) -> None:
        """Raise `InputError` if `levels` look like dates or numbers, or are too many."""

        def has_majority_match(pattern: str) -> bool:
            """Whether more than half of `levels` match the regular expression `pattern`."""
            return sum(bool(re.match(pattern, level)) for level in levels) > len(levels) / 2

        if has_majority_match(DATE_PATTERN):
            raise InputError(f"holds {DATE_TYPE_MESSAGE}")
        # Levels such as "<5" or "12" may be a measurement stored as text. A pandas categorical
        # (`keeps_unused_levels`) is exempt, because the user chose that type.
        if not self._attributes.keeps_unused_levels and has_majority_match(r"[<>≤≥+-]?\s*\d"):
            raise InputError(
                "holds many numbers as text, labels or factor levels, so it could be a measurement "
                f"or a category; {DECLARE_TYPE_HINT}"
            )
        if len(levels) > self._max_levels:
            raise InputError(
                f"has over {self._max_levels:,} levels, the limit for an inferred category; group "
                f"them, or {DECLARE_TYPE_HINT}"
            )
        min_rows_per_level = (
            MIN_ROWS_PER_LEVEL_HIGH_CARDINALITY
            if len(self._value_counts) > HIGH_CARDINALITY_THRESHOLD
            else MIN_ROWS_PER_LEVEL
        )
        if self._row_count < min_rows_per_level * len(self._value_counts):
            raise InputError(
                f"has {len(self._value_counts):,} levels in {self._row_count:,} rows, and an "
                f"inferred category needs an average of {min_rows_per_level} rows per level; "
                f"group them, or {DECLARE_TYPE_HINT}"
            )
