"""Fitting, validation and projection of a lifetime risk model, and its assembly for saving."""

from collections.abc import Sequence
from dataclasses import replace
from zlib import crc32

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.development import log_model_warnings
from chariot.analyses.families.cause_specific import COMPETING_STATUS, OUTCOME_STATUS
from chariot.analyses.group import GroupData
from chariot.analyses.hazard_ratios import list_column_notes, tabulate_coefficient_ratios
from chariot.analyses.model_assembly import (
    build_model_metadata,
    declare_estimand,
)
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.cohort.split_imputation import impute_parts
from chariot.metrics.calibration import (
    CalibrationCurveEstimator,
    GroupedCalibration,
    RiskHistogramEstimator,
)
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.performance import MetricsEstimator
from chariot.models.lifetime import LifetimeEquation
from chariot.models.lifetime_model import LifetimeModel
from chariot.progress import track_progress
from chariot.stats.counterfactual import draw_counterfactual_competing_outcomes
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import DAYS_PER_YEAR, to_horizon_days
from chariot.study.cohort import AGE
from chariot.study.step_configs import (
    AssemblyConfig,
    CohortConfig,
    DescriptionConfig,
    EvaluatedAssemblyConfig,
    EvaluationConfig,
    FitConfig,
)
from chariot.study.targets import RANDOM_SPLIT
from chariot.tables import (
    INTERVAL_COLUMNS,
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_frames,
    concat_tables,
    create_empty_tables,
)
from chariot.targets.lifetime import tables
from chariot.targets.lifetime.development import (
    LifetimeEstimator,
    build_age_scale_follow_up,
    build_lifetime_formula,
    estimate_age_adjustment,
)
from chariot.targets.lifetime.projection import project_lifetime_outcomes
from chariot.targets.lifetime.settings import LifetimeConfig
from chariot.targets.lifetime.trend import CalendarTrend
from chariot.validation.performance import format_band_labels, tabulate_rescaling
from chariot.validation.predictions import compute_metric_tables

MEAN_CALIBRATION_MEASURES = ("mean_risk", "observed", "observed_over_expected")


def develop_lifetime_model(
    group: GroupData[EvaluatedAssemblyConfig],
) -> tuple[LifetimeEquation, ResultTables]:
    """Fit one group's lifetime model, and return it with its projection and validation tables."""
    study = group.study
    imputed = group.read_imputed("development")
    model = LifetimeEstimator().fit(imputed, study, group.name).equation
    log_model_warnings(model.caveats, study, group.name)
    results = _build_model_tables(model, imputed, study)
    results |= project_lifetime_outcomes(
        assemble_lifetime_model(study, [group], [model]), imputed[0].patients, study
    )
    del imputed  # free the development data before the validation data are read
    return model, results | _validate_on_holdout(model, group)


def _validate_on_holdout(
    model: LifetimeEquation, group: GroupData[EvaluationConfig]
) -> ResultTables:
    """Validate the model in held-out patients, refitting on a random split if there are none."""
    study = group.study
    if not study.split.has_holdout:
        split = study.split.model_copy(update=RANDOM_SPLIT)
        group = replace(group, study=study.replace_fields(split=split))
        if study.imputation.timing == "within_validation":  # impute the two parts separately
            indices = range(study.imputation.imputation_count)
            imputations = impute_parts(group.prepared, group.study, split, group.name, indices)
            group = replace(group, imputations=list(imputations))
        development = group.read_imputed("development")
        model = LifetimeEstimator().fit(development, group.study, group.name).equation
    return validate_cause_specific_model(
        model, group.read_imputed("validation"), group.study, group.name
    )


