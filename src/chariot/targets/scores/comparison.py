"""Validation of published risk scores, each with its own eligibility criteria and outcome."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from chariot.analyses.descriptive_statistics import tabulate_characteristics
from chariot.analyses.group import GroupData
from chariot.analyses.schemas import CHARACTERISTICS
from chariot.cohort.patients import Cohort, list_outcome_columns
from chariot.errors import InputError
from chariot.metrics.evaluator import EvaluationData
from chariot.models.cox import CoxModel
from chariot.models.scores import find_equation
from chariot.models.scores.equation import ProportionalHazardsLink
from chariot.models.scores.inputs import MissingScoreInputError
from chariot.models.scores.model import ScoreEquation
from chariot.models.scores.variables import RACE
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.risk_predictions import RiskPredictions
from chariot.study.base import DAYS_PER_YEAR, to_horizon_days
from chariot.study.cohort import AGE
from chariot.study.step_configs import ScoreEvaluationConfig
from chariot.tables import ResultTables, add_key_columns, concat_tables, create_empty_tables
from chariot.targets.scores import tables
from chariot.targets.scores.inputs import (
    build_score_inputs,
    load_supplied_risks,
    require_black_ethnicity_level,
)
from chariot.targets.scores.refitting import ScoreRefitter
from chariot.targets.scores.settings import PublishedScoreConfig, ScoresConfig, SuppliedScoreConfig
from chariot.targets.scores.tables import PUBLISHED, REFITTED, STUDY_MODEL
from chariot.targets.scores.validation import ScoreEvaluationData, evaluate_score
from chariot.validation.predictions import predict_imputations

STUDY_OUTCOME_LABEL = "the study's"


def resolve_published_outcome(score: PublishedScoreConfig) -> ScoreEquation:
    """Return the published equation that `score` names, for the outcome that it selects.

    Raises `InputError` if that outcome is unknown or ambiguous, or if a refit is requested for an
    equation that is not a standard Cox model.
    """
    equation = find_equation(score.name)
    matches = [outcome for outcome in equation.outcomes if score.predicts in (None, outcome.name)]
    if len(matches) != 1:
        names = " or ".join(outcome.name for outcome in equation.outcomes)
        raise InputError(f"scores.equations: for {score.name}, `predicts` must be {names}")
    if score.refit and not (
        isinstance(matches[0].link, ProportionalHazardsLink) and not matches[0].competing
    ):
        raise InputError(
            f"scores.equations: {score.name} cannot be refitted, because it is not a standard Cox "
            "model without competing risks; set `refit: false`"
        )
    return ScoreEquation(score=equation.name, outcome=matches[0].name)


class ScoreComparison:
    """Validation of risk scores and the study's model in one patient group, such as women."""

    def __init__(self, group: GroupData[ScoreEvaluationConfig]) -> None:
        """List the configured risk scores, and read the group's imputed validation patients."""
        self._group = group
        self._study = group.study
        config = ScoresConfig.from_study(self._study)
        self._scores: list[PublishedScoreConfig | SuppliedScoreConfig] = [
            *config.equations,
            *config.supplied,
        ]
        # Besides the predictors, read each score's outcome columns. A supplied score has risks that
        # the user computed, in a column of the cohort or in a file that is joined by patient id.
        self._extra_columns = [
            *(name for score in self._scores for name in list_outcome_columns(score.outcome)),
            *(score.column for score in config.supplied),
            *(["patid"] if config.supplied else []),
        ]
        self._test_cohort = group.read_imputed("validation", self._extra_columns)

    def compute_results(self) -> ResultTables:
        """Evaluate every risk score, skipping any whose inputs or outcome the cohort lacks."""
        partial_results = [
            {
                CHARACTERISTICS: tabulate_characteristics(
                    self._test_cohort.observed, self._study, self._group.name
                ),
                tables.FOLLOW_UP: _tabulate_follow_up(self._test_cohort.observed),
            },
            create_empty_tables(
                tables.PERFORMANCE,
                tables.DIFFERENCES,
                tables.RISK_BANDS,
                tables.AGE_BANDS,
                tables.COEFFICIENTS,
            ),
        ]
        for score in track_progress(self._scores, "scores"):
            if isinstance(score, PublishedScoreConfig):
                equation = resolve_published_outcome(score)
                published, outcome = equation.published, equation.endpoint
                # `predicts` selects one outcome of an equation that has several.
                title = published.title + (f", {outcome.name.upper()}" if score.predicts else "")
                metadata = {"population": published.population, "meant_for": outcome.definition}
                has_competing_events = outcome.competing
                result_iterator = self._evaluate_published(score, equation)
            else:  # the user has supplied each patient's predicted risk
                title = score.label
                has_competing_events = score.competing
                metadata = {"population": "", "meant_for": ""}
                result_iterator = self._evaluate_supplied(score)
            try:
                score_results = concat_tables(result_iterator)
                status_text = "compared"
            except MissingScoreInputError as reason:
                score_results = {}
                status_text = f"skipped: {reason}"
            metadata |= {
                "outcome": score.outcome or STUDY_OUTCOME_LABEL,
                "other_deaths": "compete" if has_competing_events else "censor",
            }
            score_results[tables.SCORE_LIST] = pd.DataFrame([metadata | {"status": status_text}])
            partial_results.append(add_key_columns(score_results, score=title))
        return concat_tables(partial_results)

    def _evaluate_published(
        self, score: PublishedScoreConfig, equation: ScoreEquation
    ) -> Iterator[ResultTables]:
        """Yield a published equation's performance tables at each of its horizons.

        If `score.refit` is set, the equation is also refitted to the development data, and its
        coefficients and performance are compared with the published version's.
        """
        study = self._study
        published, endpoint = equation.published, equation.endpoint
        is_primary_prevention_cohort = not ScoresConfig.from_study(study).established_disease
        if published.primary_prevention != is_primary_prevention_cohort:
            raise MissingScoreInputError(
                f"it is for {published.population}; see scores.established_disease"
            )
        self._require_outcome(score.outcome)
        if RACE in published.inputs:  # black or not, which is derived from the cohort's ethnicity
            require_black_ethnicity_level(study)
        equations = {PUBLISHED: equation}
        if score.refit:
            training = self._group.read_imputed("development", self._extra_columns)
            training = replace(training, observed=training.observed.with_outcome(score.outcome))
            refitted = ScoreRefitter(equation).fit(training, study, self._group.name).equation
            yield {tables.COEFFICIENTS: refitted.compute_wald_tests()}
            if refitted.models:
                equations[REFITTED] = refitted
        for years in endpoint.years:
            days = to_horizon_days(years)
            datasets = []
            for index, cohort in enumerate(self._test_cohort):
                people = build_score_inputs(cohort, study).build_frame(published)
                is_eligible = published.eligible(people)
                risks = {
                    label: model.select_imputation(index).predict_risk(people[is_eligible], days)
                    for label, model in equations.items()
                    if model.supports_horizon(days)
                }
                datasets.append(
                    self._build_eligible_data(
                        cohort, score.outcome, index, is_eligible, risks, endpoint.competing
                    )
                )
            yield evaluate_score(
                datasets, score.outcome or STUDY_OUTCOME_LABEL, endpoint.competing, years, study
            )

    def _evaluate_supplied(self, score: SuppliedScoreConfig) -> Iterator[ResultTables]:
        """Yield performance tables for risks that the user computed with an external score.

        Patients are eligible if their risk is not missing, their age is within `score.ages`, and
        they have none of the conditions in `score.excludes`.
        """
        self._require_outcome(score.outcome)
        risk = load_supplied_risks(score, self._test_cohort.observed.patients, self._study)
        datasets = []
        for imputation_index, cohort in enumerate(self._test_cohort):
            inputs = build_score_inputs(cohort, self._study)
            is_eligible = np.isfinite(risk)
            if self._study.has_age:
                is_eligible &= np.floor(inputs.get_column(AGE)).between(*score.ages).to_numpy()
            for name in score.excludes:
                is_eligible &= ~inputs.compute_indicator(name)
            risks = {PUBLISHED: risk[is_eligible]}
            datasets.append(
                self._build_eligible_data(
                    cohort, score.outcome, imputation_index, is_eligible, risks, score.competing
                )
            )
        yield evaluate_score(
            datasets,
            score.outcome or STUDY_OUTCOME_LABEL,
            score.competing,
            score.years,
            self._study,
        )

    def _require_outcome(self, outcome: str | None) -> None:
        """Raise `MissingScoreInputError` unless the cohort has the columns for `outcome`."""
        if not set(list_outcome_columns(outcome)) <= set(self._test_cohort.observed.patients):
            raise MissingScoreInputError(f"the cohort has no outcome named {outcome}")

    def _build_eligible_data(
        self,
        cohort: Cohort,
        outcome: str | None,
        imputation_index: int,
        is_eligible: BoolArray,
        risks: dict[str, FloatArray],
        has_competing_events: bool,
    ) -> ScoreEvaluationData:
        """Collect outcomes, predictions and subgroups for one imputation's eligible patients.

        `risks` maps model labels to predictions for the eligible patients only. The result pairs
        these risks of `outcome` with the study model's risks of the study's own outcome. If
        the score ignores competing events, so does the study's model.
        """
        if not is_eligible.any():
            raise MissingScoreInputError("nobody is in its population")
        cohort = cohort.with_outcome(outcome)
        study_samples = (
            self._study_model_samples if has_competing_events else self._net_risk_samples
        )
        study_sample = study_samples[imputation_index].select_rows(is_eligible)
        outcomes = cohort.competing_outcomes if has_competing_events else cohort.outcomes
        models = {name: RiskPredictions.from_risk(risk) for name, risk in risks.items()}
        patients = cohort.patients
        # Each `where` maps column names to the values that qualify a patient for the subpopulation.
        subpopulation_masks = {
            subpopulation.label: patients[list(subpopulation.where)]
            .isin(subpopulation.where)
            .all(axis=1)
            .to_numpy()[is_eligible]
            for subpopulation in ScoresConfig.from_study(self._study).subpopulations
            if set(subpopulation.where) <= set(patients)
        }
        age_decade = (
            (patients[AGE][is_eligible] // 10).to_numpy(dtype=int) if self._study.has_age else None
        )
        score_sample = EvaluationData(outcomes.select_rows(is_eligible), models)
        return ScoreEvaluationData(
            score_sample,
            replace(study_sample, models={STUDY_MODEL: study_sample.risks}),
            age_decade,
            subpopulation_masks,
            ineligible_count=int(np.sum(~is_eligible)),
        )

    @cached_property
    def _study_model_samples(self) -> list[EvaluationData]:
        """The study's own outcomes and model predictions in the test set, for each imputation."""
        return predict_imputations(self._group.fit_result, self._test_cohort, self._study)

    @cached_property
    def _net_risk_samples(self) -> list[EvaluationData]:
        """As `_study_model_samples`, but with competing events censored in risks and outcomes."""
        if self._study.model.competing_events == "censor":
            return self._study_model_samples
        fit_result = self._group.fit_result
        equation_fields = fit_result.equation.get_fields()
        outcome_model = CoxModel(**{name: equation_fields[name] for name in CoxModel.model_fields})
        model_config = self._study.model.replace_fields(competing_events="censor")
        return predict_imputations(
            replace(fit_result, equation=outcome_model),
            self._test_cohort,
            self._study.replace_fields(model=model_config),
        )


def _tabulate_follow_up(cohort: Cohort) -> pd.DataFrame:
    """Count patients by event status and by the year in which their follow-up ended."""
    status_labels = np.where(cohort.event, "Event", "Censored or died")
    exits = pd.DataFrame(
        {"ending": status_labels, "year": np.ceil(cohort.time / DAYS_PER_YEAR).astype(int)}
    )
    return exits.value_counts().sort_index().reset_index(name="patients")
