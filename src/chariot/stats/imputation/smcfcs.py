"""Substantive-model-compatible fully conditional specification (SMC-FCS; Bartlett et al. 2015).

A missing value x is drawn with probability proportional to f(x | other predictors) × f(outcome |
all predictors). The second factor is the risk model itself, so the imputed values follow its
splines and interactions. Both factors are refitted to the completed data in every iteration.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import Formula
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.stats.formula.parser import Covariate
from chariot.stats.imputation.mice import (
    TRACE_COLUMNS,
    AuxiliaryLikelihoods,
    ImputedValues,
    build_likelihood_matrix,
    compute_trace_values,
    encode_by_frequency,
    list_incomplete_variables,
)
from chariot.stats.imputation.multinomial import MultinomialImputer, draw_categorical
from chariot.stats.imputation.outcome_models import OutcomeDraw, OutcomeModel, list_outcomes
from chariot.stats.imputation.pmm import fit_bayesian_regression
from chariot.stats.parallel import limit_blas_threads
from chariot.stats.sorting import argsort_stable, searchsorted_right

# The number of patients with similar predicted means whose residuals form a patient's candidates.
# A much smaller pool often lacks extreme values, which flattens the ends of a curve.
RESIDUAL_POOL_SIZE = 100
INITIAL_CANDIDATE_COUNT = 20  # for a continuous variable's starting value
PLACEHOLDER = 1.0  # for a missing or undefined number; valid in a logarithm and as an indicator


def has_nonlinear_term(formula: Formula, variables: Collection[str]) -> bool:
    """Return whether any of `variables` is in a spline, fractional polynomial or expression."""
    return any(
        (factor.knots or factor.powers or factor.computed) and name in variables
        for factor in formula.factors
        for name in factor.inputs
    )


class IncompleteVariable:
    """A variable to impute. `codes` has each patient's value, as an index into `values`."""

    def __init__(self, column: pd.Series, spec: ModelSpec, has_likelihoods: bool) -> None:
        """Encode the incomplete `column`, which has a linear main effect in `spec`.

        It is discrete if it is categorical or binary, or if there are likelihoods for its values.
        The distinct observed `values` are then in order of frequency, and otherwise of size.
        """
        self.name = str(column.name)
        basis = spec.get_basis(self.name)
        self.missing_rows = np.flatnonzero(column.isna())
        self.observed_rows = np.flatnonzero(column.notna())
        observed = column.iloc[self.observed_rows]
        self.is_discrete = bool(basis.levels) or has_likelihoods or observed.nunique() <= 2
        keys = encode_by_frequency(observed)[0] if self.is_discrete else observed.to_numpy(float)
        _, first_indices, observed_codes = np.unique(keys, return_index=True, return_inverse=True)
        self.codes = np.zeros(len(column), int)
        self.codes[self.observed_rows] = observed_codes
        self.source_rows = self.observed_rows[first_indices]  # a row that has each of `values`
        self.values = column.iloc[self.source_rows]
        # `values` as numbers; for a category, whether it differs from the reference level.
        self.numbers = compute_trace_values(self.values, basis).astype(float)
        self.is_predictor, self.is_response = spec.build_regression_masks(self.name)
        # An additive variable shares no design column with another variable.
        self.is_additive = not any(
            self.name in names and len(names) > 1
            for names in map(spec.list_column_variables, spec.columns)
        )


