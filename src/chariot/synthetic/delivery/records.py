"""Collect simulated coded records, and convert them to the columns of a CPRD file."""

from collections.abc import Sequence

import numpy as np

from chariot.synthetic.days import NEVER, compute_birth_caltime, compute_year_start, date_to_caltime
from chariot.synthetic.delivery.files import MAX_CALTIME, Columns, DateColumn
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.delivery.vocabulary import DictionaryName, get_codes
from chariot.synthetic.keyed_random import Array

PLACEHOLDER_CALTIMES = [
    date_to_caltime(date) for date in ("1860-01-01", "1899-12-30", "1899-12-31")
]


def has_valid_date(patients: PatientRegister, person_indices: Array, caltime: Array) -> Array:
    """Return a mask of the dates that are not empty, placeholders, or before the birth year.

    `caltime` is in days since 2005-01-01. Empty and placeholder dates are stored as extreme values,
    so one range test finds all three kinds.
    """
    return (caltime >= compute_year_start(patients.birth_year)[person_indices]) & (
        caltime < MAX_CALTIME
    )


class RecordBuilder:
    """Accumulator of simulated observation or prescription records for one batch of patients."""

    def __init__(self, patients: PatientRegister, dictionary: DictionaryName) -> None:
        """Start with no records. Their codes will come from `dictionary`."""
        self.patients = patients
        self.dictionary = dictionary
        self._batches: list[Sequence[Array]] = []

    def add_records(
        self,
        kind: str,
        person_indices: Array,
        day: Array | int,
        value: Array | float = np.nan,
        unit: Array | int = 0,
    ) -> None:
        """Add one record per person, dated `day` days after cohort entry.

        Each record's code is drawn from the dictionary entries of `kind`, such as "sbp" or
        "statin". `unit` is a CPRD unit ID, or 0 for none.
        """
        person_indices, day, value, unit = np.broadcast_arrays(
            person_indices, day, np.round(value, 3), unit
        )
        rng = self.patients.rng[person_indices].fold_in(day)  # seeded by both person and day
        code = rng.choose_from(kind, options=get_codes(self.dictionary, kind))
        caltime = self.patients.entry_caltime[person_indices] + day  # days since 2005-01-01
        self._batches.append((person_indices, caltime, code, value.astype(float), unit))

    def add_sampled_before_entry(
        self,
        kind: str,
        stream_name: str,
        probability: float,
        mask: Array | bool = True,
        value: float = np.nan,
    ) -> None:
        """Give each person in `mask`, with `probability`, a record of `kind` before cohort entry.

        `stream_name` names the random stream that selects the people and their days.
        """
        person_indices = self.patients.sample_rows(stream_name, probability, mask)
        day = self.patients.draw_day_before_entry(stream_name, person_indices)
        self.add_records(kind, person_indices, day, value)

    def add_by_level(
        self, kinds: Sequence[str], level: Array, person_indices: Array, day: Array
    ) -> None:
        """Add one record per person of a categorical variable, such as ethnicity.

        `level` is each person's index into `kinds`, the code groups of the variable's categories.
        """
        for index, kind in enumerate(kinds):
            self.add_records(kind, person_indices[level == index], day[level == index])

    def add_misdated(self, kind: str) -> None:
        """Add records with invalid dates, or dates after follow-up, for the extraction to ignore.

        `kind` names the clinical codes to use, such as "statin". `patients.traps` has a switch for
        each deliberate data anomaly. A caltime is a date in days since 2005-01-01. The strings
        passed to `sample_rows` and `choose_from` name independent random streams.
        """
        patients = self.patients
        if patients.traps.placeholder_dates:
            person_indices = patients.sample_rows(f"{kind} placeholder", probability=0.01)
            caltime = patients.rng[person_indices].choose_from(
                "placeholder", [*PLACEHOLDER_CALTIMES, MAX_CALTIME]
            )
            self.add_records(kind, person_indices, caltime - patients.entry_caltime[person_indices])
            # Date some records in the year before birth.
            is_in_cohort = patients.exclusion_index < 0
            person_indices = patients.sample_rows(
                f"{kind} before birth", probability=0.005, mask=is_in_cohort
            )
            self.add_records(
                kind,
                person_indices,
                compute_birth_caltime(patients.cohort.people.birth_year[person_indices] - 1)
                - patients.entry_caltime[person_indices],
            )
        if patients.traps.future_and_empty_dates:
            person_indices = patients.sample_rows(f"{kind} undated", probability=0.01)
            self.add_records(kind, person_indices, day=-NEVER)  # written as an empty date
            person_indices = patients.sample_rows(f"{kind} after exit", probability=0.01)
            self.add_records(
                kind, person_indices, patients.draw_day_after_exit(kind, person_indices)
            )

    def to_arrays(self) -> dict[str, Array]:
        """Return all records as a dict of columns, in insertion order."""
        names = ("person_index", "caltime", "code", "value", "unit")
        return dict(zip(names, map(np.concatenate, zip(*self._batches, strict=True)), strict=True))

    def split_into_parts(self, rows_per_part: int) -> list[dict[str, Array]]:
        """Split the records into chunks of at most `rows_per_part` rows, one per output file.

        The added column `serial` numbers the rows across all chunks. There is always at least one
        chunk. Rows are not sorted by patient, so one patient's records can span several files.
        """
        columns = self.to_arrays()
        row_count = len(columns["person_index"])
        columns["serial"] = np.arange(row_count)
        return [
            {name: column[start : start + rows_per_part] for name, column in columns.items()}
            for start in range(0, max(row_count, 1), rows_per_part)
        ]

    def build_file_columns(self, part: dict[str, Array]) -> Columns:
        """Convert `part`, the records of one output file, to CPRD Aurum columns.

        A caltime is a date in days since 2005-01-01. `patients.traps` has a switch for each
        deliberate data anomaly. The strings passed to `rng` name independent random streams.
        """
        patients = self.patients
        person_indices = part["person_index"]
        caltime = part["caltime"]
        record_number = part["serial"]  # within this batch of patients
        # IDs start at 10**11. Reserving 10,000 per person keeps them distinct between batches.
        first_record_id = 10**11 + patients.cohort.people.serial_number[0] * 10**4
        record_id = (first_record_id + record_number).astype(np.uint64)
        # A patient whose ID is too large for int64 gets record IDs that are too: 9.3e18 > 2**63.
        record_id[patients.patid[person_indices] > 2**63] += np.uint64(93 * 10**17)
        rng = patients.rng[person_indices].fold_in(record_number)  # seeded by person and record
        has_date = (caltime > max(PLACEHOLDER_CALTIMES)) & (caltime < MAX_CALTIME)
        # `enterdate` is when the record was typed in, within a few days of the clinical event.
        event_caltime = np.where(has_date, caltime, patients.entry_caltime[person_indices])
        delay_days = rng.choose_from("entered", options=[-3, 0, 0, 0, 9])
        entered_caltime = event_caltime + delay_days
        if patients.traps.placeholder_dates:
            is_placeholder = rng.bernoulli("never entered", 0.002)
            entered_caltime[is_placeholder] = PLACEHOLDER_CALTIMES[1]  # 1899-12-30
        return {
            "patid": patients.patid[person_indices],
            "pracid": patients.pracid[person_indices],
            "enterdate": DateColumn(entered_caltime),
            "value": part["value"],
            "numunitid": np.ma.masked_equal(part["unit"], 0),
            # Each pair is a column's name in the Observation and DrugIssue (prescription) tables.
            **dict.fromkeys(("obsid", "issueid"), record_id),
            **dict.fromkeys(("obsdate", "issuedate"), DateColumn(caltime)),
            **dict.fromkeys(("medcodeid", "prodcodeid"), part["code"]),
        }
