"""Tables of the full model equation, from which a reader can calculate risks by hand.

They disclose nothing beyond the saved model. The worked example uses typical predictor values.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from chariot.analyses.predictor_summaries import find_last_entry
from chariot.cohort.patients import Cohort, build_group_formula
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.models.estimand import RiskType
from chariot.models.logistic import LogisticModel
from chariot.models.regression import RegressionEquation
from chariot.stats.arrays import FloatArray
from chariot.stats.competing_risks import CauseSpecificBaselines
from chariot.stats.formula.model_spec import Basis
from chariot.stats.formula.r_expressions import format_basis_expressions, format_full_precision
from chariot.stats.links import from_cloglog
from chariot.study.base import to_horizon_days
from chariot.study.cohort import AGE
from chariot.study.step_configs import CohortConfig, DescriptionConfig, FitConfig
from chariot.tables import ResultTables, TableSchema, create_empty_tables

UNSUPPORTED_HORIZON_NOTE = "the model does not cover this horizon"


def _create_schema(name: str, labels: tuple[str, ...], estimates: tuple[str, ...]) -> TableSchema:
    """Return the schema of a table whose `estimates` columns are published with extra digits.

    Readers need those digits to calculate risks. A row is identified by the columns `labels`, and
    by "group": the patients that the model is for, such as women.
    """
    return TableSchema(
        name,
        labels=("group", *labels),
        counts=("events",),
        estimates=estimates,
        high_precision=estimates,
        is_optional=True,
    )


DEFINITIONS = TableSchema(
    "equation_terms",
    ("group", "term", "definition", "label"),
    term_columns=("term",),
    expression_columns=("definition",),
    is_optional=True,
)
CALENDAR = _create_schema("equation_calendar", ("variable", "label"), ("held_at",))
_PRODUCT_COLUMNS = ("coefficient", "example_value", "example_product")
COEFFICIENTS = replace(
    _create_schema("equation_coefficients", ("term", "note"), _PRODUCT_COLUMNS),
    term_columns=("term",),
)
BASELINE = _create_schema(
    "equation_baseline",
    ("years", "note"),
    ("centre", "cumulative_hazard", "survival", "example_linear_predictor", "example_risk"),
)
COMPETING_COEFFICIENTS = COEFFICIENTS.derive_schema(
    "equation_competing_coefficients", is_optional=True
)
INCIDENCE = _create_schema(
    "equation_cumulative_incidence",
    ("years", "day", "note"),
    (
        *("centre", "competing_centre"),
        *("example_linear_predictor", "example_competing_linear_predictor", "example_risk"),
    ),
)
HAZARDS = _create_schema(
    "equation_hazards", ("day",), ("outcome_hazard", "competing_hazard", "example_risk")
)
INTERCEPT = _create_schema(
    "equation_intercept", (), ("intercept", "example_linear_predictor", "example_risk")
)
PERSON = _create_schema("equation_person", ("variable", "label", "level"), ("value",))


def tabulate_full_equation(
    equation: RegressionEquation, development: Cohort, study: FitConfig, group: str
) -> ResultTables:
    """Tabulate the model equation with a worked example, so that risks can be calculated by hand.

    `group` names the patients that the model is for, such as women. If calendar time is a
    predictor, it is capped near its maximum in `development`, to avoid extrapolating the trend.
    The table `CALENDAR` gives that cap, in the column `held_at`.
    """
    patients = development.patients
    event_count = int(development.event.sum())
    person = _build_example_person(equation, patients)
    calendar_rows = []
    if (name := study.model.calendar_time) in build_group_formula(study, group).variables:
        assert name is not None
        last_entry = float(find_last_entry(patients[name]))
        calendar_rows.append(
            {"variable": name, "label": _format_calendar_label(name, study), "held_at": last_entry}
        )
        if name in person:
            person[name] = min(person[name], last_entry)
    calendar_table = {CALENDAR: pd.DataFrame(calendar_rows).assign(events=event_count)}
    return calendar_table | tabulate_equation(equation, person, event_count, study)


def tabulate_equation(
    equation: RegressionEquation, person: dict[str, Any], event_count: int, study: FitConfig
) -> ResultTables:
    """Tabulate term definitions, coefficients, baseline hazard and a worked example for `person`.

    `person` maps predictors to values. If it is empty, the worked example is left blank.
    """
    # A category goes in the column "level", and a number in the column "value".
    inputs = [
        {
            "variable": name,
            "label": study.columns[name].title_with_unit,
            "level": "",
            "value": np.nan,
        }
        | {"level" if isinstance(value, str) else "value": value}
        for name, value in person.items()
    ]
    definitions = pd.DataFrame(
        row for model in equation.regressions for row in _iter_term_definitions(model, study)
    )
    results = {
        # The empty tables replace those of the exact model, if the released one is of another kind.
        **create_empty_tables(BASELINE, INCIDENCE, HAZARDS, COMPETING_COEFFICIENTS),
        DEFINITIONS: definitions.drop_duplicates("term") if len(definitions) else definitions,
        COEFFICIENTS: _tabulate_coefficients(equation, person),
        **RISK_TABULATORS[equation.risk_type](equation, person, study),
        PERSON: pd.DataFrame(inputs),
    }
    # Tables of estimates have a count column, "events", which disclosure control checks.
    return {
        schema: rows.assign(events=event_count) if schema.counts else rows
        for schema, rows in results.items()
    }


def _build_design_row(equation: RegressionEquation, person: dict[str, Any]) -> FloatArray:
    """Return the value of each of the equation's terms for `person`, or NaNs if that is empty."""
    if not person:
        return equation.coefficients * np.nan
    return equation.terms.build_matrix(pd.DataFrame([person]))[0]


