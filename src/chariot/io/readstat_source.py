"""Reading Stata, SPSS and SAS files.

These programs mark a number as a date or a duration by its display format. pyreadstat knows only
some of the formats, and reduces a duration to a time of day, so this module converts them.
"""

import mmap
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyreadstat

from chariot.errors import InputError
from chariot.io.column_attributes import (
    DATE_TYPE_MESSAGE,
    SECONDS_PER_DAY,
    ColumnAttributes,
    build_value_labels,
    convert_seconds,
)
from chariot.io.frame_source import ColumnSource, StoredColumn, convert_series
from chariot.io.source import ColumnMatcher, TableSource

WIDTH_PATTERN = r"\d*\.?\d*"
NEVER_MATCH_PATTERN = "(?!)"


READERS: dict[str, tuple[Callable[..., Any], str]] = {
    ".dta": (pyreadstat.read_dta, "stata"),
    ".sav": (pyreadstat.read_sav, "spss"),
    ".zsav": (pyreadstat.read_sav, "spss"),
    ".por": (pyreadstat.read_por, "spss"),
    ".sas7bdat": (pyreadstat.read_sas7bdat, "sas"),
    ".xpt": (pyreadstat.read_xport, "sas"),
}
# Stata 14 and later, and SAS transport files, store text as bytes that the program never checks.
UNCHECKED_TEXT_HEADER = rb"<stata_dta><header><release>1(1[89]|2)|HEADER RECORD"
XPORT_MEMBER_HEADER = b"HEADER RECORD*******MEMB"
SPSS_WEIGHT_BYTES = slice(76, 80)  # bytes of the header; 0 if the cases are unweighted


@dataclass(frozen=True)
class DisplayFormats:
    """One program's date origin and time formats. Each pattern matches a whole format name."""

    origin: date
    date_pattern: str
    seconds_per_date_unit: float
    timestamp_pattern: str
    seconds_per_timestamp_unit: float = 1
    duration_pattern: str = NEVER_MATCH_PATTERN  # in seconds
    period_pattern: str = NEVER_MATCH_PATTERN  # counts of weeks, months and so on since `origin`
    number_pattern: str = ".*"  # any other format is user-defined

    def convert_times(self, values: pd.Series, display_format: str) -> pa.Array | None:
        """Convert numeric `values` to durations, timestamps or dates, as `display_format` implies.

        Returns None if the Stata, SPSS or SAS `display_format` is not a date or time format.
        """
        origin_seconds = (self.origin - date(1970, 1, 1)).days * SECONDS_PER_DAY
        # Arrow counts dates and timestamps from 1970. Durations are already in seconds.
        for pattern, seconds_per_unit, offset_seconds, target_type in (
            (self.duration_pattern, 1, 0, pa.duration("us")),
            (
                self.timestamp_pattern,
                self.seconds_per_timestamp_unit,
                origin_seconds,
                pa.timestamp("us"),
            ),
            (self.date_pattern, self.seconds_per_date_unit, origin_seconds, pa.date32()),
        ):
            if re.fullmatch(pattern, display_format):
                return convert_seconds(
                    values.astype(float) * seconds_per_unit + offset_seconds, target_type
                )
        return None


DISPLAY_FORMATS = {
    "stata": DisplayFormats(
        origin=date(1960, 1, 1),
        date_pattern=r"%-?t?d.*",
        seconds_per_date_unit=SECONDS_PER_DAY,
        timestamp_pattern=r"%-?t[cC].*",
        seconds_per_timestamp_unit=0.001,
        period_pattern=r"%-?t[wmqhb].*",
    ),
    "spss": DisplayFormats(
        origin=date(1582, 10, 14),
        date_pattern=rf"([AEJS]?DATE|QYR|MOYR|WKYR){WIDTH_PATTERN}",
        seconds_per_date_unit=1,
        timestamp_pattern=rf"(DATETIME|YMDHMS){WIDTH_PATTERN}",
        duration_pattern=rf"[DM]?TIME{WIDTH_PATTERN}",
    ),
    "sas": DisplayFormats(
        origin=date(1960, 1, 1),
        date_pattern=(
            r"(?i)(DATE|DAY|DOWNAME|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|JUL(IAN|DAY)"
            r"|MON(NAME|TH|YY)|QTRR?|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]|YEAR|YYMON|NLDATE[A-Z]*"
            rf"|EURDFD[DE]|(IS|[BE])8601DA){WIDTH_PATTERN}"
        ),
        seconds_per_date_unit=SECONDS_PER_DAY,
        timestamp_pattern=(
            r"(?i)(DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|NLDATM[A-Z]*"
            rf"|(IS|[BE])8601D[NTXZ]){WIDTH_PATTERN}"
        ),
        duration_pattern=rf"(?i)(TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(IS|[BE])8601TM){WIDTH_PATTERN}",
        number_pattern=(
            r"(?i)(|[DEFZ]|BEST[DX]?|(COMMA|DOLLAR|EURO)X?|PERCENTN?|NUMX|NLNUMI?|NEGPAREN|PVALUE"
            rf"|FRACT){WIDTH_PATTERN}"
        ),
    ),
}


