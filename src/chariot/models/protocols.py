"""The interface through which any risk model is validated."""

from typing import Protocol, runtime_checkable

import pandas as pd

from chariot.models.estimand import Estimand
from chariot.stats.arrays import FloatArray
from chariot.study.cohort import Predictor


@runtime_checkable
class RiskModel(Protocol):
    """A model that predicts each patient's risk of one outcome.

    A horizon is a number of days from baseline, or None for a binary outcome.
    """

    @property
    def predictors(self) -> tuple[Predictor, ...]:
        """The input variables."""

    @property
    def estimand(self) -> Estimand:
        """What the predicted risks mean."""

    def supports_horizon(self, horizon_days: int | None) -> bool:
        """Return whether the model can predict risk at `horizon_days`."""

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return each row's risk by `horizon_days`. `data` has no missing values."""
