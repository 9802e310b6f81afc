"""Year-by-year simulation of drug use, smoking status and risk factor measurements.

Each exposure changes at most once a year, on a random day. The rate depends only on age, the
exposure's history and the latest visit's values, so inverse probability weighting is valid. A non-
zero `unmeasured` frailty violates this assumption.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.baseline import BaselineRecords
from chariot.synthetic.conditions import ConditionHistories
from chariot.synthetic.days import ANNIVERSARIES, DAYS_PER_YEAR, NEVER, SUPPLY_DAYS, VISIT_COUNT
from chariot.synthetic.hazard import UntreatedTrajectory
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import EX_SMOKER, FACTORS, SMOKER, TrueCovariates

DRUGS = ("statin", "antihypertensive")
EXPOSURES = (*DRUGS, "smoking")

STOP_RATES = {"statin": 0.13, "antihypertensive": 0.13}  # annual rates at age 60
RESTART_RATE = 0.45
SMOKING_RATES = (0.008, 0.13, 0.17)  # annual rates of starting, relapsing and quitting
MIN_BREAK_DAYS = 3  # so that no six-month window contains issues of two episodes

# Change in each measurement from taking a drug, or from not smoking.
MEASUREMENT_SHIFTS = {
    "statin": {"sbp": -2.62, "bmi": 0.33, "nonhdl": -1.3268},
    "antihypertensive": {"sbp": -12.0},
    "smoking": {"sbp": -3.5, "bmi": 0.66, "nonhdl": 0.069},
}
# Annual probability of a measurement, for a healthy person aged 40.
MEASUREMENT_PROBABILITIES = {
    "sbp": 0.3,
    "bmi": 0.17,
    "nonhdl": 0.08,
}

# The published odds ratios for risk factor changes (Pate et al. 2025).
# Factor: (odds ratio per unit, floor, cap on the absolute change).
FACTOR_ODDS_RATIOS = {
    "sbp": (1.02655660885, 120, 40),
    "bmi": (1.02368898199, 24, np.inf),
    "nonhdl": (1.23088891104, 2.6, np.inf),
}
START_SMOKING_ODDS_RATIO, STOP_SMOKING_ODDS_RATIO = 1.496817, 0.8511499

# Converting an odds ratio needs a horizon. The current hazard over this many years approximates the
# five-year risk.
HORIZON_YEARS = 6


@dataclass(frozen=True)
class TreatmentHistory:
    """Exposures and measurements, as (anniversaries, people) or (years, people) matrices."""

    status: dict[str, Array]  # by anniversary
    change_day: dict[str, Array]  # by year; NEVER without a change
    is_measured: dict[str, Array]  # by year
    review_day: Array  # by year: the day of measurement, no earlier than that year's changes
    latest_values: dict[str, Array]  # by anniversary: last measured value, or the value at entry
    first_smoking_record: Array  # day; 0 if recorded by entry

    def list_recorded_changes(self, exposure: str) -> tuple[Array, Array, Array]:
        """Return the person index, day and new status of each recorded change of `exposure`.

        - Drug (0 off, 1 on): use at entry is listed as a change on day 0.
        - Smoking (0 never, 1 ex, 2 current): the status at entry may be first recorded only later.
          It is then listed as a change on that day, unless it has already changed.
        """
        days = self.change_day[exposure]  # by year and person; `NEVER` if there is no change
        status = self.status[exposure]
        year, person_indices = np.nonzero(days < NEVER)
        if exposure == "smoking":
            initial_day = self.first_smoking_record
            initial_rows = np.flatnonzero((initial_day > 0) & (initial_day < days.min(axis=0)))
        else:
            initial_day = np.zeros(days.shape[1], int)
            initial_rows = np.flatnonzero(status[0])
        return (
            np.concatenate([initial_rows, person_indices]),
            np.concatenate([initial_day[initial_rows], days[year, person_indices]]),
            np.concatenate([status[0, initial_rows], status[year + 1, person_indices]]),
        )


def simulate_treatment(
    config: SyntheticConfig,
    people: TrueCovariates,
    histories: ConditionHistories,
    baseline: BaselineRecords,
    trajectory: UntreatedTrajectory,
) -> TreatmentHistory:
    """Simulate changes in drug use and smoking, and the measurements taken, in each year.

    - `status` is each exposure's level at each anniversary of entry: off or on for a drug, and
      never, ex or current for smoking.
    - The rate of starting a drug depends on the measurements known at the latest yearly visit.
      It is multiplied by the setting `config.drop_in`.
    - `review_day` is the day on which a year's measurements are taken, after that year's changes.
    - A change of status shifts subsequent measurements by `MEASUREMENT_SHIFTS`.

    The string passed to a draw names its random stream.
    """
    years, person_count = trajectory.daily_hazard.shape
    rng = people.rng
    status = {name: np.zeros((years + 1, person_count), np.int8) for name in EXPOSURES}
    status["smoking"][0] = people.smoking
    for name, log_odds in _compute_use_log_odds(people, histories).items():
        status[name][0] = rng.bernoulli(f"{name} at entry", expit(log_odds))
    change_day = {name: np.full((years, person_count), NEVER, np.int32) for name in EXPOSURES}
    is_measured = {name: np.zeros((years, person_count), bool) for name in FACTORS}
    latest_values = {name: np.tile(people.factors[name], (years + 1, 1)) for name in FACTORS}
    review_day = np.zeros((years, person_count), np.int32)

    ever_measured = {name: baseline.is_recorded[name].copy() for name in FACTORS}
    medians = {
        name: FACTORS[name].compute_median(people.is_male, people.age) for name in ("sbp", "nonhdl")
    }
    ever_used = {name: status[name][0] > 0 for name in DRUGS}
    earliest_change_day = {name: np.zeros(person_count, np.int32) for name in EXPOSURES}
    unmeasured_probabilities = _compute_unmeasured_probabilities(config, people, baseline)
    # If smoking is unrecorded at entry, it is first recorded after a mean of 900 days.
    first_record = np.ceil(900 * rng.exponential("asked about smoking")).astype(np.int64)
    first_record[baseline.is_recorded["smoking"]] = 0

    for year in range(years):
        start, end = ANNIVERSARIES[year : year + 2]
        if year <= VISIT_COUNT:  # after the last visit, `initiation_rates` are carried forward
            observed = {
                name: np.where(ever_measured[name], latest_values[name][year], medians[name])
                for name in medians
            }
            is_smoker = (status["smoking"][year] == SMOKER) & (first_record <= start)
            initiation_rates = _compute_initiation_rates(
                people, histories, observed, is_smoker, start
            )
        age = people.age + year
        # Up to age 70, older people start drugs more often and stop them less often.
        age_multiplier = np.exp(0.045 * (age.clip(max=70) - 60))
        review_day[year] = rng.integer(f"review {year}", start + 1, end)
        for name in EXPOSURES:
            current = status[name][year]
            if name == "smoking":
                rate = np.take(SMOKING_RATES, current)
                next_status = np.where(current == SMOKER, EX_SMOKER, SMOKER)
            else:
                start_rate = (
                    config.drop_in * trajectory.frailty * age_multiplier * initiation_rates[name]
                )
                stop_rate = STOP_RATES[name] / age_multiplier
                rate = np.where(
                    current, stop_rate, start_rate + ever_used[name] * RESTART_RATE * age_multiplier
                )
                next_status = 1 - current
            with np.errstate(divide="ignore"):
                waiting_years = rng.exponential(f"{name} {year}") / rate
            person_indices = np.flatnonzero(waiting_years < 1)
            day = np.maximum(
                start + np.ceil(waiting_years[person_indices] * (end - start)),
                earliest_change_day[name][person_indices],
            )
            change_day[name][year, person_indices] = day
            status[name][year + 1] = current
            status[name][year + 1, person_indices] = next_status[person_indices]
            review_day[year, person_indices] = np.maximum(review_day[year, person_indices], day)
            if name == "smoking":
                first_record[person_indices] = np.minimum(first_record[person_indices], day)
            else:
                # The next change must wait for one prescription's supply, or for a minimum break.
                earliest_change_day[name][person_indices] = day + np.where(
                    next_status[person_indices], SUPPLY_DAYS, MIN_BREAK_DAYS
                )
                ever_used[name][person_indices] = True

        status_change = {name: status[name][year + 1] - status[name][0] for name in DRUGS}
        # +1 for having quit smoking since entry, and -1 for having started.
        status_change["smoking"] = (people.smoking == SMOKER) * 1 - (
            status["smoking"][year + 1] == SMOKER
        )
        # Taking either drug multiplies the probability of having no measurement by 0.4.
        is_monitored = (status["statin"][year + 1] | status["antihypertensive"][year + 1]) > 0
        for name, factor in FACTORS.items():
            probability = unmeasured_probabilities[name] * np.where(is_monitored, 0.4, 1)
            is_sampled = is_measured[name][year] = ~rng.bernoulli(
                f"{name} measured {year}", probability
            )
            shift = sum(
                status_change[exposure] * shifts[name]
                for exposure, shifts in MEASUREMENT_SHIFTS.items()
                if name in shifts
            )
            value = factor.clip_and_round(trajectory.factors[name][year + 1] + shift)
            latest_values[name][year + 1] = np.where(is_sampled, value, latest_values[name][year])
            ever_measured[name] |= is_sampled
    return TreatmentHistory(
        status, change_day, is_measured, review_day, latest_values, first_record
    )


def _compute_use_log_odds(
    people: TrueCovariates, histories: ConditionHistories
) -> dict[str, Array]:
    """Return each person's log odds of using each drug at entry."""
    # The intercepts are for (women, men) aged 60. The age effect is constant above 72.
    age = people.age.clip(max=72) - 60
    diabetes = histories.has_condition("type1") | histories.has_condition("type2")
    hypertension = histories.has_condition("hypertension")
    return {
        "statin": people.select_by_sex((-2.7, -2.45))
        + 0.085 * age
        + 2.7 * diabetes
        + 1.2 * hypertension,
        "antihypertensive": people.select_by_sex((-2.1, -2.35))
        + 0.05 * age
        + 3.7 * hypertension
        + 1.0 * diabetes
        + 2.0 * histories.has_condition("af"),
    }


