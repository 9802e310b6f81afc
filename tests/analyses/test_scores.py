"""Validation and refitting of published risk scores in a cohort, and export of QRISK3 inputs."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.cohort.patients import Cohort
from chariot.files import RESOURCE_DIRECTORY
from chariot.models.cox import CoxModel, CoxParameters
from chariot.models.scores.coefficients import FRAMINGHAM_LIPID, POOLED_COHORT
from chariot.models.scores.inputs import MissingScoreInputError, compute_ckd_epi_egfr
from chariot.models.scores.model import ScoreEquation
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.study.loading import load_study
from chariot.targets.scores import tables
from chariot.targets.scores.comparison import ScoreComparison
from chariot.targets.scores.inputs import build_score_inputs, load_supplied_risks
from chariot.targets.scores.qrisk import EXTRA_COLUMNS, build_qrisk3_inputs
from chariot.targets.scores.refitting import (
    ALL_TERMS,
    ScoreRefitter,
    _compare_coefficients,
)
from chariot.targets.scores.report import _format_coefficients
from chariot.targets.scores.settings import SuppliedScoreConfig


@pytest.fixture(scope="module")
def group(create_pipeline):
    """Return the data and fitted Cox model of a synthetic cohort of 30,000 men and women."""
    formula = {"formula": "sex + rcs(age, 3) + sbp + smoking + diabetes"}
    return create_pipeline(
        "scores", by=[], model=formula, synthetic={"people": 30_000, "hazard_multiplier": 2}
    ).fit_group()


def refit_framingham(imputations, group):
    """Refit Framingham's lipid equation to `imputations`, a list of completed cohorts."""
    equation = ScoreEquation(score=FRAMINGHAM_LIPID.name, outcome=FRAMINGHAM_LIPID.outcomes[0].name)
    return ScoreRefitter(equation).fit(imputations, group.study, group.name).equation


def test_egfr_matches_manual_calculation():
    """Check the CKD-EPI 2021 equation at values that simplify it.

    - A woman aged 50 has creatinine 0.7 mg/dL, the equation's constant for women.
    - A man aged 0 has 1.8 mg/dL, twice the constant for men.

    For creatinine at or above the constant, eGFR is
    142 × (creatinine / constant)^−1.2 × 0.9938^age, times 1.012 for a woman.
    """
    creatinine, age, is_female = np.array([0.7, 1.8]), np.array([50, 0]), np.array([True, False])
    actual = compute_ckd_epi_egfr(creatinine, age, is_female)
    assert actual == pytest.approx([142 * 0.9938**50 * 1.012, 142 * 2**-1.2])


def test_cohort_columns_reproduce_guideline_example(group):
    """The Pooled Cohort Equations reproduce the example in the 2013 ACC/AHA guideline.

    It gives 2.1% for a woman of white or other race, and 3.0% for a black woman. Cohort lipids are
    in mmol/L (mg/dL divided by 38.67). A value left in mg/dL puts total cholesterol (`tc_mgdl`) out
    of range, and is rejected.
    """
    cohort = group.read_imputed()[0].subset(np.arange(30_000) < 2)  # the first two patients
    woman = {"sex": "female", "age": 55, "sbp": 120, "hdl": 50 / 38.67, "nonhdl": 163 / 38.67}
    healthy_values = {"smoking": "ex", "diabetes": "none", "antihypertensives": 0}
    people = cohort.patients.assign(
        **woman, **healthy_values, ethnicity=["indian", "black african"]
    )
    inputs = build_score_inputs(cohort.with_patients(people), group.study).build_frame(
        POOLED_COHORT
    )
    assert POOLED_COHORT.risks(inputs).risk_10y.round(3).tolist() == [0.021, 0.030]
    with pytest.raises(MissingScoreInputError, match=r"tc_mgdl .*outside"):
        build_score_inputs(
            cohort.with_patients(people.assign(nonhdl=163)), group.study
        ).build_frame(POOLED_COHORT)


def test_refitting_recovers_data_generating_equation(group):
    """Outcomes are simulated from the Framingham equation, which is then refitted to them.

    The joint Wald test should find no difference from the published coefficients.
    """
    cohort = group.read_imputed()[0]
    people = build_score_inputs(cohort, group.study).build_frame(FRAMINGHAM_LIPID)
    risk = FRAMINGHAM_LIPID.risks(people).risk_10y.to_numpy()
    # Draw exponential event times that give each patient's published 10-year (3,652-day) risk.
    # Follow-up ends on day 5,000.
    day = np.ceil(3652 * np.random.default_rng(1).exponential(size=len(risk)) / -np.log1p(-risk))
    patients = cohort.patients.assign(time=day.clip(max=5000).astype(int), event=1 * (day <= 5000))
    refit = refit_framingham([Cohort(patients, cohort.changes)], group)
    wald_tests = refit.compute_wald_tests()
    assert (wald_tests.p[wald_tests.term == ALL_TERMS] > 0.01).all()
    eligible = FRAMINGHAM_LIPID.eligible(people)
    assert not refit.failures  # a stratum that fails would keep its published risks
    refitted_risk = refit.predict_risk(people[eligible], horizon_days=3652)
    assert not np.allclose(refitted_risk, risk[eligible])
    assert refitted_risk.mean() == pytest.approx(risk[eligible].mean(), rel=0.06)


