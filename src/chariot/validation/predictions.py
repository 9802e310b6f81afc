"""Predicted risks and counterfactual outcomes (under unchanged treatment) for validation."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from chariot.analyses.families.protocols import FitResult
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.metrics.evaluator import (
    EvaluationData,
    EvaluationOptions,
    TableEstimator,
    iter_horizon_predictions,
    tabulate_metrics,
)
from chariot.metrics.registry import METRICS, select_metric_keys
from chariot.models.equation import Equation
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.counterfactual import (
    compute_equivalent_times,
    estimate_baseline_hazard,
    extend_baseline_hazard,
    rescale_competing_outcomes,
)
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import CohortConfig, FitConfig, MetricConfig
from chariot.tables import ResultTables, TableSchema


def compute_metric_tables(
    samples: Iterable[EvaluationData],
    estimators: Mapping[TableSchema, TableEstimator],
    study: MetricConfig,
    years: Iterable[float] | None = None,
    intervals: bool = True,
) -> ResultTables:
    """Compute a performance table for each of `estimators`, pooled over imputations.

    `samples` has each imputation's outcomes and predicted risks. The prediction horizons are
    `years`, or by default the study's.
    """
    horizons = {value: to_horizon_days(value) for value in years} if years else study.horizons
    return tabulate_metrics(
        samples,
        horizons,
        estimators,
        build_evaluation_options(study, intervals),
    )


def compute_point_estimates(
    sample: EvaluationData, keys: Sequence[str], study: MetricConfig
) -> FloatArray:
    """Return the estimates of the performance measures named in `keys`, as a flat array.

    The measures that use all of follow-up come first. The measures that need a prediction horizon
    follow, repeated for each horizon. A measure that is not estimable is NaN.
    """
    options = build_evaluation_options(study, with_intervals=False)
    estimates = []
    keys = select_metric_keys(keys, study.model.is_binary)
    # The first iteration has no horizon: it covers all of follow-up.
    for predictions_by_model in iter_horizon_predictions(sample, study.horizons.values(), options):
        (predictions,) = predictions_by_model.values()
        metrics = (METRICS[key] for key in keys)
        estimates += [
            metric.compute(predictions)
            for metric in metrics
            if metric.uses_horizon == predictions.has_horizon
        ]
    # A measure that is not estimable returns its reason as a string.
    return np.array(
        [np.nan if isinstance(result, str) else result.estimate for result in estimates]
    )


def build_evaluation_options(study: MetricConfig, with_intervals: bool) -> EvaluationOptions:
    """Return the study's options for performance measures: censoring model and spline knots."""
    return EvaluationOptions(
        censoring=study.validation.censoring,
        knot_count=study.validation.knots,
        is_binary=study.model.is_binary,
        with_intervals=with_intervals,
    )


def compute_counterfactual_outcomes(
    follow_up: FollowUp,
    linear_predictor: FloatArray,
    baseline_hazard: pd.Series | None = None,
    is_competing: BoolArray | None = None,
) -> SurvivalOutcomes:
    """Rescale event times to those expected had treatment not changed.

    - `follow_up.offset` has the log hazard ratios of the treatment changes. If all are 0, the times
      are unchanged.
    - `baseline_hazard` is the outcome's cumulative hazard by day. Beyond its last day, or if it is
      None, the hazard is estimated from `follow_up`.
    - `is_competing` marks the competing events. If it is None, they count as censoring.
    """
    status = follow_up.event.view(np.int8)
    if is_competing is not None:
        status = np.where(is_competing, np.int8(2), status)
    observed = SurvivalOutcomes(follow_up.time, status)
    if not (follow_up.offset.any() and follow_up.event.any()):
        return observed
    baseline_hazard = (
        estimate_baseline_hazard(follow_up, linear_predictor)
        if baseline_hazard is None
        else extend_baseline_hazard(baseline_hazard, follow_up, linear_predictor)
    )
    if observed.has_competing_events:
        return rescale_competing_outcomes(follow_up, observed.status == 2, baseline_hazard)
    time, is_uncensored = compute_equivalent_times(follow_up, baseline_hazard)
    return SurvivalOutcomes.from_events(time, follow_up.event & is_uncensored)


def get_competing_mask(cohort: Cohort, study: CohortConfig) -> BoolArray | None:
    """Return the mask of competing events, or None if the study treats them as censoring."""
    return cohort.is_competing if study.model.competing_events == "model" else None


def find_longest_horizon(equation: Equation, study: FitConfig) -> float:
    """Return the longest of the study's horizons, in years, that `equation` supports; else NaN."""
    supported_years = (
        years
        for years in study.validation.years
        if equation.supports_horizon(to_horizon_days(years))
    )
    return max(supported_years, default=np.nan)


class CohortPredictor:
    """Pairs any fitted equation's predictions with the outcomes of one completed cohort."""

    def __init__(self, cohort: Cohort, study: FitConfig) -> None:
        """Prepare what all fits share: the predictors, and follow-up split at treatment changes."""
        self.inputs = ModelInputs(cohort.patients)
        self._follow_up = cohort.build_follow_up(study.model.log_hazard_ratios)
        self._is_competing = get_competing_mask(cohort, study)

    def build_evaluation_data(self, fit_result: FitResult) -> EvaluationData:
        """Return the predicted risks, and the outcomes expected had treatment not changed.

        The outcomes are adjusted with the baseline hazard of the first imputation of `fit_result`.
        """
        risks = fit_result.equation.build_predictions(self.inputs)
        baseline_hazard = fit_result.first_baseline_hazard
        outcomes = compute_counterfactual_outcomes(
            self._follow_up, risks.linear_predictor, baseline_hazard, self._is_competing
        )
        return EvaluationData.from_single_model(outcomes, risks)


def predict_imputations(
    fit_result: FitResult, imputed: ImputedCohort, study: FitConfig
) -> list[EvaluationData]:
    """Apply each imputation's model to the same imputation of the patients."""
    return [
        CohortPredictor(cohort, study).build_evaluation_data(fit_result.select_imputation(index))
        for index, cohort in enumerate(imputed)
    ]
