"""One conversion: list the samples, plan the shards, write those that are missing, and commit."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from shardflow.convert.destination import Destination
from shardflow.convert.plan import Listing, PlannedShard, default_shard_bytes, key_hash, open_spool
from shardflow.convert.reader import Options, Reader, Settings, Skipped, bad_source
from shardflow.convert.readers import find_reader, read_samples
from shardflow.convert.shard_task import ShardJob
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import KEY
from shardflow.shards.dataset import Dataset
from shardflow.shards.index_file import Receipt
from shardflow.shards.planning_tables import gather
from shardflow.storage import Location, Storage, is_local, normalize, parse_size
from shardflow.tasks import check_pool, run_tasks

Progress = Callable[[str, int, int | None], object]  # a phase, the samples done, and their total if known
T = TypeVar("T")


@dataclass
class Report:
    """What one conversion added."""

    samples: int = 0
    shards: int = 0
    kept_shards: int = 0  # of those, finished by an earlier run
    source_bytes: int = 0
    stored_bytes: int = 0
    misfit_videos: int = 0  # kept as they were or, if scaled, over twice their size
    already_there: int = 0  # samples not appended, since the dataset has their keys
    skipped: list[Skipped] = field(default_factory=list)
    skipped_list: str | None = None  # the URL of the file that lists them
    warnings: list[str] = field(default_factory=list)


def convert(
    format: str | Reader,
    source: Location,
    dest: Location,
    *,
    root: Location | None = None,
    metadata: Location | None = None,
    fps: float | Fraction | str | None = None,
    settings: Mapping[str, str] | None = None,
    optimize: bool = False,
    short_side: int | None = None,
    shard_size: int | str | None = None,
    shuffle: bool = False,
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = lambda phase, done, total: None,
) -> Report:
    """Convert local files into a dataset at `dest`, a folder or URL. Call it again to finish after a crash.

    `format` is a format's name, `module:function` or a reader. The options are those of `shardflow convert`.
    """
    reader = find_reader(format) if isinstance(format, str) else format
    folder, source = normalize(dest), _existing(source)
    if is_local(folder) and Path(folder).resolve() == source.resolve():
        raise UsageError(f"{folder} is the source; write the dataset to another folder.")
    if short_side is not None and short_side < 2:
        raise UsageError(f"--short-side {short_side} leaves no picture; use 2 or more.")
    check_pool(workers, ray)
    shard_bytes = None if shard_size is None else parse_size(shard_size)
    options = Options(
        root=_existing(root) if root else None,
        metadata=_existing(metadata) if metadata else None,
        fps=None if fps is None else _frame_rate(fps),
        settings=Settings(settings),
        dest=Path(folder) if is_local(folder) else None,
        skip_bad=skip_bad,
        optimize=optimize,
    )
    name = format if isinstance(format, str) else getattr(format, "__name__", "reader")
    method = {"format": name, "optimize": optimize, "short_side": short_side, "shuffle": shuffle}
    inputs = {"source": source, "root": options.root, "metadata": options.metadata, "fps": options.fps}
    command = method | {name: value and str(value) for name, value in inputs.items()}
    command |= {"settings": dict(settings or {}), "shard_size": shard_bytes}
    storage = Storage(storage_options)
    destination = Destination(storage, folder, command, append=append, overwrite=overwrite)
    base = destination.base
    options.info.update(deepcopy(base.info))

    with open_spool() as spool, options.cleanup:
        listing = Listing(spool, options, base.fields or {})
        listing.fill(_counted(read_samples(reader, source, options), progress))
        options.settings.refuse_unknown()
        report = Report(skipped=options.skipped, warnings=options.warnings)
        if not len(listing.entries):
            reason = f" ({options.skipped[0].name}: {options.skipped[0].reason})" if options.skipped else ""
            raise UsageError(f"{source} has no samples in the format {name!r}{reason}; check both.")
        if base.shards:
            report.already_there = _leave_out_known(listing, destination, options)
        if shuffle:
            listing.shuffle()
        shard_bytes = shard_bytes or default_shard_bytes(
            listing.num_bytes, recoded=optimize or bool(short_side)
        )
        shards = dict(zip(destination.new_names(), listing.cut(shard_bytes), strict=False))
        info = options.info | {"conversions": [*base.info.get("conversions", []), method]}
        job = ShardJob(storage, folder, listing.kinds, info, optimize, short_side, skip_bad)
        report.shards, report.source_bytes = len(shards), listing.num_bytes
        report.kept_shards = _write_missing(job, shards, listing, destination, progress, workers, ray)
    _commit(job, list(shards), destination, report)
    return report


def _existing(location: Location) -> Path:
    if not is_local(path := normalize(location)):
        raise UsageError("sources must be local files; download or mount them first.")
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist; check the path.")
    return Path(path)


def _frame_rate(fps: float | Fraction | str) -> Fraction:
    try:
        if (rate := Fraction(str(fps))) > 0:
            return rate
    except (ValueError, ZeroDivisionError):
        pass
    raise UsageError(f"{fps!r} is not a frame rate; use a number such as 25, 29.97 or 30000/1001.")


def _counted(samples: Iterable[T], progress: Progress) -> Iterator[T]:
    for count, sample in enumerate(samples):
        if not count % 256:
            progress("Listing", count, None)
        yield sample


def _leave_out_known(listing: Listing, destination: Destination, options: Options) -> int:
    """Fit the listing to the dataset that it extends. Returns how many of its keys are there already."""
    classes = destination.base.info.get("classes", [])
    if options.info.get("classes", [])[: len(classes)] != classes:
        raise UsageError("the new samples number their classes differently; convert them into a new dataset.")
    listed = len(listing.entries)
    for rows in Dataset(destination.storage, destination.base, destination.folder).scan([KEY]):
        listing.leave_out(np.fromiter(map(key_hash, rows[KEY].to_pylist()), np.uint64))
    return listed - len(listing.entries)


def _write_missing(
    job: ShardJob,
    shards: Mapping[str, PlannedShard],
    listing: Listing,
    destination: Destination,
    progress: Progress,
    workers: int | None,
    ray: str | None,
) -> int:
    """Returns how many shards an earlier run had finished."""
    header = xxhash.xxh3_64_hexdigest(json.dumps([job.kinds, job.info]).encode())  # every tar starts with it
    finished = destination.begin({path: header + shard.stamp for path, shard in shards.items()})
    done = 0

    def advance(samples: int) -> None:
        nonlocal done
        done += samples
        progress("Writing", done, len(listing.entries))

    advance(sum(len(shards[path].entries) for path in finished))
    tasks = ((path, listing.pickled(shard.entries)) for path, shard in shards.items() if path not in finished)
    run_tasks(job.write, tasks, advance, workers=workers, ray=ray)
    return len(finished)


def _commit(job: ShardJob, paths: list[str], destination: Destination, report: Report) -> None:
    def tallied(receipt: Receipt) -> Receipt:
        for skipped in map(Skipped._make, receipt.notes.get("skipped", [])):
            if not job.skip_bad:  # an earlier run had it
                raise bad_source(skipped.name, skipped.reason)
            report.skipped.append(skipped)
        report.misfit_videos += receipt.notes.get("misfits", 0)
        report.samples += receipt.shard.samples
        report.stored_bytes += receipt.shard.size
        return receipt

    base = replace(destination.base, info=dict(job.info))
    manifest = gather(job.storage, job.folder, map(tallied, destination.receipts(paths)), base)
    if not report.samples and not base.shards:
        name, reason, _ = report.skipped[-1]
        raise BadDataError(f"no sample could be read ({name}: {reason.rstrip('.')}); check the source.")
    report.skipped_list = destination.write_skipped(report.skipped)
    if not report.samples:  # an append that found nothing new
        manifest, report.shards, report.stored_bytes = destination.base, 0, 0
    destination.commit(manifest)
