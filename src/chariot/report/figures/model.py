"""Figures of the fitted model: its ratios, instability, competing event bias and causal graph."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from chariot.plotting import (
    BLUE,
    GREY,
    NUMBER_FORMATTER,
    ORANGE,
    PERCENT_FORMATTER,
    add_shared_legend,
    create_figure,
    create_panels,
    mark_clipped_intervals,
    split_by_column,
    wrap_text,
)
from chariot.report.formatting import format_percentage
from chariot.study.horizons import format_risk_label

RATIO_TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16)


def _plot_ratio_forest(ratios: pd.DataFrame, axis_label: str) -> Figure:
    """Draw a forest plot of ratios with confidence intervals, on a logarithmic axis."""
    figure = create_figure(height=0.3 * len(ratios) + 0.7, width=5)  # inches
    axes = figure.add_subplot(xscale="log", xlabel=axis_label)
    y_positions = range(len(ratios))
    axes.axvline(1, color=GREY, linewidth=0.6, linestyle="--")
    axes.hlines(y_positions, ratios["lower"], ratios["upper"], color=BLUE, linewidth=1)
    axes.plot(ratios["estimate"], y_positions, "s", color=BLUE)
    axes.set_yticks(y_positions, [wrap_text(contrast, width=36) for contrast in ratios["contrast"]])
    axes.set_ylim(len(ratios) - 0.5, -0.5)
    axes.xaxis.set(
        major_formatter=NUMBER_FORMATTER,
        major_locator=LogLocator(base=2),
        minor_locator=NullLocator(),
    )
    return figure


def plot_ratios(ratios: pd.DataFrame, ratio_name: str) -> Figure | None:
    """Plot each contrast's ratio against age, or a forest plot if the model has no age.

    `ratio_name` labels the axis, as in "Hazard ratio".
    """
    axis_label = f"{ratio_name} (95% CI)" if ratios["lower"].notna().any() else ratio_name
    ratios = ratios.dropna(subset="estimate")
    if not (contrasts := split_by_column(ratios, "contrast")):
        return None
    if ratios["age"].isna().all():
        return _plot_ratio_forest(ratios, axis_label)
    figure, axes = create_panels(titles=list(contrasts), column_count=5, height=1.15)  # inches
    # Leave a 30% margin, always show 0.7 to 1.4, and stay within the range of the ticks.
    y_min = np.clip(ratios["estimate"].min() / 1.3, RATIO_TICKS[0], 0.7)
    y_max = np.clip(ratios["estimate"].max() * 1.3, 1.4, RATIO_TICKS[-1])
    for panel, rows in zip(axes, contrasts.values(), strict=True):
        panel.axhline(1, color=GREY, linewidth=0.6, linestyle="--")
        panel.fill_between(rows["age"], rows["lower"], rows["upper"], alpha=0.2, linewidth=0)
        panel.plot(rows["age"], rows["estimate"])
        panel.set_yscale("log")
        panel.set(yticks=RATIO_TICKS, ylim=(y_min, y_max))
        panel.yaxis.set(major_formatter=NUMBER_FORMATTER, minor_locator=NullLocator())
        panel.set_title(panel.get_title("left"), size=7)
        mark_clipped_intervals(panel)
    add_shared_legend(figure)
    figure.supxlabel("Age")
    figure.supylabel(axis_label)
    return figure


def plot_instability(bands: pd.DataFrame) -> Figure | None:
    """Plot the instability of predicted risks over bootstrap refits against the original risk.

    Each row of `bands` averages patients with similar original risks. The three panels show:

    - percentiles of the refitted risks;
    - the mean absolute difference between refitted and original risk;
    - the proportion of refits that move a patient across the treatment threshold.
    """
    bands = bands.dropna(subset="original")
    if bands.empty:
        return None
    years = bands["years"].iloc[0]
    threshold = bands["threshold"].iloc[0]
    titles = [
        "Risk after refitting",
        "Mean absolute difference",
        f"Crossing {format_percentage(threshold)}",
    ]
    figure, (risk_axes, difference_axes, crossing_axes) = create_panels(
        titles, column_count=3, height=2.2
    )
    x = bands["original"]
    for lower_column, upper_column, coverage_percent, alpha in [
        ("lowest", "highest", 95, 0.2),
        ("low", "high", 50, 0.45),
    ]:
        label = f"Central {coverage_percent}% of refits"
        risk_axes.fill_between(
            x, bands[lower_column], bands[upper_column], color=BLUE, alpha=alpha, lw=0, label=label
        )
    risk_axes.plot(x, x, color=GREY, linewidth=0.7, linestyle="--", label="No change")
    difference_axes.plot(x, bands["difference"], "o-", markersize=2)
    crossing_axes.plot(x, bands["crossing"], "o-", markersize=2)
    crossing_axes.axvline(threshold, color=GREY, linewidth=0.6, linestyle=":")
    units = {
        risk_axes: "Risk (%)",
        difference_axes: "Percentage points",
        crossing_axes: "Refits (%)",
    }
    for axes, unit in units.items():
        axes.set(xlim=0, ylim=0, ylabel=unit)
        axes.xaxis.set_major_formatter(PERCENT_FORMATTER)
        axes.yaxis.set_major_formatter(PERCENT_FORMATTER)
    figure.supxlabel(f"Original {format_risk_label(years)} (%)")
    add_shared_legend(figure)
    return figure


def plot_competing_event_bias(table: pd.DataFrame) -> Figure | None:
    """Plot mean net risk beside mean cumulative incidence by age band, with one panel per group.

    Net risk (column `ignoring`) censors competing deaths; cumulative incidence (`allowing`)
    accounts for them. Each pair of bars is labelled with the percentage by which net risk is
    higher. A group is a separately modelled set of patients, such as women.
    """
    groups = split_by_column(table.dropna(subset="ignoring"), "group")
    if not groups:
        return None
    figure, axes = create_panels(list(groups), column_count=2, height=2.6, sharey=True)
    for panel, rows in zip(axes, groups.values(), strict=True):
        # Shorten "40 to 50" to "40–50", "up to 40" to "≤40", and "over 80" to ">80".
        age_labels = (
            rows["age"].str.replace(" to ", "–").str.replace("up–", "≤").str.replace("over ", ">")
        )
        # A negative width draws the bar to the left of its tick.
        bar_styles = {
            "ignoring": (-0.4, ORANGE, "Ignoring other deaths"),
            "allowing": (0.4, BLUE, "Allowing for them"),
        }
        for name, (width, colour, label) in bar_styles.items():
            panel.bar(age_labels, rows[name], width, align="edge", color=colour, label=label)
        for age, row in zip(age_labels, rows.itertuples(), strict=True):
            panel.text(
                age,
                row.ignoring,
                f"{row.overstated_percent:+.0f}%",
                ha="center",
                va="bottom",
                size=6.5,
            )
        panel.set(
            xlabel="Age at entry", ylabel=f"Mean {format_risk_label(rows['years'].iloc[0])} (%)"
        )
        panel.tick_params(axis="x", labelsize=6)
        panel.yaxis.set_major_formatter(PERCENT_FORMATTER)
    add_shared_legend(figure)
    return figure


def plot_causal_graph(edges: pd.DataFrame) -> Figure:
    """Draw the DAG with interventions on the left, mediators in the middle and the outcome last.

    `edges` has one row per arrow. Positions are (x, y) on a scale of about 0 to 1, with y
    downwards.
    """
    causes = list(edges["cause"].unique())
    effects = list(edges["effect"].unique())
    roots = [node for node in causes if node not in effects]
    mediators = [node for node in causes if node in effects]
    sinks = [node for node in effects if node not in causes]
    positions = {node: (0.0, (index + 0.5) / len(roots)) for index, node in enumerate(roots)}
    # Position the mediators on a parabola that bulges to the right, so that no arrow between two of
    # them crosses a third. The constants only adjust the layout.
    for index, node in enumerate(mediators):
        fraction = (index + 0.5) / len(mediators)
        positions[node] = (0.31 + 0.9 * fraction * (1 - fraction), 0.84 * fraction - 0.12)
    positions |= {node: (1.0, 0.78 * (index + 1) / len(sinks)) for index, node in enumerate(sinks)}

    figure = create_figure(height=3.6)
    axes = figure.add_subplot(xlim=(-0.14, 1.08), ylim=(0.98, -0.05))
    axes.set_axis_off()
    boxes = {}
    for node, (x, y) in positions.items():
        edge_colour, face_colour = (ORANGE, "#FDF0E6") if node in sinks else (BLUE, "#EAF3F9")
        box_style = {
            "boxstyle": "round,pad=0.55",
            "ec": edge_colour,
            "fc": "white" if node in roots else face_colour,
        }
        boxes[node] = axes.text(
            x, y, node, ha="center", va="center", bbox=box_style
        ).get_bbox_patch()
    for cause, effect in zip(edges["cause"], edges["effect"], strict=True):
        arrow_style = {
            "arrowstyle": "-|>",
            "color": "black" if effect in sinks else GREY,
            "linewidth": 0.8,
            "patchA": boxes[cause],
            "patchB": boxes[effect],
        }
        axes.annotate("", xy=positions[effect], xytext=positions[cause], arrowprops=arrow_style)
    return figure
