"""Schemas of result tables, and functions that combine, save and load the tables.

Result tables are aggregates, but their counts are exact, so they stay in `patient_level/` until
disclosure control has processed them. The `*Structure` classes and `LevelFilter` declare how a
table's rows are related, which determines its secondary suppression.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from chariot.files import write_atomically

INTERVAL_COLUMNS = ("estimate", "lower", "upper")


@dataclass(frozen=True)
class PartitionStructure:
    """Declares that rows differing only in `labels` have `counts` that sum to a published total."""

    labels: tuple[str, ...]
    counts: tuple[str, ...]
    totals: tuple[str, ...] = ()  # values of the first label that mark total rows
    within: tuple[str, ...] = ()  # internal columns that separate partitions
    shared_by: tuple[str, ...] = ()  # labels across which a part has the same patients
    min_withheld_count: int = 0  # of rows, if any row has a small count


@dataclass(frozen=True)
class SubsetStructure:
    """Among rows that differ only in `labels`, a row's patients may be a subset of another's."""

    labels: tuple[str, ...]
    counts: tuple[str, ...]


@dataclass(frozen=True)
class LevelFilter:
    """Declares that each row covers the patients with given levels of categorical variables.

    The `patients` column of `table` gives the size of each level. The internal `column` contains a
    JSON object with the selected levels of each variable. Among rows that differ only in `label`,
    disjoint filters of one variable partition their parent row.
    """

    table: TableSchema
    label: str
    column: str


@dataclass(frozen=True)
class BinStructure:
    """Consecutive rows are adjacent bins, which are merged until each has a minimum count.

    `merge(rows, min_count)` returns the merged bins, with each bin's row range in the columns
    `first` and `last`. A merged bin takes `start_labels` from its first row and `end_labels`
    from its last.
    """

    merge: Callable[[pd.DataFrame, int], pd.DataFrame]
    start_labels: tuple[str, ...] = ()
    end_labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class CumulativeStructure:
    """Rows are cumulative along `label`, so their differences count the patients in between.

    Each row has the `STEP_COLUMNS`: its cumulative counts, its remaining counts and its priority
    (lowest first). Rows are dropped until consecutive rows differ by the minimum count.
    """

    label: str


@dataclass(frozen=True)
class InterpolatedStructure:
    """Like `CumulativeStructure`, but `estimate` is interpolated between the retained rows.

    After the last of those, rows are dropped if `truncate`; otherwise `estimate` is withheld.
    A series whose `running_counts` are NaN depends on no patient, and is released unchanged.
    """

    label: str
    estimate: str
    running_counts: str
    truncate: bool


@dataclass(frozen=True)
class DetailStructure:
    """Rows are dropped if the row of `table` with the same `keys` is withheld."""

    table: TableSchema
    keys: tuple[str, ...]


type RowStructure = (
    PartitionStructure
    | SubsetStructure
    | LevelFilter
    | BinStructure
    | CumulativeStructure
    | InterpolatedStructure
    | DetailStructure
)
# The patients and events above a classification threshold, or NaN if no table reveals them exactly.
POSITIVE_COUNT_COLUMNS = ("positive_patients", "positive_events")
STEP_COLUMNS = ("running_counts", "remaining_counts", "step_priority")
# What a small count withholds: the named estimates, all of the row's estimates, or the whole row.
DependentColumns = tuple[str, ...] | Literal["estimates", "row"]


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The columns of a result table, and the declarations that disclosure control needs.

    Only declared columns are saved or released, and all of them must be present.

    Attributes
    ----------
    name
        The stem of the table's file name.
    labels
        Columns that identify a row and depend on no individual patient.
    counts
        Counts of patients or events, which are suppressed or rounded on release.
    estimates
        Columns that are withheld if one of the row's `counts` is small.
    high_precision
        Estimates released with more digits, because readers compute risks from them.
    measures
        The display label of each key in the `measure` column.
    term_columns
        Labels that contain model term names, which reports show with the predictors' labels.
    expression_columns
        Labels that contain arithmetic expressions in the predictors' names.
    is_optional
        Whether a complete run may lack the table.
    suppression_rules
        For each count column, what is withheld if that count is small. A NaN count withholds
        nothing. Columns named only here are saved but never released.
    internal
        Further columns that are saved for disclosure control but never released.
    structure
        The relations between rows, which are applied in order.
    """

    name: str
    labels: tuple[str, ...]
    counts: tuple[str, ...] = ()
    estimates: tuple[str, ...] = ()
    high_precision: tuple[str, ...] = ()
    measures: Mapping[str, str] = field(default_factory=dict)
    term_columns: tuple[str, ...] = ()
    expression_columns: tuple[str, ...] = ()
    is_optional: bool = False
    suppression_rules: Mapping[str, DependentColumns] = field(default_factory=dict)
    internal: tuple[str, ...] = ()
    structure: tuple[RowStructure, ...] = ()

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    @property
    def columns(self) -> list[str]:
        """The names of the columns that can be published: row labels, counts and estimates."""
        return [*self.labels, *self.counts, *self.estimates]

    def derive_schema(self, name: str, *labels: str, is_optional: bool = False) -> TableSchema:
        """Return a copy of this schema called `name`, with `labels` as leading key columns."""
        return replace(self, name=name, labels=(*labels, *self.labels), is_optional=is_optional)

    def add_structure(
        self, *structure: PartitionStructure | SubsetStructure | DetailStructure
    ) -> TableSchema:
        """Return a copy of this schema with more declarations of how its rows are related.

        For example, some rows' counts may sum to a total, so that a suppressed count could be found
        by subtraction. Disclosure control applies the new `structure` before the existing ones.
        """
        return replace(self, structure=(*structure, *self.structure))

    @property
    def internal_columns(self) -> list[str]:
        """The names of the columns that are saved for disclosure control but never published.

        They include the keys of `suppression_rules`: counts that, if small, suppress estimates.
        """
        return [
            name for name in (*self.suppression_rules, *self.internal) if name not in self.columns
        ]

    def select_columns(self, frame: pd.DataFrame, with_internal: bool = False) -> pd.DataFrame:
        """Return the columns of `frame` that this schema declares; raise if one is absent.

        `with_internal` adds the unpublished columns that only disclosure control uses.
        """
        columns = self.columns + (self.internal_columns if with_internal else [])
        if frame.empty:
            return pd.DataFrame(columns=columns)
        if missing_columns := [name for name in columns if name not in frame]:
            raise LookupError(
                f"the table {self.name} lacks the column {', '.join(missing_columns)}"
            )
        return frame[[name for name in frame if name in columns]]


