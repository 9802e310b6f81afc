"""Read codelist files in their published layouts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from chariot.errors import InputError
from chariot.extract.codelists.selection_columns import reject_unhandled_selection_columns
from chariot.extract.icd10 import normalize_icd10
from chariot.io.formats import open_source
from chariot.io.source import TableSource
from chariot.names import normalize_header
from chariot.study.extraction import CodelistFile, CodeSystem

MAX_FILE_BYTES = 100 * 10**6
SPREADSHEET_DIGITS = 15
MAX_GOLD_CODE_DIGITS = 6

# The maximum proportion of blank rows in an auto-detected code column. A row with no Aurum id may
# have no equivalent in Aurum, whereas a row with no Read code usually has one.
MAX_BLANK_ID_PROPORTION = 0.2
MAX_BLANK_CODE_PROPORTION = 0.05

AURUM_ID_SYSTEMS = ("medcodeid", "prodcodeid")
# Birmingham codelists use these headers for every database, and name the database in a column.
BIRMINGHAM_HEADERS: dict[str, CodeSystem] = {
    "medicalcodeid": "medcodeid",
    "drugcodeid": "prodcodeid",
}
BIRMINGHAM_SYSTEMS = {("medicalcodeid", "icd10"): "icd10", ("medicalcodeid", "imrd"): "read"}

# Code column headers, in order of preference.
CODE_HEADERS: dict[str, CodeSystem | None] = {
    **dict.fromkeys(["medcodeid", "medcodea", "medcodeaurum", "aurummedcode"], "medcodeid"),
    **dict.fromkeys(["prodcodeid", "prodcodea", "prodcodeaurum"], "prodcodeid"),
    **BIRMINGHAM_HEADERS,
    **dict.fromkeys(["icd10", "icd10code", "icd", "icdcode"], "icd10"),
    "code": None,
    **dict.fromkeys(["snomedctconceptid", "snomedcode", "snomedid", "snomed", "dmdid"], "snomed"),
    **dict.fromkeys(["readcode", "cleansedreadcode", "read2", "readv2", "ctv3id"], "read"),
    "id": None,
}
GOLD_HEADERS = ("medcode", "prodcode", "medcodegold", "prodcodegold")
DISPLAY_HEADERS = ("medcodeA", "MEDICAL_CODE_ID", "DRUG_CODE_ID")  # for messages

# Columns that give the coding system of each row, for a generic header such as `code`.
SYSTEM_COLUMN_KEYS = ("database", "codingsystem", "type")
SYSTEM_BY_KEYWORD: dict[str, CodeSystem] = {
    "icd10": "icd10",
    "read": "read",
    "snomed": "snomed",
    "dm+d": "snomed",
    "medcodeid": "medcodeid",
    "prodcodeid": "prodcodeid",
}

CodelistRow = dict[str, str]


@dataclass(frozen=True)
class ParsedCodelist:
    """The distinct codes of a codelist file, with counts of the skipped rows."""

    line_by_code: dict[str, int]  # the first line number of each code, in file order
    system: CodeSystem | None  # None if unspecified or mixed
    column: str
    gold_row_count: int  # skipped CPRD GOLD rows
    blank_row_count: int

    @property
    def codes(self) -> list[str]:
        return list(self.line_by_code)

    @property
    def possibly_rounded_codes(self) -> list[str]:
        """Codes with only zeros after the 15th digit, which suggests spreadsheet rounding."""
        return [code for code in self.long_codes if not code[SPREADSHEET_DIGITS:].strip("0")]

    @property
    def long_codes(self) -> list[str]:
        """The numeric codes with more digits than a spreadsheet can store exactly."""
        return [code for code in self.codes if len(code) > SPREADSHEET_DIGITS and code.isdigit()]


def read_codelist(file: CodelistFile) -> ParsedCodelist:
    """Read the distinct codes of a codelist file as strings.

    Blank cells are skipped. So are rows for CPRD GOLD, whose codes are not valid in CPRD Aurum.
    Raise InputError if the code column is unusable.
    """
    source, headers_by_key = open_codelist(file)
    column_key = (
        normalize_header(file.column)
        if file.column
        else _detect_code_column(source, list(headers_by_key))
    )
    if column_key in GOLD_HEADERS:
        raise InputError(
            f"{file.path}: the column {headers_by_key[column_key]} contains CPRD GOLD codes, "
            "which are not valid in Aurum. Use an Aurum codelist, or set `column` to another of "
            f"{_format_column_names(source)}"
        )
    filtered_rows = read_filtered_rows(source, headers_by_key, column_key, file)
    line_by_code: dict[str, int] = {}
    systems = set()
    gold_row_count = 0
    row_count = 0
    blank_lines = []
    for line_number, row in filtered_rows:
        location = f"{file.path}, line {line_number}, column {headers_by_key[column_key]}"
        detected_system = _detect_code_system(column_key, row)
        if detected_system == "gold":
            gold_row_count += 1
            continue
        row_count += 1
        system = file.system or detected_system
        if system == "foreign":
            raise InputError(f"{location}: the code is for {row['database'][:40]}, not CPRD Aurum")
        if code := _normalize_code(row[column_key], system, location):
            line_by_code.setdefault(code, line_number)
            systems.add(system)
        else:
            blank_lines.append(line_number)
    reject_unhandled_selection_columns(
        [row for _, row in filtered_rows],
        list_other_keys(headers_by_key, column_key, file),
        str(file.path),
        "Filter its rows with `where`, or remove it",
    )
    if not line_by_code:
        filter_note = " that pass the filter" if file.where else ""
        reason = ": its rows are for CPRD GOLD" if gold_row_count else filter_note
        raise InputError(
            f"{file.path}: the column {headers_by_key[column_key]} has no codes{reason}"
        )
    common_system = systems.pop() if len(systems) == 1 else None
    line_by_code = _pad_read_codes(line_by_code) if common_system == "read" else line_by_code
    parsed = ParsedCodelist(
        line_by_code,
        common_system,  # type: ignore[arg-type]
        headers_by_key[column_key],
        gold_row_count,
        len(blank_lines),
    )
    _reject_gold_or_rounded_codes(file.path, parsed)
    max_blank_proportion = (
        MAX_BLANK_ID_PROPORTION if common_system in AURUM_ID_SYSTEMS else MAX_BLANK_CODE_PROPORTION
    )
    # Many blanks in an automatically detected column suggest that it is not the code column.
    if (
        not file.column
        and len(headers_by_key) > 1
        and len(blank_lines) > max(1, max_blank_proportion * row_count)
    ):
        raise InputError(
            f"{file.path}: the column {headers_by_key[column_key]} is blank in {len(blank_lines)} "
            f"of {row_count} rows, first on line {blank_lines[0]}. Set `column` to the code "
            f"column, even if it is this one; the file has {_format_column_names(source)}"
        )
    return parsed


def _reject_gold_or_rounded_codes(path: Path, parsed: ParsedCodelist) -> None:
    """Raise InputError if the codes look like CPRD GOLD codes or were rounded by a spreadsheet.

    - CPRD GOLD and CPRD Aurum are databases with incompatible numeric codes. Only Aurum is
      supported, and GOLD codes are recognised by being short.
    - A spreadsheet keeps 15 significant digits of a long code, and replaces the rest with zeros.
    """
    header = normalize_header(parsed.column)
    # A header that is specific to Aurum, such as medcodeid, rules out GOLD codes. The University of
    # Birmingham's headers do not, because its codelists use them for both databases.
    has_aurum_header = (
        CODE_HEADERS.get(header) == parsed.system and header not in BIRMINGHAM_HEADERS
    )
    if (
        parsed.system in AURUM_ID_SYSTEMS
        and not has_aurum_header
        and max(map(len, parsed.codes)) <= MAX_GOLD_CODE_DIGITS
    ):
        raise InputError(
            f"{path}: no code in the column {parsed.column} has over {MAX_GOLD_CODE_DIGITS} "
            "digits, so they are CPRD GOLD codes, which are not valid in Aurum. Use an Aurum "
            "codelist"
        )
    # A few long codes could end in zeros by chance, so require at least 5.
    if len(parsed.long_codes) >= 5 and parsed.possibly_rounded_codes == parsed.long_codes:
        raise InputError(
            f"{path}, line {parsed.line_by_code[parsed.long_codes[0]]}, column {parsed.column}: "
            f"{parsed.long_codes[0]} and every other long code have only zeros after the 15th "
            "digit, so a spreadsheet has rounded them. Download the list again"
        )


def open_codelist(
    file: CodelistFile, extra_headers: Iterable[str] = ()
) -> tuple[TableSource, dict[str, str]]:
    """Open a codelist file, and return it with a mapping from normalised to original headers.

    The reader is told which headers to expect: the known headers of code columns, the columns named
    in the file's settings (`column` and the row filter `where`), and `extra_headers`.
    """
    configured_columns = [name for name in (file.column, *file.where) if name]
    source = _open_table(
        file.path,
        [*CODE_HEADERS, *GOLD_HEADERS, *DISPLAY_HEADERS, *extra_headers, *configured_columns],
    )
    headers_by_key = {normalize_header(name): name for name in _list_column_names(source)}
    if missing_columns := [
        name for name in configured_columns if normalize_header(name) not in headers_by_key
    ]:
        raise InputError(
            f"{file.path} has no column {missing_columns[0]}; it has {_format_column_names(source)}"
        )
    return source, headers_by_key


def _open_table(path: Path, expected_headers: list[str]) -> TableSource:
    """Open a table file, which may be in Stata format. Raise InputError if it is too large."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: a codelist file must be at most {MAX_FILE_BYTES:,} bytes")
    # Drop expected headers that are duplicates after normalisation.
    expected_headers = list({normalize_header(name): name for name in expected_headers}.values())
    if path.suffix.lower() != ".dta":
        return open_source(path, expected_headers, str(path))
    try:
        return open_source(pd.read_stata(path).astype("string"), expected_headers, str(path))
    except Exception as error:  # read_stata raises many exception types for a corrupt file
        raise InputError(f"{path} cannot be read as a Stata file: {error}") from None


