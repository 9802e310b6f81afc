"""Writing results as CSV that is exact, and safe to open in a spreadsheet."""

from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

BATCH_ROWS = 100_000
FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
FORMULA_ESCAPE_PATTERN = r"^'(?=\s*[=+\-@])"  # the apostrophe that is put before such text
NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?$"


def write_csv(frame: pd.DataFrame, stream: BinaryIO) -> None:
    """Write UTF-8 without the index. Numbers read back exactly; missing values are empty cells.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    header = _format_cells(pa.array([str(name) for name in frame.columns]))
    stream.write((",".join(header.to_pylist()) + "\n").encode())
    for start in range(0, len(frame), BATCH_ROWS):
        batch = frame.iloc[start : start + BATCH_ROWS]
        columns = [_format_cells(pa.array(column)) for _, column in batch.items()]
        lines = pc.binary_join_element_wise(*columns, ",")
        stream.write(("\n".join(lines.to_pylist()) + "\n").encode())
    stream.flush()


def _format_cells(values: pa.Array) -> pa.Array:
    """Format `values` as CSV fields, escaping spreadsheet formulas and quoting where needed."""
    text = values.cast(pa.string()).fill_null("")
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        return text
    is_formula = pc.and_not(
        pc.match_substring_regex(text, FORMULA_PATTERN),
        pc.match_substring_regex(text, NEGATIVE_NUMBER_PATTERN),
    )
    text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    # Semicolons and tabs are quoted too, as some spreadsheets split cells at them.
    quoted_text = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]'), quoted_text, text)
