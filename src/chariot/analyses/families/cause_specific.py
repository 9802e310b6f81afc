"""The estimator of cause-specific Cox models, which predict cumulative incidence."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chariot.analyses import schemas
from chariot.analyses.baseline_grid import find_last_estimable_day
from chariot.analyses.development import MIN_EVENT_COUNT, fit_cox_model
from chariot.analyses.families.cox import CoxEstimator, refit_baseline_hazard
from chariot.analyses.families.protocols import FitResult, Recalibration, RecalibrationData
from chariot.analyses.hazard_ratios import tabulate_coefficients
from chariot.analyses.simplification import SIMPLIFIED_MODEL_MESSAGE
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.models.cause_specific import COMPETING_TERM_PREFIX, CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.models.equation import ModelWarning
from chariot.stats.arrays import IntArray
from chariot.stats.competing_risks import compute_tie_factors, scale_increments
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.stats.formula.model_spec import ModelSpec
from chariot.study.cohort import AGE
from chariot.study.step_configs import FitConfig
from chariot.tables import ResultTables

OUTCOME_STATUS, COMPETING_STATUS = 1, 2  # event codes
MIN_EVENTS_PER_PARAMETER = 10  # in the model of the competing event
COX_ESTIMATOR = CoxEstimator()


class CauseSpecificEstimator:
    """Fits one Cox model to the outcome and another to the competing event.

    Treatment offsets apply only to the outcome's hazard.
    """

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> FitResult[CoxModel]:
        """Fit both causes. With no competing events, return the outcome's Cox model alone."""
        result = COX_ESTIMATOR.fit(imputed, study, group)
        equation = add_competing_model(result.equation, result.equation.terms, imputed, study)
        return replace(result, equation=equation) if equation.competing else result

    def summarise(
        self, equation: CauseSpecificModel, development: Cohort, study: FitConfig, group: str
    ) -> ResultTables:
        """Tabulate the outcome's model, and the coefficients of the competing event's model."""
        results = COX_ESTIMATOR.summarise(equation, development, study, group)
        if equation.competing:
            results[schemas.COMPETING_COEFFICIENTS] = tabulate_coefficients(equation.competing)
        return results

    def build_refitter(
        self, equation: CauseSpecificModel, cohort: Cohort, inputs: ModelInputs, study: FitConfig
    ) -> Callable[[IntArray], CoxModel]:
        """Return a function that refits both causes to a bootstrap sample of `cohort`.

        Its argument is the number of times that each patient was drawn.
        """
        refit_outcome = COX_ESTIMATOR.build_refitter(equation, cohort, inputs, study)
        if equation.competing is None:
            return refit_outcome
        competing_cohort = cohort.select_competing_event()
        refit_competing = COX_ESTIMATOR.build_refitter(
            equation.competing, competing_cohort, inputs, study
        )
        # Every sample uses the original cohort's correction for ties.
        correct_outcome = _build_tie_correction(equation.days, cohort, OUTCOME_STATUS)
        correct_competing = _build_tie_correction(equation.competing.days, cohort, COMPETING_STATUS)

        def refit(frequency_weights: IntArray) -> CoxModel:
            """Refit both causes. A sample with no competing event gets no competing hazard."""
            competing = None
            if frequency_weights[competing_cohort.event].any():
                competing = correct_competing(refit_competing(frequency_weights))
            outcome_model = correct_outcome(refit_outcome(frequency_weights))
            return outcome_model.replace_fields(competing=competing)

        return refit

    def recalibrate(
        self, equation: CauseSpecificModel, data: RecalibrationData, study: FitConfig
    ) -> Recalibration[CoxModel]:
        """Re-estimate both baseline hazards. The calibration slope applies only to the outcome.

        The competing event keeps its saved baseline hazard if `data` has too few such events.
        """
        # `level` is the outcome's model with a new baseline hazard. `level_and_slope` also has its
        # coefficients multiplied by the calibration slope.
        level, level_and_slope, slope = COX_ESTIMATOR.recalibrate(equation, data, study)
        competing = equation.competing
        competing_data = data._replace(imputed=select_competing_event(data.imputed))
        cohort = data.imputed.observed
        if competing and _count_usable_events(competing_data.imputed.observed) >= MIN_EVENT_COUNT:
            slopes = [1] * len(data.imputed)  # one per imputation; 1 keeps the coefficients
            competing = refit_baseline_hazard(competing, competing_data, study, slopes)
            competing = _build_tie_correction(competing.days, cohort, COMPETING_STATUS)(competing)
        correct_outcome = _build_tie_correction(level.days, cohort, OUTCOME_STATUS)
        return Recalibration(
            correct_outcome(level).replace_fields(competing=competing),
            correct_outcome(level_and_slope).replace_fields(competing=competing),
            slope,
        )


