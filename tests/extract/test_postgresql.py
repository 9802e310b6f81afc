"""Tests of reading OMOP common data model (CDM) tables from PostgreSQL."""

import re
from uuid import uuid4

import pandas as pd
import pytest
import yaml
from extract.omop_builder import OUTCOME, TEST, build_omop_study, run_omop_extraction
from extract.postgresql import PASSWORD, create_cdm, read_specification, run_sql

from chariot.errors import InputError
from chariot.extract.check import validate_records
from chariot.extract.sources import fingerprint_database
from chariot.extract.sources.omop.layout import FIELDS_BY_TABLE

LATEST_VALUE = {"name": "level", "kind": "latest_value", "codelist": "test"}
INSERT_ROWS_SQL = f"""
    INSERT INTO person (person_id, gender_concept_id, year_of_birth) VALUES (1, 8507, 1950);
    INSERT INTO observation_period
        (person_id, observation_period_start_date, observation_period_end_date)
        VALUES (1, '2000-01-01', '2015-01-01');
    INSERT INTO death (person_id, death_date) VALUES (1, '2005-07-01');
    INSERT INTO measurement (person_id, measurement_concept_id, measurement_date, value_as_number)
        VALUES (1, {TEST}, '2004-01-01', 5.7), (1, {TEST}, '2004-02-01', 'NaN')"""
EXPECTED_PATIENTS = [[181, 2, 5.7]]  # death on day 181 (event 2), and the latest non-NaN value
AS_VIEW = "ALTER TABLE death RENAME TO base; CREATE VIEW death AS TABLE base"
AS_MATERIALISED_VIEW = AS_VIEW.replace("VIEW", "MATERIALIZED VIEW")
OTHER_SCHEMA = "CREATE SCHEMA ANALYST_b"


class CdmTestSchema:
    """A CDM schema with one person, and a role of the same name that can read all its tables."""

    def __init__(self, superuser_url, reference_directory, study_directory):
        """Create the schema, its role, and a study configuration that logs in as that role."""
        self.superuser_url = superuser_url
        self.directory = study_directory
        self.schema = f"cdm_{uuid4().hex}"
        create_cdm(superuser_url, self.schema, reference_directory)
        # run_sql replaces the placeholder ANALYST by the name in self.schema.
        self.run_sql(f"""{INSERT_ROWS_SQL}; CREATE ROLE ANALYST LOGIN PASSWORD '{PASSWORD}';
            GRANT USAGE ON SCHEMA ANALYST TO ANALYST;
            GRANT SELECT ON ALL TABLES IN SCHEMA ANALYST TO ANALYST;
            ALTER DEFAULT PRIVILEGES IN SCHEMA ANALYST GRANT SELECT ON TABLES TO ANALYST""")
        self.url = superuser_url.replace("reader", self.schema)  # "reader" is the superuser's name
        # The schema's name is upper-cased, to test that matching is case-insensitive.
        self.study = build_omop_study(
            study_directory,
            self.url,
            {"omop_schema": self.schema.upper()},
            variables=[LATEST_VALUE],
        )

    def run_sql(self, script):
        """Run `script` as the superuser. ANALYST stands for the schema's and the role's name."""
        run_sql(self.superuser_url, self.schema, script.replace("ANALYST", self.schema))

    def extract_patients(self):
        """Run the extraction, and return each patient's [follow-up days, event, test result]."""
        patients = run_omop_extraction(self.study, self.directory / "cohort").tables["patients"]
        return patients[["time", "event", "level"]].to_numpy().tolist()


@pytest.fixture
def cdm(postgresql_url, reference_directory, tmp_path):
    """A new `CdmTestSchema` on the shared server."""
    yield (cdm := CdmTestSchema(postgresql_url, reference_directory, tmp_path))
    cdm.run_sql("DROP SCHEMA IF EXISTS ANALYST_b CASCADE")  # a second schema that some tests add


