"""Rendering of the self-contained HTML report and its plain-text summary."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from chariot.cohort.patients import SINGLE_GROUP_LABEL
from chariot.files import FINDINGS_FILENAME, MANIFEST_FILENAME, write_atomically
from chariot.report import summary
from chariot.report.figure_files import FigureFile, iter_figure_files
from chariot.report.formatting import format_estimate, format_number
from chariot.report.release import ReleasedTables
from chariot.report.specs import FigureSpec, ReportSpec, TableSpec
from chariot.report.terminology import get_terminology
from chariot.study.horizons import format_horizon
from chariot.tables import TableSchema

TEMPLATE_PATH = Path(__file__).with_name("report.html.jinja")
FILE_NAME_PATTERN = re.compile(r"([\w/-]+\.(?:csv|json|png|svg|txt))\b")

MAX_WORD_LENGTH = 26  # a longer word, such as a formula, may wrap at any character
PAGE_WIDTH_CHARS = 135  # A4 width at the smallest legible font size
COLUMN_GAP_CHARS = 2
MAX_SINGLE_PAGE_ROWS = 20  # a table of up to this many rows is not split across pages


@dataclass(frozen=True)
class ReportBlock:
    """The content of one table or figure in the HTML report."""

    anchor: str
    item: TableSpec | FigureSpec
    text: str
    sources: list[TableSchema]
    layouts: Sequence[TableLayout] = ()
    images: Sequence[tuple[FigureFile, str]] = ()  # each with its base64-encoded SVG


class ReportSection(NamedTuple):
    title: str
    text: str
    blocks: list[ReportBlock]


def write_report(report_spec: ReportSpec, release_directory: Path) -> None:
    """Write report.html and its plain-text summary from the files in `release_directory`.

    That directory has the tables and figures that passed disclosure control, and provenance.json,
    which records the settings and software versions.
    """
    released = ReleasedTables.from_directory(
        report_spec, release_directory / "tables"
    ).apply_display_labels(release_directory)
    provenance = json.loads((release_directory / "provenance.json").read_text(encoding="utf-8"))
    report_spec = report_spec.apply_terminology(get_terminology(released.numeric_tables))
    sections = _build_sections(report_spec, released, release_directory)
    context = summary.ReportContext(released.numeric_tables, provenance["configuration"])
    report_summary = report_spec.build_overview and report_spec.build_overview(context)
    estimand = report_spec.estimand
    estimand_text = estimand(context) if callable(estimand) else estimand
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["link_files"] = _create_link_filter(release_directory)
    environment.tests["long_word"] = lambda cell: compute_max_word_length(cell) > MAX_WORD_LENGTH
    html = environment.from_string(TEMPLATE_PATH.read_text(encoding="utf-8")).render(
        report_spec=report_spec,
        estimand=estimand_text,
        summary=report_summary,
        warnings_heading=summary.WARNINGS_HEADING,
        no_warnings_text=summary.NO_WARNINGS_TEXT,
        sections=sections,
        find_table_link=lambda table: _find_table_link(
            table, [block for section in sections for block in section.blocks]
        ),
        provenance=provenance,
        is_synthetic=released.is_synthetic,
    )
    files = {"report.html": html}
    if report_summary:
        title = f"{report_spec.title}, on {provenance['data']}."
        files[FINDINGS_FILENAME] = report_summary.to_text(
            title + (" Synthetic: no real people." if released.is_synthetic else ""), estimand_text
        )
    for name, text in files.items():
        with write_atomically(release_directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def _build_sections(
    report_spec: ReportSpec, released: ReleasedTables, release_directory: Path
) -> list[ReportSection]:
    """Build the report's sections, omitting any that has no table or figure to show."""
    sections: list[ReportSection] = []
    for section_spec in report_spec.sections:
        blocks = [
            _build_block(
                f"item-{len(sections) + 1}-{item_number}",
                item,
                released,
                release_directory,
            )
            for item_number, item in enumerate(section_spec.items, start=1)
        ]
        if visible_blocks := [block for block in blocks if block]:
            text = section_spec.text
            sections.append(
                ReportSection(
                    section_spec.title,
                    text(released.numeric_tables) if callable(text) else text,
                    visible_blocks,
                )
            )
    return sections


def _build_block(
    html_id: str, item: TableSpec | FigureSpec, released: ReleasedTables, release_directory: Path
) -> ReportBlock | None:
    """Collect the caption and content of a table or figure, or return None if it has no content.

    A table is shown only if it has a `view`, the function that formats it for display.
    """
    images = []
    layouts = []
    sources = []
    if isinstance(item, FigureSpec):
        sources = [table for table in item.tables if table in released.numeric_tables]
        images = [
            (figure_file, b64encode(path.read_bytes()).decode())
            for figure_file in iter_figure_files(item, released)
            if (path := release_directory / "figures" / f"{figure_file.stem}.svg").exists()
        ]
    elif item.view and item.table in released.text_tables:
        sources = [item.table]
        frame = item.view(released.text_tables[item.table])
        layouts = [] if frame.empty else list(iter_table_layouts(frame, item.table))
    if not (images or layouts):
        return None
    text = (
        f"{item.text} {item.build_note(released.numeric_tables)}" if item.build_note else item.text
    )
    return ReportBlock(html_id, item, text.strip(), sources, layouts, images)


