"""Counts of rows by the value of a column, for the data quality table."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from chariot.extract.database import Database, RowCounts

MAX_NAMED_VALUES = 5
MAX_VALUE_LENGTH = 40
# Reason text is released without suppression, so it must not name a value that few patients have.
MIN_PATIENTS_TO_DISCLOSE = 10

ColumnValue = int | str | None


class QualityIssue(NamedTuple):
    """A kind of data quality problem in one source table."""

    table: str
    reason: str
    column: str  # the source's name for the column whose values are counted


@dataclass
class ValueCounts[Key]:
    """Row and patient counts by (key, value), additive over disjoint ranges of patients."""

    row_counts: Counter[tuple[Key, ColumnValue]] = field(default_factory=Counter)
    patient_counts: Counter[tuple[Key, ColumnValue]] = field(default_factory=Counter)

    def add(self, key: Key, value: ColumnValue, row_count: int, patient_count: int) -> None:
        """Add to the numbers of rows and patients that are stored under (`key`, `value`)."""
        self.row_counts[key, value] += row_count
        self.patient_counts[key, value] += patient_count

    def add_query(self, database: Database, key: Key, query: str) -> None:
        """Count the rows and distinct patients of `query` by value, and add them under `key`.

        The SQL `query` must select the columns `patid` and `value`.
        """
        count_query = f"SELECT value, count(*), count(DISTINCT patid) FROM ({query}) GROUP BY value"
        for row in database.execute(count_query).fetchall():
            self.add(key, *row)

    def update(self, other: ValueCounts[Key]) -> None:
        """Add the counts of `other`, which must be for different patients, in place."""
        self.row_counts.update(other.row_counts)
        self.patient_counts.update(other.patient_counts)


def summarise_quality_issues(issue_counts: ValueCounts[QualityIssue]) -> RowCounts:
    """Return the number of rows with each data quality issue, by (table, reason text).

    An issue's `MAX_NAMED_VALUES` most frequent values each get an entry, with the value in its
    reason text. The remaining values are pooled. To prevent disclosure, a value is never named if
    fewer than `MIN_PATIENTS_TO_DISCLOSE` patients have it.
    """
    counts = RowCounts()
    named_counts = defaultdict[QualityIssue, int](int)
    for issue, value in sorted(
        issue_counts.row_counts, key=lambda key: (-issue_counts.row_counts[key], str(key))
    ):
        reason = issue.reason
        if (
            value is not None
            and issue_counts.patient_counts[issue, value] >= MIN_PATIENTS_TO_DISCLOSE
            and named_counts[issue] < MAX_NAMED_VALUES
        ):
            named_counts[issue] += 1
            reason += f" ({issue.column} {str(value)[:MAX_VALUE_LENGTH]})"
        counts[issue.table, reason] += issue_counts.row_counts[issue, value]
    return counts
