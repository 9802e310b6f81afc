"""The report on published scores: its findings, figures and contents."""

from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure

from chariot.analyses import schemas
from chariot.analyses.term_labels import INTERACTION_SEPARATOR, TermFormatter
from chariot.metrics.registry import METRIC_LABELS
from chariot.models.scores import variables
from chariot.plotting import (
    NUMBER_FORMATTER,
    PERCENT_FORMATTER,
    add_shared_legend,
    create_panels,
    split_by_column,
)
from chariot.report import summary, warnings
from chariot.report.figures.calibration import plot_grouped_calibration
from chariot.report.figures.comparison import plot_estimate_panels
from chariot.report.formatting import (
    TableFormatter,
    format_intervals,
    format_p_value,
    format_percentage,
    format_table,
    pivot_cells,
    select_measures,
)
from chariot.report.sections.cohort import CHARACTERISTICS_SPEC
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableSpec
from chariot.report.summary import ReportContext, ReportSummary
from chariot.study.cohort import Predictor
from chariot.study.horizons import format_horizon, format_risk_label
from chariot.tables import concat_frames
from chariot.targets.scores import tables
from chariot.targets.scores.tables import (
    ALL_ELIGIBLE,
    CONCORDANCE_MEASURES,
    PUBLISHED,
    REFITTED,
    STUDY_MODEL,
)

SCORE_KEYS = ("group", "score")
# Variables that the equations derive from their inputs, each on its published scale.
DERIVED_VARIABLE_LABELS = {
    "bp_untreated": "Not on blood pressure treatment",
    "tc": "Total cholesterol",
    "hdl": "HDL cholesterol",
    "nonhdl": "Non-HDL cholesterol",
    "sbp_low": "Systolic blood pressure, lower range",
    "sbp_high": "Systolic blood pressure, upper range",
    "egfr_low": "Estimated glomerular filtration rate, lower range",
    "egfr_high": "Estimated glomerular filtration rate, upper range",
}
TERM_FORMATTER = TermFormatter(
    [
        *variables.COMMON_INPUTS,
        *(variables.BMI, variables.BP_TREATED, variables.STATIN),
        *(variables.TC_MGDL, variables.HDL_MGDL),
        *(
            Predictor(name=name, type="number", label=label)
            for name, label in DERIVED_VARIABLE_LABELS.items()
        ),
    ]
)
MODEL_LABELS = [PUBLISHED, REFITTED, STUDY_MODEL]


def describe_score_estimands(context: ReportContext) -> str:
    """State what the risks of the published scores and of the study's model mean."""
    text = (
        "A score's risk is the cumulative incidence of its outcome where other deaths compete, and "
        "otherwise its net risk. "
    )
    if "cumulative_incidence" in set(context[schemas.ESTIMAND]["risk_type"]):
        return text + "Beside each score, this study's model gives the same kind of risk."
    return text + "This study's model gives net risk, which treats other deaths as censoring."


def build_overview(context: ReportContext) -> ReportSummary:
    """Summarise each published score's C statistic and O/E ratio at its longest horizon."""
    # Select each score as published (not recalibrated), on all patients who are eligible for it.
    table = context[tables.PERFORMANCE]
    table = table[
        (table["population"] == tables.ALL_ELIGIBLE) & (table["model"] == tables.PUBLISHED)
    ]
    table = table[table["years"] == table.groupby("score")["years"].transform("max")]
    ratio_rows = summary.index_by_label(
        select_measures(table, ["observed_over_expected"]), SCORE_KEYS
    )
    concordance_rows = summary.index_by_label(
        select_measures(table, tables.CONCORDANCE_MEASURES), SCORE_KEYS
    )
    horizons = ratio_rows["years"].map(format_horizon)
    # A horizon that all scores share goes in the caption. Otherwise the horizons get a column.
    common_horizon_text = f", at {horizons.iloc[0]}" if horizons.nunique() == 1 else ""
    columns: dict[str, pd.Series] = {
        **({} if common_horizon_text else {"Horizon": horizons}),
        **summary.build_count_columns(
            ratio_rows, {"patients": "People", "events": "Events"}, SCORE_KEYS
        ),
        "C": format_intervals(concordance_rows),
        **summary.build_measure_columns(table, ["observed_over_expected"], SCORE_KEYS),
    }
    caption = (
        f"Each score as published{common_horizon_text}, on its own population and outcome, so "
        "they are not of the same people. "
        "C is Wolbers's where other deaths compete, and otherwise Harrell's. "
        "The threshold for treatment is "
        f"{format_percentage(context.config['scores']['threshold'])} "
        "in 10 years."
    )
    return ReportSummary(
        caption if len(table) else "No score could be compared.",
        summary.concat_columns(columns),
        [
            *warnings.list_calibration_warnings(context, tables.PERFORMANCE, SCORE_KEYS, table),
            *warnings.list_absent_result_warnings(
                context, "Not compared", tables.SCORE_LIST, tables.PERFORMANCE, ["score"]
            ),
            *warnings.list_estimability_warnings(
                context, tables.PERFORMANCE, ["observed_over_expected"], SCORE_KEYS, table
            ),
            *warnings.list_data_quality_warnings(context),
        ],
    )


