"""Cumulative incidence and its confidence interval, under intervention scenarios.

From the day on which a scenario begins, a hazard ratio multiplies the outcome's hazard. An odds or
risk ratio turns a net risk r₀ into r₁, and multiplies that hazard by log(1 − r₁) / log(1 − r₀).
Effects on competing death act on its hazard in the same way.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.models.intervals import VarianceComponents
from chariot.models.interventions import compute_hazard_ratio
from chariot.models.lifetime import age_to_days
from chariot.models.lifetime_model import LifetimeModel
from chariot.models.scenario_prediction import (
    ScenarioPrediction,
    iter_row_batches,
    perturb_scenario,
)
from chariot.models.scenarios import Scenario
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.competing_risks import CauseSpecificBaselines, PiecewiseHazards
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.cohort import AGE

REFERENCE_HORIZON_YEARS = 10
LIFELONG_EFFECT_NOTE = "The gain assumes that the change, and its effect, last for life"
NO_COMPETING_EFFECT_NOTE = (
    "The gain leaves out any effect on other causes of death, so it is too small for a change that "
    "prevents those too"
)


class StateProbabilities(NamedTuple):
    """State probabilities at the horizon, which sum to 1, and expected event-free years."""

    risk: FloatArray
    competing_risk: FloatArray
    event_free: FloatArray
    years_free: FloatArray


@dataclass(frozen=True)
class CauseSpecificPrediction(ScenarioPrediction):
    """Predictions from cause-specific models of the outcome and of the competing event."""

    # Keyed by `repr(scenario)`.
    _state_cache: dict[str, StateProbabilities] = field(default_factory=dict, init=False)

    @cached_property
    def risk_without_change(self) -> FloatArray:
        """Each person's cumulative incidence had no risk factor changed since their first visit."""
        return self.predict_states(None).risk

    @property
    def reference_risk(self) -> FloatArray:
        """Each person's net risk of the outcome (ignoring competing death), before intervention.

        An intervention's odds ratio or risk ratio is applied to this risk.
        """
        _, _, outcome_net_risk, _ = self._ratios_and_net_risks
        return outcome_net_risk

    def predict_risk(self, scenario: Scenario) -> FloatArray:
        """Return each person's cumulative incidence of the outcome under `scenario`."""
        return self.predict_states(scenario).risk

    def predict_states(self, scenario: Scenario | None) -> StateProbabilities:
        """Return the probability of each state at the horizon, and the expected event-free years.

        The states are the outcome, competing death and event-free survival. A `scenario` of None
        means that no risk factor has changed since the person's first visit. Results are NaN for a
        person if the scenario takes one of their risk factors out of its valid range.
        """
        if (key := repr(scenario)) not in self._state_cache:
            values = np.empty((len(StateProbabilities._fields), len(self.inputs)))
            for _, rows, chunks in self._iter_piecewise_hazards(scenario):
                values[:, rows] = np.hstack(
                    [
                        (
                            chunk.risk,
                            chunk.death_risk,
                            chunk.event_free_survival,
                            chunk.event_free_time / DAYS_PER_YEAR,
                        )
                        for chunk in chunks
                    ]
                )
            self._state_cache[key] = StateProbabilities(
                *(self.mask_out_of_range(scenario, values) if scenario else values)
            )
        return self._state_cache[key]

    def compute_interval(self, scenario: Scenario) -> FloatArray:
        """Return delta-method 95% limits of the cumulative incidence, shape (2, people).

        The variance has three sources: the Cox model of the outcome, the Cox model of competing
        death, and the intervention effects. The limits are computed on the complementary log-log
        (cloglog) scale.
        """
        self.model.require_intervals()
        risk = self.predict_risk(scenario)
        limits = np.empty((2, len(self.inputs)))
        # Each perturbed scenario raises one intervention effect by one standard error, so the
        # squared change in risk is that effect's contribution to the variance.
        effect_variance = sum(
            (
                (self.predict_risk(perturbed_scenario) - risk) ** 2
                for perturbed_scenario in perturb_scenario(scenario)
            ),
            start=0 * risk,
        )
        # The derivative of cloglog(risk), clipped to stay finite at risks of 0 and 1.
        cloglog_slope = 1 / ((risk - 1) * np.log1p(-risk.clip(1e-300, 1 - 1e-16))).clip(1e-300)
        for causes, rows, chunks in self._iter_piecewise_hazards(scenario):
            durations, outcome_gradient, death_gradient = np.hstack(
                [_sum_by_interval(chunk, causes) for chunk in chunks]
            )
            # `causes` is itself the outcome's Cox model, so it is passed a second time as that.
            # `causes.competing` is the Cox model of competing death, if there is one.
            variance = self._compute_cause_variance(
                causes, rows, durations, causes, outcome_gradient
            )
            if causes.competing:
                variance += self._compute_cause_variance(
                    causes, rows, durations, causes.competing, death_gradient
                )
            components = variance.add_variance(effect_variance[rows]).scale(cloglog_slope[rows])
            limits[:, rows] = components.compute_interval(risk[rows])
        return limits

    @cached_property
    def prediction_period(self) -> FloatArray:
        """Each person's first and last day on the model's time scale, of shape (2, people)."""
        period = np.empty((2, len(self.inputs)))
        for equation, rows in self.groups:
            horizon_days = equation.require_horizon(self.horizon_days)
            period[:, rows] = equation.locate_period(self.inputs[rows], horizon_days)
        return period

    @property
    def reference_period(self) -> FloatArray:
        """The first and last day of the period over which each person's net risk is computed.

        That risk is needed to convert an intervention's odds or risk ratio to a hazard ratio.
        """
        return self.prediction_period

    @cached_property
    def groups(self) -> list[tuple[CauseSpecificModel, BoolArray]]:
        """(model, row mask) for each patient group that has its own model, such as women."""
        return cast("list", list(self.model.iter_groups(self.inputs)))

    @cached_property
    def _ratios_and_net_risks(self) -> FloatArray:
        """Each person's hazard ratios and net risks, as an array of shape (4, people).

        The rows are: outcome hazard ratio, death hazard ratio, outcome net risk, death net risk.
        """
        values = np.empty((4, len(self.inputs)))
        for equation, rows in self.groups:
            ratios = equation.compute_hazard_ratios(self.inputs[rows])
            start, stop = self.reference_period[:, rows]
            values[:, rows] = *ratios, *equation.hazards.predict_net_risks(start, stop, *ratios)
        return values

    def _compute_hazard_ratios(self, scenario: Scenario | None) -> FloatArray:
        """Return the hazard ratios of the outcome and of competing death, shape (2, people).

        Each is the person's hazard relative to the baseline hazard, including the effect of
        `scenario` if one is given.
        """
        outcome_ratio, death_ratio, outcome_risk, death_risk = self._ratios_and_net_risks
        if scenario is not None:
            # The scenario's effects are log hazard, odds or risk ratios. Given a person's net risk,
            # `compute_hazard_ratio` converts them to one equivalent hazard ratio.
            death_log_ratios = scenario.compute_death_log_ratios(self.people.factors)
            outcome_ratio = outcome_ratio * compute_hazard_ratio(
                outcome_risk, self.compute_log_ratios(scenario)
            )
            death_ratio = death_ratio * compute_hazard_ratio(death_risk, death_log_ratios)
        return np.array([outcome_ratio, death_ratio])

    def _iter_piecewise_hazards(
        self, scenario: Scenario | None
    ) -> Iterator[tuple[CauseSpecificModel, IntArray, Iterator[PiecewiseHazards]]]:
        """Yield (cause-specific models, row indices, iterator of hazards) for each batch of people.

        The iterator splits a batch into smaller chunks of people. The hazards are piecewise
        constant from now to the horizon. If `scenario` starts after a delay, people keep their
        current risk factor values during the delay.
        """
        delay = scenario.delay_years if scenario else 0
        # Each array of ratios has two rows: the hazard ratios of the outcome and of death.
        scenario_ratios = self._compute_hazard_ratios(scenario)
        delay_ratios = (
            self._compute_hazard_ratios(self.current_scenario) if delay else scenario_ratios
        )
        current_day, end_day = self.prediction_period
        start_day = np.minimum(current_day + delay * DAYS_PER_YEAR, end_day)  # of the scenario

        def iter_chunks(
            hazards: CauseSpecificBaselines, batch: IntArray
        ) -> Iterator[PiecewiseHazards]:
            """Yield the hazards of the rows `batch`, in chunks small enough for the CPU cache."""
            for rows in (batch[chunk] for chunk in hazards.list_batches(len(batch))):
                piecewise = hazards.build_piecewise_hazards(
                    start_day[rows], end_day[rows], *scenario_ratios[:, rows]
                )
                if delay:
                    delay_period = hazards.build_piecewise_hazards(
                        current_day[rows], start_day[rows], *delay_ratios[:, rows]
                    )
                    piecewise = delay_period.append_intervals(piecewise)
                yield piecewise

        for causes, in_group in self.groups:
            for batch in iter_row_batches(in_group):
                yield causes, batch, iter_chunks(causes.hazards, batch)

    def _compute_cause_variance(
        self,
        causes: CauseSpecificModel,
        rows: IntArray,
        durations: FloatArray,
        equation: CoxModel,
        gradient: FloatArray,
    ) -> VarianceComponents:
        """Return one cause's contribution to the variance of the cumulative incidence.

        `causes` has the models of both causes, and `rows` are the people's row indices.

        `equation` is this cause's Cox model. Its baseline hazard is piecewise constant on short
        intervals, but its variances are stored for wider time bands. The following arrays,
        of shape (people, intervals), are therefore aggregated to bands:

        - `durations`: the days at risk.
        - `gradient`: the derivative of the cumulative incidence with respect to the log hazard.
        """
        # `days` are the boundaries of the intervals, and `equation.bands` those of the bands.
        days = causes.hazards.days
        band_index = np.searchsorted(equation.bands, days[1:]) - 1
        # Element (i, j) is 1 if interval i is in band j, so multiplying by it sums within bands.
        band_matrix = 1.0 * (band_index[:, None] == np.arange(len(equation.bands) - 1))
        # The increase in the cumulative baseline hazard per interval, in the first imputation.
        increments = np.diff(np.interp(days, equation.days, equation.fits[0].hazard))
        # The proportion of each band's baseline hazard that is within a person's time at risk.
        exposed_fraction = (
            (durations / np.diff(days) * increments) @ band_matrix / (increments @ band_matrix)
        )
        return equation.compute_delta_variance(
            self.inputs.iloc[rows], gradient @ band_matrix, exposed_fraction
        )


