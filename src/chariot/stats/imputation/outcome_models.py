"""The outcome models by which SMC-FCS imputation weights the candidates for a missing value."""

from dataclasses import replace

import numpy as np
from scipy.special import log_expit

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.likelihood import LikelihoodState, PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import MAX_STEP_HALVINGS
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.imputation.multinomial import (
    PRECISION_PER_INDICATOR,
    compute_indicator_mean_squares,
)
from chariot.stats.linear_algebra import Cholesky
from chariot.stats.logistic import LogisticLikelihood, LogisticState

# The prior expectation of the linear predictor's variance between patients. A model with a
# C-statistic of about 0.9 has this variance.
PRIOR_PREDICTOR_VARIANCE = 4.0
MAX_NEWTON_STEPS = 20
MAX_LOG_HAZARD_CHANGE = 100  # prevents overflow; a candidate this extreme has a weight of 0


class CoxDraw:
    """One draw of a Cox model's coefficients, with the baseline hazard that they imply."""

    def __init__(self, state: LikelihoodState) -> None:
        """Store each patient's linear predictor and cumulative hazard, including any offsets."""
        self.coefficients = state.coefficients
        self._event = state.likelihood.risk_sets.follow_up.event
        self._predictor = state.likelihood.design.compute_linear_predictor(state.coefficients)
        self._cumulative_hazard = state.compute_expected_events()

    def compute_log_likelihood(self, rows: IntArray, predictor: FloatArray) -> FloatArray:
        """Return the log-likelihood of each of `rows` at a new centred linear `predictor`.

        It is event × log(hazard) − cumulative hazard, up to a constant for each patient. Both
        hazards are proportional to exp(`predictor`).
        """
        change = np.minimum(predictor - self._predictor[rows], MAX_LOG_HAZARD_CHANGE)
        return self._event[rows] * change - self._cumulative_hazard[rows] * np.exp(change)


class LogisticDraw:
    """One draw of a logistic model's coefficients, with the intercept that they imply."""

    def __init__(self, state: LogisticState) -> None:
        """Store the intercept of the centred linear predictor."""
        self.coefficients = state.coefficients
        self._likelihood = state.likelihood
        self._intercept = state.likelihood.design.column_centres @ state.coefficients - state.centre

    def compute_log_likelihood(self, rows: IntArray, predictor: FloatArray) -> FloatArray:
        """Return the log-likelihood of each of `rows` at a new centred linear `predictor`."""
        sign = np.where(self._likelihood.event[rows], 1, -1)
        return self._likelihood.weights[rows] * log_expit(sign * (self._intercept + predictor))


OutcomeDraw = CoxDraw | LogisticDraw


class OutcomeModel:
    """A Bayesian Cox or logistic regression on a design matrix whose imputed values change."""

    def __init__(
        self, design: DesignMatrix, outcome: RiskSets | BoolArray, outcome_mask: BoolArray
    ) -> None:
        """Model `outcome` in the rows of `outcome_mask`, starting from coefficients of 0.

        `outcome` is the risk sets of a Cox model, or the binary outcome of a logistic model.
        """
        self._design = design
        self._outcome = outcome
        self._weights = outcome_mask.astype(float)
        self._precision = compute_prior_precision(design)
        self._mode = np.zeros(len(self._precision))

    def draw_parameters(
        self, rng: np.random.Generator, fit_mask: BoolArray | None = None
    ) -> OutcomeDraw:
        """Draw coefficients from the normal approximation to their posterior in the current data.

        `fit_mask` limits the rows that inform the coefficients. Under the result, a row with an
        unknown outcome has a log-likelihood of 0.
        """
        design = self._design
        likelihood = (
            PartialLikelihood(design, self._outcome, self._weights)
            if isinstance(self._outcome, RiskSets)
            else LogisticLikelihood(design, self._outcome, self._weights)
        )
        cholesky = self._update_mode(
            likelihood if fit_mask is None else likelihood.with_weights(self._weights * fit_mask)
        )
        state = likelihood.evaluate(self._mode + cholesky.draw_normal(rng))
        return LogisticDraw(state) if isinstance(state, LogisticState) else CoxDraw(state)

    def _update_mode(self, likelihood: PartialLikelihood | LogisticLikelihood) -> Cholesky:
        """Move `_mode` to the posterior mode, and return the factorised posterior precision.

        Newton steps stop after one that is shorter than a typical posterior draw, because its error
        is then negligible. Successive imputations differ little, so that is usually the first.
        """
        state = likelihood.evaluate(self._mode)
        for _ in range(MAX_NEWTON_STEPS):
            score, information, uncentred_diagonal = state.compute_derivatives()
            gradient = score - self._precision @ self._mode
            cholesky = Cholesky.from_matrix(information + self._precision, uncentred_diagonal)
            step = cholesky.solve(gradient)
            # `step @ gradient` is the squared step length in posterior standard deviations.
            is_short_step = step @ gradient <= len(step)
            log_posterior = self._compute_log_posterior(state)
            for _ in range(MAX_STEP_HALVINGS):
                state = likelihood.evaluate(self._mode + step)
                if log_posterior <= self._compute_log_posterior(state) < np.inf:
                    break
                step /= 2
            self._mode = state.coefficients
            if is_short_step:
                break
        return cholesky

    def _compute_log_posterior(self, state: LikelihoodState | LogisticState) -> float:
        """Return the log-likelihood of `state` plus the log prior density of its coefficients."""
        penalty = float(state.coefficients @ self._precision @ state.coefficients) / 2
        return state.log_likelihood - penalty


def list_outcomes(
    follow_up: FollowUp, status: np.ndarray, outcome_mask: BoolArray
) -> list[RiskSets | BoolArray]:
    """Return the outcomes to model in the rows of `outcome_mask`. `status` is 0, 1 or 2.

    If those rows have the same follow-up time, the outcome is binary. Otherwise each cause has its
    own risk sets, and the offsets of `follow_up` apply only to cause 1. An outcome that does not
    vary is omitted.
    """
    has_outcome, has_competing_event = (status == 1) & outcome_mask, (status == 2) & outcome_mask
    known_times = follow_up.time[outcome_mask]
    if np.all(known_times == known_times[:1]):
        return [has_outcome] if 0 < has_outcome.sum() < outcome_mask.sum() else []
    causes = [
        replace(follow_up, event=has_outcome),
        FollowUp.from_times(follow_up.time, has_competing_event),
    ]
    return [RiskSets(cause) for cause in causes if cause.event.any()]


def compute_prior_precision(design: DesignMatrix) -> FloatArray:
    """Return the precision matrix of a weak normal prior on the coefficients of `design`.

    It keeps the draws plausible with few events or separation, and is the sum of two parts:

    - A multiple of the columns' covariance (a g-prior), under which the linear predictor's expected
      variance is `PRIOR_PREDICTOR_VARIANCE`. It does not depend on how a spline is parameterised.
    - A fixed precision for each indicator, because the first part barely constrains a rare one.
    """
    products = design.compute_cross_products(np.ones(design.row_count))
    means = products[0, 1:] / design.row_count
    covariance = products[1:, 1:] / design.row_count - np.outer(means, means)
    mean_squares = compute_indicator_mean_squares(
        products, design.count_indicators(np.arange(design.row_count))
    )
    return covariance * len(means) / PRIOR_PREDICTOR_VARIANCE + np.diag(
        PRECISION_PER_INDICATOR * mean_squares
    )
