"""Shared figure style and layout: journal page width and a colour-blind-safe palette."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter

PAGE_WIDTH = 7.1  # inches

# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
BLUE = COLOURS[0]
ORANGE = COLOURS[1]
GREY = "#777777"
LEGEND_LOCATION: Any = "outside upper center"  # Matplotlib's type hints omit this location
CLIPPED_INTERVAL_LABEL = "Interval runs off the axis"
MIN_TITLE_FONT_SIZE = 6.0  # points
MARKERS = "os^Dv<>P"
PERCENT_FORMATTER = FuncFormatter(lambda proportion, _: f"{100 * proportion:.6g}")
NUMBER_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.6g}")


def use_journal_style() -> AbstractContextManager[None]:
    """Return a context manager that applies the Matplotlib style of all figures."""
    return mpl.rc_context(
        {
            "font.size": 8,
            "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
            "axes.titlesize": 8.5,
            "axes.titlelocation": "left",
            "axes.titley": 1.0,  # automatic placement would measure every tick on each draw
            "axes.linewidth": 0.6,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": cycler(color=COLOURS),
            "figure.labelsize": 8,
            "figure.titlesize": 9,
            "legend.frameon": False,
            "legend.fontsize": 7.5,
            "lines.linewidth": 1.2,
            "lines.markersize": 3.5,
            "xtick.labelsize": 7,
            "ytick.labelsize": 7,
            "xtick.major.width": 0.6,
            "ytick.major.width": 0.6,
            "svg.fonttype": "none",  # keeps text editable
            "svg.hashsalt": "chariot",  # makes SVG output reproducible
            "text.parse_math": False,  # user-supplied labels may contain "$"
        }
    )


def create_figure(height: float, width: float = PAGE_WIDTH) -> Figure:
    """Return an empty figure with constrained layout. `height` and `width` are in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def create_panels(
    titles: Sequence[str], column_count: int, height: float, **share_axes: bool
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its grid of axes: one panel per title, each `height` inches tall.

    The grid has at most `column_count` columns. `share_axes` takes Matplotlib's `sharex` and
    `sharey`.
    """
    max_columns = column_count
    column_count = min(column_count, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    if len(titles) == 1:
        height = max(height, 2.6)  # inches; a lone panel is enlarged
    margin_inches = 0.55
    figure = create_figure(
        height=height * row_count + margin_inches,
        width=max(PAGE_WIDTH * column_count / max_columns, PAGE_WIDTH / 2),
    )
    axes: list[Axes] = []
    for position, title in enumerate(titles, start=1):
        shared_axes = {
            name: axes[0] for name, is_shared in share_axes.items() if is_shared and axes
        }
        axes.append(figure.add_subplot(row_count, column_count, position, **shared_axes))
        # About 92 characters of title text fit across the page.
        axes[-1].set_title(wrap_text(title, 92 // max_columns))
    return figure, axes


def wrap_text(text: str, width: int) -> str:
    """Wrap `text` at word boundaries, into lines of similar length up to `width` characters.

    >>> wrap_text("Non-HDL cholesterol: 4.5 against 3", 32).splitlines()
    ['Non-HDL cholesterol:', '4.5 against 3']
    """
    text = str(text)
    prefix, colon, suffix = text.partition(": ")
    # Prefer to break after a colon, if both halves then fit on one line each.
    if colon and len(text) > width >= max(len(prefix) + 1, len(suffix)):
        return f"{prefix}:\n{suffix}"
    wrap_lines = partial(textwrap.wrap, text, break_long_words=False, break_on_hyphens=False)
    line_count = len(wrap_lines(width))
    # Balance the lines by finding the narrowest width that needs no extra line.
    while line_count > 1 and width > 1 and len(wrap_lines(width - 1)) == line_count:
        width -= 1
    return "\n".join(wrap_lines(width))


def split_by_column(table: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    """Return the rows of `table` for each value of `column`, in order of first appearance."""
    return dict(iter(table.groupby(column, sort=False))) if len(table) else {}


def add_shared_legend(figure: Figure, column_count: int = 4) -> None:
    """Add one legend above the panels, with duplicate labels removed."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    max_line_length = 50
    labels = [wrap_text(label, max_line_length) for label in entries]

    def estimate_legend_width(column_count: int) -> float:
        """Return the width in inches: about 0.5 per column's symbol, and 0.06 per character."""
        columns = np.array_split(np.array(labels), min(column_count, len(labels)) or 1)
        longest_lengths = (max(map(len, column), default=0) for column in columns)
        return sum(0.5 + 0.06 * min(length, max_line_length) for length in longest_lengths)

    while column_count > 1 and estimate_legend_width(column_count) > figure.get_figwidth():
        column_count -= 1
    if entries:
        figure.legend(entries.values(), labels, loc=LEGEND_LOCATION, ncols=column_count)


def mark_clipped_intervals(axes: Axes) -> None:
    """Draw an arrowhead wherever a confidence interval or band exceeds the y-axis limits."""
    (left, right) = axes.get_xlim()
    (bottom, top) = axes.get_ylim()
    vertex_arrays = [
        path.vertices
        for collection in axes.collections
        if isinstance(collection, LineCollection | PolyCollection)
        for path in collection.get_paths()
    ]
    for y_limit, is_beyond, marker in ((top, np.greater, "^"), (bottom, np.less, "v")):
        clipped_x = [
            x[is_beyond(y, y_limit) & (left <= x) & (x <= right)]
            for x, y in map(np.transpose, vertex_arrays)
        ]
        # Each interval or band gets one arrowhead, at the median x of its out-of-range vertices.
        if marker_x := [np.sort(x)[len(x) // 2] for x in clipped_x if len(x)]:
            axes.plot(
                marker_x,
                [y_limit] * len(marker_x),
                marker,
                color="black",
                label=CLIPPED_INTERVAL_LABEL,
                markersize=3,
                clip_on=False,
                scalex=False,
                scaley=False,
            )


def mark_synthetic(figure: Figure) -> None:
    """Add a "Synthetic data" footer at the bottom right, making the figure taller to fit it."""
    width, height = figure.get_size_inches()
    footer_inches = 0.14
    figure.set_size_inches(width, height + footer_inches)
    footer_fraction = footer_inches / (height + footer_inches)
    # Normally the layout engine reserves the footer's space. But a figure-wide x label always sits
    # on the bottom edge, so a blank line is appended to that label to make the space instead.
    for label in figure.texts:
        if label.get_text() == figure.get_supxlabel():
            label.set_text(label.get_text() + "\n")
            footer_fraction = 0
    if engine := figure.get_layout_engine():
        engine.set(rect=(0, footer_fraction, 1, 1 - footer_fraction))  # type: ignore[call-arg]
    figure.text(
        x=0.995, y=0.03 / height, s="Synthetic data", ha="right", va="bottom", size=7, color=ORANGE
    )


def _fit_title_to_axes(axes: Axes) -> bool:
    """Wrap, and if necessary shrink, a title wider than its panel. Return whether it changed."""
    text = axes.get_title("left")
    # A title may overhang its panel by 0.06 inches. Widths here are in pixels.
    available_width = axes.get_window_extent().width + 0.06 * axes.figure.dpi
    title = next(
        artist
        for artist in axes.get_children()
        if isinstance(artist, Text) and artist.get_text() == text
    )
    if not text or title.get_window_extent().width <= available_width:
        return False
    # Try ever shorter lines, measured in characters, until the title fits.
    for line_length in range(max(map(len, text.splitlines())), 0, -1):
        title.set_text(wrap_text(text.replace("\n", " "), line_length))
        if (title_width := title.get_window_extent().width) <= available_width:
            return True
        if max(map(len, title.get_text().splitlines())) > line_length:
            break  # one word is too long
    title.set_fontsize(
        max(float(title.get_fontsize()) * available_width / title_width, MIN_TITLE_FONT_SIZE)
    )
    return True


def freeze_layout(figure: Figure) -> None:
    """Compute the layout once and round the axes' positions, so that files are reproducible."""
    FigureCanvasAgg(figure)  # attaches a cached renderer for measuring text
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if not axis.get_label_text():
            # Fix the empty label at any position, so that Matplotlib spends no time placing it.
            axis.set_label_coords(0.5, 0.5)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        changed_title_count = sum(map(_fit_title_to_axes, figure.axes))
        if changed_title_count:
            engine.execute(figure)
    figure.set_layout_engine(None)
    for axes in figure.axes:
        axes.set_position(tuple(round(bound, ndigits=5) for bound in axes.get_position().bounds))