def _build_model_tables(
    model: LifetimeEquation, imputed: ImputedCohort, study: CohortConfig
) -> ResultTables:
    """Tabulate the sample sizes, hazard ratios and fitting warnings of a competing risks model.

    `model` has two cause-specific Cox models: one for the outcome and one for other deaths.
    """
    cohort = imputed.observed
    ratios = []
    event_counts = [
        int(np.sum(cohort.status == status)) for status in (OUTCOME_STATUS, COMPETING_STATUS)
    ]
    for cause, cox_model, event_count in zip(
        tables.CAUSE_LABELS, model.regressions, event_counts, strict=True
    ):
        units = np.ones(len(cox_model.terms.columns))
        # Give the calendar time trend per year, because a hazard ratio per day would round to 1.
        if trend := CalendarTrend.from_spec(cox_model.terms, study):
            units[trend.column_index] = DAYS_PER_YEAR / trend.days_per_unit
        rows = tabulate_coefficient_ratios(cox_model, units).assign(
            cause=cause, events=event_count, note=list_column_notes(cox_model)
        )
        ratios.append(
            rows[
                [
                    "cause",
                    "term",
                    "events",
                    "note",
                    "cell_events",
                    "variance_events",
                    *INTERVAL_COLUMNS,
                ]
            ]
        )
    return {
        tables.SAMPLE_SIZES: pd.DataFrame(
            [(*model.age_range, len(cohort), *event_counts)],
            columns=tables.SAMPLE_SIZES.columns[1:],  # all but the first, "group"
        ),
        tables.HAZARD_RATIOS: concat_frames(ratios),
        schemas.SIMPLIFICATIONS: pd.DataFrame(
            {"change": [warning.text for warning in model.caveats]}
        ),
        tables.FIXED_PREDICTORS: _compute_fixed_predictor_ratios(model, imputed[0], study),
    }


def _compute_fixed_predictor_ratios(
    model: LifetimeEquation, cohort: Cohort, study: CohortConfig
) -> pd.DataFrame:
    """Tabulate a check of the assumption that some predictors stay constant for life.

    Each row is an age band, with the mean hazard ratio that those predictors give its patients,
    relative to the youngest band. A ratio that rises with age suggests that they do change.
    """
    # `ageing` lists the predictors that are allowed to change with age.
    fixed_predictors = set(model.terms.variables) - {
        *LifetimeConfig.from_study(study).ageing,
        AGE,
        study.model.calendar_time,
    }
    age_adjustment = estimate_age_adjustment(
        cohort.patients, model.terms, model.coefficients, fixed_predictors
    )
    # `levels` has the log of the mean hazard ratio in each age band.
    ratios = np.exp(np.subtract(age_adjustment.levels, age_adjustment.levels[0]))
    return pd.DataFrame(
        {"age": np.round(age_adjustment.ages), "patients": len(cohort), "hazard_ratio": ratios}
    )


def create_empty_lifetime_model(
    study: AssemblyConfig, groups: Sequence[GroupData[AssemblyConfig]] = ()
) -> LifetimeModel:
    """Return a `LifetimeModel` with the study's metadata but no fitted Cox models.

    `groups` has the data of each separately modelled group of patients, such as women and men. If
    it is given, the model records their latest entry date, as the calendar time for predictions.
    """
    required_variables = {AGE}
    for group_name in study.groups:
        required_variables.update(build_lifetime_formula(study, group_name).variables)
    return LifetimeModel(**build_model_metadata(study, groups, required_variables), equations={})


def assemble_lifetime_model(
    study: AssemblyConfig,
    groups: Sequence[GroupData[AssemblyConfig]],
    group_models: Sequence[LifetimeEquation],
) -> LifetimeModel:
    """Combine the cause-specific Cox models of `groups`, such as women and men, into one model."""
    equations = {group.name: model for group, model in zip(groups, group_models, strict=True)}
    lifetime_model = create_empty_lifetime_model(study, groups).replace_fields(equations=equations)
    return declare_estimand(lifetime_model, study, groups)


