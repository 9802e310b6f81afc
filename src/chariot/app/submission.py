"""Parse and validate a submitted form, and predict its risks."""

import math

import pandas as pd

from chariot.app.fields import FormData
from chariot.app.form import CalculatorForm, HorizonOption, select_default_horizon
from chariot.cohort.inputs.cell_errors import CellError
from chariot.cohort.inputs.values import EMPTY_CELL_MESSAGE
from chariot.errors import InputError
from chariot.models.prediction import ScenarioOutOfRangeError, predict_scenarios
from chariot.models.prediction_input import BMI, HEIGHT, VISIT0_SUFFIX
from chariot.models.scenario_parsing import parse_scenario
from chariot.models.scenario_prediction import ScenarioPrediction
from chariot.study.cohort import AGE, SEX

MAX_CUSTOM_SCENARIOS = 20

IDENTITY_PREFIX = "was-"  # prefix of the hidden fields that store first-visit characteristics

# Plausible (min, max) changes. Age can appear to fall if only one visit gives it in whole years.
CHANGE_TOLERANCES = {AGE: (-0.99, 10), HEIGHT.name: (-5, 5)}


class PersonInput:
    """One person's predictor values in the model's units, with the errors in each field."""

    def __init__(self, form: CalculatorForm, form_data: FormData) -> None:
        """Parse the value of each predictor from the submitted `form_data`.

        A predictor may instead be derived from alternative fields. For example, the user can enter
        total and HDL cholesterol (`lipid_fields`) in place of non-HDL cholesterol.
        """
        self._form = form
        self._form_data = form_data
        self.errors: dict[str, str] = {}  # by field
        self.numbers: dict[str, float] = {}  # by field, for valid non-empty numeric fields
        # Maps a predictor that could not be derived to the empty field that it needs.
        self.missing_dependencies: dict[str, str] = {}
        self.values: dict[str, float | str | None] = {}  # by predictor
        for name, column in form.columns.items():
            # Values from the first visit (visit 0) are needed only at a follow-up visit.
            if name.endswith(VISIT0_SUFFIX) and "follow-up" not in form_data:
                continue
            if column.type == "number":
                for field in (*form.lipid_fields[name], form.number_fields[name]):
                    if (number := field.read_value(form_data, self.errors)) is not None:
                        self.numbers[field.name] = number
                self.values[name] = self.numbers.get(name)
            else:
                # A binary predictor ("flag") is a checkbox, which browsers omit if unchecked.
                self.values[name] = form_data.get(name, "0" if column.type == "flag" else None)
        for name in self.values:
            if any(
                alternative in self.numbers for alternative in form.list_alternative_fields(name)
            ):
                self._derive_value(name)

    def _derive_value(self, name: str) -> None:
        """Handle a predictor `name` for which the user filled in alternative fields.

        Non-HDL cholesterol is computed here, as total minus HDL. BMI is computed later, from weight
        and height, so here its fields are only checked.
        """
        lipids = [lipid_field.name for lipid_field in self._form.lipid_fields[name]]
        required_fields = lipids or [HEIGHT.name]  # for BMI, the user has entered a weight
        field = self._form.number_fields[name]
        if name in self.numbers:  # the predictor was also entered directly
            self.errors[name] = (
                f"Give either {'total and HDL or this' if lipids else 'weight or BMI'}"
            )
        elif missing := [required for required in required_fields if required not in self.numbers]:
            # Ask for the empty field. Imputing the predictor would ignore what the user entered.
            self.missing_dependencies[name] = missing[0]
        elif lipids:
            total, hdl = (self.numbers[field_name] for field_name in lipids)
            if hdl < total and field.is_in_range(total - hdl):
                self.values[name] = total - hdl
            else:
                non_hdl_text = (
                    self._form.number_fields[lipids[0]]
                    .get_unit(self._form_data)
                    .format_quantity(total - hdl)
                )
                self.errors[lipids[0]] = (
                    f"Total less HDL is {non_hdl_text}, which the model cannot take"
                )


