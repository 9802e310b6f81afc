"""Validation of predictions made at follow-up visits, with and without intervention effects."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.families.protocols import FitResult
from chariot.analyses.group import GroupData
from chariot.cohort.exposures import compute_visit_status, find_baseline_column
from chariot.cohort.patients import Cohort
from chariot.cohort.visits import VisitSnapshot, iter_visit_snapshots
from chariot.metrics.calibration import CalibrationCurveEstimator, GroupedCalibration
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.performance import MetricsEstimator
from chariot.metrics.registry import add_wolbers_c
from chariot.models.interventions import compute_log_ratios, sum_log_ratios
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray
from chariot.stats.links import to_cloglog
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import to_horizon_days
from chariot.study.interventions import ModifiableFactor
from chariot.study.step_configs import VisitConfig
from chariot.tables import (
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_tables,
    create_empty_tables,
)
from chariot.validation.predictions import (
    compute_counterfactual_outcomes,
    compute_metric_tables,
    get_competing_mask,
)
from chariot.validation.sensitivity import COMPARISON_MEASURES

RISK_LAYER_LABEL, ALL_FACTORS_LABEL = "Risk layer alone", "All factors"
VISIT_MEASURES = ("harrell_c_all_follow_up", *COMPARISON_MEASURES)
RISK_GROUP_COUNT = 20


def validate_at_visits(group: GroupData[VisitConfig]) -> ResultTables:
    """Validate predictions made at each of `validation.visit_days`, in the first imputation.

    `group` has the data and model of one separately modelled patient group, such as women. Each day
    uses the patients who are still followed, and have had a visit since the previous listed day. A
    `snapshot` has every patient's latest predictor values on one day.
    """
    study = group.study
    fit_result = group.fit_result
    imputed = group.read_imputed(part="validation")
    baseline = imputed[0]  # the patients at cohort entry, in the first imputation
    days = study.validation.visit_days
    snapshots = iter_visit_snapshots(baseline.patients, group.prepared.read_visits, days, study)
    result_list = [
        create_empty_tables(schemas.VISIT_PERFORMANCE, schemas.VISIT_GROUPS, schemas.VISIT_CURVE)
    ]
    for visit_index, snapshot in zip(
        track_progress(range(len(days)), "visits"), snapshots, strict=True
    ):
        if (is_included := snapshot.has_visit & (baseline.time > snapshot.day)).any():
            is_recorded = imputed.observed.patients[is_included].notna()
            validator = _VisitValidator(
                fit_result, baseline.subset(is_included), snapshot, is_included, study
            )
            result_list += [
                add_key_columns(results, visit=visit_index + 1, day=snapshot.day)
                for results in validator.validate(is_recorded)
            ]
    return concat_tables(result_list)


class _VisitValidator:
    """Validates predictions made on one visit day against the subsequent outcomes."""

    def __init__(
        self,
        fit_result: FitResult,
        cohort: Cohort,
        snapshot: VisitSnapshot,
        is_included: BoolArray,
        study: VisitConfig,
    ) -> None:
        """Compute the predictors at the visit, and the outcomes from that day on.

        `cohort` has the baseline data of the patients to validate. `snapshot` has the latest values
        of all patients, and `is_included` marks its rows that are in `cohort`.

        Event times are rescaled to those expected had treatment not changed after the visit.
        """
        self._equation = fit_result.equation.select_imputation(0)
        self._study = study
        self._baseline_values = cohort.patients
        self._visit_values = snapshot.patients[is_included].copy(deep=False)
        treatment = cohort.build_treatment_follow_up(study.model.log_hazard_ratios, snapshot.day)
        # Update each categorical predictor that is also a time-varying exposure, such as smoking.
        # Dated records of changes, if there are any, take precedence over the value at the visit.
        for name, exposure in study.model.all_exposures.items():
            column = find_baseline_column(name, self._equation.variables)
            if column and study.columns[column].type != "number":
                has_records = (cohort.changes["exposure"] == name).any()
                recorded_status = treatment.starting_status[name] if has_records else None
                self._visit_values[column] = compute_visit_status(
                    exposure,
                    self._baseline_values[column],
                    self._visit_values[column],
                    recorded_status,
                )
        # Cap calendar time at its latest baseline value, to avoid extrapolating its trend.
        if (calendar := study.model.calendar_time) in self._visit_values:
            self._visit_values[calendar] = self._visit_values[calendar].clip(
                upper=self._baseline_values[calendar].max()
            )
        self._outcomes = compute_counterfactual_outcomes(
            treatment.follow_up,
            self._equation.compute_linear_predictor(self._visit_values),
            fit_result.first_baseline_hazard,
            get_competing_mask(cohort, study),
        )

    def validate(self, is_recorded: pd.DataFrame) -> Iterator[ResultTables]:
        """Yield performance tables for each way of updating the predicted risk at this visit.

        1. Put all the visit's predictor values into the model (called the "risk layer").
        2. For each modifiable risk factor in turn, put its baseline value into the model, and
           adjust the risk by the assumed causal effect of its change since baseline.
        3. Do the same for all modifiable risk factors together.

        Methods 2 and 3 use only patients whose baseline values of those factors were not imputed.
        `is_recorded` marks these values, by patient and predictor.
        """
        all_rows_mask = np.ones(len(is_recorded), dtype=bool)
        yield from self._validate_factors(RISK_LAYER_LABEL, factors={}, mask=all_rows_mask)
        predictors = {name: self._study.columns[name] for name in self._equation.variables}
        factors = self._study.interventions.select_available(predictors).factors
        for name, factor in factors.items():
            yield from self._validate_factors(
                predictors[name].title, {name: factor}, is_recorded[name].to_numpy()
            )
        if len(factors) > 1:
            yield from self._validate_factors(
                ALL_FACTORS_LABEL, factors, is_recorded[list(factors)].all(axis=1).to_numpy()
            )

    def _validate_factors(
        self, label: str, factors: Mapping[str, ModifiableFactor], mask: BoolArray
    ) -> Iterator[ResultTables]:
        """Yield each horizon's performance tables for the patients in `mask`.

        Risk is predicted in two steps:

        1. Apply the model, with the modifiable risk `factors` held at their baseline values.
        2. Adjust that risk by the assumed causal effects of the factors' changes since baseline.

        The measure "slope_of_change" is the calibration slope of the adjustment in step 2. It needs
        the linear predictor from step 1, which is passed as `previous_predictor`.
        """
        baseline = self._baseline_values[mask]
        current = self._visit_values[mask]
        inputs = current.assign(**{name: baseline[name] for name in factors})
        log_ratios = sum_log_ratios(
            compute_log_ratios(factor, baseline[name], current[name])
            for name, factor in factors.items()
        )
        estimators: dict[TableSchema, TableEstimator] = {
            schemas.VISIT_PERFORMANCE: MetricsEstimator(
                *add_wolbers_c(VISIT_MEASURES, self._outcomes),
                *(["slope_of_change"] if factors else []),
            ),
            schemas.VISIT_GROUPS: GroupedCalibration(RISK_GROUP_COUNT),
            schemas.VISIT_CURVE: CalibrationCurveEstimator(),
        }
        for years in self._study.validation.years:
            if self._equation.supports_horizon(days := to_horizon_days(years)) and mask.any():
                unadjusted_risks = self._equation.predict_risk(inputs, days)
                risks = replace(
                    RiskPredictions.from_risk(
                        self._equation.predict_risk_under(inputs, days, log_ratios)
                    ),
                    previous_predictor=to_cloglog(unadjusted_risks),
                )
                results = compute_metric_tables(
                    [EvaluationData.from_single_model(self._outcomes.select_rows(mask), risks)],
                    estimators,
                    self._study,
                    [years],
                )
                yield add_key_columns(results, prediction=label, years=years)
