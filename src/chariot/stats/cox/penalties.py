"""Three uses of a ridge penalty, which is a normal prior on a model's coefficients.

- A weakly informative prior, only for coefficients that have no finite estimate. A fit that needs
  no prior is the maximum likelihood fit.
- Shrinkage of all coefficients, with the penalty selected by cross-validation.
- A random intercept for each level of a category.
"""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import ConvergenceError, fit_newton
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.likelihood import Likelihood, RegressionFit

PRIOR_SD = 2.5  # of the coefficient of an indicator, or per 2 SDs of a continuous variable
SPARSE_EVENT_COUNT = 10
MAX_LOG_RATIO = 10  # a larger effect of a sparse indicator counts as infinite
MAX_REFITS = 5

# Cached because bootstrap refits share one design matrix.
_precision_cache = WeakKeyDictionary[DesignMatrix, FloatArray]()

# A penalty of k carries about as much information as k events with no association.
PENALTY_GRID = np.geomspace(0.1, 1e5, 61)

MIN_VARIANCE = 1e-8
MAX_VARIANCE_ITERATIONS = 50


class WeakPriorFit[Fit: RegressionFit](NamedTuple):
    """A fit, with the names of the columns that received the prior."""

    likelihood: Likelihood[Fit]  # including any prior
    fit: Fit
    columns_with_prior: tuple[str, ...]


def fit_with_weak_prior[Fit: RegressionFit](
    likelihood: Likelihood[Fit], solve: Callable[[Likelihood[Fit]], Fit] = fit_newton
) -> WeakPriorFit[Fit]:
    """Fit a model, with a weak normal prior on any (nearly) infinite coefficients.

    `solve` makes the first fit. The model is then refitted until no further column needs the prior.
    """
    names = np.array(likelihood.design.spec.column_names, dtype=object)
    # An indicator with no events always diverges, and Newton-Raphson is slow to detect that.
    has_prior = _find_sparse_columns(likelihood, min_count=1)
    penalized = _add_prior(likelihood, has_prior)
    try:
        fit = solve(penalized)
        needs_prior = _find_unbounded_columns(penalized, fit)
    except ConvergenceError:
        # Retry with the prior on every indicator that has few events, unless all already have it.
        needs_prior = _find_sparse_columns(likelihood) & ~has_prior
        if not needs_prior.any():
            raise
    for _ in range(MAX_REFITS):
        if not (needs_prior & ~has_prior).any():
            break
        has_prior |= needs_prior
        penalized = _add_prior(likelihood, has_prior)
        fit = fit_newton(penalized)
        needs_prior = _find_unbounded_columns(penalized, fit)
    return WeakPriorFit(penalized, fit, tuple(names[has_prior]))


def _add_prior[Fit: RegressionFit](likelihood: Likelihood[Fit], mask: BoolArray) -> Likelihood[Fit]:
    """Return `likelihood` with a weak normal prior (a ridge penalty) on the columns in `mask`."""
    if not mask.any():
        return likelihood
    # The prior precisions are cached, because bootstrap refits share one design matrix.
    if (design := likelihood.design) not in _precision_cache:
        _precision_cache[design] = _compute_precisions(design)
    penalized = copy(likelihood)
    penalized.ridge = likelihood.ridge + mask * _precision_cache[design]
    return penalized


def _find_sparse_columns(
    likelihood: Likelihood[RegressionFit], min_count: int = SPARSE_EVENT_COUNT
) -> BoolArray:
    """Return a mask of the design columns that have too few events for a stable coefficient.

    Such a column is a 0/1 indicator, or an interaction with one. Some patients have the indicator
    equal to 1, but fewer than `min_count` of them have an event. With a binary outcome, too few
    non-events have the same effect. Rows of weight 0 are ignored.
    """
    design = likelihood.design
    event_counts = np.min([design.count_indicators(rows) for rows in likelihood.outcome_rows], 0)
    has_indicator = np.array([bool(indicator) for indicator in design.indicators], bool)
    is_sparse = (event_counts < min_count) & has_indicator
    if is_sparse.any():
        patient_counts = design.count_indicators(np.flatnonzero(likelihood.weights))
        is_sparse &= patient_counts > 0
    return is_sparse


def _find_unbounded_columns(likelihood: Likelihood[RegressionFit], fit: RegressionFit) -> BoolArray:
    """Return a mask of the columns whose coefficients are infinite or implausibly large.

    The fit reports the infinite coefficients. In addition, each 0/1 indicator with few events is
    checked together with its interactions. All of these columns are flagged if any is infinite, or
    if their summed contribution to a patient's linear predictor is extreme. The sum is used because
    the main effect alone depends on how the interacting variables are centred.
    """
    design = likelihood.design
    spec = fit.terms
    is_unbounded = np.isin(spec.column_names, fit.infinite)
    indices_by_indicator = defaultdict(list)
    for index in np.flatnonzero(_find_sparse_columns(likelihood)):
        indices_by_indicator[design.indicators[index]].append(index)
    for indices in indices_by_indicator.values():
        coefficients = np.zeros(len(fit.beta))
        coefficients[indices] = fit.beta[indices]
        # With no interaction, the indicator's coefficient is its total effect.
        main_effect_column = (design.indicators[indices[0]],)  # a column is a tuple of factors
        is_main_effect_only = [spec.columns[index] for index in indices] == [main_effect_column]
        log_ratios = (
            coefficients if is_main_effect_only else design.compute_linear_predictor(coefficients)
        )
        is_extreme = np.abs(log_ratios).max() > MAX_LOG_RATIO
        is_unbounded[indices] |= is_extreme or is_unbounded[indices].any()
    return is_unbounded


