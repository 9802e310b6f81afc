"""Simulation of the onset days of diagnoses and long-term prescriptions."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from chariot.synthetic.days import DAYS_PER_YEAR, NEVER
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import AGE_CENTILES, AGE_QUANTILES, SMOKER, TrueCovariates


@dataclass(frozen=True)
class ConditionParameters:
    """Prevalence of a condition, its risk factors, and its effect on the outcome."""

    prevalence_percent: tuple[float, float]  # of women and of men at entry
    age_slope: float  # log cumulative incidence per year of age; 0 means no onset after entry
    hazard_ratios: tuple[float, float]  # for the outcome, at ages 40 and 80
    risk_factor_effects: dict[str, float] = field(default_factory=dict)  # log ratios per SD


CONDITIONS = {
    "hypertension": ConditionParameters((8.5, 7.4), 0.07, (1.7, 1.05), {"sbp": 0.5, "bmi": 0.25}),
    "type1": ConditionParameters((0.3, 0.5), 0, (3.7, 1.9)),
    "type2": ConditionParameters((2.1, 2.5), 0.055, (2.6, 1.3), {"bmi": 0.6}),
    "ra": ConditionParameters((0.6, 0.2), 0.045, (1.5, 1.3)),
    "af": ConditionParameters((0.5, 0.6), 0.085, (2.8, 1.5)),
    "ckd": ConditionParameters((0.7, 0.5), 0.08, (2.1, 1.15), {"sbp": 0.2}),
    "smi": ConditionParameters((1.5, 1.4), 0.012, (1.3, 1.15)),
    "fhcvd": ConditionParameters((7.1, 5.6), 0.02, (1.55, 1.1)),
    "migraine": ConditionParameters((7.1, 2.9), 0.008, (1.5, 1.07)),
    "sle": ConditionParameters((0.12, 0.02), 0, (2.1, 1.2)),
    "corticosteroids": ConditionParameters((0.7, 0.5), 0.04, (1.7, 1.3)),
    "antipsychotics": ConditionParameters((0.4, 0.5), 0.01, (1.1, 1.35)),
    "copd": ConditionParameters((0.8, 0.9), 0.07, (2.0, 1.2), {"smoking": 0.6}),
    "intellectual_disability": ConditionParameters((0.3, 0.5), 0, (1.2, 1.3)),
    "downs_syndrome": ConditionParameters((0.05, 0.05), 0, (1.6, 1.8)),
    "oral_cancer": ConditionParameters((0.03, 0.06), 0.05, (2.1, 1.0)),
    "brain_cancer": ConditionParameters((0.03, 0.03), 0, (4.0, 1.4)),
    "lung_cancer": ConditionParameters((0.04, 0.04), 0.075, (1.45, 1.3), {"smoking": 0.6}),
    "blood_cancer": ConditionParameters((0.2, 0.2), 0.035, (2.4, 1.1)),
    "pre_eclampsia": ConditionParameters((0.3, 0), 0, (1.25, 1.15)),
    "postnatal_depression": ConditionParameters((1.3, 0), 0, (1.25, 1.05)),
    "impotence": ConditionParameters((0, 4.0), 0.05, (1.48, 1.05)),
    # Not in the CHARIOT model; these are plausible values for other scores' predictors.
    "hiv": ConditionParameters((0.1, 0.2), 0, (1.4, 1.2)),
    "alcohol_abuse": ConditionParameters((1.0, 2.5), 0, (1.4, 1.2)),
    "anxiety": ConditionParameters((12, 7), 0, (1.1, 1.05)),
    "lvh": ConditionParameters((0.1, 0.2), 0.06, (1.6, 1.3), {"sbp": 0.4}),
}


@dataclass(frozen=True)
class ConditionHistories:
    """Onset day of each condition for each person, counted from entry."""

    onset: dict[str, Array]  # 0 or less if prevalent at entry
    # Cumulative incidence at entry; 0 for prevalent cases. It grows by exp(age_slope) per year.
    cumulative_incidence: dict[str, Array]

    def has_condition(self, name: str, day: int | Array = 0) -> Array:
        """Return a mask of the people whose onset of `name` is on or before `day`."""
        return self.onset[name] <= day


@cache
def _calibrate_incidence(name: str, sex: int) -> float:
    """Solve for the cumulative hazard of condition `name` at age 40, by fixed-point iteration.

    The solution gives the published prevalence when averaged over the cohort's age distribution.
    `sex` is 0 for women and 1 for men.
    """
    condition = CONDITIONS[name]
    # 500 evenly spaced quantiles represent the age distribution.
    ages = np.interp((np.arange(500) + 0.5) / 500, AGE_CENTILES, AGE_QUANTILES[sex])
    hazard_ratio = np.exp(condition.age_slope * (ages - 40))
    prevalence = condition.prevalence_percent[sex] / 100
    hazard_at_40 = prevalence  # starting value
    iteration_count = 20 if prevalence else 0
    for _ in range(iteration_count):
        implied_prevalence = -np.expm1(-hazard_at_40 * hazard_ratio).mean()
        hazard_at_40 *= prevalence / implied_prevalence
    return hazard_at_40


def simulate_histories(people: TrueCovariates) -> ConditionHistories:
    """Simulate the onset day of every condition in `CONDITIONS` from age and risk factors.

    Days count from cohort entry, and prevalent cases have day 0. Onset occurs when the cumulative
    hazard, which grows exponentially with age, reaches an Exp(1) draw.
    """
    # Smoking is standardised with a prevalence of 0.2, and hence an SD of 0.4.
    z_scores = people.z_scores | {"smoking": ((people.smoking == SMOKER) - 0.2) / 0.4}
    onset: dict[str, Array] = {}
    cumulative_incidence = {}
    for name, condition in CONDITIONS.items():
        log_ratio = condition.age_slope * (people.age - 40)
        for factor, effect in condition.risk_factor_effects.items():
            # Subtracting effect**2 / 2 keeps the mean hazard ratio at about 1.
            log_ratio += effect * z_scores[factor] - effect**2 / 2
        hazard_at_40 = people.select_by_sex(
            (_calibrate_incidence(name, sex=0), _calibrate_incidence(name, sex=1))
        )
        entry_hazard = hazard_at_40 * np.exp(log_ratio)  # the cumulative hazard at entry
        if name == "type2":
            entry_hazard *= onset["type1"] > 0  # prevalent type 1 diabetes precludes type 2
        threshold = people.rng.exponential(name)  # `name` selects the random stream
        is_prevalent = threshold < entry_hazard
        onset[name] = np.where(is_prevalent, 0, NEVER)
        if condition.age_slope:
            with np.errstate(divide="ignore"):
                days = DAYS_PER_YEAR * np.log(threshold / entry_hazard) / condition.age_slope
            onset[name] = np.ceil(days).clip(0, NEVER).astype(np.int64)
            cumulative_incidence[name] = entry_hazard * ~is_prevalent
    return ConditionHistories(onset, cumulative_incidence)
