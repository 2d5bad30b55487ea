"""What the executor needs from a source, and the options that decide the order."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shardflow.errors import UsageError
from shardflow.pipeline.job import Job
from shardflow.pipeline.topology import Topology
from shardflow.stages.chain import Chain
from shardflow.storage import Storage


@dataclass(frozen=True)
class Batching:
    batch_size: int | None
    global_batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def batched(self) -> bool:
        return bool(self.batch_size or self.global_batch_size)

    def global_batch(self, world_size: int) -> int:
        size = self.global_batch_size or (self.batch_size or 1) * world_size
        if size % world_size:
            raise UsageError(
                f"global_batch_size={size} does not divide among {world_size} ranks; "
                f"use a multiple of {world_size}."
            )
        return size


class Share(NamedTuple):
    """The steps of an epoch that one process makes: `first`, and every `every`-th after it."""

    epoch: int
    first: int
    every: int
    topology: Topology
    slots: range | None = None  # of each step, if not all; a short step may have none of them


class Plan(Protocol):
    @property
    def storages(self) -> Sequence[Storage]: ...

    @property
    def chains(self) -> Sequence[Chain]: ...

    @property
    def decodes_pictures(self) -> bool:
        """Whether the work is mostly outside the interpreter, so that more threads help."""

    def num_steps(self, epoch: int, world_size: int) -> int | None:
        """None if it is not known until the end."""

    def steps(self, share: Share) -> Generator[list[Job]]:
        """Each step's jobs, with their requests made. Closing the iterator cancels the rest."""

    def substitute(self, job: Job, attempt: int) -> Job:
        """Another item for a bad one's slot, marked as padding."""

    def forget(self, job: Job) -> None:
        """Drop a bad item's bytes from any cache, or they would outlive the shard's repair."""

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree on: a flat dict of JSON scalars."""

    def matching(self, state: Mapping[str, Any]) -> "Plan":
        """This plan, on its datasets as they were when the state was saved."""
