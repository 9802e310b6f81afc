"""The comparison of machine learning classifiers with logistic and Cox regression."""

from unittest.mock import patch

import numpy as np
import pytest

from chariot.study.base import merge_config
from chariot.study.loading import validate_config
from chariot.targets.learners import tables, training
from chariot.targets.learners.comparison import compare_learners
from chariot.targets.learners.features import prepare_features
from chariot.targets.learners.training import WeightedDataset, compute_prevalence_threshold

GROUP = "male_affected"
NONLINEAR_LEARNERS = ["Neural network", "Boosting", "Random forest", "Support vector machine"]
LINEAR_LEARNERS = ["Stepwise logistic", "LASSO logistic", "Cox model"]
GRIDS = {
    "neural_network": {"alpha": [0.3]},
    "boosting": {"num_leaves": [8], "n_estimators": [150]},
    "random_forest": {"min_samples_leaf": [10], "n_estimators": [40]},
    "stepwise_logistic": {"entry": [2]},
    "support_vector_machine": {"C": [1]},
}


@pytest.fixture(scope="module")
def group(create_pipeline):
    """Simulate a cohort whose true hazard has a BMI × pulse interaction, and load one stratum.

    `interaction` is the coefficient of that term. `GRIDS` has the classifiers' tuning grids.
    """
    preset = {"synthetic": {"people": 100_000, "interaction": 1}}
    features = ["age", "bmi", "pulse", "ldl", "bone_density", "added_salt", "diabetes"]
    settings = {"preset": preset, "features": features, "grids": GRIDS, "folds": 2}
    return create_pipeline("learners", learners=settings).load_group(GROUP)


def run_comparison(group, cohort=None):
    """Compare the classifiers on the patients in `group`, and return the result tables.

    A modified `cohort` can replace those patients. It keeps their training and test split.
    """
    cohort = group.read_cohort() if cohort is None else cohort
    return compare_learners(cohort, group.get_split().is_development, group.study, GROUP)


def select_aucs(results):
    """Return the AUC rows, indexed by learner."""
    return results[tables.CLASSIFICATION].query("measure == 'auc'").set_index("learner")


@pytest.fixture(scope="module")
def results(group):
    """The result tables from comparing the classifiers on the simulated patients, `group`."""
    return run_comparison(group)


def test_nonlinear_learners_detect_simulated_interaction(results):
    """The true hazard has a BMI × pulse interaction, which the linear models cannot represent."""
    aucs = select_aucs(results).estimate
    assert aucs[NONLINEAR_LEARNERS].min() > aucs[LINEAR_LEARNERS].max() + 0.03


def test_recalibration_and_threshold_match_prevalence(results):
    """Each classifier's total predicted risk matches the observed number of events.

    Its classification threshold is chosen so that as many are classed positive as have the event.
    """
    for _, deciles in results[tables.DECILES].groupby("learner"):
        predicted, observed = deciles.patients @ deciles[["predicted", "observed"]]
        assert predicted == pytest.approx(observed, rel=0.12)
    measures = results[tables.CLASSIFICATION].pivot(
        index="learner", columns="measure", values="estimate"
    )
    # Sensitivity equals PPV when the predicted and observed numbers of cases are equal.
    np.testing.assert_allclose(measures["sensitivity"], measures["ppv"], rtol=0.15)


def test_shuffled_outcome_gives_chance_auc(group):
    """With outcomes permuted between patients, all 7 models should have an AUC near 0.5."""
    cohort = group.read_cohort()
    shuffled = (
        cohort.patients[["time", "event"]].sample(frac=1, random_state=1).reset_index(drop=True)
    )
    results = run_comparison(group, cohort.with_patients(cohort.patients.assign(**shuffled)))
    assert len(select_aucs(results)) == 7
    np.testing.assert_allclose(select_aucs(results).estimate, 0.5, atol=0.05)


def test_censored_patients_are_not_counted_as_event_free(group, results):
    """Adding random censoring should leave the classifiers' mean predicted risk unchanged."""
    cohort = group.read_cohort()
    censoring_days = np.random.default_rng(1).integers(1, 4000, len(cohort))
    censored_patients = cohort.patients.assign(
        time=np.minimum(cohort.time, censoring_days),
        event=np.where(cohort.time <= censoring_days, cohort.status, 0),
    )
    censored_results = run_comparison(group, cohort.with_patients(censored_patients))
    original_mean, censored_mean = (
        np.average(deciles.predicted, weights=deciles.patients)
        for deciles in (results[tables.DECILES], censored_results[tables.DECILES])
    )
    # Counting censored patients as event-free would lower the mean risk by a third.
    assert censored_mean == pytest.approx(original_mean, rel=0.1)


