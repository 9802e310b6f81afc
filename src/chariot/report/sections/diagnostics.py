"""Report sections on additional measures, counterfactual checks, stability and competing risks."""

from functools import partial

import pandas as pd

from chariot.analyses import schemas
from chariot.report.figures.calibration import plot_calibration_comparison
from chariot.report.figures.model import plot_competing_event_bias, plot_instability
from chariot.report.formatting import (
    create_last_horizon_view,
    create_measure_rows_view,
    format_p_value,
    format_percentage,
    format_table,
    pivot_cells,
    select_last_horizon,
    select_measures,
)
from chariot.report.sections.design import create_section_introduction, get_validation_design
from chariot.report.sections.validation import PRIMARY_MEASURES
from chariot.report.specs import FigureSpec, SectionSpec, TableMapping, TableSpec
from chariot.report.summary import index_by_label
from chariot.stats.cox.proportional_hazards import GLOBAL_TEST_LABEL


def _format_proportional_hazards_tests(table: pd.DataFrame) -> pd.DataFrame:
    """Format the proportional hazards tests, with one row per model term and the global test last.

    There is one column for each separately modelled patient group, such as women and men.
    """
    cells = [
        f"χ² {row.chi_squared:,.1f} on {row.degrees_of_freedom}, p {format_p_value(row.p)}"
        if pd.notna(row.chi_squared)
        else "–"
        for row in table.itertuples()
    ]
    wide = pivot_cells(table, ["term"], "group", pd.Series(cells, table.index))
    return wide.sort_values("term", key=lambda terms: terms == GLOBAL_TEST_LABEL, kind="stable")


def _format_effect_sensitivity(table: pd.DataFrame) -> pd.DataFrame:
    """Format a sensitivity analysis in which the assumed treatment effects are scaled.

    There is one column per `multiple`, the factor applied to the assumed log hazard ratios. Rows
    are performance measures at the longest horizon.
    """
    table = select_last_horizon(table)
    return create_measure_rows_view("multiple", "group")(
        table.assign(multiple=table["multiple"].map("× {:g}".format))
    )


def _describe_max_risk_change(released: TableMapping) -> str:
    """Describe the largest relative change in mean risk when the treatment effects are scaled.

    `multiple` is the factor applied to the assumed log hazard ratios, so 1 is the main analysis.
    """
    means = select_last_horizon(select_measures(released[schemas.EFFECT_SIZES], ["mean_risk"]))
    reference_means = means[means["multiple"] == 1].set_index("group")["estimate"]
    relative_change = (means["estimate"] / means["group"].map(reference_means) - 1).dropna()
    if relative_change.empty:
        return ""
    row_index = relative_change.abs().idxmax()
    row = means.loc[[row_index]].assign(multiple_text=f"× {means['multiple'][row_index]:g}")
    label = index_by_label(row, keys=("group", "multiple_text")).index[0]  # such as "Women, × 2"
    return (
        "Compared with the assumed effects, the largest relative change in mean risk is "
        f"{relative_change[row_index]:+.1%} ({label})."
    )


def _describe_bootstrap_refits(released: TableMapping) -> str:
    """Describe whether and how the model was refitted in bootstrap samples.

    This is inferred from which result tables are in `released`.
    """
    imputation_clause = " in the first imputation" if schemas.IMPUTATION_TRACE in released else ""
    if schemas.INSTABILITY not in released and schemas.OPTIMISM not in released:
        return f"The fit is checked{imputation_clause}. It was not refitted on bootstrap samples."
    if schemas.REIMPUTATION in released:
        return (
            "The model is developed again on bootstrap samples of the development patients. Each "
            "sample is imputed again, in the groups that the table of imputed samples lists."
        )
    is_main_validation = get_validation_design(released).endswith("bootstrap")
    terms_text = "chosen again" if is_main_validation else "held fixed"
    return (
        "The model is refitted on bootstrap samples of the development "
        f"patients{imputation_clause}. "
        f"Its terms and knots are {terms_text}."
    )


def _format_instability_indices(table: pd.DataFrame) -> pd.DataFrame:
    """Format the instability of predicted risks over bootstrap refits, as percentages.

    The columns are the mean absolute difference from the original risk, and the proportion of
    refits that move a patient across the treatment threshold.
    """
    crossing_heading = f"Refits that cross {format_percentage(table['threshold'].iloc[0])} (%)"
    columns_by_heading = {
        "Mean absolute difference (points)": "difference",
        crossing_heading: "crossing",
    }
    return table[["group", "years", "patients"]].assign(
        **{heading: 100 * table[name] for heading, name in columns_by_heading.items()}
    )


def _format_competing_event_bias(table: pd.DataFrame) -> pd.DataFrame:
    """Select and label the columns that compare net risk with cumulative incidence.

    Net risk (`ignoring`) censors competing deaths; cumulative incidence (`allowing`) does not.
    """
    headings = {
        "ignoring": "Net risk",
        "allowing": "Cumulative incidence",
        "overstated_percent": "Relative overestimate (%)",
    }
    return table[["group", "age", "years", "patients", *headings]].rename(columns=headings)


