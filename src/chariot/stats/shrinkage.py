"""Shrinkage of a Cox or logistic model by a ridge penalty, the LASSO or a uniform factor.

Every fit evaluates the likelihood at the shrunken coefficients, which re-estimates the baseline
hazard or intercept. Treatment offsets are never shrunk.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.penalties import (
    WeakPriorFit,
    compute_column_variances,
    fit_with_weak_prior,
    tune_ridge_penalty,
)
from chariot.stats.cox.solver import MAX_ITERATIONS, MAX_STEP_HALVINGS, ConvergenceError, fit_newton
from chariot.stats.jit import jit_compile
from chariot.stats.likelihood import (
    EvaluatedLikelihood,
    Likelihood,
    LikelihoodDerivatives,
    RegressionFit,
)
from chariot.stats.parallel import limit_blas_threads

# Multiples of the smallest LASSO penalty that removes every column. The first is safely above it.
LASSO_PENALTY_FRACTIONS = np.geomspace(1.001, 1e-3, 31)
MAX_LIKELIHOOD_LOSS = 10  # the search stops once the cross-validated log-likelihood falls this far
TUNING_TOLERANCE = 0.1  # of the gain in log-likelihood from the last Newton step
MAX_SWEEPS = 10_000  # of coordinate descent
ROUNDING_FRACTION = 1e-12
FACTOR_DECIMALS = 2  # of the uniform shrinkage factor


class Penalty(NamedTuple):
    """A method of shrinkage and its `strength`. The default shrinks nothing.

    With b the coefficients of the standardised columns, the methods are:

    - ridge: subtract `strength` × Σb² / 2 from the log-likelihood;
    - lasso: subtract `strength` × Σ|b| from the log-likelihood;
    - uniform: multiply the maximum likelihood coefficients by 1 − `strength`.
    """

    method: Literal["ridge", "lasso", "uniform"] = "ridge"
    strength: float = 0

    def fit[Fit: RegressionFit](
        self, likelihood: Likelihood[Fit], solve: Callable[[Likelihood[Fit]], Fit] = fit_newton
    ) -> WeakPriorFit[Fit]:
        """Fit the unpenalised `likelihood` with this penalty. The LASSO does not use `solve`.

        The covariance of a shrunken fit ignores its bias, so gives no valid confidence interval.
        """
        if self.method == "lasso":
            return WeakPriorFit(likelihood, fit_lasso(likelihood, self.strength), ())
        if self.method == "uniform":
            result = fit_with_weak_prior(likelihood, solve)
            return result._replace(fit=_scale_fit(likelihood, result.fit, 1 - self.strength))
        if self.strength:
            likelihood = copy(likelihood)
            likelihood.ridge = self.strength * compute_column_variances(likelihood.design)
        return fit_with_weak_prior(likelihood, solve)


NO_PENALTY = Penalty()


def _scale_fit[Fit: RegressionFit](likelihood: Likelihood[Fit], fit: Fit, factor: float) -> Fit:
    """Multiply the coefficients by `factor`, and re-estimate the baseline hazard or intercept."""
    scaled_fit = likelihood.evaluate(factor * fit.beta).build_fit(fit.covariance, fit.iterations)
    return replace(scaled_fit, aliased=fit.aliased, infinite=fit.infinite)


def _build_training_likelihoods[Fit: RegressionFit](
    likelihood: Likelihood[Fit], fold_ids: IntArray
) -> list[Likelihood[Fit]]:
    """Return, for each fold, the likelihood of the patients in all the other folds."""
    return [likelihood.with_weights(1.0 * (fold_ids != fold)) for fold in np.unique(fold_ids)]


def _sum_held_out_likelihoods(
    likelihood: Likelihood[RegressionFit], training_states: list[EvaluatedLikelihood[RegressionFit]]
) -> float:
    """Return the cross-validated log-likelihood of each fold's training coefficients.

    A fold contributes the log-likelihood of all patients minus that of the training patients. This
    keeps a Cox model's risk sets whole, however few events the fold has.
    """
    return sum(
        likelihood.evaluate(state.coefficients).log_likelihood - state.log_likelihood
        for state in training_states
    )


def tune_uniform_penalty(likelihood: Likelihood[RegressionFit], fold_ids: IntArray) -> float:
    """Return 1 minus the shrinkage factor, in [0, 1], with the best cross-validated likelihood."""
    trainings = _build_training_likelihoods(likelihood, fold_ids)
    fits = [(training, fit_with_weak_prior(training).fit) for training in trainings]

    def compute_loss(strength: float) -> float:
        states = [training.evaluate((1 - strength) * fit.beta) for training, fit in fits]
        return -_sum_held_out_likelihoods(likelihood, states)

    optimum = minimize_scalar(compute_loss, bounds=(0, 1), options={"xatol": 1e-3})
    return round(float(optimum.x), FACTOR_DECIMALS)


@limit_blas_threads()
def tune_lasso_penalty(likelihood: Likelihood[RegressionFit], fold_ids: IntArray) -> float:
    """Return the LASSO penalty with the best cross-validated likelihood."""
    sd = np.sqrt(compute_column_variances(likelihood.design))
    zeros = np.zeros(len(sd))
    derivatives = likelihood.evaluate(zeros).compute_derivatives()
    is_varying = ~_find_constant_columns(derivatives)
    max_penalty = np.max(np.abs(derivatives.gradient[is_varying]) / sd[is_varying], initial=0)
    states = [each.evaluate(zeros) for each in _build_training_likelihoods(likelihood, fold_ids)]
    scores = {}
    for penalty in max_penalty * LASSO_PENALTY_FRACTIONS:
        # As in glmnet, the penalty is proportional to the number of training patients.
        states = [
            _maximise_lasso(state, penalty * state.likelihood.weights.mean() * sd, TUNING_TOLERANCE)
            for state in states
        ]
        scores[float(penalty)] = score = _sum_held_out_likelihoods(likelihood, states)
        if not score > max(scores.values()) - MAX_LIKELIHOOD_LOSS:
            break
    return max(scores, key=scores.__getitem__)


@limit_blas_threads()
def fit_lasso[Fit: RegressionFit](likelihood: Likelihood[Fit], penalty: float) -> Fit:
    """Fit the LASSO on standardised columns. It has no covariance estimate, so zeros are stored."""
    if not all(map(len, likelihood.outcome_rows)):
        raise ConvergenceError("there are no events to fit, or a binary outcome has no non-events")
    sd = np.sqrt(compute_column_variances(likelihood.design))
    null_state = likelihood.evaluate(np.zeros(len(sd)))
    is_constant = _find_constant_columns(null_state.compute_derivatives())
    state = _maximise_lasso(null_state, penalty * sd, tolerance=1e-8)
    fit = state.build_fit(covariance=np.zeros((len(sd), len(sd))), iterations=0)
    names = np.array(fit.terms.column_names, dtype=object)
    return replace(fit, aliased=tuple(names[is_constant]))


def _find_constant_columns(derivatives: LikelihoodDerivatives) -> BoolArray:
    """Return a mask of the columns whose information is 0, up to rounding error."""
    return np.diag(derivatives.information) <= ROUNDING_FRACTION * derivatives.uncentred_diagonal


def _maximise_lasso[Fit: RegressionFit](
    state: EvaluatedLikelihood[Fit], penalties: FloatArray, tolerance: float
) -> EvaluatedLikelihood[Fit]:
    """Maximise the log-likelihood − Σ `penalties` × |β| by proximal Newton steps from `state`.

    It stops after a step that gains less than `tolerance`.
    """

    def compute_objective(candidate: EvaluatedLikelihood[Fit]) -> float:
        return float(candidate.log_likelihood - penalties @ np.abs(candidate.coefficients))

    for _ in range(MAX_ITERATIONS):
        derivatives = state.compute_derivatives()
        target = _run_coordinate_descent(
            state.coefficients,
            derivatives.gradient,
            np.ascontiguousarray(derivatives.information),
            np.where(_find_constant_columns(derivatives), np.inf, penalties),
        )
        rounding_error = ROUNDING_FRACTION * abs(state.log_likelihood)
        for _ in range(MAX_STEP_HALVINGS):
            next_state = state.likelihood.evaluate(target)
            gain = compute_objective(next_state) - compute_objective(state)
            if -rounding_error <= gain < np.inf:
                break
            target = (state.coefficients + target) / 2
        else:
            break
        state = next_state
        if gain < tolerance + rounding_error:
            return state
    raise ConvergenceError("the LASSO did not converge")


@jit_compile
def _run_coordinate_descent(
    start: FloatArray, gradient: FloatArray, information: FloatArray, penalties: FloatArray
) -> FloatArray:
    """Maximise the log-likelihood's quadratic expansion at `start`, minus Σ `penalties` × |β|."""
    beta = start.copy()
    gradient = gradient.copy()
    for _ in range(MAX_SWEEPS):
        gain = 0.0
        for j in range(len(beta)):
            # Soft-threshold the column's score at a coefficient of 0.
            score = gradient[j] + information[j, j] * beta[j]
            excess = abs(score) - penalties[j]
            value = np.sign(score) * excess / information[j, j] if excess > 0 else 0.0
            change = value - beta[j]
            if change != 0:
                beta[j] = value
                gain += information[j, j] * change**2
                for k in range(len(beta)):
                    gradient[k] -= information[j, k] * change
        if gain < ROUNDING_FRACTION:
            break
    return beta


# Each returns the `Penalty.strength` that cross-validation selects, given each row's fold.
PENALTY_TUNERS = {
    "ridge": tune_ridge_penalty,
    "lasso": tune_lasso_penalty,
    "uniform": tune_uniform_penalty,
}
