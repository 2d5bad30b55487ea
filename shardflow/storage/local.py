"""Files on a local or mounted disk."""

import contextlib
import errno
import fcntl
import glob
import io
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import xxhash

from shardflow.errors import MissingFileError, ShardflowError, StorageError
from shardflow.storage.counters import Counters
from shardflow.storage.ranges import cut_short

MAX_OPEN_FILES = 128
_LARGE_READ = 1 << 26
_WAYS_OUT: dict[int | None, str] = {
    **dict.fromkeys([errno.EEXIST, errno.ENOTDIR], "part of that path is a file, so name another folder"),
    **dict.fromkeys([errno.EACCES, errno.EPERM], "change its permissions, or name a place that you may use"),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "make room, then run the command again"),
    errno.EISDIR: "name a file, or move that folder away",
    errno.ENOENT: "check that its folder is still there",
    errno.EROFS: "name a place that can be written to",
    errno.EMFILE: "raise the limit with `ulimit -n`",
    errno.ENAMETOOLONG: "use a shorter name",
}


def _explain(error: OSError, verb: str, path: str) -> StorageError:
    missing = verb == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR)
    way_out = "check the path" if missing else _WAYS_OUT.get(error.errno, "check the disk, then try again")
    return (MissingFileError if missing else StorageError)(
        f"Cannot {verb} {path}: {error.strerror or error}; {way_out}."
    )


@contextlib.contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ShardflowError):
            raise
        raise _explain(error, verb, path) from error


class _Descriptor:
    """Closes with its last reference, so leaving the table never closes it under a reader."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # `os` may be gone at exit
        close(self.number)


class LocalRead:
    """Reads when its result is asked for, in the thread that asks."""

    __slots__ = ("_files", "_path", "_start", "_stop")

    def __init__(self, files: "LocalFiles", path: str, start: int, stop: int) -> None:
        self._files = files
        self._path = path
        self._start = start
        self._stop = stop

    def result(self) -> bytes:
        files, start, size = self._files, self._start, self._stop - self._start
        try:
            descriptor = files.descriptors.get(self._path) or files.open_descriptor(self._path)
            # pread allocates first, and a damaged index can ask for any size.
            if size > _LARGE_READ and os.fstat(descriptor.number).st_size < self._stop:
                raise cut_short(self._path, self._stop)
            data = os.pread(descriptor.number, size, start)
            while len(data) < size:
                more = os.pread(descriptor.number, size - len(data), start + len(data))
                if not more:
                    raise cut_short(self._path, self._stop)
                data += more
        except OSError as error:
            raise _explain(error, "read", self._path) from error
        files.counters.requests += 1
        files.counters.bytes += size
        return data

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False


class LocalFiles:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.descriptors: dict[str, _Descriptor] = {}
        self._lock = threading.Lock()

    def open_descriptor(self, path: str) -> _Descriptor:
        descriptor = _Descriptor(os.open(path, os.O_RDONLY))
        with self._lock:
            self.descriptors[path] = descriptor
            if len(self.descriptors) > MAX_OPEN_FILES:
                del self.descriptors[next(iter(self.descriptors))]
        return descriptor

    def _forget(self, path: str) -> None:
        with self._lock:
            self.descriptors.pop(path, None)

    def read(self, path: str) -> bytes:
        with explained("read", path), open(path, "rb") as file:
            data = file.read()
        self.counters.requests += 1
        self.counters.bytes += len(data)
        return data

    def describe(self, path: str) -> tuple[int, str]:
        """The file's size, and a mark that changes when it is rewritten."""
        with explained("read", path):
            status = os.stat(path)
        return status.st_size, str(status.st_mtime_ns)

    def list(self, folder: str) -> Sequence[str]:
        with contextlib.suppress(MissingFileError), explained("read", folder), os.scandir(folder) as entries:
            return [entry.path for entry in entries if not entry.is_dir()]
        return []

    def glob(self, pattern: str) -> Sequence[str]:
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def remove(self, path: str) -> None:
        with explained("remove", path), contextlib.suppress(FileNotFoundError):
            os.remove(path)
        self._forget(path)

    def open(self, path: str) -> BinaryIO:
        with explained("read", path):
            return open(path, "rb")

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with explained("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            partial, descriptor = _claim_partial(path)
        with writer(descriptor, path) as file:
            try:
                yield file
                with explained("write", path):
                    file.flush()
                    os.fsync(descriptor)
                    os.replace(partial, path)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.remove(partial)
                raise
        self._forget(path)


def write_unflushed(path: str, data: bytes) -> None:
    """For a cache's file, under its lock. Others see it whole, but it may not outlast a power cut."""
    with explained("write", path):
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(folder, exist_ok=True)
        with open(partial := f"{path}.partial", "wb") as file:
            file.write(data)
        os.replace(partial, path)


def _claim_partial(path: str) -> tuple[str, int]:
    """An empty file beside `path`: the one a killed run on this machine left, unless it is in use."""
    folder, name = os.path.split(path)
    usual = os.path.join(
        folder, f".{xxhash.xxh3_64_hexdigest(os.fsencode(os.uname().nodename + name))}.partial"
    )
    descriptor = os.open(usual, os.O_WRONLY | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(usual)):  # its last writer may just have renamed it
            os.ftruncate(descriptor, 0)
            return usual, descriptor
    os.close(descriptor)
    spare = os.path.join(folder, f".{os.urandom(8).hex()}.partial")
    return spare, os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


class _NamedWrites(io.FileIO):
    """Names the destination in write errors, and so leaves the caller's own OSErrors as they are."""

    destination: str

    def write(self, data: Any, /) -> int:
        with explained("write", self.destination):
            return super().write(data)


@contextlib.contextmanager
def writer(descriptor: int, destination: str) -> Iterator[BinaryIO]:
    """A buffered file over a descriptor, which it closes. What the caller has not flushed is dropped."""
    with _NamedWrites(descriptor, "wb") as raw:
        raw.destination = destination
        yield io.BufferedWriter(raw, 1 << 18)
