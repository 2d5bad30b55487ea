"""VACE training windows: folders named `window_*`, or the rows of a DiffSynth metadata file."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from shardflow.codecs import picture
from shardflow.codecs.tables import clean_path, read_json, read_table
from shardflow.convert import streams
from shardflow.convert.folders import walk
from shardflow.convert.gates import Gates
from shardflow.convert.reader import Deferred, Options
from shardflow.convert.streams import Source
from shardflow.errors import BadDataError, UsageError
from shardflow.shards.names import natural_order
from shardflow.shards.writer import Sample

# Each part of a window: the setting that moves it, and where it is by default.
_FILES = {
    "target": "target",
    "control": "control,control_*",
    "mask": "fg_mask",
    "reference": "ref_plate",
    "caption": "caption.txt",
    "metadata": "meta.json",
}
_COLUMNS = {
    "target": "video",
    "control": "vace_video",
    "mask": "vace_video_mask",
    "reference": "vace_reference_image",
    "caption": "prompt",
}
_KINDS = {"video": "picture/time", "mask": "id_map/time", "reference": "picture/free"}
_CONTROL_KIND = "id_map/time/rgb"  # not a picture, so that no option of a conversion encodes it with loss


@dataclass
class _Window:
    key: str
    metadata: dict[str, Any]
    sources: dict[str, Source] = field(default_factory=dict)

    @property
    def controls(self) -> tuple[str, ...]:
        return tuple(sorted(self.sources.keys() - _KINDS.keys()))


def read(source: Path, options: Options) -> Iterator[Deferred]:
    gates = Gates(options.settings)
    windows = list((_Bundles if source.is_dir() else _Rows)(source, options, gates).windows())
    uses = Counter(window.controls for window in windows)
    usual = max(uses, key=lambda controls: (uses[controls], len(controls)), default=())
    timing = {"fps": float(options.fps)} if options.fps else {}
    for window in windows:
        if window.controls != usual:
            own, others = (", ".join(names) or "none" for names in (window.controls, usual))
            options.reject(
                window.key, f"its control channels are {own}, but those of the others are {others}"
            )
            continue
        kinds = {name: _KINDS.get(name, _CONTROL_KIND) for name in window.sources}
        files = list(dict.fromkeys(path for each in window.sources.values() for path in each.files))
        build = partial(_build, window.key, window.sources, kinds, options.optimize)
        yield Deferred(window.key, build, files, kinds, metadata=window.metadata | timing)


def _build(key: str, sources: dict[str, Source], kinds: dict[str, str], optimize: bool) -> Sample:
    opened = {name: streams.open_stream(each) for name, each in sources.items() if name != "reference"}
    streams.check_aligned(opened)
    fields: dict[str, Any] = {name: stream.members for name, stream in opened.items()}
    if "mask" in fields:
        fields["mask"] = streams.as_mask(fields["mask"], binary=optimize)
    if "reference" in sources:
        fields["reference"] = streams.open_still(sources["reference"])
    return Sample(key, fields, {}, kinds)


class _Listing:
    """Finds each window's metadata, and then the files of those that pass the gates."""

    defaults: dict[str, str]

    def __init__(self, source: Path, options: Options, gates: Gates) -> None:
        self.source, self.options, self.gates = source, options, gates
        self.places = {
            part: [name.strip() for name in options.settings.get(part, default).split(",") if name.strip()]
            for part, default in self.defaults.items()
        }

    def entries(self) -> Iterator[tuple[str, Any]]:
        raise NotImplementedError

    def metadata(self, entry: Any) -> dict[str, Any]:
        raise NotImplementedError

    def find(self, entry: Any, place: str) -> dict[str, Source]:
        """What lies at a file pattern or in a column, by its name."""
        raise NotImplementedError

    def windows(self) -> Iterator[_Window]:
        for key, entry in self.entries():
            try:
                window = _Window(key, self.metadata(entry))
                if failures := self.gates.failures(window.metadata):
                    self.options.drop(key, "; ".join(failures))
                    continue
                self._complete(window, entry)
            except (BadDataError, UsageError) as error:
                self.options.reject(key, str(error))
            else:
                yield window

    def _complete(self, window: _Window, entry: Any) -> None:
        for part in ("target", "control", "mask", "reference"):
            found = {
                name: each for place in self.places[part] for name, each in self.find(entry, place).items()
            }
            if not found and (part == "target" or (self.places[part] and self.requires(part))):
                raise self.missing(part)
            if part == "control":
                window.sources |= {_channel(name, len(found)): each for name, each in found.items()}
            elif len(found) > 1:
                raise BadDataError(
                    f"{' and '.join(found)} could each be its {part}; name one with --set {part}="
                )
            elif found:
                window.sources["video" if part == "target" else part] = next(iter(found.values()))
        if "prompt" not in window.metadata and not self.options.metadata:
            if self.places["caption"]:
                raise self.missing("caption")
            window.metadata["prompt"] = ""

    def requires(self, part: str) -> bool:
        return part in self.options.settings

    def missing(self, part: str) -> BadDataError:
        looked = " or ".join(self.places[part])
        return BadDataError(f"it has no {part} at {looked}; say where that is with --set {part}=NAME")


