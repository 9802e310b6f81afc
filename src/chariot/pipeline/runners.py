"""Execution of jobs, with their outputs kept in memory or saved to files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from chariot.cohort.patients import format_group_label
from chariot.pipeline.graph import JobGraph
from chariot.pipeline.step import Job, StepInputs
from chariot.tables import ResultTables, add_key_columns, concat_tables, save_result_tables


class Runner(ABC):
    """Runs jobs. A subclass decides where their outputs are stored."""

    def __init__(self, graph: JobGraph, sources: Mapping[str, Any]) -> None:
        """Store the graph of jobs, and the inputs that no step produces (`StepInputs.sources`)."""
        self.graph = graph
        self.sources = dict(sources)

    def run_job(self, job: Job) -> None:
        """Run `job`, and store its result tables and its artifact (a value for later jobs).

        If the job is for one patient group, such as women, each table gets a `group` column.
        """
        config, inputs = self.build_arguments(job)
        output = job.step.run(config, inputs)
        labels = {"group": format_group_label(config, job.group)} if job.group else {}
        self._store_output(job, add_key_columns(output.tables, **labels), output.artifact)

    def build_arguments(self, job: Job) -> tuple[Any, StepInputs]:
        """Return the configuration and inputs with which to call the step of `job`."""
        # `job.run` names an analysis: the main one or a sensitivity analysis. If `job` is compared
        # with the corresponding job of the main analysis, `main_jobs` holds that one job.
        _, *main_jobs = self.graph.list_compared_jobs(job)
        dependencies = self.graph.list_dependencies(job)
        return self.graph.get_config(job.run, job.step.config_type), StepInputs(
            group=job.group,
            argument=self.graph.get_argument(job),
            loaders={other: partial(self.load_artifact, other) for other in dependencies},
            sources=self.sources,
            output_path=self._get_output_path(job),
            main=self.build_arguments(main_jobs[0]) if main_jobs else None,
        )

    @abstractmethod
    def load_artifact(self, job: Job) -> Any:
        """Return the value that `job` produces for later jobs, such as a fitted model."""

    @abstractmethod
    def _store_output(self, job: Job, tables: ResultTables, artifact: Any) -> None:
        """Store the result `tables` of `job`, and its `artifact`: a value for later jobs."""

    def _get_output_path(self, job: Job) -> Path | None:
        """Return the path of the artifact of `job`, or None if it is not saved to a file."""
        return None


class MemoryRunner(Runner):
    """Runs each job when its output is first needed, and keeps the output. It can be pickled."""

    def __init__(self, graph: JobGraph, sources: Mapping[str, Any]) -> None:
        super().__init__(graph, sources)
        self._artifacts: dict[Job, Any] = {}
        # Tables are stored by name, because an unpickled schema would not equal the original.
        self._tables: dict[Job, dict[str, pd.DataFrame]] = {}

    def load_artifact(self, job: Job) -> Any:
        if job not in self._artifacts:
            self.run_job(job)
        return self._artifacts[job]

    def load_tables(self, jobs: Sequence[Job]) -> dict[str, pd.DataFrame]:
        """Return the result tables of `jobs` by name, with their rows in the order of `jobs`."""
        for job in jobs:
            self.load_artifact(job)  # runs the job, unless it has already run
        return concat_tables(self._tables[job] for job in jobs)

    def _store_output(self, job: Job, tables: ResultTables, artifact: Any) -> None:
        # An iterator can be consumed only once, but several jobs may read the artifact.
        self._artifacts[job] = list(artifact) if isinstance(artifact, Iterator) else artifact
        self._tables[job] = {schema.name: frame for schema, frame in tables.items()}


class FileRunner(Runner):
    """Runs a job whose dependencies have been saved to files, and saves its output."""

    def load_artifact(self, job: Job) -> Any:
        """Read the saved output of `job`. `artifact_format.load` names the function to call."""
        return resolve_name(job.step.artifact_format.load)(job.paths["artifact"])

    def _store_output(self, job: Job, tables: ResultTables, artifact: Any) -> None:
        if job.step.tables_path:
            save_result_tables(tables, job.paths["tables"])
        # `save` is the import path of the function that writes the artifact, if there is one.
        if save := job.step.artifact_format.save:
            resolve_name(save)(artifact, job.paths["artifact"])

    def _get_output_path(self, job: Job) -> Path | None:
        return job.paths.get("artifact")
