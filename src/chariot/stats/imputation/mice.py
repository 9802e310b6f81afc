"""Multiple imputation by chained equations."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from chariot.errors import InputError, raise_if_errors
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.coercion import coerce_predictor, require_columns, to_data_frame
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.formula.model_spec import Basis
from chariot.stats.formula.parser import Covariate, Term
from chariot.stats.imputation.multinomial import MultinomialImputer
from chariot.stats.imputation.pmm import MissingPatternCache, fit_bayesian_regression, match_donors
from chariot.stats.kaplan_meier import compute_nelson_aalen
from chariot.stats.parallel import limit_blas_threads

logger = logging.getLogger("chariot")

MIN_OBSERVED_COUNT = 5
TRACE_COLUMNS = ["variable", "sweep", "mean", "sd"]

# By variable, the likelihood of auxiliary data (such as later records) given each possible value.
# Each table has one row per patient with a missing value, in order, and one column per value.
AuxiliaryLikelihoods = Mapping[str, pd.DataFrame]


@dataclass(frozen=True)
class ImputedValues:
    """The imputed values of one imputation, with its convergence trace."""

    values_by_variable: dict[str, pd.Series]  # indexed by row position
    trace: pd.DataFrame  # has the columns `TRACE_COLUMNS`

    def fill_missing(self, patients: pd.DataFrame) -> pd.DataFrame:
        """Return a shallow copy of `patients` with missing values replaced by the imputed ones."""
        completed = patients.copy(deep=False)
        for name, imputed in self.values_by_variable.items():
            values = patients[name].array.copy()
            values[imputed.index.to_numpy()] = imputed.array
            completed[name] = pd.Series(values, patients.index, patients[name].dtype)
        return completed

    def select_rows(self, mask: BoolArray) -> ImputedValues:
        """Return the imputed values of the rows in `mask`, re-indexed to that subset."""
        new_index = np.cumsum(mask) - 1
        selected = {
            name: imputed[mask[imputed.index]] for name, imputed in self.values_by_variable.items()
        }
        return ImputedValues(
            {
                name: imputed.set_axis(new_index[imputed.index])
                for name, imputed in selected.items()
            },
            self.trace,
        )


class Imputations(Sequence[pd.DataFrame]):
    """A sequence of completed data frames, as returned by `chariot.impute`.

    It supports `len`, iteration, indexing and slicing. Only the imputed values are stored, and each
    completed frame is built on access.
    """

    def __init__(self, patients: pd.DataFrame, imputations: list[ImputedValues]) -> None:
        self._patients = patients.copy()
        self._imputations = imputations

    def __len__(self) -> int:
        return len(self._imputations)

    def __getitem__(self, index: Any) -> Any:
        """Return one completed data frame, or a sequence of them if `index` is a slice."""
        if isinstance(index, slice):
            return Imputations(self._patients, self._imputations[index])
        return self._imputations[index].fill_missing(self._patients.copy())

    @property
    def trace(self) -> pd.DataFrame:
        """Mean and SD of the imputed values at each iteration, for assessing convergence.

        The columns are `variable`, `sweep` (the iteration), `mean`, `sd` and `chain` (the
        imputation).
        """
        traces = [
            imputation.trace.assign(chain=n)
            for n, imputation in enumerate(self._imputations, start=1)
        ]
        return pd.concat(traces, ignore_index=True)


def impute(
    patients: pd.DataFrame, formula: str, chains: int = 10, iterations: int = 20, seed: int = 1
) -> Imputations:
    """Impute the incomplete variables of `formula` by chained equations (MICE).

    Categorical variables with three or more levels are imputed by multinomial regression, and the
    others by predictive mean matching. Each imputation model includes:

    - the formula's other terms;
    - the event indicator and the Nelson-Aalen cumulative hazard (White and Royston 2009), and the
      same two terms for competing events if any `event` is 2;
    - interactions of those outcome terms with each effect modifier, meaning a variable that
      interacts with an incomplete variable in `formula`.

    With a `patid` column, results do not depend on row order.

    Parameters
    ----------
    patients
        One row per patient, with `time`, `event` and the variables of `formula`.
    formula
        The analysis model, plus any auxiliary variables. Write a stratifying variable as an
        ordinary term.
    chains
        Number of imputed datasets.
    iterations
        Number of iterations over the incomplete variables, for each imputed dataset.
    seed
        Random seed. The same seed gives the same imputations.

    Returns
    -------
    Imputations
        A sequence of completed data frames. Its `trace` attribute shows convergence.

    Raises
    ------
    InputError
        If an argument is invalid, or an incomplete variable has fewer than 5 observed values.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import chariot
    >>> rng = np.random.default_rng(1)
    >>> patients = pd.DataFrame({"time": rng.exponential(5, 200), "event": rng.integers(0, 2, 200)})
    >>> patients = patients.assign(age=rng.uniform(40, 80, 200), bmi=rng.normal(27, 4, 200))
    >>> patients.loc[:19, "bmi"] = np.nan
    >>> completed = chariot.impute(patients, "age + bmi", chains=3, iterations=2)
    >>> [int(frame["bmi"].count()) for frame in completed]
    [200, 200, 200]
    """
    are_integers = all(isinstance(value, int | np.integer) for value in (chains, iterations, seed))
    if not are_integers or chains < 1 or iterations < 1 or seed < 0:
        raise InputError(
            "chains and iterations must be whole numbers of at least 1, and seed of at least 0"
        )
    patients = to_data_frame(patients, "patients")
    parsed_formula = parse_formula(formula)
    follow_up = FollowUp.from_frames(patients)
    coerced_columns = {
        name: coerce_predictor(patients[name], name)
        for name in parsed_formula.variables
        if name in patients
    }
    patients = patients.assign(**coerced_columns)
    order = np.arange(len(patients))
    if "patid" in patients:
        if not patients["patid"].is_unique:
            raise InputError("patients: a patid is repeated; each patient must have one row")
        order = np.argsort(patients["patid"].to_numpy())
    imputer = MiceImputer(patients.assign(time=follow_up.time).iloc[order], parsed_formula)
    imputations = []
    for index in track_progress(range(chains), "imputations"):
        imputation = imputer.run(iterations, np.random.default_rng([seed, index]))
        # Map row positions in the sorted table back to those in `patients`.
        imputed_values = {
            name: values.set_axis(order[values.index])
            for name, values in imputation.values_by_variable.items()
        }
        imputations.append(ImputedValues(imputed_values, imputation.trace))
    return Imputations(patients, imputations)


def list_incomplete_variables(
    patients: pd.DataFrame,
    formula: Formula,
    donor_count: int,
    training_mask: BoolArray | bool = True,
) -> list[str]:
    """Return the formula's variables that have missing values.

    Raise if one has too few observed values in the `training_mask` rows to supply `donor_count`
    donors for predictive mean matching.
    """
    require_columns(patients, formula.variables, "the formula")
    incomplete = [name for name in formula.variables if patients[name].hasnans]
    min_count = max(donor_count, MIN_OBSERVED_COUNT)
    raise_if_errors(
        [
            f"{name} has fewer than {min_count} observed values, so it cannot be imputed; if the "
            "dataset does not record this variable, list it in data.not_recorded"
            for name in incomplete
            if np.sum(patients[name].notna() & training_mask) < min_count
        ]
    )
    return incomplete


def build_outcome_predictors(
    patients: pd.DataFrame, outcome_mask: BoolArray | None = None
) -> dict[str, np.ndarray]:
    """Return the event indicator and Nelson-Aalen hazard, as predictors for imputation models.

    The hazard is cumulative, at each patient's follow-up time. The parentheses in the keys prevent
    a collision with a variable's name. If all patients have the same follow-up time, as with a
    binary outcome, the hazard is constant and is omitted. Competing events (code 2) get their own
    indicator and hazard.

    `outcome_mask` marks the patients whose outcomes may be used. The others get the mean of each
    predictor, and a further indicator tells the two sets of patients apart.
    """
    if outcome_mask is not None:
        predictors: dict[str, np.ndarray] = {"(known outcome)": outcome_mask.astype(np.int8)}
        for name, values in build_outcome_predictors(patients[outcome_mask]).items():
            predictors[name] = np.full(len(patients), values.mean())
            predictors[name][outcome_mask] = values
        return predictors
    time = patients["time"].to_numpy()
    event = patients["event"].to_numpy(dtype=float) == 1
    predictors = {"(event)": event.astype(np.int8)}
    if time.min() < time.max():
        predictors["(cumulative hazard)"] = compute_nelson_aalen(time, event)
    if (is_competing := patients["event"].to_numpy(dtype=float) == 2).any():
        predictors["(competing event)"] = is_competing.astype(np.int8)
        predictors["(competing hazard)"] = compute_nelson_aalen(time, is_competing)
    return predictors


def list_effect_modifiers(formula: Formula, incomplete: Collection[str]) -> list[Term]:
    """Return the terms that interact with an `incomplete` variable in `formula`.

    If a variable's effect depends on age, its imputation model needs an outcome-by-age interaction.
    A term is a tuple of factors, and a factor's `inputs` are the data columns that it uses. For
    age:sex:bmi with bmi incomplete, the result is age, sex and age:sex.
    """
    modifiers: list[Term] = []
    for term in formula.terms:
        # An expression of several variables, such as I(age * sbp), counts as an interaction.
        factors: Term = ()
        for factor in term:
            factors += tuple(map(Covariate, factor.inputs)) if len(factor.inputs) > 1 else (factor,)
        for name in incomplete:
            other_factors = tuple(dict.fromkeys(f for f in factors if name not in f.inputs))
            if other_factors and any(name in factor.inputs for factor in factors):
                main_effects = [(factor,) for factor in other_factors]
                modifiers += [*main_effects, other_factors]
    return list(dict.fromkeys(modifiers))


def encode_by_frequency(values: pd.Series) -> tuple[IntArray, pd.Index]:
    """Return integer codes and distinct values, ordered from the rarest to the most frequent."""
    codes, unique_values = pd.factorize(values)
    order = np.argsort(np.bincount(codes), kind="stable")
    return np.argsort(order)[codes], unique_values[order]


def build_likelihood_matrix(values: Collection[Any], likelihoods: pd.DataFrame) -> FloatArray:
    """Return the table `likelihoods` as an array with one column for each of `values`, in order.

    Each row is the likelihood of one patient's auxiliary data (such as later smoking records) under
    each possible value. A row of zeros would rule out every value, so it is replaced by ones, which
    favour none.
    """
    likelihood = likelihoods.reindex(columns=list(values), fill_value=0).to_numpy(float, copy=True)
    likelihood[~likelihood.any(axis=1)] = 1
    return likelihood


def compute_trace_values(values: pd.Series, basis: Basis) -> np.ndarray:
    """Return the per-patient numbers whose mean and SD are tracked to assess MICE convergence.

    These are the `values` if numeric, and otherwise an indicator of any non-reference level.
    """
    return basis.encode_levels(values) > 0 if basis.levels else basis.to_finite_floats(values)


class MiceImputer:
    """Multiple imputation by chained equations, in which each imputed value is a donor's value.

    A categorical variable with three or more levels, or a variable in `likelihoods`, is drawn from
    a multinomial regression. Other variables are imputed by predictive mean matching.

    Only the rows in `training_mask` determine the knots and regressions, or act as donors.
    """

    def __init__(
        self,
        patients: pd.DataFrame,
        formula: Formula,
        donor_count: int = 5,
        use_outcome: bool = True,
        training_mask: BoolArray | bool = True,
        likelihoods: AuxiliaryLikelihoods | None = None,
        outcome_mask: BoolArray | None = None,
    ) -> None:
        """Build one design matrix that all of the incomplete variables' regressions share.

        The matrix has the terms of `formula`. With `use_outcome`, it also has the event indicator,
        the cumulative hazard, and their interactions with effect modifiers.

        - `donor_count` is the number of candidate donors in predictive mean matching.
        - `training_mask` marks the rows that fit the regressions and may be donors.
        - `likelihoods` has, for some variables, the likelihood of a patient's later records (such
          as smoking records) under each possible baseline value.
        - `outcome_mask` marks the rows whose outcomes may be used. By default, all may.
        """
        self._patients = patients
        self._donor_count = donor_count
        self._training_mask = training_mask
        incomplete = list_incomplete_variables(patients, formula, donor_count, training_mask)
        self._observed_masks = {name: patients[name].notna().to_numpy() for name in incomplete}
        self._likelihoods = likelihoods or {}
        self._logged_variables: set[str] = set()
        outcome = build_outcome_predictors(patients, outcome_mask) if use_outcome else {}
        frame = pd.DataFrame({name: patients[name] for name in formula.variables}, copy=False)
        for name, values in outcome.items():
            frame[name] = values
        # An expression of several variables, such as I(age * sbp), cannot be updated by copying one
        # variable from a donor. It is therefore replaced by main effects of its input variables.
        multivariable_factors = [factor for factor in formula.factors if len(factor.inputs) > 1]
        # Each incomplete variable also needs a main effect, as the response of its own regression.
        main_effect_names = [
            *outcome,
            *incomplete,
            *(name for factor in multivariable_factors for name in factor.inputs),
        ]
        main_effects = Formula(tuple((Covariate(name),) for name in main_effect_names))
        other_terms = Formula(
            tuple(term for term in formula.terms if set(multivariable_factors).isdisjoint(term))
        )
        modifiers = list_effect_modifiers(formula, incomplete)
        outcome_interactions = Formula(
            tuple((Covariate(name), *term) for name in outcome for term in modifiers)
        )
        self._spec = (main_effects + other_terms + outcome_interactions).build_model_spec(
            frame if training_mask is True else frame[training_mask]
        )
        # The design matrix cannot contain missing values, so use the first observed value for now.
        for name, is_observed in self._observed_masks.items():
            frame[name] = frame[name].where(is_observed, frame[name].iloc[is_observed.argmax()])
        self._design = DesignMatrix(self._spec, frame)
        self._patterns = MissingPatternCache(self._design, self._observed_masks, training_mask)
        self._column_masks = {name: self._spec.build_regression_masks(name) for name in incomplete}
        self._trace_values = {
            name: compute_trace_values(frame[name], self._spec.get_basis(name))
            for name in incomplete
        }

    @limit_blas_threads()
    def run(self, iterations: int, rng: np.random.Generator) -> ImputedValues:
        """Generate one imputation, starting from randomly drawn observed values.

        In each iteration, every missing value is copied from a newly drawn donor: a row in which
        that variable is observed.
        """
        # For each variable: the rows that may be donors, and the rows to impute.
        rows = {
            name: (np.flatnonzero(observed & self._training_mask), np.flatnonzero(~observed))
            for name, observed in self._observed_masks.items()
        }
        donor_rows = {}
        trace = []
        for name, (observed, missing) in rows.items():
            self._copy_donor_values(name, missing, rng.choice(observed, len(missing)))
        samplers = {
            name: self._create_donor_sampler(name, *row_indices, rng)
            for name, row_indices in rows.items()
        }
        for iteration in track_progress(range(1, iterations + 1), "iterations"):
            for name, (_, missing) in rows.items():
                donor_rows[name] = samplers[name]()
                self._copy_donor_values(name, missing, donor_rows[name])
                # Record the mean and SD of the imputed values, for assessing convergence.
                values = self._trace_values[name][donor_rows[name]]
                ddof = 1 if len(values) > 1 else 0
                trace.append((name, iteration, values.mean(), values.std(ddof=ddof)))
        imputed_values = {
            name: self._patients[name].iloc[donor_rows[name]].set_axis(missing)
            for name, (_, missing) in rows.items()
        }
        return ImputedValues(imputed_values, pd.DataFrame(trace, columns=TRACE_COLUMNS))

    def _copy_donor_values(self, name: str, missing_rows: IntArray, donors: IntArray) -> None:
        """Copy variable `name` from `donors` to `missing_rows`, and invalidate cached X'X."""
        self._design.copy_values(name, missing_rows, donors)
        self._patterns.invalidate(name)

    def _create_donor_sampler(
        self, name: str, observed_rows: IntArray, missing_rows: IntArray, rng: np.random.Generator
    ) -> Callable[[], IntArray]:
        """Return a function that draws an observed donor row for each of `missing_rows`.

        - Multinomial regression is used if variable `name` has three or more levels. It is also
          used if `_likelihoods` has evidence on the variable from the patients' later records. A
          level is drawn, and the donor is the first observed row with that level.
        - Any other variable uses predictive mean matching.
        """
        if len(self._spec.get_basis(name).levels) < 3 and name not in self._likelihoods:
            return partial(self._draw_pmm_donors, name, observed_rows, missing_rows, rng)
        level_codes, level_values = encode_by_frequency(self._patients[name].iloc[observed_rows])
        _, first_index_by_level = np.unique(level_codes, return_index=True)
        donor_by_level = observed_rows[first_index_by_level]
        likelihood = (
            build_likelihood_matrix(level_values, self._likelihoods[name])
            if name in self._likelihoods
            else None
        )
        is_predictor, _ = self._column_masks[name]
        model = MultinomialImputer(self._design, is_predictor, observed_rows, level_codes, rng)
        self._log_dropped_columns(name, model.is_dropped)
        return lambda: donor_by_level[model.draw_levels(missing_rows, likelihood, rng)]

    def _draw_pmm_donors(
        self, name: str, observed_rows: IntArray, missing_rows: IntArray, rng: np.random.Generator
    ) -> IntArray:
        """Draw a donor row for each missing value of variable `name`, by predictive mean matching.

        Matching is type 1: the means of `observed_rows` use the estimated coefficients, and the
        means of `missing_rows` use a posterior draw.
        """
        cross_products = self._patterns.compute_cross_products(name)
        is_predictor, is_response = self._column_masks[name]
        model = fit_bayesian_regression(cross_products, is_predictor, is_response, rng)
        self._log_dropped_columns(name, model.is_dropped)
        donor_scores = self._design.compute_linear_predictor(model.coefficients, observed_rows)
        recipient_scores = (
            self._design.compute_linear_predictor(model.drawn_coefficients, missing_rows)
            + model.intercept_shift  # the drawn intercept minus the estimated one
        )
        return observed_rows[match_donors(donor_scores, recipient_scores, self._donor_count, rng)]

    def _log_dropped_columns(self, name: str, is_dropped: BoolArray) -> None:
        """Log, once per variable, the predictors that were dropped from its imputation model."""
        if name not in self._logged_variables and is_dropped.any():
            self._logged_variables.add(name)
            columns = ", ".join(np.array(self._spec.column_names)[is_dropped])
            logger.debug("imputing %s without %s: constant or aliased", name, columns)
