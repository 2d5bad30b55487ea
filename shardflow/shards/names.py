"""Member names: `<key>.<suffix>`, percent-escaped wherever `webdataset` or tar would misread them."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

SCHEMA_MEMBER = "__shardflow__"
METADATA = "json"  # the member whose entries become fields of the item

# A leading `__` marks a member to skip, and tar will not extract an absolute name.
_UNSAFE_IN_KEY = re.compile(r"[%.\\\x00-\x1f\udc80-\udcff]|^_(?=_)|^/|/$|(?<=/)/")
# `webdataset` puts suffixes in lower case, and takes a name that ends in `__` for metadata.
_UNSAFE_IN_NAME = re.compile(r"[^a-z0-9_-]|^_")
_NUMBER = re.compile(r"([0-9]+)")


def escape_key(key: str) -> str:
    return _UNSAFE_IN_KEY.sub(_escaped, key)


@lru_cache(maxsize=1024)
def escape_name(name: str) -> str:
    """For a field's name or a view's id."""
    return _UNSAFE_IN_NAME.sub(_escaped, name)


def unescape(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _escaped(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2.jpg` before `10.jpg`."""
    parts: list[Any] = _NUMBER.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def printable(text: str) -> str:
    """The text with any bytes that are not UTF-8 spelled out, so that Parquet and terminals take it."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
