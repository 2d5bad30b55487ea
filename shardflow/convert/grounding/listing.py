"""Sorts a file's annotations and phrases by video or image, and leaves the heavy work to the workers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec import Raw

from shardflow.codecs.tables import clean_path
from shardflow.convert.grounding.building import Listed, build, kinds_of
from shardflow.convert.grounding.document import (
    Document,
    Entry,
    Link,
    category_order,
    parse,
    plain_id,
    read_document,
)
from shardflow.convert.grounding.footage import split_frame, stored_bytes
from shardflow.convert.reader import Deferred, Options
from shardflow.errors import BadDataError, UsageError

Groups = dict[int | str, list[Raw]]


def read_annotated(source: Path, options: Options, *, still: bool) -> Iterator[Deferred]:
    annotated = options.settings.get("annotated")
    if annotated not in (None, "stored", "upright"):
        raise UsageError(f"annotated={annotated!r} is not known; use stored or upright.")
    document = read_document(source)
    entries = _entries(document, source, still)
    pairs = document.image_np_pairs if still else document.video_np_pairs
    names = {plain_id(category.id): category.name for category in document.categories or ()}
    root = options.root or source.parent
    timing = {"fps": float(options.fps)} if options.fps and not still else {}
    try:
        uses = Counter(_key(parse(raw, Entry), still) for raw in entries)
        phrased = bool(entries) and parse(entries[0], Entry).text_input is not None
        annotations_of, pairs_of = _grouped(document.annotations, still), _grouped(pairs, still)
    except BadDataError as error:
        raise UsageError(f"{source} has an entry that cannot be used ({error}); mend it.") from None
    _share_categories(None if pairs is not None or phrased else names, options)
    if phrased and annotations_of:
        options.warn("The images name their own phrases, so they are stored without the annotations.")
        annotations_of.clear()
    seen, has_targets = set[int | str](), bool(annotations_of)
    for raw in entries:
        entry = parse(raw, Entry)
        if (own := plain_id(entry.id)) in seen:
            raise UsageError(f"{source} uses the id {own!r} twice; give each entry its own.")
        key = _key(entry, still)
        key = key if uses[key] == 1 else f"{key}#{own}"
        frames = [split_frame(name) for name in _file_names(entry, still)]
        sources = [root / name for name in dict.fromkeys(name for name, _ in frames)]
        if not seen and not options.root and not any(map(Path.exists, sources)):
            raise UsageError(f"{sources[0]} does not exist; pass --root with the folder where paths start.")
        seen.add(own)
        parts = [[*map(bytes, groups.pop(own, ()))] for groups in (annotations_of, pairs_of)]
        used = {plain_id(parse(part, Link).category_id) for group in parts for part in group}
        own_names = {category: names[category] for category in sorted(used & names.keys(), key=str)}
        listed = Listed(
            bytes(raw), parts[0], parts[1], own_names, root, frames, still, annotated, has_targets
        )
        size = stored_bytes(root, frames, still=still) + sum(map(len, parts[0]))
        yield Deferred(key, partial(build, listed), sources, kinds_of(still), size, dict(timing))
    if strays := [*annotations_of, *pairs_of]:
        options.warn(
            f"Annotations or phrases for ids that are not listed, such as {strays[0]!r}, were left out."
        )


def _entries(document: Document, source: Path, still: bool) -> list[Raw]:
    entries, others = (document.images, document.videos) if still else (document.videos, document.images)
    if entries is None:
        advice = f"convert it as {'ytvis' if still else 'coco'}" if others else "check the file"
        raise UsageError(f"{source} has no list of {'images' if still else 'videos'}; {advice}.")
    return entries


def _grouped(parts: list[Raw] | None, still: bool) -> Groups:
    groups: Groups = defaultdict(list)
    for raw in parts or ():
        link = parse(raw, Link)
        if (owner := link.image_id if still else link.video_id) is None:
            raise BadDataError(f"an annotation or a phrase has no {'image_id' if still else 'video_id'}")
        groups[plain_id(owner)].append(raw)
    return groups


def _file_names(entry: Entry, still: bool) -> list[str]:
    names = [entry.file_name] if still else entry.file_names
    if not names or not all(names):
        raise BadDataError(f"entry {entry.id!r} has no {'file_name' if still else 'file_names'}")
    return [clean_path(name) for name in names]


def _key(entry: Entry, still: bool) -> str:
    """The path of the picture, the video or the folder of frames."""
    name, frame = split_frame(_file_names(entry, still)[0])
    path = PurePosixPath(name.lstrip("/"))
    if frame is None and not still:
        return str(path.parent if path.parent.name else plain_id(entry.id))
    return f"{path.parent / path.stem}" + (f"@{frame}" if still and frame is not None else "")


def _share_categories(names: dict[int | str, str] | None, options: Options) -> None:
    """Without a list of phrases, every category is asked of every sample. The dataset holds them once."""
    categories = names and [[category, names[category]] for category in sorted(names, key=category_order)]
    if options.info.setdefault("categories", categories) != categories:
        raise UsageError("these categories are not the dataset's; convert the file apart, and use Mix.")
