"""Fitting of Cox models of the outcome and of competing death, with age as the time scale."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from chariot.analyses import development
from chariot.analyses.baseline_grid import select_band_edges
from chariot.analyses.families.cause_specific import (
    COMPETING_STATUS,
    OUTCOME_STATUS,
    correct_fit_for_ties,
    merge_competing_warnings,
    select_competing_event,
)
from chariot.analyses.families.protocols import FitResult
from chariot.analyses.predictor_summaries import compute_observed_ranges, compute_typical_values
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort, find_constant_columns, format_group_label
from chariot.errors import InputError
from chariot.models.cox import CoxParameters
from chariot.models.lifetime import AgeAdjustment, AgeScaleCoxModel, LifetimeEquation, age_to_days
from chariot.models.regression import EventCounts
from chariot.names import quote_identifier
from chariot.progress import track_progress
from chariot.stats.arrays import FloatArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.penalties import fit_with_weak_prior
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_newton
from chariot.stats.disclosure_rules import select_edges
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.cells import count_cell_events
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.formula.model_spec import ModelSpec
from chariot.study.cohort import AGE
from chariot.study.step_configs import CohortConfig, FitConfig
from chariot.targets.lifetime.settings import LifetimeConfig
from chariot.targets.lifetime.trend import CalendarTrend

MAX_AGE_YEARS = 130
MIN_PATIENTS_PER_BAND = 200


def build_lifetime_formula(study: CohortConfig, group: str) -> Formula:
    """Return the configured `lifetime.formula`, or else derive one from the study's formula.

    - The derived formula omits age, which is the time scale.
    - It makes calendar time linear, because predictions would depend on a spline's imprecise tail.
    - Either formula omits variables that are constant in `group`, such as sex among women.
    """
    if (configured_formula := LifetimeConfig.from_study(study).formula) is not None:
        formula = parse_formula(configured_formula)
    else:
        study_formula = parse_formula(study.model.formula)
        calendar_variable = study.model.calendar_time
        formula = study_formula.drop_variables({AGE, str(calendar_variable)})
        if calendar_variable in study_formula.variables:
            formula = parse_formula(quote_identifier(str(calendar_variable))) + formula
    return formula.drop_variables(find_constant_columns(study, group))


def compute_entry_age_days(cohort: Cohort) -> np.ndarray:
    """Return each patient's age at cohort entry, in whole days."""
    return np.rint(age_to_days(cohort.patients[AGE])).astype(np.int32)


def build_age_scale_follow_up(
    cohort: Cohort, study: FitConfig, status: int = OUTCOME_STATUS
) -> FollowUp:
    """Return left-truncated follow-up for the cause `status`, with age in days as the time scale.

    `status` is the event code of the outcome or of the competing event. Only the outcome gets
    offsets: the assumed log hazard ratios of treatment changes during follow-up.
    """
    if status == OUTCOME_STATUS:
        return cohort.build_follow_up(study.model.log_hazard_ratios).shift_time_scale(
            compute_entry_age_days(cohort)
        )
    return FollowUp.from_times(cohort.time, cohort.status == status).shift_time_scale(
        compute_entry_age_days(cohort)
    )


def find_supported_ages(cohort: Cohort, study: CohortConfig, group: str) -> range:
    """Return the range of integer ages, in years, over which the model can be fitted.

    This is the longest sequence of consecutive birthdays on which enough patients are at risk. Each
    birthday ends a year of follow-up, so the range starts one year before the first of them.

    Raises `InputError` if no age qualifies, or if either cause has too few events in the range.
    """
    label = format_group_label(study, group)
    age = cohort.patients[AGE]
    if age.hasnans or not age.between(0, MAX_AGE_YEARS).all():
        raise InputError(
            f"{label}: the lifetime model requires {AGE} for every patient, in years from 0 to "
            f"{MAX_AGE_YEARS}"
        )
    entry_age_days = compute_entry_age_days(cohort)
    age_grid_days = _convert_ages_to_days(range(MAX_AGE_YEARS + 1))
    entry_counts = np.searchsorted(np.sort(entry_age_days), age_grid_days)
    exit_counts = np.searchsorted(np.sort(entry_age_days + cohort.time), age_grid_days)
    min_at_risk = LifetimeConfig.from_study(study).fewest_followed
    has_min_at_risk = entry_counts - exit_counts >= min_at_risk
    # The changes in the mask alternate between the start and the end of a sequence of ages.
    change_indices = np.flatnonzero(np.diff(has_min_at_risk, prepend=0, append=0))
    starts, stops = change_indices.reshape(-1, 2).T
    if not len(starts):
        raise InputError(
            f"{label}: fewer than {min_at_risk} patients are at risk at every age; "
            "lower lifetime.fewest_followed or use a larger cohort"
        )
    longest_index = (stops - starts).argmax()
    ages = range(starts[longest_index] - 1, stops[longest_index])
    min_event_count = LifetimeConfig.from_study(study).events_per_step
    for status, event_label in (
        (OUTCOME_STATUS, "events"),
        (COMPETING_STATUS, "competing events (event = 2)"),
    ):
        if len(_compute_event_age_days(cohort, status, ages)) < min_event_count:
            raise InputError(
                f"{label}: the lifetime model needs at least {min_event_count} {event_label}; "
                "lower lifetime.events_per_step or use a larger cohort"
            )
    return ages


