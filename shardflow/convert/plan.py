"""Cuts a reader's samples into shards. The samples wait in a temporary file, so memory stays small."""

import copyreg
import io
import os
import pickle
import stat
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PosixPath
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from shardflow.convert.reader import Deferred, Options
from shardflow.errors import UsageError
from shardflow.sample import Field
from shardflow.shards.names import printable
from shardflow.shards.writer import Content, Encoded, Sample
from shardflow.storage.local import writer

MAX_SHARD_SAMPLES = 100_000  # a worker holds a shard's index in memory
_SAMPLE_OVERHEAD_BYTES = 2048  # tar headers, padding and the metadata
_ENTRY = np.dtype([(name, "u8") for name in ("start", "stop", "key", "size", "stamp")])


class PlannedShard(NamedTuple):
    entries: np.ndarray
    stamp: str  # changes when one of its samples or source files does


def key_hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(printable(key).encode())


@contextmanager
def open_spool() -> Iterator[IO[bytes]]:
    name = f"the list of samples to a temporary file in {tempfile.gettempdir()}"
    with tempfile.TemporaryFile() as file, writer(os.dup(file.fileno()), name) as spool:
        yield spool


class Listing:
    """The samples of one conversion, and the kinds of their fields."""

    def __init__(self, spool: IO[bytes], options: Options, kinds: Mapping[str, str]) -> None:
        self.kinds = dict(kinds)
        self.entries = np.empty(0, _ENTRY)
        self._spool, self._options = spool, options
        self._checked_kinds: Mapping[str, str | Field] = {}

    def fill(self, samples: Iterable[Sample | Deferred]) -> None:
        numbers, start = array("Q"), 0
        for sample in samples:
            if not isinstance(sample, (Sample, Deferred)):
                raise UsageError(f"the reader gave a {type(sample).__name__}; yield a Sample or a Deferred.")
            if measured := self._measure(sample):
                self._declare(sample)
                pickled = _pickle(sample)
                stop = start + self._spool.write(pickled)
                size, stamp = measured
                numbers.extend(
                    (start, stop, key_hash(sample.key), size, xxhash.xxh3_64_intdigest(pickled, stamp))
                )
                start = stop
        self._spool.flush()
        self.entries = np.frombuffer(numbers, _ENTRY)
        self._refuse_repeated_keys()

    def leave_out(self, key_hashes: np.ndarray) -> None:
        self.entries = self.entries[~np.isin(self.entries["key"], key_hashes)]

    def shuffle(self) -> None:
        self.entries = self.entries[np.argsort(self.entries["key"], kind="stable")]

    @property
    def num_bytes(self) -> int:
        return int(self.entries["size"].sum())

    def cut(self, shard_bytes: int) -> Iterator[PlannedShard]:
        """Runs of samples of at most `shard_bytes`. A larger sample has a shard to itself."""
        edges = np.cumsum(np.append(0, self.entries["size"].astype(np.int64) + _SAMPLE_OVERHEAD_BYTES))
        first = 0
        while first < len(self.entries):
            fitting = int(np.searchsorted(edges, edges[first] + shard_bytes, side="right")) - 1 - first
            entries = self.entries[first : first + min(max(fitting, 1), MAX_SHARD_SAMPLES)]
            yield PlannedShard(entries, xxhash.xxh3_64_hexdigest(entries["stamp"].tobytes()))
            first += len(entries)

    def pickled(self, entries: np.ndarray) -> list[bytes]:
        spool = self._spool.fileno()
        return [os.pread(spool, stop - start, start) for start, stop in entries[["start", "stop"]].tolist()]

    def _measure(self, sample: Sample | Deferred) -> tuple[int, int] | None:
        """The sample's size and a digest of its files' sizes and times, or None if one is missing."""
        size, states = 0, array("q")
        for content in contents_of(sample):
            if isinstance(content, Encoded):
                size += len(content.data)
                continue
            try:
                status = os.stat(content)
                if not stat.S_ISREG(status.st_mode):
                    raise OSError(0, "it is not a regular file")
            except OSError as error:
                self._options.reject(sample.key, f"cannot read {content}: {error.strerror}")
                return None
            if os.fspath(content).endswith(".tar"):
                self._refuse_own_shard(Path(content))
            size += status.st_size
            states.extend((status.st_size, status.st_mtime_ns))
        if isinstance(sample, Deferred) and sample.size is not None:
            size = sample.size
        return size, xxhash.xxh3_64_intdigest(states)

    def _refuse_own_shard(self, path: Path) -> None:
        if (dest := self._options.dest) and path.resolve().parent == dest.resolve():
            raise UsageError(
                f"the source {path} lies in the destination; write the dataset to another folder."
            )

    def _declare(self, sample: Sample | Deferred) -> None:
        kinds = {
            **dict.fromkeys(sample.fields if isinstance(sample, Sample) else (), "opaque"),
            **sample.kinds,
        }
        if kinds == self._checked_kinds:
            return
        for name, declared in kinds.items():
            kind = str(Field.parse(declared))
            if self.kinds.setdefault(name, kind) != kind:
                raise UsageError(
                    f"field {name!r} is {kind} in {sample.key!r} but {self.kinds[name]} in earlier samples; "
                    "give it one kind, or two names."
                )
        self._checked_kinds = kinds

    def _refuse_repeated_keys(self) -> None:
        hashes = np.sort(self.entries["key"])
        suspects = self.entries[np.isin(self.entries["key"], hashes[1:][hashes[1:] == hashes[:-1]])]
        seen = set()
        for at in range(len(suspects)):
            key = pickle.loads(self.pickled(suspects[at : at + 1])[0]).key
            if key in seen:
                raise UsageError(f"two samples have the key {key!r}; give each sample a key of its own.")
            seen.add(key)