def plot_risks_by_age(table: pd.DataFrame, model_names: list[str]) -> Figure | None:
    """Plot observed risk (points) and mean predicted risk (lines) by age, one panel per score."""
    rows_by_score = split_by_column(table.dropna(subset="observed"), "score")
    if not rows_by_score:
        return None
    figure, axes = create_panels(list(rows_by_score), column_count=4, height=2)
    for panel, rows in zip(axes, rows_by_score.values(), strict=True):
        for model_index, (name, model_rows) in enumerate(split_by_column(rows, "model").items()):
            # The midpoint of each age band. `to_age` is inclusive, so the band ends a year later.
            age = (model_rows["from_age"] + model_rows["to_age"] + 1) / 2
            colour = f"C{model_names.index(name)}"
            panel.plot(age, model_rows["predicted"], "_-", color=colour, ms=7, label=name)
            if model_index == 0:  # draw the observed risks only once
                panel.vlines(age, model_rows["lower"], model_rows["upper"], "black", lw=0.7)
                panel.plot(
                    age, model_rows["observed"], "o", color="black", ms=3, label="Observed (95% CI)"
                )
        panel.set(ylim=0, xlim=(rows["from_age"].min(), rows["to_age"].max() + 1))
        panel.yaxis.set_major_formatter(PERCENT_FORMATTER)
    figure.supxlabel("Age at entry (years)")
    figure.supylabel(f"{format_risk_label(table['years'].iloc[0])} (%)")
    add_shared_legend(figure, min(2 * len(rows_by_score), 4))
    return figure


def plot_follow_up(table: pd.DataFrame) -> Figure:
    """Plot patient counts by the year in which follow-up ended, with one panel per event status."""
    rows_by_status = split_by_column(table, "ending")
    group_names = list(table["group"].unique())
    figure, axes = create_panels(list(rows_by_status), column_count=2, height=2.2)
    for panel, rows in zip(axes, rows_by_status.values(), strict=True):
        for name, group_rows in split_by_column(rows, "group").items():
            group_index = group_names.index(name)
            # Each patient group, such as women, has its own bar. The bars for one year lie side by
            # side, from `year` - 0.92 to `year` - 0.08.
            width = 0.84 / len(group_names)
            x_positions = group_rows["year"] - 0.92 + width * group_index
            panel.bar(
                x_positions,
                group_rows["patients"],
                width,
                align="edge",
                color=f"C{group_index}",
                label=name,
            )
        panel.set(xlim=0, xlabel="Years of follow-up", ylabel="Patients")
        panel.yaxis.set_major_formatter(NUMBER_FORMATTER)
    add_shared_legend(figure)
    return figure


def format_term(term: str) -> str:
    """Return the display label of a term such as "age * sbp", with a label for each variable."""
    return INTERACTION_SEPARATOR.join(
        TERM_FORMATTER.format_expression(factor, template="{}") for factor in term.split(" * ")
    )


def _format_score_list(table: pd.DataFrame) -> pd.DataFrame:
    """List each risk score once, although `table` repeats it for every group of patients."""
    return table.drop(columns="group").drop_duplicates().fillna("")


