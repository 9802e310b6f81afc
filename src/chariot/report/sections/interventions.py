"""Report sections on assumed intervention effects, a worked example and validation at visits."""

from collections.abc import Iterator
from math import exp

import pandas as pd
from matplotlib.figure import Figure

from chariot.analyses import schemas
from chariot.models.prediction_input import HEIGHT, WEIGHT
from chariot.report.figures.calibration import plot_calibration_panels
from chariot.report.figures.model import plot_causal_graph
from chariot.report.formatting import (
    CONCORDANCE,
    format_intervals,
    format_number,
    pivot_cells,
    select_measures,
)
from chariot.report.sections.design import create_section_introduction
from chariot.report.sections.validation import build_calibration_specs
from chariot.report.specs import FigureSpec, SectionSpec, TableMapping, TableSpec
from chariot.stats.formula.r_expressions import format_full_precision
from chariot.study import StudyConfig
from chariot.study.base import DAYS_PER_YEAR
from chariot.study.cohort import Predictor
from chariot.study.horizons import format_horizon, format_risk_label
from chariot.tables import TableSchema
from chariot.validation.visits import ALL_FACTORS_LABEL, RISK_LAYER_LABEL

EFFECTS_TABLE = TableSchema("effects", ("layer", "change", "scale", "ratio"))
INTERVENTION_CHANGES = TableSchema("intervention_changes", ("intervention", "factor", "change"))
CAUSAL_GRAPH = TableSchema("causal_graph", ("cause", "effect"))
EXAMPLE_PERSON = TableSchema("example_person", ("visit", "predictor", "level"))


OFFSET_LAYER_LABEL = "Risk layer"


def _build_effects_table(study: StudyConfig, _: TableMapping) -> pd.DataFrame:
    """Tabulate the effects that are taken from the configuration, not estimated, as ratios.

    The `layer` column names the stage of prediction that uses an effect:

    - "Risk layer" is the Cox model, in which treatment changes are offsets.
    - "Intervention layer" adjusts its risk for a change in a risk factor, such as blood pressure.
    """

    def iter_rows() -> Iterator[tuple[str, str, str, float]]:
        """Yield each effect's model layer, description, scale (such as odds ratio) and value."""
        for name, log_ratio in study.model.log_hazard_ratios.items():
            yield (
                OFFSET_LAYER_LABEL,
                name.replace("_", " ").capitalize(),
                "hazard ratio",
                exp(log_ratio),
            )
        for name, factor in study.interventions.select_available(study.columns).factors.items():
            # `steps` are changes between the levels of a categorical factor. `effect` is per unit
            # of a continuous factor, and applies between `floor` and `cap`.
            changes = {step.label: step.effect for step in factor.steps}
            if factor.effect:
                bounds = {"floor": factor.floor, "cap": factor.cap}
                limits = [
                    f"{kind} {bound:g}" for kind, bound in bounds.items() if bound is not None
                ]
                label = f"{study.columns[name].title}, per {factor.unit or 'unit'}"
                changes[label + (f" ({', '.join(limits)})" if limits else "")] = factor.effect
            for label, effect in changes.items():
                ratio = exp(effect.log_ratio_per_unit)
                yield "Intervention layer", label, f"{effect.scale} ratio", ratio

    return pd.DataFrame(iter_rows(), columns=["layer", "change", "scale", "ratio"])


def _build_intervention_changes(study: StudyConfig, _: TableMapping) -> pd.DataFrame:
    """Tabulate the change that each intervention makes to each modifiable risk factor."""
    rows = []
    for intervention in study.interventions.select_available(study.columns).named.values():
        label = intervention.label
        # If the user chooses an amount, such as kilograms lost, the changes are per unit of it.
        if intervention.amount:
            # `over_height_squared` converts an amount in kg to a change in BMI, in kg/m².
            label += f", per {intervention.amount.unit}" + (
                "/m²" if intervention.amount.over_height_squared else ""
            )
        # `intervention.changes` has the change in each continuous factor. `intervention.moves` has
        # the old and new level of each categorical factor.
        changes = {name: f"{change:.4g}" for name, change in intervention.changes.items()}
        changes |= {name: " to ".join(levels) for name, levels in intervention.moves.items()}
        rows += [
            (label, study.columns[name].title_with_unit, text) for name, text in changes.items()
        ]
    return pd.DataFrame(rows, columns=["intervention", "factor", "change"])


