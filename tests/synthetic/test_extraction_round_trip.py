"""Extracting simulated raw CPRD files (a delivery) reproduces the directly simulated cohort."""

import numpy as np
import pandas as pd
import pytest

from chariot.errors import InputError
from chariot.extract.pipeline import extract
from chariot.study.loading import load_study
from chariot.synthetic.delivery import write_delivery
from chariot.synthetic.delivery.patient_register import EXCLUSION_INTERVAL, EXCLUSION_STEPS
from chariot.synthetic.tables import simulate_tables

# Weights, LDL and ratios are written to three decimals. Every other value is written exactly.
COLUMN_TOLERANCES = {"bmi": 0.002, "nonhdl": 0.001, "cholhdl_ratio": 0.00051}
TABLE_KEYS = {
    "patients": ["patid"],
    "changes": ["patid", "day", "exposure"],
    "visits": ["patid", "day"],
}

# `delivery.traps` enables data anomalies. Extraction rejects the fatal ones and tolerates the rest.
DEFAULT_ANOMALIES = load_study().synthetic.delivery.traps.model_dump()
NO_ANOMALIES = dict.fromkeys(DEFAULT_ANOMALIES, False)
FATAL_ANOMALY_ERRORS = {
    "month_first_dates": r"(?s)observation_001\.txt.*line \d+.*obsdate",
    "conflicting_patients": r"(?s)patient_001\.txt.*line",
    "missing_part": r"(?is)observation.*001.*missing|missing.*001",
    "cut_part": r"(?s)observation_001\.txt.*line \d+.*fields",
    "damaged_archive": r"(?s)observation_001\.txt\.zip.*Unpack",
    "gold_files": r"(?s)observation_001\.txt.*GOLD",
    "no_region_lookup": r"(?s)Region\.txt.*regions",
    "spreadsheet_codelist": r"(?s)edh_sbp_medcodeid\.csv.*line 2.*spreadsheet",
    "unresolved_codelist": r"edh_sle",
}
NON_FATAL_ANOMALIES = [name for name in DEFAULT_ANOMALIES if name not in FATAL_ANOMALY_ERRORS]


