"""Optimised sorting, searching, exponential and matrix kernels against direct computation."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chariot.stats.exponential import exponentiate_in_place
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import parse_formula
from chariot.stats.imputation.pmm import MissingPatternCache, match_donors
from chariot.stats.sorting import argsort_stable, find_unique, searchsorted_right


@st.composite
def generate_near_tied_values(draw):
    """Draw 3,000 values with ties and near ties, of which the first may be an extreme outlier."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    tied_values = rng.normal(size=3000).round(decimals=draw(st.integers(0, 6)))
    values = tied_values + 1e-15 * rng.integers(3, size=3000)
    values[0] = draw(st.sampled_from([0, 1e12, -1e300, np.inf]))
    return values


@given(generate_near_tied_values(), generate_near_tied_values())
def test_sort_unique_and_search_match_numpy(values, other_values):
    assert_array_equal(argsort_stable(values), np.argsort(values, kind="stable"))
    assert_array_equal(times := find_unique(values), np.unique(values))
    # Small non-negative integers have their own fast path, which negative integers must bypass.
    small_integers, signed_integers = np.arange(3000) % 7, np.arange(-1500, 1500)
    for queries in (values, other_values, small_integers, signed_integers):
        assert_array_equal(
            searchsorted_right(times, queries), np.searchsorted(times, queries, "right")
        )


@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(0, 30))
def test_pmm_selects_donor_at_drawn_distance_rank(seed, donor_count, extra_count):
    """Predictive mean matching takes the kth nearest donor, for a random k up to `donor_count`."""
    rng = np.random.default_rng(seed)
    donor_scores = rng.normal(size=donor_count + extra_count)
    recipient_scores = rng.normal(0, 3, 200)
    # Reproduce the ranks that `match_donors` draws from the same seed.
    rank = (np.random.default_rng(1).random(200) * donor_count).astype(int)
    distance_order = np.argsort(np.abs(donor_scores - recipient_scores[:, None]))
    donor_indices = match_donors(
        donor_scores, recipient_scores, donor_count, np.random.default_rng(1)
    )
    assert_array_equal(donor_indices, distance_order[np.arange(200), rank])


def test_exponentiate_matches_numpy():
    """Cover -708 to 709, where exp(x) neither underflows nor overflows, and values beyond that."""
    x = np.append(np.linspace(-708, 709, 10**5), [np.nan, np.inf, -np.inf, 1e300, -800])
    actual = x.copy()
    exponentiate_in_place(actual)
    with np.errstate(over="ignore"):
        assert_allclose(actual, np.exp(x), rtol=5e-16)


def test_equal_rows_have_identical_linear_predictors():
    """100 copies of 7 rows give exactly 7 values, so rounding error cannot break ties in risk."""
    rng = np.random.default_rng(1)
    design = DesignMatrix.from_matrix(np.tile(rng.normal(size=(7, 30)), (100, 1)))
    assert len(np.unique(design.compute_linear_predictor(rng.normal(size=30)))) == 7


def test_cached_cross_products_are_updated_after_imputation():
    """X'X is cached by missing-data pattern, and must be refreshed when values are imputed.

    Before imputing each variable, compare the cached X'X with a direct calculation. Both cover the
    training rows in which that variable is observed.
    """
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(8000, 3)), columns=list("abc"))
    design = DesignMatrix(parse_formula("a * b + c").build_model_spec(frame), frame)
    observed_masks = {
        name: rng.random(8000) < proportion
        for name, proportion in zip("abc", (0.5, 0.7, 0.95), strict=True)
    }
    is_training = rng.random(8000) < 0.9
    patterns = MissingPatternCache(design, observed_masks, is_training)
    for name in ["a", "b", "c", "b", "a", "b"]:  # an irregular order, with repeats
        is_observed = observed_masks[name]
        assert_allclose(
            patterns.compute_cross_products(name),
            design.compute_cross_products((is_observed & is_training).astype(float)),
        )
        missing_indices = np.flatnonzero(~is_observed)
        donor_indices = rng.choice(np.flatnonzero(is_observed), len(missing_indices))
        design.copy_values(name, missing_indices, donor_indices)
        patterns.invalidate(name)
