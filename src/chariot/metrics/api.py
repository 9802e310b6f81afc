"""Public functions that evaluate the predicted risks of any model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from chariot.errors import InputError
from chariot.metrics import arguments
from chariot.metrics.calibration import (
    CALIBRATION_CURVE_TABLE,
    CALIBRATION_GROUPS_TABLE,
    RISK_DISTRIBUTION_TABLE,
    CalibrationCurveEstimator,
    GroupedCalibration,
    RiskHistogramEstimator,
)
from chariot.metrics.evaluator import (
    DEFAULT_MODEL_NAME,
    EvaluationData,
    EvaluationOptions,
    TableEstimator,
    iter_horizon_predictions,
    tabulate_metrics,
)
from chariot.metrics.net_benefit import (
    DECISION_CURVE_TABLE,
    TREAT_ALL,
    TREAT_NONE,
    NetBenefitEstimator,
)
from chariot.metrics.performance import (
    ESTIMATE_COLUMNS,
    PERFORMANCE_TABLE,
    MetricDifferenceEstimator,
    MetricsEstimator,
)
from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX, METRICS
from chariot.stats.arrays import FloatArray
from chariot.stats.coercion import require_same_order
from chariot.stats.estimate import Estimate
from chariot.tables import ResultTables, TableSchema, add_key_columns, concat_frames, concat_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALIBRATION_KEYS = ("mean_risk", "observed", "observed_over_expected", "slope", "ici", "e50", "e90")
DIFFERENCES_TABLE = PERFORMANCE_TABLE.derive_schema("differences")


def evaluate(
    time: ArrayLike | None,
    event: ArrayLike,
    risk: ArrayLike | Mapping[str, ArrayLike],
    horizon: float | None = None,
    competing: bool = False,
    weights: ArrayLike | None = None,
    by: ArrayLike | None = None,
    censoring: Literal["by_risk", "marginal"] = "by_risk",
    knots: int | None = None,
    thresholds: ArrayLike | None = None,
) -> Evaluation:
    """Estimate calibration, discrimination and net benefit at a prediction horizon.

    Follow-up is censored at `horizon`.

    Parameters
    ----------
    time : array-like of shape (n,) or None
        Follow-up time of each patient. None means a binary outcome, which has no `horizon`. Its
        calibration slope, intercept and curve come from logistic regression on logit(`risk`).
    event : array-like of shape (n,)
        0 for censoring, 1 for the outcome, 2 for a competing event.
    risk : array-like of shape (n,), dict or DataFrame
        Predicted risks by `horizon`, from 0 to 1. For several models, a dict or data frame keyed
        by model name; the first model is the reference for comparisons.
    horizon
        Prediction horizon, in the unit of `time`.
    competing
        If True, estimate cumulative incidence. Otherwise competing events count as censoring.
    weights
        Sampling weights. Only their ratios matter, and standard errors are robust.
    by
        Subgroup of each patient. Subgroups are evaluated separately and labelled in the column
        `group`.
    censoring
        "by_risk" estimates the censoring distribution within narrow strata of predicted risk,
        because censoring often depends on risk. "marginal" uses one Kaplan-Meier curve for all
        patients, as the textbook estimators do.
    knots
        Number of knots of the smooth calibration curve, from 3 to 7. The default is 3 with fewer
        than 500 events, and otherwise 5.
    thresholds
        Risk thresholds for net benefit. The default is every whole percentage, with steps of
        0.1% below 10% if risks are low.

    Returns
    -------
    Evaluation
        Tables of metrics, paired differences and net benefit, with plotting methods.

    Raises
    ------
    InputError
        If an argument is invalid, `horizon` is outside follow-up, or no event occurs by `horizon`.

    Examples
    --------
    >>> time, event = [1, 2, 3, 4, 6, 7, 8, 9], [1, 0, 1, 0, 0, 1, 0, 0]
    >>> result = evaluate(time, event, [0.6, 0.2, 0.3, 0.4, 0.1, 0.5, 0.2, 0.1], horizon=5)
    >>> result.measures.set_index("measure").estimate[["observed", "auc"]].round(3).tolist()
    [0.271, 0.865]
    >>> result = evaluate(None, event, [0.6, 0.2, 0.3, 0.4, 0.1, 0.5, 0.2, 0.1])
    >>> result.measures.set_index("measure").estimate[["observed", "auc"]].round(3).tolist()
    [0.375, 0.933]
    """
    require_same_order({"time": time, "by": by})
    data, horizon = arguments.parse_evaluation_data(time, event, risk, horizon, competing, weights)
    options = arguments.parse_options(censoring, knots, is_binary=time is None)
    data_by_group = arguments.split_subgroups(data, by)
    return Evaluation(
        data_by_group, horizon, options, competing, arguments.parse_thresholds(thresholds, data)
    )


class Evaluation:
    """Result of `chariot.evaluate`.

    Confidence intervals are 95%. The column `note` gives the reason for a missing estimate.

    Attributes
    ----------
    measures : DataFrame
        One row per model and metric, with its estimate, standard error and confidence limits.
    differences : DataFrame
        Paired differences: each later model's metric minus that of the first, the `reference`.
    """

    def __init__(
        self,
        data_by_group: Mapping[Any, EvaluationData],
        horizon: float,
        options: EvaluationOptions,
        competing: bool,
        thresholds: FloatArray,
    ) -> None:
        """Compute the `measures` and `differences` tables for each subgroup in `data_by_group`.

        The only key is None if there are no subgroups. `thresholds` are for net benefit, which is
        computed on first access.
        """
        self._data_by_group = data_by_group
        self._horizon = horizon
        self._options = options
        self._thresholds = thresholds
        self._group_columns = [] if None in data_by_group else ["group"]
        concordance_keys = ("wolbers_c",) if competing else ("harrell_c", "uno_c")
        paired_keys = (*concordance_keys, "auc", "brier", "scaled_brier")
        keys = (*CALIBRATION_KEYS, *paired_keys, *(["royston_d"] if not competing else []))
        # The `*_keys` name the metrics. Only the `paired_keys` are also compared between models.
        tables = self._compute_tables(
            {
                PERFORMANCE_TABLE: MetricsEstimator(*keys),
                DIFFERENCES_TABLE: MetricDifferenceEstimator(*paired_keys),
            }
        )
        columns = ["measure", *ESTIMATE_COLUMNS, *PERFORMANCE_TABLE.counts, "note"]
        first_group_data = next(iter(data_by_group.values()))
        reference = next(iter(first_group_data.models))  # the name of the first model
        self.measures = tables[PERFORMANCE_TABLE][[*self._group_columns, "model", *columns]]
        self.differences = (
            tables[DIFFERENCES_TABLE]
            .assign(reference=reference)
            .reindex(columns=[*self._group_columns, "model", "reference", *columns])
        )

    def __repr__(self) -> str:
        return self.measures.to_string(index=False, float_format="{:.4g}".format)

    def _repr_html_(self) -> str:
        return self.measures.to_html(index=False, float_format="{:.4g}".format)

    @cached_property
    def net_benefit(self) -> pd.DataFrame:
        """Net benefit by model and threshold, including the treat-all and treat-none strategies."""
        rows = self._net_benefit_rows
        threshold_rows = rows.drop_duplicates([*self._group_columns, "threshold"])[
            [*self._group_columns, "threshold", "treat_all"]
        ]
        treat_all_rows = threshold_rows.assign(
            model=TREAT_ALL, net_benefit=threshold_rows["treat_all"]
        )
        table = concat_frames(
            [rows, treat_all_rows, threshold_rows.assign(model=TREAT_NONE, net_benefit=0.0)]
        )
        value_columns = ["net_benefit", "standard_error", "lower", "upper"]
        return table[[*self._group_columns, "model", "threshold", *value_columns]]

    def plot_calibration(self, groups: int = 10) -> Figure:
        """Plot grouped and smooth calibration, with one panel per model and subgroup.

        Parameters
        ----------
        groups
            Number of quantile groups of predicted risk.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from chariot.metrics.plots import plot_calibration_with_histogram
        from chariot.plotting import use_journal_style

        results = self._compute_tables(
            {
                CALIBRATION_GROUPS_TABLE: GroupedCalibration(groups),
                CALIBRATION_CURVE_TABLE: CalibrationCurveEstimator(),
                RISK_DISTRIBUTION_TABLE: RiskHistogramEstimator(),
            }
        )
        # Give each table a column of panel titles. `years` is NaN because the time unit is unknown.
        risk_groups, curve, histogram, metrics = [
            rows.assign(
                panel=rows[[*self._group_columns, "model"]].astype(str).agg(": ".join, axis=1),
                years=np.nan,
            )
            if len(rows)
            else rows
            for rows in (*results.values(), self.measures)
        ]
        with use_journal_style():
            return plot_calibration_with_histogram(
                risk_groups, curve, histogram, metrics, by="panel"
            )

    def plot_decision_curve(self) -> Figure:
        """Plot net benefit against the risk threshold, with one panel per subgroup.

        The plot ends at the highest threshold at which at least 1% of patients would be treated.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from chariot.metrics.plots import draw_net_benefit, plot_overlaid_curves
        from chariot.plotting import use_journal_style

        rows = self._net_benefit_rows
        # `patients` counts those whose predicted risk is at or above the row's threshold.
        max_threshold = rows["threshold"][rows["patients"] >= rows["patients"].max() / 100].max()
        rows = rows[rows["threshold"] <= max_threshold]
        rows_by_panel = (
            {str(name): group_rows for name, group_rows in rows.groupby("group", sort=False)}
            if self._group_columns
            else {"": rows}
        )
        with use_journal_style():
            return plot_overlaid_curves(rows_by_panel, "model", draw_net_benefit)

    @cached_property
    def _net_benefit_rows(self) -> pd.DataFrame:
        """Each model's net benefit by subgroup and risk threshold, with treat-all as a column."""
        return self._compute_tables(
            {DECISION_CURVE_TABLE: NetBenefitEstimator(self._thresholds.tolist())}
        )[DECISION_CURVE_TABLE]

    def _compute_tables(self, estimators: Mapping[TableSchema, TableEstimator]) -> ResultTables:
        """Run `estimators` in each subgroup and concatenate the resulting tables."""
        # The horizon's label, 0, is a placeholder, because there is only one horizon.
        return concat_tables(
            add_key_columns(
                tabulate_metrics([data], {0: self._horizon}, estimators, self._options), group=group
            )
            for group, data in self._data_by_group.items()
        )


