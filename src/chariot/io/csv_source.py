"""CSV reading, with detection of the header row, separator and decimal mark."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from chariot.errors import InputError
from chariot.io.source import MAX_HEADER_SEARCH_LINES, Batch, ColumnMatcher, RowNumbers, TableSource

MAX_ROW_BYTES = 1 << 20
SAMPLE_LINE_COUNT = 2_000
SEPARATORS = ",;\t|"

# Arrow's threads may release a reader late, and freeing its Python handler during interpreter
# shutdown aborts the process. Keep a reference to every handler.
_RETAINED_PARSE_OPTIONS: list[pa.csv.ParseOptions] = []


class CsvSource(TableSource):
    """A delimited UTF-8 text file, read in batches."""

    def __init__(self, name: str, content: Path | pa.Buffer, matcher: ColumnMatcher) -> None:
        """Find the header row, separator and decimal mark from the first lines of `content`.

        `name` identifies the file in error messages, and `matcher` recognises the expected columns.
        """
        with pa.input_stream(content) as stream:
            head = stream.read(MAX_ROW_BYTES)
        if b"\0" in head:
            raise InputError(
                f"{name}: this is not UTF-8 text, and its name does not show another format; "
                "save as CSV UTF-8"
            )
        lines = head.splitlines(keepends=True)[:SAMPLE_LINE_COUNT]
        decoded_lines = [line.decode("utf-8-sig", errors="replace") for line in lines]
        if not any(line.strip() for line in decoded_lines):
            raise InputError(f"{name}: the file is empty")
        if len(lines[0]) == MAX_ROW_BYTES:
            raise InputError(f"{name}: row 1 is too long; a row is at most {MAX_ROW_BYTES:,} bytes")
        header_index, self._separator = _find_header(
            decoded_lines[:MAX_HEADER_SEARCH_LINES], matcher
        )
        header = _split_line(decoded_lines[header_index], self._separator)
        super().__init__(name, header, matcher)
        self._content = content
        self._column_count = len(header)
        self._header_row = header_index + 1
        self._header_is_quoted = '"' in decoded_lines[header_index]
        self._quote = '"'
        self._data_offset = sum(map(len, lines[: header_index + 1]))
        self._has_rows = self._data_offset < len(head)
        # Patient ids are not quantities, so they are no evidence of the decimal mark.
        value_indices = [
            index
            for column, index in self.columns.items()
            if column in self.expected_columns and column != "patid"
        ]
        sample_rows = (
            _split_line(line, self._separator) for line in decoded_lines[header_index + 1 :]
        )
        complete_rows = (row for row in sample_rows if len(row) == len(header))
        sample_cells = {row[index] for row in complete_rows for index in value_indices}
        self.decimal_marks = _detect_decimal_marks(sample_cells, self._separator)

    def allow_literal_quotes(self) -> None:
        """Treat quotes as ordinary text if the file is tab-separated with an unquoted header."""
        if self._separator == "\t" and not self._header_is_quoted:
            self._quote = ""

    def _read_batches(self, positions: dict[str, int]) -> Iterator[Batch]:
        """Yield row numbers and the columns at `positions`, skipping blank rows."""
        for rows, batch in self._parse_batches() if self._has_rows else ():
            self._check_unclosed_quote(rows, batch.columns[-1])
            if len(empty_indices := _find_empty_rows(batch)):
                non_empty_indices = np.delete(np.arange(len(batch)), empty_indices)
                rows = rows[non_empty_indices]
                batch = batch.take(non_empty_indices)
            yield (
                rows,
                {name: self._decode_text(batch[index], name) for name, index in positions.items()},
            )

    def _parse_batches(self) -> Iterator[tuple[RowNumbers, pa.RecordBatch]]:
        """Yield row numbers and batches, with every cell as bytes.

        Bytes preserve leading zeros in ids, and allow any encoding in unused columns.
        """
        names = [str(position) for position in range(self._column_count)]
        skipped_offsets: list[int] = []  # for each skipped blank line, the rows parsed before it
        ragged_row_errors: list[str] = []

        def handle_invalid_row(row: pa.csv.InvalidRow) -> str:
            """Skip a blank line, and record any other row with the wrong number of cells."""
            # \x1a is the end-of-file character that old Windows programs append.
            if not row.text.strip(f' \t"{self._separator}\x1a'):
                skipped_offsets.append(row.number - 1 - len(skipped_offsets))
                return "skip"
            ragged_row_errors.append(
                f"row {self._header_row + row.number} has {row.actual_columns} cells and the "
                f"header has {self._column_count}; look for a stray {self._separator!r}, a quote "
                "or a footnote"
            )
            return "error"

        parse_options = pa.csv.ParseOptions(
            delimiter=self._separator,
            quote_char=self._quote or False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        )
        # Keep the handler alive, because freeing it during interpreter shutdown aborts the process.
        _RETAINED_PARSE_OPTIONS.append(parse_options)
        parsed_row_count = 0
        try:
            with pa.input_stream(self._content) as stream:
                stream.read(self._data_offset)  # skip the header and any lines above it
                for batch in pa.csv.open_csv(
                    stream,
                    pa.csv.ReadOptions(
                        use_threads=False, block_size=4 * MAX_ROW_BYTES, column_names=names
                    ),
                    parse_options,
                    pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
                ):
                    # Number the rows as in the file: from 1, counting the header and blank lines.
                    row_indices = np.arange(parsed_row_count, parsed_row_count + len(batch))
                    row_offsets = self._header_row + np.searchsorted(
                        skipped_offsets, row_indices, side="right"
                    )
                    yield row_indices + row_offsets + 1, batch
                    parsed_row_count += len(batch)
        except OSError, pa.ArrowException:  # Arrow's own message would quote the row
            cause = (
                f"a row is over {MAX_ROW_BYTES:,} bytes or has the wrong number of cells, "
                "a quote is unclosed, or the file is truncated"
            )
            raise InputError(
                f"{self.name}: {ragged_row_errors[0] if ragged_row_errors else cause}"
            ) from None

    def _check_unclosed_quote(self, rows: RowNumbers, last_column: pa.Array) -> None:
        """Raise `InputError` if an unclosed quote in the last column has absorbed later rows."""
        separator_count = min(self._column_count - 1, 1000)  # Arrow's regex repetition limit
        # Matches a line break followed by a whole row's worth of separators, within one cell.
        embedded_row_pattern = rf"[\r\n]([^\r\n]*[{self._separator}]){{{separator_count}}}"
        match_indices = pc.indices_nonzero(
            pc.match_substring_regex(last_column, embedded_row_pattern)
        )
        if len(match_indices):
            raise InputError(
                f"{self.name}: row {rows[match_indices[0].as_py()]} leaves a quote open; add the "
                "closing quote"
            )

    def _decode_text(self, cells: pa.Array, column: str) -> pa.Array:
        """Decode `cells` as UTF-8, unless `column` is passed through uninterpreted."""
        if column in self.passthrough_columns:
            return cells
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.name}: column {column} is not UTF-8 text; save as CSV UTF-8"
            ) from None


def _split_line(line: str, separator: str) -> list[str]:
    """Split one line of CSV into its fields, truncating a line too long for the `csv` module."""
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])


def _find_header(lines: list[str], matcher: ColumnMatcher) -> tuple[int, str]:
    """Return the index and separator of the first line that matches the most expected columns."""

    def count_matching_columns(candidate: tuple[int, str]) -> int:
        """Count the expected column names found by a (line index, separator) `candidate`."""
        return matcher.count_matches(_split_line(lines[candidate[0]], candidate[1]))

    candidates = [
        (line_index, separator)
        for line_index, line in enumerate(lines)
        if line.strip()
        for separator in SEPARATORS
    ]
    return max(candidates, key=count_matching_columns, default=(0, ","))


def _detect_decimal_marks(cells: set[str], separator: str) -> str:
    """Return the decimal mark, "." or ",", that the numbers in `cells` use.

    If they are inconclusive, return "." for a comma-separated file and "" (unknown) for any other.
    """
    # In 1,234 or 1.234, the mark could be a thousands separator, so such numbers are ignored.
    ambiguous_number = r"[1-9]\d{0,2}[.,]\d{3}\s*$"
    unambiguous_decimal = re.compile(rf"\s*-?(?!{ambiguous_number})\d+([.,])\d+\s*")
    marks = {match[1] for cell in cells if (match := unambiguous_decimal.fullmatch(cell))}
    if len(marks) == 1:
        return marks.pop()
    return "." if separator == "," else ""


def _find_empty_rows(batch: pa.RecordBatch) -> RowNumbers:
    """Return the indices of the rows in which every cell is blank."""
    empty_indices = np.arange(len(batch))
    for column in batch.columns:
        is_blank = pc.match_substring_regex(column.take(empty_indices), r"^\s*$")
        empty_indices = empty_indices[is_blank.to_numpy(zero_copy_only=False)]
        if not len(empty_indices):
            break
    return empty_indices
