"""Validation of the arguments of `chariot.evaluate` and `chariot.calibration`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.metrics.evaluator import DEFAULT_MODEL_NAME, EvaluationData, EvaluationOptions
from chariot.metrics.net_benefit import TREAT_ALL, TREAT_NONE
from chariot.names import find_duplicates
from chariot.stats.arrays import FloatArray
from chariot.stats.coercion import (
    TIE_TOLERANCE,
    parse_survival_data,
    require_same_order,
    to_data_frame,
    to_finite_array,
    to_time_scalar,
)
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import BINARY_OUTCOME_DAY

MAX_MODELS = 100
MAX_SUBGROUPS = 500
MAX_THRESHOLDS = 10_000
KNOT_COUNT_RANGE = range(3, 8)


def parse_evaluation_data(
    time: Any, event: Any, risk: Any, horizon: Any, competing: bool = False, weights: Any = None
) -> tuple[EvaluationData, float]:
    """Validate outcomes and risks, and return them with the horizon in the unit of `time`.

    Rows with zero weight are retained. A horizon that differs from an observed time only by
    rounding error is set to that time.
    """
    models = _to_named_risks(risk)
    require_same_order(
        {"time": time, "event": event, "weights": weights}
        | {f"risk {name}": values for name, values in models.items()}
    )
    if time is None:
        time, horizon = _build_binary_follow_up(event, horizon, competing), BINARY_OUTCOME_DAY
    elif horizon is None:
        raise InputError("give a horizon in the unit of `time`, or time=None for a binary outcome")
    times, status = parse_survival_data(time, event, competing)
    horizon = to_time_scalar(horizon, "the horizon")
    nearest_time = times[np.abs(times - horizon).argmin()]
    if abs(nearest_time - horizon) < TIE_TOLERANCE * horizon:
        horizon = float(nearest_time)
    # Status 2 (a competing event) becomes 0 (censored), unless competing risks are modelled.
    outcomes = SurvivalOutcomes(
        times, status if competing else status * (status == 1), _parse_weights(weights, len(times))
    )
    risks = {
        name: RiskPredictions.from_risk(_parse_risk(values, name, len(times)))
        for name, values in models.items()
    }
    included_outcomes = outcomes.select_rows(outcomes.sample_weight > 0)
    is_event_free_at_horizon = (included_outcomes.time > horizon) | (
        (included_outcomes.time == horizon) & (included_outcomes.status == 0)
    )
    if horizon <= 0 or not np.any(is_event_free_at_horizon):
        raise InputError(
            f"a horizon of {horizon:g} is not within follow-up; use the same unit as `time`"
        )
    if not included_outcomes.censor_at(horizon).event.any():
        raise InputError(
            f"there are no events by a horizon of {horizon:g}; use the same unit as `time`"
        )
    return EvaluationData(outcomes, risks), horizon


def _build_binary_follow_up(event: Any, horizon: Any, competing: bool) -> FloatArray:
    """Validate the arguments for a binary outcome, and return equal follow-up times."""
    if horizon is not None or competing:
        raise InputError("horizon and competing need `time`; omit them for a binary outcome")
    outcomes = to_finite_array(event, "event")
    if set(np.unique(outcomes)) != {0, 1}:
        raise InputError("event must be 0 or 1 for a binary outcome, and both values must occur")
    return np.full(len(outcomes), float(BINARY_OUTCOME_DAY))


def _to_named_risks(risk: Any) -> dict[str, Any]:
    """Return `risk` (an array, mapping or data frame) as a dict keyed by model name."""
    if hasattr(risk, "columns"):
        risk = to_data_frame(risk, "risk")
    items = (
        list(risk.items())
        if isinstance(risk, Mapping | pd.DataFrame)
        else [(DEFAULT_MODEL_NAME, risk)]
    )
    if not 0 < len(items) <= MAX_MODELS:
        raise InputError(f"risk must contain from 1 to {MAX_MODELS} models, got {len(items)}")
    # "Treat all" and "Treat none" are reserved for the reference strategies of a decision curve.
    if duplicates := find_duplicates([TREAT_ALL, TREAT_NONE, *(str(name) for name, _ in items)]):
        raise InputError(
            f"risk: the model name {duplicates[0]} is duplicated or reserved; rename it"
        )
    return {str(name): values for name, values in items}


def _parse_risk(values: Any, model: str, patient_count: int) -> FloatArray:
    """Return one model's predicted risks as a validated array of probabilities."""
    name = "risk" if model == DEFAULT_MODEL_NAME else f"the risk of {model}"
    risk = to_finite_array(values, name, patient_count).copy()
    if risk.min() < 0 or not 0 < risk.max() <= 1:
        raise InputError(
            f"{name} must lie from 0 to 1, and not all be 0; divide percentages by 100"
        )
    return risk


