"""Disclosure control: hiding further counts, so that their total reveals no small count.

Rounding is not relied on, because a proportion and its standard error determine the exact counts.
"""

import numpy as np

from chariot.stats.arrays import BoolArray, FloatArray


def select_suppressed(
    counts: FloatArray, threshold: int, is_suppressed: BoolArray, is_public: BoolArray | None = None
) -> BoolArray:
    """Return a mask of the `counts` to suppress, so that their known total reveals no small one.

    The mask covers `is_suppressed` and the counts under `threshold`. Further counts are added,
    smallest first, until the total is uninformative. A count marked `is_public` is never added,
    because it is published elsewhere.

    >>> select_suppressed(np.array([4, 50, 30]), 10, np.zeros(3, bool)).tolist()
    [True, False, True]
    """
    is_small = counts < threshold
    is_suppressed = is_suppressed | is_small
    is_private = np.ones(len(counts), dtype=bool) if is_public is None else ~is_public
    candidates = [
        index
        for index in np.argsort(counts, kind="stable")
        if is_private[index] and not is_suppressed[index]
    ]
    while candidates and not is_sufficiently_protected(
        counts[is_suppressed & is_private], threshold
    ):
        is_suppressed[candidates.pop(0)] = True
    return is_suppressed


def is_sufficiently_protected(counts: FloatArray, threshold: int) -> bool:
    """Whether the total of the suppressed `counts` can be known without revealing a small one.

    A count is small if it is under `threshold`. Two conditions must hold:

    - The total is at least `threshold`.
    - Given the total, a small count's possible values span at least half of `threshold`.
    """
    number_small = np.sum(counts < threshold)
    total = np.nansum(counts)
    if threshold == 1 or not number_small:  # a threshold of 1 protects no count
        return True
    number_large = len(counts) - number_small
    # One small count is greatest when all the other counts are at their minimum, and vice versa.
    # A large count has no maximum.
    upper_bound = min(threshold - 1, total - number_large * threshold)
    lower_bound = 0 if number_large else max(0, total - (number_small - 1) * (threshold - 1))
    return bool(total >= threshold and upper_bound - lower_bound >= threshold // 2)
