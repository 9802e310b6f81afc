"""Settings of the comparison of published scores."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from chariot.names import build_additive_formula, find_duplicates
from chariot.study import StudyConfig
from chariot.study.base import FrozenModel, Name, Overrides, Proportion, Years, require_increasing
from chariot.study.cohort import Predictor
from chariot.study.targets import (
    RANDOM_SPLIT,
    HasColumn,
    Target,
    TargetSettings,
    add_extra_predictors,
    require_event_times,
)

# The predictors from which the equations' inputs are derived.
INPUT_PREDICTORS = (
    *("age", "sbp", "bmi", "smoking", "diabetes", "ethnicity", "statins", "antihypertensives"),
    *("nonhdl", "hdl", "cholesterol", "cholhdl_ratio", "creatinine", "egfr"),
)


class PublishedScoreConfig(FrozenModel):
    """A built-in published equation and the cohort outcome against which it is validated."""

    name: Name
    outcome: Name | None
    predicts: Name | None = None  # for an equation with several outcomes
    refit: bool = False


class SuppliedScoreConfig(FrozenModel):
    """A score whose predicted risks were computed outside chariot."""

    column: Name
    label: str
    file: Path | None = None  # keyed by patid; if None, `column` is in the patients table
    percent: bool = False
    years: Years = 10
    outcome: Name | None = None
    competing: bool = False  # whether the risks allow for death from other causes
    ages: tuple[int, int] = (0, 150)
    excludes: tuple[Name, ...] = ()


class SubpopulationConfig(FrozenModel):
    """A subgroup, defined by the allowed values of each column in `where`."""

    label: str
    where: dict[Name, tuple[int | str, ...]]


class ScoresConfig(TargetSettings):
    """The `scores` section of the configuration."""

    key = "scores"

    training: Proportion
    bands: Annotated[
        tuple[Proportion, ...], Field(min_length=1), AfterValidator(require_increasing)
    ]
    threshold: Proportion
    risk_region: Literal["low", "moderate", "high", "very_high"]
    established_disease: bool
    black_ethnicities: tuple[str, ...]
    equations: tuple[PublishedScoreConfig, ...]
    supplied: tuple[SuppliedScoreConfig, ...]
    current_smoking: Literal[2, 3, 4]
    subpopulations: tuple[SubpopulationConfig, ...]
    predictors: tuple[Predictor, ...]

    @model_validator(mode="after")
    def _check_unique_labels(self) -> Self:
        """Raise `ValueError` if an equation, supplied score or subpopulation is listed twice."""
        for key, labels in {
            "equations": [
                f"{score.name} {score.predicts or ''}".strip() for score in self.equations
            ],
            "supplied": [score.label for score in self.supplied],
            "subpopulations": [subpopulation.label for subpopulation in self.subpopulations],
        }.items():
            if duplicates := find_duplicates(labels):
                raise ValueError(f"{key}: {duplicates[0]} is repeated; list it once")
        return self


def _build_overrides(study: StudyConfig, has_column: HasColumn) -> Overrides:
    """Return the changes to the study's settings for validating published risk scores.

    They add the scores' inputs as predictors and as auxiliary variables in the imputation, and set
    a random split.
    """
    require_event_times(study, ScoresConfig.key)
    config = ScoresConfig.from_study(study)
    # Total cholesterol and the total/HDL ratio are functions of non-HDL and HDL cholesterol.
    # Imputing them as well would stop MICE from converging.
    redundant_predictors = {"cholesterol", "cholhdl_ratio"} if "nonhdl" in study.columns else set()
    predictors = add_extra_predictors(
        study,
        (
            predictor
            for predictor in config.predictors
            if predictor.name not in redundant_predictors
        ),
        has_column,
    )
    inputs = [
        predictor.name
        for predictor in predictors
        if predictor.name in INPUT_PREDICTORS and predictor.name not in redundant_predictors
    ]
    auxiliary_formulas = [study.imputation.auxiliary.strip(), build_additive_formula(inputs)]
    return {
        "predictors": [predictor.model_dump() for predictor in predictors],
        "imputation": {"auxiliary": " + ".join(filter(None, auxiliary_formulas))},
        # `training` is the proportion of patients used to fit models.
        "split": RANDOM_SPLIT | {"development": config.training},
    }


TARGET = Target(
    ScoresConfig.from_study,
    lambda study, has_column: {"scores": partial(_build_overrides, study, has_column)},
    lambda _: ["scores"],
)
