"""The names that `import shardflow as sf` gives."""

from shardflow.codecs.registry import register_codec
from shardflow.codecs.rle import Mask
from shardflow.errors import BadDataError, ShardflowError, StorageError, UsageError
from shardflow.pipeline.batch import collate
from shardflow.pipeline.loader import Loader
from shardflow.pipeline.mix import Mix
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.shards import Shards
from shardflow.pipeline.stream import Stream
from shardflow.stages.assemble_scene import AssembleScene
from shardflow.stages.augment import Augment
from shardflow.stages.augment.affine import RandomAffine
from shardflow.stages.augment.colour import ColorJitter, GaussianBlur, Grayscale
from shardflow.stages.augment.crop import HorizontalFlip, RandomCrop, RandomResizedCrop
from shardflow.stages.augment.degrade import ErodeDilate, FrameDropout, GaussianNoise, Jitter
from shardflow.stages.augment.op import Op
from shardflow.stages.bucket import Bucket
from shardflow.stages.cap_frames import CapFrames
from shardflow.stages.clips import Between, Clips, ClipViews
from shardflow.stages.composite import Composite
from shardflow.stages.crops import Crops
from shardflow.stages.decode import Decode
from shardflow.stages.each_frame import EachFrame
from shardflow.stages.filter import Filter
from shardflow.stages.grounding.frames import AnnotatedFrames, Tile
from shardflow.stages.grounding.queries import Copies, SelectQueries
from shardflow.stages.grounding.to_datapoint import ToDatapoint
from shardflow.stages.letterbox import Letterbox
from shardflow.stages.map import Map
from shardflow.stages.pick_frames import PickFrames
from shardflow.stages.resize import Resize
from shardflow.stages.sample_views import SampleViews
from shardflow.stages.stage import Stage
from shardflow.stages.stride_sample import StrideSample
from shardflow.stages.temporal_difference import TemporalDifference
from shardflow.stages.threshold import Threshold
from shardflow.stages.to_pil import ToPIL
from shardflow.stages.views import Views
from shardflow.stages.window import Window
from shardflow.storage import Cache, Retry

__all__ = [
    "AnnotatedFrames",
    "AssembleScene",
    "Augment",
    "BadDataError",
    "Between",
    "Bucket",
    "Cache",
    "CapFrames",
    "ClipViews",
    "Clips",
    "ColorJitter",
    "Composite",
    "Copies",
    "Crops",
    "Decode",
    "EachFrame",
    "ErodeDilate",
    "Filter",
    "FrameDropout",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "HorizontalFlip",
    "Jitter",
    "Letterbox",
    "Loader",
    "Map",
    "Mask",
    "Mix",
    "Op",
    "PickFrames",
    "Pipeline",
    "RandomAffine",
    "RandomCrop",
    "RandomResizedCrop",
    "Resize",
    "Retry",
    "SampleViews",
    "SelectQueries",
    "ShardflowError",
    "Shards",
    "Stage",
    "StorageError",
    "Stream",
    "StrideSample",
    "TemporalDifference",
    "Threshold",
    "Tile",
    "ToDatapoint",
    "ToPIL",
    "UsageError",
    "Views",
    "Window",
    "collate",
    "register_codec",
]
