"""Estimators of the metrics that `registry` does not define inline."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from chariot.errors import InputError
from chariot.metrics.evaluator import HorizonPredictions
from chariot.stats import explained_variation
from chariot.stats.censoring import CensoringWeights
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.solver import fit_newton
from chariot.stats.estimate import Estimate, estimate_weighted_mean
from chariot.stats.formula.design_matrix import DesignMatrix

BRIER_TIME_POINTS = 20


def estimate_null_brier(observed: Estimate) -> Estimate:
    """Return the null model's Brier score, p(1 − p), where p is the `observed` risk."""
    risk = observed.estimate
    return observed.apply_delta_method(value=risk * (1 - risk), derivative=1 - 2 * risk)


def compute_complement(proportion: Estimate) -> Estimate:
    """Return 1 − `proportion`, with its standard error."""
    return proportion.apply_delta_method(value=1 - proportion.estimate, derivative=-1)


def estimate_integrated_brier(predictions: HorizonPredictions, use_model: bool = True) -> Estimate:
    """Estimate the Brier score averaged over time from 0 to the horizon.

    If `use_model` is False, estimate that of the null model, which has no predictors.
    """
    # Risks are needed at every time, so they must come from a Cox model, not be supplied directly.
    assert predictions.risks.explicit_risk is None, "the integrated Brier score needs log_baseline"
    total = 0.0
    influence = np.zeros(len(predictions.outcomes))
    for step in range(1, BRIER_TIME_POINTS + 1):
        time = predictions.horizon.time * step / BRIER_TIME_POINTS
        outcomes = predictions.outcomes.censor_at(time)
        censoring = CensoringWeights(outcomes, time, predictions.horizon.strata)
        is_case = outcomes.event
        brier = (
            censoring.estimate_mean((is_case - predictions.risks.predict_risk(time)) ** 2)
            if use_model
            else estimate_null_brier(censoring.estimate_mean(is_case))
        )
        assert brier.influence is not None
        # Trapezoidal rule; the Brier score at time 0 is 0.
        weight = (0.5 if step == BRIER_TIME_POINTS else 1) / BRIER_TIME_POINTS
        total = total + weight * brier.estimate
        influence = influence + weight * brier.influence
    return Estimate.from_influence(total, influence)


def estimate_royston_d(predictions: HorizonPredictions) -> Estimate:
    """Estimate Royston's D, the prognostic separation of the model's linear predictor."""
    return explained_variation.estimate_royston_d(
        predictions.outcomes, predictions.linear_predictor, predictions.sort_order
    )


def estimate_proportion_treated(predictions: HorizonPredictions) -> Estimate:
    """Estimate the proportion of patients whose risk is at or above the treatment threshold."""
    # Raise if every patient is on the same side of the threshold.
    _require_patients(count_smallest_side(predictions))
    return estimate_weighted_mean(predictions.is_treated, predictions.outcomes.sample_weight)


def estimate_net_benefit(predictions: HorizonPredictions) -> Estimate:
    """Estimate true positives minus false positives times the threshold's odds, per patient."""
    threshold = predictions.risks.threshold
    gains = np.where(predictions.horizon.is_case, 1, -threshold / (1 - threshold))
    return predictions.horizon.censoring.estimate_mean(predictions.is_treated * gains)


def estimate_classification_rate(
    predictions: HorizonPredictions, numerator: np.ndarray, denominator: np.ndarray
) -> Estimate:
    """Estimate a rate such as sensitivity, with inverse probability of censoring weights.

    `numerator` and `denominator` have one value per patient: for sensitivity, indicators of a true
    positive and of a case. Raise if a cell of the 2×2 classification table is empty.
    """
    _require_patients(count_smallest_cell(predictions))
    return predictions.horizon.censoring.estimate_mean(numerator, denominator)


def count_smallest_side(predictions: HorizonPredictions) -> int:
    """Return the smaller of the patient counts below and at or above the treatment threshold."""
    return int(min(predictions.is_treated.sum(), (~predictions.is_treated).sum()))


def count_smallest_cell(predictions: HorizonPredictions) -> int:
    """Return the smallest count in the 2×2 table of outcome by risk above or below the threshold.

    Patients censored before the horizon have no known outcome, and are not counted.
    """
    is_case = predictions.horizon.is_case
    is_control = ~predictions.horizon.is_case & (predictions.horizon.censoring.weights > 0)
    cells = (
        outcome & classification
        for outcome in (is_case, is_control)
        for classification in (predictions.is_treated, ~predictions.is_treated)
    )
    return int(min(map(np.count_nonzero, cells)))


def _require_patients(patient_count: int) -> None:
    """Raise if `patient_count`, the size of a group defined by the risk threshold, is 0."""
    if not patient_count:
        raise InputError("too few patients on one side of the threshold")


def estimate_update_slope(predictions: HorizonPredictions) -> Estimate:
    """Estimate the calibration slope of an update to each patient's linear predictor.

    An update reflects, for example, new risk factor values at a visit. The slope is the Cox
    coefficient of the change in linear predictor, adjusted for its previous value. It is near 1 if
    the update is well calibrated.
    """
    previous_predictor = predictions.risks.previous_predictor
    assert previous_predictor is not None
    design = DesignMatrix.from_columns(
        earlier=previous_predictor,
        # Rounding removes floating-point error, so that an unchanged patient has exactly 0.
        change=(predictions.linear_predictor - previous_predictor).round(12),
    )
    likelihood = PartialLikelihood.from_outcomes(predictions.outcomes, design)
    # Start from the previous model: coefficients of 1 for `earlier` and 0 for `change`.
    fit = fit_newton(likelihood, start=np.array([1.0, 0]))
    if fit.aliased or fit.infinite:
        raise InputError("too few patients changed")
    return Estimate(float(fit.beta[1]), float(np.sqrt(fit.covariance[1, 1])))


def compute_calibration_error(groups: pd.DataFrame) -> float:
    """Return the size-weighted mean of |observed − predicted| over the risk groups."""
    absolute_errors = (groups["observed"] - groups["predicted"]).abs()
    return float(np.average(absolute_errors, weights=groups["patients"]))


def compute_calibration_statistic(groups: pd.DataFrame) -> float:
    """Return the chi-squared statistic of grouped calibration: the sum of squared z-scores.

    `groups` has one row per risk group; its column `error` is the standard error of `observed`.
    """
    return float(np.sum(((groups["observed"] - groups["predicted"]) / groups["error"]) ** 2))


def compute_calibration_p_value(groups: pd.DataFrame) -> float:
    """Return the p-value of the grouped calibration chi-squared test.

    There is one degree of freedom per group, because the model was not fitted to these patients.
    """
    return float(chdtrc(len(groups), compute_calibration_statistic(groups)))
