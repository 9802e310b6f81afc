"""Model development for one group: a Cox model with fixed offsets, fitted in each imputation."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from chariot.analyses.baseline_grid import BaselineHazardGrid, list_month_days
from chariot.analyses.families.protocols import FitResult
from chariot.analyses.simplification import simplify_model_spec
from chariot.analyses.term_labels import TermFormatter
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import (
    Cohort,
    format_group_label,
    require_plausible_horizons,
)
from chariot.errors import InputError
from chariot.models.cox import CoxModel, CoxParameters
from chariot.models.equation import ModelWarning
from chariot.models.regression import RegressionEquation
from chariot.progress import track_progress
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.penalties import WeakPriorFit
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.cox.solver import fit_newton, refit_warm_start
from chariot.stats.disclosure_rules import round_significant
from chariot.stats.formula.cells import count_cell_events
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import Formula, ValueFrequencies, count_value_frequencies
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.stats.likelihood import Likelihood, RegressionFit
from chariot.stats.parallel import limit_blas_threads
from chariot.stats.shrinkage import NO_PENALTY, PENALTY_TUNERS, Penalty
from chariot.study.step_configs import CohortConfig, FitConfig

FOLD_COUNT = 10
MIN_EVENT_COUNT = 10  # to develop or validate a model
# Below this prevalence, a binary predictor's warning applies only to people who have the value 1.
RARE_FLAG_PROPORTION = 0.1
NOT_ESTIMATED_MESSAGE = "could not be estimated, and counts as 0"
WEAK_PRIOR_MESSAGE = "has no finite estimate, so it was given a weak prior"
NULL_MODEL_MESSAGE = "model.penalty shrank every coefficient to 0, so no predictor has any effect"


@dataclass(frozen=True)
class ImputationFits:
    """A Cox model's fit in each imputation, and the parameters that `CoxModel` stores."""

    fits: list[CoxFit]
    parameters: tuple[CoxParameters, ...]
    weak_prior_columns: tuple[str, ...]  # design columns given a weak prior in any imputation

    @classmethod
    def from_likelihoods(
        cls,
        likelihoods: Iterable[PartialLikelihood],
        days: Sequence[int],
        bands: list[int],
        penalty: Penalty = NO_PENALTY,
    ) -> ImputationFits:
        """Fit each imputation's partial likelihood, and collect the parameters to be saved.

        The baseline hazard is stored at `days`. `bands` are the edges of time bands. Confidence
        intervals for risks need two quantities in each band: the baseline hazard's variance, and
        the covariate means of the patients at risk. Both are rounded to a few significant figures,
        because their exact values could reveal an event count.
        """
        fits = []
        parameters = []
        weak_prior_columns = set[str]()
        for likelihood, fit, columns_with_prior in fit_likelihoods(likelihoods, penalty):
            assert isinstance(likelihood, PartialLikelihood)
            with limit_blas_threads():
                band_variances, means = likelihood.evaluate(fit.beta).compute_hazard_variance_terms(
                    np.array(bands)
                )
            variance_fields = {
                "band_variances": tuple(round_significant(value, 3) for value in band_variances),
                "band_means": tuple(
                    tuple(round_significant(value, 5) for value in row) for row in means
                ),
            }
            fits.append(fit)
            parameters.append(extract_cox_parameters(fit, days).model_copy(update=variance_fields))
            weak_prior_columns.update(columns_with_prior)
            del likelihood  # frees its design matrix before the next one is built
        return cls(fits, tuple(parameters), tuple(sorted(weak_prior_columns)))

    def list_warnings(self, patients: pd.DataFrame, study: CohortConfig) -> list[ModelWarning]:
        """Return a warning for each term that is not estimable or needed a weak Bayesian prior."""
        return list_fit_warnings(self.fits, self.weak_prior_columns, patients, study)


