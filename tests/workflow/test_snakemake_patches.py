"""The two patches of Snakemake's internals still apply to the pinned version, and take effect."""

import hashlib
import inspect
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from snakemake.jobs import Reason
from snakemake.script import PythonScript

ROOT = Path(__file__).parents[2]

SNAKEFILE = """
rule record_imports:
    output: "output.txt"
    script: "job.py"
"""
# A job has imported `preloaded` only if it was forked from the server.
JOB_SCRIPT = """
import sys
with open(snakemake.output[0], "w") as file:
    file.write(str("chariot.workflow.preloaded" in sys.modules))
"""
FORKSERVER_PATCH = "from chariot.workflow.forkserver import *; enable_forkserver()"
METADATA_PATCH = "from chariot.workflow.metadata import *; rerun_jobs_without_metadata()"

# Runs 60 empty jobs from 6 threads, and prints how many returned. A nonzero exit status raises.
CONCURRENT_JOBS_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from chariot.workflow.forkserver import enable_forkserver

enable_forkserver()
from snakemake.script import PythonScript

rule = SimpleNamespace(
    conda_env=None, container_img=None, env_modules=None, rulename="empty",
    resources=SimpleNamespace(tmpdir="."),
)
with ThreadPoolExecutor(6) as pool:
    print(len(list(pool.map(PythonScript.execute_script, [rule] * 60, ["job.py"] * 60))))
"""


@pytest.fixture
def workflow_directory(tmp_path):
    """A directory containing a workflow with one Python job."""
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    (tmp_path / "job.py").write_text(JOB_SCRIPT)
    return tmp_path


def run_snakemake(directory, patch_code=""):
    """Run `patch_code` and then Snakemake in a new interpreter, and return the job's output."""
    code = f"{patch_code}\nfrom snakemake.cli import main; main(['--cores', '1'])"
    subprocess.run([sys.executable, "-c", code], cwd=directory, check=True)
    return (directory / "output.txt").read_text()


def test_installed_snakemake_is_the_pinned_version():
    requirement = f"snakemake=={version('snakemake')}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert requirement in project["dependencies"]
    for name in ("environment.yml", "requirements.lock"):
        assert requirement in (ROOT / name).read_text(encoding="utf-8").split()


@pytest.mark.parametrize(
    ("patched_class", "method_name", "expected_digest"),
    [
        (PythonScript, "execute_script", "f8f5d2f25a6908fe"),
        (Reason, "__bool__", "4ada2bfa1a0cca0f"),
    ],
)
def test_patched_method_is_unchanged(patched_class, method_name, expected_digest):
    """`expected_digest` is a prefix of the SHA-256 of the method's source in Snakemake."""
    source = inspect.getsource(inspect.unwrap(getattr(patched_class, method_name)))
    assert hashlib.sha256(source.encode()).hexdigest().startswith(expected_digest), (
        f"{method_name} has changed; review chariot's patch of it, then update expected_digest"
    )


def test_job_is_forked_from_the_server(workflow_directory):
    """The job outputs "True" if it has a module that only the fork server imports in advance."""
    assert run_snakemake(workflow_directory, FORKSERVER_PATCH) == "True"


def test_output_without_metadata_is_rerun_only_with_the_patch(workflow_directory):
    """The patch reruns a job if Snakemake has no record (metadata) of how its output was made.

    The metadata are in .snakemake. The text "not rerun" stays in output.txt until the job reruns.
    """
    run_snakemake(workflow_directory)
    (workflow_directory / "output.txt").write_text("not rerun")
    assert run_snakemake(workflow_directory, METADATA_PATCH) == "not rerun"
    shutil.rmtree(workflow_directory / ".snakemake")
    assert run_snakemake(workflow_directory) == "not rerun"
    assert run_snakemake(workflow_directory, METADATA_PATCH) != "not rerun"


def test_concurrent_forked_jobs_all_report_success(tmp_path):
    """The script runs job.py 60 times from 6 threads, and prints how many runs succeeded."""
    (tmp_path / "job.py").write_text("import os; os._exit(0)")
    argv = [sys.executable, "-c", CONCURRENT_JOBS_SCRIPT]
    process = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.split() == ["60"], process.stderr
