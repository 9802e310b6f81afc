"""Time tenfold cross-validation of 1,000 patients with 10 incomplete predictors.

python benchmarks/cross_validation.py
"""

import logging
from functools import partial

import numpy as np
import pandas as pd
from measurement import print_header, print_row, time_call

import chariot

PATIENT_COUNT, PREDICTOR_COUNT, MISSING_PROPORTION = 1000, 10, 0.2


def simulate_cohort() -> pd.DataFrame:
    """Simulate about 300 events. Three predictors have an effect, and all have missing values."""
    rng = np.random.default_rng(1)
    predictors = pd.DataFrame(rng.normal(size=(PATIENT_COUNT, PREDICTOR_COUNT))).add_prefix("x")
    event_days = rng.exponential(8000 / np.exp(0.4 * predictors.iloc[:, :3].sum(axis=1)))
    censoring_days = rng.uniform(1500, 3700, PATIENT_COUNT)
    return predictors.mask(rng.random(predictors.shape) < MISSING_PROPORTION).assign(
        time=np.ceil(np.minimum(event_days, censoring_days)), event=event_days < censoring_days
    )


def compute_measures(patients: pd.DataFrame, design: str) -> pd.DataFrame:
    """Develop a model of all predictors, and validate it by `design` with default settings."""
    formula = " + ".join(patients.filter(like="x"))
    results = chariot.develop(
        patients, formula, split={"design": design}, validation={"years": [5]}
    )
    return results.measures


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    cohort = simulate_cohort()
    compute_measures(cohort, "random")  # compiles or loads the kernels
    print_header("Design", "Seconds")
    for design in ("random", "cross_validation", "bootstrap"):
        print_row(design, time_call(partial(compute_measures, cohort, design), repeats=3)[0])
