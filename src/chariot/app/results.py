"""View models for the calculator's results panel: its bars, pictograms and chart by age."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from chariot.app.submission import FormSubmission
from chariot.models.cause_specific_prediction import LIFELONG_EFFECT_NOTE, NO_COMPETING_EFFECT_NOTE
from chariot.models.prediction_input import VISIT0_SUFFIX
from chariot.models.scenario_parsing import parse_scenario
from chariot.models.scenario_prediction import PredictionByAge, ScenarioPrediction
from chariot.models.scenarios import Scenario
from chariot.stats.arrays import FloatArray
from chariot.study.cohort import SEX

MAX_AGE_TICKS = 7
MAX_RISK_TICKS = 5

# Notes that are displayed with the lifetime gain instead of in the general list.
ASSUMPTION_NOTES = (LIFELONG_EFFECT_NOTE, NO_COMPETING_EFFECT_NOTE)


@dataclass(frozen=True)
class RiskLine:
    """One scenario's cumulative risk curve."""

    label: str
    kind: str  # CSS class: "now" or "plan"
    risks: FloatArray  # at each of `AgeChart.ages`
    limits: FloatArray | None  # lower and upper 95% limits, shape (2, ages)


class AgeChart:
    """A chart of cumulative risk by age, with and without the selected interventions (the plan).

    Coordinates are percentages of the width and height, so text does not shrink on small screens.
    """

    def __init__(self, result: PredictionByAge, plan: Scenario | None) -> None:
        """Compute the risk curves at each birthday up to the horizon, and the risk axis ticks.

        `plan` is the scenario that combines all the interventions selected in the form, if any.
        """
        start_age = float(result.age[0])
        end_age = float(result.horizon_age[0])
        # Subtract 0.01 so that an `end_age` very close to a birthday is not plotted twice.
        self.ages = np.array(
            [start_age, *range(math.floor(start_age) + 1, math.ceil(end_age - 0.01)), end_age]
        )
        by_age = result.expand_to_ages(self.ages[1:])

        def build_line(label: str, kind: str, scenario: Scenario) -> RiskLine:
            """Return the scenario's risk curve, which starts from 0 at the current age.

            `kind` is the curve's CSS class. The 95% limits are omitted if any of them is NaN.
            """
            has_limits = by_age.model.has_intervals
            limits = (
                np.pad(by_age.compute_interval(scenario), [(0, 0), (1, 0)]) if has_limits else None
            )
            if limits is not None and np.isnan(limits).any():
                limits = None
            return RiskLine(label, kind, np.append(0, by_age.predict_risk(scenario)), limits)

        self.lines = [build_line("If nothing changes", "now", by_age.current_scenario)]
        self.lines += [build_line("With the plan", "plan", plan)] if plan else []
        max_risk = max(
            (line.risks if line.limits is None else line.limits).max() for line in self.lines
        )
        step = next(step for step in (2, 5, 10, 20) if 100 * max_risk <= step * MAX_RISK_TICKS)
        # The axis extends to at least 10%, so that a small risk does not look large.
        self.percent_ticks = range(0, max(10, math.ceil(100 * max_risk)) + step, step)

    @property
    def tick_indices(self) -> list[int]:
        """Indices in `ages` of the axis ticks: multiples of a round step, and the last age.

        A tick within a twelfth of the axis from the last age is omitted, so labels do not overlap.
        """
        age_span = self.ages[-1] - self.ages[0]
        step = next((step for step in (1, 2, 5, 10) if age_span <= step * MAX_AGE_TICKS), 20)
        is_tick = (self.ages[-1] - self.ages > age_span / 12) & (self.ages % step == 0)
        return [*np.flatnonzero(is_tick).tolist(), len(self.ages) - 1]

    def format_x(self, age: float) -> str:
        """Return the x coordinate of `age`, as a percentage of the chart's width."""
        return f"{100 * (age - self.ages[0]) / (self.ages[-1] - self.ages[0]):.2f}"

    def format_y(self, risk: float) -> str:
        """Return the y coordinate of `risk`, as a percentage of the height from the top.

        `risk` is a probability, and the top of the axis is the last tick, which is a percentage.
        """
        return f"{100 - 100 * 100 * risk / self.percent_ticks[-1]:.2f}"

    def format_points(self, risks: FloatArray) -> list[str]:
        """Return the SVG "x,y" point of the risk at each age."""
        pairs = zip(self.ages, risks, strict=True)
        return [f"{self.format_x(age)},{self.format_y(risk)}" for age, risk in pairs]


