"""Old copies of CHARIOT's configuration still censor competing events; custom studies never do."""

import shutil
from pathlib import Path

import pytest
import yaml

import chariot
from chariot.analyses.model_assembly import build_model_metadata
from chariot.study.loading import load_study, read_config_file
from chariot.study.migration import drop_keys
from chariot.workflow.configuration import load_directory_study

# The study directories stored by version 0.1.0 and by commit 3aa39fd.
FIRST_ARCHIVE = Path(__file__).with_name("released") / "study.tar.gz"
SECOND_ARCHIVE = Path(__file__).with_name("released-3aa39fd") / "study.tar.gz"
CUSTOM_CONFIG = {"predictors": [{"name": "age", "type": "number"}], "model": {"formula": "age"}}


@pytest.fixture(params=[FIRST_ARCHIVE, SECOND_ARCHIVE], ids=lambda path: path.parent.name)
def study_directory(request, tmp_path):
    """A study directory saved by an older version, with a copy of the built-in CHARIOT settings."""
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


def write_directory_config(directory, config):
    """Replace config/config.yaml in `directory` with `config`."""
    (directory / "config/config.yaml").write_text(yaml.safe_dump(config))


def assert_inherits_nothing(study):
    """Assert that `study` inherits no settings from CHARIOT, the built-in cardiovascular study.

    CHARIOT censors competing events, and defines risk factors to intervene on.
    """
    assert study.extends is None
    assert study.model.competing_events == "model"
    assert not study.interventions.factors


def test_old_copy_of_chariot_censors_competing_events(study_directory):
    """An older version's copy of the built-in CHARIOT study still inherits CHARIOT's settings."""
    study = load_directory_study(study_directory, [])
    assert (study.extends, study.model.competing_events) == ("chariot", "censor")


def test_edited_old_copy_of_chariot_censors_competing_events(study_directory):
    config = read_config_file(study_directory / "config/config.yaml")
    config["title"] = "Another title"
    config["model"]["effects"] = {}
    write_directory_config(study_directory, config)
    assert load_directory_study(study_directory, []).model.competing_events == "censor"


def test_custom_study_in_overrides_inherits_nothing(study_directory):
    """Overrides that declare predictors define a custom study, with none of CHARIOT's settings."""
    assert_inherits_nothing(load_directory_study(study_directory, [], CUSTOM_CONFIG))


def test_old_copy_of_chariot_imputes_by_matching(study_directory):
    assert load_directory_study(study_directory, []).imputation.method == "matching"


def test_custom_study_does_not_inherit_matching(study_directory):
    assert load_directory_study(study_directory, [], CUSTOM_CONFIG).imputation.method == "auto"


def test_custom_study_keeps_an_explicit_imputation_method(study_directory):
    """The method may be set in the overrides, or edited in the copy of CHARIOT's configuration."""
    overrides = CUSTOM_CONFIG | {"imputation": {"method": "matching"}}
    assert load_directory_study(study_directory, [], overrides).imputation.method == "matching"
    config = read_config_file(study_directory / "config/config.yaml")
    config["imputation"]["method"] = "complete_cases"
    write_directory_config(study_directory, config)
    study = load_directory_study(study_directory, [], CUSTOM_CONFIG)
    assert study.imputation.method == "complete_cases"


def test_custom_study_with_treatment_effects_is_not_taken_for_an_old_copy(study_directory):
    """An old copy of the built-in CHARIOT configuration is recognised by having four keys.

    This custom configuration has only two of them, `model.effects` and `computing`.
    """
    model_config = {"formula": "age", "effects": {"statin": {"ratio": 0.7, "scale": "hazard"}}}
    config = CUSTOM_CONFIG | {"model": model_config, "computing": {"chains_per_job": 2}}
    write_directory_config(study_directory, config)
    assert_inherits_nothing(load_directory_study(study_directory, []))


def test_stored_custom_study_inherits_nothing(tmp_path):
    """A custom study.yaml saved by an older version inherits no settings from the CHARIOT study.

    It therefore models competing events, whereas CHARIOT censors them.
    """
    shutil.unpack_archive(SECOND_ARCHIVE, tmp_path, filter="data")
    study = load_directory_study(tmp_path, [tmp_path / "study.yaml"])
    assert (study.extends, study.model.competing_events) == (None, "model")


def test_copy_with_extends_removed_is_a_custom_study(tmp_path):
    """Deleting `extends` from a copy of CHARIOT's configuration stops it inheriting from CHARIOT.

    Version 0.1.0 had neither `extends` nor `model.exposures`, and its copies do inherit. This copy
    must be recognised as newer even without both keys.
    """
    shutil.unpack_archive(SECOND_ARCHIVE, tmp_path, filter="data")
    config = read_config_file(tmp_path / "config/config.yaml")
    write_directory_config(tmp_path, drop_keys(config, ["extends", "model.exposures"]))
    assert_inherits_nothing(load_directory_study(tmp_path, []))


@pytest.mark.parametrize(("overrides", "expected"), [({}, True), (CUSTOM_CONFIG, False)])
def test_model_records_whether_its_study_extends_chariot(overrides, expected):
    """The default study inherits the built-in CHARIOT settings; a custom study does not."""
    metadata = build_model_metadata(load_study(overrides), [], {"age"})
    assert metadata["source"].extends_chariot is expected


@pytest.mark.parametrize(
    ("extends_chariot", "expected_extends"), [(False, None), (True, "chariot"), (None, "chariot")]
)
def test_external_validation_uses_chariot_defaults_as_the_model_declares(
    tmp_path, extends_chariot, expected_extends
):
    """Validation inherits the built-in CHARIOT settings if the model's `extends_chariot` is True.

    None means that the file predates the field. It is then inferred to be True, because
    model_v1.json defines risk factors to intervene on, as CHARIOT does.
    """
    model = chariot.load_model(Path(__file__).with_name("model_v1.json"))
    source = model.source.replace_fields(extends_chariot=extends_chariot)
    model.model_copy(update={"source": source}).save(tmp_path / "model.json")
    study = load_directory_study(tmp_path, [], {"external": {"model": "model.json"}})
    assert study.extends == expected_extends
