"""Likelihoods of missing baseline exposures given the recorded changes, for imputation."""

import numpy as np
import pandas as pd

from chariot.cohort.exposures import find_baseline_column, find_level_indices
from chariot.cohort.patients import Cohort
from chariot.stats.baseline_status import StatusRecords, compute_baseline_status_likelihood
from chariot.stats.imputation.mice import AuxiliaryLikelihoods
from chariot.stats.treatment import UNKNOWN_STATUS
from chariot.study.exposures import OFF, ON


def compute_baseline_evidence(cohort: Cohort, use_follow_up: bool) -> AuxiliaryLikelihoods:
    """Return, for imputation, the likelihood of each level of a missing baseline exposure.

    An exposure, such as statin use or smoking, can change during follow-up. `cohort.changes`
    records each patient's level (`status`) by day. The result is the likelihood of those records
    under each possible baseline level, for each incomplete predictor named after an exposure.

    Without `use_follow_up`, only day-0 records are used.
    """
    changes = cohort.changes
    evidence = {}
    if not use_follow_up:
        changes = changes[changes["day"] == 0]
    for name in changes["exposure"].unique():
        if not (column := find_baseline_column(name, cohort.patients.columns)):
            continue
        values = cohort.patients[column]
        if not values.hasnans or not values.count():
            continue
        # A flag is a 0/1 predictor, whose values correspond to the levels `off` and `on`.
        is_flag = values.dtype != "category"
        if is_flag:
            if not values.dropna().isin([0, 1]).all():
                continue
            values = pd.Series(pd.Categorical.from_codes(values.fillna(-1).astype(int), [OFF, ON]))
        records = changes[changes["exposure"] == name]
        records = records.assign(
            status=_match_level_spellings(values.cat.categories, records["status"])
        )
        if records["status"].isin(values.cat.categories).any():
            compute_likelihood = _compute_flag_likelihood if is_flag else _compute_level_likelihood
            evidence[column] = compute_likelihood(values, cohort.time, records)
    return evidence


def _compute_flag_likelihood(
    values: pd.Series, time: np.ndarray, changes: pd.DataFrame
) -> pd.DataFrame:
    """Return the likelihood of 0 and 1 for each missing baseline value of a binary exposure.

    The exposure is typically a drug. `values` has each patient's baseline level (`off`, `on` or
    missing), `time` their days of follow-up, and `changes` the records of their level by day.

    - If every known baseline user has an `on` record on day 0, those records are assumed to list
      all baseline users, and so determine each missing value.
    - Otherwise the likelihood is that of each patient's first record, given the estimated rates of
      starting and stopping.
    """
    has_day_zero_row = np.zeros(len(values), dtype=bool)
    has_day_zero_row[changes["row"][(changes["day"] == 0) & (changes["status"] == ON)]] = True
    if has_day_zero_row.any() and has_day_zero_row[values == ON].all():
        is_user = has_day_zero_row[values.isna()]
        return pd.DataFrame({0: ~is_user, 1: is_user})
    return _compute_level_likelihood(values, time, changes).rename(columns={OFF: 0, ON: 1})


def _match_level_spellings(levels: pd.Index, statuses: pd.Series) -> pd.Series:
    """Rename the recorded `statuses` of an exposure to the predictor's synonymous `levels`.

    For example, the status "ex" becomes the level "Former smoker". A status that matches no level
    is unchanged.
    """
    categorical = statuses.astype("category").cat.remove_unused_categories()
    status_labels = categorical.cat.categories
    # For each level, the index of its synonym in `status_labels`, or UNKNOWN_STATUS if it has none.
    status_indices = find_level_indices(status_labels, levels)
    level_by_label = {
        status_labels[index]: level
        for index, level in zip(status_indices, levels, strict=True)
        if index != UNKNOWN_STATUS
    }
    return categorical.cat.rename_categories(level_by_label)


def _compute_level_likelihood(
    values: pd.Series, time: np.ndarray, changes: pd.DataFrame
) -> pd.DataFrame:
    """Return the likelihood of each patient's exposure `changes` under each baseline level.

    `values` has the baseline levels, such as current smoker, and `time` the days of follow-up.
    `changes` records each patient's level (`status`) by day. The result has a row per missing value
    in `values`, and a column per possible level.
    """
    levels = values.cat.categories
    recorded_statuses = changes["status"].astype("category").cat
    # Number the baseline levels first, then any statuses that occur only in `changes`.
    extra_statuses = recorded_statuses.remove_unused_categories().cat.categories.difference(levels)
    statuses = levels.append(extra_statuses)
    status_codes = statuses.get_indexer(recorded_statuses.categories)[recorded_statuses.codes]
    records = StatusRecords(changes["row"].to_numpy(), changes["day"].to_numpy(), status_codes)
    likelihood = compute_baseline_status_likelihood(
        values.cat.codes.to_numpy(), time, records, len(statuses)
    )
    return pd.DataFrame(likelihood, columns=statuses)
