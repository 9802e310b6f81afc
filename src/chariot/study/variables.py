"""The kinds of variable that can be declared for extraction from records."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, StringConstraints

from chariot.study.base import FrozenModel, Name, require_increasing
from chariot.study.cohort import Sex

Days = Annotated[int, Field(ge=0, le=100_000)]
ValueRange = Annotated[tuple[float, float], AfterValidator(require_increasing)]
Unit = Literal["kg", "m", "cm", "mmHg", "kg/m2", "mmol/L", "umol/L", "mmol/mol"]
Label = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$")]

CHOLESTEROL_MOLAR_MASS = 386.65


class VariableDeclaration(FrozenModel):
    """Base class for a variable to extract from records."""

    name: Name

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """The name of each measurement's codelist, as a one-element tuple.

        In each tuple, at least one codelist must match a code in the data's code dictionary.
        """
        return [(measurement.codelist,) for measurement in self.measurements]

    @property
    def measurements(self) -> list[MeasurementSpec]:
        """The measurements whose numeric values the variable uses."""
        return []


class PersonAttributeVariable(VariableDeclaration):
    """A variable taken from the patient's attributes rather than from coded records."""

    kind: Literal["age", "calendar_time", "deprivation", "region"]


class MeasurementSpec(FrozenModel):
    """A codelist whose records have numeric values, and their unit conversion."""

    codelist: Name
    unit: Unit | None = None  # the target unit
    molar_mass: PositiveFloat | None = None  # g/mol, to convert mg/dL to mmol/L or umol/L
    units: dict[int, PositiveFloat] = Field(default_factory=dict)  # factors by source unit id
    other_units: PositiveFloat | None = None  # the factor for any other unit

    @property
    def has_unit_conversion(self) -> bool:
        """Whether an output `unit` or any conversion factor (`units`, `other_units`) is set."""
        return bool(self.unit or self.units or self.other_units)


class RecordCriterion(MeasurementSpec):
    """A criterion met by `at_least` records of a codelist within the given time limits."""

    lookback_days: Days | None = None
    at_least: PositiveInt = 1
    last_within_days: Days | None = None
    valid_range: ValueRange | None = None  # only records with a value in this range count


class CompositeCriterion(RecordCriterion):
    """A criterion that is also met if any of its `alternatives` is."""

    alternatives: tuple[RecordCriterion, ...] = ()
    only: Sex | None = None

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """The codelist names of this criterion and its alternatives, as one-element tuples."""
        return [(criterion.codelist,) for criterion in (self, *self.alternatives)]

    @property
    def threshold_criteria(self) -> list[RecordCriterion]:
        """Those of this criterion and its alternatives that test a value against a range."""
        return [criterion for criterion in (self, *self.alternatives) if criterion.valid_range]


class FlagVariable(CompositeCriterion, VariableDeclaration):
    """A binary variable that is 1 if its criterion is met."""

    kind: Literal["flag"]


class CountVariable(VariableDeclaration):
    """The number of records of a codelist."""

    kind: Literal["count"]
    codelist: Name
    lookback_days: Days | None = None

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """The name of the counted codelist, in the list-of-tuples form that all variables use."""
        return [(self.codelist,)]


class ActivityVariable(VariableDeclaration):
    """The number of days with any observation, or the number of prescriptions ("issues")."""

    kind: Literal["activity"]
    of: Literal["observation_days", "issues"]
    lookback_days: Days


class MeasurementVariable(VariableDeclaration, MeasurementSpec):
    """The latest valid value, or the standard deviation of valid values, in the lookback window."""

    kind: Literal["latest_value", "standard_deviation"]
    lookback_days: Days | None = None
    valid_range: ValueRange | None = None

    @property
    def measurements(self) -> list[MeasurementSpec]:
        """The measurements whose values are used: only this one, with its codelist and unit."""
        return [self]


class RatioVariable(VariableDeclaration, MeasurementSpec):
    """The more recent of a recorded ratio and `numerator / denominator ** power`."""

    kind: Literal["ratio"]
    numerator: MeasurementSpec
    denominator: MeasurementSpec
    power: Literal[1, 2] = 1
    lookback_days: Days | None = None
    valid_range: ValueRange | None = None

    @property
    def measurements(self) -> list[MeasurementSpec]:
        """The measurements whose values are used: the directly recorded ratio and its inputs."""
        return [self, self.numerator, self.denominator]


class NonHdlVariable(VariableDeclaration):
    """Non-HDL cholesterol: total minus HDL cholesterol, or a multiple of LDL cholesterol."""

    kind: Literal["non_hdl"]
    total: MeasurementSpec
    hdl: MeasurementSpec
    ldl: MeasurementSpec
    ldl_factor: PositiveFloat
    prefer: Literal["difference", "newest"] = "difference"
    lookback_days: Days | None = None
    valid_range: ValueRange | None = None

    @property
    def measurements(self) -> list[MeasurementSpec]:
        """Total, HDL and LDL cholesterol, converted to mmol/L unless a conversion is configured."""
        default_units = {"unit": "mmol/L", "molar_mass": CHOLESTEROL_MOLAR_MASS}
        components = (self.total, self.hdl, self.ldl)
        return [
            component
            if component.has_unit_conversion
            else component.model_copy(update=default_units)
            for component in components
        ]


class SmokingVariable(VariableDeclaration):
    """The latest smoking status. A never-smoker record after any smoking counts as ex-smoker."""

    kind: Literal["smoking"]
    codelists: tuple[Name, Name, Name, Name, Name]  # never, ex, light, moderate, heavy
    by_amount: bool = False  # light, moderate and heavy in place of current

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """The name of each smoking level's codelist, as a one-element tuple."""
        return [(name,) for name in self.codelists]


class CategoryLevel(FrozenModel):
    """A level of a categorical variable, and the codelists that indicate it."""

    level: Label
    codelists: tuple[Name, ...] = Field(min_length=1)


class CategoryVariable(VariableDeclaration):
    """A categorical variable: the first of `levels` ever recorded, or else `otherwise`."""

    kind: Literal["category"]
    levels: tuple[CategoryLevel, ...] = Field(min_length=1)
    otherwise: Label | None = None

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """One tuple per level, with the names of the codelists that define that level."""
        return [level.codelists for level in self.levels]


class EthnicGroup(CategoryLevel):
    """An ethnicity level, with the source-specific values that map to it."""

    hospital: tuple[Label, ...] = ()  # values of gen_ethnicity, in Aurum
    race_concepts: tuple[int, ...] = ()  # OMOP concept ids; descendants are included


class EthnicityVariable(VariableDeclaration):
    """Ethnicity as stated by the source, or else from the latest record at any date."""

    kind: Literal["ethnicity"]
    levels: tuple[EthnicGroup, ...] = Field(min_length=1)

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """One tuple per ethnicity, with the names of the codelists that define it."""
        return [level.codelists for level in self.levels]


class DerivedVariable(VariableDeclaration):
    """A variable computed from sex and other variables at the same time point."""

    kind: Literal["derived"]
    expression: str = Field(min_length=1, max_length=2000)
    valid_range: ValueRange | None = None


Variable = Annotated[
    PersonAttributeVariable
    | FlagVariable
    | CountVariable
    | ActivityVariable
    | MeasurementVariable
    | RatioVariable
    | NonHdlVariable
    | SmokingVariable
    | CategoryVariable
    | EthnicityVariable
    | DerivedVariable,
    Field(discriminator="kind"),
]
