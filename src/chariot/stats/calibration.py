"""Smooth calibration models, and their summaries of calibration error.

Censored outcomes follow Austin et al. (2020, 2022). Binary outcomes follow Cox (1958) and Austin
and Steyerberg (2019).
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.influence import CoxInfluence, estimate_single_coefficient
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import ConvergenceError, fit_newton
from chariot.stats.estimate import Estimate
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.knots import compute_weighted_quantiles, select_knots
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.stats.linear_algebra import Cholesky
from chariot.stats.links import from_cloglog, to_cloglog, to_finite_logit
from chariot.stats.logistic import LogisticLikelihood, LogisticState, fit_intercept

ERROR_QUANTILES = np.array([0.5, 0.9])
# Size of the simulation that gives the standard errors of ICI, E50 and E90.
SIMULATION_POINT_COUNT, SIMULATION_DRAW_COUNT = 200, 200


LOGISTIC_TOLERANCE = 1e-12  # of the Newton decrement
MAX_CERTAIN_PROPORTION = 0.1  # of predicted risks that are exactly 0 or 1


class CalibrationErrors(NamedTuple):
    """The mean (ICI), median (E50) and 90th percentile (E90) of |observed − predicted risk|."""

    ici: Estimate
    e50: Estimate
    e90: Estimate


class CalibrationModel(ABC):
    """A regression of the outcome on a restricted cubic spline of a model's `linear_predictor`.

    `sample_weight` weights the patients in summaries such as the mean calibration error.
    """

    def __init__(
        self, linear_predictor: FloatArray, sample_weight: FloatArray, knot_count: int
    ) -> None:
        if linear_predictor.min() == linear_predictor.max():
            raise InputError("calibration needs risks that differ between patients")
        self._linear_predictor = linear_predictor
        self._predictor_mean = linear_predictor.mean()
        self._sample_weight = sample_weight
        self._knot_count = knot_count

    @property
    @abstractmethod
    def slope(self) -> Estimate:
        """The calibration slope: the coefficient of `linear_predictor` as a linear term."""

    @abstractmethod
    def to_risk(self, linear_predictor: FloatArray, log_baseline: float) -> FloatArray:
        """Convert `linear_predictor` to the risks predicted by the model under validation.

        `log_baseline` is that model's log cumulative baseline hazard at the prediction horizon. It
        is ignored for a binary outcome.
        """

    @abstractmethod
    def to_linear_predictor(self, risk: FloatArray, log_baseline: float) -> FloatArray:
        """Return the inverse of `to_risk`."""

    @abstractmethod
    def predict_observed_risk(self, horizon: float) -> FloatArray:
        """Return each patient's observed risk by `horizon`, from the calibration curve."""

    @abstractmethod
    def evaluate_curve(
        self, linear_predictor: FloatArray, horizon: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the calibration curve's risks by `horizon` at `linear_predictor`, and a matrix L.

        The delta-method covariance of those risks is L @ L.T.
        """

    def compute_calibration_errors(self, risk: FloatArray, horizon: float) -> CalibrationErrors:
        """Return the mean (ICI), median (E50) and 90th percentile (E90) of |observed − `risk`|.

        Observed risks by `horizon` come from the calibration curve. There are no standard errors.
        """
        absolute_error = np.abs(self.predict_observed_risk(horizon) - risk)
        if self._sample_weight.min() == self._sample_weight.max():
            statistics = [absolute_error.mean(), *np.quantile(absolute_error, ERROR_QUANTILES)]
        else:
            order = np.argsort(absolute_error)
            error_quantiles = compute_weighted_quantiles(
                absolute_error[order], self._sample_weight[order], ERROR_QUANTILES
            )
            statistics = [np.average(absolute_error, weights=self._sample_weight), *error_quantiles]
        return CalibrationErrors(*map(Estimate, statistics))

    def add_standard_errors(
        self, errors: CalibrationErrors, horizon: float, log_baseline: float
    ) -> CalibrationErrors:
        """Add standard errors to the mean, median and 90th percentile of |observed − predicted|.

        An absolute error is not differentiable at 0, so the delta method does not apply. Instead,
        calibration curves are simulated from their sampling distribution.

        `log_baseline` is the evaluated model's log cumulative baseline hazard at `horizon`.
        """
        # Evenly spaced quantiles of the linear predictor stand in for the patients.
        grid = compute_weighted_quantiles(
            *self._predictor_distribution,
            (np.arange(SIMULATION_POINT_COUNT) + 0.5) / SIMULATION_POINT_COUNT,
        )
        # `loadings` is a matrix square root of the covariance of the `observed` risks.
        observed, loadings = self.evaluate_curve(grid, horizon)
        noise = (
            np.random.default_rng(0).normal(size=(SIMULATION_DRAW_COUNT, loadings.shape[1]))
            @ loadings.T
        )
        predicted = self.to_risk(grid, log_baseline)
        # The axes are (scenario, draw, grid point). The first scenario has the estimated
        # miscalibration. The second is the null hypothesis of perfect calibration.
        simulated_errors = np.abs([noise + observed - predicted, noise])
        # Summarise over grid points. Each result has the axes (statistic, draw).
        simulated_statistics, null_statistics = np.stack(
            [
                simulated_errors.mean(axis=2),
                *np.quantile(simulated_errors, ERROR_QUANTILES, axis=2),
            ],
            axis=1,
        )
        standard_errors = simulated_statistics.std(axis=1)
        # Sampling noise makes each statistic positive even under perfect calibration. Its root
        # mean square in that scenario is returned too, as a measure of this upward bias.
        null_rms = np.sqrt(np.mean(null_statistics**2, axis=1))
        rows = zip(errors, standard_errors, null_rms, strict=True)
        return CalibrationErrors(
            *(
                Estimate(statistic.estimate, standard_error, null_rms=rms)
                for statistic, standard_error, rms in rows
            )
        )

    @cached_property
    def _predictor_distribution(self) -> tuple[FloatArray, np.ndarray]:
        """The distinct values of the linear predictor, and the total weight of each."""
        if self._sample_weight.min() == self._sample_weight.max():
            return np.unique(self._linear_predictor, return_counts=True)
        values, inverse_indices = np.unique(self._linear_predictor, return_inverse=True)
        return values, np.bincount(inverse_indices, self._sample_weight)

    def _select_knots(self) -> tuple[float, ...]:
        """Return the spline's knots, or none if the predictor has too few distinct values."""
        values, counts = self._predictor_distribution
        if len(values) <= self._knot_count:
            return ()
        return select_knots(values - self._predictor_mean, counts, self._knot_count)

    def _build_design(self, knots: tuple[float, ...]) -> DesignMatrix:
        """Build a spline of the centred linear predictor with `knots`, or a linear term if none."""
        # "score" names the centred linear predictor.
        spec = ModelSpec.from_main_effects(Basis(variable="score", knots=knots))
        return DesignMatrix(spec, {"score": self._linear_predictor - self._predictor_mean})

    def _build_spline_rows(self, spec: ModelSpec, linear_predictor: FloatArray) -> FloatArray:
        """Return the spline's design matrix at new values of `linear_predictor`.

        `spec` is the column specification from `_build_design`, in which the centred linear
        predictor is named "score".
        """
        return spec.build_matrix(pd.DataFrame({"score": linear_predictor - self._predictor_mean}))


def _compute_risk_loadings(
    centred_x: FloatArray, covariance: FloatArray, risk_derivative: FloatArray
) -> FloatArray:
    """Return a matrix L, where L @ L.T is the delta-method covariance of a regression's risks.

    `centred_x` has one row of covariates per risk. `covariance` is that of the intercept and the
    coefficients. `risk_derivative` is each risk's derivative with respect to the linear predictor.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    covariance_root = eigenvectors * eigenvalues.clip(0) ** 0.5
    predictor_gradient = np.column_stack([np.ones(len(centred_x)), centred_x])
    return risk_derivative[:, None] * (predictor_gradient @ covariance_root)


class SplineCalibrationModel(CalibrationModel):
    """A Cox model of the outcome on a restricted cubic spline of `linear_predictor`.

    `linear_predictor` is log(−log(1 − risk)), up to a constant. `sample_weight` weights the
    distribution of risks. Standard errors are robust if there are `weights`, or offsets that encode
    weights.
    """

    def __init__(
        self,
        follow_up: FollowUp,
        weights: FloatArray | None,
        linear_predictor: FloatArray,
        sample_weight: FloatArray,
        knot_count: int,
    ) -> None:
        """Fit the Cox model with a linear term only. The spline model is fitted on first use.

        `weights` weight the patients in the Cox fit, and `sample_weight` weights them in summaries
        such as the mean calibration error.
        """
        super().__init__(linear_predictor, sample_weight, knot_count)
        self._risk_sets = RiskSets(follow_up)
        self._weights = weights
        # Weights call for robust standard errors. Offsets do too, since they can encode weights.
        self._is_robust = weights is not None or bool(follow_up.offset.any())
        # With no knots, the spline is a linear term. The fit starts from a slope of 1.
        self._linear_likelihood = self._build_likelihood(knots=())
        self._linear_fit = fit_newton(self._linear_likelihood, start=np.ones(1))
        if self._linear_fit.infinite or self._linear_fit.aliased:
            raise ConvergenceError("there are too few events for a calibration curve")

    @cached_property
    def slope(self) -> Estimate:
        """The calibration slope: the Cox coefficient of `linear_predictor` as a linear term."""
        return estimate_single_coefficient(
            self._linear_likelihood, self._linear_fit, self._is_robust
        )

    def to_risk(self, linear_predictor: FloatArray, log_baseline: float) -> FloatArray:
        return from_cloglog(linear_predictor + log_baseline)

    def to_linear_predictor(self, risk: FloatArray, log_baseline: float) -> FloatArray:
        return to_cloglog(risk) - log_baseline

    def predict_observed_risk(self, horizon: float) -> FloatArray:
        """Return each patient's observed risk by `horizon`, from the calibration curve."""
        return -np.expm1(-self._spline_fit.compute_cumulative_hazard(horizon) * self._relative_risk)

    def evaluate_curve(
        self, linear_predictor: FloatArray, horizon: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the calibration curve's risks by `horizon` at `linear_predictor`, and a matrix L.

        The delta-method covariance of those risks is L @ L.T.
        """
        x = self._build_spline_rows(self._spline_fit.terms, linear_predictor)
        hazard = self._spline_fit.compute_cumulative_hazard(horizon) * np.exp(
            x @ self._spline_fit.beta - self._spline_fit.centre
        )
        # With H the cumulative hazard, log H(x) = log H(x0) + (x − x0) @ beta for a reference row
        # x0. `covariance` is the joint covariance of log H(x0) and beta.
        x0, covariance = self._influence.compute_log_hazard_covariance(horizon, self._is_robust)
        risk_derivative = hazard * np.exp(-hazard)  # with respect to log H
        return -np.expm1(-hazard), _compute_risk_loadings(x - x0, covariance, risk_derivative)

    def estimate_mean_observed_risk(
        self, horizon: float, with_standard_error: bool = True
    ) -> Estimate:
        """Estimate the mean over patients of the calibration curve's risk by `horizon`."""
        mean = self.predict_observed_risk(horizon).mean()
        if not with_standard_error:
            return Estimate(float(mean))
        # The influence on the mean is `mean` times the influence on its log.
        return Estimate.from_influence(
            mean, mean * self._influence.compute_for_log_mean_risk(horizon)
        )

    @cached_property
    def _spline_likelihood(self) -> PartialLikelihood:
        """The Cox partial likelihood of a spline of the linear predictor.

        If the predictor has too few distinct values for the knots, a linear term is used instead.
        """
        knots = self._select_knots()
        return self._build_likelihood(knots) if knots else self._linear_likelihood

    @cached_property
    def _spline_fit(self) -> CoxFit:
        """The Cox fit of the spline model, started from the linear model's coefficient."""
        # With no events at the lowest risks, a coefficient diverges. That is accepted, because the
        # curve then correctly gives an observed risk of 0 there.
        nonlinear_count = len(self._spline_likelihood.design.column_centres) - 1
        return fit_newton(
            self._spline_likelihood, np.pad(self._linear_fit.beta, (0, nonlinear_count))
        )

    @cached_property
    def _influence(self) -> CoxInfluence:
        """The spline fit's per-patient influence functions, from which standard errors follow."""
        return CoxInfluence(self._spline_likelihood, self._spline_fit)

    @cached_property
    def _relative_risk(self) -> FloatArray:
        """Each patient's hazard ratio under the spline model, relative to its baseline hazard."""
        design = self._spline_likelihood.design
        fit = self._spline_fit
        # `design` has centred columns, but the baseline hazard is for an uncentred linear predictor
        # equal to `fit.centre`.
        centring_correction = design.column_centres @ fit.beta - fit.centre
        return np.exp(design.compute_linear_predictor(fit.beta) + centring_correction)

    def _build_likelihood(self, knots: tuple[float, ...]) -> PartialLikelihood:
        """Build the partial likelihood of a spline with `knots`, or of a linear term if none."""
        return PartialLikelihood(
            self._build_design(knots), self._risk_sets, self._weights, are_frequency_weights=False
        )


def _compute_log_odds(risk: FloatArray) -> FloatArray:
    """Return logit(`risk`), after moving risks of exactly 0 or 1 just inside (0, 1).

    Raise `InputError` if there are so many such risks that this could affect the results.
    """
    if np.isin(risk, (0, 1)).mean() > MAX_CERTAIN_PROPORTION:
        raise InputError("too many predicted risks are exactly 0 or 1")
    return to_finite_logit(risk)


def estimate_calibration_intercept(
    event: BoolArray, risk: FloatArray, weights: FloatArray | None
) -> Estimate:
    """Estimate the intercept of a logistic model of `event` whose offset is logit(`risk`).

    It is above 0 if the risks are too low. Its standard error is robust if there are `weights`.
    """
    log_odds = _compute_log_odds(risk)
    sample_weight = np.ones(len(risk)) if weights is None else weights
    intercept = fit_intercept(log_odds, event, sample_weight)
    fitted = expit(log_odds + intercept)
    if not (information := sample_weight @ (fitted * (1 - fitted))):
        raise InputError("calibration needs patients with and without the outcome")
    if weights is None:
        return Estimate(intercept, float(information**-0.5))
    return Estimate.from_influence(intercept, weights * (event - fitted) / information)


class LogisticCalibrationModel(CalibrationModel):
    """A logistic model of `event` on a spline of logit(`risk`). Horizons and baselines are ignored.

    Standard errors are robust if there are sampling `weights`.
    """

    def __init__(
        self, event: BoolArray, risk: FloatArray, weights: FloatArray | None, knot_count: int
    ) -> None:
        """Fit the model with a linear term only. The spline model is fitted on first use."""
        sample_weight = np.ones(len(risk)) if weights is None else weights
        super().__init__(_compute_log_odds(risk), sample_weight, knot_count)
        self._event = event
        self._is_robust = weights is not None  # whether to use the sandwich variance
        likelihood = LogisticLikelihood(self._build_design(knots=()), event, weights)
        fit = fit_newton(likelihood, tolerance=LOGISTIC_TOLERANCE)
        if fit.infinite or fit.aliased:
            raise ConvergenceError("the risks separate the outcomes, so the slope is infinite")
        # The linear model's coefficients, fitted risks and residuals.
        self._linear_state = likelihood.evaluate(fit.beta)

    @cached_property
    def slope(self) -> Estimate:
        """The calibration slope: the coefficient of logit(risk) as a linear term."""
        # `_linear_state` is the fit without spline terms. Its `coefficients` omit the intercept,
        # but the covariance matrix has the intercept first, so the slope's variance is at [1, 1].
        covariance = self._compute_covariance(self._linear_state)
        return Estimate(float(self._linear_state.coefficients[0]), float(covariance[1, 1] ** 0.5))

    def to_risk(self, linear_predictor: FloatArray, log_baseline: float) -> FloatArray:
        """Convert log odds to risks. `log_baseline` is used only by survival models."""
        return expit(linear_predictor)

    def to_linear_predictor(self, risk: FloatArray, log_baseline: float) -> FloatArray:
        """Return the log odds of `risk`. `log_baseline` is used only by survival models."""
        return logit(risk)

    def predict_observed_risk(self, horizon: float) -> FloatArray:
        """Return each patient's observed risk: their fitted value from the spline model."""
        return self._spline_state.risk

    def evaluate_curve(
        self, linear_predictor: FloatArray, horizon: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the calibration curve's risks at `linear_predictor`, and a matrix R.

        R @ R.T is the covariance matrix of those risks, by the delta method.
        """
        state = self._spline_state
        design = state.likelihood.design
        x = self._build_spline_rows(design.spec, linear_predictor)
        risk = expit(x @ state.coefficients - state.centre)  # `centre` is minus the intercept
        return risk, _compute_risk_loadings(
            x - design.column_centres, self._compute_covariance(state), risk * (1 - risk)
        )

    @cached_property
    def _spline_state(self) -> LogisticState:
        """The spline model's likelihood at its maximum."""
        # With no events at the lowest risks, a coefficient diverges. That is accepted, because the
        # curve then correctly gives an observed risk of 0 there.
        design = self._build_design(self._select_knots())
        likelihood = LogisticLikelihood(design, self._event, self._sample_weight)
        # Start from the linear model's slope, with 0 for each nonlinear spline term.
        start = np.pad(self._linear_state.coefficients, (0, len(design.column_centres) - 1))
        return likelihood.evaluate(fit_newton(likelihood, start).beta)

    def _compute_covariance(self, state: LogisticState) -> FloatArray:
        """Return the covariance matrix of the intercept and coefficients of the fit `state`.

        The design columns are centred. If `_is_robust`, this is the sandwich estimate.
        """
        design = state.likelihood.design
        # `compute_cross_products(w)` is X' diag(w) X, so this is the inverse information.
        inverse = Cholesky.from_matrix(
            design.compute_cross_products(state.variances)
        ).compute_inverse()
        if self._is_robust:
            return inverse @ design.compute_cross_products(state.residuals**2) @ inverse
        return inverse
