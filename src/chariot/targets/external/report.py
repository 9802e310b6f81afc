"""The report on external validation: its findings and contents."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from chariot.analyses import schemas
from chariot.report.figures.calibration import plot_calibration_comparison
from chariot.report.figures.comparison import plot_run_comparison
from chariot.report.formatting import (
    create_last_horizon_view,
    format_intervals,
    format_measurements,
    format_number,
    format_table,
    pivot_cells,
)
from chariot.report.sections.cohort import COHORT_SECTION, IMPUTATION_SECTION, RECORDS_SECTION
from chariot.report.sections.diagnostics import ADDITIONAL_MEASURES_SECTION
from chariot.report.sections.findings import build_validation_overview
from chariot.report.sections.validation import (
    CUMULATIVE_INCIDENCE_SECTION,
    PRIMARY_MEASURES,
    VALIDATION_SECTION,
)
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning, index_by_label
from chariot.report.templates.methods.phrases import format_by_group, format_count
from chariot.report.terminology import get_terminology
from chariot.study import StudyConfig
from chariot.targets.external import comparison
from chariot.targets.external.comparison import (
    CASE_MIX_LABEL,
    CURRENT_RUN_LABEL,
    MISSING_LABEL,
    build_run_summary,
)


def _list_model_warnings(context: ReportContext) -> Iterator[ReportWarning]:
    """Warn about the saved model's caveats, absent predictors and patients with no prediction."""
    # Each fact about the model has a topic (`about`) and a text (`answer`).
    for fact in context[schemas.MODEL_FACTS].itertuples():
        if fact.about in (schemas.WARNING, schemas.NOT_IN_THE_DATA):
            yield ReportWarning(f"{fact.about}: {fact.answer}", schemas.MODEL_FACTS)
    # The table `OVERLAP` counts patients by the reason (`who`) that they were included or excluded.
    # A patient has no prediction if disclosure control removed a coefficient that they need.
    patient_counts = context[schemas.OVERLAP]
    for who, rows in patient_counts.groupby("who", sort=False):
        counts = format_by_group(
            dict(zip(rows["group"], rows["patients"].map(format_count), strict=True))
        )
        if who == schemas.WITHOUT_RISK:
            yield ReportWarning(
                f"The released model withholds a coefficient that {counts} patients need, so they "
                "have no risk and were left out.",
                schemas.OVERLAP,
            )
        elif who.startswith(schemas.LEFT_OUT_PREFIX) and (rows["patients"] != 0).any():
            reason = who.removeprefix(schemas.LEFT_OUT_PREFIX)
            yield ReportWarning(f"{counts} patients were left out: {reason}.", schemas.OVERLAP)


def build_overview(context: ReportContext) -> ReportSummary:
    """Build the external validation report's summary: counts, performance and warnings."""
    return build_validation_overview(
        context, "of the saved model, with no refitting", _list_model_warnings(context)
    )


def _build_comparison_table(_: StudyConfig, released: TableMapping) -> pd.DataFrame | None:
    """Stack the case mix and performance of an earlier pipeline run and of this validation.

    Returns None if the result tables (`released`) have no summary of an earlier run.
    """
    if comparison.PREVIOUS_RUN not in released:
        return None
    return pd.concat(
        [released[comparison.PREVIOUS_RUN], build_run_summary(released, CURRENT_RUN_LABEL)],
        ignore_index=True,
    )


def _format_comparison(table: pd.DataFrame) -> pd.DataFrame:
    """Format the comparison of this validation with an earlier run of the pipeline.

    Each row is a measure of one `aspect`, such as case mix or performance. There is one column for
    each run and separately modelled group, such as women.
    """
    column_headings = index_by_label(table, ("group", "run")).index
    table = table.assign(run=column_headings)
    table = table.sort_values("aspect", kind="stable")
    # Show an estimate with its confidence interval if it has one, and otherwise alone.
    point_estimates = table["estimate"].map(
        lambda estimate: format_measurements(estimate)[0] or "–"
    )
    cells = format_intervals(table).where(table["lower"].notna(), point_estimates)
    wide = pivot_cells(table, ["aspect", "measure"], "run", cells)
    return wide[["aspect", "measure", *sorted(wide.columns[2:])]]


