"""Saving a model overwrites no other kind of file, and saved metadata reveal no patient data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chariot
from chariot.cohort.split import compute_cut_off, hash_patient_ids, split_patients
from chariot.cohort.split_cut_off import HASH_RANGE, round_cut_off, round_stored_cut_off
from chariot.report.provenance import load_digests, save_digests
from chariot.study.loading import load_study
from chariot.workflow.fingerprints import fingerprint_files

MODEL_PATH = Path(__file__).with_name("model_v1.json")
STORED_CUT_OFF = 3167960021677475  # 70.3% of the hash range


@pytest.mark.parametrize(
    ("patient_count", "bin_count"), [(30, 1), (150, 5), (500, 20), (5000, 100)]
)
def test_cut_off_covers_development_set_and_identifies_no_patient(patient_count, bin_count):
    """The 70% of patients with the lowest id hashes form the development set.

    The exact hash at that cut-off could identify a patient. So the range of hashes is divided into
    `bin_count` equal bins, and the cut-off is rounded up to a bin edge. Smaller cohorts get fewer
    bins, so that each bin is expected to hold at least 20 patients.
    """
    study = load_study()
    patids = pd.Series(np.random.default_rng(5).choice(10**7, patient_count, replace=False))
    split = split_patients(patids.to_frame("patid"), study)
    patid_hashes = hash_patient_ids(patids, study.split.seed)
    assert split.is_development.sum() == round(0.7 * patient_count)
    assert split.cut_off in {edge * HASH_RANGE // bin_count for edge in range(bin_count + 1)}
    assert 0 <= split.cut_off - compute_cut_off(patid_hashes, 0.7) < HASH_RANGE / bin_count
    assert patid_hashes[split.is_development].max() <= split.cut_off


@given(st.integers(0, HASH_RANGE - 1), st.integers(2, 10**7))
def test_cut_off_rounding_is_idempotent(exact_cut_off, patient_count):
    """The id hash that divides development from validation patients is rounded up for privacy.

    Rounding it again, as happens when a loaded model is saved, must not change it.
    """
    for rounded_cut_off in (
        round_cut_off(exact_cut_off, patient_count),
        round_stored_cut_off(exact_cut_off),
    ):
        assert round_stored_cut_off(rounded_cut_off) == rounded_cut_off >= exact_cut_off


def test_saving_a_stored_model_changes_only_its_cut_off(tmp_path):
    """Patients whose hashed id is at most a cut-off form the development set.

    An old model file has the exact cut-off, which could identify a patient. Saving the model again
    rounds it up from 70.3% to 75% of the range of hashes.
    """
    chariot.load_model(MODEL_PATH).save(tmp_path / "model.json")
    stored = MODEL_PATH.read_text(encoding="utf-8")
    assert str(STORED_CUT_OFF) in stored
    expected = stored.replace(str(STORED_CUT_OFF), str(HASH_RANGE * 75 // 100))
    assert json.loads((tmp_path / "model.json").read_bytes()) == json.loads(expected)


def test_digests_of_small_inputs_are_withheld(tmp_path):
    """A file under 1 MB could be recovered by brute force from its hash, so the hash is withheld.

    The patients table is exempt, because a whole cohort cannot be guessed. "changes" is the table
    of treatment changes, and "delivery" is a directory of raw data files.
    """
    (tmp_path / "delivery").mkdir()
    sizes = {"patients": 500, "changes": 30, "delivery/1": 30, "delivery/2": 10**6}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(b"1" * size)
    inputs = {name: tmp_path / name for name in ("patients", "changes", "delivery")}
    save_digests(inputs, tmp_path / "digests.json", fingerprint_files)
    digests = load_digests([tmp_path / "digests.json"], analysis_config=None)
    assert {name for name in sizes if digests[name] == "(withheld)"} == {"changes", "delivery/1"}


@pytest.mark.parametrize(
    "content",
    [b"patid,age\n1,50\n", b'{"format": "chariot-visit"}', b'["chariot-model"]', b"\xff\x00"],
    ids=["csv", "visit_file", "json_array", "binary"],
)
def test_save_does_not_overwrite_another_kind_of_file(tmp_path, content):
    (path := tmp_path / "file.json").write_bytes(content)
    with pytest.raises(chariot.InputError, match=r"file\.json .*not a chariot model"):
        chariot.load_model(MODEL_PATH).save(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", ["", '{"format": "chariot-lifetime-model"}'])
def test_save_replaces_an_empty_file_or_a_model(tmp_path, content):
    (path := tmp_path / "model.json").write_text(content)
    chariot.load_model(MODEL_PATH).save(path)
    assert chariot.load_model(path).title == "A small model in format version 1"


def test_import_model_does_not_overwrite_another_kind_of_file(tmp_path, run_chariot):
    (tmp_path / "equation.yaml").write_text(
        "{title: A, outcome: relapse, predictors: [{name: age, type: number}], "
        "coefficients: {age: 0.05}, centre: 3, baseline_survival: {5: 0.9}}"
    )
    (path := tmp_path / "notes.json").write_text("{}")
    result = run_chariot("import-model", tmp_path / "equation.yaml", path)
    assert result.returncode
    assert "notes.json" in result.stderr and "not a chariot model" in result.stderr
    assert path.read_text() == "{}"
