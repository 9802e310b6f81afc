"""Run the extraction, from source records to cohort tables and summary tables."""

import logging
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from chariot.errors import InputError, raise_if_errors
from chariot.extract.codelists.resolver import MISSING_TERM, Codelist, list_code_entries
from chariot.extract.database import ROWS_READ, RowCounts
from chariot.extract.rejected_values import RejectedValueCounter
from chariot.extract.shards import (
    COHORT_TABLES,
    ExtractionCounts,
    concat_parquet_files,
    extract_shard,
)
from chariot.extract.sources import open_record_source
from chariot.extract.sources.base import RecordSource
from chariot.extract.value_counts import summarise_quality_issues
from chariot.files import write_atomically
from chariot.study import StudyConfig
from chariot.study.database_url import DataLocation
from chariot.study.extraction import ExtractionConfig

SUMMARY_TABLES = ("cohort_flow", "data_quality", "codelists")

logger = logging.getLogger("chariot")


def extract(study: StudyConfig, delivery: DataLocation, folder: Path, threads: int = 2) -> None:
    """Extract a cohort from CPRD Aurum or OMOP records, and write it as Parquet files.

    Parameters
    ----------
    study : StudyConfig
        The configuration, as returned by ``load_study``.
    delivery : pathlib.Path or pydantic.SecretStr
        The location of the raw records: the study's ``data.delivery`` (CPRD Aurum files) or
        ``data.omop``.
    folder : pathlib.Path
        The output directory. It receives the cohort tables (``patients``, ``changes`` and
        ``visits``) and the summaries (``cohort_flow``, ``data_quality`` and ``codelists``).
    threads : int, default 2
        The maximum number of worker threads.

    Raises
    ------
    InputError
        If the records or codelists are invalid, or no patient is eligible.
    """
    temporary_directory = folder / ".scans"
    source = open_record_source(study, delivery)
    try:
        # Copy the raw files to sorted Parquet files.
        parquet_directory = temporary_directory / "scan"
        source.scan_parts(source.parts, parquet_directory, threads)
        # Extract all patients as a single shard, and then write the final tables from it.
        shard_directory = temporary_directory / "share"
        extract_shard(source, [parquet_directory], shard_directory, threads)
        merge_shards(source, [shard_directory], folder)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def merge_shards(
    source: RecordSource, shard_directories: list[Path], output_directory: Path
) -> None:
    """Combine the shards (extractions of disjoint groups of patients) into the final tables.

    The patient-level tables are concatenated. The cohort flow, data quality and codelist summaries
    are built from the summed counts. Raise InputError if a measurement's values are unusable or no
    patient is eligible.
    """
    counts = ExtractionCounts.from_shards(shard_directories)
    rejected_values = RejectedValueCounter(source, counts.codelist_ids, counts.value_status_counts)
    raise_if_errors(rejected_values.list_errors())
    flow = _build_flow_table(counts.flow_counts)
    quality_counts = (
        counts.row_counts
        + summarise_quality_issues(counts.issue_counts)
        + summarise_quality_issues(rejected_values.count_quality_issues())
        + _count_unrecorded_variables(source.config, counts)
    )
    summaries = (
        flow,
        _build_quality_table(quality_counts, counts.codelists),
        _build_codelist_table(counts),
    )
    with ExitStack() as stack:
        paths = {
            name: stack.enter_context(write_atomically(output_directory / f"{name}.parquet"))
            for name in (*COHORT_TABLES, *SUMMARY_TABLES)
        }
        for name, summary in zip(SUMMARY_TABLES, summaries, strict=True):
            pq.write_table(summary, paths[name])
        for name in COHORT_TABLES:
            concat_parquet_files(
                [shard / f"{name}.parquet" for shard in shard_directories], paths[name]
            )


def _count_unrecorded_variables(config: ExtractionConfig, counts: ExtractionCounts) -> RowCounts:
    """Return a data quality entry for each variable whose codelists match no patient's records.

    The count in each entry is the cohort size.
    """
    cohort_size = min(counts.flow_counts.values())  # the patients left after the last criterion
    entries = RowCounts()
    for variable in config.all_variables:
        names = [name for group in variable.codelist_groups for name in group]
        if names and not any(map(counts.get_patient_count, names)):
            reason = "Nobody has a record of its codelists"
            entries[f"variable {variable.name}", reason] = cohort_size
    return entries


def _build_flow_table(flow_counts: Counter[tuple[int, str]]) -> pa.Table:
    """Return the cohort flow table: the patients remaining after each eligibility criterion.

    `flow_counts` is keyed by (step number, description). Raise InputError if no patient remains.
    """
    rows = [
        {"step": step, "description": description, "remaining": remaining}
        for (step, description), remaining in sorted(flow_counts.items())
    ]
    if empty_steps := [row["description"] for row in rows if not row["remaining"]]:
        raise InputError(
            f"No patient is left at the step: {empty_steps[0]}. Check the extraction settings "
            "that this step uses, and that the data contain the records it requires"
        )
    logger.info(
        "The cohort has %s of %s patients",
        f"{min(flow_counts.values()):,}",
        f"{max(flow_counts.values()):,}",
    )
    return pa.Table.from_pylist(rows)


def _build_quality_table(counts: RowCounts, codelists: dict[str, Codelist]) -> pa.Table:
    """Return the data quality table: non-zero row counts by source table and reason.

    The numbers of codelist codes that are absent from the code dictionary are added to `counts`.
    """
    for codelist in codelists.values():
        missing_count = list(codelist.terms.values()).count(MISSING_TERM)
        counts["codelists", "Code is not in the dictionary: kept"] += missing_count
        counts["codelists", "Read code or concept is not in the dictionary"] += (
            codelist.unmatched_count
        )
    # Unary plus drops zero counts. Within each table, the total of rows read is sorted first.
    keys = sorted(+counts, key=lambda key: (key[0], key[1] != ROWS_READ, key[1]))
    return pa.Table.from_pylist(
        [
            {"table": table, "reason": reason, "rows": counts[table, reason]}
            for table, reason in keys
        ]
    )


def _build_codelist_table(counts: ExtractionCounts) -> pa.Table:
    """Return the number of patients matched by each codelist and by each of its codes."""
    codelists = counts.codelists
    rows = [
        (name, "all", "Any code of the list", counts.get_patient_count(name)) for name in codelists
    ]
    rows += [
        (name, code, codelists[name].terms[code], counts.get_patient_count(name, entry_index))
        for entry_index, (name, code) in enumerate(list_code_entries(codelists))
    ]
    return pa.Table.from_pylist(
        [
            {
                "list": name,
                "source": codelists[name].source,
                "code": code,
                "term": term,
                "patients": patient_count,
            }
            for name, code, term, patient_count in sorted(rows, key=lambda row: row[0])
        ]
    )
