"""Types and helpers shared by all configuration sections."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    WrapSerializer,
)
from pydantic_core import to_jsonable_python

from chariot.names import find_duplicates

# Names are restricted because they appear in directory names and scenarios. Labels are free text.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$", max_length=64)]
# A column of a user's table. Formulas quote a non-standard name in backticks.
ColumnName = Annotated[
    str, StringConstraints(strip_whitespace=True, pattern=r"^[^`\x00-\x1f]+$", max_length=200)
]
Proportion = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0)]

RERUN_KEY_CONTEXT = "rerun key"
# Marks a setting that controls only the use of computing resources, and so cannot change a result.
# It is serialised as null in a job's rerun key, so that editing it reruns nothing.
RESOURCE_SETTING = WrapSerializer(
    lambda value, serialize, info: None if info.context == RERUN_KEY_CONTEXT else serialize(value)
)

REDACTED_PATH = "(a path)"

DAYS_PER_YEAR = 365.25
DAYS_PER_MONTH = DAYS_PER_YEAR / 12
# A binary outcome is stored as follow-up that ends on this day for all, so nobody is censored.
BINARY_OUTCOME_DAY = 1
DAYS_PER_UNIT = {"days": 1.0, "weeks": 7.0, "months": DAYS_PER_MONTH, "years": DAYS_PER_YEAR}
MAX_HORIZON_YEARS = 120

# Nested settings that override those of a study.
Overrides = dict[str, Any]

# Mappings that an override replaces whole, because merging would change their meaning.
NON_MERGED_KEYS = {
    ("data", "events"),
    ("data", "missing"),
    ("model", "exposures"),
    ("extraction", "index"),
    ("extraction", "outcome"),
    ("extraction", "exclusion"),
}


class FrozenModel(BaseModel):
    """Base class for immutable settings that reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def get_fields(self) -> dict[str, Any]:
        """Return the fields by name, without any cached properties."""
        return {name: getattr(self, name) for name in type(self).model_fields}

    def replace_fields(self, **changes: Any) -> Self:
        """Return an unvalidated copy with `changes`. Unlike `model_copy`, it has no stale cache."""
        return self.model_construct(**self.get_fields() | changes)


def require_increasing(values: tuple[float, ...]) -> tuple[float, ...]:
    """Return `values`. Raise ValueError unless they are strictly increasing."""
    if list(values) != sorted(set(values)):
        raise ValueError("the values must increase")
    return values


def _require_unique_names(entries: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `entries`. Raise ValueError if two have the same name or label."""
    for key, values in {
        "name": [entry.name for entry in entries],
        "label": [entry.label or entry.name for entry in entries],
    }.items():
        if duplicates := find_duplicates(values):
            raise ValueError(f"the {key} {duplicates[0]} is repeated")
    return entries


UNIQUE_NAMES_VALIDATOR = AfterValidator(_require_unique_names)


def to_horizon_days(years: float) -> int:
    """Return a horizon in whole days, rounded down: 1826 for 5 years and 3652 for 10."""
    # Rounding first removes floating-point error, so that n / 365.25 years is exactly n days.
    return int(round(DAYS_PER_YEAR * years, 6))


def parse_horizon(horizon: Any) -> float:
    """Return a horizon in years, given a number of years or text with a unit.

    Raise ValueError unless it is a duration from 1 day to `MAX_HORIZON_YEARS`.

    >>> parse_horizon("6 months"), to_horizon_days(parse_horizon("30 days"))
    (0.5, 30)
    """
    match = re.fullmatch(
        r"(-?\d*\.?\d+) *(?:(day|week|month|year)s?)?", str(horizon).strip().lower()
    )
    if not match:
        raise ValueError(
            f"{horizon!r} is not a horizon: give a number of years, or a number of days, weeks, "
            'months or years with its unit, such as "30 days"'
        )
    years = float(match[1])
    if match[2] not in (None, "year"):
        years = years * DAYS_PER_UNIT[f"{match[2]}s"] / DAYS_PER_YEAR
    if years > MAX_HORIZON_YEARS or to_horizon_days(years) < 1:
        raise ValueError(
            f"a horizon must be from 1 day to {MAX_HORIZON_YEARS} years, not {horizon}"
        )
    return years


Years = Annotated[float, BeforeValidator(parse_horizon)]


def merge_config(
    base: Mapping[str, Any], overrides: Mapping[str, Any], parent_keys: tuple[str, ...] = ()
) -> Overrides:
    """Return `base` deep-merged with `overrides`. Lists and `NON_MERGED_KEYS` are replaced.

    `parent_keys` is the path of keys from the top of the configuration to `base`.
    """
    result = dict(base)
    for key, value in overrides.items():
        key_path = (*parent_keys, key)
        should_merge = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        should_merge = should_merge and key_path not in NON_MERGED_KEYS
        result[key] = merge_config(result[key], value, key_path) if should_merge else value
    return result


def redact_paths(value: Any) -> Any:
    """Return settings as JSON-compatible data, with paths and database URLs redacted.

    A path can reveal a user name or a protocol number.
    """
    if isinstance(value, Mapping):
        return {str(key): redact_paths(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_paths, value))
    # The settings of a sensitivity analysis are not yet parsed, so their paths are plain strings.
    # Treat a string as a path if it looks like one and exists.
    is_path_string = (
        isinstance(value, str) and re.search(r"\w[/.]\w", value) and os.path.exists(value)  # noqa: PTH110
    )
    return (
        REDACTED_PATH
        if is_path_string or isinstance(value, Path | SecretStr)
        else to_jsonable_python(value)
    )


def drop_null_entries(entries: Any) -> Any:
    """Remove None values from a mapping, so that an override can delete an entry with null."""
    if not isinstance(entries, dict):
        return entries
    return {name: entry for name, entry in entries.items() if entry is not None}


def create_omittable_field(default: Any) -> Any:
    """Return a pydantic field that is omitted from serialisation when it equals `default`."""
    return Field(default=default, exclude_if=lambda value: value == default)
