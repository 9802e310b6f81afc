"""Simulation of the values recorded at cohort entry. Values are missing at random."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.conditions import ConditionHistories
from chariot.synthetic.days import NEVER
from chariot.synthetic.keyed_random import Array, KeyedRandom
from chariot.synthetic.population import SMOKER, TrueCovariates

# Log odds of a missing value: (intercepts for a healthy woman and man aged 40, slope per decade of
# age, effect of `is_ill`).
MISSINGNESS_LOG_ODDS = {
    "sbp": ((-1.3, -0.27), -0.25, -2.5),
    "bmi": ((-0.5, -0.05), -0.03, -1.0),
    "nonhdl": ((2.2, 2.1), -0.5, -2.2),
    "smoking": ((-2.35, -1.65), -0.1, -1.5),
    "ethnicity": ((-1.95, -1.3), -0.05, -0.5),
    "imd": ((-6.9, -6.9), 0, 0),
    "creatinine": ((0.9, 1.3), -0.45, -2.2),
}
LDL_TO_NONHDL = 1.24
MAX_RECENT_DAYS = 364  # earliest consultation in the year before entry, in days before entry
MIN_OLDER_DAYS = 370  # older records are at least this many days before entry


@dataclass(frozen=True)
class BaselineRecords:
    """Per-person missingness indicators, measurement days and extra predictors at entry."""

    is_ill: Array
    is_recorded: dict[str, Array]
    measurement_day: dict[str, Array]  # -NEVER when unrecorded
    extra_columns: dict[str, Array]  # predictors used only by published scores and other models


def compute_consultation_day(index: Array, consultation_count: Array) -> Array:
    """Return the day of consultation number `index`, counting back from cohort entry (day 0).

    Each person's consultations are evenly spaced over the year before entry. Consultation 0 is on
    the day of entry, and the others are on negative days.
    """
    return -(index * MAX_RECENT_DAYS // np.maximum(consultation_count - 1, 1))


def draw_past_day(rng: KeyedRandom, name: str, consultation_count: Array, max_days: int) -> Array:
    """Draw the day of one record per person, up to `max_days` before cohort entry (day 0).

    With probability 0.45 the record is recent: it falls on one of the person's consultation days in
    the year before entry. Any other day in that year would add to their `consultation_count`, so
    all other records are over a year old. `name` names the random stream.
    """
    is_recent = rng.bernoulli(f"{name} recent", 0.45) & (consultation_count > 0)
    consultation = compute_consultation_day(
        rng.integer(f"{name} day", 0, consultation_count - 1), consultation_count
    )
    return np.where(is_recent, consultation, -rng.integer(f"{name} day", MIN_OLDER_DAYS, max_days))


def simulate_baseline(
    config: SyntheticConfig, people: TrueCovariates, histories: ConditionHistories
) -> BaselineRecords:
    """Simulate which values are recorded at cohort entry, and on which days they were measured.

    Also simulate the extra predictors that published scores use, such as creatinine.

    Pairs of constants are for (women, men). The string passed to a draw names its random stream.
    """
    rng = people.rng
    is_ill = (
        histories.has_condition("hypertension")
        | histories.has_condition("type1")
        | histories.has_condition("type2")
        | histories.has_condition("ckd")
    )
    is_recorded = {}
    for name, (intercepts, per_decade, illness_effect) in MISSINGNESS_LOG_ODDS.items():
        probability = expit(
            people.select_by_sex(intercepts)
            + per_decade * (people.age - 40) / 10
            + illness_effect * is_ill
        )
        is_recorded[name] = ~rng.bernoulli(f"{name} missing", config.missingness * probability)
    # The number of consultation days in the year before entry.
    record_days = rng.geometric("record days", mean=1.5 + people.age / 40 + 3 * is_ill).clip(
        max=100
    )
    # An unrecorded value gets the sentinel day -NEVER.
    measurement_day = {
        name: np.where(
            is_recorded[name], draw_past_day(rng, name, record_days, max_days=1800), -NEVER
        )
        for name in ("sbp", "bmi", "nonhdl", "creatinine")
    }

    def mask_unrecorded(values: Array, mask: Array) -> Array:
        return np.where(mask, values, np.nan)

    def draw_missing(name: str, probability: float) -> Array:
        """Draw a missingness mask with `probability`, scaled by the `missingness` setting."""
        return rng.bernoulli(name, config.missingness * probability)

    sbp = people.factors["sbp"]
    nonhdl = people.factors["nonhdl"]
    # `sbp_sd` is the within-person SD of systolic pressure. It, HDL and creatinine are log-normal.
    sbp_sd = np.round(8 * np.exp(0.45 * rng.normal("sbp sd") + 0.2 * people.z_scores["sbp"]))
    # Keep readings one SD either side of `sbp` within the valid range of 70 to 210 mmHg.
    sbp_sd = np.minimum(sbp_sd, np.minimum(sbp - 71, 209 - sbp))
    hdl = people.select_by_sex((1.55, 1.25)) * np.exp(
        0.22 * rng.normal("hdl") - 0.08 * people.z_scores["bmi"]
    )
    # The lower limit keeps the ratio of total to HDL cholesterol below 16.
    hdl = np.maximum(hdl, 0.5 + nonhdl / 15).round(2)
    # Some people have only an LDL result, and the others have a full lipid panel.
    ldl_only = is_recorded["nonhdl"] & draw_missing("ldl only", 0.03)
    has_panel = is_recorded["nonhdl"] & ~ldl_only
    ldl = np.maximum(nonhdl * (0.8 + 0.05 * rng.normal("ldl")), 0.5).round(1)
    # If only LDL is recorded, multiplying it by `LDL_TO_NONHDL` must give back `nonhdl`.
    ldl = np.where(ldl_only, (nonhdl / LDL_TO_NONHDL).round(3), ldl)
    creatinine = people.select_by_sex((68, 85)) * np.exp(
        0.15 * rng.normal("creatinine")
        + 0.003 * (people.age - 50)
        + 0.45 * histories.has_condition("ckd")
    )
    # The amount smoked is 0 (light), 1 (moderate) or 2 (heavy). `smoking5` has the levels never, ex
    # and these three, or -1 if unrecorded. `ckd45` is kidney disease of stage 4 or 5.
    amount = rng.categorical("cigarettes", [0.5, 0.32, 0.18])
    extra_columns = {
        "sbp_sd": mask_unrecorded(sbp_sd, is_recorded["sbp"] & ~draw_missing("one reading", 0.45)),
        "cholhdl_ratio": mask_unrecorded((nonhdl + hdl) / hdl, has_panel),
        "cholesterol": mask_unrecorded((nonhdl + hdl).round(2), has_panel),
        "hdl": mask_unrecorded(hdl, has_panel),
        "ldl": mask_unrecorded(ldl, ldl_only | (has_panel & ~draw_missing("no ldl", 0.25))),
        "smoking5": np.where(
            is_recorded["smoking"], people.smoking + (people.smoking == SMOKER) * amount, -1
        ),
        "creatinine": mask_unrecorded(creatinine.round(), is_recorded["creatinine"]),
        "ckd45": histories.has_condition("ckd") & rng.bernoulli("ckd45", 0.12),
        "record_days": record_days,
    }
    return BaselineRecords(is_ill, is_recorded, measurement_day, extra_columns)