def test_supplied_risks_are_evaluated_like_built_in_scores(group, tmp_path):
    """Framingham risks supplied in a user's file perform identically to the built-in equation.

    Two errors are also checked:

    - SCORE2 is skipped, because it is configured with an outcome that the cohort lacks.
    - Risks given as percentages are rejected without the setting `percent: true`.
    """
    validation_cohort = group.read_imputed("validation", ["patid"])[0]
    people = (
        build_score_inputs(validation_cohort, group.study)
        .build_frame(FRAMINGHAM_LIPID)
        .assign(patid=validation_cohort.patients.patid)
    )
    risks = chariot.score("framingham2008_lipid", people)
    # Supply Framingham's own risks, as percentages in reverse row order with decimal commas.
    risks.assign(Supplied=100 * risks.risk_10y)[::-1].to_csv(
        tmp_path / "supplied.csv", sep=";", decimal=","
    )
    supplied = {"column": "supplied", "label": "Supplied", "file": tmp_path / "supplied.csv"}
    supplied |= {"percent": True, "ages": [30, 74], "outcome": "broad_cvd"}
    equations = [
        {"name": "framingham2008_lipid", "outcome": "broad_cvd"},
        {"name": "score2", "outcome": "absent"},
    ]
    scores = group.study.scores | {"supplied": [supplied], "equations": equations}
    study = load_study(group.study.model_dump() | {"scores": scores})
    results = ScoreComparison(
        replace(group, study=study, imputations=group.imputations[:1])
    ).compute_results()
    table = results[tables.PERFORMANCE].set_index("score")
    np.testing.assert_allclose(table.estimate["Supplied"], table.estimate[FRAMINGHAM_LIPID.title])
    assert results[tables.SCORE_LIST].status[1] == "skipped: the cohort has no outcome named absent"
    with pytest.raises(chariot.InputError, match="percent: true"):
        load_supplied_risks(
            SuppliedScoreConfig(**supplied | {"percent": False}), validation_cohort.patients, study
        )


def test_qrisk3_inputs_are_complete_and_restricted_to_eligible_population(group):
    """The inputs exported for QRISK3 have no missing values, and exclude statin users."""
    cohort = group.read_imputed(extra_columns=EXTRA_COLUMNS)[0]
    study = group.study
    # `imd` is the Index of Multiple Deprivation in twentieths, where 1 is the least deprived.
    patients = cohort.patients.assign(
        imd=1.0, bmi=45.0, ethnicity=cohort.patients.ethnicity.fillna("white")
    )
    table = build_qrisk3_inputs(cohort.with_patients(patients), study)
    assert table.notna().all(axis=None)
    assert (table.age.min(), table.age.max()) == (25, 84)  # QRISK3's age range
    assert table.townsend.max() == -4.77  # the Townsend score for the least deprived twentieth
    assert table.bmi.max() == 40  # clipped
    assert not patients.statins[table.index].any()


def build_qrisk3_examples(group, study=None, **columns):
    """Return the QRISK3 inputs of a few eligible people, with the values in `columns`.

    The people are the first rows of the 30,000-patient cohort `group`, in its first imputation.
    `default_values` makes them eligible for QRISK3; `imd` is the deprivation index.
    """
    size = len(next(iter(columns.values())))
    cohort = group.read_imputed(extra_columns=EXTRA_COLUMNS)[0].subset(np.arange(30_000) < size)
    default_values = {"age": 60.9, "statins": 0, "imd": 1.0, "bmi": 25.0, "ethnicity": "white"}
    patients = cohort.patients.assign(**default_values | columns)
    return build_qrisk3_inputs(cohort.with_patients(patients), study or group.study)


