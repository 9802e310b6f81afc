"""Counterfactual validation by inverse probability of censoring weights (IPCW).

Follow-up is censored at the first treatment change. Patients who remain are weighted by the
inverse probability of not having changed, so no effect size is assumed (Keogh and van Geloven
2024).
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from chariot.cohort.patients import Cohort, build_group_formula, find_constant_columns
from chariot.cohort.visits import VisitReader, iter_visit_snapshots
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import ConvergenceError, fit_newton
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.formula.model_spec import ModelSpec
from chariot.stats.formula.parser import Covariate
from chariot.stats.outcomes import SurvivalOutcomes, WeightPeriod
from chariot.study.base import DAYS_PER_YEAR, to_horizon_days
from chariot.study.step_configs import EvaluationConfig, WeightedEvaluationConfig

PERIOD_COLUMN = "(period)"
MAX_FIT_PATIENT_COUNT = 200_000
MIN_CHANGES_PER_PARAMETER = 10


def compute_ipcw_outcomes(
    cohort: Cohort,
    predictors: pd.DataFrame,
    read_visits: VisitReader,
    study: WeightedEvaluationConfig,
    formula: Formula,
) -> SurvivalOutcomes:
    """Return outcomes censored at the first treatment change, with weights for each period.

    A piecewise-constant rate of change is modelled for each treatment (exposure) and baseline
    status, such as non-users of statins. Weights are truncated at `study.weighting.largest`.

    `predictors` has the baseline values, with any missing ones imputed without using the outcome.
    """
    treatment = cohort.build_treatment_follow_up(study.model.log_hazard_ratios)
    # Follow-up is split into intervals at treatment changes, and patient i has the intervals
    # `indptr[i]:indptr[i + 1]`. The first ends at their first change, or at the end of follow-up.
    first_interval = treatment.follow_up.indptr
    time = treatment.follow_up.stop[first_interval[:-1]]
    has_change = np.diff(first_interval) > 1
    period_boundary_days = _compute_period_edges(study, int(time.max()))

    def iter_periods(mask: BoolArray) -> Iterator[tuple[IntArray, pd.DataFrame]]:
        """Yield, for each period of follow-up, the row indices and predictors of those at risk.

        Those at risk are the patients in `mask` who, at the period's start, are still followed and
        have not changed treatment. Their predictors are updated from their latest visit.
        """
        baseline = predictors.loc[mask, formula.variables]
        rows = np.flatnonzero(mask)
        visit_frames = (
            snapshot.patients
            for snapshot in iter_visit_snapshots(
                baseline, read_visits, period_boundary_days[1:-1], study
            )
        )
        for period, patients in enumerate(chain([baseline], visit_frames)):
            is_at_risk = time[rows] > period_boundary_days[period]
            # The baseline rate varies by period until the last visit, and is then constant.
            period_level = min(period, len(study.validation.visit_days))
            period_levels = pd.Categorical.from_codes(
                np.full(is_at_risk.sum(), period_level), range(len(period_boundary_days))
            )
            yield rows[is_at_risk], patients[is_at_risk].assign(**{PERIOD_COLUMN: period_levels})

    # Fit the models for the rate of change to a systematic sample of limited size.
    sampling_step = -(-len(cohort) // MAX_FIT_PATIENT_COUNT)  # division, rounded up
    is_sampled = np.arange(len(cohort)) % sampling_step == 0
    period_rows, frames = zip(*iter_periods(is_sampled), strict=True)
    patient_rows = np.concatenate(period_rows)
    person_periods = pd.concat(frames, ignore_index=True)
    period = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    days = (
        np.minimum(time[patient_rows], period_boundary_days[period + 1])
        - period_boundary_days[period]
    )
    is_change_in_period = has_change[patient_rows] & (
        time[patient_rows] <= period_boundary_days[period + 1]
    )
    period_term = (Covariate(PERIOD_COLUMN),)
    spec = (formula + Formula((period_term,))).build_model_spec(person_periods)
    rate_models = []
    for exposure, starting_status in treatment.starting_status.items():
        is_exposure_change = is_change_in_period & (
            treatment.first_change_day[exposure][patient_rows] == time[patient_rows]
        )
        for baseline_status in np.unique(starting_status[patient_rows][is_exposure_change]):
            in_stratum = starting_status[patient_rows] == baseline_status
            rate_model = _ChangeRateModel(
                spec, person_periods[in_stratum], days[in_stratum], is_exposure_change[in_stratum]
            )
            rate_models.append((starting_status == baseline_status, rate_model))

    # Each weight is 1 / P(no change by the period's midpoint) = exp(cumulative hazard of change).
    cumulative_hazard = np.zeros(len(cohort))
    weights = []
    for period_index, (rows, patients) in enumerate(iter_periods(np.ones(len(cohort), dtype=bool))):
        hazard = np.zeros(len(rows))
        for in_stratum, rate_model in rate_models:
            hazard[in_stratum[rows]] += rate_model(patients[in_stratum[rows]]) * (
                period_boundary_days[period_index + 1] - period_boundary_days[period_index]
            )
        log_weight = np.minimum(
            cumulative_hazard[rows] + hazard / 2, np.log(study.weighting.largest)
        )
        weights.append(WeightPeriod(period_boundary_days[period_index], np.exp(log_weight)))
        cumulative_hazard[rows] += hazard
    status = cohort.status if study.model.competing_events == "model" else cohort.event
    return SurvivalOutcomes(time, (status * ~has_change).astype(np.int8), periods=tuple(weights))


def build_weighting_formula(study: WeightedEvaluationConfig, group: str) -> Formula:
    """Return the formula of the model for the censoring weights.

    This is the setting `weighting.formula`, or by default the risk model's main effects. Variables
    that are constant in the patient `group`, such as sex among women, are dropped.
    """
    if study.weighting.formula is None:
        return Formula(tuple((factor,) for factor in build_group_formula(study, group).factors))
    return parse_formula(study.weighting.formula).drop_variables(
        find_constant_columns(study, group)
    )


def _compute_period_edges(study: EvaluationConfig, max_day: int) -> IntArray:
    """Return the days that bound the periods in which censoring weights are constant.

    They are day 0, each visit day, and then every year after the last visit. The final edge is the
    first one on or after `max_day`.
    """
    days = [0, *study.validation.visit_days]
    last_visit_day = days[-1]
    year_count = int(max_day / DAYS_PER_YEAR) + 1  # enough to pass `max_day`
    days += [last_visit_day + to_horizon_days(years) for years in range(1, year_count + 1)]
    final_index = np.searchsorted(days, max_day)
    return np.array(days[: final_index + 1])


class _ChangeRateModel:
    """A proportional hazards model for the daily rate of treatment change."""

    def __init__(
        self, spec: ModelSpec, periods: pd.DataFrame, days: IntArray, has_change: BoolArray
    ) -> None:
        """Fit Cox coefficients, and then a constant baseline rate given those coefficients.

        `periods` has a row per person-period, `days` its time at risk, and `has_change` whether it
        ends in a treatment change. If the fit does not converge, every coefficient is set to 0.
        """
        # Keep a design column only if it is non-zero in enough periods that end in a change.
        nonzero_counts = np.count_nonzero(spec.build_matrix(periods[has_change]), axis=0)
        estimable_columns = [
            column
            for column, change_count in zip(spec.columns, nonzero_counts, strict=True)
            if change_count >= MIN_CHANGES_PER_PARAMETER
        ]
        max_parameter_count = has_change.sum() // MIN_CHANGES_PER_PARAMETER
        self._spec = spec.select_columns(estimable_columns[:max_parameter_count])
        likelihood = PartialLikelihood(
            DesignMatrix(self._spec, periods),
            RiskSets(FollowUp.from_times(days, has_change)),
            ties="breslow",
        )
        try:
            self._beta = fit_newton(likelihood, tolerance=1e-4).beta
        except ConvergenceError:
            self._beta = np.zeros(len(self._spec.columns))
        linear_predictor = self._spec.compute_linear_predictor(periods, self._beta)
        # The baseline rate is (number of changes) / sum(days * exp(linear predictor)).
        self._intercept = np.log(has_change.sum()) - logsumexp(linear_predictor, b=days)

    def __call__(self, patients: pd.DataFrame) -> FloatArray:
        """Return each patient's predicted daily rate of treatment change."""
        return np.exp(self._intercept + self._spec.compute_linear_predictor(patients, self._beta))


def tabulate_weight_diagnostics(ipcw_outcomes: SurvivalOutcomes, cohort: Cohort) -> pd.DataFrame:
    """Tabulate the censoring weights' distribution and relative effective sample size, by period.

    - `followed` counts the patients still in follow-up at the period's start.
    - `unchanged` counts those who have also not changed treatment. If the weighting model is
      correct, their weights sum to about `followed`.
    - `tail_count` counts the weights above the 99th centile. Disclosure control withholds that
      centile if the count is small.
    """
    rows = []
    for start, weights in ipcw_outcomes.periods:
        rows.append(
            {
                "from_year": round(start / DAYS_PER_YEAR, 1),
                "followed": np.sum(cohort.time > start),
                "unchanged": len(weights),
                "mean_weight": weights.mean(),
                "median_weight": np.median(weights),
                "centile_99": np.quantile(weights, 0.99),
                "tail_count": len(weights) // 100,
                "effective_share": weights.sum() ** 2 / np.sum(weights**2) / len(weights),
            }
        )
    return pd.DataFrame(rows)
