"""External validation. The saved model is not an input of any rule, so it is never refitted."""


include: "external_files.smk"


rule external:
    """Validate and recalibrate a saved model, into results/release/external/."""
    input:
        "results/release/external/report.html",


rule validate_externally:
    """Validate the model in one group of the external data."""
    input:
        unpack(get_step_inputs("validate_externally")),
    output:
        **get_step_outputs("validate_externally"),
    log:
        "logs/validate_externally/{run}/{group}.log",
    params:
        key=track_step("validate_externally"),
        model=fingerprint_model_files,
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 900),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule recalibrate_model:
    """Recalibrate the model in one group of the external data."""
    input:
        unpack(get_step_inputs("recalibrate_model")),
    output:
        **get_step_outputs("recalibrate_model"),
    log:
        "logs/recalibrate_model/{run}/{group}.log",
    params:
        key=track_step("recalibrate_model"),
        model=fingerprint_model_files,
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 900),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule save_recalibrated:
    """Combine the groups' recalibrated equations into model files."""
    input:
        unpack(get_step_inputs("save_recalibrated")),
    output:
        **get_step_outputs("save_recalibrated"),
    log:
        "logs/save_recalibrated/{run}.log",
    wildcard_constraints:
        run="external",
    params:
        key=track_step("save_recalibrated"),
        model=fingerprint_model_files,
    resources:
        mem_mb=700,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule read_earlier_run:
    """Read the comparison results from an earlier release, if there is one."""
    output:
        **get_step_outputs("read_earlier_run"),
    log:
        "logs/read_earlier_run/{run}.log",
    params:
        key=track_step("read_earlier_run"),
        tables=fingerprint_earlier_tables,
    resources:
        mem_mb=600,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
