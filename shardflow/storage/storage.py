"""One way in to local and remote files."""

from __future__ import annotations

import builtins
import functools
import glob
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, BinaryIO

from shardflow.errors import MissingFileError, UsageError
from shardflow.storage.cache import Cache
from shardflow.storage.counters import Counters
from shardflow.storage.local import LocalFiles, LocalRead
from shardflow.storage.patterns import MAX_NAMES, expand_braces
from shardflow.storage.ranges import Range, Read
from shardflow.storage.retry import Retry
from shardflow.storage.urls import is_local, normalize, redact, split_query

if TYPE_CHECKING:
    from shardflow.storage.remote import RemoteFiles

Location = str | os.PathLike[str]


class Storage:
    """Reads and writes local paths and fsspec URLs, from any thread and any process.

    `options` are fsspec's storage_options, and `cache` keeps remote ranges on this node's disk.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        cache: Cache | Location | None = None,
        *,
        retry: Retry | None = None,
    ) -> None:
        self._options = dict(options or {})
        self.cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        self.retry = retry or Retry()
        self._start_afresh()
        _storages.add(self)

    def _start_afresh(self) -> None:
        self.counters = Counters()
        self._local = LocalFiles(self.counters)
        self._remote_files: RemoteFiles | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Storage, retry=self.retry), (self._options, self.cache)

    def __repr__(self) -> str:
        return f"Storage(options=<{len(self._options)} hidden>, cache={self.cache!r})"

    def _remote(self) -> RemoteFiles:
        with self._lock:
            if self._remote_files is None:
                from shardflow.storage.remote import RemoteFiles  # asyncio and fsspec are slow to import

                self._remote_files = RemoteFiles(self._options, self.cache, self.retry, self.counters)
            return self._remote_files

    def _route(self, url: Location) -> tuple[LocalFiles | RemoteFiles, str]:
        url = normalize(url)
        return (self._local if is_local(url) else self._remote()), url

    def fetch(
        self, url: str, start: int, stop: int, *, version: str = "", whole: Range | None = None
    ) -> Read:
        """Start reading [start, stop). A file that ends before `stop` is a BadDataError.

        Only a cache uses the rest: `version` tells apart files that had the same URL, and `whole` is a
        larger range to keep, whose other parts later epochs will want.
        """
        if not 0 <= start <= stop:
            raise UsageError(f"[{start}, {stop}) is not a range of {redact(url)}; keep 0 <= start <= stop.")
        if url[:1] != "/":
            url = normalize(url)
            if not is_local(url):
                return self._remote().fetch(url, start, stop, version, whole)
        return LocalRead(self._local, url, start, stop)

    def evict(self, url: str, start: int, stop: int, *, version: str = "") -> None:
        """Drop a range from the cache, so that bytes that failed their checksum are not served again."""
        if not is_local(url):
            self._remote().evict(url, start, stop, version)

    def read(self, url: Location) -> bytes:
        """All of a small file, never from the cache."""
        files, url = self._route(url)
        return files.read(url)

    def size(self, url: Location) -> int:
        files, url = self._route(url)
        return files.describe(url)[0]

    def stamp(self, url: Location) -> str:
        """Text that changes when the file does."""
        files, url = self._route(url)
        return "{}-{}".format(*files.describe(url))

    def exists(self, url: Location) -> bool:
        try:
            self.size(url)
        except MissingFileError:
            return False
        return True

    def list(self, folder_url: Location) -> builtins.list[str]:
        """The sorted URLs of the files directly in a folder; none if there is no such folder."""
        files, url = self._route(folder_url)
        return sorted(files.list(url))

    def remove(self, url: Location) -> None:
        """Delete a file, if it is there."""
        files, url = self._route(url)
        files.remove(url)

    def open(self, url: Location) -> BinaryIO:
        """A buffered, seekable file, for reading mostly front to back."""
        files, url = self._route(url)
        return files.open(url)

    def create(self, url: Location) -> AbstractContextManager[BinaryIO]:
        """A file to write, which takes its name only if the block ends without an error."""
        files, url = self._route(url)
        return files.create(url)

    def write(self, url: Location, data: bytes) -> None:
        with self.create(url) as file:
            file.write(data)

    def expand(self, patterns: Location | Iterable[Location]) -> builtins.list[str]:
        """The URLs that brace patterns and globs stand for, in the order given; each glob's are sorted."""
        urls: builtins.list[str] = []
        for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
            url = normalize(pattern)
            if is_local(url) and os.path.lexists(url):
                urls.append(url)
                continue
            for name in expand_braces(os.fspath(pattern), MAX_NAMES - len(urls)):
                urls += self._glob(name)
        return urls

    def _glob(self, pattern: str) -> builtins.list[str]:
        url = normalize(pattern)
        # Only a path can hold wildcards: an IPv6 host has brackets, and so may the working directory.
        path = pattern if is_local(url) else split_query(url)[0].partition("://")[2].partition("/")[2]
        if not glob.has_magic(path) or (is_local(url) and os.path.lexists(url)):
            return [url]
        if is_local(url) and not pattern.startswith(("~", "file:")):
            url = os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))
        if not (matches := self._route(url)[0].glob(url)):
            raise MissingFileError(f"Nothing matches {redact(url)}; check the pattern.")
        return sorted(matches)


_storages: weakref.WeakSet[Storage] = weakref.WeakSet()
_inherited: list[object] = []
_filesystems: list[object] = []


def _before_fork() -> None:
    """A child's fsspec drops every cached instance, whose finalizers would act on the parent's sockets."""
    classes = [fsspec.AbstractFileSystem] if (fsspec := sys.modules.get("fsspec.spec")) else []
    for cls in classes:
        classes += cls.__subclasses__()
        _filesystems.extend(cls._cache.values())


def _after_fork() -> None:
    _inherited.extend(_filesystems)
    _filesystems.clear()
    for storage in _storages:
        _inherited.append(storage._remote_files)  # closing the parent's connections here would disturb it
        storage._start_afresh()


os.register_at_fork(before=_before_fork, after_in_parent=_filesystems.clear, after_in_child=_after_fork)