class SmcfcsImputer:
    """Multiple imputation by SMC-FCS, with the same `run` method as `MiceImputer`.

    The outcome model is a Cox model, with a second one if any `event` is 2. If all patients have
    the same `time`, it is logistic. Every imputed value is one of the variable's observed values.
    """

    def __init__(
        self,
        patients: pd.DataFrame,
        formula: Formula,
        donor_count: int = 5,
        use_outcome: bool = True,
        likelihoods: AuxiliaryLikelihoods | None = None,
        outcome_mask: BoolArray | None = None,
        follow_up: FollowUp | None = None,
    ) -> None:
        """Build one design matrix, for the outcome model and for the models of the predictors.

        It has the terms of `formula`, and a linear term for each incomplete variable.

        - `donor_count` is the number of new candidates for a continuous value, per iteration.
        - Without `use_outcome`, candidates are not weighted by the outcome.
        - `likelihoods` has, for some variables, the likelihood of a patient's later records (such
          as smoking records) under each possible baseline value.
        - `outcome_mask` marks the rows whose outcomes are known; by default, all. The others inform
          only the models of the predictors, and their `time` and `event` are ignored.
        - `follow_up` has the outcome's treatment offsets, if there are any.
        """
        self._patients = patients
        self._donor_count = donor_count
        self._likelihoods = likelihoods or {}
        self._outcome_mask = np.ones(len(patients), bool) if outcome_mask is None else outcome_mask
        status = patients["event"].to_numpy(dtype=float)
        follow_up = follow_up or FollowUp.from_times(patients["time"].to_numpy(), status == 1)
        self._outcomes = list_outcomes(follow_up, status, self._outcome_mask) if use_outcome else []
        incomplete = list_incomplete_variables(patients, formula, donor_count)
        # The inputs of an expression such as I(weight / height^2) must also predict one another.
        inputs = [name for f in formula.factors if len(f.inputs) > 1 for name in f.inputs]
        main_effects = Formula(tuple((Covariate(name),) for name in [*incomplete, *inputs]))
        spec = (main_effects + formula).build_model_spec(patients)
        self._design = DesignMatrix(
            spec,
            {basis.variable: _encode_with_placeholders(basis, patients) for basis in spec.bases},
        )
        self._multivariable_bases = [basis for basis in spec.bases if len(basis.inputs) > 1]
        self._variables = {
            name: IncompleteVariable(patients[name], spec, name in self._likelihoods)
            for name in incomplete
        }

    @limit_blas_threads()
    def run(self, iterations: int, rng: np.random.Generator) -> ImputedValues:
        """Generate one imputation, with the mean and SD of the imputed values at each iteration."""
        variables = self._variables.values()
        all_rows = np.arange(self._design.row_count)
        self._fill_at_random(rng)
        outcome_models = [
            OutcomeModel(self._design, outcome, self._outcome_mask) for outcome in self._outcomes
        ]
        for variable in variables:
            self._assign_codes(variable, self._draw_initial_codes(variable, outcome_models, rng))
        level_models = {
            v.name: MultinomialImputer(self._design, v.is_predictor, all_rows, v.codes, rng)
            for v in variables
            if v.is_discrete
        }
        trace = []
        for iteration in track_progress(range(1, iterations + 1), "iterations"):
            outcome_draws = [model.draw_parameters(rng) for model in outcome_models]
            cross_products = self._design.compute_cross_products(np.ones(len(all_rows)))
            for variable in variables:
                if variable.is_discrete:
                    model = level_models[variable.name]
                    codes = self._draw_discrete(variable, model, outcome_draws, rng)
                else:
                    candidates = self._propose_codes(
                        variable, cross_products, all_rows, self._donor_count, rng
                    )
                    codes = self._select_codes(variable, candidates, outcome_draws, rng)
                self._assign_codes(variable, codes)
                numbers = variable.numbers[codes]
                ddof = 1 if len(numbers) > 1 else 0
                trace.append((variable.name, iteration, numbers.mean(), numbers.std(ddof=ddof)))
        imputed_values = {
            v.name: v.values.iloc[v.codes[v.missing_rows]].set_axis(v.missing_rows)
            for v in variables
        }
        return ImputedValues(imputed_values, pd.DataFrame(trace, columns=TRACE_COLUMNS))

    def _fill_at_random(self, rng: np.random.Generator) -> None:
        """Replace every missing value by a randomly drawn observed one."""
        for variable in self._variables.values():
            donor_rows = rng.choice(variable.observed_rows, len(variable.missing_rows))
            variable.codes[variable.missing_rows] = variable.codes[donor_rows]
        # Update the design matrix afterwards, because an expression may use several variables.
        for variable in self._variables.values():
            self._assign_codes(variable, variable.codes[variable.missing_rows])

    def _draw_initial_codes(
        self,
        variable: IncompleteVariable,
        outcome_models: Sequence[OutcomeModel],
        rng: np.random.Generator,
    ) -> IntArray:
        """Draw starting codes from models fitted only to the rows in which `variable` is observed.

        Random starting values would weaken every association for many iterations.
        """
        design, rows = self._design, variable.observed_rows
        is_observed = np.zeros(design.row_count, bool)
        is_observed[rows] = True
        outcome_draws = [model.draw_parameters(rng, is_observed) for model in outcome_models]
        if variable.is_discrete:
            model = MultinomialImputer(
                design, variable.is_predictor, rows, variable.codes[rows], rng
            )
            return self._draw_discrete(variable, model, outcome_draws, rng)
        cross_products = design.compute_cross_products(is_observed.astype(float))
        candidates = self._propose_codes(
            variable, cross_products, rows, INITIAL_CANDIDATE_COUNT, rng
        )
        return self._select_codes(variable, candidates, outcome_draws, rng)

    def _draw_discrete(
        self,
        variable: IncompleteVariable,
        model: MultinomialImputer,
        outcome_draws: Sequence[OutcomeDraw],
        rng: np.random.Generator,
    ) -> IntArray:
        """Draw a code for each missing value, from the exact posterior over the observed levels.

        `model` gives the prior. It is multiplied by the likelihood of the patient's outcome, and by
        that of any later records of the variable.
        """
        rows = variable.missing_rows
        model.update_levels(variable.codes)
        candidates = np.repeat(np.arange(len(variable.values))[:, None], len(rows), axis=1)
        log_weights = self._compute_log_weights(variable, candidates, outcome_draws)
        if variable.name in self._likelihoods:
            evidence = build_likelihood_matrix(variable.values, self._likelihoods[variable.name])
            with np.errstate(divide="ignore"):
                log_weights += np.log(evidence.T)
        return model.draw_levels(rows, np.exp(log_weights - log_weights.max(axis=0)).T, rng)

    def _propose_codes(
        self,
        variable: IncompleteVariable,
        cross_products: FloatArray,
        donor_rows: IntArray,
        candidate_count: int,
        rng: np.random.Generator,
    ) -> IntArray:
        """Draw codes of a continuous variable given the others, as (candidates, missing rows).

        Each is a linear regression's predicted mean plus the residual of a similar patient among
        `donor_rows`, rounded to the nearest observed value. `cross_products` is [1 X]'[1 X].
        """
        rows = variable.missing_rows
        model = fit_bayesian_regression(
            cross_products, variable.is_predictor, variable.is_response, rng
        )
        means = self._design.compute_linear_predictor(model.drawn_coefficients)
        donors = draw_neighbours(means, rows, donor_rows, candidate_count, rng)
        proposals = means[rows] + variable.numbers[variable.codes[donors]] - means[donors]
        midpoints = (variable.numbers[1:] + variable.numbers[:-1]) / 2
        return searchsorted_right(midpoints, proposals.ravel()).reshape(proposals.shape)

    def _select_codes(
        self,
        variable: IncompleteVariable,
        proposed_codes: IntArray,
        outcome_draws: Sequence[OutcomeDraw],
        rng: np.random.Generator,
    ) -> IntArray:
        """Select a code for each missing value, in proportion to the outcome's likelihood.

        The current value is a candidate, as well as `proposed_codes`. That makes this a Markov
        chain step (iterated importance resampling), which converges however few the candidates are.
        """
        candidates = np.vstack([variable.codes[variable.missing_rows], proposed_codes])
        log_weights = self._compute_log_weights(variable, candidates, outcome_draws)
        selected = draw_categorical(np.exp(log_weights - log_weights.max(axis=0)), rng)
        return candidates[selected, np.arange(len(selected))]

    def _compute_log_weights(
        self,
        variable: IncompleteVariable,
        candidates: IntArray,
        outcome_draws: Sequence[OutcomeDraw],
    ) -> FloatArray:
        """Return the log-likelihood of each patient's outcome under each candidate code.

        `candidates` has shape (candidates, missing rows). A candidate at which a term is undefined
        gets the lowest finite log-likelihood. The imputed values may be overwritten.
        """
        design, rows = self._design, variable.missing_rows
        log_weights = np.zeros(candidates.shape)
        if variable.is_additive:  # each value then has the same effect in every patient
            for draw in outcome_draws:
                own_coefficients = draw.coefficients * ~variable.is_predictor
                effects = design.compute_linear_predictor(own_coefficients, variable.source_rows)
                current_predictor = design.compute_linear_predictor(draw.coefficients, rows)
                changes = effects[candidates] - effects[variable.codes[rows]]
                log_weights += draw.compute_log_likelihood(rows, current_predictor + changes)
            return log_weights
        for log_weight, codes in zip(log_weights, candidates, strict=True):
            is_defined = self._assign_codes(variable, codes)
            for draw in outcome_draws:
                predictor = design.compute_linear_predictor(draw.coefficients, rows)
                log_weight += draw.compute_log_likelihood(rows, predictor)
            log_weight[~is_defined] = np.finfo(float).min
        return log_weights

    def _assign_codes(self, variable: IncompleteVariable, codes: IntArray) -> BoolArray:
        """Set the missing values of `variable` to `codes`, and update the design matrix.

        Return whether every term is defined in each of those rows. A term of several variables,
        such as log(sbp - dbp), may not be.
        """
        rows = variable.missing_rows
        variable.codes[rows] = codes
        self._design.copy_values(variable.name, rows, variable.source_rows[codes])
        is_defined = np.ones(len(rows), bool)
        for basis in self._multivariable_bases:
            if variable.name in basis.inputs:
                frame = pd.DataFrame({name: self._get_values(name, rows) for name in basis.inputs})
                values = basis.extract_values(frame).to_numpy()
                is_defined &= values > 0 if basis.powers else np.isfinite(values)
                self._design.assign_values(basis, rows, np.where(is_defined, values, PLACEHOLDER))
        return is_defined

    def _get_values(self, name: str, rows: IntArray) -> ExtensionArray:
        """Return the observed or currently imputed values of variable `name` in `rows`."""
        if variable := self._variables.get(name):
            return variable.values.array[variable.codes[rows]]
        return self._patients[name].array[rows]


