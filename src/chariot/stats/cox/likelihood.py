"""Cox partial likelihood with time-varying offsets, computed in a few passes over the rows.

Only the offset varies within a patient. Each patient therefore contributes w = exp(xβ) and w·x at
each time that their offset changes, and risk-set sums are cumulative sums of those contributions.
The information matrix is X'VX, with one weight per patient in V, minus a correction computed from
an array of shape (event times, columns).
"""

from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.strata import StratumBaselineHazards
from chariot.stats.cox.ties import TieMethod, compute_tie_sums
from chariot.stats.exponential import exponentiate_in_place
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.likelihood import LikelihoodDerivatives
from chariot.stats.linear_algebra import compute_weighted_gram_matrix
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.parallel import map_row_chunks


class PartialLikelihood:
    """The weighted and optionally penalised Cox partial likelihood of one dataset.

    `weights` are integer frequency weights if `are_frequency_weights`, and otherwise case weights
    as in R; the two differ only in Efron's tie correction. The penalty is sum(ridge * β²) / 2.
    """

    def __init__(
        self,
        design: DesignMatrix,
        risk_sets: RiskSets,
        weights: FloatArray | None = None,
        ties: TieMethod = "efron",
        ridge: FloatArray | None = None,
        are_frequency_weights: bool = True,
    ) -> None:
        """Precompute the event totals and covariate sums that do not depend on the coefficients.

        `weights` are frequency weights if `are_frequency_weights`, and otherwise case weights as in
        R's `coxph`. `ridge` is each column's penalty.
        """
        self.design = design
        self.risk_sets = risk_sets
        self.ties = ties
        self.ridge = np.zeros(len(design.column_centres)) if ridge is None else ridge
        self.weights = np.ones(design.row_count) if weights is None else weights
        self.event_weights = self.weights[risk_sets.event_rows]
        # The total weight of the events at each event time.
        self.event_totals = np.bincount(
            risk_sets.event_time_indices, self.event_weights, len(risk_sets.times)
        )
        # One term of the likelihood for each event (Efron) or for each event time (Breslow).
        event_counts = (
            self.event_totals
            if are_frequency_weights
            else np.bincount(risk_sets.event_time_indices)
        )
        self.term_counts = (event_counts if ties == "efron" else self.event_totals > 0).astype(int)
        self.tied_time_indices = np.flatnonzero(self.term_counts > 1)
        self.observed_x_sum = design.compute_weighted_sums(self.weights * risk_sets.follow_up.event)

    @classmethod
    def from_outcomes(cls, outcomes: SurvivalOutcomes, design: DesignMatrix) -> Self:
        """Build the likelihood of `outcomes`, with any sampling or time-varying weights."""
        follow_up, weights = outcomes.to_cox_inputs()
        return cls(design, RiskSets(follow_up), weights, are_frequency_weights=False)

    @cached_property
    def tied_event_matrix_and_rows(self) -> tuple[csr_array, IntArray]:
        """A sparse matrix that sums tied events by their time, and each tied event's patient row.

        The matrix has shape (tied events, tied times). Each row has exp(offset) in the column of
        its event's time.
        """
        risk_sets = self.risk_sets
        is_tied_time = self.term_counts > 1  # Efron's method has one term per tied event
        tied_events = np.flatnonzero(is_tied_time[risk_sets.event_time_indices])
        column_by_time = np.cumsum(is_tied_time) - 1
        columns = column_by_time[risk_sets.event_time_indices[tied_events]]
        indptr = np.arange(len(tied_events) + 1)
        matrix = csr_array(
            (risk_sets.event_multipliers[tied_events], columns, indptr),
            shape=(len(tied_events), len(self.tied_time_indices)),
        )
        return matrix, risk_sets.event_rows[tied_events]

    @property
    def outcome_rows(self) -> tuple[IntArray, ...]:
        """The rows with an event and a positive weight. Censored rows are not needed for a fit."""
        return (self.risk_sets.event_rows[self.event_weights > 0],)

    def with_weights(self, weights: FloatArray) -> Self:
        """Return the same likelihood with other frequency `weights`."""
        return type(self)(self.design, self.risk_sets, weights, self.ties, self.ridge)

    def evaluate(self, coefficients: FloatArray) -> LikelihoodState:
        """Return the log-likelihood at `coefficients`, in an object that also gives derivatives."""
        return LikelihoodState(self, coefficients)


