"""Bootstrap refits, for the instability of individual risks and the optimism of the fit.

If `split.design` is bootstrap, each sample repeats the whole of development (imputation, knots,
simplification, any penalty or prior, and the fit), and apparent performance is corrected for
optimism (Harrell et al. 1996). Otherwise the model's terms, knots and penalty are fixed, unless the
sample is imputed again.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from zlib import crc32

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.families.protocols import FitResult, WarmStartEstimator
from chariot.analyses.families.registry import ESTIMATORS, select_estimator
from chariot.analyses.group import GroupData
from chariot.analyses.predictor_summaries import find_last_entry
from chariot.cohort.imputed import ImputedCohort, run_imputations
from chariot.cohort.patients import Cohort
from chariot.cohort.resampling import iter_task_results, limit_iterations
from chariot.errors import InputError
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.registry import METRICS, select_metric_keys
from chariot.models.equation import Equation
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.kaplan_meier import assign_quantile_groups
from chariot.study.analysis import MAX_REIMPUTED_EVENTS
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import FitConfig, MetricConfig, RefitConfig, RefitSummaryConfig
from chariot.tables import INTERVAL_COLUMNS, ResultTables, add_key_columns
from chariot.validation.overfitting import CALIBRATION_ERROR_MEASURES
from chariot.validation.predictions import (
    CohortPredictor,
    compute_point_estimates,
    find_longest_horizon,
    predict_imputations,
)

MAX_BAND_COUNT, MIN_PATIENTS_PER_BAND = 50, 20
OPTIMISM_MEASURES = ("harrell_c_all_follow_up", "slope_all_follow_up")
ORIGINAL_SAMPLE_INDEX = -1  # the `sample` value of the fit to the original data

CALIBRATION_MEASURES = ("observed_over_expected", "slope", "ici", "e50", "e90")
CORRECTED_MEASURES = (
    *("harrell_c_all_follow_up", *CALIBRATION_MEASURES, "harrell_c"),
    *("scaled_brier", "royston_d", "uno_c", "wolbers_c", "auc", "brier"),
)
UNCORRECTED_MEASURES = ("mean_risk", "observed", "null_brier")


class _Refitter:
    """Refits one group's model to bootstrap samples of its development patients."""

    def __init__(self, group: GroupData[MetricConfig]) -> None:
        """Predict for the first imputation with the original fit, for later comparison."""
        self._group = group
        self._imputed = group.read_imputed("development")
        self.development = self._imputed[0]
        self.original_fit = group.fit_result.select_imputation(0)
        self._predictor = CohortPredictor(self.development, group.study)
        self.original_data = self._predictor.build_evaluation_data(self.original_fit)
        self._is_main_validation = group.study.split.design == "bootstrap"
        self.imputes_again = (
            group.study.imputation.timing == "within_validation"
            and bool(self._imputed.get_imputation(0).values_by_variable)
            and (self._is_main_validation or self.development.event.sum() < MAX_REIMPUTED_EVENTS)
        )

    def refit(self, frequency_weights: IntArray, index: int) -> tuple[Equation, FloatArray]:
        """Return the equation fitted to sample `index`, and the optimism of its performance.

        `frequency_weights` is the number of times that each patient was drawn into the sample.
        """
        study = self._group.study
        if self._is_main_validation or self.imputes_again:
            sample = self._draw_sample(frequency_weights, index)
            fit_result = self._repeat_development(sample)
            equation = fit_result.equation
            sample_data = CohortPredictor(sample, study).build_evaluation_data(fit_result)
            test_data = self._get_test_predictor(index).build_evaluation_data(fit_result)
        else:
            equation = self._refit_equation(frequency_weights)
            risks = equation.build_predictions(self._predictor.inputs)
            outcomes = self.original_data.outcomes
            test_data = EvaluationData.from_single_model(outcomes, risks)
            sample_data = EvaluationData.from_single_model(
                replace(outcomes, case_weights=frequency_weights.astype(float)), risks
            ).select_rows(frequency_weights > 0)
        return equation, compute_optimism(sample_data, test_data, study)

    def compute_apparent_measures(self) -> FloatArray:
        """Return the original fit's `OPTIMISM_MEASURES`, averaged over the imputations tested."""
        study = self._group.study
        samples = (
            predict_imputations(self._group.fit_result, self._imputed, study)
            if self.imputes_again
            else [self.original_data]
        )
        return np.mean([compute_point_estimates(s, OPTIMISM_MEASURES, study) for s in samples], 0)

    def _draw_sample(self, frequency_weights: IntArray, index: int) -> Cohort:
        """Return bootstrap sample `index`, imputed again or drawn from the first imputation."""
        if not self.imputes_again:
            return self.development.repeat_patients(frequency_weights)
        study = limit_iterations(self._group.study)
        sample = self._imputed.observed.repeat_patients(frequency_weights)
        seed = (0, index + 1)  # a fold's seed never starts with 0
        imputations = run_imputations(sample, study, self._group.name, range(1), seed)
        return ImputedCohort.from_imputations(sample, list(imputations), study)[0]

    def _get_test_predictor(self, index: int) -> CohortPredictor:
        """Return a `CohortPredictor` of the original patients, who test sample `index`'s model.

        If samples are imputed again, sample 0 is tested on the original patients' imputation 0,
        sample 1 on imputation 1, and so on, cyclically.
        """
        if not self.imputes_again:
            return self._predictor
        return CohortPredictor(self._imputed[index % len(self._imputed)], self._group.study)

    def _repeat_development(self, sample: Cohort) -> FitResult:
        """Fit a completed `sample` from scratch, choosing any knots and penalty again."""
        study = self._group.study
        imputed = ImputedCohort.from_observed(sample)
        return select_estimator(study).fit(imputed, study, self._group.name)

    @cached_property
    def _refit_equation(self) -> Callable[[IntArray], Equation]:
        """The fastest function that this model family has for fitting a bootstrap sample."""
        equation = self.original_fit.equation
        if isinstance(estimator := ESTIMATORS[equation.family], WarmStartEstimator):
            inputs = self._predictor.inputs
            return estimator.build_refitter(equation, self.development, inputs, self._group.study)
        return lambda frequency_weights: (
            self._repeat_development(self.development.repeat_patients(frequency_weights)).equation
        )


