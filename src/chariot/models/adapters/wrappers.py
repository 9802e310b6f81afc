"""Prediction with the fitted models of other libraries, which are recognised by duck typing.

A `ModelWrapper` gives each library the same interface. `AdaptedEquation` presents it as an
`Equation`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from math import ceil
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import Field, SerializationInfo, field_serializer

from chariot.errors import InputError
from chariot.models.equation import SAVE_CONTEXT, Equation
from chariot.models.estimand import RiskType
from chariot.stats.arrays import FloatArray
from chariot.stats.cox.fit_result import CoxFit

DELAYED_ENTRY_ERROR = (
    "model: it was fitted with delayed entry and no patient at risk from time 0, so its time "
    "scale is not time since baseline; wrap it in an object with predict_risk(data, horizon_days)"
)

# A survival model returns a whole curve for each row, so large batches would exhaust memory.
BATCH_ROW_COUNT = 2000


@dataclass(frozen=True)
class ModelWrapper(ABC):
    """A fitted `model`, with access to its features and predictions."""

    model: Any

    @property
    def name(self) -> str:
        """The class name of the model, or of the last step if it is a pipeline."""
        return type(get_final_estimator(self.model)).__name__

    @property
    def risk_type(self) -> RiskType | None:
        """Net risk for a survival model, which has a `longest_time`; otherwise None (unknown)."""
        return None if self.longest_time is None else "net_risk"

    @property
    def longest_time(self) -> float | None:
        """The end of the training follow-up, in its own unit; None if there is no time scale."""
        return None

    def supports_horizon(self, horizon_days: int | None) -> bool:
        """Return False only if `horizon_days` is None for a survival model, which needs a horizon.

        A survival model has a `longest_time`. The horizon is not compared with that limit here.
        """
        return horizon_days is not None or self.longest_time is None

    def list_features(self) -> list[str]:
        """Return the names of the input columns, in the order of the training data."""
        if not hasattr(self.model, "feature_names_in_"):
            raise InputError(
                f"model: the {self.name} has no feature names (feature_names_in_), so its inputs "
                "cannot be matched to columns; fit it to a DataFrame, not to an array"
            )
        return list(self.model.feature_names_in_)

    def get_training_levels(self) -> dict[str, Collection[Any]]:
        """Return the levels that each categorical feature had in training, where known."""
        return _get_encoder_levels(self.model)

    @abstractmethod
    def predict_risk(self, features: pd.DataFrame, time: Any) -> ArrayLike:
        """Return each row's risk by `time`, which is in the model's own unit."""


class CoxFitWrapper(ModelWrapper):
    """The result of `chariot.fit_cox`."""

    @property
    def longest_time(self) -> float:
        """The last time at which every stratum has a patient at risk."""
        baselines = self.model.baselines
        if baselines is None:
            return self.model.longest_follow_up
        if baselines.earliest_entry.min() > 0:
            raise InputError(DELAYED_ENTRY_ERROR)
        return baselines.latest_exit.min()

    def list_features(self) -> list[str]:
        """Return the variables of the model's terms, then those that define its strata."""
        stratifiers = self.model.strata.covariates if self.model.strata else ()
        strata_names = [name for covariate in stratifiers for name in covariate.inputs]
        return list(dict.fromkeys([*self.model.terms.variables, *strata_names]))

    def predict_risk(self, features: pd.DataFrame, time: float) -> ArrayLike:
        return self.model.risk(features, time)


class ScikitSurvivalWrapper(ModelWrapper):
    """A scikit-survival estimator, or a pipeline that ends in one."""

    @property
    def longest_time(self) -> float:
        return self._get_times()[-1]

    def _get_times(self) -> np.ndarray:
        """Return the times at which the survival function is estimated, in increasing order."""
        try:
            return get_final_estimator(self.model).unique_times_
        except AttributeError, ValueError:
            raise InputError(
                f"model: the {self.name} has no survival function; fit it first, with "
                'fit_baseline_model=True or loss="coxph" if it has that parameter'
            ) from None

    def predict_risk(self, features: pd.DataFrame, time: float) -> ArrayLike:
        survival = self.model.predict_survival_function(features, return_array=True)
        earlier_time_count = np.searchsorted(self._get_times(), time, side="right")
        if earlier_time_count == 0:
            return np.zeros(len(features))
        return 1 - survival[:, earlier_time_count - 1]