def _compute_precisions(design: DesignMatrix) -> FloatArray:
    """Return the precision (1 / variance) of each coefficient's weak normal prior.

    The prior SD is `PRIOR_SD` divided by the column's scale, which is:

    - 1 for a 0/1 column;
    - the column's value, if that is constant;
    - otherwise twice the column's SD.

    For an interaction with a 0/1 indicator, only the rows where the indicator is 1 are used.
    """
    # `products` is [1 X]'[1 X]: row 0 has the column sums, and the diagonal their sums of squares.
    products = design.compute_cross_products(np.ones(design.row_count))
    sums = products[0, 1:]
    squares = np.diag(products)[1:]
    indicator_counts = design.count_indicators(np.arange(design.row_count))
    counts = np.where(indicator_counts > 0, indicator_counts, design.row_count)
    variances = squares / counts - (sums / counts) ** 2
    is_binary = np.isclose(squares, sums)  # x² = x only for 0 and 1
    is_varying = variances > 1e-9 * squares / counts  # beyond rounding error
    squared_scales = np.where(is_binary, 1, np.where(is_varying, 4 * variances, squares / counts))
    return squared_scales / PRIOR_SD**2


def compute_column_variances(design: DesignMatrix) -> FloatArray:
    """Return each column's variance, which multiplies its ridge penalty to standardise it."""
    # `products` is [1 X]'[1 X] / n: row 0 has the column means, and the diagonal their mean
    # squares.
    products = design.compute_cross_products(np.ones(design.row_count)) / design.row_count
    return (np.diag(products)[1:] - products[0, 1:] ** 2).clip(0)


def tune_ridge_penalty(likelihood: Likelihood[RegressionFit], fold_ids: IntArray) -> float:
    """Return the ridge penalty that maximises the cross-validated unpenalised `likelihood`.

    Each fold's log-likelihood is approximated as quadratic around one penalised fit, which avoids
    refitting for each fold. The search is then repeated once, around a fit at the selected penalty.
    """
    variances = compute_column_variances(likelihood.design)
    penalized = copy(likelihood)
    # The starting value, at which the first fit is made.
    penalty = 10.0
    has_variance = variances > 0
    sd = np.sqrt(variances[has_variance])
    # Each fold's likelihood gives weight 1 to the patients in the fold and 0 to all others.
    fold_likelihoods = [
        likelihood.with_weights(1.0 * (fold_ids == fold)) for fold in np.unique(fold_ids)
    ]
    for _ in range(2):
        penalized.ridge = penalty * variances
        beta = fit_newton(penalized, tolerance=1e-3).beta
        fold_derivatives = [fold.evaluate(beta).compute_derivatives() for fold in fold_likelihoods]
        # Rescale each fold's score and information to standardised columns, omitting constant ones.
        scores = np.array(
            [derivatives.gradient[has_variance] / sd for derivatives in fold_derivatives]
        )
        informations = np.array(
            [
                derivatives.information[np.ix_(has_variance, has_variance)] / np.outer(sd, sd)
                for derivatives in fold_derivatives
            ]
        )
        likelihood_gain = np.zeros(len(PENALTY_GRID))
        for score, information in zip(scores, informations, strict=True):
            # For every penalty, take one Newton step from `beta` using all the other folds. One
            # eigendecomposition inverts (information + penalty × identity) for all the penalties.
            eigenvalues, eigenvectors = np.linalg.eigh(informations.sum(axis=0) - information)
            gradients = scores.sum(axis=0) - score - np.outer(PENALTY_GRID, beta[has_variance] * sd)
            steps = (
                gradients
                @ eigenvectors
                / (eigenvalues.clip(0) + PENALTY_GRID[:, None])
                @ eigenvectors.T
            )
            # Add the quadratic approximation to the change in the held-out fold's log-likelihood.
            likelihood_gain += steps @ score - np.sum(steps @ information * steps, axis=1) / 2
        penalty = float(PENALTY_GRID[likelihood_gain.argmax()])
    return penalty


@dataclass(frozen=True)
class RandomInterceptFit:
    """A Cox fit and the estimated variance of its random intercepts."""

    fit: CoxFit  # `log_likelihood` includes the penalty
    variance: float


def fit_random_intercept(
    design: DesignMatrix, risk_sets: RiskSets, is_random: BoolArray
) -> RandomInterceptFit:
    """Fit a Cox model with Gaussian random intercepts (log-normal frailty).

    `is_random` marks the random intercepts' columns: one indicator for every level of the category.
    Their coefficients have a ridge penalty of 1 / variance. The variance is estimated by restricted
    maximum likelihood (McGilchrist 1993), as for a Gaussian frailty in R's `coxph`.
    """
    # The starting value of the iteration.
    variance = 0.1
    start = None  # the initial coefficients of the next fit
    for _ in range(MAX_VARIANCE_ITERATIONS):
        fit = fit_newton(PartialLikelihood(design, risk_sets, ridge=is_random / variance), start)
        # Dividing the intercepts' sum of squares by their effective degrees of freedom has the same
        # fixed point as the usual EM update of the variance, but converges faster.
        effective_df = is_random.sum() - np.diag(fit.covariance)[is_random].sum() / variance
        new_variance = max(
            np.sum(fit.beta[is_random] ** 2) / max(effective_df, 1e-12), MIN_VARIANCE
        )
        if abs(new_variance - variance) < 1e-4 * variance + MIN_VARIANCE:
            break
        variance = new_variance
        start = None if fit.infinite else fit.beta  # do not start from coefficients that diverged
    return RandomInterceptFit(fit, variance)
