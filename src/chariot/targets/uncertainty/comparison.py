"""Comparison of a sequence of risk models: performance, individual risks and reclassification."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.analyses.descriptive_statistics import compute_entry_years, tabulate_characteristics
from chariot.analyses.group import GroupData
from chariot.analyses.hazard_ratios import tabulate_coefficient_ratios
from chariot.analyses.predictor_summaries import compute_typical_values
from chariot.analyses.schemas import CHARACTERISTICS
from chariot.analyses.subset_counts import count_level_exclusions
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort, format_group_label
from chariot.cohort.visits import iter_visit_snapshots
from chariot.errors import InputError
from chariot.metrics.calibration import GroupedCalibration
from chariot.metrics.evaluator import (
    EvaluationData,
    EvaluationOptions,
    HorizonOutcomes,
    TableEstimator,
)
from chariot.metrics.performance import NOT_ESTIMABLE_PREFIX, MetricsEstimator
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.stats.formula.formula import parse_formula
from chariot.study.base import DAYS_PER_YEAR, to_horizon_days
from chariot.study.cohort import AGE
from chariot.study.step_configs import CohortConfig, DescriptionConfig, EvaluationConfig
from chariot.tables import (
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_tables,
    create_empty_tables,
)
from chariot.targets.uncertainty import risks as individual_risks
from chariot.targets.uncertainty import tables
from chariot.targets.uncertainty.models import (
    FittedVariant,
    compute_positive_shifts,
    fit_models,
)
from chariot.targets.uncertainty.settings import UncertaintyConfig
from chariot.targets.uncertainty.trend import FollowUpEpisodes, estimate_secular_trend
from chariot.validation.predictions import compute_metric_tables

CALIBRATION_GROUP_COUNT = 10
STATIN = "statin"
# The measures of the paper's Table 3. Those of model fit are computed in the development set.
DEVELOPMENT_MEASURES = ("rho2_k", "r2_royston")
TEST_MEASURES = (
    "integrated_brier",
    "r2_brier",
    "r2_pm",
    "rho2_wa",
    "royston_d_all_follow_up",
    "r2_d",
    "harrell_c_all_follow_up",
    "harrell_c",
    "uno_c",
    "gonen_heller_c",
)


def compute_eligibility_mask(patients: pd.DataFrame, study: DescriptionConfig) -> BoolArray:
    """Return whether each patient is in the configured age range and has no excluded condition."""
    config = UncertaintyConfig.from_study(study)
    is_excluded = patients.filter(config.excludes).eq(1).any(axis=1)
    in_age_range = np.floor(patients[AGE]).between(*config.ages) if study.has_age else True
    return (~is_excluded & in_age_range).to_numpy()


def require_estimable(cohort: Cohort, study: CohortConfig, group: str) -> None:
    """Raise `InputError` if there are too few events or too little follow-up to estimate risks.

    The prediction horizon is the setting `uncertainty.years`.
    """
    days = to_horizon_days(UncertaintyConfig.from_study(study).years)
    outcomes = HorizonOutcomes(
        EvaluationData(cohort.outcomes, models={}), days, EvaluationOptions()
    )
    if not_estimable_reason := outcomes.not_estimable_reason:
        raise InputError(
            f"{format_group_label(study, group)}: risks at uncertainty.years are "
            f"{NOT_ESTIMABLE_PREFIX}{not_estimable_reason}"
        )


class FilledPredictors(NamedTuple):
    """The same patients' predictors, with their missing values filled in two different ways."""

    imputed: pd.DataFrame  # the first dataset from multiple imputation
    mean_or_mode: pd.DataFrame

    def select_for_model(self, model: FittedVariant) -> pd.DataFrame:
        """Return the version of the predictors that `model` is configured to predict from."""
        return self.imputed if model.uses_imputed_inputs else self.mean_or_mode


