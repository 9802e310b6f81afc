"""Writer of a synthetic CPRD Aurum delivery (raw data extract) of the simulated cohort."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from chariot.study.synthetic import DeliveryFormat, SyntheticConfig
from chariot.synthetic.cohort import map_in_threads, split_range
from chariot.synthetic.delivery.files import (
    ISO,
    MONTH_FIRST,
    YEAR_FIRST,
    Columns,
    TextDialect,
    format_part_name,
    order_columns,
    write_part,
)
from chariot.synthetic.delivery.linked import build_linked_tables
from chariot.synthetic.delivery.patient_register import PatientRegister
from chariot.synthetic.delivery.primary_care import (
    ISSUE_DAYS,
    simulate_drug_issues,
    simulate_observations,
)
from chariot.synthetic.delivery.registrations import build_patient_table, build_practice_tables
from chariot.synthetic.delivery.vocabulary import iter_reference_files
from chariot.synthetic.output import replace_directory_atomically, write_synthetic_marker

PRIMARY_CARE_DIRECTORY, LINKED_DIRECTORY = "Aurum", "Aurum_linked/Final"
TABLE_COLUMNS = {
    "Observation": "patid consid pracid obsid obsdate enterdate staffid parentobsid medcodeid "
    "value numunitid obstypeid numrangelow numrangehigh probobsid",
    "DrugIssue": "patid issueid pracid probobsid drugrecid issuedate enterdate staffid prodcodeid "
    "dosageid quantity quantunitid duration estnhscost",
}
CONSTANT_COLUMNS = {
    "obstypeid": "10",
    "dosageid": "0123456789ABCDEF" * 4,
    "quantity": "28",
    "duration": str(ISSUE_DAYS),
    "estnhscost": "1.25",
}
UNRELATED_FILES = {
    "synthetic_Extract_Consultation_001.txt": b"patid\tconsid\tpracid\tconsdate\r\n",
    "patient_extract_log.txt": b"The extract finished.\r\n",
}


def write_delivery(settings: SyntheticConfig, folder: str | Path, threads: int = 1) -> None:
    """Write a synthetic cohort as the raw files of a CPRD Aurum delivery.

    A delivery is a raw data extract. It includes lookups, linked hospital, death and deprivation
    data, and patients whom the extraction excludes. It is written one batch ("set") of patients at
    a time, and the directory appears only when it is complete.

    Parameters
    ----------
    settings : SyntheticConfig
        The ``synthetic`` section of a study. ``settings.delivery`` sets the file format.
    folder : str or Path
        Output directory. An earlier synthetic delivery there is replaced.
    threads : int, default 1
        Number of sets to simulate concurrently. It does not affect the output.

    Raises
    ------
    InputError
        If ``folder`` contains files that the generator did not write.
    """
    with replace_directory_atomically(folder) as temporary_path:
        _write_files(settings, temporary_path, threads)


def _write_files(config: SyntheticConfig, directory: Path, threads: int) -> None:
    """Write a synthetic CPRD data extract to `directory`, one batch ("set") of patients at a time.

    The extract has lookup files, primary care files, and linked hospital, death and deprivation
    files. `traps` enables deliberate data anomalies that test the extraction.
    """
    file_format = config.delivery
    files = dict(iter_reference_files(file_format))
    if file_format.traps.misleading_names:
        files |= {
            f"{PRIMARY_CARE_DIRECTORY}/{name}": content for name, content in UNRELATED_FILES.items()
        }
    for part, table in enumerate(build_practice_tables(config), start=1):
        name = format_part_name(file_format, set_number=None, table="Practice", part=part)
        files[f"{PRIMARY_CARE_DIRECTORY}/{name}"] = TextDialect().format_file(table)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)

    (directory / LINKED_DIRECTORY).mkdir(parents=True)
    dialect = _select_linked_dialect(file_format)
    sets = split_range(range(config.people), file_format.people_per_set)
    # Each set writes its own primary care files, and returns its rows of the linked tables.
    write_set = partial(_write_set, config, directory / PRIMARY_CARE_DIRECTORY)
    for linked_tables in map_in_threads(write_set, sets, threads):
        for name, table in linked_tables.items():
            with (directory / LINKED_DIRECTORY / name).open("ab") as file:
                has_header = file.tell() > 0
                file.write(dialect.format_rows(table) if has_header else dialect.format_file(table))
    # Add a file that identifies the data as synthetic.
    write_synthetic_marker(config, directory)


def _write_set(
    config: SyntheticConfig, directory: Path, serial_numbers: range
) -> dict[str, Columns]:
    """Simulate one batch of patients (a CPRD "set"), and write its primary care files.

    `serial_numbers` identify the patients. Each table is split into numbered files ("parts").
    `traps` enables deliberate data anomalies.

    Return the batch's hospital, death and deprivation tables, for the caller to write.
    """
    file_format = config.delivery
    patients = PatientRegister.from_config(config, serial_numbers)
    set_number = 1 + serial_numbers.start // file_format.people_per_set
    write_set_part = partial(write_part, file_format, directory, set_number)
    patient_text = _select_dialect(file_format, part=1).format_file(build_patient_table(patients))
    write_set_part("Patient", part=1, text=patient_text)
    for table, build_records in (
        ("Observation", simulate_observations),
        ("DrugIssue", simulate_drug_issues),
    ):
        records = build_records(patients)
        for part, rows in enumerate(records.split_into_parts(file_format.rows_per_part), start=1):
            columns = order_columns(
                TABLE_COLUMNS[table], {**CONSTANT_COLUMNS, **records.build_file_columns(rows)}
            )
            dialect = _select_dialect(file_format, part)
            if file_format.traps.month_first_dates and (table, part) == ("Observation", 1):
                dialect = replace(dialect, date_format=MONTH_FIRST)
            write_set_part(table, part, dialect.format_file(columns))
        # Two anomalies need an extra, header-only part. With `missing_part`, `write_part` omits
        # part 1, and the omission can be detected only if a later part exists.
        if set_number == 1 and (
            file_format.traps.header_only_part or file_format.traps.missing_part
        ):
            write_set_part(table, part + 1, TextDialect().format_header(columns))
    return build_linked_tables(patients)


def _select_dialect(delivery: DeliveryFormat, part: int) -> TextDialect:
    """Return the text format (line endings, date format, etc.) of file number `part` of a table.

    The deliberate format anomalies in `delivery.traps` apply to odd-numbered files only, so that
    the files of one data extract differ.
    """
    dialect = TextDialect()
    if part % 2 and delivery.traps.other_text_forms:
        dialect = TextDialect(line_end="\n", missing_text="NA", uppercase_with_bom=True)
    return (
        replace(dialect, date_format=ISO)
        if part % 2 and delivery.traps.mixed_date_formats
        else dialect
    )


def _select_linked_dialect(delivery: DeliveryFormat) -> TextDialect:
    """Return the text format of the linked (hospital, death and deprivation) files.

    They follow the format of a table's first file. In CPRD's 2024 file layout, dates are year-first
    unless the deliberate anomaly `traps.mixed_date_formats` is enabled.
    """
    dialect = _select_dialect(delivery, 1)
    is_default_format = delivery.layout == 2021 or delivery.traps.mixed_date_formats
    return dialect if is_default_format else replace(dialect, date_format=YEAR_FIRST)
