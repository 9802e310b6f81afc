"""Simulation replicates, each analysed by three methods: naive, treatment offsets and IPCW.

Each method develops a model, whose risks are compared with the true risks, and validates a fixed
model. The fixed model is the data-generating model, unless a scenario miscalibrates it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from chariot.cohort.imputed import run_imputations
from chariot.cohort.patients import Cohort
from chariot.cohort.visits import create_visit_reader
from chariot.errors import InputError
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.performance import PERFORMANCE_TABLE, MetricsEstimator
from chariot.progress import track_progress
from chariot.stats.arrays import FloatArray
from chariot.stats.cox.influence import CoxInfluence
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_newton
from chariot.stats.estimate import Estimate
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import parse_formula
from chariot.stats.links import to_cloglog
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.pooling import LOG_SCALE
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import SimulatedEvaluationConfig
from chariot.synthetic.tables import SimulatedTables, simulate_tables
from chariot.tables import ResultTables
from chariot.targets.simulation import tables
from chariot.targets.simulation.settings import SimulationConfig, SimulationScenario
from chariot.targets.simulation.tables import MEAN_RISK_LABELS
from chariot.validation.ipcw import compute_ipcw_outcomes
from chariot.validation.predictions import compute_counterfactual_outcomes, compute_metric_tables

NAIVE_METHOD = "Ignoring drop-in"
OFFSET_METHOD = "Offsets"
IPCW_METHOD = "Weighting"
TRUTH = "Truth"
CALIBRATION_MEASURES = ("observed_over_expected", "slope", "slope_all_follow_up")
VALIDATION_MEASURES = (*CALIBRATION_MEASURES, "harrell_c")
REFERENCE_REPLICATE = -1  # the replicate index of the large reference cohort

EstimateRow = tuple[str, str, float, float, float]  # method, measure, estimate, lower, upper


def run_replicates(
    study: SimulatedEvaluationConfig, scenario: SimulationScenario, replicate_indices: range
) -> pd.DataFrame:
    """Simulate and analyse each replicate, returning one row per replicate, method and measure.

    A method that fails in a replicate has no row for it. The index `REFERENCE_REPLICATE` denotes a
    very large cohort, which supplies the true values.
    """
    config = SimulationConfig.from_study(study)
    rows = []
    for replicate_index in track_progress(replicate_indices, "repeats"):
        # Add 1 because a seed cannot be negative, and `REFERENCE_REPLICATE` is -1.
        seed = int(np.random.default_rng([config.seed, replicate_index + 1]).integers(2**31))
        is_reference = replicate_index == REFERENCE_REPLICATE
        person_count = config.reference_people if is_reference else config.people
        simulated = simulate_tables(
            study.synthetic.model_copy(update={"people": person_count, "seed": seed})
        )
        replicate = _SimulationReplicate(simulated, study, scenario, is_reference)
        rows += [(replicate_index, *row) for row in replicate.iter_estimates()]
    return pd.DataFrame(rows, columns=["repeat", "method", "measure", "estimate", "lower", "upper"])


class _SimulationReplicate:
    """One simulated cohort and its analyses.

    The large reference cohort (`is_reference`) also provides the true values, and is imputed once.
    """

    def __init__(
        self,
        simulated: SimulatedTables,
        study: SimulatedEvaluationConfig,
        scenario: SimulationScenario,
        is_reference: bool,
    ) -> None:
        """Build the cohort from the `simulated` tables and impute any missing values.

        `is_reference` marks the one very large cohort that supplies the true values.
        """
        self._study = study
        self._scenario = scenario
        self._is_reference = is_reference
        self._truth = simulated.truth
        self._years = scenario.years or SimulationConfig.from_study(study).years
        self._days = to_horizon_days(self._years)
        # Maps patient ids to their rows in the table of patients.
        get_row_indices = pd.Index(simulated.patients["patid"]).get_indexer
        self._true_risk = simulated.truth[f"risk_{self._days}"].to_numpy()
        # Mean risk is estimated in two subsets of the patients.
        everyone = self._true_risk > 0
        top_quintile = self._true_risk > np.quantile(self._true_risk, 0.8)
        self._subset_masks = dict(zip(MEAN_RISK_LABELS, (everyone, top_quintile), strict=True))
        self._visits = create_visit_reader(
            simulated.visits.assign(row=get_row_indices(simulated.visits["patid"]))
        )
        # The predictors' true values, including those that were then made missing.
        self._true_patients = simulated.patients.assign(
            **simulated.truth[simulated.truth.columns.intersection(study.columns)]
        )
        self._spec = parse_formula(SimulationConfig.from_study(study).formula).build_model_spec(
            self._true_patients
        )
        treatment_changes = simulated.changes.assign(
            row=get_row_indices(simulated.changes["patid"])
        )
        cohort = Cohort(simulated.patients, treatment_changes, study.model.exposures)
        self._imputed_cohorts = [cohort]
        if study.synthetic.missingness:
            imputation_indices = range(1 if is_reference else study.imputation.imputation_count)
            first_group = next(iter(study.groups))
            imputations = run_imputations(cohort, study, first_group, imputation_indices)
            self._imputed_cohorts = [
                cohort.with_patients(imputation.fill_missing(cohort.patients))
                for imputation in imputations
            ]

    def iter_estimates(self) -> Iterator[EstimateRow]:
        """Yield each method's mean risks and validation measures, pooled over imputations.

        Each method fits a Cox model to estimate the mean risks, and validates a prespecified model.
        The methods differ in how they handle treatment changes during follow-up:

        - naive: ignore them;
        - offset: include their assumed log hazard ratios as offsets;
        - IPCW: censor at the first change, with inverse probability of censoring weights.
        """
        study = self._study
        samples = defaultdict(list)
        means = defaultdict(list)
        assumed_log_ratios = {
            name: self._scenario.effect_multiplier * np.log(ratio)
            for name, ratio in study.synthetic.effects
        }
        weighting_formula = parse_formula(SimulationConfig.from_study(study).weighting_formula)
        for cohort in self._imputed_cohorts:
            offset_follow_up = cohort.build_follow_up(assumed_log_ratios)
            risks = self._predict_fixed_model(cohort.patients)
            ipcw_outcomes = compute_ipcw_outcomes(
                cohort, cohort.patients, self._visits, study, weighting_formula
            )
            design = DesignMatrix(self._spec, cohort.patients)
            offset_outcomes = compute_counterfactual_outcomes(
                offset_follow_up, risks.linear_predictor
            )
            # Each method has outcomes for validation, and follow-up and weights for its Cox model.
            inputs_by_method = {
                NAIVE_METHOD: (cohort.outcomes, cohort.outcomes.to_cox_inputs()),
                OFFSET_METHOD: (offset_outcomes, (offset_follow_up, None)),
                IPCW_METHOD: (ipcw_outcomes, ipcw_outcomes.to_cox_inputs()),
            }
            for method, (outcomes, (follow_up, weights)) in inputs_by_method.items():
                samples[method].append(EvaluationData.from_single_model(outcomes, risks))
                likelihood = PartialLikelihood(
                    design, RiskSets(follow_up), weights, are_frequency_weights=False
                )
                for name, mean in self._estimate_mean_risks(likelihood, cohort.patients):
                    degrees_of_freedom = np.inf if weights is None else mean.degrees_of_freedom
                    means[method, name].append(
                        (mean.estimate, mean.standard_error, degrees_of_freedom)
                    )
        for (method, name), imputation_estimates in means.items():
            estimates, standard_errors, dfs = np.transpose(imputation_estimates)
            # `null_rms` (a correction for sampling noise) applies only to measures of error.
            estimate, _, lower, upper = LOG_SCALE.pool_estimates(
                estimates, standard_errors, dfs, null_rms=np.zeros(1)
            )
            yield method, name, estimate, lower, upper
        if self._is_reference:  # one very large cohort, which supplies the true values
            # These are the outcomes that would have occurred if no patient had changed treatment.
            time = self._truth["time_unchanged"].to_numpy()
            event = self._truth["event_unchanged"].to_numpy()
            samples[TRUTH] = [
                EvaluationData.from_single_model(
                    SurvivalOutcomes.from_events(time, event == 1),
                    self._predict_fixed_model(self._true_patients),
                )
            ]
            for name, mask in self._subset_masks.items():
                yield TRUTH, name, self._true_risk[mask].mean(), np.nan, np.nan
        for method, method_samples in samples.items():
            yield from self._iter_validation_estimates(method, method_samples)

    def _predict_fixed_model(self, patients: pd.DataFrame) -> RiskPredictions:
        """Return the predictions to validate: the true risks, with any deliberate miscalibration.

        With missing data, `patients` has imputed values, and the predictions must reflect their
        error. So the true linear predictor is regressed on the model's terms, giving `beta`. It is
        then shifted by (imputed terms − true terms) × `beta`.
        """
        linear_predictor = to_cloglog(self._true_risk)
        if self._study.synthetic.missingness:
            true_matrix = self._spec.build_matrix(self._true_patients)
            beta = np.linalg.lstsq(
                true_matrix - true_matrix.mean(axis=0), linear_predictor - linear_predictor.mean()
            )[0]
            linear_predictor = (
                linear_predictor
                + self._spec.compute_linear_predictor(patients, beta)
                - true_matrix @ beta
            )
        # The log baseline hazard is 0 at any horizon, as the linear predictor already includes it.
        distorted_predictor = _apply_distortion(linear_predictor, self._scenario)
        return RiskPredictions(distorted_predictor, log_baseline=lambda _horizon: 0)

    def _estimate_mean_risks(
        self, likelihood: PartialLikelihood, patients: pd.DataFrame
    ) -> Iterator[tuple[str, Estimate]]:
        """Fit the Cox model, and yield (label, mean predicted risk) for two subsets of patients.

        The subsets are all patients, and the fifth with the highest true risk. Yields nothing if
        the fit fails or the scenario is restricted to a subgroup.
        """
        if self._scenario.subgroup:
            return
        with suppress(InputError):
            fit = fit_newton(likelihood, tolerance=1e-6)
            fitted_risk = fit.risk(patients, self._days)
            influence = CoxInfluence(likelihood, fit)
            for name, mask in self._subset_masks.items():
                mean = fitted_risk[mask].mean()
                influence_on_log_mean = influence.compute_for_log_mean_risk(self._days, mask)
                # The delta method converts the influence from the log scale.
                yield name, Estimate.from_influence(mean, mean * influence_on_log_mean)

    def _iter_validation_estimates(
        self, method: str, samples: list[EvaluationData]
    ) -> Iterator[EstimateRow]:
        """Yield the performance of the prespecified model under `method`, pooled over imputations.

        `samples` has one entry per imputation. If the scenario defines a subgroup, performance is
        measured in that subgroup only.
        """
        if subgroup_levels := self._scenario.subgroup:
            in_subgroup = (
                self._true_patients[list(subgroup_levels)]
                .isin(subgroup_levels)
                .all(axis=1)
                .to_numpy()
            )
            samples = [sample.select_rows(in_subgroup) for sample in samples]
        (performance,) = compute_metric_tables(
            samples,
            {PERFORMANCE_TABLE: MetricsEstimator(*VALIDATION_MEASURES)},
            self._study,
            years=[self._years],
        ).values()
        for row in performance.dropna(subset="estimate").itertuples():
            yield method, row.measure, row.estimate, row.lower, row.upper


def _apply_distortion(linear_predictor: FloatArray, scenario: SimulationScenario) -> FloatArray:
    """Miscalibrate predictions on the complementary log-log (log cumulative hazard) scale.

    `distortion.slope` multiplies each prediction's distance from a risk of 10%. `distortion.level`
    then multiplies every hazard.
    """
    pivot = to_cloglog(np.array(0.1))
    distortion = scenario.distortion
    return pivot + distortion.slope * (linear_predictor - pivot) + np.log(distortion.level)


def summarise_simulation(rows: pd.DataFrame, scenario: SimulationScenario) -> ResultTables:
    """Compute the bias, Monte Carlo error and interval coverage of each method and measure.

    `rows` has one estimate per replicate (`repeat`), method and measure. The reference replicate is
    a very large cohort. It gives the true value, and each method's large-sample value (`limit`).
    """
    is_reference = rows["repeat"] == REFERENCE_REPLICATE
    reference_estimates = rows[is_reference].set_index(["method", "measure"])["estimate"]
    summary = []
    for (method, name), replicate_rows in rows[~is_reference].groupby(
        ["method", "measure"], sort=False
    ):
        truth = reference_estimates.get((TRUTH, name), np.nan)
        limit = reference_estimates.get((method, name), np.nan)
        # Find the proportion of intervals that contain each of three values. The value 1 is ideal
        # for a calibration measure, so an interval that excludes 1 flags miscalibration.
        coverage = {
            key: ((replicate_rows["lower"] <= value) & (value <= replicate_rows["upper"])).mean()
            if np.isfinite(value)
            else np.nan
            for key, value in {"truth": truth, "limit": limit, "one": 1}.items()
        }
        summary.append(
            {
                "scenario": scenario.label,
                "measure": name,
                "method": method,
                "repeats": len(replicate_rows),
                "truth": truth,
                "limit": limit,
                "mean": replicate_rows["estimate"].mean(),
                "relative_bias": replicate_rows["estimate"].mean() / truth - 1,
                "monte_carlo_error": replicate_rows["estimate"].sem() / truth,
                "covers_truth": coverage["truth"],
                "covers_limit": coverage["limit"],
                "flags_miscalibration": 1 - coverage["one"]
                if name in CALIBRATION_MEASURES
                else np.nan,
            }
        )
    measure_order = (*MEAN_RISK_LABELS, *VALIDATION_MEASURES)
    summary.sort(key=lambda row: measure_order.index(row["measure"]))
    return {tables.SIMULATION: pd.DataFrame(summary)}
