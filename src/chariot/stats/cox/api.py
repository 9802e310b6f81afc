"""The public functions `fit_cox` and `pool`, and the validation of their arguments."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from chariot.errors import InputError, raise_if_errors
from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.coercion import get_column, require_same_order, to_data_frame, to_finite_array
from chariot.stats.cox.fit_result import CoxFit, FitSampleCounts, build_hazard_ratio_table
from chariot.stats.cox.influence import compute_robust_covariance
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets, compute_cache_friendly_order
from chariot.stats.cox.solver import fit_newton
from chariot.stats.cox.strata import Strata
from chariot.stats.cox.ties import TieMethod
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import count_value_frequencies, parse_stratified_formula
from chariot.stats.pooling import apply_rubins_rules

MAX_EFRON_EVENTS = 50_000_000


def fit_cox(
    patients: pd.DataFrame,
    formula: str,
    intervals: pd.DataFrame | None = None,
    weights: str | ArrayLike | None = None,
    ties: TieMethod = "efron",
    *,
    time: str = "time",
    event: str = "event",
    start: str | None = None,
    case_weights: str | ArrayLike | None = None,
    cluster: str | ArrayLike | None = None,
) -> CoxFit:
    """Fit a Cox proportional hazards model.

    No variable selection or penalty is applied. Aliased columns and infinite coefficients cause a
    warning.

    Parameters
    ----------
    patients
        One row per patient or, with `start`, per period of follow-up. Text columns are
        categorical. The reference level is the first category of a pandas categorical, and
        otherwise the most frequent value. Model variables must have no missing values.
    formula
        The right-hand side of an R formula. `strata(a, b)` gives each combination of `a` and `b`
        its own baseline hazard.
    intervals
        Time-varying offsets, with columns `patid`, `start`, `stop` and `offset`, in any row order.
        The intervals must partition each patient's follow-up, and `offset` is a fixed log hazard
        ratio. `patients` must then have a `patid` column.
    weights
        Frequency weights, as a column name or an array. A weight of k is equivalent to k copies of
        the row, including in the tie correction.
    ties
        The approximation for tied events: "efron" or "breslow".
    time, event
        Names of the columns of exit time and event code: 1 for the outcome; 0 and 2 (a competing
        event) count as censoring.
    start
        Name of the column of entry time, for late entry or time-varying covariates. A row is at
        risk in (start, time]. Rows with the same `patid` must not overlap.
    case_weights
        Positive weights as in R's `coxph`, as a column name or an array. If any is not an integer,
        standard errors are robust.
    cluster
        A column name or an array. Standard errors are robust to correlation within clusters.

    Returns
    -------
    CoxFit
        The fitted model, with `summary()`, `coefficients`, `covariance`, `baseline_hazard` and
        `risk()`.

    Raises
    ------
    InputError
        If an argument is invalid, there are no events, or the fit does not converge.

    Examples
    --------
    >>> import pandas as pd
    >>> import chariot
    >>> rows = pd.DataFrame(
    ...     {
    ...         "start": [1, 2, 5, 2, 1, 7, 3, 4, 8, 8],
    ...         "stop": [2, 3, 6, 7, 8, 9, 9, 9, 14, 17],
    ...         "event": [1, 1, 1, 1, 1, 1, 1, 0, 0, 0],
    ...         "treated": [1, 0, 0, 1, 0, 1, 1, 1, 0, 0],
    ...     }
    ... )
    >>> fit = chariot.fit_cox(rows, "treated", time="stop", start="start")
    >>> fit.summary()[["hazard_ratio", "lower", "upper", "p"]].round(2).reset_index()
          term  hazard_ratio  lower  upper     p
    0  treated          0.98   0.21   4.65  0.98
    """
    if ties not in ("efron", "breslow"):
        raise InputError(f"ties must be efron or breslow, got {ties!r}")
    patients = to_data_frame(patients, "patients")
    (parsed_formula, stratifiers) = parse_stratified_formula(formula)
    follow_up = FollowUp.from_frames(patients, intervals, time, event, start)
    strata = None
    if stratifiers:
        strata, codes = Strata.from_frame(patients, stratifiers)
        follow_up = replace(follow_up, strata=codes)
    row_weights = RowWeights.from_arguments(patients, weights, case_weights, cluster)
    sample = row_weights.summarise_sample(patients, follow_up, event)
    counts = row_weights.frequency_weights
    if counts is not None and ties == "efron" and sample.event_count > MAX_EFRON_EVENTS:
        raise InputError(
            f"weights add up to more than {MAX_EFRON_EVENTS:,} events, the limit for Efron ties; "
            'use ties="breslow"'
        )
    spec = parsed_formula.build_model_spec(
        patients, lambda basis: count_value_frequencies(basis.extract_values(patients), counts)
    )
    design = DesignMatrix(spec, patients)
    if intervals is None and (order := compute_cache_friendly_order(follow_up)) is not None:
        design.reorder_rows(order)
        follow_up = follow_up.reorder_rows(order)
        row_weights = row_weights.reorder_rows(order)
    fit = _fit_weighted(design, RiskSets(follow_up), row_weights, ties)
    fit = replace(fit, strata=strata, sample=sample)
    if fit.robust and cluster is None and sample.patient_count not in (None, sample.row_count):
        warnings.warn(
            "robust standard errors treat rows as independent, but a patid repeats; "
            'give cluster="patid"',
            stacklevel=2,
        )
    if fit.aliased:
        warnings.warn(
            f"aliased (constant or collinear) columns were dropped: {', '.join(fit.aliased)}",
            stacklevel=2,
        )
    if fit.infinite:
        warnings.warn(f"coefficients run to infinity: {', '.join(fit.infinite)}", stacklevel=2)
    return fit


def _fit_weighted(
    design: DesignMatrix, risk_sets: RiskSets, row_weights: RowWeights, ties: TieMethod
) -> CoxFit:
    """Fit a Cox model with frequency or case weights, and robust covariance where required."""
    weights = row_weights.frequency_weights
    scale = 1.0
    if row_weights.case_weights is not None:
        # Scale the weights to a mean of 1, because the convergence tolerance is in standard errors,
        # which depend on that scale. The log-likelihood and covariance are rescaled below.
        scale = float(row_weights.case_weights.mean())
        weights = row_weights.case_weights / scale
    likelihood = PartialLikelihood(
        design, risk_sets, weights, ties, are_frequency_weights=row_weights.case_weights is None
    )
    # `fit.covariance` is evaluated before the last Newton step. In a small sample that step changes
    # the covariance more, so the tolerance is tighter when there are few events.
    fit = fit_newton(likelihood, tolerance=min(1e-10, 1e-14 * len(risk_sets.event_rows)))
    # Multiplying all weights by `scale` also adds log(scale) to each risk set's log denominator.
    weighted_event_count = likelihood.event_totals.sum()
    log_likelihood = scale * (fit.log_likelihood - float(weighted_event_count * np.log(scale)))
    if (clusters := row_weights.robust_clusters) is None:
        return replace(fit, log_likelihood=log_likelihood, covariance=fit.covariance / scale)
    covariance = compute_robust_covariance(likelihood.evaluate(fit.beta), fit.covariance, clusters)
    return replace(fit, log_likelihood=log_likelihood, covariance=covariance, robust=True)


@dataclass(frozen=True)
class RowWeights:
    """The optional frequency weights, case weights and cluster of each row."""

    frequency_weights: FloatArray | None
    case_weights: FloatArray | None
    clusters: IntArray | None  # codes from 0

    @classmethod
    def from_arguments(
        cls, rows: pd.DataFrame, frequency_weights: Any, case_weights: Any, cluster: Any
    ) -> RowWeights:
        """Validate the weights and clusters of `rows`. Each is a column name, an array or None."""
        if frequency_weights is not None and case_weights is not None:
            raise InputError("give weights (frequency counts) or case_weights, but not both")
        if frequency_weights is not None:
            frequency_weights = to_finite_array(
                _resolve_row_values(rows, frequency_weights, "weights"), "weights", len(rows)
            )
            if (frequency_weights < 0).any() or (frequency_weights % 1).any():
                raise InputError(
                    "weights must be counts: whole numbers, 0 or more. For weights as in R's "
                    "coxph, use case_weights"
                )
        if case_weights is not None:
            raw_weights = _resolve_row_values(rows, case_weights, "case_weights")
            case_weights = to_finite_array(raw_weights, "case_weights", len(rows))
            if (case_weights <= 0).any():
                raise InputError("case_weights must be above 0; drop the rows with zero weight")
        return cls(
            frequency_weights,
            case_weights,
            None if cluster is None else _encode_clusters(rows, cluster),
        )

    def reorder_rows(self, order: IntArray) -> RowWeights:
        """Return the weights and cluster codes with their rows permuted by `order`."""
        return RowWeights(
            *(None if values is None else values[order] for values in vars(self).values())
        )

    @property
    def robust_clusters(self) -> IntArray | None:
        """Each row's cluster for robust standard errors, or None for model-based ones.

        As in R, non-integer case weights imply robust errors with one cluster per row.
        """
        if self.clusters is None and self.case_weights is not None:
            return np.arange(len(self.case_weights)) if (self.case_weights % 1).any() else None
        return self.clusters

    def summarise_sample(
        self, rows: pd.DataFrame, follow_up: FollowUp, event: str
    ) -> FitSampleCounts:
        """Count rows, patients, events and clusters, and check that no patient's rows overlap.

        Frequency weights multiply the counts. `event` names the column of event codes. The patient
        count is None if a patient may have several rows that cannot be linked by `patid`.
        """
        counts = (
            np.ones(len(rows), np.int8)
            if self.frequency_weights is None
            else self.frequency_weights
        )
        row_count = int(counts.sum())
        cluster_count = None
        if self.clusters is not None:
            cluster_count = int(np.count_nonzero(np.bincount(self.clusters, counts)))
            if cluster_count < 2:
                raise InputError("robust errors need more than one cluster")
        patid = rows.get("patid")
        patient_count = None
        if isinstance(patid, pd.Series):
            patient_ids = np.where(counts > 0, pd.factorize(patid)[0], -1)
            _check_overlaps(patient_ids, follow_up, self.clusters is not None)
        # Time-varying offsets split rows into several intervals, and need one row per patient.
        has_time_varying_offsets = len(follow_up.stop) > len(rows)
        if has_time_varying_offsets:
            patient_count = row_count
        elif self.frequency_weights is None and isinstance(patid, pd.Series) and not patid.hasnans:
            patient_count = patid.nunique()
        elif follow_up.entry is None and self.clusters is None:
            # Without start times or clusters, assume that each row is a different patient.
            patient_count = row_count
        status = to_finite_array(rows[event], "event").astype(np.int8)
        # The counts of event codes 0 (censored), 1 (the outcome) and 2 (a competing event).
        code_counts = tuple(map(int, np.bincount(status, counts, minlength=2)))
        return FitSampleCounts(
            row_count=row_count,
            patient_count=patient_count,
            event_count=code_counts[1],
            has_case_weights=self.case_weights is not None,
            cluster_count=cluster_count,
            event_code_counts=code_counts,
        )


def _check_overlaps(patient_ids: IntArray, follow_up: FollowUp, is_clustered: bool) -> None:
    """Raise or warn if a patient is at risk in several rows at once. Missing ids are negative.

    - Overlapping (start, time] rows within one stratum raise an error.
    - Rows in different strata, or with no start time, may overlap, as in a marginal model. They
      cause a warning unless the fit has cluster-robust standard errors.
    """
    if np.bincount(patient_ids[patient_ids >= 0]).max(initial=0) <= 1:
        return
    if follow_up.entry is not None:
        strata = np.zeros_like(patient_ids) if follow_up.strata is None else follow_up.strata
        # One integer for each combination of patient and stratum.
        keys = patient_ids * (int(strata.max()) + 1) + strata
        if overlap_count := _count_overlaps(keys, follow_up.entry, follow_up.time):
            raise InputError(
                f"in {overlap_count:,} rows, (start, time] overlaps an earlier row with the same "
                "patid; a patient's rows must not overlap. For separate units at risk, such as "
                "eyes, give each its own patid and pass the patient as cluster"
            )
    if not is_clustered and (
        follow_up.entry is None or _count_overlaps(patient_ids, follow_up.entry, follow_up.time)
    ):
        warnings.warn(
            "a patid is at risk in several rows at once, which count as independent; give `start` "
            'if they are consecutive periods, or else cluster="patid"',
            stacklevel=4,
        )


def _count_overlaps(keys: IntArray, start: np.ndarray, stop: np.ndarray) -> int:
    """Count the rows that start before an earlier row with the same key stops.

    A key identifies a patient, or a patient in a stratum. Rows with negative keys are ignored.
    """
    order = np.lexsort((start, keys))
    order = order[keys[order] >= 0]
    keys = keys[order]
    start = start[order]
    latest_stop = pd.Series(stop[order]).groupby(keys).cummax().to_numpy()
    return int(np.sum((keys[1:] == keys[:-1]) & (start[1:] < latest_stop[:-1])))


def _resolve_row_values(rows: pd.DataFrame, argument: Any, name: str) -> Any:
    """Return the column named by `argument`, or `argument` itself if it is an array of values.

    `name` is the argument's name, for error messages.
    """
    if isinstance(argument, str):
        return get_column(rows, argument, name)
    # Values are matched to rows by position, so a Series must be in the same order as `rows`.
    require_same_order({"patients": rows.iloc[:, 0], name: argument})
    return argument


def _encode_clusters(rows: pd.DataFrame, cluster: Any) -> IntArray:
    """Return each row's cluster as an integer code from 0."""
    values = _resolve_row_values(rows, cluster, "cluster")
    if np.shape(values) != (len(rows),):
        raise InputError("cluster must be a column's name, or one value for each row")
    codes = pd.factorize(pd.Series(values))[0]
    if (codes < 0).any():
        raise InputError("cluster has missing values")
    return codes


