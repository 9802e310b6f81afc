"""Stratified inverse probability of censoring weights (IPCW).

Efron's redistribute-to-the-right algorithm passes each censored patient's weight to those in the
same stratum with longer follow-up. The weighted proportion of cases equals the stratum's
Kaplan-Meier or Aalen-Johansen risk.
"""

import numpy as np
from scipy.sparse import csr_array

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.risk_sets import accumulate_in_place
from chariot.stats.estimate import Estimate
from chariot.stats.jit import jit_compile
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.sorting import find_unique, searchsorted_left, searchsorted_right

MIN_STRATA, MAX_STRATA = 10, 100  # before sparse strata are merged
MEAN_FOLLOWED_PER_STRATUM = 20  # patients followed to the horizon
MIN_FOLLOWED_PER_STRATUM = 5
MAX_LEVERAGE = 0.75


class CensoringWeights:
    """Inverse probability of censoring weights, for `outcomes` censored at `horizon`.

    At tied times, events precede censorings. Patients censored exactly at `horizon` count as fully
    followed, because many cohorts end all follow-up there.

    Sums are taken over *cells*: each stratum has one for its start, one for each of its event
    times, and one for its end. With `use_all_times`, it has one for every event time in the cohort.
    """

    def __init__(
        self,
        outcomes: SurvivalOutcomes,
        horizon: float,
        strata: IntArray,
        use_all_times: bool = False,
    ) -> None:
        """Compute each patient's weight from a Kaplan-Meier estimate within their stratum.

        A patient censored before `horizon` gets weight 0. Sums are accumulated in *cells*, which
        are (stratum, time) pairs: the stratum's start, each of its event times, and its end. With
        `use_all_times`, every stratum has a cell for every event time in the cohort.
        """
        # Status is 0 for censoring, 1 for the outcome and 2 for a competing event.
        has_event = outcomes.status > 0
        follow_up = outcomes.weighted_follow_up
        self._sample_weight = outcomes.sample_weight
        reaches_horizon = ~has_event & (outcomes.time >= horizon)
        last_interval = follow_up.indptr[1:] - 1  # the index of each patient's final interval
        self.times = find_unique(outcomes.time[has_event])
        self.strata = strata
        # One cell per event time, plus the stratum's start and end.
        cells_per_stratum = len(self.times) + 2
        # A patient's follow-up is split into intervals of constant weight. `step_matrix` has one
        # entry per interval: the drop in weight at its end, in the column of the last event time
        # that it reaches. Summing these drops backwards in time gives the weight at risk.
        step_matrix = follow_up.build_step_matrix(self.times)
        # A cell's key is stratum * cells_per_stratum + time index. Each interval gets the key of
        # its column, except that an interval that reaches the horizon gets the stratum's end.
        interval_keys = (
            np.repeat(strata.astype(np.int64) * cells_per_stratum, np.diff(follow_up.indptr))
            + step_matrix.indices
        )
        interval_keys[last_interval[reaches_horizon]] += 1
        stratum_starts = np.arange(int(strata.max()) + 2) * cells_per_stratum
        cell_keys = (
            np.arange(stratum_starts[-1])
            if use_all_times
            else interval_keys[last_interval[has_event]]
        )
        cell_keys = find_unique(
            np.concatenate([cell_keys, stratum_starts[:-1], stratum_starts[1:] - 1])
        )
        cell_indices = searchsorted_right(cell_keys, interval_keys) - 1
        self._exit_cell = cell_indices[last_interval]
        self._stratum_indptr = np.searchsorted(cell_keys, stratum_starts)
        self._is_same_stratum = (np.diff(cell_keys // cells_per_stratum) == 0).astype(np.int8)
        self._exit_matrix = csr_array(
            (step_matrix.data, cell_indices, step_matrix.indptr), (len(outcomes), len(cell_keys))
        )

        # `exp(last_offset)` is a patient's weight in their final interval.
        uncensored_weight = (has_event | reaches_horizon) * np.exp(follow_up.last_offset)
        at_risk = self._compute_reverse_cumsum(
            np.bincount(cell_indices, step_matrix.data, len(cell_keys))
        )
        hazard = _divide_or_zero(
            np.bincount(self._exit_cell, uncensored_weight, len(cell_keys)), at_risk
        )
        stratum_weight = np.repeat(
            np.bincount(strata, self._sample_weight), np.diff(self._stratum_indptr)
        )
        self._survivor_weight = stratum_weight * _compute_lagged_survival(
            hazard, self._stratum_indptr
        )
        # A cell's censoring weight is the number expected to be event-free without censoring,
        # divided by the number actually at risk.
        self._cell_weights = _divide_or_zero(self._survivor_weight, at_risk)
        self._has_time_varying_weights = bool(outcomes.periods)
        self.weights: FloatArray = uncensored_weight * self._cell_weights[self._exit_cell]

    @property
    def weights_by_time(self) -> FloatArray:
        """1/G(t−), of shape (strata, times), where G is the censoring survival function.

        Requires an object built with `use_all_times`, so that all strata have the same times.
        """
        # Drop each stratum's first and last columns, which are its start and end, not event times.
        return self._cell_weights.reshape(len(self._stratum_indptr) - 1, -1)[:, 1:-1]

    def compute_pseudo_values(self, weighted_values: FloatArray) -> FloatArray:
        """Return each patient's pseudo-value for the sum of `weighted_values`.

        `weighted_values` is a per-patient value times the censoring weight. The pseudo-values have
        the same sum, and their variance also accounts for the estimation of the weights.
        """
        # Each array of means has one element per (stratum, event time) pair, and estimates the mean
        # value among the patients who are event-free just before, or just after, that time.
        mean_before = self._compute_conditional_means(weighted_values)
        mean_after = np.append(mean_before[1:], 0)
        mean_after[self._stratum_indptr[1:] - 1] = 0
        # Cumulative sums over time, restarting in each stratum.
        cumulative_increments = accumulate_in_place(
            self._cell_weights * (mean_after - mean_before), self._is_same_stratum
        )
        # Three parts: the stratum's overall mean, the changes in the mean while the patient is at
        # risk, and the patient's own weighted deviation from the mean at exit.
        initial_values = self._sample_weight * mean_before[self._stratum_indptr[:-1]][self.strata]
        return (
            initial_values
            + self._exit_matrix @ cumulative_increments
            + weighted_values
            - self.weights * mean_after[self._exit_cell]
        )

    def estimate_mean(
        self, values: FloatArray | BoolArray, denominator: FloatArray | BoolArray | None = None
    ) -> Estimate:
        """Estimate the censoring-weighted mean of `values`, or its ratio to that of `denominator`.

        Values of censored patients are ignored.
        """
        total_weight = (
            self.weights.sum() if denominator is None else np.sum(self.weights * denominator)
        )
        mean = np.sum(self.weights * values) / total_weight
        weighted_residuals = self.weights * (
            values - mean * (1 if denominator is None else denominator)
        )
        influence = self.compute_pseudo_values(weighted_residuals)
        if self._has_time_varying_weights:
            # Time-varying weights can be large. A heavily weighted patient pulls the mean towards
            # their own value, which shrinks their residual, so inflate it by 1 / (1 - leverage).
            # Leverage is the patient's share of the weight still event-free when they exit.
            event_free_weight_at_exit = self._survivor_weight[self._exit_cell]
            leverage = _divide_or_zero(self.weights, event_free_weight_at_exit)
            leverage = leverage.clip(max=MAX_LEVERAGE)
            mean_at_exit = self._compute_conditional_means(weighted_residuals)[self._exit_cell]
            residuals = weighted_residuals - self.weights * mean_at_exit
            influence += residuals * leverage / (1 - leverage)
        return Estimate.from_influence(mean, influence / total_weight)

    def _compute_conditional_means(self, weighted_values: FloatArray) -> FloatArray:
        """Return the mean of a per-patient value among those still event-free, by stratum and time.

        `weighted_values` is the value times the patient's censoring weight. The result has one
        element per cell: a (stratum, event time) pair.
        """
        cell_totals = np.bincount(self._exit_cell, weighted_values, len(self._survivor_weight))
        # `_survivor_weight` is the number who would be event-free if there were no censoring.
        return _divide_or_zero(self._compute_reverse_cumsum(cell_totals), self._survivor_weight)

    def _compute_reverse_cumsum(self, cell_totals: np.ndarray) -> FloatArray:
        """Sum `cell_totals`, one per (stratum, time), from each time to the end of its stratum."""
        # `direction` is -1 (sum backwards) between times in one stratum, and 0 (restart) otherwise.
        return accumulate_in_place(cell_totals.astype(float), direction=-self._is_same_stratum)


def assign_risk_strata(
    risk: FloatArray,
    reaches_horizon: BoolArray,
    max_strata: int = MAX_STRATA,
    levels: IntArray | None = None,
) -> IntArray:
    """Assign patients to narrow strata of predicted risk, for estimating censoring weights.

    - High-risk strata have fewer patients, because variation in risk causes most bias there.
    - If `levels` (such as age groups) is given, strata are formed within each level.
    - A stratum is merged with its neighbour if too few of its patients are followed to the horizon.
    """
    strata = np.zeros(len(risk), dtype=np.int32)
    total_stratum_count = 0
    rows_by_level = (
        [slice(None)] if levels is None else [levels == level for level in np.unique(levels)]
    )
    for rows in rows_by_level:
        followed_count = reaches_horizon[rows].sum()
        stratum_count = int(
            np.clip(followed_count // MEAN_FOLLOWED_PER_STRATUM, MIN_STRATA, max_strata)
        )
        sorted_risk = np.sort(risk[rows])
        # Each stratum gets an equal share of the sum of the square roots of the risks.
        cumulative_sqrt = np.cumsum(np.sqrt(sorted_risk))
        cut_points = sorted_risk[
            np.searchsorted(
                cumulative_sqrt, cumulative_sqrt[-1] * np.arange(1, stratum_count) / stratum_count
            )
        ]
        strata[rows] = total_stratum_count + searchsorted_left(cut_points, risk[rows])
        total_stratum_count += stratum_count
    followed_counts = np.bincount(strata[reaches_horizon], minlength=total_stratum_count)
    merged_strata = merge_adjacent_bins(followed_counts[np.newaxis], MIN_FOLLOWED_PER_STRATUM)
    return merged_strata[strata]


def merge_adjacent_bins(counts: IntArray, min_count: int) -> IntArray:
    """Return a merged bin index for each column of `counts`.

    Adjacent columns are merged until every row of each bin totals at least `min_count`.
    """
    merged_indices = np.zeros(counts.shape[1], dtype=int)
    merged_index = 0
    total = np.zeros(len(counts))
    for column in range(counts.shape[1]):
        merged_indices[column] = merged_index
        total += counts[:, column]
        if total.min() >= min_count:
            merged_index = merged_index + 1
            total = np.zeros(len(counts))
    # Remaining columns join the last complete bin.
    return merged_indices.clip(max=max(merged_index - 1, 0))


@jit_compile
def _compute_lagged_survival(hazard: FloatArray, indptr: IntArray) -> FloatArray:
    """Return the Kaplan-Meier survival just before each time, from the discrete `hazard`.

    Stratum s has the times `indptr[s]:indptr[s + 1]`, and its survival starts at 1.
    """
    survival = np.ones(len(hazard))
    for stratum in range(len(indptr) - 1):
        for cell in range(indptr[stratum] + 1, indptr[stratum + 1]):
            survival[cell] = survival[cell - 1] * max(1 - hazard[cell - 1], 0)
    return survival


def _divide_or_zero(numerator: np.ndarray, denominator: FloatArray) -> FloatArray:
    """Divide elementwise, giving 0 where the non-negative `denominator` is 0 up to rounding."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 1e-9)
