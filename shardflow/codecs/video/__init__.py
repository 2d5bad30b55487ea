"""Encoded video: index a file once with `probe`, then read and `decode` only what chosen frames need."""

from shardflow.codecs.video.container import EXTENSIONS
from shardflow.codecs.video.decode import all_frames, decode
from shardflow.codecs.video.encode import encode
from shardflow.codecs.video.probe import probe
from shardflow.codecs.video.table import VideoTable

__all__ = ["EXTENSIONS", "VideoTable", "all_frames", "decode", "encode", "probe"]
