"""Load configuration files and merge them with the built-in defaults."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from chariot.errors import InputError, format_errors
from chariot.files import RESOURCE_DIRECTORY
from chariot.study import StudyConfig
from chariot.study.base import FrozenModel, Overrides, merge_config
from chariot.study.extraction_defaults import drop_chariot_cohort_defaults, expand_builtin_variables
from chariot.study.migration import drop_keys, migrate_config, migrate_directory_config

MAX_FILE_BYTES = 5_000_000
CHARIOT_FILES = ("interventions.yaml", "config.yaml")
EXPECTED_MAPPING_MESSAGE = "expected a mapping of settings, as in {key: value}"
# Replacements for the pydantic messages that use Python type names.
MESSAGE_REPLACEMENTS = {
    "Extra inputs are not permitted": "unknown key",
    "Input should be a valid dictionary": EXPECTED_MAPPING_MESSAGE,
    "Input should be a valid tuple": "expected a list, as in [a] or [a, b]",
}
# The keys that a custom study does not inherit from its directory's copy of `CHARIOT_FILES`.
CHARIOT_SPECIFIC_KEYS = (
    *("extends", "title", "by", "predictors", "interventions"),
    *("imputation.auxiliary", "imputation.shift", "imputation.timing"),
    *("model.formula", "model.effects", "model.exposures", "model.calendar_time"),
    *("model.shrinkage", "model.simplify", "model.competing_events"),
    *("validation.subgroups", "validation.groups", "weighting.formula", "lifetime.ageing"),
    "uncertainty.population",
)


class _ConfigLoader(yaml.CSafeLoader):
    """A YAML loader that rejects duplicate keys, and keeps levels and yes/no codes as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a dictionary from a YAML mapping, and raise YAMLError if a key is repeated.

        Category levels and event codes are first retagged as strings, so that YAML does not turn
        values such as `no` or `off` into booleans.
        """
        seen_keys = set()
        for key, value in node.value:
            if key.value == "levels" and isinstance(value, yaml.SequenceNode):
                for level in value.value:
                    if isinstance(level, yaml.ScalarNode):
                        level.tag = "tag:yaml.org,2002:str"
            if key.value in ("censored", "outcome", "other_death"):
                for code in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if code.tag == "tag:yaml.org,2002:bool":
                        code.tag = "tag:yaml.org,2002:str"
            # "<<" is YAML's merge key, which may be repeated.
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    raise yaml.YAMLError(
                        f"line {key.start_mark.line + 1} repeats the key {key.value}"
                    )
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def read_config_file(path: Path) -> Overrides:
    """Read a YAML mapping. Raise InputError if it is unreadable, malformed or too large."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: a configuration file must be at most {MAX_FILE_BYTES:,} bytes"
            )
        config = yaml.load(path.read_bytes(), _ConfigLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path}: expected settings written as `key: value`")
    return config


def list_config_files(directory: Path) -> list[Path]:
    """Return the standard configuration files in `directory`/config, with config.yaml last.

    A standard file has the name of a built-in file. Raise InputError for a misnamed one, such as
    config.yml, which would otherwise be silently ignored.
    """
    names = [path.name for path in sorted((RESOURCE_DIRECTORY / "config").glob("*.yaml"))]
    names.sort(key=lambda name: name == "config.yaml")
    for path in sorted(directory.glob("config/*.*")):
        stem = path.name.split(".")[0].casefold()
        expected_path = path.with_name(f"{stem}.yaml")
        if (
            path.suffix in (".yml", ".yaml", ".txt")
            and expected_path.name in names
            and not expected_path.exists()
        ):
            raise InputError(f"{path} would not be read; rename it {expected_path.name}")
    return [path for name in names if (path := directory / "config" / name).exists()]


def load_study(
    overrides: Mapping[str, Any] | None = None, files: Iterable[Path] = ()
) -> StudyConfig:
    """Load and validate a study configuration.

    The built-in defaults are overridden by ``files`` and then by ``overrides``. Mappings are merged
    recursively, and lists are replaced.

    Parameters
    ----------
    overrides : mapping, optional
        Nested settings, with the same structure as the YAML files.
    files : iterable of pathlib.Path, optional
        YAML configuration files. Later files take precedence, except that a study directory's
        standard files, such as ``config/config.yaml``, are always applied first.

    Returns
    -------
    StudyConfig
        The validated, immutable configuration.

    Raises
    ------
    InputError
        If a file cannot be read or a setting is invalid.
    """
    return build_study_config(*read_config_layers(overrides, files))


