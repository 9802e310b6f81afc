"""Clean the records of one batch of patients and match them to codelists."""

import numpy as np

from chariot.extract.database import Database, RowCounts
from chariot.extract.sources.base import VALID_DATE_RANGE, RecordTable

DROP_CONDITIONS = {  # a record is counted under the first condition that applies
    "Patient is not in the patient table: dropped": "person IS NULL",
    "No date: dropped": "date IS NULL",
    "Placeholder date: dropped": f"date NOT {VALID_DATE_RANGE}",
    "Dated before the year of birth: dropped": "date < earliest_record",
}
_DROP_CASES = (
    f"WHEN {test} THEN {number}" for number, test in enumerate(DROP_CONDITIONS.values(), start=1)
)
DROP_REASON_SQL = f"CASE {' '.join(_DROP_CASES)} ELSE 0 END::TINYINT"
DETAIL_COLUMNS = "value, operator, unit, setting, is_history"


def match_records(database: Database, tables: list[RecordTable], counts: RowCounts) -> None:
    """Create the view `matches` of valid, distinct records whose code is in a codelist.

    Its columns are person, codelist_id, entry_index (which identifies the matched code), date and
    `DETAIL_COLUMNS`. The numbers of invalid and duplicate rows are added to `counts`.
    """
    for table in tables:
        _deduplicate_and_flag_records(database, table, counts)
    union_query = " UNION ALL ".join(f"({_build_matches_query(table)})" for table in tables)
    database.execute(f"CREATE OR REPLACE VIEW matches AS {union_query}")


def create_relative_day_tables(database: Database, tables: list[RecordTable]) -> None:
    """Create the record tables and views whose `day` is relative to each patient's index date.

    - `records_with_history`: the records that match a codelist;
    - `records`: the same without "history of" records, whose event dates are unknown;
    - `first_records`: the first day by person, codelist and care setting, including "history of";
    - `observation_days`: person and day of every valid primary care observation, whatever its code;
    - `issues`: the same for prescriptions. The rows of one prescription share a `record_key`.
    """
    database.execute(f"""
        CREATE OR REPLACE TABLE records_with_history AS
        SELECT person, codelist_id, entry_index, (date - index_date)::INTEGER AS day,
            {DETAIL_COLUMNS}
        FROM matches JOIN indexed_persons USING (person);

        CREATE OR REPLACE VIEW records AS FROM records_with_history WHERE NOT is_history;

        CREATE OR REPLACE TABLE first_records AS
        SELECT person, codelist_id, setting, min(day) AS day
        FROM records_with_history GROUP BY ALL""")
    for activity in ("observation_days", "issues"):
        union_query = " UNION ALL ".join(
            # A table's `activity_view` names the view, if any, that its rows contribute to.
            f"SELECT patid, date, {_build_record_key_sql(table) if activity == 'issues' else 0} "
            f"AS record_key FROM ({table.rows_query}) WHERE setting = 'primary_care'"
            for table in tables
            if table.activity_view == activity
        )
        database.execute(f"""CREATE OR REPLACE VIEW {activity} AS
            SELECT person, date - index_date AS day, record_key FROM ({union_query})
                JOIN indexed_persons USING (patid)
            WHERE {DROP_REASON_SQL} = 0""")


def _format_identity_columns(table: RecordTable) -> str:
    """Return, as a SQL list, the columns on which two rows must agree to be duplicates."""
    return ", ".join(["patid, id, date, value, operator, setting, code", *table.extra_columns])


def _build_record_key_sql(table: RecordTable) -> str:
    """Return a SQL expression that identifies a record, such as one prescription.

    An OMOP record can have several rows, so its table supplies the expression. Otherwise it is a
    hash of the row.
    """
    return table.record_key_sql or f"hash({_format_identity_columns(table)})"


def _deduplicate_and_flag_records(
    database: Database, table: RecordTable, counts: RowCounts
) -> None:
    """Create the table `distinct_<table>`, and add the invalid and duplicate rows to `counts`.

    It has the distinct rows whose code is in a codelist, plus the invalid rows, to count them.
    A row is invalid if it meets one of the `DROP_CONDITIONS`. `drop_reason_index` is the 1-based
    index of the first such condition, or 0 for a valid row.
    """
    identity_columns = _format_identity_columns(table)
    code_columns = [column.name for column in table.code_columns]
    is_in_codelist = " OR ".join(
        f"{code_column} IN (SELECT code FROM ({table.codes_query}))" for code_column in code_columns
    )
    database.execute(f"""
        CREATE OR REPLACE TABLE distinct_{table.name} AS
        SELECT person, {identity_columns}, min(unit) AS unit, {DROP_REASON_SQL} AS drop_reason_index
        FROM ({table.rows_query}) LEFT JOIN persons USING (patid)
        WHERE drop_reason_index > 0 OR {is_in_codelist} GROUP BY ALL""")
    count_query = f"""SELECT drop_reason_index, count(*) FROM distinct_{table.name}
        WHERE drop_reason_index > 0 GROUP BY drop_reason_index"""
    for reason_number, row_count in database.execute(count_query).fetchall():
        counts[table.name, list(DROP_CONDITIONS)[reason_number - 1]] += row_count
    # Count duplicates among all rows, whatever their code. After sorting the rows' hashes, a
    # duplicate is a hash that equals the previous one.
    hashes = database.execute(
        f"SELECT hash({identity_columns}) AS row_hash FROM ({table.rows_query})"
    ).fetchnumpy()
    hashes["row_hash"].sort()
    counts[table.name, "Repeats another row: dropped"] += int(
        np.count_nonzero(hashes["row_hash"][1:] == hashes["row_hash"][:-1])
    )


def _build_matches_query(table: RecordTable) -> str:
    """Return SQL that joins the valid rows of a record table to the codelists with their code.

    A record can have several rows (which share a `record_key`) and several code columns, so it can
    match one codelist more than once. Only one match is kept:

    1. prefer a dated event to a "history of" code, which records a past event of unknown date;
    2. then prefer the column that is listed first in `table.code_columns`.
    """
    union_query = " UNION ALL ".join(
        f"""SELECT person, codelist_id, entry_index, date, {column.value} AS value,
            operator, unit, setting, {column.is_history} AS is_history, record_key,
            {priority} AS priority
        FROM valid_rows JOIN ({table.codes_query}) AS codelist_codes
            ON codelist_codes.code = valid_rows.{column.name}
        WHERE {column.condition}"""
        for priority, column in enumerate(table.code_columns)
    )
    first_match_filter = """QUALIFY 1 = row_number() OVER (
        PARTITION BY person, codelist_id, record_key
        ORDER BY is_history, priority, entry_index, unit, operator)"""
    return f"""
        WITH valid_rows AS (
            SELECT *, {table.record_key_sql or 0} AS record_key
            FROM distinct_{table.name} WHERE drop_reason_index = 0
        )
        SELECT person, codelist_id, entry_index, date, {DETAIL_COLUMNS} FROM ({union_query})
        {first_match_filter if table.record_key_sql else ""}"""
