"""A list of records, each naming a picture (`image_path`) or a sequence of them (`frame_paths`)."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardflow.codecs import picture
from shardflow.codecs.tables import clean_path, read_table
from shardflow.convert.reader import Options
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import FRAME_INDICES, FRAME_TIMES
from shardflow.shards.writer import Sample

_STILL, _SEQUENCE = "image_path", "frame_paths"
_TAKEN_NAMES = {"image", "video", "frames", FRAME_INDICES, FRAME_TIMES}


def read(source: Path, options: Options) -> Iterator[Sample]:
    if source.is_dir():
        raise UsageError(f"{source} is a folder; name the manifest, and give the pictures' folder as --root.")
    records = read_table(source, text=[_STILL, _SEQUENCE, "task", "prompt", "split"], known=["label"])
    if not any(record.get(_STILL) or record.get(_SEQUENCE) for record in records):
        raise UsageError(f"{source} has no record with an {_STILL} or {_SEQUENCE}; check the file.")
    root, default_split = options.root or _root(source, records), options.settings.get("split", "train")
    timing = {"fps": float(options.fps)} if options.fps else {}
    uses: Counter[str] = Counter()
    splits: dict[str, str] = {}  # of each file
    shared: dict[str, None] = {}
    for number, record in enumerate(records, 1):
        try:
            names = _names(record)
        except BadDataError as error:
            options.reject(f"record {number} of {source}", str(error))
            continue
        split = _split(record) or default_split
        shared |= {name: None for name in names if splits.setdefault(name, split) != split}
        metadata = {
            f"source_{name}" if name in _TAKEN_NAMES else name: value
            for name, value in record.items()
            if name not in (_STILL, _SEQUENCE)
        } | {"split": split}
        uses[key := _key(names, root)] += 1
        key += f"#{uses[key]}" if uses[key] > 1 else ""
        if record.get(_STILL):
            yield Sample(key, {"image": root / names[0]}, metadata, {"image": "picture"})
        else:
            frames = [root / name for name in names]
            yield Sample(key, {"video": frames}, timing | metadata, {"video": "picture/time"})
    if 0 < (untagged := sum(not _split(record) for record in records)) < len(records):
        options.warn(
            f"{untagged:,} records have no split and were put in {default_split!r}; see --set split=."
        )
    if shared:
        options.warn(f"{len(shared):,} pictures are in more than one split, such as {next(iter(shared))}.")
    for name in sorted(_TAKEN_NAMES.intersection(name for record in records for name in record)):
        options.warn(f"The field {name!r} is stored as 'source_{name}', since items use its name.")


def _split(record: dict[str, Any]) -> str:
    return "" if record.get("split") is None else str(record["split"]).strip()


def _names(record: dict[str, Any]) -> list[str]:
    still, sequence = record.get(_STILL), record.get(_SEQUENCE)
    if bool(still) == bool(sequence):
        raise BadDataError(
            f"it needs either an {_STILL} or {_SEQUENCE}, and has {'both' if still else 'neither'}"
        )
    if isinstance(sequence, str):  # a cell of a CSV
        with suppress(ValueError):
            sequence = json.loads(sequence)
    paths = [still] if still else sequence
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise BadDataError(
            f"its {_STILL} is not text" if still else f"its {_SEQUENCE} is not a JSON list of paths"
        )
    names = [clean_path(path) for path in paths]
    for name in names:
        if name.rpartition(".")[2].lower() not in picture.EXTENSIONS:
            raise BadDataError(f"{name!r} does not end in a picture's extension, such as .jpg")
    return names


def _root(source: Path, records: list[dict[str, Any]]) -> Path:
    """The working directory, unless the pictures are not there but beside the manifest."""
    names = []
    for record in records[:100]:
        with suppress(BadDataError):
            names.append(_names(record)[0])
    return max(Path.cwd(), source.parent, key=lambda folder: sum(os.path.exists(folder / n) for n in names))


def _key(names: list[str], root: Path) -> str:
    """`a/7` for a still, and `a/0-7` for the frames from a/0.jpg to a/7.jpg."""
    first, last = (name.removeprefix(f"{root}/").rpartition(".")[0] for name in (names[0], names[-1]))
    return first if len(names) == 1 else f"{first}-{last.rpartition('/')[2]}"
