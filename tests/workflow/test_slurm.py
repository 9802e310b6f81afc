"""The cause of a Slurm job's failure is shown. Slurm's executables are mocks."""

import os

import pytest

from chariot.files import RESOURCE_DIRECTORY

pytest.importorskip("snakemake_executor_plugin_slurm")

# Fails with `$SUBMISSION_ERROR` if set. Otherwise writes `$JOB_LOG` to the --output path, as the
# job would, and prints the job id, 7.
MOCK_SBATCH = """
[ -z "$SUBMISSION_ERROR" ] || { echo "$SUBMISSION_ERROR" >&2; exit 1; }
while [ "$1" != --output ]; do shift; done
echo "$JOB_LOG" > "$(echo "$2" | sed s/%j/7/)"
echo 7
"""
MOCK_EXECUTABLES = {
    "sbatch": MOCK_SBATCH,
    "sacct": 'case "$*" in *JobIdRaw,State*) echo "7|$JOB_STATE";; esac',
    "sinfo": "echo 'main*'",
    **dict.fromkeys(["squeue", "scontrol", "sacctmgr", "scancel", "sshare", "srun"], ""),
}
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."


@pytest.mark.parametrize(
    ("environment", "expected_fragments"),
    [
        ({"JOB_STATE": "OUT_OF_MEMORY"}, ["'OUT_OF_MEMORY'", "generate_tables:mem_mb="]),
        ({"JOB_STATE": "TIMEOUT"}, ["'TIMEOUT'", "generate_tables:runtime="]),
        ({"JOB_STATE": "FAILED", "JOB_LOG": OOM_KILL}, [OOM_KILL, "generate_tables:mem_mb="]),
        ({"SUBMISSION_ERROR": "Invalid account"}, ["Invalid account"]),
    ],
    ids=["out_of_memory", "timeout", "oom_kill_in_job_log", "submission_error"],
)
def test_slurm_failure_cause_is_printed_to_stderr(
    tmp_path, run_chariot, environment, expected_fragments
):
    """`environment` tells the mock Slurm commands how the job `generate_tables` should fail.

    The output must give the cause and, for memory or time limits, the setting to raise.
    """
    for name, script in MOCK_EXECUTABLES.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    result = run_chariot(
        *("run", "data/synthetic/main/tables/patients.parquet", "-d", tmp_path / "study"),
        *("--profile", RESOURCE_DIRECTORY / "profiles/slurm", "--seconds-between-status-checks", 1),
        *("--slurm-init-seconds-before-status-checks", 1),
        env=os.environ | environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        timeout=180,
    )
    assert result.returncode
    assert "generate_tables failed" in result.stderr
    for fragment in expected_fragments:
        assert fragment in result.stderr
