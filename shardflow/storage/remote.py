"""Files behind an fsspec URL."""

import asyncio
import contextlib
import io
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO, TypeVar

from fsspec.asyn import get_loop

from shardflow.errors import MissingFileError, UsageError
from shardflow.storage.cache import Cache
from shardflow.storage.cached import CachedDownloader
from shardflow.storage.counters import Counters
from shardflow.storage.download import Downloader
from shardflow.storage.filesystems import OBJECT_STORES, S3, Filesystems
from shardflow.storage.http import Link
from shardflow.storage.local import explained, writer
from shardflow.storage.ranges import Range, cut_short
from shardflow.storage.reader import RemoteReader
from shardflow.storage.retry import Attempts, Retry
from shardflow.storage.urls import is_http, join, protocol, redact, split_query

T = TypeVar("T")

# What filesystems call the detail that changes with a file, the most telling first.
_MARKS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "LastModified", "created")
_UPLOAD_PART = 16 << 20  # s3fs holds ten parts in memory


def _refuse_http(url: str, what: str) -> None:
    if is_http(url):
        raise UsageError(f"Cannot {what} {redact(url)}: HTTP only reads files that are named in full.")


class RemoteFiles:
    def __init__(
        self, options: Mapping[str, Any], cache: Cache | None, retry: Retry, counters: Counters
    ) -> None:
        self._options, self._retry, self._counters = options, retry, counters
        self._loop = get_loop()
        self._filesystems = Filesystems(options, retry)
        self._downloader = Downloader(self._filesystems, retry, counters)
        self._cached = cache and CachedDownloader(
            cache, self._downloader, self._endpoint, lambda url: repr(self.describe(url))
        )

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _retried(self, verb: str, url: str, operation: Callable[[Attempts], T]) -> T:
        attempts = Attempts(self._retry, verb, url, self._options)
        while True:
            try:
                return operation(attempts)
            except Exception as error:
                time.sleep(attempts.pause_after(error))

    def _call(self, verb: str, url: str, operation: Callable[[Any, str], T]) -> T:
        """Run `operation(filesystem, path)`, with retries and without remembered listings."""

        def attempt(_: Attempts) -> T:
            filesystem, path = self._filesystems.open(url)
            filesystem.invalidate_cache()
            self._counters.requests += 1
            return operation(filesystem, path)

        return self._retried(verb, url, attempt)

    def _endpoint(self, url: str) -> str:
        return self._retried("read", url, lambda _: self._filesystems.endpoint(url))

    def fetch(self, url: str, start: int, stop: int, version: str, whole: Range | None) -> Future[bytes]:
        return self._submit(self._fetch(url, start, stop, version, whole))

    async def _fetch(self, url: str, start: int, stop: int, version: str, whole: Range | None) -> bytes:
        if start == stop:
            return b""
        if self._cached:
            data = await self._cached.read(url, start, stop, version, whole)
        else:
            async with self._downloader.slots:
                data = await self._downloader.read(url, start, stop)
        if len(data) < stop - start:
            raise cut_short(url, stop)
        return data

    def evict(self, url: str, start: int, stop: int, version: str) -> None:
        if self._cached:
            self._submit(self._cached.evict(url, start, stop, version)).result()

    def read(self, url: str) -> bytes:
        return self._submit(self._downloader.read(url, 0, None)).result()

    def open(self, url: str) -> BinaryIO:
        raw = RemoteReader(
            lambda start: self._downloader.stream(url, start, None), lambda: self.describe(url)[0], self._loop
        )
        return io.BufferedReader(raw, 1 << 16)

    def describe(self, url: str) -> tuple[int, str]:
        """The file's size, and a mark that changes when it is rewritten."""
        if is_http(url):
            return self._retried("read", url, lambda attempts: self._describe_http(url, attempts))
        info = self._call("read", url, lambda filesystem, path: filesystem.info(path))
        return info["size"] or 0, next((str(info[name]) for name in _MARKS if info.get(name)), "")

    def _describe_http(self, url: str, attempts: Attempts) -> tuple[int, str]:
        link = Link(self._filesystems.http(url), url)
        self._counters.requests += 1
        return self._submit(link.describe(attempts.stall_seconds)).result()

    def list(self, folder: str) -> Sequence[str]:
        _refuse_http(folder, "list")

        def names(filesystem: Any, path: str) -> Sequence[str]:
            files = (entry["name"] for entry in filesystem.ls(path, detail=True) if entry["type"] == "file")
            return [name for name in files if name.strip("/") != path.strip("/")]

        try:
            return [join(folder, posixpath.basename(name)) for name in self._call("list", folder, names)]
        except MissingFileError:
            return []

    def glob(self, pattern: str) -> Sequence[str]:
        _refuse_http(pattern, "match")
        path, query = split_query(pattern)
        # Matches keep the user's spelling of the folder, since filesystems drop hosts and aliases.
        folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]

        def names(filesystem: Any, root: str) -> Sequence[str]:
            root = root.rstrip("/")
            found = filesystem.glob(root + path[len(folder) :], detail=True)
            return [name[len(root) + 1 :] for name, entry in found.items() if entry["type"] == "file"]

        try:
            return [join(folder + query, name) for name in self._call("list", folder + query, names)]
        except MissingFileError:
            return []

    def remove(self, url: str) -> None:
        _refuse_http(url, "remove")
        with contextlib.suppress(MissingFileError):
            self._call("remove", url, lambda filesystem, path: filesystem.rm_file(path))

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[BinaryIO]:
        """Writes go to a temporary file: nothing is sent before success, and a failed upload can repeat."""
        _refuse_http(url, "write")
        self._retried("write", url, lambda _: self._filesystems.open(url))  # fail before the work is done
        destination = f"{redact(url)} (through a temporary file in {tempfile.gettempdir()})"
        with explained("write", destination):
            descriptor, spool = tempfile.mkstemp(prefix="shardflow-", suffix=".partial")
        try:
            with writer(descriptor, destination) as file:
                yield file
                file.flush()
            self._call("write", url, lambda filesystem, path: _upload(filesystem, spool, path, protocol(url)))
        finally:
            os.remove(spool)


def _upload(filesystem: Any, source: str, path: str, kind: str) -> None:
    if kind in OBJECT_STORES:
        filesystem.put_file(source, path, **({"chunksize": _UPLOAD_PART} if kind in S3 else {}))
    else:  # real folders, and files that are visible while they are written
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        filesystem.put_file(source, f"{path}.partial")
        filesystem.mv(f"{path}.partial", path)
