"""Simulated people are written both as OMOP common data model (CDM) tables and CPRD Aurum files."""

import csv
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chariot.errors import InputError
from chariot.files import SYNTHETIC_MARKER
from chariot.synthetic import omop as omop_module
from chariot.synthetic.delivery import write_delivery
from chariot.synthetic.omop import write_omop
from chariot.synthetic.tables import simulate_tables

# Column prefix: (table name, date column).
PRIMARY_CARE_TABLES = {
    "condition": ("condition_occurrence", "condition_start_date"),
    "measurement": ("measurement", "measurement_date"),
    "observation": ("observation", "observation_date"),
    "procedure": ("procedure_occurrence", "procedure_date"),
}
CDM_TYPE_CHECKS = {
    "integer": pa.types.is_int64,
    "float": pa.types.is_float64,
    "varchar": pa.types.is_string,
    "date": pa.types.is_date32,
    "datetime": pa.types.is_timestamp,
}
MERGED_PRACTICE_ID = "20024"  # a merged practice, which extraction excludes
PRIMARY_DIAGNOSIS, SECONDARY_DIAGNOSIS = 32902, 32908  # OMOP condition status concepts
EDINBURGH_SCALE_CODE = "99046-5"  # LOINC code of the Edinburgh postnatal depression score


def read_export(directory):
    """Return the OMOP tables in `directory` by name, with nullable integer columns."""
    return {
        path.stem: pq.read_table(path).to_pandas(
            date_as_object=False, types_mapper={pa.int64(): pd.Int64Dtype()}.get
        )
        for path in directory.glob("*.parquet")
    }


def parse_aurum_dates(text):
    """Parse dd/mm/yyyy dates, treating the placeholder year 9999 as missing."""
    valid_text = text.where(~text.str.endswith("9999", na=False))
    return pd.to_datetime(valid_text, format="%d/%m/%Y")


def assert_same_rows(*tables):
    """Assert that two non-empty tables, each a list of columns, have the same rows in any order."""
    frames = []
    for columns in tables:
        frame = pd.DataFrame({n: column.reset_index(drop=True) for n, column in enumerate(columns)})
        frames.append(
            frame.astype(str).where(frame.notna(), "").sort_values(list(frame), ignore_index=True)
        )
    assert len(frames[0]) > 0
    pd.testing.assert_frame_equal(*frames)


@pytest.fixture(scope="module")
def synthetic_config(make_config):
    """Settings for 6,000 people, with the outcome rate multiplied by 5 and other mortality by 3.

    The Aurum files are plain text, and are written in batches of 2,500 people.
    """
    delivery = {"packaging": "text", "people_per_set": 2500}
    return make_config(people=6000, hazard_multiplier=5, other_deaths=3, delivery=delivery)


@pytest.fixture(scope="module")
def output_directory(synthetic_config, tmp_path_factory):
    """Write the same synthetic people to the subdirectories omop/ and aurum/."""
    directory = tmp_path_factory.mktemp("exports")
    write_omop(synthetic_config, directory / "omop")
    write_delivery(synthetic_config, directory / "aurum")
    return directory


@pytest.fixture(scope="module")
def export(output_directory):
    """The simulated OMOP tables, as DataFrames by name."""
    return read_export(output_directory / "omop")


@pytest.fixture(scope="module")
def omop(export):
    """Return the OMOP tables by name, adding each row's patient id in Aurum (`patid`)."""
    patid = export["person"].set_index("person_id").person_source_value
    return {
        name: table.assign(patid=table.person_id.map(patid)) if "person_id" in table else table
        for name, table in export.items()
    }


@pytest.fixture(scope="module")
def concept(export):
    """OMOP's vocabulary table, which describes each code, indexed by concept id."""
    return export["concept"].set_index("concept_id")


