"""Lists media in a tree of folders, for the readers."""

import json
import os
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardflow.convert.reader import Deferred, Options
from shardflow.errors import BadDataError, UsageError
from shardflow.shards.writer import Encoded, Sample

_JUNK_FOLDERS = frozenset(["__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"])


class Folder(NamedTuple):
    path: Path
    parts: tuple[str, ...]  # its path below the source
    media: list[str]  # sorted names
    others: set[str]


def walk(source: Path, extensions: Container[str], options: Options) -> Iterator[Folder]:
    """Every folder that holds media, in sorted order. Hidden names and the destination are passed over."""
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder; name the folder that holds the files.")
    return _walk(source, (), extensions, options, {options.dest.resolve()} if options.dest else set())


def _walk(
    path: Path, parts: tuple[str, ...], extensions: Container[str], options: Options, barred: set[Path]
) -> Iterator[Folder]:
    if (real := path.resolve()) in barred:  # a link may lead back to a folder above
        return
    folders, media, others = [], [], set()
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if name.startswith(".") or name in _JUNK_FOLDERS:
                    continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    folders.append(name)
                elif "." in name and name.rpartition(".")[2].lower() in extensions:
                    media.append(name)
                else:
                    others.add(name)
    except OSError as error:
        options.reject(path, f"cannot list the folder ({error.strerror})")
        return
    if media:
        yield Folder(path, parts, sorted(media), others)
    for name in sorted(folders):
        yield from _walk(path / name, (*parts, name), extensions, options, barred | {real})


def class_metadata(class_names: Sequence[str | None], options: Options) -> dict[str | None, dict[str, Any]]:
    """The metadata that each class name stands for. None stands for a sample outside any class folder."""
    names = sorted(set(filter(None, class_names)))
    if names and None in class_names:
        options.warn("Some samples lie beside the class folders, not in one, and so have no label.")
    labels = options.labels(names) if names else {}
    return {None: {}} | {name: {"label": labels[name], "class_name": name} for name in names}


def read_files(
    source: Path, extensions: Container[str], field: str, kind: str, options: Options
) -> Iterator[Sample | Deferred]:
    """One sample for each file. The folders directly in `source` are classes."""
    folders = list(walk(source, extensions, options))
    class_names = [folder.parts[0] if folder.parts else None for folder in folders]
    metadata = class_metadata(class_names, options)
    for folder, class_name in zip(folders, class_names, strict=True):
        prefix = "".join(f"{part}/" for part in folder.parts)
        stems = [name.rpartition(".")[0] for name in folder.media]
        uses = Counter([*stems, *folder.media])
        for name, stem in zip(folder.media, stems, strict=True):
            key = prefix + (stem if uses[stem] == 1 else name)
            path = folder.path / name
            sample = Sample(key, {field: path}, dict(metadata[class_name]), {field: kind})
            yield _with_sidecars(sample, path, stem, folder) if folder.others else sample


def _with_sidecars(sample: Sample, media: Path, stem: str, folder: Folder) -> Sample | Deferred:
    sidecars = [folder.path / name for name in (f"{stem}.txt", f"{stem}.json") if name in folder.others]
    if not sidecars:
        return sample
    kinds = {**sample.kinds, "caption": "opaque"} if sidecars[0].suffix == ".txt" else sample.kinds
    build = partial(_read_sidecars, Sample(sample.key, sample.fields), sidecars)
    return Deferred(sample.key, build, [media, *sidecars], kinds, metadata=sample.metadata)


def _read_sidecars(sample: Sample, sidecars: list[Path]) -> Sample:
    for path in sidecars:
        try:
            text = path.read_text("utf-8-sig")
            if path.suffix == ".txt":
                sample.fields["caption"] = Encoded("txt", text.strip().encode())
            else:
                value = json.loads(text)
                sample.metadata |= value if isinstance(value, dict) else {"annotation": value}
        except ValueError as error:
            raise BadDataError(f"cannot read {path}: {error}") from None
    return sample
