"""What would make a measured pipeline faster, drawn from its plan and its counters."""

import math
import statistics
from collections.abc import Iterator

from shardflow.inspecting.demand import Demand
from shardflow.inspecting.measuring import PLANNING, STORAGE, Measurement
from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.topology import own_cores
from shardflow.wording import format_size, number

_NOTABLE_SHARE = 0.25  # of all the time
_LONG_GOP = 32
_WASTEFUL = 2  # frames decoded for each one kept, or stored pixels across for each one needed


def advise(pipeline: Pipeline, measured: Measurement, demand: Demand) -> list[str]:
    """The most promising comes first."""
    on_storage = measured.limit == STORAGE or _share(measured, "read") >= _NOTABLE_SHARE
    storing = on_storage or _share(measured, "decode") >= _NOTABLE_SHARE
    return [
        *(_on_storage(pipeline) if on_storage else ()),
        *_on_stages(pipeline, measured),
        *(_on_conversion(demand) if storing else ()),
    ]


def _share(measured: Measurement, part: str) -> float:
    return measured.stats.seconds.get(part, 0) / sum(measured.stats.seconds.values())


def _on_storage(pipeline: Pipeline) -> Iterator[str]:
    plan = pipeline.work.plan
    if not isinstance(plan, IndexedPlan):
        yield "A Stream reads whole tars in turn. Run `shardflow index`, and read them with Shards."
    elif not plan.is_remote:
        yield "Reads wait for the disk. Use a local SSD or, on a network mount, more Loader(threads=)."
    else:
        if not all(storage.cache for storage in plan.storages):
            size = format_size(sum(branch.dataset.num_bytes for branch in plan.branches))
            yield f"Give Shards a cache= on a local disk, for the epochs after the first. The data is {size}."
        yield "Train in the region where the data is stored, or copy the data to where you train."


def _on_stages(pipeline: Pipeline, measured: Measurement) -> Iterator[str]:
    chains = pipeline.work.plan.chains
    try_workers = f"Loader(workers={own_cores()})" if not measured.workers and own_cores() > 1 else None
    if measured.limit == PLANNING and try_workers:
        yield f"Items are so light that Python's own work dominates. Use {try_workers}."
    if not pipeline.batching.batched and measured.limit == PLANNING:
        yield "Give the Pipeline a batch_size, so that items are handed over many at a time."
    late = {stage.label: (stage, chain) for chain in chains for stage, _ in chain.after_read}
    for label, (stage, chain) in late.items():
        if not stage.needs_values and (stage.selects or _share(measured, label) >= _NOTABLE_SHARE / 5):
            yield f"Move {label} ahead of {chain.after_read[0][0].label}, so that it joins the plan."
        elif (share := _share(measured, label)) >= _NOTABLE_SHARE:
            # Threads that hold the interpreter's lock keep one core busy between them.
            if try_workers and (measured.threads == 1 or measured.busy_cores < 0.7 * measured.threads):
                yield (
                    f"{label} takes {share:.0%} of the time, with {measured.busy_cores:.1f} cores busy. "
                    f"If it runs Python, threads cannot share it: use {try_workers}."
                )
            else:
                yield f"{label} takes {share:.0%} of the time. Make it cheaper, or do its work on the GPU."


def _on_conversion(demand: Demand) -> Iterator[str]:
    if demand.frames_wanted and not demand.optimized:
        gap, waste = demand.frames_stored / demand.keyframes, demand.frames_decoded / demand.frames_wanted
        if gap > _LONG_GOP and waste >= _WASTEFUL:
            yield (
                f"Keyframes are {gap:,.0f} frames apart, so {number(waste)} frames are decoded for each one "
                "kept. Convert with --optimize."
            )
    if demand.maps_as_pictures and not demand.optimized:
        names = ", ".join(sorted(demand.maps_as_pictures)[:4])
        yield f"The maps in {names} are stored as pictures. Convert with --optimize, to store them as arrays."
    if demand.stored_sides:
        stored, needed = statistics.median(demand.stored_sides), 16 * math.ceil(max(demand.needed_sides) / 16)
        if stored >= _WASTEFUL * needed:
            yield (
                f"Pictures are stored with a short side of {stored:,.0f}, and these stages need {needed}. "
                f"Convert with --short-side {needed}."
            )
