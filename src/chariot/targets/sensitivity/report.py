"""The report on the sensitivity analyses: its findings, figures and contents."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from chariot.report import summary, warnings
from chariot.report.figures.comparison import build_measure_panels, plot_estimate_panels
from chariot.report.formatting import (
    CONCORDANCE,
    create_measure_columns_view,
    format_percentage,
    format_table,
    select_measures,
)
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning
from chariot.study import StudyConfig
from chariot.study.base import redact_paths
from chariot.study.horizons import format_horizon, format_risk_label
from chariot.targets.sensitivity import tables
from chariot.targets.sensitivity.comparison import PAIRED_MEASURES
from chariot.targets.sensitivity.settings import MAIN_STUDY_LABEL, SensitivityConfig

VARIATION_KEYS = ("group", "variation")
SUMMARY_MEASURES = ("mean_risk", CONCORDANCE, "observed_over_expected", "slope")
LARGE_CHANGE_PERCENT = 5
MAX_PLOTTED_CHANGE_PERCENT = 30


def select_main_horizon(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows at the main study's longest estimable horizon, and those with no horizon."""
    main_study_rows = table[table["variation"] == MAIN_STUDY_LABEL]
    years = summary.select_last_horizon(main_study_rows)["years"].max()
    return table[table["years"].eq(years) | table["years"].isna()]


def compute_mean_risk_change(table: pd.DataFrame) -> pd.Series:
    """Return the % change in mean predicted risk from the main study to each sensitivity analysis.

    The `variation` column names the analysis. `table` must have a single horizon.
    """
    means = table[table["measure"] == "mean_risk"]
    reference_means = means[means["variation"] == MAIN_STUDY_LABEL].set_index("group")["estimate"]
    return 100 * (means["estimate"] / means["group"].map(reference_means) - 1)


def list_identical_variations(table: pd.DataFrame) -> list[str]:
    """Name the sensitivity analyses (`variation`) whose estimates all equal the main study's.

    The main study's rows must come first in `table`.
    """
    estimates = table[["group", "years", "measure", "estimate", "lower", "upper"]]
    (_, reference_rows), *variations = estimates.groupby(table["variation"], sort=False)
    return [
        str(name)
        for name, variation_rows in variations
        if variation_rows["estimate"].notna().any()
        and variation_rows.reset_index(drop=True).equals(reference_rows.reset_index(drop=True))
    ]


def _list_variation_warnings(
    context: ReportContext, table: pd.DataFrame
) -> Iterator[ReportWarning]:
    """Warn about sensitivity analyses that shift mean risk much, change nothing or were not run."""
    change = compute_mean_risk_change(table)
    large_changes = change[change.abs() >= LARGE_CHANGE_PERCENT].sort_values(
        key=abs, ascending=False
    )
    if descriptions := [
        f"{name} ({summary.format_range(variation_changes, '{:+.0f}%')})"
        for name, variation_changes in large_changes.groupby(table["variation"], sort=False)
    ]:
        yield ReportWarning(
            f"Mean risk moves by {LARGE_CHANGE_PERCENT}% or more in relative terms: "
            f"{summary.format_truncated_list(descriptions)}.",
            tables.COMPARISON,
        )
    if identical_variations := list_identical_variations(context[tables.COMPARISON]):
        yield ReportWarning(
            "These change nothing in these data, as when no value is missing, so they are no sign "
            f"of robustness: {summary.format_truncated_list(identical_variations)}.",
            tables.COMPARISON,
        )
    yield from warnings.list_absent_result_warnings(
        context, "Not run", tables.VARIATIONS, tables.COMPARISON, ["variation"]
    )


def build_overview(context: ReportContext) -> ReportSummary:
    """Summarise the main study's performance and its range over the sensitivity analyses.

    The summary has an introduction, a table with one row per patient group (such as women), and
    warnings. A "variation" is one sensitivity analysis.
    """
    table = select_main_horizon(context[tables.COMPARISON])
    is_main_study = table["variation"] == MAIN_STUDY_LABEL
    # Take the patient and event counts from the rows of a single measure.
    count_rows = select_measures(table[is_main_study], ["observed_over_expected"])
    count_headings = {"patients": "People validated", "events": "Their events"}
    columns = summary.build_count_columns(count_rows, count_headings)
    for key in SUMMARY_MEASURES:
        columns |= summary.build_measure_columns(table[is_main_study], [key])
        if len(variation_rows := select_measures(table[~is_main_study], [key])):
            ranges = variation_rows.groupby("group", sort=False)["estimate"].agg(
                summary.format_range
            )
            columns[f"{variation_rows['label'].iloc[0]} in the variations"] = ranges
    years = table["years"].max()  # NaN for a binary outcome
    horizon_text = f" at {format_horizon(years)}" if years > 0 else ""
    # The bootstrap design uses out-of-fold risks, except in a release that predates `split.folds`.
    split = context.config["split"]
    is_apparent = split.get("design") == "bootstrap" and "folds" not in split
    apparent_note = " These are apparent figures: no optimism is taken off."
    return ReportSummary(
        f"The study{horizon_text}, and the lowest to the highest among its variations. The "
        "threshold for treatment is "
        f"{format_percentage(context.config['validation']['threshold'])}."
        + (apparent_note if is_apparent else ""),
        summary.concat_columns(columns),
        [
            *_list_variation_warnings(context, table),
            *warnings.list_estimability_warnings(
                context, tables.COMPARISON, SUMMARY_MEASURES, VARIATION_KEYS
            ),
            *warnings.list_calibration_warnings(context, tables.COMPARISON, VARIATION_KEYS, table),
        ],
    )


