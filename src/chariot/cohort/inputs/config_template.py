"""Generation of a starter study configuration from a user's patients file."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from chariot.cohort.inputs.cell_errors import CellErrorCollector
from chariot.cohort.inputs.type_inference import infer_predictors
from chariot.cohort.inputs.values import (
    EMPTY_CELL_MESSAGE,
    IS_SUMMARY,
    find_summary_labels,
    read_ids,
    read_numbers,
    read_values,
)
from chariot.errors import InputError
from chariot.io.formats import open_source
from chariot.io.source import TableSource
from chariot.names import build_additive_formula
from chariot.stats.disclosure_rules import round_significant
from chariot.study import COHORT_COLUMN_PATTERN, RESERVED_COLUMNS
from chariot.study.base import DAYS_PER_UNIT, DAYS_PER_YEAR
from chariot.study.cohort import DataConfig, Predictor

REQUIRED_COLUMNS = ("patid", "time", "event")
TIME_UNITS = ("days", "years", "months")
MAX_TEMPLATE_LEVELS = 50  # a column with more, such as a practice, is seldom meant as a predictor
MAX_FOLLOW_UP_YEARS = 30  # a maximum `time` up to this is assumed to be in years
MIN_ROWS_TO_DETECT_TOTAL = 10  # with fewer, one time can equal the sum of the others by chance
SERIAL_DATE_RANGE = (29_221, 54_789)  # 1980 to 2050, as a spreadsheet's day numbers
DATE_NAME = re.compile(r"date|^dob$", re.IGNORECASE)
TIME_NAME = re.compile(r"^(?!age).*(time|days|months|years|surv|follow|duration)", re.IGNORECASE)
BINARY_OUTCOME_NOTE = (
    "There is no column time, so the outcome is taken to be binary, and the model is logistic. If "
    "follow-up varies between patients, start again with --column time=NAME."
)
MIN_SERIAL_IF_DATE_NAME = 367  # lower values could be a day of the year, or a count


def generate_study_config(
    file: Path, configured_path: str, column_mapping: dict[str, str]
) -> tuple[str, list[str]]:
    """Infer a study configuration from `file`, and return its YAML and notes for the user.

    `file` is the patients table, and `configured_path` is its path as written in the YAML.
    `column_mapping` maps the expected column names to the file's own.
    """
    source = open_source(file, [*REQUIRED_COLUMNS, "sex"], "patients", column_mapping)
    missing_columns = [name for name in REQUIRED_COLUMNS if name not in source.columns]
    is_binary = missing_columns == ["time"] and "time" not in column_mapping
    if missing_columns and not is_binary:
        example = " ".join(f"--column {name}=NAME" for name in missing_columns)
        raise InputError(
            f"{file} has no column {', '.join(missing_columns)}; "
            f"specify which to use, as in {example}"
            + (
                ". If the rows have no ids, number them in a new column"
                if "patid" in missing_columns
                else ""
            )
        )
    # Exclude names that the program reserves, and those that a formula cannot quote.
    candidate_columns = [
        name
        for name in source.undeclared_columns
        if not COHORT_COLUMN_PATTERN.fullmatch(name.casefold())
        and name not in RESERVED_COLUMNS
        and "`" not in name
    ]
    predictors, rejections = infer_predictors(
        source, candidate_columns, DataConfig(), MAX_TEMPLATE_LEVELS
    )
    # `predictors` are declarations for the YAML. `rejections` say why other columns are left out.
    constants = [predictor for predictor in predictors if len(predictor.get("levels", ())) == 1]
    predictors = [predictor for predictor in predictors if predictor not in constants]
    rejections += [f"{predictor['name']} has only one level" for predictor in constants]
    date_names = _find_serial_dates(
        source, [predictor["name"] for predictor in predictors if predictor["type"] == "number"]
    )
    predictors = [predictor for predictor in predictors if predictor["name"] not in date_names]
    rejections += [
        f"{name} could hold dates as serial numbers; if it is a measurement, add it to "
        "`predictors` and the formula"
        for name in date_names
    ]
    unit_lines, horizon_lines, notes = (
        ([], [], [BINARY_OUTCOME_NOTE]) if is_binary else _infer_time_settings(source, file)
    )
    if is_binary:
        # A follow-up time under another name would predict the outcome, so it is left out.
        time_names = [entry["name"] for entry in predictors if _may_be_follow_up_time(entry)]
        predictors = [entry for entry in predictors if entry["name"] not in time_names]
        rejections += [
            f"{name} could be a follow-up time; if it is known at the start, add it"
            for name in time_names
        ]
    terms = [
        *(["sex"] if "sex" in source.columns else []),
        *(predictor["name"] for predictor in predictors),
    ]
    family = {"family": "logistic"} if is_binary else {}
    lines = [
        "# Edit this, and then use `chariot check` and `chariot run`.",
        f"title: {_format_inline_yaml('A risk model')}",
        "data:",
        f"  patients: {_format_inline_yaml(configured_path)}",
        *([f"  columns: {_format_inline_yaml(column_mapping)}"] if column_mapping else []),
        *unit_lines,
        "predictors:  # keep only what is known at the start; a first level is the reference",
        *(f"  - {_format_inline_yaml(predictor)}" for predictor in predictors),
        f"model: {_format_inline_yaml(family | {'formula': build_additive_formula(terms)})}",
        "split: {design: cross_validation}  # or bootstrap, random, temporal or clusters",
        *horizon_lines,
    ]
    if reserved_columns := [
        name for name in source.undeclared_columns if name not in candidate_columns
    ]:
        notes.append(
            f"Left out because of their names: {', '.join(reserved_columns)}. Rename any that is a "
            "predictor, and add it."
        )
    notes += [f"Left out: {reason}." for reason in rejections]
    return "\n".join([*lines, ""]), notes


def _may_be_follow_up_time(predictor: dict[str, Any]) -> bool:
    """Return whether a predictor's declaration is numeric, with a name that suggests a duration."""
    return predictor["type"] == "number" and bool(TIME_NAME.search(predictor["name"]))


