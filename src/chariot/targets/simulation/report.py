"""The report on the simulation study: its findings, figures and contents."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure
from scipy.special import stdtrit

from chariot.report import summary
from chariot.report.figures.comparison import plot_estimate_panels
from chariot.report.formatting import blank_repeated_labels
from chariot.report.specs import FigureSpec, ReportSpec, SectionSpec, TableSpec
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning
from chariot.targets.simulation import tables

LARGE_RELATIVE_BIAS, MIN_PRECISE_REPLICATE_COUNT = 0.05, 100
METHOD_KEYS = ("scenario", "method")
PROPORTION_COLUMNS = ("covers_truth", "covers_limit", "flags_miscalibration")


def drop_rarely_estimable(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the measures that were estimable in under half of a scenario's replicates.

    Those replicates would be a biased subset. The column `repeats` counts the replicates in which a
    measure was estimable, so its maximum is taken as the scenario's total.
    """
    total_replicates = table.groupby("scenario")["repeats"].transform("max")
    return table[table["repeats"] >= total_replicates / 2]


def _list_simulation_warnings(table: pd.DataFrame) -> Iterator[ReportWarning]:
    """Warn about significant bias, undercoverage and scenarios with few replicates."""
    bias = table["relative_bias"].abs()
    replicate_counts = table["repeats"]
    biased_rows = table[
        (bias >= LARGE_RELATIVE_BIAS)
        & (bias > _compute_t_quantiles(table) * table["monte_carlo_error"].abs())
    ]
    messages = [
        f"{method} is clearly biased, by {LARGE_RELATIVE_BIAS:.0%} or more, in: "
        f"{summary.format_truncated_list(rows['scenario'])}."
        for method, rows in biased_rows.groupby("method", sort=False)
    ]
    # `covers_limit` is the proportion of 95% intervals that contain the method's large-sample
    # value. It is flagged if it is more than 3 binomial standard errors below 0.95.
    has_undercoverage = table["covers_limit"] < 0.95 - 3 * (0.95 * 0.05 / replicate_counts) ** 0.5
    if has_undercoverage.any():
        labels_text = summary.format_truncated_list(
            summary.index_by_label(table[has_undercoverage], METHOD_KEYS).index
        )
        messages.append(
            f"Some 95% intervals cover their method's own limit too seldom: {labels_text}."
        )
    max_replicate_counts = replicate_counts.groupby(table["scenario"], sort=False).max()
    imprecise_scenarios = max_replicate_counts[max_replicate_counts < MIN_PRECISE_REPLICATE_COUNT]
    if len(imprecise_scenarios):
        messages.append(
            f"Under {MIN_PRECISE_REPLICATE_COUNT} repeats, so coverage is imprecise: "
            f"{summary.format_truncated_list(imprecise_scenarios.index)}."
        )
    return (ReportWarning(message, tables.SIMULATION) for message in messages)


def build_overview(context: ReportContext) -> ReportSummary:
    """Summarise each method's range of relative bias over the measures, by scenario."""
    table = drop_rarely_estimable(context[tables.SIMULATION])
    columns = {"Repeats": table.groupby("scenario", sort=False)["repeats"].max().map("{:,}".format)}
    for method, rows in table.groupby("method", sort=False):
        biases = rows.groupby("scenario", sort=False)["relative_bias"]
        columns[str(method)] = biases.agg(summary.format_range, "{:+.1%}")
    return ReportSummary(
        "Each method's bias, as a share of the true value: the lowest to the highest over the "
        "measures.",
        summary.concat_columns(columns),
        list(_list_simulation_warnings(table)),
    )


