"""The trend in incidence over calendar years, by Poisson regression."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from chariot.cohort.exposures import encode_exposure_levels, find_baseline_column
from chariot.cohort.patients import Cohort
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.formula.model_spec import compute_rcs_basis
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.exposures import ON, create_drug_exposure
from chariot.tables import ResultTables
from chariot.targets.uncertainty import tables

MIN_TREND_EVENT_COUNT = 30


@dataclass(frozen=True)
class FollowUpEpisodes:
    """Intervals of follow-up, (start, stop] in days since entry. `row` indexes the patient."""

    row: IntArray
    start: IntArray
    stop: IntArray
    event: BoolArray

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> FollowUpEpisodes:
        """Return one episode per patient, from entry to the end of follow-up."""
        return cls(np.arange(len(cohort)), np.zeros(len(cohort), int), cohort.time, cohort.event)

    @classmethod
    def from_drug_exposure(cls, drug: str, cohort: Cohort) -> FollowUpEpisodes:
        """Return one episode per period of use of `drug`, ending when use or follow-up stops."""
        # Each change has a patient's `row`, a `day` since entry and a `status` (on or off the
        # drug).
        changes = cohort.changes[cohort.changes["exposure"] == drug]
        # Patients who take the drug at entry (level 1) get a start on day 0.
        if column := find_baseline_column(drug, cohort.patients.columns):
            user_indices = np.flatnonzero(
                encode_exposure_levels(cohort.patients[column], create_drug_exposure(drug)) == 1
            )
            baseline_starts = pd.DataFrame({"row": user_indices, "day": 0, "status": ON})
            changes = pd.concat([baseline_starts, changes]).sort_values("row", kind="stable")
        # Keep only the rows at which a patient's status changes.
        changes = changes[changes["status"] != changes.groupby("row")["status"].shift()]
        row = changes["row"].to_numpy()
        start = changes["day"].to_numpy()
        next_change_day = changes.groupby("row")["day"].shift(-1).to_numpy()
        stop = np.fmin(next_change_day, cohort.time[row]).astype(int)
        is_exposed = (changes["status"] == "on").to_numpy() & (start < stop)
        row = row[is_exposed]
        start = start[is_exposed]
        stop = stop[is_exposed]
        return cls(row, start, stop, cohort.event[row] & (stop == cohort.time[row]))


def estimate_secular_trend(
    episodes: FollowUpEpisodes,
    entry_year: FloatArray,
    entry_age: FloatArray | None,
    risk: FloatArray | None = None,
) -> ResultTables:
    """Estimate yearly incidence rates and the rate ratio per calendar year by Poisson regression.

    The rate ratio is estimated up to three times: crude, adjusted for age, and adjusted for `risk`
    (the predicted risk at the start of each episode). Returns no tables if there are too few events
    or years.
    """
    if episodes.event.sum() < MIN_TREND_EVENT_COUNT:
        return {}
    person_time = pd.concat(
        _iter_person_time_tables(episodes, entry_year, entry_age, risk), ignore_index=True
    )
    if person_time["year"].nunique() < 2:
        return {}
    adjustments: dict[str, list[FloatArray]] = {"Nothing": []}
    if entry_age is not None:
        # Three spline knots, at quantiles of the ages at which events occurred.
        knots = np.quantile(
            person_time["age"],
            [0.1, 0.5, 0.9],
            weights=person_time["events"],
            method="inverted_cdf",
        )
        age = person_time["age"].to_numpy(dtype=float)
        adjustments["Age"] = compute_rcs_basis(age, tuple(knots)) if len(set(knots)) == 3 else [age]
    if risk is not None:
        adjustments["Risk at the start of treatment"] = [person_time["risk"].to_numpy(dtype=float)]
    rows = [
        (name, *_fit_yearly_rate_ratio(person_time, columns))
        for name, columns in adjustments.items()
    ]
    trend = pd.DataFrame(rows, columns=["adjusted_for", "estimate", "lower", "upper"])
    yearly_totals = person_time.groupby("year", as_index=False)[["events", "person_years"]].sum()
    # A row is later suppressed for confidentiality if its `year_events` is small. A suppressed
    # yearly event count could be solved for from the crude trend, so that row gets the smallest
    # yearly count. Adjusted trends do not allow this, so they get the total count.
    is_crude = trend["adjusted_for"] == "Nothing"
    trend["year_events"] = np.where(is_crude, yearly_totals["events"].min(), episodes.event.sum())
    return {
        tables.TREND: trend.assign(events=episodes.event.sum()),
        tables.YEARLY_RATES: yearly_totals,
    }


def _iter_person_time_tables(
    episodes: FollowUpEpisodes,
    entry_year: FloatArray,
    entry_age: FloatArray | None,
    risk: FloatArray | None,
) -> Iterator[pd.DataFrame]:
    """Yield each calendar year's events and person-years, by integer age and risk percentage."""
    episode_entry_year = entry_year[episodes.row]
    start = episode_entry_year + episodes.start / DAYS_PER_YEAR
    stop = episode_entry_year + episodes.stop / DAYS_PER_YEAR
    for year in range(int(start.min()), int(np.ceil(stop.max()))):
        person_years = np.minimum(stop, year + 1) - np.maximum(start, year)
        active_indices = np.flatnonzero(person_years > 0)
        # Age at the middle of the calendar year.
        age = (
            0
            if entry_age is None
            else entry_age[episodes.row[active_indices]]
            + year
            + 0.5
            - episode_entry_year[active_indices]
        )
        has_event_this_year = episodes.event[active_indices] & (stop[active_indices] <= year + 1)
        table = pd.DataFrame(
            {
                "year": year,
                "age": np.floor(age),
                "risk": 0 if risk is None else np.floor(100 * risk[active_indices]),
                "events": has_event_this_year.astype(int),
                "person_years": person_years[active_indices],
            }
        )
        yield table.groupby(["year", "age", "risk"], as_index=False).sum()


def _fit_yearly_rate_ratio(person_time: pd.DataFrame, adjustments: list[FloatArray]) -> FloatArray:
    """Fit a Poisson model and return the rate ratio per calendar year with its 95% limits."""
    from statsmodels.genmod.families import Poisson
    from statsmodels.genmod.generalized_linear_model import GLM

    x = np.column_stack(
        [person_time["year"] - person_time["year"].mean(), np.ones(len(person_time)), *adjustments]
    )
    fit = GLM(
        person_time["events"].to_numpy(),
        x,
        Poisson(),
        exposure=person_time["person_years"].to_numpy(),
    ).fit()
    return np.exp([fit.params[0], *fit.conf_int()[0]])
