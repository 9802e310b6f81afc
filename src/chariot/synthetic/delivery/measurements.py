"""Raw measurement records: those from which each simulated value is extracted, and HbA1c."""

import numpy as np

from chariot.synthetic.baseline import MIN_OLDER_DAYS
from chariot.synthetic.days import DAYS_PER_YEAR, LOOKBACK_DAYS, NEVER, date_to_caltime
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.delivery.records import RecordBuilder, has_valid_date
from chariot.synthetic.delivery.vocabulary import UNIT_IDS, get_codes
from chariot.synthetic.keyed_random import Array

KG_PER_STONE = 6.35029

IFCC_START_CALTIME = date_to_caltime("2011-01-01")  # earlier results are in percent
DIAGNOSTIC_THRESHOLD = 48  # mmol/mol
TEST_INTERVAL_DAYS = 182  # a person with diabetes has at most one test per interval
PREDIABETES_DAYS = 730  # results are elevated for this long before a diagnosis


def add_measurements(records: RecordBuilder) -> None:
    """Add blood pressure, body size and blood test records that give each simulated value.

    Also add records that the extraction must ignore:

    - values dated one day before the look-back period;
    - values outside the valid range;
    - records with no value, if the setting `traps.mixed_units` is on.

    The string passed to a draw names its random stream.
    """
    _add_blood_pressures(records)
    _add_body_sizes(records)
    _add_blood_tests(records)
    patients = records.patients
    for kind, expired_value, invalid_values in (
        ("sbp", 160, [0, 70, 210, 1350]),
        ("bmi", 35, [1.7, 18, 47, 250]),
        ("hdl", 1.1, [0]),
    ):
        records.add_records(
            kind,
            patients.sample_rows(f"old {kind}", probability=0.05),
            day=-LOOKBACK_DAYS - 1,
            value=expired_value,
        )
        person_indices = patients.sample_rows(f"impossible {kind}", probability=0.02)
        value = patients.rng[person_indices].choose_from("impossible", invalid_values)
        records.add_records(
            kind,
            person_indices,
            patients.draw_day_before_entry(f"impossible {kind}", person_indices),
            value,
        )
        records.add_sampled_before_entry(
            kind, f"{kind} without a value", probability=0.02, mask=patients.traps.mixed_units
        )


def _list_baseline_values(patients: PatientRegister, name: str) -> tuple[Array, Array, Array]:
    """Return the person index, day and value of each measurement of `name` recorded by entry."""
    person_indices = np.flatnonzero(patients.cohort.baseline.is_recorded[name])
    return (
        person_indices,
        patients.cohort.baseline.measurement_day[name][person_indices],
        patients.cohort.people.factors[name][person_indices],
    )


def _list_review_values(patients: PatientRegister, name: str) -> tuple[Array, Array, Array]:
    """Return the person index, day and value of each measurement of `name` during follow-up.

    Risk factors are measured at annual reviews. The arrays of `treatment` are indexed by (year of
    follow-up, person). Reviews after the end of follow-up (`exit`) are omitted.
    """
    treatment = patients.cohort.treatment
    year, person_indices = np.nonzero(
        treatment.is_measured[name] & (treatment.review_day <= patients.cohort.outcomes.exit)
    )
    # Row 0 of `latest_values` is the value at entry, so a year's measurement is in row `year + 1`.
    return (
        person_indices,
        treatment.review_day[year, person_indices],
        treatment.latest_values[name][year + 1, person_indices],
    )


def _add_blood_pressures(records: RecordBuilder) -> None:
    """Add systolic blood pressure readings at baseline and during follow-up.

    The readings reproduce each person's simulated values, and their within-person SD at baseline
    (`sbp_sd`). A tenth of follow-up values are recorded as two same-day readings, 3 mmHg above and
    below the value. The string passed to a draw names its random stream.
    """
    patients = records.patients
    unit = UNIT_IDS["mmHg"]
    person_indices, day, value = _list_baseline_values(patients, "sbp")
    records.add_records("sbp", person_indices, day, value, unit)

    # Add two earlier readings, `sd` above and below the latest, so the three have a sample SD `sd`.
    sd = patients.cohort.baseline.extra_columns["sbp_sd"][person_indices]
    person_indices, day, value, sd = (
        column[~np.isnan(sd)] for column in (person_indices, day, value, sd)
    )
    for sign in (-1, 1):
        # Draw a day before the latest reading, and over a year before cohort entry (day 0).
        earlier_day = patients.rng[person_indices].integer(
            f"reading {sign}", low=-LOOKBACK_DAYS, high=np.minimum(day - 1, -MIN_OLDER_DAYS)
        )
        records.add_records("sbp", person_indices, earlier_day, value + sign * sd)

    person_indices, day, value = _list_review_values(patients, "sbp")
    is_repeated = patients.rng[person_indices].fold_in(day).bernoulli("read twice", 0.1)
    records.add_records("sbp", person_indices, day, value + 3 * is_repeated, unit)
    records.add_records(
        "sbp", person_indices[is_repeated], day[is_repeated], value[is_repeated] - 3, unit
    )


