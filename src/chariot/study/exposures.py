"""Time-varying exposures, and the fixed effect of each change of level."""

from collections.abc import Collection, Mapping
from typing import Self

from pydantic import Field, model_validator

from chariot.names import find_duplicates
from chariot.study.base import FrozenModel, Name
from chariot.study.cohort import Codes

OFF, ON = "off", "on"
MAX_EXPOSURES, MAX_LEVELS = 100, 10


class Exposure(FrozenModel):
    """An exposure's ordered levels, and the effect name for each transition to the next level.

    A reverse transition has the inverse effect. The baseline level comes from the patient's column
    of the same name, or else from the first record.
    """

    levels: Codes = Field(min_length=2, max_length=MAX_LEVELS)
    effects: tuple[Name, ...]
    return_means: str | None = None  # a transition back to the first level is recoded as this

    @model_validator(mode="after")
    def _validate_levels_and_effects(self) -> Self:
        """Check for distinct levels, one effect per transition and a valid `return_means`.

        `return_means` is the level that replaces a return to the first level, as a smoker who is
        later recorded as "never" is recoded as "ex".
        """
        if len(self.effects) != len(self.levels) - 1:
            raise ValueError(
                "effects must list one effect for each transition from a level to the next"
            )
        if find_duplicates(level.casefold() for level in self.levels):
            raise ValueError("a level is repeated")
        if self.return_means not in (None, *self.levels[1:]):
            raise ValueError("return_means must be one of the levels other than the first")
        return self

    @property
    def is_drug(self) -> bool:
        """Whether the exposure is a drug, which is recognised by having the levels off and on."""
        return self.levels == (OFF, ON)

    @property
    def return_index(self) -> int:
        """The index of the level assigned to a patient who returns to the first level.

        For example, a smoker later recorded as "never" becomes "ex". It is 0 with no such recoding.
        """
        return self.levels.index(self.return_means or self.levels[0])


# The first format of configurations and models had no `exposures`; these effects implied them.
LEGACY_EXPOSURES = {
    "smoking": Exposure(
        levels=("never", "current", "ex"),
        effects=("starts_smoking", "stops_smoking"),
        return_means="ex",
    )
}


def create_drug_exposure(effect: str) -> Exposure:
    """Return an off/on exposure, where starting the drug has the effect named `effect`."""
    return Exposure(levels=(OFF, ON), effects=(effect,))


def resolve_exposures(
    effects: Collection[str], declared_exposures: Mapping[str, Exposure] | None
) -> dict[str, Exposure]:
    """Return the declared exposures, plus an off/on drug for each effect that none of them uses.

    `effects` names the fixed hazard ratios of exposure changes. `declared_exposures` is None in old
    configurations, where the effects of starting and stopping smoking imply a smoking exposure.
    """
    if declared_exposures is None:
        declared_exposures = {
            name: exposure
            for name, exposure in LEGACY_EXPOSURES.items()
            if set(exposure.effects) <= set(effects)
        }
    drug_names = set(effects).difference(
        *(exposure.effects for exposure in declared_exposures.values())
    )
    return {
        **declared_exposures,
        **{name: create_drug_exposure(name) for name in sorted(drug_names)},
    }
