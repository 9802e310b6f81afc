"""Disclosure control of the patient count at each level of a variable, across all tables.

A level suppressed in one table must be suppressed in all, and so must the levels of another
variable that contain the same patients.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import get_missing_label
from chariot.cohort.patients import format_group_label
from chariot.cohort.prepared import PreparedCohort
from chariot.disclosure.complementary import is_sufficiently_protected, select_suppressed
from chariot.disclosure.horizons import list_groups_with_few_late_events, list_uncensored_horizons
from chariot.disclosure.nesting import LevelNesting
from chariot.models.study_model import StudyModel
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.formula.formula import list_formula_variables
from chariot.study import StudyConfig
from chariot.tables import ResultTables, TableSchema, match_keys

CHARACTERISTIC_TABLES = (schemas.CHARACTERISTICS, schemas.SPLIT_CHARACTERISTICS)
LEVEL_KEY_COLUMNS = ["group", "variable", "level"]
LevelKey = tuple[str, str, str]  # the values of `LEVEL_KEY_COLUMNS`
# Suppressing one of these levels also withholds the variable's imputation diagnostics.
MISSINGNESS_LEVELS = {schemas.RECORDED, schemas.MISSING, schemas.MISSING_DISAMBIGUATED}


class LevelCounts(NamedTuple):
    """One variable's levels in one population. `counts` has shape (levels, kinds of count)."""

    levels: list[LevelKey]
    counts: FloatArray


def protect_level_counts(
    results: ResultTables,
    sparse_levels: set[LevelKey],
    released_models: Collection[StudyModel],
    groups: Sequence[PreparedCohort],
    study: StudyConfig,
    derivable_sizes: Iterable[pd.DataFrame],
) -> tuple[ResultTables, dict[TableSchema, BoolArray]]:
    """Suppress the patient counts of predictor levels consistently across all tables.

    A level is identified by (group, variable, level), such as (Women, Smoking, current). Its count
    is suppressed if it is small, if the level has few events (`sparse_levels`), or if it would
    reveal a suppressed count by subtraction. `released_models` have passed disclosure control.
    `derivable_sizes` are tables of level counts that a reader could derive from other releases.

    Returns:

    - the tables, with those counts set to NaN;
    - by table, a mask of further rows that reveal the same counts, for the caller to suppress.
    """
    tables = {table: frame for table, frame in results.items() if len(frame)}
    if schemas.CHARACTERISTICS not in tables:
        return results, {}
    threshold = study.disclosure.threshold
    suppressor = _LevelSuppressor(groups, study)
    subgroups = _add_variable_column(tables.get(schemas.SUBGROUP_PERFORMANCE), study)
    # The subgroup table repeats each size for every measure, so use only the observed risk's rows.
    size_frames = [tables[table] for table in CHARACTERISTIC_TABLES if table in tables]
    size_frames += [subgroups[subgroups["measure"] == "observed"], *derivable_sizes]
    # A partition is one variable's levels, whose counts add up to a known total.
    partitions = [part for frame in size_frames for part in _list_partitions(frame, ["patients"])]
    # In these groups, few events occur after a prediction horizon. The total number of events
    # would reveal how few, so the counts of patients with and without an event are suppressed.
    late_event_groups = list_groups_with_few_late_events(results, groups, study)
    outcome_levels = {
        (group, variable, level)
        for partition in partitions
        for group, variable, level in partition.levels
        if group in late_event_groups and variable == schemas.OUTCOME
    }
    # The first pass ignores the model, so every analysis of this cohort chooses the same levels.
    first_pass_levels = suppressor.select_suppressed_levels(partitions, initial_levels=set())
    model_levels = suppressor.find_withheld_model_levels(released_models, partitions)
    suppressed_levels = suppressor.select_suppressed_levels(
        partitions, initial_levels=first_pass_levels | sparse_levels | outcome_levels | model_levels
    )
    results = results | _suppress_level_sizes(tables, suppressed_levels, threshold)

    linked_masks = dict(_iter_linked_masks(results, suppressed_levels, study))
    if (incidence := tables.get(schemas.INCIDENCE)) is not None:
        # A rate and its person-years give the number of events.
        event_levels = incidence.assign(variable=schemas.OUTCOME, level=schemas.EVENT)
        linked_masks[schemas.INCIDENCE] = _match_rows(event_levels, suppressed_levels)
    if len(subgroups):
        initial_levels = suppressed_levels | _list_levels_without_interval(released_models, study)
        linked_masks[schemas.SUBGROUP_PERFORMANCE] = (
            _match_rows(subgroups, suppressed_levels)
            | _select_subgroups_by_horizon(subgroups, initial_levels, suppressor, threshold)
            | _select_imputed_subgroups(subgroups, suppressed_levels, results, study)
        )
    return results, linked_masks


