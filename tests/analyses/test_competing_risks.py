"""Variable selection and development of the penalised competing-risks models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from small_cohorts import STAGES, simulate_cohort

import chariot
from chariot.cohort.patients import Cohort
from chariot.study.loading import load_study
from chariot.synthetic.tables import simulate_tables
from chariot.targets.competing_risks import tables
from chariot.targets.competing_risks.development import develop_outcome_model
from chariot.targets.competing_risks.selection import StabilitySelector, build_candidate_formulas
from chariot.targets.competing_risks.settings import CompetingRisksConfig, OutcomeSelectionConfig
from chariot.workflow.runs import RunConfigs

# From Table 2 of Bøg et al. The generator's trial population uses them as its true values.
PUBLISHED_HAZARD_RATIOS = {
    "acs": {
        "treated": 0.77,
        "age": 0.99,
        "smoker": 1.45,
        "male": 1.67,
        "apnoea": 1.22,
        "copd": 1.48,
        "chd": 1.77,
        "prior_acs": 1.82,
        "revascularisation": 1.49,
        "cholhdl_ratio": 1.25,
        "log(hscrp)": 1.15,
        "uacr": 1.01,
        "angina_drugs": 1.71,
        "male:angina_drugs": 0.79,
        "prior_acs:cholhdl_ratio": 0.94,
    },
    "stroke": {
        "treated": 0.9,
        "age": 1.03,
        "af": 1.51,
        "cerebrovascular": 1.41,
        "prior_stroke": 1.4,
        "tia": 1.7,
        "sbp": 1.01,
        "uacr": 1.0,
        "antiplatelets": 1.13,
        "antiplatelets_without_stroke": 0.55,
    },
}


@pytest.mark.parametrize("outcome", PUBLISHED_HAZARD_RATIOS)
def test_large_trial_recovers_published_hazard_ratios(outcome):
    """A Cox fit recovers the published hazard ratios from a trial simulated with them."""
    trial = {"population": "trial", "write": "tables", "people": 400_000, "missingness": 0}
    patients = simulate_tables(load_study({"synthetic": trial}).synthetic).patients
    patients = patients.assign(
        time=patients[f"time_{outcome}"],
        event=patients[f"event_{outcome}"],
        male=patients.sex == "male",
        smoker=patients.smoking == "current",
        antiplatelets_without_stroke=patients.antiplatelets * (1 - patients.prior_stroke),
    )
    fit = chariot.fit_cox(patients, " + ".join(PUBLISHED_HAZARD_RATIOS[outcome]))
    log_ratios = np.log(pd.Series(PUBLISHED_HAZARD_RATIOS[outcome]))
    z_scores = (fit.coefficients - log_ratios) / fit.standard_errors
    assert (z_scores.abs() < 3.3).all(), z_scores  # two-sided p = 0.001
    assert fit.standard_errors.max() < 0.11


@pytest.fixture(scope="module")
def results(create_pipeline):
    """Return the result tables of a model of acute coronary syndrome in a simulated trial.

    Of the candidate predictors, bmi, hba1c, pulse and tia have no true effect on this outcome.
    """
    candidates = (
        "sex + chd + revascularisation + angina_drugs + cholhdl_ratio + bmi + hba1c + pulse + tia"
    )
    settings = {"samples": 20, "folds": 5, "candidates": candidates}
    settings["preset"] = {"synthetic": {"people": 25_000}}
    group = create_pipeline("competing_risks", competing_risks=settings).impute_group()
    _, results = develop_outcome_model(
        group, CompetingRisksConfig.from_study(group.study).resolved_outcomes[0]
    )
    return results


def test_selection_keeps_strong_predictors_and_drops_noise(results):
    """In the simulated trial, bmi, hba1c, pulse and tia have no effect on the outcome."""
    selected_terms = set(results[tables.SELECTION].query("kept").term)
    assert selected_terms >= {
        "treated",
        "sex",
        "chd",
        "revascularisation",
        "angina_drugs",
        "cholhdl_ratio",
    }
    selected_variables = {variable for term in selected_terms for variable in term.split(":")}
    assert not selected_variables & {"bmi", "hba1c", "pulse", "tia"}


def test_model_is_calibrated_and_has_higher_auc_than_framingham(results):
    """Compare the model developed in a simulated trial with the Framingham recurrent CHD score."""
    groups = results[tables.RISK_GROUPS].query("years == 3 and arm == 'Everyone'")
    # In at least 8 of the 10 risk groups, the observed risk's interval covers the predicted risk.
    assert np.sum((groups.lower < groups.predicted) & (groups.predicted < groups.upper)) >= 8
    control = results[tables.DISCRIMINATION].query(
        "years == 4 and arm == 'Control' and measure == 'auc'"
    )
    model_auc, framingham_auc = control.estimate  # one row per model
    assert model_auc > framingham_auc + 0.05


def test_terms_can_be_forced_in_or_excluded():
    """The setting `always` forces terms into the model, and `never` removes candidate terms.

    Candidates include two-way interactions. The treatment indicator, `treated`, is always forced
    in, so excluding it is an error.
    """
    config = load_study({"competing_risks": {"candidates": "age + sbp + af"}})
    study = RunConfigs(config)["competing_risks"]
    candidate_formula, forced_formula = build_candidate_formulas(
        study, group="all", outcome=OutcomeSelectionConfig(always="tia", never="af + sbp:age")
    )
    candidate_terms = {
        ":".join(sorted(factor.variable for factor in term)) for term in candidate_formula.terms
    }
    assert forced_formula.variables == ["treated", "tia"]
    assert {"age", "sbp", "age:treated", "sbp:tia"} <= candidate_terms
    assert not {"af", "af:age", "age:sbp"} & candidate_terms
    with pytest.raises(chariot.InputError, match=r"competing_risks: treated .*`never`"):
        build_candidate_formulas(
            study, group="all", outcome=OutcomeSelectionConfig(never="treated")
        )


def test_fold_terms_and_penalty_do_not_depend_on_held_out_patients(create_pipeline):
    """Changing held-out patients' outcomes does not change the terms that the LASSO selects."""
    settings = {
        "candidates": "chd + bmi + hba1c + pulse + tia + age + sbp",
        "preset": {"synthetic": {"people": 4000}},
    }
    group = create_pipeline("competing_risks", competing_risks=settings).impute_group()
    cohort = group.read_imputed().average_imputations()
    outcome = CompetingRisksConfig.from_study(group.study).resolved_outcomes[0]
    selector = StabilitySelector.from_cohort(cohort, group.study, group="all", outcome=outcome)
    training_mask = np.arange(4000) >= 1500
    folds = np.arange(4000) % 5

    # Create a strong association in the held-out patients only: give an event on day 1 to those
    # with a high value of an arbitrary predictor (column 2).
    lasso = selector.lasso
    early_event_mask = ~training_mask & (lasso.x[:, 2] > 1.5)
    perturbed_lasso = replace(
        lasso, time=np.where(early_event_mask, 1, lasso.time), event=lasso.event | early_event_mask
    )
    perturbed_selector = replace(selector, lasso=perturbed_lasso)
    selection = selector.select_terms(training_mask, folds)
    assert perturbed_selector.select_terms(training_mask, folds) == selection
    # The perturbation does change the selection when those patients are used for training.
    assert perturbed_selector.select_terms(np.ones(4000, bool), folds) != selection


