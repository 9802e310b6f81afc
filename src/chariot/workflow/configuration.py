"""Loading of a study directory's configuration, for the workflow and `chariot check`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from chariot.errors import InputError
from chariot.study import StudyConfig
from chariot.study.base import Overrides, merge_config
from chariot.study.loading import (
    build_study_config,
    list_config_files,
    load_chariot_config,
    read_config_layers,
)


def load_directory_study(
    directory: Path, files: Iterable[Path], overrides: Mapping[str, Any] | None = None
) -> StudyConfig:
    """Load the configuration in `directory`, overridden by `files` and `overrides`.

    The setting `external.model` names a saved model to validate. If it is set and the study uses
    the default predictors, the predictors and prediction horizons are inferred from that model.
    """
    directory_config, extra_config = read_config_layers(
        overrides, [*list_config_files(directory), *files]
    )
    external = merge_config(directory_config, extra_config).get("external")
    # The setting `extends` makes a study inherit the built-in defaults.
    uses_defaults = "predictors" not in directory_config or directory_config.get("extends")
    overrides_predictors = extra_config.keys() & {"extends", "predictors"}
    if (
        uses_defaults
        and not overrides_predictors
        and isinstance(external, dict)
        and external.get("model")
    ):
        model_config = _infer_config_from_model(directory, str(external["model"]))
        if _has_custom_horizons(directory_config):
            model_config.pop("validation", None)  # this section has the model's horizons
        extra_config = merge_config(model_config, extra_config)
    return build_study_config(directory_config, extra_config)


def _has_custom_horizons(directory_config: Overrides) -> bool:
    """Return whether `directory_config` sets `validation.years` to a non-default value."""
    validation = directory_config.get("validation")
    default_years = load_chariot_config()["validation"]["years"]
    return isinstance(validation, dict) and validation.get("years", default_years) != default_years


def _infer_config_from_model(directory: Path, source: str) -> Overrides:
    """Return the predictor, model and horizon settings implied by the model `source`.

    `source` is a published score's name, or a path relative to `directory`.

    Return {} if the model is unreadable, or if the default settings already describe it: its study
    extended CHARIOT, and it uses only the default predictors.
    """
    from chariot.models.loading import load_file_or_score
    from chariot.models.validation_config import build_model_config, list_default_horizons

    with suppress(InputError):  # the preflight check reports an unreadable model
        path = directory / source
        model = load_file_or_score(path if path.exists() else source, has_column=lambda _: False)
        default_predictors = {
            "sex",
            *(entry["name"] for entry in load_chariot_config()["predictors"]),
        }
        extends_chariot = model.source.extends_chariot
        if extends_chariot is None:  # migrate an old file: CHARIOT has modifiable risk factors
            extends_chariot = bool(model.interventions.factors)
        predictor_names = {predictor.name for predictor in model.predictors}
        if not (extends_chariot and predictor_names <= default_predictors):
            return build_model_config(model) | {
                "validation": {"years": list_default_horizons(model)}
            }
    return {}