def _suppress_level_sizes(
    tables: ResultTables, suppressed_levels: set[LevelKey], threshold: int
) -> ResultTables:
    """Remove the patient counts of `suppressed_levels` from the tables that show them.

    These are the baseline characteristics and the imputation diagnostics. Each level is a (group,
    variable, level) key. A count under `threshold` is too small to publish.
    """
    protected = {}
    for table in tables.keys() & CHARACTERISTIC_TABLES:
        frame = tables[table]
        mask = _match_rows(frame, suppressed_levels)
        # The whole cohort's table keeps a small count, which is later shown as "<10". The other
        # table splits each count between the development and validation sets. It does not keep a
        # small count, because "<10" in one set would narrow down the count in the other.
        if table is schemas.CHARACTERISTICS:
            mask &= frame["patients"] >= threshold
        # The mean or an interpolated centile of integers can reveal the number of values.
        columns = frame.columns.intersection(["patients", "mean", "sd", "centile_5", "centile_95"])
        protected[table] = frame.assign(**{name: frame[name].mask(mask) for name in columns})
    # Imputation diagnostics count missing values, so drop them where that count is suppressed.
    variables = {
        (group, variable)
        for group, variable, level in suppressed_levels
        if level in MISSINGNESS_LEVELS
    }
    for table in tables.keys() & {schemas.IMPUTATION_TRACE, schemas.IMPUTED_VALUES}:
        frame = tables[table]
        protected[table] = frame[~frame.set_index(["group", "variable"]).index.isin(variables)]
    return protected


def _select_subgroups_by_horizon(
    subgroups: pd.DataFrame,
    initial_levels: set[LevelKey],
    suppressor: _LevelSuppressor,
    threshold: int,
) -> BoolArray:
    """Return a mask of the subgroup performance rows to suppress, chosen separately by horizon.

    Starting from `initial_levels`, which are (group, variable, level) keys, subgroups are added
    until no count of events or non-events under `threshold` can be found by subtraction.
    """
    # `min_disclosable_count` is the smallest of the other counts that a row reveals, such as its
    # non-events.
    count_columns = ["patients", "events", "min_disclosable_count"]
    mask = np.zeros(len(subgroups), dtype=bool)
    # Every measure repeats a subgroup's counts, so only the observed risk's rows are needed.
    observed_risk_rows = subgroups[subgroups["measure"] == "observed"]
    for years, rows in observed_risk_rows.groupby("years"):
        partitions = _list_partitions(rows, count_columns)
        levels = suppressor.select_suppressed_levels(partitions, initial_levels)
        # Omit the rows that themselves have a small count. A later step suppresses their
        # estimates, and can still show their rounded number of patients.
        is_small = (rows[count_columns] < threshold).any(axis="columns")
        levels -= set(_list_levels(rows[is_small]))
        mask |= _match_rows(subgroups, levels) & (subgroups["years"] == years).to_numpy()
    return mask


def _select_imputed_subgroups(
    subgroups: pd.DataFrame,
    suppressed_levels: set[LevelKey],
    results: ResultTables,
    study: StudyConfig,
) -> BoolArray:
    """Return a mask of the subgroup rows that would reveal a suppressed count of missing values.

    Subgroups are formed after imputation. A subgroup's size, minus the number of patients recorded
    at that level, is therefore a count of imputed patients. The published size is rounded, but that
    is no protection if:

    - the rounding unit is at most half the disclosure threshold; or
    - nobody is censored before the horizon, so that the observed risk reveals the exact size.
    """
    missing_labels = {
        column.title_with_unit: get_missing_label(column)
        for column in study.columns.values()
        if column.type != "number"
    }
    # Relabel each row with its variable's "missing" level, to look up whether that is suppressed.
    relabelled_rows = subgroups.assign(level=subgroups["variable"].map(missing_labels))
    # If "missing" is itself a subgroup, the variable was not imputed, so needs no protection.
    mask = _match_rows(relabelled_rows, suppressed_levels - set(_list_levels(subgroups)))
    if study.disclosure.rounding <= study.disclosure.threshold // 2:
        return mask
    is_uncensored = match_keys(subgroups, list_uncensored_horizons(results), ["group", "years"])
    return mask & is_uncensored


