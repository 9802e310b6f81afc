"""Linear algebra for symmetric systems that may be rank deficient."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.jit import jit_simd
from chariot.stats.parallel import map_row_chunks

ALIASING_TOLERANCE = 1e-11  # minimum residual fraction of a column's sum of squares
RIDGE_FRACTION = 1e-5
BLOCK_ROWS = 1040  # a block fits in the CPU cache


@dataclass(frozen=True)
class Cholesky:
    """A Cholesky factorisation that skips aliased columns, whose results are set to 0."""

    is_estimable: BoolArray
    lower: FloatArray

    @classmethod
    def from_matrix(
        cls, matrix: FloatArray, uncentred_diagonal: FloatArray | None = None
    ) -> Cholesky:
        """Factorise `matrix`, marking a column as aliased (collinear) if its pivot is negligible.

        `matrix` contains centred cross-products. Pivots are compared with `uncentred_diagonal`, its
        diagonal before centring, which sets the scale of rounding error. An infinite element of
        `uncentred_diagonal` forces that column to be treated as aliased.
        """
        min_pivots = ALIASING_TOLERANCE * (
            np.diag(matrix) if uncentred_diagonal is None else uncentred_diagonal
        )
        lower = _factorise_cholesky(np.ascontiguousarray(matrix), min_pivots)
        is_estimable = np.diag(lower) > 0
        return cls(is_estimable, lower[is_estimable][:, is_estimable])

    def solve(self, rhs: FloatArray) -> FloatArray:
        """Solve matrix @ x = `rhs`, with x = 0 for aliased columns."""
        result = np.zeros_like(rhs)
        # LAPACK's `dpotrs` solves a system from its lower Cholesky factor.
        if len(self.lower):
            result[self.is_estimable] = lapack.dpotrs(
                self.lower, rhs[self.is_estimable], lower=True
            )[0]
        return result

    def compute_inverse(self) -> FloatArray:
        """Return the inverse of the factorised matrix, with 0 in aliased rows and columns."""
        return self.solve(np.eye(len(self.is_estimable)))

    def draw_normal(self, rng: np.random.Generator) -> FloatArray:
        """Draw from a zero-mean normal distribution whose precision is the factorised matrix."""
        result = np.zeros(len(self.is_estimable))
        noise = rng.standard_normal(len(self.lower))
        result[self.is_estimable] = solve_triangular(self.lower.T, noise, check_finite=False)
        return result


@dataclass(frozen=True)
class PredictorMoments:
    """Means and centred cross-products of a design matrix, for linear regression."""

    row_count: float
    means: FloatArray
    centred_products: FloatArray  # the cross-products of all columns about their means
    cholesky: Cholesky  # of the predictors that are neither constant nor aliased, with a ridge

    @classmethod
    def from_cross_products(
        cls, cross_products: FloatArray, is_predictor: BoolArray
    ) -> PredictorMoments:
        """Derive means and centred cross-products from [1 X]'[1 X], where X is the design matrix.

        Also factorise the centred cross-products, with a small ridge. The factorisation skips
        columns that are constant, collinear or not marked in `is_predictor`.
        """
        row_count = cross_products[0, 0]
        sums = cross_products[0, 1:]
        second_moments = cross_products[1:, 1:]
        centred = second_moments - np.outer(sums, sums / row_count)
        # Find the collinear columns before adding the ridge, which would hide them.
        # `uncentred_diagonal` scales each column's tolerance: infinity skips it, and 0 keeps it.
        is_estimable = Cholesky.from_matrix(
            centred, uncentred_diagonal=np.where(is_predictor, np.diag(second_moments), np.inf)
        ).is_estimable
        regularised = centred + np.diag(RIDGE_FRACTION * np.diag(centred))
        return cls(
            row_count,
            sums / row_count,
            centred,
            Cholesky.from_matrix(regularised, uncentred_diagonal=np.where(is_estimable, 0, np.inf)),
        )


def compute_weighted_gram_matrix(x: FloatArray, weights: FloatArray) -> FloatArray:
    """Return X'WX, where W is the diagonal matrix of the non-negative `weights`."""

    def process_chunk(start: int, stop: int) -> FloatArray:
        """Return X'WX over the rows `start:stop`, in blocks that fit in the CPU cache."""
        total = np.zeros((x.shape[1],) * 2)
        for block_start in range(start, stop, BLOCK_ROWS):
            rows = slice(block_start, min(block_start + BLOCK_ROWS, stop))
            block = x[rows] * np.sqrt(weights[rows, None])
            total += block.T @ block
        return total

    return np.sum(map_row_chunks(process_chunk, len(x), x.shape[1]), axis=0)


@jit_simd
def _factorise_cholesky(matrix: FloatArray, min_pivots: FloatArray) -> FloatArray:
    """Return the lower Cholesky factor, with a column of zeros for each collinear column.

    A column is collinear if its pivot (the squared diagonal of the factor) is <= `min_pivots`.
    """
    # Columns are not reordered, so that the later of two collinear columns is dropped, as in R.
    lower = np.zeros_like(matrix)
    for i in range(len(matrix)):
        for j in range(i + 1):
            residual = matrix[i, j]
            for k in range(j):
                residual -= lower[i, k] * lower[j, k]
            if j < i:
                lower[i, j] = residual / lower[j, j] if lower[j, j] > 0 else 0.0
            elif residual > max(min_pivots[i], 0.0):
                lower[i, i] = np.sqrt(residual)
    return lower
