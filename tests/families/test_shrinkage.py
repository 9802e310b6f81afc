"""Ridge, LASSO and uniform shrinkage in every model family, against R and against known truth."""

import numpy as np
import pandas as pd
import pytest
from small_cohorts import add_outcome, read_released_table

import chariot
from chariot.errors import InputError
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.logistic import LogisticLikelihood
from chariot.stats.shrinkage import fit_lasso, tune_lasso_penalty, tune_uniform_penalty

METHODS = ["ridge", "lasso", "uniform"]
COLUMNS = [f"x{index}" for index in range(15)]
FORMULA = " + ".join(COLUMNS)
REFERENCE_FOLD_IDS = np.arange(300) % 10


def build_reference_likelihood(family):
    """Return the likelihood of the data given to R: 8 columns of unequal scale, two correlated."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 8)) * np.arange(1, 9)
    x[:, 1] += 2 * x[:, 0]
    time = rng.exponential(np.exp(-0.6 * x[:, 0] + 0.1 * x[:, 2]))
    design, event = DesignMatrix.from_matrix(x), time < 0.5
    if family == "logistic":
        return LogisticLikelihood(design, event)
    return PartialLikelihood(design, RiskSets(FollowUp.from_times(time.clip(max=0.5), event)))


@pytest.mark.parametrize(
    ("family", "expected_coefficients", "expected_penalty"),
    [
        ("cox", [0.513906, 0.015879, -0.048739, 0.019804, -0.020473, 0, 0, 0], 9.014919),
        ("logistic", [0.647830, 0.014173, -0.056877, 0.018117, -0.021994, 0, 0, 0], 5.209898),
    ],
)
def test_lasso_matches_glmnet(family, expected_coefficients, expected_penalty):
    """The references are `glmnet` at lambda = 8 / 300, and 300 × `cv.glmnet`'s `lambda.min`."""
    likelihood = build_reference_likelihood(family)
    fit = fit_lasso(likelihood, penalty=8)
    assert fit.beta == pytest.approx(expected_coefficients, abs=1e-5)
    assert np.count_nonzero(fit.beta) == 5
    assert tune_lasso_penalty(likelihood, REFERENCE_FOLD_IDS) == pytest.approx(expected_penalty)


def test_uniform_factor_matches_cross_validation_with_coxph():
    strength = tune_uniform_penalty(build_reference_likelihood("cox"), REFERENCE_FOLD_IDS)
    assert 1 - strength == pytest.approx(0.8074, abs=0.005)


def simulate_cohort(family, row_count, seed, log_ratio=0.6):
    """Simulate 15 predictors, of which only `x0` affects the outcome."""
    rng = np.random.default_rng(seed)
    predictors = pd.DataFrame(rng.normal(size=(row_count, len(COLUMNS))), columns=COLUMNS)
    patients = add_outcome(predictors, 0.05 * np.exp(log_ratio * predictors.x0), rng)
    if family == "logistic":
        return patients.drop(columns="time")
    if family == "cause_specific":
        death_days = np.ceil(365.25 * rng.exponential(12, row_count))
        has_died = death_days < patients.time
        return patients.assign(
            time=patients.time.mask(has_died, death_days), event=patients.event.mask(has_died, 2)
        )
    return patients


def develop_model(patients, penalty, formula=FORMULA, **sections):
    """Develop a logistic model if `patients` has no times, and otherwise a model of 5-year risk."""
    if "time" in patients:
        settings = {"model": {"penalty": penalty}, "validation": {"years": [5]}}
    else:
        settings = {"model": {"penalty": penalty, "family": "logistic"}}
    settings |= {"split": {"design": "bootstrap"}, "bootstrap": {"samples": 2}}
    return chariot.develop(patients, formula, **settings | sections)


