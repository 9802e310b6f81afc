"""Settings for predicting risk under interventions, such as weight loss, on risk factors."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from chariot.study.base import FrozenModel, Name, create_omittable_field, drop_null_entries
from chariot.study.cohort import Predictor
from chariot.study.effects import EffectScale, EstimatedEffect


class FactorTransition(FrozenModel):
    """A transition between adjacent levels of a categorical factor, and its effect."""

    label: str
    before: str
    after: str
    effect: EstimatedEffect


class ModifiableFactor(FrozenModel):
    """A predictor that interventions change: continuous (`effect`) or categorical (`steps`)."""

    effect: EstimatedEffect | None = None
    unit: str | None = None  # of the effect; the factor is unavailable for another unit
    floor: float | None = None  # lower values are clipped to this
    cap: PositiveFloat | None = None  # the maximum absolute change; larger ones are clipped
    steps: tuple[FactorTransition, ...] = ()

    @model_validator(mode="after")
    def _validate_effect_or_steps(self) -> Self:
        """Require either one `effect` (continuous factor) or `steps` (categorical factor).

        - `steps` are transitions between levels, and must form a chain with no repeated level.
        - `floor` and `cap` clamp a value and its change, so they require a continuous factor.
        """
        if (self.effect is None) == (not self.steps):
            raise ValueError(
                "set either `effect` (continuous factor) or `steps` (categorical factor)"
            )
        if self.steps and (self.floor is not None or self.cap is not None):
            raise ValueError("`floor` and `cap` apply only to continuous factors")
        is_contiguous = tuple(step.before for step in self.steps) == self.levels[:-1]
        if not is_contiguous or len(set(self.levels)) < len(self.levels):
            raise ValueError(
                "each step must start at the previous step's `after` and end at a new level"
            )
        return self

    @property
    def levels(self) -> tuple[str, ...]:
        """The levels of a categorical factor in transition order, or () for a continuous factor.

        No intervention can move a patient to the first level, such as never having smoked.
        """
        return (self.steps[0].before, *(step.after for step in self.steps)) if self.steps else ()

    def describe_mismatch(self, predictor: Predictor | None) -> str | None:
        """Return why this modifiable risk factor cannot act on the model's `predictor`, or None.

        The text is a phrase that follows the factor's name. A categorical factor has `steps`
        (transitions between levels), and a continuous factor has one `effect` per `unit`.
        """
        if predictor is None:
            return "is not among the model's predictors"
        if self.steps and set(predictor.levels) != set(self.levels):
            return f"does not have the levels {', '.join(self.levels)} in this model"
        if self.effect and predictor.type != "number":
            return "is not a number in this model"
        units = {unit.casefold() for unit in (self.unit, predictor.unit) if unit}
        # Spellings such as kg/m², kg/m^2 and kg/m2 are the same unit.
        if len({unit.replace("²", "2").replace("^", "").replace(" ", "") for unit in units}) > 1:
            return f"is in {predictor.unit} in this model, but its effect is per {self.unit}"
        return None


class InterventionAmount(FrozenModel):
    """The size of an intervention, as in `weight_loss=5`. Its `changes` are per unit."""

    unit: str
    usual: PositiveFloat  # the calculator's default
    most: PositiveFloat
    over_height_squared: bool = False  # divide by height (m) squared, to convert kg to BMI


class Intervention(FrozenModel):
    """An intervention, which changes continuous risk factors or the levels of categorical ones."""

    label: str
    changes: dict[Name, float] = Field(default_factory=dict)
    moves: dict[Name, tuple[str, str]] = Field(default_factory=dict)  # (from level, to level)
    amount: InterventionAmount | None = None
    unless: Name | None = None  # a binary predictor marking patients who already receive it
    never_raises_risk: bool = False
    # effect on competing mortality, in a lifetime model
    other_deaths: EstimatedEffect | None = create_omittable_field(None)

    @property
    def factors(self) -> tuple[str, ...]:
        """The names of the risk factors that the intervention affects.

        `changes` has the continuous factors, and `moves` has the categorical ones.
        """
        return (*self.changes, *self.moves)


class CausalEdges(FrozenModel):
    """The edges from one node of the causal graph."""

    cause: str
    effects: tuple[str, ...]


class ExampleVisit(FrozenModel):
    """A patient's predictor values and scenarios at one visit of the worked example."""

    label: str
    person: dict[Name, float | str]
    scenarios: tuple[str, ...] = ()


