"""Simulation of covariates at cohort entry, based on Table 2 of Pate et al. (2025).

Pairs of parameters are for (women, men) throughout.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.days import (
    DAYS_PER_YEAR,
    LAST_ENTRY_CALTIME,
    NEVER,
    compute_birth_caltime,
    date_to_caltime,
)
from chariot.synthetic.keyed_random import Array, KeyedRandom

REGIONS = {  # percent of practices
    "London": 24,
    "North East": 3,
    "North West": 16,
    "Yorkshire and The Humber": 4,
    "East Midlands": 3,
    "West Midlands": 14,
    "East of England": 4,
    "South West": 12,
    "South Central": 12,
    "South East Coast": 8,
}
ETHNICITIES = {  # percent of everyone; the rest have none recorded
    "white": (71, 63),
    "bangladeshi": (0.6, 0.7),
    "black african": (2.6, 2.4),
    "black caribbean": (1.2, 1.0),
    "chinese": (1.7, 1.2),
    "indian": (2.7, 2.8),
    "other asian": (2.2, 2.2),
    "other ethnic": (4.9, 4.5),
    "pakistani": (1.4, 1.6),
}
SMOKING_LEVELS = ("never", "ex", "current")
SMOKING_AMOUNTS = ("never", "ex", "light", "moderate", "heavy")
NON_SMOKER, EX_SMOKER, SMOKER = range(3)

AGE_CENTILES = (0, 0.08, 0.25, 0.5, 0.75, 0.87, 0.95, 0.985, 1)
AGE_QUANTILES = (
    (17.5, 18.4, 25, 34, 49, 61, 73, 81, 85.4),
    (17.5, 18.4, 25, 35, 48, 58.5, 69, 78, 85.4),
)
MIN_AGE_DAYS, AGE_LIMIT_DAYS = 6574, 31412

PRACTICE_COUNT, FIRST_PRACID = 1478, 22001


@dataclass(frozen=True)
class RiskFactorDistribution:
    """Skewed log-normal distribution of a risk factor, whose median depends on age and sex."""

    ages: tuple[float, ...]
    medians: tuple[tuple[float, ...], tuple[float, ...]]
    log_sd: tuple[float, float]
    skew: float
    yearly_sd: float
    limits: tuple[float, float]
    decimals: int

    def compute_median(self, is_male: Array, age: Array) -> Array:
        """Return the median for each sex and age, interpolated linearly between `ages`."""
        women, men = (np.interp(age, self.ages, medians) for medians in self.medians)
        return np.where(is_male, men, women)

    def clip_and_round(self, value: Array) -> Array:
        return np.clip(value, *self.limits).round(self.decimals)


FACTORS = {
    "sbp": RiskFactorDistribution(
        (18, 35, 80), ((112, 117, 142), (123, 127, 140)), (0.105, 0.11), 0.01, 3.5, (75, 205), 0
    ),
    "bmi": RiskFactorDistribution(
        (18, 55, 85),
        ((22.5, 26.2, 25.4), (23.2, 27.4, 26.2)),
        (0.185, 0.16),
        0.08,
        0.7,
        (18.1, 46.9),
        1,
    ),
    "nonhdl": RiskFactorDistribution(
        (18, 55, 85), ((2.8, 3.9, 3.8), (3.1, 4, 3.4)), (0.27, 0.28), -0.04, 0.2, (0.8, 11), 2
    ),
}


@dataclass(frozen=True)
class TrueCovariates:
    """True covariate values at entry, before missingness is applied."""

    rng: KeyedRandom
    serial_number: Array
    has_long_id: Array
    practice: Array
    region: Array
    is_male: Array
    birth_year: Array
    caltime: Array
    age: Array
    ethnicity: Array
    imd: Array
    smoking: Array
    factors: dict[str, Array]
    z_scores: dict[str, Array]  # each factor's z-score, given age and sex

    def select_by_sex(self, pair: tuple[float, float]) -> Array:
        """Return `pair[0]` for each woman and `pair[1]` for each man."""
        return np.where(self.is_male, pair[1], pair[0])

    @property
    def pracid(self) -> Array:
        """Each person's CPRD practice ID."""
        return FIRST_PRACID + self.practice

    def build_patid(self, pracid: Array) -> Array:
        """Return CPRD-style patient IDs, whose last five digits are the practice ID `pracid`.

        People with `has_long_id` get an ID too large for int64, to test the extraction.
        """
        stem = np.where(self.has_long_id, 95_000_000_000_000, 1_000_000) + self.serial_number
        return stem.astype(np.uint64) * np.uint64(100_000) + pracid.astype(np.uint64)


def list_region_names(config: SyntheticConfig) -> list[str]:
    """Return the name of each of `REGIONS` in the data.

    CPRD's 2024 file format (`delivery.layout`) merges two regions into "South East".
    """
    merged = ("South Central", "South East Coast") if config.delivery.layout == 2024 else ()
    return ["South East" if name in merged else name for name in REGIONS]


def factorize_regions(config: SyntheticConfig) -> tuple[list[str], Array]:
    """Return the distinct region names in the data, and the index in them of each of `REGIONS`."""
    names = list_region_names(config)
    levels = list(dict.fromkeys(names))
    return levels, np.array([levels.index(name) for name in names])


def assign_practice_regions() -> Array:
    """Return each practice's index into `REGIONS`, in the proportions given there."""
    cumulative_proportions = np.cumsum(list(REGIONS.values())) / 100
    return np.searchsorted(
        cumulative_proportions, (np.arange(PRACTICE_COUNT) + 0.5) / PRACTICE_COUNT
    )


