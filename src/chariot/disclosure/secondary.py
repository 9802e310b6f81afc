"""Disclosure control within a table: withholding or merging rows that reveal small counts."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from chariot.disclosure.complementary import select_suppressed
from chariot.disclosure.level_filters import select_filtered_rows
from chariot.stats.arrays import BoolArray, IntArray
from chariot.stats.disclosure_rules import select_steps
from chariot.tables import (
    BinStructure,
    CumulativeStructure,
    DetailStructure,
    InterpolatedStructure,
    LevelFilter,
    PartitionStructure,
    ResultTables,
    SubsetStructure,
    TableSchema,
    match_keys,
)

SECONDARY_NOTE = "withheld, as a small count could be derived from it"
WITHHELD_COLUMN = "is_withheld"  # a temporary column that marks secondary suppression


def protect_tables(
    results: ResultTables, threshold: int, linked_masks: Mapping[TableSchema, BoolArray]
) -> ResultTables:
    """Withhold or merge rows so that no count under `threshold` can be derived within a table.

    Each table's `structure` declares how its rows are related, and so which rules apply.
    `linked_masks` marks rows to withhold because they reveal a count suppressed in another table.
    """
    protected_results = {table: frame.reset_index(drop=True) for table, frame in results.items()}
    # A table with a `DetailStructure` breaks down the rows of a summary table. It goes last,
    # because it must omit the rows that are withheld from that summary table.
    for table in sorted(results, key=lambda table: DetailStructure in map(type, table.structure)):
        frame = exact_frame = protected_results[table]
        if table.structure:
            frame = frame.assign(**{WITHHELD_COLUMN: linked_masks.get(table, False)})
        for structure in table.structure:
            match structure:
                case _ if frame.empty:
                    break
                # Rows add up to a known total.
                case PartitionStructure():
                    frame = _protect_partitions(frame, table, structure, threshold)
                # One row's patients may be a subset of another's.
                case SubsetStructure():
                    frame = _protect_subsets(frame, table, structure, threshold)
                # Rows are subpopulations, defined by levels of variables.
                case LevelFilter():
                    mask = select_filtered_rows(
                        exact_frame,
                        filter_column=structure.column,
                        series=_iter_series_indices(exact_frame, table, [structure.label]),
                        characteristics=protected_results[structure.table],
                        is_already_suppressed=frame[WITHHELD_COLUMN].to_numpy(),
                        threshold=threshold,
                    )
                    frame = _withhold_rows(frame, table, mask, threshold)
                # Rows are adjacent bins.
                case BinStructure():
                    frame = _merge_bins(frame, table, structure, threshold)
                # Rows are points on a cumulative curve, which is either thinned or interpolated.
                case CumulativeStructure():
                    frame = frame[_select_safe_points(frame, table, structure.label, threshold)]
                case InterpolatedStructure():
                    frame = _interpolate_steps(frame, table, structure, threshold)
                # Rows break down the rows of another table.
                case DetailStructure():
                    frame = _drop_details(frame, protected_results[structure.table], structure.keys)
            frame = frame.reset_index(drop=True)
        protected_results[table] = frame
    return protected_results


def withhold_matching_rows(results: ResultTables, **labels: object) -> ResultTables:
    """Withhold the rows that match `labels`, such as `years=5`, and return the affected tables.

    In a table with a `note` column, the estimates are blanked and the note explains why. In other
    tables the rows are dropped. Tables with no counts, or without those labels, are not returned.
    """
    withheld = {}
    for table, frame in results.items():
        if len(frame) and labels.keys() <= set(frame) and table.counts:
            mask = frame[list(labels)].eq(pd.Series(labels)).all(axis="columns").to_numpy()
            has_notes = "note" in table.labels
            withheld[table] = _withhold_estimates(frame, table, mask) if has_notes else frame[~mask]
    return withheld


def _iter_series_indices(
    frame: pd.DataFrame,
    table: TableSchema,
    varying_labels: Iterable[str],
    extra_keys: Iterable[str] = (),
) -> Iterator[IntArray]:
    """Yield the row indices of each series: rows whose labels differ only in `varying_labels`.

    The rows of a series also agree in the columns `extra_keys`.
    """
    keys = [name for name in (*table.labels, *extra_keys) if name not in (*varying_labels, "note")]
    for _, rows in frame.groupby(keys, sort=False, dropna=False):
        yield rows.index.to_numpy()


def _withhold_estimates(frame: pd.DataFrame, table: TableSchema, mask: BoolArray) -> pd.DataFrame:
    """Set the estimates in the rows `mask` to NaN, and mark and annotate the rows as withheld."""
    frame = frame.assign(**{name: frame[name].mask(mask) for name in table.estimates})
    if "note" in frame:
        frame["note"] = frame["note"].astype(object).mask(mask, SECONDARY_NOTE)
    return frame.assign(**{WITHHELD_COLUMN: frame.get(WITHHELD_COLUMN, False) | mask})


def _protect_partitions(
    frame: pd.DataFrame, table: TableSchema, partition: PartitionStructure, threshold: int
) -> pd.DataFrame:
    """Withhold further rows, so that subtraction from a total reveals no count under `threshold`.

    Rows that differ only in the columns `partition.labels`, such as trial arm, add up to a known
    total. `partition.counts` names the count columns, starting with the number of patients.

    A withheld row loses its estimates. It also loses its count in each column that has a small
    count, since even rounded counts could reveal the small one.
    """
    counts = frame[list(partition.counts)].to_numpy(dtype=float)
    is_small = counts < threshold
    has_small_count = is_small.any(axis=1)
    is_already_withheld = frame[WITHHELD_COLUMN].to_numpy()
    is_withheld = is_already_withheld.copy()
    is_count_withheld = np.zeros(counts.shape, dtype=bool)
    is_count_withheld[:, 0] = is_already_withheld
    is_total_row = frame[partition.labels[0]].isin(partition.totals)
    for rows in _iter_series_indices(
        frame[~is_total_row], table, varying_labels=partition.labels, extra_keys=partition.within
    ):
        # Start with the number of patients. It is the same for every horizon and measure, so the
        # same rows are chosen for each.
        mask = select_suppressed(counts[rows, 0], threshold, is_already_withheld[rows])
        mask |= has_small_count[rows]
        for column in counts[rows].T[1:]:
            mask = select_suppressed(column, threshold, mask)
        if has_small_count[rows].any():
            # Sort the withheld rows first, and then the others by their number of patients.
            mask[np.lexsort((counts[rows, 0], ~mask))[: partition.min_withheld_count]] = True
        is_withheld[rows] = mask
        column_has_small_count = is_small[rows].any(axis=0)
        is_count_withheld[rows] |= np.outer(mask, column_has_small_count)
    # Rows that differ only in the columns `shared_by`, such as the model's name, count the same
    # patients. They are withheld together.
    if partition.shared_by:
        for rows in _iter_series_indices(
            frame, table, varying_labels=partition.shared_by, extra_keys=partition.within
        ):
            is_withheld[rows] = is_withheld[rows].any()
            is_count_withheld[rows] = is_count_withheld[rows].any(axis=0)
    # A later step hides the small counts themselves, and their rows' estimates.
    masked_counts = np.where(is_count_withheld & ~is_small, np.nan, counts)
    frame = frame.assign(**dict(zip(partition.counts, masked_counts.T, strict=True)))
    frame = _withhold_estimates(frame, table, is_withheld & ~has_small_count)
    return frame.assign(**{WITHHELD_COLUMN: is_withheld})


def _protect_subsets(
    frame: pd.DataFrame, table: TableSchema, subsets: SubsetStructure, threshold: int
) -> pd.DataFrame:
    """Withhold each row that may be a subset of another row, and is only slightly smaller.

    Subtracting the two rows would reveal a count under `threshold`. Rows are compared if they
    differ only in the columns `subsets.labels`. `subsets.counts` names the count columns, starting
    with the number of patients.
    """
    counts = frame[list(subsets.counts)].to_numpy(dtype=float)
    mask = np.zeros(len(frame), dtype=bool)
    for rows in _iter_series_indices(frame, table, varying_labels=subsets.labels):
        # `differences[i, j, k]` is row i minus row j, in count column k.
        differences = counts[rows, None] - counts[rows]
        # Row i may contain row j if none of its counts is lower, or if it has the most patients.
        has_most_patients = counts[rows, 0] == counts[rows, 0].max()
        may_contain = (differences >= 0).all(axis=2) | has_most_patients[:, None]
        has_more_patients = differences[..., 0] > 0
        has_small_difference = (differences < threshold).any(axis=2)
        mask[rows] = (may_contain & has_more_patients & has_small_difference).any(axis=0)
    return _withhold_rows(frame, table, mask, threshold)


def _withhold_rows(
    frame: pd.DataFrame, table: TableSchema, mask: BoolArray, threshold: int
) -> pd.DataFrame:
    """Withhold the rows in `mask`, by setting their estimates and counts to NaN.

    Counts under `threshold` are kept, since they are later displayed as, for example, "<10".
    """
    mask = mask & (threshold > 1)  # a threshold of 1 protects no count
    counts = {name: frame[name].mask(mask & (frame[name] >= threshold)) for name in table.counts}
    return _withhold_estimates(frame.assign(**counts), table, mask)


def _merge_bins(
    frame: pd.DataFrame, table: TableSchema, bins: BinStructure, threshold: int
) -> pd.DataFrame:
    """Merge adjacent bins (rows) until every bin has counts of at least `threshold`.

    `frame` may contain several histograms, which are handled separately. A merged bin takes the
    columns `bins.end_labels`, such as its upper edge, from its last row. Its other labels come from
    its first row.
    """
    histograms = []
    for rows in _iter_series_indices(
        frame, table, varying_labels=(*bins.start_labels, *bins.end_labels)
    ):
        # The columns `first` and `last` give each merged bin's range of indices in `rows`.
        merged_bins = bins.merge(frame.loc[rows], threshold)
        first_rows = frame.loc[rows[merged_bins["first"]]].reset_index(drop=True)
        last_rows = frame.loc[rows[merged_bins["last"]]].reset_index(drop=True)
        histograms.append(first_rows.assign(**merged_bins, **last_rows[list(bins.end_labels)]))
    return pd.concat(histograms)[frame.columns]


def _select_safe_points(
    frame: pd.DataFrame,
    table: TableSchema,
    x_column: str,
    threshold: int,
    count_column: str = "running_counts",
) -> BoolArray:
    """Return a mask of the points (rows) of each cumulative curve that are safe to publish.

    Points are selected greedily, lowest `step_priority` first. A point is selected if:

    - its cumulative counts (`count_column`) differ by at least `threshold` from those of every
      point already selected;
    - at least `threshold` patients remain beyond it on the x-axis (`remaining_counts`).
    """
    is_safe = np.zeros(len(frame), dtype=bool)
    has_min_remaining = frame["remaining_counts"].map(np.min) >= threshold
    priorities = frame["step_priority"].where(has_min_remaining)  # NaN is never selected
    for curve_rows in _iter_series_indices(frame, table, varying_labels=[x_column]):
        is_safe[curve_rows] = select_steps(
            frame.loc[curve_rows, count_column].tolist(), threshold, priorities[curve_rows]
        )
    return is_safe


def _interpolate_steps(
    frame: pd.DataFrame, table: TableSchema, structure: InterpolatedStructure, threshold: int
) -> pd.DataFrame:
    """Replace each cumulative curve by linear interpolation between points that are safe to show.

    A point is safe if at least `threshold` events separate it from the previous safe point. After
    the last safe point, the curve is set to NaN, or its rows are dropped if `structure.truncate`.
    """
    x_column = structure.label
    y_column = structure.estimate
    count_column = structure.running_counts
    is_safe = _select_safe_points(frame, table, x_column, threshold, count_column)
    frame = frame.copy()
    is_published = np.zeros(len(frame), dtype=bool)
    for rows in _iter_series_indices(frame, table, varying_labels=[x_column]):
        # NaN counts mark a curve that was not estimated from patients, so needs no protection.
        if frame.loc[rows, count_column].isna().all():
            is_published[rows] = True
            continue
        safe_points = frame.loc[rows[is_safe[rows]]]
        x = frame.loc[rows, x_column]
        frame.loc[rows, y_column] = np.interp(
            x, [0, *safe_points[x_column]], [0, *safe_points[y_column]]
        )
        is_published[rows] = x <= safe_points[x_column].max()
    frame[y_column] = frame[y_column].where(is_published)
    return frame[is_published] if structure.truncate else frame


def _drop_details(frame: pd.DataFrame, parent: pd.DataFrame, keys: tuple[str, ...]) -> pd.DataFrame:
    """Drop the rows of `frame` that break down a withheld row of the summary table `parent`.

    Rows are matched on the columns `keys`. An example is a withheld subgroup's calibration curve.
    """
    return frame[~match_keys(frame, parent[parent[WITHHELD_COLUMN]], keys)]
