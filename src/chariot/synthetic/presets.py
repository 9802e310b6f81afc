"""Simulation of a clinical trial and a biobank population, with time-constant hazards."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.days import DAYS_PER_YEAR
from chariot.synthetic.keyed_random import Array, KeyedRandom
from chariot.synthetic.outcomes import build_follow_up_columns


@dataclass(frozen=True)
class PresetPopulation:
    """Covariates, event rates and censoring days of a simulated trial or biobank."""

    values: dict[str, Array]
    missing_proportions: dict[str, float]  # by column; missing completely at random
    rates: dict[str, Array]  # annual rates, by outcome
    death_rate: Array
    last_day: Array


def simulate_preset_tables(config: SyntheticConfig, serial_numbers: range) -> dict[str, pa.Table]:
    """Simulate the cohort tables of the trial or biobank population.

    Each outcome has its own columns, such as `time_stroke` and `event_stroke`. The columns `time`
    and `event` describe whichever outcome occurs first. The `truth` table has each outcome's true
    annual rate.
    """
    rng = KeyedRandom.from_seed(config.seed, config.population, np.array(serial_numbers))
    people = (_simulate_trial if config.population == "trial" else _simulate_biobank)(rng, config)

    def draw_event_day(name: str, rate: Array) -> Array:
        """Draw exponential event times in days, for an annual `rate`, from random stream `name`."""
        return np.ceil(DAYS_PER_YEAR * rng.exponential(name) / np.maximum(rate, 1e-12))

    death_rate_multiplier = config.other_deaths
    death = draw_event_day("death", death_rate_multiplier * people.death_rate)
    rates = {f"_{name}": config.hazard_multiplier * rate for name, rate in people.rates.items()}
    days = {suffix: draw_event_day(suffix, rate) for suffix, rate in rates.items()}
    patid = pa.array(np.array(serial_numbers) + 1).cast(pa.string())
    first_outcome_day = np.minimum.reduce(list(days.values()))
    columns = {"patid": patid} | build_follow_up_columns(
        {"": first_outcome_day, **days}, np.minimum(people.last_day, death), death
    )
    for name, values in people.values.items():
        is_missing = rng.bernoulli(
            f"{name} missing", config.missingness * people.missing_proportions.get(name, 0)
        )
        columns[name] = pa.array(
            values.astype(np.int8) if values.dtype == bool else values, mask=is_missing
        )
    # These populations have no treatment changes or follow-up visits, so those tables are empty.
    no_strings = pa.array([], pa.string())
    empty_columns = {"patid": no_strings, "day": pa.array([], pa.int32())}
    return {
        "patients": pa.table(columns),
        "changes": pa.table(empty_columns | {"exposure": no_strings, "status": no_strings}),
        "visits": pa.table(empty_columns),
        "truth": pa.table(
            {"patid": patid} | {f"rate{suffix}": rate for suffix, rate in rates.items()}
        ),
    }


def _draw_category(rng: KeyedRandom, name: str, proportions: Mapping[str, float | Array]) -> Array:
    """Draw a key of `proportions` per person, with probability proportional to its value."""
    return np.array(list(proportions))[rng.categorical(name, list(proportions.values()))]


def _multiply_hazard_ratios(*factors: tuple[float, Array]) -> Array:
    """Return the product of `ratio ** value` over the (ratio, value) pairs."""
    return np.exp(sum(np.log(ratio) * value for ratio, value in factors))


def _simulate_trial(rng: KeyedRandom, _: SyntheticConfig) -> PresetPopulation:
    """Simulate a secondary prevention trial, with acute coronary syndrome and stroke as outcomes.

    Prevalences and hazard ratios are those of the SELECT trial, as reported by Bøg et al. The
    string passed to each draw names its random stream: the same name gives the same values.

    `chd` is coronary heart disease, `af` atrial fibrillation, `tia` transient ischaemic attack,
    `hscrp` C-reactive protein, and `uacr` the urine albumin-creatinine ratio.
    """
    bernoulli = rng.bernoulli
    normal = rng.normal
    acs = bernoulli("prior_acs", 0.764)
    chd = bernoulli("chd", np.where(acs, 0.97, 0.34))
    stroke = bernoulli("prior_stroke", np.where(acs, 0.06, 0.79))
    sex = _draw_category(rng, "sex", {"female": 0.277, "male": 0.723})
    smoking = _draw_category(rng, "smoking", {"never": 0.348, "ex": 0.485, "current": 0.168})
    proportions = {"treated": 0.5, "apnoea": 0.146, "copd": 0.084, "af": 0.092, "tia": 0.043}
    proportions |= {
        "cerebrovascular": 0.067,
        "antiplatelets": 0.862,
        "arthritis": 0.2,
        "diabetes": 0,
    }
    values = {name: bernoulli(name, proportion) for name, proportion in proportions.items()} | {
        "sex": sex,
        "smoking": smoking,
        "prior_acs": acs,
        "chd": chd,
        "prior_stroke": stroke,
        "revascularisation": chd & bernoulli("revascularisation", 0.82),
        "angina_drugs": bernoulli("angina_drugs", np.where(chd, 0.45, 0.17)),
        "age": np.round(61.6 + 8.9 * normal("age")).clip(45, 93),
        "sbp": np.round(130.9 + 15 * normal("sbp")),
        "cholhdl_ratio": np.round(3.55 * np.exp(0.28 * normal("ratio")), 2),
        "hdl": np.round(1.15 * np.exp(0.2 * normal("hdl") - 0.1 * normal("ratio")), 2),
        "hscrp": np.round(np.exp(0.66 + 1.13 * normal("hscrp")), 2).clip(0.01),
        "uacr": np.round(np.exp(0.05 + 1.4 * normal("uacr")), 2).clip(0.01, 100),
        "bmi": np.round(27 + 6.3 * rng.exponential("bmi") ** 0.85, 1),
        "hba1c": np.round(5.8 + 0.3 * normal("hba1c"), 1).clip(max=6.4),
        "pulse": np.round(69 + 10.7 * normal("pulse")),
    }
    male = sex == "male"
    centred_age = values["age"] - 62
    cholesterol_ratio = values["cholhdl_ratio"]  # total cholesterol / HDL
    # Each pair is (hazard ratio per unit, covariate value).
    acs_ratio = _multiply_hazard_ratios(
        (0.77, values["treated"]),
        (0.99, centred_age),
        (1.45, smoking == "current"),
        (1.67, male),
        (1.22, values["apnoea"]),
        (1.48, values["copd"]),
        (1.77, chd),
        (1.82, acs),
        (1.49, values["revascularisation"]),
        (1.25, cholesterol_ratio),
        (1.15, np.log(values["hscrp"])),
        (1.01, values["uacr"]),
        (1.71, values["angina_drugs"]),
        (0.79, values["angina_drugs"] & male),
        (0.94, cholesterol_ratio * acs),
    )
    stroke_ratio = _multiply_hazard_ratios(
        (0.90, values["treated"]),
        (1.03, centred_age),
        (1.51, values["af"]),
        (1.41, values["cerebrovascular"]),
        (1.40, stroke),
        (1.70, values["tia"]),
        (1.01, values["sbp"] - 131),
        (1.13, values["antiplatelets"]),
        (0.55, values["antiplatelets"] & ~stroke),
    )
    return PresetPopulation(
        values=values,
        missing_proportions={"sbp": 0.001, "cholhdl_ratio": 0.028, "hscrp": 0.007, "uacr": 0.026},
        rates={"acs": 0.00094 * acs_ratio, "stroke": 0.0063 * stroke_ratio},
        death_rate=np.full(len(centred_age), 0.0145),
        last_day=rng.integer("follow-up", 790, 1704),
    )


def _simulate_biobank(rng: KeyedRandom, config: SyntheticConfig) -> PresetPopulation:
    """Simulate a biobank of people aged 40 to 69 in three risk strata, with invented effects.

    The string passed to each draw names its random stream: the same name gives the same values.
    `z` has z-scores. Outside the low-risk stratum, `morbidity` raises BMI and disease prevalence.
    """
    bernoulli = rng.bernoulli
    normal = rng.normal
    sex = _draw_category(rng, "sex", {"female": 0.55, "male": 0.45})
    age = rng.integer("age", 40, 69).astype(float)
    age_multiplier = np.exp(0.05 * (age - 55))
    stratum = _draw_category(
        rng,
        "stratum",
        {"low risk": 0.62, "high risk": 0.24 * age_multiplier, "affected": 0.1 * age_multiplier},
    )
    morbidity = 0.5 * (stratum != "low risk")
    z = {name: normal(name) for name in ("pulse", "ldl", "urea", "neutrophils", "grip")}
    z |= {"bmi": normal("bmi") + 0.5 * morbidity, "sbp": 0.9 * normal("sbp") + (age - 55) / 25}
    diabetes = bernoulli("diabetes", 0.03 + 0.12 * morbidity)
    male = sex == "male"
    values = {
        "sex": sex,
        "stratum": stratum,
        "age": age,
        "bmi": np.round(26.5 * np.exp(0.16 * z["bmi"]), 1),
        "sbp": np.round(137 + 18 * z["sbp"]),
        "pulse": np.round(69 + 11 * z["pulse"]),
        "ldl": np.round(3.5 * np.exp(0.22 * z["ldl"]), 2),
        "glucose": np.round(5 * np.exp(0.1 * normal("glucose") + 0.35 * diabetes), 1),
        "urea": np.round(5.2 * np.exp(0.24 * z["urea"]), 1),
        "neutrophils": np.round(4 * np.exp(0.3 * z["neutrophils"]), 1),
        "grip": np.round((24 + 16 * male) * np.exp(0.2 * z["grip"])),
        "screen_hours": np.round(3.5 * np.exp(0.45 * normal("screen"))),
        "sleep_hours": np.round(7.1 + 1.1 * normal("sleep")),
        "bone_density": np.round(0.54 + 0.12 * normal("bone"), 2),
        "smoking": _draw_category(rng, "smoking", {"never": 0.55, "ex": 0.34, "current": 0.11}),
        "added_salt": _draw_category(
            rng, "salt", {"never": 0.56, "sometimes": 0.28, "usually": 0.12, "always": 0.04}
        ),
        "hypertension": bernoulli("hypertension", 0.1 + 0.9 * morbidity),
        "diabetes": diabetes,
        "lung_disease": bernoulli("lung_disease", 0.12),
        "family_history": bernoulli("family_history", 0.4),
        "variant": bernoulli("variant", 0.3),
    }
    # Each pair is (hazard ratio per unit, covariate value). Both outcomes share `common_ratio`.
    common_ratio = _multiply_hazard_ratios(
        (1.7, values["smoking"] == "current"),
        (1.15, values["smoking"] == "ex"),
        (1.7, diabetes),
        (1.3, values["hypertension"]),
        (1.2, z["neutrophils"]),
        (0.88, z["grip"]),
        (1.5, stratum == "high risk"),
        (5, stratum == "affected"),
    ) * np.exp(config.interaction * normal("bmi") * z["pulse"])
    heart_failure_ratio = _multiply_hazard_ratios(
        (1.09, age - 55), (1.6, male), (1.4, z["bmi"]), (1.25, z["pulse"]), (1.2, z["urea"])
    )
    coronary_ratio = _multiply_hazard_ratios(
        (1.06, age - 55),
        (2, male),
        (1.3, z["ldl"]),
        (1.2, z["sbp"]),
        (1.4, values["family_history"]),
    )
    annual_dropout_rate = 0.01
    dropout_day = np.ceil(DAYS_PER_YEAR * rng.exponential("leaves") / annual_dropout_rate)
    return PresetPopulation(
        values=values,
        missing_proportions={
            "ldl": 0.06,
            "glucose": 0.13,
            "urea": 0.06,
            "bone_density": 0.4,
            "diabetes": 0.01,
        },
        rates={
            "heart_failure": 0.0004 * common_ratio * heart_failure_ratio,
            "coronary": 0.001 * common_ratio * coronary_ratio,
        },
        death_rate=0.003 * np.exp(0.09 * (age - 55)),
        last_day=np.minimum(rng.integer("follow-up", 2400, 3650), dropout_day),
    )
