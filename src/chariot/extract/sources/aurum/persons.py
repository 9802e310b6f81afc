"""Build the person and registration tables from Aurum's patient file and linked files."""

from chariot.errors import InputError
from chariot.extract.database import Database, RowCounts, fetch_scalar
from chariot.extract.sources.aurum.delivery import AurumDelivery
from chariot.extract.sources.aurum.reader import read_header
from chariot.extract.sources.base import VALID_DATE_RANGE

MAX_LOCATIONS_SHOWN = 4


def load_persons(database: Database, delivery: AurumDelivery, counts: RowCounts) -> None:
    """Create the patient-level tables from CPRD Aurum data, and add quality counts to `counts`.

    The tables are `persons`, `periods` (of registration), `stated_ethnicity` and `deaths`.

    - Only the year of birth (yob) is used, so birth is set to 1 July.
    - Observation ends at death, deregistration or the practice's last data collection (lcd),
      whichever is first. The death dates are the practice's (emis_ddate) and CPRD's (cprd_ddate).
    - Deprivation (imd) is in 20 quantile groups (of_20). If only the decile (of_10) or quintile
      (of_5) is known, its midpoint on that scale is used: decile 1 becomes 1.5.
    """
    _deduplicate_patient_tables(database, delivery, counts)
    _create_deaths_table(database, counts)
    # DuckDB's least() ignores NULL.
    database.execute("""
        CREATE OR REPLACE TABLE persons AS
        SELECT (row_number() OVER (ORDER BY patid) - 1)::INTEGER AS person,
            patid, pracid, acceptable, region, regstartdate,
            CASE gender WHEN 1 THEN 'male' WHEN 2 THEN 'female' END AS sex,
            CASE WHEN yob BETWEEN 1800 AND 2200 THEN make_date(yob, 7, 1) END AS birth,
            CASE WHEN birth IS NOT NULL THEN make_date(yob, 1, 1) END AS earliest_record,
            practices.pracid IS NOT NULL AND birth IS NOT NULL
                AND regstartdate IS NOT NULL AS has_required_fields,
            least(emis_ddate, cprd_ddate, regenddate, lcd) AS observation_end,
            least(emis_ddate, cprd_ddate, registered_death) AS death,
            hospital_linked = 1 AND death_linked = 1 AND area_linked = 1 AS is_linked,
            coalesce(of_20::DOUBLE, 2 * of_10 - 0.5, 4 * of_5 - 1.5) AS imd
        FROM unique_patient
        LEFT JOIN practices USING (pracid)
        LEFT JOIN unique_eligibility USING (patid)
        LEFT JOIN unique_deprivation USING (patid)
        LEFT JOIN (SELECT patid, min(date) AS registered_death FROM deaths GROUP BY patid)
            USING (patid);

        CREATE OR REPLACE VIEW periods AS
        SELECT person, regstartdate AS start, observation_end AS stop FROM persons;

        CREATE OR REPLACE VIEW stated_ethnicity AS SELECT patid, lower(ethnicity) AS ethnicity
        FROM hospital_patient WHERE lower(ethnicity) != 'unknown';""")
    no_observation_query = "SELECT count(*) FROM persons ANTI JOIN observation USING (patid)"
    counts["patient", "Has no observation at all: kept"] += fetch_scalar(
        database, no_observation_query
    )


def _deduplicate_patient_tables(
    database: Database, delivery: AurumDelivery, counts: RowCounts
) -> None:
    """Create `unique_<table>` without duplicate rows, so that joins cannot multiply patients.

    Raise InputError if a patient has conflicting rows or an out-of-range deprivation quantile.
    `delivery` lists the raw files, for error messages. Data quality counts are added to `counts`.
    """
    for table in ("patient", "eligibility", "deprivation"):
        database.execute(f"""CREATE OR REPLACE TABLE unique_{table} AS
            SELECT *, count(*) AS copy_count FROM {table} GROUP BY ALL""")
        if fetch_scalar(database, f"SELECT count(*) - count(DISTINCT patid) FROM unique_{table}"):
            raise _create_conflict_error(database, delivery, table)
        duplicate_count = fetch_scalar(
            database, f"SELECT coalesce(sum(copy_count - 1), 0) FROM unique_{table}"
        )
        counts[table, "Repeats another row: dropped"] += duplicate_count
    # The column `of_<n>` is the Index of Multiple Deprivation (IMD) in n quantiles.
    for quantile_count in (20, 10, 5):
        query = f"""SELECT count(*) FROM unique_deprivation
            WHERE of_{quantile_count} NOT BETWEEN 1 AND {quantile_count}"""
        if fetch_scalar(database, query):
            raise InputError(
                f"The deprivation file's column ending _{quantile_count} has values outside 1 to "
                f"{quantile_count}"
            )
    # Count the patients for whom only a coarser scale than 20 quantiles is available.
    for scale_name, condition in [
        ("tenths", "of_10 IS NOT NULL"),
        ("fifths", "of_10 IS NULL AND of_5 IS NOT NULL"),
    ]:
        reason = f"IMD in {scale_name}: placed at the middle of its twentieths"
        counts["deprivation", reason] += fetch_scalar(
            database, f"SELECT count(*) FROM unique_deprivation WHERE of_20 IS NULL AND {condition}"
        )


def _create_deaths_table(database: Database, counts: RowCounts) -> None:
    """Create the table `deaths`, flagging each patient's earliest-dated rows as `is_earliest`.

    The date is the date of death, or else the date on which the death was registered. The numbers
    of undated, later and registration-dated rows are added to `counts`.
    """
    database.execute(f"""
        CREATE OR REPLACE TABLE deaths AS
        SELECT *, date = min(date) OVER (PARTITION BY patid) AS is_earliest
        FROM (
            SELECT patid, code, (died {VALID_DATE_RANGE}) IS TRUE AS has_death_date,
                CASE WHEN has_death_date THEN died WHEN registered {VALID_DATE_RANGE}
                    THEN registered END AS date
            FROM death_record
        )""")
    reasons_query = """SELECT CASE
        WHEN date IS NULL THEN 'No date: dropped'
        WHEN NOT is_earliest THEN 'Later than another record of the death: dropped'
        WHEN NOT has_death_date THEN 'No date of death: dated at its registration'
        END AS reason, count(*)
        FROM deaths WHERE reason IS NOT NULL GROUP BY ALL"""
    for reason, row_count in database.execute(reasons_query).fetchall():
        counts["death_record", reason] += row_count


def _create_conflict_error(database: Database, delivery: AurumDelivery, table: str) -> InputError:
    """Return an error that gives the files and lines of one patient's conflicting `table` rows.

    The files are searched again for the lowest patient id with several distinct rows, so that the
    message can locate the rows without disclosing the id.
    """
    query = f"""SELECT min(patid)
        FROM (SELECT patid FROM unique_{table} GROUP BY ALL HAVING count(*) > 1)"""
    patid = str(fetch_scalar(database, query)).encode()
    locations = []
    for file in delivery.files[table]:
        with file.open() as stream:
            patid_index = read_header(file, stream).index("patid")
            locations += [
                f"{file}, line {line_number}"
                for line_number, line in enumerate(stream, start=2)
                if patid in line and line.split(b"\t")[patid_index].strip() == patid
            ]
    return InputError(
        f"Conflicting {table} rows describe one patient: "
        f"{'; '.join(locations[:MAX_LOCATIONS_SHOWN])}. The directory may contain two different "
        "extracts; keep one"
    )
