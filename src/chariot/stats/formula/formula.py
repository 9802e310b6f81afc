"""Model formulas in R syntax, such as `rcs(age, 4) * (smoking + log(sbp))`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import prod

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.coercion import coerce_predictor, require_columns, to_float_array
from chariot.stats.formula.knots import MIN_KNOTS, select_knots
from chariot.stats.formula.model_spec import Basis, DesignColumn, ModelSpec
from chariot.stats.formula.parser import (
    MAX_COLUMNS,
    Covariate,
    Term,
    check_column_count,
    parse_terms,
)

# A variable's distinct values in increasing order, and how often each occurs.
ValueFrequencies = tuple[FloatArray, IntArray]


@dataclass(frozen=True)
class Formula:
    """The expanded terms of a formula, before knots and levels are determined from data."""

    terms: tuple[Term, ...]

    @property
    def factors(self) -> list[Covariate]:
        """The distinct covariates in the terms, each with its transformation, such as a spline."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def variables(self) -> list[str]:
        """The distinct names of the data columns that the formula uses."""
        return list(dict.fromkeys(name for factor in self.factors for name in factor.inputs))

    def drop_variables(self, variables: Collection[str]) -> Formula:
        """Drop every term that uses one of these variables."""
        return Formula(
            tuple(
                term
                for term in self.terms
                if all(set(factor.inputs).isdisjoint(variables) for factor in term)
            )
        )

    def __add__(self, other: Formula) -> Formula:
        """Concatenate two formulas. If both have a spline of a variable, use the one in `self`.

        Each term is a tuple of `factor`s: the covariates that it multiplies, of any type.
        """
        splines = {factor.variable: factor for factor in self.factors if factor.knots}
        new_terms = [
            tuple(
                splines.get(factor.variable, factor) if factor.knots else factor for factor in term
            )
            for term in other.terms
        ]
        return Formula(self.terms + tuple(new_terms))

    def build_model_spec(
        self,
        frame: pd.DataFrame,
        get_frequencies: Callable[[Basis], ValueFrequencies] | None = None,
    ) -> ModelSpec:
        """Expand the terms into design columns, with levels and knots determined from `frame`.

        A term is a product of factors, which may be continuous or categorical. Each factor's
        `Basis` codes it as one or more columns, such as spline terms or level indicators.

        `get_frequencies`, if given, supplies the distribution of a variable for placing its knots.
        """
        require_columns(frame, self.variables, "the formula")
        get_frequencies = get_frequencies or (
            lambda basis: count_value_frequencies(basis.extract_values(frame))
        )
        bases = {factor: _build_basis(factor, frame, get_frequencies) for factor in self.factors}
        _check_name_collisions(bases.values())
        intercept_term = ()
        term_sets = {frozenset(term) for term in (*self.terms, intercept_term)}
        # The keys are sets, so that a:b and b:a are the same column.
        columns: dict[frozenset[str], DesignColumn] = {}
        positions = {factor: position for position, factor in enumerate(bases)}
        for term in self.terms:
            components = []  # for each factor of the term, the names of its basis functions
            for factor in sorted(term, key=positions.__getitem__):
                # As in R, a categorical factor omits its reference level only if the model also
                # has the term without that factor.
                basis = bases[factor]
                omits_reference = bool(basis.levels) and frozenset(term) - {factor} in term_sets
                components.append(basis.components[1:] if omits_reference else basis.components)
            check_column_count(len(columns) + prod(map(len, components)))
            # `product` varies its last argument fastest, whereas R varies the first factor fastest.
            for reversed_names in product(*reversed(components)):
                distinct_names = tuple(dict.fromkeys(reversed(reversed_names)))
                columns.setdefault(frozenset(distinct_names), distinct_names)
        return ModelSpec(bases=tuple(bases.values()), columns=tuple(columns.values()))


def parse_formula(text: str) -> Formula:
    """Parse a formula that must not contain strata()."""
    formula, strata = parse_stratified_formula(text)
    if strata:
        raise InputError(
            "only chariot.fit_cox takes strata(); here, write the variable as an ordinary term or "
            "analyse each stratum separately"
        )
    return formula


def parse_stratified_formula(text: str) -> tuple[Formula, tuple[Covariate, ...]]:
    """Parse a formula into its ordinary terms and the covariates listed in strata()."""
    if not isinstance(text, str):
        raise InputError(f'a formula is text, such as "age + sex", not {type(text).__name__}')
    return _parse_cached(text)


