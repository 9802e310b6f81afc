"""The report on machine-learning classifiers (learners): its findings, figures and contents."""

from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.cluster.hierarchy import dendrogram, linkage

from chariot.models.estimand import RISK_DESCRIPTIONS, TREATMENT_DESCRIPTIONS
from chariot.plotting import BLUE, GREY, ORANGE, create_figure
from chariot.report import summary, warnings
from chariot.report.figures.calibration import plot_calibration_panels
from chariot.report.figures.comparison import build_measure_panels, plot_estimate_panels
from chariot.report.formatting import (
    TableFormatter,
    blank_repeated_labels,
    format_intervals,
    format_table,
    pivot_cells,
    select_measures,
)
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableSpec
from chariot.report.summary import ReportContext, ReportSummary
from chariot.study.horizons import format_horizon
from chariot.targets.learners import tables
from chariot.targets.learners.tables import LEARNER_KEYS, STRATUM_KEYS

MAX_PLOTTED_FEATURES = 30
COLOUR_SCALE_LIMIT = 2.5
WITHHELD_HATCH = "/////"


def _describe_cox_comparison(context: ReportContext) -> str:
    """Return a sentence on how many learners have a significantly higher or lower AUC than Cox."""
    auc_differences = select_measures(context[tables.DIFFERENCES], ["auc"]).dropna(
        subset="estimate"
    )
    if not len(auc_differences):
        return ""
    # A difference is significant if its confidence interval (`lower`, `upper`) excludes 0.
    better_count = (auc_differences["lower"] > 0).sum()
    worse_count = (auc_differences["upper"] < 0).sum()
    return (
        f" Of {len(auc_differences)} paired comparisons with the Cox model, the AUC is clearly "
        f"higher in {better_count} and lower in {worse_count}."
    )


def describe_learner_estimand(context: ReportContext) -> str:
    """State what the risks mean. The outcome is unnamed, because a report can have several."""
    # Older releases have no setting `competing_events`, and their risks are net risks.
    is_incidence = context.config["model"].get("competing_events") == "model"
    description = RISK_DESCRIPTIONS["cumulative_incidence" if is_incidence else "net_risk"]
    return (
        f"Each risk is the {description.format('its outcome')}, "
        f"{TREATMENT_DESCRIPTIONS['as_observed']}."
    )


def build_overview(context: ReportContext) -> ReportSummary:
    """Build the report's summary table, with one row per stratum (patient group and outcome).

    The columns are the numbers of people and events, and the ranges of the AUC and of the
    calibration error across the learners. `context` gives access to the result tables.
    """
    count_headings = {"patients": "People", "events": "Events"}
    columns = summary.build_count_columns(context[tables.STRATA], count_headings, STRATUM_KEYS)
    aucs = select_measures(context[tables.CLASSIFICATION], ["auc"])
    columns |= summary.build_count_columns(aucs, {"events": "Held-out events"}, STRATUM_KEYS)
    for key in ("auc", "calibration_error"):
        if len(rows := select_measures(context[tables.CLASSIFICATION], [key])):
            estimates = summary.index_by_label(rows, STRATUM_KEYS)["estimate"]
            ranges = estimates.groupby(level=0, sort=False).agg(summary.format_range)
            columns[rows["label"].iloc[0]] = ranges
    horizon_text = format_horizon(context.config["learners"]["years"])
    caption = (
        f"Each stratum at {horizon_text}, with the lowest to the highest among the models in its "
        "held-out patients."
    )
    return ReportSummary(
        caption + _describe_cox_comparison(context),
        summary.concat_columns(columns),
        [
            *warnings.list_absent_result_warnings(
                context, "Nothing was fitted", tables.STRATA, tables.CLASSIFICATION, STRATUM_KEYS
            ),
            *warnings.list_estimability_warnings(
                context, tables.CLASSIFICATION, ["auc"], STRATUM_KEYS
            ),
        ],
    )


