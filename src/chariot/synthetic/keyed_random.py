"""Counter-based random numbers that depend only on the seed, a stream name and a person's key.

A person's simulated data are therefore independent of cohort size, batching, thread count and
unrelated settings.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

Array = NDArray[Any]


def _mix_bits(bits: Array) -> Array:
    """Apply the output function of SplitMix64 (Steele, Lea and Flood 2014) in place."""
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


@dataclass(frozen=True)
class KeyedRandom:
    """Stateless random generator: each draw is a hash of a person's key and a stream `name`."""

    keys: Array

    @classmethod
    def from_seed(cls, seed: int, kind: str, serial_numbers: ArrayLike) -> KeyedRandom:
        """Derive one key per serial number from `seed` and the namespace `kind`."""
        # The multiplier is SplitMix64's increment, which spreads consecutive numbers apart.
        counters = np.asarray(serial_numbers).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return cls(cls(counters).random_bits(f"{seed} {kind}"))

    def __getitem__(self, rows: Array) -> KeyedRandom:
        """Return the generator for the subset `rows` of the keys."""
        return KeyedRandom(self.keys[rows])

    def fold_in(self, counter: Array) -> KeyedRandom:
        """Return a generator whose keys also depend on `counter`, such as a day or repeat number.

        The same person then gets an independent draw for each value of `counter`.
        """
        return KeyedRandom(_mix_bits(self.keys + counter.astype(np.int64).view(np.uint64)))

    def random_bits(self, name: str) -> Array:
        """Return 64 random bits per key, from the stream `name`."""
        salt = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
        return _mix_bits(self.keys + np.uint64(salt))

    def uniform(self, name: str) -> Array:
        """Draw from the uniform distribution on the open interval (0, 1)."""
        # Use the top 52 bits. Adding 0.5 avoids exactly 0.
        return ((self.random_bits(name) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52

    def bernoulli(self, name: str, probability: ArrayLike) -> Array:
        return self.uniform(name) < np.asarray(probability)

    def normal(self, name: str) -> Array:
        return ndtri(self.uniform(name))

    def exponential(self, name: str) -> Array:
        return -np.log(self.uniform(name))

    def integer(self, name: str, low: int | Array, high: int | Array) -> Array:
        """Draw integers uniformly from `low` to `high`, inclusive."""
        return low + (self.uniform(name) * (high - low + 1)).astype(np.int64)

    def geometric(self, name: str, mean: float | Array) -> Array:
        """Draw from the geometric distribution on 0, 1, 2, ... with this `mean`."""
        return (self.exponential(name) / np.log1p(1 / mean)).astype(np.int64)

    def categorical(self, name: str, weights: Sequence[float | Array]) -> Array:
        """Draw an index with probability proportional to `weights`, each a scalar or per key."""
        remainder = self.uniform(name) * sum(weights)
        indices = np.zeros(len(remainder), np.int8)
        for weight in weights[:-1]:
            remainder -= weight
            indices += remainder > 0
        return indices

    def choose_from(self, name: str, options: ArrayLike) -> Array:
        """Draw one element of `options` per key, with equal probabilities."""
        options = np.asarray(options)
        return options[self.integer(name, 0, len(options) - 1)]
