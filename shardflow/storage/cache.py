"""A disk cache of remote bytes, shared by the processes of a node."""

import os

from shardflow.storage.ranges import parse_size


class Cache:
    def __init__(self, directory: str | os.PathLike[str], size: str | int = "50GB") -> None:
        self.directory = os.fspath(directory)
        self.size = parse_size(size)
