"""Model specifications: design columns with fixed knots and levels, as stored in model files.

A *basis* expands one variable into *components*, such as `age`, `age'` and `age''`. A *column* is a
product of components, named as in R's rms: `age':smokingex`.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from typing import Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.coercion import coerce_predictor, require_columns, to_float_array
from chariot.stats.formula.expressions import parse_expression
from chariot.study.base import FrozenModel, create_omittable_field

DesignColumn = tuple[str, ...]

CHUNK_ROWS = 16_384
MAX_LEVELS_LISTED = 12


class Basis(FrozenModel):
    """The coding of one variable: linear, spline, fractional polynomial or categorical."""

    variable: str
    knots: tuple[float, ...] = ()
    powers: tuple[float, ...] = ()  # 0 means log(x); a repeated power is multiplied by log(x)
    levels: tuple[str, ...] = ()  # the first is the reference
    computed: bool = create_omittable_field(False)  # `variable` is an expression, such as I(age^2)

    @model_validator(mode="after")
    def _check_expression(self) -> Self:
        """Check that `variable` uses only supported syntax, if it is an arithmetic expression."""
        if self.computed:
            parse_expression(self.variable).check_syntax()
        return self

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the data columns used: those in the expression, or the variable itself."""
        return parse_expression(self.variable).variables if self.computed else (self.variable,)

    def extract_values(self, frame: pd.DataFrame) -> pd.Series:
        """Return the variable's column of `frame`, or evaluate it if it is an expression."""
        if self.computed:
            return pd.Series(parse_expression(self.variable).evaluate(frame), frame.index)
        return frame[self.variable]

    @property
    def components(self) -> list[str]:
        """The names of the basis functions: one per level, fractional power or spline term.

        The reference level is included. Spline terms are named as in R's rms: age, age', age''.
        """
        name = self.variable
        if self.levels:
            return [name + level for level in self.levels]
        if self.powers:
            return [
                _format_power_name(name, power, log_power)
                for power, log_power in self.exponent_pairs
            ]
        return [name + "'" * index for index in range(max(len(self.knots) - 1, 1))]

    def get_level(self, component: str) -> str | None:
        """Return the level whose indicator is named `component`; None for a numeric variable."""
        return self.levels[self.components.index(component)] if self.levels else None

    def evaluate(self, values: pd.Series) -> list[FloatArray]:
        """Return one array per basis function, evaluated at `values`, which must not be missing."""
        if self.levels:
            codes = self.encode_levels(values)
            return [(codes == code).astype(float) for code in range(len(self.levels))]
        return self.evaluate_numeric(self.to_finite_floats(values))

    def to_validated_array(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the variable as level codes or finite numbers.

        An int8 column, such as a 0/1 flag, is returned unconverted to save memory.
        """
        values = self.extract_values(frame)
        if self.levels:
            return self.encode_levels(values)
        return values.to_numpy() if values.dtype == np.int8 else self.to_finite_floats(values)

    def evaluate_numeric(self, numbers: np.ndarray) -> list[FloatArray]:
        """Return the linear, spline or fractional polynomial basis functions at `numbers`."""
        x = np.asarray(numbers, dtype=float)
        if self.powers:
            if (x <= 0).any():
                raise InputError(f"{self.variable} must be above 0 for a logarithm or a power")
            return [x**power * np.log(x) ** log_power for power, log_power in self.exponent_pairs]
        return compute_rcs_basis(x, self.knots) if self.knots else [x]

    def to_finite_floats(self, values: pd.Series) -> FloatArray:
        """Convert `values` to floats, and raise if any is non-numeric, missing or infinite."""
        if not pd.api.types.is_numeric_dtype(values := coerce_predictor(values, self.variable)):
            raise InputError(f"{self.variable} must hold numbers")
        if not np.isfinite(x := to_float_array(values)).all():
            raise InputError(f"{self.variable} has missing or infinite values")
        return x

    def encode_levels(self, values: pd.Series) -> IntArray:
        """Return each value's index in `levels`; raise if a value is missing or not a level."""
        categorical = values.astype("category").cat
        levels = pd.Index(self.levels)
        names = categorical.categories.astype(str)
        positions = levels.get_indexer(names)
        # pandas converts an integer column with missing values to floats, so "1.0" matches "1".
        positions = np.where(
            positions < 0, levels.get_indexer(names.str.removesuffix(".0")), positions
        )
        # pandas codes a missing value as -1, which selects the appended -1.
        codes = np.append(positions, -1).astype(np.int16)[categorical.codes.to_numpy()]
        if (codes < 0).any():
            if values.hasnans:
                raise InputError(f"{self.variable} has missing values; impute or drop them")
            can_list_levels = len(self.levels) <= MAX_LEVELS_LISTED
            levels_text = (
                ", ".join(self.levels) if can_list_levels else f"its {len(self.levels)} levels"
            )
            raise InputError(f"{self.variable} has values that are not among {levels_text}")
        return codes

    @property
    def exponent_pairs(self) -> list[tuple[float, int]]:
        """The pair (p, k) for each fractional polynomial term x^p · log(x)^k.

        By convention a power of 0 means log(x), and each repeat of a power adds a factor of log(x).
        """
        return [
            (power, self.powers[:index].count(power) + (power == 0))
            for index, power in enumerate(self.powers)
        ]


class ModelSpec(FrozenModel):
    """The columns of a design matrix, each a product of components of `bases`."""

    bases: tuple[Basis, ...]
    columns: tuple[DesignColumn, ...]

    @model_validator(mode="after")
    def _check_components(self) -> Self:
        """Check that each factor in `columns` names a basis function of one of the variables."""
        # A *component* is the name of a basis function, such as a spline term or a level's
        # indicator.
        unknown_components = {component for column in self.columns for component in column} - set(
            self.basis_by_component
        )
        if unknown_components:
            raise ValueError(
                f"columns: no basis gives {', '.join(sorted(unknown_components))}; "
                "every component must be defined in bases"
            )
        return self

    @classmethod
    def from_main_effects(cls, *bases: Basis) -> ModelSpec:
        """Return a model of numeric variables, with a column for each of their basis functions."""
        return cls(
            bases=bases, columns=tuple((name,) for basis in bases for name in basis.components)
        )

    @property
    def column_names(self) -> list[str]:
        """The design columns' names. An interaction joins its factors with a colon, as in R."""
        return [":".join(column) for column in self.columns]

    @property
    def variables(self) -> list[str]:
        """The distinct names of the data columns that the model uses."""
        return list(dict.fromkeys(name for basis in self.bases for name in basis.inputs))

    @cached_property
    def basis_by_component(self) -> dict[str, Basis]:
        """Maps each basis function's name, such as `age'`, to the coding of its variable."""
        return {component: basis for basis in self.bases for component in basis.components}

    def list_column_variables(self, column: DesignColumn) -> list[str]:
        """Return the names of the data columns that the design `column` is computed from."""
        return list(
            dict.fromkeys(
                name for component in column for name in self.basis_by_component[component].inputs
            )
        )

    def get_basis(self, name: str) -> Basis:
        """Return the first coding of variable `name`, including any levels."""
        return next(basis for basis in self.bases if basis.variable == name)

    def build_regression_masks(self, name: str) -> tuple[BoolArray, BoolArray]:
        """Return two masks of the columns, for a regression of variable `name` on the others.

        The first marks the predictors, which are the columns that do not involve `name`. The second
        marks the response, which is the main effect of its first coding.
        """
        is_predictor = [name not in self.list_column_variables(column) for column in self.columns]
        # A design column is a product (tuple) of basis functions, so a main effect is a 1-tuple.
        response_columns = {(component,) for component in self.get_basis(name).components}
        is_response = [column in response_columns for column in self.columns]
        return np.array(is_predictor), np.array(is_response)

    def select_columns(self, columns: Iterable[DesignColumn]) -> ModelSpec:
        """Return a copy with only the design `columns` and the variable codings that they use."""
        columns = tuple(columns)
        required_bases = {
            self.basis_by_component[component] for column in columns for component in column
        }
        return ModelSpec(
            bases=tuple(basis for basis in self.bases if basis in required_bases), columns=columns
        )

    def build_matrix(self, frame: pd.DataFrame) -> FloatArray:
        """Return the dense design matrix, of shape (rows, columns).

        For large cohorts, use `compute_linear_predictor` or `DesignMatrix` to save memory.
        """
        matrix = np.empty((len(self.columns), len(frame)))
        for index, values in enumerate(self._iter_column_values(frame)):
            matrix[index] = values
        return matrix.T

    def compute_linear_predictor(self, frame: pd.DataFrame, coefficients: FloatArray) -> FloatArray:
        """Return the linear predictor of each row."""
        result = np.zeros(len(frame))
        for start in range(0, len(frame), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            # Add one column at a time: a BLAS matrix product would give identical patients slightly
            # different results, depending on their position in `frame`.
            for values, beta in zip(
                self._iter_column_values(frame.iloc[rows]), coefficients, strict=True
            ):
                result[rows] += beta * values
        return result

    def _iter_column_values(self, frame: pd.DataFrame) -> Iterator[FloatArray]:
        """Return an iterator over the design matrix columns, evaluated on `frame`."""
        require_columns(frame, self.variables, "the model")
        # The values of each basis function, by name. A design column is a product of these.
        components: dict[str, FloatArray] = {}
        for basis in self.bases:
            components.update(
                zip(basis.components, basis.evaluate(basis.extract_values(frame)), strict=True)
            )
        return (
            reduce(np.multiply, [components[component] for component in column])
            for column in self.columns
        )


def compute_rcs_basis(x: FloatArray, knots: tuple[float, ...]) -> list[FloatArray]:
    """Return Harrell's restricted cubic spline basis: x and len(knots) − 2 nonlinear terms."""

    def compute_truncated_cube(knot: float) -> FloatArray:
        """Return max(x − knot, 0)³, divided by the squared range of the knots as in R's rms."""
        excess = np.maximum(x - knot, 0)
        return excess * excess * excess / (knots[-1] - knots[0]) ** 2

    *leading_knots, penultimate, last = knots
    penultimate_cube = compute_truncated_cube(penultimate)
    last_cube = compute_truncated_cube(last)
    return [x] + [
        compute_truncated_cube(knot)
        - (penultimate_cube * (last - knot) - last_cube * (penultimate - knot))
        / (last - penultimate)
        for knot in leading_knots
    ]


def _format_power_name(variable: str, power: float, log_power: int) -> str:
    """Return the column name of the term variable^power · log(variable)^log_power."""
    power_text = {0.0: "", 1.0: variable}.get(power, f"{variable}^{power:g}")
    log_text = {0: "", 1: f"log({variable})"}.get(log_power, f"log({variable})^{log_power}")
    return "*".join(filter(None, [power_text, log_text]))
