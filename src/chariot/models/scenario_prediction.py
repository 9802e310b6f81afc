"""Risks, intervals and factor contributions at one horizon, under intervention scenarios."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from chariot.errors import raise_if_errors
from chariot.models.intervals import (
    VarianceComponents,
    apply_risk_ratio,
    compute_cloglog_slope,
)
from chariot.models.interventions import (
    MAX_RISK,
    MIN_RISK,
    SCALE_ORDER,
    LogRatios,
    apply_log_ratios,
    attribute_change,
    sum_log_ratios,
)
from chariot.models.prediction_input import PredictionInput
from chariot.models.scenarios import Scenario, build_null_scenario
from chariot.models.study_model import StudyModel
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.study.base import to_horizon_days

BATCH_ROWS = 50_000
RISK_CAPPED_NOTE = "A risk ratio takes the risk to 100%, where it is capped"


def iter_row_batches(mask: BoolArray) -> Iterator[IntArray]:
    """Yield the indices where `mask` is true in batches of `BATCH_ROWS`, reporting progress."""
    indices = np.flatnonzero(mask)
    for start in track_progress(range(0, len(indices), BATCH_ROWS), "batches of people"):
        yield indices[start : start + BATCH_ROWS]


def perturb_scenario(scenario: Scenario) -> list[Scenario]:
    """Return one copy of `scenario` per uncertain intervention effect, for the delta method.

    In each copy, that effect's log ratio is raised by one standard error.
    """
    return [
        replace(scenario, interventions=interventions)
        for interventions in scenario.interventions.iter_perturbations()
    ]


@runtime_checkable
class PredictionByAge(Protocol):
    """The optional capability of a prediction to give risk by age, and event-free years."""

    @property
    def age(self) -> FloatArray:
        """Each person's current age, in years."""

    @property
    def horizon_age(self) -> FloatArray:
        """Each person's age at the horizon, in years."""

    def expand_to_ages(self, ages: FloatArray) -> ScenarioPrediction:
        """Return a prediction with one copy of the first person for each horizon age in `ages`."""

    def predict_years_free(self, scenario: Scenario) -> FloatArray:
        """Return the expected years alive and without the outcome, up to the horizon."""


