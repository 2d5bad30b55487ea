"""Single HTTP requests for ranges, trusting nothing that the reply does not state."""

import functools
import re
import urllib.request
from dataclasses import dataclass
from typing import Any

from shardflow.storage.retry import Refusal

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")


@dataclass(slots=True)
class Reply:
    response: Any  # aiohttp's; the caller releases it
    offset: int  # of the body in the file
    size: int | None  # of the file
    mark: str  # changes when the file does

    @property
    def ignored_range(self) -> bool:
        return self.response.status == 200


@functools.lru_cache(maxsize=256)
def _proxy(scheme: str, host: str) -> str | None:
    """aiohttp's own `trust_env` would look this up again for every request."""
    proxy = urllib.request.getproxies().get(scheme)
    return proxy if proxy and not urllib.request.proxy_bypass(host) else None


@functools.lru_cache(maxsize=16)
def _timeout(stall_seconds: float) -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=stall_seconds, sock_read=stall_seconds)


class Link:
    """An HTTP URL, with the session and options of fsspec's HTTP filesystem."""

    def __init__(self, filesystem: Any, url: str) -> None:
        self._filesystem = filesystem
        self._url = filesystem.encode_url(url)
        proxy = _proxy(self._url.scheme, self._url.host or "")
        self._options = {"proxy": proxy, **filesystem.kwargs, "auto_decompress": False}
        self._options.pop("timeout", None)
        self._headers = {**(self._options.pop("headers", None) or {}), "Accept-Encoding": "identity"}

    async def get(self, start: int, stop: int | None, stall_seconds: float) -> Reply | None:
        """The reply to a request for [start, stop), or None if the file ends at or before `start`."""
        headers = self._headers
        if start or stop:
            headers = {**headers, "Range": f"bytes={start}-{stop - 1 if stop else ''}"}
        session = await self._filesystem.set_session()
        response = await session.get(
            self._url, headers=headers, timeout=_timeout(stall_seconds), **self._options
        )
        if response.status == 416:
            response.release()
            return None
        try:
            return _check(response, start)
        except Refusal:
            response.release()
            raise

    async def describe(self, stall_seconds: float) -> tuple[int, str]:
        """The file's size and mark, from a request for one byte: a URL signed for GET refuses HEAD."""
        reply = await self.get(0, 1, stall_seconds)
        if reply is None:
            return 0, ""
        reply.response.release()
        if reply.size is None:
            raise Refusal("the server does not state the file's size")
        return reply.size, reply.mark


def _check(response: Any, start: int) -> Reply:
    headers = response.headers
    if response.status not in (200, 206):
        raise Refusal(f"HTTP {response.status} {response.reason}", response.status)
    if (encoding := headers.get("Content-Encoding", "")).lower() not in ("", "identity"):
        raise Refusal(f"the server sends Content-Encoding: {encoding} instead of the file's own bytes")
    mark = headers.get("ETag") or headers.get("Last-Modified", "")
    if response.status == 200 and "Content-Range" not in headers:
        return Reply(response, 0, response.content_length, mark)
    match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    if not match or int(match[1]) > start:
        raise Refusal(f"the server answers with a range that does not hold byte {start}")
    return Reply(response, int(match[1]), None if match[2] == "*" else int(match[2]), mark)
