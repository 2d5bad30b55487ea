"""URLs are plain strings: a local path, or anything with a protocol that fsspec knows."""

import os
import re
from pathlib import Path
from urllib.parse import quote

import platformdirs

from shardflow.errors import UsageError

_PROTOCOL = re.compile(r"([A-Za-z][\w+.-]*)(?:://|::(?=.*://))")
_USER_INFO = re.compile(r"(?<![\w+.-])([\w+.-]+)://([^/\s]*)@")
# Azure writes a file's container where other URLs have a user: abfs://container@account/...
_AZURE = ("abfs", "abfss", "az")


def protocol(url: str) -> str:
    match = _PROTOCOL.match(url) if ":" in url else None
    return match[1].lower() if match else "file"


def is_local(url: str) -> bool:
    return protocol(url) == "file"


def is_http(url: str) -> bool:
    return protocol(url) in ("http", "https")


def normalize(url: str | os.PathLike[str]) -> str:
    """An absolute local path, or the URL as it is."""
    url = os.fspath(url)
    if url.startswith("/"):
        return os.path.normpath(url)
    if url.startswith("pipe:"):
        raise UsageError("A pipe: URL runs a command and cannot seek; read it with Stream instead.")
    if not is_local(url):
        return url
    return os.path.abspath(os.path.expanduser(re.sub(r"(?i)^file://(localhost(?=/))?", "", url)))


def split_query(url: str) -> tuple[str, str]:
    """The URL without its query, and the query with its question mark.

    Outside HTTP a question mark may be a glob's, so only `?name=value` counts as a query there.
    """
    if is_local(url):
        return url, ""
    match = re.search(r"\?" if is_http(url) else r"\?[\w-]+=", url)
    return (url[: match.start()], url[match.start() :]) if match else (url, "")


def join(folder_url: str, name: str) -> str:
    folder, query = split_query(folder_url)
    return f"{folder.removesuffix('/')}/{quote(name) if is_http(folder) else name}{query}"


def parent(url: str) -> str:
    path, query = split_query(url)
    if is_local(path):
        return os.path.dirname(path.rstrip("/") or path)
    scheme, _, rest = path.partition("://")
    return f"{scheme}://{rest.rstrip('/').rsplit('/', 1)[0]}{query}"


def redact(url: str) -> str:
    """The URL without user-info or query, either of which can hold credentials."""
    if is_local(url):
        return url
    return _USER_INFO.sub(
        lambda match: match[0] if match[1] in _AZURE and ":" not in match[2] else f"{match[1]}://",
        split_query(url)[0],
    )


def cache_home() -> Path:
    """Where indexes of foreign tars are kept."""
    return Path(os.environ.get("SHARDFLOW_CACHE") or platformdirs.user_cache_dir("shardflow")).expanduser()
