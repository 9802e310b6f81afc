"""The estimators of the classifiers (learners), and of the Cox model that they are compared with.

Each is fitted to a cohort from `build_training_cohort`.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pydantic import InstanceOf
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import ParameterGrid, StratifiedKFold, cross_val_predict

from chariot.analyses.development import build_monthly_model
from chariot.analyses.families.cause_specific import (
    COMPETING_STATUS,
    OUTCOME_STATUS,
    correct_fit_for_ties,
)
from chariot.analyses.families.cox import fit_without_offsets
from chariot.analyses.families.protocols import FitResult
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.errors import InputError
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.models.equation import Equation
from chariot.models.estimand import RiskType
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.censoring import CensoringWeights, assign_risk_strata
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.study import StudyConfig
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import FitConfig
from chariot.targets.learners.estimators import LEARNERS, BalancedClassifier
from chariot.targets.learners.settings import LearnerName, LearnersConfig


@dataclass(frozen=True)
class WeightedDataset:
    """Patients with a known outcome at the horizon, weighted for censoring (IPCW)."""

    x: FloatArray
    is_case: BoolArray
    weights: FloatArray

    @classmethod
    def from_cohort(cls, cohort: Cohort, days: int) -> WeightedDataset:
        """Select the patients of a training `cohort` whose outcome at `days` is known."""
        cohort = cohort.subset(cohort.patients["weight"].to_numpy() > 0)
        is_case = cohort.event & (cohort.time <= days)
        return cls(_get_features(cohort), is_case, cohort.patients["weight"].to_numpy())


def name_features(x: FloatArray) -> pd.DataFrame:
    """Return the feature matrix `x` with the column names that the models use: x0, x1 and so on."""
    return pd.DataFrame(x).add_prefix("x")


def _get_features(cohort: Cohort) -> FloatArray:
    """Return the feature matrix of a training cohort."""
    return np.ascontiguousarray(cohort.patients.drop(columns=["time", "event", "weight"]))


def build_training_cohort(cohort: Cohort, x: FloatArray, days: int) -> ImputedCohort:
    """Return `cohort` with the features `x` as its predictors, and a column `weight`.

    The weight is the inverse probability of remaining uncensored (IPCW), or 0 if the outcome at
    `days` is unknown. Censoring can depend on age and health, especially if it includes competing
    deaths. The weights are therefore estimated within strata of the hazard of censoring, from a Cox
    model on the features.
    """
    outcomes = cohort.competing_outcomes.censor_at(days)
    strata = np.zeros(len(x), dtype=int)
    is_censored = (outcomes.status == 0) & (outcomes.time < days)
    with suppress(InputError):  # keep one stratum if no patient is censored before the horizon
        censoring_fit = _fit_ridge_cox(x, outcomes.time, is_censored)
        strata = assign_risk_strata(
            np.exp(x @ censoring_fit.beta), reaches_horizon=(outcomes.status == 0) & ~is_censored
        )
    weights = CensoringWeights(outcomes, days, strata).weights
    patients = name_features(x).assign(time=cohort.time, event=cohort.status, weight=weights)
    return ImputedCohort.from_observed(cohort.with_patients(patients))


def _fit_ridge_cox(x: FloatArray, time: np.ndarray, event: BoolArray) -> CoxFit:
    """Fit a Cox model with a ridge penalty of 1, to keep rare features' coefficients finite."""
    return fit_without_offsets(DesignMatrix.from_matrix(x), time, event, ridge=np.ones(x.shape[1]))


@dataclass(frozen=True, kw_only=True)
class TrainingResult(FitResult):
    """A fitted model, with its classification threshold and any tuned hyperparameters."""

    threshold: float  # from `compute_prevalence_threshold`
    parameters: dict[str, Any]


class LearnerModel(Equation):
    """A fitted classifier, with the logistic recalibration (Platt scaling) of its scores."""

    family: ClassVar[str] = "learner"

    classifier: InstanceOf[BalancedClassifier]
    feature_names: list[str]
    horizon_days: int  # the only horizon that it predicts
    declared_risk_type: RiskType
    intercept: float
    slope: float

    @property
    def risk_type(self) -> RiskType:
        return self.declared_risk_type

    @property
    def variables(self) -> list[str]:
        return self.feature_names

    @property
    def last_day(self) -> int:
        return self.horizon_days

    def supports_horizon(self, horizon_days: float | None) -> bool:
        return horizon_days == self.horizon_days

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Predict risk by logistic recalibration of the classifier's score for each row."""
        self.require_horizon(horizon_days)
        scores = self.classifier.decision_function(np.ascontiguousarray(data[self.feature_names]))
        return expit(self.intercept + self.slope * scores)


