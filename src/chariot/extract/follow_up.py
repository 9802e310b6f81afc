"""Build the cohort's outcome, covariate and treatment tables for one batch of patients."""

from chariot.extract.database import Database, build_in_clause, to_sql_literal
from chariot.extract.derived import fill_derived_columns
from chariot.extract.sources.base import RecordSource
from chariot.extract.variables import (
    SMOKING_LEVELS,
    TIME_INVARIANT_KINDS,
    VariableSqlBuilder,
    build_daily_smoking_query,
    build_label_case,
)
from chariot.study.extraction import ExtractionConfig, OutcomeCodes
from chariot.study.variables import SmokingVariable


def build_cohort_queries(
    database: Database, source: RecordSource, codelist_ids: dict[str, int]
) -> dict[str, str]:
    """Compute outcomes and variables, and return the SQL query for each output table by name.

    - `patients`: outcomes and baseline values.
    - `visits`: values on each follow-up day in `config.visit_days`.
    - `changes`: treatment starts and stops, and changes of smoking status.

    Requires the tables `cohort` and `records`.
    """
    config = source.config
    outcome_columns = _create_outcomes_table(database, config, codelist_ids)
    visit_days = [0, *sorted(config.visit_days)]
    visit_count = len(visit_days)
    # There is one time point per patient and visit day before the patient's outcome or exit.
    database.execute(f"""
        CREATE OR REPLACE TABLE follow_up_time_points AS
        SELECT (person * {visit_count} + visit - 1)::INTEGER AS time_point_id,
            person, day::INTEGER AS day
        FROM outcomes, unnest({visit_days}) WITH ORDINALITY AS visits (day, visit) WHERE time > day;

        CREATE OR REPLACE VIEW time_points AS FROM follow_up_time_points""")
    sql_builder = VariableSqlBuilder(database, source, codelist_ids)
    variables = config.all_variables
    # Use positional aliases, because a variable's name may clash with an input column.
    columns = "".join(
        f", {sql_builder.build_expression(v)} AS v{index}" for index, v in enumerate(variables)
    )
    database.execute(f"""
        CREATE OR REPLACE TABLE variable_values AS
        SELECT time_point_id, person, day, patid, sex {columns}
        FROM time_points JOIN cohort USING (person) {sql_builder.build_joins()}""")
    fill_derived_columns(database, config)
    # SELECT items that rename the positional columns to their variables' names.
    select_items = [f'v{index} AS "{variable.name}"' for index, variable in enumerate(variables)]
    time_varying_items = [
        item
        for item, variable in zip(select_items, variables, strict=True)
        if variable.kind not in TIME_INVARIANT_KINDS
    ]
    patient_columns = ", ".join(["sex", "time", "event", *select_items, outcome_columns])
    visit_columns = ", ".join(["day", *time_varying_items])
    return {
        "patients": f"""
            SELECT patid::VARCHAR AS patid, {patient_columns}
            FROM variable_values JOIN outcomes USING (person) WHERE day = 0
            ORDER BY time_point_id""",
        "visits": f"""
            SELECT patid::VARCHAR AS patid, {visit_columns}
            FROM variable_values WHERE day > 0 ORDER BY time_point_id""",
        "changes": _build_changes_query(config, codelist_ids, sql_builder),
    }


