"""Simulation of primary care observations and prescriptions, including records to be ignored."""

import numpy as np

from chariot.synthetic.baseline import MAX_RECENT_DAYS, compute_consultation_day
from chariot.synthetic.conditions import CONDITIONS
from chariot.synthetic.days import SUPPLY_DAYS
from chariot.synthetic.delivery.hospital import has_hospital_ethnicity, is_hospital_only
from chariot.synthetic.delivery.measurements import add_hba1c, add_measurements
from chariot.synthetic.delivery.patient_register import PatientRegister, expand_counts
from chariot.synthetic.delivery.records import RecordBuilder
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.outcomes import EVENT_KINDS
from chariot.synthetic.population import ETHNICITIES, EX_SMOKER, NON_SMOKER, SMOKING_AMOUNTS

HISTORIC_DAY = -3000  # earlier than any record that determines a baseline value
CIGARETTES_PER_DAY = np.array([0, np.nan, 9, 10, 20])  # one count per level of SMOKING_AMOUNTS

ISSUE_DAYS = 28  # value of the `duration` column of every issue


def simulate_observations(patients: PatientRegister) -> RecordBuilder:
    """Simulate all primary care observations of `patients`."""
    records = RecordBuilder(patients, "medical.tsv")
    _add_consultations(records)
    add_measurements(records)
    _add_diagnoses(records)
    _add_smoking(records)
    _add_ethnicity(records)
    _add_outcomes(records)
    add_hba1c(records)  # must follow the calls above, since it reuses the days of their records
    _add_unlisted_records(records)
    return records


def _add_unlisted_records(records: RecordBuilder) -> None:
    """Add records whose codes are in no codelist, like most records in real CPRD data.

    They are dated 400 to 6,000 days before cohort entry, so they do not change the predictor
    `record_days`, the number of days with a record in the year before entry.
    """
    patients = records.patients
    person_indices, repeat_index = expand_counts(
        np.full(len(patients.entry_caltime), patients.config.delivery.unlisted_records)
    )
    records.add_records(
        "irrelevant",
        person_indices,
        -patients.rng[person_indices].fold_in(repeat_index).integer("unlisted", 400, 6000),
    )


def _add_consultations(records: RecordBuilder) -> None:
    """Add consultation records, with "irrelevant" codes that the study does not use.

    The predictor `record_days` is the number of consultation days in the year before cohort entry.
    Each patient gets one record on each of those days.
    """
    patients = records.patients
    record_days = patients.cohort.baseline.extra_columns["record_days"]
    person_indices, repeat_index = expand_counts(record_days)
    records.add_records(
        "irrelevant",
        person_indices,
        compute_consultation_day(repeat_index, record_days[person_indices]),
    )
    # The extraction must not count consultations just before that year, or after entry.
    records.add_records(
        "irrelevant", patients.sample_rows("a year ago", probability=0.05), day=-365
    )
    person_indices = patients.sample_rows("later consultation", probability=0.5)
    records.add_records(
        "irrelevant",
        person_indices,
        patients.draw_day_in_follow_up("later consultation", person_indices),
    )


def _add_diagnoses(records: RecordBuilder) -> None:
    """Add a primary care record of each condition diagnosed by the end of follow-up.

    Also add records that must not change the extracted predictors:

    - type 2 diabetes codes in people with type 1;
    - Edinburgh postnatal depression scores of 14, just below the cut-off of 15;
    - atrial fibrillation ("af") records with invalid dates.
    """
    patients = records.patients
    cohort = patients.cohort
    for name in CONDITIONS:
        is_diagnosed = cohort.histories.has_condition(name, cohort.outcomes.exit)
        if name in cohort.courses:
            # This condition is identified from repeat prescriptions, so those who have them get no
            # diagnosis record.
            is_diagnosed[cohort.courses[name].person_indices] = False
        person_indices = np.flatnonzero(is_diagnosed)
        onset = cohort.histories.onset[name][person_indices]
        # A condition present at entry (day 0) is dated up to 6,000 days earlier.
        day = np.where(
            onset > 0, onset, patients.draw_day_before_entry(name, person_indices, max_days=6000)
        )
        if name == "ckd":
            # Chronic kidney disease has separate codes for stages 4 and 5 ("ckd45").
            records.add_by_level(
                ["ckd", "ckd45"],
                cohort.baseline.extra_columns["ckd45"][person_indices],
                person_indices,
                day,
            )
        elif name == "postnatal_depression":
            # 30% are recorded only as a score at the cut-off.
            has_score = patients.rng[person_indices].bernoulli("scored", 0.3)
            records.add_records(name, person_indices[~has_score], day[~has_score])
            records.add_records(
                "edinburgh_score", person_indices[has_score], day[has_score], value=15
            )
        elif len(person_indices):
            records.add_records(name, person_indices, day)

    records.add_sampled_before_entry(
        "type2", "miscoded diabetes", probability=0.3, mask=cohort.histories.has_condition("type1")
    )
    records.add_sampled_before_entry(
        "edinburgh_score", "low score", probability=0.03, mask=~cohort.people.is_male, value=14
    )
    records.add_misdated("af")


