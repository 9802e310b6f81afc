"""The saved lifetime model, which has a `LifetimeEquation` for each patient group."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from chariot.models.lifetime import LifetimeEquation
from chariot.models.study_model import StudyModel

LIFETIME_FORMAT = "chariot-lifetime-model"


class LifetimeModel(StudyModel):
    """A model of the cumulative incidence of the outcome from a person's age to any later age.

    In the file, `equations` has the outcome's Cox models and `other_deaths` has the competing ones.
    """

    format: Literal["chariot-lifetime-model"] = "chariot-lifetime-model"  # type: ignore[assignment]
    equations: Mapping[str, LifetimeEquation]

    @model_validator(mode="before")
    @classmethod
    def _nest_competing_models(cls, record: Any) -> Any:
        """Move each group's entry in the file's `other_deaths` into that group's equation."""
        if not isinstance(record, dict) or "other_deaths" not in record:
            return record
        fields = dict(record)
        competing_models = fields.pop("other_deaths")
        try:
            fields["equations"] = {
                group: {**equation, "competing": competing_models[group]}
                for group, equation in fields["equations"].items()
            }
        except AttributeError, LookupError, TypeError:
            raise ValueError("equations and other_deaths must cover the same groups") from None
        return fields

    @model_serializer(mode="wrap")
    def _separate_competing_models(
        self, serialize: SerializerFunctionWrapHandler
    ) -> dict[str, Any]:
        """Serialise the model, moving each group's model of competing death to `other_deaths`.

        The file format stores those models under that top-level key, not inside the equations.
        """
        record = serialize(self)
        record["other_deaths"] = {}
        for group, equation in record["equations"].items():
            del equation["family"]  # the file's `format` key already identifies the model family
            record["other_deaths"][group] = equation.pop("competing")
        return record

    @property
    def age_range(self) -> tuple[int, int]:
        """The minimum and maximum age, in years, that every group's equation covers."""
        # Settings are checked against a model that has no equations yet.
        ranges = [equation.age_range for equation in self.equations.values()] or [(0, 0)]
        return max(min_age for min_age, _ in ranges), min(max_age for _, max_age in ranges)

    def format_horizons(self) -> str:
        return "the ages {} to {}".format(*self.age_range)
