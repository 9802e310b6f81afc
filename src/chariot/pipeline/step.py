"""The declaration of a pipeline step, and of the jobs that run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from chariot.study import StudyConfig

if TYPE_CHECKING:
    from chariot.tables import ResultTables

RUN_DIRECTORY = "results/patient_level/{run}"
MAIN = "main"  # the name of the main study's run

# The configuration of each run, by name. A run is the main study, or a variant of it.
type Runs = Mapping[str, StudyConfig]

STEPS: dict[str, Step] = {}  # the steps of every module imported so far, by name


@dataclass(frozen=True)
class FileFormat:
    """The functions `save(artifact, path)` and `load(path)` of a step's artifact.

    Each is given as "module:name", so that it is imported only when it is called.
    """

    save: str = ""  # empty if the step writes the files itself
    load: str = ""  # empty if no step reads them


PARQUET_FORMAT = FileFormat("pandas:DataFrame.to_parquet", "pandas:read_parquet")
EQUATIONS_FORMAT = FileFormat(
    "chariot.pipeline.storage.equations:save_equations",
    "chariot.pipeline.storage.equations:load_equations",
)
MODELS_FORMAT = FileFormat(
    "chariot.pipeline.storage.models:save_models", "chariot.pipeline.storage.models:load_models"
)


@dataclass(frozen=True)
class StepOutput:
    """A job's result tables, and its artifact: a value for later steps, such as a fitted model."""

    tables: ResultTables = field(default_factory=dict)
    artifact: Any = None


@dataclass(frozen=True)
class StepInputs:
    """Everything that a job can read, apart from its configuration.

    Attributes
    ----------
    group
        The name of the job's patient group, such as "female", or "" if it covers all groups.
    argument
        The job's element of `Step.list_arguments`, such as the imputations to run.
    loaders
        For each job that this one depends on, a function that returns its artifact.
    sources
        Inputs that no step produces: the cohort "tables", and any "model" to validate.
    output_path
        The path of the job's artifact, or None if the job runs in memory.
    main
        The configuration and inputs of the same job in the main run, if it is compared with that.
    """

    group: str
    argument: Any
    loaders: Mapping[Job, Callable[[], Any]]
    sources: Mapping[str, Any]
    output_path: Path | None
    main: tuple[Any, StepInputs] | None = None

    def load_artifacts(self, step_name: str, group: str | None = None) -> list[Any]:
        """Return the artifacts of the dependency `step_name`, optionally of only one `group`."""
        return [
            load()
            for job, load in self.loaders.items()
            if job.step.name == step_name and group in (None, job.group)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One stage of an analysis. The Snakemake rule of the same name runs it.

    Attributes
    ----------
    run
        Computes a job's output from its configuration and inputs. It imports the analysis code in
        its body, so that the workflow starts quickly and can hash just the code that it uses.
    config_type
        The only settings that `run` can read. A job reruns if they change.
    dependencies
        The steps whose artifacts `run` reads.
    list_conditional_dependencies
        Returns any further dependencies that a run's settings require.
    tables_path, artifact_path
        Where the workflow saves the outputs, relative to `RUN_DIRECTORY`. There is one job for each
        patient group if a path has `{group}`, and `{batch}` is the index of the job's argument.
    artifact_format
        How the workflow saves and loads the artifact.
    list_arguments
        Returns one argument for each job, given the runs and the name of the job's run.
    is_shared
        Whether runs with the same data and configuration use one run's output.
    is_compared_with_main
        Whether `run` also reads the main run's inputs, in `StepInputs.main`.
    """

    run: Callable[[Any, StepInputs], StepOutput]
    config_type: type
    dependencies: tuple[Step, ...] = ()
    list_conditional_dependencies: Callable[[StudyConfig], tuple[Step, ...]] = lambda study: ()
    tables_path: str = ""
    artifact_path: str = ""
    artifact_format: FileFormat = FileFormat()
    list_arguments: Callable[[Runs, str], Sequence[Any]] = lambda runs, run: [None]
    is_shared: bool = False
    is_compared_with_main: bool = False

    @property
    def name(self) -> str:
        """The name of the function, `run`, that implements the step."""
        return self.run.__name__

    @property
    def saves_models(self) -> bool:
        """Whether the step's output (artifact) is a dictionary of models, by file name."""
        return self.artifact_format == MODELS_FORMAT

    @property
    def path_patterns(self) -> dict[str, str]:
        """The path templates of the step's outputs, with wildcards such as `{group}`.

        The keys are "tables" (result tables) and "artifact" (a value for later steps, such as a
        fitted model). An output that the step does not have is omitted.
        """
        paths = {"tables": self.tables_path, "artifact": self.artifact_path}
        return {kind: f"{RUN_DIRECTORY}/{path}" for kind, path in paths.items() if path}

    def list_jobs(self, runs: Runs, run: str, group: str = "") -> list[Job]:
        """Return the step's jobs: one for each of its arguments (batches) and patient groups.

        `runs` has the configuration of each variant of the study, and `run` names the one to use.
        `group`, such as "female", restricts the jobs to that group. A step whose output paths have
        no `{group}` handles all groups in one job, whose group is "".
        """
        is_by_group = "{group}" in self.tables_path + self.artifact_path
        groups = ([group] if group else list(runs[run].groups)) if is_by_group else [""]
        batches = range(len(self.list_arguments(runs, run)))
        return [Job(self, run, name, batch) for batch in batches for name in groups]

    def iter_with_dependencies(self) -> Iterator[Step]:
        """Yield this step and, recursively, the steps that it depends on under all settings."""
        yield self
        for dependency in self.dependencies:
            yield from dependency.iter_with_dependencies()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the step by its name, as Python pickles a function."""
        return resolve_name, (f"{self.run.__module__}:{self.name}",)


@dataclass(frozen=True)
class Job:
    """One execution of a step: for one run and, if the step has them, one group and batch."""

    step: Step
    run: str
    group: str = ""
    batch: int = 0

    @classmethod
    def from_wildcards(cls, step: Step, wildcards: Mapping[str, str]) -> Job:
        """Return the job of `step` that Snakemake's `wildcards` identify."""
        return cls(
            step, wildcards["run"], wildcards.get("group", ""), int(wildcards.get("batch", 0))
        )

    @property
    def paths(self) -> dict[str, Path]:
        """The paths of the job's outputs, by kind.

        The kinds are "tables" (result tables) and "artifact" (a value for later steps, such as a
        fitted model). An output that the step does not have is omitted.
        """
        return {
            kind: Path(pattern.format(run=self.run, group=self.group, batch=self.batch))
            for kind, pattern in self.step.path_patterns.items()
        }


def declare_step(
    config_type: type, **attributes: Any
) -> Callable[[Callable[[Any, StepInputs], StepOutput]], Step]:
    """Return a decorator that registers a function as a `Step` with `attributes`."""

    def register_step(run: Callable[[Any, StepInputs], StepOutput]) -> Step:
        STEPS[run.__name__] = Step(run=run, config_type=config_type, **attributes)
        return STEPS[run.__name__]

    return register_step


def split_into_batches(count: int, size: int) -> list[range]:
    """Split `range(count)` into consecutive ranges of at most `size` items."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
