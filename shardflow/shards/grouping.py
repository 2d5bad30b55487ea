"""Which members of a tar make up which sample, by the naming rules of `webdataset`."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from shardflow.codecs.registry import format_of, guarded, inflate
from shardflow.errors import BadDataError
from shardflow.shards.names import METADATA, SCHEMA_MEMBER, unescape
from shardflow.shards.tar_reader import Entry

T = TypeVar("T")

_FOR_THE_TAR_ITSELF = re.compile(r"__[^/]*__($|/)")
_JUNK = frozenset(["Thumbs.db", "desktop.ini"])
_MAX_LINK_HOPS = 16


class Schema(NamedTuple):
    """What a tar that shardflow wrote says of itself."""

    fields: dict[str, str]
    info: dict[str, Any]


@contextmanager
def blaming(shard: str) -> Iterator[None]:
    try:
        yield
    except BadDataError as error:
        raise BadDataError(f"cannot read {shard}: {error}.") from None


def take_schema(
    members: Iterator[Entry], read: Callable[[Entry], Any]
) -> tuple[Schema | None, Iterator[Entry]]:
    """The tar's schema, if it starts with one, and its other members."""
    first = next(members, None)
    if first is None or first.name != SCHEMA_MEMBER:
        return None, chain([first] if first else [], members)
    return guarded(lambda data: Schema(**json.loads(bytes(data))), read(first)), members


def split_name(name: str) -> tuple[str, str] | None:
    """`./v1.0/a.left.png` is ("v1.0/a", "left.png"). Hidden files and names without a dot are no member."""
    folder, slash, base = name.rpartition("/")
    stem, dot, suffix = base.partition(".")
    if not stem or not dot or base in _JUNK or (name[0] == "_" and _FOR_THE_TAR_ITSELF.match(name)):
        return None
    key = folder + slash + stem
    while key.startswith("./"):
        key = key[2:]
    return key, suffix


def runs(members: Iterable[tuple[str, str, T]]) -> Iterator[tuple[str, dict[str, T]]]:
    """Neighbours with one key, by suffix. A suffix that comes again starts another sample."""
    key, run = "", dict[str, T]()
    for own_key, suffix, value in members:
        if run and (own_key != key or suffix in run):
            yield key, run
            run = {}
        key, run[suffix] = own_key, value
    if run:
        yield key, run


def group(
    members: Iterable[Entry], schema: Schema | None, look: Callable[[str, Entry], T]
) -> list[tuple[str, dict[str, T]]]:
    """Every sample's key, and `look(suffix, entry)` for its members, wherever in the tar they lie.

    A link is looked at last, as its target's entry without the data.
    """
    places: dict[str, Entry] = {}

    def looked() -> Iterator[tuple[str, str, Any]]:
        for entry in members:
            if schema is None:
                places[entry.name] = Entry(*entry[:3], None, *entry[4:])
            if parts := split_name(entry.name):
                yield *parts, look(parts[1], entry) if entry.link is None else _Link(entry)

    samples, latest = [], dict[str, dict[str, Any]]()
    for key, run in runs(looked()):
        if key in latest and latest[key].keys().isdisjoint(run):
            latest[key] |= run
        else:
            samples.append((unescape(key) if schema else key, run))
            latest[key] = run
    links = [(run, suffix) for _, run in samples for suffix, value in run.items() if type(value) is _Link]
    if links:
        places = {posixpath.normpath(name): entry for name, entry in places.items()}
        for run, suffix in links:
            run[suffix] = look(suffix, _target(run[suffix].entry, places))
    return samples


class _Link(NamedTuple):
    entry: Entry


def _target(link: Entry, places: Mapping[str, Entry]) -> Entry:
    entry: Entry | None = link
    for _ in range(_MAX_LINK_HOPS):
        if entry is None:
            break
        if entry.link is None:
            return entry
        folder = posixpath.dirname(entry.name) if entry.symbolic else ""
        entry = places.get(posixpath.normpath(posixpath.join(folder, entry.link)))
    raise BadDataError(
        f"{link.name!r} links to {link.link!r}, which is not a file in it; pack it again with `tar -h`"
    )


def describes_sample(suffix: str) -> bool:
    return suffix.lower() in (METADATA, f"{METADATA}.gz", "cls")


def metadata_of(members: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a sample's `json` member, and its `cls`. One that is unreadable fails when loaded."""
    metadata: dict[str, Any] = {}
    for suffix in filter(describes_sample, members):
        extension, compression = format_of(suffix)
        with suppress(BadDataError):
            data = bytes(inflate(members[suffix], compression))
            value = {"cls": guarded(int, data)} if extension == "cls" else guarded(json.loads, data)
            metadata |= value if isinstance(value, dict) else {}
    return metadata
