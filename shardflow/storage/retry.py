"""How long to keep trying, and which failures deserve it."""

import logging
import random
import re
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.errors import MissingFileError, ShardflowError, StorageError
from shardflow.storage.urls import redact

_log = logging.getLogger("shardflow")
_jitter = random.SystemRandom()  # the trainer's generator must not move when a request fails

# Base classes by name, since each comes from a client library that may not be installed.
_TRANSIENT = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
    *("TransportError", "ChunkedEncodingError"),  # httpx and requests
}


@dataclass(frozen=True, kw_only=True)
class Retry:
    """How remote requests wait."""

    stall_seconds: float = 5.0  # silence that ends a request; doubles on repeats, up to eightfold
    patience_seconds: float = 120.0  # failing for this long without a new byte is an error
    first_pause_seconds: float = 0.05  # doubles after each failure
    longest_pause_seconds: float = 10.0


class Refusal(Exception):
    """A reply that cannot be used."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def http_status(error: BaseException) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for holder, name in ((cause, "status"), (cause, "code"), (response, "status_code")):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def is_transient(error: BaseException) -> bool:
    names: set[str] = set()
    for cause in _causes(error):
        if isinstance(cause, socket.gaierror):
            return cause.errno == socket.EAI_AGAIN
        names.update(kind.__name__ for kind in type(cause).__mro__)
    if "SSLCertVerificationError" in names:
        return False
    status = http_status(error) or 0
    return status in (408, 429) or (status >= 500 and status != 501) or not names.isdisjoint(_TRANSIENT)


def is_missing(error: BaseException) -> bool:
    if status := http_status(error):
        return status in (404, 410)
    return isinstance(error, FileNotFoundError) and not is_transient(error)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and not re.search("endpoint|region", name):
            yield value


def describe(error: BaseException, options: Mapping[str, Any]) -> str:
    """A client library's error as text, without the signed URLs and keys that it may quote."""
    text = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    for secret in _secrets(options):
        text = text.replace(secret, "***")
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", text).rstrip(".: ")


class Attempts:
    """The failures of one operation since it last made progress."""

    def __init__(self, retry: Retry, verb: str, url: str, options: Mapping[str, Any]) -> None:
        self._retry, self._verb, self._url, self._options = retry, verb, url, options
        self.failures = 0
        self._stalls = 0
        self._failing_since = 0.0

    @property
    def stall_seconds(self) -> float:
        return self._retry.stall_seconds * min(2**self._stalls, 8)

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before trying again. Raises if the fault is permanent or has lasted too long."""
        if isinstance(error, ShardflowError):
            raise error
        problem = f"Cannot {self._verb} {redact(self._url)} ({describe(error, self._options)})"
        # Never chained: the original error holds the signed URL.
        if is_missing(error):
            raise MissingFileError(f"{problem}; check that the URL is right.") from None
        if not is_transient(error):
            raise StorageError(f"{problem}; check the URL, the credentials and storage_options.") from None
        if not self.failures:
            self._failing_since = time.monotonic()
        self.failures += 1
        self._stalls += isinstance(error, TimeoutError)
        left = self._failing_since + self._retry.patience_seconds - time.monotonic()
        if left <= 0:
            raise StorageError(
                f"{problem} after {self.failures} tries; check the network and the server, then resume."
            ) from None
        if self.failures == 8:
            _log.warning("%s; still trying, for up to %.0f more seconds.", problem, left)
        pause = self._retry.first_pause_seconds * 2 ** min(self.failures - 1, 30)
        return min(min(pause, self._retry.longest_pause_seconds) * _jitter.uniform(0.5, 1), left)
