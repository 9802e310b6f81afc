"""The sequence of statistical disclosure control steps, which protect small patient counts."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from chariot.analyses import full_equation, schemas
from chariot.analyses.worked_example import tabulate_worked_example
from chariot.cohort.patients import format_group_label
from chariot.cohort.prepared import PreparedCohort
from chariot.disclosure import companions
from chariot.disclosure.horizons import protect_horizons, protect_risk_group_horizons
from chariot.disclosure.level_counts import protect_level_counts
from chariot.disclosure.model import restrict_model
from chariot.disclosure.rare_levels import RareLevels
from chariot.disclosure.risk_cuts import (
    separate_classification_cuts,
    separate_risk_cuts,
    separate_subgroup_cuts,
)
from chariot.disclosure.secondary import protect_tables
from chariot.disclosure.small_models import protect_small_models, round_discrete_logistic_models
from chariot.disclosure.sparse_cells import select_sparse_cell_levels
from chariot.models.regression import RegressionEquation
from chariot.models.saving import DEVELOPED_MODEL_FILENAME
from chariot.models.study_model import StudyModel
from chariot.study import StudyConfig
from chariot.tables import ResultTables, add_key_columns, concat_frames, concat_tables

BINARY_OUTCOME_YEARS = 1.0  # any finite value would do; it is never released


def apply_disclosure_control(
    results: ResultTables,
    models: Mapping[str, StudyModel],
    groups: Sequence[PreparedCohort],
    study: StudyConfig,
    rare_levels: RareLevels,
    main_study: StudyConfig | None = None,
) -> tuple[ResultTables, dict[str, StudyModel]]:
    """Apply disclosure control to the tables and models of one analysis.

    This hides the values from which a small count could be derived. The caller must then hide the
    small counts themselves.

    Parameters
    ----------
    results
        The exact tables.
    models
        The exact models, by file name.
    groups
        One cohort for each patient group with its own equation, such as women. Empty if the
        analysis reads no patient data.
    study
        The settings, including `disclosure`.
    rare_levels
        The levels whose names are redacted.
    main_study
        For an optional analysis, the settings of the main study, whose release a reader may
        combine with this one.

    Returns
    -------
    tables
        They still contain exact counts, and must pass through `primary.suppress_and_round`.
    models
        The releasable models, by file name.
    """
    threshold = study.disclosure.threshold
    if main_study and not companions.shares_main_cohort(study, main_study):
        main_study = None
    # An analysis with no table of simplifications, such as of several outcomes, has no main model.
    exact_model = (
        models.get(DEVELOPED_MODEL_FILENAME) if schemas.SIMPLIFICATIONS in results else None
    )

    # 1. Remove the parameters that depend on few events, and rebuild the tables that show them.
    released_models = {
        name: restrict_model(model, study, rare_levels) for name, model in models.items()
    }
    results, released_models = round_discrete_logistic_models(
        results, released_models, groups, study
    )
    if exact_model:
        released_model = released_models[DEVELOPED_MODEL_FILENAME]
        results = results | _describe_released_model(results, exact_model, released_model, study)

    # Later steps match rows on `years`, so a binary outcome's NaN needs a placeholder.
    if study.model.is_binary:
        results = _set_years(results, BINARY_OUTCOME_YEARS)

    # 2. Suppress a level's patient count in every table, if it is suppressed in any.
    sparse_levels = select_sparse_cell_levels(results, exact_model, groups, study)
    results, linked_masks = protect_level_counts(
        results,
        sparse_levels,
        released_models.values(),
        groups,
        study,
        companions.iter_level_counts_by_split(groups, study, main_study) if main_study else (),
    )

    # 3. Prevent subtraction between the rows of one table. This may merge adjacent risk groups.
    results = protect_tables(results, threshold, linked_masks)

    # 4. Prevent subtraction between validation tables, given the merged risk groups.
    results = separate_risk_cuts(results, threshold)
    results = separate_subgroup_cuts(results, threshold)
    results = separate_classification_cuts(results, threshold)
    results = protect_horizons(results, threshold)
    results = protect_risk_group_horizons(results, threshold)
    results = protect_small_models(results, groups, study)
    if main_study and not study.model.is_binary:
        results = companions.protect_validation_size(results, groups, study)
        results = companions.protect_main_horizons(results, groups, study, main_study)

    if study.model.is_binary:
        results = _set_years(results, math.nan)

    # 5. Redact the names of rare levels. This is last because earlier steps match on names.
    results = {table: rare_levels.redact_table(table, frame) for table, frame in results.items()}
    return results, released_models


def _set_years(results: ResultTables, years: float) -> ResultTables:
    """Return `results` with the column `years` set to one value in every table that has it."""
    return {
        table: frame.assign(years=years) if "years" in frame else frame
        for table, frame in results.items()
    }


def _describe_released_model(
    results: ResultTables, exact_model: StudyModel, released_model: StudyModel, study: StudyConfig
) -> ResultTables:
    """Rebuild the tables that describe the model, omitting what disclosure control removed.

    These tables show the equation, an example patient's risk, and the simplifications made during
    fitting. `exact_model` is the model before disclosure control. The model has one equation for
    each patient group, such as women.
    """
    result_list = (
        [tabulate_worked_example(released_model, study)] if schemas.EXAMPLE in results else []
    )
    simplifications = results[schemas.SIMPLIFICATIONS].reindex(
        columns=schemas.SIMPLIFICATIONS.columns
    )
    for name, equation in released_model.equations.items():
        label = format_group_label(study, name)
        # Disclosure control removes any warning that would reveal a small count.
        exact_warnings = {warning.text for warning in exact_model.equations[name].caveats}
        dropped_warnings = exact_warnings - {warning.text for warning in equation.caveats}
        # The column `change` has the text of each simplification or warning.
        rows = simplifications[
            (simplifications["group"] == label) & ~simplifications["change"].isin(dropped_warnings)
        ]
        added_warnings = [w.text for w in equation.caveats if w.text not in exact_warnings]
        withheld_rows = pd.DataFrame(
            {"change": [*added_warnings, *released_model.describe_withheld(name)]}
        )
        group_results = {schemas.SIMPLIFICATIONS: concat_frames([rows, withheld_rows])}
        # `PERSON` is the table of the example patient's predictor values.
        if full_equation.PERSON in results and isinstance(equation, RegressionEquation):
            person_rows = results[full_equation.PERSON]
            person_rows = person_rows[person_rows["group"] == label]
            person = _read_example_person(person_rows, equation)
            event_count = person_rows["events"].max()
            group_results |= full_equation.tabulate_equation(equation, person, event_count, study)
        result_list.append(add_key_columns(group_results, group=label))
    return concat_tables(result_list)


def _read_example_person(rows: pd.DataFrame, equation: RegressionEquation) -> dict[str, object]:
    """Return an example patient's predictor values, or {} if they cannot be published.

    The patient is invented, and has each predictor's mean or mode. `rows` has one row for each
    predictor. `equation` has already passed disclosure control.
    """
    person = {row.variable: row.level or row.value for row in rows.itertuples()}
    # Disclosure control removes a mean or mode from `equation.typical` if it is based on few
    # patients.
    if not person.keys() <= equation.typical.values.keys():
        return {}
    needs_withheld_coefficient = equation.select_unpredictable(pd.DataFrame([person]))[0]
    return {} if needs_withheld_coefficient else person
