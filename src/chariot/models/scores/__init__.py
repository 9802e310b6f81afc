"""Published risk equations, applied to a user's table of people."""

from pathlib import Path

import pandas as pd

from chariot.cohort.inputs.table import join_row_notes, read_table
from chariot.cohort.inputs.units import CHOLESTEROL_MGDL_PER_MMOL
from chariot.errors import InputError
from chariot.io.formats import open_source
from chariot.models.scores.coefficients import EQUATIONS
from chariot.models.scores.equation import PublishedEquation
from chariot.models.scores.variables import HDL_MGDL, HDL_MMOL, TC_MGDL, TC_MMOL
from chariot.names import normalize_header

# For each lipid column, the column in the other unit and the factor that converts from it.
UNIT_CONVERSIONS = {
    TC_MGDL.name: (TC_MMOL, CHOLESTEROL_MGDL_PER_MMOL),
    HDL_MGDL.name: (HDL_MMOL, CHOLESTEROL_MGDL_PER_MMOL),
    TC_MMOL.name: (TC_MGDL, 1 / CHOLESTEROL_MGDL_PER_MMOL),
    HDL_MMOL.name: (HDL_MGDL, 1 / CHOLESTEROL_MGDL_PER_MMOL),
}


def find_equation(name: str) -> PublishedEquation:
    """Return the published equation called `name`, ignoring case and separators."""
    for equation in EQUATIONS.values():
        if normalize_header(equation.name) == normalize_header(name):
            return equation
    raise InputError(f"no equation is named {name!r}; choose from {', '.join(EQUATIONS)}")


def score(name: str, people: pd.DataFrame | str | Path) -> pd.DataFrame:
    """Compute each person's risks from a published equation.

    Parameters
    ----------
    name : str
        A key of `EQUATIONS`, such as ``"score2"``.
    people : DataFrame, str or Path
        A data frame, or a CSV or Parquet file, with the equation's ``inputs``. Lipids may be in
        either unit, which the column name specifies: ``tc_mmol`` or ``tc_mgdl``.

    Returns
    -------
    DataFrame
        One row per person, with the input's order and index: ``patid`` (or ``id``) if given,
        probabilities in columns such as ``risk_10y``, and ``note``. A person outside the equation's
        population or ranges still gets a risk, with a note.

    Raises
    ------
    InputError
        If no equation has this name, or a value is missing or impossible.

    Examples
    --------
    >>> man = dict(sex="male", age=50, sbp=140, tc_mmol=5.5, hdl_mmol=1.3, smoker=1, diabetes=0)
    >>> score("score2", pd.DataFrame([man]).assign(region="low")).risk_10y.round(3).item()
    0.059
    """
    equation = find_equation(name)
    columns = {column.name: column for column in equation.inputs}
    lipids = [lipid for lipid in columns if lipid in UNIT_CONVERSIONS]
    source = open_source(people, ["patid", "id", *columns, *UNIT_CONVERSIONS], "the table")
    conversions = {
        lipid: UNIT_CONVERSIONS[lipid]
        for lipid in lipids
        if lipid not in source.columns and UNIT_CONVERSIONS[lipid][0].name in source.columns
    }
    columns |= {lipid: source_column for lipid, (source_column, _) in conversions.items()}
    id_column = "patid" if "patid" in source.columns else "id"
    table = read_table(source, list(columns.values()), id_column=id_column)
    values = table.values
    for lipid, (source_column, factor) in conversions.items():
        values[lipid] = values[source_column.name] * factor
    if lipids:
        total, hdl = lipids
        message = f"is above {columns[total].name}; are the two columns swapped?"
        table.raise_for_rows(columns[hdl].name, message, values[hdl] > values[total])

    result = equation.risks(values)
    note_masks = equation.exclusions(values) | equation.find_warnings(values)
    result["note"] = join_row_notes(note_masks, "; ", len(values))
    if table.ids is not None:
        result.insert(0, id_column, table.ids.array)
    return result
