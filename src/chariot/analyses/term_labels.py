"""Display labels for model terms. Files and saved models keep the R-style names."""

import re
from collections.abc import Iterable

import pandas as pd

from chariot.names import find_duplicates
from chariot.stats.cox.proportional_hazards import GLOBAL_TEST_LABEL
from chariot.stats.formula.expressions import NAME_PATTERN
from chariot.study.cohort import SEX, Predictor
from chariot.tables import TableSchema

INTERACTION_SEPARATOR = " × "
STRING_PATTERN = r'"(?:\\.|[^"\\])*"'
# String literals are matched so that they are skipped. A name followed by "(" is a function.
VARIABLE_PATTERN = re.compile(rf"{STRING_PATTERN}|'[^']*'|(?P<name>{NAME_PATTERN})(?![\w.(])")


class TermFormatter:
    """Converts R-style term names and expressions to labels that use the predictors' titles.

    Examples
    --------
    >>> age = Predictor(name="age", type="number", label="Age")
    >>> size = Predictor(name="size", type="category", label="Size", levels=("small", "large"))
    >>> TermFormatter([age, size]).format_term("age':sizelarge")
    'Age (spline part 2) × Size: large'
    """

    def __init__(self, predictors: Iterable[Predictor]) -> None:
        """Build the label of each predictor and level, and a pattern that finds them in a term.

        A term is a product of components: the R-style name `age':sizelarge` has the components
        `age'` and `sizelarge`, which is the level "large" of `size`.
        """
        predictors = [SEX, *predictors]
        self._titles = {predictor.name: predictor.title for predictor in predictors}
        component_labels = list(self._titles.items()) + [
            (predictor.name + level, f"{predictor.title}: {level}")
            for predictor in predictors
            for level in predictor.levels
        ]
        # `grade3` may be both a binary predictor and a level of `grade`; keep such names as is.
        self._component_labels = dict(component_labels) | {
            component: component
            for component in find_duplicates(component for component, _ in component_labels)
        }
        # Colons separate components, but a name or level may also contain one. So first match a
        # known component with any trailing primes, and otherwise text up to an unquoted colon.
        known_components_pattern = "|".join(
            map(re.escape, sorted(self._component_labels, key=len, reverse=True))
        )
        self._component_pattern = re.compile(
            rf"(?:{known_components_pattern})'*(?=:|$)|(?:{STRING_PATTERN}|`[^`]+`|[^:])+"
        )

    def format_term(self, name: str) -> str:
        """Return the label of a design column, joining an interaction's components with "×".

        The row label of the global proportional hazards test is not a term, and is left as it is.
        """
        if name == GLOBAL_TEST_LABEL:
            return name
        return INTERACTION_SEPARATOR.join(
            map(self._format_component, self._component_pattern.findall(name))
        )

    def format_expression(self, text: str, template: str = "[{}]") -> str:
        """Replace each predictor name in `text` with its title, formatted by `template`."""

        def replace_name(match: re.Match[str]) -> str:
            """Return the formatted title of a matched predictor; leave other matches unchanged."""
            name = (match["name"] or "").strip("`")
            title = self._titles.get(name, name)
            return match[0] if title == name else template.format(title)

        return VARIABLE_PATTERN.sub(replace_name, text)

    def format_table(self, table: TableSchema, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with display labels in the schema's term and expression columns.

        Terms that would share a label keep their original names.
        """
        for column in table.term_columns:
            labels = {name: self.format_term(name) for name in frame[column].dropna().unique()}
            duplicate_labels = find_duplicates(labels.values())
            unique_labels = {
                name: name if label in duplicate_labels else label for name, label in labels.items()
            }
            frame = frame.assign(**{column: frame[column].map(unique_labels)})
        return frame.assign(
            **{name: frame[name].map(self.format_expression) for name in table.expression_columns}
        )

    def _format_component(self, component: str) -> str:
        """Return the label of one component of a model term, such as `age'` in `age':smoker`.

        As in R's rms package, trailing primes number the nonlinear terms of a spline.
        """
        if component in self._component_labels:
            return self._component_labels[component]
        variable = component.rstrip("'")
        label = self._titles.get(variable) or self.format_expression(variable, template="{}")
        prime_count = len(component) - len(variable)
        return f"{label} (spline part {prime_count + 1})" if prime_count else label
