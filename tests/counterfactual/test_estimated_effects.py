"""Estimated treatment effects, compared with the true effects and with start-stop Cox fits."""

import numpy as np
import pandas as pd
import pytest
from counterfactual.cohorts import (
    add_day_zero_rows,
    build_drug_config,
    develop_model,
    simulate_cohort,
)

import chariot
from chariot.analyses.group import GroupData
from chariot.cohort.inputs.preparation import prepare_cohort_in_memory
from chariot.diagnostics.exposure_effects import estimate_exposure_effects
from chariot.study.loading import load_study
from chariot.tables import INTERVAL_COLUMNS


def estimate_effect(patients, changes, assumed_ratio, formula="x + drug", **model):
    """Return the drug's hazard ratio as estimated from the data, with its confidence limits.

    The estimate is a by-product of developing a model that assumes the ratio is `assumed_ratio`.
    """
    results = develop_model(
        patients,
        formula,
        changes,
        build_drug_config(assumed_ratio) | model,
        split={"development": 0.9},
    )
    return results.tables["estimated_effects"].iloc[0]


def fit_group(patients, changes):
    """Return the cohort's data with three imputations and a Cox model fitted to all patients.

    The model assumes that the drug's hazard ratio is 0.5.
    """
    study = load_study(
        {
            "data": {"patients": "patients", "changes": "changes"},
            "predictors": [{"name": "x", "type": "number"}, {"name": "drug", "type": "flag"}],
            "model": build_drug_config(0.5) | {"formula": "x + drug"},
            "imputation": {"chains": 3, "iterations": 2},
            "split": {"design": "bootstrap"},  # no patient is held out for validation
        }
    )
    visits = None
    # "all" names the single group of patients that is modelled.
    prepared = prepare_cohort_in_memory((patients, changes, visits), study)["all"]
    imputations = list(GroupData(study, "all", prepared).impute(range(3)))
    return GroupData(study, "all", prepared, imputations).fit()


def estimate_group_effect(group):
    """Return the drug's estimated hazard ratio and limits, from a cohort with a fitted model."""
    table = estimate_exposure_effects(
        group.read_imputed("development"), group.fit_result.equation, group.study
    )
    return table.iloc[0]


def build_start_stop_rows(cohort):
    """Split follow-up into (start, time] rows on the day that each patient starts or stops a drug.

    `drug` is its use at baseline, and `current` is its use during the row.
    """
    patients = cohort.patients.assign(day=cohort.changes.set_index("row").day)
    has_changed = patients.day.notna()
    rows_before = patients.assign(
        start=0, time=patients.day.fillna(patients.time), current=patients.drug
    )
    rows_before["event"] *= ~has_changed
    rows_after = patients.assign(start=patients.day, current=1 - patients.drug)[has_changed]
    return pd.concat([rows_before, rows_after], ignore_index=True)


def test_null_effect_estimate_is_independent_of_assumed_ratio():
    """The drug's true hazard ratio is 1. The model's assumed ratio must not affect the estimate."""
    cohort = simulate_cohort(8000, hazard_ratio=1)
    estimates = [estimate_effect(*cohort, assumed_ratio).estimate for assumed_ratio in (0.3, 1, 2)]
    assert estimates == pytest.approx([estimates[0]] * 3, rel=1e-6)
    assert estimates[0] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("x", {}),
        *(("x + drug", {"penalty": method}) for method in ("ridge", "lasso", "uniform")),
        ("rcs(x, 3) * drug", {"follow_up_years": 5}),
    ],
)
def test_a_true_effect_is_recovered(formula, model):
    """The drug's true hazard ratio, 0.5, is recovered although the model assumes 0.9."""
    patients, changes = simulate_cohort(8000, hazard_ratio=0.5)
    # Record baseline use of the drug in `changes` too, as a change on day 0.
    changes = add_day_zero_rows(patients, changes)
    row = estimate_effect(patients, changes, assumed_ratio=0.9, formula=formula, **model)
    assert row.lower < 0.5 < row.upper < 0.6


def test_estimates_equal_pooled_fits_with_a_time_varying_covariate():
    """The drug's hazard ratio equals that from start-stop Cox fits pooled by Rubin's rules.

    A third of `x` is imputed. `current` is time-varying drug use.
    """
    patients, changes = simulate_cohort(1500, hazard_ratio=0.7)
    group = fit_group(patients.assign(x=patients.x.mask(patients.patid % 3 == 0)), changes)
    fits = [
        chariot.fit_cox(build_start_stop_rows(cohort), "x + drug + current", start="start")
        for cohort in group.read_imputed("development")
    ]
    expected = chariot.pool(fits).loc["current", ["hazard_ratio", "lower", "upper"]]
    estimated = estimate_group_effect(group)[list(INTERVAL_COLUMNS)]
    assert estimated.tolist() == pytest.approx(expected.tolist(), rel=1e-5)


def test_confidence_intervals_cover_true_effect_in_small_cohorts():
    """In 60 cohorts of 300 patients with a true hazard ratio of 1, coverage is near 95%."""
    cohorts = (simulate_cohort(300, hazard_ratio=1, seed=seed) for seed in range(60))
    rows = [estimate_group_effect(fit_group(patients, changes)) for patients, changes in cohorts]
    table = pd.DataFrame(rows)
    assert ((table.lower < 1) & (table.upper > 1)).mean() >= 0.88
    assert np.log(table.estimate).mean() == pytest.approx(0, abs=0.08)


def test_an_effect_with_too_few_events_has_no_estimate():
    """Only 8 patients start or stop the drug, so fewer than the minimum of 10 events follow."""
    patients, changes = simulate_cohort(1500, hazard_ratio=1)
    row = estimate_group_effect(fit_group(patients, changes.head(8)))
    assert row.events < 10
    assert row[list(INTERVAL_COLUMNS)].isna().all()


def test_the_estimate_matches_coxph():
    """The drug's hazard ratio and 95% limits match R 4.5.3, for 1,500 simulated patients.

    The call was `coxph(Surv(start, time, event) ~ x + drug + current)`, where `drug` is use at
    baseline and `current` is time-varying use. The true hazard ratio is 0.7.
    """
    effect = estimate_group_effect(fit_group(*simulate_cohort(1500, hazard_ratio=0.7)))
    estimated = effect[list(INTERVAL_COLUMNS)]
    assert estimated.tolist() == pytest.approx([0.702181718, 0.591789882, 0.833165925], rel=1e-7)
