"""Reading a user's table of people into validated, typed columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from chariot.cohort.inputs.cell_errors import CellErrorCollector
from chariot.cohort.inputs.units import format_range_error
from chariot.cohort.inputs.values import (
    EMPTY_CELL_MESSAGE,
    IS_SUMMARY,
    find_summary_labels,
    read_ids,
    read_values,
)
from chariot.errors import InputError, raise_if_errors
from chariot.io.formats import TableOrPath, open_source
from chariot.io.source import RowNumbers, TableSource
from chariot.stats.arrays import BoolArray
from chariot.study.cohort import Predictor


@dataclass(frozen=True)
class InputTable:
    """Validated rows in input order. A DataFrame keeps its index; a file loses its empty rows."""

    values: pd.DataFrame  # continuous and binary variables as floats, others as categoricals
    ids: pd.Series | None  # the column of ids, if there is one
    rows: RowNumbers  # each person's row number, as a spreadsheet shows it
    source: TableSource

    def raise_for_rows(self, column: str, message: str, is_invalid: BoolArray) -> None:
        """Raise `CellError` if `is_invalid` is true for any row.

        `message` says what is wrong with the value in `column`, such as "is empty".
        """
        cell_errors = CellErrorCollector(self.source, redact_values=False)
        cell_errors.add(column, message, np.asarray(is_invalid), self.rows)
        cell_errors.raise_for_errors()


def read_table(
    table: TableOrPath | TableSource,
    columns: Sequence[Predictor],
    *,
    optional: Collection[str] = (),
    nullable: Collection[str] = (),
    id_column: str = "patid",
) -> InputTable:
    """Read `columns` from a file or a data frame, and ignore all others.

    Parameters
    ----------
    columns
        The definitions of the columns to read, with their valid ranges. If a column applies to one
        sex (`column.only`), `sex` must be read too. People of the other sex then get 0, and the
        column may be absent if it applies to nobody.
    optional
        Columns that may be absent, and are then absent from the result.
    nullable
        Columns whose empty cells become NaN instead of being errors.

    Raises
    ------
    InputError
        With every problem, each naming its row and column.
    """
    expected_columns = [id_column, *(column.name for column in columns)]
    source = (
        table
        if isinstance(table, TableSource)
        else open_source(table, expected_columns, "the table")
    )
    raise_if_errors(
        source.list_missing_column_errors(
            [c.name for c in columns if c.name not in optional and not c.only]
        )
    )
    present_columns = [column for column in columns if column.name in source.columns]
    names = [column.name for column in present_columns]
    # Ids in a file are parsed as text. A data frame's id column is returned unchanged.
    has_text_ids = id_column in source.columns and source.frame is None
    cell_errors = CellErrorCollector(source, redact_values=False)
    batches = []
    id_chunks = []
    row_chunks = []
    for rows, cells in source.iter_batches([*names, id_column] if has_text_ids else names):
        batches.append(_read_batch(present_columns, cells, rows, cell_errors, nullable))
        row_chunks.append(rows)
        if has_text_ids:
            id_chunks.append(read_ids(cells[id_column], source.get_attributes(id_column)))
            # An id such as "Total" marks a spreadsheet's summary row, which is an error.
            cell_errors.add(id_column, IS_SUMMARY, find_summary_labels(id_chunks[-1]), rows)
    if not batches:
        raise InputError(f"{source.name}: there are no rows below the header")

    values = {name: np.concatenate([batch.pop(name) for batch in batches]) for name in names}
    rows = np.concatenate(row_chunks)
    errors: list[str] = []
    for column in columns:
        if column.only and column.name not in values and column.name not in optional:
            if not select_other_sex(column, columns, values).all():
                errors += source.list_missing_column_errors([column.name])
            values[column.name] = np.zeros(len(rows), np.int8)
    cell_errors.raise_for_errors(errors)
    cell_errors.log_warnings()

    frame = pd.DataFrame(
        {c.name: _cast_column(c, values[c.name]) for c in columns if c.name in values},
        index=pd.RangeIndex(len(rows)) if source.frame is None else source.frame.index,
        copy=False,
    )
    ids = None
    if has_text_ids:
        ids = pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(id_chunks)), name=id_column)
    elif source.frame is not None and id_column in source.columns:
        ids = source.frame.iloc[:, source.columns[id_column]].rename(id_column)
    return InputTable(frame, ids, rows, source)


def select_other_sex(
    column: Predictor, columns: Sequence[Predictor], values: dict[str, NDArray]
) -> BoolArray:
    """Return a mask of people known to be of the sex to which `column` does not apply.

    The result is a single False, which broadcasts to every row, if the column applies to both sexes
    (`column.only` is unset) or if sex is not in `values`.
    """
    if not column.only or "sex" not in values:
        return np.zeros(1, bool)
    levels = next(candidate.levels for candidate in columns if candidate.name == "sex")
    other_codes = [code for code, level in enumerate(levels) if level != column.only]
    return np.isin(values["sex"], other_codes)


def _read_batch(
    columns: Sequence[Predictor],
    cells: dict[str, pa.Array],
    rows: RowNumbers,
    cell_errors: CellErrorCollector,
    nullable: Collection[str],
) -> dict[str, NDArray]:
    """Parse a batch of table rows, and record empty or out-of-range values in `cell_errors`.

    `cells` has the unparsed values by column name. Columns in `nullable` may have empty values.

    If a column applies to one sex (`column.only`), people of the other sex get 0 and are not
    checked. Sex is therefore parsed first.
    """
    values: dict[str, NDArray] = {}
    for column in sorted(columns, key=lambda column: column.name != "sex"):
        name = column.name
        parsed_values, is_empty = read_values(column, cells[name], rows, cell_errors)
        is_exempt = select_other_sex(column, columns, values)
        if name not in nullable:
            cell_errors.add(name, EMPTY_CELL_MESSAGE, is_empty & ~is_exempt, rows)
        if column.range:
            is_out_of_range = (
                (parsed_values < column.range[0]) | (parsed_values > column.range[1])
            ) & ~is_exempt
            message = format_range_error(column, parsed_values[is_out_of_range.argmax()])
            cell_errors.add(name, message, is_out_of_range, rows, cells[name])
        values[name] = np.where(is_exempt, 0, parsed_values) if column.only else parsed_values
    return values


def _cast_column(column: Predictor, values: NDArray) -> NDArray | pd.Categorical:
    """Convert parsed values to a categorical, or to floats with NaN where missing."""
    if column.type == "category":
        return pd.Categorical.from_codes(values, column.levels)
    # A flag is a 0/1 variable, parsed with -1 for missing.
    if column.type == "flag":
        return np.where(values < 0, np.nan, values)
    return values.astype(np.float64, copy=False)


def join_row_notes(
    masks_by_text: Mapping[str, BoolArray], separator: str, row_count: int
) -> np.ndarray:
    """Return, for each row, the texts whose masks are true there, joined by `separator`.

    For speed, one string is built per distinct combination of texts rather than per row.
    """
    strings = [""]  # the distinct joined strings so far
    string_indices = np.zeros(row_count, np.intp)  # each row's index in `strings`
    for text, mask in masks_by_text.items():
        # Pack each row's (string index, whether `text` applies) into one integer, to find the
        # distinct pairs. `divmod` then unpacks them.
        string_indices, packed_pairs = pd.factorize(2 * string_indices + mask)
        pairs = [divmod(packed, 2) for packed in packed_pairs]
        strings = [
            strings[index] + (separator + text if applies else "") for index, applies in pairs
        ]
    return np.array([string.removeprefix(separator) for string in strings], object)[string_indices]
