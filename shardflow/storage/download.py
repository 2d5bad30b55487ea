"""Remote bytes, on fsspec's event loop: by HTTP where a URL can be signed, else through its filesystem."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardflow.errors import ShardflowError, StorageError
from shardflow.storage.counters import Counters
from shardflow.storage.filesystems import SIGNATURE_SECONDS, Filesystems
from shardflow.storage.http import Link
from shardflow.storage.retry import Attempts, Refusal, Retry, http_status, is_missing, is_transient
from shardflow.storage.urls import is_http, redact

T = TypeVar("T")

MAX_IN_FLIGHT = 64
_MAX_REMEMBERED = 16384
_MAX_SKIPPED = 16 << 20  # from a server that ignores Range, larger files can only be read front to back
_PIECE = 8 << 20  # what a filesystem is asked for at a time, when reading to the end


class PerUrl(Generic[T]):
    """Results of a blocking call for each URL, computed once off the loop and kept for a while."""

    def __init__(self, compute: Callable[[str], T], threads: ThreadPoolExecutor) -> None:
        self._compute, self._threads = compute, threads
        self._known: dict[str, tuple[float, asyncio.Future[T]]] = {}

    def put(self, url: str, value: T) -> None:
        future = asyncio.get_running_loop().create_future()
        future.set_result(value)
        self._remember(url, future)

    def _remember(self, url: str, future: asyncio.Future[T]) -> None:
        self._known[url] = (time.monotonic() + SIGNATURE_SECONDS / 2, future)
        if len(self._known) > _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]

    def forget(self, url: str) -> None:
        self._known.pop(url, None)

    async def get(self, url: str) -> T:
        if url not in self._known or self._known[url][0] < time.monotonic():
            self._remember(url, asyncio.get_running_loop().run_in_executor(self._threads, self._compute, url))
        try:
            return await asyncio.shield(self._known[url][1])
        except Exception:
            self.forget(url)
            raise


@dataclass(slots=True)
class _Transfer:
    url: str
    position: int
    stop: int | None
    attempts: Attempts
    mark: str = ""
    ended: bool = False

    def ends_at(self, size: int | None) -> None:
        self.ended = self.position == self.stop or (size is not None and self.position >= size)


class Downloader:
    def __init__(self, filesystems: Filesystems, retry: Retry, counters: Counters) -> None:
        self._filesystems, self._retry, self._counters = filesystems, retry, counters
        self.threads = ThreadPoolExecutor(MAX_IN_FLIGHT, thread_name_prefix="shardflow-storage")
        self.slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._links = PerUrl(self._link, self.threads)

    def _link(self, url: str) -> Link | None:
        address = url if is_http(url) else self._filesystems.sign(url)
        return Link(self._filesystems.http(url), address) if address else None

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.threads, function, *arguments)

    async def read(self, url: str, start: int, stop: int | None) -> bytes:
        """[start, stop), or less if the file ends first."""
        async with aclosing(self.stream(url, start, stop)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def stream(self, url: str, start: int, stop: int | None) -> AsyncGenerator[bytes, None]:
        """The same bytes in pieces. After a transient fault it goes on from the last byte received."""
        attempts = Attempts(self._retry, "read", url, self._filesystems.options)
        transfer = _Transfer(url, start, stop, attempts)
        refusals = 0
        while not transfer.ended:
            link = None
            try:
                link = await self._links.get(url) if refusals < 2 else None
                route = self._by_link(link, transfer) if link else self._by_filesystem(transfer)
                async with aclosing(route) as chunks:
                    async for chunk in chunks:
                        attempts.failures = 0
                        refusals = 0 if link else refusals
                        yield chunk
            except Exception as error:
                settled = isinstance(error, ShardflowError) or is_transient(error) or is_missing(error)
                if link and not is_http(url) and not settled:
                    # The signature may have expired. If a new one fails too, the filesystem gets its say.
                    refusals += 1
                    self._links.forget(url)
                else:
                    await asyncio.sleep(attempts.pause_after(error))
        if refusals == 2:
            self._links.put(url, None)

    async def _by_link(self, link: Link, transfer: _Transfer) -> AsyncGenerator[bytes, None]:
        start, stop = transfer.position, transfer.stop
        self._counters.requests += 1
        reply = await link.get(start, stop, transfer.attempts.stall_seconds)
        if reply is None:
            transfer.ended = True
            return
        async with reply.response as response:
            if transfer.mark and reply.mark and transfer.mark != reply.mark:
                raise StorageError(f"{redact(transfer.url)} was replaced while being read; read it again.")
            if reply.offset < start and stop and max(start, reply.size or 0) > _MAX_SKIPPED:
                raise StorageError(
                    f"The server of {redact(transfer.url)} ignores Range requests; "
                    "copy the file, serve it from one that supports them, or read it with Stream."
                )
            offset = reply.offset
            async for received, _ in response.content.iter_chunks():
                self._counters.bytes += len(received)
                chunk = received[transfer.position - offset : stop - offset if stop else None]
                offset += len(received)
                if chunk:
                    transfer.position += len(chunk)
                    transfer.mark = reply.mark
                    yield chunk
                if transfer.position == stop:
                    break
            transfer.ends_at(reply.size)
            if reply.size is None and reply.ignored_range:
                # A body of no stated length proves the file's end only if it is chunked.
                transfer.ended |= stop is None or "Transfer-Encoding" in response.headers
            if not transfer.ended and transfer.position == start:
                raise ConnectionError("the reply ended before its first useful byte")

    async def _by_filesystem(self, transfer: _Transfer) -> AsyncGenerator[bytes, None]:
        start = transfer.position
        stop = transfer.stop or start + _PIECE
        data, size = await self.in_thread(self._cat, transfer.url, start, stop)
        if len(data) > stop - start:
            raise Refusal("the server ignores Range requests")
        if data:
            transfer.position += len(data)
            yield data
        transfer.ends_at(size)
        if not transfer.ended and not data:
            raise ConnectionError("the reply was empty")

    def _cat(self, url: str, start: int, stop: int) -> tuple[bytes, int | None]:
        """The range and, if it came short, the file's size, which tells a cut file from a cut reply."""
        filesystem, path = self._filesystems.open(url)
        self._counters.requests += 1
        try:
            data = bytes(filesystem.cat_file(path, start=start, end=stop))
        except Exception as error:
            if http_status(error) != 416:
                raise
            return b"", start
        self._counters.bytes += len(data)
        if len(data) >= stop - start:
            return data, None
        filesystem.invalidate_cache()
        return data, filesystem.size(path)
