"""Adapt the default extraction settings to a user's own cohort, and expand built-in variables.

These functions run on unvalidated settings, and leave malformed values for validation to report.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from chariot.study.base import Overrides, merge_config

# Neutral values for the settings whose defaults apply only to CHARIOT's outcome.
OUTCOME_SPECIFIC_RESETS = {"exclusion": {}, "further_outcomes": [], "death_lag_days": 0}


def drop_chariot_cohort_defaults(
    config: Overrides, overrides: Any, defaults: Overrides
) -> Overrides:
    """Remove the built-in CHARIOT study's extraction `defaults` from a study with its own cohort.

    A study has its own cohort if `config` sets any of:

    - an index date;
    - eligibility criteria;
    - a different outcome, with codelists under the key `any` (meaning any source of records).

    Such a study keeps only the default variables and treatments that its model uses. If its outcome
    differs, the defaults that depend on the outcome (`OUTCOME_SPECIFIC_RESETS`) are also cleared.
    Settings in `overrides`, such as those from the command line, are never reset.
    """
    extraction = config["extraction"]
    model = config.get("model") or {}
    if not (
        isinstance(extraction, dict)
        and isinstance(extraction["outcome"], dict)
        and isinstance(model, dict)
    ):
        return config

    def is_default(key: str) -> bool:
        """Return whether the setting `key` is unchanged from its default, ignoring labels.

        It must not be in `overrides`, and must name the same codelists or variables as the default.
        """
        return key not in overrides and _collect_names(extraction[key]) == _collect_names(
            defaults[key]
        )

    has_custom_outcome = _collect_names(extraction["outcome"]) != _collect_names(
        defaults["outcome"]
    )
    # The index date "entry" is the default: each patient's first eligible day.
    has_custom_entry = (
        extraction["index"] != "entry" or extraction["include"] or extraction["exclude"]
    )
    if not (has_custom_entry or (has_custom_outcome and extraction["outcome"].get("any"))):
        return config
    used_treatments = [
        treatment
        for treatment in defaults["treatments"]
        if treatment["name"] in (model.get("effects") or ())
    ]
    neutral_defaults: Overrides = {"variables": [], "treatments": used_treatments}
    neutral_defaults |= OUTCOME_SPECIFIC_RESETS if has_custom_outcome else {}
    extraction = extraction | {
        key: value for key, value in neutral_defaults.items() if is_default(key)
    }
    # The outcome's label is also the default wording of the outcome in the risk calculator.
    outcome_label_config = (
        {"outcome": label} if (label := extraction["outcome"].get("label")) else {}
    )
    config = merge_config(
        {"interventions": outcome_label_config}, config | {"extraction": extraction}
    )
    return expand_builtin_variables(config, defaults, include_default_variables=True)


def _collect_names(definition: Any) -> set[Any]:
    """Return the codelist or variable names in a setting made of nested dicts and lists.

    A dict with the key "name" contributes only that name. Otherwise, every scalar counts as a name,
    except a display label.
    """
    if isinstance(definition, dict) and "name" in definition:
        return {str(definition["name"])}
    if isinstance(definition, dict):
        definition = [value for key, value in definition.items() if key != "label"]
    return (
        set().union(*map(_collect_names, definition))
        if isinstance(definition, list)
        else {definition}
    )


def expand_builtin_variables(
    config: Overrides, defaults: Overrides, include_default_variables: bool = False
) -> Overrides:
    """Return `config` with each built-in variable's name replaced by its full declaration.

    The built-in variables are the default ones, in `defaults`, and some extra ones. A built-in
    variable that `config` does not list is appended to the setting `more_variables` if:

    - the expression of a derived variable uses it; or
    - it is an extra variable and a predictor of the model; or
    - it is a default variable and a predictor, and `include_default_variables` is true.
    """
    extraction = config.get("extraction")
    if not isinstance(extraction, dict):
        return config
    variable_lists = {key: extraction.get(key) for key in ("variables", "more_variables")}
    if not all(isinstance(entry, list | tuple) for entry in variable_lists.values()):
        return config
    builtin_variables = {
        entry["name"]: entry for entry in (*defaults["variables"], *_load_extra_variables())
    }
    expanded_lists = {
        key: [
            builtin_variables.get(entry, entry) if isinstance(entry, str) else entry
            for entry in extraction[key]
        ]
        for key in variable_lists
    }
    declared_variables = [*expanded_lists["variables"], *expanded_lists["more_variables"]]
    available_names = (
        list(builtin_variables)
        if include_default_variables
        else _list_field_values("name", _load_extra_variables())
    )
    required_names = [
        name
        for name in _list_field_values("name", config.get("predictors"))
        if name in available_names
    ]
    required_names += _iter_expression_inputs(declared_variables)
    for name in required_names:  # the loop appends dependencies
        if name in builtin_variables and name not in _list_field_values("name", declared_variables):
            declared_variables.append(builtin_variables[name])
            expanded_lists["more_variables"].append(builtin_variables[name])
            required_names += _iter_expression_inputs([builtin_variables[name]])
    return merge_config(config, {"extraction": expanded_lists})


def _list_field_values(key: str, entries: Any) -> list[str]:
    """Return the value of `key` in each mapping in `entries`, skipping malformed entries."""
    items = entries if isinstance(entries, list | tuple) else ()
    return [str(entry[key]) for entry in items if isinstance(entry, dict) and key in entry]


def _iter_expression_inputs(variables: list[Any]) -> Iterator[str]:
    """Yield the names used in the expressions of derived `variables`, skipping quoted words."""
    for expression in _list_field_values("expression", variables):
        # A name starts with a lower-case letter that does not follow a word character or a quote.
        yield from re.findall(r"(?<![\w\"'])[a-z]\w*", expression)


@cache
def _load_extra_variables() -> list[Overrides]:
    """Load the declarations of the built-in variables that are not extracted by default."""
    return yaml.safe_load(Path(__file__).with_name("further_variables.yaml").read_bytes())
