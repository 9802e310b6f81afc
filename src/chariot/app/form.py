"""The calculator form's fields and horizons, and its default, example and follow-up values."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from chariot.app.fields import CHOLESTEROL_UNITS, FormData, NumberField, list_input_units
from chariot.models.horizons import days_to_years
from chariot.models.interventions import (
    LogRatios,
    apply_log_ratios,
    compute_log_ratios,
    sum_log_ratios,
)
from chariot.models.prediction import DEFAULT_HORIZON_YEARS, build_example_people
from chariot.models.prediction_input import (
    BMI,
    HEIGHT,
    VISIT0_SUFFIX,
    WEIGHT,
    can_derive_bmi,
    list_imputable_columns,
    list_optional_columns,
    list_required_columns,
)
from chariot.models.scenarios import build_null_scenario
from chariot.models.study_model import StudyModel
from chariot.study.base import to_horizon_days
from chariot.study.cohort import Predictor
from chariot.study.horizons import format_horizon
from chariot.study.interventions import Intervention

MAX_HORIZON_YEARS = 50
SHORT_HORIZON_DAYS = (7, 30, 90, 182)  # the last is 6 months
LONG_FOLLOW_UP_YEARS = 5  # a model that reaches this horizon offers no `SHORT_HORIZON_DAYS`
DEFAULT_HORIZON_AGE = 90

# Inputs from which non-HDL cholesterol is derived: (title, limits in mmol/L).
LIPIDS = {"total": ("Total cholesterol", (1, 25)), "hdl": ("HDL cholesterol", (0.1, 6))}
NOMINAL_RISK = 0.1  # risk at which an intervention's effects on different scales are combined


@dataclass(frozen=True)
class HorizonOption:
    """A prediction horizon: a number of years, an end age or, for a binary outcome, neither."""

    years: float | None = None
    to_age: int | None = None

    @property
    def key(self) -> str:
        """The value that identifies this horizon in the HTML form, such as "10" or "to-90"."""
        return f"to-{self.to_age}" if self.to_age else str(self.years or "")

    @property
    def label(self) -> str:
        return format_horizon(self.years) if self.years else f"To age {self.to_age}"

    @property
    def phrase(self) -> str:
        """The words that follow "Risk", such as "within 10 years"; empty for a binary outcome."""
        if self.to_age:
            return f"by the age of {self.to_age}"
        return f"within {self.label}" if self.years else ""


def list_horizon_options(model: StudyModel) -> list[HorizonOption]:
    """Return the prediction horizons that the calculator offers for `model`.

    - A model of a binary outcome has one option, which is no horizon.
    - A lifetime model offers 5 years, 10 years, and risk up to every fifth age.
    - Any other model offers each whole number of years that it covers.
    - A published equation also offers the horizons at which its baseline hazard is tabulated.
    - A model with short follow-up also offers some days and months.
    - A model that covers no whole year or tabulated horizon offers its longest horizon.
    """
    if not model.has_horizon:
        return [HorizonOption()]
    if model.age_range:
        min_age, max_age = model.age_range
        ages = [age for age in range(min_age + 1, max_age) if age % 5 == 0]
        return [
            HorizonOption(5),
            HorizonOption(10),
            *(HorizonOption(to_age=age) for age in (*ages, max_age)),
        ]
    days = {to_horizon_days(years) for years in range(1, MAX_HORIZON_YEARS + 1)}
    days.update(day for equation in model.equations.values() for day in equation.tabulated_days)
    if not any(map(model.supports_horizon, days)):
        days.add(model.last_day)
    if model.last_day < to_horizon_days(LONG_FOLLOW_UP_YEARS):
        days.update(SHORT_HORIZON_DAYS)
    supported_days = sorted(filter(model.supports_horizon, days)) or [model.last_day]
    return [HorizonOption(days_to_years(day)) for day in supported_days]


def select_default_horizon(options: list[HorizonOption]) -> HorizonOption:
    """Return the default horizon if it is in `options`, and otherwise the last option.

    If the options end with ages, as in "to age 90", the default is an age.
    """
    default = (
        HorizonOption(to_age=DEFAULT_HORIZON_AGE)
        if options[-1].to_age
        else HorizonOption(years=DEFAULT_HORIZON_YEARS)
    )
    return default if default in options else options[-1]


class CalculatorForm:
    """The fields, units and horizons that the calculator offers for one model."""

    def __init__(self, model: StudyModel) -> None:
        """Derive the form's input columns, interventions and numeric fields from `model`.

        `model_id` is a short hash that identifies the model when a user saves a completed form.
        The "plan" is the part of the form for choosing interventions and goals for risk factors.
        """
        self.model = model
        # Saved visits store this id. Earlier imports of the same model lack the excluded field.
        model_json = model.model_dump_json(exclude={"source": {"extends_chariot"}})
        self.model_id = hashlib.sha256(model_json.encode()).hexdigest()[:16]
        # The scenario with no change lists the interventions that this model's predictors allow.
        null_scenario = build_null_scenario(model)
        self.interventions = null_scenario.interventions
        self.unavailable_reasons = list(
            model.interventions.find_unavailable(null_scenario.predictors).values()
        )
        calendar_time_name = model.calendar and model.calendar.variable
        self.columns = {
            column.name: column
            for column in (*list_required_columns(model), *list_optional_columns(model))
            if column.name != calendar_time_name  # calendar time always takes its default
        }
        self.horizons = list_horizon_options(model)
        self.has_plan = bool(model.interventions.factors)
        self.can_derive_bmi = can_derive_bmi(model)
        self.imputable_columns = list_imputable_columns(model)
        self.lipid_fields = {
            name: _build_lipid_fields(column) for name, column in self.columns.items()
        }
        self.number_fields = {
            field.name: field
            for field in (
                *self._iter_person_fields(),
                *self._iter_plan_fields(null_scenario.predictors),
            )
        }

    def _iter_person_fields(self) -> Iterator[NumberField]:
        """Yield a form field for each continuous predictor.

        Non-HDL cholesterol also gets fields for total and HDL cholesterol, to derive it from.
        """
        for name, column in self.columns.items():
            yield from self.lipid_fields[name]
            if column.type == "number":
                units = list_input_units(column.unit, column.range, bool(column.lipid))
                yield NumberField(name, column.title, units, column.range, column.hint)

    def _iter_plan_fields(self, predictors: Mapping[str, Predictor]) -> Iterator[NumberField]:
        """Yield the numeric form fields of the treatment plan.

        - `amount-NAME`: an intervention's amount, such as kg of weight loss.
        - `target-NAME`: the treatment goal for a continuous risk factor, such as blood pressure.
        """
        for name, intervention in self.interventions.named.items():
            if amount := intervention.amount:
                changed_predictors = (predictors[key] for key in intervention.changes)
                is_cholesterol = any(
                    predictor.lipid and predictor.unit == amount.unit
                    for predictor in changed_predictors
                )
                valid_range = (0, amount.most)
                # A cholesterol amount can be entered in either mmol/L or mg/dL.
                units = list_input_units(amount.unit, valid_range, is_cholesterol)
                yield NumberField(f"amount-{name}", intervention.label, units, valid_range)
        for name, factor in self.interventions.factors.items():
            if factor.effect:  # only continuous factors have a per-unit effect
                column = predictors[name]
                units = list_input_units(
                    column.unit, column.range, is_cholesterol=bool(column.lipid)
                )
                yield NumberField(f"target-{name}", f"{column.title} target", units, column.range)

    @property
    def sections(self) -> dict[str, list[Predictor]]:
        """The input columns by section of the page; derivable columns, such as BMI, come last.

        The sections are general details ("about"), modifiable risk factors, body size, binary
        predictors ("flags") and first-visit values.
        """
        sections: dict[str, list[Predictor]] = {
            name: [] for name in ("about", "factors", "size", "flags", "first_visit")
        }
        for name, column in self.columns.items():
            if name.endswith(VISIT0_SUFFIX):
                section = "first_visit"
            elif name in (HEIGHT.name, WEIGHT.name, BMI) and column.type == "number":
                section = "size"
            elif name in self.interventions.factors:
                section = "factors"
            else:
                section = "flags" if column.type == "flag" else "about"
            sections[section].append(column)
        for columns in sections.values():
            columns.sort(key=lambda column: len(self.list_alternative_fields(column.name)))
        return sections

    def list_alternative_fields(self, name: str) -> list[str]:
        """Return the form fields that the user can fill in instead of the column `name`.

        Weight can replace BMI. Total and HDL cholesterol together can replace non-HDL cholesterol.
        """
        if self.can_derive_bmi and name.removesuffix(VISIT0_SUFFIX) == BMI:
            visit_suffix = name.removeprefix(BMI)  # empty, except for a first-visit value
            return [WEIGHT.name + visit_suffix]
        return [number_field.name for number_field in self.lipid_fields[name]]

    def list_conflicting_fields(self, name: str) -> list[str]:
        """Return the fields that must be empty if the field `name` is filled in.

        For example, weight is an alternative to BMI, so each of the two conflicts with the other.
        """
        if name in self.columns and (alternatives := self.list_alternative_fields(name)):
            return alternatives
        return [column for column in self.columns if name in self.list_alternative_fields(column)]

    def format_field_title(self, name: str) -> str:
        """Return the title of the form field `name` for an error message, with any alternatives.

        A field named `target-X` has the treatment goal for risk factor X. If `name` matches no
        column at all, it is the free-text box "Other scenarios".
        """
        if name in self.columns and self.list_alternative_fields(name):
            alternatives = "total and HDL" if self.lipid_fields[name] else "height and weight"
            return f"{self.columns[name].title}, or {alternatives}"
        if field := self.number_fields.get(name) or self.columns.get(name):
            return field.title
        column = self.columns.get(name.removeprefix("target-"))
        return f"{column.title} target" if column else "Other scenarios"

    def is_harmful(self, intervention: Intervention) -> bool:
        """Return whether `intervention` would raise a typical risk, `NOMINAL_RISK`.

        Its `changes` shift continuous risk factors, and its `moves` are (from, to) levels of
        categorical ones. Limits on an effect, which depend on the person's values, are ignored.
        """
        factors = self.interventions.factors
        log_ratios: list[LogRatios] = [
            {effect.scale: np.array(change * effect.log_ratio_per_unit)}
            for name, change in intervention.changes.items()
            if (effect := factors[name].effect)
        ]
        log_ratios += [
            compute_log_ratios(factors[name], *transition)
            for name, transition in intervention.moves.items()
        ]
        return bool(apply_log_ratios(NOMINAL_RISK, sum_log_ratios(log_ratios)) > NOMINAL_RISK)

    def build_defaults(self) -> FormData:
        """Return a blank form with the default horizon and each intervention's `usual` amount."""
        return {"horizon-years": select_default_horizon(self.horizons).key} | {
            f"amount-{name}": f"{intervention.amount.usual:g}"
            for name, intervention in self.interventions.named.items()
            if intervention.amount
        }

    def build_example(self) -> FormData:
        """Return a form filled with the model's example person at their first visit.

        Binary predictors (type "flag") that are 0 are left out, so their checkboxes stay unchecked.
        """
        person = next(iter(build_example_people(self.model)), {})
        return self.build_defaults() | {
            name: value if isinstance(value, str) else f"{value:g}"
            for name, value in person.items()
            if name in self.columns and (value or self.columns[name].type != "flag")
        }

    def build_follow_up(self, form_data: FormData) -> FormData:
        """Return the initial form data of a follow-up visit, from the first visit's `form_data`.

        Each value is copied to two fields: for example, `sbp` to the current value `sbp` and to the
        first-visit value `sbp_visit0`. The selected interventions are cleared.
        """
        fields = [field for name in self.columns for field in self._list_input_names(name)]
        retained_fields = (*fields, "horizon-years", "fill-missing", "model-id")
        source_by_field = {field: field.removesuffix(VISIT0_SUFFIX) for field in retained_fields}
        copied = {
            field: form_data[source]
            for field, source in source_by_field.items()
            if source in form_data
        }
        return self.build_defaults() | copied | {"follow-up": "1"}

    def is_for_another_model(self, form_data: FormData) -> bool:
        """Return whether `form_data` was entered for a different model, as a saved visit may be."""
        return form_data.get("model-id", self.model_id) != self.model_id

    def drop_incompatible_values(self, form_data: FormData) -> FormData:
        """Remove the values that this form cannot accept from data entered for another model.

        These are measurements in a unit that the form does not offer, and an unsupported horizon.
        Removed fields get their defaults, if they have any.
        """
        incompatible = [
            number_field
            for number_field in self.number_fields.values()
            if number_field.has_unknown_unit(form_data)
        ]
        dropped = {field for number_field in incompatible for field in number_field.input_names}
        if form_data.get("horizon-years") not in [horizon.key for horizon in self.horizons]:
            dropped.add("horizon-years")
        return self.build_defaults() | {
            name: text for name, text in form_data.items() if name not in dropped
        }

    def _list_input_names(self, name: str) -> list[str]:
        """Return the names of all HTML inputs for column `name`, including its unit selector.

        For non-HDL cholesterol, this includes the inputs for total and HDL cholesterol.
        """
        if name not in self.number_fields:
            return [name]
        return [
            field
            for number_field in (self.number_fields[name], *self.lipid_fields[name])
            for field in number_field.input_names
        ]


def _build_lipid_fields(column: Predictor) -> list[NumberField]:
    """Return total and HDL cholesterol fields if `column` is non-HDL cholesterol, else none."""
    matching_units = [
        unit for unit in CHOLESTEROL_UNITS if unit.name.casefold() == (column.unit or "").casefold()
    ]
    if column.type != "number" or column.lipid != "non_hdl" or not matching_units:
        return []
    units = list_input_units(column.unit, None, is_cholesterol=True)
    mmol_per_model_unit = matching_units[0].factor  # the limits in `LIPIDS` are in mmol/L
    title_suffix = " at the first visit" if column.name.endswith(VISIT0_SUFFIX) else ""
    return [
        NumberField(
            f"{lipid}-{column.name}",
            title + title_suffix,
            units,
            (low / mmol_per_model_unit, high / mmol_per_model_unit),
        )
        for lipid, (title, (low, high)) in LIPIDS.items()
    ]
