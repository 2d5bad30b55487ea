"""Feeds a trainer from a pipeline, and knows exactly how far the trainer has got."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from shardflow.errors import UsageError
from shardflow.pipeline.bad_samples import BadSamples
from shardflow.pipeline.cursor import Cursor
from shardflow.pipeline.device import Normalization, Transfer
from shardflow.pipeline.executor import execute
from shardflow.pipeline.job import BadSample
from shardflow.pipeline.memory import pinned_memory, plain_memory
from shardflow.pipeline.pipeline import Pipeline, deliver
from shardflow.pipeline.plan import Share
from shardflow.pipeline.sizing import default_workers
from shardflow.pipeline.stats import Stats
from shardflow.pipeline.workers import execute_in_workers
from shardflow.stages.stage import require, require_counts


class Loader:
    """Each pass is the next epoch, or the rest of the one that a loaded state was saved in.

    `threads` decode in each of `workers` processes, or in this one if that is 0; by default they fill this
    rank's cores. Use workers when a `Map` spends its time in Python. With `dtype` or `normalize`, pictures
    reach `device` as uint8, and there become floats from 0 to 1, less the mean and over the deviation.
    `decode_on_device` has `device` decode, resize and augment JPEG pictures.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        threads: int | None = None,
        workers: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        normalize: Normalization | None = None,
        decode_on_device: bool = False,
    ) -> None:
        require(
            isinstance(pipeline, Pipeline), f"Loader takes a Pipeline, and got a {type(pipeline).__name__}."
        )
        require(workers is None or workers >= 0, f"workers={workers}; give 0 or more.")
        require(
            dtype is None or dtype.is_floating_point,
            f"dtype={dtype}; pictures are uint8 unless it is a float.",
        )
        require_counts("Loader", threads=threads)
        work = pipeline.work
        needs_pixels = work.collate or any(chain.after_read for chain in work.plan.chains)
        require(
            not decode_on_device or not (workers or needs_pixels),
            "with decode_on_device, pictures have no pixels until the batch is made; "
            "leave out workers, collate, Map and torchvision's transforms.",
        )
        if workers is None and not (threads or decode_on_device):
            workers = default_workers(work, pipeline.threads(), pipeline.topology.world_size)
        self.pipeline, self.workers = pipeline, workers or 0
        self.threads = threads or pipeline.threads(workers or 1)
        self.stats = Stats()
        self._transfer = Transfer(_resolved(device), dtype, normalize, decode_on_device)
        self._bad = BadSamples(pipeline.max_errors)
        self._cursor = Cursor(*pipeline.cursor.upcoming)
        pipeline.followers.add(self._cursor)

    @property
    def epoch(self) -> int:
        """The epoch under way or, once one has ended, the next."""
        return self._cursor.epoch

    @property
    def bad_samples(self) -> list[BadSample]:
        """Those that `on_error="replace"` has replaced on this rank in the latest epoch."""
        return self._bad.as_list()

    def __len__(self) -> int:
        return self.pipeline.steps_in(self.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the current one keeps a restored position."""
        require(epoch >= 0, f"epoch={epoch}; epochs count from 0.")
        self._cursor.set_epoch(epoch)

    @property
    def sampler(self) -> "Loader":
        """Lightning, like many a loop, names the epoch through `sampler.set_epoch`."""
        return self

    def __getitems__(self, indices: object) -> None:
        raise UsageError(
            "a Loader takes a DataLoader's place and cannot go inside one; iterate over it, or give a "
            "trainer that builds its own DataLoader pipeline.as_map()."
        )

    def state_dict(self) -> dict[str, Any]:
        return self.pipeline.state_at(self.epoch, self._cursor.step or 0)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.move_to(*self.pipeline.position_of(state))

    def __iter__(self) -> Generator[Any]:
        self._cursor.begin()
        return self._batches()

    def _batches(self) -> Generator[Any]:
        # Begun again, since Lightning names the epoch after calling iter().
        share = Share(*self._cursor.begin(), 1, self.pipeline.topology)
        work = replace(self.pipeline.work, decode_on_device=self._transfer.decode)
        on_gpu = self._transfer.device.type == "cuda"
        if self.workers:
            results = execute_in_workers(work, share, self.threads, self.workers, on_gpu)
        else:
            results = execute(work, share, self.threads, pinned_memory if on_gpu else plain_memory)
        with closing(results):
            asked = perf_counter()
            for result in deliver(self._transfer(results), self._cursor, share.epoch, self._bad):
                self.stats.add(result.stats)
                self.stats.waited += perf_counter() - asked
                yield result.batch
                asked = perf_counter()


def _resolved(device: torch.device | str | int | None) -> torch.device:
    resolved = torch.device("cpu" if device is None else device)
    if resolved.type != "cuda":
        return resolved
    if not torch.cuda.is_available():
        raise UsageError(f"device={device!r}, but torch finds no GPU; leave device out to stay on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)
