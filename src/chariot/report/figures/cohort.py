"""Figures that describe the cohort and its imputation."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from chariot.analyses import schemas
from chariot.plotting import (
    BLUE,
    COLOURS,
    GREY,
    MARKERS,
    ORANGE,
    PERCENT_FORMATTER,
    add_shared_legend,
    create_figure,
    create_panels,
    split_by_column,
    wrap_text,
)


def plot_cohort_flow(flow: pd.DataFrame) -> Figure:
    """Draw a flow diagram of the patients remaining and excluded at each eligibility criterion."""
    figure = create_figure(height=0.56 * len(flow), width=5.6)
    axes = figure.add_subplot(xlim=(0, 1), ylim=(len(flow) - 0.55, -0.45))
    axes.set_axis_off()
    arrow_style = {"arrowstyle": "-|>", "color": GREY, "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}
    box_style: dict[str, Any] = {"color": "#EAF3F9", "edgecolor": BLUE, "linewidth": 0.6}
    box_centre_x = 0.37
    # Each box is centred at y = `row_index`, and y increases downwards.
    for row_index, row in enumerate(flow.itertuples()):
        count_text = "too few to report" if pd.isna(row.remaining) else f"{row.remaining:,.0f}"
        axes.barh(row_index, width=0.72, height=0.68, left=0.01, **box_style)
        text = f"{wrap_text(row.description, width=68)}\n{count_text}"
        axes.text(box_centre_x, row_index, text, ha="center", va="center", size=7)
        if row_index > 0:
            box_top = (box_centre_x, row_index - 0.34)
            previous_box_bottom = (box_centre_x, row_index - 0.66)
            axes.annotate("", xy=box_top, xytext=previous_box_bottom, arrowprops=arrow_style)
            # A side arrow leads to the number excluded, which is missing if too small to disclose.
            branch_y = row_index - 0.53
            axes.annotate(
                "", xy=(0.76, branch_y), xytext=(box_centre_x, branch_y), arrowprops=arrow_style
            )
            excluded_text = f"{row.excluded:,.0f}" if row.excluded > 0 else "Few or none"
            axes.text(0.77, branch_y, f"{excluded_text} excluded", va="center", size=7)
    return figure


def plot_incidence(rates: pd.DataFrame) -> Figure | None:
    """Plot crude incidence rates by calendar year, attained age and the event's data source.

    Each breakdown (column `by`) gets a panel, with one series per patient group, such as women.
    """
    titles = {
        schemas.BY_YEAR: "By calendar year",
        schemas.BY_AGE: "By attained age",
        schemas.BY_SOURCE: "By source of the event",
    }
    rates_by_breakdown = {
        breakdown: rows
        for breakdown, rows in split_by_column(rates.dropna(subset="rate"), "by").items()
        if breakdown in titles
    }
    if not rates_by_breakdown:
        return None
    figure, axes = create_panels(
        [titles[breakdown] for breakdown in rates_by_breakdown],
        column_count=max(len(rates_by_breakdown), 2),
        height=2.3,
    )
    for panel, (breakdown, rows) in zip(axes, rates_by_breakdown.items(), strict=True):
        levels = list(rows["level"].unique())
        groups = split_by_column(rows, "group")
        for group_index, (group, group_rows) in enumerate(groups.items()):
            colour = COLOURS[group_index % len(COLOURS)]
            if breakdown == schemas.BY_SOURCE:
                # The groups' bars stand side by side, within 0.4 either side of each tick.
                width = 0.8 / len(groups)
                x_positions = (
                    group_rows["level"].map(levels.index) + width * (group_index + 0.5) - 0.4
                )
                panel.bar(x_positions, group_rows["rate"], width, color=colour)
                panel.set_xticks(
                    range(len(levels)), [wrap_text(level, width=9) for level in levels]
                )
            else:
                # Each level is a range of years or ages, such as "40–44".
                interval_midpoints = (
                    group_rows["level"]
                    .str.split("–")
                    .map(lambda bounds: np.mean([float(bound) for bound in bounds]))
                )
                panel.plot(
                    interval_midpoints,
                    group_rows["rate"],
                    marker=MARKERS[group_index % len(MARKERS)],
                    markersize=2.5,
                    color=colour,
                    label=group,
                )
                panel.xaxis.set_major_locator(
                    MaxNLocator(nbins=5, integer=True, steps=[1, 2, 5, 10])
                )
        panel.set_ylim(bottom=0)
    axes[0].set_ylabel("Events per 1,000 person-years")
    add_shared_legend(figure)
    return figure


def plot_imputation_trace(trace: pd.DataFrame) -> Figure | None:
    """Plot the mean and SD of imputed values against iteration, with one line per imputation."""
    variables = split_by_column(trace.dropna(subset="mean"), "variable")
    if not variables:
        return None
    titles = [
        f"{variable}: {statistic_label}"
        for variable in variables
        for statistic_label in ("mean", "SD")
    ]
    figure, axes = create_panels(titles, column_count=4, height=1.5)
    for variable_index, rows in enumerate(variables.values()):
        variable_panels = axes[2 * variable_index : 2 * variable_index + 2]
        for panel, statistic in zip(variable_panels, ("mean", "sd"), strict=True):
            # `sweep` is the iteration of the chained equations, and `chain` the imputation number.
            traces = rows.pivot_table(values=statistic, index="sweep", columns="chain")
            panel.plot(
                traces, color=BLUE, linewidth=0.5, alpha=0.6, marker="." if len(traces) < 2 else ""
            )
            panel.xaxis.set_major_locator(MaxNLocator(nbins=4, integer=True))
            panel.ticklabel_format(axis="y", useOffset=False)
    figure.supxlabel("Sweep")
    return figure


def plot_imputed_values(values: pd.DataFrame) -> Figure | None:
    """Plot the distributions of observed and imputed values, with one panel per variable.

    `chain` is the imputation number, or 0 for the observed values. `share` is the proportion of
    patients in a histogram bin (starting at `value`) or in a category (`level`).
    """
    variables = split_by_column(values, "variable")
    # Disclosure control hides small bins, so a distribution's shares may sum to less than 1. Keep a
    # variable only if more than 80% of each of its distributions remains.
    variables = {
        name: rows
        for name, rows in variables.items()
        if rows.groupby("chain")["share"].sum().min() > 0.8
    }
    if not variables:
        return None
    figure, axes = create_panels(list(variables), column_count=3, height=1.9)
    for panel, rows in zip(axes, variables.values(), strict=True):
        observed = rows[rows["chain"] == 0]
        imputed = rows[rows["chain"] > 0]
        is_continuous = rows["value"].notna().any()
        if is_continuous:
            half_bin_width = np.nan_to_num(observed["value"].diff().min() / 2)
            for _, imputation_rows in imputed.groupby("chain"):
                panel.plot(
                    imputation_rows["value"] + half_bin_width,
                    imputation_rows["share"],
                    color=ORANGE,
                    linewidth=0.5,
                    label="Imputed, each chain",
                )
            panel.plot(
                observed["value"] + half_bin_width, observed["share"], color=BLUE, label="Observed"
            )
            panel.set(ylim=(0, 1.08 * rows["share"].max()), ylabel="Patients (%)")
            panel.yaxis.set_major_formatter(PERCENT_FORMATTER)
        else:
            panel.barh(observed["level"], observed["share"], height=0.6, color=BLUE)
            panel.plot(
                imputed["share"],
                imputed["level"],
                "|",
                color=ORANGE,
                markersize=8,
                markeredgewidth=0.6,
            )
            panel.set(yinverted=True, xlabel="Patients (%)")
            panel.xaxis.set_major_formatter(PERCENT_FORMATTER)
    add_shared_legend(figure)
    return figure
