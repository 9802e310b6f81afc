"""Concordance statistics (Harrell's, Uno's and Wolbers's C, and AUC) from weighted pair counts."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.censoring import CensoringWeights
from chariot.stats.coercion import parse_survival_data, to_finite_array
from chariot.stats.estimate import Estimate
from chariot.stats.jit import jit_compile, jit_inline
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.sorting import argsort_stable, find_unique, searchsorted_right


def concordance(time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> Estimate:
    """Estimate Harrell's C over all follow-up.

    An event and a censoring at the same time are comparable, two events at the same time are not,
    and tied risks count as one half. The standard error is the infinitesimal jackknife over
    patients, as in R's survival package.

    Parameters
    ----------
    time : array-like of shape (n,)
        Follow-up time of each patient, from their index date.
    event : array-like of shape (n,)
        1 for the outcome; 0 and 2 (a competing event) count as censoring.
    risk : array-like of shape (n,)
        A risk score, where higher values predict earlier events. Only its ranks matter.

    Returns
    -------
    Estimate
        The C statistic as `estimate`, with its `standard_error`.

    Raises
    ------
    InputError
        If an argument is invalid or no pair of patients is comparable.

    Examples
    --------
    Of the five comparable pairs, four are concordant.

    >>> import chariot
    >>> result = chariot.concordance([1, 2, 3, 4], [1, 1, 0, 1], [0.9, 0.4, 0.5, 0.1])
    >>> round(float(result.estimate), 3)
    0.8
    """
    times, status = parse_survival_data(time, event)
    return estimate_harrell_c(
        SurvivalOutcomes.from_events(times, status == 1), to_finite_array(risk, "risk", len(times))
    )


def estimate_harrell_c(
    outcomes: SurvivalOutcomes, risk: FloatArray, order: IntArray | None = None
) -> Estimate:
    """Estimate Harrell's C. `order`, if given, is the argsort of `risk`.

    A pair's weight is the product of the two patients' weights at the time of the event. If the
    weights vary between periods of follow-up, the pairs are summed over each period's events.
    """
    time = outcomes.time
    event = outcomes.event
    sample_weight = outcomes.sample_weight
    if not outcomes.periods:
        return _estimate_concordance(
            *sum_pair_weights(time, event, risk, sample_weight, sample_weight, order)
        )
    # Each patient's total weight of concordant pairs (row 0) and of comparable pairs (row 1).
    totals = np.zeros((2, len(risk)))
    for rows, period_end, weights in outcomes.iter_periods():
        has_event = event[rows] & (time[rows] <= period_end)
        totals[:, rows] += sum_pair_weights(time[rows], has_event, risk[rows], weights, weights)
    return _estimate_concordance(*totals)


def estimate_wolbers_c(
    outcomes: SurvivalOutcomes, risk: FloatArray, order: IntArray | None = None
) -> Estimate:
    """Estimate Wolbers's C: Harrell's C, adapted to competing risks.

    A patient with a competing event (status 2) never has the outcome, so is treated as event-free
    until the end of follow-up. `order`, if given, is the argsort of `risk`.
    """
    time = np.where(outcomes.status == 2, outcomes.time.max(), outcomes.time)
    return estimate_harrell_c(replace(outcomes, time=time), risk, order)


def estimate_uno_c(
    outcomes: SurvivalOutcomes, censoring: CensoringWeights, risk: FloatArray, order: IntArray
) -> Estimate:
    """Estimate Uno's C. `order` is the argsort of `risk`.

    Each member of a pair is weighted by 1/G(t−), where t is the earlier member's event time. G is
    the probability of remaining uncensored, estimated separately in each stratum of `censoring`.
    The standard error treats G as known.
    """
    # Weights that vary between periods of follow-up are not supported.
    assert not outcomes.periods
    time = outcomes.time[order]
    event = outcomes.event[order]
    sample_weight = outcomes.sample_weight[order]
    risk = risk[order]
    strata = censoring.strata[order]
    weights = censoring.weights[order]
    time_index = searchsorted_right(censoring.times, time) - 1
    # Each patient's total weight of concordant pairs (row 0) and of comparable pairs (row 1).
    totals = np.zeros((2, len(risk)))
    # Each iteration pairs every patient who has an event with the patients of one stratum who
    # outlast them (survivors). A survivor's 1/G(t−) depends only on the stratum and the event
    # time, so it is included in `event_weights`.
    for stratum, stratum_weights in enumerate(censoring.weights_by_time):
        rows = np.flatnonzero(event | (strata == stratum))
        event_weights = weights[rows] * stratum_weights[time_index[rows]]
        survivor_weights = sample_weight[rows] * (strata[rows] == stratum)
        totals[:, order[rows]] += sum_pair_weights(
            time[rows],
            event[rows],
            risk[rows],
            event_weights,
            survivor_weights,
            np.arange(len(rows)),  # the sort order: `risk` is already sorted
        )
    return _estimate_concordance(*totals)


def estimate_auc(
    is_case: BoolArray, censoring: CensoringWeights, risk: FloatArray, order: IntArray
) -> Estimate:
    """Estimate the time-dependent AUC with inverse probability of censoring weights.

    This is the probability that a case (a patient with the outcome by the horizon) has a higher
    `risk` than a non-case. `order` is the argsort of `risk`.
    """
    weights = censoring.weights
    # With a time of 1 for cases and 2 for non-cases, the comparable pairs are case/non-case pairs.
    weighted_auc = _estimate_concordance(
        *sum_pair_weights(2 - is_case.astype(np.int32), is_case, risk, weights, weights, order)
    )
    assert weighted_auc.influence is not None
    return Estimate.from_influence(
        weighted_auc.estimate, censoring.compute_pseudo_values(weighted_auc.influence)
    )


def _estimate_concordance(concordant: FloatArray, comparable: FloatArray) -> Estimate:
    """Estimate the C statistic and its influence-based standard error.

    The arguments are each patient's total weight of concordant pairs, and of comparable pairs.
    Every pair is counted twice, once for each member.
    """
    if not comparable.sum() > 0:
        raise InputError(
            "no pair of patients is comparable: C needs an event that someone outlasts"
        )
    estimate = concordant.sum() / comparable.sum()
    return Estimate.from_influence(
        estimate, (concordant - estimate * comparable) / (comparable.sum() / 2)
    )


def sum_pair_weights(
    time: np.ndarray,
    event: BoolArray,
    risk: FloatArray,
    event_weights: FloatArray,
    survivor_weights: FloatArray,
    order: IntArray | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Return each patient's total weight of concordant pairs, and of comparable pairs.

    A pair is comparable if one member has an event while the other is still at risk, and concordant
    if that member has the higher `risk`. Its weight is the first member's `event_weights` times the
    other's `survivor_weights`. `order`, if given, is the argsort of `risk`.
    """
    event_times = find_unique(time[event])
    # A patient survives the first `time_ranks` event times; their own event, if any, is the next.
    time_ranks = (searchsorted_right(event_times, time) - event).astype(np.int32)
    order = argsort_stable(risk) if order is None else order
    return _sum_pair_weights_sorted(
        order, risk, time_ranks, event * event_weights, survivor_weights, len(event_times) + 1
    )