def compute_prevalence_threshold(risk: FloatArray, data: WeightedDataset) -> float:
    """Return the risk threshold at which predicted prevalence equals observed prevalence."""
    prevalence = np.average(data.is_case, weights=data.weights)
    # Negating `risk` makes the quantile count down from the highest risk.
    return -float(np.quantile(-risk, prevalence, weights=data.weights, method="inverted_cdf"))


def validate_grids(study: StudyConfig) -> list[str]:
    """Return an error message for each hyperparameter value that its learner rejects.

    Each value in `learners.grids` is tested by fitting the learner to a small random dataset.
    """
    # An arbitrary dataset of 60 rows, 2 features and a binary outcome, with equal weights.
    seed = 0
    x = np.random.default_rng(seed).normal(size=(60, 2))
    is_case = x[:, 0] > x[:, 1] ** 2
    errors = []
    for name, grid in LearnersConfig.from_study(study).grids.items():
        _, create_estimator = LEARNERS[name]
        for key, values in (grid or {}).items():
            for value in values:
                try:
                    classifier = BalancedClassifier(
                        create_estimator(seed).set_params(**{key: value})
                    )
                    classifier.fit(x, is_case, sample_weight=np.ones(len(x)))
                except Exception as error:  # each library raises different exception types
                    errors.append(f"learners.grids.{name}.{key}: {error}")
    return errors


@dataclass(frozen=True)
class LearnerEstimator:
    """The `Estimator` of the classifier `name`, which is a key of `LEARNERS`."""

    name: LearnerName
    seed: int

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> TrainingResult:
        """Tune hyperparameters by cross-validated AUC, and recalibrate on out-of-fold scores."""
        config = LearnersConfig.from_study(study)
        days = to_horizon_days(config.years)
        data = WeightedDataset.from_cohort(imputed.observed, days)
        _, create_classifier = LEARNERS[self.name]
        trials = []
        for parameters in ParameterGrid(config.grids[self.name] or {}):
            classifier = BalancedClassifier(create_classifier(self.seed).set_params(**parameters))
            scores = cross_val_predict(
                classifier,
                data.x,
                data.is_case,
                cv=StratifiedKFold(config.folds, shuffle=True, random_state=self.seed),
                params={"sample_weight": data.weights},
                method="decision_function",
            )
            auc = roc_auc_score(data.is_case, scores, sample_weight=data.weights)
            trials.append((auc, parameters, classifier, scores))
        _, parameters, classifier, scores = max(trials, key=lambda trial: trial[0])
        intercept, slope = _fit_calibration(scores, data)
        has_competing_events = imputed.observed.is_competing.any()
        model = LearnerModel(
            classifier=classifier.fit(data.x, data.is_case, data.weights),
            feature_names=list(name_features(data.x)),
            horizon_days=days,
            declared_risk_type="cumulative_incidence" if has_competing_events else "net_risk",
            intercept=intercept,
            slope=slope,
        )
        threshold = compute_prevalence_threshold(expit(intercept + slope * scores), data)
        return TrainingResult(model, threshold=threshold, parameters=parameters)


def _fit_calibration(scores: FloatArray, data: WeightedDataset) -> tuple[float, float]:
    """Return the intercept and slope of a logistic regression of the outcome on `scores`."""
    # The large `C` makes the penalty negligible.
    regression = LogisticRegression(C=1e4, solver="newton-cholesky").fit(
        scores[:, None], data.is_case, data.weights
    )
    if (slope := regression.coef_[0, 0]) > 0:
        return regression.intercept_[0], slope
    # The scores are uninformative, so predict the prevalence instead of reversing their ranking.
    # The slope is negligible, but positive so that their order is preserved.
    return logit(np.average(data.is_case, weights=data.weights)), 1e-9


class CoxComparator:
    """The `Estimator` of ridge Cox models of the outcome, and of any competing event."""

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> TrainingResult:
        """Fit to all the training patients, including those censored before the horizon."""
        days = to_horizon_days(LearnersConfig.from_study(study).years)
        cohort = imputed.observed

        def fit_cause(status: int) -> CoxModel:
            fit = _fit_ridge_cox(_get_features(cohort), cohort.time, cohort.status == status)
            return build_monthly_model(correct_fit_for_ties(fit, cohort, status), days)

        competing = fit_cause(COMPETING_STATUS) if cohort.is_competing.any() else None
        model = CauseSpecificModel.from_causes(fit_cause(OUTCOME_STATUS), competing)
        data = WeightedDataset.from_cohort(cohort, days)
        risk = model.predict_risk(name_features(data.x), days)
        return TrainingResult(
            model, threshold=compute_prevalence_threshold(risk, data), parameters={}
        )
