"""Which members of a sample make up which field."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase, translate
from typing import NamedTuple

from shardflow.codecs import picture, video
from shardflow.codecs.registry import Format, format_of
from shardflow.errors import BadDataError
from shardflow.sample import RASTERS, Field, Kind, Kinds, main_raster, parse_kinds
from shardflow.shards.names import METADATA, natural_order, unescape

Selection = Mapping[str, str] | Sequence[str]

_REMEMBERED_MEMBERS = 200_000
_FRAME_NUMBER = re.compile(r"[0-9]+(?=\.[A-Za-z][A-Za-z0-9]*$)")


class Slot(NamedTuple):
    name: str
    field: Field
    format: Format
    positions: tuple[int, ...]  # of its members in the record
    series: bool  # one member per frame

    @property
    def rows(self) -> slice | list[int]:
        """The positions, in the form that indexes an array fastest."""
        first, last = self.positions[0], self.positions[-1]
        ordered = last - first + 1 == len(self.positions) and self.positions == tuple(range(first, last + 1))
        return slice(first, last + 1) if ordered else list(self.positions)


class Arrangement(NamedTuple):
    slots: tuple[Slot, ...]
    fields: dict[str, Field]
    main: str | None


class Layout:
    """Arranges members by a converted dataset's `schema`, or by their suffixes in other people's tars.

    `select` keeps and renames fields: `{"image": "jpg;png", "video": "frame_*.jpg"}`. The first alternative
    that a sample has is taken, `*` gathers members into frames, and a final `;` makes the field optional.
    A name in `kinds` may be a pattern too: `{"depth_*.png": "depth"}`.
    """

    def __init__(
        self, schema: Kinds | None = None, select: Selection | None = None, kinds: Kinds | None = None
    ) -> None:
        self.schema = None if schema is None else parse_kinds(schema)
        self._select = select if select is None or isinstance(select, Mapping) else {n: n for n in select}
        self._kinds = parse_kinds(kinds)
        # Members that a pattern declares are alike, but separate: each is one view or frame, of any size.
        self._patterns = [
            (re.compile(translate(name), re.IGNORECASE), replace(field, axis=None, free=True))
            for name, field in self._kinds.items()
            if "*" in name
        ]
        self._known: dict[str, Arrangement] = {}
        self._known_members = 0

    @property
    def names(self) -> list[str] | None:
        """Of every field that a sample may have. None if they are whatever its members are called."""
        if self._select is None:
            return None if self.schema is None else [name for name in self.schema if name != METADATA]
        views = [name for name, field in (self.schema or {}).items() if field.axis == "view"]
        return [*self._select, *(name for name in views if name in self._select.values())]

    def arrange(self, suffixes: str) -> Arrangement:
        if (known := self._known.get(suffixes)) is None:
            if self._known_members > _REMEMBERED_MEMBERS:
                self._known, self._known_members = {}, 0
            known = self._known[suffixes] = self._arrange(suffixes.split("/"))
            self._known_members += suffixes.count("/") + 1
        return known

    def _arrange(self, suffixes: list[str]) -> Arrangement:
        slots = _by_suffix(suffixes) if self.schema is None else _by_schema(suffixes, self.schema)
        if self._select is not None:
            slots = list(self._selected(slots, self._select))
        slots = [self._declared(slot) for slot in slots]
        fields = {slot.name: slot.field for slot in slots}
        return Arrangement(tuple(slots), fields, main_raster(fields))

    def _selected(self, slots: list[Slot], select: Mapping[str, str]) -> Iterator[Slot]:
        for name, alternatives in select.items():
            found = (_matching(slots, pattern.strip()) for pattern in alternatives.split(";"))
            if slot := next(filter(None, found), None):
                yield slot._replace(name=name)
            elif self.schema is not None and alternatives in self.schema:
                yield from (slot for slot in slots if slot.name.startswith(f"{alternatives}."))  # its views
            elif self.schema is None and not alternatives.endswith(";"):
                present = ", ".join(slot.name for slot in slots[:12])
                raise BadDataError(
                    f"field {name!r}: no member matches {alternatives!r} among {present}; "
                    "end the pattern with ';' if the field is optional"
                )
        if self.schema is not None:
            yield from (slot for slot in slots if slot.name == METADATA and METADATA not in select)

    def _declared(self, slot: Slot) -> Slot:
        matching = (field for pattern, field in self._patterns if pattern.match(slot.name))
        if (field := self._kinds.get(slot.name) or next(matching, None)) is None:
            return slot
        return slot._replace(field=with_axis_of(slot.field, field))


def with_axis_of(found: Field, declared: Field) -> Field:
    """A declared kind need not repeat that the field has frames."""
    return replace(declared, axis=declared.axis or found.axis)


def _by_schema(suffixes: list[str], schema: Mapping[str, Field]) -> list[Slot]:
    """Suffixes are `name.ext`, `name.000017.ext` for a frame and `name.id.ext` for a view."""
    members: dict[str, list[int]] = {}
    for position, suffix in enumerate(suffixes):
        members.setdefault(suffix.partition(".")[0], []).append(position)
    slots = []
    for escaped, positions in members.items():
        name, first = unescape(escaped), suffixes[positions[0]]
        field = schema.get(name, Field())
        if field.axis == "view":  # each view is a field of its own until AssembleScene lines them up
            one_view = replace(field, axis=None, free=True)
            for position in positions:
                view = unescape(suffixes[position].split(".")[1])
                slots.append(
                    Slot(f"{name}.{view}", one_view, format_of(suffixes[position]), (position,), False)
                )
        else:
            series = field.axis == "time" and first.split(".")[1].isdigit()
            slots.append(Slot(name, field, format_of(first), tuple(positions), series))
    return slots


def _by_suffix(suffixes: list[str]) -> list[Slot]:
    slots = []
    for position, suffix in enumerate(suffixes):
        stored_as, field = format_of(suffix), Field()
        if stored_as.extension in video.EXTENSIONS:
            field = Field(Kind.PICTURE, "time", free=True)
        elif stored_as.extension in picture.EXTENSIONS:
            field = Field(Kind.PICTURE, free=True)
        slots.append(Slot(suffix, field, stored_as, (position,), False))
    return slots


def _matching(slots: list[Slot], pattern: str) -> Slot | None:
    if "*" not in pattern:
        same = [slot for slot in slots if slot.name.lower() == pattern.lower()]
        return min(same, key=lambda slot: slot.name != pattern, default=None)
    frames = [slot for slot in slots if fnmatchcase(slot.name.lower(), pattern.lower())]
    if not frames:
        return None
    if len(frames) == 1 and frames[0].field.axis:
        return frames[0]  # `*.mp4`: a video already
    return as_series(frames)


def as_series(frames: list[Slot]) -> Slot:
    frames = sorted(frames, key=lambda slot: natural_order(slot.name))
    kind = frames[0].field.kind if frames[0].field.kind in RASTERS else Kind.VALUE
    field = replace(frames[0].field, kind=kind, axis="time")
    return frames[0]._replace(field=field, positions=tuple(slot.positions[0] for slot in frames), series=True)


def main_slot(arrangement: Arrangement) -> Slot | None:
    """The footage or picture that the index's columns describe. Numbered pictures count as frames."""
    main = next((slot for slot in arrangement.slots if slot.name == arrangement.main), None)
    if main is None or main.field.axis:
        return main
    numbered: dict[str, list[Slot]] = {}
    for slot in arrangement.slots:
        if slot.field.kind == Kind.PICTURE and _FRAME_NUMBER.search(slot.name):
            numbered.setdefault(_FRAME_NUMBER.sub("*", slot.name), []).append(slot)
    return as_series(max(numbered.values(), key=len)) if numbered else main
