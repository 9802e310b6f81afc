"""The report on the lifetime model: its findings, figures and contents."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from chariot.analyses import schemas
from chariot.disclosure.baseline import validate_events_per_step
from chariot.metrics.plots import plot_calibration_with_histogram
from chariot.models.study_model import WITHHELD_RISK_PREFIX
from chariot.plotting import (
    COLOURS,
    MARKERS,
    PERCENT_FORMATTER,
    add_shared_legend,
    create_panels,
    split_by_column,
)
from chariot.report import summary, warnings
from chariot.report.estimand import describe_estimand
from chariot.report.formatting import (
    create_measure_columns_view,
    create_measure_rows_view,
    format_intervals,
    format_list,
    format_number,
    format_percentage,
    format_table,
    pivot_cells,
)
from chariot.report.sections.findings import format_performance_caption
from chariot.report.sections.validation import build_calibration_specs
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning
from chariot.study import StudyConfig
from chariot.study.horizons import format_horizon
from chariot.targets.lifetime import tables
from chariot.targets.lifetime.projection import (
    AGE_WINDOW_YEARS,
    DEFAULT_HEIGHT_CM,
    MAX_PATIENTS_PER_AGE,
)
from chariot.targets.lifetime.settings import LifetimeConfig

SUMMARY_MEASURES = ("wolbers_c", "observed_over_expected", "slope")


def select_max_age_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of lifetime risks with the oldest end age (`to_age`) per patient group."""
    return table[table["to_age"] == table.groupby("group")["to_age"].transform("max")]


def _build_risk_columns(context: ReportContext) -> dict[str, pd.Series]:
    """Return one column of mean lifetime risks per starting age, as text such as "35.0% by 90".

    Each risk runs from the starting age to the oldest age for which risks were predicted.
    """
    max_age_rows = summary.index_by_label(
        select_max_age_rows(context[tables.RISK_BY_AGE]).dropna(subset="risk")
    )
    return {
        f"Mean risk from age {age:g}": pd.Series(
            [f"{row.risk:.1%} by {row.to_age:g}" for row in rows.itertuples()], rows.index
        )
        for age, rows in max_age_rows.groupby("from_age")
    }


def _list_model_warnings(context: ReportContext, years: float) -> Iterator[ReportWarning]:
    """Warn that risks beyond `years` are unvalidated, and about any simplified models."""
    horizon_text = f"No risk beyond {format_horizon(years)}" if years > 0 else "No risk"
    yield ReportWarning(
        f"{horizon_text} was tested. Lifetime figures rest on assumptions.", tables.ASSUMPTIONS
    )
    changes = context[schemas.SIMPLIFICATIONS]
    # A coefficient that disclosure control withholds was still fitted, and has its own warning.
    is_withheld = changes["change"].astype(str).str.startswith(WITHHELD_RISK_PREFIX)
    if len(simplifications := changes[~is_withheld]):
        yield ReportWarning(
            "The models depart from their formula: "
            f"{summary.format_truncated_list(simplifications['group'])}.",
            schemas.SIMPLIFICATIONS,
        )


def build_overview(context: ReportContext) -> ReportSummary:
    """Summarise each group's counts, lifetime risks, validation performance and warnings."""
    years, performance = summary.build_validation_columns(context, SUMMARY_MEASURES)
    count_headings = {"patients": "Development patients", "events": "Their events"}
    columns = (
        summary.build_count_columns(context[tables.SAMPLE_SIZES], count_headings)
        | _build_risk_columns(context)
        | performance
    )
    return ReportSummary(
        format_performance_caption(context, years, "in held-out patients"),
        summary.concat_columns(columns),
        [
            *_list_model_warnings(context, years),
            *warnings.list_missing_coefficient_warnings(context, tables.HAZARD_RATIOS),
            *warnings.list_estimability_warnings(context, schemas.PERFORMANCE, SUMMARY_MEASURES),
            *warnings.list_calibration_warnings(context, schemas.PERFORMANCE),
            *warnings.list_subgroup_warnings(
                context, tables.AGE_BAND_PERFORMANCE, ("group", "age"), "age bands"
            ),
            *warnings.list_rescaling_warnings(context),
        ],
    )


def plot_risk_by_age(risks: pd.DataFrame) -> Figure | None:
    """Plot mean cumulative incidence and net risk (dotted) against age, from each starting age."""
    if not (groups := split_by_column(risks.dropna(subset="risk"), "group")):
        return None
    # One panel per patient group, such as women.
    figure, axes = create_panels(list(groups), column_count=2, height=2.6, sharey=True)
    for panel, rows in zip(axes, groups.values(), strict=True):
        for series_index, (start_age, series_rows) in enumerate(rows.groupby("from_age")):
            ages = [start_age, *series_rows["to_age"]]
            colour = COLOURS[series_index % len(COLOURS)]
            panel.plot(ages, [0, *series_rows["risk"]], color=colour, label=f"From {start_age:g}")
            panel.plot(ages, [0, *series_rows["risk_if_nobody_died"]], ":", color=colour)
        panel.plot([], [], "k:", label="If nobody died of anything else")
        panel.set(xlabel="Age (years)", ylim=(0, 1.05 * risks["risk_if_nobody_died"].max()))
        panel.yaxis.set_major_formatter(PERCENT_FORMATTER)
    axes[0].set_ylabel("Mean risk by that age (%)")
    add_shared_legend(figure)
    return figure


