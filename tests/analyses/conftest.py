"""A fixture that runs a study's first stages on synthetic data, without Snakemake."""

from dataclasses import replace

import pandas as pd
import pytest

from chariot.analyses.group import GroupData
from chariot.cohort.inputs.preparation import prepare_cohort
from chariot.cohort.prepared import TABLE_NAMES, PreparedCohort
from chariot.study.base import merge_config
from chariot.study.loading import load_study
from chariot.synthetic.tables import write_tables
from chariot.workflow.runs import RunConfigs

FAST_CONFIG = {"imputation": {"chains": 2, "iterations": 3}, "synthetic": {"write": "tables"}}


class SyntheticPipeline:
    """Simulates a cohort in `directory`, and loads, imputes or fits each group (such as men)."""

    def __init__(self, directory, run, settings):
        """Simulate and prepare data for the analysis named `run`, with custom `settings`."""
        self.directory = directory
        self.study = RunConfigs(load_study(merge_config(FAST_CONFIG, settings)))[run]
        write_tables(self.study.synthetic, directory, threads=2)
        prepare_cohort(
            [directory / f"{name}.parquet" for name in TABLE_NAMES], self.study, directory
        )

    def load_group(self, name="all"):
        """Return the data of the group `name`. The default, "all", is an unstratified cohort."""
        return GroupData(self.study, name, PreparedCohort.from_directory(self.directory / name))

    def impute_group(self, name="all"):
        """Return the data of the patient group `name`, with its multiple imputations."""
        group = self.load_group(name)
        return replace(
            group, imputations=list(group.impute(range(self.study.imputation.imputation_count)))
        )

    def fit_group(self, name="all"):
        """Return the data of the patient group `name`, imputed and with a fitted Cox model."""
        return self.impute_group(name).fit()

    def read_truth(self, group):
        """Return the patients in `group`, with their simulated true predictor values and risks."""
        patients = group.read_cohort(["patid"]).patients
        truth = pd.read_parquet(self.directory / "truth.parquet").set_index("patid")
        return patients.assign(**truth.loc[patients.patid].reset_index(drop=True))


@pytest.fixture(scope="session")
def create_pipeline(tmp_path_factory):
    """Return a factory of simulated studies, which can be imputed and fitted without Snakemake.

    Its argument `run` names the analysis to configure, and keywords override the study's settings.
    """
    return lambda run="main", **settings: SyntheticPipeline(
        tmp_path_factory.mktemp("stages"), run, settings
    )
