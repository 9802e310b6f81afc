"""Input, params and resource functions of the extraction rules."""

import math
from functools import cache

from chariot.extract.codelists.sources import find_codelist_sources
from chariot.extract.sources import fingerprint_database, discover_source_files
from chariot.study.step_configs import DerivationConfig, ScanConfig

GENERATED_PEOPLE_PER_JOB = 500_000
BYTES_PER_SHARD, MAX_SHARDS = 4e9, 100


def find_scan_run(run):
    """Return the first study configuration (run) that reads the same raw records as `run`.

    Scanning, the first pass over the raw files, depends only on the records and a few settings, so
    `run` reuses the scan output of the returned run.
    """
    generator_configs = [GeneratorConfig] if RUNS[run].data.is_generated else []
    return GRAPH.find_equivalent_run(run, ScanConfig, *generator_configs)


@cache
def discover_delivery(run):
    """Return the file listing of the user's records, or None if the records are generated."""
    study = RUNS[run]
    return study.data.records_location and discover_source_files(study, study.data.records_location)


@cache
def get_scan_batches(run):
    """Return the names of the raw data files ("parts") that each scan job reads, by job name.

    For synthetic records, whose files may not exist yet, each value is None.
    """
    if listing := discover_delivery(run):
        return listing.group_into_batches(RUNS[run].extraction.parts_per_job)
    count = math.ceil(RUNS[run].synthetic.people / GENERATED_PEOPLE_PER_JOB)
    return {str(index): None for index in range(count)}


def list_scan_directories(wildcards):
    """Return the output directories of the jobs that scan (check and sort) the raw data files."""
    run = find_scan_run(wildcards.run)
    return expand(f"{RUN}/scans/{{batch}}", run=run, batch=list(get_scan_batches(run)))


def list_shard_directories(wildcards):
    """Return the output directory of each shard, a subset of patients that one job extracts.

    `computing.extraction_jobs` sets the shard count. The default is one per `BYTES_PER_SHARD` of
    raw files, or one per scan job for synthetic records.
    """
    run = find_scan_run(wildcards.run)
    if listing := discover_delivery(run):
        files = listing.list_part_paths(
            {part for parts in get_scan_batches(run).values() for part in parts}
        )
        default_count = math.ceil(
            sum(Path(path).stat().st_size for path in files) / BYTES_PER_SHARD
        )
    else:
        default_count = len(get_scan_batches(run))
    count = RUNS[wildcards.run].computing.extraction_jobs or min(max(default_count, 1), MAX_SHARDS)
    return expand(f"{RUN}/shares/{{batch}}", run=wildcards.run, batch=range(count))


def list_scanned_files(wildcards):
    """Return the raw data files that one scan job reads, or the directory of synthetic records."""
    if not (listing := discover_delivery(wildcards.run)):
        return [get_delivery_location(wildcards.run)]
    return listing.list_part_paths(get_scanned_parts(wildcards))


def get_scanned_parts(wildcards):
    """Return the names of the raw data files that one scan job reads.

    For synthetic records, whose files may not exist yet, return the number of scan jobs instead.
    """
    parts_by_batch = get_scan_batches(wildcards.run)
    return parts_by_batch[wildcards.batch] or len(parts_by_batch)


def list_lookup_files(wildcards):
    """Return the paths of the practice files, dictionaries and codelists that define the cohort."""
    run = find_scan_run(wildcards.run)
    codelists = find_codelist_sources(RUNS[wildcards.run].extraction, is_synthetic=True).paths
    if not (listing := discover_delivery(run)):
        return [get_delivery_location(run), *codelists]
    return listing.lookup_files + codelists


def fingerprint_scanned_tables(wildcards):
    """Hash the PostgreSQL tables that a scan job reads, so that the job reruns if they change."""
    return fingerprint_batch(wildcards.run, wildcards.batch)


@cache
def fingerprint_batch(run, batch):
    """Hash the PostgreSQL tables of scan job `batch`; return None if the records are files."""
    return fingerprint_database(RUNS[run].data, get_scan_batches(run)[batch])


def fingerprint_lookup_tables(wildcards):
    """Hash the PostgreSQL lookup tables, so that the cohort is derived again if they change."""
    return fingerprint_lookups(find_scan_run(wildcards.run))


@cache
def fingerprint_lookups(run):
    """Hash the PostgreSQL lookup tables of `run`; return None if the records are files."""
    return fingerprint_database(RUNS[run].data)


def build_extraction_memory_getter(max_mb=math.inf):
    """Return a function that gives `extraction.memory_limit` in MB, capped at `max_mb`."""
    return lambda wildcards: int(min(RUNS[wildcards.run].extraction.memory_limit / 1e6, max_mb))
