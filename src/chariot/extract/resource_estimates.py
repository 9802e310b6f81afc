"""Estimates of the disk space and memory that an extraction needs."""

import shutil
from pathlib import Path

from chariot.extract.scans import MAX_SCAN_MEMORY_BYTES
from chariot.study.extraction import ExtractionConfig

SCAN_BYTES_PER_ROW = 20
COHORT_BYTES_PER_CELL = 1


def describe_resource_usage(
    config: ExtractionConfig, person_count: int, row_count: int
) -> list[str]:
    """Return two sentences that give the estimated disk usage and the memory limits."""
    # The output has one cell per patient, time point (baseline or visit) and variable.
    cell_count = person_count * (1 + len(config.visit_days)) * len(config.all_variables)
    output_bytes = cell_count * COHORT_BYTES_PER_CELL
    # The extraction first copies ("scans") the `row_count` raw rows to Parquet files.
    copy_bytes = row_count * SCAN_BYTES_PER_ROW
    required_bytes = copy_bytes + output_bytes
    free_bytes = shutil.disk_usage(Path.cwd()).free
    return [
        f"The extraction needs about {_format_bytes(required_bytes)} of disk, and "
        f"{_format_bytes(free_bytes)} is free here"
        + (": that is too little." if required_bytes > free_bytes else "."),
        f"It uses at most {_format_bytes(config.memory_limit)} of memory "
        "(extraction.memory_limit), and "
        f"{_format_bytes(min(config.memory_limit, MAX_SCAN_MEMORY_BYTES))} for each job that "
        "reads files.",
    ]


def format_approximate_count(count: int) -> str:
    """Format `count` to two significant figures, with thousands separators."""
    return f"{round(count, 2 - len(str(count))):,}"


def _format_bytes(byte_count: float) -> str:
    """Format a size in GB, or below 1 GB in whole MB (at least 1)."""
    return (
        f"{byte_count / 1e9:,.1f} GB"
        if byte_count >= 1e9
        else f"{max(1, round(byte_count / 1e6))} MB"
    )
