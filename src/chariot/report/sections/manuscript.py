"""Report section with draft methods text and the TRIPOD+AI and PROBAST+AI checklists."""

import pandas as pd

from chariot.report.formatting import format_table
from chariot.report.specs import SectionSpec, TableMapping, TableSpec
from chariot.report.templates.methods import data, development, validation
from chariot.report.templates.methods.checklists import build_probast_table, build_tripod_table
from chariot.report.templates.methods.phrases import join_sentences
from chariot.study import StudyConfig
from chariot.tables import TableSchema

PARAGRAPHS = (
    (
        data.describe_data_source,
        data.describe_eligibility,
        data.describe_outcome,
        data.describe_competing_events,
        data.describe_cohort,
    ),
    (data.describe_predictors, data.describe_missing_values),
    (
        development.describe_development_set,
        development.describe_fitting,
        development.describe_competing_model,
        development.describe_shrinkage,
        development.describe_treatment_offsets,
    ),
    (development.describe_functional_forms,),
    (development.describe_sample_size,),
    (
        validation.describe_design,
        validation.describe_rescaling,
        validation.describe_validation_set,
        validation.describe_measures,
        validation.describe_heterogeneity,
        validation.describe_subgroups,
        validation.describe_stability,
    ),
)


def build_methods_table(study: StudyConfig, released: TableMapping) -> pd.DataFrame:
    """Build the draft methods section as a table with one paragraph per row.

    Each of `PARAGRAPHS` is a sequence of functions that write its sentences. They read the study's
    settings and `released`, the result tables after disclosure control.
    """
    texts = [
        join_sentences(*(describe(study, released) for describe in paragraph))
        for paragraph in PARAGRAPHS
    ]
    return pd.DataFrame({"text": texts})


METHODS = TableSchema("methods", ("text",))
TRIPOD = TableSchema("tripod", ("item", "topic", "answer"))
PROBAST = TableSchema("probast", ("part", "item", "question", "evidence"))

MANUSCRIPT_SECTION = SectionSpec(
    "For the paper",
    "Drafts made from this run's settings and rounded counts. Check them before you use them. "
    "Square brackets mark what only an author can supply.",
    (
        TableSpec(
            METHODS,
            "Methods",
            "Paragraphs to adapt.",
            build=build_methods_table,
            view=format_table,
            is_prose=True,
        ),
        TableSpec(
            TRIPOD,
            "TRIPOD+AI",
            "What this run says to each item of the checklist (Collins et al. 2024).",
            build=build_tripod_table,
            view=format_table,
            is_collapsed=True,
        ),
        TableSpec(
            PROBAST,
            "PROBAST+AI",
            "This run's evidence on each signalling question (Moons et al. 2025). The questions "
            "are paraphrased, so answer them on the official form. Nothing here is a rating.",
            build=build_probast_table,
            view=format_table,
            is_collapsed=True,
        ),
    ),
)
