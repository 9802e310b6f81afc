"""Write simulated CPRD files as tab-separated text: plain, zipped, or in nested zip archives."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chariot.study.synthetic import DeliveryFormat
from chariot.synthetic.days import NEVER, ORIGIN, date_to_caltime
from chariot.synthetic.keyed_random import Array

DAY_FIRST = "%d/%m/%Y"
YEAR_FIRST = "%Y/%m/%d"
ISO = "%Y-%m-%d"
MONTH_FIRST = "%m/%d/%Y"

MIN_CALTIME = date_to_caltime("1860-01-01")
MAX_CALTIME = date_to_caltime("2060-01-01")  # written as the last day of 9999

MIXED_PACKAGING = {"Patient": "nested_zip", "DrugIssue": "zip"}  # the rest are text
JOB_NUMBER = 435910  # CPRD's extraction tool prefixes inner zip names with a job number


@dataclass(frozen=True)
class DateColumn:
    """Dates in days since 2005-01-01. Values near the sentinel ±`NEVER` are written as missing."""

    caltime: Array


# A str is a constant column. NaN and masked values are written as missing.
Columns = Mapping[str, Array | DateColumn | str]


@dataclass(frozen=True)
class TextDialect:
    """Format options of a tab-separated file."""

    date_format: str = DAY_FIRST
    line_end: str = "\r\n"
    missing_text: str = ""  # for numeric and date columns
    uppercase_with_bom: bool = False  # a byte-order mark, and the header in capitals

    def format_header(self, columns: Columns) -> bytes:
        """Return the line of tab-separated column names, encoded as UTF-8."""
        names = "\t".join(columns) + self.line_end
        return names.upper().encode("utf-8-sig") if self.uppercase_with_bom else names.encode()

    def format_rows(self, columns: Columns) -> bytes:
        """Return the rows of `columns` as tab-separated lines, without a header."""
        *fields, last_field = (self._format_column(column) for column in columns.values())
        # The last argument of each join is the separator, so the first join appends the line end.
        terminated_field = pc.binary_join_element_wise(last_field, "", self.line_end)
        lines = pc.binary_join_element_wise(*fields, terminated_field, "\t")
        # Buffer 2 of an Arrow string array is all of its strings, concatenated.
        return lines.buffers()[2].to_pybytes() if len(lines) else b""

    def format_file(self, columns: Columns) -> bytes:
        return self.format_header(columns) + self.format_rows(columns)

    def _format_column(self, column: Array | DateColumn | str) -> pa.Array | str:
        """Convert a column to strings, with `missing_text` for missing values."""
        if isinstance(column, str):
            return column
        if isinstance(column, DateColumn):
            days = column.caltime  # since 2005-01-01
            # A missing date is the huge value ±`NEVER`, possibly shifted by date arithmetic.
            is_missing = abs(days) > NEVER // 2
            day_index = days.clip(MIN_CALTIME, MAX_CALTIME) - MIN_CALTIME
            text = _build_date_strings(self.date_format).take(pa.array(day_index, mask=is_missing))
        else:
            text = pa.array(column, from_pandas=True).cast(pa.string())
        return text.fill_null(self.missing_text)


@cache
def _build_date_strings(date_format: str) -> pa.Array:
    """Return every date from `MIN_CALTIME` to `MAX_CALTIME` (days since `ORIGIN`) as a string.

    The last is replaced by 9999-12-31, which real data use as a placeholder.
    """
    days = ORIGIN + np.arange(MIN_CALTIME, MAX_CALTIME + 1)
    days[-1] = np.datetime64("9999-12-31")
    return pc.strftime(pa.array(days), date_format)


def order_columns(names: str, columns: Columns) -> Columns:
    """Order `columns` by the space-separated `names`, adding absent ones as empty columns."""
    return {name: columns.get(name, "") for name in names.split()}


def format_part_name(
    delivery: DeliveryFormat, set_number: int | None, table: str, part: int
) -> str:
    """Return the CPRD-style name of file number `part` of `table`, in patient batch `set_number`.

    `delivery` has the file format settings. Its deliberate anomaly `traps.misleading_names` puts
    other tables' names in the prefix. CPRD's 2021 format uses lower-case names.
    """
    prefix = "patient_observation_study" if delivery.traps.misleading_names else "synthetic"
    set_suffix = f"_set{set_number}" if set_number else ""
    name = f"{prefix}{set_suffix}_Extract_{table}_{part:03}.txt"
    return name.lower() if delivery.layout == 2021 else name


def write_part(
    delivery: DeliveryFormat, directory: Path, set_number: int, table: str, part: int, text: bytes
) -> None:
    """Write `text` as file number `part` of `table`: plain, zipped, or zipped twice.

    `set_number` identifies the batch of patients, and `delivery` has the file format settings.
    `delivery.traps` enables deliberate data anomalies that test the extraction:

    - the first Observation file of the first batch is omitted or corrupted;
    - the first file of each table is duplicated.
    """
    traps = delivery.traps
    packaging = str(delivery.packaging)
    if packaging == "mixed":
        packaging = MIXED_PACKAGING.get(table, "text")
    name = format_part_name(delivery, set_number, table, part)
    is_fault_target = (set_number, table, part) == (1, "Observation", 1)
    if is_fault_target and traps.missing_part:
        return
    if is_fault_target and traps.gold_files:
        # Use the column names of CPRD GOLD, a different database.
        text = text.replace(b"obsdate", b"eventdate", 1).replace(b"medcodeid", b"medcode", 1)
    if is_fault_target and traps.cut_part:
        # Truncate the file in the middle of a row, at a tab at least 20 bytes from the end.
        text = text[: text.rindex(b"\t", 0, len(text) - 20)]
    if is_fault_target and traps.damaged_archive:
        archive = _zip_bytes(name, text)
        (directory / f"{name}.zip").write_bytes(archive[: len(archive) // 2])
        return
    is_duplicated = traps.duplicate_files and part == 1  # written both plain and zipped
    if packaging == "text" or is_duplicated:
        (directory / name).write_bytes(text)
    if packaging == "nested_zip":
        with zipfile.ZipFile(directory / f"download_{set_number}.zip", "a") as outer_archive:
            outer_archive.writestr(
                zipfile.ZipInfo(f"{JOB_NUMBER}.{name}.zip"), _zip_bytes(name, text)
            )
    elif packaging == "zip" or is_duplicated:
        (directory / f"{name}.zip").write_bytes(_zip_bytes(name, text))


def _zip_bytes(name: str, content: bytes) -> bytes:
    """Return a zip archive of one file, with a fixed timestamp for reproducibility."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
