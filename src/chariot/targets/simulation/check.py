"""Checks of the settings and data, made before the simulation study starts."""

from chariot.analyses.preflight import check_development_data, validate_formula
from chariot.study import StudyConfig
from chariot.targets.simulation.settings import SimulationConfig

validate_data = check_development_data


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each unknown subgroup level or invalid weighting formula.

    A simulation scenario may restrict validation to a subgroup. The weighting formula is the model
    for inverse probability of censoring weights.
    """
    config = SimulationConfig.from_study(study)
    level_errors = [
        f"simulation.scenarios: subgroup variable {name} must be a categorical predictor with "
        f"the level {level}"
        for scenario in config.scenarios
        for name, levels in scenario.subgroup.items()
        for level in levels
        if name not in study.columns or level not in study.columns[name].levels
    ]
    return level_errors + validate_formula(
        "simulation.weighting_formula", config.weighting_formula, study
    )
