"""Validation, grouping and description of the cohort tables."""


rule prepare_cohort:
    """Validate every row of the cohort tables, and split them by group."""
    input:
        unpack(get_cohort_tables),
    output:
        **get_step_outputs("prepare_cohort"),
    log:
        "logs/prepare_cohort/{run}.log",
    params:
        key=track_step("prepare_cohort"),
        fingerprints=track_files(list_user_tables),
    threads: 2
    resources:
        mem_mb=lambda wildcards, input: 800 + 12 * Path(input.patients).stat().st_size // 10**6,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule describe_cohort:
    """Tabulate one group's baseline characteristics, incidence and imputation diagnostics."""
    input:
        unpack(get_step_inputs("describe_cohort")),
    output:
        **get_step_outputs("describe_cohort"),
    log:
        "logs/describe_cohort/{run}/{group}.log",
    params:
        key=track_step("describe_cohort"),
    resources:
        mem_mb=build_memory_estimator(500, 300),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