def _create_performance_view(is_overall: bool, *measures: str) -> TableFormatter:
    """Return a function that formats risk scores' performance, with a column per measure.

    It shows the rows for all eligible patients if `is_overall`, and otherwise those by
    subpopulation.
    """

    def format_view(table: pd.DataFrame) -> pd.DataFrame:
        """Format the selected estimates as text, with one column per performance measure."""
        is_overall_row = table["population"].eq(ALL_ELIGIBLE)
        table = select_measures(table[is_overall_row == is_overall], measures)
        cells = format_intervals(table).mask(
            table["measure"] == "calibration_p", table["estimate"].map(format_p_value)
        )
        row_keys = ["group", "score", "years", *([] if is_overall else ["population"]), "model"]
        return pivot_cells(table, row_keys, column_key="label", cells=cells)

    return format_view


def _add_event_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Add the predicted and observed numbers of events: `patients` times each risk."""
    return table.assign(
        predicted_events=(table["patients"] * table["predicted"]).round(),
        observed_events=(table["patients"] * table["observed"]).round(),
    )


def _format_risk_bands(table: pd.DataFrame) -> pd.DataFrame:
    """Format predicted and observed events by risk band, with labels such as `5 to 10%`."""
    band_labels = [
        f"{100 * lower:g}\N{NBSP}to\N{NBSP}{100 * upper:g}%"
        for lower, upper in zip(table["above"], table["up_to"], strict=True)
    ]
    columns = [
        *("group", "score", "years", "model"),
        "band",
        "patients",
        "predicted_events",
        "observed_events",
        "predicted",
        "observed",
    ]
    return table.assign(band=band_labels)[columns]


def _format_coefficients(table: pd.DataFrame) -> pd.DataFrame:
    """Format the refitted coefficients, with term labels and p-values."""
    frame = format_table(
        table.assign(p=table["p"].map(format_p_value), term=table["term"].map(format_term))
    )
    # `group` (patients modelled separately) is redundant if `stratum` determines it, as when both
    # are by sex.
    has_multiple_groups = table.groupby(["score", "stratum"])["group"].nunique().max() > 1
    return frame if has_multiple_groups else frame.drop(columns="group")


def _plot_score_comparison(table: pd.DataFrame, differences: pd.DataFrame) -> Figure | None:
    """Plot each score's C, paired difference in C and O/E ratio at its longest horizon.

    `differences` has the gain in C over each published score, both for that score refitted to the
    cohort and for the study's own model.
    """
    concordance_rows = select_measures(table, CONCORDANCE_MEASURES).assign(measure="c")
    difference_rows = (
        select_measures(differences, CONCORDANCE_MEASURES).assign(measure="gain")
        if len(differences)
        else differences
    )
    table = concat_frames(
        [concordance_rows, difference_rows, select_measures(table, ["observed_over_expected"])]
    )
    table = table[table["population"] == ALL_ELIGIBLE]
    table = table[table["years"] == table.groupby("score")["years"].transform("max")]
    concordance_labels = concordance_rows["label"]
    concordance_title = "C" if concordance_labels.nunique() > 1 else concordance_labels.iloc[0]
    # Each panel's title, and the x value of its reference line.
    panels = {
        "c": (concordance_title, None),
        "gain": ("C less the published C", 0),
        "observed_over_expected": (METRIC_LABELS["observed_over_expected"], 1),
    }
    return plot_estimate_panels(table, "score", "model", panels)


def _plot_calibration_by_age(table: pd.DataFrame) -> Figure | None:
    """Plot observed and predicted risk by age for the published and refitted scores only."""
    return plot_risks_by_age(table[table["model"] != STUDY_MODEL], MODEL_LABELS)


PERFORMANCE_SPEC = TableSpec(
    tables.PERFORMANCE,
    "Calibration",
    "The calibration statistic sums the squared gaps between observed and predicted risk over the "
    "bands, in standard errors.",
    view=_create_performance_view(
        True, "mean_risk", "observed_over_expected", "calibration_statistic", "calibration_p"
    ),
)

REPORT_SPEC = ReportSpec(
    "Published scores",
    (
        SectionSpec(
            "The scores",
            "Each is judged on the test patients in its own population, with the same imputations.",
            (
                TableSpec(
                    tables.SCORE_LIST,
                    "What was compared",
                    "A score is skipped if the cohort lacks one of its inputs or its outcome.",
                    view=_format_score_list,
                ),
                replace(CHARACTERISTICS_SPEC, title="The test patients", is_collapsed=True),
                TableSpec(
                    tables.FOLLOW_UP,
                    "Follow-up",
                    "Patients by the year in which follow-up for the study's outcome ended.",
                ),
                FigureSpec(
                    "follow_up",
                    "Follow-up",
                    "When follow-up for the study's own outcome ended.",
                    (tables.FOLLOW_UP,),
                    plot_follow_up,
                ),
            ),
        ),
        SectionSpec(
            "Calibration and discrimination",
            "Published and refitted scores are judged against their own outcome as observed. "
            "This study's model is shown on the same patients. Its C is on the score's outcome, so "
            "that the two can be compared; its calibration is against its own outcome, had "
            "treatment not changed.",
            (
                PERFORMANCE_SPEC,
                replace(
                    PERFORMANCE_SPEC,
                    title="Discrimination, and who would be treated",
                    text="C is Wolbers's where other deaths compete. The findings give the "
                    "threshold, which is scaled to the horizon.",
                    view=_create_performance_view(
                        True, *CONCORDANCE_MEASURES, "auc", "share_treated"
                    ),
                ),
                TableSpec(
                    tables.DIFFERENCES,
                    "Paired differences from the published score",
                    "A higher C or AUC is better, and so is a lower Brier score. That is compared "
                    "only for a refit, which predicts the same outcome.",
                    view=_create_performance_view(True, *CONCORDANCE_MEASURES, "auc", "brier"),
                ),
                FigureSpec(
                    "discrimination",
                    "The scores side by side",
                    "At each score's longest horizon. C is Wolbers's where other deaths compete, "
                    "and otherwise Harrell's. The difference in it is paired.",
                    (tables.PERFORMANCE, tables.DIFFERENCES),
                    _plot_score_comparison,
                    split_by=("group",),
                ),
                TableSpec(
                    tables.RISK_BANDS,
                    "Predicted and observed events by band of risk",
                    "Observed events are the band's patients times its observed risk, which allows "
                    "for censoring and for any deaths that compete. Thin bands are merged.",
                    derive_columns=_add_event_counts,
                    view=_format_risk_bands,
                    is_collapsed=True,
                ),
                FigureSpec(
                    "calibration",
                    "Calibration by band of risk",
                    "Points below the dashed line mean that risks are too high.",
                    (tables.RISK_BANDS,),
                    lambda table: plot_grouped_calibration(table, "score", "model", MODEL_LABELS),
                    split_by=("years", "group"),
                ),
                TableSpec(
                    tables.AGE_BANDS,
                    "Calibration by decade of age",
                    "Thin decades are merged.",
                ),
                FigureSpec(
                    "ages",
                    "Calibration by decade of age",
                    "Mean predicted risk beside the observed risk of the score's outcome.",
                    (tables.AGE_BANDS,),
                    _plot_calibration_by_age,
                    split_by=("years", "group"),
                ),
                replace(
                    PERFORMANCE_SPEC,
                    title="Subpopulations",
                    text="The same measures in parts of each score's population.",
                    view=_create_performance_view(
                        False,
                        "observed_over_expected",
                        "calibration_statistic",
                        *CONCORDANCE_MEASURES,
                    ),
                    is_collapsed=True,
                ),
            ),
        ),
        SectionSpec(
            "Refitted coefficients",
            "Cox models with each equation's own terms and strata, in the training patients. "
            "A stratum with too few events keeps its published equation.",
            (
                TableSpec(
                    tables.COEFFICIENTS,
                    "Refitted against published",
                    "Wald tests, which take the published coefficient as exact.",
                    view=_format_coefficients,
                ),
            ),
        ),
    ),
    build_overview,
    estimand=describe_score_estimands,
)