@pytest.fixture(scope="module")
def read_aurum(output_directory):
    """Return a function that reads and concatenates the Aurum files whose names contain `pattern`.

    If `date_column` is given, that column is parsed into `date`. Rows that are undated, or dated
    before the patient's year of birth, are then dropped.
    """

    def read(pattern, date_column=None):
        paths = sorted((output_directory / "aurum").rglob(f"*{pattern}*.txt"))
        options = {"dtype": str, "quoting": csv.QUOTE_NONE, "encoding": "latin-1"}
        table = pd.concat([pd.read_table(path, **options) for path in paths], ignore_index=True)
        if date_column is None:
            return table.drop_duplicates(ignore_index=True)
        table["date"] = parse_aurum_dates(table[date_column])
        birth_years = read("extract_patient").set_index("patid").yob.astype(int)
        return table[table.date.dt.year >= table.patid.map(birth_years)]

    return read


@pytest.fixture(scope="module")
def cdm_fields(reference_directory, export):
    """Return the CDM 5.4 field specifications of the exported tables."""
    table = pd.read_csv(reference_directory / "omop/OMOP_CDMv5.4_Field_Level.csv")
    table["cdmTableName"] = table.cdmTableName.str.lower()
    assert set(export) <= set(table.cdmTableName)
    return table[table.cdmTableName.isin(list(export))]


def test_columns_match_cdm_specification(output_directory, export, cdm_fields):
    for name, table_fields in cdm_fields.groupby("cdmTableName"):
        schema = pq.read_schema(output_directory / f"omop/{name}.parquet")
        assert schema.names == table_fields.cdmFieldName.tolist()
        assert len(export[name]) > 0, name
        for field in table_fields.itertuples():
            column = export[name][field.cdmFieldName]
            # Split a type such as "varchar(50)" into its name and optional length.
            data_type, max_length = re.match(r"(\w+)\(?(\d*)", field.cdmDatatype.lower()).groups()
            assert CDM_TYPE_CHECKS[data_type](schema.field(column.name).type), column.name
            assert field.isRequired != "Yes" or column.notna().all(), column.name
            assert field.isPrimaryKey != "Yes" or column.is_unique, column.name
            if max_length and column.name != "state":  # `state` stores the full region name
                assert all(len(text) <= int(max_length) for text in column.dropna()), column.name


def test_foreign_keys_reference_rows_in_expected_domain(export, concept, cdm_fields):
    """Every foreign key exists, and refers to a standard ("S") concept of the specified domain.

    Concept id 0 means "no matching concept", so it has no required domain.
    """
    keys = cdm_fields[cdm_fields.fkTableName.str.lower().isin(list(export))]
    assert len(keys) > 50  # guard against a filter that leaves nothing to check
    for key in keys.itertuples():
        key_values = export[key.cdmTableName][key.cdmFieldName].dropna()
        referenced_column = export[key.fkTableName.lower()][key.fkFieldName.lower()]
        assert key_values.isin(referenced_column).all(), key.cdmFieldName
        if pd.notna(key.fkDomain):
            referenced_concepts = concept.loc[key_values[key_values != 0].unique()]
            assert (referenced_concepts.domain_id == key.fkDomain).all(), key.cdmFieldName
            assert (referenced_concepts.standard_concept == "S").all(), key.cdmFieldName


@pytest.mark.parametrize(
    ("prefix", "table_name"),
    [
        *((prefix, table_name) for prefix, (table_name, _) in PRIMARY_CARE_TABLES.items()),
        ("drug", "drug_exposure"),
        ("cause", "death"),
    ],
)
def test_source_concepts_map_to_standard_concept_column(export, prefix, table_name):
    """Each row's standard code is what its original (source) code "Maps to", or 0 if nothing."""
    relationships = export["concept_relationship"].query("relationship_id == 'Maps to'")
    maps_to = relationships.set_index("concept_id_1").concept_id_2
    table = export[table_name]
    rows = table[table[f"{prefix}_source_concept_id"] != 0]
    mapped_concepts = rows[f"{prefix}_source_concept_id"].map(maps_to).fillna(0)
    assert mapped_concepts.tolist() == rows[f"{prefix}_concept_id"].tolist()