@pytest.mark.parametrize("version", ["5.3", "5.4"])
def test_every_column_in_use_is_in_the_specification(reference_directory, version):
    specification = read_specification(reference_directory, version)
    for table, fields in FIELDS_BY_TABLE.items():
        assert {field.name for field in fields.values()} <= specification[table].keys()


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("SELECT 1", id="specification types"),
        pytest.param("ALTER TABLE measurement ALTER value_as_number TYPE REAL", id="real"),
        pytest.param("ALTER TABLE person ALTER person_id TYPE NUMERIC(20, 2)", id="numeric id"),
        pytest.param(
            "CREATE DOMAIN amount AS NUMERIC; "
            "ALTER TABLE measurement ALTER value_as_number TYPE amount",
            id="domain",
        ),
        pytest.param(
            "UPDATE observation_period SET observation_period_end_date = 'infinity'", id="infinity"
        ),
        pytest.param(
            "ALTER ROLE ANALYST SET timezone = 'Europe/London'; "
            "ALTER TABLE death ALTER death_date TYPE TIMESTAMPTZ USING '2005-07-01 00:00+01'",
            id="local midnight",
        ),
        pytest.param(AS_VIEW, id="view"),
        pytest.param(AS_MATERIALISED_VIEW, id="materialised view"),
        pytest.param(
            "ALTER TABLE death RENAME TO base; "
            "CREATE TABLE death (LIKE base) PARTITION BY LIST (person_id); "
            "ALTER TABLE death ATTACH PARTITION base DEFAULT",
            id="partitioned",
        ),
        pytest.param("CREATE TABLE death_2004 AS TABLE death", id="copy of a non-empty table"),
        pytest.param(
            f"{OTHER_SCHEMA}; CREATE TABLE ANALYST_b.person AS TABLE person; "
            "CREATE TABLE ANALYST_b.observation AS TABLE person",
            id="separate dataset in another schema",
        ),
        pytest.param("REVOKE SELECT ON location FROM ANALYST", id="unused table is unreadable"),
        pytest.param(
            "ALTER TABLE person ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON person USING (true); "
            "ALTER TABLE death ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON death USING (true)",
            id="row-level security on person and death",
        ),
    ],
)
def test_every_storage_variant_gives_same_cohort(cdm, script):
    """The SQL `script` changes how the data are stored, but not the extracted patient.

    ANALYST stands for the test schema and for the role that reads it.
    """
    cdm.run_sql(script)
    assert validate_records(cdm.study).errors == []
    assert cdm.extract_patients() == EXPECTED_PATIENTS


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("REVOKE SELECT ON death FROM ANALYST", "table death: .*grant"),
        ("REVOKE SELECT ON concept FROM ANALYST", "table concept: .*grant"),
        ("REVOKE USAGE ON SCHEMA ANALYST FROM ANALYST", "table person: .*grant"),
        (
            "REVOKE SELECT ON death FROM ANALYST; "
            "GRANT SELECT (person_id, death_date) ON death TO ANALYST",
            "table death: .*grant",
        ),
        (f"{AS_MATERIALISED_VIEW} WITH NO DATA", "table death: .*REFRESH"),
        ("ALTER TABLE death ENABLE ROW LEVEL SECURITY", "table death: row-level security"),
        (f"{OTHER_SCHEMA}; ALTER TABLE death SET SCHEMA ANALYST_b", r"_b\.death .*not be read"),
        (
            f"{OTHER_SCHEMA}; ALTER TABLE condition_occurrence SET SCHEMA ANALYST_b",
            r"_b\.condition_occurrence .*not be read",
        ),
        (
            f"{OTHER_SCHEMA}; CREATE TABLE ANALYST_b.death AS TABLE death; DELETE FROM death",
            r"_b\.death .*not be read",
        ),
        ("CREATE TABLE death_2005 AS TABLE death; DELETE FROM death", "death_2005 .*not be read"),
    ],
)
def test_inaccessible_rows_raise_input_error(cdm, script, message):
    """The SQL `script` hides rows from the reading role, ANALYST, which must not go unnoticed."""
    cdm.run_sql(script)
    errors = validate_records(cdm.study).errors
    assert any(re.search(message, error) for error in errors), errors
    with pytest.raises(InputError, match=message):
        cdm.extract_patients()


