"""Fitting of the model sequence, in which each model modifies the previous one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from chariot.analyses.development import (
    build_cox_model,
    build_partial_likelihood,
    fit_cox_model,
    log_model_warnings,
    validate_and_build_spec,
)
from chariot.analyses.families.protocols import FitResult
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort, find_constant_columns
from chariot.errors import InputError
from chariot.models.cox import CoxModel
from chariot.progress import track_progress
from chariot.stats.arrays import FloatArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.penalties import fit_random_intercept
from chariot.stats.cox.solver import fit_newton
from chariot.stats.formula.design_matrix import DesignMatrix, ModelInputs
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.formula.model_spec import Basis, DesignColumn, ModelSpec
from chariot.stats.fractional_polynomials import LINEAR_POWERS, Powers, select_powers
from chariot.stats.risk_predictions import Predictions
from chariot.study.step_configs import CohortConfig, FitConfig
from chariot.targets.uncertainty.settings import ModelStepConfig, UncertaintyConfig
from chariot.targets.uncertainty.tables import MISSING_COLUMNS_PREFIX

MAX_SEARCH_PATIENTS = 300_000


class VariantModel(CoxModel):
    """A Cox model that may have fractional polynomials and a random intercept."""

    shifts: dict[str, float]  # added to variables to make them positive; see `apply_shifts`
    powers: dict[str, Powers]
    notes: tuple[str, ...]  # remarks on the fit, for the report

    def build_matrix(self, people: pd.DataFrame) -> FloatArray:
        """Return the design matrix of `people`."""
        return self.terms.build_matrix(apply_shifts(people, self.shifts))

    def compute_linear_predictor(self, people: pd.DataFrame) -> FloatArray:
        return super().compute_linear_predictor(apply_shifts(people, self.shifts))

    def build_predictions(self, inputs: ModelInputs) -> Predictions:
        return super().build_predictions(ModelInputs(apply_shifts(inputs.frame, self.shifts)))


@dataclass(frozen=True)
class VariantEstimator:
    """The `Estimator` of one model in the sequence."""

    formula: Formula
    polynomials: tuple[str, ...]  # the variables whose powers are to be selected
    cluster_variable: str | None  # for a random intercept
    shifts: dict[str, float]
    previous_model: VariantModel | None

    def fit(self, imputed: ImputedCohort, study: FitConfig, group: str) -> FitResult[VariantModel]:
        """Select the powers of `polynomials`, keep the previous model's others, and fit."""
        imputed = imputed.transform_values(partial(apply_shifts, shifts=self.shifts))
        spec, warnings = validate_and_build_spec(self.formula, imputed, study, group)
        # A design column is a tuple of interacting terms, so `(name,)` is a linear main effect.
        names = [name for name in self.polynomials if (name,) in spec.columns]
        powers = self.previous_model.powers if self.previous_model else {}
        powers = powers | _select_powers(_apply_powers(spec, powers), names, imputed[0], study)
        notes = [
            f"Powers of {study.columns[name].title}: {', '.join(f'{p:g}' for p in powers[name])}."
            for name in names
        ]
        # Report only the warnings (`caveats`) that the previous model did not have.
        previous_warnings = self.previous_model.caveats if self.previous_model else ()
        new_warnings = [warning for warning in warnings if warning not in previous_warnings]
        log_model_warnings(new_warnings, study, group)
        notes += [f"{warning.text}." for warning in new_warnings]
        spec = _apply_powers(spec, powers)
        if self.cluster_variable:
            fits, intercept_sd = _fit_random_intercepts(spec, self.cluster_variable, imputed, study)
            notes.append(f"The SD of the random intercepts is {intercept_sd:.2g}.")
            model = build_cox_model(fits, imputed.observed, study, group)
        else:
            model = fit_cox_model(spec, imputed, study, warnings=[]).equation
        fields = model.replace_fields(caveats=tuple(warnings)).get_fields()
        return FitResult(
            VariantModel(**fields, shifts=self.shifts, powers=powers, notes=tuple(notes))
        )


@dataclass(frozen=True)
class FittedVariant:
    """One fitted model in the sequence, with its configuration and notes for the report."""

    step: ModelStepConfig
    equation: VariantModel
    uses_imputed_inputs: bool  # at prediction; otherwise missing inputs take typical values
    notes: list[str]


def compute_positive_shifts(patients: pd.DataFrame, study: CohortConfig) -> dict[str, float]:
    """Return the shift that makes each fractional polynomial variable positive, where needed."""
    names = {
        name for step in UncertaintyConfig.from_study(study).models for name in step.polynomials
    }
    minimums = {name: patients[name].min() for name in names & set(patients)}
    return {name: float(np.ceil(1 - minimum)) for name, minimum in minimums.items() if minimum <= 0}


def apply_shifts(patients: pd.DataFrame, shifts: Mapping[str, float]) -> pd.DataFrame:
    """Add `shifts[name]` to each named column, to make it positive for a fractional polynomial.

    A shifted value below 0.5 is raised to 0.5, so that its logarithm is always defined.
    """
    patients = patients.copy(deep=False)
    for name in shifts.keys() & set(patients):
        patients[name] = (patients[name] + shifts[name]).clip(lower=0.5)
    return patients


