"""Updating predictors at follow-up visits, and validating the risks predicted there."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from chariot.analyses import schemas
from chariot.cohort.visits import create_visit_reader, iter_visit_snapshots
from chariot.study.base import merge_config
from chariot.study.loading import load_study, validate_config
from chariot.validation.visits import ALL_FACTORS_LABEL, validate_at_visits


def test_visit_updates_values_and_missing_cells_use_baseline():
    """Update the predictors at 1, 2 and 3 years from the latest visit, or else from baseline.

    - Patient 3 has two visits in year 1, a visit with missing sbp in year 2, and none in year 3.
    - Patient 7 has no visits.
    - Patient 5 is not in the cohort, so their visit is ignored.

    The column `row` identifies the patient. Every visit records atrial fibrillation (`af`).
    """
    baseline = pd.DataFrame({"age": [50.0, 60], "sbp": [120.0, 140], "af": [0, 0]}, index=[3, 7])
    visits = pd.DataFrame(
        {"row": [3, 5, 3, 3], "day": [100, 200, 300, 700], "sbp": [1, 2, 130, np.nan], "af": 1}
    )
    first_update, second_update, third_update = iter_visit_snapshots(
        baseline, create_visit_reader(visits), [365, 730, 1096], load_study()
    )
    assert first_update.patients.sbp.tolist() == [130, 140]
    assert second_update.patients.sbp.tolist() == [120, 140]
    assert third_update.patients.af.tolist() == [1, 0]
    assert third_update.patients.age.tolist() == pytest.approx([53, 63], abs=0.01)
    assert [update.has_visit.tolist() for update in (first_update, third_update)] == [
        [True, False],
        [False, False],
    ]
    assert baseline.sbp.tolist() == [120, 140]


@pytest.fixture(scope="module")
def intervention_group(create_pipeline):
    """Return the data and fitted model of a cohort whose risk factors change during follow-up.

    The changes alter the true hazard by the same odds ratios that the model uses to predict the
    effect of an intervention (its "intervention layer").
    """
    # `drift` multiplies the yearly random change in risk factors.
    synthetic = {"outcomes": "intervention_layer", "drift": 2, "missingness": 0}
    return create_pipeline(
        by=[],  # one model for both sexes
        synthetic=synthetic | {"people": 150_000, "hazard_multiplier": 3},
        imputation={"chains": 1},  # a single imputation
        split={"development": 0.5},
        model={"formula": "caltime + rcs(age, 4) + age * (sex + sbp + bmi + nonhdl + smoking)"},
        validation={"years": [5], "visit_days": [1096]},  # 5-year risk, from a visit at 3 years
    ).fit_group()


def validate_all_factors(group, **settings):
    """Validate the risks predicted at a follow-up visit, and return the metrics by name.

    Each baseline risk is updated for the changes in all modifiable risk factors. `settings`
    overrides the study's settings.
    """
    study = validate_config(merge_config(group.study.model_dump(), settings))
    table = validate_at_visits(replace(group, study=study))[schemas.VISIT_PERFORMANCE]
    return table[table.prediction == ALL_FACTORS_LABEL].set_index("measure")


def test_updated_risks_are_calibrated_with_true_odds_ratios(intervention_group):
    """The model updates risk at a visit with fixed odds ratios for changes in risk factors.

    The outcomes were simulated with the same odds ratios, so the updated risks are calibrated.
    """
    metrics = validate_all_factors(intervention_group)
    # `slope_of_change` is the calibration slope of the update to the linear predictor. Further
    # changes in risk factors after the visit attenuate it.
    assert 0.7 < metrics.estimate["slope_of_change"] < 1.05
    assert metrics.estimate["observed_over_expected"] == pytest.approx(1, abs=0.1)
    assert metrics.estimate["slope"] == pytest.approx(1, abs=0.05)


def test_updated_risks_are_miscalibrated_with_wrong_odds_ratios(intervention_group):
    """The model updates risk at a visit with fixed odds ratios for changes in risk factors.

    If these are too large, the calibration slopes of the update (`slope_of_change`) and of the
    updated risk both fall below 1.
    """
    # Triple the true log odds ratios, which are those of config/interventions.yaml.
    ratios = {"sbp": 1.0266**3, "bmi": 1.0237**3, "nonhdl": 1.231**3}
    factors = {name: {"effect": {"ratio": ratio}} for name, ratio in ratios.items()}
    metrics = validate_all_factors(intervention_group, interventions={"factors": factors})
    assert metrics.upper["slope_of_change"] < 0.6
    assert metrics.upper["slope"] < 0.9
