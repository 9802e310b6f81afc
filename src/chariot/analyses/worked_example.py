"""Predicted risks for an example person, from the model that has just been fitted."""

import logging

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.errors import InputError
from chariot.models.prediction import build_example_people, predict_scenarios
from chariot.models.study_model import StudyModel
from chariot.study.step_configs import FitConfig
from chariot.tables import ResultTables, create_empty_tables


def tabulate_worked_example(model: StudyModel, study: FitConfig) -> ResultTables:
    """Tabulate the risks of the example person configured in `interventions.example`.

    The table is empty if the model cannot predict for that person.
    """
    years = max(study.validation.years) if model.has_horizon else None
    try:
        return {schemas.EXAMPLE: build_example_table(model, years).assign(years=years or np.nan)}
    except InputError as error:
        reason = str(error).replace("\n", " ")
        logging.getLogger("chariot").debug("cannot predict for interventions.example: %s", reason)
        return create_empty_tables(schemas.EXAMPLE)


def build_example_table(model: StudyModel, years: float | None = None) -> pd.DataFrame:
    """Tabulate the example person's risk by visit and scenario (Table 3 of Pate et al., 2025).

    Raises `InputError` if the example person or scenarios are incompatible with the model.
    """
    rows = []
    for visit, person in zip(model.interventions.example, build_example_people(model), strict=True):
        [result] = predict_scenarios(model, pd.DataFrame([person]), visit.scenarios, years)
        if result.people.is_follow_up:
            rows.append((visit.label, "", "Had nothing changed", result.risk_without_change[0]))
        rows += [
            (
                visit.label,
                scenario.name,
                scenario.label or "As now",
                result.predict_risk(scenario)[0],
            )
            for scenario in (result.current_scenario, *result.scenarios)
        ]
    return pd.DataFrame(rows, columns=["visit", "scenario", "label", "risk"])
