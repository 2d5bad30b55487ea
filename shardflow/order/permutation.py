"""Keyed permutations that need no table, and are the same with every version of NumPy."""

import struct
from functools import lru_cache

import numpy as np
import xxhash

_TABLE_LIMIT = 4096  # a Feistel network mixes a small range poorly
_ROUNDS = 6


def derive(*parts: int) -> int:
    """One 64-bit key from several integers, so that neighbouring seeds share nothing."""
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(parts)}Q", *parts))


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """A well-mixed uint64 for each value (the finaliser of SplitMix64)."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def permute(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where the permutation of range(size) with this key sends each position."""
    if size <= _TABLE_LIMIT:
        return _table(size, key)[positions]
    bits = (size - 1).bit_length()
    values = _feistel(positions.astype(np.uint64), bits, key)
    # The network permutes up to twice the range; follow each stray value until it comes back.
    while (stray := np.flatnonzero(values >= size)).size:
        values[stray] = _feistel(values[stray], bits, key)
    return values.astype(np.int64)


@lru_cache(maxsize=64)
def _table(size: int, key: int) -> np.ndarray:
    return np.argsort(scramble(np.arange(size), key), kind="stable")


def _feistel(values: np.ndarray, bits: int, key: int) -> np.ndarray:
    low_bits, high_bits = bits // 2, bits - bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    for turn in range(0, _ROUNDS, 2):
        high ^= scramble(low, derive(key, turn)) >> np.uint64(64 - high_bits)
        low ^= scramble(high, derive(key, turn + 1)) >> np.uint64(64 - low_bits)
    return high << np.uint64(low_bits) | low
