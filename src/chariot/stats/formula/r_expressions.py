"""Formatting of basis functions as R expressions."""

import json

import numpy as np

from chariot.stats.formula.expressions import quote_column_name
from chariot.stats.formula.model_spec import Basis

# Spline columns and their interactions nearly cancel, so 8 digits can change a risk by 0.002.
SIGNIFICANT_DIGITS = 12


def format_full_precision(value: float) -> str:
    """Format `value` to `SIGNIFICANT_DIGITS` digits, without scientific notation."""
    # Adding 0.0 turns −0.0 into 0.0.
    return np.format_float_positional(value + 0.0, SIGNIFICANT_DIGITS, fractional=False, trim="-")


def format_basis_expressions(basis: Basis) -> dict[str, str]:
    """Return the R expression of each of a variable's basis functions, keyed by function name.

    The basis is categorical, a fractional polynomial, or linear with optional spline terms.

    >>> format_basis_expressions(Basis(variable="age", powers=(-2, -2)))
    {'age^-2': 'age^(-2)', 'age^-2*log(age)': 'age^(-2) * log(age)'}
    """
    is_expression = basis.computed  # such as I(age^2), rather than a column name
    x = basis.variable if is_expression else quote_column_name(basis.variable)
    operand = f"({x})" if is_expression else x
    if basis.levels:
        expressions = [f"{x} == {json.dumps(level, ensure_ascii=False)}" for level in basis.levels]
    elif basis.powers:
        expressions = [_format_power(operand, *exponents) for exponents in basis.exponent_pairs]
    else:
        # A restricted cubic spline has a nonlinear term for each knot except the last two.
        expressions = [
            x,
            *(_format_spline_term(operand, knot, basis.knots) for knot in basis.knots[:-2]),
        ]
    return dict(zip(basis.components, expressions, strict=True))


def _format_power(x: str, power: float, log_power: int) -> str:
    """Return the R expression of the fractional polynomial term x^power · log(x)^log_power.

    A factor with exponent 0 is omitted, and an exponent of 1 is not written.
    """
    power_text = {0.0: "", 1.0: x}.get(power, f"{x}^{_format_operand(power)}")
    log_text = {0: "", 1: f"log({x})"}.get(log_power, f"log({x})^{log_power}")
    return " * ".join(filter(None, [power_text, log_text]))


def _format_spline_term(x: str, knot: float, knots: tuple[float, ...]) -> str:
    """Return the R expression of the restricted cubic spline term of `x` at `knot`."""
    current, first, penultimate, last = map(_format_operand, (knot, knots[0], *knots[-2:]))
    return (
        f"(pmax({x} - {current}, 0)^3"
        f" - pmax({x} - {penultimate}, 0)^3 * ({last} - {current}) / ({last} - {penultimate})"
        f" + pmax({x} - {last}, 0)^3 * ({penultimate} - {current}) / ({last} - {penultimate}))"
        f" / ({last} - {first})^2"
    )


def _format_operand(value: float) -> str:
    """Format `value` at full precision, in parentheses if negative."""
    return f"({format_full_precision(value)})" if value < 0 else format_full_precision(value)
