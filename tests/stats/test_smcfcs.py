"""SMC-FCS imputation, against the full data of simulated cohorts and an exact posterior."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import expit
from scipy.stats import norm

import chariot
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.formula import parse_formula
from chariot.stats.imputation.smcfcs import SmcfcsImputer, has_nonlinear_term

ITERATIONS = 20  # the default of `imputation.iterations`
CENSORING_TIME = 1.0
FAMILIES = ["cox", "cause_specific", "logistic"]


def simulate_predictors(row_count, rng):
    """Return correlated standard normal `x` and `z`, a binary `flag` and a three-level `grade`."""
    x, z = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], row_count).T
    flag = 1.0 * (rng.random(row_count) < expit(z))
    grade = pd.Categorical(rng.choice(["a", "b", "c"], row_count))
    return pd.DataFrame({"x": x, "z": z, "flag": flag, "grade": grade})


def add_outcome(patients, log_rate, rng, family="cox"):
    """Add `time` and `event`, with the log hazard or log odds `log_rate`.

    In the cause-specific family, the competing event's log hazard is linear in `x`.
    """
    if family == "logistic":
        return patients.assign(time=1, event=1 * (rng.random(len(patients)) < expit(log_rate)))
    times = [np.full(len(patients), CENSORING_TIME), rng.exponential(np.exp(-log_rate))]
    if family == "cause_specific":
        times.append(rng.exponential(np.exp(1 - patients["x"])))
    return patients.assign(time=np.min(times, axis=0), event=np.argmin(times, axis=0))


def mask_values(patients, names, probability, rng):
    """Return `patients` with each value of the columns `names` missing with `probability`."""
    return patients.assign(
        **{name: patients[name].mask(rng.random(len(patients)) < probability) for name in names}
    )


def impute_once(patients, formula, **options):
    """Return `patients` completed by one seeded imputation."""
    imputer = SmcfcsImputer(patients, parse_formula(formula), **options)
    return imputer.run(ITERATIONS, np.random.default_rng(0)).fill_missing(patients)


def fit_coefficients(patients, formula, cause=1):
    """Return the coefficients of a Cox model of `cause`."""
    return chariot.fit_cox(patients.assign(event=patients["event"] == cause), formula).beta


@pytest.mark.parametrize("depends_on", ["nothing", "predictor", "outcome"])
@pytest.mark.parametrize("family", FAMILIES)
def test_u_shaped_effect_is_recovered(family, depends_on):
    """About 40% of `x` is missing. Predictive mean matching loses a third of its curvature."""
    rng = np.random.default_rng(1)
    full = simulate_predictors(12_000, rng)
    full = add_outcome(full, -1 + 0.35 * full.x**2 + 0.3 * full.z, rng, family)
    probability = {
        "nothing": 0.4,
        "predictor": expit(full.z - 0.5),
        "outcome": np.where(full.event == 1, 0.25, 0.5),
    }[depends_on]
    completed = impute_once(mask_values(full, ["x"], probability, rng), "rcs(x, 5) + z")
    formula = "x + I(x^2) + z"
    if family == "logistic":
        actual = smf.logit("event ~ x + I(x**2) + z", completed).fit(disp=False).params.iloc[1:]
    else:
        actual = fit_coefficients(completed, formula)
    assert_allclose(actual, [0, 0.35, 0.3], atol=0.07)
    if family == "cause_specific":
        assert_allclose(fit_coefficients(completed, formula, cause=2), [1, 0, 0], atol=0.07)


def test_few_iterations_suffice_when_most_values_are_missing():
    """Folds and resamples use few iterations, so the starting values must already be plausible."""
    rng = np.random.default_rng(10)
    full = simulate_predictors(30_000, rng)
    full = add_outcome(full, -1 + 0.3 * full.x + 0.35 * full.x**2 + 0.3 * full.z, rng)
    observed = mask_values(full, ["x"], 0.7, rng)
    formula = "x + I(x^2) + z"
    completed = SmcfcsImputer(observed, parse_formula(formula)).run(3, rng).fill_missing(observed)
    assert_allclose(fit_coefficients(completed, formula), [0.3, 0.35, 0.3], atol=0.05)


def test_imputed_values_follow_the_exact_posterior():
    """Among cases and non-cases, the mean and mean square of `x` match numerical integration."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=40_000)
    full = add_outcome(pd.DataFrame({"x": x}), -2 + 0.5 * x + 0.5 * x**2, rng, "logistic")
    observed = mask_values(full, ["x"], 0.4, rng)
    imputed = impute_once(observed, "x + I(x^2)")[observed.x.isna()]
    grid = np.linspace(-6, 6, 1001)
    risk = expit(-2 + 0.5 * grid + 0.5 * grid**2)
    for event, likelihood in enumerate([1 - risk, risk]):
        posterior = norm.pdf(grid) * likelihood
        values = imputed.x[imputed.event == event]
        for power in (1, 2):
            standard_error = (values**power).sem()
            expected = np.average(grid**power, weights=posterior)
            assert (values**power).mean() == pytest.approx(expected, abs=4 * standard_error)