def _convert_ages_to_days(ages: range) -> np.ndarray:
    """Convert ages in years to whole days."""
    return np.rint(age_to_days(np.array(ages))).astype(int)


def _compute_event_age_days(cohort: Cohort, status: int, ages: range) -> np.ndarray:
    """Return the ages, in days, of the events of cause `status` that occur within `ages`."""
    age_days = (compute_entry_age_days(cohort) + cohort.time)[cohort.status == status]
    (min_age_days, *_, max_age_days) = _convert_ages_to_days(ages)
    return age_days[(age_days > min_age_days) & (age_days <= max_age_days)]


class LifetimeEstimator:
    """The `Estimator` of cause-specific Cox models with age as the time scale."""

    def fit(
        self, imputed: ImputedCohort, study: FitConfig, group: str
    ) -> FitResult[LifetimeEquation]:
        """Fit the models of the outcome and of the competing event to every imputation."""
        ages = find_supported_ages(imputed.observed, study, group)
        outcome_model = _fit_cause(imputed, study, group, OUTCOME_STATUS, ages)
        competing_model = _fit_cause(imputed, study, group, COMPETING_STATUS, ages)
        patients = imputed.observed.patients
        formula = build_lifetime_formula(study, group)
        equation = LifetimeEquation.from_causes(outcome_model, competing_model).replace_fields(
            typical=compute_typical_values(patients, formula.variables, study),
            spans=compute_observed_ranges(patients, formula.variables, study),
        )
        return FitResult(merge_competing_warnings(equation))


def _fit_cause(
    imputed: ImputedCohort, study: FitConfig, group: str, event_code: int, ages: range
) -> AgeScaleCoxModel:
    """Fit one cause's Cox model, with age as the time scale, to every imputation.

    `event_code` selects the cause: the outcome or the competing event.

    Predictors are measured only at entry, but those in the setting `lifetime.ageing` change as
    people age. Two steps move the average effect of that change into the baseline hazard:

    1. A pilot fit estimates the age adjustment: the log of the mean hazard ratio due to those
       predictors, at each entry age.
    2. The final fits subtract the age adjustment from each patient's linear predictor.
    """
    # If `model.simplify` is set, terms are dropped according to this cause's own event count.
    spec, model_warnings = development.build_simplified_spec(
        build_lifetime_formula(study, group),
        imputed if event_code == OUTCOME_STATUS else select_competing_event(imputed),
        study,
    )
    # The baseline hazard is stored at the ages `days`. They are one year apart, except that an
    # interval with too few events is merged with a neighbour.
    age_grid_days = _convert_ages_to_days(ages)
    event_age_days = _compute_event_age_days(imputed.observed, event_code, ages)
    interval_ends = select_edges(
        age_grid_days,
        event_age_days,
        min_count=LifetimeConfig.from_study(study).events_per_step,
        preferred=[age_grid_days[-1]],
    )
    days = [int(age_grid_days[0]), *interval_ends]
    # Coarser age bands, in which the uncertainty of the baseline hazard is stored.
    bands = select_band_edges(np.array(days), event_age_days, horizons=[])
    trend = CalendarTrend.from_spec(spec, study)
    cohort = imputed.observed
    entry_age_days = compute_entry_age_days(cohort)
    # Event counts for disclosure control, overall and by combination of predictor levels.
    support = EventCounts(
        event_count=len(event_age_days),
        cells=count_cell_events(spec, cohort.patients, cohort.status == event_code),
        running_event_counts=np.searchsorted(np.sort(event_age_days), days, "right").tolist(),
    )

    def build_likelihood(
        completed_cohort: Cohort, age_adjustment: AgeAdjustment
    ) -> PartialLikelihood:
        """Build one imputation's partial likelihood, with the age adjustment as an offset."""
        follow_up = build_age_scale_follow_up(completed_cohort, study, event_code)
        # Repeat each patient's offset for each of their follow-up intervals.
        age_offset = np.repeat(
            age_adjustment.interpolate_level(completed_cohort.patients[AGE]),
            np.diff(follow_up.indptr),
        )
        risk_sets = RiskSets(replace(follow_up, offset=follow_up.offset - age_offset))
        # Replace the entry date with the date on which the patient reaches a fixed reference age.
        # Patients in a risk set have the same age, so these dates differ as their current dates do.
        patients = (
            trend.shift_to_reference_age(completed_cohort.patients, entry_age_days)
            if trend
            else completed_cohort.patients
        )
        return PartialLikelihood(DesignMatrix(spec, patients), risk_sets)

    age_adjustment = AgeAdjustment()
    if ageing_predictors := set(LifetimeConfig.from_study(study).ageing).intersection(
        spec.variables
    ):
        pilot_fit = fit_with_weak_prior(
            build_likelihood(imputed[0], age_adjustment), partial(fit_newton, tolerance=1e-3)
        ).fit
        age_adjustment = estimate_age_adjustment(
            imputed[0].patients, spec, pilot_fit.beta, ageing_predictors
        )
    likelihoods = (
        build_likelihood(completed_cohort, age_adjustment)
        for completed_cohort in track_progress(imputed, "imputations fitted")
    )
    imputation_fits = development.ImputationFits.from_likelihoods(likelihoods, days, bands)
    fits = [
        correct_fit_for_ties(fit, cohort, event_code, entry_age_days)
        for fit in imputation_fits.fits
    ]
    return AgeScaleCoxModel(
        ageing=age_adjustment,
        group=study.groups[group],
        terms=spec,
        days=tuple(days),
        bands=tuple(bands),
        fits=tuple(
            _rebase_baseline_hazard(*pair, days, bands, trend)
            for pair in zip(fits, imputation_fits.parameters, strict=True)
        ),
        caveats=(*model_warnings, *imputation_fits.list_warnings(cohort.patients, study)),
        unsound=development.list_non_estimable_terms(imputation_fits.fits),
        support=support,
    )


