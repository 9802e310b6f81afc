"""Format horizons, which are stored in years, in their natural units."""

from math import isnan

from chariot.study.base import DAYS_PER_YEAR

# Follow-up of these lengths is conventionally stated in days, as in 28-day mortality.
WEEKS_STATED_IN_DAYS = (1, 4)


def format_horizon(*years: float, adjective: bool = False) -> str:
    """Format one or more horizons, given in years, in days, weeks, months or years.

    With `adjective`, the text can precede a noun, as in "30-day risk".

    >>> format_horizon(30 / 365.25, 0.5, 1, 2.5, 10)
    '30 days, 6 months, 1 year, 2.5 years and 10 years'
    >>> format_horizon(1, 5, 10), format_horizon(14 / 365.25, adjective=True)
    ('1, 5 and 10 years', '2-week')
    """
    quantities = [_convert_to_natural_unit(horizon) for horizon in years]
    texts = [
        f"{count:g}-{unit}" if adjective else f"{count:g} {unit}{'' if count == 1 else 's'}"
        for count, unit in quantities
    ]
    # If all horizons have the same unit, state it only after the last one.
    if not adjective and len({unit for _, unit in quantities}) == 1:
        texts[:-1] = [f"{count:g}" for count, _ in quantities[:-1]]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def format_risk_label(years: float) -> str:
    """Name the risk at a horizon, such as "30-day risk". `years` is NaN if there is no horizon."""
    return "risk" if isnan(years) else f"{format_horizon(years, adjective=True)} risk"


def _convert_to_natural_unit(years: float) -> tuple[float, str]:
    """Return a horizon as (count, unit), such as (2.5, "year"), (6, "month") or (30, "day").

    A horizon of at least 1 year stays in years if 2 decimal places are exact. Otherwise, use whole
    months, whole weeks or days, in that order of preference.
    """
    # Rounding removes the error in a stored horizon, such as 0.083333 years for 1 month.
    years_count, month_count = round(years, 6), round(years * 12, 3)
    if years_count >= 1 and years_count == round(years, 2):
        return years_count, "year"
    if month_count % 1 == 0:
        return month_count, "month"
    day_count = int(round(years * DAYS_PER_YEAR, 3))
    week_count, extra_days = divmod(day_count, 7)
    # By convention, some numbers of weeks are stated in days, as in 28-day mortality.
    if extra_days or week_count in WEEKS_STATED_IN_DAYS or day_count > DAYS_PER_YEAR:
        return day_count, "day"
    return week_count, "week"
