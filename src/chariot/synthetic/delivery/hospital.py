"""Simulation of hospital admissions, hospital ethnicity records and ICD-10 codes."""

from typing import NamedTuple

import numpy as np

from chariot.synthetic.days import DAYS_PER_YEAR, NEVER
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.outcomes import EVENT_KINDS
from chariot.synthetic.population import ETHNICITIES

NO_CODE = "-."
ICD10 = {
    "angina": ["I20.0", "I20.9", "I25.1"],
    "tia": ["G45.9", "G45.3"],
    "infarction": ["I21.0", "I21.4", "I21.9", "I22.9"],
    "stroke": ["I63.9", "I63.5", "I64"],
    "heart failure": ["I50.0"],
    "arterial disease": ["I73.9"],
    "earlier": ["I21.9", "I25.2", "I61.9", "I62.9", "I64", "I69.1"],
    "cardiovascular death": ["I21.9", "I25.1", "I25.9", "I64"],
    "other death": ["C34.9", "C50.9", "F03", "J18.9", "J44.9", "X59"],
    "irrelevant": ["H26.9", "J18.1", "K35.8", "R07.4", "S72.0", NO_CODE],
    "other haemorrhage": ["I62.0", "I60.9"],
}
CODE_FORMATTERS = (
    str.lower,
    lambda code: code.replace(".", ""),
    lambda code: f"{code}X" if len(code) == 3 else f"{code} *",
    lambda code: f"{code}.X" if len(code) == 3 else f"{code}†",
    lambda code: f" {code} ",
)

STAY_DAYS = 3
# ICD-10 code: (probability at age 60, change in log probability per year of age)
SECONDARY_DIAGNOSIS_RATES = {
    "I50.0": (0.015, 0.06),
    "I50.9": (0.015, 0.06),
    "I21.9": (0.01, 0.05),
    "I25.1": (0.05, 0.04),
    "N39.0": (0.1, 0.02),
    "Z88.0": (0.1, 0),
}
HOSPITAL_ETHNICITIES = {
    "white": ["White"] * 3,
    "bangladeshi": ["Bangladesi"] * 3,
    "black african": ["Bl_Afric"] * 3,
    "black caribbean": ["Bl_Carib"] * 3,
    "chinese": ["Chinese"] * 3,
    "indian": ["Indian"] * 3,
    "other asian": ["Oth_Asian"] * 3,
    "other ethnic": ["Other", "Mixed", "Bl_Other"],
    "pakistani": ["Pakistani"] * 3,
}


def draw_icd_codes(
    patients: PatientRegister, kind: str, person_indices: Array
) -> tuple[Array, Array]:
    """Draw an ICD-10 code of the diagnosis group `kind` for each person.

    Return two arrays: the codes in standard form, and as spelt in the synthetic data files.
    `patients.traps` has the switches for deliberate data anomalies.
    """
    options = ICD10[kind]
    if patients.traps.icd_parents and kind in EVENT_KINDS:
        # For an outcome, also allow a three-character parent code, such as I21 for I21.0.
        options = [*options, options[0][:3]]
    pairs = [(code, code) for code in options]
    if patients.traps.icd_spelling:
        # Add spellings that differ in case, dots or padding. Repeating the standard spellings 20
        # times keeps these variants in the minority.
        pairs = pairs * 20 + [
            (code, formatter(code)) for code in options for formatter in CODE_FORMATTERS
        ]
    # Each person has their own random stream, and the string names this draw within it.
    code, raw_code = patients.rng[person_indices].choose_from(f"{kind} code", pairs).T
    return code, raw_code


class HospitalAdmissions(NamedTuple):
    """One row per admission. `raw_code` is `code` as formatted in the linked files."""

    person_indices: Array
    caltime: Array  # near NEVER if undated
    code: Array  # the primary diagnosis
    raw_code: Array


def has_hospital_ethnicity(patients: PatientRegister) -> Array:
    """Return a mask of the people whose ethnicity is recorded in hospital data."""
    # A random 60% of the people with a recorded ethnicity have it in the hospital data.
    is_sampled = patients.rng.bernoulli("hospital knows", 0.6)  # the string names the random stream
    return patients.cohort.baseline.is_recorded["ethnicity"] & is_sampled


def is_hospital_only(patients: PatientRegister) -> Array:
    """Draw a mask of the people whose heart failure or arterial disease is only in hospital data.

    Each person is selected with probability 0.4, whether or not they develop either disease. The
    string names the random stream, so repeated calls give the same mask.
    """
    return patients.rng.bernoulli("admitted with it", 0.4)


def simulate_hospital_ethnicity(patients: PatientRegister) -> Array:
    """Return each person's ethnicity as spelled in Hospital Episode Statistics, or "Unknown"."""
    # Each ethnicity has three hospital labels, often identical, and one is chosen at random.
    labels = np.array([HOSPITAL_ETHNICITIES[name] for name in ETHNICITIES])
    label_index = patients.rng.integer(name="spelling", low=0, high=2)  # `high` is inclusive
    raw_labels = labels[patients.cohort.people.ethnicity, label_index]
    return np.where(has_hospital_ethnicity(patients), raw_labels, "Unknown")


