"""Synthetic benchmark cohorts, with both sexes pooled and a Cox formula of 162 coefficients."""

from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from measurement import run_in_subprocess

from chariot.cohort.inputs.preparation import prepare_cohort
from chariot.cohort.patients import Cohort
from chariot.cohort.prepared import PreparedCohort
from chariot.stats.formula.formula import parse_formula
from chariot.study.loading import load_study
from chariot.synthetic.tables import write_tables

# This drop-in rate gives the paper's 2.3 intervals per patient.
STUDY = load_study({"by": [], "synthetic": {"drop_in": 2.5}})
FORMULA_TEXT = STUDY.model.formula.replace(" + impotence", "")
FORMULA = parse_formula(FORMULA_TEXT)
EFFECTS = STUDY.model.log_hazard_ratios


def get_or_generate_cohort(directory: Path, patient_count: int) -> Path:
    """Return the subdirectory with a cohort of `patient_count`, generating it if necessary."""
    directory = directory / f"cohort_{patient_count}"
    # true_values.parquet is written last, so it exists only if the cohort is complete.
    if not (directory / "true_values.parquet").exists():
        run_in_subprocess(_generate_cohort, directory, patient_count)
    return directory


def _generate_cohort(directory: Path, patient_count: int) -> None:
    """Simulate a cohort and write it to `directory`, validated and converted to Parquet.

    true_values.parquet holds the predictors as simulated, before any values were made missing.
    """
    write_tables(STUDY.synthetic.model_copy(update={"people": patient_count}), directory, threads=2)
    prepare_cohort(
        (directory / "patients.parquet", directory / "changes.parquet", None), STUDY, directory
    )
    truth = pq.read_table(directory / "truth.parquet").sort_by("patid")
    formula_columns = [name for name in truth.column_names if name in FORMULA.variables]
    pq.write_table(truth.select(formula_columns), directory / "true_values.parquet")


def load_observed_cohort(directory: Path) -> Cohort:
    """Load the benchmark cohort in `directory`, with its missing values left missing."""
    # The subdirectory "all" holds every patient, as the study is not stratified by sex.
    return PreparedCohort.from_directory(directory / "all").read_cohort(STUDY)


def load_complete_cohort(directory: Path) -> Cohort:
    """Load the cohort with each missing value replaced by its true value."""
    cohort = load_observed_cohort(directory)
    for name, values in pd.read_parquet(directory / "true_values.parquet").items():
        cohort.patients[name] = values.astype(cohort.patients[name].dtype)
    return cohort


def load_cox_inputs(directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the `patients` and `intervals` arguments of `chariot.fit_cox`.

    Follow-up is split into intervals at treatment changes. Each interval's `offset` is the assumed
    log hazard ratio of the changes since baseline.
    """
    cohort = load_complete_cohort(directory)
    follow_up = cohort.build_follow_up(EFFECTS)
    patids = (
        PreparedCohort.from_directory(directory / "all")
        .read_columns(["patid"])["patid"]
        .astype(str)
    )
    # `indptr` holds the index of each patient's first interval, then the total interval count.
    interval_counts = follow_up.indptr[1:] - follow_up.indptr[:-1]
    intervals = pd.DataFrame(
        {
            "patid": patids.to_numpy().repeat(interval_counts),
            "stop": follow_up.stop,
            "offset": follow_up.offset,
        }
    )
    intervals["start"] = intervals.groupby("patid", sort=False)["stop"].shift(fill_value=0)
    return cohort.patients.assign(patid=patids), intervals
