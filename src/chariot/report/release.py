"""Writing and reading released tables: CSV files that have passed disclosure control.

Tables written by version 0.1.0 are converted in memory, and their files are never rewritten. In
that version, smooth calibration curves and most measures used all follow-up but were not labelled
as such.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from chariot.analyses.schemas import CORRECTION, DESIGN
from chariot.analyses.term_labels import TermFormatter
from chariot.cohort.patients import Cohort, format_group_label
from chariot.cohort.split import split_patients
from chariot.disclosure.primary import suppress_and_round
from chariot.errors import InputError
from chariot.files import write_atomically
from chariot.io.csv_writer import FORMULA_ESCAPE_PATTERN, write_csv
from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX, METRIC_LABELS
from chariot.report.specs import ReportSpec, TableMapping
from chariot.report.terminology import get_terminology
from chariot.stats.disclosure_rules import round_significant
from chariot.study import StudyConfig
from chariot.study.cohort import Predictor
from chariot.tables import ResultTables, TableSchema

DISPLAY_DIGITS, COMPUTATION_DIGITS = 4, 8
# Columns of user-defined labels, which are read as text even if they look numeric.
TEXT_COLUMNS = (
    *("group", "level", "code", "item", "variable", "subgroup", "outcome", "variation", "score"),
    *("scenario", "population", "feature", "term", "contrast", "label", "prediction"),
    *("cluster", "effect", "model", "description"),
)
# The last column of a table derived from synthetic data. Its value is always "synthetic".
SYNTHETIC_MARKER_COLUMN = "data"

FULL_FOLLOW_UP_MEASURES = (
    "harrell_c",
    "slope",
    "observed_over_expected",
    "ici",
    "e50",
    "e90",
    "royston_d",
)
KEYS_BY_LABEL = {METRIC_LABELS[key]: key + ALL_FOLLOW_UP_SUFFIX for key in FULL_FOLLOW_UP_MEASURES}
C_DIFFERENCE_LABEL = "C less the published C"
KEY_OVERRIDES_BY_TABLE = {
    "discrimination": {"Harrell's C": "wolbers_c"},
    "score_performance": {
        "Observed/expected": "observed_over_expected",
        "Share above the threshold": "share_treated",
        C_DIFFERENCE_LABEL: KEYS_BY_LABEL["Harrell's C"],
    },
}


def require_releasable_model(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if the group has fewer development events than `disclosure.threshold`.

    `group` names the patients in `cohort`, such as women. Disclosure control would withhold every
    parameter of a model with so few events.
    """
    threshold = study.disclosure.threshold
    if cohort.event[split_patients(cohort.patients, study).is_development].sum() < threshold:
        raise InputError(
            f"{format_group_label(study, group)}: the development data have fewer than {threshold} "
            "events (disclosure.threshold), so the whole model would be withheld"
        )


def write_release_tables(
    report_spec: ReportSpec, results: ResultTables, study: StudyConfig, tables_directory: Path
) -> None:
    """Suppress small counts in each table of `report_spec`, round it and write it as CSV.

    A table is normally taken from `results`, which have exact counts. Its specification may instead
    give a function that computes it:

    - `aggregate` computes it from `results`.
    - `build` computes it from the tables already written, so such tables are written last.
    """
    tables_directory.mkdir(parents=True, exist_ok=True)
    released: ResultTables = {}
    for table_spec in sorted(
        report_spec.table_specs, key=lambda table_spec: table_spec.build is not None
    ):
        table = table_spec.table
        if table_spec.build:
            exact_frame = table_spec.build(study, released)
        elif table_spec.aggregate:
            exact_frame = table_spec.aggregate(study, results)
        elif (exact_frame := results.get(table)) is None and not table.is_optional:
            raise LookupError(f"no analysis produced the required table {table.name}")
        if exact_frame is None or exact_frame.empty:
            continue
        frame = suppress_and_round(exact_frame, table, study.disclosure, table_spec.derive_columns)
        if frame.empty:
            continue
        for name in frame.select_dtypes(float):
            # `table.labels` are the columns that identify a row, such as a horizon.
            needs_precision = name in (*table.labels, *table.high_precision)
            digits = COMPUTATION_DIGITS if needs_precision else DISPLAY_DIGITS
            frame[name] = frame[name].map(partial(round_significant, digits=digits))
        if table.measures:  # in the file, `measure` is the display label and `key` the identifier
            frame["key"] = frame["measure"]
            frame["measure"] = _get_measure_labels(frame["key"], table)
        write_table(frame, study.data.is_synthetic, tables_directory / f"{table.name}.csv")
        released[table] = parse_count_columns(_restore_measure_keys(frame, table), table)