class ModelComparison:
    """The comparison of a sequence of Cox models, fitted to one patient group such as women."""

    def __init__(self, group: GroupData[EvaluationConfig]) -> None:
        """Split the eligible patients into development and test sets, and fit every model."""
        self._group = group
        self._study = group.study
        self._config = UncertaintyConfig.from_study(group.study)
        self._days = to_horizon_days(self._config.years)
        self._full_cohort = full_cohort = group.read_imputed()
        # Constants that make variables positive, as fractional polynomials require.
        shifts = compute_positive_shifts(full_cohort.observed.patients, self._study)
        # Indexing a cohort with 0 selects its first imputed dataset.
        is_eligible = compute_eligibility_mask(full_cohort[0].patients, self._study)
        development_mask = group.get_split().is_development[full_cohort.observed.patients.index]
        self._development_cohort = full_cohort.subset(is_eligible & development_mask)
        self._excluded_test_count = np.sum(~is_eligible & ~development_mask) or np.nan
        self._test_cohort = full_cohort.subset(is_eligible & ~development_mask)
        # Unlike the test cohort, this includes patients who are ineligible at entry.
        self._held_out_cohort = full_cohort.subset(~development_mask)
        self._models = list(fit_models(self._development_cohort, shifts, self._study, group.name))
        variables = parse_formula(self._study.model.formula).variables
        self._mean_or_mode_imputer = compute_typical_values(
            self._development_cohort.observed.patients, variables, self._study
        )

    def compute_results(self) -> ResultTables:
        """Compute the performance, individual risk, reclassification and secular trend tables.

        Each model in the sequence is compared with the first, `reference_model`.
        """
        threshold = self._study.validation.threshold
        test_cohort = self._test_cohort
        predictors = self._fill_predictors(test_cohort)
        reference_model = self._models[0]
        development = self._development_cohort[0]  # the first imputed dataset
        require_estimable(test_cohort.observed, self._study, self._group.name)
        test_data = self._build_evaluation_data(test_cohort.observed, predictors)
        risks = {
            name: predictions.predict_risk(self._days)
            for name, predictions in test_data.models.items()
        }
        estimators: dict[TableSchema, TableEstimator] = {
            tables.MEASURES: MetricsEstimator(*TEST_MEASURES),
            tables.CALIBRATION: GroupedCalibration(CALIBRATION_GROUP_COUNT),
        }
        # In the development set, every model predicts from the imputed dataset.
        development_data = self._build_evaluation_data(
            development, FilledPredictors(development.patients, development.patients)
        )
        test_results = compute_metric_tables([test_data], estimators, self._study)
        test_results[tables.RECLASSIFICATION] = individual_risks.tabulate_reclassification(
            risks, threshold
        )
        partial_results = [
            add_key_columns(test_results, excluded_count=self._excluded_test_count),
            compute_metric_tables(
                [development_data],
                {tables.MEASURES: MetricsEstimator(*DEVELOPMENT_MEASURES)},
                self._study,
            ),
            create_empty_tables(tables.TREND, tables.YEARLY_RATES),
        ]
        model_rows = [
            (model.step.name, model.step.label, " ".join(model.notes)) for model in self._models
        ]
        event_patients = development.patients[development.event]
        test_patients = predictors.select_for_model(reference_model)
        return concat_tables([*partial_results, *self._iter_trend_tables()]) | {
            tables.MODELS: pd.DataFrame(model_rows, columns=["model", "label", "notes"]),
            CHARACTERISTICS: self._tabulate_characteristics(),
            tables.HAZARD_RATIOS: tabulate_coefficient_ratios(self._models[-1].equation),
            tables.MEAN_INTERVALS: individual_risks.compute_mean_intervals(
                reference_model.equation, test_patients, event_patients, self._days
            ),
            tables.RISK_RANGES: individual_risks.compute_percentile_ranges(risks),
            **individual_risks.tabulate_borderline_risks(risks, threshold),
            **self._reclassify_population(),
        }

    def _tabulate_characteristics(self) -> pd.DataFrame:
        """Describe the eligible development patients, with a count for disclosure control.

        The main study describes them before exclusions. So `excluded_count` is the smallest number
        of patients excluded from any level of the row's variable.
        """
        cohort = self._full_cohort.observed
        is_development = self._group.get_split().is_development[cohort.patients.index]
        unrestricted_table, table = (
            tabulate_characteristics(part, self._study, self._group.name)
            for part in (cohort.subset(is_development), self._development_cohort.observed)
        )
        return table.assign(excluded_count=count_level_exclusions(table, unrestricted_table))

    def _fill_predictors(self, cohort: ImputedCohort) -> FilledPredictors:
        """Return the predictors of `cohort`, with missing values filled in two different ways."""
        return FilledPredictors(
            mean_or_mode=self._mean_or_mode_imputer.fill_missing(cohort.observed.patients),
            imputed=cohort[0].patients,  # the first imputed dataset
        )

    def _build_evaluation_data(
        self, cohort: Cohort, predictors: FilledPredictors
    ) -> EvaluationData:
        """Pair the cohort's outcomes with every model's predictions."""
        models = {
            model.step.name: model.equation.build_predictions(
                ModelInputs(predictors.select_for_model(model))
            )
            for model in self._models
        }
        return EvaluationData(cohort.outcomes, models)

    def _reclassify_population(self) -> ResultTables:
        """Count the held-out patients whom each model reclassifies, relative to the first model.

        A patient is reclassified if their risk crosses the treatment threshold. By default, risks
        are predicted at cohort entry. If the settings give an assessment date, they are predicted
        on that date, for the patients who are then under follow-up.
        """
        cohort = self._held_out_cohort
        calendar_variable = self._study.model.calendar_time
        predictors = self._fill_predictors(cohort)
        population = self._config.population
        if (
            calendar_variable
            and population
            and (assessment_time := population.calendar_time) is not None
        ):
            entry_time = predictors.imputed[calendar_variable].to_numpy()
            days_per_calendar_unit = self._study.time_dependent_predictors[calendar_variable]
            days_since_entry = (assessment_time - entry_time) * days_per_calendar_unit
            is_followed = (days_since_entry >= 0) & (days_since_entry < cohort.observed.time)
            updated_frames = [
                self._update_patients_to_day(
                    days_since_entry[is_followed], frame[is_followed]
                ).assign(**{calendar_variable: assessment_time})
                for frame in predictors
            ]
            predictors = FilledPredictors(*updated_frames)
        is_eligible = compute_eligibility_mask(predictors.imputed, self._study)
        risks = {
            model.step.name: model.equation.predict_risk(
                predictors.select_for_model(model)[is_eligible], self._days
            )
            for model in self._models
        }
        reclassification_table = individual_risks.tabulate_reclassification(
            risks, self._study.validation.threshold
        )
        # Disclosure control checks the difference from the main study's validation set.
        excluded_count = len(cohort.observed) - is_eligible.sum()
        return add_key_columns(
            {tables.POPULATION_RECLASSIFICATION: reclassification_table},
            excluded_count=excluded_count or np.nan,
        )

    def _update_patients_to_day(self, day: FloatArray, baseline: pd.DataFrame) -> pd.DataFrame:
        """Return the predictors as of `day`, which gives each patient's days since entry.

        Values come from the latest visit by that day, and age is advanced to it.
        """
        patients = baseline.copy()
        study = self._study
        for update in iter_visit_snapshots(
            baseline, self._group.prepared.read_visits, study.validation.visit_days, study
        ):
            patients[day >= update.day] = update.patients[day >= update.day]
        if study.has_age:
            patients[AGE] = baseline[AGE] + day / DAYS_PER_YEAR
        return patients

    def _iter_trend_tables(self) -> Iterator[ResultTables]:
        """Yield tables of the trend in incidence over calendar years, if calendar time is known.

        The first trend is for the development cohort. The second is for the whole cohort's
        episodes of statin use.
        """
        if self._study.model.calendar_time is None:
            return
        # Index 0 selects the first imputed dataset.
        cohort = self._development_cohort[0]
        yield add_key_columns(
            self._estimate_trend(cohort, FollowUpEpisodes.from_cohort(cohort)), cohort="The cohort"
        )
        cohort = self._full_cohort[0]
        episodes = FollowUpEpisodes.from_drug_exposure(STATIN, cohort)
        patients_at_start = cohort.patients.iloc[episodes.row].copy()
        if self._study.has_age:
            patients_at_start[AGE] += episodes.start / DAYS_PER_YEAR
        # The trend in statin users is adjusted for the first model's risk at the start of use.
        risk = self._models[0].equation.predict_risk(patients_at_start, self._days)
        yield add_key_columns(self._estimate_trend(cohort, episodes, risk), cohort="Statin users")

    def _estimate_trend(
        self, cohort: Cohort, episodes: FollowUpEpisodes, risk: FloatArray | None = None
    ) -> ResultTables:
        """Estimate the trend in incidence per calendar year during the follow-up in `episodes`.

        The trend is also adjusted for age, if known, and for `risk` (one per episode), if given.
        """
        age = cohort.patients[AGE].to_numpy() if self._study.has_age else None
        return estimate_secular_trend(
            episodes, compute_entry_years(cohort.patients, self._study), age, risk
        )
