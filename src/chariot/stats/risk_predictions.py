"""One model's predicted risks for a set of patients, as a function of the prediction horizon."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.links import from_cloglog, to_cloglog


@dataclass(frozen=True)
class RiskPredictions:
    """Risks that rank patients alike at every horizon: proportional hazards, or a single horizon.

    Under proportional hazards, risk is 1 − exp(−exp(linear_predictor + log_baseline(horizon))).
    """

    linear_predictor: FloatArray
    log_baseline: Callable[[float], float]  # NaN at a horizon that the model does not support
    explicit_risk: FloatArray | None = None  # the risks at a single horizon; overrides the formula
    threshold: float = np.nan  # a risk >= threshold is classified as positive
    previous_predictor: FloatArray | None = None  # the linear predictor before a model update

    @classmethod
    def from_risk(cls, risk: FloatArray, threshold: float = np.nan) -> RiskPredictions:
        """Wrap risks for a single horizon, using their complementary log-log as linear predictor.

        Patients with a risk of at least `threshold` are classified as positive.
        """
        # A risk of 0 would transform to −∞, so use half the smallest positive risk instead.
        min_risk = np.min(risk, where=risk > 0, initial=1) / 2
        # The linear predictor is already the log cumulative hazard, so the log baseline hazard is
        # 0. If any risk is missing, it is NaN instead, which marks every horizon as unsupported.
        log_baseline = np.nan if np.isnan(risk).any() else 0.0
        return cls(to_cloglog(np.maximum(risk, min_risk)), lambda _: log_baseline, risk, threshold)

    def supports_horizon(self, horizon: float) -> bool:
        """Return whether the log cumulative baseline hazard is known (not NaN) at `horizon`."""
        return not np.isnan(self.log_baseline(horizon))

    def predict_risk(self, horizon: float) -> FloatArray:
        """Return each patient's risk by `horizon`: `explicit_risk` if set, else the Cox formula."""
        if self.explicit_risk is None:
            return from_cloglog(self.linear_predictor + self.log_baseline(horizon))
        return self.explicit_risk

    def select_horizon(self, horizon: float) -> RiskPredictions:
        """Return these predictions unchanged, because they apply at every horizon."""
        return self

    def with_threshold(self, threshold: float) -> Self:
        """Return a copy that classifies a risk of at least `threshold` as positive."""
        return replace(self, threshold=threshold)

    def select_rows(self, rows: BoolArray | IntArray) -> RiskPredictions:
        """Return the predictions of the patients selected by `rows`, a mask or row indices."""
        return replace(
            self,
            linear_predictor=self.linear_predictor[rows],
            explicit_risk=None if self.explicit_risk is None else self.explicit_risk[rows],
            # This is the linear predictor from before the model was updated, if it was.
            previous_predictor=None
            if self.previous_predictor is None
            else self.previous_predictor[rows],
        )


@dataclass(frozen=True)
class RiskCurves:
    """Risks whose ranking of patients can change with the horizon, such as cumulative incidence."""

    linear_predictor: FloatArray  # the log hazard ratio of the outcome, or an approximation to it
    supports_horizon: Callable[[float], bool]
    predict_risk: Callable[[float], FloatArray]
    threshold: float = np.nan  # a risk >= threshold is classified as positive

    def select_horizon(self, horizon: float) -> RiskPredictions:
        """Return the predictions at `horizon`, marked as unavailable if it is not supported."""
        if self.supports_horizon(horizon):
            return RiskPredictions.from_risk(self.predict_risk(horizon), self.threshold)
        # A NaN baseline hazard makes every risk NaN.
        return RiskPredictions(self.linear_predictor, log_baseline=lambda _: np.nan)

    def with_threshold(self, threshold: float) -> Self:
        """Return a copy that classifies a risk of at least `threshold` as positive."""
        return replace(self, threshold=threshold)

    def select_rows(self, rows: BoolArray | IntArray) -> RiskCurves:
        """Return the predictions of the patients selected by `rows`, a mask or row indices."""
        return replace(
            self,
            linear_predictor=self.linear_predictor[rows],
            predict_risk=lambda horizon: self.predict_risk(horizon)[rows],
        )


type Predictions = RiskPredictions | RiskCurves


def concat_predictions(batches: Sequence[Predictions]) -> RiskCurves:
    """Concatenate the predictions of several models, each for its own batch of patients."""
    return RiskCurves(
        np.concatenate([batch.linear_predictor for batch in batches]),
        # The next two arguments are the functions `supports_horizon` and `predict_risk`.
        lambda horizon: all(batch.supports_horizon(horizon) for batch in batches),
        cache(lambda horizon: np.concatenate([batch.predict_risk(horizon) for batch in batches])),
    )
