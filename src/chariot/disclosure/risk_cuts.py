"""Disclosure control: stops subtraction between risk thresholds and calibration tables."""

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.disclosure.horizons import list_uncensored_horizons
from chariot.metrics.calibration import merge_groups
from chariot.stats.arrays import BoolArray
from chariot.tables import POSITIVE_COUNT_COLUMNS, ResultTables, concat_frames


def separate_risk_cuts(results: ResultTables, threshold: int) -> ResultTables:
    """Drop the decision curve points that are close to a boundary between risk groups.

    The decision curve and the calibration table both count the patients above a given risk. If two
    such risks are close, subtraction would reveal a count under `threshold`.

    The point at the study's treatment threshold is never dropped. A boundary close to it is removed
    instead, by merging the two risk groups.
    """
    curves = results.get(schemas.DECISION_CURVE, pd.DataFrame())
    risk_groups = results.get(schemas.CALIBRATION_GROUPS, pd.DataFrame())
    if curves.empty or risk_groups.empty:
        return results
    uncensored = list_uncensored_horizons(results).set_index(["group", "years"]).index
    is_dropped = pd.Series(False, curves.index)
    merged_groups = []
    # The column `group` names a cohort with its own model, such as women.
    for (cohort, years), rows in risk_groups.groupby(["group", "years"], sort=False):
        curve = curves[(curves["group"] == cohort) & (curves["years"] == years)]
        is_close = _select_close_cuts(
            curve[["patients", "events"]].to_numpy(), rows, threshold, (cohort, years) in uncensored
        )
        is_treatment_threshold = curve["step_priority"] == 0
        is_boundary_retained = ~is_close[is_treatment_threshold].any(axis=0)
        is_dropped[curve.index] = is_close[:, is_boundary_retained].any(axis=1)
        merged_groups += _merge_across_boundaries(rows, is_boundary_retained)
    return results | {
        schemas.DECISION_CURVE: curves[~is_dropped],
        schemas.CALIBRATION_GROUPS: concat_frames(merged_groups),
    }


def separate_subgroup_cuts(results: ResultTables, threshold: int) -> ResultTables:
    """Drop a variable's risk groups within subgroups if one nearly equals an overall risk group.

    The lowest (or highest) overall risks may all belong to one subgroup, such as non-smokers. With
    no censoring, subtraction would then reveal the few patients between the two tables' boundaries.
    """
    if (frame := results.get(schemas.SUBGROUP_GROUPS, pd.DataFrame())).empty:
        return results
    overall = results[schemas.CALIBRATION_GROUPS]
    for cohort, years in list_uncensored_horizons(results)[["group", "years"]].to_numpy():
        overall_groups = overall[(overall["group"] == cohort) & (overall["years"] == years)]
        is_selected = (frame["group"] == cohort) & (frame["years"] == years)
        variables = {
            variable
            for (variable, _), rows in frame[is_selected].groupby(["subgroup", "level"])
            if _has_close_boundary(rows, overall_groups, threshold)
        }
        frame = frame[~(is_selected & frame["subgroup"].isin(variables))]
    return results | {schemas.SUBGROUP_GROUPS: frame}


def _has_close_boundary(
    subgroup_groups: pd.DataFrame, overall_groups: pd.DataFrame, threshold: int
) -> bool:
    """Return whether the lowest or highest risk groups of two tables differ by a few patients.

    Groups are accumulated from each end. One accumulated set may lie within the other only if it
    has no more events and no more non-events, so other pairs are ignored.
    """
    for direction in (1, -1):
        subgroup_counts, overall_counts = (
            groups[["patients", "events"]].to_numpy()[::direction].cumsum(axis=0)
            for groups in (subgroup_groups, overall_groups)
        )
        patients, events = (subgroup_counts[:, None] - overall_counts).T
        may_be_nested = events * (patients - events) >= 0
        if np.any(may_be_nested & (patients != 0) & (np.abs(patients) < threshold)):
            return True
    return False


def separate_classification_cuts(results: ResultTables, threshold: int) -> ResultTables:
    """Merge the risk groups whose shared boundary is close to a classifier's threshold.

    This applies to tables that have the `POSITIVE_COUNT_COLUMNS`: the exact numbers of patients and
    events above that threshold, which the sensitivity and predictive values reveal.
    """
    results = dict(results)
    for table, frame in results.items():
        if len(frame) and set(POSITIVE_COUNT_COLUMNS) <= set(table.internal):
            merged_groups = []
            for _, rows in frame.groupby(list(table.labels), sort=False):
                positive_counts = rows[list(POSITIVE_COUNT_COLUMNS)].to_numpy(float)[:1]
                (is_close,) = _select_close_cuts(positive_counts, rows, threshold, True)
                merged_groups += _merge_across_boundaries(rows, ~is_close)
            results[table] = concat_frames(merged_groups)
    return results


def _select_close_cuts(
    counts_above_cuts: np.ndarray, risk_groups: pd.DataFrame, threshold: int, is_uncensored: bool
) -> BoolArray:
    """Return a mask whose element [i, j] marks a small count between cut i and group boundary j.

    `counts_above_cuts` has a row for each cut on predicted risk: the patients and events above it.
    With no censoring, observed risks reveal event counts, so those must not be small either.
    """
    counts = risk_groups[["patients", "events"]].to_numpy()
    counts_above_boundaries = counts.sum(axis=0) - counts.cumsum(axis=0)[:-1]
    counts_between = np.abs(counts_above_cuts[:, None] - counts_above_boundaries)
    patient_counts = counts_between[..., 0]
    event_counts = counts_between[..., 1]
    smallest_counts = (
        np.minimum(event_counts, patient_counts - event_counts) if is_uncensored else patient_counts
    )
    return (patient_counts > 0) & (smallest_counts < threshold)


def _merge_across_boundaries(
    risk_groups: pd.DataFrame, is_boundary_retained: BoolArray
) -> list[pd.DataFrame]:
    """Merge adjacent risk groups unless their boundary is retained; return one row per group."""
    merged_rows = []
    for _, adjacent_groups in risk_groups.groupby(np.cumsum([0, *is_boundary_retained])):
        # This `min_count` is so high that all of `adjacent_groups` are merged into one row.
        merged_values = merge_groups(adjacent_groups, min_count=adjacent_groups["patients"].sum())
        first_row = adjacent_groups[:1].reset_index(drop=True)
        merged_rows.append(first_row.assign(**merged_values)[risk_groups.columns])
    return merged_rows
