"""The functional form of each predictor in the fitted model, after any simplification."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import StrEnum

import pandas as pd

from chariot.analyses.term_labels import INTERACTION_SEPARATOR, TermFormatter
from chariot.cohort.patients import build_group_formula
from chariot.stats.disclosure_rules import round_significant
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.stats.formula.r_expressions import format_full_precision
from chariot.study.step_configs import CohortConfig

FormRow = tuple["FittedForm", str, str]


class FittedForm(StrEnum):
    """The ways in which a candidate predictor can enter the model."""

    LINEAR = "linear"
    SPLINE = "spline"
    POWERS = "powers"
    LOGARITHM = "logarithm"
    CATEGORY = "category"
    FLAG = "flag"
    IN_INTERACTIONS = "in_interactions"
    LEFT_OUT = "left_out"
    INTERACTION = "interaction"  # its `detail` is what the predictor is multiplied by


def tabulate_fitted_forms(spec: ModelSpec, study: CohortConfig, group: str) -> pd.DataFrame:
    """Tabulate how each candidate predictor enters the model: linearly, as a spline, and so on.

    There is a row for each functional form of a predictor, and a row for each interaction.
    """
    rows = [*_iter_main_effects(spec, study, group), *_iter_interactions(spec, study)]
    table = pd.DataFrame(rows, columns=["kind", "predictor", "detail"])
    return table.astype(str).drop_duplicates()


def _iter_main_effects(spec: ModelSpec, study: CohortConfig, group: str) -> Iterator[FormRow]:
    """Yield (functional form, predictor title, detail) for each variable in the model formula.

    The detail is text giving any reference level, powers or knots. A basis is one coding of a
    variable, such as a spline, and its components are the columns of that coding. `group` names the
    patients that the model is for, such as women.
    """
    # A design column is a tuple of components, multiplied together. A main effect has only one.
    main_effect_components = {column[0] for column in spec.columns if len(column) == 1}
    formula = build_group_formula(study, group)
    for variable in dict.fromkeys(factor.variable for factor in formula.factors):
        title = _get_title(variable, study)
        components_by_basis = {
            basis: main_effect_components.intersection(basis.components)
            for basis in spec.bases
            if basis.variable == variable
        }
        if not components_by_basis:
            yield FittedForm.LEFT_OUT, title, ""
        for basis, components in components_by_basis.items():
            # Skip a basis contained in another: in `rcs(age, 3) + age:smoking`, linear age is
            # already a component of the spline.
            if not any(
                components < other_components for other_components in components_by_basis.values()
            ):
                form, detail = _classify_form(basis, components, study)
                yield form, title, detail


def _classify_form(
    basis: Basis, main_effect_components: Collection[str], study: CohortConfig
) -> tuple[FittedForm, str]:
    """Return a variable's functional form, and text giving its reference level, powers or knots.

    `basis` is the variable's coding, such as a spline, and its components are the columns of that
    coding. `main_effect_components` are those that the model has as main effects.
    """
    if not main_effect_components:
        return FittedForm.IN_INTERACTIONS, ""
    if basis.levels:
        # The reference comprises every level that has no indicator in the model.
        reference = _format_levels(basis, set(basis.components).difference(main_effect_components))
        return FittedForm.CATEGORY, f"against {reference}" if reference else ""
    if basis.powers == (0,):  # in a fractional polynomial, power 0 is the logarithm
        return FittedForm.LOGARITHM, ""
    if basis.powers:
        return FittedForm.POWERS, f"with powers {', '.join(f'{power:g}' for power in basis.powers)}"
    # A spline's linear component has the variable's name. If it alone remains, the form is linear.
    if basis.knots and set(main_effect_components) != {basis.variable}:
        knots = (format_full_precision(round_significant(knot, 4)) for knot in basis.knots)
        return FittedForm.SPLINE, f"with knots at {', '.join(knots)}"
    # A flag is a binary predictor. A `computed` variable is an expression, such as I(age^2).
    is_flag = not basis.computed and study.columns[basis.variable].type == "flag"
    return FittedForm.FLAG if is_flag else FittedForm.LINEAR, ""


def _iter_interactions(spec: ModelSpec, study: CohortConfig) -> Iterator[FormRow]:
    """Yield a table row for each interaction in the model, such as Age × Smoking.

    For Age × Smoking, the row is (INTERACTION, "Smoking", "Age"). Each design column is a product
    of components: spline terms, level indicators or plain variables. Columns that involve the same
    variables are reported as one interaction.
    """
    model_components = {component for column in spec.columns for component in column}
    components_by_interaction: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for column in spec.columns:
        if len(column) > 1:
            variables = tuple(spec.basis_by_component[component].variable for component in column)
            components_by_interaction[variables].update(column)

    def format_title(variable: str, interacting: set[str]) -> str:
        """Return the variable's title, noting if only some of its components are `interacting`."""
        title = _get_title(variable, study)
        components = {
            component
            for component in model_components
            if spec.basis_by_component[component].variable == variable
        }
        if components <= interacting:
            return title
        shared_components = components & interacting
        basis = spec.basis_by_component[min(shared_components)]
        if basis.levels:
            return f"{title} ({_format_levels(basis, interacting)})"
        # A spline's linear component has the variable's name.
        is_linear_only = shared_components == {variable}
        return f"{title} ({'linear part' if is_linear_only else 'some parts'})"

    for variables, interacting in components_by_interaction.items():
        *preceding_titles, last_title = (
            format_title(variable, interacting) for variable in variables
        )
        yield FittedForm.INTERACTION, last_title, INTERACTION_SEPARATOR.join(preceding_titles)


def _format_levels(basis: Basis, components: Collection[str]) -> str:
    """List the levels of `basis` whose indicator columns are in `components`."""
    levels = zip(basis.components, basis.levels, strict=True)
    return ", ".join(level for component, level in levels if component in components)


def _get_title(variable: str, study: CohortConfig) -> str:
    """Return the display title of a predictor, or of a formula expression that uses predictors."""
    if variable in study.columns:
        return study.columns[variable].title
    return TermFormatter(study.predictors).format_term(variable)
