"""Variables computed from other variables by an expression, such as eGFR."""

from graphlib import CycleError, TopologicalSorter

import numpy as np
import pandas as pd
import pyarrow as pa

from chariot.errors import InputError
from chariot.extract.database import Database
from chariot.extract.variables import SMOKING_AMOUNT_LEVELS, SMOKING_LEVELS
from chariot.stats.formula.expressions import parse_expression
from chariot.study import variables as declarations
from chariot.study.cohort import SEX
from chariot.study.extraction import ExtractionConfig


def list_derivation_errors(config: ExtractionConfig) -> list[str]:
    """Return the first error, if any, in the expressions that define derived variables.

    Evaluating them on a table with no rows finds unknown names and cycles without reading data.
    """
    names = [SEX.name, *(variable.name for variable in config.all_variables)]
    try:
        _evaluate_derived_variables(pd.DataFrame(columns=names, dtype=float), config)
    except InputError as error:
        return [str(error)]
    return []


def fill_derived_columns(database: Database, config: ExtractionConfig) -> None:
    """Evaluate the derived variables in pandas, and store them in the table `variable_values`.

    That table has a row per patient and time point. Its columns v0, v1 and so on hold the variables
    in the order of `config.all_variables`.
    """
    column_by_name = {
        variable.name: f"v{index}" for index, variable in enumerate(config.all_variables)
    } | {SEX.name: "sex"}
    if not (inputs_by_variable := _collect_expression_inputs(config)):
        return
    required_names = {
        name for input_names in inputs_by_variable.values() for name in input_names
    } & column_by_name.keys()
    select_list = "".join(f', {column_by_name[name]} AS "{name}"' for name in required_names)
    # The parentheses in the alias prevent a clash with the name of any variable.
    frame = database.sql(
        f'SELECT time_point_id AS "(time_point_id)" {select_list} FROM variable_values'
    ).df()
    frame = _evaluate_derived_variables(frame, config)
    derived_arrays = {
        column_by_name[name]: pa.array(frame[name], from_pandas=True) for name in inputs_by_variable
    }
    database.register(
        "derived_values", pa.table({"time_point_id": frame["(time_point_id)"], **derived_arrays})
    )
    assignments = ", ".join(f"{name} = derived_values.{name}" for name in derived_arrays)
    database.execute(
        f"UPDATE variable_values SET {assignments} FROM derived_values "
        "WHERE variable_values.time_point_id = derived_values.time_point_id"
    )
    database.unregister("derived_values")


def _collect_expression_inputs(config: ExtractionConfig) -> dict[str, tuple[str, ...]]:
    """Map each derived variable's name to the variable names in its expression."""
    derived_variables = (
        variable
        for variable in config.all_variables
        if isinstance(variable, declarations.DerivedVariable)
    )
    return {
        variable.name: parse_expression(variable.expression).variables
        for variable in derived_variables
    }


def _evaluate_derived_variables(frame: pd.DataFrame, config: ExtractionConfig) -> pd.DataFrame:
    """Add the derived variables to `frame` in dependency order, and return it."""
    variables = {declaration.name: declaration for declaration in config.all_variables}
    inputs = _collect_expression_inputs(config)
    # Give categorical inputs their declared levels, so that a misspelt level raises an error.
    for name in frame.columns.intersection([SEX.name, *variables]):
        levels = _get_levels(variables[name]) if name in variables else SEX.levels
        if levels:
            frame[name] = pd.Categorical(frame[name], list(dict.fromkeys(levels)))
    try:
        evaluation_order = list(TopologicalSorter(inputs).static_order())
    except CycleError as error:
        names_in_cycle = error.args[1]
        raise InputError(f"extraction: {names_in_cycle[0]} is derived from itself") from None
    for variable in map(variables.get, evaluation_order):
        if isinstance(variable, declarations.DerivedVariable):
            frame[variable.name] = _evaluate_variable(variable, frame)
    return frame


def _evaluate_variable(variable: declarations.DerivedVariable, frame: pd.DataFrame) -> np.ndarray:
    """Evaluate a derived variable, with NaN for values outside its exclusive `valid_range`."""
    expression = parse_expression(variable.expression)
    try:
        if unknown_names := [name for name in expression.variables if name not in frame]:
            raise InputError(f"{unknown_names[0]} is not a variable")
        values = expression.evaluate(frame)
    except InputError as error:
        raise InputError(f"extraction: in the expression of {variable.name}, {error}") from None
    low, high = variable.valid_range or (-np.inf, np.inf)
    return np.where((values > low) & (values < high), values, np.nan)


def _get_levels(variable: declarations.Variable) -> tuple[str, ...]:
    """Return the levels of a categorical variable, or () for any other kind of variable."""
    match variable:
        case declarations.SmokingVariable():
            return SMOKING_AMOUNT_LEVELS if variable.by_amount else SMOKING_LEVELS
        case declarations.CategoryVariable(otherwise=str() as otherwise):
            # `otherwise` is the level for patients who match none of the categories.
            return (*(category.level for category in variable.levels), otherwise)
        case declarations.CategoryVariable() | declarations.EthnicityVariable():
            return tuple(category.level for category in variable.levels)
    return ()
