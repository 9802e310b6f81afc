"""The steps of the main study. Every target also uses the first few of them."""

from chariot.pipeline.step import (
    MAIN,
    MODELS_FORMAT,
    PARQUET_FORMAT,
    FileFormat,
    Job,
    Runs,
    StepInputs,
    StepOutput,
    declare_step,
    split_into_batches,
)
from chariot.study.step_configs import (
    AssemblyConfig,
    DescriptionConfig,
    EvaluationConfig,
    FitConfig,
    MetricConfig,
    PreparationConfig,
    RefitConfig,
    RefitSummaryConfig,
    SplitImputationConfig,
    VisitConfig,
    WeightedEvaluationConfig,
)


@declare_step(
    PreparationConfig,
    artifact_path="prepared",
    artifact_format=FileFormat(load="chariot.cohort.prepared:load_cohorts"),
    is_shared=True,
)
def prepare_cohort(config: PreparationConfig, inputs: StepInputs) -> StepOutput:
    """Validate every row of the cohort tables, and split them by patient group, such as women."""
    from chariot.cohort.inputs import preparation

    tables = inputs.sources["tables"]
    if inputs.output_path:  # write in batches, since the tables may be larger than memory
        preparation.prepare_cohort(tables, config, inputs.output_path)
        return StepOutput()
    return StepOutput(artifact=preparation.prepare_cohort_in_memory(tables, config))


@declare_step(
    SplitImputationConfig,
    dependencies=(prepare_cohort,),
    artifact_path="imputed/{group}/{batch}",
    artifact_format=FileFormat(
        save="chariot.pipeline.storage.imputations:save_imputations",
        load="chariot.pipeline.storage.imputations:load_imputations",
    ),
    list_arguments=lambda runs, run: split_into_batches(
        runs[run].imputation.imputation_count, runs[run].computing.chains_per_job
    ),
    is_shared=True,
)
def impute(config: SplitImputationConfig, inputs: StepInputs) -> StepOutput:
    """Run one batch of a patient group's imputations. `inputs.argument` has their indices."""
    from chariot.cohort.split_imputation import impute_group

    (cohorts,) = inputs.load_artifacts("prepare_cohort")
    imputations = impute_group(cohorts[inputs.group], config, inputs.group, inputs.argument)
    return StepOutput(artifact=imputations)


IMPUTED_DATA_STEPS = (prepare_cohort, impute)


@declare_step(
    DescriptionConfig, dependencies=IMPUTED_DATA_STEPS, tables_path="summaries/description/{group}"
)
def describe_cohort(config: DescriptionConfig, inputs: StepInputs) -> StepOutput:
    """Tabulate a patient group's baseline characteristics, incidence and imputation diagnostics."""
    from chariot.analyses.descriptive_statistics import describe_group
    from chariot.pipeline.groups import load_group

    return StepOutput(describe_group(load_group(config, inputs)))


@declare_step(
    FitConfig,
    dependencies=IMPUTED_DATA_STEPS,
    artifact_path="fitted/{group}",
    artifact_format=FileFormat(load="chariot.pipeline.storage.equations:load_fit"),
    is_shared=True,
)
def fit_model(config: FitConfig, inputs: StepInputs) -> StepOutput:
    """Split one patient group into development and validation sets, and fit its model.

    The model is fitted to every imputation of the development set.
    """
    from chariot.pipeline.groups import load_group
    from chariot.pipeline.storage.equations import save_fit

    group = load_group(config, inputs).fit()
    # The saved fit includes the development patients' ids, so that a later external validation can
    # exclude those patients.
    if inputs.output_path:
        save_fit(group, inputs.output_path)
    return StepOutput(artifact=(group.get_split(), group.fit_result))


FITTED_MODEL_STEPS = (*IMPUTED_DATA_STEPS, fit_model)


@declare_step(
    AssemblyConfig,
    dependencies=(prepare_cohort, fit_model),
    artifact_path="model",
    artifact_format=MODELS_FORMAT,
)
def save_model(config: AssemblyConfig, inputs: StepInputs) -> StepOutput:
    """Combine the equations of the patient groups, such as women and men, into one model."""
    from chariot.analyses.model_assembly import assemble_model
    from chariot.pipeline.groups import load_groups

    return StepOutput(artifact={"model.json": assemble_model(config, load_groups(config, inputs))})


@declare_step(FitConfig, dependencies=(save_model,), tables_path="summaries/example")
def predict_example(config: FitConfig, inputs: StepInputs) -> StepOutput:
    """Tabulate an example patient's predicted risk under each intervention scenario."""
    from chariot.analyses.worked_example import tabulate_worked_example

    (models,) = inputs.load_artifacts("save_model")
    return StepOutput(tabulate_worked_example(models["model.json"], config))


