"""The six classifiers, which take standardised features and return scores on a log-odds scale."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from lightgbm import LGBMClassifier
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from chariot.stats.arrays import BoolArray, FloatArray

KERNEL_COMPONENTS = 200


class StepwiseLogistic(ClassifierMixin, BaseEstimator):
    """Logistic regression with forward selection by the score test.

    The feature with the largest score statistic is added while that statistic is at least `entry`.
    At least one feature is always selected.
    """

    def __init__(self, entry: float = 2) -> None:
        """Store `entry`, the chi-squared score statistic at which a feature enters the model."""
        self.entry = entry

    def fit(self, x: FloatArray, is_case: BoolArray, sample_weight: FloatArray) -> Self:
        """Add features one at a time by a robust score test, refitting after each addition."""
        self.selected_indices_: list[int] = []
        probabilities = np.full(len(x), np.average(is_case, weights=sample_weight))
        while len(self.selected_indices_) < x.shape[1]:
            design = np.column_stack([np.ones(len(x)), x[:, self.selected_indices_]])
            weighted_design = (
                design * (sample_weight * probabilities * (1 - probabilities))[:, None]
            )
            # Adjust every candidate for the selected features, by weighted least squares.
            residualised_x = (
                x - design @ np.linalg.lstsq(weighted_design.T @ design, weighted_design.T @ x)[0]
            )
            # The weights are not frequencies, so use the empirical variance of the score.
            score_contributions = (
                residualised_x * (sample_weight * (is_case - probabilities))[:, None]
            )
            score_variances = np.sum(score_contributions**2, axis=0).clip(min=1e-9)
            score_statistics = score_contributions.sum(axis=0) ** 2 / score_variances
            score_statistics[self.selected_indices_] = -1  # prevents selecting a feature twice
            # `entry` is the chi-squared value that a feature needs to enter the model.
            if self.selected_indices_ and score_statistics.max() < self.entry:
                break
            self.selected_indices_.append(int(score_statistics.argmax()))
            # The large `C` makes the penalty negligible.
            self.model_ = LogisticRegression(C=1e4, solver="newton-cholesky")
            self.model_.fit(x[:, self.selected_indices_], is_case, sample_weight)
            probabilities = self.model_.predict_proba(x[:, self.selected_indices_])[:, 1]
        return self

    def decision_function(self, x: FloatArray) -> FloatArray:
        """Return the predicted log odds, from the selected features of `x`."""
        return self.model_.decision_function(x[:, self.selected_indices_])


class NystroemSVC(ClassifierMixin, BaseEstimator):
    """A support vector classifier with a Nystroem approximation to the Gaussian kernel.

    The exact kernel would cost O(n²).
    """

    def __init__(self, C: float = 1, gamma: float | None = None, random_state: int = 0) -> None:
        self.C = C
        self.gamma = gamma
        self.random_state = random_state

    def fit(self, x: FloatArray, is_case: BoolArray, sample_weight: FloatArray) -> Self:
        """Map `x` to approximate Gaussian kernel features, and fit a linear SVM to them."""
        feature_count = x.shape[1]
        gamma = self.gamma or 0.5 / feature_count
        component_count = min(KERNEL_COMPONENTS, len(x))
        self.kernel_ = Nystroem(
            gamma=gamma, n_components=component_count, random_state=self.random_state
        )
        self.model_ = LinearSVC(C=self.C, dual=False)
        self.model_.fit(self.kernel_.fit_transform(x), is_case, sample_weight)
        return self

    def decision_function(self, x: FloatArray) -> FloatArray:
        """Return each row's SVM score, which is higher for a more likely case."""
        return self.model_.decision_function(self.kernel_.transform(x))


# Each learner's title and a factory that takes a seed. `learners.grids` overrides these parameters.
LEARNERS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "neural_network": (
        "Neural network",
        lambda seed: MLPClassifier(
            (32,), learning_rate_init=0.003, max_iter=40, batch_size=256, random_state=seed
        ),
    ),
    "boosting": (
        "Boosting",
        lambda seed: LGBMClassifier(
            learning_rate=0.03,
            min_child_samples=50,
            colsample_bytree=0.7,
            max_bin=63,
            random_state=seed,
            deterministic=True,
            force_col_wise=True,
            n_jobs=1,
            verbose=-1,
        ),
    ),
    "random_forest": (
        "Random forest",
        lambda seed: RandomForestClassifier(max_samples=0.5, random_state=seed),
    ),
    "stepwise_logistic": ("Stepwise logistic", lambda _: StepwiseLogistic()),
    "lasso_logistic": (
        "LASSO logistic",
        lambda seed: LogisticRegression(l1_ratio=1, solver="liblinear", random_state=seed),
    ),
    "support_vector_machine": (
        "Support vector machine",
        lambda seed: NystroemSVC(random_state=seed),
    ),
}


class BalancedClassifier(ClassifierMixin, BaseEstimator):
    """Wraps any classifier, so that it is fitted with equal total weight on cases and controls."""

    def __init__(self, classifier: Any) -> None:
        self.classifier = classifier

    def fit(self, x: FloatArray, is_case: BoolArray, sample_weight: FloatArray) -> Self:
        """Fit a clone of the classifier, with `sample_weight` rescaled within each class."""
        prevalence = np.average(is_case, weights=sample_weight)
        weights = sample_weight / np.where(is_case, prevalence, 1 - prevalence)
        self.classes_ = np.unique(is_case)  # required by scikit-learn's cross-validation
        # The neural network warns because its iteration limit stops it before convergence.
        with warnings.catch_warnings(action="ignore"):
            self.model_ = clone(self.classifier).fit(
                x, is_case, sample_weight=weights / weights.mean()
            )
        return self

    def decision_function(self, x: FloatArray) -> FloatArray:
        """Return the classifier's decision function or, if it has none, its predicted log odds."""
        if hasattr(self.model_, "decision_function"):
            return self.model_.decision_function(x)
        with warnings.catch_warnings(action="ignore"):  # LightGBM warns about missing feature names
            return logit(self.model_.predict_proba(x)[:, 1].clip(1e-4, 1 - 1e-4))

    def predict(self, x: FloatArray) -> BoolArray:
        """Classify each row. scikit-learn's cross-validation requires this method to exist."""
        return self.decision_function(x) > 0
