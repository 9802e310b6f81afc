"""Numeric form fields with selectable units, and conversion to the model's unit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from chariot.cohort.inputs.units import CHOLESTEROL_MGDL_PER_MMOL
from chariot.cohort.inputs.values import read_numbers
from chariot.errors import InputError

KG_PER_POUND = 0.45359237
CM_PER_INCH = 2.54

FormData = dict[str, str]  # by field name; names other than model columns contain a hyphen


@dataclass(frozen=True)
class InputUnit:
    """A unit of measurement, optionally with a minor unit, such as feet and inches."""

    symbol: str
    factor: float = 1  # multiplier that converts to the model's unit
    minor_symbol: str = ""  # such as "in" for feet
    minor_per_unit: int = 1  # such as 12 for feet

    @property
    def name(self) -> str:
        return f"{self.symbol}, {self.minor_symbol}" if self.minor_symbol else self.symbol

    def format_number(self, value: float, round_function: Callable[[float], int] = round) -> str:
        """Convert `value` from the model's unit to this unit, and format it without a symbol.

        Values below 100 keep 3 significant figures. Larger values are rounded to an integer.
        """
        value /= self.factor
        decimal_places = max(0, 2 - math.floor(math.log10(abs(value) or 1)))
        scale = 10**decimal_places
        # The inner `round` removes floating-point error, which `ceil` or `floor` would magnify.
        return f"{round_function(round(value * scale, 6)) / scale:.10g}"

    def format_quantity(self, value: float, round_function: Callable[[float], int] = round) -> str:
        """Convert `value` from the model's unit, and format it with this unit's symbols."""
        if not self.minor_symbol:
            return f"{self.format_number(value, round_function)} {self.symbol}".strip()
        major, minor = divmod(
            round_function(value / self.factor * self.minor_per_unit), self.minor_per_unit
        )
        return f"{major} {self.symbol} {minor} {self.minor_symbol}"

    def format_range(self, low: float, high: float) -> str:
        """Format a range in this unit, rounded inwards so that both displayed limits are valid."""
        start = (
            self.format_quantity(low, math.ceil)
            if self.minor_symbol
            else self.format_number(low, math.ceil)
        )
        return f"{start} to {self.format_quantity(high, math.floor)}"


LENGTH_UNITS = (
    InputUnit("cm"),
    InputUnit("m", 100),
    InputUnit("ft", 12 * CM_PER_INCH, "in", 12),
    InputUnit("in", CM_PER_INCH),
)
WEIGHT_UNITS = (
    InputUnit("kg"),
    InputUnit("st", 14 * KG_PER_POUND, "lb", 14),
    InputUnit("lb", KG_PER_POUND),
)
# mmol/L to mg/dL depends on the substance, so these apply only to columns declared as cholesterol.
CHOLESTEROL_UNITS = (InputUnit("mmol/L"), InputUnit("mg/dL", 1 / CHOLESTEROL_MGDL_PER_MMOL))


def list_input_units(
    unit: str | None, limits: tuple[float, float] | None, is_cholesterol: bool = False
) -> tuple[InputUnit, ...]:
    """Return the model's `unit`, followed by the other units in which a user may enter the value.

    `limits` is the valid range in `unit`. Each unit's `factor` converts from it to `unit`.
    """
    declared = InputUnit(unit or "")
    unit_families = [LENGTH_UNITS, WEIGHT_UNITS, *([CHOLESTEROL_UNITS] if is_cholesterol else [])]
    for family in unit_families:
        for model_unit in family:
            if model_unit.name.casefold() != declared.name.casefold():
                continue
            alternatives = (
                replace(candidate, factor=candidate.factor / model_unit.factor)
                for candidate in family
                if candidate is not model_unit
            )
            # Omit a unit if 1 of it exceeds the upper limit, as 1 metre does for a tumour size.
            return declared, *(
                candidate
                for candidate in alternatives
                if not limits or candidate.factor <= limits[1]
            )
    return (declared,)


@dataclass(frozen=True)
class NumberField:
    """A numeric input with a unit selector and, for units such as feet, a minor-unit input."""

    name: str
    title: str
    units: tuple[InputUnit, ...]  # the model's unit is first
    limits: tuple[float, float] | None = None  # in the model's unit
    hint: str | None = None

    @property
    def unit_field(self) -> str:
        """The HTML name of the unit selector."""
        return f"unit-{self.name}"

    @property
    def minor_field(self) -> str:
        """The HTML name of the minor-unit input, such as the inches of a height in feet."""
        return f"minor-{self.name}"

    @property
    def input_names(self) -> tuple[str, str, str]:
        """The HTML names of this field's inputs: the value, the minor-unit value and the unit."""
        return self.name, self.minor_field, self.unit_field

    def get_unit(self, form_data: FormData) -> InputUnit:
        """Return the unit selected in the form, or the first of `units` if none matches."""
        unit_name = form_data.get(self.unit_field)
        return next(
            (candidate for candidate in self.units if candidate.name == unit_name), self.units[0]
        )

    def has_unknown_unit(self, form_data: FormData) -> bool:
        """Return whether the submitted unit is not in `units`, as in a form for another model."""
        submitted_name = form_data.get(self.unit_field, self.units[0].name)
        return all(unit.name != submitted_name for unit in self.units)

    def format_input(self, form_data: FormData) -> str:
        """Return the value as entered, with its unit, such as "5 ft 10 in"."""
        unit = self.get_unit(form_data)
        minor = (
            f"{form_data.get(self.minor_field) or 0} {unit.minor_symbol}"
            if unit.minor_symbol
            else ""
        )
        return f"{form_data.get(self.name) or 0} {unit.symbol} {minor}".strip()

    def read_value(self, form_data: FormData, errors: dict[str, str]) -> float | None:
        """Return the value in the model's unit, or None if the field is empty or invalid.

        If it is invalid, the reason is stored in `errors` under the field's name.
        """
        try:
            return self._parse_value(form_data)
        except InputError as error:
            errors[self.name] = str(error)
            return None

    def _parse_value(self, form_data: FormData) -> float | None:
        """Return the range-checked value in the model's unit, or None if the field is empty.

        For a height in feet and inches, `number` is the feet and `minor` is the inches. An
        out-of-range error suggests another unit if `number` would be valid in that unit.
        """
        unit = self.get_unit(form_data)
        number = _parse_number(form_data.get(self.name, ""))
        minor = _parse_number(form_data.get(self.minor_field, "")) if unit.minor_symbol else None
        if number is None and minor is None:
            return None
        number = number or 0
        minor = minor or 0
        # Reject fractional feet: a user may type "5.10" for 5 ft 10 in, which is not 5.1 feet.
        if unit.minor_symbol and (number % 1 or not 0 <= minor < unit.minor_per_unit):
            raise InputError(
                f"Enter whole {unit.symbol} in the first box, and less than "
                f"{unit.minor_per_unit} {unit.minor_symbol} in the second"
            )
        value = (number + minor / unit.minor_per_unit) * unit.factor
        if not self.is_in_range(value):
            valid_units = [
                candidate
                for candidate in self.units
                if not candidate.minor_symbol and self.is_in_range(number * candidate.factor)
            ]
            hint = (
                f", or choose {valid_units[0].name}"
                if valid_units and not unit.minor_symbol
                else ""
            )
            raise InputError(self.format_prompt(form_data) + hint)
        return value

    def is_in_range(self, value: float) -> bool:
        return not self.limits or self.limits[0] <= value <= self.limits[1]

    def format_prompt(self, form_data: FormData) -> str:
        """Return a prompt with the valid range in the selected unit."""
        unit = self.get_unit(form_data)
        return f"Enter {unit.format_range(*self.limits) if self.limits else 'a number'}"


def _parse_number(text: str) -> float | None:
    """Parse `text` as a number, or return None if it is empty.

    Text such as "1,234" is rejected as ambiguous, because it could mean 1234 or 1.234.
    """
    (number,), (is_empty,), (is_ambiguous,) = read_numbers(pa.array([text]), decimal_marks=".")
    if is_ambiguous:
        raise InputError(f"{text!r} could hold thousands or decimals; write it without a comma")
    if math.isnan(number) and not is_empty:
        raise InputError(f"{text!r} is not a number")
    return None if is_empty else float(number)
