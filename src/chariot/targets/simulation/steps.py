"""The pipeline steps of the simulation study."""

from typing import Protocol

from chariot.pipeline.step import (
    MAIN,
    PARQUET_FORMAT,
    Job,
    Runs,
    StepInputs,
    StepOutput,
    declare_step,
    split_into_batches,
)
from chariot.study.step_configs import (
    GeneratorConfig,
    SimulatedEvaluationConfig,
)
from chariot.targets.simulation.settings import SimulationConfig, SimulationScenario

REFERENCE_REPLICATES = range(-1, 0)  # replicate -1 is the large cohort that gives the true values


class ReplicateConfig(SimulatedEvaluationConfig, Protocol):
    """The settings for generating and analysing simulated cohorts."""

    @property
    def simulation(self) -> SimulationConfig: ...


def _get_scenario(runs: Runs, run: str) -> SimulationScenario:
    """Return the scenario that the study variant named `run` simulates."""
    return SimulationConfig.from_study(runs[MAIN]).get_scenario(run)


def _list_replicate_batches(runs: Runs, run: str) -> list[tuple[SimulationScenario, range]]:
    """Return the scenario and the replicate indices of each job in the study variant `run`.

    The first job simulates one very large reference cohort, which gives the true values.
    """
    scenario = _get_scenario(runs, run)
    batch_size = SimulationConfig.from_study(runs[MAIN]).repeats_per_job
    batches = [REFERENCE_REPLICATES, *split_into_batches(scenario.repeats, batch_size)]
    return [(scenario, indices) for indices in batches]


@declare_step(
    ReplicateConfig,
    artifact_path="repeats/{batch}.parquet",
    artifact_format=PARQUET_FORMAT,
    list_arguments=_list_replicate_batches,
)
def simulate_repeats(config: ReplicateConfig, inputs: StepInputs) -> StepOutput:
    """Generate and analyse one batch of a scenario's cohorts."""
    from chariot.targets.simulation.replicates import run_replicates

    scenario, indices = inputs.argument
    return StepOutput(artifact=run_replicates(config, scenario, indices))


@declare_step(
    GeneratorConfig,
    dependencies=(simulate_repeats,),
    tables_path="summaries/repeats",
    list_arguments=lambda runs, run: [_get_scenario(runs, run)],
)
def summarise_repeats(config: GeneratorConfig, inputs: StepInputs) -> StepOutput:
    """Summarise the bias and coverage in the scenario `inputs.argument`."""
    import pandas as pd

    from chariot.targets.simulation.replicates import summarise_simulation

    rows = pd.concat(inputs.load_artifacts("simulate_repeats"))
    return StepOutput(summarise_simulation(rows, inputs.argument))


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the jobs whose tables are published: one summary for each simulation scenario."""
    scenarios = SimulationConfig.from_study(runs[MAIN]).scenarios
    return [Job(summarise_repeats, scenario.run_name) for scenario in scenarios]
