"""Assembly of the groups' fitted equations into a `StudyModel`."""

from collections.abc import Sequence
from typing import Any

from chariot.analyses.group import GroupData
from chariot.cohort.patients import build_group_formula
from chariot.models.cause_specific import unify_families
from chariot.models.estimand import define_estimand
from chariot.models.study_model import CalendarTime, ModelProvenance, StudyModel
from chariot.study.step_configs import AssemblyConfig, DescriptionConfig


def assemble_model(
    study: AssemblyConfig, groups: Sequence[GroupData[AssemblyConfig]]
) -> StudyModel:
    """Combine the fitted equations of `groups`, such as women and men, into one `StudyModel`."""
    variables = {
        name for group in groups for name in build_group_formula(study, group.name).variables
    }
    equations = unify_families({group.name: group.fit_result.equation for group in groups})
    model = StudyModel(**build_model_metadata(study, groups, variables), equations=equations)
    return declare_estimand(model, study, groups)


def build_model_metadata(
    study: AssemblyConfig, groups: Sequence[GroupData[AssemblyConfig]], variables: set[str]
) -> dict[str, Any]:
    """Return every `StudyModel` field except `equations`, for a model that uses `variables`.

    `groups` are the sets of patients with their own equation, such as women and men. `offsets` are
    the fixed log hazard ratios of treatment changes during follow-up.
    """
    input_names = {*variables, *study.by}  # `study.by` has the grouping variables, such as sex
    uses_calendar_time = study.model.calendar_time in variables
    provenance = ModelProvenance(
        description=study.data.title,
        synthetic=study.data.is_synthetic,
        split_seed=study.split.seed,
        extends_chariot=study.extends == "chariot",
        omop=study.record_format == "omop",
    )
    return {
        "title": study.title,
        "source": provenance,
        "predictors": [
            predictor for name, predictor in study.columns.items() if name in input_names
        ],
        "calendar": _build_calendar(study, groups) if groups and uses_calendar_time else None,
        "offsets": study.model.log_hazard_ratios,
        "exposures": study.model.exposures,
        "interventions": study.interventions,
    }


def declare_estimand[AnyModel: StudyModel](
    model: AnyModel, study: AssemblyConfig, groups: Sequence[GroupData[AssemblyConfig]]
) -> AnyModel:
    """Return `model` with the estimand of `study`, where its equations and offsets imply another.

    - An equation has no competing hazard if its development set happens to have no competing
      events. The study's estimand is still cumulative incidence.
    - Offsets are assumed log hazard ratios of treatment changes during follow-up. If no patient in
      `groups` changed treatment, they played no part in the fit, and are set to 0.
    """
    estimand = define_estimand(study, [group.prepared for group in groups])
    if model.estimand.risk_type == "net_risk" and estimand.risk_type == "cumulative_incidence":
        model = model.replace_fields(declared_risk_type=estimand.risk_type)
    return model.remove_offsets() if estimand.treatment == "as_observed" else model


def _build_calendar(
    study: DescriptionConfig, groups: Sequence[GroupData[DescriptionConfig]]
) -> CalendarTime:
    """Return the calendar-time predictor's name, origin date and latest value in development.

    The origin is unknown if the user supplied a ready-made table of patients (`data.patients`).
    """
    origin = None if study.data.patients else str(study.extraction.calendar_origin)
    last_entry = max(group.last_entry for group in groups)
    return CalendarTime(variable=str(study.model.calendar_time), last=last_entry, origin=origin)
