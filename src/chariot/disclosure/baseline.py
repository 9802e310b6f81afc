"""Disclosure control of a model's baseline risk: a Cox baseline hazard or a logistic intercept.

The baseline depends on every patient, so it could reveal the events of a withheld level by
subtraction. A baseline hazard also shows the day of each event.
"""

from typing import Any, NamedTuple

import numpy as np

from chariot.analyses.baseline_grid import list_horizon_days, list_month_days
from chariot.errors import InputError, raise_if_errors
from chariot.models.cox import CoxModel, CoxParameters
from chariot.models.lifetime import AgeScaleCoxModel
from chariot.models.logistic import LogisticModel, LogisticParameters
from chariot.models.regression import EventCounts, RegressionParameters
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.disclosure_rules import rank_candidates, round_significant, select_steps
from chariot.stats.formula.cells import Reparameterization
from chariot.stats.linear_algebra import Cholesky
from chariot.study import StudyConfig

INTERPOLATION_TOLERANCE = 0.01  # relative, in the cumulative hazard
VARIANCE_DIGITS, MEAN_DIGITS = 3, 8  # significant figures; more could reveal an event count


class CoefficientTransforms(NamedTuple):
    """Linear maps from the fitted coefficients to the published ones."""

    coefficients: Reparameterization
    variances: Reparameterization  # to the subset whose variances are published too

    @property
    def zero_padding(self) -> FloatArray:
        """A 0/1 matrix that inserts a zero for each coefficient with no published variance."""
        return (self.coefficients.indices[:, None] == self.variances.indices).astype(float)

    def restrict_coefficients(self, fit: RegressionParameters) -> dict[str, Any]:
        """Return the published coefficients, their covariance, and the exact centre for them."""
        matrix = self.zero_padding @ self.variances.matrix
        covariance = matrix @ fit.covariance_matrix @ matrix.T
        return {
            "coefficients": (self.coefficients.matrix @ fit.coefficients).tolist(),
            "covariance": covariance[np.tril_indices_from(covariance)].tolist(),
            "centre": float(fit.centre - self.coefficients.intercept @ fit.coefficients),
        }

    def round_means(self, means: FloatArray) -> list[list[float]]:
        """Pad and round rows of column means, whose further digits could reveal an event count."""
        padded_means = means @ self.zero_padding.T
        return [[round_significant(value, MEAN_DIGITS) for value in row] for row in padded_means]


def _project_means(
    means: FloatArray, fit: RegressionParameters, transform: Reparameterization
) -> tuple[FloatArray, FloatArray]:
    """Express rows of design column `means` in terms of the coefficients that `transform` keeps.

    Uncertainty in the coefficients reaches a baseline hazard or intercept through means @
    coefficients. Regress that quantity on the kept coefficients. Return the slopes, which are the
    new means, and the residuals, as contrasts of the fitted coefficients.
    """
    covariance = fit.covariance_matrix
    if len(transform.indices) == len(covariance):
        return means, np.zeros_like(means)
    centred_means = means - transform.intercept
    published_covariance = transform.matrix @ covariance @ transform.matrix.T
    cross_covariance = transform.matrix @ covariance @ centred_means.T
    slopes = Cholesky.from_matrix(published_covariance).solve(cross_covariance).T
    return slopes, centred_means - slopes @ transform.matrix


def restrict_logistic_fits(
    equation: LogisticModel, counts: EventCounts, transforms: CoefficientTransforms, threshold: int
) -> dict[str, Any]:
    """Return a logistic model's `fits`, expressed in terms of the published coefficients only.

    Each fit stores the design columns' means, and the variance of the log odds at those means. Both
    depend on every patient, so they are recomputed without the withheld coefficients.
    """
    if min(counts.event_count, counts.non_event_count or 0) < threshold:
        raise InputError(
            f"the model cannot be released: it needs disclosure.threshold ({threshold}) patients "
            "with the outcome and as many without; use a larger cohort, or a lower threshold if "
            "the data provider permits it"
        )
    fits = []
    for fit in equation.fits:
        fields = transforms.restrict_coefficients(fit)
        if fit.variance_at_means is not None:
            # `omitted` is the linear combination of coefficients that the new means leave out. Its
            # variance is added back, so that confidence intervals do not become narrower.
            means, (omitted,) = _project_means(np.array([fit.means]), fit, transforms.variances)
            variance = fit.variance_at_means + max(omitted @ fit.covariance_matrix @ omitted, 0)
            fields["variance_at_means"] = round_significant(variance, VARIANCE_DIGITS)
            (fields["means"],) = transforms.round_means(means)
        fits.append(LogisticParameters(**fields))
    return {"fits": fits}


class SparseBaselineError(InputError):
    """No interval of a baseline hazard has enough events and patients at risk to be released."""


def validate_events_per_step(events_per_step: int, study: StudyConfig) -> list[str]:
    """Return an error message if `events_per_step` is too small for disclosure control.

    `events_per_step` is the minimum number of events in each age interval of the lifetime model's
    baseline hazard. The list is empty if it is at least `disclosure.threshold`.
    """
    threshold = study.disclosure.threshold
    if events_per_step >= threshold:
        return []
    return [
        f"lifetime.events_per_step: set it to at least disclosure.threshold ({threshold}), or the "
        "model's hazards cannot be released"
    ]


