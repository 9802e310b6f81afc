"""Time ordinary Cox fits on numeric columns, against adelie and the Rust package survival.

PEERS=PYTHON python benchmarks/cox_fits.py DIRECTORY [CASE ...]

adelie needs an older numpy, so PEERS is the Python executable of a separate environment.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measurement import print_header, print_row, time_call

import chariot


class CoxBenchmarkCase(NamedTuple):
    """The size and features of one simulated data set on which to time a Cox fit."""

    rows: int
    columns: int
    has_ties: bool = True
    extra: str = ""  # strata, start or cluster


CASES = {
    "long": CoxBenchmarkCase(1_000_000, 10),
    "long, no ties": CoxBenchmarkCase(1_000_000, 10, has_ties=False),
    "medium": CoxBenchmarkCase(100_000, 30),
    "wide": CoxBenchmarkCase(50_000, 200),
    "wide, no ties": CoxBenchmarkCase(50_000, 200, has_ties=False),
    "strata": CoxBenchmarkCase(500_000, 20, extra="strata"),
    "start-stop": CoxBenchmarkCase(500_000, 20, extra="start"),
    "robust": CoxBenchmarkCase(500_000, 20, extra="cluster"),
}


def simulate_cohort(case: CoxBenchmarkCase) -> pd.DataFrame:
    """Simulate survival data with correlated adjacent columns and about one third events."""
    rng = np.random.default_rng(1)
    row_count, column_count = case.rows, case.columns
    x = rng.normal(size=(row_count, column_count + 1))
    # Mix adjacent columns, keeping unit variance: 0.8² + 0.6² = 1.
    x = 0.8 * x[:, 1:] + 0.6 * x[:, :-1]
    # The coefficients are scaled so that the linear predictor has a variance of about 1.
    beta = rng.normal(0, column_count**-0.5, column_count)
    failure = rng.exponential(6000 / np.exp(x @ beta))
    censoring = rng.uniform(0, 5000, row_count)
    time = np.minimum(failure, censoring)
    time = np.ceil(time) if case.has_ties else time
    return (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(
            time=time,
            event=1 * (failure <= censoring),
            # Half of the patients have delayed entry, at a random point in their follow-up.
            start=np.floor(time * rng.random(row_count) * rng.integers(0, 2, row_count)),
            site=rng.integers(0, 100, row_count),
            family=rng.integers(0, row_count // 4, row_count),
        )
    )


def benchmark_case(name: str, directory: Path) -> None:
    """Time `chariot.fit_cox` on one of `CASES`, and compare it with other Cox packages ("peers").

    The comparison runs only if the environment variable PEERS names a Python executable that has
    those packages.
    """
    case = CASES[name]
    patients = simulate_cohort(case)
    formula = " + ".join(patients.filter(regex="^x"))
    options = {}
    if case.extra == "strata":
        formula += " + strata(site)"
    elif case.extra == "start":  # delayed entry
        options = {"start": "start"}
    elif case.extra == "cluster":
        options = {"cluster": "family"}
    seconds, fit = time_call(lambda: chariot.fit_cox(patients, formula, **options), repeats=5)
    label = f"{name}: {case.rows:,} by {case.columns}"
    if not (python := os.environ.get("PEERS")):
        return print_row(label, seconds)
    np.savez(directory / "for_peers.npz", **patients)
    peers = ["survival"] if case.extra else ["adelie", "adelie_converged", "survival"]
    for peer in peers:
        arguments = [Path(__file__).with_name("peers.py"), peer, directory / "for_peers.npz"]
        peer_seconds, beta = json.loads(subprocess.check_output([python, *arguments, case.extra]))
        # The largest difference between the two packages' coefficients, in standard errors.
        max_difference_se = np.max(np.abs(beta - fit.beta) / np.sqrt(np.diag(fit.covariance)))
        print_row(
            label, seconds, peer, peer_seconds, peer_seconds / seconds, float(max_difference_se)
        )
    return None


if __name__ == "__main__":
    if "PEERS" not in os.environ:
        print("PEERS is not set; see docs/reference/performance.md to install adelie and survival")
    print_header("Work", "Seconds", "Peer", "Seconds", "Times faster", "Max difference, in SEs")
    for name in sys.argv[2:] or CASES:
        benchmark_case(name, Path(sys.argv[1]))