def simulate_admissions(patients: PatientRegister) -> HospitalAdmissions:
    """Simulate hospital admissions for outcome events, and for disease before cohort entry.

    Also add admissions that the extraction must ignore:

    - those with an unrelated diagnosis;
    - those with no date, or a date after the end of follow-up (`exit`).

    Days count from cohort entry. The string passed to each random draw names its random stream.
    """
    outcomes = patients.cohort.outcomes
    anomalies = patients.traps  # switches that enable deliberate data anomalies
    batches = []

    def add_admissions(kind: str, person_indices: Array, day: Array) -> None:
        """Append an admission for each person, `day` days after their cohort entry.

        Its ICD-10 code is drawn at random from the diagnosis group `kind`, such as "stroke".
        """
        batches.append(
            (
                person_indices,
                patients.entry_caltime[person_indices] + day,
                *draw_icd_codes(patients, kind, person_indices),
            )
        )

    def add_in_follow_up(kind: str, days: Array, mask: Array | bool = True) -> None:
        """Append an admission for each person in `mask` who is still followed up on their day.

        `days` count from cohort entry, and `kind` is the diagnosis group, such as "stroke".
        """
        person_indices = np.flatnonzero((days <= outcomes.exit) & mask)
        add_admissions(kind, person_indices, days[person_indices])

    # `outcomes.admission` is the day of admission for the outcome event.
    for index, kind in enumerate(EVENT_KINDS):
        add_in_follow_up(kind, outcomes.admission, outcomes.kind == index)
    add_in_follow_up("infarction", outcomes.later_infarction)
    # `other_vascular` is the day of heart failure or peripheral arterial disease.
    is_heart_failure = outcomes.is_heart_failure
    add_in_follow_up(
        "heart failure", outcomes.other_vascular, is_hospital_only(patients) & is_heart_failure
    )
    add_in_follow_up(
        "arterial disease", outcomes.other_vascular, is_hospital_only(patients) & ~is_heart_failure
    )
    # These people must be excluded from the cohort, because of an admission before entry.
    person_indices = np.flatnonzero(patients.has_exclusion("earlier admission"))
    add_admissions(
        "earlier",
        person_indices,
        patients.draw_day_before_entry("earlier admission", person_indices),
    )

    person_indices = patients.sample_rows("admitted", probability=0.3)
    admission_days = patients.rng[person_indices].integer(
        "admitted on", low=-1500, high=outcomes.exit[person_indices]
    )
    add_admissions("irrelevant", person_indices, admission_days)
    # Haemorrhages before entry, whose codes resemble the exclusion codes but must not exclude.
    person_indices = patients.sample_rows(
        "bled before", probability=0.005, mask=anomalies.icd_parents
    )
    add_admissions(
        "other haemorrhage",
        person_indices,
        patients.draw_day_before_entry("bled before", person_indices),
    )
    person_indices = patients.sample_rows(
        "undated admission", probability=0.005, mask=anomalies.future_and_empty_dates
    )
    add_admissions("stroke", person_indices, np.full(len(person_indices), NEVER))
    person_indices = patients.sample_rows(
        "admitted after exit", probability=0.01, mask=anomalies.longer_linkage
    )
    add_admissions(
        "stroke",
        person_indices,
        patients.draw_day_after_exit("admitted after exit", person_indices),
    )

    return HospitalAdmissions(*map(np.concatenate, zip(*batches, strict=True)))


def simulate_secondary_diagnoses(
    patients: PatientRegister, admissions: HospitalAdmissions
) -> tuple[Array, Array]:
    """Draw age-dependent secondary diagnoses; return each one's admission index and ICD-10 code.

    These diagnoses are not true outcome events, so the extraction ignores them by default. Each
    code's probability is log-linear in age. A caltime is a date in days since 2005-01-01.
    """
    # The day of admission since cohort entry, capped at the end of follow-up.
    day = (admissions.caltime - patients.entry_caltime[admissions.person_indices]).clip(
        max=patients.cohort.outcomes.exit[admissions.person_indices]
    )
    age = patients.cohort.people.age[admissions.person_indices] + day / DAYS_PER_YEAR
    # Seed by person and admission date, so that each admission gets an independent draw.
    rng = patients.rng[admissions.person_indices].fold_in(admissions.caltime)
    code_masks = [
        rng.bernoulli(f"mentions {code}", probability_at_60 * np.exp(slope * (age - 60)))
        & (admissions.code != code)  # do not repeat the primary diagnosis
        for code, (probability_at_60, slope) in SECONDARY_DIAGNOSIS_RATES.items()
    ]
    code_index, admission_index = np.nonzero(code_masks)
    return admission_index, np.array(list(SECONDARY_DIAGNOSIS_RATES))[code_index]