def pool(fits: Iterable[CoxFit]) -> pd.DataFrame:
    """Combine fits of one model to several imputations, by Rubin's rules.

    Parameters
    ----------
    fits
        Two or more results of `fit_cox`, with the same terms, knots and reference levels. Specify
        the knots of a spline of an imputed variable, as in `rcs(bmi, [20, 26, 35])`.

    Returns
    -------
    DataFrame
        The columns of `CoxFit.summary`. The limits and p come from the t distribution with
        Rubin's (1987) degrees of freedom, and `z` is the coefficient over its standard error.

    Raises
    ------
    InputError
        If there are fewer than two fits, or their terms, strata, tie methods or variance
        estimators differ.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import chariot
    >>> rng = np.random.default_rng(1)
    >>> x = rng.normal(size=2000)
    >>> patients = pd.DataFrame({"time": rng.exponential(2**-x), "event": 1, "x": x})
    >>> patients.loc[:99, "x"] = np.nan
    >>> completed = chariot.impute(patients, "x", chains=5, iterations=2)
    >>> table = chariot.pool(chariot.fit_cox(frame, "x") for frame in completed)
    >>> table["hazard_ratio"].round().to_dict()
    {'x': 2.0}
    """
    fits = list(fits) if isinstance(fits, Iterable) else []
    if len(fits) < 2 or not all(isinstance(fit, CoxFit) for fit in fits):
        raise InputError("pool takes a list of two or more results of fit_cox")
    raise_if_errors(
        list(
            dict.fromkeys(
                message for fit in fits[1:] for message in _iter_fit_mismatches(fits[0], fit)
            )
        )
    )
    if infinite_terms := list(dict.fromkeys(name for fit in fits for name in fit.infinite)):
        warnings.warn(f"coefficients run to infinity: {', '.join(infinite_terms)}", stacklevel=2)
    pooled = apply_rubins_rules(
        [fit.coefficients for fit in fits], [fit.standard_errors for fit in fits]
    )
    return build_hazard_ratio_table(fits[0].terms.column_names, pooled, infinite_terms)


