"""Preflight checks of the names, headers and first rows of raw CPRD Aurum files (a delivery)."""

import time
from collections import Counter, defaultdict
from contextlib import closing

from chariot.errors import InputError
from chariot.extract.archives import SourceFile
from chariot.extract.database import Database, RowCounts, build_in_clause
from chariot.extract.resource_estimates import describe_resource_usage, format_approximate_count
from chariot.extract.sources.aurum.delivery import AurumDelivery
from chariot.extract.sources.aurum.lookups import store_practices
from chariot.extract.sources.aurum.reader import read_blocks, read_header
from chariot.study.cohort import Predictor
from chariot.study.extraction import ExtractionConfig

SAMPLE_BYTES = 2**17
SAMPLING_TIMEOUT_SECONDS = 5  # after which only the first file of each table is sampled


def validate_delivery(
    config: ExtractionConfig, region: Predictor | None, delivery: AurumDelivery, database: Database
) -> tuple[list[str], list[str]]:
    """Check the first rows of the files of a CPRD delivery (the raw data extract).

    Return (errors, notes). The notes include estimates of the data's size and the resources needed.
    The table of practices is also loaded into `database`, to check their regions against
    the levels of the predictor `region`, if the study has it.
    A "drug issue" is CPRD's term for a prescription.
    """
    errors: list[str] = []
    notes: list[str] = []
    row_counts = _sample_delivery(delivery, errors, notes)
    try:
        store_practices(database, config, delivery, RowCounts())
        if region:
            notes += _list_region_warnings(region, database)
    except (InputError, OSError) as error:
        errors.append(str(error))
    size_note = (
        f"The delivery has about {format_approximate_count(row_counts['patient'])} patients, "
        f"{format_approximate_count(row_counts['observation'])} observations and "
        f"{format_approximate_count(row_counts['drugissue'])} drug issues, in "
        f"{len(delivery.parts)} files."
    )
    return errors, [
        *notes,
        size_note,
        *describe_resource_usage(config, row_counts["patient"], row_counts.total()),
    ]


def _list_region_warnings(predictor: Predictor, database: Database) -> list[str]:
    """Warn about practice regions that are not levels of the predictor `region`."""
    is_declared_level = build_in_clause("region", predictor.levels)
    query = f"SELECT DISTINCT region FROM practices WHERE NOT {is_declared_level} ORDER BY region"
    return [
        f"{region} has practices but is not a level of the predictor region. Add it to that "
        "predictor's levels, unless none of its patients is eligible (linkage covers England only)."
        for (region,) in database.execute(query).fetchall()
    ]


def _check_not_truncated(file: SourceFile) -> None:
    """Raise InputError if the file ends mid-row. Zip members have a checksum and are skipped."""
    if not file.members:
        with file.open() as stream:
            field_count = len(read_header(file, stream))
            stream.seek(max(stream.tell(), file.size - SAMPLE_BYTES))
            last_line = stream.read().rpartition(b"\n")[2]
        if last_line.strip() and last_line.count(b"\t") + 1 < field_count:
            raise InputError(f"{file}: its last line is truncated; copy the file again")


def _sample_delivery(delivery: AurumDelivery, errors: list[str], notes: list[str]) -> Counter[str]:
    """Parse the start of each raw data file, and return each table's estimated row count.

    Problems are appended to `errors` and `notes`. Files are stratified by table and by whether they
    are zipped. After a timeout, only the first file of each stratum is parsed. The row counts of
    the skipped files are extrapolated from their sizes.
    """
    deadline = time.monotonic() + SAMPLING_TIMEOUT_SECONDS
    # The counters are keyed by stratum.
    total_bytes: Counter[tuple[str, bool]] = Counter()
    sampled_bytes: Counter[tuple[str, bool]] = Counter()
    sampled_rows: Counter[tuple[str, bool]] = Counter()
    errors_by_cause = defaultdict(list)  # files with the same error are reported once
    skipped_count = 0
    for table, file in delivery.parts:
        stratum = (table, file.name.endswith(".zip"))
        total_bytes[stratum] += file.size
        if stratum in sampled_bytes and time.monotonic() > deadline:
            skipped_count += 1
            continue
        sampled_bytes[stratum] += file.size
        try:
            sampled_rows[stratum] += _sample_file(table, file, notes)
        except (InputError, OSError) as error:
            message_without_path = str(error).replace(str(file), "")
            errors_by_cause[table, message_without_path].append(str(error))
    for (table, _), messages in errors_by_cause.items():
        suffix = f" (and likewise {len(messages) - 1} more {table} files)" if messages[1:] else ""
        errors.append(messages[0] + suffix)
    if skipped_count:
        notes.append(f"{skipped_count} files were not sampled, to keep this check short.")
    # CPRD splits a large extract into "sets" of patients, which may have their own directories.
    # Files are duplicates if they have the same name, size and set directory.
    copy_counts = Counter(
        (file.name, file.size, delivery.set_directories.get(file)) for _, file in delivery.parts
    )
    if duplicate_count := sum(count > 1 for count in copy_counts.values()):
        notes.append(
            f"{duplicate_count} files appear to be duplicated, for example as a zip and its "
            "unpacked contents. Their rows count once, but reading both takes longer."
        )
    row_counts: Counter[str] = Counter()
    for stratum, size in sampled_bytes.items():
        table, _ = stratum
        if size > 0:
            row_counts[table] += sampled_rows[stratum] * total_bytes[stratum] // size
    return row_counts


def _sample_file(table: str, file: SourceFile, notes: list[str]) -> int:
    """Parse the first block of `file`, and return its estimated total row count."""
    with closing(read_blocks(table, file, RowCounts(), SAMPLE_BYTES)) as blocks:
        block = next(blocks, None)
    _check_not_truncated(file)
    if block is None:
        return 0
    # `of_20` is the Index of Multiple Deprivation (IMD) in 20 quantile groups. It is all null if
    # the file uses fewer groups.
    if table == "deprivation" and block["of_20"].null_count == len(block):
        notes.append(
            f"{file} has IMD in deciles or quintiles. Each is converted to its midpoint on the "
            "20-quantile scale."
        )
    # Scale the block's row count up to the whole file, unless the file fits in one block.
    return len(block) * max(file.read_text_size(), SAMPLE_BYTES) // SAMPLE_BYTES
