"""Comparison of an external validation with an earlier run of the pipeline, by their tables."""

from pathlib import Path

import pandas as pd

from chariot.analyses import schemas
from chariot.report.formatting import format_measure_labels
from chariot.report.release import ReleasedTables
from chariot.report.sections.cohort import COHORT_SECTION
from chariot.report.sections.validation import VALIDATION_SECTION
from chariot.report.specs import ReportSpec, TableMapping
from chariot.tables import INTERVAL_COLUMNS, ResultTables, TableSchema, concat_frames

PREVIOUS_RUN_LABEL, CURRENT_RUN_LABEL = "Earlier run", "This run"
MEAN_LABEL = "Mean"
CASE_MIX_LABEL = "Case mix (%)"
MISSING_LABEL = "Missing (%)"
PERFORMANCE_LABEL = "Performance"
SOURCE_TABLES = (schemas.CHARACTERISTICS, schemas.PERFORMANCE)
PREVIOUS_RUN = TableSchema(
    "earlier_run", ("group", "aspect", "measure", *INTERVAL_COLUMNS, "run", "key")
)
COMPARISON = PREVIOUS_RUN.derive_schema("comparison")


def build_run_summary(released: TableMapping, run_label: str) -> pd.DataFrame:
    """Summarise a run's baseline characteristics and performance in one long table.

    The `aspect` column marks each row as a mean, a case-mix percentage, a percentage missing or a
    performance measure. The "no" level of a binary variable is omitted.
    """
    characteristics = released[schemas.CHARACTERISTICS]
    performance = released[schemas.PERFORMANCE]
    level = characteristics["level"]
    variable = characteristics["variable"]
    # `RECORDED` marks a continuous variable's summary row, `MISSING` its count of missing values,
    # and `NO` a binary variable's "no". The levels of a categorical variable get NaN.
    level_kind = schemas.extract_reserved_levels(characteristics)
    aspect = level_kind.map({schemas.RECORDED: MEAN_LABEL, schemas.MISSING: MISSING_LABEL}).fillna(
        CASE_MIX_LABEL
    )
    characteristic_rows = characteristics.assign(
        aspect=aspect,
        measure=variable.where(level_kind.notna(), variable + ": " + level),
        estimate=characteristics["percent"].mask(aspect == MEAN_LABEL, characteristics.get("mean")),
    )[level_kind != schemas.NO]
    performance_rows = performance.assign(
        aspect=PERFORMANCE_LABEL,
        key=performance["measure"],
        measure=format_measure_labels(performance),
    )
    table = concat_frames(
        [
            frame.reindex(columns=PREVIOUS_RUN.columns)
            for frame in (characteristic_rows, performance_rows)
        ]
    )
    return table.assign(run=run_label).dropna(subset="estimate")


def read_previous_run(release_directory: Path | None) -> ResultTables:
    """Summarise the baseline characteristics and model performance from an earlier pipeline run.

    `release_directory` has that run's published tables. The summary is empty if the directory is
    None or lacks those two tables.
    """
    # This specification only selects the tables to read.
    report_spec = ReportSpec(title="", sections=(COHORT_SECTION, VALIDATION_SECTION))
    released = (
        ReleasedTables.from_directory(report_spec, release_directory / "tables").numeric_tables
        if release_directory
        else {}
    )
    return {
        PREVIOUS_RUN: build_run_summary(released, PREVIOUS_RUN_LABEL)
        if set(SOURCE_TABLES) <= set(released)
        else pd.DataFrame()
    }
