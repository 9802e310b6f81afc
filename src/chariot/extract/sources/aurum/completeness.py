"""Detect missing raw CPRD files, from consecutive patients who have no records in a table."""

import math
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from chariot.extract.database import Database, build_parquet_scan, store_table, to_sql_literal
from chariot.extract.sources.aurum.delivery import AurumDelivery
from chariot.extract.sources.aurum.layouts import LINKED_TABLES, PART_NAME_PATTERN
from chariot.study.extraction import ExtractionConfig

FILE_PATIDS_FILE = "seen.parquet"  # in a scan directory: each file's patids, in file order

# A block is reported if it reaches both minimum sizes and its p-value is below the threshold.
MIN_BLOCK_PATIENTS = 30
MIN_BLOCK_PROPORTION = 0.001
P_VALUE_THRESHOLD = 1e-12
MAX_ORPHAN_PROPORTION = 0.01  # of patients with observations who are in no patient file

# The patient orderings by which a table may have been split into parts.
PATIENT_SORT_KEYS = (
    "file_position",
    "patid",
    "patid::VARCHAR",
    "(pracid, patid)",
    "(pracid, patid::VARCHAR)",
)

ADVICE = (
    "Compare the files with CPRD's log and, if none is missing, set extraction.known_complete: true"
)


@dataclass(frozen=True)
class SetCoverage:
    """Counts of the patients with no row in one table, within one of CPRD's sets of patients."""

    set_id: int
    patient_count: int
    no_record_count: int  # with no row in the table
    trailing_block_size: int  # patients sorted after the last patient who has a row


def list_completeness_errors(
    database: Database,
    config: ExtractionConfig,
    delivery: AurumDelivery,
    scan_directories: list[Path],
) -> list[str]:
    """Return an error for each set of patients whose raw data seem to lack a file.

    CPRD splits a large extract into sets of patients, and each table into numbered files. A missing
    last file leaves the final patients of a set with no rows in that table. Requires the
    `all_<table>` views.
    """
    set_names = _create_file_patids_view(database, delivery, scan_directories)
    _create_candidates_table(database, config)
    errors = _list_orphan_patient_errors(database, set_names)
    for table in (
        "observation",
        "drugissue",
        *(table for table in LINKED_TABLES if delivery.files[table]),
    ):
        coverages = _compute_set_coverage(database, table)
        errors += [
            f"{set_names[coverage.set_id]}: "
            f"{'the last' if coverage.trailing_block_size < coverage.patient_count else 'all'} "
            f"{coverage.trailing_block_size:,} of its patients have no {table.replace('_', ' ')} "
            f"row, though others do, so a file or its last part seems to be missing. {ADVICE}"
            for coverage in coverages
            if _has_missing_block(coverage, coverages)
        ]
    database.execute("DROP TABLE candidates")
    return errors


def _create_file_patids_view(
    database: Database, delivery: AurumDelivery, scan_directories: list[Path]
) -> list[str]:
    """Create the view `file_patids`, which lists the patient ids in each raw CPRD file.

    CPRD splits a large extract (`delivery`) into sets of patients, and each table of a set into
    numbered files (parts). Return the sets' names, indexed by `set_id`.

    `scan_directories` have the ids that an earlier pass over the raw files saved. In the view,
    `source` is the table name, and `file_position` sorts by part number and then row.
    """
    rows = []
    sets_by_key: dict[object, tuple[int, str]] = {}  # duplicates of a set share one id and name
    for table, file in delivery.parts:
        set_directory = delivery.set_directories.get(file)
        part_match = PART_NAME_PATTERN.match(file.name)
        # `series` is the start of the file name, which the files of one set share.
        series, part_number = (
            (part_match["series"], int(part_match["number"])) if part_match else (table, 1)
        )
        name = f"{set_directory.path if set_directory else delivery.directory}, {series}"
        set_key = (set_directory and set_directory.directory_keys, series)
        next_set_id = len(sets_by_key)
        set_id, _ = sets_by_key.setdefault(set_key, (next_set_id, name))
        rows.append(
            {
                "file": delivery.get_part_name(file),
                "source": table,
                "set_id": set_id,
                "part": part_number,
            }
        )
    store_table(database, "parts", pa.Table.from_pylist(rows))
    scan_sql = build_parquet_scan(directory / FILE_PATIDS_FILE for directory in scan_directories)
    database.execute(f"""CREATE VIEW file_patids AS
        SELECT source, set_id, patid, (part::HUGEINT << 64) + file_row_number AS file_position
        FROM {scan_sql} JOIN parts USING (file)""")
    return [name for _, name in sets_by_key.values()]


