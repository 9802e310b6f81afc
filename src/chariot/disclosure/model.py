"""Disclosure control of a fitted model: removing what depends on too few patients to publish.

The released model predicts the same risks as the exact model, or none: patients in a sparse cell
and horizons that its coarser baseline hazard does not cover get no prediction.
"""

from typing import Any

import numpy as np

from chariot.disclosure.baseline import (
    CoefficientTransforms,
    SparseBaselineError,
    restrict_cox_fits,
    restrict_logistic_fits,
)
from chariot.disclosure.rare_levels import RareLevels, redact_levels
from chariot.errors import InputError
from chariot.models.cause_specific import COMPETING_TERM_PREFIX, CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.models.equation import DefaultImputer, Equation, ModelWarning
from chariot.models.logistic import LogisticModel
from chariot.models.regression import RegressionEquation
from chariot.models.study_model import StudyModel
from chariot.names import WITHHELD_LEVEL
from chariot.stats.formula.cells import (
    ContingencyCell,
    Reparameterization,
    exclude_cells,
    limit_by_smaller_cells,
)
from chariot.stats.formula.model_spec import ModelSpec
from chariot.study import StudyConfig

WITHHELD_COMPETING_HAZARD_MESSAGE = (
    "the hazard of competing events is withheld, because it rests on too few events, so this "
    "released model predicts net risk, which is slightly higher than cumulative incidence"
)


def restrict_model(model: StudyModel, study: StudyConfig, rare_levels: RareLevels) -> StudyModel:
    """Return a version of `model` that is safe to release under disclosure control.

    It omits parameters that depend on too few events, and the names of `rare_levels`.
    """
    threshold = study.disclosure.threshold
    # A level that is rare only in the recalibration data keeps its name and coefficient.
    levels_to_redact = {}
    for predictor, levels in rare_levels.by_predictor.items():
        released_levels = [
            _list_released_levels(regression, predictor.name, threshold)
            for regression in model.regressions
        ]
        levels_to_redact[predictor] = levels.difference(*released_levels)
    redacted_levels = RareLevels(levels_to_redact)
    sparse_terms = {
        prefix + term
        for equation in model.equations.values()
        for prefix, regression in zip(
            ("", COMPETING_TERM_PREFIX), equation.regressions, strict=False
        )
        for term in _list_sparse_terms(regression, threshold)
    }
    equations = {
        group: _restrict_causes(equation, study, redacted_levels, sparse_terms)
        for group, equation in model.equations.items()
    }
    predictors = tuple(
        predictor.replace_fields(
            levels=tuple(
                redact_levels(predictor.levels, redacted_levels.get_levels(predictor.name))
            )
        )
        for predictor in model.predictors
    )
    return model.replace_fields(equations=equations, predictors=predictors)


def _restrict_causes(
    equation: Equation, study: StudyConfig, redacted_levels: RareLevels, sparse_terms: set[str]
) -> Equation:
    """Apply disclosure control to one group's model of the outcome, and of any competing event.

    If the competing event's whole baseline hazard rests on too few events, its model is removed.
    The released equation then predicts net risk, and carries a warning that says so.
    """
    if not isinstance(equation, CoxModel | LogisticModel):
        raise InputError(
            f"a model of the family {equation.family} cannot be released, because disclosure "
            "control has no rules for its parameters"
        )
    released = _restrict_equation(equation, study, redacted_levels, sparse_terms)
    if not isinstance(equation, CauseSpecificModel) or equation.competing is None:
        return released
    if not equation.competing.support:  # a recalibrated model kept it from an earlier release
        return released
    try:
        competing = _restrict_equation(equation.competing, study, redacted_levels, sparse_terms)
    except SparseBaselineError:
        warning = ModelWarning(text=WITHHELD_COMPETING_HAZARD_MESSAGE)
        return released.replace_fields(competing=None, caveats=(*released.caveats, warning))
    # Its warnings are already among the outcome model's, where they have been filtered.
    return released.replace_fields(competing=competing.replace_fields(caveats=()))


def _list_sparse_terms(equation: RegressionEquation, threshold: int) -> set[str]:
    """Return the design columns whose coefficients depend on under `threshold` events."""
    if not equation.support:  # disclosure control has already been applied
        return set()
    return set(np.compress(equation.count_column_events() < threshold, equation.terms.column_names))


def list_sparse_cells(equation: RegressionEquation, threshold: int) -> list[ContingencyCell]:
    """Return the cells (predictor levels, or combinations of them) with under `threshold` events.

    Cells that disclosure control has already withheld are included. A cell is omitted if a broader
    sparse cell contains it: "stage IV and diabetic" is omitted if "stage IV" is sparse.
    """
    cells = equation.support.cells if equation.support else ()
    sparse_cells = [
        *equation.withheld,
        *(cell for cell in cells if (cell.event_count or 0) < threshold),
    ]
    conditions = [set(cell.conditions) for cell in sparse_cells]
    return [
        cell
        for cell in sparse_cells
        if not any(other_conditions < set(cell.conditions) for other_conditions in conditions)
    ]


