"""Validation of a cohort's tables, and conversion to the form that every analysis reads.

Each group of the study gets three tables, whose content never depends on the order of the input:

patients
    In order of `patid` as text. `time` is in days, as int32 if all are whole, and `event` int8.
    Continuous variables are float64, binary ones int8 (which pandas reads as floats if some are
    missing), and categorical ones have the configured levels.
changes
    `row` (the patient's position in `patients`), `day`, `exposure` and `status`, in that order.
visits
    `row`, `day` and the predictors given, in order of day and then row, while `day` < `time`.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from chariot.cohort.inputs.cohort_tables import (
    CohortTableReader,
    open_changes_table,
    open_patients_table,
    open_visits_table,
)
from chariot.cohort.inputs.histories import read_changes, read_visits
from chariot.cohort.inputs.patient_index import read_patients
from chariot.cohort.patients import Cohort
from chariot.cohort.prepared import TABLE_NAMES, PreparedCohort
from chariot.errors import InputError, raise_if_errors
from chariot.files import write_atomically
from chariot.io.formats import TableOrPath
from chariot.study.step_configs import PreparationConfig

SAMPLE_BATCH_COUNT = 2

CohortTables = tuple[TableOrPath, TableOrPath | None, TableOrPath | None]


def prepare_cohort(tables: CohortTables, study: PreparationConfig, output_directory: Path) -> None:
    """Validate `tables`, and write `{group}/{patients,changes,visits}.parquet`.

    `tables` are the user's patients, exposure changes and visits. A group is a separately modelled
    subpopulation, such as women. Raises one `InputError` that lists every validation error.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    # Temporary patient data stays inside `output_directory`. The output files are renamed to their
    # final names only after all of them have been written.
    with TemporaryFile(dir=output_directory) as spill_file, ExitStack() as partial_files:

        def create_output_path(group: str, name: str) -> Path:
            """Return a temporary path that becomes `{group}/{name}.parquet` on success."""
            return partial_files.enter_context(
                write_atomically(output_directory / group / f"{name}.parquet")
            )

        _write_tables(tables, study, spill_file, create_output_path)


def prepare_cohort_in_memory(
    tables: CohortTables, study: PreparationConfig
) -> dict[str, PreparedCohort]:
    """Validate the patients, changes and visits `tables`, and return them as in-memory Parquet.

    The result is keyed by group: a separately modelled subpopulation, such as women.
    """
    streams = {
        (group, name): pa.BufferOutputStream() for group in study.groups for name in TABLE_NAMES
    }
    _write_tables(
        tables,
        study,
        spill_file=io.BytesIO(),
        create_sink=lambda group, name: streams[group, name],
    )
    return {
        group: PreparedCohort(*(streams[group, name].getvalue() for name in TABLE_NAMES))
        for group in study.groups
    }


def _write_tables(
    tables: CohortTables,
    study: PreparationConfig,
    spill_file: BinaryIO,
    create_sink: Callable[[str, str], Any],
) -> None:
    """Validate the patients, changes and visits `tables`, and write them as Parquet by group.

    A group is a separately modelled subpopulation, such as women. `create_sink(group, table name)`
    returns the path or stream to write to. `spill_file` is temporary storage for sorting. Raises
    one `InputError` listing every error.
    """
    errors: list[str] = []
    writers: dict[tuple[str, str], pq.ParquetWriter] = {}
    with ExitStack() as stack:
        for group, name, batch in _iter_prepared_batches(tables, study, spill_file, errors):
            if (group, name) not in writers:
                # Dictionary encoding suits columns with few distinct values, so not floats or ids.
                dictionary_columns = [
                    field.name
                    for field in batch.schema
                    if not pa.types.is_floating(field.type) and field.name not in ("patid", "row")
                ]
                writer = pq.ParquetWriter(
                    create_sink(group, name),
                    batch.schema,
                    use_dictionary=dictionary_columns,
                    write_statistics=["day"],  # speeds up reading the visits in a range of days
                )
                writers[group, name] = stack.enter_context(writer)
            writers[group, name].write_table(batch)
    raise_if_errors(errors)


def validate_cohort(
    tables: CohortTables, study: PreparationConfig, sample_only: bool
) -> tuple[list[str], dict[str, Cohort]]:
    """Return all validation errors and, if there are none, each group's cohort.

    `tables` are the patients, exposure changes and visits. A group is a separately modelled
    subpopulation, such as women. With `sample_only`, only the first rows of each table are read. If
    that omits any patients, no cohorts are returned.
    """
    errors: list[str] = []
    batches: dict[tuple[str, str], list[pa.Table]] = defaultdict(list)
    # `spill_file` is temporary storage for sorting the visits.
    with io.BytesIO() if sample_only else TemporaryFile(dir=Path()) as spill_file:
        for group, name, batch in _iter_prepared_batches(
            tables, study, spill_file, errors, sample_only
        ):
            if name != "visits":  # visits are validated, but a `Cohort` does not store them
                batches[group, name].append(batch)

    def concat_batches(group: str, name: str) -> pd.DataFrame:
        """Remove one group's table `name` from `batches`, and return it as a data frame."""
        return pa.concat_tables(batches.pop((group, name))).to_pandas(self_destruct=True)

    groups = list(dict.fromkeys(group for group, _ in batches)) if not errors else []
    return errors, {
        group: Cohort(
            concat_batches(group, "patients"),
            concat_batches(group, "changes"),
            study.model.exposures,
        )
        for group in groups
    }


def _iter_prepared_batches(
    tables: CohortTables,
    study: PreparationConfig,
    spill_file: BinaryIO,
    errors: list[str],
    sample_only: bool = False,
) -> Iterator[tuple[str, str, pa.Table]]:
    """Validate the patients, changes and visits tables, and yield (group, table name, batch).

    A group is a separately modelled subpopulation, such as women. Validation errors are appended to
    `errors`; discard the batches if there are any. `spill_file` is temporary storage for sorting,
    and `sample_only` reads only the first rows.
    """

    def open_table(
        reader: Callable[[TableOrPath, PreparationConfig], CohortTableReader],
        table: TableOrPath | None,
        *header: str,
    ) -> CohortTableReader:
        """Open `table`, or an empty table with `header` if it is None or cannot be opened."""
        try:
            if table is not None:
                return reader(table, study)
        except InputError as error:
            errors.append(str(error))
        return reader(pd.DataFrame(columns=["patid", *header]), study)

    patients_table, changes_table, visits_table = tables
    patients = open_table(open_patients_table, patients_table)
    is_patients_table_open = not errors
    changes = open_table(open_changes_table, changes_table, "day", "exposure", "status")
    visits = open_table(partial(open_visits_table, patients=patients), visits_table, "day")
    for reader in (patients, changes, visits):
        reader.max_batch_count = SAMPLE_BATCH_COUNT if sample_only else None
    patient_index, patient_batches = read_patients(patients, study)
    groups = list(study.groups)
    batch_iterators = (
        patient_batches,
        read_changes(changes, patient_index, study),
        read_visits(visits, patient_index, study, spill_file),
    )
    for name, batches in zip(TABLE_NAMES, batch_iterators, strict=True):
        pa.default_memory_pool().release_unused()  # memory from the previous table
        for group_index, batch in batches:
            is_valid = not (errors or patients.errors or changes.errors or visits.errors)
            if is_valid and patient_index.is_complete:  # complete if every patient was read
                yield groups[group_index], name, batch
    # If the patients table could not be opened, omit the errors of its empty substitute.
    errors += [
        *(patients.errors if is_patients_table_open else ()),
        *changes.errors,
        *visits.errors,
    ]
