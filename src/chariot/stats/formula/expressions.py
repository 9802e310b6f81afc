"""Arithmetic expressions on columns in R syntax, such as `weight / (height / 100)^2`.

Expressions are parsed with `ast` and interpreted with a fixed set of operators and functions. They
are never passed to `eval`.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.stats.arrays import FloatArray
from chariot.stats.coercion import coerce_predictor

# A column name: any text in backticks, or an identifier that may contain dots, as in R.
NAME_PATTERN = r"`[^`]+`|(?<![\w.])\.?[^\W\d][\w.]*"
STRING_PATTERN = r"\"[^\"]*\"|'[^']*'"
MAX_DEPTH = 200  # of nested operators; evaluation is recursive
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "I": (np.asarray, 1),
    "abs": (np.abs, 1),
    "exp": (np.exp, 1),
    "log": (np.log, 1),
    "log2": (np.log2, 1),
    "log10": (np.log10, 1),
    "log1p": (np.log1p, 1),
    "sqrt": (np.sqrt, 1),
    "pmin": (np.minimum, 2),
    "pmax": (np.maximum, 2),
    "ifelse": (np.where, 3),
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}


@dataclass(frozen=True)
class Expression:
    """A parsed arithmetic expression on the columns `variables`."""

    tree: ast.expr  # its columns are named v0, v1 and so on
    variables: tuple[str, ...]

    def format_node(self, node: ast.expr) -> str:
        """Return the subtree `node` as R source text, with the original column names."""
        text = ast.unparse(node)

        def to_r_token(match: re.Match[str]) -> str:
            """Convert a placeholder such as v0 to its column name, or a Python operator to R's."""
            # Group 1 is the placeholder's number.
            if match[1]:
                return quote_column_name(self.variables[int(match[1])])
            return {" ** ": "^", " and ": " & ", " or ": " | "}.get(match[0], match[0])

        # Quoted strings are matched only so that their contents are left unchanged.
        return re.sub(rf"{STRING_PATTERN}|\bv(\d+)\b| \*\* | and | or ", to_r_token, text)

    def get_variable_name(self, node: ast.expr) -> str | None:
        """Return the column name for a placeholder `node` such as v0, or None for another node."""
        return self.variables[int(node.id[1:])] if isinstance(node, ast.Name) else None

    def evaluate(self, frame: pd.DataFrame) -> FloatArray:
        """Evaluate each row of `frame`; NaN if an input is missing or the result is not finite."""
        with np.errstate(all="ignore"):
            values = np.broadcast_to(self._evaluate_node(self.tree, frame), len(frame))
        is_valid = np.isfinite(values) & frame[list(self.variables)].notna().all(axis=1).to_numpy()
        return np.where(is_valid, values, np.nan)

    def check_syntax(self) -> None:
        """Raise `InputError` if the expression uses an unsupported operator or function."""
        # Evaluating the expression on a table with no rows raises the same syntax errors.
        self._evaluate_node(self.tree, pd.DataFrame(columns=list(self.variables), dtype=float))

    def _evaluate_node(self, node: ast.expr, frame: pd.DataFrame) -> Any:
        """Recursively evaluate `node` on the columns of `frame`. Comparisons give 0.0 or 1.0."""

        def evaluate_all(*nodes: ast.expr) -> list[Any]:
            """Evaluate each of the syntax tree's `nodes` on the data frame."""
            return [self._evaluate_node(child, frame) for child in nodes]

        match node:
            case ast.Name():
                name = str(self.get_variable_name(node))
                if not pd.api.types.is_numeric_dtype(values := coerce_predictor(frame[name], name)):
                    raise InputError(f"{name} must hold numbers, not text")
                return values.to_numpy(dtype=float, na_value=np.nan)
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.Compare(
                ast.Name() as name, [comparison], [ast.Constant(value=str() as level)]
            ):
                if compare := {ast.Eq: operator.eq, ast.NotEq: operator.ne}.get(type(comparison)):
                    return 1.0 * compare(self._get_level_strings(name, level, frame), level)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in OPERATORS:
                return 1.0 * OPERATORS[type(comparison)](*evaluate_all(left, right))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](*evaluate_all(left, right))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return OPERATORS[type(op)](*evaluate_all(operand))
            case ast.BoolOp(op, operands):
                return 1.0 * reduce(OPERATORS[type(op)], evaluate_all(*operands))
            case ast.Call(ast.Name(id=name), arguments, []) if name in FUNCTIONS:
                function, argument_count = FUNCTIONS[name]
                if len(arguments) == argument_count:
                    return function(*evaluate_all(*arguments))
        raise InputError(
            f"cannot read {self.format_node(node)}; arithmetic takes numbers, columns, + - * / ^, "
            f"comparisons, and the functions {', '.join(FUNCTIONS)}"
        )

    def _get_level_strings(self, node: ast.Name, level: str, frame: pd.DataFrame) -> np.ndarray:
        """Return the column that `node` names as strings, for comparison with the text `level`.

        Raise if the column is categorical and `level` is not one of its categories.
        """
        name = str(self.get_variable_name(node))
        values = frame[name]
        is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
        if is_categorical and level not in values.cat.categories.astype(str):
            raise InputError(f"{name} has no level {level}")
        return values.astype(str).to_numpy()


@cache
def parse_expression(text: str) -> Expression:
    """Parse R arithmetic into a Python syntax tree, with v0, v1 and so on for column names."""
    variables: dict[str, int] = {}

    def to_python_token(match: re.Match[str]) -> str:
        """Convert a column name to a placeholder such as v0, or an R operator to Python's."""
        # A name followed by "(" is a function call, and is left unchanged.
        if match["name"] and not match["call"]:
            column_name = match["name"].strip("`")
            index = variables.setdefault(column_name, len(variables))
            return f"v{index}"
        return {"^": "**", "&": " and ", "|": " or "}.get(match[0], match[0])

    # Quoted strings are matched only so that their contents are left unchanged.
    python_source = re.sub(
        rf"{STRING_PATTERN}|(?P<name>{NAME_PATTERN})(?P<call>\s*\()?|[&|^]", to_python_token, text
    )
    try:
        tree = ast.parse(python_source.replace("\n", " ").strip(), mode="eval").body
    except SyntaxError, ValueError:
        raise InputError(f"cannot read {text[:200]}: invalid expression syntax") from None
    except RecursionError, MemoryError:  # the parser's own limits on depth
        tree = None
    if tree is None or _measure_depth(tree) > MAX_DEPTH:
        raise InputError(
            f"arithmetic in a formula has at most {MAX_DEPTH} nested or chained operators; "
            "compute it as a column"
        )
    return Expression(tree, tuple(variables))


def _measure_depth(tree: ast.expr) -> int:
    """Return the nesting depth of an expression tree, without recursion."""
    depth = 0
    nodes = [tree]
    while nodes := [
        child
        for node in nodes
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.expr)
    ]:
        depth += 1
    return depth


def quote_column_name(name: str) -> str:
    """Enclose `name` in backticks unless it is already a valid name in a formula."""
    return name if re.fullmatch(NAME_PATTERN, name) else f"`{name}`"