@dataclass(frozen=True)
class ScenarioPrediction:
    """Risks at the horizon `years` for a table of people, under intervention scenarios."""

    model: StudyModel
    people: PredictionInput
    scenarios: list[Scenario]
    years: float | None  # None for a binary outcome, or for risk up to an age

    @property
    def horizon_days(self) -> int | None:
        return None if self.years is None else to_horizon_days(self.years)

    @cached_property
    def risk_without_change(self) -> FloatArray:
        """Each person's risk if their modifiable risk factors still had first-visit values."""
        # `reference_values` has those first-visit values, and current values of other predictors.
        people = self.people.reference_values
        batches = iter_row_batches(np.ones(len(people), bool))
        return np.concatenate(
            [self.model.predict_risk(people.iloc[rows], self.horizon_days) for rows in batches]
        )

    def require_risks(self) -> None:
        """Raise `InputError` if any person's risk needs a coefficient that the model file omits.

        Statistical disclosure control omits coefficients that are estimated from too few events.
        """
        raise_if_errors(
            [reason for reason, rows in self.model.list_withheld_rows(self.inputs) if rows.any()]
        )

    @property
    def reference_risk(self) -> FloatArray:
        """The risk that the interventions' hazard, odds and risk ratios are applied to."""
        return self.risk_without_change

    @property
    def current_scenario(self) -> Scenario:
        """The null scenario, in which every risk factor keeps its current value."""
        return build_null_scenario(self.model)

    def predict_risk(self, scenario: Scenario) -> FloatArray:
        """Return risks under `scenario`; NaN where it takes a risk factor out of valid range."""
        risk = apply_log_ratios(self.reference_risk, self.compute_log_ratios(scenario))
        return self.mask_out_of_range(scenario, risk)

    def compute_interval(self, scenario: Scenario) -> FloatArray:
        """Return 95% confidence limits of the risks under `scenario`, shape (2, people).

        The delta method combines the model's variance with that of the intervention effects.
        Effects are applied in turn as hazard, odds and risk ratios, each adding its own variance.
        """
        log_ratios = self.compute_log_ratios(scenario)
        zeros = np.zeros(len(self.reference_risk))
        variances = dict.fromkeys(SCALE_ORDER, zeros)
        # Each perturbed scenario raises one effect by one standard error.
        for perturbed in perturb_scenario(scenario):
            for scale, values in self.compute_log_ratios(perturbed).items():
                variances[scale] = variances[scale] + (values - log_ratios[scale]) ** 2
        # The risks after applying the hazard ratios, and then the odds ratios.
        after_hazard = apply_log_ratios(
            self.reference_risk, {"hazard": log_ratios.get("hazard", zeros)}
        )
        after_odds = apply_log_ratios(after_hazard, {"odds": log_ratios.get("odds", zeros)})
        # Add the hazard ratios' variance on the cloglog scale, and the odds ratios' on the logit
        # scale. `compute_cloglog_slope` is the derivative d cloglog(risk) / d logit(risk).
        components = self._variance_components
        is_logit_scale = self.model.estimand.risk_type == "probability"
        if is_logit_scale:
            components = components.scale(compute_cloglog_slope(self.reference_risk))
        components = (
            components.add_variance(variances["hazard"])
            .scale(1 / compute_cloglog_slope(after_hazard))
            .add_variance(variances["odds"])
        )
        limits = (
            components.compute_logit_interval(after_odds)
            if is_logit_scale
            else components.scale(compute_cloglog_slope(after_odds)).compute_interval(after_odds)
        )
        if "risk" in log_ratios:
            limits = apply_risk_ratio(after_odds, limits, log_ratios["risk"], variances["risk"])
        return self.mask_out_of_range(scenario, limits)

    def compute_log_ratios(self, scenario: Scenario) -> LogRatios:
        """Return the log effect ratios of all risk factor changes, summed by effect scale.

        The changes run from the first visit to the values under `scenario`.
        """
        by_factor = scenario.compute_log_ratios(self.people.factors, self.reference_risk)
        return sum_log_ratios(by_factor.values())

    def mask_out_of_range(self, scenario: Scenario, values: FloatArray) -> FloatArray:
        """Set `values` to NaN, in place, where `scenario` takes a risk factor out of its range."""
        for _, out_of_range in scenario.iter_range_violations(self.people.factors):
            values[..., out_of_range] = np.nan
        return values

    @cached_property
    def inputs(self) -> pd.DataFrame:
        """The predictor values that are passed to the model.

        Modifiable risk factors have their first-visit values (`reference_values`). Calendar time is
        capped at its latest value in the development data.
        """
        return self.model.clip_calendar_time(self.people.reference_values)

    @cached_property
    def _variance_components(self) -> VarianceComponents:
        """The within- and between-imputation variation of each person's cloglog or logit of risk.

        Each group of people, such as one sex, has its own `equation`.
        """
        self.model.require_intervals()
        imputation_count = max(len(regression.fits) for regression in self.model.regressions)
        within = np.zeros(len(self.inputs))
        deviations = np.zeros((imputation_count, len(self.inputs)))
        for equation, in_group in self.model.iter_groups(self.inputs):
            for rows in iter_row_batches(in_group):
                components = equation.compute_risk_variance(
                    self.inputs.iloc[rows], self.horizon_days
                )
                within[rows] = components.within
                deviations[:, rows] = components.deviations
        return VarianceComponents(within, deviations)

    def compute_contributions(self, scenario: Scenario) -> dict[str, FloatArray]:
        """Split the change in risk under `scenario` into one contribution per risk factor.

        - Under an intervention: the change is from the current risk to the scenario's risk.
        - With no intervention: it is from the first-visit risk to the current risk.

        The contributions sum to the change, and do not depend on the order of the factors.
        """
        factors = self.people.factors
        reference = self.reference_risk
        # `start` and `end` have each factor's log effect ratios before and after the change, by
        # effect scale (hazard, odds or risk).
        end = scenario.compute_log_ratios(factors, reference)
        if not scenario.is_current:
            start = self.current_scenario.compute_log_ratios(factors, reference)
            start_risk = self.predict_risk(self.current_scenario)
        else:
            start = {
                name: {scale: 0 * log_ratios[scale] for scale in log_ratios}
                for name, log_ratios in end.items()
            }
            start_risk = self.risk_without_change
        contributions = attribute_change(reference, start, end)
        # The contributions are changes in `reference`. With competing events that is a net risk,
        # not the predicted risk, so multiply them by (predicted change / their total).
        start_reference = apply_log_ratios(reference, sum_log_ratios(start.values())).clip(
            MIN_RISK, MAX_RISK
        )
        # Where the total is 0, that ratio is undefined. The fallback assumes an equal change in log
        # odds, which changes a risk p in proportion to p(1 − p).
        multiplier = start_risk * (1 - start_risk) / (start_reference * (1 - start_reference))
        total = sum(contributions.values(), np.zeros(len(reference)))
        np.divide(
            self.predict_risk(scenario) - start_risk,
            total,
            out=multiplier,
            where=abs(total) > 1e-12,
        )
        return {name: contribution * multiplier for name, contribution in contributions.items()}

    def iter_notes(self, scenario: Scenario) -> Iterator[tuple[str, BoolArray]]:
        """Yield each warning about the risks under `scenario`, with the mask of affected rows.

        Warnings about the input data would be the same for every scenario, so they are given once,
        with the scenario that has no intervention.
        """
        input_notes = self.people.notes if scenario.is_current else []
        range_notes = [
            (f"No risk is given, as this {text}", mask)
            for text, mask in scenario.iter_range_violations(self.people.factors)
        ]
        cap_notes = self._find_capped_risks(scenario)
        for text, mask in (
            *input_notes,
            *range_notes,
            *cap_notes,
            *scenario.iter_notes(self.people.factors),
        ):
            if mask.any():
                yield text, mask

    def _find_capped_risks(self, scenario: Scenario) -> Iterator[tuple[str, BoolArray]]:
        """Yield a warning and the mask of people whose risk is capped at 1 under `scenario`.

        This needs an effect expressed as a risk ratio (the scale "risk"), because hazard and odds
        ratios cannot take a risk above 1.
        """
        if "risk" in scenario.interventions.scales:
            log_ratios = self.compute_log_ratios(scenario)
            is_certain = apply_log_ratios(self.reference_risk, log_ratios) == 1
            yield RISK_CAPPED_NOTE, is_certain & (log_ratios["risk"] > 0)
