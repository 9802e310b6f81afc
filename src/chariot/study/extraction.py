"""Settings for extracting a cohort from raw records."""

import datetime
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PositiveInt, model_validator

from chariot.study.base import RESOURCE_SETTING, FrozenModel, Name, Seed, require_increasing
from chariot.study.variables import CompositeCriterion, Days, Label, Variable

CodeSystem = Literal["medcodeid", "prodcodeid", "icd10", "read", "snomed", "concept_id"]
Age = Annotated[float, Field(ge=0, le=150)]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]

RECORD_SOURCES = ("primary_care", "hospital", "death_record")
MIN_MEMORY_BYTES = 10**9


class CodelistFile(FrozenModel):
    """A codelist file and how to read it. A bare path is shorthand for `{path: ...}`."""

    path: Path
    column: str | None = None
    system: CodeSystem | None = None
    where: dict[str, str | int | tuple[str | int, ...]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        """Expand a bare path to the mapping `{"path": value}`."""
        return {"path": value} if isinstance(value, str | Path) else value


class CodelistsConfig(FrozenModel):
    """The `extraction.codelists` section: where to find codelist files and definitions."""

    files: dict[Name, CodelistFile]
    folder: Path | None
    portable: bool | None  # allow built-in definitions; if None, only for synthetic data
    definitions: Path


class IndexDateRule(FrozenModel):
    """A rule for an index date other than the first day of eligibility."""

    first: Names = ()
    age: Age | None = None
    date: datetime.date | None = None
    random: Seed | None = None
    label: Label | None = None  # describes the codelists in `first`

    @model_validator(mode="after")
    def _require_single_rule(self) -> Self:
        """Require exactly one way of choosing the index date.

        The ways are the `first` record in some codelists, reaching an `age`, a fixed `date` and a
        `random` eligible day. `label` is only display text.
        """
        if sum(value not in (None, ()) for key, value in self if key != "label") != 1:
            raise ValueError("set exactly one of first, age, date and random")
        return self

    @property
    def record_label(self) -> str:
        """The display name of the record that sets the index date: `label`, or its codelists."""
        return self.label or " or ".join(self.first)

    @property
    def description(self) -> str:
        """The index date as a phrase, for the cohort flow table."""
        # `first` lists the codelists whose first record is the index date.
        if self.first:
            return f"the first record of {self.record_label}"
        if self.age is not None:
            return f"the day of reaching the age of {self.age:g}"
        return f"{self.date.day} {self.date:%B %Y}" if self.date else "a random day of eligibility"


def _parse_index_rule(value: Any) -> Any:
    """Convert the index date setting "entry" (the first eligible day) to None.

    Other strings are rejected, and any other value is returned unchanged for validation.
    """
    if isinstance(value, str) and value != "entry":
        raise ValueError("expected entry, {first: LIST}, {age: 65}, {date: DAY} or {random: SEED}")
    return None if value == "entry" else value


class EligibilityCriterion(CompositeCriterion):
    """A labelled inclusion or exclusion criterion."""

    label: Annotated[Label, Field(max_length=200)]


class ExclusionCodes(FrozenModel):
    """Codelists to search for in primary care or hospital records, or in `any` record source."""

    label: Label | None = None
    any: Names = ()
    primary_care: Names = ()
    hospital: Names = ()

    @model_validator(mode="after")
    def _reject_partial_override(self) -> Self:
        """Reject a section that has only one key and no codelists, such as `{hospital: []}`.

        The user probably meant to change only that key, but the section replaces the whole default,
        so the default codelists of the other record sources would be silently lost.
        """
        if len(self.model_fields_set) == 1 and not self.list_codelists(*RECORD_SOURCES):
            raise ValueError(
                "this section replaces the whole default, so list the codelists of every source "
                "to search; `exclusion: {}` excludes nobody"
            )
        return self

    @property
    def title(self) -> str:
        """The display name: `label`, or else the names of the codelists."""
        return self.label or " or ".join(self.list_codelists(*RECORD_SOURCES))

    def list_codelists(self, *sources: str) -> list[str]:
        """Return the distinct names of the codelists to search for in the record `sources`.

        A source is primary_care, hospital or death_record. Codelists in `any` apply to all three.
        """
        source_codelists = (name for source in sources for name in getattr(self, source, ()))
        return list(dict.fromkeys([*self.any, *source_codelists]))


class OutcomeCodes(ExclusionCodes):
    """The codelists that define an outcome, by record source."""

    death_record: Names = ()

    @model_validator(mode="after")
    def _require_codelist(self) -> Self:
        if not self.list_codelists(*RECORD_SOURCES):
            raise ValueError("an outcome needs a codelist")
        return self


class AdditionalOutcomeCodes(OutcomeCodes):
    """A named secondary outcome."""

    name: Name


class DrugClass(FrozenModel):
    """A treatment whose episodes are derived from the drug issues that match `codelist`."""

    name: Name
    codelist: Name


class ExtractionConfig(FrozenModel):
    """The `extraction` section: study period, eligibility, outcomes and variables."""

    study_start: date
    study_end: date
    calendar_origin: date
    ages: Annotated[tuple[Age, Age], AfterValidator(require_increasing)]
    registration_days: Days
    index: Annotated[IndexDateRule | None, BeforeValidator(_parse_index_rule)]
    include: tuple[EligibilityCriterion, ...] = Field(max_length=50)
    exclude: tuple[EligibilityCriterion, ...] = Field(max_length=50)
    hospital_diagnoses: Literal["primary", "any"]
    visit_days: tuple[Annotated[Days, Field(gt=0)], ...] = Field(max_length=100)
    episode_days: Annotated[Days, Field(gt=0)]
    death_lag_days: Days
    linkage: bool
    known_complete: bool
    regions: Literal["older", "newer"] | None
    region_field: Literal["state", "county", "city"] | None
    excluded_practices: tuple[int, ...]
    memory_limit: Annotated[ByteSize, RESOURCE_SETTING]
    parts_per_job: Annotated[PositiveInt, RESOURCE_SETTING]
    codelists: CodelistsConfig
    exclusion: ExclusionCodes
    outcome: OutcomeCodes
    further_outcomes: tuple[AdditionalOutcomeCodes, ...]
    treatments: tuple[DrugClass, ...]
    variables: tuple[Variable, ...] = Field(max_length=300)
    more_variables: tuple[Variable, ...] = Field(max_length=200)

    @property
    def exposure_names(self) -> list[str]:
        """The exposures whose changes are extracted: smoking and each treatment."""
        return ["smoking", *(treatment.name for treatment in self.treatments)]

    @property
    def record_sources(self) -> tuple[str, ...]:
        """The kinds of record read: primary care, and with `linkage` also hospital and death."""
        return RECORD_SOURCES if self.linkage else RECORD_SOURCES[:1]

    @property
    def codelist_groups(self) -> list[tuple[str, ...]]:
        """The names of all the codelists that the study uses, in groups.

        Each group must match at least one code. Most groups have a single codelist, but the
        codelists of one level of a categorical variable form one group.
        """
        names = [treatment.codelist for treatment in self.treatments]
        names += self.index.first if self.index else ()
        for codes in (self.exclusion, self.outcome, *self.further_outcomes):
            names += codes.list_codelists(*self.record_sources)
        groups = [group for variable in self.all_variables for group in variable.codelist_groups]
        for criterion in self.eligibility_criteria:
            groups += criterion.codelist_groups
        return list(dict.fromkeys([*((name,) for name in names), *groups]))

    @property
    def eligibility_criteria(self) -> tuple[EligibilityCriterion, ...]:
        """The inclusion criteria, followed by the exclusion criteria."""
        return (*self.include, *self.exclude)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Check for duplicate or reserved names, and validate dates, ages and `memory_limit`."""
        outcome_names = [*RECORD_SOURCES, *(outcome.name for outcome in self.further_outcomes)]
        reserved_columns = ["patid", "sex", "time", "event", "day"]
        reserved_columns += [
            f"{column}_{name}" for name in outcome_names for column in ("time", "event")
        ]
        # For each setting, its names plus the reserved ones, so that a clash is a duplicate.
        names_by_key: dict[str, list[Any]] = {
            "further_outcomes": outcome_names,
            "treatments": self.exposure_names,
            "variables": [*set(reserved_columns), *(variable.name for variable in self.variables)],
            "more_variables": [
                *set(reserved_columns),
                *(variable.name for variable in self.more_variables),
            ],
            "visit_days": list(self.visit_days),
        }
        errors = [
            f"{key}: {name} is repeated or reserved"
            for key, names in names_by_key.items()
            for name in dict.fromkeys(names)
            if names.count(name) > 1
        ]
        if self.study_start >= self.study_end:
            errors.append("study_start must come before study_end")
        if (index := self.index) and index.age is not None:
            if not self.ages[0] <= index.age < self.ages[1]:
                errors.append("index.age must be within ages, and below its upper limit")
        elif index and index.date and not self.study_start <= index.date < self.study_end:
            errors.append("index.date must be on or after study_start, and before study_end")
        if self.memory_limit < MIN_MEMORY_BYTES:
            errors.append("memory_limit must be at least 1GB, written with its unit")
        if errors:
            raise ValueError("; ".join(errors))
        return self

    @property
    def all_variables(self) -> list[Variable]:
        """The variables to extract: `variables`, plus the user's additions in `more_variables`.

        An addition replaces a variable with the same name.
        """
        return list(
            {
                variable.name: variable for variable in (*self.variables, *self.more_variables)
            }.values()
        )