def read_config_layers(
    overrides: Mapping[str, Any] | None, files: Iterable[Path]
) -> tuple[Overrides, Overrides]:
    """Return (directory settings, overriding settings), both upgraded to the current format.

    - Directory settings come from the standard `files` of a study, such as config/config.yaml.
    - Overriding settings come from the other `files`, and then from `overrides`.
    """
    directory_config: Overrides = {}
    override_config: Overrides = {}
    for path in files:
        if path.parent.name == "config" and path.name in _load_default_configs():
            directory_config = merge_config(directory_config, read_config_file(path))
        else:
            override_config = merge_config(override_config, read_config_file(path))
    return (
        migrate_directory_config(directory_config),
        migrate_config(merge_config(override_config, overrides or {})),
    )


def build_study_config(directory_config: Overrides, override_config: Overrides) -> StudyConfig:
    """Merge the defaults, the study directory's settings and the overrides; validate the result.

    The defaults include CHARIOT, the built-in cardiovascular model. A configuration that declares
    `predictors` without `extends` defines its own model, and inherits none of CHARIOT's settings.
    """
    config: Overrides = {}
    extends_chariot = True
    for user_config in (directory_config, override_config):  # the later one takes precedence
        if user_config.keys() & {"extends", "predictors"}:
            extends_chariot = bool(user_config.get("extends"))
    for name, default_config in _load_default_configs().items():
        config = merge_config(
            config, default_config if extends_chariot or name not in CHARIOT_FILES else {}
        )
    if not extends_chariot:
        directory_config = _drop_copied_chariot_settings(directory_config)
    config = merge_config(merge_config(config, directory_config), override_config)
    if not extends_chariot:
        extraction_overrides = override_config.get("extraction") or {}
        config = drop_chariot_cohort_defaults(
            config, extraction_overrides, _load_default_extraction()
        )
    return validate_config(config)


def _drop_copied_chariot_settings(directory_config: Overrides) -> Overrides:
    """Return a study directory's settings without CHARIOT's, which `chariot init` copies there.

    A copy of config.yaml has the key `extends`. If the user has replaced that file, an unedited
    copy of interventions.yaml can remain. An `imputation.method` other than CHARIOT's is the user's
    own choice, so it is kept.
    """
    if directory_config.get("extends"):
        chariot_method = load_chariot_config()["imputation"]["method"]
        match directory_config:
            case {"imputation": {"method": method}} if method == chariot_method:
                directory_config = drop_keys(directory_config, ["imputation.method"])
        return drop_keys(directory_config, CHARIOT_SPECIFIC_KEYS)
    if directory_config.get("interventions") == load_chariot_config()["interventions"]:
        return drop_keys(directory_config, ["interventions"])
    return directory_config


def load_chariot_config() -> Overrides:
    """Return the merged settings files of CHARIOT, the built-in cardiovascular risk model."""
    return {
        key: value for name in CHARIOT_FILES for key, value in _load_default_configs()[name].items()
    }


def _load_default_extraction() -> Overrides:
    """Return the `extraction` section of the built-in default settings."""
    return _load_default_configs()["extraction.yaml"]["extraction"]


@cache
def _load_default_configs() -> dict[str, Overrides]:
    """Load the built-in configuration files, keyed by file name."""
    return {path.name: read_config_file(path) for path in list_config_files(RESOURCE_DIRECTORY)}


def validate_config(config: Mapping[str, Any]) -> StudyConfig:
    """Validate complete settings, after replacing built-in variable names with declarations."""
    return parse_section(
        StudyConfig, expand_builtin_variables(dict(config), _load_default_extraction())
    )


def parse_section[Parsed: FrozenModel](
    model_class: type[Parsed], config: Any, key: str = ""
) -> Parsed:
    """Validate `config` as `model_class`. Raise InputError with messages prefixed by `key`."""
    try:
        return model_class.model_validate(config)
    except ValidationError as error:
        raise InputError(format_errors(format_validation_errors(error, key))) from None


def format_validation_errors(error: ValidationError, key_prefix: str = "") -> list[str]:
    """Return one message per invalid setting, prefixed by its dotted key."""
    messages = []
    for detail in error.errors():
        key = ".".join(str(part) for part in (key_prefix, *detail["loc"]) if part != "")
        message = detail["msg"].removeprefix("Value error, ")
        # Reword pydantic's messages that name Python types. The lookup ignores a trailing class
        # name, as in "Input should be a valid dictionary or instance of StudyConfig".
        message = MESSAGE_REPLACEMENTS.get(message.partition(" or instance of ")[0], message)
        messages.append(f"{key}: {message}" if key else message)
    return messages
