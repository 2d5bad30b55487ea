import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any

import numpy as np

from shardflow.sample import FIELDS, NOTES, Item, Kinds, parse_kinds
from shardflow.stages.stage import Stage, require
from shardflow.stages.torch_random import PrivateRandom


@dataclass
class Map(Stage):
    """Pass each decoded item through a function. No stage moves across it, so select and resize first.

    A parameter named `rng` receives the item's NumPy generator. Draws from torch's generator are repeatable
    too. `kinds` declares the fields that the function adds, for the stages after it.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    kinds: Kinds | None = None

    def __post_init__(self) -> None:
        require(callable(self.function), f"Map got {self.function!r}; give it a function of one item.")
        self._kinds, self._takes_rng = parse_kinds(self.kinds), False
        with suppress(ValueError):  # some built-in functions have no signature
            self._takes_rng = "rng" in inspect.signature(self.function).parameters

    def apply(self, item: Item, rng: Random) -> Item:
        require(isinstance(item, dict), "a Map that returns something other than a dict must come last.")
        hidden = {FIELDS: item.pop(FIELDS, {}) | self._kinds, NOTES: item.pop(NOTES, {})}
        reserved = {name: value for name, value in item.items() if name.startswith("__")}
        extra = {"rng": np.random.default_rng(rng.getrandbits(64))} if self._takes_rng else {}
        with PrivateRandom(rng.getrandbits(63)):
            result = self.function(item, **extra)
        require(result is not None, f"{self!r} returned None; return the item, and drop samples with Filter.")
        # A tokenizer's result is a Mapping but no dict, and so is `item | tokens`.
        return {**reserved, **result, **hidden} if isinstance(result, Mapping) else result

    def __repr__(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        return f"Map({getattr(self.function, '__name__', type(self.function).__name__)})"
