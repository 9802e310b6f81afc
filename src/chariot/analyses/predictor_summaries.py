"""Predictor summaries that a model stores: typical values and development ranges."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from chariot.models.equation import DefaultImputer
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.disclosure_rules import count_dominant_values, round_significant
from chariot.study.cohort import AGE
from chariot.study.step_configs import CohortConfig, DescriptionConfig

AGE_CUTS = (30.0, 40.0, 50.0, 60.0, 70.0, 80.0)
MIN_PATIENT_COUNT = 10  # for a mean, a mode or a limit to be stable


def compute_typical_values(
    patients: pd.DataFrame, variables: list[str], study: DescriptionConfig
) -> DefaultImputer:
    """Return the values that replace missing predictors at prediction: means or modes by age band.

    An age band with too few patients takes the overall value. For disclosure control, `counts` has
    the smallest number of patients on which any of a variable's values is based.
    """
    cuts = AGE_CUTS if study.has_age and AGE in patients and not patients[AGE].hasnans else ()
    band_indices = (
        np.searchsorted(cuts, patients[AGE]) if cuts else np.zeros(len(patients), dtype=int)
    )
    values, counts = {}, {}
    for name in variables:
        summarize = _compute_means if study.columns[name].type == "number" else _compute_modes
        values[name], band_counts = zip(
            *summarize(patients[name], band_indices, len(cuts) + 1), strict=True
        )
        counts[name] = int(min(band_counts))
    return DefaultImputer(age_cuts=cuts, values=values, counts=counts)


def _compute_means(column: pd.Series, band_indices: IntArray, band_count: int) -> Iterator[tuple]:
    """Yield each age band's mean, with a patient count for disclosure control.

    The count is the fewest patients who account for 90% of the sum of squares about the median.
    If it is below `MIN_PATIENT_COUNT`, the mean could reveal a few outliers' values, so:

    - a band with such a low count gets the overall mean;
    - if the overall count is that low, every band gets the overall median, to 4 significant
      figures. The count is then half of the patients.
    """
    is_observed = column.notna().to_numpy()
    values = column.to_numpy(dtype=float)[is_observed]
    band_indices = band_indices[is_observed]
    overall_count = count_dominant_values(values)
    if overall_count < MIN_PATIENT_COUNT:
        yield from [(round_significant(np.median(values), 4), len(values) // 2)] * band_count
        return
    for band_values in (values[band_indices == index] for index in range(band_count)):
        band_patient_count = count_dominant_values(band_values)
        if band_patient_count >= MIN_PATIENT_COUNT:
            yield _round_mean(band_values), band_patient_count
        else:
            yield _round_mean(values), overall_count


def _round_mean(values: FloatArray) -> float:
    """Return the mean, rounded to the first significant digit of its standard error.

    At most 4 significant figures are kept. More digits could disclose the exact number of `values`,
    and then, by subtraction from a total, the values of a small group of patients.
    """
    standard_error = values.std() / np.sqrt(len(values))
    digits = -int(np.floor(np.log10(standard_error))) if standard_error else 12
    return round_significant(round(values.mean(), digits), 4)


def _compute_modes(column: pd.Series, band_indices: IntArray, band_count: int) -> Iterator[tuple]:
    """Yield each age band's mode and the number of patients who have that value.

    If that number is below `MIN_PATIENT_COUNT`, yield the mode and count of all patients instead.
    """
    counts_by_band = column.groupby(band_indices).value_counts().unstack(fill_value=0)
    overall_counts = counts_by_band.sum()
    for _, counts in counts_by_band.reindex(range(band_count), fill_value=0).iterrows():
        counts = counts if counts.max() >= MIN_PATIENT_COUNT else overall_counts
        yield counts.index.tolist()[counts.argmax()], counts.max()


def compute_observed_ranges(
    patients: pd.DataFrame, variables: list[str], study: CohortConfig
) -> dict[str, tuple[float, float]]:
    """Return the observed range of each continuous variable that has no declared range.

    To avoid disclosing an individual's value, each limit is the `MIN_PATIENT_COUNT`th most extreme
    value, rounded outwards to a power of 10 that is at most a tenth of the range.
    """
    ranges = {}
    for name in variables:
        column = study.columns[name]
        if column.type == "number" and not column.range and name != study.model.calendar_time:
            low = patients[name].nsmallest(MIN_PATIENT_COUNT).max()
            high = patients[name].nlargest(MIN_PATIENT_COUNT).min()
            if low < high:
                step = 10 ** np.floor(np.log10((high - low) / 10))
                low = np.floor(low / step) * step
                high = np.ceil(high / step) * step
                # Rounding to 12 significant figures only removes floating-point error.
                ranges[name] = round_significant(low, 12), round_significant(high, 12)
    return ranges


def find_last_entry(calendar_time: pd.Series) -> float:
    """Return the latest calendar time of cohort entry, ignoring the few most extreme patients."""
    return calendar_time.nlargest(MIN_PATIENT_COUNT).min()
