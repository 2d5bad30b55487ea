"""Pipelines for five kinds of trainer. Each is `(url, **options) -> Pipeline`, made of public stages."""

from shardflow.recipes.clips import ClipReader, frame_clips
from shardflow.recipes.grounding import video_grounding
from shardflow.recipes.hoho import hoho_scenes
from shardflow.recipes.manifest import frame_manifest
from shardflow.recipes.vace import vace_windows

__all__ = ["ClipReader", "frame_clips", "frame_manifest", "hoho_scenes", "vace_windows", "video_grounding"]
