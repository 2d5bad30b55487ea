"""A saved position: flat, small JSON that is the same on every rank."""

from collections.abc import Mapping
from typing import Any

from shardflow.errors import UsageError
from shardflow.pipeline.plan import Batching, Plan

STATE_VERSION = 1

_MEANINGS = {
    "dataset": "the dataset (shards:digest)",
    "stages": "the stages that select frames or views",
    "selected_items": "the items that filters, windows and buckets leave (count:digest)",
    "items_per_epoch": "the items taken from each source",
    "global_batch_size": "the global batch size (pass global_batch_size= to keep it across world sizes)",
}


def make_state(plan: Plan, batching: Batching, world_size: int, epoch: int, step: int) -> dict[str, Any]:
    return {"format": STATE_VERSION, "epoch": epoch, "step": step} | _identity(plan, batching, world_size)


def check_state(state: Mapping[str, Any], plan: Plan, batching: Batching, world_size: int) -> tuple[int, int]:
    """The state's epoch and step, if resuming there gives exactly the batches that were still to come."""
    if not isinstance(state, Mapping) or not all(
        isinstance(state.get(name), int) and state[name] >= 0 for name in ("format", "epoch", "step")
    ):
        raise UsageError("this is not a shardflow state; pass what state_dict() returned.")
    if state["format"] != STATE_VERSION:
        raise UsageError(f"this state has format {state['format']}; upgrade shardflow to resume from it.")
    differences = [
        f"{_MEANINGS.get(name, name)} was {state.get(name)!r} and is now {now!r}"
        for name, now in _identity(plan, batching, world_size).items()
        if state.get(name) != now
    ]
    if differences:
        raise UsageError(
            f"cannot resume exactly: {'; '.join(differences)}. Undo that, or start afresh with set_epoch()."
        )
    return state["epoch"], state["step"]


def _identity(plan: Plan, batching: Batching, world_size: int) -> dict[str, Any]:
    return plan.identity() | {
        "global_batch_size": batching.global_batch(world_size),
        "shuffle": batching.shuffle,
        "seed": batching.seed,
        "drop_last": batching.drop_last,
    }
