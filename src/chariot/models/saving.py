"""Writing a model file without overwriting any other kind of file."""

import json
from pathlib import Path

from chariot.errors import InputError
from chariot.files import write_atomically

MODEL_FORMATS = ("chariot-model", "chariot-lifetime-model")
DEVELOPED_MODEL_FILENAME = "model.json"  # the model that a target's tables describe
MAX_FILE_BYTES = 1_000_000_000


def is_model_file(path: Path) -> bool:
    """Return whether `path` declares a model format, of any version."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return False
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(record, dict) and record.get("format") in MODEL_FORMATS


def write_model_file(text: str, path: Path) -> None:
    """Write `text` to `path`, which must be new, an empty file or an existing model file."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_model_file(path)):
        raise InputError(f"{path} exists and is not a chariot model; choose another path")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")