def test_ingredients_are_ancestors_of_their_products(export, concept):
    """Each standard ("S") concept is its own ancestor; a drug is an ancestor of its products."""
    ancestor, descendant = (export["concept_ancestor"].iloc[:, n] for n in (0, 1))
    assert set(ancestor[ancestor == descendant]) == set(
        concept.query("standard_concept == 'S'").index
    )
    simvastatin_descendants = descendant[ancestor.map(concept.concept_name) == "Simvastatin"]
    assert set(simvastatin_descendants.map(concept.concept_name)) == {
        "Simvastatin",
        "Simvastatin 40 MG Oral Tablet",
        "Ezetimibe 10 MG / Simvastatin 20 MG Oral Tablet",
    }


def test_people_agree_with_aurum(omop, read_aurum):
    """Both formats give each person the same id, year of birth, sex, ethnicity and region."""
    person = omop["person"]
    patient = read_aurum("extract_patient")
    # `person_id` is the unsigned 64-bit `patid` stored as a signed integer.
    assert (person.person_id < 0).any()
    assert [str(int(number) % 2**64) for number in person.person_id] == person.patid.tolist()

    regions = read_aurum("Region").set_index("regionid").Description
    practice = (
        read_aurum("extract_practice")
        .query("pracid != @MERGED_PRACTICE_ID")
        .groupby("pracid")
        .region.first()
    )
    ethnicity = patient.patid.map(read_aurum("hes_patient").set_index("patid").gen_ethnicity)
    # OMOP's race id for each ethnicity label in the hospital (HES) data.
    races = {
        "White": 8527, "Indian": 38003574, "Pakistani": 38003589, "Bangladesi": 38003575,
        "Chinese": 38003579, "Oth_Asian": 8515, "Bl_Afric": 38003600, "Bl_Carib": 38003609,
        "Bl_Other": 38003598, "Other": 8522, "Mixed": 8522,
    }  # fmt: skip
    state = person.location_id.map(omop["location"].set_index("location_id").state)
    # OMOP's gender ids are 8507 (male) and 8532 (female), and its `state` holds the region.
    assert_same_rows(
        [
            person.patid,
            person.year_of_birth,
            person.gender_concept_id,
            person.race_concept_id,
            state,
        ],
        [
            patient.patid,
            patient.yob,
            patient.gender.map({"1": "8507", "2": "8532"}).fillna("0"),
            ethnicity.map(races).fillna(0).astype(int),
            patient.pracid.map(practice).map(regions),
        ],
    )


def test_observation_periods_agree_with_aurum(omop, read_aurum):
    """OMOP has one period for each Aurum patient of acceptable quality with all data linkages."""
    practice = read_aurum("extract_practice").query("pracid != @MERGED_PRACTICE_ID")
    # The three linkages are to hospital, death registry and area data.
    linkage_eligible = read_aurum("eligibility").query("hes_apc_e == ons_death_e == lsoa_e == '1'")
    patient = read_aurum("extract_patient").dropna(subset="regstartdate").query("acceptable == '1'")
    patient = patient[
        patient.pracid.isin(practice.pracid) & patient.patid.isin(linkage_eligible.patid)
    ]
    # A period ends at the earliest of deregistration, death (`*_ddate`) and the practice's last
    # collection date (`lcd`).
    end_dates = patient[["regenddate", "emis_ddate", "cprd_ddate"]].apply(parse_aurum_dates)
    end_dates["lcd"] = patient.pracid.map(
        parse_aurum_dates(practice.lcd).groupby(practice.pracid).max()
    )
    period = omop["observation_period"]
    start = period.observation_period_start_date
    end = period.observation_period_end_date
    assert (start <= end).all()
    assert_same_rows(
        [period.patid, start, end],
        [patient.patid, parse_aurum_dates(patient.regstartdate), end_dates.min(axis=1)],
    )


def normalize_icd_codes(codes):
    """Return ICD-10 codes in upper case, without the dot and cut to four characters."""
    return codes.str.upper().str.extract(r"([A-Z]\d\d)\.?(\d?)").sum(axis=1, min_count=1)