@dataclass(frozen=True)
class RiskBar:
    """One scenario's row in the risk bar chart."""

    label: str
    risk: float
    kind: str  # CSS class: "unchanged", "now", "option" or "plan"
    change: float | None = None  # risk difference from the current risk
    limits: tuple[float, float] | None = None
    years_gained: float | None = None  # event-free years, for a lifetime model

    @property
    def gain_text(self) -> str:
        """The event-free time gained, rounded to whole months or tenths of a year."""
        years = self.years_gained or 0
        months = round(12 * abs(years))
        direction = "more" if years > 0 else "less"
        if not months:
            return f"under a month {direction}" if abs(years) > 1e-9 else "no more time"
        duration = (
            f"{months} month{('s' if months > 1 else '')}"
            if months < 12
            else f"{abs(years):.1f} years"
        )
        return f"{duration} {direction}"


@dataclass(frozen=True)
class IconArray:
    """A risk shown as affected people out of 100, compared with the preceding icon array."""

    bar: RiskBar
    affected_count: int
    previous_count: int

    def classify_icon(self, index: int) -> str:
        """Return the CSS class of the person icon at `index`, out of 100.

        An icon is "affected" if it has the event both here and in the preceding icon array, "added"
        if only here, "spared" if only in the preceding array, and "well" if in neither.
        """
        if index < self.affected_count:
            return "affected" if index < self.previous_count else "added"
        return "spared" if index < self.previous_count else "well"


@dataclass(frozen=True)
class FactorContribution:
    """One risk factor's contribution to a change in risk."""

    factor: str
    change_text: str  # the factor's values, as "before → after"
    change: float


