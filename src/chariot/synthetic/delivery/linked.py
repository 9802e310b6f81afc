"""Simulated tables that CPRD links to primary care: hospital, death and deprivation data."""

import numpy as np

from chariot.synthetic.days import NEVER
from chariot.synthetic.delivery.files import Columns, DateColumn, order_columns
from chariot.synthetic.delivery.hospital import (
    STAY_DAYS,
    HospitalAdmissions,
    has_hospital_ethnicity,
    simulate_admissions,
    simulate_hospital_ethnicity,
    simulate_secondary_diagnoses,
)
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.delivery.registrations import simulate_certificates
from chariot.synthetic.keyed_random import Array

PROTOCOL = "99_000001"


def _format_numbered_columns(stem: str) -> str:
    """Return "cause1 cause2 ... cause15" for the `stem` "cause". Death records have 15 causes."""
    return " ".join(f"{stem}{number}" for number in range(1, 16))


LAYOUTS = {
    2021: {
        "eligibility": "patid pracid linkdate hes_apc_e ons_death_e lsoa_e sgss_e chess_e hes_op_e "
        "hes_ae_e hes_did_e cr_e sact_e rtds_e mhds_e icnarc_e",
        "hes_patient": "patid pracid gen_hesid n_patid_hes gen_ethnicity match_rank",
        "death_patient": "patid pracid gen_death_id n_patid_death match_rank dor dod dod_partial "
        f"nhs_indicator pod_category cause {_format_numbered_columns('cause')}",
    },
    2024: {
        "eligibility": "patid pracid linkyear lsoa_e sgss_e chess_e hes_ae_e hes_did_e cr_e sact_e "
        "rtds_e hes_apc_e hes_op_e ons_death_e",
        "hes_patient": "patid pracid cprd_mpsid gen_ethnicity",
        "death_patient": "patid pracid reg_date reg_date_of_death pod_nhs_establishment pod_code "
        f"pod_establishment_type {_format_numbered_columns('icd9_orig_mention_')} "
        f"{_format_numbered_columns('s_cod_code_')} "
        "neo_nate_flag s_underlying_cod_icd10 s_underlying_cod_icd9",
    },
}


def build_linked_tables(patients: PatientRegister) -> dict[str, Columns]:
    """Return the linkage eligibility, hospital, death and deprivation tables, by CPRD file name.

    In CPRD's names, "hes" is Hospital Episode Statistics, and "imd" and "townsend" are deprivation
    indices. `layout` is the year of CPRD's file format, 2021 or 2024.
    """
    file_format = patients.config.delivery
    column_names = LAYOUTS[file_format.layout]
    admissions = simulate_admissions(patients)
    # The admission index of each diagnosis. Every admission has exactly one primary diagnosis.
    primary_rows = np.arange(len(admissions.person_indices))
    secondary_rows, secondary_codes = simulate_secondary_diagnoses(patients, admissions)
    tables = {
        "hes_patient": order_columns(
            column_names["hes_patient"], _build_hes_patient_table(patients)
        ),
        "hes_primary_diag_hosp": _build_diagnosis_table(
            patients, admissions, primary_rows, "ICD_PRIMARY", admissions.raw_code
        ),
        "hes_diagnosis_hosp": _build_diagnosis_table(
            patients,
            admissions,
            np.append(primary_rows, secondary_rows),
            "ICD",
            np.append(admissions.raw_code, secondary_codes),
        ),
        "death_patient": order_columns(column_names["death_patient"], _build_death_table(patients)),
        "patient_2019_imd": _build_deprivation_table(patients),
    }
    if file_format.traps.misleading_names:
        # A deliberate anomaly: two similarly named tables that the extraction must ignore.
        all_rows = np.arange(len(patients.entry_caltime))
        tables["practice_imd"] = {"pracid": np.unique(patients.pracid), "e2019_imd_5": "1"}
        tables["patient_townsend2011"] = {
            **_build_id_columns(patients, all_rows),
            "townsend2011_20": "20",
        }
    # Imitate CPRD's file names, which include a date or the study's protocol number.
    month = "January_2022" if file_format.layout == 2021 else "November_2024"
    suffix = "_DM" if file_format.layout == 2021 else ""
    return {
        f"Aurum_enhanced_eligibility_{month}.txt": order_columns(
            column_names["eligibility"], _build_eligibility_table(patients)
        ),
        **{f"{name}_{PROTOCOL}{suffix}.txt": table for name, table in tables.items()},
    }


def _build_id_columns(patients: PatientRegister, person_indices: Array) -> Columns:
    """Return the patient and practice ID columns of the people at `person_indices`."""
    return {"patid": patients.patid[person_indices], "pracid": patients.pracid[person_indices]}


def _select_listed_rows(patients: PatientRegister, name: str, has_value: Array) -> Array:
    """Return the indices of the people who have a row in the linked file `name`.

    Everyone has a row, unless the deliberate anomaly `traps.absent_from_linked_files` is enabled.
    Then 70% of the people with no value to record (`has_value` false) are omitted.
    """
    is_omitted = patients.rng.bernoulli(
        f"absent from {name}", 0.7 * patients.traps.absent_from_linked_files
    )
    return np.flatnonzero(has_value | ~is_omitted)


