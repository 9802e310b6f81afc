"""Counterfactual hazard and risk of the outcome, with treatment fixed at its status at entry.

Matrices have shape (years of follow-up, people). Hazards are constant within each year. Each log
hazard ratio is linear in attained age, through its values at ages 40 and 80, which are rounded from
the published model.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.conditions import CONDITIONS, ConditionHistories
from chariot.synthetic.days import ANNIVERSARIES, DAYS_PER_YEAR
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import ETHNICITIES, FACTORS, REGIONS, TrueCovariates

# Events per 1,000 years in 2005, for a white non-smoker with the reference values and no condition.
CURVE_AGES = (22, 35, 45, 55, 65, 75, 85, 98)
CURVE_RATES = (
    (0.06, 0.28, 0.78, 1.95, 4.5, 10.5, 25, 70),
    (0.05, 0.38, 1.45, 4.0, 8.8, 17.7, 35, 80),
)
FACTOR_EFFECTS = {  # reference value, increment, hazard ratios per increment at ages 40 and 80
    "sbp": (125, 20, (1.28, 1.06)),
    "bmi": (26, 5, (1.1, 1.02)),
    "nonhdl": (3.6, 1, (1.18, 1.08)),
}
IMD_EFFECT = (1.6, 1.05)  # hazard ratios for IMD group 20 versus 10
SMOKING_EFFECTS = ((1, 1), (1.2, 1.08), (2.2, 1.35))
ETHNICITY_EFFECTS = {
    "white": (1, 1),
    "bangladeshi": (1.95, 1.05),
    "black african": (0.72, 0.66),
    "black caribbean": (0.78, 0.84),
    "chinese": (0.6, 0.75),
    "indian": (1.35, 1.15),
    "other asian": (1.3, 1.02),
    "other ethnic": (0.92, 0.86),
    "pakistani": (2.1, 1.15),
}
COMPETING_DEATH_RATIOS = {"lung_cancer": 8, "brain_cancer": 5, "blood_cancer": 2.5, "copd": 2}
DEATH_SLOPE = 0.1  # Gompertz slope: log death rate per year of age

RISK_YEARS = (5, 10)
WANING_START_YEARS = 5
WANING_TARGET_RATE = 5  # hazards shrink towards this many events per 1,000 person-years


@dataclass(frozen=True)
class UntreatedTrajectory:
    """Counterfactual risk factors, hazards and risks with no treatment change after entry."""

    factors: dict[str, Array]  # at each anniversary; shape (years + 1, people)
    frailty: Array
    daily_hazard: Array
    risks: dict[int, Array]  # by horizon in days


def _interpolate_log_ratio(hazard_ratios: object, scaled_age: Array) -> Array:
    """Interpolate log hazard ratios linearly between ages 40 (`scaled_age` 0) and 80 (1)."""
    at_40, at_80 = np.log(np.asarray(hazard_ratios, float)).T.astype(scaled_age.dtype)
    return at_40 + (at_80 - at_40) * scaled_age


def simulate_untreated_trajectory(
    config: SyntheticConfig, people: TrueCovariates, histories: ConditionHistories, years: int
) -> UntreatedTrajectory:
    """Simulate risk factors and the outcome's hazard for `years`, with no treatment change.

    Each risk factor follows its age trend plus a random walk. Arrays have shape (years, people).
    The log hazard is the sum of:

    - `expected_log_hazard`, from values known at entry. `config.waning` shrinks it towards a common
      value after `WANING_START_YEARS`.
    - `deviation`, from the random walks and incident conditions.
    - The log of a gamma frailty, whose SD is `config.unmeasured`.
    """
    elapsed = np.arange(years + 1.0)[:, None]
    age = people.age + elapsed[:-1] + 0.5  # at the middle of each year
    # Log hazard ratios are linear in `scaled_age`, which is 0 at age 40 and 1 at age 80.
    scaled_age = (age.clip(30, 85) - 40) / 40
    expected_log_hazard = _compute_entry_log_hazard(config, people, histories, age, scaled_age)
    deviation = np.zeros_like(expected_log_hazard)
    walk_variance = np.zeros_like(expected_log_hazard)

    factors = {}
    for name, factor in FACTORS.items():
        median = factor.compute_median(people.is_male, people.age + elapsed)
        trend = median - median[0]
        sd = config.drift * factor.yearly_sd
        steps = people.rng.fold_in(elapsed).uniform(f"{name} step") - 0.5
        steps[0] = 0
        # A uniform step of width 1 has variance 1/12, so this gives each step the SD `sd`.
        walk = sd * 12**0.5 * steps.cumsum(axis=0)
        factors[name] = people.factors[name] + trend + walk
        # With "total_effects", the trend and the walk change the hazard here. Otherwise the outcome
        # simulation applies their effect afterwards, using published odds ratios.
        if config.outcomes == "total_effects":
            _, increment, ratios_per_increment = FACTOR_EFFECTS[name]
            slope = _interpolate_log_ratio(ratios_per_increment, scaled_age) / increment
            expected_log_hazard += slope * trend[:-1]
            deviation += slope * walk[:-1]
            walk_variance += (slope * sd) ** 2 * elapsed[:-1]

    # A condition that starts during follow-up affects the hazard from the next follow-up year.
    for name in histories.cumulative_incidence:
        onset = histories.onset[name]
        person_indices = np.flatnonzero((onset > 0) & (onset <= ANNIVERSARIES[years]))
        is_present = onset[person_indices] <= ANNIVERSARIES[:years, None]
        deviation[:, person_indices] += is_present * _interpolate_log_ratio(
            CONDITIONS[name].hazard_ratios, scaled_age[:, person_indices]
        )

    if config.waning:
        target_log_hazard = np.log(
            config.hazard_multiplier * WANING_TARGET_RATE / 1000 / DAYS_PER_YEAR
        )
        expected_log_hazard[WANING_START_YEARS:] -= config.waning * (
            expected_log_hazard[WANING_START_YEARS:] - target_log_hazard
        )

    frailty = np.ones(len(people.age))
    if variance := config.unmeasured**2:
        frailty = variance * gammaincinv(1 / variance, people.rng.uniform("frailty"))
    return UntreatedTrajectory(
        factors,
        frailty,
        frailty * np.exp(expected_log_hazard + deviation),
        _compute_true_risks(histories, expected_log_hazard, walk_variance, variance, scaled_age),
    )


def _compute_entry_log_hazard(
    config: SyntheticConfig,
    people: TrueCovariates,
    histories: ConditionHistories,
    age: Array,
    scaled_age: Array,
) -> Array:
    """Return the log daily hazard by year and person, with covariates fixed at entry values.

    Only age and calendar time advance. `age` is attained age. `scaled_age` is the same, rescaled to
    0 at age 40 and 1 at age 80.
    """
    # Sum each person's log hazard ratios, in two columns: at age 40 and at age 80.
    log_ratios = np.log([ETHNICITY_EFFECTS[name] for name in ETHNICITIES])[people.ethnicity]
    log_ratios += np.log(SMOKING_EFFECTS)[people.smoking]
    # The deprivation (IMD) hazard ratio is for quantile group 20 versus 10.
    log_ratios += np.outer((people.imd - 10) / 10, np.log(IMD_EFFECT))
    for name, (reference, increment, ratios_per_increment) in FACTOR_EFFECTS.items():
        increment_count = (people.factors[name] - reference) / increment
        log_ratios += np.outer(increment_count, np.log(ratios_per_increment))
    for name, condition in CONDITIONS.items():
        log_ratios[histories.has_condition(name)] += np.log(condition.hazard_ratios)

    # The baseline log hazard is a cubic in age, fitted to rates per 1,000 person-years by sex.
    polynomial = np.polyfit(CURVE_AGES, np.log(np.transpose(CURVE_RATES) / 1000 / DAYS_PER_YEAR), 3)
    log_hazard = np.zeros_like(age)
    for coefficient in polynomial:  # Horner's method for the cubic in age
        log_hazard *= age
        log_hazard += people.select_by_sex(coefficient)
    ratio_by_region = dict.fromkeys(REGIONS, 1.0) | config.region_effects
    region_ratios = np.array(list(ratio_by_region.values()))
    log_multiplier = np.log(config.hazard_multiplier * region_ratios)[people.region]
    # `caltime` is the entry date in days since 2005. `secular_trend` is a hazard ratio per year.
    years_since_2005 = age + (people.caltime / DAYS_PER_YEAR - people.age)
    log_hazard += np.log(config.secular_trend) * years_since_2005
    return (
        log_hazard
        + log_multiplier
        + log_ratios[:, 0]
        + (log_ratios[:, 1] - log_ratios[:, 0]) * scaled_age
    )


def _compute_true_risks(
    histories: ConditionHistories,
    expected_log_hazard: Array,
    walk_variance: Array,
    frailty_variance: float,
    scaled_age: Array,
) -> dict[int, Array]:
    """Return each person's true risk given their covariates at entry, by horizon in days.

    The frailty, risk factor drift and incident conditions make a person's cumulative hazard H
    random, so the risk is 1 - E[exp(-H)]. H is approximated by a gamma distribution with matching
    mean and squared coefficient of variation. This is exact if only the frailty varies.

    `walk_variance` is the variance of the log hazard due to the drift, by year and person.
    """
    years = max(RISK_YEARS)
    scaled_age = scaled_age[:years].astype(np.float32)  # float32 speeds up the slowest loop
    elapsed = ANNIVERSARIES[:years, None] / DAYS_PER_YEAR
    mean = np.ones_like(scaled_age)
    variance = walk_variance[:years].astype(np.float32)  # relative to the squared mean
    # An incident condition multiplies the hazard by 1 + `excess`. Accumulate the mean and variance
    # of that multiplier, given the probability of being `disease_free` in each year.
    for name, incidence in histories.cumulative_incidence.items():
        condition = CONDITIONS[name]
        # Onset is Gompertz in age, so its cumulative hazard since entry is `growth * incidence`.
        growth = np.expm1(condition.age_slope * elapsed).astype(np.float32)
        disease_free = np.exp(-growth * incidence.astype(np.float32))
        excess = np.exp(_interpolate_log_ratio(condition.hazard_ratios, scaled_age)) - 1
        mean_excess = (1 - disease_free) * excess
        mean *= 1 + mean_excess
        variance += mean_excess * disease_free * excess / (1 + mean_excess) ** 2
    days = np.diff(ANNIVERSARIES)[:years, None]
    # Adding half the variance gives the mean of a log-normal hazard.
    yearly_hazard = days * mean * np.exp(expected_log_hazard[:years] + walk_variance[:years] / 2)
    variance_increments = np.diff(variance, axis=0, prepend=0)

    risks = {}
    for horizon in RISK_YEARS:
        # `remaining` is the expected cumulative hazard from each year to the horizon.
        remaining = yearly_hazard[:horizon][::-1].cumsum(axis=0)[::-1]
        mean_cumulative_hazard = remaining[0]
        # A random change in the hazard persists, so it scales all the remaining hazard.
        cumulative_hazard_variance = (variance_increments[:horizon] * remaining**2).sum(axis=0)
        squared_cv = cumulative_hazard_variance / mean_cumulative_hazard**2
        # Include the frailty, an independent multiplier with mean 1.
        squared_cv = np.maximum(squared_cv * (1 + frailty_variance) + frailty_variance, 1e-9)
        risks[int(ANNIVERSARIES[horizon])] = -np.expm1(
            -np.log1p(squared_cv * mean_cumulative_hazard) / squared_cv
        )
    return risks


def compute_competing_death_rate(
    config: SyntheticConfig, people: TrueCovariates, histories: ConditionHistories
) -> Array:
    """Return the annual rate of competing death at entry.

    The rate is Gompertz in age and depends only on covariates at entry, so censoring by competing
    death is conditionally independent of the outcome.
    """
    rate_at_age_62 = people.select_by_sex((0.0042, 0.0058))  # women, men
    smoking_ratio = np.array([0.75, 0.95, 1.7])[people.smoking]  # never, ex, current
    deprivation_ratio = np.exp(0.025 * (people.imd - 10.5))  # `imd` is 1 to 20, with mean 10.5
    rate = rate_at_age_62 * np.exp(DEATH_SLOPE * (people.age - 62))
    rate *= smoking_ratio * deprivation_ratio
    for name, ratio in COMPETING_DEATH_RATIOS.items():
        rate[histories.has_condition(name)] *= ratio
    # `other_deaths` is the user's multiplier. It may be 0, but the rate is used as a divisor.
    return np.maximum(config.other_deaths * rate, 1e-100)


def draw_competing_death_day(
    config: SyntheticConfig, people: TrueCovariates, histories: ConditionHistories
) -> Array:
    """Draw each person's day of competing death from a Gompertz distribution."""
    rate = compute_competing_death_rate(config, people, histories)
    # Invert the cumulative hazard at a unit exponential draw. "dies" names the random stream.
    years = np.log1p(DEATH_SLOPE * people.rng.exponential("dies") / rate) / DEATH_SLOPE
    return np.ceil(DAYS_PER_YEAR * years).astype(np.int64)
