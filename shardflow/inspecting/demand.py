"""What a pipeline's first items ask of storage and of the decoders, worked out from their plans."""

from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from shardflow.inspecting.target import first_jobs
from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.pipeline.pipeline import Pipeline
from shardflow.sample import Kind
from shardflow.stages.fields.pending import Derived, Pending, by_member
from shardflow.stages.fields.stored import Pictures, Video

_ITEMS = 64


@dataclass
class Demand:
    items: int = 0
    bytes: int = 0
    indexed: bool = False  # if not, whole tars are read, and not just `bytes`
    optimized: bool = False  # already, by every conversion
    frames_wanted: int = 0  # of encoded video, as are the next three
    frames_decoded: int = 0
    frames_stored: int = 0
    keyframes: int = 0
    maps_as_pictures: set[str] = field(default_factory=set)  # id maps and depth, stored as PNG or the like
    stored_sides: list[int] = field(default_factory=list)  # the short side of each picture or video ...
    needed_sides: list[float] = field(default_factory=list)  # ... and the least that would lose no detail

    def add(self, name: str, requests: list[Pending]) -> None:
        """The requests are those of one field, for the same stored members."""
        if isinstance(stored := requests[0].stored, Derived):
            for inputs in by_member(stored.inputs(requests)):
                self.add(name, inputs)
        if not isinstance(stored, Pictures | Video):
            return
        if requests[0].field.kind == Kind.PICTURE:
            self.stored_sides.append(min(stored.size))
            self.needed_sides.append(min(stored.size) * max(map(_scale, requests)))
        elif isinstance(stored, Pictures):
            self.maps_as_pictures.add(name)
        if isinstance(stored, Video):
            table, wanted = stored.table, stored.wanted(requests)
            self.frames_wanted += len(wanted)
            self.frames_stored += table.num_frames
            self.keyframes += len(table.entry_frames)
            for run in table.runs(np.array(wanted)):
                skipped = table.packets["droppable"][run.start : run.stop].copy()
                skipped[[packet - run.start for packet in run.wanted]] = False
                self.frames_decoded += int((~skipped).sum())


def _scale(request: Pending) -> float:
    if (warp := request.warp) is None:
        return 1
    return max(warp.size[0] / warp.box.height, warp.size[1] / warp.box.width)


def demand_of(pipeline: Pipeline) -> Demand:
    demand = Demand()
    if isinstance(plan := pipeline.work.plan, IndexedPlan):
        conversions = (branch.dataset.manifest.info.get("conversions", [{}]) for branch in plan.branches)
        demand.indexed, demand.optimized = True, all(c.get("optimize") for each in conversions for c in each)
    with closing(first_jobs(pipeline, _ITEMS)) as jobs:
        for job in jobs:
            demand.items += 1
            demand.bytes += sum(stop - start for start, stop in job.spans)
            for name, value in job.item.items():
                for requests in by_member([value]):
                    demand.add(name, requests)
    return demand
