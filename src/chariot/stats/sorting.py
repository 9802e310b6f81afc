"""Faster equivalents of NumPy's sorting and searching functions, for large arrays."""

import numpy as np
from numba import uint64

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.jit import jit_compile
from chariot.stats.parallel import map_row_chunks

LINEAR_SEARCH_SIZE = 8  # up to this many elements, a linear scan is faster than bisection


def find_unique(values: np.ndarray) -> np.ndarray:
    """Return the sorted unique values, faster than `np.unique`, which hashes integers."""
    sorted_values = np.sort(values)
    is_new = np.ones(len(sorted_values), bool)
    is_new[1:] = sorted_values[1:] != sorted_values[:-1]
    return sorted_values[is_new]


def argsort_stable(values: FloatArray) -> IntArray:
    """Return the same indices as `np.argsort(values, kind="stable")`, but faster.

    Each value is quantised and packed with its index into one integer key. After the keys are
    sorted, values that were quantised to the same integer are re-sorted exactly.
    """
    if len(values) < 1000 or not np.isfinite(value_range := np.ptp(values)):
        return np.argsort(values, kind="stable")
    index_bits = len(values).bit_length()
    keys = np.empty(len(values), np.int64)  # faster than allocating in numba (huge pages)
    value_bits = 62 - index_bits  # keeps every key positive in an int64
    scale = 2.0**value_bits / max(value_range, 1e-200)  # the floor avoids division by zero
    _pack_sort_keys(values, values.min(), scale, index_bits, keys)
    keys.sort()
    _unpack_sort_keys(keys, values, index_bits)
    return keys


@jit_compile
def _pack_sort_keys(
    values: FloatArray, minimum: float, scale: float, index_bits: int, keys: IntArray
) -> None:
    """Fill `keys` with integers that sort like `values`, and that record each original index.

    The high bits are the value, scaled and truncated to an integer. The low `index_bits` are the
    index.
    """
    for i in range(len(values)):
        keys[i] = np.int64((values[i] - minimum) * scale) << index_bits | i


@jit_compile
def _unpack_sort_keys(keys: IntArray, values: FloatArray, index_bits: int) -> None:
    """Convert sorted `keys` in place to the indices that sort `values`.

    A key has a truncated value in its high bits and that value's index in its low `index_bits`.
    Consecutive keys with equal high bits are re-sorted by their exact `values`.
    """
    start = 0
    truncated_value = keys[0] >> index_bits
    for stop in range(len(keys) + 1):
        if stop == len(keys) or keys[stop] >> index_bits != truncated_value:
            if stop - start > 1:
                tied_indices = keys[start:stop]
                tied_indices[:] = tied_indices[np.argsort(values[tied_indices], kind="mergesort")]
            if stop == len(keys):
                break
            start = stop
            truncated_value = keys[stop] >> index_bits
        keys[stop] &= (1 << index_bits) - 1


def searchsorted_right(times: np.ndarray, values: np.ndarray) -> IntArray:
    """Return `np.searchsorted(times, values, side="right")`, using a lookup table for speed."""
    # The table is not worth building for few values, and needs finite `times`.
    if len(values) < max(len(times) // 4, 1000) or not len(times) or not np.isfinite(times).all():
        return np.searchsorted(times, values, side="right")
    # For small non-negative integers, search once for every possible value.
    if values.dtype.kind == "i" and 0 <= values.min() <= (maximum := values.max()) < len(values):
        return np.searchsorted(times, np.arange(maximum + 1), side="right")[values]
    times = np.asarray(times, float)
    counts = np.empty(len(values), np.int64)
    # Otherwise divide the range of `times` into equal bins, and search only within a value's bin.
    grid = np.zeros(len(times) + 2, np.int32)
    scale = len(times) / max(times[-1] - times[0], 1e-200)  # bins per unit of time
    _fill_grid(times, scale, grid)
    map_row_chunks(
        lambda start, stop: _search_grid(
            times, grid, scale, np.asarray(values[start:stop], float), counts[start:stop]
        ),
        len(values),
    )
    return counts


def searchsorted_left(cut_points: FloatArray, values: FloatArray) -> IntArray:
    """Return `np.searchsorted(cut_points, values, side="left")`, but faster."""
    # A cut point is below a value exactly when the next larger float is at most that value.
    return searchsorted_right(np.nextafter(cut_points, np.inf), values)


@jit_compile
def _fill_grid(times: FloatArray, scale: float, grid: IntArray) -> None:
    """Fill `grid`, a lookup table that speeds up searches of the sorted `times`.

    Their range is divided into bins of width 1 / `scale`. `grid[i]` becomes the number of `times`
    before bin i.
    """
    for time in times:
        grid[int((time - times[0]) * scale) + 1] += 1
    for bin_index in range(1, len(grid)):
        grid[bin_index] += grid[bin_index - 1]


@jit_compile
def _search_grid(
    times: FloatArray, grid: IntArray, scale: float, values: FloatArray, counts: IntArray
) -> None:
    """Fill `counts` with the number of sorted `times` that are at most each of `values`.

    The range of `times` is divided into bins of width 1 / `scale`. `grid[i]` is the number of
    `times` before bin i.
    """
    size = len(times)
    # First pack the start index and length of each value's bin into `counts`, 32 bits each.
    # Searching in a separate loop lets the CPU overlap the cache misses of many values.
    for i, value in enumerate(values):
        position = (value - times[0]) * scale
        bin_index = uint64(max(position, 0)) if position < size else uint64(size)
        counts[i] = np.int64(grid[bin_index]) << 32 | grid[bin_index + uint64(1)] - grid[bin_index]
    for i, value in enumerate(values):
        low = counts[i] >> 32
        remaining = counts[i] & 0xFFFFFFFF
        # Bisect, then scan the last few elements. Arithmetic on booleans avoids slow branches.
        # `not value < time` sorts a NaN value last, as NumPy does.
        while remaining > LINEAR_SEARCH_SIZE:
            half = remaining // 2
            low = low + half * (not value < times[uint64(low + half)])
            remaining = remaining - half
        count = low
        for j in range(LINEAR_SEARCH_SIZE):
            count += (j < remaining) & (not value < times[uint64(min(low + j, size - 1))])
        counts[i] = count
