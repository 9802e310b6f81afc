"""Answers to TRIPOD+AI (Collins et al., BMJ 2024) and PROBAST+AI (Moons et al., BMJ 2025).

The items have their original numbering, and paraphrased text.
"""

from collections.abc import Callable

import pandas as pd

from chariot.analyses import full_equation, schemas
from chariot.report.formatting import format_list, format_percentage
from chariot.report.specs import TableMapping
from chariot.report.templates.methods import data, development, validation
from chariot.report.templates.methods.phrases import (
    format_author_prompt,
    join_sentences,
)
from chariot.report.terminology import get_terminology
from chariot.study import StudyConfig
from chariot.tables import TableSchema

# Text with `$name` fields of `Terminology`, a function that generates text,
# or tables to cite if they were released.
AnswerPart = str | Callable[[StudyConfig, TableMapping], str] | list[TableSchema]


def build_answer(parts: tuple[AnswerPart, ...], study: StudyConfig, released: TableMapping) -> str:
    """Render each part of a checklist answer as text and join the results.

    A list of tables becomes a reference to those that are among the result tables, `released`.
    """

    def render_part(part: AnswerPart) -> str:
        """Render literal text, a function that generates text, or a list of tables to cite."""
        if isinstance(part, list):
            file_names = [f"{table.name}.csv" for table in part if table in released]
            return f"See {format_list(file_names)}." if file_names else ""
        if isinstance(part, str):
            return get_terminology(released).substitute(part)
        return part(study, released)

    return join_sentences(*map(render_part, parts))


def _describe_study_dates(study: StudyConfig, released: TableMapping) -> str:
    """State the study period, or return a placeholder for the author to complete.

    The period is known only if the cohort was extracted from health records, in which case the
    result tables (`released`) include a cohort flow table.
    """
    if schemas.COHORT_FLOW not in released:
        return format_author_prompt(f"give {get_terminology(released).study_dates}")
    start = study.extraction.study_start
    end = study.extraction.study_end
    return f"Entry and follow-up ran from {start.day} {start:%B %Y} to {end.day} {end:%B %Y}."


def _describe_clusters(study: StudyConfig, released: TableMapping) -> str:
    """Describe how performance was pooled over clusters, or state that it was not."""
    return (
        validation.describe_heterogeneity(study, released)
        or "No clusters were left out or pooled over."
    )


def _describe_threshold(study: StudyConfig, _: TableMapping) -> str:
    """State the treatment threshold, and that it was configured rather than estimated."""
    return (
        f"The threshold in this report, {format_percentage(study.validation.threshold)}, was a "
        "setting."
    )


def _describe_split_differences(study: StudyConfig, _: TableMapping) -> str:
    """Describe how the development and validation data differ under the split design."""
    if not study.split.has_holdout:
        return "The same patients served for both."
    if study.split.design == "random":
        return "Both are random parts of one cohort, with the same definitions."
    return (
        "Both come from one cohort, and the validation patients are the later ones. "
        + format_author_prompt(
            "say what changed in care, eligibility or recording between the two periods"
        )
    )


def _describe_split_comparison(study: StudyConfig, released: TableMapping) -> str:
    """State whether the report compares the development and validation patients."""
    if study.split.has_holdout:
        return f"Their {get_terminology(released).compared_variables} are set side by side."
    return "The same patients served for both, so there is nothing to compare."


def _describe_missing_inputs(_: StudyConfig, released: TableMapping) -> str:
    """State that performance with defaults for missing predictors was assessed, or return ""."""
    if schemas.DEPLOYED_PERFORMANCE not in released:
        return ""
    return "Performance was also assessed with typical values in place of missing inputs."