def _infer_time_settings(source: TableSource, file: Path) -> tuple[list[str], list[str], list[str]]:
    """Return the YAML lines of the time unit, those of the horizons, and notes for the user."""
    max_time, is_in_days = _read_max_time(source)
    if not max_time:
        raise InputError(f"{file} has no rows with a follow-up time")
    stated_unit = "days" if is_in_days else source.get_attributes("time").time_unit
    unit = "years" if max_time <= MAX_FOLLOW_UP_YEARS else "days"
    unit = stated_unit if stated_unit in TIME_UNITS else unit
    follow_up_years = max_time / (DAYS_PER_YEAR / DAYS_PER_UNIT[unit])
    # Validate at 5 and 10 years where follow-up allows. Otherwise use the number of whole years of
    # follow-up or, if that is 0, half of the follow-up to one significant figure.
    years: list[float] = [y for y in (5, 10) if y < follow_up_years] or [
        max(np.floor(follow_up_years), round_significant(follow_up_years / 2, 1))
    ]
    notes = [f"Times are taken to be in {unit}."]
    # Times this short could be months rather than days.
    if unit == "days" and not stated_unit and max_time <= 12 * MAX_FOLLOW_UP_YEARS:
        notes.append(
            "Then nobody is followed for a year. If they are months, change data.time_unit and "
            "validation.years."
        )
    other_units = ", or ".join(other for other in TIME_UNITS if other != unit)
    horizons = _format_inline_yaml({"years": [float(y) if y % 1 else int(y) for y in years]})
    return [f"  time_unit: {unit}  # or {other_units}"], [f"validation: {horizons}"], notes


def _find_serial_dates(source: TableSource, names: list[str]) -> list[str]:
    """Return the numeric columns among `names` that could hold spreadsheet dates (day numbers).

    A column qualifies if all its values lie in `SERIAL_DATE_RANGE`. If its name suggests a date,
    the range is wider: `MIN_SERIAL_IF_DATE_NAME` or more.
    """
    observed_names = set()
    out_of_range_names = set()
    for _, cells in source.iter_batches(names) if names else ():
        for name in names:
            numbers = read_numbers(cells[name], source.decimal_marks)[0]
            is_named_date = DATE_NAME.search(name)
            low, high = (MIN_SERIAL_IF_DATE_NAME, np.inf) if is_named_date else SERIAL_DATE_RANGE
            if np.any((numbers < low) | (numbers > high)):
                out_of_range_names.add(name)
            if not np.isnan(numbers).all():
                observed_names.add(name)
    return [name for name in names if name in observed_names - out_of_range_names]


def _read_max_time(source: TableSource) -> tuple[float, bool]:
    """Return the longest follow-up time, and whether that time is known to be in days.

    It is known to be in days if the column has a duration type, which is converted to days here.

    Raises `InputError` for spreadsheet summary rows, such as totals, which would distort the
    inferred time unit and predictor types.
    """
    is_in_days = False
    cell_errors = CellErrorCollector(source, redact_values=True)
    time_parts = [np.zeros(0)]
    row_parts = [np.zeros(0, np.int64)]
    for rows, cells in source.iter_batches(["patid", "time"]):
        ids = read_ids(cells["patid"], source.get_attributes("patid"))
        cell_errors.add("patid", EMPTY_CELL_MESSAGE, pc.binary_length(ids).to_numpy() == 0, rows)
        cell_errors.add("patid", IS_SUMMARY, find_summary_labels(ids), rows)
        times = cells["time"]
        is_in_days = pa.types.is_duration(times.type)
        if is_in_days:
            times = pa.array(times.to_pandas() / pd.Timedelta(days=1))
        numbers, _ = read_values(Predictor(name="time", type="number"), times, rows, cell_errors)
        time_parts.append(numbers[numbers > 0])
        row_parts.append(rows[numbers > 0])
    all_times = np.concatenate(time_parts)
    if len(all_times) >= MIN_ROWS_TO_DETECT_TOTAL and not cell_errors.has_errors("patid"):
        # A totals row equals the sum of the other rows, and so half the sum of all rows.
        is_total = np.isclose(all_times, all_times.sum() / 2, rtol=1e-3)
        message = "is the sum of the other rows; delete the totals row"
        cell_errors.add("time", message, is_total, np.concatenate(row_parts))
    cell_errors.raise_for_errors()
    return float(all_times.max(initial=0)), is_in_days


def _format_inline_yaml(value: object) -> str:
    """Format `value` as single-line YAML, by dumping a one-item list and removing its brackets."""
    # The large `width` prevents line wrapping.
    text = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6
    )
    return text.strip()[1:-1]
