"""Fixtures shared by the extraction tests."""

import os

import pytest
from extract.aurum_builder import AurumPerson, write_delivery
from extract.postgresql import find_pg_ctl, run_server


@pytest.fixture(scope="session")
def postgresql_url():
    """The URL of a temporary PostgreSQL server on the loopback interface."""
    if not (pg_ctl := find_pg_ctl()):
        skip_or_fail = pytest.fail if os.environ.get("CHARIOT_REFERENCE_REQUIRED") else pytest.skip
        skip_or_fail("PostgreSQL is not installed")
    with run_server(pg_ctl) as url:
        yield url


@pytest.fixture
def people():
    """Two eligible patients, with the outcome recorded in primary care and in hospital.

    Each record is (codelist name or ICD-10 code, days since cohort entry[, value]). The codelists
    are systolic blood pressure (`edh_sbp`), atrial fibrillation (`edh_af`) and the outcome,
    cardiovascular disease (`edh_cvd`). I21.9 is myocardial infarction.

    `issues` are prescriptions, `gender` 1 is male, and `imd` is the deprivation group.
    """
    return {
        "treated": AurumPerson(
            [("edh_sbp", -5, 140), ("edh_af", -9), ("edh_cvd", 900)],
            issues=[("uom_statins", -20), ("uom_antipsychotics", -3)],
        ),
        "untreated": AurumPerson(gender=1, admissions=[("I21.9", 400)], imd=2),
    }


@pytest.fixture
def delivery(tmp_path, people):
    """A directory of raw CPRD files for `people`. Its name tests quoting and glob escaping."""
    return write_delivery(tmp_path / "it's a [delivery]*", people)
