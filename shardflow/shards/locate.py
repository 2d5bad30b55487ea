"""From what a user names to an opened dataset."""

import os
from collections.abc import Sequence

from shardflow.errors import MissingFileError, UsageError
from shardflow.shards.dataset import Dataset
from shardflow.shards.manifest import UNFINISHED, Manifest
from shardflow.storage import Storage, join, normalize, redact

Location = str | os.PathLike[str]


def open_dataset(
    storage: Storage, url: Location | Sequence[Location], index: Location | None = None
) -> Dataset:
    assert isinstance(url, str | os.PathLike)
    folder = normalize(url)
    try:
        return Dataset(storage, Manifest.read(storage, folder), folder)
    except MissingFileError:
        if storage.exists(join(folder, UNFINISHED)):
            raise UsageError(
                f"the conversion into {redact(folder)} is unfinished; run its command again to finish it."
            ) from None
        raise
