"""Formatting of numbers and result tables for display. The CSV files keep more digits."""

from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX
from chariot.study.horizons import format_horizon

TableFormatter = Callable[[pd.DataFrame], pd.DataFrame]

ROUNDING_ERROR = 1e-12  # a smaller estimate is a floating-point approximation of 0
# In a list of measure keys, this stands for the first of `CONCORDANCE_KEYS` that a table has.
CONCORDANCE = "concordance"
CONCORDANCE_KEYS = ("wolbers_c", "harrell_c", "harrell_c" + ALL_FOLLOW_UP_SUFFIX, "auc")


def format_number(value: object, digits: int = 3) -> str:
    """Format a number to `digits` significant figures, or an integer in full with commas.

    >>> format_number(0.000077), format_number(999.7), format_number("1920")
    ('0.0000770', '1,000', '1,920')
    """
    if isinstance(value, str):
        return f"{int(value):,}" if value.isdigit() else value
    if not isinstance(value, int | float | np.number) or pd.isna(value):
        return ""
    return f"{value:,.0f}" if float(value).is_integer() else format_estimate(float(value), digits)


def format_estimate(value: float | None, digits: int = 3) -> str:
    """Format an estimate to `digits` significant figures, keeping trailing zeros.

    >>> format_estimate(1.0), format_estimate(0.0)
    ('1.00', '0')
    """
    if value is None or pd.isna(value):
        return ""
    if abs(value) < ROUNDING_ERROR:
        return "0"
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    return format(Decimal(f"{value:#.{digits}g}"), ",f")


def format_measurements(*values: float) -> list[str]:
    """Format a predictor's values, without decimals only if all of them are integers.

    Four-digit values may be calendar years, so they get no thousands separator.

    >>> format_measurements(1988, 1992), format_measurements(5.8, 6)
    (['1988', '1992'], ['5.80', '6.00'])
    """
    format_value = format_number if all(value % 1 == 0 for value in values) else format_estimate
    return [
        format_value(value).replace(",", "" if abs(value) < 10_000 else ",") for value in values
    ]


def format_percentage(proportion: float) -> str:
    """Format a configured proportion, such as a threshold, as an unrounded percentage.

    >>> format_percentage(0.075)
    '7.5%'
    """
    return f"{100 * proportion:g}%"


def format_horizon_clause(preposition: str, *years: float) -> str:
    """Return a clause such as ` at 5 and 10 years`, or "" if `years` has no horizon but NaN."""
    horizons = sorted(set(filter(pd.notna, years)))
    return f" {preposition} {format_horizon(*horizons)}" if horizons else ""


def format_intervals(table: pd.DataFrame, digits: int = 3) -> pd.Series:
    """Format each row as `estimate (lower to upper)`, or as its `note` if it has no estimate."""

    def format_cell(row: pd.Series) -> str:
        if pd.isna(row["estimate"]):
            return row["note"] if isinstance(row.get("note"), str) else "–"
        estimate, lower, upper = (
            format_estimate(row.get(column), digits) for column in ("estimate", "lower", "upper")
        )
        return f"{estimate} ({lower}\N{NBSP}to\N{NBSP}{upper})" if lower else estimate

    return pd.Series([format_cell(row) for _, row in table.iterrows()], table.index, dtype=object)


def format_measure_labels(table: pd.DataFrame) -> pd.Series:
    """Return each measure's label followed by any horizon, such as `ICI, 10 years`."""
    return table["label"] + table["years"].map(
        lambda years: f", {format_horizon(years)}" if pd.notna(years) else ""
    )


