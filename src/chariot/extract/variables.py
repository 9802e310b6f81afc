"""Build the SQL expression for each kind of variable.

A row of the SQL view `time_points` is one patient at one time point: cohort entry or a visit. Each
variable is an expression over aggregates of `records` per time point, and variables that need the
same aggregate share it.
"""

from chariot.extract.database import Database, build_in_clause, to_sql_literal
from chariot.extract.ranges import build_range_test, build_threshold_test
from chariot.extract.sources.base import RecordSource
from chariot.study import variables as declarations

TIME_INVARIANT_KINDS = ("ethnicity", "deprivation", "region")

SMOKING_LEVELS = ("never", "ex", "current", "current", "current")
SMOKING_AMOUNT_LEVELS = ("never", "ex", "light", "moderate", "heavy")

# Values are summed as integer billionths, so the sum is exact and independent of row order.
FIXED_POINT_SCALE = 10**9


def build_daily_smoking_query(
    variable: declarations.SmokingVariable, codelist_ids: dict[str, int]
) -> str:
    """Return SQL for person, day and smoking level, on each day that has a smoking record.

    The levels are 0 (never), 1 (ex), 2 (light), 3 (moderate) and 4 (heavy).

    1. Each level has a codelist, which gives a record its initial level.
    2. A "history of smoking" record counts as ex-smoker.
    3. If a current smoker's record has a `value` (cigarettes per day), that determines the level.
       The record is ignored if the value is outside 0 to 100.
    4. A day with several records gets the highest level (`max_level`).
    5. The outer query changes never (0) to ex (1) if any earlier day had a level above 0.
    """
    levels = ", ".join(
        f"({codelist_ids[name]}, {level})" for level, name in enumerate(variable.codelists)
    )
    return f"""
        SELECT person, day, greatest(max_level, least(1, max(max_level) OVER cumulative)) AS level
        FROM (
            SELECT person, day, max(CASE
                WHEN is_history THEN least(codelist_level, 1)
                WHEN codelist_level < 2 OR value IS NULL THEN codelist_level
                WHEN value = 0 THEN 0
                WHEN value < 0 OR value > 100 THEN NULL
                WHEN value < 10 THEN 2 WHEN value < 20 THEN 3 ELSE 4 END) AS max_level
            FROM records_with_history
            JOIN (VALUES {levels}) AS levels (codelist_id, codelist_level) USING (codelist_id)
            GROUP BY ALL HAVING max_level IS NOT NULL
        ) WINDOW cumulative AS (PARTITION BY person ORDER BY day)"""


def build_label_case(index_sql: str, labels: tuple[str, ...]) -> str:
    """Return a SQL CASE that maps the 0-based `index_sql` to its entry in `labels`."""
    cases = " ".join(
        f"WHEN {index} THEN {to_sql_literal(text)}" for index, text in enumerate(labels)
    )
    return f"CASE {index_sql} {cases} END"


