"""The estimator of the Cox family, which treats competing events as censoring."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from chariot.analyses.baseline_grid import BaselineHazardGrid
from chariot.analyses.development import (
    fit_cox_model,
    get_penalty,
    refit_first_imputation,
    validate_and_build_spec,
)
from chariot.analyses.families.protocols import FitResult, Recalibration, RecalibrationData
from chariot.analyses.hazard_ratios import summarise_regression
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort, build_group_formula
from chariot.errors import InputError
from chariot.models.cox import CoxModel, CoxParameters
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_calibration_slope, fit_newton, refit_warm_start
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix, ModelInputs
from chariot.stats.pooling import apply_rubins_rules
from chariot.stats.sorting import searchsorted_right
from chariot.study.step_configs import FitConfig
from chariot.tables import ResultTables


class CoxEstimator:
    """Fits, summarises, refits and recalibrates a Cox model with fixed treatment offsets."""

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> FitResult[CoxModel]:
        """Fit the study's formula to each imputation of one patient `group`, such as women."""
        if study.model.is_binary:
            raise InputError(
                "model.outcome_type is binary, but a cox model needs follow-up times; set "
                "model.family to logistic"
            )
        formula = build_group_formula(study, group)
        spec, warnings = validate_and_build_spec(formula, imputed, study, group)
        return fit_cox_model(spec, imputed, study, warnings)

    def summarise(
        self, equation: CoxModel, development: Cohort, study: FitConfig, group: str
    ) -> ResultTables:
        """Tabulate the sample size, coefficients, hazard ratios and full equation."""
        return summarise_regression(equation, development, study, group)

    def build_refitter(
        self, equation: CoxModel, cohort: Cohort, inputs: ModelInputs, study: FitConfig
    ) -> Callable[[IntArray], CoxModel]:
        """Return a function that refits `equation` to a bootstrap sample of `cohort`.

        Its argument is the number of times that each patient was drawn. Each refit starts from the
        original coefficients. A coefficient that would diverge gets a weak normal prior.
        """
        design = inputs.get_design(equation.terms)
        likelihood, original_fit = refit_first_imputation(equation, cohort, study, design)
        solver = partial(refit_warm_start, previous_fit=original_fit, with_covariance=False)

        def refit(frequency_weights: IntArray) -> CoxModel:
            """Return the equation with the coefficients and baseline hazard of a weighted fit."""
            weighted_likelihood = likelihood.with_weights(frequency_weights.astype(float))
            fit = get_penalty(equation).fit(weighted_likelihood, solver).fit
            parameters = equation.fits[0].replace_fields(
                coefficients=tuple(fit.beta.tolist()),
                centre=fit.centre,
                hazard=tuple(fit.compute_cumulative_hazard(equation.days).tolist()),
            )
            return equation.replace_fields(fits=(parameters,))

        return refit

    def recalibrate(
        self, equation: CoxModel, data: RecalibrationData, study: FitConfig
    ) -> Recalibration[CoxModel]:
        """Return two updates of `equation` for the patients in `data`, and the calibration slope.

        `level` has a re-estimated baseline hazard. `level_and_slope` also has its coefficients
        multiplied by the calibration slope.
        """
        slopes, standard_errors = [], []
        for cohort in track_progress(data.imputed, "calibration slopes fitted"):
            fit = fit_calibration_slope(*_build_regression_inputs(equation, cohort, data))
            slopes.append(fit.beta[0])
            standard_errors.append(np.sqrt(fit.covariance[0, 0]))
        return Recalibration(
            level=refit_baseline_hazard(equation, data, study, slopes=[1] * len(slopes)),
            level_and_slope=refit_baseline_hazard(equation, data, study, slopes),
            slope=apply_rubins_rules(slopes, standard_errors),
        )


def fit_without_offsets(
    design: DesignMatrix, time: np.ndarray, event: BoolArray, ridge: FloatArray | None = None
) -> CoxFit:
    """Fit a Cox model that ignores treatment changes. `ridge` has any penalty of each column."""
    risk_sets = RiskSets(FollowUp.from_times(time, event))
    return fit_newton(PartialLikelihood(design, risk_sets, ridge=ridge))


def _build_regression_inputs(
    equation: CoxModel, cohort: Cohort, data: RecalibrationData
) -> tuple[RiskSets, FloatArray]:
    """Return the risk sets of `cohort`, and the saved equation's linear predictor in it."""
    return (
        RiskSets(cohort.build_follow_up(data.offsets)),
        equation.compute_linear_predictor(data.prepare_inputs(cohort.patients)),
    )


def refit_baseline_hazard(
    equation: CoxModel, data: RecalibrationData, study: FitConfig, slopes: Sequence[float]
) -> CoxModel:
    """Return `equation` with its baseline hazard re-estimated in each imputation of `data`.

    `slopes` has one calibration slope per imputation, which multiplies the pooled coefficients.
    """
    grid = BaselineHazardGrid.from_cohort(data.imputed.observed, study)
    covariance = np.mean([fit.covariance for fit in equation.fits], axis=0)
    fits = []
    for cohort, slope in zip(data.imputed, slopes, strict=True):
        risk_sets, linear_predictor = _build_regression_inputs(equation, cohort, data)
        # Evaluate a Cox model of the linear predictor alone, with its coefficient fixed at `slope`.
        likelihood = PartialLikelihood(DesignMatrix.from_columns(score=linear_predictor), risk_sets)
        evaluation = likelihood.evaluate(np.array([float(slope)]))
        cumulative_hazard = np.append(0, np.cumsum(evaluation.hazard_increments))
        parameters = CoxParameters(
            coefficients=tuple(slope * equation.coefficients),
            covariance=tuple(slope**2 * covariance),
            centre=evaluation.centre,
            hazard=tuple(cumulative_hazard[searchsorted_right(risk_sets.times, grid.days)]),
        )
        fits.append(parameters)
    return equation.replace_fields(
        fits=tuple(fits),
        bands=(),  # drop the time bands in which the old baseline hazard's variance was stored
        exact_digest=None,  # drop the hash of the original fit
        # `support.cells` are event counts by predictor level, kept for disclosure control.
        **grid.build_fields(equation.support.cells if equation.support else ()),
    )
