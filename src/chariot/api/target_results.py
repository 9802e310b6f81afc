"""The results of `chariot.run_target`, and the base class of the results of `chariot.develop`."""

import hashlib
from pathlib import Path

import pandas as pd

from chariot.cohort.prepared import PreparedCohort
from chariot.errors import InputError
from chariot.models.saving import DEVELOPED_MODEL_FILENAME
from chariot.models.study_model import StudyModel
from chariot.pipeline.main_steps import prepare_cohort
from chariot.pipeline.runners import MemoryRunner
from chariot.pipeline.step import MAIN
from chariot.progress import enable_progress_logging
from chariot.tables import ResultTables
from chariot.targets import get_report_spec, list_released_jobs
from chariot.workflow.runs import get_reported_run, get_target


class TargetResults:
    """The results of an analysis, as returned by `chariot.run_target`.

    Tables are computed on first access. They are exact: only `release` applies disclosure control.
    The results can be pickled. They contain patient data, and so does the pickle.

    Attributes
    ----------
    model : StudyModel or None
        The model that the analysis fitted, for `chariot.predict`, or None if it saves none.
    study : StudyConfig
        The complete configuration, including defaults.
    """

    def __init__(self, target: str, runner: MemoryRunner) -> None:
        """Fit the model, if the analysis named `target` has one. Tables are computed on demand.

        `runner` executes the pipeline's jobs in memory.
        """
        # A run is the main study or a variant of it. `runs` has each one's configuration.
        runs = runner.graph.runs
        self.target = target
        self._runner = runner
        self._run = get_reported_run(target, runs)
        # The jobs that produce the tables and models to export.
        self._jobs = list_released_jobs(target, runs)
        self.study = runs[self._run]
        # The model under external validation, or else the one that the analysis fits.
        self.model = runner.sources.get("model") or self._models.get(DEVELOPED_MODEL_FILENAME)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """All non-empty result tables by name, with exact values (no disclosure control)."""
        return {
            schema.name: schema.select_columns(rows)
            for schema, rows in self._all_tables.items()
            if len(rows)
        }

    @enable_progress_logging()
    def release(self, folder: str | Path) -> Path:
        """Write the tables, figures, report and any models, with disclosure control applied.

        This set of files, which is meant for sharing, is called a release.

        Parameters
        ----------
        folder : str or Path
            Output directory. It must be new, empty or an earlier release, whose files are replaced.

        Returns
        -------
        Path
            The path of ``report.html``.

        Raises
        ------
        InputError
            If `folder` contains files but is not a release, or if an external validation would
            replace the release of a developed model.
        """
        from chariot.report.ownership import has_manifest_or_marker
        from chariot.report.provenance import build_provenance, redact_digest
        from chariot.report.publishing import write_release

        folder = Path(folder)
        if folder.is_file() or (
            folder.exists() and any(folder.iterdir()) and not has_manifest_or_marker(folder)
        ):
            raise InputError(
                f"{folder} contains other files, which a release could overwrite; "
                "choose a new or empty directory"
            )
        models = self._models
        # `target` names the analysis: the main study (`MAIN`) or a companion analysis.
        if self.target != MAIN and "model.json" not in models and (folder / "model.json").exists():
            raise InputError(
                f"{folder} contains a developed model, which this release would delete; "
                "choose a new or empty directory"
            )
        cohorts = self._cohorts
        # Hash each group's prepared input tables, so that the report records which data were used.
        # `redact_digest` hides the hash of a table small enough to recover by brute force.
        digests = {
            f"prepared/{number}/{name}": redact_digest(
                hashlib.sha256(content).hexdigest(), name, len(content)
            )
            for number, cohort in enumerate(cohorts, start=1)
            for name, content in vars(cohort).items()
        }
        target_configs = {
            name: get_target(name).parse_config(self.study) for name in {self.target} - {MAIN}
        }
        provenance = build_provenance(self.study, digests, target_configs)
        report_spec = get_report_spec(self.target)
        write_release(
            report_spec,
            self._all_tables,
            models,
            self.study,
            cohorts,
            provenance,
            folder,
            main_study=None if self.target == MAIN else self._runner.graph.runs.get(MAIN),
        )
        return folder / "report.html"

    def __repr__(self) -> str:
        heading = f"{self.study.title}: {self.target}"
        estimands = [f"The model predicts the {self.model.estimand}."] if self.model else []
        return "\n".join([heading, *estimands, f"Tables: {', '.join(self.tables)}"])

    @property
    @enable_progress_logging()
    def _all_tables(self) -> ResultTables:
        """The analysis's result tables by schema, including columns that are not exported."""
        frames = self._runner.load_tables(self._jobs)
        schemas = get_report_spec(self.target).tables
        return {schema: frames[schema.name] for schema in schemas if schema.name in frames}

    @property
    def _models(self) -> dict[str, StudyModel]:
        """The models that the analysis produces, by the name of the file to export each to."""
        artifacts = (self._runner.load_artifact(job) for job in self._jobs if job.step.saves_models)
        return {name: model for models in artifacts for name, model in models.items()}

    @property
    def _cohorts(self) -> list[PreparedCohort]:
        """Each patient group's validated input tables; empty if the analysis simulates its data."""
        # `target` names the analysis: the main study (`MAIN`) or a companion analysis.
        if self.target != MAIN and get_target(self.target).generates_data:
            return []
        (job,) = self._runner.graph.list_jobs(prepare_cohort, self._run)
        return list(self._runner.load_artifact(job).values())
