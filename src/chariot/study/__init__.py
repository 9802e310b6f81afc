"""The typed, validated configuration of a study."""

import math
import re
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, model_validator

from chariot.files import RESOURCE_DIRECTORY
from chariot.names import build_file_stems, find_duplicates
from chariot.study.analysis import (
    BootstrapConfig,
    ComputingConfig,
    DisclosureConfig,
    ImputationConfig,
    ModelConfig,
    SplitConfig,
    ValidationConfig,
    WeightingConfig,
)
from chariot.study.base import (
    BINARY_OUTCOME_DAY,
    DAYS_PER_YEAR,
    RESOURCE_SETTING,
    ColumnName,
    FrozenModel,
    redact_paths,
    to_horizon_days,
)
from chariot.study.cohort import AGE, SEX, DataConfig, Predictor
from chariot.study.external import ExternalConfig
from chariot.study.extraction import ExtractionConfig
from chariot.study.interventions import InterventionsConfig
from chariot.study.synthetic import SyntheticConfig

RESERVED_COLUMNS = {"patid", "sex", "time", "event", "day", "row"}
COHORT_COLUMN_PATTERN = re.compile(r"patid|day|exposure|status|(time|event)(_\w+)?")


class StudyConfig(FrozenModel):
    """All settings of a study.

    The sections of additional workflow targets are stored unparsed in `model_extra`, and each
    target validates its own section.
    """

    model_config = ConfigDict(extra="allow")

    extends: Literal["chariot"] | None = None
    title: str = "A risk model"
    data: DataConfig = DataConfig()
    synthetic: SyntheticConfig
    extraction: ExtractionConfig
    predictors: tuple[Predictor, ...] = ()
    by: tuple[ColumnName, ...] = ()
    imputation: ImputationConfig = ImputationConfig()
    split: SplitConfig = SplitConfig()
    model: ModelConfig = ModelConfig()
    validation: ValidationConfig = ValidationConfig()
    weighting: WeightingConfig = WeightingConfig()
    bootstrap: BootstrapConfig = BootstrapConfig()
    interventions: InterventionsConfig = InterventionsConfig()
    disclosure: DisclosureConfig = DisclosureConfig()
    computing: Annotated[ComputingConfig, RESOURCE_SETTING] = ComputingConfig()
    external: ExternalConfig

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        """Check names that one section refers to in another, and report all errors together.

        `by` lists the categorical columns whose levels get separate models, such as sex.
        `self.columns` is sex and the predictors, by name.
        """
        names = [predictor.name for predictor in self.predictors]
        errors = [
            f"predictors: {name} is "
            + ("reserved; remove or rename it" if name in RESERVED_COLUMNS else "repeated")
            for name in dict.fromkeys(names)
            if names.count(name) > 1 or name in RESERVED_COLUMNS
        ]
        # An extra top-level key must name an optional analysis, each of which has a built-in
        # settings file. The file config.yaml has the main settings, so does not count.
        errors += [
            f"{key}: unknown key"
            for key in self.model_extra or ()
            if not (RESOURCE_DIRECTORY / "config" / f"{key}.yaml").is_file() or key == "config"
        ]
        if self.split.design == "bootstrap" and not self.bootstrap.samples:
            errors.append("bootstrap.samples: must be above 0 if split.design is bootstrap")
        errors += [
            f"by: {name} is neither sex nor a predictor of type category"
            for name in self.by
            if name not in self.columns or not self.columns[name].levels
        ]
        # Labels in the report must be unique. The report shows `sex` as well as the predictors,
        # unless the user supplies the cohort tables and no setting uses `sex`.
        displayed_columns = (
            self.predictors if self.data.patients and not self.uses_sex else self.columns.values()
        )
        if not errors and (
            duplicates := find_duplicates(column.title for column in displayed_columns)
        ):
            errors.append(f"predictors: two predictors have the label {duplicates[0]}")
        errors += [f"by: {name} is repeated" for name in find_duplicates(self.by)]
        # Two subgroup definitions for one predictor must not produce the same interval of values.
        bands = [
            (subgroup_config.by, band)
            for subgroup_config in self.validation.subgroups
            for band in subgroup_config.bands
        ]
        errors += [f"validation.subgroups: {by} is repeated" for by in dict(find_duplicates(bands))]
        errors += [
            f"data.missing: {name} is not a predictor"
            for name in (self.data.missing if isinstance(self.data.missing, dict) else ())
            if name not in self.columns
        ]
        errors += [
            f"data.not_recorded: {name} is not a predictor"
            for name in self.data.not_recorded
            if name not in names
        ]
        errors += [
            f"data.columns: {name} is neither a predictor nor a column of the cohort tables"
            for name in self.data.columns
            if name not in self.columns and not COHORT_COLUMN_PATTERN.fullmatch(name)
        ]
        numeric_names = {
            predictor.name for predictor in self.predictors if predictor.type == "number"
        }
        errors += [
            f"imputation.shift: {name} is not a predictor of type number"
            for name in self.imputation.shift
            if name not in numeric_names
        ]
        if self.model.calendar_time not in {None, *numeric_names}:
            errors.append(
                f"model.calendar_time: {self.model.calendar_time} is not a predictor of type "
                "number; set it to null if there is none"
            )
        for subgroup in self.validation.subgroups:
            prefix = f"validation.subgroups: {subgroup.by}"
            if column := self.columns.get(subgroup.by):
                errors += [f"{prefix}: {error}" for error in subgroup.list_errors(column)]
            else:
                errors.append(f"{prefix} is not a predictor")
        if self.model.is_binary:
            errors += self._list_binary_outcome_errors()
        if errors:
            raise ValueError("\n- ".join(errors))
        return self

    def _list_binary_outcome_errors(self) -> list[str]:
        """Return an error for each setting that needs follow-up times, given a binary outcome."""
        is_set_by_key = {
            "model.outcome_type": self.model.outcome_type == "time_to_event",
            "model.effects": self.model.effects,
            "model.follow_up_years": self.model.follow_up_years,
            "validation.years": self.validation.years != ValidationConfig().years,
            "weighting.formula": self.weighting.formula,
            "data.changes": self.data.changes,
            "data.visits": self.data.visits,
            "data.events.other_death": self.data.events and self.data.events.other_death,
        }
        errors = [
            f"{key}: a binary outcome has no follow-up time; remove this, or use a Cox model"
            for key, is_set in is_set_by_key.items()
            if is_set
        ]
        if not self.data.patients:
            errors.append(
                "data.patients: a binary outcome needs a table of patients, because follow-up in "
                "extracted or synthetic cohorts is censored"
            )
        return errors

    @property
    def imputation_split(self) -> SplitConfig | None:
        """The split whose two parts are imputed separately, or None to impute all together."""
        is_separate = self.split.has_holdout and self.imputation.timing == "within_validation"
        return self.split if is_separate else None

    @property
    def horizons(self) -> dict[float, int]:
        """Map each validation horizon in years, as result tables show it, to its day of follow-up.

        A binary outcome has no horizon, so its only key is NaN.
        """
        if self.model.is_binary:
            return {math.nan: BINARY_OUTCOME_DAY}
        return {years: to_horizon_days(years) for years in self.validation.years}

    @property
    def columns(self) -> dict[str, Predictor]:
        """Sex and the predictors, by name."""
        return {column.name: column for column in (SEX, *self.predictors)}

    @property
    def groups(self) -> dict[str, dict[str, str]]:
        """The subpopulations that get separate models, such as women and men.

        There is one for each combination of levels of the columns in `by`, or a single one named
        "all" if `by` is empty. Each name maps to {column: level}, and is a valid directory name.
        """
        level_combinations = list(product(*(self.columns[name].levels for name in self.by)))
        names = (
            build_file_stems([" ".join(levels) for levels in level_combinations])
            if self.by
            else ["all"]
        )
        return {
            name: dict(zip(self.by, levels, strict=True))
            for name, levels in zip(names, level_combinations, strict=True)
        }

    @property
    def time_dependent_predictors(self) -> dict[str, float]:
        """Map the age and calendar time predictors to the length of their unit, in days.

        Both increase during follow-up. By default, age is in years and calendar time is in days.
        """
        default_days_per_unit = {AGE: DAYS_PER_YEAR, self.model.calendar_time: 1}
        return {
            predictor.name: predictor.days_per_unit or default_days_per_unit[predictor.name]
            for predictor in self.predictors
            if predictor.name in default_days_per_unit and predictor.type == "number"
        }

    @property
    def imputation_log_ratios(self) -> dict[str, float]:
        """The treatment offsets of the imputation's outcome model. Only SMC-FCS has that model."""
        return self.model.log_hazard_ratios if self.imputation.allows_smcfcs else {}

    @property
    def has_age(self) -> bool:
        """Whether there is a continuous age predictor in years, not in age groups or months."""
        return self.time_dependent_predictors.get(AGE) == DAYS_PER_YEAR

    @property
    def is_extracted(self) -> bool:
        """Whether the cohort is extracted from raw records, rather than supplied as tables."""
        if self.data.is_generated:
            # The simulator writes either raw records or ready-made cohort tables.
            return self.synthetic.write != "tables"
        # `data.patients` is the path of the user's own patients table, if there is one.
        return not self.data.patients

    @property
    def record_format(self) -> str:
        """The format of the raw records, real or simulated: "omop", or else "aurum"."""
        is_omop = self.synthetic.write == "omop" if self.data.is_generated else self.data.omop
        return "omop" if is_omop else "aurum"

    @property
    def unrecorded_predictors(self) -> list[str]:
        """The names of the predictors that are missing for every patient.

        These are the ones that the user lists in `data.not_recorded`. In OMOP data, they also
        include deprivation, and region unless `extraction.region_field` says where to find it.
        """
        unsupported_kinds = (
            ("deprivation",) if self.extraction.region_field else ("deprivation", "region")
        )
        unsupported_names = [
            variable.name
            for variable in self.extraction.all_variables
            if variable.kind in unsupported_kinds
        ]
        unrecorded_names = {
            *self.data.not_recorded,
            *(unsupported_names if self.record_format == "omop" else ()),
        }
        return [
            predictor.name for predictor in self.predictors if predictor.name in unrecorded_names
        ]

    @property
    def effective_config(self) -> dict[str, Any]:
        """The settings as plain data, with paths redacted.

        Sections are omitted if they are unused, or belong to external validation or to another
        optional analysis (`model_extra`).
        """
        unused_sections = {*(self.model_extra or ()), "external"}
        if not self.data.is_generated:
            unused_sections.add("synthetic")
        if not self.is_extracted:
            unused_sections.add("extraction")
        return redact_paths(self.model_dump(exclude=unused_sections))

    @property
    def missing_codes(self) -> dict[str, tuple[str, ...]]:
        """The cell values, such as "-9", that mean missing in each predictor's column.

        `data.missing` may map each column to its codes. If it is instead a single list, it applies
        to every predictor except calendar time, where any number is valid.
        """
        missing = self.data.table_format.missing
        if isinstance(missing, dict):
            return missing
        return {name: missing for name in self.columns if name != self.model.calendar_time}

    @property
    def uses_sex(self) -> bool:
        """Whether any setting uses `sex`, so that the cohort must have that column."""
        formulas = (self.model.formula, self.imputation.auxiliary, self.weighting.formula or "")
        referenced_names = (
            *self.by,
            self.split.by,
            *(subgroup.by for subgroup in self.validation.subgroups),
            *re.findall(r"[\w.]+", " ".join(formulas)),
        )
        # `predictor.only` restricts a predictor to one sex.
        return "sex" in referenced_names or any(predictor.only for predictor in self.predictors)
