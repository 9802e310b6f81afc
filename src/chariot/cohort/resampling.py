"""What imputation chains, folds and bootstrap samples share: limits, and running in parallel."""

import sys
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

from chariot.processes import run_tasks
from chariot.progress import track_progress
from chariot.stats.parallel import MIN_CHUNK_ROWS, get_thread_count
from chariot.study.analysis import MAX_RESAMPLE_ITERATIONS
from chariot.study.step_configs import ChainConfig, DescriptionConfig

MIN_PARALLEL_SECONDS = 0.5  # less work than this does not repay starting processes


def limit_iterations[Config: DescriptionConfig](study: Config) -> Config:
    """Return `study` with at most `MAX_RESAMPLE_ITERATIONS` iterations of imputation."""
    iterations = min(study.imputation.iterations, MAX_RESAMPLE_ITERATIONS)
    return study.replace_fields(imputation=study.imputation.replace_fields(iterations=iterations))


def iter_task_results[Result](
    tasks: Sequence[Callable[[], Result]], patient_count: int, study: ChainConfig, description: str
) -> Iterator[Result]:
    """Yield the results of independent `tasks` in order, using processes if that is faster.

    The first task runs alone, which loads the compiled kernels once and measures a task's duration.
    """
    if not tasks:
        return
    start_time = perf_counter()
    first_result = tasks[0]()
    remaining_seconds = (perf_counter() - start_time) * (len(tasks) - 1)
    yield first_result
    del first_result  # an imputation of a large cohort takes much memory
    if (
        remaining_seconds >= MIN_PARALLEL_SECONDS
        and patient_count < 2 * MIN_CHUNK_ROWS  # a task on more patients already uses every thread
        # Forking is unsafe on other systems, and after LightGBM has started its threads.
        and sys.platform == "linux"
        and study.imputation.method != "miceforest"
    ):
        yield from run_tasks(tasks[1:], get_thread_count(), description)
    else:
        yield from (task() for task in track_progress(tasks[1:], description))