def plot_feature_importance(table: pd.DataFrame) -> Figure | None:
    """Plot each feature's importance: a dot per learner, and a bar for the mean over learners.

    A learner is a machine-learning method. Each dot is a mean over the patient groups in `table`,
    such as women and men.
    """
    importance_by_learner = table.pivot_table(
        values="importance", index="feature", columns="learner"
    )
    mean = importance_by_learner.mean(axis=1).sort_values(key=abs, ascending=False)[
        :MAX_PLOTTED_FEATURES
    ]
    if mean.empty:
        return None
    figure = create_figure(height=0.17 * len(mean) + 0.7, width=5.2)
    axes = figure.add_subplot(xlabel="Change in predicted risk for one SD of the feature (SDs)")
    colours = [ORANGE if value > 0 else BLUE for value in mean]
    axes.barh(mean.index, mean, height=0.7, color=colours)
    axes.plot(importance_by_learner.loc[mean.index], mean.index, ".", color="black", markersize=2)
    axes.axvline(0, color=GREY, linewidth=0.6)
    axes.set_ylim(len(mean) - 0.5, -0.5)
    return figure


def plot_profile_heatmap(table: pd.DataFrame) -> Figure | None:
    """Draw a heatmap of feature means, with columns for each patient group's cases and controls.

    Cases have the event by the horizon. Each feature is standardised across columns. Rows and
    columns are clustered by Ward's method. Means withheld by disclosure control are hatched.
    """
    # `patients_who` is "Cases", or "Others" for controls.
    table = table.assign(column=table["group"] + ": " + table["patients_who"].str.lower())
    means = table.pivot_table(values="mean", index="feature", columns="column")
    scaled = means.sub(means.mean(axis=1), axis=0).div(means.std(axis=1), axis=0).dropna(how="all")
    if min(scaled.shape) < 2:
        return None
    figure = create_figure(
        height=0.17 * len(scaled) + 2.4, width=min(3.6 + 0.3 * scaled.shape[1], 7.1)
    )
    grid = figure.add_gridspec(2, 2, width_ratios=[1, 7], height_ratios=[1, 10], wspace=0, hspace=0)
    leaf_orders = []
    for subplot_spec, orientation, values in (
        (grid[1, 0], "left", scaled),
        (grid[0, 1], "top", scaled.T),
    ):
        axes = figure.add_subplot(subplot_spec)
        tree = linkage(values.fillna(0), "ward")
        style = {"no_labels": True, "color_threshold": 0, "above_threshold_color": GREY}
        leaf_orders.append(dendrogram(tree, ax=axes, orientation=orientation, **style)["leaves"])
        axes.collections[0].set_linewidth(0.6)
        axes.set_axis_off()
    scaled = scaled.iloc[leaf_orders[0], leaf_orders[1]]
    axes = figure.add_subplot(grid[1, 1])
    if scaled.isna().any(axis=None):
        # Missing cells are transparent, so the hatched background shows in them.
        axes.patch.set(hatch=WITHHELD_HATCH, hatchcolor=GREY)
        entry = Patch(facecolor="white", edgecolor=GREY, hatch=WITHHELD_HATCH, label="Withheld")
        figure.legend(handles=[entry], loc="upper right")
    mesh = axes.pcolormesh(scaled, cmap="RdBu_r", vmin=-COLOUR_SCALE_LIMIT, vmax=COLOUR_SCALE_LIMIT)
    axes.set_xticks([n + 0.5 for n in range(scaled.shape[1])], scaled.columns, rotation=90)
    axes.set_yticks([n + 0.5 for n in range(len(scaled))], scaled.index)
    axes.tick_params(length=0, labelleft=False, labelright=True)
    axes.spines[:].set_visible(False)
    colourbar_axes = axes.inset_axes((1.06, -0.12, 0.3, 0.018))
    figure.colorbar(mesh, colourbar_axes, orientation="horizontal", label="SDs from the row's mean")
    return figure


def _create_measures_view(*names: str) -> TableFormatter:
    """Return a function that pivots a table to one row per classifier and one column per measure.

    `names` are the performance measures to show.
    """

    def format_view(table: pd.DataFrame) -> pd.DataFrame:
        table = select_measures(table, names)
        intervals = format_intervals(table)  # each estimate with its confidence interval, as text
        wide_table = pivot_cells(table, row_keys=LEARNER_KEYS, column_key="label", cells=intervals)
        # Show each patient group and outcome only in the first of its rows.
        return blank_repeated_labels(wide_table, columns=STRATUM_KEYS)

    return format_view


