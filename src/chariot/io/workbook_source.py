"""Spreadsheet reading, by converting a sheet to CSV with the same row numbers."""

import csv
import io
import re
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum

from chariot.io.csv_source import CsvSource
from chariot.io.source import (
    MAX_HEADER_SEARCH_LINES,
    ColumnMatcher,
    TableSource,
    copy_to_arrow_buffer,
    select_matching_table,
)


def open_workbook(path: Path, matcher: ColumnMatcher) -> TableSource:
    """Read the worksheet that has the most expected columns."""
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = {
            sheet.name: _read_rows(workbook.get_sheet_by_name(sheet.name))
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
        }
    column_counts = {
        name: max(map(matcher.count_matches, rows[:MAX_HEADER_SEARCH_LINES]))
        for name, rows in sheets.items()
        if rows
    }
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(_format_cell, row)
        for row in sheets[select_matching_table(path, column_counts, "sheet")]
    )
    return CsvSource(str(path), copy_to_arrow_buffer(text.getvalue().encode()), matcher)


def _read_rows(sheet: CalamineSheet) -> list[list]:
    """Return the sheet's rows, repeating the value of vertically merged cells in each row."""
    rows: list[list] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # Only the first of the merged cells is stored, though its value is shown for every row.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _format_cell(cell: object) -> str:
    """Format a cell as one line of text, with whole numbers written as integers."""
    if isinstance(cell, int | float) and abs(cell) >= 10**15:
        # Spreadsheets keep only 15 digits. Scientific notation shows that digits may be lost, so
        # that a long patient id that was rounded is not mistaken for an exact one.
        return f"{cell:.14E}"
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return re.sub(r"[\r\n]+", " ", str(cell))
