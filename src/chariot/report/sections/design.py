"""Report section on the validation design, with bootstrap and cluster results."""

from collections.abc import Callable

import pandas as pd

from chariot.analyses import schemas
from chariot.report.figures.comparison import plot_cluster_forest
from chariot.report.formatting import (
    CONCORDANCE,
    create_measure_columns_view,
    format_estimate,
    format_intervals,
    format_measure_labels,
)
from chariot.report.specs import FigureSpec, SectionSpec, TableMapping, TableSpec
from chariot.study import StudyConfig


def get_split_column_label(study: StudyConfig) -> str:
    """Return the display label of the variable that defines the temporal split or the clusters."""
    column = str(study.split.by)
    return study.columns[column].title_with_unit if column in study.columns else column


def describe_development_patients(study: StudyConfig) -> str:
    """Return a sentence, without its full stop, that identifies the development patients."""
    split = study.split
    cutoff = f"{split.cut:.12g}" if isinstance(split.cut, float) else split.cut
    patients_text = {
        "random": f"a random {100 * split.development:.4g}% of the patients",
        "temporal": f"the patients with {get_split_column_label(study)} up to {cutoff}",
    }.get(split.design, "all the patients")
    return f"The model was developed on {patients_text}"


def describe_folds(study: StudyConfig) -> str:
    """Describe the cross-validation, such as "stratified 10-fold cross-validation"."""
    split = study.split
    repeats_clause = f", repeated {split.repeats} times" if split.repeats > 1 else ""
    return f"stratified {split.folds}-fold cross-validation{repeats_clause}"


def _build_design_table(study: StudyConfig, _: TableMapping) -> pd.DataFrame:
    """Build a one-row table with the name and description of the validation design."""
    method_text = {
        "random": "in the remaining patients",
        "temporal": "in the later patients",
        "cross_validation": f"by {describe_folds(study)}",
        "bootstrap": "by repeating its development in bootstrap samples, to correct for optimism",
        "clusters": f"by leaving out each level of {get_split_column_label(study)} in turn",
    }[study.split.design]
    text = f"{describe_development_patients(study)}. It was validated {method_text}."
    return pd.DataFrame({"design": [study.split.design], "description": [text]})


def get_validation_design(released: TableMapping) -> str:
    """Return the validation design: a value of `split.design`, by default `random`.

    It is read from `released`, the study's result tables.
    """
    return released[schemas.DESIGN]["design"].iloc[0] if schemas.DESIGN in released else "random"


def describe_design_caveat(released: TableMapping) -> str:
    """Return the caveat for a design with no held-out set, such as the bootstrap, or ""."""
    return {
        "cross_validation": "Each patient's risk here comes from a model that was developed "
        "without them. Intervals of overall measures and net benefit allow for overfitting.",
        "bootstrap": "Overall measures are corrected for optimism, in the figures too. Curves, "
        "grouped risks, net benefit and any subgroups come from cross-validation.",
        "apparent_bootstrap": "Overall measures are corrected for optimism, in the figures too. "
        "Curves, grouped risks, net benefit and any subgroups are apparent: they are of the "
        "patients who developed the model, and so flatter it.",
        "clusters": "Each patient's risk here comes from a model that never saw their cluster. "
        "If a few clusters differ in risk, this makes the overall C statistic and calibration "
        "slope too low; the values pooled over clusters are free of that bias.",
    }.get(get_validation_design(released), "")


def create_section_introduction(text: str) -> Callable[[TableMapping], str]:
    """Return a function that gives a report section's introduction from the result tables.

    The introduction is `text`, plus a caveat about apparent performance if the validation design
    has no held-out patients.
    """
    apparent_note = " Here the model is judged on the patients who developed it, which flatters it."
    return lambda released: (
        text + apparent_note
        if get_validation_design(released) not in ("random", "temporal")
        else text
    )


def _format_optimism_correction(table: pd.DataFrame) -> pd.DataFrame:
    """Select the display columns of the bootstrap optimism correction, with labelled measures."""
    return table.assign(measure=format_measure_labels(table))[
        ["group", "measure", *schemas.CORRECTION.estimates, "samples"]
    ]


def _format_pooled_clusters(table: pd.DataFrame) -> pd.DataFrame:
    """Format random-effects pooled estimates with their prediction intervals and tau."""
    limits = zip(table["prediction_lower"], table["prediction_upper"], strict=True)
    return table[["group"]].assign(
        measure=format_measure_labels(table),
        clusters=table["clusters"],
        pooled=format_intervals(table),
        prediction_interval=[
            f"{format_estimate(lower)} to {format_estimate(upper)}" for lower, upper in limits
        ],
        tau=table["tau"],
    )


DESIGN_SECTION = SectionSpec(
    "The design of the validation",
    "Which patients were used to develop the model, and which to validate it.",
    (
        TableSpec(
            schemas.DESIGN,
            "The design",
            "As the settings ask.",
            build=_build_design_table,
            view=lambda table: table[["description"]],
            is_prose=True,
        ),
        TableSpec(
            schemas.CORRECTION,
            "Correction for optimism",
            "Optimism is what a bootstrap sample's own model gains there over the original "
            "patients, on average. Intervals are moved by the same amount, and extended to contain "
            "that of any cross-validated estimate.",
            view=_format_optimism_correction,
        ),
        TableSpec(
            schemas.POOLED_CLUSTERS,
            "Performance over clusters",
            "Pooled by random effects, with no cluster left out for having few events. The "
            "prediction interval is where a new cluster's true value "
            "should lie. Tau is the SD between clusters: of the logit of C, of the logarithm of "
            "observed/expected, and of any other measure as it is.",
            view=_format_pooled_clusters,
        ),
        FigureSpec(
            "clusters",
            "Performance in each cluster",
            "Each is judged by a model that was developed on the others. A cluster with too few "
            "events has no point.",
            (schemas.CLUSTERS, schemas.POOLED_CLUSTERS),
            plot_cluster_forest,
            split_by=("years", "group"),
        ),
        TableSpec(
            schemas.CLUSTERS,
            "Performance in each cluster",
            "$last_horizon_note",
            view=create_measure_columns_view(
                ("group", "cluster", "patients"), (CONCORDANCE, "slope", "observed_over_expected")
            ),
            is_collapsed=True,
        ),
    ),
)
