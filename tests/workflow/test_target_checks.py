"""Validation of the settings of the optional analyses (workflow targets)."""

import pytest

from chariot.study.loading import load_study
from chariot.workflow.checks import check_run
from chariot.workflow.runs import RunConfigs


def list_config_errors(target, **settings):
    """Return the configuration errors for `target`, given `settings` for its section."""
    return check_run(RunConfigs(load_study({target: settings})), target, with_data=False).errors


@pytest.mark.parametrize("model", [None, "absent.json"])
def test_external_data_check_is_skipped_without_valid_model(model):
    """With no usable model file to validate, that is the only error, and no data are checked."""
    study = load_study({"external": {"model": model}})
    check_result = check_run(RunConfigs(study), "external")
    assert [error.split(":")[0] for error in check_result.errors] == ["external.model"]
    assert check_result.notes == []  # a data check would add a note about the synthetic cohort


def test_every_invalid_equation_is_listed():
    """Both errors are reported: qrisk3 is no available equation, and score2 cannot be refitted."""
    equations = [
        {"name": "qrisk3", "outcome": None},
        {"name": "score2", "outcome": None, "refit": True},
    ]
    assert len(list_config_errors("scores", equations=equations)) == 2


def test_random_intercept_requires_fixed_effect_to_be_dropped_first():
    """Each model adds terms to, or drops terms from, the one before it.

    Smoking cannot be a random intercept while it is still a fixed effect.
    """
    fixed = {"name": "A", "label": "Fixed", "adds": "age + smoking"}
    dropped = {"name": "B", "label": "Dropped", "drops": ["smoking"]}
    random = {"name": "C", "label": "Random", "random_intercept": "smoking"}
    assert list_config_errors("uncertainty", models=[fixed, dropped, random]) == []
    errors = list_config_errors("uncertainty", models=[fixed, random])
    assert "random_intercept smoking" in errors[0]


def test_lifetime_scenarios_differing_only_by_start_time_are_duplicates():
    """The lifetime risk analysis adds delayed starts of each treatment scenario by itself.

    Listing a statin both now and after 10 years is therefore an error.
    """
    (error,) = list_config_errors("lifetime", scenarios=["statin", "statin,after=10"])
    assert error.startswith("lifetime.scenarios:")
    assert "repeated" in error
