"""Simulation of event times, the data sources that record them, and censoring."""

from dataclasses import dataclass

import numpy as np

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.conditions import ConditionHistories
from chariot.synthetic.days import (
    ANNIVERSARIES,
    DAYS_PER_YEAR,
    DEATH_LAG_DAYS,
    NEVER,
    date_to_caltime,
)
from chariot.synthetic.hazard import UntreatedTrajectory, draw_competing_death_day
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import (
    TrueCovariates,
    compute_last_collections,
    draw_deregistration_day,
)
from chariot.synthetic.treatment import (
    EXPOSURES,
    TreatmentHistory,
    compute_layer_hazard_ratios,
    compute_log_hazard_ratios,
)

EVENT_KINDS = {"angina": 0.36, "tia": 0.14, "infarction": 0.26, "stroke": 0.24}
FIRST_HARD_KIND = 2
OTHER_VASCULAR_RATIO = 0.4  # rate of heart failure or arterial disease relative to the outcome


@dataclass(frozen=True)
class EventTimes:
    """Event days counted from entry; `NEVER` if none occurs. Days after `exit` are not censored."""

    first_event: Array
    kind: Array
    primary_care: Array
    admission: Array
    later_infarction: Array  # recorded in hospital data
    cardiovascular_death: Array
    other_vascular: Array
    is_heart_failure: Array  # or else peripheral arterial disease
    competing_death: Array  # unless cardiovascular death comes first
    deregistration: Array
    exit: Array
    counterfactual_event: Array  # the first event with no treatment change after entry
    counterfactual_exit: Array  # deregistration, competing death or end of data

    @property
    def death(self) -> Array:
        """Each person's day of death from any cause."""
        return np.minimum(self.cardiovascular_death, self.competing_death)

    def compute_follow_up(self) -> dict[str, Array]:
        """Return the time and event columns of each outcome definition, which has its own suffix.

        The suffix "" is the main outcome. The next three count only the events recorded in one
        data source. The last three vary the diagnoses that count as cardiovascular disease (CVD).
        `other_vascular` is the day of heart failure or peripheral arterial disease.
        """
        # A cardiovascular death shortly after the end of follow-up (`exit`) is moved to that day.
        is_counted = self.cardiovascular_death <= self.exit + DEATH_LAG_DAYS
        death = np.where(is_counted, np.minimum(self.cardiovascular_death, self.exit), NEVER)
        # A "hard" event is a myocardial infarction or stroke. If the first event was only angina or
        # a transient ischaemic attack, the first hard event is any later infarction.
        hard_event = np.where(self.kind >= FIRST_HARD_KIND, self.first_event, self.later_infarction)
        days = {
            "": self.first_event,
            "_primary_care": self.primary_care,
            "_hospital": np.minimum(self.admission, self.later_infarction),
            "_death_record": death,
            "_hard_cvd": np.minimum(hard_event, death),
            "_hard_cvd_or_failure": np.minimum.reduce(
                [hard_event, death, np.where(self.is_heart_failure, self.other_vascular, NEVER)]
            ),
            "_broad_cvd": np.minimum(self.first_event, self.other_vascular),
        }
        return build_follow_up_columns(days, self.exit, self.death)


def build_follow_up_columns(
    event_days: dict[str, Array], last_day: Array, death_day: Array
) -> dict[str, Array]:
    """Return the columns `time<suffix>` and `event<suffix>` for each suffix in `event_days`.

    Events after `last_day` are censored. An event is 0 (censored), 1 (outcome) or 2 (death).
    """
    columns = {}
    for suffix, day in event_days.items():
        columns[f"time{suffix}"] = np.minimum(day, last_day).astype(np.int32)
        event = np.where(day <= last_day, 1, 2 * (death_day == last_day))
        columns[f"event{suffix}"] = event.astype(np.int8)
    return columns


