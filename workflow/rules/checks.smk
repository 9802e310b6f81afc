"""Additional validation: at follow-up visits, of model assumptions, and by the bootstrap."""


rule validate_at_visits:
    """Validate one group's risk predictions and intervention effects at follow-up visits."""
    input:
        unpack(get_step_inputs("validate_at_visits")),
    output:
        **get_step_outputs("validate_at_visits"),
    log:
        "logs/validate_at_visits/{run}/{group}.log",
    params:
        key=track_step("validate_at_visits"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 500),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule validate_further:
    """Compute one group's additional metrics, and its deployed and IPC-weighted performance."""
    input:
        unpack(get_step_inputs("validate_further")),
    output:
        **get_step_outputs("validate_further"),
    log:
        "logs/validate_further/{run}/{group}.log",
    params:
        key=track_step("validate_further"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(1000, 450),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule check_assumptions:
    """Check one group's proportional hazards, treatment effects and competing-risk bias."""
    input:
        unpack(get_step_inputs("check_assumptions")),
    output:
        **get_step_outputs("check_assumptions"),
    log:
        "logs/check_assumptions/{run}/{group}.log",
    params:
        key=track_step("check_assumptions"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 600),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule refit_bootstraps:
    """Refit one group's model on one batch of bootstrap samples."""
    input:
        unpack(get_step_inputs("refit_bootstraps")),
    output:
        **get_step_outputs("refit_bootstraps"),
    log:
        "logs/refit_bootstraps/{run}/{group}/{batch}.log",
    params:
        key=track_step("refit_bootstraps"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 600),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule summarise_bootstraps:
    """Summarise one group's prediction instability and optimism."""
    input:
        unpack(get_step_inputs("summarise_bootstraps")),
    output:
        **get_step_outputs("summarise_bootstraps"),
    log:
        "logs/summarise_bootstraps/{run}/{group}.log",
    params:
        key=track_step("summarise_bootstraps"),
    resources:
        mem_mb=600,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