@jit_compile
def _sum_pair_weights_sorted(
    order: IntArray,
    risk: FloatArray,
    time_ranks: IntArray,
    event_weights: FloatArray,
    survivor_weights: FloatArray,
    rank_count: int,
) -> tuple[FloatArray, FloatArray]:
    """Return each patient's total weight of concordant and of comparable pairs, in O(n log n).

    A comparable pair has one patient with an event, and a survivor who outlasts that event. Its
    weight is the first's `event_weights` (0 if censored) times the survivor's `survivor_weights`.
    `time_ranks` counts the event times that each patient survives.

    Patients are visited in increasing `order` of risk. Two Fenwick (prefix sum) trees, indexed by
    time rank, hold the weights of the patients already visited, who therefore have lower risks.
    """
    event_totals = np.zeros(rank_count)
    exit_totals = np.zeros(rank_count)
    for i in range(len(risk)):
        event_totals[time_ranks[i]] += event_weights[i]
        exit_totals[time_ranks[i]] += survivor_weights[i]
    earlier_events = np.cumsum(event_totals) - event_totals
    later_exits = exit_totals.sum() - np.cumsum(exit_totals)
    comparable = (
        survivor_weights * earlier_events[time_ranks] + event_weights * later_exits[time_ranks]
    )

    risk = risk[order]
    ranks = time_ranks[order]
    event_weight = event_weights[order]
    survivor_weight = survivor_weights[order]
    event_tree = np.zeros(rank_count + 1)
    # This tree is indexed in reverse, so that a prefix sum covers the later time ranks.
    survivor_tree = np.zeros(rank_count + 1)
    net_concordant = np.zeros(len(risk))
    start = 0
    while start < len(risk):
        stop = start + 1
        while stop < len(risk) and risk[stop] == risk[start]:
            stop += 1
        # Patients `start:stop` have equal risks. If there are several, query the trees both before
        # and after inserting them, and average, so that a tied pair counts as one half.
        pass_count = 1 if stop - start == 1 else 2
        for pass_index in range(pass_count):
            for i in range(start, stop):
                # An earlier event with a lower risk is discordant. A survivor with a lower risk is
                # concordant.
                discordant_sum = survivor_weight[i] * _sum_fenwick_prefix(event_tree, ranks[i])
                concordant_sum = (
                    event_weight[i] * _sum_fenwick_prefix(survivor_tree, rank_count - 1 - ranks[i])
                    if event_weight[i]
                    else 0.0
                )
                net_concordant[i] += (concordant_sum - discordant_sum) / pass_count
            if pass_index == 0:
                for i in range(start, stop):
                    reversed_rank = rank_count - 1 - ranks[i]
                    _add_to_fenwick_tree(survivor_tree, reversed_rank, survivor_weight[i])
                    if event_weight[i]:
                        _add_to_fenwick_tree(event_tree, ranks[i], event_weight[i])
        start = stop
    # As a survivor, a patient is concordant with all earlier events except the discordant ones,
    # which `net_concordant` has already subtracted.
    concordant = np.empty(len(risk))
    concordant[order] = net_concordant + survivor_weight * earlier_events[ranks]
    return concordant, comparable


@jit_inline
def _add_to_fenwick_tree(tree: FloatArray, index: int, weight: float) -> None:
    """Add `weight` to element `index` of a Fenwick tree, a structure for fast prefix sums."""
    index += 1
    while index < len(tree):
        tree[index] += weight
        index += index & -index


@jit_inline
def _sum_fenwick_prefix(tree: FloatArray, stop: int) -> float:
    """Return the sum of the Fenwick tree's elements with index below `stop`."""
    total = 0.0
    while stop > 0:
        total += tree[stop]
        stop &= stop - 1
    return total
