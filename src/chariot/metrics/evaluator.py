"""Evaluation of predicted risks at each horizon in each imputation, pooled into result tables.

`tabulate_metrics` takes `EvaluationData`. For each model and horizon it builds a
`HorizonPredictions`, which caches the results that metrics share, and passes it to each estimator.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.calibration import (
    CalibrationErrors,
    CalibrationModel,
    LogisticCalibrationModel,
    SplineCalibrationModel,
)
from chariot.stats.censoring import CensoringWeights, assign_risk_strata
from chariot.stats.competing_risks import build_fine_gray_follow_up
from chariot.stats.estimate import Estimate, estimate_weighted_mean
from chariot.stats.follow_up import FollowUp
from chariot.stats.links import from_cloglog
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import Predictions, RiskPredictions
from chariot.stats.sorting import argsort_stable
from chariot.tables import ResultTables, TableSchema, concat_frames

DEFAULT_MODEL_NAME = "model"  # for an unnamed model

UNLIMITED_HORIZON = np.inf  # selects all follow-up
MIN_EVENTS_FOR_FIVE_KNOTS = 500
MAX_COARSE_STRATA = 10
GRID_POINTS, GRID_TAIL_PROPORTION = 50, 0.01
TOO_FEW_EVENTS = "too few events"
TOO_FEW_NON_EVENTS = "too few patients without the outcome"
SHORT_FOLLOW_UP = "follow-up does not reach this horizon"


@dataclass(frozen=True)
class EvaluationData:
    """Outcomes and predictions in one imputed dataset. The first model is the reference."""

    outcomes: SurvivalOutcomes
    models: Mapping[str, Predictions]
    levels: IntArray | None = None  # codes of an extra censoring stratifier, such as age band

    @classmethod
    def from_single_model(cls, outcomes: SurvivalOutcomes, risks: Predictions) -> EvaluationData:
        """Pair `outcomes` with the predictions of one model, which gets the default name."""
        return cls(outcomes, {DEFAULT_MODEL_NAME: risks})

    @property
    def risks(self) -> Predictions:
        """The predictions of the first model."""
        return next(iter(self.models.values()))

    def select_rows(self, rows: BoolArray | IntArray) -> EvaluationData:
        """Return the outcomes and predictions of the selected `rows`.

        `levels`, if set, has each patient's category (such as age band) for stratifying the
        censoring weights.
        """
        return EvaluationData(
            self.outcomes.select_rows(rows),
            {name: risks.select_rows(rows) for name, risks in self.models.items()},
            None if self.levels is None else self.levels[rows],
        )


@dataclass(frozen=True)
class EvaluationOptions:
    """Options shared by all metric estimators."""

    min_event_count: int = 10  # minimum events, and minimum patients followed to the horizon
    censoring: Literal["by_risk", "marginal"] = "by_risk"
    knot_count: int | None = None
    is_binary: bool = False  # all patients have the same follow-up, which is the only horizon
    with_intervals: bool = True  # False skips the most expensive standard errors


class RiskGrid(NamedTuple):
    """Evenly spaced risks at which curves are evaluated."""

    risks: FloatArray
    tail_counts: IntArray  # the smaller of the patient counts below and above each risk


class HorizonOutcomes:
    """Outcomes censored at the horizon `time`, with their censoring weights."""

    def __init__(self, data: EvaluationData, time: float, options: EvaluationOptions) -> None:
        """Censor the outcomes at the horizon `time`.

        A case is a patient with the outcome by then. `reaches_horizon` marks the patients who are
        followed to `time` with no event of any kind (status 0).
        """
        self.data = data
        self.time = time
        self.options = options
        self.outcomes = data.outcomes.censor_at(time)
        self.is_case = self.outcomes.event
        self.event_count = int(np.count_nonzero(self.is_case))
        self.reaches_horizon: BoolArray = (self.outcomes.time >= time) & (self.outcomes.status == 0)

    @cached_property
    def not_estimable_reason(self) -> str:
        """The reason that metrics are not estimable at this horizon, or an empty string."""
        if self.event_count < self.options.min_event_count:
            return TOO_FEW_EVENTS
        if (
            self.time != UNLIMITED_HORIZON
            and self.reaches_horizon.sum() < self.options.min_event_count
        ):
            return TOO_FEW_NON_EVENTS if self.options.is_binary else SHORT_FOLLOW_UP
        return ""

    @cached_property
    def strata(self) -> IntArray:
        """Each patient's stratum for estimating the censoring distribution.

        By default, patients are stratified by predicted risk. If `data.levels` gives a second
        stratifier, such as age band, the risk strata are formed within each of its levels.
        """
        if self.options.censoring == "marginal" or self.options.is_binary:
            return np.zeros(len(self.outcomes), dtype=int)
        return assign_risk_strata(
            self._stratification_risk, self.reaches_horizon, levels=self.data.levels
        )

    @cached_property
    def censoring(self) -> CensoringWeights:
        """The inverse probability of censoring weights at this horizon, estimated by stratum."""
        return CensoringWeights(self.outcomes, self.time, self.strata)

    @cached_property
    def censoring_by_time(self) -> CensoringWeights:
        """The inverse probability of censoring weights at every event time up to the horizon.

        They are estimated within strata of predicted risk if `options.censoring` is "by_risk".
        """
        strata = np.zeros(len(self.outcomes), dtype=int)
        if self.options.censoring == "by_risk":
            strata = assign_risk_strata(
                self._stratification_risk, self.reaches_horizon, max_strata=MAX_COARSE_STRATA
            )
        return CensoringWeights(self.outcomes, self.time, strata, use_all_times=True)

    @cached_property
    def observed_risk(self) -> Estimate:
        """The observed risk by the horizon: the censoring-weighted proportion of cases."""
        return self.censoring.estimate_mean(self.is_case)

    def build_calibration_inputs(self) -> tuple[FollowUp, FloatArray | None]:
        """Return a Cox model's follow-up and case weights; Fine-Gray's with competing events."""
        follow_up, weights = self.outcomes.to_cox_inputs()
        if self.outcomes.has_competing_events:
            follow_up = build_fine_gray_follow_up(self.outcomes, self.censoring_by_time)
        return follow_up, weights

    @cached_property
    def _stratification_risk(self) -> FloatArray:
        """The predicted risks from which the strata for censoring weights are formed.

        All models share one set of strata, because model-specific censoring weights would bias
        comparisons. The risks come from the model with the best discrimination.
        """
        models = self.data.models.values()
        if self.time == UNLIMITED_HORIZON:  # there is no risk without a horizon, so use the ranking
            linear_predictor = max(models, key=self._sum_case_ranks).linear_predictor
            return from_cloglog(linear_predictor - linear_predictor.max())
        candidates = [risks for risks in models if risks.supports_horizon(self.time)]
        best = candidates[0] if len(candidates) == 1 else max(candidates, key=self._sum_case_ranks)
        return best.predict_risk(self.time)

    def _sum_case_ranks(self, risks: Predictions) -> float:
        """Return a measure of discrimination: it rises with the ranks of the cases' predictions.

        A case is a patient with the outcome by the horizon. The result is a linear function of the
        Wilcoxon rank sum, with mid-ranks for ties.
        """
        sorted_scores = np.sort(risks.linear_predictor)
        case_scores = np.sort(risks.linear_predictor[self.is_case])
        counts_below = np.searchsorted(sorted_scores, case_scores, side="left")
        counts_at_or_below = np.searchsorted(sorted_scores, case_scores, side="right")
        return np.sum(counts_below + counts_at_or_below)


class HorizonPredictions:
    """One model's predictions at a horizon.

    `full_follow_up` is the same model evaluated over all follow-up, and `reference` is the model
    that it is compared with.
    """

    def __init__(
        self,
        horizon: HorizonOutcomes,
        risks: RiskPredictions,
        full_follow_up: HorizonPredictions | None,
        reference: HorizonPredictions | None,
    ) -> None:
        """Pair one model's `risks` with the outcomes censored at a `horizon`.

        - `full_follow_up`: the same model's predictions, paired with outcomes over all follow-up.
          It is None if `horizon` is already unlimited.
        - `reference`: the predictions of the model to compare with, or None if this is that model.
        """
        self.horizon = horizon
        self.risks = risks
        self.reference = reference
        self._full_follow_up = full_follow_up
        self.outcomes = horizon.outcomes
        self.options = horizon.options
        self.linear_predictor = risks.linear_predictor
        self.estimate_cache: dict[str, Estimate | str] = {}  # by metric key

    @property
    def has_horizon(self) -> bool:
        """Whether the outcomes are censored at a finite horizon, instead of using all follow-up."""
        return self._full_follow_up is not None

    @property
    def full_follow_up(self) -> HorizonPredictions:
        """The same model evaluated over all follow-up, which is `self` if there is no horizon."""
        return self._full_follow_up or self

    @cached_property
    def not_estimable_reason(self) -> str:
        """The reason that this model's metrics are not estimable, or an empty string."""
        if self.has_horizon and np.isnan(self.log_baseline):
            return "the model does not cover this horizon"
        return self.horizon.not_estimable_reason

    @cached_property
    def log_baseline(self) -> float:
        """The log cumulative baseline hazard at the horizon; NaN if the model does not cover it."""
        return self.risks.log_baseline(self.horizon.time)

    @cached_property
    def risk(self) -> FloatArray:
        """Each patient's predicted risk by the horizon."""
        return self.risks.predict_risk(self.horizon.time)

    @cached_property
    def mean_risk(self) -> Estimate:
        """The mean predicted risk, weighted by any sampling weights."""
        return estimate_weighted_mean(self.risk, self.outcomes.sample_weight)

    @cached_property
    def is_treated(self) -> BoolArray:
        """Whether each patient's predicted risk is at or above the treatment threshold."""
        return self.risk >= self.risks.threshold

    @cached_property
    def sort_order(self) -> IntArray:
        """The indices that sort `linear_predictor`, shared by all horizons."""
        return (
            self._full_follow_up.sort_order
            if self._full_follow_up
            else argsort_stable(self.linear_predictor)
        )

    @cached_property
    def knot_count(self) -> int:
        """The number of spline knots in the calibration curve: 5 by default, or 3 with few events.

        A curve that is fitted to all follow-up, with no horizon, always defaults to 5.
        """
        event_count = self.horizon.event_count
        if self.options.is_binary:  # count the rarer of the two outcomes
            event_count = min(event_count, len(self.outcomes) - event_count)
        has_few_events = self.has_horizon and event_count < MIN_EVENTS_FOR_FIVE_KNOTS
        return self.options.knot_count or (3 if has_few_events else 5)

    @cached_property
    def calibration_model(self) -> CalibrationModel:
        """The spline calibration model: logistic for a binary outcome, else for survival times."""
        if not self.options.is_binary:
            return self.survival_calibration_model
        return LogisticCalibrationModel(
            self.horizon.is_case, self.risk, self.outcomes.case_weights, self.knot_count
        )

    @cached_property
    def survival_calibration_model(self) -> SplineCalibrationModel:
        """The spline calibration model: Cox, or Fine-Gray if there are competing events."""
        return SplineCalibrationModel(
            *self.horizon.build_calibration_inputs(),
            self.linear_predictor,
            self.outcomes.sample_weight,
            self.knot_count,
        )

    @cached_property
    def calibration_errors(self) -> CalibrationErrors:
        """The mean (ICI), median (E50) and 90th percentile (E90) of |observed − predicted risk|.

        Observed risks come from the calibration curve fitted to follow-up censored at the horizon.
        """
        return self._compute_calibration_errors(self.calibration_model)

    @cached_property
    def full_follow_up_errors(self) -> CalibrationErrors:
        """The mean (ICI), median (E50) and 90th percentile (E90) of |observed − predicted risk|.

        Observed risks are those at the horizon, from the calibration curve fitted to all follow-up.
        """
        return self._compute_calibration_errors(self.full_follow_up.calibration_model)

    def _compute_calibration_errors(self, calibration_model: CalibrationModel) -> CalibrationErrors:
        """Return the mean (ICI), median (E50) and 90th percentile (E90) of |observed − predicted|.

        Standard errors are included if `options.with_intervals` is set.
        """
        errors = calibration_model.compute_calibration_errors(self.risk, self.horizon.time)
        return (
            calibration_model.add_standard_errors(errors, self.horizon.time, self.log_baseline)
            if self.options.with_intervals
            else errors
        )

    @cached_property
    def grid(self) -> RiskGrid:
        """The evenly spaced risks at which curves are evaluated, in the central 98% of predictions.

        The grid is empty if the predictions vary too little to give two points.
        """
        tail = max(1 / len(self.risk), GRID_TAIL_PROPORTION)  # at least one patient
        lower, upper = np.quantile(self.risk, np.clip([tail, 1 - tail], 0, 1))
        if lower < upper:
            step = float(f"{upper / GRID_POINTS:.1g}")  # rounded to one significant digit
            multiples = np.arange(lower // step + 1, upper / step)
            risks = np.round(multiples * step, decimals=12)  # removes floating-point error
            if len(risks) > 1:
                counts, _ = np.histogram(
                    self.risk, bins=len(risks) - 1, range=(risks[0], risks[-1])
                )
                counts_below = np.cumsum([np.count_nonzero(self.risk < risks[0]), *counts])
                # Disclosure control checks how few patients lie on either side of each grid point.
                tail_counts = np.minimum(counts_below, len(self.risk) - counts_below)
                return RiskGrid(risks, tail_counts)
        return RiskGrid(np.empty(0), np.empty(0, dtype=int))


def iter_horizon_predictions(
    data: EvaluationData, horizons: Iterable[float], options: EvaluationOptions
) -> Iterator[dict[str, HorizonPredictions]]:
    """Yield the predictions by model name: first over all follow-up, and then at each horizon.

    The first model in `data` is the reference with which the others are compared. Over all
    follow-up, patients are ranked by their risk at the longest horizon that the model supports.
    """
    horizons = list(horizons)

    def pair_with_outcomes(
        models: dict[str, RiskPredictions],
        time: float,
        full_follow_up: dict[str, HorizonPredictions],
    ) -> dict[str, HorizonPredictions]:
        """Pair each of `models` with the outcomes censored at `time`."""
        horizon = HorizonOutcomes(replace(data, models=models), time, options)
        paired = dict[str, HorizonPredictions]()
        for name, risks in models.items():
            reference = next(iter(paired.values()), None)
            paired[name] = HorizonPredictions(horizon, risks, full_follow_up.get(name), reference)
        return paired

    longest_horizon_models = {
        name: risks.select_horizon(max(filter(risks.supports_horizon, horizons), default=0))
        for name, risks in data.models.items()
    }
    shared_full_follow_up = pair_with_outcomes(longest_horizon_models, UNLIMITED_HORIZON, {})
    yield shared_full_follow_up
    for time in horizons:
        models = {name: risks.select_horizon(time) for name, risks in data.models.items()}
        # Fits over all follow-up can be shared only if the ranking of patients does not change.
        is_same_ranking = all(models[name] is longest_horizon_models[name] for name in models)
        full_follow_up = (
            shared_full_follow_up
            if is_same_ranking
            else pair_with_outcomes(models, UNLIMITED_HORIZON, {})
        )
        yield pair_with_outcomes(models, time, full_follow_up)


class TableEstimator(Protocol):
    """Protocol for estimating one result table, for one model at one horizon."""

    def estimate(self, predictions: HorizonPredictions) -> Any:
        """Return one imputation's intermediate result, or None if there is none."""

    def pool(self, estimates: list[Any], options: EvaluationOptions) -> pd.DataFrame:
        """Combine the results of `estimate`, one per imputation, into the table's rows."""


def tabulate_metrics(
    datasets: Iterable[EvaluationData],
    horizons: Mapping[float, float],
    estimators: Mapping[TableSchema, TableEstimator],
    options: EvaluationOptions,
) -> ResultTables:
    """Run each estimator for every model and horizon, and pool over the imputed `datasets`.

    `horizons` maps each horizon in years to the same horizon in the data's time unit. In the
    result, `years` is NaN for estimates that use all follow-up.
    """
    estimates: dict[tuple[str, float], dict[TableSchema, list[Any]]] = defaultdict(
        lambda: defaultdict(list)
    )
    grids: dict[tuple[str, float], RiskGrid] = {}
    for data in datasets:
        labelled_predictions = zip(
            (UNLIMITED_HORIZON, *horizons),
            iter_horizon_predictions(data, horizons.values(), options),
            strict=True,
        )
        for years, models in labelled_predictions:
            for name, predictions in models.items():
                # Curves can be pooled only at the same risks, so reuse the first imputation's grid.
                if (name, years) in grids:
                    predictions.grid = grids[name, years]
                for table, estimator in estimators.items():
                    estimates[name, years][table].append(estimator.estimate(predictions))
                if "grid" in vars(predictions):  # an estimator has computed this cached property
                    grids[name, years] = predictions.grid
    frames: dict[TableSchema, list[pd.DataFrame]] = {table: [] for table in estimators}
    for (name, years), tables in estimates.items():
        for table, table_estimates in tables.items():
            if all(estimate is not None for estimate in table_estimates):
                frame = estimators[table].pool(table_estimates, options)
                frame.insert(0, "years", np.nan if years == UNLIMITED_HORIZON else float(years))
                frame.insert(0, "model", name)
                frames[table].append(frame)
    return {table: concat_frames(table_frames) for table, table_frames in frames.items()}
