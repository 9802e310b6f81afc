"""Report section on the fitted model: sample size, functional forms, coefficients and equation."""

from functools import partial

import numpy as np
import pandas as pd

from chariot.analyses import full_equation as tables
from chariot.analyses import schemas
from chariot.analyses.functional_forms import FittedForm
from chariot.analyses.term_labels import INTERACTION_SEPARATOR
from chariot.report.figures.model import plot_ratios
from chariot.report.formatting import (
    TableFormatter,
    format_intervals,
    format_number,
    format_table,
    pivot_cells,
)
from chariot.report.specs import FigureSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.terminology import get_terminology
from chariot.stats.formula.r_expressions import format_full_precision
from chariot.tables import TableSchema

REQUIRED_SIZE_ROUNDING = 10
FORM_LABELS = {
    FittedForm.LINEAR: "linear",
    FittedForm.SPLINE: "restricted cubic spline",
    FittedForm.POWERS: "fractional polynomial",
    FittedForm.LOGARITHM: "logarithm",
    FittedForm.CATEGORY: "category",
    FittedForm.FLAG: "yes or no",
    FittedForm.IN_INTERACTIONS: "in interactions only",
    FittedForm.INTERACTION: "interaction",
    FittedForm.LEFT_OUT: "left out",
}
SAMPLE_SIZE_LABELS = {
    "patients": "Development patients",
    "events": "Their events",
    "parameters_in_formula": "Parameters in the formula",
    "patients_needed": "Patients needed for the formula",
    "share": "Share of that size reached",
    "parameters_fitted": "Parameters fitted",
    "patients_needed_as_fitted": "Patients needed for those",
    "share_as_fitted": "Share of that second size reached",
}


def _format_full_precision(numbers: pd.Series) -> pd.Series:
    """Format numbers with enough digits to reproduce predictions; missing values become ""."""
    return numbers.map(format_full_precision, na_action="ignore").astype(object).fillna("")


def _create_column_view(*columns: str, **aliases: str) -> TableFormatter:
    """Return a formatter that shows `columns` at full precision and drops empty columns.

    `aliases` maps a display heading to the name of an additional column.
    """

    def format_columns(table: pd.DataFrame) -> pd.DataFrame:
        frame = table[["group", *columns, *aliases.values()]].dropna(axis="columns", how="all")
        frame = frame.assign(
            **{name: _format_full_precision(frame[name]) for name in frame.select_dtypes("number")}
        )
        return frame.rename(columns={column: alias for alias, column in aliases.items()})

    return format_columns


def _format_example_person(table: pd.DataFrame) -> pd.DataFrame:
    """Format the predictor values of the worked example's patient, with one column per group."""
    values = table["level"].where(table["level"].notna(), _format_full_precision(table["value"]))
    return pivot_cells(table.assign(predictor=table["label"]), ["predictor"], "group", values)


def _set_common_calendar_time(table: pd.DataFrame) -> pd.DataFrame:
    """Set `held_at` to its latest value over the patient groups, as the saved model does.

    `held_at` is the calendar time at which a group's development data end. Predictions for later
    dates use this value instead of extrapolating the trend.
    """
    return table.assign(held_at=table["held_at"].max())


_format_equation_terms = _create_column_view(
    "term", "coefficient", "example_value", "example_product", "note"
)

