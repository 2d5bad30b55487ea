"""SAM 3's video grounding, from `convert ytvis` or `convert coco`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, Literal

import pyarrow.compute as pc

from shardflow.pipeline.loader import Loader
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.shards import Shards
from shardflow.pipeline.topology import own_cores
from shardflow.recipes.options import split_options
from shardflow.shards.locate import Location
from shardflow.stages.decode import Decode
from shardflow.stages.filter import Filter
from shardflow.stages.grounding.frames import AnnotatedFrames, Tile
from shardflow.stages.grounding.queries import Copies, SelectQueries
from shardflow.stages.grounding.to_datapoint import ToDatapoint
from shardflow.stages.resize import Resize
from shardflow.stages.stage import Stage, as_size, require
from shardflow.stages.stride_sample import StrideSample
from shardflow.stages.to_pil import ToPIL

_MOST_WORKERS = 8
_TRAINING_QUERIES, _TRAINING_MASKLETS = 81, 300  # SAM 3's limits. Evaluation has none unless it is given one.
_COUNTS = [
    "num_annotated_frames",
    "num_masklets",
    "num_queries",
    "num_geometric_queries",
    "num_negative_queries",
]

_log = logging.getLogger("shardflow")


class GroundingPipeline(Pipeline):
    """A pipeline that can stand for SAM 3's `TorchDataset`."""

    skipped: Mapping[str, int]  # how many samples each limit leaves out
    workers: int = 0

    def get_loader(self, epoch: int) -> Loader:
        self.set_epoch(epoch)
        return Loader(self, workers=self.workers)


def video_grounding(
    url: Location | Sequence[Location],
    *,
    train: bool = True,
    frames: int = 4,
    stride: int | tuple[int, int] = (1, 5),
    reverse: float = 0.5,
    tile: bool = False,
    negatives: Literal["all", "listed", "none"] | None = None,
    category_chunk_size: int | None = None,
    geometric: bool = True,
    queries_per_frame: int | None = None,
    exhaustive: bool = False,
    max_queries: int | None = None,
    max_masklets: int | None = None,
    masks: bool = True,
    stages: Sequence[Stage] = (),
    size: int | tuple[int, int] | None = None,
    transforms: Sequence[Callable[..., Any]] = (),
    workers: int | None = None,
    **options: Any,
) -> GroundingPipeline:
    """SAM 3 `Datapoint`s: clips of `frames` frames for training, and whole videos otherwise.

    With `size` they are resized, decoded and normalised, ready for SAM 3's collator; without it they are
    ready for its `transforms`. docs/grounding.md has every option.
    """
    require(
        negatives in (None, "all", "listed", "none"), f"negatives={negatives!r}; use all, listed or none."
    )
    require(not (size and transforms), "size does the work of SAM 3's transforms; give one or the other.")
    source_options, options = split_options(options)
    source = Shards(url, **source_options)
    require(
        "num_masklets" in source.column_names, f"{source!r} has no queries; use `convert ytvis` or `coco`."
    )
    schema = source.layout.schema or {}
    if not masks:
        source_options["fields"] = [name for name in schema if name != "masks"]
        source = Shards(url, **source_options)
    still = "image" in schema
    require(still or not tile, f"tile=True repeats a still, but {source!r} holds videos.")
    negatives = negatives or ("all" if still else "listed")
    if train:
        max_queries, max_masklets = max_queries or _TRAINING_QUERIES, max_masklets or _TRAINING_MASKLETS
    sampled, length = train and not still, pc.field("num_annotated_frames")
    queries = SelectQueries(
        queries_per_frame,
        categories=source.dataset.manifest.info.get("categories") if negatives == "all" else None,
        chunk_size=category_chunk_size,
        negatives=negatives != "none",
        geometric=geometric,
        exhaustive=exhaustive,
        max_masklets=max_masklets if sampled else None,  # the index cannot tell how many a clip will show
    )
    limits = {
        f"fewer than {frames} frames": length < (frames if sampled else 1),
        "no queries": queries.count() < 1,
    }
    if max_queries:
        shown = frames if sampled or tile else length
        limits[f"over max_queries={max_queries}"] = queries.count() * shown > max_queries
    if max_masklets and not sampled:
        limits[f"over max_masklets={max_masklets}"] = pc.field("num_masklets") > max_masklets
    skipped = _count_skipped(source, limits)
    options.setdefault("shuffle", train)
    pipeline = GroundingPipeline(
        source,
        Filter(~reduce(or_, limits.values())),
        *[Copies(queries.chunks)] * (queries.chunks > 1),
        Decode(),
        *[AnnotatedFrames()] * (not still),
        *([StrideSample(frames, stride, reverse=reverse)] if sampled else []),
        *stages,
        Resize(*as_size("video_grounding", size)) if size else ToPIL(),
        *([Tile(frames)] if tile else []),
        queries,
        ToDatapoint(train=train, normalized=bool(size), transforms=list(transforms)),
        **options,
    )
    # SAM 3's transforms take turns within a process, so they need several.
    default_workers = min(own_cores(), _MOST_WORKERS) if transforms else 0
    pipeline.skipped, pipeline.workers = skipped, default_workers if workers is None else workers
    return pipeline


def _count_skipped(source: Shards, limits: Mapping[str, pc.Expression]) -> dict[str, int]:
    """Each sample counts towards the first limit that it breaks."""
    counts = dict.fromkeys(limits, 0)
    for rows in source.rows(_COUNTS):
        for reason, breaks in limits.items():
            kept = rows.filter(~breaks)
            counts[reason], rows = counts[reason] + rows.num_rows - kept.num_rows, kept
    counts = {reason: count for reason, count in counts.items() if count}
    summary = ", ".join(f"{count:,} with {reason}" for reason, count in counts.items())
    require(
        sum(counts.values()) < len(source),
        f"every sample of {source!r} is left out ({summary}); raise that limit, or draw fewer queries "
        "with queries_per_frame.",
    )
    if counts:
        _log.warning("Of %s samples in %r, these are left out: %s.", f"{len(source):,}", source, summary)
    return counts
