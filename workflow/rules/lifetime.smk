"""Lifetime risk and event-free years gained under intervention, with competing mortality."""


rule lifetime:
    """Fit, validate and project the lifetime model, into results/release/lifetime/."""
    input:
        "results/release/lifetime/report.html",


rule develop_lifetime:
    """Fit and validate one group's cause-specific models of the outcome and competing death."""
    input:
        unpack(get_step_inputs("develop_lifetime")),
    output:
        **get_step_outputs("develop_lifetime"),
    log:
        "logs/develop_lifetime/{run}/{group}.log",
    params:
        key=track_step("develop_lifetime"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 900),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule save_lifetime_model:
    """Combine the groups' equations into one lifetime model file."""
    input:
        unpack(get_step_inputs("save_lifetime_model")),
    output:
        **get_step_outputs("save_lifetime_model"),
    log:
        "logs/save_lifetime_model/{run}.log",
    params:
        key=track_step("save_lifetime_model"),
    resources:
        mem_mb=1000,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
