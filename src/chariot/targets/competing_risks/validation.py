"""Discrimination and calibration of predicted cumulative incidence, with competing events."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from chariot.cohort.patients import Cohort, records_deaths
from chariot.metrics.calibration import GroupedCalibration, add_roc_points
from chariot.metrics.evaluator import (
    EvaluationData,
    EvaluationOptions,
    TableEstimator,
    tabulate_metrics,
)
from chariot.metrics.performance import MetricsEstimator
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.kaplan_meier import assign_quantile_groups
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import DAYS_PER_YEAR, to_horizon_days
from chariot.study.step_configs import MetricConfig
from chariot.tables import ResultTables, TableSchema, concat_frames
from chariot.targets.competing_risks import tables
from chariot.validation.predictions import compute_metric_tables

CURVE_POINT_COUNT, MIN_EVENTS_PER_CURVE = 8, 10


def evaluate_risks(
    cohort: Cohort, risk: FloatArray, years: float, risk_group_count: int, study: MetricConfig
) -> ResultTables:
    """Compute the AUC, Wolbers's C, grouped calibration and ROC points of `risk` at `years`."""
    estimators: dict[TableSchema, TableEstimator] = {
        tables.DISCRIMINATION: MetricsEstimator("auc", "wolbers_c"),
        tables.RISK_GROUPS: GroupedCalibration(risk_group_count),
    }
    sample = EvaluationData.from_single_model(
        cohort.competing_outcomes, RiskPredictions.from_risk(risk)
    )
    results = compute_metric_tables([sample], estimators, study, [years])
    risk_groups = results[tables.RISK_GROUPS]
    # Disclosure control suppresses a row's estimates if its `min_disclosable_count` is small. The
    # default is the cohort size; the caller replaces it if the estimates depend on a smaller count.
    results[tables.RISK_GROUPS] = risk_groups.assign(min_disclosable_count=len(cohort))
    return results | {tables.ROC: add_roc_points(risk_groups) if len(risk_groups) else risk_groups}


def compute_min_arm_count(cohort: Cohort, arm_masks: Iterable[BoolArray], day: int) -> int:
    """Return the smallest of the counts behind the treatment arms' risk estimates at `day`.

    Each non-empty arm has two counts: its events by `day`, and its patients still at risk then.
    Disclosure control suppresses the estimates if the result is small.
    """
    masks = (cohort.event & (cohort.time <= day), cohort.time >= day)
    return min(int(mask[arm].sum()) for arm in arm_masks if arm.any() for mask in masks)


def find_tenth_edges(sizes: IntArray) -> IntArray:
    """Return the boundaries of consecutive risk groups, in tenths of all patients (0 to 10).

    `sizes` are the groups' patient counts. For example, [50, 30, 20] gives [0, 5, 8, 10].
    Boundaries are rounded to the nearest tenth, and every group spans at least one tenth.
    """
    edges = np.rint(10 * np.cumsum([0, *sizes]) / sizes.sum()).astype(int)
    indices = np.arange(len(edges))
    # The edges are strictly increasing if `edges - indices` never decreases, so take its running
    # maximum. The clip keeps the last edge at 10.
    return np.maximum.accumulate(edges - indices).clip(max=10 - len(sizes)) + indices


def compute_incidence_curves(
    cohort: Cohort,
    predict_risk: Callable[[int], FloatArray],
    years: float,
    study: MetricConfig,
    arm_masks: Sequence[BoolArray],
) -> pd.DataFrame:
    """Tabulate observed and predicted cumulative incidence over time, by decile of risk.

    Deciles are of the risk at `years`. `predict_risk` maps a day to every patient's risk.
    `arm_masks` selects each treatment arm, whose counts are needed for disclosure control.
    """
    last_day = to_horizon_days(years)
    risks = RiskPredictions.from_risk(predict_risk(last_day))
    (deciles,) = compute_metric_tables(
        [EvaluationData.from_single_model(cohort.competing_outcomes, risks)],
        {tables.RISK_GROUPS: GroupedCalibration(10, min_count=MIN_EVENTS_PER_CURVE)},
        study,
        [years],
    ).values()
    if deciles.empty:
        return deciles
    # Adjacent deciles with few events were merged: each row of `deciles` spans the deciles from
    # `first` to `last`. Find each patient's row.
    decile_indices = np.searchsorted(
        deciles["last"], assign_quantile_groups(risks.linear_predictor, 10)
    )
    days = np.linspace(0, last_day, CURVE_POINT_COUNT + 1)[1:].astype(int)
    points = []
    death_days = cohort.time[cohort.is_competing]
    edges = find_tenth_edges(np.bincount(decile_indices))
    for decile_index in range(len(deciles)):
        in_decile = decile_indices == decile_index
        outcomes = cohort.competing_outcomes.select_rows(in_decile)
        event_days = outcomes.time[outcomes.event]
        for day in days[days >= event_days.min()]:
            sample = EvaluationData.from_single_model(
                outcomes, RiskPredictions.from_risk(predict_risk(day)[in_decile])
            )
            # Estimate the decile's observed and mean predicted risk at `day`.
            (point,) = tabulate_metrics(
                [sample],
                horizons={0: day},  # the key only labels the horizon
                estimators={tables.RISK_GROUPS: GroupedCalibration(group_count=1)},
                options=EvaluationOptions(min_event_count=1),
            ).values()
            points.append(
                point.assign(
                    first=edges[decile_index],
                    last=edges[decile_index + 1] - 1,
                    year=round(day / DAYS_PER_YEAR, 2),
                    # Disclosure control suppresses estimates that depend on small counts.
                    arm_count=compute_min_arm_count(cohort, arm_masks, day),
                    death_count=np.sum(death_days <= day)
                    if records_deaths(cohort, study)
                    else np.nan,
                    running_counts=np.sum(event_days <= day),
                    remaining_counts=np.sum(outcomes.time >= day),
                    # It also drops points with few events between them, preferring to keep the
                    # point at `last_day` (priority 0).
                    step_priority=int(day < last_day),
                )
            )
    return concat_frames(points)
