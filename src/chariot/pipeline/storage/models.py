"""Storage of the model files that a release publishes."""

from collections.abc import Mapping
from pathlib import Path

from chariot.models.loading import load_model
from chariot.models.study_model import StudyModel


def save_models(models: Mapping[str, StudyModel], directory: Path) -> None:
    """Write each model to the path in `directory` that its key names, such as "model.json"."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        model.save(directory / name)


def load_models(directory: Path) -> dict[str, StudyModel]:
    """Read the model files under `directory`, by relative path."""
    paths = sorted(directory.rglob("*.json"))
    return {path.relative_to(directory).as_posix(): load_model(path) for path in paths}