class LikelihoodState:
    """The partial likelihood evaluated at `coefficients`. Derivatives are computed on demand.

    The linear predictor is centred at `centres`, one value per stratum. With strata, `centre` is
    NaN.
    """

    def __init__(self, likelihood: PartialLikelihood, coefficients: FloatArray) -> None:
        """Compute the relative risks, their risk-set totals and the penalised log-likelihood."""
        self.likelihood = likelihood
        self.coefficients = coefficients
        risk_sets = likelihood.risk_sets
        self.linear_predictor = likelihood.design.compute_linear_predictor(coefficients)
        event_means = _compute_event_means(self.linear_predictor, risk_sets)
        strata = risk_sets.follow_up.strata
        # Centre on the mean among events, so that exp() neither overflows nor underflows.
        self.linear_predictor -= event_means[0 if strata is None else strata]
        # The total subtracted from Xβ in each stratum, including the design matrix's own centring.
        self.centres = likelihood.design.column_centres @ coefficients + event_means
        self.centre = float(self.centres[0]) if strata is None else np.nan
        self.relative_risk = risk = _compute_weighted_exp(self.linear_predictor, likelihood.weights)
        with np.errstate(all="ignore"):  # the line search halves any step that gives NaN
            self.risk_set_totals = risk_sets.sum_over_risk_sets(
                sum_at_endpoints=lambda block: block.transposed_endpoint_weights @ risk[block.rows]
            )
            event_risk_totals = np.bincount(
                risk_sets.event_time_indices,
                risk[risk_sets.event_rows] * risk_sets.event_multipliers,
            )
            self._tie_sums = compute_tie_sums(
                self.risk_set_totals,
                event_risk_totals,
                likelihood.term_counts,
                likelihood.event_totals,
            )
            event_log_hazards = (
                self.linear_predictor[risk_sets.event_rows] + risk_sets.event_offsets
            )
            self.log_likelihood = float(
                np.sum(likelihood.event_weights * event_log_hazards)
                - self._tie_sums.log_sum
                - likelihood.ridge @ coefficients**2 / 2
            )

    @property
    def hazard_increments(self) -> FloatArray:
        """The baseline hazard at each event time, where the centred Xβ and the offset are 0."""
        # Row 0 is the sum, over the time's events, of 1 / (the risk set's total relative risk).
        return self._tie_sums.inverse_sums[0]

    def compute_expected_events(self, time_weights: FloatArray | float = 1.0) -> FloatArray:
        """Return each patient's expected events: their cumulative hazard times their weight.

        `time_weights` multiplies the baseline hazard increment at each event time.
        """
        risk_sets = self.likelihood.risk_sets
        hazard = risk_sets.sum_over_time_at_risk(time_weights * self.hazard_increments)
        # Efron's method removes tied events from the risk set gradually. A patient with a tied
        # event therefore accrues only part of that time's hazard increment. Subtract the rest,
        # which is `inverse_sums[1]`.
        if len(self.likelihood.tied_time_indices):
            tie_correction = (time_weights * self._tie_sums.inverse_sums[1])[
                risk_sets.event_time_indices
            ]
            hazard[risk_sets.event_rows] -= risk_sets.event_multipliers * tie_correction
        hazard *= self.relative_risk  # which includes the weight
        return hazard

    @cached_property
    def gradient(self) -> FloatArray:
        """The gradient of the penalised log-likelihood: observed minus expected covariate sums."""
        likelihood = self.likelihood
        expected = likelihood.design.compute_weighted_sums(self.compute_expected_events())
        return likelihood.observed_x_sum - expected - likelihood.ridge * self.coefficients

    @cached_property
    def _risk_set_x_sums(self) -> FloatArray:
        """The sum of relative risk times covariates over each risk set: (event times, columns)."""
        design = self.likelihood.design
        risk = self.relative_risk
        return self.likelihood.risk_sets.sum_over_risk_sets(
            sum_at_endpoints=lambda block: design.compute_grouped_sums(
                group_weights=block.endpoint_weights, weights=risk, rows=block.rows
            )
        )

    def _compute_tied_x_sums(self) -> FloatArray:
        """Return the sum of relative risk times covariates over the events at each tied time."""
        tied_event_matrix, rows = self.likelihood.tied_event_matrix_and_rows
        return self.likelihood.design.compute_grouped_sums(
            group_weights=tied_event_matrix, weights=self.relative_risk, rows=rows
        )

    @cached_property
    def mean_x(self) -> FloatArray:
        """The mean covariates in the risk set at each event time, weighted by relative risk."""
        return self._risk_set_x_sums / self.risk_set_totals[:, None]

    def compute_residual_means(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return three arrays of shape (event times, columns) for computing score residuals.

        Efron's method has one term per tied event, each with its own risk-set mean of x and its
        own hazard increment. For each event time, the arrays give:

        1. The average of the terms' means.
        2. The sum over terms of mean × hazard increment.
        3. The same sum, with each term weighted by the fraction of tied events that it removes.
           It is subtracted from (2) for the patients who have those events.
        """
        tied_x_sums = self._compute_tied_x_sums()
        tied = self.likelihood.tied_time_indices
        # Sums over Efron's terms, by event time: [1/d, g/d] and [1/d², g/d², g²/d²], where d is the
        # risk set's total relative risk after removing the fraction g of the tied events.
        (_, inverse_sums, inverse_square_sums) = self._tie_sums

        def combine_sums(risk_set_weight: FloatArray, tied_weight: FloatArray) -> FloatArray:
            """Return, by event time, a weighted difference of two sums of relative risk times x.

            The first sum is over the risk set; the second is over the tied events, if any.
            """
            result = risk_set_weight[:, None] * self._risk_set_x_sums
            result[tied] -= tied_weight[tied, None] * tied_x_sums
            return result

        event_totals = np.where(self.likelihood.event_totals > 0, self.likelihood.event_totals, 1)
        return (
            combine_sums(inverse_sums[0] / event_totals, inverse_sums[1] / event_totals),
            combine_sums(inverse_square_sums[0], inverse_square_sums[1]),
            combine_sums(inverse_square_sums[1], inverse_square_sums[2]),
        )

    def compute_hazard_variance_terms(self, band_edges: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return (variance of the log baseline hazard, mean covariates) for each time band.

        `band_edges` are the times that delimit the bands.

        - The variance treats the coefficients as known.
        - The mean is the risk-set mean, averaged over the band's event times with the hazard
          increments as weights.
        """
        band_index = np.searchsorted(band_edges, self.likelihood.risk_sets.times) - 1
        band_masks = band_index == np.arange(len(band_edges) - 1)[:, None]
        hazard = band_masks @ self.hazard_increments
        _, hazard_weighted_means, _ = self.compute_residual_means()
        means = band_masks @ hazard_weighted_means / hazard[:, None]
        increment_variances = self._tie_sums.inverse_square_sums[0]
        variances = band_masks @ increment_variances / hazard**2  # delta method
        return variances, means + self.likelihood.design.column_centres

    def compute_derivatives(self, time_weights: FloatArray | None = None) -> LikelihoodDerivatives:
        """Return the gradient and information matrix of the penalised log-likelihood.

        Non-negative `time_weights` multiply the contribution of each event time.
        """
        likelihood = self.likelihood
        risk_sets = self.likelihood.risk_sets
        observed = likelihood.observed_x_sum
        if time_weights is None:
            time_weights = np.ones(len(risk_sets.times))
        else:
            row_weights = np.zeros(likelihood.design.row_count)
            row_weights[risk_sets.event_rows] = (
                likelihood.event_weights * time_weights[risk_sets.event_time_indices]
            )
            observed = likelihood.design.compute_weighted_sums(row_weights)
        # [1 X]' W [1 X], with W the expected events. Row 0 has the expected covariate sums.
        products = likelihood.design.compute_cross_products(
            self.compute_expected_events(time_weights)
        )
        second_moments = products[1:, 1:]
        information = (
            second_moments + np.diag(likelihood.ridge) - self._sum_mean_outer_products(time_weights)
        )
        gradient = observed - products[0, 1:] - likelihood.ridge * self.coefficients
        return LikelihoodDerivatives(gradient, information, np.diag(second_moments))

    def build_fit(self, covariance: FloatArray, iterations: int) -> CoxFit:
        """Return the fit at these coefficients, with no column marked as aliased or infinite.

        Its baseline hazard is that of a patient whose linear predictor equals `centre`.
        """
        likelihood = self.likelihood
        risk_sets = likelihood.risk_sets
        has_events = likelihood.event_totals > 0
        has_strata_or_late_entry = (
            risk_sets.follow_up.strata is not None or risk_sets.follow_up.entry is not None
        )
        return CoxFit(
            terms=likelihood.design.spec,
            beta=self.coefficients,
            covariance=covariance,
            log_likelihood=self.log_likelihood,
            iterations=iterations,
            aliased=(),
            infinite=(),
            event_times=risk_sets.times[has_events],
            hazard=risk_sets.accumulate_by_stratum(self.hazard_increments)[has_events],
            centre=self.centre,
            longest_follow_up=float(risk_sets.follow_up.time.max()),
            ties=likelihood.ties,
            baselines=(
                StratumBaselineHazards.from_likelihood(self) if has_strata_or_late_entry else None
            ),
        )

    def _sum_mean_outer_products(self, time_weights: FloatArray) -> FloatArray:
        """Return the term subtracted from the covariates' second moments to give the information.

        It is the sum over events of m m', where m is the risk-set mean of the covariates with
        Efron's correction for ties. `time_weights` multiplies the contribution of each event time.
        """
        tied = self.likelihood.tied_time_indices
        # Each m is (r − g·t) / d. Here r and t sum relative risk × x over the risk set and over the
        # tied events, g is the fraction of tied events removed, and d is the relative risk left.
        # Expanding m m' gives these weights, the sums of 1/d², g/d² and g²/d² by event time.
        (rr_weight, rt_weight, tt_weight) = time_weights * self._tie_sums.inverse_square_sums
        result = compute_weighted_gram_matrix(self._risk_set_x_sums, rr_weight)
        if len(tied):
            tied_x_sums = self._compute_tied_x_sums()
            cross_term = (rt_weight[tied, None] * self._risk_set_x_sums[tied]).T @ tied_x_sums
            result += (
                compute_weighted_gram_matrix(tied_x_sums, tt_weight[tied])
                - cross_term
                - cross_term.T
            )
        return result


def _compute_weighted_exp(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `weights * exp(values)`, computed in parallel chunks."""
    result = np.empty(len(values))

    @np.errstate(all="ignore")
    def process_chunk(start: int, stop: int) -> None:
        """Write `weights * exp(values)` to `result`, for the rows `start:stop`."""
        chunk = result[start:stop]
        chunk[:] = values[start:stop]
        exponentiate_in_place(chunk)
        chunk *= weights[start:stop]

    map_row_chunks(process_chunk, len(values))
    return result


def _compute_event_means(values: FloatArray, risk_sets: RiskSets) -> FloatArray:
    """Return the mean of `values` among the events in each stratum.

    A stratum with no events gets infinity, so that its centred relative risks are 0.
    """
    if risk_sets.follow_up.strata is None:
        return values[risk_sets.event_rows].mean(keepdims=True)
    strata = risk_sets.follow_up.strata[risk_sets.event_rows]
    stratum_count = len(risk_sets.stratum_indptr) - 1
    totals = np.bincount(strata, values[risk_sets.event_rows], stratum_count)
    event_counts = np.bincount(strata, minlength=stratum_count)
    return np.divide(
        totals, event_counts, out=np.full(stratum_count, np.inf), where=event_counts > 0
    )
