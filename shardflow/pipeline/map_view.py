"""A pipeline's items by number, for trainers that refuse iterables."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from shardflow.errors import UsageError
from shardflow.pipeline.bad_samples import BadSamples
from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.pipeline.job import BadSample
from shardflow.pipeline.reading import request

if TYPE_CHECKING:
    from shardflow.pipeline.pipeline import Pipeline

_MAX_WORKERS = 1024


class MapView(Dataset):
    """The same item on every rank for the same number. The trainer shuffles, splits and batches.

    Random stages draw anew each epoch. Unless `set_epoch` is called, an epoch ends when this rank has
    fetched its share of the items, since many trainers never call it.
    """

    load_from_cache = False  # DiffSynth's launcher reads this at every step

    def __init__(self, pipeline: "Pipeline") -> None:
        if not isinstance(pipeline.work.plan, IndexedPlan):
            raise UsageError("a Stream cannot be read by number; index its tars, and use Shards.")
        self._pipeline, self._plan = pipeline, pipeline.work.plan.in_stored_order()
        self._length = self._plan.num_steps(0, 1)
        self._bad = BadSamples(pipeline.max_errors)
        self._named_epoch = torch.tensor(-1).share_memory_()
        self._fetched = torch.zeros(1 + _MAX_WORKERS, dtype=torch.int64).share_memory_()  # by each process

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        self._named_epoch.fill_(epoch)

    @property
    def epoch(self) -> int:
        share = -(-self._length // self._pipeline.topology.world_size)
        return named if (named := int(self._named_epoch)) >= 0 else int(self._fetched.sum()) // share

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        numbers = np.array(indices, np.int64)
        if ((numbers < -self._length) | (numbers >= self._length)).any():
            raise IndexError(f"{list(indices)} is outside the {self._length} items")
        epoch, worker = self.epoch, get_worker_info()
        self._fetched[0 if worker is None else 1 + worker.id] += len(numbers)
        picks = self._plan.epoch(epoch, 1).picks(numbers % self._length, 0, 1)
        items, bad = [], list[BadSample]()
        for job in request(list(self._plan.jobs(*picks[1:])), together=True):
            items.append(self._pipeline.work.item(job, None, defaultdict(float), own := list[BadSample]()))
            bad += own
        self._bad.record(epoch, bad)
        return items
