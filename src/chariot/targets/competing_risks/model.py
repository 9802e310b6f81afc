"""Fitting of one outcome's cause-specific Cox models, and their assembly into a model file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chariot.analyses.baseline_grid import select_month_ends
from chariot.analyses.development import fit_cox_model
from chariot.analyses.families.cause_specific import add_competing_model
from chariot.analyses.model_assembly import build_model_metadata
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.equation import Equation
from chariot.models.saving import DEVELOPED_MODEL_FILENAME
from chariot.models.study_model import StudyModel
from chariot.stats.arrays import FloatArray
from chariot.stats.formula.model_spec import ModelSpec
from chariot.study.interventions import InterventionsConfig
from chariot.study.step_configs import AssemblyConfig, FitConfig
from chariot.targets.competing_risks.settings import CompetingRisksConfig

NULL_MODEL_SPEC = ModelSpec(bases=(), columns=())


def fit_monthly_model(spec: ModelSpec, cohort: Cohort, study: FitConfig) -> CauseSpecificModel:
    """Fit the outcome with the terms in `spec` and, as in the paper, competing death with none.

    Treatment changes are ignored, and both hazards are constant within each month. The model gives
    no confidence intervals, which would ignore the selection of its terms.
    """
    imputed = ImputedCohort.from_observed(replace(cohort, changes=cohort.changes.iloc[:0]))
    outcome_model = fit_cox_model(spec, imputed, study, warnings=[]).equation
    model = add_competing_model(outcome_model, NULL_MODEL_SPEC, imputed, study)
    return select_month_ends(model).replace_fields(
        competing=model.competing and select_month_ends(model.competing), is_monthly=True
    )


def predict_risk_or_nan(model: CauseSpecificModel, patients: pd.DataFrame, days: int) -> FloatArray:
    """Predict cumulative incidence at `days`, or NaN if the model does not cover that horizon."""
    if model.supports_horizon(days):
        return model.predict_risk(patients, days)
    return np.full(len(patients), np.nan)


def assemble_outcome_models(
    study: AssemblyConfig, equation_sets: Sequence[Mapping[str, Equation]]
) -> dict[str, StudyModel]:
    """Return the model of each fitted outcome, keyed by file name.

    Each element of `equation_sets` maps an outcome's `file_stem` to its equation in one patient
    group, such as women. The first outcome is saved as model.json, and the others under models/.
    """
    models = {}
    for index, outcome in enumerate(CompetingRisksConfig.from_study(study).resolved_outcomes):
        equations = {
            group_name: equation
            for group_name, levels in study.groups.items()
            for equation_set in equation_sets
            if (equation := equation_set.get(outcome.file_stem)) and equation.group == levels
        }
        if not equations:
            continue
        variables = {name for equation in equations.values() for name in equation.variables}
        # Clear the treatment effects (`offsets`), treatment variables (`exposures`) and
        # interventions, because they apply only to the study's main model.
        fields: dict[str, Any] = build_model_metadata(study, [], variables) | {
            "title": f"{outcome.title}, with competing risks",
            "offsets": {},
            "exposures": None,
            "interventions": InterventionsConfig(outcome=outcome.title),
        }
        filename = f"models/{outcome.file_stem}.json" if index else DEVELOPED_MODEL_FILENAME
        models[filename] = StudyModel(**fields, equations=equations)
    return models