EQUATION_TABLES = [
    *(full_equation.BASELINE, full_equation.INCIDENCE, full_equation.HAZARDS),
    *(full_equation.INTERCEPT, full_equation.DEFINITIONS, full_equation.COEFFICIENTS),
    full_equation.COMPETING_COEFFICIENTS,
]
CHECKLIST_ITEMS: dict[tuple[str, str], tuple[AnswerPart, ...]] = {
    ("1–4", "Title, abstract, background and objectives"): (
        format_author_prompt(
            "write these, with the intended users and any known health inequalities"
        ),
    ),
    ("5a", "Source of the data"): (
        data.describe_data_source,
        format_author_prompt("say why these data, and whom they represent"),
    ),
    ("5b", "Dates"): (_describe_study_dates,),
    ("6a", "Setting"): (
        format_author_prompt("give the kind of care, and the number and places of the centres"),
    ),
    ("6b", "Eligibility"): (data.describe_eligibility, [schemas.COHORT_FLOW]),
    ("6c", "Treatments"): (
        development.describe_treatment_offsets,
        format_author_prompt("describe the care that patients had"),
    ),
    ("7", "Preparing the data"): (
        [schemas.DATA_QUALITY, schemas.OUTSIDE_RANGE],
        format_author_prompt(
            "describe any earlier cleaning, and whether quality differed between social groups"
        ),
    ),
    ("8a", "Outcome"): (
        data.describe_outcome,
        data.describe_competing_events,
        data.describe_model_output,
        [schemas.CODELISTS],
        format_author_prompt(
            "say why this outcome, and whether it is recorded alike in all social groups"
        ),
    ),
    ("8b–c", "Who judged the outcome"): (
        format_author_prompt("say who, if it took judgement, and any blinding"),
    ),
    ("9a", "Choice of predictors"): (
        data.describe_predictors,
        format_author_prompt("say how these were chosen"),
    ),
    ("9b–c", "Measuring the predictors"): (
        [schemas.CHARACTERISTICS, schemas.CODELISTS],
        format_author_prompt("say how, when and by whom each was measured, and any blinding"),
    ),
    ("10", "Sample size"): (
        development.describe_sample_size,
        validation.describe_validation_set,
        "No size was worked out for the validation.",
        format_author_prompt(
            "say what decided the study's size, and justify it for development and for validation"
        ),
    ),
    ("11", "Missing data"): (data.describe_missing_values,),
    ("12a", "How the data were used"): (
        development.describe_development_set,
        validation.describe_design,
    ),
    ("12b", "The form of each predictor"): (
        development.describe_functional_forms,
        [schemas.FITTED_FORMS],
    ),
    ("12c", "Building the model"): (
        development.describe_fitting,
        development.describe_competing_model,
        development.describe_shrinkage,
        validation.describe_stability,
        [schemas.SIMPLIFICATIONS],
        format_author_prompt("say why this kind of model"),
    ),
    ("12d", "Differences between clusters"): (_describe_clusters,),
    ("12e", "Measures of performance"): (
        validation.describe_rescaling,
        validation.describe_measures,
    ),
    ("12f", "Updating"): ("The model was not updated after its validation.",),
    ("12g", "Working out the risks"): (
        "Risks came from the fitted $models, by the software named in provenance.json.",
    ),
    ("13", "Class imbalance"): ("Events were neither resampled nor weighted to balance them.",),
    ("14", "Fairness"): (
        validation.describe_subgroups,
        format_author_prompt("say what was done about fairness, and why"),
    ),
    ("15", "What the model gives"): (
        data.describe_model_output,
        _describe_threshold,
        format_author_prompt("say where that threshold came from, and what would be done above it"),
    ),
    ("16", "Development against validation data"): (_describe_split_differences,),
    ("17", "Ethical approval"): (
        format_author_prompt("name the committee, and describe consent or its waiver"),
    ),
    ("18a–f", "Open science"): (
        "provenance.json holds the settings and the software's versions.",
        format_author_prompt(
            "give funding, interests, protocol, registration, and access to the data and code"
        ),
    ),
    ("19", "Patient and public involvement"): (
        format_author_prompt("describe it, or say that there was none"),
    ),
    ("20a", "Flow of patients"): (
        data.describe_cohort,
        [schemas.COHORT_FLOW, schemas.INCIDENCE],
        format_author_prompt("add anyone who was left out before the data reached this analysis"),
    ),
    ("20b", "Characteristics"): (
        [schemas.CHARACTERISTICS],
        format_author_prompt(
            "add treatments$during_follow_up, and differences between centres and social groups"
        ),
    ),
    ("20c", "Development beside validation patients"): (
        _describe_split_comparison,
        [schemas.SPLIT_CHARACTERISTICS],
    ),
    ("21", "Numbers in each analysis"): (
        development.describe_development_set,
        validation.describe_validation_set,
    ),
    ("22", "The full model"): (
        "model.json holds the model, less any coefficient that the report lists as withheld, and "
        "the report writes out its equation.",
        EQUATION_TABLES,
        format_author_prompt("say where others can get it, and on what terms"),
    ),
    ("23a", "Performance"): (
        [
            schemas.PERFORMANCE,
            schemas.FURTHER_PERFORMANCE,
            schemas.DECISION_CURVE,
            schemas.SUBGROUP_PERFORMANCE,
        ],
    ),
    ("23b", "Performance between clusters"): (
        _describe_clusters,
        [schemas.CLUSTERS, schemas.POOLED_CLUSTERS],
    ),
    ("24", "Results of updating"): ("The model was not updated.",),
    ("25–26", "Interpretation and limitations"): (
        format_author_prompt(
            "write these, with fairness, the sample size and missing data among them"
        ),
    ),
    ("27a", "Missing or poor inputs in use"): (
        _describe_missing_inputs,
        [schemas.DEPLOYED_PERFORMANCE],
        format_author_prompt("say what a user should do when an input is missing or doubtful"),
    ),
    ("27b–c", "Users and next steps"): (
        format_author_prompt("say what users must do and know, and what research should follow"),
    ),
}


