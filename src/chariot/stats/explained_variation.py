"""Prognostic separation and explained variation of a Cox model's linear predictor."""

import numpy as np
from scipy.special import expit, ndtri

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.cox.influence import estimate_single_coefficient
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.solver import fit_newton
from chariot.stats.estimate import Estimate, estimate_weighted_mean
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.outcomes import SurvivalOutcomes

KAPPA = np.sqrt(8 / np.pi)
ERROR_VARIANCE = np.pi**2 / 6  # of the log cumulative hazard, given the linear predictor
GRID_POINTS = 2**14


def estimate_royston_d(
    outcomes: SurvivalOutcomes, linear_predictor: FloatArray, order: IntArray
) -> Estimate:
    """Estimate Royston's D, the log hazard ratio between the upper and lower halves of risk.

    `order` is the argsort of `linear_predictor`.
    """
    # Rankits are Blom's normal scores, Φ⁻¹((rank − 3/8) / (n + 1/4)). Ranks use the sample weights,
    # rescaled to sum to n, and tied values share their mid-rank.
    tie_group = np.cumsum(np.diff(linear_predictor[order], prepend=np.nan) != 0) - 1
    group_weights = np.bincount(tie_group, outcomes.sample_weight[order])
    group_weights *= len(linear_predictor) / group_weights.sum()
    mid_ranks_minus_half = np.cumsum(group_weights) - group_weights / 2
    group_rankits = ndtri((mid_ranks_minus_half + 1 / 8) / (len(linear_predictor) + 1 / 4))
    rankit = np.empty(len(linear_predictor))
    rankit[order] = group_rankits[tie_group]
    # D is the Cox coefficient of the rankits divided by KAPPA = √(8/π).
    likelihood = PartialLikelihood.from_outcomes(
        outcomes, DesignMatrix.from_columns(score=rankit / KAPPA)
    )
    fit = fit_newton(likelihood, start=np.ones(1))
    if fit.aliased or fit.infinite:  # a constant predictor, or perfect separation
        raise InputError("the risks are all the same, or order every event rightly")
    return estimate_single_coefficient(likelihood, fit, is_robust=outcomes.is_weighted)


def estimate_r2_d(d: Estimate) -> Estimate:
    """Convert Royston's D to Royston and Sauerbrei's R²D.

    The variance of the linear predictor that D implies is (D / KAPPA)², with KAPPA = √(8/π). R²D is
    that variance divided by itself plus `ERROR_VARIANCE`, π²/6.
    """
    variance = d.apply_delta_method(
        value=(d.estimate / KAPPA) ** 2, derivative=2 * d.estimate / KAPPA**2
    )
    return _estimate_explained_fraction(variance, ERROR_VARIANCE)


def estimate_r2_pm(linear_predictor: FloatArray) -> Estimate:
    """Estimate Kent and O'Quigley's R²PM from the variance of `linear_predictor`.

    For that variance v, R²PM = v / (v + `ERROR_VARIANCE`), where `ERROR_VARIANCE` is π²/6.
    """
    return _estimate_explained_fraction(_estimate_variance(linear_predictor), ERROR_VARIANCE)


def estimate_rho2_wa(linear_predictor: FloatArray) -> Estimate:
    """Estimate Kent and O'Quigley's ρ²w,a from the variance of `linear_predictor`.

    For that variance v, this measure of explained randomness is v / (v + 1).
    """
    return _estimate_explained_fraction(_estimate_variance(linear_predictor), 1)


def estimate_rho2_k(outcomes: SurvivalOutcomes, linear_predictor: FloatArray) -> Estimate:
    """Estimate O'Quigley, Xu and Stare's ρ²k from the likelihood ratio against the null model."""
    likelihood = PartialLikelihood.from_outcomes(
        outcomes, DesignMatrix.from_columns(score=linear_predictor)
    )
    # The linear predictor has a coefficient of 1 in the model, and 0 in the null model.
    model_loglik = likelihood.evaluate(np.array([1.0])).log_likelihood
    null_loglik = likelihood.evaluate(np.array([0.0])).log_likelihood
    event_count = likelihood.event_totals.sum()
    return Estimate(float(-np.expm1(-2 * (model_loglik - null_loglik) / event_count)))


def estimate_royston_r2(outcomes: SurvivalOutcomes, linear_predictor: FloatArray) -> Estimate:
    """Estimate Royston's R², a transformation of O'Quigley's ρ²k. `ERROR_VARIANCE` is π²/6."""
    rho2_k = estimate_rho2_k(outcomes, linear_predictor).estimate
    return Estimate(rho2_k / (rho2_k + ERROR_VARIANCE * (1 - rho2_k)))


def estimate_gonen_heller_c(linear_predictor: FloatArray) -> Estimate:
    """Estimate Gönen and Heller's concordance probability from the linear predictor alone.

    This is the mean over pairs of the probability that the higher-risk patient has the earlier
    event. That probability is expit(|difference in linear predictor|). For speed, the linear
    predictor is binned on a fine grid, which is accurate to about 1e-7.
    """
    counts, edges = np.histogram(linear_predictor, GRID_POINTS)
    differences = np.abs(np.arange(1 - GRID_POINTS, GRID_POINTS)) * (edges[1] - edges[0])
    # For a patient in each bin, sum the probabilities over all other patients. Subtracting
    # expit(0) = 1/2 removes the patient's pair with themselves.
    totals_by_bin = np.convolve(counts, expit(differences), "valid") - 1 / 2
    bin_indices = np.searchsorted(edges[1:-1], linear_predictor, "right")
    patient_means = totals_by_bin[bin_indices] / (len(linear_predictor) - 1)
    mean = estimate_weighted_mean(patient_means, weights=np.ones(len(linear_predictor)))
    # A U-statistic over pairs has twice the standard error of the mean of `patient_means`. A
    # derivative of 2 doubles the standard error.
    return mean.apply_delta_method(value=mean.estimate, derivative=2)


def _estimate_variance(linear_predictor: FloatArray) -> Estimate:
    """Estimate the unbiased sample variance of `linear_predictor`, with its standard error."""
    squares = (
        (linear_predictor - linear_predictor.mean()) ** 2
        * len(linear_predictor)
        / (len(linear_predictor) - 1)
    )
    return estimate_weighted_mean(squares, np.ones(len(linear_predictor)))


def _estimate_explained_fraction(variance: Estimate, error_variance: float) -> Estimate:
    """Return variance / (variance + error_variance), with a delta-method standard error."""
    total = variance.estimate + error_variance
    return variance.apply_delta_method(
        value=variance.estimate / total, derivative=error_variance / total**2
    )
