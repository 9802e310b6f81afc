"""Extraction of cohort tables from CPRD Aurum or OMOP records."""


include: "deliveries.smk"


rule scan_delivery:
    """Check one batch of raw data files, and save the columns in use, sorted by patient."""
    input:
        files=list_scanned_files,
    output:
        scan=directory(f"{RUN}/scans/{{batch}}"),
    log:
        "logs/scan_delivery/{run}_{batch}.log",
    wildcard_constraints:
        batch=r"\w+",
    params:
        delivery=lambda wildcards: str(get_delivery_location(wildcards.run)),
        parts=get_scanned_parts,
        fingerprints=track_files(list_scanned_files),
        database=fingerprint_scanned_tables,
        settings=track_config(ScanConfig),
        code=hash_source("scan_delivery.py"),
    threads: 2
    resources:
        mem_mb=build_extraction_memory_getter(max_mb=2000),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/scan_delivery.py"


rule derive_cohort:
    """Select one shard of the cohort, and derive its outcomes, predictors, visits and changes."""
    input:
        scans=list_scan_directories,
        lookups=list_lookup_files,
    output:
        shard=directory(f"{RUN}/shares/{{batch}}"),
    log:
        "logs/derive_cohort/{run}_{batch}.log",
    params:
        delivery=lambda wildcards: str(get_delivery_location(find_scan_run(wildcards.run))),
        shard_count=lambda wildcards: len(list_shard_directories(wildcards)),
        fingerprints=track_files(list_lookup_files),
        database=fingerprint_lookup_tables,
        settings=track_config(DerivationConfig),
        code=hash_source("derive_cohort.py"),
    threads: 8
    resources:
        mem_mb=build_extraction_memory_getter(),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/derive_cohort.py"


rule extract_cohort:
    """Merge the shards into the cohort tables, and summarise the extraction."""
    input:
        shards=list_shard_directories,
    output:
        patients=f"{RUN}/cohort/patients.parquet",
        changes=f"{RUN}/cohort/changes.parquet",
        visits=f"{RUN}/cohort/visits.parquet",
        cohort_flow=f"{RUN}/cohort/cohort_flow.parquet",
        data_quality=f"{RUN}/cohort/data_quality.parquet",
        codelists=f"{RUN}/cohort/codelists.parquet",
    log:
        "logs/extract_cohort/{run}.log",
    params:
        delivery=lambda wildcards: str(get_delivery_location(find_scan_run(wildcards.run))),
        code=hash_source("extract_cohort.py"),
    resources:
        mem_mb=1000,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/extract_cohort.py"
