"""Stability selection of model terms by the LASSO in bootstrap samples."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from chariot.analyses.hazard_ratios import MIN_REFERENCE_EVENTS
from chariot.cohort.patients import Cohort, build_group_formula, find_constant_columns
from chariot.errors import InputError
from chariot.names import quote_identifier
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.lasso import LassoSelector
from chariot.stats.disclosure_rules import count_non_modal_values
from chariot.stats.formula.formula import Formula, parse_formula
from chariot.stats.formula.model_spec import DesignColumn, ModelSpec
from chariot.stats.formula.parser import Term
from chariot.study.step_configs import CohortConfig
from chariot.targets.competing_risks.settings import CompetingRisksConfig, OutcomeSelectionConfig

MIN_EVENTS_PER_INTERACTION = 10
INTERACTION_PENALTY = 1.5  # interactions outnumber main effects, so give more false positives
MAX_MATRIX_CELLS = 30_000_000  # of the candidate design matrix; a larger cohort is subsampled
MAX_CANDIDATE_COLUMNS = 1000


def build_candidate_formulas(
    study: CohortConfig, group: str, outcome: OutcomeSelectionConfig
) -> tuple[Formula, Formula]:
    """Return the formula of all candidate terms, and that of the terms forced into the model.

    - The treatment and the terms in `outcome.always` are forced in.
    - All two-way interactions are candidates if `config.interactions` is set.
    - Variables that are constant in the patient `group` (such as sex, among women) are removed.
    - Terms in `outcome.never` are removed, as are the interactions that contain them.
    """
    config = CompetingRisksConfig.from_study(study)
    constant_variables = find_constant_columns(study, group)
    candidates = (
        parse_formula(config.candidates) if config.candidates else build_group_formula(study, group)
    )
    treatment = quote_identifier(config.treatment) if config.treatment else ""
    forced = parse_formula(treatment) + parse_formula(outcome.always)
    # A term is a tuple of covariates, so concatenating two main effects gives their interaction.
    main_effects = [term for term in (forced + candidates).terms if len(term) == 1]
    interactions = [
        a + b for a, b in combinations(main_effects, 2) if a[0].variable != b[0].variable
    ]
    full_formula = (
        forced + candidates + Formula(tuple(interactions) if config.interactions else ())
    ).drop_variables(constant_variables)
    excluded_sets = [_get_term_variables(term) for term in parse_formula(outcome.never).terms]
    allowed_terms = [
        term
        for term in full_formula.terms
        if not any(excluded <= _get_term_variables(term) for excluded in excluded_sets)
    ]
    if conflicts := [
        term
        for term in forced.drop_variables(constant_variables).terms
        if term not in allowed_terms
    ]:
        raise InputError(
            f"competing_risks: {conflicts[0][0].variable} is both forced into the model (`always` "
            "or `treatment`) and excluded by `never`; remove it from one of them"
        )
    return Formula(tuple(allowed_terms)), forced.drop_variables(constant_variables)


def _get_term_variables(term: Term) -> frozenset[str]:
    """Return the names of the variables that a formula term uses."""
    return frozenset(name for factor in term for name in factor.inputs)


@dataclass(frozen=True)
class StabilitySelector:
    """LASSO selection among one outcome's candidate terms. A term's columns enter jointly."""

    spec: ModelSpec
    lasso: LassoSelector
    row_indices: IntArray  # the cohort rows used to fit the LASSO

    @classmethod
    def from_cohort(
        cls, cohort: Cohort, study: CohortConfig, group: str, outcome: OutcomeSelectionConfig
    ) -> StabilitySelector:
        """Build the standardised candidate matrix and its penalty factors (0 for forced terms).

        Forced terms are those that the settings require in the model. Interactions are penalised
        more than main effects.
        """
        candidates, forced = build_candidate_formulas(study, group, outcome)
        forced_terms = set(map(_get_term_variables, forced.terms))
        spec = candidates.build_model_spec(_select_reference_levels(cohort, candidates.variables))
        spec = spec.select_columns(_list_candidate_columns(spec, cohort, forced_terms))
        if not 0 < len(spec.columns) <= MAX_CANDIDATE_COLUMNS:
            raise InputError(
                f"competing_risks: the candidate terms give {len(spec.columns)} design matrix "
                f"columns, but must give 1 to {MAX_CANDIDATE_COLUMNS}; change `candidates` or "
                "`interactions`"
            )
        # Subsample the patients if the matrix would have more than `MAX_MATRIX_CELLS` elements.
        element_count = len(cohort) * len(spec.columns)
        row_step = -(-element_count // MAX_MATRIX_CELLS)  # division, rounded up
        row_indices = np.arange(0, len(cohort), row_step)
        is_forced = [
            frozenset(spec.list_column_variables(column)) in forced_terms for column in spec.columns
        ]
        # A main effect's column has one component, and an interaction's has several.
        penalty_factors = [
            1 if len(column) == 1 else INTERACTION_PENALTY for column in spec.columns
        ]
        x = _build_standardised_matrix(spec, cohort.patients.iloc[row_indices])
        return cls(
            spec,
            LassoSelector(
                x,
                cohort.time[row_indices],
                cohort.event[row_indices],
                np.where(is_forced, 0, penalty_factors),
            ),
            row_indices,
        )

    @cached_property
    def term_names(self) -> list[str]:
        """The name of the term to which each design column belongs."""
        return [":".join(self.spec.list_column_variables(column)) for column in self.spec.columns]

    def list_forced_names(self) -> list[str]:
        """Return the terms that have no penalty, and so are never dropped."""
        return list(np.compress(self.lasso.penalty_factors == 0, self.term_names))

    def compute_inclusion_frequencies(
        self, threshold: float, sample_count: int, rng: np.random.Generator
    ) -> pd.Series:
        """Return the proportion of bootstrap samples in which the LASSO selects each term.

        `threshold` sets the penalty, as the approximate z-score that a term needs to be selected.
        A term with several columns is selected if any of them is.
        """
        row_count = len(self.row_indices)
        selection_masks = [
            self.lasso.select_columns(rng.integers(0, row_count, row_count), threshold)
            for _ in track_progress(range(sample_count), "bootstrap samples")
        ]
        return (
            pd.DataFrame(np.transpose(selection_masks))
            .groupby(self.term_names, sort=False)
            .any()
            .mean(axis=1)
        )

    def select_terms(self, training_mask: BoolArray, fold_ids: IntArray) -> ModelSpec:
        """Select terms by one LASSO fit to the training rows, without bootstrapping.

        The penalty is tuned by cross-validation. `training_mask` and `fold_ids` cover the whole
        cohort, but `self.lasso` has only a subsample: the patients at `self.row_indices`.
        """
        subsample_rows = np.flatnonzero(training_mask[self.row_indices])
        cohort_rows = self.row_indices[subsample_rows]
        lasso = self.lasso.select_rows(subsample_rows)
        penalty = lasso.cross_validate_threshold(fold_ids[cohort_rows])
        is_selected = lasso.select_columns(rows=np.arange(len(subsample_rows)), threshold=penalty)
        return self.build_hierarchical_spec(set(np.compress(is_selected, self.term_names)))

    def build_hierarchical_spec(self, selected_terms: set[str]) -> ModelSpec:
        """Return the model with `selected_terms`, and the main effects of each interaction in them.

        For example, selecting "age:sex" also includes "age" and "sex".
        """
        required_terms = selected_terms | {
            variable for name in selected_terms for variable in name.split(":")
        }
        named_columns = zip(self.spec.columns, self.term_names, strict=True)
        return self.spec.select_columns(
            column for column, name in named_columns if name in required_terms
        )


def _select_reference_levels(cohort: Cohort, variables: list[str]) -> pd.DataFrame:
    """Return the predictors, releveling each factor whose reference level has too few events.

    The level with the most events becomes the reference.
    """
    patients = cohort.patients[variables]
    for name in patients.select_dtypes("category"):
        event_counts = patients[name][cohort.event].value_counts(sort=False)
        if event_counts.iloc[0] < MIN_REFERENCE_EVENTS:
            levels = [event_counts.idxmax(), *event_counts.index.drop(event_counts.idxmax())]
            patients[name] = patients[name].cat.reorder_categories(levels)
    return patients


def _list_candidate_columns(
    spec: ModelSpec, cohort: Cohort, forced_terms: set[frozenset[str]]
) -> list[DesignColumn]:
    """Return the design columns that are eligible for selection.

    - A main effect, or a term forced into the model, must vary in the cohort.
    - Any other interaction must vary among the patients with an event, to be estimable. At least
      `MIN_EVENTS_PER_INTERACTION` of their values must differ from their most common value.

    A design column is a product of components, so `len(column) == 1` identifies a main effect.
    """
    event_columns = spec.build_matrix(cohort.patients[cohort.event]).T
    return [
        column
        for column, values in zip(spec.columns, event_columns, strict=True)
        if count_non_modal_values(pd.Series(values)) >= MIN_EVENTS_PER_INTERACTION
        or (
            (len(column) == 1 or frozenset(spec.list_column_variables(column)) in forced_terms)
            and np.ptp(spec.select_columns([column]).build_matrix(cohort.patients)) > 0
        )
    ]


def _build_standardised_matrix(spec: ModelSpec, patients: pd.DataFrame) -> FloatArray:
    """Return the design matrix with columns standardised to mean 0 and SD 1.

    Interactions are products of centred columns, so that they cannot proxy for their main effects.
    """
    # A basis is one variable's coding, and its components are its dummy or spline columns. Each
    # design column is a product of components.
    centred_columns = {}
    for basis in spec.bases:
        for component, values in zip(
            basis.components, basis.evaluate(basis.extract_values(patients)), strict=True
        ):
            centred_columns[component] = values - values.mean()
    x = np.column_stack(
        [
            np.prod([centred_columns[component] for component in column], axis=0)
            for column in spec.columns
        ]
    )
    return (x - x.mean(axis=0)) / x.std(axis=0).clip(1e-12)