class LifelinesWrapper(ModelWrapper):
    """A lifelines regression fitter."""

    @property
    def longest_time(self) -> float:
        entry_times = getattr(self.model, "entry", None)
        if entry_times is not None and entry_times.min() > 0:
            raise InputError(DELAYED_ENTRY_ERROR)
        return self.model.durations.max()

    def list_features(self) -> list[str]:
        """Return the names of the model's covariates and stratification variables."""
        # lifelines has one design per distribution parameter, such as a Weibull scale or shape.
        # A design is either a list of column names or a parsed formula.
        names = []
        for design in self.model.regressors.mappings.values():
            names += design if isinstance(design, list) else sorted(design.required_variables)
        strata = getattr(self.model, "strata", None) or []
        names += [strata] if isinstance(strata, str) else strata
        return [name for name in dict.fromkeys(names) if name != "Intercept"]

    def get_training_levels(self) -> dict[str, Collection[Any]]:
        """Return the levels of the formulas' categorical terms, such as `stage` or `C(stage)`."""
        # lifelines parses formulas with formulaic, whose `encoder_state` maps each term to
        # (kind, state). The state of a categorical term has its levels under "categories".
        return {
            term.removeprefix("C(").removesuffix(")"): state["categories"]
            for design in self.model.regressors.mappings.values()
            for term, (_, state) in getattr(design, "encoder_state", {}).items()
            if "categories" in state
        }

    def predict_risk(self, features: pd.DataFrame, time: float) -> ArrayLike:
        survival = self.model.predict_survival_function(features, times=[time])
        # `survival` has a row per time. Aalen's additive model ignores `times`, so take the last
        # row at or before `time`. Survival is 1 if there is no such row.
        # It has a column per patient. A stratified model reorders them, so restore their order.
        return 1 - survival.reindex([time], method="ffill").fillna(1).loc[time, features.index]


class ClassifierWrapper(ModelWrapper):
    """A scikit-learn classifier, or a pipeline that ends in one. It ignores the horizon."""

    def predict_risk(self, features: pd.DataFrame, time: Any) -> ArrayLike:
        if list(self.model.classes_) != [0, 1]:
            raise InputError(
                f"model: the classes of the {self.name} must be 0 and 1, or False and True, so "
                "that the outcome is unambiguous; refit it with the outcome coded as 1"
            )
        return self.model.predict_proba(features)[:, 1]


class RiskFunctionWrapper(ModelWrapper):
    """An object with `predict_risk(data, horizon_days)`, and any other part of `RiskModel`."""

    @property
    def risk_type(self) -> RiskType | None:
        return getattr(getattr(self.model, "estimand", None), "risk_type", None)

    def supports_horizon(self, horizon_days: int | None) -> bool:
        """Return whether the model accepts `horizon_days`, using its own method if it has one.

        Otherwise `risk_type` decides. The probability of a binary outcome accepts only None. Any
        other risk type needs a horizon. An unknown risk type accepts both.
        """
        if hasattr(self.model, "supports_horizon"):
            return self.model.supports_horizon(horizon_days)
        return self.risk_type is None or (horizon_days is None) == (self.risk_type == "probability")

    def list_features(self) -> list[str]:
        """Return the names of the model's predictors, or no names if it does not state them."""
        predictors = getattr(self.model, "predictors", getattr(self.model, "feature_names_in_", ()))
        return [getattr(predictor, "name", predictor) for predictor in predictors]

    def predict_risk(self, features: pd.DataFrame, time: int | None) -> ArrayLike:
        return self.model.predict_risk(features, time)


def wrap_model(model: Any) -> ModelWrapper:
    """Return the wrapper that suits `model`. Raise `InputError` if it cannot predict risks."""
    model = getattr(model, "best_estimator_", model)  # the result of a hyperparameter search
    estimator = get_final_estimator(model)
    if isinstance(model, CoxFit):
        return CoxFitWrapper(model)
    if hasattr(model, "predict_risk"):
        return RiskFunctionWrapper(model)
    if hasattr(estimator, "predict_survival_function") and hasattr(estimator, "get_params"):
        return ScikitSurvivalWrapper(model)
    if hasattr(model, "predict_survival_function") and hasattr(model, "regressors"):
        return LifelinesWrapper(model)
    if hasattr(model, "predict_proba") and hasattr(model, "classes_"):
        return ClassifierWrapper(model)
    # An object with both `measures` and `model` is the result of a chariot analysis.
    remedy = (
        "pass its `model` attribute"
        if hasattr(model, "measures") and hasattr(model, "model")
        else "pass a chariot model, a published score's name, or a fitted model that has "
        "predict_risk, predict_survival_function or predict_proba"
    )
    raise InputError(f"model: this {type(estimator).__name__} predicts no risks; {remedy}")


def get_final_estimator(model: Any) -> Any:
    """Return the last step of a scikit-learn pipeline, or `model` if it is not a pipeline."""
    return get_final_estimator(model[-1]) if hasattr(model, "named_steps") else model