def select_measures(table: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Return the rows of a performance table for the measures in `keys`, such as `harrell_c`.

    A measure is normally estimated up to a prediction horizon. If `table` has no such rows for a
    measure, select the rows in which it was estimated over all follow-up.
    """
    available_keys = set(table["measure"])
    return table[table["measure"].isin([resolve_measure(key, available_keys) for key in keys])]


def resolve_measure(key: str, available_keys: Collection[str]) -> str:
    """Return `key` if it is available, or else the key of its version over all follow-up.

    `CONCORDANCE` gives the C statistic that suits the outcome: Wolbers's if events compete,
    Harrell's for other survival data, and the AUC for a binary outcome.
    """
    if key == CONCORDANCE:
        return next((name for name in CONCORDANCE_KEYS if name in available_keys), "harrell_c")
    return key if key in available_keys else key + ALL_FOLLOW_UP_SUFFIX


def pivot_cells(
    table: pd.DataFrame, row_keys: Sequence[str], column_key: str, cells: pd.Series
) -> pd.DataFrame:
    """Reshape from long to wide, keeping rows and columns in their order of first appearance.

    `cells` has one formatted value per row of `table`. The result has one row per combination of
    `row_keys` and one column per value of `column_key`.
    """
    long_table = table[[*row_keys, column_key]].fillna("").assign(cell=cells)
    row_order = long_table[list(row_keys)].drop_duplicates()
    wide_table = long_table.pivot(index=list(row_keys), columns=column_key, values="cell")[
        long_table[column_key].unique()
    ]
    return row_order.merge(wide_table.rename_axis(columns=None).reset_index()).fillna("")


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format a table for display: show measure labels and merge intervals into `estimate`."""
    if {"measure", "label"} <= set(table):
        table = table.assign(measure=table["label"]).drop(columns="label")
    if {"estimate", "lower", "upper"} <= set(table):
        table = table.assign(estimate=format_intervals(table))
        table = table.drop(columns=["lower", "upper", "note"], errors="ignore")
    return table


def create_measure_rows_view(column_key: str, *row_keys: str) -> TableFormatter:
    """Return a function that pivots a table of performance estimates for display.

    The result has one row per measure and combination of `row_keys`, and one column per value of
    `column_key`. Each cell is an estimate with its confidence interval.
    """

    def format_view(table: pd.DataFrame) -> pd.DataFrame:
        labelled_table = table.assign(measure=format_measure_labels(table))
        return pivot_cells(
            labelled_table, [*row_keys, "measure"], column_key, format_intervals(table)
        )

    return format_view


def create_last_horizon_view(
    column_key: str, *row_keys: str, measures: Sequence[str]
) -> TableFormatter:
    """Return a function that pivots a performance table, with one row for each of `measures`.

    Only the longest prediction horizon that has estimates is shown. `row_keys` are further row
    labels, and there is one column per value of `column_key`.
    """

    pivot_table = create_measure_rows_view(column_key, *row_keys)
    return lambda table: pivot_table(_select_last_horizon_measures(table, measures))


def create_measure_columns_view(row_keys: Sequence[str], measures: Sequence[str]) -> TableFormatter:
    """Return a function that pivots a performance table, with one column for each of `measures`.

    Only the longest prediction horizon that has estimates is shown. `row_keys` label the rows.
    """

    def format_view(table: pd.DataFrame) -> pd.DataFrame:
        table = _select_last_horizon_measures(table, measures)
        return pivot_cells(
            table.assign(measure=format_measure_labels(table)),
            row_keys,
            "measure",
            format_intervals(table),
        )

    return format_view


def select_last_horizon(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows at the longest horizon that has estimates, and the rows with no horizon.

    If no horizon has an estimate, the longest horizon is used.
    """
    estimable_years = table.loc[table["estimate"].notna(), "years"].dropna()
    years = (estimable_years if len(estimable_years) else table["years"]).max()
    return table[table["years"].eq(years) | table["years"].isna()]


def _select_last_horizon_measures(table: pd.DataFrame, measures: Sequence[str]) -> pd.DataFrame:
    """Return the rows of the given performance measures at the longest estimable horizon."""
    return select_measures(select_last_horizon(table), measures)


def format_p_value(p: float) -> str:
    """Format a p-value to three decimals or as `<0.001`; a missing value becomes ""."""
    return "" if pd.isna(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def blank_repeated_labels(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Blank each label in `columns` if it and the labels to its left repeat the previous row."""
    is_repeated = table[list(columns)].eq(table[list(columns)].shift()).cummin(axis=1)
    return table.assign(
        **{name: table[name].astype(object).mask(is_repeated[name], "") for name in is_repeated}
    )


def format_list(items: Iterable[str]) -> str:
    """Join items as `a, b and c`, or return `none` if there are no items."""
    *leading_items, last_item = list(items) or ["none"]
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item
