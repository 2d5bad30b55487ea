"""Gives other people's code a generator of its own in place of torch's global one.

Seeding the global generator would race with other threads and disturb the trainer. A function mode is
local to its thread.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FUNCTIONS = (
    "rand randn randint randperm bernoulli multinomial normal poisson _sample_dirichlet _standard_gamma"
)
_METHODS = (
    "uniform_ normal_ random_ bernoulli_ exponential_ geometric_ log_normal_ cauchy_ bernoulli multinomial"
)
_RANDOM = {getattr(torch, name) for name in _FUNCTIONS.split()} | {
    getattr(torch.Tensor, name) for name in _METHODS.split()
}
# Before torch 2.10 these take no generator.
_LIKE: dict[Any, Callable[..., Any]] = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}


class PrivateRandom(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generator: torch.Generator | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LIKE:
            func, args, kwargs = _LIKE[func], (args[0].shape,), {"dtype": args[0].dtype} | kwargs
        if func in _RANDOM and kwargs.get("generator") is None:
            self._generator = self._generator or torch.Generator().manual_seed(self._seed)
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
