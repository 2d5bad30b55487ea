"""Lets a recipe take the options of `Shards` and of `Pipeline` side by side."""

import inspect
from typing import Any

from shardflow.pipeline.shards import Shards

_SOURCE_OPTIONS = frozenset(inspect.signature(Shards).parameters)


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for `Shards`, and the rest, for `Pipeline`."""
    source = {name: value for name, value in options.items() if name in _SOURCE_OPTIONS}
    return source, {name: value for name, value in options.items() if name not in source}
