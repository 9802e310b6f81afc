"""Studies with user-defined predictors, which do not inherit the CHARIOT study's settings."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import yaml

import chariot
from chariot.analyses import schemas
from chariot.cohort.inputs.config_template import generate_study_config
from chariot.cohort.visits import create_visit_reader, iter_visit_snapshots
from chariot.files import RESOURCE_DIRECTORY
from chariot.study.loading import list_config_files, load_study
from chariot.workflow.configuration import load_directory_study

CUSTOM_CONFIG = {"predictors": [{"name": "x", "type": "number"}], "model": {"formula": "x"}}
FAST_CONFIG = {"validation": {"years": [5]}, "bootstrap": {"samples": 0}}
MIXED_TYPE_CONFIG = {
    "data": {"time_unit": "years"},
    "validation": {"years": [5]},
    "imputation": {"chains": 2, "iterations": 2},
    "bootstrap": {"samples": 2},
}
DOSE_CONFIG = {
    "effects": {
        "low_dose": {"ratio": 0.7, "scale": "hazard"},
        "high_dose": {"ratio": 0.5, "scale": "hazard"},
    },
    "exposures": {
        "dose": {"levels": ["none", "low", "high"], "effects": ["low_dose", "high_dose"]}
    },
}


@pytest.mark.parametrize("use_config_files", [False, True])
def test_chariot_defaults_apply_only_with_extends(use_config_files):
    """A custom study inherits the built-in CHARIOT study's settings only with `extends: chariot`.

    They include separate models by sex (`by`), treatment effects, subgroups and interventions.
    """
    files = list_config_files(RESOURCE_DIRECTORY) if use_config_files else []
    extension = {
        "extends": "chariot",
        # Clear the inherited settings that refer to predictors which the custom study lacks.
        "model": {"calendar_time": None},
        "validation": {"subgroups": []},
    }
    custom = load_study(CUSTOM_CONFIG, files)
    extended = load_study(CUSTOM_CONFIG | extension, files)
    assert custom.by == ()
    assert custom.model.effects == {}
    assert custom.validation.subgroups == ()
    assert custom.interventions.named == {}
    assert "CHARIOT" not in custom.title and custom.interventions.outcome == "the outcome"
    assert extended.interventions == load_study().interventions
    assert list(extended.model.all_exposures) == ["smoking", "antihypertensive", "statin"]


def test_custom_study_keeps_other_settings_of_directory_config(tmp_path, run_chariot):
    """Declaring predictors drops the built-in CHARIOT model, but keeps general settings."""
    run_chariot("init", tmp_path)  # copies the built-in settings files into config/
    config = tmp_path / "config" / "config.yaml"
    # An edit to the disclosure threshold (the smallest count that may be published) is kept.
    config.write_text(config.read_text().replace("threshold: 10 ", "threshold: 25 "))
    study = load_directory_study(tmp_path, files=[], overrides=CUSTOM_CONFIG)
    assert study.disclosure.threshold == 25
    # CHARIOT's modifiable risk factors are dropped, although config/ still has a copy of them.
    config.write_text(yaml.safe_dump(CUSTOM_CONFIG))
    assert not load_directory_study(tmp_path, files=[]).interventions.factors


def simulate_dose_cohort(size=20_000):
    """Return patients and their dose changes, with an untreated hazard of exp(0.5 x) / 2000 a day.

    A third start a low dose on day 300 (hazard ratio 0.7), and half of those move to a high dose
    on day 600 (a further ratio of 0.5).
    """
    rng = np.random.default_rng(1)
    x = rng.normal(size=size)
    plan = rng.choice(3, size, p=[2 / 3, 1 / 6, 1 / 6])
    # One row per treatment plan, and one column per 300-day period.
    period_ratios = np.array([[1, 1, 1, 1], [1, 0.7, 0.7, 0.7], [1, 0.7, 0.35, 0.35]])
    ratios = period_ratios[plan].repeat(300, axis=1)
    hazard = np.cumsum(ratios, axis=1) * np.exp(0.5 * x)[:, None] / 2000
    days = 1 + np.sum(hazard < rng.exponential(size=size)[:, None], axis=1)
    patients = pd.DataFrame(
        {"patid": range(size), "x": x, "time": days.clip(max=1200), "event": days <= 1200}
    )
    # Each step is (day, dose from that day, mask of the patients who take that dose).
    steps = [(0, "none", plan >= 0), (300, "low", plan >= 1), (600, "high", plan == 2)]
    changes = pd.concat(
        pd.DataFrame(
            {"patid": np.flatnonzero(mask), "day": day, "exposure": "dose", "status": status}
        )
        for day, status, mask in steps
    )
    return patients, changes


def test_declared_exposure_is_adjusted_for_and_its_effects_are_recovered():
    """Given the true hazard ratios of two doses, the model recovers the untreated risk.

    The confidence intervals of the estimated dose effects cover the assumed ratios, and that of the
    observed/expected ratio covers 1.
    """
    patients, changes = simulate_dose_cohort()
    results = chariot.develop(
        patients,
        "x",
        changes,
        model=DOSE_CONFIG,
        validation={"years": [3]},
        bootstrap={"samples": 0},
    )
    risk = chariot.predict(results.model, {"x": 0}, years=3).risk.iloc[0]
    # The true untreated risk at x = 0: 1,095 days at a daily hazard of 1/2000.
    assert risk == pytest.approx(-np.expm1(-1095 / 2000), rel=0.025)
    effects = results.tables["estimated_effects"]
    assert effects.assumed.tolist() == pytest.approx([0.7, 0.5])
    assert ((effects.lower < effects.assumed) & (effects.assumed < effects.upper)).all()
    ratio = (
        chariot.validate(results.model, patients, changes, years=3)
        .measures.set_index("measure")
        .loc["observed_over_expected"]
    )
    assert ratio.lower < 1 < ratio.upper


@pytest.mark.parametrize(
    ("model", "status", "message"),
    [
        # The treatment "dose" is not declared.
        ({}, "low", r"no effect.*model\.effects"),
        # "on" is not one of its levels.
        (DOSE_CONFIG, "on", "dose .*none, low, high"),
        # Its effects are named, but have no hazard ratios.
        (DOSE_CONFIG | {"effects": {}}, "low", r"low_dose.*model\.effects"),
        # It has two levels, but no effect for the transition between them.
        (
            {"exposures": {"dose": {"levels": ["a", "b"], "effects": []}}},
            "a",
            "effects .*each transition",
        ),
    ],
)
def test_unusable_treatment_changes_raise_input_error(model, status, message):
    """Each treatment in `changes` needs declared effects, and a valid level in `status`."""
    patients, changes = simulate_dose_cohort(300)
    with pytest.raises(chariot.InputError, match=message):
        chariot.develop(patients, "x", changes.assign(status=status), model=model)


def simulate_mixed_type_cohort():
    """Simulate text id, continuous, yes/no, text, categorical and date columns; time in years."""
    rng = np.random.default_rng(1)
    size = 600
    return pd.DataFrame(
        {
            "pid": [f"P{index}" for index in range(size)],
            "time": rng.uniform(0.1, 8, size).round(2),
            "event": rng.integers(0, 2, size),
            "sys bp": np.where(rng.random(size) < 0.1, np.nan, rng.normal(130, 15, size).round()),
            "treated": rng.choice(["Yes", "no"], size),
            "stage": rng.choice(["II", "I", "III"], size, p=[0.5, 0.3, 0.2]),
            "grade": pd.Categorical(rng.integers(1, 4, size), [3, 2, 1]),
            "seen": pd.date_range("2001-01-01", periods=size),
        }
    )


def test_predictors_are_inferred_from_frame_and_results_display_and_release(tmp_path):
    """Predictor types are inferred, and the results can be displayed and exported."""
    results = chariot.develop(
        simulate_mixed_type_cohort(), "log(`sys bp`) + treated + stage + grade", **MIXED_TYPE_CONFIG
    )
    # Text levels are ordered by frequency. A pandas categorical (`grade`) keeps its own order.
    assert {
        predictor.name: (predictor.type, predictor.levels) for predictor in results.model.predictors
    } == {
        "sys bp": ("number", ()),
        "treated": ("flag", ()),
        "stage": ("category", ("II", "I", "III")),
        "grade": ("category", ("3", "2", "1")),
    }
    assert "harrell_c" in repr(results) and "<table" in results._repr_html_()
    assert results.plot_calibration().axes and results.plot_decision_curve().axes
    # `release` exports the report and tables. It refuses a directory that has unrelated files.
    (tmp_path / "thesis.docx").write_text("mine")
    with pytest.raises(chariot.InputError, match="other files"):
        results.release(tmp_path)
    # A second export may overwrite the first, and returns the same path.
    assert results.release(tmp_path / "out") == results.release(tmp_path / "out")


def test_predictors_are_inferred_from_polars_frame():
    results = chariot.develop(
        pl.from_pandas(simulate_mixed_type_cohort().drop(columns="grade")),
        "log(`sys bp`) + treated + stage",
        **MIXED_TYPE_CONFIG,
    )
    # One each for blood pressure and `treated`, and two for the three stages.
    assert len(results.coefficients) == 4


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        pytest.param("pid", "pid .*rows per level", id="id_column"),
        pytest.param("seen", "seen .*dates", id="date_column"),
        pytest.param("stag", "stag .*'stage'", id="misspelt_column"),
    ],
)
def test_unusable_predictor_column_raises_input_error(formula, message):
    with pytest.raises(chariot.InputError, match=message):
        chariot.develop(simulate_mixed_type_cohort(), formula, **MIXED_TYPE_CONFIG)


def test_init_writes_short_config_that_passes_check(tmp_path, run_chariot):
    """`chariot init --cohort` infers a valid configuration from a semicolon-separated file.

    The command:
    - asks which column is the patient id;
    - reports that times are in years, and that it omits the date column `seen`;
    - copies no patient id (such as P1) into the configuration;
    - refuses to overwrite an existing configuration.
    """
    simulate_mixed_type_cohort().to_csv(
        tmp_path / "my cohort.csv", sep=";", decimal=",", index=False
    )
    arguments = "init", tmp_path / "study", "--cohort", tmp_path / "my cohort.csv"
    assert "--column patid=NAME" in run_chariot(*arguments).stderr
    init_process = run_chariot(*arguments, "--column", "patid=pid")
    assert "in years" in init_process.stdout and "seen" in init_process.stdout
    text = (tmp_path / "study/config/config.yaml").read_text()
    assert [predictor["name"] for predictor in yaml.safe_load(text)["predictors"]] == [
        "sys bp",
        "treated",
        "stage",
        "grade",
    ]
    assert len(text.splitlines()) < 16 and "P1" not in text
    check_process = run_chariot("check", "-d", tmp_path / "study")
    assert check_process.returncode == 0, check_process.stderr
    assert "already exists" in run_chariot(*arguments).stderr


def test_category_levels_named_no_or_recorded_are_not_reserved_levels():
    """In the table of baseline characteristics, some `level` values mark special rows.

    - "recorded" marks the summary of a continuous variable (age).
    - "yes" and "no" mark the counts of a binary variable (smokes).
    - "missing" marks any variable's count of missing values.

    `extract_reserved_levels` keeps these markers and turns other levels into NaN. `pain` merely has
    categories named "no" and "recorded", so those two become NaN.
    """
    rows = [("pain", "no"), ("pain", "recorded"), ("pain", "missing"), ("age", "recorded")]
    rows += [("smokes", "yes"), ("smokes", "no")]
    reserved_levels = schemas.extract_reserved_levels(
        pd.DataFrame(rows, columns=["variable", "level"])
    )
    assert reserved_levels.fillna("").tolist() == ["", "", "missing", "recorded", "yes", "no"]


def test_generated_config_omits_empty_column_and_rejects_empty_table(tmp_path):
    file = tmp_path / "cohort.csv"
    simulate_mixed_type_cohort().assign(remarks=None).to_csv(file, index=False)
    config_text, notes = generate_study_config(file, file.name, column_mapping={"patid": "pid"})
    assert "remarks" not in config_text
    assert "remarks" in notes[-1]  # the user is told of the omission
    simulate_mixed_type_cohort()[:0].to_csv(file, index=False)
    with pytest.raises(chariot.InputError, match="no rows"):
        generate_study_config(file, file.name, column_mapping={"patid": "pid"})


def simulate_age_cohort(size=3000):
    """Simulate a hazard that depends on `age` and `x`; 20% of events are competing events."""
    rng = np.random.default_rng(4)
    age = rng.uniform(40, 80, size)
    x = rng.normal(size=size)
    time = np.ceil(rng.exponential(3000 / np.exp(0.04 * (age - 60) + 0.3 * x)))
    event = np.where(time > 2500, 0, rng.choice([1, 2], size, p=[0.8, 0.2]))
    return pd.DataFrame(
        {"patid": range(size), "time": time.clip(max=2500), "event": event, "age": age, "x": x}
    )


def test_banded_age_is_ordinary_category():
    """A categorical column named `age` gives the same results as under any other name."""
    patients = simulate_age_cohort().assign(age=lambda d: np.where(d.age < 60, "40-59", "60-79"))
    age_results, band_results = (
        chariot.develop(patients.rename(columns={"age": name}), f"{name} * x", **FAST_CONFIG)
        for name in ("age", "band")
    )
    for table in ("coefficients", "performance"):
        np.testing.assert_allclose(
            age_results.tables[table].estimate, band_results.tables[table].estimate
        )


def test_age_in_months_is_not_treated_as_years():
    """Age bands are defined in years, so two tables that normally use them have only totals."""
    predictors = [{"name": "age", "type": "number", "unit": "months"}, *CUSTOM_CONFIG["predictors"]]
    tables = chariot.develop(
        simulate_age_cohort(),
        "age + x",
        predictors=predictors,
        model={"competing_events": "censor"},
        **FAST_CONFIG,
    ).tables
    assert set(tables["incidence"].by) == {schemas.OVERALL}
    assert set(tables["other_deaths"].age) == {schemas.ALL_AGES}


def test_age_and_calendar_time_advance_in_declared_units():
    """A patient enters at 6 months old in 2010, so 4 years later is 54 months old in 2014."""
    units = {"age": "months", "entered": "years"}
    study = load_study(
        {
            "predictors": [{"name": n, "type": "number", "unit": u} for n, u in units.items()],
            "model": {"formula": "age + entered", "calendar_time": "entered"},
        }
    )
    baseline = pd.DataFrame({"age": [6.0], "entered": [2010.0]})
    # The patient in row 0 has one visit, whose day does not affect the result.
    read_visits = create_visit_reader(pd.DataFrame({"row": [0], "day": 9}))
    four_years_in_days = 1461
    (snapshot,) = iter_visit_snapshots(baseline, read_visits, [four_years_in_days], study)
    assert snapshot.patients.iloc[0].tolist() == pytest.approx([54, 2014])