def _add_smoking(records: RecordBuilder) -> None:
    """Add smoking records at baseline, at changes of smoking status and at annual reviews.

    Also add records that must not change the extracted smoking status:

    - heavy smoking that a later record supersedes;
    - a "never smoked" code on the same day as another status;
    - an implausible 101 cigarettes a day.
    """
    patients = records.patients
    treatment = patients.cohort.treatment
    last_day = patients.cohort.outcomes.exit

    def add_status(person_indices: Array, day: Array, level: Array, has_history: Array) -> None:
        """Record each person's smoking `level`, from 0 (never) and 1 (ex) to 4 (heavy).

        - 30% of ex-smokers with an earlier smoking record (`has_history`) are coded as "never".
        - 20% of the records, except those coded as "ex", give cigarettes per day.
        - If the setting `traps.mixed_units` is on, 20% of "ex" records give the cigarettes per day
          that the person used to smoke.
        """
        rng = patients.rng[person_indices].fold_in(day)  # seeded by both person and day
        level = np.where(
            (level == EX_SMOKER) & has_history & rng.bernoulli("denies", 0.3), NON_SMOKER, level
        )
        has_count = rng.bernoulli("counted", 0.2) & (level != EX_SMOKER)
        # A count uses the code for "light", since the extraction takes the level from the count.
        records.add_records(
            "light", person_indices[has_count], day[has_count], CIGARETTES_PER_DAY[level[has_count]]
        )
        has_past_count = (level == EX_SMOKER) & rng.bernoulli(
            "past amount", 0.2 * patients.traps.mixed_units
        )
        records.add_records("ex", person_indices[has_past_count], day[has_past_count], value=20)
        is_code_only = ~has_count & ~has_past_count
        records.add_by_level(
            SMOKING_AMOUNTS, level[is_code_only], person_indices[is_code_only], day[is_code_only]
        )

    # `smoking5` is the baseline level, from 0 (never) to 4 (heavy), or -1 if unrecorded.
    levels = patients.cohort.baseline.extra_columns["smoking5"]
    person_indices = np.flatnonzero(levels >= 0)
    was_heavy = patients.rng[person_indices].bernoulli("once heavy", 0.3) & (
        levels[person_indices] != NON_SMOKER
    )
    records.add_records("heavy", person_indices[was_heavy], HISTORIC_DAY)
    day = patients.draw_day_before_entry("smoking", person_indices, max_days=2500)
    add_status(person_indices, day, levels[person_indices], was_heavy)
    is_contradicted = patients.rng[person_indices].bernoulli("contradicted", 0.03)
    records.add_records("never", person_indices[is_contradicted], day[is_contradicted])

    # Smoking is recorded again at each review at which BMI is measured.
    year, review_rows = np.nonzero(
        treatment.is_measured["bmi"] & (treatment.review_day > treatment.first_smoking_record)
    )
    # Row 0 of `status` is the baseline, so the status at a review is in row `year + 1`.
    review_records = (
        review_rows,
        treatment.review_day[year, review_rows],
        treatment.status["smoking"][year + 1, review_rows],
    )
    for all_indices, all_days, all_statuses in (
        treatment.list_recorded_changes("smoking"),
        review_records,
    ):
        in_follow_up = all_days <= last_day[all_indices]
        person_indices = all_indices[in_follow_up]
        day = all_days[in_follow_up]
        status = all_statuses[in_follow_up]
        add_status(
            person_indices, day, status, treatment.first_smoking_record[person_indices] < day
        )

    records.add_sampled_before_entry("heavy", "absurd amount", probability=0.01, value=101)


