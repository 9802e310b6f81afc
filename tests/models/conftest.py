"""Model fixtures for the prediction and calculator tests."""

import pytest
from models.small_model import build_small_model


@pytest.fixture(scope="session")
def model():
    """A sex-specific Cox model with fixed coefficients, whose risks have a closed form."""
    return build_small_model()


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.json"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def published_model_file(reference_directory, run_chariot, tmp_path_factory):
    """The published CHARIOT model, converted from the authors' RDS files."""
    path = tmp_path_factory.mktemp("published") / "model.json"
    process = run_chariot("import-model", reference_directory / "chariot-2025" / "model", path)
    assert process.returncode == 0, process.stderr
    return path