class PlanInput:
    """The intervention scenarios selected in the form, singly and combined into one plan."""

    def __init__(self, form: CalculatorForm, form_data: FormData) -> None:
        """Parse the checked interventions, treatment goals (targets) and free-text scenarios.

        Each choice becomes scenario text, such as "statin" or "sbp@130" (lower systolic blood
        pressure to 130). An extra scenario combines the checked interventions and the targets.
        """
        self._form = form
        self._form_data = form_data
        self.errors: dict[str, str] = {}  # by field; the key "" is for form-level errors
        self.labels: dict[str, str] = {}  # display label, keyed by scenario text
        self.notes: list[str] = []
        self._add_interventions()
        # So far, each scenario text is an intervention: "NAME" or "NAME=AMOUNT".
        selected_names = [scenario_text.partition("=")[0] for scenario_text in self.labels]
        selected = [form.interventions.named[name] for name in selected_names]
        self._add_targets()
        # The combined scenario cannot set a factor twice. Omit a target such as "smoking=ex" if a
        # selected intervention, such as stopping smoking, already sets that level.
        implied_targets = {
            f"{factor_name}={to_level}"
            for intervention in selected
            for factor_name, (_from_level, to_level) in intervention.moves.items()
        }
        self.component_labels = {
            scenario_text: label
            for scenario_text, label in self.labels.items()
            if scenario_text not in implied_targets
        }
        self.combined_scenario = ",".join(self.component_labels)
        if self.combined_scenario and self.combined_scenario not in self.labels:
            self._add_scenario(
                field="", scenario_text=self.combined_scenario, label="All of these together"
            )
        self._add_custom_scenarios()

    def _add_custom_scenarios(self) -> None:
        """Add a scenario for each non-blank line of the form's free-text field."""
        lines = self._form_data.get("other-scenarios", "").splitlines()
        custom_scenarios = [line.strip() for line in lines if line.strip()]
        if len(custom_scenarios) > MAX_CUSTOM_SCENARIOS:
            self.errors["other-scenarios"] = f"Enter at most {MAX_CUSTOM_SCENARIOS}"
        else:
            for scenario_text in custom_scenarios:
                self._add_scenario("other-scenarios", scenario_text)

    def _add_interventions(self) -> None:
        """Add a scenario for each checked intervention, with its amount if it takes one.

        The checkbox is the form field `do-NAME`. An empty or invalid amount is added to `errors`.
        """
        for name, intervention in self._form.interventions.named.items():
            if f"do-{name}" not in self._form_data:
                continue
            if not (number_field := self._form.number_fields.get(f"amount-{name}")):
                self._add_scenario("", name)  # "": an error here belongs to no form field
            elif (amount := number_field.read_value(self._form_data, self.errors)) is None:
                self.errors.setdefault(
                    number_field.name, number_field.format_prompt(self._form_data)
                )
            else:
                label = f"{intervention.label} ({number_field.format_input(self._form_data)})"
                self._add_scenario(number_field.name, f"{name}={amount!r}", label)

    def _add_targets(self) -> None:
        """Add a scenario for each risk factor for which the user entered a goal (target).

        The scenario text is `NAME@VALUE` to lower a continuous factor to a value, and `NAME=LEVEL`
        to set a categorical one.
        """
        for name in self._form.interventions.factors:
            field = f"target-{name}"
            title = self._form.columns[name].title
            if number_field := self._form.number_fields.get(field):
                if (target := number_field.read_value(self._form_data, self.errors)) is not None:
                    label = f"{title} down to {number_field.format_input(self._form_data)}"
                    self._add_scenario(field, f"{name}@{target!r}", label)
            elif level := self._form_data.get(field):
                self._add_scenario(field, f"{name}={level}")
                self._add_target_notes(name, level)

    def _add_target_notes(self, name: str, level: str) -> None:
        """Explain why the goal of setting `name` to `level` differs from a similar intervention.

        For example, the goal "smoking becomes ex" changes nothing else. The intervention "stop
        smoking" also raises BMI, so it gives a different risk.
        """
        columns = self._form.columns
        for intervention in self._form.interventions.named.values():
            # `moves` has (from, to) levels of categorical factors. `changes` has continuous ones.
            sets_level = name in intervention.moves and intervention.moves[name][1] == level
            if sets_level and intervention.changes:
                changed_titles = ", ".join(columns[key].title for key in intervention.changes)
                self.notes.append(
                    f'"{columns[name].title} becomes {level}" counts that change alone. '
                    f'"{intervention.label}" also counts what usually changes with it '
                    f"({changed_titles}), so the two can differ"
                )

    def _add_scenario(self, field: str, scenario_text: str, label: str = "") -> None:
        """Parse `scenario_text`, such as "statin", and store its display label in `labels`.

        If the text is invalid, store the error against the form field `field` instead.
        """
        try:
            scenario = parse_scenario(scenario_text, self._form.model)
        except InputError as error:
            self.errors[field] = str(error)
        else:
            self.labels.setdefault(scenario_text, label or scenario.label)


