"""Logistic regression, compared with R, with statsmodels and with known truth."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import yaml
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import chariot
from chariot.disclosure.model import restrict_model
from chariot.disclosure.rare_levels import RareLevels
from chariot.errors import InputError
from chariot.models.equation_file import import_equation

LOGISTIC = {"family": "logistic"}
TRUE_COEFFICIENTS = {"age": 0.04, "marker": 0.8, "smoker": 0.5}
FORMULA = "age + marker + smoker"
EQUATION = {
    "title": "Readmission",
    "outcome": "a readmission",
    "predictors": [{"name": "age", "type": "number"}],
    "coefficients": {"age": 0.04},
}


def compute_true_risk(people, intercept=-3.7):
    return expit(intercept + people[list(TRUE_COEFFICIENTS)] @ pd.Series(TRUE_COEFFICIENTS))


def simulate_cohort(row_count, seed=0, intercept=-3.7):
    """Simulate a cohort, about 27% of whom have the outcome with the default `intercept`."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "age": rng.uniform(40, 80, row_count),
            "marker": rng.normal(size=row_count),
            "smoker": rng.binomial(1, 0.3, row_count),
        }
    )
    return people.assign(event=rng.binomial(1, compute_true_risk(people, intercept)))


def develop_logistic(patients, formula=FORMULA, model=LOGISTIC, **sections):
    """Develop a model on all `patients`, with two bootstrap samples unless `sections` differ."""
    defaults = {"split": {"design": "bootstrap"}, "bootstrap": {"samples": 2}}
    return chariot.develop(patients, formula, model=model, **defaults | sections)


def fit_glm(event, predictors, **options):
    """Fit a logistic regression with an intercept, using statsmodels."""
    return sm.GLM(event, sm.add_constant(predictors), sm.families.Binomial(), **options)


def get_measures(results):
    return results.measures.set_index("measure")


@pytest.fixture(scope="module")
def wilms(reference_directory):
    """R's answers for the Wilms tumour cohort, and the directory of its tables."""
    directory = reference_directory / "families"
    return json.loads((directory / "wilms.json").read_text()), directory


def check_wilms_model(model, wilms):
    """Assert that the coefficients, standard errors and validation risks equal R's."""
    expected, directory = wilms
    equation = model.equations["all"]  # the single equation, which covers all patients
    assert [equation.intercept, *equation.coefficients] == pytest.approx(
        expected["coefficients"], abs=1e-6
    )
    # `covariance` omits the intercept, so R's first standard error is skipped.
    standard_errors = np.sqrt(np.diag(equation.covariance))
    assert standard_errors == pytest.approx(expected["standard_errors"][1:], abs=1e-6)
    risks = chariot.predict(model, directory / "wilms_validation.csv").risk
    expected_risks = pd.read_csv(directory / "wilms_risks.csv").risk
    assert risks.to_numpy() == pytest.approx(expected_risks.to_numpy(), abs=1e-6)


def check_wilms_measures(measures, wilms):
    """Assert that the validation `measures`, indexed by name, equal R's for the Wilms tumour data.

    `wilms[0]` has R's results, in which the key "NAME_se" is the standard error of measure NAME.
    """
    for key, expected in wilms[0]["validation"].items():
        if key.endswith("_se"):
            assert measures.standard_error[key[:-3]] == pytest.approx(expected, rel=0.01)
        else:
            assert measures.estimate[key] == pytest.approx(expected, abs=1e-6)


def test_wilms_matches_r_from_python(wilms):
    """The Python API develops and validates a model of the Wilms tumour data as R does."""
    expected, directory = wilms
    patients = pd.read_csv(directory / "wilms_development.csv", dtype={"stage": "category"})
    results = develop_logistic(patients, expected["formula"])
    check_wilms_model(results.model, wilms)
    validation = chariot.validate(results.model, directory / "wilms_validation.csv")
    check_wilms_measures(get_measures(validation), wilms)
    assert validation.measures.years.isna().all()
    # R's coefficient at index 3 is the log odds ratio of unfavourable histology.
    odds_ratios = results.tables["odds_ratios"].query("contrast == 'unfavourable'")
    assert np.log(odds_ratios.estimate.iloc[0]) == pytest.approx(expected["coefficients"][3])


def test_evaluate_matches_r(wilms):
    _, directory = wilms
    event = pd.read_csv(directory / "wilms_validation.csv").event
    risk = pd.read_csv(directory / "wilms_risks.csv").risk
    # The first argument, `time`, is None because the outcome is binary.
    check_wilms_measures(get_measures(chariot.evaluate(None, event, risk)), wilms)


