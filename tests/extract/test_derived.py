"""Tests of variables derived from expressions, and of the built-in eGFR and HbA1c."""

import re

import pytest
from extract.aurum_builder import AurumPerson, extract_aurum_people

from chariot.extract.derived import list_derivation_errors
from chariot.study.loading import load_study


def test_egfr_matches_ckd_epi_2021(tmp_path):
    """Each patient has one creatinine result on the day before entry, and 400 umol/L on day 300."""
    # Expected eGFR by (gender, creatinine in mg/dL), where gender 1 is male and 2 is female. Age
    # at entry is 60.504. The equation changes slope at 0.7 mg/dL for women and 0.9 for men, so each
    # sex has a value on either side.
    umol_per_l_per_mg_per_dl = 88.4
    cases = {(2, 0.6): 102.4, (2, 1.4): 42.9, (1, 0.8): 101.0, (1, 2.0): 37.4}
    people = {
        (gender, value): AurumPerson(
            [("creatinine", -1, value * umol_per_l_per_mg_per_dl), ("creatinine", 300, 400)],
            gender=gender,
            yob=1944,
        )
        for gender, value in cases
    }
    cohort = extract_aurum_people(
        tmp_path, people | {"unmeasured": AurumPerson()}, more_variables=["egfr"]
    )
    assert cohort.tables["patients"].egfr.tolist() == pytest.approx(
        [*cases.values(), float("nan")], abs=0.06, nan_ok=True
    )
    # At the visit on day 365, the man with 2.0 mg/dL at entry gets the eGFR for 400 umol/L.
    assert cohort.get_visits((1, 2.0)).egfr[365] == pytest.approx(13.96, abs=0.02)


def test_hba1c_is_converted_to_mmol_per_mol(tmp_path):
    """6.5% is (6.5 - 2.15) * 10.929 = 47.54 mmol/mol. With no unit, 6.5 is out of range."""
    # Each item is (value, CPRD unit id). Unit 220 is mmol/mol, and 1 is %.
    measurements = [(48, 220), (6.5, 1), (48, None), (6.5, None)]
    people = {
        measurement: AurumPerson([("hba1c", -1, *measurement)]) for measurement in measurements
    }
    actual = (
        extract_aurum_people(tmp_path, people, more_variables=["hba1c"]).tables["patients"].hba1c
    )
    assert actual.tolist() == pytest.approx([48, 47.54, 48, float("nan")], abs=0.01, nan_ok=True)


def declare_derived_variable(name, expression, **options):
    """Return the settings of a variable that is computed from others by `expression`."""
    return {"name": name, "kind": "derived", "expression": expression, **options}


def test_derived_variable_can_use_derived_variables_and_levels(tmp_path):
    """`b` uses `a`, which is declared after it. Both patients have type 2 diabetes (edh_t2dia)."""
    variables = [
        declare_derived_variable("b", "a * 2", valid_range=[0, 300]),
        declare_derived_variable("a", 'sbp + 10 * (diabetes == "type2")'),
    ]
    people = {sbp: AurumPerson([("edh_sbp", 0, sbp), ("edh_t2dia", 0)]) for sbp in (120, 140)}
    patients = extract_aurum_people(tmp_path, people, more_variables=variables).tables["patients"]
    # For the second patient b = 300, which the exclusive valid_range makes missing (0 here).
    assert patients[["a", "b"]].fillna(0).to_numpy().tolist() == [[130, 260], [150, 0]]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("spb / 2", "spb.*not a variable"),
        ("a + 1", "a is derived from itself"),
        ("sex == 'Female'", "sex.*level.*Female"),
        ("smoking + 1", "smoking.*numbers"),
        ("print(age)", r"print\(age\).*functions"),
        ("age +", r"age \+.*syntax"),
    ],
)
def test_invalid_expression_is_reported_before_extraction(expression, message):
    """The new variable `a` is defined by `expression`, and the one error must match `message`.

    `spb` is a misspelling of sbp, the level of sex is spelt "female", and smoking is categorical.
    """
    study = load_study(
        {"extraction": {"more_variables": [declare_derived_variable("a", expression)]}}
    )
    (error,) = list_derivation_errors(study.extraction)
    assert re.search(message, error)
