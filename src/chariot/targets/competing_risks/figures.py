"""Figures for the competing risks report."""

import pandas as pd
from matplotlib.figure import Figure

from chariot.plotting import (
    BLUE,
    GREY,
    ORANGE,
    PERCENT_FORMATTER,
    add_shared_legend,
    create_figure,
    create_panels,
    split_by_column,
    wrap_text,
)
from chariot.study.horizons import format_horizon

MAX_PLOTTED_TERMS = 30
MIN_ROC_POINTS = 4  # with fewer, the area under the drawn curve is far below the AUC


def plot_inclusion_frequencies(table: pd.DataFrame) -> Figure | None:
    """Plot the bootstrap inclusion frequency (`share`) of the most frequently selected terms.

    A bar's colour shows whether the term is in the final model (`kept`). A term that is `forced`
    into every model has a text label instead of a bar.
    """
    table = table[table["share"] > 0].sort_values("share", ascending=False, kind="stable")
    table = table[:MAX_PLOTTED_TERMS]
    if table.empty:
        return None
    figure = create_figure(height=0.22 * len(table) + 0.8, width=5.6)  # inches
    axes = figure.add_subplot(xlim=(0, 1), xlabel="Bootstrap samples in which it survived (%)")
    y_positions = pd.Series(range(len(table)), table.index)
    is_forced = table["forced"]
    for index in y_positions[is_forced]:
        axes.text(0.01, index, "Forced in: not subject to selection", color=BLUE, va="center")
    for is_selected, colour, label in (
        (True, BLUE, "In the equation"),
        (False, "#BBBBBB", "Left out"),
    ):
        if (mask := (table["kept"] == is_selected) & ~is_forced).any():
            axes.barh(
                y_positions[mask], table["share"][mask], height=0.7, color=colour, label=label
            )
    axes.set_yticks(y_positions, [wrap_text(term, width=45) for term in table["term"]])
    axes.set_ylim(len(table) - 0.5, -0.5)  # the most frequent term is at the top
    axes.xaxis.set_major_formatter(PERCENT_FORMATTER)
    add_shared_legend(figure)
    return figure


def plot_roc_curves(points: pd.DataFrame, discrimination: pd.DataFrame) -> Figure | None:
    """Plot time-dependent ROC curves, with one panel per outcome and one curve per horizon."""
    points = points.dropna(subset="sensitivity")
    point_counts = points.groupby(["outcome", "years"])["sensitivity"].transform("size")
    outcomes = split_by_column(points[point_counts >= MIN_ROC_POINTS], "outcome")
    if not outcomes:
        return None
    figure, axes = create_panels(titles=list(outcomes), column_count=2, height=3.2)
    colours = {years: f"C{index}" for index, years in enumerate(sorted(set(points["years"])))}
    aucs = discrimination.set_index(["outcome", "years"])["estimate"]
    for panel, (outcome, rows) in zip(axes, outcomes.items(), strict=True):
        panel.plot([0, 1], [0, 1], color=GREY, linewidth=0.7, linestyle="--")
        for years, horizon_rows in rows.groupby("years"):
            label = f"{format_horizon(years)}: AUC {aucs[outcome, years]:.2f}"
            # End the curve at the origin, where nobody is classified as positive.
            x = [*horizon_rows["false_positive_rate"], 0]
            y = [*horizon_rows["sensitivity"], 0]
            panel.plot(x, y, ".-", color=colours[years], label=label)
        panel.set(xlim=(0, 1), ylim=(0, 1), xlabel="1 − specificity", ylabel="Sensitivity")
        panel.legend(loc="lower right")
    return figure


def plot_incidence_curves(table: pd.DataFrame) -> Figure:
    """Plot predicted and observed cumulative incidence over time, by decile of risk.

    A panel shows one decile, or several adjacent deciles that were pooled. The columns `first` and
    `last` give that range of deciles, numbered from 0.
    """
    decile_labels = [
        f"Tenth {first_decile + 1:g}"
        if first_decile == last_decile
        else f"Tenths {first_decile + 1:g} to {last_decile + 1:g}"
        for first_decile, last_decile in zip(table["first"], table["last"], strict=True)
    ]
    groups = split_by_column(table.assign(tenths=decile_labels), "tenths")
    figure, axes = create_panels(
        titles=list(groups), column_count=5, height=1.5, sharex=True, sharey=True
    )
    for panel, rows in zip(axes, groups.values(), strict=True):
        if len(predicted_rows := rows.dropna(subset="predicted")):
            panel.plot(
                [0, *predicted_rows["year"]],
                [0, *predicted_rows["predicted"]],
                color=BLUE,
                label="Predicted",
            )
        panel.plot(rows["year"], rows["observed"], "o", color=ORANGE, ms=2.5, label="Observed")
        panel.yaxis.set_major_formatter(PERCENT_FORMATTER)
    axes[0].set(xlim=0, ylim=0)  # the shared axes start at 0
    figure.supxlabel("Years")
    figure.supylabel("Cumulative incidence (%)")
    add_shared_legend(figure)
    return figure
