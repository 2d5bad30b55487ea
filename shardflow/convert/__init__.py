"""From source files to a dataset. A reader lists the samples; `convert` plans shards and writes them."""

from shardflow.convert.driver import Report, convert
from shardflow.convert.reader import Deferred, Options, Reader
from shardflow.shards.writer import Encoded, Sample

__all__ = ["Deferred", "Encoded", "Options", "Reader", "Report", "Sample", "convert"]
