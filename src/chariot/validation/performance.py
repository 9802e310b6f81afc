"""The performance tables, overall and by subgroup, that every validation reports."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import get_missing_label
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.metrics.calibration import (
    CalibrationCurveEstimator,
    GroupedCalibration,
    RiskHistogramEstimator,
)
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.net_benefit import NetBenefitEstimator
from chariot.metrics.performance import MetricsEstimator
from chariot.metrics.registry import add_wolbers_c
from chariot.progress import track_progress
from chariot.stats.arrays import IntArray
from chariot.study.analysis import SubgroupConfig
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import CohortConfig, EvaluationConfig
from chariot.tables import (
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_tables,
    create_empty_tables,
)
from chariot.validation.predictions import compute_counterfactual_outcomes, compute_metric_tables

HORIZON_MEASURES = (
    *("mean_risk", "observed", "observed_over_expected", "slope", "ici", "e50", "e90"),
    "harrell_c",
)
FULL_FOLLOW_UP_MEASURES = tuple(
    f"{key}_all_follow_up"
    for key in ("harrell_c", "slope", "observed_over_expected", "ici", "e50", "e90")
)
NET_RISK_MEASURES = ("royston_d_all_follow_up", "royston_d", "uno_c")  # need no competing events
ADDITIONAL_MEASURES = ("brier", "null_brier")

SUBGROUP_MEASURES = (
    "harrell_c_all_follow_up",
    "harrell_c",
    "mean_risk",
    "observed",
    "observed_over_expected",
    "slope",
    "ici",
    "e50",
    "e90",
)
MISSING_CODE = -1  # pandas gives it to a missing category too


def validate_predictions(
    samples: Sequence[EvaluationData], imputed: ImputedCohort, study: EvaluationConfig
) -> ResultTables:
    """Tabulate performance overall and by subgroup, pooled over imputations.

    `samples` has the outcomes and predicted risks for each imputation of `imputed`.
    """
    subgroup_codes = [encode_subgroups(cohort.patients, study) for cohort in imputed]
    return {
        # Only hold-out validation fills this in, with calibration curves for pairs of a development
        # imputation and a validation imputation.
        **create_empty_tables(schemas.PAIR_CURVES),
        # Whether event times were rescaled to remove the effects of treatment changes.
        **tabulate_rescaling(imputed[0], study.model.log_hazard_ratios),
        **validate_samples(samples, study),
        **validate_subgroups(samples, subgroup_codes, study),
        **compare_with_cumulative_incidence(samples, imputed, study),
    }


def validate_samples(samples: Sequence[EvaluationData], study: EvaluationConfig) -> ResultTables:
    """Tabulate discrimination, calibration and net benefit, pooled over imputations.

    `samples` has the outcomes and predicted risks of each imputed data set.
    """
    has_competing_events = samples[0].outcomes.has_competing_events
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.PERFORMANCE: MetricsEstimator(
            *add_wolbers_c(HORIZON_MEASURES, samples[0].outcomes),
            "scaled_brier",
            *FULL_FOLLOW_UP_MEASURES,
        ),
        schemas.FURTHER_PERFORMANCE: MetricsEstimator(
            *([] if has_competing_events else NET_RISK_MEASURES),
            # For a binary outcome, `PERFORMANCE` already has the AUC instead of Harrell's C.
            *([] if study.model.is_binary else ["auc"]),
            *ADDITIONAL_MEASURES,
        ),
        schemas.CALIBRATION_GROUPS: GroupedCalibration(study.validation.groups),
        schemas.CALIBRATION_CURVE: CalibrationCurveEstimator(),
        schemas.RISK_DISTRIBUTION: RiskHistogramEstimator(),
        schemas.DECISION_CURVE: NetBenefitEstimator(decision_threshold=study.validation.threshold),
    }
    results = compute_metric_tables(
        track_progress(samples, "imputations evaluated"), estimators, study
    )
    # Placeholders that only hold-out validation fills in. They are quantiles of each measure over
    # all pairs of a development imputation and a validation imputation.
    results[schemas.PERFORMANCE][list(schemas.PAIR_COLUMNS)] = np.nan
    return results


def compare_with_cumulative_incidence(
    samples: Sequence[EvaluationData], imputed: ImputedCohort, study: EvaluationConfig
) -> ResultTables:
    """Validate predictions of net risk against the observed cumulative incidence.

    The result is empty unless the data have competing events that the model treats as censoring.
    `samples` has the predicted risks and outcomes of each imputation.
    """
    cohort = imputed.observed
    if study.model.competing_events != "censor" or not cohort.is_competing.any():
        return {}
    # Recompute the outcomes expected without treatment changes, now keeping competing events.
    competing_samples = (
        replace(
            sample,
            outcomes=compute_counterfactual_outcomes(
                completed_cohort.build_follow_up(study.model.log_hazard_ratios),
                sample.risks.linear_predictor,
                is_competing=cohort.is_competing,
            ),
        )
        for sample, completed_cohort in zip(samples, imputed, strict=True)
    )
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.INCIDENCE_PERFORMANCE: MetricsEstimator("observed", "observed_over_expected"),
        schemas.INCIDENCE_NET_BENEFIT: NetBenefitEstimator([study.validation.threshold]),
    }
    # The difference from net risk could reveal the number of competing events by each horizon, so
    # disclosure control checks that number.
    competing_counts = {
        years: np.sum(cohort.is_competing & (cohort.time <= to_horizon_days(years)))
        for years in study.validation.years
    }
    return {
        table: rows.assign(competing_count=rows["years"].map(competing_counts))
        for table, rows in compute_metric_tables(competing_samples, estimators, study).items()
        if len(rows)
    }


def tabulate_rescaling(cohort: Cohort, offsets: dict[str, float]) -> ResultTables:
    """Tabulate one flag: whether validation rescaled any patient's follow-up time.

    If a patient changes treatment, their time is rescaled to that expected without the change.
    `offsets` has the log hazard ratio of each treatment.
    """
    if not offsets:
        return create_empty_tables(schemas.RESCALING)
    is_rescaled = cohort.build_follow_up(offsets).offset.any()
    return {schemas.RESCALING: pd.DataFrame({"rescaled": [is_rescaled]})}


def encode_subgroups(patients: pd.DataFrame, study: EvaluationConfig) -> list[IntArray]:
    """Return, for each subgroup variable, each patient's subgroup index or `MISSING_CODE`.

    `subgroup.by` names the variable. The levels of a categorical one may be merged (joined).
    """
    codes = []
    for subgroup in study.validation.subgroups:
        values = patients[subgroup.by]
        if levels := study.columns[subgroup.by].levels:
            names = list_subgroup_levels(subgroup, study)
            # pandas gives a missing category the code -1, which selects the last element.
            code_lookup = [*map(names.index, subgroup.map_joined_levels(levels)), MISSING_CODE]
            codes.append(np.array(code_lookup, np.int16)[values.cat.codes])
        else:  # continuous, divided at `cuts`; or binary, divided at 0
            band_indices = np.searchsorted(subgroup.cuts or [0], values)
            codes.append(np.where(values.isna(), MISSING_CODE, band_indices).astype(np.int16))
    return codes


def list_subgroup_levels(subgroup: SubgroupConfig, study: CohortConfig) -> list[str]:
    """Return the subgroups' labels: ranges of a continuous variable, or its (merged) levels."""
    if subgroup.cuts:
        return format_band_labels(subgroup.cuts)
    levels = study.columns[subgroup.by].levels or ("no", "yes")  # a binary variable has no `levels`
    return list(dict.fromkeys(subgroup.map_joined_levels(levels)))


