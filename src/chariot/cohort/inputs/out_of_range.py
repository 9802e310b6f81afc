"""Detection of missing-value sentinel codes, such as 999, and of values in the wrong unit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from chariot.cohort.inputs.units import format_range_error
from chariot.stats.arrays import FloatArray
from chariot.study.cohort import Predictor

# Where no range is declared, only these are suspected.
_NINES = [10**digits - 1 for digits in range(2, 9)]
_HIGH_CODES = [code for n in _NINES for code in (n, n - 1, n - 2, n / 9 * 8, n / 9 * 7, n + 0.9)]
_CODES = np.array([*_HIGH_CODES, *np.negative(_HIGH_CODES), *range(-9, 0)])
# Includes single-precision versions, since that is Stata's default type.
COMMON_SENTINEL_CODES = np.union1d(_CODES, _CODES.astype(np.float32))

MIN_SENTINEL_COUNT = 10  # patients with one value a little outside the range
MIN_EXTREME_SENTINEL_COUNT = 3
MIN_SPIKE_RATIO = 3  # times as common as any value near it, on the side of the range
MIN_DISTINCT_VALUES_FOR_RANGE = 10


class OutOfRangeDetector:
    """Scans continuous columns batch by batch for sentinel codes and wrong units."""

    def __init__(self, columns: Mapping[str, Predictor]) -> None:
        """Keep the continuous `columns`, by name, and start with no values counted."""
        self._columns = {name: c for name, c in columns.items() if c.type == "number"}
        # By column: the count of values outside the range, minus the count inside.
        self._out_of_range_excess: Counter[str] = Counter()
        # By column: the frequency of each distinct value, as one Series per batch.
        self._value_counts: dict[str, list[pd.Series]] = defaultdict(list)

    def add(self, batch: Mapping[str, pa.Array]) -> None:
        """Accumulate value frequencies for each column of `batch` that has suspect values.

        A value is suspect if it is outside the column's declared range or, with no declared range,
        is a common missing-value code such as 999.
        """
        for name, column in self._columns.items():
            values = batch[name].drop_null().to_numpy()
            # A sex-specific predictor (`only`) is 0 for the other sex, which is not a measurement.
            values = values[values != 0] if column.only else values
            if column.range:
                suspect_count = np.sum((values < column.range[0]) | (values > column.range[1]))
                # The number of values outside the range, minus the number inside it.
                self._out_of_range_excess[name] += 2 * suspect_count - len(values)
            else:
                suspect_count = np.isin(values, COMMON_SENTINEL_CODES).sum()
            if suspect_count:
                self._value_counts[name].append(pd.Series(values).value_counts(sort=False))

    def iter_errors(self) -> Iterator[str]:
        """Yield an error for each column that is mostly out of range or has missing-value codes."""
        for name, batch_counts in self._value_counts.items():
            column = self._columns[name]
            counts = pd.concat(batch_counts).groupby(level=0).sum()
            codes = find_sentinel_codes(counts, column.range)
            # Most values being out of range suggests a wrong unit, unless one missing-value code
            # accounts for over a quarter of the counted values.
            if self._out_of_range_excess[name] > 0 and not (counts[codes] > counts.sum() / 4).any():
                median = counts.index[counts.cumsum().searchsorted(counts.sum() / 2)]
                yield (
                    f"most of column {name} {format_range_error(column, median)}. Convert it, or "
                    "change its unit and range under `predictors`"
                )
            elif codes:
                yield _format_sentinel_error(column, counts[codes])


def _format_sentinel_error(column: Predictor, counts: pd.Series) -> str:
    """Describe suspected missing-value codes, omitting any rare enough to identify a patient.

    `counts` is the number of rows with each code, indexed by code.
    """
    reported_codes = [f"{code:.12g}" for code in counts.index[counts >= MIN_SENTINEL_COUNT][:5]]
    range_text = (
        "outside {:g} to {:g}".format(*column.range) if column.range else "far from the rest"
    )
    return (
        f"column {column.name} has {' or '.join(reported_codes) or 'one value'} in "
        f"{counts.sum():,} rows, {range_text}. If that stands for a missing value, list it in "
        f"data.missing{f', as in [{reported_codes[0]}]' if reported_codes else ''}; if it is "
        f"real, give {column.name} a range that includes it"
    )


def find_sentinel_codes(
    counts: pd.Series, declared_range: tuple[float, float] | None
) -> list[float]:
    """Return likely missing-value codes: out-of-range values too frequent to be a natural tail.

    `counts` is the frequency of each distinct value, in increasing order of value. With a
    `declared_range`, any value outside it may be a code. Without one, only common codes such as 999
    are suspected, and the range is taken from the remaining values.
    """
    values = counts.index.to_numpy()
    is_suspect = (
        np.ones(len(values), bool) if declared_range else np.isin(values, COMMON_SENTINEL_CODES)
    )
    # The common codes include -9 to -1. In a column with few distinct values, such as a rating
    # scale, those may be real values.
    if not declared_range and np.sum(~is_suspect) < MIN_DISTINCT_VALUES_FOR_RANGE:
        is_suspect &= np.abs(values) > 9
    if not declared_range and is_suspect.all():
        return []
    low, high = declared_range or values[~is_suspect][[0, -1]]
    upper_spikes = _find_frequency_spikes(values, counts.to_numpy(), is_suspect, low, high)
    # Negate the values to search below the range in the same way.
    lower_spikes = _find_frequency_spikes(
        -values[::-1], counts.to_numpy()[::-1], is_suspect[::-1], -high, -low
    )
    # In a non-negative variable, a frequent 0 or negative value below the range is also a code,
    # even if it is too close to the real values to be detected as a spike.
    is_impossible = (
        (values < low) & (values <= 0) & (low >= 0) & (counts.to_numpy() >= MIN_SENTINEL_COUNT)
    )
    return sorted({*upper_spikes, *np.negative(lower_spikes), *values[is_impossible & is_suspect]})


def _find_frequency_spikes(
    values: FloatArray, counts: np.ndarray, is_suspect: np.ndarray, low: float, high: float
) -> list[float]:
    """Return the values above `high` that are so frequent as to suggest missing-value codes.

    `values` are distinct and increasing, with frequencies `counts`; `low` to `high` is their
    plausible range. A spike is a value marked `is_suspect` that is over `MIN_SPIKE_RATIO` times as
    frequent as any value in a window just below it.
    """
    background_counts = counts.copy()  # spikes are set to 0, so that they cannot hide later ones
    spike_values = []
    range_width = high - low
    distance_above = values - high
    # A value far above the range needs fewer occurrences to count as frequent.
    is_frequent = counts >= np.where(
        distance_above > range_width, MIN_EXTREME_SENTINEL_COUNT, MIN_SENTINEL_COUNT
    )
    for index in np.flatnonzero((distance_above > 0) & is_frequent & is_suspect):
        window_width = max(range_width / 10, distance_above[index] / 2)
        window_start = np.searchsorted(values, values[index] - window_width)
        if counts[index] > MIN_SPIKE_RATIO * background_counts[window_start:index].max(initial=0):
            spike_values.append(values[index])
            background_counts[index] = 0
    return spike_values
