"""Generation of synthetic data, as raw records or as cohort tables."""


rule generate_tables:
    """Simulate the cohort tables directly, with their true values."""
    output:
        patients="data/synthetic/{run}/tables/patients.parquet",
        changes="data/synthetic/{run}/tables/changes.parquet",
        visits="data/synthetic/{run}/tables/visits.parquet",
        truth="data/synthetic/{run}/tables/truth.parquet",
    log:
        "logs/generate_tables/{run}.log",
    params:
        settings=track_config(GeneratorConfig),
        code=hash_source("generate_tables.py"),
    threads: 4
    resources:
        mem_mb=lambda wildcards, threads: 500 + 250 * threads,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/generate_tables.py"


rule generate_delivery:
    """Simulate a CPRD Aurum delivery with its dictionaries and linked files, or an OMOP export."""
    output:
        delivery=directory("data/synthetic/{run}/delivery"),
    log:
        "logs/generate_delivery/{run}.log",
    params:
        settings=track_config(GeneratorConfig),
        code=hash_source("generate_delivery.py"),
    threads: 4
    resources:
        mem_mb=lambda wildcards, threads: 300 + 600 * threads,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/generate_delivery.py"
