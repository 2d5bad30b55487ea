"""fsspec's filesystems, set up for this process."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import fsspec

from shardflow.errors import UsageError
from shardflow.storage.retry import Retry
from shardflow.storage.urls import is_http, protocol, redact

S3 = ("s3", "s3a")
_EXTRAS = {
    **dict.fromkeys(S3, "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("http", "https"), "http"),
    "hf": "hf",
}
OBJECT_STORES = _EXTRAS.keys() - {"http", "https"}
SIGNATURE_SECONDS = 3600
_READ_AHEAD = 2 << 20


async def _new_session(**options: Any) -> Any:
    import aiohttp

    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)  # requests are capped before they get here
    return aiohttp.ClientSession(**{"read_bufsize": _READ_AHEAD, **options})


def _open(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    name = protocol(url)
    if name not in fsspec.available_protocols() and name not in fsspec.registry:
        raise UsageError(f"fsspec knows no protocol {name!r}; check the start of {redact(url)}.")
    try:
        if is_http(url):
            filesystem, path = fsspec.filesystem("http", **{"get_client": _new_session, **options}), url
        else:
            filesystem, path = fsspec.url_to_fs(url, **options)
    except ImportError as error:
        advice = f"run `pip install 'shardflow[{_EXTRAS[name]}]'`." if name in _EXTRAS else str(error)
        raise UsageError(f"{name}:// URLs need another package; {advice}") from None
    return filesystem, path


class Filesystems:
    def __init__(self, options: Mapping[str, Any], retry: Retry) -> None:
        self.options = {name: value for name, value in options.items() if name != "skip_instance_cache"}
        self._retry = retry
        self._lock = threading.Lock()

    def open(self, url: str) -> tuple[Any, str]:
        """The URL's filesystem, and its path there."""
        with self._lock:
            if protocol(url) in S3:
                return self._open_s3(url)
            return _open(url, self.options)

    def _open_s3(self, url: str) -> tuple[Any, str]:
        config = {
            "signature_version": "s3v4",  # URLs are otherwise signed with version 2, which new buckets refuse
            "retries": {"mode": "standard"},
            "read_timeout": 3 * self._retry.stall_seconds,
            "max_pool_connections": 64,
            **(self.options.get("config_kwargs") or {}),
        }
        options = {**self.options, "config_kwargs": config, "use_listings_cache": False}
        filesystem, path = _open(url, options)
        if filesystem.s3.meta.endpoint_url.endswith(".amazonaws.com"):
            # A signed URL is not redirected, so it has to name the bucket's own region.
            filesystem, path = _open(url, {"cache_regions": True, **options})
        filesystem.retries = 1  # botocore retries below it, and we do above
        return filesystem, path

    def http(self, url: str) -> Any:
        """The HTTP filesystem that reads `url`, or the signed form of it."""
        with self._lock:
            return _open("http://", self.options if is_http(url) else {"encoded": True})[0]

    def sign(self, url: str) -> str | None:
        """An HTTP URL that reads the file for a while, where the filesystem and its options allow one."""
        filesystem, path = self.open(url)
        if self.options.get("requester_pays") or "proxies" in (self.options.get("config_kwargs") or {}):
            return None
        try:
            signed = filesystem.sign(path, expiration=SIGNATURE_SECONDS)
        except Exception:  # each library has its own way to say no, and its own reads report real faults
            return None
        return signed if is_http(str(signed)) else None

    def endpoint(self, url: str) -> str:
        """Tells apart stores on which one URL names different files."""
        if protocol(url) in S3:
            return redact(self.open(url)[0].s3.meta.endpoint_url)
        names = ("endpoint_url", "endpoint", "account_name", "host", "port")
        return repr([*map(self.options.get, names), os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")])
