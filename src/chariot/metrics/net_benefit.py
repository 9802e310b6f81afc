"""Decision curve analysis: net benefit by risk threshold (Vickers and Elkin 2006)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.metrics.evaluator import EvaluationOptions, HorizonPredictions
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.censoring import CensoringWeights
from chariot.stats.pooling import apply_rubins_rules
from chariot.tables import STEP_COLUMNS, CumulativeStructure, TableSchema

TREAT_ALL, TREAT_NONE = "Treat all", "Treat none"


DECISION_CURVE_TABLE = TableSchema(
    "decision_curve",
    labels=("years", "threshold"),
    counts=("patients", "events"),  # among the treated
    estimates=("net_benefit", "lower", "upper", "treat_all"),
    internal=STEP_COLUMNS,
    structure=(CumulativeStructure("threshold"),),
)


class NetBenefitEstimate(NamedTuple):
    """One imputation's net benefit at each threshold."""

    thresholds: FloatArray
    estimate: FloatArray
    standard_error: FloatArray
    treat_all: FloatArray
    counts: IntArray  # (2, thresholds + 1): cases and non-cases in each risk band


@dataclass(frozen=True)
class NetBenefitEstimator:
    """Estimator of net benefit at `thresholds`.

    The default thresholds are the risk grid and `decision_threshold`.
    """

    thresholds: Sequence[float] | None = None
    decision_threshold: float = 0.1

    def estimate(self, predictions: HorizonPredictions) -> NetBenefitEstimate | None:
        """Estimate net benefit and its standard error at each risk threshold, in one imputation.

        Return None if there is no finite horizon or metrics are not estimable.
        """
        if not predictions.has_horizon or predictions.not_estimable_reason:
            return None
        horizon = predictions.horizon
        sample_weight = predictions.outcomes.sample_weight
        # The default is a standard grid of risks, plus the main clinical threshold.
        thresholds = (
            np.union1d(predictions.grid.risks, [self.decision_threshold])
            if self.thresholds is None
            else np.unique(self.thresholds)
        )
        band_index = np.searchsorted(thresholds, predictions.risk, side="right")
        total_weight = sample_weight.sum()
        odds = thresholds / (1 - thresholds)

        def sum_by_band(values: np.ndarray) -> np.ndarray:
            """Sum the per-patient `values` within each interval of risk between the thresholds."""
            return np.bincount(band_index, values, len(thresholds) + 1)

        def sum_treated(values: np.ndarray) -> FloatArray:
            """Sum `values` over the patients whose predicted risk is at or above each threshold."""
            # Accumulate from the highest interval of risk downwards, omitting the one below all
            # thresholds.
            return np.cumsum(sum_by_band(values)[:0:-1])[::-1]

        def compute_moments(censoring: CensoringWeights) -> FloatArray:
            """Return three sums over the patients at or above each risk threshold.

            1. The censoring-weighted number of cases.
            2. The sum of the squared pseudo-values for that number.
            3. The sum of each pseudo-value times the patient's sampling weight.
            """
            cases = censoring.weights * horizon.is_case
            pseudo_values = censoring.compute_pseudo_values(cases)
            return np.array(
                [
                    sum_treated(values)
                    for values in (cases, pseudo_values**2, pseudo_values * sample_weight)
                ]
            )

        # "by_risk" estimates the censoring weights within narrow strata of predicted risk.
        if predictions.options.censoring == "by_risk":
            cases, squares, products = compute_moments(horizon.censoring)
        else:  # textbook estimator: one Kaplan-Meier curve for the patients above each threshold
            cases, squares, products = np.transpose(
                [
                    compute_moments(
                        CensoringWeights(horizon.outcomes, horizon.time, 1 * (band_index > index))
                    )[:, index]
                    for index in range(len(thresholds))
                ]
            )
        # Net benefit is (true positives - odds * false positives) / n. The false positives are the
        # treated patients minus the cases among them.
        estimate = ((1 + odds) * cases - odds * sum_treated(sample_weight)) / total_weight
        # The expanded sum of squares of each patient's influence, which is
        # treated * ((1 + odds) * pseudo_value - odds * weight) - estimate * weight.
        variance = (
            (1 + odds) ** 2 * squares
            - 2 * (1 + odds) * (odds + estimate) * products
            + odds * (odds + 2 * estimate) * sum_treated(sample_weight**2)
            + estimate**2 * np.sum(sample_weight**2)
        )
        treat_all = (1 + odds) * horizon.observed_risk.estimate - odds
        counts = np.array([sum_by_band(horizon.is_case), sum_by_band(~horizon.is_case)], dtype=int)
        return NetBenefitEstimate(
            thresholds, estimate, np.sqrt(variance.clip(0)) / total_weight, treat_all, counts
        )

    def pool(self, results: list[NetBenefitEstimate], options: EvaluationOptions) -> pd.DataFrame:
        """Pool the imputations' net benefit at each threshold by Rubin's rules."""
        thresholds, estimates, standard_errors, treat_all, counts = map(
            np.array, zip(*results, strict=True)
        )
        pooled = apply_rubins_rules(estimates, standard_errors)
        # The thresholds divide predicted risk into intervals. `counts[imputation, 0, interval]` is
        # the number of cases, and `counts[imputation, 1, interval]` the number of non-cases.
        # Patients above a threshold are treated, so sum downwards from the highest interval.
        treated = np.cumsum(counts[..., 1:][..., ::-1], axis=2)[..., ::-1]
        lower, upper = pooled.interval
        untreated = counts.sum(axis=2, keepdims=True) - treated
        return pd.DataFrame(
            {
                "threshold": thresholds[0],
                "net_benefit": pooled.estimate,
                "standard_error": pooled.standard_error,
                "lower": lower,
                "upper": upper,
                "treat_all": treat_all.mean(axis=0),
                "patients": treated.sum(axis=1).min(axis=0),
                "events": treated[:, 0].min(axis=0),
                # Disclosure control uses the last three columns to drop thresholds that have too
                # few patients between them. It retains thresholds with a lower `step_priority`
                # first, so `decision_threshold`, the main clinical threshold, gets 0.
                "running_counts": list(np.concatenate(untreated).T),
                "remaining_counts": list(np.concatenate(treated).T),
                "step_priority": 1 * (thresholds[0] != self.decision_threshold),
            }
        )
