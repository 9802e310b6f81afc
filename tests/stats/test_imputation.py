"""Multiple imputation by chained equations and predictive mean matching (PMM)."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import chariot
from chariot.stats.formula.formula import parse_formula
from chariot.stats.imputation.mice import list_effect_modifiers
from chariot.stats.imputation.pmm import fit_bayesian_regression, match_donors
from chariot.stats.pooling import apply_rubins_rules


def simulate_cohort(row_count, seed=0):
    """Simulate complete data in which `x` and `smoking` depend on age, censored at day 2,000."""
    rng = np.random.default_rng(seed)
    age = rng.normal(size=row_count)
    x = 0.7 * age + rng.normal(size=row_count)
    smoking = np.array(["never", "ex", "current"])[
        np.digitize(age + rng.normal(size=row_count), [0, 1])
    ]
    event_time = rng.exponential(3000 * np.exp(-0.5 * age - 0.5 * x))
    time = np.ceil(np.minimum(event_time, 2000))
    columns = {"time": time, "event": event_time < 2000, "age": age, "x": x, "smoking": smoking}
    return pd.DataFrame({"patid": [f"p{n}" for n in range(row_count)], **columns})


def add_missing_values(patients, seed=0):
    """Set 30% of `x` and of `smoking` to missing, completely at random."""
    missing_masks = np.random.default_rng(seed).random((2, len(patients))) < 0.3
    return patients.assign(
        x=patients.x.mask(missing_masks[0]), smoking=patients.smoking.mask(missing_masks[1])
    )


def test_imputation_removes_complete_case_bias():
    """Whether `x` is observed depends on age and the outcome, which biases a complete-case fit."""
    full_data = simulate_cohort(20_000)
    is_observed = np.random.default_rng(1).random(len(full_data)) < expit(
        full_data.age + 3 * full_data.event - 1
    )
    patients = full_data.assign(x=full_data.x.where(is_observed))
    full_data_fit = chariot.fit_cox(full_data, "age + x")
    complete_case_fit = chariot.fit_cox(patients.dropna(), "age + x")
    imputed_datasets = chariot.impute(patients, "age + x", chains=5, iterations=2)
    fits = [chariot.fit_cox(frame, "age + x") for frame in imputed_datasets]
    pooled = apply_rubins_rules(
        [fit.coefficients for fit in fits], [fit.standard_errors for fit in fits]
    )
    assert (abs(complete_case_fit.beta - full_data_fit.beta) > 4 * pooled.standard_error).all()
    assert (abs(pooled.estimate - full_data_fit.beta) < 2 * pooled.standard_error).all()
    assert patients.x.mean() - full_data.x.mean() > 0.3
    assert imputed_datasets[0].x.mean() == pytest.approx(full_data.x.mean(), abs=0.03)


def test_categorical_imputation_preserves_association_with_predictors():
    full_data = simulate_cohort(20_000)
    incomplete_data = add_missing_values(full_data)
    is_missing = incomplete_data.smoking.isna()
    imputed = chariot.impute(incomplete_data, "age + x + smoking", chains=1, iterations=3)[0]
    means = [frame[is_missing].groupby("smoking").age.mean() for frame in (imputed, full_data)]
    assert_allclose(*means, atol=0.08)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_imputation_preserves_interaction_with_age(is_categorical):
    """The effect of `x` on the hazard depends on age, and half of `x` is missing."""
    rng = np.random.default_rng(0)
    row_count = 100_000
    age = rng.normal(size=row_count)
    x = (
        rng.choice(["a", "b", "c"], row_count)
        if is_categorical
        else 0.3 * age + rng.normal(size=row_count)
    )
    exposure = x == "c" if is_categorical else x
    event_time = rng.exponential(np.exp(2 - 0.5 * age - exposure * (0.5 - 0.3 * age)))
    censoring_time = rng.uniform(0.2, 2, row_count)
    time = np.ceil(1000 * np.minimum(event_time, censoring_time))
    full_data = pd.DataFrame(
        {"time": time, "event": event_time < censoring_time, "age": age, "x": x}
    )
    patients = full_data.assign(x=pd.Categorical(x) if is_categorical else x)
    patients["x"] = patients.x.mask(rng.random(row_count) < 0.5)
    fits = [
        chariot.fit_cox(frame, "age * x")
        for frame in chariot.impute(patients, "age * x", chains=3, iterations=1)
    ]
    # The true interaction is -0.3. Imputing without outcome × age terms gives about -0.22.
    assert np.mean([fit.beta[-1] for fit in fits]) == pytest.approx(-0.3, abs=0.04)


@pytest.mark.parametrize(
    ("formula", "incomplete_variables", "expected"),
    [
        ("a + x", "x", ""),
        ("a * b + x", "x", ""),
        ("rcs(a, 4) * (b + rcs(x, 3))", "x", "rcs(a, 4)"),
        ("a * b * x", "x", "a * b"),
        ("I(a * x) + b", "x", "a"),
        ("x + I(x^2) + x:log(x)", "x", ""),
        ("a * x", "ax", "a + x"),
    ],
)
def test_effect_modifiers_are_derived_from_formula(formula, incomplete_variables, expected):
    """An effect modifier is a term that the formula interacts with an incomplete variable.

    Each letter of `incomplete_variables` names one variable, and `expected` is a formula.
    """
    actual = list_effect_modifiers(parse_formula(formula), list(incomplete_variables))
    assert set(map(frozenset, actual)) == set(map(frozenset, parse_formula(expected).terms))


@given(st.integers(0, 10**6))
def test_imputation_changes_only_missing_cells_and_ignores_row_order(seed):
    patients = add_missing_values(simulate_cohort(80, seed), seed)
    original = patients.copy()
    formula = "rcs(age, 3) * (x + smoking)"
    options = {"chains": 1, "iterations": 2, "seed": seed}
    imputed = chariot.impute(patients, formula, **options)[0]
    shuffled = chariot.impute(patients.sample(frac=1, random_state=seed), formula, **options)[0]
    pd.testing.assert_frame_equal(patients, original)
    pd.testing.assert_frame_equal(imputed.where(patients.notna()), patients)
    pd.testing.assert_frame_equal(shuffled.sort_index(), imputed)
    assert imputed.x.isin(patients.x.dropna()).all()
    assert imputed.smoking.isin(["never", "ex", "current"]).all()


def test_imputations_and_seeds_differ_and_dtypes_are_preserved():
    """Separate imputations, and separate seeds, give different values in the original dtypes."""
    patients = add_missing_values(simulate_cohort(300)).astype({"smoking": "category"})
    patients["flag"] = pd.array([None, 1, 0] * 100, "Int8")
    imputed_datasets = chariot.impute(patients, "age + x + smoking + flag", chains=2, iterations=2)
    other_seed = chariot.impute(
        patients, "age + x + smoking + flag", chains=1, iterations=2, seed=2
    )[0]
    assert len(imputed_datasets) == len(list(imputed_datasets)) == 2
    assert imputed_datasets[0].dtypes.equals(patients.dtypes)
    assert imputed_datasets[1].notna().all().all()
    assert not imputed_datasets[0].x.equals(imputed_datasets[1].x)
    assert not imputed_datasets[0].x.equals(other_seed.x)
    assert len(imputed_datasets.trace) == 2 * 2 * 3  # imputations × iterations × variables


def test_constant_and_collinear_predictors_are_ignored():
    """Imputation succeeds with a constant, a multiple of age, and a category with one level."""
    patients = add_missing_values(simulate_cohort(200)).assign(
        constant=1.0, twice=lambda frame: 2 * frame.age
    )
    patients["single_level"] = pd.Series("only", patients.index).mask(patients.index < 50)
    imputed = chariot.impute(
        patients, "age + twice + constant + x + single_level", chains=1, iterations=2
    )[0]
    assert imputed.x.notna().all()
    assert set(imputed.single_level) == {"only"}


def test_variable_with_too_few_observed_values_raises_input_error():
    """Predictive mean matching needs 5 donors, but only 4 values of `x` are observed."""
    patients = simulate_cohort(100)
    with pytest.raises(chariot.InputError, match=r"\bx\b.*5 observed"):
        chariot.impute(patients.assign(x=patients.x.where(patients.index < 4)), "age + x")


def test_regression_draws_match_least_squares_posterior():
    """The SDs of the imputation model's posterior draws equal the OLS standard errors."""
    from statsmodels.api import OLS

    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(400), rng.normal(2, 1, (400, 2))])
    y = x @ [1, 2, -1] + rng.normal(size=400)
    columns = np.column_stack([x, y])
    is_response = np.array([False, False, True])  # for the columns after the intercept
    draws = [
        fit_bayesian_regression(columns.T @ columns, ~is_response, is_response, rng)
        for _ in range(1500)
    ]
    ols_fit = OLS(y, x).fit()
    assert_allclose(draws[0].coefficients[:2], ols_fit.params[1:], rtol=1e-4)
    # `intercept_shift` is the drawn intercept minus its estimate, so it has the same SD.
    posterior_sd = np.std(
        [[draw.intercept_shift, *draw.drawn_coefficients[:2]] for draw in draws], axis=0
    )
    assert_allclose(posterior_sd, ols_fit.bse, rtol=0.06)


@given(st.lists(st.floats(-1e6, 1e6), min_size=5, max_size=30), st.floats(-2e6, 2e6))
def test_pmm_donor_is_among_five_nearest(donor_scores, recipient_score):
    """Scores are predicted means. All 50 recipients have the same one."""
    distance = np.abs(np.array(donor_scores) - recipient_score)
    donor_indices = match_donors(
        np.array(donor_scores),
        np.full(50, recipient_score),
        donor_count=5,
        rng=np.random.default_rng(0),
    )
    assert distance[donor_indices].max() <= np.sort(distance)[4]


def test_tied_donors_are_equally_likely():
    """The 20 donors with a predicted mean of 1 are tied as nearest, though only 5 are requested.

    Each should be drawn for about 1,000 of the 20,000 recipients.
    """
    donor_scores = np.repeat([0.0, 1.0, 2.0], 20)
    donor_indices = match_donors(
        donor_scores, np.full(20_000, 1.1), donor_count=5, rng=np.random.default_rng(0)
    )
    assert_allclose(np.bincount(donor_indices, minlength=60), 1000 * (donor_scores == 1), rtol=0.12)
