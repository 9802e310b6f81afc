"""Lifetime risk: cause-specific Cox models of the outcome and competing death on the age scale."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import model_validator

from chariot.errors import InputError
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.risk_predictions import Predictions
from chariot.study.base import DAYS_PER_YEAR, FrozenModel
from chariot.study.cohort import AGE

if TYPE_CHECKING:
    from chariot.stats.formula.design_matrix import ModelInputs

AGE_TOLERANCE_YEARS = 0.01  # an age computed from days can be 17.999 on the 18th birthday


def age_to_days(age: ArrayLike) -> np.ndarray:
    return np.asarray(age, dtype=float) * DAYS_PER_YEAR


class AgeAdjustment(FrozenModel):
    """The log mean hazard ratio (`levels`) at each of `ages`, from predictors that vary by age."""

    ages: tuple[float, ...] = (0,)
    levels: tuple[float, ...] = (0,)

    def interpolate_level(self, age: pd.Series) -> FloatArray:
        """Return the log mean hazard ratio at each `age`, by linear interpolation."""
        return np.interp(age.to_numpy(dtype=float), self.ages, self.levels)


class AgeScaleCoxModel(CoxModel):
    """A Cox model with age as the time scale: `days` are ages in days, youngest to oldest.

    The linear predictor is centred on `ageing`, the log mean hazard ratio at the person's current
    age, so their hazard ratio relative to people of the same age stays constant as they age.
    """

    ageing: AgeAdjustment = AgeAdjustment()

    def compute_hazard_ratio(self, people: pd.DataFrame) -> FloatArray:
        """Return each person's hazard relative to the baseline hazard for their current age."""
        age_effect = np.exp(self.ageing.interpolate_level(people[AGE]))
        return super().compute_hazard_ratio(people) / age_effect


class LifetimeEquation(AgeScaleCoxModel, CauseSpecificModel):
    """One group's Cox models of the outcome and of competing death, with age as the time scale."""

    family: ClassVar[str] = "lifetime"

    competing: AgeScaleCoxModel

    @model_validator(mode="after")
    def _validate_causes(self) -> Self:
        """Check that both causes cover the same ages, with strictly increasing hazards."""
        if (self.days[0], self.days[-1]) != (self.competing.days[0], self.competing.days[-1]):
            raise ValueError("equations and other_deaths must cover the same groups and ages")
        if any((np.diff(fit.hazard) <= 0).any() for fit in (*self.fits, *self.competing.fits)):
            raise ValueError("each cumulative hazard must be strictly increasing")
        return self

    @property
    def age_range(self) -> tuple[int, int]:
        """The minimum and maximum age, in whole years, that the baseline hazards cover."""
        age_days = self.days
        return round(age_days[0] / DAYS_PER_YEAR), round(age_days[-1] / DAYS_PER_YEAR)

    def covers_ages(self, age: FloatArray, to_age: FloatArray | float) -> BoolArray:
        """Return whether each interval from `age` to `to_age` is within the model's age range."""
        return (age >= self.age_range[0] - AGE_TOLERANCE_YEARS) & (
            to_age <= self.age_range[1] + AGE_TOLERANCE_YEARS
        )

    def find_exclusions(
        self, people: pd.DataFrame, horizon_days: int | None
    ) -> dict[str, BoolArray]:
        """Return the row mask, by its reason, of people with an age that the model does not cover.

        The model must cover every age from baseline to `horizon_days`.
        """
        age = people[AGE].to_numpy(dtype=float)
        is_covered = self.covers_ages(age, age + (horizon_days or 0) / DAYS_PER_YEAR)
        reason = f"age is missing, or outside {self.format_horizons()} by the longest horizon"
        return {reason: ~is_covered}

    def build_predictions(self, inputs: ModelInputs) -> Predictions:
        """Return risk curves, with a linear predictor that includes the effect of age.

        That effect is the log baseline hazard accrued within a year of each person's age.
        """
        predictions = super().build_predictions(inputs)
        age = inputs.frame[AGE]
        earlier, later = np.interp(age_to_days([age - 1, age + 1]), self.days, self.pooled_hazard)
        hazard = self.compute_hazard_ratio(inputs.frame) * (later - earlier)
        return replace(predictions, linear_predictor=np.log(hazard))

    @property
    def last_day(self) -> int:
        """The longest prediction horizon, which applies to a person of the minimum age."""
        return self.days[-1] - self.days[0]

    @property
    def tabulated_days(self) -> tuple[int, ...]:
        return ()

    def supports_horizon(self, horizon_days: float | None) -> bool:
        """Return whether `horizon_days` is supported for a person of the minimum age."""
        return horizon_days is not None and 0 < horizon_days <= self.last_day

    def format_horizons(self) -> str:
        return "the ages {} to {}".format(*self.age_range)

    def select_grid_days(self) -> IntArray:
        """Return every age, in days, at which either cause's baseline hazard is stored."""
        return np.union1d(self.days, self.competing.days)

    def locate_period(
        self, people: pd.DataFrame, horizon_days: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return each person's age in days now and at the horizon; raise if one is not covered."""
        age = people[AGE].to_numpy(dtype=float)
        if not self.covers_ages(age, age + horizon_days / DAYS_PER_YEAR).all():
            raise InputError(f"the model covers {self.format_horizons()}")
        return age_to_days(age), age_to_days(age) + horizon_days