def test_wilms_matches_r_from_the_workflow(wilms, run_chariot, tmp_path):
    """The command line develops and validates a model of the Wilms tumour data as R does.

    The project directory `study` develops the model, and `external` validates it on other patients.
    """
    expected, directory = wilms
    study, external = tmp_path / "study", tmp_path / "external"
    model_path = study / "results/release/model.json"
    study_settings = {
        "predictors": [
            {"name": "age", "type": "number"},
            {"name": "unfavourable", "type": "flag"},
            {"name": "stage", "type": "category", "levels": ["I", "II", "III", "IV"]},
        ],
        "model": {"formula": expected["formula"]},
        "bootstrap": {"samples": 2},
    }
    external_settings = {
        "data": {"patients": str(directory / "wilms_validation.csv")},
        "external": {"model": str(model_path)},
    }
    for path, settings in {study: study_settings, external: external_settings}.items():
        path.with_suffix(".yaml").write_text(yaml.safe_dump(settings))
    study_options, external_options = (
        ["-d", path, "--configfile", path.with_suffix(".yaml")] for path in (study, external)
    )
    for command in (
        ["init", study, "--cohort", directory / "wilms_development.csv"],
        ["check", *study_options],
        ["run", "-c2", *study_options],
        ["init", external],
        ["run", "external", "-c2", *external_options],
    ):
        process = run_chariot(*command)
        assert process.returncode == 0, process.stderr[-4000:]
    check_wilms_model(chariot.load_model(model_path), wilms)
    # The tables in results/release are rounded, so read the exact ones in results/patient_level.
    # The validation measures are divided between two tables.
    paths = (external / "results/patient_level").rglob("*performance.parquet")
    tables = [
        pd.read_parquet(path)
        for path in paths
        if path.stem in ("performance", "further_performance")
    ]
    check_wilms_measures(pd.concat(tables).set_index("measure"), wilms)


def test_risk_intervals_match_statsmodels():
    patients = simulate_cohort(800)
    predictors = patients[list(TRUE_COEFFICIENTS)]
    expected = fit_glm(patients.event, predictors).fit().get_prediction().conf_int()
    risks = chariot.predict(develop_logistic(patients).model, predictors, interval=True)
    assert risks[["risk_lower", "risk_upper"]].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_weighted_calibration_matches_statsmodels():
    patients = simulate_cohort(800)
    risk = compute_true_risk(patients, intercept=-3)
    weights = np.where(patients.event, 1, 3)
    # The first argument, `time`, is None because the outcome is binary.
    measures = get_measures(chariot.evaluate(None, patients.event, risk, weights=weights))
    options = {"var_weights": weights}
    # The intercept model has only a constant, with the predicted log odds as an offset.
    fits = {
        "slope": fit_glm(patients.event, logit(risk), **options),
        "intercept": fit_glm(patients.event, np.ones(len(risk)), offset=logit(risk), **options),
    }
    for key, glm in fits.items():
        fit = glm.fit(cov_type="HC0")
        assert measures.estimate[key] == pytest.approx(fit.params.iloc[-1], abs=1e-6)
        assert measures.standard_error[key] == pytest.approx(fit.bse.iloc[-1], rel=1e-4)
    auc = roc_auc_score(patients.event, risk, sample_weight=weights)
    assert measures.estimate["auc"] == pytest.approx(auc)


def test_ici_and_net_benefit_match_their_definitions():
    patients = simulate_cohort(20_000)
    true_risk = compute_true_risk(patients)
    # These risks are too extreme. Their true integrated calibration index (ICI) is their mean
    # absolute difference from `true_risk`.
    risk = expit(1.5 * logit(true_risk))
    # The first argument, `time`, is None because the outcome is binary.
    evaluation = chariot.evaluate(None, patients.event, risk, thresholds=[0.2])
    ici = get_measures(evaluation).loc["ici"]
    assert abs(ici.estimate - (true_risk - risk).abs().mean()) < 3 * ici.standard_error
    # A true positive counts 1. A false positive costs the threshold's odds, 0.2 / 0.8 = 1/4.
    expected = np.mean((risk >= 0.2) * np.where(patients.event, 1, -1 / 4))
    assert evaluation.net_benefit.net_benefit[0] == pytest.approx(expected)