def plot_years_gained(table: pd.DataFrame) -> Figure | None:
    """Plot event-free years gained against the age at intervention, with one panel per scenario."""
    if not (scenarios := split_by_column(table.dropna(subset="years_gained"), "scenario")):
        return None
    column_count = 2 if len(scenarios) <= 2 else 3
    figure, axes = create_panels(list(scenarios), column_count, height=1.9, sharey=True)
    # Each line is for one current age (`from_age`). The intervention begins at age `starts_at`.
    ages = sorted(table["from_age"].unique())
    for panel, rows in zip(axes, scenarios.values(), strict=True):
        panel.axhline(0, color="0.6", linewidth=0.6)
        for age, series_rows in rows.groupby("from_age"):
            style_index = ages.index(age) % len(COLOURS)
            panel.plot(
                series_rows["starts_at"],
                series_rows["years_gained"],
                color=COLOURS[style_index],
                marker=MARKERS[style_index],
                markersize=3,
                label=f"{series_rows['group'].iloc[0]}, now aged {age:g}",
            )
    figure.supxlabel("Age at which it starts (years)", size="medium")
    figure.supylabel("Years gained, free of the outcome", size="medium")
    add_shared_legend(figure)
    return figure


def _build_assumptions_table(study: StudyConfig, released: TableMapping) -> pd.DataFrame:
    """List the assumptions of the lifetime projections under this configuration, one per row."""
    ageing_titles = [
        study.columns[name].title
        for name in LifetimeConfig.from_study(study).ageing
        if name in study.columns
    ]
    lines = [
        "Nobody was followed for a lifetime. A young person's later hazards are those of the older "
        "patients in these data, and hazard ratios are the same at every age.",
        "These predictors change with age as they do across the cohort: "
        f"{format_list(ageing_titles)}. Any "
        "others keep today's values for life."
        if ageing_titles
        else "Every predictor keeps today's value for life. If some worsen with age, "
        "young people's risks are too low: name those in lifetime.ageing.",
    ]
    if study.model.calendar_time:
        lines.append("Rates stay as they were at the last date of entry.")
    # `released` has the result tables, which include this one only if there are interventions.
    if tables.YEARS_GAINED in released:
        lines.append(
            "A change, and its effect, last for life. Other deaths are unaffected unless the "
            "settings say otherwise, which understates the gain from a change that prevents them "
            "too."
        )
    if not study.split.has_holdout:
        lines.append(
            "The saved model is of all the patients. It is judged by fitting it again to a random "
            f"{format_percentage(study.split.development)}, and testing that on the rest."
        )
    return pd.DataFrame({"assumption": lines})


def _format_percentages(proportions: pd.Series) -> pd.Series:
    """Format proportions as percentages to one decimal, with a dash for a missing value."""
    return (100 * proportions).map("{:.1f}%".format, na_action="ignore").fillna("–")


def _format_lifetime_risks(table: pd.DataFrame) -> pd.DataFrame:
    """Format as percentages the cumulative risks up to the oldest projected age.

    They are the risk of the outcome, that of competing death, and the net risk of the outcome.
    """
    max_age_rows = select_max_age_rows(table)
    risk_columns = ("risk", "other_death", "risk_if_nobody_died")
    return max_age_rows.assign(
        **{name: _format_percentages(max_age_rows[name]) for name in risk_columns}
    )


def _format_immediate_years_gained(table: pd.DataFrame) -> pd.DataFrame:
    """Format the event-free years gained by starting each intervention without delay.

    There is one row per intervention scenario, and one column per group and current age.
    """
    immediate_rows = table[table["starts_at"] == table["from_age"]]
    cells = immediate_rows["years_gained"].map("{:.2f}".format, na_action="ignore").fillna("–")
    columns = immediate_rows["group"] + " from " + immediate_rows["from_age"].map(format_number)
    return pivot_cells(
        immediate_rows.assign(heading=columns),
        row_keys=["scenario"],
        column_key="heading",
        cells=cells,
    )


def _describe_validation(released: TableMapping) -> str:
    """Return the introduction to the report's section on validating the lifetime model.

    It says that only short-term risks can be validated, with death as a competing risk. A sentence
    is added if event times were rescaled to those expected had treatment never changed.
    """
    text = "Only short risks can be tested. Other deaths compete, and the patients were held out."
    if schemas.RESCALING in released and released[schemas.RESCALING]["rescaled"].any():
        text += (
            " Follow-up is first made what it would have been had treatment never changed, without "
            "moving the other deaths."
        )
    return text


