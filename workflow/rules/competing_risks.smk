"""Penalised models with death as a competing event. The synthetic data are a trial."""


rule competing_risks:
    """Select, fit and validate risk equations, in results/release/competing_risks/."""
    input:
        "results/release/competing_risks/report.html",


rule develop_equation:
    """Select, fit and cross-validate one outcome's equation in one group."""
    input:
        unpack(get_step_inputs("develop_equation")),
    output:
        **get_step_outputs("develop_equation"),
    log:
        "logs/develop_equation/{run}/{group}_{batch}.log",
    params:
        key=track_step("develop_equation"),
    resources:
        mem_mb=build_memory_estimator(1600, 500),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule save_outcome_models:
    """Combine the groups' equations into one model file for each outcome."""
    input:
        unpack(get_step_inputs("save_outcome_models")),
    output:
        **get_step_outputs("save_outcome_models"),
    log:
        "logs/save_outcome_models/{run}.log",
    params:
        key=track_step("save_outcome_models"),
    resources:
        mem_mb=1000,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
