"""Variable selection, fitting and cross-validation of one outcome's competing risks model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd

from chariot.analyses.baseline_grid import list_horizon_days
from chariot.analyses.development import refit_first_imputation
from chariot.analyses.group import GroupData
from chariot.analyses.hazard_ratios import tabulate_coefficient_ratios
from chariot.analyses.predictor_summaries import compute_observed_ranges, compute_typical_values
from chariot.analyses.term_labels import TermFormatter
from chariot.cohort.patients import Cohort, list_outcome_columns, records_deaths
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.equation import Equation
from chariot.models.scores.coefficients import FRAMINGHAM_RECURRENT
from chariot.models.scores.inputs import MissingScoreInputError, ScoreInputBuilder
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.cox.proportional_hazards import GLOBAL_TEST_LABEL, run_proportional_hazards_test
from chariot.stats.disclosure_rules import rank_candidates
from chariot.study.base import to_horizon_days
from chariot.study.step_configs import CohortConfig, FitConfig, MetricConfig
from chariot.tables import ResultTables, add_key_columns, concat_tables, create_empty_tables
from chariot.targets.competing_risks import tables
from chariot.targets.competing_risks.model import fit_monthly_model, predict_risk_or_nan
from chariot.targets.competing_risks.selection import StabilitySelector
from chariot.targets.competing_risks.settings import CompetingRisksConfig, OutcomeSelectionConfig
from chariot.targets.competing_risks.tables import ALL_PATIENTS, FRAMINGHAM, STUDY_MODEL
from chariot.targets.competing_risks.validation import (
    compute_incidence_curves,
    compute_min_arm_count,
    evaluate_risks,
)

MIN_EVENT_COUNT = 50
INNER_FOLD_COUNT = 5
# The proportion of recurrent events in Framingham that were myocardial infarction or angina.
ACS_PROPORTION = {"female": 0.692, "male": 0.639}


def develop_outcome_model(
    group: GroupData[MetricConfig], outcome: OutcomeSelectionConfig
) -> tuple[dict[str, Equation], ResultTables]:
    """Develop and validate one outcome's model, if it has at least `MIN_EVENT_COUNT` events.

    `group` is a set of patients with its own model, such as women. Each missing value is replaced
    by the mean of its imputations. Returns any equation, keyed by `outcome.file_stem`, and tables.
    """
    study = group.study
    imputed = group.read_imputed(extra_columns=list_outcome_columns(outcome.name))
    cohort = imputed.average_imputations().with_outcome(outcome.name)
    counts: dict[str, Any] = {
        "patients": len(cohort),
        "events": cohort.event.sum(),
        "other_deaths": cohort.is_competing.sum(),
    }
    equations: dict[str, Equation] = {}
    results = create_empty_tables(*tables.FIT_TABLES)
    notes = [f"Not fitted: it has under {MIN_EVENT_COUNT} events."]
    if counts["events"] >= MIN_EVENT_COUNT:
        notes = []
        model, fit_results = _fit_and_validate(cohort, study, group.name, outcome, notes)
        results |= fit_results
        if model.last_day:  # it is 0 if follow-up is shorter than a month
            patients = imputed.observed.patients
            equations[outcome.file_stem] = model.replace_fields(
                group=study.groups[group.name],
                typical=compute_typical_values(patients, model.variables, study),
                spans=compute_observed_ranges(patients, model.variables, study),
            )
    results[tables.OUTCOMES] = pd.DataFrame([counts | {"note": " ".join(notes)}])
    return equations, add_key_columns(results, outcome=outcome.title)


def _fit_and_validate(
    cohort: Cohort,
    study: MetricConfig,
    group: str,
    outcome: OutcomeSelectionConfig,
    notes: list[str],
) -> tuple[CauseSpecificModel, ResultTables]:
    """Select terms by the LASSO, and return the fitted model with its cross-validated results.

    A term is selected if its bootstrap inclusion frequency is at least `config.keep`. `group` names
    the patients that the model is for, such as women. Remarks for the report are added to `notes`.
    """
    config = CompetingRisksConfig.from_study(study)
    rng = np.random.default_rng([config.seed, crc32(f"{group} {outcome.name}".encode())])
    fold_ids = _assign_stratified_folds(cohort.event, config.folds, rng)
    selector = StabilitySelector.from_cohort(cohort, study, group, outcome)
    # The LASSO penalty, expressed as the approximate z-score that a term needs to be selected.
    z_threshold = selector.lasso.cross_validate_threshold(fold_ids[selector.row_indices])
    inclusion_frequency = selector.compute_inclusion_frequencies(z_threshold, config.samples, rng)
    spec = selector.build_hierarchical_spec(
        set(inclusion_frequency.index[inclusion_frequency >= config.keep])
    )
    model = fit_monthly_model(spec, cohort, study)
    notes.append(f"A term needed a z-score of about {z_threshold:.1f} to survive the penalty.")
    if not spec.columns:
        notes.append("No term was selected, so every patient has the same risk.")
    if model.unsound:
        names = ", ".join(map(TermFormatter(study.predictors).format_term, model.unsound))
        notes.append(f"These could not be estimated: {names}.")
    selected_terms = {":".join(spec.list_column_variables(column)) for column in spec.columns}
    selection = inclusion_frequency.rename_axis("term").reset_index(name="share")
    results = _build_model_tables(model, cohort, study)
    results[tables.SELECTION] = selection.assign(
        kept=selection["term"].isin(selected_terms),
        forced=selection["term"].isin(selector.list_forced_names()),
        events=cohort.event.sum(),
    )
    out_of_fold_risks = _predict_out_of_fold(selector, fold_ids, cohort, study, rng)
    partial_results = [results, *_validate_model(model, out_of_fold_risks, cohort, study)]
    if outcome.framingham:
        try:
            partial_results += _validate_framingham(cohort, study)
        except MissingScoreInputError as reason:
            notes.append(f"Framingham's equation was skipped: {reason}.")
    return model, concat_tables(partial_results)


def _validate_model(
    model: CauseSpecificModel,
    out_of_fold_risks: dict[float, FloatArray],
    cohort: Cohort,
    study: MetricConfig,
) -> Iterator[ResultTables]:
    """Yield cross-validated performance by arm and horizon, then `model`'s incidence curves."""
    # For disclosure control: the smallest event count on which any coefficient is based.
    min_event_count = min(model.count_column_events(), default=cohort.event.sum())
    arms = _build_treatment_arms(cohort, study)
    arm_masks = [in_arm for in_arm, _ in arms.values()]
    is_discrete = all(
        basis.levels or basis.extract_values(cohort.patients).nunique() <= 2
        for basis in model.terms.bases
    )
    for arm, (in_arm, risk_group_count) in arms.items():
        for years, risk in out_of_fold_risks.items():
            validated = evaluate_risks(
                cohort.subset(in_arm), risk[in_arm], years, risk_group_count, study
            )
            if is_discrete:
                # A quantile group of risk can then coincide with one small category or arm. So give
                # disclosure control the smallest count of events or patients at risk to check.
                min_arm_count = compute_min_arm_count(cohort, arm_masks, to_horizon_days(years))
                validated[tables.RISK_GROUPS]["min_disclosable_count"] = min(
                    min_event_count, min_arm_count
                )
            yield add_key_columns(validated, arm=arm, model=STUDY_MODEL)
    predict_risk = cache(partial(predict_risk_or_nan, model, cohort.patients))
    curves = compute_incidence_curves(
        cohort, predict_risk, max(out_of_fold_risks), study, arm_masks
    )
    yield {tables.INCIDENCE_CURVES: curves.assign(cell_events=min_event_count)}