def build_tripod_table(study: StudyConfig, released: TableMapping) -> pd.DataFrame:
    """Tabulate the study's answer to each TRIPOD+AI checklist item."""
    rows = [
        (*item, build_answer(parts, study, released)) for item, parts in CHECKLIST_ITEMS.items()
    ]
    return pd.DataFrame(rows, columns=["item", "topic", "answer"])


SignallingQuestions = dict[tuple[str, str], tuple[AnswerPart, ...]]


def _describe_data_leakage(study: StudyConfig, released: TableMapping) -> str:
    """Return report text on whether the validation patients influenced model development.

    They are never used to fit the model, but they may be imputed together with the development
    patients. With bootstrap validation, there are no separate validation patients.
    """
    if study.split.design == "bootstrap":
        return "The data were not split."
    text = "No patient's risk came from a model that was fitted to them."
    if not data.is_imputed(study, released):
        return text
    if study.imputation.timing == "within_validation":
        return f"{text} Their outcomes did not inform the development patients' imputed values."
    outcome_clause = ", and saw their outcomes" if study.imputation.use_outcome else ""
    return f"{text} But the imputation pooled them with the development patients{outcome_clause}."


def _describe_resampling(study: StudyConfig, released: TableMapping) -> str:
    """Describe which development steps were repeated during resampling."""
    if study.split.has_holdout:
        return join_sentences(
            "The validation did not resample.", validation.describe_stability(study, released)
        )
    imputation_note = (
        " The imputation was not repeated."
        if data.is_imputed(study, released) and study.imputation.timing == "before_split"
        else ""
    )
    return (
        f"{validation.describe_design(study, released)}{imputation_note} The formula itself was "
        "not chosen again."
    )


