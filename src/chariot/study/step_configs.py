"""The configuration of each pipeline step: the only settings that it can read, and its rerun key.

Each class lists attributes of `StudyConfig`, or of one of its sections, and `select_config` copies
just those. The classes are protocols, so a function that takes one also accepts a `StudyConfig`.

To let a step read another setting or property, add a property of that name to the step's class.
"""

from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Protocol, Self, get_protocol_members, get_type_hints, is_protocol

from chariot.study import StudyConfig
from chariot.study.analysis import (
    ImputationConfig,
    ModelConfig,
    SplitConfig,
    ValidationConfig,
    WeightingConfig,
)
from chariot.study.cohort import DataConfig, Predictor
from chariot.study.database_url import DataLocation
from chariot.study.exposures import Exposure
from chariot.study.external import ExternalConfig
from chariot.study.extraction import ExtractionConfig
from chariot.study.interventions import InterventionsConfig
from chariot.study.synthetic import SyntheticConfig
from chariot.study.targets import TargetSettings


class TableSettings(Protocol):
    """The `data` settings that say where the cohort tables are and how they are coded."""

    @property
    def patients(self) -> Path | None: ...
    @property
    def changes(self) -> Path | None:
        """The path of the table of treatment changes during follow-up."""

    @property
    def table_format(self) -> DataConfig:
        """The tables' column names, time unit, event codes and missing-value codes."""


class ProvenanceSettings(TableSettings, Protocol):
    """`TableSettings`, and the description of the data that a model file records."""

    @property
    def title(self) -> str: ...
    @property
    def is_synthetic(self) -> bool: ...


class VariableSettings(Protocol):
    """The `model` settings that determine the model's outcome and variables."""

    @property
    def is_binary(self) -> bool: ...
    @property
    def competing_events(self) -> Literal["model", "censor"]: ...
    @property
    def formula(self) -> str: ...
    @property
    def calendar_time(self) -> str | None:
        """The name of the predictor that represents calendar time."""

    @property
    def exposures(self) -> dict[str, Exposure] | None:
        """The time-varying exposures other than drugs, such as smoking, by name."""

    @property
    def all_exposures(self) -> dict[str, Exposure]:
        """All time-varying exposures, both drugs and others such as smoking, by name."""


class FollowUpSettings(VariableSettings, Protocol):
    """`VariableSettings`, and the time at which development follow-up is censored."""

    @property
    def follow_up_years(self) -> float | None: ...


class ChainSettings(Protocol):
    """The `imputation` settings that determine the output of each imputation chain.

    They exclude `shift`, a constant that is added to the imputed values when they are read.
    """

    @property
    def method(self) -> str: ...
    @property
    def imputation_count(self) -> int: ...
    @property
    def iterations(self) -> int: ...
    @property
    def donors(self) -> int:
        """The number of candidate donors in predictive mean matching."""

    @property
    def seed(self) -> int: ...
    @property
    def use_outcome(self) -> bool: ...
    @property
    def auxiliary(self) -> str:
        """The formula terms that are in the imputation model but not in the risk model."""


class CalendarSettings(Protocol):
    """The `extraction` setting that defines the calendar time predictor."""

    @property
    def calendar_origin(self) -> date:
        """The date that is day 0 of calendar time."""


class PeriodSettings(CalendarSettings, Protocol):
    """The `extraction` settings that give the external cohort's study period."""

    @property
    def study_start(self) -> date: ...
    @property
    def study_end(self) -> date: ...


class HorizonSettings(Protocol):
    """The prediction horizons of the `validation` section."""

    @property
    def years(self) -> tuple[float, ...]: ...


class MetricSettings(HorizonSettings, Protocol):
    """The `validation` settings that every performance measure depends on."""

    @property
    def censoring(self) -> Literal["by_risk", "marginal"]:
        """Whether censoring is modelled within strata of predicted risk, or in all patients."""

    @property
    def knots(self) -> int | None:
        """The number of spline knots in the calibration curve; None selects it automatically."""


class ThresholdSettings(Protocol):
    """The treatment threshold of the `validation` section."""

    @property
    def threshold(self) -> float: ...


class ResamplingSettings(Protocol):
    """The `bootstrap` settings on which each bootstrap refit depends.

    They exclude `samples`, the number of refits, so increasing it reuses the existing refits.
    """

    @property
    def seed(self) -> int: ...
    @property
    def patients_shown(self) -> int:
        """The number of patients whose predicted risks are compared across bootstrap refits."""


