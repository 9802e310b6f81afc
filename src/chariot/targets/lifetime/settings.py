"""Settings of the lifetime model."""

from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from chariot.names import build_additive_formula
from chariot.study import StudyConfig
from chariot.study.base import ColumnName, Overrides, require_increasing
from chariot.study.cohort import AGE
from chariot.study.targets import Target, TargetSettings, require_event_times

Age = Annotated[float, Field(gt=0, le=150)]
Ages = Annotated[tuple[Age, ...], Field(max_length=30), AfterValidator(require_increasing)]


class LifetimeConfig(TargetSettings):
    """The `lifetime` section of the configuration."""

    key = "lifetime"

    formula: str | None
    ageing: tuple[ColumnName, ...]
    fewest_followed: int = Field(ge=1)
    events_per_step: int = Field(ge=1)
    to_age: Age
    from_ages: Ages
    age_cuts: Ages
    scenarios: Annotated[tuple[str, ...], Field(max_length=30)] | None


def _build_overrides(study: StudyConfig) -> Overrides:
    """Return settings that add the lifetime model's extra variables to the study's formula.

    The formula determines which variables are imputed. If there are no extra variables, nothing is
    overridden, so the main study's imputations are reused.
    """
    from chariot.stats.formula.formula import list_formula_variables

    require_event_times(study, LifetimeConfig.key)
    study_variables = list_formula_variables(study.model.formula)
    required_variables = [
        AGE,
        *list_formula_variables(LifetimeConfig.from_study(study).formula or ""),
    ]
    extra_variables = [
        name
        for name in dict.fromkeys(required_variables)
        if name in study.columns and name not in study_variables
    ]
    formula = " + ".join(
        filter(None, [study.model.formula.strip(), build_additive_formula(extra_variables)])
    )
    return {"model": {"formula": formula}} if extra_variables else {}


TARGET = Target(
    LifetimeConfig.from_study,
    lambda study, _: {"lifetime": partial(_build_overrides, study)},
    lambda _: ["lifetime"],
)
