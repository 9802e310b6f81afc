"""Cohorts with known risks, and helpers for reading validation results."""

import numpy as np
import pandas as pd
from small_cohorts import STAGES, add_outcome

FIVE_YEARS = 1826  # days
STAGE_HAZARDS = {"I": 0.02, "II": 0.05, "III": 0.1}  # per year, for a woman aged 60
FEATURES = ["age", "stage", "sex"]


def compute_true_hazard(people):
    """Return each person's constant yearly hazard. `sex` is 1 for men and 2 for women."""
    stage_hazard = people.stage.astype(str).map(STAGE_HAZARDS)
    return (stage_hazard * np.exp(0.04 * (people.age - 60) + 0.5 * (people.sex == 1))).to_numpy()


def simulate_patients(seed, row_count=1500):
    """Simulate a cohort with no censoring in the first 5.5 years. `time` is in days."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "age": rng.uniform(40, 80, row_count),
            "stage": pd.Categorical(rng.choice(STAGES, row_count), STAGES),
            "sex": rng.integers(1, 3, row_count),
        }
    )
    return add_outcome(people, compute_true_hazard(people), rng)


def simulate_score_patients(seed, row_count=1500):
    """Simulate people aged 35 to 75 with the inputs of every published score, but no outcome."""
    rng = np.random.default_rng(seed)
    flags = ["smoker", "diabetes", "bp_treated", "statin"]
    return pd.DataFrame(
        {
            "sex": rng.choice(["female", "male"], row_count),
            "age": rng.uniform(35, 75, row_count),
            "sbp": rng.uniform(110, 190, row_count),
            "bmi": rng.uniform(20, 35, row_count),
            "egfr": rng.uniform(50, 110, row_count),
            "tc_mmol": rng.uniform(4, 8, row_count),
            "hdl_mmol": rng.uniform(0.8, 2, row_count),
            "race": rng.choice(["white", "black"], row_count),
            "region": "very_high",
            **{name: rng.binomial(1, 0.25, row_count) for name in flags},
        }
    )


def has_event_by_five_years(patients):
    return (patients.event == 1) & (patients.time <= FIVE_YEARS)


def get_measure(results, measure, years=5):
    """Return the row of `results.measures` for one measure and horizon; None means no horizon."""
    rows = results.measures[results.measures.measure == measure]
    (row,) = (rows if years is None else rows[rows.years == years]).itertuples()
    return row


class TrueRisk:
    """The simulation's true model, with only the method `predict_risk`."""

    def predict_risk(self, data, horizon_days):
        return -np.expm1(-compute_true_hazard(data) * horizon_days / 365.25)
