"""An exponential function that LLVM can vectorise, unlike that of libm."""

from math import factorial

import numpy as np

from chariot.stats.arrays import FloatArray
from chariot.stats.jit import jit_fma

TAYLOR_COEFFICIENTS = tuple(1 / factorial(power) for power in range(13, -1, -1))
LOG_2 = 0.693145751953125, 1.4286068203094173e-06  # high and low parts, for exact k * log(2)
ROUNDING_SHIFT = 1.5 * 2**52  # adding it rounds to an integer in the lowest mantissa bits


@jit_fma
def exponentiate_in_place(values: FloatArray) -> None:
    """Replace each x in `values` by exp(x), accurate except in the last two digits.

    exp(x) = 2ᵏ·exp(r), where k is x / log 2 rounded to an integer and r = x − k log 2. exp(r) is a
    Taylor series, and 2ᵏ is built directly from the exponent bits of a float.
    """
    for i in range(len(values)):
        x = values[i]
        rounded = x * 1.4426950408889634 + ROUNDING_SHIFT  # the factor is 1 / log 2
        k = rounded - ROUNDING_SHIFT
        # `LOG_2` is log 2 split into a high and a low part, which keeps the subtraction accurate.
        remainder = x - k * LOG_2[0] - k * LOG_2[1]
        series = 0.0
        for coefficient in TAYLOR_COEFFICIENTS:
            series = series * remainder + coefficient
        # The low bits of `rounded` hold k. A float's exponent has a bias of 1023, and starts at bit
        # 52.
        power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
        # Outside −708 to 709, exp(x) underflows or overflows.
        values[i] = 0.0 if x < -708 else np.inf if x > 709 else series * power
