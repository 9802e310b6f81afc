"""End-to-end tests on simulated OMOP-format data, from the Synthea simulator and from chariot."""

import re
import shutil
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml
from extract import aurum_builder, omop_builder
from extract.postgresql import create_cdm

from chariot.errors import InputError
from chariot.extract.check import validate_records
from chariot.study.loading import load_study
from chariot.synthetic.delivery import write_delivery
from chariot.synthetic.omop import write_omop

BUILT_IN_CODELISTS = {"codelists": {"portable": True}}


@pytest.fixture(scope="module")
def synthea_tables(reference_directory):
    """The reference Synthea export, as Arrow tables by name."""
    with ZipFile(reference_directory / "omop/synthea1k.zip") as archive:
        tables = {Path(name).stem.lower(): archive.read(name) for name in archive.namelist()}
    return {name: pa.csv.read_csv(pa.BufferReader(text)) for name, text in tables.items()}


@pytest.mark.parametrize("export_format", ["zip", "parquet", "postgresql"])
@pytest.mark.long
def test_prediabetes_study_matches_expected_cohort(
    tmp_path, reference_directory, synthea_tables, run_chariot, export_format, request
):
    """An example study gives the reference cohort (expected.csv) from each storage format.

    With PostgreSQL the whole study runs, so that its report can be checked too.
    """
    directory = tmp_path / "study"
    run_chariot("init", directory)
    shutil.copytree(
        reference_directory / "omop/prediabetes",
        directory,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    directory.chmod(0o755)  # `copytree` copies the source's permissions, which may be read-only
    shutil.copy(reference_directory / "omop/synthea1k.zip", tmp_path)
    config = yaml.safe_load((directory / "study.yaml").read_text())
    if export_format == "parquet":
        (tmp_path / "cdm").mkdir()
        for name, rows in synthea_tables.items():
            pq.write_table(rows, tmp_path / "cdm" / f"{name}.parquet")
        config["data"]["omop"] = "../cdm"
    elif export_format == "postgresql":
        config["data"] = {
            "omop": request.getfixturevalue("postgresql_url"),
            "omop_schema": "synthea",
        }
        config |= {"split": {"design": "bootstrap"}, "bootstrap": {"samples": 2}}
        create_cdm(config["data"]["omop"], "synthea", reference_directory, synthea_tables)
    (file := tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
    patients_path = "results/patient_level/main/cohort/patients.parquet"
    result = run_chariot(
        "run",
        "all" if export_format == "postgresql" else patients_path,
        "--configfile",
        file,
        cwd=directory,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    expected = pd.read_csv(directory / "expected.csv", dtype={"patid": str})
    actual = pd.read_parquet(directory / patients_path).sort_values("patid", ignore_index=True)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)
    # No output may contain the database password, which starts with "hush".
    file_contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    assert not any(
        b"hush" in text for text in (*file_contents, (result.stdout + result.stderr).encode())
    )
    if export_format == "postgresql":
        report = (directory / "results/release/report.html").read_text()
        assert "The index date was the first record of diagnosis" in report
        assert "statin" not in report  # no text may leak in from the default cardiovascular study


def test_lipids_are_converted_from_mg_per_dl_to_mmol_per_litre(tmp_path, reference_directory):
    location = reference_directory / "omop/Synthea27Nj_5.4.zip"
    study = load_study(
        {
            "data": {"omop": location},
            "extraction": {"index": {"date": "2019-01-01"}, **BUILT_IN_CODELISTS},
        }
    )
    assert validate_records(study).errors == []
    actual = (
        omop_builder.run_omop_extraction(study, tmp_path).tables["patients"].dropna(subset="nonhdl")
    )
    with ZipFile(location) as archive:
        rows = pd.read_csv(archive.open("MEASUREMENT.csv")).query(
            "measurement_date <= '2019-01-01'"
        )
    latest = (
        rows.sort_values("measurement_date")
        .groupby(["measurement_source_value", "person_id"])
        .value_as_number.last()
    )
    # Non-HDL is total cholesterol (LOINC 2093-3) minus HDL (2085-9); 1 mmol/L is 38.665 mg/dL.
    expected = (latest["2093-3"] - latest["2085-9"])[actual.patid.astype(int)] / 38.665
    assert len(actual) > 5
    assert actual.nonhdl.tolist() == pytest.approx(expected.tolist())


def test_out_of_range_blood_pressures_raise_input_error(tmp_path, reference_directory):
    """Too many of this data set's systolic pressures (sbp) are outside the valid range."""
    study = load_study(
        {
            "data": {"omop": reference_directory / "omop/synthea1k.zip"},
            "extraction": BUILT_IN_CODELISTS,
        }
    )
    message = "variable sbp .*edh_sbp.*valid range"  # edh_sbp is the variable's codelist
    assert any(re.search(message, error) for error in validate_records(study).errors)
    with pytest.raises(InputError, match=message):
        omop_builder.run_omop_extraction(study, tmp_path)


@pytest.mark.parametrize(
    "extraction",
    [
        {},
        {"index": {"random": 3}, "hospital_diagnoses": "any", "more_variables": ["egfr", "hba1c"]},
    ],
    ids=["default settings", "random index date"],
)
def test_omop_and_aurum_give_same_tables(tmp_path, extraction):
    """One simulated population, written as OMOP and as CPRD Aurum files, gives the same cohort.

    The deprivation index (imd) is not compared, because OMOP has none.
    """
    # `traps` are deliberate data anomalies. Ids too long for OMOP's 64-bit integers are turned off.
    synthetic = {
        "people": 6000,
        "hazard_multiplier": 3,
        "delivery": {"traps": {"long_identifiers": False}},
    }
    study = load_study(
        {
            "synthetic": synthetic,
            "data": {"omop": tmp_path / "omop"},
            "extraction": extraction | {"region_field": "state"},
        }
    )
    write_delivery(study.synthetic, tmp_path / "aurum")
    write_omop(study.synthetic, tmp_path / "omop")
    aurum = aurum_builder.run_aurum_extraction(tmp_path / "aurum", **extraction)
    omop = omop_builder.run_omop_extraction(study, tmp_path / "cohort")
    assert len(omop.tables["patients"]) > 4000
    for name in ("patients", "changes", "visits"):
        omop_table, aurum_table = (
            cohort.tables[name].drop(columns="imd", errors="ignore") for cohort in (omop, aurum)
        )
        pd.testing.assert_frame_equal(omop_table, aurum_table, rtol=1e-7)


@pytest.mark.long
def test_external_validation_on_omop_is_calibrated(small_study, create_study_directory):
    """A model developed on simulated CPRD data is calibrated in a new sample in OMOP format.

    Both samples come from one generator, so observed/expected should be near 1 for each sex.
    """
    external = {
        "model": str(small_study.release / "model.json"),
        "study_start": "2005-01-01",
        "study_end": "2020-03-01",
    }
    study_directory = create_study_directory(**small_study.settings)
    # Run the external validation workflow, on data simulated with a new seed.
    study_directory.run("external", synthetic={"write": "omop", "seed": 7}, external=external)
    # OMOP has no deprivation index, so the table of facts about the model lists it as absent.
    assert "Not in these data" in study_directory.read_table("model", "external").about.tolist()
    ratios = (
        study_directory.read_table("performance", "external")
        .query("measure == 'Observed/expected'")
        .estimate
    )
    assert ratios.between(0.8, 1.25).tolist() == [True, True]
