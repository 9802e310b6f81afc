"""Splitting follow-up at exposure changes, with a log hazard ratio offset for each interval."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from chariot.cohort.inputs.spellings import build_level_lookup, normalize_spelling
from chariot.stats.arrays import BoolArray, IntArray
from chariot.stats.follow_up import FollowUp
from chariot.stats.treatment import UNKNOWN_STATUS, split_follow_up
from chariot.study.exposures import MAX_LEVELS, Exposure


@dataclass(frozen=True)
class TreatmentFollowUp:
    """Follow-up from a given day, split into intervals at each exposure change."""

    follow_up: FollowUp
    starting_status: dict[str, IntArray]  # by exposure: level indices, or UNKNOWN_STATUS
    first_change_day: dict[str, IntArray]  # by exposure; 0 for patients with no change


def build_treatment_follow_up(
    time: np.ndarray,
    event: BoolArray,
    changes: pd.DataFrame,
    baseline: pd.DataFrame,
    exposures: Mapping[str, Exposure],
    log_ratios: Mapping[str, float],
    from_day: int = 0,
) -> TreatmentFollowUp:
    """Split follow-up at each exposure change, and compute each interval's offset.

    An exposure is a treatment or risk factor with ordered levels, and its status is its current
    level. An offset is the sum of the log hazard ratios of the changes since `from_day`.

    - `changes` has the columns row (the patient), day, exposure and status, sorted by row and day.
    - `baseline` has the patients' baseline variables.
    - `log_ratios` has the log hazard ratio of each step between levels, keyed by effect name.
    - Every `time` must exceed `from_day`, which is the origin of the returned times.
    """
    if not exposures:
        return TreatmentFollowUp(FollowUp.from_times(time - from_day, event), {}, {})
    # Each level's log hazard ratio relative to the first. The last column is for UNKNOWN_STATUS.
    cumulative_log_ratios = np.zeros((len(exposures), MAX_LEVELS + 1))
    status = np.zeros((len(time), len(exposures)), np.int8)
    exposure_column = changes["exposure"].astype("category").cat
    status_column = changes["status"].astype("category").cat
    # The index in `exposures` of each row of `changes`.
    exposure_indices = (
        pd.Index(list(exposures))
        .get_indexer(exposure_column.categories)
        .astype(np.int8)[exposure_column.codes]
    )
    # Maps (exposure index, category code of `status_column`) to an index in the exposure's levels.
    level_lookup = np.zeros((len(exposures), len(status_column.categories)), np.int8)
    for exposure_index, (name, exposure) in enumerate(exposures.items()):
        cumulative_log_ratios[exposure_index, 1 : len(exposure.levels)] = np.cumsum(
            [log_ratios[effect_name] for effect_name in exposure.effects]
        )
        level_lookup[exposure_index] = pd.Index(exposure.levels).get_indexer(
            status_column.categories
        )
        column = find_baseline_column(name, baseline.columns)
        status[:, exposure_index] = (
            encode_exposure_levels(baseline[column], exposure) if column else UNKNOWN_STATUS
        )
        if exposure.is_drug:  # assume that a patient of unknown baseline status is a non-user
            status[status[:, exposure_index] == UNKNOWN_STATUS, exposure_index] = 0
    # A day-0 record overrides the baseline status of a drug, but not that of a risk factor.
    is_known_at_baseline = np.array([not exposure.is_drug for exposure in exposures.values()])
    # The status after a return to the first level: a smoker who stops is "ex", not "never".
    return_status = np.array([exposure.return_index for exposure in exposures.values()], np.int8)
    first_interval, stop, offset, first_change_days = split_follow_up(
        time.copy(),
        changes["row"].to_numpy(np.int32, copy=True),
        changes["day"].to_numpy(np.int32, copy=True),
        exposure_indices,
        level_lookup[exposure_indices, status_column.codes],
        status,
        cumulative_log_ratios,
        is_known_at_baseline,
        return_status,
        from_day,
    )
    # `split_follow_up` has updated `status` in place to each patient's status on `from_day`.
    starting_status: dict[str, IntArray] = dict(zip(exposures, status.T, strict=True))
    first_change_day = dict(zip(exposures, first_change_days.T, strict=True))
    return TreatmentFollowUp(
        FollowUp(time - from_day, event, first_interval, stop, offset),
        starting_status,
        first_change_day,
    )


def find_baseline_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column that has an exposure's `name`, ignoring case and word separators."""
    matches = [
        column for column in columns if normalize_spelling(column) == normalize_spelling(name)
    ]
    return name if name in matches else next(iter(matches), None)


def encode_exposure_levels(values: pd.Series, exposure: Exposure) -> IntArray:
    """Return each value's index in `exposure.levels`; a synonym of a level also matches.

    A missing or unmatched value gives UNKNOWN_STATUS.
    """
    categorical = values.astype("category").cat
    # pandas codes a missing value as -1, which selects the final UNKNOWN_STATUS.
    index_by_code = [*find_level_indices(exposure.levels, categorical.categories), UNKNOWN_STATUS]
    return np.array(index_by_code)[categorical.codes]


def find_level_indices(levels: Iterable[str], labels: Iterable[object]) -> list[int]:
    """Return the index in `levels` of each label, or UNKNOWN_STATUS if it matches no level.

    A label also matches a level if it is a synonym, or differs only in case or word separators.
    """
    index_by_spelling = build_level_lookup(tuple(levels))
    return [
        index_by_spelling.get(
            str(label).casefold(),
            index_by_spelling.get(normalize_spelling(str(label)), UNKNOWN_STATUS),
        )
        for label in labels
    ]


def compute_visit_status(
    exposure: Exposure,
    baseline: pd.Series,
    visit_values: pd.Series,
    recorded_status: IntArray | None,
) -> pd.Series:
    """Return each patient's `exposure`, such as smoking, at a visit, with the labels of `baseline`.

    A status is an index into `exposure.levels`, such as 0 for never, 1 for ex and 2 for current.

    - `recorded_status`, from dated records of changes, takes precedence over `visit_values`.
    - A return to status 0 becomes `exposure.return_index`: a smoker who stops is an ex-smoker.
    - If the baseline status is unknown, the value in `visit_values` is returned unchanged.
    """
    baseline_status = encode_exposure_levels(baseline, exposure)
    current_status = (
        encode_exposure_levels(visit_values, exposure)
        if recorded_status is None
        else recorded_status
    )
    current_status = np.where(
        (baseline_status > 0) & (current_status == 0), exposure.return_index, current_status
    )
    # Convert each status back to its label. A binary column has the labels 0 and 1.
    labels = baseline.cat.categories if baseline.dtype == "category" else (0, 1)
    updated_values = visit_values.copy()
    for label, status in zip(labels, find_level_indices(exposure.levels, labels), strict=True):
        if status != UNKNOWN_STATUS:
            updated_values[(current_status == status) & (baseline_status != UNKNOWN_STATUS)] = label
    return updated_values
