"""Fixtures shared by the tests of the synthetic data generator."""

import pytest

from chariot.study.loading import load_study


@pytest.fixture(scope="session")
def make_config():
    """Return a function that builds the default generator configuration with keyword overrides."""
    return lambda **overrides: load_study({"synthetic": overrides}).synthetic
