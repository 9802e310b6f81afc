"""Newton-Raphson maximisation of the likelihood of a Cox or logistic model."""

from dataclasses import replace

import numpy as np

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.likelihood import EvaluatedLikelihood, Likelihood, RegressionFit
from chariot.stats.linear_algebra import Cholesky
from chariot.stats.parallel import limit_blas_threads

MAX_ITERATIONS = 100
MAX_STEP_HALVINGS = 40
MAX_BFGS_STEPS = 12
# with more columns, the information matrix costs far more than the gradient
BFGS_COLUMN_THRESHOLD = 8
MAX_PREDICTOR_CHANGE = 15  # a step may always change a linear predictor by this much


class ConvergenceError(InputError):
    """The model did not converge, or is not identifiable from the data."""


@limit_blas_threads()
def fit_newton[Fit: RegressionFit](
    likelihood: Likelihood[Fit], start: FloatArray | None = None, tolerance: float = 1e-10
) -> Fit:
    """Maximise the likelihood by Newton-Raphson, from `start` or from zero.

    - Convergence: the Newton decrement (the squared step length in standard errors) is below
      `tolerance`.
    - A column is flagged as aliased if it is collinear at the first iteration.
    - A coefficient is flagged as infinite if its variance is still growing at the last iteration.
    """
    if not _has_every_outcome(likelihood):
        raise InputError("there are no events to fit, or a binary outcome has no non-events")
    names = np.array(likelihood.design.spec.column_names, dtype=object)
    state = likelihood.evaluate(np.zeros(len(names)) if start is None else start)
    is_aliased = None
    variance = np.full(len(names), np.inf)
    decrement = np.inf
    used_bfgs = False
    for iteration in range(1, MAX_ITERATIONS + 1):
        gradient, information, uncentred_diagonal = state.compute_derivatives()
        # `uncentred_diagonal` sets each column's tolerance for collinearity. An infinite tolerance
        # keeps an aliased column out of the fit.
        if is_aliased is None:
            is_aliased = ~Cholesky.from_matrix(information, uncentred_diagonal).is_estimable
        cholesky = Cholesky.from_matrix(
            information, np.where(is_aliased, np.inf, uncentred_diagonal)
        )
        step = cholesky.solve(gradient)
        covariance = cholesky.compute_inverse()
        is_newly_collinear = ~(cholesky.is_estimable | is_aliased)
        is_variance_growing = np.diag(covariance) > 1.5 * variance
        is_diverging = is_variance_growing | is_newly_collinear
        previous_decrement = decrement
        decrement = float(gradient @ step)
        variance = np.diag(covariance)
        # Near a finite maximum, `decrement` falls quadratically. If it is negligible but falls less
        # than 20-fold per iteration, then a coefficient is tending to infinity.
        negligible_decrement = 1e-9 * max(abs(state.log_likelihood), 1)
        is_monotone_likelihood = previous_decrement / 20 < decrement < negligible_decrement
        # `next_state` is None if the line search finds no step that improves the likelihood.
        next_state = _run_line_search(state, step, slope=decrement)
        # After BFGS steps, a larger variance need not mean divergence, so iterate once more.
        can_terminate = not (used_bfgs and is_diverging.any())
        if can_terminate and (
            decrement < tolerance
            or is_monotone_likelihood
            or (next_state is None and is_diverging.any())
        ):
            fit = (next_state or state).build_fit(covariance, iteration)
            return replace(
                fit, aliased=tuple(names[is_aliased]), infinite=tuple(names[is_diverging])
            )
        if next_state is None and can_terminate:
            break
        state = next_state or state
        # With many columns, BFGS steps are cheaper than recomputing the information matrix.
        used_bfgs = iteration == 1 and start is None and len(names) > BFGS_COLUMN_THRESHOLD
        if used_bfgs:
            state, _ = _run_bfgs(state, covariance, tolerance, min_reduction=5)
    hint = f"; look at {', '.join(names[is_diverging])}" if is_diverging.any() else ""
    raise ConvergenceError(f"the model did not converge{hint}")


def _has_every_outcome[Fit: RegressionFit](likelihood: Likelihood[Fit]) -> bool:
    """Return whether there are events and, for a binary outcome, non-events."""
    return all(len(rows) for rows in likelihood.outcome_rows)


