"""Reconciling the patients' baseline columns with the table of changes."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chariot.cohort.exposures import encode_exposure_levels, find_baseline_column
from chariot.cohort.inputs.label_patterns import is_missing_label
from chariot.cohort.inputs.spellings import normalize_spelling
from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, IntArray
from chariot.stats.baseline_status import StatusRecords
from chariot.stats.treatment import UNKNOWN_STATUS
from chariot.study.exposures import Exposure
from chariot.study.step_configs import CohortConfig

OFF_STATUS_CODE, ON_STATUS_CODE = 0, 1
# Non-users at baseline who start a drug, per baseline user. Up to this ratio they may be miscoded.
MAX_MISCODED_RATIO = 0.05

logger = logging.getLogger("chariot")


@dataclass(frozen=True)
class BaselineColumn:
    """A column of the patients table that gives an exposure's status on day 0."""

    name: str
    status: IntArray  # for each patient: an index into the exposure's levels, or UNKNOWN_STATUS
    is_predictor: bool
    # `statins` for `statin`. CHARIOT's flag needs two prescriptions and its exposure only one, so
    # such a column may differ from `changes`, which takes precedence.
    is_plural: bool
    has_unreadable_values: bool  # neither a level of the exposure nor missing


def find_baseline_columns(columns: Collection[str], study: CohortConfig) -> dict[str, str]:
    """Map each exposure to the name among `columns` that holds its baseline status, if any does.

    An exposure is a treatment or risk factor that can change during follow-up, and its status is
    its level, such as `on` or `off`. The column is named after the exposure. A drug's column may
    have the plural name, as in `statins`.
    """
    return {
        name: column
        for name, exposure in study.model.all_exposures.items()
        if (column := find_baseline_column(name, columns))
        or (exposure.is_drug and (column := find_baseline_column(f"{name}s", columns)))
    }


def read_baseline_columns(
    columns: Mapping[str, pa.Array], order: IntArray, study: CohortConfig
) -> Iterator[tuple[str, BaselineColumn]]:
    """Yield (exposure name, baseline status) for each exposure with a column in `columns`.

    An exposure is a treatment or risk factor that can change during follow-up. Each patient's
    status is an index into its levels, or UNKNOWN_STATUS. The statuses are returned in the row
    order `order`.
    """
    for name, column in find_baseline_columns(columns, study).items():
        if pa.types.is_nested(columns[column].type):  # lists and structs cannot be statuses
            continue
        exposure = study.model.all_exposures[name]
        values = columns[column].to_pandas()
        status = encode_exposure_levels(values, exposure).astype(np.int8)
        missing_codes = set(
            map(normalize_spelling, study.data.table_format.get_missing_codes(column))
        )
        # A value is unreadable if it is neither a level nor a code for missing.
        non_level_values = values[status == UNKNOWN_STATUS].dropna().unique()
        has_unreadable_values = not all(
            is_missing_label(text) or normalize_spelling(text) in missing_codes
            for text in map(str, non_level_values)
        )
        # A column matches either the exposure's name or its plural (`statins` for `statin`). A
        # plural name is a weaker match: the column may be unrelated, so it causes no warning.
        is_plural = normalize_spelling(column) != normalize_spelling(name)
        if has_unreadable_values and not is_plural:
            logger.warning(
                "Column %s has values other than %s, which give no baseline status for exposure %s",
                *(column, ", ".join(exposure.levels), name),
            )
        is_predictor = column in study.columns
        yield (
            name,
            BaselineColumn(column, status[order], is_predictor, is_plural, has_unreadable_values),
        )