def test_imputation_recovers_coefficients_when_missingness_depends_on_the_outcome():
    patients = simulate_cohort(6000)
    missing_probability = np.where(patients.event & (patients.age > 60), 0.7, 0.2)
    is_missing = np.random.default_rng(1).random(len(patients)) < missing_probability
    patients.loc[is_missing, "marker"] = np.nan
    results = develop_logistic(patients, imputation={"chains": 5, "iterations": 3})
    coefficients = results.coefficients.set_index("term")
    errors = coefficients.estimate - pd.Series(TRUE_COEFFICIENTS)
    assert (errors.abs() < 2.5 * coefficients.standard_error).all()


@pytest.mark.parametrize("carrier_event", [0, 1])
def test_only_a_separated_flag_gets_a_weak_prior(carrier_event):
    """All 6 carriers have the same outcome, so the binary predictor `carrier` is separated.

    Only that term gets a weakly informative prior, which is recorded as a warning in `caveats`.
    Its coefficient is then finite, with the sign of the carriers' outcome.
    """
    patients = simulate_cohort(600).assign(carrier=lambda frame: 1 * (frame.index < 6))
    patients.loc[patients.carrier == 1, "event"] = carrier_event
    results = develop_logistic(patients, FORMULA + " + carrier")
    equation = results.model.equations["all"]
    assert [warning.term for warning in equation.caveats] == ["carrier"]
    assert 1 < equation.coefficients[-1] * (1 if carrier_event else -1) < 5
    assert get_measures(results).estimate["auc"] > 0.65


def test_complete_separation_gives_finite_risks_and_a_warning():
    patients = simulate_cohort(200).assign(event=lambda frame: 1 * (frame.marker > 0))
    equation = develop_logistic(patients).model.equations["all"]
    assert "marker" in [warning.term for warning in equation.caveats]
    assert np.abs(equation.coefficients).max() < 20


def test_small_cohort_matches_statsmodels_and_optimism_lowers_the_auc():
    """The reported AUC is corrected for optimism, so it is slightly below the apparent AUC."""
    patients = simulate_cohort(150)
    results = develop_logistic(patients, bootstrap={"samples": 30})
    expected = fit_glm(patients.event, patients[list(TRUE_COEFFICIENTS)]).fit()
    assert results.coefficients.estimate.tolist() == pytest.approx(expected.params[1:].tolist())
    apparent_auc = roc_auc_score(patients.event, expected.fittedvalues)
    assert 0 < apparent_auc - get_measures(results).estimate["auc"] < 0.06


def test_ridge_fit_matches_scikit_learn_and_improves_on_maximum_likelihood():
    noise_names = [f"noise_{index}" for index in range(20)]
    patients = simulate_cohort(150)
    patients[noise_names] = np.random.default_rng(1).normal(size=(150, 20))
    predictors = patients.drop(columns="event")
    model = develop_logistic(
        patients, " + ".join(predictors), LOGISTIC | {"penalty": "ridge"}
    ).model
    risk = model.predict_risk(patients, None)
    standardised = (predictors - predictors.mean()) / predictors.std(ddof=0)
    # scikit-learn's C is the inverse of the ridge penalty that the fitted model selected.
    peer = LogisticRegression(C=1 / model.equations["all"].penalty, tol=1e-10)
    expected = peer.fit(standardised, patients.event).predict_proba(standardised)[:, 1]
    assert risk == pytest.approx(expected, abs=1e-6)
    true_risk = compute_true_risk(patients)
    unpenalised_risk = fit_glm(patients.event, predictors).fit().fittedvalues
    assert np.mean((risk - true_risk) ** 2) < np.mean((unpenalised_risk - true_risk) ** 2)


def test_simplify_drops_the_interactions_of_a_level_with_few_non_events():
    """Only 20 smokers are free of the outcome, which is too few to estimate age × smoker."""
    patients = simulate_cohort(1500)
    is_smoker = patients.smoker == 1
    patients.loc[is_smoker, "event"] = 1 * (np.arange(is_smoker.sum()) >= 20)
    model = develop_logistic(patients, "age * smoker", LOGISTIC | {"simplify": True}).model
    assert model.equations["all"].terms.column_names == ["age", "smoker"]