class InterventionsConfig(FrozenModel):
    """The `interventions` section: modifiable factors and their effects. Saved with the model."""

    outcome: str = "the outcome"  # completes "how many would have ..." in the calculator
    factors: dict[Name, ModifiableFactor] = Field(default_factory=dict)
    named: dict[Name, Intervention] = Field(default_factory=dict)
    graph: tuple[CausalEdges, ...] = ()
    example: tuple[ExampleVisit, ...] = ()

    @field_validator("factors", "named", mode="before")
    @classmethod
    def _drop_null_entries(cls, entries: Any) -> Any:
        """Remove the entries set to null, which is how a user deletes a default entry."""
        return {} if entries is None else drop_null_entries(entries)

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        """Check each intervention in `named`.

        - Its name becomes a column of the predictions, so it must not clash with another column.
        - Its `changes` (amounts to add) must be for continuous risk factors.
        - Its `moves` (from level, to level) must be for categorical risk factors, which have
          `steps` between levels.
        """
        errors = []
        for name, intervention in self.named.items():
            if (
                name in self.factors
                or name.startswith("risk")
                or name in {"patid", "note", "notes", "filled", "years_free"}
                or any(
                    name in (f"{other_name}_lower", f"{other_name}_upper")
                    for other_name in self.named
                )
            ):
                errors.append(f"named.{name}: the name clashes with a factor or an output column")
            if not intervention.factors:
                errors.append(
                    f"named.{name}: set changes or moves, to list the risk factors it affects"
                )
            for factor_name in intervention.factors:
                factor = self.factors.get(factor_name)
                if factor is None:
                    errors.append(
                        f"named.{name}: {factor_name} is not a factor; add it to "
                        "interventions.factors, or set the intervention to null"
                    )
                elif factor_name in intervention.changes and factor.steps:
                    errors.append(
                        f"named.{name}: {factor_name} is categorical; list it under moves, not "
                        "changes"
                    )
                elif factor_name in intervention.moves:
                    from_level, to_level = intervention.moves[factor_name]
                    if from_level not in factor.levels or to_level not in factor.levels[1:]:
                        errors.append(
                            f"named.{name}: {factor_name} cannot move from {from_level} to "
                            f"{to_level}; both must be levels of that factor, and the second must "
                            "not be its first level"
                        )
        if errors:
            raise ValueError("\n- ".join(errors))
        return self

    @property
    def scales(self) -> set[EffectScale]:
        """The effect measures (risk, odds or hazard ratio) in which the effects are declared."""
        # A continuous factor has one effect. A categorical one has an effect per `step` (transition
        # between levels).
        effects = [factor.effect for factor in self.factors.values()]
        effects += [step.effect for factor in self.factors.values() for step in factor.steps]
        return {effect.scale for effect in effects if effect}

    def iter_perturbations(self) -> Iterator[InterventionsConfig]:
        """Yield copies of these settings, each with one log ratio raised by its standard error.

        Predictions from the copies propagate the effects' uncertainty to the risk. There is one
        copy per effect that has a confidence interval. An effect belongs to one of:

        - a continuous risk factor;
        - a transition (`step`) between levels of a categorical risk factor;
        - an intervention in `named`, acting on competing mortality (`other_deaths`).
        """
        for name, factor in self.factors.items():
            updates: list[dict[str, Any]] = []
            if factor.effect and factor.effect.interval:
                updates.append({"effect": factor.effect.add_standard_error()})
            for step in (candidate for candidate in factor.steps if candidate.effect.interval):
                perturbed_step = step.model_copy(
                    update={"effect": step.effect.add_standard_error()}
                )
                updates.append(
                    {"steps": tuple(perturbed_step if s is step else s for s in factor.steps)}
                )
            for update in updates:
                factors = self.factors | {name: factor.model_copy(update=update)}
                yield self.model_copy(update={"factors": factors})
        for name, intervention in self.named.items():
            if intervention.other_deaths and intervention.other_deaths.interval:
                perturbed_intervention = intervention.model_copy(
                    update={"other_deaths": intervention.other_deaths.add_standard_error()}
                )
                yield self.model_copy(update={"named": self.named | {name: perturbed_intervention}})

    def find_unavailable(self, predictors: Mapping[str, Predictor]) -> dict[str, str]:
        """Return, by name, why each risk factor or intervention cannot be used with `predictors`.

        An intervention (an entry of `named`) is unavailable if any risk factor that it changes is.
        """
        reasons = {
            name: f"{name} {reason}"
            for name, factor in self.factors.items()
            if (reason := factor.describe_mismatch(predictors.get(name)))
        }
        # Applying only some of an intervention's changes would misstate its effect.
        for name, intervention in self.named.items():
            if unavailable_factors := [
                factor_name for factor_name in intervention.factors if factor_name in reasons
            ]:
                reasons[name] = (
                    f"{name} acts through {unavailable_factors[0]}, and "
                    f"{reasons[unavailable_factors[0]]}"
                )
        return reasons

    def select_available(self, predictors: Mapping[str, Predictor]) -> InterventionsConfig:
        """Return a copy with only the risk factors and interventions that `predictors` support.

        The field `named` has the interventions by name.
        """
        unavailable_names = self.find_unavailable(predictors)
        factors = {
            name: entry for name, entry in self.factors.items() if name not in unavailable_names
        }
        interventions = {
            name: entry for name, entry in self.named.items() if name not in unavailable_names
        }
        return self.model_copy(update={"factors": factors, "named": interventions})
