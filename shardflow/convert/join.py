"""Lays a table's rows over a reader's samples, and reports what is left over on either side."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardflow.codecs.tables import Row
from shardflow.convert.label_lists import CLAIMED_FRAMES
from shardflow.convert.metadata_table import MetadataTable
from shardflow.convert.plan import contents_of
from shardflow.convert.reader import Deferred, Options
from shardflow.errors import UsageError
from shardflow.sample import Field, Kind
from shardflow.shards.writer import Sample

Samples = Iterable[Sample | Deferred]


def join_table(
    read: Callable[[Options], Samples],
    path: Path,
    base: Path,
    options: Options,
    *,
    classes: bool,
    selects: bool,
) -> Iterator[Sample | Deferred]:
    """Keys are paths below `base`. A table that `selects` is the list of samples: no more, and no fewer."""
    unmatched = "drop" if selects else options.settings.get("unmatched", "keep")
    if unmatched not in ("keep", "drop"):
        raise UsageError(f"unmatched={unmatched} is not a choice; use keep or drop.")
    table = MetadataTable(path, options, classes=classes)
    relabels = classes and table.has_labels  # the table's labels take the place of those from class folders
    own = replace(options, info=deepcopy(options.info)) if relabels else options
    users: list[str | None] = [None] * len(table.numbers)  # the key of the sample that each row fits
    prefix, left_over, example = f"{base}/", 0, ""
    for sample in read(own):
        metadata = sample.metadata
        if relabels and "class_name" in metadata:
            metadata = {
                name: value for name, value in metadata.items() if name not in ("label", "class_name")
            }
        first = next(contents_of(sample), None)
        name = table.find(prefix + sample.key, first.suffix if isinstance(first, Path) else "")
        if name is not None:
            number = table.numbers[name]
            if (other := users[number]) not in (None, sample.key):
                raise UsageError(
                    f"the row {name!r} of {table.path} fits both {other!r} and {sample.key!r}; "
                    "give each its path with the folders."
                )
            users[number] = sample.key
            yield _with_row(sample, metadata, table.row(number), table.path)
            continue
        left_over, example = left_over + 1, example or sample.key
        if unmatched == "keep":
            yield _described(sample, metadata)
        else:
            options.drop(sample.key, f"it has no row in {table.path.name}")
    if left_over and not any(users):
        raise UsageError(
            f"no row of {table.path} fits a sample: it has names such as {next(iter(table.numbers))!r}, "
            f"and the samples have keys such as {example!r}; check --root, "
            "or choose a column with --set join=COLUMN."
        )
    if left_over and unmatched == "keep":
        options.warn(
            f"{table.path.name} has no row for {left_over:,} of the samples, such as {example!r}. "
            "They are stored without its columns; --set unmatched=drop leaves them out."
        )
    unused = [name for name, user in zip(table.numbers, users, strict=True) if user is None]
    for name in unused:
        report = options.reject if selects else options.drop
        report(name, f"{table.path.name} lists it, but {base} has no such sample")
    if unused:
        options.warn(
            f"{len(unused):,} of the rows in {table.path.name} fit no sample, such as {unused[0]!r}."
        )


def _described(sample: Sample | Deferred, metadata: Row) -> Sample | Deferred:
    if isinstance(sample, Sample):
        return Sample(
            sample.key, sample.fields, metadata, sample.kinds
        )  # several times quicker than `replace`
    return replace(sample, metadata=metadata)


def _with_row(sample: Sample | Deferred, metadata: Row, row: Row, table: Path) -> Sample | Deferred:
    if CLAIMED_FRAMES in row:
        _check_column_order(sample, row.pop(CLAIMED_FRAMES), row.get("label"), table)
    stored = {*sample.kinds, *(sample.fields if isinstance(sample, Sample) else ())}
    replaced = sorted(stored & row.keys())
    for name in replaced:
        if Field.parse(sample.kinds.get(name, Field())).kind != Kind.OPAQUE:
            raise UsageError(f"the column {name!r} of {table} has the name of a stored field; rename it.")
    sample = _described(sample, metadata | row)
    if not replaced:
        return sample
    if isinstance(sample, Deferred):
        return replace(sample, build=partial(_built_without, sample.build, replaced))
    return _without(sample, replaced)


def _without(sample: Sample, names: list[str]) -> Sample:
    return replace(sample, fields={name: value for name, value in sample.fields.items() if name not in names})


def _built_without(build: Callable[[], Sample], names: list[str]) -> Sample:
    return _without(build(), names)


def _check_column_order(sample: Sample | Deferred, claimed: object, label: object, table: Path) -> None:
    """MMAction2 puts the frame count before the label, and others after it. The folder shows which."""
    frames = sample.fields.get("video") if isinstance(sample, Sample) else None
    if (
        isinstance(frames, list)
        and isinstance(claimed, int)
        and label == len(frames)
        and abs(claimed - len(frames)) > 2
    ):
        raise UsageError(
            f"{table} gives {sample.key!r} the label {label}, which is its number of frames; if the count "
            "comes first, pass --set columns=num_frames,label, and if not, correct the count."
        )