def build_identity_fields(form: CalculatorForm, person: PersonInput) -> FormData:
    """Return hidden form fields with the values that show if a later visit is by the same person.

    These are sex, any variable that selects the person's risk equation (`equation.group`), and age
    and height (the keys of `CHANGE_TOLERANCES`).
    """
    group_variables = (
        name for equation in form.model.equations.values() for name in equation.group
    )
    values = {
        name: person.values.get(name) for name in (SEX.name, *group_variables, *CHANGE_TOLERANCES)
    }
    return {
        IDENTITY_PREFIX + name: str(value) for name, value in values.items() if value is not None
    }


def list_identity_mismatches(
    form: CalculatorForm, person: PersonInput, form_data: FormData
) -> list[str]:
    """Describe each implausible change since the first visit, such as in sex, age or height.

    The first visit's values are in hidden fields of `form_data`, named with `IDENTITY_PREFIX`.
    """
    mismatches = []
    for field, current in build_identity_fields(form, person).items():
        name = field.removeprefix(IDENTITY_PREFIX)
        previous = form_data.get(field, current)
        if previous == current:
            continue
        if name in person.numbers:
            low, high = CHANGE_TOLERANCES.get(name, (-math.inf, math.inf))
            try:
                if low <= float(current) - float(previous) <= high:
                    continue
                unit = form.number_fields[name].get_unit(form_data)
                previous = unit.format_quantity(float(previous))
                current = unit.format_quantity(float(current))
            except ValueError, OverflowError:
                pass  # `previous` comes from an edited visit file; show it unformatted
        mismatches.append(f"{form.columns[name].title} was {previous}, and is now {current}")
    return mismatches