def _create_candidates_table(database: Database, config: ExtractionConfig) -> None:
    """Create the table `candidates` of patients who could be eligible for the cohort.

    Missing files are inferred from patients with no records, so these patients are left out:

    - ineligible patients, such as infants, who may truly have no records;
    - patients in more than one of CPRD's batches (`set_id`), whose records in one batch would hide
      a missing file in another.

    `acceptable` is CPRD's data quality flag, and `yob` is the year of birth.
    """
    study_end = config.study_end
    database.execute(f"""
        CREATE TABLE candidates AS
        SELECT set_id, patid, min(pracid) AS pracid, min(file_position) AS file_position
        FROM file_patids JOIN all_patient USING (patid)
        WHERE source = 'patient' AND acceptable = 1 AND yob <= {study_end.year - config.ages[0]}
            AND regstartdate + {config.registration_days} < DATE {to_sql_literal(study_end)}
            AND coalesce(regenddate, 'infinity') > DATE {to_sql_literal(config.study_start)}
        GROUP BY set_id, patid QUALIFY count(*) OVER (PARTITION BY patid) = 1""")


def _list_orphan_patient_errors(database: Database, set_names: list[str]) -> list[str]:
    """Return errors if many patients have observations but no row in the patient table.

    CPRD splits a large extract into sets of patients, and each set is checked separately.
    `set_names` are their display names, indexed by set id.
    """
    query = """
        SELECT set_id, count(*), count(*) FILTER (patid NOT IN (SELECT patid FROM all_patient))
        FROM (SELECT DISTINCT set_id, patid FROM file_patids WHERE source = 'observation')
        GROUP BY set_id ORDER BY set_id"""
    return [
        f"{set_names[set_id]}: {orphan_count:,} patients have observations but are in no patient "
        f"file, so a patient file or its last part seems to be missing. {ADVICE}"
        for set_id, patient_count, orphan_count in database.execute(query).fetchall()
        if orphan_count >= max(MIN_BLOCK_PATIENTS, MAX_ORPHAN_PROPORTION * patient_count)
    ]


def _compute_set_coverage(database: Database, table: str) -> list[SetCoverage]:
    """Count the potentially eligible patients with no row in `table`, in each CPRD set (batch).

    Also count the trailing block: the patients who sort after the last patient with a row. A large
    block suggests that the table's last file is missing. CPRD's sort order is unknown, so each of
    `PATIENT_SORT_KEYS` is tried, and the largest block is reported.
    """
    linkage_filter = """WHERE patid IN (SELECT patid FROM all_eligibility
        WHERE hospital_linked = 1 AND death_linked = 1 AND area_linked = 1)"""
    last_key_columns = (
        f"max({sort_key}) FILTER (has_record) AS last_{index}"
        for index, sort_key in enumerate(PATIENT_SORT_KEYS)
    )
    block_size_columns = (
        f"count(*) FILTER ({sort_key} > last_{index})"
        for index, sort_key in enumerate(PATIENT_SORT_KEYS)
    )
    # A linked table (hospital, death or deprivation data) may legitimately lack the newest
    # patients. Its trailing block is therefore ignored, unless no patient in the set has a row.
    block_size_sql = "0" if table in LINKED_TABLES else f"greatest({', '.join(block_size_columns)})"
    # Only patients eligible for linkage can have linked data. The table "eligibility" lists them.
    candidate_filter = linkage_filter if table in LINKED_TABLES and table != "eligibility" else ""
    query = f"""
        WITH flagged_candidates AS (
            SELECT *, patid IN (SELECT patid FROM file_patids WHERE source = '{table}')
                AS has_record
            FROM candidates {candidate_filter}
        ), last_sort_keys AS (
            SELECT set_id, {", ".join(last_key_columns)} FROM flagged_candidates GROUP BY set_id
        )
        SELECT set_id, count(*), count(*) FILTER (NOT has_record),
            if(bool_or(has_record), {block_size_sql}, count(*))
        FROM flagged_candidates JOIN last_sort_keys USING (set_id)
        GROUP BY set_id ORDER BY set_id"""
    return [SetCoverage(*row) for row in database.execute(query).fetchall()]


def _has_missing_block(coverage: SetCoverage, coverages: list[SetCoverage]) -> bool:
    """Test whether the last patients of a CPRD set (batch) lack rows because a file is missing.

    The last `coverage.trailing_block_size` patients have no row in a table. The p-value is the
    hypergeometric probability that a random sample of that many patients would all have no row.
    """
    if coverage.trailing_block_size < max(
        MIN_BLOCK_PATIENTS, MIN_BLOCK_PROPORTION * coverage.patient_count
    ):
        return False
    # Sample from this set, or from all the sets if no patient in this one has a row.
    reference_sets = (
        coverages if coverage.trailing_block_size == coverage.patient_count else [coverage]
    )
    patient_count = sum(reference.patient_count for reference in reference_sets)
    no_record_count = sum(reference.no_record_count for reference in reference_sets)
    log_probability = _compute_log_permutations(
        no_record_count, coverage.trailing_block_size
    ) - _compute_log_permutations(patient_count, coverage.trailing_block_size)
    return log_probability < math.log(P_VALUE_THRESHOLD)


def _compute_log_permutations(n: int, k: int) -> float:
    """Return log(n! / (n - k)!)."""
    return math.lgamma(n + 1) - math.lgamma(n - k + 1)