REPORT_SPEC = ReportSpec(
    "Lifetime risk and years gained",
    (
        SectionSpec(
            "Risk by age",
            "The risk if treatment never changes, allowing for death from other causes.",
            (
                TableSpec(
                    tables.ASSUMPTIONS,
                    "What the figures assume",
                    "Read these first.",
                    build=_build_assumptions_table,
                    view=format_table,
                    is_prose=True,
                ),
                TableSpec(
                    tables.RISK_BY_AGE,
                    "Lifetime risk",
                    f"Means over up to {MAX_PATIENTS_PER_AGE:,} patients within "
                    f"{AGE_WINDOW_YEARS:g} "
                    "years of each age. Years free are those lived without the outcome.",
                    view=_format_lifetime_risks,
                ),
                FigureSpec(
                    "risk_by_age",
                    "Risk by age",
                    "The gap between each pair of lines is what ignoring other deaths adds.",
                    (tables.RISK_BY_AGE,),
                    plot_risk_by_age,
                ),
            ),
        ),
        SectionSpec(
            "The gain from each intervention",
            "Means among those who can take it up. Any change in weight is for a height of "
            f"{DEFAULT_HEIGHT_CM:g} cm, unless the cohort has heights.",
            (
                TableSpec(
                    tables.YEARS_GAINED,
                    "Years gained by starting now",
                    "Years alive and free of the outcome. The file adds later starts, and risks.",
                    view=_format_immediate_years_gained,
                ),
                FigureSpec(
                    "gains",
                    "Years gained, by the age at starting",
                    "The steeper a line, the more is lost by waiting.",
                    (tables.YEARS_GAINED,),
                    plot_years_gained,
                    split_by=("group",),
                ),
            ),
        ),
        SectionSpec(
            "The models",
            "Two Cox models, of the outcome and of other deaths, have age as their scale of time.",
            (
                TableSpec(
                    tables.SAMPLE_SIZES,
                    "Development patients",
                    "With the ages that the model covers.",
                    view=format_table,
                ),
                TableSpec(
                    schemas.SIMPLIFICATIONS,
                    "Simplified terms and withheld coefficients",
                    "Each cause keeps the terms that its own events support.",
                    view=format_table,
                    is_collapsed=True,
                ),
                TableSpec(
                    tables.HAZARD_RATIOS,
                    "Hazard ratios",
                    "For one unit of each term, pooled over imputations. A linear trend in "
                    "calendar time is for one year, whatever its unit.",
                    view=lambda table: pivot_cells(
                        table, ["group", "term"], "cause", format_intervals(table)
                    ),
                    is_collapsed=True,
                ),
                TableSpec(
                    tables.FIXED_PREDICTORS,
                    "Predictors that are held for life",
                    "The mean hazard ratio that they give at each age, against the youngest. If it "
                    "rises, ask whether that is because they change as people age.",
                    view=lambda table: table.drop(columns="patients"),
                    is_collapsed=True,
                ),
            ),
        ),
        SectionSpec(
            "Validation",
            _describe_validation,
            (
                TableSpec(
                    schemas.RESCALING,
                    "Rescaling",
                    "Whether follow-up had changes in treatment to undo.",
                ),
                TableSpec(
                    schemas.PERFORMANCE,
                    "Performance at each horizon",
                    "Observed/expected and the slope should be near 1.",
                    view=create_measure_rows_view("group"),
                ),
                *build_calibration_specs(schemas.CALIBRATION_GROUPS, schemas.CALIBRATION_CURVE),
                TableSpec(
                    schemas.RISK_DISTRIBUTION,
                    "Distribution of predicted risk",
                    "Patients in each band of risk.",
                ),
                FigureSpec(
                    "calibration",
                    "Calibration",
                    "The curve and the points should follow the dashed line.",
                    (
                        schemas.CALIBRATION_GROUPS,
                        schemas.CALIBRATION_CURVE,
                        schemas.RISK_DISTRIBUTION,
                        schemas.PERFORMANCE,
                    ),
                    plot_calibration_with_histogram,
                    split_by=("years",),
                    primary_table_count=2,
                ),
                TableSpec(
                    tables.AGE_BAND_PERFORMANCE,
                    "Performance by age",
                    "At the longest horizon that has estimates. A lifetime risk joins these bands "
                    "end to end.",
                    view=create_measure_columns_view(
                        ["group", "age"],
                        ["mean_risk", "observed", "observed_over_expected", "wolbers_c"],
                    ),
                ),
            ),
        ),
    ),
    build_overview,
    lambda study: validate_events_per_step(LifetimeConfig.from_study(study).events_per_step, study),
    estimand=partial(describe_estimand, default_risk_type="cumulative_incidence"),
)
