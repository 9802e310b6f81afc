"""Validation of a `CoxFit`, scikit-survival and scikit-learn models, and custom objects."""

import numpy as np
import pandas as pd
import pytest
from adapters.simulation import (
    FEATURES,
    FIVE_YEARS,
    TrueRisk,
    get_measure,
    has_event_by_five_years,
    simulate_patients,
)
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sksurv import preprocessing
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.svm import FastSurvivalSVM
from sksurv.util import Surv
from small_cohorts import read_released_table

import chariot
from chariot.errors import InputError
from chariot.models.estimand import Estimand
from chariot.study.cohort import Predictor

TRAINING = simulate_patients(seed=1)
PATIENTS = simulate_patients(seed=2)
TRAINING_OUTCOMES = Surv.from_arrays(TRAINING.event == 1, TRAINING.time)
FAST_IMPUTATION = {"chains": 2, "iterations": 2}


def encode_indicators(patients):
    """Return age and indicator columns such as stage_II.

    The columns are reversed, so that matching them by position instead of by name would fail.
    """
    return pd.get_dummies(patients[FEATURES], columns=["stage", "sex"], drop_first=True).iloc[
        :, ::-1
    ]


def build_encoder(**options):
    """Return a transformer that one-hot encodes stage and sex, and standardises age."""
    return make_column_transformer(
        (OneHotEncoder(drop="first", **options), ["stage", "sex"]), (StandardScaler(), ["age"])
    )


def fit_classifier(**encoder_options):
    """Fit a logistic regression pipeline to whether the outcome occurs within 5 years."""
    pipeline = make_pipeline(build_encoder(**encoder_options), LogisticRegression())
    return pipeline.fit(TRAINING[FEATURES], has_event_by_five_years(TRAINING))


def assert_measures_match(results, expected_risk, years=5):
    """Compare with scikit-learn's metrics, which apply as no one is censored within 5 years."""
    event = has_event_by_five_years(PATIENTS)
    expected = {
        "mean_risk": np.mean(expected_risk),
        "auc": roc_auc_score(event, expected_risk),
        "brier": brier_score_loss(event, expected_risk),
    }
    actual = {name: get_measure(results, name, years).estimate for name in expected}
    assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("formula", ["rcs(age, 3) + stage + sex", "age + stage + strata(sex)"])
def test_cox_fit_is_validated_with_its_own_risks(formula):
    fit = chariot.fit_cox(TRAINING, formula)
    results = chariot.validate(fit, PATIENTS, years=5)
    assert_measures_match(results, fit.risk(PATIENTS, FIVE_YEARS))
    assert results.model.estimand.risk_type == "net_risk"


@pytest.mark.parametrize(
    ("model", "encode"),
    [
        pytest.param(CoxPHSurvivalAnalysis(), encode_indicators, id="indicator columns"),
        pytest.param(
            CoxPHSurvivalAnalysis(),
            lambda patients: preprocessing.OneHotEncoder().fit_transform(patients[FEATURES]),
            id="columns such as stage=II",
        ),
        pytest.param(
            make_pipeline(preprocessing.OneHotEncoder(), CoxPHSurvivalAnalysis()),
            lambda patients: patients[FEATURES],
            id="pipeline",
        ),
        pytest.param(
            make_pipeline(
                build_encoder(), RandomSurvivalForest(5, min_samples_leaf=30, random_state=1)
            ),
            lambda patients: patients[FEATURES],
            id="forest",
        ),
        pytest.param(
            GridSearchCV(
                CoxnetSurvivalAnalysis(fit_baseline_model=True), {"alphas": [[0.01], [0.1]]}, cv=2
            ),
            encode_indicators,
            id="grid search",
        ),
    ],
)
def test_scikit_survival_model_is_validated_with_its_own_risks(model, encode):
    model.fit(encode(TRAINING), TRAINING_OUTCOMES)
    curves = getattr(model, "best_estimator_", model).predict_survival_function(encode(PATIENTS))
    risk = np.array([1 - curve(FIVE_YEARS) for curve in curves])
    results = chariot.validate(model, PATIENTS, years=5)
    assert_measures_match(results, risk)
    expected_c, *_ = concordance_index_censored(
        PATIENTS.event == 1, PATIENTS.time, risk, tied_tol=0
    )
    actual_c = get_measure(results, "harrell_c_all_follow_up", years=None).estimate
    assert actual_c == pytest.approx(expected_c, abs=1e-9)


def test_classifier_predicts_risk_at_the_stated_horizon():
    classifier = fit_classifier()
    results = chariot.validate(classifier, PATIENTS, years=5)
    assert_measures_match(results, classifier.predict_proba(PATIENTS)[:, 1])