def _add_body_sizes(records: RecordBuilder) -> None:
    """Add each BMI as a BMI record, as weight and height records, or as both.

    - With both, the weight implies a BMI 2 units too high, to test that the BMI record is used.
    - If the setting `traps.mixed_units` is on, some heights are in metres or have no unit, and some
      weights are in stone.

    The string passed to a draw names its random stream. `fold_in(day)` makes a person's draws
    differ between days.
    """
    patients = records.patients
    person_indices, day, bmi = map(
        np.concatenate,
        zip(
            _list_baseline_values(patients, "bmi"),
            _list_review_values(patients, "bmi"),
            strict=True,
        ),
    )
    bmi_only, weight_and_height_only, both = range(3)
    pattern = patients.rng[person_indices].fold_in(day).categorical("bmi way", [0.75, 0.2, 0.05])
    has_bmi = pattern != weight_and_height_only
    records.add_records(
        "bmi", person_indices[has_bmi], day[has_bmi], bmi[has_bmi], UNIT_IDS["kg/m2"]
    )

    person_indices, day, bmi = (
        column[pattern != bmi_only] for column in (person_indices, day, bmi + 2 * (pattern == both))
    )
    mean_height = patients.cohort.people.select_by_sex((1.62, 1.76))[person_indices]  # women, men
    metres = (mean_height + 0.065 * patients.rng[person_indices].normal("height")).round(2)
    rng = patients.rng[person_indices].fold_in(day)
    unusual_unit_probability = 0.1 * patients.traps.mixed_units
    in_metres = rng.bernoulli("metres", unusual_unit_probability)
    in_stone = rng.bernoulli("stone", unusual_unit_probability)
    has_unit = ~rng.bernoulli("no unit", unusual_unit_probability)
    unit = np.where(in_metres, UNIT_IDS["m"], UNIT_IDS["cm"] * has_unit)  # ID 0 means no unit
    records.add_records("height", person_indices, day, metres * np.where(in_metres, 1, 100), unit)
    weight = bmi * metres**2 / np.where(in_stone, KG_PER_STONE, 1)
    records.add_records(
        "weight", person_indices, day, weight, np.where(in_stone, UNIT_IDS["stone"], UNIT_IDS["kg"])
    )


def _add_blood_tests(records: RecordBuilder) -> None:
    """Add lipid and creatinine records at baseline, and lipid records during follow-up.

    A person's baseline lipids are all dated on the day of their non-HDL cholesterol measurement.
    """
    patients = records.patients
    unit = UNIT_IDS["mmol/L"]
    baseline = patients.cohort.baseline
    for kind in ("cholesterol", "hdl", "ldl"):
        person_indices = np.flatnonzero(~np.isnan(baseline.extra_columns[kind]))
        records.add_records(
            kind,
            person_indices,
            baseline.measurement_day["nonhdl"][person_indices],
            baseline.extra_columns[kind][person_indices],
            unit,
        )
    # Record 40% of the measured total:HDL cholesterol ratios, and every measured creatinine.
    for kind, same_day_test, probability in (
        ("cholhdl_ratio", "nonhdl", 0.4),
        ("creatinine", "creatinine", 1),
    ):
        person_indices = patients.sample_rows(
            f"{kind} reported", probability, ~np.isnan(baseline.extra_columns[kind])
        )
        records.add_records(
            kind,
            person_indices,
            baseline.measurement_day[same_day_test][person_indices],
            baseline.extra_columns[kind][person_indices],
        )

    # In follow-up, draw HDL from 1.00 to 1.90 mmol/L, and set total cholesterol to non-HDL + HDL.
    person_indices, day, nonhdl = _list_review_values(patients, "nonhdl")
    hdl = patients.rng[person_indices].integer("later hdl", 100, 190) / 100
    records.add_records("cholesterol", person_indices, day, nonhdl + hdl, unit)
    records.add_records("hdl", person_indices, day, hdl, unit)