def _sum_by_interval(piecewise: PiecewiseHazards, causes: CauseSpecificModel) -> FloatArray:
    """Return an array of shape (3, people, intervals of the baseline hazard).

    Its first axis has the days at risk, then the derivatives of the risk with respect to the log
    hazard of the outcome and the log hazard of death.

    If a scenario starts after a delay, `piecewise` lists all the intervals twice: once for the time
    before the start, and once for the time after it. The two copies are summed.
    """
    values = np.array([piecewise.durations, *piecewise.compute_risk_gradients()])
    person_count = len(piecewise.durations)
    interval_count = len(causes.hazards.days) - 1
    return values.reshape(3, person_count, -1, interval_count).sum(axis=2)


@dataclass(frozen=True)
class LifetimePrediction(CauseSpecificPrediction):
    """Lifetime model predictions up to `to_age` (scalar or per person), or else over `years`."""

    model: LifetimeModel
    to_age: FloatArray | float | None = None

    @cached_property
    def age(self) -> FloatArray:
        return self.inputs[AGE].to_numpy(dtype=float)

    @cached_property
    def horizon_age(self) -> FloatArray:
        """Each person's age at the horizon, in years."""
        if self.to_age is None:
            return self.age + (self.horizon_days or 0) / DAYS_PER_YEAR
        return np.broadcast_to(self.to_age, len(self.age))

    def predict_years_free(self, scenario: Scenario) -> FloatArray:
        """Return the expected years alive and without the outcome, up to the horizon."""
        return self.predict_states(scenario).years_free

    def expand_to_ages(self, ages: FloatArray) -> LifetimePrediction:
        """Return a prediction with one copy of the first person for each horizon age in `ages`."""
        # Select row 0 of both the Cox model's inputs (`reference_values`) and the modifiable risk
        # factors (`factors`), once per age.
        rows = np.zeros(len(ages), int)
        people = self.people
        repeated_values = people.reference_values.iloc[rows].reset_index(drop=True)
        repeated_people = replace(
            people, reference_values=repeated_values, factors=people.factors.select_rows(rows)
        )
        return replace(self, people=repeated_people, to_age=ages)

    def iter_age_errors(self) -> Iterator[tuple[str, BoolArray]]:
        """Yield (error message, row mask) for people whose age makes the prediction impossible.

        They have already reached the horizon age, or their group's models do not cover the ages
        from now to the horizon. Each message continues a sentence that starts with the age.
        """
        yield "is not below the age that the risk is for", self.age >= self.horizon_age
        for equation in self.model.equations.values():
            message = "takes the risk outside the ages that the model covers, {} to {}"
            yield (
                message.format(*equation.age_range),
                equation.select_group_rows(self.inputs)
                & ~equation.covers_ages(self.age, self.horizon_age),
            )

    @cached_property
    def prediction_period(self) -> FloatArray:
        """Each person's age in days now and at the horizon, of shape (2, people)."""
        return age_to_days(np.array([self.age, self.horizon_age]))

    @cached_property
    def reference_period(self) -> FloatArray:
        """The next 10 years, whose net risk converts an odds or risk ratio to a hazard ratio."""
        return age_to_days(np.array([self.age, self.age + REFERENCE_HORIZON_YEARS]))

    def iter_notes(self, scenario: Scenario) -> Iterator[tuple[str, BoolArray]]:
        """Yield (note, row mask) for the general warnings, then for the lifetime assumptions.

        - The intervention effects last for life.
        - Deaths from other causes are unaffected, unless an intervention sets `other_deaths`.
        """
        yield from super().iter_notes(scenario)
        if not scenario.is_current:
            all_rows = np.ones(len(self.age), bool)
            yield LIFELONG_EFFECT_NOTE, all_rows
            if not any(
                scenario.interventions.named[name].other_deaths for name in scenario.amounts
            ):
                yield NO_COMPETING_EFFECT_NOTE, all_rows
