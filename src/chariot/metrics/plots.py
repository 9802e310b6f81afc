"""Multi-panel calibration plots and decision curves."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from chariot.metrics.net_benefit import TREAT_ALL, TREAT_NONE
from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX
from chariot.plotting import (
    GREY,
    PAGE_WIDTH,
    PERCENT_FORMATTER,
    add_shared_legend,
    create_figure,
    create_panels,
    mark_clipped_intervals,
    split_by_column,
)
from chariot.study.horizons import format_risk_label

EMPTY_FRAME = pd.DataFrame()
ANNOTATION_LABELS = {
    "observed_over_expected": "O/E",
    "slope": "Slope",
    "ici": "ICI",
    "harrell_c": "C",
    "wolbers_c": "C",
}
BINARY_ANNOTATION_LABELS = {"intercept": "Intercept", "auc": "AUC"}


def draw_calibration_curve(
    axes: Axes, rows: pd.DataFrame, name: str = "Smooth curve", style: str = "C0-"
) -> None:
    """Draw observed against predicted risk, with a confidence band if `rows` has limits.

    The column `all_follow_up` says that the curve was fitted to all follow-up, not censored at the
    prediction horizon. `name` is the legend label, and `style` a Matplotlib format string.
    """
    has_interval = rows["lower"].notna().any()
    label_suffixes = ([", all follow-up"] if rows["all_follow_up"].any() else []) + (
        [" (95% CI)"] if has_interval else []
    )
    (line,) = axes.plot(
        rows["predicted"], rows["observed"], style, label="".join([name, *label_suffixes])
    )
    if has_interval:
        band = rows["predicted"], rows["lower"], rows["upper"]
        axes.fill_between(*band, color=line.get_color(), alpha=0.15, linewidth=0)


def _draw_histogram(axes: Axes, rows: pd.DataFrame) -> None:
    """Draw the histogram of predicted risks. Each row is a bin, with edges `above` and `up_to`."""
    edges = [rows["above"].iloc[0], *rows["up_to"]]
    axes.stairs(rows["patients"].fillna(0), edges, fill=True, color="#BBBBBB")
    axes.set(yticks=[], ylabel="Patients")
    axes.spines["left"].set_visible(False)
    axes.tick_params(labelbottom=False, bottom=False)


def _draw_group_points(axes: Axes, rows: pd.DataFrame) -> None:
    """Draw each group's observed against predicted risk, with its confidence interval."""
    x = rows["predicted"]
    axes.vlines(x, rows["lower"], rows["upper"], color="C1", alpha=0.45, linewidth=0.6)
    axes.plot(x, rows["observed"], "o", color="C1", ms=2.5, label="Groups by risk (95% CI)")


def draw_net_benefit(
    axes: Axes, rows: pd.DataFrame, name: str = "The model (95% CI)", style: str = "C0-"
) -> None:
    """Draw a decision curve. The first call on `axes` also draws treat-all and treat-none.

    `rows` has one row per risk threshold. `name` is the legend label, and `style` a Matplotlib
    format string.
    """
    x = rows["threshold"]
    max_benefit = rows[["upper", "treat_all"]].max(axis=None)
    if not axes.lines:
        axes.plot(x, rows["treat_all"], color=GREY, linewidth=0.9, label=TREAT_ALL)
        axes.axhline(0, color="black", linewidth=0.7, linestyle=":", label=TREAT_NONE)
        y_max = 1.1 * max(max_benefit, 1e-4)
        axes.set(
            ylim=(-0.2 * y_max, y_max),
            xlabel="Threshold (%)",
            ylabel="Net benefit per 100 patients",
        )
    (line,) = axes.plot(
        x, rows["net_benefit"], style, marker=("." if len(x) < 8 else ""), label=name
    )
    axes.fill_between(x, rows["lower"], rows["upper"], color=line.get_color(), alpha=0.15, lw=0)
    axes.set_xlim(0, 1.02 * x.max())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PERCENT_FORMATTER)


def _annotate_metrics(axes: Axes, rows: pd.DataFrame) -> None:
    """Annotate the lower right corner of a calibration plot with the main metrics."""
    estimates = rows.dropna(subset="estimate").set_index("measure")["estimate"]
    is_binary = all(key in estimates for key in BINARY_ANNOTATION_LABELS)
    labels = ANNOTATION_LABELS | (BINARY_ANNOTATION_LABELS if is_binary else {})

    def format_lines(key_suffix: str) -> list[str]:
        """Format the estimates whose keys end in `key_suffix`, to three significant digits."""
        # If two C statistics share a label, the later one is shown.
        values = {
            label: estimates[key + key_suffix]
            for key, label in labels.items()
            if key + key_suffix in estimates
        }
        return [f"{label} {Decimal(f'{value:#.3g}'):f}" for label, value in values.items()]

    lines = format_lines(key_suffix="")
    if not lines and (full_follow_up_lines := format_lines(ALL_FOLLOW_UP_SUFFIX)):
        lines = ["All follow-up", *full_follow_up_lines]
    axes.text(
        0.98, 0.03, "\n".join(lines), transform=axes.transAxes, ha="right", size=7, linespacing=1.4
    )


