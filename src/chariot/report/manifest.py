"""The manifest, which lists the files in a results directory for a privacy (disclosure) review."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.files import FINDINGS_FILENAME, INCOMPLETE_MARKER, MANIFEST_FILENAME, list_files
from chariot.models.saving import is_model_file
from chariot.report.figure_files import iter_figure_files
from chariot.report.ownership import (
    FOREIGN_FILE_DESCRIPTION,
    MANIFEST_COLUMNS,
    PROVENANCE_FILE,
    is_release,
    read_owned_files,
    read_provenance,
)
from chariot.report.release import ReleasedTables, write_table
from chariot.report.specs import ReportSpec
from chariot.report.terminology import get_terminology

MODEL_DESCRIPTION = (
    "A risk model: coefficients, covariances, $model_baseline, and means by age band. It withholds "
    "any coefficient that rests on fewer than its smallest count."
)
SUPERSEDED_DESCRIPTION = "Written by an earlier version of chariot."
MODEL_FILES = ("model.json", "models/level.json", "models/level_and_slope.json")


def write_manifest(
    report_spec: ReportSpec,
    staging_directory: Path,
    directory: Path,
    other_releases: Collection[str],
) -> None:
    """Write manifest.csv, which describes each file in `directory` for disclosure review.

    Files that are also in `staging_directory` were written by this package (chariot). The rest are
    listed as foreign, that is, added by the user. The subdirectories in `other_releases` are
    skipped, because they contain other analyses' results and have their own manifests.
    """
    released = ReleasedTables.from_directory(report_spec, staging_directory / "tables")
    owned_files = list_files(staging_directory) | {MANIFEST_FILENAME}
    # A row is (path, description, smallest count in the file, number of suppressed counts).
    rows = [
        row
        for row in _iter_manifest_rows(report_spec, released, staging_directory)
        if row[0] in owned_files
    ]
    # Any of chariot's files that still has no row was written by an earlier version.
    rows += [
        (name, SUPERSEDED_DESCRIPTION, np.nan, 0)
        for name in sorted(owned_files - {row[0] for row in rows})
    ]
    foreign_files = sorted(list_files(directory) - owned_files - {INCOMPLETE_MARKER})
    nested_prefixes = tuple(f"{name}/" for name in other_releases if is_release(directory / name))
    rows += [
        (name, FOREIGN_FILE_DESCRIPTION, np.nan, 0)
        for name in foreign_files
        if not name.startswith(nested_prefixes)
    ]
    table = pd.DataFrame(rows, columns=MANIFEST_COLUMNS)
    write_table(table, released.is_synthetic, directory / MANIFEST_FILENAME)


def list_owned_files(
    report_spec: ReportSpec, directory: Path, adopt_tables: bool = False
) -> set[str]:
    """Return the relative paths of the files in `directory` that this package (chariot) wrote.

    The paths are read from chariot's saved list of its files. If that list is missing, the file
    names that `report_spec` would produce are assumed to be chariot's:

    - all of them, if `directory` is recognisable as chariot's output (`is_release`);
    - otherwise only the CSV tables, and only if `adopt_tables` is true.
    """
    names = read_owned_files(directory)
    if names is None:
        names = set()
        if adopt_tables or is_release(directory):
            names |= {f"tables/{table.name}.csv" for table in report_spec.tables}
        if is_release(directory):
            names |= {
                "report.html",
                FINDINGS_FILENAME,
                PROVENANCE_FILE,
                *_list_figures(report_spec, directory),
            }
            names |= {name for name in MODEL_FILES if is_model_file(directory / name)}
    # The saved list may wrongly include a user's file in models/. So a file there that lacks one of
    # the standard names is kept in the list only if its content is a chariot model.
    nonstandard_names = {name for name in names if name.startswith("models/")} - set(MODEL_FILES)
    names -= {name for name in nonstandard_names if not is_model_file(directory / name)}
    return {name for name in names if (directory / name).is_file()}


def _list_figures(report_spec: ReportSpec, directory: Path) -> Iterator[str]:
    """Yield the relative paths of the figures that the tables in `directory` would produce."""
    with suppress(InputError):  # figure names cannot be derived from unreadable tables
        released = ReleasedTables.from_directory(report_spec, directory / "tables")
        names = (row[0] for row in _iter_manifest_rows(report_spec, released, directory))
        yield from (name for name in names if name.startswith("figures/"))


def _iter_manifest_rows(
    report_spec: ReportSpec, released: ReleasedTables, directory: Path
) -> Iterator[tuple]:
    """Yield each file's path, description, smallest count and number of suppressed counts.

    The smallest count of patients or events, after disclosure control, is:

    - for a figure or the report, the minimum over its source tables;
    - for a model file, the disclosure threshold, as estimates from fewer events were suppressed;
    - for a file with no counts, NaN.
    """
    terminology = get_terminology(released.numeric_tables)
    report_spec = report_spec.apply_terminology(terminology)
    min_counts = {}
    for table_spec in report_spec.table_specs:
        if (table := table_spec.table) in released.numeric_tables:
            counts = released.numeric_tables[table][list(table.counts)]
            count_texts = released.text_tables[table][list(table.counts)]
            min_counts[table] = float(counts.min().min())
            # A suppressed count is text such as "<10" in the file, and NaN when parsed.
            suppressed_count = int((counts.isna() & count_texts.notna()).sum().sum())
            description = f"{table_spec.title}. {table_spec.text}"
            yield f"tables/{table.name}.csv", description, min_counts[table], suppressed_count
    for figure_spec in report_spec.figures:
        figure_min_count = np.fmin.reduce(
            [min_counts.get(table, np.nan) for table in figure_spec.tables]
        )
        sources = ", ".join(
            f"{table.name}.csv" for table in figure_spec.tables if table in min_counts
        )
        for figure_file in iter_figure_files(figure_spec, released):
            for extension in ("png", "svg"):
                description = f"{figure_spec.title}. Drawn from {sources}."
                yield f"figures/{figure_file.stem}.{extension}", description, figure_min_count, 0
    threshold = np.nan
    if provenance := read_provenance(directory):
        threshold = provenance["configuration"]["disclosure"]["threshold"]
    for model_path in sorted([*directory.glob("model.json"), *directory.glob("models/*.json")]):
        description = terminology.substitute(MODEL_DESCRIPTION)
        yield model_path.relative_to(directory).as_posix(), description, float(threshold), 0
    overall_min_count = np.fmin.reduce([np.nan, *min_counts.values()])
    yield "report.html", "The tables and figures above, on one page.", overall_min_count, 0
    yield FINDINGS_FILENAME, "The first screen of the report, as plain text.", overall_min_count, 0
    yield PROVENANCE_FILE, "Versions, settings, seeds and digests of the inputs.", np.nan, 0
    yield MANIFEST_FILENAME, "This list.", np.nan, 0