def _parse_weights(values: Any, patient_count: int) -> FloatArray | None:
    """Return sampling weights scaled so that the positive ones average 1, or None if all equal."""
    if values is None:
        return None
    weights = to_finite_array(values, "weights", patient_count)
    if weights.min() < 0 or not weights.any():
        raise InputError("weights must be 0 or more, and not all 0")
    weights = weights / weights.max()
    return None if weights.min() == 1 else weights / weights[weights > 0].mean()


def split_subgroups(data: EvaluationData, by: Any) -> dict[Any, EvaluationData]:
    """Split the patients with positive weight into subgroups, keyed by their value of `by`.

    If `by` is None, there is one subgroup, with the key None.
    """
    has_weight = data.outcomes.sample_weight > 0
    if by is None:
        return {None: data if has_weight.all() else data.select_rows(has_weight)}
    if np.ndim(by) != 1 or len(by) != len(has_weight):
        raise InputError(f"`by` needs one value for each patient ({len(has_weight):,} values)")
    groups = pd.Categorical(by if isinstance(by, pd.Series) else np.asarray(by, dtype=object))
    if groups.isna().any():
        raise InputError("`by` has missing values; assign those patients to a separate subgroup")
    observed_codes = np.unique(groups.codes[has_weight])
    if len(observed_codes) > min(MAX_SUBGROUPS, len(has_weight) / 2):
        raise InputError(
            f"`by` has {len(observed_codes):,} distinct values: one for nearly every patient, or "
            f"over {MAX_SUBGROUPS}; group a continuous variable into bands"
        )
    return {
        groups.categories[code]: data.select_rows(has_weight & (groups.codes == code))
        for code in observed_codes
    }


def parse_options(censoring: Any, knots: Any, is_binary: bool = False) -> EvaluationOptions:
    """Validate the censoring method and spline knot count, and return the evaluation options.

    `min_event_count` is 1, so that a metric is estimated whenever there is at least one event.
    """
    if censoring not in ("by_risk", "marginal"):
        raise InputError('censoring must be "by_risk" or "marginal"')
    if knots is not None and not (np.ndim(knots) == 0 and knots in KNOT_COUNT_RANGE):
        raise InputError(
            f"knots must be the number of knots, an integer from {KNOT_COUNT_RANGE[0]} to "
            f"{KNOT_COUNT_RANGE[-1]}"
        )
    return EvaluationOptions(
        min_event_count=1, censoring=censoring, knot_count=knots and int(knots), is_binary=is_binary
    )


def parse_thresholds(values: Any, data: EvaluationData) -> FloatArray:
    """Validate net benefit thresholds. The default is 1% to 99%, with finer steps for low risks."""
    if values is None:
        # Risks are low if 99% of them are under 10%. They were supplied for one fixed horizon, so
        # `predict_risk` ignores its argument.
        is_low_risk = all(
            np.quantile(risks.predict_risk(0), 0.99) < 0.1 for risks in data.models.values()
        )
        fine_thresholds = np.arange(1, 100) / 1000 if is_low_risk else np.empty(0)
        return np.union1d(np.arange(1, 100) / 100, fine_thresholds)
    thresholds = to_finite_array(np.atleast_1d(values), "thresholds")
    if not 0 < len(thresholds) <= MAX_THRESHOLDS:
        raise InputError(f"thresholds must have from 1 to {MAX_THRESHOLDS:,} values")
    if thresholds.min() < 0 or thresholds.max() >= 1:
        raise InputError("thresholds must be from 0 to under 1; divide percentages by 100")
    return thresholds
