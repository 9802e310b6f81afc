"""Simulated cohorts with known risks, in which each patient starts or stops a drug at random."""

import numpy as np
import pandas as pd

import chariot

DAILY_BASELINE_HAZARD = 0.06 / 365.25  # per day, off the drug and at x = 0


def simulate_cohort(row_count, hazard_ratio, seed=1, user_proportion=0.5, last_day=5500):
    """Return a table of patients, and a table of the days on which they start or stop a drug.

    The column `drug` is 1 for users at baseline. Each patient changes at most once. The hazard is
    DAILY_BASELINE_HAZARD * exp(0.5 * x), times `hazard_ratio` while on the drug. Follow-up is
    censored by `last_day`.
    """
    rng = np.random.default_rng(seed)
    drug = rng.binomial(1, user_proportion, row_count)
    x = rng.normal(size=row_count)
    # On average, users stop after 3 years and non-users start after 6.
    change_day = np.ceil(rng.exponential(np.where(drug, 3, 6) * 365.25))
    hazard_before, hazard_after = (
        DAILY_BASELINE_HAZARD * np.exp(0.5 * x) * hazard_ratio ** np.array([drug, 1 - drug])
    )
    # Invert the piecewise-linear cumulative hazard at a unit exponential draw.
    exponential_draw = rng.exponential(size=row_count)
    remaining_hazard = exponential_draw - hazard_before * change_day
    event_day = np.ceil(
        np.where(
            remaining_hazard < 0,
            exponential_draw / hazard_before,
            change_day + remaining_hazard / hazard_after,
        )
    )
    censor_day = rng.integers(1500, 5500, row_count).clip(max=last_day)
    patients = pd.DataFrame({"patid": range(row_count), "x": x, "drug": drug}).assign(
        time=np.minimum(event_day, censor_day), event=event_day <= censor_day
    )
    changes = patients[["patid"]].assign(
        day=change_day, exposure="drug", status=np.where(drug, "off", "on")
    )
    return patients, changes[change_day < patients.time]


def add_day_zero_rows(patients, changes):
    """Return the table of treatment `changes`, plus a day-0 "on" record for each baseline user."""
    users = patients.loc[patients.drug == 1, ["patid"]]
    return pd.concat([users.assign(day=0, exposure="drug", status="on"), changes])


def compute_true_risk(patients, hazard_ratio, days=1826):
    """Return each patient's true risk by `days` if their baseline treatment never changed."""
    return -np.expm1(
        -days * DAILY_BASELINE_HAZARD * np.exp(0.5 * patients.x) * hazard_ratio**patients.drug
    )


def build_drug_config(hazard_ratio, name="drug"):
    """Return model settings that assume a fixed `hazard_ratio` for the treatment `name`."""
    return {"effects": {name: {"ratio": hazard_ratio, "scale": "hazard"}}}


def develop_model(patients, formula, changes, model, **sections):
    """Run `chariot.develop`, by default validating at 5 years with no bootstrap."""
    defaults = {"validation": {"years": [5]}, "bootstrap": {"samples": 0}}
    return chariot.develop(patients, formula, changes, model=model, **defaults | sections)


def get_metric_estimates(results):
    """Return the performance estimates at 5 years, indexed by measure."""
    return results.measures.query("years == 5").set_index("measure").estimate