@declare_step(
    RefitConfig,
    dependencies=FITTED_MODEL_STEPS,
    artifact_path="bootstraps/{group}/{batch}.parquet",
    artifact_format=PARQUET_FORMAT,
    list_arguments=lambda runs, run: split_into_batches(
        runs[run].bootstrap.samples, runs[run].computing.bootstraps_per_job
    ),
)
def refit_bootstraps(config: RefitConfig, inputs: StepInputs) -> StepOutput:
    """Refit a patient group's model on the bootstrap samples indexed by `inputs.argument`."""
    from chariot.pipeline.groups import load_group
    from chariot.validation.bootstrap import fit_bootstrap_replicates

    return StepOutput(
        artifact=fit_bootstrap_replicates(load_group(config, inputs), inputs.argument)
    )


@declare_step(
    RefitSummaryConfig, dependencies=(refit_bootstraps,), tables_path="summaries/bootstrap/{group}"
)
def summarise_bootstraps(config: RefitSummaryConfig, inputs: StepInputs) -> StepOutput:
    """Summarise one patient group's prediction instability and optimism."""
    import pandas as pd

    from chariot.validation.bootstrap import summarise_replicates

    refits = pd.concat(inputs.load_artifacts("refit_bootstraps"))
    return StepOutput(summarise_replicates(refits, config))


@declare_step(
    FitConfig,
    dependencies=IMPUTED_DATA_STEPS,
    artifact_path="folds/{group}/{batch}.pickle",
    artifact_format=FileFormat("pandas:to_pickle", "pandas:read_pickle"),
    # The number of clusters depends on the data, so each job takes every nth fold.
    list_arguments=lambda runs, run: [
        slice(index, None, runs[run].computing.fold_jobs)
        for index in range(runs[run].computing.fold_jobs)
    ],
)
def refit_folds(config: FitConfig, inputs: StepInputs) -> StepOutput:
    """Develop a patient group's model without each fold that `inputs.argument` selects."""
    from chariot.pipeline.groups import load_group
    from chariot.validation.cross_validation import fit_folds

    return StepOutput(artifact=fit_folds(load_group(config, inputs), inputs.argument))


@declare_step(
    EvaluationConfig,
    dependencies=FITTED_MODEL_STEPS,
    list_conditional_dependencies=lambda study: (
        *(() if study.split.has_holdout else (refit_folds,)),
        *((refit_bootstraps,) if study.split.design == "bootstrap" else ()),
    ),
    tables_path="summaries/validation/{group}",
)
def validate_model(config: EvaluationConfig, inputs: StepInputs) -> StepOutput:
    """Summarise one patient group's model, and validate it by the study's design."""
    import pandas as pd

    from chariot.pipeline.groups import load_group
    from chariot.validation.designs import Refits, validate_group

    folds = [fit for batch in inputs.load_artifacts("refit_folds") for fit in batch]
    batches = inputs.load_artifacts("refit_bootstraps")
    refits = Refits(folds, pd.concat(batches) if batches else None)
    return StepOutput(validate_group(load_group(config, inputs), refits))


@declare_step(VisitConfig, dependencies=FITTED_MODEL_STEPS, tables_path="summaries/visits/{group}")
def validate_at_visits(config: VisitConfig, inputs: StepInputs) -> StepOutput:
    """Validate a patient group's risk predictions and intervention effects at follow-up visits."""
    from chariot.pipeline.groups import load_group
    from chariot.validation import visits

    return StepOutput(visits.validate_at_visits(load_group(config, inputs)))


@declare_step(
    WeightedEvaluationConfig,
    dependencies=FITTED_MODEL_STEPS,
    tables_path="summaries/further/{group}",
)
def validate_further(config: WeightedEvaluationConfig, inputs: StepInputs) -> StepOutput:
    """Run two sensitivity analyses of the validation of one patient group's model.

    One replaces missing predictors with means or modes, as the deployed model does. The other
    allows for treatment changes by inverse probability of censoring weights.
    """
    from chariot.pipeline.groups import load_group
    from chariot.validation.sensitivity import run_sensitivity_validation

    return StepOutput(run_sensitivity_validation(load_group(config, inputs)))


@declare_step(
    MetricConfig, dependencies=FITTED_MODEL_STEPS, tables_path="summaries/assumptions/{group}"
)
def check_assumptions(config: MetricConfig, inputs: StepInputs) -> StepOutput:
    """Check one patient group's proportional hazards, treatment effects and competing-risk bias."""
    from chariot.diagnostics.assumptions import evaluate_assumptions
    from chariot.pipeline.groups import load_group

    return StepOutput(evaluate_assumptions(load_group(config, inputs)))


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the main study's jobs whose outputs are published after disclosure control."""
    steps = [describe_cohort, validate_model, save_model, predict_example]
    steps += [validate_at_visits, validate_further, check_assumptions]
    steps += [summarise_bootstraps] if runs[MAIN].bootstrap.samples else []
    return [job for step in steps for job in step.list_jobs(runs, MAIN)]
