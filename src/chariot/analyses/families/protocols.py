"""The interfaces of a model family's estimator. Only `Estimator` is required."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import pandas as pd

from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.models.equation import Equation
from chariot.stats.arrays import IntArray
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.stats.pooling import PooledEstimate
from chariot.study.step_configs import FitConfig
from chariot.tables import ResultTables


@dataclass(frozen=True)
class FitResult[Fitted: Equation = Equation]:
    """A fitted equation, with any exact baseline hazards that validation can use."""

    equation: Fitted
    # Each imputation's cumulative hazard of the outcome, indexed by event day. Never released.
    baseline_hazards: Sequence[pd.Series] = ()

    @property
    def first_baseline_hazard(self) -> pd.Series | None:
        """The first imputation's cumulative baseline hazard, or None if the family has none."""
        return next(iter(self.baseline_hazards), None)

    def select_imputation(self, index: int) -> FitResult[Fitted]:
        """Return the fit to imputation `index` alone."""
        return FitResult(
            self.equation.select_imputation(index), self.baseline_hazards[index : index + 1]
        )


class Estimator(Protocol):
    """Fits a model family."""

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> FitResult[Any]:
        """Fit the model of one patient `group`, such as women, to its imputed development data."""


@runtime_checkable
class SummarisingEstimator[Fitted: Equation](Protocol):
    """An estimator whose models can be described in tables, such as of coefficients."""

    def summarise(
        self, equation: Fitted, development: Cohort, study: FitConfig, group: str
    ) -> ResultTables:
        """Tabulate `equation`, which was fitted to the `development` patients of `group`."""


@runtime_checkable
class WarmStartEstimator[Fitted: Equation](Protocol):
    """An estimator that refits bootstrap samples quickly, by starting from the original fit."""

    def build_refitter(
        self, equation: Fitted, cohort: Cohort, inputs: ModelInputs, study: FitConfig
    ) -> Callable[[IntArray], Fitted]:
        """Return a function that refits `equation`, with the same terms, to a bootstrap sample.

        Its argument is the number of times that each patient of `cohort` was drawn. `inputs` has
        those patients' predictor values.
        """


class RecalibrationData(NamedTuple):
    """The new patients to whom a saved model is recalibrated."""

    imputed: ImputedCohort
    prepare_inputs: Callable[[pd.DataFrame], pd.DataFrame]  # recodes patients for the model
    offsets: Mapping[str, float]  # the model's log hazard ratios of treatment changes


class Recalibration[Fitted: Equation](NamedTuple):
    """Two updates of a saved equation, and the calibration slope that the second one applies."""

    level: Fitted  # a new intercept or baseline hazard
    level_and_slope: Fitted  # the same, after the coefficients are multiplied by the slope
    slope: PooledEstimate


@runtime_checkable
class RecalibratingEstimator[Fitted: Equation](Protocol):
    """An estimator that can update a saved equation for a new population."""

    def recalibrate(
        self, equation: Fitted, data: RecalibrationData, study: FitConfig
    ) -> Recalibration[Fitted]:
        """Refit the overall level of risk, and the calibration slope, to `data`."""
