"""Saving a report's figures as PNG and SVG."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from chariot.cohort.patients import SINGLE_GROUP_LABEL
from chariot.files import write_atomically
from chariot.names import build_file_stems
from chariot.processes import run_tasks
from chariot.report.release import ReleasedTables
from chariot.report.specs import FigureSpec, ReportSpec
from chariot.study.horizons import format_horizon
from chariot.tables import concat_frames

DOTS_PER_INCH = 300


@dataclass(frozen=True)
class FigureFile:
    """The data for one image file: a whole figure, or one subset of a figure with `split_by`."""

    stem: str
    subtitle: str  # the values of the `FigureSpec.split_by` columns
    tables: list[pd.DataFrame]


def iter_figure_files(figure_spec: FigureSpec, released: ReleasedTables) -> Iterator[FigureFile]:
    """Yield the name and data of each image file of a figure.

    There is one file per combination of values in the `split_by` columns, or a single file if there
    are no such columns. There is no file if the figure's primary tables are all empty.
    """
    tables = [released.numeric_tables.get(table, pd.DataFrame()) for table in figure_spec.tables]
    primary_rows = concat_frames(tables[: figure_spec.primary_table_count])
    if primary_rows.empty:
        return
    key_rows = primary_rows.reindex(columns=list(figure_spec.split_by))
    if "years" in key_rows and key_rows["years"].isna().all():  # a binary outcome has no horizon
        key_rows = key_rows.drop(columns="years")
    if key_rows.columns.empty:
        yield FigureFile(figure_spec.name, "", tables)
        return
    keys = key_rows.dropna().drop_duplicates().to_dict("records")
    labels = [_format_subtitle(key, _format_file_horizon) for key in keys]
    stems = build_file_stems([f"{figure_spec.name} {label}" for label in labels])
    for key, stem in zip(keys, stems, strict=True):
        # Omit the patient group from the subtitle if the study has only one.
        subtitle_key = {
            name: value
            for name, value in key.items()
            if (name, value) != ("group", SINGLE_GROUP_LABEL)
        }
        subtitle = _format_subtitle(subtitle_key, format_horizon)
        yield FigureFile(stem, subtitle, [_select_matching_rows(table, key) for table in tables])


def _format_file_horizon(years: float) -> str:
    """Format a horizon for a file name, in which whole years are always plural: `1 years`."""
    return f"{years:g} years" if years % 1 == 0 else format_horizon(years)


def _format_subtitle(key: dict, format_value: Callable[[float], str]) -> str:
    """Join the column values in `key` with commas. The `years` column is a prediction horizon."""
    return ", ".join(
        format_value(value) if name == "years" else str(value) for name, value in key.items()
    )


def _select_matching_rows(table: pd.DataFrame, key: dict) -> pd.DataFrame:
    """Return the rows in which each column named in `key` has that key's value or is missing."""
    for name in key.keys() & set(table):
        table = table[table[name].eq(key[name]) | table[name].isna()]
    return table


def write_figures(report_spec: ReportSpec, release_directory: Path, processes: int) -> None:
    """Draw every figure of `report_spec` from the release's tables, and save it as PNG and SVG."""
    released = ReleasedTables.from_directory(
        report_spec, release_directory / "tables"
    ).apply_display_labels(release_directory)
    output_directory = release_directory / "figures"
    output_directory.mkdir(parents=True, exist_ok=True)
    tasks = [
        partial(_save_figure, figure_spec, figure_file, released.is_synthetic, output_directory)
        for figure_spec in report_spec.figures
        for figure_file in iter_figure_files(figure_spec, released)
    ]
    run_tasks(tasks, processes, "figures")


def _save_figure(
    figure_spec: FigureSpec, figure_file: FigureFile, is_synthetic: bool, output_directory: Path
) -> None:
    """Draw one figure and save it as PNG and SVG, unless it has nothing to show."""
    from chariot.plotting import freeze_layout, mark_synthetic, use_journal_style

    with use_journal_style():
        figure = figure_spec.draw(*figure_file.tables)
        if figure is None:
            return
        if is_synthetic:
            mark_synthetic(figure)
        # A fixed layout and an SVG with no date make the files reproducible.
        freeze_layout(figure)
        with write_atomically(output_directory / f"{figure_file.stem}.png") as temporary_path:
            figure.savefig(temporary_path, dpi=DOTS_PER_INCH, pil_kwargs={"compress_level": 3})
        with write_atomically(output_directory / f"{figure_file.stem}.svg") as temporary_path:
            figure.savefig(temporary_path, metadata={"Date": None})