def fit_bootstrap_replicates(group: GroupData[RefitConfig], indices: range) -> pd.DataFrame:
    """Refit one patient group's model in the bootstrap samples numbered by `indices`.

    Returns a row for the original fit and for each sample that can be fitted, with the columns:

    - `risks`: predictions at the longest horizon, for a fixed random subset of patients;
    - `measures`: apparent performance in the original fit's row, and optimism in the other rows.
    """
    study = group.study
    refitter = _Refitter(group)
    development = refitter.development
    seed = [study.bootstrap.seed, crc32(group.name.encode())]
    validation_patients = group.read_imputed("validation")[0].patients
    permutation = np.random.default_rng(seed).permutation(len(validation_patients))
    plotted_patients = validation_patients.iloc[permutation[: study.bootstrap.patients_shown]]
    # Set calendar time to its latest development value, as when predicting for a new patient.
    if (calendar := study.model.calendar_time) is not None:
        plotted_patients = plotted_patients.assign(
            **{calendar: find_last_entry(development.patients[calendar])}
        )
    years = find_longest_horizon(group.fit_result.equation, study)
    horizon_days = None if np.isnan(years) else to_horizon_days(years)

    def build_row(index: int, equation: Equation, measures: FloatArray) -> dict[str, object]:
        """Return the row of bootstrap sample `index`. Risks at an unsupported horizon are NaN."""
        return {
            "sample": index,
            "years": years,
            "events": int(development.event.sum()),
            "measures": measures,
            "is_imputed_again": refitter.imputes_again,
            "risks": equation.predict_risk(plotted_patients, horizon_days)
            if equation.supports_horizon(horizon_days)
            else np.full(len(plotted_patients), np.nan),
        }

    def fit_sample(index: int) -> dict[str, object] | None:
        """Return the row of bootstrap sample `index`, or None if the model cannot be fitted."""
        rng = np.random.default_rng([*seed, index + 1])
        resampled_indices = rng.integers(0, len(development), size=len(development))
        frequency_weights = np.bincount(resampled_indices, minlength=len(development))
        with suppress(InputError):
            return build_row(index, *refitter.refit(frequency_weights, index))
        return None

    original_row = build_row(
        ORIGINAL_SAMPLE_INDEX, refitter.original_fit.equation, refitter.compute_apparent_measures()
    )
    tasks = [partial(fit_sample, index) for index in indices]
    sample_rows = iter_task_results(tasks, len(development), study, "bootstrap samples")
    return pd.DataFrame([original_row, *filter(None, sample_rows)])


