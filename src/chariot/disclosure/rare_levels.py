"""Redaction of the names of rare levels, which come from the data and can identify a patient."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from chariot.analyses import schemas
from chariot.cohort.prepared import PreparedCohort
from chariot.names import WITHHELD_LEVEL
from chariot.study import StudyConfig
from chariot.study.cohort import Predictor
from chariot.tables import TableSchema


def redact_levels(levels: Sequence[str], rare_levels: Iterable[str]) -> list[str]:
    """Return `levels` without `rare_levels`, followed by one placeholder if any were removed."""
    redacted_levels = {*rare_levels, WITHHELD_LEVEL}
    retained_levels = [level for level in levels if level not in redacted_levels]
    return retained_levels + ([WITHHELD_LEVEL] if len(retained_levels) < len(levels) else [])


def _redact_match(rare_levels: frozenset[str], match: re.Match[str]) -> str:
    """Return the matched prefix (group 1) and level (group 2), with a rare level redacted."""
    return match[1] + WITHHELD_LEVEL if match[2] in rare_levels else match[0]


@dataclass(frozen=True)
class RareLevels:
    """The levels with fewer patients than `disclosure.threshold`, summed over all groups."""

    by_predictor: Mapping[Predictor, frozenset[str]]
    column_names: frozenset[str] = frozenset()

    @classmethod
    def from_groups(cls, groups: Sequence[PreparedCohort], study: StudyConfig) -> RareLevels:
        """Find the categorical levels with too few patients to name, summed over `groups`.

        `groups` are the cohorts analysed, such as women and men. Only a level name that comes from
        the user's own table of patients can identify someone. A level is therefore exempt if it is
        named in a formula, or belongs to one of `exempt_variables`.
        """
        if not study.data.patients:  # the user supplied no table of patients
            return cls({}, frozenset(study.columns))
        # The settings define the levels of grouping variables, modifiable risk factors and
        # treatments.
        exempt_variables = {*study.by, *study.interventions.factors, *study.model.all_exposures}
        # `model_extra` has the optional analyses' settings, which may contain further formulas.
        formulas = f"{study.model.formula} {study.model_extra}"

        def is_named_in_formula(level: str) -> bool:
            """Whether a formula has `== "level"` or `!= "level"`, with any style of quotes."""
            quote = r"""\\?["']"""  # possibly escaped by a backslash
            return bool(re.search(rf"[=!]=\s*{quote}{re.escape(level)}{quote}", formulas))

        by_predictor = {}
        for predictor in study.predictors:
            if predictor.levels and predictor.name not in exempt_variables:
                counts = Counter[str]()
                for group in groups:
                    for _, values in group.read_columns([predictor.name]).items():
                        counts.update(values.value_counts().to_dict())
                rare_levels = {
                    level
                    for level in set(predictor.levels) - {WITHHELD_LEVEL}
                    if counts[level] < study.disclosure.threshold and not is_named_in_formula(level)
                }
                if rare_levels:
                    by_predictor[predictor] = frozenset(rare_levels)
        return cls(by_predictor, frozenset(study.columns))

    @classmethod
    def from_provenance(cls, config: Mapping[str, Any], study: StudyConfig) -> RareLevels:
        """Recover the rare levels from `config`, the redacted settings saved with the results.

        They are the levels that `study` has and that `config` replaces with a placeholder.
        """
        released_levels = {entry["name"]: entry["levels"] for entry in config.get("predictors", ())}
        return cls(
            {
                predictor: frozenset(predictor.levels).difference(released_levels[predictor.name])
                for predictor in study.predictors
                if WITHHELD_LEVEL in released_levels.get(predictor.name, ())
            },
            frozenset(study.columns),
        )

    def get_levels(self, name: str) -> frozenset[str]:
        """Return the rare levels of the predictor `name`."""
        return next(
            (levels for predictor, levels in self.by_predictor.items() if predictor.name == name),
            frozenset(),
        )

    def redact_text(self, text: str) -> str:
        """Redact rare levels in terms such as `age:stageI` and labels such as `Stage: I`."""
        for predictor, rare_levels in self.by_predictor.items():
            # Try longer levels first, so that a level "I" does not match within a level "I or II".
            sorted_levels = sorted(predictor.levels, key=len, reverse=True)
            level_pattern = f"({'|'.join(map(re.escape, sorted_levels))})"
            name = re.escape(predictor.name)
            title = re.escape(predictor.title)
            # Each pattern captures a prefix, and then a level.
            term_pattern = rf"((?:^|:){name}){level_pattern}(?=:|$)"  # as in `age:stageI`
            label_pattern = rf"({title}: ){level_pattern}(?!\w)"  # as in `Stage: I`
            patterns = [term_pattern, label_pattern]
            if text.startswith(f"{predictor.title}: "):
                # A label such as `Stage: II against I` also names levels after these words.
                patterns.append(rf"( against | or ){level_pattern}(?!\w)")
            for pattern in patterns:
                text = re.sub(pattern, partial(_redact_match, rare_levels), text)
        return text

    def redact_table(self, table: TableSchema, frame: pd.DataFrame) -> pd.DataFrame:
        """Replace rare levels' names by a placeholder, and drop rows that become duplicates."""
        if not self.by_predictor or frame.empty:
            return frame
        labels = frame.columns.intersection(table.labels)
        redacted = frame.copy()
        for name in labels:
            redacted[name] = frame[name].map(
                lambda value: self.redact_text(value) if isinstance(value, str) else value
            )
        for predictor, rare_levels in self.by_predictor.items():
            titles = [predictor.title, predictor.title_with_unit]
            # Some tables have the predictor's title in one column, and its level in another.
            if "level" in labels:
                for title_column in labels.intersection(["variable", "subgroup"]):
                    is_rare = frame[title_column].isin(titles) & frame["level"].isin(rare_levels)
                    redacted.loc[is_rare, "level"] = WITHHELD_LEVEL
            # The table of predictor codings names a reference level, as in "against north".
            if table is schemas.FITTED_FORMS:
                details = [f"against {level}" for level in rare_levels]
                is_rare = frame["predictor"].isin(titles) & frame["detail"].isin(details)
                redacted.loc[is_rare, "detail"] = f"against {WITHHELD_LEVEL}"
        keys = labels.drop("note", errors="ignore").tolist()
        is_label_changed = redacted[keys].ne(frame[keys]).where(frame[keys].notna(), False)
        has_placeholder = is_label_changed.any(axis=1)
        # Several rare levels may now have identical labels, and only the first row is kept. Blank
        # its patient count, which would be misread as the total of those levels.
        if "patients" in table.counts:
            redacted["patients"] = frame["patients"].mask(
                has_placeholder & redacted.duplicated(keys, keep=False)
            )
        return redacted[~(has_placeholder & redacted.duplicated(keys))]

    def redact_config(self, config: Any, name: str = "") -> Any:
        """Return the JSON-like settings `config`, with rare levels' names redacted recursively.

        `name` is the data column that the enclosing setting describes, if any.
        """
        if isinstance(config, dict):
            # A predictor's setting names its column under "name", and a subgroup's under "by".
            declared_name = config.get("name", config.get("by"))
            name = declared_name if isinstance(declared_name, str) else name
            redacted = {}
            for key, value in config.items():
                # A single string is a level only if its key is a predictor: {"region": "north"}.
                if isinstance(value, str) and value in self.get_levels(key):
                    redacted[key] = WITHHELD_LEVEL
                else:
                    redacted[key] = self.redact_config(value, key if self._is_column(key) else name)
            return redacted
        if not isinstance(config, list):
            return config
        may_list_levels = all(isinstance(value, str | int) for value in config)
        if not may_list_levels:
            return [self.redact_config(value, name) for value in config]
        if self._is_column(name):
            return redact_levels(config, self.get_levels(name))
        # The list's column is unknown, so redact every predictor's rare levels. The list may name
        # columns rather than levels, so a column's name is kept.
        rare_levels = frozenset[str]().union(*self.by_predictor.values())
        return redact_levels(config, rare_levels - self.column_names)

    def _is_column(self, name: str) -> bool:
        """Whether `name` is a column of the patients table, as opposed to another setting's key."""
        return name in self.column_names or bool(self.get_levels(name))
