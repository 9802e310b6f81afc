"""Baseline characteristics, incidence rates and imputation diagnostics of a cohort."""

from collections.abc import Iterator
from datetime import date
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.group import GroupData
from chariot.analyses.predictor_summaries import MIN_PATIENT_COUNT
from chariot.cohort.imputed import ImputedCohort, select_analysis_rows, select_imputation_method
from chariot.cohort.patients import Cohort, find_constant_columns, records_deaths
from chariot.cohort.prepared import PreparedCohort
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.disclosure_rules import count_dominant_values
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.cohort import AGE, Predictor
from chariot.study.step_configs import CohortConfig, DescriptionConfig
from chariot.tables import (
    ResultTables,
    TableSchema,
    add_key_columns,
    concat_tables,
    create_empty_tables,
)

HISTOGRAM_BIN_COUNT = 24
# Indexed by the code in the `event` column.
STATUS_LABELS = ("censored", schemas.EVENT, "other death")
BINARY_STATUS_LABELS = ("no event", schemas.EVENT)
# For a binary outcome, this row gives the number of patients, as the follow-up row otherwise does.
TOTAL_VARIABLE = Predictor(name="total", type="number", label=schemas.TOTAL)
SOURCE_COLUMNS = [f"{kind}_{source}" for source in schemas.SOURCES for kind in ("time", "event")]
MAX_SOLVABLE_VALUE_COUNT = 5


def describe_group(group: GroupData[DescriptionConfig]) -> ResultTables:
    """Return the descriptive tables for one separately modelled `group`, such as one sex.

    `SOURCE_COLUMNS` are the event indicator and time according to each single source of records,
    such as hospitals. They are read so that incidence can be tabulated by source.
    """
    return describe_cohort(
        group.read_imputed(extra_columns=SOURCE_COLUMNS), group.study, group.name
    )


def describe_cohort(imputed: ImputedCohort, study: DescriptionConfig, group: str) -> ResultTables:
    """Tabulate characteristics, incidence, out-of-range values and imputation diagnostics."""
    return {
        schemas.CHARACTERISTICS: tabulate_characteristics(imputed.observed, study, group),
        schemas.INCIDENCE: tabulate_incidence(imputed.observed, study),
        schemas.OUTSIDE_RANGE: count_out_of_range(imputed.observed, study, group),
        **compute_imputation_diagnostics(imputed, study),
        **tabulate_imputation_method(imputed, study, group),
    }


def tabulate_imputation_method(
    imputed: ImputedCohort, study: DescriptionConfig, group: str
) -> ResultTables:
    """Tabulate the method that imputed `group`, if `imputation.method` alone does not name it."""
    if not (study.imputation.allows_smcfcs and imputed.get_imputation(0).values_by_variable):
        return {}
    method = select_imputation_method(imputed.observed, study, group)
    return {schemas.IMPUTATION_METHOD: pd.DataFrame({"method": [method]})}


def tabulate_characteristics(cohort: Cohort, study: CohortConfig, group: str) -> pd.DataFrame:
    """Tabulate counts by level, missing counts, and continuous variables' mean, SD and centiles."""
    rows = [
        {"variable": predictor.title_with_unit, **row}
        for predictor, values in _iter_variables(cohort, study, group)
        for row in _summarise_variable(predictor, values, values.hasnans)
    ]
    return _order_columns(rows, schemas.CHARACTERISTICS)


def describe_split(group: GroupData[DescriptionConfig]) -> ResultTables:
    """Tabulate characteristics of the development and validation sets, if there is a hold-out."""
    study = group.study
    if not study.split.has_holdout:
        return {}
    cohort = group.read_cohort()
    is_analysed = select_analysis_rows(cohort, study, group.name)
    is_development = group.get_split().is_development[is_analysed]
    split_masks = {schemas.DEVELOPMENT: is_development, schemas.VALIDATION: ~is_development}
    cohort = cohort if is_analysed.all() else cohort.subset(is_analysed)
    rows = [
        {"part": part, "variable": predictor.title_with_unit, **row}
        for predictor, values in _iter_variables(cohort, study, group.name)
        for part, mask in split_masks.items()
        for row in _summarise_variable(predictor, values[mask], values.hasnans)
    ]
    return {schemas.SPLIT_CHARACTERISTICS: _order_columns(rows, schemas.SPLIT_CHARACTERISTICS)}


