"""Checks of model assumptions: proportional hazards, treatment effects and competing risks."""

from functools import partial

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.development import (
    build_monthly_model,
    build_partial_likelihood,
    extract_cox_parameters,
    get_penalty,
    refit_first_imputation,
)
from chariot.analyses.group import GroupData
from chariot.analyses.predictor_summaries import AGE_CUTS
from chariot.cohort.patients import Cohort
from chariot.diagnostics.exposure_effects import estimate_exposure_effects
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.performance import MetricsEstimator
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.penalties import fit_with_weak_prior
from chariot.stats.cox.proportional_hazards import run_proportional_hazards_test
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import refit_warm_start
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.study.base import to_horizon_days
from chariot.study.cohort import AGE
from chariot.study.step_configs import FitConfig, MetricConfig
from chariot.tables import ResultTables, add_key_columns, concat_tables, create_empty_tables
from chariot.validation.performance import format_band_labels
from chariot.validation.predictions import (
    compute_counterfactual_outcomes,
    compute_metric_tables,
    find_longest_horizon,
    get_competing_mask,
)

EFFECT_MULTIPLIERS = (0, 0.5, 1, 1.5)
MIN_DEATH_COUNT = 50


def evaluate_assumptions(group: GroupData[MetricConfig]) -> ResultTables:
    """Tabulate competing-risk bias, estimated treatment effects and fit diagnostics.

    The estimated effects pool all imputations. The other checks use the first.
    """
    study = group.study
    equation = group.fit_result.equation
    if not isinstance(equation, CoxModel):
        return create_empty_tables(
            schemas.ESTIMATED_EFFECTS, schemas.PROPORTIONAL_HAZARDS, schemas.EFFECT_SIZES
        )
    imputed = group.read_imputed("development")
    development = imputed[0]
    validation = group.read_imputed("validation")[0]
    results = estimate_competing_risk_bias(equation, development, validation, study)
    results[schemas.ESTIMATED_EFFECTS] = estimate_exposure_effects(imputed, equation, study)
    return results | _run_fit_diagnostics(equation, development, validation, study)


def _run_fit_diagnostics(
    equation: CoxModel, development: Cohort, validation: Cohort, study: MetricConfig
) -> ResultTables:
    """Test proportional hazards, and how calibration depends on the assumed treatment effects.

    The model adjusts for treatment changes during follow-up by fixed log hazard ratios (offsets).
    For each of `EFFECT_MULTIPLIERS`, the offsets are scaled by it, the model is refitted to
    `development`, and its calibration is measured in `validation`.
    """
    likelihood, fit = refit_first_imputation(equation, development, study)
    tests = run_proportional_hazards_test(likelihood, fit).assign(events=development.event.sum())
    # Disclosure control uses `cell_events` to suppress the test of a term with too few events.
    term_names = [":".join(fit.terms.list_column_variables(column)) for column in fit.terms.columns]
    term_events = pd.Series(equation.count_column_events()).groupby(term_names).max()
    tests["cell_events"] = tests["term"].map(term_events)
    result_list = [{schemas.PROPORTIONAL_HAZARDS: tests}, create_empty_tables(schemas.EFFECT_SIZES)]
    inputs = ModelInputs(validation.patients)
    has_offsets = likelihood.risk_sets.follow_up.offset.any()
    for multiplier in EFFECT_MULTIPLIERS if has_offsets else ():
        effects = {
            name: multiplier * log_ratio
            for name, log_ratio in study.model.log_hazard_ratios.items()
        }
        risk_sets = RiskSets(development.build_follow_up(effects))
        scaled_likelihood = PartialLikelihood(likelihood.design, risk_sets)
        scaled_fit = (
            get_penalty(equation)
            .fit(scaled_likelihood, partial(refit_warm_start, previous_fit=fit))
            .fit
        )
        scaled_parameters = extract_cox_parameters(scaled_fit, equation.days)
        risks = equation.replace_fields(fits=(scaled_parameters,)).build_predictions(inputs)
        outcomes = compute_counterfactual_outcomes(
            validation.build_follow_up(effects),
            risks.linear_predictor,
            pd.Series(scaled_fit.hazard, scaled_fit.event_times),
            get_competing_mask(validation, study),
        )
        results = compute_metric_tables(
            [EvaluationData.from_single_model(outcomes, risks)],
            {schemas.EFFECT_SIZES: MetricsEstimator("observed_over_expected", "mean_risk")},
            study,
        )
        result_list.append(add_key_columns(results, multiple=np.float64(multiplier)))
    return concat_tables(result_list)


def estimate_competing_risk_bias(
    equation: CoxModel, development: Cohort, validation: Cohort, study: FitConfig
) -> ResultTables:
    """Tabulate, by age band, how much ignoring competing deaths overstates the mean risk.

    The column `ignoring` is the risk with competing deaths treated as censoring, and `allowing` is
    the cumulative incidence. Both use the first imputation, and the longest horizon that `equation`
    covers.

    Competing death (event code 2) has a cause-specific Cox model with the main effects of
    `equation`. Treatment changes are assumed not to affect its hazard. Both hazards are taken
    to be constant within each month.
    """
    years = find_longest_horizon(equation, study)
    death_count = development.is_competing.sum()
    if equation.risk_type != "net_risk" or death_count < MIN_DEATH_COUNT or np.isnan(years):
        return {}
    # Each design column is a tuple of the factors that it multiplies, so a main effect has one.
    main_effects = equation.terms.select_columns(
        column for column in equation.terms.columns if len(column) == 1
    )
    outcome_model = equation.select_imputation(0)
    death_fit = fit_with_weak_prior(
        build_partial_likelihood(main_effects, development.select_competing_event(), study)
    ).fit
    horizon_day = to_horizon_days(years)
    death_model = build_monthly_model(death_fit, horizon_day)
    days = death_model.days
    (fit,) = outcome_model.fits
    fit = fit.replace_fields(hazard=tuple(np.interp(days, equation.days, fit.hazard)))
    model = CauseSpecificModel.from_causes(outcome_model, death_model).replace_fields(
        days=days, fits=(fit,), is_monthly=True
    )
    patients = validation.patients
    risks = pd.DataFrame(
        {
            "ignoring": outcome_model.predict_risk(patients, horizon_day),
            "allowing": model.predict_risk(patients, horizon_day),
        }
    )
    risks_by_age = {schemas.ALL_AGES: risks}
    if study.has_age:
        band_indices = np.searchsorted(AGE_CUTS, patients[AGE])
        risks_by_age |= {
            format_band_labels(AGE_CUTS)[band_index]: band_risks
            for band_index, band_risks in risks.groupby(band_indices)
        }
    table = pd.DataFrame(
        [
            {"age": name, **band_risks.mean(), "patients": len(band_risks)}
            for name, band_risks in risks_by_age.items()
        ]
    )
    table["deaths"] = death_count
    bias_percent = 100 * (table["ignoring"] / table["allowing"] - 1)
    return {schemas.OTHER_DEATHS: table.assign(years=years, overstated_percent=bias_percent)}
