"""Assign index dates to one batch of patients, and apply the eligibility criteria."""

from chariot.extract.database import Database, RowCounts, build_in_clause, to_sql_literal
from chariot.extract.records import create_relative_day_tables, match_records
from chariot.extract.sources.base import FlowSteps, RecordSource
from chariot.extract.value_counts import QualityIssue, ValueCounts
from chariot.extract.variables import VariableSqlBuilder
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.extraction import ExtractionConfig

# The care settings searched for excluding diagnoses, with their labels in the cohort flow table.
SETTING_LABELS = {"primary_care": "in primary care", "hospital": "in hospital"}


def select_cohort(
    database: Database, source: RecordSource, codelist_ids: dict[str, int], counts: RowCounts
) -> list[tuple[str, int]]:
    """Apply the eligibility criteria in order, and create the table `cohort` of those who pass.

    Return the rows of the cohort flow diagram: (criterion description, patients remaining).

    The columns of `cohort` are person, patid, sex, birth, index_date, follow_up_days (from the
    index date), exits_by_death, region and imd (Index of Multiple Deprivation).
    """
    config = source.config
    tables = source.list_record_tables()
    source.load_patient_range(database, counts)
    match_records(database, tables, counts)
    _assign_index_dates(database, config, codelist_ids)
    create_relative_day_tables(database, tables)

    # Criteria are evaluated at one time point, the index date (day 0). `is_in_window` is true if
    # the patient's age, registration and the study dates allow entry on that date.
    database.execute("""CREATE OR REPLACE VIEW time_points AS
        SELECT person AS time_point_id, person, 0 AS day FROM indexed_persons WHERE is_in_window""")
    sql_builder = VariableSqlBuilder(database, source, codelist_ids)
    # The data source's own criteria come before and after the age and registration criterion.
    pre_window_steps, post_window_steps = source.build_flow_steps()
    # Each step is a description and the SQL condition that a patient must meet.
    steps = [
        *pre_window_steps.items(),
        (
            f"Aged at least {config.ages[0]:g} and registered for {config.registration_days} days, "
            "with follow-up after the study's start",
            "has_eligible_period",
        ),
        *post_window_steps.items(),
        *_build_index_date_steps(config, _build_exclusion_steps(config, codelist_ids)).items(),
        *(
            (
                f"Meeting the criterion: {criterion.label}",
                sql_builder.build_criteria_test(criterion),
            )
            for criterion in config.include
        ),
        *(
            (
                f"After excluding: {criterion.label}",
                f"NOT {sql_builder.build_criteria_test(criterion)}",
            )
            for criterion in config.exclude
        ),
    ]
    failure_cases = (
        f"WHEN ({condition}) IS NOT TRUE THEN {step_index}"
        for step_index, (_, condition) in enumerate(steps)
    )
    database.execute(f"""
        CREATE OR REPLACE TABLE screened_persons AS
        SELECT indexed_persons.*,
            CASE {" ".join(failure_cases)} ELSE {len(steps)} END AS first_failed_step
        FROM indexed_persons LEFT JOIN time_points USING (person) {sql_builder.build_joins()};

        CREATE OR REPLACE TABLE cohort AS
        SELECT person, patid, sex, birth, index_date, region, imd,
            window_end - index_date AS follow_up_days,
            coalesce(death = window_end, false) AS exits_by_death
        FROM screened_persons WHERE first_failed_step = {len(steps)}""")
    count_columns = (
        f"count(*) FILTER (first_failed_step > {step_index})" for step_index in range(len(steps))
    )
    remaining_counts = database.execute(
        f"SELECT {', '.join(count_columns)} FROM screened_persons"
    ).fetchall()[0]
    return [
        (description, count)
        for (description, _), count in zip(steps, remaining_counts, strict=True)
    ]


def _build_index_date_steps(config: ExtractionConfig, exclusion_steps: FlowSteps) -> FlowSteps:
    """Map the description of each eligibility criterion at the index date to its SQL condition.

    The criteria are in the order of the cohort flow diagram. `exclusion_steps` are those on prior
    diagnoses. The column `is_in_window` is true if the patient's age, registration and the study
    dates allow entry on the index date.
    """
    max_age = config.ages[1]
    final_steps = {
        f"Aged under {max_age:g} at entry": f"index_date < {_build_date_at_age_sql(max_age)}",
        "Recorded as female or male": "sex IS NOT NULL",
    }
    if not (rule := config.index):
        # With no configured rule, the index date is the patient's first eligible day.
        return (
            exclusion_steps
            | {"Alive at entry, and entering before the study's end": "is_in_window"}
            | final_steps
        )
    # If `rule.first` is set, the index date is that of the patient's first record of given codes.
    record_step = {f"With a record of {rule.record_label}": "index_date IS NOT NULL"}
    eligibility_step = {f"Eligible and followed on {rule.description}": "is_in_window"}
    return (record_step if rule.first else {}) | eligibility_step | exclusion_steps | final_steps


def _build_exclusion_steps(config: ExtractionConfig, codelist_ids: dict[str, int]) -> FlowSteps:
    """Return the criteria of no excluding diagnosis by the index date (day 0), as SQL conditions.

    There is one condition per care setting (primary care or hospital), keyed by its description.
    """
    steps: FlowSteps = {}
    for setting, setting_label in SETTING_LABELS.items():
        if setting in config.record_sources and (names := config.exclusion.list_codelists(setting)):
            codelist_filter = build_in_clause("codelist_id", [codelist_ids[name] for name in names])
            description = f"No excluding diagnosis {setting_label} by entry"
            steps[description] = f"""indexed_persons.person NOT IN (
                SELECT person FROM first_records
                WHERE day <= 0 AND setting = '{setting}' AND {codelist_filter})"""
    return steps


