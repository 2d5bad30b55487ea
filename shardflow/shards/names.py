"""Member names: `<key>.<suffix>`, percent-escaped wherever `webdataset` or tar would misread them."""

import re
from urllib.parse import unquote

SCHEMA_MEMBER = "__shardflow__"
METADATA = "json"  # the member whose entries become fields of the item

# A leading `__` marks a member to skip, and tar will not extract an absolute name.
_UNSAFE_IN_KEY = re.compile(r"[%.\\\x00-\x1f\udc80-\udcff]|^_(?=_)|^/|/$|(?<=/)/")
# `webdataset` puts suffixes in lower case, and takes a name that ends in `__` for metadata.
_UNSAFE_IN_NAME = re.compile(r"[^a-z0-9_-]|^_")


def escape_key(key: str) -> str:
    return _UNSAFE_IN_KEY.sub(_escaped, key)


def escape_name(name: str) -> str:
    """For a field's name or a view's id."""
    return _UNSAFE_IN_NAME.sub(_escaped, name)


def unescape(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _escaped(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2.jpg` before `10.jpg`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


def printable(text: str) -> str:
    """The text with any bytes that are not UTF-8 spelled out, so that Parquet and terminals take it."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