def _compute_linear_predictor(equation: RegressionEquation, person: dict[str, Any]) -> float:
    """Return the sum of each coefficient times its term for `person`, or NaN if that is empty."""
    return float(_build_design_row(equation, person) @ equation.coefficients) if person else np.nan


def _tabulate_coefficients(equation: RegressionEquation, person: dict[str, Any]) -> pd.DataFrame:
    """Tabulate each coefficient, its term's value for `person`, and the product of the two."""
    names = equation.terms.column_names
    design_row = _build_design_row(equation, person)
    return pd.DataFrame(
        {
            "term": names,
            "coefficient": _format_full_precision(equation.coefficients),
            "example_value": _format_full_precision(design_row),
            "example_product": _format_full_precision(equation.coefficients * design_row),
            "note": np.where(np.isin(names, equation.unsound), "not estimable", ""),
        }
    )


def _format_full_precision(values: Iterable[float]) -> list[str | None]:
    """Format `values` as text, so that they are not rounded on export. NaN becomes None."""
    return [None if np.isnan(value) else format_full_precision(value) for value in values]


def _build_example_person(equation: RegressionEquation, patients: pd.DataFrame) -> dict[str, Any]:
    """Return an example person with typical predictor values for the median age of `patients`.

    The values are the means and modes that `equation.typical` stores for that age band.
    """
    cuts = equation.typical.age_cuts
    band = int(np.searchsorted(cuts, patients[AGE].median())) if cuts else 0
    return {name: equation.typical.values[name][band] for name in equation.variables}


def _format_calendar_label(name: str, study: DescriptionConfig) -> str:
    """Return the calendar-time predictor's label, with its origin date if that is known.

    The origin is unknown if the user supplied a ready-made table of patients (`data.patients`).
    """
    origin = "" if study.data.patients else f", from {study.extraction.calendar_origin}"
    return study.columns[name].title_with_unit + origin


def _iter_term_definitions(
    equation: RegressionEquation, study: CohortConfig
) -> Iterator[dict[str, str]]:
    """Yield the name, R expression and description of each transformed predictor in the model.

    These are the spline terms, powers and level indicators from which design columns are built.
    """
    spec = equation.terms
    remaining_components = {component for column in spec.columns for component in column}
    for basis in spec.bases:
        label = _describe_basis(basis, equation, study)
        for component, definition in format_basis_expressions(basis).items():
            if component in remaining_components:
                remaining_components.remove(component)
                yield {"term": component, "definition": definition, "label": label}


def _describe_basis(basis: Basis, equation: RegressionEquation, study: CohortConfig) -> str:
    """Return a predictor's label, followed by any spline knots, powers or reference level."""
    inputs = [study.columns[name] for name in basis.inputs]
    description = ", ".join(
        predictor.title_with_unit + (" (1 if yes, 0 if no)" if predictor.type == "flag" else "")
        for predictor in inputs
    )
    # A component is one basis function, such as a spline term or a level's indicator.
    fitted_components = {component for column in equation.terms.columns for component in column}
    # Omit the knots if only the spline's first (linear) term remains in the model.
    if basis.knots and fitted_components & set(basis.components[1:]):
        return f"{description}; knots at {', '.join(map(format_full_precision, basis.knots))}"
    is_plain_logarithm = basis.powers == (0,)
    if basis.powers and not is_plain_logarithm:
        return f"{description}; powers {', '.join(f'{power:g}' for power in basis.powers)}"
    if basis.levels and basis.components[0] not in fitted_components:
        return f"{description}; reference: {basis.levels[0]}"
    return description


def _select_centre(equation: CoxModel, linear_predictor: float) -> float:
    """Return the linear predictor for which a baseline hazard is tabulated.

    Any value gives the same risks, so a whole number is used to simplify hand calculation. It is
    near the example person's `linear_predictor`, unless that is NaN.
    """
    return float(round(equation.fits[0].centre if np.isnan(linear_predictor) else linear_predictor))


