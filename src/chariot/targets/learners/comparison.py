"""Training and evaluation of classifiers (learners) and a Cox model, for one outcome."""

from collections.abc import Iterator, Mapping
from zlib import crc32

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from chariot.analyses.group import GroupData
from chariot.analyses.subset_counts import (
    count_by_split_part,
    find_smallest_positive,
    limit_proportions,
)
from chariot.cohort.patients import Cohort, list_outcome_columns
from chariot.metrics.calibration import GroupedCalibration
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, TableEstimator
from chariot.metrics.performance import MetricDifferenceEstimator, MetricsEstimator
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.disclosure_rules import (
    count_dominant_values,
    count_non_modal_values,
    round_significant,
)
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import to_horizon_days
from chariot.study.cohort import OutcomeConfig
from chariot.study.step_configs import MetricConfig
from chariot.tables import (
    POSITIVE_COUNT_COLUMNS,
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_tables,
    create_empty_tables,
)
from chariot.targets.learners import tables
from chariot.targets.learners.estimators import LEARNERS
from chariot.targets.learners.features import FeatureSet, prepare_features
from chariot.targets.learners.settings import LearnersConfig
from chariot.targets.learners.training import (
    CoxComparator,
    LearnerEstimator,
    build_training_cohort,
    name_features,
)
from chariot.validation.predictions import compute_metric_tables

COX_LABEL = "Cox model"
UNLABELLED, CASE, CONTROL = range(3)  # a patient's status at the horizon
RIDGE_PENALTY = 0.01  # per patient, on standardised features


def compare_learners_on_outcome(
    group: GroupData[MetricConfig], outcome: OutcomeConfig
) -> ResultTables:
    """Compare the classifiers and a Cox model on one outcome, in one patient group (say, women)."""
    cohort = group.read_cohort(list_outcome_columns(outcome.name)).with_outcome(outcome.name)
    results = compare_learners(cohort, group.get_split().is_development, group.study, group.name)
    return add_key_columns(results, outcome=outcome.title)


def compare_learners(
    cohort: Cohort, training_mask: BoolArray, study: MetricConfig, group: str
) -> ResultTables:
    """Train and evaluate every machine-learning method, or record why the data are insufficient.

    A case has the event by the horizon, and a control is followed to the horizon without it. A
    patient with an earlier competing event is a control too, unless `model.competing_events` is
    "censor". `group` names the patients, such as women.

    The returned table `STRATA` has this group's patient counts, and notes on anything not fitted.
    """
    config = LearnersConfig.from_study(study)
    days = to_horizon_days(config.years)
    seed = [config.seed, crc32(group.encode())]
    features = prepare_features(cohort, training_mask, study, group, seed)
    all_patients = cohort.patients
    excluded_counts = count_by_split_part(~features.row_mask, training_mask)
    cohort = cohort.subset(features.row_mask)
    training_mask = training_mask[features.row_mask]
    if study.model.competing_events == "censor":
        cohort = cohort.with_patients(cohort.patients.assign(event=cohort.event.view(np.int8)))
    is_case = cohort.event & (cohort.time <= days)
    is_followed = ~is_case & (cohort.time >= days)
    is_control = is_followed | cohort.is_competing
    notes = (
        [f"Too much is missing from: {', '.join(features.dropped_predictors)}."]
        if features.dropped_predictors
        else []
    )
    results = create_empty_tables(*tables.FIT_TABLES)
    min_event_count = EvaluationOptions.min_event_count
    # Training uses a random sample of at most `most_patients` patients.
    sampling_fraction = min(config.most_patients / max(int(training_mask.sum()), 1), 1)
    if (
        sampling_fraction * is_case[training_mask].sum() < config.fewest_events
        or is_case[~training_mask].sum() < min_event_count
    ):
        notes.insert(0, "Not fitted: too few events.")
    elif min(count_by_split_part(is_followed, training_mask)) < min_event_count:
        notes.insert(0, "Not fitted: follow-up does not reach the horizon.")
    elif features.table.shape[1] == 0:
        notes.insert(0, "Not fitted: no feature is left.")
    else:
        results = concat_tables(
            _train_and_evaluate(
                cohort, features.table, training_mask, study, group, np.random.default_rng(seed)
            )
        )
        # Disclosure control suppresses the proportions if they could reveal a few exclusions.
        excluded_count = find_smallest_positive(excluded_counts)
        results[tables.CLASSIFICATION] = limit_proportions(
            results[tables.CLASSIFICATION], excluded_count, cohort.competing_outcomes
        )
        results[tables.DECILES]["excluded_count"] = excluded_count
        results[tables.PROFILES] = _compute_feature_profiles(
            features, all_patients, is_case, is_control
        ).assign(years=float(config.years))
    counts = {
        "patients": len(cohort),
        "left_out": sum(excluded_counts),
        "events": is_case.sum(),
        "censored": np.sum(~is_case & ~is_control),
    }
    return results | {tables.STRATA: pd.DataFrame([counts | {"note": " ".join(notes)}])}


