"""Optional analyses, called targets, that supplement the main study. Each is a subpackage.

settings.py
    `TARGET`: the target's configuration section and the pipeline runs that it requires.
check.py
    `validate_config` checks the settings, and `validate_data` checks one group's data.
    `can_check_data` is also defined if invalid settings can leave the required columns unknown.
steps.py
    The target's pipeline steps, and `list_released_jobs`: the jobs whose outputs it releases.
report.py
    `REPORT_SPEC`: the tables and figures that the target releases.

A target's defaults are in config/NAME.yaml, and its rules in workflow/rules/NAME.smk. These modules
are imported lazily, because most jobs need none of them.
"""

from importlib import import_module
from typing import Any, Literal

from chariot.pipeline.step import MAIN, STEPS, Job, Runs, Step

TARGETS = (
    "external",
    "sensitivity",
    "simulation",
    "scores",
    "uncertainty",
    "competing_risks",
    "learners",
    "lifetime",
)


def import_target_module(target: str, module_name: Literal["settings", "check", "report"]) -> Any:
    """Import the settings, check or report module of the optional analysis named `target`."""
    return import_module(f"{__name__}.{target}.{module_name}")


def _import_steps(target: str) -> Any:
    """Import the module that declares the steps of the main study or an optional analysis."""
    return import_module(
        "chariot.pipeline.main_steps" if target == MAIN else f"{__name__}.{target}.steps"
    )


def get_step(name: str) -> Step:
    """Return the step called `name`, of the main study or of any optional analysis."""
    for target in (MAIN, *TARGETS):
        _import_steps(target)
    return STEPS[name]


def list_released_jobs(target: str, runs: Runs) -> list[Job]:
    """Return the jobs whose outputs the main study or an optional analysis releases."""
    return _import_steps(target).list_released_jobs(runs)


def get_report_spec(target: str) -> Any:
    """Import and return the report specification of the main study or an optional analysis."""
    report = (
        import_module("chariot.report.study")
        if target == MAIN
        else import_target_module(target, "report")
    )
    return report.REPORT_SPEC
