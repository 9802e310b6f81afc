"""The report on penalised risk equations with a competing event: its findings and contents."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure
from scipy.special import bdtr

from chariot.models.study_model import StudyModel
from chariot.report import summary, warnings
from chariot.report.figures.calibration import plot_grouped_calibration
from chariot.report.formatting import (
    blank_repeated_labels,
    format_intervals,
    format_number,
    format_p_value,
    pivot_cells,
)
from chariot.report.sections.cohort import CHARACTERISTICS_SPEC
from chariot.report.sections.diagnostics import COMPETING_EVENTS_SECTION
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableSpec
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning
from chariot.stats.competing_risks import CauseSpecificBaselines
from chariot.study import StudyConfig
from chariot.study.horizons import format_horizon
from chariot.targets.competing_risks import figures, tables
from chariot.targets.competing_risks.tables import (
    ALL_PATIENTS,
    FRAMINGHAM,
    OUTCOME_KEYS,
    STUDY_MODEL,
)

SUMMARY_MEASURES = ("wolbers_c", "auc")
COUNT_HEADINGS = {"patients": "People", "events": "Events in all follow-up"}


def _select_overall_model_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows for the newly developed model in all patients.

    Other rows are for one treatment arm, or for the Framingham equation that it is compared with.
    """
    return table[(table["arm"] == ALL_PATIENTS) & (table["model"] == STUDY_MODEL)]


def _compute_interval_coverage(context: ReportContext, years: float) -> pd.Series:
    """Return whether each risk group's predicted risk is within the 95% CI of its observed risk."""
    groups = _select_overall_model_rows(context[tables.RISK_GROUPS]).dropna(subset="observed")
    groups = summary.index_by_label(groups[groups["years"] == years], OUTCOME_KEYS)
    return groups["predicted"].between(groups["lower"], groups["upper"])


def _list_calibration_warnings(is_covered: pd.Series) -> Iterator[ReportWarning]:
    """Warn about each outcome whose calibration is worse than chance explains.

    `is_covered` is, for each quantile group of risk, whether the 95% CI of observed risk contains
    the predicted risk. It is indexed by outcome. A one-sided binomial test compares each outcome's
    coverage with 95%.
    """
    if labels := [
        str(name)
        for name, outcome_coverage in is_covered.groupby(level=0, sort=False)
        # `bdtr` is the binomial distribution function, so this is the p-value.
        if bdtr(outcome_coverage.sum(), len(outcome_coverage), 0.95) < 0.05
    ]:
        yield ReportWarning(
            "Observed risk differs from predicted in more groups by risk than chance explains: "
            f"{summary.format_truncated_list(labels)}.",
            tables.RISK_GROUPS,
        )


def _list_competing_event_warnings(context: ReportContext) -> Iterator[ReportWarning]:
    """Warn if every outcome has few or no competing deaths, which the input codes as event = 2.

    Small counts in `other_deaths` are NaN, because they are suppressed for confidentiality.
    """
    if context[tables.OUTCOMES]["other_deaths"].isna().all():
        yield ReportWarning(
            "Few or no deaths from other causes are marked, so these risks hardly allow for any. "
            "Check that event is 2 for them.",
            tables.OUTCOMES,
        )


def build_overview(context: ReportContext) -> ReportSummary:
    """Summarise the counts, cross-validated performance and warnings for each outcome."""
    model_rows = _select_overall_model_rows(context[tables.DISCRIMINATION])
    last_horizon_rows = summary.select_last_horizon(model_rows)
    years = last_horizon_rows["years"].max()
    outcomes = context[tables.OUTCOMES]
    # Show the count of competing deaths, unless it is suppressed (NaN) for every outcome.
    death_heading = (
        {"other_deaths": "Other deaths"} if outcomes["other_deaths"].notna().any() else {}
    )
    columns = summary.build_count_columns(outcomes, COUNT_HEADINGS | death_heading, OUTCOME_KEYS)
    columns |= summary.build_measure_columns(last_horizon_rows, SUMMARY_MEASURES, OUTCOME_KEYS)
    # For each quantile group of risk, whether the 95% CI of observed risk contains the prediction.
    if len(is_covered := _compute_interval_coverage(context, years)):
        columns["Groups by risk whose interval holds the prediction"] = summary.format_true_counts(
            is_covered
        )
    return ReportSummary(
        f"Performance at {format_horizon(years)}, by cross-validation."
        if years > 0  # `years` is NaN if there are no performance results
        else "No equation was validated.",
        summary.concat_columns(columns),
        [
            *warnings.list_absent_result_warnings(
                context,
                "No equation was fitted",
                tables.OUTCOMES,
                tables.BASELINE_HAZARDS,
                OUTCOME_KEYS,
            ),
            *_list_competing_event_warnings(context),
            *_list_calibration_warnings(is_covered),
            *warnings.list_missing_coefficient_warnings(context, tables.COEFFICIENTS),
            *warnings.list_estimability_warnings(
                context, tables.DISCRIMINATION, SUMMARY_MEASURES, OUTCOME_KEYS, model_rows
            ),
            *warnings.list_proportional_hazards_warnings(context, tables.SCHOENFELD, OUTCOME_KEYS),
            *warnings.list_data_quality_warnings(context),
            *warnings.list_competing_event_warnings(context),
        ],
    )