@pytest.mark.parametrize(
    ("url_change", "data_settings", "message"),
    [
        pytest.param(("", ""), {}, r"several.*data\.omop_schema", id="ambiguous schema"),
        pytest.param(("/4711", "/4712"), {}, "password.*refused", id="wrong password"),
        pytest.param(
            ("/postgres", "/postgres_absent?password=hush%40now%2F4711"),
            {},
            "no such database",
            id="missing database",
        ),
        pytest.param(
            ("", ""), {"omop_schema": "east"}, "no table person.*east", id="missing schema"
        ),
    ],
)
def test_connection_error_gives_cause_without_password(
    cdm, reference_directory, tmp_path, url_change, data_settings, message
):
    """`url_change` is an (old, new) text replacement in the database URL."""
    # A second CDM schema makes the choice of schema ambiguous.
    create_cdm(cdm.superuser_url, f"{cdm.schema}_other", reference_directory)
    study = build_omop_study(tmp_path, cdm.superuser_url.replace(*url_change), data_settings)
    error_text = " ".join(validate_records(study).errors)
    assert re.search(message, error_text)
    # The password is hush@now/4711, possibly percent-encoded.
    assert not re.search("hush|now.{1,3}471", error_text)


def test_schema_is_inferred_if_user_can_read_only_one(cdm, reference_directory, tmp_path):
    """A second CDM schema exists, but the role in `cdm.url` has no access to it."""
    create_cdm(cdm.superuser_url, f"{cdm.schema}_other", reference_directory)
    assert validate_records(build_omop_study(tmp_path, cdm.url)).errors == []


def test_malformed_url_error_omits_password(tmp_path):
    with pytest.raises(InputError, match=r"URL.*postgresql://") as exc_info:
        build_omop_study(tmp_path, "host=127.0.0.1 password=hush")
    assert "hush" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("setup", "change", "is_changed"),
    [
        ("SELECT 1", "UPDATE death SET death_date = '2005-07-02'", True),
        ("SELECT 1", "INSERT INTO death TABLE death", True),
        ("SELECT 1", "DROP TABLE death", True),
        ("SELECT 1", "UPDATE death SET death_date = death_date; VACUUM FULL death", False),
        (AS_VIEW, "UPDATE base SET cause_concept_id = 1", True),
        (AS_MATERIALISED_VIEW, "DELETE FROM base", False),
        (AS_MATERIALISED_VIEW, "DELETE FROM base; REFRESH MATERIALIZED VIEW death", True),
    ],
)
def test_fingerprint_changes_only_with_table_content(cdm, setup, change, is_changed):
    """The fingerprint (a digest that triggers reruns) changes only if the rows of `death` do.

    `AS_VIEW` and `AS_MATERIALISED_VIEW` make `death` a view of a table named `base`.
    """
    cdm.run_sql(setup)
    before = fingerprint_database(cdm.study.data, ["death"])
    cdm.run_sql(change)
    assert (fingerprint_database(cdm.study.data, ["death"]) != before) == is_changed


def test_unreadable_database_has_unique_fingerprint(cdm):
    """If login fails, the fingerprint (a digest that triggers reruns) differs on every call.

    Earlier results therefore never appear up to date.
    """
    cdm.run_sql("ALTER ROLE ANALYST NOLOGIN")
    assert fingerprint_database(cdm.study.data) != fingerprint_database(cdm.study.data)


@pytest.mark.slow
def test_database_change_reruns_extraction(cdm, run_chariot, tmp_path):
    """Editing a table reruns only the jobs that depend on it.

    The jobs are "main_death" (read the death table), "main_0" (derive variables) and "main"
    (assemble the cohort).
    """
    config = {
        "data": {"omop": cdm.url},
        "extraction": {
            "outcome": {"any": ["outcome"]},
            "codelists": {"files": {"outcome": str(tmp_path / "outcome.csv")}},
        },
        "predictors": [{"name": "age", "type": "number"}],
        "model": {"formula": "age"},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
    target = "results/patient_level/main/cohort/patients.parquet"

    def run_workflow():
        """Run the workflow, and return the log file stems of the jobs that ran."""
        for log in tmp_path.glob("logs/*/*.log"):
            log.unlink()
        result = run_chariot("run", target, "--configfile", "study.yaml", "-c1", cwd=tmp_path)
        assert result.returncode == 0, result.stderr[-3000:]
        return {log.stem for log in tmp_path.glob("logs/*/*.log")}

    assert "main_death" in run_workflow()
    assert run_workflow() == set()  # nothing changed
    cdm.run_sql(f"UPDATE death SET cause_concept_id = {OUTCOME}")
    assert run_workflow() == {"main_death", "main_0", "main"}
    assert pd.read_parquet(tmp_path / target).event.tolist() == [1]
    # The concept hierarchy determines which codes a codelist includes.
    cdm.run_sql("INSERT INTO concept_ancestor VALUES (1, 2)")
    assert "main_0" in run_workflow()
