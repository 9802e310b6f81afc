"""Apply an intervention scenario to risk factors, and compute its effects on risk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from chariot.models.interventions import (
    LogRatios,
    apply_log_ratios,
    compute_change,
    compute_log_ratios,
    compute_step_log_ratios,
    sum_log_ratios,
)
from chariot.models.study_model import StudyModel
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.study.cohort import Predictor
from chariot.study.horizons import format_horizon
from chariot.study.interventions import InterventionsConfig

RANGE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class FactorValues:
    """Per-person modifiable risk factors, with categorical ones coded by `encode_levels`."""

    current: dict[str, NDArray]
    visit0: dict[str, NDArray]  # equal to `current` at a first visit
    already_treated: dict[str, BoolArray]  # the interventions' `unless` columns, where supplied
    height_cm: FloatArray | None

    def select_rows(self, rows: IntArray) -> FactorValues:
        """Return the risk factor values of the people at the indices `rows`."""

        def select(arrays: dict[str, NDArray]) -> dict[str, NDArray]:
            return {name: values[rows] for name, values in arrays.items()}

        height = None if self.height_cm is None else self.height_cm[rows]
        return FactorValues(
            select(self.current), select(self.visit0), select(self.already_treated), height
        )


@dataclass
class Scenario:
    """A combination of named interventions and direct changes to risk factors."""

    name: str
    interventions: InterventionsConfig
    predictors: Mapping[str, Predictor]
    amounts: dict[str, float] = field(default_factory=dict)  # by named intervention
    changes: dict[str, float] = field(default_factory=dict)  # added to continuous factors
    levels: dict[str, str] = field(default_factory=dict)  # new levels of categorical factors
    targets: dict[str, float] = field(default_factory=dict)  # upper bounds on continuous factors
    delay_years: float = 0  # years until it begins

    @property
    def is_current(self) -> bool:
        """Whether this is the scenario with no intervention, whose name is empty."""
        return not self.name

    @property
    def label(self) -> str:
        """Describe the scenario's interventions, risk factor changes and any delay, in words."""
        parts = []
        for name, quantity in self.amounts.items():
            label = self.interventions.named[name].label
            amount = self.interventions.named[name].amount
            parts.append(f"{label} ({quantity:g} {amount.unit})" if amount else label)
        values_by_verb = {
            "becomes": self.levels,
            "changes by": {
                factor_name: self._format_quantity(factor_name, change, sign="+")
                for factor_name, change in self.changes.items()
            },
            "down to": {
                factor_name: self._format_quantity(factor_name, goal)
                for factor_name, goal in self.targets.items()
            },
        }
        for verb, values in values_by_verb.items():
            parts += [
                f"{self.predictors[factor_name].title} {verb} {value}"
                for factor_name, value in values.items()
            ]
        return "; ".join(parts) + (
            f", from {format_horizon(self.delay_years)} on" if self.delay_years else ""
        )

    @property
    def needs_height(self) -> bool:
        """Whether the scenario needs each person's height.

        It does if an intervention's amount must be divided by height squared. For example, a weight
        loss in kg is converted in this way to a change in BMI.
        """
        amounts = (self.interventions.named[name].amount for name in self.amounts)
        return any(amount and amount.over_height_squared for amount in amounts)

    def compute_log_ratios(
        self, factor_values: FactorValues, risk: FloatArray
    ) -> dict[str, LogRatios]:
        """Return the log effect of each risk factor's change from the first visit to this scenario.

        Each effect is keyed by its scale: hazard ratio, odds ratio or risk ratio. `risk` is each
        person's risk before any effect is applied.

        An intervention marked `never_raises_risk` is omitted for people whose risk is lower without
        it. To find those people, every subset of such interventions is omitted in turn.
        """

        def compute_sort_key(by_factor: dict[str, LogRatios]) -> FloatArray:
            """Return each person's risk after the effects, or a value that increases with it."""
            totals_by_scale = sum_log_ratios(by_factor.values())
            if len(totals_by_scale) == 1:  # on a single scale, risk increases with the log ratio
                return next(iter(totals_by_scale.values()))
            return apply_log_ratios(risk, totals_by_scale)

        best = self._compute_log_ratios_without(omitted=(), factor_values=factor_values)
        for omitted in self._iter_omissible_subsets():
            candidate = self._compute_log_ratios_without(omitted, factor_values)
            is_lower = compute_sort_key(candidate) < compute_sort_key(best)
            best = {
                name: {
                    scale: np.where(is_lower, candidate[name][scale], log_ratios[scale])
                    for scale in log_ratios
                }
                for name, log_ratios in best.items()
            }
        return best

    def select_eligible(self, factor_values: FactorValues) -> BoolArray:
        """Return the mask of people to whom every named intervention applies."""
        person_count = len(next(iter(factor_values.current.values())))
        intervention_names = self.amounts.keys()
        masks = (self._select_applicable(name, factor_values) for name in intervention_names)
        return reduce(np.logical_and, masks, np.ones(person_count, bool))

    def compute_death_log_ratios(self, factor_values: FactorValues) -> LogRatios:
        """Return the interventions' summed log effect ratios for death from other causes.

        An intervention contributes only if it declares such an effect (`other_deaths`), and only
        for the people who are eligible for it.
        """
        return sum_log_ratios(
            {
                effect.scale: np.where(
                    self._select_applicable(name, factor_values),
                    effect.log_ratio_per_unit * amount,
                    0,
                )
            }
            for name, amount in sorted(self.amounts.items())
            if (effect := self.interventions.named[name].other_deaths)
        )

    def apply_changes(
        self, factor_values: FactorValues, omitted: tuple[str, ...] = ()
    ) -> dict[str, NDArray]:
        """Return each risk factor's per-person values under this scenario.

        1. Named interventions, except those `omitted`, apply to eligible people. Their `changes`
           shift continuous factors, and their `moves` are (from, to) levels of categorical ones.
        2. The scenario's own `changes` are added.
        3. Values above a treatment goal (`targets`) are lowered to it.
        4. Categorical factors are set to the scenario's `levels`.
        """
        new_values = dict(factor_values.current)
        # Sort so that floating-point rounding does not depend on the order of the scenario's parts.
        for name in sorted(self.amounts.keys() - set(omitted)):
            intervention = self.interventions.named[name]
            is_applicable = self._select_applicable(name, factor_values)
            amount = np.where(is_applicable, self.amounts[name], 0)
            if intervention.amount and intervention.amount.over_height_squared:
                assert factor_values.height_cm is not None
                amount = amount / (factor_values.height_cm / 100) ** 2
            for factor_name, change in intervention.changes.items():
                new_values[factor_name] = new_values[factor_name] + change * amount
            for factor_name, (_, level) in intervention.moves.items():
                new_values[factor_name] = np.where(
                    is_applicable,
                    self._get_level_index(factor_name, level),
                    new_values[factor_name],
                )
        for factor_name, change in self.changes.items():
            new_values[factor_name] = new_values[factor_name] + change
        for factor_name, target in self.targets.items():
            new_values[factor_name] = np.minimum(new_values[factor_name], target)
        for factor_name, level in self.levels.items():
            new_values[factor_name] = np.full_like(
                new_values[factor_name], self._get_level_index(factor_name, level)
            )
        return new_values

    def iter_range_violations(self, factor_values: FactorValues) -> Iterator[tuple[str, BoolArray]]:
        """Yield (message, row mask) for risk factors that the scenario takes out of valid range.

        Only changes whose size the user chose are checked, such as `sbp=-10` or `weight_loss=5`.
        A value that is already out of range is reported only if it moves further out.
        """
        changed_factors = set(self.changes)
        for name in self.amounts:
            intervention = self.interventions.named[name]
            if intervention.amount:
                changed_factors.update(intervention.changes)
        if not changed_factors:
            return
        for factor_name, new_values in self.apply_changes(factor_values).items():
            if factor_name in changed_factors and (limits := self.predictors[factor_name].range):
                low, high = limits
                current = factor_values.current[factor_name]
                is_too_low = new_values < np.minimum(current, low - RANGE_TOLERANCE)
                is_too_high = new_values > np.maximum(current, high + RANGE_TOLERANCE)
                range_text = f"{low:g} to {self._format_quantity(factor_name, high)}"
                yield (
                    f"takes {self.predictors[factor_name].title} outside the model's {range_text}",
                    is_too_low | is_too_high,
                )

    def iter_notes(self, factor_values: FactorValues) -> Iterator[tuple[str, BoolArray]]:
        """Yield (note, row mask) on people for whom the scenario has no effect or a limited one."""
        intervention_names = self.amounts.keys()
        for name in intervention_names:
            for reason, excluded in self._iter_exclusions(name, factor_values):
                yield f'"{self.interventions.named[name].label}" changes nothing {reason}', excluded
        for factor_name, new_values in self.apply_changes(factor_values).items():
            first_visit_values = factor_values.visit0[factor_name]
            # With no intervention, the only change to describe is the one since the first visit.
            start = first_visit_values if self.is_current else factor_values.current[factor_name]
            for text, mask in self._iter_factor_notes(
                factor_name, first_visit_values, start, end=new_values
            ):
                yield f"{self.predictors[factor_name].title} {text}", mask

    def _iter_factor_notes(
        self, factor_name: str, first_visit_values: NDArray, start: NDArray, end: NDArray
    ) -> Iterator[tuple[str, BoolArray]]:
        """Yield (note for the user, row mask) on a risk factor's change from `start` to `end`."""
        factor = self.interventions.factors[factor_name]
        is_changed = end != start
        # Categorical values are level indices, and `steps` lead from each level to the next. Going
        # from level 0 straight to level 2 or beyond has the effect of every step in between.
        for level_index in range(2, len(factor.levels)):
            step_labels = ", then ".join(step.label.lower() for step in factor.steps[:level_index])
            text = (
                f"going from {factor.levels[0]} to {factor.levels[level_index]} "
                f"counts as: {step_labels}"
            )
            yield text, (start == 0) & (end == level_index)
        # A target is a treatment goal, such as a blood pressure of 130 mmHg.
        if factor_name in self.targets:
            yield "is at or under the target already", start <= self.targets[factor_name]
        if self.changes.get(factor_name, 0) > 0:
            increase = self._format_quantity(factor_name, self.changes[factor_name])
            yield f"is taken to rise by {increase}", is_changed
        # When the effect is computed, values below `floor` are clamped to it.
        if factor.floor is not None:
            is_below_floor = is_changed & (np.minimum(start, end) < factor.floor)
            floor = self._format_quantity(factor_name, factor.floor)
            yield f"counts as {floor} when it is under that", is_below_floor
        # The change since the first visit is clamped to ±`cap`.
        if factor.cap is not None:
            uncapped = compute_change(
                factor.model_copy(update={"cap": None}), first_visit_values, end
            )
            is_capped = is_changed & (uncapped != compute_change(factor, first_visit_values, end))
            yield (
                f"counts as changing by {self._format_quantity(factor_name, factor.cap)} at most",
                is_capped,
            )

    def _format_quantity(self, predictor_name: str, number: float, sign: str = "") -> str:
        """Format `number` with the predictor's unit; `sign="+"` always shows the sign."""
        text = f"{number:{sign}g}".replace("-", "−")
        return f"{text} {self.predictors[predictor_name].unit or ''}".strip()

    def _iter_omissible_subsets(self) -> Iterator[tuple[str, ...]]:
        """Yield every non-empty subset of the scenario's interventions marked `never_raises_risk`.

        The caller tries omitting each subset, to find whether that lowers a person's risk.
        """
        names = sorted(
            name for name in self.amounts if self.interventions.named[name].never_raises_risk
        )
        for size in range(1, len(names) + 1):
            yield from combinations(names, size)

    def _compute_log_ratios_without(
        self, omitted: tuple[str, ...], factor_values: FactorValues
    ) -> dict[str, LogRatios]:
        """Return each risk factor's log effect ratios, leaving out the `omitted` interventions.

        The ratios compare the factor's value under this scenario with its first-visit value.
        """
        new_values = self.apply_changes(factor_values, omitted)
        log_ratios = {}
        for name, factor in self.interventions.factors.items():
            # Only a categorical factor has `steps`, the transitions between its levels.
            compute_ratios = compute_step_log_ratios if factor.steps else compute_log_ratios
            log_ratios[name] = compute_ratios(factor, factor_values.visit0[name], new_values[name])
        return log_ratios

    def _iter_exclusions(
        self, name: str, factor_values: FactorValues
    ) -> Iterator[tuple[str, BoolArray]]:
        """Yield (reason, row mask) for the people to whom intervention `name` does not apply.

        There are two reasons:

        - The person already has the treatment. `intervention.unless` names the column that says so.
        - The person is not at the level that the intervention changes. For example, only a current
          smoker can stop smoking.
        """
        intervention = self.interventions.named[name]
        if intervention.unless in factor_values.already_treated:
            reason = f"for someone already recorded with {intervention.unless}"
            yield reason, factor_values.already_treated[intervention.unless]
        for factor_name, (from_level, _to_level) in intervention.moves.items():
            reason = f"unless {self.predictors[factor_name].title} is {from_level}"
            from_index = self._get_level_index(factor_name, from_level)
            yield reason, factor_values.current[factor_name] != from_index

    def _select_applicable(self, name: str, factor_values: FactorValues) -> BoolArray:
        """Return the mask of people to whom intervention `name` applies."""
        return ~np.any(
            [excluded for _, excluded in self._iter_exclusions(name, factor_values)], axis=0
        )

    def _get_level_index(self, factor_name: str, level: str) -> int:
        return self.interventions.factors[factor_name].levels.index(level)


def build_null_scenario(model: StudyModel) -> Scenario:
    """Return the scenario, with an empty name, in which every risk factor keeps its current value.

    A predictor with no declared range gets the range observed in the development data.
    """
    predictors = {
        predictor.name: predictor.model_copy(
            update={"range": predictor.range or model.get_observed_range(predictor.name)}
        )
        for predictor in model.predictors
    }
    return Scenario("", model.interventions.select_available(predictors), predictors)