@pytest.mark.parametrize("split", [{"design": "random"}, {"design": "clusters", "by": "site"}])
def test_designs_report_binary_measures_with_no_horizon(split):
    """Each validation design reports the AUC and the calibration slope and intercept.

    The model is correctly specified, so the intervals cover a slope of 1 and an intercept of 0.
    A binary outcome has no prediction horizon, so every `years` column is empty.
    """
    patients = simulate_cohort(3000).assign(site=np.resize(list("abcd"), 3000))
    patients.loc[::10, "marker"] = np.nan
    results = develop_logistic(
        patients,
        split=split,
        imputation={"chains": 2, "iterations": 2},
        validation={"subgroups": [{"by": "smoker"}]},
    )
    measures = get_measures(results)
    assert measures.lower["slope"] < 1 < measures.upper["slope"]
    assert measures.lower["intercept"] < 0 < measures.upper["intercept"]
    tables = results.tables
    design_table = "optimism" if split["design"] == "random" else "pooled_clusters"
    # "Deployed" performance is measured with missing predictors replaced by typical values.
    for name in ("subgroup_performance", "deployed_performance", design_table):
        assert {"auc", "slope", "intercept"} <= set(tables[name].measure)
    assert all(table.years.isna().all() for table in tables.values() if "years" in table)
    assert "auc" in repr(results)
    assert results.plot_calibration().axes


def test_recalibration_corrects_the_intercept(tmp_path):
    """The new cohort's true intercept is -2.7 instead of -3.7, so the calibration intercept is 1.

    Validation saves two recalibrated models. "level" updates only the intercept, and
    "level_and_slope" also rescales the coefficients. Both should predict the new true risks.
    """
    model = develop_logistic(simulate_cohort(3000)).model
    patients = simulate_cohort(6000, seed=1, intercept=-2.7)
    validation = chariot.validate(model, patients)
    assert get_measures(validation).estimate["intercept"] == pytest.approx(1, abs=0.15)
    validation.release(tmp_path)
    for method in ("level", "level_and_slope"):
        risk = chariot.load_model(tmp_path / f"models/{method}.json").predict_risk(patients, None)
        assert np.abs(risk - compute_true_risk(patients, intercept=-2.7)).mean() < 0.03


def build_stage_cohort(rare_event):
    """Return patients in three stages. In stage I, only 3 have the outcome `rare_event`."""
    counts = {"I": (3, 97), "II": (40, 60), "III": (150, 150)}
    rows = [
        (stage, event)
        for stage, (rare_count, other_count) in counts.items()
        for event in [rare_event] * rare_count + [1 - rare_event] * other_count
    ]
    return pd.DataFrame(rows, columns=["stage", "event"]).astype({"stage": "category"})


@pytest.mark.parametrize("rare_event", [0, 1])
def test_restricted_model_has_no_trace_of_a_level_with_a_rare_outcome(rare_event):
    """Stage I has only 3 patients whose outcome is `rare_event`, which is too few to disclose.

    After `restrict_model` applies disclosure control, the model therefore predicts NaN for stage I.
    For the other stages it predicts the observed proportions.
    """
    patients = build_stage_cohort(rare_event)
    results = develop_logistic(patients, "stage")
    model = restrict_model(results.model, results.study, RareLevels({}))
    risks = chariot.predict(model, pd.DataFrame({"stage": ["I", "II", "III"]}), interval=True)
    expected = patients.groupby("stage").event.mean().to_numpy()
    assert risks.risk.tolist() == pytest.approx([np.nan, *expected[1:]], nan_ok=True)
    # Stage II's variance is withheld too, so that subtraction cannot give stage I's counts.
    assert risks.risk_lower.isna().tolist() == [True, True, False]
    (fit,) = model.equations["all"].fits
    # The only variance left is that of stage III's log odds: 1 / events + 1 / non-events.
    assert fit.variance_at_means == pytest.approx(1 / 150 + 1 / 150, rel=0.01)
    # The coefficients' covariances and the design columns' means could reveal stage I's counts.
    assert not any(fit.covariance) and not any(fit.means)


def test_release_rounds_a_categorical_model_with_a_small_count(tmp_path):
    """Exact log odds would give the counts in stages II and III, and so stage I's by subtraction.

    Stage II has odds of 40/60 and stage III has 150/150, so their log odds ratio is −0.4055.
    """
    develop_logistic(build_stage_cohort(rare_event=1), "stage").release(tmp_path)
    equation = chariot.load_model(tmp_path / "model.json").equations["all"]
    assert equation.coefficients.tolist() == [-0.41]
    assert not equation.has_intervals
    assert "rounded to two decimal places" in (tmp_path / "report.html").read_text()
    # A binary outcome has no prediction horizon.
    assert pd.read_csv(tmp_path / "tables/performance.csv").years.isna().all()


