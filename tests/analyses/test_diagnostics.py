"""Sensitivity analyses, the bootstrap and the simulation study, on synthetic cohorts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from chariot.analyses import schemas
from chariot.analyses.model_assembly import assemble_model
from chariot.diagnostics.assumptions import estimate_competing_risk_bias, evaluate_assumptions
from chariot.study.loading import load_study
from chariot.targets.simulation.replicates import (
    NAIVE_METHOD,
    OFFSET_METHOD,
    REFERENCE_REPLICATE,
    run_replicates,
    summarise_simulation,
)
from chariot.targets.simulation.settings import SimulationConfig
from chariot.targets.simulation.tables import SIMULATION
from chariot.validation.bootstrap import (
    compute_instability,
    fit_bootstrap_replicates,
    summarise_replicates,
)
from chariot.validation.predictions import predict_imputations
from chariot.validation.sensitivity import (
    DEPLOYED_LABEL,
    WEIGHTED_LABEL,
    compare_counterfactual_methods,
    evaluate_deployed_performance,
)
from chariot.workflow.runs import RunConfigs


@pytest.fixture(scope="module")
def group(create_pipeline):
    """Return the data and fitted model of a cohort where many start treatment during follow-up."""
    return create_pipeline(
        by=[],  # one model for all patients
        # `drop_in` multiplies the rate at which patients start treatment.
        synthetic={"people": 80_000, "hazard_multiplier": 4, "drop_in": 2},
        split={"development": 0.4},
        model={"formula": "sex + caltime + rcs(age, 4) + sbp + smoking + diabetes + hypertension"},
        validation={"years": [10]},
    ).fit_group()


@pytest.fixture(scope="module")
def cohorts(group):
    """Return the first imputations of the development and validation sets."""
    return group.read_imputed("development")[0], group.read_imputed("validation")[0]


@pytest.fixture(scope="module")
def matched_validation_data(group):
    """Return the validation set's outcomes and predicted risks, for each imputation."""
    return predict_imputations(group.fit_result, group.read_imputed("validation"), group.study)


def test_ipcw_finds_model_calibrated_and_weights_restore_cohort_size(
    group, matched_validation_data
):
    """Inverse probability of censoring weighting (IPCW) should find the model calibrated.

    IPCW censors patients when their treatment changes, and upweights those who remain.
    """
    imputed = group.read_imputed("validation")
    results = compare_counterfactual_methods(
        group.fit_result.equation,
        matched_validation_data,
        imputed,
        group.prepared.read_visits,
        group.study,
        group="all",
    )
    # The column `route` names the validation method.
    weighted = (
        results[schemas.ROUTE_PERFORMANCE].set_index(["route", "measure"]).loc[WEIGHTED_LABEL]
    )
    ratio = weighted.loc["observed_over_expected"]
    assert ratio.lower < 1 < ratio.upper < 1.2
    # There are calibration curves for IPCW and for another method.
    assert set(results[schemas.ROUTE_CURVES].route) > {WEIGHTED_LABEL}
    # In each of the first 6 periods, the weights of the patients with `unchanged` treatment should
    # sum to the number still `followed`. Changes in mid-period can raise the sum by up to 20%.
    early_weights = results[schemas.WEIGHTS][:6]
    weight_sums = early_weights.mean_weight * early_weights.unchanged
    assert (weight_sums / early_weights.followed).between(1, 1.2).all()


def test_larger_assumed_effects_raise_mean_risk_without_changing_calibration(group):
    """Refit and validate with the assumed treatment log hazard ratios scaled by `multiple`.

    Assuming a larger benefit implies a higher risk without treatment. The validation assumes the
    same benefit, so observed and predicted risks rise together.
    """
    effect_sizes = evaluate_assumptions(group)[schemas.EFFECT_SIZES]
    by_multiple = effect_sizes.pivot(index="multiple", columns="measure", values="estimate")
    assert by_multiple["mean_risk"].is_monotonic_increasing
    assert by_multiple["mean_risk"][1.0] > 1.05 * by_multiple["mean_risk"][0.0]
    assert np.ptp(by_multiple["observed_over_expected"]) < 0.02


