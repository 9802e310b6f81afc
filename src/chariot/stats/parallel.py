"""Multithreading over rows, with results that are independent of the thread count."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numba
from threadpoolctl import LibController, ThreadpoolController

MIN_CHUNK_ROWS = 20_000
REFERENCE_WIDTH = 40


def get_thread_count() -> int:
    """Return the environment variable NUMBA_NUM_THREADS, or else the number of cores."""
    default_count = numba.config.NUMBA_DEFAULT_NUM_THREADS  # type: ignore[attr-defined]
    return int(os.environ.get("NUMBA_NUM_THREADS", default_count))


def map_row_chunks[Result](
    function: Callable[[int, int], Result], row_count: int, width: int = 0, max_chunks: int = 16
) -> list[Result]:
    """Call `function(start, stop)` on chunks of rows in parallel, and return results in order.

    Chunk boundaries do not depend on the thread count, so floating-point sums are reproducible.
    `width` is the number of columns, used to estimate the workload.
    """
    # The workload is in rows, counting a row once for each `REFERENCE_WIDTH` columns.
    workload = row_count * max(width // REFERENCE_WIDTH, 1)
    # Each chunk has an overhead, so smaller inputs get fewer chunks.
    if workload < 2 * MIN_CHUNK_ROWS:
        chunk_count = 1
    elif row_count < 500_000:
        chunk_count = 2
    else:
        chunk_count = 16
    chunk_count = min(chunk_count, max_chunks)
    if chunk_count <= 1:
        return [function(0, row_count)]
    chunk_boundaries = [row_count * index // chunk_count for index in range(chunk_count + 1)]
    map_function = (
        map if get_thread_count() == 1 else _get_thread_pool(get_thread_count(), os.getpid()).map
    )
    return list(map_function(function, chunk_boundaries[:-1], chunk_boundaries[1:]))


@cache
def _get_thread_pool(thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    """Return a cached thread pool. `_process_id` is a cache key: threads do not survive a fork."""
    return ThreadPoolExecutor(thread_count)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Temporarily limit BLAS to one thread, for reproducible sums and no oversubscription."""
    thread_counts = [
        (library, count) for library in _list_blas_libraries() if (count := library.num_threads) > 1
    ]
    for library, _ in thread_counts:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in thread_counts:
            library.set_num_threads(count)


@cache
def _list_blas_libraries() -> list[LibController]:
    """Return controllers for the thread counts of the loaded linear algebra (BLAS) libraries."""
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that threadpoolctl finds it)

    return ThreadpoolController().select(user_api="blas").lib_controllers
