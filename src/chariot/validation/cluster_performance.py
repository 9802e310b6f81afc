"""Performance in each cluster, and its meta-analysis over the clusters."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.metrics.cluster_pooling import Cluster, ObservedCounts, is_eligible, pool_clusters
from chariot.metrics.evaluator import EvaluationData, HorizonPredictions, iter_horizon_predictions
from chariot.metrics.performance import MetricsEstimator
from chariot.metrics.registry import METRICS, select_metric_keys
from chariot.study.step_configs import MetricConfig
from chariot.tables import INTERVAL_COLUMNS, ResultTables, add_key_columns, concat_tables
from chariot.validation.predictions import build_evaluation_options, compute_metric_tables

RATIO_KEY = "observed_over_expected"


def tabulate_cluster_performance(
    samples_by_cluster: Mapping[str, Sequence[EvaluationData]], study: MetricConfig
) -> ResultTables:
    """Tabulate performance in each cluster, and pooled over the clusters.

    `samples_by_cluster` maps each cluster's label to its outcomes and out-of-sample predictions, in
    one or more imputations.
    """
    has_competing_events = any(
        samples[0].outcomes.has_competing_events for samples in samples_by_cluster.values()
    )
    keys = [*schemas.CLUSTER_MEASURES, *(["wolbers_c"] if has_competing_events else [])]
    estimators = {schemas.CLUSTERS: MetricsEstimator(*keys)}
    table = concat_tables(
        add_key_columns(compute_metric_tables(samples, estimators, study), cluster=label)
        for label, samples in samples_by_cluster.items()
    )[schemas.CLUSTERS]
    pooled_rows = []
    for years, horizon in study.horizons.items():
        clusters = {
            label: [_select_horizon(sample, horizon, study) for sample in samples]
            for label, samples in samples_by_cluster.items()
        }
        is_horizon = table["years"].eq(years) | table["years"].isna()  # NaN if binary
        _fill_sparse_ratios(table, is_horizon, clusters)
        for key in select_metric_keys(keys, study.model.is_binary):
            if row := _build_pooled_row(key, list(clusters.values())):
                pooled_rows.append({"years": years, **row})
    return {schemas.CLUSTERS: table, schemas.POOLED_CLUSTERS: pd.DataFrame(pooled_rows)}


def _select_horizon(
    sample: EvaluationData, horizon: float, study: MetricConfig
) -> HorizonPredictions:
    """Return the predictions of `sample` at `horizon`, with its outcomes censored there."""
    options = build_evaluation_options(study, with_intervals=True)
    _, predictions_by_model = iter_horizon_predictions(sample, [horizon], options)
    (predictions,) = predictions_by_model.values()
    return predictions


def _fill_sparse_ratios(
    table: pd.DataFrame, is_horizon: pd.Series, clusters: Mapping[str, Cluster]
) -> None:
    """Write observed/expected to the rows of `table` that have too few events for a Wald interval.

    `is_horizon` marks the rows of the horizon at which `clusters` are evaluated.
    """
    eligible = {label: each for label, each in clusters.items() if is_eligible(RATIO_KEY, each)}
    is_sparse = table["measure"].eq(RATIO_KEY) & table["estimate"].isna()
    rows = is_horizon & is_sparse & table["cluster"].isin(list(eligible))
    if rows.any():
        counts = ObservedCounts.from_clusters(list(eligible.values()))
        ratios = pd.DataFrame(counts.estimate_ratios(), index=list(eligible))
        table.loc[rows, list(INTERVAL_COLUMNS)] = ratios.loc[table["cluster"][rows]].to_numpy()
        table.loc[rows, "note"] = ""


def _build_pooled_row(key: str, clusters: Sequence[Cluster]) -> dict[str, object] | None:
    """Return the meta-analysis of the measure `key`, or None if it is not estimable.

    Estimates and limits are transformed back from the pooling scale, but `tau` is not. `clusters`
    includes the clusters with no events, and `events` covers even the ineligible clusters, so that
    a difference between two rows reveals no cluster's event count.
    """
    eligible = [cluster for cluster in clusters if is_eligible(key, cluster)]
    if (result := pool_clusters(key, eligible)) is None:
        return None
    *estimate_and_limits, tau = result
    estimates = [*METRICS[key].scale.inverse(np.array(estimate_and_limits)), tau]
    counts = _count_outcomes(eligible)
    is_invertible = len(eligible) < schemas.MIN_WITHHELD_CLUSTER_COUNT
    return {
        "measure": key,
        "clusters": len(eligible),
        **dict(zip(schemas.POOLED_CLUSTERS.estimates, estimates, strict=True)),
        "events": _count_outcomes(clusters)["events"].sum(),
        # With very few clusters, the pooled statistics could be solved for each cluster's counts.
        "min_disclosable_count": (counts.min() if is_invertible else counts.sum()).min(),
    }


def _count_outcomes(clusters: Sequence[Cluster]) -> pd.DataFrame:
    """Count each cluster's patients with and without an event by the horizon."""
    events = np.array(
        [min(sample.horizon.event_count for sample in cluster) for cluster in clusters]
    )
    sizes = np.array([len(cluster[0].outcomes) for cluster in clusters])
    return pd.DataFrame({"events": events, "non_events": sizes - events})