def _format_outcomes(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the column of competing deaths if disclosure control suppressed all its counts.

    A suppressed count, even 0, appears as text such as `<10`. A column of these would suggest that
    some deaths occurred, although the data may not record deaths at all.
    """
    has_numeric_count = pd.to_numeric(table["other_deaths"], errors="coerce").notna().any()
    return table if has_numeric_count else table.drop(columns="other_deaths")


def _format_coefficients(table: pd.DataFrame) -> pd.DataFrame:
    """Format each term's hazard ratio, coefficient and value in the worked example."""
    frame = table[[*OUTCOME_KEYS, "term"]].assign(
        hazard_ratio=format_intervals(table),
        coefficient=[format_number(value, 5) for value in table["coefficient"]],
        example_value=[format_number(value, 5) for value in table["example_value"]],
    )
    return blank_repeated_labels(frame, OUTCOME_KEYS)


def _recompute_example_risk(table: pd.DataFrame) -> pd.DataFrame:
    """Recompute an example patient's monthly cumulative incidence from the published hazards.

    For disclosure control, the published baseline hazards are interpolated over months with few
    events. A risk computed from the exact hazards would reveal when those events occurred.
    """
    table = table.assign(example_risk=float("nan"))
    for _, rows in table.dropna(subset="death_hazard").groupby(list(OUTCOME_KEYS), sort=False):
        months, outcome_hazard, death_hazard = (
            rows[["month", "outcome_hazard", "death_hazard"]].to_numpy().T
        )
        hazards = CauseSpecificBaselines(months.astype(int), outcome_hazard, death_hazard)
        table.loc[rows.index, "example_risk"] = hazards.predict_risk(
            stop=months, outcome_hazard_ratio=rows["example_ratio"].to_numpy()
        )
    return table


def _format_discrimination(table: pd.DataFrame) -> pd.DataFrame:
    """Format the discrimination estimates, with one column per measure."""
    row_keys = [*OUTCOME_KEYS, "arm", "model", "years"]
    # The column "label" has each measure's name.
    wide_table = pivot_cells(table, row_keys, column_key="label", cells=format_intervals(table))
    return blank_repeated_labels(wide_table, columns=[*OUTCOME_KEYS, "arm", "model"])


def _plot_roc(points: pd.DataFrame, discrimination: pd.DataFrame) -> Figure | None:
    """Plot the ROC curves of the study's model in all patients."""
    aucs = _select_overall_model_rows(discrimination[discrimination["measure"] == "auc"])
    return figures.plot_roc_curves(_select_overall_model_rows(points), aucs)


def _plot_calibration_by_horizon(table: pd.DataFrame, series_column: str) -> Figure | None:
    """Plot grouped calibration, with one panel per horizon and one series per `series_column`."""
    table = table.sort_values("years", kind="stable")
    labelled_table = table.assign(horizon=table["years"].map(format_horizon))
    return plot_grouped_calibration(
        labelled_table, "horizon", series_column, list(table[series_column].unique())
    )


def _plot_overall_calibration(table: pd.DataFrame) -> Figure | None:
    """Plot calibration of the study's model in all patients, with one panel per horizon."""
    return _plot_calibration_by_horizon(_select_overall_model_rows(table), series_column="model")


def _plot_calibration_by_arm(table: pd.DataFrame) -> Figure | None:
    """Plot calibration of the study's model in each treatment arm, with one panel per horizon."""
    return _plot_calibration_by_horizon(
        table[(table["arm"] != ALL_PATIENTS) & (table["model"] == STUDY_MODEL)], series_column="arm"
    )


def _plot_framingham_comparison(table: pd.DataFrame) -> Figure | None:
    """Plot calibration of the study's model and Framingham's in untreated patients."""
    # Framingham's equation is validated only in the untreated arm, so its rows identify that arm.
    untreated_arm = table.loc[table["model"] == FRAMINGHAM, "arm"]
    return _plot_calibration_by_horizon(
        table[table["arm"].isin(untreated_arm)], series_column="model"
    )


EQUATIONS_SECTION = SectionSpec(
    "The equations",
    "Each outcome has a cause-specific Cox model, and death from other causes competes with it. "
    "Missing values take the mean of imputations that do not see the outcome.",
    (
        replace(
            CHARACTERISTICS_SPEC,
            title="The patients at baseline",
            text=f"{CHARACTERISTICS_SPEC.text} The outcome here is the cohort's main one; the next "
            "table counts each equation's own.",
        ),
        TableSpec(
            tables.OUTCOMES,
            "Outcomes",
            "The penalty is the largest whose cross-validated refit is about the best.",
            view=_format_outcomes,
        ),
        TableSpec(
            tables.SELECTION,
            "Selection",
            "The share of bootstrap samples in which the LASSO kept each term.",
        ),
        FigureSpec(
            "selection",
            "Selection",
            "A term stays if it survives often enough, or is forced in, or is part of an "
            "interaction that stays.",
            (tables.SELECTION,),
            figures.plot_inclusion_frequencies,
            split_by=OUTCOME_KEYS,
        ),
        TableSpec(
            tables.COEFFICIENTS,
            "Coefficients",
            "Refitted with no penalty, but for a weak prior on any that has no finite estimate. "
            "Intervals ignore the selection, so are too narrow. "
            "The example is an invented patient with typical values.",
            view=_format_coefficients,
        ),
        TableSpec(
            tables.BASELINE_HAZARDS,
            "Cumulative baseline hazards",
            "Let r be exp of the sum of coefficient × value. In each month "
            "let a be r times the "
            "rise in the outcome hazard, and b the rise in the death hazard. Of those still free "
            "of both, 1 − exp(−a − b) leave, and a / (a + b) of those have the outcome. Adding "
            "these up gives the risk, as shown for the example. Where months have too few events, "
            "a hazard rises evenly over several. The file has every month, and the digits to work "
            "with. The outcome hazard is withheld if a coefficient is. The death hazard and the "
            "example's risk are withheld after the last step that has enough deaths.",
            derive_columns=_recompute_example_risk,
            view=lambda table: table[table["month"].isin([12, 24, 36, 48, 60, 120])].drop(
                columns="events"
            ),
        ),
        TableSpec(
            tables.SCHOENFELD,
            "Proportional hazards",
            "The global test on Schoenfeld residuals. A small p calls for another form of model.",
            view=lambda table: table.assign(p=table["p"].map(format_p_value)),
        ),
    ),
)

VALIDATION_SECTION = SectionSpec(
    "Validation",
    "Risks are cross-validated: each comes from an equation that was tuned, selected and fitted "
    "without that patient's fold. Observed risks are Aalen-Johansen estimates.",
    (
        TableSpec(
            tables.DISCRIMINATION,
            "Discrimination",
            "Those who die of another cause count as not having the outcome.",
            view=_format_discrimination,
        ),
        TableSpec(
            tables.ROC,
            "Points of the ROC curves",
            "One for each group by risk.",
        ),
        FigureSpec(
            "roc",
            "ROC curves",
            "In everyone. The AUC is exact: it comes from each patient's risk. A curve has one "
            "point for each group by risk, so its area can be smaller. A curve with under "
            f"{figures.MIN_ROC_POINTS} points is left out.",
            (tables.ROC, tables.DISCRIMINATION),
            _plot_roc,
            split_by=("group",),
        ),
        TableSpec(
            tables.INCIDENCE_CURVES,
            "Cumulative incidence by tenth of risk",
            "From the final equation. Tenths are numbered from 0. Equal risks share a group, whose "
            "edges are given to the nearest tenth.",
        ),
        FigureSpec(
            "incidence_curves",
            "Cumulative incidence by tenth of risk",
            "From the final equation, in the patients on whom it was fitted. A point is shown only "
            "if enough events have occurred since the one before, and in each arm. A prediction "
            "is withheld if it rests on few other deaths, or on a withheld coefficient.",
            (tables.INCIDENCE_CURVES,),
            figures.plot_incidence_curves,
            split_by=OUTCOME_KEYS,
        ),
        TableSpec(
            tables.RISK_GROUPS,
            "Calibration by group",
            "Tenths of risk, or fifths within an arm, merged to hold enough events.",
        ),
        *(
            FigureSpec(name, title, text, (tables.RISK_GROUPS,), draw, split_by=OUTCOME_KEYS)
            for name, title, text, draw in (
                ("calibration", "Calibration", "By tenth of risk.", _plot_overall_calibration),
                (
                    "calibration_by_arm",
                    "Calibration by arm",
                    "By fifth of risk.",
                    _plot_calibration_by_arm,
                ),
                (
                    "framingham",
                    "Beside Framingham's equation for recurrent coronary disease",
                    "In the untreated. Its risks are multiplied by 0.639 for men and 0.692 for "
                    "women, the shares of its events that were infarction or angina.",
                    _plot_framingham_comparison,
                ),
            )
        ),
    ),
)

MAIN_MODEL_SECTION = replace(
    COMPETING_EVENTS_SECTION, title="Other deaths in the main study's model and cohort"
)


def is_model_releasable(model: StudyModel, study: StudyConfig) -> bool:
    """Return whether every coefficient of `model` is based on enough events to be exported.

    If not, the model's baseline hazard would reveal a count below the disclosure threshold.
    """
    return all(
        (regression.count_column_events() >= study.disclosure.threshold).all()
        for regression in model.regressions
    )


REPORT_SPEC = ReportSpec(
    "Competing risks",
    (EQUATIONS_SECTION, VALIDATION_SECTION, MAIN_MODEL_SECTION),
    build_overview,
    estimand="Each equation's risk is the cumulative incidence of its outcome, allowing for "
    "competing events, under the care that the development patients received.",
    is_model_releasable=is_model_releasable,
)