def _build_variations_table(study: StudyConfig, _: TableMapping) -> pd.DataFrame:
    """Tabulate the settings that each sensitivity analysis changes, and whether it was run."""
    rows = []
    for variation in SensitivityConfig.from_study(study).variations:
        changes = [f"“{old}” becomes “{new}”" for old, new in variation.formula_edits.items()]
        changes += (
            [json.dumps(redact_paths(variation.settings)).replace('"', "")]
            if variation.settings
            else []
        )
        skip_reason = variation.find_skip_reason(study)
        rows.append(
            (
                variation.label,
                "; ".join(changes),
                f"skipped: {skip_reason}" if skip_reason else "run",
            )
        )
    return pd.DataFrame(rows, columns=["variation", "change", "status"])


def _plot_comparison(table: pd.DataFrame) -> Figure | None:
    """Plot each sensitivity analysis's performance and % change in mean risk from the main study.

    The column `variation` names the analysis, and `group` the separately modelled patients, such as
    women. Changes beyond `MAX_PLOTTED_CHANGE_PERCENT` are printed at the edge of the axis.
    """
    change = compute_mean_risk_change(table)
    is_mean = table["measure"] == "mean_risk"
    table = table.assign(estimate=table["estimate"].mask(is_mean, change.reindex(table.index)))
    # Each panel is (title, x value of its reference line or None).
    panels = {
        "mean_risk": (f"Change in mean {format_risk_label(table['years'].max())} (%)", 0),
        **build_measure_panels(table, {"observed_over_expected": 1, "slope": 1, CONCORDANCE: None}),
    }
    table.loc[is_mean, ["lower", "upper"]] = np.nan
    figure = plot_estimate_panels(
        table, row_column="variation", series_column="group", panels=panels
    )
    if figure and (is_off_scale := change.abs() > MAX_PLOTTED_CHANGE_PERCENT).any():
        axes = figure.axes[0]
        row_labels = list(table.dropna(subset="estimate")["variation"].unique())
        x_limit = 1.2 * max(change[~is_off_scale].abs().max(), 1)
        axes.set_xlim(-x_limit, x_limit)
        for variation, variation_changes in change[is_off_scale].groupby(table["variation"]):
            text = ", ".join(f"{value:+.0f}" for value in variation_changes)
            axes.text(x_limit, row_labels.index(variation), text, ha="right", va="center", size=6.5)
    return figure


def _plot_differences(table: pd.DataFrame) -> Figure | None:
    """Plot each sensitivity analysis's paired differences in performance from the main study."""
    panels = build_measure_panels(table, reference_values=dict.fromkeys(PAIRED_MEASURES, 0))
    # `variation` names the analysis, and `group` the separately modelled patients, such as women.
    return plot_estimate_panels(table, row_column="variation", series_column="group", panels=panels)


REPORT_SPEC = ReportSpec(
    "Sensitivity analyses",
    (
        SectionSpec(
            "Sensitivity analyses",
            "Each variation repeats the study from the first stage that it changes, and is "
            "validated under its own assumptions. So a variation can move the risks and still look "
            "calibrated. One that keeps only complete cases has other patients, with other risks.",
            (
                TableSpec(
                    tables.VARIATIONS,
                    "The variations",
                    "What each one changes.",
                    build=_build_variations_table,
                    view=format_table,
                ),
                TableSpec(
                    tables.COMPARISON,
                    "Risks and performance",
                    "In the patients who judged the model. The file has every horizon.",
                    view=create_measure_columns_view(
                        ("group", "variation", "patients"),
                        (
                            "mean_risk",
                            "share_treated",
                            "observed_over_expected",
                            "slope",
                            CONCORDANCE,
                        ),
                    ),
                ),
                FigureSpec(
                    "comparison",
                    "Risks and performance",
                    "Lines are 95% intervals.",
                    (tables.COMPARISON,),
                    _plot_comparison,
                    split_by=("years",),
                ),
                TableSpec(
                    tables.DIFFERENCES,
                    "Paired differences from the study",
                    "Each variation's model less the study's. Both are judged on the study's own "
                    "outcomes, in the patients who validate both.",
                    view=create_measure_columns_view(
                        ("group", "variation", "patients"), PAIRED_MEASURES
                    ),
                ),
                FigureSpec(
                    "differences",
                    "Paired differences from the study",
                    "A higher C or AUC is better, and so is a lower Brier score.",
                    (tables.DIFFERENCES,),
                    _plot_differences,
                    split_by=("years",),
                ),
            ),
        ),
    ),
    build_overview,
)