def _list_column_names(source: TableSource) -> list[str]:
    """Return the column names in the order in which they appear in the file."""
    return sorted(source.columns, key=source.columns.__getitem__)


def _format_column_names(source: TableSource) -> str:
    """Return the first 30 column names, truncated to 40 characters, for an error message."""
    return ", ".join(name[:40] for name in _list_column_names(source)[:30])


def _detect_code_column(source: TableSource, keys: list[str]) -> str:
    """Return which of the normalised headers `keys` is the column of codes.

    The earliest entry of `CODE_HEADERS` that is present is chosen.
    """
    code_key = next((header for header in CODE_HEADERS if header in keys), None)
    gold_key = next((key for key in keys if key in GOLD_HEADERS), None)
    # The CPRD GOLD database is unsupported. A list was built for it if the GOLD column is the only
    # code column, or comes before a column of Read codes. Return the GOLD column in that case, so
    # that the caller rejects the list.
    if gold_key and (
        not code_key
        or (CODE_HEADERS[code_key] == "read" and keys.index(gold_key) < keys.index(code_key))
    ):
        return gold_key
    if not code_key:
        raise InputError(
            f"{source.name}: no header names a code column, such as medcodeid, prodcodeid or "
            f"ICD10. Set `column` to the code column; the file has {_format_column_names(source)}"
        )
    return code_key


