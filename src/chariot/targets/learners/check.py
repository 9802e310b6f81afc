"""Checks of the settings and data, made before the machine-learning comparison starts."""

from chariot.analyses.preflight import list_missing_outcome_errors
from chariot.cohort.patients import require_plausible_horizons
from chariot.study import StudyConfig
from chariot.targets.learners.settings import LearnersConfig
from chariot.targets.learners.training import validate_grids

validate_data = require_plausible_horizons


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each unknown feature or outcome and invalid hyperparameter."""
    config = LearnersConfig.from_study(study)
    unknown_features = [name for name in config.features or () if name not in study.columns]
    errors = [f"learners.features: {name} is not a predictor" for name in unknown_features]
    return (
        errors
        + validate_grids(study)
        + list_missing_outcome_errors(config.resolved_outcomes, study)
    )
