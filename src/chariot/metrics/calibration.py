"""The tables of a calibration plot: the smooth curve, the histogram of risks and the risk groups.

For risk groups, observed risk is first estimated in narrow strata. Groups are merged by adding
their sums, so a wide group's risk is the size-weighted mean of narrow ones, rather than one
Kaplan-Meier estimate for patients with very different risks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from chariot.metrics.evaluator import EvaluationOptions, HorizonPredictions, RiskGrid
from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX, METRICS
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.censoring import CensoringWeights, merge_adjacent_bins
from chariot.stats.kaplan_meier import assign_quantile_groups
from chariot.stats.pooling import apply_rubins_rules, compute_logit_interval
from chariot.tables import BinStructure, TableSchema, concat_frames

CALIBRATION_CURVE_TABLE = TableSchema(
    "calibration_curve",
    labels=("years", "all_follow_up"),
    counts=("events",),
    estimates=("predicted", "observed", "lower", "upper"),
    suppression_rules={"tail_count": "row"},
)
RISK_DISTRIBUTION_TABLE = TableSchema(
    "risk_distribution",
    labels=("years", "above", "up_to"),
    counts=("patients",),
    suppression_rules={"tail_count": "row"},
)


class CalibrationCurvePoints(NamedTuple):
    """One imputation's calibration curve, evaluated on a grid of predicted risks."""

    grid: RiskGrid
    observed: FloatArray
    standard_error: FloatArray
    event_count: int


@dataclass(frozen=True)
class CalibrationCurveEstimator:
    """Estimator of the smooth calibration curve, optionally fitted to all follow-up."""

    all_follow_up: bool = False

    def estimate(self, predictions: HorizonPredictions) -> CalibrationCurvePoints | None:
        """Return the smoothed observed risk and its standard error on a grid of predicted risks.

        Return None if there is no finite horizon, or if the curve's integrated calibration index
        (ICI) is not estimable.
        """
        ici = METRICS["ici" + ALL_FOLLOW_UP_SUFFIX if self.all_follow_up else "ici"]
        # `compute` returns a string, the reason, if the metric is not estimable.
        if not predictions.has_horizon or isinstance(ici.compute(predictions), str):
            return None
        curve = (
            predictions.full_follow_up if self.all_follow_up else predictions
        ).calibration_model
        grid = predictions.grid
        linear_predictors = curve.to_linear_predictor(grid.risks, predictions.log_baseline)
        observed, covariance_root = curve.evaluate_curve(
            linear_predictors, predictions.horizon.time
        )
        # The covariance of `observed` is covariance_root @ covariance_root.T.
        standard_errors = np.linalg.norm(covariance_root, axis=1)
        return CalibrationCurvePoints(
            grid, observed, standard_errors, ici.count_events(predictions)
        )

    def pool(
        self, estimates: list[CalibrationCurvePoints], options: EvaluationOptions
    ) -> pd.DataFrame:
        """Pool the imputations' curves by Rubin's rules, with logit-scale confidence limits.

        `tail_count`, for disclosure control, is the smaller of the patient counts below and above
        each predicted risk.
        """
        grids, observed, standard_errors, event_counts = zip(*estimates, strict=True)
        pooled = apply_rubins_rules(observed, standard_errors)
        lower, upper = compute_logit_interval(pooled)
        columns = {
            "predicted": grids[0].risks,
            "tail_count": grids[0].tail_counts,
            "observed": pooled.estimate,
            "lower": lower,
            "upper": upper,
        }
        return pd.DataFrame(columns).assign(
            events=min(event_counts), all_follow_up=self.all_follow_up
        )


class UnpooledCurveEstimator(CalibrationCurveEstimator):
    """Estimator that returns each sample's curve, indexed from 0 in the column `sample`."""

    def pool(
        self, estimates: list[CalibrationCurvePoints], options: EvaluationOptions
    ) -> pd.DataFrame:
        """Stack the samples' calibration curves in one table, instead of averaging them."""
        frames = [CalibrationCurveEstimator.pool(self, [points], options) for points in estimates]
        return concat_frames([frame.assign(sample=index) for index, frame in enumerate(frames)])


