"""Influence functions and robust variances of Cox model estimates.

The sum of squared influence values is a variance that remains valid under weighting and model
misspecification. `CoxInfluence` handles ties by Breslow's approximation, and
`compute_robust_covariance` (Lin and Wei 1989) by the fit's own method, as in R's `coxph`.
"""

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import LikelihoodState, PartialLikelihood
from chariot.stats.estimate import Estimate
from chariot.stats.parallel import limit_blas_threads

MAX_BATCH_ELEMENTS = 2**22


class CoxInfluence:
    """Per-patient influence values for estimates from an unstratified Cox `fit`."""

    def __init__(self, likelihood: PartialLikelihood, fit: CoxFit) -> None:
        """Evaluate the partial `likelihood` at the coefficients of `fit`."""
        assert likelihood.risk_sets.follow_up.strata is None  # there is one baseline hazard
        self._likelihood = likelihood
        self._fit = fit
        self._state = likelihood.evaluate(fit.beta)

    def compute_for_contrast(self, contrast: FloatArray) -> FloatArray:
        """Return each patient's influence on `contrast` @ β, a linear combination of coefficients.

        This is the patient's score residual times the covariance matrix times `contrast`. The score
        residual integrates (x − the risk-set mean of x) over the patient's martingale residuals.
        """
        direction = self._fit.covariance @ contrast
        # x @ direction for each patient, and its risk-set mean at each event time.
        projection = self._likelihood.design.compute_linear_predictor(direction)
        mean_projection = self._state.mean_x @ direction
        martingale_residuals = self._integrate_martingale(np.ones(len(mean_projection)))
        return projection * martingale_residuals - self._integrate_martingale(mean_projection)

    def compute_log_hazard_covariance(
        self, days: float, robust: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return covariate values x₀, and the joint covariance of log H(`days` | x₀) and β.

        H is the cumulative hazard. The matrix has log H in its first row and column.

        x₀ is the risk-set mean of the covariates, averaged over event times with the hazard
        increments as weights. At x₀, log H is uncorrelated with β, so the model-based matrix is
        block diagonal. If `robust`, the matrix is instead computed from influence values.
        """
        state = self._state
        covariance = self._fit.covariance
        hazard_increments = state.hazard_increments * (self._likelihood.risk_sets.times <= days)
        x0 = (
            self._likelihood.design.column_centres
            + hazard_increments @ state.mean_x / hazard_increments.sum()
        )
        # The increase in log H from one event at each event time up to `days`.
        time_weights = (hazard_increments > 0) / state.risk_set_totals / hazard_increments.sum()
        if not robust:
            log_hazard_variance = self._likelihood.event_totals @ time_weights**2
            return x0, block_diag(log_hazard_variance, covariance)
        # Each patient's influence on log H, and then on each coefficient.
        influences = [
            self._integrate_martingale(time_weights),
            *map(self.compute_for_contrast, np.eye(len(covariance))),
        ]
        return x0, np.array([[np.sum(left * right) for left in influences] for right in influences])

    def compute_for_log_mean_risk(self, days: float, mask: BoolArray | None = None) -> FloatArray:
        """Return each patient's influence on the log of the mean predicted risk by `days`.

        Risks are predicted without the model's offset, and averaged over the patients in `mask`.
        The influence has one term for each source of variation:

        - which patients were sampled;
        - the estimated baseline hazard;
        - the estimated coefficients.
        """
        state = self._state
        hazard_increments = state.hazard_increments * (self._likelihood.risk_sets.times <= days)
        hazard = hazard_increments.sum() * np.exp(state.linear_predictor)
        weights = np.ones(len(hazard)) if mask is None else mask
        risk = -np.expm1(-hazard) * weights
        # The derivatives of log(mean risk) with respect to each patient's log cumulative hazard,
        # and with respect to the cumulative baseline hazard.
        patient_derivatives = weights * (1 - risk) * hazard / risk.sum()
        baseline_derivative = patient_derivatives.sum() / hazard_increments.sum()
        baseline_term = self._integrate_martingale(
            baseline_derivative * (hazard_increments > 0) / state.risk_set_totals
        )
        # The coefficients affect risk directly, and also through the estimated baseline hazard.
        gradient = (
            self._likelihood.design.compute_weighted_sums(patient_derivatives)
            - baseline_derivative * hazard_increments @ state.mean_x
        )
        sampling_term = risk / risk.sum() - weights / weights.sum()
        return sampling_term + baseline_term + self.compute_for_contrast(gradient)

    def _integrate_martingale(self, time_weights: FloatArray) -> FloatArray:
        """Integrate `time_weights` over each patient's martingale residual process.

        This is the sum over event times of the time's weight × (observed − expected events).
        """
        risk_sets = self._likelihood.risk_sets
        result = -self._state.compute_expected_events(time_weights)
        result[risk_sets.event_rows] += (
            self._likelihood.event_weights * time_weights[risk_sets.event_time_indices]
        )
        return result


@limit_blas_threads()
def compute_robust_covariance(
    state: LikelihoodState, covariance: FloatArray, clusters: IntArray
) -> FloatArray:
    """Return the cluster-robust (sandwich) covariance matrix of the Cox coefficients.

    This is the sum of outer products of each cluster's dfbeta: its score residual times the
    model-based `covariance`. `clusters` are codes from 0, processed in batches to limit memory.
    """
    likelihood = state.likelihood
    risk_sets = state.likelihood.risk_sets
    row_count = len(clusters)
    cluster_count = int(clusters.max()) + 1

    def build_cluster_matrix(
        weights: FloatArray, rows: IntArray | slice = slice(None)
    ) -> csr_array:
        """Return a sparse (clusters, rows) matrix with each row's weight in its cluster."""
        row_clusters = clusters[rows]
        return csr_array(
            (weights[rows], (row_clusters, np.arange(len(row_clusters)))),
            (cluster_count, len(row_clusters)),
        )

    # A cluster's score residual has three parts:
    # + the sum of x times the martingale residual;
    # − the risk-set mean of x at each observed event, with Efron's correction for ties;
    # + the risk-set mean of x, summed over the expected events.
    martingale = likelihood.weights * risk_sets.follow_up.event - state.compute_expected_events()
    event_means, hazard_weighted_means, tie_correction = state.compute_residual_means()
    event_indices = clusters[risk_sets.event_rows], risk_sets.event_time_indices
    shape = (cluster_count, len(risk_sets.times))
    event_matrix = csr_array((likelihood.event_weights, event_indices), shape)
    event_risks = state.relative_risk[risk_sets.event_rows] * risk_sets.event_multipliers
    tie_matrix = csr_array((event_risks, event_indices), shape)
    # Relative risk by cluster and event time, placed at the endpoints of each range at risk.
    endpoint_risks_by_block = [
        build_cluster_matrix(state.relative_risk, block.rows) @ block.endpoint_weights
        for block in risk_sets.at_risk_blocks
    ]
    membership = build_cluster_matrix(np.ones(row_count))

    result = np.zeros_like(covariance)
    # Each batch iterates over all event times, so smaller batches would be inefficient.
    batch_size = max(MAX_BATCH_ELEMENTS // max(len(covariance), 1), len(risk_sets.times))
    for start in range(0, cluster_count, batch_size):
        batch = slice(start, min(start + batch_size, cluster_count))
        batch_membership = membership[batch]
        rows = np.sort(batch_membership.indices)
        residuals = likelihood.design.compute_grouped_sums(
            group_weights=csr_array(batch_membership[:, rows].T), weights=martingale, rows=rows
        )
        residuals -= event_matrix[batch] @ event_means + tie_matrix[batch] @ tie_correction
        for block, risks in zip(risk_sets.at_risk_blocks, endpoint_risks_by_block, strict=True):
            residuals += risks[batch] @ block.accumulate_to_endpoints(hazard_weighted_means)
        dfbeta = residuals @ covariance
        result += dfbeta.T @ dfbeta
    return result


def estimate_single_coefficient(
    likelihood: PartialLikelihood, fit: CoxFit, is_robust: bool
) -> Estimate:
    """Return the only coefficient of a Cox `fit`, with a robust or model-based standard error."""
    if is_robust:
        influence = CoxInfluence(likelihood, fit).compute_for_contrast(np.ones(1))
        return Estimate.from_influence(fit.beta[0], influence)
    return Estimate(float(fit.beta[0]), float(np.sqrt(fit.covariance[0, 0])))
