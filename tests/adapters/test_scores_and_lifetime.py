"""External validation of published scores and lifetime models, which exclude some patients."""

import numpy as np
import pytest
from adapters.simulation import get_measure, simulate_score_patients
from lifetime.cohorts import compute_true_lifetime, fit_lifetime_model, simulate_gompertz_cohort
from small_cohorts import add_outcome

import chariot
from chariot.errors import InputError

CHOLESTEROL_MGDL_PER_MMOL = 38.67


def simulate_from_score(name, column="risk_10y", years=10, row_count=3000):
    """Simulate a cohort whose true risks at `years` are those of the published score `name`.

    Return the cohort and the risks. Censoring times are uniform from 8 to 14 years.
    """
    people = simulate_score_patients(seed=1, row_count=row_count)
    risk = chariot.score(name, people)[column]
    yearly_hazard = -np.log1p(-risk) / years
    return add_outcome(people, yearly_hazard, np.random.default_rng(2), (8, 14)), risk


def count_left_out(overlap):
    """Return the number of patients excluded from validation.

    The `overlap` table has one row per reason for exclusion. Its column `who` is the row label.
    """
    return overlap.patients[overlap.who.str.startswith("Of those, left out")].astype(int).sum()


@pytest.fixture(scope="module")
def lifetime_model():
    return fit_lifetime_model(simulate_gompertz_cohort(8000, seed=1))


@pytest.mark.parametrize(
    ("name", "column", "years", "ages", "risk_type"),
    [
        ("framingham2008_bmi", "risk_10y", 10, (30, 75), "net_risk"),
        ("pce2013", "risk_5y", 5, (40, 80), "net_risk"),
        ("prevent_base", "risk_cvd_10y", 10, (30, 80), "cumulative_incidence"),
        ("prevent_base:ascvd", "risk_ascvd_10y", 10, (30, 80), "cumulative_incidence"),
        ("score2_op", "risk_10y", 10, (70, 90), "cumulative_incidence"),
    ],
)
def test_score_is_validated_in_eligible_patients(name, column, years, ages, risk_type):
    """`name` is a score, optionally followed by ":outcome". `ages` is its eligible age range."""
    patients, risk = simulate_from_score(name.partition(":")[0], column, years)
    results = chariot.validate(name, patients)
    expected = risk[patients.age.between(*ages)]
    mean_risk = get_measure(results, "mean_risk", years)
    assert (mean_risk.estimate, mean_risk.patients) == pytest.approx(
        (expected.mean(), len(expected))
    )
    ratio = get_measure(results, "observed_over_expected", years)
    # The score gives the true risks, so the ratio must be within 3 standard errors of 1.
    assert abs(ratio.estimate - 1) < 3 * (ratio.upper - ratio.lower) / (2 * 1.96)
    assert results.model.estimand.risk_type == risk_type


def test_ineligible_patients_are_counted_and_reported(tmp_path):
    patients, _ = simulate_from_score("score2")
    patients.loc[::10, "sbp"] = np.nan
    results = chariot.validate("score2", patients, imputation={"chains": 2, "iterations": 2})
    # SCORE2 applies from age 40 until the 70th birthday, to people without diabetes. A missing
    # systolic blood pressure (`sbp`) is imputed, so it excludes nobody.
    is_eligible = patients.age.between(40, 70) & (patients.diabetes == 0)
    assert count_left_out(results.tables["overlap"]) == (~is_eligible).sum()
    assert get_measure(results, "auc", 10).patients == is_eligible.sum()
    for text in (repr(results), results.release(tmp_path).read_text()):
        assert "patients were left out: age is outside 40 to 69" in text