def _list_levels_without_interval(
    models: Iterable[StudyModel], study: StudyConfig
) -> set[LevelKey]:
    """Return the (group, variable, level) keys for which `models` withhold a confidence interval.

    The width of a coefficient's interval reveals its level's event count, so is sometimes withheld.
    `equation.without_interval` lists the affected cells (combinations of levels). Only a cell with
    one condition, such as stage = II, is a single level.
    """
    return {
        (
            format_group_label(study, group),
            study.columns[condition.variable].title_with_unit,
            condition.level,
        )
        for model in models
        for group, equation in model.equations.items()
        for regression in equation.regressions
        for cell in regression.without_interval
        for condition in cell.conditions
        if condition.level and condition.variable in study.columns and len(cell.conditions) == 1
    }


def _add_variable_column(frame: pd.DataFrame | None, study: StudyConfig) -> pd.DataFrame:
    """Add a `variable` column to the subgroup table, to match it to the characteristics table.

    The baseline characteristics table names a variable by its title and unit, such as "Age
    (years)", whereas the `subgroup` column has only the title. None gives an empty table.
    """
    if frame is None:
        return pd.DataFrame(columns=[*LEVEL_KEY_COLUMNS, "measure", "patients"])
    headings = {column.title: column.title_with_unit for column in study.columns.values()}
    return frame.assign(variable=frame["subgroup"].map(headings))


def _list_levels(frame: pd.DataFrame) -> list[LevelKey]:
    """Return the (group, variable, level) key of each row of `frame`."""
    return list(frame[LEVEL_KEY_COLUMNS].itertuples(index=False, name=None))


def _match_rows(frame: pd.DataFrame, levels: set[LevelKey]) -> BoolArray:
    """Return a mask of the rows whose (group, variable, level) key is in `levels`."""
    return np.array([level in levels for level in _list_levels(frame)], dtype=bool)


def _list_partitions(frame: pd.DataFrame, count_columns: list[str]) -> list[LevelCounts]:
    """Split `frame` into sets of one variable's levels, whose counts add up to a known total.

    There is one set per patient group (such as women) and variable. If `frame` has the columns,
    sets are also split by `part` (development or validation) and by horizon (`years`).
    """
    keys = frame.columns.intersection(["group", "variable", "part", "years"]).tolist()
    return [
        LevelCounts(_list_levels(rows), rows[count_columns].to_numpy(dtype=float))
        for _, rows in frame.groupby(keys, sort=False)
    ]


def _iter_linked_masks(
    results: ResultTables, suppressed_levels: set[LevelKey], study: StudyConfig
) -> Iterator[tuple[TableSchema, BoolArray]]:
    """Yield (table, row mask) for the rows that repeat a suppressed level's patient count.

    Two tables are checked: observed against imputed values, and performance by cluster.
    """
    if len(frame := results.get(schemas.IMPUTED_VALUES, pd.DataFrame())):
        # `chain` is the imputation number, and 0 for the observed values.
        is_observed = (frame["chain"] == 0).to_numpy()
        yield schemas.IMPUTED_VALUES, _match_rows(frame, suppressed_levels) & is_observed
    frame = results.get(schemas.CLUSTERS, pd.DataFrame())
    # `study.split.by` names the variable whose levels are the clusters, such as region.
    if len(frame) and (column := study.columns.get(str(study.split.by))):
        levels = frame.assign(variable=column.title_with_unit, level=frame["cluster"].astype(str))
        yield schemas.CLUSTERS, _match_rows(levels, suppressed_levels)