class ResultView:
    """One person's prediction, formatted for the results template."""

    def __init__(self, result: ScenarioPrediction, submission: FormSubmission) -> None:
        """Build the bar chart of the current and scenario risks, and any chart of risk by age.

        `plan` is the scenario that combines all interventions selected in the form, if any.
        `is_follow_up` means that the form also has values from the person's first visit. An extra
        bar then shows the risk had those values not changed.
        """
        self.result = result
        self.submission = submission
        self.columns = submission.form.columns
        self.is_follow_up = result.people.is_follow_up
        self.plan = next(
            (
                scenario
                for scenario in result.scenarios
                if scenario.name == submission.plan.combined_scenario
            ),
            None,
        )
        self.current_bar = RiskBar(
            label="Now" if self.is_follow_up else "Today",
            risk=self._predict_risk(result.current_scenario),
            kind="now",
            limits=self._compute_confidence_limits(result.current_scenario),
        )
        self.bars = [self.current_bar, *map(self._build_bar, result.scenarios)]
        self.plan_bar = next((bar for bar in self.bars if bar.kind == "plan"), None)
        self.chart = AgeChart(result, self.plan) if isinstance(result, PredictionByAge) else None
        if self.is_follow_up:
            reference_risk = float(result.risk_without_change[0])
            self.bars.insert(0, RiskBar("Had nothing changed", reference_risk, kind="unchanged"))

    @property
    def axis_max(self) -> float:
        """The risk axis limit: a multiple of 0.1, at least 0.1 so that small risks look small."""
        max_risk = max(bar.limits[1] if bar.limits else bar.risk for bar in self.bars)
        return max(1, math.ceil(10 * max_risk)) / 10

    @property
    def has_exact_effects(self) -> bool:
        """Whether no intervention effect has a confidence interval."""
        # `iter_perturbations` yields one item for each effect that has an interval.
        return not any(self.result.current_scenario.interventions.iter_perturbations())

    @property
    def icon_arrays(self) -> list[IconArray]:
        """Pictograms of affected people out of 100, each compared with the one before it.

        They show the risk had nothing changed since the first visit (at a follow-up only), the
        current risk, and the risk with all selected interventions (the plan).
        """
        bars = [bar for bar in self.bars if bar.kind in ("unchanged", "now")]
        if self.plan_bar:
            bars.append(replace(self.plan_bar, label="With the plan"))
        affected_counts = [math.floor(100 * bar.risk + 0.5) for bar in bars]
        previous_counts = [affected_counts[0], *affected_counts[:-1]]
        return list(map(IconArray, bars, affected_counts, previous_counts, strict=True))

    @property
    def contribution_tables(self) -> dict[str, list[FactorContribution]]:
        """Tables of each risk factor's contribution to a change in risk, keyed by heading.

        - From the first visit (`visit0`) to now.
        - From now to after the selected interventions (the plan).
        - From now to the factor's lowest-risk value, with the other factors unchanged.
        """
        factors = self.result.people.factors
        current_scenario = self.result.current_scenario
        tables = {}
        if self.is_follow_up:
            tables["Since the first visit"] = self._list_contributions(
                current_scenario, factors.visit0
            )
        if self.plan:
            tables["In the plan"] = self._list_contributions(self.plan, factors.current)
        tables["Each alone, at its best"] = [
            contribution
            for name in current_scenario.interventions.factors
            for contribution in self._list_best_case_contributions(name)
        ]
        return {
            heading: contributions for heading, contributions in tables.items() if contributions
        }

    @property
    def warnings(self) -> list[str]:
        """The notes that apply to every scenario: imputed values, and limitations of the model.

        A limitation (`caveat`) has technical wording (`text`) and may have lay wording (`plain`),
        which is preferred. `VISIT0_SUFFIX` marks a value from the person's first visit.
        """
        imputation_notes = [
            f"{self.columns[name].title} was not given, so "
            + (
                "no change in it is counted"
                if name.endswith(VISIT0_SUFFIX)
                else f"{self._format_value(name)} stands in for it"
            )
            for name in self.result.people.imputed_masks
        ]
        equations = self.result.model.equations.values()
        lay_texts = {
            caveat.text: caveat.plain for equation in equations for caveat in equation.caveats
        }
        model_notes = (
            lay_texts.get(text) or text
            for text, _ in self.result.iter_notes(self.result.current_scenario)
        )
        return list(dict.fromkeys([*imputation_notes, *model_notes]))

    @property
    def notes(self) -> list[str]:
        """Notes on the selected interventions, except those shown as warnings or assumptions."""
        displayed = (*ASSUMPTION_NOTES, *self.warnings)
        return [
            *self.submission.plan.notes,
            *(note for note in self._change_notes if note not in displayed),
        ]

    @cached_property
    def derived_value_notes(self) -> dict[str, str]:
        """For each empty form field, a note giving the value that was used instead.

        The value is either imputed, or derived from alternative fields, as BMI is from weight.
        """
        submission = self.submission
        imputed = self.result.people.imputed_masks
        entered_numbers = submission.person.numbers
        derived = {
            name: f"Worked out: {self._format_value(name)}"
            for name in submission.person.values
            if submission.form.list_alternative_fields(name) and name not in entered_numbers
        }
        return derived | {
            name: f"Not known; taken as {self._format_value(name)}" for name in imputed
        }

    @property
    def assumptions(self) -> list[str]:
        """The assumptions behind the lifetime gain, such as that an effect lasts for life."""
        return [text for text in self._change_notes if text in ASSUMPTION_NOTES]

    @cached_property
    def _change_notes(self) -> list[str]:
        """The distinct notes on the requested interventions, such as that one has no effect."""
        notes = [
            text
            for scenario in self.result.scenarios
            for text, _row_mask in self.result.iter_notes(scenario)
        ]
        return list(dict.fromkeys(notes))

    @property
    def input_summary(self) -> list[tuple[str, str]]:
        """(title, value) pairs of all inputs to the prediction, for the printed page.

        Current values come first, then any values from the first visit (`VISIT0_SUFFIX`). The last
        pair lists the binary predictors (type "flag") whose checkboxes were checked.
        """
        submission = self.submission
        form = self.submission.form
        entries = []
        checked_titles = []
        for name in sorted(submission.person.values, key=lambda name: name.endswith(VISIT0_SUFFIX)):
            column = self.columns[name]
            required_sex = column.only  # None if the predictor applies to both sexes
            person_sex = submission.person.values.get(SEX.name, required_sex)
            if required_sex not in (None, person_sex):
                continue
            if column.type == "flag":
                if submission.person.values[name] != "0":  # "0" is unchecked
                    checked_titles.append(column.title)
                continue
            # Non-HDL cholesterol may be entered as total and HDL cholesterol (`lipid_fields`).
            fields = (
                *form.lipid_fields[name],
                *([form.number_fields[name]] if name in form.number_fields else ()),
            )
            entered_fields = [field for field in fields if field.name in submission.person.numbers]
            entries += [
                (field.title, field.format_input(submission.form_data)) for field in entered_fields
            ]
            if name in self.result.people.imputed_masks:
                entries.append((column.title, f"not known; taken as {self._format_value(name)}"))
            elif column.levels or name in self.derived_value_notes:
                entries.append((column.title, self._format_value(name)))
        if any(column.type == "flag" for column in self.columns.values()):
            entries.append(("History and treatment", ", ".join(checked_titles) or "nothing ticked"))
        return entries

    def _predict_risk(self, scenario: Scenario) -> float:
        """Return the risk under `scenario` of the one person in the prediction."""
        return float(self.result.predict_risk(scenario)[0])

    def _build_bar(self, scenario: Scenario) -> RiskBar:
        """Return the chart bar of `scenario`: its risk, confidence interval and change in risk.

        Its kind is "plan" if it combines all the selected interventions, and otherwise "option".
        """
        risk = self._predict_risk(scenario)
        is_plan = scenario is self.plan
        label = self.submission.plan.labels[scenario.name]
        kind = "plan" if is_plan else "option"
        change = risk - self.current_bar.risk
        return RiskBar(
            label,
            risk,
            kind,
            change,
            self._compute_confidence_limits(scenario),
            self._compute_years_gained(scenario),
        )

    def _compute_confidence_limits(self, scenario: Scenario) -> tuple[float, float] | None:
        """Return the 95% limits of the scenario's risk, or None if they are unavailable."""
        if not self.result.model.has_intervals:
            return None
        lower, upper = self.result.compute_interval(scenario)[:, 0]
        return None if math.isnan(lower) else (lower, upper)

    def _compute_years_gained(self, scenario: Scenario) -> float | None:
        """Return the event-free years gained under `scenario`; None unless a lifetime model."""
        if not isinstance(result := self.result, PredictionByAge):
            return None
        return float(
            result.predict_years_free(scenario)[0]
            - result.predict_years_free(self.result.current_scenario)[0]
        )

    def _list_contributions(
        self, scenario: Scenario, start: dict[str, Any]
    ) -> list[FactorContribution]:
        """Return the contribution to the change in risk of each factor that `scenario` changes.

        `start` maps each risk factor to its value before the change, as a one-element array.
        """
        factors = self.result.people.factors
        end = scenario.apply_changes(factors)
        return [
            FactorContribution(
                self.columns[name].title,
                self._format_change(name, start[name][0], end[name][0]),
                float(contribution[0]),
            )
            for name, contribution in self.result.compute_contributions(scenario).items()
            if end[name][0] != start[name][0]
        ]

    def _list_best_case_contributions(self, name: str) -> list[FactorContribution]:
        """Return the change in risk from setting the risk factor `name` to its lowest-risk value.

        - Categorical factor: try each level but the first (such as never smoked), as nobody can
          return to it.
        - Continuous factor: try its `floor`, below which there is no further benefit.

        The result is empty if the current value already has the lowest risk.
        """
        factor = self.result.current_scenario.interventions.factors[name]
        candidates = [
            parse_scenario(f"{name}={level}", self.result.model) for level in factor.levels[1:]
        ]
        if factor.floor is not None:
            candidates.append(
                replace(self.result.current_scenario, name=name, targets={name: factor.floor})
            )
        best = min([self.result.current_scenario, *candidates], key=self._predict_risk)
        if best.is_current:
            return []
        return self._list_contributions(best, self.result.people.factors.current)

    def _format_value(self, name: str) -> str:
        """Format the value used for column `name`, in the unit selected in the form."""
        value = self.result.people.table.values[name].iloc[0]
        if field := self.submission.form.number_fields.get(name):
            return field.get_unit(self.submission.form_data).format_quantity(value)
        if isinstance(value, str):
            return value
        return "yes" if value else "no"

    def _format_change(self, name: str, before: Any, after: Any) -> str:
        """Format a change in risk factor `name` as "before → after", in the selected unit.

        Categorical values are level indices. A unit is written once, at the end, unless it has two
        parts (a `minor_symbol`), as with stones and pounds.
        """
        if levels := self.result.current_scenario.interventions.factors[name].levels:
            return f"{levels[before]} → {levels[after]}"
        unit = self.submission.form.number_fields[name].get_unit(self.submission.form_data)
        format_before = unit.format_quantity if unit.minor_symbol else unit.format_number
        return f"{format_before(before)} → {unit.format_quantity(after)}"