def _get_encoder_levels(transformer: Any) -> dict[str, Collection[Any]]:
    """Return the levels, by feature, of the categorical encoders in a scikit-learn pipeline."""
    # Recurse into the steps of a Pipeline or a ColumnTransformer.
    steps = getattr(transformer, "named_steps", getattr(transformer, "named_transformers_", {}))
    levels = {
        name: step_levels
        for step in steps.values()
        for name, step_levels in _get_encoder_levels(step).items()
    }
    categories = getattr(transformer, "categories_", {})
    if isinstance(categories, dict):  # scikit-survival's encoder
        return levels | categories
    # scikit-learn's encoders have a list of arrays of levels, one array per input feature.
    return dict(zip(getattr(transformer, "feature_names_in_", ()), categories, strict=False))


def convert_horizon(horizon_days: int, days_per_unit: float) -> float:
    """Convert `horizon_days` to another time unit, using as few decimal places as possible.

    A 5-year horizon is rounded down to 1826 days. Dividing by 365.25 would give 4.9993 years, which
    excludes events at exactly 5 years. So the quotient is rounded up, within the same day.

    >>> convert_horizon(1826, days_per_unit=365.25)
    5.0
    """
    times = (ceil(horizon_days / days_per_unit * 10**digits) / 10**digits for digits in count())
    return next(time for time in times if int(time * days_per_unit) == horizon_days)


class AdaptedEquation(Equation):
    """A model that was fitted outside a chariot study. It can be pickled, but not saved as JSON."""

    family: ClassVar[str] = "adapted"

    wrapper: Any  # a `ModelWrapper`
    features: tuple[Any, ...] = Field(exclude=True)  # the model's inputs, as `Feature` objects
    declared_risk_type: RiskType
    longest_horizon_days: int | None
    is_single_horizon: bool = False
    days_per_unit: float | None = None  # of the model's time scale, if it has its own

    @property
    def risk_type(self) -> RiskType:
        return self.declared_risk_type

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(feature.predictor.name for feature in self.features))

    @property
    def last_day(self) -> int | None:
        return self.longest_horizon_days

    @property
    def tabulated_days(self) -> tuple[int, ...]:
        """The horizon in days, as a 1-tuple, if the model supports only one; otherwise empty."""
        return (self.last_day,) if self.is_single_horizon and self.last_day else ()

    def supports_horizon(self, horizon_days: float | None) -> bool:
        """Return whether the model can predict risk at `horizon_days`.

        `last_day` is its longest horizon. `wrapper` holds the model, and can reject other horizons.
        """
        return super().supports_horizon(horizon_days) and self.wrapper.supports_horizon(
            horizon_days
        )

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return the wrapped model's risk for each row of `data`, predicting in batches."""
        if not self.supports_horizon(horizon_days):
            self.require_horizon(horizon_days)  # raises `InputError`
        time: float | None = horizon_days
        if horizon_days and self.days_per_unit:
            # Convert to the model's time unit, without rounding up past the end of its follow-up.
            time = min(convert_horizon(horizon_days, self.days_per_unit), self.wrapper.longest_time)
        data = data.reset_index(drop=True)
        features = pd.DataFrame({entry.name: entry.extract_values(data) for entry in self.features})
        risk = np.empty(len(data))
        for start in range(0, len(data), BATCH_ROW_COUNT):
            rows = slice(start, start + BATCH_ROW_COUNT)
            risk[rows] = self._predict_batch(features.iloc[rows].reset_index(drop=True), time)
        return risk

    def _predict_batch(self, features: pd.DataFrame, time: float | None) -> FloatArray:
        """Call the model, and check that it returns one probability for each row of `features`."""
        name = self.wrapper.name
        try:
            risk = np.asarray(self.wrapper.predict_risk(features, time), dtype=float)
        except InputError:
            raise
        except Exception as error:
            # The original message can quote a patient's values, so it is only chained.
            raise InputError(
                f"model: the {name} raised {type(error).__name__}; check that "
                f"{', '.join(features)} have the types, ranges and levels of its training data"
            ) from error
        if risk.shape not in ((len(features),), (len(features), 1)):
            raise InputError(
                f"model: the {name} returned an array of shape {risk.shape} for {len(features)} "
                "rows; it must return one risk per row"
            )
        if not ((risk >= 0) & (risk <= 1)).all():
            raise InputError(
                f"model: the {name} returned risks that are missing or outside 0 to 1; it must "
                "return probabilities, not percentages or scores"
            )
        return risk.ravel()

    @field_serializer("wrapper")
    def _serialize_wrapper(self, wrapper: Any, info: SerializationInfo) -> str:
        """Return the model's class name. Refuse to write a file, which would lack the model."""
        if info.context == SAVE_CONTEXT:
            raise InputError(f"a {wrapper.name} cannot be saved as JSON; pickle it instead")
        return wrapper.name