def test_missing_values_follow_published_rules(group):
    """Columns, then rows, are dropped if over 20% of their values are missing.

    - Bone density is the only column dropped.
    - A row is dropped if it lacks both LDL and diabetes, which are 2 of the 6 remaining columns.
    - In the remaining rows, a missing binary value (diabetes) becomes 0.
    """
    cohort = group.read_cohort()
    training_mask = group.get_split().is_development
    features = prepare_features(cohort, training_mask, group.study, GROUP, seed=[1])
    assert features.dropped_predictors == ["Bone density"]
    assert features.table.notna().all(axis=None)
    # The rare level "always" is merged with its neighbour.
    assert "Added salt: usually or always" in features.table
    retained_patients = cohort.patients[features.row_mask]
    assert not features.table.Diabetes[retained_patients.diabetes.isna()].any()
    assert (
        features.row_mask == ~(cohort.patients.ldl.isna() & cohort.patients.diabetes.isna())
    ).all()


def test_stratum_with_few_events_is_reported_and_not_fitted(group):
    """All but the first 100 patients are censored, which leaves too few events to fit a model.

    Every result table is then empty except `STRATA`, which gives the reason.
    """
    cohort = group.read_cohort()
    sparse_patients = cohort.patients.assign(
        event=np.where(np.arange(len(cohort)) < 100, cohort.status, 0)
    )
    results = run_comparison(group, cohort.with_patients(sparse_patients))
    assert [table for table, rows in results.items() if len(rows)] == [tables.STRATA]
    assert results[tables.STRATA].note[0].startswith("Not fitted: too few events")


def test_missing_category_is_imputed_not_set_to_reference(group):
    """The categorical predictor `added_salt` is made missing completely at random.

    Each level should then be as frequent among the imputed values as among the observed ones.
    """
    cohort = group.read_cohort()
    training_mask = group.get_split().is_development
    is_missing = np.arange(len(cohort)) % 10 == 0
    cohort = cohort.with_patients(
        cohort.patients.assign(added_salt=cohort.patients.added_salt.mask(is_missing))
    )
    features = prepare_features(cohort, training_mask, group.study, GROUP, seed=[1])
    level_indicators = features.table.filter(like="Added salt")
    is_imputed = is_missing[features.row_mask]  # `row_mask` selects the patients who were kept
    np.testing.assert_allclose(
        level_indicators[is_imputed].mean(), level_indicators[~is_imputed].mean(), atol=0.03
    )


def test_cox_model_uses_same_training_size_as_other_learners(group):
    """`most_patients` limits the training sample, and must apply to the Cox comparator too."""
    # Disable each classifier in `GRIDS` by setting its tuning grid to None. LASSO logistic remains.
    grids = dict.fromkeys(GRIDS) | {"lasso_logistic": {"C": [1]}}
    study = validate_config(
        merge_config(
            group.study.model_dump(), {"learners": {"most_patients": 1500, "grids": grids}}
        )
    )
    cohort = group.read_cohort()
    training_mask = group.get_split().is_development
    with patch.object(training, "_fit_ridge_cox", wraps=training._fit_ridge_cox) as cox_spy:
        results = compare_learners(cohort, training_mask, study, GROUP)
    training_sizes = {len(call.args[0]) for call in cox_spy.call_args_list}
    assert training_sizes == {1500}
    assert results[tables.DIFFERENCES].learner.unique().tolist() == ["LASSO logistic"]


def test_matched_threshold_equates_predicted_and_observed_case_counts():
    """Two of 10 patients have the outcome, so the threshold should classify two as positive."""
    risk = np.arange(10) / 10
    is_case = np.arange(10) % 5 == 0
    patients = WeightedDataset(x=risk, is_case=is_case, weights=np.ones(10))
    threshold = compute_prevalence_threshold(risk, patients)
    assert np.sum(risk >= threshold) == 2


def test_note_reports_dropped_features_when_none_remain(group):
    """The only feature, bone density, is dropped for missingness. No patient is excluded for it."""
    overrides = {"learners": {"features": ["bone_density"]}}
    study = validate_config(merge_config(group.study.model_dump(), overrides))
    results = compare_learners(group.read_cohort(), group.get_split().is_development, study, GROUP)
    summary = results[tables.STRATA]  # one row per stratum of patients
    assert summary.note[0].startswith("Not fitted: no feature is left")
    assert summary.left_out[0] == 0  # the number of patients excluded