def _rebase_baseline_hazard(
    fit: CoxFit,
    parameters: CoxParameters,
    age_days: list[int],
    band_edges: list[int],
    trend: CalendarTrend | None,
) -> CoxParameters:
    """Return `parameters` with the cumulative baseline hazard set to 0 at the youngest age.

    If the model has a linear calendar-time term (`trend`), the hazard is also adjusted so that
    every age refers to the same date.

    `age_days` are the ages at which the hazard is stored. `band_edges` define the coarser age bands
    used for confidence intervals. `band_means[band, column]` is the mean of a design matrix column
    among the patients at risk in that band.
    """
    band_means = np.array(parameters.band_means)
    if trend:
        fit = replace(fit, hazard=trend.compute_detrended_hazard(fit))
        # Confidence intervals need the same adjustment. The fit codes calendar time as the date of
        # reaching one reference age, so convert each band's mean to the date of reaching its middle
        # age: the age at which half of the band's cumulative hazard has accrued.
        edge_hazards = fit.compute_cumulative_hazard(band_edges)
        midpoint_hazards = np.convolve(edge_hazards, [0.5, 0.5], "valid")  # means of adjacent pairs
        midpoint_age_days = np.interp(
            midpoint_hazards, fit.compute_cumulative_hazard(age_days), age_days
        )
        band_means[:, trend.column_index] += trend.compute_reference_age_offset(midpoint_age_days)
    hazard = fit.compute_cumulative_hazard(age_days) - fit.compute_cumulative_hazard(age_days[0])
    return parameters.model_copy(
        update={
            "hazard": tuple(hazard.tolist()),
            "band_means": tuple(map(tuple, band_means.tolist())),
        }
    )


def estimate_age_adjustment(
    patients: pd.DataFrame, spec: ModelSpec, beta: FloatArray, names: Collection[str]
) -> AgeAdjustment:
    """Estimate the log of the mean hazard ratio due to predictors `names`, by band of entry age."""
    # Select the design matrix columns that are computed from any of `names`.
    column_mask = [
        any(set(spec.basis_by_component[component].inputs) & {*names} for component in column)
        for column in spec.columns
    ]
    linear_predictor = spec.compute_linear_predictor(patients, beta * np.array(column_mask, bool))
    age = patients[AGE].to_numpy()
    # Five-year age bands, merged until each has enough patients.
    edges = select_edges(
        np.arange(5, MAX_AGE_YEARS + 1, 5), age, MIN_PATIENTS_PER_BAND, preferred=[MAX_AGE_YEARS]
    )
    band_indices = np.searchsorted(edges[:-1], age)
    band_counts = np.bincount(band_indices)
    hazard_ratios = np.exp(linear_predictor - linear_predictor.mean())
    log_mean_ratios = np.log(np.bincount(band_indices, weights=hazard_ratios) / band_counts)
    mean_ages = np.bincount(band_indices, weights=age) / band_counts
    return AgeAdjustment(ages=mean_ages.round(1).tolist(), levels=log_mean_ratios.round(3).tolist())
