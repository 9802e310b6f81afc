"""Settings of the synthetic data generator."""

from datetime import date
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chariot.study.base import FrozenModel, Seed

DROP_IN_PRESETS = {"none": 0.0, "usual": 1.0, "strong": 4.0}

Ratio = Annotated[float, Field(ge=0.01, le=100)]
Region = Literal[  # in the order of CPRD's older lookup
    "North East",
    "North West",
    "Yorkshire and The Humber",
    "East Midlands",
    "West Midlands",
    "East of England",
    "South West",
    "South Central",
    "London",
    "South East Coast",
]


def _resolve_drop_in_preset(value: object) -> object:
    """Convert a preset name, such as "strong", to a multiplier of the treatment drop-in rate.

    Drop-in is starting treatment during follow-up. Numbers are returned unchanged.
    """
    if not (isinstance(value, str) and value.isalpha()):
        return value
    if value not in DROP_IN_PRESETS:
        raise ValueError(f"must be a number or one of {', '.join(DROP_IN_PRESETS)}")
    return DROP_IN_PRESETS[value]


def _parse_int_string(value: object) -> object:
    """Convert a decimal string to int: Snakemake's --config passes nested numbers as text."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


class TrueEffects(FrozenModel):
    """The simulated hazard ratios of treatment and smoking changes during follow-up."""

    statin: Ratio
    antihypertensive: Ratio
    starts_smoking: Ratio
    stops_smoking: Ratio


class DeliveryAnomalies(FrozenModel):
    """Deliberate anomalies for simulated CPRD files. docs/reference/synthetic.md describes each."""

    # These must not change the extracted cohort tables.
    long_identifiers: bool
    placeholder_dates: bool
    future_and_empty_dates: bool
    icd_spelling: bool
    icd_parents: bool
    icd9_deaths: bool
    merged_practices: bool
    repeated_rows: bool
    header_only_part: bool
    misleading_names: bool
    quotes_and_backslashes: bool
    three_death_dates: bool
    absent_from_linked_files: bool
    longer_linkage: bool
    mixed_units: bool
    mixed_date_formats: bool
    other_text_forms: bool
    duplicate_files: bool
    renumbered_regions: bool
    dictionary_drift: bool

    # These must make the extraction fail.
    month_first_dates: bool
    conflicting_patients: bool
    missing_part: bool
    cut_part: bool
    damaged_archive: bool
    gold_files: bool
    no_region_lookup: bool
    spreadsheet_codelist: bool
    unresolved_codelist: bool


class DeliveryFormat(FrozenModel):
    """The file layout, packaging and deliberate anomalies (`traps`) of simulated CPRD files."""

    layout: Annotated[Literal[2021, 2024], BeforeValidator(_parse_int_string)]
    packaging: Literal["text", "zip", "nested_zip", "mixed"]
    imd_groups: Annotated[Literal[20, 10, 5], BeforeValidator(_parse_int_string)]
    people_per_set: int = Field(ge=10, le=50_000)
    rows_per_part: int = Field(ge=100, le=1_000_000)
    unlisted_records: int = Field(ge=0, le=1000)
    traps: DeliveryAnomalies


class SyntheticConfig(FrozenModel):
    """The `synthetic` section: the population, the data-generating model and the output format."""

    people: int = Field(ge=1, le=100_000_000)
    seed: Seed
    population: Literal["primary_care", "trial", "biobank"]
    write: Literal["delivery", "omop", "tables"]
    study_end: date = Field(ge=date(2020, 3, 1), le=date(2035, 12, 31))

    outcomes: Literal["total_effects", "intervention_layer"]
    effects: TrueEffects
    hazard_multiplier: Ratio
    secular_trend: float = Field(ge=0.8, le=1.25)
    region_effects: dict[Region, Ratio]
    waning: float = Field(ge=0, le=1)
    other_deaths: float = Field(ge=0, le=100)
    drift: float = Field(ge=0, le=3)
    drop_in: Annotated[float, BeforeValidator(_resolve_drop_in_preset), Field(ge=0, le=100)]
    unmeasured: float = Field(ge=0, le=2)
    missingness: float = Field(ge=0, le=10)

    interaction: float = Field(ge=0, le=3)

    delivery: DeliveryFormat

    @model_validator(mode="after")
    def _validate_output_format(self) -> Self:
        """Allow raw CPRD or OMOP records as output only for the primary care population.

        The trial and biobank populations can be written only as ready-made cohort tables.
        """
        if self.population != "primary_care" and self.write != "tables":
            raise ValueError(
                f"the population {self.population} has no raw records; set write to tables"
            )
        return self
