"""Time cohort extraction from raw health records (CPRD Aurum or OMOP), against parsing alone.

python benchmarks/extraction.py [--people 100000] [--unlisted 470] [--delivery DIRECTORY]
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import duckdb
import pandas  # noqa: F401  keeps pyarrow's lazy import of pandas out of the timings
from measurement import run_in_subprocess, time_call

from chariot.extract.database import to_sql_literal
from chariot.extract.pipeline import extract
from chariot.extract.sources.aurum.delivery import find_delivery
from chariot.study.loading import load_study

TARGET_TIME_RATIO = 1.5


def generate_records(study, delivery, threads):
    """Write synthetic raw health records to the directory `delivery`, in Aurum or OMOP format."""
    from chariot.synthetic.delivery import write_delivery
    from chariot.synthetic.omop import write_omop

    (write_omop if study.record_format == "omop" else write_delivery)(
        study.synthetic, delivery, threads
    )


def unpack_delivery(study, delivery, text_directory):
    """Unzip or symlink the raw CPRD files in the directory `delivery`, for DuckDB to read.

    `text_directory` gets one subdirectory per table.
    """
    for index, (table, file) in enumerate(find_delivery(delivery, study.extraction).parts):
        path = text_directory / table / f"{index}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        # `members` is non-empty if the file is inside a zip archive.
        if file.members:
            with file.open() as source, path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
        else:
            path.symlink_to(file.path.absolute())


def parse_with_duckdb(text_directory, threads):
    """Parse every file into text fields with DuckDB and discard them, as a baseline timing."""
    database = duckdb.connect(config={"threads": threads})
    database.execute("SET enable_progress_bar = false")
    for table in text_directory.iterdir():
        pattern = to_sql_literal(table / "*.txt")
        database.execute(f"""SELECT count(COLUMNS(*)) FROM read_csv({pattern},
            delim = '\t', header = true, quote = '', escape = '', all_varchar = true)""").fetchall()


def run_extraction(study, delivery, threads):
    """Extract the cohort from the raw records in `delivery`, and discard the output."""
    with tempfile.TemporaryDirectory() as directory:
        extract(study, delivery, Path(directory), threads)


def measure_seconds(function, *arguments):
    return time_call(lambda: function(*arguments))[0]


def main():
    """Generate raw records if none are given, and print the time and memory of each extraction."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--people", type=int, default=100_000)
    parser.add_argument("--unlisted", type=int, default=470, help="extra records per person")
    parser.add_argument("--delivery", type=Path, help="by default one is generated")
    parser.add_argument("--memory-limit", default="4GB")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    extraction = {"memory_limit": options.memory_limit, "codelists": {"portable": True}}
    # Layout of the raw files. "Unlisted" records have clinical codes that the study does not use.
    delivery_config = {
        "unlisted_records": options.unlisted,
        "people_per_set": 10_000,
        "packaging": "text",
    }
    study = load_study(
        {
            "synthetic": {"people": options.people, "delivery": delivery_config},
            "extraction": extraction,
        }
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        delivery = options.delivery or Path(temporary_directory, "delivery")
        if not options.delivery:
            run_in_subprocess(generate_records, study, delivery, options.threads)
        text_directory = Path(temporary_directory, "plain")
        unpack_delivery(study, delivery, text_directory)
        total_bytes = sum(path.stat().st_size for path in text_directory.glob("*/*"))
        results = {
            "bare DuckDB parse": run_in_subprocess(
                measure_seconds, parse_with_duckdb, text_directory, options.threads
            ),
            "chariot": run_in_subprocess(
                measure_seconds, run_extraction, study, delivery, options.threads
            ),
        }
        if not options.delivery:
            export = Path(temporary_directory, "omop")
            synthetic = {"people": options.people, "write": "omop"}
            study = load_study({"synthetic": synthetic, "extraction": extraction})
            run_in_subprocess(generate_records, study, export, options.threads)
            results["from OMOP Parquet"] = run_in_subprocess(
                measure_seconds, run_extraction, study, export, options.threads
            )
    print(f"Extraction of {total_bytes / 1e6:,.0f} MB of text, on {options.threads} threads")
    for name, (seconds, peak_gb) in results.items():
        print(f"  {name:18} {seconds:7.1f} s {peak_gb:5.2f} GB")
    (parse_seconds, _), (chariot_seconds, _), *_ = results.values()
    print(
        f"  {chariot_seconds / parse_seconds:.1f} times the parse; "
        f"the target is at most {TARGET_TIME_RATIO}"
    )


if __name__ == "__main__":
    main()
