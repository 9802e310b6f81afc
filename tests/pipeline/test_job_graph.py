"""Tests of which settings a step can read, and of which runs share a step's output."""

import pytest

from chariot.pipeline.graph import JobGraph, serialize_key
from chariot.pipeline.main_steps import fit_model, impute, prepare_cohort
from chariot.pipeline.step import STEPS
from chariot.study.loading import load_chariot_config, load_study
from chariot.study.step_configs import DerivationConfig, select_config
from chariot.targets import get_step


def test_step_cannot_read_or_write_settings_outside_its_configuration():
    """The `impute` step declares `model.formula` and `by`, but not `model.penalty`.

    An undeclared setting cannot be read, and even a declared one cannot be assigned.
    """
    config = select_config(impute.config_type, load_study())
    assert config.model.formula == load_study().model.formula
    with pytest.raises(AttributeError, match="penalty"):
        _ = config.model.penalty
    with pytest.raises(AttributeError, match="read-only"):
        config.by = ()


def test_no_step_can_read_disclosure_or_computing_settings():
    get_step("impute")  # imports every step
    study = load_study()
    for step in STEPS.values():
        assert not {"disclosure", "computing"} & set(vars(select_config(step.config_type, study)))


@pytest.mark.parametrize(
    ("change", "reruns_derivation", "reruns_release"),
    [
        ({"extraction": {"memory_limit": "9GB", "parts_per_job": 3}}, False, False),
        ({"computing": {"chains_per_job": 1}}, False, False),
        ({"extraction": {"episode_days": 91}}, True, True),
        ({"disclosure": {"threshold": 20}}, False, True),
        ({"lifetime": {"to_age": 85}}, False, True),
    ],
)
def test_rerun_keys_omit_only_resource_settings(change, reruns_derivation, reruns_release):
    """The cohort's derivation is keyed by `DerivationConfig`, and a release by every setting."""
    graph = JobGraph({"main": load_study(), "changed": load_study(change)})
    derivation_keys = {graph.get_key(run, DerivationConfig) for run in graph.runs}
    release_keys = set(map(serialize_key, graph.runs.values()))
    assert (len(derivation_keys) > 1, len(release_keys) > 1) == (reruns_derivation, reruns_release)


def relabel_predictors():
    """Return the default predictors, with a new label for each."""
    predictors = load_chariot_config()["predictors"]
    return [predictor | {"label": f"New {predictor['name']}"} for predictor in predictors]


@pytest.mark.parametrize(
    ("change", "expected_shared_steps"),
    [
        ({"validation": {"threshold": 0.2}}, [prepare_cohort, impute, fit_model]),
        ({"model": {"penalty": "ridge"}}, [prepare_cohort, impute]),
        ({"model": {"effect_multiplier": 0}}, [prepare_cohort, impute]),
        ({"imputation": {"shift": {"sbp": 5}}}, [prepare_cohort, impute]),
        ({"extends": "chariot", "predictors": relabel_predictors()}, [prepare_cohort, impute]),
        ({"imputation": {"seed": 2}}, [prepare_cohort]),
        ({"synthetic": {"seed": 99}}, []),
    ],
)
def test_run_reuses_main_run_output_of_steps_that_its_change_does_not_affect(
    change, expected_shared_steps
):
    """A run is one analysis with its own settings. A reused job belongs to the run "main".

    `imputation.shift` is added to the imputed values afterwards, so it does not rerun `impute`.
    """
    graph = JobGraph({"main": load_study(), "variation": load_study(change)})
    shared_steps = [
        step
        for step in (prepare_cohort, impute, fit_model)
        if graph.list_jobs(step, "variation")[0].run == "main"
    ]
    assert shared_steps == expected_shared_steps


def test_run_on_external_data_shares_no_output():
    """An analysis in `isolated_runs` gets its own jobs, even with the same settings as "main"."""
    graph = JobGraph({"main": load_study(), "external": load_study()}, isolated_runs={"external"})
    assert graph.list_jobs(prepare_cohort, "external")[0].run == "external"
