"""External validation of a saved model in a new cohort, without refitting."""

from datetime import date

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import SOURCE_COLUMNS, describe_cohort
from chariot.analyses.development import MIN_EVENT_COUNT
from chariot.analyses.group import GroupData
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort, format_group_label, require_plausible_horizons
from chariot.errors import InputError
from chariot.metrics.evaluator import EvaluationData
from chariot.models.equation import Equation
from chariot.models.study_model import StudyModel
from chariot.names import WITHHELD_LEVEL
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray
from chariot.stats.formula.design_matrix import ModelInputs
from chariot.study import StudyConfig
from chariot.study.base import to_horizon_days
from chariot.study.cohort import AGE, Predictor
from chariot.study.horizons import format_horizon
from chariot.study.step_configs import CohortConfig, ExternalValidationConfig, FitConfig
from chariot.tables import ResultTables, concat_frames
from chariot.validation.overlap import CohortOverlap, SourcePatients, find_overlap
from chariot.validation.performance import (
    validate_predictions,
)
from chariot.validation.predictions import compute_counterfactual_outcomes, get_competing_mask
from chariot.validation.sensitivity import evaluate_deployed_performance, fill_typical_values


def validate_model_compatibility(model: StudyModel, study: StudyConfig) -> list[str]:
    """Return an error for each way in which the new `study` cannot supply the model's inputs.

    - Predictors must agree in type, levels and unit.
    - A predictor that the new data do not record needs a stored mean or mode (`typical`).
    - The grouping variables (`by`), such as sex, must be the same.
    """
    errors = []
    for required in model.predictors:
        declared = study.columns.get(required.name)
        if (
            declared is None
            or declared.type != required.type
            or not _has_required_levels(declared, required)
        ):
            type_description = (
                f"a category of {', '.join(required.levels)}"
                if required.levels
                else f"a {required.type}"
            )
            errors.append(f"predictors: the model needs {required.name}, as {type_description}")
        elif (
            declared.unit and required.unit and declared.unit.casefold() != required.unit.casefold()
        ):
            errors.append(f"predictors: the model needs {required.name} in {required.unit}")
    errors += [
        f"these data do not record {name}, and the model has no typical value to substitute"
        for name in list_unrecorded_predictors(model, study)
        if any(
            name in equation.variables and name not in equation.typical.values
            for equation in model.equations.values()
        )
    ]
    horizons = list(map(to_horizon_days, study.validation.years))
    # A regression's unsupported horizons are reported as not estimable instead.
    errors += [
        f"validation.years: the model covers {equation.format_horizons()}, not "
        f"{format_horizon(*study.validation.years)}"
        for equation in model.equations.values()
        if equation.last_day
        and not equation.regressions
        and not any(map(equation.supports_horizon, horizons))
    ]
    if study.model.is_binary != (model.estimand.risk_type == "probability"):
        errors.append("model.outcome_type: must be binary if, and only if, the model's outcome is")
    by = list(next(iter(model.equations.values())).group)
    if by != list(study.by):
        errors.append(f"by: must be [{', '.join(by)}], as in the model")
    return errors


def _has_required_levels(declared: Predictor, required: Predictor) -> bool:
    """Whether the new study's (`declared`) predictor has the levels of the model's (`required`).

    Disclosure control replaces the names of rare levels in a model file with `WITHHELD_LEVEL`. Such
    a model accepts any levels in addition to those that it names.
    """
    if WITHHELD_LEVEL in required.levels:
        return set(required.levels) - {WITHHELD_LEVEL} <= set(declared.levels)
    return set(required.levels) == set(declared.levels)


def list_unrecorded_predictors(model: StudyModel, study: CohortConfig) -> list[str]:
    """Return the model's predictors that the new data do not record at all."""
    return [
        predictor.name
        for predictor in model.predictors
        if predictor.name in study.unrecorded_predictors
    ]


def get_group_equation(model: StudyModel, study: CohortConfig, group: str) -> Equation:
    """Return the equation for `group`, such as one sex; raise `InputError` if there is none."""
    for equation in model.equations.values():
        if equation.group == study.groups[group]:
            return equation
    raise InputError(f"the model has no equation for {format_group_label(study, group)}")


