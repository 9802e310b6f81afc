"""Imputation, data splitting, model fitting and internal validation."""


rule impute:
    """Run one batch of a group's imputations."""
    input:
        unpack(get_step_inputs("impute")),
    output:
        **get_step_outputs("impute"),
    log:
        "logs/impute/{run}/{group}/{batch}.log",
    params:
        key=track_step("impute"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(600, 550),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule fit_model:
    """Split one group's data, and fit its Cox model in every imputation."""
    input:
        unpack(get_step_inputs("fit_model")),
    output:
        **get_step_outputs("fit_model"),
    log:
        "logs/fit_model/{run}/{group}.log",
    params:
        key=track_step("fit_model"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 550),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule save_model:
    """Combine the groups' equations into the released model file."""
    input:
        unpack(get_step_inputs("save_model")),
    output:
        **get_step_outputs("save_model"),
    log:
        "logs/save_model/{run}.log",
    wildcard_constraints:
        run="main",
    params:
        key=track_step("save_model"),
    resources:
        mem_mb=lambda wildcards, input: 600
        + sum(count_parquet_rows(f"{path}/split.parquet") for path in input.fit_model) // 20_000,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule predict_example:
    """Tabulate the risks of the model's example patient under each scenario."""
    input:
        unpack(get_step_inputs("predict_example")),
    output:
        **get_step_outputs("predict_example"),
    log:
        "logs/predict_example/{run}.log",
    params:
        key=track_step("predict_example"),
    resources:
        mem_mb=600,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule refit_folds:
    """Develop one group's model without each of a batch of folds or clusters."""
    input:
        unpack(get_step_inputs("refit_folds")),
    output:
        **get_step_outputs("refit_folds"),
    log:
        "logs/refit_folds/{run}/{group}/{batch}.log",
    params:
        key=track_step("refit_folds"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 600),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule validate_model:
    """Summarise one group's model, and validate it in every pair of imputations."""
    input:
        unpack(get_step_inputs("validate_model")),
    output:
        **get_step_outputs("validate_model"),
    log:
        "logs/validate_model/{run}/{group}.log",
    params:
        key=track_step("validate_model"),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 600),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
