"""Parse Aurum text files into typed Arrow blocks. Error messages never quote a row or value."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from chariot.errors import InputError
from chariot.extract.archives import SourceFile
from chariot.extract.database import RowCounts
from chariot.extract.icd10 import normalize_icd10
from chariot.extract.sources.aurum.layouts import COLUMNS
from chariot.io.source import copy_to_arrow_buffer

MAX_LINE_BYTES = 10**6
BLOCK_BYTES = 8 * 2**20
NULL_STRINGS = ("", "NA")

# A few invalid dates are set to null and counted. More than 1% indicates an unsupported format.
MAX_TOLERATED_INVALID_COUNT = 20

DAY_FIRST = re.compile(rb"(?P<day>\d\d?)/(?P<month>\d\d?)/(?P<year>\d{4})")
YEAR_FIRST = re.compile(rb"(?P<year>\d{4})[/-](?P<month>\d\d?)[/-](?P<day>\d\d?)")
MONTH_FIRST = r"^(0?[1-9]|1[0-2])/(1[3-9]|2\d|3[01])/\d{4}$"


@lru_cache(maxsize=200_000)
def parse_date(text: bytes) -> date | None:
    """Parse a day-first or year-first date. Return None if it is invalid."""
    match = DAY_FIRST.fullmatch(text.strip()) or YEAR_FIRST.fullmatch(text.strip())
    try:
        return date(*map(int, match.group("year", "month", "day"))) if match else None
    except ValueError:
        return None


NUMERIC_TYPES = {"id": pa.uint64(), "integer": pa.int64(), "number": pa.float64()}
ARROW_TYPES = NUMERIC_TYPES | {"date": pa.date32(), "text": pa.string(), "icd10": pa.string()}
BYTE_PARSERS: dict[str, Callable[[bytes], Any]] = {
    "date": parse_date,
    "text": lambda text: text.decode("latin-1").strip() or None,
    "icd10": lambda text: normalize_icd10(text.decode("latin-1")),
}


def build_schema(table: str) -> pa.Schema:
    """Return the Arrow schema of the parsed Aurum `table`."""
    return pa.schema((name, ARROW_TYPES[column.type]) for name, column in COLUMNS[table].items())


def read_table(table: str, files: list[SourceFile], counts: RowCounts) -> pa.Table:
    """Read all `files` of a small table into memory."""
    blocks = [block for file in files for block in read_blocks(table, file, counts)]
    return pa.concat_tables([build_schema(table).empty_table(), *blocks])


def read_blocks(
    table: str, file: SourceFile, counts: RowCounts, block_bytes: int = BLOCK_BYTES
) -> Generator[pa.Table]:
    """Yield the required columns of `file` as typed tables, reading about `block_bytes` at a time.

    Each block is extended to the end of its last line. Unparseable values are counted in `counts`.
    """
    with file.open() as stream:
        parser = _BlockParser(table, file, read_header(file, stream), counts)
        while text := stream.read(block_bytes):
            line_remainder = stream.readline(MAX_LINE_BYTES + 1)
            if len(line_remainder) > MAX_LINE_BYTES:
                raise _create_line_length_error(file, parser.first_line_number + text.count(b"\n"))
            yield parser.parse_block(text + line_remainder)


def read_header(file: SourceFile, stream: IO[bytes]) -> list[str]:
    """Read the tab-separated header line, and return its normalised lower-case column names."""
    line = stream.readline(MAX_LINE_BYTES + 1)
    if len(line) > MAX_LINE_BYTES:
        raise _create_line_length_error(file, 1)
    # A null byte, an inner carriage return or a quote indicates another encoding or file format.
    if b"\t" not in line or re.search(rb'[\0\r"]', line.rstrip()):
        raise InputError(
            f"{file}, line 1: expected a header of tab-separated, unquoted text, as CPRD writes it"
        )
    return [
        re.sub(r"\W", "", name, flags=re.A) for name in line.decode("latin-1").lower().split("\t")
    ]


def _create_line_length_error(file: SourceFile, line_number: int) -> InputError:
    return InputError(
        f"{file}, line {line_number}: a line must be at most {MAX_LINE_BYTES:,} bytes long"
    )


@dataclass
class _BlockParser:
    """Parse consecutive blocks of one Aurum file, tracking line numbers and invalid values."""

    table: str
    file: SourceFile
    header: list[str]
    counts: RowCounts
    first_line_number: int = 2  # of the current block
    non_null_counts: Counter[str] = field(default_factory=Counter)
    invalid_counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        """Locate the table's columns in `header`. Raise InputError if a required one is missing."""
        # These columns exist only in CPRD GOLD, a different database.
        if {"medcode", "eventdate", "prodcode", "frd"} & set(self.header):
            raise InputError(f"{self.file} is from CPRD GOLD; only CPRD Aurum can be read")
        self.columns = COLUMNS[self.table]
        self.column_indices: dict[str, int] = {}
        missing_columns = []
        for name, column in self.columns.items():
            aliases = column.headers.split()
            matched_header = next((header for header in aliases if header in self.header), None)
            if matched_header is None:
                if not column.is_optional:
                    missing_columns.append(" or ".join(aliases))
            elif self.header.count(matched_header) > 1:
                raise InputError(f"{self.file}, line 1: the column {matched_header} is repeated")
            else:
                self.column_indices[name] = self.header.index(matched_header)
        # Each deprivation column is optional, but at least one is required.
        if self.table == "deprivation" and list(self.column_indices) == ["patid"]:
            missing_columns.append(
                "e2019_imd_20, _10 or _5 (a Townsend score cannot be used instead)"
            )
        if missing_columns:
            raise InputError(
                f"{self.file}, line 1: there is no column {', '.join(missing_columns)}"
            )

    def parse_block(self, text: bytes) -> pa.Table:
        """Parse complete tab-separated lines into a typed table, and advance the line number."""
        try:
            raw_table = self._parse_tsv(text)
        except pa.ArrowInvalid:
            raise self._locate_parse_error(text) from None
        schema = build_schema(self.table)
        arrays = [
            self._convert_column(name, raw_table[str(self.column_indices[name])], text)
            if name in self.column_indices
            else pa.nulls(len(raw_table), schema.field(name).type)
            for name in self.columns
        ]
        self.first_line_number += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        return pa.table(arrays, schema=schema)

    def _parse_tsv(self, text: bytes) -> pa.Table:
        """Parse the required columns of tab-separated `text`, naming each by its position.

        Numeric columns are converted, and the others are left as bytes.
        """
        types = {
            str(index): NUMERIC_TYPES.get(self.columns[name].type, pa.binary())
            for name, index in self.column_indices.items()
        }
        return csv.read_csv(
            pa.BufferReader(copy_to_arrow_buffer(text)),
            csv.ReadOptions(column_names=[str(index) for index in range(len(self.header))]),
            csv.ParseOptions(delimiter="\t", quote_char=False),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=NULL_STRINGS,
                strings_can_be_null=True,
            ),
        )

    def _convert_column(self, name: str, raw_values: pa.ChunkedArray, text: bytes) -> Any:
        """Convert a byte column to its declared type, counting invalid values and nulling them.

        Raise InputError if too many dates or hospital diagnosis codes are invalid. `text` is the
        raw block, which is used to find the line number for an error.
        """
        column_type = self.columns[name].type
        if column_type in NUMERIC_TYPES:
            return raw_values
        # Parse only the distinct values, which are few.
        encoded = raw_values.combine_chunks().dictionary_encode()
        distinct_values = map(BYTE_PARSERS[column_type], encoded.dictionary.to_pylist())
        values = pa.array(distinct_values, ARROW_TYPES[column_type]).take(encoded.indices)
        self.non_null_counts[name] += len(raw_values) - raw_values.null_count
        if column_type != "text" and (invalid_count := values.null_count - raw_values.null_count):
            header = self.header[self.column_indices[name]]
            expected = "a date" if column_type == "date" else "an ICD-10 code"
            self.counts[self.table, f"{header} is not {expected}: read as empty"] += invalid_count
            self.invalid_counts[name] += invalid_count
            if column_type == "date":
                self._check_invalid_dates(
                    name, raw_values.filter(values.is_null()).drop_null(), text
                )
            elif self.table == "hospital" and self.invalid_counts[name] > max(
                MAX_TOLERATED_INVALID_COUNT, self.non_null_counts[name] / 2
            ):
                raise InputError(
                    f"{self.file}: most values in the column {header} are not ICD-10 codes"
                )
        return values

    def _check_invalid_dates(self, name: str, invalid_values: pa.ChunkedArray, text: bytes) -> None:
        """Raise InputError if any date is month-first, or too many dates are invalid.

        `invalid_values` are the unparsed dates of the column `name` in the current block, `text`.
        The counts cover all the blocks of the file so far.
        """
        invalid_count = self.invalid_counts[name]
        non_null_count = self.non_null_counts[name]
        month_first = invalid_values.filter(pc.match_substring_regex(invalid_values, MONTH_FIRST))
        if (
            len(month_first)
            or invalid_count > non_null_count / 2
            or invalid_count > max(MAX_TOLERATED_INVALID_COUNT, non_null_count / 100)
        ):
            example = (month_first if len(month_first) else invalid_values)[0].as_py()
            column_index = self.column_indices[name]
            line_number = next(
                n for n, fields in self._iter_rows(text) if fields[column_index] == example
            )
            raise InputError(
                f"{self.file}, line {line_number}: the column {self.header[column_index]} has "
                f"dates that are {'month first' if len(month_first) else 'unreadable'}; dates "
                "must be dd/mm/yyyy, yyyy/mm/dd or yyyy-mm-dd"
            )

    def _iter_rows(self, text: bytes) -> Iterator[tuple[int, list[bytes]]]:
        """Yield the line number and fields of each non-empty line."""
        for line_number, line in enumerate(text.splitlines(), start=self.first_line_number):
            if line:
                yield line_number, line.split(b"\t")

    def _locate_parse_error(self, text: bytes) -> InputError:
        """Find the malformed line by bisection, and return an error that describes it.

        Arrow's error message is not used, because it would quote the patient's row.
        """
        lines = text.splitlines(keepends=True)
        low = 0
        high = len(lines)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self._parse_tsv(b"".join(lines[low:middle]))
                low = middle
            except pa.ArrowInvalid:
                high = middle
        if len(lines[low]) > MAX_LINE_BYTES:
            return _create_line_length_error(self.file, self.first_line_number + low)
        fields = lines[low].rstrip(b"\r\n").split(b"\t")
        location = f"{self.file}, line {self.first_line_number + low}"
        if len(fields) != len(self.header):
            return InputError(
                f"{location}: {len(fields)} fields, where the header has {len(self.header)}; "
                "the file may be truncated or corrupt"
            )
        for name, index in self.column_indices.items():
            column_type = self.columns[name].type
            value = fields[index].decode("latin-1").strip()
            try:
                if column_type in NUMERIC_TYPES and value not in NULL_STRINGS:
                    pa.scalar(value).cast(NUMERIC_TYPES[column_type])
            except pa.ArrowInvalid:
                expected = (
                    "a number" if column_type == "number" else "a whole number in plain digits"
                )
                return InputError(f"{location}: the column {self.header[index]} is not {expected}")
        return InputError(f"{location}: a numeric field cannot be parsed as a number")
