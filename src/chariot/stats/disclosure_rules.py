"""Counts, rounding and minimum bin sizes for statistical disclosure control."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from chariot.stats.arrays import BoolArray, FloatArray, IntArray

DOMINANT_PROPORTION = 0.9


def count_non_modal_values(values: pd.Series) -> int:
    """Return the number of non-missing values that differ from the most frequent value."""
    return int(values.count() - values.value_counts().to_numpy().max(initial=0))


def count_dominant_values(values: FloatArray) -> int:
    """Count the fewest values that contribute over 90% of the sum of squares about the median.

    A small count means that a few patients dominate the variance, which could disclose their
    values.

    >>> count_dominant_values(np.array([0.0, 0, 0, 0, 1, 50]))
    1
    """
    if not len(values):
        return 0
    totals = np.cumsum(np.sort((values - np.median(values)) ** 2)[::-1])
    return min(
        int(np.searchsorted(totals, DOMINANT_PROPORTION * totals[-1], "right")) + 1, len(values)
    )


def round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def select_steps(running_counts: ArrayLike, min_count: int, priorities: ArrayLike) -> BoolArray:
    """Return a mask of rows whose cumulative counts differ by at least `min_count`.

    Rows are selected greedily. A row's count must be at least `min_count`, and must differ by at
    least `min_count` from every row already selected. Subtracting one selected row from another
    then cannot reveal a small count.

    Parameters
    ----------
    running_counts : shape (n,) or (n, k)
        Non-decreasing counts. The rule applies to every column.
    priorities : shape (n,)
        The row with the lowest value is tried first, and ties are tried in row order. A row whose
        priority is NaN is never selected.

    Examples
    --------
    >>> select_steps([4, 10, 15, 20, 26], 10, [1, 1, 1, 1, 0]).tolist()
    [False, True, False, False, True]
    """
    priorities = np.asarray(priorities, dtype=float)
    counts = np.asarray(running_counts, dtype=float).reshape(len(priorities), -1)
    selected: list[int] = []
    for index in np.argsort(priorities, kind="stable")[: np.isfinite(priorities).sum()]:
        # Compare with the nearest selected row on each side. `selected` is kept sorted.
        position = bisect(selected, index)
        previous = counts[selected[position - 1]] if position else 0
        following = counts[selected[position]] if position < len(selected) else np.inf
        if min((counts[index] - previous).min(), (following - counts[index]).min()) >= min_count:
            selected.insert(position, index)
    return np.isin(np.arange(len(counts)), selected)


def select_edges(
    candidates: IntArray, values: np.ndarray, min_count: int, preferred: Sequence[float]
) -> list[int]:
    """Select upper bin edges from `candidates`, so that each bin has at least `min_count` values.

    `candidates` must be sorted. They are tried one at a time, starting with those in `preferred`.
    """
    cumulative_counts = np.searchsorted(np.sort(values), candidates, side="right")
    priorities = rank_candidates(candidates, preferred)
    is_selected = select_steps(cumulative_counts, min_count, priorities)
    return candidates[is_selected].tolist()


def rank_candidates(candidates: ArrayLike, preferred: Sequence[float]) -> np.ndarray:
    """Return each candidate's first index in `preferred`, or `len(preferred)` if it is absent."""
    ranks = {value: rank for rank, value in reversed(list(enumerate(preferred)))}
    return np.array([ranks.get(value, len(preferred)) for value in np.asarray(candidates).tolist()])