EQUATION_SPECS = (
    TableSpec(
        tables.BASELINE,
        "The full equation",
        "Net risk = 1 − exp(−cumulative hazard × exp(LP − centre)), which is 1 − survival raised "
        "to the power exp(LP − centre). LP, the linear predictor, is the sum of each coefficient "
        "times its term. The baseline is that of someone whose LP equals the centre, a round "
        "number that is not the mean. Coefficients and log cumulative hazards are means over any "
        "imputations.",
        view=_create_column_view("years", "centre", "cumulative_hazard", "survival", "note"),
    ),
    TableSpec(
        tables.INCIDENCE,
        "The full equation of cumulative incidence",
        "Each cause has a linear predictor (LP): the sum of each of its coefficients times its "
        "term. Let r = exp(outcome's LP − centre) and s = exp(competing LP − competing centre). "
        "For each step from one row of the baseline hazards to the next, let A and B be the "
        "outcome's and the competing hazard at its start, a = r × the rise in A, and b = s × the "
        "rise in B. The step adds exp(−r × A − s × B) × (1 − exp(−a − b)) × a / (a + b) to the "
        "risk, or 0 if a is 0. Add up the steps from day 0 to the horizon's day. The centres are "
        "round numbers, not means, and any imputations are pooled.",
        view=_create_column_view("years", "day", "centre", "competing_centre", "note"),
    ),
    TableSpec(
        tables.HAZARDS,
        "The equation's baseline hazards",
        "Cumulative hazards for someone whose LPs equal the centres, and the worked example's "
        "running total. The rows are the steps of the calculation: use only a horizon's day as an "
        "end point, because the hazards on other days may be interpolated.",
        view=_create_column_view("day", "outcome_hazard", "competing_hazard", "example_risk"),
        is_collapsed=True,
    ),
    TableSpec(
        tables.INTERCEPT,
        "The full equation",
        "Risk = 1 / (1 + exp(−(intercept + LP))). LP, the linear predictor, is the sum of each "
        "coefficient times its term. The intercept and coefficients are means over any "
        "imputations.",
        view=_create_column_view("intercept"),
    ),
    TableSpec(
        tables.DEFINITIONS,
        "The equation's terms",
        "Square brackets hold a predictor's value. log is the natural logarithm, pmax(x, 0) is "
        "the greater of x and 0, and a comparison is 1 if true and otherwise 0. Any spline is a "
        "restricted cubic spline, scaled as in R's rms, whose first part is the value itself. The "
        "file has the same arithmetic on the columns' own names, to paste into R.",
        view=_create_column_view("term", "definition", meaning="label"),
        is_collapsed=True,
    ),
    TableSpec(
        tables.CALENDAR,
        "Calendar time in the equation",
        "The development data end here. Use this value for anyone later, or of unknown date.",
        derive_columns=_set_common_calendar_time,
        view=_create_column_view(predictor="label", held_at="held_at"),
    ),
    TableSpec(
        tables.PERSON,
        "A worked example: the person",
        "An invented person, made of means and commonest levels. If the study records age, they "
        "are those of the middle age band. For a yes or a no, the value is 1 or 0.",
        view=_format_example_person,
        is_collapsed=True,
    ),
    TableSpec(
        tables.COEFFICIENTS,
        "The equation's coefficients, and the example's terms",
        "× multiplies the terms on either side. The products add up to the example's LP. "
        "A coefficient marked as not estimable is the one that the model uses, but is no finding.",
        view=_format_equation_terms,
        is_collapsed=True,
    ),
    TableSpec(
        tables.COMPETING_COEFFICIENTS,
        "The competing event's coefficients, and the example's terms",
        "The products add up to the example's competing LP.",
        view=_format_equation_terms,
        is_collapsed=True,
    ),
    TableSpec(
        tables.INCIDENCE,
        "A worked example: the cumulative incidence",
        "The equation above, at the example's LPs. Risks run from 0 to 1.",
        view=_create_column_view(
            "years",
            LP="example_linear_predictor",
            competing_LP="example_competing_linear_predictor",
            risk="example_risk",
        ),
    ),
    TableSpec(
        tables.INTERCEPT,
        "A worked example: the risk",
        "The equation above, at the example's LP. Risks run from 0 to 1.",
        view=_create_column_view("intercept", LP="example_linear_predictor", risk="example_risk"),
    ),
    TableSpec(
        tables.BASELINE,
        "A worked example: the risk",
        "The equation above, at the example's LP. Risks run from 0 to 1.",
        view=_create_column_view(
            "years",
            "centre",
            "cumulative_hazard",
            LP="example_linear_predictor",
            risk="example_risk",
        ),
    ),
)


def _round_required_sizes(table: pd.DataFrame) -> pd.DataFrame:
    """Round the required sample sizes to the nearest multiple of `REQUIRED_SIZE_ROUNDING`."""
    required_sizes = table[["patients_needed", "patients_needed_as_fitted"]]
    rounded_sizes = (required_sizes / REQUIRED_SIZE_ROUNDING).round() * REQUIRED_SIZE_ROUNDING
    return table.assign(**rounded_sizes)


def format_size_ratio(ratio: float) -> str:
    """Format actual / required sample size as a percentage, rounded down so 99.9% is not 100%."""
    return f"{np.floor(100 * ratio):,.0f}%" if np.isfinite(ratio) else "–"


def _format_sample_sizes(table: pd.DataFrame) -> pd.DataFrame:
    """Format the actual and required sample sizes, with one column per model, such as women's.

    `share` is the actual size divided by the size that the full formula requires. The `_as_fitted`
    versions exclude any terms dropped in fitting, and are shown only if some were dropped.
    """
    # A count that disclosure control has replaced with text, such as "<10", becomes NaN.
    patients = pd.to_numeric(table["patients"], errors="coerce")
    ratios = {
        f"share{suffix}": (patients / table[f"patients_needed{suffix}"]).map(format_size_ratio)
        for suffix in ("", "_as_fitted")
    }
    frame = table.assign(**ratios)[["group", *SAMPLE_SIZE_LABELS]]
    if table["parameters_fitted"].equals(table["parameters_in_formula"]):
        frame = frame.drop(columns=["patients_needed_as_fitted", "share_as_fitted"])
    long_table = frame.rename(columns=SAMPLE_SIZE_LABELS).melt("group", var_name="size")
    cells = long_table["value"].map(format_number)
    return pivot_cells(long_table, row_keys=["size"], column_key="group", cells=cells)


