"""The summary at the top of a report: its table of key results, and its warnings."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from chariot.analyses import schemas
from chariot.cohort.patients import SINGLE_GROUP_LABEL
from chariot.report.formatting import (
    format_estimate,
    format_horizon_clause,
    format_intervals,
    format_percentage,
    select_last_horizon,
    select_measures,
)
from chariot.tables import INTERVAL_COLUMNS, TableSchema

LINE_WIDTH = 100
MAX_ROWS = 16
MAX_TRANSPOSED_ROWS = 3
WARNINGS_HEADING = "Needs attention"
NO_WARNINGS_TEXT = "The automatic checks raised nothing. They are no substitute for reading on."

GROUP_KEYS = ("group",)
MAX_LISTED_NAMES = 3


@dataclass(frozen=True)
class ReportContext:
    """The inputs to a report summary: the tables after disclosure control, and the settings."""

    numeric_tables: Mapping[TableSchema, pd.DataFrame]  # a suppressed count is NaN
    config: Mapping[str, Any]

    def __getitem__(self, table: TableSchema) -> pd.DataFrame:
        """Return a result table, or an empty frame with its columns if it was not produced."""
        # "label" is the display name of a measure, which is added when a table is loaded.
        return self.numeric_tables.get(
            table, pd.DataFrame(columns=[*table.columns, "label"], dtype=float)
        )


class ReportWarning(NamedTuple):
    """A warning in the report summary, with a reference to the table that supports it."""

    text: str
    table: TableSchema


@dataclass(frozen=True)
class ReportSummary:
    """A report's key results and warnings, shown at its top and written to findings.txt."""

    caption: str
    key_results: pd.DataFrame  # formatted text: one row per group and one column per measure
    warnings: Sequence[ReportWarning]

    @property
    def rows(self) -> list[list[str]]:
        """The key results as rows of text, header first. A table with few rows is transposed."""
        frame = self.key_results[:MAX_ROWS].fillna("–")
        frame = frame.T if len(frame) <= MAX_TRANSPOSED_ROWS else frame
        rows = [["", *frame.columns], *map(list, frame.itertuples())]
        return rows if frame.size else []

    @property
    def introduction(self) -> str:
        """The caption, with a note if the table of key results is truncated."""
        truncation_note = f" These are the first {MAX_ROWS} of {len(self.key_results)} rows."
        return self.caption + (truncation_note if len(self.key_results) > MAX_ROWS else "")

    def to_text(self, title: str, estimand: str) -> str:
        """Render the summary as plain text, below the sentence that states the `estimand`."""
        lines = [
            *_wrap_text(title),
            *_wrap_text(estimand),
            *_wrap_text(self.introduction),
            "",
            *self._iter_table_lines(),
            "",
        ]
        lines += [f"{WARNINGS_HEADING}:"] if self.warnings else [NO_WARNINGS_TEXT]
        for warning in self.warnings:
            lines += _wrap_text(f"- {warning.text}", indent="  ")
        return "\n".join(lines) + "\n"

    def _iter_table_lines(self) -> Iterator[str]:
        """Yield the key results as aligned columns or, if too wide, as one paragraph per row."""
        rows = [[_replace_unprintable(cell) for cell in row] for row in self.rows]
        # Columns are separated by two spaces.
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        if sum(widths) - 2 <= LINE_WIDTH:
            yield from ("".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
            return
        headings = rows[0][1:]
        for row_name, *values in rows[1:]:
            entries = [
                f"{heading} {value}" for heading, value in zip(headings, values, strict=True)
            ]
            yield from _wrap_text(f"{row_name}: {'; '.join(entries)}", indent="  ")


def _replace_unprintable(text: str) -> str:
    """Replace control characters with spaces, so that labels cannot inject terminal escapes."""
    return "".join(character if character.isprintable() else " " for character in text)


def _wrap_text(text: str, indent: str = "") -> list[str]:
    """Wrap `text` to `LINE_WIDTH`, starting each line after the first with `indent`."""
    return textwrap.wrap(
        _replace_unprintable(text), LINE_WIDTH, subsequent_indent=indent, break_on_hyphens=False
    )


def format_truncated_list(names: Iterable[str]) -> str:
    """Join distinct names with semicolons, shortening a long list with `and N more`."""
    names = list(dict.fromkeys(names))
    if len(names) > MAX_LISTED_NAMES + 1:  # "and 1 more" would be no shorter than the name
        names[MAX_LISTED_NAMES:] = [f"and {len(names) - MAX_LISTED_NAMES} more"]
    return "; ".join(names)


def format_range(values: pd.Series, template: str = "") -> str:
    """Format the range of `values` as `min to max`, or as one value if both format identically."""
    if values.isna().all():
        return "–"
    bounds = (
        template.format(bound) if template else format_estimate(bound)
        for bound in (values.min(), values.max())
    )
    return " to ".join(dict.fromkeys(bounds))


def index_by_label(table: pd.DataFrame, keys: Sequence[str] = GROUP_KEYS) -> pd.DataFrame:
    """Index rows by a label joined from the `keys` columns, such as `Women, Model A`.

    The first key is the patient group, such as women. It is omitted from the label if the study has
    a single group and there are other keys.
    """
    labels = []
    for group, *other_values in table[list(keys)].to_numpy():
        omit_group = group == SINGLE_GROUP_LABEL and other_values
        parts = other_values if omit_group else [group, *other_values]
        labels.append(", ".join(map(str, parts)))
    return table.set_axis(labels)


def build_measure_columns(
    table: pd.DataFrame, measures: Sequence[str], keys: Sequence[str] = GROUP_KEYS
) -> dict[str, pd.Series]:
    """Map each performance measure's label to a column of `estimate (lower to upper)` text.

    Each column's index joins the values of the `keys` columns, as in `Women, Model A`.
    `table` must have one prediction horizon for each combination of `keys`.
    """
    measure_tables = (
        index_by_label(select_measures(table, [measure]), keys) for measure in measures
    )
    return {rows["label"].iloc[0]: format_intervals(rows) for rows in measure_tables if len(rows)}


def _format_count(count: float) -> str:
    """Format `count` with commas, or as "withheld" if disclosure control set it to NaN."""
    return "withheld" if pd.isna(count) else f"{count:,.0f}"


def build_count_columns(
    table: pd.DataFrame,
    headings: dict[str, str],
    keys: Sequence[str] = GROUP_KEYS,
) -> dict[str, pd.Series]:
    """Return summary table columns of formatted counts, with one row per combination of `keys`.

    `headings` maps each count column of `table` to the heading under which it is returned. If
    several rows have the same `keys`, the first is used.
    """
    rows = index_by_label(table.drop_duplicates(list(keys)), keys)
    return {
        heading: rows[name].map(_format_count) for name, heading in headings.items() if len(rows)
    }


def concat_columns(columns: dict[str, pd.Series]) -> pd.DataFrame:
    """Join named series into a table by their index, or return an empty table if there are none."""
    return pd.concat(columns, axis="columns", sort=False) if columns else pd.DataFrame()


def build_validation_columns(
    context: ReportContext, measures: Sequence[str]
) -> tuple[float, dict[str, pd.Series]]:
    """Return the longest estimable horizon in years, and the summary table's columns for it.

    The columns are the numbers of validation patients and events, and each of `measures`.
    """
    table = select_last_horizon(context[schemas.PERFORMANCE])
    years = table["years"].max()
    headings = {"patients": "People validated"}
    # Take the counts from the observed/expected ratio, whose rows count events up to the horizon.
    # The rows of some other measures count the events in all of follow-up.
    rows = table[table["measure"] == "observed_over_expected"]
    if len(rows):
        headings["events"] = f"Their events{format_horizon_clause('by', years)}"
    counts = build_count_columns(rows if len(rows) else table, headings)
    return years, counts | build_measure_columns(table, measures)


def select_horizon(table: pd.DataFrame, years: float) -> pd.DataFrame:
    """Return the rows at the horizon `years`, or those with no horizon if `years` is NaN."""
    return table[table["years"].isna() if pd.isna(years) else table["years"] == years]


def select_threshold_rows(context: ReportContext, years: float) -> pd.DataFrame:
    """Return each patient group's decision-curve row at the treatment threshold and `years`."""
    table = context[schemas.DECISION_CURVE]
    threshold = context.config["validation"]["threshold"]
    rows = select_horizon(table[(table["threshold"] - threshold).abs() < 1e-9], years)
    return index_by_label(rows.dropna(subset="net_benefit"))


def build_net_benefit_columns(context: ReportContext, years: float) -> dict[str, pd.Series]:
    """Return the summary table's net benefit columns at the horizon `years`.

    They give net benefit per 100 patients at the treatment threshold, and the number of thresholds
    at which the model beats both treat-all and treat-none.
    """
    rows = select_threshold_rows(context, years).rename(columns={"net_benefit": "estimate"})
    columns = {}
    if len(rows):
        heading = f"Net benefit per 100, at {format_percentage(rows['threshold'].iloc[0])}"
        columns[heading] = format_intervals(100 * rows[list(INTERVAL_COLUMNS)])
        columns["Net benefit of treating all"] = (100 * rows["treat_all"]).map(format_estimate)
    curves = index_by_label(context[schemas.DECISION_CURVE].dropna(subset="net_benefit"))
    if len(curves := select_horizon(curves, years)):
        columns["Thresholds where the model is best"] = format_true_counts(
            has_added_net_benefit(curves)
        )
    return columns


def has_added_net_benefit(benefits: pd.DataFrame) -> pd.Series:
    """Return whether the model's net benefit exceeds that of both treat-all and treat-none."""
    return benefits["net_benefit"] > benefits["treat_all"].clip(lower=0)


def format_true_counts(mask: pd.Series) -> pd.Series:
    """Count the true values for each index label, formatted as `3 of 10`."""
    return mask.groupby(level=0, sort=False).agg(
        lambda group_mask: f"{group_mask.sum()} of {len(group_mask)}"
    )
