"""Existing WebDataset tars, compressed or not: a folder of them, or one.

`--set NAME=PATTERN` chooses the fields, as `Shards(fields=)` does, and `--set NAME.kind=KIND` declares one.
"""

import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from shardflow.codecs.registry import format_of, guarded, inflate
from shardflow.convert.plan import key_hash
from shardflow.convert.reader import Deferred, Options
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import Field, Kind, parse_kinds
from shardflow.shards.grouping import Schema, describes_sample, group, take_schema
from shardflow.shards.layout import Layout, Slot, as_series, with_axis_of
from shardflow.shards.names import METADATA
from shardflow.shards.scan import data_of
from shardflow.shards.tar_reader import Entry, chunks, decompressed, entries, is_compressed, read_member
from shardflow.shards.tar_set import list_tars
from shardflow.shards.writer import Encoded, Sample
from shardflow.storage import Storage, cache_home
from shardflow.storage.local import explained

_FRAME = re.compile(r"((?:.*\.)?)[0-9]+(\.[A-Za-z][A-Za-z0-9]*)")  # 0017.jpg, or left.0017.jpg


class _Place(NamedTuple):
    extension: str
    offset: int
    size: int


def read(source: Path, options: Options) -> Iterator[Deferred]:
    kinds = {name[:-5]: options.settings[name] for name in options.settings if name.endswith(".kind")}
    select = {name: options.settings[name] for name in options.settings if "." not in name}
    keys, names = _Keys(), set[str]()
    for tar in map(Path, list_tars(Storage(), source)):
        try:
            plain = _unpacked(tar, options)
            with explained("read", str(plain)), open(plain, "rb") as file:
                schema, members = take_schema(entries(file, with_data=False), partial(data_of, file))
                samples = group(members, schema, lambda suffix, entry: entry)
        except BadDataError as error:
            options.reject(tar, str(error))
            continue
        arranger = _Arranger(schema, select, kinds)
        if schema:
            _inherit(schema, tar, options)
        for key, found in samples:
            try:
                fields, own_kinds = arranger.arrange(found)
            except BadDataError as error:
                options.reject(f"{key} in {tar}", str(error))
                continue
            names.update(fields)
            described = [_Place(s, *found[s][1:3]) for s in found if describes_sample(s)]
            build = partial(_build, str(plain), fields, described, float(options.fps or 0))
            size = sum(entry.size for entry in found.values())
            yield Deferred(keys.unique(key, tar), build, [tar], own_kinds, size)
    if names and (unknown := kinds.keys() - names):
        raise UsageError(
            f"there is no field {min(unknown)!r} to give a kind; there are {sorted(names)[:12]}."
        )
    if keys.renamed:
        options.warn(
            f"{keys.renamed:,} samples repeat an earlier key, and now have their tar's name before it."
        )


class _Keys:
    """A converted dataset has no key twice."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._repeats: Counter[str] = Counter()
        self._tar, self.renamed = Path(), 0

    def unique(self, key: str, tar: Path) -> str:
        name = key
        if tar is not self._tar:
            self._tar, self._repeats = tar, Counter()
        while (digest := key_hash(name)) in self._seen:
            self._repeats[key] += 1
            name = f"{tar.stem}/{key}" + (f"-{self._repeats[key]}" if self._repeats[key] > 1 else "")
        self._seen.add(digest)
        self.renamed += name != key
        return name


class _Arranger:
    """Gives members the names and kinds of a dataset's fields."""

    def __init__(self, schema: Schema | None, select: Mapping[str, str], kinds: Mapping[str, str]) -> None:
        self._schema, self._kinds = schema.fields if schema else None, parse_kinds(kinds)
        self._layout = Layout(self._schema, select or None)
        self._has_names = bool(schema or select)

    def arrange(self, found: Mapping[str, Entry]) -> tuple[dict[str, Any], dict[str, str]]:
        suffixes, members = list(found), list(found.values())
        slots: Sequence[Slot] = self._layout.arrange("/".join(suffixes)).slots
        fields, kinds = dict[str, Any](), {}
        for slot in slots if self._has_names else _named(slots):
            places = [_Place(_extension(suffixes[at]), *members[at][1:3]) for at in slot.positions]
            name, _, view = slot.name.partition(".")
            field = Field.parse(self._schema[name]) if view and self._schema else slot.field
            if view:
                fields.setdefault(name, {})[view] = places[0]
            elif name != METADATA:
                fields[name] = places if slot.series else places[0]
            if name in fields:
                kinds[name] = str(with_axis_of(field, self._kinds.get(name, field)))
        return fields, kinds