class _CodePickler(cloudpickle.Pickler):
    """Takes closures and a script's own functions. These refer to themselves, so each is pickled apart."""

    def reducer_override(self, value: Any) -> Any:
        by_name = super().reducer_override(value) is NotImplemented
        return NotImplemented if by_name else (pickle.loads, (cloudpickle.dumps(value),))


def _reduce_path(path: Path) -> tuple[Any, ...]:
    """A path's own pickle lists its parts, and parsing them all again costs more than indexing a JPEG."""
    folder, slash, name = str(path).rpartition("/")
    return _path_in, (folder + slash, name)


def _path_in(folder: str, name: str) -> Path:
    return _folder(folder) / name


_folder = lru_cache(maxsize=256)(Path)
_REDUCERS = copyreg.dispatch_table | {PosixPath: _reduce_path}


def _pickle(sample: Sample | Deferred) -> bytes:
    """The same bytes for equal samples, so that they can be stamped."""
    file = io.BytesIO()
    pickler = _CodePickler(file) if isinstance(sample, Deferred) else pickle.Pickler(file)
    if isinstance(sample, Sample):
        pickler.dispatch_table = _REDUCERS
    pickler.fast = True  # keeps no memo, which would tell equal strings from identical ones
    try:
        pickler.dump(sample)
    except (RecursionError, ValueError, pickle.PicklingError):  # only with a memo can a value hold itself
        return cloudpickle.dumps(sample)
    return file.getvalue()


def contents_of(sample: Sample | Deferred) -> Iterator[Content]:
    if isinstance(sample, Deferred):
        yield from sample.sources
        return
    for name, value in sample.fields.items():
        if isinstance(value, (Path, Encoded)):
            yield value
            continue
        members = list(value.values()) if isinstance(value, Mapping) else value
        for content in members if isinstance(members, Sequence) else [value]:
            if not isinstance(content, (Path, Encoded)):
                raise UsageError(
                    f"field {name!r} of {sample.key!r} holds a {type(content).__name__}; "
                    "give a Path or Encoded bytes, or put the value in the metadata."
                )
            yield content


def default_shard_bytes(total_bytes: int, *, recoded: bool) -> int:
    """512 MiB, or less so that a small dataset still keeps many cores busy.

    A power of two, so that mending one source file does not move the edges of all shards.
    """
    smallest = 1 << 20 if recoded else 16 << 20
    return min(max(1 << (total_bytes // 32).bit_length(), smallest), 512 << 20)
