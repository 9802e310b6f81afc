"""Configuration of the uncertainty target."""

import re
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from chariot.errors import InputError
from chariot.names import build_additive_formula
from chariot.study import StudyConfig
from chariot.study.base import UNIQUE_NAMES_VALIDATOR, FrozenModel, Name, Overrides, Years
from chariot.study.cohort import AGE, Predictor
from chariot.study.targets import (
    RANDOM_SPLIT,
    HasColumn,
    Target,
    TargetSettings,
    add_extra_predictors,
    require_event_times,
)


class ModelStepConfig(FrozenModel):
    """The changes that one model in the sequence makes to the previous model."""

    name: str = Field(min_length=1, max_length=20)
    label: str
    adds: str = ""
    drops: tuple[Name, ...] = ()
    polynomials: tuple[Name, ...] = ()
    random_intercept: Name | None = None
    inputs: Literal["typical", "imputed"] | None = None  # how missing predictors are filled


class TargetPopulationConfig(FrozenModel):
    """The population to which reclassification counts are extrapolated."""

    label: str
    people: PositiveInt
    eligible_share: float = Field(gt=0, le=1)
    calendar_time: float | None


class UncertaintyConfig(TargetSettings):
    """The `uncertainty` section of the configuration."""

    key = "uncertainty"

    years: Years
    ages: tuple[int, int]
    excludes: tuple[Name, ...]
    models: Annotated[
        tuple[ModelStepConfig, ...], Field(min_length=2, max_length=8), UNIQUE_NAMES_VALIDATOR
    ]
    population: TargetPopulationConfig | None = None
    predictors: tuple[Predictor, ...]


def _build_overrides(study: StudyConfig, has_column: HasColumn) -> Overrides:
    """Return the study settings to override in order to compare a sequence of prediction models.

    `config.models` defines each model by its changes to the one before. The returned formula has
    every variable of every model, so that all the models share one set of imputations.
    """
    require_event_times(study, UncertaintyConfig.key)
    config = UncertaintyConfig.from_study(study)
    predictors = add_extra_predictors(study, config.predictors, has_column)
    # Find the variables in each model's added terms (`adds`) and random intercept. A name is a
    # plain word, or any text in backticks.
    text = " ".join(f"{step.adds} {step.random_intercept or ''}" for step in config.models)
    referenced_names = {name.strip("`") for name in re.findall(r"`[^`]+`|[\w.]+", text)}
    model_variables = [
        predictor.name for predictor in predictors if predictor.name in referenced_names
    ]
    if not model_variables:
        raise InputError(
            "uncertainty.models names none of this study's predictors. The default models are for "
            "cardiovascular risk; define your own, for example "
            "[{name: A, label: Few, adds: x}, {name: B, label: More, adds: y + z}]"
        )
    return {
        "predictors": [predictor.model_dump() for predictor in predictors],
        "imputation": {
            # The imputation model also gets a 4-knot spline in age.
            "auxiliary": "rcs(age, 4)" if AGE in model_variables and study.has_age else ""
        },
        "model": {
            "formula": build_additive_formula(model_variables),
            "effect_multiplier": 0,  # no offsets for treatment changes during follow-up
            "penalty": None,
            "competing_events": "censor",  # the paper's measures are all of net risk
        },
        "validation": {"years": [config.years]},
        "split": RANDOM_SPLIT,
    }


TARGET = Target(
    UncertaintyConfig.from_study,
    lambda study, has_column: {"uncertainty": partial(_build_overrides, study, has_column)},
    lambda _: ["uncertainty"],
)