def _compute_initiation_rates(
    people: TrueCovariates,
    histories: ConditionHistories,
    observed: dict[str, Array],
    is_smoker: Array,
    day: int,
) -> dict[str, Array]:
    """Return the annual rate of starting each drug at age 60, given the values known at `day`.

    `observed` has the latest systolic blood pressure and non-HDL cholesterol. Each rate is a base
    rate, given for (women, men), times a rate ratio that is log-linear in the covariates.
    """
    diabetes = histories.has_condition("type1", day) | histories.has_condition("type2", day)
    hypertension = histories.has_condition("hypertension", day)
    sbp = (observed["sbp"] - 130) / 20  # per 20 mmHg above 130
    nonhdl = observed["nonhdl"] - 3.8  # per mmol/L above 3.8
    statin_log_ratio = (
        0.3 * nonhdl + 0.1 * sbp + 0.9 * diabetes + 0.4 * hypertension + 0.25 * is_smoker
    )
    antihypertensive_log_ratio = 0.45 * sbp + 0.9 * hypertension + 0.4 * diabetes
    return {
        "statin": people.select_by_sex((0.02, 0.024)) * np.exp(statin_log_ratio),
        "antihypertensive": people.select_by_sex((0.042, 0.032))
        * np.exp(antihypertensive_log_ratio),
    }