def test_deployed_risks_use_typical_values_for_missing_predictors(group, matched_validation_data):
    """In clinical use, a missing predictor is replaced by a mean or mode, not multiply imputed.

    The mean 10-year (3,652-day) risk reported for that use should match a direct calculation.
    """
    observed_patients = group.read_imputed("validation").observed.patients
    equation = group.fit_result.equation
    table = evaluate_deployed_performance(
        equation, matched_validation_data, observed_patients, group.study
    )[schemas.DEPLOYED_PERFORMANCE]
    expected_risks = equation.predict_risk(equation.typical.fill_missing(observed_patients), 3652)
    deployed = table[table.inputs == DEPLOYED_LABEL].set_index("measure").estimate
    assert deployed["mean_risk"] == pytest.approx(expected_risks.mean())


def test_bootstrap_results_are_independent_of_batching_and_correct_optimism(group):
    """Eight bootstrap samples give identical results in one batch, or in batches of 3 and 5.

    The cohort is large, so the optimism-corrected calibration slope should be near 1.
    """
    single_batch = summarise_replicates(fit_bootstrap_replicates(group, range(8)), group.study)
    batches = [
        fit_bootstrap_replicates(group, sample_indices)
        for sample_indices in (range(3), range(3, 8))
    ]
    multi_batch = summarise_replicates(pd.concat(batches), group.study)
    for name, table in single_batch.items():
        pd.testing.assert_frame_equal(table, multi_batch[name], check_exact=True)
    corrected = single_batch[schemas.OPTIMISM].set_index("measure").corrected
    assert 0.97 < corrected["slope_all_follow_up"] < 1.01
    assert 0.8 < corrected["harrell_c_all_follow_up"] < 0.9


def test_instability_matches_manual_calculation():
    """Each of 4 bootstrap models shifts all risks by 0 or ±0.02: a mean absolute change of 0.01.

    One of the 4 moves the patients at 9% across the default 10% treatment threshold. The proportion
    `crossing` is therefore 0.25 at a risk of 9%, 0 at a risk of 30%, and 0.125 overall.
    """
    original_risks = np.repeat([0.09, 0.3], 20)
    results = compute_instability(
        original_risks, original_risks + np.array([[-0.02], [0], [0], [0.02]]), load_study()
    )
    overall = results[schemas.INSTABILITY].iloc[0]
    assert overall[["difference", "crossing"]].tolist() == pytest.approx([0.01, 0.125])
    assert results[schemas.INSTABILITY_BANDS].crossing.tolist() == [0.25, 0]


def test_competing_risk_bias_increases_with_age(group, cohorts):
    """Treating deaths from other causes as censoring overstates risk, most of all in old age.

    The overstatement is under 1% in the youngest age band and over 15% in the oldest.
    """
    results = estimate_competing_risk_bias(group.fit_result.equation, *cohorts, group.study)
    by_age = results[schemas.OTHER_DEATHS].set_index("age").overstated_percent.drop("All ages")
    assert by_age.is_monotonic_increasing
    assert 0 < by_age.iloc[0] < 1 < 15 < by_age.iloc[-1]


