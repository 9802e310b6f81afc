"""Warnings in the summary of the competing-risks report, from constructed result tables."""

import pandas as pd
import pytest

from chariot.report.summary import ReportContext
from chariot.targets.competing_risks import report, tables


def build_summary(miscalibrated_count, competing_event_count):
    """Return the report summary for made-up results with 10 groups of predicted risk.

    In `miscalibrated_count` groups, the prediction is outside the observed risk's confidence
    interval.
    """
    outcome_row = {"group": "Everyone", "outcome": "Stroke", "patients": 5000, "events": 500}
    validation_row = outcome_row | {
        "arm": tables.ALL_PATIENTS,
        "model": tables.STUDY_MODEL,
        "years": 5,
    }
    auc = {"measure": "auc", "label": "AUC", "estimate": 0.7, "lower": 0.6, "upper": 0.8}
    observed = validation_row | {"observed": 0.1, "lower": 0.08, "upper": 0.12}
    rows_by_table = {
        tables.OUTCOMES: [outcome_row | {"other_deaths": competing_event_count}],
        tables.BASELINE_HAZARDS: [outcome_row],
        tables.DISCRIMINATION: [validation_row | auc],
        tables.RISK_GROUPS: [
            observed | {"predicted": 0.2 if index < miscalibrated_count else 0.1}
            for index in range(10)
        ],
    }
    frames = {table: pd.DataFrame(rows) for table, rows in rows_by_table.items()}
    return report.build_overview(ReportContext(frames, {"disclosure": {"threshold": 10}}))


@pytest.mark.parametrize(
    ("miscalibrated_count", "expected_tables"), [(2, []), (3, [tables.RISK_GROUPS])]
)
def test_miscalibrated_groups_above_chance_raise_warning(miscalibrated_count, expected_tables):
    """The summary warns if at least 3 of 10 risk groups' 95% intervals exclude the prediction.

    By chance, this happens in 2 or more groups with probability 0.086, and in 3 or more with 0.012.
    """
    summary = build_summary(miscalibrated_count, competing_event_count=300)
    assert [warning.table for warning in summary.warnings] == expected_tables


def test_cohort_without_competing_events_gets_warning_and_no_count():
    """A missing count of competing events must not be shown as "<10", a masked small count."""
    summary = build_summary(miscalibrated_count=0, competing_event_count=float("nan"))
    assert [warning.table for warning in summary.warnings] == [tables.OUTCOMES]
    assert "<10" not in summary.to_text(title="", estimand="")
