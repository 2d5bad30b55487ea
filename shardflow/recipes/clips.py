"""Clips of videos or frame folders, as (C, T, H, W), for action recognition and self-supervised training."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardflow.errors import BadDataError, UsageError
from shardflow.pipeline.batch import collate
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.shards import Shards
from shardflow.recipes.options import split_options
from shardflow.recipes.splits import only_split
from shardflow.sample import FIELDS, KEY, NOTES, Item
from shardflow.shards.locate import Location
from shardflow.stages.clips import Between, Clips, ClipViews, Sampler
from shardflow.stages.decode import Decode
from shardflow.stages.each_frame import EachFrame
from shardflow.stages.map import Map
from shardflow.stages.pick_frames import PickFrames
from shardflow.stages.stage import Stage, require
from shardflow.stages.stride_sample import StrideSample
from shardflow.stages.temporal_difference import TemporalDifference
from shardflow.stages.views import split_views

_FILTERS: dict[str, Any] = {"uniform": "spread", "random": "random"}


def frame_clips(
    url: Location,
    *,
    seconds: float,
    sampler: Sampler = "random",
    clips: int | None = None,
    views: int | None = None,
    step: float | None = None,
    backpad: bool = False,
    speeds: Sequence[float] = (1,),
    jitter: float = 0,
    split: str | None = None,
    decode_float: bool = False,
    **options: Any,
) -> Pipeline:
    """Items of `input` (C, T, H, W), `label`, `video_name`, `idx`, `clip_index`, `aug_index`, `num_frames`.

    A video gives `clips` items, or one item that is a list of `views` such dicts. `Clips` describes the
    samplers, and `clip_stages` the options for a clip's frames. The rest go to `Shards` and `Pipeline`.
    """
    require(
        not (clips and views), "give clips (several items) or views (one item of several clips), not both."
    )
    source_options, options = split_options(options)
    source, (stages, options) = Shards(url, **source_options), clip_stages(**options)
    cut = Clips(
        seconds,
        sampler,
        count=clips if views is None else views,
        step=step,
        backpad=backpad,
        speeds=speeds,
        jitter=jitter,
    )
    if views and (options.get("batch_size") or options.get("global_batch_size")):
        options.setdefault("collate", collate_views)
    stages = [ClipViews(cut, *stages)] if views else [cut, *stages]
    return Pipeline(
        source, *only_split(source, split), Decode(), *stages, TrainingItems(views, decode_float), **options
    )


def clip_stages(
    *,
    frames: int | None = None,
    frame_filter: str | Stage | Callable[[int], Sequence[int]] | None = None,
    frame_transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
    time_difference: float = 0,
    stages: Sequence[Stage] = (),
    **rest: Any,
) -> tuple[list[Stage], dict[str, Any]]:
    """What happens to a clip, in order, and the options that are not about that.

    `frame_filter` keeps `frames` frames, "uniform" or "random"; or it is a stage, or a function from the
    clip's length to positions. `time_difference` is the chance of `TemporalDifference`.
    """
    if isinstance(frame_filter, str) or frames is not None:
        require(
            frames is not None and (frame_filter or "uniform") in _FILTERS,
            f"frames={frames} does not go with frame_filter={frame_filter!r}; "
            "give a number with 'uniform' or 'random'.",
        )
        frame_filter = StrideSample(frames or 0, _FILTERS[str(frame_filter or "uniform")])
    chosen: list[Stage] = []
    if frame_filter is not None:
        chosen.append(frame_filter if isinstance(frame_filter, Stage) else PickFrames(frame_filter))
    if frame_transform:
        chosen.append(EachFrame(frame_transform))
    if time_difference:
        chosen.append(TemporalDifference(time_difference))
    if frame_transform and stages:
        chosen.append(Map(dict))  # the frames' size is known only once they are decoded
    return [*chosen, *stages], rest


@dataclass
class TrainingItems(Stage):
    views: int | None
    decode_float: bool
    draws = False

    def apply(self, item: Item, rng: Random) -> Any:
        if self.views is None:
            return self._named(item)
        views = [self._named(view) for view in split_views(item, self.views)]
        return [
            {name: value for name, value in view.items() if name not in (FIELDS, NOTES)} for view in views
        ]

    def _named(self, item: Item) -> Item:
        names = {"video_name": item[KEY], "idx": item[NOTES]["sample"], "aug_index": 0}
        video = _channels_first(item.pop("video"), self.decode_float)
        return {"label": -1, "time_difference": False} | item | names | {"input": video}


def collate_views(items: Sequence[Sequence[Item]]) -> list[Any]:
    """A batch for each view."""
    return [collate(view) for view in zip(*items, strict=True)]


def _channels_first(video: Any, decode_float: bool) -> torch.Tensor:
    if not isinstance(video, torch.Tensor):
        raise BadDataError("its frames differ in size; give them one with stages=[Resize(height, width)]")
    video = video.transpose(-3, -4)
    return (
        video.to(torch.float32, memory_format=torch.contiguous_format) if decode_float else video.contiguous()
    )


class ClipReader:
    """Clips on demand. It takes the options of `Shards`, and those of `frame_clips` for a clip's frames."""

    def __init__(self, url: Location, *, decode_float: bool = False, **options: Any) -> None:
        source_options, options = split_options(options)
        self._stages, options = clip_stages(**options)
        unknown = [*options, *(["exclude"] if "exclude" in source_options else [])]
        require(not unknown, f"ClipReader takes no {' or '.join(unknown)}.")
        self._source, self._decode_float = Shards(url, **source_options), decode_float
        self._videos = pa.concat_tables(self._source.scan([KEY, "num_frames", "duration"]))
        self._by_key = pc.sort_indices(self._videos[KEY]).to_numpy()

    def duration(self, key: str) -> float | None:
        """In seconds; None for frames without a rate."""
        return self._videos["duration"][self._number(key)].as_py()

    def clip(self, key: str, start: float, end: float, *, seed: int = 0) -> Item:
        """`video` (C, T, H, W), `frame_indices` and `time_difference` from `start` to `end`, in seconds."""
        pipeline = Pipeline(self._source, Decode(), Between(start, end), *self._stages, seed=seed)
        item = pipeline.as_map()[self._number(key)]
        video = _channels_first(item["video"], self._decode_float)
        return {"audio": None, "time_difference": False} | item | {"video": video}

    def _number(self, key: str) -> int:
        keys = self._videos[KEY]
        at = bisect_left(self._by_key, key, key=lambda number: keys[number].as_py())
        if at == len(keys) or keys[self._by_key[at]].as_py() != key:
            raise UsageError(
                f"{self._source!r} has no video {key!r}; its keys look like {keys[0].as_py()!r}."
            )
        return int(self._by_key[at])