@limit_blas_threads()
def refit_warm_start[Fit: RegressionFit](
    likelihood: Likelihood[Fit], previous_fit: RegressionFit, with_covariance: bool = True
) -> Fit:
    """Fit a model, starting from `previous_fit`, a fit to similar data as in a bootstrap.

    BFGS steps, initialised with the previous covariance, approach the optimum cheaply.
    Newton-Raphson then finishes the fit, unless BFGS converged and `with_covariance` is False.
    """
    # An infinite coefficient is no use as a starting value. With no events, `fit_newton` raises.
    if previous_fit.infinite or not _has_every_outcome(likelihood):
        return fit_newton(likelihood)
    state, has_converged = _run_bfgs(
        likelihood.evaluate(previous_fit.beta), previous_fit.covariance, tolerance=1e-7
    )
    if has_converged and not with_covariance:
        return state.build_fit(covariance=previous_fit.covariance * np.nan, iterations=0)
    return fit_newton(likelihood, state.coefficients, tolerance=1e-6)


def _run_bfgs[Fit: RegressionFit](
    state: EvaluatedLikelihood[Fit],
    covariance: FloatArray,
    tolerance: float,
    min_reduction: float = 0,
) -> tuple[EvaluatedLikelihood[Fit], bool]:
    """Maximise the likelihood by BFGS, with `covariance` as the initial inverse Hessian.

    Return the likelihood at the last coefficients, and whether BFGS converged. It has converged if
    the Newton decrement (the squared step length in standard errors) is below `tolerance`.

    Each step must shrink the decrement at least `min_reduction`-fold, or BFGS stops early.
    """
    decrement = np.inf
    for _ in range(MAX_BFGS_STEPS):
        step = covariance @ state.gradient
        previous_decrement = decrement
        decrement = float(state.gradient @ step)
        if decrement < tolerance:
            return state, True
        if (
            decrement * min_reduction > previous_decrement
            or (next_state := _run_line_search(state, step, decrement)) is None
        ):
            break
        step = next_state.coefficients - state.coefficients
        gradient_change = state.gradient - next_state.gradient
        if (curvature := step @ gradient_change) > 0:
            # The BFGS update of the inverse Hessian, written as a matrix plus its transpose.
            scaled_change = covariance @ gradient_change / curvature
            update = np.outer(
                step, (1 + gradient_change @ scaled_change) / curvature * step / 2 - scaled_change
            )
            covariance = covariance + update + update.T
        state = next_state
    return state, False


def fit_calibration_slope(risk_sets: RiskSets, linear_predictor: FloatArray) -> CoxFit:
    """Fit a Cox model on `linear_predictor` alone, whose coefficient is the calibration slope."""
    # The fit starts from a slope of 1.
    return fit_newton(
        PartialLikelihood(DesignMatrix.from_columns(score=linear_predictor), risk_sets), np.ones(1)
    )


def _run_line_search[Fit: RegressionFit](
    state: EvaluatedLikelihood[Fit], step: FloatArray, slope: float
) -> EvaluatedLikelihood[Fit] | None:
    """Halve `step` until the log-likelihood increases enough (the Armijo condition).

    Return the likelihood at the new coefficients, or None if every step size fails. `slope` is the
    directional derivative of the log-likelihood along `step`.
    """
    next_state = state.likelihood.evaluate(state.coefficients + step)
    step_size = 1.0
    # Shorten a step that changes the linear predictor too much. Otherwise a rare binary predictor's
    # coefficient could overshoot so far that its information rounds to 0.
    if slope > 1:  # for a Newton step, this means that it is longer than one standard error
        # `linear_predictor` is -inf in a stratum with no events, so the difference can be NaN.
        with np.errstate(invalid="ignore"):
            max_change = np.nanmax(np.abs(next_state.linear_predictor - state.linear_predictor))
        if max_change > MAX_PREDICTOR_CHANGE:
            finite_predictors = state.linear_predictor[np.isfinite(state.linear_predictor)]
            allowed_change = max(MAX_PREDICTOR_CHANGE, np.ptp(finite_predictors))
            step_size = min(allowed_change / max_change, 1)
    rounding_error = 1e-12 * abs(state.log_likelihood)
    for _ in range(MAX_STEP_HALVINGS):
        if step_size < 1:
            next_state = state.likelihood.evaluate(state.coefficients + step_size * step)
        # Accept a finite increase of at least a tenth of that which the slope predicts.
        required_increase = step_size * slope / 10 - rounding_error
        if required_increase <= next_state.log_likelihood - state.log_likelihood < np.inf:
            return next_state
        step_size /= 2
    return None
