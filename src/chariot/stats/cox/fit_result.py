"""The result of a Cox fit: coefficients, baseline hazard and predicted risks."""

from collections.abc import Collection
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray
from chariot.stats.coercion import (
    add_tie_tolerance,
    get_column,
    to_data_frame,
    to_time_array,
    to_time_scalar,
)
from chariot.stats.cox.strata import Strata, StratumBaselineHazards
from chariot.stats.cox.ties import TieMethod
from chariot.stats.likelihood import RegressionFit
from chariot.stats.pooling import PooledEstimate

COLUMN_FORMATTERS = dict.fromkeys(
    ["coefficient", "standard_error", "hazard_ratio", "lower", "upper"], "{:#.4g}".format
) | {"z": "{:.2f}".format, "p": lambda p: f"{p:.2g}" if p > 1e-16 else "<1e-16"}


@dataclass(frozen=True)
class FitSampleCounts:
    """Sample sizes of a fit. Frequency weights multiply the counts; case weights do not."""

    row_count: int
    patient_count: int | None  # unknown if a patient may have several rows and there is no patid
    event_count: int
    has_case_weights: bool
    cluster_count: int | None  # None unless `cluster` was given
    event_code_counts: tuple[int, ...]  # the numbers of rows with event codes 0, 1 and 2

    def describe_event_codes(self) -> str:
        """Return a line of text with the meaning and count of each event code that occurs."""
        meanings = ("censored", "the outcome", "a competing event, treated as censored")
        return "Event codes: " + "; ".join(
            f"{code} = {meanings[code]} (n = {count:,})"
            for code, count in enumerate(self.event_code_counts)
            if count
        )

    def __str__(self) -> str:
        size_text = (
            f"{self.row_count:,} {'patients' if self.patient_count == self.row_count else 'rows'}"
        )
        if self.patient_count not in (None, self.row_count):
            size_text = f"{self.patient_count:,} patients in {size_text}"
        return f"{size_text}, {self.event_count:,} events" + (
            ", with case weights" if self.has_case_weights else ""
        )


