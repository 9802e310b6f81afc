"""The registry of equation classes, by which a stored equation is read."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cox import CoxModel
from chariot.models.equation import DEFAULT_FAMILY, Equation
from chariot.models.lifetime import LifetimeEquation
from chariot.models.logistic import LogisticModel
from chariot.models.scores.model import ScoreEquation

EQUATION_TYPES: dict[str, type[Equation]] = {
    equation_type.family: equation_type
    for equation_type in (
        CoxModel,
        LogisticModel,
        CauseSpecificModel,
        LifetimeEquation,
        ScoreEquation,
    )
}


def parse_equation(record: Any) -> Equation:
    """Build an equation from its stored `record`, with the class that the key `family` names."""
    if isinstance(record, Equation):
        return record
    if not isinstance(record, dict):
        raise ValueError("an equation must be a mapping")
    fields = dict(record)
    family = str(fields.pop("family", DEFAULT_FAMILY))
    if family not in EQUATION_TYPES:
        raise ValueError(f"the family {family} is not one of {', '.join(EQUATION_TYPES)}")
    return EQUATION_TYPES[family].model_validate(fields)


# The type of a pydantic field that stores an equation of any family.
AnyEquation = Annotated[SerializeAsAny[Equation], BeforeValidator(parse_equation)]