def restrict_cox_fits(
    equation: CoxModel, counts: EventCounts, transforms: CoefficientTransforms, study: StudyConfig
) -> dict[str, Any]:
    """Return the fields of a Cox model's fits, coarsened to reveal no small event count."""
    day_indices, interpolation_start_day = _select_days(equation, counts, study)
    days = [equation.days[index] for index in day_indices]
    # The edges of the time bands in which the baseline hazard's variance is stored.
    bands = (
        [*(edge for edge in equation.bands if edge in days[:-1]), days[-1]]
        if equation.bands
        else []
    )
    fits = []
    for fit in equation.fits:
        fields = transforms.restrict_coefficients(fit)
        # The centre is a mean over events, so is rounded. Rescaling the baseline hazard leaves the
        # risks unchanged.
        centre = float(round(fields["centre"]))
        hazard = np.array(fit.hazard)[day_indices] * np.exp(centre - fields["centre"])
        fields |= {"centre": centre, "hazard": hazard.tolist()}
        if bands:
            variances, means = _restrict_baseline_variance(
                fit, equation, transforms.variances, bands
            )
            fields["band_variances"] = [round_significant(v, VARIANCE_DIGITS) for v in variances]
            fields["band_means"] = transforms.round_means(means)
        fits.append(CoxParameters(**fields))
    return {"days": days, "bands": bands, "continuous_from": interpolation_start_day, "fits": fits}


def _select_days(
    equation: CoxModel, counts: EventCounts, study: StudyConfig
) -> tuple[IntArray, int]:
    """Choose the days at which to publish the baseline hazard, with enough events between them.

    `counts` has the cumulative event count and the number at risk on each of `equation.days`.
    Returns:

    - the chosen days' indices;
    - the day from which linear interpolation between the chosen days is accurate.
    """
    threshold = study.disclosure.threshold
    days = np.array(equation.days)
    if isinstance(equation, AgeScaleCoxModel):
        # On the age scale, merging steps would change the risks, so all steps are released.
        min_events_per_step = int(min(np.diff(counts.running_event_counts)))
        raise_if_errors(validate_events_per_step(min_events_per_step, study))
        return np.arange(len(days)), 0
    horizons = list_horizon_days(study)
    month_ends = list_month_days(days[-1])
    year_ends = month_ends[::12]
    # In order of preference. `bands` are the days that delimit the hazard's stored variances.
    preferred_days = [*horizons, *year_ends[::5], *year_ends, *equation.bands]
    has_min_at_risk = np.array(counts.at_risk_counts) >= threshold
    is_eligible = np.isin(days, [*horizons, *month_ends]) & has_min_at_risk
    priorities = np.where(is_eligible, rank_candidates(days, preferred_days), np.nan)
    is_selected = select_steps(counts.running_event_counts, threshold, priorities)
    if not is_selected.any():
        group = " ".join(equation.group.values())
        model_name = f"the model of {group}" if group else "the model"
        raise SparseBaselineError(
            f"{model_name} cannot be released: no part of its baseline hazard has "
            f"disclosure.threshold ({threshold}) events and patients at risk; use a larger cohort, "
            "or a lower threshold if the data provider permits it"
        )
    indices = np.append(0, np.flatnonzero(is_selected))
    hazard = np.mean([fit.hazard for fit in equation.fits], axis=0)  # over imputations
    error = np.abs(np.interp(days, days[indices], hazard[indices]) - hazard)
    # The risk at a prediction horizon must be exact, so it may never be interpolated.
    is_omitted_horizon = np.isin(days, horizons) & ~is_selected
    is_inexact = (error > INTERPOLATION_TOLERANCE * hazard) | is_omitted_horizon
    # Interpolation starts at the first chosen day after the last inexact day, and never at day 0.
    last_inexact_index = np.flatnonzero(is_inexact[: indices[-1]]).max(initial=1)
    start_index = indices[np.searchsorted(indices, last_inexact_index)]
    return indices, int(days[start_index])


def _restrict_baseline_variance(
    fit: CoxParameters, equation: CoxModel, transform: Reparameterization, bands: list[int]
) -> tuple[FloatArray, FloatArray]:
    """Merge the time bands in which the baseline hazard's uncertainty is stored.

    For each band, `fit` has the variance of the log baseline hazard and the mean covariates of the
    patients at risk. Return both for the wider bands whose edges are `bands`. Confidence intervals
    at those edges are unchanged. `transform` maps the fitted coefficients to the published ones.
    """

    def interpolate_hazard(days: Any) -> FloatArray:
        """Return the fitted baseline cumulative hazard at `days`."""
        return np.interp(days, equation.days, fit.hazard)

    old_edges = np.array(equation.bands)[:, None]
    new_edges_within_old_bands = np.clip(bands, old_edges[:-1], old_edges[1:])
    # `overlaps[i, j]` is the hazard that old band j contributes to new band i.
    overlaps = np.diff(interpolate_hazard(new_edges_within_old_bands)).T
    hazards = overlaps.sum(axis=1)
    old_hazards = np.diff(interpolate_hazard(equation.bands))
    # Variances add on the hazard scale. Dividing by `hazards**2` converts back to the log scale.
    variances = overlaps @ (old_hazards * fit.band_variances) / hazards**2
    means = overlaps @ np.reshape(fit.band_means, (len(old_hazards), -1)) / hazards[:, None]
    means, residuals = _project_means(means, fit, transform)
    # Add the variance that the published coefficients leave unexplained to the bands' own.
    residuals = np.cumsum(hazards[:, None] * residuals, axis=0)
    cumulative_variances = np.sum(residuals @ fit.covariance_matrix * residuals, axis=1)
    return variances + np.diff(cumulative_variances, prepend=0).clip(0) / hazards**2, means
