"""Small end-to-end runs of the optional analyses (targets), which release tables and figures."""

import numpy as np
import pytest

import chariot

SINGLE_GROUP_CONFIG = {
    "by": [],
    "synthetic": {"people": 20_000, "write": "tables", "hazard_multiplier": 3},
    "imputation": {"chains": 2, "iterations": 2},
    "model": {"formula": "sex + caltime + rcs(age, 3) + sbp + smoking + diabetes"},
    "validation": {"years": [10], "subgroups": []},
}


def assert_report_and_figures_exist(directory, target, *figure_names):
    """Assert that the analysis named `target` wrote a report and a PNG file of each figure."""
    output_directory = directory.release / target
    assert set(figure_names) <= {path.stem for path in (output_directory / "figures").glob("*.png")}
    assert (output_directory / "report.html").exists()


def compute_cumulative_incidence(baseline, hazard_ratio, month_count):
    """Return the outcome's cumulative incidence by `month_count`, with death as a competing risk.

    `baseline` has both cumulative hazards by month, and each hazard is constant within a month.
    `hazard_ratio` multiplies only the outcome's hazard.
    """
    risk, survival = 0, 1
    for month in range(1, month_count + 1):
        outcome_hazard = hazard_ratio * baseline.outcome_hazard.diff()[month]
        total_hazard = outcome_hazard + baseline.death_hazard.diff()[month]
        risk += survival * (1 - np.exp(-total_hazard)) * outcome_hazard / total_hazard
        survival *= np.exp(-total_hazard)
    return risk


@pytest.fixture(scope="module")
def study_directory(create_study_directory):
    """A study directory shared by this module's tests, so that they reuse its early stages."""
    return create_study_directory(**SINGLE_GROUP_CONFIG)


@pytest.mark.long
def test_scores_target_releases_tables_and_figures(study_directory):
    """The "scores" analysis evaluates published cardiovascular risk scores in the cohort."""
    study_directory.run("scores")
    score_list = study_directory.read_table("score_list", "scores").set_index("score")
    # The last of the eight scores is skipped, because it is for people with established disease.
    assert score_list.status.str.startswith("skipped").tolist() == [False] * 7 + [True]
    # Each score has its own outcome; "hard_cvd" is a narrow definition of cardiovascular disease.
    assert score_list.outcome["Pooled Cohort Equations"] == "hard_cvd"
    refitted = study_directory.read_table("score_performance", "scores").query(
        "model == 'Refitted'"
    )
    # Scores whose coefficients were refitted to this cohort should be well calibrated in it.
    ratios = refitted.query("measure == 'Observed/expected' and population == 'Everyone eligible'")
    assert ratios.estimate.between(0.8, 1.25).all()
    differences = study_directory.read_table("score_differences", "scores").query(
        "population == 'Everyone eligible'"
    )
    # SCORE2 treats other deaths as competing events, so it is compared by Wolbers's C.
    assert set(differences.query("score == 'SCORE2'").measure) == {"Wolbers's C", "AUC"}
    assert (differences.lower < differences.upper).any()
    assert_report_and_figures_exist(
        study_directory, "scores", "calibration_10_years_everyone", "ages_10_years_everyone"
    )
    # The user computes QRISK3 elsewhere. Its inputs are saved apart from the shareable results.
    assert list(study_directory.path.glob("results/patient_level/scores/qrisk3/all/*"))


@pytest.mark.long
def test_uncertainty_target_releases_tables_and_figures(study_directory):
    """The "uncertainty" analysis measures how much patients' risks vary between Cox models.

    By default it compares 6 models on 12 measures, all of which must be estimable.
    """
    study_directory.run("uncertainty")
    measures = study_directory.read_table("measures", "uncertainty").pivot(
        index="measure", columns="model"
    )
    assert measures.estimate.shape == (12, 6)  # measures by models
    assert measures.estimate.notna().all(axis=None)
    figure_names = ["ranges_everyone", "trend"]
    assert_report_and_figures_exist(study_directory, "uncertainty", *figure_names)


