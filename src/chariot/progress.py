"""Progress reporting as plain log lines, suitable for both files and terminals."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Protocol


class SizedIterable[Item](Protocol):
    """An iterable that supports `len`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item]: ...


LOG_INTERVAL_SECONDS = 10


@contextmanager
def enable_progress_logging() -> Iterator[None]:
    """Temporarily log progress to stderr, unless logging is already configured."""
    logger = logging.getLogger("chariot")
    if logger.hasHandlers():
        yield
        return
    handler = logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def track_progress[Item](items: SizedIterable[Item], description: str) -> Iterator[Item]:
    """Yield `items`, periodically logging the count completed and the time remaining."""
    return _iter_with_progress(items, len(items), lambda _: 1, description)


def track_row_progress[Block: Sized](
    blocks: Iterable[Block], row_count: int, description: str
) -> Iterator[Block]:
    """Yield `blocks` of a table of about `row_count` rows, periodically logging progress."""
    return _iter_with_progress(blocks, row_count, len, f"Rows of {description}")


def _iter_with_progress[Item](
    items: Iterable[Item], total: int, get_size: Callable[[Item], int], description: str
) -> Iterator[Item]:
    """Yield `items`, logging progress at most every `LOG_INTERVAL_SECONDS`.

    Each item contributes `get_size(item)` units of work towards `total`.
    """
    start_time = last_log_time = time.monotonic()
    completed_count = 0
    for item in items:
        completed_count += get_size(item)
        yield item
        now = time.monotonic()
        if now - last_log_time >= LOG_INTERVAL_SECONDS and 0 < completed_count < total:
            last_log_time = now
            remaining_seconds = (now - start_time) / completed_count * (total - completed_count)
            logging.getLogger("chariot").info(
                "%s: %d of %d, about %s left",
                description,
                completed_count,
                total,
                format_duration(remaining_seconds),
            )


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, according to its length."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    minutes = seconds / 60
    return f"{minutes:.0f} min" if minutes < 90 else f"{seconds / 3600:.1f} hours"