def _assign_stratified_folds(
    event: BoolArray, fold_count: int, rng: np.random.Generator
) -> IntArray:
    """Assign each patient to a random fold, balancing the number of events across folds."""
    fold_ids = np.empty(len(event), dtype=int)
    fold_ids[np.lexsort((rng.random(len(event)), event))] = np.arange(len(event)) % fold_count
    return fold_ids


def _predict_out_of_fold(
    selector: StabilitySelector,
    fold_ids: IntArray,
    cohort: Cohort,
    study: FitConfig,
    rng: np.random.Generator,
) -> dict[float, FloatArray]:
    """Return cross-validated risks for every patient, keyed by horizon in years.

    Penalty tuning and term selection are repeated within each fold to avoid optimism.
    """
    risks = {years: np.empty(len(cohort)) for years in CompetingRisksConfig.from_study(study).years}
    for fold_id in track_progress(np.unique(fold_ids), "folds"):
        test_mask = fold_ids == fold_id
        inner_fold_ids = _assign_stratified_folds(cohort.event, INNER_FOLD_COUNT, rng)
        spec = selector.select_terms(~test_mask, inner_fold_ids)
        model = fit_monthly_model(spec, cohort.subset(~test_mask), study)
        for years, risk in risks.items():
            risk[test_mask] = predict_risk_or_nan(
                model, cohort.patients[test_mask], to_horizon_days(years)
            )
    return risks


def _build_treatment_arms(cohort: Cohort, study: CohortConfig) -> dict[str, tuple[BoolArray, int]]:
    """Map each treatment arm's label to its row mask and number of quantile groups for calibration.

    The first entry is all patients, in deciles. If a binary treatment is configured, the treated
    and control arms follow, in quintiles.
    """
    arms = {ALL_PATIENTS: (np.ones(len(cohort), dtype=bool), 10)}
    if name := CompetingRisksConfig.from_study(study).treatment:
        is_treated = cohort.patients[name].to_numpy() > 0.5
        arms |= {"Treated": (is_treated, 5), "Control": (~is_treated, 5)}
    return arms


