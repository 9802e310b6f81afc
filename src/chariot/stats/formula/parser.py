"""Formula parsing. formulaic expands the operators, and no text is evaluated as Python."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from math import comb, isfinite, prod
from typing import Any

from chariot.errors import InputError
from chariot.stats.formula.expressions import (
    MAX_DEPTH,
    NAME_PATTERN,
    STRING_PATTERN,
    Expression,
    parse_expression,
)

MAX_FORMULA_LENGTH = 200_000
MAX_COLUMNS = 2_000
MAX_KNOTS = 20


@dataclass(frozen=True)
class Covariate:
    """A factor in a formula: a column or expression, with any spline or power transformation."""

    variable: str  # the column name, or the expression's source text
    knots: tuple[float, ...] | int = ()  # the knot locations, or the number of knots
    powers: tuple[float, ...] = ()
    computed: bool = False
    strata: tuple[Covariate, ...] = ()  # the arguments of strata(); `variable` is then its source

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the data columns used: those in the expression, or the variable itself."""
        return parse_expression(self.variable).variables if self.computed else (self.variable,)


Term = tuple[Covariate, ...]


def parse_terms(text: str) -> tuple[Term, ...]:
    """Parse a formula's right-hand side into terms, sorted by order of interaction.

    Each factor, such as `rcs(age, 4)`, is first replaced by a placeholder v0, v1 and so on, so that
    the formulaic library only has to expand the operators.
    """
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"a formula has at most {MAX_FORMULA_LENGTH:,} characters")
    if not text.strip():
        return ()
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    text_outside_quotes = re.sub(rf"{STRING_PATTERN}|`[^`]*`", "", text)
    if "~" in text_outside_quotes:
        raise InputError("a formula lists predictors only; leave out `~` and what precedes it")
    placeholders: dict[Covariate, tuple[int, str]] = {}  # each factor's index, and its source text
    symbolic_formula = "".join(_substitute_placeholders(text, placeholders))
    factors = list(placeholders)
    parser = DefaultFormulaParser(include_intercept=False)

    def restore_source(message: str) -> str:
        """Replace the placeholders v0, v1 and so on in `message` with their source text."""
        return re.sub(r"\bv(\d+)\b", lambda match: placeholders[factors[int(match[1])]][1], message)

    try:
        parsed_terms = sorted(
            _expand_terms(parser.get_ast(symbolic_formula)), key=lambda term: len(term.factors)
        )
    except InputError as error:
        raise InputError(restore_source(str(error))) from None
    except (FormulaicError, SyntaxError, KeyError, AttributeError, TypeError) as error:
        reason = str(error).splitlines()[0] if isinstance(error, FormulaicError) else "bad syntax"
        if "context marker" in reason:  # formulaic's term for a bracket
            reason = "a bracket has no matching bracket"
        raise InputError(f"cannot read the formula: {restore_source(reason)}") from None
    # The term "1" is the intercept, which a Cox model does not have.
    terms = [[factor.expr for factor in term.factors] for term in parsed_terms if str(term) != "1"]
    # Every name must be a placeholder. Anything else is text that was not recognised as a factor.
    if invalid_names := [
        name for term in terms for name in term if not re.fullmatch(r"v\d+", name)
    ]:
        raise InputError(f"cannot read {restore_source(invalid_names[0])} in the formula")
    return tuple(tuple(factors[int(name[1:])] for name in term) for term in terms)


def _substitute_placeholders(
    text: str, placeholders: dict[Covariate, tuple[int, str]]
) -> Iterator[str]:
    """Yield pieces of the formula `text`, with its factors replaced by v0, v1 and so on.

    A factor is a column name or a function call. Its index and source text are added to
    `placeholders`.
    """
    position = 0
    # Group 1 is a name. Group 2 is the opening parenthesis, if the name is that of a function.
    factor_pattern = re.compile(rf"({NAME_PATTERN})(\s*\()?")
    while match := factor_pattern.search(text, position):
        is_call = bool(match[2])
        end = _find_closing_parenthesis(text, match.end()) if is_call else match.end()
        source_text = " ".join(text[match.start() : end].split())
        factor = _parse_factor(source_text) if is_call else Covariate(match[1].strip("`"))
        index, _ = placeholders.setdefault(factor, (len(placeholders), source_text))
        preceding_text = " ".join(text[position : match.start()].split())
        yield f"{preceding_text} v{index} "
        position = end
    yield " ".join(text[position:].split())