def stack_optimism(replicates: pd.DataFrame) -> FloatArray:
    """Return the optimism in the bootstrap `replicates`, with shape (samples, measures)."""
    if (samples := replicates["measures"][replicates["sample"] != ORIGINAL_SAMPLE_INDEX]).empty:
        raise InputError("no bootstrap sample could be fitted; use a simpler formula")
    return np.vstack(samples.tolist())


def summarise_replicates(replicates: pd.DataFrame, study: RefitSummaryConfig) -> ResultTables:
    """Tabulate optimism and prediction instability from `fit_bootstrap_replicates` rows.

    There is one row per bootstrap sample, whose `measures` are the optimism. A further row is for
    the fit to the original data, whose `measures` are the apparent performance.
    """
    # The samples are fitted in batches, and every batch repeats the original fit's row.
    rows = replicates.drop_duplicates("sample").set_index("sample")
    original = rows.loc[ORIGINAL_SAMPLE_INDEX]
    samples = rows.drop(ORIGINAL_SAMPLE_INDEX)
    results = ResultTables()
    if samples.empty:
        return {}
    if original["is_imputed_again"]:
        results[schemas.REIMPUTATION] = pd.DataFrame({"samples": [len(samples)]})
    # If the bootstrap is the study's main validation method, its optimism is tabulated elsewhere.
    if study.split.design != "bootstrap":
        optimism = pd.DataFrame(
            {
                "measure": select_metric_keys(OPTIMISM_MEASURES, study.model.is_binary),
                "apparent": original["measures"],
                "optimism": pd.DataFrame(stack_optimism(replicates)).mean(),
            }
        )
        optimism["corrected"] = optimism["apparent"] - optimism["optimism"]
        results[schemas.OPTIMISM] = optimism.assign(samples=len(samples), events=original["events"])
    risks = [sample_risks for sample_risks in samples["risks"] if np.isfinite(sample_risks).all()]
    if risks:
        results |= add_key_columns(
            compute_instability(original["risks"], np.vstack(risks), study), years=original["years"]
        )
    return results


