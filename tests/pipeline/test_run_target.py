"""Tests that the Python API and the workflow give the same results, and of `run_target`."""

import pickle

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.pipeline.storage.models import load_models
from chariot.study.loading import load_study
from chariot.synthetic.tables import simulate_tables
from chariot.tables import load_result_tables

FORMULA = "sex + age + sbp + nonhdl + smoking + diabetes"
SETTINGS = {
    "extends": "chariot",
    "by": [],
    "imputation": {"chains": 2, "iterations": 2},
    "bootstrap": {"samples": 3},
    "validation": {"years": [5], "subgroups": [], "visit_days": [365]},
}
# Each target's own section, with settings that keep its run short.
TARGET_SETTINGS = {
    "competing_risks": {"samples": 3, "folds": 2, "interactions": False, "candidates": "age + sbp"},
    "learners": {
        "features": ["age", "sbp", "smoking"],
        "folds": 2,
        # A tuning grid of None omits that learner.
        "grids": dict.fromkeys(
            ["neural_network", "random_forest", "support_vector_machine", "boosting"]
        ),
    },
    "lifetime": {},
    "scores": {},
    "sensitivity": {
        "variations": [
            {"name": "ridge", "label": "Ridge", "settings": {"model": {"penalty": "ridge"}}}
        ]
    },
    "simulation": {
        "people": 2000,
        "reference_people": 4000,
        "scenarios": [{"name": "met", "label": "Met", "repeats": 2}],
    },
    "uncertainty": {
        "models": [
            {"name": "A", "label": "Few", "adds": "age"},
            {"name": "B", "label": "More", "adds": "sbp"},
        ]
    },
}


def simulate_cohort(seed):
    """Simulate 4,000 people, and return their tables as keyword arguments of `chariot.develop`."""
    study = load_study({"synthetic": {"people": 4000, "hazard_multiplier": 4, "seed": seed}})
    tables = simulate_tables(study.synthetic)
    return {"patients": tables.patients, "changes": tables.changes}


def save_cohort(cohort, directory):
    """Write the tables of `cohort` to `directory`, and return their paths by table name."""
    for name, table in cohort.items():
        table.to_parquet(directory / f"{name}.parquet")
    return {name: str(directory / f"{name}.parquet") for name in cohort}


def list_sorted_rows(table):
    """Return the rows of `table` as sorted CSV lines, with every digit of each number.

    This lets a comparison ignore column types and row order, which can differ between a table in
    memory and the same table saved by the workflow.
    """
    return sorted(table.to_csv(index=False).splitlines())


def assert_same_as_workflow(results, study_directory, **sections):
    """Assert that the Snakemake workflow saves the same tables and models as `results` has.

    `sections` override the workflow's configuration. Only the outputs of the jobs behind `results`
    are requested, because the full report's figures are slow to draw.
    """
    jobs = results._jobs
    study_directory.run(*(path for job in jobs for path in job.paths.values()), **sections)
    table_paths = [
        study_directory.path / job.paths["tables"] for job in jobs if job.step.tables_path
    ]
    expected_tables = {
        schema.name: schema.select_columns(rows)
        for schema, rows in load_result_tables(table_paths, results._all_tables).items()
        if len(rows)
    }
    assert results.tables.keys() == expected_tables.keys() != set()
    for name, table in results.tables.items():
        assert list_sorted_rows(table) == list_sorted_rows(expected_tables[name]), name
    for job in jobs:
        if job.step.saves_models:
            for name, model in load_models(study_directory.path / job.paths["artifact"]).items():
                assert model.model_dump_json() == results._models[name].model_dump_json(), name


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(seed=1)


@pytest.fixture(scope="module")
def study_directory(cohort, create_study_directory, tmp_path_factory):
    """A directory in which the workflow analyses `cohort`."""
    data = save_cohort(cohort, tmp_path_factory.mktemp("cohort"))
    return create_study_directory(**SETTINGS, data=data, model={"formula": FORMULA})


@pytest.mark.long
def test_develop_gives_same_tables_as_workflow(cohort, study_directory):
    results = chariot.develop(formula=FORMULA, **cohort, **SETTINGS)
    assert_same_as_workflow(results, study_directory)


