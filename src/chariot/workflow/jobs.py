"""The logging, thread limits and error handling shared by all workflow scripts."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chariot.directories import write_inventory
from chariot.errors import InputError
from chariot.pipeline.graph import JobGraph
from chariot.startup import configure_gc
from chariot.study.loading import validate_config
from chariot.workflow.resources import get_peak_memory_mb
from chariot.workflow.runs import RunConfigs

logger = logging.getLogger("chariot")


@contextmanager
def job_context(snakemake: Any) -> Iterator[JobGraph]:
    """Set up a Snakemake job's logging and thread limits, and yield the graph of jobs.

    - The graph has the configuration of each run: the main analysis, or a variant of it.
    - On success, write an inventory of each output directory, so that any file which a user adds
      later can be recognised.
    - On an exception, log it and exit with status 1.
    """
    start_time = time.monotonic()
    configure_gc()  # less frequent garbage collection
    os.environ["NUMBA_NUM_THREADS"] = str(snakemake.threads)
    os.environ["OMP_NUM_THREADS"] = str(snakemake.threads)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # threaded sums would vary with the core count
    console_handler = logging.StreamHandler(sys.stderr)
    console_handler.setLevel(logging.INFO)
    job_name = " ".join([snakemake.rule, *snakemake.wildcards]).strip(" /")
    console_handler.setFormatter(logging.Formatter(f"  [{job_name}] %(message)s"))
    file_handler = logging.FileHandler(snakemake.log[0], mode="w", encoding="utf-8")
    file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.handlers = [console_handler, file_handler]
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    try:
        yield RunConfigs(validate_config(snakemake.config)).build_graph()
        for directory in filter(Path.is_dir, map(Path, snakemake.output)):
            write_inventory(directory)
    except InputError as error:
        logger.error("Error: %s", error)
        sys.exit(1)
    except Exception:
        logger.exception("Failed")
        sys.exit(1)
    logger.debug(
        "Finished in %.1f s, using %.0f MB of the %s MB declared",
        time.monotonic() - start_time,
        get_peak_memory_mb(),
        snakemake.resources.mem_mb,
    )
