"""Disclosure control: stops subtraction between prediction horizons revealing small counts.

If no patient is censored before a horizon, the observed risk determines the exact event count.
Two such *uncensored horizons* then reveal the number of events between them.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.cohort.patients import format_group_label
from chariot.cohort.prepared import PreparedCohort
from chariot.cohort.split import list_split_columns, split_patients
from chariot.disclosure.secondary import withhold_matching_rows
from chariot.study import StudyConfig
from chariot.study.base import to_horizon_days
from chariot.tables import ResultTables, concat_frames

EXACT_TOLERANCE = 1e-6  # between a count and the observed risk times the number of patients
# For each table that partitions the patients, the labels that identify one series of rows.
SERIES_KEYS = {
    schemas.CALIBRATION_GROUPS: ["group"],
    schemas.SUBGROUP_PERFORMANCE: ["subgroup", "level"],
    schemas.SUBGROUP_GROUPS: ["subgroup", "level"],
}


def list_uncensored_horizons(results: ResultTables) -> pd.DataFrame:
    """Return the prediction horizons before which no patient is censored, longest first.

    They are recognised because observed risk times the number of patients equals the event count.
    The columns are `group` (patients with their own model, such as women), `years`, `patients` and
    `events`.
    """
    columns = ["group", "years", "patients", "events"]
    # A competing event censors net risk, but not cumulative incidence, so both tables are checked.
    tables = (schemas.PERFORMANCE, schemas.INCIDENCE_PERFORMANCE)
    if (performance := concat_frames([results[t] for t in tables if t in results])).empty:
        return pd.DataFrame(columns=columns)
    rows = performance[performance["measure"] == "observed"]
    is_exact = (rows["estimate"] * rows["patients"] - rows["events"]).abs() < 0.5
    return (
        rows.loc[is_exact, columns]
        .drop_duplicates(["group", "years"])
        .sort_values("years", ascending=False)
    )


def list_groups_with_few_late_events(
    results: ResultTables, groups: Sequence[PreparedCohort], study: StudyConfig
) -> set[str]:
    """Return the patient groups (such as women) with a small, derivable count of late events.

    Late events are those after a prediction horizon. If nobody is censored before the horizon, the
    observed risk reveals the exact event count by then, and subtraction from the total gives the
    late events. If `results` has no performance table, the late events are counted directly in
    `groups`, which has one cohort for each patient group.
    """
    threshold = study.disclosure.threshold
    if schemas.PERFORMANCE not in results:
        return {
            format_group_label(study, name)
            for name, prepared in zip(study.groups, groups, strict=False)
            if any(0 < count < threshold for count in _iter_late_event_counts(prepared, study))
        }
    if (horizons := list_uncensored_horizons(results)).empty:
        return set()
    # The largest count is that of a measure over all follow-up, rather than up to a horizon.
    totals = results[schemas.PERFORMANCE].groupby("group")["events"].max()
    late_counts = horizons["group"].map(totals) - horizons["events"]
    return set(horizons.loc[late_counts.between(1, threshold - 1), "group"])


def _iter_late_event_counts(prepared: PreparedCohort, study: StudyConfig) -> Iterator[int]:
    """Yield the events after each horizon that has no earlier censoring.

    Each horizon has one count for the whole cohort and one for its validation set.
    """
    patients = prepared.read_columns(["patid", "time", "event", *list_split_columns(study)])
    censoring_days = patients.loc[patients["event"].eq(0), "time"]
    horizon_days = map(to_horizon_days, study.validation.years)
    if uncensored_days := [days for days in horizon_days if not censoring_days.lt(days).any()]:
        is_validation = ~split_patients(patients, study).is_development
        for days in uncensored_days:
            is_late = patients["event"].eq(1) & patients["time"].gt(days)
            yield is_late.sum()
            yield (is_late & is_validation).sum()


def protect_horizons(results: ResultTables, threshold: int) -> ResultTables:
    """Withhold a prediction horizon's results if few events separate it from a longer horizon.

    "Few" is 1 to `threshold` - 1. Only horizons with no earlier censoring are compared, because
    their observed risks reveal exact event counts. Each patient group, such as women, is handled
    separately.
    """
    for group, horizons in list_uncensored_horizons(results).groupby("group"):
        # The horizons are visited longest first. This has the (years, events) of those retained.
        longer_horizons: list[tuple[float, int]] = []
        for years, event_count in horizons[["years", "events"]].itertuples(index=False):
            if any(0 < count - event_count < threshold for _, count in longer_horizons):
                results = results | withhold_matching_rows(results, group=group, years=years)
                continue
            # The overall counts are safe, so check the risk groups and subgroups.
            for longer_years, _ in longer_horizons:
                results = _protect_subgroup_horizons(results, group, years, longer_years, threshold)
            longer_horizons.append((years, event_count))
    return results


def _protect_subgroup_horizons(
    results: ResultTables, group: str, years: float, longer_years: float, threshold: int
) -> ResultTables:
    """Withhold results by subgroup or risk group if subtracting two horizons gives a small count.

    The count is of the events between `years` and `longer_years`, and is small if it is 1 to
    `threshold` - 1. The results at `years` are withheld. `group` names the cohort, such as women.
    """
    # `key_columns` identify one subgroup, as (variable, level), or else the whole cohort.
    for table, key_columns in SERIES_KEYS.items():
        if (frame := results.get(table, pd.DataFrame())).empty:
            continue
        # The performance table has a row for each measure, and the others for each risk group.
        is_performance_table = bool(table.measures)
        rows = frame[frame["group"] == group]
        if is_performance_table:
            rows = rows[rows["measure"] == "observed"]
        for key_values, series in rows.groupby(key_columns):
            if _has_few_events_between(series, years, longer_years, threshold):
                # Match on the variable but not the level. If only one level were withheld,
                # subtraction from the total would reveal it.
                scope = {"group": group, "years": years, key_columns[0]: key_values[0]}
                # A subgroup withheld from the performance table is withheld from every table.
                affected = results if is_performance_table else {table: results[table]}
                results = results | withhold_matching_rows(affected, **scope)
    return results


def protect_risk_group_horizons(results: ResultTables, threshold: int) -> ResultTables:
    """Drop a horizon from any further table of risk groups, if subtraction gives a small count.

    This does for an optional analysis's tables what `protect_horizons` does for the main study's.
    """
    results = dict(results)
    for table, frame in results.items():
        has_risk_groups = {"years", "patients", "events", "observed"} <= set(table.columns)
        if table in SERIES_KEYS or frame.empty or not has_risk_groups:
            continue
        keys = [name for name in table.labels if name != "years"]
        is_exact = (frame["observed"] * frame["patients"] - frame["events"]).abs() < EXACT_TOLERANCE
        is_dropped = pd.Series(False, frame.index)
        for _, series in frame.groupby(keys, dropna=False):
            is_uncensored = is_exact[series.index].groupby(series["years"]).all()
            for years, longer_years in combinations(is_uncensored.index[is_uncensored], 2):
                if _has_few_events_between(series, years, longer_years, threshold):
                    is_dropped[series.index] |= series["years"] == years
        results[table] = frame[~is_dropped]
    return results


def _has_few_events_between(
    series: pd.DataFrame, years: float, longer_years: float, threshold: int
) -> bool:
    """Return whether 1 to `threshold` - 1 events of a risk group lie between two horizons.

    `series` has the patients and events of each risk group, in order, at each horizon.
    """
    shorter, longer = (
        series.loc[series["years"] == horizon, ["patients", "events"]].dropna().cumsum()
        for horizon in (years, longer_years)
    )
    # The horizons share a risk group boundary where their cumulative patient counts agree.
    shared = shorter.merge(longer, on="patients", suffixes=("_shorter", "_longer"))
    events_between = np.diff(shared["events_longer"] - shared["events_shorter"], prepend=0)
    return bool(((events_between > 0) & (events_between < threshold)).any())
