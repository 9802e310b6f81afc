"""Atomic output of synthetic directories and Parquet files."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from chariot.directories import check_replaceable, write_inventory
from chariot.errors import InputError
from chariot.files import SYNTHETIC_MARKER, get_temporary_path, write_atomically
from chariot.study.synthetic import SyntheticConfig

# Every path that `write_delivery` and `write_omop` can write, whatever their settings.
DELIVERY_PATTERN = r"""(?xi) SYNTHETIC\.md
    | Aurum/(synthetic|patient_observation_study)(_set\d+)?_Extract_
        (Patient|Practice|Observation|DrugIssue|Consultation)_\d{3,}\.txt(\.zip)?
    | Aurum/(download_\d+\.zip|patient_extract_log\.txt)
    | Aurum_linked/Final/Aurum_enhanced_eligibility_(January_2022|November_2024)\.txt
    | Aurum_linked/Final/(hes_(patient|primary_diag_hosp|diagnosis_hosp)|death_patient
        |patient_2019_imd|practice_imd|patient_townsend2011)_99_000001(_DM)?\.txt
    | Lookups/(\d{6}_EMIS(Medical|Product)Dictionary|Gender|PatientType|NumUnit|Region)\.txt
    | codelists/edh_sbp_medcodeid\.csv
    | (person|location|observation(_period)?|death|measurement|drug_exposure
        |(visit|condition|procedure)_occurrence|concept(_relationship|_ancestor)?)\.parquet"""


def write_synthetic_marker(config: SyntheticConfig, directory: Path) -> None:
    """Write SYNTHETIC.md, which marks `directory` as synthetic data and lists the settings used."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SYNTHETIC_MARKER).write_text(
        "Nobody in this folder is real. It was simulated with these settings:\n\n"
        f"```json\n{config.model_dump_json(indent=2)}\n```\n",
        encoding="utf-8",
    )


def require_synthetic_directory(directory: Path) -> None:
    """Raise `InputError` if `directory` is non-empty and has no synthetic marker file.

    This prevents real data from being overwritten or marked as synthetic.
    """
    if (
        directory.exists()
        and any(directory.iterdir())
        and not (directory / SYNTHETIC_MARKER).exists()
    ):
        raise InputError(
            f"{directory} contains files that the generator did not write; "
            "choose an empty or new output directory"
        )


@contextmanager
def replace_directory_atomically(directory: str | Path) -> Iterator[Path]:
    """Yield a temporary path, and move it to `directory` if the `with` block succeeds.

    Raise `InputError` first if `directory` contains files that the generator did not write.
    """
    directory = Path(directory).resolve()
    require_synthetic_directory(directory)
    check_replaceable(directory, DELIVERY_PATTERN)
    temporary_path = get_temporary_path(directory)
    shutil.rmtree(temporary_path, ignore_errors=True)
    try:
        yield temporary_path
        # List the files written, so that a later call can recognise them as safe to replace.
        write_inventory(temporary_path)
        shutil.rmtree(directory, ignore_errors=True)
        temporary_path.rename(directory)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def write_parquet(parts: Iterable[Mapping[str, pa.Table]], directory: Path) -> None:
    """Write batches of tables to `directory/NAME.parquet`, one file per table name.

    Each element of `parts` maps table names to one batch of rows.
    """
    with ExitStack() as stack:
        writers = {}
        for part in parts:
            for name, table in part.items():
                if name not in writers:
                    path = stack.enter_context(write_atomically(directory / f"{name}.parquet"))
                    writers[name] = stack.enter_context(pq.ParquetWriter(path, table.schema))
                writers[name].write_table(table)