@pytest.mark.parametrize("formula", ["x * flag + z * grade", "x + z + I(x * z) + flag + grade"])
def test_interactions_of_incomplete_variables_are_recovered(formula):
    """Every variable is 30% missing, and the log hazard has each interaction of `formula`."""
    rng = np.random.default_rng(3)
    full = simulate_predictors(20_000, rng)
    spec = parse_formula(formula).build_model_spec(full)
    expected = np.resize([0.5, -0.5], len(spec.columns))
    full = add_outcome(full, spec.build_matrix(full) @ expected, rng)
    completed = impute_once(mask_values(full, spec.variables, 0.3, rng), formula)
    assert_allclose(fit_coefficients(completed, formula), expected, atol=0.1)


def test_skewed_variable_keeps_its_values_and_effect():
    rng = np.random.default_rng(4)
    full = simulate_predictors(10_000, rng)
    full = add_outcome(full, -1 + 0.6 * full.x + 0.3 * full.z, rng).assign(x=np.exp(full.x))
    observed = mask_values(full, ["x"], expit(full.z - 0.5), rng)
    completed = impute_once(observed, "log(x) + z")
    assert completed.x.isin(observed.x.dropna()).all()
    assert_allclose(fit_coefficients(completed, "log(x) + z"), [0.6, 0.3], atol=0.06)


def test_expression_of_two_variables_stays_defined():
    """The logarithm requires `high` to exceed `low`, although their ranges overlap."""
    rng = np.random.default_rng(5)
    low = rng.normal(size=500)
    full = pd.DataFrame({"low": low, "high": low + rng.lognormal(size=500)})
    observed = mask_values(add_outcome(full, low, rng), ["low", "high"], 0.3, rng)
    completed = impute_once(observed, "low + log(high - low)")
    assert (completed.high > completed.low).all()


def test_offsets_enter_the_likelihood():
    """A patient with no event tells more about `x` if an offset has raised their hazard."""
    rng = np.random.default_rng(6)
    full = simulate_predictors(10_000, rng)
    offset = rng.choice([-2.0, 2.0], len(full))
    full = add_outcome(full, full.x + offset, rng)
    observed = mask_values(full, ["x"], 0.4, rng)
    follow_up = FollowUp.from_times(full.time.to_numpy(), full.event.to_numpy() == 1)
    completed = impute_once(observed, "x", follow_up=replace(follow_up, offset=offset))
    is_selected = observed.x.isna() & (full.event == 0) & (offset > 0)
    assert completed.x[is_selected].mean() == pytest.approx(full.x[is_selected].mean(), abs=0.2)


@pytest.mark.parametrize("known_count", [0, 1, 100])
@pytest.mark.parametrize("family", FAMILIES)
def test_outcomes_outside_the_mask_have_no_influence(family, known_count):
    rng = np.random.default_rng(7)
    full = simulate_predictors(400, rng)
    observed = mask_values(add_outcome(full, full.x, rng, family), full.columns, 0.3, rng)
    is_known = np.arange(len(full)) < known_count
    altered = observed.assign(
        time=np.where(is_known, observed.time, rng.exponential(size=len(full))),
        event=np.where(is_known, observed.event, rng.integers(3, size=len(full))),
    )
    expected, actual = (
        impute_once(patients, "rcs(x, 4) + z * flag + grade", outcome_mask=is_known)[full.columns]
        for patients in (observed, altered)
    )
    assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("event_count", [1, 10, 30])
@pytest.mark.parametrize("family", ["cox", "logistic"])
def test_separation_with_few_events_gives_plausible_values(family, event_count):
    """The events are the patients with the highest `z`, so its coefficient has no finite estimate.

    `constant` has one observed value, and `grade` has a level that nobody has.
    """
    rng = np.random.default_rng(8)
    full = simulate_predictors(300, rng).assign(constant=1.0)
    rank = full.z.rank(ascending=False)
    full = full.assign(
        time=rank if family == "cox" else 1,
        event=1 * (rank <= event_count),
        grade=full.grade.cat.add_categories("d"),
    )
    observed = mask_values(full, ["x", "flag", "grade", "constant"], 0.4, rng)
    completed = impute_once(observed, "rcs(x, 5) * flag + rcs(z, 4) + grade + constant")
    assert completed.notna().all(axis=None)
    assert completed.x.mean() == pytest.approx(full.x.mean(), abs=0.2)
    assert completed.x.std() == pytest.approx(full.x.std(), rel=0.2)


def test_imputation_does_not_depend_on_earlier_runs():
    rng = np.random.default_rng(9)
    full = simulate_predictors(200, rng)
    observed = mask_values(add_outcome(full, full.x, rng), full.columns, 0.3, rng)
    imputer = SmcfcsImputer(observed, parse_formula("rcs(x, 3) + I(x * z) + flag + grade"))
    first, second = (imputer.run(3, np.random.default_rng(0)) for _ in range(2))
    assert_frame_equal(
        first.fill_missing(observed), second.fill_missing(observed), check_exact=True
    )


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("rcs(x, 3)", True),
        ("log(x)", True),
        ("I(x / z^2)", True),
        ("x * rcs(z, 3)", False),
        ("x + z", False),
    ],
)
def test_nonlinear_terms_are_detected(formula, expected):
    assert has_nonlinear_term(parse_formula(formula), ["x"]) == expected
