"""Disclosure control of a model with very few predictors, and of its validation.

The model is public, so a reader can calculate the risk of each covariate pattern (combination of
levels). Performance measures are then simple functions of the patterns' counts, and can be solved.
So are the coefficients of a logistic model.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.cohort.patients import format_group_label
from chariot.cohort.prepared import PreparedCohort
from chariot.cohort.split import list_split_columns, split_patients
from chariot.disclosure.horizons import list_uncensored_horizons
from chariot.disclosure.secondary import withhold_matching_rows
from chariot.metrics.registry import METRICS
from chariot.models.equation import Equation, ModelWarning
from chariot.models.logistic import LogisticModel, LogisticParameters
from chariot.models.study_model import StudyModel
from chariot.stats.formula.formula import list_formula_variables
from chariot.study import StudyConfig
from chariot.study.base import to_horizon_days
from chariot.tables import ResultTables, TableSchema

MAX_PATTERN_COUNT = 16  # more cannot be solved for, unless they are a variable's many levels
# With more predictors, their unpublished correlations make the mean risk too uncertain to solve.
MAX_PREDICTOR_COUNT = 3
RISK_GROUP_TABLES = (schemas.CALIBRATION_GROUPS, schemas.SUBGROUP_GROUPS)
PATTERN_TABLES = (
    *RISK_GROUP_TABLES,
    schemas.DECISION_CURVE,
    schemas.INCIDENCE_NET_BENEFIT,
    schemas.INSTABILITY_BANDS,
    schemas.RISK_DISTRIBUTION,
    schemas.SUBGROUP_PERFORMANCE,
)
MEAN_RISK_MEASURES = ("mean_risk", "observed_over_expected", "observed_over_expected_all_follow_up")
# The other measures do not use the model, or also depend on the order of event times.
SOLVABLE_MEASURES = METRICS.keys() - {
    *("observed", "null_brier"),
    *("harrell_c", "harrell_c_all_follow_up", "uno_c", "wolbers_c"),
}
LOG_ODDS_DECIMALS = 2  # further digits would identify each pattern's odds as an exact fraction
ROUNDED_MODEL_MESSAGE = (
    "the released coefficients are rounded to two decimal places and give no confidence intervals "
    "for risks, because exact values would reveal a small count of patients"
)


class _GroupPatients(NamedTuple):
    """The discrete predictors and outcomes of one separately modelled group, such as women."""

    name: str
    factors: list[str]  # the discrete predictors, which are columns of both data frames
    development: pd.DataFrame | None  # None in an external validation
    validation: pd.DataFrame


def protect_small_models(
    results: ResultTables, groups: Sequence[PreparedCohort], study: StudyConfig
) -> ResultTables:
    """Withhold the validation results from which a reader could solve for a small patient count.

    This is possible if the model's predictors are all discrete, if it has few predictors and one
    is discrete, or if it has a single predictor. Each of `groups` is a cohort with its own model,
    such as women.
    """
    is_discrete_model = _has_only_discrete_predictors(study)
    if not is_discrete_model and len(predictors := _list_predictors(study)) == 1:
        return _withhold_predictor_bands(results, study.columns[predictors[0]].title)
    if not (is_discrete_model or len(_list_predictors(study)) <= MAX_PREDICTOR_COUNT):
        return results
    for name, factors, development, validation in _iter_group_patients(results, groups, study):
        label = format_group_label(study, name)
        if is_discrete_model:
            results = _protect_patterns(results, label, validation, factors, study)
        elif any(_has_solvable_level(name, validation, development, study) for name in factors):
            results = _withhold(results, label, RISK_GROUP_TABLES, MEAN_RISK_MEASURES)
    return results


def _withhold_predictor_bands(results: ResultTables, title: str) -> ResultTables:
    """Withhold the subgroups of a model's only predictor, `title`, where nobody is censored.

    Both these subgroups and the groups by predicted risk are ranges of that predictor. With no
    censoring their counts are exact, so subtraction would isolate the patients between two cuts.
    """
    for group, years in list_uncensored_horizons(results)[["group", "years"]].to_numpy():
        results = results | withhold_matching_rows(
            results, group=group, years=years, subgroup=title
        )
    return results


def round_discrete_logistic_models(
    results: ResultTables,
    models: Mapping[str, StudyModel],
    groups: Sequence[PreparedCohort],
    study: StudyConfig,
) -> tuple[ResultTables, dict[str, StudyModel]]:
    """Round the coefficients of a logistic model that is equivalent to a table with a small count.

    If all predictors are discrete, exact coefficients determine the numbers of patients with and
    without the outcome in each combination of levels. If any of those numbers is small, the
    coefficients are rounded, both in `models` and in the tables of `results`.
    """
    models = dict(models)
    if not (study.model.is_binary and _has_only_discrete_predictors(study)):
        return results, models
    for name, factors, development, validation in _iter_group_patients(results, groups, study):
        # In an external validation, the model is recalibrated on the validation patients.
        fitted = validation if development is None else development
        counts = _count_pattern_outcomes(fitted, factors, fitted["event"].eq(1))
        if _is_solvable(len(counts), factors) and counts.min() < study.disclosure.threshold:
            results = results | _round_coefficient_tables(results, format_group_label(study, name))
            for file_name, model in models.items():
                equations = {**model.equations, name: _round_equation(model.equations[name])}
                models[file_name] = model.replace_fields(equations=equations)
    return results, models


def _round_equation(equation: Equation) -> Equation:
    """Return a logistic `equation` with rounded coefficients and intercept, and no covariance."""
    assert isinstance(equation, LogisticModel)
    fits = tuple(
        LogisticParameters(
            coefficients=np.round(fit.coefficients, LOG_ODDS_DECIMALS).tolist(),
            centre=round(fit.centre, LOG_ODDS_DECIMALS),  # minus the intercept
            covariance=(0,) * len(fit.covariance),
        )
        for fit in equation.fits
    )
    warning = ModelWarning(text=ROUNDED_MODEL_MESSAGE)
    return equation.replace_fields(fits=fits, caveats=(*equation.caveats, warning))


def _round_coefficient_tables(results: ResultTables, group: str) -> ResultTables:
    """Round the coefficients and odds ratios of one patient `group`, on the log odds scale."""
    rounded_tables = {}
    for table in results.keys() & {schemas.COEFFICIENTS, schemas.ODDS_RATIOS}:
        frame = results[table].copy()
        selection = frame["group"] == group, list(table.estimates)
        values = frame.loc[selection].astype(float)
        if table is schemas.ODDS_RATIOS:
            frame.loc[selection] = np.exp(np.log(values).round(LOG_ODDS_DECIMALS))
        else:
            frame.loc[selection] = values.round(LOG_ODDS_DECIMALS)
        rounded_tables[table] = frame
    return rounded_tables


def _list_predictors(study: StudyConfig) -> list[str]:
    """Return the variables in the model formula, except those that have a model for each level."""
    return [name for name in list_formula_variables(study.model.formula) if name not in study.by]


def _is_solvable(pattern_count: int, factors: list[str]) -> bool:
    """Return whether a reader could solve for the counts of `pattern_count` level combinations.

    That is so if they are few, or if only one or two `factors` (discrete predictors) define them.
    The model then has a coefficient, or a covariance, for nearly every combination.
    """
    return pattern_count <= MAX_PATTERN_COUNT or len(factors) <= 2


def _has_only_discrete_predictors(study: StudyConfig) -> bool:
    return all(study.columns[name].type != "number" for name in _list_predictors(study))


def _iter_group_patients(
    results: ResultTables, groups: Sequence[PreparedCohort], study: StudyConfig
) -> Iterator[_GroupPatients]:
    """Yield the development and validation patients of each of `groups`, such as women and men.

    Nothing is yielded unless `results` validate a model that has a discrete predictor.
    """
    variables = [name for name in _list_predictors(study) if study.columns[name].type != "number"]
    if not variables or schemas.PERFORMANCE not in results:
        return
    for name, prepared in zip(study.groups, groups, strict=False):
        patients = prepared.read_columns([*variables, "time", "event", *list_split_columns(study)])
        factors = [variable for variable in variables if variable in patients]
        if schemas.OVERLAP in results:  # only an external validation has this table
            yield _GroupPatients(name, factors, None, patients)
        else:
            is_development = split_patients(patients, study).is_development
            validation = patients[~is_development] if study.split.has_holdout else patients
            yield _GroupPatients(name, factors, patients[is_development], validation)


def _count_pattern_outcomes(
    patients: pd.DataFrame, factors: list[str], has_event: pd.Series
) -> pd.Series:
    """Return the lesser of the event and non-event counts, for each combination of `factors`."""
    patterns = [patients[name] for name in factors]
    counts = has_event.groupby(patterns, observed=True).agg(["size", "sum"])
    return np.minimum(counts["sum"], counts["size"] - counts["sum"])


def _protect_patterns(
    results: ResultTables,
    group: str,
    validation: pd.DataFrame,
    factors: list[str],
    study: StudyConfig,
) -> ResultTables:
    """Withhold the results that would reveal a small count in any covariate pattern.

    A pattern is a combination of levels of `factors`, the model's predictors, all discrete.
    `validation` has the validation patients of one `group`, such as women. `PATTERN_TABLES` and
    `SOLVABLE_MEASURES` are the results from which a reader could solve for the patterns' counts.
    """
    threshold = study.disclosure.threshold
    pattern_sizes = validation.groupby(factors, observed=True).size()
    if not _is_solvable(len(pattern_sizes), factors):
        return results
    if pattern_sizes.min() < threshold:
        return _withhold(results, group, PATTERN_TABLES, SOLVABLE_MEASURES)
    has_event = validation["event"].eq(1)
    # With no censoring, measures such as the Brier score are exact functions of the event counts.
    horizons = list_uncensored_horizons(results)
    for years in horizons.loc[horizons["group"] == group, "years"]:
        is_by_horizon = validation["time"] <= to_horizon_days(years)
        if (
            _count_pattern_outcomes(validation, factors, has_event & is_by_horizon).min()
            < threshold
        ):
            return _withhold(results, group, PATTERN_TABLES, SOLVABLE_MEASURES)
    # Check the event counts over all follow-up. With one predictor this is unnecessary, because
    # each table's own suppression rules already protect the counts by level.
    if (
        len(factors) > 1
        and _count_pattern_outcomes(validation, factors, has_event).min() < threshold
    ):
        return _withhold(results, group, PATTERN_TABLES, measures=())
    return results


def _has_solvable_level(
    name: str, validation: pd.DataFrame, development: pd.DataFrame | None, study: StudyConfig
) -> bool:
    """Return whether the mean risk would reveal the size of a rare level of predictor `name`.

    The mean risk is the mean of the levels' risks, weighted by their sizes in `validation`. A
    reader who knows a level's coefficient can therefore solve for its size. A coefficient is
    published only if its level has at least `threshold` events in `development`. In an external
    validation, `development` is None and every coefficient is treated as published.
    """
    threshold = study.disclosure.threshold
    level_sizes = validation[name].value_counts()
    rare_levels = level_sizes.index[level_sizes.between(1, threshold - 1)]
    if development is None:
        return not rare_levels.empty
    event_counts = development.loc[development["event"].eq(1), name].value_counts()
    return bool(event_counts.reindex(rare_levels).ge(threshold).any())


def _withhold(
    results: ResultTables, group: str, tables: Collection[TableSchema], measures: Collection[str]
) -> ResultTables:
    """Withhold all of a patient `group`'s rows in `tables`, and its `measures` in every table."""
    selected = {table: frame for table, frame in results.items() if table in tables}
    results = results | withhold_matching_rows(selected, group=group)
    for measure in measures:
        results = results | withhold_matching_rows(results, group=group, measure=measure)
    return results
