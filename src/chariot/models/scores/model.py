"""A published score as a `StudyModel`, so that it can be validated like any other model."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import pandas as pd

from chariot.errors import InputError, raise_if_errors
from chariot.models.equation import Equation
from chariot.models.estimand import RiskType
from chariot.models.scores import UNIT_CONVERSIONS, find_equation
from chariot.models.scores.equation import Endpoint, PublishedEquation
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.study.base import to_horizon_days
from chariot.study.cohort import Predictor


class ScoreEquation(Equation):
    """One outcome of a published score, at the horizons for which it was published."""

    family: ClassVar[str] = "score"

    score: str  # a key of `EQUATIONS`
    outcome: str  # the name of one of the score's outcomes
    converted_lipids: tuple[str, ...] = ()  # the score's inputs that the data give in another unit

    @classmethod
    def from_name(cls, name: str, has_column: Callable[[str], bool]) -> ScoreEquation:
        """Return the equation called `name`, which is "SCORE" or "SCORE:OUTCOME".

        The outcome defaults to the score's first. `has_column` tests whether the data have a
        column. A lipid is marked for conversion if the data have it only in the other unit (mg/dL
        or mmol/L).
        """
        score_name, _, outcome = name.partition(":")
        published = find_equation(score_name)
        outcomes = [endpoint.name for endpoint in published.outcomes]
        if outcome and outcome not in outcomes:
            raise InputError(
                f"{score_name} has no outcome {outcome}; choose {' or '.join(outcomes)}"
            )
        input_names = [column.name for column in published.inputs]
        converted_lipids = tuple(
            lipid
            for lipid, (other_column, _) in UNIT_CONVERSIONS.items()
            if lipid in input_names and has_column(other_column.name) and not has_column(lipid)
        )
        return cls(
            score=published.name, outcome=outcome or outcomes[0], converted_lipids=converted_lipids
        )

    @property
    def published(self) -> PublishedEquation:
        """The published definition of the score named `self.score`."""
        return find_equation(self.score)

    @property
    def endpoint(self) -> Endpoint:
        """The published definition of the outcome named `self.outcome`."""
        return {endpoint.name: endpoint for endpoint in self.published.outcomes}[self.outcome]

    @property
    def predictors(self) -> tuple[Predictor, ...]:
        """The score's inputs, with each lipid in the unit that the data use (mg/dL or mmol/L)."""
        return tuple(
            # Each entry of `UNIT_CONVERSIONS` is (column in the other unit, conversion factor).
            UNIT_CONVERSIONS[column.name][0] if column.name in self.converted_lipids else column
            for column in self.published.inputs
        )

    @property
    def risk_type(self) -> RiskType:
        """Cumulative incidence if the score models competing deaths; else net risk."""
        return "cumulative_incidence" if self.endpoint.competing else "net_risk"

    @property
    def variables(self) -> list[str]:
        return [predictor.name for predictor in self.predictors]

    @property
    def tabulated_days(self) -> tuple[int, ...]:
        """The horizons for which the score was published, in days, in increasing order."""
        return tuple(map(to_horizon_days, sorted(self.endpoint.years)))

    @property
    def last_day(self) -> int:
        """The longest horizon for which the score was published, in days."""
        return self.tabulated_days[-1]

    def find_exclusions(
        self, people: pd.DataFrame, horizon_days: int | None
    ) -> dict[str, BoolArray]:
        """Return row masks, by reason, of the people outside the score's target population.

        Raise `InputError` for an impossible value, which suggests the wrong unit.
        """
        raise_if_errors(
            [
                f"patients: {column.name} has values outside {column.range[0]:g} to "
                f"{column.range[1]:g} {column.unit}; check its unit, or list any codes for a "
                "missing value in data.missing"
                for column in self.predictors
                if column.range and not people[column.name].dropna().between(*column.range).all()
            ]
        )
        return self.published.exclusions(people)

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return each row's risk by `horizon_days`, even outside the score's target population."""
        self.require_horizon(horizon_days)
        years = next(y for y in self.endpoint.years if to_horizon_days(y) == horizon_days)
        # Convert lipids from the data's unit to the score's (mg/dL or mmol/L).
        for lipid in self.converted_lipids:
            other_column, factor = UNIT_CONVERSIONS[lipid]
            data = data.assign(**{lipid: data[other_column.name] * factor})
        risks = self.published.risks(data)
        return np.array(risks[self.published.format_column_name(self.endpoint, years)])
