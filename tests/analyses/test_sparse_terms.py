"""The specified model is fitted even when some of its terms have few events or none."""

import numpy as np
import pandas as pd
import pytest
from small_cohorts import STAGES, add_outcome, develop_model, simulate_cohort
from statsmodels.duration.hazard_regression import PHReg

import chariot
from chariot.files import RESOURCE_DIRECTORY
from chariot.stats.cox.penalties import PRIOR_SD
from chariot.study.loading import list_config_files, load_study


def build_reference_model(patients, equation):
    """Return an unfitted statsmodels Cox model with the design matrix of `equation`."""
    design = equation.terms.build_matrix(patients)
    return PHReg(patients.time, design, patients.event, ties="efron")


@pytest.mark.parametrize(
    "formula", ["stage", "age + stage + carrier", "treated * stage", "rcs(age, 5) * treated"]
)
def test_coefficients_match_statsmodels_cox_fit(formula):
    """Stage I has under 10 events, yet the fit is ordinary maximum likelihood with no warnings."""
    patients = simulate_cohort()
    assert 0 < patients.event[patients.stage == "I"].sum() < 10
    equation = develop_model(patients, formula).model.equations["all"]
    assert equation.terms == chariot.fit_cox(patients, formula).terms
    reference = build_reference_model(patients, equation)
    # BFGS provides starting values, which the default Newton method then refines.
    start_params = reference.fit(method="bfgs", disp=False).params
    expected = reference.fit(start_params=start_params).params
    assert equation.coefficients == pytest.approx(expected, abs=1e-5)
    assert equation.caveats == ()


def test_low_risk_reference_level_recovers_true_risk():
    """The reference stage has few events. Mean 5-year risks over 20 cohorts are still unbiased."""
    true_risks = np.array([0.04, 0.2, 0.5])
    risks = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        stage = rng.integers(3, size=500)
        predictors = pd.DataFrame({"stage": pd.Categorical.from_codes(stage, STAGES)})
        patients = add_outcome(predictors, -np.log1p(-true_risks[stage]) / 5, rng)
        model = chariot.develop(patients, "stage").model
        risks.append(chariot.predict(model, pd.DataFrame({"stage": STAGES}), years=5).risk)
    assert np.mean(risks, axis=0) == pytest.approx(true_risks, abs=0.015)


def test_a_prespecified_interaction_gives_no_benefit_to_marker_negative_patients():
    """Treatment has a hazard ratio of 0.3 in marker-positive patients, and no effect in others.

    Averaged over 20 small trials, the predicted 5-year risks match the truth in all four groups.
    """
    people = pd.DataFrame({"marker": [0, 0, 1, 1], "treated": [0, 1, 0, 1]})
    risks = []

    def compute_hazard(frame):
        """Return the true yearly hazard. The marker triples it, and treatment then reduces it."""
        return 0.06 * 3.0**frame.marker * 0.3 ** (frame.marker * frame.treated)

    for seed in range(20):
        rng = np.random.default_rng(seed)
        trial = pd.DataFrame(rng.binomial(1, 0.5, (600, 2)), columns=people.columns)
        results = chariot.develop(
            add_outcome(trial, compute_hazard(trial), rng), "treated * marker"
        )
        risks.append(chariot.predict(results.model, people, years=5).risk)
    expected = -np.expm1(-5 * compute_hazard(people))
    assert np.mean(risks, axis=0) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(
    ("level", "expected_terms"), [("I", ["stageII", "stageIII"]), ("II", ["stageII"])]
)
def test_only_level_without_events_gets_weak_prior(level, expected_terms):
    """A stage with no events has an infinite coefficient, so gets a weak normal prior.

    If that stage is the reference level (I), both other stages' coefficients need the prior.
    """
    patients = simulate_cohort()
    patients.loc[patients.stage == level, "event"] = 0
    results = develop_model(patients, "age + stage")
    equation = results.model.equations["all"]
    has_prior = np.isin(equation.terms.column_names, expected_terms)
    # At the posterior mode, the gradient of the log likelihood is coefficient / PRIOR_SD² for a
    # term with the prior, and 0 for any other term.
    gradient = build_reference_model(patients, equation).score(equation.coefficients)
    assert gradient == pytest.approx(has_prior * equation.coefficients / PRIOR_SD**2, abs=1e-5)
    assert [warning.term for warning in equation.caveats] == expected_terms
    assert "weak prior" in repr(results)
    assert (results.tables["coefficients"].note == "weak prior").tolist() == has_prior.tolist()
    people = pd.DataFrame({"age": 60, "stage": STAGES}, index=STAGES)
    predicted = chariot.predict(results.model, people, years=5, interval=True, notes=True)
    # The stage with no events gets a small positive risk, with a wide confidence interval.
    assert 0 < predicted.risk[level] < 0.015 < predicted.risk_upper[level] < 0.2
    assert "weak prior" in predicted.notes[level]


