"""The strata of a Cox model, and their baseline hazards, with or without late entry."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.coercion import add_tie_tolerance, get_column
from chariot.stats.cox.risk_sets import EventTimeIndex
from chariot.stats.formula.model_spec import Basis
from chariot.stats.formula.parser import Covariate

if TYPE_CHECKING:
    from chariot.stats.cox.likelihood import LikelihoodState


@dataclass(frozen=True)
class Strata:
    """The stratifying covariates and their observed combinations."""

    covariates: tuple[Covariate, ...]
    labels: pd.MultiIndex  # the values of `covariates` in each stratum

    @classmethod
    def from_frame(
        cls, rows: pd.DataFrame, covariates: tuple[Covariate, ...]
    ) -> tuple[Strata, IntArray]:
        """Return the observed strata, and each row's stratum code."""
        values = _build_stratum_index(rows, covariates)
        codes = np.zeros(len(rows), np.int64)
        # Combine the covariates' level codes one at a time, numbering only the observed
        # combinations.
        for level_codes, levels in zip(values.codes, values.levels, strict=True):
            codes = pd.factorize(codes * len(levels) + level_codes, sort=True)[0]
        # Find one row of each stratum, from which to read its covariate values.
        representative_rows = np.empty(codes.max() + 1, np.int64)
        representative_rows[codes] = np.arange(len(rows))
        return cls(covariates, values[representative_rows]), codes

    def encode_rows(self, rows: pd.DataFrame) -> IntArray:
        """Return each row's stratum code, or raise if its stratum was not in the fitted data."""
        codes = self.labels.get_indexer(_build_stratum_index(rows, self.covariates))
        if (codes < 0).any():
            raise InputError(
                f"{np.sum(codes < 0)} rows are in a stratum of {', '.join(self.labels.names)} "
                "that the fit has not seen; drop them or refit with that stratum"
            )
        return codes


def _build_stratum_index(rows: pd.DataFrame, covariates: tuple[Covariate, ...]) -> pd.MultiIndex:
    """Return each row's values of the stratifying `covariates`, which must not be missing."""
    columns = []
    for covariate in covariates:
        for name in covariate.inputs:
            # Called only to raise an error if the column is absent or duplicated.
            get_column(rows, name, "strata()")
        values = Basis(variable=covariate.variable, computed=covariate.computed).extract_values(
            rows
        )
        if values.isna().any():
            raise InputError(f"strata(): {covariate.variable} has missing values")
        columns.append(values.to_numpy())
    return pd.MultiIndex.from_arrays(
        columns, names=[covariate.variable for covariate in covariates]
    )


@dataclass(frozen=True)
class StratumBaselineHazards:
    """Each stratum's cumulative baseline hazard, valid from `earliest_entry` to `latest_exit`."""

    time_index: EventTimeIndex
    cumulative_hazard: FloatArray  # at each event time, for xβ equal to the stratum's `centres`
    centres: FloatArray
    earliest_entry: FloatArray
    latest_exit: FloatArray
    event_strata: IntArray  # the stratum of each event time with positive event weight

    @classmethod
    def from_likelihood(cls, state: LikelihoodState) -> StratumBaselineHazards:
        """Extract each stratum's baseline hazard and range of follow-up from a fitted Cox model.

        `state` is the partial likelihood evaluated at the estimated coefficients. Rows with zero
        weight do not count towards the range.
        """
        risk_sets = state.likelihood.risk_sets
        has_weight = state.likelihood.weights > 0
        follow_up = risk_sets.follow_up
        stratum_count = len(state.centres)  # each stratum centres its own linear predictor
        zeros = np.zeros(len(has_weight), int)
        strata = (zeros if follow_up.strata is None else follow_up.strata)[has_weight]
        entry = zeros if follow_up.entry is None else follow_up.entry
        earliest_entry = np.full(stratum_count, np.inf)
        latest_exit = np.zeros(stratum_count)
        np.minimum.at(earliest_entry, strata, entry[has_weight].astype(float))
        np.maximum.at(latest_exit, strata, follow_up.time[has_weight].astype(float))
        # The stratum of each event time, omitting times whose events all have zero weight.
        event_times_per_stratum = np.diff(risk_sets.stratum_indptr)
        all_event_strata = np.repeat(np.arange(stratum_count), event_times_per_stratum)
        event_strata = all_event_strata[state.likelihood.event_totals > 0]
        return cls(
            risk_sets.time_index,
            risk_sets.accumulate_by_stratum(state.hazard_increments),
            state.centres,
            earliest_entry,
            latest_exit,
            event_strata,
        )

    def predict_risk(
        self, linear_predictor: FloatArray, strata: IntArray, start: FloatArray | None, stop: float
    ) -> FloatArray:
        """Return each row's risk of an event in (start, stop], given its stratum code in `strata`.

        If `start` is None, it is the earliest entry time in the row's stratum. Raise if `start` or
        `stop` is outside that stratum's follow-up.
        """
        earliest_entry = self.earliest_entry[strata]
        range_description = (
            "the follow-up of their stratum" if len(self.centres) > 1 else "follow-up"
        )
        if invalid_count := np.count_nonzero(
            (stop <= earliest_entry) | (stop > add_tie_tolerance(self.latest_exit[strata]))
        ):
            raise InputError(
                f"for {invalid_count} rows, a horizon of {stop:g} is not within "
                f"{range_description}. The horizon is a point on the fit's time scale, such as "
                "an age"
            )
        if start is None:
            start = earliest_entry
        elif invalid_count := np.count_nonzero(
            (add_tie_tolerance(start) < earliest_entry) | (start >= stop)
        ):
            raise InputError(
                f"for {invalid_count} rows, start is not both within {range_description} and "
                f"before the horizon ({stop:g})"
            )
        hazard = self._compute_cumulative_hazard(
            np.full(len(linear_predictor), stop), strata
        ) - self._compute_cumulative_hazard(start, strata)
        # Each stratum's stored hazard is that of a patient whose linear predictor equals `centres`.
        return -np.expm1(-hazard * np.exp(linear_predictor - self.centres[strata]))

    def _compute_cumulative_hazard(self, times: FloatArray, strata: IntArray) -> FloatArray:
        """Return the cumulative baseline hazard at each row's time, in that row's stratum."""
        # `cumulative_hazard` has one value per event time, with the strata concatenated. A row's
        # slice of it runs from the start of its stratum to the last event time up to its own time.
        slice_starts = self.time_index.stratum_indptr[strata]
        slice_stops = self.time_index.count_event_times_up_to(add_tie_tolerance(times), strata)
        has_earlier_event = slice_stops > slice_starts
        return np.where(has_earlier_event, self.cumulative_hazard[slice_stops - 1], 0)