def count_levels_by_part(
    prepared: PreparedCohort, part_codes: IntArray, study: CohortConfig, group: str
) -> pd.DataFrame:
    """Count the patients by variable, level and part of the cohort, as in the characteristics.

    `part_codes` gives each patient's part. One predictor is read at a time, to limit memory use.
    """
    rows = {}  # by key, because every iteration repeats the outcome and the follow-up time
    for name in study.columns:
        cohort = Cohort(prepared.read_columns(["time", "event", name]), changes=pd.DataFrame())
        for predictor, values in _iter_variables(cohort, study, group):
            for part, part_values in values.groupby(part_codes):
                if (predictor.name, part) not in rows:
                    rows[predictor.name, part] = [
                        {"part": part, "variable": predictor.title_with_unit, **row}
                        for row in _summarise_variable(predictor, part_values, values.hasnans)
                    ]
    return pd.DataFrame(chain.from_iterable(rows.values()))


def _order_columns(rows: list[dict[str, Any]], table: TableSchema) -> pd.DataFrame:
    """Return `rows` as a data frame with the columns of the schema `table`, in its order.

    Internal columns, for disclosure control, are included. The caller adds the column "group".
    """
    columns = [*table.columns, *table.internal_columns]
    return pd.DataFrame(rows).reindex(columns=columns).drop(columns="group")


def _iter_variables(
    cohort: Cohort, study: CohortConfig, group: str
) -> Iterator[tuple[Predictor, pd.Series]]:
    """Yield (predictor definition, values) for each variable in the baseline characteristics table.

    First come the outcome (censored, event or competing death) and follow-up in years. Then comes
    each predictor, except those that are constant in `group`, such as sex among women.
    """
    patients = cohort.patients
    status_labels = STATUS_LABELS if records_deaths(cohort, study) else STATUS_LABELS[:-1]
    if study.model.is_binary:
        status_labels = BINARY_STATUS_LABELS
    yield (
        Predictor(name="event", type="category", label=schemas.OUTCOME, levels=status_labels),
        pd.Series(pd.Categorical.from_codes(patients["event"], status_labels)),
    )
    if study.model.is_binary:
        yield TOTAL_VARIABLE, patients["event"]
    else:
        yield (
            Predictor(name="time", type="number", label="Follow-up", unit="years"),
            patients["time"] / DAYS_PER_YEAR,
        )
    for name, predictor in study.columns.items():
        if name in patients and name not in find_constant_columns(study, group):
            yield predictor, patients[name]


def _summarise_variable(
    predictor: Predictor, values: pd.Series, include_missing: bool
) -> Iterator[dict[str, Any]]:
    """Yield one summary row for a continuous variable, or else a count for each level.

    A summary row also has counts that disclosure control requires to be large:

    - `dominant_count`: the fewest patients who account for 90% of the sum of squares.
    - `beyond_P`: the patients who are further out in the tail than centile P.
    """
    observed = values.dropna()
    if predictor is TOTAL_VARIABLE:
        yield {"level": schemas.RECORDED, "patients": len(observed)}
    elif predictor.type == "number":
        row = {"level": schemas.RECORDED, "patients": len(observed)}
        row |= {"mean": observed.mean(), "sd": observed.std()}
        dominant_count = count_dominant_values(observed.to_numpy(dtype=float))
        # With so few distinct values, the mean and SD determine how many patients have each.
        if 0 < len(value_counts := observed.value_counts(sort=False)) <= MAX_SOLVABLE_VALUE_COUNT:
            dominant_count = min(dominant_count, value_counts.min())
        row["dominant_count"] = dominant_count
        centiles = observed.quantile(np.divide(schemas.CENTILES, 100))
        for centile, value in zip(schemas.CENTILES, centiles, strict=True):
            row[f"centile_{centile}"] = value
            row[f"beyond_{centile}"] = min(centile, 100 - centile) * len(observed) // 100
        yield row
    else:
        counts = observed.value_counts()
        for value, name in _get_value_labels(predictor).items():
            yield {"level": name, "patients": counts.get(value, 0)}
    if include_missing:
        yield {"level": get_missing_label(predictor), "patients": len(values) - len(observed)}


def get_missing_label(predictor: Predictor) -> str:
    """Return the label for missing values, distinct from any level named "missing"."""
    return schemas.MISSING_DISAMBIGUATED if schemas.MISSING in predictor.levels else schemas.MISSING


def count_out_of_range(cohort: Cohort, study: CohortConfig, group: str) -> pd.DataFrame:
    """Count the patients outside each predictor's declared range, omitting counts of zero.

    Predictors that are constant in the patient `group`, such as sex among women, are skipped.
    """
    rows = []
    for name, predictor in study.columns.items():
        if predictor.range and name not in find_constant_columns(study, group):
            values = cohort.patients[name].dropna()
            if predictor.only:  # measured in only one sex, and set to 0 in the other
                values = values[values != 0]
            if out_of_range_count := np.sum(~values.between(*predictor.range)):
                rows.append(
                    (
                        predictor.title_with_unit,
                        "{:g} to {:g}".format(*predictor.range),
                        out_of_range_count,
                    )
                )
    return pd.DataFrame(rows, columns=["variable", "range", "patients"])