def list_fit_warnings(
    fits: Sequence[RegressionFit],
    weak_prior_columns: Collection[str],
    patients: pd.DataFrame,
    study: CohortConfig,
) -> list[ModelWarning]:
    """Return a warning for each term that is not estimable or needed a weak Bayesian prior.

    A warning applies to all patients, unless it is level-specific. A level-specific warning
    applies only to those with one level of a categorical predictor, or with a rare binary one.
    """
    spec = fits[0].terms
    formatter = TermFormatter(study.predictors)
    non_estimable_terms = list_non_estimable_terms(fits)
    warnings = []
    for reason, names in {
        NOT_ESTIMATED_MESSAGE: non_estimable_terms,
        WEAK_PRIOR_MESSAGE: weak_prior_columns,
    }.items():
        affected_columns = [column for column in spec.columns if ":".join(column) in names]
        for column in affected_columns:
            # A design column is a product of components, such as ("age", "smokingex"). Only
            # the last is examined. Its `basis` is the coding of that component's variable.
            basis = spec.basis_by_component[column[-1]]
            name = ":".join(column)
            level = basis.get_level(column[-1])
            if level:
                # If every contrast with the reference level is affected, so is every patient.
                contrast_columns = {(component,) for component in basis.components[1:]}
                is_level_specific = not contrast_columns <= set(affected_columns)
            else:
                is_binary = not basis.computed and study.columns[basis.variable].type == "flag"
                is_level_specific = (
                    is_binary and patients[basis.variable].mean() < RARE_FLAG_PROPORTION
                )
            variable = basis.variable if is_level_specific else None
            text = f"{formatter.format_term(name)} {reason}"
            warnings.append(ModelWarning(text=text, variable=variable, level=level, term=name))
    # If no patient has a variable's reference level, another level's coefficient is aliased.
    for basis in spec.bases:
        aliased_components = [
            component for component in basis.components if component in non_estimable_terms
        ]
        if (
            basis.levels
            and aliased_components
            and not patients[basis.variable].eq(basis.levels[0]).any()
        ):
            warning = ModelWarning(
                text=f"{formatter.format_term(basis.components[0])} has no development "
                "patients, so its risk is that of another level",
                variable=basis.variable,
                level=basis.levels[0],
                term=aliased_components[0],
            )
            warnings.append(warning)
    if len(non_estimable_terms) < len(spec.columns) and not any(fit.beta.any() for fit in fits):
        warnings.append(ModelWarning(text=NULL_MODEL_MESSAGE))
    return warnings


def log_model_warnings(warnings: Iterable[ModelWarning], study: CohortConfig, group: str) -> None:
    """Log each warning about a fitted model, prefixed with the label of its `group`."""
    for warning in warnings:
        logging.getLogger("chariot").warning(
            "%s: %s.", format_group_label(study, group), warning.text
        )


def fit_cox_model(
    spec: ModelSpec, imputed: ImputedCohort, study: FitConfig, warnings: Iterable[ModelWarning]
) -> FitResult[CoxModel]:
    """Fit a Cox model with the terms `spec` to each imputation, and attach `warnings` to it."""
    cohort = imputed.observed
    penalty = (
        select_penalty(imputed, study, partial(build_partial_likelihood, spec, study=study))
        if spec.columns
        else NO_PENALTY
    )
    grid = BaselineHazardGrid.from_cohort(cohort, study)
    imputation_fits = ImputationFits.from_likelihoods(
        (
            build_partial_likelihood(spec, imputed_cohort, study)
            for imputed_cohort in track_progress(imputed, "imputations fitted")
        ),
        grid.days.tolist(),
        grid.bands,
        penalty,
    )
    equation = CoxModel(
        terms=spec,
        bands=tuple(grid.bands),  # edges of the time bands for the baseline hazard's variance
        fits=imputation_fits.parameters,
        caveats=(*warnings, *imputation_fits.list_warnings(cohort.patients, study)),
        unsound=list_non_estimable_terms(imputation_fits.fits),
        penalty=penalty.strength,
        penalty_method=penalty.method,
        # The baseline hazard's days, and event counts by predictor level for disclosure control.
        **grid.build_fields(count_cell_events(spec, cohort.patients, cohort.event)),
    )
    return FitResult(
        equation, [pd.Series(fit.hazard, fit.event_times) for fit in imputation_fits.fits]
    )