def _describe_recalibration(released: TableMapping) -> str:
    """Return the text that introduces recalibration, given the result tables (`released`).

    The model is recalibrated in one part of the cohort, and evaluated in the rest.
    """
    text = (
        f"Some of the patients give a new {get_terminology(released).recalibrated_level} (the "
        "level), and a factor for the outcome's linear predictor (the slope). The others judge the "
        "result. The new models are "
        "models/level.json and models/level_and_slope.json."
    )
    # Event times are normally rescaled to remove the effect of treatment changes during follow-up.
    # If none was rescaled, the recalibrated risks include the effect of any later treatment.
    if schemas.RESCALING in released and not released[schemas.RESCALING]["rescaled"].any():
        text += " They predict risk under the care that these patients went on to have."
    return text


MODEL_SECTION = SectionSpec(
    "The model and the patients",
    "The saved model is validated as it is. Anyone known to have developed the model is left out "
    "of the characteristics and of every measure.",
    (
        TableSpec(
            schemas.MODEL_FACTS,
            "The model",
            "What was validated.",
            view=format_table,
        ),
        TableSpec(
            schemas.OVERLAP,
            "Who was validated",
            "A later extract can hold many of the people who developed the model.",
            view=lambda table: pivot_cells(
                table, ["who"], "group", table["patients"].map(format_number)
            ),
        ),
    ),
)

RECALIBRATION_SECTION = SectionSpec(
    "Recalibration",
    _describe_recalibration,
    (
        TableSpec(
            schemas.RECALIBRATION_SLOPE,
            "The factor for the linear predictor",
            "A factor below 1 would mean that the saved model's risks were too far apart.",
            view=format_table,
        ),
        TableSpec(
            schemas.RECALIBRATION_PERFORMANCE,
            "Performance in the held-out patients",
            "$recalibration_note",
            view=create_last_horizon_view("model", "group", measures=PRIMARY_MEASURES),
        ),
        TableSpec(
            schemas.RECALIBRATION_CURVES,
            "Smooth calibration of each model",
            "Observed risk on a grid of predicted risks, in the held-out patients.",
        ),
        FigureSpec(
            "recalibration",
            "Calibration before and after",
            "Smooth curves in the held-out patients.",
            (schemas.RECALIBRATION_CURVES,),
            partial(plot_calibration_comparison, by="model"),
            split_by=("years",),
        ),
    ),
)

COMPARISON_SECTION = SectionSpec(
    "Beside the earlier run",
    "Both sides come from released tables, after disclosure control.",
    (
        TableSpec(
            comparison.PREVIOUS_RUN,
            "The earlier run",
            "Copied from its released tables.",
        ),
        TableSpec(
            comparison.COMPARISON,
            "Case mix, missingness and performance",
            "A change in case mix can move C although the model is as good as it was.",
            build=_build_comparison_table,
            view=_format_comparison,
            is_collapsed=True,
        ),
        FigureSpec(
            "comparison",
            "The two runs",
            "The commonest characteristics, missing values, and performance with 95% intervals.",
            (comparison.COMPARISON,),
            partial(
                plot_run_comparison,
                categories=[CASE_MIX_LABEL, MISSING_LABEL],
                measures=list(PRIMARY_MEASURES[:3]),
            ),
            split_by=("group",),
        ),
    ),
)

REPORT_SPEC = ReportSpec(
    "External validation",
    (
        MODEL_SECTION,
        COHORT_SECTION,
        IMPUTATION_SECTION,
        VALIDATION_SECTION,
        ADDITIONAL_MEASURES_SECTION,
        CUMULATIVE_INCIDENCE_SECTION,
        RECALIBRATION_SECTION,
        COMPARISON_SECTION,
        RECORDS_SECTION,
    ),
    build_overview,
)
