"""Parse the cells of an OMOP export into typed Arrow arrays, and classify free-text answers."""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from chariot.cohort.inputs.values import read_numbers

FREE_TEXT_TYPES = {"checksum": pa.int64(), "answer": pa.string()}
ARROW_TYPES = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "date": pa.date32(),
    "text": pa.string(),
    **FREE_TEXT_TYPES,
}
TYPE_DESCRIPTIONS = {
    "integer": "a 64-bit whole number in plain digits",
    "number": "a number",
    "date": "a date with an unambiguous day and month; write it as yyyy-mm-dd",
}
NULL_STRINGS = pa.array(["", "na", "nan", "null", "none", "\\n", "."])
YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)|(\d\d)(\d\d))(?:[ T].*)?")
YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})(?: .*)?")
MONTH_NAME_FORMATS = ("%d-%b-%Y", "%d%b%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
MAX_EXACT_FLOAT_INTEGER = 2**53

UNRECOGNISED = "unrecognised"
_SMOKER = r"( (cigarette |tobacco )?(smoker|smoking|smoked|user?))?"
# Each pattern must match the whole answer: "no complications" does not negate the observation.
ANSWER_PATTERNS = {
    "negated": r"no?|f|false|none|nil|neg(ative)?|-ve|(known )?absent|denie[sd]|ruled out|refuted"
    r"|excluded|not (present|detected|found|diagnosed)"
    r"|no (known |past )?(history|evidence)( of .+)?",
    "zero": r"0+([.,]0+)?",
    "unknown": r"\?|u|unk|unknown( if ever smoked)?|n/a|missing|unsure|uncertain|maybe|no answer"
    r"|(do not|don'?t) know|(patient )?(refused|declined)( to answer)?|prefer not to (say|answer)"
    r"|not (known|sure|asked|answered|assessed|stated|recorded|done|available|applicable)"
    r"|no information|suspected|possible|probable|unconfirmed",
    "affirmed": r"y(es)?|t|true|1([.,]0+)?|pos(itive)?|\+ve|(known )?present|confirmed",
    "never": rf"never{_SMOKER}( tobacco)?|(current |lifelong )?(non ?|not a )smoker",
    "former": rf"(ex|former(ly)?|past|previous(ly)?|prior|quit|stopped|gave up){_SMOKER}|exsmoker",
    "current": rf"current(ly)?( (every|some) day)?{_SMOKER}|(daily |occasional )?smoker|smokes",
}
# The answers that state a smoking status, in the order of a smoking variable's codelists.
SMOKING_STATUSES = ("never", "former", "current")


@dataclass
class CellFormat:
    """The number, date and null conventions of one file, updated as it is read."""

    decimal_marks: str = "."
    is_day_first: bool | None = None  # for year-last dates; None until an unambiguous date is seen
    # Whether the text "None" means null, as in files written by Python. Otherwise it is an answer.
    uses_none_as_null: bool = False

    def infer_date_order(self, dates: list[str | None]) -> None:
        """Decide whether dates such as 03/04/2020 are day-first, unless that is already known.

        `is_day_first` is set from the first of `dates` in which either leading number is above 12,
        because that number cannot be a month.
        """
        if self.is_day_first is not None:
            return
        for text in dates:
            match = YEAR_LAST.fullmatch(text or "")
            if match and max(int(match[1]), int(match[2])) > 12:
                self.is_day_first = int(match[1]) > 12
                return


def parse_cells(
    cells: pa.Array, field_type: str, cell_format: CellFormat
) -> tuple[pa.Array, pa.Array | None]:
    """Convert `cells` to `field_type`, and return (values, mask of unparseable cells).

    The mask is None if the conversion cannot have failed.
    """
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if field_type in FREE_TEXT_TYPES:
        return _encode_free_text(cells, field_type, cell_format), None
    if field_type == "text":
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        return pc.if_else(pc.equal(text, ""), None, text), None
    if field_type == "date" and pa.types.is_temporal(cells.type):
        return cells.cast(pa.date32(), safe=False), None
    if field_type == "number" and (
        pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
    ):
        # Cast via text, so that float32 5.7 does not become 5.6999998 and cross a threshold.
        lossless_cells = cells.cast(pa.string()) if cells.type == pa.float32() else cells
        values = lossless_cells.cast(pa.float64(), safe=False)
        return pc.if_else(pc.is_finite(values), values, None), None
    if field_type == "integer" and not pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # fast path
            is_text = pa.types.is_string(cells.type)
            nullable_cells = pc.if_else(pc.equal(cells, ""), None, cells) if is_text else cells
            return nullable_cells.cast(pa.int64()), None
    encoded = cells.dictionary_encode()  # parse only the distinct values, which are few
    values, invalid_mask = _parse_distinct_cells(encoded.dictionary, field_type, cell_format)
    return values.take(encoded.indices), invalid_mask.take(encoded.indices)


def _encode_free_text(cells: pa.Array, field_type: str, cell_format: CellFormat) -> pa.Array:
    """Replace free text, which may identify a patient, with a checksum or an answer's meaning.

    - If `field_type` is "checksum", return each text's CRC-32. The text "0" counts as null.
    - If it is "answer", the text is the result of a clinical observation. Return its class, such as
      "negated". The text "none" is an answer, unless this file uses it for null.

    The text is processed as bytes, because it may be in any encoding.
    """
    encoded = (cells if pa.types.is_binary(cells.type) else cells.cast(pa.string())).cast(
        pa.binary()
    )
    encoded = encoded.dictionary_encode()
    texts = [text.strip().lower() for text in encoded.dictionary.to_pylist()]
    null_strings = set(NULL_STRINGS.cast(pa.binary()).to_pylist())
    values: list[int | str | None]
    if field_type == "checksum":
        values = [
            None if text in null_strings or text == b"0" else zlib.crc32(text) for text in texts
        ]
    else:
        if not cell_format.uses_none_as_null:
            null_strings.remove(b"none")
        values = [
            None if text in null_strings else classify_answer(text.decode(errors="replace"))
            for text in texts
        ]
    return pa.array(values, ARROW_TYPES[field_type]).take(encoded.indices)


def _parse_distinct_cells(
    cells: pa.Array, field_type: str, cell_format: CellFormat
) -> tuple[pa.Array, pa.Array]:
    """Parse numbers, dates or integers, and return (values, mask of unparseable cells).

    `cell_format` is updated with what the cells reveal about the file's date order and null text.
    """
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    cell_format.uses_none_as_null |= pc.equal(pc.utf8_lower(text), "none").true_count > 0
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), NULL_STRINGS), None, text)
    if field_type == "number":
        values = pa.array(read_numbers(text, cell_format.decimal_marks)[0], from_pandas=True)
    elif field_type == "date":
        cell_format.infer_date_order(dates := text.to_pylist())
        values = pa.array(
            [cell and _parse_date(cell, cell_format.is_day_first) for cell in dates], pa.date32()
        )
    elif pa.types.is_floating(cells.type):
        # An integer stored as a float is accepted only if it is too small to have been rounded.
        # float32 represents integers exactly only up to 2**24.
        limit = MAX_EXACT_FLOAT_INTEGER if cells.type == pa.float64() else 2**24
        is_exact = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), float(limit)))
        values = pc.if_else(is_exact, cells, None).cast(pa.int64())
    else:
        values = pa.array([cell and _parse_integer(cell) for cell in text.to_pylist()], pa.int64())
    return values, pc.and_(text.is_valid(), values.is_null())