def _plot_performance(table: pd.DataFrame) -> Figure | None:
    """Plot the AUC and calibration error of each classifier (learner), by patient group."""
    # The calibration error has a reference line at its ideal value, 0. The AUC has none.
    panels = build_measure_panels(table, reference_values={"auc": None, "calibration_error": 0})
    return plot_estimate_panels(table, row_column="group", series_column="learner", panels=panels)


CLASSIFICATION_SPEC = TableSpec(
    tables.CLASSIFICATION,
    "Discrimination and calibration",
    "The calibration error is the mean absolute gap between "
    "observed and predicted risk over tenths of risk.",
    view=_create_measures_view("auc", "calibration_error"),
    is_collapsed=True,
)

REPORT_SPEC = ReportSpec(
    "Machine-learning comparators",
    (
        SectionSpec(
            "Strata and training",
            "Each learner predicts whether the outcome occurs by the horizon. Those censored "
            "before then are represented by weights on the rest, and never count as event-free.",
            (
                TableSpec(
                    tables.STRATA,
                    "Strata",
                    "Patients are left out if too many of their values are missing.",
                    view=lambda table: table.astype({"note": object}).fillna({"note": ""}),
                ),
                TableSpec(
                    tables.TUNING,
                    "Chosen parameters and thresholds",
                    "The threshold calls as many training patients cases as there were.",
                    view=lambda table: blank_repeated_labels(format_table(table), STRATUM_KEYS),
                    is_collapsed=True,
                ),
            ),
        ),
        SectionSpec(
            "Held-out performance",
            "No held-out patient informed the imputation, tuning, recalibration or threshold.",
            (
                FigureSpec(
                    "overview",
                    "AUC and calibration error",
                    "Lines are 95% intervals.",
                    (tables.CLASSIFICATION,),
                    _plot_performance,
                    split_by=("outcome",),
                ),
                CLASSIFICATION_SPEC,
                replace(
                    CLASSIFICATION_SPEC,
                    title="Classification at the threshold",
                    text="Those at or above it are called cases.",
                    view=_create_measures_view(*tables.THRESHOLD_MEASURES),
                ),
                TableSpec(
                    tables.DIFFERENCES,
                    "Paired differences from the Cox model",
                    "A higher AUC is better, and so is a lower Brier score.",
                    view=_create_measures_view("auc", "brier"),
                ),
                TableSpec(
                    tables.DECILES,
                    "Calibration by tenth of risk",
                    "Observed against mean predicted risk. Tenths with few events are merged.",
                ),
                FigureSpec(
                    "calibration",
                    "Calibration by tenth of risk",
                    "Tenths with few events are merged.",
                    (tables.DECILES,),
                    lambda table: plot_calibration_panels(table, pd.DataFrame(), "learner"),
                    split_by=("outcome", "group"),
                ),
            ),
        ),
        SectionSpec(
            "What the risks rest on",
            "These are associations, and not causes.",
            (
                TableSpec(
                    tables.IMPORTANCE,
                    "Importance",
                    "Coefficients of a ridge regression of the held-out risks on the features.",
                ),
                FigureSpec(
                    "importance",
                    "Importance",
                    "From a ridge regression of each model's risks on the features, so it misses "
                    "interactions. Bars are means over strata and models; dots are single models.",
                    (tables.IMPORTANCE,),
                    plot_feature_importance,
                    split_by=("outcome",),
                ),
                TableSpec(
                    tables.PROFILES,
                    "Risk profiles",
                    "Each feature's mean among cases, and among those known not to be cases. "
                    "A variable is omitted if one of its levels, or its missing count, is small.",
                ),
                FigureSpec(
                    "profiles",
                    "Risk profiles",
                    "Red is above a feature's mean over the columns. Hatched cells are withheld.",
                    (tables.PROFILES,),
                    plot_profile_heatmap,
                    split_by=("outcome",),
                ),
            ),
        ),
    ),
    build_overview,
    estimand=describe_learner_estimand,
)