def _get_value_labels(predictor: Predictor) -> dict[object, str]:
    """Map each stored value of a categorical or binary predictor to its display label."""
    return (
        {level: level for level in predictor.levels}
        if predictor.levels
        else {1: schemas.YES, 0: schemas.NO}
    )


def tabulate_incidence(cohort: Cohort, study: DescriptionConfig) -> pd.DataFrame:
    """Tabulate events and person-years: overall, and by record source, attained age and year.

    A record source is where the outcome was found, such as hospital records. The overall row also
    counts the patients `without_event`, because disclosure control must suppress a small count.
    """
    patients = cohort.patients
    years = cohort.time / DAYS_PER_YEAR
    rows: list[tuple] = [
        (schemas.OVERALL, schemas.OVERALL, cohort.event.sum(), years.sum(), len(cohort))
    ]
    for source, label in schemas.SOURCES.items():
        if f"event_{source}" in patients:
            person_years = patients[f"time_{source}"].sum() / DAYS_PER_YEAR
            rows.append(
                (
                    schemas.BY_SOURCE,
                    label,
                    patients[f"event_{source}"].eq(1).sum(),
                    person_years,
                    len(cohort),
                )
            )
    if study.has_age and not patients[AGE].hasnans:
        for lower_edge, *counts in _iter_person_time_bands(
            patients[AGE].to_numpy(), years, cohort.event, width=5
        ):
            rows.append((schemas.BY_AGE, f"{lower_edge}–{lower_edge + 4}", *counts))
    # Calendar years are unknown if the user supplied the cohort as a table (`data.patients`).
    if study.model.calendar_time and not study.data.patients:
        by_year = _iter_person_time_bands(
            compute_entry_years(patients, study), years, cohort.event, width=1
        )
        rows += [(schemas.BY_YEAR, str(year), *counts) for year, *counts in by_year]
    table = pd.DataFrame(rows, columns=["by", "level", "events", "person_years", "patients"])
    if study.model.is_binary:  # there is no follow-up time
        table = table[table["by"] == schemas.OVERALL].assign(person_years=np.nan)
    table["without_event"] = (table["patients"] - table["events"]).where(
        table["by"] == schemas.OVERALL
    )
    return table[table["patients"] > 0]


def compute_entry_years(patients: pd.DataFrame, study: DescriptionConfig) -> FloatArray:
    """Return each patient's cohort entry date as a decimal calendar year.

    The calendar time predictor is the time from an origin date to entry. If the user supplied the
    cohort as a table (`data.patients`), the origin is unknown, so return that time in years.
    """
    origin = study.extraction.calendar_origin
    origin_year = origin.year + (origin - date(origin.year, 1, 1)).days / DAYS_PER_YEAR
    name = str(study.model.calendar_time)
    days_per_unit = study.time_dependent_predictors[name]
    years_since_origin = patients[name].to_numpy() * days_per_unit / DAYS_PER_YEAR
    return years_since_origin if study.data.patients else origin_year + years_since_origin


