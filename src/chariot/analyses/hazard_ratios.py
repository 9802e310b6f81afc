"""Summaries of a fitted model: coefficients, sample size, and hazard or odds ratios by age."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.full_equation import tabulate_full_equation
from chariot.analyses.functional_forms import tabulate_fitted_forms
from chariot.analyses.simplification import compute_required_sample_size
from chariot.cohort.patients import Cohort, build_group_formula
from chariot.models.regression import RegressionEquation
from chariot.stats.arrays import FloatArray
from chariot.stats.disclosure_rules import count_non_modal_values, round_significant
from chariot.stats.formula.cells import count_row_events, limit_by_smaller_cells
from chariot.study.cohort import AGE, Predictor
from chariot.study.step_configs import DescriptionConfig, FitConfig
from chariot.tables import INTERVAL_COLUMNS, ResultTables, TableSchema, concat_frames

NOT_ESTIMABLE, WEAK_PRIOR = "not estimable", "weak prior"
MIN_REFERENCE_EVENTS = 10  # with fewer, every ratio against the first level would be imprecise


def list_column_notes(equation: RegressionEquation) -> np.ndarray:
    """Return a note for each coefficient: "not estimable", "weak prior" or empty.

    - "not estimable": the coefficient is aliased or infinite (listed in `equation.unsound`).
    - "weak prior": a weakly informative prior was needed to make the coefficient finite. Such a
      coefficient is named in one of the model's warnings (`equation.caveats`).
    """
    names = equation.terms.column_names
    has_warning = np.isin(names, [warning.term or "" for warning in equation.caveats])
    return np.select(
        [np.isin(names, equation.unsound), has_warning], [NOT_ESTIMABLE, WEAK_PRIOR], ""
    )


def tabulate_coefficients(
    equation: RegressionEquation, units: FloatArray | float = 1
) -> pd.DataFrame:
    """Tabulate each term's pooled log hazard or odds ratio per increase of `units`.

    Three columns, from the event counts in `equation.support`, are for disclosure control:

    - `events`: the total number of events.
    - `cell_events`: the fewest events in any predictor level that the coefficient depends on.
    - `variance_events`: the smallest event count that the coefficient's variance could reveal.
    """
    assert equation.support, "a released equation has no event counts"
    names = equation.terms.column_names
    contrasts = np.eye(len(names)) * units
    estimate, standard_error, lower, upper = equation.pool_estimable_contrasts(contrasts)
    return pd.DataFrame(
        {
            "term": names,
            "estimate": estimate,
            "standard_error": standard_error,
            "lower": lower,
            "upper": upper,
            "events": equation.support.event_count,
            "note": list_column_notes(equation),
            "cell_events": equation.count_column_events(),
            "variance_events": equation.count_variance_events(),
        }
    )


def tabulate_coefficient_ratios(
    equation: RegressionEquation, units: FloatArray | float = 1
) -> pd.DataFrame:
    """Return `tabulate_coefficients` as hazard or odds ratios with 95% limits, without notes."""
    table = tabulate_coefficients(equation, units).drop(columns=["standard_error", "note"])
    with np.errstate(over="ignore"):
        return table.assign(**{column: np.exp(table[column]) for column in INTERVAL_COLUMNS})


def summarise_regression(
    equation: RegressionEquation,
    development: Cohort,
    study: FitConfig,
    group: str,
    ratio_schema: TableSchema = schemas.HAZARD_RATIOS,
) -> ResultTables:
    """Tabulate sample size, functional forms, coefficients, ratios (`ratio_schema`) and equation.

    The required sample size is given both for the full formula and for the model as fitted, after
    any simplification.
    """
    spec = equation.terms
    event_count = int(development.event.sum())
    formula_parameter_count = len(
        build_group_formula(study, group).build_model_spec(development.patients).columns
    )
    sample_size_row = {
        "patients": len(development),
        "events": event_count,
        "parameters_in_formula": formula_parameter_count,
        "patients_needed": compute_required_sample_size(
            formula_parameter_count, development, study
        ),
        "parameters_fitted": len(spec.columns),
        "patients_needed_as_fitted": compute_required_sample_size(
            len(spec.columns), development, study
        ),
    }
    return {
        schemas.SAMPLE_SIZE: pd.DataFrame([sample_size_row]),
        schemas.FITTED_FORMS: tabulate_fitted_forms(spec, study, group),
        schemas.COEFFICIENTS: tabulate_coefficients(equation),
        ratio_schema: concat_frames(list(_iter_ratios(equation, development, study))),
        **tabulate_full_equation(equation, development, study, group),
    }


def _iter_ratios(
    equation: RegressionEquation, development: Cohort, study: DescriptionConfig
) -> Iterator[pd.DataFrame]:
    """Yield hazard or odds ratios with 95% limits for each contrast, at 5-year steps of age.

    The other predictors are fixed at their reference values. Unless the model has both age and
    another predictor, each contrast has a single row, whose age is NaN.

    The columns `cell_events`, `variance_events` and `tail_count` are for disclosure control. They
    are the smallest event and patient counts that a reader could infer from the row.
    """
    patients = development.patients
    spec = equation.terms
    patients_with_event = patients[development.event]
    ages = [np.nan]
    tail_counts = [len(patients)]
    if study.has_age and AGE in spec.variables and len(spec.variables) > 1:
        min_age, max_age = patients[AGE].quantile([0.01, 0.99])
        ages = list(np.arange(5 * np.ceil(min_age / 5), max_age, 5)) or [
            round_significant(patients[AGE].median(), 2)
        ]
        # For each age, count the younger patients and the older patients, and keep the smaller.
        tail_counts = [
            min((patients[AGE] <= age).sum(), (patients[AGE] >= age).sum()) for age in ages
        ]
    contrasts = {
        name: list(_iter_contrasts(study.columns[name], patients[name], patients_with_event[name]))
        for name in spec.variables
    }
    # One reference patient per age, with every predictor at its reference value.
    reference_values = {
        name: variable_contrasts[0].reference if variable_contrasts else patients[name].mode()[0]
        for name, variable_contrasts in contrasts.items()
    }
    reference_patients = pd.DataFrame(
        {name: [value] * len(ages) for name, value in reference_values.items()}
    )
    contrast_variables = [name for name in spec.variables if name != AGE or np.isnan(ages[0])]
    if AGE in spec.variables and AGE not in contrast_variables:
        reference_patients[AGE] = ages
    for name in contrast_variables:
        for contrast in contrasts[name]:
            reference = reference_patients.assign(**{name: contrast.reference})
            comparison = reference_patients.assign(**{name: contrast.comparison})
            if (difference := spec.build_matrix(comparison) - spec.build_matrix(reference)).any():
                with np.errstate(over="ignore"):
                    estimate, _, lower, upper = np.exp(
                        equation.pool_estimable_contrasts(difference)
                    )
                people = pd.concat([reference, comparison])
                cell_events, variance_events = _count_contrast_events(equation, name, people)
                table = pd.DataFrame({"contrast": contrast.label, "age": ages})
                yield table.assign(
                    estimate=estimate,
                    lower=lower,
                    upper=upper,
                    events=len(patients_with_event),
                    note=np.where(np.isnan(estimate), NOT_ESTIMABLE, ""),
                    cell_events=min(contrast.event_count, cell_events),
                    variance_events=variance_events,
                    tail_count=np.minimum(tail_counts, contrast.tail_count),
                )


def _count_contrast_events(
    equation: RegressionEquation, name: str, people: pd.DataFrame
) -> list[int]:
    """Return the event counts behind a ratio for predictor `name`, and behind its variance.

    `people` are the hypothetical patients that the ratio compares. A cell is a combination of
    predictor levels, and `equation.support` has each cell's event count in the development data.

    - The first count is for the ratio: the fewest events in any cell that contains one of `people`.
    - The second is for its variance. It is the same minimum, after capping each cell's count at the
      sum of the smaller cells, because subtraction from the total would reveal that sum.
    """
    spec = equation.terms
    support = equation.support
    assert support
    # Only cells defined by `name` and the variables that interact with it affect the ratio.
    columns = [column for column in spec.columns if name in spec.list_column_variables(column)]
    variables = {basis.variable for basis in spec.select_columns(columns).bases}
    cells = [
        c for c in support.cells if {condition.variable for condition in c.conditions} <= variables
    ]
    return [
        int(count_row_events(spec, cell_subset, support.event_count, people).min())
        for cell_subset in (cells, limit_by_smaller_cells(cells))
    ]


class PredictorContrast(NamedTuple):
    """Two values of a predictor, between which a hazard ratio is reported."""

    label: str
    reference: object
    comparison: object
    event_count: int  # the smaller of the counts at the two values
    tail_count: float = np.inf  # the patients at or beyond the values in the label


def _iter_contrasts(
    predictor: Predictor, values: pd.Series, values_with_event: pd.Series
) -> Iterator[PredictorContrast]:
    """Yield the pairs of values between which a predictor's hazard ratios are reported.

    - Binary (type "flag"): 1 vs 0.
    - Categorical: each level vs the first level. If the first level has too few events, the level
      with the most events is the reference instead.
    - Continuous: the upper vs the lower quartile.

    `values` has all patients' values, and `values_with_event` those of patients with the outcome.
    Each pair also carries the event and patient counts that disclosure control checks.
    """
    title = predictor.title
    event_counts = values_with_event.value_counts()
    if predictor.type == "flag":
        yield PredictorContrast(title, 0, 1, count_non_modal_values(values_with_event))
    elif predictor.levels:
        first_level = predictor.levels[0]
        reference = (
            first_level
            if event_counts[first_level] >= MIN_REFERENCE_EVENTS
            else event_counts.idxmax()
        )
        reference_suffix = "" if reference == first_level else f" against {reference}"
        for level in (level for level in predictor.levels if level != reference):
            label = f"{title}: {level}{reference_suffix}"
            yield PredictorContrast(
                label, reference, level, min(event_counts[level], event_counts[reference])
            )
    elif count_non_modal_values(values):  # continuous, and not constant
        low, high = values.quantile([0.25, 0.75])
        if low == high:  # most patients share one value: compare it with the median of the others
            low, high = sorted([low, values[values != low].quantile(0.5, "lower")])
        tail_count = min((values <= low).sum(), (values >= high).sum())
        # Round both values to the second significant digit of their difference. A value that would
        # become 0 keeps two significant digits of its own instead.
        digits = 1 - int(np.floor(np.log10(high - low)))
        low, high = (round(bound, digits) or round_significant(bound, 2) for bound in (low, high))
        label = f"{title}: {high:g} against {low:g}"
        yield PredictorContrast(
            label, low, high, count_non_modal_values(values_with_event), tail_count
        )