class RiskHistogramEstimator:
    """Estimator of the histogram of predicted risks, averaged over imputations."""

    def estimate(self, predictions: HorizonPredictions) -> pd.DataFrame | None:
        """Return a histogram of predicted risks, with one row per bin.

        The columns `above` and `up_to` are the bin's edges. `tail_count` is the smaller of the
        patient counts below and above its upper edge, and is used for disclosure control.

        Return None if there is no finite horizon or metrics are not estimable.
        """
        if not predictions.has_horizon or predictions.not_estimable_reason:
            return None
        upper_edges, tail_counts = predictions.grid
        if not len(upper_edges):
            return None
        # The edges are evenly spaced, so extrapolate one step down. Round off floating-point error.
        lowest_edge = round(2 * upper_edges[0] - upper_edges[1], 12)
        edges = np.append(lowest_edge, upper_edges)
        counts, _ = np.histogram(
            predictions.risk, bins=len(upper_edges), range=(edges[0], edges[-1])
        )
        return pd.DataFrame(
            {"above": edges[:-1], "up_to": edges[1:], "patients": counts, "tail_count": tail_counts}
        )

    def pool(self, estimates: list[pd.DataFrame], options: EvaluationOptions) -> pd.DataFrame:
        """Return the histogram with each bin's patient count averaged over the imputations."""
        return estimates[0].assign(
            patients=np.mean([frame["patients"] for frame in estimates], axis=0)
        )


SUM_COUNT = 9  # sums per group returned by `GroupedCalibration.estimate`


def merge_groups(groups: pd.DataFrame, min_count: int) -> pd.DataFrame:
    """Merge adjacent risk groups until each has at least `min_count` events and non-events.

    The column `sums` has each group's `SUM_COUNT` sufficient statistics for every imputation, from
    which the merged groups' risks and confidence limits are recomputed.
    """
    sums = np.stack(groups["sums"].tolist()).reshape(len(groups), -1, SUM_COUNT)
    # Reorder the axes from (groups, imputations, statistics) to (imputations, statistics, groups).
    return _pool_groups(sums.transpose(1, 2, 0), min_count)


def _pool_groups(sums: FloatArray, min_count: int) -> pd.DataFrame:
    """Merge sparse risk groups, then pool their observed risks over imputations by Rubin's rules.

    `sums` has sufficient statistics, of shape (imputations, statistics, groups). A group is sparse
    if it has fewer than `min_count` events or non-events in any imputation. The columns `first` and
    `last` give the range of original groups in each merged group.
    """
    # The first two statistics are the counts of events and of non-events.
    counts = sums[:, :2].reshape(-1, sums.shape[2]).astype(int)
    merged_indices = merge_adjacent_bins(counts, min_count)
    first_indices = np.flatnonzero(np.diff(merged_indices, prepend=-1))
    sums = np.add.reduceat(sums, first_indices, axis=2)
    (
        events,
        non_events,
        weight,
        predicted,
        weighted_events,
        residual,
        residual_squares,
        residual_weight_products,
        weight_squares,
    ) = sums.swapaxes(0, 1)
    # Each of these is a sum over a group's patients. A patient has a sampling weight w, and a
    # residual r (observed minus predicted). Expand Σ(r − w × Σr / Σw)² in terms of the sums.
    centred_squares = (
        residual_squares
        - 2 * residual / weight * residual_weight_products
        + (residual / weight) ** 2 * weight_squares
    )
    standard_errors = np.sqrt(centred_squares.clip(0)) / weight
    observed = apply_rubins_rules((weighted_events / weight).clip(max=1), standard_errors)
    lower, upper = compute_logit_interval(observed)
    return pd.DataFrame(
        {
            "first": first_indices,
            "last": np.append(first_indices[1:], len(merged_indices)) - 1,
            "predicted": np.mean(predicted / weight, axis=0),
            "observed": observed.estimate,
            "error": observed.standard_error,
            "lower": lower,
            "upper": upper,
            "patients": np.min(events + non_events, axis=0).astype(int),
            "events": events.min(axis=0).astype(int),
            "sums": list(sums.reshape(-1, len(first_indices)).T),
        }
    )


