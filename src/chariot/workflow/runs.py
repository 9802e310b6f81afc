"""Configurations of the runs: the main analysis, and repeats of it with other settings."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from chariot.errors import InputError, raise_if_errors
from chariot.names import normalize_header
from chariot.pipeline.graph import JobGraph
from chariot.pipeline.step import MAIN
from chariot.study import StudyConfig
from chariot.study.base import Overrides, merge_config
from chariot.study.loading import validate_config
from chariot.study.targets import Target
from chariot.targets import TARGETS, import_target_module

if TYPE_CHECKING:
    from chariot.io.formats import TableOrPath


def get_target(name: str) -> Target:
    """Return the definition of the companion analysis that `chariot run NAME` requests.

    Such an analysis, for example external validation, is called a workflow target.
    """
    return import_target_module(name, "settings").TARGET


def get_reported_run(target: str, run_names: Iterable[str]) -> str:
    """Return the run that `target`'s report describes: the run of that name, or the main run."""
    return target if target in list(run_names) else MAIN


class RunConfigs(Mapping[str, StudyConfig]):
    """Mapping from the name of a run (the main analysis or a variant of it) to its configuration.

    Workflow targets, such as sensitivity analyses, define the variants (`variations`) as overrides.
    Each is merged with the main configuration and validated on first access.
    """

    def __init__(self, study: StudyConfig, patients: TableOrPath | None = None) -> None:
        """Collect the runs that each companion analysis (target) defines for `study`.

        For example, the sensitivity analysis defines runs that each change some of the settings.
        `patients` is the table of patients, if it is in memory and not at `data.patients`.
        """
        self._studies = {MAIN: study}
        self._patients = patients
        # For each run, a function that returns its overrides of the main settings.
        self._variations: dict[str, Callable[[], Overrides]] = {}
        self.target_by_run = {MAIN: MAIN}
        errors = []
        for name in TARGETS:
            try:
                get_target(name).parse_config(study)  # raises if its settings are invalid
                variations = get_target(name).list_runs(study, self._has_column)
            except InputError as error:
                errors.append(str(error))
            else:
                self._variations |= variations
                self.target_by_run |= dict.fromkeys(variations, name)
        raise_if_errors(errors)

    def __getitem__(self, name: str) -> StudyConfig:
        """Return run `name`'s configuration: the main one plus its overrides, built only once."""
        if name not in self._studies:
            build_overrides = self._variations[name]
            try:
                self._studies[name] = validate_config(
                    merge_config(self["main"].model_dump(), build_overrides())
                )
            except InputError as error:
                raise InputError(f"in the settings of {name}: {error}") from None
        return self._studies[name]

    def __iter__(self) -> Iterator[str]:
        """Iterate over the run names, with the main analysis first."""
        return iter(["main", *self._variations])

    def __len__(self) -> int:
        """Return the number of runs: the main analysis and its variants."""
        return 1 + len(self._variations)

    def uses_external_data(self, run: str) -> bool:
        """Return whether `run` reads a separate data set, as external validation does.

        The answer comes from the companion analysis (target) that the run belongs to.
        """
        return run != MAIN and get_target(self.target_by_run[run]).uses_external_data

    def build_graph(self) -> JobGraph:
        """Return the graph of these runs' jobs.

        A run on external data shares no output, so that it cannot overwrite the files made from the
        study's own data.
        """
        return JobGraph(self, isolated_runs=set(filter(self.uses_external_data, self)))

    def _has_column(self, name: str) -> bool:
        """Return whether the cohort will have the column `name`.

        If the user supplies a table of patients, check its header. Otherwise, check the variables
        that will be extracted from the raw health records.
        """
        study = self["main"]
        if not study.data.patients:
            return name in {variable.name for variable in study.extraction.all_variables}
        return normalize_header(study.data.columns.get(name, name)) in self._header

    @cached_property
    def _header(self) -> set[str]:
        """The column names of the user's table of patients, without case or separators."""
        from chariot.io.formats import open_source

        data = self["main"].data
        patients = str(data.patients) if self._patients is None else self._patients
        required_columns = ["patid", "time", "event"]
        source = open_source(patients, required_columns, name="", column_mapping=data.columns)
        return set(map(normalize_header, source.header))
