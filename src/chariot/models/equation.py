"""The base class of every model family: one patient group's fitted prediction equation."""

import hashlib
from abc import abstractmethod
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import (
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_serializer,
)

from chariot.cohort.split_cut_off import round_stored_cut_off
from chariot.errors import InputError
from chariot.models.estimand import RiskType
from chariot.models.horizons import days_to_years, format_horizons
from chariot.models.interventions import LogRatios, apply_log_ratios
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.risk_predictions import Predictions, RiskCurves, RiskPredictions
from chariot.study.base import FrozenModel, create_omittable_field
from chariot.study.cohort import AGE
from chariot.study.horizons import format_horizon

if TYPE_CHECKING:
    from chariot.models.intervals import VarianceComponents
    from chariot.models.regression import RegressionEquation
    from chariot.stats.formula.design_matrix import ModelInputs

SAVE_CONTEXT = "saving"  # the serialization context in which a model is written to a file
DEFAULT_FAMILY = "cox"  # the family of a stored equation that names none
# A saved calculator visit identifies its model by a hash of the JSON, so this order is fixed.
STORED_KEY_ORDER = (
    *("family", "group", "terms", "days", "fits", "caveats", "typical", "split_cut_off", "unsound"),
    *("penalty", "spans", "bands", "continuous_from", "withheld", "without_interval", "support"),
)


class ModelWarning(FrozenModel):
    """A limitation of a fitted equation, such as a simplified term, and the patients it affects."""

    text: str
    variable: str | None = None  # None if all patients are affected
    level: str | None = None  # None for a binary variable
    plain: str | None = create_omittable_field(None)  # lay version of `text`, for the calculator
    term: str | None = create_omittable_field(None)  # the design column that the warning is about

    def select_affected_rows(self, people: pd.DataFrame) -> BoolArray:
        """Return the mask of people to whom the warning applies: those at `level` of `variable`.

        If `level` is None, the variable is binary and the warning applies where it is 1. If there
        is no `variable`, or `people` lacks that column, the warning applies to everyone.
        """
        if self.variable is None or self.variable not in people:
            return np.ones(len(people), dtype=bool)
        return (people[self.variable] == (self.level or 1)).to_numpy(dtype=bool)


class DefaultImputer(FrozenModel):
    """Development means and modes by age band, used to impute missing inputs at prediction time."""

    age_cuts: tuple[float, ...] = ()  # inclusive upper limits of the age bands
    values: dict[str, tuple[float, ...] | tuple[str, ...]] = Field(default_factory=dict)
    # Per variable, the smallest number of patients from whom one of its values was computed.
    counts: dict[str, int] = create_omittable_field({})

    def fill_missing(self, people: pd.DataFrame) -> pd.DataFrame:
        """Return `people` with missing values replaced by the mean or mode of their age band."""
        ages = people[AGE] if self.age_cuts else np.zeros(len(people))
        band = np.searchsorted(self.age_cuts, ages)
        return people.assign(
            **{
                name: people[name].mask(people[name].isna(), np.array(by_band)[band])
                for name, by_band in self.values.items()
                if name in people and people[name].hasnans
            }
        )


