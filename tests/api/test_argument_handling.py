"""The Python API accepts common pandas and R idioms, or raises an error that gives the remedy."""

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.cohort.inputs.config_template import generate_study_config
from chariot.workflow.configuration import load_directory_study

FAST_CONFIG = {
    "imputation": {"chains": 2, "iterations": 2},
    "bootstrap": {"samples": 0},
    "model": {"follow_up_years": 3},
    "validation": {"years": [3]},
}


@pytest.fixture(scope="module")
def patients():
    """Survival data whose only predictor, `band`, holds `pd.cut` age intervals, 5% missing."""
    rng = np.random.default_rng(1)
    size = 1500
    age = rng.uniform(30, 80, size)
    days = np.ceil(rng.exponential(3000 * np.exp(-0.03 * (age - 55))))
    band = pd.Series(pd.cut(age, [0, 50, 65, 100])).mask(rng.random(size) < 0.05)
    return pd.DataFrame({"time": days.clip(max=2000), "event": days < 2000, "band": band})


@pytest.fixture(scope="module")
def results(patients):
    """The result of developing a 3-year Cox model with the age band as its only predictor."""
    return chariot.develop(patients, "band", **FAST_CONFIG)


def test_pd_cut_intervals_are_category_levels(patients, results):
    """Intervals from `pd.cut` predict the same as their text, in a frame or a single row."""
    assert list(results.coefficients.term) == ["band(50, 65]", "band(65, 100]"]
    complete_rows = patients.dropna().head(5)
    expected = chariot.predict(
        results.model, complete_rows.astype({"band": str}), years=3
    ).risk.tolist()
    assert chariot.predict(results.model, complete_rows, years=3).risk.tolist() == expected
    assert (
        chariot.predict(results.model, complete_rows.iloc[0], years=3).risk.tolist() == expected[:1]
    )


@pytest.mark.parametrize("function", [chariot.predict, chariot.validate])
@pytest.mark.parametrize(
    ("argument_kind", "message"),
    [
        ("develop_results", "`model` attribute"),
        ("none", "model.*NoneType"),
        ("missing_file", "absent.json: No such file"),
    ],
)
def test_non_model_argument_raises_input_error(
    patients, results, tmp_path, function, argument_kind, message
):
    """Passing something other than a model gives an error that says what to pass instead."""
    invalid_model = {
        "develop_results": results,
        "none": None,
        "missing_file": tmp_path / "absent.json",
    }[argument_kind]
    with pytest.raises(chariot.InputError, match=message):
        function(invalid_model, patients)


def test_predict_refers_a_cox_fit_to_its_own_method(patients):
    with pytest.raises(chariot.InputError, match=r"`risk\(\)`"):
        chariot.predict(chariot.fit_cox(patients.dropna(), "band"), patients)


def test_list_of_end_ages_raises_input_error(patients, results):
    with pytest.raises(chariot.InputError, match=r"to_age .*one number"):
        chariot.predict(results.model, patients.dropna(), to_age=[80])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Surv(time, event) ~ band", "`~`"),
        ("factor(band)", r"factor\(band\).*categorical"),
        ("as.factor(band)", r"factor\(band\).*categorical"),
        ("band", "band .*missing"),  # R would drop the incomplete rows
    ],
)
def test_r_formula_idioms_raise_input_error_with_hint(patients, formula, message):
    with pytest.raises(chariot.InputError, match=message):
        chariot.fit_cox(patients, formula)


def test_tilde_in_quoted_name_is_not_response_separator(patients):
    """A column name in backticks may contain `~`. Its 3 levels give 2 coefficients."""
    renamed = patients.dropna().rename(columns={"band": "a~b"})
    assert len(chariot.fit_cox(renamed, "`a~b`").coefficients) == 2


@pytest.mark.parametrize(
    ("keyword", "suggested_setting"), [("time", "columns"), ("years", "validation")]
)
def test_keyword_of_another_function_raises_input_error_with_hint(
    patients, keyword, suggested_setting
):
    """Other functions accept `time=` or `years=`, but `develop` does not.

    Its keywords are configuration sections. The error says so, and names the setting to use.
    """
    with pytest.raises(chariot.InputError, match=f"{keyword} .*section.*{suggested_setting}"):
        chariot.develop(patients, "band", **{keyword: 5})


@pytest.mark.parametrize(
    ("configured_years", "overrides", "expected"),
    [("[5, 10]", {}, 3), ("[2]", {}, 2), ("[2]", {"validation": {"years": [1]}}, 1)],
)
def test_saved_model_is_validated_at_horizon_it_covers(
    results, tmp_path, configured_years, overrides, expected
):
    """The default horizons, [5, 10], are replaced by 3 years when validating a 3-year model.

    Non-default horizons are kept, whether from the configuration file or from `overrides`.
    """
    results.model.save(tmp_path / "model.json")
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text(f"validation: {{years: {configured_years}}}")
    study = load_directory_study(tmp_path, [], {"external": {"model": "model.json"}} | overrides)
    assert study.validation.years == (expected,)