def simulate_outcomes(
    config: SyntheticConfig,
    people: TrueCovariates,
    histories: ConditionHistories,
    trajectory: UntreatedTrajectory,
    treatment: TreatmentHistory,
) -> EventTimes:
    """Simulate observed and counterfactual event times, deaths and the end of follow-up.

    The counterfactual time assumes no treatment change after entry. Each of the two event times is
    the day on which its cumulative hazard reaches the person's Exp(1) draw, `threshold`.

    Days count from cohort entry, and `NEVER` means no event. The string passed to each draw names
    its random stream.
    """
    rng = people.rng
    # `caltime` is the date of entry. `last_collection` is the last day with data from the person's
    # general practice.
    end = date_to_caltime(config.study_end) - people.caltime
    deregistration = draw_deregistration_day(people)
    competing_death = draw_competing_death_day(config, people, histories)
    last_collection = compute_last_collections(config)[people.practice] - people.caltime
    last_day = np.minimum.reduce([end, deregistration, competing_death, last_collection])

    threshold = rng.exponential("outcome")
    first_event = _compute_treated_event_day(config, trajectory.daily_hazard, treatment, threshold)
    first_event[first_event > last_day] = NEVER
    # "Other vascular" events are heart failure and peripheral arterial disease. Their hazard is the
    # outcome's untreated hazard times `OTHER_VASCULAR_RATIO`.
    other_threshold = rng.exponential("other vascular") / OTHER_VASCULAR_RATIO

    def draw_later_day(name: str, mean_days: float | Array) -> Array:
        """Draw a day after `first_event`, with an exponential delay of mean `mean_days`."""
        delay = np.ceil(mean_days * rng.exponential(name)).astype(np.int64)
        return np.minimum(first_event + delay, NEVER)

    kind = rng.categorical("kind", list(EVENT_KINDS.values()))
    age_multiplier = np.exp(0.03 * (people.age - 62))
    # Only a "hard" event (infarction or stroke) can be immediately fatal, with probability 0.17 at
    # age 62. Otherwise, the time to cardiovascular death has a mean of 55 years at that age. Both
    # rates rise by 3% per year of age.
    is_hard_event = kind >= FIRST_HARD_KIND
    is_sudden = is_hard_event & rng.bernoulli("sudden death", 0.17 * age_multiplier)
    death = np.where(
        is_sudden, first_event, draw_later_day("dies of it", 55 * DAYS_PER_YEAR / age_multiplier)
    )
    death[(death > end) | (death >= competing_death) & ~is_sudden] = NEVER
    competing_death[competing_death > end] = NEVER

    # Draw which data sources record the event: primary care only, hospital only, both with primary
    # care first, or both with hospital first. A pair of probabilities is (women, men).
    source_pattern = rng.categorical(
        "seen by",
        [people.select_by_sex((0.35, 0.28)), 0.19, 0.16, people.select_by_sex((0.3, 0.37))],
    )
    # A second source records the event a mean of 12 days later.
    lagged_day = draw_later_day("second source", mean_days=12)
    primary_care = np.choose(source_pattern, [first_event, NEVER, first_event, lagged_day])
    admission = np.choose(source_pattern, [NEVER, first_event, lagged_day, first_event])
    primary_care[is_sudden] = NEVER
    dies_in_hospital = rng.bernoulli("dies in hospital", 0.3)
    admission[is_sudden] = np.where(dies_in_hospital, first_event, NEVER)[is_sudden]
    return EventTimes(
        first_event=first_event,
        kind=kind,
        primary_care=primary_care,
        admission=admission,
        later_infarction=draw_later_day("later infarction", mean_days=40 * DAYS_PER_YEAR),
        cardiovascular_death=death,
        other_vascular=_compute_untreated_event_day(trajectory.daily_hazard, other_threshold),
        is_heart_failure=rng.bernoulli("heart failure", 0.75),
        competing_death=competing_death,
        deregistration=deregistration,
        exit=np.minimum(last_day, death),
        counterfactual_event=_compute_untreated_event_day(trajectory.daily_hazard, threshold),
        counterfactual_exit=last_day,
    )


def _find_crossing_year(yearly_hazard: Array, threshold: Array) -> tuple[Array, Array, Array]:
    """Find the year in which each person's cumulative hazard reaches `threshold`.

    Return the indices of the people who reach it, that year, and the part of `threshold` remaining
    at the start of that year.
    """
    cumulative = yearly_hazard.cumsum(axis=0)
    person_indices = np.flatnonzero(cumulative[-1] >= threshold)
    year = (cumulative[:, person_indices] >= threshold[person_indices]).argmax(axis=0)
    return (
        person_indices,
        year,
        threshold[person_indices]
        - cumulative[year, person_indices]
        + yearly_hazard[year, person_indices],
    )