class Equation(FrozenModel):
    """The fitted model of one patient group, such as women.

    A model family is a subclass that stores its parameters as fields, and defines `family`,
    `risk_type`, `variables`, `last_day` and `predict_risk`. The other methods have defaults.
    """

    family: ClassVar[str]  # the key in `EQUATION_TYPES` and `ESTIMATORS`

    group: dict[str, str] = Field(default_factory=dict)  # {"sex": "female"}; empty for everyone
    caveats: tuple[ModelWarning, ...] = ()
    typical: DefaultImputer = DefaultImputer()
    split_cut_off: int | None = None  # development patients' hashes are at most this
    # For each continuous predictor with no declared range, the range of nearly all patients.
    spans: dict[str, tuple[float, float]] = create_omittable_field({})

    @property
    @abstractmethod
    def risk_type(self) -> RiskType:
        """The meaning of the predicted risks, such as net risk or cumulative incidence."""

    @property
    @abstractmethod
    def variables(self) -> list[str]:
        """The names of the predictors that the risks depend on."""

    @property
    @abstractmethod
    def last_day(self) -> int | None:
        """The longest prediction horizon in days, or None for a binary outcome, which has none."""

    @abstractmethod
    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return each row's risk by `horizon_days`. `data` has no missing values."""

    @property
    def regressions(self) -> tuple[RegressionEquation, ...]:
        """The regression models that the equation consists of, if it has coefficients."""
        return ()

    @property
    def tabulated_days(self) -> tuple[int, ...]:
        """The supported horizons in days, if there is only a fixed set of them; otherwise empty."""
        return ()

    @property
    def has_intervals(self) -> bool:
        """Whether confidence intervals can be calculated for individual risks."""
        return False

    @property
    def withholds_risks(self) -> bool:
        """Whether disclosure control removed a coefficient that some patients' risks need."""
        return any(regression.withheld for regression in self.regressions)

    def select_unpredictable(self, people: pd.DataFrame) -> BoolArray:
        """Return the mask of rows whose risk needs a coefficient withheld by disclosure control."""
        mask = np.zeros(len(people), dtype=bool)
        for regression in self.regressions:
            mask |= regression.select_withheld(people)
        return mask

    def find_exclusions(
        self, people: pd.DataFrame, horizon_days: int | None
    ) -> dict[str, BoolArray]:
        """Return row masks, by reason, of the people to whom the equation does not apply."""
        return {}

    def supports_horizon(self, horizon_days: float | None) -> bool:
        """Return whether the equation can predict risk at `horizon_days`.

        For a binary outcome, `last_day` is None, and `horizon_days` must also be None.
        """
        if horizon_days is None or self.last_day is None:
            return horizon_days is None and self.last_day is None
        if self.tabulated_days:
            return horizon_days in self.tabulated_days
        return 0 < horizon_days <= self.last_day

    def require_horizon(self, horizon_days: float | None) -> float:
        """Return `horizon_days`. Raise `InputError` if it is None or is not supported."""
        if horizon_days is None:
            raise InputError(
                f"give a prediction horizon; the model covers {self.format_horizons()}"
            )
        if horizon_days <= 0:
            raise InputError(f"horizon_days must be above 0, not {horizon_days}")
        if not self.supports_horizon(horizon_days):
            horizon = format_horizon(days_to_years(int(horizon_days)))
            raise InputError(f"the model covers {self.format_horizons()}, not {horizon}")
        return horizon_days

    def format_horizons(self) -> str:
        """Describe the supported prediction horizons, such as "up to 10 years"."""
        if not self.last_day:
            return "no particular horizon"
        return format_horizons(self.tabulated_days or [0, self.last_day])

    def select_imputation(self, index: int) -> Self:
        """Return the equation that was fitted to imputation `index`.

        This default is for model families that do not store a separate fit for each imputation.
        """
        return self

    def compute_digest(self) -> str:
        """Return a hash that identifies this fit, before and after it is saved to a file.

        The hash excludes the data-splitting cut-off, because saving rounds that value.
        """
        return hashlib.sha256(self.model_dump_json(exclude={"split_cut_off"}).encode()).hexdigest()

    def predict_risk_under(
        self, data: pd.DataFrame, horizon_days: int | None, log_ratios: LogRatios
    ) -> FloatArray:
        """Return each row's risk under an intervention.

        `log_ratios` is the intervention's effect. It maps each scale ("hazard", "odds" or "risk")
        to the rows' log ratios on that scale.
        """
        return apply_log_ratios(self.predict_risk(data, horizon_days), log_ratios)

    def compute_risk_variance(
        self, people: pd.DataFrame, horizon_days: int | None
    ) -> VarianceComponents:
        """Return the variance of each row's cloglog(risk), or logit(risk) for a binary outcome.

        A family whose `has_intervals` can be true must define this.
        """
        raise InputError(f"a model of the family {self.family} has no confidence intervals")

    def compute_linear_predictor(self, people: pd.DataFrame) -> FloatArray:
        """Return cloglog(risk) at the longest horizon, as a substitute for a linear predictor.

        A model family that has coefficients overrides this method.
        """
        return RiskPredictions.from_risk(self.predict_risk(people, self.last_day)).linear_predictor

    def build_predictions(self, inputs: ModelInputs) -> Predictions:
        """Return the patients' risks for validation. Each horizon is calculated on first use."""
        people = inputs.frame
        # A binary outcome has no horizon, so each patient has only one risk.
        if self.last_day is None:
            return RiskPredictions.from_risk(self.predict_risk(people, None))
        return RiskCurves(
            self.compute_linear_predictor(people),
            self.supports_horizon,
            cache(lambda days: self.predict_risk(people, int(days))),
        )

    def select_group_rows(self, people: pd.DataFrame) -> BoolArray:
        """Return the mask of rows that belong to this model's `group`."""
        mask = np.ones(len(people), dtype=bool)
        for name, level in self.group.items():
            if name not in people:
                raise InputError(f"the model requires the column {name}")
            mask &= (people[name] == level).to_numpy(dtype=bool)
        return mask

    @field_serializer("split_cut_off")
    def _serialize_cut_off(self, cut_off: int | None, info: SerializationInfo) -> int | None:
        """Round up the data-splitting cut-off when the model is saved to a file.

        Patients whose hashed id is at most `cut_off` form the development set, so the exact value
        could identify a patient.
        """
        # Round only for a file. The risk calculator also serializes a model, to identify it by the
        # hash of its JSON, and rounding would change that hash.
        if cut_off and info.context == SAVE_CONTEXT:
            return round_stored_cut_off(cut_off)
        return cut_off

    @model_serializer(mode="wrap")
    def _serialize_in_order(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialize the fields, with the keys of `STORED_KEY_ORDER` first.

        A record with no "family" key is loaded as `DEFAULT_FAMILY`, so only other families need it.
        """
        record = serialize(self)
        if self.family != DEFAULT_FAMILY:
            record["family"] = self.family
        return {key: record[key] for key in STORED_KEY_ORDER if key in record} | record
