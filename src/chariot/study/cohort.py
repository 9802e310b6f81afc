"""Settings for the data source, predictors and outcomes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chariot.files import SYNTHETIC_MARKER
from chariot.names import find_duplicates
from chariot.study.base import (
    DAYS_PER_UNIT,
    ColumnName,
    FrozenModel,
    Name,
    create_omittable_field,
)
from chariot.study.database_url import DataLocation, format_redacted_location

Sex = Literal["female", "male"]

# The name of the predictor used for age bands and age interactions, if the study has one.
AGE = "age"

Lipid = Literal["total", "hdl", "ldl", "non_hdl"]
NON_HDL = "nonhdl"  # a predictor with this name defaults to `cholesterol: non_hdl`

TimeUnit = Literal["days", "months", "years"]


def _coerce_to_strings(values: Any) -> Any:
    """Return a value or sequence as a list, with numbers converted to strings.

    Codes in the configuration can then be compared with the text of a data file.
    """
    items = values if isinstance(values, list | tuple | range) else [values]
    return [str(value) if isinstance(value, int | float) else value for value in items]


Codes = Annotated[tuple[str, ...], BeforeValidator(_coerce_to_strings)]


class EventCodes(FrozenModel):
    """The codes in an event column for censoring, the outcome and competing death."""

    censored: Codes = ()
    outcome: Codes = Field(min_length=1)
    other_death: Codes = ()

    @model_validator(mode="after")
    def _require_unique_codes(self) -> Self:
        """Reject a code that is listed twice, ignoring case."""
        if duplicates := find_duplicates(code.casefold() for code in self.all_codes):
            raise ValueError(f"the event code {duplicates[0]} is listed more than once")
        return self

    @property
    def all_codes(self) -> tuple[str, ...]:
        return (*self.censored, *self.outcome, *self.other_death)


class DataConfig(FrozenModel):
    """The `data` section: raw records or cohort tables. With neither, data are simulated."""

    delivery: Path | None = None
    omop: DataLocation | None = None
    omop_schema: str | None = None  # needed if several schemas have a `person` table
    patients: Path | None = None
    changes: Path | None = None
    visits: Path | None = None
    description: str | None = None  # how the report and the model name the data
    # standard name: file header
    columns: dict[ColumnName, ColumnName] = Field(default_factory=dict)
    time_unit: TimeUnit = "days"
    events: EventCodes | None = None  # default: 0 censored, 1 outcome, 2 competing death
    missing: Codes | dict[ColumnName, Codes] = ()  # for all predictors, or by predictor
    not_recorded: tuple[ColumnName, ...] = ()  # predictors absent for every patient

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        """Check that there is at most one data source and that `columns` is one-to-one.

        The sources are raw CPRD Aurum files (`delivery`), an OMOP database (`omop`) and ready-made
        cohort tables (`patients`, with optional `changes` and `visits` tables).
        """
        if sum(source is not None for source in (self.delivery, self.omop, self.patients)) > 1:
            raise ValueError("set only one of delivery, omop and patients")
        if (self.changes or self.visits) and not self.patients:
            raise ValueError("changes and visits require data.patients")
        if duplicates := find_duplicates(self.columns.values()):
            raise ValueError(f"columns: {duplicates[0]} is mapped to two columns")
        return self

    @property
    def table_format(self) -> DataConfig:
        """The settings for reading the cohort tables: column names, time unit and value codes.

        They are the user's only if the user supplies the tables. Extracted and simulated tables are
        written in the default format.
        """
        names = ("columns", "time_unit", "events", "missing") if self.patients else ()
        return DataConfig().replace_fields(**{name: getattr(self, name) for name in names})

    def get_missing_codes(self, name: str) -> tuple[str, ...]:
        """Return the missing-value codes that apply to the predictor `name`."""
        return self.missing.get(name, ()) if isinstance(self.missing, dict) else self.missing

    @property
    def title(self) -> str:
        """The description of the data in reports and model files."""
        records_description = "an OMOP database" if self.omop else "a CPRD Aurum delivery"
        default_description = "cohort tables" if self.patients else records_description
        return self.description or ("synthetic data" if self.is_synthetic else default_description)

    @property
    def is_generated(self) -> bool:
        """Whether the workflow simulates the data, because no source is configured."""
        return not (self.records_location or self.patients)

    @property
    def records_location(self) -> DataLocation | None:
        """The location of the raw CPRD Aurum files (`delivery`) or OMOP data, or None."""
        return self.delivery or self.omop

    @property
    def records_name(self) -> str | None:
        """The path or database URL of the raw patient records, without its password, or None."""
        return format_redacted_location(self.records_location) if self.records_location else None

    @property
    def is_synthetic(self) -> bool:
        """Whether the data are simulated, by this workflow or by an earlier one.

        Data that were simulated earlier are recognised by a marker file in their directory.
        """
        directory = self.patients.parent if self.patients else self.records_location
        return self.is_generated or (
            isinstance(directory, Path) and (directory / SYNTHETIC_MARKER).exists()
        )


class Predictor(FrozenModel):
    """A predictor column: continuous ("number"), binary ("flag") or categorical ("category")."""

    name: ColumnName
    type: Literal["number", "flag", "category"]
    label: str | None = None
    unit: str | None = None
    hint: str | None = None  # help text shown beside the input field
    range: tuple[float, float] | None = None  # inclusive limits of values accepted for prediction
    # Labelled codes of a continuous variable that are real values, not missing-value codes.
    valid_codes: Codes = create_omittable_field(())
    levels: Codes = ()  # the first is the reference
    only: Sex | None = None  # restricts it to one sex: 0 for the other, and dropped from that model
    # The lipid fraction, which lets the calculator convert units.
    cholesterol: Lipid | None = create_omittable_field(None)

    @model_validator(mode="after")
    def _validate_type_options(self) -> Self:
        """Check that `levels`, `range` and `valid_codes` are valid for the predictor's type."""
        if (self.type == "category") != bool(self.levels):
            raise ValueError(
                f"{self.name}: `type: category` requires `levels`; no other type accepts them"
            )
        if find_duplicates(level.strip().casefold() for level in self.levels):
            raise ValueError(f"{self.name}: a level is repeated")
        if self.range and (self.type != "number" or self.range[0] >= self.range[1]):
            raise ValueError(
                f"{self.name}: range requires type number and the form [lowest, highest]"
            )
        if self.valid_codes and self.type != "number":
            raise ValueError(f"{self.name}: valid_codes requires type number")
        return self

    @property
    def title(self) -> str:
        """The display name: `label`, or else the column name."""
        return self.label or self.name

    @property
    def lipid(self) -> Lipid | None:
        """The cholesterol fraction that the predictor measures, or None if it measures none.

        It is the setting `cholesterol`, or else non-HDL for a predictor named `NON_HDL`.
        """
        return self.cholesterol or ("non_hdl" if self.name == NON_HDL else None)

    @property
    def days_per_unit(self) -> float | None:
        """The number of days in `unit`, or None if it is not a unit of time."""
        unit = (self.unit or "").casefold()
        matching_days = (
            days
            for unit_name, days in DAYS_PER_UNIT.items()
            if unit.startswith(unit_name.removesuffix("s"))
        )
        return next(matching_days, None)

    @property
    def title_with_unit(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title


SEX = Predictor(name="sex", type="category", label="Sex", levels=("female", "male"))


class OutcomeConfig(FrozenModel):
    """An outcome in the columns time_<name> and event_<name>; the primary outcome if unnamed."""

    name: Name | None = None
    label: str | None = None

    @property
    def title(self) -> str:
        """The display name: `label`, or else `name`, or else a phrase for the primary outcome."""
        return self.label or self.name or "The study's outcome"