def _get_measure_labels(keys: pd.Series, table: TableSchema) -> list[str]:
    """Return the display label of each performance measure, given its key such as `harrell_c`."""
    return [table.measures[key] for key in keys]


def _restore_measure_keys(frame: pd.DataFrame, table: TableSchema) -> pd.DataFrame:
    """Rename a CSV table's performance measure columns to their in-memory names.

    The identifier is `key` in the file and `measure` in memory. The display label is `measure` in
    the file and `label` in memory.
    """
    if not table.measures:
        return frame
    return frame.drop(columns="key").assign(
        measure=frame["key"], label=_get_measure_labels(frame["key"], table)
    )


def write_table(frame: pd.DataFrame, is_synthetic: bool, path: Path) -> None:
    """Write `frame` atomically as CSV, adding a marker column if the data are synthetic."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        write_csv(
            frame.assign(**{SYNTHETIC_MARKER_COLUMN: "synthetic"}) if is_synthetic else frame,
            stream,
        )


def parse_count_columns(frame: pd.DataFrame, table: TableSchema) -> pd.DataFrame:
    """Convert the count columns from text to numbers. A suppressed count becomes NaN."""
    return frame.assign(
        **{name: pd.to_numeric(frame[name], errors="coerce") for name in table.counts}
    )


@dataclass(frozen=True)
class ReleasedTables:
    """The tables read from a release directory, with counts both as text and as numbers."""

    text_tables: TableMapping  # counts as written, such as "<10"
    numeric_tables: TableMapping
    is_synthetic: bool

    @classmethod
    def from_directory(cls, report_spec: ReportSpec, tables_directory: Path) -> ReleasedTables:
        """Read the tables of `report_spec` that exist, converting any in an older format."""
        stored_tables, is_synthetic = {}, False
        for table in report_spec.tables:
            if (path := tables_directory / f"{table.name}.csv").exists():
                text_dtypes = dict.fromkeys([*table.counts, *TEXT_COLUMNS], str)
                frame = pd.read_csv(path, dtype=text_dtypes, keep_default_na=False, na_values=[""])
                # Remove the escape that stops spreadsheets from evaluating text as a formula.
                for name in frame.columns:
                    if pd.api.types.infer_dtype(frame[name]) == "string":
                        frame[name] = frame[name].str.replace(
                            FORMULA_ESCAPE_PATTERN, "", regex=True
                        )
                is_synthetic |= SYNTHETIC_MARKER_COLUMN in frame
                stored_tables[table] = frame.drop(columns=SYNTHETIC_MARKER_COLUMN, errors="ignore")
        try:
            text_tables = migrate_tables(stored_tables, report_spec.tables)
            for table, frame in text_tables.items():
                table.select_columns(frame)  # raises if a required column is missing
                text_tables[table] = _restore_measure_keys(frame, table)
        except LookupError as error:
            raise InputError(
                f"cannot read the tables in {tables_directory}, which were modified or written by "
                f"a newer version of chariot: {error}"
            ) from None
        numeric_tables = {
            table: parse_count_columns(frame, table) for table, frame in text_tables.items()
        }
        return cls(text_tables, numeric_tables, is_synthetic)

    def apply_display_labels(self, release_directory: Path) -> ReleasedTables:
        """Return a copy in which model terms show predictor labels instead of column names.

        Harrell's C is labelled as cause-specific if the model predicts cumulative incidence.
        """
        if not (provenance_path := release_directory / "provenance.json").exists():
            return self
        predictors = json.loads(provenance_path.read_bytes())["configuration"]["predictors"]
        term_formatter = TermFormatter(map(Predictor.model_validate, predictors))
        harrell_label = get_terminology(self.numeric_tables).harrell_c

        def relabel(table: TableSchema, frame: pd.DataFrame) -> pd.DataFrame:
            """Return one table with the display labels of its terms and measures."""
            if table.measures:
                labels = frame["label"].str.replace(METRIC_LABELS["harrell_c"], harrell_label)
                frame = frame.assign(label=labels)
            return term_formatter.format_table(table, frame)

        text_tables, numeric_tables = (
            {table: relabel(table, frame) for table, frame in tables.items()}
            for tables in (self.text_tables, self.numeric_tables)
        )
        return replace(self, text_tables=text_tables, numeric_tables=numeric_tables)


def migrate_tables(
    stored: Mapping[TableSchema, pd.DataFrame], tables: list[TableSchema]
) -> dict[TableSchema, pd.DataFrame]:
    """Convert result tables that were written by version 0.1.0 to the current format.

    `stored` has the tables as read from disk, and `tables` has the current schemas. A schema's
    `measures` maps each performance measure's identifier (`key`) to its display label. Version
    0.1.0 stored only the label, so the identifier is looked up from it.
    """
    # 0.1.0 lacked the column `forced`, which marks the terms exempt from variable selection.
    stored = {
        table: frame.assign(forced=False) if "forced" in set(table.labels) - set(frame) else frame
        for table, frame in stored.items()
    }
    stored = _migrate_bootstrap_design(stored)
    if all("key" in frame for table, frame in stored.items() if table.measures):
        return stored  # already in the current format
    migrated = {}
    for table, frame in stored.items():
        if "key" in table.columns:  # in these tables, `measure` has the form "label, horizon"
            frame = frame.assign(key=frame["measure"].str.split(", ").str[0].map(KEYS_BY_LABEL))
        elif table.measures:
            current_keys = {label: key for key, label in table.measures.items()}
            # Some labels had a different meaning in 0.1.0, which takes precedence.
            legacy_keys = KEYS_BY_LABEL | KEY_OVERRIDES_BY_TABLE.get(table.name, {})
            frame = frame.assign(key=frame["measure"].map(current_keys | legacy_keys))
            frame = frame.rename(columns={"smallest_count": "events"})
        # Version 0.1.0 estimated these tables over all follow-up, not up to a horizon.
        if "all_follow_up" in table.columns:
            frame = frame.assign(all_follow_up=True)
        # Add the schema's remaining columns, filled with NaN.
        migrated[table] = frame.reindex(columns=list(dict.fromkeys([*frame, *table.columns])))
    # Differences between the C statistics of risk scores now have their own table.
    tables_by_name = {table.name: table for table in tables}
    if (score_table := tables_by_name.get("score_performance")) in migrated:
        is_difference = migrated[score_table]["measure"] == C_DIFFERENCE_LABEL
        score_rows = migrated[score_table]
        migrated[tables_by_name["score_differences"]] = score_rows[is_difference]
        migrated[score_table] = score_rows[~is_difference]
    return migrated


def _migrate_bootstrap_design(stored: ResultTables) -> ResultTables:
    """Mark a bootstrap validation from before 0.2.0, whose curves and net benefit are apparent."""
    if CORRECTION not in stored or "cross_validated" in stored[CORRECTION]:
        return stored
    return stored | {
        CORRECTION: stored[CORRECTION].assign(cross_validated=float("nan")),
        DESIGN: stored[DESIGN].assign(design="apparent_bootstrap"),
    }
