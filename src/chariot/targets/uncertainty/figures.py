"""Figures of the variation in individual risks between models."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from chariot.plotting import BLUE, GREY, ORANGE, add_shared_legend, create_panels, split_by_column
from chariot.targets.uncertainty.tables import ALL_ABOVE, ALL_BELOW


def _format_model_titles(models: dict[str, pd.DataFrame]) -> list[str]:
    return [f"Model {name}" for name in models]


def plot_risk_ranges(table: pd.DataFrame, intervals: pd.DataFrame) -> Figure | None:
    """Compare the variation in risk between models with the first model's sampling uncertainty.

    Patients are grouped into 1% bands of risk under the first model. Each other model has a panel:

    - Vertical lines (from `table`) span the central 95% of that model's risks in each band.
    - Shading (from `intervals`) spans the first model's 95% CI, averaged over the band's patients.
    """
    models = split_by_column(table.dropna(subset="lower"), "model")
    if not models:
        return None
    figure, axes = create_panels(
        _format_model_titles(models), column_count=5, height=1.9, sharex=True, sharey=True
    )
    for panel, rows in zip(axes, models.values(), strict=True):
        band_intervals = intervals[intervals["band"].isin(rows["band"])]
        # "band" is the band's lower limit in percent, so adding 0.5 gives its midpoint.
        confidence_limits = (
            band_intervals["band"] + 0.5,
            100 * band_intervals["lower"],
            100 * band_intervals["upper"],
        )
        panel.fill_between(
            *confidence_limits, color="#CCCCCC", lw=0, label="First model's mean 95% CI"
        )
        percentile_limits = (rows["band"] + 0.5, 100 * rows["lower"], 100 * rows["upper"])
        panel.vlines(*percentile_limits, color=BLUE, label="Central 95% of patients")
        max_risk = max(table["upper"].max(), band_intervals["upper"].max())
        panel.set(xlim=0, ylim=(0, 105 * max_risk))  # in percent, with a 5% margin
    figure.supxlabel("Risk by the first model (%)")
    figure.supylabel("Risk (%)")
    add_shared_legend(figure)
    return figure


def plot_risk_histograms(table: pd.DataFrame) -> Figure | None:
    """Plot histograms of the risks that alternative models predict for borderline patients.

    A patient is borderline if the reference model's risk is just below the treatment threshold.
    """
    models = split_by_column(table.dropna(subset="patients"), "model")
    if not models:
        return None
    figure, axes = create_panels(
        _format_model_titles(models), column_count=5, height=1.7, sharex=True, sharey=True
    )
    for panel, rows in zip(axes, models.values(), strict=True):
        # "band" is the lower limit, in percent, of a bin that is 1 percentage point wide.
        panel.bar(rows["band"], rows["patients"], width=0.95, align="edge")
        panel.axvline(100 * rows["threshold"].iloc[0], color=GREY, linewidth=0.7, linestyle="--")
        panel.set_xlim(0, 20)
    figure.supxlabel("Risk (%)")
    figure.supylabel("Patients")
    return figure


def plot_reclassification(table: pd.DataFrame) -> Figure | None:
    """Plot the percentage of patients who cross the treatment threshold when the model changes.

    The last model in `table` is compared with the first. Each bar is a band of risk under the first
    model, named in the column "origin". Patients in the five highest bands start above the
    threshold, so can only move down. The others can only move up.
    """
    is_band = ~table["origin"].isin([ALL_BELOW, ALL_ABOVE])  # these two rows are totals
    table = table[(table["model"] == table["model"].iloc[-1]) & is_band]
    if table["percent"].isna().all():
        return None
    groups = split_by_column(table, "group")
    # One panel per separately modelled group of patients, such as women.
    figure, axes = create_panels(list(groups), column_count=2, height=2.4, sharey=True)
    for panel, rows in zip(axes, groups.values(), strict=True):
        labels = rows["origin"].str.replace(" to ", "–").str.rstrip("%")
        for band_slice, colour, name in (
            (slice(-5), ORANGE, "Up"),
            (slice(-5, None), BLUE, "Down"),
        ):
            panel.bar(
                labels[band_slice], rows["percent"][band_slice].fillna(0), color=colour, label=name
            )
        panel.tick_params(axis="x", labelsize=6, rotation=45)
        panel.set(xlabel="Risk by the first model (%)", ylabel="Cross the threshold (%)")
    add_shared_legend(figure)
    return figure


def plot_yearly_rates(table: pd.DataFrame) -> Figure | None:
    """Plot crude incidence rates by calendar year, with one panel per cohort.

    Each line is a separately modelled group of patients, such as women.
    """
    cohorts = split_by_column(table.dropna(subset="rate"), "cohort")
    groups = list(table["group"].unique())
    if not cohorts:
        return None
    figure, axes = create_panels(list(cohorts), column_count=2, height=2.3)
    for panel, rows in zip(axes, cohorts.values(), strict=True):
        for group, group_rows in split_by_column(rows, "group").items():
            panel.plot(
                group_rows["year"],
                group_rows["rate"],
                "o-",
                color=f"C{groups.index(group)}",
                label=group,
            )
        panel.set(ylim=(0, 1.1 * rows["rate"].max()), xlabel="Calendar year")
        panel.set_ylabel("Events per 1,000 person-years")
        panel.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, steps=[1, 2, 5, 10]))
    add_shared_legend(figure)
    return figure
