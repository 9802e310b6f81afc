"""The grid of days on which a model stores its baseline hazard and that hazard's variance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from chariot.cohort.patients import Cohort
from chariot.errors import InputError
from chariot.models.cox import CoxModel
from chariot.models.regression import EventCounts
from chariot.stats.arrays import IntArray
from chariot.stats.disclosure_rules import select_edges
from chariot.stats.formula.cells import ContingencyCell
from chariot.study.base import DAYS_PER_MONTH, to_horizon_days
from chariot.study.step_configs import FitConfig

MIN_AT_RISK_COUNT = 10  # the baseline hazard ends when fewer patients remain
MIN_EVENTS_PER_BAND, MAX_BAND_COUNT = 100, 20


def list_horizon_days(study: FitConfig) -> list[int]:
    """Return the validation horizons in days, longest first, then any limit on follow-up.

    That limit, `model.follow_up_years`, is the time at which follow-up is censored for fitting.
    """
    horizons = (*reversed(study.validation.years), study.model.follow_up_years)
    return [to_horizon_days(years) for years in horizons if years]


def list_month_days(last_day: int) -> IntArray:
    """Return day 0 and the end of each whole month up to `last_day`."""
    # One spare month is generated, because rounding down to a whole day may bring it into range.
    days = (np.arange(last_day // DAYS_PER_MONTH + 2) * DAYS_PER_MONTH).astype(int)
    return days[days <= last_day]


def find_last_estimable_day(cohort: Cohort) -> int:
    """Return the last day on which `MIN_AT_RISK_COUNT` patients are still at risk."""
    rank = min(MIN_AT_RISK_COUNT, len(cohort))
    return int(np.partition(cohort.time, -rank)[-rank])


def select_band_edges(days: IntArray, event_days: np.ndarray, horizons: list[int]) -> list[int]:
    """Choose, from `days`, the edges of the time bands for the baseline hazard's variance."""
    event_days = event_days[event_days <= days[-1]]
    # First cut at the prediction horizons, provided that every band keeps at least 1 event.
    candidate_edges = np.intersect1d(days, [*horizons, days[-1]])
    coarse_edges = select_edges(candidate_edges, event_days, min_count=1, preferred=horizons)
    coarse_edges = [*coarse_edges[:-1], int(days[-1])]  # the last band extends to the last day
    # Then subdivide each of those bands, keeping at least `min_event_count` events per part.
    min_event_count = int(max(MIN_EVENTS_PER_BAND, len(event_days) / MAX_BAND_COUNT))
    edges = [int(days[0])]
    for band_end in coarse_edges:
        candidate_days = days[(days > edges[-1]) & (days <= band_end)]
        remaining_event_days = event_days[event_days > edges[-1]]
        fine_edges = select_edges(
            candidate_days, remaining_event_days, min_event_count, preferred=[band_end]
        )
        edges += sorted({*fine_edges, band_end})
    return edges


@dataclass(frozen=True)
class BaselineHazardGrid:
    """The days on which the baseline cumulative hazard is stored.

    `days` has each event day and the day before it, each month's end and each horizon, so linear
    interpolation reproduces the step function exactly on every whole day.
    """

    days: IntArray
    bands: list[int]
    event_days: np.ndarray  # in increasing order
    at_risk_counts: IntArray

    @classmethod
    def from_cohort(cls, cohort: Cohort, study: FitConfig) -> BaselineHazardGrid:
        """Build the grid from the cohort's event days, ending when too few patients are at risk.

        The grid has day 0 and, from the first event on, each month's end, each horizon, each event
        day and the day before it. Linear interpolation then reproduces the hazard's steps exactly.
        """
        last_day = find_last_estimable_day(cohort)
        horizons = list_horizon_days(study)
        event_days = np.sort(np.ceil(cohort.time[cohort.event]).astype(int))
        if event_days[0] > last_day:
            raise InputError(
                f"no event occurs while {MIN_AT_RISK_COUNT} or more patients are at risk, so the "
                "baseline hazard cannot be estimated"
            )
        regular_days = np.union1d(list_month_days(last_day), [*horizons, last_day])
        regular_days = regular_days[regular_days <= last_day]
        days = np.unique(np.concatenate([regular_days, event_days, event_days - 1]))
        days = np.append(0, days[(days >= event_days[0]) & (days <= last_day)])
        at_risk_counts = len(cohort) - np.searchsorted(np.sort(cohort.time), days)
        return cls(
            days, select_band_edges(regular_days, event_days, horizons), event_days, at_risk_counts
        )

    def build_fields(self, cells: tuple[ContingencyCell, ...]) -> dict[str, Any]:
        """Return the `CoxModel` fields that depend on this grid of baseline hazard days.

        The field `support` has the event and at-risk counts that disclosure control needs. `cells`
        has the event counts by predictor level.
        """
        support = EventCounts(
            event_count=len(self.event_days),
            cells=cells,
            running_event_counts=np.searchsorted(self.event_days, self.days, "right").tolist(),
            at_risk_counts=self.at_risk_counts.tolist(),
        )
        first_event_day = int(self.days[1])
        return {
            "days": tuple(self.days.tolist()),
            # The shortest horizon to interpolate at. Any earlier risk would be exactly 0.
            "continuous_from": first_event_day,
            "support": support,
        }


def select_month_ends[Model: CoxModel](model: Model) -> Model:
    """Return `model` with its baseline hazard and event counts stored only at the ends of months.

    The hazard's variances are dropped, so the result gives no confidence intervals.
    """
    days = list_month_days(model.days[-1])
    indices = np.searchsorted(model.days, days, "right") - 1

    def select_months[Value](values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(values[index] for index in indices)

    fits = tuple(
        fit.replace_fields(hazard=select_months(fit.hazard), band_variances=(), band_means=())
        for fit in model.fits
    )
    counts = model.support and model.support.replace_fields(
        running_event_counts=select_months(model.support.running_event_counts),
        at_risk_counts=select_months(model.support.at_risk_counts),
    )
    return model.replace_fields(days=tuple(days.tolist()), fits=fits, bands=(), support=counts)
