"""Settings of the simulation study."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from chariot.study import StudyConfig
from chariot.study.base import (
    UNIQUE_NAMES_VALIDATOR,
    FrozenModel,
    Name,
    Overrides,
    Seed,
    merge_config,
)
from chariot.study.cohort import DataConfig
from chariot.study.loading import load_chariot_config
from chariot.study.targets import (
    RANDOM_SPLIT,
    HasColumn,
    Target,
    TargetSettings,
)


class DistortionConfig(FrozenModel):
    """Deliberate miscalibration of the validated model.

    `level` multiplies its hazards, and `slope` scales the spread of its log hazards.
    """

    level: PositiveFloat = 1
    slope: PositiveFloat = 1


class SimulationScenario(FrozenModel):
    """One simulation scenario: its data-generating settings and analysis assumptions."""

    name: Name
    label: str
    repeats: int = Field(ge=2, le=100_000)
    synthetic: Overrides = Field(default_factory=dict)
    effect_multiplier: float = 1  # assumed log hazard ratio / true log hazard ratio
    distortion: DistortionConfig = DistortionConfig()
    years: Literal[5, 10] | None = None  # defaults to `simulation.years`
    subgroup: dict[Name, tuple[str, ...]] = Field(default_factory=dict)  # restricts the validation

    @property
    def run_name(self) -> str:
        """The name of the pipeline run that simulates this scenario."""
        return f"simulation_{self.name}"


class SimulationConfig(TargetSettings):
    """The `simulation` section of the configuration."""

    key = "simulation"

    people: int = Field(ge=1000, le=1_000_000)
    reference_people: int = Field(ge=1000, le=10_000_000)
    years: Literal[5, 10]
    seed: Seed
    repeats_per_job: PositiveInt
    formula: str
    weighting_formula: str
    synthetic: Overrides
    imputation: Overrides
    scenarios: Annotated[
        tuple[SimulationScenario, ...], Field(min_length=1, max_length=100), UNIQUE_NAMES_VALIDATOR
    ]

    def build_overrides(self, scenario: SimulationScenario | None = None) -> Overrides:
        """Return the study overrides that generate and analyse a scenario's synthetic cohorts.

        Missingness defaults to 0, so that imputation does not affect the comparison of methods.
        """
        default_config = load_chariot_config()
        synthetic = merge_config(
            {"missingness": 0} | self.synthetic, scenario.synthetic if scenario else {}
        )
        return {
            "data": DataConfig().model_dump(),
            # Generate analysis-ready tables, not raw health records.
            "synthetic": synthetic | {"write": "tables"},
            # Fit one model to all patients, not one per sex.
            "by": [],
            "split": RANDOM_SPLIT,
            # Use the generator's predictors and exposures, regardless of the study's.
            "predictors": default_config["predictors"],
            "model": default_config["model"]
            | {"formula": self.formula, "family": "cox", "outcome_type": None},
            "validation": {"subgroups": []},
            "imputation": {
                "method": "matching",
                "timing": "before_split",
                "auxiliary": "",
                "shift": {},
            }
            | self.imputation,
        }

    def get_scenario(self, run_name: str) -> SimulationScenario:
        """Return the simulation scenario whose pipeline run is named `run_name`."""
        return next(scenario for scenario in self.scenarios if scenario.run_name == run_name)


def _build_run_overrides(study: StudyConfig, _: HasColumn) -> dict[str, Callable[[], Overrides]]:
    """Map each pipeline run of the simulation to a function that returns its changed settings.

    There is one run per scenario, and a base run with the settings that all scenarios share.
    """
    config = SimulationConfig.from_study(study)
    scenarios = {
        scenario.run_name: partial(config.build_overrides, scenario)
        for scenario in config.scenarios
    }
    return {"simulation": config.build_overrides, **scenarios}


TARGET = Target(
    SimulationConfig.from_study,
    _build_run_overrides,
    lambda study: [scenario.run_name for scenario in SimulationConfig.from_study(study).scenarios],
    uses_external_data=True,
    generates_data=True,
)