def open_readstat_file(path: Path, matcher: ColumnMatcher) -> TableSource:
    """Read a Stata, SPSS or SAS file with its value labels and display formats."""
    read_file, program = READERS[suffix := path.suffix.lower()]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        header = content[: SPSS_WEIGHT_BYTES.stop]  # up to the last header field that is needed
        # In a SAS transport file (.xpt), each data set starts with a member header.
        if suffix == ".xpt" and content.find(XPORT_MEMBER_HEADER) != content.rfind(
            XPORT_MEMBER_HEADER
        ):
            raise InputError(
                f"{path}: the file holds several data sets; export the table to a file of its own"
            )
    # Some formats do not validate their text. Read it as Latin-1, which accepts every byte, and
    # decode it as UTF-8 afterwards, so that one invalid byte does not make the file unreadable.
    has_unchecked_text = bool(re.match(UNCHECKED_TEXT_HEADER, header))
    options = {"encoding": "latin1"} if has_unchecked_text else {}
    try:
        frame, metadata = read_file(path, disable_datetime_conversion=True, **options)
    except pyreadstat.ReadstatError as error:
        if "encoding" not in str(error):
            raise
        raise InputError(
            f"{path}: some text is not in the encoding that the file declares; save it as UTF-8"
        ) from None
    decode = _decode_utf8 if has_unchecked_text else str
    columns = [
        _convert_column(values, metadata, DISPLAY_FORMATS[program], decode)
        for _, values in frame.items()
    ]
    source = ColumnSource(str(path), columns, matcher)
    # An SPSS file starts with "$FL", and these header bytes are non-zero if its rows are weighted.
    if header.startswith(b"$FL") and any(header[SPSS_WEIGHT_BYTES]):
        source.warnings.append("the file's WEIGHT BY is ignored, and each row counts once")
    return source


def _decode_utf8(latin1_text: str) -> str:
    """Reinterpret text that was decoded as Latin-1 as UTF-8, escaping invalid bytes."""
    return latin1_text.encode("latin-1").decode("utf-8", "backslashreplace")


def _convert_column(
    values: pd.Series, metadata: Any, formats: DisplayFormats, decode: Callable[[str], str]
) -> StoredColumn:
    """Convert a pyreadstat column to Arrow, with its labels and any date or duration format.

    `decode` corrects text that was read in the wrong encoding.
    """
    name = str(values.name)
    labels = metadata.variable_value_labels.get(name, {})
    attributes = ColumnAttributes(
        value_labels=build_value_labels(
            (decode(str(code)), decode(label)) for code, label in labels.items()
        ),
        is_nominal=metadata.variable_measure.get(name) in ("nominal", "ordinal"),
        variable_label=decode(metadata.column_names_to_labels.get(name) or ""),
    )
    if metadata.readstat_variable_types[name] == "string":
        text = values
        # A width of 0 marks Stata's long strings (strL). pyreadstat does not apply the requested
        # encoding to those, so they need no `decode`.
        if metadata.variable_storage_width[name]:
            text = values.map({value: decode(value) for value in values.dropna().unique()})
        return StoredColumn(
            decode(name), pa.array(text.astype(object), pa.string(), from_pandas=True), attributes
        )
    cells = convert_series(values)
    display_format = metadata.original_variable_types[name] or ""
    if (times := formats.convert_times(values, display_format)) is not None:
        cells = times
    # A period format counts weeks, months or similar since the origin, so is a kind of date.
    elif re.fullmatch(formats.period_pattern, display_format):
        attributes = replace(attributes, unsupported_type=DATE_TYPE_MESSAGE)
    # Any other non-numeric format is a user-defined SAS format, whose labels are in another file.
    elif not re.fullmatch(formats.number_pattern, display_format):
        attributes = replace(attributes, external_format=display_format, is_nominal=True)
    return StoredColumn(decode(name), cells, attributes)