ResultTables = dict[TableSchema, pd.DataFrame]


def create_empty_tables(*tables: TableSchema) -> ResultTables:
    """Return an empty data frame for each schema, to show that an analysis ran but gave no rows."""
    return {table: pd.DataFrame() for table in tables}


def add_key_columns(results: ResultTables, **labels: object) -> ResultTables:
    """Prepend to every table one constant column per keyword argument, such as `group="men"`."""
    return {
        table: frame.assign(**labels)[[*labels, *frame.columns.drop(list(labels), errors="ignore")]]
        for table, frame in results.items()
    }


def concat_tables[Key](
    result_sets: Iterable[Mapping[Key, pd.DataFrame]],
) -> dict[Key, pd.DataFrame]:
    """Concatenate the rows of each table across `result_sets`, keyed by schema or name."""
    frames = defaultdict(list)
    for results in result_sets:
        for table, frame in results.items():
            frames[table].append(frame)
    return {table: concat_frames(table_frames) for table, table_frames in frames.items()}


def concat_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames`, ignoring empty frames and all-null columns when inferring dtypes."""
    frames = [frame for frame in frames if len(frame)] or frames[:1] or [pd.DataFrame()]
    columns = list(dict.fromkeys(name for frame in frames for name in frame))
    non_null_frames = [frame.dropna(axis="columns", how="all") for frame in frames]
    return pd.concat(non_null_frames, ignore_index=True).reindex(columns=columns)


def match_keys(frame: pd.DataFrame, other: pd.DataFrame, keys: Iterable[str]) -> np.ndarray:
    """Return a mask of the rows of `frame` that equal some row of `other` in the `keys` columns."""
    keys = list(keys)
    return pd.MultiIndex.from_frame(frame[keys]).isin(pd.MultiIndex.from_frame(other[keys]))


def save_result_tables(results: ResultTables, directory: str | Path) -> None:
    """Write each table to `directory` as Parquet, including the columns for disclosure control."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for table, frame in results.items():
        with write_atomically(Path(directory) / f"{table.name}.parquet") as temporary_path:
            table.select_columns(frame, with_internal=True).to_parquet(temporary_path, index=False)


def load_result_tables(paths: Iterable[str | Path], tables: Iterable[TableSchema]) -> ResultTables:
    """Read `tables` from the Parquet files or directories `paths`, concatenated in order."""
    schemas_by_name = {table.name: table for table in tables}
    files = [
        file
        for path in map(Path, paths)
        for file in (sorted(path.glob("*.parquet")) if path.is_dir() else [path])
        if file.stem in schemas_by_name
    ]
    return concat_tables({schemas_by_name[file.stem]: pd.read_parquet(file)} for file in files)
