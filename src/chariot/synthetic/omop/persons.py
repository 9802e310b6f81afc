"""Construction of the OMOP tables `person`, `observation_period`, `death` and `location`."""

import numpy as np
import pyarrow as pa

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.delivery.hospital import simulate_hospital_ethnicity
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.delivery.registrations import (
    Registrations,
    simulate_certificates,
    simulate_registrations,
)
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.omop.schema import CdmFields, build_cdm_table
from chariot.synthetic.omop.vocabulary import FEMALE, MALE, RACES, SyntheticVocabulary
from chariot.synthetic.population import (
    compute_last_collections,
    factorize_regions,
)

# OMOP has no fields for these exclusion reasons, so these patients get no observation period.
UNOBSERVED_EXCLUSIONS = (
    "unknown practice",
    "merged practice",
    "no registration date",
    "unacceptable",
    "not linked",
)


def get_person_ids(patients: PatientRegister) -> Array:
    """Return OMOP's signed 64-bit `person_id` for each unsigned CPRD patient ID (`patid`).

    The bits are reinterpreted, so a `patid` of 2**63 or more becomes `patid - 2**64`.
    """
    return patients.patid.view(np.int64)


def build_location_table(config: SyntheticConfig) -> pa.Table:
    """Build the OMOP `location` table, with one row per region."""
    regions, _ = factorize_regions(config)
    return build_cdm_table(
        "location", {"location_id": 1 + np.arange(len(regions)), "state": np.array(regions)}
    )


def build_person_tables(
    patients: PatientRegister, vocabulary: SyntheticVocabulary
) -> dict[str, pa.Table]:
    """Return the OMOP tables `person`, `observation_period` and `death`, by name."""
    registrations = simulate_registrations(patients)
    tables = {
        "person": _build_person_fields(patients, registrations),
        "observation_period": _build_period_fields(patients, registrations, vocabulary),
        "death": _build_death_fields(patients, registrations, vocabulary),
    }
    return {name: build_cdm_table(name, fields) for name, fields in tables.items()}


def _build_person_fields(patients: PatientRegister, registrations: Registrations) -> CdmFields:
    """Return the columns of the OMOP `person` table."""
    people = patients.cohort.people
    _, level_by_region = factorize_regions(patients.config)
    ethnicity = simulate_hospital_ethnicity(patients)
    # The simulation makes some patients ineligible by replacing their practice ID (`pracid`).
    has_replaced_practice = patients.pracid != people.pracid
    # The simulated records code male as 1 and female as 2. The OMOP concept 0 means unknown.
    return {
        "person_id": get_person_ids(patients),
        "gender_concept_id": np.select(
            [registrations.gender == 1, registrations.gender == 2], [MALE, FEMALE], 0
        ),
        "year_of_birth": patients.birth_year,
        "race_concept_id": np.array([RACES[name] for name in ethnicity]),
        "ethnicity_concept_id": 0,  # in OMOP, this field is Hispanic ethnicity
        "location_id": np.ma.array(1 + level_by_region[people.region], mask=has_replaced_practice),
        "person_source_value": patients.patid,
        "race_source_value": ethnicity,
    }


def _build_period_fields(
    patients: PatientRegister, registrations: Registrations, vocabulary: SyntheticVocabulary
) -> CdmFields:
    """Return the columns of the OMOP `observation_period` table.

    A period runs from registration to the earliest of deregistration, death and the practice's last
    data collection. Patients excluded for a reason that OMOP cannot express get no period.
    """
    last_collection = compute_last_collections(patients.config)[patients.cohort.people.practice]
    end = np.minimum.reduce(
        [
            registrations.end,
            registrations.practice_death,  # as recorded by the practice
            registrations.cprd_death,  # as derived by CPRD, the data provider
            last_collection,
        ]
    )
    person_indices = np.flatnonzero(
        ~np.any([patients.has_exclusion(reason) for reason in UNOBSERVED_EXCLUSIONS], axis=0)
    )
    return {
        "observation_period_id": 1 + patients.cohort.people.serial_number[person_indices],
        "person_id": get_person_ids(patients)[person_indices],
        "observation_period_start_date": registrations.start[person_indices],
        "observation_period_end_date": end[person_indices],
        "period_type_concept_id": vocabulary.record_type,
    }


def _build_death_fields(
    patients: PatientRegister, registrations: Registrations, vocabulary: SyntheticVocabulary
) -> CdmFields:
    """Return the columns of the OMOP `death` table, with the earliest date from any source.

    Each death has a certificate in the national registry, and may have an earlier date in the
    practice's record (`practice_death`) or from CPRD, the data provider (`cprd_death`).
    """
    # A certificate gives the cause in either ICD-10 or ICD-9, and the other code is empty.
    person_indices, certified_date, icd10_code, _, icd9_code = simulate_certificates(patients)
    snomed_concept_id, icd10_concept_id = vocabulary.icd10[icd10_code]
    return {
        "person_id": get_person_ids(patients)[person_indices],
        "death_date": np.minimum.reduce(
            [
                certified_date,
                registrations.practice_death[person_indices],
                registrations.cprd_death[person_indices],
            ]
        ),
        "death_type_concept_id": vocabulary.record_type,
        "cause_concept_id": snomed_concept_id,
        "cause_source_value": np.where(icd10_code == "", icd9_code, icd10_code),
        "cause_source_concept_id": icd10_concept_id,
    }
