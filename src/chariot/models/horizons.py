"""Parse, convert and describe prediction horizons."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import TypeGuard

import numpy as np

from chariot.errors import InputError
from chariot.study.base import DAYS_PER_YEAR, parse_horizon, to_horizon_days
from chariot.study.horizons import format_horizon

# One or several horizons. Each is a number of years, or text with a unit, such as "30 days".
type Horizons = float | str | Iterable[float | str]


def is_horizon_list(years: Horizons | None) -> TypeGuard[Iterable[float | str]]:
    """Return whether `years` is a collection of horizons, as opposed to a single horizon."""
    return np.iterable(years) and not isinstance(years, str)


def parse_horizons(years: Horizons) -> list[float]:
    """Return the distinct horizons in years, in the order given; raise if there is an invalid one.

    >>> parse_horizons([5, "6 months", "5 years"])
    [5.0, 0.5]
    """
    try:
        horizons = [
            parse_horizon(entry) for entry in (years if is_horizon_list(years) else [years])
        ]
    except ValueError as error:
        raise InputError(f"years: {error}") from None
    if not horizons:
        raise InputError("years is an empty list; give at least one horizon")
    return list(dict.fromkeys(horizons))


def days_to_years(days: int) -> float:
    """Convert a horizon in days back to years, with as few decimals as possible.

    `to_horizon_days` rounds down, so 0.5 years is 182 days. This returns 0.5 for 182, not 0.498.
    """
    midpoint_years = (days + 0.5) / DAYS_PER_YEAR
    # Round to 0, 1, 2, ... decimals. Passing None instead of 0 makes `round` return an int.
    candidates = (round(midpoint_years, digits or None) for digits in count())
    return next(years for years in candidates if to_horizon_days(years) == days)


def format_horizons(days: Sequence[int], continuous_from: int = 0) -> str:
    """Describe the horizons covered by a baseline hazard that is stored at `days`.

    Every horizon in `days` is covered. If `days` starts at 0, interpolation also covers the whole
    range from day `continuous_from` to the last day.

    >>> format_horizons([0, 365, 547, 600, 1826], continuous_from=600)
    '600 days to 5 years, and exactly 1 year'
    """
    if days[0] > 0:
        return f"{_format_days(days)} only"
    last_horizon = _format_days(days[-1:])
    if not continuous_from:
        return f"up to {last_horizon}"
    # For brevity, list only the whole years among the horizons before `continuous_from`.
    earlier_days = [
        day for day in days[1:] if day < continuous_from and days_to_years(day) % 1 == 0
    ]
    if continuous_from >= days[-1]:
        return f"{_format_days([*earlier_days, days[-1]])} only"
    exact_suffix = f", and exactly {_format_days(earlier_days)}" if earlier_days else ""
    first_horizon = _format_days([continuous_from])
    if last_horizon.endswith("years"):  # "1 to 5 years"
        first_horizon = first_horizon.removesuffix(" years").removesuffix(" year")
    return f"{first_horizon} to {last_horizon}{exact_suffix}"


def _format_days(days: Sequence[int]) -> str:
    """Format horizons given in days, such as "1, 5 and 10 years"."""
    return format_horizon(*map(days_to_years, days))