def _format_results(table: pd.DataFrame) -> pd.DataFrame:
    """Format relative bias, its Monte Carlo error and proportions such as coverage as percentages.

    `repeats` is the number of simulation replicates, and `truth` is the measure's true value.
    """
    bias = [
        f"{100 * row.relative_bias:+.1f}\N{NBSP}({100 * row.monte_carlo_error:.2f})"
        if pd.notna(row.relative_bias + row.monte_carlo_error)
        else "–"
        for row in table.itertuples()
    ]
    frame = table[["scenario", "measure", "method", "repeats", "truth"]].assign(
        measure=table["label"],
        **{"bias, % (MC error)": bias},
    )
    return blank_repeated_labels(frame, ["scenario", "measure"]).assign(
        **{f"{name} (%)": 100 * table[name] for name in PROPORTION_COLUMNS}
    )


def _add_monte_carlo_intervals(
    table: pd.DataFrame, estimate: pd.Series, standard_error: pd.Series
) -> pd.DataFrame:
    """Add `estimate` and its 95% Monte Carlo limits to `table`, as percentages."""
    margin = _compute_t_quantiles(table) * standard_error
    return table.assign(
        estimate=100 * estimate,
        lower=100 * (estimate - margin),
        upper=100 * (estimate + margin),
    )


def _compute_t_quantiles(table: pd.DataFrame) -> pd.Series:
    """Return the multiplier of each row's 95% Monte Carlo interval, from its number of repeats."""
    return stdtrit(table["repeats"].astype(float) - 1, 0.975)


def _build_panels(table: pd.DataFrame, reference_value: float) -> dict[str, tuple[str, float]]:
    """Map each measure in `table` to its plot panel's title and reference line position."""
    return {row.measure: (row.label, reference_value) for row in table.itertuples()}


def _plot_bias(table: pd.DataFrame) -> Figure | None:
    """Plot relative bias by scenario and method, with one panel per measure."""
    table = drop_rarely_estimable(table)
    table = _add_monte_carlo_intervals(table, table["relative_bias"], table["monte_carlo_error"])
    figure = plot_estimate_panels(
        table, "scenario", "method", _build_panels(table, reference_value=0)
    )
    if figure:
        figure.supxlabel("Bias (% of the true value)")
    return figure


def _plot_coverage(table: pd.DataFrame) -> Figure | None:
    """Plot the coverage of 95% confidence intervals, by scenario and method.

    Coverage is of the method's "limit": the value that it estimates in a very large sample. This
    differs from the true value if the method is biased.
    """
    table = drop_rarely_estimable(table)
    coverage = table["covers_limit"]
    replicate_count = table["repeats"]
    standard_error = (coverage * (1 - coverage) / replicate_count) ** 0.5
    table = _add_monte_carlo_intervals(table, coverage, standard_error)
    table[["lower", "upper"]] = table[["lower", "upper"]].clip(0, 100)
    figure = plot_estimate_panels(
        table, "scenario", "method", _build_panels(table, reference_value=95)
    )
    if figure:
        figure.supxlabel("Intervals that cover the method's own limit (%)")
    return figure


REPORT_SPEC = ReportSpec(
    "Simulation study",
    (
        SectionSpec(
            "Bias and coverage",
            "Each method develops a model, whose mean risks are compared with the true ones, and "
            "validates a fixed model. Ignoring drop-in takes follow-up as it was seen. Offsets is "
            "the study's own method. Weighting censors at the first change and weights for that.",
            (
                FigureSpec(
                    "bias",
                    "Bias",
                    "The truth is what a very large cohort shows when nobody's treatment changes. "
                    "Lines are 95% Monte Carlo intervals.",
                    (tables.SIMULATION,),
                    _plot_bias,
                ),
                FigureSpec(
                    "coverage",
                    "Coverage of 95% intervals",
                    "A method's limit is what it gives in the very large cohort. An interval can "
                    "cover that and still miss the truth, if the method is biased.",
                    (tables.SIMULATION,),
                    _plot_coverage,
                ),
                TableSpec(
                    tables.SIMULATION,
                    "All results",
                    "A repeat flags miscalibration if its interval excludes 1.",
                    view=_format_results,
                ),
            ),
        ),
    ),
    build_overview,
    estimand="Each true risk is the net risk of the simulated outcome, which treats competing "
    "events as censoring, if treatment stays as it was at baseline.",
)