@pytest.mark.parametrize("years", [None, [2, 5]])
def test_classifier_needs_exactly_one_horizon(years):
    with pytest.raises(InputError, match="years: give the one horizon"):
        chariot.validate(fit_classifier(), PATIENTS, years=years)


def test_classifier_predicts_a_binary_outcome_if_there_is_no_time(tmp_path):
    classifier = fit_classifier()
    patients = PATIENTS[FEATURES].assign(event=1 * has_event_by_five_years(PATIENTS))
    results = chariot.validate(classifier, patients)
    assert_measures_match(results, classifier.predict_proba(PATIENTS)[:, 1], years=None)
    assert results.model.estimand.risk_type == "probability"
    assert results.release(tmp_path).exists()


def test_true_model_is_calibrated_and_needs_only_its_own_columns():
    """`TrueRisk` is the data-generating model. The empty column `comment` must be ignored."""
    patients = simulate_patients(seed=3, row_count=6000)
    results = chariot.validate(TrueRisk(), patients.assign(comment=None), years=[2, 5])
    assert [predictor.title for predictor in results.model.predictors] == FEATURES
    for years in (2, 5):
        for measure in ("slope", "observed_over_expected"):
            row = get_measure(results, measure, years)
            assert row.lower < 1 < row.upper


def test_object_with_the_whole_protocol_keeps_its_estimand_and_horizons():
    class AgeModel:
        predictors = (Predictor(name="age", type="number"),)
        estimand = Estimand("cumulative_incidence", "a relapse")

        def supports_horizon(self, horizon_days):
            return horizon_days == FIVE_YEARS

        def predict_risk(self, data, horizon_days):
            return data.age / 200

    results = chariot.validate(AgeModel(), PATIENTS)
    assert_measures_match(results, PATIENTS.age / 200)
    assert results.model.estimand == AgeModel.estimand
    with pytest.raises(InputError, match="years: the AgeModel supports none"):
        chariot.validate(AgeModel(), PATIENTS, years=2)


def test_missing_values_are_imputed_and_results_are_released(tmp_path):
    model = CoxPHSurvivalAnalysis().fit(encode_indicators(TRAINING), TRAINING_OUTCOMES)
    rng = np.random.default_rng(1)
    incomplete = PATIENTS.assign(
        **{name: PATIENTS[name].mask(rng.random(len(PATIENTS)) < 0.1) for name in FEATURES}
    )
    results = chariot.validate(model, incomplete, years=5, imputation=FAST_IMPUTATION)
    complete_auc = get_measure(chariot.validate(model, PATIENTS, years=5), "auc")
    assert get_measure(results, "auc").patients == len(PATIENTS)
    assert complete_auc.lower < get_measure(results, "auc").estimate < complete_auc.upper
    assert "CoxPHSurvivalAnalysis" in results.release(tmp_path).read_text()
    # This table has the performance when missing predictors are replaced by typical values.
    assert len(read_released_table(tmp_path, "deployed_performance"))


def test_csv_file_with_other_headers_gives_the_same_results(tmp_path):
    classifier = fit_classifier()
    path = tmp_path / "patients.csv"
    PATIENTS.rename(columns={"stage": "tnm", "time": "days"}).to_csv(path)
    data = {"columns": {"stage": "tnm", "time": "days"}}
    results = chariot.validate(classifier, path, years=5, data=data)
    assert_measures_match(results, classifier.predict_proba(PATIENTS)[:, 1])


def test_horizon_is_converted_to_the_time_unit_of_the_model():
    """The model is fitted in months (30.4375 days), so a 5-year horizon must become 60."""

    def convert_to_months(patients):
        """Round times up to whole months, so that some events are exactly at the horizon."""
        return patients.assign(time=np.ceil(patients.time / 30.4375))

    fit = chariot.fit_cox(convert_to_months(TRAINING), "age + stage")
    expected = fit.risk(PATIENTS, 60).mean()
    for results in (
        chariot.validate(fit, convert_to_months(PATIENTS), years=5, data={"time_unit": "months"}),
        chariot.validate(fit, PATIENTS, years=5, model_time_unit="months"),
    ):
        assert get_measure(results, "mean_risk").estimate == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model_days_per_unit", "data_days_per_unit", "data_unit"),
    [(365.25, 1, "days"), (1, 365.25, "years"), (30.4375, 365.25, "years"), (7, 1, "days")],
)
def test_different_time_units_are_rejected(model_days_per_unit, data_days_per_unit, data_unit):
    """The model and the data use different time units, and `model_time_unit` is not given.

    The mismatch is detected because their longest follow-up times differ several-fold.
    """
    fit = chariot.fit_cox(TRAINING.assign(time=TRAINING.time / model_days_per_unit), "age")
    patients = PATIENTS.assign(time=PATIENTS.time / data_days_per_unit)
    with pytest.raises(InputError, match="model_time_unit: required"):
        chariot.validate(fit, patients, years=5, data={"time_unit": data_unit})


