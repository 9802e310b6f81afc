"""Contingency cells of a model's discrete variables, and the coefficients that depend on each.

A *cell* is one combination of levels in a term, such as stage I, or treated and marker-negative. To
find the coefficients that a cell determines, its indicator and the design columns are written as
polynomials in the non-reference basis components. A reference level's indicator is 1 minus the
others, so every coefficient of a categorical variable also depends on the reference level.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.formula.model_spec import Basis, DesignColumn, ModelSpec
from chariot.stats.linear_algebra import Cholesky
from chariot.study.base import FrozenModel, create_omittable_field

# maps each monomial (a set of components) to its coefficient
Polynomial = dict[frozenset[str], float]
CONSTANT: frozenset[str] = frozenset()


class CellCondition(FrozenModel):
    """A condition that `variable` equals `level` or, if numeric, differs from `other_than`."""

    variable: str
    level: str | None = create_omittable_field(None)
    other_than: float | None = create_omittable_field(None)


class ContingencyCell(FrozenModel):
    """A combination of conditions on discrete variables, with its number of events."""

    conditions: tuple[CellCondition, ...]
    event_count: int | None = create_omittable_field(None)  # absent from a released model

    def select_rows(self, spec: ModelSpec, frame: pd.DataFrame) -> BoolArray:
        """Return a mask of the rows that meet all of this contingency cell's conditions.

        A condition is either that a categorical variable equals `level`, or that a numeric variable
        differs from `other_than`. `spec` gives each variable's coding. `frame` must have no missing
        values.
        """
        bases = {basis.variable: basis for basis in spec.bases}
        mask = np.ones(len(frame), dtype=bool)
        for condition in self.conditions:
            basis = bases[condition.variable]
            if condition.level is None:
                mask &= basis.to_finite_floats(basis.extract_values(frame)) != condition.other_than
            else:
                mask &= basis.encode_levels(basis.extract_values(frame)) == basis.levels.index(
                    condition.level
                )
        return mask


def select_cell_rows(
    cells: Iterable[ContingencyCell], spec: ModelSpec, frame: pd.DataFrame
) -> BoolArray:
    """Return a mask of the rows of `frame` in any of the `cells` (combinations of levels)."""
    mask = np.zeros(len(frame), dtype=bool)
    for cell in cells:
        mask |= cell.select_rows(spec, frame)
    return mask


def count_cell_events(
    spec: ModelSpec, patients: pd.DataFrame, event: BoolArray
) -> tuple[ContingencyCell, ...]:
    """Return every contingency cell that determines a coefficient, with its event count.

    A cell is one combination of levels of the discrete variables in a model term, such as treated
    and stage I. Events are not counted in patients who have a missing value in those variables.
    """
    cases = patients.loc[event, spec.variables]
    # For each variable: its categories (`conditions`; none if it is continuous), and each case's
    # category code (-1 if it is in no category).
    encodings = {basis.variable: _encode_cases(basis, patients, cases) for basis in spec.bases}
    discrete_variables = {variable for variable, (conditions, _) in encodings.items() if conditions}
    cells = []
    variable_combinations = dict.fromkeys(
        _list_discrete_variables(spec, column, discrete_variables) for column in spec.columns
    )
    for variables in variable_combinations:
        if variables:
            # Cross-tabulate the cases by these variables.
            conditions, codes = zip(*(encodings[variable] for variable in variables), strict=True)
            shape = tuple(map(len, conditions))
            observed_codes = np.array(codes)[:, np.min(codes, axis=0) >= 0]
            counts = np.bincount(
                np.ravel_multi_index(tuple(observed_codes), shape), minlength=prod(shape)
            )
            cells += [
                ContingencyCell(conditions=combination, event_count=count)
                for combination, count in zip(product(*conditions), counts.tolist(), strict=True)
            ]
    # A cell determines a coefficient if the model can change the linear predictor in that cell
    # alone. `_expand_cells` yields only such cells.
    return tuple(dict.fromkeys(cell for cell, _ in _expand_cells(spec, cells)))


def count_cell_outcomes(
    spec: ModelSpec, patients: pd.DataFrame, event: BoolArray
) -> tuple[ContingencyCell, ...]:
    """Return the contingency cells of a binary outcome, each with the count of its rarer class.

    A cell with few non-events is as unstable, and as disclosive, as one with few events.
    """
    rarer_cells: dict[tuple[CellCondition, ...], ContingencyCell] = {}
    for mask in (event, ~event):
        for cell in count_cell_events(spec, patients, mask):
            candidates = (rarer_cells.get(cell.conditions, cell), cell)
            rarer_cells[cell.conditions] = min(candidates, key=lambda c: c.event_count or 0)
    return tuple(rarer_cells.values())


def _encode_cases(
    basis: Basis, patients: pd.DataFrame, cases: pd.DataFrame
) -> tuple[list[CellCondition], IntArray]:
    """Return the categories of one variable in which events are counted, and each case's code.

    `cases` are the `patients` with an event. Each category is a condition on the variable:

    - Categorical: "equals the level", for each level.
    - Binary numeric: "differs from v", for each value v. This selects the other value.
    - Numeric, where over half of the cases share a value v (say, a dose of 0): "differs from v".
      The remaining cases may be few, yet they determine the coefficient.
    - Any other numeric variable has no categories.

    A case's code is the index of the condition that it meets, or -1 if it meets none.
    """
    name = basis.variable
    values = basis.extract_values(cases)
    is_observed = cases[list(basis.inputs)].notna().all(axis=1).to_numpy()
    codes = np.full(len(cases), -1)
    if basis.levels:
        codes[is_observed] = basis.encode_levels(values[is_observed])
        return [CellCondition(variable=name, level=level) for level in basis.levels], codes
    frequencies = values[is_observed].value_counts()
    excluded_values = list(frequencies.index[:1]) if 2 * frequencies.max() > len(values) else []
    if (
        len(frequencies) <= 2
        and len(unique_values := basis.extract_values(patients).dropna().unique()) <= 2
    ):
        excluded_values = sorted(unique_values)
    for index, value in enumerate(excluded_values):
        codes[is_observed & (values != value).to_numpy()] = index
    return [
        CellCondition(variable=name, other_than=float(value)) for value in excluded_values
    ], codes


def _list_discrete_variables(
    spec: ModelSpec, column: DesignColumn, discrete_variables: set[str]
) -> tuple[str, ...]:
    """Return the sorted names of the `discrete_variables` that the design `column` uses."""
    return tuple(
        sorted(
            {spec.basis_by_component[component].variable for component in column}
            & discrete_variables
        )
    )


def _multiply_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    """Multiply two polynomials, each a mapping from a set of factor names to a coefficient.

    A monomial is a set, so a repeated factor counts once (x·x = x), as for a 0/1 indicator.
    """
    result: Polynomial = defaultdict(float)
    for (left_monomial, a), (right_monomial, b) in product(left.items(), right.items()):
        result[left_monomial | right_monomial] += a * b
    return {key: value for key, value in result.items() if value}


def _expand_component(
    basis: Basis, component: str, condition: CellCondition | None = None
) -> Polynomial:
    """Write `component`, one of a variable's spline terms or level indicators, as a polynomial.

    The result maps each monomial, a set of component names, to its coefficient. With a `condition`,
    the result is modified to be 0 wherever the condition is false:

    - For "variable equals `level`", it is that level's indicator.
    - For "variable differs from `other_than`", it is `component` minus its value at `other_than`.
    """
    if condition and condition.level is None:
        component_values = basis.evaluate_numeric(np.array([condition.other_than]))
        excluded_value = component_values[basis.components.index(component)]
        return {frozenset([component]): 1, CONSTANT: -float(excluded_value[0])}
    # An indicator is named by its variable and level, as in "stageII".
    component = basis.variable + str(condition.level) if condition else component
    # The reference level's indicator is 1 minus the other levels' indicators.
    if basis.levels and component == basis.variable + basis.levels[0]:
        return {CONSTANT: 1} | {frozenset([other]): -1 for other in basis.components[1:]}
    return {frozenset([component]): 1}


def _expand_column(
    spec: ModelSpec, column: DesignColumn, cell: ContingencyCell | None = None
) -> Polynomial:
    """Write a design matrix `column` as a polynomial in spline terms and level indicators.

    `column` lists the terms and indicators (components) whose product it is. The result maps each
    monomial, a set of component names, to its coefficient.

    A `cell` is a combination of levels, such as stage II and treated. If one is given, the result
    is modified to be 0 outside that cell: for example, any stage's indicator becomes stage II's.
    """
    conditions = {condition.variable: condition for condition in cell.conditions} if cell else {}
    bases = [spec.basis_by_component[component] for component in column]
    factors = (
        _expand_component(basis, component, conditions.get(basis.variable))
        for basis, component in zip(bases, column, strict=True)
    )
    return reduce(_multiply_polynomials, factors, {CONSTANT: 1.0})


def _expand_cells(
    spec: ModelSpec, cells: Iterable[ContingencyCell]
) -> Iterator[tuple[ContingencyCell, Polynomial]]:
    """Yield each way in which the model can change the linear predictor within one cell alone.

    A cell is a combination of levels of discrete variables. Each result is (cell, polynomial),
    where the polynomial in level indicators and spline terms (components) is 0 outside the cell.
    For example, the model `stage * age` gives the cell "stage II" both stageII and stageII × age.
    """
    cells_by_variables = defaultdict(list)
    for cell in cells:
        cells_by_variables[tuple(condition.variable for condition in cell.conditions)].append(cell)
    discrete_variables = {variable for variables in cells_by_variables for variable in variables}
    model_monomials = {CONSTANT}.union(*(_expand_column(spec, column) for column in spec.columns))
    # Keep one of the design columns that differ only in level, such as stageII × age and
    # stageIII × age. They give the same polynomial, because the cell's level replaces theirs.
    representatives = {
        frozenset(
            basis.variable if (basis := spec.basis_by_component[component]).levels else component
            for component in column
        ): column
        for column in spec.columns
    }
    for column in representatives.values():
        column_variables = _list_discrete_variables(spec, column, discrete_variables)
        for cell in cells_by_variables.get(column_variables, ()):
            # Skip a polynomial that needs a term that the model lacks.
            if (polynomial := _expand_column(spec, column, cell)).keys() <= model_monomials:
                yield cell, polynomial


def limit_by_smaller_cells(cells: Sequence[ContingencyCell]) -> list[ContingencyCell]:
    """Cap each contingency cell's `event_count` at the sum over the cells with fewer events.

    This causes secondary suppression. Suppose that a table's counts are 3, 40 and 200. Suppressing
    only the 3 is not enough, because subtraction from the total reveals it. The capped counts are
    3, 3 and 200, so disclosure control suppresses the second cell too.

    A table consists of the cells with the same variables. Two of its cells are never capped:

    - The smallest, because no cell has fewer events.
    - The largest, because it can serve as the reference level, which has no coefficient.
    """
    by_variables = defaultdict(list)
    limited = []
    for cell in sorted(cells, key=lambda cell: cell.event_count or 0):
        by_variables[tuple(condition.variable for condition in cell.conditions)].append(cell)
    for ordered in by_variables.values():
        counts = np.array([cell.event_count or 0 for cell in ordered])
        counts[1:-1] = np.minimum(counts[1:-1], np.cumsum(counts)[:-2])
        limited += [
            ContingencyCell(conditions=cell.conditions, event_count=count)
            for cell, count in zip(ordered, counts.tolist(), strict=True)
        ]
    return limited


def count_column_events(
    spec: ModelSpec, cells: Sequence[ContingencyCell], event_count: int
) -> IntArray:
    """Return, for each coefficient, the fewest events in any contingency cell that it depends on.

    A cell is a combination of levels of discrete variables. A coefficient that depends on no cell
    gets the total `event_count`.
    """
    # Write each cell and each design column as a polynomial in level indicators and spline terms.
    # A column's coefficient depends on a cell if their polynomials share a monomial. For example,
    # the reference cell stage I is 1 − stageII − stageIII, so both coefficients depend on it.
    min_counts: dict[frozenset[str], int] = defaultdict(lambda: event_count)
    for cell, polynomial in _expand_cells(spec, cells):
        for monomial in polynomial.keys() - {CONSTANT}:
            min_counts[monomial] = min(min_counts[monomial], cell.event_count or 0)
    return np.array(
        [
            min(min_counts[monomial] for monomial in _expand_column(spec, column))
            for column in spec.columns
        ],
        dtype=int,
    )


def count_row_events(
    spec: ModelSpec, cells: Sequence[ContingencyCell], event_count: int, frame: pd.DataFrame
) -> IntArray:
    """Return, for each row of `frame`, the fewest events in any contingency cell that contains it.

    A cell is a combination of levels of discrete variables. A row in no cell gets the total
    `event_count`.
    """
    counts = np.full(len(frame), event_count)
    for cell in cells:
        mask = cell.select_rows(spec, frame)
        counts[mask] = np.minimum(counts[mask], cell.event_count or 0)
    return counts


class Reparameterization(NamedTuple):
    """Outside the excluded cells, Xβ = `intercept` @ β + X[:, `indices`] @ (`matrix` @ β)."""

    indices: IntArray
    matrix: FloatArray
    intercept: FloatArray


def exclude_cells(
    spec: ModelSpec, cells: Sequence[ContingencyCell], min_event_count: int
) -> Reparameterization:
    """Reparameterise the model without the coefficients that only sparse cells determine.

    A cell is a combination of levels of discrete variables. It is sparse if it has fewer than
    `min_event_count` events.

    - Outside the sparse cells, the linear predictor is unchanged.
    - If a reference level is sparse, the level with the most events replaces it.

    The result has the retained columns' indices, and the linear maps from the old coefficients to
    the new coefficients and to an intercept.
    """
    # Write each cell as a polynomial in level indicators and spline terms. For example, stage II is
    # the monomial stageII, and the reference level is 1 − stageII − stageIII.
    excluded_polynomials = []
    event_counts = defaultdict[frozenset[str], int](int)
    for cell, polynomial in _expand_cells(spec, cells):
        if (cell.event_count or 0) < min_event_count:
            excluded_polynomials.append(polynomial)
        elif len(polynomial) == 1:  # the cell corresponds to a single design column
            (monomial,) = polynomial
            event_counts[monomial] = cell.event_count or 0
    # `Cholesky` drops the last of any linearly dependent columns. Sort so that it drops
    # interactions before main effects, and then the level with the most events: the new reference.
    column_event_counts = [event_counts[frozenset(column)] for column in spec.columns]
    interaction_orders = [len(column) for column in spec.columns]
    order = np.lexsort((column_event_counts, interaction_orders))
    columns = [_expand_column(spec, column) for column in spec.columns]
    polynomials = [*excluded_polynomials, {CONSTANT: 1.0}, *(columns[index] for index in order)]
    # Write each polynomial as a vector. Regress every design column on the sparse cells, the
    # constant and the retained columns, and discard the weights of the sparse cells.
    vectors = pd.DataFrame([*polynomials, *columns], dtype=float).fillna(0).to_numpy()
    spanning_vectors, column_vectors = np.split(vectors, [len(polynomials)])
    cholesky = Cholesky.from_matrix(spanning_vectors @ spanning_vectors.T)
    weights = cholesky.solve(spanning_vectors @ column_vectors.T)[len(excluded_polynomials) :]
    # Remove floating-point error from the weights that should be integers.
    weights = np.where(np.abs(weights - weights.round()) < 1e-9, weights.round(), weights)
    # Row 0 of `weights` is the constant, and the design columns follow in sorted order.
    original_order = 1 + np.argsort(order)
    is_retained = cholesky.is_estimable[len(excluded_polynomials) :][original_order]
    return Reparameterization(
        np.flatnonzero(is_retained), weights[original_order][is_retained], weights[0]
    )
