"""Finds the function that a user names as `module:function`."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from shardflow.errors import UsageError


def load_function(name: str) -> Callable[..., Any]:
    """The module may be installed, or lie in the working directory."""
    module_name, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), attribute]):
        raise UsageError(f"{name!r} does not name a function; write it as module:function, without .py.")
    if not module_name.startswith("shardflow.") and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {name}: {error}; install it, or run from its folder.") from None
    if not callable(function := getattr(module, attribute, None)):
        raise UsageError(f"the module {module_name} has no function {attribute!r}; check the name.")
    return function