def compute_instability(
    original_risks: FloatArray, replicate_risks: FloatArray, study: RefitSummaryConfig
) -> ResultTables:
    """Tabulate the instability indices of Riley and Collins (2023), overall and by risk band.

    `replicate_risks` has shape (bootstrap samples, patients). The indices are:

    - `difference`: the mean absolute prediction error;
    - `crossing`: the proportion of samples that reclassify a patient at the treatment threshold.

    Each patient also gets centiles of their risk across the samples. Only means over patients are
    returned, so that no individual's values are disclosed.
    """
    threshold = study.validation.threshold
    centiles = schemas.REFIT_CENTILES
    per_patient = pd.DataFrame(
        np.percentile(replicate_risks, list(centiles.values()), axis=0).T, columns=[*centiles]
    )
    per_patient = per_patient.assign(
        original=original_risks,
        difference=np.abs(replicate_risks - original_risks).mean(axis=0),
        crossing=((replicate_risks >= threshold) != (original_risks >= threshold)).mean(axis=0),
    )
    band_count = np.clip(len(original_risks) // MIN_PATIENTS_PER_BAND, 1, MAX_BAND_COUNT)
    by_band = per_patient.groupby(assign_quantile_groups(original_risks, band_count))
    overall = per_patient[["difference", "crossing"]].mean().to_frame().T
    return {
        schemas.INSTABILITY: overall.assign(threshold=threshold, patients=len(original_risks)),
        schemas.INSTABILITY_BANDS: by_band.mean().assign(
            threshold=threshold, patients=by_band.size()
        ),
    }


def _build_estimate_keys(study: FitConfig) -> pd.DataFrame:
    """Return the (horizon in years, measure) of each optimism-corrected estimate.

    The rows are in the order of `compute_point_estimates`. Measures with no horizon come first.
    """
    measures = select_metric_keys(CORRECTED_MEASURES, study.model.is_binary)
    keys = [(np.nan, key) for key in measures if not METRICS[key].uses_horizon]
    for years in study.horizons:
        keys += [(float(years), key) for key in measures if METRICS[key].uses_horizon]
    return pd.DataFrame(keys, columns=["years", "measure"])


def compute_optimism(
    sample_data: EvaluationData, test_data: EvaluationData, study: MetricConfig
) -> FloatArray:
    """Return each measure's optimism: its value in a bootstrap sample minus that in all patients.

    Both `sample_data` and `test_data` have risks from the model that was fitted to the sample.

    With the bootstrap design, the calibration slope's optimism is divided by its value in the
    sample. Otherwise, one heavily penalised fit with large slopes would dominate the mean optimism.
    """
    is_main_validation = study.split.design == "bootstrap"
    measures = CORRECTED_MEASURES if is_main_validation else OPTIMISM_MEASURES
    apparent_measures = compute_point_estimates(sample_data, measures, study)
    optimism = apparent_measures - compute_point_estimates(test_data, measures, study)
    is_slope = is_main_validation and _build_estimate_keys(study)["measure"] == "slope"
    return optimism / np.where(is_slope, apparent_measures, 1)


def correct_for_optimism(
    apparent: ResultTables,
    replicate_optimism: FloatArray,
    cross_validated: ResultTables,
    study: FitConfig,
) -> ResultTables:
    """Subtract the mean bootstrap optimism from each apparent estimate and its confidence limits.

    `replicate_optimism` has shape (bootstrap samples, estimates).

    - The calibration slope's optimism is a proportion, so is multiplied by the apparent slope.
    - Calibration errors (ICI, E50, E90) cannot be negative, so are clamped at 0. A lower limit of 0
      stays 0.
    - The optimism is itself uncertain, and is too small if overfitting is severe. Each interval is
      therefore extended to contain the interval of the `cross_validated` estimate.
    - `UNCORRECTED_MEASURES`, such as the mean risk, are left unchanged.
    """
    optimism_frame = pd.DataFrame(replicate_optimism)
    optimism = _build_estimate_keys(study).assign(
        optimism=optimism_frame.mean(), samples=optimism_frame.count()
    )
    results = ResultTables()
    correction_tables = []
    columns = list(INTERVAL_COLUMNS)  # the estimate and its confidence limits
    for table in (schemas.PERFORMANCE, schemas.FURTHER_PERFORMANCE):
        rows = apparent[table][
            apparent[table]["measure"].isin([*optimism["measure"], *UNCORRECTED_MEASURES])
        ]
        rows = rows.merge(optimism, how="left").assign(apparent=lambda frame: frame["estimate"])
        rows.loc[rows["measure"] == "slope", "optimism"] *= rows["apparent"]
        shift = rows["optimism"].mask(rows["measure"].isin(UNCORRECTED_MEASURES), 0)
        is_calibration_error = rows["measure"].isin(CALIBRATION_ERROR_MEASURES)
        has_zero_lower_limit = is_calibration_error & (rows["lower"] == 0)
        rows[columns] = rows[columns].sub(shift, axis=0)
        rows.loc[is_calibration_error, columns] = rows.loc[is_calibration_error, columns].clip(
            lower=0
        )
        rows.loc[has_zero_lower_limit & shift.notna(), "lower"] = 0
        rows = _extend_intervals(rows, cross_validated[table])
        rows.loc[shift.isna() & rows["apparent"].notna(), "note"] = (
            "not estimable in any bootstrap sample"
        )
        results[table] = rows
        correction_tables.append(
            rows.dropna(subset=["optimism", "estimate"]).assign(
                corrected=lambda frame: frame["estimate"]
            )
        )
    return results | {schemas.CORRECTION: pd.concat(correction_tables).astype({"samples": int})}


def _extend_intervals(corrected: pd.DataFrame, cross_validated: pd.DataFrame) -> pd.DataFrame:
    """Extend each `corrected` measure's interval to contain its `cross_validated` interval.

    The larger standard error is kept, and the cross-validated estimate becomes a further column.
    Measures that are not corrected, such as the mean risk, keep their own intervals.
    """
    other = corrected[["years", "measure"]].merge(cross_validated, how="left")
    is_corrected = corrected["optimism"].notna() & corrected["estimate"].notna()
    other = other[["standard_error", *INTERVAL_COLUMNS]].where(is_corrected)
    return corrected.assign(
        lower=np.fmin(corrected["lower"], other["lower"]),
        upper=np.fmax(corrected["upper"], other["upper"]),
        standard_error=np.fmax(corrected["standard_error"], other["standard_error"]),
        cross_validated=other["estimate"],
    )
