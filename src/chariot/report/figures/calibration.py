"""Calibration plots and decision curves, with a panel for each group or level."""

import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from chariot.metrics.plots import (
    EMPTY_FRAME,
    configure_calibration_axes,
    draw_calibration,
    draw_calibration_curve,
    draw_net_benefit,
    plot_overlaid_curves,
)
from chariot.plotting import (
    BLUE,
    MARKERS,
    PAGE_WIDTH,
    add_shared_legend,
    create_panels,
    mark_clipped_intervals,
    split_by_column,
    wrap_text,
)
from chariot.report.formatting import format_estimate, select_measures
from chariot.study.horizons import format_risk_label


def plot_calibration_panels(
    risk_groups: pd.DataFrame,
    curve: pd.DataFrame,
    by: str = "level",
    column_count: int = 4,
    measures: pd.DataFrame = EMPTY_FRAME,
) -> Figure | None:
    """Plot observed against predicted risk, with one panel for each value of the column `by`.

    `risk_groups` has the points (one per quantile group of risk) and `curve` the smooth curves.
    `measures`, if given, has the sample size and O/E ratio to print on each panel.
    """
    points = split_by_column(risk_groups, by)
    curves = split_by_column(curve, by)
    measures_by_level = split_by_column(measures, by)
    if not (levels := list(measures_by_level or points)):
        return None
    # Panels are roughly square, or short if they contain only text.
    height_inches = PAGE_WIDTH / column_count + 0.1 if points else 0.9
    figure, axes = create_panels(levels, column_count, height_inches)
    for panel, level in zip(axes, levels, strict=True):
        is_estimable, lines = (
            _build_panel_annotation(measures_by_level[level]) if measures_by_level else (True, [])
        )
        if is_estimable and level in points:
            draw_calibration(panel, points[level], curves.get(level, EMPTY_FRAME))
            text_box_style = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1}
            panel.text(
                0.98,
                0.03,
                "\n".join(lines),
                transform=panel.transAxes,
                ha="right",
                size=6.5,
                bbox=text_box_style,
            )
        else:
            panel.set_axis_off()
            panel.text(0, 0.95, "\n".join(lines), va="top", size=7, color="#555555")
    add_shared_legend(figure)
    return _set_risk_axis_labels(figure, risk_groups) if points else figure


def _build_panel_annotation(measures: pd.DataFrame) -> tuple[bool, list[str]]:
    """Return whether a panel's calibration is estimable, and the lines of text to print on it.

    The text is the sample size, then the observed/expected ratio or the reason that it is missing.
    """
    ratio = select_measures(measures, ["observed_over_expected"])
    slope = select_measures(measures, ["slope"])
    # If there is no row for the ratio, use the first row of any measure.
    row = (ratio if len(ratio) else measures).iloc[0]
    lines = ["n is withheld" if pd.isna(row["patients"]) else f"n = {row['patients']:,.0f}"]
    if pd.isna(row["estimate"]):
        reason = row["note"] if pd.notna(row["note"]) else "suppressed: too few events"
        return False, [*lines, wrap_text(reason, width=24)]
    lines.append(f"O/E {format_estimate(row['estimate'])}")
    return True, lines + (["Slope not estimable"] if slope["estimate"].isna().any() else [])


def plot_grouped_calibration(
    table: pd.DataFrame, by: str, series_column: str, series_names: list[str], column_count: int = 4
) -> Figure | None:
    """Plot observed against predicted risk by risk group, with one panel per value of `by`.

    The index of a series in `series_names` determines its colour and marker.
    """
    rows_by_panel = split_by_column(table.dropna(subset="observed"), by)
    if not rows_by_panel:
        return None
    height_inches = PAGE_WIDTH / column_count + 0.2  # slightly taller than wide
    figure, axes = create_panels(list(rows_by_panel), column_count, height_inches)
    for panel, rows in zip(axes, rows_by_panel.values(), strict=True):
        configure_calibration_axes(panel, rows[["predicted", "observed"]].max(axis=None))
        for name, series_rows in split_by_column(rows, series_column).items():
            colour = f"C{series_names.index(name)}"
            marker = MARKERS[series_names.index(name) % len(MARKERS)]
            panel.vlines(
                series_rows["predicted"],
                series_rows["lower"],
                series_rows["upper"],
                colour,
                lw=0.6,
                alpha=0.5,
            )
            panel.plot(
                series_rows["predicted"],
                series_rows["observed"],
                marker,
                color=colour,
                ms=3,
                label=name,
            )
        mark_clipped_intervals(panel)
    figure.supxlabel("Predicted risk (%)")
    figure.supylabel("Observed risk (%, with 95% CI)")
    add_shared_legend(figure, column_count=5)
    return figure


def plot_imputation_pair_curves(curves: pd.DataFrame) -> Figure | None:
    """Plot overlaid calibration curves that show the variation between imputations.

    Each curve is for the model fitted to one imputed dataset, validated in one imputed dataset.
    There is one panel per patient group, such as women.
    """
    if not (groups := split_by_column(curves.dropna(subset="observed"), "group")):
        return None
    figure, axes = create_panels(list(groups), column_count=2, height=3.2)  # inches
    for panel, rows in zip(axes, groups.values(), strict=True):
        configure_calibration_axes(panel, rows[["predicted", "observed"]].max(axis=None))
        pairs = rows.groupby(["model", "imputation"])
        lines = [line[["predicted", "observed"]].to_numpy() for _, line in pairs]
        panel.add_collection(LineCollection(lines, colors=BLUE, linewidths=0.4, alpha=0.5))
    return _set_risk_axis_labels(figure, curves)


def plot_calibration_comparison(curves: pd.DataFrame, by: str) -> Figure | None:
    """Overlay a smooth calibration curve for each value of the column `by`.

    There is one panel per patient group, such as women.
    """
    if not (groups := split_by_column(curves.dropna(subset="observed"), "group")):
        return None
    return _set_risk_axis_labels(
        plot_overlaid_curves(groups, by, draw_calibration_curve, is_calibration=True), curves
    )


def plot_decision_curves(table: pd.DataFrame) -> Figure | None:
    """Plot net benefit against the risk threshold, with one panel per patient group."""
    if not (groups := split_by_column(table.dropna(subset="net_benefit"), "group")):
        return None
    figure, axes = create_panels(list(groups), column_count=2, height=2.8)  # inches
    for panel, rows in zip(axes, groups.values(), strict=True):
        draw_net_benefit(panel, rows)
        mark_clipped_intervals(panel)
        panel.set_xlabel(f"Threshold of {format_risk_label(table['years'].iloc[0])} (%)")
    add_shared_legend(figure)
    return figure


def _set_risk_axis_labels(figure: Figure, table: pd.DataFrame) -> Figure:
    """Label the axes as predicted and observed risk at the prediction horizon of `table`."""
    years = table["years"].iloc[0]
    figure.supxlabel(f"Predicted {format_risk_label(years)} (%)")
    figure.supylabel(f"Observed {format_risk_label(years)} (%)")
    return figure
