"""Machine-learning classifiers compared with a Cox model. The synthetic data are a biobank."""


rule learners:
    """Train and compare six learners, in results/release/learners/."""
    input:
        "results/release/learners/report.html",


rule compare_learners:
    """Train and evaluate every learner for one outcome in one stratum."""
    input:
        unpack(get_step_inputs("compare_learners")),
    output:
        **get_step_outputs("compare_learners"),
    log:
        "logs/compare_learners/{run}/{group}_{batch}.log",
    params:
        key=track_step("compare_learners"),
    resources:
        mem_mb=build_memory_estimator(900, 2000),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
