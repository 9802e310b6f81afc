"""Time the estimators on 9.9 million patients, the size of the CHARIOT paper's female cohort.

python benchmarks/paper_size.py DIRECTORY [fit] [imputation] [validation]
"""

import sys
from pathlib import Path

import cohorts
import numpy as np
from measurement import print_header, print_row, run_in_subprocess, time_call

from chariot.analyses.development import build_partial_likelihood
from chariot.analyses.schemas import PERFORMANCE
from chariot.cohort.imputed import build_imputation_formula
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.performance import MetricsEstimator
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.solver import fit_newton, refit_warm_start
from chariot.stats.imputation.mice import MiceImputer
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.loading import load_study
from chariot.validation.performance import FULL_FOLLOW_UP_MEASURES
from chariot.validation.predictions import compute_counterfactual_outcomes, compute_metric_tables

PATIENT_COUNT = 9_900_000
DEVELOPMENT_COUNT = 6_900_000


def _load_cohort_subset(directory: Path, indices: range):
    """Load the patients at row `indices`, with missing values replaced by their true values."""
    cohort = cohorts.load_complete_cohort(directory)
    return cohort.subset(np.isin(np.arange(len(cohort)), indices))


def _fit_cox_model(cohort):
    """Fit the benchmark formula to `cohort`; return the partial likelihood and the fit."""
    partial_likelihood = build_partial_likelihood(
        cohorts.FORMULA.build_model_spec(cohort.patients), cohort, cohorts.STUDY
    )
    return partial_likelihood, fit_newton(partial_likelihood)


def benchmark_fit(directory: Path) -> list[tuple]:
    """Time a Cox fit and one bootstrap refit; return (label, seconds, performance goal) rows."""
    cohort = _load_cohort_subset(directory, range(DEVELOPMENT_COUNT))
    seconds, (partial_likelihood, cox_fit) = time_call(lambda: _fit_cox_model(cohort))
    resampled_indices = np.random.default_rng(1).integers(0, len(cohort), size=len(cohort))
    frequency_weights = np.bincount(resampled_indices, minlength=len(cohort))
    refit_seconds, _ = time_call(
        lambda: refit_warm_start(
            PartialLikelihood(
                partial_likelihood.design,
                partial_likelihood.risk_sets,
                weights=frequency_weights.astype(float),
            ),
            cox_fit,
        )
    )
    size_label = (
        f"{len(cohort):,} patients, {len(partial_likelihood.risk_sets.follow_up.stop):,} intervals"
    )
    return [
        (f"Cox fit: {size_label}, {len(cox_fit.beta)} columns", seconds, "30 s, 6 GB"),
        ("Bootstrap refit of that model", refit_seconds, "10 s, 6 GB"),
    ]


def benchmark_imputation(directory: Path) -> list[tuple]:
    """Time one imputation iteration; return one (label, seconds, performance goal) row."""
    patients = cohorts.load_observed_cohort(directory).patients
    # "all" means both sexes. Impotence is a predictor for men only, so it is omitted.
    formula = build_imputation_formula(cohorts.STUDY, "all").drop_variables(["impotence"])
    imputer = MiceImputer(patients, formula)
    # Run 2 iterations, and report the mean time.
    seconds, _ = time_call(lambda: imputer.run(2, np.random.default_rng(1)))
    return [(f"Imputation iteration: {len(patients):,} patients", seconds / 2, "30 s, 8 GB")]


def benchmark_validation(directory: Path) -> list[tuple]:
    """Time validation on complete data; return one (label, seconds, performance goal) row."""
    cohort = _load_cohort_subset(directory, range(DEVELOPMENT_COUNT, PATIENT_COUNT))
    partial_likelihood, cox_fit = _fit_cox_model(cohort)
    analyses = {PERFORMANCE: MetricsEstimator(*FULL_FOLLOW_UP_MEASURES)}
    study = load_study()

    def run_validation():
        """Compute calibration and the C-statistic on counterfactual survival times.

        These are the times expected had no patient's treatment changed after baseline.
        """
        # The design matrix is centred, so add back the contribution of the column centres.
        linear_predictor = (
            partial_likelihood.design.compute_linear_predictor(cox_fit.beta)
            + partial_likelihood.design.column_centres @ cox_fit.beta
        )
        follow_up = partial_likelihood.risk_sets.follow_up
        baseline_hazard = cox_fit.baseline_hazard
        sample = EvaluationData.from_single_model(
            compute_counterfactual_outcomes(follow_up, linear_predictor, baseline_hazard),
            RiskPredictions(linear_predictor, cox_fit.log_baseline),
        )
        return compute_metric_tables([sample], analyses, study)

    label = f"Counterfactual times, calibration at 5 and 10 years, and C: {len(cohort):,} patients"
    median_seconds, _ = time_call(run_validation, repeats=3)
    return [(label, median_seconds, "5 s")]


if __name__ == "__main__":
    cohort_directory = cohorts.get_or_generate_cohort(Path(sys.argv[1]), PATIENT_COUNT)
    print_header("Work", "Seconds", "Peak GB", "Target")
    for name in sys.argv[2:] or ["fit", "imputation", "validation"]:
        results, peak = run_in_subprocess(globals()[f"benchmark_{name}"], cohort_directory)
        for work, seconds, target in results:
            print_row(work, seconds, peak, target)