class VariableSqlBuilder:
    """Translate variable declarations to SQL, creating the aggregate tables that they need."""

    def __init__(
        self, database: Database, source: RecordSource, codelist_ids: dict[str, int]
    ) -> None:
        self.database = database
        self.source = source
        self.codelist_ids = codelist_ids
        self.config = source.config
        self._table_by_query: dict[str, str] = {}
        self._join_key_by_table: dict[str, str] = {}
        # Maps the SQL for the day of a patient's first matching record to its column alias.
        self._first_day_aliases: dict[str, str] = {}

    def build_expression(self, variable: declarations.Variable) -> str:
        """Return the SQL expression for `variable`. It needs the joins from `build_joins`.

        The expression gives the variable's value at each time point (baseline or a follow-up
        visit).
        """
        match variable:
            case declarations.PersonAttributeVariable():
                return self._build_person_attribute_sql(variable.kind)
            case declarations.FlagVariable():
                return f"{self.build_criteria_test(variable)}::TINYINT"
            case declarations.CountVariable():
                rows_sql = self._build_records_query(variable.codelist)
                return self._build_count_sql(rows_sql, variable.lookback_days)
            case declarations.ActivityVariable():
                return self._build_activity_sql(variable)
            case declarations.MeasurementVariable(kind="latest_value"):
                value_sql, _ = self._build_latest_value_sql(
                    variable, variable.lookback_days, variable.valid_range
                )
                return value_sql
            case declarations.MeasurementVariable():
                return self._build_standard_deviation_sql(variable)
            case declarations.RatioVariable():
                return self._build_ratio_sql(variable)
            case declarations.NonHdlVariable():
                return self._build_non_hdl_sql(variable)
            case declarations.SmokingVariable():
                daily_table = self.materialize_query(
                    build_daily_smoking_query(variable, self.codelist_ids)
                )
                table = self._aggregate_per_time_point(
                    f"FROM {daily_table}",
                    "arg_max(level, r.day) AS level",  # the level in the latest record
                    lookback_days=None,
                )
                return build_label_case(
                    f"{table}.level",
                    SMOKING_AMOUNT_LEVELS if variable.by_amount else SMOKING_LEVELS,
                )
            case declarations.CategoryVariable():
                cases = " ".join(
                    f"WHEN {self._build_ever_recorded_test(level.codelists)} THEN "
                    f"{to_sql_literal(level.level)}"
                    for level in variable.levels
                )
                return f"CASE {cases} ELSE {to_sql_literal(variable.otherwise)} END"
            case declarations.EthnicityVariable():
                return self._build_ethnicity_sql(variable)
            case declarations.DerivedVariable():  # computed later by `fill_derived_columns`
                return "NULL::DOUBLE"

    def build_criteria_test(self, requirement: declarations.CompositeCriterion) -> str:
        """Return SQL for whether a patient meets `requirement` or any of its alternatives.

        If `requirement.only` names a sex, the test is false for patients of the other sex.
        """
        any_criterion_sql = " OR ".join(
            self._build_criterion_test(criterion)
            for criterion in (requirement, *requirement.alternatives)
        )
        sex_filter = f" AND sex = {to_sql_literal(requirement.only)}" if requirement.only else ""
        return f"((({any_criterion_sql}){sex_filter}) IS TRUE)"

    def build_joins(self) -> str:
        """Return the SQL joins that supply the columns used by the expressions built so far.

        The left side of each join is `time_points`, which has a row per patient and visit.
        """
        joins = [
            f"LEFT JOIN {table} USING ({key})" for table, key in self._join_key_by_table.items()
        ]
        # Each "ever recorded" test needs one column: the day of the patient's first such record.
        # These columns are all computed in one table.
        if self._first_day_aliases:
            first_day_columns = ", ".join(
                f"{sql} AS {name}" for sql, name in self._first_day_aliases.items()
            )
            table = self.materialize_query(
                f"SELECT person, {first_day_columns} FROM first_records GROUP BY person"
            )
            joins.append(f"LEFT JOIN {table} USING (person)")
        return "\n".join(joins)

    def materialize_query(self, query: str) -> str:
        """Store the result of `query` as a table, once per distinct query, and return its name."""
        if query not in self._table_by_query:
            self._table_by_query[query] = name = f"summary_{len(self._table_by_query)}"
            self.database.execute(f"CREATE OR REPLACE TABLE {name} AS {query}")
        return self._table_by_query[query]

    def _add_joined_table(self, query: str, key: str) -> str:
        """Store the result of `query` as a table, and return the table's name.

        `build_joins` will later join this table on the column `key`.
        """
        table = self.materialize_query(query)
        self._join_key_by_table[table] = key
        return table

    def _aggregate_per_time_point(
        self, rows_sql: str, aggregates: str, lookback_days: int | None
    ) -> str:
        """Store SQL `aggregates` of the records `rows_sql` per time point; return the table name.

        A time point is one patient at baseline or at a visit. It covers that patient's records from
        `lookback_days` before it (or from any time, if None) up to its own day, inclusive.
        """
        lookback_filter = (
            "" if lookback_days is None else f"AND r.day >= time_points.day - {lookback_days}"
        )
        return self._add_joined_table(
            f"""SELECT time_point_id, {aggregates} FROM ({rows_sql}) r JOIN time_points
            ON r.person = time_points.person AND r.day <= time_points.day {lookback_filter}
                GROUP BY time_point_id""",
            "time_point_id",
        )

    def _build_codelist_filter(self, names: tuple[str, ...]) -> str:
        """Return SQL for whether a record belongs to one of the codelists in `names`."""
        return build_in_clause("codelist_id", [self.codelist_ids[name] for name in names])

    def _build_records_query(self, name: str) -> str:
        """Return a SQL query for the patients' records that match the codelist `name`."""
        return f"FROM records WHERE codelist_id = {self.codelist_ids[name]}"

    def _build_person_attribute_sql(self, kind: str) -> str:
        """Return SQL for age (years), calendar time (days), deprivation or region.

        `day` is the number of days since `index_date`, the start of the patient's follow-up. `imd`
        is the Index of Multiple Deprivation.
        """
        origin = to_sql_literal(self.config.calendar_origin)
        return {
            "age": "(index_date - birth + day) / 365.25::DOUBLE",
            "calendar_time": f"(index_date - DATE {origin} + day)::INTEGER",
            "deprivation": "imd",
            "region": "region",
        }[kind]

    def _build_ever_recorded_test(self, names: tuple[str, ...]) -> str:
        """Return SQL for whether a patient has a record in the codelists `names` by a time point.

        The test compares the day of the first such record with the day of the time point.
        """
        first_day_sql = f"min(day) FILTER ({self._build_codelist_filter(names)})"
        # Register the expression under a unique alias. `build_joins` later adds it as a column.
        first_day_column = self._first_day_aliases.setdefault(
            first_day_sql, f"first_{len(self._first_day_aliases)}"
        )
        return f"{first_day_column} <= day"

    def _build_criterion_test(self, criterion: declarations.RecordCriterion) -> str:
        """Return SQL for whether a patient has at least `criterion.at_least` matching records.

        If set, `lookback_days` limits how old the records may be, `valid_range` limits their
        values, and `last_within_days` limits how old the latest record may be.
        """
        limits = (criterion.lookback_days, criterion.last_within_days, criterion.valid_range)
        if criterion.at_least == 1 and limits == (None, None, None):
            return self._build_ever_recorded_test((criterion.codelist,))
        valid_range = criterion.valid_range
        rows_sql = (
            self._build_valid_values_query(criterion, valid_range)
            if valid_range
            else self._build_records_query(criterion.codelist)
        )
        table = self._aggregate_per_time_point(
            rows_sql, "count(*) AS n, max(r.day) AS last_day", criterion.lookback_days
        )
        condition = f"{table}.n >= {criterion.at_least}"
        if criterion.last_within_days is not None:
            condition += f" AND {table}.last_day >= day - {criterion.last_within_days}"
        return f"({condition})"

    def _build_count_sql(self, rows_sql: str, lookback_days: int | None) -> str:
        """Return SQL for a patient's number of `rows_sql` rows in the last `lookback_days` days."""
        table = self._aggregate_per_time_point(rows_sql, "count(*) AS n", lookback_days)
        return f"coalesce({table}.n, 0)::INTEGER"

    def _build_activity_sql(self, variable: declarations.ActivityVariable) -> str:
        """Return SQL for a count of health care use in the last `variable.lookback_days` days.

        `variable.of` names the table to count: "observation_days" (days with any observation) or
        "issues" (prescriptions).
        """
        # The count is needed at baseline (day 0) and at every follow-up visit.
        last_visit_day = max(self.config.visit_days, default=0)
        # `record_key` distinguishes several prescriptions on the same day.
        key_column = ", record_key" if variable.of == "issues" else ""
        rows_sql = f"""SELECT DISTINCT person, day {key_column}
            FROM {variable.of} WHERE day BETWEEN -{variable.lookback_days} AND {last_visit_day}"""
        return self._build_count_sql(rows_sql, variable.lookback_days)

    def _build_valid_values_query(
        self, measurement: declarations.MeasurementSpec, valid_range: tuple[float, float] | None
    ) -> str:
        """Return SQL for the person, day and unit-converted value of each in-range test result.

        `scaled_value` is the value in integer billionths, so that sums are exact.

        An inexact result, such as ">60", has an `operator` and is normally dropped. It is usable if
        `measurement` is a `RecordCriterion`, which asks only whether a value is in `valid_range`.
        """
        converted_sql = self.source.build_unit_conversion(measurement).sql
        value_sql = f"scaled_value / {FIXED_POINT_SCALE}"
        is_valid = f"operator IS NULL AND {build_range_test(value_sql, valid_range)}"
        if isinstance(measurement, declarations.RecordCriterion) and valid_range:
            is_valid = build_threshold_test(value_sql, valid_range)
        codelist_id = self.codelist_ids[measurement.codelist]
        return f"""
            SELECT person, day, TRY_CAST({converted_sql} * {FIXED_POINT_SCALE} AS BIGINT)
                AS scaled_value
            FROM records WHERE codelist_id = {codelist_id} AND scaled_value IS NOT NULL
                AND {is_valid}"""

    def _build_latest_value_sql(
        self,
        measurement: declarations.MeasurementSpec,
        lookback_days: int | None,
        valid_range: tuple[float, float] | None,
    ) -> tuple[str, str]:
        """Return SQL expressions for a measurement's latest valid value, and for its day.

        Only the last `lookback_days` days are searched, and values on the same day are averaged.
        """
        daily_means_query = f"""SELECT person, day, sum(scaled_value)::DOUBLE
            / (count(*) * {FIXED_POINT_SCALE}) AS value
            FROM ({self._build_valid_values_query(measurement, valid_range)}) GROUP BY ALL"""
        aggregates = "arg_max(value, r.day) AS value, max(r.day) AS last_day"
        table = self._aggregate_per_time_point(daily_means_query, aggregates, lookback_days)
        return f"{table}.value", f"{table}.last_day"

    def _build_component_sql(
        self, measurement: declarations.MeasurementSpec, lookback_days: int | None
    ) -> tuple[str, str]:
        """Return SQL expressions for the latest positive value of an input, and for its day.

        An input is a measurement from which a variable is computed, such as the weight in a BMI.
        """
        any_positive_value = (0.0, 1e9)
        return self._build_latest_value_sql(
            measurement, lookback_days, valid_range=any_positive_value
        )

    def _build_standard_deviation_sql(self, variable: declarations.MeasurementVariable) -> str:
        """Return SQL for the sample standard deviation of a patient's recent valid values.

        It is NULL if the last `variable.lookback_days` days have fewer than two values.
        """
        # `scaled_value` is in integer billionths, so `x` is in millionths and its sums are exact.
        rows_sql = f"""SELECT person, day, (scaled_value // 1000)::HUGEINT AS x, x * x AS square
            FROM ({self._build_valid_values_query(variable, variable.valid_range)})"""
        aggregate = """CASE WHEN count(*) > 1 THEN sqrt(
            (count(*) * sum(square) - sum(x) * sum(x))::DOUBLE / (count(*) * (count(*) - 1))
            ) / 1e6 END AS value"""
        return (
            f"{self._aggregate_per_time_point(rows_sql, aggregate, variable.lookback_days)}.value"
        )

    def _build_ratio_sql(self, variable: declarations.RatioVariable) -> str:
        """Return SQL for a ratio such as BMI, either recorded directly or computed from two inputs.

        The computed ratio is numerator / denominator ** power. It is used if the recorded ratio is
        missing, or is older than both inputs.
        """
        recorded, recorded_day = self._build_latest_value_sql(
            variable, variable.lookback_days, variable.valid_range
        )
        numerator, numerator_day = self._build_component_sql(
            variable.numerator, variable.lookback_days
        )
        denominator, denominator_day = self._build_component_sql(
            variable.denominator, variable.lookback_days
        )
        quotient_sql = " / ".join([numerator, *[denominator] * variable.power])
        derived = _build_range_limited_sql(quotient_sql, variable.valid_range)
        return f"""CASE WHEN least({numerator_day}, {denominator_day}) > {recorded_day}
            THEN coalesce({derived}, {recorded}) ELSE coalesce({recorded}, {derived}) END"""

    def _build_non_hdl_sql(self, variable: declarations.NonHdlVariable) -> str:
        """Return SQL for non-HDL cholesterol: total minus HDL, or else a multiple of LDL.

        If `variable.prefer` is "newest", the estimate from LDL is preferred when the LDL result is
        more recent than the total cholesterol result.
        """
        total_spec, hdl_spec, ldl_spec = variable.measurements
        total, total_day = self._build_component_sql(total_spec, variable.lookback_days)
        hdl, _ = self._build_component_sql(hdl_spec, variable.lookback_days)
        ldl, ldl_day = self._build_component_sql(ldl_spec, variable.lookback_days)
        difference = _build_range_limited_sql(f"{total} - {hdl}", variable.valid_range)
        from_ldl = _build_range_limited_sql(
            f"{to_sql_literal(float(variable.ldl_factor))} * {ldl}", variable.valid_range
        )
        prefers_ldl = f"{ldl_day} > {total_day}" if variable.prefer == "newest" else "false"
        return f"""CASE WHEN {prefers_ldl} THEN coalesce({from_ldl}, {difference})
            ELSE coalesce({difference}, {from_ldl}) END"""

    def _build_ethnicity_sql(self, variable: declarations.EthnicityVariable) -> str:
        """Return SQL for ethnicity, from the demographic data or else the latest coded record.

        If a patient has conflicting values, the one that is first in `variable.levels` is used.
        """
        levels = list(enumerate(variable.levels))
        stated_cases = " ".join(
            "WHEN "
            f"{build_in_clause('ethnicity', self.source.list_ethnicity_values(variable, level))} "
            f"THEN {index}"
            for index, level in levels
        )
        stated_table = self._add_joined_table(
            f"""SELECT person, min(CASE {stated_cases} END) AS level
            FROM stated_ethnicity JOIN cohort USING (patid) GROUP BY person""",
            "person",
        )
        codelist_cases = " ".join(
            f"WHEN {self._build_codelist_filter(level.codelists)} THEN {index}"
            for index, level in levels
        )
        names = tuple(name for level in variable.levels for name in level.codelists)
        # Select the latest record, and break ties by the lowest level index. In the sort key, `day`
        # is multiplied by the number of levels so that it outweighs any difference in level.
        recorded_table = self._add_joined_table(
            f"""SELECT person, arg_min(level, level - day::BIGINT * {len(levels)}) AS level
            FROM (
                SELECT *, CASE {codelist_cases} END AS level FROM records_with_history
                WHERE {self._build_codelist_filter(names)}
            )
            GROUP BY person""",
            "person",
        )
        labels = tuple(level.level for level in variable.levels)
        return build_label_case(f"coalesce({stated_table}.level, {recorded_table}.level)", labels)


def _build_range_limited_sql(value_sql: str, valid_range: tuple[float, float] | None) -> str:
    """Return SQL that gives NULL for a value outside the exclusive `valid_range`.

    The value is rounded to 10 decimals for the comparison, so that floating-point error cannot make
    a difference such as 1.6 - 1.2 exceed a limit of 0.4.
    """
    return (
        f"CASE WHEN {build_range_test(f'round({value_sql}, 10)', valid_range)} THEN {value_sql} END"
    )
