"""The samples of one tar that is read front to back."""

import io
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardflow.errors import BadDataError, StorageError, UsageError
from shardflow.shards.grouping import Schema, blaming, runs, split_name, take_schema
from shardflow.shards.names import unescape
from shardflow.shards.tar_reader import Entry, decompressed, entries
from shardflow.storage import Counters, Storage, is_local, redact

PIPE = "pipe:"

_HELD_BYTES = 8 << 20  # a sample waits until this much has followed it, in case more of its members come
_MEMBER_OVERHEAD_BYTES = 512
_WAY_OUT = "open it with Shards, or regroup it with `shardflow convert tar`"

Members = dict[str, Any]  # bytes by suffix


class RawSample(NamedTuple):
    key: str
    members: Members
    schema: Schema | None


def shown(url: str) -> str:
    """A command may hold credentials, so only the tar that it names is shown."""
    if not url.startswith(PIPE):
        return redact(url)
    program, *words = [word.strip("'\"") for word in url.removeprefix(PIPE).split()] or [""]
    tars = [redact(word) for word in words if ".tar" in word or ".tgz" in word]
    return " ".join([PIPE + ("" if "=" in program else program), "...", *tars[:1]])


def read_samples(storage: Storage, url: str) -> Generator[RawSample]:
    with _opened(storage, url) as file, blaming(shown(url)):
        members: Iterator[Entry] = entries(decompressed(file))
        if url.startswith(PIPE) or is_local(url):  # downloads count themselves
            members = _counted(members, file, storage.counters)
        schema, members = take_schema(members, lambda entry: entry.data)
        for key, found in _whole(runs(_named(members, url)), url):
            yield RawSample(unescape(key) if schema else key, found, schema)


@contextmanager
def _opened(storage: Storage, url: str) -> Iterator[Any]:
    if not url.startswith(PIPE):
        with storage.open(url) as file:
            yield file
        return
    from webdataset import gopen

    pipe = gopen(url)
    try:
        yield _Piped(pipe.stream)
    except BadDataError:
        # A command that fails leaves its output cut short, which is an outage and not damage.
        if pipe.stream.peek(1) or not pipe.proc.wait():
            raise
    else:
        pipe.proc.wait()
    finally:
        pipe.stream.close()
        pipe.proc.kill()
        pipe.proc.wait()
    if status := pipe.proc.returncode:
        raise StorageError(f"{shown(url)} ended with status {status}; run the command by hand to see why.")


class _Piped(io.RawIOBase):
    """A command's output, which can tell how much of it has been read."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._position = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._position += (size := self._stream.readinto(buffer))
        return size

    def tell(self) -> int:
        return self._position


def _counted(members: Iterable[Entry], file: Any, counters: Counters) -> Iterator[Entry]:
    """A tar is one request."""
    counters.requests += 1
    counted = 0
    for entry in members:
        before, counted = counted, file.tell()
        counters.bytes += counted - before
        yield entry
    counters.bytes += file.tell() - counted


def _named(members: Iterable[Entry], url: str) -> Iterator[tuple[str, str, Any]]:
    for entry in members:
        if parts := split_name(entry.name):
            if entry.link is not None:
                raise UsageError(f"{entry.name!r} in {shown(url)} is a link, which needs a seek; {_WAY_OUT}.")
            yield *parts, entry.data


def _whole(samples: Iterable[tuple[str, Members]], url: str) -> Iterator[tuple[str, Members]]:
    """Joins the parts of a sample that lie near each other, and raises on those that do not."""
    held: OrderedDict[int, tuple[str, Members]] = OrderedDict()
    latest: dict[str, tuple[int, str]] = {}  # for each key, its last sample's number and suffixes
    size = 0
    for number, (key, run) in enumerate(samples):
        earlier, suffixes = latest.get(key, (number, ""))
        if suffixes and run.keys().isdisjoint(suffixes.split("/")):
            if earlier not in held:
                raise UsageError(f"the members of {key!r} lie far apart in {shown(url)}; {_WAY_OUT}.")
            held[number := earlier][1].update(run)
        else:
            held[number] = key, run
        latest[key] = number, "/".join(held[number][1])
        size += size_of(run)
        while size - (first := size_of(next(iter(held.values()))[1])) >= _HELD_BYTES:
            size -= first
            yield held.popitem(last=False)[1]
    yield from held.values()


def size_of(members: Members) -> int:
    return sum(map(len, members.values())) + _MEMBER_OVERHEAD_BYTES * len(members)
