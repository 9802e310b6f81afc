"""Build small deliveries (directories of raw CPRD Aurum files) from hand-written test patients."""

from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import count

import pandas as pd

from chariot.extract.codelists.definitions import read_definitions
from chariot.extract.pipeline import COHORT_TABLES, SUMMARY_TABLES, extract
from chariot.files import RESOURCE_DIRECTORY, SYNTHETIC_MARKER
from chariot.study.loading import load_study

ENTRY_DATE = date(2005, 1, 1)
DEFINITIONS = read_definitions(RESOURCE_DIRECTORY / "codelists")

# One synthetic code per definition, with more digits than a float64 represents exactly.
CODES = {
    name: definition.medcodeids[0] if definition.medcodeids else str(10**17 + number)
    for number, (name, definition) in enumerate(DEFINITIONS.items())
}
CODES["uom_antihypertensives"] = CODES["antihypertensives_without_arbs"]
UNLISTED_CODE = "999999"

HEADERS = {
    "s_Extract_Patient_001.txt": "patid pracid gender yob emis_ddate regstartdate regenddate "
    "acceptable cprd_ddate",
    "s_Extract_Practice_001.txt": "pracid lcd uts region",
    "s_Extract_Observation_001.txt": "patid obsid obsdate enterdate medcodeid value numunitid",
    "s_Extract_DrugIssue_001.txt": "patid issueid issuedate prodcodeid quantity",
    "linkage_eligibility.txt": "patid hes_apc_e ons_death_e lsoa_e",
    "hes_primary_diag_hosp_22.txt": "patid spno admidate ICD_PRIMARY",
    "hes_patient_22.txt": "patid gen_ethnicity",
    "death_patient_22.txt": "patid dor dod cause",
    "patient_2019_imd_22.txt": "patid e2019_imd_20",
    "202106_EMISMedicalDictionary.txt": "MedCodeId Term CleansedReadCode SnomedCTConceptId",
    "202106_EMISProductDictionary.txt": "ProdCodeId dmdid Term.from.EMIS RouteOfAdministration "
    "DrugSubstanceName",
    "Region.txt": "regionid Description",
}
(
    PATIENT_FILE,
    PRACTICE_FILE,
    OBSERVATION_FILE,
    DRUG_ISSUE_FILE,
    ELIGIBILITY_FILE,
    HOSPITAL_FILE,
    HOSPITAL_PATIENT_FILE,
    DEATH_FILE,
    IMD_FILE,
    MEDICAL_DICTIONARY_FILE,
    PRODUCT_DICTIONARY_FILE,
    REGION_FILE,
) = HEADERS


def format_date(day):
    """Format an integer number of days after `ENTRY_DATE` as dd/mm/yyyy; pass anything else on."""
    return f"{ENTRY_DATE + timedelta(day):%d/%m/%Y}" if isinstance(day, int) else day


@dataclass
class AurumPerson:
    """One patient's records. By default the patient is eligible and enters on `ENTRY_DATE`."""

    observations: list = ()  # (codelist or code, day[, value[, numunitid]])
    issues: list = ()  # drug issues, as (codelist or code, day)
    admissions: list = ()  # (ICD-10, day)
    deaths: list = ()  # (ICD-10, day[, day of registration])
    gender: int = 2
    yob: int | None = 1960
    registration_start: str | None = "01/01/2000"
    registration_end: int | str | None = None
    death_day: int | None = None
    acceptable: int = 1
    practice: int = 10001
    linkage_flags: tuple | None = (1, 1, 1)  # hospital, death and deprivation linkage
    ethnicity: str | None = None
    imd: int | None = 7


@dataclass
class ExtractedCohort:
    """The output tables of an extraction, with lookups by a test patient's name."""

    ids: dict  # patid by name
    tables: dict = field(default_factory=dict)

    def get_rows(self, table, name):
        """Return the rows of `table` for the test patient called `name`, without the id column."""
        frame = self.tables[table]
        return frame[frame.patid == self.ids[name]].drop(columns="patid")

    def get_patient(self, name):
        """Return the baseline row as a dict, or None if the patient was excluded."""
        return next(iter(self.get_rows("patients", name).to_dict("records")), None)

    def get_visits(self, name):
        """Return the patient's predictor values at follow-up visits, indexed by day since entry."""
        return self.get_rows("visits", name).set_index("day")

    def get_changes(self, name):
        """Return the patient's treatment and smoking changes, such as (30, "statin", "on")."""
        return list(self.get_rows("changes", name).itertuples(index=False, name=None))

    @property
    def quality_counts(self):
        """The number of input rows in each data quality finding, keyed by (table, reason)."""
        return self.tables["data_quality"].set_index(["table", "reason"])["rows"].to_dict()


