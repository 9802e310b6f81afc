"""The pipeline steps of external validation."""

from chariot.pipeline.main_steps import (
    IMPUTED_DATA_STEPS,
    prepare_cohort,
)
from chariot.pipeline.step import (
    EQUATIONS_FORMAT,
    MODELS_FORMAT,
    Job,
    Runs,
    StepInputs,
    StepOutput,
    declare_step,
)
from chariot.study.step_configs import EarlierRunConfig, ExternalValidationConfig


@declare_step(
    ExternalValidationConfig,
    dependencies=IMPUTED_DATA_STEPS,
    tables_path="summaries/external/{group}",
)
def validate_externally(config: ExternalValidationConfig, inputs: StepInputs) -> StepOutput:
    """Validate the model in one patient group of the external data, such as women."""
    from chariot.targets.external.inputs import load_validation

    return StepOutput(load_validation(config, inputs).validate())


@declare_step(
    ExternalValidationConfig,
    dependencies=IMPUTED_DATA_STEPS,
    tables_path="summaries/recalibration/{group}",
    artifact_path="recalibrated/{group}",
    artifact_format=EQUATIONS_FORMAT,
)
def recalibrate_model(config: ExternalValidationConfig, inputs: StepInputs) -> StepOutput:
    """Recalibrate the model in one patient group of the external data, such as women."""
    from chariot.targets.external.inputs import load_validation
    from chariot.validation import recalibration

    return StepOutput(*recalibration.recalibrate_model(load_validation(config, inputs)))


@declare_step(
    ExternalValidationConfig,
    dependencies=(prepare_cohort, recalibrate_model),
    artifact_path="model",
    artifact_format=MODELS_FORMAT,
)
def save_recalibrated(config: ExternalValidationConfig, inputs: StepInputs) -> StepOutput:
    """Build one model per recalibration method, from the equations of all patient groups."""
    from chariot.pipeline.groups import load_groups
    from chariot.targets.external.inputs import load_validated_model
    from chariot.validation.recalibration import assemble_recalibrated_models

    models = assemble_recalibrated_models(
        load_validated_model(config, inputs),
        load_groups(config, inputs),
        inputs.load_artifacts("recalibrate_model"),
    )
    return StepOutput(artifact=models)


@declare_step(EarlierRunConfig, tables_path="summaries/earlier")
def read_earlier_run(config: EarlierRunConfig, inputs: StepInputs) -> StepOutput:
    """Read the published results of an earlier study, if any, to compare with this validation."""
    from chariot.targets.external.comparison import read_previous_run

    return StepOutput(read_previous_run(config.external.reference_release_directory))


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the jobs whose tables and models are published after disclosure control."""
    steps = (validate_externally, recalibrate_model, save_recalibrated, read_earlier_run)
    return [job for step in steps for job in step.list_jobs(runs, "external")]