@cache
def _parse_cached(text: str) -> tuple[Formula, tuple[Covariate, ...]]:
    """Parse `text` and separate its strata() terms, which must not be in interactions."""
    terms = parse_terms(text)
    if any(len(term) > 1 and factor.strata for term in terms for factor in term):
        raise InputError(
            "strata() cannot be part of an interaction. For an effect of x in each stratum of a "
            "category g, chariot.fit_cox takes x:g + strata(g)"
        )
    # `term[0].strata` is non-empty only for a strata() term, and lists its arguments.
    strata = dict.fromkeys(covariate for term in terms for covariate in term[0].strata)
    return Formula(tuple(term for term in terms if not term[0].strata)), tuple(strata)


def list_formula_variables(text: str) -> list[str]:
    """Return a formula's variables, or [] if it is invalid; other checks report that error."""
    with suppress(InputError):
        return parse_formula(text).variables
    return []


def _build_basis(
    factor: Covariate, frame: pd.DataFrame, get_frequencies: Callable[[Basis], ValueFrequencies]
) -> Basis:
    """Return the coding of `factor`: categorical, spline, fractional polynomial or linear.

    - Levels come from `frame`.
    - If `factor.knots` is a count, the knots are quantiles of the distribution that
      `get_frequencies` returns.
    - `factor.computed` is true for an expression such as I(age^2), and false for a plain column.
    """
    name = factor.variable
    knots = factor.knots
    linear_basis = Basis(variable=name, computed=factor.computed)
    values = coerce_predictor(linear_basis.extract_values(frame), name)
    if not pd.api.types.is_numeric_dtype(values):
        if knots or factor.powers:
            raise InputError(f"{name} must hold numbers, not text")
        return Basis(variable=name, levels=_list_levels(name, values))
    if isinstance(knots, int):
        unique_values, counts = get_frequencies(linear_basis)
        if len(unique_values) <= MIN_KNOTS:
            raise InputError(f"{name} has too few distinct values for a spline")
        knots = select_knots(unique_values, counts, knots)
    return Basis(variable=name, knots=knots, powers=factor.powers, computed=factor.computed)


def count_value_frequencies(
    values: pd.Series, frequency_weights: FloatArray | IntArray | None = None
) -> ValueFrequencies:
    """Return the sorted distinct finite `values` and their counts, optionally weighted."""
    numbers = to_float_array(values)
    if frequency_weights is None:
        return np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    counts = pd.Series(frequency_weights).groupby(numbers).sum()
    counts = counts[(counts > 0) & np.isfinite(counts.index)]
    return counts.index.to_numpy(), counts.to_numpy(dtype=int)


def _list_levels(name: str, values: pd.Series) -> tuple[str, ...]:
    """Return a categorical variable's levels, with the reference level first.

    A pandas categorical keeps its category order. Otherwise the most frequent value is the
    reference, and the rest follow in sorted order.
    """
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = list(values.cat.categories.astype(str))
    else:
        counts = values.value_counts().rename(index=str).sort_index()
        mode = list(counts.nlargest(1).index)
        levels = mode + list(counts.index.drop(mode))
    if len(levels) > MAX_COLUMNS:
        raise InputError(f"{name} has {len(levels):,} levels, and the limit is {MAX_COLUMNS:,}")
    if not levels:
        raise InputError(f"{name} has no observed values")
    return tuple(levels)


def _check_name_collisions(bases: Collection[Basis]) -> None:
    """Raise if two different basis functions would have the same column name.

    `basis.components` are the column names of one variable. A level's column is named variable +
    level, so level "b" of variable "a" would collide with a variable named "ab".
    """
    basis_by_component: dict[str, Basis] = {}
    for basis in bases:
        for component in basis.components:
            other = basis_by_component.setdefault(component, basis)
            if other.variable != basis.variable:
                raise InputError(
                    f"{other.variable} and {basis.variable} both give {component} as a column "
                    "name; rename one variable"
                )
            is_linear_column = component == basis.variable  # the same whatever the knots
            if other.knots != basis.knots and not is_linear_column:
                raise InputError(
                    f"the formula has two different splines of {basis.variable}; use the same knots"
                )
