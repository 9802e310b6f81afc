"""The pipeline step of the comparison of machine-learning methods."""

from typing import Protocol

from chariot.pipeline.main_steps import prepare_cohort
from chariot.pipeline.step import Job, Runs, StepInputs, StepOutput, declare_step
from chariot.study.step_configs import (
    EvaluationConfig,
)
from chariot.targets.learners.settings import LearnersConfig


class LearnerComparisonConfig(EvaluationConfig, Protocol):
    """The settings for training and evaluating the learners."""

    @property
    def learners(self) -> LearnersConfig: ...


@declare_step(
    LearnerComparisonConfig,
    dependencies=(prepare_cohort,),
    tables_path="summaries/learners_{batch}/{group}",
    list_arguments=lambda runs, run: LearnersConfig.from_study(runs[run]).resolved_outcomes,
)
def compare_learners(config: LearnerComparisonConfig, inputs: StepInputs) -> StepOutput:
    """Train and evaluate every learner for one outcome in one patient group, such as women.

    There is one job per configured outcome, which it receives as `inputs.argument`.
    """
    from chariot.pipeline.groups import load_group
    from chariot.targets.learners.comparison import compare_learners_on_outcome

    return StepOutput(compare_learners_on_outcome(load_group(config, inputs), inputs.argument))


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the jobs that produce this analysis's exported tables.

    `runs` has the configuration of the main study and of each variant of it, by name.
    """
    return compare_learners.list_jobs(runs, "learners")
