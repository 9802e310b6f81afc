"""Pooling of Cox fits over multiple imputations with `chariot.pool`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import chariot
from chariot.stats.pooling import compute_d1_p_value


@pytest.fixture(scope="module")
def imputed_datasets():
    """Return four imputations of a 400-patient cohort in which 40% of `x` is missing."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=400)
    site = rng.choice(["a", "b"], 400)
    patients = pd.DataFrame({"time": rng.exponential(np.exp(-x / 4)), "event": 1, "site": site})
    patients["x"] = np.where(rng.random(400) < 0.4, np.nan, x)
    return list(chariot.impute(patients, "x", chains=4, iterations=2))


def test_pooling_follows_rubins_rules(imputed_datasets):
    fits = [chariot.fit_cox(frame, "x + strata(site)") for frame in imputed_datasets]
    estimates = [fit.beta[0] for fit in fits]
    # With m = 4 imputations, the between variance is inflated by 1 + 1/m = 1.25, and the degrees of
    # freedom are (m - 1)(1 + within/between)².
    mean = np.mean(estimates)
    between_variance = 1.25 * np.var(estimates, ddof=1)
    within_variance = np.mean([fit.covariance[0, 0] for fit in fits])
    standard_error = np.sqrt(within_variance + between_variance)
    t = stats.t(3 * (1 + within_variance / between_variance) ** 2)
    limits = np.exp(mean + standard_error * t.ppf([0.025, 0.975]))
    # The coefficient, its standard error, the hazard ratio, its limits, the test statistic and p.
    expected = [
        mean,
        standard_error,
        np.exp(mean),
        *limits,
        mean / standard_error,
        2 * t.sf(abs(mean / standard_error)),
    ]
    assert_allclose(chariot.pool(iter(fits)).loc["x"], expected)


def test_pooling_identical_fits_equals_single_fit_summary(imputed_datasets):
    fit = chariot.fit_cox(imputed_datasets[0], "x + site")
    pd.testing.assert_frame_equal(chariot.pool([fit, fit]), fit.summary())


def test_pooling_rejects_different_knots_and_accepts_fixed_knots(imputed_datasets):
    """Default knots are quantiles of `x`, so they differ between imputations."""
    fits = [chariot.fit_cox(frame, "rcs(x, 4)") for frame in imputed_datasets]
    with pytest.raises(chariot.InputError, match=r"different knots.*knots\['x'\]"):
        chariot.pool(fits)
    formula = f"rcs(x, {fits[0].knots['x']})"
    table = chariot.pool(chariot.fit_cox(frame, formula) for frame in imputed_datasets)
    assert list(table.index) == ["x", "x'", "x''"]


@pytest.mark.filterwarnings("ignore:aliased")
@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        pytest.param({}, {"formula": "x"}, "different terms", id="terms"),
        pytest.param({}, {"formula": "x + site + strata(x > 0)"}, "different strata", id="strata"),
        pytest.param({}, {"ties": "breslow"}, "`ties`", id="ties"),
        pytest.param({}, {"cluster": range(400)}, "robust", id="robust variance"),
        pytest.param({"x": 0.5}, {}, r"estimate x\b", id="aliased term"),
        pytest.param(
            {"site": lambda frame: frame.site.map({"a": "b", "b": "a"})},
            {},
            "reference levels.*site",
            id="reference level",
        ),
    ],
)
def test_pooling_rejects_incompatible_fits(imputed_datasets, overrides, options, message):
    """The second fit differs in its data columns (`overrides`) or its `fit_cox` `options`."""
    other_fit = chariot.fit_cox(
        imputed_datasets[1].assign(**overrides), **{"formula": "x + site"} | options
    )
    with pytest.raises(chariot.InputError, match=message):
        chariot.pool([chariot.fit_cox(imputed_datasets[0], "x + site"), other_fit])


@pytest.mark.parametrize(
    "build_argument",
    [
        pytest.param(lambda fit, frames: fit, id="fit outside a list"),
        pytest.param(lambda fit, frames: [fit], id="one fit"),
        pytest.param(lambda fit, frames: [], id="empty list"),
        pytest.param(lambda fit, frames: frames, id="data frames"),
    ],
)
def test_pooling_requires_at_least_two_fits(imputed_datasets, build_argument):
    fit = chariot.fit_cox(imputed_datasets[0], "x")
    with pytest.raises(chariot.InputError, match="two or more"):
        chariot.pool(build_argument(fit, imputed_datasets))


@pytest.mark.parametrize(
    ("imputation_count", "statistic", "denominator_df"),
    [(4, 1.178077332, 8.084965278), (3, 1.322857143, 8.176842293)],  # from R's mitml
)
def test_joint_p_value_matches_mitml_d1(imputation_count, statistic, denominator_df):
    """The pooled Wald test (D1) of two coefficients has the F distribution found by R's mitml."""
    estimates = np.array([[0.2, 0.5], [0.4, 0.1], [0.35, 0.3], [0.1, 0.45]])[:imputation_count]
    covariances = np.tile([[0.02, 0.005], [0.005, 0.03]], (imputation_count, 1, 1))
    assert compute_d1_p_value(estimates, covariances) == pytest.approx(
        stats.f.sf(statistic, 2, denominator_df)
    )