def _build_causal_edges(study: StudyConfig, _: TableMapping) -> pd.DataFrame | None:
    """Tabulate the causal graph's edges, or return None if the study lacks a risk factor in it."""
    if study.interventions.find_unavailable(study.columns):
        return None  # the graph would show factors that this model lacks
    edges = [(node.cause, effect) for node in study.interventions.graph for effect in node.effects]
    return pd.DataFrame(edges, columns=["cause", "effect"])


def _build_example_person(study: StudyConfig, released: TableMapping) -> pd.DataFrame | None:
    """Tabulate the example person's predictors at each visit, carrying unchanged values forward.

    The person is invented, and defined in the settings. Returns None if the result tables
    (`released`) have no risks for this example.
    """
    if schemas.EXAMPLE not in released:
        return None
    columns = {HEIGHT.name: HEIGHT, WEIGHT.name: WEIGHT} | study.columns
    person: dict[str, float | str] = {}
    rows = []
    for visit in study.interventions.example:
        person |= visit.person
        rows += [
            (
                visit.label,
                columns[name].title_with_unit,
                _format_predictor_value(value, columns[name]),
            )
            for name, value in person.items()
            if name in columns
        ]
    return pd.DataFrame(rows, columns=EXAMPLE_PERSON.columns)


def _format_predictor_value(value: float | str, predictor: Predictor) -> str:
    """Format a value for display: a level as is, a binary value as yes or no, a number in full."""
    if isinstance(value, str):
        return value
    return (
        (schemas.YES if value else schemas.NO)
        if predictor.type == "flag"
        else format_full_precision(value)
    )


def _format_visit_labels(table: pd.DataFrame) -> pd.Series:
    """Return a label for each row's follow-up visit, such as `Visit 2, after 2 years`.

    The time is omitted if `day` is missing, as it is in tables written by version 0.1.0.
    """

    def format_visit_time(day: float) -> str:
        """Describe the days since cohort entry, in years if `day` is an anniversary of entry."""
        if pd.isna(day):
            return ""
        years = round(day / DAYS_PER_YEAR)
        is_anniversary = years and abs(day - years * DAYS_PER_YEAR) < 1
        return f", after {format_horizon(years)}" if is_anniversary else f", on day {day:,.0f}"

    return table["visit"].map("Visit {}".format) + table["day"].map(format_visit_time)


def _format_example_risks(table: pd.DataFrame) -> pd.DataFrame:
    """Format the example person's risk as a percentage, for each visit and scenario."""
    heading = format_risk_label(table["years"].iloc[0])
    visit = table["visit"].mask(table["visit"].duplicated(), "")  # show each visit's label once
    # A risk is missing if disclosure control withheld it.
    risk = table["risk"].map("{:.2%}".format, na_action="ignore").astype(object).fillna("withheld")
    return pd.DataFrame({"visit": visit, "scenario": table["label"], heading: risk})


def _format_visit_performance(table: pd.DataFrame) -> pd.DataFrame:
    """Format performance at follow-up visits, with one column per measure.

    "slope" is the calibration slope of the whole prediction. "slope_of_change" is the calibration
    slope of its adjustment for changes in risk factors since cohort entry.
    """
    table = select_measures(
        table, (CONCORDANCE, "slope", "observed_over_expected", "slope_of_change")
    )
    table = table.assign(
        visit=_format_visit_labels(table), horizon=table["years"].map(format_horizon)
    )
    row_keys = ["group", "visit", "prediction", "horizon", "patients"]
    return pivot_cells(table, row_keys, column_key="label", cells=format_intervals(table))


def _plot_visit_calibration(
    risk_groups: pd.DataFrame, curve: pd.DataFrame, measures: pd.DataFrame
) -> Figure | None:
    """Plot the Cox model's calibration at odd-numbered follow-up visits, one panel per visit.

    `risk_groups` has observed risk by quantile of predicted risk, `curve` the smooth curves, and
    `measures` the performance estimates.
    """

    def select_rows(table: pd.DataFrame) -> pd.DataFrame:
        """Select the Cox model's rows at odd-numbered visits, and add panel titles as `level`."""
        if table.empty:
            return table
        is_cox_model = table["prediction"] == RISK_LAYER_LABEL
        table = table[is_cox_model & (table["visit"] % 2 == 1)]
        return table.assign(level=_format_visit_labels(table))

    return plot_calibration_panels(
        select_rows(risk_groups), select_rows(curve), column_count=3, measures=select_rows(measures)
    )


