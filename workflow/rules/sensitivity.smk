"""Sensitivity analyses. Each variation is a run, and reuses the stages that it does not change."""


rule sensitivity:
    """Compare variations of the study, in results/release/sensitivity/."""
    input:
        "results/release/sensitivity/report.html",


rule summarise_variation:
    """Compute the risks and performance of one group in one sensitivity analysis."""
    input:
        unpack(get_step_inputs("summarise_variation")),
    output:
        **get_step_outputs("summarise_variation"),
    log:
        "logs/summarise_variation/{run}/{group}.log",
    params:
        key=track_step("summarise_variation"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 600),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
