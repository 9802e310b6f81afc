"""Construction of the OMOP event tables: primary care, prescriptions and hospital admissions."""

import numpy as np
import pyarrow as pa

from chariot.synthetic.delivery.hospital import (
    NO_CODE,
    STAY_DAYS,
    HospitalAdmissions,
    simulate_admissions,
    simulate_secondary_diagnoses,
)
from chariot.synthetic.delivery.measurements import KG_PER_STONE
from chariot.synthetic.delivery.patient_register import PatientRegister, expand_counts
from chariot.synthetic.delivery.primary_care import (
    ISSUE_DAYS,
    simulate_drug_issues,
    simulate_observations,
)
from chariot.synthetic.delivery.records import RecordBuilder, has_valid_date
from chariot.synthetic.delivery.vocabulary import UNIT_IDS, get_codes
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.omop.persons import get_person_ids
from chariot.synthetic.omop.schema import CdmFields, build_cdm_table
from chariot.synthetic.omop.vocabulary import (
    INPATIENT,
    PRIMARY_DIAGNOSIS,
    SECONDARY_DIAGNOSIS,
    UNITS,
    Crosswalk,
    SyntheticVocabulary,
)

IDS_PER_PERSON = 100_000  # in each table; the second half is for hospital diagnoses
DOMAINS = {  # domain: (table, date column)
    "Condition": ("condition_occurrence", "condition_start_date"),
    "Measurement": ("measurement", "measurement_date"),
    "Observation": ("observation", "observation_date"),
    "Procedure": ("procedure_occurrence", "procedure_date"),
    "Drug": ("drug_exposure", "drug_exposure_start_date"),
}

RecordArrays = dict[str, Array]

DEFAULT_UNITS = {  # for records with no Aurum unit
    "sbp": "mmHg",
    "bmi": "kg/m2",
    "height": "cm",
    "hdl": "mmol/L",
    "cholhdl_ratio": "ratio",
    "creatinine": "umol/L",
}
# With the trap `mixed_units`: (alternative unit, conversion factor, proportion converted).
ALTERNATIVE_UNITS = {
    "mmol/L": ("mg/dL", 38.665, 0.2),  # only lipids are in mmol/L
    "kg": ("lb", 1 / 0.45359237, 0.1),
    "cm": ("inch", 1 / 2.54, 0.1),
}


def build_event_tables(
    patients: PatientRegister, vocabulary: SyntheticVocabulary
) -> dict[str, pa.Table]:
    """Return the OMOP clinical event tables of `patients`, by table name."""
    tables = _build_primary_care_tables(patients, vocabulary)
    visits, diagnoses = _build_hospital_tables(patients, vocabulary)
    conditions = pa.concat_tables([tables["condition_occurrence"], diagnoses])
    return tables | {
        "condition_occurrence": conditions,
        "visit_occurrence": visits,
        "drug_exposure": _build_drug_table(patients, vocabulary),
    }


def _build_primary_care_tables(
    patients: PatientRegister, vocabulary: SyntheticVocabulary
) -> dict[str, pa.Table]:
    """Simulate primary care observations, and split them into OMOP tables by concept domain."""
    all_rows = _map_to_concepts(simulate_observations(patients), vocabulary.medical)
    tables = {}
    for domain in ("Condition", "Measurement", "Observation", "Procedure"):
        rows = _filter_rows(
            all_rows, np.isin(all_rows["standard"], vocabulary.list_domain_concepts(domain))
        )
        values = {}
        if domain in ("Measurement", "Observation"):
            values["value_as_number"], values["unit_concept_id"] = convert_measurements(
                patients, rows
            )
        tables[DOMAINS[domain][0]] = _build_domain_table(patients, vocabulary, domain, rows, values)
    return tables


def _build_drug_table(patients: PatientRegister, vocabulary: SyntheticVocabulary) -> pa.Table:
    """Simulate prescriptions ("drug issues"), and return the OMOP `drug_exposure` table."""
    # `caltime` is the prescription's date, and each supplies `ISSUE_DAYS` days.
    rows = _map_to_concepts(simulate_drug_issues(patients), vocabulary.products)
    supply: CdmFields = {
        "drug_exposure_end_date": rows["caltime"] + ISSUE_DAYS - 1,
        "days_supply": ISSUE_DAYS,
    }
    return _build_domain_table(patients, vocabulary, "Drug", rows, supply)