def test_outcome_with_few_events_is_reported_and_not_fitted(create_pipeline):
    """900 patients have too few strokes (outcome 1), so only the OUTCOMES summary has rows."""
    group = create_pipeline(
        "competing_risks", competing_risks={"preset": {"synthetic": {"people": 900}}}
    ).impute_group()
    _, results = develop_outcome_model(
        group, CompetingRisksConfig.from_study(group.study).resolved_outcomes[1]
    )
    assert [table for table, rows in results.items() if len(rows)] == [tables.OUTCOMES]
    assert results[tables.OUTCOMES].note[0].startswith("Not fitted")


def test_treatment_column_name_may_contain_spaces():
    """The treatment is always forced into the model, so its name must survive formula parsing."""
    study = RunConfigs(load_study({"competing_risks": {"treatment": "on drug"}}))["competing_risks"]
    _, forced_formula = build_candidate_formulas(
        study, group="all", outcome=OutcomeSelectionConfig()
    )
    assert forced_formula.variables == ["on drug"]


def test_level_with_few_events_remains_candidate_and_is_not_merged():
    """Stage I has few events, but keeps its own indicator. Stage III is the reference level."""
    stage_predictor = {"name": "stage", "type": "category", "levels": STAGES}
    predictors = [stage_predictor, {"name": "carrier", "type": "flag"}]
    study = load_study({"predictors": predictors, "model": {"formula": "stage + carrier"}})
    # With no treatment column and no list of candidates, the candidates come from the formula.
    study = study.model_copy(
        update={"competing_risks": study.competing_risks | {"treatment": None, "candidates": None}}
    )
    cohort = Cohort(simulate_cohort(), changes=pd.DataFrame())  # no treatment changes
    spec = StabilitySelector.from_cohort(
        cohort, study, group="all", outcome=OutcomeSelectionConfig()
    ).spec
    main_effects = [name for name in spec.column_names if ":" not in name]
    assert main_effects == ["stageI", "stageII", "carrier"]
