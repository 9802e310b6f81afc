"""Build small data sets in the OMOP common data model, with dates as days since 1 January 2005."""

from dataclasses import dataclass
from datetime import timedelta

import pandas as pd
from extract.aurum_builder import ENTRY_DATE, ExtractedCohort

from chariot.extract.pipeline import COHORT_TABLES, SUMMARY_TABLES, extract
from chariot.extract.sources.omop.layout import FIELDS_BY_TABLE
from chariot.study.loading import load_study

DIAGNOSIS = 101
OUTCOME = 102
TEST = 103
OTHER = 104
CODELIST_CONCEPTS = {"diagnosis": DIAGNOSIS, "outcome": OUTCOME, "test": TEST}


def format_date(day):
    """Format an integer number of days after `ENTRY_DATE` as yyyy-mm-dd; pass anything else on."""
    return str(ENTRY_DATE + timedelta(day)) if isinstance(day, int) else day


@dataclass
class OmopPerson:
    """One person's records. By default, a woman observed from 2000 to 2015."""

    conditions: list = ()  # (concept, day[, {other columns}])
    measurements: list = ()  # (concept, day, value, unit)
    periods: list = (("2000-01-01", "2015-01-01"),)
    birth_date: tuple = (1960, 7, 1)
    gender: int = 8532
    death: tuple | None = None  # (day, concept)


def build_person_ids(people):
    """Return a person_id for each name: large and negative, so conversion to float corrupts it."""
    return {name: str(-(2**62) + index) for index, name in enumerate(people)}


def build_omop_tables(people, **extra_tables):
    """Return a DataFrame for each OMOP table, from `people`, a dict of `OmopPerson`.

    `extra_tables` adds or replaces whole tables, as lists of row dicts. Rows use chariot's short
    column names, which `FIELDS_BY_TABLE` translates to OMOP's.
    """
    rows = {name: [] for name in ("person", "observation_period", "death", "measurement")}
    rows["condition_occurrence"] = []
    for person, patid in zip(people.values(), build_person_ids(people).values(), strict=True):
        birth_fields = dict(zip(("year", "month", "day"), person.birth_date, strict=True))
        death_rows = []
        if person.death:
            death_day, cause = person.death
            death_rows.append({"date": format_date(death_day), "code": cause})
        person_rows = {
            "person": [{"gender": person.gender, **birth_fields}],
            "observation_period": [
                {"start": format_date(start), "stop": format_date(stop)}
                for start, stop in person.periods
            ],
            "death": death_rows,
            # A condition may have a third element: a dict of extra columns.
            "condition_occurrence": [
                {"code": code, "date": format_date(day), **dict(*extra_columns)}
                for code, day, *extra_columns in person.conditions
            ],
            "measurement": [
                {"code": code, "date": format_date(day), "value": value, "unit": unit}
                for code, day, value, unit in person.measurements
            ],
        }
        for table, new_rows in person_rows.items():
            rows[table] += [{"patid": patid, **row} for row in new_rows]
    frames = {}
    for table, table_rows in (rows | extra_tables).items():
        omop_names = {name: field.name for name, field in FIELDS_BY_TABLE[table].items()}
        frame = pd.DataFrame(table_rows, columns=list(omop_names), dtype=object)
        frames[table] = frame.rename(columns=omop_names)
    return frames


def write_export(directory, people, **extra_tables):
    """Write the OMOP tables for `people` as CSV files, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for table, rows in build_omop_tables(people, **extra_tables).items():
        rows.to_csv(directory / f"{table}.csv", index=False)
    return directory


def build_omop_study(directory, location=None, data=None, **extraction):
    """Return a study configuration for the OMOP data at `location` (default: directory/export).

    The test codelists, each with a single OMOP concept id, are written to `directory`. `data` and
    `extraction` override settings in the configuration sections of those names.
    """
    files = {name: directory / f"{name}.csv" for name in CODELIST_CONCEPTS}
    for name, path in files.items():
        path.write_text(f"concept_id\n{CODELIST_CONCEPTS[name]}\n")
    files |= extraction.pop("files", {})
    # An unused codelist is an error, so keep only those whose names occur in the settings.
    settings_text = f"outcome {extraction}"
    used_files = {name: path for name, path in files.items() if name in settings_text}
    # The setting "portable" enables chariot's built-in codelists as well as these files.
    defaults = {
        "outcome": {"any": ["outcome"]},
        "codelists": {"files": used_files, "portable": True},
    }
    return load_study(
        {
            "data": {"omop": location or directory / "export", **(data or {})},
            "extraction": defaults | extraction,
            "predictors": [{"name": "age", "type": "number"}],
        }
    )


def run_omop_extraction(study, output_directory, people=()):
    """Extract the study's cohort, and return its tables.

    `people` has the names of the test patients, so that the result can look up their rows by name.
    """
    extract(study, study.data.omop, output_directory, threads=1)
    tables = {
        name: pd.read_parquet(output_directory / f"{name}.parquet")
        for name in (*COHORT_TABLES, *SUMMARY_TABLES)
    }
    return ExtractedCohort(build_person_ids(people), tables)


def extract_omop_people(directory, people, extra_tables=None, **extraction):
    """Write OMOP tables for `people`, and extract their cohort with the `extraction` settings."""
    write_export(directory / "export", people, **(extra_tables or {}))
    return run_omop_extraction(
        build_omop_study(directory, **extraction), directory / "cohort", people
    )
