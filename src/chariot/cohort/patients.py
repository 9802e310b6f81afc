"""One group's patients, with their changes in treatment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from chariot.cohort.exposures import TreatmentFollowUp, build_treatment_follow_up
from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, IntArray
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.study.base import to_horizon_days
from chariot.study.exposures import Exposure, resolve_exposures
from chariot.study.horizons import format_horizon
from chariot.study.step_configs import CohortConfig, FitConfig


@dataclass(frozen=True)
class Cohort:
    """One group's patients and their exposure changes.

    `changes.row` is a position in `patients`. The index of `patients` keeps each patient's
    position before any subsetting.
    """

    patients: pd.DataFrame
    changes: pd.DataFrame
    exposures: Mapping[str, Exposure] | None = None  # as the study declares them
    # The columns with missing values in the whole group. Folds and resamples inherit them, and so
    # are all imputed by the same method.
    incomplete_in_group: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.patients)

    @property
    def time(self) -> np.ndarray:
        """Each patient's follow-up time, in days."""
        return self.patients["time"].to_numpy()

    @property
    def event(self) -> BoolArray:
        """Whether each patient had the outcome, as opposed to censoring or a competing event."""
        return self.status == 1

    @property
    def is_competing(self) -> BoolArray:
        """Whether each patient's follow-up ended with a competing event."""
        return self.status == 2

    @property
    def status(self) -> IntArray:
        """0 if censored, 1 for the outcome, 2 for death from another cause."""
        return self.patients["event"].to_numpy()

    @property
    def outcomes(self) -> SurvivalOutcomes:
        """The observed outcomes, with competing events treated as censoring."""
        return SurvivalOutcomes.from_events(self.time, self.event)

    @property
    def competing_outcomes(self) -> SurvivalOutcomes:
        """The observed outcomes, with competing events kept distinct from censoring."""
        return SurvivalOutcomes(self.time, self.status)

    def subset(self, mask: BoolArray) -> Cohort:
        """Return the patients in `mask`, with their exposure changes linked to their new rows."""
        changes = self.changes[mask[self.changes["row"]]]
        new_row_indices = np.cumsum(mask, dtype=np.int32) - 1
        return replace(
            self,
            patients=self.patients[mask],
            changes=changes.assign(row=new_row_indices[changes["row"]]),
        )

    def repeat_patients(self, frequency_weights: IntArray) -> Cohort:
        """Return a bootstrap sample, with patient i repeated `frequency_weights[i]` times.

        Each copy gets its own copy of the patient's exposure changes, whose column `row` is the
        patient's position in `patients`.
        """
        patient_rows = self.changes["row"].to_numpy()
        copy_counts = frequency_weights[patient_rows]  # per change
        change_indices = np.repeat(np.arange(len(patient_rows)), copy_counts)
        # Number the copies of each change 0, 1, ..., and link copy k to copy k of its patient.
        copy_indices = np.arange(len(change_indices)) - np.repeat(
            np.cumsum(copy_counts) - copy_counts, copy_counts
        )
        first_copy_rows = np.cumsum(frequency_weights) - frequency_weights  # per patient
        new_row_indices = first_copy_rows[patient_rows[change_indices]] + copy_indices
        order = np.argsort(new_row_indices, kind="stable")
        changes = self.changes.iloc[change_indices[order]].assign(row=new_row_indices[order])
        return replace(
            self,
            patients=self.patients.iloc[np.repeat(np.arange(len(self)), frequency_weights)],
            changes=changes,
        )

    def censor_at(self, days: int) -> Cohort:
        """Return the cohort with follow-up administratively censored at `days`."""
        outcomes = self.competing_outcomes.censor_at(days)
        return self.with_patients(self.patients.assign(time=outcomes.time, event=outcomes.status))

    def with_patients(self, patients: pd.DataFrame) -> Cohort:
        """Return a copy of the cohort with its table of patients replaced by `patients`."""
        return replace(self, patients=patients)

    def with_outcome(self, name: str | None) -> Cohort:
        """Return the cohort with the alternative outcome `name` in its `time` and `event` columns.

        They are copied from `time_<name>` and `event_<name>`. None keeps the main outcome.
        """
        time_column, event_column = list_outcome_columns(name)
        patients = self.patients
        if missing_columns := [c for c in (time_column, event_column) if c not in patients]:
            raise InputError(f"the patients need the columns {' and '.join(missing_columns)}")
        return self.with_patients(
            patients.assign(time=patients[time_column], event=patients[event_column])
        )

    def select_competing_event(self) -> Cohort:
        """Return the cohort with the competing event as its outcome, and the outcome censored.

        Treatment changes are dropped, because they are assumed to affect only the outcome.
        """
        patients = self.patients.assign(event=self.is_competing.view(np.int8))
        return replace(self, patients=patients, changes=self.changes.iloc[:0])

    def build_treatment_follow_up(
        self, log_ratios: Mapping[str, float], from_day: int = 0
    ) -> TreatmentFollowUp:
        """Split follow-up after `from_day` into intervals at each exposure change.

        An exposure is a treatment or risk factor. Each interval's offset is the sum of the log
        hazard ratios (`log_ratios`, by effect name) of the changes since `from_day`.
        """
        exposures = resolve_exposures(log_ratios, self.exposures)
        return build_treatment_follow_up(
            self.time, self.event, self.changes, self.patients, exposures, log_ratios, from_day
        )

    def build_follow_up(self, log_ratios: Mapping[str, float]) -> FollowUp:
        """Return follow-up split at exposure changes, with the log hazard ratios as offsets."""
        return self.build_treatment_follow_up(log_ratios).follow_up