def list_other_keys(headers_by_key: dict[str, str], code_key: str, file: CodelistFile) -> list[str]:
    """Return the normalised headers (keys), except `code_key` and those used to filter rows."""
    return sorted(headers_by_key.keys() - {code_key, *map(normalize_header, file.where)})


def read_filtered_rows(
    source: TableSource, headers_by_key: dict[str, str], code_key: str, file: CodelistFile
) -> list[tuple[int, CodelistRow]]:
    """Return (line number, row) for each row that matches `file.where`, ignoring case.

    `file.where` gives the allowed values by column. A row is a dictionary of text by normalised
    header, and `headers_by_key` maps those headers to the file's own.
    """
    filters = {}
    for name, allowed in file.where.items():
        allowed_options = allowed if isinstance(allowed, tuple) else (allowed,)
        filters[normalize_header(name)] = {str(option).casefold() for option in allowed_options}
    rows = []
    # Check the text encoding only of the code column (`code_key`) and the filter columns. The other
    # columns are searched only for ASCII keywords, so their encoding does not matter.
    source.passthrough_columns = {
        headers_by_key[key] for key in list_other_keys(headers_by_key, code_key, file)
    }
    for line_numbers, cells in source.iter_batches(list(headers_by_key.values())):
        columns = [_decode_cells(cells[name]) for name in headers_by_key.values()]
        for line_number, *values in zip(line_numbers.tolist(), *columns, strict=True):
            row = dict(zip(headers_by_key, values, strict=True))
            if all(
                row[name].casefold() in allowed_values for name, allowed_values in filters.items()
            ):
                rows.append((line_number, row))
    return rows


def _decode_cells(cells: pa.Array) -> list[str]:
    """Decode cells as stripped UTF-8 strings, replacing invalid bytes. Nulls become empty."""
    raw = cells if pa.types.is_binary(cells.type) else cells.cast(pa.string()).cast(pa.binary())
    return [(cell or b"").decode(errors="replace").strip() for cell in raw.to_pylist()]


