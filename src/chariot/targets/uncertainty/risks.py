"""Comparison of individual risks between the first model and each later model."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.links import from_cloglog
from chariot.tables import ResultTables, add_key_columns, concat_tables
from chariot.targets.uncertainty import tables
from chariot.targets.uncertainty.models import VariantModel
from chariot.targets.uncertainty.tables import ALL_ABOVE, ALL_BELOW

BAND_COUNT = 20  # each band is one percentage point wide
MIN_PATIENTS_PER_RANGE = 80  # so that two patients lie beyond each centile
MAX_INTERVAL_PATIENTS = 100_000


def assign_risk_bands(risk: FloatArray) -> IntArray:
    """Return each risk's band: 0 below 1%, 1 from 1% to 2%, and so on, capped at `BAND_COUNT`."""
    return np.minimum(100 * risk, BAND_COUNT).astype(int)


def compute_percentile_ranges(risks: Mapping[str, FloatArray]) -> pd.DataFrame:
    """Tabulate how widely other models' risks vary among patients with a similar first-model risk.

    `risks` maps model names to individual risks. Within each 1% band of risk under the first model,
    the table gives the 2.5th and 97.5th percentiles of each other model's risks.
    """
    (_, reference_risk), *other_models = risks.items()
    band_indices = assign_risk_bands(reference_risk)
    rows = []
    for band_index in range(BAND_COUNT):
        in_band = band_indices == band_index
        for name, risk in other_models:
            is_estimable = in_band.sum() >= MIN_PATIENTS_PER_RANGE
            limits = (
                np.percentile(risk[in_band], [2.5, 97.5]).round(3) if is_estimable else [np.nan] * 2
            )
            rows.append((band_index, name, *limits, in_band.sum()))
    return pd.DataFrame(rows, columns=["band", "model", "lower", "upper", "patients"])


def compute_mean_intervals(
    equation: VariantModel, patients: pd.DataFrame, event_patients: pd.DataFrame, days: int
) -> pd.DataFrame:
    """Tabulate the mean 95% confidence limits of individual risks at `days`, by risk band.

    The variance of a patient's log cumulative hazard is approximated by the sum of:

    - the variance of their linear predictor, centred at the mean covariates of `event_patients`
      (the development patients with an event);
    - 1 / events, for the log baseline hazard, which that centring makes nearly uncorrelated with
      the coefficients.
    """
    row_step = -(-len(patients) // MAX_INTERVAL_PATIENTS)  # ceiling division
    patients = patients.iloc[::row_step]
    log_hazard = equation.compute_log_baseline(days) + equation.compute_linear_predictor(patients)
    contrast_estimates = equation.pool_contrasts(
        equation.build_matrix(patients) - equation.build_matrix(event_patients).mean(axis=0)
    )
    margin = 1.96 * np.sqrt(contrast_estimates.standard_error**2 + 1 / len(event_patients))
    limits = pd.DataFrame(
        {"lower": from_cloglog(log_hazard - margin), "upper": from_cloglog(log_hazard + margin)}
    )
    by_band = limits.groupby(assign_risk_bands(from_cloglog(log_hazard)))
    table = by_band.mean().assign(patients=by_band.size()).rename_axis("band").reset_index()
    return table[table["band"] < BAND_COUNT]  # omit the open-ended top band


def tabulate_reclassification(risks: Mapping[str, FloatArray], threshold: float) -> pd.DataFrame:
    """Count the patients whom each model reclassifies across `threshold`, against the first model.

    Patients are grouped by their risk under the first model, in the column `origin`. The groups are
    five 1% bands on each side of the threshold, all patients below it, and all patients above it.
    """
    (_, reference_risk), *other_models = risks.items()
    is_high_risk = reference_risk >= threshold
    threshold_percent = round(100 * threshold, 6)
    band_offsets = np.floor(100 * reference_risk - threshold_percent)
    masks_by_origin = {
        f"{max(lower, 0):g} to {lower + 1:g}%": band_offsets == offset
        for offset in range(-5, 5)
        if (lower := threshold_percent + offset) > -1
    }
    masks_by_origin |= {ALL_BELOW: ~is_high_risk, ALL_ABOVE: is_high_risk}
    rows = [
        (origin, name, mask.sum(), np.sum(mask & ((risk >= threshold) != is_high_risk)))
        for name, risk in other_models
        for origin, mask in masks_by_origin.items()
    ]
    table = pd.DataFrame(rows, columns=["origin", "model", "patients", "crossing"])
    # Disclosure control needs the number who do not cross, and each row's side of the threshold.
    is_above = {origin: is_high_risk[mask].any() for origin, mask in masks_by_origin.items()}
    return table.assign(
        staying=table["patients"] - table["crossing"], is_above=table["origin"].map(is_above)
    )


def tabulate_borderline_risks(risks: Mapping[str, FloatArray], threshold: float) -> ResultTables:
    """Count borderline patients by 1% band of risk, under each model except the first.

    `risks` maps model names to individual risks. A patient is borderline if their risk under the
    first model is below `threshold` by at most one percentage point.
    """
    (_, reference_risk), *other_models = risks.items()
    is_borderline = (threshold - 0.01 <= reference_risk) & (reference_risk < threshold)
    partial_results = []
    for name, risk in other_models:
        band_indices = assign_risk_bands(risk[is_borderline])
        counts = np.bincount(band_indices, minlength=BAND_COUNT + 1)[:BAND_COUNT]
        table = pd.DataFrame(
            {"band": range(BAND_COUNT), "patients": counts, "out_of": is_borderline.sum()}
        )
        partial_results.append(
            add_key_columns({tables.BORDERLINE_RISKS: table}, model=name, threshold=threshold)
        )
    return concat_tables(partial_results)
