"""Cumulative incidence from cause-specific Cox models of the outcome and of competing events."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd

from chariot.models.cox import CoxModel
from chariot.models.equation import Equation
from chariot.models.estimand import RiskType
from chariot.models.interventions import LogRatios, compute_hazard_ratio
from chariot.models.regression import RegressionEquation
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.competing_risks import CauseSpecificBaselines
from chariot.stats.risk_predictions import Predictions
from chariot.study.base import create_omittable_field

if TYPE_CHECKING:
    from chariot.stats.formula.design_matrix import ModelInputs

COMPETING_TERM_PREFIX = "competing:"  # marks a warning about the competing event's coefficient
GRID_INTERVAL_COUNT = 24  # for each of two spacings: even in time, and even in event days


class CauseSpecificModel(CoxModel):
    """The Cox model of the outcome, together with a Cox model of the competing event.

    If `competing` is None, the competing hazard is 0, so the model predicts net risk.
    """

    family: ClassVar[str] = "cause_specific"

    competing: CoxModel | None = None
    # Whether `hazards` is constant within each month; `days` are then the ends of months.
    is_monthly: bool = create_omittable_field(False)

    @classmethod
    def from_causes(cls, outcome: CoxModel, competing: CoxModel | None) -> Self:
        """Combine the Cox models of the outcome and of the competing event."""
        return cls.model_validate(outcome.get_fields() | {"competing": competing})

    @property
    def risk_type(self) -> RiskType:
        return "cumulative_incidence" if self.competing else "net_risk"

    @property
    def regressions(self) -> tuple[RegressionEquation, ...]:
        """The Cox model of the outcome, followed by any model of the competing event."""
        return (self, self.competing) if self.competing else (self,)

    @property
    def has_intervals(self) -> bool:
        return super().has_intervals and (self.competing is None or self.competing.has_intervals)

    @property
    def last_day(self) -> int:
        """The last day on which the baseline hazards of both causes are known."""
        return min(self.days[-1], self.competing.last_day) if self.competing else self.days[-1]

    def select_imputation(self, index: int) -> Self:
        """Return the model that was fitted to imputation `index`, for both causes."""
        competing = self.competing and self.competing.select_imputation(index)
        return super().select_imputation(index).replace_fields(competing=competing)

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return each row's cumulative incidence of the outcome by `horizon_days`."""
        return self.predict_risk_under(data, horizon_days, {})

    def predict_risk_under(
        self, data: pd.DataFrame, horizon_days: int | None, log_ratios: LogRatios
    ) -> FloatArray:
        """Return each row's cumulative incidence under an intervention.

        `log_ratios` has the intervention's log hazard, odds or risk ratios. They are converted to
        the one hazard ratio that has the same effect on net risk. That ratio multiplies the
        outcome's hazard, and the competing hazard is unchanged.
        """
        start, stop = self.locate_period(data, self.require_horizon(horizon_days))
        outcome_ratio, competing_ratio = self.compute_hazard_ratios(data)
        if log_ratios:
            net_risk, _ = self.hazards.predict_net_risks(
                start, stop, outcome_ratio, competing_ratio
            )
            outcome_ratio = outcome_ratio * compute_hazard_ratio(net_risk, log_ratios)
        return self.hazards.predict_risk(stop, outcome_ratio, competing_ratio, start)

    def build_predictions(self, inputs: ModelInputs) -> Predictions:
        """Return the patients' cumulative incidence at any horizon, for validation.

        This bypasses `CoxModel.build_predictions`, which ignores the competing event.
        """
        return Equation.build_predictions(self, inputs)

    def compute_hazard_ratios(self, people: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
        """Return each person's hazard ratios for the outcome and for the competing event."""
        competing_ratio = (
            self.competing.compute_hazard_ratio(people) if self.competing else np.ones(len(people))
        )
        return self.compute_hazard_ratio(people), competing_ratio

    def locate_period(
        self, people: pd.DataFrame, horizon_days: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return each person's start day (0) and stop day for integrating the baseline `hazards`.

        `hazards` approximates the cumulative hazards by linear interpolation on a coarse grid of
        days. To correct for this, the stop day differs slightly from `horizon_days`. It is the day
        on which the outcome's approximate cumulative hazard equals the exact one at `horizon_days`.
        """
        hazard = np.interp(horizon_days, self.days, self.pooled_hazard)
        stop = np.interp(hazard, self.hazards.outcome_hazard, self.hazards.days)
        return np.zeros(len(people)), np.full(len(people), stop)

    @cached_property
    def hazards(self) -> CauseSpecificBaselines:
        """The baseline cumulative hazards of both causes, on one grid of days."""
        days = self.select_grid_days()
        competing_hazard = (
            np.interp(days, self.competing.days, self.competing.pooled_hazard)
            if self.competing
            else np.zeros(len(days))
        )
        return CauseSpecificBaselines(
            days, np.interp(days, self.days, self.pooled_hazard), competing_hazard
        )

    def select_grid_days(self) -> IntArray:
        """Return a grid of days. Both hazards are treated as constant between consecutive days.

        A grid of every event day would be slow. This one combines evenly spaced days, quantiles of
        the event days, and `bands`: the edges of the periods for which hazard variances are stored.
        """
        if self.is_monthly:  # `days` are the ends of months, so they are already a coarse grid
            return np.union1d(self.days, self.competing.days if self.competing else self.days)
        fractions = np.linspace(0, 1, GRID_INTERVAL_COUNT + 1)
        even_days = (fractions * self.last_day).astype(int)
        event_days = np.quantile(self.days, fractions, method="nearest")
        competing_edges = self.competing.bands if self.competing else ()
        return np.unique([*even_days, *event_days, *self.bands, *competing_edges])


def unify_families(equations: dict[str, Equation]) -> dict[str, Equation]:
    """Make every group's Cox model cause-specific if any is, so that all predict in the same way.

    A group with no competing events is fitted as a plain Cox model, and gets no competing hazard.
    """
    if not any(isinstance(equation, CauseSpecificModel) for equation in equations.values()):
        return equations
    return {
        group: CauseSpecificModel(**equation.get_fields()) for group, equation in equations.items()
    }
