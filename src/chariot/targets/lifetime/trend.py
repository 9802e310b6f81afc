"""A linear calendar-time trend in the log hazard that continues during follow-up.

The current date is the date of birth plus age, and on the age time scale the baseline hazard
absorbs the age component. The trend is therefore fitted on date of birth and then removed from the
baseline. This uses all of follow-up, whereas entry dates alone give an imprecise slope.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from chariot.stats.arrays import FloatArray
from chariot.stats.competing_risks import scale_increments
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.formula.model_spec import ModelSpec
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.step_configs import CohortConfig

# Birth dates are shifted to this age to keep them near the observed calendar times.
REFERENCE_AGE_DAYS = 60 * DAYS_PER_YEAR


@dataclass(frozen=True)
class CalendarTrend:
    """The linear calendar-time term of an age-scale Cox model."""

    variable: str
    column_index: int
    days_per_unit: float  # the length of one unit of `variable`

    @classmethod
    def from_spec(cls, spec: ModelSpec, study: CohortConfig) -> CalendarTrend | None:
        """Return the model's linear calendar-time term, or None if it has no such term.

        The result is also None if the term's time unit is unknown, or if calendar time appears in
        another term, such as a spline or an interaction.
        """
        if (name := study.model.calendar_time) is None:
            return None
        # Find the design columns that use calendar time. Each column is a product of components,
        # and a component's basis lists the variables (`inputs`) from which it is computed.
        column_indices = [
            index
            for index, column in enumerate(spec.columns)
            if any(name in spec.basis_by_component[component].inputs for component in column)
        ]
        days_per_unit = study.columns[name].days_per_unit
        is_single_linear_term = [spec.column_names[index] for index in column_indices] == [name]
        if days_per_unit and is_single_linear_term:
            return cls(name, column_indices[0], days_per_unit)
        return None

    def shift_calendar_time(self, patients: pd.DataFrame, days: np.ndarray | float) -> pd.DataFrame:
        """Return `patients` with the calendar time variable advanced by `days`."""
        return patients.assign(
            **{self.variable: patients[self.variable] + days / self.days_per_unit}
        )

    def shift_to_reference_age(
        self, patients: pd.DataFrame, entry_age_days: np.ndarray
    ) -> pd.DataFrame:
        """Set calendar time to the date at which each patient reaches `REFERENCE_AGE_DAYS`.

        This is the date of birth plus a constant, so it does not change during follow-up.
        """
        return self.shift_calendar_time(patients, REFERENCE_AGE_DAYS - entry_age_days)

    def compute_reference_age_offset(self, age_days: np.ndarray) -> FloatArray:
        """Return the time from a fixed reference age to `age_days`, in calendar time units."""
        return (age_days - REFERENCE_AGE_DAYS) / self.days_per_unit

    def compute_detrended_hazard(self, fit: CoxFit) -> FloatArray:
        """Return the cumulative baseline hazard at each event age, with the date held constant.

        On the age scale, the fitted baseline includes the calendar trend, because the date advances
        with age. Each hazard increment is divided by the trend's hazard ratio at that age.
        """
        log_trend = fit.beta[self.column_index] * self.compute_reference_age_offset(fit.event_times)
        return scale_increments(fit.hazard, np.exp(-log_trend))
