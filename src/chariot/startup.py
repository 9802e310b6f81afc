"""Garbage collector settings that shorten process startup and exit."""

import atexit
import gc


def configure_gc() -> None:
    """Run garbage collection less often, and skip it at exit.

    Otherwise, scanning the many objects that imported libraries create takes half a second.
    """
    gc.set_threshold(20_000)  # net object allocations between collections
    atexit.register(gc.freeze)  # the collector ignores frozen objects