def _build_hospital_tables(
    patients: PatientRegister, vocabulary: SyntheticVocabulary
) -> tuple[pa.Table, pa.Table]:
    """Return admissions as `visit_occurrence`, and their diagnoses as `condition_occurrence`.

    A caltime is a date in days since 2005-01-01. Each diagnosis has a standard (SNOMED) concept and
    a source (ICD-10) concept.
    """
    admissions = simulate_admissions(patients)
    has_date = has_valid_date(patients, admissions.person_indices, admissions.caltime)
    admissions = HospitalAdmissions(*(column[has_date] for column in admissions))
    visit_ids = _assign_record_ids(patients, admissions.person_indices)
    visits: CdmFields = {
        "visit_occurrence_id": visit_ids,
        "person_id": get_person_ids(patients)[admissions.person_indices],
        "visit_concept_id": INPATIENT,
        "visit_start_date": admissions.caltime,
        "visit_end_date": admissions.caltime + STAY_DAYS,
        "visit_type_concept_id": vocabulary.record_type,
    }

    primary_rows = np.flatnonzero(admissions.code != NO_CODE)
    secondary_rows, secondary_codes = simulate_secondary_diagnoses(patients, admissions)
    admission_index = np.append(primary_rows, secondary_rows)
    code = np.append(admissions.code[primary_rows], secondary_codes)
    rows = {
        "person_index": admissions.person_indices[admission_index],
        "caltime": admissions.caltime[admission_index],
    }
    rows["standard"], rows["source"] = vocabulary.icd10[code]
    # The second half of each person's range of IDs avoids a clash with primary care conditions.
    extra_fields = {
        "condition_occurrence_id": _assign_record_ids(patients, rows["person_index"])
        + IDS_PER_PERSON // 2,
        "condition_status_concept_id": np.repeat(
            [PRIMARY_DIAGNOSIS, SECONDARY_DIAGNOSIS], [len(primary_rows), len(secondary_rows)]
        ),
        "condition_source_value": code,
        "visit_occurrence_id": visit_ids[admission_index],
    }
    return build_cdm_table("visit_occurrence", visits), _build_domain_table(
        patients, vocabulary, "Condition", rows, extra_fields
    )


def _map_to_concepts(records: RecordBuilder, crosswalk: Crosswalk) -> RecordArrays:
    """Return the records that have a valid date, with their codes mapped to OMOP concept IDs.

    The new column `standard` is the standard concept (such as SNOMED), and `source` is the concept
    of the original code (such as Read).
    """
    rows = records.to_arrays()
    rows = _filter_rows(
        rows, has_valid_date(records.patients, rows["person_index"], rows["caltime"])
    )
    rows["standard"], rows["source"] = crosswalk[rows["code"]]
    return rows


def _filter_rows(rows: RecordArrays, mask: Array) -> RecordArrays:
    return {name: column[mask] for name, column in rows.items()}


def _build_domain_table(
    patients: PatientRegister,
    vocabulary: SyntheticVocabulary,
    domain: str,
    rows: RecordArrays,
    extra_fields: CdmFields,
) -> pa.Table:
    """Build the OMOP table of `domain`, such as "Condition" or "Drug", from the records `rows`.

    In `rows`, "caltime" is the record's date, and "standard" and "source" are its OMOP concept IDs.
    `extra_fields` adds to or overrides the ID, date and concept columns that all domains share.
    """
    (name, date_column) = DOMAINS[domain]
    prefix = domain.lower()
    common_fields: CdmFields = {
        f"{name}_id": _assign_record_ids(patients, rows["person_index"]),
        "person_id": get_person_ids(patients)[rows["person_index"]],
        date_column: rows["caltime"],
        f"{prefix}_concept_id": rows["standard"],
        f"{prefix}_source_concept_id": rows["source"],
        f"{prefix}_type_concept_id": vocabulary.record_type,
    }
    return build_cdm_table(name, {**common_fields, **extra_fields})


def _assign_record_ids(patients: PatientRegister, person_indices: Array) -> Array:
    """Return a unique ID for each record, given the index of the person to whom it belongs.

    Each person's records are numbered within a range reserved for that person, so the IDs do not
    depend on how people are divided into batches.
    """
    # `rank` numbers each person's records from 0. Record counts of [2, 3] give the `sorted_ranks`
    # [0, 1, 0, 1, 2], which are then put back in the records' original order.
    _, sorted_ranks = expand_counts(np.bincount(person_indices))
    rank = np.empty(len(person_indices), np.int64)
    rank[np.argsort(person_indices, kind="stable")] = sorted_ranks
    return 1 + IDS_PER_PERSON * patients.cohort.people.serial_number[person_indices] + rank


def convert_measurements(patients: PatientRegister, rows: dict[str, Array]) -> tuple[Array, Array]:
    """Return each record's value and OMOP unit concept ID, converting weights in stone to kg.

    The unit is masked if the value is missing or has no unit, as for a cigarette count. If the
    simulation setting `traps.mixed_units` is on, a random subset is converted to mg/dL, pounds or
    inches.
    """
    omop_unit_ids = {name: concept_id for name, (concept_id, _, _) in UNITS.items()}
    value = rows["value"].copy()
    unit = np.zeros(len(rows["value"]), np.int64)
    # Start with the usual unit for each kind of measurement, which the record's code identifies.
    for kind, name in DEFAULT_UNITS.items():
        unit[np.isin(rows["code"], get_codes("medical.tsv", kind))] = omop_unit_ids[name]
    # A unit that the record itself states takes precedence.
    for name, aurum_unit_id in UNIT_IDS.items():
        unit[rows["unit"] == aurum_unit_id] = omop_unit_ids["kg" if name == "stone" else name]
    value[rows["unit"] == UNIT_IDS["stone"]] *= KG_PER_STONE

    # One random stream per person and record date (`caltime`).
    rng = patients.rng[rows["person_index"]].fold_in(rows["caltime"])
    for name, (alternative, factor, probability) in ALTERNATIVE_UNITS.items():
        is_converted = (unit == omop_unit_ids[name]) & rng.bernoulli(
            name=alternative, probability=probability * patients.traps.mixed_units
        )
        value[is_converted] *= factor
        unit[is_converted] = omop_unit_ids[alternative]
    return value, np.ma.array(unit, mask=(unit == 0) | np.isnan(value))