def test_deaths_agree_with_aurum(omop, read_aurum, concept):
    """OMOP has the earliest of Aurum's dates of death, and the death registry's (ONS) cause.

    The registry gives the date of death (`dod`) or, failing that, of registration (`dor`).
    """
    ons = read_aurum("death_patient").set_index("patid")
    primary_care_dates = (
        read_aurum("extract_patient")
        .set_index("patid")[["emis_ddate", "cprd_ddate"]]
        .apply(parse_aurum_dates)
    )
    death_dates = (
        primary_care_dates.assign(ons=parse_aurum_dates(ons.dod.fillna(ons.dor)))
        .min(axis=1)
        .dropna()
    )
    death = omop["death"]
    cause = death.cause_source_concept_id.map(
        concept.query("vocabulary_id == 'ICD10'").concept_code
    )
    assert_same_rows(
        [death.patid, death.death_date, cause.str.replace(".", "")],
        [
            death_dates.index.to_series(),
            death_dates,
            normalize_icd_codes(ons.cause).reindex(death_dates.index),
        ],
    )


@pytest.mark.parametrize(
    ("file_pattern", "column", "statuses"),
    [
        pytest.param("hes_primary_diag_hosp", "ICD_PRIMARY", [PRIMARY_DIAGNOSIS], id="primary"),
        pytest.param(
            "hes_diagnosis_hosp", "ICD", [PRIMARY_DIAGNOSIS, SECONDARY_DIAGNOSIS], id="all"
        ),
    ],
)
def test_hospital_diagnoses_agree_with_aurum(
    omop, read_aurum, concept, file_pattern, column, statuses
):
    """Both formats have the same admissions, and the same ICD-10 diagnoses dated at admission.

    `file_pattern` and `column` locate the Aurum diagnoses; `statuses` selects the OMOP ones.
    """
    aurum_rows = read_aurum(file_pattern, date_column="admidate")
    visits = omop["visit_occurrence"]
    # Aurum's file of primary hospital diagnoses has one row per admission.
    admissions = read_aurum("hes_primary_diag_hosp", date_column="admidate")
    assert_same_rows([visits.patid, visits.visit_start_date], [admissions.patid, admissions.date])

    omop_rows = omop["condition_occurrence"].merge(visits, on=["visit_occurrence_id", "patid"])
    omop_rows = omop_rows[omop_rows.condition_status_concept_id.isin(statuses)]
    code = omop_rows.condition_source_concept_id.map(concept.concept_code).str.replace(".", "")
    aurum_rows = aurum_rows[normalize_icd_codes(aurum_rows[column]).notna()]
    assert (omop_rows.condition_start_date == omop_rows.visit_start_date).all()
    assert_same_rows(
        [omop_rows.patid, omop_rows.condition_start_date, code],
        [aurum_rows.patid, aurum_rows.date, normalize_icd_codes(aurum_rows[column])],
    )


@pytest.mark.parametrize("code", ["I50", "I21"])
def test_some_diagnoses_are_only_secondary(read_aurum, code):
    """Some patients have heart failure (I50) or infarction (I21) only as a secondary diagnosis.

    Both hospital (HES) files cover the same admissions, identified by `spno`.
    """
    primary = read_aurum("hes_primary_diag_hosp")
    all_diagnoses = read_aurum("hes_diagnosis_hosp")
    assert set(all_diagnoses.spno) == set(primary.spno)
    primary_patids = primary.patid[
        normalize_icd_codes(primary.ICD_PRIMARY).str.startswith(code, na=False)
    ]
    assert set(primary_patids) < set(
        all_diagnoses.patid[normalize_icd_codes(all_diagnoses.ICD).str.startswith(code, na=False)]
    )