def _validate_framingham(cohort: Cohort, study: MetricConfig) -> Iterator[ResultTables]:
    """Validate the Framingham recurrent CHD equation in untreated patients.

    The equation predicts any coronary event. To predict acute coronary syndrome (ACS) only, each
    risk is multiplied by the sex-specific proportion of Framingham's events that were ACS. The
    equation's age limits are not applied. Both choices follow Bøg et al.
    """
    # The last arm is the controls or, if no treatment is configured, all patients.
    arm, (in_arm, risk_group_count) = list(_build_treatment_arms(cohort, study).items())[-1]
    untreated = cohort.subset(in_arm)
    people = ScoreInputBuilder(untreated, study).build_frame(FRAMINGHAM_RECURRENT)
    risks = FRAMINGHAM_RECURRENT.risks(people)
    acs_proportion = people["sex"].map(ACS_PROPORTION).astype(float)
    framingham_horizons = set(FRAMINGHAM_RECURRENT.outcomes[0].years)
    study_horizons = set(CompetingRisksConfig.from_study(study).years)
    for years in framingham_horizons & study_horizons:
        risk = (risks[f"risk_{years:g}y"] * acs_proportion).to_numpy()
        yield add_key_columns(
            evaluate_risks(untreated, risk, years, risk_group_count, study),
            arm=arm,
            model=FRAMINGHAM,
        )


def _build_model_tables(
    model: CauseSpecificModel, cohort: Cohort, study: FitConfig
) -> ResultTables:
    """Tabulate coefficients, monthly baseline hazards and the global proportional hazards test.

    The tables include a worked example for a patient with typical values, and the event counts
    needed for disclosure control.
    """
    event_count = int(cohort.event.sum())
    spec = model.terms
    typical = compute_typical_values(cohort.patients[spec.variables], spec.variables, study)
    # Typical values are stored by age band. The example patient is in the middle band.
    middle_band_index = len(typical.age_cuts) // 2
    person = pd.DataFrame(
        {name: [band_values[middle_band_index]] for name, band_values in typical.values.items()},
        index=[0],
    )
    # For each design column, the knots of every spline in it. Other terms have the empty tuple.
    knots = [
        {spec.basis_by_component[component].knots for component in column} - {()}
        for column in spec.columns
    ]
    # The smallest count behind the example: events in its levels, or patients per typical value.
    example_count = min([*model.count_row_events(person), *typical.counts.values()])
    coefficients = tabulate_coefficient_ratios(model).assign(
        example_value=spec.build_matrix(person)[0],
        knots=[
            "; ".join(
                " ".join(f"{knot:.8g}" for knot in basis_knots)
                for basis_knots in sorted(column_knots)
            )
            for column_knots in knots
        ],
        example_count=example_count,
    )
    coefficients.insert(1, "coefficient", model.coefficients)
    coefficients["events"] = coefficients.pop("events")  # the last released column
    hazards = _tabulate_monthly_hazards(model, person, cohort, study).assign(
        events=event_count,
        cell_events=min(coefficients["cell_events"], default=event_count),
        example_count=example_count,
    )
    without_changes = replace(cohort, changes=cohort.changes.iloc[:0])
    tests = run_proportional_hazards_test(*refit_first_imputation(model, without_changes, study))
    return {
        tables.COEFFICIENTS: coefficients,
        tables.BASELINE_HAZARDS: hazards,
        tables.SCHOENFELD: tests[tests["term"] == GLOBAL_TEST_LABEL].assign(events=event_count),
    }


def _tabulate_monthly_hazards(
    model: CauseSpecificModel, person: pd.DataFrame, cohort: Cohort, study: FitConfig
) -> pd.DataFrame:
    """Tabulate both cumulative hazards for a linear predictor of 0, and the risk of `person`."""
    hazards = model.hazards
    days = hazards.days
    assert model.support
    death_days = np.sort(cohort.time[cohort.is_competing])
    example_ratios = np.repeat(model.compute_hazard_ratio(person), len(days))
    year_ends = days[::12]
    return pd.DataFrame({"month": np.arange(len(days))}).assign(
        # The stored hazard is for a patient whose linear predictor is `centre`.
        outcome_hazard=hazards.outcome_hazard * np.exp(-model.fits[0].centre),
        death_hazard=hazards.death_hazard,
        example_risk=hazards.predict_risk(days, example_ratios),
        running_counts=model.support.running_event_counts,
        running_deaths=np.searchsorted(death_days, days, "right")
        if records_deaths(cohort, study)
        else np.nan,
        example_ratio=np.exp(model.compute_linear_predictor(person))[0],
        remaining_counts=model.support.at_risk_counts,
        # Disclosure control merges months with few events. It must prefer the same cuts here as in
        # the released model, or the two hazards could be subtracted.
        step_priority=rank_candidates(
            days, [*list_horizon_days(study), *year_ends[::5], *year_ends]
        ),
    )
