"""The estimator of the logistic family, for binary outcomes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from chariot.analyses import schemas
from chariot.analyses.development import (
    fit_likelihoods,
    get_penalty,
    list_fit_warnings,
    list_non_estimable_terms,
    select_penalty,
    validate_and_build_spec,
)
from chariot.analyses.families.protocols import FitResult, Recalibration, RecalibrationData
from chariot.analyses.hazard_ratios import summarise_regression
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort, build_group_formula
from chariot.models.logistic import LogisticModel, LogisticParameters
from chariot.models.regression import EventCounts
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, IntArray
from chariot.stats.cox.solver import fit_newton, refit_warm_start
from chariot.stats.formula.cells import ContingencyCell, count_cell_outcomes
from chariot.stats.formula.design_matrix import DesignMatrix, ModelInputs
from chariot.stats.formula.model_spec import ModelSpec
from chariot.stats.logistic import LogisticFit, LogisticLikelihood, fit_intercept
from chariot.stats.pooling import apply_rubins_rules
from chariot.study.step_configs import FitConfig
from chariot.tables import ResultTables


class LogisticEstimator:
    """Fits, summarises, refits and recalibrates a logistic regression."""

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> FitResult[LogisticModel]:
        """Fit the study's formula to each imputation of one patient `group`, such as women."""
        formula = build_group_formula(study, group)
        spec, warnings = validate_and_build_spec(formula, imputed, study, group)
        penalty = select_penalty(imputed, study, partial(_build_likelihood, spec))
        fits = []
        weak_prior_columns = set[str]()
        likelihoods = (
            _build_likelihood(spec, cohort)
            for cohort in track_progress(imputed, "imputations fitted")
        )
        for likelihood, fit, columns_with_prior in fit_likelihoods(likelihoods, penalty):
            fits.append(fit)
            weak_prior_columns.update(columns_with_prior)
            del likelihood  # frees its design matrix before the next one is built
        patients, event = imputed.observed.patients, imputed.observed.event
        equation = LogisticModel(
            terms=spec,
            fits=tuple(map(_extract_parameters, fits)),
            caveats=(*warnings, *list_fit_warnings(fits, weak_prior_columns, patients, study)),
            # `unsound` names the aliased or infinite coefficients.
            unsound=list_non_estimable_terms(fits),
            penalty=penalty.strength,
            penalty_method=penalty.method,
            # `support` has the event counts that disclosure control checks.
            support=_count_outcomes(event, count_cell_outcomes(spec, patients, event)),
        )
        return FitResult(equation)

    def summarise(
        self, equation: LogisticModel, development: Cohort, study: FitConfig, group: str
    ) -> ResultTables:
        """Tabulate the sample size, coefficients, odds ratios and full equation."""
        return summarise_regression(equation, development, study, group, schemas.ODDS_RATIOS)

    def build_refitter(
        self, equation: LogisticModel, cohort: Cohort, inputs: ModelInputs, study: FitConfig
    ) -> Callable[[IntArray], LogisticModel]:
        """Return a function that refits `equation` to a bootstrap sample of `cohort`.

        Its argument is the number of times that each patient was drawn.
        """
        design = inputs.get_design(equation.terms)
        likelihood = LogisticLikelihood(design, cohort.event)
        penalty = get_penalty(equation)
        original_fit = penalty.fit(likelihood).fit
        solver = partial(refit_warm_start, previous_fit=original_fit, with_covariance=False)

        def refit(frequency_weights: IntArray) -> LogisticModel:
            """Return the equation with the coefficients and intercept of a weighted fit."""
            weighted_likelihood = likelihood.with_weights(frequency_weights.astype(float))
            fit = penalty.fit(weighted_likelihood, solver).fit
            parameters = equation.fits[0].replace_fields(
                coefficients=tuple(fit.beta.tolist()), centre=fit.centre
            )
            return equation.replace_fields(fits=(parameters,))

        return refit

    def recalibrate(
        self, equation: LogisticModel, data: RecalibrationData, study: FitConfig
    ) -> Recalibration[LogisticModel]:
        """Re-estimate the intercept in `data`, without and with a calibration slope."""
        intercepts, slope_fits = [], []
        for cohort in track_progress(data.imputed, "calibration slopes fitted"):
            score = equation.compute_linear_predictor(data.prepare_inputs(cohort.patients))
            intercepts.append(fit_intercept(score, cohort.event, np.ones(len(cohort))))
            design = DesignMatrix.from_columns(score=score)
            slope_fits.append(fit_newton(LogisticLikelihood(design, cohort.event)))
        slopes = [fit.beta[0] for fit in slope_fits]
        # `support` has the event counts that disclosure control checks. Take the totals from
        # `data`, and keep any existing counts by combination of predictor levels (`cells`).
        cells = equation.support.cells if equation.support else ()
        equation = equation.replace_fields(
            support=_count_outcomes(data.imputed.observed.event, cells)
        )
        # `level` updates only the intercept. A fit's intercept is minus its `centre`.
        return Recalibration(
            level=_rescale_equation(equation, intercepts, slopes=[1] * len(slopes)),
            level_and_slope=_rescale_equation(
                equation, [-fit.centre for fit in slope_fits], slopes
            ),
            slope=apply_rubins_rules(slopes, [fit.covariance[0, 0] ** 0.5 for fit in slope_fits]),
        )


def _build_likelihood(spec: ModelSpec, cohort: Cohort) -> LogisticLikelihood:
    """Build the logistic likelihood of the terms `spec`."""
    return LogisticLikelihood(DesignMatrix(spec, cohort.patients), cohort.event)


def _count_outcomes(event: BoolArray, cells: tuple[ContingencyCell, ...]) -> EventCounts:
    """Return the counts of events and non-events that disclosure control checks.

    `cells` has the counts for each combination of predictor levels, and is stored unchanged.
    """
    return EventCounts(
        event_count=int(event.sum()), non_event_count=int((~event).sum()), cells=cells
    )


def _extract_parameters(fit: LogisticFit) -> LogisticParameters:
    """Return the parameters of `fit` to save, with the covariance as its lower triangle.

    The log odds are x·beta − `centre`. Their variance is `variance_at_means` when x equals `means`,
    the weighted means of the design columns.
    """
    return LogisticParameters(
        coefficients=tuple(fit.beta.tolist()),
        covariance=tuple(fit.covariance[np.tril_indices_from(fit.covariance)].tolist()),
        centre=fit.centre,
        means=tuple(fit.means.tolist()),
        variance_at_means=fit.variance_at_means,
    )


def _rescale_equation(
    equation: LogisticModel, intercepts: Sequence[float], slopes: Sequence[float]
) -> LogisticModel:
    """Return a recalibrated `equation`, with one fit per imputation's intercept and slope.

    Each fit's log odds are intercept + slope × (x·coefficients). The result has no confidence
    intervals, because the saved variance of the log odds no longer applies.
    """
    covariance = np.mean([fit.covariance for fit in equation.fits], axis=0)
    fits = tuple(
        LogisticParameters(
            coefficients=tuple(slope * equation.coefficients),
            covariance=tuple(slope**2 * covariance),
            centre=-intercept,  # `centre` is subtracted from x·coefficients
        )
        for intercept, slope in zip(intercepts, slopes, strict=True)
    )
    # `exact_digest` is a hash of the original fits, so it no longer applies.
    return equation.replace_fields(fits=fits, exact_digest=None)
