"""Release of results: disclosure-controlled tables, figures drawn from them, and a report."""


rule release:
    """Apply disclosure control to a target's summaries, draw its figures and write its report."""
    input:
        summaries=list_summaries,
        models=list_model_directories,
        digests=list_digest_files,
        prepared=list_prepared_cohorts,
    output:
        report="results/release/{target}/report.html",
        manifest="results/release/{target}/manifest.csv",
    log:
        "logs/release/{target}.log",
    params:
        target=get_target_name,
        of_run=get_release_run,
        settings=serialize_release_settings,
        missing_files=lambda wildcards: list_missing_files(get_target_name(wildcards)),
        code=hash_report_source,
    threads: 4
    resources:
        mem_mb=lambda wildcards, threads: 500 + 400 * threads,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/release.py"


use rule release as release_study with:
    output:
        report="results/release/report.html",
        manifest="results/release/manifest.csv",
        model="results/release/model.json",
    log:
        "logs/release/main.log",


rule digest_inputs:
    """Record a checksum of every input data file."""
    input:
        unpack(get_run_inputs),
    output:
        f"{RUN}/digests.json",
    log:
        "logs/digest_inputs/{run}.log",
    params:
        fingerprints=track_files(list_user_tables),
        code=hash_source("digest_inputs.py"),
    resources:
        mem_mb=400,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/digest_inputs.py"


rule figures:
    """Redraw every figure and report from the released tables alone. It needs no patient data."""
    log:
        "logs/figures.log",
    threads: 4
    resources:
        mem_mb=lambda wildcards, threads: 300 + 400 * threads,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/redraw.py"