def _format_functional_forms(table: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each predictor's functional form, with one column per model, such as women's.

    Interactions are listed last. A dash marks a term that is absent from a model.
    """
    is_interaction = table["kind"] == FittedForm.INTERACTION
    # For an interaction, `detail` is the other variable. Otherwise it is text such as the knots.
    details = table["detail"].astype(object).fillna("")
    detail_suffixes = (", " + details).where(~is_interaction & (details != ""), "")
    interaction_names = details + INTERACTION_SEPARATOR + table["predictor"]
    forms = table.assign(
        predictor=table["predictor"].mask(is_interaction, interaction_names),
        form=table["kind"].map(FORM_LABELS) + detail_suffixes,
    )
    forms = forms.loc[is_interaction.sort_values(kind="stable").index]
    forms = forms.groupby(["predictor", "group"], sort=False)["form"].agg("; ".join).reset_index()
    wide_table = pivot_cells(forms, row_keys=["predictor"], column_key="group", cells=forms["form"])
    return wide_table.replace("", "–")


def _format_coefficients(table: pd.DataFrame) -> pd.DataFrame:
    """Format each term's coefficient and interval, with one column per model, such as women's."""
    return pivot_cells(table, ["term"], "group", format_intervals(table))


def _describe_model(released: TableMapping) -> str:
    """Return the introduction to the model section, which states the estimand.

    The result tables (`released`) include `IMPUTATION_TRACE` only if values were imputed, and
    `EFFECT_SIZES` only if the model has offsets for treatment changes.
    """
    imputation_clause = " of each imputation" if schemas.IMPUTATION_TRACE in released else ""
    model = get_terminology(released).model
    text = (
        f"{model[0].upper()}{model[1:]} is fitted to the development patients{imputation_clause}."
    )
    if schemas.EFFECT_SIZES not in released:
        return f"{text} It predicts risk under the care that they went on to have."
    return (
        f"{text} Changes in treatment enter as fixed offsets, so it predicts the "
        "risk if nothing changes."
    )


def _build_ratio_specs(
    table: TableSchema, title: str, ratio_name: str
) -> tuple[TableSpec, FigureSpec]:
    """Return the specifications of a table of hazard or odds ratios, and of its figure."""
    text = "Each level against its reference, and each number's upper against its lower quartile"
    return (
        TableSpec(table, title, f"{text}."),
        FigureSpec(
            table.name,
            title,
            f"{text}; by age, if that is in the model. These are associations that predict, and "
            "are not effects of intervening. $ratio_note",
            (table,),
            partial(plot_ratios, ratio_name=ratio_name),
            split_by=("group",),
        ),
    )


MODEL_SECTION = SectionSpec(
    "The model",
    _describe_model,
    (
        TableSpec(
            schemas.SAMPLE_SIZE,
            "Sample size",
            "The size used, beside the size that Riley's criteria ask for at the chosen shrinkage. "
            "Below 100%, expect more overfitting than was aimed for.$fitted_events_note",
            derive_columns=_round_required_sizes,
            view=_format_sample_sizes,
        ),
        TableSpec(
            schemas.FITTED_FORMS,
            "The predictors as they were fitted",
            "Each predictor's form, and then any interactions. Knots are rounded here, and are in "
            "full in the equation.",
            view=_format_functional_forms,
            is_collapsed=True,
        ),
        TableSpec(
            schemas.SIMPLIFICATIONS,
            "Where the model departs from its formula",
            "Terms that simplification removed, that these data could not estimate, or that the "
            "released model withholds.",
            view=format_table,
            is_collapsed=True,
        ),
        TableSpec(
            schemas.COEFFICIENTS,
            "Coefficients",
            "$coefficient_scale for one unit of each term. Any imputations are pooled by Rubin's "
            "rules. The parts of a spline have a meaning only together. An interval is withheld "
            "if its width would reveal the events of a withheld level. Shrunken coefficients "
            "have no intervals.",
            view=_format_coefficients,
            is_collapsed=True,
        ),
        TableSpec(
            schemas.COMPETING_COEFFICIENTS,
            "Coefficients of the competing event",
            "Log cause-specific hazard ratios of the competing event. A predictor that raises this "
            "hazard lowers the outcome's cumulative incidence, other things being equal.",
            view=_format_coefficients,
            is_collapsed=True,
        ),
        *_build_ratio_specs(schemas.HAZARD_RATIOS, "$ratio_title", "Hazard ratio"),
        *_build_ratio_specs(schemas.ODDS_RATIOS, "Odds ratios", "Odds ratio"),
        *EQUATION_SPECS,
    ),
)