@pytest.mark.parametrize("event_count", [0, 1, 2])
def test_rare_binary_predictor_with_spline_interaction_gives_bounded_risks(event_count):
    """Only the 8 patients with `carrier` = 1 inform its interaction with a spline of age.

    With 0 to 2 events among them, the fit must not diverge. The limit of 12 on the range of the
    linear predictor is a loose bound that rules out near-infinite coefficients.
    """
    patients = simulate_cohort(seed=3)
    patients.loc[patients.carrier == 1, "event"] = 1 * (np.arange(8) < event_count)
    equation = develop_model(patients, "rcs(age, 4) * carrier").model.equations["all"]
    linear_predictor = equation.compute_linear_predictor(patients)
    assert np.ptp(linear_predictor) < 12
    assert equation.unsound == ()  # no coefficient is aliased or infinite


def test_prediction_notes_reference_level_without_development_patients():
    """Stage I is a declared level but absent from the data, so its prediction carries a note."""
    patients = simulate_cohort()
    levels = [{"name": "stage", "type": "category", "levels": STAGES}]
    model = develop_model(patients[patients.stage != "I"], "stage", predictors=levels).model
    notes = chariot.predict(model, pd.DataFrame({"stage": STAGES}), years=5, notes=True).notes
    assert notes.str.contains("no development patients").tolist() == [True, False, False]


def test_binary_predictor_with_complete_separation_stays_in_model():
    """`marker` equals the event indicator, so its maximum likelihood estimate is infinite.

    A weak prior gives it a large but finite coefficient.
    """
    patients = simulate_cohort()
    results = develop_model(patients.assign(marker=patients.event), "age + marker")
    coefficient = results.coefficients.set_index("term").estimate["marker"]
    assert 3 < coefficient < 10


def test_simplification_keeps_main_effects_and_reports_each_removal(caplog):
    """With `simplify`, the interaction of age with the rare predictor `carrier` is dropped.

    Each removal is a warning, which must appear in the text summary, the HTML summary and the log.
    """
    results = develop_model(simulate_cohort(), "age * (stage + carrier)", model={"simplify": True})
    equation = results.model.equations["all"]
    assert {"age", "stageII", "stageIII", "carrier"} <= set(equation.terms.column_names)
    assert "age:carrier" not in equation.terms.column_names
    for warning in equation.caveats:
        assert warning.text in repr(results)
        assert warning.text in results._repr_html_()
        assert warning.text in caplog.text
    assert equation.caveats


def test_only_chariot_study_simplifies_by_default(tmp_path):
    """Automatic removal of sparse terms is on for the built-in CHARIOT study only.

    A study with its own predictors and formula is fitted as specified.
    """
    (tmp_path / "config").mkdir()
    (RESOURCE_DIRECTORY / "config/config.yaml").copy_into(tmp_path / "config")
    custom_config = {"predictors": [{"name": "age", "type": "number"}], "model": {"formula": "age"}}
    assert load_study(files=list_config_files(tmp_path)).model.simplify
    assert not load_study(custom_config, list_config_files(tmp_path)).model.simplify


@pytest.mark.parametrize("years", [0.3, 1, 2.345, 5])
def test_the_baseline_hazard_is_exact_at_every_horizon(years):
    """A developed model's risks equal those of a plain Cox fit, even at an arbitrary horizon."""
    patients = simulate_cohort(300)
    risks = chariot.predict(develop_model(patients, "age").model, patients, years=years).risk
    expected = chariot.fit_cox(patients, "age").risk(patients, int(365.25 * years))
    assert risks.to_numpy() == pytest.approx(expected, rel=1e-6)


def test_horizon_before_first_event_raises_input_error():
    patients = simulate_cohort()
    # No event occurs in the first 200 days, so the model's horizons start on day 201.
    model = develop_model(patients.assign(time=patients.time + 200), "age").model
    with pytest.raises(chariot.InputError, match="covers 201 days to"):
        chariot.predict(model, patients, years=0.25)
