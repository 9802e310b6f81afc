"""Writer of the synthetic Aurum population in the OMOP Common Data Model, version 5.4."""

from functools import partial
from pathlib import Path

import pyarrow as pa

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.cohort import map_in_threads, split_range
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.omop.events import build_event_tables
from chariot.synthetic.omop.persons import build_location_table, build_person_tables
from chariot.synthetic.omop.vocabulary import SyntheticVocabulary
from chariot.synthetic.output import (
    replace_directory_atomically,
    write_parquet,
    write_synthetic_marker,
)

BATCH_SIZE = 12_500


def write_omop(settings: SyntheticConfig, folder: str | Path, threads: int = 1) -> None:
    """Write a synthetic cohort as OMOP CDM 5.4 tables, one Parquet file per table.

    The patients are those of ``write_delivery``. The directory appears only when it is complete.

    Parameters
    ----------
    settings : SyntheticConfig
        The ``synthetic`` section of a study.
    folder : str or Path
        Output directory. An earlier synthetic export there is replaced.
    threads : int, default 1
        Number of batches to simulate concurrently. It does not affect the output.

    Raises
    ------
    InputError
        If ``folder`` contains files that the generator did not write.
    """
    vocabulary = SyntheticVocabulary()
    batches = split_range(range(settings.people), BATCH_SIZE)
    with replace_directory_atomically(folder) as temporary_path:
        write_parquet(
            [vocabulary.build_tables() | {"location": build_location_table(settings)}],
            temporary_path,
        )
        write_parquet(
            map_in_threads(partial(_build_batch_tables, settings, vocabulary), batches, threads),
            temporary_path,
        )
        write_synthetic_marker(settings, temporary_path)


def _build_batch_tables(
    config: SyntheticConfig, vocabulary: SyntheticVocabulary, serial_numbers: range
) -> dict[str, pa.Table]:
    """Simulate one batch of people, and return their OMOP person and event tables by name."""
    patients = PatientRegister.from_config(config, serial_numbers)
    return build_person_tables(patients, vocabulary) | build_event_tables(patients, vocabulary)
