"""Notices when a trainer's own loader would lose or repeat a pipeline's items.

These libraries tell a dataset nothing about what they do with it, so the call stack is the only witness.
Each check finds nothing if a library renames what it looks for; tests/test_trainers.py then fails.
"""

import inspect
from typing import Any

from torch.utils.data import default_collate

from shardflow.errors import UsageError


def outer_batch_size(pipeline: object, batched: bool) -> int:
    """How many of the pipeline's outputs the DataLoader that is fetching now makes into one batch."""
    fetch = _caller("torch.utils.data._utils.fetch", "fetch")
    fetcher = fetch.get("self")
    if fetcher is None or fetcher.dataset is not pipeline or not fetcher.auto_collation:
        return 1
    size = len(fetch.get("possibly_batched_index", [None]))
    if batched and (size > 1 or fetcher.collate_fn is default_collate):
        raise UsageError(
            f"this Pipeline makes batches, and a DataLoader with batch_size={size} would batch them again; "
            "give the DataLoader batch_size=None, or leave the batch size out of the Pipeline."
        )
    return size


def under_accelerate(world_size: int) -> bool:
    """Whether a DataLoader that accelerate has prepared is calling. On several ranks that is an error."""
    if not _caller("accelerate.data_loader", "__iter__"):
        return False
    if world_size > 1:
        raise UsageError(
            f"a Pipeline is already split among the {world_size} ranks, and accelerate's DataLoader would "
            "split it again and lose data; iterate over shardflow.Loader(pipeline) instead, or give Hugging "
            "Face's Trainer pipeline.as_map()."
        )
    return True


def refuse_restart_under_lightning(pipeline: object) -> None:
    """For a pipeline that is at its very start. Lightning tells a DataLoader's dataset no epoch."""
    setup = _caller("lightning.pytorch.loops.fit_loop", "setup_data") or _caller(
        "pytorch_lightning.loops.fit_loop", "setup_data"
    )
    loader = setup.get("dl")
    if getattr(loader, "dataset", None) is not pipeline:
        return
    if hasattr(loader, "state_dict"):  # refused at once, before it writes checkpoints that are of no use
        raise UsageError(
            "Lightning resumes a StatefulDataLoader without naming the epoch, so the Pipeline would repeat "
            "or skip one; give Lightning shardflow.Loader(pipeline) instead."
        )
    if steps := setup["self"].trainer.global_step:
        raise UsageError(
            f"Lightning is {steps} steps into training, and a Pipeline in a plain DataLoader would repeat "
            "its first epoch; give Lightning shardflow.Loader(pipeline) instead."
        )


def _caller(module: str, function: str) -> dict[str, Any]:
    """The variables of the nearest such call on the stack, if there is one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return {}
