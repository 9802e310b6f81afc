"""Counts that protect an analysis of a subset of another release's patients.

A proportion reveals its exact denominator, and subtraction from the other release then reveals the
number of excluded patients. Analyses attach that number to their tables, so that a release
suppresses the proportions if it is small.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd

from chariot.stats.arrays import BoolArray
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.study.base import DAYS_PER_YEAR

PROPORTION_MEASURES = ("share_treated", "sensitivity", "specificity", "ppv", "npv", "f1")
OBSERVED_RISK_MEASURES = ("observed", "observed_over_expected")  # proportions, if none is censored
MAX_COMBINED_MASKS = 3


def find_smallest_positive(counts: Iterable[float]) -> float:
    """Return the smallest of `counts` above 0, or NaN if there is none."""
    return min((count for count in counts if count > 0), default=np.nan)


def count_by_split_part(mask: BoolArray, is_development: BoolArray) -> list[int]:
    """Count the patients in `mask`: those in the development set, and those in validation."""
    return [int(mask[is_development].sum()), int(mask[~is_development].sum())]


def limit_proportions(
    measures: pd.DataFrame, excluded_count: float, outcomes: SurvivalOutcomes
) -> pd.DataFrame:
    """Cap `min_disclosable_count` at `excluded_count` in the rows that are proportions.

    A proportion can reveal its denominator, and so the number of patients excluded from the
    analysis, `excluded_count`. Disclosure control suppresses a row whose `min_disclosable_count` is
    small, so the cap protects that number. If `excluded_count` is NaN, no row changes.
    """
    first_censoring_day = outcomes.time[outcomes.status == 0].astype(float).min(initial=np.inf)
    # An observed risk is a simple proportion only if no patient is censored before its horizon.
    # The horizon, `years`, is NaN for a binary outcome, so `is_censored` is then False.
    is_censored = np.floor(measures["years"] * DAYS_PER_YEAR) > first_censoring_day
    is_proportion = measures["measure"].isin(PROPORTION_MEASURES) | (
        measures["measure"].isin(OBSERVED_RISK_MEASURES) & ~is_censored
    )
    cap = np.where(is_proportion, excluded_count, np.nan)
    return measures.assign(min_disclosable_count=np.fmin(measures["min_disclosable_count"], cap))


def count_level_exclusions(subset_table: pd.DataFrame, full_table: pd.DataFrame) -> pd.Series:
    """Return the smallest count that subtracting `subset_table` from `full_table` would reveal.

    Both tables count patients by variable and level, so subtraction gives the number excluded from
    each level. Each row of `subset_table` gets the smallest positive such number among the levels
    of its variable, or NaN if there is none.
    """
    subset_counts, full_counts = (
        table.set_index(["variable", "level"])["patients"] for table in (subset_table, full_table)
    )
    excluded_counts = full_counts.sub(subset_counts, fill_value=0)
    smallest_counts = excluded_counts.groupby("variable").agg(find_smallest_positive)
    return subset_table["variable"].map(smallest_counts)


def count_smallest_combination(
    mask: BoolArray, other_masks: Sequence[BoolArray], event: BoolArray
) -> float:
    """Return the fewest patients or events that differencing released totals could isolate.

    `mask` and each of `other_masks` select a subpopulation whose totals are released. A reader can
    start from the total of `mask`, and add or subtract those of up to `MAX_COMBINED_MASKS` other
    subpopulations and of the whole population. The patients who do not cancel out are isolated.
    The result is NaN if no such combination isolates anyone.
    """
    # Patients who are in the same subpopulations share a row of `memberships`.
    memberships, patient_rows = np.unique(
        np.column_stack([mask, *other_masks]).astype(np.int8), axis=0, return_inverse=True
    )
    # The number of patients, then the number of events, for each row of `memberships`.
    counts = np.array([np.bincount(patient_rows), np.bincount(patient_rows, event)])
    own_membership, *other_memberships = memberships.T
    isolated_counts = []
    for size in range(1, MAX_COMBINED_MASKS + 1):
        for others, signs in product(
            combinations(other_memberships, size), product((1, -1), repeat=size)
        ):
            # The net number of times that the combination counts each patient.
            total = own_membership + np.dot(signs, others)
            # Subtracting the whole population `value` times cancels those with `total == value`.
            for value in np.unique(total):
                isolated_counts.extend(counts @ (total != value))
    return find_smallest_positive(isolated_counts)