CALIBRATION_GROUPS_TABLE = TableSchema(
    "calibration_groups",
    labels=("years",),
    counts=("patients", "events"),
    estimates=("predicted", "observed", "lower", "upper"),
    internal=("sums",),
    structure=(BinStructure(merge_groups),),
)


@dataclass(frozen=True)
class GroupedCalibration:
    """Estimator of observed and mean predicted risk by group.

    Groups are `group_count` quantile groups of risk, or else risk bands that end at `cut_points`,
    or else the `levels` of the data. A standard error needs both events and non-events, so adjacent
    groups are merged until each has `min_count` of both. The columns `first` and `last` give the
    range of original groups in each row.
    """

    group_count: int = 0
    cut_points: Sequence[float] = ()
    min_count: int = 1

    def estimate(self, predictions: HorizonPredictions) -> FloatArray | None:
        """Return the sums by risk group that give observed risk, its variance and predicted risk.

        The result has shape (SUM_COUNT, groups), with rows in the order of `summands` below. It is
        None if there is no finite horizon or metrics are not estimable.
        """
        horizon = predictions.horizon
        sample_weight = predictions.outcomes.sample_weight
        if not predictions.has_horizon or predictions.not_estimable_reason:
            return None
        group_index = self._assign_groups(predictions)
        # Censoring may depend on risk. The option "marginal" ignores that, with one censoring
        # distribution for all patients, so replace it by one for each risk group.
        censoring = horizon.censoring
        if predictions.options.censoring == "marginal":
            censoring = CensoringWeights(horizon.outcomes, horizon.time, strata=group_index)
        predicted = sample_weight * predictions.risk
        # Patients with the outcome by the horizon, weighted by their inverse probability of being
        # uncensored.
        cases = censoring.weights * horizon.is_case
        # The residuals, and the last three summands, give the variance of the observed risk.
        residual = censoring.compute_pseudo_values(cases) - predicted
        summands = (
            horizon.is_case,
            ~horizon.is_case,
            sample_weight,
            predicted,
            cases,
            residual,
            residual**2,
            residual * sample_weight,
            sample_weight**2,
        )
        return np.array([np.bincount(group_index, weights=values) for values in summands])

    def pool(self, estimates: list[Any], options: EvaluationOptions) -> pd.DataFrame:
        """Pool each risk group's observed and predicted risk over the imputations.

        Each of `estimates` is an array of sums with one column per group. An imputation with fewer
        groups than the others is padded with zeros.
        """
        sums = np.zeros(
            (
                len(estimates),
                len(estimates[0]),
                max(group_sums.shape[1] for group_sums in estimates),
            )
        )
        for padded, group_sums in zip(sums, estimates, strict=True):
            padded[:, : group_sums.shape[1]] = group_sums
        return _pool_groups(sums, self.min_count)

    def _assign_groups(self, predictions: HorizonPredictions) -> IntArray:
        """Return each patient's group index: by risk quantile, or else by cut points on the risk.

        If neither is configured, the groups are the `levels` that the caller put in the data.
        """
        if self.group_count:
            return assign_quantile_groups(predictions.linear_predictor, self.group_count)
        if len(self.cut_points):
            return np.searchsorted(self.cut_points, predictions.risk)
        assert predictions.horizon.data.levels is not None
        return predictions.horizon.data.levels


def add_roc_points(groups: pd.DataFrame) -> pd.DataFrame:
    """Add ROC coordinates to a table of groups in increasing order of predicted risk.

    A row's sensitivity and false positive rate are those of classifying that group, and all groups
    at higher risk, as positive.
    """
    cases = groups["patients"] * groups["observed"]
    counts_by_rate = {"sensitivity": cases, "false_positive_rate": groups["patients"] - cases}
    points = {
        name: counts[::-1].cumsum()[::-1] / counts.sum() for name, counts in counts_by_rate.items()
    }
    return groups.join(pd.DataFrame(points).round(2))