@pytest.mark.parametrize("section", [{"model": "ridge"}, {"data": "years"}, {"split": "bootstrap"}])
def test_non_mapping_config_section_raises_input_error(patients, results, section):
    """A configuration section must be a dict of settings; here each is given as a string."""
    (section_name,) = section
    message = f"{section_name}: .*mapping"
    with pytest.raises(chariot.InputError, match=message):
        chariot.develop(patients, "band", **FAST_CONFIG | section)
    if "model" not in section:
        with pytest.raises(chariot.InputError, match=message):
            chariot.validate(results.model, patients, **section)


def test_scalar_for_list_setting_raises_input_error(patients):
    with pytest.raises(chariot.InputError, match=r"validation\.years: .*list"):
        chariot.develop(patients, "band", validation={"years": 3})


@pytest.mark.parametrize("function", [chariot.develop, chariot.fit_cox, chariot.impute])
@pytest.mark.parametrize(
    ("formula", "message"),
    [(["band"], "formula .*text.*list"), (None, "formula .*text.*NoneType"), (".", r"`\.`")],
)
def test_formula_must_be_string_with_explicit_columns(patients, function, formula, message):
    """A list, None and R's shorthand for all other columns (a dot) are each rejected."""
    with pytest.raises(chariot.InputError, match=message):
        function(patients, formula)


@pytest.mark.parametrize("overrides", [{}, {"predictors": [{"name": "wait", "type": "number"}]}])
def test_timedelta_predictor_raises_input_error(patients, overrides):
    """A column of durations is rejected, whether its type is inferred or declared as a number."""
    timedelta_patients = patients.assign(wait=pd.to_timedelta(np.arange(len(patients)), "D"))
    with pytest.raises(chariot.InputError, match=r"wait .*durations"):
        chariot.develop(timedelta_patients, "wait", **FAST_CONFIG, **overrides)


def test_period_predictor_gives_same_fit_as_integer_year(patients):
    years = pd.PeriodIndex(np.resize(["2001", "2002", "2003"], len(patients)), freq="Y")
    actual, expected = (
        chariot.develop(patients.assign(year=values), "year", **FAST_CONFIG).coefficients
        for values in (years, years.year)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_capitalised_sex_column_is_ordinary_predictor(patients):
    """Only lower-case `sex` has built-in levels, so `Sex` keeps its own levels, M and F."""
    people = patients.assign(Sex=np.resize(["M", "M", "F"], len(patients)))
    results = chariot.develop(people, "Sex + band", **FAST_CONFIG)
    assert results.coefficients.term[0] == "SexF"
    assert len(chariot.predict(results.model, people.dropna(), years=3))
    assert chariot.validate(results.model, people).measures.estimate.notna().any()


def test_positional_horizon_raises_input_error(patients, results):
    """The third argument of `predict` is `scenarios`, so the error suggests `years=`."""
    with pytest.raises(chariot.InputError, match=r"scenarios .*years="):
        chariot.predict(results.model, patients, 3)


def test_columns_of_unequal_length_raise_input_error(results):
    with pytest.raises(chariot.InputError, match=r"column .*each row"):
        chariot.predict(results.model, {"band": ["a", "b"], "other": [1]}, years=3)


def test_evaluate_rejects_multiple_horizons(patients):
    arbitrary_risks = patients.time / 4000  # between 0 and 1
    with pytest.raises(chariot.InputError, match=r"horizon .*one number"):
        chariot.evaluate(patients.time, patients.event, arbitrary_risks, horizon=[300, 600])


def test_config_template_infers_horizons_from_timedelta(patients, tmp_path):
    """Halved follow-up ends at 1,000 days (2.7 years), so the generated horizon is 2 whole years.

    The other timedelta column, `wait`, cannot be a predictor, and a note says so.
    """
    durations = pd.to_timedelta(patients.time / 2, "D")
    table = pd.DataFrame({"patid": patients.index, "time": durations, "event": 1})
    table.assign(wait=durations).to_parquet(file := tmp_path / "patients.parquet")
    text, notes = generate_study_config(file, configured_path=file.name, column_mapping={})
    assert "validation: {years: [2]}" in text
    assert notes[-1].startswith("Left out: wait holds durations")


def test_config_template_warns_that_short_times_may_be_months(patients, tmp_path):
    """The longest `time` is about 67, which is implausibly short if the unit is days."""
    table = pd.DataFrame({"patid": patients.index, "time": patients.time / 30, "event": 1})
    table.to_csv(file := tmp_path / "patients.csv", index=False)
    _, notes = generate_study_config(file, configured_path=file.name, column_mapping={})
    assert "months" in notes[-1] and "data.time_unit" in notes[-1]
