"""Configuration of the competing risks target."""

from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from chariot.study import StudyConfig
from chariot.study.base import (
    UNIQUE_NAMES_VALIDATOR,
    ColumnName,
    Overrides,
    Seed,
    Years,
    require_increasing,
)
from chariot.study.cohort import OutcomeConfig
from chariot.study.targets import Target, TargetSettings, build_outcome_free_overrides


class OutcomeSelectionConfig(OutcomeConfig):
    """An outcome, with the terms to force into or exclude from its model."""

    always: str = ""  # terms forced in
    never: str = ""  # terms excluded; excluding a variable also excludes its interactions
    framingham: bool = False  # for acute coronary syndrome: compare with Framingham's equation

    @property
    def file_stem(self) -> str:
        """The name of the outcome's model file, without its extension."""
        return self.name or "primary-outcome"


class CompetingRisksConfig(TargetSettings):
    """The `competing_risks` section of the configuration."""

    key = "competing_risks"

    outcomes: (
        Annotated[tuple[OutcomeSelectionConfig, ...], Field(min_length=1), UNIQUE_NAMES_VALIDATOR]
        | None
    )
    candidates: str | None
    treatment: ColumnName | None
    interactions: bool
    samples: int = Field(ge=1, le=10_000)
    keep: float = Field(gt=0, le=1)
    folds: int = Field(ge=2, le=100)
    years: Annotated[tuple[Years, ...], Field(min_length=1), AfterValidator(require_increasing)]
    seed: Seed
    main_model: bool
    preset: Overrides

    @property
    def resolved_outcomes(self) -> tuple[OutcomeSelectionConfig, ...]:
        """The configured outcomes, or the study's main outcome if none is configured."""
        return self.outcomes or (OutcomeSelectionConfig(),)


def _build_overrides(study: StudyConfig) -> Overrides:
    """Return the changes to the study's settings for the competing risks analysis.

    They specify a main-effects model, a random split and imputation that ignores the outcome.
    """
    config = CompetingRisksConfig.from_study(study)
    # `preset` has further settings that apply only to simulated data.
    return build_outcome_free_overrides(study, config, config.preset, config.years)


TARGET = Target(
    CompetingRisksConfig.from_study,
    lambda study, _: {"competing_risks": partial(_build_overrides, study)},
    lambda study: [
        *(["main"] if CompetingRisksConfig.from_study(study).main_model else []),
        "competing_risks",
    ],
)
