"""What the `coco` and `ytvis` formats share. A still is handled as a video of one frame."""

from shardflow.convert.grounding.listing import read_annotated

__all__ = ["read_annotated"]
