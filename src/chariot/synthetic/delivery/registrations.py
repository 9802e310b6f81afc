"""Simulation of registrations and death records, and CPRD Aurum's Patient and Practice tables."""

from typing import NamedTuple

import numpy as np

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.days import DEATH_LAG_DAYS, NEVER, compute_birth_caltime, date_to_caltime
from chariot.synthetic.delivery.files import Columns, DateColumn
from chariot.synthetic.delivery.hospital import draw_icd_codes
from chariot.synthetic.delivery.patient_register import MERGED_PRACID, PatientRegister
from chariot.synthetic.delivery.vocabulary import list_lookup_regions
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import (
    FIRST_PRACID,
    MIN_AGE_DAYS,
    PRACTICE_COUNT,
    assign_practice_regions,
    compute_last_collections,
    list_region_names,
)

REGISTERED_DAYS = 365


class DeathCertificates(NamedTuple):
    """ONS death records. Each cause is in either ICD-10 (`code`) or ICD-9; the other is empty."""

    person_indices: Array
    caltime: Array
    code: Array
    raw_code: Array
    icd9: Array


def simulate_death_days(patients: PatientRegister) -> tuple[Array, Array, Array]:
    """Return each person's day of death according to the practice, CPRD and the ONS registry.

    If the deliberate anomaly `traps.three_death_dates` is enabled, a source may record the death
    late or not at all (`NEVER`). The earliest of the three days is always the true one. Days count
    from cohort entry, and `exit` is the last day of follow-up.
    """
    outcomes = patients.cohort.outcomes
    died_in_follow_up = outcomes.death == outcomes.exit
    # pattern  practice  CPRD     ONS
    # 0        correct   correct  correct
    # 1        correct   late     late
    # 2        absent    correct  late
    # 3        late      late     correct
    # 4        absent    absent   correct
    pattern = patients.rng.categorical("death dates", [0.6, 0.12, 0.12, 0.12, 0.04])
    pattern *= patients.traps.three_death_dates  # always 0 without the anomaly
    true_day = np.where(died_in_follow_up, outcomes.death, NEVER)
    late_day = true_day + patients.rng.integer("death recorded", 1, DEATH_LAG_DAYS)
    return (
        np.choose(pattern, [true_day, true_day, NEVER, late_day, NEVER]),
        np.choose(pattern, [true_day, late_day, true_day, late_day, NEVER]),
        np.where(died_in_follow_up & np.isin(pattern, (1, 2)), late_day, outcomes.death),
    )


