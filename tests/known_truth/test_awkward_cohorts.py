"""Every headline number of small, awkward cohorts, in memory and as released, against the truth.

Each error is scaled by the estimate's confidence interval, so a wrong estimate fails, and so does
an interval that is too narrow. Among hundreds of numbers a few are extreme by chance, so an error
must recur in independent cohorts. Run with `pytest -s` to print the standardised errors.
"""

from dataclasses import replace
from itertools import product
from zlib import crc32

import numpy as np
import pandas as pd
import pytest
from known_truth.cohorts import Population
from known_truth.headline_numbers import (
    CONCORDANCE_KEYS,
    SPLIT_OPTIONS,
    Case,
    build_example_patients,
    develop_model,
    load_validation_tables,
    read_performance,
    tabulate_headline_numbers,
)
from scipy.special import ndtri

import chariot
from chariot.study.base import merge_config

# The mean standardised error of n cohorts must be within MAX_BIAS + MAX_Z_SCORE / sqrt(n).
MAX_BIAS, MAX_Z_SCORE = 0.5, 2.5
RELEASE_TOLERANCE = 1e-3  # relative; released numbers have 4 significant digits
# Cumulative incidence depends on the two hazards' shapes, which a release coarsens.
INCIDENCE_TOLERANCE = 0.02
FEWER_REFITS = {
    "imputation": {"chains": 3, "iterations": 4},
    "split": {"folds": 5, "repeats": 1},
    "bootstrap": {"samples": 8},
}
RARE_LEVELS = {"has_rare_levels": True}
MISSING_VALUES = {"has_missing_values": True}
U_SHAPE = {"has_u_shape": True}
SITE_EFFECTS = {"has_site_effects": True}
UNRECORDED = {"has_unrecorded_predictor": True}
TREATMENT = {"has_treatment_changes": True}
EARLY_EVENTS = {"has_early_events": True}


def build_case(outcome, design, options, sections):
    """Return a case with 600 patients, or enough for 50 events in a hold-out validation set."""
    row_count = 1400 if design in ("random", "temporal") else 600
    return Case(Population(outcome, **options), design, row_count, sections=sections)


# Every family with every design, and every family with every option that applies to it.
QUICK_CASES = {
    f"{outcome}-{design}": build_case(outcome, design, options, FEWER_REFITS)
    for outcome, design, options in [
        ("cox", "random", MISSING_VALUES | TREATMENT),
        ("cox", "temporal", U_SHAPE | SITE_EFFECTS),
        ("cox", "cross_validation", RARE_LEVELS | EARLY_EVENTS),
        ("cox", "bootstrap", RARE_LEVELS | TREATMENT),
        ("cox", "clusters", SITE_EFFECTS | UNRECORDED),
        ("competing", "random", RARE_LEVELS | EARLY_EVENTS),
        ("competing", "temporal", MISSING_VALUES | U_SHAPE),
        ("competing", "cross_validation", TREATMENT | UNRECORDED),
        ("competing", "bootstrap", U_SHAPE),
        ("competing", "clusters", SITE_EFFECTS | RARE_LEVELS),
        ("logistic", "random", UNRECORDED),
        ("logistic", "temporal", RARE_LEVELS),
        ("logistic", "cross_validation", MISSING_VALUES | RARE_LEVELS),
        ("logistic", "bootstrap", MISSING_VALUES),
        ("logistic", "clusters", SITE_EFFECTS | U_SHAPE),
    ]
}
# These have the patients or repeats that are needed to detect one particular bias.
QUICK_CASES |= {
    "interaction": Case(
        Population("cox", has_interaction=True), "cross_validation", 350, 3, FEWER_REFITS
    ),
    "small-clusters": Case(Population("cox", **SITE_EFFECTS), "clusters", 480, 5),
    "truncated-follow-up": Case(
        Population("cox", **TREATMENT), "random", 12_000, 3, {"model": {"follow_up_years": 5}}
    ),
}
NOISE = {"has_signal": False, "noise_count": 30}
FIVE_IMPUTATIONS = {"imputation": {"chains": 5, "iterations": 5}}
LARGE_CASES = {
    "noise": Case(Population("cox", **NOISE), "bootstrap", 500, 6, FEWER_REFITS),
    "incomplete-noise": Case(
        Population("cox", **NOISE, **MISSING_VALUES), "temporal", 1100, 4, FIVE_IMPUTATIONS
    ),
    "incomplete-u-shape": Case(
        Population("cox", **U_SHAPE, **MISSING_VALUES), "random", 10_000, 3, FIVE_IMPUTATIONS
    ),
}
BINARY_OPTIONS = RARE_LEVELS | MISSING_VALUES | U_SHAPE | SITE_EFFECTS | UNRECORDED
# Every option at once, with the default imputation and cross-validation.
ALL_OPTION_CASES = {
    f"{outcome}-{design}-all-options": build_case(
        outcome,
        design,
        BINARY_OPTIONS | ({} if outcome == "logistic" else TREATMENT | EARLY_EVENTS),
        {"bootstrap": {"samples": 20 if design == "bootstrap" else 0}},
    )
    for outcome, design in product(CONCORDANCE_KEYS, SPLIT_OPTIONS)
}
SLOW_CASES = LARGE_CASES | ALL_OPTION_CASES
CASES = QUICK_CASES | SLOW_CASES
# A release runs every diagnostic, so of the quick cases only one for each design is released.
RELEASED_CASES = {
    *("competing-random", "logistic-temporal", "cox-cross_validation", "logistic-bootstrap"),
    *("competing-clusters", *ALL_OPTION_CASES),
}


