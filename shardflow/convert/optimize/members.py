"""Takes a field apart into its members, and puts it together again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardflow.codecs.registry import format_of, inflate
from shardflow.errors import BadDataError
from shardflow.sample import Size
from shardflow.shards.writer import Content, Encoded, bytes_of, extension_of, unreadable

Place = int | str | None  # of a member in its field: a frame's number, a view's id, or neither
Recoded = Encoded | list[Encoded] | None  # None keeps the member as it is


def size_at(sizes: Mapping[Place, Size], place: Place) -> Size:
    return sizes.get(place) or next(iter(sizes.values()))


@contextmanager
def inflated(content: Content) -> Iterator[tuple[str, memoryview]]:
    """The member's extension and bytes. An error in the block names the member."""
    extension, compression = format_of(extension_of(content))
    try:
        yield extension, memoryview(inflate(bytes_of(content), compression))
    except (OSError, BadDataError) as error:
        raise unreadable(content, f"*.{extension}", error) from None


def members_of(value: Any) -> dict[Place, Content]:
    if isinstance(value, Path | Encoded):
        return {None: value}
    return dict(value if isinstance(value, Mapping) else enumerate(value))


def with_members(value: Any, recoded: Mapping[Place, Recoded]) -> Any:
    members = {place: recoded.get(place) or content for place, content in members_of(value).items()}
    if None in members:
        return members[None]
    return members if isinstance(value, Mapping) else list(members.values())
