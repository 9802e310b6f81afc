"""Convergence of the Cox solver with rare binary predictors, where Newton steps overshoot."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chariot


def simulate_cohort(seed, column_count, row_count=1500):
    """Simulate patients with normal predictors and distinct times, sorted by time.

    The binary predictor `rare` is 0 for everyone, and each test sets it to 1 for a few patients.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    beta = rng.normal(0, 0.7, column_count)
    time = rng.exponential(np.exp(-x @ beta)).argsort().argsort() + 1  # ranks, from 1
    patients = pd.DataFrame(x).add_prefix("x").assign(time=time, event=rng.random(row_count) < 0.5)
    return patients.sort_values("time", ignore_index=True).assign(rare=0.0)


def fit_and_compute_gradient(patients):
    """Return a Cox fit on all predictors, and an independently computed gradient at its estimate.

    `patients` must be sorted by time and have no ties.
    """
    x = patients.drop(columns=["time", "event"])
    fit = chariot.fit_cox(patients, " + ".join(x))
    relative_hazard = np.exp(x @ fit.beta)
    # A patient's risk set is their own row and all later rows, so sum from the last row backwards.
    weighted_sums = x.mul(relative_hazard, axis=0)[::-1].cumsum()
    total_weights = relative_hazard[::-1].cumsum()
    risk_set_means = weighted_sums.div(total_weights, axis=0)
    return fit, (x - risk_set_means)[patients.event].sum()


@given(st.integers(0, 1000), st.sampled_from([2, 12]), st.integers(1, 9))
def test_binary_predictor_with_one_early_event_has_finite_estimate(seed, column_count, event_rank):
    """The only patient with `rare` = 1 has an early event, but not the first: no separation."""
    patients = simulate_cohort(seed, column_count)
    patients.loc[np.flatnonzero(patients.event)[event_rank], "rare"] = 1
    fit, gradient = fit_and_compute_gradient(patients)
    assert not fit.infinite
    assert gradient.abs().max() < 1e-6


@pytest.mark.parametrize("column_count", [2, 12])
def test_monotone_likelihood_warns_and_other_coefficients_converge(column_count):
    """Only censored patients have `rare` = 1, so its coefficient tends to minus infinity."""
    patients = simulate_cohort(1, column_count)
    patients.loc[np.flatnonzero(~patients.event)[::50], "rare"] = 1
    with pytest.warns(UserWarning, match="infinity: rare$"):
        _, gradient = fit_and_compute_gradient(patients)
    assert gradient.abs().max() < 1e-4