class BaselineReconciler:
    """Compares one exposure's records with its baseline column, if it has one."""

    def __init__(
        self,
        name: str,
        exposure: Exposure,
        column: BaselineColumn | None,
        records: StatusRecords,
        time: NDArray,
    ) -> None:
        """Classify each patient's first record of the exposure `name`, such as a drug.

        - `records` has the exposure's status, such as on or off, by patient and day.
        - `column`, if given, has each patient's status at baseline (day 0).
        - `time` is each patient's length of follow-up in days.
        """
        patient_count = len(time)
        self._name = name
        self._exposure = exposure
        self._column = column
        self._baseline = (
            column.status if column else np.full(patient_count, UNKNOWN_STATUS, np.int8)
        )
        all_records = np.ones(len(records.row), bool)
        first_day, self._first_status = records.find_first_records(all_records, patient_count)
        self._has_day_zero = first_day == 0
        self._is_first_record_stop = ~self._has_day_zero & (self._first_status == OFF_STATUS_CODE)
        self._is_first_record_start = ~self._has_day_zero & (self._first_status == ON_STATUS_CODE)
        is_on_record = records.status == ON_STATUS_CODE
        first_on_day, _ = records.find_first_records(is_on_record, patient_count)
        self._starts_in_follow_up = first_on_day < time

    def find_contradictions(self) -> BoolArray:
        """Return a mask of patients whose day-0 exposure record contradicts their baseline column.

        A column with a plural name (`statins` for `statin`) is not compared, because it may define
        drug use differently from the records, such as by two prescriptions rather than one.
        """
        # A record of "never smoker" (level 0) is read as "ex-smoker" (level `return_index`) for a
        # patient who has smoked. It therefore agrees with a baseline value of "ex-smoker".
        is_equivalent = (self._first_status == 0) & (self._baseline == self._exposure.return_index)
        is_different = (self._baseline != UNKNOWN_STATUS) & (self._first_status != self._baseline)
        is_comparable = self._column is not None and not self._column.is_plural
        return self._has_day_zero & is_different & ~is_equivalent & is_comparable

    def infer_day_zero_status(self, is_derived: bool) -> IntArray:
        """Return the status to add as a day-0 record for each patient who lacks such a record.

        UNKNOWN_STATUS means that no record is added. `is_derived` means that this program extracted
        or simulated the records, rather than reading them from a user's table.
        """
        column = self._column
        baseline = self._baseline
        added_status = np.full(len(baseline), UNKNOWN_STATUS, np.int8)
        if column is None:
            self._warn_unmatched_stops()
        elif is_derived:
            # Every baseline user already has a day-0 record. Add `off` for the other patients,
            # unless their baseline column already says so.
            if self._exposure.is_drug and not column.is_plural:
                added_status[baseline != OFF_STATUS_CODE] = OFF_STATUS_CODE
        else:
            if self._exposure.is_drug:
                self._reject_unreadable_flag(column)
                self._reject_ambiguous_flag(column)
                self._warn_of_stops_with_missing_flag(column)
            if column.is_plural:
                # A column with a plural name (`statins` for `statin`) may define drug use
                # differently from the records. If any patient has a day-0 record, accept the
                # column's "yes" only where a later stop confirms it.
                can_trust_flag = self._is_first_record_stop if self._has_day_zero.any() else True
                added_status[(baseline == ON_STATUS_CODE) & can_trust_flag] = ON_STATUS_CODE
                self._warn_overridden_flags(column, added_status)
            elif not column.is_predictor:  # a predictor's column is read later, after imputation
                added_status[:] = baseline
        return np.where(self._has_day_zero, UNKNOWN_STATUS, added_status)

    def _warn_unmatched_stops(self) -> None:
        """Warn if a drug's first record is `off` after day 0, which implies unrecorded earlier use.

        This applies when the patients table has no column for baseline use of the drug.
        """
        if self._exposure.is_drug and self._is_first_record_stop.any():
            logger.warning(
                "Some patients' first record of %s is `off`, after day 0, so they are treated as "
                "never having been on it. Give baseline use in a column named %s or in day-0 rows",
                *(self._name, self._name),
            )

    def _warn_of_stops_with_missing_flag(self, column: BaselineColumn) -> None:
        """Warn if a patient stops a drug, but their value in its baseline `column` is missing.

        Stopping implies earlier use, which the analysis will miss unless the value is imputed. A
        column is imputed if it is a model predictor with the drug's exact name (`statin`, not the
        plural `statins`).
        """
        is_imputed = column.is_predictor and not column.is_plural
        if not is_imputed and np.any(
            self._is_first_record_stop & (self._baseline == UNKNOWN_STATUS)
        ):
            logger.warning(
                "Column %s is missing for some patients whose first record of %s is `off`, after "
                "day 0, so they are treated as never having been on it. Set it to 1 for baseline "
                "users, or give them a day-0 `on` row",
                *(column.name, self._name),
            )

    def _warn_overridden_flags(self, column: BaselineColumn, added_status: IntArray) -> None:
        """Warn if patients whom `column` flags as baseline drug users will be treated as non-users.

        This happens to a flagged patient who has no day-0 record of the drug and will not be given
        one. `added_status` is the status of the day-0 record that will be added for each patient.
        """
        is_flagged = self._baseline == ON_STATUS_CODE
        gets_added_record = added_status != UNKNOWN_STATUS
        if np.any(is_flagged & ~self._has_day_zero & ~gets_added_record):
            logger.warning(
                "Some patients flagged in column %s have no day-0 row of %s, and are treated as "
                "non-users at baseline, since other patients have such a row. Give every baseline "
                "user a day-0 `on` row",
                *(column.name, self._name),
            )

    def _reject_unreadable_flag(self, column: BaselineColumn) -> None:
        """Raise `InputError` if a drug's baseline column has values that are neither yes nor no.

        There is no error if the drug's day-0 records identify every baseline user, since the column
        is then not needed. They are assumed to do so if all of these hold:

        - At least one patient has a day-0 record.
        - No patient's first record is of stopping after day 0, which would imply unrecorded use.
        - Every patient marked yes has a day-0 record. This is not required of a column with a
          plural name (`statins`), which may define drug use differently from the records.
        """
        is_user_without_day_zero_record = (
            (self._baseline == ON_STATUS_CODE) & ~self._has_day_zero & (not column.is_plural)
        )
        has_records_of_all_users = self._has_day_zero.any() and not np.any(
            self._is_first_record_stop | is_user_without_day_zero_record
        )
        if column.has_unreadable_values and not has_records_of_all_users:
            raise InputError(
                f"column {column.name} of the patients gives the baseline status of {self._name}, "
                "but has values or labels that cannot be read as yes or no. Recode it as 1, 0 or "
                "empty. Or rename the column, and add a row to the changes table (day 0, status "
                "`on`) for each patient who took the drug at baseline"
            )

    def _reject_ambiguous_flag(self, column: BaselineColumn) -> None:
        """Raise `InputError` if a drug's yes/no column could mean "ever used", not "at baseline".

        An "ever used" column would flag (mark yes) every patient who starts the drug after day 0.
        It is therefore suspected if almost all such starters are flagged.
        """
        flagged_starters = np.sum((self._baseline == ON_STATUS_CODE) & self._is_first_record_start)
        unflagged_starters = np.sum((self._baseline == OFF_STATUS_CODE) & self._starts_in_follow_up)
        if flagged_starters and unflagged_starters <= MAX_MISCODED_RATIO * flagged_starters:
            raise InputError(
                f"column {column.name} of the patients could mark use of {self._name} at baseline "
                "or at any time: some flagged patients' first row is `on` after day 0, and few or "
                "no unflagged patients start it. If it marks use at baseline, add a row to the "
                "changes table (day 0, status `on`) for each flagged patient. If it marks use at "
                "any time, rename the column, and add such rows only for the patients who took the "
                "drug at baseline"
            )
