"""The data and intermediate results of one group (such as women or men) of a study."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from chariot.analyses import schemas
from chariot.analyses.development import log_model_warnings
from chariot.analyses.families.protocols import FitResult, SummarisingEstimator
from chariot.analyses.families.registry import ESTIMATORS, develop_equation
from chariot.analyses.predictor_summaries import find_last_entry
from chariot.cohort.imputed import ImputedCohort, select_analysis_rows
from chariot.cohort.patients import Cohort
from chariot.cohort.prepared import PreparedCohort
from chariot.cohort.split import DataSplit, list_split_columns, split_patients
from chariot.cohort.split_imputation import impute_group
from chariot.models.equation import ModelWarning
from chariot.models.estimand import select_risk_type
from chariot.stats.imputation.mice import ImputedValues
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import (
    CohortConfig,
    DescriptionConfig,
    FitConfig,
    SplitImputationConfig,
)
from chariot.tables import ResultTables

NO_COMPETING_EVENTS = ModelWarning(
    text="the model has no hazard of competing events, although they occur in these data, so it "
    "overestimates cumulative incidence"
)

SplitPart = Literal["everyone", "development", "validation"]


@dataclass(frozen=True)
class GroupData[Config: CohortConfig]:
    """A group's cohort, with its imputations, split and fit once they exist.

    Patients are read on demand, since a large group can exhaust memory. A method that reads more
    settings than `CohortConfig` has declares them in the type of `self`.
    """

    study: Config
    name: str
    prepared: PreparedCohort
    imputations: Sequence[ImputedValues] = ()
    data_split: DataSplit | None = None
    optional_fit_result: FitResult | None = None

    def impute(self: GroupData[SplitImputationConfig], indices: range) -> Iterator[ImputedValues]:
        """Run the imputations numbered by `indices`, and yield each one's imputed values."""
        return impute_group(self.prepared, self.study, self.name, indices)

    def fit(self: GroupData[FitConfig]) -> GroupData[FitConfig]:
        """Split the patients, fit the model to the development set, and return the fitted group.

        The model records the split's cut-off on hashed patient ids, so that a later validation can
        identify the development patients.
        """
        split_group = replace(self, data_split=self.get_split())
        fit_result = develop_equation(
            split_group.read_imputed("development"), self.study, self.name
        )
        equation = fit_result.equation.replace_fields(split_cut_off=split_group.get_split().cut_off)
        if (
            equation.risk_type == "net_risk"
            and select_risk_type(self.study, [self.prepared]) == "cumulative_incidence"
        ):
            equation = equation.replace_fields(caveats=(*equation.caveats, NO_COMPETING_EVENTS))
        log_model_warnings(equation.caveats, self.study, self.name)
        return replace(split_group, optional_fit_result=replace(fit_result, equation=equation))

    def get_split(self: GroupData[DescriptionConfig]) -> DataSplit:
        """Return the stored development/validation split, or compute it."""
        return self.data_split or split_patients(
            self.prepared.read_columns(list_split_columns(self.study)), self.study
        )

    @property
    def fit_result(self) -> FitResult:
        """The fitted equation and any baseline hazards. Requires a prior call to `fit`."""
        assert self.optional_fit_result, "the group has not been fitted"
        return self.optional_fit_result

    def summarise_model(self: GroupData[FitConfig]) -> ResultTables:
        """Tabulate the fitted equation's warnings and, if its family has them, its coefficients."""
        equation = self.fit_result.equation
        warnings = pd.DataFrame({"change": [warning.text for warning in equation.caveats]})
        results = {schemas.SIMPLIFICATIONS: warnings}
        if isinstance(estimator := ESTIMATORS[equation.family], SummarisingEstimator):
            development = self.read_imputed("development").observed
            results |= estimator.summarise(equation, development, self.study, self.name)
        return results

    def read_cohort(self, extra_columns: Iterable[str] = ()) -> Cohort:
        """Read the group's patients without imputation, with any `extra_columns` that exist."""
        return self.prepared.read_cohort(self.study, extra_columns)

    def read_imputed(
        self: GroupData[DescriptionConfig],
        part: SplitPart = "everyone",
        extra_columns: Iterable[str] = (),
    ) -> ImputedCohort:
        """Return the imputed development set, validation set or whole analysis cohort.

        - Without a hold-out set, the development and validation sets both contain every patient.
        - Development follow-up is censored at `model.follow_up_years`, if that is set.
        - With a temporal split, the validation set's calendar time is capped at its latest
          development value, as it is in the saved model's predictions.
        """
        study = self.study
        cohort = self.read_cohort(extra_columns)
        mask = select_analysis_rows(cohort, study, self.name)
        if part != "everyone" and study.split.has_holdout:
            mask = mask & (self.get_split().is_development == (part == "development"))
        imputed = ImputedCohort.from_imputations(cohort, self.imputations, study)
        imputed = imputed if mask.all() else imputed.subset(mask)
        if part == "development" and (years := study.model.follow_up_years):
            return imputed.censor_at(to_horizon_days(years))
        if part == "validation" and study.split.design == "temporal" and study.model.calendar_time:
            return imputed.transform_values(self._clip_calendar_time)
        return imputed

    @property
    def last_entry(self: GroupData[DescriptionConfig]) -> float:
        """The latest calendar time of cohort entry in the development set.

        The last few patients to enter are ignored, so that the value identifies no individual.
        """
        name = str(self.study.model.calendar_time)
        calendar_time = self.prepared.read_columns([name])[name]
        return find_last_entry(calendar_time[self.get_split().is_development])

    def _clip_calendar_time(
        self: GroupData[DescriptionConfig], patients: pd.DataFrame
    ) -> pd.DataFrame:
        """Cap calendar time at its latest development value, as the saved model does."""
        if (name := self.study.model.calendar_time) not in patients:
            return patients
        return patients.assign(**{str(name): patients[name].clip(upper=self.last_entry)})
