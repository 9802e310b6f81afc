"""The pipeline steps of the competing risks analysis."""

from typing import Protocol

from chariot.pipeline.main_steps import IMPUTED_DATA_STEPS, check_assumptions, describe_cohort
from chariot.pipeline.step import (
    EQUATIONS_FORMAT,
    MAIN,
    MODELS_FORMAT,
    Job,
    Runs,
    StepInputs,
    StepOutput,
    declare_step,
)
from chariot.study.step_configs import (
    AssemblyConfig,
    EvaluationConfig,
)
from chariot.targets.competing_risks.settings import CompetingRisksConfig


class EquationConfig(EvaluationConfig, Protocol):
    """The settings for selecting, fitting and validating an outcome's equation."""

    @property
    def competing_risks(self) -> CompetingRisksConfig: ...


@declare_step(
    EquationConfig,
    dependencies=IMPUTED_DATA_STEPS,
    tables_path="summaries/equation_{batch}/{group}",
    artifact_path="equation_{batch}/{group}",
    artifact_format=EQUATIONS_FORMAT,
    list_arguments=lambda runs, run: CompetingRisksConfig.from_study(runs[run]).resolved_outcomes,
)
def develop_equation(config: EquationConfig, inputs: StepInputs) -> StepOutput:
    """Select, fit and cross-validate the equation of one outcome in one patient group.

    There is one job per configured outcome, which it receives as `inputs.argument`.
    """
    from chariot.pipeline.groups import load_group
    from chariot.targets.competing_risks.development import develop_outcome_model

    equations, tables = develop_outcome_model(load_group(config, inputs), inputs.argument)
    return StepOutput(tables, equations)


class OutcomeModelsConfig(AssemblyConfig, Protocol):
    """The settings for combining each outcome's equations into a model file."""

    @property
    def competing_risks(self) -> CompetingRisksConfig: ...


@declare_step(
    OutcomeModelsConfig,
    dependencies=(develop_equation,),
    artifact_path="outcome_models",
    artifact_format=MODELS_FORMAT,
)
def save_outcome_models(config: OutcomeModelsConfig, inputs: StepInputs) -> StepOutput:
    """Combine the equations of the patient groups, such as each sex, into one model per outcome."""
    from chariot.targets.competing_risks.model import assemble_outcome_models

    equation_sets = inputs.load_artifacts("develop_equation")
    return StepOutput(artifact=assemble_outcome_models(config, equation_sets))


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the jobs that produce this analysis's exported tables and models.

    `runs` has the configuration of the main study and of each variant of it, by name. The setting
    `main_model` also reports how competing events affect the main study's model.
    """
    jobs = describe_cohort.list_jobs(runs, "competing_risks")
    jobs += develop_equation.list_jobs(runs, "competing_risks")
    jobs += save_outcome_models.list_jobs(runs, "competing_risks")
    if CompetingRisksConfig.from_study(runs[MAIN]).main_model:
        jobs += check_assumptions.list_jobs(runs, MAIN)
    return jobs
