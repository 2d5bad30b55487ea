"""A disk cache of remote bytes, shared by the processes of a node.

Each block is a file that starts with a checksum of its name and bytes, so a torn one is merely absent.
Writers take turns on a ledger of the space used and charge it first, so a kill can only overstate it.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash

from shardflow.errors import UsageError
from shardflow.storage.ranges import parse_size
from shardflow.storage.urls import is_local, normalize, redact

BLOCK = 1 << 18
_CHECKSUM_BYTES = 8
_PAGE = 4096

Block = bytes | memoryview


def _checksum(name: str, data: Block) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(name.encode()))


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


class Cache:
    """Keeps remote ranges under `directory`, within `size`; the oldest make room."""

    def __init__(self, directory: str | os.PathLike[str], size: str | int = "50GB") -> None:
        self.directory = normalize(directory)
        if not is_local(self.directory):
            raise UsageError(f"A cache cannot be kept at {redact(self.directory)}; name a local folder.")
        self.size = parse_size(size)
        self._root = os.path.join(self.directory, "shardflow-blocks")

    def __repr__(self) -> str:
        return f"Cache({self.directory!r}, size={self.size})"

    def _path(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def load(self, name: str) -> Block | None:
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                entry = memoryview(file.readall())
        except OSError:
            return None
        data = entry[_CHECKSUM_BYTES:]
        return data if entry[:_CHECKSUM_BYTES] == _checksum(name, data) else None

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._path(name))

    def store(self, blocks: Mapping[str, Block]) -> None:
        """Keep the blocks, making room as needed. Raises OSError if the disk will not take them."""
        with self._ledger() as ledger:
            entry = os.pread(ledger, 8, 0)
            used = int.from_bytes(entry) if len(entry) == 8 else self._shrink_to(self.size)
            for name, data in blocks.items():
                cost = _on_disk(_CHECKSUM_BYTES + len(data))
                if cost > self.size:
                    continue
                if used + cost > self.size:
                    used = self._shrink_to(min(self.size * 9 // 10, self.size - cost))
                used += cost
                os.pwrite(ledger, used.to_bytes(8), 0)
                self._write(name, data)

    def _write(self, name: str, data: Block) -> None:
        path = self._path(name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.writelines([_checksum(name, data), data])
        except OSError:
            self.discard(name)
            raise

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        os.makedirs(self._root, mode=0o700, exist_ok=True)  # the data may be from a private bucket
        ledger = os.open(os.path.join(self._root, "ledger"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing is not enough if a fork has copied it
            os.close(ledger)

    def _shrink_to(self, size: int) -> int:
        """Delete the oldest blocks until the rest fit in `size`, and return what those take."""
        blocks = []
        for folder in Path(self._root).glob("??"):
            for entry in os.scandir(folder):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    blocks.append((status.st_mtime_ns, _on_disk(status.st_size), entry.name))
        used = sum(cost for _, cost, _ in blocks)
        for _, cost, name in sorted(blocks):
            if used <= size:
                break
            self.discard(name)
            used -= cost
        return used