class _LevelSuppressor:
    """Chooses the levels to suppress, given known totals and equivalences between variables."""

    def __init__(self, groups: Sequence[PreparedCohort], study: StudyConfig) -> None:
        """Store the settings. `groups` has a cohort for each patient group, such as women."""
        self._study = study
        self._threshold = study.disclosure.threshold
        # `LevelNesting` finds levels of different variables that contain the same patients.
        self._nesting_by_group = {
            format_group_label(study, name): LevelNesting(prepared, study)
            for name, prepared in zip(study.groups, groups, strict=False)
        }
        # If every predictor is discrete, tables by predicted risk reveal sums of the levels'
        # counts. Either all or none of a predictor's levels must then be suppressed.
        columns = [study.columns[name] for name in list_formula_variables(study.model.formula)]
        is_discrete = all(column.type != "number" for column in columns)
        self._all_or_none_variables = {column.title_with_unit for column in columns if is_discrete}

    def find_withheld_model_levels(
        self, models: Iterable[StudyModel], partitions: list[LevelCounts]
    ) -> set[LevelKey]:
        """Return every level of each predictor for which `models` withhold a coefficient.

        The result is empty unless all predictors are discrete. Only then do tables by predicted
        risk reveal the levels' counts, so that all levels of a predictor must be suppressed.

        Each of `partitions` has one variable's levels, as (group, variable, level) keys.
        """
        columns = self._study.columns
        # A cell is a combination of levels, with one condition for each variable.
        withheld_cells = [
            cell
            for model in models
            for regression in model.regressions
            for cell in regression.withheld
        ]
        withheld_variables = self._all_or_none_variables & {
            columns[condition.variable].title_with_unit
            for cell in withheld_cells
            for condition in cell.conditions
            if condition.variable in columns
        }
        return {
            (group, variable, level)
            for partition in partitions
            for group, variable, level in partition.levels
            if variable in withheld_variables
        }

    def select_suppressed_levels(
        self, partitions: list[LevelCounts], initial_levels: set[LevelKey]
    ) -> set[LevelKey]:
        """Return the levels whose counts to suppress, so that no small count can be derived.

        A level is a (group, variable, level) key. Each of `partitions` has one variable's levels
        and their counts. Levels are added to `initial_levels` until no suppressed count is revealed
        by:

        - subtraction from its variable's total;
        - levels of another variable that contain the same patients.
        """
        # A level can occur in several partitions. Reversing them makes the first take precedence.
        counts = {
            level: row
            for levels, rows in partitions[::-1]
            for level, row in zip(levels, rows, strict=True)
        }
        suppressed_levels = set(initial_levels)
        previous_count = -1
        while len(suppressed_levels) > previous_count:
            previous_count = len(suppressed_levels)
            for partition in partitions:
                suppressed_levels |= self._select_complementary_levels(partition, suppressed_levels)
            for group, variable in sorted({(group, name) for group, name, _ in suppressed_levels}):
                suppressed_levels |= self._select_equivalent_levels(
                    group, variable, counts, suppressed_levels
                )
        return suppressed_levels

    def _select_complementary_levels(
        self, partition: LevelCounts, suppressed_levels: set[LevelKey]
    ) -> set[LevelKey]:
        """Return the levels of one variable to suppress so that its total reveals no small count.

        `partition` has the variable's (group, variable, level) keys, and a column for each kind of
        count, such as patients and events. `suppressed_levels` are already suppressed.
        """
        levels, counts = partition
        _, variable, _ = levels[0]
        # The number of patients with an event also appears in other tables. It is therefore
        # suppressed only as a last resort, by the second call in the loop.
        is_event_total = np.array(
            [variable == schemas.OUTCOME and level == schemas.EVENT for _, _, level in levels]
        )
        mask = np.array([level in suppressed_levels for level in levels])
        mask |= (counts < self._threshold).any(axis=1)
        for column in counts.T:
            mask = select_suppressed(column, self._threshold, mask, is_public=is_event_total)
            mask = select_suppressed(column, self._threshold, mask)
        # If all predictors are discrete, tables by predicted risk reveal sums of level counts, so
        # all levels of a predictor are suppressed together.
        suppress_all = mask.any() and variable in self._all_or_none_variables
        return {
            level
            for level, is_selected in zip(levels, mask, strict=True)
            if is_selected or suppress_all
        }

    def _select_equivalent_levels(
        self,
        group: str,
        variable: str,
        counts: Mapping[LevelKey, FloatArray],
        suppressed_levels: set[LevelKey],
    ) -> set[LevelKey]:
        """Return other variables' levels whose counts would reveal suppressed counts of `variable`.

        Two sets of levels can contain the same patients, such as stage IV and metastasis. If the
        first set has a suppressed count, the total of the second set could reveal it. So the second
        set's smallest level is suppressed too.

        `counts` has each level's counts, starting with its number of patients. `group` names the
        cohort, such as women.
        """
        added_levels = set[LevelKey]()
        threshold = self._threshold
        nesting = self._nesting_by_group.get(group)
        for first_set, second_set in nesting.list_identities(variable) if nesting else ():
            variable_levels = [(group, *level) for level in first_set]
            other_levels = [(group, *level) for level in second_set]
            suppressed_counts = [
                counts[level]
                for level in variable_levels
                if level in suppressed_levels and level in counts
            ]
            published_levels = counts.keys() - suppressed_levels - added_levels
            is_total_known = set(other_levels) <= published_levels
            if not (suppressed_counts and is_total_known):
                continue
            # The total is harmless if it leaves every small count sufficiently uncertain.
            columns_with_small_count = [
                column for column in np.transpose(suppressed_counts) if any(column < threshold)
            ]
            is_total_harmless = bool(columns_with_small_count) and all(
                is_sufficiently_protected(column, threshold) for column in columns_with_small_count
            )
            if not is_total_harmless:
                added_levels.add(min(other_levels, key=lambda level: counts[level][0]))
        return added_levels
