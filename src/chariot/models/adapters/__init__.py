"""Adaptation of a model that was fitted outside a chariot study, so that it can be validated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.models.adapters.features import (
    OUTCOME_COLUMNS,
    Feature,
    format_level,
    match_features,
)
from chariot.models.adapters.wrappers import (
    AdaptedEquation,
    ClassifierWrapper,
    ModelWrapper,
    wrap_model,
)
from chariot.models.equation import ModelWarning
from chariot.models.estimand import RiskType
from chariot.models.study_model import ModelProvenance, StudyModel
from chariot.names import normalize_header
from chariot.study.analysis import ValidationConfig
from chariot.study.base import DAYS_PER_UNIT, to_horizon_days
from chariot.study.cohort import SEX, DataConfig, Predictor
from chariot.study.interventions import InterventionsConfig

# If the model's follow-up and the data's differ by more than this factor, so might their units.
# It is below the square root of 12, which is halfway between months and years on a log scale.
MAX_FOLLOW_UP_RATIO = 3


@dataclass(frozen=True)
class AdapterOptions:
    """The settings of a validation that determine how a foreign model is interpreted."""

    data: DataConfig
    years: Sequence[float] = ()  # the horizons that the user stated
    predictors: Sequence[Predictor] = ()  # those that the user declared
    model_time_unit: str | None = None


def adapt_model(
    model: Any, patients: pd.DataFrame, options: AdapterOptions
) -> tuple[StudyModel, pd.DataFrame]:
    """Wrap `model` as a `StudyModel`. Also return `patients`, recoded to match its predictors.

    A feature is an input column of `model`. A predictor is the chariot variable from which a
    feature is computed. `last_day` is the longest horizon, or None for a binary outcome.
    """
    wrapper = wrap_model(model)
    times = _get_column(patients, "time", options.data)
    description = "data outside chariot"
    days_per_unit = None
    if wrapper.longest_time is not None:
        unit = _select_time_unit(wrapper, times, options)
        description = f"{description}, with time in {unit}"
        days_per_unit = DAYS_PER_UNIT[unit]
        last_day: int | None = int(wrapper.longest_time * days_per_unit)
    elif options.model_time_unit:
        raise InputError(f"model_time_unit: the {wrapper.name} has no time scale; omit this")
    else:
        last_day = None if times is None else _select_longest_horizon(wrapper, options.years)
    if not wrapper.supports_horizon(last_day):
        raise InputError(f"patients: the {wrapper.name} needs a horizon, so add the column time")
    own_predictors = [
        entry for entry in getattr(model, "predictors", ()) if isinstance(entry, Predictor)
    ]
    names = wrapper.list_features() or _detect_features(wrapper, patients, last_day, options.data)
    if own_predictors:
        features = [Feature(predictor.name, predictor) for predictor in own_predictors]
    else:
        features, patients = match_features(names, patients, options.data, options.predictors)
    # Validation may reject a sex column that is not coded "female" and "male", so drop such a
    # column. A model that uses other codes, such as 1 and 2, reads them from a separate copy.
    sex = _get_column(patients, SEX.name, options.data)
    if (
        sex is not None
        and SEX not in [feature.predictor for feature in features]
        and not set(sex.dropna()) <= set(SEX.levels)
    ):
        patients = patients.drop(columns=sex.name)
    equation = AdaptedEquation(
        wrapper=wrapper,
        features=tuple(features),
        declared_risk_type=_select_risk_type(wrapper, patients, last_day, options),
        longest_horizon_days=last_day,
        is_single_horizon=isinstance(wrapper, ClassifierWrapper),
        days_per_unit=days_per_unit,
        caveats=tuple(_iter_level_warnings(wrapper, features)),
    )
    outcome = getattr(getattr(model, "estimand", None), "outcome", InterventionsConfig().outcome)
    study_model = StudyModel(
        title=wrapper.name,
        source=ModelProvenance(description=description, synthetic=False),
        predictors=tuple(dict.fromkeys(feature.predictor for feature in features)),
        calendar=None,
        offsets={},
        interventions=InterventionsConfig(outcome=outcome),
        equations={"all": equation},
    )
    return study_model, patients


def _get_column(patients: pd.DataFrame, name: str, data: DataConfig) -> pd.Series | None:
    """Return the column of `patients` that chariot calls `name`, or None if it is absent.

    `data.columns` maps chariot's column names to the user's headers, where they differ.
    """
    header = normalize_header(data.columns.get(name, name))
    return next((patients[key] for key in patients if normalize_header(key) == header), None)


def _select_time_unit(
    wrapper: ModelWrapper, times: pd.Series | None, options: AdapterOptions
) -> str:
    """Return the unit in which a survival model counts time: `model_time_unit`, if that is set.

    Otherwise, assume the unit of the validation data's follow-up `times`. That assumption is
    rejected if their maximum is far from the longest follow-up in the model's training data.
    """
    if unit := options.model_time_unit:
        if unit not in DAYS_PER_UNIT:
            raise InputError(f"model_time_unit: {unit!r} is not one of {', '.join(DAYS_PER_UNIT)}")
        return unit
    if times is None:
        raise InputError(f"patients: the {wrapper.name} is a survival model; add the column time")
    unit = options.data.time_unit
    if times.dtype.kind == "m":  # durations
        times = times / pd.Timedelta(days=DAYS_PER_UNIT[unit])
    ratio = pd.to_numeric(times, errors="coerce").max() / wrapper.longest_time
    if not 1 / MAX_FOLLOW_UP_RATIO <= ratio <= MAX_FOLLOW_UP_RATIO:
        raise InputError(
            f"model_time_unit: required, as the {wrapper.name} may not count time in {unit} "
            f"(data.time_unit). Its follow-up ends at {wrapper.longest_time:.4g}, which differs "
            f"over {MAX_FOLLOW_UP_RATIO}-fold from the longest `time`. Give the unit of its "
            f"training data: one of {', '.join(DAYS_PER_UNIT)}"
        )
    return unit


def _select_longest_horizon(wrapper: ModelWrapper, years: Sequence[float]) -> int | None:
    """Return the longest horizon, in days, at which to validate a model that has no time scale.

    It is the longest of `years`, or of the default horizons, that the model supports. It is None if
    the model supports only a binary outcome.
    """
    if isinstance(wrapper, ClassifierWrapper) and len(years) != 1:
        raise InputError(
            f"years: give the one horizon at which the {wrapper.name} predicts risk, such as "
            "years=5; for a binary outcome, drop the column time instead"
        )
    years = years or ValidationConfig().years
    supported_days = list(filter(wrapper.supports_horizon, map(to_horizon_days, years)))
    if not supported_days and not wrapper.supports_horizon(None):
        raise InputError(
            f"years: the {wrapper.name} supports none of {list(years)}; give a horizon that it does"
        )
    return max(supported_days, default=None)


def _select_risk_type(
    wrapper: ModelWrapper, patients: pd.DataFrame, last_day: int | None, options: AdapterOptions
) -> RiskType:
    """Return the type of risk that the model predicts. `last_day` is None for a binary outcome.

    If a time-to-event model declares no type, assume cumulative incidence if `patients` has
    competing events, and net risk otherwise.
    """
    if last_day is None:
        return "probability"
    if wrapper.risk_type in ("net_risk", "cumulative_incidence"):
        return wrapper.risk_type
    events = _get_column(patients, "event", options.data)
    # The competing event is death from another cause, whose default event code is 2.
    codes = options.data.events.other_death if options.data.events else ("2",)
    has_competing_events = events is not None and any(
        format_level(code).casefold() in map(str.casefold, codes) for code in events.unique()
    )
    return "cumulative_incidence" if has_competing_events else "net_risk"


def _detect_features(
    wrapper: ModelWrapper, patients: pd.DataFrame, horizon_days: int | None, data: DataConfig
) -> list[str]:
    """Find the predictors of a model that does not list them, by dropping each column in turn.

    The id and outcome columns are not candidates. Missing values are filled from neighbouring rows,
    because the risks are used only to detect a change.
    """
    columns = patients.rename(columns={header: name for name, header in data.columns.items()})
    candidates = [name for name in columns if normalize_header(name) not in OUTCOME_COLUMNS]
    columns = columns[candidates].reset_index(drop=True).ffill().bfill()
    try:
        risk = np.asarray(wrapper.predict_risk(columns.copy(), horizon_days), dtype=float)
    except (KeyError, AttributeError, TypeError) as error:
        raise InputError(
            f"model: predict_risk raised {type(error).__name__} when given the columns "
            f"{', '.join(map(str, candidates))} and horizon_days={horizon_days}; add any predictor "
            "that it lacks to patients, and the column time if it needs a horizon"
        ) from error

    def is_required(name: str) -> bool:
        """Return whether removing the column `name` changes the risks or raises an error."""
        try:
            new_risk = wrapper.predict_risk(columns.drop(columns=name), horizon_days)
        except Exception:
            return True
        return not np.array_equal(risk, np.asarray(new_risk), equal_nan=True)

    if not (names := list(filter(is_required, candidates))):
        raise InputError("model: predict_risk uses no column of patients; give it a predictor")
    return names


def _iter_level_warnings(
    wrapper: ModelWrapper, features: Sequence[Feature]
) -> Iterator[ModelWarning]:
    """Warn of each feature with a level that the model's encoder may silently code as zeros."""
    training_levels = wrapper.get_training_levels()
    for feature in features:
        levels = set((feature.values_by_level or {}).values())
        if feature.name in training_levels and levels - set(training_levels[feature.name]):
            yield ModelWarning(
                text=f"{feature.name} has levels that were not in the model's training data; "
                "check their spelling"
            )
