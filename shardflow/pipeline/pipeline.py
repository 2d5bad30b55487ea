"""A source and its stages, as a torch `IterableDataset`."""

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from shardflow.errors import UsageError
from shardflow.pipeline.bad_samples import BadSamples
from shardflow.pipeline.batch import plain_memory, shared_memory
from shardflow.pipeline.cursor import Cursor
from shardflow.pipeline.describe import describe
from shardflow.pipeline.executor import Result, Work, execute
from shardflow.pipeline.indexed_plan import Feed, IndexedPlan
from shardflow.pipeline.job import BadSample
from shardflow.pipeline.map_view import MapView
from shardflow.pipeline.plan import Batching, Plan, Share
from shardflow.pipeline.shards import Shards
from shardflow.pipeline.state import check_state, make_state
from shardflow.pipeline.topology import Topology, detect_topology, own_cores
from shardflow.stages.stage import Stage, require, require_counts

_MAX_THREADS = 16


class Source(Protocol):
    def plan(self, stages: Sequence[Stage], batching: Batching) -> Plan: ...


class Pipeline(IterableDataset):
    """Yields this rank's batches or, without a batch size, its items. Each pass over it is a new epoch.

    `batch_size` is per rank; `global_batch_size` is over all ranks, and lets a run resume on another number
    of them. `rank` and `world_size` are those of the data-parallel group, and default to
    `torch.distributed`'s or the launcher's. With `on_error="replace"`, up to `max_errors` bad samples in an
    epoch give their slots to others. An item that takes over `timeout` seconds is an error.
    """

    def __init__(
        self,
        source: Shards | Source,
        *stages: Stage,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_errors: int = 100,
        timeout: float = 600,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_counts(
            "Pipeline", batch_size=batch_size, global_batch_size=global_batch_size, world_size=world_size
        )
        require(not (batch_size and global_batch_size), "give batch_size or global_batch_size, not both.")
        require(
            batch_size or global_batch_size or not collate, "collate needs a batch size; for items, use Map."
        )
        require(on_error in ("raise", "replace"), f"on_error={on_error!r}; use 'raise' or 'replace'.")
        require((rank is None) == (world_size is None), "give both rank and world_size, or neither.")
        require(
            rank is None or 0 <= rank < (world_size or 0), f"rank={rank} is outside world_size={world_size}."
        )
        require(
            isinstance(source, Shards) or hasattr(source, "plan"),
            f"a Pipeline starts with Shards(url), Mix or Stream, and got a {type(source).__name__}.",
        )
        self.source, self.stages, self.max_errors = source, stages, max_errors
        self.batching = Batching(
            batch_size, global_batch_size, bool(shuffle), int(seed) % 2**64, bool(drop_last)
        )
        if isinstance(source, Shards):
            plan: Plan = IndexedPlan([Feed(source, stages)], self.batching)
        else:
            plan = source.plan(stages, self.batching)
        self.work = Work(plan, self.batching.batched, collate, on_error == "replace", timeout)
        self.given_topology = None if rank is None or world_size is None else Topology(rank, world_size)
        self.cursor = Cursor()
        self.followers: weakref.WeakSet[Cursor] = weakref.WeakSet()  # of its Loaders
        self._bad = BadSamples(max_errors)
        self._parent_topology: Topology | None = None
        self._in_worker: tuple[int, int] | None = None  # a worker's own epoch and next step
        self._worker_restored = False

    @property
    def topology(self) -> Topology:
        inherited = self._parent_topology if get_worker_info() else None
        return self.given_topology or inherited or detect_topology()

    @property
    def epoch(self) -> int:
        return self.cursor.epoch

    @property
    def bad_samples(self) -> list[BadSample]:
        """Those replaced in the latest epoch. A DataLoader's workers log theirs instead."""
        return self._bad.as_list()

    def __len__(self) -> int:
        """Steps in an epoch: the same on every rank."""
        return self.steps_in(self.epoch)

    def steps_in(self, epoch: int) -> int:
        if (steps := self.work.plan.num_steps(epoch, self.topology.world_size)) is None:
            raise TypeError("a Stream has no length unless it is given steps=")
        return steps

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the current one keeps a restored position."""
        require(epoch >= 0, f"epoch={epoch}; epochs count from 0.")
        for cursor in (self.cursor, *self.followers):
            cursor.set_epoch(epoch)

    def as_map(self) -> MapView:
        """The items by number, for a trainer that shuffles, splits and batches them itself."""
        return MapView(self)

    def __iter__(self) -> Iterator[Any]:
        if (worker := get_worker_info()) is None:
            epoch, first = self.cursor.begin()
            results = execute(self.work, Share(epoch, first, 1, self.topology), self.threads(), plain_memory)
            return (result.batch for result in deliver(results, self.cursor, epoch, self._bad))
        if self._worker_restored and self._in_worker and worker.id == 0:
            self.cursor.move_to(*self._in_worker)
        token, several_ranks = (worker.seed - worker.id) % 2**63, self.topology.world_size > 1
        epoch, first = self.cursor.begin_in_worker(worker.id, worker.num_workers, token, several_ranks)
        if not (self._worker_restored and self._in_worker):
            self._in_worker = epoch, first + worker.id
        self._worker_restored = False
        share = Share(*self._in_worker, worker.num_workers, self.topology)
        steps = self.work.plan.num_steps(epoch, share.topology.world_size)
        self.cursor.requested(epoch, share.first, steps)
        return self._worker_batches(share, steps)

    def _worker_batches(self, share: Share, steps: int | None) -> Iterator[Any]:
        step = share.first
        with closing(execute(self.work, share, self.threads(share.every), shared_memory)) as results:
            for result in results:
                self._bad.record(share.epoch, result.bad)
                self._in_worker = share.epoch, (step := step + share.every)
                yield result.batch
                self.cursor.requested(share.epoch, step, steps)

    def threads(self, processes: int = 1) -> int:
        """The default for each of so many processes."""
        return min(max(own_cores() // processes, 1), _MAX_THREADS) if self.work.plan.decodes_pictures else 1

    def state_dict(self) -> dict[str, Any]:
        """For torchdata's StatefulDataLoader, or a loop over the pipeline itself."""
        if get_worker_info() and self._in_worker:
            return self.state_at(*self._in_worker)
        if (step := self.cursor.step) is None:
            raise UsageError(
                "a DataLoader's workers run ahead of the trainer, so the pipeline cannot know its position; "
                "save the state of a shardflow Loader, or of torchdata's StatefulDataLoader."
            )
        return self.state_at(self.epoch, step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self.position_of(state)
        if get_worker_info():
            self._in_worker, self._worker_restored = position, True
        else:
            for cursor in (self.cursor, *self.followers):
                cursor.move_to(*position)

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        return make_state(self.work.plan, self.batching, self.topology.world_size, epoch, step)

    def position_of(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """Check a state, and go back to the version of the dataset that it was saved on."""
        plan = self.work.plan.matching(state) if isinstance(state, Mapping) else self.work.plan
        position = check_state(state, plan, self.batching, self.topology.world_size)
        self.work = replace(self.work, plan=plan)
        return position

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return self.__dict__ | {"followers": (), "_parent_topology": self.topology}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, followers=weakref.WeakSet())

    def __repr__(self) -> str:
        return describe(self)


def deliver(results: Generator[Result], cursor: Cursor, epoch: int, bad: BadSamples) -> Generator[Result]:
    """Count results as the trainer takes them."""
    with closing(results):
        for count, result in enumerate(results, 1):
            bad.record(epoch, result.bad)
            cursor.delivered(epoch, count)
            yield result
    cursor.finished(epoch)