def _train_and_evaluate(
    cohort: Cohort,
    features: pd.DataFrame,
    training_mask: BoolArray,
    study: MetricConfig,
    group: str,
    rng: np.random.Generator,
) -> Iterator[ResultTables]:
    """Fit the Cox model and each learner to the training rows, and yield test-set results."""
    config = LearnersConfig.from_study(study)
    days = to_horizon_days(config.years)
    x = ((features - features[training_mask].mean()) / features[training_mask].std()).to_numpy()
    # All models are trained on the same random sample of at most `most_patients` patients.
    is_sampled = np.zeros(len(cohort), dtype=bool)
    is_sampled[rng.permutation(np.flatnonzero(training_mask))[: config.most_patients]] = True
    training = build_training_cohort(cohort.subset(is_sampled), x[is_sampled], days)
    test_cohort = cohort.subset(~training_mask)
    seed = int(rng.integers(2**31))
    # A learner is disabled by setting its hyperparameter grid to None.
    learners: dict[str, CoxComparator | LearnerEstimator] = {COX_LABEL: CoxComparator()} | {
        LEARNERS[name][0]: LearnerEstimator(name, seed)
        for name, grid in config.grids.items()
        if grid is not None
    }
    is_case = cohort.event & (cohort.time <= days)
    # For each feature, count the training patients with an event whose value is not the mode.
    # Disclosure control suppresses the feature's importance if this count is small.
    cell_events = features[is_sampled & cohort.event].apply(count_non_modal_values).to_numpy()
    models = {}
    for title, learner in track_progress(list(learners.items()), "learners"):
        result = learner.fit(training, study, group)
        risk = result.equation.predict_risk(name_features(x[~training_mask]), days)
        models[title] = RiskPredictions.from_risk(risk, result.threshold)
        importance = {
            "feature": features.columns,
            "importance": _compute_importance(x[~training_mask], risk),
            "events": is_case[~training_mask].sum(),
            "cell_events": cell_events,
        }
        tuning = {
            "chosen": ", ".join(f"{key} {value}" for key, value in result.parameters.items()),
            "threshold": round_significant(result.threshold, 2),
            "events": is_case[is_sampled].sum(),
        }
        yield add_key_columns(
            {tables.IMPORTANCE: pd.DataFrame(importance), tables.TUNING: pd.DataFrame([tuning])},
            learner=title,
        )
    deciles = GroupedCalibration(group_count=10)
    estimators: dict[TableSchema, TableEstimator] = {
        tables.CLASSIFICATION: MetricsEstimator(
            "auc", *tables.THRESHOLD_MEASURES, "calibration_error", groups=deciles
        ),
        tables.DIFFERENCES: MetricDifferenceEstimator("auc", "brier"),
        tables.DECILES: deciles,
    }
    results = compute_metric_tables(
        [EvaluationData(test_cohort.competing_outcomes, models)], estimators, study
    )
    results[tables.DECILES] = results[tables.DECILES].join(
        _count_positives(models, test_cohort, days), on="model"
    )
    yield {table: rows.rename(columns={"model": "learner"}) for table, rows in results.items()}


def _count_positives(
    models: Mapping[str, RiskPredictions], cohort: Cohort, horizon_days: int
) -> pd.DataFrame:
    """Count the patients and the cases that each model classifies as positive.

    Disclosure control needs these counts only if the sensitivity and predictive values reveal them.
    They are therefore NaN if any patient is censored before the horizon.
    """
    is_case = cohort.event & (cohort.time <= horizon_days)
    counts = pd.DataFrame(np.nan, index=list(models), columns=list(POSITIVE_COUNT_COLUMNS))
    if not np.any((cohort.status == 0) & (cohort.time < horizon_days)):
        for title, risks in models.items():
            is_positive = risks.predict_risk(horizon_days) >= risks.threshold
            counts.loc[title] = is_positive.sum(), is_case[is_positive].sum()
    return counts


def _compute_importance(x: FloatArray, risk: FloatArray) -> FloatArray:
    """Return the coefficients of a ridge regression of `risk` on `x`, in SDs of `risk`."""
    return Ridge(alpha=RIDGE_PENALTY * len(risk)).fit(x, risk).coef_ / (risk.std() or 1)


def _compute_feature_profiles(
    features: FeatureSet, patients: pd.DataFrame, is_case: BoolArray, is_control: BoolArray
) -> pd.DataFrame:
    """Tabulate each feature's mean in cases and in controls (event-free at the horizon).

    `patients` includes those excluded from `features`, whereas the two masks do not. The column
    `patients_who` is "Cases", or "Others" for controls. Disclosure control suppresses a mean if any
    of these columns is small:

    - `smallest_count`: the number of patients whose value is not the mode.
    - `dominant_count`: the number of extreme values that account for most of the variation.
    - `level_count`: if the feature indicates a level of a categorical predictor, the smallest count
      in that predictor's table of levels by case status.
    - `unlabelled_count`: the number of patients who are neither cases nor controls, because they
      were excluded or were censored before the horizon.
    """
    status = np.full(len(patients), UNLABELLED)
    status[features.row_mask] = np.select([is_case, is_control], [CASE, CONTROL], UNLABELLED)
    level_counts = {
        feature: _count_smallest_cell(patients[name], status)
        for feature, name in features.predictor_by_indicator.items()
    }
    frames = []
    for label, group_features in {
        "Cases": features.table[is_case],
        "Others": features.table[is_control],
    }.items():
        table = pd.DataFrame(
            {
                "mean": group_features.mean(),
                "smallest_count": group_features.apply(count_non_modal_values),
            }
        )
        table["dominant_count"] = group_features.apply(
            lambda values: count_dominant_values(values.to_numpy())
        )
        table["level_count"] = pd.Series(level_counts, dtype=float)
        frames.append(table.rename_axis("feature").reset_index().assign(patients_who=label))
    return pd.concat(frames).assign(unlabelled_count=np.sum(status == UNLABELLED) or np.nan)


def _count_smallest_cell(values: pd.Series, status: IntArray) -> int:
    """Return the smallest cell count of the categorical `values` by each patient's `status`.

    A level's unlabelled patients could be counted by subtraction from its size. They form a cell
    if there are any, and so do the missing values.
    """
    indicators = pd.get_dummies(values)
    derivable_counts = [*indicators[status == UNLABELLED].sum(), values.isna().sum()]
    return min(
        *indicators[status == CASE].sum(),
        *indicators[status == CONTROL].sum(),
        *filter(None, derivable_counts),
    )
