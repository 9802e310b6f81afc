"""Predictive mean matching: Bayesian linear regression and donor selection.

The regressions' cross-products (X'X) are cached by missing-data pattern. They are reused for every
variable observed in that pattern, until one of its missing variables is imputed again. Each
iteration therefore needs about one pass over the data, regardless of the number of variables.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numba import uint64

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.jit import jit_compile
from chariot.stats.linear_algebra import ALIASING_TOLERANCE, PredictorMoments
from chariot.stats.sorting import argsort_stable, searchsorted_right

MIN_PATTERN_ROWS, MAX_PATTERNS = 1000, 30


class MissingPatternCache:
    """A cache of [1 X]'[1 X] for each frequent missing-data pattern among the training rows."""

    def __init__(
        self,
        design: DesignMatrix,
        observed: Mapping[str, BoolArray],
        training_mask: BoolArray | bool,
    ) -> None:
        """Group the training rows by missing-data pattern, given each variable's `observed` mask.

        Cross-products are cached only for frequent patterns. For the remaining rows, they are
        recomputed on every use.
        """
        self._design = design
        self._unit_weights = np.ones(design.row_count)
        # Number the patterns by appending one binary digit per variable. `factorize` renumbers
        # them from 0 after each digit, which prevents overflow.
        pattern = np.zeros(design.row_count, int)
        for is_observed in observed.values():
            pattern = pd.factorize(2 * pattern + is_observed)[0]
        is_uncached = np.ones(design.row_count, bool) & training_mask
        counts = np.bincount(pattern[is_uncached])
        self._pattern_rows: list[IntArray] = []
        for pattern_id in np.argsort(-counts, kind="stable")[:MAX_PATTERNS]:
            if counts[pattern_id] >= MIN_PATTERN_ROWS:
                self._pattern_rows.append(np.flatnonzero(is_uncached & (pattern == pattern_id)))
                is_uncached[self._pattern_rows[-1]] = False
        self._uncached_rows = {
            name: np.flatnonzero(is_uncached & is_observed)
            for name, is_observed in observed.items()
        }
        # The frequent patterns in which each variable is observed. Any row represents its pattern.
        self._observed_patterns = {
            name: {
                pattern_id
                for pattern_id, rows in enumerate(self._pattern_rows)
                if is_observed[rows[0]]
            }
            for name, is_observed in observed.items()
        }
        self._cache: dict[int, FloatArray] = {}

    def compute_cross_products(self, name: str) -> FloatArray:
        """Return [1 X]'[1 X] over the training rows in which variable `name` is observed.

        X is the design matrix. The result adds the cached matrices of the frequent missing-data
        patterns to a fresh calculation for the remaining rows.
        """
        total = self._design.compute_cross_products(self._unit_weights, self._uncached_rows[name])
        for pattern_id in sorted(self._observed_patterns[name]):
            if pattern_id not in self._cache:
                self._cache[pattern_id] = self._design.compute_cross_products(
                    self._unit_weights, self._pattern_rows[pattern_id]
                )
            total += self._cache[pattern_id]
        return total

    def invalidate(self, name: str) -> None:
        """Discard the cached cross-products of the patterns in which variable `name` is missing.

        Call this after `name` is imputed again, which changes its values only in those patterns.
        """
        self._cache = {
            pattern_id: products
            for pattern_id, products in self._cache.items()
            if pattern_id in self._observed_patterns[name]
        }


@dataclass(frozen=True)
class PosteriorRegression:
    """Least-squares coefficients from the observed rows, and one draw from their posterior."""

    coefficients: FloatArray
    drawn_coefficients: FloatArray
    intercept_shift: float  # the drawn intercept minus the estimated one
    is_dropped: BoolArray  # constant or aliased predictors


