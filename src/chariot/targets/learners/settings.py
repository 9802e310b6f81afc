"""Settings of the comparison of machine-learning methods."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from chariot.study import StudyConfig
from chariot.study.base import UNIQUE_NAMES_VALIDATOR, ColumnName, Overrides, Seed, Years
from chariot.study.cohort import OutcomeConfig
from chariot.study.targets import Target, TargetSettings, build_outcome_free_overrides

LearnerName = Literal[
    "neural_network",
    "boosting",
    "random_forest",
    "stepwise_logistic",
    "lasso_logistic",
    "support_vector_machine",
]
HyperparameterGrid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class LearnersConfig(TargetSettings):
    """The `learners` section of the configuration."""

    key = "learners"

    outcomes: (
        Annotated[tuple[OutcomeConfig, ...], Field(min_length=1), UNIQUE_NAMES_VALIDATOR] | None
    )
    features: tuple[ColumnName, ...] | None
    years: Years
    folds: int = Field(ge=2, le=10)
    seed: Seed
    most_missing: float = Field(ge=0, lt=1)
    rarest_level: float = Field(ge=0, lt=1)
    fewest_events: int = Field(ge=20)
    most_patients: PositiveInt
    grids: dict[LearnerName, HyperparameterGrid | None]
    preset: Overrides

    @property
    def resolved_outcomes(self) -> tuple[OutcomeConfig, ...]:
        """The configured outcomes, or the study's main outcome if none is configured."""
        return self.outcomes or (OutcomeConfig(),)


def _build_overrides(study: StudyConfig) -> Overrides:
    """Return the changes to the study's settings for the machine-learning comparison.

    They specify a main-effects model, a random split and imputation that ignores the outcome.
    """
    config = LearnersConfig.from_study(study)
    # `preset` has further settings that apply only to simulated data.
    return build_outcome_free_overrides(study, config, config.preset, [config.years])


TARGET = Target(
    LearnersConfig.from_study,
    lambda study, _: {"learners": partial(_build_overrides, study)},
    lambda _: ["learners"],
)