def _add_ethnicity(records: RecordBuilder) -> None:
    """Add primary care ethnicity records for people with none in hospital data.

    The extraction prefers the hospital's value. Failing that, it uses the latest primary care
    record, even if that is after cohort entry.
    """
    patients = records.patients
    ethnicity = patients.cohort.people.ethnicity
    is_recorded = patients.cohort.baseline.is_recorded["ethnicity"]
    person_indices = np.flatnonzero(is_recorded & ~has_hospital_ethnicity(patients))
    is_after_entry = patients.rng[person_indices].bernoulli("asked later", 0.3)
    day = np.where(
        is_after_entry,
        patients.draw_day_in_follow_up("ethnicity", person_indices),
        patients.draw_day_before_entry("ethnicity", person_indices),
    )
    records.add_by_level(list(ETHNICITIES), ethnicity[person_indices], person_indices, day)
    # Give 5% an old record of a different ethnicity, which the extraction must ignore.
    person_indices = patients.sample_rows("other ethnicity", 0.05, is_recorded)
    other_ethnicity = (ethnicity[person_indices] + 1) % len(ETHNICITIES)
    records.add_by_level(
        list(ETHNICITIES),
        other_ethnicity,
        person_indices,
        np.full(len(person_indices), HISTORIC_DAY),
    )


def _add_outcomes(records: RecordBuilder) -> None:
    """Add primary care records of outcome events, and of prior disease for excluded people.

    `outcomes` has days from cohort entry: `primary_care` (the outcome's record), `other_vascular`
    (heart failure or arterial disease) and `exit` (the end of follow-up).
    """
    patients = records.patients
    outcomes = patients.cohort.outcomes
    person_indices = np.flatnonzero(outcomes.primary_care <= outcomes.exit)
    # `outcomes.kind` indexes EVENT_KINDS, the types of outcome event, such as stroke.
    records.add_by_level(
        list(EVENT_KINDS),
        outcomes.kind[person_indices],
        person_indices,
        outcomes.primary_care[person_indices],
    )
    person_indices = np.flatnonzero(
        (outcomes.other_vascular <= outcomes.exit) & ~is_hospital_only(patients)
    )
    kind = outcomes.is_heart_failure[person_indices].astype(int)
    records.add_by_level(
        ["arterial_disease", "heart_failure"],
        kind,
        person_indices,
        outcomes.other_vascular[person_indices],
    )

    # People excluded for prior disease get an outcome or haemorrhage code before entry.
    person_indices = np.flatnonzero(patients.has_exclusion("earlier diagnosis"))
    kind = patients.rng[person_indices].integer("earlier kind", 0, len(EVENT_KINDS))
    records.add_by_level(
        [*EVENT_KINDS, "haemorrhage"],
        kind,
        person_indices,
        patients.draw_day_before_entry("earlier", person_indices, max_days=6000),
    )
    # Add records that must not count as outcomes: sequelae of an old haemorrhage, and infarctions
    # with invalid or late dates. "bleeds later" names the random stream.
    person_indices = patients.sample_rows("bleeds later", probability=0.002)
    records.add_records(
        "old_haemorrhage",
        person_indices,
        patients.draw_day_in_follow_up("bleeds later", person_indices),
    )
    records.add_misdated("infarction")


def simulate_drug_issues(patients: PatientRegister) -> RecordBuilder:
    """Simulate one record per prescription (drug issue). Days count from cohort entry.

    Treatment comes from courses, which are series of repeat prescriptions. Three other kinds of
    record are added, to test that the extraction does not count them as treatment:

    - prescriptions of non-study drugs (`non_study_counts`);
    - single prescriptions whose supply has ended;
    - prescriptions with invalid dates.
    """
    records = RecordBuilder(patients, "products.tsv")
    cohort = patients.cohort
    non_study_counts = cohort.other_item_count.copy()
    for kind, courses in cohort.courses.items():
        exit_day = cohort.outcomes.exit[courses.person_indices]
        course_index, repeat_index = expand_counts(courses.count_issues_until(exit_day))
        day = np.minimum(
            courses.first_day[course_index] + repeat_index * courses.interval_days[course_index],
            courses.last_day[course_index],
        )
        records.add_records(kind, courses.person_indices[course_index], day)

        # Give 2% of non-users one prescription whose supply ends at entry. It replaces a non-study
        # prescription, so their number of prescriptions in the year before entry is unchanged.
        is_available = non_study_counts > 0
        is_available[courses.person_indices] = False
        person_indices = patients.sample_rows(f"single {kind}", 0.02, is_available)
        records.add_records(kind, person_indices, -SUPPLY_DAYS)
        non_study_counts[person_indices] -= 1

    person_indices, repeat_index = expand_counts(non_study_counts)
    rng_per_prescription = patients.rng[person_indices].fold_in(repeat_index)
    days_before_entry = rng_per_prescription.integer("issued", low=0, high=MAX_RECENT_DAYS)
    records.add_records("irrelevant", person_indices, -days_before_entry)
    records.add_misdated("statin")
    return records