def add_competing_model(
    outcome_model: CoxModel, spec: ModelSpec, imputed: ImputedCohort, study: FitConfig
) -> CauseSpecificModel:
    """Return `outcome_model` combined with a Cox model of the competing event, if any occur.

    The formula `spec` is simplified for that model if there are too few competing events. Both
    baseline hazards are corrected for ties between the two kinds of event.
    """
    competing_data = select_competing_event(imputed)
    if not (event_count := _count_usable_events(competing_data.observed)):
        return CauseSpecificModel.from_causes(outcome_model, None)
    spec, warnings = select_competing_terms(spec, event_count)
    competing = fit_cox_model(spec, competing_data, study, warnings).equation
    correct_outcome = _build_tie_correction(outcome_model.days, imputed.observed, OUTCOME_STATUS)
    correct_competing = _build_tie_correction(competing.days, imputed.observed, COMPETING_STATUS)
    return merge_competing_warnings(
        CauseSpecificModel.from_causes(correct_outcome(outcome_model), correct_competing(competing))
    )


def _build_tie_correction(
    days: tuple[int, ...], cohort: Cohort, cause: int
) -> Callable[[CoxModel], CoxModel]:
    """Return a function that corrects a model's baseline hazard for ties with the other cause.

    `cause` is the model's event code. `days` are the days on which its hazard is stored, and must
    include each event day.
    """
    factors = compute_tie_factors(cohort.time, cohort.status, cause, days)

    def correct_model(model: CoxModel) -> CoxModel:
        fits = tuple(
            fit.replace_fields(hazard=tuple(scale_increments(fit.hazard, factors).tolist()))
            for fit in model.fits
        )
        return model.replace_fields(fits=fits)

    return correct_model


def correct_fit_for_ties(
    fit: CoxFit, cohort: Cohort, cause: int, entry: IntArray | int = 0
) -> CoxFit:
    """Correct the baseline hazard of `fit`, for the event code `cause`, for ties with other causes.

    This is for a model that does not store its hazard on every event day. `entry` is the start of
    each patient's follow-up on the fit's time scale, such as their age in days.
    """
    entry_days = np.broadcast_to(entry, len(cohort))
    factors = compute_tie_factors(
        entry_days + cohort.time, cohort.status, cause, fit.event_times, entry_days
    )
    return replace(fit, hazard=scale_increments(fit.hazard, factors))


def select_competing_event(imputed: ImputedCohort) -> ImputedCohort:
    """Return the imputed cohort with the competing event in place of the outcome."""
    return replace(imputed, observed=imputed.observed.select_competing_event())


def _count_usable_events(cohort: Cohort) -> int:
    """Count the events that occur while enough patients are at risk to estimate a hazard."""
    return int(np.sum(cohort.event & (cohort.time <= find_last_estimable_day(cohort))))


def select_competing_terms(
    spec: ModelSpec, event_count: int
) -> tuple[ModelSpec, list[ModelWarning]]:
    """Return the largest version of `spec` that has enough competing events per parameter.

    The candidates, in order, are the whole formula, its linear main effects, linear age, and no
    terms. A warning is also returned if the formula was simplified.
    """
    # Each basis expands one variable into components. A design column is a tuple of components to
    # multiply, so a main effect is a tuple of one.
    linear_columns = [
        (component,)
        for basis in spec.bases
        # A categorical variable has one component per level; a spline's first one is linear.
        for component in (basis.components if basis.levels else basis.components[:1])
        if (component,) in spec.columns
    ]
    age_columns = [column for column in linear_columns if column == (AGE,)]
    max_parameter_count = event_count // MIN_EVENTS_PER_PARAMETER
    if len(spec.columns) <= max_parameter_count:
        return spec, []
    if len(linear_columns) <= max_parameter_count and linear_columns:
        columns, description = linear_columns, "only linear main effects"
    elif len(age_columns) <= max_parameter_count and age_columns:
        columns, description = age_columns, "only age"
    else:
        columns, description = [], "no predictors"
    text = f"the model has {description}, because there are too few events for the whole formula"
    return spec.select_columns(columns), [ModelWarning(text=text, plain=SIMPLIFIED_MODEL_MESSAGE)]


def merge_competing_warnings[Fitted: CauseSpecificModel](equation: Fitted) -> Fitted:
    """Append the competing event model's warnings to `equation.caveats`.

    Users are shown only `equation.caveats`, so each copy is prefixed to say which model it is from.
    """
    warnings = list(equation.caveats)
    for warning in equation.competing.caveats if equation.competing else ():
        if warning not in equation.caveats:
            # `plain` is the text for lay readers, if any. `SIMPLIFIED_MODEL_MESSAGE` applies to
            # either model, so it gets no prefix. `term` is the affected design column, if any.
            is_generic = warning.plain in (None, SIMPLIFIED_MODEL_MESSAGE)
            prefixed_warning = warning.replace_fields(
                text=f"for competing events, {warning.text}",
                plain=warning.plain if is_generic else f"for other deaths, {warning.plain}",
                term=warning.term and COMPETING_TERM_PREFIX + warning.term,
            )
            warnings.append(prefixed_warning)
    return equation.replace_fields(caveats=tuple(warnings))