@pytest.mark.parametrize(("current_smoking", "expected_default_code"), [(2, 3), (3, 4), (4, 5)])
def test_qrisk3_smoking_codes_start_at_one(group, current_smoking, expected_default_code):
    """The QRISK3 R package codes smoking from 1 (never) to 5 (heavy).

    The last person smokes an unknown amount, so gets the default level, `current_smoking`. That
    setting is coded from 0, so the QRISK3 code is 1 higher.
    """
    scores = group.study.scores | {"current_smoking": current_smoking}
    table = build_qrisk3_examples(
        group,
        group.study.model_copy(update={"scores": scores}),
        smoking=["never", "ex", "current", "current", "current", "current"],
        smoking5=["never", "ex", "light", "moderate", "heavy", None],
    )
    assert list(table.smoking) == [1, 2, 3, 4, 5, expected_default_code]


def test_qrisk3_encodes_gender_ethnicity_weight_and_height(group):
    """The inputs use the codes of the QRISK3 R package.

    Gender is 1 for women and 0 for men. Ethnicity is 1 for white, 4 for Bangladeshi, 9 for other.
    """
    table = build_qrisk3_examples(
        group,
        sex=["female", "male", "male"],
        ethnicity=["white", "bangladeshi", "other ethnic"],
        bmi=[18.5, 27.3, 45],
    )
    assert (list(table.gender), list(table.ethnicity)) == ([1, 0, 0], [1, 4, 9])
    # Weight and height encode BMI, which is clipped to the range 20 to 40.
    assert list(table.weight / (table.height / 100) ** 2) == pytest.approx([20, 27.3, 40])


def test_documented_qrisk3_call_uses_exported_columns(group):
    """The columns named in the manual's example R call are exactly those exported for QRISK3."""
    manual = (RESOURCE_DIRECTORY / "docs/methods/published-scores.md").read_text()
    call = manual.split("QRISK3_2017(")[1].split(")")[0]
    # The package takes weight and height instead of `bmi`. `patid` is the patient id.
    numeric_inputs = (
        build_qrisk3_examples(group, age=[60])
        .drop(columns=["patid", "bmi"])
        .select_dtypes("number")
    )
    assert sorted(re.findall(r'= "(\w+)"', call)) == sorted(["patid", *numeric_inputs])


def test_published_coefficient_at_confidence_limit_has_p_value_of_5_percent():
    """The test against a published coefficient is consistent with the pooled 95% interval.

    The age coefficient is pooled over two imputations.
    """
    fits = [
        CoxParameters(coefficients=[beta], covariance=[0.01], centre=0, hazard=[0])
        for beta in (0.2, 0.6)  # high between-imputation variance gives few degrees of freedom
    ]
    terms = ModelSpec(bases=[Basis(variable="age")], columns=[("age",)])
    model = CoxModel(terms=terms, days=[0], fits=fits)
    upper = _compare_coefficients(model, pd.Series({"age": 0.0})).upper[:1].item()
    assert _compare_coefficients(model, pd.Series({"age": upper})).p.iloc[0] == pytest.approx(0.05)


def test_unrecognised_ethnicity_labels_are_reported(group):
    """Ethnicity labels must match the cohort's lower-case levels, so "Black" is not recognised.

    The Pooled Cohort Equations are then skipped with a reason, and the QRISK3 export raises.
    """
    equations = [{"name": "pce2013", "outcome": "hard_cvd"}]
    scores = group.study.scores | {"black_ethnicities": ["Black"], "equations": equations}
    study = load_study(group.study.model_dump() | {"scores": scores})
    results = ScoreComparison(replace(group, study=study)).compute_results()
    assert results[tables.SCORE_LIST].status[0].startswith("skipped: scores.black_ethnicities")
    with pytest.raises(MissingScoreInputError, match=r"ethnicity .*white, indian"):
        build_qrisk3_examples(group, ethnicity=["White", "Black"])


def test_refitted_coefficients_show_group_unless_stratum_identifies_it():
    """The report's coefficient table has a `group` column only if needed to tell rows apart.

    `group` names the patients that the score was refitted to, here by region. `stratum` names the
    score's sex-specific equation. If the two rows differ in `stratum`, `group` is redundant.
    """
    rows = pd.DataFrame({"group": ["North", "South"], "score": "A", "stratum": "female"})
    rows = rows.assign(term=ALL_TERMS, p=0.5)
    assert _format_coefficients(rows).group.tolist() == ["North", "South"]
    assert "group" not in _format_coefficients(rows.assign(stratum=["female", "male"]))


def test_refit_keeps_the_smallest_event_count_of_any_imputation(group):
    """Nobody smokes in the first of two imputations, so no event informs that coefficient there."""
    cohort = group.read_imputed()[0]
    without_smokers = cohort.with_patients(cohort.patients.assign(smoking="never"))
    refit = refit_framingham([without_smokers, cohort], group)
    assert [min(counts.values()) for counts in refit.term_event_counts.values()] == [0, 0]