def compute_last_collections(config: SyntheticConfig) -> Array:
    """Return the date of each practice's last data collection, in days since 2005-01-01.

    One practice in 25 stops contributing data before the study ends.
    """
    practice = np.arange(PRACTICE_COUNT)
    stops_early = practice % 25 == 24
    # Adding the practice's index to day 3000 staggers the early dates. The other practices continue
    # 400 days past the study's end.
    return np.where(stops_early, 3000 + practice, date_to_caltime(config.study_end) + 400)


def simulate_people(config: SyntheticConfig, serial_numbers: Array) -> TrueCovariates:
    """Simulate demographics, practice, risk factors and smoking status at cohort entry.

    `caltime` is the entry date in days since 2005-01-01, and `imd` is deprivation in 20 quantile
    groups. The string passed to each draw only names its random stream.
    """
    rng = KeyedRandom.from_seed(config.seed, "person", serial_numbers)
    is_male = rng.bernoulli("male", 0.49)
    birth_year, caltime = _draw_birth_and_entry(rng, is_male)
    age = (caltime - compute_birth_caltime(birth_year)) / DAYS_PER_YEAR
    practice = rng.integer("practice", 0, PRACTICE_COUNT - 1)
    # Every 25th practice stops contributing data early. Anyone who would enter after that is
    # reassigned to the previous practice.
    practice -= caltime >= np.where(
        practice % 25 == 24, compute_last_collections(config)[practice], NEVER
    )
    region = assign_practice_regions()[practice]
    imd = rng.integer("imd", 1, 20)

    # Draw z-scores with a variance of about 1. BMI rises with deprivation, and has a correlation of
    # about 0.28 with systolic blood pressure and with non-HDL cholesterol.
    centred_imd = imd - 10.5
    bmi_z_score = 0.99 * rng.normal("bmi") + 0.02 * centred_imd
    z_scores = {name: 0.28 * bmi_z_score + 0.96 * rng.normal(name) for name in ("sbp", "nonhdl")}
    z_scores["bmi"] = bmi_z_score
    factors = {}
    for name, factor in FACTORS.items():
        female_log_sd, male_log_sd = factor.log_sd
        log_sd = np.where(is_male, male_log_sd, female_log_sd)
        skewed = z_scores[name] + factor.skew * z_scores[name] ** 2
        factors[name] = factor.clip_and_round(
            factor.compute_median(is_male, age) * np.exp(log_sd * skewed)
        )

    # Ethnic minorities are more common in London (region 0) and at younger ages.
    minority_weight = np.where(region == 0, 2.1, 0.75) * np.exp(-0.018 * (age - 37))
    white_percent, *minority_percents = (
        np.where(is_male, men, women) for women, men in ETHNICITIES.values()
    )
    ethnicity = rng.categorical(
        "ethnicity", [white_percent, *(minority_weight * percent for percent in minority_percents)]
    )

    # Odds relative to never smoking. Ex-smoking rises with age. Current smoking peaks at age 35,
    # and rises with deprivation.
    ex_odds = np.where(is_male, 0.8, 0.68) * expit((age - 36) / 14)
    current_odds = np.where(is_male, 0.56, 0.36) * np.exp(
        0.05 * centred_imd - ((age - 35) / 55) ** 2
    )
    smoking = rng.categorical("smoking", [1, ex_odds, current_odds])
    # This deliberate anomaly gives every 50th person a patient ID too large for int64.
    has_long_id = (serial_numbers % 50 == 49) & config.delivery.traps.long_identifiers
    return TrueCovariates(
        rng,
        serial_numbers,
        has_long_id,
        practice,
        region,
        is_male,
        birth_year,
        caltime,
        age,
        ethnicity,
        imd,
        smoking,
        factors,
        z_scores,
    )


def _draw_birth_and_entry(rng: KeyedRandom, is_male: Array) -> tuple[Array, Array]:
    """Draw each person's birth year and entry date (`caltime`, in days since 2005-01-01).

    Most older people enter at the study's start. Most younger people enter later, on registering
    with a practice or on turning 18. The string passed to each draw names its random stream.
    """
    centile = rng.uniform("age")
    female_age, male_age = (np.interp(centile, AGE_CENTILES, ages) for ages in AGE_QUANTILES)
    age = np.where(is_male, male_age, female_age)
    # The probability of entering at the start rises from 8% at age 18 to 66% at age 60.
    enters_at_start = rng.bernoulli("from start", np.interp(age, (18, 30, 60), (0.08, 0.22, 0.66)))
    caltime = np.where(enters_at_start, 0, rng.integer("entry", 1, LAST_ENTRY_CALTIME))
    # Birthdays are on 1 July, half a year into the birth year, so 2005 becomes 2004.5. Anyone born
    # after 2001 would turn 18 after the last entry date.
    birth_year = np.round(2004.5 + caltime / DAYS_PER_YEAR - age).astype(np.int64).clip(max=2001)
    birth = compute_birth_caltime(birth_year)
    # Late entrants in the youngest 8% (age under 18.4) enter on turning 18. Their date is reset to
    # 0, and clipping every date to the eligible ages then moves it to that birthday.
    enters_at_min_age = (age < 18.4) & ~enters_at_start
    caltime = np.where(enters_at_min_age, 0, caltime).clip(
        birth + MIN_AGE_DAYS, birth + AGE_LIMIT_DAYS - 1
    )
    return birth_year, caltime.clip(min=0)


def draw_deregistration_day(people: TrueCovariates) -> Array:
    """Draw the day on which each person leaves their practice; the rate is highest in the young."""
    # Annual rates of leaving, interpolated between these ages.
    rate = np.interp(people.age, (18, 24, 35, 55, 75, 86), (0.12, 0.15, 0.08, 0.025, 0.02, 0.04))
    return np.ceil(DAYS_PER_YEAR * people.rng.exponential("leaves") / rate).astype(np.int64)
