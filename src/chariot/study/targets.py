"""The interface between the workflow and its optional analyses, which it calls targets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from chariot.errors import InputError
from chariot.names import build_additive_formula
from chariot.study import StudyConfig
from chariot.study.base import FrozenModel, Overrides, merge_config
from chariot.study.cohort import Predictor
from chariot.study.loading import parse_section, validate_config

HasColumn = Callable[[str], bool]  # whether the cohort has the named column
RANDOM_SPLIT = {"design": "random", "by": None, "cut": None}


class TargetSettings(FrozenModel):
    """Base class for a target's configuration section, which `StudyConfig` stores unparsed."""

    key: ClassVar[str]

    @classmethod
    def from_study(cls, study: object) -> Self:
        """Parse and validate the section of the study configuration that `cls.key` names.

        `StudyConfig` stores such sections unparsed. A step's configuration has them parsed.
        """
        return parse_section(cls, getattr(study, cls.key, None), cls.key)


@dataclass(frozen=True)
class Target:
    """An optional analysis. Each of its runs repeats the study with some settings overridden."""

    parse_config: Callable[[StudyConfig], FrozenModel]
    list_runs: Callable[[StudyConfig, HasColumn], Mapping[str, Callable[[], Overrides]]]
    # The names of the runs that the target depends on, which may include `main`.
    list_required_runs: Callable[[StudyConfig], list[str]]
    uses_external_data: bool = False  # true if it does not use the study's cohort
    generates_data: bool = False


def require_event_times(study: StudyConfig, target_name: str) -> None:
    """Raise `InputError` if the study's outcome is binary, because the target needs event times."""
    if study.model.is_binary:
        raise InputError(
            f"{target_name} needs event times, but model.family is {study.model.family}, with a "
            "binary outcome; give the patients a `time` column and set model.family to cox"
        )


def add_extra_predictors(
    study: StudyConfig, extra_predictors: Iterable[Predictor], has_column: HasColumn
) -> list[Predictor]:
    """Return the study's predictors, plus any new `extra_predictors` that the cohort has."""
    return [
        *study.predictors,
        *(p for p in extra_predictors if p.name not in study.columns and has_column(p.name)),
    ]


def build_outcome_free_overrides(
    study: StudyConfig, target_config: TargetSettings, preset: Overrides, years: Iterable[float]
) -> Overrides:
    """Return settings for a main-effects model whose imputation does not use the outcome.

    Imputing from the outcome would leak it into the predictors of an analysis that averages imputed
    values or imputes for new patients. The model is validated on a random split, with `years` as
    the prediction horizons.

    `preset` has the analysis's example settings, which apply only to simulated data.
    `target_config` has the user's settings for the analysis, which take precedence over `preset`.
    """
    require_event_times(study, target_config.key)
    user_config = target_config.model_dump(exclude={"preset"}, exclude_none=True)
    # Reset the settings that may name predictors which this model lacks.
    reset_settings = {
        "model": {"calendar_time": None, "effect_multiplier": 0, "penalty": None},
        "validation": {"subgroups": [], "years": list(years)},
        "weighting": {"formula": None},
        "split": RANDOM_SPLIT,
    }
    is_simulated = study.data.is_generated
    example_settings = (
        merge_config(preset, {target_config.key: user_config}) if is_simulated else {}
    )
    overrides = merge_config(example_settings, reset_settings)
    merged_study = validate_config(merge_config(study.model_dump(), overrides))
    sex_terms = ["sex"] if study.uses_sex or is_simulated else []
    formula = build_additive_formula([*sex_terms, *(p.name for p in merged_study.predictors)])
    imputation = {"auxiliary": "", "use_outcome": False, "timing": "before_split"}
    return merge_config(overrides, {"model": {"formula": formula}, "imputation": imputation})