def test_primary_care_agrees_with_aurum(omop, read_aurum, concept):
    """Primary care records agree on patient, date, SNOMED code, Read code and converted value.

    In OMOP these are the rows with no hospital visit. The Edinburgh postnatal depression score has
    a LOINC code there in place of its SNOMED code.
    """
    # OMOP gives each record a standard concept (SNOMED) and its original source concept (Read).
    omop_rows = pd.concat(
        omop[name].rename(
            columns={
                date: "date",
                f"{prefix}_concept_id": "standard",
                f"{prefix}_source_concept_id": "source",
            }
        )
        for prefix, (name, date) in PRIMARY_CARE_TABLES.items()
    ).reset_index(drop=True)
    omop_rows = omop_rows[omop_rows.visit_occurrence_id.isna()]
    units = omop_rows.unit_concept_id.map(concept.concept_code)
    # Factors that convert to kg, cm and mmol/L.
    factors = {"[lb_us]": 0.45359237, "[in_us]": 2.54, "mg/dL": 1 / 38.665, "m": 100}
    assert set(factors) < set(units)

    dictionary = read_aurum("medicaldictionary")
    aurum_rows = read_aurum("extract_observation", "obsdate").merge(
        dictionary, left_on="medcodeid", right_on="MedCodeId"
    )
    # Convert Aurum's unit 1691 (stones) to kg, and its unit 173 (metres) to cm.
    aurum_factors = aurum_rows.numunitid.map({"1691": 6.35029, "173": 100}).fillna(1)
    assert_same_rows(
        [
            omop_rows.patid,
            omop_rows.date,
            omop_rows.standard.map(concept.concept_code),
            omop_rows.source.map(concept.query("vocabulary_id == 'Read'").concept_code),
            # Adding 1e-10 makes values on a rounding boundary round the same way in both tables.
            (omop_rows.value_as_number * units.map(factors).fillna(1) + 1e-10).round(6),
        ],
        [
            aurum_rows.patid,
            aurum_rows.date,
            aurum_rows.SnomedCTConceptId.mask(
                aurum_rows.Term.str.startswith("Edinburgh"), EDINBURGH_SCALE_CODE
            ),
            aurum_rows.CleansedReadCode,
            (aurum_rows.value.astype(float) * aurum_factors + 1e-10).round(6),
        ],
    )


@pytest.fixture(scope="module")
def units_by_code(omop, concept):
    """Return the set of units used with each measurement code, with "none" for a missing unit."""
    rows = omop["measurement"].dropna(subset="value_as_number")
    units = rows.unit_concept_id.map(concept.concept_code).fillna("none")
    return units.groupby(rows.measurement_concept_id.map(concept.concept_code)).agg(set)


def test_only_edinburgh_score_has_no_unit(units_by_code):
    """The Edinburgh postnatal depression scale is a questionnaire score, so it has no unit."""
    codes_without_unit = [code for code, units in units_by_code.items() if "none" in units]
    assert codes_without_unit == [EDINBURGH_SCALE_CODE]


@pytest.mark.parametrize(
    ("snomed_code", "expected"),
    [
        pytest.param("72313002", {"mm[Hg]"}, id="systolic blood pressure"),
        pytest.param("248333004", {"cm", "m", "[in_us]"}, id="height"),
        pytest.param("1005681000000107", {"mmol/L", "mg/dL"}, id="HDL cholesterol"),
        pytest.param("1000731000000107", {"umol/L"}, id="creatinine"),
        pytest.param("999791000000106", {"mmol/mol"}, id="HbA1c (IFCC)"),
        pytest.param("1019431000000105", {"%"}, id="HbA1c (DCCT)"),
    ],
)
def test_measurement_has_expected_units(units_by_code, snomed_code, expected):
    assert units_by_code[snomed_code] == expected


def test_prescriptions_agree_with_aurum(omop, read_aurum, concept):
    """Both formats have the same prescriptions ("drug issues"), by patient, date and product."""
    omop_rows = omop["drug_exposure"]
    aurum_rows = read_aurum("extract_drugissue", "issuedate")
    terms = read_aurum("productdictionary").set_index("ProdCodeId")["Term from EMIS"]
    names = omop_rows.drug_source_concept_id.map(concept.concept_name)
    assert_same_rows(
        [omop_rows.patid, omop_rows.drug_exposure_start_date, names],
        [aurum_rows.patid, aurum_rows.date, aurum_rows.prodcodeid.map(terms)],
    )
    # The first word of each product's name must appear in the standard OMOP drug that it maps to.
    drugs = omop_rows.assign(term=names)[omop_rows.drug_concept_id != 0].drop_duplicates("term")
    for term, name in zip(drugs.term, drugs.drug_concept_id.map(concept.concept_name), strict=True):
        assert term.split()[0] in name.split()


