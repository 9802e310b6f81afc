"""Removal of sparse contingency cells from a model, and selection of bins with a minimum count."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chariot.stats.disclosure_rules import select_steps
from chariot.stats.formula.cells import (
    count_cell_events,
    count_column_events,
    count_row_events,
    exclude_cells,
)
from chariot.stats.formula.formula import parse_formula

FORMULAS = [
    "stage",
    "a * b",
    "stage * site",
    "rcs(age, 3) * (stage + a)",
    "a * b * stage",
    "age + age:stage",
    "dose * a + coded",
    "coded * age + I(age > 75)",
]


def simulate_cases(seed, row_count=80):
    """Simulate predictors for patients with an event. Some levels are rare, depending on `seed`.

    `a` and `b` are binary 0/1, and `coded` is binary 1/2. `dose` is exactly 5 for most patients.
    """
    rng = np.random.default_rng(seed)

    def draw_category(levels):
        probabilities = rng.dirichlet(np.ones(len(levels)))
        return pd.Categorical(rng.choice(list(levels), row_count, p=probabilities), list(levels))

    return pd.DataFrame(
        {
            "age": rng.uniform(40, 80, row_count),
            "stage": draw_category("wxyz"),
            "site": draw_category("pqr"),
            "a": rng.binomial(1, rng.random(), row_count),
            "b": rng.binomial(1, rng.random(), row_count),
            "coded": 1 + rng.binomial(1, rng.random(), row_count),
            "dose": 5 + rng.binomial(1, rng.random() / 3, row_count) * rng.random(row_count),
        }
    )


@pytest.mark.parametrize("formula", FORMULAS)
@given(seed=st.integers(0, 10_000), threshold=st.integers(1, 15))
def test_excluding_sparse_cells_preserves_the_design_for_other_patients(formula, seed, threshold):
    """A cell is a combination of predictor levels, and is sparse with under `threshold` events.

    `exclude_cells` removes the design columns that only the sparse cells need. For the patients
    outside those cells, a linear map of the retained columns must reproduce the full design matrix.
    """
    cases = simulate_cases(seed)
    spec = parse_formula(formula).build_model_spec(cases)
    cells = count_cell_events(spec, cases, event=np.ones(len(cases), dtype=bool))
    reparameterization = exclude_cells(spec, cells, threshold)
    design = spec.build_matrix(cases)
    smallest_cell_counts = count_row_events(spec, cells, event_count=len(cases), frame=cases)
    is_outside = smallest_cell_counts >= threshold
    retained_columns = design[:, reparameterization.indices]
    reproduced = retained_columns @ reparameterization.matrix + reparameterization.intercept
    assert reproduced[is_outside] == pytest.approx(design[is_outside], abs=1e-7)
    # These patients must also identify every retained coefficient. Skip the cases that can lose
    # rank by chance: cells of under 5 patients, and `dose`, which is nearly constant.
    if threshold >= 5 and is_outside.any() and "dose" not in formula:
        outside_design = np.column_stack([np.ones(len(cases)), retained_columns])[is_outside]
        assert np.linalg.matrix_rank(outside_design) == outside_design.shape[1]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        pytest.param("stage", [3, 3], id="every level depends on the reference level"),
        pytest.param("a * b", [7, 2, 2], id="a main effect depends on two cells"),
        pytest.param("age + a", [33, 13], id="a continuous variable depends on all events"),
    ],
)
def test_column_event_count_is_that_of_its_smallest_cell(formula, expected):
    """Each coefficient gets the event count of the smallest combination of levels it depends on.

    A cell is such a combination. All 33 patients have an event. For example, in `a * b` the
    coefficient of `a` compares the cells (a=0, b=0) and (a=1, b=0). They have 18 and 7 events, so
    its count is 7.
    """
    cases = pd.DataFrame(
        {
            "stage": pd.Categorical(np.repeat(["I", "II", "III"], [3, 10, 20])),
            "a": np.repeat([0, 1, 0, 1], [18, 7, 2, 6]),
            "b": np.repeat([0, 0, 1, 1], [18, 7, 2, 6]),
            "age": np.arange(33),
        }
    )
    spec = parse_formula(formula).build_model_spec(cases)
    cells = count_cell_events(spec, cases, event=np.ones(33, dtype=bool))
    assert count_column_events(spec, cells, event_count=33).tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8), st.integers(0, 3)), min_size=1))
def test_selected_steps_differ_by_at_least_min_count(rows):
    """`select_steps` picks rows of two running totals, so that both rise by at least 10 each time.

    Each of `rows` is (increment of one total, increment of the other, priority). The row with the
    lowest priority value is tried first, so it is picked exactly if both its totals reach 10.
    """
    *increments, priorities = np.transpose(rows)
    counts = np.cumsum(increments, axis=1).T
    mask = select_steps(counts, min_count=10, priorities=priorities)
    assert (np.diff(counts[mask], axis=0, prepend=0) >= 10).all()
    top_priority_index = priorities.argmin()
    assert mask[top_priority_index] == (counts[top_priority_index].min() >= 10)
