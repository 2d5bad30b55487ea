"""Where the next pass over a pipeline starts. Every pass gets a new epoch, with no call to `set_epoch`."""

import os
import time
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from shardflow.errors import ShardflowError

_MAX_WORKERS = 1024
_PATIENCE_SECONDS = 600
_CELLS = np.dtype(
    [
        ("epoch", "i8"),
        ("start", "i8"),  # the step at which the current pass began
        ("delivered", "i8"),  # steps of it that reached the trainer; -1 if workers make it, and cannot know
        ("spent", "i8"),  # whether the next pass moves on to the next epoch
        ("passes", "i8"),  # that DataLoader workers have begun
        ("token", "i8"),  # of the DataLoader iterator that began the last
        ("workers", "i8"),  # that make that pass
        ("joined", "i8", _MAX_WORKERS),  # the last pass that each worker took part in
    ]
)


class Cursor:
    """A pass that takes just one batch is a peek, and the next pass starts where it did.

    So a rank that looks at a batch before training stays in step with the others. The cells are in shared
    memory, since a DataLoader's workers have only a copy of the pipeline, which ends with them.
    """

    def __init__(self, epoch: int = 0, step: int = 0) -> None:
        self._adopt(torch.zeros(_CELLS.itemsize, dtype=torch.uint8), os.getpid())
        self.move_to(epoch, step)

    def _adopt(self, memory: torch.Tensor, owner: int) -> None:
        self._memory, self._owner = memory.share_memory_(), owner
        self._cells = memory.numpy().view(_CELLS)[0]
        _cursors.add(self)

    def _own(self) -> Any:
        """A rank that was forked or spawned from the process that built the pipeline counts for itself."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._adopt(self._memory.clone(), os.getpid())
        return self._cells

    def __getstate__(self) -> tuple[torch.Tensor, int]:
        self._own()
        return self._memory, self._owner

    def __setstate__(self, state: tuple[torch.Tensor, int]) -> None:
        self._adopt(*state)

    @property
    def epoch(self) -> int:
        return int(self._own()["epoch"])

    @property
    def step(self) -> int | None:
        """The first step that the trainer has not received, or None if only a DataLoader knows."""
        cells = self._own()
        return None if cells["delivered"] < 0 else int(cells["start"] + cells["delivered"])

    @property
    def upcoming(self) -> tuple[int, int]:
        """The epoch and step at which a new pass would start."""
        cells = self._own()
        return (self.epoch + 1, 0) if cells["spent"] else (self.epoch, int(cells["start"]))

    def move_to(self, epoch: int, step: int = 0) -> None:
        cells = self._own()
        cells["epoch"], cells["start"], cells["delivered"], cells["spent"] = epoch, step, 0, False

    def set_epoch(self, epoch: int) -> None:
        self.move_to(epoch, self.upcoming[1] if epoch == self.epoch else 0)

    def begin(self) -> tuple[int, int]:
        self.move_to(*(start := self.upcoming))
        return start

    def delivered(self, epoch: int, steps: int, per_batch: int = 1) -> None:
        cells = self._cells
        if cells["epoch"] == epoch:
            cells["delivered"], cells["spent"] = steps, steps > per_batch

    def finished(self, epoch: int) -> None:
        if self.epoch == epoch:
            self.move_to(epoch + 1)

    def begin_in_worker(
        self, worker: int, workers: int, token: int, in_step_with_others: bool
    ) -> tuple[int, int]:
        """Worker 0 begins the pass, and the others wait to see where."""
        cells = self._cells
        if worker == 0:
            _, step = self.begin()
            # Workers see requests, not deliveries. Only a first pass is given the benefit of that doubt.
            may_peek = not cells["passes"] and (in_step_with_others or step > 0)
            cells["workers"], cells["spent"], cells["delivered"] = workers, not may_peek, -1
            cells["joined"][workers:] = cells["passes"] + 1
            cells["passes"] += 1
            cells["token"] = token
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while cells["token"] != token or cells["joined"][worker] == cells["passes"]:
            if time.monotonic() > deadline:
                raise ShardflowError("two DataLoaders are reading one Pipeline at once; give each its own.")
            time.sleep(0.002)
        cells["joined"][worker] = cells["passes"]
        return int(cells["epoch"]), int(cells["start"])

    def requested(self, epoch: int, step: int, steps: int | None, per_batch: int = 1) -> None:
        """A worker has been asked for this step of an epoch of so many."""
        cells = self._cells
        # Each worker is asked for two batches ahead, and a peek asks the first for a third.
        beyond_a_peek = cells["start"] + (3 * per_batch - 1) * cells["workers"] + 1
        if cells["epoch"] == epoch and (step >= beyond_a_peek or (steps or 0) <= beyond_a_peek):
            cells["spent"] = True


_cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: [cursor._own() for cursor in list(_cursors)])