def build_patids(people):
    """Return a 19-digit patient id for each name. The ids exceed int64, to test overflow."""
    return {name: str(93 * 10**17 + index) for index, name in enumerate(people)}


def write_delivery(directory, people):
    """Write raw CPRD files for `people`, a dict of `AurumPerson`, and return `directory`.

    Each row follows the column order in `HEADERS`, with None for an empty field. A person's record
    may name a built-in codelist instead of a code, and `CODES` then supplies a code from that list.
    """
    rows = {name: [] for name in HEADERS}
    record_ids = count(1)
    for person, patid in zip(people.values(), build_patids(people).values(), strict=True):
        rows[PATIENT_FILE] += [
            [
                patid,
                person.practice,
                person.gender,
                person.yob,
                None,  # an unused second date of death
                person.registration_start,
                format_date(person.registration_end),
                person.acceptable,
                format_date(person.death_day),
            ]
        ]
        for name, day, *measurement in person.observations:
            value, unit = [*measurement, None, None][:2]
            code = CODES.get(name, name)
            data_entry_date = format_date(0)
            rows[OBSERVATION_FILE] += [
                [patid, next(record_ids), format_date(day), data_entry_date, code, value, unit]
            ]
        # Prescriptions, which CPRD calls drug issues, each with a quantity of 28.
        rows[DRUG_ISSUE_FILE] += [
            [patid, next(record_ids), format_date(day), CODES.get(name, name), 28]
            for name, day in person.issues
        ]
        rows[HOSPITAL_FILE] += [
            [patid, next(record_ids), format_date(day), code] for code, day in person.admissions
        ]
        for code, day, *optional_days in person.deaths:
            registration_day = optional_days[0] if optional_days else None
            rows[DEATH_FILE] += [[patid, format_date(registration_day), format_date(day), code]]
        rows[ELIGIBILITY_FILE] += [[patid, *person.linkage_flags]] if person.linkage_flags else []
        rows[HOSPITAL_PATIENT_FILE] += [[patid, person.ethnicity]] if person.ethnicity else []
        rows[IMD_FILE] += [[patid, person.imd]] if person.imd else []
    # Two practices, as (id, last collection date, unused date, region id).
    rows[PRACTICE_FILE] = [[10001, "01/06/2021", None, 9], [20024, "01/06/2021", None, 1]]
    rows[REGION_FILE] = [[1, "North East"], [9, "London"]]
    # The code dictionaries get one entry per built-in codelist.
    for name, definition in DEFINITIONS.items():
        if definition.kind == "drugissue":
            rows[PRODUCT_DICTIONARY_FILE] += [
                [CODES[name], None, name, "Oral", definition.substances[0]]
            ]
        elif definition.kind == "observation":
            # Pad the definition's first Read code prefix to a full seven-character code.
            read_code = definition.read[0].ljust(5, ".").ljust(7, "0") if definition.read else None
            rows[MEDICAL_DICTIONARY_FILE] += [[CODES[name], name, read_code, None]]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SYNTHETIC_MARKER).touch()
    for name, header in HEADERS.items():
        write_rows(directory / name, [header.split(), *rows[name]])
    return directory


def write_rows(path, rows, mode="wb"):
    """Write `rows` in CPRD's format: tab-separated Latin-1 text with CRLF line endings."""
    lines = ("\t".join("" if cell is None else str(cell) for cell in row) for row in rows)
    with path.open(mode) as file:
        file.write("".join(f"{line}\r\n" for line in lines).encode("latin-1"))


def build_aurum_study(delivery, **settings):
    """Return a study configuration for the directory `delivery`, with extraction `settings`."""
    return load_study({"data": {"delivery": delivery}, "extraction": settings})


def run_aurum_extraction(delivery, people=(), threads=1, **settings):
    """Extract a cohort from the raw files in `delivery`, and return the output tables.

    The tables are written beside `delivery`. `people` has the names of the test patients, so that
    the result can look up their rows by name.
    """
    output_directory = delivery.with_name(f"{delivery.name} cohort")
    extract(build_aurum_study(delivery, **settings), delivery, output_directory, threads)
    tables = {
        name: pd.read_parquet(output_directory / f"{name}.parquet")
        for name in (*COHORT_TABLES, *SUMMARY_TABLES)
    }
    return ExtractedCohort(build_patids(people), tables)


def extract_aurum_people(directory, people, **settings):
    """Write raw files for `people`, and extract their cohort with the extraction `settings`."""
    return run_aurum_extraction(write_delivery(directory / "delivery", people), people, **settings)
