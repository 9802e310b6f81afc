"""Settings of the sensitivity analyses."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import Field, field_validator

from chariot.study import StudyConfig
from chariot.study.base import UNIQUE_NAMES_VALIDATOR, FrozenModel, Name, Overrides, merge_config
from chariot.study.targets import (
    HasColumn,
    Target,
    TargetSettings,
)

MAIN_STUDY_LABEL = "The study"  # the label of the row with no variation


class VariationConfig(FrozenModel):
    """One sensitivity analysis: configuration overrides and text replacements in the formula."""

    name: Name
    label: str
    settings: Overrides = Field(default_factory=dict)
    formula_edits: dict[str, str] = Field(default_factory=dict)

    @field_validator("label")
    @classmethod
    def _check_reserved_label(cls, label: str) -> str:
        """Reject the label under which the results tables show the main study."""
        if label == MAIN_STUDY_LABEL:
            raise ValueError(f"{label!r} is reserved for the main study; choose another label")
        return label

    @property
    def run_name(self) -> str:
        """The name of the pipeline run that repeats the study for this sensitivity analysis."""
        return f"sensitivity_{self.name}"

    def build_overrides(self, formula: str) -> Overrides:
        """Return the settings that this sensitivity analysis changes in the main study.

        If it has text replacements (`formula_edits`), they are applied to the model `formula`.
        """
        edited_formula = " ".join(formula.split())
        for text, replacement in self.formula_edits.items():
            edited_formula = edited_formula.replace(text, replacement)
        return merge_config(
            {"model": {"formula": edited_formula}} if self.formula_edits else {}, self.settings
        )

    def find_skip_reason(self, study: StudyConfig) -> str:
        """Return why this sensitivity analysis does not apply to `study`, or "" if it does."""
        formula = " ".join(study.model.formula.split())
        if missing := [text for text in self.formula_edits if text not in formula]:
            return f"the formula does not hold “{missing[0]}”"
        if "extraction" in self.settings and not study.is_extracted:
            return "it needs raw records, not cohort tables"
        # `effect_multiplier` scales the assumed log hazard ratios of treatment changes.
        if set(self.settings.get("model", ())) == {"effect_multiplier"} and not study.model.effects:
            return "the study has no effects to multiply"
        # Shifts are added to a variable's imputed values (delta adjustment).
        shifts = self.settings.get("imputation", {}).get("shift", {})
        if missing := [name for name in shifts if name not in study.columns]:
            return f"{missing[0]} is not among the predictors"
        return ""


class SensitivityConfig(TargetSettings):
    """The `sensitivity` section of the configuration."""

    key = "sensitivity"

    variations: Annotated[
        tuple[VariationConfig, ...], Field(max_length=100), UNIQUE_NAMES_VALIDATOR
    ]


def build_run_labels(study: StudyConfig) -> dict[str, str]:
    """Map internal names to display labels, for the main study and its sensitivity analyses.

    Each is a separate run of the pipeline. Analyses that do not apply to `study` are omitted.
    """
    applicable = (
        variation
        for variation in SensitivityConfig.from_study(study).variations
        if not variation.find_skip_reason(study)
    )
    return {"main": MAIN_STUDY_LABEL} | {
        variation.run_name: variation.label for variation in applicable
    }


def _build_run_overrides(study: StudyConfig, _: HasColumn) -> dict[str, Callable[[], Overrides]]:
    """Map each sensitivity analysis to a function that returns the settings that it changes.

    Each analysis (variation) repeats the pipeline under the name `run_name`. The second argument is
    unused, but is part of the callback signature that `Target` requires.
    """
    variations = SensitivityConfig.from_study(study).variations
    return {
        variation.run_name: partial(variation.build_overrides, study.model.formula)
        for variation in variations
    }


TARGET = Target(
    SensitivityConfig.from_study, _build_run_overrides, lambda study: list(build_run_labels(study))
)
