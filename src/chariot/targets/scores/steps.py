"""The pipeline steps of the comparison of published scores."""

from typing import Protocol

from chariot.pipeline.main_steps import FITTED_MODEL_STEPS, IMPUTED_DATA_STEPS
from chariot.pipeline.step import Job, Runs, StepInputs, StepOutput, declare_step
from chariot.study.step_configs import (
    ScoreEvaluationConfig,
)
from chariot.targets.scores.settings import ScoresConfig


class ScoreComparisonConfig(ScoreEvaluationConfig, Protocol):
    """The settings for computing, validating and refitting published scores."""

    @property
    def scores(self) -> ScoresConfig: ...


@declare_step(
    ScoreComparisonConfig, dependencies=FITTED_MODEL_STEPS, tables_path="summaries/scores/{group}"
)
def compare_scores(config: ScoreComparisonConfig, inputs: StepInputs) -> StepOutput:
    """Evaluate every published risk score on the test set of one patient group, such as women."""
    from chariot.pipeline.groups import load_group
    from chariot.targets.scores.comparison import ScoreComparison

    return StepOutput(ScoreComparison(load_group(config, inputs)).compute_results())


@declare_step(
    ScoreComparisonConfig, dependencies=IMPUTED_DATA_STEPS, artifact_path="qrisk3/{group}"
)
def export_qrisk3(config: ScoreComparisonConfig, inputs: StepInputs) -> StepOutput:
    """Write each patient's inputs to the QRISK3 risk score, from the first imputed data set.

    One call covers one patient group, such as women.
    """
    from chariot.pipeline.groups import load_group
    from chariot.targets.scores import qrisk

    assert inputs.output_path, "only the workflow exports patient-level files"
    qrisk.export_qrisk3(load_group(config, inputs), inputs.output_path)
    return StepOutput()


def list_released_jobs(runs: Runs) -> list[Job]:
    """Return the workflow jobs whose tables go through disclosure control and are released.

    `runs` maps each analysis's name to its configuration. This analysis is named "scores".
    """
    return compare_scores.list_jobs(runs, "scores")
