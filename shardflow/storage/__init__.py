"""Byte ranges, retries and a disk cache over local files and fsspec."""

from shardflow.storage.cache import Cache
from shardflow.storage.counters import Counters
from shardflow.storage.ranges import Read, merge_ranges, parse_size
from shardflow.storage.retry import Retry
from shardflow.storage.storage import Location, Storage
from shardflow.storage.urls import cache_home, is_local, join, normalize, parent, redact

__all__ = [
    "Cache",
    "Counters",
    "Location",
    "Read",
    "Retry",
    "Storage",
    "cache_home",
    "is_local",
    "join",
    "merge_ranges",
    "normalize",
    "parent",
    "parse_size",
    "redact",
]