def tabulate_model_metadata(model: StudyModel, study: ExternalValidationConfig) -> pd.DataFrame:
    """Tabulate the model's provenance and any limitations of validating it in these data."""
    metadata = {"Model": model.title, "Fitted to": model.source.description}
    warnings = ["This model was fitted to synthetic data."] if model.source.synthetic else []
    # A regression's warnings are about its fit, and belong to its development report.
    warnings += [
        f"{warning.text}."
        for equation in model.equations.values()
        if not equation.regressions
        for warning in equation.caveats
    ]
    if warnings:
        metadata[schemas.WARNING] = " ".join(warnings)
    if calendar := model.calendar:
        origin = calendar.origin or "the origin of its development data"
        # Calendar time is a predictor. Later dates are capped at its last value in development.
        metadata["Calendar time"] = f"Days from {origin}, held at {calendar.last:,.0f} from then on"
    if unrecorded_names := list_unrecorded_predictors(model, study):
        metadata[schemas.NOT_IN_THE_DATA] = (
            f"{', '.join(study.columns[name].title for name in unrecorded_names)}. Everyone has "
            "the typical value for their age in the development data, so the model may do worse "
            "than it could."
        )
    if study.is_extracted:
        metadata["Study period"] = f"{study.extraction.study_start} to {study.extraction.study_end}"
    return pd.DataFrame(metadata.items(), columns=["about", "answer"])


def check_overlap(
    cohort: Cohort,
    model: StudyModel,
    study: ExternalValidationConfig,
    group: str,
    source_patients: SourcePatients | None,
) -> CohortOverlap:
    """Find the patients of `cohort` who developed the model, or to whom it does not apply.

    Raise `InputError` if too few events remain without them.
    """
    require_plausible_horizons(cohort, study, group)
    equation = get_group_equation(model, study, group)
    overlap = find_overlap(cohort.patients, model, equation, study, source_patients)
    overlap = _exclude_ineligible(overlap, cohort.patients, equation, study)
    if cohort.event[~overlap.is_excluded].sum() < MIN_EVENT_COUNT:
        raise InputError(
            f"{format_group_label(study, group)}: too few events for validation (under "
            f"{MIN_EVENT_COUNT}) after excluding any patients used to develop the model, and "
            "any outside its target population"
        )
    return overlap


def _exclude_ineligible(
    overlap: CohortOverlap, patients: pd.DataFrame, equation: Equation, study: FitConfig
) -> CohortOverlap:
    """Add the `patients` outside the equation's target population to the excluded ones.

    Eligibility depends on observed values, because imputed ones depend on the outcome. It is judged
    at the longest horizon, so that all horizons have the same patients. Each patient is counted
    under the first reason that applies.
    """
    horizons = filter(equation.supports_horizon, map(to_horizon_days, study.validation.years))
    is_excluded = overlap.is_excluded
    counts = {}
    for reason, mask in equation.find_exclusions(patients, max(horizons, default=None)).items():
        counts[schemas.LEFT_OUT_PREFIX + reason] = (mask & ~is_excluded).sum()
        is_excluded = is_excluded | mask
    table = pd.DataFrame(counts.items(), columns=["who", "patients"])
    return CohortOverlap(is_excluded, concat_frames([overlap.table, table]))


