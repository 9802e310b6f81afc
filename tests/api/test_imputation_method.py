"""The choice of imputation method, its description in the report, and its effect on risks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import chariot
from chariot.cohort.imputed import select_imputation_method
from chariot.cohort.patients import Cohort

SMCFCS_TEXT = "We imputed by substantive-model-compatible"
MATCHING_TEXT = "We imputed by chained equations with predictive mean matching"


def compute_true_hazard(patients):
    """Return the yearly hazard, which is U-shaped in BMI."""
    return 0.025 * np.exp(0.03 * (patients.age - 60) + 0.35 * ((patients.bmi - 27) / 4) ** 2)


def simulate_patients(row_count):
    """Return complete data with follow-up in years, and a copy in which about 40% lack BMI.

    BMI is missing at random: more often in the young, whose BMI is lower.
    """
    rng = np.random.default_rng(0)
    age = rng.uniform(40, 80, row_count)
    full = pd.DataFrame({"age": age, "bmi": rng.normal(27 + 0.14 * (age - 60), 3.7)})
    event_time = rng.exponential(1 / compute_true_hazard(full))
    censoring_time = rng.uniform(4, 10, row_count)
    full = full.assign(
        time=np.minimum(event_time, censoring_time), event=1 * (event_time < censoring_time)
    )
    is_missing = rng.random(row_count) < expit(-0.5 - (age - 60) / 10)
    return full, full.assign(bmi=full.bmi.mask(is_missing))


def develop_model(patients, formula, imputation=None, **sections):
    """Develop a model with two short imputation chains and no bootstrap."""
    return chariot.develop(
        patients,
        formula,
        data={"time_unit": "years"},
        imputation={"chains": 2, "iterations": 2} | (imputation or {}),
        bootstrap={"samples": 0},
        **sections,
    )


def list_methods(results):
    """Return the imputation method that was recorded for each patient group."""
    return list(results.tables["imputation_method"]["method"])


@pytest.mark.parametrize(
    ("formula", "imputation", "expected"),
    [
        ("age + rcs(bmi, 4)", {}, "smcfcs"),
        ("rcs(age, 4) + bmi", {}, "matching"),
        ("age + bmi", {"method": "smcfcs"}, "smcfcs"),
        ("age + rcs(bmi, 4)", {"use_outcome": False}, "matching"),
    ],
)
def test_method_depends_on_the_terms_of_incomplete_variables(formula, imputation, expected):
    _, patients = simulate_patients(600)
    assert list_methods(develop_model(patients, formula, imputation)) == [expected]


def test_explicit_matching_is_obeyed():
    _, patients = simulate_patients(600)
    study = develop_model(patients, "age + rcs(bmi, 4)", {"method": "matching"}).study
    assert select_imputation_method(Cohort(patients, pd.DataFrame()), study, "all") == "matching"


def test_subset_uses_the_method_of_its_whole_group():
    _, patients = simulate_patients(600)
    study = develop_model(patients, "age + rcs(bmi, 4)").study
    cohort = Cohort(patients, pd.DataFrame({"row": [0]}), incomplete_in_group=frozenset(["bmi"]))
    subset = cohort.subset(patients.bmi.notna().to_numpy())
    assert select_imputation_method(subset, study, "all") == "smcfcs"


@pytest.mark.parametrize("family", ["cause_specific", "logistic"])
def test_other_families_are_developed_and_validated_with_smcfcs(family):
    _, patients = simulate_patients(1200)
    if family == "logistic":
        results = develop_model(patients, "age + rcs(bmi, 5)", model={"family": "logistic"})
    else:
        patients.loc[::5, "event"] = 2
        results = develop_model(patients, "age + rcs(bmi, 5)")
    validation = chariot.validate(
        results.model, patients, data={"time_unit": "years"}, imputation={"chains": 2}
    )
    assert list_methods(results) == list_methods(validation) == ["smcfcs"]
    assert "rcs(bmi, 5)" in validation.study.model.formula


def test_assumed_treatment_effect_changes_the_imputed_values():
    """Half of the patients start a drug after one year, and its hazard ratio is an offset."""
    _, patients = simulate_patients(600)
    patients = patients.assign(patid=patients.index)
    changes = pd.DataFrame({"patid": range(300), "day": 1, "exposure": "drug", "status": "on"})
    traces = [
        develop_model(
            patients,
            "age + rcs(bmi, 4)",
            changes=changes,
            model={"effects": {"drug": {"ratio": ratio, "scale": "hazard"}}},
        ).tables["imputation_trace"]
        for ratio in (1, 0.2)
    ]
    assert not traces[0].equals(traces[1])


@pytest.mark.long
def test_report_names_the_method_of_each_group(tmp_path):
    """Only three women lack BMI, which has a spline. Men lack only age, which is linear."""
    patients, _ = simulate_patients(1600)
    patients["sex"] = np.resize(["female", "male"], len(patients))
    patients.loc[0:4:2, "bmi"] = np.nan
    patients.loc[1:400:2, "age"] = np.nan
    results = develop_model(patients, "age + rcs(bmi, 4)", by=["sex"])
    report = results.release(tmp_path).read_text(encoding="utf-8")
    assert f"Women: {SMCFCS_TEXT}" in report
    assert f"Men: {MATCHING_TEXT}" in report


@pytest.mark.long
def test_report_says_why_smcfcs_was_not_used(tmp_path):
    _, patients = simulate_patients(600)
    results = develop_model(patients, "age + bmi", {"method": "smcfcs", "use_outcome": False})
    report = results.release(tmp_path).read_text(encoding="utf-8")
    assert MATCHING_TEXT in report
    assert "SMC-FCS was not used, because it needs the outcome." in report


@pytest.mark.slow
def test_default_imputation_gives_true_risks_at_both_ends_of_a_u_shape():
    _, patients = simulate_patients(60_000)
    people = pd.DataFrame({"age": 60, "bmi": [19, 27, 35]})
    results = chariot.develop(patients, "age + bmi + I(bmi^2)", data={"time_unit": "years"})
    risk = chariot.predict(results.model, people, years=5).risk
    assert_allclose(risk, -np.expm1(-5 * compute_true_hazard(people)), rtol=0.05)
