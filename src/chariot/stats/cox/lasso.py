"""Variable selection by the LASSO Cox model, using scikit-survival's coordinate descent."""

import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
from sksurv.linear_model import CoxnetSurvivalAnalysis
from sksurv.util import Surv

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_newton
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix

# Each penalty is expressed as the approximate z-score that a standardised column needs to enter.
PENALTY_THRESHOLDS = np.geomspace(12, 1.5, 19)


@dataclass(frozen=True)
class LassoSelector:
    """LASSO selection among the columns of `x`, with penalties on the z-score scale."""

    x: FloatArray  # standardised
    time: np.ndarray
    event: BoolArray
    penalty_factors: FloatArray  # multiply each column's penalty; 0 forces it in

    def select_rows(self, rows: IntArray) -> LassoSelector:
        return LassoSelector(self.x[rows], self.time[rows], self.event[rows], self.penalty_factors)

    def compute_selection_path(self, rows: IntArray, thresholds: FloatArray) -> BoolArray:
        """Fit the LASSO to `rows`, and return a mask of the columns selected at each penalty.

        `thresholds` are decreasing penalties, each expressed as the z-score that a column needs to
        be selected. `rows` may repeat, as in a bootstrap. The shape is (thresholds, columns).
        """
        if not self.penalty_factors.any():
            return np.ones((len(thresholds), len(self.penalty_factors)), dtype=bool)
        # A standardised column's score statistic has an SD of about √events. scikit-survival
        # divides the likelihood by the row count, so a z-score is a penalty of z × √events / rows.
        # It also divides `penalty_factor` by its mean, so multiply by that mean to compensate.
        scale = np.sqrt(self.event[rows].sum()) / len(rows) * self.penalty_factors.mean()
        model = CoxnetSurvivalAnalysis(
            l1_ratio=1.0, alphas=scale * thresholds, penalty_factor=self.penalty_factors, tol=1e-5
        )
        with warnings.catch_warnings(action="ignore"):  # warns if all coefficients are 0
            model.fit(self.x[rows], Surv.from_arrays(self.event[rows], self.time[rows]))
        is_selected = (model.coef_.T != 0) | (self.penalty_factors == 0)
        # The solver stops early once the fit stops improving, so repeat the last selection.
        return np.pad(is_selected, ((0, len(thresholds) - len(is_selected)), (0, 0)), "edge")

    def select_columns(self, rows: IntArray, threshold: float) -> BoolArray:
        """Return a mask of the columns that the LASSO selects in `rows` at penalty `threshold`.

        The penalty is expressed as the z-score that a column needs to be selected. The solver first
        fits twice that penalty, as a warm start.
        """
        return self.compute_selection_path(rows, np.array([2 * threshold, threshold]))[-1]

    def cross_validate_threshold(self, fold_ids: IntArray) -> float:
        """Select the penalty by cross-validated partial likelihood and the one-standard-error rule.

        Each penalty is evaluated by refitting its selected columns without the LASSO, as in the
        final model. Evaluating the shrunken fit would select too many noise variables.
        """
        log_likelihoods = [
            self._compute_test_likelihoods(fold_ids == fold) for fold in np.unique(fold_ids)
        ]
        # Rows are folds and columns are penalties. The best penalty has the highest mean.
        best_index = np.argmax(np.mean(log_likelihoods, axis=0))
        losses = np.take(log_likelihoods, [best_index], axis=1) - log_likelihoods
        standard_error = losses.std(axis=0, ddof=1) / np.sqrt(len(losses))
        # Penalties are in decreasing order, so the first within one standard error is the largest.
        return float(PENALTY_THRESHOLDS[np.argmax(losses.mean(axis=0) <= standard_error)])

    def _compute_test_likelihoods(self, is_test: BoolArray) -> list[float]:
        """Return the log-likelihood in the `is_test` rows at each LASSO penalty.

        The other rows are used to select the columns, and then to refit them without the LASSO.
        """

        @cache
        def evaluate_columns(columns: tuple[int, ...]) -> float:
            """Fit a Cox model on `columns` to the training rows; return its test log-likelihood."""
            # A weak ridge penalty keeps the coefficient of a rare indicator finite.
            fit = fit_newton(self._build_likelihood(~is_test, columns, ridge=1), tolerance=1e-2)
            return (
                self._build_likelihood(is_test, columns, ridge=0).evaluate(fit.beta).log_likelihood
            )

        path = self.compute_selection_path(np.flatnonzero(~is_test), PENALTY_THRESHOLDS)
        return [evaluate_columns(tuple(np.flatnonzero(is_selected))) for is_selected in path]

    def _build_likelihood(
        self, rows: BoolArray, columns: tuple[int, ...], ridge: float
    ) -> PartialLikelihood:
        """Build the Cox partial likelihood of these `rows` and `columns`, with a ridge penalty."""
        design = DesignMatrix.from_matrix(self.x[:, list(columns)][rows])
        risk_sets = RiskSets(FollowUp.from_times(self.time[rows], self.event[rows]))
        return PartialLikelihood(design, risk_sets, ridge=np.full(len(columns), ridge))
