"""Merges several sequences evenly, with random access to the result."""

from collections.abc import Sequence

import numpy as np

from shardflow.order.permutation import derive


class Interleave:
    """Every prefix holds each sequence in nearly its overall proportion. The key shifts the pattern."""

    def __init__(self, lengths: Sequence[int], key: int) -> None:
        self._lengths, self._key = [int(length) for length in lengths], key

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which sequence it is from and its index there."""
        sequences, indices = np.zeros_like(positions), positions.copy()
        parts = [(0, len(self._lengths), np.arange(len(positions)))]
        while parts:
            first, end, members = parts.pop()
            if end - first == 1 or not members.size:
                sequences[members] = first
                continue
            at = indices[members]
            before = self._from_first_half(first, end, at)
            goes_first = self._from_first_half(first, end, at + 1) > before
            indices[members] = np.where(goes_first, before, at - before)
            middle = (first + end) // 2
            parts += [(first, middle, members[goes_first]), (middle, end, members[~goes_first])]
        return sequences, indices

    def taken(self, prefix: int) -> list[int]:
        """How much of each sequence lies within the first `prefix` positions."""

        def split(first: int, end: int, count: int) -> list[int]:
            if end - first == 1 or not count:
                return [count] * (end - first)
            before, middle = int(self._from_first_half(first, end, np.array([count]))[0]), (first + end) // 2
            return split(first, middle, before) + split(middle, end, count - before)

        return split(0, len(self._lengths), prefix)

    def _from_first_half(self, first: int, end: int, prefixes: np.ndarray) -> np.ndarray:
        share, total = sum(self._lengths[first : (first + end) // 2]), sum(self._lengths[first:end])
        exact = prefixes if total < 1 << 31 else prefixes.astype(object)  # the product would overflow
        return ((exact * share + derive(self._key, first, end) % total) // total).astype(np.int64)
