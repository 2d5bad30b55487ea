"""Plain WebDataset tars, streamed fast, in one order, with exact resume."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardflow.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The public names are in `api`, which imports torch; most commands never need it."""
    if name == "recipes":
        return import_module("shardflow.recipes")
    if name[0].isupper() or name in ("__all__", "collate", "register_codec"):
        return getattr(import_module("shardflow.api"), name)
    raise AttributeError(f"module 'shardflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*import_module("shardflow.api").__all__, "recipes"]
