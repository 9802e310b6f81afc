"""Conversion of follow-up times between units."""

import numpy as np
import pandas as pd
import pyarrow as pa

from chariot.cohort.inputs.cell_errors import CellErrorCollector
from chariot.stats.arrays import FloatArray
from chariot.stats.coercion import merge_near_ties
from chariot.study.base import DAYS_PER_MONTH, DAYS_PER_UNIT
from chariot.study.cohort import TimeUnit

MAX_FOLLOW_UP_DAYS = 43_830  # 120 years
INTEGER_DAY_TOLERANCE = 1e-3  # in days; allows for days / 365.25 saved to six decimals


def convert_to_days(times: FloatArray, unit: TimeUnit) -> np.ndarray:
    """Convert `times` from `unit` to days. The result has an integer type if all days are whole.

    A prediction horizon is rounded down to whole days: 5 years is day 1826, not 1826.25. A time of
    a whole number of months is rounded down too, so an event at exactly 5 years is within the
    5-year horizon. Other times are shifted by interpolation, which preserves their order.
    """
    days = times * DAYS_PER_UNIT[unit]
    if unit == "days":
        return merge_near_ties(days)
    # If every time is within rounding error of a whole day, the data were recorded in days, so
    # round them. A tiny positive time has a tolerance of 0, so that it is never rounded to day 0.
    tolerance = INTEGER_DAY_TOLERANCE * (days > 0.5)
    if (np.abs(days - np.rint(days)) <= tolerance).all():
        return np.rint(days).astype(np.int32)
    month_end_days = np.arange(MAX_FOLLOW_UP_DAYS / DAYS_PER_MONTH + 1) * DAYS_PER_MONTH
    days = np.interp(days, month_end_days, np.floor(month_end_days))
    is_whole_day = np.abs(days - np.rint(days)) < 1e-6
    return merge_near_ties(np.where(is_whole_day, np.rint(days), days))


def convert_to_unit(
    name: str, cells: pa.Array, unit: TimeUnit, cell_errors: CellErrorCollector
) -> pa.Array:
    """Return the values (`cells`) of the time column `name` as numbers in `unit`.

    A column with a duration type is converted, and a numeric column is returned unchanged.

    The file's metadata may state a different unit. It may be out of date, since it is not updated
    when a user rescales the column. Such a conflict is reported to `cell_errors`.
    """
    stated_unit = cell_errors.source.get_attributes(name).time_unit
    mismatch_message = (
        f"column {name} is marked as being in {stated_unit}, and data.time_unit is {unit}"
    )
    if not pa.types.is_duration(cells.type):
        if stated_unit not in (None, unit):
            if unit == "days":  # the default data.time_unit, which the user may have overlooked
                hint = "set data.time_unit, or convert the column and correct its unit or label"
                cell_errors.add_column_error(name, f"{mismatch_message}; {hint}")
            cell_errors.warnings.append(f"{mismatch_message}; it is read as {unit}")
        return cells
    durations = cells.to_pandas()
    days = durations / pd.Timedelta(days=1)
    # In R, (end - start) / 365.25 is in years but is still marked as days. Suspect this mistake if
    # some days are fractional, and the stored numbers would be plausible follow-up times in `unit`.
    if (
        stated_unit in DAYS_PER_UNIT
        and unit != "days"
        and ((days - days.round()).abs() > INTEGER_DAY_TOLERANCE).any()
        and days.max() / DAYS_PER_UNIT[stated_unit] * DAYS_PER_UNIT[unit] <= MAX_FOLLOW_UP_DAYS
    ):
        hint = f"its values could be in either unit. In R, store the {unit} with as.numeric()"
        cell_errors.add_column_error(name, f"{mismatch_message}; {hint}")
    return pa.array(durations / pd.Timedelta(days=DAYS_PER_UNIT[unit]))
