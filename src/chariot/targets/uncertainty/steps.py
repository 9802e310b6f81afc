"""The pipeline step of the comparison of modelling choices."""

from typing import Protocol

from chariot.pipeline.main_steps import IMPUTED_DATA_STEPS
from chariot.pipeline.step import Job, Runs, StepInputs, StepOutput, declare_step
from chariot.study.step_configs import (
    EvaluationConfig,
)
from chariot.targets.uncertainty.settings import UncertaintyConfig


class ModelComparisonConfig(EvaluationConfig, Protocol):
    """The settings for fitting and comparing the sequence of models."""

    @property
    def uncertainty(self) -> UncertaintyConfig: ...


@declare_step(
    ModelComparisonConfig, dependencies=IMPUTED_DATA_STEPS, tables_path="summaries/models/{group}"
)
def compare_models(config: ModelComparisonConfig, inputs: StepInputs) -> StepOutput:
    """Fit and compare the alternative risk models in one patient group, such as women."""
    from chariot.pipeline.groups import load_group
    from chariot.targets.uncertainty.comparison import ModelComparison

    return StepOutput(ModelComparison(load_group(config, inputs)).compute_results())


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the jobs that produce this analysis's exported tables.

    `runs` has the configuration of the main study and of each variant of it, by name.
    """
    return compare_models.list_jobs(runs, "uncertainty")