def validate_and_build_spec(
    formula: Formula, imputed: ImputedCohort, study: FitConfig, group: str
) -> tuple[ModelSpec, list[ModelWarning]]:
    """Return the model specification and any warnings about terms dropped to simplify it.

    Raises `InputError` if there are too few events, if the prediction horizons are implausible for
    the length of follow-up, or if no term varies within `group` (such as one sex).
    """
    label = format_group_label(study, group)
    if imputed.observed.event.sum() < MIN_EVENT_COUNT:
        raise InputError(
            f"{label}: under {MIN_EVENT_COUNT} events in the development set; too few to fit"
        )
    if study.model.is_binary and np.sum(~imputed.observed.event) < MIN_EVENT_COUNT:
        raise InputError(
            f"{label}: under {MIN_EVENT_COUNT} patients without the outcome in the development "
            "set; too few to fit"
        )
    require_plausible_horizons(imputed.observed, study, group)
    spec, warnings = build_simplified_spec(formula, imputed, study)
    if not spec.columns:
        raise InputError(f"{label}: model.formula has no term that varies within this group")
    return spec, warnings


def build_simplified_spec(
    formula: Formula, imputed: ImputedCohort, study: FitConfig
) -> tuple[ModelSpec, list[ModelWarning]]:
    """Build the model specification, choosing spline knots from all imputations together.

    If `model.simplify` is set, terms with too little data are dropped, with a warning for each.
    """
    cohort = imputed.observed
    spec = formula.build_model_spec(cohort.patients, _PooledDistributions(imputed))
    return (
        simplify_model_spec(spec, cohort, study)
        if study.model.simplify and spec.columns
        else (spec, [])
    )


def select_penalty(
    imputed: ImputedCohort,
    study: FitConfig,
    build_likelihood: Callable[[Cohort], Likelihood[RegressionFit]],
) -> Penalty:
    """Cross-validate the strength of any `model.penalty` in the first imputation.

    Copies of a patient in a bootstrap sample share a fold, to avoid leakage between folds.
    """
    if not (method := study.model.penalty):
        return NO_PENALTY
    cohort = imputed[0]
    patient_indices = cohort.patients.index.to_numpy()  # copies of a patient have the same index
    fold_by_patient = np.random.default_rng(study.split.seed).integers(
        FOLD_COUNT, size=patient_indices.max() + 1
    )
    fold_ids = fold_by_patient[patient_indices]
    return Penalty(method, PENALTY_TUNERS[method](build_likelihood(cohort), fold_ids))


def get_penalty(equation: RegressionEquation) -> Penalty:
    """Return the penalty with which `equation` was fitted."""
    return Penalty(equation.penalty_method, equation.penalty)


def fit_likelihoods[Fit: RegressionFit](
    likelihoods: Iterable[Likelihood[Fit]], penalty: Penalty = NO_PENALTY
) -> Iterator[WeakPriorFit[Fit]]:
    """Fit each imputation's likelihood, warm-starting the later fits from the first."""
    solver = None
    for likelihood in likelihoods:
        result = penalty.fit(likelihood, solver or fit_newton)
        solver = solver or partial(refit_warm_start, previous_fit=result.fit)
        yield result
        del likelihood, result  # avoids keeping two design matrices in memory


def list_non_estimable_terms(fits: Sequence[RegressionFit]) -> tuple[str, ...]:
    """Return the sorted names of coefficients that are aliased or infinite in any fit."""
    return tuple(sorted({name for fit in fits for name in (*fit.aliased, *fit.infinite)}))


