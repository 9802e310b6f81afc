"""The dependencies between jobs, and the keys that decide when a job's output can be reused."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from chariot.errors import InputError
from chariot.pipeline.step import MAIN, Job, Runs, Step
from chariot.study.base import RERUN_KEY_CONTEXT
from chariot.study.step_configs import SelectedConfig, SourceConfig, select_config


def serialize_key(value: Any) -> str:
    """Return a configuration or a job's argument as JSON, to detect when it changes.

    Settings that are marked `RESOURCE_SETTING`, such as a memory limit, are left out.
    """
    return to_json(
        value,
        context=RERUN_KEY_CONTEXT,
        fallback=lambda item: vars(item) if isinstance(item, SelectedConfig) else repr(item),
    ).decode()


class JobGraph:
    """The configuration and dependencies of each job in a set of runs."""

    def __init__(self, runs: Runs, isolated_runs: Collection[str] = ()) -> None:
        """Store the settings of `runs`: the main study and its variants, by name.

        `isolated_runs` read a separate data set, so they share no output with other runs.
        """
        self.runs = runs
        self._isolated_runs = isolated_runs
        self._keys: dict[tuple[str, type], str] = {}

    def get_config(self, run: str, config_type: type) -> Any:
        """Return the settings that `config_type` declares, for the study variant named `run`."""
        return select_config(config_type, self.runs[run])

    def get_key(self, run: str, config_type: type) -> str:
        """Return a cache key: the JSON of the settings that `config_type` declares.

        `run` names the study variant whose settings are used.
        """
        if (run, config_type) not in self._keys:
            self._keys[run, config_type] = serialize_key(self.get_config(run, config_type))
        return self._keys[run, config_type]

    def get_argument(self, job: Job) -> Any:
        """Return the argument of `job`. A step is split into batches, with one argument each."""
        return job.step.list_arguments(self.runs, job.run)[job.batch]

    def find_equivalent_run(self, run: str, *config_types: type) -> str:
        """Return the first run whose output `run` can reuse, which may be `run` itself.

        A run is the main study or a variant of it. The two runs must agree in every setting that
        `config_types` declare. Isolated runs read a separate data set, so they share no output.
        Candidates with no model formula or with invalid settings are skipped.
        """
        if run in self._isolated_runs:
            return run
        expected = [self.get_key(run, config_type) for config_type in config_types]
        for candidate in (name for name in self.runs if name not in self._isolated_runs):
            with suppress(InputError):
                keys = [self.get_key(candidate, config_type) for config_type in config_types]
                if keys == expected and self.runs[candidate].model.formula:
                    return candidate
        return run

    def list_jobs(self, step: Step, run: str, group: str = "") -> list[Job]:
        """Return the jobs that compute `step` for the study variant `run` and a patient `group`.

        If `step.is_shared`, variants reuse one set of jobs. They must have the same input data
        (`SourceConfig`), and the same settings for `step` and for every step upstream of it.
        """
        if step.is_shared:
            config_types = [upstream.config_type for upstream in step.iter_with_dependencies()]
            run = self.find_equivalent_run(run, SourceConfig, *config_types)
        return step.list_jobs(self.runs, run, group)

    def list_dependencies(self, job: Job) -> list[Job]:
        """Return the upstream jobs whose outputs `job` reads.

        `job.run` names the study variant, whose settings can add conditional dependencies.
        """
        step = job.step
        steps = (*step.dependencies, *step.list_conditional_dependencies(self.runs[job.run]))
        return [
            dependency
            for upstream in steps
            for dependency in self.list_jobs(upstream, job.run, job.group)
        ]

    def list_compared_jobs(self, job: Job) -> list[Job]:
        """Return `job`, and the main study's corresponding job if their results are compared.

        `job.run` names the main study or a variant of it. A variant is compared only if it defines
        the patient group `job.group`, such as women, exactly as the main study does.
        """
        is_compared = (
            job.step.is_compared_with_main
            and job.run != MAIN
            and self.runs[job.run].groups[job.group] == self.runs[MAIN].groups.get(job.group)
        )
        return [job, replace(job, run=MAIN)] if is_compared else [job]
