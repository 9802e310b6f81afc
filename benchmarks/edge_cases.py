"""Time the public functions on extreme inputs, at two sizes, to show how they scale.

python benchmarks/edge_cases.py
"""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from measurement import print_header, print_row, run_in_subprocess, time_call

import chariot

SIZES = (50_000, 500_000)
NUMERIC_COLUMNS = [f"x{number}" for number in range(40)]


def simulate_cohort(size: int) -> pd.DataFrame:
    """Simulate `size` patients with survival outcomes and continuous and categorical columns.

    `exact` is the unrounded follow-up time, and `time` is rounded up to whole days. `risk` is the
    true risk at day 3,600.
    """
    rng = np.random.default_rng(1)
    patients = pd.DataFrame(rng.normal(size=(size, len(NUMERIC_COLUMNS))), columns=NUMERIC_COLUMNS)
    failure = rng.exponential(6000 * np.exp(-patients.x0))
    censoring = rng.uniform(0, 5000, size)
    return patients.assign(
        patid=np.arange(size).astype(str),
        exact=np.minimum(failure, censoring),
        time=np.ceil(np.minimum(failure, censoring)),
        event=1 * (failure < censoring),
        site=rng.integers(0, 300, size).astype(str),
        flag=1.0 * (rng.random(size) < 0.3),
        risk=-np.expm1(-3600 / 6000 * np.exp(patients.x0)),
    )


def add_missing_values(patients: pd.DataFrame, column: str, proportion: float) -> pd.DataFrame:
    """Return `patients` with a random `proportion` of `column` set to missing."""
    missing_mask = np.random.default_rng(2).random(len(patients)) < proportion
    return patients.assign(**{column: patients[column].mask(missing_mask)})


def prepare_counterfactual_case(patients: pd.DataFrame) -> Callable[[], object]:
    """Return a function to time: `chariot.counterfactual_times` on unsorted input.

    Each patient has one follow-up interval, with a treatment log hazard ratio (`offset`) of −0.3.
    The intervals are listed in the reverse order of the patients.
    """
    hazard = chariot.fit_cox(patients, "x0").baseline_hazard
    intervals = patients[["patid"]].assign(start=0, stop=patients.time, offset=-0.3)[::-1]
    return lambda: chariot.counterfactual_times(patients, intervals, hazard)


def bind_arguments(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    return lambda: function(*arguments)


CASES: dict[str, Callable[[pd.DataFrame], Callable[[], object]]] = {
    "Fit, 40 continuous": lambda p: bind_arguments(chariot.fit_cox, p, " + ".join(NUMERIC_COLUMNS)),
    "Fit, 40 continuous, no tied times": lambda p: bind_arguments(
        chariot.fit_cox, p.assign(time=p.exact), " + ".join(NUMERIC_COLUMNS)
    ),
    "Fit, 300 levels": lambda p: bind_arguments(chariot.fit_cox, p, "x0 + site"),
    "Fit, 300 levels, no tied times": lambda p: bind_arguments(
        chariot.fit_cox, p.assign(time=p.exact), "x0 + site"
    ),
    "Fit, 5 distinct times": lambda p: bind_arguments(
        chariot.fit_cox, p.assign(time=p.time // 1000 + 1), "rcs(x0, 5) * rcs(x1, 5)"
    ),
    "Impute, nothing missing": lambda p: bind_arguments(chariot.impute, p, "x0 + x1 + flag", 2, 5),
    "Impute, 99% missing": lambda p: bind_arguments(
        chariot.impute, add_missing_values(p, "x1", 0.99), "x0 + x1", 2, 5
    ),
    "Impute, 300 levels": lambda p: bind_arguments(
        chariot.impute, add_missing_values(p, "site", 0.3), "x0 + site", 2, 5
    ),
    "Impute, tied donors": lambda p: bind_arguments(
        chariot.impute, add_missing_values(p, "flag", 0.3).assign(time=1), "flag", 2, 5
    ),
    "C, no tied times": lambda p: bind_arguments(chariot.concordance, p.exact, p.event, p.risk),
    "C, two distinct risks": lambda p: bind_arguments(chariot.concordance, p.time, p.event, p.flag),
    "Calibration, no tied times": lambda p: bind_arguments(
        chariot.calibration, p.exact, p.event, p.risk, 3652
    ),
    "Counterfactual times, intervals unsorted": prepare_counterfactual_case,
}


def time_case(name: str, size: int) -> float:
    """Return the seconds that the benchmark `CASES[name]` takes on `size` patients."""
    warnings.simplefilter("ignore")
    prepare_case = CASES[name]  # takes a cohort, and returns the function to time
    warm_up = prepare_case(simulate_cohort(5000))
    warm_up()  # keeps the loading of compiled code out of the timing
    seconds, _ = time_call(prepare_case(simulate_cohort(size)))
    return seconds


if __name__ == "__main__":
    print_header("Work", *(f"Seconds, {size:,}" for size in SIZES), "Peak GB")
    for name in CASES:
        (small, _), (large, peak) = (run_in_subprocess(time_case, name, size) for size in SIZES)
        print_row(name, small, large, peak)