def fit_bayesian_regression(
    cross_products: FloatArray,
    is_predictor: BoolArray,
    is_response: BoolArray,
    rng: np.random.Generator,
) -> PosteriorRegression:
    """Fit a linear regression of the `is_response` column, and draw from its posterior.

    The response y is one column of the design matrix X. `is_predictor` and `is_response` are masks
    over the columns of X. `cross_products` is [1 X]'[1 X], over the rows in which y is observed.
    """
    moments = PredictorMoments.from_cross_products(cross_products, is_predictor)
    is_dropped = is_predictor & ~moments.cholesky.is_estimable
    # X'y, and the total sum of squares of the response y, both about the means.
    xty = moments.centred_products @ is_response
    total_ss = float(xty @ is_response)
    uncentred_ss_by_column = np.diag(cross_products)[1:]
    if total_ss <= ALIASING_TOLERANCE * uncentred_ss_by_column @ is_response:  # y is constant
        return PosteriorRegression(
            coefficients=np.zeros(len(is_response)),
            drawn_coefficients=np.zeros(len(is_response)),
            intercept_shift=0,
            is_dropped=is_dropped,
        )

    beta = moments.cholesky.solve(xty)
    residual_ss = max(float(total_ss - 2 * beta @ xty + beta @ moments.centred_products @ beta), 0)
    residual_df = max(moments.row_count - moments.cholesky.is_estimable.sum() - 1, 1)
    sigma = np.sqrt(residual_ss / rng.chisquare(residual_df))
    perturbation = sigma * moments.cholesky.draw_normal(rng)  # from N(0, sigma² (X'X)⁻¹)
    # The intercept is mean(y) - beta @ means, so it shifts with the draws of both mean(y) and beta.
    intercept_shift = (
        sigma * rng.standard_normal() / np.sqrt(moments.row_count) - perturbation @ moments.means
    )
    return PosteriorRegression(beta, beta + perturbation, float(intercept_shift), is_dropped)


def match_donors(
    donor_scores: FloatArray,
    recipient_scores: FloatArray,
    donor_count: int,
    rng: np.random.Generator,
) -> IntArray:
    """Return, for each recipient, the index of a random one of the `donor_count` nearest donors.

    In predictive mean matching, a recipient has a missing value and a donor an observed one. Their
    scores are their predicted means. Ties are broken at random.
    """
    order = argsort_stable(donor_scores)
    padding = np.full(donor_count, np.inf)
    sorted_scores = donor_scores[order]
    indices = searchsorted_right(sorted_scores, recipient_scores)
    padded = np.concatenate([-padding, sorted_scores, padding])
    _select_donor_indices(
        indices, padded, recipient_scores, donor_count, rng.random(len(recipient_scores))
    )
    return order[indices]


@jit_compile
def _select_donor_indices(
    indices: IntArray,
    donor_scores: FloatArray,
    recipient_scores: FloatArray,
    donor_count: int,
    uniform: FloatArray,
) -> None:
    """Overwrite `indices` with the index of a randomly selected near donor for each recipient.

    - Scores are predicted means. `donor_scores` is sorted, and padded with `donor_count` infinities
      at each end.
    - On entry, `indices` counts the donors whose score is at most the recipient's.
    - `uniform` has one random number in [0, 1) per recipient. It selects one of the `donor_count`
      nearest donors, by a `rank` that is 0 for the nearest.

    For speed, comparisons are used as 0 or 1 instead of branching. Casting an index to `uint64`
    skips numba's check for negative indices.
    """
    for i, score in enumerate(recipient_scores):
        upper_index = indices[i] + donor_count  # the first donor with a higher score
        rank = int(uniform[i] * donor_count)
        # The `rank + 1` nearest donors are a contiguous window. Start with it wholly above `score`,
        # and shift it down by one for each lower donor that is nearer than the one it displaces.
        window_start = upper_index
        for j in range(donor_count):
            lower_score = donor_scores[uint64(upper_index - 1 - j)]
            upper_score = donor_scores[uint64(upper_index + rank - j)]
            window_start -= (j <= rank) & (score - lower_score < upper_score - score)
        # Select the end of the window that is further from the recipient's score.
        lower_distance = score - donor_scores[uint64(window_start)]
        upper_distance = donor_scores[uint64(window_start + rank)] - score
        start = window_start + rank * (lower_distance < upper_distance)
        stop = start + 1
        matched_score = donor_scores[uint64(start)]
        # Widen `start:stop` to all donors that are tied with the selected one.
        if (
            donor_scores[uint64(start - 1)] == matched_score
            or donor_scores[uint64(stop)] == matched_score
        ):
            start = np.searchsorted(donor_scores, matched_score)
            stop = np.searchsorted(donor_scores, matched_score, "right")
        tie_breaker = uniform[i] * donor_count - rank  # also uniform on [0, 1)
        indices[i] = start - donor_count + int(tie_breaker * (stop - start))