ADDITIONAL_MEASURES_SECTION = SectionSpec(
    "Further measures",
    lambda released: (
        "The same patients, by other measures"
        + (
            " and with the inputs that a clinic would have"
            if schemas.DEPLOYED_PERFORMANCE in released
            else ""
        )
        + "."
    ),
    (
        TableSpec(
            schemas.FURTHER_PERFORMANCE,
            "$additional_measures_title",
            "A lower Brier score is better. $additional_measures_note",
            view=create_measure_rows_view("group"),
        ),
        TableSpec(
            schemas.DEPLOYED_PERFORMANCE,
            "Ideal and deployed performance",
            "Imputation sees the outcome, so it gives ideal performance. Deployed predictions "
            "replace a missing input with a typical value. Both are of the final model, with no "
            "correction for optimism.",
            view=create_last_horizon_view(
                "inputs", "group", measures=(*PRIMARY_MEASURES, "mean_risk")
            ),
        ),
    ),
)

COUNTERFACTUAL_SECTION = SectionSpec(
    "Is the counterfactual right?",
    create_section_introduction(
        "Counterfactual calibration assumes the effects of changes in treatment, and cannot test "
        "them: a model fitted with wrong effects still looks calibrated when it is validated with "
        "the same ones."
    ),
    (
        TableSpec(
            schemas.ESTIMATED_EFFECTS,
            "Effects as the data show them, beside those assumed",
            "Hazard ratios of each change during follow-up, fitted jointly with the model's terms "
            "and each exposure's baseline status, and pooled over imputations. "
            "They are confounded: people change treatment because their health "
            "has changed, so a drug that works can look useless or harmful. A gap from the assumed "
            "effect does not show that it is wrong, and is no reason to replace it.",
            view=lambda table: format_table(
                table.assign(effect=table["effect"].str.replace("_", " "))
            ),
        ),
        TableSpec(
            schemas.EFFECT_SIZES,
            "Risk under other effect sizes",
            "The first imputation, refitted and revalidated with each log hazard ratio multiplied. "
            "The change in mean risk shows how much rests on the effects. Observed/expected is "
            "judged under the same effects, so it is no evidence for them.",
            view=_format_effect_sensitivity,
            build_note=_describe_max_risk_change,
        ),
        TableSpec(
            schemas.ROUTE_PERFORMANCE,
            "A second route: inverse probability weighting",
            "Follow-up is censored at the first change of treatment, and those who "
            "remain are weighted up. This assumes no effect size, but does assume that recorded "
            "predictors explain who changes. Agreement supports both routes.",
            view=create_last_horizon_view("route", "group", measures=PRIMARY_MEASURES),
        ),
        TableSpec(
            schemas.ROUTE_CURVES,
            "Smooth calibration by each route",
            "Observed risk on a grid of predicted risks: pooled over imputations.",
        ),
        FigureSpec(
            "routes",
            "Calibration by each route",
            "Weighting discards events after a change, so expect its curve to be the less certain.",
            (schemas.ROUTE_CURVES,),
            partial(plot_calibration_comparison, by="route"),
            split_by=("years",),
        ),
        TableSpec(
            schemas.WEIGHTS,
            "The weights",
            "The mean weight times the number unchanged should be near the number followed, and a "
            "little above it by mid-period. A small effective share means that a few dominate.",
            view=format_table,
            is_collapsed=True,
        ),
    ),
)

STABILITY_SECTION = SectionSpec(
    "How sure is the model?",
    _describe_bootstrap_refits,
    (
        TableSpec(
            schemas.OPTIMISM,
            "Optimism",
            "Performance in the development patients, less what refits gain on their own samples.",
            view=format_table,
        ),
        TableSpec(
            schemas.REIMPUTATION,
            "Imputed samples",
            "The number of bootstrap samples that were imputed again before they were fitted.",
            view=format_table,
            is_collapsed=True,
        ),
        TableSpec(
            schemas.INSTABILITY,
            "Instability of individual risks",
            "How far refits move the risks of a random sample of the patients who were judged, and "
            "how often they move one across the treatment threshold. Any calendar time is the last "
            "date of entry, as it is in a prediction.",
            view=_format_instability_indices,
        ),
        TableSpec(
            schemas.INSTABILITY_BANDS,
            "Instability by original risk",
            "Means over bands of patients of each one's centiles: 2.5, 25, 50, 75 and 97.5.",
        ),
        FigureSpec(
            "instability",
            "Instability",
            "Each point is the mean over a band of patients. Narrow bands mean a stable model.",
            (schemas.INSTABILITY_BANDS,),
            plot_instability,
            split_by=("group",),
        ),
        TableSpec(
            schemas.PROPORTIONAL_HAZARDS,
            "Proportional hazards",
            "Score tests on Schoenfeld residuals of the outcome's hazard, against Kaplan-Meier "
            "time. In a very large cohort they detect departures too small to matter, so read them "
            "beside calibration at each horizon.",
            view=_format_proportional_hazards_tests,
            is_collapsed=True,
        ),
    ),
)

COMPETING_EVENTS_SECTION = SectionSpec(
    "Death from other causes",
    "The study's model treats other deaths as censoring, so it predicts the risk of someone who "
    "cannot die of anything else. A second Cox model, of those deaths, gives the absolute risk.",
    (
        TableSpec(
            schemas.OTHER_DEATHS,
            "Mean risk, ignoring and allowing for other deaths",
            "In the validation patients of the first imputation, by age at entry.",
            view=_format_competing_event_bias,
        ),
        FigureSpec(
            "other_deaths",
            "How much ignoring other deaths overstates risk",
            "The figure above each pair of bars is the relative overstatement.",
            (schemas.OTHER_DEATHS,),
            plot_competing_event_bias,
        ),
    ),
)
