"""A remote file as a stream."""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable
from typing import Any

_PULL = 1 << 20  # taken from the event loop at a time
_READ_THROUGH = 4 << 20  # a shorter jump ahead is cheaper than a new request


async def _pull(chunks: AsyncGenerator[bytes, None]) -> bytes:
    parts, size = [], 0
    while size < _PULL and (chunk := await anext(chunks, b"")):
        parts.append(chunk)
        size += len(chunk)
    return b"".join(parts)


class RemoteReader(io.RawIOBase):
    """Reads one reply to its end, and asks again only after a far seek."""

    def __init__(
        self,
        stream_from: Callable[[int], AsyncGenerator[bytes, None]],
        size: Callable[[], int],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._stream_from, self._size, self._loop = stream_from, size, loop
        self._position = 0
        self._start_at(0)
        self._advance()  # a missing file fails on opening

    def _start_at(self, position: int) -> None:
        # asyncio closes a dropped generator on its own loop, which releases the connection.
        self._chunks: AsyncGenerator[bytes, None] | None = self._stream_from(position)
        self._buffer = memoryview(b"")
        self._buffer_start = position

    def _advance(self) -> bool:
        chunks, self._chunks = self._chunks, None  # a stream that has raised would look finished
        self._buffer_start += len(self._buffer)
        self._buffer = memoryview(b"")
        chunks = chunks or self._stream_from(self._buffer_start)
        self._buffer = memoryview(asyncio.run_coroutine_threadsafe(_pull(chunks), self._loop).result())
        self._chunks = chunks
        return bool(self._buffer)

    def readinto(self, target: Any) -> int:
        if not 0 <= self._position - self._buffer_start <= len(self._buffer) + _READ_THROUGH:
            self._start_at(self._position)
        while self._position >= self._buffer_start + len(self._buffer):
            if not self._advance():
                return 0
        data = self._buffer[self._position - self._buffer_start :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self._size() if whence == io.SEEK_END else self._position if whence == io.SEEK_CUR else 0
        if origin + offset < 0:
            raise ValueError(f"negative seek position {origin + offset}")
        self._position = origin + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._chunks = None
        super().close()
