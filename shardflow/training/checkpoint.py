"""One file with the model, the optimiser and the loader's position. Only rank 0 needs to reach it."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as distributed

from shardflow.errors import MissingFileError, UsageError
from shardflow.storage import Storage, normalize, redact


def save(location: str, parts: Mapping[str, Any]) -> None:
    """The parts' states are the same on every rank. A crash leaves the old file or the new one."""
    if distributed.get_rank() == 0:
        file = io.BytesIO()
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        Storage().write(normalize(location), file.getvalue())


def restore(location: str, parts: Mapping[str, Any]) -> bool:
    """Whether there was a checkpoint. Every rank must call it."""
    stored: list[bytes | None] = [None]
    if distributed.get_rank() == 0:
        with suppress(MissingFileError):
            stored[0] = bytes(Storage().read(normalize(location)))
    distributed.broadcast_object_list(stored)
    if stored[0] is None:
        return False
    try:
        saved = torch.load(io.BytesIO(stored[0]), map_location="cpu", weights_only=True)
        states = [saved[name] for name in parts]
    except Exception as error:  # torch.load raises whatever its parsers meet
        raise UsageError(
            f"{redact(location)} is not a checkpoint of this trainer ({type(error).__name__}); "
            "name another file."
        ) from None
    for part, state in zip(parts.values(), states, strict=True):
        part.load_state_dict(state)
    return True