def _named(slots: Sequence[Slot]) -> Iterator[Slot]:
    """`jpg` becomes `image`, `left.png` `left`, and numbered pictures `video`, unless names would clash."""
    by_name: dict[str, dict[str, list[Slot]]] = defaultdict(lambda: defaultdict(list))
    for slot in slots:
        if not describes_sample(suffix := slot.name):
            is_picture = slot.field.kind == Kind.PICTURE
            frame = _FRAME.fullmatch(suffix) if is_picture and not slot.field.axis else None
            stem = frame[1] if frame else suffix.removesuffix(_extension(suffix))
            usual = "video" if frame or slot.field.axis else "image" if is_picture else slot.format.extension
            name = stem.rstrip(".") or {"txt": "caption"}.get(usual, usual)
            by_name[name][f"{frame[1]}frames{frame[2]}" if frame else suffix].append(slot)
    taken = {METADATA}
    for short, rivals in by_name.items():
        for full, members in rivals.items():
            name = (short if len(rivals) == 1 else full).replace(".", "_") or "data"
            while name in taken:
                name += "_"
            taken.add(name)
            yield (members[0] if members[0].name == full else as_series(members))._replace(name=name)


def _extension(suffix: str) -> str:
    """`left.json.gz` has `json.gz`."""
    return ".".join(suffix.split(".")[-2 if format_of(suffix).compression else -1 :])


def _inherit(schema: Schema, tar: Path, options: Options) -> None:
    classes = schema.info.get("classes", [])
    if classes and list(options.labels(classes))[: len(classes)] != classes:
        raise UsageError(f"{tar} numbers its classes differently from the tars before it; convert it apart.")
    options.info.update(
        {name: v for name, v in schema.info.items() if name not in ("classes", "conversions")}
    )


def _unpacked(tar: Path, options: Options) -> Path:
    """A compressed tar is unpacked once, so that workers can seek in it. The copy's name never varies."""
    with Storage().open(tar) as file:
        if not is_compressed(file):
            return tar
        home = options.dest or cache_home()
        folder = home / f".unpacked-{xxhash.xxh3_64_hexdigest(os.fsencode(tar))}"
        options.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with explained("write", str(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / "plain", "wb") as copy:
                copy.writelines(chunks(decompressed(file)))
    return folder / "plain"


def _build(path: str, fields: Mapping[str, Any], described: Sequence[_Place], fps: float) -> Sample:
    if not os.path.exists(path):  # not an OSError, which --skip-bad would take for bad data
        raise UsageError(f"this machine cannot see {path}; every worker needs it at that path.")
    with open(path, "rb") as file:
        metadata: dict[str, Any] = {}
        for place in sorted(described, key=lambda place: place.extension.lower() == "cls"):
            extension, compression = format_of(place.extension)
            data = bytes(inflate(_loaded(file, place).data, compression))
            if extension == "cls":
                metadata["cls" if "label" in metadata else "label"] = guarded(int, data)
            else:
                value = guarded(json.loads, data)
                metadata |= value if isinstance(value, dict) else {"annotation": value}
        loaded = {name: _loaded(file, value) for name, value in fields.items()}
    return Sample("", loaded, metadata | ({"fps": fps} if fps else {}))


def _loaded(file: BinaryIO, value: Any) -> Any:
    if isinstance(value, _Place):
        file.seek(value.offset)
        return Encoded(value.extension, read_member(file, value.size, value.offset))
    if isinstance(value, dict):
        return {view: _loaded(file, place) for view, place in value.items()}
    return [_loaded(file, place) for place in value]