def test_hba1c_reflects_diabetes_and_adds_no_record_days(read_aurum):
    """HbA1c is tested only on days that have other records, and is elevated in diabetes."""
    read_codes = read_aurum("medicaldictionary").set_index("MedCodeId").CleansedReadCode
    rows = read_aurum("extract_observation", "obsdate").assign(
        read=lambda table: table.medcodeid.map(read_codes)
    )
    is_test = rows.read.isin(["42W4.00", "42W5.00"])  # the Read codes of HbA1c tests
    tests = rows[is_test]
    other_rows = rows[~is_test]
    assert set(zip(tests.patid, tests.date, strict=True)) < set(
        zip(other_rows.patid, other_rows.date, strict=True)
    )
    # HbA1c is recorded in % (Read code 42W4.00, unit 1) before 2011, and then in mmol/mol (42W5.00,
    # unit 220). Read codes that start with C10 are diabetes diagnoses.
    is_before_2011 = tests.date.dt.year < 2011
    code_and_unit = tests.read + " " + tests.numunitid
    assert set(code_and_unit[is_before_2011]) == {"42W4.00 1"}
    assert set(code_and_unit[~is_before_2011]) == {"42W5.00 220"}

    diagnosis_dates = rows[rows.read.str.startswith("C10", na=False)].groupby("patid").date.min()
    days_since_diagnosis = (tests.date - tests.patid.map(diagnosis_dates)).dt.days
    # The diagnostic threshold is 6.5%, or 48 mmol/mol.
    is_elevated = tests.value.astype(float) >= np.where(is_before_2011, 6.5, 48)
    # Everyone with diabetes has an elevated result at diagnosis, and repeat tests are common.
    assert set(tests.patid[(days_since_diagnosis == 0) & is_elevated]) == set(diagnosis_dates.index)
    assert (days_since_diagnosis > 0).sum() > 2 * len(diagnosis_dates)
    # From 2011, no result is elevated unless diabetes has been diagnosed.
    assert days_since_diagnosis.isna().any()  # some tested people are never diagnosed
    is_diagnosed = days_since_diagnosis >= 0
    assert not is_elevated[~is_before_2011 & ~is_diagnosed].any()


def test_rows_do_not_depend_on_batches_or_threads(synthetic_config, export, tmp_path, monkeypatch):
    monkeypatch.setattr(omop_module, "BATCH_SIZE", 777)
    write_omop(synthetic_config, tmp_path, threads=2)
    rebatched_export = read_export(tmp_path)
    assert set(rebatched_export) == set(export)
    for name, table in export.items():
        key_columns = list(table)[:2]  # the first two columns identify a row
        pd.testing.assert_frame_equal(
            table.sort_values(key_columns, ignore_index=True),
            rebatched_export[name].sort_values(key_columns, ignore_index=True),
        )


@pytest.mark.parametrize("layout", [2021, 2024])
def test_single_person_export_is_written(make_config, tmp_path, layout):
    """A one-person OMOP data set has the right id and region (OMOP's `state`).

    `layout` is the year of CPRD's file format, which determines the region names. A marker file
    labels the directory as synthetic data.
    """
    config = make_config(people=1, write="omop", delivery={"layout": layout})
    write_omop(config, tmp_path)
    tables = read_export(tmp_path)
    patients = simulate_tables(config).patients
    person = tables["person"].merge(tables["location"], on="location_id")
    assert_same_rows([person.person_id, person.state], [patients.patid, patients.region])
    assert (tmp_path / SYNTHETIC_MARKER).exists()


def test_export_does_not_overwrite_unrelated_files(make_config, tmp_path):
    (tmp_path / "person.parquet").write_text("kept")
    with pytest.raises(InputError, match="did not write"):
        write_omop(make_config(people=10), tmp_path)
    assert (tmp_path / "person.parquet").read_text() == "kept"


def test_preset_population_rejects_omop_output(make_config):
    """The "trial" population is simulated only as analysis tables, so it has no OMOP records."""
    with pytest.raises(InputError, match=r"population trial.*raw records"):
        make_config(population="trial", write="omop")
