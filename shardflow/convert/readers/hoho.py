"""The published HoHo tars. A scene's members may lie anywhere in the tars of its split."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardflow.codecs.registry import format_of
from shardflow.convert.folders import walk
from shardflow.convert.reader import Deferred, Options
from shardflow.errors import BadDataError, UsageError
from shardflow.shards import hoho
from shardflow.shards.grouping import group
from shardflow.shards.scenes import Place, SceneNames
from shardflow.shards.tar_reader import entries, read_member
from shardflow.shards.writer import Encoded, Sample
from shardflow.wording import count

MAX_UNKNOWN_FIELDS = 100
_NAMES = SceneNames(hoho.VIEWS, hoho.SHARED)


class Member(NamedTuple):
    suffix: str
    tar: Path
    offset: int
    size: int

    def read(self) -> bytes:
        with open(self.tar, "rb") as file:
            file.seek(self.offset)
            return read_member(file, self.size, self.offset)


def read(source: Path, options: Options) -> Iterator[Deferred]:
    split, unknown = options.settings.get("split"), options.settings.get("unknown", "keep")
    if unknown not in ("keep", "drop"):
        raise UsageError(f"unknown={unknown!r}; use keep or drop.")
    unknown_fields: Counter[str] = Counter()
    for order, members in _scenes(source, options).items():
        tars = list(dict.fromkeys(member.tar for member in members))
        try:
            splits = {split or hoho.split_of(tar.as_posix()) for tar in tars}
            if len(splits) > 1:
                raise BadDataError(f"it is in several splits: {', '.join(sorted(map(str, splits)))}")
            placed = _placed(order, members, options)
        except BadDataError as error:
            options.reject(order, str(error))
            continue
        unknown_fields.update({place.field for place in placed if place.field not in hoho.KINDS})
        if unknown == "drop":
            placed = {place: member for place, member in placed.items() if place.field in hoho.KINDS}
        elif len(unknown_fields) > MAX_UNKNOWN_FIELDS:
            raise UsageError(
                f"{source} has over {MAX_UNKNOWN_FIELDS} fields that are not HoHo's, such as "
                f"{next(iter(unknown_fields))!r}; pass --set unknown=drop, or use `convert tar`."
            )
        kinds = {place.field: _kind(place) for place in placed}
        metadata = {} if None in splits else {"split": splits.pop()}
        size = sum(member.size for member in placed.values())
        yield Deferred(order, partial(_build, order, placed), tars, kinds, size, metadata)
    for name, scenes in unknown_fields.most_common(MAX_UNKNOWN_FIELDS):
        fate = "kept" if unknown == "keep" else "left out"
        options.warn(f"The unknown field {name!r} of {count(scenes, 'scene')} is {fate}.")


def _scenes(source: Path, options: Options) -> dict[str, list[Member]]:
    """From the tars' headers alone."""
    tars = [source]
    if source.is_dir():
        tars = [folder.path / name for folder in walk(source, {"tar"}, options) for name in folder.media]
    scenes: dict[str, list[Member]] = defaultdict(list)
    for tar in tars:
        try:
            with open(tar, "rb") as file:
                samples = group(entries(file, with_data=False), None, lambda _, entry: entry)
        except (OSError, BadDataError) as error:
            options.reject(tar, getattr(error, "strerror", None) or str(error))
            continue
        for key, found in samples:
            members = (Member(suffix, tar, entry.offset, entry.size) for suffix, entry in found.items())
            scenes[hoho.order_id(key)].extend(members)
    return scenes


def _placed(order: str, members: list[Member], options: Options) -> dict[Place, Member]:
    known = [_NAMES.place(member.suffix) for member in members]
    views = sorted({place.view for place in known if place and place.view})
    if not views:
        raise BadDataError(f"none of its members, such as {members[0].suffix!r}, is a view of a HoHo scene")
    placed: dict[Place, Member] = {}
    for member, place in zip(members, known, strict=True):
        first = placed.setdefault(place or _unknown_place(member.suffix, views), member)
        if first is not member and first.read() != member.read():
            tars = " and ".join(dict.fromkeys([first.tar.name, member.tar.name]))
            raise BadDataError(f"{member.suffix} is in {tars} twice, with different contents")
    if repeats := len(members) - len(placed):
        options.warn(f"Scene {order} repeats {count(repeats, 'member')} exactly; each is stored once.")
    # One order, however the tars were packed. It keeps depth as the first map.
    rank = {name: number for number, name in enumerate(hoho.KINDS)}
    return dict(sorted(placed.items(), key=lambda pair: (rank.get(pair[0].field, len(rank)), str(pair[0]))))


def _unknown_place(suffix: str, views: list[str]) -> Place:
    """`normal_<id>.png` is a view of `normal_png_views`, and `notes.txt` is `notes_txt`."""
    view = max((view for view in views if f"_{view}." in suffix), key=len, default=None)
    name = suffix if view is None else suffix.replace(f"_{view}.", ".") + "_views"
    name = name.replace(".", "_")
    return Place(f"{name}_member" if name == "json" or name in hoho.KINDS else name, view)


def _kind(place: Place) -> str:
    if place.field in hoho.KINDS:
        return hoho.KINDS[place.field]
    is_model = "colmap" in place.field and place.field.endswith("_zip")  # so that scaling cannot pass it by
    return "value/view" if place.view else "colmap" if is_model else "opaque"


def _build(order: str, placed: dict[Place, Member]) -> Sample:
    fields: dict = {}
    for (name, view), member in placed.items():
        content = Encoded(".".join(filter(None, format_of(member.suffix))), member.read())
        if view is None:
            fields[name] = content
        else:
            fields.setdefault(name, {})[view] = content
    return Sample(order, fields)
