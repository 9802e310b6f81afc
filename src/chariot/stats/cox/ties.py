"""Efron and Breslow corrections for tied events in the Cox partial likelihood.

With m tied events, Efron's kth term removes the fraction k/m of their total risk from the risk set.
Breslow's approximation is the special case of one term.
"""

from typing import Literal, NamedTuple

import numpy as np

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.jit import jit_compile

TieMethod = Literal["efron", "breslow"]


class TieSums(NamedTuple):
    """Sums over the Efron terms at each event time.

    For a term with denominator d and removed fraction g, `inverse_sums[k]` sums gᵏ/d and
    `inverse_square_sums[k]` sums gᵏ/d².
    """

    log_sum: float  # the total of log d
    inverse_sums: FloatArray
    inverse_square_sums: FloatArray


def compute_tie_sums(
    risk_set_totals: FloatArray,
    event_risk_totals: FloatArray,
    term_counts: IntArray,
    event_totals: FloatArray,
) -> TieSums:
    """Return the sums over Efron's terms that the Cox likelihood and its derivatives need.

    The result has sums of log d, [1/d, g/d] and [1/d², g/d², g²/d²]. In each term, g is the
    fraction of the tied events removed from the risk set, and d is the remaining relative risk.

    Each argument has one element per event time:

    - `risk_set_totals`, `event_risk_totals`: total relative risk of the risk set and of the events.
    - `term_counts`: the number of terms (1 under Breslow's method).
    - `event_totals`: the total event weight, which the terms share equally.
    """
    log_sums, sums = _accumulate_tie_sums(
        risk_set_totals, event_risk_totals, term_counts, event_totals
    )
    return TieSums(float(log_sums.sum()), sums[:2], sums[2:])


@jit_compile
def _accumulate_tie_sums(
    risk_set_totals: FloatArray,
    event_risk_totals: FloatArray,
    term_counts: IntArray,
    event_totals: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return weighted sums of log d, and of 1/d, g/d, 1/d², g/d² and g²/d², by event time.

    Efron's method has one term per tied event. In each, g is the fraction of the tied events that
    is removed from the risk set, and the denominator d is the total relative risk that remains.

    Each argument has one element per event time. `risk_set_totals` and `event_risk_totals` sum the
    relative risks of the risk set and of the events. `event_totals` sums the events' case weights.
    """
    log_sums = np.zeros(len(term_counts))
    sums = np.zeros((5, len(term_counts)))
    for time_index in np.flatnonzero(term_counts):
        log_sum = a0 = a1 = b0 = b1 = b2 = 0.0  # ak sums gᵏ/d, and bk sums gᵏ/d²
        for term in range(term_counts[time_index]):
            fraction = term / term_counts[time_index]
            denominator = risk_set_totals[time_index] - fraction * event_risk_totals[time_index]
            inverse = 1 / denominator
            log_sum = log_sum + np.log(denominator)
            a0 = a0 + inverse
            a1 = a1 + fraction * inverse
            square = inverse * inverse
            b0 = b0 + square
            b1 = b1 + fraction * square
            b2 = b2 + fraction * fraction * square
        weight = event_totals[time_index] / term_counts[time_index]
        log_sums[time_index] = weight * log_sum
        for row, total in enumerate((a0, a1, b0, b1, b2)):
            sums[row, time_index] = weight * total
    return log_sums, sums