def _find_closing_parenthesis(text: str, start: int) -> int:
    """Return the index after the `)` that matches the `(` before `start`, skipping quoted text."""
    depth = 1
    for match in re.compile(rf"{STRING_PATTERN}|`[^`]*`|[()]").finditer(text, start):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if depth == 0:
            return match.end()
    raise InputError("cannot read the formula: a bracket is left open")


def _parse_factor(source_text: str) -> Covariate:
    """Parse a function call in a formula, such as rcs(), fp(), log(), strata() or I()."""
    if re.match(r"(C|factor|as\.factor|relevel)\s*\(", source_text):
        raise InputError(
            f"{source_text}: write the column's name alone. A column is treated as categorical if "
            "it is text or a pandas categorical, or if `predictors` lists its levels"
        )
    call = parse_expression(source_text)
    match call.tree:
        case ast.Call(ast.Name("strata"), [_, *_] as arguments, []):
            return Covariate(
                source_text,
                strata=tuple(_build_covariate(call, argument) for argument in arguments),
            )
        case ast.Call(ast.Name("cluster")):
            raise InputError("cluster() is not a formula term; pass `cluster=` to chariot.fit_cox")
        case ast.Call(ast.Name("log"), [ast.Name() as column], []):
            # log(x) is the fractional polynomial term with power 0.
            return _build_covariate(call, column, powers=(0.0,))
        case ast.Call(ast.Name("fp"), [column, arguments], []) if _parse_number_list(arguments):
            return _build_covariate(call, column, powers=_parse_number_list(arguments))
        case ast.Call(ast.Name("rcs"), [column, knot_argument], []):
            knots = _parse_number_list(knot_argument)
            knot_count = knot_argument.value if isinstance(knot_argument, ast.Constant) else None
            if isinstance(knot_count, int) and 3 <= knot_count <= MAX_KNOTS:
                return _build_covariate(call, column, knots=knot_count)
            if 3 <= len(knots) <= MAX_KNOTS and all(a < b for a, b in pairwise(knots)):
                return _build_covariate(call, column, knots=knots)
            raise InputError(f"{source_text}: a spline needs 3 to {MAX_KNOTS} increasing knots")
    try:
        return _build_covariate(call, call.tree)
    except InputError as error:
        raise InputError(
            f"{error}. A formula also takes rcs(x, 4), rcs(x, [1, 2, 3]) and fp(x, [-2, 1])"
        ) from None


def _build_covariate(call: Expression, node: ast.expr, **transform: Any) -> Covariate:
    """Build a covariate from `node`, a column name or arithmetic expression within `call`.

    `transform` gives any spline `knots` or fractional polynomial `powers`.
    """
    if column := call.get_variable_name(node):
        return Covariate(column, **transform)
    arithmetic = parse_expression(text := call.format_node(node))
    arithmetic.check_syntax()
    if not arithmetic.variables:
        raise InputError(f"the formula term {text} uses no column")
    return Covariate(text, computed=True, **transform)


def _parse_number_list(node: ast.expr) -> tuple[float, ...]:
    """Return the finite numbers in `[1, 2]` or R's `c(1, 2)`, or () for any other `node`."""
    match node:
        case ast.Call(ast.Name("c"), elements, []) | ast.List(elements) | ast.Tuple(elements):
            try:
                numbers = tuple(float(ast.literal_eval(number)) for number in elements)
            except TypeError, ValueError:
                return ()
            return numbers if all(map(isfinite, numbers)) else ()
    return ()


def _expand_terms(node: Any, depth: int = 0) -> Any:
    """Recursively expand a formulaic syntax tree into an ordered set of terms.

    Each operator is checked for misuse and for the size of its result before it is applied.
    """
    # A node with no operator is a leaf, such as a variable.
    if not hasattr(node, "operator"):
        return node.to_terms()
    if depth > MAX_DEPTH:
        raise InputError(f"a formula has at most {MAX_DEPTH} nested operators other than +")
    # A structural operator, such as `~` or `|`, would split the formula into several parts.
    if node.operator.structural:
        raise SyntaxError
    operands = _list_operands(node)
    term_sets = [_expand_terms(operand, depth + 1) for operand in operands]
    check_column_count(_bound_term_count(node, list(map(len, term_sets))))
    _check_operator_usage(node, operands, term_sets)
    if node.operator.symbol == "+":  # formulaic's own union takes quadratic time
        terms = type(term_sets[0])(chain.from_iterable(term_sets))
    else:
        terms = node.operator.to_terms(*term_sets)
    check_column_count(len(terms))
    return terms