def list_outcome_columns(name: str | None) -> list[str]:
    """Return the time and event column names of outcome `name`, or of the main outcome if None."""
    return [f"time_{name}", f"event_{name}"] if name else ["time", "event"]


SINGLE_GROUP_LABEL = "Everyone"  # what readers see for a study that has no `by`


def records_deaths(cohort: Cohort, study: CohortConfig) -> bool:
    """Return whether the data distinguish competing deaths from censoring.

    Data extracted from health records always do. A table supplied by the user (`data.patients`)
    does only if some patient has status 2, the code for a competing death.
    """
    return not study.data.patients or bool(cohort.is_competing.any())


def format_group_label(study: CohortConfig, group: str) -> str:
    """Return the display label of a separately modelled group, such as Women, Men or Everyone.

    `study.groups` maps each group to its {column: level} pairs, such as {"sex": "female"}. A label
    that several groups share is followed by the group's number.
    """
    display_names = {("sex", "female"): "Women", ("sex", "male"): "Men"}
    labels = [
        ", ".join(display_names.get(item, item[1]) for item in levels.items()) or SINGLE_GROUP_LABEL
        for levels in study.groups.values()
    ]
    group_index = list(study.groups).index(group)
    label = labels[group_index]
    return label if labels.count(label) == 1 else f"{label} ({group_index + 1})"


def require_plausible_horizons(cohort: Cohort, study: FitConfig, group: str) -> None:
    """Raise `InputError` if the prediction horizons suggest that `time` has the wrong unit.

    That is so if no patient's follow-up reaches half the shortest horizon, or if every event occurs
    after the longest horizon. `group` names the subpopulation, such as women, for the message.
    """
    if study.model.is_binary:
        return
    years = study.validation.years
    label = format_group_label(study, group)
    hint = "Check that time is in data.time_unit since the index date, or change validation.years"
    if cohort.time.max() < to_horizon_days(years[0]) / 2:
        raise InputError(
            f"{label}: no patient is followed half way to {format_horizon(years[0])}. {hint}"
        )
    if cohort.event.any() and cohort.time[cohort.event].min() > to_horizon_days(years[-1]):
        raise InputError(f"{label}: no event occurs within {format_horizon(years[-1])}. {hint}")


def find_constant_columns(study: CohortConfig, group: str) -> set[str]:
    """Return the columns that cannot vary within the separately modelled `group`.

    These are the grouping variables, predictors that apply only to the other sex, and predictors
    that the data do not record.
    """
    levels = study.groups[group]
    # `only` names the sex to which a predictor applies, if there is one.
    other_sex_predictors = {
        p.name for p in study.predictors if p.only and levels.get("sex", p.only) != p.only
    }
    return {*levels, *other_sex_predictors, *study.unrecorded_predictors}


def build_group_formula(study: CohortConfig, group: str) -> Formula:
    """Return the model formula for one separately modelled `group` of patients, such as women.

    Variables that are constant in that group, such as sex, are omitted.
    """
    return parse_formula(study.model.formula).drop_variables(find_constant_columns(study, group))