def _build_eligibility_table(patients: PatientRegister) -> Columns:
    """Build the table of each patient's eligibility for linkage to other data sources.

    Each source has a 0/1 column whose name ends in "_e". The study requires three sources: hospital
    admissions, the death registry and area of residence. A patient who is simulated as "not linked"
    is ineligible for one of the three, chosen at random.
    """
    is_linked = ~patients.has_exclusion("not linked")
    person_indices = _select_listed_rows(patients, "eligibility", is_linked)
    required_columns = ("hes_apc_e", "ons_death_e", "lsoa_e")
    random_index = patients.rng.integer("lacks", low=0, high=2)  # "lacks" names the random stream
    ineligible_index = np.where(is_linked, -1, random_index)[person_indices]  # -1 means none
    source_columns = [name for name in LAYOUTS[2021]["eligibility"].split() if name.endswith("_e")]
    return {
        **_build_id_columns(patients, person_indices),
        "linkdate": "14/01/2022",
        "linkyear": "2024",
        **dict.fromkeys(source_columns, "0"),
        **{name: 1 * (ineligible_index != index) for index, name in enumerate(required_columns)},
    }


def _build_hes_patient_table(patients: PatientRegister) -> Columns:
    """Build the Hospital Episode Statistics (HES) patient table, which records ethnicity.

    The other columns are CPRD's linkage IDs and match quality, which get placeholder values.
    """
    person_indices = _select_listed_rows(patients, "hospital", has_hospital_ethnicity(patients))
    return {
        **_build_id_columns(patients, person_indices),
        **dict.fromkeys(
            ("gen_hesid", "cprd_mpsid"), 1 + patients.cohort.people.serial_number[person_indices]
        ),
        **dict.fromkeys(("n_patid_hes", "match_rank"), "1"),
        "gen_ethnicity": simulate_hospital_ethnicity(patients)[person_indices],
    }


def _build_diagnosis_table(
    patients: PatientRegister,
    admissions: HospitalAdmissions,
    admission_index: Array,
    code_column: str,
    code: Array,
) -> Columns:
    """Build a hospital diagnosis table, with diagnosis `code[i]` in admission `admission_index[i]`.

    `spno` is the hospital spell number, an invented ID of the admission. `code_column` is the name
    of the diagnosis column. A caltime is a date in days since 2005-01-01.
    """
    # People are simulated in batches. Reserve 10 nine-digit IDs per person in the earlier batches.
    first_spell_number = 10**8 + 10 * patients.cohort.people.serial_number[0]
    return {
        "patid": patients.patid[admissions.person_indices[admission_index]],
        "spno": first_spell_number + admission_index,
        "admidate": DateColumn(admissions.caltime[admission_index]),
        "discharged": DateColumn(admissions.caltime[admission_index] + STAY_DAYS),
        code_column: code,
        "ICDx": "",  # CPRD's column for any extra characters of the ICD code
    }


def _build_death_table(patients: PatientRegister) -> Columns:
    """Build the death registry (ONS) table, with the columns of CPRD's 2021 and 2024 file formats.

    A caltime is a date in days since 2005-01-01, and `NEVER` is written as an empty date.

    The option `traps.three_death_dates` adds two data anomalies, to test the extraction:

    - 3% of deaths have only a registration date.
    - In the 2024 format, some deaths are repeated.
    """
    traps = patients.traps
    is_2024_layout = patients.config.delivery.layout == 2024
    # Each cause of death is coded in either ICD-10 or ICD-9, and its other code is "".
    person_indices, death_caltime, _, icd10, icd9 = simulate_certificates(patients)
    is_undated = patients.rng[person_indices].bernoulli(
        "no date of death", 0.03 * traps.three_death_dates
    )
    # A death is registered 5 days later, or on the same day if its own date is left empty.
    registration_caltime = death_caltime + 5 * ~is_undated
    death_caltime = np.where(is_undated, NEVER, death_caltime)
    if is_2024_layout:
        icd10, icd9 = (
            np.array([code.replace(".", "") for code in codes], str) for codes in (icd10, icd9)
        )
    if is_2024_layout and traps.three_death_dates:
        # Repeat every 20th death with a later date and myocardial infarction as its cause.
        is_duplicated = np.arange(len(person_indices)) % 20 == 0
        person_indices = np.append(person_indices, person_indices[is_duplicated])
        icd9 = np.append(icd9, icd9[is_duplicated])
        death_caltime, registration_caltime = (
            np.append(days, registration_caltime[is_duplicated] + 1)
            for days in (death_caltime, registration_caltime)
        )
        icd10 = np.append(icd10, ["I219"] * is_duplicated.sum())
    # These are CPRD's column names: "dor" is date of registration, "dod" is date of death and "cod"
    # is cause of death. The linkage quality columns, such as `match_rank`, get a placeholder.
    return {
        **_build_id_columns(patients, person_indices),
        "gen_death_id": 1 + patients.cohort.people.serial_number[person_indices],
        **dict.fromkeys(("n_patid_death", "match_rank"), "1"),
        **dict.fromkeys(("dor", "reg_date"), DateColumn(registration_caltime)),
        **dict.fromkeys(("dod", "reg_date_of_death"), DateColumn(death_caltime)),
        "cause": np.where(icd10 == "", icd9, icd10),
        "s_underlying_cod_icd10": icd10,
        "s_underlying_cod_icd9": icd9,
        "cause1": "I25.9",  # a contributing cause, which the extraction must ignore
        "s_cod_code_1": "I259",
    }


def _build_deprivation_table(patients: PatientRegister) -> Columns:
    """Build the Index of Multiple Deprivation (IMD) table.

    The 20 simulated quantile groups are merged into `imd_groups` groups: 20, 10 or 5.
    """
    group_count = patients.config.delivery.imd_groups
    is_recorded = patients.cohort.baseline.is_recorded["imd"]
    person_indices = _select_listed_rows(patients, "deprivation", is_recorded)
    group = np.ceil(patients.cohort.people.imd * group_count / 20)
    return {
        **_build_id_columns(patients, person_indices),
        f"e2019_imd_{group_count}": np.where(is_recorded, group, np.nan)[person_indices],
    }
