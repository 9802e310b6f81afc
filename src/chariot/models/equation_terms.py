"""Parse the terms of a published equation into design matrix columns and their values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from chariot.errors import InputError
from chariot.names import find_similar_name
from chariot.stats.formula.formula import Formula
from chariot.stats.formula.model_spec import Basis, DesignColumn, ModelSpec
from chariot.stats.formula.parser import Term, parse_terms
from chariot.study.cohort import Predictor


def parse_published_number(raw_value: Any) -> float:
    """Parse a finite number, accepting a typographic minus, en dash or middle-dot decimal point."""
    try:
        value = float(raw_value.translate(str.maketrans("−–·", "--.")))
    except AttributeError, ValueError:
        value = math.nan
    if not math.isfinite(value):
        suffix = f", not {raw_value}" if isinstance(raw_value, str) else ""
        raise InputError(f"expected one number, such as -0.25{suffix}")
    return value


class EquationTermParser:
    """Parses mappings such as `{log(age): 2.3, stage: {II: 0.4}}` into design matrix columns."""

    def __init__(self, predictors: Sequence[Predictor]) -> None:
        """Build an empty data frame with the predictors' types, to evaluate formula terms on."""
        self._predictors = {predictor.name: predictor for predictor in predictors}
        self._empty_frame = pd.DataFrame(
            {
                predictor.name: pd.Series(
                    dtype=pd.CategoricalDtype(predictor.levels) if predictor.levels else float
                )
                for predictor in predictors
            }
        )
        self._terms: list[Term] = []
        self.errors: list[str] = []

    def parse_entries(self, entries: Mapping[str, Any], key: str) -> dict[DesignColumn, float]:
        """Parse `{term: value}`, such as coefficients, into one number per design matrix column.

        Problems are appended to `errors`, prefixed with `key`, the name of the setting.
        """
        values: dict[DesignColumn, float] = {}
        term_by_column: dict[DesignColumn, str] = {}
        for term_text, raw_value in entries.items():
            try:
                bases = self._parse_bases(term_text)
            except InputError as error:
                self.errors.append(f"{key}: {term_text}: {error}")
                continue
            for parts, value in self._parse_columns(bases, raw_value, f"{key}: {term_text}"):
                column = tuple(sorted(parts))
                if term_by_column.setdefault(column, term_text) != term_text:
                    self.errors.append(
                        f"{key}: {term_text} and {term_by_column[column]} "
                        f"both define the column {':'.join(column)}"
                    )
                values[column] = value
        return values

    def build_spec(self, columns: Sequence[DesignColumn]) -> ModelSpec:
        """Return the model specification of the terms parsed so far, restricted to `columns`."""
        return (
            Formula(tuple(self._terms)).build_model_spec(self._empty_frame).select_columns(columns)
        )

    def _parse_bases(self, text: str) -> list[Basis]:
        """Parse one formula term, and return the basis (set of columns) of each of its variables.

        Categorical variables come first, because their levels are the outer keys of the term's
        coefficients, as in `{II: [0.1, 0.2]}` for stage × a spline.
        """
        terms = parse_terms(text)
        formula = Formula(terms)
        if len(terms) != 1:
            raise InputError("write one term on each line, and an interaction as a:b")
        if unknown_names := [name for name in formula.variables if name not in self._predictors]:
            raise InputError("; ".join(map(self._format_unknown_variable, unknown_names)))
        if any(isinstance(factor.knots, int) for factor in formula.factors):
            raise InputError("give the knot locations explicitly, as in rcs(age, [40, 55, 70])")
        bases = formula.build_model_spec(self._empty_frame).bases
        self._terms += terms
        return sorted(bases, key=lambda basis: not basis.levels)

    def _format_unknown_variable(self, name: str) -> str:
        """Return the error message for an undeclared variable, with a suggested correction."""
        for predictor in self._predictors.values():
            # A name such as stageII is probably R's name for a level of a categorical variable.
            if predictor.levels and name.startswith(predictor.name):
                return f"nest the levels under the variable, as in {predictor.name}: {{LEVEL: 0.5}}"
        suggestion = find_similar_name(name, self._predictors)
        return f"{name} is not among the predictors" + (
            f" (did you mean {suggestion}?)" if suggestion else ""
        )

    def _parse_columns(
        self, bases: list[Basis], raw_value: Any, key: str
    ) -> Iterator[tuple[DesignColumn, float]]:
        """Yield (design matrix column, value) pairs for one formula term, by recursion on `bases`.

        `bases` has the spline or indicator columns ("parts") of each variable in the term. A design
        matrix column is the product of one part from each variable.

        `raw_value` is nested by variable. For stage × a spline of age, `{II: [0.1, 0.2]}` gives the
        coefficients of stage II × each of the spline's two columns.

        Errors are appended to `self.errors`, prefixed with the setting's name, `key`.
        """
        try:
            if not bases:
                yield (), parse_published_number(raw_value)
                return
            basis, *remaining_bases = bases
            for part, part_value, part_key in self._split_by_part(basis, raw_value, key):
                for column, value in self._parse_columns(remaining_bases, part_value, part_key):
                    yield (part, *column), value
        except InputError as error:
            self.errors.append(f"{key}: {error}")

    def _split_by_part(self, basis: Basis, raw_value: Any, key: str) -> list[tuple[str, Any, str]]:
        """Split `raw_value` among the parts (spline or indicator columns) of `basis`.

        Return (part name, its value, prefix for error messages) for each part.
        """
        parts = basis.components
        if basis.levels:
            return self._split_by_level(basis, raw_value, key)
        if isinstance(raw_value, list) and len(raw_value) == len(parts) > 1:
            return [
                (part, part_value, key) for part, part_value in zip(parts, raw_value, strict=True)
            ]
        if len(parts) > 1:
            raise InputError(f"give a list of {len(parts)} numbers, for {', '.join(parts)}")
        return [(parts[0], raw_value, key)]

    def _split_by_level(self, basis: Basis, raw_value: Any, key: str) -> list[tuple[str, Any, str]]:
        """Split `{level: value}` into (indicator column, value, prefix for error messages) tuples.

        Every level of the categorical `basis` is required except the reference level.
        """
        reference, *other_levels = basis.levels
        if not isinstance(raw_value, dict):
            example = ", ".join(f"{level}: ..." for level in other_levels)
            raise InputError(f"give a number for each level of {basis.variable}, as {{{example}}}")
        if unknown_levels := [level for level in raw_value if level not in basis.levels]:
            self.errors.append(
                f"{key}: {basis.variable} has no level {', '.join(map(str, unknown_levels))}; "
                f"its levels are {', '.join(basis.levels)}"
            )
        if missing_levels := [level for level in other_levels if level not in raw_value]:
            self.errors.append(
                f"{key}: give a number for {', '.join(missing_levels)}, even if it is 0; "
                f"only the reference level, {reference}, may be omitted"
            )
        return [
            (part, raw_value[level], f"{key}: {level}")
            for level, part in zip(basis.levels, basis.components, strict=True)
            if level in raw_value
        ]