def _plot_factor_calibration(
    risk_groups: pd.DataFrame, curve: pd.DataFrame, measures: pd.DataFrame
) -> Figure | None:
    """Plot calibration at the first follow-up visit, with one panel per modifiable risk factor.

    Each prediction is the risk at cohort entry, adjusted for the factor's change since entry.
    `risk_groups` has observed risk by quantile of predicted risk, `curve` the smooth curves, and
    `measures` the performance estimates.
    """

    def select_rows(table: pd.DataFrame) -> pd.DataFrame:
        """Select the first visit's rows whose predictions are adjusted for a factor's change."""
        if table.empty:
            return table
        is_adjusted = table["prediction"] != RISK_LAYER_LABEL  # that label marks unadjusted risks
        return table[is_adjusted & (table["visit"] == 1)]

    return plot_calibration_panels(
        select_rows(risk_groups),
        select_rows(curve),
        by="prediction",
        column_count=3,
        measures=select_rows(measures),
    )


def _describe_first_visit(released: TableMapping) -> str:
    """Return a figure note that dates the first follow-up visit: `Visit 1, after 1 year.`"""
    table = released[schemas.VISIT_PERFORMANCE]
    labels = _format_visit_labels(table[table["visit"] == 1]).unique()
    return "".join(f"{label}." for label in labels)  # empty if no row is for the first visit


INTERVENTIONS_SECTION = SectionSpec(
    "Risk under intervention",
    "Nothing here is fitted. Each effect from a trial or another study is applied on its declared "
    "scale: $effect_method",
    (
        TableSpec(
            EFFECTS_TABLE,
            "The assumed effects",
            "${offset_note}The intervention layer's are the direct effects of each factor.",
            build=_build_effects_table,
            view=lambda table: table.assign(ratio=[format_number(r, 5) for r in table["ratio"]]),
        ),
        TableSpec(
            INTERVENTION_CHANGES,
            "What each intervention changes",
            "These are total changes, which are not propagated further.",
            build=_build_intervention_changes,
            view=lambda table: pivot_cells(table, ["intervention"], "factor", table["change"]),
        ),
        TableSpec(
            CAUSAL_GRAPH,
            "The causal graph",
            "One row for each arrow.",
            build=_build_causal_edges,
        ),
        FigureSpec(
            "causal_graph",
            "The causal graph",
            "Interventions act on the outcome through the modifiable factors. Black arrows are the "
            "direct effects in the table of assumed effects.",
            (CAUSAL_GRAPH,),
            plot_causal_graph,
        ),
        TableSpec(
            EXAMPLE_PERSON,
            "An example of intervening: the person",
            "An invented person, who has none of the model's yes-or-no predictors unless it is "
            "listed here.",
            build=_build_example_person,
            view=lambda table: pivot_cells(table, ["predictor"], "visit", table["level"]),
        ),
        TableSpec(
            schemas.EXAMPLE,
            "An example of intervening: the risks",
            "That person's risks from the released model, as they are and under each change.",
            view=_format_example_risks,
        ),
    ),
)

VISITS_SECTION = SectionSpec(
    "Validation at follow-up visits",
    create_section_introduction(
        "At each visit, the model is validated again in the validation patients who are still "
        "followed and were seen since the visit before, in the first imputation. A visit is dated "
        "from entry, and a horizon runs from the visit. Any intervention layer starts from a "
        "factor's baseline value and applies the effect of its change since. "
        f"“{ALL_FACTORS_LABEL}” needs each of them recorded at baseline."
    ),
    (
        *build_calibration_specs(schemas.VISIT_GROUPS, schemas.VISIT_CURVE),
        FigureSpec(
            "visits_risk_layer",
            "The risk layer at later visits",
            "The model is applied to each visit's values, as if that were the first visit.",
            (schemas.VISIT_GROUPS, schemas.VISIT_CURVE, schemas.VISIT_PERFORMANCE),
            _plot_visit_calibration,
            split_by=("years", "group"),
        ),
        FigureSpec(
            "visits_interventions",
            "The intervention layer at the first follow-up visit",
            "Each panel holds the patients whose factor was recorded at baseline.",
            (schemas.VISIT_GROUPS, schemas.VISIT_CURVE, schemas.VISIT_PERFORMANCE),
            _plot_factor_calibration,
            split_by=("years", "group"),
            build_note=_describe_first_visit,
        ),
        TableSpec(
            schemas.VISIT_PERFORMANCE,
            "Performance at visits",
            "Look for a slope of the change near 1, which means that outcomes follow changes in a "
            "factor as its effect says. In routine data those changes are confounded and "
            "measured with error, so another value does not show that the effect is wrong.",
            view=_format_visit_performance,
            is_collapsed=True,
        ),
    ),
)
