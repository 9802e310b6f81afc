"""Metric tables: pooling over imputations, risk groups, thresholds and disclosure control."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import t as student

from chariot.disclosure.primary import suppress_and_round
from chariot.disclosure.secondary import protect_tables
from chariot.metrics.calibration import (
    CALIBRATION_CURVE_TABLE,
    CALIBRATION_GROUPS_TABLE,
    CalibrationCurveEstimator,
    GroupedCalibration,
    merge_groups,
)
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, tabulate_metrics
from chariot.metrics.net_benefit import DECISION_CURVE_TABLE, NetBenefitEstimator
from chariot.metrics.performance import (
    PERFORMANCE_TABLE,
    MetricDifferenceEstimator,
    MetricsEstimator,
)
from chariot.metrics.registry import METRIC_LABELS, METRICS
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.analysis import DisclosureConfig
from chariot.tables import TableSchema, save_result_tables


def compute_table(estimator, *samples):
    """Return the table of `estimator` at time 100, pooled over `samples` (one per imputation)."""
    horizons = {1: 100}  # time 100 is labelled as 1 year
    schema = CALIBRATION_GROUPS_TABLE  # only a key for the result, so any schema works
    return tabulate_metrics(samples, horizons, {schema: estimator}, EvaluationOptions())[schema]


def simulate_imputed_samples(imputation_count=3, row_count=600, seed=1):
    """Return one `EvaluationData` per imputation, with shared outcomes and noisy models a and b.

    Each model is the true linear predictor plus noise, which is redrawn in each imputation. Risks
    are for time 100, when the true baseline cumulative hazard is 1 and its logarithm is 0.
    """
    rng = np.random.default_rng(seed)
    linear_predictor = rng.normal(-1.2, 1, row_count)
    event_time = rng.exponential(100 * np.exp(-linear_predictor))
    censoring_time = rng.uniform(0, 300, row_count)
    outcomes = SurvivalOutcomes.from_events(
        np.minimum(event_time, censoring_time), event_time < censoring_time
    )
    return [
        EvaluationData(
            outcomes,
            {
                name: RiskPredictions(
                    linear_predictor + rng.normal(0, sd, row_count), log_baseline=lambda horizon: 0
                )
                for name, sd in {"a": 0.3, "b": 1}.items()
            },
        )
        for _ in range(imputation_count)
    ]


def pool_by_rubins_rules(estimates, standard_errors):
    """Return the pooled estimate and its 95% limits, for three imputations."""
    within_variance = np.mean(np.square(standard_errors))
    imputation_count = 3
    between_variance = (1 + 1 / imputation_count) * np.var(estimates, ddof=1)
    degrees_of_freedom = (imputation_count - 1) * (1 + within_variance / between_variance) ** 2
    margin = student.ppf(0.975, degrees_of_freedom) * np.sqrt(within_variance + between_variance)
    return np.mean(estimates) + np.array([0, -margin, margin])


@pytest.mark.parametrize(
    ("estimator", "transform", "inverse", "derivative"),
    [
        (MetricsEstimator("auc"), logit, expit, lambda c: 1 / (c * (1 - c))),
        (MetricsEstimator("observed_over_expected"), np.log, np.exp, np.reciprocal),
        (MetricsEstimator("slope"), np.array, np.array, np.ones_like),
        (MetricDifferenceEstimator("harrell_c"), np.array, np.array, np.ones_like),
    ],
    ids=["auc on logit scale", "O/E on log scale", "slope", "difference in C"],
)
def test_metrics_are_pooled_by_rubins_rules_on_transformed_scale(
    estimator, transform, inverse, derivative
):
    """Standard errors are converted to the transformed scale by the delta method.

    The samples have models "a" and "b". Model "b" is checked, because its difference in C is
    relative to "a". `np.array` serves as the identity transform.
    """
    samples = simulate_imputed_samples()
    per_imputation = pd.concat(compute_table(estimator, sample) for sample in samples).query(
        "model == 'b'"
    )
    expected = inverse(
        pool_by_rubins_rules(
            transform(per_imputation.estimate),
            per_imputation.standard_error * derivative(per_imputation.estimate),
        )
    )
    pooled = compute_table(estimator, *samples).query("model == 'b'")
    assert pooled[["estimate", "lower", "upper"]].iloc[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("estimator", "column"),
    [
        (GroupedCalibration(group_count=2), "observed"),
        (NetBenefitEstimator(thresholds=[0.2, 0.4]), "net_benefit"),
    ],
    ids=["risk groups", "net benefit"],
)
def test_pooled_table_has_mean_estimate_and_min_event_count(estimator, column):
    """Predicted risks differ between imputations, and so do the event counts in each range of risk.

    The pooled table has the smallest count, so that disclosure control sees the worst case.
    """
    samples = simulate_imputed_samples()
    per_imputation = [compute_table(estimator, sample) for sample in samples]
    pooled = compute_table(estimator, *samples)
    assert pooled[column].tolist() == pytest.approx(
        np.mean([frame[column] for frame in per_imputation], axis=0)
    )
    assert (
        pooled.events.tolist()
        == np.min([frame.events for frame in per_imputation], axis=0).tolist()
    )


def test_pooled_calibration_curve_has_common_grid_and_wider_band():
    """The pooled curve is evaluated at the same predicted risks as the first imputation's curve.

    Its confidence band is wider, because it includes the variance between imputations.
    """
    samples = simulate_imputed_samples()
    single_curve = compute_table(CalibrationCurveEstimator(), samples[0])
    pooled = compute_table(CalibrationCurveEstimator(), *samples)
    assert pooled.predicted.tolist() == single_curve.predicted.tolist()
    assert (pooled.upper - pooled.lower).mean() > (single_curve.upper - single_curve.lower).mean()


def test_pooled_metric_is_missing_if_any_imputation_is_not_estimable():
    """Pool two imputations: one of 600 patients, and one of 12 patients with too few events."""
    sample, *_ = simulate_imputed_samples()
    small_sample = sample.select_rows(np.arange(600) < 12)
    pooled = compute_table(MetricsEstimator("auc"), sample, small_sample)
    assert pooled.estimate.isna().all()
    assert set(pooled.note) == {"not estimable: too few events"}
    assert compute_table(GroupedCalibration(group_count=2), sample, small_sample).empty


def test_merged_group_is_size_weighted_mean_of_source_groups():
    """A risk group with under 10 events is merged with its neighbour, by averaging risks."""
    # Of 400 low-risk patients, 300 are censored on day 10 and 2 of the other 100 have the event.
    # Of 100 high-risk patients, 20 have the event.
    time = np.repeat([10, 50, 200, 50, 200], [300, 2, 98, 20, 80])
    event = time == 50
    sample = EvaluationData.from_single_model(
        SurvivalOutcomes.from_events(time, event),
        RiskPredictions.from_risk(np.repeat([0.02, 0.2], [400, 100])),
    )
    groups = compute_table(GroupedCalibration(cut_points=[0.1]), sample)
    assert groups.observed.tolist() == pytest.approx([0.02, 0.2])
    (row,) = merge_groups(groups, min_count=10).itertuples()
    # `first` and `last` are the indices of the original groups that were merged.
    assert (row.first, row.last, row.patients, row.events) == (0, 1, 500, 22)
    # The groups have 80% and 20% of the patients, so the mean risk is 0.8 × 0.02 + 0.2 × 0.2.
    # A single Kaplan-Meier estimate for both groups would instead be 22 / 200 = 0.11.
    assert row.observed == pytest.approx(0.056)
    # Each group has 100 patients at risk on day 50. `error` is the standard error of `observed`.
    greenwood_variances = np.array([0.02 * 0.98, 0.2 * 0.8]) / 100
    assert row.error**2 == pytest.approx(greenwood_variances @ [0.8**2, 0.2**2])


@given(seed=st.integers(0, 1000), min_cell_count=st.integers(1, 40))
def test_released_groups_and_threshold_steps_meet_min_event_count(seed, min_cell_count):
    """After disclosure control, counts that could be derived are at least `min_cell_count`.

    - Each risk group has that many events, and that many non-events.
    - Adjacent decision curve thresholds have that many events between them.
    - The clinical decision threshold, 0.3, is never dropped.
    """
    # Each sample has the predictions of two models, of which only model "a" is used.
    samples = simulate_imputed_samples(imputation_count=2, row_count=800, seed=seed)
    exact_tables = {
        CALIBRATION_GROUPS_TABLE: compute_table(GroupedCalibration(group_count=20), *samples).query(
            "model == 'a'"
        ),
        DECISION_CURVE_TABLE: compute_table(
            NetBenefitEstimator(decision_threshold=0.3), samples[0]
        ).query("model == 'a'"),
    }
    groups, curve = protect_tables(exact_tables, min_cell_count, linked_masks={}).values()
    assert min(groups.events.min(), (groups.patients - groups.events).min()) >= min_cell_count
    # `curve.events` counts the events by the horizon (time 100) in patients above each threshold.
    # It therefore falls from `event_count` towards 0.
    event_count = np.sum(samples[0].outcomes.event & (samples[0].outcomes.time <= 100))
    events_between_thresholds = -np.diff([event_count, *curve.events, 0])
    assert events_between_thresholds.min() >= min_cell_count
    assert 0.3 in set(curve.threshold)


def test_calibration_statistic_matches_manual_calculation():
    # Two groups of 400, with observed risks of 0.05 and 0.25 and predicted risks of 0.04 and 0.3.
    # Events occur at time 50. Everyone else is followed beyond the horizon of 100.
    event = np.concatenate([np.arange(400) < 20, np.arange(400) < 100])
    risks = RiskPredictions.from_risk(np.repeat([0.04, 0.3], 400), threshold=0.3)
    sample = EvaluationData.from_single_model(
        SurvivalOutcomes.from_events(np.where(event, 50, 400), event), risks
    )
    keys = (
        "calibration_statistic",
        "calibration_p",
        "calibration_error",
        "observed_over_expected",
        "share_treated",
    )
    # The statistic sums (observed − predicted)² / binomial variance over the groups. It is χ² with
    # 2 degrees of freedom, so p = exp(-statistic / 2).
    statistic = 0.01**2 / (0.05 * 0.95 / 400) + 0.05**2 / (0.25 * 0.75 / 400)
    # The mean absolute error is (0.01 + 0.05) / 2. There are 120 observed and 136 expected events,
    # and half of the patients reach the treatment threshold.
    assert compute_table(
        MetricsEstimator(*keys, groups=GroupedCalibration(cut_points=[0.1])), sample
    ).estimate.tolist() == pytest.approx([statistic, np.exp(-statistic / 2), 0.03, 120 / 136, 0.5])


@given(st.integers(0, 1000))
def test_classification_metrics_match_scikit_learn(seed):
    """With no censoring before the horizon, the metrics equal those for a binary outcome."""
    from sklearn import metrics

    rng = np.random.default_rng(seed)
    risk = rng.random(200).round(1)
    weights = rng.uniform(0.1, 3, 200)
    is_case = rng.random(200) < risk
    is_positive = risk >= 0.5
    options = {"sample_weight": weights}
    expected = {
        "auc": metrics.roc_auc_score(is_case, risk, **options),
        "sensitivity": metrics.recall_score(is_case, is_positive, **options),
        "specificity": metrics.recall_score(~is_case, ~is_positive, **options),
        "ppv": metrics.precision_score(is_case, is_positive, **options),
        "npv": metrics.precision_score(~is_case, ~is_positive, **options),
        "f1": metrics.f1_score(is_case, is_positive, **options),
        "brier": metrics.brier_score_loss(is_case, risk, **options),
    }
    # Cases have the event at time 50. The others are followed to 200, beyond the horizon of 100.
    outcomes = SurvivalOutcomes(np.where(is_case, 50, 200), is_case.view(np.int8), weights)
    actual = compute_table(
        MetricsEstimator(*expected),
        EvaluationData.from_single_model(outcomes, RiskPredictions.from_risk(risk, threshold=0.5)),
    )
    assert actual.estimate.tolist() == pytest.approx(list(expected.values()))


def test_proportion_with_small_numerator_is_suppressed():
    """Only 9 of 600 patients reach the treatment threshold.

    That is under 10, so disclosure control suppresses the proportion treated and the sensitivity.
    """
    sample, *_ = simulate_imputed_samples(imputation_count=1)
    risk = sample.risks.predict_risk(horizon=100)
    thresholded_sample = EvaluationData.from_single_model(
        sample.outcomes, RiskPredictions.from_risk(risk, threshold=np.sort(risk)[-9])
    )
    metrics = compute_table(MetricsEstimator("share_treated", "sensitivity"), thresholded_sample)
    assert metrics.estimate[0] == pytest.approx(9 / 600)
    assert suppress_and_round(metrics, PERFORMANCE_TABLE, DisclosureConfig()).estimate.isna().all()


def test_metric_labels_are_unique():
    assert len(set(METRIC_LABELS.values())) == len(METRICS)


def test_unknown_metric_key_raises_key_error():
    """ "harrel_c" is a misspelling of "harrell_c"."""
    with pytest.raises(KeyError):
        MetricsEstimator("harrel_c")


@pytest.mark.parametrize(
    ("schema", "estimator"),
    [
        pytest.param(PERFORMANCE_TABLE, MetricsEstimator("auc"), id="performance"),
        pytest.param(CALIBRATION_GROUPS_TABLE, GroupedCalibration(group_count=3), id="risk groups"),
        pytest.param(CALIBRATION_CURVE_TABLE, CalibrationCurveEstimator(), id="calibration curve"),
        pytest.param(DECISION_CURVE_TABLE, NetBenefitEstimator(), id="decision curve"),
    ],
)
def test_table_has_columns_of_its_schema(schema, estimator):
    (sample,) = simulate_imputed_samples(imputation_count=1)
    assert set(schema.select_columns(compute_table(estimator, sample))) == set(schema.columns)


def test_saving_table_with_missing_column_raises_lookup_error(tmp_path):
    """The schema of the table "ages" requires the columns age and patients."""
    schema = TableSchema("ages", labels=("age",), counts=("patients",))
    with pytest.raises(LookupError, match=r"ages.*column patients"):
        save_result_tables({schema: pd.DataFrame({"age": [1]})}, tmp_path)