def _find_table_link(table: TableSchema, blocks: Iterable[ReportBlock]) -> tuple[str, str]:
    """Return the URL and title of a link to `table`.

    The link leads to the table in the report if it is displayed, else to a figure drawn from it,
    else to its CSV file.
    """
    # A block is one displayed table or figure. Only tables have `layouts`, so they sort first.
    matching_blocks = sorted(
        (block for block in blocks if table in block.sources), key=lambda block: not block.layouts
    )
    if not matching_blocks:
        return f"tables/{table.name}.csv", f"{table.name}.csv"
    return f"#{matching_blocks[0].anchor}", matching_blocks[0].item.title


def _create_link_filter(release_directory: Path) -> Callable[[str], Markup]:
    """Return a Jinja filter that escapes text and links the names of result files in it."""
    data_files = [
        *release_directory.glob("*.json"),
        *release_directory.glob("tables/*.csv"),
        *release_directory.glob("models/*.json"),
    ]
    paths = [
        path.relative_to(release_directory).as_posix()
        for path in (*data_files, *release_directory.glob("figures/*"))
    ]
    paths_by_name = {
        name: path
        for path in (*paths, MANIFEST_FILENAME, FINDINGS_FILENAME)
        for name in (path, Path(path).name)
    }

    def link_file_names(text: str) -> Markup:
        """Escape `text` as HTML, and link each file name in it that belongs to the release."""
        return Markup().join(
            Markup('<a href="{}">{}</a>').format(quote(paths_by_name[fragment]), fragment)
            if fragment in paths_by_name
            else fragment
            for fragment in FILE_NAME_PATTERN.split(text)
        )

    return link_file_names


class TableLayout(NamedTuple):
    """The headings and cells, as text, of a table or of one part of a wide table."""

    headings: list[str]
    rows: list[list[str]]
    min_width_chars: int

    @property
    def is_short(self) -> bool:
        """Whether the table has few enough rows to be printed without a page break."""
        return len(self.rows) <= MAX_SINGLE_PAGE_ROWS


def compute_max_word_length(text: str) -> int:
    """Return the length of the longest word in `text`. A no-break space does not end a word."""
    return max(map(len, text.split(" ")))


def format_columns(frame: pd.DataFrame, table: TableSchema) -> list[list[str]]:
    """Format each column of `frame` for display, as a list of strings headed by its title."""
    columns = []
    for name, values in frame.items():
        # A column of counts is formatted as numbers even if it is stored as text.
        is_number = name in table.counts or pd.api.types.is_numeric_dtype(values)
        # A column with fractional values contains estimates, so even 1 is shown as 1.00.
        # `table.labels` are the columns that identify a row, so they are never estimates.
        has_fractions = (
            name not in table.labels and values.dtype == float and (values % 1 > 0).any()
        )
        format_value = format_estimate if has_fractions else format_number
        cells = [
            format_value(value) if is_number or not isinstance(value, str) else value
            for value in values
        ]
        heading = str(name).replace("_", " ")
        columns.append([heading[:1].upper() + heading[1:], *cells])
    return columns


def iter_table_layouts(frame: pd.DataFrame, table: TableSchema) -> Iterator[TableLayout]:
    """Split a table by columns into parts that fit the page, repeating the row labels in each."""
    # Omit the patient group (such as women) if the study has only one.
    if "group" in frame and frame["group"].isin([SINGLE_GROUP_LABEL, ""]).all():
        frame = frame.drop(columns="group")
    if "years" in frame and "years" in table.labels:
        frame = _format_horizon_column(frame)
    columns = format_columns(frame, table)
    # `table.labels` are the columns that identify a row. Count the consecutive ones at the left
    # edge. If there are none, the first column serves as the row label.
    is_leading_label = frame.columns.isin([*table.labels, "horizon"]).cumprod()
    label_column_count = max(int(is_leading_label.sum()), 1)
    page_columns = columns[:label_column_count]
    for column in columns[label_column_count:]:
        if (
            len(page_columns) > label_column_count
            and _compute_min_width([*page_columns, column]) > PAGE_WIDTH_CHARS
        ):
            yield _build_layout(page_columns)
            page_columns = columns[:label_column_count]
        page_columns.append(column)
    yield _build_layout(page_columns)


def _format_horizon_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the column `years` by horizons with units, or drop it if no row has a horizon."""
    years = pd.to_numeric(frame["years"], errors="coerce")
    if years.isna().all():
        return frame.drop(columns="years")
    horizons = years.map(format_horizon, na_action="ignore")
    return frame.assign(years=horizons).rename(columns={"years": "horizon"})


def _compute_min_width(columns: list[list[str]]) -> int:
    """Return the table's width in characters if every cell wraps at every space."""
    return sum(
        min(max(map(compute_max_word_length, cells)), MAX_WORD_LENGTH) + COLUMN_GAP_CHARS
        for cells in columns
    )


def _build_layout(columns: list[list[str]]) -> TableLayout:
    """Transpose columns of text, each starting with its heading, into headings and rows."""
    headings, *rows = map(list, zip(*columns, strict=True))
    return TableLayout(headings, rows, _compute_min_width(columns))