def standardise_errors(numbers):
    """Return the errors of the estimates, scaled to ±1.96 where the truth equals a 95% limit."""
    errors = numbers.estimate - numbers.truth
    nearer_limits = numbers.lower.where(errors > 0, numbers.upper)
    return ndtri(0.975) * errors / (nearer_limits - numbers.estimate).abs()


def simulate_studies(case, seed):
    """Return the results of each cohort of `case`, and each number's mean standardised error."""
    studies, errors = [], []
    for index in range(case.cohort_count):
        rng = np.random.default_rng([crc32(seed.encode()), index])
        results = develop_model(case, rng)
        numbers = tabulate_headline_numbers(
            case, results.model, load_validation_tables(results), rng
        )
        studies.append(results)
        errors.append(standardise_errors(numbers))
    mean_errors = pd.DataFrame(errors).mean(skipna=False)
    print(f"\n{seed}: {mean_errors.round(1).to_dict()}")
    return studies, mean_errors


def confirm_errors(case, errors, seed):
    """Return those of `errors` that are too large or NaN, and are so again in new cohorts."""
    limit = MAX_BIAS + MAX_Z_SCORE / np.sqrt(case.cohort_count)
    is_acceptable = errors.abs() < limit
    if not is_acceptable.all():
        _, replicated_errors = simulate_studies(case, f"{seed}, replicated")
        is_acceptable |= replicated_errors.abs() < limit
    return errors[~is_acceptable].to_dict()


def assert_release_agrees(case, results, output_directory):
    """Assert that each released headline number equals the exact one, unless it is suppressed.

    Only net benefit, and the risks of patients with a rare level, may be suppressed.
    """
    results.release(output_directory)
    tables = {path.stem: pd.read_csv(path) for path in output_directory.glob("tables/*.csv")}
    released = read_performance(case, tables).estimate
    exact = read_performance(case, results.tables).estimate
    if np.isnan(released["net_benefit"]):
        released, exact = released.drop("net_benefit"), exact.drop("net_benefit")
    assert released.to_dict() == pytest.approx(exact.to_dict(), rel=RELEASE_TOLERANCE)

    patients = build_example_patients(case.population)
    has_rare_level = case.population.has_rare_levels & (patients.carrier == 1)
    has_rare_level |= patients.stage == "I"
    has_competing_events = case.population.outcome == "competing"
    tolerance = INCIDENCE_TOLERANCE if has_competing_events else RELEASE_TOLERANCE
    for years in case.horizons:
        exact_risk, released_risk = (
            chariot.predict(model, patients, years=years).risk
            for model in (results.model, output_directory / "model.json")
        )
        is_compared = released_risk.notna() | ~has_rare_level
        assert released_risk[is_compared].tolist() == pytest.approx(
            exact_risk[is_compared].tolist(), rel=tolerance
        )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_CASES)) for name in CASES]
)
def test_headline_numbers_agree_with_the_truth(name, tmp_path, monkeypatch):
    case = CASES[name]
    if name not in SLOW_CASES:  # drawing the figures would take most of the time
        monkeypatch.setattr("chariot.report.publishing._render_outputs", lambda *_: None)
    studies, errors = simulate_studies(case, seed=name)
    assert confirm_errors(case, errors, seed=name) == {}
    if name in RELEASED_CASES:
        assert_release_agrees(case, studies[0], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sections", "biased_number"),
    [
        ("incomplete-noise", {"imputation": {"timing": "before_split"}}, "concordance"),
        (
            "incomplete-u-shape",
            {"imputation": {"method": "matching"}},
            "risk of high marker at year 5",
        ),
        ("interaction", {"model": {"simplify": True}}, "risk of drug user, high marker at year 5"),
        (
            "competing-random",
            {"model": {"competing_events": "censor"}},
            "risk of old, stage III at year 5",
        ),
    ],
)
def test_comparison_detects_a_biased_method(name, sections, biased_number):
    """Each of these settings selects a method with a known bias, which the comparison must find."""
    case = replace(CASES[name], sections=merge_config(CASES[name].sections, sections))
    _, errors = simulate_studies(case, seed=name)
    assert biased_number in confirm_errors(case, errors, seed=name)
