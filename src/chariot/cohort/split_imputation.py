"""Imputation of development and validation patients apart, so that no outcome crosses the split.

If all patients are imputed together, a chance association between a predictor and the outcome is
copied into the imputed values of both parts. A model of pure noise then seems to validate.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from chariot.cohort.imputed import EMPTY_IMPUTATION, build_imputation_formula, run_imputations
from chariot.cohort.patients import Cohort
from chariot.cohort.prepared import PreparedCohort
from chariot.cohort.split import list_split_columns, split_patients
from chariot.stats.arrays import BoolArray
from chariot.stats.imputation.mice import ImputedValues
from chariot.study.analysis import MIN_SELF_SUFFICIENT_COUNT, SplitConfig
from chariot.study.step_configs import ChainConfig, SplitImputationConfig
from chariot.tables import concat_frames

MAX_BORROWED_COUNT = 500
HELD_OUT_SEED = 1  # distinguishes the random numbers of held-out patients from development's


def impute_group(
    prepared: PreparedCohort, study: SplitImputationConfig, group: str, indices: range
) -> Iterator[ImputedValues]:
    """Yield the imputations numbered by `indices` of one patient `group`, such as women.

    If `study.imputation_split` is set, its development and validation sets are imputed separately.
    """
    if study.imputation_split is None:
        yield from run_imputations(prepared.read_cohort(study), study, group, indices)
    else:
        yield from impute_parts(prepared, study, study.imputation_split, group, indices)


def impute_parts(
    prepared: PreparedCohort, study: ChainConfig, split: SplitConfig, group: str, indices: range
) -> Iterator[ImputedValues]:
    """Yield imputations in which the two parts of `split` are imputed separately."""
    cohort = prepared.read_cohort(study)
    split_study: Any = study.replace_fields(split=split)
    split_columns = prepared.read_columns(list_split_columns(split_study))
    is_development = split_patients(split_columns, split_study).is_development
    # A part with no missing values yields only one, empty, imputation.
    for imputations in zip_longest(
        run_imputations(cohort.subset(is_development), study, group, indices),
        impute_held_out(cohort, ~is_development, study, group, indices),
        fillvalue=EMPTY_IMPUTATION,
    ):
        yield combine_imputations(imputations, [is_development, ~is_development])


def impute_held_out(
    cohort: Cohort,
    is_held_out: BoolArray,
    study: ChainConfig,
    group: str,
    indices: range,
    part_seed: Sequence[int] = (),
) -> Iterator[ImputedValues]:
    """Yield imputations of the held-out patients of `cohort`, using no other patient's outcome.

    A small fold, or a hospital that never records a predictor, cannot fit the imputation models
    alone. It then borrows the predictors, but not the outcomes, of other patients.
    """
    seed = (*part_seed, HELD_OUT_SEED)
    variables = build_imputation_formula(study, group).variables
    observed_counts = cohort.patients.loc[is_held_out, variables].count()
    incomplete_counts = observed_counts[observed_counts < is_held_out.sum()]
    if incomplete_counts.ge(MIN_SELF_SUFFICIENT_COUNT).all():
        yield from run_imputations(cohort.subset(is_held_out), study, group, indices, seed)
        return
    other_rows = np.flatnonzero(~is_held_out)
    is_used = is_held_out.copy()
    is_used[other_rows[:: 1 + len(other_rows) // MAX_BORROWED_COUNT]] = True  # evenly spaced
    outcome_mask = is_held_out[is_used]
    for imputation in run_imputations(
        cohort.subset(is_used), study, group, indices, seed, outcome_mask
    ):
        yield imputation.select_rows(outcome_mask)


def combine_imputations(
    imputations: Sequence[ImputedValues], masks: Sequence[BoolArray]
) -> ImputedValues:
    """Join the imputed values of disjoint parts of a cohort, whose rows `masks` select.

    The convergence trace describes the imputed values of all parts together.
    """
    parts_by_variable = defaultdict(list)
    traces = []
    for imputation, mask in zip(imputations, masks, strict=True):
        rows = np.flatnonzero(mask)
        counts = {name: len(values) for name, values in imputation.values_by_variable.items()}
        traces.append(imputation.trace.assign(weight=imputation.trace["variable"].map(counts)))
        for name, values in imputation.values_by_variable.items():
            if len(values):
                parts_by_variable[name].append(values.set_axis(rows[values.index]))
    if not parts_by_variable:
        return EMPTY_IMPUTATION
    values_by_variable = {
        name: pd.concat(parts).sort_index() for name, parts in parts_by_variable.items()
    }
    return ImputedValues(
        values_by_variable, _pool_traces(concat_frames(traces).query("weight > 0"))
    )


def _pool_traces(traces: pd.DataFrame) -> pd.DataFrame:
    """Combine several parts' means and SDs, for each variable and iteration (`sweep`).

    `weight` is the number of imputed values that a row describes.
    """
    weighted = traces.assign(
        total=traces["weight"] * traces["mean"],
        squares=traces["weight"] * traces["mean"] ** 2 + (traces["weight"] - 1) * traces["sd"] ** 2,
    )
    sums = weighted.groupby(["variable", "sweep"], sort=False).sum()
    mean = sums["total"] / sums["weight"]
    variance = (sums["squares"] - sums["total"] * mean) / (sums["weight"] - 1).clip(lower=1)
    return pd.DataFrame({"mean": mean, "sd": np.sqrt(variance.clip(lower=0))}).reset_index()