@pytest.mark.long
def test_simulation_detects_drop_in_bias_and_miscalibration():
    """Run 6 replicates of a simulation in which patients start treatment during follow-up.

    - A naive Cox model ignores that treatment, so it underestimates the risk without treatment
      (`fitted_risk`). A model with the treatment effects as offsets is unbiased.
    - Each replicate also validates deliberately miscalibrated risks. The confidence intervals for
      O/E and the calibration slope should always exclude 1.
    """
    config = load_study({"simulation": {"reference_people": 40_000}})
    study = RunConfigs(config)["simulation_miscalibrated"]
    scenario = SimulationConfig.from_study(study).get_scenario("simulation_miscalibrated")
    # Replicate -1 (`REFERENCE_REPLICATE`) is a large cohort that gives the true values.
    replicates = run_replicates(study, scenario, range(REFERENCE_REPLICATE, 6))
    table = summarise_simulation(replicates, scenario)[SIMULATION].set_index(["measure", "method"])
    assert table.relative_bias["fitted_risk", NAIVE_METHOD] < -0.08
    assert (
        abs(table.relative_bias["fitted_risk", OFFSET_METHOD])
        < 3 * table.monte_carlo_error["fitted_risk", OFFSET_METHOD]
    )
    # `flags_miscalibration` is the proportion of replicates whose interval excludes 1.
    assert table.flags_miscalibration[
        [("observed_over_expected", OFFSET_METHOD), ("slope", OFFSET_METHOD)]
    ].tolist() == [1, 1]


def run_simulation(name, replicate_count=2):
    """Run the simulation scenario `name`, and return its summary indexed by performance measure.

    Only results for the Cox model with treatment effects as offsets are returned.
    """
    study = RunConfigs(
        load_study({"simulation": {"reference_people": 60_000, "imputation": {"chains": 2}}})
    )[f"simulation_{name}"]
    scenario = SimulationConfig.from_study(study).get_scenario(f"simulation_{name}")
    # Replicate -1 (`REFERENCE_REPLICATE`) is a large cohort that gives the true values.
    replicates = run_replicates(study, scenario, range(REFERENCE_REPLICATE, replicate_count))
    table = summarise_simulation(replicates, scenario)[SIMULATION]
    return table[table.method == OFFSET_METHOD].set_index("measure")


def test_waning_effects_lower_calibration_slope_only_over_full_follow_up():
    """Predictor effects weaken after the prediction horizon.

    The true calibration slope is therefore 1 up to the horizon, but lower if all follow-up is used.
    """
    true_values = run_simulation("waning").truth
    assert true_values["slope"] == pytest.approx(1, abs=0.05)
    assert true_values["slope_all_follow_up"] < 0.85


@pytest.mark.parametrize("scenario", ["missing", "small_subgroup"])
def test_calibration_estimate_is_unbiased_with_missing_values_and_in_subgroup(scenario):
    """Validation gives an unbiased O/E ratio with missing predictors, and in a small subgroup."""
    metrics = run_simulation(scenario)
    # `limit` is the estimate in a very large sample. `truth` is calculated from the outcomes that
    # the same simulated patients would have had if none had started treatment.
    ratio = metrics.loc["observed_over_expected"]
    assert ratio.limit == pytest.approx(ratio.truth, abs=0.05)
    # The mean risk from a newly fitted model is not reported for the subgroup.
    assert ("fitted_risk" in metrics.index) == (scenario == "missing")


def test_instability_uses_risks_at_prediction_calendar_time(group, cohorts):
    """The bootstrap instability plot shows the risks that the model would give a patient today.

    Those use the model's default calendar time, not each patient's own entry date (`caltime`).
    """
    model = assemble_model(group.study, [group])
    _, validation_cohort = cohorts
    patients = validation_cohort.patients
    bootstrap_config = group.study.bootstrap.model_copy(update={"patients_shown": len(patients)})
    # Fit no bootstrap samples, and take the risks from the original model.
    study = group.study.model_copy(update={"bootstrap": bootstrap_config})
    plotted_risks = fit_bootstrap_replicates(replace(group, study=study), range(0)).risks[0]
    assert plotted_risks.mean() == pytest.approx(
        model.predict_risk(patients.drop(columns="caltime")).mean(), rel=0.01
    )
    assert plotted_risks.mean() != pytest.approx(model.predict_risk(patients).mean(), rel=0.03)