class ExternalValidation:
    """External validation in one group of a new cohort, excluding development patients."""

    def __init__(
        self,
        group: GroupData[ExternalValidationConfig],
        model: StudyModel,
        source_patients: SourcePatients | None = None,
    ) -> None:
        """Load one group, such as women, and exclude the patients who cannot be used to validate.

        - Patients who were used to develop the model are excluded. `source_patients` lists the
          patients of that earlier study, if they are available.
        - Patients whose risk needs a withheld coefficient are excluded. Disclosure control
          withholds a coefficient from a shared model file if it is based on too few events.
        """
        self.study = group.study
        self.group = group.name
        self.model = model
        self.equation = get_group_equation(model, self.study, self.group)
        imputed = group.read_imputed(extra_columns=["patid", *SOURCE_COLUMNS])
        self.overlap = check_overlap(
            imputed.observed, model, self.study, self.group, source_patients
        )
        self.imputed: ImputedCohort = imputed.subset(~self.overlap.is_excluded)
        self._exclusion_tables = [self.overlap.table]  # patient counts by reason
        if self.equation.withholds_risks:
            is_withheld = self._select_withheld()
            self._exclusion_tables.append(
                pd.DataFrame({"who": [schemas.WITHOUT_RISK], "patients": [is_withheld.sum()]})
            )
            self.imputed = self.imputed.subset(~is_withheld)
            if self.imputed.observed.event.sum() < MIN_EVENT_COUNT:
                raise InputError(
                    f"{format_group_label(self.study, self.group)}: too few patients with an "
                    "event have a risk, as the released model withholds coefficients; validate "
                    "the exact model (the one saved before disclosure control) instead"
                )

    def _select_withheld(self) -> BoolArray:
        """Return a mask of patients whose risk needs a coefficient withheld by disclosure control.

        Whether it does can depend on how the patient's missing values are filled in. So this checks
        every imputation, and also filling with the model's stored means or modes.
        """
        equation = self.equation
        observed_inputs = self.prepare_inputs(self.imputed.observed.patients)
        filled_inputs = fill_typical_values(
            observed_inputs, equation.variables, equation, self.study
        )
        mask = equation.select_unpredictable(filled_inputs)
        for imputed_cohort in self.imputed:
            mask |= equation.select_unpredictable(self.prepare_inputs(imputed_cohort.patients))
        return mask

    def prepare_inputs(self, patients: pd.DataFrame) -> pd.DataFrame:
        """Convert `patients` to the model's inputs.

        - A predictor that the data lack is filled with the model's means or modes.
        - In a shared model, rare levels are anonymised as `WITHHELD_LEVEL`. Any level that such a
          model does not name is recoded to that placeholder.
        - Calendar time is recounted from the model's origin date. It is then capped at the last
          value seen in development.
        """
        calendar = self.model.calendar
        patients = patients.copy(deep=False)
        if unrecorded_names := list_unrecorded_predictors(self.model, self.study):
            filled_inputs = self.equation.typical.fill_missing(
                patients[patients.columns.intersection([AGE, *unrecorded_names])]
            )
            patients[unrecorded_names] = filled_inputs[unrecorded_names]
        for predictor in self.model.predictors:
            if WITHHELD_LEVEL in predictor.levels:
                values = patients[predictor.name]
                recoded_values = values.cat.set_categories(predictor.levels)
                patients[predictor.name] = recoded_values.mask(
                    recoded_values.isna() & values.notna(), WITHHELD_LEVEL
                )
        if calendar is not None:
            days = patients[calendar.variable]
            if calendar.origin and self.study.is_extracted:
                origin = date.fromisoformat(calendar.origin)
                days = days + (self.study.extraction.calendar_origin - origin).days
            patients[calendar.variable] = days.clip(upper=calendar.last)
        return patients

    def build_evaluation_data(self, imputed_cohort: Cohort) -> EvaluationData:
        """Pair the model's risks with the outcomes expected had no patient changed treatment.

        `model.offsets` are the assumed log hazard ratios of treatment changes. Their effect is
        removed by rescaling event times, using a baseline hazard estimated from the new data.
        """
        inputs = ModelInputs(self.prepare_inputs(imputed_cohort.patients))
        risks = self.equation.build_predictions(inputs)
        outcomes = compute_counterfactual_outcomes(
            imputed_cohort.build_follow_up(self.model.offsets),
            risks.linear_predictor,
            is_competing=get_competing_mask(imputed_cohort, self.study),
        )
        return EvaluationData.from_single_model(outcomes, risks)

    def validate(self) -> ResultTables:
        """Return the descriptive, performance and subgroup tables, pooled over imputations."""
        study = self.study
        samples = [
            self.build_evaluation_data(imputed_cohort)
            for imputed_cohort in track_progress(self.imputed, "imputations validated")
        ]
        observed_inputs = self.prepare_inputs(self.imputed.observed.patients)
        # The model's metadata are the same for all groups (such as the sexes), so give them once.
        is_first_group = self.group == next(iter(study.groups))
        metadata = tabulate_model_metadata(self.model, study) if is_first_group else pd.DataFrame()
        return {
            schemas.MODEL_FACTS: metadata,
            schemas.ESTIMAND: pd.DataFrame([self.model.estimand.to_record()]),
            schemas.OVERLAP: concat_frames(self._exclusion_tables),
            **describe_cohort(self.imputed, study, self.group),
            **validate_predictions(samples, self.imputed, study),
            # Performance when missing values are replaced by means or modes, as in clinical use.
            **evaluate_deployed_performance(self.equation, samples, observed_inputs, study),
        }
