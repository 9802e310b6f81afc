"""Specifications of an analysis's report: the only tables and figures that may be published."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from chariot.analyses import schemas
from chariot.models.study_model import StudyModel
from chariot.report.estimand import describe_estimand
from chariot.report.summary import ReportContext, ReportSummary
from chariot.report.terminology import Terminology
from chariot.study import StudyConfig
from chariot.tables import TableSchema

if TYPE_CHECKING:
    import matplotlib.figure

TableMapping = Mapping[TableSchema, pd.DataFrame]


@dataclass(frozen=True)
class TableSpec:
    """Specification of a released table: how it is computed and how the report displays it."""

    table: TableSchema
    title: str
    text: str  # explanatory text shown above the table
    # Adds percentages and rates from the exact counts. These are suppressed with the estimates.
    derive_columns: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    # Builds the table from the configuration and the tables already released.
    build: Callable[[StudyConfig, TableMapping], pd.DataFrame | None] | None = None
    # Like `build`, but from the exact results of all groups. Must suppress small counts itself.
    aggregate: Callable[[StudyConfig, TableMapping], pd.DataFrame | None] | None = None
    # Formats the table, whose counts are text, for the report. If None, only the CSV is released.
    view: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    is_collapsed: bool = False  # the table is hidden until the reader expands it
    is_prose: bool = False  # the report shows each row of the view as a paragraph
    # Returns run-specific text to append to `text`.
    build_note: Callable[[TableMapping], str] | None = None


ESTIMAND_SPEC = TableSpec(schemas.ESTIMAND, "The estimand", "What the report's risks mean.")


@dataclass(frozen=True)
class FigureSpec:
    """Specification of a figure drawn from released tables. Omitted if its first table is empty."""

    name: str
    title: str
    text: str
    # Passed to `draw` in this order. A table that was not released is passed as an empty frame.
    tables: tuple[TableSchema, ...]
    draw: Callable[..., matplotlib.figure.Figure | None]  # None if there is nothing to show
    split_by: tuple[str, ...] = ()  # one figure for each combination of these columns' values
    build_note: Callable[[TableMapping], str] | None = None
    primary_table_count: int = 1  # rows in any of this many leading `tables` suffice to draw it


@dataclass(frozen=True)
class SectionSpec:
    """Specification of a report section: its title, introduction, tables and figures."""

    title: str
    text: str | Callable[[TableMapping], str]  # a function if the text depends on the results
    items: tuple[TableSpec | FigureSpec, ...]


@dataclass(frozen=True)
class ReportSpec:
    """Specification of an analysis's report, and so of every table and figure that it publishes."""

    title: str
    sections: tuple[SectionSpec, ...]
    build_overview: Callable[[ReportContext], ReportSummary] | None = None
    # Returns an error message for each setting that would prevent the release of the results.
    validate_config: Callable[[StudyConfig], list[str]] = lambda study: []
    # States what the risks mean. A function reads that from tables/estimand.csv, which is then
    # released. Fixed text is for an analysis whose estimand does not follow the study's model.
    estimand: str | Callable[[ReportContext], str] = describe_estimand
    is_model_releasable: Callable[[StudyModel, StudyConfig], bool] = lambda _model, _study: True

    def apply_terminology(self, terminology: Terminology) -> ReportSpec:
        """Return a copy with each `$name` in its fixed titles and texts replaced."""

        def substitute[Spec: SectionSpec | TableSpec | FigureSpec](spec: Spec) -> Spec:
            """Return a section, table or figure with the terminology in its title and text."""
            texts = {"title": spec.title, "text": spec.text}
            changes: dict[str, Any] = {
                name: terminology.substitute(text).strip()
                for name, text in texts.items()
                if isinstance(text, str)
            }
            return replace(spec, **changes)

        sections = (
            replace(substitute(section), items=tuple(map(substitute, section.items)))
            for section in self.sections
        )
        return replace(self, sections=tuple(sections))

    @property
    def table_specs(self) -> list[TableSpec]:
        """The first `TableSpec` of each distinct table, in order of the tables' last appearance."""
        items = [ESTIMAND_SPEC] if callable(self.estimand) else []
        items += [
            item
            for section in self.sections
            for item in section.items
            if isinstance(item, TableSpec)
        ]
        # Iterating in reverse lets a table's first specification overwrite its later ones.
        first_spec_by_table = {item.table: item for item in reversed(items)}
        return list(reversed(first_spec_by_table.values()))

    @property
    def tables(self) -> list[TableSchema]:
        """The schema of each table that is published with the report."""
        return [table_spec.table for table_spec in self.table_specs]

    @property
    def figures(self) -> list[FigureSpec]:
        """The specification of each figure in the report, in order."""
        return [
            item
            for section in self.sections
            for item in section.items
            if isinstance(item, FigureSpec)
        ]
