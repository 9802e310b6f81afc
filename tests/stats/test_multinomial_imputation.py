"""Imputation of categorical variables by multinomial logistic regression."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax

import chariot
from chariot.stats import parallel
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import parse_formula
from chariot.stats.imputation.mice import MiceImputer
from chariot.stats.imputation.multinomial import LbfgsOptimiser

FORMULA = "age + z + flag + kind"


def simulate_cohort(row_count):
    """Return a complete cohort, and a copy in which `kind` is missing at random given age.

    `kind` has five levels, with baseline probabilities from 80% to 1%, and depends strongly on the
    other predictors.
    """
    rng = np.random.default_rng(0)
    age = rng.normal(size=row_count)
    z = rng.normal(size=row_count)
    flag = rng.random(row_count) < 0.05
    slopes = [[0, -0.5, -0.5, 0.5, -0.5], [0, 1.5, -1.5, 1, 0], [0, 0, 0, 0, 3]]
    log_odds = np.log([0.8, 0.12, 0.05, 0.02, 0.01]) + np.column_stack([age, z, flag]) @ slopes
    # Adding Gumbel noise and taking the maximum samples from the multinomial logit model.
    kind = np.argmax(log_odds + rng.gumbel(size=log_odds.shape), axis=1)
    log_hazard_ratio = np.array([0, 0.7, -0.5, 0.7, 0.7])[kind] + 0.5 * age + 0.3 * z
    event_time = rng.exponential(np.exp(1.5 - log_hazard_ratio))
    censoring_time = rng.uniform(0.2, 2, row_count)
    full_data = pd.DataFrame(
        {"age": age, "z": z, "flag": 1 * flag, "event": event_time < censoring_time}
    )
    full_data["time"] = np.ceil(1000 * np.minimum(event_time, censoring_time))
    full_data["kind"] = pd.Categorical.from_codes(kind, list("abcde"))
    return full_data, full_data.assign(
        kind=full_data.kind.mask(rng.random(row_count) < expit(0.5 * age - 0.6))
    )


def test_imputation_preserves_level_hazard_ratios_proportions_and_means():
    """Compare the imputed five-level variable `kind` with its true values.

    Its four log hazard ratios are the last four coefficients.
    """
    full_data, patients = simulate_cohort(150_000)
    imputed_datasets = list(chariot.impute(patients, FORMULA, chains=4, iterations=1))
    pooled = np.mean([chariot.fit_cox(frame, FORMULA).beta for frame in imputed_datasets], axis=0)
    assert_allclose(pooled[-4:], chariot.fit_cox(full_data, FORMULA).beta[-4:], rtol=0.1)
    is_missing = patients.kind.isna()
    imputed = pd.concat(frame[is_missing] for frame in imputed_datasets)
    true_rows = full_data[is_missing]
    proportions, means = [], []
    for frame in (imputed, true_rows):
        proportions.append(frame.kind.value_counts(normalize=True, sort=False))
        means.append(frame.groupby("kind", observed=True)[["age", "z", "flag"]].mean())
    assert_allclose(*proportions, rtol=0.1)
    assert_allclose(*means, atol=0.1)


@pytest.mark.parametrize("observed_count", [300, 9_000], ids=["rare levels", "common levels"])
def test_between_imputation_variance_reflects_coefficient_uncertainty(observed_count):
    """`kind` has three equally common levels, no predictors, and 80% of its values missing."""
    missing_count = 4 * observed_count
    patients = pd.DataFrame({"kind": [*"abc" * (observed_count // 3), *[None] * missing_count]})
    imputer = MiceImputer(patients, parse_formula("kind"), use_outcome=False)
    rng = np.random.default_rng(0)
    # The trace's "mean" is the proportion of imputed values outside the reference level: p = 2/3.
    proportions = [imputer.run(iterations=1, rng=rng).trace["mean"][0] for _ in range(200)]
    # Its variance is p(1 - p) / observed_count from estimating p, plus p(1 - p) / missing_count
    # from drawing the imputed values.
    assert np.mean(proportions) == pytest.approx(2 / 3, abs=0.01)
    assert np.std(proportions) == pytest.approx(
        np.sqrt(2 / 9 * (1 / observed_count + 1 / missing_count)), rel=0.15
    )


def test_perfectly_predicted_level_is_recovered_and_unobserved_is_never_drawn():
    """`x` determines `kind`, which is missing in 2,000 rows. The level "unseen" never occurs."""
    x = np.random.default_rng(0).normal(size=6000)
    kind = pd.Series(pd.Categorical.from_codes(np.digitize(x, [-1, 1]), [*"abc", "unseen"]))
    patients = pd.DataFrame({"time": 1, "event": 0, "x": x, "kind": kind.mask(kind.index < 2000)})
    imputed = chariot.impute(patients, "x + kind", chains=1, iterations=2)[0].kind
    assert (imputed == kind)[:2000].mean() > 0.9
    assert "unseen" not in set(imputed)
    single_level = chariot.impute(patients[kind == "b"], "x + kind", chains=1, iterations=2)[0].kind
    assert set(single_level) == {"b"}


def test_imputation_is_identical_across_thread_counts(monkeypatch):
    _, patients = simulate_cohort(130_000)
    imputed_columns = []
    for thread_count in (1, 3):
        monkeypatch.setattr(parallel, "get_thread_count", lambda count=thread_count: count)
        imputed_columns.append(chariot.impute(patients, FORMULA, chains=1, iterations=2)[0].kind)
    pd.testing.assert_series_equal(*imputed_columns)


def test_multinomial_log_odds_and_gradient_match_dense_matrix():
    """Compare `DesignMatrix`, which never stores the full matrix, with a direct NumPy calculation.

    The outcome has four levels. The last is the reference, with log odds of 0.
    """
    full_data, _ = simulate_cohort(500)
    spec = parse_formula("rcs(age, 3) * (z + flag)").build_model_spec(full_data)
    rng = np.random.default_rng(1)
    design = DesignMatrix(spec, full_data)
    rows = np.arange(0, 500, 2)
    x = np.column_stack([np.ones(500), spec.build_matrix(full_data) - design.column_centres])[rows]
    coefficients = rng.normal(size=(x.shape[1], 3))
    levels = rng.integers(4, size=250)
    weights = rng.random(250)
    log_odds = np.column_stack([x @ coefficients, np.zeros(250)])
    log_p = log_softmax(log_odds, axis=1)
    one_hot = np.eye(4)[levels]
    log_likelihood, gradient = design.evaluate_multinomial(coefficients, rows, levels, weights)
    assert_allclose(design.compute_log_odds(coefficients, rows).T, x @ coefficients)
    assert log_likelihood == pytest.approx(weights @ np.sum(one_hot * log_p, axis=1))
    assert_allclose(gradient, (x.T * weights @ (one_hot - np.exp(log_p)))[:, :3])


def test_lbfgs_converges_when_objective_changes_between_calls():
    """One optimiser keeps its state while it maximises two different Poisson log-likelihoods."""
    optimizer = LbfgsOptimiser(start=np.zeros(3), precondition=lambda gradient: gradient)
    for counts in np.array([[1, 30, 500], [2, 20, 700]]):

        def evaluate_likelihood(log_means, counts=counts):
            """Return the Poisson log-likelihood and its gradient. The maximum is at log(counts)."""
            return counts @ log_means - np.exp(log_means).sum(), counts - np.exp(log_means)

        optimum = optimizer.maximise(evaluate_likelihood, tolerance=1e-10)
        assert_allclose(optimum, np.log(counts), atol=1e-4)
