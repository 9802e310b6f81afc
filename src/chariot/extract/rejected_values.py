"""Count the measurement values that are rejected, or used with an assumed unit."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from chariot.extract.database import Database
from chariot.extract.ranges import build_out_of_range_test, build_range_test, build_threshold_test
from chariot.extract.sources.base import RecordSource
from chariot.extract.units import group_by_quantity
from chariot.extract.value_counts import QualityIssue, ValueCounts
from chariot.study.extraction import ExtractionConfig
from chariot.study.variables import (
    CompositeCriterion,
    FlagVariable,
    MeasurementSpec,
    RatioVariable,
    RecordCriterion,
)

MIN_VALUES_TO_CHECK = 10
# For sources that often mislabel units, a second unit rarer than this is counted but is not an
# error.
MIN_MIXED_PROPORTION = 0.01

USED, ASSUMED_UNIT = "used", "in an unrecognised unit"
UNKNOWN_UNIT, OUT_OF_RANGE = "in an unknown unit or in none", "outside the valid range"
BOUND_ONLY = "given only as a bound, such as >60"
REJECTION_REASONS = (UNKNOWN_UNIT, OUT_OF_RANGE, BOUND_ONLY)

COHORT_RECORDS = "(FROM records SEMI JOIN cohort USING (person))"
# Eligibility criteria also read the records of the patients whom they exclude.
CANDIDATE_RECORDS = (
    "(FROM records SEMI JOIN (FROM indexed_persons WHERE is_in_window) USING (person))"
)


@dataclass(frozen=True)
class MeasurementUsage:
    """One use of a measurement by a variable or an eligibility criterion."""

    owner_label: str  # such as "variable sbp"
    measurement: MeasurementSpec
    valid_range: tuple[float, float] | None
    lookback_days: int | None
    last_day: int
    records_sql: str = COHORT_RECORDS


class ValueGroup(NamedTuple):
    """The key under which values are counted. `status` is `USED` or a reason constant."""

    usage_index: int
    status: str
    unit_name: str | None


def iter_measurement_usages(config: ExtractionConfig) -> Iterator[MeasurementUsage]:
    """Yield each use of numeric test results by a variable or an eligibility criterion.

    Each use has its own valid range and time window, in days from the index date.
    """

    def list_threshold_usages(
        owner_label: str, composite: CompositeCriterion, last_day: int, records_sql: str
    ) -> list[MeasurementUsage]:
        """Return a usage for each criterion in `composite` that compares a value with a range.

        It covers the records in the SQL table `records_sql`, up to `last_day` after the index date.
        `owner_label` names the variable or eligibility criterion in messages.
        """
        return [
            MeasurementUsage(
                owner_label,
                criterion,
                criterion.valid_range,
                criterion.lookback_days,
                last_day,
                records_sql,
            )
            for criterion in composite.threshold_criteria
        ]

    last_visit_day = max(config.visit_days, default=0)
    for variable in config.all_variables:
        owner_label = f"variable {variable.name}"
        if isinstance(variable, FlagVariable):  # a yes/no variable, defined by criteria
            yield from list_threshold_usages(owner_label, variable, last_visit_day, COHORT_RECORDS)
        for measurement in variable.measurements:
            # A variable's range does not apply to its inputs, such as the weight in a BMI.
            valid_range = (
                getattr(variable, "valid_range", None) if measurement is variable else None
            )
            lookback_days = getattr(variable, "lookback_days", None)
            yield MeasurementUsage(
                owner_label, measurement, valid_range, lookback_days, last_visit_day
            )
    # Eligibility is assessed on day 0, using the records of all candidates for the cohort.
    for criterion in config.eligibility_criteria:
        yield from list_threshold_usages(
            f'criterion "{criterion.label}"', criterion, last_day=0, records_sql=CANDIDATE_RECORDS
        )


class RejectedValueCounter:
    """Count the test results that each variable or criterion uses or rejects, by unit."""

    def __init__(
        self,
        source: RecordSource,
        codelist_ids: dict[str, int],
        value_counts: ValueCounts[ValueGroup] | None = None,
    ) -> None:
        """Find the measurements whose values will be counted: those with a known codelist.

        `value_counts` holds any existing counts, to which new ones are added.
        """
        self._source = source
        self._codelist_ids = codelist_ids
        self._usages = [
            usage
            for usage in iter_measurement_usages(source.config)
            if usage.measurement.codelist in codelist_ids
        ]
        self.value_counts = value_counts or ValueCounts[ValueGroup]()

    def count_values(self, database: Database, records_sql: str | None = None) -> None:
        """Count each measurement's values by unit and status, and add them to `value_counts`.

        The status says whether a value is used or, if not, why it is rejected.
        `records_sql`, if given, is a table to read instead of the patients' records. It must have
        the columns person, codelist_id, day, value, operator and unit.
        """
        for index, usage in enumerate(self._usages):
            query = self._build_query(usage, records_sql or usage.records_sql)
            for status, unit_id, row_count, patient_count in database.execute(query).fetchall():
                group = ValueGroup(index, status, self._source.unit_names.get(unit_id))
                self.value_counts.add(group, unit_id, row_count, patient_count)

    def _build_query(self, usage: MeasurementUsage, records_sql: str) -> str:
        """Return SQL that counts the rows and patients of one measurement by status and unit.

        The status is `USED`, `ASSUMED_UNIT`, or a reason for rejection: an unknown unit, a bound
        such as ">60" instead of an exact value, or a value outside the valid range.
        """
        conversion = self._source.build_unit_conversion(usage.measurement)
        valid_range = usage.valid_range
        is_unusable_bound = "operator IS NOT NULL"  # `operator` is the ">" of ">60"
        is_valid = build_range_test("converted", valid_range)
        if isinstance(usage.measurement, RecordCriterion) and valid_range:
            # A criterion asks only whether the value is in the range, so a value outside it is
            # valid. A bound is usable if it is certainly inside or certainly outside.
            is_inside = build_threshold_test("converted", valid_range)
            is_outside = build_out_of_range_test("converted", valid_range)
            is_unusable_bound = f"({is_inside} OR {is_outside}) IS NOT TRUE"
            is_valid = "true"
        is_assumed = conversion.is_assumed_sql if usage.measurement.has_unit_conversion else "false"
        lookback_filter = (
            "" if usage.lookback_days is None else f"AND day >= -{usage.lookback_days}"
        )
        return f"""
            SELECT CASE WHEN converted IS NULL THEN '{UNKNOWN_UNIT}'
                WHEN {is_unusable_bound} THEN '{BOUND_ONLY}'
                WHEN NOT ({is_valid}) THEN '{OUT_OF_RANGE}'
                WHEN {is_assumed} THEN '{ASSUMED_UNIT}' ELSE '{USED}' END,
                unit, count(*), count(DISTINCT person)
            FROM (
                SELECT person, unit, operator, {conversion.sql} AS converted FROM {records_sql}
                WHERE codelist_id = {self._codelist_ids[usage.measurement.codelist]}
                    AND value IS NOT NULL
                    AND day <= {usage.last_day} {lookback_filter}
            ) GROUP BY ALL"""

    def _count_unconverted_units(self) -> dict[int, Counter[str]]:
        """Return {usage index: {unit name: value count}} for measurements with no unit conversion.

        A usage is one use of a measurement by a variable or criterion. Values with no unit are not
        counted.
        """
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        for (group, unit), row_count in self.value_counts.row_counts.items():
            if unit and not self._usages[group.usage_index].measurement.has_unit_conversion:
                counts[group.usage_index][group.unit_name or str(unit)] += row_count
        return counts

    def count_quality_issues(self) -> ValueCounts[QualityIssue]:
        """Count the values that are dropped or have an uncertain unit, for the data quality report.

        A usage is one use of a measurement by a variable or criterion.
        """
        modal_units = {
            usage_index: max(sorted(count_by_unit), key=count_by_unit.__getitem__)
            for usage_index, count_by_unit in self._count_unconverted_units().items()
        }
        issue_counts = ValueCounts[QualityIssue]()
        # The values in a group share a usage, a unit and a status (used, or why not).
        for (group, unit), row_count in self.value_counts.row_counts.items():
            usage = self._usages[group.usage_index]
            unit_name = group.unit_name or str(unit)
            if group.status in REJECTION_REASONS:
                action = f"{group.status}: dropped"
            elif group.status == ASSUMED_UNIT:
                action = f"{ASSUMED_UNIT}: taken to be in the usual one"
            # A ratio, such as BMI, is expected to have no unit.
            elif not unit and isinstance(usage.measurement, RatioVariable):
                continue
            elif modal_units.get(group.usage_index, unit_name) != unit_name:
                action = "not in its commonest unit: taken as it is"
            else:
                continue
            issue = QualityIssue(
                usage.owner_label, f"Value of {usage.measurement.codelist} {action}", column="unit"
            )
            # Report the unit only if it is the cause of the issue.
            reported_unit = None if group.status in (OUT_OF_RANGE, BOUND_ONLY) else unit
            issue_counts.add(
                issue, reported_unit, row_count, self.value_counts.patient_counts[group, unit]
            )
        return issue_counts

    def list_errors(self, max_rejected_proportion: float = 0.5) -> list[str]:
        """Return an error for each measurement whose values are mostly rejected or in mixed units.

        The messages contain no counts, because error messages bypass disclosure control. In them,
        `owner` is the variable or criterion that uses the measurement.
        """
        status_counts: dict[int, Counter[str]] = defaultdict(Counter)
        for (group, _), row_count in self.value_counts.row_counts.items():
            status_counts[group.usage_index][group.status] += row_count
        errors = []
        unit_counts = self._count_unconverted_units()
        for index, counts in sorted(status_counts.items()):
            owner = self._usages[index].owner_label
            codelist = self._usages[index].measurement.codelist
            total = counts.total()
            rejected_count = sum(counts[reason] for reason in REJECTION_REASONS)
            if total >= MIN_VALUES_TO_CHECK and rejected_count > max_rejected_proportion * total:
                main_reason = max(REJECTION_REASONS, key=counts.__getitem__)
                advice = (
                    "Use a flag variable whose valid_range ends at the bound"
                    if main_reason == BOUND_ONLY  # a result such as ">60"
                    else "Check the data, or the settings unit, molar_mass, other_units and "
                    "valid_range"
                )
                errors.append(
                    f"The {owner} loses most of its values: those of {codelist} are {main_reason}. "
                    f"{advice}"
                )
            elif mixed_units := self._find_mixed_units(index, unit_counts[index], total):
                errors.append(
                    f"The {owner} mixes values of {codelist} in the units "
                    f"{', '.join(mixed_units)}. Set its `unit`, or conversion factors in `units`"
                )
        return list(dict.fromkeys(errors))  # without duplicates

    def _find_mixed_units(
        self, usage_index: int, unit_counts: Counter[str], value_count: int
    ) -> list[str]:
        """Return a measurement's units if its values mix incompatible units, and otherwise [].

        `usage_index` identifies the measurement. `unit_counts` has its number of values by unit.
        """
        if self._source.has_distinct_unit_ids:
            # In OMOP data, different ids are always different units. None and 0 mean no unit.
            unit_ids = {
                unit
                for group, unit in self.value_counts.row_counts
                if group.usage_index == usage_index
            }
            return sorted(map(str, unit_ids - {None, 0})) if len(unit_counts) > 1 else []
        # A ratio is dimensionless, whatever its recorded unit.
        if isinstance(self._usages[usage_index].measurement, RatioVariable):
            return []
        # Units in CPRD Aurum data are often mislabelled, so ignore rare ones. Report a mixture only
        # if its units measure the same physical quantity, as kg and stone do.
        frequent_units = [
            name
            for name, count in unit_counts.items()
            if count >= MIN_MIXED_PROPORTION * value_count
        ]
        return next((names for names in group_by_quantity(frequent_units) if len(names) > 1), [])