def generate_and_extract(directory, people=600, delivery=None, extraction=None, **synthetic):
    """Simulate raw files and extract their cohort, under `directory`. Return the configuration.

    The other arguments override settings: `delivery` for writing the raw files, `extraction` for
    reading them, and `synthetic` for simulating the patients.
    """
    # Small limits, so that the data span several batches of patients and several files per table.
    sizes = {"people_per_set": people // 2, "rows_per_part": 6 * people}
    # Event and death rates are raised, so that a small cohort has enough of each.
    synthetic = {"people": people, "hazard_multiplier": 5, "other_deaths": 3, **synthetic}
    study = load_study(
        {
            "synthetic": {**synthetic, "delivery": sizes | (delivery or {})},
            "extraction": extraction or {},
        }
    )
    write_delivery(study.synthetic, directory / "delivery")
    extract(study, directory / "delivery", directory / "cohort")
    return study


def normalise_table(table, key_columns):
    """Convert categorical columns to plain objects, and sort the rows, for comparison."""
    object_dtypes = dict.fromkeys(table.select_dtypes("category"), object)
    return table.astype(object_dtypes).sort_values(key_columns, ignore_index=True)


def assert_extraction_matches_simulation(study, directory, ignored_columns=()):
    """Assert that the tables extracted under `directory` equal those simulated from `study`."""
    tables = simulate_tables(study.synthetic)
    for name, keys in TABLE_KEYS.items():
        expected = normalise_table(getattr(tables, name), keys)
        actual = normalise_table(pd.read_parquet(directory / f"cohort/{name}.parquet"), keys)
        assert len(actual) == len(expected), name
        if name == "visits":  # the extracted table may have extra columns
            assert set(expected.columns) <= set(actual.columns)
        else:
            assert set(expected.columns) == set(actual.columns)
        for column in expected.columns.difference(ignored_columns):
            if expected[column].dtype == object:
                assert actual[column].fillna("").tolist() == expected[column].fillna("").tolist(), (
                    column
                )
            else:
                np.testing.assert_allclose(
                    actual[column].astype(float),
                    expected[column].astype(float),
                    rtol=0,
                    atol=COLUMN_TOLERANCES.get(column, 1e-9),
                    err_msg=f"{name}.{column}",
                )


@pytest.mark.parametrize("layout", [2021, 2024])
@pytest.mark.parametrize("people", [6000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_extracted_tables_match_simulated_tables(tmp_path, layout, people):
    """`layout` is the year of CPRD's file format, and `people` is the number simulated."""
    study = generate_and_extract(tmp_path, people, {"layout": layout}, seed=layout)
    assert_extraction_matches_simulation(study, tmp_path)


def test_each_flow_step_excludes_expected_patient_count(tmp_path):
    """The generator adds patients who are ineligible for each reason; the flow table counts them.

    `EXCLUSION_STEPS` maps each reason to the number of the step that should exclude it.
    """
    # One excluded patient is added per EXCLUSION_INTERVAL people, so each reason occurs twice.
    generate_and_extract(tmp_path, people=2 * len(EXCLUSION_STEPS) * EXCLUSION_INTERVAL)
    remaining_counts = pd.read_parquet(tmp_path / "cohort/cohort_flow.parquet").remaining.to_numpy()
    # The table has two rows for step 1, because it lists merged practices separately. Dropping the
    # first of them leaves the initial count and then one count per step.
    remaining_counts = np.delete(remaining_counts, 1)
    excluded_counts = -np.diff(remaining_counts)
    reasons_per_step = np.bincount(list(EXCLUSION_STEPS.values()))[1:]  # steps start at 1
    assert excluded_counts.tolist() == (2 * reasons_per_step).tolist()


@pytest.mark.parametrize(
    ("layout", "packaging", "has_anomalies"),
    [(2021, "text", False), (2021, "nested_zip", True), (2024, "zip", True)],
)
def test_combined_non_fatal_anomalies_do_not_change_tables(
    tmp_path, layout, packaging, has_anomalies
):
    """All the tolerable data anomalies ("traps") together leave the extracted tables correct.

    `layout` is the year of CPRD's file format, and `packaging` is how the files are archived.
    """
    delivery = {
        "layout": layout,
        "packaging": packaging,
        "traps": dict.fromkeys(NON_FATAL_ANOMALIES, has_anomalies),
    }
    assert_extraction_matches_simulation(
        generate_and_extract(tmp_path, people=2000, delivery=delivery), tmp_path
    )


@pytest.mark.slow
@pytest.mark.parametrize("anomaly", NON_FATAL_ANOMALIES)
def test_single_non_fatal_anomaly_does_not_change_tables(tmp_path, anomaly):
    """Each tolerable data anomaly ("trap"), planted alone in 2,000 people's files, is harmless."""
    assert_extraction_matches_simulation(
        generate_and_extract(tmp_path, 2000, {"traps": NO_ANOMALIES | {anomaly: True}}), tmp_path
    )


@pytest.mark.parametrize("anomaly", FATAL_ANOMALY_ERRORS)
def test_fatal_anomaly_raises_input_error(tmp_path, anomaly):
    """Each unrecoverable data anomaly ("trap") stops the extraction before it writes a cohort."""
    # The damaged codelist is read only if the extraction is pointed at its directory.
    extraction = (
        {"codelists": {"folder": tmp_path / "delivery/codelists"}}
        if anomaly == "spreadsheet_codelist"
        else {}
    )
    with pytest.raises(InputError, match=FATAL_ANOMALY_ERRORS[anomaly]):
        generate_and_extract(
            tmp_path,
            people=200,
            delivery={"traps": NO_ANOMALIES | {anomaly: True}},
            extraction=extraction,
        )
    assert not (tmp_path / "cohort/patients.parquet").exists()


def test_extraction_matches_with_later_study_end_and_other_outcome_model(tmp_path):
    """Extraction and simulation still agree under non-default simulation settings."""
    end_config = {"study_end": "2023-03-31"}
    study = generate_and_extract(
        tmp_path,
        people=1000,
        extraction=end_config,
        **end_config,  # the simulation needs the same end date
        outcomes="intervention_layer",  # outcomes follow published odds ratios for risk factors
        drop_in="strong",  # more people start treatment during follow-up
        missingness=0,
    )
    assert_extraction_matches_simulation(study, tmp_path)


def test_imd_quintiles_map_to_midpoints_of_twentieths(tmp_path):
    """Deprivation (imd) is simulated in twentieths, but the raw files give only its quintile."""
    study = generate_and_extract(tmp_path, people=600, delivery={"imd_groups": 5})
    assert_extraction_matches_simulation(study, tmp_path, ignored_columns=["imd"])
    merged_patients = simulate_tables(study.synthetic).patients.merge(
        pd.read_parquet(tmp_path / "cohort/patients.parquet"),
        on="patid",
        suffixes=("_simulated", "_extracted"),
    )
    # Quintile q covers twentieths 4q - 3 to 4q, whose midpoint is 4q - 1.5.
    np.testing.assert_array_equal(
        merged_patients.imd_extracted, 4 * np.ceil(merged_patients.imd_simulated / 4) - 1.5
    )
