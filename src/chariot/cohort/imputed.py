"""Multiple imputation of a cohort. Only the imputed cells are stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from zlib import crc32

import numpy as np
import pandas as pd

from chariot.cohort.baseline_evidence import compute_baseline_evidence
from chariot.cohort.exposures import find_baseline_column
from chariot.cohort.patients import Cohort, build_group_formula, find_constant_columns
from chariot.cohort.resampling import iter_task_results
from chariot.names import build_additive_formula
from chariot.stats.arrays import BoolArray
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.imputation.mice import TRACE_COLUMNS, ImputedValues, MiceImputer
from chariot.stats.imputation.random_forest import RandomForestImputer
from chariot.stats.imputation.smcfcs import SmcfcsImputer, has_nonlinear_term
from chariot.study.step_configs import ChainConfig, DescriptionConfig

EMPTY_IMPUTATION = ImputedValues({}, pd.DataFrame(columns=TRACE_COLUMNS))


@dataclass(frozen=True)
class ImputedCohort:
    """A sequence of completed cohorts, one per imputation, each built on demand."""

    observed: Cohort
    imputation_count: int
    get_imputation: Callable[[int], ImputedValues]

    @classmethod
    def from_imputations(
        cls, cohort: Cohort, imputations: Sequence[ImputedValues], study: DescriptionConfig
    ) -> ImputedCohort:
        """Pair `cohort` with its `imputations`.

        The setting `study.imputation.shift`, if any, is added to the imputed values as a
        missing-not-at-random sensitivity analysis. If no value was imputed, the result has a single
        imputation: the observed data.
        """
        if not imputations[0].values_by_variable:
            return cls.from_observed(cohort)
        return cls(
            cohort, len(imputations), lambda k: _apply_delta_adjustment(imputations[k], study)
        )

    @classmethod
    def from_observed(cls, cohort: Cohort) -> ImputedCohort:
        """Wrap `cohort` as a single imputation that fills nothing."""
        return cls(cohort, 1, lambda _: EMPTY_IMPUTATION)

    def __len__(self) -> int:
        return self.imputation_count

    def __getitem__(self, index: int) -> Cohort:
        """Return the cohort with its missing values filled from imputation `index`."""
        return self.observed.with_patients(
            self.get_imputation(index).fill_missing(self.observed.patients)
        )

    def __iter__(self) -> Iterator[Cohort]:
        return (self[index] for index in range(self.imputation_count))

    def transform_values(self, transform: Callable[[pd.DataFrame], pd.DataFrame]) -> ImputedCohort:
        """Apply an elementwise `transform` to both observed and imputed values."""

        def get_imputation(index: int) -> ImputedValues:
            """Return imputation `index`, with `transform` applied to its imputed values."""
            imputation = self.get_imputation(index)
            transformed_values = {
                name: transform(values.to_frame(name))[name]
                for name, values in imputation.values_by_variable.items()
            }
            return replace(imputation, values_by_variable=transformed_values)

        return ImputedCohort(
            self.observed.with_patients(transform(self.observed.patients)),
            self.imputation_count,
            get_imputation,
        )

    def average_imputations(self) -> Cohort:
        """Fill each missing cell with the mean of its imputations, or the mode if categorical."""
        imputations = [self.get_imputation(index) for index in range(self.imputation_count)]
        averages = {
            name: _average_draws(
                [imputation.values_by_variable[name] for imputation in imputations]
            )
            for name in imputations[0].values_by_variable
        }
        averaged_imputation = replace(imputations[0], values_by_variable=averages)
        return self.observed.with_patients(averaged_imputation.fill_missing(self.observed.patients))

    def censor_at(self, days: int) -> ImputedCohort:
        """Return the imputed cohort with follow-up administratively censored at `days`."""
        return replace(self, observed=self.observed.censor_at(days))

    def subset(self, mask: BoolArray) -> ImputedCohort:
        """Return the patients selected by `mask`, with their imputed values."""
        # A lambda that referred to `self` would keep the full cohort in memory.
        get_imputation = self.get_imputation
        return ImputedCohort(
            self.observed.subset(mask),
            self.imputation_count,
            lambda k: get_imputation(k).select_rows(mask),
        )


def _average_draws(draws: list[pd.Series]) -> pd.Series:
    """Return each row's mean over one variable's imputations, or its mode if it is categorical."""
    dtype, rows = draws[0].dtype, draws[0].index
    if dtype != "category":
        return pd.Series(np.mean(draws, axis=0), rows)
    codes = np.array([values.cat.codes for values in draws])
    level_counts = [np.sum(codes == code, axis=0) for code in range(len(dtype.categories))]
    return pd.Series(pd.Categorical.from_codes(np.argmax(level_counts, axis=0), dtype=dtype), rows)


def build_imputation_formula(study: ChainConfig, group: str) -> Formula:
    """Return the imputation model's formula for one separately modelled `group`, such as women.

    It has the risk model's terms, the configured auxiliary terms, and the baseline value of each
    time-varying exposure (treatment or risk factor). Variables that are constant in the group are
    omitted.
    """
    columns = (find_baseline_column(name, study.columns) for name in study.model.all_exposures)
    baseline_columns = list(filter(None, columns))
    auxiliary_formula = parse_formula(study.imputation.auxiliary) + parse_formula(
        build_additive_formula(baseline_columns)
    )
    return build_group_formula(study, group) + auxiliary_formula.drop_variables(
        find_constant_columns(study, group)
    )


def select_analysis_rows(cohort: Cohort, study: DescriptionConfig, group: str) -> BoolArray:
    """Return a mask of the patients to analyse: all, except in a complete-case analysis.

    A complete case has every variable in the model formula of its `group`, a separately modelled
    subpopulation such as women.
    """
    if study.imputation.method != "complete_cases":
        return np.ones(len(cohort), dtype=bool)
    return (
        cohort.patients[build_group_formula(study, group).variables].notna().all(axis=1).to_numpy()
    )


def select_imputation_method(cohort: Cohort, study: ChainConfig, group: str) -> str:
    """Return the method that imputes `cohort`, which is all or part of the patient `group`.

    `auto` means `smcfcs` if an incomplete variable has a non-linear term in the risk model, and
    otherwise `matching`. SMC-FCS needs the outcome, so without `use_outcome` it becomes `matching`.
    """
    config = study.imputation
    if config.method == "auto":
        formula = build_group_formula(study, group)
        incomplete = {name for name in formula.variables if cohort.patients[name].hasnans}
        if not has_nonlinear_term(formula, incomplete | cohort.incomplete_in_group):
            return "matching"
    elif config.method != "smcfcs":
        return config.method
    return "smcfcs" if config.use_outcome else "matching"


def run_imputations(
    cohort: Cohort,
    study: ChainConfig,
    group: str,
    indices: range,
    part_seed: Sequence[int] = (),
    outcome_mask: BoolArray | None = None,
) -> Iterator[ImputedValues]:
    """Yield the imputations numbered by `indices`, or one empty imputation if none is needed.

    `group` names a separately modelled subpopulation, such as women. Each imputation is seeded by
    the group and its own index, so results do not depend on how they are divided among jobs.
    `part_seed` extends that seed for a fold or resample. `outcome_mask` marks the patients whose
    outcomes may be used; by default, all.
    """
    config = study.imputation
    formula = build_imputation_formula(study, group)
    is_complete = not any(cohort.patients[name].hasnans for name in formula.variables)
    if is_complete or config.method == "complete_cases":
        yield EMPTY_IMPUTATION
        return
    method = select_imputation_method(cohort, study, group)
    if outcome_mask is not None and config.method == "auto" and config.use_outcome:
        method = "smcfcs"  # when only some outcomes are known, matching weakens associations more
    imputer_class = _select_imputer_class(method, cohort, study)
    patients = cohort.patients
    if study.model.competing_events == "censor":
        patients = patients.assign(event=cohort.event.view(np.int8))
    imputer = imputer_class(
        patients,
        formula,
        config.donors,
        config.use_outcome,
        # Later treatment records are evidence about missing baseline values. They also reveal the
        # length of follow-up, so are used only if the imputation model may use the outcome.
        likelihoods=compute_baseline_evidence(cohort, use_follow_up=config.use_outcome),
        outcome_mask=outcome_mask,
    )
    seeds = ([config.seed, crc32(group.encode()), index, *part_seed] for index in indices)
    tasks = [partial(imputer.run, config.iterations, np.random.default_rng(seed)) for seed in seeds]
    yield from iter_task_results(tasks, len(cohort), study, "imputations")


def _select_imputer_class(
    method: str, cohort: Cohort, study: ChainConfig
) -> Callable[..., MiceImputer | RandomForestImputer | SmcfcsImputer]:
    """Return the constructor for `method`. SMC-FCS gets the treatment offsets of `cohort`."""
    if method != "smcfcs":
        return RandomForestImputer if method == "miceforest" else MiceImputer
    log_ratios = study.imputation_log_ratios
    follow_up = cohort.build_follow_up(log_ratios) if log_ratios else None
    return partial(SmcfcsImputer, follow_up=follow_up)


def _apply_delta_adjustment(imputation: ImputedValues, study: DescriptionConfig) -> ImputedValues:
    """Add a constant to imputed values, as a missing-not-at-random sensitivity analysis.

    The setting `study.imputation.shift` gives the constant for each variable to be shifted.
    """
    shift = study.imputation.shift
    shifted_values = {
        name: imputation.values_by_variable[name] + shift[name]
        for name in shift.keys() & imputation.values_by_variable.keys()
    }
    return replace(imputation, values_by_variable=imputation.values_by_variable | shifted_values)