@dataclass(frozen=True, repr=False)
class CoxFit(RegressionFit):
    """A fitted Cox model, as returned by `chariot.fit_cox`.

    As in R, an aliased column's coefficient is reported as NaN and counts as 0 in predictions.

    Attributes
    ----------
    terms : ModelSpec
        The design matrix columns, with their knots and levels.
    beta : ndarray of shape (columns,)
        Log hazard ratios, with 0 for aliased columns.
    covariance : ndarray of shape (columns, columns)
        Covariance matrix of `beta`.
    log_likelihood : float
        Partial log-likelihood at `beta`.
    iterations : int
        Number of Newton-Raphson iterations.
    aliased : tuple of str
        Columns that are constant or linear combinations of earlier columns.
    infinite : tuple of str
        Columns whose coefficient has no finite maximum likelihood estimate.
    event_times : ndarray
        Distinct event times. With strata, they are concatenated by stratum.
    hazard : ndarray
        Cumulative hazard at `event_times`, for a linear predictor of `centre` and no offset.
    centre : float
        The linear predictor that `hazard` refers to, or NaN with strata.
    longest_follow_up : float
        The latest exit time in the data.
    ties : str
        The approximation for tied events: "efron" or "breslow".
    robust : bool
        Whether `covariance` is the robust (sandwich) estimate.
    """

    event_times: np.ndarray
    hazard: FloatArray
    longest_follow_up: float
    ties: TieMethod = "efron"
    robust: bool = False
    baselines: StratumBaselineHazards | None = None  # with strata or late entry
    strata: Strata | None = None
    sample: FitSampleCounts | None = None

    @property
    def coefficients(self) -> pd.Series:
        """Log hazard ratios, indexed by column name; NaN for aliased columns."""
        return self._to_term_series(self.beta, "coefficient")

    @property
    def standard_errors(self) -> pd.Series:
        """Standard errors of the coefficients; NaN for aliased columns."""
        return self._to_term_series(np.sqrt(np.diag(self.covariance)), "standard_error")

    @property
    def knots(self) -> dict[str, list[float]]:
        """The knots of each spline by variable, in the form that ``rcs(x, knots)`` accepts."""
        return {basis.variable: list(basis.knots) for basis in self.terms.bases if basis.knots}

    def summary(self) -> pd.DataFrame:
        """Return the table of coefficients and hazard ratios.

        Returns
        -------
        DataFrame
            One row per term, with `coefficient`, `standard_error`, `hazard_ratio`, its 95%
            confidence limits `lower` and `upper`, and the Wald test's `z` and `p`.
        """
        standard_errors = self.standard_errors.to_numpy()
        # `PooledEstimate` gives t intervals, which are normal with infinite degrees of freedom.
        estimates = PooledEstimate(
            self.coefficients.to_numpy(),
            standard_errors,
            degrees_of_freedom=np.full(len(standard_errors), np.inf),
        )
        return build_hazard_ratio_table(
            self.terms.column_names, estimates, infinite_terms=self.infinite
        )

    @property
    def baseline_hazard(self) -> pd.Series:
        """The cumulative hazard at each event time, with all covariates and any offset at 0.

        With strata, the index has a level for each stratifying variable, followed by time.
        """
        # `hazard` is stored for a patient whose linear predictor is `centre`. A stratified fit has
        # one such value per stratum in `baselines.centres`, and its `centre` is NaN.
        if self.baselines is None or not np.isnan(self.centre):  # unstratified
            index = pd.Index(self.event_times, name="time")
            return pd.Series(self.hazard * np.exp(-self.centre), index, name="cumulative_hazard")
        event_strata = self.baselines.event_strata  # the stratum of each event time
        labels = self._get_strata().labels[event_strata]
        levels = [*map(labels.get_level_values, range(labels.nlevels)), self.event_times]
        index = pd.MultiIndex.from_arrays(levels, names=[*labels.names, "time"])
        uncentred_hazard = self.hazard * np.exp(-self.baselines.centres[event_strata])
        return pd.Series(uncentred_hazard, index, name="cumulative_hazard")

    def compute_cumulative_hazard(self, days: ArrayLike) -> FloatArray:
        """Return the cumulative hazard by `days` at xβ = `centre`. Requires an unstratified fit.

        `centre` is the reference value of the linear predictor at which the hazard is stored. It is
        NaN for a stratified fit.
        """
        if np.isnan(self.centre):
            raise InputError(
                "each stratum has its own hazard; use fit.baseline_hazard or fit.risk()"
            )
        return np.append(0, self.hazard)[np.searchsorted(self.event_times, days, side="right")]

    def compute_log_baseline(self, days: float) -> float:
        """Return the log cumulative hazard by `days` with all covariates at 0.

        It is NaN if `days` is before the first event or after the longest follow-up.
        """
        hazard = float(self.compute_cumulative_hazard(days))
        # The stored hazard is that of a patient whose linear predictor is `centre`.
        return np.log(hazard) - self.centre if hazard and days <= self.longest_follow_up else np.nan

    def risk(
        self, patients: pd.DataFrame, days: float, start: str | float | None = None
    ) -> FloatArray:
        """Predict each patient's risk by `days`, with covariates and treatment held constant.

        Parameters
        ----------
        patients
            The predictors and any stratifying variables.
        days
            The horizon, on the time scale of the fit: an age, if the time scale is age.
        start
            A time, or the name of a column of times, at which patients are known to be event-free.
            The default is the earliest entry time in the stratum, as in R's `survfit`.

        Returns
        -------
        ndarray of shape (n,)
            Probabilities of the outcome after `start` and by `days`.

        Raises
        ------
        InputError
            If a predictor is missing, or `days` or `start` is outside follow-up.
        """
        patients = to_data_frame(patients, "patients")
        days = to_time_scalar(days, "days")
        linear_predictor = self.terms.compute_linear_predictor(patients, self.beta)
        entry = None
        if isinstance(start, str):
            entry = to_time_array(get_column(patients, start, "start"), "start")
        elif start is not None:
            entry = np.full(len(patients), to_time_scalar(start, "start"))
        # `baselines` has the hazard of each stratum. It is None unless there are strata or delayed
        # entry.
        starts_at_time_zero = self.baselines is None or not self.baselines.earliest_entry.any()
        if starts_at_time_zero:
            self.check_horizon(days)
        if self.baselines is not None:
            is_stratified = np.isnan(self.centre)  # strata have no common centring constant
            stratum_codes = (
                self._get_strata().encode_rows(patients)
                if is_stratified
                else np.zeros(len(linear_predictor), int)
            )
            return self.baselines.predict_risk(linear_predictor, stratum_codes, entry, days)
        if entry is not None and ((entry < 0) | (entry >= days)).any():
            raise InputError("start must be 0 or more, and before the horizon")
        # The tolerance includes event times that differ from these times only by rounding error.
        entry_hazard = (
            0 if entry is None else self.compute_cumulative_hazard(add_tie_tolerance(entry))
        )
        hazard = self.compute_cumulative_hazard(add_tie_tolerance(days)) - entry_hazard
        return -np.expm1(-hazard * np.exp(linear_predictor - self.centre))

    def check_horizon(self, days: float) -> None:
        """Raise `InputError` if the horizon `days` is outside follow-up or on the wrong scale."""
        if not 0 < days <= self.longest_follow_up:
            raise InputError(f"a horizon of {days} days is not within follow-up")
        first_event_time = self.event_times.min()
        # No event in the first quarter of follow-up suggests that the times are dates or ages.
        is_first_event_late = first_event_time > self.longest_follow_up / 4
        if is_first_event_late and days < first_event_time:
            raise InputError(
                f"no event occurs until long after {days:g} days, so every risk would be 0; "
                "time must count from each patient's index date, in the unit of the horizon"
            )

    def __repr__(self) -> str:
        table = self.summary().rename_axis(None)
        text = table.to_string(formatters=COLUMN_FORMATTERS) if len(table) else "No terms"
        return "\n".join([*self._format_header_lines(), "", text])

    def _repr_html_(self) -> str:
        heading = "<br>".join(map(escape, self._format_header_lines()))
        table = self.summary().rename_axis(None).to_html(formatters=COLUMN_FORMATTERS)
        return f"<p>{heading}</p>\n{table}"

    def _format_header_lines(self) -> list[str]:
        """Return the lines above the coefficient table: sample sizes, methods and warnings."""
        lines = ["Cox model" + (f": {self.sample}" if self.sample else "")]
        if self.sample:
            lines.append(self.sample.describe_event_codes())
        if self.strata:
            labels = self.strata.labels
            lines.append(f"{len(labels):,} strata of {', '.join(labels.names)}")
        lines.append(f"Log-likelihood {self.log_likelihood:.3f}, with {self.ties.title()} ties")
        variance_type = "robust, taking each row as independent" if self.robust else "not robust"
        if self.sample and self.sample.cluster_count:
            variance_type = f"robust, from {self.sample.cluster_count:,} clusters"
        lines.append(f"Standard errors are {variance_type}; lower and upper are 95% limits")
        flagged_terms = {
            "Aliased, and left out": self.aliased,
            "Running to infinity": self.infinite,
        }
        return lines + [
            f"{heading}: {', '.join(names)}" for heading, names in flagged_terms.items() if names
        ]

    def _get_strata(self) -> Strata:
        """Return the stratifying variables and their values, for a stratified `fit_cox` result."""
        assert self.strata is not None
        return self.strata

    def _to_term_series(self, values: FloatArray, name: str) -> pd.Series:
        """Return `values` indexed by column name, with NaN for aliased columns."""
        series = pd.Series(values, self.terms.column_names, name=name)
        return series.mask(series.index.isin(self.aliased))


def build_hazard_ratio_table(
    names: list[str], pooled: PooledEstimate, infinite_terms: Collection[str]
) -> pd.DataFrame:
    """Tabulate coefficients, hazard ratios with 95% limits, and Wald tests.

    `infinite_terms` are those whose coefficients diverge. Their standard errors, limits and tests
    are set to NaN, because a robust standard error would be misleadingly small.
    """
    # `stdtr` is the distribution function of Student's t.
    from scipy.special import stdtr

    with np.errstate(all="ignore"):
        z = pooled.estimate / pooled.standard_error
        lower, upper = np.exp(pooled.interval)
        columns = {
            "coefficient": pooled.estimate,
            "standard_error": pooled.standard_error,
            "hazard_ratio": np.exp(pooled.estimate),
            "lower": lower,
            "upper": upper,
            "z": z,
            "p": 2 * stdtr(pooled.degrees_of_freedom, -np.abs(z)),
        }
    table = pd.DataFrame(columns, pd.Index(names, name="term"))
    table.loc[list(infinite_terms), ["standard_error", "lower", "upper", "z", "p"]] = np.nan
    return table