class CohortConfig(Protocol):
    """The settings needed to read the prepared cohort of a patient group, such as women."""

    @property
    def data(self) -> TableSettings: ...
    @property
    def predictors(self) -> tuple[Predictor, ...]: ...
    @property
    def columns(self) -> dict[str, Predictor]:
        """The definitions of sex and of each predictor, by column name."""

    @property
    def unrecorded_predictors(self) -> list[str]:
        """The names of the predictors that are missing for every patient."""

    @property
    def by(self) -> tuple[str, ...]:
        """The categorical variables, such as sex, whose levels get separate models."""

    @property
    def groups(self) -> dict[str, dict[str, str]]:
        """Map the name of each separately modelled patient group to its {column: level}."""

    @property
    def model(self) -> VariableSettings: ...

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes`."""


class PreparationConfig(CohortConfig, Protocol):
    """The settings for validating the cohort tables."""

    @property
    def uses_sex(self) -> bool:
        """Whether any setting refers to `sex`, so that the cohort must have that column."""

    @property
    def missing_codes(self) -> dict[str, tuple[str, ...]]:
        """Map each predictor to the values, such as "-9", that mean missing in its column."""


class ChainConfig(CohortConfig, Protocol):
    """The settings for running imputation chains."""

    @property
    def imputation(self) -> ChainSettings: ...
    @property
    def imputation_log_ratios(self) -> dict[str, float]:
        """The log hazard ratios of treatment changes, if the imputation method may use them."""


class SplitImputationConfig(ChainConfig, Protocol):
    """The settings for imputing a patient group, whose parts may be imputed separately."""

    @property
    def imputation_split(self) -> SplitConfig | None:
        """The split whose two parts are imputed separately, or None to impute all together."""


class DescriptionConfig(ChainConfig, Protocol):
    """The settings for describing an imputed cohort."""

    @property
    def model(self) -> FollowUpSettings: ...
    @property
    def imputation(self) -> ImputationConfig: ...
    @property
    def split(self) -> SplitConfig: ...
    @property
    def extraction(self) -> CalendarSettings: ...
    @property
    def has_age(self) -> bool:
        """Whether age in years is a continuous predictor."""

    @property
    def time_dependent_predictors(self) -> dict[str, float]:
        """Map the age and calendar time predictors to the length of their unit, in days."""


class FitConfig(DescriptionConfig, Protocol):
    """The settings for fitting a model."""

    @property
    def model(self) -> ModelConfig: ...
    @property
    def validation(self) -> HorizonSettings: ...
    @property
    def horizons(self) -> dict[float, int]:
        """Map each prediction horizon in years to the same horizon in days."""

    @property
    def imputation_log_ratios(self) -> dict[str, float]:
        """The treatments' log hazard ratios, if imputation within folds or samples uses them."""


class AssemblyConfig(FitConfig, Protocol):
    """The settings for combining fitted equations into a model file."""

    @property
    def title(self) -> str: ...
    @property
    def extends(self) -> str | None:
        """The name of the built-in study whose settings this study inherits, if any."""

    @property
    def data(self) -> ProvenanceSettings: ...
    @property
    def record_format(self) -> str:
        """The format of the raw patient records: "omop", or "aurum" for CPRD Aurum."""

    @property
    def interventions(self) -> InterventionsConfig: ...


class MetricConfig(FitConfig, Protocol):
    """The settings for computing a fitted model's performance measures."""

    @property
    def validation(self) -> MetricSettings: ...


class RefitConfig(MetricConfig, Protocol):
    """The settings for refitting a model on bootstrap samples."""

    @property
    def bootstrap(self) -> ResamplingSettings: ...


class RefitSummaryConfig(CohortConfig, Protocol):
    """The settings for summarising bootstrap refits."""

    @property
    def split(self) -> SplitConfig: ...

    @property
    def validation(self) -> ThresholdSettings: ...


class EvaluationConfig(MetricConfig, Protocol):
    """The settings for validating a model, with subgroups, calibration groups and visits."""

    @property
    def validation(self) -> ValidationConfig: ...


class VisitConfig(EvaluationConfig, Protocol):
    """The settings for validating predictions under intervention at follow-up visits."""

    @property
    def interventions(self) -> InterventionsConfig: ...


class WeightedEvaluationConfig(EvaluationConfig, Protocol):
    """The settings for validating a model with inverse probability of censoring weights."""

    @property
    def weighting(self) -> WeightingConfig: ...


class EvaluatedAssemblyConfig(EvaluationConfig, AssemblyConfig, Protocol):
    """The settings for both validating a model and combining its equations into a model file."""


class ScoreEvaluationConfig(EvaluationConfig, PreparationConfig, Protocol):
    """The settings for validating scores, including those supplied in the cohort tables."""


class EarlierRunConfig(Protocol):
    """The settings that locate a saved model, and the study that developed it."""

    @property
    def external(self) -> ExternalConfig:
        """The `external` section, which configures external validation."""


class ExternalValidationConfig(EvaluationConfig, EarlierRunConfig, Protocol):
    """The settings for validating and recalibrating a saved model."""

    @property
    def data(self) -> ProvenanceSettings: ...
    @property
    def extraction(self) -> PeriodSettings: ...
    @property
    def is_extracted(self) -> bool:
        """Whether the cohort is extracted from raw records, rather than supplied as tables."""

    @property
    def record_format(self) -> str:
        """The format of the raw patient records: "omop", or "aurum" for CPRD Aurum."""


class GeneratorConfig(Protocol):
    """The settings for generating synthetic data."""

    @property
    def synthetic(self) -> SyntheticConfig: ...


class SimulatedEvaluationConfig(WeightedEvaluationConfig, GeneratorConfig, Protocol):
    """The settings for generating a synthetic cohort and validating a model in it."""


class SourceConfig(GeneratorConfig, Protocol):
    """The settings that determine the content of the cohort tables."""

    @property
    def data(self) -> DataConfig: ...
    @property
    def extraction(self) -> ExtractionConfig: ...


class RecordSettings(Protocol):
    """The `data` settings that identify the raw records."""

    @property
    def records_location(self) -> DataLocation | None: ...
    @property
    def records_name(self) -> str | None:
        """The path or database URL of the raw records, without any password."""

    @property
    def omop_schema(self) -> str | None: ...


class ScanSettings(Protocol):
    """The `extraction` settings that decide which raw data files each job reads."""

    @property
    def linkage(self) -> bool:
        """Whether to read linked data, such as hospital and death records."""

    @property
    def hospital_diagnoses(self) -> str:
        """Which hospital diagnoses to use: only the "primary" one, or "any"."""

    @property
    def parts_per_job(self) -> int:
        """The maximum number of files that one job reads from a table that is split into files."""


class ScanConfig(Protocol):
    """The settings for the first pass over the raw patient records, which makes a copy of them."""

    @property
    def record_format(self) -> str:
        """The format of the raw patient records: "omop", or "aurum" for CPRD Aurum."""

    @property
    def data(self) -> RecordSettings: ...
    @property
    def extraction(self) -> ScanSettings: ...


class DerivationConfig(ScanConfig, Protocol):
    """The settings for deriving the cohort tables from the raw patient records."""

    @property
    def extraction(self) -> ExtractionConfig: ...


class SelectedConfig(SimpleNamespace):
    """A read-only copy of some of a study's settings."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"the setting {name} is read-only; use replace_fields")

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes`."""
        return type(self)(**vars(self) | changes)


def select_config(config_type: type, study: StudyConfig) -> Any:
    """Return only those settings of `study` that the protocol `config_type` declares."""
    prepares_or_imputes = config_type in (PreparationConfig, ChainConfig, SplitImputationConfig)
    if prepares_or_imputes and not study.data.patients:
        # The user supplied no patients table (`data.patients`). Data preparation and imputation
        # need a predictor's display text only to interpret such a table. Clear that text, so that
        # editing it does not rerun these two steps.
        predictors = (p.replace_fields(label=None, unit=None, hint=None) for p in study.predictors)
        study = study.replace_fields(predictors=tuple(predictors))
    return _copy_properties(config_type, study)


def _copy_properties(protocol: type, source: Any) -> SelectedConfig:
    """Copy the properties of `protocol` from `source`, and likewise those of nested protocols."""
    values: dict[str, Any] = {}
    for name in sorted(get_protocol_members(protocol) - {"replace_fields"}):
        value_type = get_type_hints(getattr(protocol, name).fget)["return"]
        if is_protocol(value_type):
            values[name] = _copy_properties(value_type, getattr(source, name))
        elif isinstance(value_type, type) and issubclass(value_type, TargetSettings):
            # A companion analysis's section is stored unparsed, so parse it now.
            values[name] = value_type.from_study(source)
        else:
            values[name] = getattr(source, name)
    return SelectedConfig(**values)
