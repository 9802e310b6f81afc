"""Timing, memory measurement and table output shared by the benchmarks."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def time_call(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Return the median seconds of `function`, and its last result."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return sorted(seconds)[len(seconds) // 2], result


def read_peak_memory_gb() -> float:
    """Return this process's peak resident memory in GB; `getrusage` would include the parent's."""
    # VmHWM is Linux's peak resident set size, in units of 1,024 bytes.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Call `function` in a new process, and return its result and its peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_with_peak_memory, function, *arguments).result()


def _call_with_peak_memory(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return function(*arguments), read_peak_memory_gb()


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print(
        "|",
        " | ".join(f"{c:,.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def print_header(*cells: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
