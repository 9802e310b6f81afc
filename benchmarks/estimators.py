"""Time the public Cox, imputation and evaluation functions against other implementations.

python benchmarks/estimators.py DIRECTORY [cox] [imputation] [concordance] [evaluation]
"""

import shutil
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from measurement import print_header, print_row, time_call

import chariot
from chariot.cohort.imputed import build_imputation_formula
from chariot.stats.imputation.mice import build_outcome_predictors
from chariot.stats.imputation.random_forest import RandomForestImputer

PATIENT_COUNT = 100_000
PYTHON_PEER_PATIENT_COUNT = 10_000
LARGE_PATIENT_COUNT = 3_000_000
ITERATION_COUNT = 20


def run_r_peer(
    task: str, table: pd.DataFrame, directory: Path, *extra_paths: Path
) -> tuple[float, float]:
    """Run the R comparison `task` (in peers.R) on `table`; return its seconds and its estimate.

    Both are NaN if R is not installed.
    """
    if not shutil.which("Rscript"):
        return np.nan, np.nan
    pa.csv.write_csv(pa.table(table), directory / "for_r.csv")
    command = [
        "Rscript",
        Path(__file__).with_name("peers.R"),
        task,
        directory / "for_r.csv",
        *extra_paths,
    ]
    seconds, estimate = subprocess.check_output(command, text=True).split()[-2:]
    return float(seconds), float(estimate)


def print_comparison(
    label: str, chariot_result: tuple[float, float], peer: str, peer_result: tuple[float, float]
) -> None:
    """Print a table row comparing the (seconds, estimate) of chariot and of the package `peer`."""
    print_row(
        label,
        chariot_result[0],
        peer,
        peer_result[0],
        peer_result[0] / chariot_result[0],
        f"{chariot_result[1]:.9g}, {peer_result[1]:.9g}",
    )


def build_counting_process_frame(
    patients: pd.DataFrame, intervals: pd.DataFrame, fit
) -> pd.DataFrame:
    """Return the design matrix of `fit` in counting-process form, with one row per interval."""
    x = pd.DataFrame(
        fit.terms.build_matrix(patients), index=patients["patid"], columns=fit.terms.column_names
    )
    x = x.drop(columns=list(fit.aliased))
    x.columns = [f"x{number}" for number in range(x.shape[1])]
    rows = intervals.join(patients.set_index("patid")[["time", "event"]], on="patid")
    # An event belongs only to the patient's last interval, which stops at their follow-up time.
    rows["event"] = ((rows["event"] == 1) & (rows["stop"] == rows["time"])).astype(int)
    return rows.drop(columns="time").join(x, on="patid")


def benchmark_cox(directory: Path) -> None:
    """Time `chariot.fit_cox` with time-varying offsets against R's coxph and statsmodels."""
    patients, intervals = cohorts.load_cox_inputs(
        cohorts.get_or_generate_cohort(directory, PATIENT_COUNT)
    )
    seconds, fit = time_call(
        lambda: chariot.fit_cox(patients, cohorts.FORMULA_TEXT, intervals), repeats=5
    )
    label = (
        f"Cox fit: {PATIENT_COUNT:,} patients, {len(intervals):,} intervals, "
        f"{len(fit.beta)} columns"
    )
    rows = build_counting_process_frame(patients, intervals, fit).drop(columns="patid")
    print_comparison(
        label, (seconds, fit.log_likelihood), "R coxph", run_r_peer("cox", rows, directory)
    )
    _benchmark_cox_against_statsmodels(patients[:PYTHON_PEER_PATIENT_COUNT], intervals)


def _benchmark_cox_against_statsmodels(patients: pd.DataFrame, intervals: pd.DataFrame) -> None:
    """Time `chariot.fit_cox` against statsmodels' PHReg.

    The formula omits rare binary predictors, because PHReg does not converge with them.
    """
    from statsmodels.duration.hazard_regression import PHReg

    formula = "rcs(caltime, 4) + rcs(age, 3) * (rcs(sbp, 3) + rcs(bmi, 3) + smoking + hypertension)"
    intervals = intervals[intervals["patid"].isin(patients["patid"])]
    seconds, fit = time_call(lambda: chariot.fit_cox(patients, formula, intervals), repeats=5)
    label = f"Cox fit: {len(patients):,} patients, {len(fit.beta)} columns"
    rows = build_counting_process_frame(patients, intervals, fit)
    # Orthogonalising `x` leaves the likelihood unchanged, and helps PHReg to converge.
    x = rows.filter(regex="^x")  # the design matrix columns, x0, x1, ...
    x = pd.DataFrame(np.linalg.qr(x - x.mean()).Q * len(x) ** 0.5, x.index, x.columns)
    # An interval excludes its start day, but PHReg includes the entry time, so enter just after it.
    entry = rows["start"] + 0.5
    model = PHReg(rows["stop"], x, rows["event"], entry, offset=rows["offset"], ties="efron")
    peer_seconds, peer_fit = time_call(lambda: model.fit(method="bfgs", maxiter=500))
    print_comparison(
        label, (seconds, fit.log_likelihood), "statsmodels PHReg", (peer_seconds, peer_fit.llf)
    )


