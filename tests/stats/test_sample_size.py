"""Minimum sample sizes for model development and for external validation."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

import chariot
from chariot.errors import InputError


@pytest.mark.parametrize(
    ("parameter_count", "r2", "expected"), [(25, 0.051, 4286), (25, 0.065, 3335), (50, 0.051, 8572)]
)
def test_sample_size_from_r2_matches_pmsampsize(parameter_count, r2, expected):
    """The expected sizes are those of the package pmsampsize. `r2` is the Cox-Snell R²."""
    assert chariot.sample_size(parameter_count, rate=0.065, mean_follow_up=2.07, r2=r2) == expected


def test_optimism_criterion_dominates_at_low_shrinkage_target():
    """With a shrinkage target of 0.5, Riley's limit on optimism in R² sets the sample size.

    There are 25 parameters, 0.065 events per person-year and 2.07 years of mean follow-up.
    """
    assert chariot.sample_size(25, 0.065, 2.07, shrinkage=0.5, r2=0.051) == 866


@pytest.mark.parametrize("c", [0.6, 0.75, 0.9])
def test_c_statistic_is_converted_to_r2_by_rileys_method(c):
    # Riley et al. (2019): C to Royston's D, to Royston's R², to O'Quigley's R², to Cox-Snell R².
    # The event count is 1000 patients × 0.065 events per year × 2.07 years.
    patient_count = 1000
    event_count = 134.55
    error_variance = math.pi**2 / 6
    d = 5.5 * (c - 0.5) + 10.26 * (c - 0.5) ** 3
    royston_r2 = (math.pi / 8 * d**2) / (error_variance + math.pi / 8 * d**2)
    oquigley_r2 = -error_variance * royston_r2 / ((1 - error_variance) * royston_r2 - 1)
    r2 = 1 - math.exp(event_count * math.log(1 - oquigley_r2) / patient_count)
    assert chariot.sample_size(25, 0.065, 2.07, c=c) == chariot.sample_size(25, 0.065, 2.07, r2=r2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"r2": 0.05, "c": 0.7}, "not both"),
        ({"r2": 0.7}, "Nagelkerke"),
        ({"r2": 0}, "r2 must"),
        ({"c": 0.5}, "c must"),
        ({"c": float("nan")}, "c must"),
    ],
)
def test_invalid_r2_or_c_raises_input_error(arguments, message):
    """`r2` is the Cox-Snell R². At 0.7 it exceeds its maximum, so is probably Nagelkerke's R²."""
    with pytest.raises(InputError, match=message):
        chariot.sample_size(parameters=25, rate=0.065, mean_follow_up=2.07, **arguments)


def simulate_validation(patient_count, mean_log_hazard, log_hazard_sd, censored_proportion, rng):
    """Simulate one validation of a calibrated model at time 1. Return metrics with CI widths."""
    hazard = np.exp(rng.normal(mean_log_hazard, log_hazard_sd, patient_count))
    event_time = rng.exponential(1 / hazard)
    # This rate censors `censored_proportion` by time 1. The floor avoids division by zero.
    censoring_rate = max(-np.log1p(-censored_proportion), 1e-12)
    horizon, study_end = 1, 1.01
    censoring_time = np.minimum(rng.exponential(size=patient_count) / censoring_rate, study_end)
    time = np.minimum(event_time, censoring_time)
    has_event = event_time < censoring_time
    true_risk = -np.expm1(-hazard)
    result = chariot.evaluate(time, has_event, true_risk, horizon)
    return result.measures.set_index("measure").assign(width=lambda rows: rows.upper - rows.lower)


def solve_mean_log_hazard(risk, log_hazard_sd):
    """Return the mean of a normal log hazard for which the average risk at time 1 is `risk`."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def compute_risk_error(mean_log_hazard):
        """Return the average risk, by Gauss-Hermite quadrature, minus the required `risk`."""
        hazards = np.exp(mean_log_hazard + log_hazard_sd * nodes)
        return np.average(-np.expm1(-hazards), weights=weights) - risk

    search_interval = (-20, 5)
    return brentq(compute_risk_error, *search_interval)


@pytest.mark.parametrize(
    ("risk", "log_hazard_sd", "censored_proportion"), [(0.2, 0.8, 0.5), (0.5, 1.3, 0)]
)
def test_validation_sample_size_achieves_target_interval_widths(
    risk, log_hazard_sd, censored_proportion
):
    """Simulated validations of the recommended size have the requested 95% interval widths."""
    rng = np.random.default_rng(0)
    mean_log_hazard = solve_mean_log_hazard(risk, log_hazard_sd)
    # Estimate the model's true C statistic from one very large simulation.
    c = simulate_validation(
        60_000, mean_log_hazard, log_hazard_sd, censored_proportion, rng
    ).estimate["harrell_c"]
    sample_size = chariot.validation_sample_size(
        risk,
        c,
        censored_proportion,
        observed_over_expected_width=0.12,
        slope_width=0.15,
        c_width=0.03,
    )
    for measure, patient_count, width in [
        ("observed_over_expected", sample_size.for_observed_over_expected, 0.12),
        ("slope", sample_size.for_slope, 0.15),
        ("harrell_c", sample_size.for_c, 0.03),
    ]:
        replicates = pd.DataFrame(
            simulate_validation(
                patient_count, mean_log_hazard, log_hazard_sd, censored_proportion, rng
            ).loc[measure]
            for _ in range(6)
        )
        assert replicates.width.mean() == pytest.approx(width, rel=0.04), measure
        assert replicates.events.mean() / patient_count == pytest.approx(
            sample_size.events / sample_size.patients, rel=0.05
        )
        assert sample_size.patients >= patient_count


def test_unattainable_c_raises_input_error():
    """At this risk, no supported SD of the linear predictor is large enough to give this C."""
    with pytest.raises(InputError, match=r"\bc must be under"):
        chariot.validation_sample_size(risk=0.99, c=0.95)


def test_all_invalid_arguments_are_reported_together():
    """`risk` and `censored` must be proportions, `c` must exceed 0.5, and a width must exceed 0."""
    with pytest.raises(InputError, match="4 problems"):
        chariot.validation_sample_size(risk=20, c=0.5, censored=30, slope_width=0)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        pytest.param({"parameters": 24, "r2": 0.288}, 662, id="optimism"),
        pytest.param({"parameters": 1, "r2": 0.288}, 221, id="overall risk"),
    ],
)
def test_binary_sample_size_matches_pmsampsize(arguments, expected):
    """The expected sizes are from the examples in the package pmsampsize's manual."""
    assert chariot.sample_size(prevalence=0.174, **arguments) == expected


def test_binary_sample_size_from_the_auc_agrees_with_pmsampsize():
    """pmsampsize's manual gives 661. It finds R² by simulation, so the last digit is random."""
    assert chariot.sample_size(24, prevalence=0.174, c=0.89) == pytest.approx(661, abs=2)
