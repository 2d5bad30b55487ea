from dataclasses import dataclass, field
from random import Random

from shardflow.sample import Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, require


@dataclass
class Op(Edit):
    """One augmentation, applied with chance `p`. Subclass it, and write `edit`."""

    p: float = field(default=1.0, kw_only=True)
    fields: edits.Only = field(default=None, init=False, repr=False)  # set by Augment

    def __post_init__(self) -> None:
        require(0 <= self.p <= 1, f"{type(self).__name__} got p={self.p}; give a chance from 0 to 1.")

    def edit(self, item: Item, rng: Random) -> None:
        raise NotImplementedError

    def apply(self, item: Item, rng: Random) -> Item:
        if rng.random() < self.p:
            self.edit(item, rng)
        return item
