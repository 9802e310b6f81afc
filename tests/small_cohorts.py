"""Small simulated cohorts with known hazards."""

import numpy as np
import pandas as pd

import chariot

STAGES = ["I", "II", "III"]
FAST_CONFIG = {
    "split": {"design": "bootstrap"},
    "bootstrap": {"samples": 2},
    "validation": {"years": [5]},
}


def add_outcome(predictors, yearly_hazard, rng, censoring_years=(5.5, 9)):
    """Add `time` (days) and `event`, from exponential event times and uniform censoring."""
    event_days = np.ceil(365.25 * rng.exponential(1 / np.asarray(yearly_hazard)))
    censoring_days = np.ceil(365.25 * rng.uniform(*censoring_years, len(predictors)))
    return predictors.assign(
        time=np.minimum(event_days, censoring_days), event=1 * (event_days <= censoring_days)
    )


def simulate_cohort(row_count=600, seed=0, **options):
    """Simulate a cohort in which two subgroups have very few events, to test disclosure control.

    - Stage I, the reference level, is common but has a low hazard.
    - Only 8 patients have `carrier`, which has a hazard ratio of 10.
    """
    rng = np.random.default_rng(seed)
    stage = rng.choice(3, row_count, p=[0.2, 0.4, 0.4])
    predictors = pd.DataFrame(
        {
            "age": rng.uniform(40, 80, row_count).round(1),
            "stage": pd.Categorical.from_codes(stage, STAGES),
            "carrier": 1 * (np.arange(row_count) < 8),
            "treated": rng.binomial(1, 0.5, row_count),
        }
    )
    hazard = np.array([0.004, 0.05, 0.12])[stage] * np.exp(0.03 * (predictors.age - 60))
    return add_outcome(predictors, hazard * 10**predictors.carrier, rng, **options)


def develop_model(patients, formula, **sections):
    """Run `chariot.develop` with `FAST_CONFIG`, replacing any configuration `sections` given."""
    return chariot.develop(patients, formula, **FAST_CONFIG | sections)


def read_released_table(directory, name):
    """Read the result table `name` from a `directory` of exported results."""
    return pd.read_csv(directory / "tables" / f"{name}.csv")
