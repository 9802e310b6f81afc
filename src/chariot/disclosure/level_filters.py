"""Disclosure control of results for subpopulations, which are defined by levels of variables."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from chariot.analyses.schemas import MISSING, MISSING_DISAMBIGUATED
from chariot.disclosure.complementary import select_suppressed
from chariot.stats.arrays import BoolArray, IntArray

RowFilter = Mapping[str, frozenset[str]]  # the selected levels of each variable


def select_filtered_rows(
    frame: pd.DataFrame,
    filter_column: str,
    series: Iterable[IntArray],
    characteristics: pd.DataFrame,
    is_already_suppressed: BoolArray,
    threshold: int,
) -> BoolArray:
    """Return a mask of the rows to suppress, so that subtraction reveals no small count.

    Each row of `frame` counts the subpopulation selected by a filter. A count is small if it is
    under `threshold`.

    - `filter_column` has the filters as JSON, such as {"Smoking": ["ex", "current"]}.
    - Each item of `series` has the indices of rows that differ only in their filter.
    - `characteristics` is the table of baseline characteristics, after suppression.
    - `is_already_suppressed` marks the rows that earlier steps suppressed.
    """
    filters = [
        {variable: frozenset(levels) for variable, levels in json.loads(text).items()}
        for text in frame[filter_column]
    ]
    # Some levels are suppressed together in `characteristics`. A filter must not separate them.
    is_separating = _select_separating_filters(frame["group"], filters, characteristics, threshold)
    counts = frame[["patients", "events"]].to_numpy(dtype=float)
    counts = np.column_stack([counts, counts[:, 0] - counts[:, 1]])  # adds the non-events
    was_suppressed = is_separating | is_already_suppressed | (counts < threshold).any(axis=1)
    is_suppressed = was_suppressed.copy()
    non_missing_rows = characteristics[
        ~characteristics["level"].isin([MISSING, MISSING_DISAMBIGUATED])
    ]
    all_levels = non_missing_rows.groupby("variable")["level"].agg(frozenset).to_dict()
    for rows in series:
        series_filters = {row: filters[row] for row in rows}
        # The rows `parts` are disjoint subpopulations of the row `parent`. They are exhaustive if
        # they cover all of its levels.
        for parent, parts, is_exhaustive in _iter_filter_partitions(series_filters, all_levels):
            part_counts = counts[parts]
            part_mask = is_suppressed[parts]
            # The parent's remaining patients are in no row, so count as one more suppressed part.
            remainder = counts[parent] - part_counts.sum(axis=0)
            # If the parts are exhaustive, a small remainder is an artefact of pooling imputations.
            min_remaining_patients = threshold if is_exhaustive else 1
            if remainder[0] >= min_remaining_patients:
                part_counts = np.vstack([part_counts, remainder.clip(0)])
                part_mask = np.append(part_mask, True)
            for column in part_counts.T:
                part_mask = select_suppressed(column, threshold, part_mask)
            is_suppressed[parts] = part_mask[: len(parts)]
    return is_separating | (is_suppressed & ~was_suppressed)


def _select_separating_filters(
    groups: Iterable[str],
    filters: Sequence[RowFilter],
    characteristics: pd.DataFrame,
    threshold: int,
) -> BoolArray:
    """Return a mask of the `filters` that select some, but not all, of the suppressed levels.

    A filter selects patients by their levels of each variable. Suppose that the counts of stages I
    and II are suppressed in the baseline `characteristics`, so that only their sum is known. The
    patient count of a filter that selects stage II but not stage I would then reveal both.

    `groups` names each filter's cohort, such as women.
    """
    # A suppressed count is either small or already NaN.
    suppressed_rows = characteristics[~(characteristics["patients"] >= threshold)]
    suppressed_levels = suppressed_rows.groupby(["group", "variable"])["level"].agg(frozenset)

    def is_separating(group: str, row_filter: RowFilter) -> bool:
        """Whether `row_filter` selects only some of a variable's suppressed levels."""
        return any(
            0 < len(suppressed & selected) < len(suppressed)
            for variable, selected in row_filter.items()
            if (suppressed := suppressed_levels.get((group, variable)))
        )

    return np.array(
        [
            is_separating(group, row_filter)
            for group, row_filter in zip(groups, filters, strict=True)
        ]
    )


def _iter_filter_partitions(
    filters: Mapping[int, RowFilter], all_levels: Mapping[str, frozenset[str]]
) -> Iterator[tuple[int, list[int], bool]]:
    """Yield each way in which some rows (the parts) subdivide another row (the parent).

    `filters` maps each row to the levels, by variable, that select its patients. For example, a
    parent row of all smokers may have the parts light smokers and heavy smokers.

    Each item is (parent, parts, is_exhaustive). The parts are a maximal set of disjoint rows. They
    are exhaustive if they cover all the parent's levels of the variable that subdivides it.
    """
    variables = sorted({variable for row_filter in filters.values() for variable in row_filter})
    for (parent, parent_filter), variable in product(filters.items(), variables):
        # The rows that have the parent's filter, except that they select fewer `variable` levels.
        levels_by_row = {
            row: levels
            for row, row_filter in filters.items()
            if (levels := row_filter.get(variable))
            and row_filter == {**parent_filter, variable: levels}
            and (variable not in parent_filter or levels < parent_filter[variable])
        }
        parent_levels = parent_filter.get(variable, all_levels.get(variable))
        for parts in _iter_disjoint_rows(levels_by_row):
            covered_levels = frozenset[str]().union(*(levels_by_row[row] for row in parts))
            if parts:
                yield parent, parts, covered_levels == parent_levels


def _iter_disjoint_rows(levels_by_row: Mapping[int, frozenset[str]]) -> Iterator[list[int]]:
    """Yield every maximal set of rows whose levels are pairwise disjoint."""
    if not levels_by_row:
        yield []
        return
    # A maximal set contains either the first row or a row that overlaps it.
    first_levels = next(iter(levels_by_row.values()))
    for row, levels in levels_by_row.items():
        if levels & first_levels:
            disjoint = {key: other for key, other in levels_by_row.items() if not other & levels}
            yield from ([row, *rows] for rows in _iter_disjoint_rows(disjoint))