def fit_models(
    development: ImputedCohort, shifts: dict[str, float], study: FitConfig, group: str
) -> Iterator[FittedVariant]:
    """Fit the sequence of Cox models in `uncertainty.models`, and yield each in turn.

    `shifts` is from `compute_positive_shifts`. Each `step` changes the previous model:

    - `adds` is a formula of new terms, and `drops` lists variables to remove;
    - `polynomials` lists variables to fit as fractional polynomials;
    - `random_intercept` names a cluster variable;
    - `inputs` sets how missing values are filled at prediction, which needs no refit.

    A variable that the cohort lacks is left out, and listed in that model's `notes`.
    """
    formula = Formula(())
    cluster_variable = None
    uses_imputed_inputs = False
    model = None
    for step in track_progress(UncertaintyConfig.from_study(study).models, "models"):
        added_formula = parse_formula(step.adds).drop_variables(find_constant_columns(study, group))
        missing_columns = [
            name
            for name in (*added_formula.variables, step.random_intercept)
            if name and name not in study.columns
        ]
        notes = (
            [f"{MISSING_COLUMNS_PREFIX} {', '.join(missing_columns)}."] if missing_columns else []
        )
        previous_terms = (formula, cluster_variable)
        formula = formula.drop_variables(step.drops) + added_formula.drop_variables(missing_columns)
        cluster_variable = (
            step.random_intercept if step.random_intercept in study.columns else cluster_variable
        )
        uses_imputed_inputs = step.inputs == "imputed" if step.inputs else uses_imputed_inputs
        # A step that changes nothing that affects the fit keeps the previous model.
        if model is None or step.polynomials or (formula, cluster_variable) != previous_terms:
            estimator = VariantEstimator(formula, step.polynomials, cluster_variable, shifts, model)
            model = estimator.fit(development, study, group).equation
            notes += model.notes
        yield FittedVariant(step, model, uses_imputed_inputs, notes)


def _apply_powers(spec: ModelSpec, powers: Mapping[str, Powers]) -> ModelSpec:
    """Replace linear main effects with fractional polynomials. Interactions remain linear."""
    bases = {
        name: Basis(variable=name, powers=variable_powers)
        for name, variable_powers in powers.items()
        if variable_powers != LINEAR_POWERS
    }
    columns: list[DesignColumn] = []
    for column in spec.columns:
        # A design column is a tuple of interacting terms, so a main effect has length 1.
        if len(column) == 1 and column[0] in bases:
            # `components` has one term for each power of the variable.
            columns += [(component,) for component in bases[column[0]].components]
        else:
            columns.append(column)
    polynomial_spec = ModelSpec(bases=(*bases.values(), *spec.bases), columns=tuple(columns))
    return polynomial_spec.select_columns(columns)  # drops the bases that no column uses


def _select_powers(
    spec: ModelSpec, names: list[str], cohort: Cohort, study: FitConfig
) -> dict[str, Powers]:
    """Select fractional polynomial powers for `names` by the closed test procedure.

    The search uses a systematic sample of at most `MAX_SEARCH_PATIENTS` patients.
    """
    if not names:
        return {}
    row_step = -(-len(cohort) // MAX_SEARCH_PATIENTS)  # ceiling division
    cohort = cohort.subset(np.arange(len(cohort)) % row_step == 0)
    linear_likelihood = build_partial_likelihood(spec, cohort, study)
    initial_coefficients = dict(
        zip(spec.column_names, fit_newton(linear_likelihood).beta, strict=True)
    )

    def compute_log_likelihood(powers: Mapping[str, Powers]) -> float:
        """Return the maximised partial log-likelihood with `powers`, or -inf if the fit fails."""
        candidate_spec = _apply_powers(spec, powers)
        candidate_likelihood = PartialLikelihood(
            DesignMatrix(candidate_spec, cohort.patients), linear_likelihood.risk_sets
        )
        # Start from the linear model's coefficients, with 0 for the variables being transformed.
        initial_beta = np.array(
            [
                0 if name in powers else initial_coefficients.get(name, 0)
                for name in candidate_spec.column_names
            ]
        )
        try:
            return fit_newton(candidate_likelihood, initial_beta, tolerance=1e-3).log_likelihood
        except InputError:
            return -np.inf

    return select_powers(names, compute_log_likelihood)


def _fit_random_intercepts(
    spec: ModelSpec, cluster_variable: str, development: ImputedCohort, study: FitConfig
) -> tuple[list[CoxFit], float]:
    """Fit a random-intercept Cox model to each imputation; return the fits and the pooled SD."""
    # Add an indicator column for every cluster. Their coefficients are the random intercepts.
    basis = Basis(variable=cluster_variable, levels=study.columns[cluster_variable].levels)
    level_columns = tuple((component,) for component in basis.components)
    spec = ModelSpec(bases=(*spec.bases, basis), columns=spec.columns + level_columns)
    is_random = np.array([column in level_columns for column in spec.columns])
    likelihoods = (build_partial_likelihood(spec, cohort, study) for cohort in development)
    mixed_fits = [
        fit_random_intercept(likelihood.design, likelihood.risk_sets, is_random)
        for likelihood in likelihoods
    ]
    pooled_sd = float(np.sqrt(np.mean([mixed_fit.variance for mixed_fit in mixed_fits])))
    return [mixed_fit.fit for mixed_fit in mixed_fits], pooled_sd
