"""Dot and forest plots that compare estimates between runs, methods, subgroups or clusters."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX, METRIC_LABELS
from chariot.plotting import (
    BLUE,
    GREY,
    MARKERS,
    ORANGE,
    add_shared_legend,
    create_figure,
    split_by_column,
    wrap_text,
)
from chariot.report.formatting import resolve_measure, select_measures

CONCORDANCE_MEASURE = "harrell_c_all_follow_up"
IDEAL_VALUES = {"observed_over_expected": 1, "slope": 1, "intercept": 0}


def draw_dot_plot(
    axes: Axes,
    table: pd.DataFrame,
    row_column: str,
    series_column: str,
    row_labels: list[str],
    series_names: list[str],
) -> None:
    """Draw estimates and any confidence intervals as a horizontal dot plot.

    `row_column` selects a point's row among `row_labels`. `series_column` selects its colour,
    marker and small vertical offset, by its position in `series_names`.
    """
    for name, series_rows in split_by_column(table, series_column).items():
        series_index = series_names.index(name)
        # Spread the series over 62% of a row's height.
        y_positions = series_rows[row_column].map(row_labels.index) + 0.62 * (
            (series_index + 0.5) / len(series_names) - 0.5
        )
        if "lower" in series_rows:
            axes.hlines(
                y_positions,
                series_rows["lower"],
                series_rows["upper"],
                color=f"C{series_index}",
                linewidth=0.8,
            )
        axes.plot(
            series_rows["estimate"],
            y_positions,
            MARKERS[series_index % len(MARKERS)],
            color=f"C{series_index}",
            label=name,
        )
    axes.set_yticks(range(len(row_labels)), [wrap_text(label, 30) for label in row_labels])
    axes.set_ylim(len(row_labels) - 0.5, -0.5)
    has_small_values = table["estimate"].abs().max() < 0.01  # these have long tick labels
    locator = MaxNLocator(nbins=2 if has_small_values else 4, steps=[1, 2, 3, 5, 10])
    axes.xaxis.set_major_locator(locator)
    axes.grid(axis="y", color="#E5E5E5", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.tick_params(left=False)


def plot_estimate_panels(
    table: pd.DataFrame,
    row_column: str,
    series_column: str,
    panels: Mapping[str, tuple[str, float | None]],
) -> Figure | None:
    """Draw a dot plot of estimates, with one panel per performance measure.

    `panels` maps each measure key to its title and the x value of its reference line, or None.
    """
    table = table[table["measure"].isin(list(panels))].dropna(subset="estimate")
    if table.empty:
        return None
    row_labels = list(table[row_column].unique())
    series_names = list(table[series_column].unique())
    measure_keys = [key for key in panels if key in set(table["measure"])]
    # The titles share a width of 72 characters. Heights below are in inches.
    title_width = 72 // len(measure_keys)
    titles = [wrap_text(panels[key][0], title_width) for key in measure_keys]
    title_height = 0.14 * max(title.count("\n") for title in titles)
    figure = create_figure(
        0.95 + title_height + len(row_labels) * max(0.27, 0.12 * len(series_names))
    )
    grid = figure.subplots(1, len(measure_keys), sharey=True, squeeze=False)[0]
    for axes, key, title in zip(grid, measure_keys, titles, strict=True):
        if (reference_value := panels[key][1]) is not None:
            axes.axvline(reference_value, color=GREY, linewidth=0.6, linestyle="--")
        draw_dot_plot(
            axes,
            table[table["measure"] == key],
            row_column,
            series_column,
            row_labels,
            series_names,
        )
        axes.set_title(title)
    if len(series_names) > 1:
        add_shared_legend(figure)
    return figure


def build_measure_panels(
    table: pd.DataFrame, reference_values: Mapping[str, float | None]
) -> dict[str, tuple[str, float | None]]:
    """Map each performance measure in `table` to a panel title and a reference line's x value.

    The keys of `reference_values` are the measures to plot. Its values are the x values, or None
    for no line. A measure may have a variant that uses all follow-up instead of a fixed horizon.
    The variant's key ends in `ALL_FOLLOW_UP_SUFFIX`, and it gets its own panel.
    """
    labels = dict(zip(table["measure"], table["label"], strict=True))
    return {
        resolved_key: (labels[resolved_key], reference_value)
        for key, reference_value in reference_values.items()
        if (resolved_key := resolve_measure(key, labels)) in labels
    }


def plot_run_comparison(table: pd.DataFrame, categories: list[str], measures: list[str]) -> Figure:
    """Plot case mix (left), and missingness and performance (right), of several study runs.

    A run is one execution of the pipeline on one dataset. `categories` has the two values of the
    column `aspect` that mark the case-mix rows and the missingness rows. `measures` has the keys of
    the performance metrics, which get one panel each.
    """
    table = table.sort_values("run", kind="stable")
    run_names = list(table["run"].unique())
    case_mix_aspect, missing_aspect = categories
    case_mix = table[table["aspect"] == case_mix_aspect]
    missing = table[table["aspect"] == missing_aspect]
    # To fit the page, keep only the 32 most prevalent characteristics.
    max_percents = case_mix.groupby("measure", sort=False)["estimate"].max()
    case_mix = case_mix[case_mix["measure"].isin(max_percents.nlargest(32).index)]
    row_inches = 0.17
    figure = create_figure(height=max(row_inches * case_mix["measure"].nunique(), 4) + 0.8)
    grid_spec = figure.add_gridspec(1, 2)
    left = figure.add_subfigure(grid_spec[0])
    right = figure.add_subfigure(grid_spec[1])
    panel_specs = [(left.add_subplot(), case_mix, case_mix_aspect)]
    available_keys = set(table["key"])
    keys = [
        resolve_measure(key, available_keys).removesuffix(ALL_FOLLOW_UP_SUFFIX) for key in measures
    ]
    right_panels = [(missing, missing_aspect)] + [
        (table[table["key"].isin([key, key + ALL_FOLLOW_UP_SUFFIX])], METRIC_LABELS[key])
        for key in keys
    ]
    right_panels = [(rows, title) for rows, title in right_panels if len(rows)]
    heights = [rows["measure"].nunique() + 0.5 for rows, _ in right_panels]
    if right_panels:
        right_grid = right.subplots(len(right_panels), 1, height_ratios=heights, squeeze=False)
        right_axes = right_grid[:, 0]
        panel_specs += [
            (axes, *right_panel) for axes, right_panel in zip(right_axes, right_panels, strict=True)
        ]
    for axes, rows, title in panel_specs:
        # Shorten the row labels by removing the panel's title and any text in parentheses.
        rows = rows.assign(
            row=rows["measure"]
            .str.removeprefix(title)
            .str.removeprefix(f"Smoothed {title.lower()}")
            .str.strip(", ")
            .str.split(" (", regex=False)
            .str[0]
        )
        draw_dot_plot(
            axes,
            rows,
            row_column="row",
            series_column="run",
            row_labels=list(rows["row"].unique()),
            series_names=run_names,
        )
        axes.set_title(title)
    add_shared_legend(figure)
    return figure


def plot_concordance_by_subgroup(performance: pd.DataFrame, subgroups: pd.DataFrame) -> Figure:
    """Draw a forest plot of Harrell's C, or a binary outcome's AUC, overall and by subgroup.

    There is one panel per `group`: a set of patients with its own model, such as women.
    """
    rows = pd.concat([performance.assign(subgroup="", level="All patients"), subgroups])
    has_follow_up = rows["measure"].eq(CONCORDANCE_MEASURE).any()
    rows = select_measures(rows, [CONCORDANCE_MEASURE if has_follow_up else "auc"])
    measure_label = wrap_text(f"{rows['label'].iloc[0]} (95% CI)", width=40)
    labels: list[str] = []
    row_indices, heading_indices = {}, []
    for subgroup, subgroup_rows in split_by_column(rows, "subgroup").items():
        if subgroup:
            heading_indices.append(len(labels))
            labels.append(subgroup)
        for level in subgroup_rows["level"].unique():
            row_indices[subgroup, level] = len(labels)
            labels.append(level)
    by_group = split_by_column(rows, "group")
    # Sizes are in inches: a margin, plus an amount per row or per panel.
    figure = create_figure(
        height=0.9 + 0.165 * len(labels), width=2 + 2.55 * max(len(by_group), 1.4)
    )
    grid = figure.subplots(1, len(by_group), sharex=True, sharey=True, squeeze=False)[0]
    figure.set_layout_engine("constrained", wspace=0.08)
    for axes, (group, group_rows) in zip(grid, by_group.items(), strict=True):
        y_positions = [
            row_indices[key]
            for key in zip(group_rows["subgroup"], group_rows["level"], strict=True)
        ]
        overall_c = group_rows["estimate"].iloc[0]
        axes.axvline(overall_c, color=GREY, linewidth=0.6, linestyle="--")
        axes.hlines(y_positions, group_rows["lower"], group_rows["upper"], color=BLUE, linewidth=1)
        axes.plot(group_rows["estimate"], y_positions, "s", color=BLUE)
        axes.set(title=group, xlabel=measure_label)
        _draw_text_column(
            axes,
            x_offset_points=30,
            heading="C",
            y_positions=y_positions,
            cells=[f"{c:.3f}" if pd.notna(c) else "–" for c in group_rows["estimate"]],
        )
        _draw_text_column(
            axes,
            x_offset_points=72,
            heading="N",
            y_positions=y_positions,
            cells=[f"{n:,.0f}" if pd.notna(n) else "–" for n in group_rows["patients"]],
        )
        axes.spines["left"].set_visible(False)
        axes.tick_params(left=False)
    grid[0].set_yticks(range(len(labels)), labels)
    grid[0].set_ylim(len(labels) - 0.4, -0.6)
    for heading_index in heading_indices:
        grid[0].get_yticklabels()[heading_index].set_fontweight("bold")
    return figure


def plot_cluster_forest(cluster_estimates: pd.DataFrame, pooled: pd.DataFrame) -> Figure | None:
    """Draw a forest plot per performance measure, with one row per cluster (such as a region).

    The last row is the random-effects pooled estimate, with its prediction interval.
    """
    if cluster_estimates["estimate"].isna().all():
        return None
    cluster_names = list(cluster_estimates["cluster"].unique())
    measures = split_by_column(cluster_estimates, "measure")
    figure = create_figure(height=0.17 * len(cluster_names) + 1.5)
    grid = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, (key, measure_rows) in zip(grid, measures.items(), strict=True):
        y_positions = measure_rows["cluster"].map(cluster_names.index)
        pooled_y = len(cluster_names) + 0.5
        axes.hlines(
            y_positions, measure_rows["lower"], measure_rows["upper"], color=BLUE, linewidth=1
        )
        axes.plot(
            measure_rows["estimate"], y_positions, "s", color=BLUE, label="Each cluster (95% CI)"
        )
        for row in split_by_column(pooled, "measure").get(key, pd.DataFrame()).itertuples():
            axes.hlines(
                pooled_y,
                row.prediction_lower,
                row.prediction_upper,
                ORANGE,
                lw=1,
                label="95% prediction interval",
            )
            diamond_vertices = (
                [row.lower, row.estimate, row.upper, row.estimate],
                pooled_y + np.array([0, 0.4, 0, -0.4]),
            )
            axes.fill(*diamond_vertices, color="black", zorder=3, label="Pooled (95% CI)")
        if key in IDEAL_VALUES:
            axes.axvline(IDEAL_VALUES[key], color=GREY, linewidth=0.6, linestyle="--")
        axes.set_title(measure_rows["label"].iloc[0])
        axes.tick_params(left=False)
    grid[0].set_yticks(
        [*range(len(cluster_names)), len(cluster_names) + 0.5],
        [*(wrap_text(name, 30) for name in cluster_names), "Pooled"],
    )
    grid[0].set_ylim(len(cluster_names) + 1.3, -0.8)
    add_shared_legend(figure)
    return figure


def _draw_text_column(
    axes: Axes, x_offset_points: float, heading: str, y_positions: list[int], cells: list[str]
) -> None:
    """Write `cells` as a column of text, `x_offset_points` to the right of the axes."""
    annotate = partial(
        axes.annotate, textcoords="offset points", annotation_clip=False, ha="right", size=7
    )
    annotate(heading, (1, 1), (x_offset_points, 4), xycoords="axes fraction", weight="bold")
    for y, text in zip(y_positions, cells, strict=True):
        annotate(
            text, (1, y), (x_offset_points, 0), xycoords=("axes fraction", "data"), va="center"
        )
