"""Preflight checks for the sensitivity analyses."""

from chariot.analyses.preflight import check_development_data
from chariot.study import StudyConfig

validate_data = check_development_data


def validate_config(study: StudyConfig) -> list[str]:
    """Return an empty list of configuration errors.

    Every type of analysis must define this function. The settings of each sensitivity analysis are
    validated elsewhere, so there is nothing to check here.
    """
    return []
