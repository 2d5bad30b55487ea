"""What printing a pipeline shows: its items and steps, and where each stage does its work."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc

from shardflow.errors import UsageError
from shardflow.pipeline.indexed_plan import Branch, IndexedPlan
from shardflow.sample import Kind
from shardflow.stages.chain import Chain, run
from shardflow.stages.decode import Decode
from shardflow.stages.fields.pending import Pending, requests_in
from shardflow.stages.stage import Stage
from shardflow.stages.views import EachView
from shardflow.wording import aligned, count, format_size, one_line

if TYPE_CHECKING:
    from shardflow.pipeline.pipeline import Pipeline

_INDEX, _BEFORE, _FUSED, _AFTER = "on the index", "before the read", "fused into decoding", "after decoding"
_TRIALS = 24  # so that a stage which acts by chance is seen to act
_STAGE_WIDTH = 88

Places = dict[int, set[str]]  # by the stage's id


def describe(pipeline: "Pipeline") -> str:
    lines, plan = [f"Pipeline: {_epoch(pipeline)}"], pipeline.work.plan
    if not isinstance(plan, IndexedPlan):
        lines += [f"  {pipeline.source!r}", *_stage_lines(plan.chains[0], None)]
        return "\n".join(lines)
    for branch, quota in zip(plan.branches, plan.quotas, strict=True):
        dataset, items = branch.dataset, count(sum(branch.items.sizes), "item")
        stored = f"{count(len(dataset), 'sample')} in {count(len(dataset.shards), 'shard')}"
        share = "" if branch.name is None else f", {quota:,} an epoch as source {branch.name!r}"
        lines.append(f"  {branch.source!r}: {stored} ({format_size(dataset.num_bytes)}) -> {items}{share}")
        lines += _stage_lines(branch.chain, _try_out(branch))
    return "\n".join(lines)


def _epoch(pipeline: "Pipeline") -> str:
    plan, batching, (rank, world_size) = pipeline.work.plan, pipeline.batching, pipeline.topology
    try:
        steps, per_step = plan.num_steps(pipeline.epoch, world_size), batching.global_batch(world_size)
    except UsageError as error:
        return str(error)
    parts = [
        f"{count(sum(plan.quotas), 'item')} an epoch" if isinstance(plan, IndexedPlan) else "",
        "an unknown number of steps" if steps is None else count(steps, "step"),
        f"batches of {per_step // world_size:,}" if batching.batched else "unbatched",
        f"rank {rank} of {world_size}" if world_size > 1 else "",
        f"{'shuffled' if batching.shuffle else 'in stored order'}, seed {batching.seed}",
    ]
    return ", ".join(filter(None, parts))


def _stage_lines(chain: Chain, places: Places | None) -> list[str]:
    """Without `places`, there is no index: whole samples are read, and then narrowed as they are decoded."""
    late, rows = {id(stage) for stage, _ in chain.after_read}, []
    for stage in chain.stages:
        if isinstance(stage, Decode):
            continue
        if id(stage) in late:
            place = _AFTER if chain.decoding else "after the read"
        elif places is None:
            place = "before or in decoding"
        else:
            seen = places[id(stage)] | ({_INDEX} if stage.shapes_epoch else set())
            place = ", ".join(each for each in (_INDEX, _FUSED, _AFTER) if each in seen) or _BEFORE
        rows.append((place, one_line(" ".join(_brief(stage).split()), _STAGE_WIDTH)))
    if chain.decoding is None:
        rows.append(("not decoded", "members stay bytes, since there is no Decode()"))
    return aligned(rows, "    ")


def _try_out(branch: Branch) -> Places:
    """Whether a stage fuses depends on the fields and on the stages before it, so plan one item and look."""
    places: Places = defaultdict(set)
    with suppress(Exception):  # whatever is wrong is raised when the item is loaded, not when printing
        for seed in range(_TRIALS):
            item = branch.first_item()
            for salted in branch.chain.before_read:
                before = [*requests_in(list(item.values()))]
                item = run([salted], item, seed)
                places[id(salted[0])] |= _places(before, [*requests_in(list(item.values()))])
    return places


def _places(before: list[Pending], after: list[Pending]) -> set[str]:
    """Where the work that a stage has added is done. If any of it is fused, pictures speak for the item."""
    warps, work = [request.warp for request in before], {id(each) for r in before for each in _work(r)}
    fused = any(request.warp and request.warp not in warps for request in after)
    judged = [request for request in after if not fused or request.field.kind == Kind.PICTURE]
    later = any(id(each) not in work for request in judged for each in _work(request))
    return {place for place, found in [(_FUSED, fused), (_AFTER, later)] if found}


def _work(request: Pending) -> tuple[Any, ...]:
    return request.stored, *request.steps  # work done frame by frame takes the place of what is stored


def _brief(stage: Stage) -> str:
    """Like its repr, without the options that were left alone."""
    if isinstance(stage, EachView):
        return f"{_brief(stage.stage)}, on each view"
    if stage.label != type(stage).__name__:
        return stage.label
    if is_dataclass(stage):
        return f"{stage.label}({', '.join(_options(stage))})"
    return f"{stage.label}()" if type(stage).__repr__ is object.__repr__ else repr(stage)


def _options(stage: Any) -> Iterator[str]:
    for field in fields(stage):
        value = getattr(stage, field.name)
        if repr(value) != repr(field.default):
            text = str(value) if isinstance(value, pc.Expression) else getattr(value, "__name__", repr(value))
            yield f"{field.name}={text}"