def build_cox_model(fits: list[CoxFit], cohort: Cohort, study: FitConfig, group: str) -> CoxModel:
    """Combine per-imputation fits into a `CoxModel`, without baseline hazard variances.

    `group` names the subpopulation that the model is for, such as women.
    """
    spec = fits[0].terms
    grid = BaselineHazardGrid.from_cohort(cohort, study)
    return CoxModel(
        group=study.groups[group],
        terms=spec,
        fits=tuple(extract_cox_parameters(fit, grid.days.tolist()) for fit in fits),
        unsound=list_non_estimable_terms(fits),
        # The baseline hazard's days, and event counts by predictor level for disclosure control.
        **grid.build_fields(count_cell_events(spec, cohort.patients, cohort.event)),
    )


def build_monthly_model(fit: CoxFit, horizon_days: int) -> CoxModel:
    """Return `fit` as a `CoxModel`, with its hazard at each month's end and at `horizon_days`."""
    days = tuple(np.union1d(list_month_days(horizon_days), [horizon_days]).tolist())
    return CoxModel(terms=fit.terms, days=days, fits=(extract_cox_parameters(fit, days),))


def build_partial_likelihood(
    spec: ModelSpec,
    cohort: Cohort,
    study: FitConfig,
    design: DesignMatrix | None = None,
) -> PartialLikelihood:
    """Build the Cox partial likelihood of the terms `spec`.

    Each treatment change during follow-up enters as an offset, with a fixed log hazard ratio.
    `design` is the design matrix of `spec` in `cohort`, if it has already been built.
    """
    risk_sets = RiskSets(cohort.build_follow_up(study.model.log_hazard_ratios))
    return PartialLikelihood(design or DesignMatrix(spec, cohort.patients), risk_sets)


def refit_first_imputation(
    equation: CoxModel,
    first_imputation: Cohort,
    study: FitConfig,
    design: DesignMatrix | None = None,
) -> tuple[PartialLikelihood, CoxFit]:
    """Refit the Cox model to the first imputation, and return its likelihood and fit.

    - The saved coefficients are the starting values, unless any is not estimable (`unsound`).
    - The fit may use a weakly informative prior to keep its coefficients finite. The returned
      likelihood excludes that prior, and any penalty.
    """
    likelihood = build_partial_likelihood(equation.terms, first_imputation, study, design)
    start = None if equation.unsound else np.array(equation.fits[0].coefficients)
    return likelihood, get_penalty(equation).fit(likelihood, partial(fit_newton, start=start)).fit


def extract_cox_parameters(fit: CoxFit, days: Sequence[int]) -> CoxParameters:
    """Return the storable parameters of `fit`, with its baseline cumulative hazard at `days`."""
    return CoxParameters(
        coefficients=tuple(fit.beta.tolist()),
        covariance=tuple(fit.covariance[np.tril_indices_from(fit.covariance)].tolist()),
        centre=fit.centre,
        hazard=tuple(fit.compute_cumulative_hazard(days).tolist()),
    )


class _PooledDistributions:
    """Each variable's distribution pooled over all imputations, for choosing spline knots."""

    def __init__(self, imputed: ImputedCohort) -> None:
        """Count the frequencies of each numeric variable's imputed values in each imputation."""
        self._imputed = imputed
        self._imputed_distributions: dict[str, list[ValueFrequencies]] = {}
        for index in range(len(imputed)):
            for name, imputed_values in imputed.get_imputation(index).values_by_variable.items():
                if pd.api.types.is_numeric_dtype(imputed_values):
                    self._imputed_distributions.setdefault(name, []).append(
                        count_value_frequencies(imputed_values)
                    )

    def __call__(self, basis: Basis) -> ValueFrequencies:
        """Return the frequencies of a variable's values, summed over all imputed data sets.

        Observed values appear in every data set, so their counts are multiplied accordingly.
        """
        values, counts = count_value_frequencies(
            basis.extract_values(self._imputed.observed.patients)
        )
        distributions = [
            (values, counts * len(self._imputed)),
            *self._imputed_distributions.get(basis.variable, []),
        ]
        all_values = np.concatenate([part_values for part_values, _ in distributions])
        frequencies = np.concatenate([part_counts for _, part_counts in distributions])
        return count_value_frequencies(pd.Series(all_values), frequencies)