def _list_released_levels(equation: RegressionEquation, name: str, threshold: int) -> set[str]:
    """Return the levels of variable `name` that have at least `threshold` events in `equation`."""
    # Each of `bases` is the coding of one variable in the design matrix.
    levels = {
        level for basis in equation.terms.bases if basis.variable == name for level in basis.levels
    }
    # A sparse cell has too few events. It is a single level if one condition defines it.
    sparse_levels = {
        cell.conditions[0].level
        for cell in list_sparse_cells(equation, threshold)
        if len(cell.conditions) == 1 and cell.conditions[0].variable == name
    }
    return levels - sparse_levels


def _restrict_equation(
    equation: CoxModel | LogisticModel,
    study: StudyConfig,
    redacted_levels: RareLevels,
    sparse_terms: set[str],
) -> CoxModel | LogisticModel:
    """Return a version of `equation` that is safe to publish.

    A cell is a predictor level or a combination of levels, and is sparse if it has too few events
    or, with a binary outcome, too few non-events. Sparse cells lose their coefficients, and any
    baseline hazard is kept on fewer days.

    `sparse_terms` names the design columns with too few events. Their warnings are removed.
    """
    threshold = study.disclosure.threshold
    exact_counts = equation.support  # None if disclosure control has already been applied
    assert exact_counts, "only an exact equation is released"
    # A linear map from the original coefficients to the published ones.
    transform = exclude_cells(equation.terms, exact_counts.cells, threshold)
    sparse_cells = list_sparse_cells(equation, threshold)
    spec = _restrict_terms(equation.terms, transform, sparse_cells, redacted_levels)
    # A coefficient's variance reveals its cell's event count. Subtracting such counts from the
    # total would reveal a sparse cell's count, so the next smallest cell loses its variance.
    # Capping its event count at the sum over the smaller cells makes it look sparse too.
    capped_cells = limit_by_smaller_cells(exact_counts.cells)
    transforms = CoefficientTransforms(
        transform, exclude_cells(equation.terms, capped_cells, threshold)
    )
    without_interval = [
        ContingencyCell(conditions=cell.conditions)
        for cell in capped_cells
        if (cell.event_count or 0) < threshold
        and not any(set(sparse.conditions) <= set(cell.conditions) for sparse in sparse_cells)
    ]
    withheld_cells = [_redact_cell(cell, redacted_levels) for cell in sparse_cells]
    typical = equation.typical
    fields: dict[str, Any] = {
        "terms": spec,
        "without_interval": without_interval,
        "withheld": dict.fromkeys(withheld_cells).keys(),  # without duplicates
        # Drop the warnings that would reveal a sparse cell's lack of events, or name a rare level.
        "caveats": [
            warning
            for warning in equation.caveats
            if warning.term not in sparse_terms
            and redacted_levels.redact_text(warning.text) == warning.text
        ],
        # Coefficients that are aliased or infinite.
        "unsound": [name for name in equation.unsound if name in spec.column_names],
        # Default values for missing predictors, without those that are based on few patients.
        "typical": DefaultImputer(
            age_cuts=typical.age_cuts,
            values={
                name: values
                for name, values in typical.values.items()
                if typical.counts.get(name, threshold) >= threshold
                and redacted_levels.get_levels(name).isdisjoint(values)
            },
        ),
        "support": None,
        # A hash that identifies the model before disclosure control.
        "exact_digest": equation.compute_digest(),
    }
    if isinstance(equation, CoxModel):
        fields |= restrict_cox_fits(equation, exact_counts, transforms, study)
    else:
        fields |= restrict_logistic_fits(equation, exact_counts, transforms, threshold)
    return type(equation).model_validate(equation.get_fields() | fields)


def _restrict_terms(
    spec: ModelSpec,
    transform: Reparameterization,
    sparse_cells: list[ContingencyCell],
    redacted_levels: RareLevels,
) -> ModelSpec:
    """Return the model specification without the design columns that `transform` eliminates.

    - `sparse_cells` are predictor levels, or combinations of levels, with too few events to
      publish. A sparse reference level is replaced by another level.
    - The names of `redacted_levels` are replaced by a placeholder.
    - Every variable keeps its coding (`basis`), so that prediction can recognise patients in a
      sparse cell and return no risk for them.
    """
    columns = tuple(spec.columns[index] for index in transform.indices)
    # A column is a product of components. A level's dummy variable is a component, named as in
    # "stageII". The reference level is the first that neither has a dummy nor is sparse.
    retained_components = {component for column in columns for component in column}
    sparse_components = {
        cell.conditions[0].variable + (cell.conditions[0].level or "")
        for cell in sparse_cells
        if len(cell.conditions) == 1
    }
    bases = []
    for basis in spec.bases:
        reference_candidates = [
            level
            for level in basis.levels
            if basis.variable + level not in retained_components | sparse_components
        ]
        # Move the reference level to the front.
        levels = list(dict.fromkeys([*reference_candidates[:1], *basis.levels]))
        levels = redact_levels(levels, redacted_levels.get_levels(basis.variable))
        bases.append(basis.model_copy(update={"levels": tuple(levels)}))
    return ModelSpec(bases=tuple(bases), columns=columns)


def _redact_cell(cell: ContingencyCell, redacted_levels: RareLevels) -> ContingencyCell:
    """Return `cell` (a combination of predictor levels) without its event count or rare names."""
    conditions = (
        condition.model_copy(update={"level": WITHHELD_LEVEL})
        if condition.level in redacted_levels.get_levels(condition.variable)
        else condition
        for condition in cell.conditions
    )
    return ContingencyCell(conditions=tuple(conditions))