def draw_neighbours(
    means: FloatArray,
    rows: IntArray,
    donor_rows: IntArray,
    draw_count: int,
    rng: np.random.Generator,
) -> IntArray:
    """Draw `donor_rows` whose `means` rank near those of `rows`, with shape (`draw_count`, rows).

    Each is drawn from the `RESIDUAL_POOL_SIZE` nearest donors by rank. Ties are ranked at random.
    """
    shuffled = rng.permutation(len(means))
    order = shuffled[argsort_stable(means[shuffled])]
    is_donor = np.zeros(len(means), bool)
    is_donor[donor_rows] = True
    sorted_donors = order[is_donor[order]]
    ranks = np.empty_like(order)  # for each row, the number of donors at or below it
    ranks[order] = np.cumsum(is_donor[order])
    pool_size = min(RESIDUAL_POOL_SIZE, len(donor_rows))
    first_ranks = np.clip(ranks[rows] - pool_size // 2, 0, len(donor_rows) - pool_size)
    return sorted_donors[first_ranks + rng.integers(pool_size, size=(draw_count, len(rows)))]


def _encode_with_placeholders(basis: Basis, patients: pd.DataFrame) -> np.ndarray:
    """Return the numbers or level codes of `basis`, with a valid placeholder for a missing one."""
    values = basis.extract_values(patients)
    if not values.hasnans:
        return basis.to_validated_array(patients)
    if basis.levels:
        return basis.encode_levels(values.fillna(values.dropna().iloc[0]))
    return values.to_numpy(dtype=float, na_value=PLACEHOLDER)
