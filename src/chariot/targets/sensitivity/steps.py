"""The pipeline step of the sensitivity analyses."""

from chariot.pipeline.main_steps import FITTED_MODEL_STEPS
from chariot.pipeline.step import MAIN, Job, Runs, StepInputs, StepOutput, declare_step
from chariot.study.step_configs import EvaluationConfig
from chariot.targets.sensitivity.settings import build_run_labels


@declare_step(
    EvaluationConfig,
    dependencies=FITTED_MODEL_STEPS,
    tables_path="summaries/variation/{group}",
    list_arguments=lambda runs, run: [build_run_labels(runs[MAIN])[run]],
    is_compared_with_main=True,
)
def summarise_variation(config: EvaluationConfig, inputs: StepInputs) -> StepOutput:
    """Compute risks and performance for one patient group in one sensitivity analysis (variation).

    `inputs.argument` is the variation's display label. `inputs.main`, if set, has the configuration
    and inputs of the main study, for comparison.
    """
    from chariot.pipeline.groups import load_group
    from chariot.targets.sensitivity import comparison

    group = load_group(config, inputs)
    main_group = load_group(*inputs.main) if inputs.main else None
    return StepOutput(comparison.summarise_variation(group, inputs.argument, main_group))


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the jobs that produce this analysis's exported tables.

    `runs` has the configuration of the main study and of each variant of it, by name.
    """
    run_names = build_run_labels(runs[MAIN])
    return [job for run in run_names for job in summarise_variation.list_jobs(runs, run)]