@pytest.mark.long
def test_external_target_releases_results_without_changing_saved_model(
    study_directory, create_study_directory
):
    """Validate a saved model on a larger simulated cohort that includes its original patients."""
    study_directory.run("results/release/model.json")
    model_file = study_directory.release / "model.json"
    original_bytes = model_file.read_bytes()
    overrides = {
        "synthetic": {"people": 30_000},
        "external": {"model": "results/release/model.json"},
    }
    study_directory.run("external", **overrides)
    assert model_file.read_bytes() == original_bytes  # although synthetic.people has changed
    # Of the original 20,000 people, 70% developed the model and 30% were held out. 10,000 are new.
    overlap = study_directory.read_table("overlap", "external")
    assert overlap.patients.tolist() == [14_000, 6_000, 10_000]
    # Performance is reported for two ways of handling missing predictors: multiple imputation, and
    # the stored means and modes that the deployed risk calculator uses.
    deployed_performance = study_directory.read_table("deployed_performance", "external")
    assert set(deployed_performance.inputs) == {"Imputed", "Deployed"}
    # level.json is the model with only its baseline hazard recalibrated.
    recalibrated_model = chariot.load_model(study_directory.release / "external/models/level.json")
    assert "recalibrated" in recalibrated_model.source.description
    assert_report_and_figures_exist(
        study_directory,
        "external",
        "calibration_10_years",
        "decision_curve_10_years",
        "recalibration_10_years",
    )


@pytest.mark.long
def test_simulation_target_releases_tables_and_figures(create_study_directory):
    """A simulation study summarises 3 methods on 6 measures, in 18 rows that use all 3 repeats."""
    scenarios = [{"name": "met", "label": "Met", "repeats": 3}]  # the model's assumptions are met
    # Each repeat simulates `people`. One larger cohort, `reference_people`, gives the true values.
    directory = create_study_directory(
        simulation={"people": 3000, "reference_people": 10_000, "scenarios": scenarios}
    )
    directory.run("simulation")
    summary = directory.read_table("simulation", target="simulation")
    assert summary.repeats.tolist() == [3] * 18
    figure_names = ["bias", "coverage"]
    assert_report_and_figures_exist(directory, "simulation", *figure_names)


@pytest.mark.long
def test_competing_risks_example_is_reproducible_from_released_tables(create_study_directory):
    """The report's worked example, a 3-year risk, can be recomputed from the output tables."""
    # These settings keep the run short.
    settings = {"samples": 5, "folds": 3, "years": [3], "main_model": False, "interactions": False}
    # Model acute coronary syndrome (ACS), and compare the model with the Framingham equation.
    settings["outcomes"] = [{"name": "acs", "label": "ACS", "framingham": True}]
    directory = create_study_directory(
        competing_risks=settings, imputation={"chains": 2, "iterations": 2}
    )
    directory.run("competing_risks")
    terms = directory.read_table("coefficients", "competing_risks")
    baseline = directory.read_table("baseline_hazards", "competing_risks")
    hazard_ratio = np.exp(terms.coefficient @ terms.example_value)
    risk = compute_cumulative_incidence(baseline, hazard_ratio, month_count=36)
    assert risk == pytest.approx(baseline.example_risk[36], rel=1e-5)
    figure_names = ["roc_everyone", "framingham_everyone_acs"]
    assert_report_and_figures_exist(directory, "competing_risks", *figure_names)


@pytest.mark.long
def test_learners_target_releases_tables_and_figures(create_study_directory):
    """The "learners" analysis compares prediction algorithms; only three fast ones run here."""
    # A tuning grid of None omits that algorithm.
    grids = dict.fromkeys(["neural_network", "random_forest", "support_vector_machine", "boosting"])
    # `preset` overrides the study's settings: simulate 5,000 people, and model each sex separately.
    preset = {"synthetic": {"people": 5000}, "by": ["sex"]}
    settings = {"preset": preset, "outcomes": [{"name": "coronary"}], "grids": grids}
    directory = create_study_directory(learners=settings)
    directory.run("learners")
    aucs = directory.read_table("classification", "learners").query("measure == 'AUC'")
    assert aucs.learner.unique().tolist() == ["Cox model", "Stepwise logistic", "LASSO logistic"]
    assert aucs.estimate.between(0.6, 0.9).all()
    figure_names = ["profiles_coronary", "importance_coronary"]
    assert_report_and_figures_exist(directory, "learners", *figure_names)