def _create_outcomes_table(
    database: Database, config: ExtractionConfig, codelist_ids: dict[str, int]
) -> str:
    """Create the table `outcomes`, and return its extra time and event columns as a SQL list.

    - `time` is in days from the index date to the primary outcome or the end of follow-up.
    - `event` is 0 (censored), 1 (outcome) or 2 (competing death).
    - The extra columns, such as `time_hospital`, give the same for each secondary outcome, and for
      the primary outcome as found in each record source alone.
    """
    sources = config.record_sources

    def build_outcome_filter(outcome: OutcomeCodes, record_sources: tuple[str, ...]) -> str:
        """Return SQL for whether a record is from one of `record_sources` and codes `outcome`.

        The column `setting` has a record's source: primary care, hospital or death record.
        """
        return " OR ".join(
            f"(setting = '{source}' AND "
            + build_in_clause("codelist_id", map(codelist_ids.get, outcome.list_codelists(source)))
            + ")"
            for source in record_sources
        )

    # The keys are the suffixes of the output columns, so "" is the primary outcome.
    conditions = {
        "": build_outcome_filter(config.outcome, sources),
        **{f"_{source}": build_outcome_filter(config.outcome, (source,)) for source in sources},
        **{
            f"_{extra_outcome.name}": build_outcome_filter(extra_outcome, sources)
            for extra_outcome in config.further_outcomes
        },
    }
    first_day_columns = ", ".join(
        f"min(day) FILTER ({condition}) AS first_day{suffix}"
        for suffix, condition in conditions.items()
    )
    time_event_columns = ", ".join(
        f"""least(first_day{suffix}, follow_up_days)::INTEGER AS time{suffix},
        if(first_day{suffix} IS NOT NULL, 1, if(exits_by_death, 2, 0))::TINYINT AS event{suffix}"""
        for suffix in conditions
    )
    # A death record counts as an outcome even if dated up to `death_lag_days` after follow-up ends.
    database.execute(f"""
        CREATE OR REPLACE TABLE outcomes AS
        SELECT person, {time_event_columns} FROM cohort LEFT JOIN (
            SELECT person, {first_day_columns} FROM records JOIN cohort USING (person)
            WHERE ({" OR ".join(conditions.values())}) AND day > 0
                AND day <= follow_up_days + if(setting = 'death_record', {config.death_lag_days}, 0)
            GROUP BY person
        ) USING (person)""")
    return ", ".join(f"time{suffix}, event{suffix}" for suffix in conditions if suffix)


def _build_changes_query(
    config: ExtractionConfig, codelist_ids: dict[str, int], sql_builder: VariableSqlBuilder
) -> str:
    """Return SQL for treatment starts and stops and smoking status changes during follow-up.

    A row has the patient id, the day since the index date, the exposure's name and its new level
    (`status`). A treatment stops `episode_days` after the last prescription of an episode.
    """
    episode_days = config.episode_days
    # This empty query names the columns of the union.
    queries = ["SELECT 0 AS person, 0 AS day, '' AS exposure, '' AS status WHERE false"]
    for treatment in config.treatments:
        codelist_id = codelist_ids[treatment.codelist]
        # A gap of more than `episode_days` between prescriptions separates treatment episodes.
        # Each prescription gives an 'on' row and an 'off' row. The 'on' day is NULL unless it
        # starts an episode, and the 'off' day unless it ends one. The final WHERE drops NULL days.
        queries.append(f"""
            SELECT person,
                unnest([
                    if(is_episode_start, greatest(day, 0), NULL),
                    if(is_episode_end, day + {episode_days}, NULL)
                ]),
                {to_sql_literal(treatment.name)}, unnest(['on', 'off'])
            FROM (
                SELECT person, day,
                    coalesce(day - lag(day) OVER by_day > {episode_days}, true) AS is_episode_start,
                    coalesce(lead(day) OVER by_day - day > {episode_days}, true) AS is_episode_end
                FROM records WHERE codelist_id = {codelist_id} AND day > -{episode_days}
                WINDOW by_day AS (PARTITION BY person ORDER BY day)
            ) WHERE is_episode_start OR is_episode_end""")
    for variable in config.all_variables:
        if variable.name == "smoking" and isinstance(variable, SmokingVariable):
            daily_table = sql_builder.materialize_query(
                build_daily_smoking_query(variable, codelist_ids)
            )
            # `level` is 0 (never), 1 (ex) or 2 to 4 (light to heavy smoker). Comparing
            # `least(level, 2)` therefore ignores a change in the amount smoked.
            queries.append(f"""
                SELECT person, day, 'smoking', {build_label_case("level", SMOKING_LEVELS)}
                FROM {daily_table}
                QUALIFY day > 0 AND least(level, 2) IS DISTINCT FROM
                    lag(least(level, 2)) OVER (PARTITION BY person ORDER BY day)""")
    return f"""
        SELECT patid::VARCHAR AS patid, day::INTEGER AS day, exposure, status
        FROM ({" UNION ALL ".join(f"({query})" for query in queries)}) JOIN cohort USING (person)
        WHERE day < follow_up_days ORDER BY person, day, exposure"""
