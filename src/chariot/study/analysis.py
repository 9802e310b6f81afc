"""Settings for imputation, model fitting, validation and disclosure control."""

from collections.abc import Sequence
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from chariot.names import find_duplicates
from chariot.study.base import (
    ColumnName,
    FrozenModel,
    Name,
    Proportion,
    Seed,
    Years,
    create_omittable_field,
    drop_null_entries,
    require_increasing,
)
from chariot.study.cohort import Codes, Predictor
from chariot.study.effects import Effect
from chariot.study.exposures import MAX_EXPOSURES, Exposure, resolve_exposures

MAX_RESAMPLE_ITERATIONS = 5  # of the imputation in each fold or bootstrap sample
# Held-out patients are imputed alone if they have this many values of each incomplete variable.
MIN_SELF_SUFFICIENT_COUNT = 200
# Beyond this, imputation adds negligible optimism, so only the bootstrap design repeats it.
MAX_REIMPUTED_EVENTS = 2000


class ImputationConfig(FrozenModel):
    """The `imputation` section: multiple imputation of missing predictors."""

    # "auto" is "smcfcs" if an incomplete variable has a non-linear term, and otherwise "matching".
    method: Literal["auto", "matching", "smcfcs", "miceforest", "complete_cases"] = "auto"
    # "before_split" imputes all patients together, so validation outcomes leak into development.
    timing: Literal["within_validation", "before_split"] = "within_validation"
    chains: int = Field(default=10, ge=1, le=1000)
    iterations: int = Field(default=20, ge=1, le=1000)
    donors: PositiveInt = 5
    seed: Seed = 1
    use_outcome: bool = True
    auxiliary: str = ""  # formula terms used for imputation but not in the risk model
    shift: dict[ColumnName, float] = Field(default_factory=dict)  # added to imputed values

    @property
    def allows_smcfcs(self) -> bool:
        """Whether `method` may select SMC-FCS, depending on the data and on `use_outcome`."""
        return self.method in ("auto", "smcfcs")

    @property
    def imputation_count(self) -> int:
        """The number of imputed datasets: `chains`, or 1 for a complete-case analysis."""
        return 1 if self.method == "complete_cases" else self.chains


class SplitConfig(FrozenModel):
    """The `split` section: how patients are assigned to development and validation."""

    design: Literal["random", "cross_validation", "bootstrap", "temporal", "clusters"] = "random"
    development: Proportion = 0.7  # the proportion used for development in a random split
    seed: Seed = 1
    by: ColumnName | None = None  # the column of times, or of clusters
    cut: float | date | None = None  # the last value of `by` in the development set
    folds: int = Field(default=10, ge=2, le=100)  # of cross-validation
    repeats: int = Field(default=3, ge=1, le=100)  # of cross-validation, each with new folds

    @model_validator(mode="after")
    def _validate_design_options(self) -> Self:
        """Require `by` and `cut` for the designs that use them, and reject them otherwise.

        `by` is the column of times or clusters, and `cut` is the last time in the development set.
        """
        for key, designs in {"by": ("temporal", "clusters"), "cut": ("temporal",)}.items():
            if (getattr(self, key) is not None) != (self.design in designs):
                raise ValueError(
                    f"set `{key}` if, and only if, the design is {' or '.join(designs)}"
                )
        return self

    @property
    def has_holdout(self) -> bool:
        """Whether some patients are held out from fitting the released model."""
        return self.design in ("random", "temporal")


class ModelConfig(FrozenModel):
    """The `model` section: the model's family, formula, penalty and treatment offsets."""

    family: Name = "cox"
    # The logistic family implies "binary". Set it for any other family of binary outcomes.
    outcome_type: Literal["time_to_event", "binary"] | None = create_omittable_field(None)
    # "model" predicts cumulative incidence if any `event` is 2, and "censor" predicts net risk.
    competing_events: Literal["model", "censor"] = "model"
    formula: str = ""
    simplify: bool = False
    penalty: Literal["ridge", "lasso", "uniform"] | None = None
    follow_up_years: Years | None = None  # administrative censoring time for development
    shrinkage: Proportion = 0.9
    expected_r2: Proportion | None = None  # Cox-Snell R-squared, for the sample size calculation
    expected_c: float | None = Field(default=None, gt=0.5, lt=1)
    effects: dict[Name, Effect] = Field(default_factory=dict, max_length=MAX_EXPOSURES)
    exposures: dict[Name, Exposure] | None = None  # non-drug exposures; other effects are drugs
    effect_multiplier: float = Field(default=1, ge=0, le=10)
    calendar_time: ColumnName | None = None  # fixed at its last development value in predictions

    @field_validator("effects", "exposures", mode="before")
    @classmethod
    def _drop_null_entries(cls, entries: Any) -> Any:
        """Remove the entries set to null, which is how a user deletes a default entry."""
        return drop_null_entries(entries)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Check that `effects` (fixed hazard ratios) and `exposures` (such as smoking) agree.

        - Each transition between an exposure's levels must have its own entry in `effects`.
        - An effect that no transition uses implicitly defines a drug exposure of the same name, so
          `exposures` must not already have that name.

        Also allow only one of `expected_r2` and `expected_c`, the alternative inputs to the sample
        size calculation.
        """
        used_effects = [
            name for exposure in (self.exposures or {}).values() for name in exposure.effects
        ]
        if invalid_effects := [
            *find_duplicates(used_effects),
            *(name for name in used_effects if name not in self.effects),
        ]:
            raise ValueError(
                f"exposures: effect {invalid_effects[0]!r} must be a key of model.effects and be "
                "used by only one level transition"
            )
        if (
            conflicting_names := (self.effects.keys() - used_effects)
            & (self.exposures or {}).keys()
        ):
            raise ValueError(
                f"effects: {min(conflicting_names)} has the name of an exposure that does not use "
                "it"
            )
        if self.expected_r2 and self.expected_c:
            raise ValueError("set expected_r2 or expected_c, not both")
        return self

    @property
    def is_binary(self) -> bool:
        """Whether the outcome is 0 or 1, with no follow-up time and so no prediction horizon."""
        return self.outcome_type == "binary" or self.family == "logistic"

    @property
    def all_exposures(self) -> dict[str, Exposure]:
        """All time-varying exposures: those declared in `exposures` (say, smoking), plus drugs.

        `effects` has named, fixed hazard ratios. Any that no declared exposure refers to is taken
        to be the effect of a drug, which becomes an exposure with the levels off and on.
        """
        return resolve_exposures(self.effects, self.exposures)

    @property
    def log_hazard_ratios(self) -> dict[str, float]:
        """Each treatment effect's fixed log hazard ratio (offset), times `effect_multiplier`."""
        return {
            name: self.effect_multiplier * effect.compute_log_hazard_ratio()
            for name, effect in self.effects.items()
        }


