"""Imputation of a categorical variable by multinomial logistic regression, fitted by L-BFGS."""

from collections import deque
from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh, solve_triangular

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.formula.design_matrix import CHUNK_ROWS, DesignMatrix
from chariot.stats.linear_algebra import PredictorMoments

# Weak normal priors keep the log odds ratios finite for rare levels and rare indicators.
PRECISION_PER_SD = 1.0
PRECISION_PER_INDICATOR = 0.25
# Mean squared distance from the maximum, in standard errors; bootstrap noise is 1 on this scale.
INITIAL_TOLERANCE, REFIT_TOLERANCE = 0.01, 0.1
MIN_COMMON_LEVEL_COUNT = 2_000  # patients

HISTORY_SIZE = 30
MAX_ITERATIONS = 200
MAX_STEP_HALVINGS = 30


class MultinomialImputer:
    """A multinomial regression of one variable on the `is_predictor` columns, for one imputation.

    `levels` are the codes of the `observed` rows, ordered from the rarest to the most frequent.
    Parameter uncertainty comes from bootstrap weights, because the information matrix would need
    one pass over the data per pair of levels. The weights are fixed within an imputation, so each
    iteration's fit needs only a few steps from the previous one.
    """

    def __init__(
        self,
        design: DesignMatrix,
        is_predictor: BoolArray,
        observed: IntArray,
        levels: IntArray,
        rng: np.random.Generator,
    ) -> None:
        """Draw bootstrap weights for the `observed` rows, and set up the optimiser.

        `levels` are those rows' category codes; the last is the reference. The regression uses the
        `is_predictor` columns after whitening (decorrelating and scaling), and starts at the
        intercept-only fit.
        """
        self._design = design
        weights = _draw_bootstrap_weights(levels, rng)
        has_weight = weights > 0
        self._rows = observed[has_weight]
        self._levels = levels[has_weight]
        self._weights = weights[has_weight]
        self._transform, self._precision = _build_whitening_transform(
            design, is_predictor, self._rows, self._weights
        )
        # A predictor that is not estimable, such as a collinear one, has a row of zeros.
        self.is_dropped = is_predictor & ~self._transform[1:].any(axis=1)

        counts = np.bincount(levels, weights)
        non_reference_counts = counts[:-1]
        start = np.zeros((len(self._precision), len(non_reference_counts)))
        start[0] = np.log(non_reference_counts / counts[-1])
        # Precondition the optimiser with the inverse of the information at `start`, where all
        # slopes are 0. For each whitened predictor, that information is the covariance matrix of
        # the multinomial counts plus the prior precision. One eigendecomposition inverts them all.
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.diag(non_reference_counts)
            - np.outer(non_reference_counts, non_reference_counts) / counts.sum()
        )
        information = eigenvalues + self._precision
        self._optimiser = LbfgsOptimiser(
            start, lambda gradient: gradient @ eigenvectors / information @ eigenvectors.T
        )
        self._tolerance = INITIAL_TOLERANCE

    def update_levels(self, levels: IntArray) -> None:
        """Replace the response for later fits. `levels` has a code for every row of the design."""
        self._levels = levels[self._rows]

    def draw_levels(
        self, missing: IntArray, likelihood: FloatArray | None, rng: np.random.Generator
    ) -> IntArray:
        """Refit the model to the current design matrix, and draw a level for each `missing` row.

        `likelihood`, of shape (missing, levels), is the likelihood of any auxiliary data, such as
        later records, under each level. It multiplies the predicted probabilities.
        """
        # The optimiser fits coefficients of decorrelated predictors. `_transform` converts them to
        # coefficients of the original predictors.
        coefficients = self._transform @ self._optimiser.maximise(
            self._evaluate_log_posterior, self._tolerance
        )
        # Later fits start from this solution, and use a looser tolerance.
        self._tolerance = REFIT_TOLERANCE
        levels = np.empty(len(missing), int)
        for start in range(0, len(missing), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            rows = missing[chunk]
            # The last level is the reference, with log odds of 0.
            log_odds = np.vstack(
                [self._design.compute_log_odds(coefficients, rows), np.zeros(len(rows))]
            )
            if likelihood is not None:
                with np.errstate(divide="ignore"):
                    log_odds += np.log(likelihood[chunk].T)
            levels[chunk] = draw_categorical(np.exp(log_odds - log_odds.max(axis=0)), rng)
        return levels

    def _evaluate_log_posterior(self, parameters: FloatArray) -> tuple[float, FloatArray]:
        """Return the log posterior and its gradient, under normal priors on the coefficients.

        `parameters` are the coefficients of the whitened (uncorrelated, unit-variance) predictors.
        """
        log_likelihood, gradient = self._design.evaluate_multinomial(
            self._transform @ parameters, self._rows, self._levels, self._weights
        )
        penalty_gradient = self._precision * parameters
        log_posterior = log_likelihood - np.sum(penalty_gradient * parameters) / 2
        return log_posterior, self._transform.T @ gradient - penalty_gradient


def draw_categorical(odds: FloatArray, rng: np.random.Generator) -> IntArray:
    """Draw one level per column of `odds`, unnormalised probabilities of shape (levels, draws)."""
    cumulative = np.cumsum(odds, axis=0)
    return np.sum(cumulative[:-1] <= rng.random(odds.shape[1]) * cumulative[-1], axis=0)


def _draw_bootstrap_weights(levels: IntArray, rng: np.random.Generator) -> FloatArray:
    """Draw a bootstrap weight with mean 1 and variance 1 for each row, given its category code.

    In a common category the weights are 0 or 2, which halves the rows to process. In a rare
    category they are exponentially distributed, so that no row is dropped.
    """
    is_common = np.bincount(levels)[levels] >= MIN_COMMON_LEVEL_COUNT
    row_count = len(levels)
    return np.where(
        is_common, 2.0 * rng.integers(2, size=row_count), rng.exponential(size=row_count)
    )


def _build_whitening_transform(
    design: DesignMatrix, is_predictor: BoolArray, rows: IntArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return a matrix T that whitens the predictors, and the prior precisions of the coefficients.

    Let X be the `is_predictor` columns of `design`, preceded by an intercept. The regression is
    fitted to the columns of XT, which speeds up the optimiser. Apart from the intercept, they:

    - have variance 1 and are uncorrelated in the weighted `rows`;
    - have coefficients that are independent under the prior.
    """
    row_weights = np.zeros(design.row_count)
    row_weights[rows] = weights
    cross_products = design.compute_cross_products(row_weights)
    moments = PredictorMoments.from_cross_products(cross_products, is_predictor)
    lower = moments.cholesky.lower
    is_estimable = moments.cholesky.is_estimable
    whitening = np.sqrt(moments.row_count) * solve_triangular(lower.T, np.eye(len(lower)))
    # The prior precision has two parts. The first is constant per SD of a predictor, which barely
    # constrains a rare indicator, as its SD is tiny. The second applies only to columns that
    # involve an indicator. It is proportional to their mean square where the indicator is 1.
    mean_squares = compute_indicator_mean_squares(
        cross_products, design.count_indicators(rows) * weights.mean()
    )
    # Rotate the whitened columns so that the second part is diagonal too.
    eigenvalues, eigenvectors = eigh(whitening.T * mean_squares[is_estimable] @ whitening)
    transform = np.zeros((len(cross_products), 1 + len(lower)))
    transform[1:][is_estimable, 1:] = whitening @ eigenvectors
    # Row 0 centres the columns, and column 0 is the intercept, whose prior is flat (precision 0).
    transform[0] = -moments.means @ transform[1:]
    transform[0, 0] = 1
    precision = PRECISION_PER_SD + PRECISION_PER_INDICATOR * np.maximum(eigenvalues, 0)
    return transform, np.append(0, precision)[:, None]


def compute_indicator_mean_squares(cross_products: FloatArray, counts: np.ndarray) -> FloatArray:
    """Return each design column's mean square where its indicator is 1, or 0 if it has none.

    `cross_products` is [1 X]'[1 X]. `counts` has the number of rows in which each indicator is 1.
    """
    return np.diag(cross_products)[1:] / np.where(counts > 0, counts, np.inf)


class LbfgsOptimiser:
    """An L-BFGS maximiser that, unlike SciPy's, keeps its parameters and history between calls.

    `precondition` multiplies a gradient by an initial estimate of the inverse information matrix.
    """

    def __init__(self, start: FloatArray, precondition: Callable[[FloatArray], FloatArray]) -> None:
        """Start at the parameters `start`, with an empty history.

        `precondition` multiplies a gradient by an estimate of the inverse information matrix.
        """
        self._parameters = start
        self._precondition = precondition
        # Each entry is (step, change in gradient, dot product of those two).
        self._history: deque[tuple[FloatArray, FloatArray, float]] = deque(maxlen=HISTORY_SIZE)

    def maximise(
        self, objective: Callable[[FloatArray], tuple[float, FloatArray]], tolerance: float
    ) -> FloatArray:
        """Return the parameters that maximise `objective`, starting from the previous result.

        `objective` is a concave log likelihood, and returns its value and gradient. Each
        parameter's distance from the maximum is measured in standard errors. Iteration stops when
        the mean of the squared distances is at most `tolerance`.
        """
        value, gradient = objective(self._parameters)
        for iteration in range(MAX_ITERATIONS):
            step = self._compute_direction(gradient)
            squared_distance_sum = np.vdot(step, gradient)
            # The first iteration is stricter: a small mean could hide one distant parameter.
            max_sum = tolerance if iteration == 0 else tolerance * step.size
            if squared_distance_sum <= max_sum:
                break
            for _ in range(MAX_STEP_HALVINGS):
                new_value, new_gradient = objective(self._parameters + step)
                if new_value > value:
                    break
                step /= 2
            else:  # no step improves `value` beyond rounding error
                break
            gradient_change = gradient - new_gradient
            if (curvature := float(np.vdot(step, gradient_change))) > 0:
                self._history.append((step, gradient_change, curvature))
            self._parameters = self._parameters + step
            value = new_value
            gradient = new_gradient
        return self._parameters

    def _compute_direction(self, gradient: FloatArray) -> FloatArray:
        """Return the ascent direction for `gradient`, by the L-BFGS two-loop recursion."""
        residual = gradient.copy()
        alphas = []
        for step, gradient_change, curvature in reversed(self._history):
            alphas.append(np.vdot(step, residual) / curvature)
            residual -= alphas[-1] * gradient_change
        direction = self._precondition(residual)
        for (step, gradient_change, curvature), alpha in zip(
            self._history, reversed(alphas), strict=True
        ):
            direction += (alpha - np.vdot(gradient_change, direction) / curvature) * step
        return direction
