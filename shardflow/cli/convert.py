"""shardflow convert"""

import gc
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shardflow.cli import avoid_idle_threads
from shardflow.cli.options import RayAddress, StorageOptions, Workers, parse_pairs, parse_storage_options

if TYPE_CHECKING:
    from shardflow.convert import Report

_FORMATS = "videos, frames, images, manifest, coco, ytvis, vace, hoho, tar, or your own module:function."
_SHOWN_WARNINGS = 10


def convert(
    format: Annotated[str, Argument(help=_FORMATS)],
    source: Annotated[str, Argument(help="The folder or annotation file to read. It is never changed.")],
    dest: Annotated[str, Argument(help="The folder or URL to write the dataset to.")],
    root: Annotated[
        str | None, Option(metavar="DIR", help="Where the source's relative paths start.")
    ] = None,
    metadata: Annotated[str | None, Option(metavar="TABLE", help="Captions or labels to join.")] = None,
    fps: Annotated[str | None, Option(metavar="N", help="The rate of frames: 25, or 30000/1001.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="A setting of the format. Repeatable.")
    ] = None,
    optimize: Annotated[bool, Option("--optimize", help="Re-encode for fast random reads.")] = False,
    short_side: Annotated[
        int | None, Option(metavar="N", help="Scale pictures and their annotations down to this size.")
    ] = None,
    shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="Source bytes per shard. [default: 512MiB; less if small]")
    ] = None,
    shuffle: Annotated[bool, Option("--shuffle", help="Store samples in a fixed random order.")] = False,
    append: Annotated[bool, Option("--append", help="Add the keys that DEST does not have yet.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the dataset at DEST.")] = False,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Leave out unreadable samples, and list them.")
    ] = False,
    workers: Workers = None,
    ray: RayAddress = None,
    storage_option: StorageOptions = None,
) -> None:
    """Convert source files into a dataset. Run it again to finish after a crash."""
    avoid_idle_threads()
    gc.disable()  # modules are never garbage, yet searching them takes a sixth of the start-up
    from shardflow.cli.terminal import progress_bar
    from shardflow.convert import driver

    gc.freeze()
    gc.enable()
    with progress_bar() as progress:
        report = driver.convert(
            format,
            source,
            dest,
            root=root,
            metadata=metadata,
            fps=fps,
            settings=parse_pairs(settings, "--set"),
            optimize=optimize,
            short_side=short_side,
            shard_size=shard_size,
            shuffle=shuffle,
            append=append,
            overwrite=overwrite,
            skip_bad=skip_bad,
            workers=workers,
            ray=ray,
            storage_options=parse_storage_options(storage_option),
            progress=progress,
        )
    _show(report, dest, recoded=optimize or bool(short_side))


def _show(report: "Report", dest: str, *, recoded: bool) -> None:
    from shardflow.cli.terminal import complain, count, format_size, say
    from shardflow.storage import redact

    for warning in report.warnings[:_SHOWN_WARNINGS]:
        complain(f"Warning: {warning}")
    if len(report.warnings) > _SHOWN_WARNINGS:
        complain(f"... and {count(len(report.warnings) - _SHOWN_WARNINGS, 'more warning')}.")
    if report.misfit_videos:
        complain(
            f"Warning: {count(report.misfit_videos, 'video')} could not keep 38 dB within twice the size. "
            "Those that were scaled are larger than that, and the others are stored unchanged."
        )
    written = f"{count(report.samples, 'sample')} in {count(report.shards, 'shard')}"
    say(f"Wrote {written} ({format_size(report.stored_bytes)}) to {redact(dest)}.")
    if report.kept_shards:
        say(f"Kept {count(report.kept_shards, 'shard')} from the unfinished run.")
    if recoded and report.source_bytes:
        sizes = f"{format_size(report.source_bytes)} -> {format_size(report.stored_bytes)}"
        say(f"Size: {sizes} ({report.stored_bytes / report.source_bytes:.2f}x).")
    if report.already_there:
        say(f"Left {count(report.already_there, 'sample')} as they were, since the dataset has their keys.")
    if report.skipped_list:
        bad = sum(skipped.bad for skipped in report.skipped)
        skipped = f"{count(len(report.skipped), 'sample')} ({bad:,} bad)"
        say(f"Skipped {skipped}; the reasons are in {redact(report.skipped_list)}.")
