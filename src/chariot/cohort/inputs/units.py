"""Recognising a measurement given in another unit."""

from chariot.study.cohort import Predictor

CHOLESTEROL_MGDL_PER_MMOL = 38.67

# Expected unit -> (common alternative, factor from the alternative to the expected unit, hint).
_ALTERNATIVE_UNITS = {
    "mmol/l": ("mg/dL", 1 / CHOLESTEROL_MGDL_PER_MMOL, "for cholesterol, divide by 38.67"),
    "mg/dl": ("mmol/L", CHOLESTEROL_MGDL_PER_MMOL, "for cholesterol, multiply by 38.67"),
    "cm": ("metres", 100, "multiply by 100"),
}


def format_range_error(column: Predictor, value: float) -> str:
    """Return an out-of-range message, naming any alternative unit that would explain `value`."""
    assert column.range
    low, high = column.range
    message = f"is outside {low:g} to {high:g} {column.unit or ''}".rstrip()
    if alternative := _ALTERNATIVE_UNITS.get((column.unit or "").casefold()):
        unit, conversion_factor, hint = alternative
        if low <= value * conversion_factor <= high:
            return f"{message}; it looks like {unit} ({hint})"
    return message
