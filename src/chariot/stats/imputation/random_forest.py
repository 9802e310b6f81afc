"""Multiple imputation by chained random forests, from miceforest."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray
from chariot.stats.formula.formula import Formula
from chariot.stats.imputation.mice import (
    TRACE_COLUMNS,
    AuxiliaryLikelihoods,
    ImputedValues,
    build_likelihood_matrix,
    build_outcome_predictors,
    encode_by_frequency,
    list_incomplete_variables,
)
from chariot.stats.imputation.multinomial import draw_categorical
from chariot.stats.parallel import get_thread_count

# With the default of one row per leaf, each donor's prediction would equal their observed value.
LIGHTGBM_PARAMETERS = {"min_data_in_leaf": 20, "deterministic": True, "force_col_wise": True}
MAX_TRAINING_ROWS = 200_000


class RandomForestImputer:
    """Multiple imputation by random forests, with the same `run` method as `MiceImputer`.

    Only the variables of `formula` are used, because trees model nonlinearity and interactions.
    """

    def __init__(
        self,
        patients: pd.DataFrame,
        formula: Formula,
        donor_count: int = 5,
        use_outcome: bool = True,
        likelihoods: AuxiliaryLikelihoods | None = None,
        outcome_mask: BoolArray | None = None,
    ) -> None:
        """Build the forests' data: the variables of `formula` and, if `use_outcome`, the outcome.

        The outcome is each cause's event indicator and Nelson-Aalen cumulative hazard.
        `likelihoods` gives, by variable, the likelihood of auxiliary data under each possible
        value. `outcome_mask` marks the rows whose outcomes may be used; by default, all.
        """
        self._patients = patients
        self._donor_count = donor_count
        self._likelihoods = likelihoods or {}
        self._incomplete_variables = list_incomplete_variables(patients, formula, donor_count)
        self._frame = patients[formula.variables].reset_index(drop=True)
        if use_outcome:
            for name, values in build_outcome_predictors(patients, outcome_mask).items():
                self._frame[re.sub(r"\W", "_", name)] = values  # LightGBM alters names with spaces
        for name in self._frame.select_dtypes("category"):
            self._frame[name] = self._frame[name].cat.remove_unused_categories()

    def run(self, iterations: int, rng: np.random.Generator) -> ImputedValues:
        """Generate one imputation, with the mean and SD of the imputed values at each iteration."""
        missing_rows = {
            name: np.flatnonzero(self._frame[name].isna()) for name in self._incomplete_variables
        }
        imputed_values = {}
        trace = []
        for iteration, completed in enumerate(
            self._iter_completed_frames(iterations, rng), start=1
        ):
            for name, rows in missing_rows.items():
                values = imputed_values[name] = (
                    completed[name].iloc[rows].astype(self._patients[name].dtype)
                )
                # For a categorical variable, track the proportion outside the first level.
                trace_values = values.cat.codes > 0 if values.dtype == "category" else values
                ddof = 1 if len(rows) > 1 else 0
                trace.append((name, iteration, trace_values.mean(), trace_values.std(ddof=ddof)))
        return ImputedValues(imputed_values, pd.DataFrame(trace, columns=TRACE_COLUMNS))

    def _iter_completed_frames(
        self, iterations: int, rng: np.random.Generator
    ) -> Iterator[pd.DataFrame]:
        """Yield the completed data frame after each iteration of miceforest's chained forests.

        - A variable with only one distinct observed value is filled with that value.
        - For a variable with auxiliary data (such as later records) in `_likelihoods`, the forest's
          draw is a proposal, which a Metropolis-Hastings step accepts or rejects.
        """
        import miceforest

        frame = self._frame.copy()
        nonconstant = [name for name in self._incomplete_variables if frame[name].nunique() > 1]
        for name in set(self._incomplete_variables) - set(nonconstant):
            frame[name] = frame[name].ffill().bfill()
        if not nonconstant:
            yield frame
            return
        samplers = {
            name: _MetropolisSampler(frame[name], self._likelihoods[name], rng)
            for name in nonconstant
            if name in self._likelihoods
        }
        # Impute the variables in `samplers` last, so that the other variables' forests see their
        # accepted values rather than their proposals.
        nonconstant.sort(key=lambda name: (name in samplers, frame[name].isna().sum()))
        # miceforest warns about rare levels, which `max_delta_step` below handles.
        with warnings.catch_warnings(action="ignore"):
            kernel = miceforest.ImputationKernel(
                frame,
                variable_schema=nonconstant,
                # "roman" imputes the variables from left to right, in the order of
                # `variable_schema`.
                imputation_order="roman",
                mean_match_candidates=self._donor_count,
                data_subset={  # 0 means all rows
                    name: MAX_TRAINING_ROWS if frame[name].count() > MAX_TRAINING_ROWS else 0
                    for name in nonconstant
                },
                save_all_iterations_data=False,
                random_state=int(rng.integers(2**31)),
            )
        # Without this bound, a rare level's log odds become infinite and donor matching fails.
        variable_parameters = {
            name: {"max_delta_step": 8} for name in nonconstant if frame[name].dtype == "category"
        }
        for iteration in track_progress(range(1, iterations + 1), "iterations"):
            # Run one iteration at a time. The kernel is indexed by (variable, iteration, dataset),
            # and has only dataset 0.
            kernel.mice(
                1,
                variable_parameters=variable_parameters,
                num_threads=get_thread_count(),
                **LIGHTGBM_PARAMETERS,
            )
            for name, sampler in samplers.items():
                accepted = sampler.accept_or_reject(kernel[name, iteration, 0], rng)
                with warnings.catch_warnings(action="ignore"):  # miceforest warns on overwriting
                    kernel[name, iteration, 0] = accepted
            yield kernel.complete_data(0)


class _MetropolisSampler:
    """A Metropolis-Hastings step that conditions a forest's imputations on auxiliary data.

    miceforest cannot weight donors. Its draws are instead treated as proposals from the prior, so
    the acceptance probability is the likelihood ratio.
    """

    def __init__(
        self, values: pd.Series, likelihoods: pd.DataFrame, rng: np.random.Generator
    ) -> None:
        """Draw an initial value for each missing element of `values`.

        The draw is from a posterior distribution. The prior is the frequency of each observed
        value. `likelihoods` has the likelihood of each patient's auxiliary data (such as later
        records) under each value.
        """
        observed_codes, self._values = encode_by_frequency(values.dropna())
        self._likelihood = build_likelihood_matrix(self._values, likelihoods)
        posterior_weights = self._likelihood * np.bincount(observed_codes)
        self._levels = draw_categorical(posterior_weights.T, rng)  # indices into `_values`

    def accept_or_reject(self, proposals: pd.Series, rng: np.random.Generator) -> pd.Series:
        """Accept or reject each patient's proposed imputation, and return the updated values.

        The acceptance probability is the likelihood of the patient's auxiliary data under the
        proposal, divided by that under the current value.
        """
        rows = np.arange(len(proposals))
        proposed_levels = self._values.get_indexer(proposals)
        threshold = rng.random(len(rows)) * self._likelihood[rows, self._levels]
        self._levels = np.where(
            self._likelihood[rows, proposed_levels] > threshold, proposed_levels, self._levels
        )
        return pd.Series(self._values[self._levels], proposals.index, proposals.dtype)
