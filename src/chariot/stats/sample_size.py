"""Minimum sample size for developing a survival or logistic model (Riley et al. 2019)."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, expit, logit, ndtri

from chariot.errors import InputError

DEFAULT_R2_FRACTION = 0.15  # of the largest possible Cox-Snell R², when no earlier model gives one
MAX_OPTIMISM = 0.05  # in Nagelkerke's R²
RISK_MARGIN = 0.05  # half the width of the 95% interval of a binary outcome's overall risk
NORMAL_QUANTILE = 1.96  # as rounded by Riley et al.
QUADRATURE_POINT_COUNT = 100


def sample_size(
    parameters: int,
    rate: float | None = None,
    mean_follow_up: float | None = None,
    shrinkage: float = 0.9,
    *,
    prevalence: float | None = None,
    r2: float | None = None,
    c: float | None = None,
) -> int:
    """Return the minimum sample size for developing a Cox or logistic prediction model.

    It meets the first two criteria of Riley et al. (2019): an expected calibration slope of
    `shrinkage` in new data, and an optimism of at most 0.05 in Nagelkerke's R². For a
    binary outcome it also meets the third: the overall risk is estimated to within ±0.05.

    Parameters
    ----------
    parameters
        Number of candidate coefficients, counting each level, spline term and interaction.
    rate
        Events per person per unit of `mean_follow_up`.
    mean_follow_up
        Mean follow-up time, in any unit.
    shrinkage
        Target shrinkage factor: the expected calibration slope in new data.
    prevalence
        Proportion of patients with a binary outcome, in place of `rate` and `mean_follow_up`.
    r2
        Anticipated Cox-Snell R² (not Nagelkerke's), adjusted for optimism.
    c
        Anticipated Harrell's C or AUC, adjusted for optimism, as an alternative to `r2`. If neither
        is given, R² is 15% of the maximum possible at this rate or prevalence.

    Returns
    -------
    int
        The number of patients.

    Raises
    ------
    InputError
        If an argument is out of range, or both `r2` and `c` are given.

    Examples
    --------
    >>> sample_size(parameters=162, rate=0.00491, mean_follow_up=6.196, shrinkage=0.99)
    437350
    >>> sample_size(parameters=25, rate=0.065, mean_follow_up=2.07, r2=0.051)
    4286
    >>> sample_size(parameters=24, prevalence=0.174, r2=0.288)
    662
    """
    if prevalence is None:
        events_per_person = (rate or 0) * (mean_follow_up or 0)
        if not (parameters >= 1 and (rate or 0) > 0 and 0 < events_per_person <= 1):
            raise InputError(
                "parameters, rate and mean_follow_up must be positive, and give at most one event "
                "a person; rate is per person, not per 1,000. For a binary outcome, give prevalence"
            )
        # Per person, in an exponential model with no predictors.
        null_log_likelihood = events_per_person * math.log(events_per_person) - events_per_person
        size_for_overall_risk = 0.0
    else:
        if rate is not None or mean_follow_up is not None:
            raise InputError("give either prevalence, or rate and mean_follow_up, not both")
        if not (parameters >= 1 and 0 < prevalence < 1):
            raise InputError(
                "parameters must be positive and prevalence must lie between 0 and 1, got "
                f"{parameters} and {prevalence}; divide percentages by 100"
            )
        null_log_likelihood = -_compute_entropy(prevalence)
        size_for_overall_risk = prevalence * (1 - prevalence) * (NORMAL_QUANTILE / RISK_MARGIN) ** 2
    max_r2 = -math.expm1(2 * null_log_likelihood)  # the largest possible Cox-Snell R²
    if c is not None:
        if r2 is not None:
            raise InputError("give either r2 or c, not both")
        if not 0.5 < c < 1:
            raise InputError("c must lie between 0.5 and 1")
        r2 = (
            _convert_c_to_r2(c, events_per_person)
            if prevalence is None
            else _convert_auc_to_r2(c, prevalence)
        )
    elif r2 is None:
        default_r2 = DEFAULT_R2_FRACTION * max_r2
        r2 = round(default_r2, 3) or default_r2  # left unrounded if rounding would give 0
    if not 0 < r2 < max_r2:
        raise InputError(
            f"r2 must lie between 0 and {max_r2:.3g}, the largest Cox-Snell R² at this rate; "
            "multiply Nagelkerke's R² by that maximum to convert it"
        )
    if not r2 < shrinkage < 1:
        raise InputError(f"shrinkage must lie between {r2:.3g} and 1")
    # The limit on optimism is equivalent to a second shrinkage factor. Both must be achieved.
    optimism_shrinkage = r2 / (r2 + MAX_OPTIMISM * max_r2)
    sizes = [parameters / ((s - 1) * math.log1p(-r2 / s)) for s in (shrinkage, optimism_shrinkage)]
    return math.ceil(max(*sizes, size_for_overall_risk))


def _convert_c_to_r2(c: float, events_per_person: float) -> float:
    """Convert Harrell's C to Cox-Snell R² via Royston's D and O'Quigley's R² (Riley et al.)."""
    royston_d = 5.50 * (c - 0.5) + 10.26 * (c - 0.5) ** 3  # Jinks et al. (2015)
    variance = math.pi / 8 * royston_d**2  # of the linear predictor
    # O'Quigley's R² equals both variance / (1 + variance) and 1 - exp(-LR / events), where LR is
    # the likelihood ratio statistic. So LR = events × log(1 + variance).
    likelihood_ratio_per_person = events_per_person * math.log1p(variance)
    return -math.expm1(-likelihood_ratio_per_person)


def _convert_auc_to_r2(auc: float, prevalence: float) -> float:
    """Convert the AUC to Cox-Snell R² (Riley, Van Calster and Collins 2021), without simulation.

    The predictor is normal with variance 1. Its mean is 0 without the event, and higher with it.
    """
    mean_difference = math.sqrt(2) * ndtri(auc)
    points, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_POINT_COUNT)
    # Row 0 has the predictor's values in patients without the event, and row 1 in those with it.
    predictor = points + np.array([[0], [mean_difference]])
    risk = expit(logit(prevalence) + mean_difference * (predictor - mean_difference / 2))
    entropies = np.average(_compute_entropy(risk), axis=1, weights=weights)
    model_entropy = entropies @ [1 - prevalence, prevalence]
    return -math.expm1(2 * (model_entropy - _compute_entropy(prevalence)))


def _compute_entropy(risk: ArrayLike) -> Any:
    """Return minus the expected log-likelihood of a binary outcome whose probability is `risk`."""
    return entr(risk) + entr(np.subtract(1, risk))
