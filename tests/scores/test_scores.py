"""Published risk equations, through `chariot.score` and the `score` command."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chariot
from chariot.models.scores.coefficients import EQUATIONS

DEFAULT_PERSON = {
    "sex": "male", "age": 50, "sbp": 140, "smoker": 1, "diabetes": 0, "bp_treated": 0, "statin": 0,
    "tc_mmol": 5.5, "hdl_mmol": 1.3, "bmi": 27, "egfr": 90, "race": "white", "region": "low",
}  # fmt: skip


def build_person(**overrides):
    """Return a one-row frame of DEFAULT_PERSON with `overrides`."""
    return pd.DataFrame([DEFAULT_PERSON | overrides])


@pytest.mark.parametrize(
    ("file_stem", "tolerance"),
    [
        *((name, 1e-9) for name in EQUATIONS),
        ("framingham2008_lipid_examples", 5e-5),
        ("pce2013_examples", 5e-4),
        ("score2_examples", 5e-4),
        ("prevent_base_examples", {"risk_cvd_10y": 5e-5, "risk_ascvd_10y": 5e-4}),
    ],
)
def test_scores_match_reference_implementations(reference_directory, file_stem, tolerance):
    """Each file has inputs and expected risks for one equation.

    Files named `_examples` have published, rounded risks. The rest are from other software.
    """
    path = reference_directory / "scores" / f"{file_stem}.csv"
    expected = pd.read_csv(path).filter(regex="^risk")
    result = chariot.score(file_stem.removesuffix("_examples"), path)
    assert len(expected.columns)
    max_errors = (result[expected.columns] - expected).abs().max(skipna=False)
    assert (max_errors < pd.Series(tolerance, expected.columns)).all()


@pytest.mark.parametrize(
    ("name", "overrides", "column", "expected"),
    [
        ("score2", {}, "risk_10y", 0.059),
        ("score2", {"sex": "female", "region": "very high"}, "risk_10y", 0.137),
        (
            "framingham2008_lipid",
            {"sex": "female", "age": 61, "tc_mgdl": 180, "hdl_mgdl": 47, "sbp": 124},
            "risk_10y",
            0.105,
        ),
        (
            "pce2013",
            {"race": "black", "age": 55, "tc_mgdl": 213, "hdl_mgdl": 50, "sbp": 120, "smoker": 0},
            "risk_10y",
            0.061,
        ),
        (
            "prevent_base",
            {"tc_mmol": 5.172, "hdl_mmol": 1.1637, "sbp": 160, "bp_treated": 1}
            | {"diabetes": 1, "smoker": 0},
            "risk_cvd_10y",
            0.163,
        ),
    ],
)
def test_scores_match_published_examples(name, overrides, column, expected):
    """The expected risks are the worked examples published with each equation.

    `overrides` are the inputs that differ from those of the default person. `tc` is total
    cholesterol.
    """
    risk = chariot.score(name, build_person(**overrides))[column].item()
    assert risk == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("name", EQUATIONS)
def test_scores_are_invariant_to_lipid_units(name):
    """Cholesterol of 1 mmol/L is 38.67 mg/dL."""
    mgdl = build_person(tc_mgdl=5.5 * 38.67, hdl_mgdl=1.3 * 38.67).drop(
        columns=["tc_mmol", "hdl_mmol"]
    )
    pd.testing.assert_frame_equal(
        chariot.score(name, mgdl),
        chariot.score(name, build_person()),
    )


@pytest.mark.parametrize(
    ("name", "overrides", "pattern"),
    [
        ("score2", {"tc_mmol": 213}, "row 1, column tc_mmol: '213' .*like mg/dL"),
        ("prevent_base", {"hdl_mmol": 50}, "column hdl_mmol: '50' .*like mg/dL"),
        ("pce2013", {"tc_mgdl": 5.5}, "column tc_mgdl: '5.5' .*like mmol/L"),
        ("framingham2008_lipid", {"hdl_mgdl": 1.3}, "column hdl_mgdl: .*like mmol/L"),
        ("score2", {"tc_mmol": 1.3, "hdl_mmol": 5.5}, "column hdl_mmol: .* swapped"),
        ("score2", {"sbp": None}, "column sbp: .*empty"),
        ("score2", {"region": "London"}, "column region: 'London' .*low"),
        ("qrisk3", {}, "'qrisk3'.*framingham2008_lipid"),
    ],
)
def test_invalid_input_raises_input_error(name, overrides, pattern):
    """The errors are wrong units, swapped columns, a missing value, and unknown names.

    `tc` is total cholesterol. For an unknown region or equation, the message lists the valid ones.
    """
    with pytest.raises(chariot.InputError, match=pattern):
        chariot.score(name, build_person(**overrides))


@pytest.mark.parametrize(
    ("name", "overrides", "note", "is_eligible"),
    [
        ("score2", {"age": 40}, "", True),
        ("score2", {"age": 69.9}, "", True),
        ("score2", {"age": 39.9}, "age is outside 40 to 69", False),
        (
            "score2",
            {"age": 70, "diabetes": 1},
            "age is outside 40 to 69; not meant for people with diabetes",
            False,
        ),
        ("score2_op", {"age": 70, "diabetes": 1}, "", True),
        ("pce2013", {"sbp": 201}, "sbp is outside 90 to 200", True),
        ("pce2013", {"race": "Asian"}, "race is not white or black, so it is taken as white", True),
    ],
)
def test_out_of_range_inputs_set_note_and_eligibility(name, overrides, note, is_eligible):
    """An input outside an equation's range adds a note. Some also make the person ineligible."""
    assert chariot.score(name, build_person(**overrides)).note.item() == note
    assert EQUATIONS[name].eligible(build_person(**overrides)).item() == is_eligible