@dataclass(frozen=True)
class Calibration:
    """Result of `chariot.calibration`.

    Attributes
    ----------
    ici : float
        Integrated calibration index: the mean absolute difference between observed and predicted
        risk.
    e50 : float
        Median of the absolute differences.
    e90 : float
        90th percentile of the absolute differences.
    mean_risk : float
        Mean predicted risk.
    observed_over_expected : float
        Observed risk divided by `mean_risk`.
    slope : float
        Calibration slope, on the complementary log-log scale.
    slope_standard_error : float
        Standard error of `slope`.
    observed : ndarray of shape (n,)
        Observed risk of each patient, estimated by the smooth calibration curve.
    """

    ici: float
    e50: float
    e90: float
    mean_risk: float
    observed_over_expected: float
    slope: float
    slope_standard_error: float
    observed: FloatArray = field(repr=False)


def calibration(
    time: ArrayLike,
    event: ArrayLike,
    risk: ArrayLike,
    days: float,
    whole_follow_up: bool = False,
    knots: int | None = None,
) -> Calibration:
    """Assess calibration with a Cox model of the outcome on a spline of predicted risk.

    By default the metrics equal those of `evaluate`.

    Parameters
    ----------
    time : array-like of shape (n,)
        Follow-up time of each patient.
    event : array-like of shape (n,)
        1 for the outcome; 0 and 2 (a competing event) count as censoring.
    risk : array-like of shape (n,)
        Predicted risks by `days`, from 0 to 1.
    days
        Prediction horizon, in the unit of `time`.
    whole_follow_up
        If True, follow Pate et al.: the Cox model has 5 knots and uses all follow-up, so it cannot
        detect an effect that wanes over time, and observed/expected is the mean of its fitted
        risks divided by the mean of `risk`.
    knots
        Number of spline knots, from 3 to 7. The default is as in `evaluate`.

    Returns
    -------
    Calibration
        Summary metrics and each patient's smoothed observed risk.

    Raises
    ------
    InputError
        If an argument is invalid or a metric is not estimable.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> rate = np.exp(rng.normal(-8, 1, 20_000))
    >>> time = np.ceil(rng.exponential(1 / rate))
    >>> curve = calibration(time.clip(max=2000), time <= 2000, 1 - np.exp(-rate * 1826), days=1826)
    >>> round(curve.slope, 1)
    1.0
    """
    if time is None:
        raise InputError("time is required; for a binary outcome, use evaluate(None, event, risk)")
    data, days = arguments.parse_evaluation_data(time, event, {DEFAULT_MODEL_NAME: risk}, days)
    # The iterator yields predictions for all follow-up, and then for the horizon `days`.
    *_, models = iter_horizon_predictions(data, [days], arguments.parse_options("by_risk", knots))
    predictions = models[DEFAULT_MODEL_NAME]

    def estimate_metric(key: str) -> Estimate:
        """Return the estimate of the metric named `key`, or raise `InputError` if not estimable."""
        metric = METRICS[key]
        if whole_follow_up:  # prefer the metric's variant that is not censored at the horizon
            metric = METRICS.get(key + ALL_FOLLOW_UP_SUFFIX, metric)
        result = metric.compute(predictions if metric.uses_horizon else predictions.full_follow_up)
        if isinstance(result, str):  # the reason that the metric is not estimable
            raise InputError(result)
        return result

    estimates = {
        key: estimate_metric(key).estimate for key in CALIBRATION_KEYS if key != "observed"
    }
    curve = (predictions.full_follow_up if whole_follow_up else predictions).calibration_model
    return Calibration(
        **estimates,
        slope_standard_error=curve.slope.standard_error,
        observed=curve.predict_observed_risk(days),
    )