@pytest.mark.parametrize("family", ["cox", "cause_specific", "logistic"])
@pytest.mark.parametrize("method", METHODS)
def test_a_penalised_model_is_calibrated_on_average_and_has_no_intervals(family, method, tmp_path):
    patients = simulate_cohort(family, 500, seed=0)
    results = develop_model(patients, method)
    horizon = {} if family == "logistic" else {"years": 5}
    measures = chariot.validate(results.model, patients, **horizon).measures.set_index("measure")
    assert measures.estimate["observed_over_expected"] == pytest.approx(1, abs=0.03)
    assert measures.estimate["slope"] > 1.05  # in its own data, as the coefficients are shrunk
    for table in (results.coefficients, results.competing_coefficients):
        assert table.estimate.notna().all()
        assert table[["standard_error", "lower", "upper"]].isna().all(axis=None)
    ratios = results.tables["odds_ratios" if family == "logistic" else "hazard_ratios"]
    assert ratios.estimate.notna().all() and ratios.lower.isna().all()
    results.model.save(tmp_path / "model.json")
    with pytest.raises(InputError, match=r"model\.penalty"):
        chariot.predict(tmp_path / "model.json", patients[COLUMNS], interval=True, **horizon)


@pytest.mark.parametrize("family", ["cox", "logistic"])
def test_uniform_shrinkage_multiplies_every_coefficient_by_one_factor(family):
    patients = simulate_cohort(family, 500, seed=0)
    shrunken, unshrunken = (
        develop_model(patients, penalty).model.equations["all"] for penalty in ("uniform", None)
    )
    assert 0 < shrunken.penalty < 1
    assert shrunken.coefficients == pytest.approx((1 - shrunken.penalty) * unshrunken.coefficients)


@pytest.mark.long
@pytest.mark.parametrize(("method", "name"), [("lasso", "LASSO"), ("uniform", "uniform factor")])
def test_an_imputed_model_with_a_spline_and_a_rare_level_is_released(method, name, tmp_path):
    """The level `rare` has no events. A random split refits with a fixed penalty."""
    patients = simulate_cohort("cause_specific", 900, seed=1)
    is_rare = patients.event.eq(0) & (patients.index < 60)
    patients["stage"] = np.where(is_rare, "rare", np.where(patients.x2 > 0, "high", "low"))
    patients["x1"] = patients.x1.mask(patients.index % 5 == 0)
    results = develop_model(
        patients,
        method,
        "rcs(x0, 3) + x1 + stage",
        split={"design": "random"},
        imputation={"chains": 2, "iterations": 2},
    )
    assert name in results.release(tmp_path / "release").read_text()
    coefficients = read_released_table(tmp_path / "release", "coefficients")
    assert coefficients.estimate.notna().any() and coefficients.lower.isna().all()
    people = patients[~is_rare].dropna()[["x0", "x1", "stage"]]
    released, exact = (
        chariot.predict(model, people, years=5).risk.to_numpy()
        for model in (tmp_path / "release/model.json", results.model)
    )
    assert released == pytest.approx(exact, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(("family", "method"), [("cox", "lasso"), ("logistic", "uniform")])
def test_a_model_shrunk_to_nothing_has_a_warning(family, method, tmp_path):
    """Each patient is duplicated with predictors of the opposite sign, so nothing predicts."""
    patients = simulate_cohort(family, 200, seed=0, log_ratio=0)
    duplicates = patients.assign(**{name: -0.9 * patients[name] for name in COLUMNS})
    results = develop_model(pd.concat([patients, duplicates], ignore_index=True), method)
    assert not results.coefficients.estimate.any()
    assert "shrank every coefficient to 0" in results.release(tmp_path / "release").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cox", "logistic"])
@pytest.mark.parametrize("method", ["lasso", "uniform"])
def test_shrinkage_moves_the_external_slope_towards_1(family, method):
    external_patients = simulate_cohort(family, 10_000, seed=0)
    horizon = {} if family == "logistic" else {"years": 5}

    def compute_median_slope(penalty):
        cohorts = (simulate_cohort(family, 350, seed) for seed in range(1, 12))
        models = (develop_model(patients, penalty).model for patients in cohorts)
        tables = (
            chariot.validate(model, external_patients, **horizon).measures for model in models
        )
        return np.median([table.set_index("measure").estimate["slope"] for table in tables])

    assert abs(np.log(compute_median_slope(method))) < abs(np.log(compute_median_slope(None)))