def compute_counterfactual_outcomes(
    model: LifetimeEquation, cohort: Cohort, study: FitConfig, group: str
) -> SurvivalOutcomes:
    """Return event times and statuses as they would have been had treatment never changed.

    They are simulated from `model`, unless no patient changed treatment. The random seed depends on
    the patient `group` (such as women) but not on the imputation, so the simulation adds no
    between-imputation variance.
    """
    follow_up = build_age_scale_follow_up(cohort, study)
    # The offsets are the log hazard ratios of treatment changes, so all are 0 if there are none.
    if not follow_up.offset.any():
        return cohort.competing_outcomes
    rng = np.random.default_rng([study.split.seed, crc32(group.encode())])
    return draw_counterfactual_competing_outcomes(
        follow_up, cohort.status == COMPETING_STATUS, model.hazards, rng
    )


def _predict_horizon_risk(
    model: LifetimeEquation, patients: pd.DataFrame, years: float, study: DescriptionConfig
) -> RiskPredictions:
    """Predict cumulative incidence over the next `years`.

    If calendar time is a predictor, it is advanced to the midpoint of those years. This is skipped
    when development and validation patients are split by date, because it would extrapolate the
    calendar trend beyond the development data.
    """
    days = to_horizon_days(years)
    trend = CalendarTrend.from_spec(model.terms, study)
    if trend and study.split.design != "temporal":
        patients = trend.shift_calendar_time(patients, days / 2)
    return RiskPredictions.from_risk(model.predict_risk(patients, days))


def validate_cause_specific_model(
    model: LifetimeEquation, imputed: ImputedCohort, study: EvaluationConfig, group: str
) -> ResultTables:
    """Compute performance at each horizon, overall and by age band.

    `imputed` yields the validation cohort once per imputation. A patient is included only if their
    ages at entry and at the horizon are both in the model's age range.
    """
    overall_estimators: dict[TableSchema, TableEstimator] = {
        schemas.PERFORMANCE: MetricsEstimator(
            *MEAN_CALIBRATION_MEASURES, "slope", "ici", "wolbers_c", "auc", "scaled_brier"
        ),
        schemas.CALIBRATION_GROUPS: GroupedCalibration(study.validation.groups),
        schemas.CALIBRATION_CURVE: CalibrationCurveEstimator(),
        schemas.RISK_DISTRIBUTION: RiskHistogramEstimator(),
    }
    band_estimators: dict[TableSchema, TableEstimator] = {
        tables.AGE_BAND_PERFORMANCE: MetricsEstimator(*MEAN_CALIBRATION_MEASURES, "wolbers_c")
    }
    patients = imputed.observed.patients
    cuts = LifetimeConfig.from_study(study).age_cuts
    band_indices = np.searchsorted(cuts, patients[AGE])
    outcomes = [compute_counterfactual_outcomes(model, cohort, study, group) for cohort in imputed]
    partial_results = [
        create_empty_tables(*overall_estimators, *band_estimators),
        tabulate_rescaling(imputed[0], study.model.log_hazard_ratios),
    ]
    for years in track_progress(study.validation.years, "horizons validated"):
        (is_excluded,) = model.find_exclusions(patients, to_horizon_days(years)).values()
        if not (is_covered := ~is_excluded).any():
            continue
        bands = band_indices[is_covered]
        samples = [
            EvaluationData(
                cohort_outcomes.select_rows(is_covered),
                {"model": _predict_horizon_risk(model, cohort.patients[is_covered], years, study)},
                levels=bands,  # censoring weights are estimated within age bands
            )
            for cohort, cohort_outcomes in zip(imputed, outcomes, strict=True)
        ]
        partial_results.append(compute_metric_tables(samples, overall_estimators, study, [years]))
        for band_index in np.unique(bands) if cuts else ():
            band_samples = (sample.select_rows(bands == band_index) for sample in samples)
            band_tables = compute_metric_tables(band_samples, band_estimators, study, [years])
            partial_results.append(
                add_key_columns(band_tables, age=format_band_labels(cuts)[band_index])
            )
    results = concat_tables(partial_results)
    # `PAIR_COLUMNS` summarise performance over all (fitted model, imputed data set) pairs. That is
    # not computed for the lifetime model, but the table's schema requires the columns.
    results[schemas.PERFORMANCE][list(schemas.PAIR_COLUMNS)] = np.nan
    return results