NO_BALANCING_TEXT = "No method for class imbalance was used, so this does not apply."
SHARED_QUESTIONS: SignallingQuestions = {
    ("1.1", "Do the sources of data suit the question?"): (
        data.describe_data_source,
        format_author_prompt("say how and why they were collected"),
    ),
    ("1.2", "Does the design suit it?"): (
        "$cohort_design",
        format_author_prompt("confirm that they were not sampled by their outcome"),
    ),
    ("1.3", "Do those who were kept stand for the intended population?"): (
        data.describe_eligibility,
        data.describe_cohort,
        [schemas.COHORT_FLOW],
    ),
    ("2.1", "Was each predictor defined and measured alike in everyone?"): (
        [schemas.CODELISTS],
        format_author_prompt("say whether measurement differed between places or over time"),
    ),
    ("2.2", "Was everyone's data prepared alike?"): (
        "This run applied one set of rules to everyone.",
        [schemas.DATA_QUALITY, schemas.OUTSIDE_RANGE],
        format_author_prompt("say the same of any earlier preparation"),
    ),
    ("2.3", "Were predictors measured in ignorance of the outcome?"): (
        format_author_prompt("say whether any was recorded or revised after the outcome"),
    ),
    ("2.4", "Will the predictors be to hand when the model is used?"): (
        data.describe_predictors,
        [schemas.CHARACTERISTICS, schemas.DEPLOYED_PERFORMANCE],
        format_author_prompt("say whether a user would have each"),
    ),
    ("3.1", "Is the outcome soundly defined and established?"): (
        data.describe_outcome,
        [schemas.CODELISTS],
    ),
    ("3.2", "Was it established alike in everyone?"): (
        format_author_prompt("say whether some patients were watched more closely"),
    ),
    ("3.3", "Was it established without regard to the predictors?"): (
        format_author_prompt(
            "say whether any predictor is part of its definition, or prompts a search for it"
        ),
    ),
    ("3.4", "Does the time from predictors to outcome suit the question?"): (
        data.describe_model_output,
        format_author_prompt("$horizon_prompt"),
    ),
    ("1–3", "Do the patients, predictors and outcome apply to the intended use?"): (
        format_author_prompt("state that use, and judge each of the three against it"),
    ),
}
DEVELOPMENT_QUESTIONS: SignallingQuestions = {
    ("4.1", "Were there enough patients?"): (development.describe_sample_size,),
    ("4.2", "Were numbers and categories given suitable forms?"): (
        development.describe_functional_forms,
        [schemas.FITTED_FORMS],
    ),
    ("4.3", "Were missing values$and_censoring dealt with soundly?"): (
        data.describe_missing_values,
        "$censoring_method",
        data.describe_competing_events,
        [schemas.OTHER_DEATHS],
    ),
    ("4.4", "After any class balancing, were the risks recalibrated?"): (NO_BALANCING_TEXT,),
    ("4.5", "Was anything done against overfitting?"): (
        development.describe_fitting,
        development.describe_shrinkage,
        [schemas.CORRECTION, schemas.OPTIMISM, schemas.INSTABILITY],
    ),
}
EVALUATION_QUESTIONS: SignallingQuestions = {
    ("4.1", "Is there more than apparent performance?"): (validation.describe_design,),
    ("4.2", "Were there enough patients?"): (
        validation.describe_validation_set,
        format_author_prompt("judge by the widths of the intervals"),
    ),
    ("4.3", "Were missing values$and_censoring dealt with soundly?"): (
        data.describe_missing_values,
        validation.describe_estimation,
    ),
    ("4.4", "After any class balancing, was the model judged on untouched data?"): (
        NO_BALANCING_TEXT,
    ),
    ("4.5", "If the data were split, was each part kept from the other?"): (
        _describe_data_leakage,
    ),
    ("4.6", "If the data were resampled, was every step of development repeated?"): (
        _describe_resampling,
    ),
    ("4.7", "Were calibration, discrimination and net benefit soundly assessed?"): (
        validation.describe_rescaling,
        validation.describe_measures,
        [schemas.PERFORMANCE, schemas.DECISION_CURVE],
    ),
}


def build_probast_table(study: StudyConfig, released: TableMapping) -> pd.DataFrame:
    """Tabulate the study's evidence for each PROBAST+AI signalling question."""
    questions_by_part = {
        "Both": SHARED_QUESTIONS,
        "Development": DEVELOPMENT_QUESTIONS,
        "Evaluation": EVALUATION_QUESTIONS,
    }
    terminology = get_terminology(released)
    rows = [
        (part, item, terminology.substitute(question), build_answer(evidence, study, released))
        for part, questions in questions_by_part.items()
        for (item, question), evidence in questions.items()
    ]
    return pd.DataFrame(rows, columns=["part", "item", "question", "evidence"])
