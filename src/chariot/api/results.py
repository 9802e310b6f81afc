"""The result object of `chariot.develop` and `chariot.validate`."""

from collections.abc import Callable, Sequence
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.api.target_results import TargetResults
from chariot.cohort.patients import format_group_label
from chariot.errors import InputError
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.performance import ESTIMATE_COLUMNS
from chariot.models.horizons import parse_horizons
from chariot.models.study_model import StudyModel
from chariot.pipeline.groups import load_group
from chariot.pipeline.main_steps import validate_model
from chariot.pipeline.step import MAIN
from chariot.progress import enable_progress_logging
from chariot.study.horizons import format_horizon
from chariot.tables import TableSchema, concat_frames
from chariot.validation.designs import DESIGNS, Refits
from chariot.validation.external import get_group_equation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VALIDATION_STEP_NAMES = ("validate_model", "validate_externally")
INCIDENCE_SUFFIX = (
    "_cumulative_incidence"  # ends the name of a measure that allows for competing events
)


class Results(TargetResults):
    """A risk model and its validation, as returned by `chariot.develop` or `chariot.validate`.

    Tables are computed on first access. They are exact: only `release` applies disclosure control.
    The results can be pickled. They contain patient data, and so does the pickle.

    Attributes
    ----------
    model : StudyModel
        The model, for `chariot.predict` and `chariot.validate`. Neither it nor the file written by
        ``model.save(path)`` is disclosure-controlled, so share only a release's ``model.json``.
    study : StudyConfig
        The complete configuration, including defaults.
    """

    model: StudyModel

    @property
    def measures(self) -> pd.DataFrame:
        """Performance estimates with 95% confidence limits, by group, horizon and measure.

        The column ``years`` is NaN for measures computed over the whole follow-up. If a model of
        net risk is validated in data with competing events, the measures
        ``observed_cumulative_incidence`` and ``observed_over_expected_cumulative_incidence`` allow
        for those events.
        """
        frames = [
            self._get_validation_table(schemas.PERFORMANCE),
            self._get_validation_table(schemas.FURTHER_PERFORMANCE),
        ]
        if len(incidence := self._get_validation_table(schemas.INCIDENCE_PERFORMANCE)):
            frames.append(incidence.assign(measure=incidence["measure"] + INCIDENCE_SUFFIX))
        rows = concat_frames(frames)
        rows = rows.sort_values("years", kind="stable", ignore_index=True)
        return rows[["group", "years", "measure", *ESTIMATE_COLUMNS, "patients", "events", "note"]]

    @property
    def coefficients(self) -> pd.DataFrame:
        """The outcome's log hazard ratios, pooled over imputations, with 95% confidence limits.

        There is one row per term and separately modelled group of patients, such as one sex.
        """
        return self._tabulate_coefficients(regression_index=0)

    @property
    def competing_coefficients(self) -> pd.DataFrame:
        """The same as `coefficients`, for the competing event; empty if that is not modelled."""
        return self._tabulate_coefficients(regression_index=1)

    def _tabulate_coefficients(self, regression_index: int) -> pd.DataFrame:
        """Tabulate the coefficients of the outcome (index 0) or the competing event (index 1)."""
        frames = [pd.DataFrame(columns=["group", "term", *ESTIMATE_COLUMNS])]
        for name, equation in self.model.equations.items():
            if regression_index < len(equation.regressions):
                regression = equation.regressions[regression_index]
                terms = regression.terms.column_names
                # Each row of the identity matrix is a contrast that selects one coefficient.
                estimates = regression.pool_estimable_contrasts(np.eye(len(terms)))
                columns = dict(zip(ESTIMATE_COLUMNS, estimates, strict=True))
                frames.append(pd.DataFrame({"group": name, "term": terms, **columns}))
        return concat_frames(frames)

    def plot_calibration(self, years: float | None = None) -> Figure:
        """Plot observed against predicted risk, with a histogram of the predicted risks.

        Parameters
        ----------
        years : float, optional
            Prediction horizon. Defaults to the longest horizon that has estimates.

        Returns
        -------
        matplotlib.figure.Figure

        Raises
        ------
        InputError
            If there are no estimates at `years`.
        """
        from chariot.metrics.plots import plot_calibration_with_histogram

        plotted_schemas = (
            schemas.CALIBRATION_GROUPS,
            schemas.CALIBRATION_CURVE,
            schemas.RISK_DISTRIBUTION,
            schemas.PERFORMANCE,
        )
        return self._plot_at_horizon(plot_calibration_with_histogram, plotted_schemas, years)

    def plot_decision_curve(self, years: float | None = None) -> Figure:
        """Plot net benefit against the risk threshold.

        Parameters
        ----------
        years : float, optional
            Prediction horizon. Defaults to the longest horizon that has estimates.

        Returns
        -------
        matplotlib.figure.Figure

        Raises
        ------
        InputError
            If there are no estimates at `years`.
        """
        from chariot.report.figures.calibration import plot_decision_curves

        return self._plot_at_horizon(plot_decision_curves, (schemas.DECISION_CURVE,), years)

    def serve(self, port: int = 8000) -> None:
        """Serve the risk calculator on the loopback interface until interrupted.

        Parameters
        ----------
        port : int, default 8000
            TCP port; 0 selects a free port.
        """
        from chariot.app.server import run_server

        run_server(self.model, port)

    def predict_validation_patients(self, group: str) -> tuple[pd.DataFrame, list[EvaluationData]]:
        """Return one `group`'s validation patients, and their out-of-sample risks by imputation.

        The patients have the columns `patid`, `time` and `event`.
        """
        (job,) = validate_model.list_jobs(self._runner.graph.runs, MAIN, group)
        config, inputs = self._runner.build_arguments(job)
        data = load_group(config, inputs)
        folds = [fit for batch in inputs.load_artifacts("refit_folds") for fit in batch]
        patients = data.read_imputed("validation", ["patid"]).observed.patients
        samples = DESIGNS[config.split.design].predict(data, Refits(folds))
        return patients[["patid", "time", "event"]], samples

    def __repr__(self) -> str:
        table = self._display_table.to_string(index=False, float_format="{:.4g}".format)
        return "\n".join([*self._headings, table, *self._notes])

    def _repr_html_(self) -> str:
        """Return the HTML that Jupyter displays: a heading, the performance table and notes."""
        table = self._display_table.to_html(index=False, float_format="{:.4g}".format)
        headings = "".join(f"<p>{escape(line)}</p>" for line in self._headings)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._notes)
        return f"{headings}{table}{notes}"

    @property
    def _notes(self) -> list[str]:
        """The warnings from model fitting, and the number of patients with no predicted risk.

        A published ("released") model gives no risk if disclosure control withheld a coefficient
        that the patient needs.
        """
        notes = [
            f"{format_group_label(self.study, group)}: {caveat.text}."
            for group in self.study.groups
            for caveat in get_group_equation(self.model, self.study, group).caveats
        ]
        # In an external validation, this table counts patients by category (the column `who`).
        patient_counts = self._get_validation_table(schemas.OVERLAP)
        for row in patient_counts.itertuples():
            if row.who == schemas.WITHOUT_RISK and row.patients:
                notes.append(
                    f"{row.group}: the released model gives no risk to {row.patients:,} patients, "
                    "who were left out."
                )
            elif row.who.startswith(schemas.LEFT_OUT_PREFIX) and row.patients:
                reason = row.who.removeprefix(schemas.LEFT_OUT_PREFIX)
                notes.append(f"{row.group}: {row.patients:,} patients were left out: {reason}.")
        return notes + self._list_competing_event_notes() + self._list_cluster_notes()

    def _list_cluster_notes(self) -> list[str]:
        """Return a note on the bias of overall measures, if clusters were left out in turn."""
        if self._get_validation_table(schemas.POOLED_CLUSTERS).empty:
            return []
        return [
            "If a few clusters differ in risk, the C statistic and slope above are too low. "
            f'Report the values in tables["{schemas.POOLED_CLUSTERS.name}"].'
        ]

    def _list_competing_event_notes(self) -> list[str]:
        """Return a note wherever observed net risk materially exceeds the cumulative incidence."""
        from chariot.report.warnings import HIGH_OVERESTIMATION_PERCENT

        estimates = self.measures.set_index(["group", "years", "measure"])["estimate"].to_dict()
        notes = []
        for (group, years, measure), incidence_ratio in estimates.items():
            if measure == f"observed_over_expected{INCIDENCE_SUFFIX}":
                net_ratio = estimates[group, years, "observed_over_expected"]
                if net_ratio > incidence_ratio * (1 + HIGH_OVERESTIMATION_PERCENT / 100):
                    notes.append(
                        f"{group}: at {format_horizon(years)}, observed/expected is "
                        f"{incidence_ratio:.2f} against the cumulative incidence, which allows for "
                        f"competing events, but {net_ratio:.2f} against net risk."
                    )
        return notes

    @property
    def _headings(self) -> list[str]:
        """The model's title with the validation design, such as bootstrap, and its estimand."""
        design = self.study.split.design if self.target == MAIN else "external"
        design_name = "cross-validation" if design == "cross_validation" else f"{design} validation"
        return [
            f"{self.model.title}: {design_name}",
            f"The model predicts the {self.model.estimand}.",
        ]

    @property
    def _display_table(self) -> pd.DataFrame:
        """The performance measures to display: those that apply at a prediction horizon."""
        measures = self.measures.drop(columns="standard_error")
        if self.study.model.is_binary:  # a binary outcome has no horizon
            return measures.drop(columns="years")
        measures = measures.dropna(subset="years")
        if (measures["years"] % 1).any():  # show "30 days" instead of 0.08214
            labels = measures["years"].map(format_horizon)
            return measures.assign(years=labels).rename(columns={"years": "horizon"})
        return measures

    @enable_progress_logging()
    def _get_validation_table(self, schema: TableSchema) -> pd.DataFrame:
        """Return a table of the validation step, running only that step; empty if it has none."""
        jobs = [job for job in self._jobs if job.step.name in VALIDATION_STEP_NAMES]
        return self._runner.load_tables(jobs).get(schema.name, pd.DataFrame())

    def _plot_at_horizon(
        self,
        plot: Callable[..., Figure | None],
        table_schemas: Sequence[TableSchema],
        years: float | None,
    ) -> Figure:
        """Call `plot` on the rows for the horizon `years` (default: the longest) of some tables.

        `table_schemas` identifies the validation tables to pass to `plot`, in argument order.
        """
        from chariot.plotting import use_journal_style

        frames = [
            schema.select_columns(self._get_validation_table(schema)) for schema in table_schemas
        ]
        years = parse_horizons(years)[0] if years else frames[0]["years"].max()
        # `isin` matches NaN, which is the horizon of a binary outcome.
        frames = [frame[frame["years"].isin([years])] for frame in frames]
        with use_journal_style():
            if frames[0].empty or (figure := plot(*frames)) is None:
                raise InputError(
                    "there are no estimates to plot at this horizon; "
                    "see the `years` and `note` columns of `measures`"
                )
            return figure