@pytest.mark.parametrize(("formula", "is_rounded"), [("smoker * older", True), ("smoker", False)])
def test_coefficient_tables_are_rounded_only_for_a_small_count(formula, is_rounded, tmp_path):
    """Only 4 older smokers have no event, which matters only if the model includes both."""
    patients = simulate_cohort(900).assign(older=lambda frame: (frame.age > 60).astype(int))
    older_smokers = patients.index[(patients.older == 1) & (patients.smoker == 1)]
    patients.loc[older_smokers, "event"] = 1
    patients.loc[older_smokers[:4], "event"] = 0
    develop_logistic(patients, formula).release(tmp_path)
    estimates = pd.read_csv(tmp_path / "tables/coefficients.csv").estimate.dropna()
    odds_ratios = pd.read_csv(tmp_path / "tables/odds_ratios.csv").estimate.dropna()
    for log_odds_ratios in (estimates, np.log(odds_ratios)):
        assert len(log_odds_ratios)
        assert np.allclose(log_odds_ratios, log_odds_ratios.round(2), atol=5e-4) == is_rounded


def test_imported_logistic_equation_predicts_its_formula(tmp_path):
    path = tmp_path / "equation.yaml"
    path.write_text(yaml.safe_dump(EQUATION | {"intercept": -3}))
    model = import_equation(path)
    assert model.estimand.risk_type == "probability"
    risk = chariot.predict(model, pd.DataFrame({"age": [50]})).risk
    assert risk[0] == pytest.approx(expit(-3 + 0.04 * 50))
    path.write_text(yaml.safe_dump(EQUATION | {"intercept": -3, "baseline_survival": {5: 0.9}}))
    with pytest.raises(InputError, match="baseline_survival is for a survival equation"):
        import_equation(path)


def test_imported_survival_equation_can_declare_its_estimand(tmp_path):
    path = tmp_path / "equation.yaml"
    # 5-year survival is 0.9 where the linear predictor equals `centre`.
    baseline = {"centre": 2, "baseline_survival": {5: 0.9}, "estimand": "cumulative_incidence"}
    path.write_text(yaml.safe_dump(EQUATION | baseline))
    assert import_equation(path).estimand.risk_type == "cumulative_incidence"


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"model": LOGISTIC | {"follow_up_years": 5}}, "model.follow_up_years"),
        (
            {"model": LOGISTIC | {"effects": {"drug": {"ratio": 0.5, "scale": "odds"}}}},
            "model.effects",
        ),
        ({"validation": {"years": [1]}}, "validation.years"),
        ({"visits": pd.DataFrame({"patid": [1], "day": [9], "age": [50]})}, "data.visits"),
    ],
)
def test_settings_that_need_follow_up_times_are_rejected(sections, key):
    patients = simulate_cohort(200).assign(patid=range(200))
    with pytest.raises(InputError, match=f"{key}: a binary outcome has no follow-up time"):
        develop_logistic(patients, **sections)


def test_invalid_outcomes_are_rejected():
    patients = simulate_cohort(200)
    with pytest.raises(InputError, match="column event"):
        develop_logistic(patients.assign(event=np.resize([0, 1, 2], 200)))
    with pytest.raises(InputError, match="under 10 patients without the outcome"):
        develop_logistic(patients.assign(event=1 * (patients.index > 3)))
    with pytest.raises(InputError, match="event must be 0 or 1"):
        chariot.evaluate(None, [0, 1, 2], [0.1, 0.2, 0.3])
    # These model settings name no family, so the default, Cox regression, applies.
    with pytest.raises(InputError, match="a cox model needs follow-up times"):
        develop_logistic(patients, model={"outcome_type": "binary"})


def test_a_time_column_is_ignored_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        develop_logistic(simulate_cohort(200).assign(time=365))
    assert "column time is ignored" in caplog.text


def test_a_target_that_needs_follow_up_times_is_rejected():
    """The lifetime risk analysis cannot run on a binary outcome, which has no event times."""
    with pytest.raises(InputError, match="lifetime needs event times"):
        chariot.run_target("lifetime", simulate_cohort(200), FORMULA, model=LOGISTIC)


def test_intercept_and_slope_are_not_estimable_for_risks_of_exactly_zero_or_one():
    """Risks of 0 or 1 have infinite log odds, on which a calibration model cannot be fitted."""
    event, risk = np.random.default_rng(0).binomial(1, 0.4, size=(2, 400))
    # The first argument, `time`, is None because the outcome is binary.
    estimates = chariot.evaluate(None, event, 1.0 * risk).measures.set_index("measure").estimate
    assert estimates[["intercept", "slope"]].isna().all()
    assert estimates[["auc", "brier"]].notna().all()