def count_unknown_ethnicities(
    database: Database, source: RecordSource, issue_counts: ValueCounts[QualityIssue]
) -> None:
    """Count in `issue_counts` the patients' ethnicity values that match no declared category.

    Such values are treated as missing, and are reported in the data quality table.
    """
    for variable in source.config.all_variables:
        if variable.kind == "ethnicity":
            mapped_values = [
                v
                for level in variable.levels
                for v in source.list_ethnicity_values(variable, level)
            ]
            reason = f"Stated ethnicity has no level of {variable.name}: read as unknown"
            issue_counts.add_query(
                database,
                QualityIssue(source.person_table, reason, "value"),
                f"""SELECT patid, ethnicity AS value FROM stated_ethnicity
                WHERE NOT {build_in_clause("ethnicity", mapped_values)}""",
            )


def _build_date_at_age_sql(age: float) -> str:
    """Return SQL for the date on which a patient reaches `age` years."""
    return f"(birth + {round(DAYS_PER_YEAR * age)})"


def _assign_index_dates(
    database: Database, config: ExtractionConfig, codelist_ids: dict[str, int]
) -> None:
    """Create the table `indexed_persons`: `persons` plus each patient's index date (time zero).

    1. Each observation period (`start` to `stop`) gives an eligibility window: its days that are
       within the study dates and meet the minimum age and registration time.
    2. Each window gets a candidate index date.
    3. Each patient keeps the earliest candidate that lies inside its window.

    A patient with no such candidate still keeps a row, so that the reason for their exclusion can
    be counted. `has_eligible_period` is whether the window starts before observation stops.
    """
    # DuckDB's greatest() and least() ignore NULL.
    database.execute(f"""
        CREATE OR REPLACE TABLE windows AS
        SELECT person, patid, birth, stop,
            greatest(
                DATE {to_sql_literal(config.study_start)},
                {_build_date_at_age_sql(config.ages[0])},
                start + {config.registration_days}
            ) AS window_start,
            least(stop, death, DATE {to_sql_literal(config.study_end)}) AS window_end
        FROM periods JOIN persons USING (person);

        CREATE OR REPLACE TABLE indexed_persons AS
        SELECT * FROM persons LEFT JOIN (
            SELECT person, index_date, window_start, stop, window_end,
                index_date >= window_start AND index_date < window_end AS is_in_window,
                window_start < coalesce(stop, 'infinity') AS has_eligible_period
            FROM ({_build_candidate_dates_query(config, codelist_ids)})
            QUALIFY row_number() OVER (
                PARTITION BY person
                ORDER BY is_in_window IS TRUE DESC, has_eligible_period DESC,
                    index_date, window_end DESC, window_start
            ) = 1
        ) USING (person)""")


def _build_candidate_dates_query(config: ExtractionConfig, codelist_ids: dict[str, int]) -> str:
    """Return SQL that adds a candidate `index_date` to each eligibility window in `windows`.

    Depending on `config.index`, this is the window's start, the date of reaching an age, a fixed
    date, the date of the first record in some codelists, or a random eligible day.
    """
    rule = config.index
    if rule is None:
        return "SELECT *, window_start AS index_date FROM windows"
    if rule.age is not None:
        return f"SELECT *, {_build_date_at_age_sql(rule.age)} AS index_date FROM windows"
    if rule.date:
        return f"SELECT *, DATE {to_sql_literal(rule.date)} AS index_date FROM windows"
    if rule.first:
        codelist_filter = build_in_clause(
            "codelist_id", [codelist_ids[name] for name in rule.first]
        )
        # `matches` has the patients' records that match a codelist. A record such as "history of
        # stroke" (`is_history`) does not date the event. If it is the earliest, there is no date.
        return f"""FROM windows LEFT JOIN (
            SELECT person, min(date) AS index_date FROM matches WHERE {codelist_filter}
                GROUP BY person
            HAVING min(date) FILTER (NOT is_history) = min(date)
        ) USING (person)"""
    return _build_random_dates_query(config, seed=rule.random or 0)


def _build_random_dates_query(config: ExtractionConfig, seed: int) -> str:
    """Return SQL that draws an index date uniformly from all of a patient's eligible days.

    The table `windows` has one row per date range in which a patient is eligible.

    1. Trim the ranges so that they do not overlap or pass the maximum age, and number their days.
    2. Draw a day number from a hash of `seed` and the patient id, so row order does not matter.
    3. Subtract the days in earlier ranges, to give that day's `day_offset` in each range.
    4. Set `index_date` in the range that contains the day. It is NULL in the other ranges.
    """
    max_age_date = _build_date_at_age_sql(config.ages[1])
    earlier_ranges = """PARTITION BY person ORDER BY window_start, window_end
        ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW"""
    # The first 13 hexadecimal digits of the hash give a 52-bit random integer.
    hash_sql = f"('0x' || left(md5('index:{seed}:' || patid), 13))::BIGINT"
    return f"""
        SELECT *,
            {hash_sql} % nullif(sum(eligible_days) OVER (PARTITION BY person), 0)
                - coalesce(sum(eligible_days) OVER ({earlier_ranges}), 0) AS day_offset,
            CASE WHEN day_offset >= 0 AND day_offset < eligible_days
                THEN non_overlap_start + day_offset::INTEGER END AS index_date
        FROM (
            SELECT *, greatest(window_start, max(window_end) OVER ({earlier_ranges}))
                AS non_overlap_start,
                greatest(
                    least(window_end, {max_age_date}) - non_overlap_start,
                    0
                ) AS eligible_days
            FROM windows
        )"""