def benchmark_imputation(directory: Path) -> None:
    """Time one iteration of chained-equations imputation against R's mice and miceforest.

    Each result is the seconds per iteration and, as a check, the mean imputed systolic pressure.
    """
    patients = cohorts.load_observed_cohort(
        cohorts.get_or_generate_cohort(directory, PATIENT_COUNT)
    ).patients
    formula_text = f"{cohorts.FORMULA_TEXT} + {cohorts.STUDY.imputation.auxiliary}"
    seconds, imputed = time_call(
        lambda: chariot.impute(patients, formula_text, chains=1, iterations=ITERATION_COUNT),
        repeats=3,
    )
    missing_mask = patients["sbp"].isna()
    chariot_result = (seconds / ITERATION_COUNT, imputed[0]["sbp"][missing_mask].mean())
    label = f"Imputation iteration: {PATIENT_COUNT:,} patients"
    # "all" means both sexes. Impotence is a predictor for men only, so it is omitted.
    formula = build_imputation_formula(cohorts.STUDY, "all").drop_variables(["impotence"])
    event, nelson_aalen_hazard = build_outcome_predictors(patients).values()
    table = patients[formula.variables].assign(event=event, hazard=nelson_aalen_hazard)
    (directory / "formulas.txt").write_text("".join(_format_r_formulas(formula, table)))
    print_comparison(
        label,
        chariot_result,
        "R mice",
        run_r_peer("mice", table, directory, directory / "formulas.txt"),
    )
    # `RandomForestImputer` wraps miceforest.
    peer_seconds, forest_imputation = time_call(
        lambda: RandomForestImputer(patients, formula).run(
            iterations=1, rng=np.random.default_rng(1)
        )
    )
    print_comparison(
        label,
        chariot_result,
        "miceforest",
        (peer_seconds, forest_imputation.values_by_variable["sbp"].mean()),
    )


def _format_r_formulas(formula, table: pd.DataFrame):
    """Yield the R formula of the imputation model of each incomplete column of `table`.

    Each has the terms of `formula` that do not involve that column. It also has the event indicator
    and cumulative hazard, and their interactions with age.
    """
    knots = {basis.variable: basis.knots for basis in formula.build_model_spec(table).bases}
    # A tuple of knots prints in parentheses, which gives R code such as "rcs(age, c(40, 55, 70))".
    r_expressions = {
        variable: f"rcs({variable}, c{variable_knots})" if variable_knots else variable
        for variable, variable_knots in knots.items()
    }
    for name in table.columns[table.isna().any()]:
        terms = formula.drop_variables([name]).terms
        r_terms = [":".join(r_expressions[factor.variable] for factor in term) for term in terms]
        unique_terms = dict.fromkeys(r_terms)
        yield f"{name} ~ (event + hazard) * {r_expressions['age']} + {' + '.join(unique_terms)}\n"


def _simulate_predictions(size: int) -> pd.DataFrame:
    """Simulate survival outcomes with the true 10-year `risk` and a noisy version, `other`.

    Times are in days: 3,652 is 10 years, and censoring is uniform over about 15 years.
    """
    rng = np.random.default_rng(1)
    hazard = np.exp(rng.normal(0, 1.5, size)) / 200_000  # the median 10-year risk is about 2%
    failure = np.ceil(rng.exponential(1 / hazard))
    censoring = rng.integers(1, 5538, size)
    return pd.DataFrame(
        {
            "time": np.minimum(failure, censoring),
            "event": 1 * (failure <= censoring),
            "risk": -np.expm1(-3652 * hazard),
            "other": -np.expm1(-3652 * hazard * np.exp(rng.normal(0, 0.5, size))),
        }
    )


def benchmark_evaluation(directory: Path) -> None:
    """Time `chariot.evaluate` against riskRegression, which computes only AUC and Brier score."""
    for size in (PATIENT_COUNT, LARGE_PATIENT_COUNT):
        table = _simulate_predictions(size)
        # Compare two columns of predicted risks at 10 years (3,652 days).
        arguments = table.time, table.event, table[["risk", "other"]], 3652
        seconds, result = time_call(partial(chariot.evaluate, *arguments), repeats=3)
        auc = result.measures.query("measure == 'auc'").estimate.iloc[0]
        # R's `Score` is timed only on the smaller cohort. The result is (seconds, AUC).
        peer_result = (
            run_r_peer("score", table, directory) if size == PATIENT_COUNT else (np.nan, np.nan)
        )
        label = f"Every measure of two models, with intervals: {size:,} patients"
        print_comparison(label, (seconds, auc), "R riskRegression Score", peer_result)


def benchmark_concordance(directory: Path) -> None:
    """Time Harrell's C and its standard error against R's `concordance`."""
    table = _simulate_predictions(LARGE_PATIENT_COUNT)
    seconds, result = time_call(
        lambda: chariot.concordance(table.time, table.event, table.risk), repeats=5
    )
    label = f"Harrell's C and its SE: {LARGE_PATIENT_COUNT:,} patients"
    print_comparison(
        label,
        (seconds, result.estimate),
        "R concordance",
        run_r_peer("concordance", table, directory),
    )


if __name__ == "__main__":
    if not shutil.which("Rscript"):
        print("Rscript is not on the PATH; see docs/reference/performance.md to install R")
    warnings.simplefilter("ignore")
    print_header("Work", "Seconds", "Peer", "Seconds", "Times faster", "Estimates")
    for name in sys.argv[2:] or ["cox", "imputation", "concordance", "evaluation"]:
        globals()[f"benchmark_{name}"](Path(sys.argv[1]))