def _tabulate_net_risk(
    equation: CoxModel, person: dict[str, Any], study: FitConfig
) -> ResultTables:
    """Tabulate the pooled baseline hazard and survival, and the risk of `person`, by horizon."""
    linear_predictor = _compute_linear_predictor(equation, person)
    centre = _select_centre(equation, linear_predictor)
    years = study.validation.years
    # The log cumulative hazard for a linear predictor of 0, averaged over the imputations.
    log_baseline = np.array(
        [equation.compute_log_baseline(to_horizon_days(horizon)) for horizon in years]
    )
    hazard = np.exp(log_baseline + centre)
    rows = {
        "years": years,
        "centre": centre,
        "cumulative_hazard": hazard,
        "survival": np.exp(-hazard),
        "example_linear_predictor": _format_full_precision([linear_predictor])[0],
        "example_risk": from_cloglog(log_baseline + linear_predictor),
        "note": np.where(np.isnan(hazard), UNSUPPORTED_HORIZON_NOTE, ""),
    }
    return {BASELINE: pd.DataFrame(rows)}


def _tabulate_cumulative_incidence(
    equation: CauseSpecificModel, person: dict[str, Any], study: FitConfig
) -> ResultTables:
    """Tabulate both baseline hazards, the competing event's coefficients, and `person`'s risk."""
    assert equation.competing
    causes = (equation, equation.competing)
    linear_predictors = np.array([_compute_linear_predictor(cause, person) for cause in causes])
    centres = np.array(list(map(_select_centre, causes, linear_predictors, strict=True)))
    # `equation.hazards` is for a linear predictor equal to the mean of the fits' own centres.
    fitted_centres = [np.mean([fit.centre for fit in cause.fits]) for cause in causes]
    horizon_days = [to_horizon_days(years) for years in study.validation.years]
    supported_days = list(filter(equation.supports_horizon, horizon_days))
    hazards = _interpolate_hazards(equation, supported_days) * np.exp(centres - fitted_centres)
    # Calculate the example from the tabulated hazards, as a reader would.
    days = hazards.index.to_numpy()
    outcome_ratio, competing_ratio = np.exp(linear_predictors - centres)
    example_risks = CauseSpecificBaselines(days, *hazards.to_numpy().T).predict_risk(
        days.astype(float), np.full(len(days), outcome_ratio), competing_ratio
    )
    hazards = hazards.assign(example_risk=example_risks)
    outcome_text, competing_text = _format_full_precision(linear_predictors)
    rows = {
        "years": study.validation.years,
        "day": horizon_days,
        "centre": centres[0],
        "competing_centre": centres[1],
        "example_linear_predictor": outcome_text,
        "example_competing_linear_predictor": competing_text,
        "example_risk": hazards["example_risk"][supported_days].reindex(horizon_days).to_numpy(),
        "note": np.where(np.isin(horizon_days, supported_days), "", UNSUPPORTED_HORIZON_NOTE),
    }
    return {
        INCIDENCE: pd.DataFrame(rows),
        HAZARDS: hazards.reset_index(),
        COMPETING_COEFFICIENTS: _tabulate_coefficients(equation.competing, person),
    }


def _interpolate_hazards(equation: CauseSpecificModel, horizon_days: list[int]) -> pd.DataFrame:
    """Return both cumulative baseline hazards, indexed by day, up to the last of `horizon_days`.

    The days are the model's grid and `horizon_days`. Both hazards are constant between grid days,
    so the added rows do not change any risk.
    """
    grid = equation.hazards
    days = np.union1d(grid.days[grid.days <= max(horizon_days, default=0)], horizon_days)
    # The model ends a period where the grid reaches the outcome's exact hazard at the horizon.
    positions = [
        day if day in grid.days else equation.locate_period(pd.DataFrame(index=[0]), day)[1][0]
        for day in days
    ]
    # If the outcome's hazard is flat, that point is not unique, so keep it in the day's interval.
    next_indices = np.searchsorted(grid.days, days)
    positions = np.clip(positions, grid.days[(next_indices - 1).clip(0)], grid.days[next_indices])
    columns = {
        "outcome_hazard": np.interp(positions, grid.days, grid.outcome_hazard),
        "competing_hazard": np.interp(positions, grid.days, grid.death_hazard),
    }
    return pd.DataFrame(columns, pd.Index(days.astype(int), name="day"))


def _tabulate_probability(
    equation: LogisticModel, person: dict[str, Any], _: FitConfig
) -> ResultTables:
    """Tabulate a logistic model's intercept, and the probability of the outcome for `person`."""
    linear_predictor = _compute_linear_predictor(equation, person)
    row = {
        "intercept": format_full_precision(equation.intercept),
        "example_linear_predictor": _format_full_precision([linear_predictor])[0],
        "example_risk": expit(equation.intercept + linear_predictor),
    }
    return {INTERCEPT: pd.DataFrame([row])}


# For each type of risk, tabulates what turns the linear predictor into a risk.
RISK_TABULATORS: dict[RiskType, Callable[[Any, dict[str, Any], FitConfig], ResultTables]] = {
    "net_risk": _tabulate_net_risk,
    "cumulative_incidence": _tabulate_cumulative_incidence,
    "probability": _tabulate_probability,
}