def _list_operands(node: Any) -> list[Any]:
    """Return an operator's operands, flattening `a + b + c` to avoid deep recursion."""
    if node.operator.symbol != "+":
        return list(node.args)
    operands = []
    while hasattr(node, "operator") and node.operator.symbol == "+" and len(node.args) == 2:
        node, right = node.args
        operands.append(right)
    return [node, *reversed(operands)] if operands else list(node.args)


def _format_node(node: Any) -> str:
    """Return a formulaic syntax tree as formula text, for error messages."""
    if not hasattr(node, "operator"):
        return str(node)
    operand_texts = [
        f"({_format_node(operand)})" if hasattr(operand, "operator") else str(operand)
        for operand in _list_operands(node)
    ]
    if len(operand_texts) == 1:  # a unary operator, as in -x
        return f"{node.operator.symbol}{operand_texts[0]}"
    return node.operator.symbol.join(operand_texts)


def _check_operator_usage(node: Any, operands: Sequence[Any], term_sets: Sequence[Any]) -> None:
    """Raise if a formula operator appears to be intended as arithmetic.

    R silently interprets `age^2` as `age`, `a/b` as `a + a:b` and `a - b` as `a`.

    `node` is the operator's node in the syntax tree, and `term_sets` has the model terms that each
    of its `operands` expands to. A leaf of the tree is a single variable or number.
    """
    if not operands:
        raise InputError("a formula cannot take `.` for all the columns; name each one")
    symbol = node.operator.symbol
    left = operands[0]
    is_left_leaf = not hasattr(left, "operator")
    tokens = [str(operand) for operand in operands if not hasattr(operand, "operator")]
    numbers = {token for token in tokens if re.fullmatch(r"[\d.]+(e\d+)?", token)}
    # Arithmetic is suspected, in the order of the branches, for:
    # - a power of a single variable;
    # - subtracting a term that is not in the formula;
    # - adding or subtracting a number other than 0 or 1, which denote the intercept;
    # - x*2, x*x or x/y.
    if symbol in ("^", "**"):
        is_arithmetic = is_left_leaf
    elif symbol == "-" and not numbers:
        is_unary_minus = len(operands) == 1
        is_arithmetic = is_unary_minus or not term_sets[-1] <= term_sets[0]
    elif symbol in "+-":
        is_arithmetic = not numbers <= {"0", "1"}
    else:
        has_identical_operands = tokens == [str(left), str(left)]
        is_arithmetic = bool(numbers) or (
            is_left_leaf and (has_identical_operands or symbol == "/")
        )
    if is_arithmetic:
        example = _format_node(node) if is_left_leaf and len(operands) <= 2 else f"x {symbol} y"
        nesting_hint = ", or a + a:b to nest one term in another" if symbol == "/" else ""
        raise InputError(
            f"in a formula, {symbol} is not arithmetic; "
            f"write I({example.replace(':', '*')}){nesting_hint}"
        )


def _bound_term_count(node: Any, sizes: Sequence[int]) -> int:
    """Return an upper bound on the number of terms from the formula operator `*`, `:` or `^`.

    `sizes` are the operands' numbers of terms. Other operators give 0. The bound is checked before
    expansion, because each `*` can double the number of terms.
    """
    if node.operator.symbol in ("**", "^"):
        power = _format_node(node.args[1])
        if power not in ("2", "3"):
            raise InputError(
                "a formula's terms can be raised to the power 2 or 3 only; for arithmetic, write "
                f"I({_format_node(node)})"
            )
        # (a + b + c)^2 has the main effects and all interactions up to order 2.
        return sum(comb(sizes[0], order) for order in range(1, int(power) + 1))
    if node.operator.symbol == "*":
        # Each term of the product takes one term or none from each operand, and cannot be empty.
        return prod(size + 1 for size in sizes) - 1
    return prod(sizes) if node.operator.symbol == ":" else 0


def check_column_count(column_count: int) -> None:
    """Raise `InputError` if a formula would give more than `MAX_COLUMNS` design columns."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"the formula has more than {MAX_COLUMNS:,} columns; "
            "use fewer interactions, and check that no numeric column is stored as text"
        )
