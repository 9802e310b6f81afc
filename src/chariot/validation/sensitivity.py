"""Sensitivity analyses of validation: missing inputs as handled in deployment, and IPCW."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.group import GroupData
from chariot.analyses.predictor_summaries import compute_typical_values
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.visits import VisitReader
from chariot.metrics.calibration import CalibrationCurveEstimator
from chariot.metrics.evaluator import EvaluationData, TableEstimator
from chariot.metrics.performance import MetricsEstimator
from chariot.metrics.registry import add_wolbers_c
from chariot.models.equation import Equation
from chariot.progress import track_progress
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.study.step_configs import DescriptionConfig, MetricConfig, WeightedEvaluationConfig
from chariot.tables import (
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_tables,
    create_empty_tables,
)
from chariot.validation.ipcw import (
    build_weighting_formula,
    compute_ipcw_outcomes,
    tabulate_weight_diagnostics,
)
from chariot.validation.predictions import (
    compute_metric_tables,
    predict_imputations,
)

IMPUTED_LABEL, DEPLOYED_LABEL = "Imputed", "Deployed"
RESCALED_LABEL, WEIGHTED_LABEL = "Counterfactual times", "Weighting"
MODEL_FREE_MEASURES = ("harrell_c", "observed_over_expected", "mean_risk")
COMPARISON_MEASURES = (
    "harrell_c",
    "slope",
    "observed_over_expected",
    "ici",
    "e50",
    "e90",
    "mean_risk",
)


def run_sensitivity_validation(group: GroupData[WeightedEvaluationConfig]) -> ResultTables:
    """Run two sensitivity analyses of the model's validation.

    One fills missing predictors with means or modes instead of imputing them. The other allows for
    treatment changes by inverse probability of censoring weights instead of rescaled event times.
    """
    study = group.study
    equation = group.fit_result.equation
    imputed = group.read_imputed("validation")
    samples = predict_imputations(group.fit_result, imputed, study)
    read_visits = group.prepared.read_visits
    results = evaluate_deployed_performance(equation, samples, imputed.observed.patients, study)
    return results | compare_counterfactual_methods(
        equation, samples, imputed, read_visits, study, group.name
    )


def evaluate_deployed_performance(
    equation: Equation,
    samples: Sequence[EvaluationData],
    observed: pd.DataFrame,
    study: MetricConfig,
) -> ResultTables:
    """Compare performance when missing predictors are imputed and when filled as in deployment.

    In clinical use (deployment), the model replaces missing values with means or modes by age.
    Multiple imputation can use the outcome, which is unknown in clinical use, so it may overstate
    performance.

    `samples` has the outcomes and predicted risks of each imputation. `observed` has the predictors
    before imputation. In the result, the column `inputs` names the method.
    """
    if not any(observed[name].hasnans for name in equation.variables):
        return create_empty_tables(schemas.DEPLOYED_PERFORMANCE)
    inputs = fill_typical_values(observed, equation.variables, equation, study)
    risks = equation.build_predictions(ModelInputs(inputs))
    deployed_samples = [
        EvaluationData.from_single_model(sample.outcomes, risks) for sample in samples
    ]
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.DEPLOYED_PERFORMANCE: MetricsEstimator(
            *add_wolbers_c(COMPARISON_MEASURES, samples[0].outcomes)
        )
    }
    samples_by_method = {IMPUTED_LABEL: samples, DEPLOYED_LABEL: deployed_samples}
    return concat_tables(
        add_key_columns(compute_metric_tables(method_samples, estimators, study), inputs=method)
        for method, method_samples in samples_by_method.items()
    )


def fill_typical_values(
    observed: pd.DataFrame, variables: list[str], equation: Equation, study: DescriptionConfig
) -> pd.DataFrame:
    """Fill missing `variables` with the model's typical values (means or modes by age band).

    An imported model may store no such value for some variables. These are computed from the
    `observed` data instead.
    """
    filled = equation.typical.fill_missing(observed)
    incomplete_variables = [name for name in variables if filled[name].hasnans]
    return compute_typical_values(observed, incomplete_variables, study).fill_missing(filled)


def compare_counterfactual_methods(
    equation: Equation,
    samples: Sequence[EvaluationData],
    imputed: ImputedCohort,
    read_visits: VisitReader,
    study: WeightedEvaluationConfig,
    group: str,
) -> ResultTables:
    """Compare two ways of estimating performance had no patient changed treatment.

    - Rescaling adjusts event times by the assumed treatment effects. `samples`, one per imputation,
      already has these times.
    - Weighting censors each patient at their first change, and applies inverse probability of
      censoring weights (IPCW).

    In the result, the column `route` names the method. The column `changed_count` is the number of
    patients who changed treatment, which disclosure control checks.
    """
    estimators: dict[TableSchema, TableEstimator] = {
        schemas.ROUTE_PERFORMANCE: MetricsEstimator(*COMPARISON_MEASURES),
        schemas.ROUTE_CURVES: CalibrationCurveEstimator(),
    }
    # The calibration model for competing events cannot use weights that vary over time.
    if samples[0].outcomes.has_competing_events:
        estimators = {schemas.ROUTE_PERFORMANCE: MetricsEstimator(*MODEL_FREE_MEASURES)}
    cohort = imputed[0]  # follow-up is the same in every imputation
    formula = build_weighting_formula(study, group)
    # Follow-up is split into intervals at treatment changes. `indptr` has the index of each
    # patient's first interval.
    interval_counts = np.diff(cohort.build_follow_up(study.model.log_hazard_ratios).indptr)
    changed_count = np.sum(interval_counts > 1)
    empty_tables = create_empty_tables(
        schemas.ROUTE_PERFORMANCE, schemas.ROUTE_CURVES, schemas.WEIGHTS
    )
    if not changed_count:
        return empty_tables
    predictors = fill_typical_values(imputed.observed.patients, formula.variables, equation, study)
    ipcw_outcomes = compute_ipcw_outcomes(cohort, predictors, read_visits, study, formula)
    samples_by_method = {
        RESCALED_LABEL: samples,
        WEIGHTED_LABEL: [replace(sample, outcomes=ipcw_outcomes) for sample in samples],
    }
    results = concat_tables(
        add_key_columns(
            compute_metric_tables(track_progress(samples, method), estimators, study), route=method
        )
        for method, samples in samples_by_method.items()
    ) | {schemas.WEIGHTS: tabulate_weight_diagnostics(ipcw_outcomes, cohort)}
    return empty_tables | add_key_columns(results, changed_count=changed_count)