def simulate_certificates(patients: PatientRegister) -> DeathCertificates:
    """Simulate the records of the death registry (ONS), including deaths outside follow-up.

    Causes are in ICD-10, except for some deaths in 1999, which are in ICD-9. `traps` enables
    deliberate data anomalies. A caltime is a date in days since 2005-01-01.
    """
    outcomes = patients.cohort.outcomes
    traps = patients.traps
    _, _, ons_death_day = simulate_death_days(patients)
    death_caltime = patients.entry_caltime + ons_death_day
    is_cardiovascular = outcomes.cardiovascular_death < NEVER
    if traps.longer_linkage:
        # Give 1% of survivors a cardiovascular death that is one day too late to be an outcome.
        late_rows = patients.sample_rows(
            "dies after the study", probability=0.01, mask=outcomes.death == NEVER
        )
        death_caltime[late_rows] = date_to_caltime(patients.config.study_end) + DEATH_LAG_DAYS + 1
        is_cardiovascular[late_rows] = True
    died_before_entry = patients.has_exclusion("died before entry")
    # With `icd9_deaths`, half of the deaths before entry move to 1999. Strings name random streams.
    is_icd9 = died_before_entry & patients.rng.bernoulli("died long ago", 0.5 * traps.icd9_deaths)
    death_caltime = np.where(
        is_icd9,
        date_to_caltime("1999-05-04"),
        np.where(died_before_entry, patients.entry_caltime, death_caltime),
    )

    # Keep the people who die. The others have a date near the large sentinel value `NEVER`.
    person_indices = np.flatnonzero(death_caltime < NEVER // 2)
    # Each draw is a pair of arrays: the standard codes, and their spellings in the data file.
    cardiovascular_codes = draw_icd_codes(patients, "cardiovascular death", person_indices)
    other_codes = draw_icd_codes(patients, "other death", person_indices)
    icd10_codes = np.where(is_cardiovascular[person_indices], cardiovascular_codes, other_codes)
    code, raw_code = np.where(is_icd9[person_indices], "", icd10_codes)
    return DeathCertificates(
        person_indices,
        death_caltime[person_indices],
        code,
        raw_code,
        icd9=np.where(is_icd9[person_indices], "410.9", ""),  # myocardial infarction
    )


class Registrations(NamedTuple):
    """Registration data per patient. Dates are caltimes, and near `NEVER` if missing."""

    gender: Array  # 1 is male and 2 female
    start: Array
    end: Array
    practice_death: Array
    cprd_death: Array


def simulate_registrations(patients: PatientRegister) -> Registrations:
    """Simulate gender codes, registration periods and primary care dates of death.

    Dates are in days since 2005-01-01, the study's start, and `NEVER` is written as an empty date.
    Patients with an exclusion reason get the data that make them ineligible.
    """
    people = patients.cohort.people
    outcomes = patients.cohort.outcomes
    entry = patients.entry_caltime
    birth = compute_birth_caltime(people.birth_year)
    # Entry needs `REGISTERED_DAYS` of prior registration. People who enter at the study's start or
    # on turning 18 may have registered up to 6,000 days earlier still.
    has_delayed_entry = (entry == 0) | (entry == birth + MIN_AGE_DAYS)
    start = (
        entry
        - REGISTERED_DAYS
        - has_delayed_entry * patients.rng.integer("registered for", low=0, high=6000)
    )
    start[patients.has_exclusion("no registration date")] = NEVER

    practice_death, cprd_death, _ = simulate_death_days(patients)
    # Registration ends on leaving the practice, or 14 days after death.
    end = entry + np.minimum(outcomes.deregistration, outcomes.death + 14)
    end[end > date_to_caltime(patients.config.study_end)] = NEVER
    end = np.where(
        patients.has_exclusion("left before entry"),
        entry - patients.rng.geometric("left", mean=2),
        end,
    )
    # CPRD codes male as 1 and female as 2. Patients with any other code are ineligible.
    other_gender = patients.rng.choose_from("gender", [0, 3, 4])
    gender = np.where(patients.has_exclusion("other gender"), other_gender, 2 - people.is_male)
    return Registrations(gender, start, end, entry + practice_death, entry + cprd_death)


def build_patient_table(patients: PatientRegister) -> Columns:
    """Build the CPRD Aurum Patient table; `yob` is year of birth, and `ddate` is date of death.

    `traps` enables deliberate data anomalies:

    - `repeated_rows` duplicates every 200th row.
    - `conflicting_patients` repeats the first patient with a different year of birth.
    """
    registrations = simulate_registrations(patients)
    person_indices = np.arange(len(patients.entry_caltime))
    if patients.traps.repeated_rows:
        person_indices = np.concatenate([person_indices, person_indices[::200]])
    birth_year = patients.birth_year[person_indices]
    if patients.traps.conflicting_patients:
        person_indices = np.append(person_indices, 0)
        birth_year = np.append(birth_year, birth_year[0] - 1)
    return {
        "patid": patients.patid[person_indices],
        "pracid": patients.pracid[person_indices],
        "usualgpstaffid": "",
        "gender": registrations.gender[person_indices],
        "yob": birth_year,
        "mob": "",
        "emis_ddate": DateColumn(registrations.practice_death[person_indices]),
        "regstartdate": DateColumn(registrations.start[person_indices]),
        "patienttypeid": "3",
        "regenddate": DateColumn(registrations.end[person_indices]),
        "acceptable": 1 - patients.has_exclusion("unacceptable")[person_indices],
        "cprd_ddate": DateColumn(registrations.cprd_death[person_indices]),
    }


def build_practice_tables(config: SyntheticConfig) -> list[Columns]:
    """Build the CPRD Aurum Practice table, as a list with one table per output file.

    - The deliberate anomaly `traps.repeated_rows` adds a second file. It repeats every practice,
      with a last collection date (`lcd`) 900 days earlier than in the first file.
    - `MERGED_PRACID` is an extra practice, in region 1, whose patients the extraction excludes.
    - `uts`, the practice's up-to-standard date, is left empty.
    """
    # A region's id is its 1-based position in CPRD's lookup file.
    lookup = list_lookup_regions(config.delivery)
    region_ids = np.array([lookup.index(name) + 1 for name in list_region_names(config)])
    pracid = np.append(FIRST_PRACID + np.arange(PRACTICE_COUNT), MERGED_PRACID)
    last_collection_dates = np.append(
        compute_last_collections(config), date_to_caltime(config.study_end)
    )
    region = np.append(region_ids[assign_practice_regions()], 1)
    return [
        {
            "pracid": pracid,
            "lcd": DateColumn(last_collection_dates - offset_days),
            "uts": "",
            "region": region,
        }
        for offset_days in ([0, 900] if config.delivery.traps.repeated_rows else [0])
    ]
