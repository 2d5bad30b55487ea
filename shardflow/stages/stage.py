"""What a stage is, and how a chain of them runs on an item."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardflow.errors import UsageError
from shardflow.sample import Item, Size


@dataclass
class Rows:
    """Part of the index, and what the stages so far make of each sample in it."""

    table: pa.Table
    items: np.ndarray  # how many items each sample gives
    frames: np.ndarray | int | None = None  # in each of them, once a stage has changed that
    bucket: np.ndarray | None = None

    def numbers(self, column: str) -> np.ndarray:
        """A numeric column, with 0 where a sample has no value."""
        return self.table[column].fill_null(0).to_numpy()


class Stage:
    """Turns one item into one item. Subclass it, and write `apply`.

    Called with an iterable of samples, a stage yields the results: that is its form in a
    `webdataset.DataPipeline`.
    """

    needs_values: bool = (
        True  # if not, it touches fields through `fields.edits` alone, and runs before the read
    )
    draws: bool = True  # whether `apply` uses its generator
    selects: bool = False  # it decides which frames or views are seen, so a saved state records it
    shapes_epoch: ClassVar[bool] = False  # it sets the number or grouping of items
    multiplies: ClassVar[bool] = False  # it may make several items of one sample

    @property
    def label(self) -> str:
        """Its name in reports of where time goes."""
        return type(self).__name__

    def apply(self, item: Item, rng: Random) -> Item:
        """The item is the stage's to change. `rng` depends on the seed, epoch, item and stage alone."""
        raise NotImplementedError

    def parts(self) -> Sequence["Stage"]:
        """The simple stages that this one stands for."""
        return (self,)

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        """The index columns that `plan` reads."""
        return ()

    def plan(self, rows: Rows) -> None:
        """Work out from the index what `apply` and `expand` will do."""

    def plan_key(self) -> str | None:
        """Text that determines what `plan` does, or None if there is none and its result cannot be kept."""
        return repr(self)

    def expand(self, item: Item) -> Iterable[Item]:
        """The items that a sample gives where there is no index to plan on."""
        return (item,)

    def __call__(self, samples: Iterable[Item]) -> Iterator[Item]:
        items = iter(samples)
        for part in self.parts():
            items = _eagerly(part, items)
        return items


class Edit(Stage):
    """A stage that runs before the read."""

    needs_values = False


def _eagerly(stage: Stage, samples: Iterable[Item]) -> Iterator[Item]:
    for sample in samples:
        for item in stage.expand(dict(sample)):
            yield stage.apply(item, Random(random.getrandbits(64)))


def is_built_in(stage: Stage) -> bool:
    return type(stage).__module__.startswith("shardflow.")


def checked(stage: Any) -> Stage:
    if isinstance(stage, type):
        raise UsageError(f"{stage.__name__} is not a stage but a class; write {stage.__name__}(...).")
    require(not isinstance(stage, list | tuple), "a list is not a stage; unpack it, as in *stages.")
    if not isinstance(stage, Stage):
        raise UsageError(
            f"{stage!r} is not a stage; wrap a function of one item in Map(...), "
            "and a torchvision transform in Augment(...)."
        )
    return stage


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_counts(stage: str, **values: int | None) -> None:
    for name, value in values.items():
        whole = value is None or (isinstance(value, int | np.integer) and value >= 1)
        require(whole, f"{stage} got {name}={value!r}; give a whole number, 1 or more.")


def as_size(stage: str, size: int | Sequence[int]) -> Size:
    height, width = size if isinstance(size, Sequence) else (size, size)
    require_counts(stage, height=height, width=width)
    return height, width
