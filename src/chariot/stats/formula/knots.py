"""Default knot placement for restricted cubic splines, as in R's Hmisc."""

import numpy as np

from chariot.stats.arrays import FloatArray

POINT_MASS_PROPORTION = 0.05
MIN_KNOTS = 3


def select_knots(values: FloatArray, counts: np.ndarray, knot_count: int) -> tuple[float, ...]:
    """Return knots at quantiles of the sorted distinct `values`, which have frequencies `counts`.

    - If the minimum or maximum is very frequent (a point mass), several quantiles would equal it.
      The adjacent value becomes the outer knot instead.
    - Tied quantiles are merged, so there may be fewer than `knot_count` knots.
    - At least three `values` are required.
    """
    # Harrell's default quantile for the outer knots.
    tail_probability = 0.1 if knot_count == 3 else 0.05 if knot_count < 7 else 0.025
    is_point_mass = counts >= POINT_MASS_PROPORTION * counts.sum()
    lower_knots: list[float] = []
    upper_knots: list[float] = []
    interior = slice(None)
    if len(values) > 4 and not is_point_mass[1:-1].any():  # at least one interior value remains
        lower_knots = [values[1]] if is_point_mass[0] else []
        upper_knots = [values[-2]] if is_point_mass[-1] else []
        # The remaining quantiles exclude two values at such an end: the point mass and its knot.
        interior = slice(2 * len(lower_knots), len(values) - 2 * len(upper_knots))
    interior_count = knot_count - len(lower_knots) - len(upper_knots)
    # One interior knot goes at the median, two at the median and the upper tail, and more are
    # evenly spaced in probability.
    probabilities = {1: [0.5], 2: [0.5, 1 - tail_probability]}.get(
        interior_count, np.linspace(tail_probability, 1 - tail_probability, interior_count)
    )
    knots = {
        *lower_knots,
        *compute_weighted_quantiles(values[interior], counts[interior], np.array(probabilities)),
        *upper_knots,
    }
    if len(knots) < MIN_KNOTS:  # too many quantiles are tied, so try twice as many
        knots = set(
            compute_weighted_quantiles(
                values, counts, np.linspace(tail_probability, 1 - tail_probability, 2 * knot_count)
            )
        )
    # If there are still too few knots, add the median of the values that are not yet knots.
    # R's Hmisc fails in this case.
    while len(knots) < MIN_KNOTS:
        is_unused = ~np.isin(values, list(knots))
        knots.add(
            values[is_unused][
                np.searchsorted(np.cumsum(counts[is_unused]), counts[is_unused].sum() / 2)
            ]
        )
    return tuple(float(knot) for knot in sorted(knots))


def compute_weighted_quantiles(
    values: FloatArray, counts: np.ndarray, probabilities: FloatArray
) -> FloatArray:
    """Return linearly interpolated quantiles of the sorted `values`, with frequencies `counts`."""
    cumulative_counts = np.cumsum(counts)
    position = probabilities * (cumulative_counts[-1] - 1)
    lower_index = np.searchsorted(cumulative_counts, np.floor(position), side="right")
    upper_index = np.searchsorted(cumulative_counts, np.ceil(position), side="right")
    lower = values.take(lower_index, mode="clip")
    upper = values.take(upper_index, mode="clip")
    return lower + (upper - lower) * (position % 1)
