"""Upgrade settings written for version 0.1.0 to the current format."""

from collections.abc import Iterable
from copy import deepcopy

from chariot.study.base import Overrides

# Every copy of CHARIOT's config.yaml has these keys. A hand-written file rarely has them all.
COPIED_CONFIG_KEYS = ("computing", "weighting", "model.effects", "model.effect_multiplier")
# A copy made after version 0.1.0 also has these keys.
LATER_CONFIG_KEYS = ("data.time_unit", "split.design")


def migrate_config(config: Overrides) -> Overrides:
    """Return `config` without the obsolete setting `learners.samples`."""
    return drop_keys(config, ["learners.samples"])


def migrate_directory_config(config: Overrides) -> Overrides:
    """Upgrade the settings in a study directory's config.yaml.

    That file may be a copy of the configuration of CHARIOT, the built-in study. In version 0.1.0,
    every study inherited CHARIOT's settings implicitly, so a copy from that version is given
    `extends: chariot`. A copy from a later version is not, as its user may have removed that key.
    """
    is_copy = _has_keys(config, COPIED_CONFIG_KEYS)
    is_later_version = _has_keys(config, LATER_CONFIG_KEYS) or _has_keys(
        config, ["model.exposures"]
    )
    if is_copy and not is_later_version:
        config = {"extends": "chariot"} | config
    return migrate_config(config)


def drop_keys(config: Overrides, keys: Iterable[str]) -> Overrides:
    """Return a deep copy of `config` without `keys`, each written as `name` or `section.name`."""
    config = deepcopy(config)
    for key in keys:
        section, name = _locate_key(config, key)
        section.pop(name, None)
    return config


def _has_keys(config: Overrides, keys: Iterable[str]) -> bool:
    """Return whether `config` has all of `keys`, each written as `name` or `section.name`."""
    return all(name in section for section, name in (_locate_key(config, key) for key in keys))


def _locate_key(config: Overrides, key: str) -> tuple[Overrides, str]:
    """Split a `key` such as "model.formula" into the dict `config["model"]` and "formula".

    The dict is `config` itself if `key` has no dot. It is empty if the section is not a dict.
    """
    section_name, _, name = key.rpartition(".")
    section = config.get(section_name) if section_name else config
    return (section if isinstance(section, dict) else {}), name
