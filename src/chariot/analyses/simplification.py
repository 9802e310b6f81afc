"""`model.simplify`: removing the interactions and spline terms that the data cannot support.

A model with 162 parameters can converge in a small cohort, yet give extreme risks to people with
rare conditions. No main effect is removed, and no levels are merged.
"""

from collections.abc import Iterator

from chariot.analyses.term_labels import TermFormatter
from chariot.cohort.patients import Cohort
from chariot.models.equation import ModelWarning
from chariot.stats.formula.cells import count_cell_events, count_cell_outcomes
from chariot.stats.formula.model_spec import DesignColumn, ModelSpec
from chariot.stats.sample_size import sample_size
from chariot.study.cohort import AGE
from chariot.study.step_configs import CohortConfig, FitConfig

MIN_EVENTS_FOR_INTERACTIONS = 100
MIN_EVENTS_PER_JOINT_CELL = 10

SMALL_SAMPLE_REASON = "as the cohort is below the Riley size"
SIMPLIFIED_MODEL_MESSAGE = (
    "This model was kept simple, as it was built from fewer people than is recommended"
)
RARE_TERM_MESSAGE = "was uncommon in the data behind this model, so it is allowed for only roughly"

Removal = tuple[list[DesignColumn], ModelWarning]


def compute_required_sample_size(parameter_count: int, cohort: Cohort, study: FitConfig) -> int:
    """Return the minimum sample size (Riley et al.) at the cohort's event rate and follow-up."""
    model_config = study.model
    proportion = cohort.event.mean()
    # With the mean follow-up as the unit of time, the rate is the proportion with an event.
    frequency = (
        {"prevalence": proportion}
        if model_config.is_binary
        else {"rate": proportion, "mean_follow_up": 1}
    )
    return sample_size(
        parameter_count,
        **frequency,
        shrinkage=model_config.shrinkage,
        r2=model_config.expected_r2,
        c=model_config.expected_c,
    )


def simplify_model_spec(
    spec: ModelSpec, cohort: Cohort, study: FitConfig
) -> tuple[ModelSpec, list[ModelWarning]]:
    """Drop terms that have too little data; return the new specification and a warning for each.

    - Interactions with few events are dropped. Events are counted before imputation.
    - Some spline terms are dropped if the cohort is below the minimum sample size of Riley et al.
    """
    removals = list(_iter_sparse_interaction_removals(spec, cohort, study))
    if len(cohort) < compute_required_sample_size(len(spec.columns), cohort, study):
        removals = [*_iter_nonlinear_removals(spec, study), *removals]
    columns = list(spec.columns)
    warnings = []
    for removed_columns, warning in removals:
        if not set(removed_columns).isdisjoint(columns):
            columns = [column for column in columns if column not in removed_columns]
            warnings.append(warning)
    return spec.select_columns(columns), warnings


def _iter_nonlinear_removals(spec: ModelSpec, study: CohortConfig) -> Iterator[Removal]:
    """Yield (design columns to drop, warning) pairs that simplify a small cohort's model.

    They drop interactions with nonlinear age terms, and the nonlinear terms of calendar time. Each
    warning has a technical `text` and a `plain` version for patients.
    """

    def list_nonlinear_columns(variable: str | None) -> list[DesignColumn]:
        """Return the design columns that involve a nonlinear spline term of `variable`.

        A design column is a product of components. A spline's first component is its linear term.
        """
        bases = (basis for basis in spec.bases if basis.variable == variable and basis.knots)
        nonlinear_components = {component for basis in bases for component in basis.components[1:]}
        return [column for column in spec.columns if not nonlinear_components.isdisjoint(column)]

    yield (
        [column for column in list_nonlinear_columns(AGE) if len(column) > 1],
        ModelWarning(
            text=f"terms interact with linear age only, {SMALL_SAMPLE_REASON}",
            plain=SIMPLIFIED_MODEL_MESSAGE,
        ),
    )
    # Predictions use the latest calendar time in the data, where a spline is least certain.
    yield (
        list_nonlinear_columns(study.model.calendar_time),
        ModelWarning(
            text=f"calendar time is linear, {SMALL_SAMPLE_REASON}", plain=SIMPLIFIED_MODEL_MESSAGE
        ),
    )


def _iter_sparse_interaction_removals(
    spec: ModelSpec, cohort: Cohort, study: CohortConfig
) -> Iterator[Removal]:
    """Yield (design columns to drop, warning) for interactions with too few events.

    Events are counted in each contingency table cell. A cell is either one level of a predictor or
    a joint cell, which combines levels of several predictors.

    - A level with too few events loses all its interactions.
    - A joint cell with too few events loses only the interactions between its levels.
    - An interaction whose main effect is absent, as in `age + age:smoker`, is kept.

    A design column is a product of components, such as level indicators. A warning's `plain` text
    is its version for patients.
    """
    formatter = TermFormatter(study.predictors)
    main_effects = {column[0] for column in spec.columns if len(column) == 1}
    removable_columns = [c for c in spec.columns if len(c) > 1 and main_effects.issuperset(c)]
    count_cells = count_cell_outcomes if study.model.is_binary else count_cell_events
    events_label = "events or non-events" if study.model.is_binary else "events"
    cells = count_cells(spec, cohort.patients, cohort.event)
    for cell in sorted(cells, key=lambda cell: len(cell.conditions)):
        is_joint = len(cell.conditions) > 1
        min_count = MIN_EVENTS_PER_JOINT_CELL if is_joint else MIN_EVENTS_FOR_INTERACTIONS
        if (cell.event_count or 0) >= min_count:
            continue
        # A numeric variable's condition is "differs from `other_than`". A nonzero `other_than`
        # selects a reference category, such as 0 in a 0/1 variable, which has no column to drop.
        components = {
            condition.variable + (condition.level or "")
            for condition in cell.conditions
            if is_joint or not condition.other_than
        }
        columns = [
            column for column in removable_columns if components and components.issubset(column)
        ]
        if is_joint:
            for column in columns:
                term = formatter.format_term(":".join(column))
                text = f"{term} is not in the model, having too few {events_label}"
                yield [column], ModelWarning(text=text, plain=f"{term} {RARE_TERM_MESSAGE}")
        elif columns:
            (condition,) = cell.conditions
            label = formatter.format_term(*components)
            is_indicator = condition.variable in study.columns and (
                study.columns[condition.variable].type != "number"
            )
            warning = ModelWarning(
                text=f"{label} has no interactions, having under {min_count} {events_label}",
                variable=condition.variable if is_indicator else None,
                level=condition.level,
                plain=f"{label} {RARE_TERM_MESSAGE}",
            )
            yield columns, warning