def format_band_labels(edges: Sequence[float]) -> list[str]:
    """Return labels for the intervals that `edges` define: "up to a", "a to b", ..., "over z"."""
    cuts = [f"{cut:.12g}" for cut in edges]
    inner_labels = [f"{low} to {high}" for low, high in pairwise(cuts)]
    return [f"up to {cuts[0]}", *inner_labels, f"over {cuts[-1]}"]


def validate_subgroups(
    samples: Sequence[EvaluationData], codes: Sequence[list[IntArray]], study: EvaluationConfig
) -> ResultTables:
    """Tabulate performance and calibration in each subgroup level.

    `samples` has each imputation's outcomes and risks. `codes` has, for each imputation and
    subgroup variable, the patients' subgroup indices.
    """
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.SUBGROUP_PERFORMANCE: MetricsEstimator(
            *add_wolbers_c(SUBGROUP_MEASURES, samples[0].outcomes)
        ),
        schemas.SUBGROUP_GROUPS: GroupedCalibration(study.validation.groups_in_subgroup),
        schemas.SUBGROUP_CURVE: CalibrationCurveEstimator(),
    }
    result_list = [create_empty_tables(*estimators)]
    for index, subgroup in enumerate(study.validation.subgroups):
        if subgroup.by in study.unrecorded_predictors:
            continue
        title = study.columns[subgroup.by].title
        levels = dict(enumerate(list_subgroup_levels(subgroup, study)))
        if (codes[0][index] == MISSING_CODE).any():  # the variable is not imputed
            levels[MISSING_CODE] = get_missing_label(study.columns[subgroup.by])
        for code, level in track_progress(list(levels.items()), title):
            subgroup_samples = (
                sample.select_rows(sample_codes[index] == code)
                for sample, sample_codes in zip(samples, codes, strict=True)
            )
            result_list.append(
                add_key_columns(
                    compute_metric_tables(subgroup_samples, estimators, study),
                    subgroup=title,
                    level=level,
                )
            )
    return concat_tables(result_list)
