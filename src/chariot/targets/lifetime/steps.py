"""The pipeline steps of the lifetime model."""

from typing import Protocol

from chariot.pipeline.main_steps import IMPUTED_DATA_STEPS, prepare_cohort
from chariot.pipeline.step import (
    EQUATIONS_FORMAT,
    MODELS_FORMAT,
    Job,
    Runs,
    StepInputs,
    StepOutput,
    declare_step,
)
from chariot.study.step_configs import (
    EvaluatedAssemblyConfig,
)
from chariot.targets.lifetime.settings import LifetimeConfig


class LifetimeStepConfig(EvaluatedAssemblyConfig, Protocol):
    """The settings for fitting, validating and projecting the lifetime model."""

    @property
    def lifetime(self) -> LifetimeConfig: ...


@declare_step(
    LifetimeStepConfig,
    dependencies=IMPUTED_DATA_STEPS,
    tables_path="summaries/lifetime/{group}",
    artifact_path="causes/{group}",
    artifact_format=EQUATIONS_FORMAT,
)
def develop_lifetime(config: LifetimeStepConfig, inputs: StepInputs) -> StepOutput:
    """Fit and validate one group's cause-specific models of the outcome and competing death."""
    from chariot.pipeline.groups import load_group
    from chariot.targets.lifetime.analysis import develop_lifetime_model

    equation, tables = develop_lifetime_model(load_group(config, inputs))
    return StepOutput(tables, {"equation": equation})


@declare_step(
    LifetimeStepConfig,
    dependencies=(prepare_cohort, develop_lifetime),
    artifact_path="lifetime_model",
    artifact_format=MODELS_FORMAT,
)
def save_lifetime_model(config: LifetimeStepConfig, inputs: StepInputs) -> StepOutput:
    """Combine the groups' equations into one lifetime model."""
    from chariot.pipeline.groups import load_groups
    from chariot.targets.lifetime.analysis import assemble_lifetime_model

    equations = [artifact["equation"] for artifact in inputs.load_artifacts("develop_lifetime")]
    model = assemble_lifetime_model(config, load_groups(config, inputs), equations)
    return StepOutput(artifact={"model.json": model})


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the lifetime model's jobs whose outputs are published after disclosure control.

    `runs` has the settings of each analysis by name, and this analysis is named "lifetime".
    """
    return [*develop_lifetime.list_jobs(runs, "lifetime"), Job(save_lifetime_model, "lifetime")]
