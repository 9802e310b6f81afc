"""Time scales of the generator: `day` is days since cohort entry, `caltime` since 2005-01-01."""

import numpy as np

from chariot.synthetic.keyed_random import Array

ORIGIN = np.datetime64("2005-01-01")  # caltime 0
LAST_ENTRY_CALTIME = 5537
DAYS_PER_YEAR = 365.25
NEVER = 1_000_000  # sentinel day for an event that does not occur

# Year k of follow-up is the interval of days (ANNIVERSARIES[k], ANNIVERSARIES[k + 1]].
ANNIVERSARIES = np.round(DAYS_PER_YEAR * np.arange(80)).astype(np.int64)
VISIT_COUNT = 5  # follow-up visits, on the first anniversaries of entry

LOOKBACK_DAYS = 1826  # maximum age of a usable measurement
RECENT_ISSUE_DAYS = 182  # look-back window of the flags that need two drug issues
SUPPLY_DAYS = 180  # days of exposure after each drug issue
DEATH_LAG_DAYS = 30  # a cardiovascular death this soon after exit counts as an event


def date_to_caltime(date: object) -> int:
    """Convert a date or ISO date string to days since `ORIGIN`."""
    return int((np.datetime64(str(date)) - ORIGIN).astype(int))


def compute_birth_caltime(year: Array) -> Array:
    """Return the assumed birth date, 1 July of `year`, in days since `ORIGIN`."""
    # NumPy counts months from January 1970, so July is 6 months into the year.
    july = ((year - 1970) * 12 + 6).astype("datetime64[M]")
    return (july.astype("datetime64[D]") - ORIGIN).astype(np.int64)


def compute_year_start(year: Array) -> Array:
    """Return 1 January of `year` in days since `ORIGIN`."""
    return ((year - 1970).astype("datetime64[Y]") - ORIGIN).astype(np.int64)
