"""Shared fixtures: reference data, external programs, and study directories for workflow runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hypothesis import settings
from playwright.sync_api import sync_playwright

from chariot.study.base import merge_config

ROOT = Path(__file__).parents[1]

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def fail_or_skip(reason):
    """Skip a test that lacks a prerequisite, or fail it if CHARIOT_REFERENCE_REQUIRED is set."""
    if os.environ.get("CHARIOT_REFERENCE_REQUIRED"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def reference_directory():
    """The directory of reference results from other software, which is outside the repository."""
    directory = Path(os.environ.get("CHARIOT_REFERENCE", ROOT.parent / "shared" / "reference"))
    if not directory.is_dir():
        fail_or_skip(f"no reference data in {directory}; set CHARIOT_REFERENCE to their directory")
    return directory.resolve()


@pytest.fixture(scope="session")
def find_program():
    """A function that returns the path of the first of `names` on PATH, or skips the test.

    The test fails instead if CHARIOT_REFERENCE_REQUIRED is set.
    """

    def find_executable(*names):
        for name in names:
            if executable := shutil.which(name):
                return executable
        return fail_or_skip(f"{names[0]} is not on PATH")

    return find_executable


@pytest.fixture(scope="module")
def browser(find_program):
    """A headless Chromium browser, controlled by Playwright."""
    chromium = find_program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def run_chariot():
    """A function that runs the `chariot` command and returns its `CompletedProcess`."""

    def run_command(*arguments, **options):
        argv = [sys.executable, "-m", "chariot", *map(str, arguments)]
        return subprocess.run(argv, capture_output=True, text=True, **options)

    return run_command


class StudyDirectory:
    """A study directory and its base settings, with methods that run `chariot` in it."""

    def __init__(self, path, run_chariot, settings):
        """Store the settings, and locate `release`: the directory of results cleared for export."""
        self.path = path
        self.release = path / "results" / "release"
        self.settings = settings
        self._run_chariot = run_chariot

    def try_run(self, *arguments, subcommand="run", **overrides):
        """Run `chariot SUBCOMMAND` with `overrides` merged into the settings.

        Returns the completed process, even if the command failed.
        """
        self.path.mkdir(exist_ok=True)
        config_file = self.path / "settings.yaml"
        config_file.write_text(yaml.safe_dump(merge_config(self.settings, overrides)))
        core_options = ["-c2"] if subcommand == "run" else []  # two cores
        return self._run_chariot(
            subcommand, *arguments, "--configfile", config_file, "-d", self.path, *core_options
        )

    def run(self, *arguments, **overrides):
        """Call `try_run`, and assert that the command succeeded."""
        process = self.try_run(*arguments, **overrides)
        assert process.returncode == 0, process.stderr[-6000:]
        return process

    def read_table(self, name, target=""):
        """Read the exported result table `name` of the analysis `target` ("" is the main study)."""
        return pd.read_csv(self.release / target / "tables" / f"{name}.csv")


@pytest.fixture(scope="session")
def create_study_directory(tmp_path_factory, run_chariot):
    """A factory of `StudyDirectory`. Each path has a space and a quote, to test shell quoting."""
    return lambda **settings: StudyDirectory(
        tmp_path_factory.mktemp("run") / "a study's", run_chariot, settings
    )


@pytest.fixture(scope="session")
def small_study(create_study_directory):
    """A completed run of the default study on raw synthetic records of 12,000 people.

    Its attribute `first_run` is the `CompletedProcess` of that run.
    """
    directory = create_study_directory(
        synthetic={"people": 12_000, "hazard_multiplier": 4},
        imputation={"chains": 2, "iterations": 2},
        bootstrap={"samples": 4},
        validation={"years": [10], "subgroups": [{"by": "age", "cuts": [60]}]},
    )
    directory.first_run = directory.run()
    return directory


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep tests that share a costly fixture on one parallel worker, so that it is built once.

    Tests that use `small_study` form one group, and the others are grouped by file.
    """
    for item in items:
        group_name = "small_study" if "small_study" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group_name))