def test_score_accepts_lipids_in_either_unit_but_not_a_mislabelled_one():
    """Total cholesterol is the column `tc_mmol` in mmol/L, or `tc_mgdl` in mg/dL."""
    patients, _ = simulate_from_score("score2")
    mislabelled = patients.assign(tc_mmol=patients.tc_mmol * CHOLESTEROL_MGDL_PER_MMOL)
    converted = mislabelled.rename(columns={"tc_mmol": "tc_mgdl"})
    expected, actual = (
        get_measure(chariot.validate("score2", table), "mean_risk", 10).estimate
        for table in (patients, converted)
    )
    assert actual == pytest.approx(expected)
    with pytest.raises(InputError, match="most of column tc_mmol is outside 1 to 26 mmol/L"):
        chariot.validate("score2", mislabelled)
    # A single value in the wrong unit is also rejected.
    patients.loc[0, "tc_mmol"] = mislabelled.tc_mmol[0]
    with pytest.raises(InputError, match="tc_mmol has values outside 1 to 26 mmol/L"):
        chariot.validate("score2", patients)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("score2", "covers 10 years only, not 5 years"),
        ("score3", "choose from framingham2008_lipid"),
        ("prevent_base:stroke", "choose cvd or ascvd"),
    ],
)
def test_unknown_score_outcome_or_horizon_is_rejected(name, message):
    patients, _ = simulate_from_score("score2")
    with pytest.raises(InputError, match=message):
        chariot.validate(name, patients, years=5)


def test_lifetime_model_is_validated_in_patients_whose_ages_it_covers(lifetime_model, tmp_path):
    """A patient must stay within the model's age range until the longest horizon, 10 years."""
    patients = simulate_gompertz_cohort(6000, seed=2)
    patients.loc[:49, "age"] = 20  # 50 patients below the minimum age
    results = chariot.validate(lifetime_model, patients, years=[5, 10])
    min_age, max_age = lifetime_model.age_range
    # The model's age limits have a tolerance of 0.01 years.
    covered = patients[patients.age.between(min_age - 0.01, max_age - 10 + 0.01)]
    assert count_left_out(results.tables["overlap"]) == len(patients) - len(covered) >= 50
    for years in (5, 10):
        expected = chariot.predict(lifetime_model, covered, years=years).risk.mean()
        assert get_measure(results, "mean_risk", years).estimate == pytest.approx(expected)
        true_risk, _ = compute_true_lifetime(covered, covered.age.to_numpy() + years)
        observed = get_measure(results, "observed", years)
        assert observed.lower < true_risk.mean() < observed.upper
    assert "patients were left out: age is" in results.release(tmp_path).read_text()


def test_external_target_accepts_a_score_name():
    """The external validation analysis gives the same calibration slope as `chariot.validate`."""
    patients, _ = simulate_from_score("score2")
    # The arguments are the name of the analysis, the data and the study's model formula.
    results = chariot.run_target("external", patients, "age", external={"model": "score2"})
    expected = get_measure(chariot.validate("score2", patients), "slope", 10)
    assert get_measure(results, "slope", 10).estimate == pytest.approx(expected.estimate)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["score", "lifetime"])
def test_workflow_matches_python(model_type, lifetime_model, create_study_directory, tmp_path):
    """The Snakemake workflow and the Python API give the same 10-year calibration slope."""
    if model_type == "score":
        model = "score2"
        patients, _ = simulate_from_score(model)
        # Give total cholesterol in mg/dL, so that the workflow has to convert its unit.
        patients["tc_mgdl"] = patients.pop("tc_mmol") * CHOLESTEROL_MGDL_PER_MMOL
    else:
        model = str(tmp_path / "model.json")
        lifetime_model.save(model)
        patients = simulate_gompertz_cohort(3000, seed=2)
    patients.assign(patid=range(len(patients))).to_csv(tmp_path / "patients.csv", index=False)
    directory = create_study_directory(
        data={"patients": str(tmp_path / "patients.csv")}, external={"model": model}
    )
    directory.run("external")
    performance = directory.read_table("performance", "external").set_index(["key", "years"])
    expected = get_measure(chariot.validate(model, patients), "slope", 10).estimate
    # The tolerance allows for rounding in the workflow's published table.
    assert float(performance.estimate["slope", 10]) == pytest.approx(expected, abs=0.005)