def _detect_code_system(column_key: str, row: CodelistRow) -> str | None:
    """Return the coding system of a codelist row, or None if it is unknown.

    It is inferred from the code column's header, `column_key`, and the row's `database` column. The
    result is "gold" for the CPRD GOLD database, and "foreign" for other unsupported databases.
    """
    system = CODE_HEADERS.get(column_key)
    database = normalize_header(row.get("database", ""))
    if not system:
        return _detect_system_from_keywords(row)
    if system not in AURUM_ID_SYSTEMS or "aurum" in database:
        return system
    if "gold" in database:
        return "gold"
    if column_key not in BIRMINGHAM_HEADERS or not database:
        return system
    # Codelists from the University of Birmingham use the same header for every database, so the
    # database determines the coding system.
    return BIRMINGHAM_SYSTEMS.get((column_key, database), "foreign")


def _detect_system_from_keywords(row: CodelistRow) -> str | None:
    """Infer a row's coding system from keywords in columns such as `coding_system` or `type`.

    Return "gold" for a row from the CPRD GOLD database, and None if no keyword is found.
    """
    system_text = normalize_header("".join(row.get(name, "") for name in SYSTEM_COLUMN_KEYS))
    if "gold" in system_text:
        return "gold"
    for keyword, system in SYSTEM_BY_KEYWORD.items():
        if keyword in system_text:
            return system
    # In CPRD Aurum, "medcode" and "prodcode" mean the systems medcodeid and prodcodeid.
    prefix_match = re.search("(med|prod)code", system_text)
    return f"{prefix_match[0]}id" if prefix_match and "aurum" in system_text else None


def _normalize_code(text: str, system: str | None, location: str) -> str | None:
    """Return the canonical form of a code, or None if blank. Raise InputError if malformed.

    `system` is the coding system: "read" (UK Read codes), "icd10", another system whose codes are
    numeric, or None if unknown. `location` prefixes error messages.
    """
    # Codelist authors add characters such as ' or a leading x, so that spreadsheets treat a code as
    # text and do not round it. Remove them.
    code = text.strip("#'=\" \t\xa0")
    if system not in ("read", "icd10"):
        code = re.sub(r"^x(?=\d|NA$)", "", code)
    if code.upper() in ("", "NA", "N/A", "#N/A", "NULL", "NAN", "-", "."):
        return None
    # Match scientific notation (1.2E+15), or 16 or more digits followed by ".0".
    if re.fullmatch(r"\d+([.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d\d|\d{16,}[.,]0+", code):
        raise InputError(
            f"{location}: {code[:40]} was rounded by a spreadsheet, often into scientific "
            "notation, and cannot be recovered. Download the list again, and import its codes as "
            "text"
        )
    if system == "icd10":
        # Match a range (I20-I25) or a second code in the same cell.
        multiple_codes_match = re.search(r"-\s*\w|.[A-Za-z]\d\d", code)
        # A valid code is a letter, two digits and an optional suffix, as in I21.9 or G46.3*.
        if multiple_codes_match or not re.fullmatch(r"[A-Za-z]\d\d[\w. *†+-]{0,5}", code):
            raise InputError(f"{location}: {code[:40]!r} is not a single ICD-10 code")
        return normalize_icd10(code)
    if system == "read":
        code = code.replace("…", "...")  # undo the autocorrection of Excel and Word
        is_visible_ascii = re.fullmatch(r"[!-~]+", code)
        # Also reject a spreadsheet's "Total" row, and a comma-separated list of codes.
        if not is_visible_ascii or code.casefold() == "total" or "," in code:
            raise InputError(f"{location}: {code[:40]!r} is not a single Read code")
    if system in ("read", None):
        return code
    # A numeric code may have been saved as a float, as in 253669010.0.
    if not (digits := re.fullmatch(r"(\d{1,19})([.,]0+)?", code, flags=re.A)):
        raise InputError(f"{location}: {code[:40]!r} is not a code of up to 19 digits")
    return str(int(digits[1]))


def _pad_read_codes(line_by_code: dict[str, int]) -> dict[str, int]:
    """Pad the Read codes (UK clinical codes) that are the keys of `line_by_code` to full length.

    A spreadsheet shortens the code "6624.00" to the number 6624. To undo that, each code is padded
    with periods to 5 characters, and then with zeros to `width`.
    """
    # A list uses either 5- or 7-character codes, and a 6-character code implies the latter. Longer
    # codes are vendor-specific, so they say nothing about the width.
    width = 7 if any(len(code) in (6, 7) for code in line_by_code) else 5
    return {code.ljust(5, ".").ljust(width, "0"): line for code, line in line_by_code.items()}
