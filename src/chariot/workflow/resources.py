"""The threads and memory that rules declare, so that Snakemake never overcommits a machine."""

import os
import resource
import sys
from pathlib import Path

MAX_THREADS = 8
MIN_PATIENTS_FOR_THREADS = 40_000  # smaller groups run on one thread


def get_usable_memory_mb() -> int:
    """Return 90% of the physical memory or of the cgroup limit, whichever is lower, in MB."""
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cgroup_path = Path("/sys/fs/cgroup/memory.max")
    # A container's memory limit is a number of bytes, or "max" if there is none.
    limit_text = cgroup_path.read_text().strip() if cgroup_path.exists() else ""
    limit_bytes = int(limit_text) if limit_text.isdigit() else physical_bytes
    return int(0.9 * min(physical_bytes, limit_bytes) / 1e6)


def get_peak_memory_mb() -> float:
    """Return this process's peak resident memory in MB."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # Linux reports KiB, macOS bytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def count_parquet_rows(path: str | Path) -> int:
    """Return the row count of a Parquet file, or 0 if it does not exist yet.

    Snakemake evaluates resources again just before it starts a job, when the file exists.
    """
    import pyarrow.parquet as pq

    return pq.read_metadata(path).num_rows if Path(path).exists() else 0