def _iter_fit_mismatches(reference: CoxFit, other: CoxFit) -> Iterator[str]:
    """Yield a message for each difference between two fits that prevents pooling.

    Messages omit knot values, because a knot is a quantile and so can disclose a patient's value.
    """
    if messages := list(_iter_basis_mismatches(reference, other)):
        yield from messages
    elif reference.terms != other.terms:
        yield "the fits have different terms; fit the same formula to every imputation"
    elif mismatched_terms := sorted(set(reference.aliased) ^ set(other.aliased)):
        yield f"only some fits could estimate {', '.join(mismatched_terms)}; simplify the formula"
    strata = [set(fit.strata.covariates if fit.strata else ()) for fit in (reference, other)]
    if strata[0] != strata[1]:
        yield "the fits have different strata; use the same strata() term in every fit"
    if reference.ties != other.ties:
        yield "the fits treat ties differently; use the same `ties` in every fit"
    if reference.robust != other.robust:
        yield "only some fits have robust errors; use the same `cluster` and `case_weights`"


def _iter_basis_mismatches(reference: CoxFit, other: CoxFit) -> Iterator[str]:
    """Yield an error message for each variable whose knots or levels differ between two fits."""
    for name, knots in reference.knots.items():
        if other.knots.get(name, knots) != knots:
            yield (
                f"the fits have different knots for {name}; fit them all with one list, as in "
                f"rcs({name}, [a, b, c]). The first fit used fits[0].knots[{name!r}]"
            )
    other_levels = {basis.variable: basis.levels for basis in other.terms.bases if basis.levels}
    for basis in reference.terms.bases:
        if basis.levels and other_levels.get(basis.variable, basis.levels) != basis.levels:
            yield (
                f"the fits have different levels or reference levels of {basis.variable}; make it "
                "a pandas categorical before imputing"
            )
