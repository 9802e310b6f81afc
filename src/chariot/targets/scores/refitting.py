"""A published Cox equation refitted with its own terms and strata."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtr

from chariot.analyses.development import extract_cox_parameters
from chariot.analyses.families.cox import fit_without_offsets
from chariot.analyses.families.protocols import FitResult
from chariot.cohort.imputed import ImputedCohort
from chariot.errors import InputError
from chariot.metrics.performance import NOT_ESTIMABLE_PREFIX
from chariot.models.cox import CoxModel
from chariot.models.scores.model import ScoreEquation
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.disclosure_rules import count_non_modal_values
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.pooling import compute_d1_p_value
from chariot.study.step_configs import FitConfig
from chariot.tables import INTERVAL_COLUMNS
from chariot.targets.scores.inputs import build_score_inputs

MIN_EVENTS_PER_TERM = 5
ALL_TERMS = "All terms"


class RefittedEquation(ScoreEquation):
    """A published score with new coefficients in each stratum that could be refitted.

    A stratum is a subpopulation with its own published coefficients, such as one sex. It is the key
    of each dictionary below.
    """

    models: dict[str, CoxModel]
    failures: dict[str, str]  # the reason that a stratum could not be refitted
    event_counts: dict[str, int]
    # By stratum and term: patients with an event whose value is not the most common among them.
    term_event_counts: dict[str, dict[str, int]]

    def select_imputation(self, index: int) -> Self:
        """Return the equation that was refitted to imputation `index`."""
        models = {name: model.select_imputation(index) for name, model in self.models.items()}
        return self.replace_fields(models=models)

    def supports_horizon(self, horizon_days: float | None) -> bool:
        """Return whether `horizon_days` is a published horizon within development follow-up."""
        return super().supports_horizon(horizon_days) and all(
            model.supports_horizon(horizon_days) for model in self.models.values()
        )

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None) -> FloatArray:
        """Return each row's risk, which is the published one if its stratum was not refitted."""
        risk = super().predict_risk(data, horizon_days)
        strata = self.published.stratum(data)
        for stratum, model in self.models.items():
            in_stratum = strata == self.published.strata.index(stratum)
            terms = self.published.terms(data[in_stratum])
            risk[in_stratum] = model.predict_risk(terms, horizon_days)
        return risk

    def compute_wald_tests(self) -> pd.DataFrame:
        """Test each refitted coefficient against the published one, which is taken as exact.

        Disclosure control checks two columns. `events` counts the stratum's events. `cell_events`
        counts the events in patients whose value of the term is not its most common one.
        """
        tables = []
        for stratum in sorted(self.event_counts, key=self.published.strata.index):
            if reason := self.failures.get(stratum):
                table = pd.DataFrame({"term": [ALL_TERMS], "note": NOT_ESTIMABLE_PREFIX + reason})
            else:
                published = self.published.coefficients(stratum, self.endpoint)
                table = _compare_coefficients(self.models[stratum], published)
                table["cell_events"] = table["term"].map(self.term_event_counts[stratum])
            tables.append(table.assign(stratum=stratum, events=self.event_counts[stratum]))
        columns = [
            "stratum",
            "term",
            "published",
            *INTERVAL_COLUMNS,
            "p",
            "events",
            "note",
            "cell_events",
        ]
        return pd.concat(tables or [pd.DataFrame()]).reindex(columns=columns)


@dataclass(frozen=True)
class ScoreRefitter:
    """The `Estimator` that refits the terms of a published Cox `equation` in each of its strata."""

    equation: ScoreEquation

    def fit(
        self, imputed: ImputedCohort, study: FitConfig, group: str
    ) -> FitResult[RefittedEquation]:
        """Refit to the eligible patients. A stratum must fit in every imputation."""
        published = self.equation.published
        fits = defaultdict(list)
        failures: dict[str, str] = {}
        event_counts: dict[str, int] = {}
        term_counts: dict[str, pd.Series] = {}
        for cohort in imputed:
            people = build_score_inputs(cohort, study).build_frame(published)
            term_values = published.terms(people)
            strata = np.where(published.eligible(people), published.stratum(people), -1)
            for stratum_index in np.unique(strata[strata >= 0]):
                stratum, in_stratum = published.strata[stratum_index], strata == stratum_index
                term_names = published.coefficients(stratum, self.equation.endpoint).index
                terms = term_values.loc[in_stratum, term_names]
                event = cohort.event[in_stratum]
                # Eligibility can depend on imputed values, so keep the smallest counts.
                event_counts[stratum] = min(event_counts.get(stratum, len(event)), event.sum())
                counts = terms[event].apply(count_non_modal_values)
                term_counts[stratum] = counts.clip(upper=term_counts.get(stratum))
                try:
                    fits[stratum].append(_fit_cox(terms, cohort.time[in_stratum], event))
                except InputError as error:
                    failures.setdefault(stratum, str(error))
        return FitResult(
            RefittedEquation(
                **self.equation.get_fields(),
                models={
                    name: self._build_model(fits[name]) for name in fits if name not in failures
                },
                failures=failures,
                event_counts=event_counts,
                term_event_counts={name: counts.to_dict() for name, counts in term_counts.items()},
            )
        )

    def _build_model(self, fits: list[CoxFit]) -> CoxModel:
        """Combine the imputations' `fits`, at the published horizons within their follow-up."""
        days = [0] + [
            day
            for day in self.equation.tabulated_days
            if all(np.isfinite(fit.compute_log_baseline(day)) for fit in fits)
        ]
        parameters = tuple(extract_cox_parameters(fit, days) for fit in fits)
        return CoxModel(terms=fits[0].terms, days=tuple(days), fits=parameters)


def _fit_cox(terms: pd.DataFrame, time: np.ndarray, event: BoolArray) -> CoxFit:
    """Fit a Cox model. Raise `InputError` if the fit fails or a coefficient is not estimable."""
    if event.sum() < MIN_EVENTS_PER_TERM * terms.shape[1]:
        raise InputError("too few events")
    design = DesignMatrix.from_columns(
        **{name: values.to_numpy() for name, values in terms.items()}
    )
    fit = fit_without_offsets(design, time, event)
    if fit.infinite or fit.aliased:
        raise InputError("a term has too few events")
    return fit


def _compare_coefficients(model: CoxModel, published: pd.Series) -> pd.DataFrame:
    """Pool coefficients by Rubin's rules and test them against `published`, singly and jointly."""
    estimates = np.array([fit.coefficients for fit in model.fits])
    pooled = model.pool_contrasts(np.eye(len(published)))
    difference = pooled.estimate - published.to_numpy()
    (lower, upper) = pooled.interval
    covariances = np.array([fit.covariance_matrix for fit in model.fits])
    joint_test = {
        "term": ALL_TERMS,
        "p": compute_d1_p_value(estimates - published.to_numpy(), covariances),
    }
    table = pd.DataFrame({"term": published.index, "published": published.to_numpy()}).assign(
        estimate=pooled.estimate,
        lower=lower,
        upper=upper,
        p=2 * stdtr(pooled.degrees_of_freedom, -np.abs(difference / pooled.standard_error)),
    )
    return pd.concat([table, pd.DataFrame([joint_test])])