def _parse_integer(text: str) -> int | None:
    """Parse a 64-bit integer, such as an id. Return None if it is invalid or may be rounded.

    R writes 100000 as 1e+05, which is exact and accepted. A spreadsheet's 1.23457E+11 has lost
    digits and is rejected.
    """
    # Scientific notation, with an exponent of at most 14 so that a float represents it exactly.
    if match := re.fullmatch(r"-?\d\.?(\d*)([eE])\+?(0?\d|1[0-4])", text):
        decimal_digits, exponent_letter, exponent = match[1], match[2], int(match[3])
        # R writes a lower-case e, and only if the result is shorter than the integer in full.
        is_r_notation = exponent_letter == "e" and len(text) <= exponent
        is_exact = is_r_notation or len(decimal_digits) >= exponent
        return int(float(text)) if is_exact and float(text).is_integer() else None
    # A suffix such as ".0" shows that the number was a float, which is inexact if large.
    match = re.fullmatch(r"([+-]?\d{1,19})([.,]0+)?", text, re.ASCII)
    if not match or (match[2] and abs(int(match[1])) >= MAX_EXACT_FLOAT_INTEGER):
        return None
    return int(match[1]) if -(2**63) <= int(match[1]) < 2**63 else None


@lru_cache(maxsize=200_000)
def _parse_date(text: str, is_day_first: bool | None) -> date | None:
    """Parse a year-first, year-last or month-name date. Return None if invalid or ambiguous."""
    with suppress(ValueError):
        if match := YEAR_FIRST.fullmatch(text):
            return date(*(int(part) for part in match.groups() if part))
        if (match := YEAR_LAST.fullmatch(text)) and is_day_first is not None:
            day, month = match.group(1, 2) if is_day_first else match.group(2, 1)
            return date(int(match[3]), int(month), int(day))
    for date_format in MONTH_NAME_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).date()
    return None


def classify_answer(text: str) -> str:
    """Return the meaning of an answer, such as "negated" for "No" or "former" for "Ex-smoker".

    `ANSWER_PATTERNS` maps each meaning to a regex. The first regex to match the whole text decides
    the meaning. If none matches, return `UNRECOGNISED`.
    """
    # Replace runs of whitespace, and hyphens or underscores between words, with one space.
    normalized = re.sub(r"(?<=\w)[-_](?=\w)|\s+", " ", text.lower()).strip(" .!")
    meanings = (
        name for name, pattern in ANSWER_PATTERNS.items() if re.fullmatch(pattern, normalized)
    )
    return next(meanings, UNRECOGNISED)