def _iter_person_time_bands(
    start: FloatArray, years: FloatArray, event: np.ndarray, width: int
) -> Iterator[tuple]:
    """Split follow-up into bands of `width` years on a time scale such as age (Lexis expansion).

    Each patient enters at `start` and is followed for `years`. Yields (lower edge, events,
    person-years, patients) for each band.
    """
    end = start + years
    for lower_edge in range(int(start.min() // width * width), int(end.max()) + 1, width):
        years_in_band = (np.minimum(end, lower_edge + width) - np.maximum(start, lower_edge)).clip(
            0
        )
        is_event_in_band = (lower_edge < end[event]) & (end[event] <= lower_edge + width)
        yield (
            lower_edge,
            is_event_in_band.sum(),
            years_in_band.sum(),
            np.count_nonzero(years_in_band),
        )


def compute_imputation_diagnostics(imputed: ImputedCohort, study: CohortConfig) -> ResultTables:
    """Tabulate each imputation's convergence trace, and observed and imputed distributions.

    The column `chain` numbers the imputations from 1, and is 0 for the observed values. `sweep` is
    the iteration of chained equations. Disclosure control requires two counts to be large:

    - `dominant_count`: the fewest patients who account for 90% of the observed sum of squares.
    - `level_count`: the number of values imputed at a categorical variable's rarest level.
    """
    patients = imputed.observed.patients
    result_list = []
    histograms = {
        name: _Histogram(study.columns[name], patients[name])
        for name in imputed.get_imputation(0).values_by_variable
    }
    for index in range(len(imputed)):
        imputation = imputed.get_imputation(index)
        for name, imputed_values in imputation.values_by_variable.items():
            histogram = histograms[name]
            labels = {"variable": study.columns[name].title_with_unit}
            if index == 0:
                observed = {schemas.IMPUTED_VALUES: histogram.count_values(patients[name])}
                result_list.append(add_key_columns(observed, **labels, chain=0))
            trace = imputation.trace.loc[
                imputation.trace["variable"] == name, ["sweep", "mean", "sd"]
            ]
            counts = histogram.count_values(imputed_values)
            trace = trace.assign(
                patients=len(imputed_values),
                dominant_count=histogram.dominant_count,
                level_count=counts["patients"].where(counts["level"] != "").min(),
            )
            results = {schemas.IMPUTATION_TRACE: trace, schemas.IMPUTED_VALUES: counts}
            result_list.append(add_key_columns(results, **labels, chain=index + 1))
    return concat_tables(
        [create_empty_tables(schemas.IMPUTATION_TRACE, schemas.IMPUTED_VALUES), *result_list]
    )


class _Histogram:
    """Counts of a variable by level, or in bins that are fixed from its observed values."""

    def __init__(self, predictor: Predictor, values: pd.Series) -> None:
        """Fix the bins from the observed `values`, if `predictor` is continuous.

        Also store two counts that disclosure control requires to be large:

        - `dominant_count`: the fewest patients who account for 90% of the sum of squares.
        - `_tail_counts`: for each bin, the patients in it or further out in the same tail.
        """
        self._predictor = predictor
        self._edges = np.empty(0)
        self.dominant_count = np.nan
        self._tail_counts: np.ndarray | float = np.nan
        if predictor.type == "number":
            sorted_values = np.sort(values.dropna().to_numpy(dtype=float))
            self._edges = _compute_bin_edges(sorted_values)
            self.dominant_count = count_dominant_values(sorted_values)
            counts_below = np.searchsorted(sorted_values, self._edges)
            in_or_below_bin = counts_below[1:]
            in_or_above_bin = len(sorted_values) - counts_below[:-1]
            self._tail_counts = np.minimum(in_or_below_bin, in_or_above_bin)

    def count_values(self, values: pd.Series) -> pd.DataFrame:
        """Count `values` by bin if the variable is continuous, and otherwise by level.

        The column `value` is the bin's lower edge. Disclosure control checks two further columns:

        - `dominant_count`: the fewest patients who account for 90% of the sum of squares.
        - `tail_count`: the patients in this bin or further out in the same tail.
        """
        if len(edges := self._edges):
            bin_indices = np.searchsorted(edges, values.dropna(), side="right")
            # The slice omits the values below the first bin and above the last.
            counts = np.bincount(bin_indices, minlength=len(edges) + 1)[1:-1]
            table = pd.DataFrame({"level": "", "value": edges[:-1], "patients": counts})
        else:
            value_labels = _get_value_labels(self._predictor)
            counts = values.value_counts().reindex(list(value_labels), fill_value=0).to_numpy()
            table = pd.DataFrame(
                {"level": value_labels.values(), "value": np.nan, "patients": counts}
            )
        return table.assign(
            out_of=values.count(), dominant_count=self.dominant_count, tail_count=self._tail_counts
        )


def _compute_bin_edges(values: FloatArray) -> FloatArray:
    """Return equally spaced histogram bin edges that cover `values`, except for the two tails.

    Each tail is 0.5% of `values`, or `MIN_PATIENT_COUNT` values if that is more, but at most 25%.
    """
    tail_proportion = min(max(0.005, MIN_PATIENT_COUNT / len(values)), 0.25)
    low, high = np.quantile(values, [tail_proportion, 1 - tail_proportion])
    raw_width = max(high - low, 1e-6) / HISTOGRAM_BIN_COUNT  # positive even if `high` equals `low`
    # Round the width up to 1, 2, 5 or 10 times a power of ten.
    round_widths = 10 ** np.floor(np.log10(raw_width)) * np.array([1, 2, 5, 10])
    width = next(candidate for candidate in round_widths if candidate >= raw_width)
    first_edge_index, last_edge_index = low // width, high // width + 1
    edges = np.arange(first_edge_index, last_edge_index + 1) * width
    return np.round(edges, decimals=9)  # remove floating-point error
