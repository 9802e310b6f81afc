"""The logistic model family, which predicts the probability of a binary outcome."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat, model_validator
from scipy.special import expit

from chariot.errors import InputError
from chariot.models.estimand import RiskType
from chariot.models.intervals import VarianceComponents
from chariot.models.regression import RegressionEquation, RegressionParameters
from chariot.stats.arrays import FloatArray
from chariot.stats.formula.cells import select_cell_rows
from chariot.stats.risk_predictions import Predictions, RiskPredictions
from chariot.study.base import create_omittable_field

if TYPE_CHECKING:
    from chariot.stats.formula.design_matrix import ModelInputs


class LogisticParameters(RegressionParameters):
    """One imputation's fit. The log odds are x·coefficients − `centre`.

    Their variance is `variance_at_means` + (x − `means`)' covariance (x − `means`).
    """

    means: tuple[float, ...] = create_omittable_field(())
    variance_at_means: NonNegativeFloat | None = create_omittable_field(None)  # None if unknown


class LogisticModel(RegressionEquation):
    """The logistic regression of one patient group, such as women, with one fit per imputation."""

    family: ClassVar[str] = "logistic"

    fits: tuple[LogisticParameters, ...]

    @model_validator(mode="after")
    def _validate_means(self) -> Self:
        """Check that each fit has every design column's mean, if confidence intervals need it."""
        if self.has_intervals and {len(fit.means) for fit in self.fits} != {
            len(self.terms.columns)
        }:
            raise ValueError("means must match the size of terms")
        return self

    @property
    def risk_type(self) -> RiskType:
        return "probability"

    @property
    def last_day(self) -> None:
        """The longest prediction horizon: None, because a binary outcome has no horizon."""
        return None

    @property
    def has_intervals(self) -> bool:
        """Whether the variance of the log odds is stored, and the model is unpenalised."""
        return not self.is_penalised and all(fit.variance_at_means is not None for fit in self.fits)

    @cached_property
    def intercept(self) -> float:
        """The log odds if every design column is 0, averaged over imputations.

        A fit's log odds are x·coefficients − `centre`, so its intercept is −`centre`.
        """
        return -float(np.mean([fit.centre for fit in self.fits]))

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None = None) -> FloatArray:
        """Return each row's probability of the outcome. `horizon_days` must be None."""
        if horizon_days is not None:
            raise InputError("a logistic model has no prediction horizon; omit the horizon")
        return expit(self.intercept + self.compute_linear_predictor(data))

    def compute_risk_variance(
        self, people: pd.DataFrame, horizon_days: int | None = None
    ) -> VarianceComponents:
        """Return the variance of each row's log odds, within and between imputations."""
        # Within one imputation, the variance is that of the log odds at the design columns' means,
        # plus (x − means)' covariance (x − means).
        x = self.terms.build_matrix(people)
        within = np.zeros(len(people))
        for fit in self.fits:
            centred = x - fit.means
            slope_variance = np.sum(centred @ fit.covariance_matrix * centred, axis=1).clip(0)
            within += (slope_variance + fit.variance_at_means) / len(self.fits)
        # Disclosure control withholds the interval for some rare combinations of predictor levels.
        within[select_cell_rows(self.without_interval, self.terms, people)] = np.nan
        log_odds = np.array([x @ fit.coefficients - fit.centre for fit in self.fits])
        return VarianceComponents(within, log_odds - log_odds.mean(axis=0))

    def build_predictions(self, inputs: ModelInputs) -> Predictions:
        """Return the patients' risks, from the design matrix that `inputs` caches."""
        linear_predictor = inputs.compute_linear_predictor(self.terms, self.coefficients)
        return RiskPredictions.from_risk(expit(self.intercept + linear_predictor))