class FormSubmission:
    """A parsed form with its prediction in `result`, or None and the reasons that prevent it."""

    def __init__(self, form: CalculatorForm, form_data: FormData) -> None:
        """Parse the submitted `form_data`, and predict the risks unless the input has errors.

        At a follow-up visit, sex, age and height must be consistent with their first-visit values.
        The "plan" is the set of interventions selected in the form.
        """
        self.form = form
        self.form_data = form_data
        self.person = PersonInput(form, form_data)
        self.plan = PlanInput(form, form_data)
        # By field; the key "" is for form-level errors.
        self.errors = self.person.errors | self.plan.errors
        self.horizon = self._parse_horizon()
        self._empty_columns: set[str] = set()
        result = self._predict_risks()
        self.missing_fields = self._list_missing_fields()
        self.is_model_mismatch = form.is_for_another_model(form_data)
        is_follow_up = "follow-up" in form_data
        self.identity_mismatches = (
            list_identity_mismatches(form, self.person, form_data) if is_follow_up else []
        )
        is_blocked = (
            self.errors or self.missing_fields or self.is_model_mismatch or self.identity_mismatches
        )
        self.result = None if is_blocked else result
        # `identity` has hidden form fields with the sex, age and height against which later
        # submissions are checked. The first valid follow-up creates them, and they are then kept.
        self.identity = (
            build_identity_fields(form, self.person) if is_follow_up and self.result else {}
        )
        self.identity |= {
            name: text for name, text in form_data.items() if name.startswith(IDENTITY_PREFIX)
        }

    @property
    def can_impute_missing(self) -> bool:
        """Whether checking the `fill-missing` box would impute any of the empty required fields."""
        missing = {name.removesuffix(VISIT0_SUFFIX) for name in self.missing_fields}
        return "fill-missing" not in self.form_data and not missing.isdisjoint(
            self.form.imputable_columns
        )

    def _parse_horizon(self) -> HorizonOption:
        """Return the selected prediction horizon; if invalid, add an error and use the default."""
        for horizon in self.form.horizons:
            if horizon.key == self.form_data.get("horizon-years", ""):
                return horizon
        # The key "" is for an error that belongs to no single form field.
        self.errors[""] = "Choose a horizon that the model covers"
        return select_default_horizon(self.form.horizons)

    def _predict_risks(self) -> ScenarioPrediction | None:
        """Return the prediction, or None after adding the input errors to `self.errors`."""
        # `plan.labels` maps each selected intervention scenario, such as "statin", to its display
        # label. The key "" of `self.errors` is for errors that belong to no form field.
        try:
            [result] = predict_scenarios(
                self.form.model,
                people=pd.DataFrame([self.person.values]),
                scenarios=self.plan.labels,
                years=self.horizon.years,
                fill_missing="fill-missing" in self.form_data,
                to_age=self.horizon.to_age,
            )
            result.require_risks()
            return result
        except ScenarioOutOfRangeError as error:
            self.errors.setdefault("", f'"{self.plan.labels[error.scenario]}" {error.detail}')
        except CellError as error:  # invalid values of individual predictors
            self._assign_cell_errors(error)
        except InputError as error:
            self.errors.setdefault("", str(error))
        return None

    def _assign_cell_errors(self, error: CellError) -> None:
        """Record each invalid input value in `error.cells` against its form field.

        If no value belongs to a form field, the whole message is stored under the key "".
        """
        cells = [cell for cell in error.cells if cell.column in self.form.columns]
        for cell in cells:
            if cell.message == EMPTY_CELL_MESSAGE:
                self._empty_columns.add(cell.column)
            else:
                # `cell.message` has no subject, so start with the value, or "This" if it is absent.
                self.errors[cell.column] = f"{cell.value or 'This'} {cell.message}"
        if not cells:
            self.errors.setdefault("", str(error))

    def _list_missing_fields(self) -> list[str]:
        """Return the names of the required form fields that are empty, in page order.

        A column such as BMI can be derived from alternative fields (weight and height). If only one
        of those is filled in, the other is listed instead of the column.
        """
        form = self.form
        person = self.person
        empty_columns = set(self._empty_columns)
        # The prediction reports an empty BMI only once all other columns are complete. Check the
        # current and first-visit BMI here, so that all empty fields are listed at once.
        if empty_columns and "fill-missing" not in self.form_data:
            for name in (BMI, BMI + VISIT0_SUFFIX):
                has_weight = name in person.values and any(
                    field in person.numbers for field in form.list_alternative_fields(name)
                )
                if person.values.get(name, "") is None and not has_weight:
                    empty_columns.add(name)
        # These columns are empty only because an alternative field has an invalid value.
        invalid = {
            name
            for name in empty_columns
            if set(form.list_alternative_fields(name)) & set(self.errors)
        }
        # `missing_dependencies` maps a column to the empty field that is needed to derive it.
        missing = empty_columns - invalid - set(person.missing_dependencies)
        missing |= set(person.missing_dependencies.values())
        page_order: list[str] = []
        for section in form.sections.values():
            for column in section:
                # Total and HDL cholesterol (`lipid_fields`) precede non-HDL cholesterol.
                page_order += [field.name for field in form.lipid_fields[column.name]]
                page_order.append(column.name)
        return [name for name in page_order if name in missing and name not in self.errors]
