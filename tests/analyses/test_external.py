"""External validation and recalibration of a saved model in a new cohort."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.analyses import schemas
from chariot.analyses.model_assembly import assemble_model
from chariot.cohort.split import hash_patient_ids
from chariot.cohort.split_cut_off import HASH_RANGE
from chariot.models.rds_import import import_published_model
from chariot.pipeline.storage.equations import save_fit
from chariot.study.loading import load_study
from chariot.tables import add_key_columns
from chariot.targets import get_report_spec
from chariot.targets.external import check
from chariot.targets.external.inputs import load_development_patients
from chariot.validation.external import ExternalValidation
from chariot.validation.recalibration import (
    ORIGINAL_MODEL_LABEL,
    assemble_recalibrated_models,
    recalibrate_model,
)
from chariot.workflow.runs import RunConfigs

SETTINGS = {
    "by": [],
    "model": {"formula": "sex + caltime + rcs(age, 4) + sbp + smoking + diabetes"},
    "validation": {"subgroups": []},
}


def create_external_validation(group):
    """Return an external validation of the saved model `external.model` in the cohort `group`."""
    model = chariot.load_model(group.study.external.model)
    return ExternalValidation(
        group, model, load_development_patients(model, group.study, group.name)
    )


@pytest.fixture(scope="module")
def development_directory(create_pipeline, tmp_path_factory):
    """Return the directory of a completed study of 20,000 people, 14,000 used for development.

    The model is saved twice: under results/, which also lists the development patients, and alone
    as standalone.json.
    """
    group = create_pipeline(
        synthetic={"people": 20_000, "hazard_multiplier": 4}, **SETTINGS
    ).fit_group()
    results_directory = tmp_path_factory.mktemp("earlier") / "results"
    save_fit(group, results_directory / "patient_level/main/fitted/all")
    assemble_model(group.study, [group]).save(results_directory / "release/model.json")
    shutil.copy(
        results_directory / "release/model.json", results_directory.parent / "standalone.json"
    )
    return results_directory.parent


@pytest.fixture(scope="module")
def external_group(create_pipeline):
    """Return an imputed validation cohort that overlaps the model's development study.

    It has that study's 20,000 people and 20,000 more. That study's `hazard_multiplier` is 4, so the
    hazard here is 1.5 times as high.
    """
    return create_pipeline(
        synthetic={"people": 40_000, "hazard_multiplier": 6}, **SETTINGS
    ).impute_group()


@pytest.fixture(scope="module")
def create_validation(external_group):
    """Return a factory of external validations in the cohort `external_group`.

    Its keywords set the study's `external` settings, such as the path of the model to validate.
    """

    def create_with_settings(**external):
        study = load_study(external_group.study.model_dump() | {"external": external})
        return create_external_validation(replace(external_group, study=study))

    return create_with_settings


def read_development_patids(study_directory):
    """Return the ids of the patients in the development set of the study in `study_directory`."""
    split = pd.read_parquet(study_directory / "results/patient_level/main/fitted/all/split.parquet")
    return set(split.patid[split.development])


@pytest.mark.parametrize("has_patient_list", [True, False])
def test_development_patients_are_excluded_from_validation(
    development_directory, create_validation, has_patient_list
):
    """The external cohort of 40,000 includes all 20,000 patients of the study that built the model.

    Development patients are identified from that study's list if it is available, and otherwise
    from the hash of the patient id that assigned 70% of patients to development.
    """
    model_file = "results/release/model.json" if has_patient_list else "standalone.json"
    validation = create_validation(model=development_directory / model_file)
    validation_patids = set(validation.imputed.observed.patients.patid)
    assert not read_development_patids(development_directory) & validation_patids
    if has_patient_list:
        # The earlier study's development patients, its validation patients, and new patients.
        assert validation.overlap.table.patients.tolist() == [14_000, 6_000, 20_000]
    else:
        # Everyone whose hash is in the development range is excluded: 70% of the 40,000.
        assert validation.overlap.table.patients[0] == pytest.approx(28_000, rel=0.02)
        # It is unknown whether the remaining patients were in the earlier study.
        remaining_label = validation.overlap.table["who"][1]
        assert "unknown" in remaining_label


def test_stored_exact_cut_off_is_applied_but_not_copied_to_recalibrated_model(
    development_directory, create_validation, tmp_path
):
    """A model's development set is the patients whose hashed id is below its `split_cut_off`.

    Validation uses the exact cut-off to exclude them. A recalibrated model must store a rounded
    cut-off, because the exact one could identify a patient.
    """
    patids = pd.Series(list(read_development_patids(development_directory)))
    record = json.loads((development_directory / "standalone.json").read_bytes())
    exact_cut_off = int(hash_patient_ids(patids, record["source"]["split_seed"]).max()) + 1
    record["equations"]["all"]["split_cut_off"] = exact_cut_off
    (tmp_path / "stored.json").write_text(json.dumps(record))
    validation = create_validation(model=tmp_path / "stored.json")
    assert not set(patids) & set(validation.imputed.observed.patients.patid)
    # `may_overlap=False` excludes nobody, so recalibration uses the lowest 50% of hashes. The
    # original development set is the lowest 70%. The new cut-off must cover both sets, so it is the
    # original cut-off, rounded up to a whole percent of the hash range.
    _, equations = recalibrate_model(
        create_validation(model=tmp_path / "stored.json", may_overlap=False)
    )
    new_cut_off = equations["level"].split_cut_off  # "level" recalibrates the baseline hazard
    assert new_cut_off in {HASH_RANGE * percent // 100 for percent in range(101)}
    assert new_cut_off > exact_cut_off


def test_independent_cohort_is_used_in_full(development_directory, create_validation):
    """`may_overlap=False` declares that none of the 40,000 patients helped to develop the model."""
    validation = create_validation(
        model=development_directory / "standalone.json", may_overlap=False
    )
    assert len(validation.imputed.observed) == 40_000


def test_calendar_time_is_clipped_to_last_development_value(
    development_directory, create_validation
):
    """Calendar time is in days. Day 9,000 is after the development period, and day 100 is in it."""
    validation = create_validation(model=development_directory / "standalone.json")
    clipped = validation.prepare_inputs(pd.DataFrame({"caltime": [100.0, 9000.0]})).caltime
    assert clipped.tolist() == [100, validation.model.calendar.last]


def test_recalibration_corrects_level_and_records_its_development_patients(
    development_directory, create_validation, external_group, tmp_path
):
    """Recalibrate a model in half of a cohort that has 1.5 times the development hazard.

    "Level" rescales the baseline hazard, and "level and slope" also rescales the linear predictor.
    In the other half, both should bring O/E to 1 and leave Harrell's C unchanged.
    """
    validation = create_validation(model=development_directory / "standalone.json")
    results, equations = recalibrate_model(validation)
    table = results[schemas.RECALIBRATION_PERFORMANCE]
    ratios = table[(table.measure == "observed_over_expected") & (table.years == 10)].set_index(
        "model"
    )
    assert ratios.lower[ORIGINAL_MODEL_LABEL] > 1.15  # the original model clearly underpredicts
    # The confidence interval of O/E must cover 1. It is widened by √2, because both halves of the
    # cohort add sampling error.
    recalibrated = ratios.drop(ORIGINAL_MODEL_LABEL)
    log_half_width = np.log(recalibrated.upper / recalibrated.estimate)
    assert (np.abs(np.log(recalibrated.estimate)) < 2**0.5 * log_half_width).all()
    assert table.query("measure == 'harrell_c' and years == 10").estimate.nunique() == 1

    models = assemble_recalibrated_models(validation.model, [external_group], [equations])
    for name, model in models.items():
        model.save(tmp_path / name)
    # Validating the recalibrated model must exclude the half that it was recalibrated on.
    revalidation = create_validation(model=tmp_path / "models" / "level_and_slope.json")
    patids = validation.imputed.observed.patients.patid
    # Patients are split at the median hash of their ids. The saved model stores that cut-off
    # rounded up to a whole percent of the hash range, so only patients above it remain.
    hash_percent = 100 * hash_patient_ids(patids, validation.model.source.split_seed) / HASH_RANGE
    expected = patids[hash_percent > np.ceil(np.median(hash_percent))]
    assert set(revalidation.imputed.observed.patients.patid) == set(expected)
    observed_over_expected = (
        revalidation.validate()[schemas.PERFORMANCE]
        .set_index(["measure", "years"])
        .estimate["observed_over_expected", 10]
    )
    assert observed_over_expected == pytest.approx(ratios.estimate["Level and slope"], abs=0.02)
    # The new cohort has the higher hazard, so recalibration raises every patient's risk.
    people = revalidation.imputed[0].patients
    original_risks, recalibrated_risks = (
        chariot.load_model(path).predict_risk(people)
        for path in (development_directory / "standalone.json", tmp_path / "models/level.json")
    )
    assert np.all(recalibrated_risks > original_risks)


def test_published_model_covers_ten_years_only_and_has_unknown_overlap(
    reference_directory, create_pipeline, tmp_path
):
    """Validate the published CHARIOT model, which has a baseline hazard at 10 years only.

    Its development patients are not known, so their overlap with the cohort cannot be measured.
    """
    import_published_model(reference_directory / "chariot-2025" / "model").save(
        tmp_path / "model.json"
    )
    settings = {"external": {"model": tmp_path / "model.json"}, "validation": {"subgroups": []}}
    results = create_external_validation(
        create_pipeline(synthetic={"people": 30_000}, **settings).impute_group("male")
    ).validate()
    ratios = (
        results[schemas.PERFORMANCE].query("measure == 'observed_over_expected'").set_index("years")
    )
    assert "does not cover" in ratios.note[5]  # there is no O/E ratio at 5 years
    # The simulated cohort imitates the published one, so O/E at 10 years is roughly 1.
    assert 0.7 < ratios.estimate[10] < 1.4
    overlap_labels = results[schemas.OVERLAP]["who"]
    assert "overlap is unknown" in overlap_labels[0]


def test_every_mismatch_with_model_is_listed(development_directory):
    """One check reports every conflict between a saved model and the validation study's settings.

    The test looks for two errors: systolic blood pressure (sbp) is in kPa instead of the model's
    mmHg, and the required setting `external.study_end` is not set.
    """
    predictors = [
        predictor.model_dump()
        for predictor in load_study().predictors
        if predictor.name != "diabetes"
    ]
    predictors = [
        predictor | {"unit": "kPa"} if predictor["name"] == "sbp" else predictor
        for predictor in predictors
    ]
    study = load_study(
        {
            "external": {"model": development_directory / "standalone.json"},
            "predictors": predictors,
            "extends": "chariot",  # inherit all other settings from the built-in study
        }
    )
    errors = "\n".join(check.validate_config(RunConfigs(study)["external"]))
    assert "external.study_end" in errors
    assert "sbp in mmHg" in errors


@pytest.fixture(scope="module")
def independent_group_and_changes(development_directory, create_pipeline):
    """Return an imputed cohort for external validation, and its table of treatment changes.

    Tests overwrite that table's file, so they need the returned copy to restore it.
    `may_overlap=False` declares that none of the patients helped to develop the model.
    """
    external = {"model": development_directory / "standalone.json", "may_overlap": False}
    group = create_pipeline(
        synthetic={"people": 8000, "hazard_multiplier": 4}, external=external, **SETTINGS
    ).impute_group()
    return group, pd.read_parquet(group.prepared.changes)


@pytest.mark.parametrize("has_changes", [True, False])
def test_recalibration_is_reported_as_unadjusted_only_without_treatment_changes(
    independent_group_and_changes, has_changes
):
    """Survival times can be adjusted for treatment changes only if the cohort records them.

    The adjustment rescales each time to that expected had treatment never changed. Without records
    of changes, both the report and the recalibrated model must say that no adjustment was made, and
    the model's offsets (log hazard ratios of treatment) must be 0.
    """
    group, changes = independent_group_and_changes
    (changes if has_changes else changes[:0]).to_parquet(group.prepared.changes)
    validation = create_external_validation(group)

    format_introduction = next(
        section.text
        for section in get_report_spec("external").sections
        if section.title == "Validation"
    )
    introduction = format_introduction(add_key_columns(validation.validate(), group="Everyone"))
    assert ("is first rescaled" in introduction) == has_changes
    assert ("as it was observed" in introduction) != has_changes

    _, equations = recalibrate_model(validation)
    models_by_path = assemble_recalibrated_models(validation.model, [group], [equations])
    model = models_by_path["models/level.json"]  # only its baseline hazard is recalibrated
    warning_text = " ".join(warning.text for warning in model.equations["all"].caveats)
    assert any(model.offsets.values()) == has_changes
    assert ("no record of changes" in model.source.description) != has_changes
    assert ("not under unchanged care" in warning_text) != has_changes
