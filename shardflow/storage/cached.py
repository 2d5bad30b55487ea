"""Ranges served from a cache's blocks, fetching those that it lacks."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable

from shardflow.storage.cache import BLOCK, Block, Cache
from shardflow.storage.download import Downloader, PerUrl
from shardflow.storage.ranges import Range, merge_ranges
from shardflow.storage.urls import redact

_log = logging.getLogger("shardflow")

_MAX_EXTENT = 64 << 20
_BLOCKS_PER_REQUEST = 16
_REST_SECONDS = 60  # how long a disk that refused a write is left alone


def _numbers(start: int, stop: int) -> range:
    return range(start // BLOCK, -(-stop // BLOCK))


class CachedDownloader:
    def __init__(
        self,
        cache: Cache,
        downloader: Downloader,
        endpoint: Callable[[str], str],
        stamp: Callable[[str], str],
    ) -> None:
        self._cache, self._downloader = cache, downloader
        self._endpoints = PerUrl(endpoint, downloader.threads)
        self._stamps = PerUrl(stamp, downloader.threads)
        self._pending: dict[tuple[str, int], asyncio.Task[dict[int, Block]]] = {}
        self._resting_until = 0.0

    async def _key(self, url: str, version: str) -> str:
        # With no version to go by, even the query may be what tells two files apart.
        identity = (redact(url), version) if version else (url, await self._stamps.get(url))
        return hashlib.sha256(repr((identity, await self._endpoints.get(url))).encode()).hexdigest()[:32]

    async def evict(self, url: str, start: int, stop: int, version: str) -> None:
        key = await self._key(url, version)
        for number in _numbers(start, stop):
            self._cache.discard(f"{key}-{number}")

    async def read(self, url: str, start: int, stop: int, version: str, whole: Range | None) -> bytes:
        """[start, stop), or less if the file ends first. Returns once `whole` is on disk too."""
        if stop - start > 16 * _MAX_EXTENT:
            return await self._read_plainly(url, start, stop)
        key = await self._key(url, version)
        wanted = _numbers(start, stop)
        fits = whole and whole[1] - whole[0] <= min(_MAX_EXTENT, self._cache.size // 2)
        numbers = {*wanted, *(_numbers(*whole) if whole and fits else ())}

        # A block on its way may be on disk but half written, or may land while the disk is searched.
        coming = self._coming(key, numbers)
        blocks, absent = await self._downloader.in_thread(
            self._look_up, key, numbers - set(coming), wanted, stop
        )
        coming |= self._coming(key, absent)
        absent -= set(coming)
        if time.monotonic() >= self._resting_until:
            coming |= self._request(url, key, absent)
        elif not absent.isdisjoint(wanted):
            return await self._read_plainly(url, start, stop)
        if coming:
            await asyncio.wait(set(coming.values()))  # others share these, and cancelling leaves them running

        parts = []
        for number in wanted:
            block = blocks[number] if number in blocks else coming[number].result()[number]
            parts.append(block[max(start - number * BLOCK, 0) : stop - number * BLOCK])
            if len(block) < BLOCK:
                break
        return b"".join(parts)

    async def _read_plainly(self, url: str, start: int, stop: int) -> bytes:
        async with self._downloader.slots:
            return await self._downloader.read(url, start, stop)

    def _coming(self, key: str, numbers: set[int]) -> dict[int, asyncio.Task[dict[int, Block]]]:
        return {number: self._pending[key, number] for number in numbers if (key, number) in self._pending}

    def _look_up(
        self, key: str, numbers: set[int], wanted: range, stop: int
    ) -> tuple[dict[int, Block], set[int]]:
        """The wanted blocks that are on disk, and which of all the blocks are not."""
        blocks, absent = {}, set()
        for number in numbers:
            if number in wanted:
                block = self._cache.load(f"{key}-{number}")
                # One that is too short came from a cut file, which may have been restored since.
                if block is not None and len(block) >= min(BLOCK, stop - number * BLOCK):
                    blocks[number] = block
                    continue
            elif self._cache.has(f"{key}-{number}"):
                continue
            absent.add(number)
        return blocks, absent

    def _request(self, url: str, key: str, numbers: set[int]) -> dict[int, asyncio.Task[dict[int, Block]]]:
        for first, last in merge_ranges(((n, n + 1) for n in numbers), gap=0, limit=_BLOCKS_PER_REQUEST):
            task = asyncio.create_task(self._fill(url, key, range(first, last)))
            task.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may be waiting
            self._pending.update({(key, number): task for number in range(first, last)})
        return self._coming(key, numbers)

    async def _fill(self, url: str, key: str, run: range) -> dict[int, Block]:
        try:
            async with self._downloader.slots:
                data = memoryview(await self._downloader.read(url, run.start * BLOCK, run.stop * BLOCK))
                blocks: dict[int, Block] = {n: data[i * BLOCK : (i + 1) * BLOCK] for i, n in enumerate(run)}
                await self._downloader.in_thread(self._store, key, blocks)
            return blocks
        finally:
            for number in run:
                del self._pending[key, number]

    def _store(self, key: str, blocks: dict[int, Block]) -> None:
        try:
            self._cache.store({f"{key}-{number}": block for number, block in blocks.items() if block})
        except OSError as error:
            first, self._resting_until = not self._resting_until, time.monotonic() + _REST_SECONDS
            if first:
                _log.warning(
                    "Cannot write to the cache in %s (%s); reading without it.",
                    self._cache.directory,
                    error.strerror,
                )