class SubgroupConfig(FrozenModel):
    """Validation subgroups defined by one predictor."""

    by: ColumnName
    cuts: tuple[float, ...] = ()  # for a continuous predictor: inclusive upper limits of bands
    join: dict[str, Codes] = Field(default_factory=dict)  # levels to merge, by their new name

    def map_joined_levels(self, levels: Sequence[str]) -> list[str]:
        """Return `levels`, with those that the setting `join` merges replaced by their new name."""
        joined_names = {level: name for name, members in self.join.items() for level in members}
        return [joined_names.get(level, level) for level in levels]

    def list_errors(self, predictor: Predictor) -> list[str]:
        """Return the errors in `cuts` and `join`, given the `predictor` that `by` names."""
        if (predictor.type == "number") != bool(self.cuts):
            return ["a continuous predictor requires cuts, and other types do not accept them"]
        if list(self.cuts) != sorted(set(self.cuts)):
            return ["cuts must increase"]
        return [f"join: {error}" for error in self._list_join_errors(predictor.levels)]

    def _list_join_errors(self, levels: Sequence[str]) -> list[str]:
        """Return the errors in `join`, which maps a new level's name to the `levels` it merges."""
        if self.join and not levels:
            return ["only a categorical predictor has levels to join"]
        members = [level for joined_levels in self.join.values() for level in joined_levels]
        return [
            *(
                f"{member} is not one of {', '.join(levels)}"
                for member in members
                if member not in levels
            ),
            *(
                f"{member} is joined twice; list each level only once"
                for member in find_duplicates(members)
            ),
            *(
                f"{name} needs two levels or more to merge"
                for name, joined_levels in self.join.items()
                if len(joined_levels) < 2
            ),
            *(
                f"{name} is a level already; use another name"
                for name in self.join
                if name in levels
            ),
        ]

    @property
    def bands(self) -> list[tuple[float | None, float | None]]:
        """The (lower, upper) limits of the intervals that `cuts` divide the predictor into.

        None marks an unbounded end.
        """
        return list(pairwise([None, *self.cuts, None]))


class ValidationConfig(FrozenModel):
    """The `validation` section: horizons, calibration groups, subgroups and visit days."""

    years: Annotated[tuple[Years, ...], AfterValidator(require_increasing)] = Field(
        default=(5, 10), min_length=1, max_length=20
    )
    groups: PositiveInt = 10
    groups_in_subgroup: PositiveInt = 10
    subgroups: tuple[SubgroupConfig, ...] = ()
    threshold: Proportion = 0.1
    censoring: Literal["by_risk", "marginal"] = "by_risk"
    knots: int | None = Field(default=None, ge=3, le=7)
    visit_days: Annotated[tuple[PositiveInt, ...], AfterValidator(require_increasing)] = Field(
        default=(365, 730, 1096, 1461, 1826), max_length=100
    )


class WeightingConfig(FrozenModel):
    """The `weighting` section: inverse probability of censoring weights for treatment changes."""

    formula: str | None = None  # for the hazard of a treatment change
    largest: float = Field(default=100, ge=1)


class BootstrapConfig(FrozenModel):
    """The `bootstrap` section: resampling for optimism and instability."""

    samples: int = Field(default=100, ge=0, le=100_000)
    patients_shown: PositiveInt = 3000
    seed: Seed = 1


class DisclosureConfig(FrozenModel):
    """The `disclosure` section: small-count suppression and rounding of released counts."""

    threshold: PositiveInt = 10
    rounding: PositiveInt = 10


class ComputingConfig(FrozenModel):
    """The `computing` section: how work is divided into jobs. It does not affect results."""

    extraction_jobs: int | None = Field(default=None, ge=1, le=1000)
    chains_per_job: PositiveInt = 5
    bootstraps_per_job: PositiveInt = 50
    fold_jobs: int = Field(default=2, ge=1, le=1000)  # jobs that share the folds or clusters