@pytest.mark.long
@pytest.mark.parametrize("name", TARGET_SETTINGS)
def test_target_gives_same_tables_as_workflow(name, cohort, study_directory):
    """Each optional analysis (target) gives the same tables in memory as through Snakemake."""
    section = {name: TARGET_SETTINGS[name]}
    results = chariot.run_target(name, formula=FORMULA, **cohort, **SETTINGS, **section)
    assert_same_as_workflow(results, study_directory, **section)
    assert pickle.loads(pickle.dumps(results)).tables.keys() == results.tables.keys()


@pytest.mark.long
def test_external_target_gives_same_tables_as_workflow(cohort, study_directory, tmp_path):
    model_path = tmp_path / "saved.json"
    chariot.develop(formula=FORMULA, **cohort, **SETTINGS).model.save(model_path)
    # `same_ids` is False because equal ids in the two simulated cohorts are different people.
    external = {"model": str(model_path), "same_ids": False}
    external_cohort = simulate_cohort(seed=2)
    results = chariot.run_target(
        "external", formula=FORMULA, **external_cohort, **SETTINGS, external=external
    )
    data = save_cohort(external_cohort, tmp_path)
    assert_same_as_workflow(results, study_directory, external=external, data=data)


@pytest.mark.long
def test_lifetime_target_has_model_and_releases_it(cohort, tmp_path):
    """The lifetime risk analysis returns a model, and `release` exports it as model.json."""
    results = chariot.run_target("lifetime", formula=FORMULA, **cohort, **SETTINGS)
    assert results.release(tmp_path).exists()
    assert chariot.load_model(tmp_path / "model.json").estimand == results.model.estimand


@pytest.mark.long
def test_lifetime_validation_imputes_its_own_split_separately(cohort):
    """Under cross-validation the lifetime model uses a random split, so must match that design."""
    settings = SETTINGS | {"imputation": SETTINGS["imputation"] | {"timing": "within_validation"}}
    actual, expected = (
        chariot.run_target(
            "lifetime", formula=FORMULA, split={"design": design}, **cohort, **settings
        ).tables["performance"]
        for design in ("cross_validation", "random")
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_results_can_be_pickled_before_and_after_computing_tables(cohort):
    results = chariot.develop(cohort["patients"], "age + sbp", bootstrap={"samples": 2})
    pickled_before = pickle.dumps(results)
    expected_tables = results.tables
    for pickled in (pickled_before, pickle.dumps(results)):
        restored = pickle.loads(pickled)
        assert repr(restored) == repr(results)
        assert restored.tables.keys() == expected_tables.keys()
        for name, table in restored.tables.items():
            pd.testing.assert_frame_equal(table, expected_tables[name])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("lifetme", {}, "no target 'lifetme'; choose from"),
        ("lifetime", {}, "requires both `patients` and `formula`"),
        ("lifetime", {"formula": "age", "learners": {}}, r'run_target\("learners"'),
        ("lifetime", {"formula": "age", "lifetime": {"to_age": -1}}, "lifetime.to_age"),
    ],
)
def test_run_target_rejects_invalid_arguments(name, arguments, message, cohort):
    with pytest.raises(chariot.InputError, match=message):
        chariot.run_target(name, cohort["patients"], **arguments)


def test_repr_of_net_risk_model_notes_lower_cumulative_incidence():
    """A model that censors competing deaths predicts net risk, which exceeds cumulative incidence.

    Competing deaths are three times as frequent as the outcome here, so the difference is large
    enough for the repr of the validation results to mention it.
    """
    rng = np.random.default_rng(1)
    age = rng.uniform(70, 90, 3000)
    outcome_years = rng.exponential(20 * np.exp(-0.03 * (age - 80)))
    death_years = rng.exponential(20 / 3, len(age))
    patients = pd.DataFrame({"age": age, "time": np.minimum(outcome_years, death_years)})
    patients["event"] = np.where(outcome_years < death_years, 1, 2)
    data = {"time_unit": "years", "events": {"outcome": 1, "other_death": 2}}
    model = chariot.develop(patients, "age", data=data, model={"competing_events": "censor"}).model
    results = chariot.validate(model, patients, years=5, data=data, external={"may_overlap": True})
    estimates = results.measures.query("years == 5").set_index("measure").estimate
    # Without censoring, the cumulative incidence is the proportion with the outcome.
    expected = ((patients.event == 1) & (patients.time <= 5)).mean()
    assert estimates["observed_cumulative_incidence"] == pytest.approx(expected, abs=1e-3)
    assert str(model.estimand) in repr(results)
    ratio = estimates["observed_over_expected_cumulative_incidence"]
    assert f"observed/expected is {ratio:.2f} against the cumulative incidence" in repr(results)
