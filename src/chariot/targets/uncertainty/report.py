"""The report on how modelling choices change predicted risks: its findings and contents."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure

from chariot.cohort.patients import SINGLE_GROUP_LABEL
from chariot.report import summary, warnings
from chariot.report.figures.calibration import plot_calibration_panels
from chariot.report.formatting import (
    blank_repeated_labels,
    format_estimate,
    format_intervals,
    format_measure_labels,
    format_number,
    format_percentage,
    format_table,
    pivot_cells,
    select_measures,
)
from chariot.report.sections.cohort import CHARACTERISTICS_SPEC, add_incidence_rates
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning
from chariot.study import StudyConfig
from chariot.study.horizons import format_horizon
from chariot.tables import TableSchema
from chariot.targets.uncertainty import figures, tables
from chariot.targets.uncertainty.risks import (
    BAND_COUNT,
    MAX_INTERVAL_PATIENTS,
    MIN_PATIENTS_PER_RANGE,
)
from chariot.targets.uncertainty.settings import UncertaintyConfig

HIGH_RECLASSIFICATION_PERCENT = 5
THRESHOLD_SIDES = {tables.ALL_ABOVE: "above", tables.ALL_BELOW: "below"}
EXTRAPOLATION = TableSchema(
    "extrapolation", ("population", "model", "above_by_the_first", "move_down", "move_up")
)


def list_missing_column_warnings(context: ReportContext) -> Iterator[ReportWarning]:
    """Warn about models that were fitted without a configured variable, which the cohort lacks."""
    models = context[tables.MODELS]
    if len(
        incomplete_models := models[
            models["notes"].astype(str).str.startswith(tables.MISSING_COLUMNS_PREFIX)
        ]
    ):
        yield ReportWarning(
            "The cohort lacks columns that uncertainty.models names, so these models are not what "
            f"their labels say: {', '.join(map(str, incomplete_models['model'].unique()))}.",
            tables.MODELS,
        )


def _list_reclassification_warnings(context: ReportContext) -> Iterator[ReportWarning]:
    """Warn if many patients are on different sides of the treatment threshold under two models.

    Each model is compared with the first, separately for patients above and below the threshold.
    """
    table = context[tables.RECLASSIFICATION]
    # `origin` labels patients by their side of the threshold under the first model.
    for origin, side in THRESHOLD_SIDES.items():
        if table.loc[table["origin"] == origin, "percent"].isna().any():
            yield ReportWarning(
                f"The percentage of those {side} the threshold who cross it is withheld for some "
                "models, so it could not be checked.",
                tables.RECLASSIFICATION,
            )
        rows = table[
            (table["origin"] == origin) & (table["percent"] >= HIGH_RECLASSIFICATION_PERCENT)
        ]
        if len(rows):
            max_row = rows.loc[rows["percent"].idxmax()]
            group_prefix = "" if max_row["group"] == SINGLE_GROUP_LABEL else f"{max_row['group']}, "
            yield ReportWarning(
                f"Of those {side} the threshold by the first model, up to "
                f"{max_row['percent']:.0f}% "
                f"cross it by another ({group_prefix}model {max_row['model']}).",
                tables.RECLASSIFICATION,
            )


def _list_trend_warnings(context: ReportContext) -> Iterator[ReportWarning]:
    """Warn if incidence changes over calendar time: the yearly rate ratio's CI excludes 1.

    Each patient group (such as women) and cohort has several ratios, adjusted for more and more
    covariates. Only the last, most fully adjusted one is used.
    """
    keys = ["group", "cohort"]
    trends = summary.index_by_label(context[tables.TREND].drop_duplicates(keys, keep="last"), keys)
    significant_trends = trends[(trends["lower"] > 1) | (trends["upper"] < 1)]
    if len(significant_trends):
        descriptions = (
            f"{row.Index} ({row.estimate - 1:+.1%} a year)"
            for row in significant_trends.itertuples()
        )
        yield ReportWarning(
            f"Incidence changes over time: {summary.format_truncated_list(descriptions)}.",
            tables.TREND,
        )


def build_overview(context: ReportContext) -> ReportSummary:
    """Summarise the range of Harrell's C and of reclassification over the models.

    Reclassification is the percentage of patients who are on one side of the treatment threshold
    under the first model, and on the opposite side under another model. The summary has one row per
    `group` of patients with its own models, such as women.
    """
    concordance_rows = select_measures(context[tables.MEASURES], ["harrell_c"])
    reclassification = context[tables.RECLASSIFICATION]
    count_headings = {"patients": "Test patients", "events": "Their events"}
    columns: dict[str, pd.Series] = summary.build_count_columns(concordance_rows, count_headings)
    concordance_heading = concordance_rows["label"].iloc[0]
    concordance_by_group = concordance_rows.groupby("group", sort=False)["estimate"]
    columns[concordance_heading] = concordance_by_group.agg(summary.format_range)
    # `origin` labels patients by their `side` of the threshold under the first model.
    for origin, side in THRESHOLD_SIDES.items():
        rows = reclassification[reclassification["origin"] == origin]
        heading = f"{side.capitalize()} the threshold by the first model"
        columns |= summary.build_count_columns(rows, {"patients": heading})
        percent_by_group = rows.groupby("group", sort=False)["percent"]
        columns[f"Of those {side}, moved across it"] = percent_by_group.agg(
            summary.format_range, "{:.0f}%"
        )
    years = concordance_rows["years"].max()
    return ReportSummary(
        f"The lowest to the highest among {concordance_rows['model'].nunique()} models"
        + (f", at {format_horizon(years)}" if years > 0 else "")
        + f". The threshold is {format_percentage(context.config['validation']['threshold'])}"
        + ". A range leaves out any suppressed count.",
        summary.concat_columns(columns),
        [
            *list_missing_column_warnings(context),
            *_list_reclassification_warnings(context),
            *_list_trend_warnings(context),
            *warnings.list_estimability_warnings(context, tables.MEASURES, ["harrell_c"]),
            *warnings.list_data_quality_warnings(context),
        ],
    )


def _plot_calibration(risk_groups: pd.DataFrame) -> Figure | None:
    """Plot observed against predicted risk by quantile of risk, with one panel per model."""
    panel_titles = "Model " + risk_groups["model"]
    return plot_calibration_panels(
        risk_groups.assign(level=panel_titles), curve=pd.DataFrame(), by="level", column_count=3
    )


def _format_risk_ranges(table: pd.DataFrame) -> pd.DataFrame:
    """Format each model's range of predicted risks: the 2.5th to the 97.5th percentile.

    There is one column per model. Each row has the patients in one band of risk, such as 4 to 5%,
    according to the first (reference) model.
    """
    cells = [
        f"{100 * row.lower:.1f} to {100 * row.upper:.1f}" if pd.notna(row.lower) else "–"
        for row in table.itertuples()
    ]
    table = table.assign(band=[f"{band} to {band + 1}%" for band in table["band"]])
    wide = pivot_cells(
        table,
        row_keys=["group", "band", "patients"],
        column_key="model",
        cells=pd.Series(cells, index=table.index),
    )
    return blank_repeated_labels(wide, ["group"])


def _add_reclassified_percent(table: pd.DataFrame) -> pd.DataFrame:
    """Add the percentage of patients who cross the treatment threshold when the model changes."""
    return table.assign(percent=(100 * table["crossing"] / table["patients"]).round(1))


def _format_reclassification(table: pd.DataFrame) -> pd.DataFrame:
    """Format the number (%) of patients who cross the treatment threshold, one column per model.

    A patient crosses if a model and the first (reference) model put them on opposite sides of the
    threshold. `origin` is the patients' band of risk under the reference model.
    """
    percent = (
        table["percent"].map(" ({:.0f}%)".format, na_action="ignore").astype(object).fillna("")
    )
    wide = pivot_cells(
        table,
        row_keys=["group", "origin", "patients"],
        column_key="model",
        cells=table["crossing"].map(format_number) + percent,
    )
    return blank_repeated_labels(wide, ["group"])


def _extrapolate_to_population(
    study: StudyConfig, exact_tables: TableMapping
) -> pd.DataFrame | None:
    """Estimate how many people in the target population would cross the treatment threshold.

    A patient crosses if a model and the first (reference) model put them on opposite sides of the
    threshold. The cohort's counts are scaled up to the number of eligible people in the population,
    and rounded to the nearest 1,000. A count is treated as NaN if it is too small to disclose, or
    if too few patients were excluded from it.

    Returns None if no population is configured, or if no model has usable counts.
    """
    if (population := UncertaintyConfig.from_study(study).population) is None:
        return None
    counts = exact_tables[tables.POPULATION_RECLASSIFICATION]
    count_values = counts[["patients", "crossing"]]
    threshold = study.disclosure.threshold
    count_values = count_values.mask(counts["excluded_count"] < threshold, axis="index")
    counts = counts.assign(**count_values.where(count_values >= threshold))
    # `origin` is the patients' side of the threshold under the reference model.
    counts = counts[counts["origin"].isin([tables.ALL_BELOW, tables.ALL_ABOVE])]
    # Sum over the separately modelled groups, such as the sexes.
    total = counts.pivot_table(
        values=["patients", "crossing"],
        index="model",
        columns="origin",
        aggfunc=lambda group_counts: group_counts.sum(skipna=False),
        dropna=False,
        sort=False,
    )
    assessed_counts = total["patients"].sum(axis=1, skipna=False)
    population_counts = total.mul(
        population.people * population.eligible_share / assessed_counts, axis=0
    ).round(-3)
    columns = {
        "above_by_the_first": ("patients", tables.ALL_ABOVE),
        "move_down": ("crossing", tables.ALL_ABOVE),
        "move_up": ("crossing", tables.ALL_BELOW),
    }
    table = pd.DataFrame(
        {name: population_counts[key] for name, key in columns.items()}
    ).reset_index()
    return table.assign(population=population.label) if assessed_counts.notna().any() else None


RECLASSIFICATION_SPEC = TableSpec(
    tables.RECLASSIFICATION,
    "Patients who cross the treatment threshold",
    "By their risk in the first model, with a column for each later model.",
    derive_columns=_add_reclassified_percent,
    view=_format_reclassification,
)

MODELS_SECTION = SectionSpec(
    "The models",
    "Each builds on the one before. All are Cox models on the same imputations, with no offsets. "
    "They predict net risk, which exceeds the cumulative incidence if competing events are common.",
    (
        replace(CHARACTERISTICS_SPEC, title="The development patients", is_collapsed=True),
        TableSpec(
            tables.MODELS,
            "What was fitted",
            "Powers were chosen by a closed test in the first imputation; 0 is the logarithm.",
            view=lambda table: blank_repeated_labels(table.astype(object).fillna(""), ["group"]),
        ),
        TableSpec(
            tables.HAZARD_RATIOS,
            "Hazard ratios of the last model",
            "For one unit of each column. A random intercept is against the average level.",
            view=lambda table: pivot_cells(table, ["term"], "group", format_intervals(table, 4)),
            is_collapsed=True,
        ),
        TableSpec(
            tables.MEASURES,
            "Performance",
            "Such measures can stay much the same while individual risks change. "
            "The file has intervals.",
            view=lambda table: blank_repeated_labels(
                pivot_cells(
                    table.assign(measure=format_measure_labels(table)),
                    ["group", "measure"],
                    "model",
                    table["estimate"].map(format_estimate),
                ),
                ["group"],
            ),
        ),
        TableSpec(
            tables.CALIBRATION, "Grouped calibration", "Observed against mean predicted risk."
        ),
        FigureSpec(
            "calibration",
            "Calibration",
            "By tenth of risk in the test patients. Tenths with few events are merged.",
            (tables.CALIBRATION,),
            _plot_calibration,
            split_by=("group",),
        ),
    ),
)

INDIVIDUAL_RISKS_SECTION = SectionSpec(
    "Individual risks",
    "Test patients are put in bands of one percentage point by the first model, up to "
    f"{BAND_COUNT}%.",
    (
        TableSpec(
            tables.RISK_RANGES,
            "Risks by the later models, in percent",
            "The 2.5th and 97.5th centiles within each band that has at least "
            f"{MIN_PATIENTS_PER_RANGE} patients.",
            view=_format_risk_ranges,
        ),
        TableSpec(
            tables.MEAN_INTERVALS,
            "The first model's own uncertainty",
            "The mean limits of its 95% confidence intervals, by band, in at most "
            f"{MAX_INTERVAL_PATIENTS:,} of the test patients.",
        ),
        FigureSpec(
            "ranges",
            "The range of risks",
            "The spread that the choice of model brings, beside that which sampling brings.",
            (tables.RISK_RANGES, tables.MEAN_INTERVALS),
            figures.plot_risk_ranges,
            split_by=("group",),
        ),
        TableSpec(
            tables.BORDERLINE_RISKS,
            "Risks of those just under the threshold",
            "Patients in each band, of those that the first model puts just under the threshold.",
        ),
        FigureSpec(
            "spread",
            "Risks of those just under the threshold",
            "The first model puts them all within a point under the dashed line. Small bars are "
            "suppressed.",
            (tables.BORDERLINE_RISKS,),
            figures.plot_risk_histograms,
            split_by=("group",),
        ),
        RECLASSIFICATION_SPEC,
    ),
)

POPULATION_SECTION = SectionSpec(
    "In the population",
    "Held-out patients who were followed and eligible on the day that the settings give are "
    "assessed as of that day, from their latest visit. With no such day, they are "
    "assessed at entry.",
    (
        replace(RECLASSIFICATION_SPEC, table=tables.POPULATION_RECLASSIFICATION, is_collapsed=True),
        FigureSpec(
            "reclassification",
            "Patients who cross the threshold with the last model",
            "A missing bar is a suppressed count.",
            (tables.POPULATION_RECLASSIFICATION,),
            figures.plot_reclassification,
        ),
        TableSpec(
            EXTRAPOLATION,
            "People whose treatment would change",
            "The cohort's shares times the eligible people in uncertainty.population, to the "
            "nearest thousand. It supposes that they are alike. "
            "A blank rests on a suppressed count.",
            aggregate=_extrapolate_to_population,
            view=format_table,
        ),
    ),
)

TREND_SECTION = SectionSpec(
    "The secular trend",
    "Poisson models of incidence by calendar year, in the development patients and in everyone's "
    "time on a statin.",
    (
        TableSpec(
            tables.TREND,
            "Rate ratio for each calendar year",
            "A cohort ages as it is followed, which a crude trend mixes with the secular one. "
            "The crude trend is withheld if any year's events are.",
            view=lambda table: pivot_cells(
                table, ["cohort", "adjusted_for"], "group", format_intervals(table)
            ),
        ),
        TableSpec(
            tables.YEARLY_RATES,
            "Incidence by year",
            "The rate is per 1,000 person-years. With cohort tables, years count from the origin.",
            derive_columns=add_incidence_rates,
        ),
        FigureSpec(
            "trend",
            "Incidence by year",
            "Crude rates.",
            (tables.YEARLY_RATES,),
            figures.plot_yearly_rates,
        ),
    ),
)

REPORT_SPEC = ReportSpec(
    "Uncertainty from modelling choices",
    (MODELS_SECTION, INDIVIDUAL_RISKS_SECTION, POPULATION_SECTION, TREND_SECTION),
    build_overview,
)
