"""The performance measures of Wolfson et al. (2017), for several models in the same patients."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from chariot.analyses.schemas import NO, YES
from chariot.analyses.subset_counts import (
    count_smallest_combination,
    find_smallest_positive,
    limit_proportions,
)
from chariot.metrics.calibration import GroupedCalibration
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.performance import MetricDifferenceEstimator, MetricsEstimator
from chariot.stats.arrays import BoolArray, IntArray
from chariot.study.step_configs import CohortConfig, MetricConfig
from chariot.tables import ResultTables, TableSchema, add_key_columns, concat_tables
from chariot.targets.scores import tables
from chariot.targets.scores.settings import ScoresConfig, SubpopulationConfig
from chariot.targets.scores.tables import ALL_ELIGIBLE
from chariot.validation.predictions import compute_metric_tables

COUNTERFACTUAL_OUTCOME_LABEL = "the study's, had treatment not changed"
CALIBRATION_MEASURES = (
    "mean_risk",
    "observed",
    "observed_over_expected",
    "calibration_statistic",
    "calibration_p",
    "brier",
)


@dataclass(frozen=True)
class ScoreEvaluationData:
    """Outcomes and predictions for the patients eligible for a score, in one imputation."""

    score_sample: EvaluationData  # the score's outcome, with the published risks first
    study_sample: EvaluationData  # the study's outcome and model
    age_decade: IntArray | None  # age // 10
    subpopulation_masks: dict[str, BoolArray]
    ineligible_count: int = 0  # validation patients who are omitted

    def subset(self, mask: BoolArray) -> ScoreEvaluationData:
        """Return the outcomes and predictions of the patients in `mask`.

        The result is not subdivided further, so it has no age decades or subpopulations.
        """
        return ScoreEvaluationData(
            self.score_sample.select_rows(mask),
            self.study_sample.select_rows(mask),
            age_decade=None,
            subpopulation_masks={},
        )


def evaluate_score(
    datasets: Sequence[ScoreEvaluationData],
    outcome: str,
    has_competing_events: bool,
    years: float,
    study: MetricConfig,
) -> ResultTables:
    """Compute a risk score's performance overall, by subpopulation and by decade of age.

    `datasets` has one entry per imputation.
    """
    # `level_filter` defines the subpopulation as JSON, for disclosure control. "{}" is everyone.
    partial_results = [
        add_key_columns(data, population=ALL_ELIGIBLE, level_filter="{}")
        for data in _evaluate_population(datasets, outcome, has_competing_events, years, study)
    ]
    filters = {
        subpopulation.label: serialize_filter(subpopulation, study)
        for subpopulation in ScoresConfig.from_study(study).subpopulations
    }
    for label in datasets[0].subpopulation_masks:
        subsets = [data.subset(data.subpopulation_masks[label]) for data in datasets]
        if all(len(data.score_sample.outcomes) for data in subsets):
            isolated_count = count_isolated_patients(datasets[0], label, study)
            for results in _evaluate_population(
                subsets, outcome, has_competing_events, years, study
            ):
                results.pop(tables.RISK_BANDS, None)
                for rows in results.values():
                    if len(rows):
                        rows["min_disclosable_count"] = np.fmin(
                            rows["min_disclosable_count"], isolated_count
                        )
                partial_results.append(
                    add_key_columns(results, population=label, level_filter=filters[label])
                )
    if datasets[0].age_decade is not None:
        # Tabulate calibration with decades of age as the groups (`levels`).
        min_decade = datasets[0].age_decade.min()
        for outcome_label, samples in _group_samples_by_outcome(datasets, outcome):
            by_decade = (
                replace(sample, levels=data.age_decade)
                for sample, data in zip(samples, datasets, strict=True)
            )
            (age_table,) = compute_metric_tables(
                by_decade, {tables.AGE_BANDS: GroupedCalibration()}, study, [years]
            ).values()
            if len(age_table):
                # A row covers the decades (age // 10) from `first` to `last`.
                age_table = age_table.assign(
                    from_age=10 * age_table["first"].clip(min_decade),
                    to_age=10 * age_table["last"] + 9,
                )
                partial_results.append(
                    add_key_columns({tables.AGE_BANDS: age_table}, outcome=outcome_label)
                )
    results = concat_tables(partial_results)
    # Disclosure control suppresses the proportions if they could reveal a few ineligible patients.
    excluded_count = find_smallest_positive(data.ineligible_count for data in datasets)
    results[tables.PERFORMANCE] = limit_proportions(
        results[tables.PERFORMANCE], excluded_count, datasets[0].score_sample.outcomes
    )
    return add_key_columns(results, years=float(years), excluded_count=excluded_count)


def count_isolated_patients(data: ScoreEvaluationData, label: str, study: CohortConfig) -> float:
    """Return the fewest patients or events that the subpopulation `label` could help to isolate.

    It is combined with the subpopulations listed before it. If the same variables define them all,
    the result is NaN, because the table's `LevelFilter` protects them.
    """
    masks = data.subpopulation_masks
    earlier_labels = list(masks)[: list(masks).index(label)]
    variables = {
        subpopulation.label: set(subpopulation.where)
        for subpopulation in ScoresConfig.from_study(study).subpopulations
    }
    if all(variables[other] == variables[label] for other in earlier_labels):
        return np.nan
    return count_smallest_combination(
        masks[label], [masks[other] for other in earlier_labels], data.score_sample.outcomes.event
    )


def serialize_filter(subpopulation: SubpopulationConfig, study: CohortConfig) -> str:
    """Return a subpopulation's definition as JSON that maps each variable to its allowed levels.

    Variables and levels are labelled as in the table of baseline characteristics. The step that
    suppresses small counts can then match the subpopulation to rows of that table.
    """
    levels = {}
    for name, values in subpopulation.where.items():
        if column := study.columns.get(name):
            levels[column.title_with_unit] = [
                (YES if value == 1 else NO) if column.type == "flag" else str(value)
                for value in values
            ]
        else:
            levels[name] = list(map(str, values))
    return json.dumps(levels)


def _group_samples_by_outcome(
    datasets: Sequence[ScoreEvaluationData], outcome: str
) -> list[tuple[str, list[EvaluationData]]]:
    """Return the outcome label and each imputation's validation data, for each of two outcomes.

    The first is the published score's own outcome. The second is the study's outcome had treatment
    not changed (counterfactual), which is what the study's model predicts.
    """
    return [
        (outcome, [data.score_sample for data in datasets]),
        (COUNTERFACTUAL_OUTCOME_LABEL, [data.study_sample for data in datasets]),
    ]


def _evaluate_population(
    datasets: Sequence[ScoreEvaluationData],
    outcome: str,
    has_competing_events: bool,
    years: float,
    study: MetricConfig,
) -> Iterator[ResultTables]:
    """Yield calibration and discrimination tables for one population.

    A published risk score (`score_sample`) is compared with the study's own model (`study_sample`).
    `datasets` has one entry per imputation, and `outcome` is the label of the score's outcome.

    Each model's calibration is assessed against the outcome that it predicts. Discrimination is
    assessed against the score's outcome for every model, so that the estimates are comparable.
    """
    # The configured risk bands and threshold refer to 10 years, so scale them to the horizon.
    cuts = np.multiply(ScoresConfig.from_study(study).bands, years / 10).round(10)
    bands = GroupedCalibration(cut_points=cuts.tolist())
    edges = np.array([0, *cuts, 1])
    estimators: dict[TableSchema, TableEstimator] = {
        tables.PERFORMANCE: MetricsEstimator(*CALIBRATION_MEASURES, groups=bands),
        tables.DIFFERENCES: MetricDifferenceEstimator("brier"),
        tables.RISK_BANDS: bands,
    }
    for outcome_label, samples in _group_samples_by_outcome(datasets, outcome):
        results = compute_metric_tables(samples, estimators, study, [years])
        if len(rows := results[tables.RISK_BANDS]):
            # Adjacent bands may have been merged, so a row covers the bands `first` to `last`.
            rows["above"] = edges[rows["first"]]
            rows["up_to"] = edges[rows["last"] + 1]
        yield add_key_columns(results, outcome=outcome_label)

    # "share_treated" is the proportion of patients whose risk reaches this treatment threshold.
    threshold = round(ScoresConfig.from_study(study).threshold * years / 10, 10)
    discrimination_measures = (
        ("wolbers_c", "auc")
        if has_competing_events
        else ("harrell_c", "auc", "harrell_c_all_follow_up")
    )
    combined_samples = (
        EvaluationData(
            data.score_sample.outcomes,
            {
                name: risks.with_threshold(threshold)
                for name, risks in {**data.score_sample.models, **data.study_sample.models}.items()
            },
        )
        for data in datasets
    )
    estimators = {
        tables.PERFORMANCE: MetricsEstimator(*discrimination_measures, "share_treated"),
        tables.DIFFERENCES: MetricDifferenceEstimator(*discrimination_measures),
    }
    yield add_key_columns(
        compute_metric_tables(combined_samples, estimators, study, [years]), outcome=outcome
    )
