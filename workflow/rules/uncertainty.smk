"""A sequence of models fitted to one imputation, and their effect on individual risks."""


rule uncertainty:
    """Compare modelling choices, in results/release/uncertainty/."""
    input:
        "results/release/uncertainty/report.html",


rule compare_models:
    """Fit and compare the models in one group."""
    input:
        unpack(get_step_inputs("compare_models")),
    output:
        **get_step_outputs("compare_models"),
    log:
        "logs/compare_models/{run}/{group}.log",
    params:
        key=track_step("compare_models"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(900, 900),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
