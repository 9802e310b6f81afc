"""An interrupted run resumes, and gives the same output as an uninterrupted run."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count

import pytest

pytestmark = pytest.mark.slow

SETTINGS = {
    "synthetic": {"people": 12_000, "hazard_multiplier": 4},
    "imputation": {"chains": 3, "iterations": 2},
    "bootstrap": {"samples": 4},
    "validation": {"years": [10], "subgroups": []},
}


def read_release_files(directory):
    """Return the bytes of the final model and result tables of a study `directory`, by name."""
    paths = [directory.release / "model.json", *(directory.release / "tables").glob("*.csv")]
    return {path.name: path.read_bytes() for path in paths}


def start_run(directory, **options):
    """Start `chariot run` in the background, and return the process with its stderr piped."""
    directory.run("--dry-run")  # writes settings.yaml
    arguments = ["run", "--configfile", directory.path / "settings.yaml", "-d", directory.path]
    stream_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", "chariot", *arguments], **stream_options, **options
    )


def limit_file_size():
    """Make this process's writes fail beyond 9,000 bytes of a file, to simulate a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))


@pytest.fixture(scope="module")
def expected_files(create_study_directory):
    """The bytes of the final model and result tables of an uninterrupted run, by file name."""
    directory = create_study_directory(**SETTINGS)
    directory.run()
    return read_release_files(directory)


def test_run_resumes_with_identical_output_after_kill_at_each_stage(
    create_study_directory, expected_files
):
    """Restart the workflow repeatedly, killing it each time just after it completes a job."""
    directory = create_study_directory(**SETTINGS)
    for kill_count in count():
        process = start_run(directory, start_new_session=True)
        # A progress line includes the time left only after a job of this run has finished.
        if not any("left" in line and "jobs done" in line for line in process.stderr):
            break  # the run ended without starting a further job
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1 + kill_count % 4 * 0.1)  # kill 0.1 to 0.4 s into the next job
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert process.wait() == 0
    assert kill_count > 10
    assert read_release_files(directory) == expected_files


def test_run_resumes_with_identical_output_after_write_failures(
    create_study_directory, expected_files
):
    """A simulated full disk stops the workflow at each of five stages, and it resumes each time."""
    directory = create_study_directory(**SETTINGS)
    failure_count = 0
    # Each stage is named by its output path. They read the raw records, extract the cohort, prepare
    # it for analysis, impute it and fit the model.
    stages = ["scans/0", "cohort/patients.parquet", "prepared", "imputed/male/0", "fitted/male"]
    for stage in ["results/patient_level/main/" + name for name in stages]:
        process = start_run(directory, preexec_fn=limit_file_size)
        process.communicate()
        failure_count += process.returncode != 0
        directory.run(stage)  # complete this stage, so that the next run fails at the next stage
    directory.run()
    assert failure_count == len(stages)
    assert read_release_files(directory) == expected_files


def test_job_batching_does_not_change_output(create_study_directory, expected_files):
    """Results do not depend on the memory limit, or on how the work is divided into jobs.

    Here each job runs one imputation chain, or three bootstrap samples.
    """
    computing = {"chains_per_job": 1, "bootstraps_per_job": 3}
    directory = create_study_directory(
        **SETTINGS, computing=computing, extraction={"memory_limit": "1GB"}
    )
    directory.run()
    assert read_release_files(directory) == expected_files


def test_concurrent_run_in_same_directory_is_rejected(create_study_directory):
    directory = create_study_directory(**SETTINGS)
    first_process = start_run(directory, start_new_session=True)
    next(line for line in first_process.stderr if "jobs done" in line)  # wait for the first job
    second_process = directory.try_run()
    os.killpg(first_process.pid, signal.SIGKILL)
    assert "another run is using" in second_process.stderr
