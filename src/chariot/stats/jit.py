"""Decorators for just-in-time compilation with numba."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit


def jit_compile(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` with numba, caching on disk if a cache directory is writable."""
    # Release the interpreter lock, and let division by zero give inf or NaN as in NumPy.
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)


# Allows fused multiply-add, but preserves the order of operations.
jit_fma = partial(jit_compile, fastmath={"contract"})
# Also allows reassociation, so that sums can be vectorised.
jit_simd = partial(jit_compile, fastmath={"contract", "reassoc"})
jit_inline = njit(inline="always")
