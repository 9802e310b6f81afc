"""The Cox model family, which predicts net risk."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat, model_validator

from chariot.models.estimand import RiskType
from chariot.models.horizons import format_horizons
from chariot.models.intervals import VarianceComponents
from chariot.models.regression import RegressionEquation, RegressionParameters
from chariot.stats.arrays import FloatArray
from chariot.stats.formula.cells import select_cell_rows
from chariot.stats.links import from_cloglog
from chariot.stats.risk_predictions import Predictions, RiskPredictions
from chariot.study.base import create_omittable_field

if TYPE_CHECKING:
    from chariot.stats.formula.design_matrix import ModelInputs


class CoxParameters(RegressionParameters):
    """One imputation's fit. Cumulative hazard is `hazard` × exp(x·coefficients − `centre`)."""

    hazard: tuple[NonNegativeFloat, ...]  # under unchanged care, at each of `CoxModel.days`
    # One entry per time band of `CoxModel.bands`; see `compute_hazard_variance_terms`.
    band_variances: tuple[NonNegativeFloat, ...] = create_omittable_field(())
    band_means: tuple[tuple[float, ...], ...] = create_omittable_field(())


class CoxModel(RegressionEquation):
    """The Cox model of one patient group, such as women, with one fit per imputation."""

    family: ClassVar[str] = "cox"

    days: tuple[int, ...]  # baseline hazard times; interpolated between if the first is 0
    fits: tuple[CoxParameters, ...]
    # Edges, in days, of the time bands for which baseline hazard variances are stored.
    bands: tuple[int, ...] = create_omittable_field(())
    continuous_from: int = create_omittable_field(0)  # no interpolation before this day

    @model_validator(mode="after")
    def _validate_baseline_hazards(self) -> Self:
        """Check that each fit's arrays match the numbers of days and of time bands."""
        days = list(self.days)
        if any(len(fit.hazard) != len(days) for fit in self.fits):
            raise ValueError("fits must match the size of days")
        if not days or days != sorted(set(days)):
            raise ValueError("days must increase")
        # `bands` are the edges of time bands. Each band has one variance, and a mean per column.
        band_count = max(len(self.bands) - 1, 0)
        for fit in self.fits:
            if (
                len(fit.band_variances) != band_count
                or [*map(len, fit.band_means)] != [len(self.terms.columns)] * band_count
            ):
                raise ValueError("band_variances and band_means do not match bands and terms")
        return self

    @property
    def risk_type(self) -> RiskType:
        return "net_risk"

    @property
    def last_day(self) -> int:
        return self.days[-1]

    @property
    def tabulated_days(self) -> tuple[int, ...]:
        """The supported horizons in days, if there is only a fixed set of them; otherwise empty.

        A baseline hazard is interpolated between its `days` only if they start at day 0.
        """
        return self.days if self.days[0] > 0 else ()

    @property
    def has_intervals(self) -> bool:
        """Whether the baseline hazard's variance is stored, and the model is unpenalised."""
        return bool(self.bands) and not self.is_penalised

    def supports_horizon(self, horizon_days: float | None) -> bool:
        """Return whether the baseline hazard is stored at `horizon_days` or can be interpolated.

        Interpolation is allowed from day `continuous_from`, and only if the stored days start at 0.
        """
        if horizon_days is None or not 0 < horizon_days <= self.last_day:
            return False
        is_interpolated = self.days[0] == 0 and horizon_days >= self.continuous_from
        return is_interpolated or horizon_days in self.days

    def format_horizons(self) -> str:
        """Describe the prediction horizons that the model covers, such as "up to 10 years"."""
        return format_horizons(self.days, self.continuous_from)

    @cached_property
    def _baselines(self) -> FloatArray:
        """An array of `days` (row 0) and each imputation's cumulative hazard, cached for speed."""
        return np.array([self.days, *(fit.hazard for fit in self.fits)])

    @cached_property
    def pooled_hazard(self) -> FloatArray:
        """The cumulative baseline hazard at each of `days`, pooled over imputations.

        It starts at 0. Each increment is the geometric mean of the imputations' increments.
        """
        # Row 0 of `_baselines` is `days`. Each later row is one imputation's cumulative hazard.
        with np.errstate(divide="ignore"):  # an increment of 0 stays 0
            increments = np.exp(np.log(np.diff(self._baselines[1:])).mean(axis=0))
        return np.append(0, increments.cumsum())

    def compute_log_baseline(self, days: float) -> float:
        """Return the log cumulative hazard at `days` for a linear predictor of 0, or NaN.

        It is averaged over imputations, and is NaN if the horizon `days` is not supported.
        """
        if not self.supports_horizon(days):
            return np.nan
        stored_days, stored_hazards = self._baselines[0], self._baselines[1:]
        hazards = [np.interp(days, stored_days, hazard) for hazard in stored_hazards]
        # Each stored hazard is for a linear predictor equal to that fit's `centre`.
        with np.errstate(divide="ignore"):
            return float(np.mean(np.log(hazards) - [fit.centre for fit in self.fits]))

    def compute_hazard_ratio(self, people: pd.DataFrame) -> FloatArray:
        """Return each person's hazard ratio relative to the baseline hazard, `pooled_hazard`.

        That baseline is for a linear predictor equal to the mean `centre` of the fits.
        """
        centre = np.mean([fit.centre for fit in self.fits])
        return np.exp(self.compute_linear_predictor(people) - centre)

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return each row's net risk by `horizon_days`: 1 minus the survival probability."""
        log_baseline = self.compute_log_baseline(self.require_horizon(horizon_days))
        return from_cloglog(log_baseline + self.compute_linear_predictor(data))

    def compute_risk_variance(
        self, people: pd.DataFrame, horizon_days: int | None
    ) -> VarianceComponents:
        """Return the variance of each row's log cumulative hazard at `horizon_days`.

        The baseline hazard's variance is stored per time band, whose edges are `bands`. The
        derivative with respect to a band's log hazard is its share of the hazard up to the horizon.
        """
        accrued_edges = np.minimum(self.bands, int(self.require_horizon(horizon_days)))
        hazard = np.mean([fit.hazard for fit in self.fits], axis=0)
        band_hazard = np.diff(np.interp(self.bands, self.days, hazard))
        accrued_hazard = np.diff(np.interp(accrued_edges, self.days, hazard))
        return self.compute_delta_variance(
            people,
            weights=np.tile(accrued_hazard / accrued_hazard.sum(), (len(people), 1)),
            exposed_fraction=accrued_hazard / band_hazard,
        )

    def compute_delta_variance(
        self, people: pd.DataFrame, weights: FloatArray, exposed_fraction: FloatArray
    ) -> VarianceComponents:
        """Return the delta-method variance components of a per-person function of the hazard.

        Follow-up is divided into time bands. These arguments broadcast to (people, bands):

        - `weights`: the function's derivative with respect to each band's log hazard.
        - `exposed_fraction`: the proportion of each band's baseline hazard that falls within the
          prediction period.
        """
        total_weight = weights.sum(axis=1)
        x = self.terms.build_matrix(people) * total_weight[:, None]
        # Variance from the coefficients. The baseline hazard is estimated from them too, so the
        # gradient subtracts each band's mean covariates among those at risk (`band_means`).
        gradient = x - weights @ np.mean([fit.band_means for fit in self.fits], axis=0)
        within = np.einsum("ij,ij->i", gradient @ self.covariance, gradient).clip(0)
        # Variance from the baseline hazard. Part of a band has fewer events than the whole band,
        # so its log hazard has a proportionally larger variance.
        band_variances = np.mean([fit.band_variances for fit in self.fits], axis=0)
        within += (weights**2 / np.maximum(exposed_fraction, 1e-12)) @ band_variances
        # Disclosure control withholds the interval for some rare combinations of predictor levels.
        within[select_cell_rows(self.without_interval, self.terms, people)] = np.nan
        # Each imputation's estimate, to first order, with `centre` subtracted as in its fit.
        band_hazards = np.diff([np.interp(self.bands, self.days, fit.hazard) for fit in self.fits])
        log_hazards = np.log(band_hazards) - [[fit.centre] for fit in self.fits]
        coefficients = np.array([fit.coefficients for fit in self.fits])
        estimates = coefficients @ x.T + log_hazards @ weights.T
        return VarianceComponents(within, estimates - estimates.mean(axis=0))

    def build_predictions(self, inputs: ModelInputs) -> Predictions:
        """Return the linear predictor and baseline hazard, which give the risks at any horizon."""
        linear_predictor = inputs.compute_linear_predictor(self.terms, self.coefficients)
        return RiskPredictions(linear_predictor, self.compute_log_baseline)