def add_hba1c(records: RecordBuilder) -> None:
    """Add simulated HbA1c results, which are higher and more frequent in people with diabetes.

    Tests fall only on days that already have a record, so that they do not alter the predictor that
    counts such days. Values are simulated in mmol/mol. Before 2011 they are reported in percent.
    """
    patients = records.patients
    person_indices, day, days_since_diagnosis = _list_record_days(records)
    rng = patients.rng[person_indices].fold_in(day)  # an independent stream per person and day
    is_diabetic = days_since_diagnosis >= 0
    is_elevated = days_since_diagnosis >= -PREDIABETES_DAYS  # from two years before diagnosis

    # A person with diabetes is tested on the first record day of each six-month interval. Others
    # are tested at random, more often if they are older or their HbA1c is elevated.
    first_in_interval = (np.diff(person_indices, prepend=-1) != 0) | (
        np.diff(days_since_diagnosis // TEST_INTERVAL_DAYS, prepend=0) != 0
    )
    age = patients.cohort.people.age[person_indices] + day / DAYS_PER_YEAR
    probability = np.where(is_elevated, 0.3, 0.04 * np.exp(0.03 * (age - 50)))
    is_tested = np.where(is_diabetic, first_in_interval, rng.bernoulli("hba1c tested", probability))

    # A standard normal score, with a constant part for each person and noise for each test.
    z_score = 0.8 * patients.rng.normal("usual hba1c")[person_indices] + 0.6 * rng.normal("hba1c")
    # With diabetes, values are log-normal, with a median of 66 in type 1 and 56 in type 2.
    median = np.where(patients.cohort.histories.has_condition("type1")[person_indices], 66, 56)
    minimum = np.where(days_since_diagnosis == 0, DIAGNOSTIC_THRESHOLD, 30)
    diabetic_value = np.maximum(median * np.exp(0.22 * z_score), minimum)
    # Without diabetes, values are normal, and stay below the diagnostic threshold.
    mean = np.where(is_elevated, 43, 36)
    non_diabetic_value = np.minimum(mean + 3.5 * z_score, DIAGNOSTIC_THRESHOLD - 1)
    value = np.where(is_diabetic, diabetic_value, non_diabetic_value)
    percent_value = value / 10.929 + 2.15  # the standard conversion from mmol/mol

    is_percent = patients.entry_caltime[person_indices] + day < IFCC_START_CALTIME
    for kind, unit, mask, reported in (
        ("hba1c", "mmol/mol", is_tested & ~is_percent, value.round()),
        ("hba1c_percent", "%", is_tested & is_percent, percent_value.round(1)),
    ):
        records.add_records(kind, person_indices[mask], day[mask], reported[mask], UNIT_IDS[unit])


def _list_record_days(records: RecordBuilder) -> tuple[Array, Array, Array]:
    """Return three arrays, with one element for each person and day that has a clinical record.

    They are the person's index, the day counted from cohort entry, and the days since diagnosis of
    diabetes. They are sorted by person and day. A person without diabetes is treated as diagnosed
    on the day `NEVER`, a very large integer.
    """
    patients = records.patients
    rows = records.to_arrays()
    person_indices = rows["person_index"]
    # A "caltime" is a calendar date, as days since 2005-01-01.
    day = rows["caltime"] - patients.entry_caltime[person_indices]
    is_valid = has_valid_date(patients, person_indices, rows["caltime"]) & (
        day <= patients.cohort.outcomes.exit[person_indices]
    )

    diabetes_codes = np.concatenate(
        [get_codes(records.dictionary, kind) for kind in ("type1", "type2")]
    )
    is_diagnosis = is_valid & np.isin(rows["code"], diabetes_codes)
    diagnosis_day = np.full(len(patients.entry_caltime), NEVER)
    np.minimum.at(diagnosis_day, person_indices[is_diagnosis], day[is_diagnosis])

    # Combine person and day into one integer, to find the distinct pairs.
    _, unique_indices = np.unique(
        person_indices[is_valid] * NEVER + day[is_valid], return_index=True
    )
    person_indices = person_indices[is_valid][unique_indices]
    day = day[is_valid][unique_indices]
    return person_indices, day, day - diagnosis_day[person_indices]