def _compute_unmeasured_probabilities(
    config: SyntheticConfig, people: TrueCovariates, baseline: BaselineRecords
) -> dict[str, Array]:
    """Return each person's annual probability that each risk factor is not measured.

    `MEASUREMENT_PROBABILITIES` are for a healthy 40-year-old. Older and ill people attend the
    practice more often, and each attendance is an independent opportunity for a measurement.
    """
    # `config.outcomes` selects how outcomes are simulated. The alternative to "total_effects"
    # computes the hazard from yearly measurements, so none may be missing.
    scale = config.missingness if config.outcomes == "total_effects" else 0
    relative_attendance = np.exp(0.02 * (people.age - 40) + 1.0 * baseline.is_ill)
    return {
        name: scale * (1 - probability) ** relative_attendance
        for name, probability in MEASUREMENT_PROBABILITIES.items()
    }


def compute_log_hazard_ratios(
    config: SyntheticConfig, treatment: TreatmentHistory
) -> dict[str, Array]:
    """Return the log hazard ratio of each drug and of smoking, relative to the status at entry.

    Each array has shape (anniversaries of cohort entry, people). `status` is an index into an
    exposure's levels: off or on for a drug, and never, ex or current for smoking. An ex-smoker has
    the effects of both starting and stopping.
    """
    effects = config.effects
    smoking = np.zeros(3)  # log hazard ratios of never, ex and current smokers
    smoking[[EX_SMOKER, SMOKER]] = np.log(effects.starts_smoking)
    smoking[EX_SMOKER] += np.log(effects.stops_smoking)
    log_ratios = {name: np.log([1, getattr(effects, name)]) for name in DRUGS}  # off, on
    log_ratios["smoking"] = smoking
    return {
        name: by_status[treatment.status[name]] - by_status[treatment.status[name][0]]
        for name, by_status in log_ratios.items()
    }


def compute_layer_hazard_ratios(treatment: TreatmentHistory, daily_hazard: Array) -> Array:
    """Return hazard ratios by year and person for the risk factor changes since entry.

    The published model gives odds ratios for these changes, in its "intervention layer". Each is
    converted to the hazard ratio with the same effect on the risk within `HORIZON_YEARS`.

    The arrays in `treatment` have one row per anniversary of entry, starting at entry, and one
    column per person. Each year uses the values at its start, so the last row is not needed.
    """
    # The odds ratios are for never, ex- and current smokers.
    smoking = np.log(
        [1, START_SMOKING_ODDS_RATIO * STOP_SMOKING_ODDS_RATIO, START_SMOKING_ODDS_RATIO]
    )[treatment.status["smoking"]]
    log_odds_ratio = smoking - smoking[0]
    for name, (ratio_per_unit, floor, max_change) in FACTOR_ODDS_RATIOS.items():
        value = np.maximum(treatment.latest_values[name], floor)
        log_odds_ratio += np.log(ratio_per_unit) * (value - value[0]).clip(-max_change, max_change)
    # The limits prevent division by 0 and overflow.
    cumulative_hazard = (HORIZON_YEARS * DAYS_PER_YEAR * daily_hazard).clip(1e-12, 30)
    # A cumulative hazard H gives odds of exp(H) − 1, so H = log(1 + odds).
    adjusted_odds = np.exp(log_odds_ratio[:-1]) * np.expm1(cumulative_hazard)
    return np.log1p(adjusted_odds) / cumulative_hazard