def configure_calibration_axes(axes: Axes, max_risk: float) -> None:
    """Set equal percentage scales on both axes, and draw the line of perfect calibration."""
    # Leave a 12% margin above the highest risk.
    axis_max = min(1.12 * max_risk, 1)
    axes.plot(
        [0, axis_max], [0, axis_max], color=GREY, linewidth=0.7, linestyle="--", label="Perfect"
    )
    axes.set(xlim=(0, axis_max), ylim=(0, axis_max))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PERCENT_FORMATTER)
        axis.get_major_locator().set_params(nbins=5, steps=[1, 2, 5, 10])  # type: ignore[call-arg]


def draw_calibration(axes: Axes, groups: pd.DataFrame, curve: pd.DataFrame) -> None:
    """Draw one calibration panel: a point for each risk group in `groups`, and a smooth `curve`."""
    groups = groups.dropna(subset="observed") if len(groups) else groups
    maxima = [
        rows[["predicted", "observed"]].max(axis=None) for rows in (groups, curve) if len(rows)
    ]
    # The axes also cover the upper confidence limits, if there are at most 10 groups.
    maxima += [groups["upper"].max()] if 0 < len(groups) <= 10 else []
    min_axis_limit = 0.001  # keeps the axes valid if there is nothing to plot
    configure_calibration_axes(axes, max_risk=np.nanmax([*maxima, min_axis_limit]))
    if len(groups):
        _draw_group_points(axes, groups)
    if len(curve):
        draw_calibration_curve(axes, curve)
    mark_clipped_intervals(axes)


def plot_calibration_with_histogram(
    groups: pd.DataFrame,
    curve: pd.DataFrame,
    distribution: pd.DataFrame,
    performance: pd.DataFrame,
    by: str = "group",
) -> Figure:
    """Plot calibration in one panel per value of the column `by`, below a histogram of risk.

    - `groups`: the predicted and observed risk of each risk group.
    - `curve`: the smooth calibration curve.
    - `distribution`: the bins of the histogram.
    - `performance`: the metrics to print in each panel.
    """
    curves = split_by_column(curve, by)
    histograms = split_by_column(distribution, by)
    metrics = split_by_column(performance, by)
    # A panel that has a curve but no risk groups is still drawn.
    rows_by_panel = dict.fromkeys(curves, EMPTY_FRAME) | split_by_column(groups, by)
    years = (groups if len(groups) else curve)["years"].iloc[0]
    axis_label = f"{format_risk_label(years)} (%)"
    column_count = min(len(rows_by_panel), 2)
    row_count = math.ceil(len(rows_by_panel) / column_count)
    # Sizes are in inches. A figure with a single column of panels is narrower than the page.
    margin = 0.3 * (3 - column_count)
    figure = create_figure(
        height=3.8 * row_count + margin, width=PAGE_WIDTH * (1 if column_count == 2 else 0.58)
    )
    # Each panel is two grid rows: a short histogram above the calibration plot.
    grid = figure.add_gridspec(2 * row_count, column_count, height_ratios=[1, 5] * row_count)
    for index, (name, group_rows) in enumerate(rows_by_panel.items()):
        row, column = divmod(index, column_count)
        axes = figure.add_subplot(grid[2 * row + 1, column])
        draw_calibration(axes, group_rows, curves.get(name, EMPTY_FRAME))
        axes.set(xlabel=f"Predicted {axis_label}", ylabel=f"Observed {axis_label}")
        if name in metrics:
            _annotate_metrics(axes, metrics[name])
        histogram_axes = figure.add_subplot(grid[2 * row, column], sharex=axes, title=name)
        if name in histograms:
            _draw_histogram(histogram_axes, histograms[name])
        else:
            histogram_axes.axis("off")
    # The legend has two columns for each column of panels.
    add_shared_legend(figure, 2 * column_count)
    return figure


def plot_overlaid_curves(
    rows_by_panel: Mapping[str, pd.DataFrame],
    by: str,
    draw: Callable[[Axes, pd.DataFrame, str, str], None],
    is_calibration: bool = False,
) -> Figure:
    """Plot one panel per key of `rows_by_panel`, with one line per value of the column `by`.

    `draw(axes, rows, label, style)` draws a line. A label has the same style in every panel.
    """
    names = list(dict.fromkeys(name for rows in rows_by_panel.values() for name in rows[by]))
    figure, axes = create_panels(list(rows_by_panel), column_count=2, height=3.2)
    for panel, rows in zip(axes, rows_by_panel.values(), strict=True):
        for name, curve_rows in split_by_column(rows, by).items():
            index = names.index(name)
            # Cycle through 8 colours and 3 line styles.
            draw(panel, curve_rows, name, f"C{index % 8}" + ("-", "-.", ":")[index % 3])
        if is_calibration:
            configure_calibration_axes(panel, rows[["predicted", "observed"]].max(axis=None))
        mark_clipped_intervals(panel)
    panel_column_count = min(len(rows_by_panel), 2)
    add_shared_legend(figure, column_count=2 * panel_column_count)
    return figure
