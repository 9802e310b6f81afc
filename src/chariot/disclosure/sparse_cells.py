"""Disclosure control of patient counts that would reveal a predictor level's few events.

The overall mean risk is a weighted mean of the released model's risks and the withheld cells'
risks. Given the weights, which are the level sizes, it determines the withheld cells' total events.
"""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import get_missing_label
from chariot.cohort.patients import find_constant_columns, format_group_label
from chariot.cohort.prepared import PreparedCohort
from chariot.cohort.split import list_split_columns, split_patients
from chariot.disclosure.level_counts import LevelKey
from chariot.disclosure.model import list_sparse_cells
from chariot.models.study_model import StudyModel
from chariot.stats.formula.cells import CellCondition, ContingencyCell
from chariot.stats.formula.formula import list_formula_variables
from chariot.study import StudyConfig
from chariot.study.cohort import Predictor
from chariot.tables import ResultTables


def select_sparse_cell_levels(
    results: ResultTables,
    model: StudyModel | None,
    groups: Sequence[PreparedCohort],
    study: StudyConfig,
) -> set[LevelKey]:
    """Return the (group, variable, level) keys whose patient counts reveal a small event count.

    A sparse cell is a predictor level, or combination of levels, with too few events to publish its
    coefficient. The overall risk is a mean of all cells' risks, weighted by their patient counts.
    Given those weights and the other cells' published risks, a reader could solve for the total
    events in sparse cells. The weights must therefore be suppressed if that total is small.

    Each of `groups` is a cohort with its own equation, such as women. `model` has not yet passed
    disclosure control. If it is None, the sparse cells are found from the patient data.
    """
    characteristics = results.get(schemas.CHARACTERISTICS)
    threshold = study.disclosure.threshold
    is_external_validation = model is None and schemas.PERFORMANCE in results
    if characteristics is None or characteristics.empty or is_external_validation:
        return set()
    levels = set[LevelKey]()
    for name, prepared in zip(study.groups, groups, strict=False):
        # Each cause, such as the outcome or a competing death, has its own sparse cells. Each
        # formula expression maps to the predictors that it uses, such as age for I(age^2).
        cells_and_inputs = (
            [
                (
                    list_sparse_cells(cause, threshold),
                    {b.variable: b.inputs for b in cause.terms.bases},
                )
                for cause in model.equations[name].regressions
            ]
            if model
            else [(list(_iter_sparse_main_effect_cells(prepared, name, study)), {})]
        )
        label = format_group_label(study, name)
        rows = characteristics[characteristics["group"] == label]
        sizes = dict(rows.set_index(["variable", "level"])["patients"].items())
        for cells, inputs in cells_and_inputs:
            if cells and sum(cell.event_count or 0 for cell in cells) < threshold:
                levels |= {(label, *key) for key in _select_levels(cells, inputs, sizes, study)}
    return levels


def _iter_sparse_main_effect_cells(
    prepared: PreparedCohort, group: str, study: StudyConfig
) -> Iterator[ContingencyCell]:
    """Yield each level of a discrete predictor with too few events in the development set.

    "Too few" is under `disclosure.threshold`. `prepared` is the cohort of `group`, such as women.
    Each level is returned as a contingency table cell with a single condition.
    """
    names = [
        name
        for name in list_formula_variables(study.model.formula)
        if study.columns[name].type != "number" and name not in find_constant_columns(study, group)
    ]
    patients = prepared.read_columns([*names, "patid", "event", *list_split_columns(study)])
    cases = patients[split_patients(patients, study).is_development & patients["event"].eq(1)]
    for name in cases.columns.intersection(names):
        for value in patients[name].dropna().unique():
            if (event_count := int(cases[name].eq(value).sum())) < study.disclosure.threshold:
                # A binary predictor has no named levels, so "is 1" is written as "other than 0".
                condition = (
                    CellCondition(variable=name, level=value)
                    if study.columns[name].levels
                    else CellCondition(variable=name, other_than=1 - float(value))
                )
                yield ContingencyCell(conditions=(condition,), event_count=event_count)


def _select_levels(
    cells: Sequence[ContingencyCell],
    inputs: Mapping[str, Sequence[str]],
    sizes: Mapping[tuple[str, str], float],
    study: StudyConfig,
) -> set[tuple[str, str]]:
    """Return the (variable, level) keys whose patient counts would reveal the sizes of `cells`.

    A cell is a combination of levels, such as stage IV and diabetic. Its margins are the patient
    counts of the separate levels, from which its size could be estimated. The result has:

    - each cell's smallest margin;
    - one more level of that margin's variable, to prevent subtraction from the variable's total.

    `sizes` has each level's patient count. `inputs` maps each formula expression to the predictors
    that it uses.
    """
    selected = set[tuple[str, str]]()
    for cell in cells:
        margins = [
            sizes.keys() & _list_condition_levels(condition, inputs, study)
            for condition in cell.conditions
        ]
        selected |= min(
            filter(None, margins), key=lambda keys: sum(sizes[key] for key in keys), default=set()
        )
    # The further level is the smallest one that would otherwise be published, other than "missing".
    missing_keys = {
        (column.title_with_unit, get_missing_label(column)) for column in study.columns.values()
    }
    candidates = pd.Series(sizes).drop([*selected, *missing_keys], errors="ignore")
    candidates = candidates[candidates >= study.disclosure.threshold]
    smallest_by_variable = candidates.groupby(level=0).idxmin()
    return selected | {
        smallest_by_variable[variable]
        for variable, _ in selected
        if variable in smallest_by_variable
    }


def _list_condition_levels(
    condition: CellCondition, inputs: Mapping[str, Sequence[str]], study: StudyConfig
) -> list[tuple[str, str]]:
    """Return the (variable, level) rows that count the patients who meet `condition`.

    The rows are those of the baseline characteristics table. `condition` tests one variable or one
    formula expression. `inputs` maps each expression to the predictors that it uses.
    """
    if column := study.columns.get(condition.variable):
        return [(column.title_with_unit, _get_level_label(condition, column))]
    # For an expression such as `I(site == "north")`, return every level of each predictor in it.
    # A predictor without named levels is treated as binary.
    columns = [study.columns[name] for name in inputs[condition.variable]]
    return [
        (column.title_with_unit, level)
        for column in columns
        for level in column.levels or (schemas.NO, schemas.YES)
    ]


def _get_level_label(condition: CellCondition, column: Predictor) -> str:
    """Return the baseline characteristics row (level) that counts patients meeting `condition`."""
    # A numeric variable has a single row, which summarises its recorded values.
    if column.type == "number":
        return schemas.RECORDED
    if condition.level:
        return condition.level
    # For a binary variable, "other than 1" means no, and "other than 0" means yes.
    return schemas.NO if condition.other_than else schemas.YES
