"""Running independent tasks in forked processes, which inherit their data without copying it."""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from chariot.progress import track_progress

_worker_tasks: list[Callable[[], Any]] = []


def run_tasks[Result](
    tasks: Sequence[Callable[[], Result]], process_count: int, description: str
) -> list[Result]:
    """Call each of `tasks`, in up to `process_count` processes, and return the results in order.

    The results must be picklable, but the tasks need not be. `description` names the tasks in
    progress messages.
    """
    if (process_count := min(process_count, len(tasks))) <= 1:
        return [task() for task in track_progress(tasks, description)]
    context = get_context("fork")
    with ProcessPoolExecutor(process_count, context, _initialize_worker, (tasks,)) as pool:
        # Python warns about forking while threads exist. Ours are idle, in the libraries' pools.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            futures = [pool.submit(_run_task, index) for index in range(len(tasks))]
        try:
            return [future.result() for future in track_progress(futures, description)]
        finally:
            pool.shutdown(cancel_futures=True)  # after an error, skip the remaining tasks


def _initialize_worker(tasks: Sequence[Callable[[], Any]]) -> None:
    """Store `tasks` in a new worker process, and limit that process to one thread."""
    os.environ["NUMBA_NUM_THREADS"] = "1"
    _worker_tasks[:] = tasks


def _run_task(index: int) -> Any:
    """Run one of the tasks that were stored when this worker process started."""
    return _worker_tasks[index]()