def test_follow_up_that_ends_during_the_day_of_the_horizon_is_enough():
    """A 5-year horizon is rounded down to 1826 days, so 4.9995 years of follow-up covers it."""
    years = TRAINING.time / 365.25
    end = 4.9995  # years, or 1826.07 days
    training = TRAINING.assign(time=years.clip(upper=end), event=TRAINING.event * (years <= end))
    fit = chariot.fit_cox(training, "age")
    results = chariot.validate(fit, PATIENTS, years=5, model_time_unit="years")
    assert_measures_match(results, fit.risk(PATIENTS, end))


def test_horizon_beyond_training_follow_up_is_rejected():
    with pytest.raises(InputError, match=r"validation.years: the model covers .* not 12 years"):
        chariot.validate(chariot.fit_cox(TRAINING, "age"), PATIENTS, years=12)


def test_fit_on_the_age_scale_is_rejected():
    """Patients enter at their baseline age, so the model's time is not time since baseline."""
    fit = chariot.fit_cox(
        TRAINING.assign(time=TRAINING.age + TRAINING.time / 365.25), "stage", start="age"
    )
    with pytest.raises(InputError, match="delayed entry"):
        chariot.validate(fit, PATIENTS, years=5, model_time_unit="years")


@pytest.mark.parametrize(
    ("patients", "message"),
    [
        (PATIENTS.drop(columns="stage"), "needs the column stage_III, stage_II"),
        (PATIENTS.assign(stage=PATIENTS.stage.str.lower()), "levels of stage do not match"),
        (PATIENTS.assign(sex=PATIENTS.sex - 1), "levels of sex do not match"),
    ],
)
def test_columns_that_do_not_match_the_indicators_are_rejected(patients, message):
    """The model's indicators are stage_II, stage_III and sex_2. Each case leaves some unmatched."""
    model = CoxPHSurvivalAnalysis().fit(encode_indicators(TRAINING), TRAINING_OUTCOMES)
    with pytest.raises(InputError, match=message):
        chariot.validate(model, patients, years=5)


@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_levels_unseen_in_training_are_reported():
    patients = PATIENTS.assign(stage=PATIENTS.stage.cat.rename_categories({"III": "IV"}))
    with pytest.raises(InputError, match="ranges and levels of its training data"):
        chariot.validate(fit_classifier(), patients, years=5)
    results = chariot.validate(fit_classifier(handle_unknown="ignore"), patients, years=5)
    assert "stage has levels that were not in the model's training data" in repr(results)


class PercentageModel:
    def predict_risk(self, data, horizon_days):
        """Return ages, which look like percentages because they are between 1 and 100."""
        return data.age


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CoxPHSurvivalAnalysis().fit(TRAINING[["age"]].values, TRAINING_OUTCOMES), "feature names"),
        (LogisticRegression().fit(TRAINING[["age"]], TRAINING.sex), "must be 0 and 1"),
        (LogisticRegression().fit(TRAINING[["time"]], TRAINING.event), "uses time as a feature"),
        (CoxPHSurvivalAnalysis(), "fit it first"),
        (LogisticRegression(), "predicts no risks"),
        (FastSurvivalSVM(), "predicts no risks"),
        (PercentageModel(), "not percentages"),
    ],
)
def test_unusable_models_are_rejected(model, message):
    with pytest.raises(InputError, match=message):
        chariot.validate(model, PATIENTS, years=5)


def test_missing_column_is_not_mistaken_for_a_level_of_another_column():
    """The name smoking_years looks like an indicator for the level "years" of smoking."""
    rng = np.random.default_rng(0)
    patients = pd.DataFrame(
        {"smoking": rng.choice(["never", "ex"], 200), "event": rng.binomial(1, 0.4, 200)}
    )
    features = pd.DataFrame(
        {"smoking_ex": patients.smoking == "ex", "smoking_years": rng.uniform(0, 40, 200)}
    )
    classifier = LogisticRegression().fit(features, patients.event)
    with pytest.raises(chariot.InputError, match="needs the column smoking_years"):
        chariot.validate(classifier, patients)
