"""Forking of jobs from a server process that has already imported the libraries.

A new interpreter takes over a second to import them, which would dominate a small study's run time.
Jobs are still separate processes with their own memory.

Snakemake has no hook for starting a script, so one method is patched and its version is pinned.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import tempfile
from functools import wraps
from multiprocessing.connection import wait
from threading import Lock
from typing import Any

# `Process.start` polls the other children's exit codes. If two threads poll the same child, the
# second gets 255.
EXIT_CODE_LOCK = Lock()


def enable_forkserver() -> None:
    """Start the fork server, and patch Snakemake to run Python scripts through it.

    Call this before importing Snakemake, so that the server starts up during that import.
    """
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # BLAS threads would not survive the fork
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["chariot.cli", "chariot.workflow.preloaded"])
    try:
        multiprocessing.forkserver.ensure_running()
    except OSError:
        # The server's socket cannot be created, so let Snakemake start a new interpreter per job.
        return

    from snakemake.script import PythonScript

    original_execute = PythonScript.execute_script

    @wraps(original_execute)
    def execute_script(script: Any, fname: str, edit: bool = False) -> None:
        """Run the script `fname` in a forked process, unless its rule has its own environment.

        `EXIT_CODE_LOCK` stops two threads from reading one child's exit code at the same time.
        """
        if script.conda_env or script.container_img or script.env_modules:
            return original_execute(script, fname, edit)
        process = context.Process(target=_run_script, args=(fname, script.resources.tmpdir))
        with EXIT_CODE_LOCK:
            process.start()
        wait([process.sentinel])
        with EXIT_CODE_LOCK:
            process.join()
        if process.exitcode:
            raise subprocess.CalledProcessError(process.exitcode, script.rulename)
        return None

    PythonScript.execute_script = execute_script


def _run_script(script: str, temporary_directory: str) -> None:
    """Run the Python file `script` as `__main__`, with the job's own temporary directory."""
    os.environ["TMPDIR"] = tempfile.tempdir = temporary_directory
    runpy.run_path(script, run_name="__main__")