def test_pce_uses_white_equations_for_other_races():
    """The Pooled Cohort Equations (PCE) have only white and black versions."""
    people = pd.concat([build_person(race=race) for race in ("white", "other", "African American")])
    white, other, black = chariot.score("pce2013", people).risk_10y
    assert white == other != black


def test_terms_and_coefficients_reproduce_risk():
    """A risk from the Pooled Cohort Equations can be rebuilt from their terms and coefficients."""
    equation = EQUATIONS["pce2013"]
    people = build_person(race="black", tc_mgdl=213, hdl_mgdl=50)
    stratum = equation.strata[equation.stratum(people).item()]
    coefficients = equation.coefficients(stratum, equation.outcomes[0])
    assert (stratum, len(coefficients)) == ("black male", 7)
    linear_predictor = (equation.terms(people)[coefficients.index] @ coefficients).item()
    # The Pooled Cohort Equations' 10-year baseline survival and mean predictor for black men.
    expected = 1 - 0.89536 ** np.exp(linear_predictor - 19.5425)
    assert equation.risks(people).risk_10y.item() == pytest.approx(expected, rel=1e-12)


@given(name=st.sampled_from(list(EQUATIONS)), seed=st.integers(0, 1000))
def test_risk_is_probability_and_independent_of_other_rows(name, seed):
    rng = np.random.default_rng(seed)
    columns = {}
    for column in EQUATIONS[name].inputs:
        # Sample the levels, the range's ends and midpoint, or 0 and 1 for a binary input.
        choices = column.levels or (
            (*column.range, np.mean(column.range)) if column.range else (0, 1)
        )
        columns[column.name] = rng.choice(choices, size=40)
    people = pd.DataFrame(columns)
    risks = EQUATIONS[name].risks(people)
    assert ((risks >= 0) & (risks <= 1)).all(axis=None)
    subset = people.sample(7, random_state=seed)
    pd.testing.assert_frame_equal(EQUATIONS[name].risks(subset), risks.loc[subset.index])


def test_score_preserves_index_and_ids_without_mutating_input():
    people = pd.concat([build_person(patid=7), build_person(patid=3, age=60)]).set_axis(["b", "b"])
    original = people.copy()
    result = chariot.score("pce2013", people)
    assert list(result) == ["patid", "risk_10y", "risk_5y", "note"]
    assert (result.patid.tolist(), result.index.tolist()) == ([7, 3], ["b", "b"])
    pd.testing.assert_frame_equal(people, original)


def test_command_reads_spreadsheet_csv_and_writes_full_precision(run_chariot, tmp_path):
    """The file has a byte order mark, a title line, semicolons and decimal commas.

    It has every input for SCORE2, but lacks the eGFR that PREVENT needs.
    """
    path = tmp_path / "clinic.csv"
    path.write_text(
        "\ufeffClinic list\nID;Sex;Age;SBP;Smoker;Diabetes;TC mmol;HDL mmol;Region\n\n"
        "007;M;50;140;Yes;No;5,5;1,3;Low\n"
    )
    process = run_chariot("score", "SCORE2", path)
    result = pd.read_csv(io.StringIO(process.stdout), dtype=str, keep_default_na=False)
    risk = chariot.score("score2", build_person()).risk_10y.item()
    assert result.to_dict("records") == [{"id": "007", "risk_10y": repr(risk), "note": ""}]

    process = run_chariot("score", "prevent_base", path)
    assert (process.returncode, process.stdout) == (1, "")
    assert "column egfr is missing" in process.stderr
    assert "Traceback" not in process.stderr


def test_command_prints_help_and_template(run_chariot):
    """`--template` prints the CSV header of an equation's inputs, and describes its outcome."""
    usage = run_chariot("score", "--help").stdout
    assert all(name in usage for name in EQUATIONS)
    process = run_chariot("score", "framingham2008_bmi", "--template")
    assert process.stdout == "patid,sex,age,sbp,smoker,diabetes,bp_treated,bmi\n"
    assert "heart failure" in process.stderr