def _compute_untreated_event_day(daily_hazard: Array, threshold: Array) -> Array:
    """Return the day on which each person's cumulative hazard reaches `threshold`, or `NEVER`.

    `daily_hazard` has shape (years of follow-up, people). `ANNIVERSARIES` are the days on which
    those years start.
    """
    person_indices, year, remainder = _find_crossing_year(
        daily_hazard * np.diff(ANNIVERSARIES)[: len(daily_hazard), None], threshold
    )
    day = np.full(len(threshold), NEVER)
    day[person_indices] = ANNIVERSARIES[year] + np.ceil(
        remainder / daily_hazard[year, person_indices]
    ).clip(min=1)
    return day


def _compute_treated_event_day(
    config: SyntheticConfig, daily_hazard: Array, treatment: TreatmentHistory, threshold: Array
) -> Array:
    """Return the day on which the cumulative hazard under treatment reaches `threshold`.

    `daily_hazard` is the untreated hazard, with shape (years, people). `ANNIVERSARIES` are the days
    on which those years start. A treatment change on day d alters the hazard from day d + 1. The
    result is `NEVER` if `threshold` is not reached.
    """
    # Each treatment's log hazard ratio, by anniversary and person.
    effects = compute_log_hazard_ratios(config, treatment)
    # First compute the hazard at the start of each year.
    if config.outcomes == "total_effects":
        # Each treatment multiplies the hazard by a fixed hazard ratio.
        daily_hazard = daily_hazard * np.exp(np.sum(list(effects.values()), axis=0)[:-1])
    else:
        # Treatment acts through the risk factors, such as blood pressure, measured at annual
        # visits. Its fixed hazard ratio applies only from the change until the next visit.
        daily_hazard = daily_hazard * compute_layer_hazard_ratios(treatment, daily_hazard)

    def split_person_years(year: Array, person_indices: Array) -> tuple[Array, Array]:
        """Split each person's `year` at treatment changes; return interval lengths and hazards.

        Both results have shape (intervals, person-years). `EXPOSURES` names the treatments,
        including smoking, each of which can change once a year.
        """
        start = ANNIVERSARIES[year]
        end = ANNIVERSARIES[year + 1]
        change_days = np.array(
            [
                np.minimum(treatment.change_day[name][year, person_indices], end)
                for name in EXPOSURES
            ]
        )
        log_hazard_changes = np.array(
            [
                effects[name][year + 1, person_indices] - effects[name][year, person_indices]
                for name in EXPOSURES
            ]
        )
        interval_limits = np.vstack([start, np.sort(change_days, axis=0), end])
        # In each interval, sum the effects of the changes made on or before its start.
        log_ratio = (log_hazard_changes * (change_days <= interval_limits[:-1, None])).sum(axis=1)
        interval_hazards = daily_hazard[year, person_indices] * np.exp(log_ratio)
        return np.diff(interval_limits, axis=0), interval_hazards

    # Integrate the hazard over each year, interval by interval if treatment changed in that year.
    yearly_hazard = daily_hazard * np.diff(ANNIVERSARIES)[: len(daily_hazard), None]
    changed_years = np.nonzero(np.minimum.reduce(list(treatment.change_day.values())) < NEVER)
    yearly_hazard[changed_years] = np.multiply(*split_person_years(*changed_years)).sum(axis=0)

    # Find the year of the event, then step through its intervals until `threshold` is reached.
    person_indices, year, remainder = _find_crossing_year(yearly_hazard, threshold)
    elapsed = np.zeros(len(person_indices))
    for days, hazard in zip(*split_person_years(year, person_indices), strict=True):
        elapsed += (remainder / hazard).clip(0, days)
        remainder -= days * hazard
    day = np.full(len(threshold), NEVER)
    day[person_indices] = ANNIVERSARIES[year] + np.ceil(elapsed).clip(min=1)
    return day