class _Bundles(_Listing):
    defaults = _FILES

    def entries(self) -> Iterator[tuple[str, Path]]:
        for place in (place for places in self.places.values() for place in places):
            if not (parts := Path(clean_path(place.partition(":")[0])).parts) or {"/", ".."} & {*parts}:
                raise UsageError(f"{place!r} is not a path within the bundle; give one such as rgb/left.mp4.")
        pattern, seen = self.options.settings.get("bundles", "window_*"), set()
        for folder in walk(self.source, streams.EXTENSIONS, self.options):
            names = (self.source.name, *folder.parts)
            below = next((n for n in range(1, len(names)) if fnmatchcase(names[n], pattern)), 0)
            if fnmatchcase(names[below], pattern) and (parts := folder.parts[:below]) not in seen:
                seen.add(parts)
                yield "/".join(parts) or self.source.name, self.source.joinpath(*parts)
        if not seen:
            raise UsageError(
                f"{self.source} has no folder named {pattern}; name its bundles with --set bundles=PATTERN, "
                "or give a DiffSynth metadata file as the source."
            )

    def requires(self, part: str) -> bool:
        return part == "control" or super().requires(part)

    def metadata(self, entry: Path) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for path in self._files(entry, "metadata"):
            if not isinstance(value := read_json(path), dict):
                raise BadDataError(f"{path} does not hold a JSON object")
            metadata |= value
        caption = metadata.pop("caption", metadata.pop("prompt", None))
        for path in self._files(entry, "caption")[:1]:
            try:
                caption = path.read_text("utf-8-sig").strip()
            except (OSError, UnicodeError):
                raise BadDataError(f"{path} cannot be read as UTF-8 text") from None
        return metadata if caption is None else metadata | {"prompt": str(caption)}

    def find(self, entry: Path, place: str) -> dict[str, Source]:
        pattern, _, array = clean_path(place).rstrip("/").partition(":")
        found: dict[str, Source] = {}
        for path in sorted({*_glob(entry, pattern), *_glob(entry, f"{pattern}.*")}):
            if path.is_dir() or path.suffix[1:].lower() in streams.EXTENSIONS:
                if (name := array or (path.name if path.is_dir() else path.stem)) in found:
                    raise BadDataError(f"it has {name} in two forms; remove one, or name one with --set")
                found[name] = Source(_frames(path), array)
        return found

    def _files(self, entry: Path, part: str) -> list[Path]:
        return [path for pattern in self.places[part] for path in _glob(entry, pattern)]


class _Rows(_Listing):
    defaults = _COLUMNS

    def entries(self) -> Iterator[tuple[str, dict[str, Any]]]:
        self.options.info["smooth_control"] = True  # DiffSynth's control is footage, and is resized as such
        self.columns = [column for columns in self.places.values() for column in columns]
        rows = read_table(self.source, text=self.columns, known=self.gates.names)
        for part, columns in self.places.items():
            for column in columns if part == "target" or self.requires(part) else ():
                if rows and not any(column in row for row in rows):
                    raise UsageError(
                        f"{self.source} has no column {column!r}, but {', '.join(rows[0])}; "
                        f"choose one with --set {part}=COLUMN."
                    )
        uses: Counter[str] = Counter()
        for number, row in enumerate(rows, 1):
            paths = [path for column in self.places["target"] for path in _paths(row.get(column))]
            key = re.sub(r"^/+|\.\w+$|/+$", "", paths[0]) if paths else f"row {number}"
            uses[key] += 1
            yield key if uses[key] == 1 else f"{key}#{uses[key]}", row

    def metadata(self, entry: dict[str, Any]) -> dict[str, Any]:
        metadata = {name: value for name, value in entry.items() if name not in self.columns}
        captions = [entry[column] for column in self.places["caption"] if column in entry]
        return (
            metadata | {"prompt": "" if captions[0] is None else str(captions[0])} if captions else metadata
        )

    def find(self, entry: dict[str, Any], place: str) -> dict[str, Source]:
        root = self.options.root or self.source.parent
        files = [file for path in _paths(entry.get(place)) for file in _frames(root / path)]
        return {place: Source(files[:1] if place in self.places["reference"] else files)} if files else {}


def _channel(name: str, channels: int) -> str:
    """`control` if there is one, and else `control_depth` for a file named `depth` or `control_depth`."""
    name = re.sub(r"\W", "_", name)
    return "control" if channels == 1 or name == "control" else f"control_{name.removeprefix('control_')}"


def _paths(cell: Any) -> list[str]:
    cells = cell if isinstance(cell, list) else [cell]
    return [clean_path(each) for each in cells if each is not None and clean_path(each)]


def _glob(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(clean_path(pattern)) if path.name[0] != ".")


def _frames(path: Path) -> list[Path]:
    """The file, or the folder's pictures or arrays in natural order."""
    if not path.is_dir():
        return [path]
    files = [file for file in _glob(path, "*") if file.suffix[1:].lower() in (*picture.EXTENSIONS, "npy")]
    if not files:
        raise BadDataError(f"{path} holds no frames")
    return sorted(files, key=lambda file: natural_order(file.name))
